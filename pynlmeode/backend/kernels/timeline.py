"""Travel to a record's time through the events on the way: lagged and repeated doses, infusion ends and switches.

An event whose time depends on a parameter happens at T + d, where the delay d is a jet with no value. The state is
moved on by d, the event happens, and the state is moved back by d under the new dynamics. As d^3 = 0, one midpoint
step does each move exactly, which gives the jumps in the first and second derivatives.
"""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.control import waiting
from pynlmeode.backend.kernels.engine import (
    BASE_VALID,
    CROSSED,
    EXCESS_STEPS,
    FAILURE,
    GUARD_GAP,
    GUARD_HOLDS,
    GUARD_SPEED,
    INTERVAL,
    MATRIX_VALID,
    NOW_ROW,
    PAUSED,
    SECOND_ORDER,
    SIZES_NEW,
    SIZES_OLD,
    SIZING,
    STEPS,
    STOP,
    TARGET,
    TIME,
    Engine,
    guard_flag,
    guard_row,
    running,
    total,
)
from pynlmeode.backend.kernels.queue import TIMING, WHEN, components, due, happen
from pynlmeode.backend.kernels.transit import update_transit
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.lanes import LANES, some, spread, where
from pynlmeode.backend.native.structs import Rows, generated, invoke

# Engine.next_event holds a position in the queue, or NO_EVENT, or FIRST_THRESHOLD - k for threshold k.
NO_EVENT = -1
FIRST_THRESHOLD = -2


@Kernel
def travel(w: Engine, order: int) -> int:
    """Take each lane to its target. An event that falls on the target happens before it.

    If the engine ``may_pause``, some lanes may be left on their way, as soon as another is at its target.
    """
    lane = w.lane
    for i in range(len(w.doses_given)):
        w.doses_given[i] = math.nan
    while True:
        events = 0
        lane[STOP] = lane[TARGET]
        for i in range(LANES):
            w.next_event[i] = NO_EVENT
            if w.pending[i] or len(w.model.thresholds):
                events += _find_next_event(w, i)
        holds_others_up = some(lane[PAUSED] > 0.0) and some(waiting(w))
        if not holds_others_up:
            _advance(w, order)
        is_paused = some(lane[PAUSED] > 0.0)
        if is_paused:
            events = _postpone_events(w)
        if events:
            _carry_out_events(w)
            if w.skip:
                invoke(w.skip, w, 0)
        elif holds_others_up or not is_paused:
            return 0


@inline
def _advance(w: Engine, order: int) -> None:
    """Take the lanes to their stops, through any changes of guard; or until the integrator pauses."""
    model = w.model
    lane = w.lane
    fresh = lane[PAUSED] == 0.0
    lane[INTERVAL] = where(fresh, lane[STOP] - lane[TIME], lane[INTERVAL])
    lane[STEPS] = where(fresh, 0.0, lane[STEPS])
    lane[EXCESS_STEPS] = where(fresh, 0.0, lane[EXCESS_STEPS])
    while some(running(w)):
        fresh = lane[PAUSED] == 0.0  # as is a lane that has just passed a guard
        lane[SIZING] = where(fresh & running(w) & (lane[SIZING] == SIZES_NEW), SIZES_OLD, lane[SIZING])
        if model.clock >= 0:
            w.x[model.clock] = where(fresh & running(w), lane[TIME], w.x[model.clock])
        if model.guard_count:
            _set_guards(w)
        invoke(w.advance, w, order)
        lane[PAUSED] = where(running(w), lane[PAUSED], 0.0)
        if some(lane[CROSSED] > 0.0):
            _cross_guard(w)
        elif w.may_pause:
            return


@helper
def _postpone_events(w: Engine) -> int:
    """Forget for now the events of the lanes that have yet to reach their stop. Give the number of the others."""
    w.chosen[0] = where(running(w), 1.0, 0.0)
    events = 0
    for lane in range(LANES):
        if w.chosen[0, lane]:
            w.next_event[lane] = NO_EVENT
        events += w.next_event[lane] != NO_EVENT
    return events


@helper
def _find_next_event(w: Engine, lane: int) -> int:
    """If an event is due by the lane's target, make that its stop and give 1."""
    model = w.model
    target = w.lane[TARGET, lane]
    soonest = math.inf
    event = NO_EVENT
    for k in range(len(model.thresholds)):
        when = w.constants[model.thresholds[k, 0], lane]
        if when < soonest and not w.constants[model.first_flag + k, lane]:
            soonest = when
            event = FIRST_THRESHOLD - k
    for at in range(w.pending[lane]):
        if w.queue[lane, at, WHEN] < soonest:
            soonest = w.queue[lane, at, WHEN]
            event = at
    if w.lane[FAILURE, lane] or not due(soonest, target):
        return 0
    w.next_event[lane] = event
    w.lane[STOP, lane] = min(soonest, target)
    return int(event != NO_EVENT)


