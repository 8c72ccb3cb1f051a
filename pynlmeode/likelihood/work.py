"""``WorkMeter``: how much a fit has computed so far, from counts that depend on neither the clock nor the threads.

Work is given in nominal seconds. Each count has a price, which is roughly what it takes on one core of a small
server. The prices only decide when a search for other optima stops, so they need not suit the machine in use.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import contextmanager

from pynlmeode.backend.solver import Solver
from pynlmeode.problem.problem import Problem

# Prices, in seconds. A "row" is a state, or one of its derivatives.
EVALUATION = 4.5e-4  # Python's part in one evaluation of an objective, and in the step that follows
RECORD = 2.0e-7  # one record of one run, apart from its states
RECORD_ROW = 1.5e-8  # taking one row to the next record
STEP_ROW = 1.6e-8  # one explicit step of an integrator, for one row, where some lanes wait for the slowest
LINEAR_MODEL_ENTRY = 5.0e-9  # in one observation's product of its columns, [Z X w], with themselves

# Far from an optimum a system can be so stiff that one evaluation takes longer than a whole fit should. So the model
# is taken to fail where a run needs more steps than all of these:
MANY_STEPS = 50_000
MANY_USUAL_RUNS = 100  # times the mean of the runs so far
MANY_USUAL_STUDIES = 5  # times that mean for all the runs together, since one of them may be far the longest
# Under a limit on the work, it also fails if solving every run with so many steps would take this share of it.
LONGEST_SOLVE = 0.25
# In the search for a better start, it fails where a run needs more steps than both of these:
STEPS_OF_GUESS = 2000
RUNS_OF_GUESS = 3  # times the longest run in the first solution


class OutOfWork(Exception):
    """The work that was allowed has been done."""


class WorkMeter:
    """Adds up the work of all the evaluators that share it, and stops them at a limit."""

    def __init__(self, problem: Problem) -> None:
        self._n_runs = len(problem.design.x)
        self._records_per_run = len(problem.schedule.row) / self._n_runs
        columns = problem.n_effects + problem.parameters.n_fixed + 1
        self._linear_model_price = EVALUATION + LINEAR_MODEL_ENTRY * len(problem.rows) * columns**2
        self._solvers: list[Solver] = []
        self._integrates = False  # whether any of them may take steps
        self._evaluations = 0
        self._linear_models = 0
        self._limit = math.inf
        self._allowance = math.inf
        self._most_steps = math.inf  # of one run
        self._longest_first_run = math.inf  # in steps, once there has been a solution
        self._is_guessing = False

    def watch(self, solver: Solver) -> None:
        """Count this solver's work."""
        self._solvers.append(solver)
        self._integrates |= not solver.system.tables.linear
        self._limit_steps(solver)

    def count_evaluation(self) -> None:
        """Call this before each evaluation at a new theta, from the main thread. It raises past the limit."""
        self._refuse_past_limit()
        self._evaluations += 1
        if self._integrates and (steps := sum(solver.steps for solver in self._solvers)):
            usual = steps / sum(solver.runs_solved for solver in self._solvers)
            most_steps = max(MANY_STEPS, usual * max(MANY_USUAL_RUNS, MANY_USUAL_STUDIES * self._n_runs))
            if self._longest_first_run == math.inf:
                self._longest_first_run = max(solver.longest_run for solver in self._solvers)
            if most_steps != self._most_steps:
                self._most_steps = most_steps
                self._limit_all_steps()

    def count_linear_model(self) -> None:
        """The same, for an evaluation of the linearised model, which solves nothing."""
        self._refuse_past_limit()
        self._linear_models += 1

    @property
    def spent(self) -> float:
        """The work so far. Whole numbers are added before they are priced, so no rounding depends on the threads."""
        counts: dict[tuple[float, float], tuple[int, int]] = {}  # runs and steps, by their prices
        for solver in self._solvers:
            prices = (self._run_price(solver), _step_price(solver))
            runs, steps = counts.get(prices, (0, 0))
            counts[prices] = (runs + solver.runs_solved, steps + int(solver.steps))
        solving = math.fsum(
            runs * run_price + steps * step_price for (run_price, step_price), (runs, steps) in counts.items()
        )
        return solving + self._evaluations * EVALUATION + self._linear_models * self._linear_model_price

    def allow(self, work: float) -> None:
        """Stop after this much more work. Infinity lifts the limit."""
        self._allowance = work
        self._limit = self.spent + work
        self._limit_all_steps()

    @contextmanager
    def guessing(self) -> Iterator[None]:
        """Meanwhile, fail any run that is far harder to solve than those at the first start were."""
        was_guessing = self._is_guessing
        self._is_guessing = True
        self._limit_all_steps()
        try:
            yield
        finally:
            self._is_guessing = was_guessing
            self._limit_all_steps()

    def _refuse_past_limit(self) -> None:
        if self._limit < math.inf and self.spent > self._limit:
            raise OutOfWork

    def _run_price(self, solver: Solver) -> float:
        return self._records_per_run * (RECORD + RECORD_ROW * solver.system.size)

    def _limit_all_steps(self) -> None:
        for solver in self._solvers:
            self._limit_steps(solver)

    def _limit_steps(self, solver: Solver) -> None:
        affordable = LONGEST_SOLVE * self._allowance / (self._n_runs * _step_price(solver))
        of_guess = max(STEPS_OF_GUESS, RUNS_OF_GUESS * self._longest_first_run) if self._is_guessing else math.inf
        solver.limit_steps(min(self._most_steps, affordable, of_guess))


def _step_price(solver: Solver) -> float:
    return STEP_ROW * max(solver.system.size, 1)
