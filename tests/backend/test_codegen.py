"""Generated code against NumPy, and the C functions that it needs."""

import re

import llvmlite.binding as llvm
import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode.backend import codegen
from pynlmeode.backend.native import machine, model_code
from pynlmeode.model.language.expression import OPERATIONS, apply, symbol
from pynlmeode.model.language.functions import absolute

ARGUMENTS = {"add": 2, "sub": 2, "mul": 2, "div": 2, "pow": 2, "lt": 2, "le": 2, "eq": 2, "select": 3}


@pytest.mark.parametrize("level", [model_code.QUICK, model_code.OPTIMISED])
@pytest.mark.parametrize("cpu", ["generic", None])
def test_every_c_function_that_generated_code_calls_is_registered(cpu, level):
    x = [symbol(name) for name in "abc"]
    roots = [apply(op, *x[: ARGUMENTS.get(op, 1)]) for op in OPERATIONS if op not in ("lgamma", "exprel")]
    roots += [absolute(x[0]), *(x[0] ** power for power in (0.5, 1 / 3, 100)), apply("pow", 2, x[0])]
    roots.append(apply("pow", 10, x[0]))
    body = codegen._function(dict(enumerate(roots)), {leaf: (codegen.X, k) for k, leaf in enumerate(x)})
    text = codegen._definition("f", body)
    triple, host, features = machine.host()
    generator = llvm.Target.from_triple(triple).create_target_machine(
        cpu=cpu or host, features="" if cpu else features, opt=level, jit=True
    )
    called = [(codegen._declaration if name in codegen._INTRINSICS else codegen._support)(name) for name in body.calls]
    assembly = generator.emit_assembly(llvm.parse_assembly("\n".join([text, *called])))
    math_library = r"\b_?((?:exp|log|sin|cos|atan|erf|pow|floor|sqrt|cbrt|fma|fabs|ldexp)[a-z0-9]*)\b"
    instructions = [line for line in assembly.splitlines() if line.startswith("\t") and not line.startswith("\t.")]
    operands = " ".join(re.sub(r"^\t\S+|lanes\.\w+|#.*", "", line) for line in instructions)
    called = set(re.findall(math_library, operands))
    assert {"sin", "pow", "erfc"} <= called <= set(machine.C_FUNCTIONS)


def test_a_function_too_long_for_a_threads_stack_is_optimised(monkeypatch):
    levels = []
    loaded = model_code.loaded
    monkeypatch.setattr(model_code, "loaded", lambda texts: levels.extend(texts) or loaded(texts))
    monkeypatch.setattr(codegen, "LONGEST_QUICK", 50)
    x = symbol("x")
    for length in (2, 50):
        codegen.Module({"f": ({k: x + (k + 1) for k in range(length)}, {x: (codegen.X, 0)})})
    assert levels == [model_code.QUICK, model_code.OPTIMISED]


def test_functions_of_the_c_library():
    x = np.linspace(0.1, 3, 11)
    model = pn.Model("y ~ sin(x) + cos(x) + atan(x) + expm1(x) + log1p(x) + log2(x) + log10(x) + x^x + abs(1 - x)")
    expected = np.sin(x) + np.cos(x) + np.arctan(x) + np.expm1(x) + np.log1p(x) + np.log2(x) + np.log10(x) + x**x
    np.testing.assert_allclose(pn.predict(model, pd.DataFrame({"x": x})), expected + abs(1 - x), rtol=1e-14)
