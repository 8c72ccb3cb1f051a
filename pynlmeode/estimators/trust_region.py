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
from pynlmeode.estimators.quadratic_model import (
    LEAST_SEEN_CURVATURE,
    ON_EDGE,
    bfgs_update,
    bounded_step,
    quadratic_model,
    trust_step,
)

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
# Scoring crawls where the information overstates the curvature, as it does for binary data with large random effects.
# So if a step has met less than this share of the curvature that the new information expects, that is updated too.
CRAWLING = 0.5
# After a long step the objective may be found less precisely, to within this share of what the step promised.
ERROR_AFTER_STEP = 3e-3

# A scoring step is aimed at no less than this share of a variance, since the other parameters may still be far off.
LEAST_VARIANCE_LEFT = 0.15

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
    length: float
    gain: float  # the fall in the objective that the quadratic model promises


def _secant_share(fall: float) -> float:
    """The multiple of the information in log(SD) with which a step takes the variance down by the share ``fall``.

    Fisher scoring in a variance is nearly exact in one step. In log(SD) its step is -fall / 2, where it should be
    log(1 - fall) / 2: so it would crawl down from a large start, and overshoot from a small one.
    """
    logarithm = -math.log1p(-min(fall, 1 - LEAST_VARIANCE_LEFT))
    if not (logarithm and math.isfinite(logarithm)):
        return 1.0
    return min(fall / logarithm, 1.0) if fall > 0 else fall / logarithm


class TrustRegion:
    """The best point so far, and the quadratic model round it. That point must be the one last evaluated.

    ``scoring_gain`` and ``noise`` are those of ``SearchSettings``; ``curvature`` and ``matrix`` are as in ``minimize``.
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
        matrix: NDArray | None = None,
    ) -> None:
        self._objective = objective
        self._coordinates = coordinates
        self._scoring_gain = scoring_gain
        self._noise = noise
        self._curvature = curvature
        self._may_be_indefinite = False  # said of B
        self._error = 0.0  # of ``value``, beyond the noise
        self._x_limits = coordinates.x(coordinates.limits) if coordinates.bounded else None
        self._x = self._first_x = coordinates.x(theta)
        self._slope = coordinates.slope(theta)  # d theta / dx
        self.theta = theta
        self.matrix = np.empty((len(theta), len(theta)))  # B
        self.x_gradient = np.empty(len(theta))
        self._model = quadratic_model(self.matrix, self.x_gradient)
        self.revalue(evaluation)
        self.matrix[:] = self._information() if matrix is None else matrix
        self.radius = FIRST_RADIUS

    def revalue(self, evaluation: tuple[float, NDArray]) -> None:
        """Accept the objective's last evaluation, which must have been at ``theta``."""
        self._objective.accept()
        self.value, self.gradient = evaluation
        np.multiply(self.gradient, self._slope, self.x_gradient)

    def use_hessian(self, radius: float) -> NDArray:
        """Go on with the Hessian as B, within this radius. Returns the Hessian in theta."""
        differences = np.minimum(DIFFERENCE / np.sqrt(np.abs(self.matrix.diagonal()) + TINY), MAX_DIFFERENCE)
        hessian = self._objective.hessian(self.theta, differences * self._slope)
        self.matrix[:] = self._coordinates.hessian(self.theta, self.gradient, hessian)
        self.radius = radius
        self._may_be_indefinite = True
        return hessian

    @property
    def is_finite(self) -> bool:
        """False if the model has failed where B was computed."""
        return math.isfinite(np.add.reduce(self.matrix, None))

    def propose(self, radius: float) -> Proposal:
        if self._x_limits is None:
            step = trust_step(self._model, radius)
        else:
            low, high = self._x_limits - self._x
            step = bounded_step(self.matrix, self.x_gradient, radius, low, high)
        gain = -float(step.dot(self.x_gradient)) - 0.5 * float(step.dot(self.matrix.dot(step)))
        return Proposal(step, math.sqrt(step.dot(step)), gain)

    def attempt(self, proposal: Proposal) -> bool:
        """Evaluate the step, take it if it gains, and revise B and the radius. Says whether it was taken."""
        step, length, promised = proposal
        coordinates = self._coordinates
        x = self._x + step
        theta = coordinates.theta(x)
        if coordinates.bounded:
            theta = np.clip(theta, *coordinates.limits)  # against rounding
        value, gradient = self._objective.evaluate(theta)
        slope = coordinates.slope(theta)
        change = np.subtract(gradient * slope, self.x_gradient, self._model.change)
        curvature = float(step.dot(change))  # along the step; not finite unless all of the gradient is

        gained = self.value - value
        if not math.isfinite(value + curvature):
            gained = -math.inf
        elif max(abs(gained), promised) < self._noise + self._error:
            gained = -float(step.dot(self.x_gradient)) - 0.5 * curvature  # the trapezoidal rule along the step
        ratio = gained / promised

        taken = bool(ratio > ACCEPTED)
        if taken:
            self._x = x
            self._slope = slope
            self.theta = theta
            self.revalue((value, gradient))
            self._error = ERROR_AFTER_STEP * min(gained, promised)
            if self._may_be_indefinite:
                self._make_positive()
            if gained < RUNAWAY_GAIN and length >= RUNAWAY_STEP:
                self._stop_runaways(step)

        near_optimum = promised < self._scoring_gain and -gained < INFORMATIVE_LOSS * self._scoring_gain
        is_informative = ratio > BAD or near_optimum
        if taken and gained > self._scoring_gain:
            self.matrix[:] = self._information()
            is_informative = self._scoring_gain > 0 and curvature < CRAWLING * step.dot(self.matrix.dot(step))
        if is_informative:
            self._model.step[:] = step
            bfgs_update(self._model)
        self._resize(length, ratio)
        return taken

    def _make_positive(self) -> None:
        """Once a step has left a saddle. BFGS cannot correct a negative curvature, and the search would zigzag."""
        eigenvalues, eigenvectors = np.linalg.eigh(self.matrix)
        if eigenvalues[0] < 0:
            self.matrix[:] = (eigenvectors * np.abs(eigenvalues)) @ eigenvectors.T
        self._may_be_indefinite = False

    def _stop_runaways(self, step: NDArray) -> None:
        """Bound each coordinate that is running away, where it now is. It is free to come back."""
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
            return self._aimed_at_variances(information)
        corrected = information + self._curvature * slopes
        try:
            np.linalg.cholesky(corrected - LEAST_SEEN_CURVATURE * information)
        except np.linalg.LinAlgError:
            return information
        return corrected

    def _aimed_at_variances(self, information: NDArray) -> NDArray:
        """The information, with the row and column of each SD scaled by the root of its ``_secant_share``."""
        gradient = self.x_gradient.tolist()
        diagonal = information.diagonal().tolist()
        roots = np.ones(len(gradient))
        for k, log_slope in self._coordinates.log_sd_slopes(self.theta).items():
            if diagonal[k] > 0:
                roots[k] = math.sqrt(_secant_share(2 * log_slope * gradient[k] / diagonal[k]))
        return information * roots * roots[:, None]