@helper
def _carry_out_events(w: Engine) -> None:
    """Carry out the event that waits at each lane's stop."""
    model = w.model
    if model.timed:
        w.constants[NOW_ROW] = w.lane[TIME]
        refresh(w)
    delayed = len(model.shift.left) > 0 and _load_delays(w)
    if delayed:
        _shift(w, 1.0, w.x)
    switched = False
    for lane in range(LANES):
        event = w.next_event[lane]
        if event >= 0:
            happen(w, lane, event)
        elif event != NO_EVENT:
            w.constants[model.first_flag + FIRST_THRESHOLD - event, lane] = 1.0
            switched = True
    if switched:
        refresh(w)
    if delayed:
        _shift(w, -1.0, w.x)


@inline
def _load_delays(w: Engine) -> bool:
    """Set the delay of each lane's event, and say whether any is not zero."""
    delay = w.shift.delay
    for k in range(len(delay)):
        delay[k] = 0.0
    delayed = False
    for lane in range(LANES):
        event = w.next_event[lane]
        if event >= 0:
            for k in range(1, components(w)):
                delay[k, lane] = w.queue[lane, event, TIMING + k]
                delayed |= delay[k, lane] != 0.0
        elif event != NO_EVENT:
            for k in range(1, len(delay)):
                delay[k, lane] = w.constants[w.model.thresholds[FIRST_THRESHOLD - event, k], lane]
                delayed |= delay[k, lane] != 0.0
    return delayed


@helper
def refresh(w: Engine) -> None:
    """Recompute what depends only on the directions, covariates and thresholds."""
    generated(w.model.setup, w.x, w.x, w.constants, w.constants)
    w.valid[BASE_VALID] = w.valid[MATRIX_VALID] = 0


@helper
def _shift(w: Engine, sign: float, out: Rows) -> None:
    """out = x + d f(x + d f(x) / 2), for d = sign * delay."""
    model = w.model
    x = w.x
    delay = w.shift.delay
    rhs = w.shift.rhs
    midpoint = w.shift.midpoint
    size = spread(0.0)
    for k in range(len(delay)):
        size += abs(delay[k])
    update_transit(w, spread(0.0))
    if model.guard_count and not some(w.lane[CROSSED] > 0.0):
        _set_guards(w)
    generated(model.rhs, x, x, w.constants, rhs)
    for i in range(model.count[2]):
        midpoint[i] = x[i] + 0.5 * sign * total(model.shift, i, delay, rhs)
    generated(model.rhs, midpoint, x, w.constants, rhs)
    for i in range(model.count[2]):
        out[i] = where(size > 0.0, x[i] + sign * total(model.shift, i, delay, rhs), x[i])


@helper
def _set_guards(w: Engine) -> None:
    """Set each guard's flag to what its test now gives: in turn, since one test may be inside the next."""
    model = w.model
    for k in range(model.guard_count):
        generated(model.guards, w.x, w.x, w.constants, w.guard)
        w.constants[guard_flag(model, k)] = w.guard[guard_row(model, k) + GUARD_HOLDS]


@helper
def _cross_guard(w: Engine) -> None:
    """Pass a change of guard. The delay solves gap = 0: each Newton step makes one more order of it exact."""
    model = w.model
    if len(model.shift.left):
        delay = w.shift.delay
        for k in range(len(delay)):
            delay[k] = 0.0
        for _ in range(SECOND_ORDER):
            _shift(w, 1.0, w.shift.shifted)
            generated(model.guards, w.shift.shifted, w.x, w.constants, w.guard)
            looking = w.lane[CROSSED] > 0.0  # for the first guard that has changed
            for guard in range(model.guard_count):
                row = guard_row(model, guard)
                speed = w.guard[row + GUARD_SPEED]
                unchanged = w.guard[row + GUARD_HOLDS] == w.constants[guard_flag(model, guard)]
                found = looking & ~unchanged & (abs(speed) > 0.0)
                for k in range(1, len(delay)):
                    delay[k] -= where(found, w.guard[row + GUARD_GAP + k] / speed, 0.0)
                looking = looking & ~found
        _shift(w, 1.0, w.x)
        _set_guards(w)
        _shift(w, -1.0, w.x)
    w.lane[CROSSED] = 0.0
