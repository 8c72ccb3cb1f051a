"""Teaches numba the vector type of ``lanes``, and its operations."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import lower_builtin, models, register_model, type_callable

from pynlmeode.backend.native import lanes
from pynlmeode.backend.native.lanes import LANES, floor, larger, smaller, some, spread, where

VECTOR = ir.VectorType(ir.DoubleType(), LANES)
# A lane of a mask has all its bits set, or none, as a CPU's comparison leaves it. Single bits would be packed into one
# register and unpacked again at every use.
_MASK = ir.VectorType(ir.IntType(64), LANES)


class LanesType(types.Type):
    """numba's type for a vector of numbers, or for a mask: a vector of truth values."""

    def __init__(self, name: str) -> None:
        super().__init__(name)


lanes_type = LanesType("pynlmeode.lanes")
mask_type = LanesType("pynlmeode.mask")


@register_model(LanesType)
class _LanesModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: LanesType) -> None:
        super().__init__(manager, kind, VECTOR if kind == lanes_type else _MASK)


def as_lanes(context: Any, builder: Any, value: Any, kind: Any) -> Any:
    """The value itself if it is a vector, or a number repeated in each lane."""
    if isinstance(kind, LanesType):
        return value
    number = context.cast(builder, value, kind, types.float64)
    first = builder.insert_element(VECTOR(ir.Undefined), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)([0] * LANES))


def _define(function: Any, operands: tuple[Any, ...], result: Any, emit: Callable[..., Any]) -> None:
    """Teach numba a function of these operand types. ``emit(builder, *vectors)`` writes its LLVM instructions."""

    def accepts(given: Any, wanted: Any) -> bool:
        return given == wanted or (wanted == lanes_type and isinstance(given, types.Number))

    def returns(*given: Any) -> Any:
        has_vector = any(isinstance(kind, LanesType) for kind in given)
        if all(map(accepts, given, operands)) and (has_vector or function is spread):
            return result
        return None

    # numba reads the number of arguments from a typer's signature.
    typers = [lambda a: returns(a), lambda a, b: returns(a, b), lambda a, b, c: returns(a, b, c)]
    type_callable(function)(lambda context: typers[len(operands) - 1])

    def lower(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return emit(builder, *(as_lanes(context, builder, *pair) for pair in zip(args, signature.args, strict=True)))

    if function.__module__ == lanes.__name__:
        lower_builtin(function, types.VarArg(types.Any))(lower)
    elif len(operands) == 1:
        lower_builtin(function, LanesType)(lower)
    else:
        for pair in ((LanesType, LanesType), (LanesType, types.Number), (types.Number, LanesType)):
            lower_builtin(function, *pair)(lower)


def _llvm_function(name: str) -> Callable[..., Any]:
    """An emitter that calls one of LLVM's own functions of a vector."""

    def emit(builder: Any, a: Any) -> Any:
        kind = ir.FunctionType(VECTOR, [VECTOR])
        return builder.call(cgutils.get_or_insert_function(builder.module, kind, f"llvm.{name}.v{LANES}f64"), [a])

    return emit


_fenced = _llvm_function("arithmetic.fence")  # gives the same vector, but hides from LLVM how it was made


def _arithmetic(instruction: str) -> Callable[..., Any]:
    """An emitter of arithmetic. The flag lets a product and a sum be fused."""
    return lambda builder, a, b: getattr(builder, instruction)(a, b, flags=("contract",))


def _comparison(sign: str) -> Callable[..., Any]:
    """An emitter of a comparison, which is false where either side is NaN."""

    def emit(builder: Any, a: Any, b: Any) -> Any:
        mask = builder.sext(builder.fcmp_ordered(sign, a, b), _MASK)
        return builder.bitcast(_fenced(builder, builder.bitcast(mask, VECTOR)), _MASK)

    return emit


def _first_if(sign: str) -> Callable[..., Any]:
    """An emitter that gives ``a`` where the comparison holds, and otherwise ``b``."""
    return lambda builder, a, b: builder.select(builder.fcmp_ordered(sign, a, b), a, b)


def _is_set(builder: Any, mask: Any) -> Any:
    return builder.icmp_signed("<", mask, _MASK(None))


def _blend(builder: Any, mask: Any, a: Any, b: Any) -> Any:
    """``where``. Unfenced, ``x = where(mask, y, x)`` would become a masked store, which is slow on AMD's CPUs."""
    return _fenced(builder, builder.select(_is_set(builder, mask), a, b))


def _any_set(builder: Any, mask: Any) -> Any:
    bits = ir.IntType(LANES)
    return builder.icmp_unsigned("!=", builder.bitcast(_is_set(builder, mask), bits), bits(0))


_ONE_VECTOR = (lanes_type,)
_TWO_VECTORS = (lanes_type, lanes_type)
for _name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _define(getattr(operator, _name), _TWO_VECTORS, lanes_type, _arithmetic(_instruction))
    _define(getattr(operator, f"i{_name}"), _TWO_VECTORS, lanes_type, _arithmetic(_instruction))  # as in +=
for _name, _sign in {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "=="}.items():
    _define(getattr(operator, _name), _TWO_VECTORS, mask_type, _comparison(_sign))
_define(operator.and_, (mask_type, mask_type), mask_type, lambda builder, a, b: builder.and_(a, b))
_define(operator.or_, (mask_type, mask_type), mask_type, lambda builder, a, b: builder.or_(a, b))
_define(operator.invert, (mask_type,), mask_type, lambda builder, a: builder.not_(a))
_define(operator.neg, _ONE_VECTOR, lanes_type, lambda builder, a: builder.fneg(a))
_define(abs, _ONE_VECTOR, lanes_type, _llvm_function("fabs"))
_define(math.sqrt, _ONE_VECTOR, lanes_type, _llvm_function("sqrt"))
_define(floor, _ONE_VECTOR, lanes_type, _llvm_function("floor"))
_define(spread, _ONE_VECTOR, lanes_type, lambda builder, a: a)
_define(where, (mask_type, *_TWO_VECTORS), lanes_type, _blend)
_define(larger, _TWO_VECTORS, lanes_type, _first_if(">"))
_define(smaller, _TWO_VECTORS, lanes_type, _first_if("<"))
_define(some, (mask_type,), types.boolean, _any_set)
