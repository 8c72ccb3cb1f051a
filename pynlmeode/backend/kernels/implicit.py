"""Radau IIA of order 5 for stiff lanes (Hairer and Wanner 1996, IV.8, whose symbols these are).

The sensitivity equations have the states' own Jacobian J on their diagonal, so one factorisation serves every jet
component. It is sparse (``backend/elimination.py``). Each order of derivative depends only on those below it, so the
orders are solved in turn, and the many second derivatives take few iterations.
"""

from __future__ import annotations

import numpy as np

from pynlmeode.backend.kernels.control import MAX_FACTOR, judge, should_pause, step_size, waiting, worse
from pynlmeode.backend.kernels.engine import (
    HUGE,
    IN_IMPLICIT,
    LAST_STEP,
    PAUSED,
    SECOND_ORDER,
    STIFF,
    STIFFNESS,
    Engine,
    Products,
    Radau,
    no_lanes,
    running,
)
from pynlmeode.backend.kernels.stiffness import weigh_implicit_step
from pynlmeode.backend.kernels.tolerance import set_tolerance
from pynlmeode.backend.kernels.transit import update_transit
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.lanes import Lanes, Mask, smaller, some, spread, where
from pynlmeode.backend.native.structs import Ints, Rows, generated


def _transformed_tableau(nodes: np.ndarray) -> tuple[float, complex, np.ndarray]:
    """gamma, alpha + i beta and T, where the inverse of the collocation matrix A is

    T [[gamma, 0, 0], [0, alpha, beta], [0, -beta, alpha]] T^-1.
    """
    powers = np.arange(1, 4)
    monomials = nodes[:, None] ** (powers - 1)
    integrals = nodes[:, None] ** powers / powers  # A maps the monomials to these
    values, vectors = np.linalg.eig(np.linalg.solve(integrals.T, monomials.T).T)
    vectors = vectors / vectors[2]
    real = np.argmin(np.abs(values.imag))
    pair = np.argmax(values.imag)
    return values[real].real, values[pair], np.c_[vectors[:, real].real, vectors[:, pair].real, vectors[:, pair].imag]


STAGES = 3
C1, C2 = (4 - 6**0.5) / 10, (4 + 6**0.5) / 10  # the first two nodes; the third is 1
GAMMA, _eigenvalue, _transform = _transformed_tableau(np.array([C1, C2, 1.0]))
ALPHA, BETA = _eigenvalue.real, _eigenvalue.imag
T = tuple(map(tuple, _transform.tolist()))
T_INVERSE = tuple(map(tuple, np.linalg.inv(_transform).tolist()))
E1, E2, E3 = (-13 - 7 * 6**0.5) / 3, (-13 + 7 * 6**0.5) / 3, -1 / 3  # the stages' weights in the error estimate

# The error estimate is of order 3 and the solution of order 5, so the estimate is held to SLACK * rtol^(2/3).
SLACK = 0.05

# Newton's iteration.
MAX_ITERATIONS = 10
SETTLING_ITERATIONS = 2  # until then, the tolerance follows the stages, and corrections need not shrink
NEWTON_TOLERANCE = 0.1  # in units of the step's tolerance
FAST_CONTRACTION = 0.5  # below this ratio of successive corrections, the next one can be predicted
SLOW_CONTRACTION = 0.7  # above this, a shorter step is cheaper than going on
UNCONVERGED_ERROR = 100.0  # is reported for a step that did not converge; it shortens the next to about a third


@Kernel
def radau(w: Engine, order: int) -> int:
    """Take each lane to its stop."""
    work = w.radau
    x = w.x
    y = work.end
    n = w.model.count[2]
    slack = max(1.0, SLACK * w.rtol ** (-1 / 3))
    lane = w.lane
    resumed = lane[PAUSED] == IN_IMPLICIT
    lane[LAST_STEP] = where(resumed, lane[LAST_STEP], HUGE)
    for i in range(n):
        for s in range(STAGES):
            work.last_z[s, i] = where(resumed, work.last_z[s, i], 0.0)
    active = _own_lanes(w)
    lane[PAUSED] = where(active, IN_IMPLICIT, lane[PAUSED])
    waited = spread(0.0)
    while some(active) and not should_pause(w, active, waited):
        waited += where(waiting(w), 1.0, 0.0)
        h = step_size(w, active)
        _factorise(w, h)
        _extrapolate(w, h / lane[LAST_STEP])
        converged = active
        for rank in range(SECOND_ORDER + 1):
            if some(converged) and (rank == 0 or w.model.count[rank] > w.model.count[rank - 1]):
                converged = _collocate(w, converged, h, rank)
        for i in range(n):
            y[i] = x[i] + work.z[STAGES - 1, i]
        set_tolerance(w, y, n)
        error = _error(w, h)
        error = where(converged, error / slack, where(error >= HUGE, HUGE, UNCONVERGED_ERROR))
        accepted = judge(w, active, h, y, error, True)
        for i in range(n):
            x[i] = where(accepted, y[i], x[i])
            for s in range(STAGES):
                work.last_z[s, i] = where(accepted, work.z[s, i], where(converged, work.last_z[s, i], 0.0))
        lane[LAST_STEP] = where(accepted, h, lane[LAST_STEP])
        weigh_implicit_step(w, accepted, h, GAMMA)
        active = _own_lanes(w)
    return 0


