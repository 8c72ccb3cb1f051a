"""Recognising the additive, the proportional and the combined error model, however the code writes them.

Their variances are a^2, (b f)^2 and a^2 + (b f)^2, for the prediction f. Each of a and b may be the SD of an EPS, or a
THETA that scales an EPS whose variance is fixed at 1.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from pynlmeode.interface.nonmem.code.leaves import elements
from pynlmeode.interface.nonmem.declarations import Matrix
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, substitute, symbol

_PREDICTION = symbol(("prediction",))
_DEEPEST_PRODUCT = 6  # operations; any more is not one of these models
# By the powers of the prediction in the variance: the error model, and the names of its SDs.
_MODELS = {
    (0,): ("additive", ["sigma"]),
    (2,): ("proportional", ["sigma"]),
    (0, 2): ("combined", ["sigma.add", "sigma.prop"]),
}

Product = Counter[Expr]  # the power of each factor


class Part(NamedTuple):
    """A term of the variance: the prediction to this ``power``, times the square of a THETA or else of an EPS's SD."""

    power: int
    epsilon: int
    theta: int | None


def error_model(mean: Expr, slopes: Mapping[int, Expr], sigma: Matrix) -> tuple[str, dict[str, Part]] | None:
    """The model's argument ``error``, and the part that each of its SDs is; None if the variance has another form."""
    parts = []
    for k, slope in slopes.items():
        terms = _square(substitute([slope], {mean: _PREDICTION})[0])
        is_standard = sigma.values[k, k] == 1 and not sigma.estimated[k, k]
        for term in terms:
            power = term.pop(_PREDICTION, 0)
            thetas = elements(term, "THETA")
            if not term and len(terms) == 1:
                parts.append(Part(power, k, None))
            elif is_standard and len(thetas) == 1 and term == {thetas[0]: 2}:
                parts.append(Part(power, k, thetas[0].value.place[0]))
            else:
                return None
    parts.sort(key=lambda part: part.power)
    scales = [part.theta for part in parts if part.theta is not None]
    found = _MODELS.get(tuple(part.power for part in parts))
    if found is None or len(set(scales)) < len(scales):
        return None
    return found[0], dict(zip(found[1], parts, strict=True))


def _square(slope: Expr) -> list[Product]:
    """The slope's square, as a sum of products."""
    if slope.op == "select" and slope.args[0] is apply("eq", slope.args[2], ZERO):  # as in IF (W.EQ.0) W = 1
        terms = _square(slope.args[2])
        if any(_PREDICTION not in term for term in terms):  # and so it is never 0
            return terms
    if slope.op != "sqrt":
        return [_product(slope**2)]
    (variance,) = slope.args
    return [_product(term) for term in (variance.args if variance.op == "add" else [variance])]


def _product(expr: Expr, depth: int = _DEEPEST_PRODUCT) -> Product:
    if depth and expr.op == "mul":
        return _product(expr.args[0], depth - 1) + _product(expr.args[1], depth - 1)
    if depth and expr.op == "pow" and expr.args[1].value == 2:
        return _product(expr.args[0] * expr.args[0], depth - 1)
    return Counter([] if expr is ONE else [expr])
