"""``TaylorJets``: the solver's results near one point, extrapolated from there in place of being solved.

Each component of a jet is continued in a straight line along the directions. Most of the slopes are other components of
the same jet, and so are exact. The rest are differences, which take one more solution for each direction. However many
parameters are then moved, nothing more is solved, and the results have none of an integrator's noise.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.jets import Basis
from pynlmeode.backend.native.jit import Kernel
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Struct

DIFFERENCED = -1  # marks a column whose slope no other column holds, so that it is taken by a difference


class Extrapolation(Struct):
    """One thread's memory for ``extrapolate``."""

    runs: Ints
    first_output: Ints  # (runs + 1)
    directions: Floats2  # (runs, directions)
    origin: Floats2  # the same, where the model was solved
    moving: Ints  # the directions on which the jets depend
    columns: Ints  # those of ``jets`` that the solver fills
    values: Floats2  # (outputs, columns): at the origin
    slopes: Floats3  # (moving directions, outputs, columns)
    jets: Floats2  # the result
    sums: Floats  # (columns): of one output


@Kernel
def extrapolate(w: Extrapolation, count: int) -> int:
    """Fill the jets of the first ``count`` of ``runs``."""
    sums = w.sums
    for i in range(count):
        run = w.runs[i]
        for output in range(w.first_output[run], w.first_output[run + 1]):
            for c in range(len(sums)):
                sums[c] = 0.0
            for k in range(len(w.moving)):
                change = w.directions[run, w.moving[k]] - w.origin[run, w.moving[k]]
                if change != 0.0:
                    slopes = w.slopes[k, output]
                    for c in range(len(sums)):
                        sums[c] += change * slopes[c]
            for c in range(len(sums)):
                w.jets[output, w.columns[c]] = w.values[output, c] + sums[c]
    return 0


class Differences(Struct):
    """Memory for ``take_slopes``."""

    extrapolation: Extrapolation
    changes: Floats  # (runs): of the direction that has been moved
    sources: Ints  # (columns): the place in ``values`` of each one's exact slope, or DIFFERENCED


@Kernel
def take_slopes(w: Differences, k: int) -> int:
    """Fill the slopes along the k-th moving direction, from the solution that is now in the jets."""
    taylor = w.extrapolation
    for run in range(len(w.changes)):
        reciprocal = 1.0 / w.changes[run]
        for output in range(taylor.first_output[run], taylor.first_output[run + 1]):
            values = taylor.values[output]
            for c in range(len(values)):
                difference = (taylor.jets[output, taylor.columns[c]] - values[c]) * reciprocal
                taylor.slopes[k, output, c] = difference if w.sources[c] == DIFFERENCED else values[w.sources[c]]
    return 0


@lru_cache(maxsize=256)
def _exact_slopes(basis: Basis, columns: tuple[int, ...], direction: int) -> NDArray:
    """For each of ``columns``, the position of the one that holds its derivative along the direction, if any does."""
    width = len(basis.keys)
    position = {column: c for c, column in enumerate(columns)}
    sources = np.full(len(columns), DIFFERENCED)
    for c, column in enumerate(columns):
        quantity, component = divmod(column, width)
        key = tuple(sorted((*basis.keys[component], direction)))
        if key in basis.index:
            sources[c] = position.get(quantity * width + basis.index[key], DIFFERENCED)
    return sources


def alternate_sides(n_runs: int) -> NDArray:
    """Runs step to alternate sides, so that the errors of one-sided differences cancel in the sum over subjects."""
    return 1.0 - 2.0 * (np.arange(n_runs) % 2)


class TaylorJets:
    """``jets`` has a row for each output, and holds the solution at ``directions``, which are (runs, directions).

    ``solve_moved(d)`` fills ``jets`` with the solution where direction d is changed by ``steps[d]``, to
    ``alternate_sides``.
    """

    def __init__(
        self,
        basis: Basis,
        jets: NDArray,
        columns: NDArray,
        directions: NDArray,
        first_output: NDArray,
        moving: Sequence[int],
        steps: NDArray,
        solve_moved: Callable[[int], None],
    ) -> None:
        self._shared = Extrapolation(
            first_output=first_output,
            directions=directions,
            origin=directions.copy(),
            moving=moving,
            columns=columns,
            values=jets.take(columns, axis=1),
            slopes=np.empty((len(moving), len(jets), len(columns))),
            jets=jets,
        )
        sides = alternate_sides(len(directions))
        for k, d in enumerate(moving):
            solve_moved(d)
            sources = _exact_slopes(basis, tuple(columns.tolist()), d)
            take_slopes(Differences(extrapolation=self._shared, changes=sides * steps[d], sources=sources), k)

    def fill(self, runs: NDArray) -> None:
        """Bring these runs' jets up to date with their directions."""
        extrapolate(self._shared.replace(runs=runs, sums=np.empty(len(self._shared.columns))), len(runs))
