"""The Dormand-Prince 5(4) pair (Hairer, Norsett and Wanner 1993, table II.5.2), which hands stiff lanes on."""

from __future__ import annotations

from pynlmeode.backend.kernels.control import judge, set_scale, step_size, worse
from pynlmeode.backend.kernels.engine import (
    EFFORT,
    FAILURE,
    NEEDS_IMPLICIT,
    STIFF,
    STIFFNESS,
    STOP,
    TIME,
    Engine,
    running,
)
from pynlmeode.backend.native.jit import Kernel
from pynlmeode.backend.native.lanes import some, spread, where
from pynlmeode.backend.native.structs import generated, invoke


@Kernel
def dormand_prince(w: Engine, order: int) -> int:
    """Take each lane to its stop. Every row is under error control: at equilibrium, steps would outgrow the others."""
    model, lane, x, c, work = w.model, w.lane, w.x, w.constants, w.work
    k1, k2, k3, k4, k5, k6, k7, y, z = work[0], work[1], work[2], work[3], work[4], work[5], work[6], work[7], work[8]
    n = model.count[2]
    active = running(w) & (lane[STIFFNESS] > STIFF)
    if some(active):
        generated(model.slopes, x, x, c, k1)
    while some(active):
        h = step_size(w, active)
        for i in range(n):
            z[i] = x[i] + h * (1 / 5 * k1[i])
        generated(model.slopes, z, x, c, k2)
        for i in range(n):
            z[i] = x[i] + h * (3 / 40 * k1[i] + 9 / 40 * k2[i])
        generated(model.slopes, z, x, c, k3)
        for i in range(n):
            z[i] = x[i] + h * (44 / 45 * k1[i] - 56 / 15 * k2[i] + 32 / 9 * k3[i])
        generated(model.slopes, z, x, c, k4)
        for i in range(n):
            z[i] = x[i] + h * (19372 / 6561 * k1[i] - 25360 / 2187 * k2[i] + 64448 / 6561 * k3[i] - 212 / 729 * k4[i])
        generated(model.slopes, z, x, c, k5)
        for i in range(n):
            early = 9017 / 3168 * k1[i] - 355 / 33 * k2[i] + 46732 / 5247 * k3[i]
            z[i] = x[i] + h * (early + 49 / 176 * k4[i] - 5103 / 18656 * k5[i])
        generated(model.slopes, z, x, c, k6)
        for i in range(n):
            early = 35 / 384 * k1[i] + 500 / 1113 * k3[i] + 125 / 192 * k4[i]
            y[i] = x[i] + h * (early - 2187 / 6784 * k5[i] + 11 / 84 * k6[i])
        generated(model.slopes, y, x, c, k7)

        set_scale(w, y, n)
        error, rise, run = spread(0.0), spread(0.0), spread(0.0)
        for i in range(n):
            early = 71 / 57600 * k1[i] - 71 / 16695 * k3[i] + 71 / 1920 * k4[i]
            inverse = 1.0 / w.scale[i]
            error = worse(error, h * (early - 17253 / 339200 * k5[i] + 22 / 525 * k6[i] - 1 / 40 * k7[i]) * inverse)
            if i < model.states:
                rise += abs(k7[i] - k6[i]) * inverse
                run += abs(y[i] - z[i]) * inverse
        good = judge(w, active, h, y, error)
        for i in range(n):
            x[i] = where(good, y[i], x[i])
            k1[i] = where(good, k7[i], k1[i])

        # rise / run estimates the fastest rate (Hairer and Wanner 1996, IV.2). Switch if it keeps limiting the step
        # and many steps remain, since an implicit step costs several explicit ones.
        evidence = where(
            good, where(h * rise > 1.5 * run, lane[STIFFNESS] + 1.0, 0.8 * lane[STIFFNESS]), lane[STIFFNESS]
        )
        stiff = ((evidence > 20.0) & (lane[STOP] - lane[TIME] > 100.0 * h)) | (lane[EFFORT] > 10_000.0)
        lane[STIFFNESS] = where(active & stiff, STIFF, evidence)
        active = running(w) & (lane[STIFFNESS] > STIFF)
    if some(running(w)):
        if w.implicit:
            return invoke(w.implicit, w, order)
        lane[FAILURE] = where(running(w), NEEDS_IMPLICIT, lane[FAILURE])
    return 0
