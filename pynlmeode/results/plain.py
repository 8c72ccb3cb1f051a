"""A model's arguments as plain data, which JSON can hold, and back. Only the kinds listed here are ever built."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from pynlmeode.model.distributions import Distribution
from pynlmeode.model.fitted import Fitted, LearntCoding, Routes
from pynlmeode.model.language.equations import Equations, Formula, Statement
from pynlmeode.model.language.expression import Expr, decode, encode
from pynlmeode.model.language.factors import Factor
from pynlmeode.model.language.formula import Terms
from pynlmeode.model.language.functions import Function
from pynlmeode.model.language.parser import Call
from pynlmeode.model.preparation import Preparation, RowChoice
from pynlmeode.model.priors import (
    Gamma,
    HalfNormal,
    InverseChiKernel,
    InverseWishart,
    InverseWishartKernel,
    JointNormal,
    Normal,
    NormalKernel,
    Uniform,
)
from pynlmeode.model.structure import Structure

# The dataclasses that a model's arguments may hold, by the name under which they are saved.
_RECORDS: dict[str, Any] = {
    kind.__name__: kind
    for kind in (Equations, Statement, Formula, Terms, Factor, Fitted, LearntCoding, Routes, Preparation, RowChoice)
}
_PRIORS = (Uniform, Normal, JointNormal, HalfNormal, Gamma, InverseWishart)
_RECORDS |= {kind.__name__: kind for kind in (*_PRIORS, NormalKernel, InverseChiKernel, InverseWishartKernel)}


def to_plain(value: Any) -> Any:
    """Numbers, text, lists and dicts for this value. Each dict has a key that says what kind of object it was.

    A mapping becomes a list of pairs, since its keys need not be text.
    """
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, Structure):
        return {"structure": type(value).__name__, "arguments": to_plain(value.arguments())}
    if isinstance(value, Function):
        return {"function": value.count, "body": encode(value.body)}
    if isinstance(value, Expr):
        return {"expression": encode(value)}
    if isinstance(value, Call):
        return {"curve": value.name, "arguments": to_plain(value.args)}
    if isinstance(value, Distribution):
        return {"distribution": type(value).__name__, "fields": _plain_fields(value)}
    if type(value) in _RECORDS.values():
        return {"record": type(value).__name__, "fields": _plain_fields(value)}
    if isinstance(value, Mapping):
        return {"pairs": [[to_plain(key), to_plain(item)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        return list(map(to_plain, value))
    return value


def _plain_fields(record: Any) -> Any:
    """A dataclass's fields, but for a statement's place in its text, which only messages use."""
    return to_plain({field.name: getattr(record, field.name) for field in fields(record) if field.name != "place"})


def from_plain(plain: Any, sequence: type = list) -> Any:
    """The inverse of ``to_plain``. Lists become this kind of ``sequence``; but in dataclasses and keys, tuples."""
    if isinstance(plain, list):
        return sequence(from_plain(item, sequence) for item in plain)
    if not isinstance(plain, dict):
        return plain
    if "structure" in plain:
        arguments = from_plain(plain["arguments"])
        positional = arguments.pop("functions", ())  # VarComb takes its variance functions so
        return Structure.kinds[plain["structure"]](*positional, **arguments)
    if "function" in plain:
        return Function(int(plain["function"]), decode(plain["body"]))
    if "expression" in plain:
        return decode(plain["expression"])
    if "curve" in plain:
        return Call(str(plain["curve"]), from_plain(plain["arguments"], tuple))
    if "distribution" in plain:
        return Distribution.families[plain["distribution"]](**from_plain(plain["fields"], tuple))
    if "record" in plain:
        return _RECORDS[plain["record"]](**from_plain(plain["fields"], tuple))
    return {from_plain(key, tuple): from_plain(item, sequence) for key, item in plain["pairs"]}
