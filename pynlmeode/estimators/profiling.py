"""Profile-likelihood intervals."""

from __future__ import annotations

import math
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pynlmeode.errors import ConvergenceWarning, DataWarning, ModelError, warn
from pynlmeode.estimators.progress import Progress
from pynlmeode.estimators.refitting import fit_like
from pynlmeode.model.transforms import FOLDED, IDENTITY, Transform
from pynlmeode.problem.prior_ranges import prior_ranges
from pynlmeode.problem.priors import Priors
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import quantile

_LOWER = -1
_UPPER = 1

# The search for one limit. It solves sqrt(rise in the objective) = a normal quantile.
_ROOT_TOLERANCE = 2e-3  # in that square root, which is in standard errors
_BRACKET_TOLERANCE = 1e-4  # a bracket this narrow, relative to its distance, is on a jump in the profile
_MAX_FITS = 40
_MAX_EXTRAPOLATIONS = 8  # after so many steps outward without passing the target, the profile counts as flat
_MAX_GROWTH = 3  # of the distance, in one step outward
_SECANT_FRACTIONS = (0.05, 0.98)  # a step stays in this part of the bracket, so that the bracket always narrows
_EDGE_MARGIN = 1e-6  # relative; nothing can be held at the very edge of its range
_STEP_WITHOUT_SE = 0.1  # the first distance, relative to the estimate, when there is no standard error
_MAX_SCALED_SE = 2  # a larger SE on the log or atanh scale means an estimate at its edge, where that scale is useless
_OFV_NOISE = 0.05  # a held fit may be this much better than the free one without showing that to be no optimum
_ERRORS = 6  # and so many of the objective's Monte Carlo errors more


class _Point(NamedTuple):
    """A point of the profile."""

    distance: float  # from the estimate, on the scale of the search
    root: float  # the square root of the rise in the objective


def profile(fit: Fit, parameters: str | Sequence[str] | None = None, level: float = 0.95) -> pd.DataFrame:
    """Profile-likelihood intervals, ``estimate lower upper`` on the natural scale; by default for every parameter.

    A limit is where the objective, with the others refitted, has risen by the chi-square quantile. If it never
    does, the limit is the end of the parameter's range.

    Parameters
    ----------
    fit
        The result of ``pn.fit``, or of one of R's calls.
    parameters
        One name, or a list.
    level
        The intervals' coverage.

    Returns
    -------
    DataFrame
        A row for each.

    Examples
    --------
    >>> pn.profile(fit, "CL").loc["CL"].round(1).tolist()
    [2.8, 2.3, 3.3]
    """
    fit.refuse_two_stages("pn.profile")
    names = _profiled_names(fit, parameters)
    if not fit.converged:
        raise ModelError("A profile needs a fit that has converged.")
    if fit.settings.reml and any(c.name in names for c in fit.problem.parameters.fixed):
        raise ModelError("The restricted likelihood cannot be profiled in a fixed effect. Fit by ML.")
    estimates = fit.estimates["estimate"]
    target = float(quantile(level))
    rows = []
    with Progress("profile", " parameters", len(names)) as bar:
        for name in names:
            rows.append([estimates[name], _limit(fit, name, _LOWER, target), _limit(fit, name, _UPPER, target)])
            bar.advance()
    return pd.DataFrame(rows, names, ["estimate", "lower", "upper"])


def _profiled_names(fit: Fit, asked: str | Sequence[str] | None) -> list[str]:
    """The names of the parameters that were asked for, in any spelling; or else of all that are not held."""
    parameters = fit.problem.parameters
    free = [entry.name for entry in parameters.table if not entry.held]
    if asked is None:
        return free
    keys = [asked] if isinstance(asked, str) else asked
    name_of_label = {entry.label: entry.name for entry in parameters.table}
    names = [name_of_label.get(key, key) for key in parameters.resolve(dict.fromkeys(keys), "profile")]
    for name in names:
        if name not in free:
            raise ModelError(f"{name} is held, so it has no profile.")
    return names


