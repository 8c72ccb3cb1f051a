"""``minimize``: take the steps of ``trust_region`` until a stopping rule ends the search, and keep their record.

A search can be made to stop only when the Hessian agrees, so that it leaves a saddle, such as a variance that is
wrongly at zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.trust_region import Objective, Proposal, TrustRegion
from pynlmeode.results.convergence import History, Iteration, Status

# A small promised gain shows a minimum only within a radius this wide. Rejected steps can shrink the radius until no
# step promises anything, wherever the search is.
WIDE_RADIUS = 0.3
STALLED_GAIN = 100.0  # times the tolerance; a search that ends while a wide step promises so much has stalled
LEAST_RADIUS = 1e-30  # so has one whose radius is smaller, whatever its step promises


@dataclass(frozen=True)
class SearchSettings:
    """Every tolerance is a fall in the objective, which is on the scale of -2 log-likelihood.

    gain_tolerance: steps go on until the next promises less than this.
    max_iter: the most steps taken. Rejected ones do not count.
    hessian_tolerance: if given, the Hessian is then computed. If its step promises less than this, the search takes
        that last step and has converged; otherwise it goes on.
    max_hessians: the most Hessians computed. Each may cost two evaluations for each parameter.
    scoring_gain: after a step that gains more than this, the optimum is far, and the expected information replaces
        the BFGS matrix. Without that, old curvature misleads the search, and some fits do not converge. With 0
        there is only scoring, which converges slowly near the optimum.
    noise: a smaller change in the objective may be the integrator's error, so the gradient judges such a step.
        Without that, good steps are rejected near the optimum.
    """

    gain_tolerance: float
    max_iter: int
    hessian_tolerance: float | None = None
    max_hessians: int = 8
    scoring_gain: float = 3.0
    noise: float = 1e-3


class Optimum(NamedTuple):
    """Where a search ended, why, and by what path."""

    theta: NDArray
    value: float
    gradient: NDArray
    hessian: NDArray | None  # at theta, or a negligible step from it
    status: Status
    history: History
    hessian_at: tuple[NDArray, NDArray] | None = None  # the theta at which the Hessian was taken, and the gradient
    matrix: NDArray | None = None  # B, as the search left it

    @property
    def converged(self) -> bool:
        return self.status is Status.CONVERGED

    @property
    def iterations(self) -> int:
        return len(self.history) - 1


class _Next(Enum):
    STEP = auto()
    LAST_STEP = auto()
    HESSIAN = auto()


def minimize(
    objective: Objective,
    theta: NDArray,
    coordinates: Coordinates,
    settings: SearchSettings,
    *,
    first: tuple[float, NDArray] | None = None,
    report: Callable[[float], None] | None = None,
    review: Callable[[NDArray], tuple[float, NDArray] | None] | None = None,
    curvature: NDArray | None = None,
    matrix: NDArray | None = None,
) -> Optimum:
    """Search for a local minimum, from ``theta``.

    first: the value and the gradient at ``theta``, if that was the last point evaluated.
    report: is given the value after each step.
    review: is given theta before a Hessian is paid for. It may return a lower value there, with its gradient.
    curvature: the Hessian less the information, if that is known from a nearby optimum.
    matrix: the B to begin with, from a search that ended at ``theta`` on nearly the same objective.
    """
    value, gradient = first or objective.evaluate(theta)
    if not math.isfinite(value + sum(gradient.tolist())):
        return Optimum(theta, np.inf, gradient, None, Status.NOT_FINITE, (Iteration(np.inf, theta, np.nan, 0.0),))
    if not len(theta):
        objective.accept()
        return Optimum(theta, value, gradient, np.zeros((0, 0)), Status.CONVERGED, (Iteration(value, theta, 0.0, 0.0),))

    region = TrustRegion(
        objective,
        coordinates,
        theta,
        (value, gradient),
        scoring_gain=settings.scoring_gain,
        noise=settings.noise,
        curvature=curvature,
        matrix=matrix,
    )
    history = [_iteration(region, 0.0)]
    hessian = None  # at the present point
    hessian_at = None
    hessians = 0

    def ended(status: Status) -> Optimum:
        return Optimum(
            region.theta, region.value, region.gradient, hessian, status, tuple(history), hessian_at, region.matrix
        )

    while region.is_finite:
        proposal = region.propose(region.radius)
        decision = _decide(region, proposal, settings, len(history) - 1, hessians, hessian is not None)
        if isinstance(decision, Status):
            return ended(decision)

        if decision is _Next.HESSIAN:
            lower = review(region.theta) if review else None
            if lower:
                region.revalue(lower)
            else:
                hessian = region.use_hessian(WIDE_RADIUS)
                hessian_at = region.theta, region.gradient
                hessians += 1
            continue

        taken = region.attempt(proposal)
        if taken:
            history.append(_iteration(region, proposal.length))
            if report:
                report(region.value)
        if decision is _Next.LAST_STEP:
            return ended(Status.CONVERGED)
        if taken:
            hessian = None
    hessian = None
    return ended(Status.MODEL_FAILS)


def _iteration(region: TrustRegion, step_norm: float) -> Iteration:
    return Iteration(region.value, region.theta, math.sqrt(region.x_gradient.dot(region.x_gradient)), step_norm)


def _decide(
    region: TrustRegion, proposal: Proposal, settings: SearchSettings, iterations: int, hessians: int, has_hessian: bool
) -> Status | _Next:
    """The stopping rule: the status with which the search ends, or else what it does next."""
    worth_a_step = proposal.gain > settings.gain_tolerance
    may_step = iterations < settings.max_iter
    wide = region.radius >= WIDE_RADIUS

    if settings.hessian_tolerance is None:
        if proposal.gain <= settings.gain_tolerance:
            stalled = not wide and region.propose(WIDE_RADIUS).gain > STALLED_GAIN * settings.gain_tolerance
            return Status.STALLED if stalled else Status.CONVERGED
    elif has_hessian and wide and proposal.gain < settings.hessian_tolerance:
        return _Next.LAST_STEP if worth_a_step and may_step else Status.CONVERGED

    if not may_step:
        return Status.MAX_ITER
    if not region.radius > LEAST_RADIUS:
        return Status.STALLED
    if worth_a_step:
        return _Next.STEP
    if has_hessian or hessians >= settings.max_hessians:
        return Status.STALLED
    return _Next.HESSIAN
