"""The sampler against posteriors that are known by other means."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn

X = np.array([-1.0, -0.3, 0.4, 1.0])
OCCASION = np.array([1, 1, 2, 2])
SUBJECTS, PRIOR_DRAWS = 6, 200_000


def agree(posterior, oracle, weights):
    """Means within 0.1 SD and SDs within 10%."""
    for name, values in oracle.items():
        mean = np.average(values, weights=weights)
        sd = np.sqrt(np.average((values - mean) ** 2, weights=weights))
        assert posterior.draws[name].mean() == pytest.approx(mean, abs=0.1 * sd), name
        assert posterior.draws[name].std() == pytest.approx(sd, rel=0.1), name


@pytest.fixture(scope="module")
def lines():
    rng = np.random.default_rng(1)
    y = 0.5 + 0.6 * rng.normal(size=(SUBJECTS, 1)) + (0.3 + 0.4 * rng.normal(size=(SUBJECTS, 1))) * X
    columns = {"x": X, "OCC": OCCASION, "ID": np.arange(SUBJECTS)[:, None], "W": rng.normal(size=(SUBJECTS, 1))}
    columns["DV"] = y + 0.5 * rng.normal(size=y.shape)
    return pd.DataFrame({name: np.broadcast_to(values, y.shape).ravel() for name, values in columns.items()})


def linear_case(kind, rng):
    """Arguments, priors, draws from those priors, and at each the covariance that the random effects give a subject."""
    one, slope = np.ones((4, 4)), np.outer(X, X)
    cross = np.add.outer(X, X)

    def covariance(*terms):
        return sum(np.multiply.outer(size, shape) for size, shape in terms)

    first, second = np.abs(rng.normal(0, 0.7, (2, PRIOR_DRAWS)))
    half, rho = pn.HalfNormal(0.7), rng.uniform(-1, 1, PRIOR_DRAWS)
    if kind == "wishart":
        scale = np.array([[1.2, 0.3], [0.3, 2.0]])  # given in the order b, a
        (bb, ab), (_, aa) = stats.invwishart(7, scale).rvs(PRIOR_DRAWS, rng).transpose(1, 2, 0)
        drawn = {"sd(a)": aa**0.5, "sd(b)": bb**0.5, "cor(a, b)": ab / (aa * bb) ** 0.5}
        cov = covariance((aa, one), (bb, slope), (ab, cross))
        return {"random": "a + b ~ 1"}, {"cov(b, a)": pn.InverseWishart(7, scale)}, drawn, cov
    if kind == "separate":
        second = rng.gamma(4, 1, PRIOR_DRAWS) ** -0.5
        cov = covariance((first**2, one), (second**2, slope), (rho * first * second, cross))
        drawn = {"sd(a)": first, "sd(b)": second, "cor(a, b)": rho}
        return {"random": "a + b ~ 1"}, {"sd(a)": half, "precision(b)": pn.Gamma(4, 1)}, drawn, cov
    if kind == "symmetric":
        cov = covariance((first**2, one + slope), (rho * first**2, cross))
        return {"random": pn.PdCompSymm("a + b ~ 1")}, {"sd(b)": half}, {"sd(a)": first, "cor(a, b)": rho}, cov
    if kind == "nested":
        cov = covariance((first**2, one), (second**2, np.equal.outer(OCCASION, OCCASION)))
        drawn = {"sd(a)": first, "sd(a | OCC)": second}
        return {"random": {"ID": "a ~ 1", "OCC": "a ~ 1"}}, dict.fromkeys(drawn, half), drawn, cov
    arguments = {"random": pn.PdDiag("a + b ~ 1"), "hold": {"sd(b)": 0.0}, "correlation": pn.CorAR1()}
    return arguments, {"sd(a)": half}, {"sd(a)": first, "correlation.phi": rho}, covariance((first**2, one))


@pytest.mark.parametrize("kind", ["wishart", "separate", "symmetric", "nested", "autocorrelated"])
def test_linear_models_match_weighted_draws_from_the_prior(lines, kind):
    """The weights are the likelihood, with the random effects integrated out exactly."""
    rng = np.random.default_rng(2)
    arguments, priors, drawn, cov = linear_case(kind, rng)
    a, w, b = rng.normal([[0.5], [0], [0.3]], 0.3, (3, PRIOR_DRAWS))
    sigma = rng.uniform(0.2, 0.9, PRIOR_DRAWS)
    lags = np.abs(np.subtract.outer(range(4), range(4)))
    cov = cov + sigma[:, None, None] ** 2 * np.power.outer(drawn.get("correlation.phi", np.zeros(1)), lags)
    y, weight = lines.DV.to_numpy().reshape(-1, 4).T, lines.W.to_numpy()[::4]
    errors = y - a[:, None, None] - w[:, None, None] * weight - b[:, None, None] * X[:, None]
    log_p = -0.5 * (np.sum(errors * (np.linalg.inv(cov) @ errors), axis=(1, 2)) + SUBJECTS * np.linalg.slogdet(cov)[1])

    priors |= {"a": pn.Normal(0.5, 0.3), "a.W": pn.Normal(0, 0.3), "b": pn.Normal(0.3, 0.3)}
    model = pn.Model("DV ~ a + b * x", fixed=["a ~ W", "b ~ 1"], **arguments)
    posterior = pn.sample(model, lines, priors=priors | {"sigma": pn.Uniform(0.2, 0.9)}, thin=4, seed=3)
    agree(posterior, drawn | {"a": a, "a.W": w, "b": b, "sigma": sigma}, np.exp(log_p - log_p.max()))


def test_one_censored_subject_matches_a_grid():
    times, y = np.array([0.5, 1, 2, 4, 6, 9, 12]), np.array([8.1, 8.4, 5.0, 3.6, 1.4, 0.2, 0.3])
    data = pd.DataFrame({"TIME": np.r_[0, times], "AMT": np.r_[10, 0 * times], "DV": np.r_[np.nan, y]})
    model = pn.Model(
        "DV ~ share * x",
        "d/dt(x) = -k * x",
        transform={"k": "log", "share": "logit"},
        error="combined",
        start={"k": 1, "share": 0.5},
        hold={"sigma.prop": 0.1},
        lloq=1.0,
    )
    priors = {"k": pn.Gamma(2, 4), "share": pn.Uniform(0.5, 1), "var(sigma.add)": pn.Uniform(0, 1)}
    posterior = pn.sample(model, data, priors=priors, seed=1)
    middles = (np.arange(60) + 0.5) / 60
    k, share, add = (v.reshape(-1, 1) for v in np.meshgrid(0.1 + 0.6 * middles, 0.5 + 0.5 * middles, middles))
    mean = 10 * share * np.exp(-k * times)
    fitted = stats.norm(mean, np.hypot(add, 0.1 * mean))
    log_likelihood = np.where(y < 1, fitted.logcdf(1), fitted.logpdf(y)).sum(axis=1)
    weights = np.exp(log_likelihood) * (stats.gamma(2, scale=0.25).pdf(k) * add).ravel()
    agree(posterior, {"k": k.ravel(), "share": share.ravel(), "sigma.add": add.ravel()}, weights)
    assert posterior.deviance["DV"] == pytest.approx(np.average(-2 * log_likelihood, weights=weights), abs=0.2)


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_simulation_based_calibration():
    """Talts and others (2018): a parameter drawn from its prior ranks uniformly among draws from its posterior."""
    rng, times, subjects, ranks = np.random.default_rng(0), np.array([0.3, 1, 2, 4]), 5, []
    model = pn.Model(
        "DV ~ A * exp(-k * x) + base", random="A + k ~ 1", transform="log", start={"A": 3, "k": 1, "base": 1}
    )
    priors = {"log(A)": pn.Normal(1, 0.3), "log(k)": pn.Normal(0, 0.3), "base": pn.Gamma(9, 9)}
    priors |= {"cov(A, k)": pn.InverseWishart(6, 0.4 * np.eye(2)), "precision(sigma)": pn.Gamma(5, 0.3)}
    data = pd.DataFrame({"ID": np.repeat(range(subjects), 4), "x": np.tile(times, subjects)})
    for seed in range(100):
        mu, cov = rng.normal([1, 0], 0.3), stats.invwishart(6, 0.4 * np.eye(2)).rvs(random_state=rng)
        sd, base, sigma = np.sqrt(np.diag(cov)), rng.gamma(9, 1 / 9), rng.gamma(5, 1 / 0.3) ** -0.5
        size, rate = np.exp(rng.multivariate_normal(mu, cov, subjects)).T[:, :, None]
        y = rng.normal(size * np.exp(-rate * times) + base, sigma).ravel()
        posterior = pn.sample(model, data.assign(DV=y), priors=priors, draws=12, warmup=60, thin=6, seed=seed)
        truth = {"log(A)": mu[0], "log(k)": mu[1], "base": base, "sd(A)": sd[0], "sd(k)": sd[1], "sigma": sigma}
        truth["cor(A, k)"] = cov[0, 1] / sd.prod()
        ranks.append((posterior.draws[list(truth)] < pd.Series(truth)).sum())
    for name, rank in pd.DataFrame(ranks).items():
        assert stats.chisquare(np.bincount(rank // 7, minlength=7)).pvalue > 0.01 / 7, name
        assert abs(rank.mean() - 24) < 3 * 14.14 / 10, name  # a uniform rank from 0 to 48 has SD 14.14
        assert abs(np.abs(rank - 24).mean() - 12.24) < 3 * 7.08 / 10, name  # neither too wide nor too narrow
