"""The sums of ``terms.py`` for many random directions, such as one for each of 60 occasions.

Generated code has a line for each pair of directions, which would take longer to compile than the whole fit does.
Here only the partial derivatives in the few inputs are generated. A kernel applies the chain rule along the rows of the
jets, and passes over the directions that have no effect yet. The formulas and their symbols are those of ``Terms``.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import add_multiple, dot
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES, some, spread
from pynlmeode.backend.native.structs import Blocks, Floats, Floats2, Floats3, Ints, Rows, Struct, rows
from pynlmeode.likelihood.observation_loop import ObservationLoop, Source
from pynlmeode.likelihood.terms import Quantity, Terms

FEWEST_DIRECTIONS = 18  # that are random; with fewer, generated code is as quick

DERIVATIVES = (Terms.deviance, Terms.gradient, Terms.hessian, Terms.eta_information)
# For each set of sums that can be taken, the partial derivatives that it needs.
PARTIALS: dict[tuple[Quantity, ...], tuple[Quantity, ...]] = {
    DERIVATIVES: (Terms.deviance, Terms.first_partials, Terms.second_partials, Terms.eta_information_in_inputs),
    (Terms.information,): (Terms.information_in_inputs,),
    (Terms.trace_gradient,): (Terms.eta_information_in_inputs, Terms.eta_information_partials),
}

NO_COLUMN = -1


class Chain(Struct):
    """One thread's memory. There are m inputs, of which the first depend on eta, and n directions, r of them random."""

    runs: Ints
    first_output: Ints  # (runs + 1)
    jets: Floats2  # (outputs, columns)
    previous: Ints  # (observations): the one before
    has_second: int  # whether the jets' second derivatives count
    n_random: int
    column: Ints  # (m): where each input's jet begins, or NO_COLUMN if its derivatives are constant
    is_previous: Ints  # (m): whether that is in the row of the observation before
    run_inputs: Floats2  # (runs, r r): W

    # By output: the partial derivatives in the inputs.
    deviances: Floats
    first_partials: Floats2  # D_v
    second_partials: Floats3  # D_vw
    information_in_inputs: Floats3  # J_vw
    information_partials: Floats3  # the derivative of J_vw in each input, with v and w on one axis

    # By run: the results.
    deviance: Floats
    gradient: Floats2  # or that of the trace
    hessian: Floats3
    information: Floats3

    rows: Ints  # (m): the row of ``jets`` that has each input
    slopes: Floats2  # (m, n or a little more): the inputs' first derivatives
    slope_vectors: Blocks  # the same memory. Here the lanes of a vector are eight directions
    combined_vectors: Rows  # a sum over the inputs
    hessian_sum: Blocks  # (r, vectors)
    information_sum: Blocks  # (r or n, vectors)
    weighted: Floats2  # (m, r): W times those
    combined: Floats  # (n): the same, for the trace
    packed: Floats  # a sum for each second derivative, in the order of a jet's


