"""The calls that look beyond the present moment: to a random effect, the last dose, or a record.

``eta(CL)``, ``tad(depot)``, ``dose()``, ``carried(x)`` and ``recorded(TIME)`` are each a symbol, named (the function,
its argument or None). The argument is only a name, so it does not count as a use of that name, and x may be defined in
terms of carried(x). ``previous(x, first)`` is a node with two arguments. Binding a model to data gives them all their
values.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import PREVIOUS, Expr, apply, names, nodes_of_kinds, symbol

ETA = "eta"
TAD = "tad"
DOSE = "dose"
CARRIED = "carried"
RECORDED = "recorded"
NAMING_FUNCTIONS = (ETA, TAD, DOSE, CARRIED, RECORDED)


def eta_of(name: str) -> Expr:
    """The symbol for ``eta(name)``."""
    return symbol((ETA, name))


def carried(name: str) -> Expr:
    """The symbol for ``carried(name)``."""
    return symbol((CARRIED, name))


def recorded(name: str) -> Expr:
    """The symbol for ``recorded(name)``."""
    return symbol((RECORDED, name))


def function_of(node: Expr) -> str | None:
    """Which of the calls the node is, if any."""
    if node.op == PREVIOUS:
        return PREVIOUS
    if node.op == "symbol" and isinstance(node.value, tuple) and node.value[0] in NAMING_FUNCTIONS:
        return node.value[0]
    return None


def name_in(call: Expr) -> str | None:
    """The name between the brackets of any call but ``previous()``; None if they are empty."""
    return call.value[1]


def calls(roots: Iterable[Expr], *functions: str) -> list[Expr]:
    """The calls of these functions in the expressions, inner ones first. By default, those of all."""
    wanted = functions or (*NAMING_FUNCTIONS, PREVIOUS)
    return [node for node in nodes_of_kinds(tuple(roots), "symbol", PREVIOUS) if function_of(node) in wanted]


def names_read(expr: Expr) -> set[str | None]:
    """The names in an expression, whether they are read as they stand or by ``recorded()``."""
    return {*names([expr]), *map(name_in, calls([expr], RECORDED))}


def effect_names(roots: Iterable[Expr]) -> list[str]:
    """The names that the expressions have inside ``eta()``."""
    return [str(name_in(call)) for call in calls(roots, ETA)]


def _naming(function: str, argument: Expr | None, example: str) -> Expr:
    if argument is None:
        return symbol((function, None))
    if argument.op != "symbol" or not isinstance(argument.value, str):
        raise ModelError(f"{function}() takes a name, as in {function}({example}), and not an expression.")
    return symbol((function, argument.value))


def _eta(name: Expr) -> Expr:
    return _naming(ETA, name, "CL")


def _tad(state: Expr | None = None) -> Expr:
    return _naming(TAD, state, "depot")


def _dose(state: Expr | None = None) -> Expr:
    return _naming(DOSE, state, "depot")


def _carried(name: Expr) -> Expr:
    return _naming(CARRIED, name, "count")


def _recorded(column: Expr) -> Expr:
    return _naming(RECORDED, column, "TIME")


def _previous(x: Expr, first: Expr | None = None) -> Expr:
    return apply(PREVIOUS, x, x if first is None else first)


HISTORY_FUNCTIONS: dict[str, Callable[..., Expr]] = {
    ETA: _eta,
    TAD: _tad,
    DOSE: _dose,
    CARRIED: _carried,
    RECORDED: _recorded,
    PREVIOUS: _previous,
}
