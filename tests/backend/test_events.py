"""Event rules and solvers against the reference cases, closed forms and SciPy."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import quad, solve_ivp
from scipy.linalg import expm
from scipy.special import expit

import pynlmeode as pn
from pynlmeode.backend.solver import Solver
from tests.models import ORAL, evaluator_for, records, start_of
from tests.reference import population

SOLVERS = pytest.mark.parametrize("solver", ["auto", "explicit", "implicit"])
DECAY = "d/dt(x) = -k * x\n"


def amounts(text, data, solver="auto", formula="DV ~ x", start=None, **options):
    model = pn.Model(formula, text, start=start or ({"k": 0.1} if "k " in text else {}), **options)
    return pn.predict(model, data, solver=solver).dropna().to_numpy()


@SOLVERS
def test_dosing_cases(reference, solver):
    for case in reference.expected("dosing_cases"):
        pairs = [name.split("_") for name in case["parameters"] if "_" in name]
        text = ORAL + "".join(f"{kind}({state}) = {kind}_{state}\n" for kind, state in pairs)
        data = pd.DataFrame(case["records"])
        predicted = pn.predict(pn.Model("DV ~ cp", text, start=case["parameters"]), data, solver=solver)
        np.testing.assert_allclose(predicted[data.EVID == 0], case["expected"], rtol=1e-6, err_msg=case["name"])


@SOLVERS
@pytest.mark.parametrize(("rate", "lag"), [(0, 0), (0, 12), (0, 31), (2, 0), (2, 5), (100 / 12, 0), (20, 9), (3, 29)])
@pytest.mark.parametrize("loss", ["-k * x", "-k * x - 40 * x / (300 + x)"])
def test_steady_state_is_the_limit_of_many_doses(solver, rate, lag, loss):
    text, times = f"d/dt(x) = {loss}\nalag(x) = {lag}\nf(x) = 1.2", [0, 1, 6, 11.5, 12, 20, 50]
    steady = records({"TIME": 0, "AMT": 100, "RATE": rate, "II": 12, "SS": 1}, times=times)
    many = records({"TIME": -12 * 40, "AMT": 100, "RATE": rate, "II": 12, "ADDL": 40}, times=times)
    np.testing.assert_allclose(amounts(text, steady, solver), amounts(text, many), rtol=1e-6)


@SOLVERS
def test_steady_state_with_a_long_half_life_and_an_accumulator(solver):
    data = records({"TIME": 0, "AMT": 1, "II": 1, "SS": 1}, times=[1])
    assert amounts(DECAY, data, solver, start={"k": 1e-4}) == pytest.approx(1 / math.expm1(1e-4), rel=1e-6)
    assert amounts(DECAY + "d/dt(auc) = x", data, solver, "DV ~ auc") == pytest.approx(10, rel=1e-6)


@pytest.mark.parametrize("slope", ["-x / (1 + x)", "0.01 * x"])
def test_no_steady_state_is_reported(slope):
    with pytest.raises(pn.ModelError, match=r"ID 1.*no steady state"):
        amounts(f"d/dt(x) = {slope}", records({"TIME": 0, "AMT": 100, "II": 12, "SS": 1}, times=[1]))


def test_a_state_that_grows_from_almost_nothing_reaches_its_steady_state():
    """Its first cycles are unstable, and change it by far less than they change the other state."""
    text = "d/dt(x) = -x\nd/dt(cells) = 0.1 * cells * (1 - cells / 50)\ncells(0) = 1e-12"
    data = records({"TIME": 0, "AMT": 100, "II": 12, "SS": 1}, times=[1])
    assert amounts(text, data, formula="DV ~ cells") == pytest.approx(50, rel=1e-6)


@SOLVERS
def test_reset_cancels_what_is_pending_and_restores_initial_values(solver):
    doses = [{"TIME": 0, "AMT": 50, "RATE": 1, "II": 1, "ADDL": 30}, {"TIME": 4.5, "AMT": 9}, {"TIME": 5, "EVID": 3}]
    assert amounts(DECAY + "x(0) = 7\nalag(x) = 2", records(*doses, times=[15]), solver) == pytest.approx(7 / math.e)


@SOLVERS
def test_ties_survive_rounding_and_time_may_start_anywhere(solver):
    data = records({"TIME": 0, "AMT": 1, "II": 0.1, "ADDL": 3}, times=[0.3])
    assert amounts(DECAY, data, solver) == pytest.approx(np.exp(-0.01 * np.arange(4)).sum())
    for first in (-50, 1e6):
        assert amounts(DECAY + "x(0) = 1", records(times=[first, first + 10]), solver) == pytest.approx([1, 1 / math.e])


@SOLVERS
def test_a_very_short_infusion_or_pulse_is_not_stepped_over(solver):
    assert amounts("d/dt(x) = 0", records({"TIME": 0, "AMT": 5, "RATE": 5e7}, times=[1000]), solver) == pytest.approx(5)
    assert amounts(
        "d/dt(x) = ifelse(t > 400 & t < 400.001, 1000, 0)", records(times=[0, 1000]), solver
    ) == pytest.approx([0, 1])


@SOLVERS
@pytest.mark.parametrize(("how", "area"), [("next", 2 * 3 + 2 * 7), ("previous", 2 * 1 + 2 * 3), ("linear", 4 + 10)])
def test_covariates_that_vary_in_time(solver, how, area):
    data = records(times=[0, 2, 4], c=[1, 3, 7])
    assert amounts("d/dt(x) = c", data, solver, "DV ~ x + c", interpolation={"c": how})[-1] == pytest.approx(area + 7)
    through_a_formula = {"fixed": "r ~ 0 + c", "start": {"r.c": 1}, "interpolation": {"c": how}}
    assert amounts("d/dt(x) = r", data, solver, **through_a_formula)[-1] == pytest.approx(area)
    with_gaps = records(times=[0, 1, 2, 3, 4], c=[1, np.nan, 3, np.nan, 7])
    assert amounts("d/dt(x) = c", with_gaps, solver, interpolation={"c": how})[-1] == pytest.approx(area)


@pytest.mark.parametrize("how", ["next", "previous", "linear"])
def test_a_misspelt_column_in_interpolation_is_refused(how):
    with pytest.raises(pn.ModelError, match=r"'crcl', which is not a column.*'CRCL'"):
        amounts("d/dt(x) = CRCL", records(times=[0, 2], CRCL=[1, 3]), interpolation={"crcl": how})


def test_lag_is_read_at_the_dose_row_and_bioavailability_as_the_dose_enters():
    data = records({"TIME": 0, "AMT": 10}, times=[1, 3], c=[2, 5, 0.5])
    assert amounts("d/dt(x) = 0\nalag(x) = c\nf(x) = c", data) == pytest.approx([0, 5])


def test_duration_is_read_as_the_dose_enters():
    data = records({"TIME": 0, "AMT": 12, "RATE": -2}, times=[1, 3], c=[1, 2, 4])
    assert amounts("d/dt(x) = 0\nalag(x) = 2\ndur(x) = c", data) == pytest.approx([0, 3])


def test_covariates_count_on_doses_and_other_events():
    data = records({"TIME": 1, "AMT": 10}, {"TIME": 3, "EVID": 2}, times=[0, 6], c=[9, 1, 2, 4])
    assert amounts("d/dt(x) = c", data) == pytest.approx([0, 10 + 1 + 2 * 2, 15 + 3 * 4])


def left(amount, *times):
    """Of boluses at these times, at time 10 under DECAY."""
    return amount * np.exp(-0.1 * (10 - np.array(times))).sum()


ENDLESS = np.arange(0, -900, -3)
UNDER_WAY = {"TIME": -4, "AMT": 50, "RATE": 10, "II": 6, "ADDL": 1}  # infuses from -4 to 1, and from 2 to 7
RULES = {
    "repeats are lagged beyond II": ("alag(x) = 5", [{"AMT": 1, "II": 2, "ADDL": 3}], left(1, 5, 7, 9)),
    "a lagged dose enters before a tied row": ("alag(x) = 10", [{"AMT": 1}], 1),
    "F and lag are the dosed state's": (
        "d/dt(y) = 0\nf(y) = 0.5\nalag(y) = 3",
        [{"AMT": 1, "CMT": 1}, {"AMT": 1, "CMT": 2}],
        left(1, 0),
    ),
    "repeats do not reset": ("", [{"AMT": 1, "EVID": 4, "II": 3, "ADDL": 2}], left(1, 0, 3, 6)),
    "a reset does not wait for the lag": ("alag(x) = 11", [{"TIME": -20, "AMT": 9}, {"AMT": 1, "EVID": 4}], 0),
    "repeats do not restore steady state": (
        "",
        [{"AMT": 1, "SS": 1, "II": 3, "ADDL": 2}, {"TIME": 1, "AMT": 7}],
        left(1, *ENDLESS, 3, 6) + left(7, 1),
    ),
    "SS=1 cancels all": ("", [UNDER_WAY, {"AMT": 1, "SS": 1, "II": 3}], left(1, *ENDLESS)),
    "SS=2 cancels nothing": (
        "",
        [UNDER_WAY, {"AMT": 1, "SS": 2, "II": 3}],
        left(1, *ENDLESS) + left(100, 1, 7) - left(100, -4, 2),
    ),
    "F keeps a given duration": (
        "f(x) = 0.5\nalag(x) = 1",
        [{"AMT": 12, "TINF": 2, "II": 4, "ADDL": 1}, {"TIME": 2, "AMT": 8, "TINF": 0}],
        left(30, 3, 7) - left(30, 1, 5) + left(4, 3),
    ),
    "and keeps it at steady state": (
        "f(x) = 0.5",
        [{"AMT": 24, "TINF": 4, "II": 3, "SS": 1}],
        left(30, *ENDLESS + 4) - left(30, *ENDLESS),
    ),
    "a constant infusion has no F or lag": ("f(x) = 0.5\nalag(x) = 2", [{"RATE": 3, "SS": 1}], left(30, 0)),
    "nor has a modelled one": ("f(x) = 0.5\nalag(x) = 2\nrate(x) = 3", [{"RATE": -1, "SS": 1}], left(30, 0)),
}


@SOLVERS
@pytest.mark.parametrize("rule", RULES)
def test_dosing_rules_against_superposition(rule, solver):
    text, doses, expected = RULES[rule]
    data = records(*({"TIME": 0, "AMT": 0} | dose for dose in doses), times=[10])
    assert amounts(DECAY + text, data, solver) == pytest.approx([expected], rel=1e-6)


def test_the_time_column_is_the_time():
    assert amounts("d/dt(x) = TIME", records(times=[0, 4])) == pytest.approx([0, 8])


def test_many_overlapping_infusions():
    data = records({"TIME": 0, "AMT": 100, "RATE": 1, "II": 1, "ADDL": 499}, times=[1000])
    assert amounts("d/dt(x) = 0", data) == pytest.approx(50_000)


@pytest.mark.parametrize("ka", [1.5, 0.08, 0.08 + 1e-12, 0.0800001, 0.01, 1e11])
def test_linear_path_at_equal_and_extreme_rates(ka):
    t, model = np.array([0.3, 6, 400]), pn.Model("DV ~ central", ORAL, start={"ka": ka, "CL": 0.8, "V": 10})
    gap = np.maximum(abs(ka - 0.08) * t, 1e-300)
    exact = 320 * ka * t * np.exp(-min(ka, 0.08) * t) * -np.expm1(-gap) / gap
    np.testing.assert_allclose(pn.predict(model, records({"TIME": 0, "AMT": 320}, times=t)).dropna(), exact, rtol=1e-11)


@pytest.mark.parametrize("seed", range(5))
def test_linear_path_against_the_matrix_exponential(seed):
    rates, times = np.random.default_rng(seed).normal(size=(4, 4)), [0.1, 1.7, 5.3]
    text = "\n".join(
        f"d/dt(x{i}) = " + " + ".join(f"{rate!r} * x{j}" for j, rate in enumerate(row))
        for i, row in enumerate(rates.tolist())
    )
    data, model = records({"TIME": 0, "AMT": 1}, times=times, DV=1.0), pn.Model("DV ~ x2", text)
    assert evaluator_for(model, data).system.tables.linear
    np.testing.assert_allclose(pn.predict(model, data).dropna(), [expm(rates * t)[2, 0] for t in times], rtol=1e-10)


def test_robertson_switches_to_the_implicit_method():
    text = "d/dt(a) = -0.04*a + 1e4*b*c\nd/dt(b) = 0.04*a - 1e4*b*c - 3e7*b^2\nd/dt(c) = 3e7*b^2\na(0) = 1"
    times = np.r_[0, np.geomspace(1e-4, 1e8, 13)]

    def slopes(_, x):
        return [-0.04 * x[0] + 1e4 * x[1] * x[2], 0.04 * x[0] - 1e4 * x[1] * x[2] - 3e7 * x[1] ** 2, 3e7 * x[1] ** 2]

    oracle = solve_ivp(slopes, (0, 1e8), [1, 0, 0], "Radau", times, rtol=1e-10, atol=1e-20).y.T
    np.testing.assert_allclose(
        pn.predict(pn.Model("DV ~ a", text), records(times=times), output=list("abc")), oracle, rtol=1e-6
    )


def test_target_mediated_disposition_against_radau():
    text = """
        binding = 90 * drug * target - 0.01 * complex
        d/dt(drug) = -0.02 * drug - binding
        d/dt(target) = 0.5 * (3 - target) - binding
        d/dt(complex) = binding - 0.1 * complex
        target(0) = 3
    """
    times = [0.01, 1, 10, 60, 100, 150]

    def slopes(_, x):
        binding = 90 * x[0] * x[1] - 0.01 * x[2]
        return [-0.02 * x[0] - binding, 0.5 * (3 - x[1]) - binding, binding - 0.1 * x[2]]

    oracle = solve_ivp(slopes, (0, 150), [300, 3, 0], "Radau", times, rtol=1e-10, atol=1e-16).y.T
    found = pn.predict(
        pn.Model("DV ~ drug", text), records({"TIME": 0, "AMT": 300}, times=times), output=["drug", "target", "complex"]
    )
    np.testing.assert_allclose(found.dropna(), oracle, rtol=1e-6)


def test_degarelix_typical_predictions(reference):
    case = reference.expected("degarelix_like")
    expected = case["results"]["typical_predictions_at_truth"]
    model = population.degarelix().update(
        start={name: value for name, value in case["truth"].items() if "2_" not in name}
    )
    for group in expected["groups"]:
        data = records(
            {"TIME": 0, "AMT": group["dose"], "RATE": group["dose"] / group["duration"]}, times=expected["pd_time"]
        )
        np.testing.assert_allclose(pn.predict(model, data, output="T").dropna(), group["pd"], rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "dose", "message"),
    [
        ("d/dt(x) = k * x^2", {}, r"row 1 \(ID 1\): at time (0\.99|1\b).*k = 0\.1"),
        ("d/dt(x) = log(k - x)", {}, "not finite"),
        (DECAY + "alag(x) = -k", {}, "negative"),
        (DECAY, {"RATE": -2}, r"no line dur\(x\)"),
        (DECAY, {"RATE": -1}, r"no line rate\(x\)"),
        (DECAY + "f(x) = 1 / (1 + AMT)\nalag(x) = 1", {}, "depend on AMT"),
        (DECAY + "f(x) = 1 / (1 + AMT)", {"II": 2, "ADDL": 1}, "depend on AMT"),
        ("d/dt(x) = -k * x^2", {"SS": 2, "II": 5}, "only for linear"),
        ("d/dt(x) = 1 - k * x", {"SS": 2, "II": 5}, "only for linear"),
        ("d/dt(x) = -k * x * t", {"SS": 1, "II": 5}, "depend on the time"),
        ("d/dt(x) = -k * floor(x)", {}, "step over"),
    ],
)
def test_failures_and_refusals_are_named(text, dose, message):
    with pytest.raises(pn.ModelError, match=message):
        amounts(text, records({"TIME": 0, "AMT": 10, **dose}, times=[5]))


@pytest.mark.parametrize("solver", ["auto", "implicit"])
@pytest.mark.parametrize(
    ("text", "pulse"),
    [
        ("exp(-((t - 130) / 0.2)^2)", lambda t: math.exp(-(((t - 130) / 0.2) ** 2))),
        ("1 / (1 + ((t - 130) / 0.1)^8)", lambda t: 1 / (1 + ((t - 130) / 0.1) ** 8)),
        ("expit(30 * (t - 130)) * expit(30 * (131 - t))", lambda t: expit(30 * (t - 130)) * expit(30 * (131 - t))),
        ("2^(-(5 * (t - 130))^2)", lambda t: 2 ** -((5 * (t - 130)) ** 2)),
        ("(1 + (t - 130)^2)^-8", lambda t: (1 + (t - 130) ** 2) ** -8),
        ("exp(-(300 * log(t / 130))^2)", lambda t: math.exp(-((300 * math.log(t / 130)) ** 2))),
        ("exp(-(t / 130)^300) * (t / 130)^299", lambda t: math.exp(-((t / 130) ** 300)) * (t / 130) ** 299),
        ("(sin(2 * pi * t / 24) > 0.9)", lambda t: math.sin(2 * math.pi * t / 24) > 0.9),
    ],
)
def test_a_state_at_rest_feels_a_pulse_in_time(solver, text, pulse):
    edges = np.arange(6)[:, None] * 24 + 6 + np.array([-12, 12]) / math.pi * math.acos(0.9)
    points = [*edges.ravel(), *np.arange(128, 133, 0.25)]
    gathered = quad(lambda t: 10 * pulse(t) * math.exp(-0.1 * (144 - t)), 0, 144, points=points, limit=500)[0]
    found = amounts(f"d/dt(x) = k * (10 + 100 * {text} - x)\nx(0) = 10", records(times=[0, 144]), solver)
    assert found == pytest.approx([10, 10 + gathered], rel=1e-6)


def test_a_power_of_data_is_exact():
    data = pd.DataFrame([(b, n, b**n) for b in range(-3, 11) for n in range(15)], columns=["b", "n", "whole"])
    for text, expected in (("floor(b^n)", data.whole), ("(b^n == whole)", 1), ("floor((b^2)^0.5)", data.b.abs())):
        assert (pn.predict(pn.Model(f"DV ~ a * {text}", start={"a": 1}), data) == expected).all()


def test_a_negative_state_keeps_a_whole_power_that_is_not_a_literal():
    found = amounts(DECAY + "x(0) = -1\nd/dt(y) = x^n", records(times=[0, 5], n=3), formula="DV ~ y")
    assert found[1] == pytest.approx(math.expm1(-1.5) / 0.3)


def test_steady_states_follow_a_change_of_interval_or_of_rate():
    intervals, rates = np.array([12, 12, 8, 8, 12]), np.array([1, 1, 1, 2, 2])
    doses = [{"TIME": 50 * k, "AMT": 1, "SS": 1, "II": interval} for k, interval in enumerate(intervals)]
    data = records(*doses, times=50 * np.arange(5) + 1).assign(W=np.repeat(rates, 2))
    expected = np.exp(-0.1 * rates) / -np.expm1(-0.1 * rates * intervals)
    assert amounts("d/dt(x) = -k * W * x", data) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("rate", [0, 20, 100 / 30])
@pytest.mark.parametrize(
    "text",
    [
        "d/dt(x) = -k * x",
        "d/dt(x) = -k * x - 9 * x / (50 + x)\nalag(x) = 15 * k",
        "d/dt(x) = -k * x - 9 * x / (50 + x) - 1e-6 * (x - y)\nd/dt(y) = 1e-6 * (x - y)",  # fills slowly
        "d/dt(x) = -k * x * (1 + y)\nd/dt(y) = 0.01 * y * (1 - y)\ny(0) = 1e-12",  # grows from next to nothing
    ],
)
def test_a_long_train_is_its_doses_one_by_one(text, rate):
    model = pn.Model("DV ~ x", text, random="k ~ 1", transform="log", start={"k": 0.1, "sigma": 1})
    dose, times = {"AMT": 100, "RATE": rate}, [5, 11.3 * 150, 11.3 * 150 + 4, 3000, 3385, 3420]
    train = records(dose | {"TIME": 0, "II": 11.3, "ADDL": 299}, times=times, DV=1.0)
    rows = records(*(dose | {"TIME": 11.3 * k} for k in range(300)), times=times, DV=1.0)
    parted = pd.concat([rows, records(times=11.3 * np.arange(300) + 1).assign(EVID=2)]).fillna(0)
    evaluators = [evaluator_for(model, data, rtol=1e-9) for data in (train, rows, parted.sort_values(["TIME", "DV"]))]
    assert [evaluator.records.repeats.any() for evaluator in evaluators] == [True, True, False]
    *found, expected = (evaluator.evaluate(start_of(evaluator))[:, 0] for evaluator in evaluators)
    np.testing.assert_allclose(found, [expected] * 2, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_rows_of_doses_add_up_whatever_their_pattern(seed):
    rng = np.random.default_rng(seed)
    times = np.cumsum(np.repeat(rng.choice([0, 0.1, 6, 12], 30), rng.integers(1, 40, 30)))
    doses = np.repeat(rng.choice([50, 100], len(times)), 45)[: len(times)]
    samples = np.sort(rng.choice(times, 8)) + rng.choice([0, 0.01], 8)
    data = records(*({"TIME": t, "AMT": a} for t, a in zip(times, doses, strict=True)), times=np.sort(samples))
    since = np.sort(samples)[:, None] - times
    assert amounts(DECAY, data) == pytest.approx((np.exp(-0.1 * since) * (since >= 0)) @ doses, rel=1e-11)


@pytest.mark.parametrize("solver", ["auto", "implicit"])
def test_time_above_a_level_wherever_the_crossing_falls(solver):
    levels = np.exp(
        -0.1 * np.r_[np.linspace(0.01, 23, 300), 7 + np.geomspace(1e-14, 0.1, 20), 8 - np.geomspace(1e-14, 0.1, 20)]
    )
    one = records({"TIME": 0, "AMT": 1}, times=range(1, 25))
    data = pd.concat([one.assign(ID=k, MIC=level) for k, level in enumerate(levels)])
    found = amounts(DECAY + "d/dt(above) = x > MIC", data, solver, "DV ~ above")
    np.testing.assert_allclose(found[23::24], -10 * np.log(levels), atol=1e-6)


@pytest.mark.parametrize("solver", ["auto", "implicit"])
@pytest.mark.parametrize(
    ("test", "expected"),
    [
        ("(x - 500)^2 < 0.01", 0.2),
        ("(t - 500)^2 < 0", 0),
        ("sin(pi * t / 50) > 0.9999", 1000 * math.acos(0.9999) / math.pi),
    ],
)
def test_a_test_that_holds_only_briefly(solver, test, expected):
    found = amounts(f"d/dt(x) = 1\nd/dt(z) = {test}", records(times=[0, 1000]), solver, "DV ~ z")
    assert found[1] == pytest.approx(expected, rel=1e-5)


@SOLVERS
def test_a_modelled_rate_follows_its_covariate_as_in_nonmem(solver):
    """PRED of NONMEM 7.5.1, from nonmem_anchor/results/addl_dx.tab (ID 3) of github.com/FeRx-NLME/ferx-core."""
    dose = {"TIME": 0, "AMT": 100, "RATE": -1, "II": 12, "ADDL": 2}
    data = records(dose, times=[6, 14, 15, 18, 27, 30], X=[1, 2, 4, 4, 3, 2, 2])
    found = amounts("d/dt(x) = -0.05 * x\nrate(x) = 50 / X", data, solver, "DV ~ x / 10")
    assert found == pytest.approx([8.20095987, 7.87633235, 8.71146347, 12.14109355, 15.51318589, 15.55879492], rel=1e-7)


@pytest.mark.parametrize(
    ("line", "cause"), [("dur(x) = p", "RATE = -2"), ("rate(x) = p", "RATE = -1"), ("d/dt(y) = 0\nf(y) = p", "into y")]
)
def test_a_dose_line_that_no_dose_uses_is_named(line, cause):
    model = pn.Model("DV ~ x", DECAY + line, start={"k": 0.1, "p": 1})
    schedule = evaluator_for(model, records({"TIME": 0, "AMT": 1}, times=[1], DV=1.0)).problem.schedule
    assert cause in schedule.unused_dose_line("p")
    assert schedule.unused_dose_line("k") is None


def infused(entries, amount, times, rates):
    """At each time, what DECAY leaves of infusions whose rate up to that time is the one beside it."""
    total = np.zeros(len(times))
    for now in entries:
        left = amount
        for end, rate in zip(times, rates, strict=True):
            stop = max(min(end, now + left / rate), now)
            total += (times >= stop) * 10 * rate * (np.exp(-0.1 * (times - stop)) - np.exp(-0.1 * (times - now)))
            left -= rate * (stop - now)
            now = stop
    return total


@SOLVERS
@pytest.mark.parametrize("lag", [0, 1.3])
@pytest.mark.parametrize(
    ("repeats", "entries"), [({}, [0]), ({"II": 4, "ADDL": 2}, [0, 4, 8]), ({"II": 4, "SS": 1}, np.arange(0, -400, -4))]
)
@pytest.mark.parametrize("rate", ["c", "1 + t"])
def test_a_modelled_rate_is_read_on_every_interval(rate, repeats, entries, lag, solver):
    times = np.array([0, 1, 2.5, 2.5, 5, 9, 12, 30])
    c = np.array([3, 5, 1, 0, 2, 7, 4, 6])  # no time passes at the 0
    data = records({"TIME": 0, "AMT": 30, "RATE": -1, **repeats}, times=times[1:], c=c)
    text = DECAY + f"rate(x) = {rate}\nf(x) = 0.8\nalag(x) = {lag}"
    if rate != "c" and "SS" in repeats:
        with pytest.raises(pn.ModelError, match="depend on the time"):
            amounts(text, data, solver)
        return
    expected = infused(np.add(entries, lag), 24, times, np.maximum(c, 1e-9) if rate == "c" else 1 + times)
    assert amounts(text, data, solver) == pytest.approx(expected[1:], rel=1e-6)


@pytest.mark.parametrize(("rate", "message"), [("c", r"row 1 .*modelled rate is zero"), ("AMT / 2", "depends on AMT")])
def test_a_modelled_rate_that_vanishes_after_the_dose_row_is_refused(rate, message):
    with pytest.raises(pn.ModelError, match=message):
        amounts(DECAY + f"rate(x) = {rate}", records({"TIME": 0, "AMT": 10, "RATE": -1}, times=[5], c=[2, 0]))


@SOLVERS
@pytest.mark.parametrize(
    ("text", "level"),
    [
        ("d/dt(x) = 2 - k * x", 20),
        ("d/dt(x) = 2 - k * x\nalag(x) = 3\nf(x) = 0.5\nx(0) = 7", 20),
        ("d/dt(x) = 2 - 3 * x / (5 + x)", 10),
        ("d/dt(d) = -d\nd/dt(c) = d - c / (1 + c)\nd/dt(x) = 2 * (1 - sqrt(c) / (1 + sqrt(c))) - k * x^2", 20**0.5),
        ("d/dt(p) = 4 / (1 + x) - p\nd/dt(x) = p - x / 3", 3),
    ],
)
def test_an_endogenous_steady_state(text, level, solver):
    for times in ([0], [0, 12]):
        data = records({"TIME": -5, "AMT": 50}, {"TIME": 0, "AMT": 0, "RATE": 0, "SS": 1}, times=times)
        assert amounts(text, data, solver) == pytest.approx([level] * len(times), rel=1e-6)
        assert amounts(text, data[1:], solver) == pytest.approx([level] * len(times), rel=1e-6)


def test_the_solver_counts_its_steps_and_can_be_limited():
    model = pn.Model("DV ~ x", "d/dt(x) = -k * x^2", start={"k": 0.1, "sigma": 1})
    evaluator = evaluator_for(model, records({"TIME": 0, "AMT": 10, "II": 12, "SS": 1}, times=[5], DV=1.0), order=0)
    directions = np.full((11, len(evaluator.system.dynamics.directions)), 0.1)  # copies of the one run
    results = np.zeros((11, 1))
    solver = Solver(evaluator.system, evaluator.records, directions, results, np.zeros((11, 2)), directions[0], 1e-6)
    solver.runs[:] = range(11)
    solver.solve(1)
    steps = solver.steps
    solver.solve(11)
    assert steps > 0 and solver.steps == 12 * steps
    for limit, solved in ((steps, True), (steps - 1, False)):
        solver.limit_steps(limit)
        solver.solve(11)
        assert (np.isfinite(results) == solved).all()
