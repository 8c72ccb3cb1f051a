"""A refit of the same data goes on from the earlier modes and curvature, to the optimum that a plain fit finds."""

import numpy as np
import pytest

import pynlmeode as pn
from tests.models import THEOPH, theoph

MODEL = THEOPH.update(error="combined")


@pytest.fixture(scope="module")
def fit():
    return pn.fit(MODEL, theoph())


@pytest.mark.parametrize(
    "changes",
    [
        {"fixed": "ka ~ log(Wt / 70)"},
        {"hold": {"ka": 1.0}},
        {"error": "additive"},
        {"random": pn.PdDiag("V + ka + CL ~ 1")},
        {"random": "ka + CL ~ 1"},
    ],
)
def test_it_ends_where_a_plain_fit_does(fit, changes):
    again = pn.refit(fit, **changes)
    plain = pn.fit(MODEL.update(**changes), fit.data)
    assert again.ofv == pytest.approx(plain.ofv, abs=1e-3)
    np.testing.assert_allclose(again.estimates["se"], plain.estimates["se"][again.estimates.index], rtol=0.01)


def test_it_takes_fewer_steps_than_on_a_copy_of_the_data_also_once_saved(fit, tmp_path):
    carried = pn.refit(fit, fixed="ka ~ log(Wt / 70)")
    assert carried.iterations < pn.refit(fit, fit.data.copy(), fixed="ka ~ log(Wt / 70)").iterations
    fit.save(tmp_path / "fit")
    assert pn.refit(pn.load(tmp_path / "fit"), fixed="ka ~ log(Wt / 70)").ofv == carried.ofv


def test_data_that_was_edited_in_place_is_read_again():
    fit = pn.fit(MODEL, theoph())
    fit.data["DV"] += 0.5
    assert pn.refit(fit).ofv == pytest.approx(pn.fit(MODEL, fit.data).ofv, abs=1e-3)
