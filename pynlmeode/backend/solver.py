"""One thread's engine for a compiled system and its records."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.kernels import engine
from pynlmeode.backend.kernels.engine import (
    Control,
    DormandPrince,
    Engine,
    EventShift,
    Exponential,
    Radau,
    Records,
    SteadyState,
)
from pynlmeode.backend.kernels.explicit import dormand_prince
from pynlmeode.backend.kernels.implicit import STAGES, radau
from pynlmeode.backend.kernels.linear import EXACT_SERIES, LEVELS, MAX_SHIFT, ROUGH_SERIES, propagate
from pynlmeode.backend.kernels.queue import STORED_RATE, TIMING, reread_rates
from pynlmeode.backend.kernels.records import solve_runs
from pynlmeode.backend.kernels.repeats import FEWEST_CYCLES, skip_cycles
from pynlmeode.backend.kernels.steady import steady_state
from pynlmeode.backend.kernels.timeline import travel
from pynlmeode.backend.kernels.transit import sum_transit
from pynlmeode.backend.native.lanes import LANES
from pynlmeode.backend.native.structs import rows
from pynlmeode.backend.system import System

ERROR_BY_ORDER = (1, 1, 20)  # the error allowed in each order of derivative, in units of that in the state
QUEUE_GROWTH = 8  # a lane's queue starts with room for this many events, and grows by this factor
FAILURES = {
    engine.QUEUE_FULL: f"more than {engine.MAX_PENDING} doses and infusions are pending at once",
    engine.NOT_FINITE: "the equations give a value that is not finite",
    engine.TOO_MANY_STEPS: "the solver needs too many steps (the solution may explode, or switch back and forth)",
    engine.BAD_DOSE: (
        "a dose's bioavailability, lag, rate or duration is negative or not finite (or its number of transit "
        "compartments, or their mean time)"
    ),
    engine.BAD_RATE: (
        "a modelled rate is zero, negative or not finite (it is read from every row until the infusion ends, so its "
        "covariates need their values on those rows too)"
    ),
    engine.NO_STEADY_STATE: (
        "there is no steady state to find (the input may exceed what can be eliminated; or some states have a "
        "constant total, and one of them must be written as that total less the others)"
    ),
}


def _may_pause(system: System, records: Records) -> bool:
    """Whether a lane can be left between two stops and come to no harm from what the others do meanwhile.

    Then a subject with a long interval does not hold up seven with short ones.
    """
    model = system.tables
    doses_follow_time = model.timed or system.rates_vary
    has_cycles = records.steady.any() or records.repeats.max(initial=0) > FEWEST_CYCLES
    actions = np.bitwise_or.reduce(records.action)
    return not (model.linear or doses_follow_time or has_cycles or actions & engine.GATHER)


class Solver:
    """Solves runs: for each, it reads ``directions[run]``, and writes its records' ``results`` and ``failures[run]``.

    ``directions`` may hold several copies of the records' runs, one after another; so then do ``results``.
    ``sizes`` holds a usual size for each direction, which sets how accurate its sensitivities need to be.
    Only the kernels that the system and the records need are compiled, and only their memory is set aside.

    ``memory`` is what the kernel ``solve_runs`` takes.
    """

    def __init__(
        self,
        system: System,
        records: Records,
        directions: NDArray,
        results: NDArray,
        failures: NDArray,
        sizes: NDArray,
        rtol: float,
        implicit: bool = False,
    ) -> None:
        self.system = system
        self._tally = np.zeros(2)
        self.runs = np.empty(len(directions), np.int64)
        model = system.tables
        main = Engine(
            model=model,
            records=records,
            runs=self.runs,
            directions=directions,
            results=results,
            outputs_per_copy=np.count_nonzero(records.output >= 0),
            first_result=np.zeros(LANES, np.int64),
            result_row=np.zeros(LANES, np.int64),
            end_record=np.zeros(LANES, np.int64),
            failures=failures,
            rtol=rtol,
            step_limit=engine.HUGE,
            tally=self._tally,
            last_steps=np.zeros(len(directions)),
            run_steps=rows(1),
            constants=rows(system.constant_rows),
            observed=rows(system.observed_rows),
            chosen=rows(1),
            valid=[0, 0, 0],
            **self._timeline(),
        )
        self._engines = [main]
        self.memory = SteadyState(main=main)
        if not model.states:
            return
        self._prepare_integrator(main, sizes, implicit)
        self._prepare_events(main)
        if records.steady.any():
            self._prepare_steady_state(main)
        if system.autonomous and records.repeats.max(initial=0) > FEWEST_CYCLES:
            main.skip = skip_cycles.address
            main.cycle_start = rows(system.size)
            main.doses_given = np.zeros(LANES)
        main.may_pause = _may_pause(system, records)
        if implicit or system.has_been_stiff:
            self._allow_implicit()
        elif system.has_jacobian and not model.linear:
            self._allow_jacobian()

    def solve(self, count: int) -> None:
        """Solve the first ``count`` entries of ``runs``. If some lack a kernel or room, provide it and start again."""
        while lacking := solve_runs(self.memory, count):
            if lacking & (1 << engine.NEEDS_IMPLICIT):
                self._allow_implicit()
            elif lacking & (1 << engine.NEEDS_JACOBIAN):
                self._allow_jacobian()
            else:
                _, capacity, width = self._engines[0].queue.shape
                for each in self._engines:
                    each.queue = np.zeros((LANES, QUEUE_GROWTH * capacity, width))
        self.report_use()

    def report_use(self) -> None:
        """Tell a linear system of its work since the last report. After enough, it compiles its tables."""
        if code := self.system.propagator_code:
            counts = self._engines[0].exponential.counts
            code.count(counts.item(engine.MATRICES), counts.item(engine.INTERVALS))
            counts[engine.MATRICES] = counts[engine.INTERVALS] = 0

    @property
    def runs_solved(self) -> int:
        return int(self._tally.item(engine.RUNS_SOLVED))

    @property
    def steps(self) -> float:
        """The integrators' work so far, in explicit steps. It does not depend on how the runs are shared out."""
        return self._tally.item(engine.STEPS_TAKEN)

    @property
    def steps_per_run(self) -> float:
        return self.steps / max(self.runs_solved, 1)

    @property
    def longest_run(self) -> float:
        """The most steps that any run took when it was last solved."""
        return float(self._engines[0].last_steps.max(initial=0.0))

    def allow_rough_exponentials(self) -> None:
        """From now on, solve a linear system less than exactly."""
        if self.system.tables.linear:
            exponential = self._engines[0].exponential
            exponential.max_norm, exponential.terms = ROUGH_SERIES

    def set_tolerance(self, rtol: float) -> None:
        """From now on, integrate to this relative tolerance."""
        if rtol != self._engines[0].rtol:
            for each in self._engines:
                each.rtol = rtol

    def limit_steps(self, limit: float) -> None:
        """From now on, fail any run that takes more work than this many explicit steps."""
        for each in self._engines:
            each.step_limit = limit

    def _timeline(self) -> dict[str, Any]:
        """The fields that say where each lane has got to. The cycles of a steady state have their own."""
        model = self.system.tables
        jets_in_event = 1 + STORED_RATE if model.in_transit.any() else 2
        return {
            "x": rows(self.system.size),
            "lane": rows(engine.LANE_ROWS),
            "peak": rows(model.states),
            "size": rows(model.states),
            "record": np.zeros(LANES, np.int64),
            "pending": np.zeros(LANES, np.int64),
            "next_event": np.zeros(LANES, np.int64),
            "queue": np.zeros((LANES, QUEUE_GROWTH, TIMING + jets_in_event * model.dosing.shape[2])),
        }

    def _prepare_integrator(self, main: Engine, sizes: NDArray, implicit: bool) -> None:
        system = self.system
        model = system.tables
        n = model.states
        inverse = (1 / sizes).tolist()
        weights = [math.prod(inverse[d] for d in key) * ERROR_BY_ORDER[len(key)] for _, key in system.state_rows.order]
        if model.linear:
            main.advance = propagate.address
            main.control = Control(weights=weights)
            max_norm, terms = EXACT_SERIES
            counts = np.zeros(engine.N_COUNTS, np.int64)
            counts[engine.LIVE_POWER_ROWS] = model.propagator.count
            identity = rows(model.propagator.count + 1)
            identity[model.propagator.diagonal] = 1.0
            power_buffers = rows(2, len(identity))
            identity[-1] = power_buffers[:, -1] = 1.0  # the last row is an input's own entry
            main.exponential = Exponential(
                max_norm=max_norm,
                terms=terms,
                base=rows(1),
                powers=rows(LEVELS + MAX_SHIFT, model.propagator.count + 1),
                diagonal_less_one=rows(n),
                column_sums=rows(n),
                identity=identity,
                power_buffers=power_buffers,
                x_buffers=rows(2, system.size),
                first_power=rows(1),
                counts=counts,
                live_rows=np.arange(system.size),
                dead_rows=np.zeros(system.size, np.int64),
                live_power_rows=np.arange(model.propagator.count),
                in_rates=np.ones(1 + model.directions, np.int64),
                in_states=np.ones(1 + model.directions, np.int64),
            )
            return
        main.advance = (radau if implicit else dormand_prince).address
        main.dormand_prince = DormandPrince(k=rows(7, system.size), stage=rows(system.size), end=rows(system.size))
        main.guard, guard_before = rows(2, model.guard_count * (engine.GUARD_GAP + len(model.event_slot)))
        main.control = Control(
            tolerance=rows(system.size),
            weights=weights,
            relative=rows(n),
            pace=rows(system.pace_rows),
            guard_before=guard_before,
            estimate=rows(n + 1),
            supply=rows(n),
        )

    def _prepare_events(self, main: Engine) -> None:
        system = self.system
        components = len(system.event_keys)
        main.travel = travel.address
        if system.moving:
            rhs, midpoint, shifted = rows(3, system.size)
            main.shift = EventShift(delay=rows(components), rhs=rhs, midpoint=midpoint, shifted=shifted)
        else:
            main.shift = EventShift()
        if system.tables.in_transit.any():
            main.transit = sum_transit.address
            main.transit_time = rows(1)
            main.transit_exponent = np.zeros(components)
        if system.rates_vary:
            main.reread_rates = reread_rates.address
            main.amount_left = np.zeros(components)

    def _prepare_steady_state(self, main: Engine) -> None:
        n = self.system.tables.states
        main.steady = steady_state.address
        # A cycle has a time of its own, so it must not pass the thresholds, which only a carried state can have.
        model = self.system.tables
        first_guard_flag = model.first_flag + len(model.thresholds)
        without_thresholds = model.replace(thresholds=model.thresholds[:0], first_flag=first_guard_flag)
        cycles = main.replace(model=without_thresholds, **self._timeline())
        self._engines.append(cycles)
        kind, period, factored = rows(3, 1)
        guess, image, tolerance = rows(3, self.system.size)
        self.memory = SteadyState(
            main=main,
            cycles=cycles,
            kind=kind,
            period=period,
            factored=factored,
            guess=guess,
            image=image,
            tolerance=tolerance,
            newton_step=rows(n),
            magnitude=rows(n),
            matrix=rows(n * n),
            new_matrix=rows(n * n),
        )

    def _allow_jacobian(self) -> None:
        n = self.system.tables.states
        self._jacobian = self.system.jacobian  # kept alive here: another thread may compile and cache its own
        control = self._engines[0].control
        control.jacobian = rows(n * n)
        control.loop_matrix = rows(n * n)
        for each in self._engines:
            each.jacobian = self._jacobian.addresses["jacobian"]

    def _allow_implicit(self) -> None:
        self._allow_jacobian()
        n = self.system.tables.states
        size = self.system.size
        self._rhs_by_order = by_order = self.system.lower_orders  # kept alive here, as the Jacobian is
        work = Radau(
            z=rows(STAGES, size),
            last_z=rows(STAGES, size),
            f=rows(STAGES, size),
            stage=rows(size),
            end=rows(size),
            start_rhs=rows(size),
            jacobian=rows(n * n),
            rhs=[by_order.addresses.get(f"order{k}", self.system.tables.rhs) for k in range(engine.SECOND_ORDER + 1)],
            elimination=self.system.elimination,
            factors=rows(len(self.system.elimination.source), STAGES),
            unknowns=rows(size, STAGES),
            error=rows(size),
        )
        for each in self._engines:
            each.implicit = radau.address
            each.radau = work
