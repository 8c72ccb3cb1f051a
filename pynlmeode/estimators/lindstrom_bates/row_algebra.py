"""Matrices whose rows are whole vectors of the CPU, and the algebra that works on them row by row.

A row of [Z X w] has only a few numbers, so a loop over them costs far more than its arithmetic does. Here a row is
padded with zeros to a multiple of eight numbers, and adding a multiple of one row to another is one instruction.
"""

from __future__ import annotations

from pynlmeode.backend.native.jit import helper, inline
from pynlmeode.backend.native.lanes import LANES, spread
from pynlmeode.backend.native.structs import Blocks, Floats, Floats2, Rows, Struct, rows


class Wide(Struct):
    """Two views of one matrix."""

    numbers: Floats2  # (rows, columns and padding)
    vectors: Blocks  # (rows, vectors in a row, lanes)


def wide(n_rows: int, n_columns: int) -> Wide:
    """A matrix of zeros."""
    n_vectors = max(-(-n_columns // LANES), 1)
    vectors = rows(n_rows, n_vectors)
    return Wide(numbers=vectors.reshape(n_rows, n_vectors * LANES), vectors=vectors)


@inline
def add_row(total: Rows, multiple: float, row: Rows) -> None:
    """total += multiple row. With nested groups, or a factor of many levels, most multiples are zero."""
    if multiple != 0.0:
        total[0] += multiple * row[0]
        for k in range(1, len(total)):
            total[k] += multiple * row[k]


@inline
def scale_row(row: Rows, multiple: float) -> None:
    row[0] *= multiple
    for k in range(1, len(row)):
        row[k] *= multiple


@inline
def clear_row(row: Rows) -> None:
    row[0] = spread(0.0)
    for k in range(1, len(row)):
        row[k] = spread(0.0)


@inline
def copy_row(out: Rows, row: Rows) -> None:
    out[0] = row[0]
    for k in range(1, len(out)):
        out[k] = row[k]


@inline
def weighted_square(matrix: Wide, weights: Floats, first: int, end: int, n: int, out: Blocks) -> None:
    """The first n rows of M'M, where M is the rows of ``matrix`` from ``first`` up to ``end``, times their weights.

    Four rows are summed together, since each sum waits for its last term. So up to three more than n are filled.
    """
    for r in range(0, n, 4):
        # With nested groups, or a factor of many levels, four columns are zero but for a short stretch.
        begin, stop = first, end
        while begin < stop and _are_four_zeros(matrix.numbers[begin], r):
            begin += 1
        while begin < stop and _are_four_zeros(matrix.numbers[stop - 1], r):
            stop -= 1
        for k in range(len(out[r])):
            a = b = c = d = spread(0.0)
            for j in range(begin, stop):
                row = matrix.numbers[j]
                weighted = weights[j] * weights[j] * matrix.vectors[j, k]
                a += row[r] * weighted
                b += row[r + 1] * weighted
                c += row[r + 2] * weighted
                d += row[r + 3] * weighted
            out[r, k], out[r + 1, k], out[r + 2, k], out[r + 3, k] = a, b, c, d


@inline
def _are_four_zeros(row: Floats, first: int) -> bool:
    return row[first] == 0.0 and row[first + 1] == 0.0 and row[first + 2] == 0.0 and row[first + 3] == 0.0


@helper
def multiply_rows(a: Floats2, b: Blocks, first_of_b: int, out: Blocks, first_of_out: int) -> None:
    """a b, for a square a. The rows of b and of the product begin at these places."""
    for i in range(len(a)):
        row = out[first_of_out + i]
        clear_row(row)
        for k in range(len(a)):
            add_row(row, a[i, k], b[first_of_b + k])


@helper
def solve_forwards(factor: Floats2, b: Blocks) -> None:
    """Overwrite b with inv(C) b, for the lower triangular ``factor`` C."""
    for i in range(len(b)):
        for k in range(i):
            add_row(b[i], -factor[i, k], b[k])
        scale_row(b[i], 1.0 / factor[i, i])


@helper
def solve_backwards(factor: Floats2, b: Blocks) -> None:
    """Overwrite b with inv(C') b."""
    for i in range(len(b) - 1, -1, -1):
        for k in range(i + 1, len(b)):
            add_row(b[i], -factor[k, i], b[k])
        scale_row(b[i], 1.0 / factor[i, i])
