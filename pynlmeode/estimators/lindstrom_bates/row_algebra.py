"""Matrices whose rows are whole vectors of the CPU, and the algebra that works on them row by row.

A row of [Z X w] has only a few numbers, so a loop over them costs far more than its arithmetic does. Here a row is
padded with zeros to a multiple of eight numbers, and adding a multiple of one row to another is one instruction.
"""

from __future__ import annotations

from pynlmeode.backend.native.jit import helper, inline
from pynlmeode.backend.native.lanes import LANES, spread
from pynlmeode.backend.native.structs import Blocks, Floats2, Rows, Struct, rows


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
