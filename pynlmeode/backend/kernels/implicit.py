"""Radau IIA of order 5 for stiff lanes (Hairer and Wanner 1996, IV.8).

The sensitivity equations have the states' own Jacobian on their diagonal, so one factorisation serves every jet
component. What lies off the diagonal is nilpotent, and costs Newton's method an iteration for each order.
"""

from __future__ import annotations

import numpy as np

from pynlmeode.backend.kernels.control import HUGE, judge, set_scale, step_size, worse
from pynlmeode.backend.kernels.dense import factor, solve
from pynlmeode.backend.kernels.engine import Engine, running
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import Lanes, Mask, smaller, some, spread, where
from pynlmeode.backend.native.structs import generated


def _transformed_tableau(nodes: np.ndarray) -> tuple[float, complex, np.ndarray]:
    """The inverse of the collocation matrix is T [[g, 0, 0], [0, a, b], [0, -b, a]] / T; give g, a + ib and T."""
    powers = np.arange(1, 4)
    inverse = np.linalg.solve((nodes[:, None] ** powers / powers).T, (nodes[:, None] ** (powers - 1)).T).T
    values, vectors = np.linalg.eig(inverse)
    real, pair = np.argmin(np.abs(values.imag)), np.argmax(values.imag)
    vectors = vectors / vectors[2]
    return values[real].real, values[pair], np.c_[vectors[:, real].real, vectors[:, pair].real, vectors[:, pair].imag]


C1, C2 = (4 - 6**0.5) / 10, (4 + 6**0.5) / 10
GAMMA, _pair, _t = _transformed_tableau(np.array([C1, C2, 1.0]))
ALPHA, BETA = _pair.real, _pair.imag
T, TI = tuple(map(tuple, _t.tolist())), tuple(map(tuple, np.linalg.inv(_t).tolist()))
E1, E2, E3 = (-13 - 7 * 6**0.5) / 3, (-13 + 7 * 6**0.5) / 3, -1 / 3

# Blocks of Engine.work: three each of stage increments, those of the last step, and slopes.
Z, LAST, F, Y = 0, 3, 6, 9
JACOBIAN, REAL, PAIR, B1, B2 = range(5)  # blocks of Engine.matrices


@Kernel
def radau(w: Engine, order: int) -> int:
    model, x, work = w.model, w.x, w.work
    n, y = model.count[2], work[Y]
    # The estimate is of order 3 and the solution of order 5, so the estimate may be larger than rtol.
    slack = max(1.0, 0.05 * w.rtol ** (-1 / 3))
    last = spread(HUGE)
    for i in range(n):
        for s in range(3):
            work[LAST + s, i] = 0.0
    active = running(w)
    while some(active):
        h = step_size(w, active)
        _factorise(w, h)
        _extrapolate(w, h / last)
        converged = _collocate(w, active, h)
        for i in range(n):
            y[i] = x[i] + work[Z + 2, i]
        set_scale(w, y, n)
        error = _error(w, h) / slack
        good = judge(w, active, h, y, where(converged | (error >= HUGE / slack), where(converged, error, HUGE), 100.0))
        for i in range(n):
            x[i] = where(good, y[i], x[i])
            for s in range(3):
                work[LAST + s, i] = where(good, work[Z + s, i], where(converged, work[LAST + s, i], 0.0))
        last = where(good, h, last)
        active = running(w)
    return 0


@helper
def _factorise(w: Engine, h: Lanes) -> None:
    """Factor g / h - J, and the complex system written as a real one of twice the size."""
    n, jacobian, real, pair = w.model.states, w.matrices[JACOBIAN], w.matrices[REAL], w.matrices[PAIR]
    generated(w.jacobian, w.x, w.x, w.constants, jacobian)
    for i in range(n):
        for j in range(n):
            unit = (1.0 if i == j else 0.0) / h
            real[i * n + j] = GAMMA * unit - jacobian[i * n + j]
            pair[i * 2 * n + j] = pair[(n + i) * 2 * n + n + j] = ALPHA * unit - jacobian[i * n + j]
            pair[i * 2 * n + n + j] = BETA * unit
            pair[(n + i) * 2 * n + j] = -BETA * unit
    factor(real, n)
    factor(pair, 2 * n)


