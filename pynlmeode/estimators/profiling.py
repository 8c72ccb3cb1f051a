"""Profile-likelihood intervals."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from pynlmeode.errors import ConvergenceWarning, DataWarning, ModelError, warn
from pynlmeode.estimators.progress import Progress
from pynlmeode.estimators.refitting import fit_like
from pynlmeode.model.transforms import FOLDED, IDENTITY, LOG, Transform
from pynlmeode.problem.prior_ranges import prior_ranges
from pynlmeode.problem.priors import Priors
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import quantile

_LOWER = -1
_UPPER = 1

# The search for one limit. It solves sqrt(rise in the objective) = a normal quantile.
_ROOT_TOLERANCE = 2e-3  # in that square root, which is in standard errors
_BRACKET_TOLERANCE = 1e-4  # a bracket this narrow, relative to its distance, is on a jump in the profile
_MAX_FITS = 100  # a limit that is not found in so many counts as not converged
_ENDLESS = 1e6  # the profile is flat if it stays low for so many first steps; or, on a log scale, over such a factor
_MAX_GROWTH = 3  # of the distance, in one step outward
_LEAST_PROGRESS = 0.5  # unless a point has at most this share of the last one's miss, the bracket is halved next
_EDGE_MARGIN = 1e-6  # relative; nothing can be held at the very edge of its range
_STEP_WITHOUT_SE = 0.1  # the first distance, relative to the estimate, when there is no standard error
_MAX_SCALED_SE = 2  # a larger SE on the log or atanh scale means an estimate at its edge, where that scale is useless
_OFV_NOISE = 0.05  # a held fit may be this much better than the free one without showing that to be no optimum
_ERRORS = 6  # and so many of the objective's Monte Carlo errors more


class _Point(NamedTuple):
    """A point of the profile."""

    distance: float  # from the estimate, on the scale of the search
    value: float  # of the parameter
    root: float  # the square root of the rise in the objective
    fit: Fit | None  # None where the model cannot be fitted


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
            rows.append([estimates[name], *_interval(fit, name, target)])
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


def _interval(fit: Fit, name: str, target: float) -> tuple[float, float]:
    """Both limits. If a positive typical value may be 0 or infinite, the other extreme is tried too.

    Its part of the model may not be needed at all, as a peripheral compartment's volume is not once the flow is zero.
    Then any value fits as well, in a valley that the steps from the estimate need not come upon.
    """
    lower = _limit(fit, name, _LOWER, target)
    upper = _limit(fit, name, _UPPER, target)
    is_positive = any(c.name == name and c.transform is LOG for c in fit.problem.parameters.fixed)
    has_one_open_end = (lower == 0) != (upper == math.inf)
    if not (is_positive and has_one_open_end):
        return lower, upper
    side = _UPPER if lower == 0 else _LOWER
    extreme = fit.estimates.at[name, "estimate"] * _ENDLESS**side
    is_unbounded = _edge(fit, name, side, LOG) in (0, math.inf)
    if is_unbounded and _root_of_rise(fit, _held(fit, name, extreme), f"{name} = {extreme:.4g}") < target:
        return 0.0, math.inf
    return lower, upper


def _limit(fit: Fit, name: str, side: int, target: float) -> float:
    """Solve sqrt(rise) = target, from the Wald limit. On a suitable scale, that root is nearly a straight line."""
    estimate, se = fit.estimates.loc[name, ["estimate", "se"]]
    parameters = fit.problem.parameters
    own_scale = parameters.scales[parameters.names.index(name)]
    edge = _edge(fit, name, side, own_scale)
    suits_own_scale = se > 0 and se < _MAX_SCALED_SE * own_scale.slope(own_scale.forward(estimate))
    scale = own_scale if suits_own_scale else IDENTITY
    centre = scale.forward(estimate)
    with np.errstate(all="ignore"):
        to_edge = side * (scale.forward(np.float64(edge)) - centre) * (1 - _EDGE_MARGIN)
    step_without_se = _STEP_WITHOUT_SE * max(abs(centre), _STEP_WITHOUT_SE)
    first = target * se / scale.slope(centre) if se > 0 else step_without_se
    endless = _ENDLESS * first if scale in (IDENTITY, FOLDED) else math.log(_ENDLESS)
    if name in fit.estimate.at_zero:  # such an estimate says nothing of the parameter's units
        endless = math.inf

    def point_at(distance: float, near: _Point) -> _Point:
        value = float(scale.inverse(centre + side * distance))
        held = _held(near.fit or fit, name, value)
        return _Point(distance, value, _root_of_rise(fit, held, f"{name} = {value:.4g}"), held)

    tolerance = _ROOT_TOLERANCE + fit.estimate.ofv_error / target  # sampling blurs the rise
    found = _crossing(point_at, _Point(0.0, estimate, 0.0, fit), first, min(to_edge, endless), target, tolerance)
    if found is None:
        return edge
    if found.fit is None or not found.fit.converged:
        warn(f"The fit with {name} held at {found.value:.4g} has not converged.", ConvergenceWarning)
    return found.value


def _crossing(
    point_at: Callable[[float, _Point], _Point],
    origin: _Point,
    distance: float,
    furthest: float,
    target: float,
    tolerance: float,
) -> _Point | None:
    """The point where the root passes the target; None if it is still short of that at the ``furthest`` distance.

    The steps are secants. Once past the target they stay within a bracket, as in Dekker (1969). Each fit starts from
    the furthest one that is short of the target, and so follows the same valley. By the limit another valley may be
    lower, so a fit from the origin must confirm it.
    """
    inside = last = origin  # that furthest point, and the point before the present one
    outside: _Point | None = None  # the nearest point past the target
    for _ in range(_MAX_FITS):
        point = point_at(min(distance, furthest), inside)
        if abs(point.root - target) < tolerance and inside is not origin:
            point = min(point, point_at(point.distance, origin), key=lambda one: one.root)
        if abs(point.root - target) < tolerance:
            return point
        if point.root > target:
            outside = point
        else:
            inside = point
            if outside and outside.distance <= point.distance:  # its earlier fit had only missed the valley
                outside = None

        by_secant = _on_secant(last, point, target)
        is_closing_in = abs(point.root - target) <= _LEAST_PROGRESS * abs(last.root - target)
        last = point
        if outside is None:
            if point.distance >= furthest:
                return None
            distance = min(by_secant, _MAX_GROWTH * point.distance)
        elif outside.distance - inside.distance < _BRACKET_TOLERANCE * outside.distance:
            if point is outside:  # even from next to it, so the profile does jump here
                return point
            distance = outside.distance
        elif is_closing_in and inside.distance < by_secant < outside.distance:
            distance = by_secant
        else:
            distance = (inside.distance + outside.distance) / 2
    return last._replace(fit=None)


def _on_secant(a: _Point, b: _Point, target: float) -> float:
    """The distance at which the line through two points meets the target; infinite unless that line rises."""
    slope = (b.root - a.root) / (b.distance - a.distance) if b.distance != a.distance else 0.0
    return b.distance + (target - b.root) / slope if 0 < slope < math.inf else math.inf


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


def _held(earlier: Fit, name: str, value: float) -> Fit | None:
    """The fit with the parameter held at this value, from an earlier one; None if the model cannot be fitted there."""
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        warnings.catch_warnings(action="ignore", category=DataWarning),
    ):
        try:
            model = earlier.model.update(hold={name: value}).following(earlier.problem.model.old_rules)
            return fit_like(earlier, model, earlier.data, covariance=None, progress=False)
        except ModelError:
            return None


def _root_of_rise(fit: Fit, held: Fit | None, where: str) -> float:
    """The square root of the objective's rise from ``fit`` to ``held``; infinite if there is no such fit."""
    if held is None:
        return math.inf
    rise = held.ofv - fit.ofv
    if rise < -(_OFV_NOISE + _ERRORS * fit.estimate.ofv_error) and fit.settings.estimator.minimises_ofv:
        raise ModelError(f"The objective is {-rise:.3g} lower at {where}. Fit again from there first.")
    return math.sqrt(max(rise, 0))
