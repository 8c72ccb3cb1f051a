"""The likelihood of times to events, against closed forms and SciPy's quadrature."""

from itertools import pairwise

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

import pynlmeode as pn
from pynlmeode.likelihood import evaluator
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.problem.problem import Problem

WEIBULL = "DV ~ Hazard(k / s * (t / s)^(k - 1))"
BOLUS = "cp = central / 10; d/dt(central) = -ke * central"


def rows(*records, columns=("TIME", "DV")):
    return pd.DataFrame(records, columns=list(columns)).assign(ID=1)


def objective(model, data):
    """-2 log-likelihood at the start. The subject is repeated, since a fit needs some data."""
    twice = pd.concat([data, data.assign(ID=2)], ignore_index=True)
    return pn.fit(model, twice, max_iter=0, covariance=None, rtol=1e-9, threads=1).ofv / 2


def test_each_code_has_its_own_likelihood():
    def cumulative(t):
        return (t / 8) ** 1.5

    data = rows((2, 0), (3, 1), (5, 2), (7, 1), (7, 1), (9, 0))
    log_hazards = np.log(1.5 / 8 * (np.array([3, 7, 7]) / 8) ** 0.5).sum()
    interval = cumulative(5) - cumulative(3)
    expected = log_hazards - (cumulative(9) - interval) + np.log(1 - np.exp(-interval))
    assert objective(pn.Model(WEIBULL, start={"k": 1.5, "s": 8}), data) == pytest.approx(-2 * expected, rel=1e-8)


@pytest.mark.parametrize("begin", [5, 30, 200])
@pytest.mark.parametrize(
    ("hazard", "equations"), [("exp(-k * t)", ""), ("x", "x(0) = 1; d/dt(x) = -k * x * (1 + 1e-300 * x)")]
)
def test_an_interval_with_a_minute_share_of_the_hazard(hazard, equations, begin):
    model = pn.Model(f"DV ~ Hazard({hazard})", equations, start={"k": 1})
    in_interval = np.exp(-begin) * -np.expm1(-10)
    expected = np.expm1(-begin) + np.log(-np.expm1(-in_interval))
    assert objective(model, rows((begin, 0), (begin + 10, 2))) == pytest.approx(-2 * expected, abs=1e-6)


@pytest.mark.parametrize("unit", [1e-6, 1, 1e7])
@pytest.mark.parametrize("shape", [0.2, 0.5, 1, 1.3, 4])
def test_weibull_and_its_derivatives_in_any_unit(shape, unit):
    time = np.array([0, 1e-25, 1e-3, 0.7, 3]) * unit
    data = pd.DataFrame({"ID": [1, 1, 1, 1, 2], "TIME": time, "DV": [0, 1, 1, 0, 0]})
    model = pn.Model(WEIBULL, start={"k": shape, "s": unit}, transform="log", random=pn.PdDiag("k + s ~ 1"))
    problem = Problem(model, data)
    theta = np.r_[np.log([shape, unit]), 1, 1]
    jets = Evaluator(problem, 2, Numerics(1e-9)).evaluate(theta)[1:, 0]

    # S = exp(-H), with H = exp(z) and z = k log(t / s). The directions are log k and log s.
    z = shape * np.log(time[1:] / unit)
    h = np.exp(z)
    first = {(0,): h * z, (1,): -shape * h}
    second = {(0, 0): h * z * (1 + z), (0, 1): -shape * h * (1 + z), (1, 1): shape**2 * h}
    expected = {(): np.ones(4)} | {key: -slope for key, slope in first.items()}
    expected |= {(a, b): first[a,] * first[b,] - curve for (a, b), curve in second.items()}
    for key, values in expected.items():
        np.testing.assert_allclose(jets[:, problem.basis(2).index[key]] / np.exp(-h), values, rtol=1e-6, atol=1e-8)


