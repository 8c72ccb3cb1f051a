"""The tables with which the implicit integrator factors c I - J and solves with it, skipping J's zeros.

A state exchanges with few others, so in a good order of pivots the factors L and U are about as sparse as J. The order
is Markowitz's (1957), among the diagonal entries only, since lanes cannot pivot apart.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np

from pynlmeode.backend.kernels.engine import Elimination, Products
from pynlmeode.backend.products import Entry


def elimination(n: int, nonzero: Iterable[Entry]) -> Elimination:
    """The tables for an n by n matrix that has these entries, and its diagonal."""
    in_row: list[set[int]] = [set() for _ in range(n)]  # off the diagonal, among the states not yet eliminated
    in_column: list[set[int]] = [set() for _ in range(n)]
    for i, j in nonzero:
        if i != j:
            in_row[i].add(j)
            in_column[j].add(i)

    number: dict[Entry, int] = {}  # of each entry of the factors, in the order in which they can be computed
    earlier_pivots: dict[Entry, list[int]] = {}  # those whose elimination changes an entry
    left_of_pivot: list[list[int]] = [[] for _ in range(n)]  # by row: the columns of L
    divisors = []
    order = []
    remaining = list(range(n))
    while remaining:
        k = min(remaining, key=lambda state: len(in_row[state]) * len(in_column[state]))
        remaining.remove(k)
        order.append(k)
        right = sorted(in_row[k])
        below = sorted(in_column[k])
        for entry in [(k, k), *((k, j) for j in right), *((i, k) for i in below)]:
            number[entry] = len(number)
            divisors.append(number[k, k] if entry[1] == k else -1)
        for j in right:
            in_column[j].discard(k)
        for i in below:
            in_row[i].discard(k)
            left_of_pivot[i].append(k)
            for j in right:
                earlier_pivots.setdefault((i, j), []).append(k)
                if i != j:
                    in_row[i].add(j)
                    in_column[j].add(i)

    return Elimination(
        order=order,
        source=[i * n + j for i, j in number],
        divisor=divisors,
        pivot=[number[i, i] for i in range(n)],
        updates=_table([[(number[i, k], number[k, j]) for k in earlier_pivots.get((i, j), ())] for i, j in number]),
        lower=_table([[(number[i, k], k) for k in left_of_pivot[i]] for i in range(n)]),
        upper=_table([[(number[i, j], j) for j in sorted(in_row[i])] for i in range(n)]),
    )


def _table(sums: Sequence[Sequence[tuple[int, int]]]) -> Products:
    left, right = np.array([pair for pairs in sums for pair in pairs], np.int64).reshape(-1, 2).T
    return Products(start=np.cumsum([0, *map(len, sums)]), left=left, right=right)
