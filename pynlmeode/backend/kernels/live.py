"""Which rows of a linear system's jets are *live*, that is, can be other than zero just now.

The effect of an occasion is in the rates only during that occasion, and in the states only from then on. So with many
occasions most derivatives are zero at any time. Leaving them out changes no result.
"""

from __future__ import annotations

from pynlmeode.backend.kernels.engine import (
    DEAD_ROWS,
    IS_SPARSE,
    LEVELS_USED,
    LIVE_POWER_ROWS,
    LIVE_ROWS,
    ROWS_LISTED_FOR,
    Engine,
    no_lanes,
)
from pynlmeode.backend.native.jit import helper, inline
from pynlmeode.backend.native.lanes import some
from pynlmeode.backend.native.structs import Ints, Ints2, Rows

# Live rows are walked through a table. Generated code does all the rows in the time that this share of them takes.
SPARSE_SHARE = 0.4


@inline
def _mark(values: Rows, row: int, pair: Ints, is_live: Ints) -> None:
    """Mark the pair of directions as live if the row, which is the derivative along them, is not zero in some lane."""
    if some(~(values[row] == 0.0)):
        is_live[pair[0]] = is_live[pair[1]] = 1


@helper
def _list_rows(pairs: Ints2, n: int, is_live: Ints, listed: Ints) -> int:
    """List those of the first n rows whose directions are both live, and give their number."""
    count = 0
    for row in range(n):
        if is_live[pairs[row, 0]] and is_live[pairs[row, 1]]:
            listed[count] = row
            count += 1
    return count


@helper
def find_live_powers(w: Engine) -> None:
    """After a change in A, list the live rows of its exponential. The others are kept at zero."""
    tables = w.model.propagator
    work = w.exponential
    is_live = work.in_rates
    for d in range(1, len(is_live)):
        is_live[d] = 0
    for k in range(len(tables.a_rows)):
        _mark(w.constants, tables.a_rows[k], tables.a_directions[k], is_live)

    work.counts[ROWS_LISTED_FOR] = 0
    was_sparse = work.counts[IS_SPARSE]
    n_live = 0
    for k in range(len(tables.a_rows)):
        n_live += is_live[tables.a_directions[k, 0]] & is_live[tables.a_directions[k, 1]]
    work.counts[IS_SPARSE] = n_live < SPARSE_SHARE * len(tables.a_rows)
    if not work.counts[IS_SPARSE]:
        for d in range(len(is_live)):
            is_live[d] = 1
    if was_sparse or work.counts[IS_SPARSE]:
        for level in range(work.counts[LEVELS_USED]):
            for k in range(work.counts[LIVE_POWER_ROWS]):
                work.powers[level, work.live_power_rows[k]] = 0.0
        work.counts[LEVELS_USED] = 0
        work.counts[LIVE_POWER_ROWS] = _list_rows(tables.p_directions, tables.count, is_live, work.live_power_rows)
    if was_sparse and not work.counts[IS_SPARSE]:
        for row in range(len(work.live_rows)):
            work.live_rows[row] = row


@helper
def find_live_states(w: Engine, n: int) -> int:
    """List those of the first n rows of x that are live, or will be after a product with A. Give their number."""
    tables = w.model.propagator
    work = w.exponential
    if work.counts[ROWS_LISTED_FOR] == n and _are_still_dead(w):
        return work.counts[LIVE_ROWS]
    is_live = work.in_states
    for d in range(len(is_live)):
        is_live[d] = work.in_rates[d]
    for row in range(len(tables.x_directions)):
        _mark(w.x, row, tables.x_directions[row], is_live)
    n_live = n_dead = 0
    for row in range(len(tables.x_directions)):
        if not is_live[tables.x_directions[row, 0]] & is_live[tables.x_directions[row, 1]]:
            work.dead_rows[n_dead] = row
            n_dead += 1
        elif row < n:
            work.live_rows[n_live] = row
            n_live += 1
    work.counts[ROWS_LISTED_FOR] = n
    work.counts[LIVE_ROWS] = n_live
    work.counts[DEAD_ROWS] = n_dead
    return n_live


@inline
def _are_still_dead(w: Engine) -> bool:
    """Whether the rows of x that were left out are still zero. A dose may have changed one."""
    work = w.exponential
    revived = no_lanes()
    for k in range(work.counts[DEAD_ROWS]):
        revived = revived | ~(w.x[work.dead_rows[k]] == 0.0)
    return not some(revived)