@pytest.mark.parametrize(
    ("hazard", "survival"),
    [
        ("a / 5 * (t / 5)^(a - 1) / (1 + (t / 5)^a)", stats.fisk(0.2, scale=5).sf),
        (
            "exp(-log(t)^2 / (2 * 25 * a)) / (t * sqrt(2 * pi * 25 * a) * pnorm(-log(t) / sqrt(25 * a)))",
            stats.lognorm(5**0.5).sf,
        ),
        ("exp(log(a) + (a - 1) * log(TIME)) + 0.1", lambda t: np.exp(-(t**0.2) - 0.1 * t)),
        ("a * (t + 1e-16)^(a - 1)", lambda t: np.exp(1e-16**0.2 - t**0.2)),
        (
            "ifelse(t < 3, a / sqrt(t), 0.5)",
            lambda t: np.exp(-0.4 * np.minimum(t, 3) ** 0.5 - 0.5 * np.maximum(t - 3, 0)),
        ),
        ("a * exp(-0.3 * t)", lambda t: np.exp(0.2 / 0.3 * np.expm1(-0.3 * t))),
        ("a * (1 + sin(40 * t))", lambda t: np.exp(-0.2 * (t + (1 - np.cos(40 * t)) / 40))),
        ("a", lambda t: np.exp(-0.2 * t)),
    ],
)
def test_prediction_is_the_survival(hazard, survival):
    times = np.array([0.5, 2, 10])
    predicted = pn.predict(pn.Model(f"DV ~ Hazard({hazard})", start={"a": 0.2}), pd.DataFrame({"TIME": times}))
    np.testing.assert_allclose(predicted, survival(times), rtol=1e-7)


def test_far_tails_stay_finite():
    model = pn.Model("DV ~ Hazard(2 * exp(a - 40 * t))", start={"a": -60})
    data = rows((1, 2), (30, 1))
    expected = np.log(0.05) - 60 + np.log(2) - 1260
    assert objective(model, data) == pytest.approx(-2 * expected, abs=1e-4)


@pytest.mark.parametrize(("first", "start"), [((4, 0, 0), 0), ((4, 0, 2), 4), ((-3, 0, 2), -3)])
def test_risk_starts_at_the_first_record_unless_that_is_the_endpoints(first, start):
    data = rows(first, (6, 1, 0), columns=("TIME", "DV", "EVID"))
    model = pn.Model("DV ~ Hazard(ifelse(t > 0, a / sqrt(t), a))", start={"a": 0.3})
    cumulative = 0.6 * (6**0.5 - max(start, 0) ** 0.5) - 0.3 * min(start, 0)
    assert objective(model, data) == pytest.approx(2 * (cumulative - np.log(0.3 / 6**0.5)), rel=1e-7)


def test_competing_risks_both_start_at_zero():
    model = pn.Model({1: "DV ~ Hazard(a)", 2: "DV ~ Hazard(b * t)"}, endpoint="DVID", start={"a": 0.3, "b": 0.1})
    data = rows((2, 0, 1), (5, 1, 2), (5, 2, 1), columns=("TIME", "DV", "DVID"))
    expected = -0.3 * 2 + np.log(1 - np.exp(-0.3 * 3)) + np.log(0.5) - 0.05 * 25
    assert objective(model, data) == pytest.approx(-2 * expected, rel=1e-8)


@pytest.mark.parametrize(
    ("how", "between"),
    [("next", lambda t: 1 + 0 * t), ("previous", lambda t: 0 * t), ("linear", lambda t: t / 4)],
)
@pytest.mark.parametrize("in_formula", [False, True])
def test_a_covariate_that_varies_in_time(how, between, in_formula):
    data = rows((0, 0, 0, 2), (4, 0, 1, 2), (6, 1, 1, 0), columns=("TIME", "DV", "X", "EVID"))
    if in_formula:
        arguments = {"formula": "DV ~ Hazard(exp(a))", "fixed": "a ~ X", "start": {"a": -1, "a.X": 0.5}}
    else:
        arguments = {"formula": "DV ~ Hazard(exp(a + b * X))", "start": {"a": -1, "b": 0.5}}
    cumulative = integrate.quad(lambda t: np.exp(-1 + 0.5 * between(t)), 0, 4)[0] + 2 * np.exp(-0.5)
    data = pd.concat([data, data.assign(ID=3)])
    fit = pn.fit(pn.Model(**arguments, interpolation={"X": how}), data, max_iter=0, covariance=None, rtol=1e-9)
    assert fit.ofv / 2 == pytest.approx(2 * (cumulative + 0.5), rel=1e-8)


def decay(t, dose_time, interval=np.inf):
    """The concentration from a dose of 100, at steady state if it has an interval."""
    return (t >= dose_time) * 10 * np.exp(-0.2 * np.maximum(t - dose_time, 0)) / (1 - np.exp(-0.2 * interval))


DOSING_COLUMNS = ("TIME", "EVID", "AMT", "SS", "II", "ADDL", "DV")
DOSINGS = {
    "steady state twice": (
        [(0, 1, 100, 1, 12, 0, 0), (9, 1, 100, 1, 6, 0, 0)],
        lambda t: decay(t, 0, 12) if t < 9 else decay(t, 9, 6),
    ),
    "added steady state": (
        [(0, 1, 100, 1, 12, 0, 0), (9, 1, 100, 2, 6, 0, 0)],
        lambda t: decay(t, 0, 12) + decay(t, 9, 6),
    ),
    "reset that cancels repeats": (
        [(0, 1, 100, 0, 4, 9, 0), (9, 3, 0, 0, 0, 0, 0)],
        lambda t: (t < 9) * (decay(t, 0) + decay(t, 4) + decay(t, 8)),
    ),
    "reset and dose": (
        [(0, 1, 100, 0, 0, 0, 0), (9, 4, 100, 0, 0, 0, 0)],
        lambda t: decay(t, 0) if t < 9 else decay(t, 9),
    ),
}


