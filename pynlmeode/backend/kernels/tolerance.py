"""The error that each state may have in one step.

It is rtol times the state's magnitude, plus an absolute part, without which no step could take a state up from zero
or let it empty. The absolute part is a share of that state's own peak and size. No state is ever compared with
another, so the units of each are free.

The absolute part is wrong for a state that sinks below it and then multiplies, as bacteria do after a dose: its error
multiplies too. When that is seen, the run is solved again with no absolute part for that state.
"""

from __future__ import annotations

from pynlmeode.backend.kernels.dense import factor
from pynlmeode.backend.kernels.engine import (
    CEILING,
    FAILURE,
    HUGE,
    NEEDS_JACOBIAN,
    REGROWS,
    SIZES_DUE,
    SIZES_NEW,
    SIZING,
    STEP,
    STOP,
    TIME,
    Engine,
    no_lanes,
)
from pynlmeode.backend.native.jit import helper, inline
from pynlmeode.backend.native.lanes import LANES, Lanes, Mask, larger, some, where
from pynlmeode.backend.native.structs import Rows, generated

TINY = 1e-280  # the least tolerance: 0 / TINY is no error, and there is room to multiply it without underflow
ROUNDING = 1e-15  # of a state's size: the error of adding up its flows, which no step size removes
ONSET = 1e-9  # times its floor, the share of its size that may be lost while a state rises from zero
MUCH_LARGER = 4.0  # an estimate of size is not worth revising by less than this factor


@helper
def forget_history(w: Engine, lanes: Mask) -> None:
    """Start these lanes afresh: with no peaks, no sizes, and no step size to go by."""
    for i in range(w.model.states):
        w.peak[i] = where(lanes, 0.0, w.peak[i])
        w.size[i] = where(lanes, 0.0, w.size[i])
    w.lane[STEP] = where(lanes, HUGE, w.lane[STEP])
    w.lane[CEILING] = where(lanes, HUGE, w.lane[CEILING])
    w.lane[SIZING] = where(lanes, SIZES_DUE, w.lane[SIZING])


@helper
def estimate_sizes(w: Engine, lanes: Mask) -> None:
    """Estimate how large each state could become in the rest of the run, from the peaks of those that feed it.

    Each pass carries the estimate one state further down a chain. ``backend.scales.supplies`` has the formula.
    """
    model = w.model
    estimate = w.control.estimate
    supply = w.control.supply
    for i in range(model.states):
        estimate[i] = larger(w.peak[i], abs(w.x[i]))
    if model.clock >= 0:
        estimate[model.clock] = w.lane[STOP]
    for lane in range(LANES):
        record = w.record[lane]
        after_record = w.records.time[w.end_record[lane] - 1] - w.records.time[record] if record >= 0 else 0.0
        horizon = w.lane[STOP, lane] - w.lane[TIME, lane] + max(after_record, 0.0)
        estimate[model.states, lane] = 1.0 / horizon
    for _ in range(model.states):
        generated(model.supply, estimate, w.x, w.constants, supply)
        revised = no_lanes()
        for i in range(model.states):
            if i != model.clock:
                raised = lanes & (supply[i] > MUCH_LARGER * estimate[i]) & (supply[i] < HUGE)
                estimate[i] = where(raised, supply[i], estimate[i])
                revised = revised | raised
        if not some(revised):
            break
    for i in range(model.states):
        w.size[i] = where(lanes, larger(w.size[i], estimate[i]), w.size[i])
    w.lane[SIZING] = where(lanes, SIZES_NEW, w.lane[SIZING])


@helper
def set_tolerance(w: Engine, y: Rows, n: int) -> None:
    """Set the error allowed in the first n rows on a step from x to y."""
    model = w.model
    control = w.control
    tolerance = control.tolerance
    for i in range(model.states):
        floor = model.floor[i]
        absolute = w.rtol * floor * w.peak[i] + (ROUNDING + ONSET * floor) * larger(w.size[i], w.peak[i])
        absolute = where(control.relative[i] > 0.0, 0.0, absolute)
        tolerance[i] = w.rtol * larger(abs(w.x[i]), abs(y[i])) + absolute + TINY
    for i in range(model.states, n):
        tolerance[i] = derivative_tolerance(w, y, i)


@inline
def derivative_tolerance(w: Engine, y: Rows, row: int) -> Lanes:
    """The error allowed in a derivative, once its state's has been set. It adds that to its own."""
    absolute = w.control.weights[row] * w.control.tolerance[w.model.owner[row]]
    return w.rtol * larger(abs(w.x[row]), abs(y[row])) + absolute


@inline
def _sunk(w: Engine, y: Rows, state: int) -> Mask:
    """Whether most of the state's tolerance, on the step from x to y, is the absolute part."""
    return w.control.tolerance[state] > 2.0 * (w.rtol * larger(abs(w.x[state]), abs(y[state])) + TINY)


@helper
def watch_for_regrowth(w: Engine, accepted: Mask, y: Rows, damps_growth: bool) -> None:
    """Fail with REGROWS the lanes where the sunk states of a feedback loop are multiplying, after a step to y.

    It is enough to look when one of them has risen, unless the integrator ``damps_growth`` in a long step.
    """
    model = w.model
    has_jacobian = False
    for loop in range(len(model.loop_start) - 1):
        suspect = no_lanes()
        for k in range(model.loop_start[loop], model.loop_start[loop + 1]):
            i = model.loop_states[k]
            sunk = accepted & _sunk(w, y, i)
            suspect = suspect | (sunk if damps_growth else sunk & (abs(y[i]) > abs(w.x[i])))
        if not some(suspect):
            continue
        if not w.jacobian:
            w.lane[FAILURE] = where(suspect, NEEDS_JACOBIAN, w.lane[FAILURE])
            return
        if not has_jacobian:
            generated(w.jacobian, y, w.x, w.constants, w.control.jacobian)
            has_jacobian = True
        multiplying = suspect & _unstable(w, y, loop)
        w.lane[FAILURE] = where(multiplying, REGROWS, w.lane[FAILURE])
        for k in range(model.loop_start[loop], model.loop_start[loop + 1]):
            i = model.loop_states[k]
            w.control.relative[i] = where(multiplying & _sunk(w, y, i), 1.0, w.control.relative[i])


@helper
def _unstable(w: Engine, y: Rows, loop: int) -> Mask:
    """Whether the Jacobian J among the loop's sunk states has a growing mode.

    Flows between states are positive, so they all decay just if -J is an M-matrix, whose pivots are all positive.
    """
    model = w.model
    matrix = w.control.loop_matrix
    first = model.loop_start[loop]
    n = model.loop_start[loop + 1] - first
    for row in range(n):
        i = model.loop_states[first + row]
        sunk = _sunk(w, y, i)
        for column in range(n):
            entry = w.control.jacobian[i * model.states + model.loop_states[first + column]]
            matrix[row * n + column] = where(sunk, 0.0 - entry, 1.0 if row == column else 0.0)
    factor(matrix, n)
    unstable = no_lanes()
    for row in range(n):
        unstable = unstable | (matrix[row * n + row] < 0.0)
    return unstable
