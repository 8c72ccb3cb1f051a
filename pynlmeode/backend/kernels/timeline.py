"""Travel to a record's time through the events on the way: lagged and repeated doses, infusion ends and switches.

An event whose time depends on a parameter happens at T + d, where d is a jet with no value. The state is moved on
by d, the event happens, and the state is moved back by d under the new dynamics. As d^3 = 0, one midpoint step does
each move exactly, which gives the jumps in the first and second derivatives.
"""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import (
    CROSSED,
    EFFORT,
    FAILURE,
    MARK,
    NOW_ROW,
    STOP,
    TARGET,
    TIME,
    Engine,
    running,
    total,
)
from pynlmeode.backend.kernels.queue import TIMING, WHEN, components, due, happen
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES, some, spread, where
from pynlmeode.backend.native.structs import Rows, generated, invoke

NOTHING = -1  # Engine.cursor, after the records' cursors: a queue position, this, or -2 - k for threshold k


@Kernel
def travel(w: Engine, order: int) -> int:
    """Take each lane to its target. An event that falls on the target happens before it."""
    model, lane = w.model, w.lane
    lane[EFFORT], lane[MARK] = 0.0, math.nan
    while True:
        events = 0
        for i in range(LANES):
            events += _next_event(w, i)
        while some(running(w)):
            if model.clock >= 0:
                w.x[model.clock] = lane[TIME]
            if model.guard_count:
                _set_guards(w)
            invoke(w.advance, w, order)
            if some(lane[CROSSED] > 0.0):
                _cross(w)
        if not events:
            return 0
        lane[EFFORT] = 0.0
        _carry_out(w)
        if w.skip:
            invoke(w.skip, w, 0)


@helper
def _next_event(w: Engine, lane: int) -> int:
    """Set the lane's stop, and say whether an event waits there."""
    model, target = w.model, w.lane[TARGET, lane]
    soonest, which = math.inf, NOTHING
    for k in range(len(model.thresholds)):
        when = w.constants[model.thresholds[k, 0], lane]
        if when < soonest and not w.constants[model.first_flag + k, lane]:
            soonest, which = when, -2 - k
    for at in range(w.pending[lane]):
        if w.queue[lane, at, WHEN] < soonest:
            soonest, which = w.queue[lane, at, WHEN], at
    if w.lane[FAILURE, lane] or not due(soonest, target):
        which = NOTHING
    w.cursor[LANES + lane] = which
    w.lane[STOP, lane] = target if which == NOTHING else min(soonest, target)
    return int(which != NOTHING)


@helper
def _carry_out(w: Engine) -> None:
    model, moving, switched = w.model, False, False
    if model.timed:
        w.constants[NOW_ROW] = w.lane[TIME]
        refresh(w)
    if len(model.shift.left):
        for k in range(len(w.delay)):
            w.delay[k] = 0.0
        for lane in range(LANES):
            which = w.cursor[LANES + lane]
            for k in range(1, components(w) if which >= 0 else len(w.delay) if which < NOTHING else 0):
                if which >= 0:
                    w.delay[k, lane] = w.queue[lane, which, TIMING + k]
                else:
                    w.delay[k, lane] = w.constants[model.thresholds[-2 - which, k], lane]
                moving |= w.delay[k, lane] != 0.0
    if moving:
        _shift(w, 1.0, w.x)
    for lane in range(LANES):
        which = w.cursor[LANES + lane]
        if which >= 0:
            happen(w, lane, which)
        elif which != NOTHING:
            w.constants[model.first_flag - 2 - which, lane] = 1.0
            switched = True
    if switched:
        refresh(w)
    if moving:
        _shift(w, -1.0, w.x)


@helper
def refresh(w: Engine) -> None:
    """Recompute what depends only on the directions, covariates and thresholds."""
    generated(w.model.setup, w.x, w.x, w.constants, w.constants)
    w.levels[0] = w.levels[2] = 0


@helper
def _shift(w: Engine, sign: float, out: Rows) -> None:
    """out = x + d f(x + d f(x) / 2), for d = sign * delay."""
    model, x, slope, middle = w.model, w.x, w.work[0], w.work[1]
    size = spread(0.0)
    for k in range(len(w.delay)):
        size += abs(w.delay[k])
    if model.guard_count and not some(w.lane[CROSSED] > 0.0):
        _set_guards(w)
    generated(model.slopes, x, x, w.constants, slope)
    for i in range(model.count[2]):
        middle[i] = x[i] + 0.5 * sign * total(model.shift, i, w.delay, slope)
    generated(model.slopes, middle, x, w.constants, slope)
    for i in range(model.count[2]):
        out[i] = where(size > 0.0, x[i] + sign * total(model.shift, i, w.delay, slope), x[i])


@helper
def _set_guards(w: Engine) -> None:
    model, first = w.model, w.model.first_flag + len(w.model.thresholds)
    for k in range(model.guard_count):  # in turn, since one may be inside the next
        generated(model.guards, w.x, w.x, w.constants, w.guard)
        w.constants[first + k] = w.guard[k * (2 + len(w.delay))]


@helper
def _cross(w: Engine) -> None:
    """Pass a change of guard g. The jet of its time solves g = 0: each Newton step makes one more order exact."""
    model, first, width = w.model, w.model.first_flag + len(w.model.thresholds), 2 + len(w.delay)
    if len(model.shift.left):
        for k in range(len(w.delay)):
            w.delay[k] = 0.0
        for _ in range(2):
            _shift(w, 1.0, w.work[2])
            generated(model.guards, w.work[2], w.x, w.constants, w.guard)
            looking = w.lane[CROSSED] > 0.0
            for g in range(model.guard_count):
                speed = w.guard[g * width + 1]
                found = looking & ~(w.guard[g * width] == w.constants[first + g]) & (abs(speed) > 0.0)
                for k in range(1, len(w.delay)):
                    w.delay[k] -= where(found, w.guard[g * width + 2 + k] / speed, 0.0)
                looking = looking & ~found
        _shift(w, 1.0, w.x)
        _set_guards(w)
        _shift(w, -1.0, w.x)
    w.lane[CROSSED] = 0.0
