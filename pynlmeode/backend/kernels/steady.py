"""Steady state: the fixed point of one dosing cycle, x = F(x), with its sensitivities.

Newton's step x += inv(I - M) (F(x) - x), M = dF/dx, is applied to every jet component with the same M. Once the
values are right, each further step makes one more order right. A linear system therefore needs one cycle an order.

With a constant infusion, or with no input but the model's own, any length of time serves as the cycle.
"""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.control import worse
from pynlmeode.backend.kernels.dense import factor, solve
from pynlmeode.backend.kernels.engine import (
    FAILURE,
    FRACTION,
    HUGE,
    LAG,
    MATRIX_VALID,
    NO_STEADY_STATE,
    SECOND_ORDER,
    STIFFNESS,
    STOP,
    TARGET,
    TIME,
    TRANSIT_COUNT,
    TRANSIT_RATE,
    TRIAL_LEFT,
    Engine,
    SteadyState,
    copy,
    no_lanes,
)
from pynlmeode.backend.kernels.queue import (
    WHEN,
    begin_infusion,
    begin_transit,
    dose_property,
    due,
    in_transit,
    infusion,
    note_dose,
    queue_dose,
    sum_inflows,
    transit_duration,
)
from pynlmeode.backend.kernels.tolerance import forget_history, set_tolerance
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES, Lanes, Mask, larger, some, spread, where
from pynlmeode.backend.native.structs import invoke

ADDS = 2.0  # the SS that adds the steady state to what is there
MAX_ITERATIONS = 100
LEAST_LOSS = 1e-12  # a state that loses less than this share in a cycle has no steady state that rounding can find
MAX_IDLE = 5  # cycles in a row that change no state, where Newton's method cannot help, before the search gives up
STALE_CHANGE = 0.01  # M is found again after a state has changed by more than this share
NOISY_STEP = 100.0  # in tolerances: below it, the integrator's own error may keep Newton's steps from shrinking

# The perturbation of a state, for M by forward differences.
RELATIVE_NUDGE = 1e-5  # of its values at the two ends of the cycle
PEAK_NUDGE = 1e-9  # of its magnitude within the cycle
EMPTY_NUDGE = 1e-100  # if it is zero throughout


@Kernel
def steady_state(w: SteadyState, unused: int) -> int:
    """For lanes at a steady-state record, add what endless earlier doses have left: amounts, and events to come."""
    main = w.main
    cycles = w.cycles
    model = main.model
    records = main.records
    for lane in range(LANES):
        record = cycles.record[lane] = main.record[lane]
        wanted = record >= 0 and records.steady[record] > 0 and not main.lane[FAILURE, lane]
        w.kind[0, lane] = records.steady[record] if wanted else 0.0
        w.period[0, lane] = _period(main, lane, record) if wanted else 0.0
    chosen = w.period[0] > 0.0
    cycles.lane[FAILURE] = cycles.lane[TRIAL_LEFT] = 0.0
    cycles.lane[STIFFNESS] = main.lane[STIFFNESS]
    for i in range(len(w.guess)):
        w.guess[i] = main.constants[model.initial[i]]
    found = _solve_linear(w, chosen) if model.linear else _solve_nonlinear(w, chosen)

    failure = where(found | (cycles.lane[FAILURE] > 0.0), cycles.lane[FAILURE], NO_STEADY_STATE)
    main.lane[FAILURE] = where(chosen, failure, main.lane[FAILURE])
    adds = w.kind[0] == ADDS
    for i in range(model.count[2]):
        if model.settles[model.owner[i]]:
            main.x[i] = where(chosen, w.guess[i] + where(adds, main.x[i], 0.0), main.x[i])
    for lane in range(LANES):
        record = main.record[lane]
        if w.period[0, lane] and records.interval[record] and not main.lane[FAILURE, lane]:
            _queue_earlier_doses(main, lane, record, records.time[record])
    return 0


@helper
def _period(w: Engine, lane: int, record: int) -> float:
    """The length of a cycle: II, or else a time in which the states change noticeably, whatever its unit."""
    for time in (w.records.interval[record], w.records.span, w.constants[w.model.residence, lane]):
        if 0.0 < time < math.inf:
            return time
    return 1.0


