"""The covariate effects that a search may put in a model: their forms, and the model that has some of them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.language.equations import Statement
from pynlmeode.model.language.expression import ZERO, names, symbol
from pynlmeode.model.language.factors import Factor, read_call
from pynlmeode.model.language.formula import LINEAR_PREDICTOR, Terms, terms
from pynlmeode.model.language.history import effect_names
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.language.printing import quoted
from pynlmeode.model.model import Model
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit

Candidates = Mapping[str, str | Sequence[str]] | Sequence[str] | str
Term = tuple[Factor, ...]

MOST_CODES = 6  # whole numbers with no more different values are categories, if the subjects are twice as many
CENTRE_DIGITS = 3
_EXAMPLE = '{"CL": ["WT", "SEX"], "V": ["WT"]}'


class CovariateEffect(NamedTuple):
    """One candidate: ``terms`` in a ``column``, for a ``parameter``.

    The terms go into the formula of ``owner``. That is the parameter itself; or, for a name that the equations define,
    a new parameter that multiplies it.
    """

    parameter: str
    column: str
    owner: str
    terms: tuple[Term, ...]

    @property
    def pair(self) -> tuple[str, str]:
        """Effects with the same pair are forms of one another, and a model has at most one of them."""
        return self.parameter, self.column

    @property
    def formula(self) -> Terms:
        return Terms(((), *self.terms))

    def __str__(self) -> str:
        return f"{self.parameter} ~ {self.formula}"


def read_candidates(fit: Fit, candidates: Candidates) -> tuple[list[CovariateEffect], list[CovariateEffect]]:
    """The effects that the user's ``candidates`` stand for, and those of them that the fit has already."""
    model = fit.initial_model
    by_key = candidates if isinstance(candidates, Mapping) else dict.fromkeys(varying(model), candidates)
    by_parameter = [(name.strip(), listed) for key, listed in by_key.items() for name in _parameters_in(key)]
    effects = []
    present = []
    for parameter, listed in by_parameter:
        owner = _owner(model, parameter, fit.data.columns)
        texts = [listed] if isinstance(listed, str) else listed
        if not (np.iterable(texts) and all(isinstance(text, str) for text in texts)):
            raise ModelError(f"The candidates are names of columns, as in {_EXAMPLE}; not {listed!r}.")
        for text in texts:
            own_terms = _terms_of(text, fit)
            effect = CovariateEffect(parameter, _column_of(own_terms), owner, own_terms)
            if fitted_terms := _fitted_terms(fit, effect):
                effect = effect._replace(terms=fitted_terms)
                present.append(effect)
            effects.append(effect)
    if not effects:
        raise ModelError(f"There are no candidates. Give columns by parameter, as in {_EXAMPLE}.")
    return list(dict.fromkeys(effects)), list(dict.fromkeys(present))


def _parameters_in(key: Any) -> list[str]:
    """A key may name several parameters, as ``"CL + V"`` or ``("CL", "V")``."""
    return list(map(str, key)) if isinstance(key, tuple) else str(key).split("+")


def varying(model: Model) -> list[str]:
    """What a plain list of columns is tried on: whatever has a random effect, or a linear model's mean."""
    if model.is_linear:
        return [LINEAR_PREDICTOR]
    with_effects = [name for level in model.levels for block in level.blocks for name in block.terms]
    statements = model.system.equations.statements
    defined = [one.name for one in statements if one.kind == "name" and effect_names([one.expr])]
    return [*(name for name in dict.fromkeys(with_effects) if name in model.parameters), *defined]


def _definition(model: Model, name: str) -> Statement:
    return next(one for one in model.system.equations.statements if one.kind == "name" and one.name == name)


def _owner(model: Model, name: str, columns: Collection[str]) -> str:
    if name in model.parameters:
        return name
    defined = model.system.lines["name"]
    if name not in defined:
        known = [*model.parameters, *defined]
        raise ModelError(
            f"{name!r} is not a parameter of the model, nor a name that its equations define."
            f"{suggest(str(name), known)} The parameters are {list(model.parameters)}."
        )
    owner = f"{name}_factor"
    if owner in model.parameters and owner in names([_definition(model, name).expr]):  # from an earlier search
        return owner
    while owner in (*model.parameters, *defined, *model.states, *columns):
        owner += "_"
    return owner


def _terms_of(text: str, fit: Fit) -> tuple[Term, ...]:
    """A column in its usual form, or else the terms of a formula."""
    if text in fit.data.columns:
        _refuse_unless_covariate(text, fit)
        return ((_usual_form(text, fit.problem),),)
    formula = terms(text, "candidates")
    found = tuple(filter(None, formula.terms))
    if formula.offset is not ZERO or not columns_in(found) or () not in formula.terms:
        raise ModelError(f'A candidate is a column or a term to add, such as "log(WT / 70)"; not {text!r}.')
    for name in columns_in(found):
        _refuse_unless_covariate(name, fit)
    return found


def _refuse_unless_covariate(name: str, fit: Fit) -> None:
    if name not in fit.data.columns:
        raise DataError(f"The candidate {name!r} is not a column of the data.{suggest(name, fit.data.columns)}")
    if any(name == endpoint.column for endpoint in fit.initial_model.endpoints):
        raise ModelError(f"{name} is the response, so it cannot be a covariate.")


