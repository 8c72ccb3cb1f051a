"""The functions of abbreviated code, as expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable

from pynlmeode.model.language.expression import Expr, apply, constant, leaves, rebuild, walk
from pynlmeode.model.language.functions import FUNCTIONS, absolute, exp, ifelse, less, log, maximum, minimum
from pynlmeode.model.language.probability import pnorm

# The limits of NONMEM's protected functions.
SMALLEST = constant(2.8e-103)
LARGEST_EXPONENT = constant(100)


def truncated(x: Expr) -> Expr:
    """Fortran's INT, which rounds towards zero."""
    return ifelse(less(x, 0), -apply("floor", -x), apply("floor", x))


def _arcsine(x: Expr) -> Expr:
    return 2 * apply("atan", x / (1 + apply("sqrt", 1 - x * x)))


def _away_from_zero(x: Expr) -> Expr:
    return ifelse(less(absolute(x), SMALLEST), SMALLEST, x)


def _not_negative(x: Expr) -> Expr:
    return maximum(x, constant(0))


def _within_one(x: Expr) -> Expr:
    return maximum(minimum(x, constant(1)), constant(-1))


_FORTRAN: dict[str, Callable[..., Expr]] = {
    **{name.upper(): FUNCTIONS[name] for name in ("exp", "sqrt", "log10", "sin", "cos", "tan", "atan", "tanh", "abs")},
    "LOG": log,
    "SINH": FUNCTIONS["sinh"],
    "COSH": FUNCTIONS["cosh"],
    "ASIN": _arcsine,
    "ACOS": lambda x: math.pi / 2 - _arcsine(x),
    "INT": truncated,
    "MOD": lambda a, b: a - b * truncated(a / b),
}
BUILT_IN: dict[str, Callable[..., Expr]] = {
    **_FORTRAN,
    **{f"D{name}": function for name, function in _FORTRAN.items()},  # the names for double precision
    **dict.fromkeys(("MIN", "DMIN1"), FUNCTIONS["min"]),
    **dict.fromkeys(("MAX", "DMAX1"), FUNCTIONS["max"]),
    "PHI": lambda x: pnorm(x),
    "GAMLN": FUNCTIONS["lgamma"],
    "PLOG": lambda x: log(maximum(x, SMALLEST)),
    "PLOG10": lambda x: apply("log10", maximum(x, SMALLEST)),
    "PEXP": lambda x: exp(minimum(x, LARGEST_EXPONENT)),
    "PSQRT": lambda x: apply("sqrt", _not_negative(x)),
    "PDZ": lambda x: 1 / _away_from_zero(x),
    "PZR": _away_from_zero,
    "PNP": lambda x: maximum(x, SMALLEST),
    "PNG": _not_negative,
    "PASIN": lambda x: _arcsine(_within_one(x)),
    "PACOS": lambda x: math.pi / 2 - _arcsine(_within_one(x)),
    "PATAN": FUNCTIONS["atan"],
    "PTAN": lambda x: FUNCTIONS["sin"](x) / _away_from_zero(FUNCTIONS["cos"](x)),
    "PHE": lambda x: minimum(x, LARGEST_EXPONENT),
}


def protected(root: Expr, may_vanish: Callable[[Iterable[Expr]], bool]) -> Expr:
    """The expression as ``$ABBREVIATED PROTECT`` has it: logarithms, roots and quotients stay finite.

    Only an operand whose leaves ``may_vanish`` is protected, so that a parameter's own formula keeps its form.
    """
    new: dict[Expr, Expr] = {}
    for node in walk([root]):
        args = [new[arg] for arg in node.args]
        if node.op in ("log", "log10", "sqrt", "div") and may_vanish(leaves(node.args[-1:])):
            guard = {"sqrt": _not_negative, "div": _away_from_zero}.get(node.op, BUILT_IN["PNP"])
            args[-1] = guard(args[-1])
        new[node] = rebuild(node, args)
    return new[root]
