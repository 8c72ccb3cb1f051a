"""Step-size control, shared by the integrators. Each lane has its own time and step.

The controller is the elementary one of Hairer, Norsett and Wanner (1993, II.4):

    next step = step * min(MAX_FACTOR, max(MIN_FACTOR, SAFETY * error^(-3/16)))

where the error is in units of the tolerance. Their exponent for a method of order 5 is -1/5; -3/16 is close to it,
and takes only square roots.
"""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import (
    AT_WORK,
    CEILING,
    CROSSED,
    EXCESS_STEPS,
    FAILURE,
    GUARD_GAP,
    GUARD_HOLDS,
    GUARD_SPEED,
    HUGE,
    INTERVAL,
    NOT_FINITE,
    SIZES_DUE,
    SIZES_OLD,
    SIZING,
    STEP,
    STEPS,
    STOP,
    TIME,
    TOO_MANY_STEPS,
    Engine,
    guard_flag,
    guard_row,
    no_lanes,
    running,
)
from pynlmeode.backend.kernels.tolerance import estimate_sizes, watch_for_regrowth
from pynlmeode.backend.native.jit import helper, inline
from pynlmeode.backend.native.lanes import Lanes, Mask, larger, smaller, some, spread, where
from pynlmeode.backend.native.structs import Rows, generated

SAFETY = 0.87  # aims at an error of about half the tolerance, so that few steps are rejected
MAX_FACTOR = 8.0
MIN_FACTOR = 0.1
STRETCH = 1.05  # a step may be this much longer, to end on the stop
LEAST_STEP = 1e-13  # as a share of the time: a few hundred times its rounding error

# An interval between two events may take MAX_STEPS, which its progress earns. A lane fails when it is PATIENCE steps
# behind, so one that is stuck, or would need far more, fails early.
MAX_STEPS = 10_000_000
PATIENCE = 50_000
IMPLICIT_STEP_COST = 5.0  # in explicit steps, about

# A pace may be infinite, as that of log(t) is at 0. So it cannot shorten a step below a share of the interval.
LEAST_WAVE_STEP = 0.1 / MAX_STEPS  # so short that a wave is never stepped over: the run fails instead
LEAST_PULSE_STEP = 1e-4
PULSE_HORIZON = 100.0  # among waves, pulses recur: the interval then counts as at most this many of a wave's steps

# The integrators pause when a lane has waited at its stop for so many steps, and another has so many more to take.
LONG_WAIT = 2.0
LONG_WAY = 6.0

EMPTYING = 0.1  # what is left of a state that a step would take just below zero
GUARD_PRECISION = 1e3  # a change of guard is located to within this many least steps
BLIND_RETREAT = 0.9  # the share of a step to go back, if Newton's method cannot say where a guard changed
LEAST_ADVANCE = 0.01  # the share of such a step to try next, at least


@inline
def least_step(w: Engine) -> Lanes:
    """The shortest step that moves the time by well more than its rounding error."""
    return LEAST_STEP * (abs(w.lane[TIME]) + abs(w.lane[STOP]))


@inline
def step_size(w: Engine, active: Mask) -> Lanes:
    """The next step; 0 in idle lanes. The last two before a stop are equal, so that neither is tiny."""
    lane = w.lane
    unsized = active & (lane[SIZING] == SIZES_DUE)
    if some(unsized):
        estimate_sizes(w, unsized)
    left = lane[STOP] - lane[TIME]
    h = smaller(lane[STEP], lane[CEILING])
    if w.model.pace:
        h = smaller(_paced_step(w), h)
    reaches = left <= smaller(STRETCH * h, lane[CEILING])
    h = where(left < 2.0 * h, 0.5 * left, h)
    return where(active, where(reaches, left, h), 0.0)


@inline
def waiting(w: Engine) -> Mask:
    """The lanes that have reached their stop, and have more to do."""
    return (w.lane[AT_WORK] > 0.0) & ~running(w)


@inline
def should_pause(w: Engine, active: Mask, waited: Lanes) -> bool:
    """Whether to let the lanes that have ``waited`` for so many steps move on, before the ``active`` ones arrive."""
    if not (w.may_pause and some(waited >= LONG_WAIT)):
        return False
    return some(active & (w.lane[STOP] - w.lane[TIME] > LONG_WAY * w.lane[STEP]))


@helper
def _paced_step(w: Engine) -> Lanes:
    """The longest step that passes over no wave or pulse in time. A pace that is NaN sets no limit."""
    pace = w.control.pace
    interval = w.lane[INTERVAL]
    generated(w.model.pace, w.x, w.x, w.constants, pace)
    h = spread(HUGE)
    for k in range(w.model.waves):
        h = smaller(larger(LEAST_WAVE_STEP * interval, 1.0 / pace[k]), h)
    least = LEAST_PULSE_STEP * smaller(PULSE_HORIZON * h, interval)
    for k in range(w.model.waves, len(pace)):
        h = smaller(larger(least, 1.0 / pace[k]), h)
    return larger(h, least_step(w))


