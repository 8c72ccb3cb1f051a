"""The trust-region search on functions with known minima, and the record that a fit keeps of its search."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pynlmeode as pn
from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.optimizer import SearchSettings, minimize
from pynlmeode.estimators.quadratic_model import quadratic_model, trust_step
from pynlmeode.results.convergence import Status
from tests.estimators.conftest import EVERY_METHOD
from tests.models import THEOPH, theoph

CHECKED = SearchSettings(gain_tolerance=1e-10, hessian_tolerance=1e-8, max_iter=200)


class Function:
    """An objective whose information is the identity, so that the search must learn the curvature."""

    def __init__(self, value, gradient, hessian=None):
        self.evaluate = lambda x: (value(x), gradient(x))
        self.hessian = lambda x, steps: hessian(x)

    def accept(self):
        pass

    def information(self):
        return np.eye(2)


ROSENBROCK = Function(optimize.rosen, optimize.rosen_der, optimize.rosen_hess)


def plain(high=np.inf):
    return Coordinates(np.ones(2), np.zeros(2, bool), np.array([[-np.inf, -np.inf], [high, np.inf]]))


def test_the_history_is_the_path_to_the_minimum():
    found = minimize(ROSENBROCK, np.array([-1.2, 1]), plain(), CHECKED)
    assert found.status is Status.CONVERGED
    np.testing.assert_allclose(found.theta, 1, atol=1e-5)
    values, path, gradient_norms, step_norms = map(np.array, zip(*found.history, strict=True))
    np.testing.assert_array_equal(path[[0, -1]], [[-1.2, 1], found.theta])
    np.testing.assert_allclose(values, optimize.rosen(path.T))
    np.testing.assert_allclose(gradient_norms, [np.linalg.norm(optimize.rosen_der(x)) for x in path])
    np.testing.assert_allclose(step_norms[1:], np.linalg.norm(np.diff(path, axis=0), axis=1))


def test_a_minimum_on_a_bound():
    found = minimize(ROSENBROCK, np.array([-1.2, 1]), plain(high=0.5), CHECKED)
    assert found.converged
    np.testing.assert_allclose(found.theta, [0.5, 0.25], atol=1e-5)


def test_a_start_exactly_at_a_saddle_is_left():
    saddle = Function(
        lambda x: x[0] ** 2 + (x[1] ** 2 - 1) ** 2,
        lambda x: np.array([2 * x[0], 4 * x[1] * (x[1] ** 2 - 1)]),
        lambda x: np.diag([2, 12 * x[1] ** 2 - 4]),
    )
    found = minimize(saddle, np.zeros(2), plain(), CHECKED)
    np.testing.assert_allclose(np.abs(found.theta), [0, 1], atol=1e-5)


def test_a_curved_valley_is_followed_quickly_from_a_saddle():
    """The Hessian's negative curvature must not outlast the step that leaves the saddle."""

    def value(x):
        return 1e3 * (x[0] - 0.3 * x[1] ** 2) ** 2 + 0.01 * (x[1] ** 2 - 9) ** 2

    def gradient(x):
        across = 2e3 * (x[0] - 0.3 * x[1] ** 2)
        return np.array([across, -0.6 * x[1] * across + 0.04 * x[1] * (x[1] ** 2 - 9)])

    valley = Function(value, gradient, lambda x: optimize.approx_fprime(x, gradient))
    found = minimize(valley, np.zeros(2), plain(), CHECKED)
    assert found.converged
    np.testing.assert_allclose(np.abs(found.theta), [2.7, 3], atol=1e-3)


@pytest.mark.parametrize(
    ("function", "settings", "status"),
    [
        (ROSENBROCK, SearchSettings(1e-10, max_iter=3), Status.MAX_ITER),
        (Function(lambda x: 50 * x @ x, lambda x: -100 * x), SearchSettings(0.01, max_iter=50), Status.STALLED),
        (Function(lambda x: np.nan, lambda x: x), CHECKED, Status.NOT_FINITE),
        (Function(lambda x: x @ x, lambda x: 2 * x, lambda x: np.full((2, 2), np.nan)), CHECKED, Status.MODEL_FAILS),
    ],
)
def test_each_failure_has_its_status(function, settings, status):
    found = minimize(function, np.array([-1.2, 1]), plain(), settings)
    assert found.status is status
    assert not found.converged
    assert found.iterations <= settings.max_iter


def test_a_step_keeps_within_its_radius_however_negative_the_curvature():
    """A longer one, once rejected, could leave the radius as it was, and the search would never end."""
    rng = np.random.default_rng(0)
    for _ in range(300):
        matrix = np.diag([-(10 ** rng.uniform(0, 18)), 1, 100])
        gradient = rng.normal(size=3) * 10 ** rng.uniform(-8, 2)
        radius = 10 ** rng.uniform(-5, 0)
        step = trust_step(quadratic_model(matrix, gradient), radius)
        assert np.linalg.norm(step) == pytest.approx(radius, rel=0.1)


