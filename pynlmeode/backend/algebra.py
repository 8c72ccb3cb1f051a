"""Dense algebra for subjects' small matrices. Each routine works on the leading n by n part of its arrays.

The routines also take ``Rows`` for a vector and ``Blocks`` for a matrix, and then serve one subject in each lane. A
matrix of plain numbers that those subjects share may come first among the arguments.
"""

from __future__ import annotations

import math

from pynlmeode.backend.native.jit import helper, inline
from pynlmeode.backend.native.structs import Blocks, Floats, Floats2, zero_for

# A determinant is built as a product, which saves logarithms, and folded into its logarithm before it can overflow.
LARGEST_PRODUCT = 1e100
LONG_SUM = 8  # terms


@helper
def clear(a: Floats2) -> None:
    """Set the whole of a to zero."""
    for i in range(len(a)):
        for j in range(len(a[i])):
            a[i, j] = 0.0


@helper
def cholesky(a: Floats2, n: int) -> float:
    """Overwrite a's lower triangle with C, where a = C C'. Give log|a|, or NaN unless a is positive definite."""
    factorise(a, n)
    product, logarithm = 1.0, 0.0
    for j in range(n):
        product, logarithm = _times_square(product, logarithm, a[j, j])
    return logarithm + math.log(product)


@helper
def lane_log_determinant(factor: Blocks, lane: int) -> float:
    """log|C C'| for one lane's Cholesky ``factor`` C, or NaN if the matrix was not positive definite."""
    product, logarithm = 1.0, 0.0
    for j in range(len(factor)):
        product, logarithm = _times_square(product, logarithm, factor[j, j, lane])
    return logarithm + math.log(product)


@inline
def _times_square(product: float, logarithm: float, diagonal: float) -> tuple[float, float]:
    """Take one more of C's diagonal into a determinant, which is kept as product * exp(logarithm)."""
    product *= diagonal * diagonal
    if 1 / LARGEST_PRODUCT < product < LARGEST_PRODUCT:
        return product, logarithm
    if not 0.0 < diagonal < math.inf:
        return 1.0, math.nan
    return 1.0, logarithm + math.log(product)


@helper
def factorise(a: Floats2, n: int) -> None:
    """Overwrite a's lower triangle with C, where a = C C'. Its diagonal is positive only if a is positive definite."""
    for j in range(n):
        a[j, j] = math.sqrt(a[j, j] - dot(a[j], a[j], j))
        _fill_column(a, n, j)


@inline
def _fill_column(a: Floats2, n: int, j: int) -> None:
    """Column j of the factor, below the diagonal. Four rows go together, since each sum waits for its last term."""
    reciprocal = 1.0 / a[j, j]
    for i in range(j + 1, n, 4):
        rows = a[i], a[min(i + 1, n - 1)], a[min(i + 2, n - 1)], a[min(i + 3, n - 1)]
        first, second, third, fourth = rows[0][j], rows[1][j], rows[2][j], rows[3][j]
        for k in range(j):
            first -= rows[0][k] * a[j, k]
            second -= rows[1][k] * a[j, k]
            third -= rows[2][k] * a[j, k]
            fourth -= rows[3][k] * a[j, k]
        rows[0][j] = first * reciprocal
        rows[1][j] = second * reciprocal
        rows[2][j] = third * reciprocal
        rows[3][j] = fourth * reciprocal


@inline
def add_multiple(factor: float, a: Floats, begin: int, end: int, out: Floats) -> None:
    """Add a multiple of these entries of a to those of out."""
    for k in range(begin, end):
        out[k] += factor * a[k]


@inline
def add_outer_product(multiple: float, a: Floats, b: Floats, out: Floats2) -> None:
    """Add a multiple of a b' to the whole of out."""
    for r in range(len(out)):
        add_multiple(multiple * a[r], b, 0, len(b), out[r])


@helper
def solve(factor: Floats2, n: int, b: Floats) -> None:
    """Overwrite b with inv(C C') b, for the Cholesky ``factor`` C."""
    for i in range(n):
        value = b[i]
        for k in range(i):
            value -= factor[i, k] * b[k]
        b[i] = value / factor[i, i]
    for i in range(n - 1, -1, -1):
        value = b[i]
        for k in range(i + 1, n):
            value -= factor[k, i] * b[k]
        b[i] = value / factor[i, i]


@helper
def invert(factor: Floats2, n: int, out: Floats2) -> None:
    """out = inv(C C'), for the Cholesky ``factor`` C."""
    for i in range(n):  # the lower triangle of inv(C), by forward substitution on whole rows
        for j in range(i + 1):
            out[i, j] = 1.0 if i == j else 0.0
        for k in range(i):
            add_multiple(-factor[i, k], out[k], 0, k + 1, out[i])
        reciprocal = 1.0 / factor[i, i]
        for j in range(i + 1):
            out[i, j] *= reciprocal
    for i in range(n):  # that of inv(C)' inv(C), whose row i needs only the rows from i on
        diagonal = out[i, i]
        for j in range(i + 1):
            out[i, j] *= diagonal
        for k in range(i + 1, n):
            add_multiple(out[k, i], out[k], 0, i + 1, out[i])
        for j in range(i):
            out[j, i] = out[i, j]


@helper
def multiply(a: Floats2, b: Floats2, n: int, columns: int, out: Floats2) -> None:
    """out = a b, for b with this many columns. Zeros in a, as in a diagonal or blocked L, cost nothing."""
    for i in range(n):
        for j in range(columns):
            out[i, j] = 0.0
        for k in range(n):
            factor = a[i, k]
            if factor != 0.0:
                for j in range(columns):
                    out[i, j] += factor * b[k, j]


@helper
def sandwich(a: Floats2, middle: Floats2, n: int, shift: float, product: Floats2, out: Floats2) -> None:
    """out = a middle a' + shift I, for a symmetric middle. ``product`` is overwritten with middle a'."""
    multiply(a, middle, n, n, product)
    for i in range(n):
        for j in range(i):
            product[i, j], product[j, i] = product[j, i], product[i, j]
    multiply(a, product, n, n, out)
    for i in range(n):
        out[i, i] += shift


@helper
def transform(a: Floats2, x: Floats, n: int, out: Floats) -> None:
    """out = a x."""
    for i in range(n):
        out[i] = dot(a[i], x, n)


@inline
def dot(a: Floats, b: Floats, n: int) -> float:
    """a' b. A long one is taken as four sums, since each waits for its last term."""
    value = zero_for(b)
    fours = n - n % 4 if n >= LONG_SUM else 0
    if fours:
        second = third = fourth = zero_for(b)
        for k in range(0, fours, 4):
            value += a[k] * b[k]
            second += a[k + 1] * b[k + 1]
            third += a[k + 2] * b[k + 2]
            fourth += a[k + 3] * b[k + 3]
        value = (value + second) + (third + fourth)
    for k in range(fours, n):
        value += a[k] * b[k]
    return value