@inline
def _own_lanes(w: Engine) -> Mask:
    """The lanes on their way that are stiff; or all, if the user has chosen this integrator."""
    return running(w) if w.advance == w.implicit else running(w) & (w.lane[STIFFNESS] <= STIFF)


@helper
def _factorise(w: Engine, h: Lanes) -> None:
    """Factor gamma / h - J and (alpha - i beta) / h - J."""
    work = w.radau
    tables = work.elimination
    updates = tables.updates
    factors = work.factors
    per_step = 1.0 / h
    generated(w.jacobian, w.x, w.x, w.constants, work.jacobian)
    for entry in range(len(factors)):
        divisor = tables.divisor[entry]
        shift = per_step if divisor == entry else spread(0.0)
        real = GAMMA * shift - work.jacobian[tables.source[entry]]
        re = ALPHA * shift - work.jacobian[tables.source[entry]]
        im = -BETA * shift
        for k in range(updates.start[entry], updates.start[entry + 1]):
            real, re, im = _less_product(real, re, im, factors[updates.left[k]], factors[updates.right[k]])
        if divisor == entry:
            real, re, im = _reciprocals(real, re, im)
        elif divisor >= 0:
            real, re, im = _product(real, re, im, factors[divisor])
        _put(factors[entry], real, re, im)


# Arithmetic on a real number and a complex one together. Such a triple is kept in three rows.


@inline
def _put(triple: Rows, real: Lanes, re: Lanes, im: Lanes) -> None:
    triple[0] = real
    triple[1] = re
    triple[2] = im


@inline
def _product(real: Lanes, re: Lanes, im: Lanes, b: Rows) -> tuple[Lanes, Lanes, Lanes]:
    return real * b[0], re * b[1] - im * b[2], re * b[2] + im * b[1]


@inline
def _less_product(real: Lanes, re: Lanes, im: Lanes, a: Rows, b: Rows) -> tuple[Lanes, Lanes, Lanes]:
    return real - a[0] * b[0], re - a[1] * b[1] + a[2] * b[2], im - a[1] * b[2] - a[2] * b[1]


