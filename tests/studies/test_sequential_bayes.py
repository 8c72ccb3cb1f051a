"""The cuts against a normal model's closed form, and against JAGS and a nested sampler on the simulated rats."""

import json

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode.plot.graphs import graph
from pynlmeode.plot.posterior import bands, densities, trace
from tests.benchmarks.midazolam import PD, PK, PRIORS

CUTS = ["PPP", "PPP&D", "IPP"]
LEVEL = pn.Model("DV ~ a", random="a ~ 1", hold={"sd(a)": 1.0, "sigma": 1.5})
EFFECT = pn.Model("DV ~ b + 2 * a", fixed="b ~ 1", hold={"sigma": 0.5})
SUBJECTS = 5


@pytest.fixture(scope="module")
def normal():
    """One PK and one PD row for each subject, but the first has no PK row."""
    y, z = [0.3, 2.1, -0.8, 1.6], [4.0, 1.2, 6.5, 0.4, 3.3]
    return pd.DataFrame({"ID": [*range(1, 5), *range(5)], "DVID": [1] * 4 + [2] * 5, "DV": y + z})


def cut_distribution(data, approach):
    """b's mean and SD. Given a, each subject's own value is normal, and with a flat prior so is b."""
    y, z = (data.DV[kind == data.DVID].to_numpy() for kind in (1, 2))
    weight = np.r_[0, np.full(4, 1 / 3.25)] * (approach != "PPP")  # of a subject's y in their conditional mean
    variance = 1 - weight
    share = np.ones(SUBJECTS) if approach == "IPP" else 1 / (0.25 + 4 * variance)
    share /= share.sum()
    mean = share @ (z - 2 * (weight * np.r_[0, y] + (1 - weight) * y.mean()))
    return mean, np.sqrt(share**2 @ (0.25 + 4 * variance) + (2 * share @ (1 - weight)) ** 2 * 3.25 / 4)


@pytest.mark.parametrize("approach", CUTS)
def test_a_known_cut_distribution(normal, approach):
    posterior = pn.sequential.sample(LEVEL, EFFECT, normal, approach, seed=1)
    mean, sd = cut_distribution(normal, approach)
    assert posterior.draws["b"].mean() == pytest.approx(mean, abs=0.06 * sd)
    assert posterior.draws["b"].std() == pytest.approx(sd, rel=0.04)


def test_one_plain_sweep_misses_it(normal):
    with pytest.warns(pn.ConvergenceWarning, match="not mixed"):
        pn.sequential.sample(LEVEL, EFFECT, normal, "PPP", cut="winbugs", draws=100, seed=1)
    posterior = pn.sequential.sample(LEVEL, EFFECT, normal, "PPP", cut="winbugs", draws=8000, seed=1)
    assert posterior.inner_steps == 1
    assert posterior.draws["b"].std() < 0.7 * cut_distribution(normal, "PPP")[1]


@pytest.fixture(scope="module")
def rats():
    return pn.datasets.load("midazolam")


@pytest.fixture(scope="module")
def posteriors(rats):
    draws = {"SIM": 1000, "PPP": 300, "PPP&D": 300, "IPP": 700}
    return {a: pn.sequential.sample(PK, PD, rats, a, priors=PRIORS, draws=n, seed=1) for a, n in draws.items()}


def agree(posterior, expected):
    """Means within 0.1 posterior SD, and SDs within 10%."""
    draws = posterior.draws
    for key, moments in expected.items():
        kind, _, name = key.rpartition("_")
        endpoint = 1 + (name == "pd")
        if kind == "deviance":
            values = posterior.deviance_draws[endpoint]
        elif kind == "omega2":
            values = draws[f"sd({name})"] ** 2
        else:
            values = draws[f"sigma[{endpoint}]" if kind == "sigma" else f"log({name})"]
        assert values.mean() == pytest.approx(moments["mean"], abs=0.1 * moments["sd"]), key
        if (key, posterior.approach) == ("omega2_EC50", "PPP"):
            # Its tail is so heavy that the SD of a thousand draws is itself uncertain by 15%.
            assert values.median() == pytest.approx(moments["median"], abs=0.1 * moments["sd"])
        else:
            assert values.std() == pytest.approx(moments["sd"], rel=0.1), key


def test_midazolam_agrees_with_the_references(reference, posteriors):
    results = json.loads((reference.REFERENCE / "expected" / "bayes_midazolam.json").read_text())["results"]
    agree(posteriors["SIM"], results["jags"]["sim"])
    agree(posteriors["IPP"], results["jags"]["pk"])
    for approach in CUTS:
        agree(posteriors[approach], results["true_cut"][approach.lower().replace("&", "")])


def test_deviances_are_ordered(posteriors):
    table = pn.sequential.compare(posteriors).xs("median", axis=1, level=1)
    assert table.loc["deviance[2]", CUTS].is_monotonic_increasing
    assert table.loc["deviance[1]"].idxmax() == "SIM"
    assert table.loc["sigma.copy"].dropna().index.tolist() == ["PPP&D"]


