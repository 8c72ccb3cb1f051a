"""Teaches numba to read a ``Struct`` and its arrays, and to call machine code by its address."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

from llvmlite import ir
from numba import config, types
from numba.core import cgutils
from numba.core.typing.templates import AttributeTemplate, infer_getattr
from numba.extending import lower_builtin, lower_getattr_generic, models, register_model, type_callable

from pynlmeode.backend.native.lanes import LANES
from pynlmeode.backend.native.numba_lanes import VECTOR, LanesType, as_lanes, lanes_type
from pynlmeode.backend.native.structs import RAISED, Array, generated, invoke, read_lanes, write_lanes, zero_for

_WORD = ir.IntType(64)
_POINTER = _WORD.as_pointer()


class ViewType(types.Type):
    """numba's type for an array field. With ``lanes``, the last axis has length LANES and is read as one vector."""

    def __init__(self, element: Any, ndim: int, lanes: bool = False) -> None:
        self.element = element
        self.ndim = ndim
        self.lanes = lanes
        super().__init__(f"pynlmeode.view({element}, {ndim}, {lanes})")

    def indexed(self, index: Any) -> Any:
        """The type of ``view[index]``."""
        parts = list(index) if isinstance(index, types.BaseTuple) else [index]
        left = self.ndim - len(parts)
        if left < 0 or not all(isinstance(part, types.Integer) for part in parts):
            return None
        if left == 1 and self.lanes:
            return lanes_type
        return ViewType(self.element, left, self.lanes) if left else self.element


class StructType(types.Type):
    """numba's type for a pointer to a struct. A field takes one 8-byte word, and an array one more for each axis."""

    def __init__(self, name: str, fields: dict[str, tuple[int, Any]]) -> None:
        self.fields = fields  # first word and type, by name
        self._layout = repr([(field, word, kind.key) for field, (word, kind) in fields.items()])
        super().__init__(name)

    @property
    def key(self) -> Any:
        """What makes two types the same to numba: a reloaded class may keep its name and change its fields."""
        return self.name, self._layout


def numba_type(kind: Any) -> Any:
    """numba's type for a ``Struct`` class, or for one of its fields' kinds."""
    if isinstance(kind, Array):
        return ViewType(getattr(types, kind.dtype.name), kind.ndim, kind.lanes)
    if kind in (int, float):
        return types.int64 if kind is int else types.float64
    fields = {name: (field.word, numba_type(field.kind)) for name, field in kind.fields.items()}
    return StructType(f"{kind.__module__}.{kind.__name__}", fields)


@register_model(StructType)
class _StructModel(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: StructType) -> None:
        super().__init__(manager, kind, _POINTER)


@register_model(ViewType)
class _ViewModel(models.PrimitiveModel):
    """The data pointer, then the length of each axis."""

    def __init__(self, manager: Any, kind: ViewType) -> None:
        super().__init__(manager, kind, ir.LiteralStructType([_POINTER] + [_WORD] * kind.ndim))


@infer_getattr
class _Fields(AttributeTemplate):
    key = StructType

    def generic_resolve(self, struct: StructType, name: str) -> Any:
        return struct.fields[name][1] if name in struct.fields else None


@lower_getattr_generic(StructType)
def _field(context: Any, builder: Any, struct: StructType, pointer: Any, name: str) -> Any:
    """Read a field. Kernels cannot set one, so LLVM may move the load out of loops."""

    def word(at: int, kind: Any) -> Any:
        value = builder.load(builder.bitcast(builder.gep(pointer, [_WORD(at)]), kind.as_pointer()))
        value.set_metadata("invariant.load", builder.module.add_metadata([]))
        return value

    at, kind = struct.fields[name]
    if isinstance(kind, ViewType):
        return cgutils.pack_struct(builder, [word(at, _POINTER)] + [word(at + 1 + i, _WORD) for i in range(kind.ndim)])
    return word(at, context.get_value_type(kind))


def _raise_if(context: Any, builder: Any, is_out_of_bounds: Any) -> None:
    with cgutils.if_unlikely(builder, is_out_of_bounds):
        context.call_conv.return_user_exc(builder, IndexError)


def _locate(context: Any, builder: Any, signature: Any, args: Any) -> tuple[Any, list[Any]]:
    """The address of ``view[index]``, and the lengths of the axes that are left."""
    kind, index_kind = signature.args[:2]
    view, index = args[:2]
    data, *shape = cgutils.unpack_tuple(builder, view, 1 + kind.ndim)
    if kind.lanes:
        shape[-1] = _WORD(LANES)
    if isinstance(index_kind, types.BaseTuple):
        parts = list(zip(cgutils.unpack_tuple(builder, index, len(index_kind)), index_kind, strict=True))
    else:
        parts = [(index, index_kind)]
    indices = [context.cast(builder, value, part, types.int64) for value, part in parts]
    offset = _WORD(0)
    for axis, length in enumerate(shape):
        offset = builder.mul(offset, length, flags=("nsw",))
        if axis < len(indices):
            if config.BOUNDSCHECK:  # type: ignore[attr-defined]
                _raise_if(context, builder, builder.icmp_unsigned(">=", indices[axis], length))
            offset = builder.add(offset, indices[axis], flags=("nsw",))
    return builder.gep(data, [offset], inbounds=True), shape[len(indices) :]


