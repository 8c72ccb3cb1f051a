"""tad(), dose() and transit compartments, against sums over the doses, SciPy and differences."""

import math

import numpy as np
import pandas as pd
import pytest
from scipy.integrate import quad
from scipy.stats import gamma

import pynlmeode as pn
from pynlmeode import library
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.problem.problem import Problem

SAVIC = library.transit(estimate=True) + library.compartments(1) + library.linear_elimination()
ORAL = "d/dt(depot) = -depot; d/dt(central) = depot - 0.2 * central; alag(depot) = lag\n"


def records(doses, times):
    """One subject: ``doses`` are dicts of columns, and ``times`` those of the samples."""
    rows = [{"EVID": 1, **dose} for dose in doses] + [{"TIME": time, "EVID": 0, "DV": 1.0} for time in times]
    return pd.DataFrame(rows).sort_values("TIME", kind="stable").fillna(0).assign(ID=1).reset_index(drop=True)


def assert_derivatives_match_differences(model, data, solver="auto"):
    """First and second derivatives in the parameters, all of which must have random effects."""
    problem = Problem(model, data)
    evaluator = Evaluator(problem, 2, Numerics(1e-11, solver, 1), variance=False)
    theta = np.zeros(problem.parameters.size)
    theta[: problem.parameters.n_fixed] = [c.value for c in problem.parameters.fixed]
    jets = evaluator.evaluate(theta, 0.0)[:, 0].copy()
    index = evaluator.basis.index
    step = 1e-4
    for k, direction in enumerate(problem.design.eta_direction):
        eta = step * np.eye(problem.n_effects)[k]
        above = evaluator.evaluate(theta, eta)[:, 0].copy()
        difference = (above - evaluator.evaluate(theta, -eta)[:, 0]) / (2 * step)
        for key in [(), *((other,) for other in problem.design.eta_direction)]:
            exact = jets[:, index[tuple(sorted((*key, direction)))]]
            assert exact == pytest.approx(difference[:, index[key]], rel=1e-5, abs=1e-6 * np.abs(jets).max())


@pytest.mark.parametrize("lag", [0.0, 1.5, 14.0])
def test_the_last_dose_counts_repeats_lags_steady_states_and_resets(lag):
    doses = [
        {"TIME": 2, "AMT": 100, "CMT": 1, "II": 12, "ADDL": 30},
        {"TIME": 21, "AMT": 7, "CMT": 2},
        {"TIME": 400, "AMT": 50, "CMT": 1, "II": 6, "SS": 1},
        {"TIME": 430, "EVID": 3},
    ]
    times = np.array([1, 2.7, 5, 17, 22, 27.2, 350.3, 399, 400.5, 403, 425, 431])
    model = pn.Model("DV ~ central", ORAL, start={"lag": lag})
    found = pn.predict(model, records(doses, times), output=["tad()", "dose()", "tad(depot)", "dose(central)"]).dropna()

    for time, row in zip(times, found.to_numpy(), strict=True):
        oral = [(2 + 12 * k + lag, 100) for k in range(31)]
        direct = [(21, 7)]
        if time > 400:
            oral = [(400 - 6 * k + lag, 50) for k in range(5)] if time < 430 else []
            direct = []

        def last(entries, time=time):
            return max((entry for entry in entries if entry[0] <= time), default=(time, 0))

        expected = [time - last(oral + direct)[0], last(oral + direct)[1], time - last(oral)[0], last(direct)[1]]
        assert row == pytest.approx(expected, abs=1e-9)


@pytest.mark.parametrize("steady", [0, 1])
def test_a_narrow_pulse_after_each_dose_is_not_stepped_over(steady):
    equations = """ktr = (NN + 1) / MTT; f(x) = 0; d/dt(total) = input
        input = exp(log(dose()) + log(ktr) + NN * log(ktr * tad()) - ktr * tad() - lgamma(NN + 1))
        d/dt(x) = input - 0.05 * x"""
    model = pn.Model("DV ~ x", equations, start={"NN": 60, "MTT": 1})
    data = records([{"TIME": 5, "AMT": 100, "CMT": 2, "II": 24, "ADDL": 2, "SS": steady}], [0, 6, 100])
    found = pn.predict(model, data, output=["x", "total"]).dropna()
    assert found["total"].tolist() == pytest.approx([0, 100 * gamma.cdf(1, 61, scale=1 / 61), 300], rel=1e-6)
    given = 5 + 24 * np.arange(-30 * steady, 3)
    assert found["x"].iloc[-1] == pytest.approx(
        100 * np.exp(-0.05 * (100 - given)).sum() / (1 - 0.05 / 61) ** 61, rel=1e-6
    )


