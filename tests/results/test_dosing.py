"""``model.individualize`` and ``dose_for``, against closed forms, quadrature and simulation."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

import pynlmeode as pn

CL, V, OMEGA, SIGMA = 4.0, 50.0, 0.3, 0.15
BOLUS = "cp = central / V\nd/dt(central) = -CL * cp"
ORAL = "cp = central / V\nd/dt(depot) = -1.1 * depot\nd/dt(central) = 1.1 * depot - CL * cp"
START = {"CL": CL, "V": V, "sd(CL)": OMEGA, "sigma": SIGMA}
PUBLISHED = pn.Model("log(DV) ~ log(cp)", BOLUS, random="CL ~ 1", transform="log", start=START)
SATURABLE = pn.Model(
    "DV ~ cp",
    "cp = central / V\nd/dt(central) = -Vmax * cp / (Km + cp)",
    random="Vmax ~ 1",
    transform="log",
    start={"Vmax": 20, "Km": 4, "V": 45, "sd(Vmax)": 0.25, "sigma": 1},
)
RECORDS = pd.DataFrame({"TIME": [0, 3, 11, 12], "AMT": [1000, 0, 0, 1000], "DV": [None, 14.0, 6.0, None]})
UNMEASURED = pd.DataFrame({"TIME": [0], "AMT": [0], "DV": [np.nan]})


def density(eta):
    """Of the patient with RECORDS, not normalised."""
    predicted = np.log(1000 / V) - CL * np.exp(eta) / V * np.array([3, 11])
    return stats.norm.pdf(np.log([14, 6]), predicted, SIGMA).prod() * stats.norm.pdf(eta, 0, OMEGA)


def chance(low, high):
    """That this patient's eta lies between these."""
    return integrate.quad(density, low, high)[0] / integrate.quad(density, -2, 2)[0]


def unit_trough(eta, every=12):
    return 1 / V / np.expm1(CL * np.exp(eta) / V * every)


def eta_at(amount, trough):
    return optimize.brentq(lambda eta: amount * unit_trough(eta) - trough, -3, 3)


@pytest.fixture(scope="module")
def patient():
    return PUBLISHED.individualize(RECORDS)


@pytest.fixture(scope="module")
def k(patient):
    return patient.parameters["CL"] / V


def test_a_published_model_gives_the_mode(patient):
    mode = optimize.minimize_scalar(lambda eta: -np.log(density(eta)), (-0.1, 0.1)).x
    assert patient.parameters["CL"] == pytest.approx(CL * np.exp(mode), rel=1e-6)


def test_it_is_the_patient_that_a_fit_gives():
    data = pn.datasets.load("theoph", events=True)
    model = pn.Model("DV ~ cp", ORAL, fixed="CL ~ factor(ID %% 2)", random="CL + V ~ 1", transform="log", start=START)
    fit = pn.fit(model, data)
    one = data[data.ID == 3]
    pd.testing.assert_series_equal(fit.model.individualize(one).parameters, fit.individualize(one).parameters)


@pytest.mark.parametrize("name", ["sd(CL)", "sigma"])
def test_a_value_that_is_left_out_is_named(name):
    with pytest.raises(pn.ModelError, match=f"individualize needs a value for {name[:2]}"):
        PUBLISHED.update(start={name: None}).individualize(RECORDS)


def test_steady_state_boluses(patient, k):
    trough = patient.dose_for(trough=15, every=12)
    assert trough.amount == pytest.approx(15 * V * np.expm1(k * 12), rel=1e-6)
    assert patient.dose_for(peak=40, every=8).amount == pytest.approx(40 * V * -np.expm1(-k * 8), rel=1e-6)
    assert patient.dose_for(auc=500, every=12).amount == pytest.approx(500 * k * V, rel=1e-6)
    assert patient.dose_for(auc=500, every=36, auc_over=24).amount == pytest.approx(750 * k * V, rel=1e-6)
    expected = [15, 15 + trough.amount / V, trough.amount / (k * V)]
    np.testing.assert_allclose(trough.exposure.predicted, expected, rtol=1e-6)


def test_the_probability_is_the_posteriors(patient):
    exact = patient.dose_for(trough=15, every=12)
    assert exact.probability == pytest.approx(chance(-2, eta_at(exact.amount, 15)), abs=0.01)
    ranged = patient.dose_for(trough=(12, 18), every=12, step=250)
    assert ranged.amount % 250 == 0
    assert ranged.probability == pytest.approx(chance(eta_at(ranged.amount, 18), eta_at(ranged.amount, 12)), abs=0.01)
    safe = patient.dose_for(trough=15, every=12, probability=0.9)
    assert 0.9 <= safe.probability < 0.905
    assert chance(-2, eta_at(safe.amount, 15)) == pytest.approx(0.9, abs=0.01)


