"""Teaches numba lighter forms of Python's ``range``, ``int``, ``min`` and ``max``, which kernels get in their place.

numba's own ``range`` takes sixty instructions for each loop, which LLVM must then remove. Its other three are written
in Python, and to compile them it would load all its libraries.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global
from numba.cpython.builtins import do_minmax
from numba.extending import lower_builtin, models, register_model

_WORD = ir.IntType(64)

STAND_INS: dict[Any, types.Function] = {}  # by the built-in function


class _IteratorType(types.SimpleIteratorType):
    """The address of the next number, the stop and the step."""


class _RangeType(types.SimpleIterableType):
    """The start, the stop and the step."""


_iterator_type = _IteratorType("pynlmeode.range_iterator", types.int64)
_range_type = _RangeType("pynlmeode.range", _iterator_type)


@register_model(_IteratorType)
@register_model(_RangeType)
class _RangeModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        first = _WORD if kind == _range_type else _WORD.as_pointer()
        super().__init__(manager, kind, ir.LiteralStructType([first, _WORD, _WORD]))


def _stand_in(builtin: Any, operand: Any, counts: range, result: Any, emit: Callable[..., Any]) -> None:
    """Replace a function of so many operands of this class. With no ``result``, it has their common type."""

    class Call(AbstractTemplate):
        key = (builtin,)

        def generic(self, arguments: Any, keywords: Any) -> Any:
            if keywords or len(arguments) not in counts or not all(isinstance(kind, operand) for kind in arguments):
                return None
            return (result or self.context.unify_types(*arguments))(*arguments)

    lower_builtin(Call.key, types.VarArg(types.Any))(emit)
    STAND_INS[builtin] = types.Function(Call)


def _as_integers(context: Any, builder: Any, signature: Any, args: Any) -> list[Any]:
    return [context.cast(builder, *pair, types.int64) for pair in zip(args, signature.args, strict=True)]


def _extreme(comparison: Any, context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return do_minmax(context, builder, signature.args, args, comparison)


def _range(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    given = _as_integers(context, builder, signature, args)
    if len(given) == 1:
        given.insert(0, _WORD(0))
    if len(given) == 2:
        given.append(_WORD(1))
    else:
        with cgutils.if_zero(builder, given[2]):
            context.call_conv.return_user_exc(builder, ValueError)
    return cgutils.pack_struct(builder, given)


@lower_builtin("getiter", _RangeType)
def _begin(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    start, stop, step = cgutils.unpack_tuple(builder, args[0], 3)
    return cgutils.pack_struct(builder, [cgutils.alloca_once_value(builder, start), stop, step])


@lower_builtin("iternext", _IteratorType)
def _next(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """The next number, and whether it is in the range."""
    counter, stop, step = cgutils.unpack_tuple(builder, args[0], 3)
    number = builder.load(counter)
    builder.store(builder.add(number, step, flags=("nsw",)), counter)
    is_below, is_above = (builder.icmp_signed(sign, number, stop) for sign in "<>")
    is_in_range = builder.select(builder.icmp_signed(">", step, _WORD(0)), is_below, is_above)
    return cgutils.pack_struct(builder, [number, is_in_range])


@infer_global(operator.getitem)
class _Item(AbstractTemplate):
    """``items[k]`` for a constant k, where the tuple's items differ in type."""

    prefer_literal = True

    def generic(self, arguments: Any, keywords: Any) -> Any:
        items, index = arguments
        if isinstance(items, types.Tuple) and isinstance(index, types.IntegerLiteral):
            return items[index.literal_value](*arguments)
        return None


@lower_builtin(operator.getitem, types.Tuple, types.IntegerLiteral)
def _item(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    items, index = signature.args
    return builder.extract_value(args[0], index.literal_value % len(items))


_MANY = range(2, 100)
_stand_in(min, types.Number, _MANY, None, partial(_extreme, operator.lt))
_stand_in(max, types.Number, _MANY, None, partial(_extreme, operator.gt))
_stand_in(int, types.Number | types.Boolean, range(1, 2), types.int64, lambda *call: _as_integers(*call)[0])
_stand_in(range, types.Integer, range(1, 4), _range_type, _range)
