"""The default fit finds the best optimum, tells of others, and keeps within its bound on work."""

import logging
import warnings

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm

import pynlmeode as pn
from pynlmeode import library
from pynlmeode.estimators import progress
from pynlmeode.estimators.guesses import guesses
from pynlmeode.estimators.rivals import search
from pynlmeode.estimators.rivals.screening import MAX_STEPS, Position
from pynlmeode.estimators.rivals.twins import SAME_RATE, phases_of
from pynlmeode.estimators.search import Search
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.linearity import is_generalised_linear
from pynlmeode.likelihood.work import WorkMeter
from pynlmeode.problem.problem import Problem
from tests.benchmarks import optimum
from tests.benchmarks.optimum_models import ORAL, ORAL_TWO, cases, population
from tests.models import theoph

CASES = cases()
THEOPHYLLINE = pn.Model(
    "DV ~ cp", ORAL, random=pn.PdDiag("ka + CL + V ~ 1"), transform="log", start={"ka": 1.5, "CL": 2.7, "V": 31}
)
USUAL_OFV = 116.803  # NONMEM's
TWIN_OFV = 110.335  # checked with SciPy in test_population_references
TIMES = [0.5, 1, 2, 4, 8, 24]


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        return pn.fit(*arguments, **options)


def study(name, seed=100):
    return CASES[name].model, optimum.simulated(CASES[name], seed)


def twins(model, data):
    """Each exact twin's typical values, by name."""
    problem = Problem(model, data.assign(DV=1.0))
    fixed = problem.parameters.free[: problem.parameters.n_fixed]
    beta = np.array([c.value for c in fixed])
    with np.errstate(all="ignore"):
        found = [twin.beta for twin in phases_of(problem, beta).twins(beta) if twin.exact]
    return [{c.name: c.transform.inverse(value) for c, value in zip(fixed, twin, strict=True)} for twin in found]


# Twins


@pytest.mark.parametrize("transform", ["log", "identity"])
def test_a_two_compartment_twin_has_the_same_curve_by_the_matrix_exponential(transform):
    def curve(ka, CL, V, Q, VP):
        rates = np.array([[-ka, 0, 0], [ka, -(CL + Q) / V, Q / VP], [0, Q / V, -Q / VP]])
        return [expm(rates * time)[1, 0] / V for time in TIMES]

    start = {"ka": 1.5, "CL": 4, "V": 30, "Q": 6, "VP": 90}
    (twin,) = twins(pn.Model("DV ~ cp", ORAL_TWO, transform=transform, start=start), pn.regimen(100, TIMES))
    assert twin["ka"] < 0.4
    assert curve(**twin) == pytest.approx(curve(**start), rel=1e-3)


def test_every_twin_of_a_three_compartment_model_is_found():
    """One exists wherever a peripheral compartment's emptying rate lies between each two of the new phases."""

    def rates(ka, CL, V, Q, VP, Q2, VP2):
        into_central = [ka, -(CL + Q + Q2) / V, Q / VP, Q2 / VP2]
        return np.array([[-ka, 0, 0, 0], into_central, [0, Q / V, -Q / VP, 0], [0, Q2 / V, 0, -Q2 / VP2]])

    def curve(values):
        return [expm(rates(**values) * time)[1, 0] / values["V"] for time in TIMES]

    equations = library.oral() + library.compartments(3) + library.linear_elimination()
    usual = {"ka": 2, "CL": 8, "V": 15, "Q": 20, "VP": 30, "Q2": 4, "VP2": 90}
    rng = np.random.default_rng(0)
    for _ in range(40):
        start = {name: value * np.exp(rng.uniform(-1.5, 1.5)) for name, value in usual.items()}
        matrix = rates(**start)
        phases = np.sort(-np.linalg.eigvals(matrix[1:, 1:]).real)
        traded = phases[np.searchsorted(np.sort(-matrix.diagonal()[2:]), start["ka"])]
        if abs(np.log(traded / start["ka"])) < SAME_RATE:
            continue
        (twin,) = twins(pn.Model("DV ~ cp", equations, transform="log", start=start), pn.regimen(100, TIMES))
        assert twin["ka"] == pytest.approx(traded, rel=1e-3)
        assert curve(twin) == pytest.approx(curve(start), rel=1e-3)


