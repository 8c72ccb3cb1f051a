"""Mixtures, against the closed form of a linear normal model and against the reference case."""

import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import pynlmeode as pn
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.mixture import MixtureLikelihood
from pynlmeode.problem.classes import each_class
from pynlmeode.problem.shares import Shares
from pynlmeode.results.approximation import approximation
from tests.likelihood.test_reference_cases import assert_agrees
from tests.reference import likelihoods

TIMES = np.arange(4.0)
TWO = {"low": 0.3, "top": 0.7}
THREE = {"low": 0.2, "mid": 0.3, "top": 0.5}


def line_data(slopes, shares, subjects=80, seed=1):
    rng = np.random.default_rng(seed)
    slope = rng.choice(slopes, subjects, p=shares)
    y = rng.normal(2, 0.7, (subjects, 1)) + slope[:, None] * TIMES + rng.normal(0, 0.5, (subjects, 4))
    return pd.DataFrame({"ID": np.repeat(np.arange(subjects), 4), "TIME": np.tile(TIMES, subjects), "DV": y.ravel()})


DATA = line_data([0.2, 1.0], [0.3, 0.7])
LINE = pn.Model(
    "DV ~ a + b * TIME",
    fixed=["a ~ 1", "b ~ MIX"],
    random="a ~ 1",
    mixture=TWO,
    start={"a": 1, "b": 0, "b.MIX[T.top]": 1},
)


def fit(model, data=DATA, method=None, **options):
    return pn.fit(model, data, method, **({"covariance": "hessian", "threads": 1} | options))


def log_terms(data, a, slopes, sd, sigmas, shares):
    """(classes, subjects): log(share L)."""
    y = data.DV.to_numpy().reshape(-1, 4)
    classes = zip(slopes, np.broadcast_to(sigmas, len(slopes)), shares, strict=True)
    return np.array(
        [
            np.log(p) + stats.multivariate_normal(a + b * TIMES, s**2 * np.eye(4) + sd**2).logpdf(y)
            for b, s, p in classes
        ]
    )


def two_class_terms(x, data=DATA):
    a, b, difference, sd, sigma, share = x[:6]
    return log_terms(data, a, [b, b + difference], sd, sigma, [share, 1 - share])


def deviance(x):
    return -2 * special.logsumexp(two_class_terms(x), axis=0).sum()


@pytest.fixture(scope="module")
def mixed():
    return fit(LINE)


@pytest.fixture(scope="module")
def exact():
    bounds = [(None, None)] * 3 + [(0.01, 0.99)] * 3
    return optimize.minimize(deviance, [2, 0.2, 0.8, 0.7, 0.5, 0.3], bounds=bounds, tol=1e-13)


@pytest.mark.parametrize("method", ["fo", "foce", "focei", "laplace", "agq"])
def test_a_linear_mixture(method, exact):
    from statsmodels.tools.numdiff import approx_hess

    found = fit(LINE, method=method)
    errors = np.sqrt(np.diag(np.linalg.inv(approx_hess(exact.x, deviance) / 2)))
    assert list(found.estimates.index[-2:]) == ["share(low)", "share(top)"]
    assert found.n_parameters == 6
    assert -2 * found.llf == pytest.approx(exact.fun, abs=1e-3)
    assert found.estimates.estimate.to_numpy() == pytest.approx([*exact.x, 1 - exact.x[-1]], abs=1e-3)
    assert found.estimates.se.to_numpy() == pytest.approx([*errors, errors[-1]], rel=5e-3)
    assert found.classes.to_numpy() == pytest.approx(special.softmax(two_class_terms(exact.x), axis=0).T, abs=2e-3)


def test_the_reference_case_by_focei(reference):
    assert_agrees("like_mixture", "focei")


@pytest.mark.parametrize("start", [{"cl1": 2.5, "cl2": 5, "v": 30, "prop": 0.3}, {"cl1": 4, "cl2": 4, "p1": 0.4}])
def test_the_reference_case_from_its_trap_and_from_a_tie(reference, start):
    answers = likelihoods.expected("like_mixture")
    start = answers["start"] | {"omega2_cl": 0.2, "omega2_v": 0.2} | start
    found = fit(likelihoods.model("like_mixture", start), likelihoods.data("like_mixture"), "laplace")
    assert -2 * found.llf == pytest.approx(answers["laplace"]["minus2ll"], abs=0.01)
    assert found.classes["1"].to_numpy() == pytest.approx(answers["exact"]["probability_of_class_1"], abs=0.03)


