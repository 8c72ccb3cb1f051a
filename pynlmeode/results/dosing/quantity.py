"""Which of a model's quantities a target is for. Where that could be misread, the user must say."""

from __future__ import annotations

from typing import Any

import pandas as pd

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import Expr, label, names, substitute, symbol
from pynlmeode.model.language.history import RECORDED, calls, name_in
from pynlmeode.model.model import Endpoint, Model
from pynlmeode.problem.observations import Observations

MOST_CODES = 10
LOGARITHMS = ("log", "log10", "log2", "log1p")


def endpoint_to_follow(model: Model, records: Observations, output: str | None, endpoint: Any) -> int | None:
    """The place of the endpoint whose prediction is meant; None if an ``output`` is."""
    keys = [one.key for one in model.endpoints]
    if output is not None:
        if endpoint is not None or not isinstance(output, str):
            raise ModelError("Give either one output, such as 'cp', or one endpoint.")
        return None
    is_only_one = endpoint is None and len(keys) == 1
    if not is_only_one and (endpoint is None or label(endpoint) not in keys):
        choice = f"endpoint= one of {keys}, or " if len(keys) > 1 else ""
        raise ModelError(f"Say what the target is for: {choice}output= a quantity of the model, such as 'cp'.")
    place = 0 if is_only_one else keys.index(label(endpoint))
    _refuse_switches(model, model.endpoints[place], records)
    _refuse_logarithms(model, model.endpoints[place])
    return place


def _refuse_switches(model: Model, endpoint: Endpoint, records: Observations) -> None:
    """A control stream has one prediction for all its endpoints, and a column such as DVID says which it is.

    Such a column acts on the prediction alone, and not on the states. It chooses between quantities, or it is a code
    that changes from one of a subject's records to the next.
    """
    lines = model.system.lines
    of_states = _names_in(*(line for kind in lines if kind != "name" for line in lines[kind].values()))
    curves = [case for case in _cases(endpoint.mean) if _has_states(model, case)]
    in_tests = _names_in(*_tests(endpoint.mean)) if len(curves) > 1 else []
    for column in _names_in(endpoint.mean):
        if column in of_states or column in (*model.parameters, *model.states, "t", model.endpoint):
            continue
        if column in in_tests or _is_changing_code(records, column):
            raise ModelError(
                f"What the model predicts for {endpoint.column} depends on a record's {column}, so it is not clear "
                f"what the target is for. Name the quantity, as with {_examples(model, curves)}."
            )


def _refuse_logarithms(model: Model, endpoint: Endpoint) -> None:
    """With logarithms in the data, as NONMEM needs them, a target of 2 might mean 2 or exp(2)."""
    logged = [case.args[0] for case in _cases(endpoint.mean) if case.op in LOGARITHMS and _has_states(model, case)]
    if logged and endpoint.response is symbol(endpoint.column):
        raise ModelError(
            f"The model predicts a logarithm for {endpoint.column}, so it is not clear on which scale the target is. "
            f"Name the quantity, as with {_examples(model, logged)}."
        )


def _is_changing_code(observations: Observations, column: str) -> bool:
    """Whether the column has a few whole numbers, and changes within a subject."""
    events = observations.events
    if column not in observations.data.columns or column == events.roles.get("TIME"):
        return False
    values = pd.to_numeric(observations.data[column], errors="coerce").iloc[events.row]
    is_code = (values.dropna() % 1 == 0).all() and values.nunique() <= MOST_CODES
    return bool(is_code and values.groupby(events.subject).nunique().max() > 1)


def _cases(expr: Expr) -> list[Expr]:
    """What the expression may be, through any ``ifelse``, ``max`` or ``min``."""
    if expr.op != "select":
        return [expr]
    return list(dict.fromkeys(case for arg in expr.args[1:] for case in _cases(arg)))


def _tests(expr: Expr) -> list[Expr]:
    """What decides between the ``_cases``."""
    return [expr.args[0], *_tests(expr.args[1]), *_tests(expr.args[2])] if expr.op == "select" else []


def _names_in(*exprs: Expr) -> list[str]:
    as_columns = {call: symbol(name_in(call)) for call in calls(exprs, RECORDED)}
    return [name for name in names(substitute(list(exprs), as_columns)) if isinstance(name, str)]


def _has_states(model: Model, expr: Expr) -> bool:
    return not set(model.states).isdisjoint(names([expr]))


def _examples(model: Model, quantities: list[Expr]) -> str:
    """How to ask for these quantities, by the first name that the model has for each."""
    known = [*model.states, *model.system.lines["name"]]
    name_of = {model.system.resolve(symbol(name)): name for name in reversed(known)}
    examples = [f"output={name_of[quantity]!r}" for quantity in quantities if quantity in name_of]
    return " or ".join(examples) or "output= a name or an expression of the model"