@pytest.mark.parametrize(
    ("formula", "equations"),
    [
        ("DV ~ y", "d/dt(gut) = -gut / a; d/dt(y) = gut / a / c - b * y"),
        ("DV ~ log(body / c)", "d/dt(gut) = -gut / a; d/dt(body) = gut / a - b * body"),
        ("DV ~ 100 / c / (1 - a * b) * (exp(-b * TIME) - exp(-TIME / a))", None),
    ],
)
def test_a_twin_is_found_however_the_model_is_written(formula, equations):
    data = pn.regimen(100, TIMES) if equations else pd.DataFrame({"TIME": TIMES})
    (twin,) = twins(pn.Model(formula, equations, start={"a": 0.5, "b": 0.1, "c": 30}), data)
    assert twin == pytest.approx({"a": 10, "b": 2, "c": 1.5}, rel=1e-3)


def test_doses_into_the_plasma_leave_no_twin():
    both_routes = pd.concat([pn.regimen(100, TIMES, into="depot"), pn.regimen(100, TIMES, into="central").assign(ID=2)])
    assert not twins(THEOPHYLLINE, both_routes.reset_index(drop=True))


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_the_better_two_compartment_twin_is_reached_from_the_other(method):
    model, data = study("Two compartments, in rate constants", seed=104)
    wrong = model.update(start={"kabs": 0.39, "kelim": 0.4, "kcp": 0.6, "kpc": 0.06, "Vol": 133})
    best = quietly(model, data, method, multistart=0)
    assert quietly(wrong, data, method, multistart=0).ofv > best.ofv + 30
    assert quietly(wrong, data, method).ofv == pytest.approx(best.ofv, abs=0.01)


def test_a_slow_twin_that_is_a_little_better_is_told_of_and_can_be_had():
    fit = pn.fit(THEOPHYLLINE, theoph())
    assert fit.ofv == pytest.approx(USUAL_OFV, abs=0.002)
    assert fit.optima.index[1] == pytest.approx(TWIN_OFV, abs=1)
    assert "pn.refit(fit, start=fit.optima.iloc[1])" in str(fit.summary())
    with pytest.warns(pn.ConvergenceWarning) as caught:
        twin = pn.refit(fit, start=fit.optima.iloc[1])
    assert twin.ofv == pytest.approx(TWIN_OFV, abs=0.002)
    assert any("Flip-flop" in str(warning.message) for warning in caught)


@pytest.mark.parametrize("start", [THEOPHYLLINE.start, None])
def test_a_slow_twin_that_stands_in_for_a_missing_random_effect_is_only_told_of(start):
    fit = pn.fit(THEOPHYLLINE.update(random=pn.PdDiag("CL + V ~ 1"), start=start), theoph())
    assert fit.estimates.estimate["ka"] > 1
    assert fit.optima.index[1] < fit.ofv - 50
    assert "a flip-flop twin" in str(fit.summary())


def test_other_optima_are_saved(tmp_path):
    fit = pn.fit(THEOPHYLLINE, theoph())
    fit.save(tmp_path / "fit.json.gz")
    pd.testing.assert_frame_equal(pn.load(tmp_path / "fit.json.gz").optima, fit.optima)


def test_a_slow_twin_that_is_far_better_is_given_with_a_warning_but_not_by_a_refit():
    model, data = study("Oral, slow release")
    fast = model.update(start={"ka": 0.5, "V": 190})
    with pytest.warns(pn.ConvergenceWarning, match="Flip-flop"):
        fit = pn.fit(fast, data)
    assert fit.estimates.estimate["ka"] == pytest.approx(0.08, rel=0.2)

    kept = pn.fit(fast, data, multistart=0)
    assert kept.ofv > fit.ofv + 30
    assert fit.optima.index[1] == pytest.approx(kept.ofv)
    assert pn.refit(kept).ofv == pytest.approx(kept.ofv, abs=0.01)
    assert pn.bootstrap(kept, n=4, seed=1, progress=False).draws()["ka"].min() > 0.3


