"""Starting values for the parameters of self-starting curves: R's, by a search over a grid, and users' own."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.model.language.expression import evaluate, leaves, names, substitute, symbol
from pynlmeode.model.language.functions import CURVES
from pynlmeode.model.language.parser import Call
from pynlmeode.model.language.self_start import SelfStart
from pynlmeode.problem.problem import Problem

MAX_POINTS = 500  # observations that a grid is tried on
RIDGE = 1e-12  # on the normal equations, relative to their diagonal: a candidate's columns may be all but collinear
TINY = 1e-300  # and may be zero

Grid = Iterable[tuple[float, ...]]

# Each grid is for the parameters in which its curve is not linear, in their order, and is made
# from the curve's last covariate, x.


def _log_rates(x: NDArray) -> NDArray:
    """Rate constants that give from 0.1 to 100 e-foldings over the range of x."""
    return np.log(np.geomspace(0.1, 100, 16) / (np.ptp(x) or 1))


def _rate_grid(x: NDArray) -> Grid:
    return zip(_log_rates(x))


def _rate_and_offset_grid(x: NDArray) -> Grid:
    offsets = x.min() + np.ptp(x) * np.array([-1, -0.3, -0.1, -0.03, 0])
    return product(_log_rates(x), offsets)


def _two_rates_grid(x: NDArray) -> Grid:
    return [(fast, slow) for fast, slow in product(_log_rates(x), repeat=2) if fast > slow]


def _oral_grid(x: NDArray) -> Grid:
    """Elimination, absorption, and a log clearance of 0."""
    return [(slow, fast, 0.0) for fast, slow in _two_rates_grid(x)]


def _logistic_grid(x: NDArray) -> Grid:
    midpoints = np.linspace(x.min(), x.max(), 9)
    widths = np.ptp(x) * np.geomspace(0.02, 1, 6)
    return product(midpoints, [*widths, *-widths])


def _rising_logistic_grid(x: NDArray) -> Grid:
    return [(midpoint, width) for midpoint, width in _logistic_grid(x) if width > 0]


def _gompertz_grid(x: NDArray) -> Grid:
    """b2 and b3 of exp(-b2 b3^x), from the log distance to the asymptote at the first x, and a rate."""
    pairs = product((0.3, 1, 3, 10), np.exp(_log_rates(x)))
    return [(distance * np.exp(rate * x.min()), np.exp(-rate)) for distance, rate in pairs]


def _half_maximum_grid(x: NDArray) -> Grid:
    return zip(np.exp(-_log_rates(x)))


def _weibull_grid(x: NDArray) -> Grid:
    """lrc and the power of exp(-exp(lrc) x^power), from the power and the x at which that is 1/e."""
    pairs = product((0.5, 1, 2, 3, 5, 8), x.max() * np.geomspace(0.03, 2, 10))
    return [(-power * np.log(scale), power) for power, scale in pairs]


class _Curve(NamedTuple):
    linear: tuple[int, ...]  # the places of the parameters in which it is linear
    grid: Callable[[NDArray], Grid]
    covariates: int = 1  # arguments before the parameters


_SELF_STARTING = {
    "SSasymp": _Curve((0, 1), _rate_grid),
    "SSasympOff": _Curve((0,), _rate_and_offset_grid),
    "SSasympOrig": _Curve((0,), _rate_grid),
    "SSbiexp": _Curve((0, 2), _two_rates_grid),
    "SSfol": _Curve((), _oral_grid, covariates=2),  # it is proportional to exp(-lCl), its last parameter
    "SSfpl": _Curve((0, 1), _rising_logistic_grid),
    "SSgompertz": _Curve((0,), _gompertz_grid),
    "SSlogis": _Curve((0,), _logistic_grid),
    "SSmicmen": _Curve((0,), _half_maximum_grid),
    "SSweibull": _Curve((0, 1), _weibull_grid),
}


def curve_starts(problem: Problem, parts: Sequence[slice] = (slice(None),)) -> list[dict[str, float]]:
    """For each of these parts of the problem's observations, values for the parameters of its self-starting curves."""
    found: list[dict[str, float]] = [{} for _ in parts]
    for call in problem.model.curves:
        for starts, more in zip(found, _from_curve(problem, call, parts), strict=False):
            starts |= more
    return found


def _from_curve(problem: Problem, call: Call, parts: Sequence[slice]) -> list[dict[str, float]]:
    """The arguments that are plain names, if the curve's covariates come from the data alone; else an empty list."""
    model = problem.model
    schedule = problem.schedule
    response = problem.observations.raw
    own = model.functions.get(call.name)
    curve = own if isinstance(own, SelfStart) else _SELF_STARTING.get(call.name)
    if curve is None:  # a user's, from a saved fit
        return []
    covariates = [model.system.resolve(argument) for argument in call.args[: curve.covariates]]
    if model.states or set(names(covariates)) & set(model.parameters) or response is None:
        return []
    covariates = substitute(covariates, schedule.meanings(leaves(covariates)))
    all_x = [np.broadcast_to(evaluate(expr, schedule.leaf), len(schedule.row))[schedule.output] for expr in covariates]
    is_finite = np.asarray(np.isfinite(all_x).all(axis=0))  # log(0) is left to the fit, which takes the curve's limit
    all_y = response[problem.rows]
    arguments = call.args[curve.covariates :]
    found: list[dict[str, float]] = []
    for part in parts:
        x = [values[part][is_finite[part]] for values in all_x]
        y = all_y[part][is_finite[part]]
        if not len(y):
            found.append({})
            continue
        if isinstance(curve, SelfStart):
            values = curve.starts(call.name, x, y)
        else:
            step = math.ceil(len(y) / MAX_POINTS)
            values = _best_of_grid(call.name, [column[::step] for column in x], y[::step], len(arguments))
        pairs = zip(arguments, values, strict=True)
        found.append({argument.value: value for argument, value in pairs if argument.op == "symbol"})
    return found


def _best_of_grid(name: str, x: list[NDArray], y: NDArray, size: int) -> NDArray:
    """A curve's ``size`` parameters: a grid's best point, with the linear ones by least squares at each point.

    This is variable projection (Golub and Pereyra 1973).
    """
    linear, grid, _ = _SELF_STARTING[name]
    nonlinear = [k for k in range(size) if k not in linear]
    points = list(grid(x[-1]))
    candidates = np.zeros((len(points), size))
    candidates[:, nonlinear] = points
    curve = CURVES[name](*(symbol(("argument", k)) for k in range(len(x) + size)))

    def predictions(values: NDArray) -> NDArray:
        """(candidates, observations)"""
        arguments = [*x, *values.T[:, :, None]]
        found = evaluate(curve, lambda leaf: arguments[leaf.value[1]])
        return np.where(np.isfinite(found), found, 0.0)

    # A linear parameter's column is the curve with that parameter at 1 and the other linear ones at 0.
    columns = [predictions(candidates + np.eye(size)[k]) for k in linear] or [predictions(candidates)]
    design = np.stack(columns, axis=2)
    gram = design.mT @ design
    ridge = np.eye(len(columns)) * (RIDGE * gram + TINY)
    coefficients = np.linalg.solve(gram + ridge, (y @ design)[:, :, None])[:, :, 0]
    fitted = (design @ coefficients[:, :, None])[:, :, 0]
    best = np.argmin(np.fmin(np.sum((fitted - y) ** 2, axis=1), np.inf))  # a NaN counts as infinite
    values = candidates[best]
    if linear:
        values[list(linear)] = coefficients[best]
    else:
        values[-1] = -np.log(np.abs(coefficients[best, 0]))
    return values
