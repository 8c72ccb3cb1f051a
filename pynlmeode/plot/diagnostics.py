"""Goodness of fit: predictions and residuals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.labels import Description, describe_response
from pynlmeode.plot import marks, style
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.assay import Assay
from pynlmeode.studies.observed import Observed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MEAN_ABSOLUTE_NORMAL = (2 / np.pi) ** 0.5  # E|z| for a standard normal z


def _residual_table(fit: Fit, observed: Observed) -> pd.DataFrame:
    """A row for each observation, with predictions on the response's scale."""
    fitted = fit.table().iloc[observed.rows]
    assay = Assay(fit.scaled_problem, observed.rows)
    table = observed.labels(observed.observations.grouping).assign(
        observed=observed.raw,
        censoring=observed.censoring,
        PRED=assay.response(fitted["PRED"].to_numpy()),
        IPRED=assay.response(fitted["IPRED"].to_numpy()),
        IWRES=fitted["IWRES"].to_numpy(),
        CWRES=fitted["CWRES"].to_numpy(),
    )
    if any(endpoint.arguments for endpoint in fit.model.endpoints):
        table["QRES"] = fitted["QRES"].to_numpy()
    return table.set_axis(fitted.index)


def _usual_residuals(fit: Fit, k: int) -> list[str]:
    """The residuals of an endpoint that should be standard normal. The first is the one to show, if only one is."""
    distribution = fit.model.endpoints[k].distribution
    if not distribution.has_cdf:
        raise ModelError(f"A {distribution.name} response has no residuals to show. Choose another with endpoint=.")
    return ["CWRES", "IWRES"] if fit.model.endpoints[k].is_normal else ["QRES"]


def _uncensored(table: pd.DataFrame, observed: Observed, k: int) -> pd.DataFrame:
    return table[(observed.endpoint == k) & (observed.censoring == 0)]


def _title(observed: Observed, k: int) -> str:
    censored = np.count_nonzero(observed.censoring[observed.endpoint == k])
    return marks.joined(marks.endpoint_caption(observed, k), f"{censored} censored left out" if censored else "")


def _time_or_row(observed: Observed, x: str | None) -> tuple[NDArray, str]:
    """What to plot residuals along, and its caption. Data with nothing like a time still has the order of its rows."""
    try:
        return observed.along(x), marks.axis_name(observed, x)
    except DataError:
        if x is not None:
            raise
        return observed.rows + 1.0, "Row of the data"


def _observed_caption(response: Description) -> str:
    return response.with_unit(f"{response.label}, observed" if response.label else f"Observed {response.name}")


def goodness_of_fit(fit: Fit, *, x: str | None = None, log: bool = False, endpoint: Any = None) -> Figure:
    """For each endpoint: measurements against PRED and IPRED, and CWRES against PRED and the time, with trends.

    A response that is not normal has its quantile residuals, QRES, in place of CWRES. A Hazard is left out. Data with
    no time has its residuals in the order of its rows.

    Parameters
    ----------
    fit
        The result of ``pn.fit``, or of one of R's calls.
    x
        A column in place of the time. ``"TAD"`` is the time after dose.
    log
        Put measurements and predictions on log axes.
    endpoint
        One endpoint's key, or a list of them. By default, all.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has a row for each observation.

    Examples
    --------
    >>> pn.plot.goodness_of_fit(fit).axes[3].get_ylabel()
    'CWRES'
    """
    observed = marks.observed_in(fit)
    logarithmic = bool(style.log_axes(log))
    both_axes = "xy" if logarithmic else ""
    along, x_caption = _time_or_row(observed, x)
    table = _residual_table(fit, observed).assign(x=along)
    chosen = [k for k in observed.endpoint_positions(endpoint) if k not in fit.model.hazards]
    if not chosen:
        raise ModelError("A Hazard's events cannot be plotted against predictions. Use pn.plot.vpc or pn.plot.qq.")
    figure, axes = style.four_panels_each(len(chosen))
    for row, k in enumerate(chosen):
        population, individual, by_prediction, by_time = axes[4 * row : 4 * row + 4]
        residual = _usual_residuals(fit, k)[0]
        response = describe_response(fit.model, k)
        rows = _uncensored(table, observed, k)
        values = {name: column.to_numpy() for name, column in rows.items()}
        pooled = rows[["observed", "PRED", "IPRED"]].to_numpy().ravel()
        pooled = pooled[pooled > (0 if logarithmic else -np.inf)]
        identity = [pooled.min(), pooled.max()] if len(pooled) else []
        for ax, name, words in ((population, "PRED", "Population"), (individual, "IPRED", "Individual")):
            ax.plot(identity, identity, **style.GUIDE)
            marks.dots(ax, values[name], values["observed"])
            marks.trend(ax, values[name], values["observed"], both_axes)
            marks.log_scale(ax, both_axes, values[name], values["observed"])
            style.label(ax, response.with_unit(f"{words} prediction"), _observed_caption(response))
            marks.name_levels(ax, fit.problem.parameters.distributions[k])
        marks.about_zero(by_prediction, values["PRED"], values[residual], "x" if logarithmic else "")
        marks.about_zero(by_time, values["x"], values[residual])
        style.label(population, title=_title(observed, k))
        style.label(by_prediction, response.with_unit("Population prediction"), residual)
        style.label(by_time, x_caption, residual)
    return style.finish(figure, table[np.isin(observed.endpoint, chosen)])


