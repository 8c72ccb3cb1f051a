"""Races against R's nlme, by Lindstrom-Bates: closed forms by their own R calls, and ODEs through deSolve."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from functools import cache, partial

import pynlmeode as pn
from r_compat import cases, population, write_script
from r_compat.compare import simulated
from r_compat.compare.race import Group, Peer, Race, Result, timed_fit
from r_compat.compare.simulated import Study

_VERSIONS = 'cat("R", format(getRversion()), "with nlme", packageDescription("nlme")$Version, "and deSolve", '
NLME = Peer("R nlme", "rscript", "Rscript", ("-e", _VERSIONS + 'format(packageVersion("deSolve"))); library(jsonlite)'))
_ODES = (
    "ode_theoph",
    "ode_indometh",
    "ode_absorption",
    "ode_absorption_rate",
    "ode_absorption_duration",
    "ode_glucose",
)
# R's nlme() has no pdCompSymm, and needs a hand-written event loop for the other.
_CLOSED = [c for c in cases.CALLS if c.startswith("nlme_") and not c.endswith(("compsymm", "quinidine_events"))]
_STUDIES: dict[str, Callable[[], Study]] = {
    "degarelix_like": cache(lambda: (population.degarelix(), cases.data("degarelix_like"))),
    "michaelis_menten_30": cache(partial(simulated.michaelis_menten, 30)),
}


def _ours(name: str) -> Result:
    if name in _STUDIES:
        return timed_fit(partial(pn.fit, *_STUDIES[name](), "lb", threads=1, progress=False))
    start = list(cases.expected(name)["start"].values())
    return timed_fit(partial(cases.fit, name, cases.data(name), start=start, threads=1, progress=False))


def _closed_form(name: str, peer: Peer) -> Result:
    found = cases.expected(name)
    result = peer.run("nlme.R", {"call": found["call"], "levels": found.get("factor_levels", {})}, cases.data(name))
    known = {
        "nlme_theoph_reml_exact": "its REML is not the restricted fit",
        "nlme_quinidine": "its gradient is inexact",
    }
    return result._replace(note=known[name], comparable=False) if name in known else result


def _by_subject(name: str, peer: Peer) -> Result:
    if name not in _STUDIES:
        return peer.run(
            "nlme.R", {"ode": name, "start": list(cases.expected(name)["start"].values())}, cases.data(name)
        )
    model, data = _STUDIES[name]()
    start = [float(parameter.transform.forward(model.start[key])) for key, parameter in model.parameters.items()]
    return peer.run("nlme.R", {"ode": name, "start": start}, data)


def _stacked(name: str, peer: Peer) -> Result:
    fit = None if name in _STUDIES else cases.fit(name, max_iter=0)
    with tempfile.TemporaryDirectory() as folder:
        script = write_script(*((fit.model, fit.data) if fit else _STUDIES[name]()), folder)
        return peer.run("nlme.R", {"script": str(script)})


def _races(names: list[str], theirs: Callable[[str, Peer], Result]) -> list[Race]:
    return [Race(name, partial(_ours, name), partial(theirs, name), "michaelis" not in name) for name in names]


CLOSED = Group("closed", "Lindstrom-Bates on closed forms, against R's nlme", NLME, _races(_CLOSED, _closed_form))
ODE = Group(
    "ode",
    "Lindstrom-Bates on ODEs, against R's nlme with deSolve, solving subject by subject as nlmeODE does",
    NLME,
    _races([*_ODES, *_STUDIES], _by_subject),
)
STACKED = Group(
    "stacked",
    "Lindstrom-Bates on ODEs, against R's nlme with the bridge's script, which gives deSolve all subjects at once",
    NLME,
    _races([*_ODES, *_STUDIES], _stacked),
)