@helper
def _extrapolate(w: Engine, ratio: Lanes) -> None:
    """Start the stages from the last step's collocation polynomial."""
    work = w.work
    for s in range(3):
        at = 1.0 + (C1, C2, 1.0)[s] * smaller(ratio, 8.0)
        a = at * (at - C2) * (at - 1.0) / (C1 * (C1 - C2) * (C1 - 1.0))
        b = at * (at - C1) * (at - 1.0) / (C2 * (C2 - C1) * (C2 - 1.0))
        c = at * (at - C1) * (at - C2) / ((1.0 - C1) * (1.0 - C2)) - 1.0
        for i in range(w.model.count[2]):
            work[Z + s, i] = a * work[LAST, i] + b * work[LAST + 1, i] + c * work[LAST + 2, i]


@helper
def _collocate(w: Engine, active: Mask, h: Lanes) -> Mask:
    """Simplified Newton iteration for the stages. A lane stops when it has converged, whatever the others do."""
    model, x, work, matrices = w.model, w.x, w.work, w.matrices
    n, y, b1, b2 = model.states, work[Y], matrices[B1], matrices[B2]
    going, converged, before, inverse = active, active & ~active, spread(HUGE), 1.0 / h
    for iteration in range(10):
        for s in range(3):
            for i in range(model.count[2]):
                y[i] = x[i] + work[Z + s, i]
            generated(model.slopes, y, x, w.constants, work[F + s])
        if iteration < 3:
            set_scale(w, y, model.count[2])
        size = spread(0.0)
        for component in range(len(model.slot)):
            slot = model.slot[component]
            for j in range(n):
                b1[j] = b2[j] = b2[n + j] = 0.0
                i = slot[j]
                if i >= 0:
                    z0, z1, z2 = _times(TI, work[Z, i], work[Z + 1, i], work[Z + 2, i])
                    f0, f1, f2 = _times(TI, work[F, i], work[F + 1, i], work[F + 2, i])
                    b1[j] = f0 - GAMMA * z0 * inverse
                    b2[j] = f1 - (ALPHA * z1 + BETA * z2) * inverse
                    b2[n + j] = f2 - (ALPHA * z2 - BETA * z1) * inverse
            solve(matrices[REAL], n, b1)
            solve(matrices[PAIR], 2 * n, b2)
            for j in range(n):
                i = slot[j]
                if i >= 0:
                    z0, z1, z2 = _times(T, b1[j], b2[j], b2[n + j])
                    work[Z, i] += where(going, z0, 0.0)
                    work[Z + 1, i] += where(going, z1, 0.0)
                    work[Z + 2, i] += where(going, z2, 0.0)
                    size = worse(size, (abs(z1) + abs(z2)) / w.scale[i])
        rate = size / before
        done = (size < 0.1) | ((before < HUGE) & (rate < 0.5) & (size * rate < 0.1))
        converged = converged | (going & done)
        going = going & ~done & (size < HUGE)
        if iteration >= 3:
            going = going & (rate < 0.7)
        if not some(going):
            break
        before = size
    return converged


@helper
def _times(m: tuple[tuple[float, ...], ...], a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    return (
        m[0][0] * a + m[0][1] * b + m[0][2] * c,
        m[1][0] * a + m[1][1] * b + m[1][2] * c,
        m[2][0] * a + m[2][1] * b + m[2][2] * c,
    )


@helper
def _error(w: Engine, h: Lanes) -> Lanes:
    """The embedded estimate, filtered through the real factorisation (Hairer and Wanner 1996, IV.8.19)."""
    model, work, b = w.model, w.work, w.matrices[B1]
    generated(model.slopes, w.x, w.x, w.constants, work[F])
    error = spread(0.0)
    for component in range(len(model.slot)):
        slot = model.slot[component]
        for j in range(model.states):
            i = slot[j]
            b[j] = 0.0
            if i >= 0:
                b[j] = work[F, i] + (E1 * work[Z, i] + E2 * work[Z + 1, i] + E3 * work[Z + 2, i]) / h
        solve(w.matrices[REAL], model.states, b)
        for j in range(model.states):
            if slot[j] >= 0:
                error = worse(error, b[j] / w.scale[slot[j]])
    return error
