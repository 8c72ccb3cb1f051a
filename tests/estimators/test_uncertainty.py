"""Standard errors."""

import math

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn


def test_the_three_covariances_of_a_normal_mean():
    y = np.random.default_rng(0).gamma(2, size=50)
    data, e = pd.DataFrame({"ID": range(50), "y": y}), y - y.mean()
    scores = np.c_[e / e.var(), (e**2 / e.var() - 1) / e.std()]
    inverse = np.diag([e.var() / 50, e.var() / 100])
    expected = {
        "hessian": inverse,
        "score": np.linalg.inv(scores.T @ scores),
        "sandwich": inverse @ scores.T @ scores @ inverse,
    }
    for kind, matrix in expected.items():
        np.testing.assert_allclose(
            pn.fit(pn.Model("y ~ a", start={"a": 1}), data, covariance=kind).cov_params(True),
            matrix,
            rtol=0.002,
            atol=1e-5,
        )
    assert pn.fit(pn.Model("y ~ a", start={"a": 1}), data, covariance=None).bse.isna().all()


def test_identical_subjects_have_the_hessians_errors_in_place_of_a_sandwich_of_zero():
    y = np.random.default_rng(0).normal(4, 2, 6)
    data = pd.DataFrame({"ID": np.repeat(range(10), 6), "y": np.tile(y, 10)})
    model = pn.Model("y ~ a", random="a ~ 1", start={"a": 1})
    with pytest.warns(pn.ConvergenceWarning) as said:
        fit = pn.fit(model, data, covariance="sandwich")
    assert any("scores for a and sigma do not vary" in str(warning.message) for warning in said)
    assert fit.estimates.loc["a", "se"] == pytest.approx(y.std() / math.sqrt(60), rel=0.01)


def test_the_residual_error_of_a_model_with_a_random_lag_has_the_objectives_curvature():
    """No sample is near a lag here, so the objective is smooth and can be differenced."""
    start = {"ka": 0.5, "CL": 1, "V": 10, "tlag": 0.5, "sd(CL)": 0.3, "sd(V)": 0.3, "sd(tlag)": 0.3, "sigma": 0.1}
    equations = pn.library.oral(lag=True) + pn.library.compartments(1) + pn.library.linear_elimination()
    model = pn.Model("DV ~ cp", equations, random=pn.PdDiag("CL + V + tlag ~ 1"), transform="log", start=start)
    data = pn.simulate(model, pn.regimen(100, [2, 3, 5, 8, 12, 24], subjects=60), seed=1)
    fit = pn.fit(model, data, "focei", covariance="hessian")
    sigma, se = fit.estimates.loc["sigma", ["estimate", "se"]]
    at = model.update(start=fit.start_values())
    low, high = (pn.fit(at.update(start={"sigma": sigma + step}), data, max_iter=0).ofv for step in (-se, se))
    assert (low + high) / 2 - fit.ofv == pytest.approx(1, rel=0.05)
