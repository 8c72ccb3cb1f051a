"""Structs of arrays that Python fills in and kernels read through one pointer.

A kernel that took dozens of NumPy arrays would be slow both to call and to compile. In a kernel, an array field is
a bare view: it has ``len`` and whole-number indices, and fewer indices than dimensions give a smaller view.
``numba_structs`` says how that is compiled.
"""

from __future__ import annotations

import ctypes
import math
from array import array
from collections.abc import Callable
from struct import Struct as Format
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import numpy as np

from pynlmeode.backend.native.lanes import LANES, Lanes

# Field annotations. ``Rows[i]`` is a vector of lanes and ``Rows[i, lane]`` one number; ``Blocks[k]`` is ``Rows``.
Ints: TypeAlias = Any
Ints2: TypeAlias = Any
Ints3: TypeAlias = Any
Floats: TypeAlias = Any
Floats2: TypeAlias = Any
Floats3: TypeAlias = Any
Rows: TypeAlias = Any
Blocks: TypeAlias = Any

RAISED = -(2**63)  # what a kernel returns in place of raising an exception


class Array(NamedTuple):
    """A kind of array field. With ``lanes``, the last axis has length LANES and is read as one vector."""

    dtype: np.dtype
    ndim: int
    lanes: bool = False


class Field(NamedTuple):
    """A field takes one 8-byte word of its struct, and an array one more for the length of each axis."""

    word: int  # the first
    kind: Any  # int, float, an ``Array`` or a ``Struct`` class


_WORD_BYTES = 8
_INTEGER = np.dtype(np.int64)
_FLOAT = np.dtype(np.float64)
_KINDS: dict[str, Any] = {
    "int": int,
    "float": float,
    "Ints": Array(_INTEGER, 1),
    "Ints2": Array(_INTEGER, 2),
    "Ints3": Array(_INTEGER, 3),
    "Floats": Array(_FLOAT, 1),
    "Floats2": Array(_FLOAT, 2),
    "Floats3": Array(_FLOAT, 3),
    "Rows": Array(_FLOAT, 2, lanes=True),
    "Blocks": Array(_FLOAT, 3, lanes=True),
}
_read_pointer = ctypes.c_size_t.from_address
_DATA_POINTER = object.__basicsize__  # NumPy's C API has it as the first field of PyArrayObject, after Python's header


def _address(array: Any) -> int:
    """The address of an array's data. A fit needs hundreds, and ``array.ctypes.data`` takes ten times as long."""
    return _read_pointer(id(array) + _DATA_POINTER).value


class Struct:
    """Subclasses list their fields as annotations. Kernels may write into the arrays, but not set a field."""

    fields: ClassVar[dict[str, Field]]
    _writers: ClassVar[dict[str, tuple[Callable[..., None], int, Any]]]  # by field: ``pack_into``, offset and kind
    _zeros: ClassVar[array]
    _words: array
    address: int

    def __init_subclass__(cls) -> None:
        cls.fields = {}
        cls._writers = {}
        size = 0
        for name, annotation in cls.__annotations__.items():
            kind = _KINDS[annotation]
            cls.fields[name] = Field(size, kind)
            n_words = 1 + kind.ndim if isinstance(kind, Array) else 1
            cls._writers[name] = Format("d" if kind is float else f"{n_words}q").pack_into, _WORD_BYTES * size, kind
            size += n_words
        cls._zeros = array("q", [0] * size)
        _KINDS[cls.__name__] = cls  # so that later structs can hold this one

    def __init__(self, **values: Any) -> None:
        self._take(self._zeros, values)

    def __setattr__(self, name: str, value: Any) -> None:
        self._set({name: value})

    def update(self, **values: Any) -> None:
        """Set several fields at once."""
        self._set(values)

    def replace(self, **values: Any) -> Self:
        """A struct that shares all the other arrays with this one."""
        twin = object.__new__(type(self))
        vars(twin).update(vars(self))
        twin._take(self._words, values)
        return twin

    def _take(self, words: array, values: dict[str, Any]) -> None:
        """Begin with a copy of these words."""
        attributes = vars(self)
        attributes["_words"] = own = words[:]
        attributes["address"] = own.buffer_info()[0]
        self._set(values)

    def _set(self, values: dict[str, Any]) -> None:
        words = self._words
        writers = self._writers
        for name, value in values.items():
            write, offset, kind = writers[name]
            if type(kind) is Array:
                values[name] = value = np.ascontiguousarray(value, kind.dtype)
                if value.ndim != kind.ndim:
                    raise ValueError(f"{type(self).__name__}.{name} has {kind.ndim} axes, not {value.ndim}.")
                write(words, offset, _address(value), *value.shape)
            elif kind is int or kind is float:
                write(words, offset, kind(value))
            else:
                write(words, offset, value.address)
        vars(self).update(values)  # for Python to read, and to keep the memory alive


def rows(*shape: int) -> Any:
    """Zeros with a last axis of lanes, aligned to a cache line."""
    size = math.prod(shape) * LANES
    memory = np.zeros(size + LANES)
    skip = -_address(memory) // 8 % LANES
    return memory[skip : skip + size].reshape(*shape, LANES)


def zero_for(array: Any) -> Any:
    """In a kernel: the zero from which to sum this array's entries, whether those are numbers or vectors of lanes."""


def read_lanes(array: Any, rows: Ints, width: int, column: int) -> Lanes:
    """In a kernel: in each lane, the flat array's number at rows[lane] * width + column. A negative row is 0."""


def write_lanes(array: Any, rows: Ints, width: int, column: int, values: Lanes) -> None:
    """In a kernel: put each lane's number at that place, unless its row is negative."""


def generated(address: int, x: Rows, inputs: Rows, constants: Rows, out: Rows) -> None:
    """In a kernel: call a model's generated function."""


def invoke(address: int, struct: Struct, number: int) -> Any:
    """In a kernel: call another by its address, so that the two compile apart, each when it is first needed."""
