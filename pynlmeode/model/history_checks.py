"""Where ``eta()``, ``tad()``, ``previous()`` and the like may stand, and what they may name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pynlmeode.errors import ModelError
from pynlmeode.model.arguments import with_random_effects
from pynlmeode.model.language.equations import DOSE_PROPERTIES
from pynlmeode.model.language.expression import PREVIOUS, Expr, leaves, names, walk
from pynlmeode.model.language.history import CARRIED, DOSE, ETA, RECORDED, TAD, calls, function_of, name_in
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.language.printing import as_text

if TYPE_CHECKING:
    from pynlmeode.model.model import Model


def refuse_misused_calls(model: Model, expressions: Sequence[Expr]) -> None:
    """Check the calls in these expressions, which are the model's own or outputs that are asked of it."""
    found = calls(expressions)
    if not found:
        return
    for call in found:
        if function_of(call) == ETA:
            _check_effect(model, str(name_in(call)))
        elif function_of(call) == PREVIOUS:
            _check_previous(model, call)
        elif function_of(call) in (CARRIED, RECORDED):
            _check_source(model, call)
        else:
            _check_dosed_state(model, call)
    for test in leaves(expressions):
        if test.op == "level" and calls([test]):
            raise ModelError(
                f"In {as_text(test)}, text is compared with a number. For a text column at the record before, put the "
                'test inside, as in previous(STATE == "awake", 0).'
            )
    for kind in ("initial", *DOSE_PROPERTIES):
        for state, expr in model.system.lines[kind].items():
            for call in calls([expr], TAD, DOSE):
                line = f"{state}(0)" if kind == "initial" else f"{kind}({state})"
                raise ModelError(
                    f"{line} cannot use {as_text(call)}, which changes only once a dose has entered. For the amount of "
                    "the dose that is being given, use a data column."
                )


def refuse_calls_among_data(expressions: Sequence[Expr]) -> None:
    """Refuse any call in the expressions that are worked out from the data alone."""
    for call in calls(expressions):
        raise ModelError(
            f"{as_text(call)} can be used in the equations and on the right side of the formula; not on its left side, "
            "in fixed or random, or in a variance or correlation structure."
        )


def _check_effect(model: Model, name: str) -> None:
    effects = with_random_effects(model.levels)
    if name not in effects:
        raise ModelError(
            f"eta({name}) is used, but {name!r} has no random effect.{suggest(name, effects)} Name it in random, or "
            f"remove eta({name})."
        )


def _check_source(model: Model, call: Expr) -> None:
    """carried() names a quantity of the model, and recorded() one of the data."""
    name = str(name_in(call))
    own = [*model.system.lines["name"], *model.states]
    if function_of(call) == CARRIED and name not in own:
        raise ModelError(
            f"{as_text(call)} must name a state or a defined name.{suggest(name, own)} For a column or a parameter, "
            f"add a line such as x = {name}."
        )
    if function_of(call) == RECORDED and name in (*own, *model.parameters):
        raise ModelError(f"{as_text(call)} must name a column of the data, and {name!r} belongs to the model.")


def _check_dosed_state(model: Model, call: Expr) -> None:
    state = name_in(call)
    if not model.states:
        raise ModelError(
            f"{as_text(call)} needs a model with a d/dt line, since only such a model reads doses. Add one, or use a "
            "data column."
        )
    if state is not None and state not in model.states:
        raise ModelError(f"{as_text(call)} must name a state, or nothing.{suggest(state, model.states)}")


def _check_previous(model: Model, call: Expr) -> None:
    """At a subject's first observation, the value must not be the very response that it helps to predict."""
    x, first = call.args
    of_this_record = [node for node in walk([first], lambda node: node.op == PREVIOUS) if node.op == "symbol"]
    for endpoint in model.endpoints:
        if endpoint.column in names(of_this_record):
            raise ModelError(
                f"previous({as_text(x)}) needs a value for a subject's first observation, other than {endpoint.column} "
                f"itself. Give a number or a baseline column, as in previous({as_text(x)}, 0)."
            )
