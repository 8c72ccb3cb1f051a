"""Each lane's pending events: doses waiting to enter, and infusions waiting to end. The rules are NONMEM's."""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import (
    BAD_DOSE,
    DURATION,
    FAILURE,
    FRACTION,
    FRACTION_PER_DURATION,
    FRACTION_PER_RATE,
    LAG,
    QUEUE_FULL,
    RATE,
    UNIT,
    Engine,
)
from pynlmeode.backend.native.jit import helper, inline

# The fields of an event. From TIMING come the jet of its time, and then that of an infusion's rate.
WHEN, RECORD, ENDS, GIVEN, LEFT, FIRST, TIMING = range(7)


@inline
def due(when: float, time: float) -> bool:
    """Whether an event has come. One that rounding alone puts later, like 3 * 0.1 against 0.3, has."""
    return when <= time + 2e-15 * abs(time)


@inline
def dose_property(w: Engine, lane: int, record: int, which: int, component: int) -> float:
    return w.constants[w.model.dosing[w.records.state[record], which, component], lane]


@inline
def components(w: Engine) -> int:
    """How many jet components dose properties have: 1 if none of them is estimated."""
    return len(w.model.dosing[0, 0])


@helper
def _push(w: Engine, lane: int, record: int, when: float, ends: float) -> int:
    """A new event's position. If there is no room the lane fails, and the last position is written over."""
    at = min(w.pending[lane], len(w.queue[lane]) - 1)
    if at < w.pending[lane]:
        w.lane[FAILURE, lane] = QUEUE_FULL
    w.pending[lane] = at + 1
    event = w.queue[lane, at]
    event[WHEN] = event[FIRST] = when
    event[RECORD], event[ENDS], event[GIVEN], event[LEFT] = record, ends, 0.0, 0.0
    for k in range(components(w)):
        event[TIMING + k] = dose_property(w, lane, record, LAG, k)
    return at


@helper
def schedule(w: Engine, lane: int, record: int, time: float, repeats: int) -> None:
    """Queue the record's dose, given at ``time``. Its lag is read now, and serves its repeats too."""
    lag = dose_property(w, lane, record, LAG, 0)
    if not 0.0 <= lag < math.inf:
        w.lane[FAILURE, lane] = BAD_DOSE
    w.queue[lane, _push(w, lane, record, time + lag, 0.0), LEFT] = repeats


@helper
def infusion(w: Engine, record: int) -> tuple[float, int, float, int]:
    """The duration and the rate, each as a factor and a dose property. F changes the one that is not given."""
    amount, rate = w.records.amount[record], w.records.rate[record]
    if w.records.duration[record] > 0.0:
        return w.records.duration[record], UNIT, rate, FRACTION
    if rate > 0.0:
        return amount / rate, FRACTION, rate, UNIT
    if rate == -1.0:
        return amount, FRACTION_PER_RATE, 1.0, RATE
    return 1.0, DURATION, amount, FRACTION_PER_DURATION


@helper
def begin_infusion(w: Engine, lane: int, record: int, time: float, entry: int) -> None:
    """Start an infusion at ``time``, whose jet is that of the event at ``entry``, or else of the lag."""
    length, length_property, flow, flow_property = infusion(w, record)
    duration = length * dose_property(w, lane, record, length_property, 0)
    if not (duration >= 0.0 and 0.0 <= flow * dose_property(w, lane, record, flow_property, 0) < math.inf):
        w.lane[FAILURE, lane] = BAD_DOSE
    event, width = w.queue[lane, _push(w, lane, record, time + duration, 1.0)], components(w)
    for k in range(width):
        if entry >= 0:
            event[TIMING + k] = w.queue[lane, entry, TIMING + k]
        event[TIMING + k] += length * dose_property(w, lane, record, length_property, k)
        event[TIMING + width + k] = flow * dose_property(w, lane, record, flow_property, k)
    sum_inflows(w, lane)


@helper
def sum_inflows(w: Engine, lane: int) -> None:
    """Add up the running infusions afresh, so that none leaves a rounding error behind when it ends."""
    model, width = w.model, components(w)
    for i in range(model.count[2], len(w.x) - 1):
        w.x[i, lane] = 0.0
    for at in range(w.pending[lane]):
        event = w.queue[lane, at]
        if event[ENDS]:
            state = w.records.state[int(event[RECORD])]
            for k in range(width):
                if model.inflow[k, state] >= 0:
                    w.x[model.inflow[k, state], lane] += event[TIMING + width + k]


@helper
def happen(w: Engine, lane: int, at: int) -> None:
    """Carry out an event. F and the duration are read now, as the dose enters."""
    event, records, slot = w.queue[lane, at], w.records, w.model.slot
    record, ends = int(event[RECORD]), event[ENDS]
    if not ends and records.rate[record] != 0.0:
        begin_infusion(w, lane, record, event[WHEN], at)
    elif not ends:
        if not 0.0 <= dose_property(w, lane, record, FRACTION, 0) < math.inf:
            w.lane[FAILURE, lane] = BAD_DOSE
        for k in range(components(w)):
            row = slot[k, records.state[record]]
            if row >= 0:
                w.x[row, lane] += records.amount[record] * dose_property(w, lane, record, FRACTION, k)
    if event[LEFT] > 0.0:
        event[LEFT] -= 1.0
        event[GIVEN] += 1.0
        event[WHEN] = event[FIRST] + event[GIVEN] * records.interval[record]
        return
    w.pending[lane] -= 1
    for k in range(len(event)):
        event[k] = w.queue[lane, w.pending[lane], k]
    if ends:
        sum_inflows(w, lane)