@pytest.mark.parametrize("level", [0.15, 0.184])
def test_the_probability_holds_where_the_posterior_is_a_thin_curved_ridge(level):
    """One very low level means a large volume or a quick elimination. The oracle is a grid over both effects."""
    ka, sds, correlation = 1.9, np.array([0.89, 0.77]), -0.14
    start = {"CL": 2.45, "V": 40, "sd(CL)": sds[0], "sd(V)": sds[1], "cor(CL,V)": correlation, "sigma": 0.17}
    equations = ORAL.replace("1.1", str(ka))
    model = pn.Model("DV ~ cp", equations, random="CL + V ~ 1", transform="log", error="proportional", start=start)
    patient = model.individualize(pd.DataFrame({"TIME": [0, 2], "AMT": [100, 0], "DV": [None, level]}))
    dose = patient.dose_for(trough=1, every=12, probability=0.9)

    etas = np.dstack(np.meshgrid(*2 * [np.linspace(-7, 7, 701)]))
    volume = 40 * np.exp(etas[..., 1])
    k = 2.45 * np.exp(etas[..., 0]) / volume
    predicted = 100 / volume * ka / (ka - k) * (np.exp(-2 * k) - np.exp(-2 * ka))
    omega = np.outer(sds, sds) * [[1, correlation], [correlation, 1]]
    weights = stats.norm.pdf(level, predicted, 0.17 * predicted) * stats.multivariate_normal(cov=omega).pdf(etas)
    with np.errstate(over="ignore"):
        troughs = dose.amount / volume * ka / (ka - k) * (1 / np.expm1(12 * k) - 1 / np.expm1(12 * ka))
    assert weights[troughs >= 1].sum() / weights.sum() == pytest.approx(dose.probability, abs=0.02)


def test_further_doses_build_on_the_history(patient, k):
    dose = patient.dose_for(trough=15, every=12, count=2)
    left = 1000 / V * (np.exp(-k * 48) + np.exp(-k * 36))
    assert (dose.start, dose.end) == (36, 48)
    assert dose.amount == pytest.approx((15 - left) * V / (np.exp(-k * 24) + np.exp(-k * 12)), rel=1e-6)
    loading = patient.dose_for(peak=30, every=12, count=1, at=20)
    assert loading.amount == pytest.approx(30 * V - 1000 * (np.exp(-k * 20) + np.exp(-k * 8)), rel=1e-6)


@pytest.mark.parametrize("column", [{"RATE": [500, 0]}, {"TINF": [2, 0]}])
def test_an_infusion_lasts_as_long_as_the_last_one(column):
    patient = PUBLISHED.individualize(pd.DataFrame({"TIME": [0, 5], "AMT": [1000, 0], "DV": [None, 13.0], **column}))
    k = patient.parameters["CL"] / V
    for given, duration in (({}, 2), ({"duration": 0.5}, 0.5), ({"duration": 12}, 12)):
        unit_peak = -np.expm1(-k * duration) / (duration * k * V) / -np.expm1(-k * 12)
        assert patient.dose_for(peak=30, every=12, **given).amount == pytest.approx(30 / unit_peak, rel=1e-6)
    assert patient.dose_for(trough=9, every=12, duration=0).amount == pytest.approx(9 * V * np.expm1(k * 12), rel=1e-6)
    duration = patient.dose_for(trough=9, every=12, rate=200).amount / 200
    assert 200 / (k * V) * np.expm1(k * duration) / np.expm1(k * 12) == pytest.approx(9, rel=1e-6)
    with pytest.raises(pn.ModelError, match="takes the whole interval"):
        patient.dose_for(trough=30, every=12, rate=50)


def test_repeats_that_are_still_to_come_are_waited_for():
    records = pd.DataFrame({"TIME": [0, 5], "AMT": [500, 0], "II": [12, 0], "ADDL": [3, 0], "DV": [None, 7.0]})
    patient = PUBLISHED.individualize(records)
    assert patient.dose_for(trough=15, every=8, count=1).doses.TIME.item() == 44
    with pytest.raises(pn.DataError, match="run to 36"):
        patient.dose_for(trough=15, every=8, count=1, at=24)


