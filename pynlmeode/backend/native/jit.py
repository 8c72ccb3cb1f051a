"""The decorators of compiled code. A kernel is compiled when it is first needed, and kept in a disk cache.

A process that finds its kernels in the cache never imports numba.
"""

from __future__ import annotations

import ctypes
import os
import pkgutil
import sys
from collections.abc import Callable
from functools import cache, cached_property
from importlib import import_module
from pathlib import Path
from typing import Any, TypeVar

from pynlmeode.backend.native import cache as disk
from pynlmeode.backend.native import machine
from pynlmeode.backend.native.background import Background
from pynlmeode.backend.native.fingerprint import fingerprint
from pynlmeode.backend.native.structs import RAISED, Struct
from pynlmeode.backend.threads import available
from pynlmeode.collector import collector_paused

Function = TypeVar("Function", bound=Callable[..., Any])

_PROTOTYPE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_void_p, ctypes.c_int64)
_COMPILING = "compiling part of its engine. This happens once after installing."
_UNSAVED = "the compiled engine cannot be saved for the next run. Set NUMBA_CACHE_DIR to a folder that can be written."

_HELPERS: list[Callable[..., Any]] = []
KERNELS: list[Kernel] = []  # those of the modules imported so far


def helper(function: Function) -> Function:
    """Decorates a function that only kernels call."""
    vars(function)["is_inlined"] = False
    _HELPERS.append(function)
    return function


def inline(function: Function) -> Function:
    """Decorates a small helper for inner loops, whose code is copied into its callers."""
    vars(helper(function))["is_inlined"] = True
    return function


@cache
def _say_once(message: str) -> None:
    print(f"pynlmeode: {message}", file=sys.stderr)


class Kernel:
    """Decorates ``function(struct, number) -> int``. Python calls it without the GIL; kernels ``invoke`` it.

    The first argument's annotation must name a ``Struct`` class of the function's module.
    """

    def __init__(self, function: Callable[[Any, int], int]) -> None:
        self.function = function
        self._address = 0
        self._call: Any = None
        KERNELS.append(self)

    @property
    def address(self) -> int:
        """The address of the machine code, for ``invoke``."""
        if self._call is None:
            self._load()
        return self._address

    def __call__(self, struct: Struct, number: int = 0) -> int:
        if self._call is None:
            self._load()
        result = self._call(struct.address, number)
        if result == RAISED:
            raise IndexError(f"An index is out of bounds in the kernel {self.function.__name__}.")
        return result

    @cached_property
    def name(self) -> str:
        """Its name in the cache, which changes with anything that it is compiled from."""
        return f"{self.function.__name__}_{fingerprint(self.function, self._struct)}"

    @property
    def _struct(self) -> type[Struct]:
        return self.function.__globals__[next(iter(self.function.__annotations__.values()))]

    def machine_code(self) -> bytes:
        """Its object file: from the cache, or else compiled now and saved there."""
        code = disk.read(self.name)
        if code is None:
            with collector_paused():
                from pynlmeode.backend.native.compiler import object_file

                code = object_file(self.function, self._struct, _HELPERS, self.name)
            if not disk.save(self.name, code):
                _say_once(_UNSAVED)
        return code

    def _load(self) -> None:
        with machine.LOCK:
            if self._call is not None:  # another thread came first
                return
            code = disk.read(self.name)
            if code is None:
                _say_once(_COMPILING)
                _background(os.getpid()).take_back(self)
                code = self.machine_code()
            self._address = machine.load(code, self.name)
            self._call = _PROTOTYPE(self._address)


def _in_background(processes: int) -> Background:
    return Background([kernel for kernel in KERNELS if disk.read(kernel.name) is None], processes)


@cache
def _background(process: int) -> Background:
    """Once a process has to compile one kernel, a second core compiles the rest. Threads do not survive a fork."""
    return _in_background(processes=min(available() - 1, 1))


def compile_all() -> int:
    """Put every kernel in the cache, using all the cores. Gives their number."""
    for module in pkgutil.walk_packages([str(Path(__file__).parents[2])], "pynlmeode."):
        import_module(module.name)
    background = _in_background(processes=available() - 1)
    for kernel in reversed(KERNELS):
        background.take_back(kernel)
        kernel.machine_code()
        if disk.read(kernel.name) is None:
            raise OSError(f"pynlmeode: {_UNSAVED}")
    return len(KERNELS)
