"""Steady state: the fixed point of one dosing cycle, x = F(x), with its sensitivities.

Newton's step x += inv(I - M) (F(x) - x), M = dF/dx, is applied to every jet component with the same M. Once the
values are right, each further step makes one more order right. A linear system therefore needs one cycle an order.
"""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.control import HUGE, set_scale, worse
from pynlmeode.backend.kernels.dense import factor, solve
from pynlmeode.backend.kernels.engine import (
    CEILING,
    FACTORED,
    FAILURE,
    LAG,
    NO_STEADY_STATE,
    PERIOD,
    STEP,
    STIFFNESS,
    STOP,
    TARGET,
    TIME,
    Cycles,
    Engine,
    copy,
)
from pynlmeode.backend.kernels.queue import WHEN, begin_infusion, dose_property, due, infusion, schedule, sum_inflows
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES, Lanes, Mask, larger, some, spread, where
from pynlmeode.backend.native.structs import invoke

MAX_ITERATIONS = 100
GUESS, IMAGE, COLUMN = range(3)  # blocks of Cycles.work


@Kernel
def steady_state(room: Cycles, unused: int) -> int:
    """For lanes at a steady-state record, add what endless earlier doses have left: amounts, and events to come."""
    main, w, guess = room.main, room.engine, room.work[GUESS]
    model, records = w.model, w.records
    for lane in range(LANES):
        r = w.cursor[lane] = main.cursor[lane]
        wanted = r >= 0 and records.steady[r] > 0 and not main.lane[FAILURE, lane]
        w.lane[PERIOD, lane] = (records.interval[r] or records.span) if wanted else 0.0
        main.lane[PERIOD, lane] = records.steady[r] if wanted else 0.0
    w.lane[FAILURE] = 0.0
    w.lane[STIFFNESS] = main.lane[STIFFNESS]
    chosen = w.lane[PERIOD] > 0.0
    for i in range(len(guess)):
        guess[i] = w.constants[model.initial[i]]
    found = _solve_linear(room, chosen) if model.linear else _solve_nonlinear(room, chosen)

    failure = where(found | (w.lane[FAILURE] > 0.0), w.lane[FAILURE], NO_STEADY_STATE)
    main.lane[FAILURE] = where(chosen, failure, main.lane[FAILURE])
    adds = main.lane[PERIOD] == 2.0
    for i in range(model.count[2]):
        if model.settles[model.owner[i]]:
            main.x[i] = where(chosen, guess[i] + where(adds, main.x[i], 0.0), main.x[i])
    for lane in range(LANES):
        r = main.cursor[lane]
        if w.lane[PERIOD, lane] and records.interval[r] and not main.lane[FAILURE, lane]:
            _earlier_doses(main, lane, r, records.time[r])
    return 0


@helper
def _earlier_doses(w: Engine, lane: int, record: int, time: float) -> None:
    """Queue those of the doses before ``time`` that have yet to enter, or are still being infused."""
    lag, duration = dose_property(w, lane, record, LAG, 0), 0.0
    if w.records.rate[record] != 0.0:
        length, length_property, _, _ = infusion(w, record)
        duration = length * dose_property(w, lane, record, length_property, 0)
    back = w.records.interval[record]
    while not (w.lane[FAILURE, lane] or due(lag + duration, back)):
        if due(lag, back):
            begin_infusion(w, lane, record, time - back + lag, -1)
        else:
            schedule(w, lane, record, time - back, 0)
        back += w.records.interval[record]


@helper
def _cycle(room: Cycles, active: Mask, order: int, column: int, nudge: Lanes) -> None:
    """Run one cycle from the guess, with ``nudge`` added to one state."""
    w = room.engine
    copy(room.work[GUESS], w.x)
    w.x[column] += nudge
    w.lane[TIME] = 0.0
    w.lane[STEP] = w.lane[CEILING] = HUGE
    w.lane[TARGET] = where(active, w.lane[PERIOD], 0.0)
    for i in range(len(w.peak)):
        w.peak[i] = 0.0
    for lane in range(LANES):
        w.pending[lane], r = 0, w.cursor[lane]
        if not w.lane[TARGET, lane]:
            continue
        if w.records.interval[r]:
            _earlier_doses(w, lane, r, 0.0)
            schedule(w, lane, r, 0.0, 0)
        else:
            begin_infusion(w, lane, r, 0.0, -1)
            w.queue[lane, 0, WHEN] = math.inf
        sum_inflows(w, lane)
    invoke(w.travel, w, order)


