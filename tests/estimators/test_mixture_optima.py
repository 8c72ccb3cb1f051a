"""A mixture meets the same rivals as any other fit. The oracle is the first attempt from the true values."""

import numpy as np
import pytest

import pynlmeode as pn
from pynlmeode import library

BODY = library.compartments(1) + library.linear_elimination()
TRUTH = {"ka": 1.2, "CL": 5, "CL.MIX[T.poor]": -1.1, "V": 30, "sd(ka)": 0.4, "sd(CL)": 0.25, "sd(V)": 0.25}
pytestmark = pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")


def study(absorption, times, seed, **start):
    model = pn.Model(
        "DV ~ cp",
        absorption + BODY,
        fixed="CL ~ MIX",
        random=pn.PdDiag("ka + CL + V ~ 1"),
        transform="log",
        error="combined",
        mixture={"normal": 0.7, "poor": 0.3},
        start=TRUTH | {"sigma.add": 0.05, "sigma.prop": 0.15} | start,
    )
    return model, pn.simulate(model, pn.regimen(100, times, subjects=30), seed=seed).drop(columns="MIX")


@pytest.mark.parametrize(
    ("absorption", "truth", "trap"),
    [
        (library.oral(), {}, {"ka": 0.15, "V": 4}),
        (library.oral(lag=True), {"tlag": 0.7}, {"tlag": 1.5}),
    ],
    ids=["flip-flop", "a lag past a sample"],
)
def test_a_start_that_leads_to_a_local_optimum_still_gives_the_best(absorption, truth, trap):
    model, data = study(absorption, [0.5, 1, 2, 4, 8, 24], seed=21, **truth)
    best = pn.fit(model, data, multistart=0)
    trapped = model.update(start=trap)
    assert pn.fit(trapped, data, multistart=0).ofv > best.ofv + 10
    assert pn.fit(trapped, data).ofv == pytest.approx(best.ofv, abs=0.01)


def test_an_optimum_with_the_classes_names_exchanged_is_not_listed_as_another():
    model, data = study(library.oral(), [0.5, 1, 2, 4, 8, 24], seed=1)
    fit = pn.fit(model, data, multistart=6)
    assert np.count_nonzero(np.isclose(fit.estimate.attempts, fit.ofv, atol=0.01)) > 1
    assert len(fit.optima) == 1


@pytest.mark.parametrize("seed", [4, 8])
def test_a_rival_that_wins_leaves_the_classes_apart_and_named_as_at_the_start(seed):
    start = {"ka": 1.2, "CL": 5, "CL.MIX[T.poor]": -0.7, "V": 30, "sd(CL)": 0.25, "sigma.add": 0.05, "sigma.prop": 0.15}
    options = {"fixed": "CL ~ MIX", "random": "CL ~ 1", "transform": "log", "error": "combined"}
    truth = pn.Model("DV ~ cp", library.oral() + BODY, mixture={"normal": 0.7, "poor": 0.3}, start=start, **options)
    data = pn.simulate(truth, pn.regimen(100, [0.5, 1, 2, 4, 8, 24], subjects=20), seed=seed).drop(columns="MIX")
    expected = pn.fit(truth, data, multistart=0)
    fit = pn.fit(truth.update(start={"ka": 0.15, "V": 4}), data)
    assert fit.ofv == pytest.approx(expected.ofv, abs=0.01)
    assert fit.params["CL.MIX[T.poor]"] == pytest.approx(expected.params["CL.MIX[T.poor]"], abs=0.02)
