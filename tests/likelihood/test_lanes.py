"""The kernels take eight subjects at a time. No subject's results may depend on which others share them."""

import numpy as np
import pytest

from pynlmeode.likelihood.pipeline import NO_PIPELINE
from tests.benchmarks.calls import occasions
from tests.likelihood.test_short_cuts import objective_of


@pytest.fixture(scope="module")
def uneven():
    """Eleven subjects, with one to four occasions. The last has all four."""
    model, data = occasions(4, subjects=11)
    return model, data[(data.ID % 4 >= data.OCC)]


@pytest.mark.parametrize("method", ["focei", "foce", "laplace"])
def test_each_subject_has_the_results_that_it_has_among_others(uneven, method):
    model, data = uneven
    together, theta = objective_of(model, data, method)
    together.evaluate(theta)
    information = np.zeros((len(theta), len(theta)))
    for subject in range(10):
        pair, _ = objective_of(model, data[data.ID.isin([subject + 1, 11])], method)
        pair.evaluate(theta)
        assert pair.values[0] == pytest.approx(together.values[subject], abs=1e-7)
        np.testing.assert_allclose(pair.scores[0], together.scores[subject], rtol=1e-4, atol=1e-4)
        information += pair.information(np.array([1.0, 0.1]))
    p = together._density.problem.parameters.n_fixed
    np.testing.assert_allclose(information[:p, :p], together.information()[:p, :p], rtol=1e-4)


def test_a_subject_that_fails_leaves_its_neighbours_as_they_were(uneven):
    objective, theta = objective_of(*uneven)
    objective.evaluate(theta)
    expected = objective._modes.u
    density = objective._density
    evaluate_some = density.evaluate_some

    def failing_in_the_first_run(worker, subjects):
        evaluate_some(worker, subjects)
        for sums in (density.sums.deviance, density.sums.gradient, density.sums.hessian):
            sums[0] = np.nan  # the run that a lane reads when it has none

    density.evaluate_some = failing_in_the_first_run
    density.pipeline = lambda worker: NO_PIPELINE
    assert not objective._modes.find()
    np.testing.assert_array_equal(objective._modes.u[1:], expected[1:])
