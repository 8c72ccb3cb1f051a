"""A SIMD vector type for numba: one number for each of eight subjects.

Arithmetic and comparisons act lane by lane, and take plain numbers on either side.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

LANES = 8
VECTOR = ir.VectorType(ir.DoubleType(), LANES)

# For annotations: these values exist only in compiled code.
Lanes = Any
Mask = Any


class LanesType(types.Type):
    def __init__(self, name: str) -> None:
        super().__init__(name)


lanes_type, mask_type = LanesType("pynlmeode.lanes"), LanesType("pynlmeode.mask")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, VECTOR if kind == lanes_type else ir.VectorType(ir.IntType(1), LANES))


def as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """The value itself if it is a vector, or a number repeated in each lane."""
    if isinstance(kind, LanesType):
        return value
    number = context.cast(builder, value, kind, types.float64)
    first = builder.insert_element(VECTOR(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)([0] * LANES))


def _define(function: Any, operands: tuple[Any, ...], result: Any, emit: Callable[..., Any]) -> None:
    def returns(*given: Any) -> Any:
        fits = all(a == b or (b == lanes_type and isinstance(a, types.Number)) for a, b in zip(given, operands))  # noqa: B905
        ours = function is spread or any(isinstance(a, LanesType) for a in given)
        return result if fits and ours else None

    typers = [lambda a: returns(a), lambda a, b: returns(a, b), lambda a, b, c: returns(a, b, c)]
    type_callable(function)(lambda context: typers[len(operands) - 1])

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(as_lanes(context, builder, *pair) for pair in zip(args, signature.args, strict=True)))

    if function.__module__ == __name__:
        lower_builtin(function, types.VarArg(types.Any))(lower)
    elif len(operands) == 1:
        lower_builtin(function, LanesType)(lower)
    else:
        for pair in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
            lower_builtin(function, *pair)(lower)


def spread(number: float) -> Lanes:
    """The number in every lane."""


def where(mask: Mask, a: Lanes, b: Lanes) -> Lanes:
    """``a`` in the lanes of the mask, ``b`` in the rest."""


def some(mask: Mask) -> Any:
    """Whether any lane is set."""


def larger(a: Lanes, b: Lanes) -> Lanes:
    """The greater of the two, or ``b`` if either is NaN."""


def smaller(a: Lanes, b: Lanes) -> Lanes:
    """The lesser of the two, or ``b`` if either is NaN."""


def root(a: Lanes) -> Lanes:
    """The square root."""


def floor(a: Lanes) -> Lanes:
    """The whole number at or below."""


def _intrinsic(name: str) -> Callable[..., Any]:
    def emit(builder: Any, a: Any) -> Any:
        kind = ir.FunctionType(VECTOR, [VECTOR])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f64"), [a])

    return emit


_one, _two = (lanes_type,), (lanes_type, lanes_type)
for _name, _op in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    for _prefix in ("", "i"):
        _function = getattr(operator, _prefix + _name)
        _define(_function, _two, lanes_type, lambda ir, a, b, op=_op: getattr(ir, op)(a, b, flags=("contract",)))
for _name, _op in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define(getattr(operator, _name), _two, mask_type, lambda ir, a, b, op=_op: ir.fcmp_ordered(op, a, b))
for _function, _op in ((operator.and_, "and_"), (operator.or_, "or_")):
    _define(_function, (mask_type, mask_type), mask_type, lambda ir, a, b, op=_op: getattr(ir, op)(a, b))
_define(operator.invert, (mask_type,), mask_type, lambda ir, a: ir.not_(a))
_define(operator.neg, _one, lanes_type, lambda ir, a: ir.fneg(a))
_define(abs, _one, lanes_type, _intrinsic("fabs"))
_define(root, _one, lanes_type, _intrinsic("sqrt"))
_define(floor, _one, lanes_type, _intrinsic("floor"))
_define(spread, _one, lanes_type, lambda ir, a: a)
_define(where, (mask_type, *_two), lanes_type, lambda ir, mask, a, b: ir.select(mask, a, b))
_define(larger, _two, lanes_type, lambda ir, a, b: ir.select(ir.fcmp_ordered(">", a, b), a, b))
_define(smaller, _two, lanes_type, lambda ir, a, b: ir.select(ir.fcmp_ordered("<", a, b), a, b))
_bits = ir.IntType(LANES)
_define(some, (mask_type,), types.boolean, lambda ir, a: ir.icmp_unsigned("!=", ir.bitcast(a, _bits), _bits(0)))
