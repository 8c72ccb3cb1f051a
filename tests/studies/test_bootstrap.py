"""Studies against exact sampling theory, and against fitting their replicates by hand."""

import pickle
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn
from tests.models import THEOPH
from tests.studies.designs import BOLUS, LINE, TIMES, visits, wide

quiet = pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")


@pytest.fixture(scope="module")
def study(fit):
    return pn.bootstrap(fit, 12, methods=["lb", "foce"], seed=1)


def test_each_replicate_is_an_ordinary_fit_on_the_same_design(fit, study):
    data = study.data(5)
    pd.testing.assert_frame_equal(data.drop(columns="DV"), fit.data.drop(columns="DV"))
    for method in study.arms:
        direct = pn.fit(THEOPH, data, method).estimates
        np.testing.assert_allclose(study.draws(method).loc[5], direct["estimate"], rtol=2e-3)
    errors = study.standard_errors.query("replicate == 5 and method == 'foce'")
    np.testing.assert_allclose(errors[direct.index].iloc[0], direct["se"], rtol=0.02)
    assert (study.effort()[["evaluations", "seconds"]] > 0).all(axis=None)


def test_the_tables_match_scipy(fit, study):
    a, b = (study.replicates.loc[study.replicates["method"] == name, "CL"].to_numpy() for name in ("foce", "lb"))
    row, true = study.summary().loc["foce", "CL"], fit.estimates.loc["CL", "estimate"]
    se = study.standard_errors.query("method == 'foce'")["CL"].to_numpy()
    assert row["bias"] == pytest.approx(a.mean() - true)
    assert row["p_bias"] == pytest.approx(stats.ttest_1samp(a, true).pvalue)
    assert row[["rsd", "rse"]].tolist() == pytest.approx([100 * stats.variation(a, ddof=1), 100 * np.mean(se / a)])
    assert row["coverage"] == np.mean(np.abs(np.log(a / true)) < 1.959964 * se / a)
    assert row[["lower", "upper"]].tolist() == pytest.approx(np.percentile(a, [2.5, 97.5]))
    row, test = study.compare("foce", "lb").loc["CL"], stats.ttest_1samp(a / b, 1)
    assert row[["lower", "upper", "p"]].tolist() == pytest.approx([*test.confidence_interval(), test.pvalue])
    assert row["p_difference"] == pytest.approx(stats.ttest_rel(a, b).pvalue)


def test_intervals_cover_as_they_should():
    n = 250
    study = pn.bootstrap(BOLUS, n, data=pn.regimen(100, TIMES, subjects=200), seed=1)
    summary = study.summary()
    assert (summary["intervals"] == n).all()
    np.testing.assert_allclose(summary["coverage"], 0.95, atol=3 * np.sqrt(0.95 * 0.05 / n))
    np.testing.assert_allclose(summary["rse"], summary["rsd"], rtol=3 / np.sqrt(2 * n))
    np.testing.assert_array_less(summary["bias"].abs(), summary["sd"] / 3)


def test_a_subject_drawn_twice_is_two_subjects_and_strata_keep_their_size(fit):
    study, repeats = pn.bootstrap(fit, 4, "case", strata="HEAVY", seed=1, covariance=None), 0
    for number in range(1, 5):
        data = study.data(number)
        people = data.groupby("ID").first()
        assert people["HEAVY"].value_counts().to_dict() == {True: 7, False: 5}
        repeats += people["original ID"].duplicated().sum()
        for _, own in data.groupby("ID"):
            np.testing.assert_array_equal(own["DV"], fit.data.loc[fit.data["ID"] == own["original ID"].iloc[0], "DV"])
    assert repeats > 0


def test_the_case_bootstrap_of_a_mean_has_its_exact_spread():
    data = pn.simulate(LINE, visits(25), seed=1)
    study = pn.bootstrap(pn.fit(pn.Model("DV ~ a", start={"a": 8}), data), 400, "case", seed=1, covariance=None)
    assert study.draws()["a"].std() == pytest.approx(data.groupby("ID")["DV"].mean().std(ddof=0) / 5, rel=0.1)