@pytest.mark.parametrize("dosing", DOSINGS)
@pytest.mark.parametrize(
    ("text", "hazard"),
    [
        ("a * cp", lambda t, cp: 0.02 * cp),
        ("a * t^-0.5 * exp(0.1 * cp)", lambda t, cp: 0.02 * t**-0.5 * np.exp(0.1 * cp)),
        ("a * (1 + (t > 5)) * (1 + (cp > 6))", lambda t, cp: 0.02 * (1 + (t > 5)) * (1 + (cp > 6))),
    ],
)
def test_risk_goes_on_across_steady_states_and_resets(dosing, text, hazard):
    doses, concentration = DOSINGS[dosing]
    data = rows(*doses, (3, 0, 0, 0, 0, 0, 0), (15, 0, 0, 0, 0, 0, 2), columns=DOSING_COLUMNS).sort_values("TIME")
    model = pn.Model(f"DV ~ Hazard({text})", BOLUS, start={"a": 0.02, "ke": 0.2})

    def cumulative(start, end):
        edges = [start, *(t for t in (4, 5, 8, 9) if start < t < end), end]
        pieces = pairwise(edges)
        return sum(integrate.quad(lambda t: hazard(t, concentration(t)), a, b, limit=200)[0] for a, b in pieces)

    expected = -cumulative(0, 3) + np.log(1 - np.exp(-cumulative(3, 15)))
    assert objective(model, data) == pytest.approx(-2 * expected, rel=1e-6)
    assert pn.predict(model, data).iloc[-1] == pytest.approx(np.exp(-cumulative(0, 15)), rel=1e-6)
    assert model.states == ("central",)


def test_a_reset_that_restarts_the_time_keeps_the_risk_so_far():
    records = [(0, 1, 100), (7, 2, 0), (0, 4, 100), (3, 0, 0)]
    model = pn.Model("DV ~ Hazard(a * cp + 0.1 / sqrt(t))", BOLUS, start={"a": 0.02, "ke": 0.2})
    cumulative = sum(1 - np.exp(-0.2 * t) + 0.2 * t**0.5 for t in (7, 3))
    predicted = pn.predict(model, rows(*records, columns=("TIME", "EVID", "AMT")))
    assert predicted.iloc[-1] == pytest.approx(np.exp(-cumulative), rel=1e-7)


def test_an_area_that_only_the_hazard_reads_has_no_steady_state():
    model = pn.Model("DV ~ Hazard(a * auc * exp(0.01 * t))", BOLUS + "; d/dt(auc) = cp", start={"a": 0.002, "ke": 0.2})
    data = rows((-5, 1, 100, 1, 12, 0, 0), (3, 0, 0, 0, 0, 0, 0), columns=DOSING_COLUMNS)

    def hazard(t):
        return 0.002 * (decay(-5, -5, 12) - decay(t, -5, 12)) / 0.2 * np.exp(0.01 * t)

    assert objective(model, data) == pytest.approx(2 * integrate.quad(hazard, -5, 3)[0], rel=1e-7)


@pytest.mark.parametrize("random", [None, "a ~ 1"])
@pytest.mark.parametrize(
    ("text", "hazard"),
    [
        ("a * exp(-0.3 * tad()) * dose() / 100", lambda t: 0.2 * np.exp(-0.3 * (t % 4))),
        ("a * (1 + t - previous(t, 0)) * cp", lambda t: 0.2 * (1 + t - 3 * (t > 3)) * (decay(t, 0, 4) + decay(t, 4))),
    ],
)
def test_a_hazard_that_looks_back(text, hazard, random):
    data = rows((0, 1, 100, 1, 4, 1, 0), (3, 0, 0, 0, 0, 0, 1), (7, 0, 0, 0, 0, 0, 1), columns=DOSING_COLUMNS)
    start = {"a": 0.2, "ke": 0.2} | ({"sd(a)": 1e-6} if random else {})
    model = pn.Model(f"DV ~ Hazard({text})", BOLUS, start=start, random=random)
    cumulative = sum(integrate.quad(hazard, a, b)[0] for a, b in pairwise([0, 3, 4, 7]))
    assert objective(model, data) == pytest.approx(2 * (cumulative - np.log(hazard(3) * hazard(7))), rel=1e-6)


