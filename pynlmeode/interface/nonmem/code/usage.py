"""On which records each part of a program matters, as far as the data tells."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.model.language.equations import DOSE_PROPERTIES
from pynlmeode.model.language.expression import OPERATIONS, Expr, names, walk
from pynlmeode.model.language.history import CARRIED, calls, function_of
from pynlmeode.problem.carried import RecordHistory
from pynlmeode.problem.schedule import MODELLED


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
        sources = program.with_sources(root for root, _ in roots)
        self.history = RecordHistory(program.begins, self._everywhere, program.column)
        self.history.work_out({call: program.handed_on(call) for call in calls(sources, CARRIED)})
        self._values: dict[Expr, NDArray | None] = {}

        followed: set[Expr] = set()
        while roots:
            self._follow(roots)
            read = [call for call in self._needs if function_of(call) == CARRIED and self.is_handed_on(call)]
            roots = [(program.handed_on(call), self._everywhere) for call in read if call not in followed]
            followed.update(read)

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


def influential_equations(program: Program, results: Iterable[Expr]) -> list[Expr]:
    """The equations that can affect these results: those of the states behind them, and of the doses that are given."""
    if not program.events or not program.compartments:
        return []
    frame = program.dataset.frame
    rates = frame["RATE"].to_numpy() if "RATE" in frame else np.zeros(len(frame))

    def is_read(kind: str, state: str) -> bool:
        assert program.events and program.compartments
        doses = program.events.dosed == program.compartments.states.index(state) + 1
        if kind in MODELLED:
            doses &= rates == MODELLED[kind]
        return kind not in DOSE_PROPERTIES or bool(doses.any())

    found: dict[tuple[str, str], Expr] = {}
    results = list(results)
    while True:
        inputs = names(program.with_sources([*results, *found.values()]))
        new = {key: expr for key, expr in program.equations.items() if key[1] in inputs and is_read(*key)}
        if new == found:
            return list(found.values())
        found = new
