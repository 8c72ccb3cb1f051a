"""The joint density of a subject's data and random effects, with its derivatives.

With eta = L u, it is kept as l(u) = D + u'u, where the deviance D is -2 log p(data | eta). So l is -2 log of the joint
density of the data and u, without the log(2 pi) of each u and of each normal observation. Modes, quadrature, importance
sampling and MCMC all get the likelihood from here.
"""

from __future__ import annotations

from collections.abc import Iterator
from copy import copy
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.design import Directions
from pynlmeode.backend.kalman import can_diverge
from pynlmeode.likelihood.evaluator import Evaluator, copies_at_once
from pynlmeode.likelihood.observation_loop import ObservationLoop, Program
from pynlmeode.likelihood.observation_model import ObservationModel, omitted_constants
from pynlmeode.likelihood.pipeline import NO_PIPELINE, Pipeline, pipeline
from pynlmeode.likelihood.subject import OmegaRoot, RunSums, SubjectLanes, subject_lanes
from pynlmeode.likelihood.terms import Expansion, Quantity, Terms, program
from pynlmeode.likelihood.wide_loop import DERIVATIVES, FEWEST_DIRECTIONS, PARTIALS, WideLoop

Loop = ObservationLoop | WideLoop


class JointDensity:
    """l for every subject, with derivatives up to the evaluator's order.

    If the evaluator has copies of the subjects, each copy takes its own u, so that many values of eta fill the vector
    lanes. Call ``set_theta`` and then ``at``. Kernels instead write into ``eta``, call ``evaluate_some`` and read
    ``sums``.
    """

    expansion = Expansion.NOTHING
    gauss_newton = False

    def __init__(self, evaluator: Evaluator, variance_informs: bool = True) -> None:
        """Unless ``variance_informs``, the information on eta leaves out the residual variance's derivatives."""
        problem = evaluator.problem
        self.evaluator = evaluator
        self.evaluators = [evaluator]  # all that it solves with
        self.problem = problem
        self.design = evaluator.design
        self.theta = evaluator.theta
        self.eta = evaluator.eta
        self.pool = evaluator.pool
        self.n_subjects = problem.n_subjects  # in one copy
        self.n_effects = q = problem.n_effects
        n_omega_parameters = problem.parameters.size - len(self.design.theta_direction)
        self.omega = OmegaRoot(
            root=np.zeros((q, q)), transposed=np.zeros((q, q)), slopes=np.zeros((n_omega_parameters, q, q))
        )
        self._observations = ObservationModel(problem, interaction=self.expansion is Expansion.NOTHING)
        self.terms = Terms(
            self._observations.components,
            n_endpoints=len(problem.model.endpoints),
            solver_basis=evaluator.basis,
            directions=problem.layout.directions,
            inert=evaluator.given.union(() if problem.noise else problem.layout.residual_directions),
            expansion=self.expansion,
            variance_informs=variance_informs,
            gauss_newton=self.gauss_newton,
        )
        self._sources = {"jets": evaluator.flat_jets, "directions": evaluator.directions}
        self._lanes_by_worker: dict[int, SubjectLanes] = {}
        self._pipelines: dict[int, Pipeline] = {}  # by worker

    @cached_property
    def can_diverge(self) -> bool:
        """Whether l has false modes where a filter diverges."""
        return bool(self.n_effects) and can_diverge(self.problem.dynamics)

    def for_points(self, count: int, order: int) -> JointDensity:
        """The same density with derivatives up to ``order``, and copies enough for ``count`` points in ``batches``."""
        copies = copies_at_once(self.problem, order, count)
        own = self.evaluator
        return JointDensity(Evaluator(self.problem, order, own.numerics, variance=False, copies=copies, lender=own))

    def batches(self, count: int) -> Iterator[slice]:
        """Cut so many points into parts that ``at`` can take at once."""
        size = self.evaluator.copies
        return (slice(begin, min(begin + size, count)) for begin in range(0, count, size))

    # Sums over observations

    def loop(self, *quantities: Quantity, **arrays: NDArray) -> Loop:
        """A loop that sums these methods of ``Terms`` over each run, from the last solution."""
        is_wide = self.terms.basis.random >= FEWEST_DIRECTIONS and self.expansion is Expansion.NOTHING
        if not (is_wide and quantities in PARTIALS):
            return self._bound(program(self.terms, quantities), **arrays)
        partials = self._bound(program(self.terms, PARTIALS[quantities], summed=False))
        previous = self._observations.previous
        jets = self._sources["jets"]
        return WideLoop(self.terms, quantities, partials, self.design.first_output, previous, jets, **arrays)

    def _bound(self, code: Program, **arrays: NDArray) -> ObservationLoop:
        return ObservationLoop(
            code,
            self._observations.covariate,
            len(self.problem.rows),
            first_output=self.design.first_output,
            previous=self._observations.previous,
            **self._sources,
            **arrays,
        )

    @cached_property
    def _derivatives(self) -> Loop:
        return self.loop(*DERIVATIVES)

    @cached_property
    def sums(self) -> RunSums:
        """Each run's deviance and its derivatives, as last evaluated."""
        return RunSums(**self._derivatives.results)

    # Evaluating

    def set_theta(self, theta: NDArray) -> None:
        """Give all copies of the subjects these population parameters."""
        self.theta[:] = theta
        self.omega.root[:], self.omega.slopes[:] = self.problem.layout.root(theta)
        self.omega.transposed[:] = self.omega.root.T

    def solve_some(self, worker: int, subjects: NDArray) -> NDArray:
        """Predict these subjects at their ``eta``, on the thread with this number. Give their runs."""
        return self.evaluator.solve_some(worker, subjects)

    def evaluate_some(self, worker: int, subjects: NDArray) -> None:
        """Bring these subjects' ``sums`` up to date with their ``eta``."""
        self._derivatives.run(worker, self.solve_some(worker, subjects))

    def pipeline(self, worker: int) -> Pipeline:
        """The means for a kernel to do ``evaluate_some`` next, on the thread with this number."""
        loop = self._derivatives
        if self.expansion is not Expansion.NOTHING or isinstance(loop, WideLoop):
            return NO_PIPELINE
        solving = self.evaluator.kernel_memory(worker)
        if solving is None:
            return NO_PIPELINE
        if worker not in self._pipelines:
            self._pipelines[worker] = pipeline(*solving, loop.memory(worker))
        return self._pipelines[worker]

    def evaluate_copies(self, count: int) -> None:
        """``evaluate_some``, for all the subjects of the first so many copies."""
        used = count * self.n_subjects
        if used == len(self.eta):
            self.pool.run(self.evaluate_some)
        else:
            self.pool.run(lambda worker, subjects: self.evaluate_some(worker, subjects[subjects < used]))

    def at(self, u: NDArray) -> NDArray:
        """l, with the shape (points, subjects), for u with the shape (points, subjects, effects)."""
        used = len(u) * self.n_subjects
        sums = self.sums
        self.eta[:used] = u.reshape(used, self.n_effects) @ self.omega.transposed
        self.evaluate_copies(len(u))
        deviance = self.by_subject(sums.deviance)[:used].reshape(u.shape[:2])
        return deviance + np.sum(u**2, axis=2)

    def gradients(self, u: NDArray) -> tuple[NDArray, NDArray]:
        """After ``at(u)``: l's derivatives in u and in theta, each with the shape (points, subjects, parameters)."""
        design = self.design
        used = len(u) * self.n_subjects
        along_directions = self.sums.gradient
        in_eta = self.by_subject(along_directions[:, design.eta_direction] * design.z)[:used].reshape(u.shape)
        in_coefficients = self.by_subject(along_directions[:, design.theta_direction] * design.x)[:used]
        in_coefficients = in_coefficients.reshape(*u.shape[:2], len(design.theta_direction))
        in_root = (in_eta[:, :, :, None] * u[:, :, None, :]).reshape(*u.shape[:2], self.n_effects**2)
        in_omega = in_root @ self.omega.slopes.reshape(len(self.omega.slopes), self.n_effects**2).T
        return in_eta @ self.omega.root + 2 * u, np.concatenate([in_coefficients, in_omega], axis=2)

    def omitted_constants(self) -> NDArray:
        """For each endpoint, what the deviance leaves out of -2 log-likelihood."""
        return omitted_constants(self.problem)

    def refuse_failure(self, when: str) -> None:
        """Raise an error that says where and why, if the last evaluation failed."""
        self.evaluator.refuse_failure(when)

    # From runs to subjects

    def subject_lanes(self, worker: int) -> SubjectLanes:
        """The working memory that the kernels on the thread with this number take turns to use."""
        if worker not in self._lanes_by_worker:
            self._lanes_by_worker[worker] = subject_lanes(self.n_effects)
        return self._lanes_by_worker[worker]

    @cached_property
    def subject_of_run(self) -> NDArray:
        """For each run, its subject."""
        return np.repeat(np.arange(len(self.eta)), np.diff(self.design.first_run))

    @cached_property
    def _has_runs(self) -> NDArray:
        return np.diff(self.design.first_run) > 0

    def by_subject(self, by_run: NDArray) -> NDArray:
        """The sum over each subject's runs."""
        if len(by_run) == len(self.eta) and self._has_runs.all():
            return by_run
        total = np.zeros((len(self.eta), *by_run.shape[1:]))
        total[self._has_runs] = np.add.reduceat(by_run, self.design.first_run[:-1][self._has_runs])
        return total

    def precision_in_u(self, by_run: NDArray) -> NDArray:
        """I + L' A L for each subject, where A in eta is the sum of these matrices along the directions."""
        z = self.design.z
        direction = self.design.eta_direction
        in_eta = self.by_subject(by_run[:, direction][:, :, direction] * z[:, :, None] * z[:, None, :])
        return np.eye(self.n_effects) + self.omega.transposed @ in_eta @ self.omega.root


