"""From a kernel's Python to an object file. Only this module and those named numba_* need numba.

numba turns the kernel and each helper into LLVM's language. Left to itself it would also optimise each helper and
make machine code of it, and do so again in every caller. Here that is done once, for the whole kernel.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import config, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing.templates import AbstractTemplate, fold_arguments, infer_global
from numba.extending import lower_builtin

from pynlmeode.backend.native import machine
from pynlmeode.backend.native.numba_stages import Lowered, lowered, target_context
from pynlmeode.backend.native.numba_structs import numba_type
from pynlmeode.backend.native.structs import RAISED, Struct

_WORD = ir.IntType(64)


@cache
def _teach(helper: Callable[..., Any]) -> None:
    """Let kernels call this helper."""
    parameters = inspect.signature(helper)

    def given(place: int, parameter: Any, kind: Any) -> Any:
        return kind

    def omitted(place: int, parameter: Any, default: Any) -> Any:
        return types.Omitted(default)

    key = (helper,)  # numba would look for the function itself in its module, which may have been reloaded

    @infer_global(helper, typing_key=key)
    class Call(AbstractTemplate):
        def generic(self, arguments: Any, keywords: Any) -> Any:
            folded = fold_arguments(parameters, arguments, keywords, given, omitted, None)
            return lowered(helper, folded).signature.replace(pysig=parameters)

    @lower_builtin(key, types.VarArg(types.Any))
    def call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        callee = lowered(helper, signature.args)
        context.add_linking_libs([callee.library])
        return context.call_internal(builder, callee.description, signature, arguments)


def _entry(kernel: Lowered, name: str) -> ir.Module:
    """``int64 name(struct, int64)``, which calls the kernel by numba's convention and gives its result or RAISED."""
    context = target_context()
    module = context.create_module(name)
    entry = ir.Function(module, ir.FunctionType(_WORD, [_WORD.as_pointer(), _WORD]), name)
    builder = ir.IRBuilder(entry.append_basic_block())
    status, result = context.call_internal_no_propagate(builder, kernel.description, kernel.signature, entry.args)
    builder.ret(builder.select(status.is_error, _WORD(RAISED), result))
    return module


def _optimise(module: llvm.ModuleRef, target: llvm.TargetMachine) -> None:
    """Level 3 and unrolling would double the time and the code. Kernels' loops are short, and run no faster for it."""
    options = llvm.create_pipeline_tuning_options(speed_level=min(int(config.OPT), 2))  # type: ignore[attr-defined]
    options.loop_unrolling = False
    options.loop_vectorization = config.LOOP_VECTORIZE  # type: ignore[attr-defined]
    options.slp_vectorization = config.SLP_VECTORIZE  # type: ignore[attr-defined]
    passes = llvm.create_pass_builder(target, options)
    passes.getModulePassManager().run(module, passes)


def _refuse_numba_at_run_time(module: llvm.ModuleRef, name: str) -> None:
    """A kernel is loaded into processes without numba. There it can call the C library, and nothing else."""
    for function in module.functions:
        if function.is_declaration and not function.name.startswith("llvm."):
            function.name = function.name.removeprefix("numba_")  # numba has copies of some C functions
            if function.name not in machine.C_FUNCTIONS:
                raise TypeError(f"The kernel {name} calls {function.name}. If C has it, add it to C_FUNCTIONS.")
    if any(variable.name.startswith("numba.dynamic.globals") for variable in module.global_variables):
        raise TypeError(f"The kernel {name} uses a Python object, such as a large global array. Put it in the struct.")


def object_file(kernel: Callable[..., int], struct: type[Struct], helpers: list[Any], name: str) -> bytes:
    """The kernel's machine code, in which its function has this ``name``. It may call any of the ``helpers``."""
    with global_compiler_lock:
        for helper in helpers:
            _teach(helper)
        config.reload_config()
        target_context().refresh()
        function = lowered(kernel, (numba_type(struct), types.int64), types.int64)
        module = llvm.parse_assembly(str(_entry(function, name)))
        for part in function.modules():
            module.link_in(part, preserve=True)
        module.verify()
        for value in (*module.functions, *module.global_variables):
            if not value.is_declaration and value.name != name:
                value.linkage = "internal"  # so that what is inlined or never used can go
        target = machine.target_machine(int(config.OPT))  # type: ignore[attr-defined]
        _optimise(module, target)
        _refuse_numba_at_run_time(module, name)
        return target.emit_object(module)
