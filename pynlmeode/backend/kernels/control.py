"""Step-size control, shared by the integrators. Each lane has its own time and step."""

from __future__ import annotations

from pynlmeode.backend.kernels.engine import (
    CEILING,
    CROSSED,
    EFFORT,
    FAILURE,
    NOT_FINITE,
    STEP,
    STOP,
    TIME,
    TOO_MANY_STEPS,
    Engine,
)
from pynlmeode.backend.native.jit import helper, inline
from pynlmeode.backend.native.lanes import Lanes, Mask, larger, root, smaller, spread, where
from pynlmeode.backend.native.structs import Rows, generated

MAX_STEPS = 50_000  # between two events
HUGE = 1e300


@inline
def step_size(w: Engine, active: Mask) -> Lanes:
    """Equal steps that end on the stop; 0 in idle lanes."""
    left, h = w.lane[STOP] - w.lane[TIME], smaller(w.lane[STEP], w.lane[CEILING])
    if w.model.pace:
        generated(w.model.pace, w.x, w.x, w.constants, w.pace)
        for k in range(len(w.pace)):
            h = smaller(larger(1e-4 * left, 1.0 / w.pace[k]), h)
    whole = left <= smaller(1.05 * h, w.lane[CEILING])
    return where(active, where(whole, left, where(left < 2.0 * h, 0.5 * left, h)), 0.0)


@helper
def set_scale(w: Engine, y: Rows, count: int) -> None:
    """The error allowed in each row on a step from x to y. It follows the states' own sizes, so units do not matter."""
    model, x, scale = w.model, w.x, w.scale
    top = spread(1e-280)
    for i in range(model.states):
        scale[i] = larger(abs(x[i]), abs(y[i]))
        if i != model.clock:
            top = larger(top, larger(w.peak[i], scale[i]))
    for i in range(model.states):  # the last term is rounding error, which no step size removes
        scale[i] = w.rtol * (scale[i] + model.floor[i] * w.peak[i]) + (1e-15 + 1e-9 * model.floor[i]) * top
    for i in range(model.states, count):
        scale[i] = w.rtol * larger(abs(x[i]), abs(y[i])) + w.weights[i] * scale[model.owner[i]]


@inline
def worse(error: Lanes, ratio: Lanes) -> Lanes:
    """The larger error, with NaN as the largest."""
    return larger(error, smaller(spread(HUGE), where(ratio == ratio, abs(ratio), HUGE)))


@helper
def judge(w: Engine, active: Mask, h: Lanes, y: Rows, error: Lanes) -> Mask:
    """Accept or reject a step to y with this scaled error; move the time, and choose the next step."""
    lane, model = w.lane, w.model
    time, stop = lane[TIME], lane[STOP]
    # At a point where the solution is not smooth, no step meets a relative tolerance: a minute one is let through.
    least = 1e-13 * (abs(time) + abs(stop))
    minute = h <= 2.0 * least
    good = active & ((error <= 1.0) | (minute & (error < HUGE)))
    eighth = root(root(root(error)))
    factor = larger(smaller(0.87 / (eighth * root(eighth)), 8.0), 0.1)  # error^(-3/16)
    wanted = larger(h * factor, least)
    lane[STEP] = where(active, where(good & (h < 0.5 * lane[STEP]), larger(lane[STEP], wanted), wanted), lane[STEP])
    lane[CEILING] = where(active, HUGE, lane[CEILING])
    if model.guard_count:
        good = _guarded(w, good, h, y, least)
    else:  # a state that has emptied stays positive, unless the step shows it to be negative beyond doubt
        for i in range(model.states):
            y[i] = where((w.x[i] > 0.0) & (y[i] < 0.0) & (y[i] > -w.scale[i]), 0.1 * w.x[i], y[i])
    lane[TIME] = where(good, where(h >= stop - time, stop, time + h), time)
    for i in range(model.states):
        w.peak[i] = where(good, larger(w.peak[i], abs(y[i])), w.peak[i])
    lane[EFFORT] += where(active, 1.0, 0.0)
    lane[FAILURE] = where(active & (lane[EFFORT] > MAX_STEPS), TOO_MANY_STEPS, lane[FAILURE])
    lane[FAILURE] = where(active & minute & (error >= HUGE), NOT_FINITE, lane[FAILURE])
    return good


@helper
def _guarded(w: Engine, good: Mask, h: Lanes, y: Rows, least: Lanes) -> Mask:
    """Reject steps that go well past a change of guard, and aim the next just beyond it by Newton's method."""
    model, lane = w.model, w.lane
    generated(model.guards, w.x, w.x, w.constants, w.guard_before)
    generated(model.guards, y, w.x, w.constants, w.guard)
    width = 2 + len(model.slot)  # for each guard: its truth, its rate of change, and its jet
    past, grazed = spread(-1.0), good & ~good
    for k in range(model.guard_count):
        flag = w.constants[model.first_flag + len(model.thresholds) + k]
        since = w.guard[k * width + 2] / w.guard[k * width + 1]
        # The test may have changed and changed back, if the tangents at the step's two ends meet beyond its zero.
        until = -w.guard_before[k * width + 2] / w.guard_before[k * width + 1]
        grazed = grazed | ((w.guard[k * width] == flag) & (until > 0.0) & (since > 0.0) & (until + since < h))
        since = where((since >= 0.0) & (since < h), since, 0.9 * h)
        past = where(w.guard[k * width] == flag, past, larger(past, since))
    near = 1e3 * least
    crossed, far = good & (past >= 0.0), (past > near) & (h > 2.0 * near)
    lane[CEILING] = where(crossed & far, larger(h - past, 0.01 * h) + 0.5 * near, lane[CEILING])
    grazed = good & grazed & (h > 2.0 * near)
    lane[CEILING] = where(grazed, smaller(0.5 * h, lane[CEILING]), lane[CEILING])
    lane[CROSSED] = where(crossed & ~far & ~grazed, 1.0, lane[CROSSED])
    return good & ~(crossed & far) & ~grazed
