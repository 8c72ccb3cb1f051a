"""Each lane's pending events: doses waiting to enter, and infusions waiting to end. The rules are NONMEM's."""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import (
    ANY_STATE,
    BAD_DOSE,
    BAD_RATE,
    DURATION,
    FAILURE,
    FRACTION,
    FRACTION_PER_DURATION,
    FRACTION_PER_RATE,
    HISTORY_AMOUNT,
    HISTORY_DOSED,
    HISTORY_ELAPSED,
    HISTORY_GIVEN,
    LAG,
    MODELLED_RATE,
    PER_RATE,
    QUEUE_FULL,
    RATE,
    TARGET,
    TIME,
    TRANSIT_COUNT,
    TRANSIT_RATE,
    TRANSIT_SCALE,
    UNIT,
    Engine,
)
from pynlmeode.backend.kernels.stiffness import begin_trial
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.lanes import LANES
from pynlmeode.backend.native.structs import Floats

# The fields of an event.
WHEN = 0
RECORD = 1  # the dose's
ENDS = 2  # 1 for the end of an infusion or of a transit, and 0 for a dose that is to enter
GIVEN = 3  # how many of the record's doses have entered
LEFT = 4  # how many more follow this one
FIRST = 5  # the time at which the first of them entered
TIMING = 6  # from here: the jet of the event's time (only its derivatives count), and then that of an infusion's rate

# In place of a rate, a dose in transit keeps the jets of c, n and k; see kernels/transit.py.
STORED_SCALE, STORED_COUNT, STORED_RATE = range(1, 4)
TRANSIT_TAIL = 36.0  # a transit is over when less than exp(-36), or 2e-16, of its dose has yet to arrive

TIME_ROUNDING = 2e-15  # the relative error of a time that is a sum of a few others


@inline
def due(when: float, time: float) -> bool:
    """Whether an event has come. One that rounding alone puts later, like 3 * 0.1 against 0.3, has."""
    return when <= time + TIME_ROUNDING * abs(time)


@inline
def dose_property(w: Engine, lane: int, record: int, which: int, component: int) -> float:
    """One component of the present jet of F, the lag or another property of the state that the record doses."""
    return w.constants[w.model.dosing[w.records.state[record], which, component], lane]


@inline
def components(w: Engine) -> int:
    """How many jet components dose properties have: 1 if none of them is estimated."""
    return len(w.model.dosing[0, 0])


@inline
def stored(w: Engine, jet: int, component: int) -> int:
    """The field of an event that holds a component of one of its jets."""
    return TIMING + jet * components(w) + component


@inline
def in_transit(w: Engine, record: int) -> bool:
    """Whether the record's dose passes through transit compartments."""
    return w.model.in_transit[w.records.state[record]] != 0


@helper
def _push(w: Engine, lane: int, record: int, when: float, ends: float) -> int:
    """Add an event, and give its position. If there is no room the lane fails, and the last event is written over."""
    at = min(w.pending[lane], len(w.queue[lane]) - 1)
    if at < w.pending[lane]:
        w.lane[FAILURE, lane] = QUEUE_FULL
    w.pending[lane] = at + 1
    event = w.queue[lane, at]
    event[WHEN] = event[FIRST] = when
    event[RECORD] = record
    event[ENDS] = ends
    event[GIVEN] = event[LEFT] = 0.0
    for k in range(components(w)):
        event[TIMING + k] = dose_property(w, lane, record, LAG, k)
    return at


@helper
def queue_dose(w: Engine, lane: int, record: int, time: float, repeats: int) -> None:
    """Queue the record's dose, given at ``time``. Its lag is read now, and serves its repeats too."""
    lag = dose_property(w, lane, record, LAG, 0)
    if not 0.0 <= lag < math.inf:
        w.lane[FAILURE, lane] = BAD_DOSE
    at = _push(w, lane, record, time + lag, 0.0)
    w.queue[lane, at, LEFT] = repeats


@helper
def infusion(w: Engine, record: int) -> tuple[float, int, float, int]:
    """The duration and the rate, each as a factor and a dose property. F changes the one that is not given."""
    amount = w.records.amount[record]
    rate = w.records.rate[record]
    if w.records.duration[record] > 0.0:
        return w.records.duration[record], UNIT, rate, FRACTION
    if rate > 0.0:
        return amount / rate, FRACTION, rate, UNIT
    if rate == MODELLED_RATE:
        return amount, FRACTION_PER_RATE, 1.0, RATE
    return 1.0, DURATION, amount, FRACTION_PER_DURATION


