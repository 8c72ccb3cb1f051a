"""Reading and checking the arguments of ``Model``, one at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import MappingProxyType
from typing import Any

from pynlmeode.errors import ModelError
from pynlmeode.model.contrasts import checked_contrasts
from pynlmeode.model.covariance import Pd, PdSymm
from pynlmeode.model.labels import LABELLING, checked_texts
from pynlmeode.model.language.equations import Equations, Formula, parse_equations, parse_formula
from pynlmeode.model.language.formula import Terms, group_names, one_grouping, parameter_formulas
from pynlmeode.model.language.functions import Function
from pynlmeode.model.language.system import EquationSystem
from pynlmeode.model.mixture import checked_mixture

CACHED = 64  # parsed texts and systems that are kept, since a study updates one model many times


def checked(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments in their usual forms, as copies that cannot be changed."""
    arguments = dict(given)
    arguments["start"] = _start_by_key(arguments["start"])
    for name in ("start", "hold", "bounds", "columns", "interpolation", "functions"):
        arguments[name] = arguments[name] or {}
        if not isinstance(arguments[name], Mapping):
            raise ModelError(f"{name} must be a dict, not {arguments[name]!r}.")
    arguments["start"] = {
        name: None if value is None else number(value, f"start[{name!r}]") for name, value in arguments["start"].items()
    }
    arguments["hold"] = {name: number(value, f"hold[{name!r}]") for name, value in arguments["hold"].items()}
    arguments["bounds"] = {name: _limits(value, name) for name, value in arguments["bounds"].items()}
    arguments["functions"] = traced(arguments["functions"])
    arguments["contrasts"] = checked_contrasts(arguments["contrasts"])
    arguments["mixture"] = checked_mixture(arguments["mixture"])
    for name in LABELLING:
        arguments[name] = checked_texts(arguments[name], name)
    arguments["equations"] = _one_text(arguments["equations"])
    arguments["fixed"] = arguments["fixed"] or ()
    return {name: _frozen(value) for name, value in arguments.items()}


def _start_by_key(start: Any) -> Any:
    """R's start vector is keyed by position. Its values are matched to the coefficients once data has shown them."""
    if isinstance(start, Mapping | None):
        return start
    if hasattr(start, "keys"):
        return dict(start)
    return dict(enumerate(start if hasattr(start, "__iter__") else [start]))


def _one_text(equations: Any) -> str | Equations:
    """Equations as given, with a list of lines joined, and None as no text."""
    if isinstance(equations, list | tuple):
        return "\n".join(equations)
    equations = equations or ""
    if not isinstance(equations, str | Equations):
        raise ModelError(f"equations must be text, not {type(equations).__name__}.")
    return equations


def _frozen(value: Any) -> Any:
    """A copy of a dict or list that cannot be changed; anything else as it is."""
    if isinstance(value, str | None):
        return value
    if isinstance(value, Mapping):
        return MappingProxyType({key: tuple(item) if isinstance(item, list) else item for key, item in value.items()})
    if isinstance(value, list):
        return tuple(dict(item) if isinstance(item, Mapping) else item for item in value)
    return value


def traced(functions: Mapping[str, Callable[..., Any]]) -> dict[str, Function]:
    """The user's Python functions, each traced into an expression."""
    return {name: f if isinstance(f, Function) else Function.trace(name, f) for name, f in functions.items()}


def read_equations(given: Any, functions: Mapping[str, Function]) -> Equations:
    """The argument ``equations``, parsed."""
    given = _one_text(given)
    return given if isinstance(given, Equations) else _parsed_equations(given, tuple(functions.items()))


@lru_cache(maxsize=CACHED)
def _parsed_equations(text: str, functions: tuple[tuple[str, Function], ...]) -> Equations:
    return parse_equations(text, dict(functions))


@lru_cache(maxsize=CACHED)
def system_of(equations: Equations, own_pi: bool) -> EquationSystem:
    """The equations' system, built once. ``own_pi`` says that the model has a parameter called ``pi``."""
    return EquationSystem(equations, own_pi)


def read_formulas(given: Any, functions: Mapping[str, Function]) -> dict[Any, Formula]:
    """Each endpoint's formula; a lone one has the key None."""
    formulas = given if isinstance(given, Mapping) else {None: given}
    return {key: _read_formula(one, functions) for key, one in formulas.items()}


def _read_formula(given: Any, functions: Mapping[str, Function]) -> Formula:
    if not isinstance(given, str | Formula):
        raise ModelError(f"formula must be text, not {type(given).__name__}.")
    return given if isinstance(given, Formula) else _parsed_formula(given, tuple(functions.items()))


@lru_cache(maxsize=CACHED)
def _parsed_formula(text: str, functions: tuple[tuple[str, Function], ...]) -> Formula:
    return parse_formula(text, dict(functions))


def read_fixed(fixed: Any) -> dict[str, Terms]:
    """The argument ``fixed``, as each parameter's terms."""
    terms, groups = parameter_formulas(fixed or (), "fixed")
    if groups:
        raise ModelError("A formula in fixed takes no '|'. Groups go in groups or random.")
    return terms


def read_levels(random: Any, groups: Any) -> tuple[tuple[str, ...], tuple[Pd, ...]]:
    """The grouping columns, outermost first, and the structure of the random effects at each."""
    grouping = group_names(groups)
    if isinstance(random, Mapping):
        levels = [_structure(pd) for pd in random.values()]
        named = tuple(random)
        for name, pd in zip(named, levels, strict=True):
            one_grouping([(name,), pd.groups[-1:]], f"random[{name!r}]")
    elif random is None:
        levels = []
        named = ()
    else:
        structure = _structure(random)
        named = structure.groups
        levels = [structure] * max(len(named or grouping), 1)
    if named and named[: len(grouping)] != grouping:
        raise ModelError(f"random is grouped by {list(named)}, but groups says {list(grouping)}. Give one of them.")
    return named or grouping, tuple(levels)


def _structure(given: Any) -> Pd:
    """A bare formula means an unstructured covariance, as in R."""
    return given if isinstance(given, Pd) else PdSymm(given)


def with_random_effects(levels: Sequence[Pd]) -> list[str]:
    """The parameters that have random effects, once for each block that names them."""
    return [name for level in levels for block in level.blocks for name in block.terms]


def choose(what: str, value: Any, choices: Sequence[Any], otherwise: str = "") -> None:
    """Refuse a value of the argument ``what`` that is not among the choices. ``otherwise`` describes one more."""
    if value not in choices:
        shown = [repr(choice) for choice in choices if choice]
        if otherwise:
            shown.append(otherwise)
        listed = ", ".join(shown)
        raise ModelError(f"{what} must be one of {listed}; not {value!r}.")


def number(value: Any, what: str) -> float:
    """The value as a finite float. ``what`` names it in the error."""
    try:
        if math.isfinite(value):
            return float(value)
    except TypeError:
        pass
    raise ModelError(f"{what} must be a finite number, not {value!r}.")


def _limits(value: Any, name: str) -> tuple[float, float]:
    """One entry of ``bounds``, with infinity for None."""
    try:
        low, high = value
        low = -math.inf if low is None else float(low)
        high = math.inf if high is None else float(high)
        if low < high:
            return low, high
    except (TypeError, ValueError):
        pass
    raise ModelError(f"bounds[{name!r}] must be (low, high) with low below high, not {value!r}. None leaves one open.")
