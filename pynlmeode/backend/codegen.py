"""Expressions to machine code for this CPU, through LLVM. No user text reaches the code: inputs are row numbers.

Every function is ``f(x, inputs, constants, out)``, on four arrays of lane vectors. It may read from any of them, and
writes each result to ``out`` as soon as it is known.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Container, Iterable, Mapping, Sequence
from functools import cache
from itertools import pairwise, starmap
from typing import NamedTuple

from pynlmeode.backend.jets import MAX_OPERATIONS, TOO_LARGE, multiplies_out
from pynlmeode.backend.native import machine, model_code
from pynlmeode.backend.native.lanes import LANES
from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import ZERO, Expr, walk

X, INPUTS, CONSTANTS, OUT = "%x", "%u", "%c", "%out"
Place = tuple[str, int]  # one of those four arrays, and a row
Function = tuple[Mapping[int, Expr], Mapping[Expr, Place]]  # its output for each row, and the place of each input

# A function goes through the lanes so many at a time. With a number in two registers, it would run out of them.
WIDTH = LANES if "+avx512f" in machine.host().features else LANES // 2
BLOCK = 150  # instructions. The time that LLVM takes to order those of one block grows as their square
# Unless it is optimised, each instruction may keep its result on the stack. A thread can spare a megabyte for that.
LONGEST_QUICK = 2**20 // (8 * WIDTH)

# LLVM's types for vectors of numbers, integers and truth values.
_V, _I, _B = f"<{WIDTH} x double>", f"<{WIDTH} x i64>", f"<{WIDTH} x i1>"
_ARITHMETIC = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
# LLVM's own functions, and their argument counts
_INTRINSICS = {"sqrt": 1, "floor": 1, "fabs": 1, "pow": 2, "fmuladd": 3}
_LIBM = ("sin", "cos", "atan", "expm1", "log1p", "log2", "log10", "erfc")  # called lane by lane


class ProductTable(NamedTuple):
    """out[i] is the sum of x[left[k]] inputs[right[k]], for k from start[i] up to the next.

    With a ``factor``, it is x[factor] times that sum; plus constants[i], if i is among the ``added``.
    """

    start: Sequence[int]
    left: Sequence[int]
    right: Sequence[int]
    factor: int | None = None
    added: Container[int] = ()


@cache
def _number(value: float) -> str:
    """The number in every lane, exactly."""
    return f"splat (double 0x{struct.pack('>d', value).hex()})"


class _Body:
    """The instructions of one function. Each method adds some, and gives the name of their result."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.calls: set[str] = set()
        self._loaded: dict[Place, str] = {}  # in the present block
        self._block_begins = 0
        self._comparisons: dict[str, tuple[str, str]] = {}  # the two masks behind each comparison's 1, 0 or NaN

    def emit(self, instruction: str) -> str:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"{name} = {instruction}")
        return name

    def math(self, op: str, a: str, b: str | float) -> str:
        return self.emit(f"{op} contract {_V} {a}, {b if isinstance(b, str) else _number(b)}")

    def test(self, op: str, a: str, b: str | float) -> str:
        return self.emit(f"fcmp {op} {_V} {a}, {b if isinstance(b, str) else _number(b)}")

    def select(self, test: str, a: str | float, b: str | float) -> str:
        a, b = (x if isinstance(x, str) else _number(x) for x in (a, b))
        return self.emit(f"select {_B} {test}, {_V} {a}, {_V} {b}")

    def choice(self, holds: str, undefined: str, a: str | float, b: str | float) -> str:
        """a where a test holds, b where it does not, and NaN where it is undefined."""
        return self.select(undefined, math.nan, self.select(holds, a, b))

    def bits(self, op: str, a: str, b: int) -> str:
        return self.emit(f"{op} {_I} {a}, splat (i64 {b})")

    def to_bits(self, a: str) -> str:
        return self.emit(f"bitcast {_V} {a} to {_I}")

    def from_bits(self, a: str) -> str:
        return self.emit(f"bitcast {_I} {a} to {_V}")

    def polynomial(self, x: str, coefficients: list[float]) -> str:
        """Estrin's scheme, whose products do not wait for one another."""
        terms = [_number(c) for c in coefficients]
        while len(terms) > 1:
            pairs = zip(terms[::2], terms[1::2], strict=False)
            unpaired = terms[-1:] if len(terms) % 2 else []
            terms = [self.math("fadd", self.math("fmul", x, b), a) for a, b in pairs] + unpaired
            x = self.math("fmul", x, x)
        return terms[0]

    def call(self, name: str, *args: str) -> str:
        self.calls.add(name)
        function = f"llvm.{name}.v{WIDTH}f64" if name in _INTRINSICS else f"lanes.{name}"
        return self.emit(f"call {_V} @{function}({', '.join(f'{_V} {arg}' for arg in args)})")

    def address(self, place: Place) -> str:
        array, row = place
        return self.emit(f"getelementptr double, ptr {array}, i64 {row * LANES}")

    def load(self, place: Place) -> str:
        """Each block reads its inputs again, which is cheaper than keeping them."""
        if place not in self._loaded:
            self._loaded[place] = self.emit(f"load {_V}, ptr {self.address(place)}, align 8")
        return self._loaded[place]

    def store(self, value: str, row: int) -> None:
        self.lines.append(f"store {_V} {value}, ptr {self.address((OUT, row))}, align 8")

    def end_long_block(self) -> None:
        """Begin another block if this one is long. A branch that is never taken keeps LLVM from joining them again."""
        if len(self.lines) - self._block_begins >= BLOCK:
            self._block_begins = n = len(self.lines)
            is_null = self.emit(f"icmp eq ptr {OUT}, null")
            self.lines += [f"br i1 {is_null}, label %end, label %block{n}", f"block{n}:"]
            self._loaded.clear()

    def whole_power(self, x: str, power: int) -> str:
        """By repeated squaring."""
        result = x
        for bit in f"{abs(power):b}"[1:]:
            result = self.math("fmul", result, result)
            if bit == "1":
                result = self.math("fmul", result, x)
        return result if power > 0 else self.math("fdiv", _number(1.0), result)

    def operation(self, node: Expr, args: list[str]) -> str:
        """The node's operation, with the meaning that ``expression.OPERATIONS`` gives it."""
        op = node.op
        a = args[0]
        if op in _ARITHMETIC:
            return self.math(_ARITHMETIC[op], a, args[1])
        if op == "neg":
            return self.emit(f"fneg {_V} {a}")
        if op in ("lt", "le", "eq"):
            holds = self.test(f"o{op}", a, args[1])
            undefined = self.test("uno", a, args[1])  # unordered: either is NaN
            result = self.choice(holds, undefined, 1.0, 0.0)
            self._comparisons[result] = (holds, undefined)
            return result
        if op == "select" and _is_absolute(node):
            return self.call("fabs", args[2])
        if op == "select":
            holds, undefined = self._comparisons.get(a) or (self.test("one", a, 0.0), self.test("uno", a, 0.0))
            return self.choice(holds, undefined, args[1], args[2])
        if op == "pow" and multiplies_out(node.args[1]):
            return self.whole_power(a, int(node.args[1].value))
        if op == "expit":
            odds_against = self.call("exp", self.emit(f"fneg {_V} {a}"))
            return self.math("fdiv", _number(1.0), self.math("fadd", odds_against, 1.0))
        return self.call(op, *args)