def iwres(fit: Fit, *, x: str | None = None, log: bool = False, endpoint: Any = None) -> Figure:
    """|IWRES| against IPRED, which checks the error model, and IWRES against the time.

    If the error model is right, the trend of |IWRES| is flat. If it rises, the residual SD should grow faster with the
    prediction; if it falls, more slowly. Shrinkage lowers the whole trend from its ideal of 0.8, the dotted line.

    Parameters
    ----------
    fit : Fit
    x : str, optional
        A column in place of the time. ``"TAD"`` is the time after dose.
    log : bool
        Put the predictions on a log axis.
    endpoint : optional
        One endpoint's key, or a list of them. By default, each that has IWRES.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has a row for each observation.

    Examples
    --------
    >>> figure = pn.plot.iwres(fit)
    >>> figure.axes[0].get_ylabel()
    '|IWRES|'
    """
    observed = marks.observed_in(fit)
    along, x_caption = _time_or_row(observed, x)
    table = _residual_table(fit, observed).assign(x=along)
    has_iwres = table["IWRES"].notna().to_numpy()
    chosen = [k for k in observed.endpoint_positions(endpoint) if has_iwres[observed.endpoint == k].any()]
    if not chosen:
        raise ModelError("This response has no IWRES. Use pn.plot.qq or pn.plot.vpc.")
    figure, axes = style.panels(2 * len(chosen), 2, (3.1, 2.6))
    log_x = "x" if style.log_axes(log) else ""
    for k, by_prediction, by_time in zip(chosen, axes[::2], axes[1::2], strict=True):
        rows = _uncensored(table, observed, k)
        prediction = rows["IPRED"].to_numpy()
        residual = rows["IWRES"].to_numpy()
        by_prediction.axhline(MEAN_ABSOLUTE_NORMAL, linestyle=":", **style.GUIDE)
        marks.dots(by_prediction, prediction, np.abs(residual))
        marks.trend(by_prediction, prediction, np.abs(residual), log_x)
        marks.log_scale(by_prediction, log_x, prediction, residual)
        by_prediction.set_ylim(bottom=0)
        marks.about_zero(by_time, rows["x"].to_numpy(), residual)
        prediction_caption = describe_response(fit.model, k).with_unit("Individual prediction")
        style.label(by_prediction, prediction_caption, "|IWRES|", _title(observed, k))
        style.label(by_time, x_caption, "IWRES")
    return style.finish(figure, table[np.isin(observed.endpoint, chosen)])