@helper
def begin_infusion(w: Engine, lane: int, record: int, time: float, entry: int) -> None:
    """Start an infusion at ``time``, whose jet is that of the event at ``entry``, or of the lag if that is -1."""
    duration_factor, duration_property, rate_factor, rate_property = infusion(w, record)
    duration = duration_factor * dose_property(w, lane, record, duration_property, 0)
    rate = rate_factor * dose_property(w, lane, record, rate_property, 0)
    if rate_property == RATE and not 0.0 < rate < math.inf:
        w.lane[FAILURE, lane] = BAD_RATE
    elif not (duration >= 0.0 and 0.0 <= rate < math.inf):
        w.lane[FAILURE, lane] = BAD_DOSE
    event = w.queue[lane, _push(w, lane, record, time + duration, 1.0)]
    width = components(w)
    for k in range(width):
        if entry >= 0:
            event[TIMING + k] = w.queue[lane, entry, TIMING + k]
        event[TIMING + k] += duration_factor * dose_property(w, lane, record, duration_property, k)
        event[TIMING + width + k] = rate_factor * dose_property(w, lane, record, rate_property, k)
    sum_inflows(w, lane)


@inline
def transit_duration(count: float, rate: float) -> float:
    """The time by which a dose has passed through ``count`` compartments with this rate constant.

    A gamma variable of shape a exceeds a + sqrt(2 a L) + L with probability below exp(-L) (Boucheron, Lugosi and
    Massart 2013, 2.4).
    """
    shape = count + 1.0
    return (shape + math.sqrt(2.0 * shape * TRANSIT_TAIL) + TRANSIT_TAIL) / rate


@helper
def begin_transit(w: Engine, lane: int, record: int, time: float) -> None:
    """Start a dose on its way at ``time``. It first stops the solver at its peak, so that no step can miss it."""
    fraction = dose_property(w, lane, record, FRACTION, 0)
    count = dose_property(w, lane, record, TRANSIT_COUNT, 0)
    rate = dose_property(w, lane, record, TRANSIT_RATE, 0)
    if not (0.0 <= fraction < math.inf and 0.0 <= count < math.inf and 0.0 < rate < math.inf):
        w.lane[FAILURE, lane] = BAD_DOSE
        return
    if fraction == 0.0:
        return
    when = time + count / rate
    if when <= w.lane[TIME, lane]:
        when = time + transit_duration(count, rate)
    event = w.queue[lane, _push(w, lane, record, when, 1.0)]
    event[FIRST] = time
    for k in range(components(w)):
        event[stored(w, STORED_SCALE, k)] = dose_property(w, lane, record, TRANSIT_SCALE, k)
        event[stored(w, STORED_COUNT, k)] = dose_property(w, lane, record, TRANSIT_COUNT, k)
        event[stored(w, STORED_RATE, k)] = dose_property(w, lane, record, TRANSIT_RATE, k)
    state = w.records.state[record]  # its tolerance is what it would be after a bolus
    w.peak[state, lane] = max(w.peak[state, lane], fraction * w.records.amount[record])


@helper
def note_dose(w: Engine, lane: int, record: int, ago: float) -> None:
    """Tell tad() and dose() of the record's dose: one that enters now if ``ago`` is 0, or else one given so long ago.

    The latter counts from the end of its lag, and only if no other dose has entered since.
    """
    model = w.model
    for h in range(len(model.histories)):
        history = model.histories[h]
        if history[HISTORY_DOSED] != ANY_STATE and history[HISTORY_DOSED] != w.records.state[record]:
            continue
        clock = history[HISTORY_ELAPSED]
        elapsed = max(ago - dose_property(w, lane, record, LAG, 0), 0.0)
        if w.x[history[HISTORY_GIVEN], lane] and elapsed > max(w.x[clock, lane], 0.0):
            continue
        w.x[history[HISTORY_GIVEN], lane] = 1.0
        w.x[history[HISTORY_AMOUNT], lane] = w.records.amount[record]
        w.x[clock, lane] = elapsed
        for k in range(1, len(model.event_slot)):
            row = model.event_slot[k, clock]
            if row >= 0:
                follows_lag = ago > 0.0 and k < components(w)
                w.x[row, lane] = -dose_property(w, lane, record, LAG, k) if follows_lag else 0.0


