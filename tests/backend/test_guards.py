"""A guard that never switches leaves a fit as it is without it."""

import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode.problem.problem import Problem
from tests.models import theoph

ORAL = "d/dt(depot) = -ka * depot; d/dt(central) = ka * depot - CL / V * central; cp = central / V"


def model(mean, sd="0.5 + b * cp"):
    start = {"ka": 1.5, "CL": 3, "V": 30, "b": 0.1}
    random = pn.PdDiag("ka + CL + V ~ 1")
    return pn.Model(f"DV ~ Normal({mean}, {sd})", ORAL, start=start, random=random, transform="log")


@pytest.mark.parametrize(
    ("mean", "has_kink"),
    [
        ("ifelse(cp > 0, cp, 0)", False),
        ("abs(V * exp(-ka * TIME) * TIME)", False),
        ("min(cp, 5)", True),
        ("max(TIME - 1 / ka, 0)", True),
        ("abs(cp - CL)", True),
    ],
)
def test_only_a_test_that_can_switch_is_a_kink(mean, has_kink):
    system, _ = Problem(model(mean), theoph()).compile(1, "auto")
    assert bool(system.kinked) == has_kink


def test_a_guarded_model_has_the_fit_of_the_plain_one():
    plain = pn.fit(model("cp"), theoph())
    guarded = pn.fit(model("max(cp, 0)", "0.5 + abs(b * cp)"), theoph())
    assert guarded.method == plain.method
    pd.testing.assert_frame_equal(guarded.estimates, plain.estimates, rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("method", ["focei", "laplace"])
def test_a_cap_that_is_never_reached_leaves_the_standard_errors(method):
    plain = pn.fit(model("cp"), theoph(), method, covariance="hessian")
    capped = pn.fit(model("min(cp, 500)"), theoph(), method, covariance="hessian")
    pd.testing.assert_series_equal(capped.estimates["se"], plain.estimates["se"], rtol=0.02)