def _is_absolute(select: Expr) -> bool:
    """Whether it is ifelse(x < 0, -x, x)."""
    test, negated, x = select.args
    return test.op == "lt" and test.args == (x, ZERO) and negated is -x


_LN2_HIGH = 726817 / 2**20  # few enough bits that whole multiples are exact
_LN2_LOW = 4.7493250390316726e-07
_ROUND = 1.5 * 2.0**52  # adding it leaves the nearest whole number in the low bits
_MANTISSA = 52  # bits of a double
_BIAS = 1023  # of its exponent
_EXP_UNDERFLOWS, _EXP_OVERFLOWS = -746.0, 710.0


def _nearest_whole(f: _Body, x: str) -> str:
    return f.math("fsub", f.math("fadd", x, _ROUND), _ROUND)


def _exp(f: _Body, x: str) -> str:
    """exp(x) = 2^k exp(r) with |r| <= log(2) / 2 (Cody and Waite 1980), and Taylor's series for exp(r)."""
    x = f.select(f.test("olt", x, _EXP_UNDERFLOWS), _EXP_UNDERFLOWS, x)
    x = f.select(f.test("ogt", x, _EXP_OVERFLOWS), _EXP_OVERFLOWS, x)
    k = _nearest_whole(f, f.math("fmul", x, 1 / math.log(2)))
    r = f.math("fsub", x, f.math("fmul", k, _LN2_HIGH))
    r = f.math("fsub", r, f.math("fmul", k, _LN2_LOW))
    series = f.polynomial(r, [1 / math.factorial(n) for n in range(1, 14)])
    result = f.math("fadd", f.math("fmul", r, series), 1.0)
    half = _nearest_whole(f, f.math("fmul", k, 0.5))
    for part in (half, f.math("fsub", k, half)):  # in two parts, so that overflow and underflow come out right
        exponent = f.to_bits(f.math("fadd", part, _ROUND + _BIAS))
        result = f.math("fmul", result, f.from_bits(f.bits("shl", exponent, _MANTISSA)))
    return result


