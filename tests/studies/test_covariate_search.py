"""The covariate search against the reference case, plain fits and likelihood-ratio tests."""

import json

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn
from pynlmeode import library
from tests.benchmarks import model_building
from tests.conftest import require

BOLUS = library.infusion() + library.compartments(1) + library.linear_elimination()
BASE = pn.Model("DV ~ cp", BOLUS, random=pn.PdDiag("CL + V ~ 1"), transform="log", error="proportional")
COLUMNS = ["WT", "RACE", "SEX", "NOISE"]
TRUE_EFFECTS = {("CL", "RACE"), ("V", "WT")}


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(1)
    people = {
        "WT": rng.lognormal(np.log(70), 0.25, 40),
        "RACE": rng.choice(list("abc"), 40),
        "SEX": rng.integers(0, 2, 40),
        "NOISE": rng.normal(0, 1, 40),
    }
    design = pn.regimen(100, [0.5, 2, 6, 12, 24], subjects=40)
    design = design.join(pd.DataFrame(people, design["ID"].unique()), on="ID")
    start = {"CL": 3, "V": 40, "CL.RACE[T.b]": 0.5, "CL.RACE[T.c]": -0.3, "V.log(WT / 70)": 1}
    start |= {"sd(CL)": 0.2, "sd(V)": 0.2, "sigma": 0.1}
    return pn.simulate(BASE.update(fixed=["CL ~ RACE", "V ~ log(WT / 70)"], start=start), design, seed=2)


@pytest.fixture(scope="module")
def base(data):
    return pn.fit(BASE, data)


@pytest.fixture(scope="module")
def found(base):
    return pn.search.covariates(base, COLUMNS)


def test_the_reference_case():
    path = model_building.SHARED / "likelihoods/expected/search_covariates.json"
    require(path.is_file(), "the reference cases")
    expected = json.loads(path.read_text())["search"]
    found = pn.search.covariates(pn.fit(*model_building.reference_case()), model_building.COLUMNS, screen=False)
    assert {f"{column} on {parameter}" for parameter, column in found.selected} == set(expected["true_effects"])
    steps = found.steps.set_index(found.steps["covariate"] + " on " + found.steps["parameter"])
    assert (-steps.query("step == 4")["delta_ofv"]).to_dict() == pytest.approx(expected["fall_on_adding"], abs=0.015)
    assert steps.query("step == 7")["delta_ofv"].to_dict() == pytest.approx(expected["rise_on_dropping"], abs=0.015)


def test_each_step_is_a_likelihood_ratio_test_of_plain_fits(data, base, found):
    assert found.selected == TRUE_EFFECTS
    plain = pn.fit(BASE.update(fixed=["CL ~ RACE", "V ~ log(WT)"]), data)
    assert found.best.ofv == pytest.approx(plain.ofv, abs=1e-3)
    row = found.steps.query("direction == 'backward' and covariate == 'RACE'").iloc[-1]
    rise = pn.fit(BASE.update(fixed="V ~ log(WT)"), data).ofv - plain.ofv
    assert (row["df"], row["delta_ofv"]) == pytest.approx((2, rise), rel=1e-3)
    uncorrected = pn.search.covariates(found.best, {"CL": "RACE"}, small_sample=False)
    assert uncorrected.steps["p"].item() == pytest.approx(stats.chi2.sf(rise, 2), rel=1e-3)
    assert "CL ~ RACE" in repr(found)


@pytest.mark.parametrize("levels", [2, 3])
def test_in_a_balanced_linear_model_p_is_that_of_the_exact_f_test(levels):
    rng = np.random.default_rng(levels)
    subject = np.repeat(np.arange(18), 4)
    data = pd.DataFrame({"ID": subject, "ARM": np.array(list("abc"))[subject % levels]})
    data["y"] = 0.9 * (subject % levels == 1) + rng.normal(0, 1, 18)[subject] + rng.normal(0, 0.3, 72)
    fit = pn.fit(pn.Model("y ~ a", random="a ~ 1", start={"a": 0}), data)
    means = data.groupby(["ARM", "ID"])["y"].mean()
    exact = stats.f_oneway(*(of_arm for _, of_arm in means.groupby("ARM"))).pvalue
    steps = pn.search.covariates(fit, ["ARM"], forward=0.999, backward=0.998, screen=False).steps
    np.testing.assert_allclose(steps["p"], [exact, exact], rtol=0.02)


