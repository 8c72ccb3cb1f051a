"""Each subject's influence, against fits of the data without that subject."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from tests.models import THEOPH, lines, theoph

LINE = pn.Model("y ~ a + b * x", random=pn.PdDiag("a + b ~ 1"), start={"a": 3, "b": 1})


def assert_as_refitted(fit, subject):
    found = pn.influence(fit).loc[subject].astype(float)
    without = pn.refit(fit, fit.data[fit.data["ID"] != subject])
    fall = fit.ofv - fit.subject_ofv[subject] - without.ofv  # which "lb" does not have
    assert found["delta_ofv"] == pytest.approx(fall, abs=2e-3, nan_ok=fit.method == "lb")
    np.testing.assert_allclose(found.iloc[3 : 3 + len(fit.params)], (without.params - fit.params) / fit.bse, atol=0.01)
    return found, without


@pytest.mark.parametrize("subject", [1, 12])
def test_it_is_what_a_refit_gives(fit, subject):
    found, without = assert_as_refitted(fit, subject)
    change = without.estimate.values - fit.estimate.values
    assert found["cook"] == pytest.approx(np.sqrt(change @ np.linalg.solve(fit.estimate.covariance, change)), rel=0.02)


def test_it_takes_a_fit_as_rs_nlme_makes_it():
    data = lines(groups=12)
    assert_as_refitted(pn.fit(LINE, data.iloc[::-1], "lb"), 4)


def test_it_takes_priors_and_mixtures():
    data = lines(groups=20)
    assert_as_refitted(pn.fit(LINE, data, priors={"a": pn.Normal(2, 0.3)}), 4)
    data["y"] += 8 * (data["ID"] % 3 == 0)
    assert_as_refitted(pn.fit(LINE.update(mixture={"high": 0.3, "low": 0.7}, fixed="a ~ MIX"), data), 4)


def test_one_step_is_close_in_a_large_study_and_finds_an_outlier():
    data = lines(groups=100)
    data.loc[data["ID"] == 7, "y"] += 5
    fit = pn.fit(LINE, data)
    exact = pn.influence(fit)
    quick = pn.influence(fit, refit=False)
    assert exact["cook"].idxmax() == quick["cook"].idxmax() == 7
    np.testing.assert_allclose(quick[["a", "b"]], exact[["a", "b"]], atol=0.03)


def test_it_needs_standard_errors():
    with pytest.raises(pn.ModelError, match="needs standard errors"):
        pn.influence(pn.fit(THEOPH, theoph(), covariance=None))


@pytest.mark.filterwarnings("ignore:At zero")
def test_an_sd_at_zero_may_grow_without_a_subject():
    """The groups' means vary a little too little for their SD to be above zero, until the middle one has gone."""
    means = np.array([-1, -1, 0, 1, 1]) * 1.05
    data = pd.DataFrame({"ID": np.repeat(range(5), 2), "y": (means[:, None] + [-1, 1]).ravel()})
    fit = pn.fit(pn.Model("y ~ a", random="a ~ 1", start={"a": 1}), data)
    assert fit.estimate.at_zero == ("sd(a)",)
    with_sd = 4 * np.log(2) + 4 * np.log(2 * 1.05**2) + 8  # the least objective of the other four, in closed form
    fall = fit.ofv - fit.subject_ofv[2] - with_sd
    assert pn.influence(fit).at[2, "delta_ofv"] == pytest.approx(fall, abs=1e-3)


@pytest.mark.filterwarnings("ignore:At zero")
def test_with_an_sd_at_zero_a_centred_covariate_and_a_level_of_one_subject_keep_their_meaning():
    means = np.array([-1, -1, 0, 1, 1, 5]) * 0.5
    data = pd.DataFrame({"ID": np.repeat(range(6), 2), "y": (means[:, None] + [-1, 1]).ravel()})
    data = data.assign(W=np.repeat([1.0, 9, 4, 2, 20, 6], 2), G=np.repeat(list("aaaaab"), 2))
    data["WC"] = data["W"] - data["W"].mean()
    tables = []
    for term in ("center(W)", "WC"):
        fit = pn.fit(pn.Model("y ~ a", fixed=f"a ~ {term} + G", random="a ~ 1", start={"a": 1}), data)
        assert fit.estimate.at_zero == ("sd(a)",)
        tables.append(pn.influence(fit).to_numpy(float))
    assert np.isfinite(tables[0]).all()
    assert tables[0] == pytest.approx(tables[1], abs=0.01)


def test_lindstrom_bates_refuses_a_covariate_that_each_fit_would_centre_anew():
    fit = pn.fit(THEOPH.update(fixed="CL ~ center(Wt)"), theoph(), "lb")
    with pytest.raises(pn.ModelError, match=r'method="lb" cannot take center\(Wt\)'):
        pn.influence(fit)
