"""From a program's expressions back to named equations, with the names that the code gave."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.model.language.equations import TIME, Equations, Statement
from pynlmeode.model.language.expression import Expr, leaves, rebuild, symbol, walk
from pynlmeode.model.language.history import CARRIED, calls, carried, name_in
from pynlmeode.model.names import RESERVED

_NOT_SHOWN = ("F_FLAG", "EXIT", "DADT(", "A_0(")  # variables that the model has in other forms


class Names:
    """Hands out names that mean nothing else in the model."""

    def __init__(self, taken: Iterable[str]) -> None:
        self._taken = {"t", "pi", "MIX", *taken}

    def new(self, *wanted: str | None) -> str:
        """The first of these that is free; or else the last, with a number."""
        choices = [name for name in wanted if name]
        choices += [f"{choices[-1]}_{number}" for number in range(2, len(self._taken) + 3)]
        name = next(name for name in choices if name not in self._taken and not RESERVED.fullmatch(name))
        self._taken.add(name)
        return name


def named_equations(
    program: Program, results: Sequence[Expr], parameters: Collection[str], names: Names
) -> tuple[Equations, list[Expr]]:
    """The model's equations, and the ``results`` in terms of the names that those define.

    A variable has a line if the model needs it, or if it can be computed from what the model has anyway.
    """
    roots = program.with_sources([*results, *program.equations.values()])
    handed_on = {name_in(call) for call in calls(roots, CARRIED)}
    available = {*leaves(roots), *map(symbol, program.states), *([TIME] if program.states else [])}

    def is_shown(name: str, value: Expr) -> bool:
        is_parameter = name in parameters and value is symbol(name)
        if is_parameter or value.op == "const" or name.startswith(_NOT_SHOWN) or name[0].islower():
            return False
        return available.issuperset(leaves([value]))

    shown = {name: value for name, value in program.variables.items() if name in handed_on or is_shown(name, value)}
    # Where a parameter's label has taken a variable's name, the variable is marked as the individual's.
    own_names = {name: names.new(name, f"{name}_i") for name in shown}

    # A value with several names goes by the first; but rather by one that a later block reads.
    owners: dict[Expr, str] = {}
    for name in sorted(shown, key=lambda name: name not in program.shared):
        value = shown[name]
        is_also_variable = value.op == "symbol" and program.variables.get(value.value) is value
        if value.args or (value.value in parameters and name in program.shared and not is_also_variable):
            owners.setdefault(value, name)

    written: dict[Expr, Expr] = {}  # each node, with names for its arguments
    named: dict[Expr, Expr] = {}  # the same, or its own name if it has one
    renamed = {carried(name): carried(own) for name, own in own_names.items()}
    for node in walk([*roots, *shown.values()]):
        written[node] = renamed.get(node) or rebuild(node, [named[arg] for arg in node.args])
        named[node] = symbol(own_names[owners[node]]) if node in owners else written[node]

    def in_order(name: str) -> float:
        return program.lines.get(name, float("inf") if name.startswith("Y.") else 0)

    definitions = [
        Statement("name", own_names[name], (written if owners.get(shown[name]) == name else named)[shown[name]])
        for name in sorted(shown, key=in_order)
    ]
    equations = [Statement(kind, state, named[expr]) for (kind, state), expr in program.equations.items()]
    return Equations((*definitions, *equations), tuple(parameters)), [named[result] for result in results]
