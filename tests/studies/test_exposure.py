"""Regimens and measures of exposure, against the closed forms of a one-compartment model."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from tests.studies.designs import BOLUS

K = 0.2  # CL / V, with V = 10


def typical(design):
    return pn.simulate(BOLUS, design, error=False, random=False)


def test_repeated_doses_add_up_and_tied_samples_are_troughs():
    found = typical(pn.regimen(100, [0, 6, 12, 13], every=6, count=3))["DV"].dropna()
    decay = np.exp(-6 * K)
    np.testing.assert_allclose(found, [10, 10 * decay, 10 * (decay + decay**2), 10 * (1 + decay + decay**2) / np.e**K])


def test_a_loading_dose_an_infusion_and_doses_by_weight():
    design = pn.regimen([2, 1], [3], at=[0, 1], duration=[0, 4], into="central", per="WT", subjects=2, WT=[50, 100])
    expected = 2 / 10 * np.exp(-3 * K) + 0.25 / 2 * (1 - np.exp(-2 * K))
    np.testing.assert_allclose(typical(design)["DV"].dropna(), [50 * expected, 100 * expected])


def test_an_infusion_lasts_as_long_as_asked_whatever_the_bioavailability():
    model = pn.Model("DV ~ x", "d/dt(x) = 0\nf(x) = F", start={"F": 0.5, "sigma": 1})
    design = pn.regimen(8, [1, 2, 4, 5], duration=4)
    assert pn.predict(model, design).dropna().tolist() == pytest.approx([1, 2, 4, 4])
    patient = pn.fit(model, design.assign(DV=[np.nan, 1.1, 1.9, 4.2, 3.9]), max_iter=0).individualize(design[:1])
    assert patient.predict([3, 6], output=["x"])["x"].tolist() == pytest.approx([3, 4])


def test_a_table_of_subjects_and_several_endpoints():
    people = pd.DataFrame({"ID": ["b", "a"], "SEX": ["f", "m"]})
    design = pn.regimen(5, [1, 2], subjects=people, endpoints=[1, 2])
    assert design["ID"].tolist() == ["b"] * 5 + ["a"] * 5
    assert design["SEX"].tolist() == ["f"] * 5 + ["m"] * 5
    assert design[["TIME", "DVID"]][1:5].to_numpy().tolist() == [[1, 1], [1, 2], [2, 1], [2, 2]]


def test_at_steady_state_each_subjects_auc_is_dose_over_clearance():
    design = pn.regimen(100, [0, 1, 5, 12], every=12, steady_state=True, subjects=3)
    simulated = pn.simulate(BOLUS, design, 2, 1, error=False, output=["CL", "V"])
    found, own = pn.exposure(simulated, method="log-down"), simulated.groupby(["SIM", "ID"])[["CL", "V"]].last()
    decay = np.exp(-12 * own["CL"] / own["V"])
    assert found.index.equals(own.index)
    np.testing.assert_allclose(found["auc"], 100 / own["CL"], rtol=1e-6)
    np.testing.assert_allclose(found["cmax"], 100 / own["V"] / (1 - decay), rtol=1e-6)
    np.testing.assert_allclose(found["trough"], found["cmax"] * decay, rtol=1e-6)


def test_observed_exposure_matches_numpy():
    data = pn.datasets.load("theoph")
    found, late = pn.exposure(data), pn.exposure(data, interval=(3, 13))
    for subject, own in data.groupby("Subject"):
        t, c = own["Time"].to_numpy(), own["conc"].to_numpy()
        expected = [c.max(), t[c.argmax()], np.trapezoid(c, t), c[-1], c.min(), len(c)]
        assert found.loc[subject].tolist() == pytest.approx(expected)
        inside = (t >= 3) & (t <= 13)
        assert late.loc[subject, "auc"] == pytest.approx(np.trapezoid(c[inside], t[inside]))


def test_censored_values_are_zero_and_no_subject_is_dropped():
    data = pd.DataFrame({"ID": [1, 1, 1, 2], "TIME": [0, 1, 2, 9], "DV": [1, 4, 1, 3], "CENS": [1, 0, 1, 0]})
    found = pn.exposure(data, interval=(0, 2))
    assert found.loc[1, "auc"] == 4
    assert found["samples"].tolist() == [3, 0]


def test_periods_and_compartments_are_not_mixed():
    data = pd.DataFrame({"ID": 1, "TIME": [0, 1, 0, 1], "DV": [1, 3, 2, 6], "OCC": [1, 1, 2, 2]})
    with pytest.raises(pn.DataError, match="goes back"):
        pn.exposure(data)
    with pytest.raises(pn.DataError, match='by="CMT"'):
        pn.exposure(data.rename(columns={"OCC": "CMT"}).sort_values("TIME"))
    assert pn.exposure(data, by="OCC")["auc"].tolist() == [2, 4]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"count": 3}, "need every="),
        ({"every": 12}, "needs count="),
        ({"amount": -1}, "not negative"),
        ({"amount": [1, 2], "at": [0, 1, 2]}, "one length"),
        ({"rate": 1, "duration": 1}, "not both"),
        ({"per": "WT"}, "not a covariate"),
        ({"ii": 12}, "column of the records"),
        ({"subjects": 3, "WT": [1, 2]}, "each of the 3"),
    ],
)
def test_a_bad_regimen_is_refused(options, message):
    with pytest.raises(pn.DataError, match=message):
        pn.regimen(**({"amount": 1, "times": [1]} | options))