def _limit(fit: Fit, name: str, side: int, target: float) -> float:
    """Solve sqrt(rise) = target by secants: on a suitable scale, that root is nearly linear in the parameter.

    The search begins at the Wald limit, goes outward until it has passed the target, and then narrows the bracket.
    """
    estimate, se = fit.estimates.loc[name, ["estimate", "se"]]
    parameters = fit.problem.parameters
    own_scale = parameters.scales[parameters.names.index(name)]
    edge = _edge(fit, name, side, own_scale)
    suits_own_scale = se > 0 and se < _MAX_SCALED_SE * own_scale.slope(own_scale.forward(estimate))
    scale = own_scale if suits_own_scale else IDENTITY
    centre = scale.forward(estimate)
    with np.errstate(all="ignore"):
        furthest = side * (scale.forward(np.float64(edge)) - centre) * (1 - _EDGE_MARGIN)
    step_without_se = _STEP_WITHOUT_SE * max(abs(centre), _STEP_WITHOUT_SE)
    distance = target * se / scale.slope(centre) if se > 0 else step_without_se

    root_tolerance = _ROOT_TOLERANCE + fit.estimate.ofv_error / target  # sampling blurs the rise
    inside = _Point(0.0, 0.0)  # the furthest point short of the target
    outside: _Point | None = None  # the nearest point past it
    for attempt in range(_MAX_FITS):
        distance = min(distance, furthest)
        value = float(scale.inverse(centre + side * distance))
        rise, converged = _rise(fit, name, value)
        point = _Point(distance, math.sqrt(max(rise, 0)))
        is_at_jump = outside is not None and outside.distance - inside.distance < _BRACKET_TOLERANCE * distance
        if abs(point.root - target) < root_tolerance or is_at_jump:
            if not converged:
                warn(f"The fit with {name} held at {value:.4g} has not converged.", ConvergenceWarning)
            return value
        if point.root < target:
            inside = point
        else:
            outside = point

        if outside is not None:
            fraction = np.clip((target - inside.root) / (outside.root - inside.root), *_SECANT_FRACTIONS)
            distance = inside.distance + (outside.distance - inside.distance) * fraction
        elif distance >= furthest or attempt >= _MAX_EXTRAPOLATIONS:
            return edge
        else:
            distance *= min(target / point.root, _MAX_GROWTH) if point.root else _MAX_GROWTH
    return math.nan


def _edge(fit: Fit, name: str, side: int, scale: Transform) -> float:
    """The end of the parameter's range on this side, on the natural scale: its bound, or else its scale's."""
    parameters = fit.problem.parameters
    low, high = parameters.resolve(fit.initial_model.bounds, "bounds").get(name, (-math.inf, math.inf))
    for c in parameters.fixed:
        if c.name == name and c.transform is not FOLDED:  # its bounds may have been given on its transformed scale
            low, high = c.transform.inverse(np.array(c.limits))
    ranges = prior_ranges(Priors(parameters, fit.settings.priors, as_penalty=True))
    prior_low, prior_high = ranges.get(name, (low, high))
    low = max(low, prior_low)
    high = min(high, prior_high)
    return max(low, scale.low) if side == _LOWER else min(high, scale.high)


def _rise(fit: Fit, name: str, value: float) -> tuple[float, bool]:
    """How much the objective rises with the parameter held at this value, and whether that fit converged.

    The rise is infinite if the model cannot be fitted there.
    """
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        warnings.catch_warnings(action="ignore", category=DataWarning),
    ):
        try:
            model = fit.model.update(hold={name: value}).following(fit.problem.model.old_rules)
            held = fit_like(fit, model, fit.data, covariance=None, progress=False)
            rise = held.ofv - fit.ofv
        except ModelError:
            return math.inf, False
    if rise < -(_OFV_NOISE + _ERRORS * fit.estimate.ofv_error) and fit.settings.estimator.minimises_ofv:
        raise ModelError(f"The objective is {-rise:.3g} lower at {name} = {value:.4g}. Fit again from there first.")
    return rise, held.converged