@Kernel
def sum_derivatives(w: Chain, count: int) -> int:
    """Fill D, its gradient and Hessian, and the information on eta, for the first ``count`` of ``runs``."""
    n = len(w.combined)
    for i in range(count):
        run = w.runs[i]
        w.deviance[run] = 0.0
        _zero(w.gradient[run])
        _zero(w.packed)
        _clear(w.hessian_sum)
        _clear(w.information_sum)
        for output in range(w.first_output[run], w.first_output[run + 1]):
            _load_slopes(w, output)
            w.deviance[run] += w.deviances[output]
            for v in range(len(w.slopes)):
                partial = w.first_partials[output, v]
                add_multiple(partial, w.slopes[v], 0, n, w.gradient[run])
                if w.has_second and w.column[v] != NO_COLUMN and partial != 0.0:
                    jet = w.jets[w.rows[v]]
                    first = w.column[v] + 1 + n
                    for k in range(len(w.packed)):
                        w.packed[k] += partial * jet[first + k]
            _add_products(w, w.second_partials[output], w.hessian_sum)
            _add_products(w, w.information_in_inputs[output], w.information_sum)
        for a in range(w.n_random):
            for d in range(a, n):
                w.hessian_sum[a, d // LANES, d % LANES] += w.packed[_row_offset(a, n) + d]
        _store_symmetric(w.hessian_sum, w.hessian[run])
        _store_symmetric(w.information_sum, w.information[run])
    return 0


@Kernel
def sum_information(w: Chain, count: int) -> int:
    """Fill the information on all the directions."""
    for i in range(count):
        run = w.runs[i]
        _clear(w.information_sum)
        for output in range(w.first_output[run], w.first_output[run + 1]):
            _load_slopes(w, output)
            _add_products(w, w.information_in_inputs[output], w.information_sum)
        _store_symmetric(w.information_sum, w.information[run])
    return 0


@Kernel
def sum_trace_gradient(w: Chain, count: int) -> int:
    """Fill ``gradient`` with the derivatives of tr(W M)."""
    n = len(w.combined)
    for i in range(count):
        run = w.runs[i]
        total = w.gradient[run]
        _zero(total)
        _zero(w.packed)
        for output in range(w.first_output[run], w.first_output[run + 1]):
            _load_slopes(w, output)
            _weigh_slopes(w, w.run_inputs[run])
            information = w.information_in_inputs[output]
            for v in range(len(information)):
                _zero(w.combined)
                for other in range(len(information)):
                    add_multiple(2.0 * information[v, other], w.weighted[other], 0, w.n_random, w.combined)
                    quadratic_form = dot(w.slopes[v], w.weighted[other], w.n_random)
                    partials = w.information_partials[output, v * len(information) + other]
                    for k in range(len(partials)):
                        add_multiple(partials[k] * quadratic_form, w.slopes[k], 0, n, total)
                if w.column[v] != NO_COLUMN and dot(w.combined, w.combined, w.n_random) != 0.0:
                    _add_second_derivatives(w, v, total)
        for a in range(w.n_random):
            for d in range(a + 1, n):
                total[a] += w.packed[_row_offset(a, n) + d]
    return 0


@helper
def _row_offset(a: int, n: int) -> int:
    """The second derivative in a and d, for d from a on, is at this place plus d among a jet's second derivatives."""
    return a * n - a * (a + 1) // 2


@helper
def _zero(values: Floats) -> None:
    for k in range(len(values)):
        values[k] = 0.0


@helper
def _clear(blocks: Blocks) -> None:
    for a in range(len(blocks)):
        for k in range(len(blocks[a])):
            blocks[a, k] = 0.0


@helper
def _store_symmetric(upper: Blocks, out: Floats2) -> None:
    """Fill a matrix from the entries on and above its diagonal."""
    for a in range(len(out)):
        for d in range(len(out[a])):
            out[a, d] = upper[a, d // LANES, d % LANES] if a <= d else out[d, a]


@helper
def _load_slopes(w: Chain, output: int) -> None:
    for v in range(len(w.slopes)):
        w.rows[v] = output
        if w.is_previous[v]:
            observation = output % len(w.previous)
            w.rows[v] += w.previous[observation] - observation
        if w.column[v] != NO_COLUMN:
            jet = w.jets[w.rows[v]]
            first = w.column[v] + 1
            for d in range(len(w.combined)):
                w.slopes[v, d] = jet[first + d]


@helper
def _add_products(w: Chain, in_inputs: Floats2, total: Blocks) -> None:
    """Add sum_vw in_inputs[v, w] v_a w_d to total[a, d], at least for d from a on."""
    combined = w.combined_vectors
    for v in range(len(in_inputs)):
        end = 0  # of the vectors that are not zero
        for k in range(len(combined)):
            vector = spread(0.0)
            for other in range(len(in_inputs[v])):
                vector += in_inputs[v, other] * w.slope_vectors[other, k]
            combined[k] = vector
            if some(~(vector == 0.0)):
                end = k + 1
        for a in range(min(len(total), end * LANES)):
            slope = w.slopes[v, a]
            if slope != 0.0:
                for k in range(a // LANES, end):
                    total[a, k] += slope * combined[k]


@helper
def _weigh_slopes(w: Chain, weights: Floats) -> None:
    """Fill ``weighted`` for the inputs that depend on eta."""
    r = w.n_random
    for v in range(len(w.weighted)):
        weighted = w.weighted[v]
        _zero(weighted)
        for a in range(r):
            slope = w.slopes[v, a]
            if slope != 0.0:
                for b in range(r):
                    weighted[b] += slope * weights[a * r + b]


@helper
def _add_second_derivatives(w: Chain, v: int, total: Floats) -> None:
    """Add sum_a combined[a] v_ad to total[d]. Terms with a > d wait in ``packed``, as a sum along a row is slow."""
    n = len(total)
    jet = w.jets[w.rows[v]]
    for a in range(w.n_random):
        offset = _row_offset(a, n)
        first = w.column[v] + 1 + n + offset
        coefficient = w.combined[a]
        for d in range(a, n):
            total[d] += coefficient * jet[first + d]
            w.packed[offset + d] += w.combined[d] * jet[first + d]


class WideLoop:
    """Gives the ``results`` of an ``ObservationLoop`` for these quantities, from a loop for their ``PARTIALS``."""

    def __init__(
        self,
        terms: Terms,
        quantities: tuple[Quantity, ...],
        partials: ObservationLoop,
        first_output: NDArray,
        previous: NDArray,
        jets: NDArray,
        run_inputs: NDArray | None = None,
    ) -> None:
        self._partials = partials
        n, r = terms.basis.directions, terms.basis.random
        n_runs = len(first_output) - 1
        by_output = partials.results
        if quantities == DERIVATIVES:
            self._kernel = sum_derivatives
            own = {
                "deviances": by_output["deviance"],
                "first_partials": by_output["first_partials"],
                "second_partials": by_output["second_partials"],
                "information_in_inputs": by_output["eta_information_in_inputs"],
            }
            shapes = {"deviance": (), "gradient": (n,), "hessian": (r, n), "information": (r, r)}
        elif quantities == (Terms.information,):
            self._kernel = sum_information
            own = {"information_in_inputs": by_output["information_in_inputs"]}
            shapes = {"information": (n, n)}
        else:
            assert run_inputs is not None
            self._kernel = sum_trace_gradient
            own = {
                "information_in_inputs": by_output["eta_information_in_inputs"],
                "information_partials": by_output["eta_information_partials"],
                "run_inputs": run_inputs,
            }
            shapes = {"gradient": (n,)}
        sums = {field: np.zeros((n_runs, *shape)) for field, shape in shapes.items()}
        self.results = dict(zip((quantity.__name__ for quantity in quantities), sums.values(), strict=True))

        places = terms.input_places()
        self._constant_slopes = _constant_slopes(places, n)
        self._n_random_inputs = terms.n_random_inputs
        self._n_second = r * n - r * (r - 1) // 2
        self._shared = Chain(
            first_output=first_output,
            jets=jets,
            previous=previous,
            has_second=not terms.gauss_newton,
            n_random=r,
            column=[NO_COLUMN if source is Source.DIRECTIONS else column for source, column in places],
            is_previous=[source is Source.PREVIOUS_JETS for source, _ in places],
            **own,
            **sums,
        )
        self._by_worker: dict[int, Chain] = {}

    def run(self, worker: int, runs: NDArray) -> None:
        """Fill in the results of these runs, on the thread with this number."""
        if worker not in self._by_worker:
            m, n = self._constant_slopes.shape
            vectors = -(-n // LANES)
            slope_vectors = rows(m, vectors)
            slopes = slope_vectors.reshape(m, vectors * LANES)
            slopes[:, :n] = self._constant_slopes
            self._by_worker[worker] = self._shared.replace(
                runs=np.empty(len(self._shared.first_output) - 1, np.int64),
                rows=np.zeros(m, np.int64),
                slopes=slopes,
                slope_vectors=slope_vectors,
                combined_vectors=rows(vectors),
                hessian_sum=rows(self._shared.n_random, vectors),
                information_sum=rows(n if self._kernel is sum_information else self._shared.n_random, vectors),
                weighted=np.zeros((self._n_random_inputs, self._shared.n_random)),
                combined=np.zeros(n),
                packed=np.zeros(self._n_second),
            )
        memory = self._by_worker[worker]
        memory.runs[: len(runs)] = runs
        self._partials.run(worker, runs)
        self._kernel(memory, len(runs))


def _constant_slopes(places: Sequence[tuple[Source, int]], n: int) -> NDArray:
    """The first derivatives of the inputs that are directions themselves; zeros for the others."""
    slopes = np.zeros((len(places), n))
    for v, (source, direction) in enumerate(places):
        if source is Source.DIRECTIONS and 0 <= direction < n:
            slopes[v, direction] = 1.0
    return slopes
