"""``Evaluator``: theta and eta in, predictions and their derivatives out.

Closed forms, linear systems, ODEs and the Kalman filter all look the same from here, so an estimator is written once.
"""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.design import Directions, Placement, with_copies
from pynlmeode.backend.jets import Basis
from pynlmeode.backend.kernels.engine import SteadyState
from pynlmeode.backend.kernels.repeats import FEWEST_CYCLES
from pynlmeode.backend.native.lanes import LANES
from pynlmeode.backend.solver import FAILURES, Solver
from pynlmeode.backend.system import System, compiled
from pynlmeode.backend.threads import CHUNK, SubjectPool
from pynlmeode.errors import ModelError
from pynlmeode.likelihood.frailty import Arrays, KeptStates, factored, with_given_states
from pynlmeode.likelihood.moments import MEAN, VARIANCE, variance_loop
from pynlmeode.likelihood.observation_loop import ObservationLoop
from pynlmeode.likelihood.requirements import refuse_unmet_requirements
from pynlmeode.likelihood.taylor import TaylorJets, alternate_sides
from pynlmeode.likelihood.work import WorkMeter
from pynlmeode.model.transforms import IDENTITY
from pynlmeode.problem.problem import Problem

PREDICTION_RTOL = 1e-9
ROUGH_RTOL = 3e-4

# Copies of the subjects are solved together until there are so many, which fills the lanes and spreads Python's
# overhead; or until their jets hold so many numbers, which keeps them in the CPU's cache.
BATCH_SUBJECTS = 256 * LANES
BATCH_NUMBERS = 250_000
SIDE_BY_SIDE_NUMBERS = 5_000_000  # in the jets of all the Hessian's solutions, if they are to be found at once

# Solving is costly, beside Python's overhead and the compiling of a cheaper system, if the records times the rows of
# the system come to so many. An integrator's rows count several times.
COSTLY = 20_000
INTEGRATOR_COST = 10
SLOW = 1000 * COSTLY  # after each solution of a chunk that costs so much, Python has a turn, so that Ctrl-C is answered


class Numerics(NamedTuple):
    """How to compute. ``solver`` is ``"auto"``, or forces the ``"explicit"`` or the ``"implicit"`` integrator."""

    rtol: float = PREDICTION_RTOL
    solver: str = "auto"
    threads: int | None = None
    meter: WorkMeter | None = None  # counts the work of every evaluator that is given these numerics


