"""Races against NextStat, which has FOCEI and SAEM for fixed compartment models.

Its estimates are scored by our objective, so that both sides' objectives are on one scale.
"""

from __future__ import annotations

import json
from functools import cache, partial

import pynlmeode as pn
from r_compat.compare.race import Group, Peer, Race, Result, timed_fit
from tests.benchmarks.races import SCRIPTS, simulated

NEXTSTAT = Peer("NextStat", "nextstat", "python3", ("-c", "import nextstat; print('NextStat', nextstat.__version__)"))
# By its name for each model: our study, and the parameters in its order.
MODELS = {
    "1cpt_oral": (simulated.oral_doses, ("cl", "v", "ka")),
    "2cpt_iv": (simulated.bolus, ("cl", "v", "q", "vp")),
}


def _race(name: str, subjects: int, method: str) -> Race:
    make, parameters = MODELS[name]
    study = cache(partial(make, subjects))
    sds = [f"sd({parameter})" for parameter in parameters]

    def theirs(peer: Peer) -> Result:
        model, data = study()
        job = {
            "method": method,
            "model": name,
            "doses": data.query("EVID == 1")["AMT"].astype(float).tolist(),
            "theta_init": [model.start[parameter] for parameter in parameters],
            "omega_init": [model.start[sd] for sd in sds],
            "sigma": model.start["sigma"],
        }
        result = peer.run(SCRIPTS / "with_nextstat.py", job, data.query("EVID == 0")[["ID", "TIME", "DV"]])
        found = json.loads(result.note)
        estimates = dict(zip([*parameters, *sds, "sigma"], found["estimates"], strict=True))
        scored = pn.fit(model.update(start=estimates), data, method, max_iter=0)
        return Result(result.seconds, scored.ofv, "" if found["converged"] else "not converged")

    def ours() -> Result:
        return timed_fit(partial(pn.fit, *study(), method, threads=1, progress=False), lambda fit: fit.ofv)

    return Race(f"{name}_{subjects}", ours, theirs)


GROUPS = [
    Group(
        f"nextstat-{method}",
        f"{method.upper()}, against NextStat",
        NEXTSTAT,
        [_race(name, subjects, method) for name in MODELS for subjects in (50, 500)],
    )
    for method in ("focei", "saem")
]
