"""Reaching the optimum, and saying so when a fit has not or is ill-determined."""

import warnings

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pynlmeode as pn
from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.diagnosis import diagnose
from pynlmeode.problem.problem import Problem
from tests.benchmarks.designs import study
from tests.models import ORAL, THEOPH, lines, records, theoph


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_a_fit_cut_short_says_so(method):
    with pytest.warns(pn.ConvergenceWarning, match="not converged.*max_iter = 1"):
        fit = pn.fit(THEOPH, theoph(), method, max_iter=1)
    assert not fit.converged
    assert "NOT CONVERGED" in str(fit.summary())


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_a_variance_comes_back_from_zero(method):
    reference = pn.fit(THEOPH, theoph(), method)
    assert pn.fit(THEOPH.update(start={"sd(ka)": 1e-7}), theoph(), method).ofv == pytest.approx(reference.ofv, abs=1e-3)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_boundaries_are_flagged(method):
    data = lines(slope_sd=0)
    data["y"] -= data.groupby("ID").y.transform(lambda y: np.polyfit(range(6), y, 1)[0] * (np.arange(6) - 2.5))
    with pytest.warns(pn.ConvergenceWarning, match=r"At zero: sd\(b\)"):
        fit = pn.fit(pn.Model("y ~ a + b * x", random=pn.PdDiag("a + b ~ 1")), data, method)
    assert fit.converged
    assert fit.estimates["se"].isna().tolist() == [False, False, False, True, False]
    assert fit.estimate.at_zero == ("sd(b)",)
    assert (fit.random_effects["ID"].abs().max() > 0).tolist() == [True, False]
    assert not fit.table("eta(b)")["eta(b)"].any() and fit.coef()["b"].nunique() == 1
    assert fit.shrinkage["sd(b)"] == 1
    assert "transformed scale" not in str(fit.summary())
    data["y"] *= 1 + 0.2 * data.x
    with pytest.warns(pn.ConvergenceWarning, match=r"1 or -1: cor\(a, b\)"):
        pn.fit(pn.Model("y ~ a + b * x", random="a + b ~ 1"), data, method)


@pytest.mark.parametrize(
    ("name", "limits", "start"), [("ka", (0.5, 1.2), 1), ("sd(V)", (0.3, None), 0.4), ("sigma", (0, 0.5), 0.4)]
)
def test_a_bound_that_is_reached_acts_as_a_held_value(name, limits, start):
    with pytest.warns(pn.ConvergenceWarning, match="At a bound: " + name.replace("(", r"\(").replace(")", r"\)")):
        bounded = pn.fit(THEOPH.update(bounds={name: limits}, start={name: start}), theoph())
    held = pn.fit(THEOPH.update(hold={name: limits[1] or limits[0]}), theoph())
    assert bounded.converged
    pd.testing.assert_frame_equal(bounded.estimates, held.estimates, rtol=0.005)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_parameters_that_cannot_be_told_apart_are_named(method):
    with pytest.warns(pn.ConvergenceWarning, match="cannot tell CL, V and F apart"):
        fit = pn.fit(THEOPH.update(equations=ORAL + "f(depot) = F", start={"F": 0.9}), theoph(), method)
    assert fit.estimates["se"].isna().to_dict() == {name: name in ("CL", "V", "F") for name in fit.estimates.index}


@pytest.mark.parametrize("method", ["focei", "lb"])
@pytest.mark.parametrize(
    "changes", [{"hold": {"sd(CL)": 0.1}}, {"bounds": {"sd(V)": (None, 0.05)}}, {"hold": {"cor(CL, V)": 0.2}}]
)
@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_a_constrained_block_converges_even_where_it_is_singular(method, changes):
    fit = pn.fit(THEOPH.update(random="ka + CL + V ~ 1", **changes), theoph(), method)
    assert fit.converged
    for name, value in changes.get("hold", {}).items():
        cov = fit.cov_re["ID"]
        assert value == pytest.approx(cov.CL.CL**0.5 if "sd" in name else cov.CL.V / (cov.CL.CL * cov.V.V) ** 0.5)


