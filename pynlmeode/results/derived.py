"""Quantities that follow from the estimates, such as a half-life, with their standard errors and intervals."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from operator import mul
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.language.expression import ZERO, Expr, evaluate, leaves, names, substitute, symbol
from pynlmeode.model.language.history import ETA, RECORDED, calls, name_in
from pynlmeode.model.language.parser import parse, suggest
from pynlmeode.model.names import spread_name
from pynlmeode.problem.columns import Columns
from pynlmeode.problem.parameters import Parameters
from pynlmeode.results.inference import fraction, quantile
from pynlmeode.results.interval_scale import IntervalScale

Quantities = str | Sequence[str] | Mapping[str, str]
Covariates: TypeAlias = Mapping[str, Any] | pd.DataFrame | None
Function = Callable[[NDArray], NDArray]  # from values, as (points, parameters), to a quantity, as (points, subjects)

COLUMNS = ["estimate", "se", "rse", "lower", "upper"]
DIFFERENCE = 1e-4  # the step of the delta method's derivatives, in standard errors
PATH = np.linspace(-1, 1, 21)  # the points between an interval's two ends at which a quantity is computed
_VALUE = "value"  # the symbol (_VALUE, k) stands for the value in row k of the parameter table


class Uncertainty(NamedTuple):
    """What a fit knows of its ``values``, which are as in ``Parameters.values``."""

    values: NDArray
    covariance: NDArray  # from which the intervals are made
    errors: NDArray  # the standard errors that tables show
    df: NDArray
    variance_factors: Sequence[float]


def derived(
    parameters: Parameters,
    known: Uncertainty,
    columns: Sequence[str],
    quantities: Quantities,
    *,
    at: Covariates,
    relative_to: Covariates,
    level: float,
    draws: Any,
) -> pd.DataFrame:
    """The table of ``Fit.derived``. ``columns`` are those of the fit's data."""
    level = fraction(level, "level")
    subjects = _subjects(at, columns, "at")
    reference = None if relative_to is None else _subjects(relative_to, columns, "relative_to")
    if reference is not None and len(reference) != 1:
        raise ModelError('relative_to is one subject, with one value for each covariate, as in {"WT": 70}.')
    drawn = None if draws is None else _drawn_values(parameters, known.values, draws)

    tables = {}
    for name, text in _by_name(quantities).items():
        function = _quantity(parameters, text, subjects, columns)
        if reference is not None:
            function = partial(_ratio, function, _quantity(parameters, text, reference, columns))
        estimate = function(known.values[None])[0]
        if drawn is None:
            with np.errstate(all="ignore"):
                error, lower, upper = _by_delta_method(function, parameters, known, level)
        else:
            sample = function(drawn)
            error = sample.std(axis=0, ddof=1)
            lower, upper = np.quantile(sample, [0.5 - level / 2, 0.5 + level / 2], axis=0)
        with np.errstate(all="ignore"):
            relative_error = 100 * error / np.abs(estimate)
        table = np.column_stack([estimate, error, relative_error, lower, upper])
        tables[name] = pd.DataFrame(table, subjects.index, COLUMNS)

    by_quantity = pd.concat(tables)
    if not isinstance(at, pd.DataFrame) and len(subjects) == 1:
        return by_quantity.set_axis(list(tables))
    subject_by_subject = np.arange(len(by_quantity)).reshape(len(tables), -1).T.ravel()
    return by_quantity.iloc[subject_by_subject].reorder_levels([*range(1, by_quantity.index.nlevels), 0])


# The arguments


def _by_name(quantities: Quantities) -> dict[str, str]:
    if isinstance(quantities, str):
        quantities = [quantities]
    if not (isinstance(quantities, Mapping | list | tuple) and quantities):
        raise ModelError('derived takes an expression such as "log(2) * V / CL", or a list or a dict of them.')
    return dict(quantities) if isinstance(quantities, Mapping) else {text: text for text in quantities}


def _subjects(given: Covariates, columns: Sequence[str], what: str) -> pd.DataFrame:
    """A row of covariates for each subject. A dict with lists is indexed by the values in those lists."""
    if isinstance(given, pd.DataFrame):
        frame = given
    elif isinstance(given, Mapping | pd.Series | None):
        values = {} if given is None else dict(given)
        listed = [name for name, value in values.items() if np.ndim(value)]
        if len({len(values[name]) for name in listed}) > 1:
            raise DataError(f"In {what}, the lists for {', '.join(listed)} must have one length.")
        frame = pd.DataFrame(values).set_index(listed, drop=False) if listed else pd.DataFrame(values, [0])
    else:
        raise DataError(f'{what} takes covariates, as in {{"WT": 70}}, or a DataFrame; not {type(given).__name__}.')
    for name in frame.columns:
        if name not in columns:
            raise DataError(f"{what} names {name!r}, which is not a column of the data.{suggest(str(name), columns)}")
    if not len(frame):
        raise DataError(f"{what} has no rows.")
    return frame