def copies_at_once(problem: Problem, order: int, wanted: int) -> int:
    """How many copies of the subjects to solve together, so that ``wanted`` of them take batches of equal size."""
    numbers = max(len(problem.rows), 1) * len(problem.basis(order).keys)
    most = max(min(BATCH_SUBJECTS // problem.n_subjects, BATCH_NUMBERS // numbers), 1)
    batches = max(-(-wanted // most), 1)
    return max(-(-wanted // batches), 1)


def _not_finite(table: NDArray) -> NDArray:
    """Marks the rows with a number that is not finite. On such short rows a sum is far quicker than NumPy's ``all``."""
    return ~np.isfinite(np.einsum("jc->j", table))


class Evaluator:
    """Solves a problem at a ``theta`` and each subject's ``eta``, with derivatives up to ``order``.

    ``jets`` has the shape (outputs, quantities, components), and its components follow ``basis.keys``. The quantities
    are MEAN, VARIANCE (with first derivatives only), and any that a stated distribution needs. Without ``variance``,
    they are just what the problem asks the solver for.

    With ``copies``, the subjects are there that many times, each copy with a theta and etas of its own. The copies
    share the problem's records, and follow one another along the first axis of ``theta``, ``eta`` and ``jets``.
    A ``lender`` is another evaluator of the problem, never at work at the same time, whose solutions may be reused.
    ``given`` are directions that seldom change, and whose derivatives the caller will not read.
    With ``eta_only``, there are first derivatives along the random directions, and no others; nor is a linear system
    then solved exactly.
    """

    def __init__(
        self,
        problem: Problem,
        order: int,
        numerics: Numerics,
        variance: bool = True,
        copies: int | None = None,
        lender: Evaluator | None = None,
        given: frozenset[int] = frozenset(),
        eta_only: bool = False,
    ) -> None:
        if numerics.solver not in ("auto", "explicit", "implicit"):
            raise ModelError(f'solver must be "auto", "explicit" or "implicit", not {numerics.solver!r}.')
        if not 1e-13 <= numerics.rtol <= 1e-2:
            raise ModelError(f"rtol must lie between 1e-13 and 1e-2, not {numerics.rtol!r}.")
        self.problem = problem
        self.order = order
        self.numerics = numerics
        self.given = given
        self.copies = copies or 1
        self.design = with_copies(problem.design, self.copies)
        self.basis = problem.basis(order)
        self.system, self.records = problem.compile(order, numerics.solver)
        if eta_only:
            self.basis = Basis(self.design.n_random)
            self.system = compiled(problem.dynamics, self.basis, numerics.solver)
        self._has_variance = variance
        self._is_rough = eta_only

        n_parameters = problem.parameters.size
        self.theta = np.zeros(n_parameters if copies is None else (copies, n_parameters))
        self.eta = np.zeros((self.copies * problem.n_subjects, problem.n_effects))
        self._directions = Directions(self.design, self.theta, self.eta)
        self.directions = self._directions.values
        self._failures = np.zeros((len(self.directions), 2))  # by run: the kind of failure, and its time
        n_quantities = max(len(self.system.dynamics.outputs), 2 if variance else 1)
        self.jets = np.zeros((self.copies * len(problem.rows), n_quantities, len(self.basis.keys)))

        records_by_subject = np.diff(problem.layout.first_record[problem.design.first_run])
        self.pool = SubjectPool(np.tile(records_by_subject, self.copies), numerics.threads)
        self._variance_pool = copy(self.pool)  # variances alone are lighter work, and may pay for fewer threads
        self._solvers: dict[int, Solver] = {}
        self._rtol = numerics.rtol  # of the next solution
        self._taylor: TaylorJets | None = None
        self._typical_beta: bytes | None = None  # of ``evaluate_typical``, until anything else is solved
        self._kept_states: KeptStates | None = None
        parts = with_given_states(problem.dynamics, self.basis.directions, given)
        if parts := parts or factored(problem.dynamics, problem.design.n_random):
            arrays = Arrays(self.directions, self.design.first_output, self.jets, self._failures)
            lent = lender._kept_states if lender else None
            self._kept_states = KeptStates(
                parts, self.system, self.records, arrays, numerics.solver, self._new_solver, lent
            )

    @property
    def flat_jets(self) -> NDArray:
        """A view of ``jets`` with one row for each output."""
        n_outputs, n_quantities, n_components = self.jets.shape
        return self.jets.reshape(n_outputs, n_quantities * n_components)

    def _solver(self, worker: int) -> Solver:
        if worker not in self._solvers:
            self._solvers[worker] = self._new_solver(self.system, self.flat_jets)
        return self._solvers[worker]

    def _new_solver(self, system: System, results: NDArray) -> Solver:
        return self._solver_of(system, self.directions, results, self._failures)

    def _solver_of(self, system: System, directions: NDArray, results: NDArray, failures: NDArray) -> Solver:
        sizes = self._usual_sizes()
        implicit = self.numerics.solver == "implicit"
        solver = Solver(system, self.records, directions, results, failures, sizes, self.numerics.rtol, implicit)
        if self._is_rough:
            solver.allow_rough_exponentials()
        if self.numerics.meter:
            self.numerics.meter.watch(solver)
        return solver

    def _usual_sizes(self) -> NDArray:
        """A usual size for each direction: its starting value, unless it is a logarithm or a logit."""
        sizes = np.ones(self.directions.shape[1])
        for c, d in zip(self.problem.parameters.free, self.design.theta_direction, strict=True):
            if c.transform is IDENTITY and not c.column.name and abs(c.value) > 0:
                sizes[d] = abs(c.value)
        return sizes

    @cached_property
    def _variances(self) -> ObservationLoop | None:
        """None if no variances are wanted, or if the solver gives them, as the Kalman filter does."""
        if not self._has_variance or self.problem.noise:
            return None
        return variance_loop(self.problem, self.basis, self.jets, self.directions, self.design.first_output)

    def solve_some(self, worker: int, subjects: NDArray) -> NDArray:
        """Solve these subjects on the thread with this number, and leave the variances as they are. Give their runs."""
        runs = self._directions.update(worker, subjects)
        self._solve_runs(worker, runs)
        return runs

    def place_some(self, worker: int, subjects: NDArray) -> NDArray:
        """As ``solve_some``, when only residual parameters have changed that the solver does not read."""
        return self._directions.update(worker, subjects)

    def solve_moved(self, worker: int, subjects: NDArray, direction: int, changes: NDArray | float) -> NDArray:
        """As ``solve_some``, with one direction changed by a number, or by one for each run.

        Unless that direction is ``moving``, the last solution stands.
        """
        runs = self._directions.update(worker, subjects)
        self.directions[runs, direction] += np.broadcast_to(changes, len(self.directions))[runs]
        if direction in self.moving:
            self._solve_runs(worker, runs)
        return runs

    def kernel_memory(self, worker: int) -> tuple[Placement, SteadyState] | None:
        """What a kernel needs in order to do ``solve_some`` next; or None if that is to be left to Python."""
        if self._taylor is not None or self._kept_states is not None:
            return None
        solver = self._solver(worker)
        work = self.cost + solver.steps_per_run * len(self.directions) * self.system.size
        share_in_a_chunk = min(CHUNK / len(self.eta), 1.0)
        if work * share_in_a_chunk > SLOW:
            return None
        self._typical_beta = None
        solver.set_tolerance(self._rtol)
        solver.report_use()
        return self._directions.memory(worker), solver.memory

    def _solve_runs(self, worker: int, runs: NDArray) -> None:
        self._typical_beta = None
        if self._taylor is not None:
            self._taylor.fill(runs)
        elif self._kept_states is not None:
            self._kept_states.fill(worker, runs)
        else:
            solver = self._solver(worker)
            solver.set_tolerance(self._rtol)
            solver.runs[: len(runs)] = runs
            solver.solve(len(runs))

    @cached_property
    def is_integrated(self) -> bool:
        """Whether each solution takes an integrator's steps."""
        return bool(self.system.tables.states) and not self.system.tables.linear and self._kept_states is None

    @cached_property
    def is_exact(self) -> bool:
        """Whether solutions are exact but for rounding: no integrator is used, and no cycle of doses is skipped."""
        tables = self.system.tables
        return not tables.states or bool(tables.linear and self.records.repeats.max(initial=0) <= FEWEST_CYCLES)

    @cached_property
    def cost(self) -> int:
        """A rough measure of one solution's work, to compare with COSTLY."""
        tables = self.system.tables
        if not tables.states or self._kept_states is not None:
            return 0
        return len(self.records.time) * self.system.size * (1 if tables.linear else INTEGRATOR_COST)

    @cached_property
    def rough(self) -> Evaluator:
        """An evaluator that is only good enough to lead towards the modes."""
        numerics = self.numerics._replace(rtol=max(self.numerics.rtol, ROUGH_RTOL))
        return Evaluator(self.problem, self.order, numerics, variance=False, eta_only=True)

    @property
    def moving(self) -> list[int]:
        """The directions on which the solver's results can depend."""
        inert = () if self.problem.noise else self.problem.layout.residual_directions
        return [d for d in range(self.basis.directions) if d not in inert]

    @property
    def smooth(self) -> list[int]:
        """Those of the ``moving`` directions in which there is no kink."""
        return [d for d in self.moving if d not in self.system.kinked]

    @contextmanager
    def extrapolating(self, steps: NDArray) -> Iterator[None]:
        """Meanwhile, extrapolate from the last solution along the ``smooth`` directions, and solve nothing.

        ``steps`` has a difference for each direction.
        """
        self._typical_beta = None
        changes = np.outer(steps, alternate_sides(len(self.directions)))  # by direction and run
        is_small = 0 < len(self.smooth) * self.jets.size <= SIDE_BY_SIDE_NUMBERS
        solved = self._solve_side_by_side(changes) if is_small and self.is_integrated and self.cost >= COSTLY else {}

        def solve_moved(direction: int) -> None:
            if solved:
                self.flat_jets[:] = solved[direction]
            else:
                self.pool.run(lambda worker, some: self.solve_moved(worker, some, direction, changes[direction]))

        columns = self.system.tables.targets
        first_output = self.design.first_output
        self._taylor = TaylorJets(
            self.basis, self.flat_jets, columns, self.directions, first_output, self.smooth, steps, solve_moved
        )
        try:
            yield
        finally:
            self._taylor = None

    def _solve_side_by_side(self, changes: NDArray) -> dict[int, NDArray]:
        """For each smooth direction, ``flat_jets`` after its changes.

        A run's solutions take the same steps, so in neighbouring lanes none of them waits for another.
        """
        smooth = self.smooth
        directions = np.repeat(self.directions[None], len(smooth), axis=0)
        directions[np.arange(len(smooth)), :, smooth] += changes[smooth]
        directions = np.concatenate(directions)
        results = np.zeros((len(smooth), *self.flat_jets.shape))
        failures = np.zeros((len(directions), 2))
        first_runs = len(self.directions) * np.arange(len(smooth))

        def job(worker: int, subjects: NDArray) -> None:
            runs = np.add.outer(self._directions.update(worker, subjects), first_runs).ravel()
            solver = self._solver_of(self.system, directions, results.reshape(-1, results.shape[2]), failures)
            solver.runs[: len(runs)] = runs
            solver.solve(len(runs))

        self.pool.run(job)
        return dict(zip(smooth, results, strict=True))

    def evaluate(self, theta: NDArray, eta: NDArray | float = 0.0, roughly: bool = False) -> NDArray:
        """Fill ``jets`` for all the subjects, and return it. ``roughly`` lets an integrator work to ROUGH_RTOL."""
        if self.numerics.meter:
            self.numerics.meter.count_evaluation()
        self.theta[:] = theta
        self.eta[:] = eta
        variances = self._variances

        def job(worker: int, subjects: NDArray) -> None:
            runs = self.solve_some(worker, subjects)
            if variances:
                variances.run(worker, runs)

        if roughly and self.is_integrated:
            self._rtol = max(self._rtol, ROUGH_RTOL)
        try:
            self.pool.run(job)
        finally:
            self._rtol = self.numerics.rtol
        return self.jets

    def evaluate_typical(self, theta: NDArray) -> NDArray:
        """``evaluate`` with no random effects. If it has just solved these fixed effects, it does not do so again."""
        beta = theta[: self.problem.parameters.n_fixed].tobytes()
        if beta == self._typical_beta:
            self.eta[:] = 0.0
            self.revise(theta)
        else:
            self.evaluate(theta)
        self._typical_beta = beta
        return self.jets

    def solve_typical(self, theta: NDArray, subjects: NDArray) -> NDArray:
        """Fill these subjects' ``jets``, with no random effects. Give the places of their observations."""
        if self.numerics.meter:
            self.numerics.meter.count_evaluation()
        self.theta[:] = theta
        self.eta[:] = 0.0
        runs = self.solve_some(0, subjects)
        if self._variances:
            self._variances.run(0, runs)
        is_solved = np.zeros(len(self.directions), bool)
        is_solved[runs] = True
        return np.flatnonzero(is_solved[self.problem.run])

    def revise(self, theta: NDArray) -> None:
        """Bring the variances up to date after a change in the residual parameters alone."""
        self.theta[:] = theta
        if variances := self._variances:
            self._variance_pool.run(lambda worker, some: variances.run(worker, self._directions.update(worker, some)))
        else:
            self.pool.run(self.solve_some)

    @cached_property
    def kinked(self) -> list[int]:
        """The random effects in which some prediction has a kink, as it has in a lag time."""
        return self.effects_along(self.system.kinked)

    def effects_along(self, directions: Container[int]) -> list[int]:
        """The places in eta of the random effects that move any of these directions."""
        return [r for r, direction in enumerate(self.design.eta_direction.tolist()) if direction in directions]

    def slopes(self) -> tuple[NDArray, NDArray]:
        """Each prediction's derivatives in the free coefficients and residual parameters, and in its subject's eta."""
        return self.theta_slopes(), self.eta_slopes()

    @property
    def _first_derivatives(self) -> NDArray:
        """Of the predictions. ``take`` copies the whole of a view, so the many second ones are left out of it."""
        return self.jets[:, MEAN, 1 : 1 + self.basis.directions]

    def theta_slopes(self) -> NDArray:
        """The first of ``slopes``."""
        design = self.design
        return self._first_derivatives.take(design.theta_direction, axis=1) * design.x.take(self.problem.run, axis=0)

    def eta_slopes(self, rows: NDArray | slice = slice(None)) -> NDArray:
        """The second of ``slopes``, for these observations."""
        design = self.design
        z = design.z.take(self.problem.run[rows], axis=0)
        return self._first_derivatives[rows].take(design.eta_direction, axis=1) * z

    def residual_deviances(self) -> NDArray:
        """By how much each observation's deviance, as last solved, exceeds that of a perfect prediction.

        That is (y - f)^2 / v(f) + log(v(f) / v(y)), with v the residual variance. It is 0 where y is censored, or where
        either variance is missing or zero. The variances in ``jets`` are brought up to date on the way.
        """
        problem = self.problem
        if not self._variances:
            return np.zeros(len(problem.y))
        fitted = self.jets[:, MEAN, 0].copy()
        of_perfect = self._variances_at(problem.y)
        variances = self._variances_at(fitted)
        deviances = (problem.y - fitted) ** 2 / variances + np.log(variances / of_perfect)
        return np.where(np.isfinite(deviances) & (problem.censoring == 0), deviances, 0.0)

    def _variances_at(self, predictions: NDArray) -> NDArray:
        """Put these in the jets, and give their residual variances."""
        self.jets[:, MEAN, 0] = predictions
        self.revise(self.theta)
        return self.jets[:, VARIANCE, 0].copy()

    def refuse_failure(self, when: str, among: NDArray | np.bool_ | bool = True) -> None:
        """Raise an error that says where and why, if the last solution has an output that cannot be used.

        ``among`` says which outputs to look at.
        """
        values = self.jets[:, MEAN] if self._has_variance else self.jets[:, :, 0]
        failed = np.asarray(_not_finite(values) & among)
        if failed.any():
            first = int(np.argmax(failed))
            run = int(np.searchsorted(self.design.first_output, first, side="right")) - 1
            failure, time = self._failures[run]
            if failure:
                cause = f"at time {time:g}, {FAILURES[int(failure)]}"
            elif np.isnan(values[first, 0]) and self._is_survival(first):
                cause = "the hazard is negative at some time up to that row, or has no finite integral"
            elif np.isfinite(values[first, 0]):
                cause = "a derivative is not finite"
            else:
                cause = "the prediction is not finite"
            parameters = self.problem.describe(self.directions[run], run % len(self.problem.design.x))
            raise ModelError(
                f"The model fails {when}, at {self._place(failed)}: {cause}. The first of these has {parameters}. "
                "Check the equations and those values."
            )
        if self.problem.responses:
            refuse_unmet_requirements(
                self.problem, self.jets[:, :, 0].reshape(self.copies, len(self.problem.rows), -1), when
            )
        if self._has_variance:
            self._refuse_zero_variance(when)

    def _is_survival(self, output: int) -> bool:
        """Whether this output, of any copy, is on a row of a Hazard endpoint whose hazard is integrated."""
        problem = self.problem
        row = problem.rows[output % len(problem.rows)]
        return bool(problem.dynamics.carried) and problem.observations.endpoint[row] in problem.model.hazards

    def _refuse_zero_variance(self, when: str) -> None:
        if self._variances:
            self._variances.run(0, np.arange(len(self.directions)))
        variance = self.jets[:, VARIANCE]
        failed = ~(variance[:, 0] > 0) | _not_finite(variance)
        for response in self.problem.responses:  # these have requirements of their own
            failed &= np.tile(self.problem.observations.endpoint[self.problem.rows] != response.endpoint, self.copies)
        if failed.any():
            raise ModelError(
                f"The residual variance is zero or not finite {when}, at {self._place(failed)}, where the prediction "
                f"is {self.jets[failed, MEAN, 0][0]:g}. A proportional or power error cannot fit a prediction of zero "
                '(before the first dose, or during a lag): use error="combined", or set MDV = 1 on those rows.'
            )

    def _place(self, failed: NDArray) -> str:
        """The data's rows at which the first failing copy of the subjects fails."""
        by_copy = failed.reshape(self.copies, -1)
        first_copy = by_copy[np.argmax(by_copy.any(axis=1))]
        return self.problem.observations.columns.place(self.problem.rows[first_copy])
