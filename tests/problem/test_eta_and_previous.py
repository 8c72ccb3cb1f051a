"""eta() and previous(), against the same models written without them."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import norm

import pynlmeode as pn

QUICK = {"covariance": None, "threads": 1}
BOLUS = "d/dt(x) = -k * x\n"


@pytest.fixture(scope="module")
def occasions():
    """Twelve subjects with a dose and three samples on each of two occasions."""
    times = [0, 1, 3, 6, 12, 13, 15, 18]
    design = pd.DataFrame({"ID": np.repeat(range(12), 8), "TIME": times * 12, "AMT": [10, 0, 0, 0] * 24})
    design["OCC"] = 1 + design["TIME"] // 12
    truth = pn.Model(
        "DV ~ x",
        BOLUS,
        random={"ID": "k ~ 1", "OCC": "k ~ 1"},
        transform="log",
        start={"k": 0.2, "sd(k)": 0.3, "sd(k | OCC)": 0.2, "sigma": 0.2},
    )
    return truth, pn.simulate(truth, design, seed=1).drop(columns="SIM")


def test_a_bare_effect_is_the_effect_of_a_parameter_written_out(occasions, tmp_path):
    model, data = occasions
    usual = pn.fit(model, data, **QUICK)
    written_out = pn.Model(
        "DV ~ x", BOLUS + "k = tv * exp(eta(k))", random=model.random, transform="log", start={"tv": 0.2}
    )
    fit = pn.fit(written_out, data, **QUICK)
    assert list(fit.estimates.index) == ["tv", "sd(k)", "sd(k | OCC)", "sigma"]
    assert fit.ofv == pytest.approx(usual.ofv, abs=1e-4)

    for one in (usual, fit):
        table = one.table(output=["k", "eta(k)", "log(2) / k"]).dropna(subset="IPRED")
        by_subject, by_occasion = (effects["k"] for effects in one.random_effects.values())
        eta = (
            by_subject[table["ID"]].to_numpy()
            + by_occasion[list(zip(table["ID"], table["OCC"], strict=True))].to_numpy()
        )
        assert table["eta(k)"].tolist() == pytest.approx(eta)
        assert table["k"].tolist() == pytest.approx(one.estimates["estimate"].iloc[0] * np.exp(eta))
        assert table["log(2) / k"].tolist() == pytest.approx(np.log(2) / table["k"])

    fit.save(tmp_path / "fit")
    assert pn.load(tmp_path / "fit").table(output="eta(k)").equals(fit.table(output="eta(k)"))
    assert list(fit.individualize(data[data["ID"] == 0]).parameters.index) == ["tv", "k"]
    assert "sd(k | OCC)" in str(fit.summary())


def test_a_random_residual_sd_and_an_effect_that_is_used_twice(occasions):
    _, data = occasions
    values = {"k": 0.2, "a": 0.3, "sd(k)": 0.3, "sd(ruv)": 0.4}
    options = {"random": pn.PdDiag("k + ruv ~ 1"), "transform": {"k": "log"}}
    with_eta = pn.Model("DV ~ Normal(x * exp(0.1 * eta(k)), a * exp(eta(ruv)))", BOLUS, start=values, **options)
    without = pn.Model("DV ~ Normal(x * (k / 0.2)^0.1, a * exp(ruv))", BOLUS, start=values, hold={"ruv": 0}, **options)
    found, expected = (pn.fit(model, data, max_iter=0, **QUICK).ofv for model in (with_eta, without))
    assert found == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("formula", "options", "message"),
    [
        ("DV ~ a + eta(b)", {}, "has no random effect"),
        ("DV ~ a + eta(b)", {"random": "b ~ 1", "fixed": "b ~ WT"}, "only a random effect"),
        ("DV ~ a + eta(2 * b)", {"random": "b ~ 1"}, "takes a name"),
        ("DV ~ a", {"fixed": "a ~ previous(WT)"}, "not on its left side, in fixed"),
        ("DV ~ a * previous(DV)", {}, r"previous\(DV, 0\)"),
        ('DV ~ a * (previous(ARM) == "x")', {}, "put the test inside"),
    ],
)
def test_refusals(formula, options, message):
    with pytest.raises(pn.ModelError, match=message):
        pn.Model(formula, start={"a": 1}, **options)


def test_the_record_before_is_the_last_observation_of_the_same_endpoint():
    data = pd.DataFrame(
        {
            "ID": [1] * 7 + [2] * 2,
            "TIME": [0, 1, 2, 3, 4, 5, 6, 0, 1],
            "AMT": [8, 0, 0, 8, 0, 0, 0, 8, 0],
            "DVID": [1, 1, 2, 1, 1, 1, 2, 1, 1],
            "MDV": [1, 0, 0, 1, 1, 0, 0, 1, 0],
            "DV": [0, 11, 22, 0, 99, 15, 26, 0, 31],
            "WT": [50, 51, 52, 53, 54, 55, 56, 57, 58],
        }
    )
    model = pn.Model(
        {1: "DV ~ x", 2: "DV ~ v"}, BOLUS, endpoint="DVID", fixed="v ~ WT", start={"k": 0.1, "v": 1, "v.WT": 2}
    )
    output = ["previous(DV, -1)", "t - previous(t)", "previous(v)", "previous(x * k, 0)", "x * k"]
    found = pn.predict(model, data, output=output).dropna()
    assert found[output[0]].tolist() == [-1, -1, 11, 11, 22, -1]
    assert found[output[1]].tolist() == [0, 0, 3, 4, 4, 0]
    assert found[output[2]].tolist() == [103, 105, 103, 103, 105, 117]
    now = found["x * k"].tolist()
    assert found[output[3]].tolist() == pytest.approx([0, 0, now[0], now[0], now[1], 0])


def test_the_residual_before_gives_an_autoregression(occasions):
    _, data = occasions
    model = pn.Model("DV ~ x + rho * previous(DV - x, 0)", BOLUS, start={"k": 0.2, "rho": 0.5})
    fit = pn.fit(model, data, **QUICK)
    samples = data[data["AMT"] == 0]

    def minus_twice_loglik(k, rho, sigma):
        second = np.where(samples["TIME"] > 12, np.exp(-k * (samples["TIME"] - 12)), 0)
        residual = samples["DV"] - 10 * (np.exp(-k * samples["TIME"]) + second)
        innovation = residual - rho * residual.groupby(samples["ID"]).shift().fillna(0)
        return -2 * norm.logpdf(innovation, scale=sigma).sum()

    best = fit.estimates["estimate"][["k", "rho", "sigma"]].to_numpy()
    assert -2 * fit.llf == pytest.approx(minus_twice_loglik(*best), abs=1e-6)
    for step in 1e-2 * np.r_[np.diag(best), -np.diag(best)]:
        assert minus_twice_loglik(*(best + step)) > -2 * fit.llf
    simulated = pn.simulate(fit.model.update(start={"rho": 0.9}), data[data["ID"] == 0], seed=1, output=["x", "IPRED"])
    simulated = simulated[simulated["AMT"] == 0]
    carried = 0.9 * (simulated["DV"] - simulated["x"]).shift().fillna(0)
    assert simulated["IPRED"].tolist() == pytest.approx((simulated["x"] + carried).tolist())


MARKOV = pn.Model(
    "DV ~ Bernoulli(ifelse(previous(DV, 0) == 1, p11, p01))", transform="logit", start={"p11": 0.8, "p01": 0.1}
)


def transition_shares(data):
    before = data.groupby([name for name in ("SIM", "ID") if name in data])["DV"].shift().fillna(0)
    return data["DV"].groupby(before).mean()[[1, 0]].tolist()


def test_a_markov_chain_is_simulated_and_fitted():
    design = pd.DataFrame({"ID": np.repeat(range(300), 10), "TIME": np.tile(range(10), 300)})
    data = pn.simulate(MARKOV, design, seed=1).drop(columns="SIM")
    assert transition_shares(data) == pytest.approx([0.8, 0.1], abs=0.04)
    fit = pn.fit(MARKOV, data, **QUICK)
    assert fit.estimates["estimate"][["p11", "p01"]].tolist() == pytest.approx(transition_shares(data), rel=1e-4)
    again = pn.simulate(fit, n=10, seed=2)
    assert transition_shares(again) == pytest.approx(transition_shares(data), abs=0.015)
    assert abs(np.corrcoef(again["DV"][: len(data)], data["DV"])[0, 1]) < 0.1
    with pytest.raises(pn.ModelError, match="error=False has no meaning"):
        pn.simulate(fit, error=False)


def test_a_simulated_response_drives_the_equations():
    model = pn.Model("DV ~ x", "d/dt(x) = a * previous(DV, 1)", start={"a": 0.5, "sigma": 0.3})
    design = pd.DataFrame({"ID": 1, "TIME": range(6), "AMT": 0, "MDV": [1, 0, 0, 1, 0, 0]})
    for _, one in pn.simulate(model, design, n=3, seed=1, output="IPRED").groupby("SIM"):
        driver = one["DV"].where(one["MDV"] == 0).ffill().shift().fillna(1)
        assert one["IPRED"].tolist()[1:] == pytest.approx(0.5 * np.cumsum(driver[1:]))


@pytest.mark.parametrize("approach", ["PPP", "IPP", "IPPSE"])
def test_a_sequential_fit_takes_bare_effects(occasions, approach):
    _, data = occasions
    effect = data[data["AMT"] == 0].assign(DVID=2, DV=lambda rows: 2 * rows["DV"] + np.sin(rows.index))
    both = pd.concat([data.assign(DVID=1), effect]).sort_values(["ID", "TIME"], kind="stable", ignore_index=True)
    usual = pn.Model("DV ~ x / V", BOLUS, random="k ~ 1", transform="log", start={"k": 0.2, "V": 1})
    bare = pn.Model("DV ~ x / V", BOLUS + "k = tv * exp(eta(z))", random="z ~ 1", start={"tv": 0.2, "V": 1})
    response = pn.Model("DV ~ slope * x", start={"slope": 1})
    expected, found = (pn.sequential.fit(pk, response, both, approach, **QUICK).pd.ofv for pk in (usual, bare))
    assert found == pytest.approx(expected, abs=0.01)