def _drawn_values(parameters: Parameters, values: NDArray, draws: Any) -> NDArray:
    """Draws on the natural scale, or a result that has them, as values: (draws, parameters)."""
    table = table_of(draws)
    if table is None:
        raise ModelError("uncertainty takes the result of pn.bootstrap or pn.sir, or a DataFrame of draws.")
    return tabled_values(parameters, table, values)


def table_of(draws: Any) -> pd.DataFrame | None:
    """The draws themselves, or those of a bootstrap, SIR or posterior; None for anything else."""
    table = draws if isinstance(draws, pd.DataFrame) else getattr(draws, "draws", None)
    table = table() if callable(table) else table
    return table if isinstance(table, pd.DataFrame) else None


def tabled_values(parameters: Parameters, table: pd.DataFrame, own_values: NDArray) -> NDArray:
    """A table of draws on the natural scale, as values: (draws, parameters). ``own_values`` gives what is held."""
    free = {name: k for k, name in enumerate(parameters.names) if not parameters.held[k]}
    if missing := [name for name in free if name not in table.columns]:
        raise ModelError(f"The draws in uncertainty have no column for {', '.join(missing)}.")
    values = np.tile(own_values, (len(table), 1))
    with np.errstate(all="ignore"):
        for name, k in free.items():
            column = table[name].to_numpy(float)
            is_fixed_effect = k < len(parameters.fixed)
            values[:, k] = parameters.fixed[k].transform.forward(column) if is_fixed_effect else column
    if not len(values) or not np.isfinite(values).all():
        raise ModelError("The draws in uncertainty are empty, missing or out of range. Give usable rows only.")
    return values


# From text to a function of the parameters' values


def _quantity(parameters: Parameters, text: str, subjects: pd.DataFrame, columns: Sequence[str]) -> Function:
    """The quantity for subjects with these covariates and no random effects."""
    expr = _written_out(parameters, text, set(subjects.columns), columns)
    covariates = Columns(subjects, ())
    rows = np.arange(len(subjects))
    read = [leaf for leaf in leaves([expr]) if not isinstance(leaf.value, tuple)]
    parameters.coding.refuse_new_levels(covariates, rows, read)
    by_subject = {leaf: covariates.finite(leaf, rows, text) for leaf in read}

    def function(values: NDArray) -> NDArray:
        found = evaluate(expr, lambda leaf: by_subject[leaf] if leaf in by_subject else values[:, [leaf.value[1]]])
        return np.broadcast_to(found, (len(values), len(subjects)))

    return function


def _ratio(numerator: Function, denominator: Function, values: NDArray) -> NDArray:
    with np.errstate(all="ignore"):
        return numerator(values) / denominator(values)


def _spread(measure: str, *arguments: Expr) -> Expr:
    """``sd(CL)``, ``cov(CL, V | OCC)`` and the like, from the parameters that are the SDs and correlations."""
    listed = [str(name) for argument in arguments for name in names([argument])]
    effects = listed[: len(arguments)]
    group = listed[-1] if len(listed) > len(arguments) else None  # the parser has read the bar as "or"
    if measure in ("sd", "cor"):
        return symbol(spread_name(measure, effects, group))
    sds = [symbol(spread_name("sd", [effect], group)) for effect in effects]
    if measure == "var" and len(effects) == 1:
        return sds[0] ** 2
    return reduce(mul, sds, symbol(spread_name("cor", effects, group)))