def _typed(access: Any, element: Any) -> Any:
    """Mark a load or a store with its array's type of element, for LLVM's type-based alias analysis.

    No memory is both integers and numbers. So a loop that stores numbers need not read its indices again each time.
    """
    module = access.module
    kind = module.add_metadata([element.name, module.add_metadata(["pynlmeode arrays"]), _WORD(0)])
    access.set_metadata("tbaa", module.add_metadata([kind, kind, _WORD(0)]))
    return access


def _is_view(a: Any) -> bool:
    return isinstance(a, ViewType)


type_callable(operator.getitem)(lambda context: lambda a, i: a.indexed(i) if _is_view(a) else None)
type_callable(operator.setitem)(lambda context: lambda a, i, x: types.none if _is_view(a) and a.indexed(i) else None)
type_callable(len)(lambda context: lambda a: types.int64 if _is_view(a) else None)


@lower_builtin(operator.getitem, ViewType, types.Any)
def _get(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer, shape = _locate(context, builder, signature, args)
    if isinstance(signature.return_type, ViewType):
        return cgutils.pack_struct(builder, [pointer, *shape])
    pointer = builder.bitcast(pointer, context.get_value_type(signature.return_type).as_pointer())
    return _typed(builder.load(pointer, align=8), signature.args[0].element)


@lower_builtin(operator.setitem, ViewType, types.Any, types.Any)
def _set(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    pointer, _ = _locate(context, builder, signature, args)
    view, index, given = signature.args
    if view.indexed(index) == lanes_type:
        value = as_lanes(context, builder, args[2], given)
    else:
        value = context.cast(builder, args[2], given, view.element)
    _typed(builder.store(value, builder.bitcast(pointer, value.type.as_pointer()), align=8), view.element)
    return context.get_dummy_value()


@lower_builtin(len, ViewType)
def _length(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return builder.extract_value(args[0], 1)


type_callable(zero_for)(lambda context: lambda array: lanes_type if array.lanes else types.float64)


@lower_builtin(zero_for, ViewType)
def _zero_for(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    return context.get_constant_null(signature.return_type)


def _row_of_lane(builder: Any, rows: Any, lane: int) -> Any:
    return _typed(builder.load(builder.gep(builder.extract_value(rows, 0), [_WORD(lane)])), types.int64)


def _flat_place(context: Any, builder: Any, kind: ViewType, view: Any, row: Any, width: Any, column: Any) -> Any:
    """The address of the number at row * width + column."""
    data, *shape = cgutils.unpack_tuple(builder, view, 1 + kind.ndim)
    offset = builder.add(builder.mul(row, width), column)
    if config.BOUNDSCHECK:  # type: ignore[attr-defined]
        _raise_if(context, builder, builder.icmp_unsigned(">=", offset, reduce(builder.mul, shape)))
    return builder.bitcast(builder.gep(data, [offset]), VECTOR.element.as_pointer())


type_callable(read_lanes)(lambda context: lambda array, rows, width, column: lanes_type)
type_callable(write_lanes)(lambda context: lambda array, rows, width, column, values: types.none)


@lower_builtin(read_lanes, ViewType, ViewType, types.Integer, types.Integer)
def _read_lanes(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    """One number at a time: the CPU's own instruction for this is no faster, and on some far slower."""
    view, rows, width, column = args
    vector = VECTOR(ir.Undefined)
    for lane in range(LANES):
        row = _row_of_lane(builder, rows, lane)
        row = builder.select(builder.icmp_signed("<", row, _WORD(0)), _WORD(0), row)
        place = _flat_place(context, builder, signature.args[0], view, row, width, column)
        vector = builder.insert_element(vector, _typed(builder.load(place), types.float64), _WORD(lane))
    return vector


@lower_builtin(write_lanes, ViewType, ViewType, types.Integer, types.Integer, LanesType)
def _write_lanes(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    view, rows, width, column, vector = args
    for lane in range(LANES):
        row = _row_of_lane(builder, rows, lane)
        with builder.if_then(builder.icmp_signed(">=", row, _WORD(0)), likely=True):
            place = _flat_place(context, builder, signature.args[0], view, row, width, column)
            _typed(builder.store(builder.extract_element(vector, _WORD(lane)), place), types.float64)
    return context.get_dummy_value()


def _call_address(builder: Any, address: Any, result: Any, args: list[Any]) -> Any:
    function = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(builder.inttoptr(address, function.as_pointer()), args)


type_callable(generated)(lambda context: lambda address, x, inputs, constants, out: types.none)
type_callable(invoke)(lambda context: lambda address, struct, number: types.int64)


@lower_builtin(generated, types.int64, ViewType, ViewType, ViewType, ViewType)
def _generated(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, *views = args
    pointers = [builder.bitcast(builder.extract_value(view, 0), VECTOR.as_pointer()) for view in views]
    _call_address(builder, address, ir.VoidType(), pointers)
    return context.get_dummy_value()


@lower_builtin(invoke, types.int64, StructType, types.Integer)
def _invoke(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    address, struct, number = args
    result = _call_address(
        builder, address, _WORD, [struct, context.cast(builder, number, signature.args[2], types.int64)]
    )
    if config.BOUNDSCHECK:  # type: ignore[attr-defined]
        _raise_if(context, builder, builder.icmp_signed("==", result, _WORD(RAISED)))
    return result
