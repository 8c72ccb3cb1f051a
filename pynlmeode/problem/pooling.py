"""Refusing to fit one formula to observations that the data marks as different endpoints."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data import endpoints
from pynlmeode.data.columns import find_columns, show
from pynlmeode.data.events import Events
from pynlmeode.errors import DataError
from pynlmeode.model.language.expression import names, walk
from pynlmeode.model.model import Endpoint, Model
from pynlmeode.problem.columns import Columns

_MOST_LABELS_SHOWN = 6


class PooledEndpointsError(DataError):
    """A caller whose user writes no formula can give its own remedy, from the ``fault`` and its ``column``."""

    fault: str
    column: str


def refuse_pooled_endpoints(model: Model, columns: Columns, events: Events, endpoint_of_row: NDArray) -> None:
    """Raise a DataError if one formula's observations differ in DVID, CMT or the like, and it does not know."""
    for k, endpoint in enumerate(model.endpoints):
        records = events.observed & (endpoint_of_row[events.row] == k)
        for column, rows, kinds in _marks(model, columns.data, events, records):
            if np.any(kinds != kinds[:1]) and not _tells_apart(endpoint, columns.data, column, rows, kinds):
                raise _refusal(columns, column, rows, kinds)


def _marks(
    model: Model, data: pd.DataFrame, events: Events, records: NDArray[np.bool_]
) -> Iterator[tuple[str, NDArray, NDArray]]:
    """Yield each column that may name the endpoint of these records, the rows that it speaks for, and their kinds."""
    rows = events.row[records]
    subject = events.subject[records]
    column: str | None
    kinds: NDArray
    labelling = endpoints.endpoint_columns(data, model.columns)
    for column in labelling:
        if column != model.endpoint:
            kinds = endpoints.label_kinds(data, column, rows)
            if not endpoints.numbers_the_samples(column, kinds, subject, events.time[records]):
                yield column, rows, kinds
    if model.endpoint in labelling:
        return

    # TYPE is a usual name for a covariate too, so it counts only in event records, where it varies within a subject.
    column = find_columns(data, ["TYPE"], model.columns).get("TYPE")
    switched_off = "DVID" in map(str.upper, model.columns)
    if column and not switched_off and _is_event_data(model) and column not in model.data_names():
        kinds = endpoints.label_kinds(data, column, rows)
        if endpoints.varies_within_a_subject(kinds, subject):
            yield column, rows, kinds

    column = endpoints.compartment_column(data, model.columns)
    if column and column != model.endpoint:
        is_dose_row = np.zeros(len(data), dtype=bool)
        is_dose_row[events.row[events.dose]] = True
        records = records & ~is_dose_row[events.row]  # on a row that is a dose as well, CMT is the dose's
        rows = events.row[records]
        kinds = endpoints.compartment_kinds(data, column, model.states, rows)
        if np.any(kinds != kinds[:1]) and not endpoints.repeats_the_route(data, column, events, records):
            yield column, rows, kinds


def _is_event_data(model: Model) -> bool:
    """Whether the model has states, or a response with NONMEM's or Monolix's name."""
    return bool(model.states) or model.endpoints[0].column in ("DV", "dv", "Y")


def _tells_apart(endpoint: Endpoint, data: pd.DataFrame, column: str, rows: NDArray, kinds: NDArray) -> bool:
    """Whether the formula already tells the kinds apart: by this column, or by testing others that determine it."""
    if column in names(endpoint.right_side):
        return True
    tests = [node for node in walk(endpoint.right_side) if node.op in ("eq", "level")]
    tested = [name for name in names(tests) if name in data]
    if not tested:
        return False
    tested_values = [data[name].iloc[rows].astype(str).to_numpy() for name in tested]
    return bool(pd.Series(kinds).groupby(tested_values, dropna=False).nunique().max() == 1)


def _refusal(columns: Columns, column: str, rows: NDArray, kinds: NDArray) -> PooledEndpointsError:
    first_of_each = np.sort(np.unique(kinds, return_index=True)[1])
    labels = [show(label) for label in columns.data[column].iloc[rows[first_of_each[:_MOST_LABELS_SHOWN]]]]
    example = next((label for label in labels if label not in ("missing", ".", "")), "1")
    key = example if example.isdigit() else f'"{example}"'
    place = columns.place(rows[first_of_each[1:2]])
    fault = f"The observations differ in {column} ({', '.join(labels)}), first at {place}"
    error = PooledEndpointsError(
        f"{fault}, but the model has one formula for them. Give one for each, as in "
        f'Model({{{key}: "DV ~ cp", ...}}, endpoint="{column}"). If they all measure the same thing, give them the '
        f"same {column}."
    )
    error.fault = fault
    error.column = column
    return error
