"""An integrator may leave a lane between two stops while the others take their records. That changes no bit."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode import library
from pynlmeode.backend import solver
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.problem.problem import Problem
from tests.models import start_of

BINDING = """
    d/dt(depot) = -ka * depot
    d/dt(central) = ka * depot - k * WT / 70 * central - kon * (central * (10 - bound) - bound)
    d/dt(bound) = kon * (central * (10 - bound) - bound)
    cp = central * (1 + 0.1 * sin(t / 5))
    alag(depot) = lag
"""
# The second threshold is within rounding of the first dose's entry, on either side.
THRESHOLDS = BINDING.replace("k * WT / 70", "k * WT / 70 * (1 + (t > 20 * lag) + (3 * t > 3 * (FIRST + lag)))")
GUARDS = BINDING.replace("k * WT / 70", "k * WT / 70 * (1 + (central > 20 * lag) + (bound < 5) + 0.1 * cos(t))")
TRANSIT = library.transit(estimate=True) + library.compartments(1) + library.michaelis_menten()


def irregular(infusions):
    """Each subject has its own doses, samples, changes of weight and a reset, at very uneven intervals."""
    rng = np.random.default_rng(0)
    subjects = []
    for subject in range(13):
        n = rng.integers(8, 25)
        evid = np.where(rng.random(n) < 0.3, 1, 0)
        evid[[0, n // 2, -1]] = 1, 4, 0
        is_dose = evid > 0
        columns = {"TIME": rng.lognormal(0, 1.5, n).cumsum(), "EVID": evid, "AMT": 50.0 * is_dose, "DV": 1.0}
        columns |= {"RATE": rng.choice([0, 20 * infusions], n) * is_dose, "WT": rng.choice([60, 80], n)}
        columns["FIRST"] = columns["TIME"][0]
        subjects.append(pd.DataFrame({"ID": subject, **columns, "ADDL": 2 * is_dose, "II": 3.0 * is_dose}))
    return pd.concat(subjects, ignore_index=True)


@pytest.mark.parametrize("name", ["binding", "binding, implicit", "thresholds", "guards", "transit"])
def test_pausing_changes_no_bit(name, monkeypatch):
    equations = {"transit": TRANSIT, "thresholds": THRESHOLDS, "guards": GUARDS}.get(name, BINDING)
    varying = "MTT + Vmax" if name == "transit" else "kon + lag"
    start = {"ka": 1, "k": 0.2, "kon": 3, "lag": 0.3}
    if name == "transit":
        start = dict.fromkeys(pn.Model("DV ~ cp", equations, start={"V": 1, "Km": 1, "Vmax": 1}).parameters, 3.0)
    model = pn.Model("DV ~ cp", equations, random=pn.PdDiag(f"{varying} ~ 1"), transform="log", start=start)
    problem = Problem(model, irregular(infusions=name != "transit"))
    eta = np.random.default_rng(1).normal(size=(problem.n_subjects, 2)) * [1.5, 0.5]

    def solved(pauses):
        evaluator = Evaluator(problem, 2, Numerics(1e-6, "implicit" if "implicit" in name else "auto", threads=1))
        jets = evaluator.evaluate(start_of(evaluator), eta)
        assert bool(evaluator._solvers[0]._engines[0].may_pause) == pauses
        return jets

    paused = solved(True)
    assert np.isfinite(paused[:, 0]).all()
    monkeypatch.setattr(solver, "_may_pause", lambda *_: False)
    assert np.array_equal(paused, solved(False))
