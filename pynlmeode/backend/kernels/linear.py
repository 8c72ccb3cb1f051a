"""Linear systems, by the matrix exponential in jet arithmetic (scaling and squaring; Moler and Van Loan 2003).

Infusion rates and the constant 1 are extra entries of x that never change. ``powers[k]`` holds exp(A h 2^k) for a
base step h, and serves every interval until A changes: an interval is the powers for its binary digits, and a
Taylor series for the rest. No eigenvalue is used, so equal rates, stiffness and oscillation are ordinary cases.
"""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import FAILURE, NOT_FINITE, STOP, TIME, Engine, copy, running, total
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES, floor, larger, some, spread, where

REACH = 1 / 8  # the most that the norm of A h may be
TERMS = 10  # of Taylor's series, which is then exact to rounding
LEVELS = 64
# Blocks of Engine.matrices: the base step; for each state, 1 less than the last power's diagonal; scratch.
BASE, DIAGONAL, SCRATCH = range(3)


@Kernel
def propagate(w: Engine, order: int) -> int:
    """Take each lane to its stop, for derivatives up to this order."""
    propagator, lane, x, y, z = w.model.propagator, w.lane, w.x, w.work[0], w.work[1]
    n, active = w.model.count[order], running(w)
    if w.levels[0] == 0:
        _choose_base(w)
    h = w.matrices[BASE, 0]
    span = where(active, lane[STOP] - lane[TIME], 0.0)
    steps = floor(span / h)
    usable = steps < 2.0**LEVELS
    lane[FAILURE] = where(active & ~usable, NOT_FINITE, lane[FAILURE])
    lane[TIME] = where(active & usable, lane[STOP], lane[TIME])
    steps, rest = where(usable, steps, 0.0), where(usable, span - steps * h, 0.0)

    if some(rest > 0.0):  # by Horner's rule
        copy(x, y)
        for i in range(w.model.count[2], len(x)):
            z[i] = x[i]
        for k in range(TERMS, 0, -1):
            length = rest * (1.0 / k)
            for i in range(n):
                z[i] = x[i] + length * total(propagator.a_times_x, i, w.constants, y)
            y, z = z, y
        for i in range(n):
            x[i] = where(rest > 0.0, y[i], x[i])

    level = 0
    while some(steps > 0.0):
        if level == w.levels[1]:
            _add_power(w, level)
        half = floor(0.5 * steps)
        odd = steps > 2.0 * half
        if some(odd):
            power = w.powers[level]
            for i in range(n):
                y[i] = total(propagator.p_times_x, i, power, x)
            for i in range(n):
                x[i] = where(odd, y[i], x[i])
        steps = half
        level += 1
    return 0


@helper
def _choose_base(w: Engine) -> None:
    """The largest power of two that is short enough, so that round times need no Taylor series."""
    entries, sums = w.model.propagator.entries, w.matrices[SCRATCH]
    for j in range(w.model.states):
        sums[j] = 0.0
    for k in range(len(entries)):
        sums[entries[k, 1]] += abs(w.constants[entries[k, 0]])
    sums[0] += 1e-12
    for j in range(w.model.states):
        sums[0] = larger(sums[0], sums[j]) + 0.0 * sums[0]  # keeps a NaN
    for lane in range(LANES):
        norm = sums[0, lane]
        w.matrices[BASE, 0, lane] = math.ldexp(0.5, math.frexp(REACH / norm)[1]) if norm < math.inf else math.nan
    w.levels[0], w.levels[1] = 1, 0


@helper
def _add_power(w: Engine, level: int) -> None:
    propagator, power, less_one = w.model.propagator, w.powers[level], w.matrices[DIAGONAL]
    n, diagonal = propagator.count, propagator.diagonal
    power[n] = 1.0
    if level == 0:
        for i in range(n):
            power[i] = 0.0
        for j in range(len(diagonal)):
            power[diagonal[j]] = 1.0
        scratch = w.powers[1]
        for k in range(TERMS, 0, -1):
            length = w.matrices[BASE, 0] * (1.0 / k)
            for i in range(n):
                scratch[i] = length * total(propagator.a_times_p, i, w.constants, power)
            for i in range(n):
                power[i] = scratch[i]
            for j in range(len(diagonal)):
                less_one[j] = power[diagonal[j]]
                power[diagonal[j]] += 1.0
    else:
        last = w.powers[level - 1]
        for i in range(n):
            power[i] = total(propagator.p_times_p, i, last, last)
        # Next to a very fast rate, a slow one would be lost in the rounding of a diagonal near 1.
        for j in range(len(diagonal)):
            less_one[j] = less_one[j] * (2.0 + less_one[j]) + total(propagator.cross, j, last, last)
            power[diagonal[j]] = where(less_one[j] > spread(-0.5), 1.0 + less_one[j], power[diagonal[j]])
    w.levels[1] = level + 1
