"""From the scale of a formula's left side, such as ``log(DV)``, back to the response's own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.language.boxcox import boxcox_arguments
from pynlmeode.model.language.expression import Expr, dependents, symbol
from pynlmeode.model.model import Endpoint
from pynlmeode.problem.observations import Observations

# y = op(x, c), and y = op(c, x), solved for x.
_INVERSES: dict[str, tuple[Callable[..., NDArray], ...]] = {
    "add": (np.subtract, np.subtract),
    "sub": (np.add, lambda y, c: c - y),
    "mul": (np.divide, np.divide),
    "div": (np.multiply, lambda y, c: c / y),
    "pow": (lambda y, c: np.maximum(y, 0) ** (1 / c), lambda y, c: np.log(y) / np.log(c)),
    "neg": (np.negative,),
    "log": (np.exp,),
    "log1p": (np.expm1,),
    "log2": (np.exp2,),
    "log10": (lambda y: 10.0**y,),
    "exp": (np.log,),
    "expm1": (np.log1p,),
    "sqrt": (lambda y: np.maximum(y, 0) ** 2,),
}
_THIRD_POINT = -2.5  # with 0 and 1, any point will do to tell a straight line from a curve


def _inverse_boxcox(y: NDArray, power: NDArray) -> NDArray:
    """(1 + power y)^(1 / power). Below the range of a positive power it is 0; above that of a negative one, NaN."""
    product = np.where(power > 0, np.maximum(power * y, -1), power * y)
    return np.exp(np.where(power == 0, y, np.log1p(product) / power))


def response_giving(observations: Observations, endpoint: Endpoint, y: NDArray, rows: NDArray) -> NDArray:
    """The response at which the left side is ``y`` on these rows. Its operations are undone from the outermost in."""
    node = endpoint.response
    unknown = symbol(endpoint.column)
    moving = dependents([node], [unknown])

    def value(expr: Expr, x: float = np.nan) -> NDArray:
        left_side = replace(endpoint, response=expr)
        return observations.on_scale(left_side, np.array(x), rows)

    def is_linear(expr: Expr) -> bool:
        intercept = value(expr, 0.0)
        slope = value(expr, 1.0) - intercept
        return bool(np.allclose(value(expr, _THIRD_POINT), intercept + slope * _THIRD_POINT))

    while node is not unknown:
        if transformed := boxcox_arguments(node):
            node, power = transformed
            y = _inverse_boxcox(y, value(power))
            continue
        sides = [k for k, arg in enumerate(node.args) if arg in moving]
        if len(sides) == 2 and node.op == "div" and all(map(is_linear, node.args)):  # the odds in a logit
            # numerator - y * denominator is then a straight line in the response, whose root is the answer.
            numerator, denominator = node.args
            at_0 = value(numerator, 0.0) - y * value(denominator, 0.0)
            at_1 = value(numerator, 1.0) - y * value(denominator, 1.0)
            return at_0 / (at_0 - at_1)
        if len(sides) != 1 or node.op not in _INVERSES:
            raise ModelError(
                f"pynlmeode cannot solve the formula's left side for {endpoint.column}. Put the transformed "
                "response in a column of its own, and model that."
            )
        y = _INVERSES[node.op][sides[0]](y, *(value(arg) for arg in node.args if arg not in moving))
        node = node.args[sides[0]]
    return y
