"""A refit that adds a compartment to an oral model. The oracle is the first attempt from the true values."""

import pytest

import pynlmeode as pn
from pynlmeode import library

TIMES = [0.5, 1, 2, 4, 8, 16, 24]
pytestmark = pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")


def oral(compartments, elimination=None):
    return library.oral() + library.compartments(compartments) + (elimination or library.linear_elimination())


def model(equations, varying, start=None):
    random = pn.PdDiag(f"{varying} ~ 1")
    return pn.Model("DV ~ cp", equations, random=random, transform="log", error="proportional", start=start)


@pytest.mark.parametrize("seed", [0, 2, 6, 10])
def test_the_distribution_may_be_faster_than_absorption(seed):
    values = {"ka": 0.9, "CL": 5, "V": 15, "Q": 30, "VP": 25, "sd(CL)": 0.35, "sd(V)": 0.25, "sigma": 0.15}
    truth = model(oral(2), "CL + V", values)
    data = pn.simulate(truth, pn.regimen(100, TIMES, subjects=30), seed=seed)
    first = pn.fit(model(oral(1), "CL + V"), data)
    from_truth = pn.fit(truth, data, multistart=0)
    assert from_truth.ofv < first.ofv - 6
    assert pn.refit(first, equations=oral(2)).ofv == pytest.approx(from_truth.ofv, abs=0.01)


def test_a_slow_absorption_that_stood_in_for_the_compartment_is_left():
    saturable = library.michaelis_menten()
    values = {"ka": 2.7, "Vmax": 10, "Km": 1.1, "V": 20, "Q": 4, "VP": 40, "sd(Vmax)": 0.3, "sd(V)": 0.25}
    truth = model(oral(2, saturable), "Vmax + V", values | {"sigma": 0.15})
    data = pn.simulate(truth, pn.regimen(100, TIMES, subjects=20), seed=1)
    slow = model(oral(1, saturable), "Vmax + V", {"ka": 0.04, "Vmax": 4, "Km": 0.3, "V": 0.1})
    first = pn.fit(slow, data, multistart=0)
    assert first.estimates.estimate["ka"] < 0.1
    larger = pn.refit(first, equations=oral(2, saturable), multistart=1)
    assert larger.ofv == pytest.approx(pn.fit(truth, data, multistart=0).ofv, abs=0.01)


@pytest.mark.parametrize("seed", [7, 23])
def test_a_truly_slow_absorption_is_kept(seed):
    values = {"ka": 0.08, "CL": 10, "V": 15, "sd(ka)": 0.3, "sd(CL)": 0.3, "sd(V)": 0.3, "sigma": 0.15}
    truth = model(oral(1), "ka + CL + V", values)
    first = pn.fit(truth, pn.simulate(truth, pn.regimen(100, [*TIMES, 48], subjects=20), seed=seed))
    larger = pn.refit(first, equations=oral(2))
    assert larger.estimates.estimate["ka"] < 0.2
    assert larger.ofv < first.ofv + 0.1