class RoughDensity(JointDensity):
    """Another density, solved loosely and with first derivatives in eta alone. Its Hessian is Gauss-Newton's.

    It costs a small part of the other, and has nearly the same modes.
    """

    gauss_newton = True

    def __init__(self, density: JointDensity) -> None:
        super().__init__(density.evaluator.rough)
        self.omega = density.omega


class ExpandedDensity(JointDensity):
    """The joint density of a method without interaction, which takes a part of the model at eta = 0.

    Its design has each random direction twice: first for eta, and again among the directions of theta.
    """

    def __init__(self, evaluator: Evaluator, expansion: Expansion) -> None:
        self.expansion = expansion
        super().__init__(evaluator)
        problem = self.problem
        self._solved_at = np.full(1, np.nan)  # the theta of the solution at eta = 0; at first it equals none
        self._is_linear = expansion is Expansion.EVERYTHING
        if self._is_linear:
            self._population = evaluator
            self.eta = np.zeros_like(evaluator.eta)
            self.pool = copy(evaluator.pool)  # nothing is solved for a new eta, so fewer threads may pay
        else:
            copies = evaluator.copies if evaluator.theta.ndim > 1 else None
            self._population = Evaluator(problem, 1, evaluator.numerics, copies=copies)
            self.evaluators.append(self._population)
        n_random = evaluator.basis.random
        design = evaluator.design
        self.design = design.replace(
            offset=np.pad(design.offset, ((0, 0), (n_random, 0))),
            theta_direction=design.theta_direction + n_random,
            n_directions=design.n_directions + n_random,
        )
        self._directions = Directions(self.design, self.theta, self.eta)
        self._sources["directions"] = self._directions.values
        self._sources["population_jets"] = self._population.flat_jets

    def for_points(self, count: int, order: int) -> JointDensity:
        copies = copies_at_once(self.problem, order, count)
        return ExpandedDensity(Evaluator(self.problem, order, self.evaluator.numerics, copies=copies), self.expansion)

    def set_theta(self, theta: NDArray) -> None:
        super().set_theta(theta)
        self._solve_population()

    def evaluate_copies(self, count: int) -> None:
        if not np.array_equal(self._solved_at, self.theta):  # those who place points write theta directly
            self._solve_population()
        super().evaluate_copies(count)

    def _solve_population(self) -> None:
        population = self._population
        population.theta[:] = self._solved_at = self.theta.copy()
        population.eta[:] = 0.0
        population.pool.run(population.solve_some)

    def solve_some(self, worker: int, subjects: NDArray) -> NDArray:
        if not self._is_linear:
            self.evaluator.solve_some(worker, subjects)
        return self._directions.update(worker, subjects)

    def refuse_failure(self, when: str) -> None:
        self._population.refuse_failure(when)
        self.evaluator.refuse_failure(when)
