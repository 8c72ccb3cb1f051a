"""The event loop: eight runs at a time, record by record. No lane's result depends on its neighbours."""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import (
    AT_WORK,
    CARRY,
    CROSSED,
    DOSE,
    FAILURE,
    FIRST_DIRECTION,
    GATHER,
    JUMP,
    MAX_PENDING,
    NEEDS_IMPLICIT,
    NEEDS_JACOBIAN,
    NOW_ROW,
    PAUSED,
    QUEUE_FULL,
    RECORD_TIME_ROW,
    REFRESH,
    REGROWS,
    RESET,
    RUNS_SOLVED,
    SAME_RECORD,
    SECOND_ORDER,
    SIZES_NEW,
    SIZES_OLD,
    SIZING,
    STEPS_TAKEN,
    STIFFNESS,
    TARGET,
    TIME,
    TRIAL_LEFT,
    UPDATE,
    Engine,
    SteadyState,
    running,
)
from pynlmeode.backend.kernels.queue import due, queue_dose
from pynlmeode.backend.kernels.timeline import refresh
from pynlmeode.backend.kernels.tolerance import forget_history
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.lanes import IDLE, LANES, Mask, some, where
from pynlmeode.backend.native.structs import generated, invoke, write_lanes

# With the bits of Records.action, these say what some lane needs in this round of records.
STEADY = 256
OUTPUT = 512
BUSY = 1024  # some run has not ended


@Kernel
def solve_runs(steady: SteadyState, count: int) -> int:
    """Solve the first ``count`` of the main engine's ``runs``, and give 0; or else say what some of them lack.

    Bit k then stands for the failure k. Nothing is added to the tally, since all these runs must be solved again.
    """
    w = steady.main
    if w.tally[STEPS_TAKEN]:
        _sort_by_steps(w, count)
    lacking = 0
    steps = 0.0
    for first in range(0, count, LANES):
        if w.model.supply:
            for i in range(w.model.states):
                w.control.relative[i] = w.model.relative[i]
        while True:  # each repeat holds one more state to a relative tolerance
            _begin_runs(w, first, count)
            _follow_records(steady)
            if not some(w.lane[FAILURE] == REGROWS):
                break
        for lane in range(min(LANES, count - first)):
            run = w.runs[first + lane]
            steps += w.run_steps[0, lane]
            w.last_steps[run] = w.run_steps[0, lane]
            w.failures[run, 0] = w.lane[FAILURE, lane]
            w.failures[run, 1] = w.lane[TIME, lane]
            if _has_remedy(w, w.lane[FAILURE, lane]):
                lacking |= 1 << int(w.lane[FAILURE, lane])
    if not lacking:
        w.tally[RUNS_SOLVED] += count
        w.tally[STEPS_TAKEN] += steps
    return lacking


@inline
def _has_remedy(w: Engine, failure: float) -> bool:
    if failure == QUEUE_FULL:
        return len(w.queue[0]) < MAX_PENDING
    return NEEDS_IMPLICIT <= failure <= NEEDS_JACOBIAN


@helper
def _sort_by_steps(w: Engine, count: int) -> None:
    """Lanes wait for the slowest, so runs that last took as many steps go together. This is Shell's sort (1959)."""
    gap = count
    while gap > 1:
        gap = gap // 3 + 1
        for i in range(gap, count):
            run = w.runs[i]
            k = i
            while k >= gap and w.last_steps[w.runs[k - gap]] < w.last_steps[run]:
                w.runs[k] = w.runs[k - gap]
                k -= gap
            w.runs[k] = run


@inline
def _begin_runs(w: Engine, first: int, count: int) -> None:
    """Put the runs from position ``first`` in the lanes. Spare lanes repeat the last run."""
    runs_per_copy = len(w.records.first) - 1
    w.lane[FAILURE] = w.lane[CROSSED] = w.lane[STIFFNESS] = w.lane[PAUSED] = w.lane[SAME_RECORD] = 0.0
    w.lane[TRIAL_LEFT] = w.run_steps[0] = 0.0
    for lane in range(LANES):
        run = w.runs[min(first + lane, count - 1)]
        original = run % runs_per_copy
        w.record[lane] = w.records.first[original]
        w.end_record[lane] = w.records.first[original + 1]
        w.first_result[lane] = run // runs_per_copy * w.outputs_per_copy
        for d in range(len(w.directions[run])):
            w.constants[FIRST_DIRECTION + d, lane] = w.directions[run, d]


@inline
def _follow_records(steady: SteadyState) -> None:
    """Take every lane through its records, one round at a time. A lane that is paused keeps its record."""
    w = steady.main
    while True:
        needs = _load_records(w)
        if not needs:
            return
        _update_constants(w, needs)
        if w.model.states:
            _act(steady, needs)
        if needs & (OUTPUT | UPDATE):
            _observe(w)
        for lane in range(LANES):
            if w.lane[AT_WORK, lane]:
                w.record[lane] += 1