def test_saturable_elimination():
    """Under a constant infusion, the rate is Vmax C / (Km + C). A patient whose Vmax is below it has no limit."""
    dose = SATURABLE.individualize(UNMEASURED).dose_for(trough=(10, 20), every=24, duration=24)
    rate = dose.amount / 24
    assert rate == pytest.approx(20 * 200**0.5 / (4 + 200**0.5), rel=1e-5)
    below = stats.norm.cdf(np.log(rate * (4 + np.array([10, 20])) / [10, 20] / 20) / 0.25)
    assert dose.probability == pytest.approx(below[0] - below[1], abs=0.003)
    assert dose.exposure.upper["trough"] == np.inf


@pytest.mark.parametrize("count", [None, 3])
@pytest.mark.parametrize("measure", ["trough", "peak", "auc"])
@pytest.mark.parametrize("route", ["lag", "saturable", "zero order"])
def test_the_dose_simulated_reaches_its_target(route, measure, count):
    records = RECORDS.assign(RATE=-2 * (RECORDS.AMT > 0)) if route == "zero order" else RECORDS
    model = {
        "lag": PUBLISHED.update(equations=ORAL + "\nalag(depot) = 0.7\nf(depot) = 0.8"),
        "saturable": SATURABLE.update(start={"Vmax": 120}),
        "zero order": PUBLISHED.update(equations=BOLUS + "\ndur(central) = 2.3"),
    }[route]
    patient = model.individualize(records)
    target = {"trough": 12, "peak": 35, "auc": 300}[measure]
    dose = patient.dose_for(**{measure: target}, every=12, count=count)

    alone = model.update(random=None, start=patient.parameters.to_dict())
    times = dose.end - np.linspace(12, 1e-7, 4001)
    future = pd.concat([records, dose.doses, pd.DataFrame({"TIME": times, "AMT": 0})]).assign(DV=np.nan)
    future = future.sort_values("TIME", kind="stable").fillna(dict.fromkeys(future.columns.difference(["DV"]), 0))
    simulated = pn.simulate(alone, future.reset_index(drop=True), error=False)
    exposure = pn.exposure(simulated[dose.start <= simulated.TIME]).rename(columns={"cmax": "peak"})
    assert exposure[measure].item() == pytest.approx(target, rel=5e-4)


def test_a_new_occasion_has_new_effects():
    model = PUBLISHED.update(random={"ID": "CL ~ 1", "OCC": "CL ~ 1"}, start={"sd(CL | OCC)": 0.2})
    patient = model.individualize(RECORDS.assign(OCC=1))
    dose = patient.dose_for(auc=400, every=12)
    assert dose.amount == pytest.approx(400 * CL * np.exp(patient.random_effects["ID"].CL.item()), rel=1e-6)
    assert np.log(dose.exposure.upper["auc"] / dose.exposure.lower["auc"]) > 2 * 1.645 * 0.2
    trough = patient.predict([dose.end], output="cp", doses=dose.doses).cp.item()
    assert trough == pytest.approx(dose.exposure.predicted["trough"], rel=1e-6)


def test_covariates_are_the_last_ones_unless_changed():
    model = PUBLISHED.update(fixed="CL ~ log(CRCL / 100)", start={"CL.log(CRCL / 100)": 1})
    patient = model.individualize(pd.DataFrame({"TIME": [0, 24], "AMT": 1000, "DV": np.nan, "CRCL": [100, 50]}))
    assert patient.dose_for(auc=400, every=12).amount == pytest.approx(400 * CL / 2, rel=1e-6)
    assert patient.dose_for(auc=400, every=12, covariates={"CRCL": 25}).amount == pytest.approx(100 * CL, rel=1e-6)


def test_the_probability_spans_a_mixtures_classes():
    model = PUBLISHED.update(mixture={"fast": 0.7, "slow": 0.3}, fixed="CL ~ MIX", start={"CL.MIX[T.slow]": -1})
    dose = model.individualize(UNMEASURED).dose_for(auc=400, every=12)
    assert dose.amount == pytest.approx(400 * CL, rel=1e-6)
    assert dose.probability == pytest.approx(0.7 * 0.5 + 0.3 * stats.norm.cdf(1 / OMEGA), abs=0.003)
    assert model.individualize(RECORDS).classes["fast"] > 0.99


