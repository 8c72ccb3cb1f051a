"""Stochastic approximation EM, with Markov chains (Kuhn and Lavielle 2005).

Iteration k draws the random effects given the data, and maximises Q_k = (1 - g) Q_(k-1) + g (the complete data's
log-likelihood at those draws). Q is kept as a quadratic, so that any model will do and not only an exponential family
(Gu and Kong 1998): its maximum is then a step of Fisher scoring, times the gain g.

1. *Exploration* has g = 1. The variances may fall only slowly, which is simulated annealing: the chains roam widely
   at first, and the typical values settle before the subjects do. It ends when the iterates no longer drift.
2. *Smoothing* has g = 1 / k, and ends when the mean of the iterates stands still.
3. Importance sampling then gives the likelihood and the standard errors. It also takes any step that still gains, so
   the estimates are free of the chains' noise.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.conditional.estimator import with_penalty
from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.em.importance import Approach, maximise
from pynlmeode.estimators.em.simulation import SimulatedEffects
from pynlmeode.estimators.outcome import Outcome, Report
from pynlmeode.estimators.quadratic_model import bounded_step
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.importance.exact import ExactLikelihood
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.model.transforms import Kind
from pynlmeode.problem.problem import Problem
from pynlmeode.results.convergence import Iteration
from pynlmeode.results.estimate import Settings

BURN_IN = 5  # sweeps of the chains before theta first moves

# Steps are in the search's coordinates, where an SD is about its logarithm.
LONGEST_STEP = 0.5
SHORTEST_STEP = 0.002
WIDENING = 0.7  # the SDs of the random effects start higher by this, a factor of 2
COOLING = 0.04  # and no SD may fall by more in one iteration

WINDOW = 12  # iterations whose mean is compared with that of the window before
STILL = 0.1  # two means that differ by less than this, in the objective, are the same
STILL_SUBJECTS = 150  # past so many it grows in proportion, so that a larger study takes no more iterations
EXPLORING_SHARE = 0.6  # of max_iter, at most; and smoothing ends by the next share
SMOOTHING_SHARE = 0.8
MAX_STARTS = 4  # of the chains' last draws, those from which the modes are then searched for


def saem(evaluator: Evaluator, theta: NDArray, coordinates: Coordinates, settings: Settings, report: Report) -> Outcome:
    """From one start to an estimate."""
    return saem_of(evaluator.problem, evaluator, theta, coordinates, settings, report)


def saem_of(
    problem: Problem, evaluator: Evaluator, theta: NDArray, coordinates: Coordinates, settings: Settings, report: Report
) -> Outcome:
    """``saem``, for a problem that may have latent classes."""
    rng = np.random.default_rng(settings.seed)
    exact = ExactLikelihood(problem, theta, evaluator.numerics, rng)
    if not (settings.max_iter and len(theta)):
        return maximise(exact, Approach(theta), coordinates, settings, report)
    iterations = _Iterations(exact, theta, coordinates, settings, rng, report)
    iterations.explore(int(EXPLORING_SHARE * settings.max_iter))
    explored = len(iterations.history)
    iterations.smooth(int(SMOOTHING_SHARE * settings.max_iter))
    eta = np.array([one.eta[:MAX_STARTS] for one in iterations.classes]).swapaxes(0, 1)
    history = tuple(iterations.history)
    approach = Approach(iterations.theta, list(eta), history, phases=(explored, len(history)))
    return maximise(exact, approach, coordinates, settings, report)


class _Iterations:
    """``theta`` is where SAEM stands, and ``history`` where it has been."""

    def __init__(
        self,
        exact: ExactLikelihood,
        theta: NDArray,
        coordinates: Coordinates,
        settings: Settings,
        rng: np.random.Generator,
        report: Report,
    ) -> None:
        problem = exact.problem
        self._coordinates = coordinates
        self._report = report
        self._still = STILL * max(problem.n_subjects / STILL_SUBJECTS, 1)
        self._x_limits = coordinates.x(coordinates.limits)
        self._is_spread, is_random = _spreads(problem, theta, coordinates)
        if problem.model.fitted is None and not problem.model.mixture:  # otherwise the start is already a fit's
            wider = coordinates.x(theta) + WIDENING * is_random * np.sign(theta)
            theta = coordinates.theta(np.clip(wider, *self._x_limits))
        self.theta = theta
        self.history: list[Iteration] = []
        self._radius = LONGEST_STEP
        self._last_length = 0.0
        self._curvature = np.zeros((len(theta), len(theta)))  # of Q, in the search's coordinates

        self.classes = [SimulatedEffects(JointDensity(one), theta, rng) for one in exact.evaluators]
        self._objective = with_penalty(exact.mixed(self.classes), problem.parameters, settings)
        for one in self.classes:
            one.refuse_failure("at the starting values")
            for _ in range(BURN_IN):
                one.simulate()

    def explore(self, last: int) -> None:
        """Iterate with a gain of 1 until the windows' means differ by no more than the iterates do within one."""
        before = None
        while len(self.history) + WINDOW <= last:
            window = np.array([self._iterate(1.0, is_cooling=True) for _ in range(WINDOW)])
            mean = window.mean(axis=0)
            if before is not None and self._rise(mean - before) < self._still + self._rise(window - mean).mean():
                return
            before = mean

    def smooth(self, last: int) -> None:
        """Iterate with a falling gain, until a window of iterations no longer moves theta."""
        before = self._coordinates.x(self.theta)
        for k in range(1, last - len(self.history) + 1):
            x = self._iterate(1 / k, is_cooling=False)
            if not k % WINDOW:
                if k > WINDOW and self._rise(x - before) < self._still:
                    return
                before = x

    def _rise(self, steps: NDArray) -> NDArray:
        """What Q changes by over each of these steps from its maximum."""
        return 0.5 * np.sum(steps @ self._curvature * steps, axis=-1)

    def _iterate(self, gain: float, is_cooling: bool) -> NDArray:
        """Simulate, approximate and maximise. Give the new theta, in the search's coordinates."""
        coordinates = self._coordinates
        objective = self._objective
        for one in self.classes:
            one.simulate()
        value, gradient = objective.evaluate(self.theta)
        if not math.isfinite(value):
            raise ModelError("The likelihood is not finite at SAEM's draws. Try other starting values.")
        x = coordinates.x(self.theta)
        slope = coordinates.slope(self.theta)
        self._curvature += gain * (objective.information() * np.outer(slope, slope) - self._curvature)

        low, high = self._x_limits - x
        if is_cooling:
            is_negative = coordinates.folded & (x < 0)  # an SD's sign means nothing
            low = np.where(self._is_spread & ~is_negative, np.maximum(low, -COOLING), low)
            high = np.where(self._is_spread & is_negative, np.minimum(high, COOLING), high)
        step = bounded_step(self._curvature, gain * gradient * slope, self._radius, low, high)
        length = float(np.linalg.norm(step))
        self.history.append(Iteration(value, self.theta, float(np.linalg.norm(gradient * slope)), self._last_length))
        self._report(value)

        moved = np.clip(coordinates.theta(x + step), *coordinates.limits)
        if objective.evaluate(moved)[0] <= value:
            self.theta = moved
            self._last_length = length
            self._radius = min(2 * self._radius, LONGEST_STEP)
        else:  # the quadratic did not hold so far
            objective.evaluate(self.theta)
            self._last_length = 0.0
            self._radius = max(length, SHORTEST_STEP) / 2
        return coordinates.x(self.theta)


def _spreads(problem: Problem, theta: NDArray, coordinates: Coordinates) -> tuple[NDArray, NDArray]:
    """Which entries of theta are SDs, of the residuals or of a random effect; and which are the latter."""
    parameters = problem.parameters
    n_free = len(parameters.free)
    _, slopes = problem.layout.root(theta)
    is_random = np.zeros(len(theta), bool)
    is_random[n_free:] = np.diagonal(slopes, axis1=1, axis2=2).any(axis=1) & coordinates.folded[n_free:]
    is_spread = is_random.copy()
    is_spread[:n_free] = [
        c.kind is Kind.SIGMA or (c.kind is not Kind.FIXED and folded)
        for c, folded in zip(parameters.free, coordinates.folded, strict=False)
    ]
    return is_spread, is_random
