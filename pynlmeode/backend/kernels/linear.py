"""Linear systems, by the matrix exponential in jet arithmetic (scaling and squaring; Moler and Van Loan 2003).

Infusion rates and the constant 1 are extra entries of x that never change. ``powers[k]`` holds exp(A h 2^k) for a
base step h, and serves every interval until A changes: an interval is the powers for its binary digits, and a
Taylor series for the rest. No eigenvalue is used, so equal rates, stiffness and oscillation are ordinary cases.
"""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import (
    BASE_VALID,
    FAILURE,
    NOT_FINITE,
    POWERS_VALID,
    STOP,
    TIME,
    Engine,
    Products,
    copy,
    running,
    total,
)
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.lanes import LANES, Lanes, floor, larger, some, spread, where
from pynlmeode.backend.native.structs import Rows, generated

MAX_NORM = 1 / 8  # of A h
TERMS = 10  # of Taylor's series, which is then exact to rounding
LEAST_NORM = 1e-200  # keeps the base step finite when A is 0
# The binary digits that an interval may have. States in very different units make A large and the base step short,
# which costs digits but no accuracy: there are 64 for the rates themselves, and 128 for a factor of 1e38.
LEVELS = 192


@Kernel
def propagate(w: Engine, order: int) -> int:
    """Take each lane to its stop, for derivatives up to this order."""
    lane = w.lane
    active = running(w)
    if not w.valid[BASE_VALID]:
        _choose_base(w)
    h = w.exponential.base[0]
    span = where(active, lane[STOP] - lane[TIME], 0.0)
    steps = floor(span / h)
    usable = steps < 2.0**LEVELS
    lane[FAILURE] = where(active & ~usable, NOT_FINITE, lane[FAILURE])
    lane[TIME] = where(active & usable, lane[STOP], lane[TIME])
    rest = where(usable, span - steps * h, 0.0)
    if some(rest > 0.0):
        _apply_series(w, w.model.count[order], rest)
    _apply_powers(w, w.model.count[order], where(usable, steps, 0.0))
    return 0


@inline
def _multiply(products: Products, n: int, a: Rows, b: Rows, out: Rows) -> None:
    """Set ``out`` to the first n results of the table of products."""
    if products.code and n == len(products.start) - 1:
        generated(products.code, a, b, b, out)
    else:
        for i in range(n):
            out[i] = total(products, i, a, b)


@inline
def _apply_series(w: Engine, n: int, span: Lanes) -> None:
    """Multiply the first n rows of x by exp(A span), by Horner's rule. The span is less than the base step."""
    x = w.x
    old = w.exponential.partial_sums[0]
    new = w.exponential.partial_sums[1]
    copy(x, old)
    for i in range(w.model.count[2], len(x)):
        new[i] = x[i]
    for k in range(TERMS, 0, -1):
        length = span * (1.0 / k)
        _multiply(w.model.propagator.a_times_x, n, w.constants, old, new)
        for i in range(n):
            new[i] = x[i] + length * new[i]
        old, new = new, old
    for i in range(n):
        x[i] = where(span > 0.0, old[i], x[i])


@inline
def _apply_powers(w: Engine, n: int, steps: Lanes) -> None:
    """Multiply the first n rows of x by exp(A h steps), one binary digit of ``steps`` at a time."""
    x = w.x
    product = w.exponential.product
    level = 0
    while some(steps > 0.0):
        if level == w.valid[POWERS_VALID]:
            _add_power(w, level)
        half = floor(0.5 * steps)
        odd = steps > 2.0 * half
        if some(odd):
            _multiply(w.model.propagator.p_times_x, n, w.exponential.powers[level], x, product)
            for i in range(n):
                x[i] = where(odd, product[i], x[i])
        steps = half
        level += 1


@helper
def _choose_base(w: Engine) -> None:
    """The base step is the largest power of two that is short enough, so that round times need no Taylor series."""
    entries = w.model.propagator.entries
    sums = w.exponential.column_sums
    for j in range(w.model.states):
        sums[j] = 0.0
    for k in range(len(entries)):
        sums[entries[k, 1]] += abs(w.constants[entries[k, 0]])
    norm = spread(LEAST_NORM)
    for j in range(w.model.states):
        norm = larger(norm, sums[j]) + 0.0 * norm  # the last term keeps a NaN
    base = w.exponential.base
    base[0] = MAX_NORM / norm
    for lane in range(LANES):
        longest = base[0, lane]
        base[0, lane] = math.ldexp(0.5, math.frexp(longest)[1]) if longest > 0.0 else math.nan
    w.valid[BASE_VALID] = 1
    w.valid[POWERS_VALID] = 0


@helper
def _add_power(w: Engine, level: int) -> None:
    """Compute exp(A h 2^level): the first by Taylor's series, and each other as the square of the last.

    Next to a very fast rate, a slow one would be lost in the rounding of a diagonal near 1. So the diagonal less 1 is
    carried along too.
    """
    propagator = w.model.propagator
    work = w.exponential
    power = work.powers[level]
    less_one = work.diagonal_less_one
    diagonal = propagator.diagonal
    n = propagator.count
    power[n] = 1.0
    if level == 0:
        for i in range(n):
            power[i] = 0.0
        for j in range(len(diagonal)):
            power[diagonal[j]] = 1.0
        for k in range(TERMS, 0, -1):
            length = work.base[0] * (1.0 / k)
            _multiply(propagator.a_times_p, n, w.constants, power, work.matrix_term)
            for i in range(n):
                power[i] = length * work.matrix_term[i]
            for j in range(len(diagonal)):
                less_one[j] = power[diagonal[j]]
                power[diagonal[j]] += 1.0
    else:
        last = work.powers[level - 1]
        _multiply(propagator.p_times_p, n, last, last, power)
        for j in range(len(diagonal)):
            less_one[j] = less_one[j] * (2.0 + less_one[j]) + total(propagator.cross, j, last, last)
            power[diagonal[j]] = where(less_one[j] > -0.5, 1.0 + less_one[j], power[diagonal[j]])
    w.valid[POWERS_VALID] = level + 1
