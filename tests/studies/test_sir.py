"""Sampling importance resampling against the profile likelihood, and against a closed form."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn
from tests.models import THEOPH, lines, theoph


def test_it_agrees_with_the_profile_likelihood_on_twelve_subjects(fit):
    found = pn.sir(fit, seed=1)
    profile = pn.profile(fit)
    gaps = (found.intervals() - profile)[["lower", "upper"]].div(profile["upper"] - profile["lower"], axis=0)
    assert gaps.abs().max(axis=None) < 0.1
    assert found.effective_size >= 2000
    np.testing.assert_allclose(found.draws().std(), found.estimates["se"], rtol=0.05)
    assert fit.derived("CL", uncertainty=found)["upper"].item() == pytest.approx(found.estimates["upper"]["CL"], 0.01)


def test_a_normal_sample_has_students_interval_on_any_scale():
    y = np.random.default_rng(1).normal(20, 2, 10)
    expected = stats.t(len(y), y.mean(), y.std() / np.sqrt(len(y))).interval(0.9)  # under Jeffreys' density
    for transform in ("identity", "log"):
        fit = pn.fit(pn.Model("y ~ mu", start={"mu": 15}, transform=transform), pd.DataFrame({"y": y}))
        found = pn.sir(fit, 4000, seed=1).intervals(0.9).loc["mu", ["lower", "upper"]]
        np.testing.assert_allclose(found, expected, atol=0.04 * np.ptp(expected))


def test_it_keeps_to_bounds_and_samples_an_sd_at_zero():
    model = pn.Model("y ~ a + b * x", random=pn.PdDiag("a + b ~ 1"), start={"a": 3, "b": 0.5}, bounds={"b": (0, 1)})
    with pytest.warns(pn.ConvergenceWarning, match="At zero: sd.b"):
        fit = pn.fit(model.update(hold={"sigma": 0.9}), lines(slope_sd=0))
    found = pn.sir(fit, 500, seed=1)
    assert found.draws()["b"].max() <= 1
    assert "sigma" not in found.draws()
    assert found.estimates.loc["sd(b)", "upper"] == pytest.approx(pn.profile(fit, "sd(b)")["upper"].item(), rel=0.25)


def test_a_checkpoint_repeats_it(fit, tmp_path):
    first = pn.sir(fit, 100, checkpoint=tmp_path)
    next(tmp_path.glob("replicate-*")).unlink()
    pd.testing.assert_frame_equal(pn.sir(fit, 100, checkpoint=tmp_path).draws(), first.draws(), check_exact=True)
    with pytest.raises(pn.DataError, match="another study"):
        pn.sir(fit, 200, checkpoint=tmp_path)


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_refusals():
    with pytest.raises(pn.ModelError, match=r'method="lb".*refit'):
        pn.sir(pn.fit(THEOPH, theoph(), "lb"))
    with pytest.raises(pn.ModelError, match="converged"):
        pn.sir(pn.fit(THEOPH, theoph(), max_iter=1))
    with pytest.raises(pn.ModelError, match=r"does not determine [bc]"):
        pn.sir(pn.fit(pn.Model("y ~ a + b * c * x", random="a ~ 1", start={"a": 3, "b": 1, "c": 1}), lines()))