@pytest.mark.parametrize("start", [None, {"a": 2, "b": 0.7, "b.MIX[T.top]": 0}, {"a": 2, "b": 0.7, "b.MIX[T.top]": 40}])
def test_equal_or_poor_starts(start, exact):
    found = fit(LINE.replace(start=start))
    assert -2 * found.llf == pytest.approx(exact.fun, abs=1e-3)


def test_three_classes_without_starts():
    data = line_data([0, 1, 2.2], [0.2, 0.3, 0.5], 90)
    found = fit(LINE.replace(mixture=THREE, start=None), data)

    def objective(x):
        shares = special.softmax([0, *x[6:]])
        return -2 * special.logsumexp(log_terms(data, x[0], x[1:4], x[4], x[5], shares), axis=0).sum()

    best = optimize.minimize(objective, [2, 0, 1, 2.2, 0.7, 0.5, 0.4, 0.9])
    shares = found.estimates.iloc[-3:]
    assert -2 * found.llf == pytest.approx(best.fun, abs=1e-3)
    assert sorted(shares.estimate) == pytest.approx(sorted(special.softmax([0, *best.x[6:]])), abs=1e-3)
    assert shares.se.to_numpy() == pytest.approx(np.sqrt(shares.estimate * (1 - shares.estimate) / 90), rel=0.1)
    assert found.condition_number < 1000
    assert len(found.as_priors()) == found.n_parameters


def test_a_residual_error_for_each_class():
    model = LINE.update(error=pn.VarIdent(form="~ 1 | MIX"))
    found = fit(model)
    a, b, difference, sd, sigma, ratio, *shares = found.estimates.estimate
    terms = log_terms(DATA, a, [b, b + difference], sd, [sigma, sigma * ratio], shares)
    assert found.llf == pytest.approx(special.logsumexp(terms, axis=0).sum(), abs=1e-6)

    noisy = found.model.update(start={found.estimates.index[5]: 3})
    simulated = pn.simulate(noisy, DATA, 20, seed=1, output="IPRED")
    sds = (simulated.DV - simulated.IPRED).groupby(simulated.MIX).std()
    assert sds.to_numpy() == pytest.approx([sigma, 3 * sigma], rel=0.06)


def test_counts_without_random_effects():
    rng = np.random.default_rng(2)
    counts = rng.poisson(rng.choice([1.0, 5.0], (60, 1), p=[0.4, 0.6]), (60, 3))
    data = pd.DataFrame({"ID": np.repeat(range(60), 3), "DV": counts.ravel()})
    model = pn.Model(
        'DV ~ Poisson(ifelse(MIX == "low", r1, r2))', mixture=TWO, transform="log", start={"r1": 3, "r2": 3}
    )
    found = fit(model, data)

    def objective(x):
        terms = stats.poisson(np.exp(x[:2, None, None])).logpmf(counts).sum(axis=2)
        return -2 * special.logsumexp(terms + special.log_softmax([0, x[2]])[:, None], axis=0).sum()

    assert -2 * found.llf == pytest.approx(optimize.minimize(objective, [0, 1.6, 0]).fun, abs=1e-3)
    rates = found.estimates.estimate[["r1", "r2"]].to_numpy()
    assert found.predict().to_numpy() == pytest.approx(np.repeat(rates[found.classes.to_numpy().argmax(axis=1)], 3))
    assert pn.importance_likelihood(found, 100).ofv == pytest.approx(found.ofv)


@pytest.mark.parametrize("method", ["fo", "foce", "focei", "laplace", "agq"])
def test_the_gradient(method):
    start = {"a": 2, "b": 0.2, "b.MIX[T.mid]": 0.1, "b.MIX[T.top]": 0.2}
    model = LINE.replace(formula="DV ~ a * exp(b * TIME)", mixture=THREE, start=start, error="combined")
    at_start = fit(model.update(bounds={"share(top)": (0.4, 0.7)}), DATA[:60], method, max_iter=0, covariance=None)
    evaluators = [Evaluator(one, 2, Numerics(threads=1)) for one in each_class(at_start.problem)]
    likelihood = MixtureLikelihood([approximation(one, at_start.settings) for one in evaluators])
    theta = at_start.predictor.theta
    _, gradient = likelihood.evaluate(theta)
    steps = 1e-5 * np.eye(len(theta))
    differences = [(likelihood.evaluate(theta + h)[0] - likelihood.evaluate(theta - h)[0]) / 2e-5 for h in steps]
    assert gradient == pytest.approx(differences, rel=1e-3, abs=1e-3)


