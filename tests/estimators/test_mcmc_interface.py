"""What the sampler gives back, and what it refuses."""

import importlib.util
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn
from tests.conftest import require

GROUPS = pn.Model("DV ~ a", random="a ~ 1", hold={"sd(a)": 2.0, "sigma": 1.0})
DATA = pd.DataFrame({"ID": list("aabbccdd"), "DV": [0.1, 0.7, 3.0, 2.2, -1.0, -2.1, 1.1, 0.4], "TIME": [1, 2] * 4})


@pytest.fixture(scope="module")
def posterior():
    return pn.sample(GROUPS, DATA, seed=1)


def test_summary_and_bands_match_the_closed_form(posterior):
    centre, variance = DATA.DV.mean(), (4 + 0.5) / 4
    row = posterior.summary(0.9).loc["a"]
    assert list(row.index) == ["mean", "sd", "median", "lower", "upper", "ess_bulk", "r_hat"]
    assert row[["lower", "upper"]].tolist() == pytest.approx(stats.norm(centre, variance**0.5).interval(0.9), abs=0.12)
    shrunk = 0.5 / 4.5
    own = (1 - shrunk) * 2.6 + shrunk * centre, 4 * shrunk + shrunk**2 * variance
    new = pd.DataFrame({"ID": ["b", "new"]}, index=[7, 3])
    for level, row, (mean, spread) in [(None, 7, own), (None, 3, (centre, variance + 4)), (0, 7, (centre, variance))]:
        band = posterior.predict(new, level, interval=0.8, draws=4000).loc[row]
        assert band.tolist() == pytest.approx(stats.norm(mean, spread**0.5).ppf([0.5, 0.1, 0.9]), abs=0.1 * spread**0.5)


def test_a_seed_fixes_the_draws_for_any_threads(posterior):
    assert pn.sample(GROUPS, DATA, seed=1, threads=2).draws.equals(posterior.draws)
    assert not pn.sample(GROUPS, DATA, seed=2).draws.equals(posterior.draws)


def test_it_reaches_a_worker(posterior):
    assert pickle.loads(pickle.dumps(posterior)).predict(draws=50).equals(posterior.predict(draws=50))


def test_export_to_arviz(posterior):
    require(importlib.util.find_spec("xarray"), "xarray")
    exported = posterior.to_arviz().posterior["a"]
    assert exported.dims == ("chain", "draw")
    assert exported.values[2].tolist() == posterior.draws.loc[2, "a"].tolist()


def test_short_chains_are_warned_of():
    with pytest.warns(pn.ConvergenceWarning, match="effective sample size is as low as"):
        assert not pn.sample(GROUPS, DATA, draws=20, chains=1, seed=1).converged


def test_vague_priors_agree_with_the_likelihood():
    model = pn.Model(
        "conc ~ SSfol(Dose, Time, lKe, lKa, lCl)",
        random=pn.PdDiag("lKa + lCl ~ 1"),
        groups="Subject",
        start={"lKe": -2.5, "lKa": 0.5, "lCl": -3},
    )
    data = pn.datasets.load("theoph")
    fit, table = pn.fit(model, data), pn.sample(model, data, draws=300, seed=1).summary()
    assert ((table["median"] - fit.estimates["estimate"]).abs() < 0.6 * table["sd"]).all()


def test_bounds_are_kept():
    model = GROUPS.update(hold=None, bounds={"a": (2, 3), "sd(a)": (0.5, 1)})
    draws = pn.sample(model, DATA, priors={"sd(a)": pn.HalfNormal(5)}, seed=1).draws
    assert draws["a"].between(2, 3).all() and draws["sd(a)"].between(0.5, 1).all()


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({}, {"priors": {"A": pn.Normal(0, 1)}}, "'A', which is not a parameter"),
        ({}, {"priors": {"a": (0, 1)}}, "must be a Uniform"),
        ({}, {"priors": {"sigma": pn.HalfNormal(1)}}, "which is held"),
        ({}, {"priors": {"a": pn.InverseWishart(2, 1)}}, "prior for a covariance"),
        ({}, {"priors": {"cov(a)": pn.InverseWishart(2, np.eye(2))}}, "1 by 1"),
        ({"transform": "log"}, {"priors": {"a": pn.Uniform(-2, -1)}}, "leaves a no value"),
        ({"transform": "log"}, {"priors": {"a": pn.Gamma(1, 1), "log(a)": pn.Normal(0, 1)}}, "Give a one prior"),
        ({"correlation": pn.CorCompSymm()}, {}, "not this CorCompSymm"),
        ({"hold": {"a": 0, "sd(a)": 1, "sigma": 1}}, {}, "nothing to sample"),
        ({}, {"draws": 0}, "draws must be"),
        ({}, {"draws": 10**9}, "the limit is"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises(pn.ModelError, match=message):
        pn.sample(GROUPS.update(**changes), DATA, **options)


def test_too_few_groups_need_a_prior():
    with pytest.raises(pn.ModelError, match=r"too few for a flat prior on sd\(a\)"):
        pn.sample(GROUPS.update(hold=None), DATA[:4])


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        (pn.Uniform, (1, 1)),
        (pn.Normal, (0, 0)),
        (pn.HalfNormal, (np.inf,)),
        (pn.Gamma, ("1", 1)),
        (pn.InverseWishart, (0.5, np.eye(2))),
        (pn.InverseWishart, (3, [[1, 2], [2, 1]])),
    ],
)
def test_impossible_priors(kind, arguments):
    with pytest.raises(pn.ModelError, match=kind.__name__):
        kind(*arguments)