def columns_in(some_terms: Sequence[Term]) -> list[str]:
    """The columns that the terms read."""
    return names(factor.expr for term in some_terms for factor in term)


def _column_of(some_terms: Sequence[Term]) -> str:
    """The column that the terms read; for an interaction, its columns as ``SEX:WT``."""
    return ":".join(columns_in(some_terms))


def _usual_form(name: str, problem: Problem) -> Factor:
    """Categories as a factor; a positive number as log(x / median), and any other as x - median."""
    columns = problem.observations.columns
    rows = problem.schedule.row
    codes, _ = columns.codes(symbol(name))
    columns.require(symbol(name), rows, np.where(codes[rows] < 0, np.nan, 0.0), name)
    n_values = len(np.unique(codes[rows]))
    if n_values < 2:
        raise DataError(f"The candidate {name} has the same value on every row. Leave it out.")
    as_it_is = Factor(name, "column", symbol(name))
    cases = problem.layout.subject if problem.observations.grouping else np.arange(len(rows))
    if columns.is_text(name):
        if n_values > max(MOST_CODES, (cases.max() + 1) / 2):
            raise DataError(
                f"The candidate {name} has {n_values} different labels, nearly one for each subject. "
                f'Make numbers of it, or group its labels; or give "factor({quoted(name)})" if that is meant.'
            )
        return as_it_is

    values = columns.finite(symbol(name), rows, name)
    is_time = name == problem.observations.events.roles.get("TIME")
    is_coded = np.all(values % 1 == 0) and n_values <= min(MOST_CODES, (cases.max() + 1) / 2)
    if np.isin(values, (0, 1)).all():
        return as_it_is
    columns.refuse_missing_code(name, rows)
    if (n_values == 2 or is_coded) and not is_time:
        text = f"factor({quoted(name)})"
    else:
        median = pd.Series(values).groupby(cases).median().median()  # each subject counts once
        centre = np.format_float_positional(abs(median), CENTRE_DIGITS, fractional=False, trim="-")
        if values.min() > 0 and not problem.model.is_linear:
            text = f"log({quoted(name)} / {centre})"
        else:
            text = f"I({quoted(name)} {'-' if median >= 0 else '+'} {centre})"
    return read_call(text, text, "candidates")


def _fitted_terms(fit: Fit, effect: CovariateEffect) -> tuple[Term, ...]:
    """The terms in the effect's column that its parameter has already. They take the candidate's place."""
    parameter = fit.initial_model.parameters.get(effect.owner)
    if parameter is None:
        return ()
    found = tuple(term for term in parameter.terms.terms if _column_of([term]) == effect.column)
    term_names = Terms(found).names
    for coefficient in fit.problem.parameters.fixed:
        if coefficient.held and coefficient.owner == effect.owner and coefficient.column.term in term_names:
            raise ModelError(
                f"{coefficient.name} is held, so the search cannot test it. Free it, or take {effect.column} from the "
                f"candidates for {effect.parameter}."
            )
    return found


class ModelBuilder:
    """Makes models that are ``base`` with some of the ``candidates``, and otherwise as it is."""

    def __init__(self, base: Model, candidates: Sequence[CovariateEffect]) -> None:
        self._base = base
        self._multiplied = {one.owner: one.parameter for one in candidates if one.owner not in base.parameters}
        self._kept: dict[str, Terms] = {}  # by owner, the terms that are not searched
        for owner in dict.fromkeys(one.owner for one in candidates):
            own = base.parameters[owner].terms if owner in base.parameters else Terms()
            searched = {term for one in candidates if one.owner == owner for term in one.terms}
            self._kept[owner] = Terms(tuple(term for term in own.terms if term not in searched), own.offset)

    def model(self, effects: Sequence[CovariateEffect], start: Fit) -> Model:
        """The model with just these effects, at the estimates of ``start``, which is a fit of another such model."""
        fixed = {}
        for owner, kept in self._kept.items():
            added = dict.fromkeys(term for one in effects if one.owner == owner for term in one.terms)
            if added or owner not in self._multiplied:
                fixed[owner] = replace(kept, terms=(*kept.terms, *added))
        changes = self._with_multipliers([owner for owner in fixed if owner in self._multiplied])
        return start.model.update(fixed=fixed, **changes).following(start.model_for(None).old_rules)

    def _with_multipliers(self, owners: list[str]) -> dict[str, Any]:
        """The arguments that multiply each of these owners' defined names by exp(its terms)."""
        if not self._multiplied:
            return {}
        base = self._base
        definitions = [_definition(base, self._multiplied[owner]) for owner in owners]
        statements = [
            Statement("name", old.name, old.expr * symbol(owner))
            for old, owner in zip(definitions, owners, strict=True)
        ]
        transforms = dict(base.transform) if isinstance(base.transform, Mapping) else {"*": base.transform}
        return {
            "equations": base.system.equations.with_statements(*statements) if owners else base.system.equations,
            "transform": transforms | dict.fromkeys(owners, "log"),
            "hold": dict.fromkeys(owners, 1.0),
        }