@pytest.mark.parametrize("roundings", [1, 7, 4000])
def test_a_record_within_rounding_of_the_start_of_a_pulse_is_reached(roundings):
    equations = """ktr = (NN + 1) / MTT; f(x) = 0
        d/dt(x) = exp(log(dose()) + log(ktr) + NN * log(ktr * tad()) - ktr * tad() - lgamma(NN + 1))"""
    model = pn.Model("DV ~ x", equations, start={"NN": 20, "MTT": 1})
    data = records([{"TIME": 168, "AMT": 100, "CMT": 1}], [168 + roundings * np.spacing(168.0), 169])
    expected = [0, 100 * gamma.cdf(1, 21, scale=1 / 21)]
    assert pn.predict(model, data).dropna().tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("steady", [0, 1])
@pytest.mark.parametrize(
    "rhs", ["dose() * exp(-k * tad()) - 0.3 * x", "k * tad() + dose() - 0.3 * x", "k - x * (tad() < 3)"]
)
def test_derivatives_through_the_time_since_a_lagged_dose(rhs, steady):
    equations = f"d/dt(x) = {rhs}; alag(x) = lag"
    model = pn.Model("DV ~ x + tad()^2", equations, random="k + lag ~ 1", start={"k": 0.4, "lag": 1.3})
    data = records([{"TIME": 0, "AMT": 10, "II": 8, "ADDL": 2, "SS": steady}], [0.5, 2, 7, 8.5, 12, 30])
    assert_derivatives_match_differences(model, data)


def savic_curve(time, doses, n, mtt, ka=1.1, ke=0.2, volume=10.0):
    """The gamma density of arrival, convolved with the one-compartment oral curve, and summed over the doses."""

    def one(elapsed):
        def integrand(s):
            oral = ka / (ka - ke) * (np.exp(-ke * (elapsed - s)) - np.exp(-ka * (elapsed - s)))
            log_density = (n + 1) * np.log((n + 1) / mtt) + n * np.log(s) - (n + 1) / mtt * s - math.lgamma(n + 1)
            return np.exp(log_density) * oral

        return quad(integrand, 0, elapsed, points=[min(mtt, elapsed)], epsabs=1e-13, epsrel=1e-10, limit=200)[0]

    return sum(amount * one(time - given) for given, amount in doses if given < time) / volume


@pytest.mark.parametrize("solver", ["auto", "implicit"])
@pytest.mark.parametrize(("n", "mtt"), [(0, 2), (0.4, 20), (3.7, 15), (150.5, 2)])
def test_transit_is_summed_over_overlapping_repeated_and_steady_state_doses(n, mtt, solver):
    doses = [
        {"TIME": 0, "AMT": 100, "II": 6, "ADDL": 80},
        {"TIME": 3, "AMT": 30},
        {"TIME": 500, "AMT": 50, "II": 12, "SS": 1},
        {"TIME": 504, "AMT": 20, "II": 24, "SS": 2},
    ]
    times = [1.9, 4, 13, 475, 499, 502, 509, 560]
    model = pn.Model("DV ~ cp", SAVIC, start={"NN": n, "MTT": mtt, "ka": 1.1, "CL": 2, "V": 10})
    found = pn.predict(model, records(doses, times), solver=solver).dropna()
    early = [(3, 30), *((6 * k, 100) for k in range(81))]
    steady = [(500 - 12 * k, 50) for k in range(40)]
    added = [(504 - 24 * k, 20) for k in range(20)]
    given = [early] * 5 + [steady] + [steady + added] * 2
    expected = [savic_curve(time, doses, n, mtt) for time, doses in zip(times, given, strict=True)]
    assert found.tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(("n", "steady"), [(0.6, 0), (4.3, 1)])
def test_derivatives_of_transit(n, steady):
    model = pn.Model(
        "DV ~ x",
        "transit(x) = NN; mtt(x) = MTT; f(x) = F; alag(x) = 0.5; d/dt(x) = -k * x / (1 + x / 200)",
        random="NN + MTT + F + k ~ 1",
        transform="log",
        start={"NN": n, "MTT": 9, "F": 0.7, "k": 0.3},
    )
    data = records([{"TIME": 0, "AMT": 100, "II": 6, "ADDL": 3, "SS": steady}], [1, 5, 13, 20, 60])
    assert_derivatives_match_differences(model, data)


