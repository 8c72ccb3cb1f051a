"""Races against JAGS on the simulated midazolam study, for the time that 400 effective draws take.

Both have the same model and priors, and are charged for their warm-up. One estimator of the effective sample size
judges both, by its least over the population's parameters.
"""

from __future__ import annotations

import math
import tempfile
import time
import warnings
from functools import cache, partial
from pathlib import Path

import pandas as pd

import pynlmeode as pn
from r_compat.compare.race import Group, Peer, Race, Result
from tests.benchmarks.midazolam import PD, PK, PRIORS
from tests.benchmarks.races import SCRIPTS

JAGS = Peer("JAGS", "rscript", "Rscript", ("-e", 'cat("JAGS", format(rjags::jags.version()))'))
ENOUGH = 400  # effective draws
ITERATIONS = 100_000  # of each of JAGS's two chains


@cache
def _jags(peer: Peer) -> Result:
    """It has no cut, so it always samples the joint model."""
    from arviz_stats.base import array_stats

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "draws.csv")
        spent = peer.run(
            SCRIPTS / "jags.R", {"iterations": ITERATIONS, "draws": str(path)}, pn.datasets.load("midazolam")
        )
        draws = pd.read_csv(path).to_numpy()
    return _scaled(array_stats.ess(draws.T.reshape(draws.shape[1], 2, -1)).min(), spent.seconds)


def _scaled(effective: float, seconds: float) -> Result:
    return Result(ENOUGH * seconds / effective, note=f"{effective:.0f} effective draws in {seconds:.1f} s")


def _sample(approach: str, draws: int, warmup: int = 300) -> tuple[float, float]:
    data, began = pn.datasets.load("midazolam"), time.process_time()
    with warnings.catch_warnings(action="ignore"):
        posterior = pn.sequential.sample(
            PK, PD, data, approach, priors=PRIORS, draws=draws, warmup=warmup, seed=1, threads=1, progress=False
        )
    return posterior.summary()["ess_bulk"].min(), time.process_time() - began


def _ours(approach: str) -> Result:
    """The joint model's rate over a long run, as JAGS's is; for a cut, a run just long enough."""
    _sample(approach, 4, 20)  # to compile
    if approach == "SIM":
        return _scaled(*_sample(approach, 3000))
    draws = 200
    while (found := _sample(approach, draws))[0] < ENOUGH:
        draws = math.ceil(1.1 * draws * ENOUGH / found[0])
    return Result(found[1])


GROUPS = [
    Group(name, title, JAGS, [Race(case, partial(_ours, case), _jags) for case in approaches])
    for name, title, approaches in (
        ("sample", "400 effective draws of a joint PKPD model, against JAGS", ["SIM"]),
        ("cut", "The same with a cut, against JAGS without", ["IPP", "PPP&D", "PPP"]),
    )
]
