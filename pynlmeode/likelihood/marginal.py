"""``MarginalLikelihood``: what an estimator sees of FO, FOCE, Laplace's approximation and quadrature.

Each approximates every subject's likelihood, with its random effects integrated out, from the joint density round the
subject's mode. The objective is the sum of -2 log of those likelihoods, and comes with its gradient. That is
exact for FO and FOCE; Laplace's approximation and quadrature take one term of it by differences.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.native.lanes import LANES
from pynlmeode.backend.native.structs import rows
from pynlmeode.errors import ModelError
from pynlmeode.likelihood.covariate_rows import CovariateRows, covariate_rows
from pynlmeode.likelihood.hessian import (
    FEWEST_FOR_FORWARD,
    central_rows,
    forward_rows,
    refined,
    symmetric,
    with_kinked_rows,
)
from pynlmeode.likelihood.information import MarginalInformation, marginal_information
from pynlmeode.likelihood.joint_density import JointDensity, Loop
from pynlmeode.likelihood.kinks import KinkedHessian
from pynlmeode.likelihood.modes import Job, Modes
from pynlmeode.likelihood.newton import FAILED
from pynlmeode.likelihood.omega_information import OmegaInformation, omega_information, omega_memory
from pynlmeode.likelihood.scores import Scoring, for_one_thread, subject_scores
from pynlmeode.likelihood.terms import Expansion, Terms

INFORMATION_SUBJECTS = 1000  # the information is scaled up from an even sample of at most so many

# Differences along the solver's directions. An integrator's error is nearly smooth over so short a way.
SHARE_OF_STEP = 0.01  # of what a central difference in theta would change in the direction
SHARE_OF_SD = 5e-5  # of its random effects, if that is more


class Evaluation(NamedTuple):
    """What the results need from the last point evaluated."""

    values: NDArray  # (subjects): each one's share of the objective
    scores: NDArray  # (subjects, parameters): and of its gradient
    information: NDArray  # (parameters, parameters): the expected Hessian of the objective
    modes: NDArray  # (subjects, effects): of u
    eta: NDArray  # the same, of eta
    covariances: NDArray  # (subjects, effects, effects): of eta given the subject's data
    remarks: list[str]  # what the user should know of the approximation there
    penalty: float = 0.0  # -2 log prior
    prior_scores: NDArray | None = None  # (any, parameters): rows that stand for the priors among the scores
    class_probabilities: NDArray | None = None  # (subjects, classes), for a mixture
    class_eta: NDArray | None = None  # (classes, subjects, effects): the modes in each class
    has_flat_mode: bool = False  # whether the exact curvature at any mode, in any class, is low enough for a floor


class MarginalLikelihood:
    """The objective as a function of theta. A subclass fills each subject's ``values`` and ``scores``."""

    mode_tolerance: float  # of the search for modes
    exact_hessian: bool  # whether H is made from the deviance's Hessian, and not from its expectation
    has_l = True  # whether a subject's objective is l at its mode plus something
    follows_directions = True  # whether the coefficients act only through each subject's directions
    has_gradient = True  # until ``forgo_gradient``
    own_hessian: Callable[[NDArray, NDArray], NDArray] | None = None  # an estimator's, to take the place of differences

    def __init__(self, density: JointDensity) -> None:
        self._density = density
        self._modes = Modes(density, self.mode_tolerance)
        self.n_subjects = density.n_subjects
        self.evaluations = 0
        self.values = np.zeros(self.n_subjects)
        self.scores = np.zeros((self.n_subjects, len(density.theta)))
        self._scoring_by_worker: dict[int, Scoring] = {}
        self._accepted: tuple[NDArray, NDArray] | None = None  # the best theta so far, and the gradient there

    # For the estimator

    @property
    def theta(self) -> NDArray:
        """The point last evaluated."""
        return self._density.theta

    @property
    def may_have_several_modes(self) -> bool:
        """False if the model is taken as linear in eta."""
        return self._density.expansion is not Expansion.EVERYTHING

    @property
    def nonsmooth(self) -> bool:
        """Whether the objective jumps, as it does where a random lag or duration moves an event past a sample."""
        return self.may_have_several_modes and bool(self._density.evaluator.kinked)

    @property
    def kinked_parameters(self) -> NDArray:
        """Marks the entries of theta in which some prediction has a kink, as it has in a lag time."""
        evaluator = self._density.evaluator
        is_kinked = [direction in evaluator.system.kinked for direction in evaluator.design.theta_direction.tolist()]
        return np.array(is_kinked + [False] * (len(self.theta) - len(is_kinked)), bool)

    def evaluate(self, theta: NDArray, start: NDArray | None = None) -> tuple[float, NDArray]:
        """The objective and its gradient; infinity and NaN where the model fails. ``start`` is a u for the modes."""
        if meter := self._density.evaluator.numerics.meter:
            meter.count_evaluation()
        self.evaluations += 1
        self._density.set_theta(theta)
        if self._fill(start):
            value = float(self.values.sum())
            gradient = self.scores.sum(axis=0)
            if math.isfinite(value + sum(gradient.tolist())):
                return value, gradient
        return np.inf, np.full(len(theta), np.nan)

    def restart(self) -> None:
        """Forget every point evaluated so far, for a search from another start."""
        self.evaluations = 0
        self._accepted = None
        self._modes.forget()

    def forgo_gradient(self) -> None:
        """From now on only values are read. So the gradient and the scores may mean nothing, where that saves work."""
        self.has_gradient = False

    def guess_modes(self, u: NDArray) -> None:
        """Until a point is accepted, search for the modes from this u and not from zero. It may be far from them."""
        self._modes.guess = u

    def accept(self) -> None:
        """The point last evaluated is the best so far, and later searches for modes start from it."""
        self._modes.remember()
        self._accepted = self.theta.copy(), self.scores.sum(axis=0)

    def recheck_modes(self, thorough: bool) -> tuple[NDArray, NDArray]:
        """Search for the modes from other starts. Give the best u, and the subjects for which that is new.

        ``evaluate`` from that u comes next.
        """
        return self._modes.recheck(thorough)

    def information(self, weights: NDArray | None = None) -> NDArray:
        """A positive approximation to the objective's Hessian, from the model linearised at the modes.

        ``weights`` says how much each subject counts.
        """
        loop, runs, memory, of_omega = self._information_memory
        memory.weights[:] = 1.0 if weights is None else weights[memory.subjects]
        loop.run(0, runs)
        marginal_information(memory)
        omega_information(of_omega)
        return memory.information * (self.n_subjects / len(memory.subjects))

    def hessian(self, theta: NDArray, steps: NDArray) -> NDArray:
        """The objective's Hessian at the best point, by differences of its gradient. The steps suit central ones."""
        if self.own_hessian:
            return self.own_hessian(theta, steps)
        covariates = self._covariate_rows
        is_kinked = self.kinked_parameters
        is_differenced = self._differenced_parameters

        def evaluate(point: NDArray) -> tuple[float, NDArray]:
            value, gradient = self.evaluate(point)
            return value, covariates.with_weighted_scores(gradient, self.scores)

        rows = None
        if np.count_nonzero(is_differenced & ~is_kinked) >= FEWEST_FOR_FORWARD:
            with self.without_noise(theta, steps) as is_smooth:
                if is_smooth:
                    rows = covariates.completed(forward_rows(evaluate, theta, steps, is_differenced & ~is_kinked))
        if rows is None:
            return symmetric(covariates.completed(central_rows(evaluate, theta, steps, is_differenced)))
        if is_kinked.any():
            central = covariates.completed(central_rows(evaluate, theta, steps, is_differenced & is_kinked))
            rows = with_kinked_rows(rows, central, is_kinked)
        return refined(self.evaluate, theta, steps, rows)

    @cached_property
    def _covariate_rows(self) -> CovariateRows:
        return covariate_rows(self._density.problem.design, self.follows_directions)

    @property
    def _differenced_parameters(self) -> NDArray:
        """Marks the entries of theta that the Hessian takes evaluations for."""
        is_differenced = np.ones(len(self.theta), bool)
        is_differenced[self._covariate_rows.places] = False
        return is_differenced

    def without_noise(self, theta: NDArray, steps: NDArray) -> AbstractContextManager[bool]:
        """Meanwhile, make the objective smooth to rounding next to the best point. Gives whether that can be done.

        The ``kinked_parameters`` must then stay as they are.
        """
        return nullcontext(False)

    def hessian_between_kinks(self, theta: NDArray, at_theta: Evaluation) -> NDArray:
        """The Hessian of an objective that is ``nonsmooth``; see ``kinks``."""
        residual = slice(self._density.problem.parameters.n_fixed, len(self._density.design.theta_direction))
        hessian = KinkedHessian(at_theta.information, residual, self.n_subjects)
        for k, step in enumerate(hessian.steps):
            if (slopes := self._score_changes(theta, at_theta, k, step)) is not None:
                hessian.difference(k, slopes)
        self.evaluate(theta, at_theta.modes)
        return hessian.total(self.expected_hessian)

    def expected_hessian(self, weights: NDArray | None = None) -> NDArray:
        """``information``, less any part of it that only serves a search."""
        return self.information(weights)

    def _score_changes(self, theta: NDArray, at_theta: Evaluation, k: int, step: float) -> NDArray | None:
        """(2, subjects, parameters): the scores' slopes in parameter k, ahead and behind. None if the model fails."""
        changes = []
        for move in (step, -step):
            moved = theta.copy()
            moved[k] += move
            if not np.isfinite(self.evaluate(moved, at_theta.modes)[0]):
                return None
            changes.append((self.scores - at_theta.scores) / move)
        return np.array(changes)

    def last_evaluation(self) -> Evaluation:
        """A copy of all that is known at the point last evaluated."""
        omega = self._density.omega
        return Evaluation(
            values=self.values.copy(),
            scores=self.scores.copy(),
            information=self.information(),
            modes=self._modes.u,
            eta=self._modes.eta,
            covariances=omega.root @ self._covariances_of_u() @ omega.transposed,
            remarks=self._remarks(),
        )

    def refuse_failure(self, when: str) -> None:
        """Raise an error that says where and why, if the model failed in the last evaluation."""
        self._density.refuse_failure(when)
        problem = self._density.problem
        has_no_mode = self._modes.state.phase[problem.subject] == FAILED  # by observation
        if has_no_mode.any():
            raise ModelError(
                f"The likelihood or its curvature is not finite {when}, for the subjects of "
                f"{problem.observations.columns.place(problem.rows[has_no_mode])}. That happens where an observation "
                "is very many SDs from its prediction. Check those observations and the parameters' values, or give "
                "the residual error an additive part."
            )

    # For subclasses

    def _fill(self, start: NDArray | None) -> bool:
        """Find the modes, and fill ``values`` and ``scores``. Say whether that worked."""
        raise NotImplementedError

    def _find_modes(self, start: NDArray | None, then: Job | None = None) -> bool:
        """``Modes.find``, as precisely as the step from the best point calls for."""
        gain = 0.0
        if self._accepted:
            theta, gradient = self._accepted
            gain = 0.5 * gradient.dot(theta - self.theta)  # as it is for Newton's step
        return self._modes.find(start, then, gain=gain)

    def _steps_along_directions(self, steps: NDArray) -> NDArray:
        """A difference for each of the solver's directions, given those that suit theta."""
        design = self._density.evaluator.design
        omega = self._density.omega
        p = len(design.theta_direction)
        of_theta = SHARE_OF_STEP * np.abs(design.x).max(axis=0) * steps[:p]
        of_omega = SHARE_OF_STEP * (np.abs(omega.slopes) * steps[p:, None, None]).max(axis=(0, 2), initial=0)
        of_eta = np.maximum(SHARE_OF_SD * np.linalg.norm(omega.root, axis=1), of_omega)
        along = np.full(design.n_directions, np.finfo(float).tiny)
        np.maximum.at(along, design.theta_direction, of_theta)
        np.maximum.at(along, design.eta_direction, np.abs(design.z).max(axis=0) * of_eta)
        return along

    def _covariances_of_u(self) -> NDArray:
        """inv(H) for each subject."""
        raise NotImplementedError

    def _remarks(self) -> list[str]:
        return []

    def _new_scoring(self, along_directions: NDArray) -> Scoring:
        """The arrays through which a subclass gives the derivatives of G; see ``scores.py``."""
        density = self._density
        n, q = density.eta.shape
        return Scoring(
            design=density.design,
            omega=density.omega,
            sums=density.sums,
            modes=self._modes.state,
            exact_hessian=self.exact_hessian,
            has_l=self.has_l,
            in_h=np.zeros((n, q, q)),
            along_directions=along_directions,
            in_mode=np.zeros((n, q)),
            scores=self.scores,
            last_step_gain=np.zeros(n),
        )

    def _score(self, scoring: Scoring, worker: int, subjects: NDArray) -> None:
        """Fill these subjects' ``scores``, on the thread with this number."""
        if worker not in self._scoring_by_worker:
            self._scoring_by_worker[worker] = for_one_thread(scoring, self._density.subject_lanes(worker))
        own = self._scoring_by_worker[worker]
        own.subjects[: len(subjects)] = subjects
        subject_scores(own, len(subjects))

    @cached_property
    def _information_memory(self) -> tuple[Loop, NDArray, MarginalInformation, OmegaInformation]:
        """The loop for each run's information, the runs of the subjects sampled, and the kernels' memory."""
        density = self._density
        stride = -(-self.n_subjects // INFORMATION_SUBJECTS)
        subjects = np.arange(0, self.n_subjects, stride)
        runs = np.flatnonzero(density.subject_of_run % stride == 0)
        loop = density.loop(Terms.information)
        n = len(subjects)
        p = len(density.design.theta_direction)
        q = density.n_effects
        memory = MarginalInformation(
            design=density.design,
            omega=density.omega,
            sums=density.sums,
            subjects=subjects,
            weights=np.ones(n),
            run_information=loop.results["information"],
            information=np.zeros((len(density.theta), len(density.theta))),
            precisions=np.zeros((n, q, q)),
            in_omega=np.zeros((q, q)),
            own=density.subject_lanes(0),
            place=np.zeros(LANES, np.int64),
            weight=rows(1),
            x=rows(p),
            cross=rows(p, q),
            row=rows(q),
            lane_information=rows(p, p),
            lane_in_omega=rows(q, q),
        )
        roots = density.omega.root, density.omega.transposed, density.omega.slopes
        return loop, runs, memory, omega_memory(roots, memory.precisions, memory.in_omega, memory.information)
