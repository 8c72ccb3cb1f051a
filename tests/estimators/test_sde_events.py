"""Censored data and steady states under system noise. A linear model's measurements are one multivariate normal."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn
from pynlmeode.studies.resampling.arms import Arm
from tests.likelihood.test_gradients import assert_gradient
from tests.models import records

K, NOISE, SIGMA = 0.3, 0.8, 0.4
DECAY = "d/dt(x) = -k * x\ndiffusion(x) = s"
LINEAR = pn.Model("DV ~ x", DECAY, transform="log", start={"k": K, "s": NOISE, "sigma": SIGMA})
FROM_ZERO = LINEAR.update(initial_covariance="zero")
MIXED = FROM_ZERO.update(random="k ~ 1", start={"sd(k)": 0.3})
NONLINEAR = pn.Model(
    "log(DV) ~ log(x)",
    "d/dt(depot) = -1.2 * depot\nd/dt(x) = 1.2 * depot - Vmax * x / (4 + x)\ndiffusion(x) = s * x",
    transform="log",
    start={"Vmax": 3, "s": 0.1, "sigma": 0.1},
)
TIMES = np.array([1.0, 2, 4, 6, 9, 12])
STEADY = {"TIME": 0, "AMT": 10, "SS": 1, "II": 12}


def moments(steady):
    """Of x at TIMES after a bolus of 10: an Ornstein-Uhlenbeck process, from no variance or from its stationary one."""
    mean = 10 * np.exp(-K * TIMES) / (1 - np.exp(-12 * K) if steady else 1)
    covariance = np.exp(-K * abs(TIMES[:, None] - TIMES)) - (0 if steady else np.exp(-K * (TIMES[:, None] + TIMES)))
    return mean, NOISE**2 / (2 * K) * covariance


def exact_llf(y, low, high):
    """The density of the measured values, times the probability of the censored ones' ranges given those."""
    mean, covariance = moments(steady=False)
    covariance = covariance + SIGMA**2 * np.eye(len(y))
    seen = low == high
    slopes = np.linalg.solve(covariance[np.ix_(seen, seen)], covariance[np.ix_(seen, ~seen)]).T
    rest = stats.multivariate_normal(
        mean[~seen] + slopes @ (y - mean)[seen],
        covariance[np.ix_(~seen, ~seen)] - slopes @ covariance[np.ix_(seen, ~seen)],
        seed=1,
    )
    density = stats.multivariate_normal.logpdf(y[seen], mean[seen], covariance[np.ix_(seen, seen)])
    return density + np.log(rest.cdf(high[~seen], lower_limit=low[~seen]))


def censored(cens, limit=np.nan):
    y = np.array([7.9, 5.1, 2.4, 1.5, 1.5, 1.5])
    cens, limit = np.array(cens), np.where(cens, limit, np.nan)
    data = records({"TIME": 0, "AMT": 10}, times=TIMES).assign(DV=np.r_[np.nan, y], CENS=np.r_[0, cens])
    other_end = np.where(np.isnan(limit), np.where(cens > 0, -np.inf, np.inf), limit)
    other_end = np.where(cens, other_end, y)
    return data.assign(LIMIT=np.r_[np.nan, limit]), y, np.minimum(y, other_end), np.maximum(y, other_end)


@pytest.mark.parametrize(
    ("cens", "limit", "error"),
    [
        ([0, 0, 0, 0, 0, 1], np.nan, 1e-6),  # with nothing after it, the filter is exact
        ([0, 0, 0, 1, 1, 1], np.nan, 0.01),
        ([-1, 0, 0, 0, 0, 0], np.nan, 0.01),
        ([0, 0, 1, 0, 0, 0], np.nan, 0.01),
        ([0, 0, 0, 1, 1, 1], 0.5, 0.01),
        ([0, -1, 0, 0, 0, 0], 6.0, 0.01),
    ],
)
def test_the_likelihood_of_censored_values(cens, limit, error):
    data, *ranges = censored(cens, limit)
    assert pn.fit(FROM_ZERO, data, max_iter=0).llf == pytest.approx(exact_llf(*ranges), abs=error)


