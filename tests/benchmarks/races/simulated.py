"""Seeded studies for the races: each gives a model at its starting values, and data simulated from other values."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

import pynlmeode as pn
from pynlmeode.studies import simulate

Study = tuple[pn.Model, pd.DataFrame]
_ORAL = "d/dt(depot) = -ka * depot\ncp = central / v\nd/dt(central) = ka * depot - "
_TIMES = (0.25, 0.5, 1, 2, 3.5, 5, 7, 9, 12, 24)


def _design(subjects: int, doses: Sequence[Mapping[str, Any]], times: Sequence[float]) -> pd.DataFrame:
    """Subjects take the doses in turn."""
    samples = [{"TIME": time, "EVID": 0} for time in times]
    rows = [
        {"ID": subject + 1, **row}
        for subject in range(subjects)
        for row in ({"TIME": 0, "EVID": 1, **doses[subject % len(doses)]}, *samples)
    ]
    return pd.DataFrame(rows).fillna(0).assign(DV=0.0)


def _study(
    design: pd.DataFrame, truth: Mapping[str, float], random: Sequence[str], sigma: float, **arguments: Any
) -> Study:
    """The typical values start 30% too high or too low in turn, and the variances too high."""
    model = pn.Model(
        arguments.pop("formula", "DV ~ cp"),
        **arguments,
        random=pn.PdDiag(" + ".join(random) + " ~ 1"),
        transform="log",
        start={**truth, **{f"sd({name})": 0.3 for name in random}, "sigma": sigma},
    )
    start = {name: value * (1.3, 0.7)[k % 2] for k, (name, value) in enumerate(truth.items())}
    start |= {f"sd({name})": 0.4 for name in random} | {"sigma": 1.5 * sigma}
    return model.update(start=start), simulate(model, design, seed=1)[list(design.columns)]


def infusion() -> Study:
    """Two compartments, and four daily infusions."""
    doses = [{"AMT": amount, "RATE": amount / 2, "II": 24, "ADDL": 3} for amount in (200, 400)]
    equations = """
        cp = central / v
        d/dt(central) = -cl * cp - q * (cp - peripheral / vp)
        d/dt(peripheral) = q * (cp - peripheral / vp)
    """
    design = _design(30, doses, (1, 2.25, 3, 5, 8, 23, 74.25, 77, 84, 108))
    truth = {"cl": 4, "v": 20, "q": 8, "vp": 50}
    return _study(design, truth, ("cl", "v"), 0.15, equations=equations, error="proportional")


def transit() -> Study:
    """Absorption through two transit compartments, with saturable elimination."""
    equations = """
        d/dt(depot) = -ktr * depot
        d/dt(first) = ktr * (depot - first)
        d/dt(second) = ktr * (first - second)
        cp = central / v
        d/dt(central) = ktr * second - vm * cp / (km + cp)
    """
    design = _design(30, [{"AMT": amount} for amount in (100, 300, 900)], _TIMES[1:])
    truth = {"ktr": 2.5, "v": 40, "vm": 25, "km": 6}
    return _study(design, truth, ("ktr", "v", "vm"), 0.15, equations=equations, error="proportional")


def turnover() -> Study:
    """A bolus that stimulates the production of a response, which alone is measured."""
    equations = """
        d/dt(body) = -ke * body
        response(0) = e0
        d/dt(response) = kout * (e0 * (1 + emax * body / (a50 + body)) - response)
    """
    design = _design(30, [{"AMT": amount} for amount in (10, 50, 400)], (0.1, 1, 2, 4, 8, 12, 18, 24, 36, 48))
    truth = {"ke": 0.15, "e0": 50, "kout": 0.4, "emax": 2, "a50": 20}
    return _study(design, truth, ("ke", "e0", "kout"), 3, formula="DV ~ response", equations=equations)


def michaelis_menten(subjects: int) -> Study:
    """One oral dose, with saturable elimination."""
    design = _design(subjects, [{"AMT": amount} for amount in (100, 300, 900)], _TIMES)
    truth = {"ka": 1.2, "v": 40, "vm": 30, "km": 5}
    return _study(design, truth, ("ka", "v", "vm"), 0.2, equations=_ORAL + "vm * cp / (km + cp)")


def oral(subjects: int) -> Study:
    """One oral dose, in closed form."""
    design = _design(subjects, [{"AMT": 320}], _TIMES).query("EVID == 0")[["ID", "TIME", "DV"]].assign(DOSE=320.0)
    formula = "DV ~ DOSE * ka / (v * ka - cl) * (exp(-cl / v * TIME) - exp(-ka * TIME))"
    return _study(design, {"ka": 1.5, "cl": 2.8, "v": 32}, ("ka", "cl", "v"), 0.5, formula=formula)


def oral_doses(subjects: int) -> Study:
    """One oral dose, as an event."""
    design = _design(subjects, [{"AMT": 320}], _TIMES)
    truth = {"ka": 1.5, "cl": 2.8, "v": 32}
    return _study(design, truth, tuple(truth), 0.15, equations=_ORAL + "cl * cp", error="proportional")


def bolus(subjects: int) -> Study:
    """One bolus into the first of two compartments."""
    equations = """
        cp = central / v
        d/dt(central) = -cl * cp - q * (cp - peripheral / vp)
        d/dt(peripheral) = q * (cp - peripheral / vp)
    """
    design = _design(subjects, [{"AMT": 320}], _TIMES)
    truth = {"cl": 4, "v": 20, "q": 8, "vp": 50}
    return _study(design, truth, tuple(truth), 0.15, equations=equations, error="proportional")
