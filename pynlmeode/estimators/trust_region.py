"""The steps of a trust-region method (Nocedal and Wright 2006, chapter 4), for objectives with an exact gradient.

Each step minimises the quadratic model g's + s'B s / 2 within a radius, in the coordinates x. Far from the optimum B
is the expected information, which is Fisher scoring. Nearer, BFGS updates correct it. ``optimizer`` says when to stop.
"""

from __future__ import annotations

import math
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.coordinates import Coordinates

# Solving for a step
LEAST_CURVATURE = 1e-12  # as a share of B's largest eigenvalue; keeps the step finite along a flat direction
TINY_CURVATURE = 1e-30  # stands for that eigenvalue if none is positive
ON_EDGE = (0.9, 1.05)  # a step whose length is within these multiples of the radius counts as on the region's edge
MAX_SHIFTS = 50  # Newton iterations for the shift of B's eigenvalues; a few are the rule

# The radius follows the ratio of a step's actual gain to the gain that the model promised (algorithm 4.1).
FIRST_RADIUS = 1.0
ACCEPTED = 1e-4  # a step with a greater ratio is taken
GOOD = 0.5  # above this ratio the radius grows, to GROWTH times the step
GROWTH = 2.5
POOR = 0.1  # below this ratio it shrinks, to MILD_SHRINK times the step
MILD_SHRINK = 0.5  # shrinking sharply at every poor step costs some fits half as many evaluations again
BAD = -1.0  # at or below this ratio the step lost more than it promised to gain, and SHARP_SHRINK applies
SHARP_SHRINK = 0.25
# Near the optimum even a bad step shows the curvature, if it lost less than this many times ``scoring_gain``.
# Without that update some fits take twice the evaluations.
INFORMATIVE_LOSS = 10.0
# Powell's damping: an update takes the curvature along the step as at least this share of B's. If it is skipped
# instead, a fit with a singular covariance can take a third more evaluations.
LEAST_SEEN_CURVATURE = 0.2
# After a long step the objective may be found less precisely, to within this share of what the step promised.
ERROR_AFTER_STEP = 3e-3

# Along a flat valley a parameter can run off towards zero or infinity for next to no gain, until the equations are too
# stiff to solve. It goes no further once it is this far from its start, in x, and a long step in it gains this little.
RUNAWAY = 12.0
RUNAWAY_STEP = 0.3
RUNAWAY_GAIN = 0.01

# The Hessian is differenced over this share of 1 / sqrt(B's diagonal), which is about a standard error, but over at
# most the second number in x. With that limit alone, standard errors move by up to 7% where a mode is nearly flat.
DIFFERENCE = 0.05
MAX_DIFFERENCE = 0.01
TINY = 1e-300  # keeps a divisor above zero


class Objective(Protocol):
    """A function of theta on the scale of -2 log-likelihood."""

    def evaluate(self, theta: NDArray) -> tuple[float, NDArray]:
        """The value, which is not finite where the model fails, and the gradient."""

    def accept(self) -> None:
        """Be told that the point last evaluated is the new best."""

    def information(self) -> NDArray:
        """A positive approximation to the Hessian at the point just accepted."""

    def hessian(self, theta: NDArray, steps: NDArray) -> NDArray:
        """The Hessian at the best point; ``steps`` suit a finite difference."""


class Proposal(NamedTuple):
    step: NDArray  # in x
    gain: float  # the fall in the objective that the quadratic model promises


