"""First guesses, from the data, at parameters that were given no start. A pooled fit then improves them.

Each source of guesses is a function from the problem to natural values by parameter, listed in ``_from_all_sources``.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.balance import TimeScales, balanced
from pynlmeode.estimators.self_starting import curve_starts
from pynlmeode.model.language.expression import names
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem

PEAK_QUANTILE = 0.9  # of the concentrations, taken as the usual peak
SPAN_QUANTILE = 0.95  # of the times after a dose, taken as the length of a profile
LATEST_PEAK = 0.2  # as a share of that length; with troughs only, the highest samples say nothing of absorption

# For a stated distribution: values for the parameters that no source knows. They suit a slope inside a link, a small
# probability or rate, a middling probability, and a scale.
FALLBACKS = (0.0, 0.01, 0.25, 1.0)
RAMPS = (0.0, 0.5, -0.5)  # added across the distribution's arguments, as the cut points of an ordinal response need


def guesses(problem: Problem, given: NDArray) -> NDArray:
    """A value for each free fixed effect that is NaN in ``given``, on its estimated scale. A covariate's starts at 0.

    If differential equations have a parameter that no source knows, the usual names may not have their usual meanings
    either. The guesses are then revised to suit the form of the equations.
    """
    parameters = problem.parameters
    missing = np.isnan(given)
    lacking = [c for c, is_missing in zip(parameters.free, missing, strict=False) if is_missing]
    if all(map(parameters.is_covariate_effect, lacking)):  # as when a refit adds a covariate
        return np.where(missing, _as_fixed_effects(parameters, {}), given)
    known = _from_all_sources(problem)
    beta = np.where(missing, _as_fixed_effects(parameters, known), given)
    if not problem.states or {c.owner for c in lacking} <= known.keys():
        return beta
    revised = balanced(problem, beta, missing, _time_scales(problem))
    return np.where(missing & np.isfinite(revised), revised, beta)


def guesses_for_distributions(problem: Problem) -> list[NDArray]:
    """Several such guesses, since ``guesses`` gives 1 to every unknown name, which a distribution may not allow."""
    position: dict[str, float] = {}  # of the first argument that a parameter enters, from 0 to below 1
    for endpoint in problem.model.endpoints:
        for k, argument in enumerate(endpoint.arguments):
            for name in names([argument]):
                position.setdefault(name, k / len(endpoint.arguments))
    known = _from_all_sources(problem)
    distinct = {}
    for fallback, ramp in product(FALLBACKS, RAMPS):
        unknown = {name: fallback + ramp * position.get(name, 0.0) for name in problem.model.parameters}
        guess = _as_fixed_effects(problem.parameters, unknown | known)
        distinct[guess.tobytes()] = guess
    return list(distinct.values())


def _from_all_sources(problem: Problem) -> dict[str, float]:
    return _from_usual_names(problem) | curve_starts(problem)[0]  # a later source wins


def _as_fixed_effects(parameters: Parameters, natural: dict[str, float]) -> NDArray:
    has_intercept = {c.owner for c in parameters.fixed if not c.column.name}
    found = []
    for c in parameters.free[: parameters.n_fixed]:
        value = natural.get(c.owner, 1.0)
        transform = parameters.transforms[c.owner]
        level_mean = c.owner not in has_intercept and c.column.expr.op == "level"  # as in "~ 0 + SEX"
        is_typical_value = level_mean or not c.column.name
        guess = 0.0
        if is_typical_value and transform.low < value < transform.high:
            guess = transform.forward(value)
        low, high = c.limits
        found.append(min(max(guess, low), high))
    return np.array(found)


# The usual names of pharmacokinetic and pharmacodynamic parameters


class _Profile(NamedTuple):
    """What the data shows at a glance. The first endpoint is taken as the concentration, and the last as the effect."""

    dose: float
    peak: float
    peak_time: float  # like the two below, after the latest dose
    first_time: float
    span: float
    effect_level: float
    effect_range: float


def times_after_dose(problem: Problem) -> NDArray:
    """For each observation, the time since the latest dose record."""
    schedule = problem.schedule
    dose_records = np.where(schedule.dose, np.arange(len(schedule.dose)), 0)
    latest_dose = np.maximum.accumulate(dose_records)[schedule.output]
    return schedule.time[schedule.output] - schedule.time[latest_dose]


def _profile(problem: Problem) -> _Profile | None:
    """None if no concentration follows a dose."""
    schedule = problem.schedule
    observations = problem.observations
    if not schedule.dose.any() or observations.raw is None:
        return None
    after_dose = times_after_dose(problem)
    y = np.abs(observations.raw[problem.rows])
    endpoint = observations.endpoint[problem.rows]

    is_concentration = (endpoint == 0) & (after_dose > 0)
    concentrations = y[is_concentration]
    if not concentrations.any():
        return None
    times = after_dose[is_concentration]
    effects = y[endpoint == endpoint.max()]
    peak = np.quantile(concentrations, PEAK_QUANTILE)
    span = np.quantile(times, SPAN_QUANTILE)
    return _Profile(
        dose=np.median(observations.events.amt[schedule.event[schedule.dose]]) or 1.0,
        peak=peak,
        peak_time=min(np.median(times[concentrations >= peak]), LATEST_PEAK * span),
        first_time=times.min(),
        span=span,
        effect_level=np.median(effects),
        effect_range=np.ptp(effects),
    )


def _time_scales(problem: Problem) -> TimeScales:
    """From the times after a dose; or, without doses, from the times of the observations."""
    if profile := _profile(problem):
        return TimeScales(absorption=2 / profile.peak_time, earliest=1 / profile.first_time, terminal=2 / profile.span)
    rate = 2 / (np.ptp(problem.schedule.time) or 1.0)
    return TimeScales(absorption=rate / LATEST_PEAK, earliest=rate / LATEST_PEAK, terminal=rate)


def _from_usual_names(problem: Problem) -> dict[str, float]:
    """Orders of magnitude for the parameters that have one of the usual names, in any case of letters."""
    profile = _profile(problem)
    if profile is None:
        return {}
    volume = 0.7 * profile.dose / profile.peak  # as if 70% of the dose were in the plasma at the peak
    rate = 2 / profile.span  # as if the samples covered about three half-lives
    groups = {
        "ka": 2 / profile.peak_time,
        "ktr": 4 / profile.peak_time,
        "mtt mat d0": 0.5 * profile.peak_time,
        "nn": 3.0,  # transit compartments
        "tlag alag": 0.5 * profile.first_time,
        "r0": profile.dose / profile.peak_time,
        "v v1 vc vd vp v2": volume,
        "vp2 v3": 3 * volume,
        "cl": rate * volume,
        "q": 2 * rate * volume,
        "q2": 0.5 * rate * volume,
        "k ke kel k10 k12 k21 kout ke0 krel": rate,
        "km ec50 ic50 c50": 0.4 * profile.peak,
        "vmax vm": rate * volume * profile.peak,
        "e0 base baseline": profile.effect_level,
        "emax": 1.0 if "effect" in problem.model.states else profile.effect_range,  # a turnover model's is a factor
        "imax f": 0.7,
    }
    usual = {name: float(value) for group, value in groups.items() for name in group.split()}
    return {name: usual[name.lower()] for name in problem.model.parameters if name.lower() in usual}


def fast_peripheral_first(parameters: Parameters, beta: NDArray, guessed: NDArray) -> NDArray:
    """A pooled fit cannot tell two peripheral compartments apart. By convention Q and VP are the faster one's.

    They are exchanged only if all four parameters are among those ``guessed``.
    """
    free = parameters.free
    place = {free[k].owner: k for k in np.flatnonzero(guessed)}
    if not place.keys() >= {"Q", "VP", "Q2", "VP2"}:
        return beta
    natural = {name: free[k].transform.inverse(beta[k]) for name, k in place.items()}
    if not natural["Q"] * natural["VP2"] < natural["Q2"] * natural["VP"]:
        return beta
    exchanged = beta.copy()
    for name, other in {"Q": "Q2", "VP": "VP2", "Q2": "Q", "VP2": "VP"}.items():
        exchanged[place[name]] = free[place[name]].transform.forward(natural[other])
    return exchanged
