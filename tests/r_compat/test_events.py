"""The script's own event handling, against closed forms and against our engine."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from r_compat import session
from r_compat.frames import data_frame
from r_compat.translation import Translation, bind
from tests.models import ORAL, regimen

AT_START = """function(helpers, body, records) {
  eval(parse(text = c(helpers, sub("\\nfit <- .*", "", body))))
  arguments <- c(lapply(unname(start), rep, nrow(observations)), list(observations$.record))
  c(do.call(pynlmeode_model, arguments))
}"""
DOSING = "f(depot) = F\nalag(depot) = lag\nalag(central) = lag / 2\n" + "".join(
    f"rate({state}) = 10 * F\ndur({state}) = 4 * lag\n" for state in ("depot", "central")
)


def in_r(model, data):
    problem = bind(model, data)
    script = Translation(problem)
    return list(session.call(AT_START, script.helpers, script.body, data_frame(script.frame))), problem.rows


@pytest.mark.parametrize("how", ["next", "previous", "linear"])
@pytest.mark.parametrize("saturable", [False, True], ids=["linear", "saturable"])
def test_random_regimens(r, saturable, how):
    rng = np.random.default_rng([saturable, len(how)])
    data = regimen(rng, subjects=4, steady=(0,) if how == "linear" else (0, 1) if saturable else (0, 1, 2))
    data["SIZE"] = rng.uniform(0.7, 1.4, len(data))
    equations = ORAL.replace("CL * cp", "CL * SIZE * cp" + " - 3 * cp / (2 + cp)" * saturable) + DOSING
    start = {"ka": 0.9, "CL": 3, "V": 25, "F": 0.8, "lag": 0.7, "sigma": 1}
    model = pn.Model("DV ~ cp", equations, transform="log", start=start, interpolation={"SIZE": how})
    found, rows = in_r(model, data)
    assert found == pytest.approx(pn.predict(model, data).iloc[rows].tolist(), rel=1e-6, abs=1e-8)


@pytest.mark.parametrize("shape", [{"AMT": 600, "TINF": 30}, {"AMT": 600, "RATE": 10}])
def test_steady_state_with_a_long_infusion_and_a_lag(r, shape):
    """Endless lagged infusions of 30 h every 12 h, by superposition."""
    times, k = np.array([0.5, 5, 19, 40.0]), 0.1
    rows = [{"TIME": 0, "EVID": 1, **shape, "II": 12, "SS": 1}, *({"TIME": t} for t in times)]
    model = pn.Model("DV ~ x", "d/dt(x) = -k * x\nalag(x) = 2\nf(x) = 0.5", start={"k": k, "sigma": 1})
    since = np.maximum(times[:, None] - 2 + 12 * np.arange(100), 0)
    expected = (10 / k * (np.exp(-k * np.maximum(since - 30, 0)) - np.exp(-k * since))).sum(axis=1)
    assert in_r(model, pd.DataFrame(rows).fillna(0).assign(ID=1, DV=1))[0] == pytest.approx(expected, rel=1e-7)


@pytest.mark.parametrize(
    "text",
    [
        "a - (x - 2) - -x / (a * x) / 3",
        "(-a)^2 + -x^a + (x^a)^2 + x^-a + 2^x^a + (-2)^floor(x)",
        "(x < 2) * a + ((x > 1) == (a < 1)) + ifelse(x >= 2 & !(x == 3), a, 0) + x %% 0.7",
        "pnorm(x - a) + expit(a * x) + lgamma(x) + log1p(x) + expm1(a) + atan(x) + tanh(x) + abs(a - x) + min(a, x)",
        "SSlogis(x, a, 2, 1) + SSfpl(x, a, 3, SSmicmen(x, a, 2), 1) + SSweibull(x, a, 1, -1, 2)",
        'a * (G == "b") + (G != "a") + t',
        "a" + " * (1.01 - 0.001 * x" * 30 + ")" * 30,
    ],
    ids=range(7),
)
def test_expressions_mean_the_same(r, text):
    data = pd.DataFrame({"x": [0.5, 1.5, 2, 3], "G": list("abab"), "TIME": [1, 2, 3, 4], "y": 1.0})
    model = pn.Model(f"y ~ {text}", start={"a": 0.8, "sigma": 1})
    assert in_r(model, data)[0] == pytest.approx(pn.predict(model, data).tolist(), rel=1e-12)
