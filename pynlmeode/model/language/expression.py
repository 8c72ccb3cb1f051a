"""Expressions as a shared graph: equal expressions are one object, so common work is done once."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

# Binding a model to data asks the same questions of the same expressions many times, and again in every later call.
# So many answers of each kind are kept.
KEPT_ANSWERS = 1024


def _comparison(test: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    return lambda a, b: np.where(np.isnan(a) | np.isnan(b), np.nan, test(a, b))


# The primitive operations and their values. Truth is 1 or 0, and NaN passes through a test as in R.
def _log_gamma(x: Any) -> Any:
    """log Gamma(x), and NaN unless x is positive. Counts repeat, so each distinct value is computed once."""
    distinct = np.sort(x, axis=None)
    is_new = np.ones(len(distinct), bool)
    is_new[1:] = distinct[1:] != distinct[:-1]
    distinct = distinct[is_new]
    values = np.array([math.lgamma(one) if one > 0 else math.nan for one in distinct.tolist()])
    return values[distinct.searchsorted(x)]


OPERATIONS: dict[str, Callable[..., Any]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "lt": _comparison(np.less),
    "le": _comparison(np.less_equal),
    "eq": _comparison(np.equal),
    "select": lambda test, a, b: np.where(np.isnan(test), np.nan, np.where(test != 0, a, b)),
    "exp": np.exp,
    "log": np.log,
    "log2": np.log2,
    "log10": np.log10,
    "sqrt": np.sqrt,
    "sin": np.sin,
    "cos": np.cos,
    "atan": np.arctan,
    "floor": np.floor,
    "expm1": np.expm1,
    "log1p": np.log1p,
    "erfc": np.vectorize(math.erfc, otypes=[float]),
    "expit": lambda x: 1 / (1 + np.exp(-x)),
    "lgamma": _log_gamma,
    "exprel": lambda x: np.where(x == 0, 1.0, np.expm1(x) / x),
}

# previous(x, first) is a node too, but no operation: binding a model to data replaces it (see problem/previous.py).
PREVIOUS = "previous"


class Expr:
    """A node of the graph. Equal nodes are one object, so compare them with ``is``.

    ``op`` is one of ``OPERATIONS``, applied to ``args``; or else it is one of these three, which have a ``value``:

    - ``"const"``: that number.
    - ``"symbol"``: the parameter, state or column of that name.
    - ``"level"``: 1 where the column in ``args`` has that label, and 0 elsewhere.
    """

    __slots__ = ("__weakref__", "args", "op", "value")
    op: str
    args: tuple[Expr, ...]
    value: Any

    def __add__(self, other: Expr | float) -> Expr:
        return add(self, lift(other))

    def __radd__(self, other: float) -> Expr:
        return add(lift(other), self)

    def __sub__(self, other: Expr | float) -> Expr:
        return sub(self, lift(other))

    def __rsub__(self, other: float) -> Expr:
        return sub(lift(other), self)

    def __mul__(self, other: Expr | float) -> Expr:
        return mul(self, lift(other))

    def __rmul__(self, other: float) -> Expr:
        return mul(lift(other), self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return apply("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return apply("div", other, self)

    def __pow__(self, other: Expr | float) -> Expr:
        return apply("pow", self, other)

    def __neg__(self) -> Expr:
        return apply("neg", self)

    def __reduce__(self) -> tuple[Any, ...]:
        return decode, (encode(self),)


_nodes: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()
_lock = threading.Lock()


def _node(op: str, args: tuple[Expr, ...], value: Any = None) -> Expr:
    """The one node with these parts, which is made if it does not exist yet."""
    key = (op, args, value)
    node = _nodes.get(key)
    if node is not None:
        return node
    with _lock:
        node = _nodes.get(key)
        if node is None:
            node = Expr()
            node.op, node.args, node.value = key
            _nodes[key] = node
    return node


def constant(value: float) -> Expr:
    # NaN does not equal itself, so every NaN must be the same object to be found again.
    return _node("const", (), math.nan if math.isnan(value) else float(value))


def symbol(name: Any) -> Expr:
    """A named input. Users' names are strings and the package's own are tuples, so the two cannot clash."""
    return _node("symbol", (), name)


def label(value: Any) -> str:
    """The text of a level, the same for 1, 1.0 and "1"."""
    whole = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if whole else value)


def level(of: Expr, value: Any) -> Expr:
    """The indicator that a column has this label."""
    return _node("level", (of,), label(value))


def lift(value: Expr | float) -> Expr:
    """The expression itself, or a number as an expression."""
    return value if isinstance(value, Expr) else constant(value)


ZERO, ONE = constant(0), constant(1)


def add(a: Expr, b: Expr) -> Expr:
    if a is ZERO:
        return b
    if b is ZERO:
        return a
    return _fold("add", (a, b))


def sub(a: Expr, b: Expr) -> Expr:
    if b is ZERO:
        return a
    if a is ZERO:
        return -b
    if a is b:
        return ZERO
    return _fold("sub", (a, b))


def mul(a: Expr, b: Expr) -> Expr:
    if a is ZERO or b is ZERO:
        return ZERO
    if a is ONE:
        return b
    if b is ONE:
        return a
    return _fold("mul", (a, b))


def _fold(op: str, args: tuple[Expr, ...]) -> Expr:
    """The operation's node, or its value if all the arguments are constants."""
    for arg in args:
        if arg.op != "const":
            return _node(op, args)
    with np.errstate(all="ignore"):
        return constant(float(OPERATIONS[op](*(np.float64(arg.value) for arg in args))))