def test_a_variance_functions_reference_survives_resampling():
    model = LINE.update(error=pn.VarIdent(form="~ 1 | G"))
    fit = pn.fit(model, pn.simulate(model, visits(30).assign(G=lambda data: data["ID"] % 2), seed=1))
    assert pn.bootstrap(fit, 25, "case", seed=1).failures.empty


def test_replicates_are_censored_afresh():
    model = LINE.update(lloq=7)
    fit = pn.fit(model, pn.simulate(model, visits(40), seed=1), "laplace")
    study = pn.bootstrap(fit, 30, seed=1)
    counts = [study.data(k)["CENS"].sum() for k in range(1, 31)]
    assert len(set(counts)) > 5
    assert np.mean(counts) == pytest.approx(fit.n_censored, rel=0.2)
    assert study.summary().loc["b", "p_bias"] > 0.01  # taking the limit as measured would flatten the slope
    with pytest.raises(pn.ModelError, match='"lb" cannot fit censored'):
        pn.bootstrap(fit, methods="lb")


def test_failures_are_counted_with_their_causes_and_left_out(fit):
    def moody(model, data):
        first = data["DV"].iloc[1]
        if first > 0.3:
            raise RuntimeError("step halving")
        return SimpleNamespace(estimates=fit.estimates * (1 if first > -0.3 else 99), converged=first > -0.3, llf=0.0)

    moody.name = "other"
    with pytest.warns(pn.ConvergenceWarning, match="of 24 fits failed"):
        study = pn.bootstrap(fit, 12, methods=["foce", moody], seed=1)
    first = np.array([study.data(k)["DV"].iloc[1] for k in range(1, 13)])
    causes = {"RuntimeError: step halving": sum(first > 0.3), "The fit has not converged.": sum(first <= -0.3)}
    assert study.failures["cause"].value_counts().to_dict() == causes
    assert study.summary().loc["other", "CL"][["bias", "failed"]].tolist() == pytest.approx([0, sum(causes.values())])
    assert study.compare("foce", "other")["n"].iloc[0] == 12 - sum(causes.values())
    assert "by other: RuntimeError: step halving" in repr(study)


def test_a_study_in_which_all_fail_still_has_tables(fit):
    with pytest.warns(pn.ConvergenceWarning, match="not converged"):
        study = pn.bootstrap(fit, 2, methods=["fo", "foce"], seed=1, max_iter=1)
    assert study.summary()["mean"].isna().all()
    assert study.compare("fo", "foce")["failed"].eq(2).all()


def test_a_replicate_that_lacks_a_level_is_a_failure():
    data = pn.simulate(LINE, visits(12), seed=1).assign(G=["a"] * 4 + ["b"] * 20 + ["c"] * 24)
    fit = pn.fit(LINE.update(fixed="b ~ G"), data)
    with pytest.warns(pn.ConvergenceWarning, match="within strata"):
        study = pn.bootstrap(fit, 10, "case", seed=1)
    assert study.failures["replicate"].tolist() == [k for k in range(1, 11) if "a" not in set(study.data(k)["G"])]


@quiet
def test_the_likelihood_ratio_test_of_a_variance_matches_the_analysis_of_variance():
    null = pn.Model("DV ~ a + b * TIME", start={"a": 10, "b": -1, "sigma": 1})
    options = {"data": visits(60), "models": {"null": null, "mixed": LINE}, "seed": 1}
    study = pn.bootstrap(null, 100, covariance=None, **options)
    power, tests = study.power(alpha=0.2).loc["focei"], study.likelihood_ratios("null", "mixed").loc["focei"]
    assert power["failed"] == 0
    # In a balanced design the statistic follows from the analysis of variance.
    y = np.array([wide(study.data(k)) for k in range(1, 101)])
    t, means = np.arange(4) - 1.5, y.mean(axis=2, keepdims=True)
    slopes = (y @ t).mean(axis=1)[:, None, None] / (t @ t)
    between, within = 4 * means.var(axis=(1, 2)), ((y - means - slopes * t) ** 2).sum(axis=(1, 2)) / 180
    exact = (between > within) * (240 * np.log((between + 3 * within) / 4) - 60 * np.log(between * within**3))
    np.testing.assert_allclose(tests["statistic"], exact, atol=2e-3)
    assert power["rate"] == np.mean(exact > stats.chi2.isf(0.4, 1))
    assert power["rate_chisq"] == np.mean(exact > stats.chi2.isf(0.2, 1))
    interval = stats.binomtest(round(100 * power["rate"]), 100).proportion_ci(method="wilson")
    assert power[["lower", "upper"]].tolist() == pytest.approx(list(interval))
    number = tests["statistic"].idxmax()
    direct = pn.anova(*(pn.fit(model, study.data(number)) for model in (null, LINE))).iloc[1]
    assert tests.loc[number].tolist() == pytest.approx(direct[["statistic", "p", "p_chisq"]].tolist(), rel=1e-3)
    assert pn.bootstrap(LINE, 10, **options).power().loc["focei", "rate"] == 1
    with pytest.raises(pn.ModelError, match="more parameters"):
        study.power("mixed", "null")