def test_no_dose_can_enter_the_cumulative_hazard():
    model = pn.Model("DV ~ Hazard(a * cp)", BOLUS, start={"a": 0.02, "ke": 0.2})
    with pytest.raises(pn.DataError, match="CMT"):
        pn.predict(model, rows((0, 100, 2), (1, 0, 1), columns=("TIME", "AMT", "CMT")))


def test_quadrature_on_a_joint_model_with_a_random_lag():
    """One random effect, so that SciPy can integrate over it."""
    model = pn.Model(
        {1: "DV ~ cp", 2: "DV ~ Hazard(a * t^-0.4 * exp(0.15 * cp))"},
        BOLUS + "; alag(central) = 5 * ke",
        endpoint="DVID",
        random="ke ~ 1",
        transform="log",
        start={"a": 0.05, "ke": 0.2, "sd(ke)": 0.1, "sigma[1]": 0.8},
    )
    records = [(0, 100, 1, 0), (4, 0, 1, 5.0), (5, 0, 2, 1), (8, 0, 1, 2.9), (12, 0, 2, 0)]

    def joint(eta):
        ke = 0.2 * np.exp(eta)

        def cp(t):
            return (t > 5 * ke) * 10 * np.exp(-ke * (t - 5 * ke))

        def hazard(t):
            return 0.05 * t**-0.4 * np.exp(0.15 * cp(t))

        cumulative = integrate.quad(hazard, 0, 5 * ke)[0] + integrate.quad(hazard, 5 * ke, 12)[0]
        samples = stats.norm.pdf([5.0, 2.9], [cp(4), cp(8)], 0.8).prod()
        return samples * hazard(5) * np.exp(-cumulative) * stats.norm.pdf(eta, 0, 0.1)

    one = rows(*records, columns=("TIME", "AMT", "DVID", "DV"))
    data = pd.concat([one, one.assign(ID=2)])
    exact = pn.fit(model, data, "agq", max_iter=0, covariance=None, points=11, rtol=1e-9)
    assert exact.llf / 2 == pytest.approx(np.log(integrate.quad(joint, -0.7, 0.7)[0]), abs=1e-6)

    mode = optimize.minimize_scalar(lambda eta: -np.log(joint(eta)), (-0.1, 0.1))
    curvature = (-np.log(joint(mode.x + 1e-3) * joint(mode.x - 1e-3)) - 2 * mode.fun) / 1e-6
    laplace = pn.fit(model, data, max_iter=0, covariance=None, rtol=1e-9)
    assert laplace.llf / 2 == pytest.approx(-mode.fun + 0.5 * np.log(2 * np.pi / curvature), abs=1e-4)


def test_subjects_may_share_a_frailty():
    data = pd.DataFrame({"SITE": [1, 1, 2, 2], "ID": [1, 2, 3, 4], "TIME": [5, 2, 3, 4], "DV": [1, 0, 1, 1]})
    model = pn.Model("DV ~ Hazard(a)", random="a ~ 1", groups="SITE", transform="log", start={"a": 0.2, "sd(a)": 0.5})

    def site(events, exposure):
        def joint(eta):
            return (0.2 * np.exp(eta)) ** events * np.exp(-0.2 * np.exp(eta) * exposure) * stats.norm.pdf(eta, 0, 0.5)

        return np.log(integrate.quad(joint, -5, 5)[0])

    fit = pn.fit(model, data, "agq", max_iter=0, covariance=None, points=15)
    assert fit.llf == pytest.approx(site(1, 7) + site(2, 7), abs=1e-6)


