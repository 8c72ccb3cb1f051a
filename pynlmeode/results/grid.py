"""Add rows for new times to a data frame without changing what happens to its subjects."""

from __future__ import annotations

from collections.abc import Container
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError
from pynlmeode.model.language.expression import label
from pynlmeode.model.language.history import RECORDED, calls
from pynlmeode.model.model import Model
from pynlmeode.problem.levels import has_words
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.risk import risk_starts
from pynlmeode.problem.schedule import GRID_TIME, starts_of

_EVID_OBSERVATION = 0
_EVID_DOSE = 1
_EVID_OTHER = 2
_EVID_RESET = 3
_EVID_RESET_AND_DOSE = 4
_NO_DOSE = {"EVID": _EVID_OTHER, "AMT": 0, "RATE": 0, "TINF": 0, "II": 0, "ADDL": 0, "SS": 0}  # by role


class Grid:
    """The data's records, sorted into *stretches* over which ``column`` (by default the time) rises.

    With states or a hazard, a stretch is a subject's records until their time restarts; otherwise, an innermost group.

    first, last: (stretches), each one's first and last place among the sorted records.
    subject, first_rows: (stretches), each one's subject, and the row in the data of its first record.
    spans: (stretches, 2), each one's first and last value of ``column``; it begins earlier if a hazard's risk does.
    """

    def __init__(self, model: Model, data: pd.DataFrame, column: str | None = None) -> None:
        self.model = model
        self.observations = observations = Observations(model, data, fitting=False)
        events = observations.events
        self.column = column or events.roles.get("TIME")
        if self.column is None:
            raise DataError("Say which column to vary, since the data has no TIME.")
        along = observations.columns.numbers(self.column)[events.row]
        if model.follows_time:
            order = np.arange(len(events.row))
            restarts = np.diff(along, prepend=0) < 0
            begins_stretch = starts_of(events.subject) | restarts
        else:
            innermost = observations.groups[-1]
            order = np.lexsort([along, innermost])
            begins_stretch = starts_of(innermost[order])

        # For each sorted record: its event, its value of the column, its row in the data, and its stretch.
        self._order = order
        self._along = along[order]
        self._rows = events.row[order]
        self._stretch = np.cumsum(begins_stretch) - 1

        self.first = np.flatnonzero(begins_stretch)
        self.last = np.append(self.first[1:], len(order)) - 1
        self.subject = observations.groups[0][order][self.first]
        self.first_rows = self._rows[self.first]
        self.spans = np.c_[self._along[self.first], self._along[self.last]]
        if model.hazards and self.column == events.roles["TIME"]:
            self.spans[starts_of(events.subject)[self.first], 0] = risk_starts(observations)

    def records(self, stretch: int) -> NDArray:
        """A stretch's places among the events."""
        return self._order[self.first[stretch] : self.last[stretch] + 1]

    def even(self, points: int) -> tuple[NDArray, NDArray]:
        """This many equally spaced values across each stretch, as the ``stretch`` and ``values`` for ``frame``."""
        stretch = np.repeat(np.arange(len(self.spans)), points)
        values = np.linspace(self.spans[:, 0], self.spans[:, 1], points, axis=1)
        return stretch, values.ravel()

    def each(self, values: NDArray) -> tuple[NDArray, NDArray]:
        """The same values in every stretch that has begun by then, as the ``stretch`` and ``values`` for ``frame``."""
        stretch, which = np.nonzero(values >= self.spans[:, :1])
        return stretch, values[which]

    def in_last_stretch(self, values: NDArray) -> tuple[NDArray, NDArray]:
        """These values in the last stretch alone, as the ``stretch`` and ``values`` for ``frame``."""
        return np.full(len(values), len(self.spans) - 1), values

    def measured(self, endpoint: int) -> tuple[NDArray, NDArray]:
        """The stretch and the row in the data of each of an endpoint's measurements."""
        own = self.observations.measured[self._order] & (self.observations.endpoint[self._rows] == endpoint)
        return self._stretch[own], self._rows[own]

    def frame(
        self, stretch: NDArray, values: NDArray, endpoint: int | None = None
    ) -> tuple[Model, pd.DataFrame, NDArray]:
        """Add a row for each of ``values`` to its ``stretch``, after any rows that it ties with.

        A new row has no dose and no measurement, and belongs to ``endpoint`` if that is given. Its covariates are
        those that hold at its time. This gives the model that reads the new frame, the frame, and the new rows'
        positions in it.
        """
        model = self.model
        is_early = values < self.spans[stretch, 0]
        if model.follows_time and is_early.any():
            raise DataError(
                f"The time {values[is_early][0]:g} is before the subject's first record, where the model starts."
            )
        # An interval is solved with the values of the record that ends it. A row that is asked for has other values:
        # its own time, and no dose. So a stand-in for the next record goes just before it, and ends the interval.
        n_stand_ins = len(values) if model.follows_time and self._reads_records else 0
        asked = n_stand_ins + np.arange(len(values))
        stretch = np.r_[stretch[:n_stand_ins], stretch]
        values = np.r_[values[:n_stand_ins], values]

        # A new row may come before the Hazard row that starts the risk at 0, so that start gets a row of its own.
        starts_early = np.flatnonzero(self.spans[:, 0] < self._along[self.first])
        stretch = np.r_[stretch, starts_early]
        values = np.r_[values, self.spans[starts_early, 0]]
        merge = self._merge(stretch, values)
        frame = self._covariates(merge, values)
        frame[self.column] = merge.of(self._along, values)
        if self._reads_records:
            self._mark_new_rows(frame, merge, values, n_stand_ins)
        if endpoint is not None:
            self._give_endpoint(frame, merge, endpoint)
        return *self._with_event_columns(frame, merge), merge.position[asked]

    def _mark_new_rows(self, frame: pd.DataFrame, merge: _Merge, values: NDArray, n_stand_ins: int) -> None:
        """Give each new row its recorded time; and, unless it stands in for the next record, no dose."""
        next_time = self._along[merge.after]
        is_stand_in = (np.arange(len(values)) < n_stand_ins) & (values < next_time)
        frame[GRID_TIME] = merge.of(np.full(len(self._rows), np.nan), np.where(is_stand_in, next_time, values))
        copied = self._rows[merge.after[~is_stand_in]]
        self._clear_copied_doses(frame, merge.position[~is_stand_in], copied, kept=self.model.interpolation)

    def _give_endpoint(self, frame: pd.DataFrame, merge: _Merge, endpoint: int) -> None:
        """Make the new rows belong to this endpoint, if the model has a column for that."""
        model = self.model
        if model.endpoint is None:
            return
        old_keys = frame.get(model.endpoint, "")
        keys = np.where(merge.is_new, model.endpoints[endpoint].key, old_keys)  # type: ignore[arg-type]
        frame[model.endpoint] = list(map(label, keys))
        column = model.endpoints[endpoint].column
        if column in frame.columns and has_words(frame[column]):  # a new row may have copied another endpoint's
            frame[column] = frame[column].mask(merge.is_new)

    def _with_event_columns(self, frame: pd.DataFrame, merge: _Merge) -> tuple[Model, pd.DataFrame]:
        """The frame with each record's event in new columns, so that the data's stay as covariates; and its model."""
        event_columns = self._event_columns(merge)
        column_of_role = {role: f"{role} of the record" for role in event_columns}
        frame = frame.assign(**{column_of_role[role]: codes for role, codes in event_columns.items()})
        roles = {**self.model.columns, **self.observations.events.roles, **column_of_role}
        return self.model.update(columns=roles), frame

    def _merge(self, stretch: NDArray, values: NDArray) -> _Merge:
        """Sort the new values in among the records."""
        n_old = len(self._rows)
        old_first = np.arange(n_old + len(values))
        order = np.lexsort([old_first, np.r_[self._along, values], np.r_[self._stretch, stretch]])
        is_new = order >= n_old
        position = np.argsort(order)[n_old:]
        n_old_before = np.cumsum(~is_new)[position]
        before = np.maximum(n_old_before - 1, self.first[stretch])
        following = np.minimum(before + 1, self.last[stretch])
        after = np.where(self._along[before] >= values, before, following)
        return _Merge(order, is_new, position, before, after)

    def _covariates(self, merge: _Merge, values: NDArray) -> pd.DataFrame:
        """The merged rows. A new row copies the next record, but for columns that the model interpolates otherwise."""
        data = self.observations.data
        row_before = self._rows[merge.before]
        row_after = self._rows[merge.after]
        frame = data.iloc[merge.of(self._rows, row_after)].reset_index(drop=True)
        for name, how in self.model.interpolation.items():
            if name not in data.columns or how == "next":
                continue
            if how == "linear":
                known = self.observations.columns.numbers(name)
                gap = self._along[merge.after] - self._along[merge.before]
                elapsed = values - self._along[merge.before]
                weight = np.divide(elapsed, gap, out=np.zeros(len(gap)), where=gap > 0)
                between = (1 - weight) * known[row_before] + weight * known[row_after]
                frame[name] = merge.of(known[self._rows], between)
            else:
                frame[name] = data[name].iloc[merge.of(self._rows, row_before)].array
        return frame

    @cached_property
    def reads_doses(self) -> bool:
        """Whether the model has states, and reads a column such as AMT or EVID as it stands on each record."""
        roles = self.observations.events.roles
        read = set(self.model.data_names()).difference(self.model.interpolation)
        return bool(self.model.states) and not read.isdisjoint(map(roles.get, _NO_DOSE))

    @cached_property
    def _reads_records(self) -> bool:
        """Whether the model can tell one record from another by more than its covariates."""
        model = self.model
        reads_recorded = bool(model.states and calls(model.modelled_expressions(), RECORDED))
        return model.carries or self.reads_doses or reads_recorded

    def with_record_before_doses(self, rows: NDArray) -> pd.DataFrame:
        """The data, with a record that is no dose just before each planned dose among these ``rows``.

        An interval is solved with the values of the record that ends it. So a model that keeps the time of the last
        dose by a test of AMT would otherwise take the next dose's, and absorb nothing from the one before.
        """
        events = self.observations.events
        data = self.observations.data
        ends_interval = ~starts_of(events.subject) & (np.diff(events.time, prepend=0) > 0)
        is_plain_dose = events.dose & ~events.reset & (events.ss == 0)
        doses = np.intersect1d(events.row[ends_interval & is_plain_dose], rows)
        doses = np.setdiff1d(doses, events.row[events.observed])
        copied = np.sort(np.r_[np.arange(len(data)), doses])
        frame = data.iloc[copied].reset_index(drop=True)
        self._clear_copied_doses(frame, np.searchsorted(copied, doses), doses)
        return frame

    def _clear_copied_doses(
        self, frame: pd.DataFrame, rows: NDArray, copied: NDArray, kept: Container[str] = ()
    ) -> None:
        """Those of the frame's ``rows`` that have ``copied`` a dose's row must not pass a test such as ``AMT > 0``.

        The columns in ``kept`` stay as they are.
        """
        events = self.observations.events
        dose_rows = np.setdiff1d(events.row[events.dose | events.reset], events.row[events.observed])
        is_cleared = np.zeros(len(frame), bool)
        is_cleared[rows] = np.isin(copied, dose_rows)
        for role, value in _NO_DOSE.items():
            if (name := events.roles.get(role)) and name not in kept:
                frame[name] = np.where(is_cleared, value, frame[name].to_numpy())

    def _event_columns(self, merge: _Merge) -> dict[str, NDArray]:
        """NONMEM's event columns for the merged rows, by role."""
        events = self.observations.events

        def merged(by_event: NDArray, for_new: float = 0) -> NDArray:
            return merge.of(by_event[self._order], np.full(len(merge.position), for_new))

        evid = np.select(
            [events.dose & events.reset, events.dose, events.reset, events.observed],
            [_EVID_RESET_AND_DOSE, _EVID_DOSE, _EVID_RESET, _EVID_OBSERVATION],
            default=_EVID_OTHER,
        )
        columns = {"EVID": merged(evid, for_new=_EVID_OTHER), "MDV": merged(~events.observed, for_new=1)}
        if self.model.states:
            columns |= {
                "AMT": merged(events.amt),
                "TINF": merged(events.tinf),
                "II": merged(events.ii),
                "ADDL": merged(events.addl),
                "SS": merged(events.ss),
                "RATE": merged(np.where(events.tinf == 0, events.rate, 0.0)),  # a dose gives one of RATE and TINF
                "CMT": merged(events.cmt + 1),
            }
        return columns


class _Merge(NamedTuple):
    """Where new rows go among a grid's sorted records."""

    order: NDArray  # (all rows): indices into the old records followed by the new rows
    is_new: NDArray  # (all rows)
    position: NDArray  # (new rows): each one's place among all rows
    before: NDArray  # (new rows): the last old record at or before it; or else the first of its stretch
    after: NDArray  # (new rows): the old record that it ties with, or the next; or else the last of its stretch

    def of(self, old: NDArray, new: NDArray) -> NDArray:
        """Values for the old records and for the new rows, in the merged order."""
        return np.r_[old, new][self.order]
