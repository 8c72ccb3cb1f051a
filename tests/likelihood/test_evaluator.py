"""An evaluator that keeps its typical curves gives what a new one does."""

import numpy as np
import pytest

from tests.benchmarks.designs import SATURABLE, study
from tests.models import evaluator_for, start_of


@pytest.mark.parametrize(
    ("between", "solutions"),
    [
        (lambda evaluator, theta: None, 0),
        (lambda evaluator, theta: evaluator.evaluate(theta, 0.2), 1),
        (lambda evaluator, theta: evaluator.evaluate_typical(theta + 0.1), 1),
        (lambda evaluator, theta: evaluator.solve_typical(theta + 0.1, np.array([1])), 1),
    ],
    ids=["nothing", "random effects", "other fixed effects", "one subject"],
)
def test_typical_curves_are_solved_again_only_after_something_else(between, solutions):
    model, data = study(SATURABLE, "ka + V + Vmax", 5)
    evaluator = evaluator_for(model, data)
    theta = start_of(evaluator)
    evaluator.evaluate_typical(theta)
    between(evaluator, theta)

    theta[evaluator.problem.parameters.n_fixed :] *= 1.5
    solver = evaluator._solver(0)
    before = solver.runs_solved
    jets = evaluator.evaluate_typical(theta)
    assert solver.runs_solved - before == 5 * solutions
    np.testing.assert_array_equal(jets, evaluator_for(model, data).evaluate(theta))


def test_a_rough_solution_takes_fewer_steps_and_leaves_the_next_one_exact():
    model, data = study(SATURABLE, "ka + V + Vmax", 5)
    evaluator = evaluator_for(model, data)
    theta = start_of(evaluator)
    exact = evaluator.evaluate(theta).copy()
    solver = evaluator._solver(0)
    steps = solver.steps
    rough = evaluator.evaluate(theta, roughly=True).copy()
    assert solver.steps - steps < steps / 2
    np.testing.assert_allclose(rough[:, 0, 0], exact[:, 0, 0], rtol=1e-3)
    np.testing.assert_array_equal(evaluator.evaluate(theta), exact)
