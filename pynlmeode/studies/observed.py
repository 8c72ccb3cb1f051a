"""``Observed``: a data set's measurements as reported, with what is needed to arrange them in panels and along axes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import Columns, group_codes, series
from pynlmeode.data.endpoints import endpoint_columns, label_kinds, numbers_the_samples
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.language.expression import label, symbol
from pynlmeode.model.model import by_endpoint
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.schedule import starts_of
from pynlmeode.studies.dose_history import DoseHistory
from pynlmeode.studies.profiles import Doses

Stratum = tuple[dict[str, Any], NDArray]  # its labels by column, and the positions of its members


class Observed:
    """The measurements at ``rows`` of the data, by default all. Each of these has a value for each measurement:

    rows: its position in the data. subject: its outermost group, from 0. endpoint: its position among the model's.
    y: its value on the formula's scale. raw: the same on the response's scale. A censored value is its limit.
    censoring: 1 if it is below that limit, -1 if above, and otherwise 0.
    """

    def __init__(self, observations: Observations, rows: NDArray | None = None) -> None:
        self.observations = observations
        self.model = model = observations.model
        self.data = observations.data
        events = observations.events
        records = np.flatnonzero(events.observed & observations.wanted)
        if not len(records) or observations.raw is None:
            raise DataError(f"The data has no measurements of {model.endpoints[0].column}.")
        if rows is not None:
            records = np.flatnonzero(observations.wanted)  # also the samples that MDV=100 keeps out of a fit
            record_of_row = np.zeros(len(self.data), np.int64)
            record_of_row[events.row[records]] = records
            records = record_of_row[rows]
        self._records = records
        self.rows = events.row[records]
        self.endpoint = observations.endpoint[self.rows]
        self.subject = observations.groups[0][records]
        self.y, self.censoring, _ = observations.response(self.rows)
        lloq = np.array([by_endpoint(model.lloq, endpoint.key) for endpoint in model.endpoints], float)
        self.raw = np.fmax(observations.raw[self.rows], lloq[self.endpoint])

    @cached_property
    def primary(self) -> str:
        """The column to plot along: the time or, failing that, the one number that varies within subjects."""
        time = self.observations.events.roles.get("TIME")
        if time:
            return time
        responses = [endpoint.column for endpoint in self.model.endpoints]
        taken = {*self.observations.grouping, self.model.endpoint, *responses}
        frame = self.data.iloc[self.rows]
        covariates = [name for name in self.model.data_names() if name in frame.columns and name not in taken]
        if len(covariates) > 1:
            covariates = [name for name in covariates if frame[name].groupby(self.subject).nunique().max() > 1]
        if len(covariates) > 1:
            covariates = [name for name in covariates if pd.api.types.is_numeric_dtype(frame[name])]
        if len(covariates) != 1:
            raise DataError("The data has no TIME column. Say which column to use in its place, with x=.")
        return covariates[0]

    def along(self, name: str | None = None) -> NDArray:
        """A column's numbers. ``"TAD"``, unless the data has it, is the time after the last dose, and 0 before any."""
        name = name or self.primary
        if name == "TAD" and name not in self.data.columns:
            if not self.observations.events.dose.any():
                raise DataError("The time after dose needs a model with states, and dose records.")
            history = self._history(self.observations.events.dose)
            return np.nan_to_num(history.time_after_dose(self._records))
        series(self.data, name)  # refuses a name that is no column
        return self.observations.columns.finite(symbol(name), self.rows, f"Column {name!r}")

    def doses_along(self, name: str | None = None) -> Doses | None:
        """The doses that give any drug, if there are such and this column is the time of the records."""
        events = self.observations.events
        given = (events.amt > 0) | (events.ss > 0)
        if not given.any() or (name or self.primary) != events.roles["TIME"]:
            return None
        return Doses(self._history(given), self._records)

    def _history(self, dose: NDArray) -> DoseHistory:
        events = self.observations.events
        return DoseHistory(events.subject, events.time, dose, events.reset, events.ii, events.addl, events.ss)

    @cached_property
    def period(self) -> NDArray:
        """Counts from 1 within each subject, and rises wherever the time starts again."""
        events = self.observations.events
        restarts = np.cumsum(events.reset & (np.diff(events.time, prepend=-np.inf) < 0))
        before_subject = np.maximum.accumulate(np.where(starts_of(events.subject), restarts, 0))
        return (1 + restarts - before_subject)[self._records]

    def rows_of(self, subjects: NDArray) -> NDArray:
        """Marks all of these subjects' rows in the data, doses too."""
        marked = np.zeros(len(self.data), bool)
        marked[self.observations.events.row] = np.isin(self.observations.groups[0], subjects)
        return marked

    def labels(self, columns: Sequence[str]) -> pd.DataFrame:
        """These columns, led by the endpoint's if the model has several; none may be missing."""
        endpoint = [str(self.model.endpoint)] if len(self.model.endpoints) > 1 else []
        columns = list(dict.fromkeys([*endpoint, *columns]))
        frame = pd.DataFrame(
            {name: series(self.data, name).iloc[self.rows] for name in columns}, self.data.index[self.rows]
        )
        group_codes(frame, columns)  # refuses a missing label
        return frame.reset_index(drop=True)

    def strata(self, columns: Sequence[str]) -> list[Stratum]:
        """For each endpoint and combination of these columns: its labels, and the positions of its measurements."""
        return split(self.labels(columns))

    def endpoint_positions(self, endpoint: Any = None) -> list[int]:
        """The positions of the endpoints with this key or these keys; by default, of all that were measured."""
        if endpoint is None:
            return np.unique(self.endpoint).tolist()
        keys = [one.key for one in self.model.endpoints]
        wanted = [label(key) for key in (endpoint if isinstance(endpoint, list | tuple) else [endpoint])]
        for key in wanted:
            if key not in keys:
                raise ModelError(f"The model has no endpoint {key}. It has {list(filter(None, keys)) or 'one'}.")
        return [keys.index(key) for key in wanted]


def split(labels: pd.DataFrame) -> list[Stratum]:
    """Each distinct row of labels, in sorted order, with the positions that have it."""
    if not len(labels.columns):
        return [({}, np.arange(len(labels)))]
    codes = labels.groupby(list(labels.columns), observed=True, dropna=False).ngroup().to_numpy()
    order = np.argsort(codes, kind="stable")
    first = np.flatnonzero(starts_of(codes[order]))
    distinct = labels.iloc[order[first]].to_dict("records")
    return list(zip(distinct, np.split(order, first[1:]), strict=True))


def endpoint_labels(
    data: pd.DataFrame, columns: Columns, subject: Sequence[str], samples: NDArray, time: NDArray
) -> list[str]:
    """The columns that name the endpoints of the rows ``samples``, in data with no model to say so."""
    names = endpoint_columns(data, columns)
    if not names:
        return []
    subjects = group_codes(data[list(subject)].iloc[samples], subject)
    kinds = {name: label_kinds(data, name, samples) for name in names}
    return [name for name in names if not numbers_the_samples(name, kinds[name], subjects, time[samples])]
