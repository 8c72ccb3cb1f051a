"""The cuts, semi-modular inference and the measure of conflict, against closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, stats

import pynlmeode as pn
from pynlmeode.studies.sequential.disagreement import NEGLIGIBLE_SHIFT, upper_tail
from tests.studies.linear_normal import CASES

STRONG = CASES["strong feedback, PD effects"]
FIRST = pn.Model("DV ~ a", fixed="a ~ 1", hold={"sigma": 1})
SECOND = pn.Model("DV ~ a + b", fixed="b ~ 1", hold={"sigma": 1})


@pytest.mark.parametrize(("approach", "influence"), STRONG.approaches)
def test_each_approach_has_its_closed_form(approach, influence):
    """Within four Monte Carlo errors of one run. ``tests.benchmarks.cut_accuracy`` has more cases and seeds."""
    in_mean, in_sd = STRONG.errors(STRONG.sample(approach, influence, seed=1).draws, approach, influence)
    assert abs(in_mean).max() < 0.065
    assert abs(in_sd).max() < 0.045


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
@pytest.mark.parametrize(("influence", "approach"), [(0, "IPP"), (1, "SIM")])
def test_the_ends_of_the_dial(influence, approach):
    options = {"draws": 20, "warmup": 40, "seed": 1}
    assert STRONG.sample("SMI", influence, **options).draws.equals(STRONG.sample(approach, **options).draws)


@pytest.mark.parametrize(("approach", "influence"), [("SMI", None), ("SMI", 1.1), ("SMI", np.nan), ("IPP", 0.5)])
def test_influence_is_checked(approach, influence):
    with pytest.raises(pn.ModelError, match="influence"):
        STRONG.sample(approach, influence)


def test_a_poisson_second_stage():
    """Given a, exp(a + b) is gamma under a flat prior. So b's cut distribution is log(gamma) - a."""
    data = pd.DataFrame({"DVID": [1, 1, 2, 2], "DV": [0.0, 2.0, 3.0, 4.0]})
    counts = pn.Model("DV ~ Poisson(exp(a + b))", fixed="b ~ 1")
    draws = pn.sequential.sample(FIRST, counts, data, "IPP", seed=1).draws
    assert stats.kstest(np.exp(draws["a"] + draws["b"]), stats.gamma(7, scale=0.5).cdf).statistic < 0.03
    assert abs(np.corrcoef(draws["a"], draws["a"] + draws["b"])[0, 1]) < 0.06


def two_sources(z, influences):
    """The mean of y estimates a, with variance 1/2. The mean of z does too, with variance 1/2 + 1/4."""
    data = pd.DataFrame({"DVID": [1, 1, 2, 2], "DV": [-1.0, 1.0, z - 1, z + 1]})
    options = {"priors": {"b": pn.Normal(0, 0.5)}, "seed": 1}
    return [pn.sequential.sample(FIRST, SECOND, data, "SMI", influence=x, **options) for x in influences]


@pytest.mark.parametrize("z", [1.0, 3.0])
def test_conflict_is_the_z_test_of_two_estimates(z):
    found = pn.sequential.conflict(two_sources(z, [0, 1]))
    gained = 0.5 / 1.25  # the share of a's variance that z removes
    expected = z / np.sqrt(1.25) * np.sqrt(gained / (gained + NEGLIGIBLE_SHIFT**2))
    assert stats.norm.isf(found.p / 2) == pytest.approx(expected, rel=0.08)
    assert found.should_cut == (z == 3)
    assert found.parameters.loc["a", "shift"] == pytest.approx(gained * z / np.sqrt(0.5), abs=0.07)
    assert ("conflict (p" in repr(found)) == found.should_cut


def test_conflict_names_the_subject():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"ID": np.tile(range(10), 2), "DVID": np.repeat([1, 2], 10)})
    data["DV"] = np.tile(rng.normal(0, 2, 10), 2) + rng.normal(0, 1, 20)
    first = FIRST.update(random="a ~ 1", hold={"sd(a)": 2})

    def found(data):
        return pn.sequential.conflict([pn.sequential.sample(first, SECOND, data, a, seed=1) for a in ("IPP", "SIM")])

    assert not found(data).should_cut
    data.loc[13, "DV"] += 9
    spoilt = found(data)
    assert spoilt.should_cut
    assert spoilt.subjects["p"].idxmin() == 3


def test_conflict_needs_a_cut_and_the_joint_fit_of_the_same_data():
    cut, between = two_sources(1, [0, 0.5])
    with pytest.raises(pn.ModelError, match="compares a cut with the joint fit"):
        pn.sequential.conflict(cut, between)
    with pytest.raises(pn.ModelError, match="different models or data"):
        pn.sequential.conflict(cut, *two_sources(2, [1]))


@pytest.mark.parametrize("x", [0.01, 1.0, 2.2, 6.0, 30.0])
def test_the_tail_of_a_weighted_sum_of_chi_squares(x):
    """Two of weight 1 sum to an exponential, and that is convolved with the third. The saddlepoint is within 5%."""
    inside, _ = integrate.quad(lambda u: stats.chi2.pdf(u, 1) * np.exp(-(x - 0.2 * u) / 2), 0, x / 0.2)
    assert upper_tail(x, np.array([1, 1, 0.2])) == pytest.approx(inside + stats.chi2.sf(x / 0.2, 1), rel=0.05)