def test_a_saddle_is_left():
    data = lines()
    fit = pn.fit(pn.Model("y ~ a + b^2 * x", random="a ~ 1", start={"a": 5.5, "b": 0}), data)
    assert fit.params["b"] ** 2 == pytest.approx(np.polyfit(data.x, data.y, 1)[0], rel=1e-4)


def test_the_flip_flop_twin_is_pointed_out():
    with pytest.warns(pn.ConvergenceWarning, match="Flip-flop"):
        pn.fit(THEOPH.update(random=pn.PdDiag("CL + V ~ 1"), start={"ka": 0.085, "V": 1.8}), theoph())


def test_a_better_mode_is_found_from_other_starts():
    model = pn.Model("y ~ k^3 - 3 * k", random="k ~ 1", start={"k": 0.3, "sd(k)": 2, "sigma": 0.1})
    fit = pn.fit(model, pd.DataFrame({"ID": [1], "y": [8.0]}), max_iter=0)
    assert 0.3 + fit.random_effects["ID"].iloc[0, 0] == pytest.approx(max(np.roots([1, 0, -3, -8]).real), abs=1e-3)


def test_multistart_leaves_a_local_optimum():
    x = np.linspace(0, 12, 80)
    data = pd.DataFrame({"x": x, "y": np.sin(1.9 * x) + 0.05 * np.cos(40 * x)})
    fit = pn.fit(pn.Model("y ~ sin(w * x)", start={"w": 1.2}, transform="log"), data, multistart=20)
    assert fit.estimates.at["w", "estimate"] == pytest.approx(1.9, abs=0.01)
    assert len(fit.estimate.attempts) > 10


@pytest.mark.parametrize(
    ("source", "start", "rate"),
    [
        (pn.library.oral(lag=True), {"ka": 1.2, "tlag": 0.7, "CL": 4, "V": 50}, 0),
        (pn.library.infusion("duration"), {"D0": 1.7, "CL": 10, "V": 30}, -2),
    ],
    ids=["lag", "duration"],
)
def test_random_effects_that_move_an_event_past_the_samples(source, start, rate):
    model = pn.Model(
        "DV ~ cp",
        source + pn.library.compartments(1) + pn.library.linear_elimination(),
        random=pn.PdDiag("+".join(start) + " ~ 1"),
        transform="log",
        error="combined",
        start=start | {f"sd({name})": 0.3 for name in start} | {"sigma.add": 0.02, "sigma.prop": 0.1},
    )
    design = pn.regimen(100, [0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 24, 48], subjects=30)
    data = pn.simulate(model, design.assign(RATE=rate * design.EVID), seed=3)
    fit = pn.fit(model.update(start=None), data, "focei")
    assert fit.converged
    assert fit.ofv < pn.fit(model, data, max_iter=0).ofv
    found = fit.estimates
    for name, value in (start | {"sigma.add": 0.02, "sigma.prop": 0.1}).items():
        assert abs(found.at[name, "estimate"] - value) < 3.5 * found.at[name, "se"]


