"""The structure search on simulated studies. tests/benchmarks/model_building.py has more of them."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode import library
from tests.benchmarks.model_building import simulated
from tests.models import theoph

SMALL = {"compartments": [1, 2], "elimination": "linear"}


@pytest.fixture(scope="module")
def study():
    return simulated(("first-order", 2, "linear"), seed=1, subjects=20)


@pytest.fixture(scope="module")
def found(study):
    return pn.search.structure(study, absorption=["iv", "first-order", "lag"], **SMALL)


def test_the_true_model_is_first_with_the_objective_of_a_plain_fit(study, found):
    first = found.ranking.loc[1]
    assert first.iloc[:3].tolist() == ["first-order", 2, "linear"]
    varying = first["random"].split(", ")
    assert {"ka", "V", "CL"} <= set(varying)
    equations = library.oral() + library.compartments(2) + library.linear_elimination()
    model = pn.Model(
        "DV ~ cp", equations, random=pn.PdDiag(" + ".join(varying) + " ~ 1"), transform="log", error=first["error"]
    )
    plain = pn.fit(model, study)
    assert found.best.ofv == first["ofv"] == pytest.approx(plain.ofv, abs=1e-3)
    assert first["bic"] == pytest.approx(plain.bic - len(varying) * np.log(plain.nobs / 20), abs=1e-3)
    assert found.ranking["bic"].is_monotonic_increasing
    assert found.fit(2).ofv == found.ranking.loc[2, "ofv"]


def test_unsound_fits_are_set_aside_with_the_reason(found):
    assert found.set_aside["reason"].str.len().gt(0).all()
    assert found.set_aside["reason"].str.contains("At zero: sd").any()
    for rank in found.ranking.index:
        assert found.fit(rank).estimates["se"].notna().all()


def test_a_checkpoint_gives_the_same_ranking(study, tmp_path):
    options = {"absorption": "first-order", "compartments": 1, "elimination": "linear", "checkpoint": tmp_path}
    first = pn.search.structure(study, **options)
    for path in sorted(tmp_path.glob("fit-*"))[::3]:
        path.unlink()
    again = pn.search.structure(study, **options)
    pd.testing.assert_frame_equal(again.ranking, first.ranking, check_exact=True)
    assert again.best.ofv == first.best.ofv


def test_zero_order_absorption_needs_no_rate_column():
    data = simulated(("zero-order", 1, "linear"), seed=1, subjects=12)
    options = {"absorption": ["first-order", "zero-order", "transit"], "compartments": 1, "elimination": "linear"}
    best = pn.search.structure(data, **options).best
    assert best.estimates.loc["D0", "estimate"] == pytest.approx(2.5, rel=0.1)
    pd.testing.assert_series_equal(best.predict(data, level=0), best.predict(level=0))


def test_two_routes_give_a_bioavailability():
    model = pn.Model(
        "DV ~ cp",
        library.oral(bioavailability=True) + library.compartments(1) + library.linear_elimination(),
        random=pn.PdDiag("CL + V ~ 1"),
        transform="log",
        error="proportional",
        start={"ka": 1, "F": 0.6, "CL": 4, "V": 40, "sd(CL)": 0.2, "sd(V)": 0.2, "sigma": 0.1},
    )
    design = pn.regimen(100, [0.25, 0.5, 1, 2, 4, 8, 24], subjects=20)
    design["CMT"] = np.where(design["EVID"] == 1, 1 + design["ID"] % 2, 2)
    found = pn.search.structure(pn.simulate(model, design, seed=1), absorption="first-order", **SMALL)
    assert found.best.estimates.loc["F", "estimate"] == pytest.approx(0.6, rel=0.2)


def test_other_column_names_censoring_and_zeros_before_the_dose():
    options = {"absorption": "first-order", "compartments": 1, "elimination": "linear"}
    data = theoph().rename(columns={"DV": "conc", "TIME": "hours"})
    options |= {"response": "conc", "columns": {"TIME": "hours"}}
    assert pn.search.structure(data, lloq=1, error="additive", **options).best.method == "laplace"
    data.loc[data["hours"] == 0, "conc"] = 0
    with pytest.warns(pn.DataWarning, match="zero before any drug"):
        assert pn.search.structure(data, **options).best.nobs == 120


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({}, {"absorption": "oral"}, "first-order"),
        ({}, {"compartment": 2}, "Did you mean 'compartments'"),
        ({}, {"response": "CONC"}, "no response column"),
        ({"RATE": lambda data: data["AMT"]}, {"absorption": "lag"}, "does not suit"),
        ({"DV": lambda data: np.log(data["DV"].clip(0.01))}, {}, "logarithms"),
        ({"CMT": 2}, {}, "Renumber"),
        ({"AMT": 0, "EVID": 0}, {}, "needs doses"),
    ],
)
@pytest.mark.filterwarnings("ignore::pynlmeode.DataWarning")
def test_mistakes_are_named(study, change, options, message):
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        pn.search.structure(study.assign(**change), **options)


def test_several_endpoints_get_a_remedy_that_the_search_takes():
    data = pn.datasets.load("degarelix")
    with pytest.raises(pn.DataError, match=r"differ in DVID.*one kind of concentration\. Set MDV to 1"):
        pn.search.structure(data)
    only_drug = data.assign(MDV=((data["DVID"] != 1) | data["DV"].isna()).astype(int))
    found = pn.search.structure(only_drug, compartments=1, elimination="linear", error="proportional", n_jobs=1)
    assert found.best.nobs == (only_drug["MDV"] == 0).sum()