def test_bands_follow_each_stage(rats, posteriors):
    band, pk = posteriors["PPP"].predict(rats, draws=100), rats.DVID == 1
    assert band["median"].isna().equals(rats.EVID == 1)
    assert (np.log(rats.DV[pk]) - band["median"][pk]).std() < 0.12  # the SD that the data was simulated with
    assert (rats.DV - band["median"])[rats.DVID == 2].std() < 5.2


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
@pytest.mark.parametrize(("approach", "cut"), [*((approach, "nested") for approach in CUTS), ("PPP", "winbugs")])
def test_the_pd_data_cannot_touch_the_pk_draws(rats, approach, cut):
    rats = rats[rats.ID <= 4]
    altered = rats.assign(DV=rats.DV.where(rats.DVID != 2, 1.5 * rats.DV))
    altered = altered[(altered.DVID != 2) | ((altered.TIME % 10 == 0) & (altered.ID != 3))]
    options = {"priors": PRIORS, "cut": cut, "inner_steps": 2 if cut == "nested" else None, "draws": 20, "warmup": 40}
    first, second = (pn.sequential.sample(PK, PD, data, approach, seed=1, **options) for data in (rats, altered))
    names = first.names[: first.names.index("sigma[1]") + 1]
    assert first.draws[names].equals(second.draws[names]) and first.deviance[1] == second.deviance[1]
    assert second.draws["E0"].median() > 1.1 * first.draws["E0"].median()


def test_a_single_rat(rats):
    models, rat = (PK.update(random=None), PD.update(random=None)), rats[rats.ID == 2]
    priors = {key: prior for key, prior in PRIORS.items() if not key.startswith("cov")}
    priors |= {f"log({name})": pn.Normal(np.log(value), 1) for name, value in PK.start.items()}
    sim, ipp = (pn.sequential.sample(*models, rat, a, priors=priors, draws=400, seed=1) for a in ("SIM", "IPP"))
    alone = pn.sample(models[0], rat[rat.DVID != 2], priors={k: p for k, p in priors.items() if "E" not in k}, seed=2)
    table = alone.summary().loc["log(CL)"]
    assert ipp.draws["log(CL)"].mean() == pytest.approx(table["mean"], abs=0.15 * table["sd"])
    assert sim.deviance[2] < ipp.deviance[2]
    with pytest.raises(pn.ModelError, match="use SIM or IPP"):
        pn.sequential.sample(*models, rat, "PPP")


@pytest.mark.parametrize("own", [{"sigma.copy": pn.Uniform(3, 4)}, {"var(sigma.copy)": pn.Uniform(9, 16)}])
def test_the_copy_takes_a_prior_of_its_own(normal, own):
    priors = {"sigma": pn.Uniform(1, 2), **own}
    draws = pn.sequential.sample(LEVEL.update(hold={"sigma": None}), EFFECT, normal, priors=priors, seed=1).draws
    assert draws["sigma[1]"].between(1, 2).all() and draws["sigma.copy"].between(3, 4).all()


def test_figures_show_the_numbers(posteriors):
    plt.switch_backend("agg")
    assert trace(posteriors["SIM"], ["EC50"]).table.equals(posteriors["SIM"].draws[["EC50"]])
    curve = densities(list(posteriors.values()), "log(EC50)").table.query("posterior == 'PPP'")
    assert np.trapezoid(curve.density, curve.value) == pytest.approx(1, abs=0.02)
    assert bands(posteriors["IPP"], [3, 5]).table.groupby(["ID", "DVID"]).size().tolist() == [101] * 4
    cuts = graph().table.query("cut").set_index("approach")["from"].to_dict()
    assert cuts == {"PPP": "population PK", "PPP&D": "population PK", "IPP": "individual PK"}
    plt.close("all")


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_a_crossover_with_doses_into_a_pd_state():
    start = {"k": 0.1, "sd(k)": 0.2, "sigma": 0.1}
    pk = pn.Model("DV ~ A", "d/dt(A) = -k * A", random="k ~ 1", transform="log", start=start)
    effect = pn.Model("DV ~ b + A + B", "d/dt(B) = -B", start={"b": 1, "sigma": 0.1})
    period = pn.regimen([1, 10], [1, 4], into=[2, 1], subjects=5, endpoints=[1, 2])
    again = period.assign(EVID=period.EVID.mask(period.CMT == 2, 4))
    design = pd.concat([period, again]).sort_values("ID", kind="stable", ignore_index=True)
    data = pn.simulate(pn.sequential.joint(pk, effect), design, seed=1)
    posterior = pn.sequential.sample(pk, effect, data, "IPP", draws=20, chains=2, warmup=50, inner_steps=2, seed=1)
    median, own = posterior.predict()["median"], data.eval("EVID == 0 and DVID == 1")
    assert median.isna().equals(data.EVID > 0)
    rate = posterior.draws["k"].median()
    typical = posterior.predict(design, level=0)["median"]
    np.testing.assert_allclose(typical[own], 10 * np.exp(-rate * data.TIME[own]), rtol=0.01)
    with pytest.raises(pn.DataError, match="are not the fit's own"):
        posterior.predict(design)
    assert posterior.predict(design.assign(ID=design.ID + 100), draws=5)["median"].isna().equals(data.EVID > 0)

    plt.switch_backend("agg")
    medians = [
        line.get_xdata() for line in bands(posterior, [1], x="TIME").axes[0].lines if line.get_label() == "Median"
    ]
    assert len(medians) == 2 and all((np.diff(x) > 0).all() for x in medians)
    plt.close("all")
