"""Races of "imp" and "saem" against nlmixr2's SAEM. Both sides' estimates are scored by importance sampling."""

from __future__ import annotations

import json
from functools import cache, partial

import pynlmeode as pn
from r_compat.compare.race import Group, Peer, Race, Result, timed_fit
from tests.benchmarks.races import SCRIPTS
from tests.benchmarks.races.against_nlmixr2 import NLMIXR2
from tests.reference import likelihoods

SCORING_ERROR = 0.01


def _exact(model: pn.Model, case: str) -> float:
    """-2 log-likelihood at the model's values."""
    return -2 * pn.fit(model, likelihoods.data(case), "imp", max_iter=0, ofv_error=SCORING_ERROR).llf


@cache  # one run serves both groups
def _theirs(case: str, peer: Peer) -> Result:
    job = {"case": case, "models": str(likelihoods.FOLDER.resolve() / "scripts" / "nlmixr2_models.R")}
    result = peer.run(SCRIPTS / "nlmixr2_saem.R", job, likelihoods.data(case))
    return Result(result.seconds, _exact(likelihoods.model(case, json.loads(result.note)), case))


def _ours(case: str, method: str) -> Result:
    work = partial(pn.fit, likelihoods.model(case), likelihoods.data(case), method, threads=1, progress=False)
    return timed_fit(work, lambda fit: _exact(fit.model, case))


GROUPS = [
    Group(
        method,
        f'"{method}" with standard errors and the exact likelihood, against nlmixr2\'s SAEM',
        NLMIXR2,
        [Race(case, partial(_ours, case, method), partial(_theirs, case)) for case in likelihoods.SAEM_CASES],
    )
    for method in ("imp", "saem")
]