@helper
def _load_records(w: Engine) -> int:
    """Take in each lane's next record, and say what they need. The interval up to a record uses its covariates."""
    records = w.records
    first_covariate = FIRST_DIRECTION + len(w.directions[0])
    needs = 0
    for lane in range(LANES):
        record = w.record[lane]
        if record < 0 or record == w.end_record[lane]:
            w.record[lane] = -1
            w.lane[AT_WORK, lane] = 0.0
            continue
        w.lane[AT_WORK, lane] = 1.0
        needs |= BUSY | records.action[record]
        if records.steady[record] > 0:
            needs |= STEADY
        if records.output[record] >= 0:
            needs |= OUTPUT
        for k in range(len(records.covariates[record])):
            w.constants[first_covariate + k, lane] = records.covariates[record, k]
        time = records.time[record]
        w.lane[TARGET, lane] = w.constants[NOW_ROW, lane] = w.constants[RECORD_TIME_ROW, lane] = time
        if records.action[record] & JUMP:
            w.pending[lane] = 0
            if not w.lane[FAILURE, lane]:
                w.lane[TIME, lane] = time
    return needs


@inline
def _update_constants(w: Engine, needs: int) -> None:
    """Bring the constants up to date with the new covariates, and the thresholds' flags with the time."""
    model = w.model
    has_thresholds = len(model.thresholds) > 0
    if not (needs & REFRESH or model.timed or (needs & JUMP and has_thresholds)):
        return
    refresh(w)
    if has_thresholds:
        for k in range(len(model.thresholds)):
            for lane in range(LANES):
                when = w.constants[model.thresholds[k, 0], lane]
                if not w.lane[SAME_RECORD, lane]:  # such a lane passes its thresholds as events
                    w.constants[model.first_flag + k, lane] = due(when, w.lane[TIME, lane])
        refresh(w)


@helper
def _act(steady: SteadyState, needs: int) -> None:
    """Take each lane to its record, and carry out that record's reset, steady state and dose."""
    w = steady.main
    records = w.records
    if needs & RESET:
        resetting = _lanes_with(w, RESET)
        beginning = resetting & ~_lanes_with(w, CARRY)
        for i in range(len(w.x)):
            is_carried = i < w.model.count[2] and w.model.carried[w.model.owner[i]] != 0
            w.x[i] = where(beginning if is_carried else resetting, w.constants[w.model.initial[i]], w.x[i])
        forget_history(w, resetting)
    if w.reread_rates:
        invoke(w.reread_rates, w, 0)
    if needs & GATHER:
        for lane in range(LANES):
            if _has_action(w, lane, GATHER):
                w.lane[TIME, lane] -= records.interval[w.record[lane]]
    invoke(w.travel, w, SECOND_ORDER)
    if w.may_pause:
        w.lane[SAME_RECORD] = where(running(w), 1.0, 0.0)
        w.lane[AT_WORK] = where(running(w), 0.0, w.lane[AT_WORK])
    if w.model.timed:
        w.constants[NOW_ROW] = w.lane[TARGET]
        refresh(w)
    if needs & STEADY:
        invoke(w.steady, steady, 0)
    if needs & DOSE:
        for lane in range(LANES):
            if _has_action(w, lane, DOSE):
                record = w.record[lane]
                queue_dose(w, lane, record, records.time[record], records.repeats[record])
        invoke(w.travel, w, SECOND_ORDER)


@inline
def _has_action(w: Engine, lane: int, action: int) -> bool:
    return w.lane[AT_WORK, lane] != 0.0 and (w.records.action[w.record[lane]] & action) != 0


@helper
def _lanes_with(w: Engine, action: int) -> Mask:
    for lane in range(LANES):
        w.chosen[0, lane] = _has_action(w, lane, action)
    return w.chosen[0] > 0.0


@helper
def _observe(w: Engine) -> None:
    """Write the outputs' jets to the results, as NaN in a lane that has failed; then apply a filter's update."""
    model = w.model
    targets = model.targets
    w.constants[NOW_ROW] = w.lane[TARGET]
    generated(model.observe, w.x, w.x, w.constants, w.observed)
    if some(w.lane[FAILURE] > 0.0):
        for k in range(len(targets)):
            w.observed[k] = where(w.lane[FAILURE] > 0.0, math.nan, w.observed[k])
    for lane in range(LANES):
        output = w.records.output[w.record[lane]] if w.lane[AT_WORK, lane] else -1
        w.result_row[lane] = w.first_result[lane] + output if output >= 0 else IDLE
    for k in range(len(targets) if len(w.results) else 0):
        write_lanes(w.results, w.result_row, len(w.results[0]), targets[k], w.observed[k])
    if len(w.observed) > len(targets):
        updating = _lanes_with(w, UPDATE)
        for i in range(model.states):
            if model.carried[i]:  # once emptied, it must be accurate beside what it gathers next, however little
                emptied = updating & (w.observed[len(targets) + i] == 0.0)
                w.peak[i] = where(emptied, 0.0, w.peak[i])
                w.size[i] = where(emptied, 0.0, w.size[i])
                w.lane[SIZING] = where(emptied & (w.lane[SIZING] == SIZES_NEW), SIZES_OLD, w.lane[SIZING])
        for i in range(model.count[2]):
            w.x[i] = where(updating, w.observed[len(targets) + i], w.x[i])