@pytest.mark.parametrize(("side", "value", "limit"), [(1, 7, np.nan), (-1, 9, np.nan), (1, 9, 8), (1, -40, np.nan)])
def test_a_censored_value_gives_the_states_their_exact_moments(side, value, limit):
    data = records({"TIME": 0, "AMT": 10}, times=[1]).assign(DV=[np.nan, value], CENS=[0, side], LIMIT=[np.nan, limit])
    state = pn.fit(FROM_ZERO, data, max_iter=0).states("filtered").iloc[-1]
    mean, covariance = moments(steady=False)
    x = np.linspace(-60, 20, 80001)
    log_weights = stats.norm.logcdf(side * (value - x) / SIGMA)
    if not np.isnan(limit):
        log_weights = stats.norm.cdf((value - x) / SIGMA) - stats.norm.cdf((limit - x) / SIGMA)
        log_weights = np.log(np.maximum(log_weights, 1e-300))
    log_weights += stats.norm.logpdf(x, mean[0], covariance[0, 0] ** 0.5)
    weights = np.exp(log_weights - log_weights.max())
    assert state.x == pytest.approx(np.average(x, weights=weights), rel=1e-6)
    assert state.x_sd**2 == pytest.approx(np.cov(x, aweights=weights, ddof=0), rel=1e-5)


@pytest.mark.parametrize("model", [LINEAR, FROM_ZERO], ids=["first_interval", "zero"])
def test_a_steady_state_has_the_stationary_covariance(model):
    y = np.array([7.9, 5.1, 2.4, 1.5, 1.0, 0.1])
    data = records(STEADY, times=TIMES).assign(DV=np.r_[np.nan, y])
    mean, covariance = moments(steady=True)
    with_error = covariance + SIGMA**2 * np.eye(len(y))
    fit = pn.fit(model, data, max_iter=0)
    assert fit.llf == pytest.approx(stats.multivariate_normal.logpdf(y, mean, with_error), abs=1e-6)
    smoothed = mean + covariance @ np.linalg.solve(with_error, y - mean)
    np.testing.assert_allclose(fit.states().x[-len(y) :], smoothed, rtol=1e-6)

    paths = pn.simulate(model, pn.regimen(10, TIMES, every=12, steady_state=True, subjects=4000), seed=1, error=False)
    paths = paths.query("EVID == 0").DV.to_numpy().reshape(-1, len(y))
    np.testing.assert_allclose(paths.mean(axis=0), mean, atol=0.06)
    np.testing.assert_allclose(np.cov(paths.T), covariance, atol=0.09)


def test_a_nonlinear_steady_state_is_the_limit_of_many_doses():
    many = records({"TIME": -360, "AMT": 20, "II": 12, "ADDL": 30}, times=TIMES - 0.5)
    steady = records(STEADY | {"AMT": 20}, times=TIMES - 0.5)
    y = np.r_[np.nan, 9, 14, 13, 11, 6, 3]
    fits = [pn.fit(NONLINEAR.update(initial_covariance="zero"), one.assign(DV=y), max_iter=0) for one in (many, steady)]
    assert fits[1].llf == pytest.approx(fits[0].llf, abs=1e-3)
    designs = [pd.concat([one.assign(ID=k) for k in range(600)], ignore_index=True) for one in (many, steady)]
    paths = [pn.simulate(NONLINEAR, one, seed=1, error=False).query("EVID == 0").groupby("TIME").DV for one in designs]
    np.testing.assert_allclose(paths[1].mean(), paths[0].mean(), rtol=0.08)
    np.testing.assert_allclose(paths[1].std(), paths[0].std(), rtol=0.15)


def study(model, subjects, seed):
    design = pn.regimen(10, TIMES, every=12, steady_state=True, subjects=subjects)
    return pn.simulate(model.update(lloq=1), design, seed=seed).drop(columns="SIM")


