"""A model's generated functions, from LLVM's language to machine code in this process.

Their machine code is kept in the disk cache, so a script that is run again, or a worker, need not compile it. Models
are without number, so each takes one of ``SLOTS`` files, in the place of whatever was there.
"""

from __future__ import annotations

import hashlib
from functools import cache

import llvmlite.binding as llvm

from pynlmeode.backend.native import cache as disk
from pynlmeode.backend.native import machine

SLOTS = 2048
OPTIMISATION = 1  # of LLVM's levels, from 0 to 3


def loaded(text: str) -> llvm.ExecutionEngine:
    """An engine with the functions of this text. They last for as long as it does."""
    with machine.LOCK:
        engine = machine.new_engine()
        machine.add(_machine_code(text), engine)
        return engine


def share(text: str, function: str) -> None:
    """Load the text for as long as the process lives, and let all that is loaded later call this function of it."""
    with machine.LOCK:
        llvm.add_symbol(function, machine.load(_machine_code(text), function))


def _machine_code(text: str) -> bytes:
    """The object file. In the cache it follows a digest of what it was compiled from."""
    digest = hashlib.sha256(f"{llvm.llvm_version_info} {OPTIMISATION} {text}".encode()).digest()
    slot = f"models/{int.from_bytes(digest) % SLOTS}"
    saved = disk.read(slot)
    if saved and saved.startswith(digest):
        return saved.removeprefix(digest)
    code = _compiled(text)
    disk.save(slot, digest + code)
    return code


def _compiled(text: str) -> bytes:
    # LLVM's shared context would keep every model's constants for ever.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = _generator().triple
        module.data_layout = str(_generator().target_data)
        return _generator().emit_object(module)


@cache
def _generator() -> llvm.TargetMachine:
    return machine.target_machine(OPTIMISATION)
