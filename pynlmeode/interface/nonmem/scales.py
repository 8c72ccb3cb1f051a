"""``$THETAI`` and ``$THETAR``: THETAs that are given, estimated and reported on different scales.

A THETA becomes a parameter on the scale that is reported. The code reads it through the inverse of ``$THETAR``.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from pynlmeode.interface.nonmem.code.syntax import Assignment, Reference, parse_line, statement_lines
from pynlmeode.interface.nonmem.declarations import Theta
from pynlmeode.interface.nonmem.records import Stream, StreamError
from pynlmeode.model.language.expression import Expr, apply, evaluate, leaves, substitute, symbol
from pynlmeode.model.language.functions import exp, log

_ARRAY = re.compile(r"\b(THETA[IR]?)\b(?: *\(([^()]*)\))?")
_OF_PRIOR = re.compile(r"THETAPR?\b")
_X = symbol("x")  # a THETA before it is transformed

_INVERSES = {
    "exp": log,
    "log": exp,
    "log10": lambda y: apply("pow", 10, y),
    "neg": lambda y: -y,
    "sqrt": lambda y: y**2,
}


def rescaled(stream: Stream, thetas: Sequence[Theta], n_with_prior: int) -> tuple[Theta, ...]:
    """The THETAs with their initial values and bounds on the reported scale. The first few may have a prior."""
    initial = _transforms(stream, "THETAI", "THETA", len(thetas), n_with_prior)
    reported = _transforms(stream, "THETAR", "THETAR", len(thetas), n_with_prior)
    found = list(thetas)
    for k in initial.keys() | reported.keys():
        first, line = initial.get(k, (_X, 0))
        second, line = reported.get(k, (_X, line))
        theta = thetas[k]
        value, *ends = _at(second, _at(first, [theta.value, theta.low, theta.high]))
        if not math.isfinite(value):
            raise StreamError(f"This gives THETA({k + 1}) no finite initial value.", line)
        low, high = _bounds(ends, value, _at(second, [-math.inf, math.inf]))
        found[k] = replace(theta, value=value, in_code=_inverse(second, line) if k in reported else None)
        if not theta.fixed:
            found[k] = replace(found[k], low=low, high=high)
    return tuple(found)


def in_code(theta: Theta, parameter: Expr) -> Expr:
    """What the code reads as this THETA, given the parameter on the reported scale."""
    return parameter if theta.in_code is None else substitute([theta.in_code], {_X: parameter})[0]


def _at(function: Expr, values: Sequence[float]) -> list[float]:
    return np.broadcast_to(evaluate(function, lambda _: np.array(values)), len(values)).tolist()


def _bounds(ends: Sequence[float], value: float, limits: Sequence[float]) -> tuple[float, float]:
    """The nearest of the transformed bounds, and of the limits of the reported scale, on each side of the value."""
    below = [end for end in (*ends, *limits) if end < value]
    above = [end for end in (*ends, *limits) if end > value]
    return max(below, default=-math.inf), min(above, default=math.inf)


def _transforms(stream: Stream, name: str, target: str, count: int, n_with_prior: int) -> dict[int, tuple[Expr, int]]:
    """For each THETA that a record changes, counted from 0: the function of ``_X``, and its line."""
    found: dict[int, tuple[Expr, int]] = {}
    numbers = range(1, count + 1)
    for line, text in statement_lines(stream.all(name)):
        if _OF_PRIOR.match(text) and not n_with_prior:
            continue
        for statement in _by_element(text, count, line):
            left = statement.target if isinstance(statement, Assignment) else None
            if not (isinstance(left, Reference) and left.array == target and left.subscripts[0].value in numbers):
                raise StreamError(f"${name} may only assign to {target}, from 1 to {count}.", line)
            k = int(left.subscripts[0].value) - 1
            if k < n_with_prior:
                raise StreamError(f"${name} of a THETA that has a prior is not supported.", line)
            own = {symbol(Reference(array, left.subscripts)): _X for array in ("THETA", name)}
            own[symbol(left)] = found.get(k, (_X, line))[0]
            (function,) = substitute([statement.value], own)
            if leaves([function]) != [_X]:
                raise StreamError(f"In ${name}, each THETA must be a function of itself alone.", line)
            found[k] = function, line
    return {k: (function, line) for k, (function, line) in found.items() if function is not _X}


def _by_element(text: str, count: int, line: int) -> Iterator[Assignment]:
    """A statement for each element of the section that the text assigns, such as ``THETA(1:NTHETA)``."""
    text = re.sub(r"\bNTHETA\b", str(count), text)
    left = _ARRAY.match(text)
    sections = {(found[2] or ":").replace(" ", "") for found in _ARRAY.finditer(text)}
    section = re.fullmatch(r"(\d{0,5}):(\d{0,5})", sections.pop()) if left and len(sections) == 1 else None
    if section is None:
        yield parse_line(text, line)
        return
    for k in range(int(section[1] or 1), min(int(section[2] or count), count + 1) + 1):
        yield parse_line(_ARRAY.sub(rf"\1({k})", text), line)


def _inverse(function: Expr, line: int) -> Expr:
    """The inverse of a function that has ``_X`` once, by undoing its operations from the outermost."""
    inverse = _X
    while function is not _X:
        a, b = function.args[0], function.args[-1]
        undone = {}
        if function.op in _INVERSES:
            undone = {function.op: _INVERSES[function.op](inverse)}
        elif b.op == "const":
            undone = {"add": inverse - b, "sub": inverse + b, "mul": inverse / b, "div": inverse * b}
            undone["pow"] = inverse ** (1 / b)
        elif a.op == "const":
            undone = {"add": inverse - a, "sub": a - inverse, "mul": inverse / a, "div": a / inverse}
            undone["pow"] = log(inverse) / log(a)
        if function.op not in undone:
            raise StreamError("$THETAR must have each THETA once, as in 1/(1 + EXP(-THETA(1))).", line)
        inverse, function = undone[function.op], b if a.op == "const" else a
    return inverse