def test_screening_spares_fits_and_changes_no_step(base, found):
    plain = pn.search.covariates(base, COLUMNS, screen=False)
    columns = ["step", "parameter", "term", "df", "taken"]
    pd.testing.assert_frame_equal(found.steps[columns], plain.steps[columns])
    screened = found.steps["note"] == "screened out"
    assert screened.mean() > 0.5
    np.testing.assert_allclose(found.steps["score"][screened], -plain.steps["delta_ofv"][screened], rtol=0.2, atol=0.1)


def test_the_usual_forms(data):
    data = data.assign(CODE=data["ID"] % 3 + 1, GROUP=data["ID"] % 2 + 1, SMOKES=data["ID"] > 30)
    steps = pn.search.covariates(pn.fit(BASE, data), {"CL": [*COLUMNS, "CODE", "GROUP", "SMOKES"]}, 1e-99).steps
    by_subject = data.groupby("ID")[["WT", "NOISE"]].first().median()
    centred = f"I(NOISE {'-' if by_subject['NOISE'] > 0 else '+'} {abs(by_subject['NOISE']):.3g})"
    forms = [f"log(WT / {by_subject['WT']:.3g})", "RACE", "SEX", centred, "factor(CODE)", "factor(GROUP)", "SMOKES"]
    assert steps["term"].tolist() == forms
    assert steps["df"].tolist() == [1, 2, 1, 1, 2, 1, 1]


def test_time_is_no_category_and_a_name_is_no_covariate(data):
    model = BASE.update(equations=BOLUS + "k = CL / V")
    fit = pn.fit(model, data.assign(TIME=data["TIME"].round(), NAME="patient " + data["ID"].astype(str)))
    steps = pn.search.covariates(fit, {"CL + V": "TIME"}).steps
    assert steps[["parameter", "term"]][:2].to_numpy().tolist() == [["CL", "I(TIME - 4)"], ["V", "I(TIME - 4)"]]
    with pytest.raises(pn.DataError, match="NAME has 40 different labels"):
        pn.search.covariates(fit, ["NAME"])
    with pytest.raises(pn.ModelError, match="No observation depends on k"):
        pn.search.covariates(fit, {"k": "WT"})


def test_forms_of_one_column_compete(base):
    found = pn.search.covariates(base, {"V": ["I(WT > 70)", "WT", "pmin(WT - 70, 0) + pmax(WT - 70, 0)"]})
    assert found.selected == {("V", "WT")}
    assert found.steps["df"].tolist() == [1, 1, 2, 1]
    assert found.best.params.index.str.startswith("V.").sum() == 1


def test_the_full_model_and_elimination_from_it(data, base, found):
    plain = pn.fit(BASE.update(fixed="CL + V ~ log(WT) + RACE + SEX + NOISE"), data)
    assert found.full.ofv == pytest.approx(plain.ofv, abs=1e-3)
    assert pn.search.covariates(base, COLUMNS, forward=None).selected == TRUE_EFFECTS
    assert len(pn.search.covariates(base, COLUMNS, None, None).selected) == 8


def test_a_fits_own_effects_are_tested_only_if_they_are_candidates(data):
    fit = pn.fit(BASE.update(fixed="CL ~ NOISE + SEX + offset(0.1 * log(WT / 70))"), data)
    found = pn.search.covariates(fit, {"CL": ["NOISE", "RACE"]})
    assert found.selected == {("CL", "RACE")}
    assert found.best.ofv == pytest.approx(pn.refit(fit, fixed="CL ~ SEX + RACE + offset(0.1 * log(WT / 70))").ofv)


def test_names_that_the_equations_define_are_multiplied(data, found, tmp_path):
    equations = "CL = THETA1 * exp(eta(a))\nV = THETA2 * exp(eta(b))\nd/dt(A) = -CL / V * A"
    start = {"THETA1": 3, "THETA2": 40}
    model = pn.Model("DV ~ A / V", equations, random=pn.PdDiag("a + b ~ 1"), start=start, error="proportional")
    written = pn.search.covariates(pn.fit(model, data), COLUMNS, forward=0.5)
    assert written.selected == TRUE_EFFECTS
    assert written.best.ofv == pytest.approx(found.best.ofv, abs=1e-3)
    written.best.save(tmp_path / "fit")
    again = pn.search.covariates(pn.load(tmp_path / "fit"), {"V": ["WT", "SEX"], "CL": "RACE"})
    assert again.selected == TRUE_EFFECTS
    assert again.best.n_parameters == found.best.n_parameters


