"""A lane goes to the implicit integrator and back, as its system becomes stiff and ceases to be."""

import numpy as np
import pytest
from scipy.integrate import solve_ivp

import pynlmeode as pn
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.problem.problem import Problem

EQUATIONS = "d/dt(depot) = -ka * depot\nd/dt(central) = ka * depot - Vmax * central / (Km + central)"
START = {"ka": 3.0, "Vmax": 40.0, "Km": 50.0}
PERIOD = 500.0  # the washout is stiff, since nothing is left to follow and the steps could be as long as it
SAMPLES = np.array([0.1, 0.3, 1, 2, 4, 8])


def crossover(periods, subjects=1, solver="auto"):
    model = pn.Model("DV ~ central", EQUATIONS, random=pn.PdDiag("ka + Vmax ~ 1"), transform="log", start=START)
    times = (PERIOD * np.arange(periods)[:, None] + SAMPLES).ravel()
    data = pn.regimen(100, times, every=PERIOD, count=periods, subjects=subjects).assign(DV=1.0)
    evaluator = Evaluator(Problem(model, data), 2, Numerics(1e-8, solver, threads=1), variance=False)
    theta = np.ones(evaluator.theta.shape)
    theta[:3] = np.log([START[c.name] for c in evaluator.problem.parameters.fixed])
    evaluator.evaluate(theta, np.outer(np.arange(subjects), [0.3, -0.2]))
    return evaluator


def test_each_period_of_a_crossover_agrees_with_scipy():
    def rhs(_, x):
        return [-3 * x[0], 3 * x[0] - 40 * x[1] / (50 + x[1])]

    expected = solve_ivp(rhs, (0, 8), [100, 0], "DOP853", SAMPLES, rtol=1e-12, atol=1e-12).y[1]
    evaluator = crossover(periods=3)
    assert evaluator.system.has_been_stiff
    by_period = evaluator.jets[:, 0].reshape(3, len(SAMPLES), -1)
    assert by_period[:, :, 0] == pytest.approx(np.tile(expected, (3, 1)), rel=1e-7)
    assert by_period[2] == pytest.approx(by_period[0], rel=1e-5, abs=1e-6)  # the derivatives too


def test_a_washout_does_not_leave_the_later_doses_to_the_implicit_integrator():
    def work_of_a_period(solver):
        before, after = (crossover(periods, solver=solver)._solver(0).steps for periods in (2, 3))
        return after - before

    assert work_of_a_period("auto") < 0.6 * work_of_a_period("implicit")


def test_changing_integrators_leaves_a_subject_independent_of_its_neighbours():
    evaluator = crossover(periods=3, subjects=7)
    together = evaluator.jets.copy()
    for subject in range(7):
        evaluator.solve_some(0, np.array([subject]))
    assert np.array_equal(evaluator.jets, together)


def test_a_stiff_steady_state_does_not_depend_on_what_was_solved_before():
    start = START | {"tlag": 0.05}
    equations = f"{EQUATIONS}\nlag(depot) = tlag"
    model = pn.Model("DV ~ central", equations, random=pn.PdDiag("ka + Vmax ~ 1"), transform="log", start=start)
    data = pn.regimen(100, [1, 4, PERIOD + 1], every=PERIOD, count=2, subjects=5).assign(DV=1.0)
    data = data.assign(SS=data.EVID, II=PERIOD * data.EVID)
    evaluator = Evaluator(Problem(model, data), 1, Numerics(1e-8, threads=1), variance=False)
    theta = np.ones(evaluator.theta.shape)
    theta[:4] = np.log([start[c.name] for c in evaluator.problem.parameters.fixed])
    together = evaluator.evaluate(theta, np.outer(np.arange(5), [0.3, -0.2])).copy()
    assert evaluator.system.has_been_stiff
    assert np.isfinite(together).all()
    for subject in (3, 0, 4, 1, 2):
        evaluator.solve_some(0, np.array([subject]))
    assert np.array_equal(evaluator.jets, together)