_ARITHMETIC = {"add": add, "sub": sub, "mul": mul}


def apply(op: str, *operands: Expr | float) -> Expr:
    """The operation ``op`` on its operands, with zeros, ones and constants folded away."""
    args = tuple(map(lift, operands))
    first = args[0]
    last = args[-1]
    if op == PREVIOUS:
        return _node(op, args)
    if op in _ARITHMETIC:
        return _ARITHMETIC[op](*args)
    if op in ("div", "pow") and last is ONE:
        return first
    if op == "div" and first is ZERO and last is not ZERO:
        return ZERO
    if op == "pow" and last is ZERO:
        return ONE
    if (op, first.op) in (("neg", "neg"), ("log", "exp")):
        return first.args[0]
    if op == "select" and (first is ONE or args[1] is last):
        return args[1]
    if op == "select" and first is ZERO:
        return last
    return _fold(op, args)


def walk(roots: Iterable[Expr], stop: Callable[[Expr], bool] | None = None) -> list[Expr]:
    """Every node once, arguments first. Nodes that ``stop`` accepts are listed but not entered."""
    seen: dict[Expr, None] = {}
    entered: set[Expr] = set()  # the nodes whose arguments have been put above them on the stack
    stack = list(roots)[::-1]
    while stack:
        node = stack.pop()
        if node in seen:
            continue
        if node in entered or not node.args or (stop and stop(node)):
            seen[node] = None
        else:
            entered.add(node)
            stack.append(node)
            stack += node.args[::-1]
    return list(seen)


@lru_cache(maxsize=KEPT_ANSWERS)
def _down_to_leaves(roots: tuple[Expr, ...]) -> tuple[Expr, ...]:
    """As ``walk``, but a level indicator is not entered."""
    return tuple(walk(roots, lambda node: node.op == "level"))


@lru_cache(maxsize=KEPT_ANSWERS)
def nodes_of_kinds(roots: tuple[Expr, ...], *ops: str) -> tuple[Expr, ...]:
    """The nodes with one of these operations, in the order of ``walk``."""
    return tuple(node for node in walk(roots) if node.op in ops)


def leaves(roots: Iterable[Expr]) -> list[Expr]:
    """The inputs of the expressions, in order of appearance: symbols and level indicators."""
    return [node for node in _down_to_leaves(tuple(roots)) if node.op in ("symbol", "level")]


def names(roots: Iterable[Expr]) -> list[Any]:
    """The names of the symbols in the expressions, in order of appearance."""
    return [node.value for node in nodes_of_kinds(tuple(roots), "symbol")]


def dependents(roots: Iterable[Expr], sources: Iterable[Expr]) -> set[Expr]:
    """The sources, and the nodes under ``roots`` whose value depends on one."""
    found = set(sources)
    for node in walk(roots):
        if not found.isdisjoint(node.args):
            found.add(node)
    return found


def rebuild(node: Expr, args: Sequence[Expr]) -> Expr:
    """The node's operation on other arguments."""
    if tuple(args) == node.args:
        return node
    return level(args[0], node.value) if node.op == "level" else apply(node.op, *args)


def substitute(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """The expressions with these nodes replaced, all at once: a replacement is not searched in its turn."""
    done: dict[Expr, Expr] = {}
    for node in walk(roots, replacements.__contains__):
        done[node] = replacements[node] if node in replacements else rebuild(node, [done[arg] for arg in node.args])
    return [done[root] for root in roots]


def evaluate(root: Expr, lookup: Callable[[Expr], Any]) -> Any:
    """The expression's value with NumPy; ``lookup`` gives the value of each leaf."""
    if root.op in ("symbol", "level"):
        return lookup(root)
    done: dict[Expr, Any] = {}
    with np.errstate(all="ignore"):
        for node in _down_to_leaves((root,)):
            if node.op == "const":
                done[node] = np.float64(node.value)
            elif node.op in OPERATIONS:
                done[node] = OPERATIONS[node.op](*map(done.__getitem__, node.args))
            else:
                done[node] = lookup(node)
    return done[root]


def encode(root: Expr) -> list[list[Any]]:
    """Plain data for the graph: one ``[op, value, argument positions]`` per node."""
    position = {node: i for i, node in enumerate(walk([root]))}
    return [[node.op, node.value, [position[arg] for arg in node.args]] for node in position]


def decode(rows: Sequence[Sequence[Any]]) -> Expr:
    """The expression that ``encode`` turned into these rows, which may have been through JSON."""
    nodes: list[Expr] = []
    for op, value, positions in rows:
        args = [nodes[i] for i in positions]
        if op == "const":
            nodes.append(constant(value))
        elif op == "symbol":
            nodes.append(symbol(tuple(value) if isinstance(value, list) else value))
        elif op == "level":
            nodes.append(level(args[0], value))
        elif op == PREVIOUS:
            x, first = args
            nodes.append(apply(op, x, first))
        else:
            OPERATIONS[op](*np.full(len(args), 0.5))  # raises for an unknown operation or a wrong argument count
            nodes.append(apply(op, *args))
    return nodes[-1]
