"""Arms of a regimen, and the probability of a target. With a log-normal clearance that has a closed form."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn
from tests.results.test_dosing import CL, OMEGA, ORAL, PUBLISHED, SATURABLE, V

STEADY = {"every": 12, "steady_state": True}
ERROR = 0.003  # of 1,024 Sobol points in one dimension


def below(clearance, sd=OMEGA):
    return stats.norm.cdf(np.log(clearance / CL) / sd)


def trough_above(limit, amount, every):
    return below(V / every * np.log1p(amount / V / limit))


def test_each_arm_has_its_own_doses_and_subjects():
    people = pd.DataFrame({"ID": [7, 9], "WT": [50, 80]})
    every, count = {"a": 12, "b": None}, {"a": 2, "b": 1}
    study = pn.regimen(
        {"a": 2, "b": 300}, [1, 24], every=every, count=count, per={"a": "WT", "b": None}, subjects=people
    )
    doses = study.query("EVID == 1")[["ID", "ARM", "original ID", "TIME", "AMT"]].to_numpy().tolist()
    assert doses[2:] == [[2, "a", 9, 0, 160], [2, "a", 9, 12, 160], [3, "b", 7, 0, 300], [4, "b", 9, 0, 300]]
    mixed = pn.regimen(100, [1], duration={"bolus": None, "infusion": 2}, subjects={"bolus": 1, "infusion": 2})
    values = pn.predict(PUBLISHED, mixed, output="cp").dropna()
    np.testing.assert_allclose(values, [2 * np.exp(-CL / V), *[50 / CL * -np.expm1(-CL / V)] * 2])
    with pytest.raises(pn.DataError, match="every has no value for the arm 'b'"):
        pn.regimen({"a": 1, "b": 2}, [1], every={"a": 12}, count=2)


def test_closed_forms_from_sparse_samples():
    arms = pn.regimen(
        {"q12": 1000, "q24": 2000}, [0, 24], every={"q12": 12, "q24": 24}, count={"q12": 2, "q24": 1}, steady_state=True
    )
    table = pn.attainment(PUBLISHED, arms, ["trough > 10", "AUC > 450", "(trough > 10) & (trough < 20)", "peak < 40"])
    for arm, amount, every in (("q12", 1000, 12), ("q24", 2000, 24)):
        above_10, above_20 = (trough_above(limit, amount, every) for limit in (10, 20))
        low_peak = 1 - trough_above(max(40 - amount / V, 1e-300), amount, every)
        expected = [above_10, below(2000 / 450), above_10 - above_20, low_peak]
        np.testing.assert_allclose(table.probability[arm], expected, atol=ERROR)
    np.testing.assert_allclose(table["median auc"], 2000 / CL, rtol=2e-3)
    assert table.lower.isna().all()


@pytest.mark.parametrize(
    ("regimen", "time"),
    [
        (pn.regimen(1000, [1, 2, 8], **STEADY), 12),
        (pn.regimen(1000, [0, 24], **STEADY), 12),
        (pn.regimen(1000, [75], every=12, count=7), 84),
        (pn.regimen(1000, [24], every=12, count=7), 24),
        (pn.regimen(1000, [13], every=12, count=2), 24),
        (pn.regimen(1000, [5, 30]), 30),
        (pn.regimen([1000, 500], [24], at=[0, 8]), 24),
    ],
)
def test_a_trough_is_taken_when_a_dose_is_due(regimen, time):
    row = pn.attainment(PUBLISHED, regimen, "trough > 5").iloc[0]
    just_before = pd.concat(
        [regimen.query("EVID == 1 and TIME < @time"), regimen.query("EVID == 0")[:1].assign(TIME=time)]
    )
    assert row["trough time"] == time
    assert row["median trough"] == pytest.approx(pn.predict(PUBLISHED, just_before, output="cp").iloc[-1], rel=2e-3)


@pytest.mark.parametrize(
    ("regimen", "start", "end", "doses"),
    [
        (pn.regimen(1000, [1, 2, 8], **STEADY), 0, 12, 1),
        (pn.regimen(1000, [12], **STEADY), 0, 12, 1),
        (pn.regimen(1000, [1, 13], count=2, **STEADY), 0, 24, 2),
        (pn.regimen(1000, [24], count=5, **STEADY), 12, 24, 1),
        (pn.regimen(1000, [24, 30], count=5, **STEADY), 24, 36, 1),
        (pn.regimen(1000, [2, 500]), 0, 500, 1),
    ],
)
def test_sparse_samples_cut_short_neither_the_auc_nor_the_peak(regimen, start, end, doses):
    row = pn.attainment(PUBLISHED, regimen, ["auc > 300", "peak > 1"]).iloc[0]
    assert (row["start"], row["end"]) == (start, end)
    assert row["probability"] == pytest.approx(below(doses * 1000 / 300), abs=ERROR)
    accumulation = 1 / -np.expm1(-CL / V * 12) if "SS" in regimen else 1
    assert row["median cmax"] == pytest.approx(accumulation * 1000 / V, rel=2e-3)


def test_the_time_above_a_level_is_the_auc_of_a_test():
    design = pn.regimen(1000, [0, 24], MIC=8)
    row = pn.attainment(PUBLISHED, design, "auc > 12", output="cp > MIC").iloc[0]
    assert row["median auc"] == pytest.approx(np.log(1000 / V / 8) * V / CL, abs=0.1)
    assert row["probability"] == pytest.approx(below(np.log(1000 / V / 8) * V / 12), abs=0.015)


def test_strata_and_covariates_in_the_target():
    design = pn.regimen(1000, [0, 12], subjects=3, MIC=[0.5, 1, 2], **STEADY)
    table = pn.attainment(PUBLISHED, {"usual": design}, "auc / MIC > 250", by="MIC")
    np.testing.assert_allclose(table.probability["usual"], below(4 / np.array([0.5, 1, 2])), atol=ERROR)


def test_the_interval_is_that_of_the_parameters_alone():
    draws = pd.DataFrame(
        {"CL": CL * np.exp(0.1 * stats.norm.ppf((np.arange(200) + 0.5) / 200)), **{"V": V, "sd(CL)": OMEGA, "sigma": 1}}
    )
    row = pn.attainment(PUBLISHED, pn.regimen(1000, [12], **STEADY), "trough > 10", uncertainty=draws).iloc[0]
    limit = V / 12 * np.log1p(2)
    expected = [below(limit, np.hypot(OMEGA, 0.1)), *below(limit * np.exp([-0.196, 0.196]))]
    np.testing.assert_allclose(row[["probability", "lower", "upper"]], expected, atol=0.008)


def test_a_fit_agrees_with_simulation():
    start = {"CL": 3, "V": 30}
    model = pn.Model("DV ~ cp", ORAL, random=pn.PdDiag("CL + V ~ 1"), transform="log", start=start)
    fit = pn.fit(model, pn.datasets.load("theoph", events=True))
    design = pn.regimen(300, np.linspace(24, 36, 49), every=12, count=3, subjects=300)
    row = pn.attainment(fit, design, "cmax > 12", n=100).iloc[0]
    exposure = pn.exposure(pn.simulate(fit, design, n=100, seed=1, error=False, uncertainty=True))
    by_replicate = (exposure.cmax > 12).groupby("SIM").mean()
    assert row.probability == pytest.approx(by_replicate.mean(), abs=3 * 2**0.5 * by_replicate.sem())
    assert row.upper - row.lower == pytest.approx(np.ptp(by_replicate.quantile([0.025, 0.975])), rel=0.3)


def test_a_fits_covariates_are_asked_for_and_sir_gives_the_uncertainty():
    fixed = "CL ~ log(Wt / 70)"
    model = pn.Model("DV ~ cp", ORAL, fixed=fixed, random="CL ~ 1", transform="log", start={"CL": 3, "V": 30})
    fit = pn.fit(model, pn.datasets.load("theoph", events=True))
    design = pn.regimen(300, [12], **STEADY)
    with pytest.raises(pn.DataError, match="The model uses Wt, which the regimen lacks"):
        pn.attainment(fit, design, "trough > 5")
    resampled = pn.sir(fit, 50, seed=1)
    by_result, by_table = (
        pn.attainment(fit, design.assign(Wt=70), "trough > 5", uncertainty=draws, n=10)
        for draws in (resampled, resampled.draws())
    )
    pd.testing.assert_frame_equal(by_result, by_table)


def test_a_regimen_need_not_name_an_endpoint():
    model = PUBLISHED.update(formula={1: "DV ~ cp", 2: "DV ~ 100 - 2 * cp"}, endpoint="DVID")
    table = pn.attainment(model, pn.regimen(1000, [12], **STEADY), "trough < 80", endpoint=2)
    assert table.probability.item() == pytest.approx(trough_above(10, 1000, 12), abs=ERROR)


def test_subjects_without_a_steady_state_are_above_any_target():
    with pytest.warns(pn.DataWarning, match="19% of subjects eliminate less"):
        table = pn.attainment(SATURABLE, pn.regimen(16 * 12, [12], duration=12, **STEADY), "trough > 20")
    assert table.probability.item() == pytest.approx(stats.norm.cdf(np.log(16 * 24 / 20 / 20) / 0.25), abs=ERROR)


def test_occasions_mixtures_and_system_noise_all_count():
    design = pn.regimen(1000, [0, 12], **STEADY)
    occasions = PUBLISHED.update(random={"ID": "CL ~ 1", "OCC": "CL ~ 1"}, start={"sd(CL | OCC)": 0.4})
    assert pn.attainment(occasions, design.assign(OCC=1), "auc > 200").probability.item() == pytest.approx(
        below(5, 0.5), abs=0.01
    )
    assert pn.attainment(occasions, design, "auc > 200").probability.item() == pytest.approx(below(5, 0.5), abs=0.01)
    mixture = PUBLISHED.update(mixture={"fast": 0.7, "slow": 0.3}, fixed="CL ~ MIX", start={"CL.MIX[T.slow]": -0.5})
    expected = 0.7 * below(4) + 0.3 * below(4 * np.exp(0.5))
    assert pn.attainment(mixture, design, "auc > 250").probability.item() == pytest.approx(expected, abs=ERROR)
    noisy = pn.Model("DV ~ x", "d/dt(x) = -0.1 * x\ndiffusion(x) = s", start={"s": 100})
    expected = stats.norm.sf(300, 1000 / np.expm1(1.2), 100 / 0.2**0.5)
    assert pn.attainment(noisy, design, "trough > 300", subjects=8000).probability.item() == pytest.approx(
        expected, abs=0.015
    )


@pytest.mark.parametrize(
    ("target", "times", "message"),
    [
        ("trough", [12], "is no test"),
        ("through > 10", [12], "uses none of"),
        ("trough > MIC", [12], "nor a column"),
        ("auc > 400", [0, 24], "gives no dose when one is due at 12"),
        ("cmin > 5", [24], "gives no dose when one is due at 12"),
    ],
)
def test_refusals(target, times, message):
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        pn.attainment(PUBLISHED, pn.regimen(1000, times, **STEADY), target)
