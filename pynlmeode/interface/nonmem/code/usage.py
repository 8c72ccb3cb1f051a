"""On which records each part of a program matters, as far as the data tells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.events import RESET
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.model.language.equations import DOSE_PROPERTIES
from pynlmeode.model.language.expression import OPERATIONS, Expr, names, walk
from pynlmeode.model.language.history import CARRIED, function_of
from pynlmeode.problem.carried import choices
from pynlmeode.problem.previous import NO_RECORD
from pynlmeode.problem.schedule import MODELLED, starts_of


class Usage:
    """Follows each need back from the ``roots``, which come with the records on which they are needed.

    A branch of ``ifelse`` is not needed where the data makes the test choose the other. A factor is not needed where
    the data makes the other zero.
    """

    def __init__(self, program: Program, roots: Iterable[tuple[Expr, NDArray]]) -> None:
        self._program = program
        self._everywhere = np.ones(len(program.begins), bool)
        self._needs: dict[Expr, NDArray] = defaultdict(lambda: ~self._everywhere)
        roots = list(roots)
        self.history = program.history(root for root, _ in roots)
        self._values: dict[Expr, NDArray | None] = {}

        followed: dict[Expr, NDArray] = {}  # for each carried(x), the records on which x has been followed
        while roots:
            self._follow(roots)
            roots = []
            for call in [node for node in self._needs if function_of(node) == CARRIED]:
                records = self._sources(call)
                if np.any(records & ~followed.get(call, ~self._everywhere)):
                    followed[call] = self._everywhere if call in followed else records  # so that this ends soon
                    roots.append((program.handed_on(call), followed[call]))

    def _last_change(self, call: Expr) -> NDArray | None:
        """For each record, the one that gave carried(x) its value; None unless the data decides that."""
        is_kept, _ = choices(self._program.handed_on(call), call)
        return self.history.last_change(is_kept) if self.history.is_known(is_kept) else None

    def _sources(self, call: Expr) -> NDArray:
        """Marks the records from which carried(x) may have a value that is needed."""
        source = self._last_change(call) if self.is_handed_on(call) else np.full(len(self._everywhere), NO_RECORD)
        if source is None:
            return self._everywhere
        return np.isin(np.arange(len(source)), source[self.records(call)])

    def first_values(self, call: Expr) -> NDArray:
        """Marks the records that need the value with which carried(x) begins."""
        source = self._last_change(call)
        return self.records(call) & (self._program.begins if source is None else source == NO_RECORD)

    @property
    def nodes(self) -> list[Expr]:
        """All that were met, whether or not any record needs them."""
        return list(self._needs)

    def records(self, node: Expr) -> NDArray:
        """Marks the records on which the node is needed."""
        return self._needs.get(node, ~self._everywhere)

    def is_handed_on(self, call: Expr) -> bool:
        """Whether carried(x) is needed on any record but an individual's first, where it is 0."""
        return bool(np.any(self.records(call) & ~self._program.begins))

    def values(self, expr: Expr) -> NDArray:
        """The expression on each record; NaN where the data does not decide it."""
        with np.errstate(all="ignore"):
            for node in walk([expr], self._values.__contains__):
                if node not in self._values:
                    self._values[node] = self._computed(node)
        known = self._values[expr]
        return np.broadcast_to(np.nan if known is None else known, self._everywhere.shape)

    def _computed(self, node: Expr) -> NDArray | None:
        """None if the value is known on no record, which spares the memory."""
        if not node.args:
            return (
                np.array(node.value) if node.op == "const" else self.history.leaf(node) if node.op == "symbol" else None
            )
        args = [self._values[arg] for arg in node.args]
        numbers = [np.nan if arg is None else arg for arg in args]
        if node.op == "mul":
            values = np.where((numbers[0] == 0) | (numbers[1] == 0), 0.0, numbers[0] * numbers[1])
        elif args[0] is None or node.op not in OPERATIONS or (node.op != "select" and args[-1] is None):
            return None
        else:
            values = OPERATIONS[node.op](*numbers)
        return None if np.isnan(values).all() else values

    def _follow(self, roots: list[tuple[Expr, NDArray]]) -> None:
        needs = self._needs
        for root, records in roots:
            needs[root] = needs[root] | records
        for node in reversed(walk(root for root, _ in roots)):
            for arg, matters in zip(node.args, self._where_arguments_matter(node), strict=True):
                needs[arg] = needs[arg] | (needs[node] & matters)

    def _where_arguments_matter(self, node: Expr) -> list[NDArray | bool]:
        if node.op == "select":
            test = self.values(node.args[0])
            return [True, test != 0, ~(np.abs(test) > 0)]
        if node.op == "mul":
            first, second = (self.values(arg) == 0 for arg in node.args)
            return [~second | first, ~first]  # of two zeros, the first is the one that counts
        return [True] * len(node.args)


def influential_equations(program: Program, results: Iterable[Expr]) -> list[tuple[Expr, NDArray]]:
    """The equations that can affect these results, each with the records on which it is read."""
    if not program.events:
        return []
    reading = {key: _records_reading(program, *key) for key in program.equations}
    found: dict[tuple[str, str], Expr] = {}
    results = list(results)
    while True:
        inputs = names(program.with_sources([*results, *found.values()]))
        new = {key: expr for key, expr in program.equations.items() if key[1] in inputs and reading[key].any()}
        if new == found:
            return [(expr, reading[key]) for key, expr in found.items()]
        found = new


def _records_reading(program: Program, kind: str, state: str) -> NDArray:
    """The records whose values one of the model's equations may take."""
    assert program.events and program.compartments
    items = program.dataset.frame.reindex(columns=["TIME", "RATE", "SS", "ADDL"], fill_value=0.0)
    time, rate, steady, repeats = items.to_numpy().T
    starts_anew = program.begins | (program.events.evid >= RESET)
    if kind == "initial":
        return starts_anew | (steady > 0)
    is_approached = (starts_of(time) & ~starts_anew) | (steady > 0)
    if kind not in DOSE_PROPERTIES:
        return is_approached if kind == "d/dt" else np.ones(len(time), bool)
    doses = program.events.dosed == program.compartments.states.index(state) + 1
    if kind in MODELLED:
        doses &= rate == MODELLED[kind]
    goes_on = kind == "rate" or ("alag", state) in program.equations or repeats[doses].any()
    return doses | is_approached if doses.any() and goes_on and kind != "alag" else doses