def trust_step(matrix: NDArray, gradient: NDArray, radius: float) -> NDArray:
    """The s that minimises g's + s'B s / 2 with |s| <= radius.

    It is -inv(B + shift I) g, for the least shift that makes the matrix positive and the step short enough. The shift
    is found by Newton's method on 1 / |s|, in B's eigenvectors (algorithm 4.3).
    """
    eigenvalues, eigenvectors = np.linalg.eigh(matrix)
    along = eigenvectors.T @ gradient
    least = LEAST_CURVATURE * max(eigenvalues[-1], TINY_CURVATURE)
    # Later shifts are added to these sums. Added to a first shift that is huge, they would be lost in rounding.
    curvatures = eigenvalues + max(least - eigenvalues[0], 0.0) + least
    for _ in range(MAX_SHIFTS):
        step = -along / curvatures
        length = math.sqrt(step @ step)
        if length <= ON_EDGE[1] * radius:
            break
        curvatures += (length / radius - 1) * length**2 / np.sum(step**2 / curvatures)
    if eigenvalues[0] < 0 and length < ON_EDGE[0] * radius:
        # The "hard case": at a saddle the gradient does not show the way down, but the first eigenvector does.
        step[0] -= np.copysign(np.sqrt(radius**2 - length**2), along[0])
    return eigenvectors @ step


def bounded_step(matrix: NDArray, gradient: NDArray, radius: float, low: NDArray, high: NDArray) -> NDArray:
    """``trust_step`` for a step that must lie between ``low`` and ``high``.

    It goes towards the unbounded step until a coordinate meets its bound, pins that one, and solves for the rest.
    """
    pressed_down = (low >= 0) & (gradient > 0)
    pressed_up = (high <= 0) & (gradient < 0)
    free = ~(pressed_down | pressed_up)
    step = np.zeros(len(gradient))
    while free.any():
        gradient_given_pinned = gradient + matrix @ np.where(free, 0.0, step)
        wanted = step.copy()
        wanted[free] = trust_step(matrix[np.ix_(free, free)], gradient_given_pinned[free], radius)
        outside = (wanted < low) | (wanted > high)
        blocked = np.flatnonzero(free & outside & (wanted != step))
        if not len(blocked):
            return wanted
        shares_of_way = (np.clip(wanted, low, high) - step)[blocked] / (wanted - step)[blocked]
        step += np.clip(shares_of_way.min(), 0, 1) * (wanted - step)
        free[blocked[np.argmin(shares_of_way)]] = False
    return step


def bfgs_update(matrix: NDArray, step: NDArray, change: NDArray) -> NDArray:
    """B + y y' / (y's) - B s s'B / (s'B s), for the step s and the gradient's change y (equation 6.19).

    Where y's is small or negative, y is moved towards B s, which keeps B positive (procedure 18.2).
    """
    expected = matrix @ step
    modelled_curvature = step @ expected
    seen_curvature = step @ change
    if not modelled_curvature > 0:
        return matrix
    if seen_curvature < LEAST_SEEN_CURVATURE * modelled_curvature:
        share = (1 - LEAST_SEEN_CURVATURE) * modelled_curvature / (modelled_curvature - seen_curvature)
        change = expected + share * (change - expected)
        seen_curvature = step @ change
    return matrix + change[:, None] * (change / seen_curvature) - expected[:, None] * (expected / modelled_curvature)