def _written_out(parameters: Parameters, text: str, given: set[str], columns: Sequence[str]) -> Expr:
    """The text as an expression in the rows of the parameter table and the ``given`` covariates."""
    model = parameters.model
    functions = {measure: partial(_spread, measure) for measure in ("sd", "var", "cor", "cov")} | model.functions
    expr = model.system.resolve(parse(text, "derived", functions))
    as_columns = {call: symbol(name_in(call)) for call in calls([expr], RECORDED)}
    (expr,) = substitute([expr], dict.fromkeys(calls([expr], ETA), ZERO) | as_columns)
    if calls([expr]) or not {"t", *model.states}.isdisjoint(names([expr])):
        raise ModelError(f"{text} changes with time, so it is no one number. Use fit.predict, or pn.exposure.")

    meanings = {}
    for name in names([expr]):
        if name in model.parameters:
            meanings[symbol(name)] = _typical_value(parameters, name, given)
        elif name not in columns:
            meanings[symbol(name)] = _table_entry(parameters, name)
    (expr,) = substitute([expr], meanings)
    if lacking := [name for name in names([expr]) if isinstance(name, str) and name not in given]:
        example = ", ".join(f'"{name}": ...' for name in lacking)
        raise ModelError(f"{text} depends on the column {' and '.join(lacking)}. Give a value, as in at={{{example}}}.")
    return expr


def _table_entry(parameters: Parameters, name: str) -> Expr:
    """A covariate's coefficient, an SD, a correlation or a residual parameter, by its name in ``fit.estimates``."""
    named = parameters.spellings.named(name)
    if len(named) != 1:
        known = [*parameters.names, *parameters.model.system.lines["name"]]
        raise ModelError(f"{name!r} is not a parameter, a defined name or a column.{suggest(name, known)}")
    listed = parameters.names if named[0] in parameters.names else parameters.labels
    return symbol((_VALUE, listed.index(named[0])))


def _typical_value(parameters: Parameters, name: str, given: set[str]) -> Expr:
    """A parameter from its formula. If it has an intercept, a term that reads no ``given`` covariate is left out."""
    formula = parameters.model.parameters[name].terms
    terms = [symbol((_VALUE, k)) * c.column.expr for k, c in enumerate(parameters.fixed) if c.owner == name]
    total = ZERO
    for term in (*terms, *_summands(formula.offset)):
        read = {column for column in names([term]) if isinstance(column, str)}
        if not read or read & given or () not in formula.terms:
            total += term
    return parameters.transforms[name].expression(total)


def _summands(expr: Expr) -> list[Expr]:
    return [part for arg in expr.args for part in _summands(arg)] if expr.op == "add" else [expr]


# The delta method


def _by_delta_method(function: Function, parameters: Parameters, known: Uncertainty, level: float) -> NDArray:
    """The standard error and the two limits, as (3, subjects).

    With C the covariance on the scales of the fit's own intervals and g the quantity's gradient there, the variance
    is g'C g. The limits are the quantity's extremes on the line from the estimates to t C g / sqrt(g'C g) either side.
    So a parameter gets its interval in ``fit.estimates``, and the interval of f(x) is f of the interval of x.
    """
    scale = IntervalScale(parameters)
    centre = scale.forward(known.values)
    slopes = scale.slopes(centre)
    covariance = known.covariance / np.outer(slopes, slopes)
    errors = np.sqrt(np.diag(covariance))
    has_error = errors > 0

    def moved(steps: NDArray) -> NDArray:
        """The quantity after each of these steps, which are in standard errors."""
        return function(np.where(has_error, scale.inverse(centre + steps * errors), known.values))

    steps = DIFFERENCE * np.eye(len(centre))
    gradients = (moved(steps) - moved(-steps)).T / (2 * DIFFERENCE)
    correlation = np.where(np.outer(has_error, has_error), covariance / np.outer(errors, errors), 0.0)
    as_tabled = np.where(has_error, known.errors / np.sqrt(np.diag(known.covariance)), 0.0)
    origin = np.zeros(len(centre))
    origin[has_error] = (scale.bias(known.variance_factors) / errors)[has_error]

    found = np.full((3, len(gradients)), np.nan)
    for subject in np.flatnonzero(~_needs_unknown(function, known.values, ~has_error & ~parameters.held)):
        gradient = gradients[subject]
        error = np.sqrt(gradient @ correlation @ gradient)
        multiple = quantile(level, known.df[gradient != 0].min(initial=np.inf))
        direction = correlation @ gradient / error if error else np.zeros(len(centre))
        on_path = moved(origin + np.outer(multiple * PATH, direction))[:, subject]
        tabled = gradient * as_tabled
        found[:, subject] = np.sqrt(tabled @ correlation @ tabled), on_path.min(), on_path.max()
    return found


def _needs_unknown(function: Function, values: NDArray, unknown: NDArray) -> NDArray:
    """For each subject, whether the quantity depends on an estimate that has no standard error."""
    shifted = values + np.diag(DIFFERENCE * (1 + np.abs(values)))[unknown]
    return np.any(function(shifted) != function(values[None]), axis=0)