@pytest.mark.parametrize("method", ["lb", "fo", "laplace"])
def test_other_methods(data, method):
    found = pn.search.covariates(pn.fit(BASE, data, method), {"CL": ["RACE", "SEX"], "V": "WT"})
    assert (found.selected, found.best.method) == (TRUE_EFFECTS, method)


def test_a_covariate_that_varies_in_time_in_a_model_of_counts(data):
    rng = np.random.default_rng(3)
    counts = data[["ID", "SEX"]].assign(STRESS=rng.normal(size=len(data)))
    counts["DV"] = rng.poisson(np.exp(1 + 0.3 * counts["STRESS"] + rng.normal(0, 0.4, 41)[counts["ID"]]))
    fit = pn.fit(pn.Model("DV ~ Poisson(exp(b))", random="b ~ 1"), counts)
    assert pn.search.covariates(fit, ["SEX", "STRESS"]).selected == {("b", "STRESS")}


def test_a_linear_model_needs_maximum_likelihood(data):
    samples = data.query("EVID == 0 and TIME < 3")
    fit = pn.lme("log(DV) ~ TIME", samples, random="~ 1 | ID")
    with pytest.raises(pn.ModelError, match="REML"):
        pn.search.covariates(fit, ["WT"])
    assert pn.search.covariates(pn.refit(fit, method="ML"), ["WT", "NOISE"]).selected == {("(Intercept)", "WT")}


def test_an_effect_that_cannot_be_fitted_is_noted(data):
    fit = pn.fit(BASE.update(fixed="CL ~ SEX"), data.assign(MALE=1 - data["SEX"]))
    with pytest.warns(pn.ConvergenceWarning, match="MALE on CL.*aliased"):
        assert pn.search.covariates(fit, {"CL": ["MALE", "RACE"]}).selected == {("CL", "RACE")}


def test_workers_and_a_checkpoint_give_the_same_search(base, found, tmp_path):
    first = pn.search.covariates(base, COLUMNS, n_jobs=2, checkpoint=tmp_path)
    next(tmp_path.glob("fit-*")).unlink()
    for other in (first, pn.search.covariates(base, COLUMNS, checkpoint=tmp_path)):
        pd.testing.assert_frame_equal(other.steps, found.steps, check_exact=True)
        assert other.best.ofv == found.best.ofv
    with pytest.raises(pn.DataError, match="differs in: levels"):
        pn.search.covariates(base, COLUMNS, 0.1, checkpoint=tmp_path)


def test_its_bootstrap_repeats_the_search_on_the_bootstraps_resamples(base, found, tmp_path):
    inclusion = found.bootstrap(4, seed=1, checkpoint=tmp_path)
    resample = pn.bootstrap(base, 2, "case", seed=1).data(2)
    row = inclusion.replicates.loc[2]
    assert set(row.index[row]) == pn.search.covariates(pn.fit(BASE, resample), COLUMNS).selected
    assert inclusion.frequencies["V", "WT"] == inclusion.models.sum() == 1
    pd.testing.assert_series_equal(found.bootstrap(4, checkpoint=tmp_path).frequencies, inclusion.frequencies)


@pytest.mark.parametrize(
    ("candidates", "options", "message"),
    [
        ({"Cl": ["WT"]}, {}, "Did you mean 'CL'"),
        ({"CL": ["Wt"]}, {}, "Did you mean 'WT'"),
        ({"CL": ["GAPS"]}, {}, "'GAPS' is missing at"),
        ({"CL": ["log(GAPS)"]}, {}, "'GAPS' is missing at"),
        ({"CL": ["CODED"]}, {}, "code for missing"),
        ({"CL": ["ONE"]}, {}, "same value on every row"),
        ({"CL": ["DV"]}, {}, "is the response"),
        ({"V": ["WT"]}, {}, "is held"),
        ({"CL": []}, {}, "no candidates"),
        ({"CL": ["WT"]}, {"forward": 3.84}, "p-value"),
    ],
)
def test_mistakes_are_named(data, candidates, options, message):
    gaps = data["WT"].where(data["ID"] != 3)
    model = BASE.update(fixed="V ~ log(WT / 70)", hold={"V.log(WT / 70)": 1})
    fit = pn.fit(model, data.assign(GAPS=gaps, CODED=gaps.fillna(-99), ONE=1))
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        pn.search.covariates(fit, candidates, **options)