class TrustRegion:
    """The best point so far, and the quadratic model round it. That point must be the one last evaluated.

    ``scoring_gain`` and ``noise`` are those of ``SearchSettings``, and ``curvature`` is as in ``minimize``.
    """

    def __init__(
        self,
        objective: Objective,
        coordinates: Coordinates,
        theta: NDArray,
        evaluation: tuple[float, NDArray],
        *,
        scoring_gain: float,
        noise: float,
        curvature: NDArray | None = None,
    ) -> None:
        self._objective = objective
        self._coordinates = coordinates
        self._scoring_gain = scoring_gain
        self._noise = noise
        self._curvature = curvature
        self._error = 0.0  # of ``value``, beyond the noise
        self._x_limits = coordinates.x(coordinates.limits) if coordinates.bounded else None
        self._x = self._first_x = coordinates.x(theta)
        self._slope = coordinates.slope(theta)  # d theta / dx
        self.theta = theta
        self.revalue(evaluation)
        self.matrix = self._information()  # B
        self.radius = FIRST_RADIUS

    def revalue(self, evaluation: tuple[float, NDArray]) -> None:
        """Accept the objective's last evaluation, which must have been at ``theta``."""
        self._objective.accept()
        self.value, self.gradient = evaluation
        self.x_gradient = self.gradient * self._slope

    def use_hessian(self, radius: float) -> NDArray:
        """Go on with the Hessian as B, within this radius. Returns the Hessian in theta."""
        differences = np.minimum(DIFFERENCE / np.sqrt(np.abs(self.matrix.diagonal()) + TINY), MAX_DIFFERENCE)
        hessian = self._objective.hessian(self.theta, differences * self._slope)
        self.matrix = self._coordinates.hessian(self.theta, self.gradient, hessian)
        self.radius = radius
        return hessian

    def propose(self, radius: float) -> Proposal:
        if self._x_limits is None:
            step = trust_step(self.matrix, self.x_gradient, radius)
        else:
            low, high = self._x_limits - self._x
            step = bounded_step(self.matrix, self.x_gradient, radius, low, high)
        return Proposal(step, -step @ (self.x_gradient + 0.5 * self.matrix @ step))

    def attempt(self, proposal: Proposal) -> bool:
        """Evaluate the step, take it if it gains, and revise B and the radius. Says whether it was taken."""
        step, promised = proposal
        coordinates = self._coordinates
        theta = coordinates.theta(self._x + step)
        if coordinates.bounded:
            theta = np.clip(theta, *coordinates.limits)  # against rounding
        value, gradient = self._objective.evaluate(theta)
        slope = coordinates.slope(theta)
        x_gradient = gradient * slope
        change = x_gradient - self.x_gradient

        gained = self.value - value
        if not math.isfinite(value + x_gradient.sum()):
            gained = -math.inf
        elif max(abs(gained), promised) < self._noise + self._error:
            gained = -0.5 * step @ (self.x_gradient + x_gradient)  # the trapezoidal rule along the step
        ratio = gained / promised

        taken = bool(ratio > ACCEPTED)
        if taken:
            self._x = self._x + step
            self._slope = slope
            self.theta = theta
            self.revalue((value, gradient))
            self._error = ERROR_AFTER_STEP * min(gained, promised)
            if gained < RUNAWAY_GAIN:
                self._stop_runaways(step)

        near_optimum = promised < self._scoring_gain and -gained < INFORMATIVE_LOSS * self._scoring_gain
        if taken and gained > self._scoring_gain:
            self.matrix = self._information()
        elif ratio > BAD or near_optimum:
            self.matrix = bfgs_update(self.matrix, step, change)
        self._resize(math.sqrt(step @ step), ratio)
        return taken

    def _stop_runaways(self, step: NDArray) -> None:
        """Bound each coordinate that is running away, where it now is. It is free to come back."""
        if step @ step < RUNAWAY_STEP**2:
            return
        distance = self._x - self._first_x
        running = (np.abs(distance) > RUNAWAY) & (step * np.sign(distance) > RUNAWAY_STEP)
        if running.any():
            low, high = (-np.inf, np.inf) if self._x_limits is None else self._x_limits
            low = np.where(running & (distance < 0), self._x, low)
            high = np.where(running & (distance > 0), self._x, high)
            self._x_limits = np.array([low, high])

    def _resize(self, length: float, ratio: float) -> None:
        if ratio > GOOD:
            self.radius = max(self.radius, GROWTH * length)
        elif not ratio >= POOR:
            # A bounded step may be longer than the radius, which must shrink all the same for the search to end.
            length = min(length, ON_EDGE[1] * self.radius)
            self.radius = length * (MILD_SHRINK if ratio > BAD else SHARP_SHRINK)

    def _information(self) -> NDArray:
        """The expected information in x, with the known curvature added unless that takes away most of it."""
        slopes = self._slope * self._slope[:, None]
        information = self._objective.information() * slopes
        if self._curvature is None:
            return information
        corrected = information + self._curvature * slopes
        try:
            np.linalg.cholesky(corrected - LEAST_SEEN_CURVATURE * information)
        except np.linalg.LinAlgError:
            return information
        return corrected