def test_a_first_dose_needs_only_covariates():
    model = PUBLISHED.update(fixed="CL ~ log(CRCL / 100)", start={"CL.log(CRCL / 100)": 1})
    patient = model.individualize(pd.DataFrame({"CRCL": [50]}))
    assert patient.dose_for(auc=400, every=12).amount == pytest.approx(400 * CL / 2, rel=1e-6)
    loading = patient.dose_for(peak=30, every=12, count=1)
    assert (loading.start, loading.amount) == (0, pytest.approx(30 * V, rel=1e-6))
    with pytest.raises(pn.DataError, match="Did you mean 'CRCL'"):
        patient.dose_for(auc=400, every=12, covariates={"CrCl": 25})


@pytest.mark.parametrize("level", [0.007, 7000])
def test_a_level_in_other_units_has_its_true_mode_and_a_warning(level):
    model = PUBLISHED.update(
        formula="DV ~ cp", error="proportional", random=pn.PdDiag("CL + V ~ 1"), start={"sd(V)": 0.2}
    )
    patient = model.individualize(pd.DataFrame({"TIME": [0, 8], "AMT": [1000, 0], "DV": [None, level]}))

    def deviance(eta_cl, eta_v):
        log_predicted = np.log(1000 / V) - eta_v - CL / V * np.exp(eta_cl - eta_v) * 8
        residual = (level * np.exp(np.minimum(-log_predicted, 100)) - 1) / SIGMA
        return residual**2 + 2 * log_predicted + (eta_cl / OMEGA) ** 2 + (eta_v / 0.2) ** 2

    grid = np.linspace(-8, 8, 801)
    assert deviance(*patient.random_effects["ID"].iloc[0]) <= deviance(*np.meshgrid(grid, grid)).min() + 1e-6
    with pytest.warns(pn.DataWarning, match="further from the model"):
        patient.dose_for(auc=400, every=12)


@pytest.mark.parametrize("mean", ["log(cp)", "ifelse(cp > 0, log(cp), -5)", "max(log10(cp), -5)"])
def test_logarithms_in_the_data_leave_the_targets_scale_open(mean):
    model = PUBLISHED.update(formula=f"DV ~ {mean}")
    with pytest.raises(pn.ModelError, match=r"predicts a logarithm.*output='cp'"):
        model.individualize(UNMEASURED).dose_for(trough=2, every=12)
    dose = model.individualize(UNMEASURED).dose_for(trough=2, every=12, output="cp")
    assert dose.amount == pytest.approx(2 / unit_trough(0), rel=1e-6)


@pytest.mark.parametrize("mean", ["ifelse(FLAG == 2, effect, cp)", "(FLAG - 1) * effect + (2 - FLAG) * cp"])
def test_one_formula_for_two_kinds_of_record_leaves_the_targets_quantity_open(mean):
    model = PUBLISHED.update(formula=f"DV ~ {mean}", equations=BOLUS + "\neffect = 2 * cp")
    patient = model.individualize(RECORDS.assign(FLAG=[1, 1, 2, 2], DV=np.nan))
    with pytest.raises(pn.ModelError, match="depends on a record's FLAG"):
        patient.dose_for(trough=2, every=12)
    assert patient.dose_for(trough=2, every=12, output="cp").amount == pytest.approx(2 / unit_trough(0), rel=1e-6)


def test_an_effect_that_a_dose_lowers_has_a_floor():
    formulas = {1: "DV ~ cp", 2: "DV ~ 100 - 40 * cp / (5 + cp)"}
    patient = PUBLISHED.update(formula=formulas, endpoint="DVID").individualize(UNMEASURED.assign(DVID=1))
    dose = patient.dose_for(trough=70, every=12, endpoint=2, probability=0.8)
    assert dose.amount == pytest.approx(15 / unit_trough(OMEGA * stats.norm.ppf(0.8)), rel=0.04)
    with pytest.raises(pn.ModelError, match=r"No dose gives this patient a trough of 50: a dose of .* gives 60"):
        patient.dose_for(trough=50, every=12, endpoint=2)
    with pytest.raises(pn.ModelError, match="Say what the target is for"):
        patient.dose_for(trough=70, every=12)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"trough": 0.5, "count": 1}, "with no further dose"),
        ({"trough": -1}, "No dose gives"),
        ({}, "Give one target"),
        ({"trough": 10, "peak": 30}, "Give one target"),
        ({"trough": (20, 10)}, "a range such as"),
        ({"trough": (10, 20), "probability": 0.9}, "a target of one number"),
        ({"trough": 10, "probability": 90}, "between 0 and 1"),
        ({"trough": 10, "duration": 13}, "run into the next"),
        ({"trough": 10, "into": "gut"}, "name or number of a state"),
        ({"trough": 10, "step": 1e5}, "smaller step"),
        ({"trough": 10, "count": 0}, "whole number of doses"),
    ],
)
def test_refusals(patient, arguments, message):
    with pytest.raises(pn.ModelError, match=message):
        patient.dose_for(every=12, **arguments)