def qq(fit: Fit, residuals: str | Sequence[str] | None = None, *, endpoint: Any = None) -> Figure:
    """Each endpoint's residuals against the standard normal's quantiles, in a pointwise 95% band.

    Parameters
    ----------
    fit
        The result of ``pn.fit``, or of one of R's calls.
    residuals
        Among ``"CWRES"``, ``"IWRES"`` and ``"QRES"``. By default a normal response has the first two, and any other has
        QRES.
    endpoint
        One endpoint's key, or a list of them. By default, all.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has each residual and its quantile.

    Examples
    --------
    >>> [ax.get_ylabel() for ax in pn.plot.qq(fit).axes]
    ['CWRES', 'IWRES']
    """
    observed = marks.observed_in(fit)
    kinds = [name.upper() for name in column_names(residuals)]
    if residuals is not None and not (kinds and set(kinds) <= {"CWRES", "IWRES", "QRES"}):
        raise ModelError(
            f'residuals must be among "CWRES", "IWRES" and "QRES", not {residuals!r}. plot.npde shows NPDE.'
        )
    table = _residual_table(fit, observed)
    if "QRES" in kinds and "QRES" not in table.columns:
        by_row = pd.Series(fit.residuals(kind="quantile").to_numpy(), np.sort(observed.rows))
        table["QRES"] = by_row[observed.rows].to_numpy()
    label_columns = observed.labels(observed.observations.grouping).columns
    shown = []  # each panel's endpoint and residual
    for k in observed.endpoint_positions(endpoint):
        usual = _usual_residuals(fit, k)
        if "CWRES" in kinds and "CWRES" not in usual:
            name = fit.model.endpoints[k].distribution.name
            raise ModelError(f'A {name} response has no CWRES. Use "QRES", or choose another with endpoint=.')
        shown += [(k, kind) for kind in kinds or usual]
    across = len(kinds or _usual_residuals(fit, shown[0][0]))
    figure, axes = style.panels(len(shown), across if across > 1 else None, (3.0, 2.8))
    tables = []
    for ax, (k, kind) in zip(axes, shown, strict=True):
        rows = _uncensored(table, observed, k)
        values = rows[kind].to_numpy()
        expected = marks.normal_quantiles(ax, values)
        style.label(ax, "Standard normal quantile", kind, _title(observed, k))
        tables.append(rows[label_columns].assign(residual=kind, value=values, quantile=expected))
    return style.finish(figure, pd.concat(tables))


def acf(fit: Fit, max_lag: int | None = None, kind: str = "normalized", *, endpoint: Any = None) -> Figure:
    """Each endpoint's residual autocorrelation within subjects, by lag in samples, with 95% limits for none.

    Parameters
    ----------
    fit
        The result of ``pn.fit``, or of one of R's calls.
    max_lag
        The longest lag.
    kind
        ``"normalized"`` residuals are free of any correlation that the model has; ``"pearson"`` ones are not.
    endpoint
        One endpoint's key, or a list of them. By default, all.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has a row for each endpoint and lag.

    Examples
    --------
    >>> pn.plot.acf(fit, 3).table["lag"].tolist()
    [0, 1, 2, 3]
    """
    from matplotlib.ticker import MaxNLocator

    observed = marks.observed_in(fit)
    chosen = observed.endpoint_positions(endpoint)
    tables = []
    figure, axes = style.panels(len(chosen), size=(3.6, 2.6), sharey=True)
    for ax, k in zip(axes, chosen, strict=True):
        table = fit.acf(max_lag, kind, fit.model.endpoints[k].key)
        table = table[table["pairs"] > 0].reset_index()
        table["limit"] = marks.Z_95 / np.sqrt(table["pairs"])
        ax.fill_between(table["lag"], -table["limit"], table["limit"], **style.BAND)
        ax.axhline(0, **style.GUIDE)
        ax.vlines(table["lag"], 0, table["acf"], color=style.INK, linewidth=1.2)
        ax.plot(table["lag"], table["acf"], **style.varied(style.POINTS, markersize=4.5))
        ax.xaxis.set_major_locator(MaxNLocator(integer=True))
        style.label(ax, "Lag", f"Autocorrelation, {kind} residuals", marks.endpoint_caption(observed, k))
        if len(fit.model.endpoints) > 1:
            table.insert(0, fit.model.endpoint, fit.model.endpoints[k].key)
        tables.append(table)
    return style.finish(figure, pd.concat(tables, ignore_index=True))
