"""Agreement with R's nlme: the log-likelihood as the README claims, fixed effects 0.02 SE, SEs and SDs 1%."""

import warnings

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from tests.reference import cases, population

pytestmark = pytest.mark.usefixtures("reference")
ON_BOUNDARY = {"nlme_theoph_symm", "nlme_indometh_blocked", "ode_pool", "ode_glucose_forcing"}
LOG_LIKELIHOOD = 0.0003  # the README's claim


def assert_agrees(fit, expected):
    se = np.array(list(expected["se"].values()))
    assert fit.converged
    assert fit.llf == pytest.approx(expected["loglik"], abs=LOG_LIKELIHOOD)
    assert np.all(np.abs(fit.params.to_numpy() - list(expected["fixed"].values())) < 0.02 * se)
    np.testing.assert_allclose(fit.bse, se, rtol=0.01)


@pytest.mark.parametrize("case", cases.CALLS)
def test_case(case):
    with warnings.catch_warnings(record=True, action="always") as caught:
        fit = cases.fit(case)
    expected, estimates = cases.expected(case), fit.estimates["estimate"]
    assert bool(caught) == (case in ON_BOUNDARY)
    assert_agrees(fit, expected)
    assert (fit.nobs, fit.n_parameters) == (expected["n_obs"], expected["df"])
    assert (fit.aic, fit.bic) == pytest.approx((expected["aic"], expected["bic"]), abs=0.001)
    assert list(fit.df_resid) == list(expected["den_df"].values())
    np.testing.assert_allclose(np.sqrt(np.diag(fit.cov_params())), list(expected["se_vcov"].values()), rtol=0.01)
    assert estimates["sigma"] == pytest.approx(expected["sigma"], rel=1e-3)
    sds = [sd for level in expected.get("random_sd", {}).values() for sd in level.values()]
    np.testing.assert_allclose(estimates[estimates.index.str.startswith("sd(")], sds, rtol=0.01, atol=2e-4)
    if case not in ON_BOUNDARY:
        cors = [cor for level in expected.get("random_cor", {}).values() for cor in level.values()]
        np.testing.assert_allclose(estimates[estimates.index.str.startswith("cor(")], cors, atol=0.005)
    for structure, prefix in (("variance_function", "error."), ("correlation", "correlation.")):
        values = [value for value in expected.get(structure, {}).get("parameters", {}).values() if value != 1]
        np.testing.assert_allclose(estimates[estimates.index.str.startswith(prefix)], values, rtol=0.01)


@pytest.mark.parametrize("solver", ["auto", "explicit", "implicit"])
def test_theophylline_as_an_ode_by_each_solver(solver):
    fit = cases.fit("ode_theoph", fixed="ke + ka + CL ~ 1", start=[-2.5, 0.5, -3.2], solver=solver)
    assert_agrees(fit, cases.expected("nlme_theoph_diag"))


def test_pool_predictions():
    data = cases.data("ode_pool")
    with pytest.warns(pn.ConvergenceWarning):
        model = cases.fit("ode_pool").initial_model
    own = data.query("ID == 3")
    truth = {name: own[f"true_log.{name}"].iloc[0] for name in model.parameters}
    np.testing.assert_allclose(np.exp(pn.predict(model.update(start=truth), own)), own.truth, rtol=1e-6)


@pytest.mark.parametrize("case", ["nlme_theoph_diag", "nlme_co2_interaction"])
def test_methods(case):
    fit, expected = cases.fit(case), cases.expected(case)

    def table(found):
        return pd.DataFrame(found).T.to_numpy(float)

    intervals = expected["intervals"]
    limits = [*intervals["fixed"].values(), *next(iter(intervals["random"].values())).values(), intervals["sigma"]]
    np.testing.assert_allclose(
        fit.estimates[["lower", "estimate", "upper"]], pd.DataFrame(limits), rtol=0.005, atol=1e-5
    )
    np.testing.assert_allclose(fit.conf_int(), table(intervals["fixed"])[:, ::2], rtol=1e-3, atol=1e-5)
    np.testing.assert_allclose(fit.cov_params(), table(expected["vcov"]), rtol=1e-3)
    np.testing.assert_allclose(fit.t_table(), table(expected["t_table"]), rtol=0.005)
    (effects,) = fit.random_effects.values()
    np.testing.assert_allclose(
        effects.rename(index=str).loc[list(expected["ranef"])], table(expected["ranef"]), atol=1e-3
    )
    np.testing.assert_allclose((fit.coef() - fit.params)[effects.columns], effects, atol=1e-12)
    for kind in ("sequential", "marginal"):
        np.testing.assert_allclose(pn.anova(fit, type=kind), table(expected[f"anova_{kind}"]), rtol=0.005, atol=1e-12)
    joint = expected["anova_joint"]
    assert pn.anova(fit, terms=joint["terms"])["F"].item() == pytest.approx(joint["F-value"], rel=1e-3)
    fitted, new = expected["fitted"], pd.DataFrame(expected["predictions"])
    np.testing.assert_allclose(fit.fitted(0), fitted["level0"], atol=1e-3)
    np.testing.assert_allclose(fit.fittedvalues, fitted["level1"], atol=1e-3)
    np.testing.assert_allclose(fit.residuals(kind="pearson"), fitted["pearson_residual"], atol=1e-3)
    np.testing.assert_allclose(fit.predict(new, level=[0, 1]), new[["level0", "level1"]], rtol=1e-4)


def test_likelihood_ratio():
    fit, expected = cases.fit("nlme_co2_interaction"), cases.expected("nlme_co2_interaction")["likelihood_ratio"]
    row = pn.anova(pn.refit(fit, fixed=["Asym ~ Type * Treatment", "lrc + c0 ~ 1"]), fit).iloc[1]
    assert (row["statistic"], row["p"]) == pytest.approx((expected["statistic"], expected["p_value"]), rel=0.005)


def test_a_case_where_r_stops_short_of_the_fixed_point():
    """nlme() gives -217.11. Alternating R's lme() with the linearisation, from there, goes on to this value."""
    assert cases.fit("nlme_theoph_diag", random="lKa ~ 1").llf == pytest.approx(-216.36652, abs=1e-3)


@pytest.mark.parametrize("case", ["theoph_diag", "indometh_diag", "phenobarb", "soybean_power", "soybean_symm"])
def test_poor_starts(case):
    expected, data, reached = cases.expected(f"starts_nlme_{case}"), cases.data(f"nlme_{case}"), 0
    for start in expected["starts"]:
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit = cases.fit(f"nlme_{case}", data, start=start)
        same = fit.converged and abs(fit.llf - expected["reference_loglik"]) < 0.001
        assert same or caught
        reached += same
    assert reached >= 48


@pytest.mark.parametrize(
    "case", ["nlme_theoph_diag", "nlme_indometh_diag", "nlme_orange", "nlme_co2_interaction", "nlme_soybean_covariates"]
)
def test_self_starting_models_need_no_start(case):
    assert_agrees(cases.fit(case, start=None), cases.expected(case))


def test_degarelix():
    fit, expected = (
        pn.fit(population.degarelix(), cases.data("degarelix_like"), "lb"),
        cases.expected("degarelix_like_nlme")["results"],
    )
    assert -2 * fit.llf == pytest.approx(expected["minus2ll"], abs=0.03)
    for name in fit.model.parameters:
        assert (
            abs(fit.estimates.at[name, "estimate"] - expected["estimate"][name]) < 0.05 * fit.estimates.at[name, "se"]
        )