def test_twins_that_tie_stay_on_the_side_of_the_start():
    model = THEOPHYLLINE.update(random="ka + CL + V ~ 1")
    assert quietly(model, theoph()).estimates.estimate["ka"] > 1
    assert quietly(model.update(start={"ka": 0.085, "V": 1.8}), theoph()).estimates.estimate["ka"] < 0.1


# Collapsed parts, events and variances


@pytest.mark.parametrize(
    ("name", "start"),
    [
        ("Infusion, three compartments", {"Q": 1e-7, "VP": 1e-9, "V": 25}),
        ("Infusion, two compartments", {"Q": 1e-9, "VP": 1e3}),
        ("Turnover", {"EC50": 1e-9}),
        ("Lag", {"tlag": 0.49, "ka": 0.85}),
    ],
)
def test_a_start_in_a_smaller_model_or_at_a_kink_reaches_the_optimum(name, start):
    model, data = study(name, seed=102)
    best = quietly(model, data, multistart=0)
    assert quietly(model.update(start=start), data).ofv < best.ofv + 0.1


def test_three_phases_that_share_the_curve_in_a_worse_way_are_shared_out_again():
    equations = library.infusion() + library.compartments(3) + library.linear_elimination()
    truth = {"CL": 8.4, "V": 8.2, "Q": 13, "VP": 61, "Q2": 1.5, "VP2": 240}
    model = population(equations, truth, {"CL": 0.3, "V": 0.2, "Q": 0.3, "VP2": 0.5})
    data = pn.simulate(model, pn.regimen(100, np.geomspace(0.15, 65, 12), subjects=24, duration=0.25), seed=64)
    trapped = model.update(start={"CL": 8.7, "V": 8.25, "Q": 15, "VP": 58, "Q2": 1.04, "VP2": 30.7})
    best = quietly(model, data, multistart=0)
    assert quietly(trapped, data, multistart=0).ofv > best.ofv + 10
    assert quietly(trapped, data).ofv < best.ofv + 0.1


def test_a_guess_that_is_far_harder_to_solve_than_the_start_fails_early():
    model = pn.Model("DV ~ x", "d/dt(x) = w * y\nd/dt(y) = -w * x^3\nx(0) = 1", start={"w": 0.01, "sigma": 1})
    problem = Problem(model, pd.DataFrame({"ID": 1, "TIME": [100.0, 200, 1000], "DV": 0.5}))
    meter = WorkMeter(problem)
    evaluator = Evaluator(problem, 1, Numerics(1e-6, meter=meter))
    slow, fast = np.array([[0.01, 0.0], [1.0, 0.0]])
    assert np.isfinite(evaluator.evaluate(slow)).all()
    with meter.guessing():
        assert np.isfinite(evaluator.evaluate(2 * slow)).all()
        assert np.isnan(evaluator.evaluate(fast)).any()
    assert np.isfinite(evaluator.evaluate(fast)).all()


def test_a_model_with_random_effects_is_no_worse_than_the_one_without():
    data = pn.datasets.load("orange")
    formula = "circumference ~ SSlogis(age, Asym, xmid, scal)"
    residuals = {"weights": pn.VarPower(), "correlation": pn.CorCAR1(0.99, form="~ age | Tree")}
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        nested = pn.gnls(formula, data, **residuals)
        mixed = pn.nlme(formula, data, random=pn.PdDiag("xmid ~ 1"), groups="Tree", **residuals)
    assert mixed.llf > nested.llf - 0.01