@quiet
def test_system_noise_is_detected():
    ode = BOLUS.update(formula="DV ~ cp")
    sde = ode.update(equations=ode.equations + "\ndiffusion(central) = w", start={"w": 3})
    design = pn.regimen(100, TIMES, subjects=20)
    study = pn.bootstrap(sde, 8, data=design, models={"ode": ode, "sde": sde}, methods="foce", seed=1)
    assert study.power().loc["foce", "rate"] == 1
    assert study.summary().loc["sde", "w"]["mean"] == pytest.approx(3, rel=0.15)


def test_likelihoods_on_different_scales_are_not_tested():
    rivals = {"log": BOLUS, "plain": BOLUS.update(formula="DV ~ cp", error="proportional", random="CL + V ~ 1")}
    study = pn.bootstrap(BOLUS, 1, data=pn.regimen(100, TIMES, subjects=20), models=rivals, seed=1)
    with pytest.raises(pn.ModelError, match="cannot be compared"):
        study.power()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n": 0}, "whole number"),
        ({"n": 10**7}, "limit"),
        ({"kind": "wild"}, "kind must be"),
        ({"methods": ["its"]}, "A method is one of"),
        ({"methods": ["lb", "LB"]}, "name of its own"),
        ({"models": [THEOPH]}, "dict of models"),
        ({"strata": "HEAVY"}, 'for kind="case"'),
        ({"kind": "case", "strata": "TIME"}, "constant within a subject"),
        ({"kind": "case", "strata": "ID"}, "has one subject"),
        ({"kind": "case", "models": {"scaled": THEOPH.update(fixed="V ~ scale(Wt)")}}, r"cannot take scale\(Wt\)"),
        ({"covarience": None}, "covariance"),
        ({"n_jobs": 0}, "n_jobs must"),
    ],
)
def test_bad_requests_are_refused_before_any_fit(fit, options, message):
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        pn.bootstrap(fit, **options)


def test_a_new_design_must_keep_the_fits_coding(fit):
    data = fit.data.assign(ARM=pd.Categorical(np.where(fit.data.ID % 2, "b", "a"), ["b", "a"]))
    coded = pn.fit(THEOPH.update(fixed=["V ~ center(Wt)", "ka ~ ARM"]), data)
    for design, name in ((data.assign(Wt=data.Wt - 30), "V"), (data.astype({"ARM": str}), "ka")):
        with pytest.raises(pn.DataError, match=f"{name} are coded differently in the fit and in the new design"):
            pn.bootstrap(coded, 1, data=design, seed=1)
    assert pn.bootstrap(coded, 1, data=data.assign(AMT=2 * data.AMT), seed=1).failures.empty


def test_a_change_of_method_is_announced(fit):
    limited = pn.fit(THEOPH.update(lloq=0.01), fit.data.query("EVID == 1 or TIME > 0"), "lb")
    with pytest.warns(pn.DataWarning, match='"laplace", not by the fit\'s "lb"'):
        assert pn.bootstrap(limited, 1, seed=1).arms == ["laplace"]


def test_a_study_can_be_pickled(study):
    again = pickle.loads(pickle.dumps(study))
    pd.testing.assert_frame_equal(again.summary(), study.summary())
    pd.testing.assert_frame_equal(again.data(3), study.data(3))
