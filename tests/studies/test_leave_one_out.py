"""Leaving out one subject, on normal models with known variances, where each such posterior is normal."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn

N, OMEGA, SIGMA = 10, 0.8, 0.6
X = np.array([0.0, 1.0, 2.0])
LEVEL = pn.Model("DV ~ a", random="a ~ 1", start={"a": 2}, hold={"sd(a)": OMEGA, "sigma": SIGMA})
EFFECT = pn.Model("DV ~ b + a * x", random="b ~ 1", start={"b": 1}, hold={"sd(b)": OMEGA, "sigma": SIGMA})
# A subject's two PK values and three PD values have the mean DESIGN (a, b), and this covariance.
DESIGN = np.c_[np.r_[1, 1, X], [0, 0, 1, 1, 1]]
COVARIANCE = OMEGA**2 * DESIGN @ DESIGN.T + SIGMA**2 * np.eye(5)
PK, PD = slice(2), slice(2, 5)
# The PD data says that a is larger than the PK data does, so that the approaches differ.
VALUES = np.random.default_rng(1).multivariate_normal(DESIGN @ [2, 1] + 0.6 * np.r_[0, 0, X], COVARIANCE, N)
DATA = pd.DataFrame(
    {"ID": np.repeat(range(N), 5), "DVID": [1, 1, 2, 2, 2] * N, "x": [0, 0, *X] * N, "DV": VALUES.ravel()}
)


def least_squares(values, design, covariance):
    """The posterior's mean and covariance under a flat prior."""
    weighted = np.linalg.solve(covariance, design).T
    inverse = np.linalg.inv(weighted @ design)
    return inverse @ weighted @ values.mean(axis=0), inverse / len(values)


def exact_posterior(values, approach):
    """Of (a, b). Under a cut, b given a is normal with a mean that is a straight line in a."""
    if approach == "SIM":
        return least_squares(values, DESIGN, COVARIANCE)
    (a,), ((variance,),) = least_squares(values[:, PK], DESIGN[PK, :1], COVARIANCE[PK, PK])
    rows = PD if approach == "PPP" else slice(5)
    covariance, extra = COVARIANCE[rows, rows], 0.0
    offsets = [at * DESIGN[rows, 0] for at in (a, a + 1)]
    if approach == "IPP":  # each subject's own level is drawn given a and its PK values
        rows, covariance = PD, OMEGA**2 + SIGMA**2 * np.eye(3)
        own_variance = 1 / (OMEGA**-2 + 2 / SIGMA**2)
        own = [own_variance * (at / OMEGA**2 + values[:, PK].sum(axis=1) / SIGMA**2) for at in (a, a + 1)]
        offsets, extra = [np.outer(one, X) for one in own], own_variance * X.mean() ** 2 / len(values)
    (b, given), (moved, _) = (least_squares(values[:, rows] - one, DESIGN[rows, 1:], covariance) for one in offsets)
    slopes = np.r_[1, moved - b]
    return np.r_[a, b], variance * np.outer(slopes, slopes) + np.diag([0, given.item() + extra])


def exact_elpd(approach):
    found = []
    for i in range(N):
        mean, covariance = exact_posterior(np.delete(VALUES, i, axis=0), approach)
        found.append(
            stats.multivariate_normal.logpdf(VALUES[i], DESIGN @ mean, COVARIANCE + DESIGN @ covariance @ DESIGN.T)
        )
    return np.array(found)


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
@pytest.mark.parametrize("approach", ["SIM", "PPP", "PPP&D", "IPP"])
def test_each_subjects_density_given_the_others(approach):
    found = pn.loo(pn.sequential.sample(LEVEL, EFFECT, DATA, approach, draws=250, seed=1))
    exact = exact_elpd(approach)
    np.testing.assert_allclose(found.subjects.elpd, exact, atol=0.12)
    assert found.elpd == pytest.approx(exact.sum(), abs=0.3)  # against 1.5 for not leaving the subject out


@pytest.fixture(scope="module")
def posteriors():
    data = DATA.query("DVID == 1")
    pooled = pn.Model("DV ~ a", start={"a": 2}, hold={"sigma": 1})
    return {"mixed": pn.sample(LEVEL, data, seed=1), "pooled": pn.sample(pooled, data[::-1], seed=1)}


def test_a_comparison_pairs_the_subjects(posteriors):
    exact = {}
    for name, covariance in (("mixed", COVARIANCE[PK, PK]), ("pooled", np.eye(2))):
        others = [least_squares(np.delete(VALUES[:, PK], i, 0), np.ones((2, 1)), covariance) for i in range(N)]
        pairs = zip(VALUES[:, PK], others, strict=True)
        exact[name] = [stats.multivariate_normal.logpdf(y, [a.item()] * 2, covariance + v) for y, (a, v) in pairs]
    exact = pd.DataFrame(exact)
    table = pn.loo(posteriors)
    assert list(table.index) == list(exact.sum().sort_values(ascending=False).index)
    np.testing.assert_allclose(table.elpd[exact.columns], exact.sum(), atol=0.15)
    assert table.difference_se.iloc[1] == pytest.approx((exact.mixed - exact.pooled).std() * N**0.5, rel=0.1)


def test_a_subject_that_decides_the_posterior_is_warned_of():
    data = pd.DataFrame({"ID": [1, 2, 3] + [4] * 100, "DV": [0.0, 0.5, -0.5] + [3.0] * 100})
    with pytest.warns(pn.ConvergenceWarning, match="Pareto k of ID 4 "):
        pn.loo(pn.sample(pn.Model("DV ~ a", start={"a": 2}, hold={"sigma": 1}), data, seed=1))


def test_other_observations_are_not_compared(posteriors):
    fewer = pn.sample(LEVEL, DATA.query("DVID == 1 and ID > 0"), seed=1)
    with pytest.raises(pn.ModelError, match="different subjects or observations"):
        pn.loo(posteriors["mixed"], fewer)
