"""The search for the fixed point of the PNLS and LME steps, which is Lindstrom and Bates's estimate.

Progress is measured by ``LmeFit.distance``, a sum of squares of standard errors. The steps alternate until that is
small. Plain alternation then crawls or cycles, so Anderson's method takes over, which about halves the evaluations.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.lindstrom_bates.anderson import MEMORY, Anderson
from pynlmeode.estimators.lindstrom_bates.steps import LmeFit, Steps
from pynlmeode.estimators.outcome import Report
from pynlmeode.results.convergence import Iteration, Status

# Distances
CONVERGED = 1e-7
NEARLY_CONVERGED = 1e-5  # enough if acceleration gets no nearer: the integrator's error can unsettle the last digits
NEAR = 3.0  # acceleration begins within this
NEARER = 0.1  # after it fails, within this share of the distance where it last began; or it would fail again and again

# Cycles. A round makes progress if its distance is below PROGRESS times the least so far.
PROGRESS = 0.9
PATIENCE = 12  # rounds without progress, after which there is taken to be no fixed point
CYCLING_ROUNDS = 4  # after each so many of them acceleration is tried, since some cycles never come within NEAR,
CYCLING_NEAR = 100.0  # if the distance is below this
ACCELERATION_PATIENCE = MEMORY + 2  # its own iterations without a new least distance; past that it only wanders
DAMPING = 0.5  # each failed acceleration multiplies the later moves of the variance parameters by this,
LEAST_DAMPING = 0.1  # down to this share of the LME step; undamped, some fits take half as many evaluations again

# Neither step is solved much more exactly than the distance warrants. Each tolerance is in -2 log-likelihood.
FIRST_PNLS_TOLERANCE = 1.0  # the first variances are only guesses
PNLS_TOLERANCE = 0.1  # at most
PNLS_SHARE = 0.03  # of the distance
# PNLS minimises a sum over the subjects. Past this many, its two limits grow with their number, which saves a study of
# 10,000 up to a tenth of its work.
USUAL_SUBJECTS = 100
LME_TOLERANCE = 1e-2  # at most
LME_SHARE = 1e-3  # of the distance
LEAST_LME_TOLERANCE = 0.1 * CONVERGED

# In so many first rounds, weights that follow the fitted values are tempered. A poor start gives huge weights where it
# predicts nearly zero, and without this some fits take half as many evaluations again.
TEMPERED_ROUNDS = 2

ROUGH_ROUNDS = 2  # in so many first rounds, PNLS integrates the equations only roughly

# With theta given
EFFECTS_TOLERANCE = 1e-10
MAX_REWEIGHTINGS = 20


class Alternation:
    """Moves ``steps.point`` to the fixed point. ``history`` gains an iteration with each LME step."""

    def __init__(self, steps: Steps, coordinates: Coordinates, max_iter: int, report: Report) -> None:
        self._steps = steps
        self._coordinates = coordinates
        self._max_iter = max_iter
        self._report = report
        self._variances_settled = False  # whether the last LME step converged, to a tolerance fit for the end
        self._x = coordinates.x(steps.point.theta)  # at the last iteration
        self.history = [Iteration(np.nan, steps.point.theta, np.nan, 0.0)]

    @property
    def iterations(self) -> int:
        return len(self.history) - 1

    def run(self) -> Status:
        if not self._max_iter:
            self._find_random_effects()
            return Status.NOT_SEARCHED
        if self._steps.is_exact:
            fit = self._steps.fit_exactly(LEAST_LME_TOLERANCE)
            self._record(fit)
            if fit.converged:
                return Status.CONVERGED
        distance = np.inf
        least_distance = np.inf
        rounds_without_progress = 0
        near = NEAR
        damping = 1.0
        while self.iterations < self._max_iter:
            self._pnls_step(distance)
            fit = self._lme_step(min(LME_TOLERANCE, LME_SHARE * distance), damping)
            distance = fit.distance
            if not math.isfinite(distance):
                return Status.NOT_FINITE

            if distance < PROGRESS * least_distance:
                least_distance = distance
                rounds_without_progress = 0
            else:
                rounds_without_progress += 1
            cycling = rounds_without_progress > 0 and rounds_without_progress % CYCLING_ROUNDS == 0

            if distance < near or (cycling and distance < CYCLING_NEAR):
                near = NEARER * min(near, distance)
                distance = self._accelerate(fit).distance
                cut_short = self.iterations >= self._max_iter
                if self._variances_settled and distance < (CONVERGED if cut_short else NEARLY_CONVERGED):
                    return Status.CONVERGED
                damping = max(DAMPING * damping, LEAST_DAMPING)
            if rounds_without_progress > PATIENCE:
                return Status.NO_FIXED_POINT
        return Status.MAX_ITER

    def plain_rounds(self) -> Iterator[LmeFit]:
        """The result of each round, with no damping, no acceleration and no end. They serve for a rough search."""
        distance = np.inf
        while True:
            self._pnls_step(distance)
            fit = self._lme_step(LME_TOLERANCE)
            distance = fit.distance
            yield fit

    def _pnls_step(self, distance: float) -> None:
        steps = self._steps
        lme = steps.lme
        tempered = lme.weights_follow_fit and self.iterations < TEMPERED_ROUNDS
        size = max(len(steps.point.eta) / USUAL_SUBJECTS, 1)
        roughly = self.iterations < ROUGH_ROUNDS < self._max_iter
        if self.iterations:
            steps.pnls(min(size * PNLS_TOLERANCE, PNLS_SHARE * distance), tempered=tempered, roughly=roughly)
            return
        steps.pnls(size * FIRST_PNLS_TOLERANCE, tempered=tempered, roughly=roughly)
        # If a few residuals still outweigh the rest at the new fitted values, they would decide the first variances.
        if tempered and math.isfinite(lme.set_variances(steps.point.variances)) and lme.temper():
            steps.pnls(size * FIRST_PNLS_TOLERANCE, tempered=True, roughly=roughly)

    def _lme_step(self, tolerance: float, damping: float = 1.0, is_near: bool = False) -> LmeFit:
        may_be_last = tolerance <= CONVERGED  # only then must the Hessian show that this is no saddle
        fit = self._steps.lme_step(tolerance, check_hessian=may_be_last, damping=damping, is_near=is_near)
        self._variances_settled = fit.converged and may_be_last
        self._record(fit)
        return fit

    def _record(self, fit: LmeFit) -> None:
        theta = self._steps.point.theta
        x = self._coordinates.x(theta)
        step = x - self._x
        self._x = x
        self.history.append(Iteration(fit.value, theta, math.sqrt(fit.distance), math.sqrt(step.dot(step))))
        self._report(fit.value)

    def _accelerate(self, fit: LmeFit) -> LmeFit:
        """Anderson's method, on the map from the effects to those that their linear model predicts.

        If it fails, it goes back to the nearest point that it found.
        """
        steps = self._steps
        anderson = Anderson()
        best_point = steps.point
        least_distance = fit.distance
        without_progress = 0
        while not (fit.distance < CONVERGED and self._variances_settled) and self.iterations < self._max_iter:
            effects = anderson.next_point(np.concatenate([fit.beta, fit.eta.ravel()]), fit.offsets)
            beta = effects[: len(fit.beta)]
            eta = effects[len(fit.beta) :].reshape(fit.eta.shape)
            # No line search checks this move, so a large one is refused; going there wastes a third more evaluations.
            modest = (np.abs(beta - steps.point.beta) < steps.beta_scale).all()
            moved = modest and steps.try_move(beta, eta)
            if moved:
                tolerance = max(LME_SHARE * min(fit.distance, NEAR), LEAST_LME_TOLERANCE)
                fit = self._lme_step(tolerance, is_near=True)
            if moved and fit.distance < least_distance:
                best_point = steps.point
                least_distance = fit.distance
                without_progress = 0
                continue
            without_progress += 1
            if not moved or not math.isfinite(fit.distance) or without_progress > ACCELERATION_PATIENCE:
                steps.return_to(best_point)
                return self._lme_step(LEAST_LME_TOLERANCE)
        return fit

    def _find_random_effects(self) -> None:
        """Find the random effects alone, and the linear model's objective there, with theta as it is."""
        steps = self._steps
        for _ in range(MAX_REWEIGHTINGS):  # each PNLS step holds the weights, which may follow the fitted values
            if not steps.pnls(EFFECTS_TOLERANCE, hold_beta=True):
                break
        value, _ = steps.lme.evaluate(steps.point.variances)
        self.history[0] = self.history[0]._replace(objective=value)