def test_shares_keep_their_sum_and_their_bounds():
    rng = np.random.default_rng(3)
    for _ in range(50):
        given = rng.dirichlet(np.full(5, 3))
        shares = Shares(dict(zip("abcde", given, strict=True)))
        low, high = given * rng.uniform(0, 1, 5), given + rng.uniform(0, 0.3, 5)
        shares.settle({}, {"share(b)": given[1]}, dict(zip(shares.names, zip(low, high, strict=True), strict=True)), {})
        theta = rng.uniform(0.01, 0.99, 3)
        values, jacobian = shares.values(theta)
        assert shares.given == pytest.approx(given)
        assert values.sum() == pytest.approx(1)
        assert np.all((low <= values) & (values <= high))
        assert shares.coordinates(values) == pytest.approx(theta)
        assert jacobian == pytest.approx(optimize.approx_fprime(theta, lambda t, s=shares: s.values(t)[0]), abs=1e-6)


def test_a_share_is_held_bounded_profiled_and_given_a_prior(mixed):
    held = pn.refit(mixed, hold={"share(top)": 0.6})
    assert held.estimates.estimate["share(low)"] == pytest.approx(0.4)
    assert pn.anova(held, mixed).p[2] == pytest.approx(stats.chi2(1).sf(held.ofv - mixed.ofv))
    with pytest.warns(pn.ConvergenceWarning, match="At a bound"):
        bounded = fit(LINE.update(bounds={"share(top)": (0.55, 0.6)}))
    assert bounded.ofv == pytest.approx(held.ofv, abs=1e-3)
    lower = pn.profile(mixed, "share(low)").lower.iloc[0]
    assert pn.refit(mixed, hold={"share(low)": lower}).ofv - mixed.ofv == pytest.approx(3.84, abs=0.02)
    penalised = pn.refit(mixed, priors={"share(low)": pn.Normal(0.4, 1e-3)})
    assert penalised.llf == pytest.approx(held.llf, abs=0.01)


def test_predictions(mixed):
    a, b, difference, sd, sigma, share, _ = mixed.estimates.estimate
    population = a + (b + (1 - share) * difference) * DATA.TIME
    for found in (mixed.predict(level=0), mixed.fitted(0), pn.predict(mixed.model, DATA), mixed.table().PRED):
        assert found.to_numpy() == pytest.approx(population)

    def individual(slopes):
        typical = a + slopes * DATA.TIME
        return typical + sd**2 / (sd**2 + sigma**2 / 4) * (DATA.DV - typical).groupby(DATA.ID).transform("mean")

    table = mixed.table()
    assert table.MIX.tolist() == mixed.classes.idxmax(axis=1).repeat(4).tolist()
    assert table.IPRED.to_numpy() == pytest.approx(individual(b + difference * (table.MIX == "top")), abs=1e-6)
    assert mixed.fittedvalues.to_numpy() == pytest.approx(table.IPRED, abs=1e-6)
    assert mixed.predict(DATA.assign(MIX="low")).to_numpy() == pytest.approx(individual(b), abs=1e-6)
    assert mixed.predict(DATA.assign(MIX="low"), level=0).to_numpy() == pytest.approx(a + b * DATA.TIME)
    assert mixed.predict(DATA.assign(ID=-1)).isna().all()
    assert "MIX" not in mixed.data


def test_a_new_patient(mixed):
    x = mixed.estimates.estimate.to_numpy()
    records = pd.DataFrame({"TIME": TIMES, "DV": 2 + 0.55 * TIMES})
    patient = mixed.individualize(records)
    probabilities = special.softmax(two_class_terms(x, records).ravel())
    assert patient.classes.to_numpy() == pytest.approx(probabilities, abs=1e-6)

    a, b, difference, sd, sigma = x[:5]
    slopes = np.array([b, b + difference])
    variance = 1 / (sd**-2 + 4 / sigma**2)
    means = a + 10 * slopes + variance / sigma**2 * (records.DV.sum() - 4 * a - slopes * TIMES.sum())
    forecast = patient.predict([10], interval=0.9).iloc[0]
    assert pytest.approx(means[probabilities.argmax()]) == forecast.IPRED
    below = [probabilities @ stats.norm(means, np.sqrt(variance)).cdf(limit) for limit in forecast.iloc[1:]]
    assert below == pytest.approx([0.05, 0.95], abs=0.015)

    assert mixed.individualize(records.assign(DV=np.nan)).classes.to_numpy() == pytest.approx(x[-2:])
    known = mixed.individualize(records.assign(MIX="low"))
    assert known.predict([10], interval=0.9).IPRED.iloc[0] == pytest.approx(means[0])


