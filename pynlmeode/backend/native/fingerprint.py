"""A digest of everything that a kernel is compiled from, which names its file in the cache."""

from __future__ import annotations

import dis
import hashlib
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

import numpy as np

from pynlmeode.backend.native.structs import Struct

# They say what a kernel's operations mean.
_COMPILER_MODULES = ("lanes", "numba_builtins", "numba_lanes", "numba_structs", "numba_stages", "compiler")
_LOAD_GLOBAL = dis.opmap["LOAD_GLOBAL"]


def fingerprint(function: Callable[..., Any], struct: type) -> str:
    """A digest of a kernel's code, and of the functions, constants and struct layouts that it reaches.

    Comments, docstrings, line numbers and the rest of its module do not count.
    """
    parts = [_describe_struct(struct), _compiler_digest(), *_describe_reached(function)]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _describe_reached(function: Callable[..., Any]) -> Iterator[str]:
    """The text of a function and of each helper that it reaches."""
    reached = [function]
    for caller in reached:  # which grows on the way
        text, helpers = _describe_function(caller)
        reached += [helper for helper in dict.fromkeys(helpers) if helper not in reached]
        yield f"{text} calls {[reached.index(helper) for helper in helpers]}"


def _describe(value: Any, helpers: list[Any]) -> Iterator[str]:
    """Text that differs whenever a value would compile differently. A helper is added to ``helpers``, unread."""
    if hasattr(value, "is_inlined"):
        helpers.append(value)
        yield f"helper, inlined {value.is_inlined}"
    elif Struct in getattr(value, "__mro__", ()):
        yield _describe_struct(value)
    elif isinstance(value, tuple):
        yield f"tuple of {len(value)} {getattr(value, '_fields', '')}"
        for item in value:
            yield from _describe(item, helpers)
    elif isinstance(value, np.ndarray):
        yield f"{value.dtype} {value.tolist()}"
    elif isinstance(value, frozenset):
        yield repr(sorted(map(repr, value)))
    elif callable(value) and hasattr(value, "__name__"):  # such as one of the lanes' functions, or of math's
        yield value.__name__
    else:
        yield repr(value)


@cache
def _describe_struct(struct: Any) -> str:
    return " ".join(f"{name} {' '.join(_describe(field.kind, []))}" for name, field in struct.fields.items())


@cache
def _describe_function(function: Any) -> tuple[str, list[Any]]:
    """The text of one function, and the helpers that it names."""
    helpers: list[Any] = []
    enclosed = tuple(cell.cell_contents for cell in function.__closure__ or ())
    parts = [
        f"{function.__module__}.{function.__name__}",
        *_describe((function.__defaults__, enclosed), helpers),
        *_describe_code(function.__code__, function, helpers),
    ]
    return "\0".join(parts), helpers


def _describe_code(code: CodeType, function: Any, helpers: list[Any]) -> Iterator[str]:
    """The bytecode of a function, or of one nested in it, with its literals and the globals that it names."""
    yield f"{code.co_code.hex()} {code.co_names} {code.co_varnames[: code.co_argcount]}"
    for literal in code.co_consts:
        if isinstance(literal, CodeType):
            yield from _describe_code(literal, function, helpers)
        elif literal is not function.__doc__:
            yield from _describe(literal, helpers)
    for name in sorted(_global_names(code)):
        value = function.__globals__.get(name)
        if isinstance(value, ModuleType):
            yield value.__name__
            attributes = tuple(vars(value).get(attribute) for attribute in code.co_names)
            yield from _describe(tuple(item for item in attributes if not isinstance(item, ModuleType)), helpers)
        else:
            yield from _describe(value, helpers)


def _global_names(code: CodeType) -> set[str]:
    """Those of the code's names that are globals. The others are attributes, such as a struct's fields."""
    # dis.get_instructions would take a tenth of a new process's time. An instruction is a byte and its argument.
    found = set()
    high_bits = 0
    for operation, argument in zip(code.co_code[::2], code.co_code[1::2], strict=True):
        if operation == _LOAD_GLOBAL:
            found.add(code.co_names[(high_bits | argument) >> 1])  # the lowest bit is a flag
        high_bits = (high_bits | argument) << 8 if operation == dis.EXTENDED_ARG else 0
    return found


@cache
def _compiler_digest() -> str:
    sources = [(Path(__file__).parent / f"{module}.py").read_bytes() for module in _COMPILER_MODULES]
    return hashlib.sha256(b"".join(sources)).hexdigest()