@helper
def _queue_earlier_doses(w: Engine, lane: int, record: int, time: float) -> None:
    """Queue the doses before ``time`` that have yet to enter, or are still arriving; and note the last to enter."""
    lag = dose_property(w, lane, record, LAG, 0)
    duration = 0.0
    if in_transit(w, record):
        count = dose_property(w, lane, record, TRANSIT_COUNT, 0)
        duration = transit_duration(count, dose_property(w, lane, record, TRANSIT_RATE, 0))
        if not dose_property(w, lane, record, FRACTION, 0):  # nothing would be queued, however long it lasts
            duration = 0.0
    elif w.records.rate[record] != 0.0:
        duration_factor, duration_property, _, _ = infusion(w, record)
        duration = duration_factor * dose_property(w, lane, record, duration_property, 0)
    ago = w.records.interval[record]
    while not (w.lane[FAILURE, lane] or due(lag + duration, ago)):
        if not due(lag, ago):
            queue_dose(w, lane, record, time - ago, 0)
        elif in_transit(w, record):
            begin_transit(w, lane, record, time - ago + lag)
        else:
            begin_infusion(w, lane, record, time - ago + lag, -1)
        ago += w.records.interval[record]
    ago = w.records.interval[record]
    while not (w.lane[FAILURE, lane] or due(lag, ago)):
        ago += w.records.interval[record]
    note_dose(w, lane, record, ago)


@helper
def _cycle(w: SteadyState, active: Mask, order: int, state: int, nudge: Lanes) -> None:
    """Run one cycle from the guess, with ``nudge`` added to one state. The result is in ``w.cycles.x``."""
    cycles = w.cycles
    records = cycles.records
    copy(w.guess, cycles.x)
    cycles.x[state] += nudge
    cycles.lane[TIME] = 0.0
    cycles.lane[TARGET] = where(active, w.period[0], 0.0)
    forget_history(cycles, ~no_lanes())
    for lane in range(LANES):
        cycles.pending[lane] = 0
        if not cycles.lane[TARGET, lane]:
            continue
        record = cycles.record[lane]
        if records.interval[record]:
            _queue_earlier_doses(cycles, lane, record, 0.0)
            queue_dose(cycles, lane, record, 0.0, 0)
        elif records.rate[record]:  # a constant infusion
            begin_infusion(cycles, lane, record, 0.0, -1)
            cycles.queue[lane, 0, WHEN] = math.inf
        sum_inflows(cycles, lane)
    invoke(cycles.travel, cycles, order)


@helper
def _linearise(w: SteadyState, active: Mask) -> None:
    """Factor I - M in the active lanes. A state that only accumulates has a row and a column of I."""
    model = w.main.model
    n = model.states
    for j in range(n):
        w.magnitude[j] = larger(larger(w.cycles.peak[j], w.cycles.size[j]), larger(abs(w.image[j]), abs(w.guess[j])))
    for j in range(n):
        for i in range(n):
            w.new_matrix[i * n + j] = i == j
        if not model.settles[j]:
            continue
        if model.linear:
            _subtract_free_decay(w, active, j)
        else:
            _subtract_differences(w, active, j)
    factor(w.new_matrix, n)
    for k in range(n * n):
        w.matrix[k] = where(active, w.new_matrix[k], w.matrix[k])


@helper
def _subtract_free_decay(w: SteadyState, active: Mask, j: int) -> None:
    """Subtract column j of a linear system's M: what one cycle without input leaves of a unit amount in state j."""
    cycles = w.cycles
    model = cycles.model
    for i in range(len(cycles.x)):
        cycles.x[i] = i == j
    cycles.lane[TIME] = 0.0
    cycles.lane[STOP] = where(active, w.period[0], 0.0)
    invoke(cycles.advance, cycles, 0)
    for i in range(model.states):
        if model.settles[i]:
            w.new_matrix[i * model.states + j] -= cycles.x[i]


@helper
def _subtract_differences(w: SteadyState, active: Mask, j: int) -> None:
    """Subtract column j of M, by forward differences."""
    model = w.main.model
    empty = w.magnitude[j] == 0.0
    nudge = RELATIVE_NUDGE * (abs(w.image[j]) + abs(w.guess[j])) + PEAK_NUDGE * w.magnitude[j]
    nudge = where(empty, EMPTY_NUDGE, nudge)
    _cycle(w, active, SECOND_ORDER, j, nudge)
    for i in range(model.states):
        if model.settles[i]:
            lost_in_rounding = empty & (w.magnitude[i] > 0.0)
            w.new_matrix[i * model.states + j] -= where(lost_in_rounding, 0.0, (w.cycles.x[i] - w.image[i]) / nudge)


