"""Derived quantities against closed forms and the fit's own intervals."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn
from tests.models import ORAL, THEOPH, theoph


@pytest.fixture(scope="module")
def fit():
    data = theoph()
    data["ARM"] = np.where(data["ID"] % 2, "a", "b")
    model = THEOPH.update(
        equations=ORAL + "ke = CL / V\nper_kg = CL / Wt",
        fixed=["CL ~ ARM + offset(0.75 * log(Wt / 70))", "V ~ log(Wt / 70)"],
        random=pn.PdBlocked([pn.PdSymm("ka + CL ~ 1")]),
    )
    return pn.fit(model, data)


def test_a_parameter_has_its_row_of_the_estimates(fit):
    texts = {name: name if name.startswith(("sd", "cor")) else f"`{name}`" for name in fit.estimates.index}
    pd.testing.assert_frame_equal(fit.derived(texts, level=0.9), fit.intervals(0.9), rtol=1e-6)


def test_variances_and_covariances(fit):
    sd_ka, sd_cl, correlation = fit.estimates["estimate"][["sd(ka)", "sd(CL)", "cor(ka, CL)"]]
    found = fit.derived(["var(CL)", "cov(CL, ka)"])
    np.testing.assert_allclose(found["estimate"], [sd_cl**2, correlation * sd_ka * sd_cl])
    assert found.loc["var(CL)", "upper"] == pytest.approx(fit.estimates.loc["sd(CL)", "upper"] ** 2)


def test_an_inner_levels_spread_needs_no_backticks():
    data = theoph().assign(OCC=lambda data: data["TIME"] > 4)
    nested = pn.fit(THEOPH.update(random={"ID": "CL ~ 1", "OCC": "V ~ 1"}), data)
    sd = nested.estimates.loc["sd(V | OCC)", "estimate"]
    np.testing.assert_allclose(nested.derived(["sd(V | OCC)", "var(V|OCC)"])["estimate"], [sd, sd**2])


def test_it_has_the_errors_of_a_fit_that_follows_r():
    by_lb = pn.fit(THEOPH.update(random="CL ~ 1"), theoph(), "lb")
    pd.testing.assert_frame_equal(by_lb.derived(["CL", "ka"]), by_lb.estimates.iloc[:2], rtol=1e-6)


def test_a_half_life_is_log_normal(fit):
    contrast = pd.Series({"log(V)": 1, "log(CL)": -1, "V.log(Wt / 70)": np.log(50 / 70), "CL.ARM[T.b]": -1})
    contrast = contrast.reindex(fit.params.index, fill_value=0)
    centre = np.log(2) * np.exp(contrast @ fit.params) / (50 / 70) ** 0.75
    error = np.sqrt(contrast @ fit.cov_params() @ contrast)
    t = stats.t.ppf(0.975, fit.df_resid[contrast != 0].min())
    found = fit.derived("log(2) / ke", {"Wt": 50, "ARM": "b"}).iloc[0]
    expected = [centre, centre * error, 100 * error, centre * np.exp(-t * error), centre * np.exp(t * error)]
    np.testing.assert_allclose(found, expected, rtol=1e-6)


def test_ratios_for_several_subjects(fit):
    found = fit.derived(["CL", "V"], {"Wt": [35, 70]}, relative_to={"Wt": 70})
    assert found.index.tolist() == [(35, "CL"), (35, "V"), (70, "CL"), (70, "V")]
    exponent = fit.estimates.loc["V.log(Wt / 70)"]
    np.testing.assert_allclose(found.loc[35, "CL"], [0.5**0.75, 0, 0, 0.5**0.75, 0.5**0.75], atol=1e-8)
    np.testing.assert_allclose(found.loc[(35, "V"), ["lower", "upper"]], 0.5 ** exponent[["upper", "lower"]])


def test_draws_give_percentiles(fit):
    study = pn.bootstrap(fit, 8, seed=1, covariance=None)
    ratios = study.draws()["V"] / study.draws()["CL"]
    found = fit.derived("V / CL", uncertainty=study, level=0.5).iloc[0]
    np.testing.assert_allclose(found[["se", "lower", "upper"]], [ratios.std(), *ratios.quantile([0.25, 0.75])])


def test_an_estimate_without_an_error_gives_no_interval():
    bare = pn.fit(THEOPH.update(hold={"ka": 1.5}), theoph(), covariance=None)
    found = bare.derived(["2 * ka", "V / CL"])
    np.testing.assert_allclose(found.iloc[0], [3, 0, 0, 3, 3])
    assert found.iloc[1].isna().tolist() == [False, True, True, True, True]


@pytest.mark.parametrize(
    ("text", "at", "message"),
    [
        ("Cl / V", None, "Did you mean 'CL'"),
        ("cp", None, "changes with time"),
        ("per_kg", None, "depends on the column Wt"),
        ("CL", {"WT": 50}, "Did you mean 'Wt'"),
        ("CL", {"ARM": "c"}, "has not seen"),
        ("CL", {"Wt": np.nan}, "missing"),
    ],
)
def test_mistakes_are_named(fit, text, at, message):
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        fit.derived(text, at)
