"""The Dormand-Prince 5(4) pair (Hairer, Norsett and Wanner 1993, table II.5.2), which hands stiff lanes on."""

from __future__ import annotations

from pynlmeode.backend.kernels.control import judge, should_pause, step_size, waiting, worse
from pynlmeode.backend.kernels.engine import (
    FAILURE,
    HUGE,
    IN_EXPLICIT,
    NEEDS_IMPLICIT,
    PAUSED,
    STIFF,
    STIFFNESS,
    Engine,
    no_lanes,
    running,
)
from pynlmeode.backend.kernels.stiffness import STIFF_STEP, share_at_tolerance, weigh_explicit_step
from pynlmeode.backend.kernels.tolerance import derivative_tolerance, set_tolerance
from pynlmeode.backend.kernels.transit import update_transit
from pynlmeode.backend.native.jit import Kernel, inline
from pynlmeode.backend.native.lanes import Lanes, larger, some, spread, where
from pynlmeode.backend.native.structs import Blocks, generated, invoke


@Kernel
def dormand_prince(w: Engine, order: int) -> int:
    """Take each lane to its stop.

    The derivatives are under error control too: at an equilibrium, the states alone would allow any step.
    """
    model = w.model
    work = w.dormand_prince
    x = w.x
    z = work.stage
    y = work.end
    k1, k2, k3, k4, k5, k6, k7 = work.k[0], work.k[1], work.k[2], work.k[3], work.k[4], work.k[5], work.k[6]
    constants = w.constants
    n = model.count[2]
    stiff_step = STIFF_STEP * share_at_tolerance(w)
    active = running(w) & (w.lane[STIFFNESS] > STIFF)
    resumed = w.lane[PAUSED] == IN_EXPLICIT
    if some(active & ~resumed):
        update_transit(w, spread(0.0))
        generated(model.rhs, x, x, constants, k2 if some(resumed) else k1)
        if some(resumed):
            for i in range(n):
                k1[i] = where(resumed, k1[i], k2[i])
    w.lane[PAUSED] = where(active, IN_EXPLICIT, w.lane[PAUSED])
    waited = spread(0.0)
    while some(active) and not should_pause(w, active, waited):
        waited += where(waiting(w), 1.0, 0.0)
        h = step_size(w, active)
        for i in range(n):
            z[i] = x[i] + h * (1 / 5 * k1[i])
        update_transit(w, 1 / 5 * h)
        generated(model.rhs, z, x, constants, k2)
        for i in range(n):
            z[i] = x[i] + h * (3 / 40 * k1[i] + 9 / 40 * k2[i])
        update_transit(w, 3 / 10 * h)
        generated(model.rhs, z, x, constants, k3)
        for i in range(n):
            z[i] = x[i] + h * (44 / 45 * k1[i] - 56 / 15 * k2[i] + 32 / 9 * k3[i])
        update_transit(w, 4 / 5 * h)
        generated(model.rhs, z, x, constants, k4)
        for i in range(n):
            z[i] = x[i] + h * (19372 / 6561 * k1[i] - 25360 / 2187 * k2[i] + 64448 / 6561 * k3[i] - 212 / 729 * k4[i])
        update_transit(w, 8 / 9 * h)
        generated(model.rhs, z, x, constants, k5)
        for i in range(n):
            first_terms = 9017 / 3168 * k1[i] - 355 / 33 * k2[i] + 46732 / 5247 * k3[i]
            z[i] = x[i] + h * (first_terms + 49 / 176 * k4[i] - 5103 / 18656 * k5[i])
        update_transit(w, h)
        generated(model.rhs, z, x, constants, k6)
        for i in range(n):
            first_terms = 35 / 384 * k1[i] + 500 / 1113 * k3[i] + 125 / 192 * k4[i]
            y[i] = x[i] + h * (first_terms - 2187 / 6784 * k5[i] + 11 / 84 * k6[i])
        generated(model.rhs, y, x, constants, k7)

        set_tolerance(w, y, model.states)
        error = spread(0.0)
        # The last two stages are at one time, so the ratio of these two gaps estimates the fastest rate.
        rhs_gap = spread(0.0)
        stage_gap = spread(0.0)
        for i in range(model.states):
            weight = 1.0 / w.control.tolerance[i]
            error = worse(error, h * _error_rate(work.k, i) * weight)
            rhs_gap += abs(k7[i] - k6[i]) * weight
            stage_gap += abs(y[i] - z[i]) * weight
        largest = spread(0.0)
        undefined = no_lanes()
        for i in range(model.states, n):
            ratio = abs(_error_rate(work.k, i)) / derivative_tolerance(w, y, i)
            largest = larger(ratio, largest)
            undefined = undefined | ~(ratio == ratio)
        error = worse(error, where(undefined, HUGE, h * largest))
        accepted = judge(w, active, h, y, error, False)
        for i in range(n):
            x[i] = where(accepted, y[i], x[i])
            k1[i] = where(accepted, k7[i], k1[i])
        weigh_explicit_step(w, active, accepted, h, h * rhs_gap > stiff_step * stage_gap)
        active = running(w) & (w.lane[STIFFNESS] > STIFF)

    stiff = running(w) & ~active
    if some(stiff):
        if w.implicit:
            return invoke(w.implicit, w, order)
        w.lane[FAILURE] = where(stiff, NEEDS_IMPLICIT, w.lane[FAILURE])
    return 0


@inline
def _error_rate(k: Blocks, i: int) -> Lanes:
    """Row i's solution of order 5 less that of order 4, for each unit of the step."""
    first_terms = 71 / 57600 * k[0, i] - 71 / 16695 * k[2, i] + 71 / 1920 * k[3, i]
    return first_terms - 17253 / 339200 * k[4, i] + 22 / 525 * k[5, i] - 1 / 40 * k[6, i]