def test_an_sd_that_vanished_on_the_way_is_revived():
    """The data of Wang (2007), for which NONMEM's objective is -4.34. There is a shallow minimum at an SD of zero."""
    first = [10.68, 3.6837, 10.402, 6.454, 9.8814, 5.8565, 9.3408, 5.6209, 10.082, 6.7583]
    second = [9.8938, 6.5049, 9.8908, 6.9557, 10.234, 6.4488, 9.9882, 6.7112, 9.6736, 6.6402]
    data = pd.DataFrame({"ID": np.repeat(range(10), 2), "TIME": [0, 1] * 10, "DV": first + second})
    model = pn.Model(
        "DV ~ Normal(f, b * f)",
        "f = 10 * exp(-ke * exp(eta(x)) * TIME)",
        random="x ~ 1",
        start={"ke": 0.5, "b": 0.31623, "sd(x)": 0.2},
    )
    assert quietly(model, data).ofv == pytest.approx(-4.34, abs=0.01)


def test_lindstrom_bates_settles_with_a_tiny_residual_error():
    rng = np.random.default_rng(0)
    x = np.tile(np.linspace(0.8, 2.4, 8), 30)
    a, b, c = np.repeat(rng.normal([-4, 5, 1], 0.3, (30, 3)), 8, axis=0).T
    y = a + b * x + c * x**2 + 0.14 * np.cos(4.6 * x) + rng.normal(0, 1e-4, len(x))
    data = pd.DataFrame({"ID": np.repeat(np.arange(30), 8), "x": x, "y": y})
    start = {"a": -4, "b": 5, "c": 1, "w": 4.5}
    model = pn.Model("y ~ a + b * x + c * x^2 + 0.14 * cos(w * x)", random=pn.PdDiag("a + b + c ~ 1"), start=start)
    fit = pn.fit(model, data, "lb")
    assert fit.params["w"] == pytest.approx(4.6, abs=1e-3)
    assert fit.estimates.estimate["sigma"] == pytest.approx(1e-4, rel=0.2)


def test_a_stated_distribution_on_an_oral_model_is_searched():
    start = {"ka": 1.5, "CL": 4, "V": 30, "sd(CL)": 0.3, "sd(ka)": 0.4}
    model = pn.Model("DV ~ Poisson(20 * cp)", ORAL, random=pn.PdDiag("ka + CL ~ 1"), transform="log", start=start)
    data = pn.simulate(model, pn.regimen(100, TIMES, subjects=24), seed=1)
    flipped = model.update(start={"ka": 0.13, "V": 2.7})
    best = pn.fit(model, data, multistart=0)
    assert quietly(flipped, data, multistart=0).ofv > best.ofv + 1
    assert pn.fit(flipped, data).ofv == pytest.approx(best.ofv, abs=0.01)


# Guesses


@pytest.mark.parametrize("name", ["Two compartments, in rate constants", "Target-mediated", "Tumour growth"])
def test_guesses_from_the_form_of_the_equations_have_the_right_order_of_magnitude(name):
    model, data = study(name)
    problem = Problem(model.update(start=None), data)
    fixed = problem.parameters.free[: problem.parameters.n_fixed]
    with np.errstate(all="ignore"):
        guessed = guesses(problem, np.full(len(fixed), np.nan))
    assert np.abs(guessed - np.log([model.start[c.name] for c in fixed])).max() < np.log(100)


# Effort and reports


def test_rivals_stop_at_the_same_count_of_work_on_any_number_of_threads(monkeypatch):
    model, data = study("Saturable elimination")
    undetermined = pn.Model(
        "DV ~ cp",
        library.oral(bioavailability=True) + library.compartments(1) + library.michaelis_menten(),
        random=pn.PdDiag("V + Vmax ~ 1"),
        transform="log",
        error="proportional",
        start={name: model.start[name] for name in model.parameters} | {"F": 0.9},
    )
    monkeypatch.setattr(search, "LEAST_ALLOWANCE", 0.0)
    work = []
    run = Search.run

    def counted(self):
        best = run(self)
        work.append(self.meter.spent)
        return best

    monkeypatch.setattr(Search, "run", counted)
    quietly(undetermined, data, multistart=0)
    one, two = (quietly(undetermined, data, threads=threads) for threads in (1, 2))
    first_attempt, with_one, with_two = work
    assert with_one == with_two
    assert 1.5 * first_attempt < with_one < 2 * first_attempt
    assert one.ofv == two.ofv


