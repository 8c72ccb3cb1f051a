"""Non-compartmental measures of exposure: Cmax, tmax, AUC and trough."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import Table, find_columns, find_with_aliases, group_codes, numeric, series
from pynlmeode.errors import DataError, ModelError
from pynlmeode.problem.schedule import starts_of
from pynlmeode.studies.arguments import column_names

STATISTICS = ("cmax", "tmax", "auc", "trough", "cmin")
Interval = tuple[float, float] | None


class Profiles:
    """Samples arranged into one profile for each distinct row of ``labels``, within an ``interval`` of time."""

    def __init__(self, labels: pd.DataFrame, time: NDArray, interval: Interval, method: str) -> None:
        if method not in ("linear", "log-down"):
            raise ModelError(f'method must be "linear" or "log-down", not {method!r}.')
        if interval is not None and not (np.shape(interval) == (2,) and interval[0] < interval[1]):
            raise ModelError(f"interval must be (start, end) with start before end, not {interval!r}.")
        start, end = interval or (-np.inf, np.inf)
        codes = group_codes(labels, list(labels.columns))
        inside = np.flatnonzero((time >= start) & (time <= end))
        if not len(inside):
            raise DataError("There are no samples" + (f" from {start:g} to {end:g}." if interval else "."))
        self.everyone = labels.iloc[np.unique(codes, return_index=True)[1]]
        self._order = inside[np.lexsort([time[inside], codes[inside]])]
        self._time, self._method = time[self._order], method
        self._begins = starts_of(codes[self._order])
        self._first = np.flatnonzero(self._begins)
        self.sampled = codes[self._order][self._first]  # which of ``everyone`` have a profile
        self.counts = np.diff([*self._first, len(inside)])
        # Of samples that share the last time, the first is the one before any dose given then.
        new_time = np.where(starts_of(codes[self._order], self._time), np.arange(len(inside)), 0)
        self._last = np.maximum.reduceat(new_time, self._first)

    def statistic(self, name: str, values: NDArray) -> NDArray:
        """One measure of each profile; ``values`` has the samples on its last axis."""
        values, first = values[..., self._order], self._first
        if name == "trough":
            return values[..., self._last]
        if name == "cmin":
            return np.minimum.reduceat(values, first, axis=-1)
        if name == "auc":
            before = np.roll(values, 1, axis=-1)
            height = (before + values) / 2
            if self._method == "log-down":  # the logarithmic mean, where the curve falls
                falls = (values > 0) & (values < before)
                height[falls] = (before - values)[falls] / np.log1p((before - values)[falls] / values[falls])
            return np.add.reduceat(height * np.diff(self._time, prepend=0) * ~self._begins, first, axis=-1)
        peak = np.maximum.reduceat(values, first, axis=-1)
        if name == "cmax":
            return peak
        at_peak = values == np.repeat(peak, self.counts, axis=-1)
        return np.minimum.reduceat(np.where(at_peak, self._time, np.inf), first, axis=-1)


def exposure(
    data: pd.DataFrame,
    column: str | None = None,
    *,
    by: str | Sequence[str] | None = None,
    interval: Interval = None,
    method: str = "linear",
    columns: dict[str, str] | None = None,
) -> pd.DataFrame:
    """``cmax tmax auc trough cmin`` and the number of ``samples``, by ``SIM``, subject and endpoint.

    They come from the samples alone, so sample finely for a curve's true values. ``trough`` is the last value;
    ``auc`` runs from the first sample to the last. A value below the limit of quantification counts as zero.

    column: what to measure, by default the response. by: more columns to split and label by, such as a dose group.
    interval: only samples from ``start`` to ``end`` count, such as those of the last dosing interval.
    method: ``"linear"`` trapezoids, or ``"log-down"`` for logarithmic ones where the curve falls.
    columns: the columns for the roles ID, TIME and DVID, where they have other names.
    """
    if not isinstance(data, pd.DataFrame):
        raise DataError(f"exposure takes a DataFrame, such as pn.simulate's; not {type(data).__name__}.")
    roles = find_with_aliases(data, ["ID", "DV", "DVID", "TIME", "CENS"], columns or {})
    if "TIME" not in roles or not (column := column or roles.get("DV")):
        raise DataError('exposure needs a time and a response: name them, as in column="conc", columns={"TIME": "t"}.')
    subject = [name for name in ("SIM", roles.get("ID", "")) if name and name in data.columns]
    table = Table(data, subject, find_columns(data, ["TIME", "EVID", "MDV", "AMT", "CMT"], columns or {}))
    values, time, evid = numeric(data, column), table.values("TIME"), table.filled("EVID")
    dose = np.isin(evid, (1, 3, 4)) if "EVID" in table.roles else (table.filled("AMT") != 0) & (values == 0)
    sampled = ~np.isnan(values) & ~dose
    if column == roles.get("DV"):
        sampled &= (evid == 0) & (table.filled("MDV") == 0)
        values = np.where(numeric(data, roles["CENS"]) == 1, 0, values) if "CENS" in roles else values
    table.refuse(
        sampled & ~np.isfinite(time + values), f"The time or {column} is not finite", "Correct or drop the row."
    )
    keys = dict.fromkeys([*subject, *filter(None, [roles.get("DVID")]), *column_names(by)])
    labels = pd.DataFrame({name: series(data, name) for name in keys}, data.index)[sampled]
    _refuse_mixed(table, labels, sampled, time)

    profiles = Profiles(labels, time[sampled], interval, method)
    found = pd.DataFrame({name: profiles.statistic(name, values[sampled]) for name in STATISTICS}, profiles.sampled)
    found = found.assign(samples=profiles.counts).reindex(range(len(profiles.everyone)))
    found["samples"] = found["samples"].fillna(0).astype(int)
    return found.set_axis(profiles.everyone.set_index(list(keys)).index) if keys else found


def _refuse_mixed(table: Table, labels: pd.DataFrame, sampled: NDArray, time: NDArray) -> None:
    """A profile that mixes periods, subjects or compartments would have an area with no meaning."""
    codes = group_codes(labels, list(labels.columns))
    rows = np.flatnonzero(sampled)[order := np.argsort(codes, kind="stable")]
    follows, wrong = ~starts_of(codes[order]), np.zeros(len(time), bool)
    wrong[rows] = follows & (np.diff(time[rows], prepend=0) < 0)
    remedy = 'Sort by time; or split with by="OCC", or name the subjects with columns={"ID": ...}.'
    table.refuse(wrong, "The time goes back within a profile", remedy)
    if "CMT" in table.roles:
        wrong[rows] = follows & starts_of(pd.factorize(table.data[table.roles["CMT"]])[0][rows])
        table.refuse(wrong, "A profile has samples from different compartments", 'Split it with by="CMT".')