@Kernel
def reread_rates(w: Engine, unused: int) -> int:
    """Give each running infusion with a modelled rate the rate of the record that its lane now approaches.

    NONMEM's rate parameters "act continuously": an interval takes them from the record that ends it.
    """
    for lane in range(LANES):
        if w.lane[FAILURE, lane] or not w.lane[TIME, lane] < w.lane[TARGET, lane]:
            continue
        for at in range(w.pending[lane]):
            event = w.queue[lane, at]
            if event[ENDS] and w.records.rate[int(event[RECORD])] == MODELLED_RATE:
                _change_rate(w, lane, event)
        sum_inflows(w, lane)
    return 0


@helper
def _change_rate(w: Engine, lane: int, event: Floats) -> None:
    """Move an infusion's end so that it delivers the same amount: time left * old rate / new rate, in jets."""
    record = int(event[RECORD])
    width = components(w)
    changed = False
    for k in range(width):
        changed |= event[TIMING + width + k] != dose_property(w, lane, record, RATE, k)
    if not changed:  # the end then stays exactly where it is
        return
    if not 0.0 < dose_property(w, lane, record, RATE, 0) < math.inf:
        w.lane[FAILURE, lane] = BAD_RATE
        return
    product = w.model.dose_product
    now = w.lane[TIME, lane]
    event[TIMING] = event[WHEN] - now
    for k in range(width):
        w.amount_left[k] = 0.0
        for term in range(product.start[k], product.start[k + 1]):
            w.amount_left[k] += event[TIMING + product.left[term]] * event[TIMING + width + product.right[term]]
    for k in range(width):
        event[TIMING + k] = 0.0
        for term in range(product.start[k], product.start[k + 1]):
            per_rate = dose_property(w, lane, record, PER_RATE, product.right[term])
            event[TIMING + k] += w.amount_left[product.left[term]] * per_rate
        event[TIMING + width + k] = dose_property(w, lane, record, RATE, k)
    event[WHEN] = now + event[TIMING]


@helper
def sum_inflows(w: Engine, lane: int) -> None:
    """Add up the running infusions afresh, so that none leaves a rounding error behind when it ends."""
    model = w.model
    width = components(w)
    for i in range(model.count[2], len(w.x) - 1):
        w.x[i, lane] = 0.0
    for at in range(w.pending[lane]):
        event = w.queue[lane, at]
        if event[ENDS] and not in_transit(w, int(event[RECORD])):
            state = w.records.state[int(event[RECORD])]
            for k in range(width):
                if model.inflow[k, state] >= 0:
                    w.x[model.inflow[k, state], lane] += event[TIMING + width + k]


@helper
def happen(w: Engine, lane: int, at: int) -> None:
    """Carry out an event, and then queue its repeat or remove it. F and the duration are read as the dose enters."""
    event = w.queue[lane, at]
    record = int(event[RECORD])
    ends = event[ENDS]
    if not ends:
        note_dose(w, lane, record, 0.0)
        begin_trial(w, lane)
        if in_transit(w, record):
            begin_transit(w, lane, record, event[WHEN])
        elif w.records.rate[record] != 0.0:
            begin_infusion(w, lane, record, event[WHEN], at)
        else:
            _give_bolus(w, lane, record)
    elif in_transit(w, record):
        duration = transit_duration(event[stored(w, STORED_COUNT, 0)], event[stored(w, STORED_RATE, 0)])
        if not due(event[FIRST] + duration, event[WHEN]):  # this was its peak
            event[WHEN] = event[FIRST] + duration
            return
    if event[LEFT] > 0.0:
        event[LEFT] -= 1.0
        event[GIVEN] += 1.0
        event[WHEN] = event[FIRST] + event[GIVEN] * w.records.interval[record]
        return
    w.pending[lane] -= 1
    last = w.queue[lane, w.pending[lane]]
    for k in range(len(event)):
        event[k] = last[k]
    if ends:
        sum_inflows(w, lane)


@inline
def _give_bolus(w: Engine, lane: int, record: int) -> None:
    if not 0.0 <= dose_property(w, lane, record, FRACTION, 0) < math.inf:
        w.lane[FAILURE, lane] = BAD_DOSE
    for k in range(components(w)):
        row = w.model.event_slot[k, w.records.state[record]]
        if row >= 0:
            w.x[row, lane] += w.records.amount[record] * dose_property(w, lane, record, FRACTION, k)
