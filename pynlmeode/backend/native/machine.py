"""This CPU as LLVM sees it, and the loading of machine code into this process."""

from __future__ import annotations

import ctypes
import os
import sys
import threading
from functools import cache
from typing import NamedTuple

import llvmlite.binding as llvm

LOCK = threading.RLock()  # held while compiling or loading

# All that compiled code may call in the C library. LLVM does so for its own functions if the CPU has no instruction.
C_FUNCTIONS = (
    *("sqrt", "floor", "ceil", "trunc", "fabs", "pow", "frexp", "ldexp", "lgamma", "erfc"),
    *("exp", "exp2", "expm1", "log", "log1p", "log2", "log10", "sin", "cos", "tan", "atan", "tanh", "atanh"),
    *("memcpy", "memmove", "memset"),
)


class Host(NamedTuple):
    triple: str
    cpu: str
    features: str


@cache
def host() -> Host:
    """What to compile for: this CPU, unless numba's NUMBA_CPU_NAME and NUMBA_CPU_FEATURES name another."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    cpu = os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = os.environ.get("NUMBA_CPU_FEATURES")
    if features is None:
        features = "" if cpu == "generic" else llvm.get_host_cpu_features().flatten()
    return Host(llvm.get_process_triple(), cpu, features)


def target_machine(optimisation: int) -> llvm.TargetMachine:
    """A code generator for the ``host``, at a level of optimisation from 0 to 3."""
    triple, cpu, features = host()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(cpu=cpu, features=features, opt=optimisation, jit=True)


@cache
def register_c_functions() -> None:
    """Tell LLVM where the C library's functions are. It ends the process if it meets one that it cannot find."""
    library = ctypes.CDLL("ucrtbase" if sys.platform == "win32" else None)  # Python itself is linked with libm
    for name in C_FUNCTIONS:
        llvm.add_symbol(name, ctypes.cast(library[name], ctypes.c_void_p).value)


def new_engine() -> llvm.ExecutionEngine:
    """It holds the code that is added to it, for as long as it lives."""
    register_c_functions()
    empty = llvm.parse_assembly("")
    engine = llvm.create_mcjit_compiler(empty, target_machine(0))
    engine.remove_module(empty)  # or it would be compiled
    return engine


def add(code: bytes, engine: llvm.ExecutionEngine) -> None:
    """Load an object file into an engine."""
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()


_lasting_engine = cache(new_engine)


def load(code: bytes, function: str) -> int:
    """Load an object file for as long as the process lives, and give the address of one of its functions."""
    with LOCK:
        add(code, _lasting_engine())
        return _lasting_engine().get_function_address(function)
