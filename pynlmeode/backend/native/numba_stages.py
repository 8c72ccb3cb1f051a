"""From one function's Python to LLVM's language, by only those of numba's stages that kernels need.

Kernels have numbers, tuples, lanes and structs. They have no NumPy arrays, closures or counted references, so numba's
passes and libraries for those are left out, which saves two thirds of its time.
"""

from __future__ import annotations

from collections import defaultdict
from functools import cache
from typing import Any, NamedTuple

import llvmlite.binding as llvm
from numba.core import bytecode, callconv, compiler, cpu, funcdesc, interpreter, ir_utils, lowering, ssa, typing
from numba.core.codegen import JITCodeLibrary
from numba.core.targetconfig import ConfigStack
from numba.core.typed_passes import PreLowerStripPhis, type_inference_stage
from numba.core.typing import mathdecl, templates
from numba.cpython import builtins, iterators, mathimpl, numbers, tupleobj  # noqa: F401 (they register)

from pynlmeode.backend.native.numba_builtins import STAND_INS

# numba compiles what it has written in Python in its usual way, and loads all its libraries for that.
_IN_PYTHON = {templates._OverloadFunctionTemplate, templates._OverloadAttributeTemplate, templates._IntrinsicTemplate}


def _is_plain(template: type) -> bool:
    return _IN_PYTHON.isdisjoint(template.__mro__)


class _Typing(typing.BaseContext):
    """Knows Python's numbers and ``math``, and remembers each answer: numba asks the same things many times."""

    def __init__(self) -> None:
        super().__init__()
        self._plain: dict[Any, Any] = defaultdict(templates.Registry)
        self._signatures: dict[Any, Any] = {}

    def load_additional_registries(self) -> None:
        self.install_registry(mathdecl.registry)

    def install_registry(self, registry: Any) -> None:
        plain = self._plain[registry]
        plain.functions[:] = filter(_is_plain, registry.functions)
        plain.attributes[:] = filter(_is_plain, registry.attributes)
        plain.globals[:] = [pair for pair in registry.globals if all(map(_is_plain, getattr(pair[1], "templates", ())))]
        super().install_registry(plain)

    def resolve_value_type(self, value: Any) -> Any:
        return STAND_INS[value] if callable(value) and value in STAND_INS else super().resolve_value_type(value)

    def resolve_function_type(self, function: Any, arguments: Any, keywords: Any) -> Any:
        call = function, tuple(arguments), tuple(dict(keywords).items())
        if call not in self._signatures:
            self._signatures[call] = super().resolve_function_type(function, arguments, keywords)
        return self._signatures[call]


class _Target(cpu.CPUContext):
    """Writes LLVM's instructions for the same."""

    def load_additional_registries(self) -> None:
        self.install_registry(mathimpl.registry)

    def post_lowering(self, module: Any, library: Any) -> None:
        """numba would link its memory manager."""


class _Library(JITCodeLibrary):
    """One function, as LLVM instructions that are not optimised and never run, and the libraries that it calls."""

    def add_ir_module(self, module: Any) -> None:
        self._shared_module = llvm.parse_assembly(str(module))
        self._finalized = True


class Lowered(NamedTuple):
    """A function in LLVM's language."""

    signature: Any
    description: Any  # what numba needs to call it
    library: _Library

    def modules(self) -> list[llvm.ModuleRef]:
        """Its module, and that of each function that it reaches."""
        reached = [self.library]
        for caller in reached:  # which grows on the way
            reached += [callee for callee in dict.fromkeys(caller._linking_libraries) if callee not in reached]
        return [library._get_module_for_linking() for library in reached]


@cache
def target_context() -> _Target:
    """numba's writer of instructions. With NumPy's rules for errors, division by zero gives infinity."""
    context = _Target(_Typing())
    return context.subtarget(error_model=callconv.create_error_model("numpy", context))


@cache
def lowered(function: Any, arguments: tuple[Any, ...], result: Any = None) -> Lowered:
    """The function in LLVM's language, for arguments of these types."""
    context = target_context()
    identity = bytecode.FunctionIdentity.from_function(function)
    code = ssa.reconstruct_ssa(interpreter.Interpreter(identity).interpret(bytecode.ByteCode(identity)))
    code._definitions = ir_utils.build_definitions(code.blocks)
    with ConfigStack().enter(compiler.Flags()):
        variables, result, calls, _ = type_inference_stage(context.typing_context, context, code, arguments, result)
        code = PreLowerStripPhis()._strip_phi_nodes(code)
        code._definitions = ir_utils.build_definitions(code.blocks)
        is_inlined = getattr(function, "is_inlined", False)
        description = funcdesc.PythonFunctionDescriptor.from_specialized_function(
            code, variables, result, calls, context.mangler, is_inlined, noalias=False, abi_tags=()
        )
        library = _Library(context.codegen(), function.__name__)
        with context.push_code_library(library):
            lowering.Lower(context, library, description, code, metadata={}).lower()
    return Lowered(typing.signature(result, *arguments), description, library)
