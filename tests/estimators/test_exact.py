"""Importance sampling and SAEM, against closed forms and sums over a fine grid."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, special, stats

import pynlmeode as pn
from tests.reference import likelihoods

BOTH = pytest.mark.parametrize("method", ["imp", "saem"])
FINISHED = 'finished by method="imp"'
NODES = np.linspace(-6, 6, 601)  # of a standard normal effect
LOG_PRIOR = stats.norm.logpdf(NODES) + np.log(NODES[1] - NODES[0])


class Study:
    """Subjects with equally many rows and one random effect, whose likelihood is summed over NODES.

    ``log_density(values, u)`` has the shape (subjects, rows, nodes).
    """

    def __init__(self, model, data, log_density):
        self.model = model
        self.data = data
        self.log_density = log_density

    def joint(self, values):
        return self.log_density(values, NODES).sum(axis=1) + LOG_PRIOR

    def deviance(self, values):
        return -2 * special.logsumexp(self.joint(values), axis=1).sum()

    def check(self, fit):
        """The fit has the exact objective, is at its minimum, and has the standard errors of its Hessian."""
        table = fit.estimates
        best = table["estimate"]
        se = table["se"].to_numpy()
        assert fit.converged
        assert -2 * fit.llf == pytest.approx(self.deviance(best), abs=max(4 * fit.ofv_error, 0.005))

        def at(steps):
            return self.deviance(best + steps * se)

        moves = 0.1 * np.eye(len(se))
        hessian = np.array([[at(a + b) - at(a - b) - at(b - a) + at(-a - b) for a in moves] for b in moves]) / 0.04
        slope = np.array([at(a) - at(-a) for a in moves]) / 0.2
        assert 0.5 * slope @ np.linalg.solve(hessian, slope) < 0.05
        if fit.settings.covariance == "hessian":
            np.testing.assert_allclose(np.sqrt(2 * np.diag(np.linalg.inv(hessian))), 1, atol=0.1)


def frame(y, x):
    n, rows = y.shape
    return pd.DataFrame({"ID": np.repeat(np.arange(n), rows), "x": np.tile(x, n), "DV": y.ravel()})


@pytest.fixture(scope="module")
def two_modes():
    """A square hides the sign of b, so each subject has two modes."""
    rng = np.random.default_rng(1)
    x = np.array([0.0, 1.0, 2.0])
    y = (rng.normal(1, 0.8, (40, 1)) ** 2 + 0.5) * x + rng.normal(0, 0.3, (40, 3))
    model = pn.Model("DV ~ (b^2 + c) * x", random="b ~ 1", start={"b": 1, "c": 0.5, "sd(b)": 0.6, "sigma": 0.4})

    def log_density(p, u):
        return stats.norm.logpdf(y[:, :, None], ((p["b"] + p["sd(b)"] * u) ** 2 + p["c"]) * x[:, None], p["sigma"])

    return Study(model, frame(y, x), log_density)


@pytest.fixture(scope="module")
def censored():
    rng = np.random.default_rng(2)
    x = np.array([0.0, 1.0, 2.0])
    y = rng.normal(0, 1.5, (60, 1)) - 0.5 * x + rng.normal(0, 0.4, (60, 3))
    limit = np.quantile(y, 0.65)
    is_below = y < limit
    data = frame(np.maximum(y, limit), x).assign(CENS=is_below.ravel().astype(int))

    def log_density(p, u):
        z = (np.maximum(y, limit)[:, :, None] - p["a"] - p["sd(a)"] * u - p["b"] * x[:, None]) / p["sigma"]
        return np.where(is_below[:, :, None], special.log_ndtr(z), stats.norm.logpdf(z) - np.log(p["sigma"]))

    return Study(pn.Model("DV ~ a + b * x", random="a ~ 1", start={"a": 0, "b": 0}), data, log_density)


@pytest.fixture(scope="module")
def lagged():
    rng = np.random.default_rng(3)
    times = np.array([0.5, 1.0, 1.5, 3.0, 8.0])

    def curve(lag, k):
        since = np.maximum(times[:, None] - lag, 0)
        return 10 * 2 / (2 - k) * (np.exp(-k * since) - np.exp(-2 * since))

    y = curve(rng.lognormal(0, 0.5, 30), 0.2).T + rng.normal(0, 0.8, (30, 5))
    samples = frame(y, times).rename(columns={"x": "TIME"}).assign(AMT=0.0)
    doses = pd.DataFrame({"ID": range(30), "TIME": 0.0, "AMT": 10.0})
    data = pd.concat([doses, samples]).sort_values(["ID", "TIME"], ignore_index=True)
    equations = "d/dt(depot) = -2 * depot; d/dt(central) = 2 * depot - k * central; lag(depot) = tlag"
    model = pn.Model("DV ~ central", equations, random="tlag ~ 1", transform="log", start={"tlag": 0.8, "k": 0.3})

    def log_density(p, u):
        return stats.norm.logpdf(y[:, :, None], curve(p["tlag"] * np.exp(p["sd(tlag)"] * u), p["k"]), p["sigma"])

    return Study(model, data, log_density)


@pytest.fixture(scope="module")
def linear():
    """Two occasions. FOCEI is exact for any model that is linear in eta."""
    rng = np.random.default_rng(4)
    data = pd.DataFrame({"ID": np.repeat(range(25), 6), "OCC": np.tile([1, 1, 1, 2, 2, 2], 25)})
    data["TIME"] = np.tile(np.arange(6.0), 25)
    effects = np.repeat(rng.normal(0, 1, 25), 6) + np.repeat(rng.normal(0, 0.7, 50), 3)
    return data.assign(DV=2 + effects + np.repeat(rng.normal(0.5, 0.3, 25), 6) * data.TIME + rng.normal(0, 0.5, 150))


LINE = pn.Model("DV ~ a + b * TIME", random="a + b ~ 1", start={"a": 1, "b": 1})


@pytest.fixture(scope="module")
def sampled(two_modes):
    return pn.fit(two_modes.model, two_modes.data, "imp", covariance="hessian")


# The maximum


@BOTH
@pytest.mark.parametrize("name", ["two_modes", "censored", "lagged"])
def test_the_exact_maximum_is_reached(request, name, method):
    study = request.getfixturevalue(name)
    study.check(pn.fit(study.model, study.data, method, covariance="hessian"))


@pytest.mark.parametrize("name", ["two_modes", "censored", "lagged"])
def test_a_costly_model_has_its_further_modes_from_the_rough_density(request, name, monkeypatch):
    monkeypatch.setattr("pynlmeode.likelihood.modes.COSTLY", 0)
    study = request.getfixturevalue(name)
    study.check(pn.fit(study.model, study.data, "imp", covariance="hessian"))


@BOTH
@pytest.mark.parametrize(
    "changes, options",
    [
        ({"random": {"ID": pn.PdDiag("a + b ~ 1"), "OCC": "a ~ 1"}}, {}),
        ({}, {"priors": {"b": pn.Normal(0, 0.1)}}),
        ({"random": "b ~ 1", "correlation": pn.CorAR1()}, {}),
        ({"random": "b ~ 1", "formula": "DV ~ a + b * TIME + z", "equations": "d/dt(z) = -z; diffusion(z) = 0.5"}, {}),
    ],
    ids=["occasions", "priors", "correlation", "diffusion"],
)
def test_a_linear_model_has_the_closed_form(linear, method, changes, options):
    model = LINE.update(**changes)
    closed = pn.fit(model, linear, "focei", covariance="hessian", **options)
    fit = pn.fit(model, linear, method, covariance="hessian", **options)
    assert fit.converged
    assert fit.ofv == pytest.approx(closed.ofv, abs=0.02 + 4 * fit.ofv_error)
    assert ((fit.estimates.estimate - closed.estimates.estimate) / closed.estimates.se).abs().max() < 0.15
    np.testing.assert_allclose(fit.estimates.se, closed.estimates.se, rtol=0.1)


@pytest.mark.parametrize(
    "case, method",
    [
        ("saem_pk_sparse", "imp"),
        ("saem_theo", "saem"),
        ("like_binary_toenail", "saem"),
        ("like_mixture", "imp"),
        ("like_mixture", "saem"),
        ("like_rtte_pk", "imp"),
        ("like_weibull_lung", "saem"),
    ],
)
def test_reference_cases(reference, case, method):
    exact = likelihoods.expected(case)["exact"]
    fit = pn.fit(likelihoods.model(case), likelihoods.data(case), method, covariance="hessian")
    table = likelihoods.on_reference_scale(case, fit)
    se = pd.Series(exact["se"])
    assert -2 * fit.llf == pytest.approx(exact["minus2ll"], abs=0.1)
    assert ((table.estimate - pd.Series(exact["estimates"])) / se).abs().max() < 0.2
    assert (table.se / se - 1).abs().max() < 0.1


def test_saem_comes_from_a_poor_start(lagged):
    poor = lagged.model.update(start={"tlag": 6, "k": 3, "sigma": 20})
    lagged.check(pn.fit(poor, lagged.data, "saem", multistart=0))


def test_an_sd_that_the_approximation_takes_to_zero_comes_back(monkeypatch):
    # On this data, FOCEI's rival for sparse data would bring it back before importance sampling had to.
    monkeypatch.setattr("pynlmeode.estimators.rivals.search.other_residual_shares", lambda *_: iter(()))
    equations = pn.library.oral() + pn.library.compartments(1) + pn.library.linear_elimination()
    start = {"ka": 1, "CL": 1, "V": 10, "sigma": 0.2, "sd(CL)": 0.3, "sd(V)": 0.3, "sd(ka)": 0.3}
    random = pn.PdDiag("CL + V + ka ~ 1")
    model = pn.Model("DV ~ cp", equations, random=random, transform="log", error="proportional", start=start)
    data = pn.simulate(model.update(start={"sd(ka)": 1e-4}), pn.regimen(100, [2, 6, 24], subjects=40), seed=3)
    with pytest.warns(pn.ConvergenceWarning, match="At zero"):
        local = pn.fit(model, data, "focei")
    assert pn.fit(model, data, "imp").ofv < pn.refit(local, method="imp", hold={"sd(ka)": 0}).ofv - 2


@BOTH
def test_a_fit_that_is_cut_short_says_so(two_modes, method):
    with pytest.warns(pn.ConvergenceWarning, match="max_iter = 1"):
        assert not pn.fit(two_modes.model.update(start={"c": 3}), two_modes.data, method, max_iter=1).converged


# Monte Carlo error


@BOTH
def test_a_seed_gives_one_result_on_any_threads(lagged, method):
    one, two, other = (
        pn.fit(lagged.model, lagged.data, method, seed=seed, threads=threads)
        for seed, threads in [(1, 1), (1, 2), (2, 1)]
    )
    assert one.ofv == two.ofv != other.ofv
    pd.testing.assert_frame_equal(one.estimates, two.estimates, check_exact=True)


def test_the_stated_error_is_the_real_one(reference):
    case = "saem_pk_sparse"
    found = likelihoods.expected(case)
    model = likelihoods.model(case, found["exact"]["estimates"])
    data = likelihoods.data(case).query("ID <= 20")
    fits = [pn.fit(model, data, "imp", max_iter=0, seed=seed) for seed in range(12)]
    misses = np.array([-2 * fit.llf for fit in fits]) - sum(found["exact_minus2ll_by_subject"][:20])
    assert 0.5 < np.sqrt(np.mean(misses**2) / np.mean([fit.ofv_error**2 for fit in fits])) < 2

    assert pn.fit(model, data, "imp", max_iter=0, ofv_error=0.001).ofv_error < 0.002 < fits[0].ofv_error
    with pytest.raises(pn.ModelError, match="ofv_error must be"):
        pn.fit(model, data, "imp", ofv_error=0)


def test_anova_has_the_error(sampled):
    smaller = pn.refit(sampled, hold={"c": 0}, method="saem")
    row = pn.anova(smaller, sampled).iloc[1]
    assert row.statistic == pytest.approx(smaller.ofv - sampled.ofv)
    assert row.statistic_error == pytest.approx(np.hypot(smaller.ofv_error, sampled.ofv_error))
    with pytest.raises(pn.ModelError, match='method="imp"'):
        pn.anova(pn.refit(smaller, method="fo"), sampled)


# Each subject's effects


def test_conditional_means_and_draws(two_modes, sampled):
    values = sampled.estimates.estimate
    weights = special.softmax(two_modes.joint(values), axis=1)
    eta = values["sd(b)"] * NODES
    np.testing.assert_allclose(sampled.conditional_means()["ID"]["b"], weights @ eta, atol=0.05)

    draws = sampled.conditional_draws(2000, seed=1)["ID"]["b"].unstack()
    is_other_mode = eta < -values["b"]
    assert (weights @ is_other_mode).max() > 0.2
    np.testing.assert_allclose((draws < -values["b"]).mean(), weights @ is_other_mode, atol=0.05)
    with pytest.raises(pn.ModelError, match="whole number"):
        sampled.conditional_draws(0)


def test_any_fit_has_conditional_means(linear):
    fit = pn.fit(LINE.update(random={"ID": pn.PdDiag("a + b ~ 1"), "OCC": "a ~ 1"}), linear)
    draws = fit.conditional_draws(400)
    for level, means in fit.conditional_means().items():
        modes = fit.random_effects[level]  # which are the means, in a linear model
        pd.testing.assert_frame_equal(means, modes, atol=0.03)
        pd.testing.assert_frame_equal(draws[level].groupby(modes.index.names).mean(), modes, atol=0.15)


# The default fit


@pytest.mark.parametrize("name, cause", [("censored", "65% of the observations"), ("lagged", "end of a lag")])
def test_the_default_fit_finishes_exactly(request, name, cause):
    study = request.getfixturevalue(name)
    with pytest.warns(pn.ConvergenceWarning, match=f"{cause}.*{FINISHED}"):
        fit = pn.fit(study.model, study.data)
    assert fit.method == "imp"
    study.check(fit)
    assert pn.refit(fit).method == "imp"


def test_a_little_censoring_of_sparse_data_is_finished_too(censored):
    data = censored.data.assign(CENS=censored.data.CENS * (censored.data.ID % 3 == 0))
    data.loc[data.CENS != censored.data.CENS, "DV"] -= np.linspace(0, 2, np.sum(data.CENS != censored.data.CENS))
    with pytest.warns(pn.ConvergenceWarning, match=f"fewer measured values.*{FINISHED}"):
        assert pn.fit(censored.model, data).method == "imp"


def test_a_flat_mode_is_finished_too():
    """As DV rises, the mode at b = 0 flattens and then splits in two."""
    y = np.linspace(0, 3, 31)[:, None]
    model = pn.Model("DV ~ StudentT(30, c + b^2, 1)", random="b ~ 1", start={"c": 0}, hold={"b": 0, "sd(b)": 1})
    with pytest.warns(pn.ConvergenceWarning, match=f"nearly flat mode.*{FINISHED}"):
        assert pn.fit(model, frame(y, [0.0])).method == "imp"


def test_a_named_method_is_kept(lagged, censored):
    assert pn.refit(pn.fit(lagged.model, lagged.data, "focei")).method == "focei"
    assert pn.refit(pn.fit(censored.model, censored.data, "laplace")).method == "laplace"


def test_a_guard_on_a_state_is_no_change_point(lagged):
    guarded = lagged.model.update(formula="DV ~ ifelse(central * f > 0, central * f, 0)", random="f ~ 1")
    assert pn.fit(guarded.update(start={"f": 1}, hold={"sd(f)": 0.1}), lagged.data).method == "focei"


def test_a_refit_that_adds_a_random_lag_is_finished_and_can_be_tested(lagged, tmp_path):
    scaled = lagged.model.update(formula="DV ~ central * f", random="f ~ 1", start={"f": 1}, hold={"sd(f)": 0.1})
    pn.fit(scaled, lagged.data).save(tmp_path / "base.fit")
    base = pn.load(tmp_path / "base.fit")
    with pytest.warns(pn.ConvergenceWarning, match=FINISHED):
        full = pn.refit(base, random=pn.PdDiag("f + tlag ~ 1"))
    with pytest.warns(pn.ConvergenceWarning, match="model 1 was fitted again"):
        table = pn.anova(base, full)
    assert base.method == "focei"
    assert table.statistic[2] == pytest.approx(pn.refit(base, method="imp").ofv - full.ofv, abs=0.1)


def test_check_approximation(censored):
    fit = pn.fit(censored.model, censored.data, "laplace")
    table = fit.check_approximation()

    def deviance(x):
        return censored.deviance(dict(zip(table.index, x, strict=True)))

    exact = optimize.minimize(deviance, table.estimate, method="Nelder-Mead", options={"xatol": 1e-3}).x
    np.testing.assert_allclose(table.distance, (table.estimate - exact) / table.se, atol=0.1)
    assert table.distance.abs().max() > 0.3


# What follows a fit


def test_a_saved_fit_is_the_same(sampled, tmp_path):
    sampled.save(tmp_path / "imp.fit")
    loaded = pn.load(tmp_path / "imp.fit")
    assert (loaded.method, loaded.ofv, loaded.ofv_error) == ("imp", sampled.ofv, sampled.ofv_error)
    pd.testing.assert_frame_equal(loaded.conditional_means()["ID"], sampled.conditional_means()["ID"])
    assert "Monte Carlo error" in str(loaded.summary())


def test_the_bootstrap_and_a_profile_keep_the_method(linear):
    model = LINE.update(random="a ~ 1")
    fit = pn.fit(model, linear, "imp")
    study = pn.bootstrap(fit, 3, methods=["focei", "imp", "saem"], seed=1, n_jobs=1)
    for method in ("imp", "saem"):
        np.testing.assert_allclose(study.draws(method), study.draws("focei"), rtol=0.01)
    np.testing.assert_allclose(pn.profile(fit, "sd(a)"), pn.profile(pn.fit(model, linear), "sd(a)"), rtol=0.01)


def test_sir_and_influence_take_an_exact_fit(linear):
    fit, closed = (pn.fit(LINE.update(random="a ~ 1"), linear, method) for method in ("imp", "focei"))
    ours, theirs = (pn.sir(one, 50, seed=1, n_jobs=1).intervals() for one in (fit, closed))
    pd.testing.assert_frame_equal(ours, theirs, rtol=0.02)
    pd.testing.assert_frame_equal(pn.influence(fit, n_jobs=1), pn.influence(closed, n_jobs=1), atol=0.03)


def test_the_convergence_plot(lagged):
    import matplotlib.pyplot as plt

    fit = pn.fit(lagged.model, lagged.data, "saem")
    figure = pn.plot.convergence(fit)
    path, *phases = figure.axes[1].lines
    plt.close(figure)
    np.testing.assert_array_equal(path.get_ydata(), fit.history[fit.estimates.index[0]])
    assert sorted(line.get_xdata()[0] for line in phases) == list(fit.estimate.phases)
    assert fit.history.ofv.iloc[-1] == fit.ofv


@pytest.mark.filterwarnings("ignore:Importance sampling is imprecise")
def test_effects_that_the_data_all_but_fixes_are_integrated_beside_others():
    """As in FREM: eight of twelve correlated effects are observed with a minute error. The model is linear."""
    rng = np.random.default_rng(0)
    q, n = 12, 10
    sds = np.geomspace(0.1, 30, q)
    correlation = np.corrcoef(rng.normal(size=(q, 2 * q)))
    error_sds = np.where(np.arange(q) < 4, 1.0, 1e-4)
    exact = stats.multivariate_normal(cov=correlation * np.outer(sds, sds) + np.diag(error_sds**2))
    y = exact.rvs(n, random_state=rng)
    names = [f"b{k}" for k in range(q)]
    values = dict.fromkeys(names, 0.0) | {f"sd(b{k})": sds[k] for k in range(q)}
    values |= {f"cor(b{j}, b{k})": correlation[j, k] for k in range(q) for j in range(k)}
    mean = " + ".join(f"b{k} * (x == {k})" for k in range(q))
    model = pn.Model(f"DV ~ Normal({mean}, w)", random=f"{' + '.join(names)} ~ 1", start=values)
    data = frame(y, np.arange(q)).assign(w=np.tile(error_sds, n))
    fit = pn.fit(model, data, "imp", max_iter=0)
    assert fit.llf == pytest.approx(exact.logpdf(y).sum(), abs=0.15)
