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
    INTERVALS,
    IS_SPARSE,
    LEVELS_USED,
    LIVE_POWER_ROWS,
    MATRICES,
    NOT_FINITE,
    POWERS_VALID,
    SERIES_ROW,
    STOP,
    TIME,
    Engine,
    Products,
    running,
    total,
)
from pynlmeode.backend.kernels.live import find_live_powers, find_live_states
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.lanes import LANES, Lanes, floor, larger, smaller, some, spread, where
from pynlmeode.backend.native.structs import Blocks, Ints, Rows, generated

# The greatest norm of A h, and the terms of the series. The first pair is exact to rounding, and the second to 1e-6.
EXACT_SERIES = (1 / 8, 10)
ROUGH_SERIES = (1 / 4, 5)
LEAST_NORM = 1e-200  # keeps the base step finite when A is 0
# The binary digits that an interval may have. States in very different units make A large and the base step short,
# which costs digits but no accuracy: there are 64 for the rates themselves, and 128 for a factor of 1e38.
LEVELS = 192
# A lane with a longer base step begins its powers so many levels later at most. Lanes that have the same interval then
# need the same levels, and the others are passed over.
MAX_SHIFT = 4


@Kernel
def propagate(w: Engine, order: int) -> int:
    """Take each lane to its stop, for derivatives up to this order."""
    lane = w.lane
    active = running(w)
    if not w.valid[BASE_VALID]:
        _choose_base(w)
        if len(w.model.propagator.a_rows):
            find_live_powers(w)
    h = w.exponential.base[0]
    span = where(active, lane[STOP] - lane[TIME], 0.0)
    steps = floor(span / h)
    usable = steps < 2.0**LEVELS
    lane[FAILURE] = where(active & ~usable, NOT_FINITE, lane[FAILURE])
    lane[TIME] = where(active & usable, lane[STOP], lane[TIME])
    rest = where(usable, span - steps * h, 0.0)
    n = w.model.count[order]
    if w.exponential.counts[IS_SPARSE]:
        n = find_live_states(w, n)
    else:
        w.exponential.counts[INTERVALS] += 1
    _copy_inputs(w)
    if some(rest > 0.0):
        _apply_series(w, n, rest)
    _apply_powers(w, n, where(usable, steps * w.exponential.first_power[0], 0.0))
    return 0


@inline
def _multiply(products: Products, listed: Ints, n: int, a: Rows, b: Rows, out: Rows) -> None:
    """Set the first n ``listed`` rows of ``out`` to those results of the table of products."""
    if products.code and n == len(products.start) - 1:
        generated(products.code, a, b, b, out)
    else:
        for k in range(n):
            out[listed[k]] = total(products, listed[k], a, b)


@inline
def _copy_inputs(w: Engine) -> None:
    """Copy the infusion rates and the constant 1 from x to both of its buffers. Products read them, and write none."""
    buffers = w.exponential.x_buffers
    for row in range(len(w.model.propagator.a_times_x.start) - 1, len(w.x)):
        buffers[0, row] = buffers[1, row] = w.x[row]


@inline
def _series(w: Engine, products: Products, listed: Ints, n: int, span: Lanes, b: Rows, sums: Blocks) -> None:
    """exp(A span) b by Horner's rule: s = b, and then s = b + (span / k) A s for k from the last term down to 1.

    ``products`` multiply A and s, and only the first n ``listed`` rows are computed. The result is left in ``sums[1]``,
    and the s before it in ``sums[0]``.
    """
    partial_sum = b
    for term in range(w.exponential.terms, 0, -1):
        next_sum = sums[term % 2]
        length = span * (1.0 / term)
        w.constants[SERIES_ROW] = length  # where the generated code reads it
        if products.code and n == len(products.start) - 1:
            generated(products.code, w.constants, partial_sum, b, next_sum)
        else:
            for k in range(n):
                row = listed[k]
                next_sum[row] = b[row] + length * total(products, row, w.constants, partial_sum)
        partial_sum = next_sum