@pytest.mark.parametrize(
    ("hazard", "is_frailty"),
    [
        ("a * cp / (1 + b * cp)", True),
        ("b * t^(b - 1) * exp(0.1 * cp - a) / a", True),
        ("exp(log(a) + b * cp)", True),
        ("a + b * cp", False),
        ("exp(-a * t) * b * cp", False),
    ],
)
def test_states_that_are_kept_give_what_solving_again_does(hazard, is_frailty, monkeypatch):
    start = {"a": 0.1, "b": 0.6, "ke": 0.2}
    model = pn.Model(f"DV ~ Hazard({hazard})", BOLUS, start=start, random="a ~ 1", transform="log")
    one = rows((0, 1, 100, 1, 12, 0, 0), (3, 0, 0, 0, 0, 0, 1), (9, 0, 0, 0, 0, 0, 2), columns=DOSING_COLUMNS)
    problem = Problem(model, pd.concat([one, one[:2].assign(ID=2)]))
    assert (evaluator.factored(problem.dynamics, 1) is not None) == is_frailty
    numerics = Numerics(1e-10)
    kept = Evaluator(problem, 2, numerics)
    borrowing = Evaluator(problem, 1, numerics, copies=2, lender=kept)
    monkeypatch.setattr(evaluator, "factored", lambda dynamics, n_random: None)
    whole = Evaluator(problem, 2, numerics)
    theta = np.log([0.1, 0.6, 0.2, 2])
    for step in (0, [0.3, 0, 0, 0], [0, 0.1, 0, 0], [0, 0, 0.1, 0]):
        eta = np.array([[0.5], [-1]]) + np.sum(step)
        other = whole.evaluate(theta, eta).copy()
        expected = whole.evaluate(theta + step, eta)
        np.testing.assert_allclose(kept.evaluate(theta + step, eta), expected, rtol=1e-7, atol=1e-9)
        found = borrowing.evaluate(np.array([theta, theta + step]), np.tile(eta, (2, 1)))
        np.testing.assert_allclose(found, np.concatenate([other, expected])[:, :, :4], rtol=1e-7, atol=1e-9)


@pytest.mark.parametrize("shape", [0.2, 3.0])
def test_a_fit_is_scipys(shape):
    times = stats.weibull_min(shape, scale=40).rvs(150, random_state=1)
    data = pd.DataFrame({"ID": range(150), "TIME": np.minimum(times, 60), "STATUS": 1 * (times >= 60)})
    model = pn.Model("1 - STATUS ~ Hazard(k / s * (t / s)^(k - 1))", start={"k": 1, "s": 10}, transform="log")
    fit = pn.fit(model, data, threads=1)
    k, _, s = stats.weibull_min.fit(stats.CensoredData.right_censored(data.TIME, data.STATUS), floc=0)
    assert not fit.messages
    assert np.all(np.abs(fit.estimates.estimate - [k, s]) < 0.01 * fit.estimates.se)
    np.testing.assert_allclose(
        fit.predict(),
        stats.weibull_min(*fit.estimates.estimate[["k"]], scale=fit.estimates.estimate["s"]).sf(data.TIME),
        rtol=1e-5,
    )


@pytest.mark.parametrize(
    ("hazard", "records", "error", "message"),
    [
        ("a", [(1, 0), (2, 3)], pn.DataError, r"must be 0 \(no event\), 1 .* but is 3 at rows? 1"),
        ("a", [(1, 0), (2, 0.5)], pn.DataError, "but is 0.5 at rows? 1"),
        ("a * (3 - t)", [(1, 0), (4, 0)], pn.ModelError, "rows? 1.*the hazard is negative"),
        ("a * ((t - 2)^2 - 0.5)", [(1, 0), (9, 1)], pn.ModelError, "rows? 1.*the hazard is negative"),
        ("-a", [(1, 0), (2, 0)], pn.ModelError, "rows? 0.*the hazard is negative"),
        ("a / t", [(1, 0), (2, 0)], pn.ModelError, "no finite integral"),
        ("a / sqrt(t)", [(0, 1), (2, 0)], pn.ModelError, "positive and finite, but is inf at rows? 0"),
        ("a * (t / 2)^(5 * a - 1)", [(0, 1), (2, 0)], pn.DataError, "event at time 0 at rows? 0"),
        ("a * t", [(0, 1), (2, 0)], pn.ModelError, "probability of zero at rows? 0"),
        ("a", [(1, 0), (1, 2)], pn.ModelError, "probability of zero at rows? 1"),
        ("a", [(2, 0), (1, 1)], pn.DataError, "TIME goes back"),
        ("a", [(-2, 0), (1, 1)], pn.DataError, "time is negative at rows? 0"),
    ],
)
def test_faults_name_their_row(hazard, records, error, message):
    with pytest.raises(error, match=message):
        objective(pn.Model(f"DV ~ Hazard({hazard})", start={"a": 0.2}), rows(*records))


def test_what_cannot_be_fitted_is_refused():
    model = pn.Model("DV ~ Hazard(a)", start={"a": 0.2})
    data = rows((1, 0), (2, 1), (3, 1))
    with pytest.raises(pn.DataError, match="has no ID"):
        pn.fit(model, data.drop(columns="ID"))
    with pytest.raises(pn.ModelError, match="other than the normal"):
        pn.fit(model, data, "focei")
    with pytest.raises(pn.ModelError, match="diffusion"):
        pn.Model("DV ~ Hazard(exp(x))", "d/dt(x) = -x; diffusion(x) = s", start={"s": 1})