def test_the_figure_follows_the_influence():
    dial = two_sources(3, [1, 0, 0.5])
    table = pn.plot.semi_modular(dial, "a").table
    from_z = [0, 1 / (1 / (2 * 0.5) + 0.25), 1 / 0.75]  # its precision, beside y's of 2
    assert table["influence"].tolist() == [0, 0.5, 1]
    np.testing.assert_allclose(table["median"], [3 * w / (2 + w) for w in from_z], atol=0.05)
    with pytest.raises(pn.ModelError, match="own influence"):
        pn.plot.semi_modular(dial[:1])


def normal_scores(log_density, grid, values):
    """Each value's normal score in its own row's density on the grid. They are standard normal if it is a draw."""
    density = np.exp(log_density - log_density.max(axis=1, keepdims=True))
    below = integrate.cumulative_trapezoid(density, grid, initial=0)
    return stats.norm.ppf([np.interp(x, grid, row / row[-1]) for x, row in zip(values, below, strict=True)])


def test_a_residual_sd_that_follows_the_first_stages_variance():
    """Under PPP, the second stage's rows are N(a, sd(a)^2 + sigma^2) in pairs that share their subject's effect.

    Where a draw of sd(a) is small, sigma must take up the variation between subjects, and is many times larger.
    """
    rng = np.random.default_rng(4)
    own = rng.normal(0, 1, (8, 1))
    y, z = rng.normal(own, 1.0, (8, 2)), rng.normal(own, 0.15, (8, 2))
    data = pd.DataFrame({"ID": np.repeat(range(8), 4), "DVID": [1, 1, 2, 2] * 8, "DV": np.hstack([y, z]).ravel()})
    first = pn.Model("DV ~ a", random="a ~ 1", hold={"sigma": 1})
    second = pn.Model("DV ~ a + b", fixed="b ~ 1")
    draws = pn.sequential.sample(first, second, data, "PPP", seed=1).draws

    log_sigma = np.linspace(-4, 2, 600)
    variance = np.exp(2 * log_sigma)
    of_means = draws["sd(a)"].to_numpy()[:, None] ** 2 + variance / 2
    within, between = np.sum((z - z.mean(axis=1, keepdims=True)) ** 2), 8 * z.mean(axis=1).var()
    log_density = -7 * log_sigma - within / (2 * variance) - 3.5 * np.log(of_means) - between / (2 * of_means)
    scores = normal_scores(log_density, log_sigma, np.log(draws["sigma[2]"]))
    assert abs(scores.mean()) < 0.08
    assert scores.std() == pytest.approx(1, abs=0.06)


def test_a_precise_nonlinear_second_stage():
    """Each draw of the first stage moves the second's posterior by many of its SDs, and changes its width."""
    x = np.array([0.5, 1, 2, 4, 8])
    z = np.exp(-0.3 * x) + np.random.default_rng(1).normal(0, 0.01, 5)
    data = pd.DataFrame({"DVID": [1] * 25 + [2] * 5, "x": [0] * 25 + [*x], "DV": [0] * 25 + [*z]})
    second = pn.Model("DV ~ exp(a - k * x)", transform="log", start={"k": 0.3}, hold={"sigma": 0.01})
    draws = pn.sequential.sample(FIRST, second, data, "IPP", seed=1).draws

    log_k = np.linspace(-4.5, 0.5, 1500)
    decay = np.exp(-np.exp(log_k)[:, None] * x)
    height = np.exp(draws["a"].to_numpy())[:, None]
    squares = height**2 * np.sum(decay**2, axis=1) - 2 * height * (decay @ z)
    scores = normal_scores(-squares / (2 * 0.01**2) - log_k**2 / 200, log_k, draws["log(k)"])
    assert abs(scores.mean()) < 0.08
    assert scores.std() == pytest.approx(1, abs=0.06)


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_a_slope_on_a_random_effect_does_not_lead_the_start_astray():
    """With one outcome for each subject, the joint density is unbounded as its sigma falls, at any large slope."""
    rng = np.random.default_rng(1)
    truth = rng.normal(1, 1, 60)
    readings, outcome = rng.normal(truth, 0.7, (2, 60)), rng.normal(1 + 2 * truth, 1.2)
    data = pd.DataFrame({"ID": np.tile(range(60), 3), "DVID": np.repeat([1, 1, 2], 60)})
    data["DV"] = np.r_[*readings, outcome]
    models = pn.Model("DV ~ u", random="u ~ 1", start={"u": 1}), pn.Model("DV ~ c + s * u", start={"c": 0, "s": 1})
    draws = pn.sequential.sample(*models, data, "SIM", draws=2000, seed=1).draws
    by_moments = np.cov(readings.mean(axis=0), outcome)[0, 1] / np.cov(readings)[0, 1]
    np.testing.assert_allclose(draws["s"].groupby("chain").median(), by_moments, rtol=0.15)