def test_a_step_is_the_minimum_within_its_own_length():
    """That is so if (B + shift I) s = -g for a shift that is not negative and makes the matrix positive."""
    rng = np.random.default_rng(0)
    for n in rng.integers(1, 12, 100):
        root = rng.normal(size=(n, n))
        matrix = root @ root.T - rng.integers(2) * np.eye(n)
        gradient = rng.normal(size=n)
        step = trust_step(quadratic_model(matrix, gradient), 10 ** rng.uniform(-2, 2))
        shift = -step @ (gradient + matrix @ step) / (step @ step)
        np.testing.assert_allclose(matrix @ step + shift * step, -gradient, atol=1e-7)
        assert shift > max(-np.linalg.eigvalsh(matrix)[0], 0) - 1e-7


@EVERY_METHOD
def test_a_fit_keeps_its_status_and_history(method):
    model = THEOPH.update(random=pn.PdDiag("ka + CL ~ 1"), start={"sd(ka)": 0.5, "sigma": 0.8}, hold={"sd(CL)": 0.25})
    fit = pn.fit(model, theoph(), method)
    history = fit.history
    assert fit.status is Status.CONVERGED
    assert list(history.index) == list(range(fit.estimate.iterations + 1))
    assert history.iloc[0][list(model.start)].to_dict() == pytest.approx(dict(model.start))
    np.testing.assert_allclose(history.iloc[-1][fit.estimates.index], fit.estimates["estimate"])
    assert history["ofv"].iloc[-1] == fit.ofv
    assert history["gradient_norm"].iloc[-1] < 0.02 * history["gradient_norm"].max()
    if method != "lb":
        earlier = model.update(start=history.iloc[2][fit.estimates.index].drop("sd(CL)").to_dict())
        assert pn.fit(earlier, theoph(), method, max_iter=0).ofv == pytest.approx(history["ofv"][2], abs=1e-3)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_the_status_of_a_fit_that_was_cut_short(method):
    unsearched = pn.fit(THEOPH, theoph(), method, max_iter=0)
    assert unsearched.status is Status.NOT_SEARCHED
    assert [iteration.objective for iteration in unsearched.estimate.history] == [unsearched.ofv]
    with pytest.warns(pn.ConvergenceWarning):
        short = pn.fit(THEOPH, theoph(), method, max_iter=1)
    assert short.status is Status.MAX_ITER
    assert len(short.estimate.history) == 2


def test_sds_that_start_far_too_large_are_brought_down_in_a_few_steps():
    fit = pn.fit(THEOPH.update(start={"sd(ka)": 2, "sd(CL)": 2, "sd(V)": 2}), theoph(), multistart=0)
    assert fit.converged
    assert fit.history["ofv"][5] < fit.ofv + 1


@pytest.mark.parametrize("intercept", [-40, 40])
@pytest.mark.parametrize("formula", ["DV ~ Poisson(exp(a + b * TIME))", "DV ~ Bernoulli(expit(a + b * TIME))"])
def test_a_generalised_linear_model_reaches_its_optimum_from_far_off(formula, intercept):
    model = pn.Model(formula, random="a ~ 1", start={"a": 0.5, "b": -0.3, "sd(a)": 1})
    design = pd.DataFrame({"ID": np.repeat(range(40), 6), "TIME": np.tile(range(6), 40)})
    data = pn.simulate(model, design, seed=1)
    far = pn.fit(model.update(start={"a": intercept}), data)
    assert far.ofv == pytest.approx(pn.fit(model, data).ofv, abs=1e-3)


@pytest.mark.parametrize("size", [1e20, 1e100, 1e144])
def test_a_step_keeps_within_the_radius_however_steep_the_slope(size):
    gradient = size * np.array([3.0, -4.0])
    step = trust_step(quadratic_model(np.diag([1.0, 50.0]), gradient), 2.0)
    np.testing.assert_allclose(step, [-1.2, 1.6], rtol=0.05)


@pytest.mark.parametrize("size", [1e10, 1e144, 1e200, 1e300])
@pytest.mark.parametrize("high", [np.inf, 1.0])
def test_a_search_whose_steps_all_fail_comes_to_an_end(size, high):
    evaluations = []

    def value(x):
        evaluations.append(x)
        assert len(evaluations) < 500
        return np.inf if x.any() else size

    cliff = Function(value, lambda x: np.full(2, size), lambda x: np.eye(2))
    with np.errstate(all="ignore"):
        assert not minimize(cliff, np.zeros(2), plain(high), CHECKED).converged
