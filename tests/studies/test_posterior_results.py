"""A posterior's file, and its predictive checks."""

import gzip
import json

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from tests.studies.test_sequential_results import EFFECT, LEVEL

pytestmark = pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
QUICK = {"draws": 40, "warmup": 60, "chains": 2, "seed": 1}


@pytest.fixture(scope="module")
def data():
    rows = [(i, t, k) for i in range(12) for t in range(3) for k in (1, 2)]
    design = pd.DataFrame(rows, columns=["ID", "TIME", "DVID"])
    return pn.simulate(pn.sequential.joint(LEVEL, EFFECT), design, seed=1).drop(columns="SIM")


@pytest.fixture(scope="module", params=["plain", "SIM", "PPP", "PPP&D", "IPP"])
def posterior(request, data):
    if request.param == "plain":
        return pn.sample(pn.sequential.joint(LEVEL, EFFECT), data, **QUICK)
    return pn.sequential.sample(LEVEL, EFFECT, data, request.param, **QUICK)


def test_a_saved_posterior_comes_back_whole(posterior, tmp_path):
    posterior.save(tmp_path / "a.posterior")
    loaded = pn.load(tmp_path / "a.posterior")
    assert vars(loaded).keys() >= vars(posterior).keys() - {"_diagnostics", "messages"}
    for name in ("approach", "cut", "inner_steps", "influence", "seconds", "messages", "names"):
        assert getattr(loaded, name) == getattr(posterior, name)
    for call in (
        lambda one: one.draws,
        lambda one: one.deviance_draws,
        lambda one: one.random_effects["ID"],
        lambda one: one.predict(),
        lambda one: pn.simulate(one, n=3, seed=1),
    ):
        pd.testing.assert_frame_equal(call(loaded), call(posterior), check_exact=True)


def test_a_damaged_posterior_is_refused(data, tmp_path):
    path = tmp_path / "a.posterior"
    pn.sample(LEVEL, data.query("DVID == 1"), **QUICK).save(path)
    content = json.loads(gzip.decompress(path.read_bytes()))
    (stage,) = content["stages"]
    short = stage["values"] | {"eta": stage["values"]["eta"][32:]}
    for damage in ({"draws": 39}, {"values": short}, {"parameters": ["b"]}, {"endpoints": [4]}):
        path.write_bytes(gzip.compress(json.dumps(content | {"stages": [stage | damage]}).encode()))
        with pytest.raises(pn.DataError, match="damaged"):
            pn.load(path)


def test_the_checks_are_of_both_endpoints(posterior):
    assert set(pn.vpc(posterior, n=20).DVID.astype(int)) == {1, 2}
    assert pn.npde(posterior, n=50).NPDE.notna().all()
    assert len(pn.predictive_check(posterior, "auc", n=20)) == 2


def test_replicates_follow_the_posterior_predictive_distribution():
    """With a known SD of 1 and a flat prior, the mean of n new values is normal round the data's, with variance 2/n."""
    data = pd.DataFrame({"TIME": 1.0, "DV": np.random.default_rng(1).normal(3, 1, 9)})
    posterior = pn.sample(pn.Model("DV ~ a", start={"a": 1}, hold={"sigma": 1}), data, seed=1)
    means = pn.simulate(posterior, n=4000, seed=1).groupby("SIM").DV.mean()
    assert [means.mean(), means.var()] == pytest.approx([data.DV.mean(), 2 / 9], abs=0.025)
    check = pn.vpc(posterior, data.iloc[:1].assign(ID=1), n=4000, quantiles=[0.5]).iloc[0]
    assert check.upper - check.lower == pytest.approx(2 * 1.96 * (1 + 1 / 9) ** 0.5, rel=0.04)
