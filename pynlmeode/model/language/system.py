"""Equations checked as a whole, and with every defined name written out."""

from __future__ import annotations

import math
from graphlib import CycleError, TopologicalSorter

from pynlmeode.model.language.equations import DOSE_PROPERTIES, KINDS, Equations, Statement
from pynlmeode.model.language.expression import Expr, constant, names, substitute, symbol
from pynlmeode.model.language.parser import suggest

MAX_STATES = 200


class EquationSystem:
    """Equations in which only the states, ``t``, parameters and data columns remain.

    ``lines`` maps a kind (``"name"``, ``"d/dt"``, ``"initial"``, ``"diffusion"``, ``"empty"`` or a dose property)
    to its expressions by name; for ``"diffusion"``, by state and Wiener process. ``equations`` are what it was made
    from. With ``own_pi``, the name ``pi`` is a parameter and not the constant.
    """

    def __init__(self, equations: Equations, own_pi: bool) -> None:
        self.equations = equations
        self.lines: dict[str, dict] = {kind: {} for kind in KINDS}
        statements: dict[tuple[str, str], Statement] = {}
        for statement in equations.statements:
            self._add(statement)
            statements[statement.kind, statement.name] = statement
        self.states: tuple[str, ...] = tuple(self.lines["d/dt"])
        self._check_states(statements)

        self._meanings: dict[Expr, Expr] = {} if own_pi or "pi" in self.states else {symbol("pi"): constant(math.pi)}
        for name in self._order_of_definitions(statements):
            self._meanings[symbol(name)] = self.resolve(self.lines["name"][name])
        for kind, group in self.lines.items():
            self.lines[kind] = dict(zip(group, substitute(list(group.values()), self._meanings), strict=True))

        for kind in ("initial", *DOSE_PROPERTIES):
            for name, expr in self.lines[kind].items():
                if used := [state for state in names([expr]) if state in self.states]:
                    statements[kind, name].fail(f"this line cannot depend on the state {used[0]!r}")

    def _add(self, statement: Statement) -> None:
        if statement.kind not in KINDS:
            statement.fail(f"a statement's kind is one of {', '.join(KINDS)}")
        key: str | tuple[str, str] = statement.name
        if statement.kind == "diffusion":
            key = (statement.name, statement.process or f"({statement.name})")
        if key in self.lines[statement.kind]:
            statement.fail("this is defined twice; each line holds for all time, in any order")
        if statement.name == "t":
            statement.fail("t is the time; choose another name")
        self.lines[statement.kind][key] = statement.expr

    def _check_states(self, statements: dict[tuple[str, str], Statement]) -> None:
        if len(self.states) > MAX_STATES:
            statements["d/dt", self.states[MAX_STATES]].fail(f"more than the limit of {MAX_STATES} states")
        for (kind, name), statement in statements.items():
            if kind == "name" and name in self.states:
                statement.fail(f"this is a state; its initial value is written {name}(0) = ...")
            if kind != "name" and name not in self.states:
                statement.fail(f"there is no line d/dt({name}) = ...{suggest(name, self.states)}")
            if kind in ("transit", "mtt") and not (name in self.lines["transit"] and name in self.lines["mtt"]):
                statement.fail(f"transit({name}), the number of compartments, and mtt({name}) must be given together")

    def _order_of_definitions(self, statements: dict[tuple[str, str], Statement]) -> list[str]:
        """The defined names, each after those that it uses."""
        defined = self.lines["name"]
        graph = {name: [used for used in names([expr]) if used in defined] for name, expr in defined.items()}
        try:
            return list(TopologicalSorter(graph).static_order())
        except CycleError as error:
            cycle = error.args[1][::-1]
            statements["name", cycle[0]].fail(f"defined in terms of itself ({' -> '.join(cycle)})")

    def resolve(self, expr: Expr) -> Expr:
        """The expression with defined names written out."""
        return substitute([expr], self._meanings)[0]

    def expressions(self) -> list[Expr]:
        return [expr for group in self.lines.values() for expr in group.values()]
