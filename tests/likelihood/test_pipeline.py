"""The search for modes inside one kernel gives what it gives with Python between its rounds."""

import numpy as np
import pytest

import pynlmeode as pn
from pynlmeode.backend.system import compiled
from pynlmeode.likelihood import evaluator, modes
from pynlmeode.likelihood.foce import focei
from pynlmeode.likelihood.joint_density import JointDensity
from tests.benchmarks.designs import ORAL, SATURABLE, study
from tests.likelihood.test_short_cuts import objective_of
from tests.models import evaluator_for


def stiff():
    equations = "cp = central / V; d/dt(depot) = -2e4 * ka * depot; d/dt(central) = 2e4 * ka * depot - CL * cp^1.1"
    return study(equations, "V + CL", subjects=11)


def many_infusions():
    """More are pending at once than a new solver has room for."""
    design = pn.regimen(10, [2, 9, 20, 40], at=np.arange(12.0), duration=15, subjects=9)
    return study(ORAL, "V + CL", design=design)


CASES = {
    "exact": lambda: study(ORAL, "ka + V + CL", subjects=19),
    "integrated": lambda: study(SATURABLE, "ka + V + Vmax", subjects=19),
    "stiff": stiff,
    "many infusions": many_infusions,
}


def searched(model, data, monkeypatch):
    """The results at two points, and how many rounds Python has evaluated."""
    rounds = []
    evaluate_some = JointDensity.evaluate_some
    with monkeypatch.context() as patch:
        patch.setattr(JointDensity, "evaluate_some", lambda *given: (rounds.append(1), evaluate_some(*given)))
        _, theta = objective_of(model, data)
        compiled.cache_clear()  # a system remembers that it has been stiff
        objective = focei(evaluator_for(model, data))
        objective.evaluate(theta)
        objective.accept()
        objective.evaluate(theta + 0.1)
    return np.c_[objective.values, objective.scores, objective._modes.u], len(rounds)


@pytest.mark.parametrize("is_guided", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_the_results_are_the_same_to_the_last_digit(case, is_guided, monkeypatch):
    monkeypatch.setattr(modes, "COSTLY", 0 if is_guided else np.inf)
    model, data = CASES[case]()
    monkeypatch.setattr(evaluator, "SLOW", np.inf)
    in_kernel, few = searched(model, data, monkeypatch)
    monkeypatch.setattr(evaluator, "SLOW", -1)
    in_python, many = searched(model, data, monkeypatch)
    assert np.isfinite(in_kernel).all()
    np.testing.assert_array_equal(in_kernel, in_python)
    assert few < many / 2
    assert few > 0 or case in ("exact", "integrated")  # the solver has lacked something, and Python has provided it


@pytest.mark.parametrize("method", ["focei", "laplace"])
def test_an_objective_that_restarts_is_as_good_as_new(method):
    model, data = CASES["integrated"]()
    new, theta = objective_of(model, data, method)
    used, _ = objective_of(model, data, method)
    used.guess_modes(np.ones((19, 3)))
    used.evaluate(theta + 0.3)
    used.accept()
    used.restart()
    assert used.evaluate(theta)[0] == new.evaluate(theta)[0]
    np.testing.assert_array_equal(used.scores, new.scores)
    assert used.evaluations == 1
