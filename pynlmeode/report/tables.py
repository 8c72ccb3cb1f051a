"""The report's tables, as text."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pynlmeode.model.distributions import Levelled
from pynlmeode.model.labels import describe, describe_response
from pynlmeode.model.language.expression import label
from pynlmeode.report.parameters import Resampled
from pynlmeode.results.fit import Fit
from pynlmeode.results.summary import number, p_value_text, percent
from pynlmeode.studies.covariates import GroupCovariates
from pynlmeode.studies.observed import Observed

DIGITS = 3  # significant ones
MOST_LEVELS = 12  # of a category that are listed


class Table(NamedTuple):
    """Cells under a ``header``. A row with one cell is a subheading. The first ``words`` columns hold no numbers."""

    header: list[str]
    rows: list[list[str]]
    words: int = 1
    notes: Sequence[str] = ()


def _interval(lower: float, upper: float) -> str:
    return "" if math.isnan(lower) else f"{number(lower, DIGITS)} to {number(upper, DIGITS)}"


def _without_empty_columns(columns: dict[str, list[str]]) -> dict[str, list[str]]:
    return {heading: cells for heading, cells in columns.items() if any(cells)}


def _estimate_columns(table: pd.DataFrame) -> dict[str, list[str]]:
    return {
        "Estimate": [number(value, DIGITS) for value in table["estimate"]],
        "SE": [number(value, DIGITS) for value in table["se"]],
        "RSE %": [percent(value / 100) for value in table["rse"]],
        "95% CI": list(map(_interval, table["lower"], table["upper"])),
    }


def parameters(fit: Fit, table: pd.DataFrame, resampled: Sequence[Resampled], notes: Sequence[str]) -> Table:
    """From ``parameter_table``'s ``table``."""
    words = _without_empty_columns(
        {"Parameter": list(table.index), "Meaning": list(table["label"]), "Unit": list(table["unit"])}
    )
    is_linear = fit.initial_model.is_linear
    numbers = _estimate_columns(table)
    del numbers["RSE %" if is_linear else "SE"]  # as each field reports them
    for row in np.flatnonzero(table["held"]):
        numbers["Estimate"][row] += " (held)"
    for one in resampled:
        numbers[f"{one.title} 95% CI"] = list(map(_interval, table[f"{one.key}_lower"], table[f"{one.key}_upper"]))
    if is_linear:
        numbers["p"] = list(map(p_value_text, fit.pvalues.reindex(table.index)))
    numbers["CV %"] = [percent(value / 100) for value in table["cv"]]
    numbers["Shrinkage %"] = [percent(value / 100) for value in table["shrinkage"]]
    numbers = _without_empty_columns(numbers)

    cells = np.array([*words.values(), *numbers.values()], object).T
    rows = []
    for group in table["group"].unique():
        rows += [[group], *cells[table["group"] == group].tolist()]
    meanings = {
        "RSE %": "RSE: the standard error as a percentage of the estimate; for an SD, of the SD and not the variance.",
        "CV %": "CV: √(exp(SD²) − 1) for a log-normal parameter, and the SD itself for a proportional error.",  # noqa: RUF001
        "Shrinkage %": "Shrinkage: how much smaller the SD of the individual estimates is than the estimated SD.",
    }
    explained = [text for heading, text in meanings.items() if heading in numbers]
    return Table([*words, *numbers], rows, len(words), [*notes, *explained, *(one.note for one in resampled)])


def derived(fit: Fit, table: pd.DataFrame, how: str) -> Table:
    """From ``Fit.derived``'s ``table``, whose intervals were found by ``how``."""
    names = [describe(fit.model, name).caption for name in table.index]
    columns = _without_empty_columns({"Quantity": names, **_estimate_columns(table)})
    note = f"For a subject with no random effects, whose covariate terms are zero. Intervals are by {how}."
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], notes=[note])


def _plain(value: float) -> str:
    """A value from the data, with no trailing zeros."""
    return f"{value:,.0f}" if 1e4 <= abs(value) < 1e9 else f"{value:.4g}"


def _median_and_range(values: Any) -> str:
    values = pd.Series(values, dtype=float).dropna()
    if not len(values):
        return ""
    if values.min() == values.max():
        return _plain(values.min())
    return f"{_plain(values.median())} ({_plain(values.min())} to {_plain(values.max())})"


def _counts(values: pd.Series, name: Callable[[Any], str] = label) -> str:
    """How many there are of each level."""
    counts = values.value_counts().sort_index()
    counts = counts[counts > 0]
    parts = [f"{name(level)}: {count:,} ({count / counts.sum():.0%})" for level, count in counts.items()]
    if len(parts) > MOST_LEVELS:
        parts[MOST_LEVELS:] = [f"and {len(parts) - MOST_LEVELS} more"]
    return "; ".join(parts)


def observations(fit: Fit, observed: Observed) -> Table:
    """A row for each endpoint."""
    model = fit.model
    rows = []
    for k in observed.endpoint_positions():
        own = observed.endpoint == k
        values = pd.Series(observed.raw[own & (observed.censoring == 0)])
        distribution = fit.problem.parameters.distributions[k]
        if k in model.hazards:
            summary = f"{np.count_nonzero(values):,} events"
        elif isinstance(distribution, Levelled) and distribution.labels:
            summary = _counts(values, dict(zip(distribution.levels, distribution.labels, strict=True)).__getitem__)
        else:
            summary = _median_and_range(values)
        response = describe_response(model, k).caption
        key = model.endpoints[k].key
        censored = np.count_nonzero(observed.censoring[own])
        rows.append(
            {
                "Response": response if key is None else f"{model.endpoint} {key}: {response}",
                "Values": summary,
                "Subjects": f"{len(np.unique(observed.subject[own])):,}" if observed.observations.grouping else "",
                "Observations": f"{own.sum():,}",
                "Censored": f"{censored:,} ({censored / own.sum():.1%})" if censored else "",
            }
        )
    columns = _without_empty_columns(pd.DataFrame(rows).to_dict("list"))
    note = "Numbers are summarised by their median and range, without any censored ones."
    return Table(list(columns), [list(row) for row in zip(*columns.values(), strict=True)], 2, [note])


def covariates(fit: Fit, observed: Observed, names: Sequence[str]) -> Table:
    """A row for each covariate, over the subjects; or over the observations, if there are no groups."""
    grouping = observed.observations.grouping[:1]
    groups = GroupCovariates(fit, grouping)
    rows = []
    for name in names:
        covariate = groups.covariate(name)
        values = covariate.values
        described = describe(fit.model, name)
        summary = _median_and_range(values) if covariate.is_number else _counts(values)
        remarks = [f"missing for {values.isna().sum():,}"] if values.isna().any() else []
        if covariate.ranges is not None:
            remarks.append("varies within subjects, so this is of their means")
        rows.append([described.caption, "; ".join([summary, *remarks])])
    over = "subjects" if grouping else "observations"
    return Table(["Covariate", f"Median (range), or number of {over}"], rows, 2)
