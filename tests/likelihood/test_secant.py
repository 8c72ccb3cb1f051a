"""The secant's curvature, with which a guide reaches the subjects' modes from far away."""

import numpy as np
import pytest

import pynlmeode as pn
from pynlmeode.likelihood import modes
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.secant import secant_curvature
from pynlmeode.model.language.expression import constant, evaluate, symbol
from tests.benchmarks.designs import ORAL, study


def curvature(y, f, additive, proportional):
    mean = symbol("f")
    variance = additive**2 + proportional**2 * mean * mean
    return evaluate(secant_curvature(constant(y), mean, variance), lambda _: f)


@pytest.mark.parametrize(("additive", "proportional"), [(0, 0.2), (0.5, 0.2), (3, 0.05)])
def test_at_the_observation_it_is_the_expected_curvature(additive, proportional):
    f = 4.0
    variance = additive**2 + proportional**2 * f**2
    slope = 2 * proportional**2 * f
    assert curvature(f, f, additive, proportional) == pytest.approx(2 / variance + (slope / variance) ** 2)


@pytest.mark.parametrize("ratio", [0.2, 0.5, 2, 10, 30])
def test_under_a_small_proportional_error_one_step_in_the_logarithm_reaches_the_observation(ratio):
    f, cv = 4.0, 0.001
    y = ratio * f
    slope = -2 * y * (y - f) / (cv**2 * f**3) + 2 / f  # of (y - f)^2 / (cv f)^2 + log((cv f)^2)
    assert -slope / curvature(y, f, 0, cv) / f == pytest.approx(np.log(ratio), rel=0.05)


@pytest.mark.parametrize("y", [0.0, -3.0, 1e6])
def test_it_is_positive_for_any_observation(y):
    assert 0 < curvature(y, 1.0, 0, 0.2) < np.inf


@pytest.mark.parametrize("limit", [0, 1])
def test_from_far_away_a_guide_takes_far_fewer_steps_than_newton_to_the_same_modes(limit, monkeypatch):
    model, data = study(ORAL, "V + CL", subjects=40)
    is_low = (data["EVID"] == 0) & (data["DV"] < limit)
    data = data.assign(DV=data["DV"].mask(is_low, limit), CENS=is_low.astype(int))
    fit = pn.fit(model, data, "laplace", max_iter=0, covariance=None)

    def search(costly):
        monkeypatch.setattr(modes, "COSTLY", costly)
        found = modes.Modes(JointDensity(Evaluator(fit.problem, 2, Numerics())))
        found.density.set_theta(fit.estimate.history[-1].theta)
        found.guess = np.array([-1.5, 1.5])  # a small V and a large CL, so that the late predictions are much too low
        assert found.find()
        return found

    guided, alone = search(0), search(np.inf)
    np.testing.assert_allclose(guided.u, alone.u, atol=1e-4)
    assert guided.guide.state.evaluations.mean() < 0.75 * alone.state.evaluations.mean()
