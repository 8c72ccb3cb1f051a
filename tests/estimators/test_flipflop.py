"""Flip-flop is reported where there is absorption, and only there."""

import numpy as np
import pytest

import pynlmeode as pn
from pynlmeode import library
from pynlmeode.estimators.rivals.twins import phases_of
from pynlmeode.problem.problem import Problem

# In every model the dosed state empties at 0.1 or 0.2, and the observed one at 1.
VALUES = {"ka": 0.1, "MAT": 10, "kd": 0.01, "CL": 10, "V": 10, "gap": 0.9, "F": 0.8, "E0": 20, "S": 3}
VALUES |= {"k": 0.1, "CLiv": 2, "Q": 0.1, "VP": 5, "ke0": 1, "kin": 20, "kout": 1, "Emax": 60, "EC50": 2}
CENTRAL = "y = central / V; d/dt(central) = input - CL * y"
BOLUS = "cp = A / V; d/dt(A) = -CLiv * cp;"
EFFECT = "d/dt(ce) = ke0 * (cp - ce); y = E0 + Emax * ce / (EC50 + ce)"


def phases_and_coefficients(equations, **changes):
    names = pn.Model("DV ~ y", equations).data_names()
    start = {name: value for name, value in VALUES.items() if name in names}
    model = pn.Model("DV ~ y", equations, start=start, transform="log", **changes)
    problem = Problem(model, pn.regimen(100, [1, 2, 4]).assign(DV=1.0, FOOD=1))
    parameters = problem.parameters
    beta = np.array([coefficient.value for coefficient in parameters.free[: parameters.n_fixed]])
    with np.errstate(all="ignore"):
        return phases_of(problem, beta), beta


def reported(equations, **changes):
    phases, beta = phases_and_coefficients(equations, **changes)
    with np.errstate(all="ignore"):
        return bool(phases.flip_flop(beta))


@pytest.mark.parametrize(
    "equations",
    [
        "d/dt(depot) = -ka * depot; input = ka * depot;" + CENTRAL,
        "d/dt(depot) = -depot / MAT; input = F * depot / MAT;" + CENTRAL,
        "d/dt(depot) = -(ka + kd) * depot; input = ka * depot;" + CENTRAL,
        "d/dt(depot) = -ka * depot; d/dt(y) = ka * depot / V - CL / V * y",
        "d/dt(depot) = -ka * depot; input = ka * depot; alag(depot) = kd;" + CENTRAL,
        "input = (FOOD == 1) * ka * depot; d/dt(depot) = -input; d/dt(y) = input / V - (FOOD == 1) * CL / V * y",
    ],
)
def test_slow_absorption_is_reported_however_it_is_written(equations):
    assert reported(equations)


@pytest.mark.parametrize(
    "equations",
    [
        BOLUS + EFFECT,
        "cp = A / 20; d/dt(A) = -2 * cp;" + EFFECT,
        "cp = A / V; d/dt(A) = -cp;" + EFFECT,
        "cp = A / V; d/dt(A) = -k * A;" + EFFECT,
        "cp = A / V; d/dt(A) = Q * (B / VP - cp) - CLiv * cp; d/dt(B) = Q * (cp - B / VP);" + EFFECT,
        BOLUS + "d/dt(R) = kin * (1 + S * cp) - kout * R; R(0) = kin / kout; y = E0 * R",
        BOLUS + "d/dt(R) = cp - kout * R; y = E0 + S * R",
    ],
)
def test_an_effect_that_follows_an_injection_is_not_absorption(equations):
    assert not reported(equations)


@pytest.mark.parametrize("transit", ["ka * depot - ka * gut", "ka * (depot - gut)", "-(gut - depot) * ka"])
def test_a_transit_compartment_has_no_twin_however_it_is_written(transit):
    equations = f"d/dt(depot) = -ka * depot; d/dt(gut) = {transit}; input = ka * gut;" + CENTRAL
    phases, _ = phases_and_coefficients(equations)
    assert not phases.trades


def test_there_is_no_twin_if_the_parameters_keep_absorption_the_slower():
    assert not reported("d/dt(depot) = -ka * depot; d/dt(A) = ka * depot - (ka + gap) * A; y = A / V")


@pytest.mark.parametrize("held", ["ka", "V"])
def test_there_is_no_twin_if_the_rate_or_the_volume_is_held(held):
    oral = library.oral() + CENTRAL
    assert not reported(oral, hold={held: VALUES[held]})
