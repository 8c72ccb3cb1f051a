"""From a program's expressions back to named equations, with the names that the code gave."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterable, Sequence

from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.reserved import NEWIND
from pynlmeode.model.language.equations import TIME, Equations, Statement
from pynlmeode.model.language.expression import Expr, leaves, rebuild, symbol, walk
from pynlmeode.model.language.history import CARRIED, calls, carried, name_in
from pynlmeode.model.names import RESERVED

_NOT_SHOWN = ("F_FLAG", "MDVRES", "EXIT", "DADT(", "A_0(")  # variables that the model has in other forms
_PLAIN_NUMBERS = (-1, 0, 0.5, 1, 2)  # the translation writes these itself, so they take no variable's name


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
        if is_parameter or name.startswith(_NOT_SHOWN) or name[0].islower():
            return False
        if value.op == "const":
            return value in uses and value.value not in _PLAIN_NUMBERS and program.is_only_number(name)
        return available.issuperset(leaves([value]))

    uses = Counter(arg for node in walk(roots) for arg in node.args)
    shown = {name: value for name, value in program.variables.items() if name in handed_on or is_shown(name, value)}
    if NEWIND in uses:
        shown = {"NEWIND": NEWIND} | shown
    lines = {"F": program.error_line} | program.lines
    # Where a parameter's label has taken a variable's name, the variable is marked as the individual's.
    own_names = {name: names.new(_dotted(name), f"{_dotted(name)}_i") for name in shown}

    def line_of(name: str) -> float:
        """The translation's own variables come first, or last if they belong to the residual error."""
        return lines.get(name, math.inf if "." in name else 0)

    def can_stand_for(name: str) -> bool:
        value = shown[name]
        is_also_variable = value.op == "symbol" and program.variables.get(value.value) is value
        is_number = value.op == "const" and is_shown(name, value)
        return bool(value.args) or is_number or (value.value in parameters and not is_also_variable)

    # A value with several names is defined under the first. It goes by that too, unless a later block reads another.
    candidates = sorted(filter(can_stand_for, shown), key=line_of)
    defined_as = {shown[name]: name for name in reversed(candidates)}
    owners = defined_as | {shown[name]: name for name in reversed(candidates) if name in program.shared}

    # A value that a later statement replaces has a line too, if it is used more than once.
    for value, (name, line) in sorted(program.assignments.items(), key=lambda item: item[1][1]):
        if uses[value] > 1 and value not in owners and any(arg.args for arg in value.args) and "(" not in name:
            earlier = names.new(f"{name}.line{line}")
            shown[earlier], lines[earlier] = value, line
            own_names[earlier] = owners[value] = defined_as[value] = earlier

    written: dict[Expr, Expr] = {}  # each node, with names for its arguments
    named: dict[Expr, Expr] = {}  # the same, or its own name if it has one
    renamed = {carried(name): carried(own) for name, own in own_names.items()}
    for node in walk([*roots, *shown.values()]):
        written[node] = renamed.get(node) or rebuild(node, [named[arg] for arg in node.args])
        named[node] = symbol(own_names[owners[node]]) if node in owners else written[node]

    # The lines keep the code's order, with the compartments' equations before those of $ERROR.
    statements = [
        (program.error_line - 0.5, Statement(kind, state, named[expr]))
        for (kind, state), expr in program.equations.items()
    ]
    for name, value in shown.items():
        first = defined_as.get(value, name)
        definition = written[value] if first == name else symbol(own_names[first])
        statements.append((line_of(name), Statement("name", own_names[name], definition)))
    in_order = tuple(statement for _, statement in sorted(statements, key=lambda item: item[0]))
    return Equations(in_order, tuple(parameters)), [named[result] for result in results]


def _dotted(name: str) -> str:
    """``DOSE.2`` for ``DOSE(2)``, which would need backticks."""
    return name.replace("(", ".").replace(",", ".").removesuffix(")")