def test_each_dose_keeps_the_transit_time_that_it_started_with():
    data = records([{"TIME": 0, "AMT": 100}, {"TIME": 2, "AMT": 10}], [3, 200]).assign(MTT=[8, 1, 1, 1])
    model = pn.Model("DV ~ a * x", "transit(x) = 2.5; mtt(x) = MTT; d/dt(x) = 0", start={"a": 1})
    partly = 100 * gamma.cdf(3, 3.5, scale=8 / 3.5) + 10 * gamma.cdf(1, 3.5, scale=1 / 3.5)
    assert pn.predict(model, data).dropna().tolist() == pytest.approx([partly, 110], rel=1e-7)


@pytest.mark.parametrize(
    ("equations", "dose", "message"),
    [
        ("d/dt(x) = -k * x * tad(y)", {}, r"tad\(y\) must name a state"),
        ("d/dt(x) = -k * x; f(x) = 1 / dose()", {}, r"f\(x\) cannot use dose\(\)"),
        ("x = k * tad()", {}, "needs a model with a d/dt line"),
        ("d/dt(x) = -k * x * tad()", {"SS": 2, "II": 5}, "SS = 2"),
        ("d/dt(x) = dose() - k * x", {"SS": 2, "II": 5}, "SS = 2"),
        ("d/dt(x) = -k * x; transit(x) = 2", {}, "must be given together"),
        ("d/dt(x) = -k * x; transit(x) = 2; mtt(x) = 1", {"RATE": 5}, "cannot be infusions"),
        ("d/dt(x) = -x; transit(x) = 2; mtt(x) = 1; alag(x) = k", {}, "must be a number or a column"),
        ("d/dt(x) = -x; transit(x) = -k; mtt(x) = 1", {}, "number of transit compartments"),
    ],
)
def test_refusals(equations, dose, message):
    with pytest.raises(pn.ModelError, match=message):
        pn.predict(pn.Model("DV ~ x", equations, start={"k": 0.5}), records([{"TIME": 0, "AMT": 1, **dose}], [1]))


DOSED = pd.DataFrame({"ID": 1, "TIME": [0, 2, 9, 24, 26, 31, 48, 60], "AMT": [9, 0, 0, 9, 0, 0, 9, 0], "DV": np.nan})
LAST_DOSE = DOSED["TIME"].where(DOSED["AMT"] > 0).ffill()
REPEATED = DOSED[DOSED["AMT"].eq(0) | DOSED["TIME"].eq(0)].assign(II=[24, 0, 0, 0, 0, 0], ADDL=[2, 0, 0, 0, 0, 0])


@pytest.mark.parametrize(
    ("term", "data", "options"),
    [
        ("Z", DOSED.assign(Z=DOSED["TIME"] - LAST_DOSE), {}),
        ("Z", DOSED.assign(Z=60 * (DOSED["TIME"] - LAST_DOSE)), {}),
        ("Z", DOSED.assign(Z=DOSED["TIME"] - LAST_DOSE), {"interpolation": {"Z": "linear"}}),
        ("1", DOSED.assign(Z=DOSED["TIME"] - LAST_DOSE), {"fixed": "k ~ Z"}),
        ("Z", REPEATED.assign(Z=REPEATED["TIME"] % 24), {}),
        ("TAD", DOSED.assign(TAD=[0, 1, 8, 0, 1, 8, 0, 8]), {}),
        ("(t - Z)", DOSED.assign(Z=LAST_DOSE), {}),
        ("(t - Z)", REPEATED.assign(Z=LAST_DOSE), {"interpolation": {"Z": "previous"}}),
        ("(t - TDOS)", REPEATED.assign(TDOS=0), {}),
    ],
)
def test_a_column_of_dose_times_is_refused_in_a_derivative(term, data, options):
    model = pn.Model("DV ~ x", f"d/dt(x) = -k * {term} * x", start={"k": 0.01}, **options)
    with pytest.raises(pn.ModelError, match=r"Write tad\(\)"):
        pn.predict(model, data)


def test_columns_that_give_the_right_answer_are_taken():
    def predicted(mean, term, data, **options):
        model = pn.Model(f"DV ~ {mean}", f"d/dt(x) = -k * {term} * x", start={"k": 0.01}, **options)
        return pn.predict(model, data).dropna().tolist()

    data = DOSED.assign(Z=LAST_DOSE, TAD=DOSED["TIME"] - LAST_DOSE, DAY=DOSED["TIME"] // 24, AGE=3 + DOSED["TIME"])
    expected = predicted("x", "tad()", data)
    assert predicted("x", "(t - Z)", data, interpolation={"Z": "previous"}) == pytest.approx(expected)
    assert predicted("x", "TAD", data[:3], interpolation={"TAD": "linear"}) == pytest.approx(expected[:2])
    assert predicted("x * TAD", "DAY * AGE * Z", data) == pytest.approx(predicted("x * tad()", "DAY * AGE * Z", data))
