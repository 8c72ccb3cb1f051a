"""Finding the individual parameters in a program: each is a THETA with its ETA, as in NONMEM's mu-referencing.

Suppose that a THETA and an ETA reach the model only through one quantity, and that they move it alike. Then the two
can be one parameter P with a random effect, and the solver differentiates once for both. The quantity may be written
in any way that comes to one of these:

    THETA * exp(ETA) * rest        P * rest, with P log-transformed
    THETA + ETA + rest             P + rest
    exp(THETA + ETA) * rest        exp(P) * rest
    log(THETA) + ETA + rest        log(P) + rest, with P log-transformed
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from pynlmeode.interface.nonmem.code.leaves import element, elements
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.usage import Usage
from pynlmeode.interface.nonmem.declarations import Theta
from pynlmeode.model.language.expression import ONE, ZERO, Expr, dependents, leaves, substitute, symbol, walk
from pynlmeode.model.language.functions import exp, ifelse, log

_POSITIVE = re.compile(r"(CL|KA|[KQV])[0-9]*|VSS|V[CP]")  # variables that NONMEM's models need above zero
_UNCHANGED = (ZERO, ZERO)

# How fast a node and its logarithm change with some variable. Each is an expression in the data, or else None.
Slopes = tuple[Expr | None, Expr | None]
_PLAIN, _LOGARITHMIC = range(2)


class Pair(NamedTuple):
    """An individual parameter: its THETA, whether that is log-transformed, and its ETAs, one for each level."""

    theta: int
    is_logged: bool
    etas: list[int]
    quantity: Expr  # the node through which they reach the model
    scale: int  # on which that node is linear in the ETAs

    def meaning(self, parameter: Expr) -> Expr:
        """The quantity in terms of the parameter."""
        at_origin = {element("ETA", k): ZERO for k in self.etas} | {element("THETA", self.theta): ZERO + self.is_logged}
        (rest,) = substitute([self.quantity], at_origin)
        if self.scale == _LOGARITHMIC:
            return (parameter if self.is_logged else exp(parameter)) * rest
        return (log(parameter) if self.is_logged else parameter) + rest

    def name_in(self, program: Program) -> str | None:
        """A name for a THETA without a label, after the first variable that has the quantity: CL, POP_CL or LOG_CL."""
        having = dependents(program.variables.values(), [self.quantity])
        name = next((name for name, value in program.variables.items() if value in having and name.isupper()), None)
        if name is None or not name.isidentifier() or name in ("Y", "F"):
            return None
        parameter = symbol(("parameter",))
        (value,) = substitute([program.variables[name]], {self.quantity: self.meaning(parameter)})
        slopes = _slopes([value], parameter, self.is_logged, lambda _: False)[value]
        if slopes[_LOGARITHMIC] is ONE and not self.is_logged:
            return f"LOG_{name}"
        if slopes[_LOGARITHMIC if self.is_logged else _PLAIN] is ONE:
            return name if value is parameter else f"POP_{name}"
        return None


def find_pair(
    program: Program, roots: Sequence[Expr], eta: int, levels: Mapping[int, str], thetas: Sequence[Theta], usage: Usage
) -> Pair | None:
    """The individual parameter that has this ETA, if there is one. ``levels`` has that of each ETA still unpaired."""

    def is_data(expr: Expr) -> bool:
        return all(program.column(leaf) is not None for leaf in leaves([expr]))

    def passes_only_through(leaf: Expr, node: Expr) -> bool:
        return leaf not in walk(roots, lambda other: other is node)

    leaf = element("ETA", eta)
    variable_of = {value: name for name, value in reversed(program.variables.items())}
    for node, scale in sorted(_linear_in(leaf, roots, program, is_data), key=lambda found: found[0] not in variable_of):
        if not passes_only_through(leaf, node):
            continue
        for own in elements([node], "THETA"):
            theta = thetas[own.value.place[0]]
            is_positive = theta.low >= 0 or theta.fixed or _POSITIVE.fullmatch(variable_of.get(node, ""))
            may_be_logged = theta.value > 0 and (is_positive or log(own) in walk([node]))
            for is_logged in (False, True) if may_be_logged else (False,):
                slope = _slopes([node], own, is_logged, is_data)[node][scale]
                if slope is not ONE or not passes_only_through(own, node):
                    continue
                by_level = {levels[eta]: eta}
                for other in elements([node], "ETA"):
                    slope = _slopes([node], other, False, is_data)[node][scale]
                    if slope is not None and np.all(usage.values(slope) == 1) and passes_only_through(other, node):
                        by_level.setdefault(levels[other.value.place[0]], other.value.place[0])
                return Pair(own.value.place[0], is_logged, list(by_level.values()), node, scale)
    return None


def _linear_in(
    eta: Expr, roots: Sequence[Expr], program: Program, is_data: Callable[[Expr], bool]
) -> Iterator[tuple[Expr, int]]:
    """The nodes, innermost first, that move one for one with the ETA on some scale, and have no state in them."""
    moving = dependents(roots, [leaf for leaf in leaves(roots) if leaf.value in ("t", *program.states)])
    for node, slopes in _slopes(roots, eta, False, is_data).items():
        if node not in moving and ONE in slopes:
            yield node, slopes.index(ONE)


def _slopes(roots: Sequence[Expr], leaf: Expr, is_logged: bool, is_data: Callable[[Expr], bool]) -> dict[Expr, Slopes]:
    """The slopes of the nodes that depend on a leaf: in the leaf itself, or in its logarithm."""
    found: dict[Expr, Slopes] = {leaf: (None, ONE) if is_logged else (ONE, None)}
    for node in walk(roots):
        if not found.keys().isdisjoint(node.args):
            found[node] = _chained(node, [found.get(arg, _UNCHANGED) for arg in node.args], is_data)
    return found


def _chained(node: Expr, slopes: list[Slopes], is_data: Callable[[Expr], bool]) -> Slopes:
    """A node's slopes from those of its arguments."""
    (plain_a, log_a), (plain_b, log_b) = slopes[0], slopes[-1]
    a, b = node.args[0], node.args[-1]
    if node.op in ("add", "sub"):
        plain = plain_a and plain_b and (plain_a + plain_b if node.op == "add" else plain_a - plain_b)
        return plain, log_a if log_a is log_b else None
    if node.op == "mul":
        plain = plain_a * b if plain_a and is_data(b) else plain_b * a if plain_b and is_data(a) else None
        return plain, log_a and log_b and log_a + log_b
    if node.op == "div":
        return plain_a / b if plain_a and is_data(b) else None, log_a and log_b and log_a - log_b
    if node.op == "pow":
        return None, log_a * b if log_a and is_data(b) else plain_b * log(a) if plain_b and is_data(a) else None
    if node.op == "select" and slopes[0] is _UNCHANGED:
        plain, logarithmic = (_either(a, *pair, is_data) for pair in zip(slopes[1], slopes[2], strict=True))
        return plain, logarithmic
    unary: dict[str, Slopes] = {"neg": (plain_a and -plain_a, log_a), "exp": (None, plain_a), "log": (log_a, None)}
    return unary.get(node.op, (None, None))


def _either(test: Expr, a: Expr | None, b: Expr | None, is_data: Callable[[Expr], bool]) -> Expr | None:
    return a if a is b else ifelse(test, a, b) if a and b and is_data(test) else None