def _log(f: _Body, x: str) -> str:
    """log(x) = k log(2) + 2 atanh(s), where x = 2^k m, m is within a factor sqrt(2) of 1 and s = (m - 1) / (m + 1)."""
    tiny = f.test("olt", x, 1e-300)  # it may be subnormal, so it is first multiplied by 2^100
    normal = f.select(tiny, f.math("fmul", x, 2.0**100), x)
    least_m = struct.unpack("q", struct.pack("d", math.sqrt(0.5)))[0]
    bits = f.bits("add", f.to_bits(normal), (_BIAS << _MANTISSA) - least_m)
    # The exponent's bits become the low bits of the number 2^52, from which they are read by subtracting.
    exponent = f.bits("or", f.bits("lshr", bits, _MANTISSA), (_BIAS + _MANTISSA) << _MANTISSA)
    k = f.math("fsub", f.from_bits(exponent), 2.0**_MANTISSA + _BIAS)
    k = f.math("fsub", k, f.select(tiny, 100.0, 0.0))
    m = f.from_bits(f.bits("add", f.bits("and", bits, 2**_MANTISSA - 1), least_m))
    s = f.math("fdiv", f.math("fsub", m, 1.0), f.math("fadd", m, 1.0))
    series = f.math("fmul", s, f.polynomial(f.math("fmul", s, s), [2 / (2 * n + 1) for n in range(11)]))
    small_parts = f.math("fadd", series, f.math("fmul", k, _LN2_LOW))
    result = f.math("fadd", f.math("fmul", k, _LN2_HIGH), small_parts)
    result = f.select(f.test("oeq", x, 0.0), -math.inf, result)
    result = f.select(f.test("oeq", x, math.inf), math.inf, result)
    return f.select(f.test("ult", x, 0.0), math.nan, result)


def _lane_by_lane(name: str, f: _Body, x: str) -> str:
    """A function of the C library."""
    result = "poison"
    for lane in range(WIDTH):
        argument = f.emit(f"extractelement {_V} {x}, i32 {lane}")
        value = f.emit(f"call double @{name}(double {argument})")
        result = f.emit(f"insertelement {_V} {result}, double {value}, i32 {lane}")
    return result


def _support(name: str) -> str:
    """The text of a function that models call, and that LLVM lacks."""
    f = _Body()
    result = _lane_by_lane(name, f, "%a") if name in _LIBM else {"exp": _exp, "log": _log}[name](f, "%a")
    lines = [f"define {_V} @lanes.{name}({_V} %a) nounwind {{", *f.lines, f"ret {_V} {result}", "}"]
    if name in _LIBM:
        lines.append(f"declare double @{name}(double)")
    return "\n".join(lines)


@cache
def _declaration(name: str) -> str:
    """That of a function that models call. One that LLVM lacks is loaded first, once for all models."""
    if name in _INTRINSICS:
        return f"declare {_V} @llvm.{name}.v{WIDTH}f64({', '.join([_V] * _INTRINSICS[name])})"
    model_code.share(_support(name), f"lanes.{name}")
    return f"declare {_V} @lanes.{name}({_V}) nounwind"


