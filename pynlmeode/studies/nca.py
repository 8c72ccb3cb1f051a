"""``exposure``: non-compartmental measures from a table of samples."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import Table, find_columns, find_with_aliases, group_codes, numeric, series
from pynlmeode.data.endpoints import label_kinds
from pynlmeode.errors import DataError
from pynlmeode.problem.schedule import starts_of
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.dose_history import DoseHistory
from pynlmeode.studies.observed import endpoint_labels
from pynlmeode.studies.profiles import STATISTICS, Doses, Interval, Profiles

_EVENT_ROLES = ("TIME", "EVID", "MDV", "AMT", "CMT", "II", "ADDL", "SS")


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

    Parameters
    ----------
    data
        Measurements, or the result of ``pn.simulate``.
    column
        What to measure, by default the response.
    by
        More columns to split and label by, such as a dose group.
    interval
        Measure from ``start`` to ``end`` instead, such as over the last dosing interval. The value at each end is
        interpolated, but never across a dose, or is that of a sample a little off it (by 0.5% to 2% of the interval, as
        the samples are dense or sparse). Otherwise what needs that end is NaN: ``auc`` and ``cmin`` need both,
        ``trough`` the last, and ``cmax`` and ``tmax`` any end towards which the peak may lie.
    method
        ``"linear"`` trapezoids, or ``"log-down"`` for logarithmic ones where the curve falls.
    columns
        The columns for the roles ID, TIME and DVID, where they have other names.

    Returns
    -------
    DataFrame
        A row for each profile.

    Examples
    --------
    >>> pn.exposure(data).loc[1, ["cmax", "tmax"]].tolist()
    [10.5, 1.12]
    """
    if not isinstance(data, pd.DataFrame):
        raise DataError(f"exposure takes a DataFrame, such as pn.simulate's; not {type(data).__name__}.")
    roles = find_with_aliases(data, ["ID", "DV", "TIME", "CENS"], columns or {})
    column = column or roles.get("DV")
    if "TIME" not in roles or not column:
        raise DataError('exposure needs a time and a response: name them, as in column="conc", columns={"TIME": "t"}.')
    subject = [name for name in ("SIM", roles.get("ID")) if name and name in data.columns]
    table = Table(data, subject, find_columns(data, _EVENT_ROLES, columns or {}))
    time = table.values("TIME")
    values = numeric(data, column)

    sampled = _is_sample(table, values, is_response=column == roles.get("DV"))
    if column == roles.get("DV") and "CENS" in roles:
        values = np.where(numeric(data, roles["CENS"]) == 1, 0, values)
    not_finite = sampled & ~np.isfinite(time + values)
    table.refuse(not_finite, f"The time or {column} is not finite", "Correct or drop the row.")
    samples = np.flatnonzero(sampled)
    endpoint = endpoint_labels(data, columns or {}, subject, samples, time)
    keys = list(dict.fromkeys([*subject, *endpoint, *column_names(by)]))
    profile = _group_codes(data, keys, samples)
    _refuse_mixed(table, profile, sampled, time)

    doses = None if interval is None else _doses(table, sampled, time)
    values = values[sampled]
    profiles = Profiles(profile, time[sampled], values, interval, method, doses)
    statistics = {name: profiles.statistic(name, values) for name in STATISTICS}
    peak_is_open = profiles.peak_is_open(values)
    for name in ("cmax", "tmax"):
        statistics[name] = np.where(peak_is_open, np.nan, statistics[name])
    labels = data.take(samples[profiles.first_samples]).set_index(keys).index if keys else None
    return pd.DataFrame(statistics | {"samples": profiles.counts}, labels)


def _is_sample(table: Table, values: NDArray, is_response: bool) -> NDArray:
    """Marks the rows whose value counts. Without EVID, a zero beside a dose is a placeholder."""
    evid = table.filled("EVID")
    sampled = ~np.isnan(values) & ~np.isin(evid, (1, 3, 4))
    if "EVID" not in table.roles:
        sampled &= (table.filled("AMT") == 0) | (values != 0)
    if is_response:
        sampled &= (evid == 0) & (table.filled("MDV") == 0)
    return sampled


def _doses(table: Table, sampled: NDArray, time: NDArray) -> Doses | None:
    """The doses that the data shows, if any. A placebo, whose amount is zero, does not break a curve."""
    evid = table.filled("EVID")
    amount = table.values("AMT")
    steady = table.filled("SS") > 0
    dose = (amount > 0) | steady
    if "EVID" in table.roles:
        dose = np.isin(evid, (1, 4)) & (dose | np.isnan(amount))  # only the time matters, so the amount may be blank
    if not dose.any():
        return None
    reset = evid >= 3
    table.refuse((dose | reset) & ~np.isfinite(time), "The time of a dose or reset is missing", "Fill it in.")
    rows = np.flatnonzero(sampled | dose | reset)
    subject = _group_codes(table.data, table.subject, rows)
    order = np.argsort(subject, kind="stable")
    rows = rows[order]
    history = DoseHistory(
        subject[order],
        time[rows],
        dose=dose[rows],
        reset=reset[rows],
        ii=table.filled("II")[rows],
        addl=table.filled("ADDL")[rows],
        ss=table.filled("SS")[rows],
    )
    record = np.zeros(len(time), np.int64)
    record[rows] = np.arange(len(rows))
    return Doses(history, record[sampled])


def _group_codes(data: pd.DataFrame, columns: Sequence[str], rows: NDArray) -> NDArray:
    """``group_codes`` of these rows. Labels come in long runs, so only the first row of each run is looked up."""
    if not columns or not len(rows):
        return np.zeros(len(rows), np.int64)
    labels = [_comparable(series(data, name))[rows] for name in columns]
    runs = np.flatnonzero(starts_of(*labels))
    return np.repeat(group_codes(data.take(rows[runs]), columns), np.diff(runs, append=len(rows)))


def _comparable(labels: pd.Series) -> NDArray:
    """Numbers that are equal where the labels are."""
    values = labels.to_numpy()
    return values if values.dtype.kind in "fiub" else pd.factorize(labels)[0]


def _refuse_mixed(table: Table, profile: NDArray, sampled: NDArray, time: NDArray) -> None:
    """A profile that mixes periods, subjects or compartments would have an area with no meaning."""
    order = np.argsort(profile, kind="stable")
    rows = np.flatnonzero(sampled)[order]
    continues = ~starts_of(profile[order])
    wrong = np.zeros(len(time), bool)
    wrong[rows] = continues & (np.diff(time[rows], prepend=0) < 0)
    remedy = 'Sort by time; or split with by="OCC", or name the subjects with columns={"ID": ...}.'
    table.refuse(wrong, "The time goes back within a profile", remedy)
    if "CMT" in table.roles:
        wrong[rows] = continues & starts_of(label_kinds(table.data, table.roles["CMT"], rows))
        table.refuse(wrong, "A profile has samples from different compartments", 'Split it with by="CMT".')
