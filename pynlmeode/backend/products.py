"""The rows in which jets are kept, and the tables with which kernels multiply them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.codegen import Module, ProductTable
from pynlmeode.backend.jets import Basis, Jet, Key, splits
from pynlmeode.backend.kernels.engine import SERIES_ROW, Products, Propagator
from pynlmeode.backend.native.machine import LOCK
from pynlmeode.model.language.expression import Expr

PRODUCTS_PER_COMPONENT = 3  # about: a first derivative takes 2 by Leibniz's rule, and a second one 4

# Straight-line code is over twice as fast as a walk through a table. It is compiled once that would have been repaid.
USES_BEFORE_CODE = 2000  # intervals or matrices, over which the time to compile a product is saved again
COMPILER_START = 100  # the time that the compiler takes however small the tables are, as a number of products
MAX_GENERATED_PRODUCTS = 20_000  # in one table
# Optimising that code saves a little on each call, which counts only for small tables.
USES_BEFORE_OPTIMISING = 50_000
MAX_OPTIMISED_PRODUCTS = 300

FEWEST_FOR_LIVE_ROWS = 7  # directions; with fewer, looking for derivatives that are zero costs more than it saves

RowJet = Mapping[Key, int]  # the row of each component
Entry = tuple[int, int]  # of a matrix
Term = tuple[RowJet, RowJet, Key]  # one component of the product of two jets


class JetRows:
    """Rows for the jets of several quantities, from row ``first``: the values, then the derivatives by order.

    ``keys`` has each quantity's components, ``order`` the quantity and key of each row, and ``count[k]`` is one past
    the last row of order k.
    """

    def __init__(self, keys: Mapping[Any, Sequence[Key]], first: int = 0) -> None:
        self.keys = keys
        components = [(name, key) for name in keys for key in keys[name]]
        self.order = sorted(components, key=lambda component: len(component[1]))
        self.count = [first + sum(len(key) <= order for _, key in self.order) for order in range(3)]
        self._jets: dict[Any, dict[Key, int]] = {name: {} for name in keys}
        for row, (name, key) in enumerate(self.order, first):
            self._jets[name][key] = row

    def jet(self, name: Any) -> RowJet:
        return self._jets[name]

    def slots(self, keys: Sequence[Key], size: int) -> NDArray:
        """The row for each of these components and each numbered quantity, or -1: shape (components, size)."""
        table = np.full((len(keys), size), -1)
        index = {key: k for k, key in enumerate(keys)}
        for name, key in self.order:
            if key in index:
                table[index[key], name] = self._jets[name][key]
        return table


def products(results: Sequence[Sequence[Term]]) -> Products:
    """The table for results that are each a sum of terms."""
    start = [0]
    pairs = []
    for terms in results:
        for a, b, key in terms:
            pairs += [(a[left], b[right]) for left, right in splits(key) if left in a and right in b]
        start.append(len(pairs))
    left_rows, right_rows = np.reshape(np.array(pairs, dtype=np.int64), (-1, 2)).T
    return Products(start=start, left=left_rows, right=right_rows)


def propagator(
    jets: Mapping[Entry, Jet],
    row_of: Callable[[Expr], int],
    x: JetRows,
    columns: Sequence[RowJet],
    basis: Basis,
    limit: int,
) -> Propagator | None:
    """Tables for P = exp(A h); None if a product of two such matrices would take more than ``limit`` multiplications.

    ``jets`` has the entries of A that are not zero, and ``row_of`` finds a place in the constants for each component.
    ``columns`` are the jets that A multiplies: the states, then inputs, which do not change.
    """
    n = len(x.keys)
    depends = _dependence_of_exponential(jets, len(columns))
    keys = {(i, j): basis.within(found) for (i, j), found in sorted(depends.items()) if i < n}
    # For each state, the columns in which its row of A, and of P, is not zero.
    in_a = [[k for k in range(len(columns)) if (i, k) in jets] for i in range(n)]
    in_p = [[k for k in range(len(columns)) if (i, k) in keys] for i in range(n)]
    if sum(PRODUCTS_PER_COMPONENT * len(keys[i, j]) * len(in_p[i]) for i, j in keys) > limit:
        return None

    p_rows = JetRows(keys)
    one: RowJet = {(): p_rows.count[2]}  # an input's own entry of P
    a = {at: {key: row_of(expr) for key, expr in jet.items()} for at, jet in jets.items()}
    p = {(i, j): p_rows.jet((i, j)) if i < n else one for i, j in depends}

    def times_x(matrix: Mapping[Entry, RowJet], nonzero: list[list[int]]) -> Products:
        return products([[(matrix[i, k], columns[k], key) for k in nonzero[i]] for i, key in x.order])

    def times_p(matrix: Mapping[Entry, RowJet], nonzero: list[list[int]]) -> Products:
        results = []
        for (i, j), key in p_rows.order:
            results.append([(matrix[i, k], p[k, j], key) for k in nonzero[i] if (k, j) in p])
        return products(results)

    def round_trips(i: int) -> list[Term]:
        return [(p[i, k], p[k, i], ()) for k in in_p[i] if k != i and (k, i) in p]

    a_derivatives = [(row, key) for jet in a.values() for key, row in jet.items() if key]
    if basis.directions < FEWEST_FOR_LIVE_ROWS:
        a_derivatives = []
    x_keys = {row: key for jet in columns for key, row in jet.items()}
    return Propagator(
        a_times_x=times_x(a, in_a),
        p_times_x=times_x(p, in_p),
        a_times_p=times_p(a, in_a),
        p_times_p=times_p(p, in_p),
        a_rows=[row for row, _ in a_derivatives],
        a_directions=_directions(key for _, key in a_derivatives),
        p_directions=_directions(key for _, key in p_rows.order),
        x_directions=_directions(x_keys[row] for row in range(len(x_keys))),
        cross=products([round_trips(i) for i in range(n)]),
        count=p_rows.count[2],
        diagonal=[p[i, i][()] for i in range(n)],
        entries=np.reshape([(jet[()], j) for (_, j), jet in a.items() if j < n], (-1, 2)),
    )


def _directions(keys: Iterable[Key]) -> NDArray:
    """Each key as a pair of directions that are counted from 1, with 0 for none."""
    return np.array([(*key, -1, -1)[:2] for key in keys], np.int64).reshape(-1, 2) + 1


class PropagatorCode:
    """Gives a propagator's tables their ``code``, once they have been walked for about as long as compiling takes.

    The code rounds exactly as the walk does, so no result depends on when that is.
    """

    def __init__(self, propagator: Propagator) -> None:
        self._for_each_interval = _TableCode(propagator, "a_times_x", "p_times_x")
        self._for_each_matrix = _TableCode(propagator, "a_times_p", "p_times_p")

    def count(self, matrices: int, intervals: int) -> None:
        """Be told how many more matrices have had their powers taken, and how many intervals have been crossed."""
        self._for_each_interval.count(intervals)
        self._for_each_matrix.count(matrices)


class _TableCode:
    """Compiles some tables that are used about equally often: quickly at first, and again with LLVM's optimiser."""

    def __init__(self, propagator: Propagator, *names: str) -> None:
        tables = {name: getattr(propagator, name) for name in names}
        self._tables = {name: table for name, table in tables.items() if 0 < len(table.left) <= MAX_GENERATED_PRODUCTS}
        # Taylor's series adds x to each product with A; or the identity, of which only the diagonal need be read.
        self._added = {"a_times_x": range(len(propagator.x_directions)), "a_times_p": propagator.diagonal.tolist()}
        self._uses = 0
        self._modules: list[Module] = []  # all are kept, since another thread may still be in an earlier one
        self._due = []  # the uses after which each module is to be compiled
        if n_products := sum(len(table.left) for table in self._tables.values()):
            self._due.append(USES_BEFORE_CODE * (1 + COMPILER_START / n_products))
        if 0 < n_products <= MAX_OPTIMISED_PRODUCTS:
            self._due.append(USES_BEFORE_OPTIMISING)
        self._due.append(math.inf)

    def count(self, uses: int) -> None:
        self._uses += uses
        if self._uses >= self._due[0]:
            with LOCK:
                if self._uses >= self._due[0]:  # unless another thread came first
                    self._compile()

    def _compile(self) -> None:
        listed = {}
        for name, table in self._tables.items():
            listed[name] = ProductTable(table.start.tolist(), table.left.tolist(), table.right.tolist())
            if name in self._added:
                listed[name] = listed[name]._replace(factor=SERIES_ROW, added=self._added[name])
        is_second_time = bool(self._modules)
        module = Module.of_products(listed, optimised=listed if is_second_time else ())
        self._modules.append(module)
        del self._due[0]
        for name, table in self._tables.items():
            table.code = module.addresses[name]


def _dependence_of_exponential(jets: Mapping[Entry, Jet], columns: int) -> dict[Entry, set[int]]:
    """The entries of exp(A h) that are not zero, each with the directions on which it depends.

    Entry (i, j) is not zero if a path leads from j to i, and it depends on every rate along such paths.
    """
    direct = {at: {key[0] for key in jet if len(key) == 1} for at, jet in jets.items()}
    depends: dict[Entry, set[int]] = {(j, j): set() for j in range(columns)}
    growing = True
    while growing:
        growing = False
        for (i, k), own in direct.items():
            for j in range(columns):
                if (k, j) in depends:
                    found = depends.get((i, j), set()) | depends[k, j] | own
                    growing |= found != depends.get((i, j))
                    depends[i, j] = found
    return depends