@pytest.mark.parametrize("limit", [np.nan, -2])
def test_the_gradient_with_both(limit):
    data = study(MIXED, 4, seed=1)
    assert_gradient(MIXED, data.assign(LIMIT=np.where(data.CENS == 1, limit, np.nan)), "laplace")


def test_the_truth_is_recovered_with_both():
    data = study(MIXED, 400, seed=2)
    assert data.CENS.mean() > 0.2
    found = pn.fit(MIXED, data).estimates
    assert (abs(found.estimate - pd.Series(MIXED.start)) < 3 * found.se).all()


def test_a_random_walk_has_no_steady_state():
    model = LINEAR.update(equations="d/dt(x) = -k * exp(w) * x\nd/dt(w) = 0\ndiffusion(w) = s")
    with pytest.raises(pn.ModelError, match="nothing pulls w back"):
        pn.fit(model, records(STEADY, times=TIMES).assign(DV=1.0))


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_the_bootstrap_tests_system_noise_with_both():
    quiet = FROM_ZERO.update(equations="d/dt(x) = -k * x")
    tests = []
    for truth in (FROM_ZERO, quiet):
        data = study(truth, 30, seed=3)
        fits = [pn.fit(model.update(lloq=1), data) for model in (quiet, FROM_ZERO)]
        tests.append(pn.bootstrap_test(*fits, n=19, seed=1))
    assert tests[0].p == 0.05 and tests[1].p > 0.1
    assert len(tests[0].simulated) == 19 and tests[0].study.data(1).CENS.any()
    assert (
        tests[0].simulated.min() > -0.1 and 0.2 < (tests[0].simulated < 0.01).mean() < 0.9
    )  # half are on the boundary


def wandering_absorption():
    """A noisy study, and a model whose filter overshoots to a negative amount when its noise is large."""
    oral = "d/dt(depot) = -ka * depot\nd/dt(x) = ka * depot - k * x\n"
    plain = pn.Model("log(DV) ~ log(x)", oral, transform="log", start={"ka": 0.04, "k": 0.25, "sigma": 0.75})
    data = pn.simulate(plain, pn.regimen(1000, [0.5, 2, 6, 12, 24, 48, 72, 96], subjects=24), seed=1)
    wander = "ka = exp(log_ka)\nd/dt(log_ka) = 0\nlog_ka(0) = log(ka0)\ndiffusion(log_ka) = s"
    return plain.update(equations=oral + wander, start={"ka0": 0.04, "s": 2}, initial_covariance="zero"), data


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_a_fit_whose_filter_diverges_at_the_start_begins_with_less_noise():
    model, data = wandering_absorption()
    model = model.update(hold={"k": 0.25, "ka0": 0.04})
    with pytest.raises(pn.ModelError, match="at the starting values"):
        pn.fit(model, data, max_iter=0)
    best = pn.fit(model.update(start={"s": 0.01}), data)
    for s in (0.5, 1, 2):  # from the first two, the filter works but the search meets false optima
        fit = pn.fit(model.update(start={"s": s}), data)
        assert fit.converged and fit.ofv == pytest.approx(best.ofv, abs=0.01)


def test_failed_replicates_count_against_a_bootstrap_test(monkeypatch):
    data = pd.DataFrame({"x": range(8), "DV": [0.1, 1.2, 1.9, 3.3, 3.8, 5.1, 6.2, 6.9]})
    fits = [pn.fit(pn.Model(f, start=s), data) for f, s in (("DV ~ a", {"a": 1}), ("DV ~ a + b * x", {"a": 1, "b": 1}))]
    run = Arm.run
    calls = itertools.count()
    monkeypatch.setattr(Arm, "run", lambda arm, rows: arm.failure("Lost.") if next(calls) < 6 else run(arm, rows))
    with pytest.warns(pn.ConvergenceWarning) as caught:
        test = pn.bootstrap_test(*fits, n=19, seed=1, n_jobs=1)
    assert (test.failed, test.p_lowest, test.p) == (3, 0.05, 0.2)
    for text in (repr(test), str(caught[-1].message)):
        assert "between 0.05 and 0.2, since 3 of 19 replicates failed" in text