def test_a_rival_whose_steps_keep_failing_does_not_use_up_the_work(monkeypatch):
    steps = []

    def stuck(self, rival):
        steps.append(0)
        for _ in range(MAX_STEPS):
            steps[-1] += 1
            yield Position(rival.theta, ofv=1e4, promise=1e4, next_theta=rival.theta, eta=rival.eta)

    monkeypatch.setattr(Search, "_rough_search", stuck)
    quietly(*study("Oral, two compartments"))
    assert set(steps) == {1 + search.MOST_FAILURES}


def test_a_long_fit_logs_its_progress_and_a_short_one_does_not(caplog, monkeypatch):
    caplog.set_level(logging.INFO, "pynlmeode")
    monkeypatch.setattr(progress, "PATIENCE", 1e9)
    pn.fit(THEOPHYLLINE, theoph())
    assert not caplog.messages
    monkeypatch.setattr(progress, "PATIENCE", 0.0)
    pn.fit(THEOPHYLLINE, theoph(), progress=False)
    assert "first attempt, iteration 1, objective" in caplog.messages[0]
    assert caplog.messages[-1].endswith("converged, objective 116.803")


@pytest.mark.parametrize(
    ("formula", "transform", "expected"),
    [
        ("DV ~ Bernoulli(expit(a + b * log(X)))", "identity", True),
        ("DV ~ Poisson(exp(a + b * X))", "identity", True),
        ("DV ~ Bernoulli(expit(a + b * X))", {"b": "log"}, False),
        ("DV ~ Bernoulli(expit(a * X / (b + X)))", "identity", False),
        ("DV ~ Poisson(a + exp(b * X))", "identity", False),
        ("DV ~ StudentT(4, a + b * X, 1)", "identity", False),
        ("DV ~ a * X^b", "identity", False),
    ],
)
def test_only_a_generalised_linear_model_is_spared_other_starts(formula, transform, expected):
    data = pd.DataFrame({"ID": [1, 1, 2, 2], "X": [1.0, 2, 3, 4], "DV": [0, 1, 1, 0]})
    model = pn.Model(formula, random="a ~ 1", start={"a": 1, "b": 1}, transform=transform)
    assert is_generalised_linear(Problem(model, data)) is expected


def test_anova_says_when_the_larger_fit_is_worse():
    model, data = study("Oral, slow release")
    small = quietly(model, data)
    wrong = model.update(fixed="CL ~ X", start={"ka": 0.5, "V": 190})
    large = pn.fit(wrong, data.assign(X=data.ID % 2), multistart=0)
    with pytest.warns(pn.ConvergenceWarning, match="larger model .* fits worse"):
        pn.anova(small, large)


@pytest.mark.parametrize("factor", ["1 - exp(-b * tad())", "(dose(depot) / 100)^b"])
@pytest.mark.parametrize("has_start", [True, False])
def test_twins_and_guesses_are_found_for_rates_that_follow_the_last_dose(factor, has_start):
    equations = f"""
        parameters(b)
        absorbed = ka * ({factor}) * depot
        d/dt(depot) = -absorbed
        d/dt(central) = absorbed - CL / V * central
    """
    start = {"ka": 1.2, "CL": 3, "V": 30, "b": 0.7, "sd(CL)": 0.3, "sigma": 0.1}
    model = pn.Model("DV ~ central / V", equations, random="CL ~ 1", transform="log", start=start)
    doses = [pn.regimen(amount, [0.5, 1, 2, 4, 8, 24], subjects=6).eval(f"ID = ID + {amount}") for amount in (50, 200)]
    data = pn.simulate(model, pd.concat(doses, ignore_index=True), seed=1)
    best = quietly(model, data, multistart=0)
    tried = model if has_start else model.update(start=dict.fromkeys(start))
    assert quietly(tried, data).ofv < best.ofv + 0.01