@inline
def _reciprocals(real: Lanes, re: Lanes, im: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The complex number is scaled first, so that its square cannot overflow."""
    scale = 1.0 / (abs(re) + abs(im))
    re *= scale
    im *= scale
    scale /= re * re + im * im
    return 1.0 / real, re * scale, -im * scale


@inline
def _substituted(
    work: Radau, table: Products, state: int, slot: Ints, real: Lanes, re: Lanes, im: Lanes
) -> tuple[Lanes, Lanes, Lanes]:
    """The triple, less the state's row of L or U times one component's unknowns."""
    for k in range(table.start[state], table.start[state + 1]):
        row = slot[table.right[k]]
        if row >= 0:
            real, re, im = _less_product(real, re, im, work.factors[table.left[k]], work.unknowns[row])
    return real, re, im


@inline
def _substituted_error(work: Radau, table: Products, state: int, slot: Ints, real: Lanes) -> Lanes:
    """The same for the real system alone, whose unknowns are then in ``error``."""
    for k in range(table.start[state], table.start[state + 1]):
        row = slot[table.right[k]]
        if row >= 0:
            real -= work.factors[table.left[k], 0] * work.error[row]
    return real


@helper
def _extrapolate(w: Engine, ratio: Lanes) -> None:
    """Start the stages from the last step's collocation polynomial. ``ratio`` is this step over that one."""
    last_z = w.radau.last_z
    for s in range(STAGES):
        at = 1.0 + (C1, C2, 1.0)[s] * smaller(ratio, MAX_FACTOR)
        # Lagrange's weights for the nodes 0, C1, C2 and 1. The last is 1 less, since z now counts from that step's end.
        a = at * (at - C2) * (at - 1.0) / (C1 * (C1 - C2) * (C1 - 1.0))
        b = at * (at - C1) * (at - 1.0) / (C2 * (C2 - C1) * (C2 - 1.0))
        c = at * (at - C1) * (at - C2) / ((1.0 - C1) * (1.0 - C2)) - 1.0
        for i in range(w.model.count[2]):
            w.radau.z[s, i] = a * last_z[0, i] + b * last_z[1, i] + c * last_z[2, i]


@helper
def _collocate(w: Engine, active: Mask, h: Lanes, order: int) -> Mask:
    """Simplified Newton iteration for the stages of this order; gives the lanes that converge.

    Each stops whatever the others do.
    """
    model = w.model
    work = w.radau
    iterating = active
    converged = no_lanes()
    last_correction = spread(HUGE)
    for iteration in range(MAX_ITERATIONS):
        for s in range(STAGES):
            for i in range(model.count[order]):
                work.stage[i] = w.x[i] + work.z[s, i]
            update_transit(w, (C1, C2, 1.0)[s] * h)
            generated(work.rhs[order], work.stage, w.x, w.constants, work.f[s])
        if iteration < SETTLING_ITERATIONS:
            set_tolerance(w, work.stage, model.count[order])  # the last stage is the end of the step
        correction = _correct_stages(w, iterating, h, order)
        contraction = correction / last_correction
        predictable = (last_correction < HUGE) & (contraction < FAST_CONTRACTION)
        done = (correction < NEWTON_TOLERANCE) | (predictable & (correction * contraction < NEWTON_TOLERANCE))
        converged = converged | (iterating & done)
        iterating = iterating & ~done & (correction < HUGE)
        if iteration >= SETTLING_ITERATIONS:
            iterating = iterating & (contraction < SLOW_CONTRACTION)
        if not some(iterating):
            break
        last_correction = correction
    return converged


@helper
def _correct_stages(w: Engine, iterating: Mask, h: Lanes, order: int) -> Lanes:
    """Make one Newton step in z for this order, and give its size in units of the tolerance."""
    model = w.model
    work = w.radau
    tables = work.elimination
    z = work.z
    per_step = 1.0 / h
    bounds = (0, 1, 1 + model.directions, len(model.slot))  # of each order's components
    # The components are the inner loop, since they do not wait for one another.
    for position in range(model.states):
        state = tables.order[position]
        for component in range(bounds[order], bounds[order + 1]):
            slot = model.slot[component]
            i = slot[state]
            if i >= 0:
                z0, z1, z2 = _times(T_INVERSE, z[0, i], z[1, i], z[2, i])
                real, re, im = _times(T_INVERSE, work.f[0, i], work.f[1, i], work.f[2, i])
                real -= GAMMA * per_step * z0
                re -= (ALPHA * z1 + BETA * z2) * per_step
                im -= (ALPHA * z2 - BETA * z1) * per_step
                real, re, im = _substituted(work, tables.lower, state, slot, real, re, im)
                _put(work.unknowns[i], real, re, im)

    correction = spread(0.0)
    for position in range(model.states - 1, -1, -1):
        state = tables.order[position]
        for component in range(bounds[order], bounds[order + 1]):
            slot = model.slot[component]
            i = slot[state]
            if i >= 0:
                unknown = work.unknowns[i]
                real, re, im = _substituted(work, tables.upper, state, slot, unknown[0], unknown[1], unknown[2])
                real, re, im = _product(real, re, im, work.factors[tables.pivot[state]])
                _put(unknown, real, re, im)
                dz0, dz1, dz2 = _times(T, real, re, im)
                z[0, i] += where(iterating, dz0, 0.0)
                z[1, i] += where(iterating, dz1, 0.0)
                z[2, i] += where(iterating, dz2, 0.0)
                correction = worse(correction, (abs(dz1) + abs(dz2)) / w.control.tolerance[i])
    return correction


@helper
def _times(m: tuple[tuple[float, ...], ...], a: Lanes, b: Lanes, c: Lanes) -> tuple[Lanes, Lanes, Lanes]:
    """The 3 by 3 matrix m times the vector (a, b, c)."""
    return (
        m[0][0] * a + m[0][1] * b + m[0][2] * c,
        m[1][0] * a + m[1][1] * b + m[1][2] * c,
        m[2][0] * a + m[2][1] * b + m[2][2] * c,
    )


@helper
def _error(w: Engine, h: Lanes) -> Lanes:
    """The embedded estimate, filtered through the real factorisation (IV.8.19), in units of the tolerance."""
    model = w.model
    work = w.radau
    z = work.z
    update_transit(w, spread(0.0))
    generated(model.rhs, w.x, w.x, w.constants, work.start_rhs)
    tables = work.elimination
    per_step = 1.0 / h
    for position in range(model.states):
        state = tables.order[position]
        for component in range(len(model.slot)):
            slot = model.slot[component]
            i = slot[state]
            if i >= 0:
                estimate = work.start_rhs[i] + (E1 * z[0, i] + E2 * z[1, i] + E3 * z[2, i]) * per_step
                work.error[i] = _substituted_error(work, tables.lower, state, slot, estimate)

    error = spread(0.0)
    for position in range(model.states - 1, -1, -1):
        state = tables.order[position]
        for component in range(len(model.slot)):
            slot = model.slot[component]
            i = slot[state]
            if i >= 0:
                work.error[i] = _substituted_error(work, tables.upper, state, slot, work.error[i])
                work.error[i] *= work.factors[tables.pivot[state], 0]
                error = worse(error, work.error[i] / w.control.tolerance[i])
    return error