@inline
def _apply_series(w: Engine, n: int, span: Lanes) -> None:
    """Multiply the first n live rows of x by exp(A span). The span is less than the base step."""
    live = w.exponential.live_rows
    sums = w.exponential.x_buffers
    _series(w, w.model.propagator.a_times_x, live, n, span, w.x, sums)
    for k in range(n):
        row = live[k]
        w.x[row] = where(span > 0.0, sums[1, row], w.x[row])


@inline
def _apply_powers(w: Engine, n: int, steps: Lanes) -> None:
    """Multiply the first n live rows of x by the power for each binary digit of ``steps`` that is 1."""
    live = w.exponential.live_rows
    x = w.x
    product = w.exponential.x_buffers[0]
    is_in_place = True  # the product and x change places after each multiplication
    level = 0
    while some(steps > 0.0):
        if level == w.valid[POWERS_VALID]:
            _add_power(w, level)
        half = floor(0.5 * steps)
        odd = steps > 2.0 * half
        if some(odd):
            _multiply(w.model.propagator.p_times_x, live, n, w.exponential.powers[level], x, product)
            if some(~odd):  # those lanes keep their x
                for k in range(n):
                    row = live[k]
                    product[row] = where(odd, product[row], x[row])
            x, product = product, x
            is_in_place = not is_in_place
        steps = half
        level += 1
    if not is_in_place:
        for k in range(n):
            w.x[live[k]] = x[live[k]]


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
    base[0] = w.exponential.max_norm / norm
    shortest = math.inf
    for lane in range(LANES):
        longest = base[0, lane]
        base[0, lane] = math.ldexp(0.5, math.frexp(longest)[1]) if longest > 0.0 else math.nan
        if base[0, lane] < shortest:
            shortest = base[0, lane]
    w.exponential.first_power[0] = smaller(base[0] / shortest, 2.0**MAX_SHIFT)
    w.valid[BASE_VALID] = 1
    w.valid[POWERS_VALID] = 0


@helper
def _add_power(w: Engine, level: int) -> None:
    """Compute one of the powers: the first by Taylor's series, and each other as the square of the last.

    Next to a very fast rate, a slow one would be lost in the rounding of a diagonal near 1. So the diagonal less 1 is
    carried along too.
    """
    propagator = w.model.propagator
    work = w.exponential
    power = work.powers[level]
    less_one = work.diagonal_less_one
    diagonal = propagator.diagonal
    live = work.live_power_rows
    n = work.counts[LIVE_POWER_ROWS]
    power[propagator.count] = 1.0
    if level == 0:
        work.counts[MATRICES] += 1 - work.counts[IS_SPARSE]
        base = work.base[0]
        _series(w, propagator.a_times_p, live, n, base, work.identity, work.power_buffers)
        for k in range(n):
            power[live[k]] = work.power_buffers[1, live[k]]
        for j in range(len(diagonal)):
            less_one[j] = base * total(propagator.a_times_p, diagonal[j], w.constants, work.power_buffers[0])
    else:
        last = work.powers[level - 1]
        waiting = work.first_power[0] >= float(1 << min(level, MAX_SHIFT + 1))  # these lanes keep their first power
        _multiply(propagator.p_times_p, live, n, last, last, power)
        for j in range(len(diagonal)):
            squared = less_one[j] * (2.0 + less_one[j]) + total(propagator.cross, j, last, last)
            less_one[j] = where(waiting, less_one[j], squared)
            power[diagonal[j]] = where(squared > -0.5, 1.0 + squared, power[diagonal[j]])
        if some(waiting):
            for k in range(n):
                power[live[k]] = where(waiting, last[live[k]], power[live[k]])
    w.valid[POWERS_VALID] = level + 1
    work.counts[LEVELS_USED] = max(work.counts[LEVELS_USED], level + 1)