def test_simulation_and_what_is_built_on_it(mixed):
    simulated = pn.simulate(mixed, n=50, seed=1, output=["b", "PRED"])
    estimates = mixed.estimates.estimate
    assert simulated.groupby(["SIM", "ID"]).MIX.nunique().max() == 1
    assert (simulated.MIX == "low").mean() == pytest.approx(estimates["share(low)"], abs=0.025)
    assert simulated.b.to_numpy() == pytest.approx(estimates["b"] + estimates.iloc[2] * (simulated.MIX == "top"))
    assert simulated.PRED[: len(DATA)].to_numpy() == pytest.approx(mixed.predict(level=0))
    assert pn.simulate(mixed, DATA.assign(MIX="low"), output="b").b.to_numpy() == pytest.approx(estimates["b"])
    assert pn.simulate(mixed, n=3, seed=1, uncertainty=True).MIX.nunique() == 2
    assert pn.npde_test(pn.npde(mixed, n=200)).p.iloc[0] > 0.05
    assert fit(LINE, simulated[simulated.SIM == 1].drop(columns="b")).converged
    for kind in ("parametric", "case"):
        shares = pn.bootstrap(mixed, 4, kind, seed=1, progress=False).draws()["share(low)"]
        assert shares.std() > 0
        assert shares.to_numpy() == pytest.approx([estimates["share(low)"]] * 4, abs=0.2)


def test_importance_sampling(mixed):
    found = pn.importance_likelihood(mixed, 500)
    assert 0 < found.ofv_se < 0.5
    assert found.ofv == pytest.approx(mixed.ofv, abs=3 * found.ofv_se)


def test_saving(mixed, tmp_path):
    mixed.save(tmp_path / "fit")
    for again in (pn.load(tmp_path / "fit"), pickle.loads(pickle.dumps(mixed))):
        pd.testing.assert_frame_equal(again.classes, mixed.classes)
        pd.testing.assert_frame_equal(again.table(), mixed.table())
        assert str(again.summary()) == str(mixed.summary())


def test_no_chi_square_between_numbers_of_classes(mixed):
    single = pn.refit(mixed, mixture=None, fixed="b ~ 1")
    table = pn.anova(single, mixed)
    assert table.statistic[2] == pytest.approx(single.ofv - mixed.ofv)
    assert table[["p", "p_chisq"]].isna().all(axis=None)
    assert pn.refit(single, mixture=TWO, fixed="b ~ MIX").ofv == pytest.approx(mixed.ofv, abs=1e-3)


@pytest.mark.parametrize("approach", ["SIM", "PPP&D", "PPP", "IPP", "IPPSE"])
def test_sequential_fits(approach, mixed):
    effect = pn.Model("DV ~ e * b", start={"e": 1})
    in_equations = {"formula": "DV ~ line", "equations": "line = a + b * TIME"}
    truth = pn.sequential.joint(mixed.model.update(**in_equations), effect.update(start={"e": 3, "sigma": 0.5}))
    data = pn.simulate(truth, pd.concat([DATA.assign(DVID=1), DATA.assign(DVID=2)], ignore_index=True), seed=2)
    found = pn.sequential.fit(LINE.update(**in_equations), effect, data, approach, threads=1)
    assert found.estimates.estimate["share(low)"] == pytest.approx((data.MIX == "low").mean(), abs=0.03)
    assert found.estimates.estimate["e"] == pytest.approx(3, rel=0.05)
    assert pn.simulate(found.model, data.drop(columns="MIX"), seed=1).MIX.nunique() == 2


def test_a_class_that_never_has_an_event():
    model = pn.Model(
        'DV ~ Hazard(h * (MIX == "ill"))', mixture={"cured": 0.4, "ill": 0.6}, transform="log", start={"h": 0.3}
    )
    design = pd.DataFrame({"ID": np.arange(300), "TIME": 10.0, "DV": 0})
    data = pn.simulate(model, design, seed=1, events="single", output="PRED")
    assert data.ID.tolist() == design.ID.tolist()
    assert data.groupby("MIX").DV.mean().tolist() == pytest.approx([0, 1 - np.exp(-3)], abs=0.04)
    assert data.PRED.to_numpy() == pytest.approx(0.4 + 0.6 * np.exp(-0.3 * data.TIME), rel=1e-5)

    def objective(x):
        h, cured = x
        return -2 * np.log((1 - cured) * h**data.DV * np.exp(-h * data.TIME) + cured * (data.DV == 0)).sum()

    found = fit(model, data)
    best = optimize.minimize(objective, [0.3, 0.4], bounds=[(0.01, 0.99)] * 2)
    assert found.ofv == pytest.approx(best.fun, abs=1e-3)
    assert pn.importance_likelihood(found, 100).ofv == pytest.approx(found.ofv, abs=1e-3)
    assert found.individualize(pd.DataFrame({"TIME": [2.0], "DV": [1]})).classes.tolist() == [0, 1]
    curves = pn.vpc(found, n=50)
    assert curves["median"].to_numpy() == pytest.approx(curves.observed, abs=0.06)
    assert pn.bootstrap(found, 2, seed=1, progress=False).failures.empty