@helper
def _converging(w: SteadyState, active: Mask) -> Mask:
    """The active lanes where repeated cycles converge: there the pivots of I - M are positive."""
    n = w.main.model.states
    for i in range(n):
        reciprocal = w.matrix[i * n + i]
        active = active & (reciprocal > 0.0) & (reciprocal < 1.0 / LEAST_LOSS)
    return active


@helper
def _unchanged(w: SteadyState) -> Mask:
    """The lanes where the cycle has changed no state by more than rtol of itself.

    So it is where the input exceeds what can be eliminated: Newton's steps lead to amounts that dwarf a dose.
    """
    model = w.main.model
    unchanged = ~no_lanes()
    for i in range(model.states):
        if model.settles[i]:
            unchanged = unchanged & (abs(w.image[i] - w.guess[i]) <= w.cycles.rtol * abs(w.guess[i]))
    return unchanged


@helper
def _newton(w: SteadyState, first: int, end: int) -> None:
    """For the jet components from ``first`` up to ``end``, replace the image by the guess after Newton's step."""
    model = w.main.model
    step = w.newton_step
    for component in range(first, end):
        slot = model.slot[component]
        for j in range(model.states):
            step[j] = 0.0
            if slot[j] >= 0 and model.settles[j]:
                step[j] = w.image[slot[j]] - w.guess[slot[j]]
        solve(w.matrix, model.states, step)
        for j in range(model.states):
            if slot[j] >= 0:
                w.image[slot[j]] = w.guess[slot[j]] + step[j]


@helper
def _solve_linear(w: SteadyState, active: Mask) -> Mask:
    """Leave the steady state in the guess, and give the lanes that have one."""
    cycles = w.cycles
    model = cycles.model
    if not cycles.valid[MATRIX_VALID]:
        w.factored[0] = 0.0
        cycles.valid[MATRIX_VALID] = 1
    stale = active & ~(w.period[0] == w.factored[0])
    if some(stale):
        w.factored[0] = where(stale, w.period[0], w.factored[0])
        _linearise(w, stale)
    active = _converging(w, active)
    first_component = 0
    first_row = 0
    for order in range(SECOND_ORDER + 1):
        end_component = (1, 1 + model.directions, len(model.slot))[order]
        if end_component > first_component:
            _cycle(w, active, order, 0, spread(0.0))
            copy(cycles.x, w.image)
            _newton(w, first_component, end_component)
            for i in range(first_row, model.count[order]):
                w.guess[i] = w.image[i]
        first_component = end_component
        first_row = model.count[order]
    return active


@helper
def _solve_nonlinear(w: SteadyState, active: Mask) -> Mask:
    """Leave the steady state in the guess, and give the lanes where it was found."""
    cycles = w.cycles
    model = cycles.model
    found = no_lanes()
    stable = no_lanes()
    # Changes are in units of the tolerance: the largest among the states, and among all rows.
    state_change = spread(HUGE)
    last_change = spread(HUGE)
    idle_cycles = spread(0.0)
    for iteration in range(MAX_ITERATIONS):
        _cycle(w, active, SECOND_ORDER, 0, spread(0.0))
        copy(cycles.x, w.image)
        set_tolerance(cycles, w.guess, cycles.model.count[2])
        copy(cycles.control.tolerance, w.tolerance)
        stale = active & (~stable | (state_change * cycles.rtol > STALE_CHANGE))
        if iteration > 0 and some(stale):
            _linearise(w, stale)
            stable = (stable & ~stale) | _converging(w, stale)
        idle_cycles = where(~stable & _unchanged(w), idle_cycles + 1.0, 0.0)
        copy(w.image, cycles.x)
        _newton(w, 0, len(model.slot))

        # Where Newton's step is unsafe, or would carry a state through zero, the cycle itself is the step.
        trusted = stable
        for i in range(model.states):
            if model.settles[i]:
                same_sign = w.image[i] * cycles.x[i] >= 0.0
                trusted = trusted & (same_sign | (abs(w.image[i] - cycles.x[i]) <= w.tolerance[i]))
        change = spread(0.0)
        for i in range(model.count[2]):
            if model.settles[model.owner[i]]:
                better = where(trusted, w.image[i], cycles.x[i])
                change = worse(change, (better - w.guess[i]) / w.tolerance[i])
                w.guess[i] = where(active, better, w.guess[i])
            if i == model.states - 1:
                state_change = change

        stalled = (change < NOISY_STEP) & (change > 0.5 * last_change)
        found = found | (active & trusted & ((change < 1.0) | stalled))
        active = active & ~found & (cycles.lane[FAILURE] == 0.0) & (idle_cycles < MAX_IDLE)
        last_change = change
        if not some(active):
            break
    return found