# NONMEM's idiom for an input that is a function of the last dose and the time since; and the same input from a depot.
BY_RECORDS = PUBLISHED.update(
    equations="""given = ifelse(AMT > 0, recorded(AMT), carried(given)); f(central) = 0; cp = central / V
    last = ifelse(AMT > 0, recorded(TIME), carried(last))
    d/dt(central) = ifelse(t > last, 4 * given * exp(-4 * (t - last)), 0) - CL * cp"""
)
BY_DEPOT = PUBLISHED.update(equations="d/dt(depot) = -4 * depot; cp = central / V; d/dt(central) = 4 * depot - CL * cp")


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize("columns", [{}, {"EVID": [1, 0], "MDV": [1, 0]}])
@pytest.mark.parametrize("target", [{"trough": 10}, {"auc": 300}])
def test_a_model_that_reads_the_dose_records_absorbs_every_new_dose(count, columns, target):
    data = pd.DataFrame({"TIME": [0, 11.0], "AMT": [1000, 0], "DV": [None, 9.0], **columns})
    found = BY_RECORDS.individualize(data).dose_for(**target, every=12, count=count)
    expected = BY_DEPOT.individualize(data).dose_for(**target, every=12, count=count)
    assert found.amount == pytest.approx(expected.amount, rel=1e-4)


def test_doses_that_such_a_model_would_miss_are_named():
    regimen = pn.regimen(1000, [48], every=12, count=4)
    for call in (pn.predict, pn.simulate):
        with pytest.warns(pn.DataWarning, match="misses the doses at rows 0, 1, 2"):
            call(BY_RECORDS, regimen)
    before_each = regimen.query("AMT > 0").assign(AMT=0, EVID=2)
    mended = pd.concat([before_each, regimen], ignore_index=True).sort_values("TIME", kind="stable")
    assert pn.predict(BY_RECORDS, mended).iloc[-1] == pytest.approx(pn.predict(BY_DEPOT, regimen).iloc[-1], rel=1e-6)


def test_such_a_model_absorbs_every_dose_of_a_regimen_too():
    regimen = pn.regimen(1000, [48], every=12, count=4)
    found, expected = (pn.attainment(model, regimen, ["trough > 13", "auc > 250"]) for model in (BY_RECORDS, BY_DEPOT))
    assert expected["probability"].between(0.2, 0.8).all()
    pd.testing.assert_frame_equal(found, expected, rtol=1e-3)


@pytest.mark.parametrize("line", ["n = carried(n) + (AMT > 0)", "n = 1 + recorded(TIME) / 100"])
def test_a_clearance_that_changes_from_record_to_record_has_no_steady_state(line):
    model = PUBLISHED.update(equations=f"{line}; cp = central / V; d/dt(central) = -n * CL * cp")
    with pytest.raises(pn.ModelError, match=r"no steady state.*count="):
        model.individualize(RECORDS).dose_for(trough=10, every=12)


def test_several_patients_are_refused_without_random_effects_too():
    model = pn.Model("DV ~ cp", BOLUS, start={"CL": CL, "V": V, "sigma": 1})
    with pytest.raises(pn.DataError, match=r"one patient.*several values of ID"):
        model.individualize(pd.concat([RECORDS.assign(ID=1), RECORDS.assign(ID=2)]))


def test_a_patient_needs_a_column_of_occasions_only_once_measured():
    model = PUBLISHED.update(random={"ID": "CL ~ 1", "OCC": "CL ~ 1"}, start={"sd(CL | OCC)": 0.4})
    for records in (pd.DataFrame({"WT": [70]}), UNMEASURED):
        dose = model.individualize(records).dose_for(auc=(400, 600), every=12)
        assert dose.amount == pytest.approx(CL * np.sqrt(400 * 600), rel=1e-4)
        within = 2 * stats.norm.cdf(np.log(1.5) / 2, scale=np.hypot(OMEGA, 0.4)) - 1
        assert dose.probability == pytest.approx(within, abs=0.01)
    with pytest.raises(pn.DataError, match=r"OCC.*all from one occasion"):
        model.individualize(RECORDS)
    with pytest.raises(pn.DataError, match="OCC"):
        model.update(fixed="V ~ OCC", start={"V.OCC": 0.1}).individualize(UNMEASURED)
