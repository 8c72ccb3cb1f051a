"""A model's generated functions, from LLVM's language to machine code in this process.

Their machine code is kept in the disk cache, so a script that is run again, or a worker, need not compile it. Models
are without number, so each takes one of ``SLOTS`` files, in the place of whatever was there.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import cache

import llvmlite.binding as llvm

from pynlmeode.backend.native import cache as disk
from pynlmeode.backend.native import machine

SLOTS = 2048

# LLVM's levels of optimisation. The second takes three times as long to compile, and its code is up to a third faster.
QUICK = 0
OPTIMISED = 1


def loaded(texts: Mapping[int, str]) -> llvm.ExecutionEngine:
    """An engine with the functions of these texts, which are given by level. They last for as long as it does."""
    with machine.LOCK:
        engine = machine.new_engine()
        for level, text in texts.items():
            machine.add(_machine_code(text, level), engine)
        return engine


def share(text: str, function: str) -> None:
    """Load the text for as long as the process lives, and let all that is loaded later call this function of it."""
    with machine.LOCK:
        llvm.add_symbol(function, machine.load(_machine_code(text, OPTIMISED), function))


def _machine_code(text: str, level: int) -> bytes:
    """The object file. In the cache it follows a digest of what it was compiled from."""
    digest = hashlib.sha256(f"{llvm.llvm_version_info} {level} {text}".encode()).digest()
    slot = f"models/{int.from_bytes(digest) % SLOTS}"
    saved = disk.read(slot)
    if saved and saved.startswith(digest):
        return saved.removeprefix(digest)
    code = _compiled(text, level)
    disk.save(slot, digest + code)
    return code


def _compiled(text: str, level: int) -> bytes:
    # LLVM's shared context would keep every model's constants for ever.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = _generator(level).triple
        module.data_layout = str(_generator(level).target_data)
        return _generator(level).emit_object(module)


@cache
def _generator(level: int) -> llvm.TargetMachine:
    return machine.target_machine(level)