def test_three_compartments_start_with_the_fast_peripheral_first():
    truth = {"CL": 5, "V": 10, "Q": 30, "VP": 20, "Q2": 5, "VP2": 100}
    model = pn.Model(
        "DV ~ cp",
        pn.library.infusion() + pn.library.compartments(3) + pn.library.linear_elimination(),
        random=pn.PdDiag("CL + V + Q ~ 1"),
        transform="log",
        error="proportional",
        start=truth | {"sd(CL)": 0.3, "sd(V)": 0.3, "sd(Q)": 0.3, "sigma": 0.1},
    )
    for seed in range(4):
        data = pn.simulate(model, pn.regimen(100, np.geomspace(0.05, 96, 14), subjects=30), seed=seed)
        unstarted = model.update(start=dict.fromkeys(model.start))
        assert pn.fit(unstarted, data).ofv == pytest.approx(pn.fit(model, data).ofv, abs=0.01)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_an_estimate_that_cannot_leave_its_start_is_flagged(method):
    model = pn.Model("y ~ a + b * min(x, top)", random="a ~ 1", start={"a": 3, "b": 1, "top": 1000})
    with pytest.warns(pn.ConvergenceWarning, match="does not determine top"):
        assert np.isnan(pn.fit(model, lines(), method).bse["top"])


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_a_step_to_where_the_solution_explodes_is_rejected(method):
    times = np.linspace(0, 1, 12)
    data = records(times=times, DV=1 / (1 - 0.97 * times) + 0.05 * (-1) ** np.arange(12))
    oracle = optimize.least_squares(lambda k: 1 / (1 - k * times) - data.DV, 0.96, bounds=(0, 0.999)).x[0]
    fit = pn.fit(pn.Model("DV ~ x", "d/dt(x) = k * x^2; x(0) = 1", start={"k": 0.5}), data, method)
    assert fit.params["k"] == pytest.approx(oracle, rel=1e-5)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_one_subject_cannot_show_variation_between_subjects(method):
    data = theoph().query("ID == 3")
    with pytest.warns(pn.ConvergenceWarning, match=r"At zero: sd\(CL\)"):
        fit = pn.fit(THEOPH.update(random="CL ~ 1"), data, method)
    assert dict(fit.params) == pytest.approx(dict(pn.fit(THEOPH.update(random=None), data).params), abs=1e-3)


def test_a_random_lag_with_censoring_reaches_one_optimum():
    truth = {"ka": 1, "CL": 1, "V": 10, "tlag": 0.8, "sigma.add": 0.1, "sigma.prop": 0.1}
    equations = pn.library.oral(lag=True) + pn.library.compartments(1) + pn.library.linear_elimination()
    start = truth | {f"sd({name})": 0.3 for name in ("ka", "CL", "V", "tlag")}
    random = pn.PdDiag("CL + V + ka + tlag ~ 1")
    model = pn.Model("DV ~ cp", equations, random=random, transform="log", error="combined", start=start, lloq=0.3)
    data = pn.simulate(model, pn.regimen(100, [0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 24], subjects=40), seed=3)
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        near, far = (pn.fit(model.update(start={k: f * v for k, v in start.items()}), data) for f in (1, 1.8))
    assert near.converged is True and far.converged is True
    assert (abs(near.estimates.estimate - far.estimates.estimate) < 0.5 * near.estimates.se).all()
    assert (abs(far.estimates.estimate - pd.Series(start)) / far.estimates.se < 3.5).all()


def test_an_alternation_without_a_fixed_point_says_so():
    """Three samples after one dose level: PNLS drives Km to zero."""
    model, data = study(times=np.array([1, 6, 20]))
    with pytest.warns(pn.ConvergenceWarning):
        fit = pn.fit(model, data, "lb")
    assert not fit.converged and "do not settle" in fit.messages[0]
    assert fit.estimate.status == "no fixed point"


def test_a_saddle_is_named_though_the_sandwich_looks_fine():
    model = pn.Model("y ~ a + b * x", start={"a": 1, "b": 1, "sigma": 1})
    parameters = Problem(model, pd.DataFrame({"x": [1, 2, 3], "y": [1.0, 2, 4]})).parameters
    plain = Coordinates(np.ones(3), np.zeros(3, bool), parameters.limits())
    found = diagnose(parameters, np.ones(3), plain, np.diag([50.0, -50, 50]), 50 * np.eye(3), np.eye(3), "sandwich")
    assert found.saddle and "saddle, not a minimum, in b" in found.messages[0]
    assert np.isnan(found.covariance[1, 1])