def _function(outputs: Mapping[int, Expr], places: Mapping[Expr, Place]) -> _Body:
    """The instructions that compute these outputs."""
    f = _Body()
    values: dict[Expr, str] = {}
    stores: dict[Expr, list[int]] = {}
    for row, expr in outputs.items():
        stores.setdefault(expr, []).append(row)
    nodes = walk(stores, places.__contains__)
    if len(nodes) > MAX_OPERATIONS:
        raise ModelError(TOO_LARGE)

    def value(node: Expr) -> str:
        return f.load(places[node]) if node in places else values[node]

    for node in nodes:
        if node not in places:
            is_number = node.op == "const"
            values[node] = _number(node.value) if is_number else f.operation(node, list(map(value, node.args)))
        for row in stores.get(node, ()):
            f.store(value(node), row)
        if node.op != "mul" and node not in places:  # a product stays with the sum that it may be fused with
            f.end_long_block()
    return f


def _sums_of_products(table: ProductTable) -> _Body:
    """Each sum is taken term by term, and fused where a kernel would fuse it."""
    f = _Body()
    for row, (begin, end) in enumerate(pairwise(table.start)):
        total = "zeroinitializer"
        for k in range(begin, end):
            total = f.call("fmuladd", f.load((X, table.left[k])), f.load((INPUTS, table.right[k])), total)
        if table.factor is not None:
            addend = f.load((CONSTANTS, row)) if row in table.added else "zeroinitializer"
            total = f.call("fmuladd", f.load((X, table.factor)), total, addend)
        f.store(total, row)
        f.end_long_block()
    return f


def _definition(name: str, f: _Body) -> str:
    """The function that carries out the instructions for each WIDTH of the lanes."""
    arrays = (X, INPUTS, CONSTANTS, OUT)
    lines = [
        f"define void @{name}({', '.join(f'ptr {array}.all' for array in arrays)}) nounwind {{",
        "begin: br label %lanes",
        "lanes: %first = phi i64 [0, %begin], [%next, %end]",
        *(f"{array} = getelementptr double, ptr {array}.all, i64 %first" for array in arrays),
        *f.lines,
        "br label %end",
        f"end: %next = add i64 %first, {WIDTH}",
        f"%is_last = icmp eq i64 %next, {LANES}",
        "br i1 %is_last, label %done, label %lanes",
        "done: ret void",
        "}",
    ]
    return "\n".join(lines)


def _text(bodies: Mapping[str, _Body]) -> str:
    """These functions in LLVM's language, and the declarations of those that they call."""
    calls = {name for body in bodies.values() for name in body.calls}
    return "\n".join([*starmap(_definition, bodies.items()), *map(_declaration, sorted(calls))])


class Module:
    """Compiled functions. Their ``addresses`` are valid for as long as this object lives."""

    def __init__(self, functions: Mapping[str, Function], optimised: Iterable[str] = ()) -> None:
        """Those named in ``optimised`` are called so often that they repay a slower compiler."""
        bodies = {name: _function(outputs, places) for name, (outputs, places) in functions.items()}
        long = [name for name, body in bodies.items() if len(body.lines) > LONGEST_QUICK]
        self._compile(bodies, {*optimised, *long})

    @classmethod
    def of_products(cls, tables: Mapping[str, ProductTable], optimised: Container[str]) -> Module:
        """A function for each table."""
        module = cls.__new__(cls)
        module._compile({name: _sums_of_products(table) for name, table in tables.items()}, optimised)
        return module

    def _compile(self, bodies: Mapping[str, _Body], optimised: Container[str]) -> None:
        by_level: dict[int, dict[str, _Body]] = {}
        for name, body in bodies.items():
            level = model_code.OPTIMISED if name in optimised else model_code.QUICK
            by_level.setdefault(level, {})[name] = body
        self._engine = model_code.loaded({level: _text(own) for level, own in by_level.items()})
        self.addresses = {name: self._engine.get_function_address(name) for name in bodies}
