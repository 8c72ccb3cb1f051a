"""Where chains start: the user's own values, and the search for other modes."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn

SQUARE = pn.Model("DV ~ a^2", start={"a": 1}, hold={"sigma": 0.2})  # a and -a fit equally well
DATA = pd.DataFrame({"DV": [3.9, 4.2, 4.0, 3.9]})


def test_a_second_mode_is_exposed():
    with pytest.warns(pn.ConvergenceWarning) as caught:
        posterior = pn.sample(SQUARE, DATA, draws=100, seed=1)
    assert any("2 modes" in str(warning.message) for warning in caught)
    assert set(posterior.draws["a"].groupby("chain").mean().round()) == {-2, 2}


def test_a_prior_that_rules_one_out_moves_the_chains_to_the_other():
    posterior = pn.sample(SQUARE, DATA, priors={"a": pn.Normal(-2, 0.7)}, seed=1)
    assert posterior.draws["a"].max() < 0


def test_a_flip_flop_in_a_population_is_exposed():
    equations = "d/dt(depot) = -ka * depot\nd/dt(central) = ka * depot - CL * central / V"
    start = {"ka": 1, "CL": 2, "V": 20, "sd(CL)": 0.2, "sigma": 0.1}
    model = pn.Model("log(DV) ~ log(central / V)", equations, random="CL ~ 1", transform="log", start=start)
    design = pn.regimen(100, [0.5, 1, 2, 4, 8, 16], subjects=6)
    data = pn.simulate(model.update(start={"sd(CL)": 0.001}), design, seed=1)
    with pytest.warns(pn.ConvergenceWarning):
        posterior = pn.sample(model, data, draws=50, seed=1)
    by_chain = posterior.draws["ka"].groupby("chain").median()
    np.testing.assert_allclose([by_chain.min(), by_chain.max()], [0.1, 1], rtol=0.2)


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_each_chain_takes_its_own_start():
    posterior = pn.sample(SQUARE, DATA, start=[{"a": -1}, {"a": 3}, {}], chains=3, draws=20, seed=1)
    assert posterior.draws["a"].groupby("chain").mean().round().tolist() == [-2, 2, 2]


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
@pytest.mark.parametrize("approach", ["IPP", "SIM"])
def test_a_start_may_name_both_stages(approach):
    data = pd.concat([DATA.assign(DVID=1), DATA.assign(DVID=2, DV=DATA.DV + 9)], ignore_index=True)
    second = pn.Model("DV ~ a^2 + b^2", start={"b": 1}, hold={"sigma": 0.2})
    start = [{"a": -1}, {"b": -1}]
    draws = pn.sequential.sample(SQUARE, second, data, approach, start=start, chains=2, draws=20, seed=1).draws
    assert draws[["a", "b"]].groupby("chain").mean().round().to_numpy().tolist() == [[-2, 3], [2, -3]]


@pytest.mark.parametrize(
    ("start", "words"),
    [([{"a": 1}], "1 dicts for 4 chains"), ({"c": 1}, "'c'"), ({"a": np.nan}, "finite"), ({"sigma": 1}, "held")],
)
def test_bad_starts_are_refused(start, words):
    with pytest.raises(pn.ModelError, match=words):
        pn.sample(SQUARE, DATA, start=start)