def test_refusals(mixed):
    for message, call in {
        "sum to 1": lambda: LINE.update(mixture={"a": 0.5, "b": 0.7}),
        "two or more": lambda: LINE.update(mixture={"a": 1}),
        "not a class": lambda: LINE.update(formula='DV ~ a + b * TIME * (MIX == "lwo")'),
        "depends on the class": lambda: fit(LINE.update(fixed="b ~ 1")),
        "Rename it": lambda: fit(LINE, DATA.assign(MIX=7)),
        '"lb" cannot fit a mixture': lambda: fit(LINE, method="lb"),
        "sampler cannot take a mixture": lambda: pn.sample(LINE, DATA),
        "cannot sum to 1": lambda: fit(LINE.update(bounds={"share(low)": (0, 0.2), "share(top)": (0, 0.5)})),
        "classes are": lambda: mixed.predict(DATA.assign(MIX="other")),
        "MIX changes": lambda: mixed.predict(DATA.assign(MIX=np.where(DATA.TIME > 1, "low", "top"))),
    }.items():
        with pytest.raises((pn.ModelError, pn.DataError), match=message):
            call()
    with pytest.warns(pn.DataWarning, match="MIX is not used"):
        assert fit(LINE, DATA.assign(MIX="low")).ofv == mixed.ofv


# Shares that the equations give

BY_AGE = LINE.update(
    equations="p = expit(c + d * AGE); q = 1 - p", mixture={"low": "p", "top": "q"}, start={"c": 0, "d": 0}
)
AGES = np.linspace(-2, 2, 80)
WITH_AGE = DATA.assign(AGE=np.repeat(AGES, 4))


@pytest.mark.parametrize("method", ["foce", "laplace", "imp"])
def test_shares_with_a_covariate_have_the_exact_optimum(method):
    def objective(x):
        return deviance([*x[:2], x[2], x[5], x[6], special.expit(x[3] + x[4] * AGES)])

    best = optimize.minimize(objective, [2, 0.2, 0.8, -1, 0, 0.7, 0.5], tol=1e-7)
    found = fit(BY_AGE, WITH_AGE, method)
    assert -2 * found.llf == pytest.approx(best.fun, abs=0.05 if method == "imp" else 1e-3)
    np.testing.assert_allclose(found.estimates.estimate[["c", "d"]], best.x[3:5], atol=0.01)
    hessian = optimize.approx_fprime(best.x, lambda x: optimize.approx_fprime(x, objective, 1e-4), 1e-4)
    errors = np.sqrt(2 * np.diag(np.linalg.inv(hessian)))
    np.testing.assert_allclose(found.estimates.se[["c", "d"]], errors[3:5], rtol=0.01)


def test_predictions_simulations_and_patients_have_each_subjects_shares():
    model = BY_AGE.update(start={"d": 2, "sd(a)": 0.5, "sigma": 0.5})
    top = 1 - special.expit(2 * WITH_AGE.AGE)
    np.testing.assert_allclose(pn.predict(model, WITH_AGE), 1 + top * WITH_AGE.TIME)
    simulated = pn.simulate(model, WITH_AGE, 400, seed=1)
    np.testing.assert_allclose((simulated.MIX == "top").groupby(simulated.ID).mean(), top[::4], atol=0.08)
    patient = model.individualize(WITH_AGE[:1].assign(DV=np.nan))
    assert patient.classes["top"] == pytest.approx(top[0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"mixture": {"low": "p", "top": 0.5}}, "no line of the equations defines"),
        ({"equations": "p = expit(c + d * a); q = 1 - p"}, "cannot depend on a"),
        ({"equations": "p = expit(c + d * TIME); q = 1 - p"}, "TIME, which changes at row"),
        ({"equations": "p = expit(c + d * AGE); q = 0.7"}, r"shares are \[0.5, 0.7\]"),
    ],
)
def test_shares_that_are_refused(changes, message):
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        fit(BY_AGE.update(**changes), WITH_AGE)
