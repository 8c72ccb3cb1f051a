"""The forest plot of covariate effects."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pynlmeode.model.labels import Description, describe, describe_exposure, describe_response
from pynlmeode.model.language.expression import label
from pynlmeode.model.language.formula import LINEAR_PREDICTOR
from pynlmeode.model.model import Model
from pynlmeode.plot import marks, style
from pynlmeode.results.fit import Fit
from pynlmeode.results.summary import number
from pynlmeode.studies.covariate_effects import Regimen, effects_on_exposure, effects_on_parameters

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In inches: the width, the height of a row, and what a panel needs beside its rows.
WIDTH = 6.6
ROW = 0.26
PANEL_ROOM = 0.75


def forest(
    fit: Fit,
    quantities: str | Sequence[str] | Mapping[str, str] | None = None,
    covariates: str | Sequence[str] | Mapping[str, Any] | None = None,
    *,
    reference: Mapping[str, Any] | None = None,
    regimen: Regimen | None = None,
    relative: bool = True,
    uncertainty: Any = None,
    level: float = 0.95,
    band: tuple[float, float] | None = (0.8, 1.25),
    n: int = 1000,
    seed: Any = 0,
) -> Figure:
    """How a parameter or an exposure changes as each covariate in turn leaves its reference value.

    Each row is the ratio to the reference subject, with its confidence interval. The subjects have no random effects,
    so an interval shows how well the effect is known, and not how much patients vary.

    Parameters
    ----------
    fit : Fit
    quantities : str, list or dict, optional
        Parameters, or expressions as in ``Fit.derived``; by default, all that have covariates. With a ``regimen``,
        statistics of ``pn.exposure``; by default ``"auc"`` and ``"cmax"``.
    covariates : str, list or dict, optional
        The covariates to vary, or a dict of their values, as ``{"WT": [50, 100]}``. By default a number is shown at
        its 5th and 95th percentiles among the subjects, and a factor at each of its other levels.
    reference : dict, optional
        The reference subject's covariates. By default, the medians and the commonest levels.
    regimen : DataFrame or function, optional
        One subject's doses and sampling times, from ``pn.regimen``. Exposure comes from those times alone, so sample
        finely. For a dose that depends on a covariate, give a function from a table of subjects to their records.
    relative : bool
        False shows the quantities themselves. So does a linear model, and any quantity that is not positive.
    uncertainty : optional
        The result of ``pn.bootstrap`` or ``pn.sir``, or a DataFrame of draws. By default, the fit's covariance.
    level : float
        The intervals' coverage.
    band : pair of float, or None
        The range of ratios to shade.
    n, seed : int
        With a ``regimen``, the number of parameter draws, and their seed.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has ``quantity covariate value reference estimate lower upper``; whether those are ``relative``;
        and ``at_reference``, the quantity in the reference subject.

    Examples
    --------
    >>> by_weight = pn.refit(fit, fixed="V ~ offset(log(Wt / 70))")
    >>> figure = pn.plot.forest(by_weight, "V", {"Wt": [35, 105]}, reference={"Wt": 70})
    >>> figure.table["estimate"].round(2).tolist()
    [0.5, 1.5]
    """
    observed = marks.observed_in(fit)
    model = fit.model
    choices = (quantities, covariates, reference, relative, uncertainty, level)
    if regimen is None:
        table, scenarios = effects_on_parameters(fit, *choices)
    else:
        table, scenarios = effects_on_exposure(fit, regimen, *choices, n, seed)
    parts = [
        rows for _, rows in table.groupby([name for name in ("endpoint", "quantity") if name in table], sort=False)
    ]
    size = (WIDTH, PANEL_ROOM + ROW * len(table) / len(parts))
    figure, axes = style.panels(len(parts), 1, size, height_ratios=[len(rows) + 0.4 for rows in parts])
    for ax, rows in zip(axes, parts, strict=True):
        name = rows["quantity"].iloc[0]
        if regimen is None:
            quantity = describe_response(model, 0) if name == LINEAR_PREDICTOR else describe(model, name)
        else:
            key = rows["endpoint"].iloc[0] if "endpoint" in rows else model.endpoints[0].key
            quantity = describe_exposure(model, name, key, observed.observations.events.roles.get("TIME"))
            if len(model.endpoints) > 1:
                quantity = quantity._replace(label=f"{quantity.label} of {model.endpoint} {key}")
        _rows(ax, model, rows, level)
        _scale(ax, rows, quantity, band)
    of_ratios = [ax for ax, rows in zip(axes, parts, strict=True) if rows["relative"].all()]
    for ax in of_ratios:
        if ax is not of_ratios[0]:
            ax.sharex(of_ratios[0])
    if of_ratios:
        _ratio_axis(of_ratios, table[table["relative"]], band)
    subject = ", ".join(_stating(model, name, value) for name, value in scenarios.reference.items())
    figure.supxlabel(style.wrapped(f"Reference subject: {subject}", WIDTH), fontsize=8)
    return style.finish(figure, table, axes)


def _stating(model: Model, covariate: str, value: Any) -> str:
    return describe(model, covariate).stating(
        f"{value:.4g}" if isinstance(value, float) and value % 1 else label(value)
    )


def _rows(ax: Axes, model: Model, rows: pd.DataFrame, level: float) -> None:
    """Each row's point and interval, between its name and its numbers."""
    places = np.arange(len(rows))
    ax.hlines(places, rows["lower"], rows["upper"], label=f"{100 * level:g}% confidence interval", **style.CURVE)
    ax.plot(rows["estimate"], places, label="Estimate", **style.varied(style.POINTS, markersize=5))
    names = [_stating(model, *change) for change in zip(rows["covariate"], rows["value"], strict=True)]
    ax.set_yticks(places, [style.wrapped(name, WIDTH / 3) for name in names])
    ax.set_ylim(len(rows) - 0.3, -0.7)
    ax.spines["left"].set_visible(False)
    ax.tick_params("y", length=0)
    for place, row in enumerate(rows.itertuples()):
        interval = "no interval" if np.isnan(row.lower) else f"{number(row.lower, 3)} to {number(row.upper, 3)}"
        words = f"{number(row.estimate, 3)} ({interval})"
        ax.text(1.02, place, words, transform=ax.get_yaxis_transform(), va="center", fontsize=8)


def _scale(ax: Axes, rows: pd.DataFrame, quantity: Description, band: tuple[float, float] | None) -> None:
    """The reference's line, and the words that say what is shown."""
    at_reference = rows["at_reference"].iloc[0]
    style.label(ax, title=f"{quantity.words}: {number(at_reference, 3)} {quantity.unit}".rstrip() + " at the reference")
    if not rows["relative"].all():
        ax.axvline(at_reference, **style.GUIDE)
        style.label(ax, quantity.caption)
        return
    ax.axvline(1, **style.GUIDE)
    if band:
        ax.axvspan(*band, label=f"{band[0]:g} to {band[1]:g}", **style.varied(style.BAND, color=style.GREY, alpha=0.15))


def _ratio_axis(axes: Sequence[Axes], rows: pd.DataFrame, band: tuple[float, float] | None) -> None:
    """One axis for all the ratios. It is logarithmic, so that a half and a double are equally far from 1."""
    shown = pd.Series([1, *(band or ()), *rows[["estimate", "lower", "upper"]].to_numpy().ravel()])
    if shown.min() > 0:
        axes[0].set_xlim(shown.min() / 1.1, shown.max() * 1.1)
        style.scale(axes[0], "x")
    style.label(axes[-1], "Ratio to the reference subject")