@helper
def _linearise(room: Cycles, active: Mask) -> None:
    """Factor I - M in the active lanes: by differences or, in a linear system, from each state's free decay."""
    w, image, model = room.engine, room.work[IMAGE], room.engine.model
    n, fresh, top = model.states, w.matrices[len(w.matrices) - 1], spread(1e-100)
    for i in range(n):
        top = larger(top, abs(image[i]))
    for j in range(n):
        nudge = 1e-5 * (abs(image[j]) + abs(room.work[GUESS, j])) + 1e-9 * top
        if model.settles[j] and model.linear:
            for i in range(len(w.x)):
                w.x[i] = i == j
            w.lane[TIME], w.lane[STOP] = 0.0, where(active, w.lane[PERIOD], 0.0)
            invoke(w.advance, w, 0)
        elif model.settles[j]:
            _cycle(room, active, 2, j, nudge)
        for i in range(n):
            fresh[i * n + j] = i == j
            if model.settles[i] and model.settles[j]:
                fresh[i * n + j] -= w.x[i] if model.linear else (w.x[i] - image[i]) / nudge
    factor(fresh, n)
    for k in range(n * n):
        room.matrix[k] = where(active, fresh[k], room.matrix[k])


@helper
def _converging(room: Cycles, active: Mask) -> Mask:
    """The lanes where the pivots of I - M show that cycles converge."""
    n = room.engine.model.states
    for i in range(n):
        active = active & (room.matrix[i * n + i] > 0.0) & (room.matrix[i * n + i] < 1e12)
    return active


@helper
def _newton(room: Cycles, first: int, last: int) -> None:
    """Turn the image of these jet components into the next guess."""
    model, guess, image, column = room.engine.model, room.work[GUESS], room.work[IMAGE], room.work[COLUMN]
    for component in range(first, last):
        slot = model.slot[component]
        for j in range(model.states):
            column[j] = 0.0
            if slot[j] >= 0 and model.settles[j]:
                column[j] = image[slot[j]] - guess[slot[j]]
        solve(room.matrix, model.states, column)
        for j in range(model.states):
            if slot[j] >= 0:
                image[slot[j]] = guess[slot[j]] + column[j]


@helper
def _solve_linear(room: Cycles, active: Mask) -> Mask:
    w, guess, image = room.engine, room.work[GUESS], room.work[IMAGE]
    model, first = w.model, 0
    # M serves until the rates or the interval change.
    stale = active & ~(w.lane[PERIOD] == w.lane[FACTORED] * w.levels[2])
    if some(stale):
        w.lane[FACTORED] = where(stale, w.lane[PERIOD], w.lane[FACTORED] * w.levels[2])
        w.levels[2] = 1
        _linearise(room, stale)
    active = _converging(room, active)
    for order in range(3):
        last = (1, 1 + model.directions, len(model.slot))[order]
        if last > first:
            _cycle(room, active, order, 0, spread(0.0))
            copy(w.x, image)
            _newton(room, first, last)
            for i in range(model.count[order - 1] if order else 0, model.count[order]):
                guess[i] = image[i]
        first = last
    return active


@helper
def _solve_nonlinear(room: Cycles, active: Mask) -> Mask:
    w, guess, image = room.engine, room.work[GUESS], room.work[IMAGE]
    model = w.model
    found = stable = active & ~active
    moved = before = spread(HUGE)
    for iteration in range(MAX_ITERATIONS):
        _cycle(room, active, 2, 0, spread(0.0))
        copy(w.x, image)
        stale = active & (~stable | (moved * w.rtol > 0.01))
        if iteration > 0 and some(stale):
            _linearise(room, stale)
            stable = (stable & ~stale) | _converging(room, stale)
        copy(image, w.x)
        _newton(room, 0, len(model.slot))
        # Where Newton's step is unsafe, or would carry a state through zero, the cycle itself is the step.
        trusted = stable
        set_scale(w, guess, model.count[2])
        for i in range(model.states):
            trusted = trusted & ((image[i] * w.x[i] >= 0.0) | (abs(image[i] - w.x[i]) <= w.scale[i]))
        size, moved = spread(0.0), spread(0.0)
        for i in range(model.count[2]):
            if model.settles[model.owner[i]]:
                better = where(trusted, image[i], w.x[i])
                size = worse(size, (better - guess[i]) / w.scale[i])
                guess[i] = where(active, better, guess[i])
            if i == model.states - 1:
                moved = size
        # Near the end, the integrator's own error may keep the steps from shrinking.
        found = found | (active & trusted & ((size < 1.0) | ((size < 100.0) & (size > 0.5 * before))))
        active = active & ~found & (w.lane[FAILURE] == 0.0)
        before = size
        if not some(active):
            break
    return found
