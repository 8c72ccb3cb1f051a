"""The data by subject, before any fit or after it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import Table, find_columns, find_with_aliases, numeric
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.model import Model
from pynlmeode.plot import marks, style
from pynlmeode.problem.levels import sorted_levels
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.schedule import starts_of
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.observed import Observed, endpoint_labels

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def data(
    source: pd.DataFrame | Fit,
    model: Model | None = None,
    *,
    by: str | Sequence[str] | None = None,
    x: str | None = None,
    y: str | None = None,
    groups: str | None = None,
    log: bool | str = False,
    endpoint: Any = None,
) -> Figure:
    """Each subject's measurements joined by a line, in a panel for each endpoint and each value of ``by``.

    Parameters
    ----------
    source
        A fit, or a DataFrame.
    model
        For a DataFrame, the model that says which its columns are.
    by
        Columns whose values each get a panel. ``"ID"`` gives each subject one.
    x
        A column in place of the time. ``"TAD"`` is the time after dose.
    y, groups
        The response and the subject, if there is no fit or model and they lack their usual names.
    log
        ``True`` or ``"y"``, ``"x"`` or ``"xy"``: the axes to make logarithmic.
    endpoint
        One endpoint's key, or a list of them. By default, all.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has a row for each measurement.

    Examples
    --------
    >>> len(pn.plot.data(data).table)
    132
    """
    observed = _observed(source, model, x, y, groups)
    along = observed.along(x)
    chosen = observed.endpoint_positions(endpoint)
    by = column_names(by)
    strata = [(keys, members) for keys, members in observed.strata(by) if observed.endpoint[members[0]] in chosen]
    row_per_endpoint = len(chosen) > 1 and 1 < len(strata) / len(chosen) <= 5
    across = len(strata) // len(chosen) if row_per_endpoint else None
    figure, axes = style.panels(len(strata), across, (3.6, 2.8) if len(strata) < 5 else (2.3, 1.9), sharex=True)
    endpoints = [observed.endpoint[members[0]] for _, members in strata]
    style.share_by_endpoint(axes, endpoints)

    replicate = ["SIM"] if "SIM" in observed.data.columns else []
    table = observed.labels([*by, *observed.observations.grouping, *replicate])
    with_period = table.assign(**{"the period": _periods(observed)})
    line = with_period.groupby(list(with_period.columns), observed=True).ngroup().to_numpy()
    for ax, (keys, members) in zip(axes, strata, strict=True):
        members = members[np.lexsort([along[members], line[members]])]
        _lines(ax, along[members], observed.raw[members], line[members], "y" in style.log_axes(log))
        marks.measurements(ax, along[members], observed.raw[members], observed.censoring[members])
        style.label(ax, title=marks.caption(observed.model, keys))
    distributions = (
        source.problem.parameters.distributions if isinstance(source, Fit) else sorted_levels(observed.observations)
    )
    for ax, (_, members) in zip(axes, strata, strict=True):
        marks.log_scale(ax, log, along[members], observed.raw[members])
        marks.name_levels(ax, distributions[observed.endpoint[members[0]]])
    marks.name_shared_axes(axes, marks.axis_name(observed, x), observed.model, endpoints)
    table = table.assign(x=along, observed=observed.raw, censoring=observed.censoring)
    return style.finish(figure, table[np.isin(observed.endpoint, chosen)], axes)


def _periods(observed: Observed) -> NDArray:
    """A number for each measurement, which changes where a subject's line must break."""
    if observed.model.states:
        return observed.period
    events = observed.observations.events  # without states they have no resets, but the data may
    resets = Table(observed.data, (), events.roles).filled("EVID") >= 3
    return pd.Series(np.cumsum(resets[events.row]), events.row)[observed.rows].to_numpy()


def _lines(ax: Axes, x: NDArray, y: NDArray, line: NDArray, log_y: bool) -> None:
    """Join the points that have the same ``line``. They are drawn as one, with NaN between them."""
    breaks = np.flatnonzero(starts_of(line))
    if log_y:
        y = np.where(y > 0, y, np.nan)
    alpha = max(0.9 / len(breaks) ** 0.25, 0.1)
    look = style.varied(style.CURVE, linewidth=0.8, alpha=alpha, rasterized=len(x) > marks.MAX_VECTOR_POINTS)
    ax.plot(np.insert(x, breaks, np.nan), np.insert(y, breaks, np.nan), **look)


def _observed(
    source: pd.DataFrame | Fit, model: Model | None, x: str | None, y: str | None, groups: str | None
) -> Observed:
    if isinstance(source, Fit):
        return marks.observed_in(source)
    if not isinstance(source, pd.DataFrame) or not isinstance(model, Model | None):
        raise ModelError("plot.data takes a fit, or a DataFrame and perhaps its model.")
    if model is None:
        model, source = _without_a_model(source, x, y, groups)
    return Observed(Observations(model, source, fitting=False))


def _without_a_model(
    source: pd.DataFrame, x: str | None, y: str | None, groups: str | None
) -> tuple[Model, pd.DataFrame]:
    """A model that only names the columns, and the data without the zeros that stand in for a dose row's response."""
    roles = find_with_aliases(source, ["ID", "DV", "AMT", "EVID"], {})
    y = y or roles.get("DV")
    if not y:
        raise DataError("The data has no DV column. Say which is the response, with y=.")
    if "AMT" in roles and "EVID" not in roles:
        response = numeric(source, y)
        placeholder = (numeric(source, roles["AMT"]) > 0) & (response == 0)
        source = source.assign(**{y: np.where(placeholder, np.nan, response)})
    groups = groups or roles.get("ID")
    formula = f"`{y}` ~ 0"
    endpoint = _endpoint_column(source, y, groups)
    if endpoint:
        keys = sorted(source[endpoint].dropna().unique())
        model = Model(dict.fromkeys(keys, formula), endpoint=endpoint, groups=groups)
    else:
        model = Model(formula, groups=groups)
    if x == "TAD" and x not in source.columns and "AMT" in roles:  # only a model with a state reads the doses
        unused = dict.fromkeys(["CMT", "ADM", "TINF", "DUR"])
        model = model.update(equations="d/dt(`any dose`) = 0", columns=unused, same_row="observe_first")
    return model, source


def _endpoint_column(source: pd.DataFrame, y: str, groups: str | None) -> str | None:
    """The column that tells the measurements' endpoints apart: DVID by any name, or a CMT that a subject has two of."""
    table = Table(source, (), find_columns(source, ["EVID", "MDV", "CMT"], {}))
    samples = np.flatnonzero(~np.isnan(numeric(source, y)) & (table.filled("EVID") == 0) & (table.filled("MDV") == 0))
    time = source.get(find_columns(source, ["TIME"], {}).get("TIME"), source.index).to_numpy()
    grouping = [groups] if groups and groups in source.columns else []
    named = endpoint_labels(source, {}, grouping, samples, time)
    measured = source.iloc[samples]
    for name in named:
        if measured[name].nunique() > 1:
            return name
    if "CMT" in table.roles:
        subject = measured[groups] if grouping else np.zeros(len(samples))
        if measured[table.roles["CMT"]].groupby(subject).nunique().max() > 1:
            return table.roles["CMT"]
    return named[0] if named else None
