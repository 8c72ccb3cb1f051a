"""Profile intervals against closed forms, also where the profile is far from a parabola."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import pynlmeode as pn
from pynlmeode.estimators.profiling import _crossing, _Point
from tests.models import THEOPH, theoph

CUT = stats.chi2.ppf(0.95, 1)
GROUPS = 8
SIZE = 4


def test_profile_intervals_of_a_normal_sample():
    y = np.random.default_rng(0).normal(4, 2, 15)
    limits, cut = pn.profile(pn.fit(pn.Model("y ~ a", start={"a": 1}), pd.DataFrame({"y": y}))), stats.chi2.ppf(0.95, 1)
    half = y.std() * math.sqrt(math.expm1(cut / 15))
    assert limits.loc["a", ["lower", "upper"]].tolist() == pytest.approx([y.mean() - half, y.mean() + half], abs=2e-3)
    ratios = limits.loc["sigma", ["lower", "upper"]] / y.std()
    assert (15 * (2 * np.log(ratios) + ratios**-2 - 1)).tolist() == pytest.approx([cut, cut], abs=0.01)


def test_profile_of_every_kind_of_parameter():
    fit = pn.fit(THEOPH.update(random=pn.PdBlocked(["ka + CL ~ 1", "V ~ 1"])), theoph())
    for name, row in pn.profile(fit, ["log(CL)", "sd(V)", "cor(CL, ka)"], 0.9).iterrows():
        for side in ("lower", "upper"):
            assert pn.refit(fit, hold={name: row[side]}).ofv - fit.ofv == pytest.approx(2.7055, abs=0.01)


def one_way(between, unit=1.0):
    """Balanced groups whose means have this sum of squares, where that within them is GROUPS * (SIZE - 1)."""
    rng = np.random.default_rng(0)
    within = rng.normal(size=(GROUPS, SIZE))
    within -= within.mean(axis=1, keepdims=True)
    means = stats.zscore(rng.normal(size=GROUPS)) * math.sqrt(between / (GROUPS * SIZE))
    y = means[:, None] + within * math.sqrt(GROUPS * (SIZE - 1) / np.sum(within**2))
    data = pd.DataFrame({"ID": np.repeat(range(GROUPS), SIZE), "y": unit * y.ravel()})
    return pn.fit(pn.Model("y ~ a", random="a ~ 1", start={"a": 0.1 * unit}), data)


def rise_in_one_way(sd, between):
    def objective(sigma, sd):
        of_mean = sigma**2 + SIZE * sd**2
        return GROUPS * (SIZE - 1) * (np.log(sigma**2) + sigma**-2) + GROUPS * np.log(of_mean) + between / of_mean

    least = optimize.minimize(lambda x: objective(*x), [1.0, 0.5], tol=1e-10).fun
    return optimize.minimize_scalar(objective, bounds=(0.1, 10), args=(sd,)).fun - least


@pytest.mark.parametrize("between", [24.5, 25, 26, 28, 32])
def test_a_profile_that_levels_off_just_past_the_cut_has_a_limit(between):
    assert rise_in_one_way(0, between) > CUT
    lower = pn.profile(one_way(between), "sd(a)").at["sd(a)", "lower"]
    assert rise_in_one_way(lower, between) == pytest.approx(CUT, abs=0.01)


def test_one_that_levels_off_just_short_of_it_has_none():
    assert 3 < rise_in_one_way(0, 22.8) < CUT
    assert pn.profile(one_way(22.8), "sd(a)").at["sd(a)", "lower"] == 0


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
@pytest.mark.parametrize("unit", [1e-6, 1e-3, 1, 1e3, 1e6])
def test_an_sd_that_is_estimated_at_zero_has_an_upper_limit_in_any_units(unit):
    upper = pn.profile(one_way(3, unit), "sd(a)").at["sd(a)", "upper"]
    assert rise_in_one_way(upper / unit, 3) == pytest.approx(CUT, abs=0.01)


def test_a_curve_that_may_be_straight_has_no_upper_limits():
    x = np.tile([1.0, 2, 3, 4], 3)
    y = 10 * x / (12 + x) + np.random.default_rng(3).normal(0, 0.3, len(x))
    model = pn.Model("y ~ Emax * x / (EC50 + x)", transform="log", start={"Emax": 10, "EC50": 10})
    fit = pn.fit(model, pd.DataFrame({"x": x, "y": y}))
    of_line = len(y) * (1 + np.log(np.mean((y - x * (x @ y) / (x @ x)) ** 2)))
    assert 0 < of_line - fit.ofv < CUT
    assert pn.profile(fit, ["Emax", "EC50"])["upper"].tolist() == [np.inf, np.inf]


def test_a_fit_that_misses_the_valley_from_afar_sets_no_limit():
    def point_at(distance, near):
        return _Point(distance, distance, distance / 10 if distance - near.distance < 3 else 50.0, None)

    assert _crossing(point_at, _Point(0, 0, 0, None), 4.0, 100.0, 1.0, 1e-3).distance == pytest.approx(10, abs=0.01)


def test_a_true_jump_is_the_limit():
    def point_at(distance, near):
        return _Point(distance, distance, distance / 10 + 5 * (distance > 3), None)

    assert _crossing(point_at, _Point(0, 0, 0, None), 1.0, 100.0, 1.0, 1e-3).distance == pytest.approx(3, abs=0.001)


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
@pytest.mark.parametrize("seed", [0, 3, 10, 12])
def test_a_compartment_that_is_not_needed_has_no_limits(seed):
    """With no flow the volume does not matter, nor the flow with no volume. So no value is worse than neither."""
    one, two = (pn.library.oral() + pn.library.compartments(n) + pn.library.linear_elimination() for n in (1, 2))
    start = {"ka": 1.2, "CL": 5, "V": 30, "sd(CL)": 0.3, "sd(V)": 0.25, "sigma": 0.15}
    model = pn.Model("DV ~ cp", one, random=pn.PdDiag("CL + V ~ 1"), transform="log", error="proportional", start=start)
    data = pn.simulate(model, pn.regimen(100, [0.5, 1, 2, 4, 8, 24], subjects=12), seed=seed)
    larger = pn.fit(model.update(equations=two), data)
    assert pn.fit(model, data).ofv - larger.ofv < CUT
    assert pn.profile(larger, ["VP", "Q"])[["lower", "upper"]].to_numpy().tolist() == 2 * [[0, np.inf]]
