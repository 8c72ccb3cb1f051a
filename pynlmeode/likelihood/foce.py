"""The objective of FO, FOCE and FOCEI (Wang 2007): l + log|H| at each subject's mode, with the expected Hessian in H.

The three differ only in their joint density: in what it takes at eta = 0.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.native.structs import rows
from pynlmeode.likelihood.evaluator import COSTLY, Evaluator
from pynlmeode.likelihood.joint_density import ExpandedDensity, JointDensity
from pynlmeode.likelihood.linearised import Determinants, log_determinants
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.likelihood.terms import Expansion, Terms

MAX_SLOPES = 50_000_000  # numbers that may be kept for extrapolating the jets


class FirstOrder(MarginalLikelihood):
    """NONMEM's objective function."""

    mode_tolerance = 1e-6  # loose, since the objective and its gradient allow for the step that remains
    exact_hessian = False

    def __init__(self, density: JointDensity) -> None:
        super().__init__(density)
        n_runs = len(density.design.x)
        n_random = density.design.n_random
        self._log_determinant = np.zeros(self.n_subjects)
        self._weights = np.zeros((n_runs, n_random, n_random))
        self._determinant_gradient = density.loop(
            Terms.trace_gradient, run_inputs=self._weights.reshape(n_runs, n_random**2)
        )
        self._scoring = self._new_scoring(self._determinant_gradient.results["trace_gradient"])
        self._determinants_by_worker: dict[int, Determinants] = {}

    def _fill(self, start: NDArray | None) -> bool:
        found = self._find_modes(start, then=self._differentiate)
        self.values[:] = self._modes.state.value + self._log_determinant + self._scoring.last_step_gain
        return found

    def recheck_modes(self, thorough: bool) -> tuple[NDArray, NDArray]:
        """A new mode must also lower the objective; except across a kink, where log|H| jumps and is no guide."""
        return self._modes.recheck(thorough, None if self.nonsmooth else self.values)

    def _differentiate(self, worker: int, subjects: NDArray) -> None:
        """For subjects at their modes: log|H|, its derivatives along the directions, and then the scores."""
        determinants = self._determinants(worker)
        determinants.subjects[: len(subjects)] = subjects
        n_runs = log_determinants(determinants, len(subjects))
        self._determinant_gradient.run(worker, determinants.runs[:n_runs])
        self._score(self._scoring, worker, subjects)

    def _determinants(self, worker: int) -> Determinants:
        if worker not in self._determinants_by_worker:
            density = self._density
            self._determinants_by_worker[worker] = Determinants(
                design=density.design,
                omega=density.omega,
                sums=density.sums,
                own=density.subject_lanes(worker),
                subjects=np.zeros(self.n_subjects, np.int64),
                runs=np.zeros(len(self._weights), np.int64),
                log_determinant=self._log_determinant,
                inverse_h=self._scoring.in_h,
                weights=self._weights,
                lane_weights=rows(*self._weights.shape[1:]),
            )
        return self._determinants_by_worker[worker]

    @contextmanager
    def without_noise(self, theta: NDArray, steps: NDArray) -> Iterator[bool]:
        """The jets are extrapolated, unless that would take more solutions than it saves."""
        evaluator = self._density.evaluator
        if self.nonsmooth:
            yield False
            return
        n_solutions = 1 + len(evaluator.smooth)
        n_parameters = np.count_nonzero(self._differenced_parameters & ~self.kinked_parameters)
        if evaluator.is_exact:
            is_cheaper = evaluator.cost >= COSTLY and n_solutions < n_parameters
        else:
            is_cheaper = n_solutions < 2 * n_parameters
        n_slopes = len(evaluator.jets) * len(evaluator.smooth) * len(evaluator.system.tables.targets)
        if not is_cheaper or n_slopes > MAX_SLOPES:
            yield evaluator.is_exact
            return
        self._modes.solve_as_remembered()
        with ExitStack() as stack:
            for each in self._density.evaluators:
                stack.enter_context(each.extrapolating(self._steps_along_directions(steps)))
            yield True

    def _covariances_of_u(self) -> NDArray:
        return self._scoring.in_h


def focei(evaluator: Evaluator) -> FirstOrder:
    """FOCE with interaction: the residual variance is taken at the subject's mode."""
    return FirstOrder(JointDensity(evaluator))


def foce(evaluator: Evaluator) -> FirstOrder:
    """FOCE without interaction: the residual variance is taken at eta = 0."""
    problem = evaluator.problem
    if problem.noise:  # as in PSM, the filter's variance is taken at the mode, and only H leaves out its derivatives
        return FirstOrder(JointDensity(evaluator, variance_informs=False))
    if not problem.variance_follows_prediction:
        return focei(evaluator)
    return FirstOrder(ExpandedDensity(evaluator, Expansion.VARIANCE))


def fo(evaluator: Evaluator) -> FirstOrder:
    """The first-order method: the model is linearised at eta = 0."""
    return FirstOrder(ExpandedDensity(evaluator, Expansion.EVERYTHING))
