"""Compile each kernel when it is first needed, and keep it in numba's disk cache."""

from __future__ import annotations

import ctypes
import hashlib
import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.compiler_lock import global_compiler_lock

from pynlmeode.backend.native.structs import Struct

Function = TypeVar("Function", bound=Callable[..., Any])

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "no_rewrites": True}
_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)


def helper(function: Function) -> Function:
    """A function that only kernels call."""
    return cast(Function, numba.njit(no_cpython_wrapper=True, no_cfunc_wrapper=True, **_OPTIONS)(function))


def inline(function: Function) -> Function:
    """A small helper for inner loops."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(**options, **_OPTIONS)(function))


@cache
def _fingerprint(module: str) -> str:
    """A digest of a module and all that it imports from the package: numba's cache does not watch callees."""
    source = Path(str(sys.modules[module].__file__)).read_text(encoding="utf-8")
    imported = re.findall(r"^from (pynlmeode[\w.]*) import", source, re.MULTILINE)
    parts = [source, str(numba.config.BOUNDSCHECK), *map(_fingerprint, imported)]  # type: ignore[attr-defined]
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:12]


def _unsealed(function: Callable[..., Any]) -> dict[Path, Path]:
    """The kernel's cache files that lack a seal, an empty file named by their digest. numba would run damaged code."""
    seals = {}
    for file in Path(FunctionCache(function).cache_path).glob(f"*.{function.__qualname__}-*.nb[ci]"):
        with suppress(FileNotFoundError):  # another process may just have removed it
            seals[file] = file.with_name(f"{file.name}.{hashlib.sha256(file.read_bytes()).hexdigest()[:16]}")
    return {file: seal for file, seal in seals.items() if not seal.exists()}


class _Notice(event.Listener):
    said = False

    def on_start(self, event: Any) -> None:
        if not _Notice.said:
            _Notice.said = True
            print("pynlmeode: compiling part of its engine. This happens once after installing.", file=sys.stderr)

    def on_end(self, event: Any) -> None:
        pass


class Kernel:
    """Decorates ``function(struct, number) -> int``. Python calls it without the GIL; kernels ``invoke`` it."""

    def __init__(self, function: Callable[[Any, int], int]) -> None:
        self._function = function
        self._compiled: Any = None
        self._call: Any = None

    @property
    def address(self) -> int:
        if self._call is None:
            self._compile()
        return self._compiled.address

    def __call__(self, struct: Struct, number: int = 0) -> int:
        if self._call is None:
            self._compile()
        return self._call(struct.address, number)

    def _compile(self) -> None:
        function = self._function
        with global_compiler_lock, event.install_listener("numba:run_pass", _Notice()):
            if self._call is None:
                struct = function.__globals__[next(iter(function.__annotations__.values()))]
                function.__qualname__ = f"{function.__name__}_{_fingerprint(function.__module__)}"
                signature = numba.int64(struct.numba_type, numba.int64)
                for file in _unsealed(function):
                    file.unlink(missing_ok=True)
                self._compiled = numba.cfunc(signature, cache=True, **_OPTIONS)(function)
                if not self._compiled.cache_hits:
                    for seal in _unsealed(function).values():
                        seal.touch()
                self._call = _PROTOTYPE(self._compiled.address)
