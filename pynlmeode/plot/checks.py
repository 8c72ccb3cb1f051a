"""Figures of the checks by simulation."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pynlmeode.data.columns import find_column
from pynlmeode.model.distributions import Levelled
from pynlmeode.model.labels import describe, describe_exposure, describe_response
from pynlmeode.model.language.expression import label
from pynlmeode.model.model import Model
from pynlmeode.plot import marks, style
from pynlmeode.plot.survival import draw_survival, survival_panels
from pynlmeode.studies.checks import summaries
from pynlmeode.studies.checks.discrepancies import with_discrepancies
from pynlmeode.studies.checks.discrete import has_levels
from pynlmeode.studies.checks.replication import Replication
from pynlmeode.studies.checks.visual import SIDES, VisualCheck, visual_checks
from pynlmeode.studies.observed import split
from pynlmeode.studies.sources import Source, model_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MOST_LEVELS_ACROSS = 6
# A percentile is drawn if a bin should have this many values beyond it: the 5th needs 10 in all, and the median one.
LEAST_BEYOND_PERCENTILE = 0.5
_ZEROS = "P(0)"
_SHARES = {"below": "Below limit", "above": "Above limit", _ZEROS: "Zeros"}


def vpc(
    source: Source,
    data: pd.DataFrame | None = None,
    *,
    n: int = 500,
    by: str | Sequence[str] | None = None,
    x: str | None = None,
    bins: int | ArrayLike | None = None,
    prediction_corrected: bool | str = False,
    quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    level: float = 0.95,
    seed: Any = 0,
    log: bool | str = False,
    endpoint: Any = None,
    points: bool = True,
) -> Figure:
    """The visual predictive check of ``pn.vpc``: observed percentiles as lines, and their simulated ranges as bands.

    There is a panel for each endpoint and stratum, over one of the share of censored values if any can be.
    A response with levels has a panel for the proportion of each; a count has its share of zeros below.
    A Hazard has a panel for each Kaplan-Meier curve.
    A line leaves out a percentile that lies among censored values, and a band stops where they begin.
    ``points=False`` hides the measurements. Prediction correction hides censored ones, having no value to scale.

    Parameters
    ----------
    source, data, n, by, x, bins, prediction_corrected, quantiles, level, seed
        As in ``pn.vpc``.
    log
        ``True`` or ``"y"``, ``"x"`` or ``"xy"``: the axes to make logarithmic.
    endpoint
        One endpoint's key, or a list of them. By default, all.
    points
        Show the measurements.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` is ``pn.vpc``'s. It also has the outer percentiles of bins that are too small to have them drawn.

    Examples
    --------
    >>> pn.plot.vpc(fit, n=50).table["statistic"].unique().tolist()
    ['5%', '50%', '95%']
    """
    check, survival = visual_checks(source, data, n, seed, by, x, bins, prediction_corrected, quantiles, level)
    curves = survival_panels(survival, endpoint)
    chosen = (check or survival).observed.endpoint_positions(endpoint)  # type: ignore[union-attr]
    if survival and (check is None or set(chosen) <= set(survival.observed.model.hazards)):
        events_of_stratum = len({curve.table["statistic"].iloc[0] for curve in curves})
        figure, axes = _vpc_panels(len(curves), events_of_stratum if events_of_stratum > 1 else len(curves), False)
        draw_survival(axes, curves, survival, level)
        return style.finish(figure, pd.concat([curve.table for curve in curves], ignore_index=True), axes)
    assert check is not None
    observed = check.observed
    stratum_columns = list(check.strata[0][0])
    strata = []  # each one's labels, measurements, and rows of the table
    for (keys, members), (_, rows) in zip(check.strata, split(check.table[stratum_columns]), strict=True):
        k = observed.endpoint[members[0]]
        table = check.table.iloc[rows]
        if k in chosen and has_levels(check.distributions[k]):
            strata += [(keys, members, one_level) for _, one_level in table.groupby("statistic", sort=False)]
        elif k in chosen:
            strata.append((keys, members, table))
    shown = pd.concat([table for _, _, table in strata])
    endpoints = [observed.endpoint[members[0]] for _, members, _ in strata]
    counted = any(check.distributions[k].discrete and not has_levels(check.distributions[k]) for k in endpoints)
    across = _panels_across(check, endpoints)
    if curves and across == 1:
        across += len(curves)
    figure, all_axes = _vpc_panels(len(strata) + len(curves), across, counted or shown["statistic"].isin(SIDES).any())
    axes = all_axes[: len(strata)]
    if survival and curves:
        draw_survival(all_axes[len(strata) :], curves, survival, level)
        shown = pd.concat([shown, *(curve.table for curve in curves)], ignore_index=True)
    style.share_by_endpoint(axes, endpoints, x=True)
    x_caption = marks.axis_name(observed, check.x)
    for ax, k, (keys, members, table) in zip(axes, endpoints, strata, strict=True):
        response = describe_response(observed.model, k)
        title = marks.caption(observed.model, keys)
        if has_levels(check.distributions[k]):
            _proportion(ax, table, level)
            style.label(ax, x_caption, f"{table['statistic'].iloc[0]} of {response.words}", title)
            continue
        if points:
            drawn = members[observed.censoring[members] == 0] if prediction_corrected else members
            along, values = check.along[drawn], check.values[drawn]
            marks.measurements(ax, along, values, observed.censoring[drawn], color=style.GREY, zorder=1.5)
        _percentiles(ax, check, table, level)
        if (means := table[table["statistic"] == "mean"]).size:
            _line_and_band(ax, means, True, "Observed mean", f"Simulated mean ({level:.0%} CI)", style.GREEN)
        is_corrected = prediction_corrected and not check.distributions[k].discrete
        y_caption = f"Prediction-corrected {response.caption}" if is_corrected else response.caption
        style.label(ax, x_caption, y_caption, title)
        if (shares := table[table["statistic"].isin([*SIDES, _ZEROS])]).size:
            _shares_panel(ax, shares, x_caption)
    for ax, k, (_, members, table) in zip(axes, endpoints, strata, strict=True):
        _mark_bins(ax, table)
        own_log = style.log_axes(log).replace("y", "") if has_levels(check.distributions[k]) else log
        marks.log_scale(ax, own_log or False, check.along[members], check.values[members])
    return style.finish(figure, shown, all_axes)


def _panels_across(check: VisualCheck, endpoints: list[int]) -> int:
    """A row of panels for each endpoint, if its strata fit in one; for one endpoint with levels, for each stratum.

    ``endpoints`` has each panel's.
    """
    distinct = set(endpoints)
    first = check.distributions[endpoints[0]]
    if len(distinct) == 1 and isinstance(first, Levelled) and len(first.levels) <= MOST_LEVELS_ACROSS:
        return len(first.levels)
    per_endpoint = len(endpoints) // len(distinct)
    is_even = len({endpoints.count(k) for k in distinct}) == 1
    return per_endpoint if is_even and 1 < per_endpoint <= 4 else min(len(endpoints), 4)


def _vpc_panels(count: int, across: int, with_shares: bool) -> tuple[Figure, list[Axes]]:
    width, height = (6.2, 4.0) if count == 1 else (3.7, 3.1)
    if with_shares:
        height += 0.8
    return style.panels(count, across, (width, height))


def _ordinal(quantile: float) -> str:
    """As in "5th" and "97.5th"."""
    percent = f"{100 * quantile:g}"
    is_regular = "." in percent or percent[-2:-1] == "1"
    return percent + ("th" if is_regular else {"1": "st", "2": "nd", "3": "rd"}.get(percent[-1], "th"))


def _percentiles(ax: Axes, check: VisualCheck, table: pd.DataFrame, level: float) -> None:
    """One stratum's percentiles. One that would only be a small bin's least or greatest value is left out."""
    outer = [_ordinal(quantile) for quantile in check.quantiles.values() if quantile != 0.5]
    outer_names = f"{''.join(outer)} percentile"
    if len(outer) > 1:
        outer_names = f"{', '.join(outer[:-1])} and {outer[-1]} percentiles"
    too_small: set[int] = set()
    for statistic, quantile in check.quantiles.items():
        rows = table[table["statistic"] == statistic]
        band = check.bands.loc[rows.index]
        band = band.where(rows[["lower", "median", "upper"]].notna().any(axis=1), axis=0)
        rows = rows.assign(lower=band["lower"], upper=band["upper"])
        is_too_few = np.round(rows["count"] * min(quantile, 1 - quantile), 9) < LEAST_BEYOND_PERCENTILE
        rows.loc[is_too_few, ["observed", "lower", "upper"]] = np.nan
        too_small.update(rows["bin"][is_too_few])
        what = "median" if quantile == 0.5 else outer_names
        _line_and_band(ax, rows, quantile == 0.5, f"Observed {what}", f"Simulated {what} ({level:.0%} CI)")
    if too_small:
        style.remark(ax, f"Too few values for outer percentiles\nin {len(too_small)} of {table['bin'].nunique()} bins")


def _mark_bins(ax: Axes, table: pd.DataFrame) -> None:
    """Along the top of a panel, a bar from each bin's first value to its last."""
    bins = table.drop_duplicates("bin")
    ends = np.c_[bins["x_min"], bins["x_max"], np.full(len(bins), np.nan)].ravel()
    look = style.varied(style.GUIDE, linewidth=1.5, marker="|", markersize=5, markeredgewidth=0.8, clip_on=False)
    ax.plot(ends, np.full(len(ends), 0.99), transform=ax.get_xaxis_transform(), label="Bins", **look)


def _proportion(ax: Axes, rows: pd.DataFrame, level: float) -> None:
    """The proportion of one level."""
    from matplotlib.ticker import PercentFormatter

    _line_and_band(ax, rows, True, "Observed proportion", f"Simulated proportion ({level:.0%} CI)", style.GREEN)
    ax.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    ax.update_datalim([(rows["x"].iloc[0], 0)])


def _line_and_band(
    ax: Axes, rows: pd.DataFrame, central: bool, line: str = "", band: str = "", colour: str | None = None
) -> None:
    """One statistic's observed values and simulated range, by bin. ``line`` and ``band`` name them in the legend."""
    colour = colour or (style.RED if central else style.BLUE)
    ax.fill_between(rows["x"], rows["lower"], rows["upper"], label=band, **style.varied(style.BAND, color=colour))
    has_band = rows["lower"].notna()
    alone = rows[has_band & ~has_band.shift(1, fill_value=False) & ~has_band.shift(-1, fill_value=False)]
    if len(alone):  # a band needs two bins to have any width
        ax.vlines(alone["x"], alone["lower"], alone["upper"], color=colour, linewidth=8, alpha=0.25)
    look = {"linestyle": "-" if central else "--", "marker": "o", "markersize": 2.5, "color": colour}
    ax.plot(rows["x"], rows["observed"], label=line, **style.varied(style.CURVE, **look))


def _shares_panel(ax: Axes, table: pd.DataFrame, x: str) -> None:
    """The shares of censored values, or of a count's zeros, in the lower quarter of the panel's place."""
    from matplotlib.ticker import PercentFormatter

    place = ax.get_subplotspec()
    assert place is not None
    parts = place.subgridspec(2, 1, height_ratios=(3, 1), hspace=0)
    ax.set_subplotspec(parts[0])
    under = ax.figure.add_subplot(parts[1], sharex=ax, axes_class=type(ax))
    style.tidy(under)
    for side, rows in table.groupby("statistic", sort=False):
        _line_and_band(under, rows, side != "above")
    under.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    under.set_ylim(-0.02, max(under.get_ylim()[1], 0.1))
    sides = table["statistic"].unique()
    style.label(under, x, _SHARES[sides[0]] if len(sides) == 1 else "Censored")
    ax.tick_params(labelbottom=False)
    ax.set_xlabel("")


def npde(
    source: Source,
    data: pd.DataFrame | None = None,
    *,
    n: int = 1000,
    seed: Any = 0,
    x: str | None = None,
    log: bool = False,
    endpoint: Any = None,
) -> Figure:
    """Each endpoint's ``pn.npde``: their normal quantiles and histogram, and against the time and the prediction.

    Parameters
    ----------
    source, data, n, seed
        As in ``pn.npde``.
    x
        A column in place of the time. ``"TAD"`` is the time after dose.
    log
        Put the predictions on a log axis.
    endpoint
        One endpoint's key, or a list of them. By default, all.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has a row for each observation.

    Examples
    --------
    >>> len(pn.plot.npde(fit, n=200).axes)
    4
    """
    replication = Replication(source, data, n, seed)
    observed = replication.observed
    chosen = observed.endpoint_positions(endpoint)
    along = observed.along(x)
    table = with_discrepancies(replication).iloc[observed.rows]
    expected = replication.simulator.assay.response(table["EPRED"].to_numpy())
    figure, axes = style.four_panels_each(len(chosen))
    for row, k in enumerate(chosen):
        quantiles, histogram, by_time, by_mean = axes[4 * row : 4 * row + 4]
        members = observed.endpoint == k
        z = table["NPDE"].to_numpy()[members]
        marks.normal_quantiles(quantiles, z)
        marks.normal_histogram(histogram, z)
        marks.about_zero(by_time, along[members], z)
        marks.about_zero(by_mean, expected[members], z, "x" if style.log_axes(log) else "")
        style.label(quantiles, "Standard normal quantile", "NPDE", marks.endpoint_caption(observed, k))
        style.label(histogram, "NPDE", "Density", f"Mean {z.mean():.2f}, variance {pd.Series(z).var():.2f}")
        style.label(by_time, marks.axis_name(observed, x), "NPDE")
        style.label(by_mean, describe_response(observed.model, k).with_unit("Expected value"), "NPDE")
    return style.finish(figure, table[np.isin(observed.endpoint, chosen)])


def predictive_check(source: Source, *arguments: Any, log: bool = False, **options: Any) -> Figure:
    """``pn.predictive_check``, with its arguments: each group's observed value on the range of its simulations.

    Parameters
    ----------
    source
        A fit, or a model with a value for every parameter.
    arguments, options
        Those of ``pn.predictive_check``.
    log
        Put the exposures on log axes.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` is ``pn.predictive_check``'s.

    Examples
    --------
    >>> len(pn.plot.predictive_check(fit, ["cmax", "auc"], n=50).axes)
    2
    """
    table = summaries.predictive_check(source, *arguments, **options)
    model = model_of(source)
    data = options.get("data")
    time = find_column(source.data if data is None and not isinstance(source, Model) else data, "TIME", model.columns)
    flat = table.reset_index()
    endpoint = [model.endpoint] if len(model.endpoints) > 1 else []
    groups = [name for name in table.index.names[:-1] if name not in endpoint]
    statistics = flat["statistic"].unique()
    parts = [(keys, name, flat.iloc[members]) for keys, members in split(flat[endpoint]) for name in statistics]
    figure, axes = style.panels(len(parts), len(statistics) if len(statistics) > 1 else None, (2.7, 2.5))
    band = f"Simulated, {options.get('level', 0.95):.0%} interval"
    for ax, (keys, name, rows) in zip(axes, parts, strict=True):
        rows = rows[rows["statistic"] == name]
        places = np.arange(len(rows))
        ax.bar(places, rows["upper"] - rows["lower"], 0.5, rows["lower"], label=band, **style.BAND)
        ax.hlines(rows["median"], places - 0.25, places + 0.25, label="Simulated median", **style.CURVE)
        ax.plot(places, rows["observed"], label="Observed", **style.varied(style.POINTS, markersize=6))
        ax.use_sticky_edges = False
        names = [", ".join(map(label, key)) or "All subjects" for key in rows[groups].to_numpy(object)]
        ax.set_xticks(places, list(map(style.text, names)))
        ax.set_xlim(-0.7, len(rows) - 0.3)
        key = label(keys[str(model.endpoint)]) if keys else model.endpoints[0].key
        exposure = describe_exposure(model, name, key, options.get("x") or time)
        x_caption = ", ".join(describe(model, group).caption for group in groups)
        y_caption = exposure.with_unit(f"{exposure.words}, {options.get('summary', 'median')}")
        style.label(ax, x_caption, y_caption, marks.caption(model, keys))
        style.scale(ax, bool(log) and name != "tmax")
    return style.finish(figure, table, axes)
