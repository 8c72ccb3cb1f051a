"""Labels and units are given once, change no number, and go wherever the model goes."""

import pickle

import pytest

import pynlmeode as pn
from pynlmeode.model.labels import describe_response
from pynlmeode.results.descriptions import descriptions
from tests.models import THEOPH, lines, theoph

LABELLED = THEOPH.update(labels={"CL": "Clearance", "DV": "Theophylline"}, units={"CL": "L/h", "V": "L", "DV": "mg/L"})


def units_of(fit):
    return {name: one.unit for name, one in descriptions(fit.problem.parameters).items() if one.unit}


def test_they_reach_the_summary_and_are_saved(tmp_path):
    fit = pn.fit(LABELLED, theoph())
    assert fit.ofv == pn.fit(THEOPH, theoph()).ofv
    fit.save(tmp_path / "a.fit")
    for one in (fit, pn.load(tmp_path / "a.fit"), pickle.loads(pickle.dumps(fit)), pn.refit(fit, fixed="CL ~ Wt")):
        assert all(row in str(one.summary()) for row in ("CL: Clearance (L/h)", "V (L)", "sigma (mg/L)"))
        assert one.model.units == LABELLED.units


@pytest.mark.parametrize(
    ("changes", "implied"),
    [
        ({}, {"sigma": "mg/L"}),
        ({"error": "combined", "fixed": "CL ~ I(Wt - 70)"}, {"sigma.add": "mg/L"}),
        ({"error": "proportional", "transform": {"*": "log", "V": "identity"}}, {"sd(V)": "L"}),
        ({"formula": "log(DV) ~ log(cp)"}, {}),
    ],
)
def test_a_unit_goes_only_to_what_is_measured_in_it(changes, implied):
    fit = pn.fit(LABELLED.update(**changes), theoph().query("TIME > 0 or AMT > 0"), max_iter=0)
    assert units_of(fit) == {"CL": "L/h", "V": "L"} | implied


def test_a_linear_coefficient_does_not_take_its_columns_unit():
    fit = pn.lme("y ~ x", lines(), random="~ 1 | ID", units={"y": "mm", "x": "years"})
    assert units_of(fit) == dict.fromkeys(["(Intercept)", "sd((Intercept))", "sigma"], "mm")


def test_update_merges_them_by_name():
    assert LABELLED.update(units={"V": None, "ka": "1/h"}).units == {"CL": "L/h", "DV": "mg/L", "ka": "1/h"}
    assert not LABELLED.update(labels=None).labels


def test_two_models_that_are_joined_keep_their_own_responses():
    from pynlmeode.studies.sequential.pair import Pair

    effect = pn.Model("DV ~ E0 * cp", start={"E0": 1}, units={"DV": "%"})
    joint = Pair(LABELLED, effect, None, None, (1, 2)).model(with_pk_rows=True)
    assert [describe_response(joint, k).caption for k in (0, 1)] == ["Theophylline (mg/L)", "DV (%)"]


@pytest.mark.parametrize("units", ["mg", {1: "mg"}, {"CL": 3}])
def test_anything_but_text_by_name_is_refused(units):
    with pytest.raises(pn.ModelError, match=r"units .*L/h"):
        THEOPH.update(units=units)