@inline
def worse(error: Lanes, ratio: Lanes) -> Lanes:
    """The larger of ``error`` and the magnitude of ``ratio``, with NaN and infinity as HUGE."""
    return larger(error, smaller(spread(HUGE), where(ratio == ratio, abs(ratio), HUGE)))


@helper
def judge(w: Engine, active: Mask, h: Lanes, y: Rows, error: Lanes, implicit: bool) -> Mask:
    """Accept or reject a step from x to y, move the time, and choose the next step. Gives the lanes that accept.

    ``error`` is in units of the tolerance. The caller copies y to x.
    """
    lane = w.lane
    model = w.model
    time = lane[TIME]
    stop = lane[STOP]
    # At a point where the solution is not smooth, no step meets a relative tolerance: the least one is let through.
    least = least_step(w)
    is_least = h <= 2.0 * least
    accepted = active & ((error <= 1.0) | (is_least & (error < HUGE)))
    # Sizes only matter when they would have saved a step, so they are estimated again only after a rejection.
    lane[SIZING] = where(active & ~accepted & (lane[SIZING] == SIZES_OLD), SIZES_DUE, lane[SIZING])

    eighth_root = math.sqrt(math.sqrt(math.sqrt(error)))
    factor = larger(smaller(SAFETY / (eighth_root * math.sqrt(eighth_root)), MAX_FACTOR), MIN_FACTOR)
    wanted = larger(h * factor, least)
    cut_short = accepted & (h < 0.5 * lane[STEP])  # by a stop: that is no reason to shorten the next step
    wanted = where(cut_short, larger(lane[STEP], wanted), wanted)
    lane[STEP] = where(active, wanted, lane[STEP])
    lane[CEILING] = where(active, HUGE, lane[CEILING])

    if model.guard_count:
        accepted = _respect_guards(w, accepted, h, y, least)
    else:  # a state that has emptied stays positive, unless the step shows it to be negative beyond doubt
        for i in range(model.states):
            dips = (w.x[i] > 0.0) & (y[i] < 0.0) & (y[i] > -w.control.tolerance[i])
            y[i] = where(dips, EMPTYING * w.x[i], y[i])
    lane[TIME] = where(accepted, where(h >= stop - time, stop, time + h), time)
    for i in range(model.states):
        w.peak[i] = where(accepted, larger(w.peak[i], abs(y[i])), w.peak[i])

    tried = where(active, 1.0, 0.0)
    earned = where(accepted, MAX_STEPS * (lane[TIME] - time) / lane[INTERVAL], 0.0)
    lane[STEPS] += tried
    lane[EXCESS_STEPS] = larger(lane[EXCESS_STEPS] + tried - earned, 0.0)
    w.run_steps[0] += tried * (IMPLICIT_STEP_COST if implicit else 1.0)
    exhausted = (lane[EXCESS_STEPS] > PATIENCE) | (w.run_steps[0] > w.step_limit)
    lane[FAILURE] = where(active & exhausted, TOO_MANY_STEPS, lane[FAILURE])
    lane[FAILURE] = where(active & is_least & (error >= HUGE), NOT_FINITE, lane[FAILURE])
    if len(model.loop_states):
        watch_for_regrowth(w, accepted, y, implicit)
    return accepted


@helper
def _respect_guards(w: Engine, accepted: Mask, h: Lanes, y: Rows, least: Lanes) -> Mask:
    """Reject steps that go well past a change of guard, and aim the next just beyond it by Newton's method."""
    model = w.model
    lane = w.lane
    before = w.control.guard_before
    after = w.guard
    generated(model.guards, w.x, w.x, w.constants, before)
    generated(model.guards, y, w.x, w.constants, after)
    overshoot = spread(-1.0)  # the time since the first change; negative if there was none
    grazed = no_lanes()
    for k in range(model.guard_count):
        row = guard_row(model, k)
        unchanged = after[row + GUARD_HOLDS] == w.constants[guard_flag(model, k)]
        # By the tangents at the step's two ends: the time until the gap closes, and the time since it was closed.
        until = -before[row + GUARD_GAP] / before[row + GUARD_SPEED]
        since = after[row + GUARD_GAP] / after[row + GUARD_SPEED]
        # If the tangents meet beyond zero, the test may have changed and changed back.
        grazed = grazed | (unchanged & (until > 0.0) & (since > 0.0) & (until + since < h))
        since = where((since >= 0.0) & (since < h), since, BLIND_RETREAT * h)
        overshoot = where(unchanged, overshoot, larger(overshoot, since))

    precision = GUARD_PRECISION * least
    can_shorten = h > 2.0 * precision
    crossed = accepted & (overshoot >= 0.0)
    overshot = crossed & (overshoot > precision) & can_shorten
    grazed = accepted & grazed & can_shorten
    lane[CEILING] = where(overshot, larger(h - overshoot, LEAST_ADVANCE * h) + 0.5 * precision, lane[CEILING])
    lane[CEILING] = where(grazed, smaller(0.5 * h, lane[CEILING]), lane[CEILING])
    accepted = accepted & ~overshot & ~grazed
    lane[CROSSED] = where(crossed & accepted, 1.0, lane[CROSSED])
    return accepted
