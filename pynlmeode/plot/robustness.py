"""How firm the estimates are: their distribution by importance resampling, and each subject's influence on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import label
from pynlmeode.plot import marks, style
from pynlmeode.results.descriptions import descriptions
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import whole_number

if TYPE_CHECKING:
    from matplotlib.figure import Figure

    from pynlmeode.studies.importance_resampling import ImportanceResampling

SIR_BINS = 30
SIR_TAIL = 0.002  # of the draws, left out at each end of a histogram
_NOT_PARAMETERS = ["cook", "delta_ofv", "converged"]  # among the columns of ``pn.influence``


def sir(fit: Fit, result: ImportanceResampling, parameters: str | Sequence[str] | None = None) -> Figure:
    """A histogram of each parameter's draws from ``pn.sir``, under their 95% interval and the fit's own.

    Where the two differ, the likelihood is far from the shape that standard errors assume.

    Parameters
    ----------
    fit : Fit
    result : ImportanceResampling
        From ``pn.sir(fit)``.
    parameters : str or list of str, optional
        By default, all that were estimated.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` is ``result.intervals()``.

    Examples
    --------
    >>> len(pn.plot.sir(fit, pn.sir(fit, 100, seed=1), ["CL", "sd(CL)"]).axes)
    2
    """
    from pynlmeode.studies.importance_resampling import ImportanceResampling

    if not (isinstance(fit, Fit) and isinstance(result, ImportanceResampling)):
        raise ModelError("This figure takes a fit, and then what pn.sir gives for it.")
    draws = result.draws()
    table = result.intervals()
    estimates = fit.estimates
    if not table["estimate"].equals(estimates["estimate"]):
        raise ModelError("This result of pn.sir is of another fit. Give pn.sir(fit).")
    names = marks.chosen_parameters(list(draws.columns), parameters)
    described = descriptions(fit.problem.parameters)
    figure, axes = style.panels(len(names), size=(2.4, 1.8))
    for ax, name in zip(axes, names, strict=True):
        span = tuple(draws[name].quantile([SIR_TAIL, 1 - SIR_TAIL]))
        counts, edges = np.histogram(draws[name], SIR_BINS, span)
        ax.stairs(counts / counts.max(), edges, fill=True, **style.BAND)
        for height, source, colour, words in (
            (1.1, table, style.BLUE, "SIR"),
            (1.2, estimates, style.RED, "From the standard error"),
        ):
            points = source.loc[name, ["lower", "estimate", "upper"]]
            look = style.varied(style.CURVE, color=colour, marker="o", markevery=[1], markersize=3)
            ax.plot(points, [height] * 3, label=f"{words}, 95% interval", **look)
        ax.locator_params("x", nbins=4)
        ax.set_yticks([])
        ax.spines["left"].set_visible(False)
        style.label(ax, described[name].heading)
    return style.finish(figure, table, axes)


def influence(table: pd.DataFrame, named: int = 5) -> Figure:
    """Each subject's Cook's distance, and how far each estimate moves without that subject.

    A move of over one standard error, past a dotted line, means that the subject's records deserve a look.

    Parameters
    ----------
    table : DataFrame
        From ``pn.influence(fit)``.
    named : int
        How many of the most influential subjects to name, up to six.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` is the one given.

    Examples
    --------
    >>> pn.plot.influence(pn.influence(fit, refit=False)).axes[0].get_ylabel()
    "Cook's distance"
    """
    if not (isinstance(table, pd.DataFrame) and "cook" in table.columns):
        raise ModelError(f"This figure takes the table that pn.influence(fit) gives, not {type(table).__name__}.")
    changes = table.drop(columns=_NOT_PARAMETERS, errors="ignore").dropna(axis=1, how="all")
    height = max(2.6, 0.6 + 0.22 * changes.shape[1])
    figure, (by_subject, by_parameter) = style.panels(2, size=(3.6, height))
    cook = table["cook"].to_numpy(float)
    order = np.arange(1, len(table) + 1)
    by_subject.vlines(order, 0, cook, color=style.GREY, linewidth=0.8)
    marks.dots(by_subject, order, cook)
    places = np.arange(changes.shape[1])
    by_parameter.axvline(0, **style.GUIDE)
    for limit in (-1, 1):
        by_parameter.axvline(limit, linestyle=":", **style.GUIDE)
    marks.dots(by_parameter, changes.to_numpy(float).ravel(), np.tile(places, len(changes)), color=style.GREY)

    most = np.argsort(-cook)[: min(whole_number(named, "named", 0), len(style.COLOURS))]
    for row, colour, marker in zip(most, style.COLOURS, style.MARKERS, strict=False):
        look = style.varied(style.POINTS, color=colour, marker=marker, markersize=6)
        name = style.text(f"{table.index.name or 'Subject'} {label(table.index[row])}")
        by_subject.plot(order[row], cook[row], label=name, **look)
        by_parameter.plot(changes.iloc[row].to_numpy(float), places, **look)
    if failed := np.count_nonzero(table.get("converged", pd.Series(True)).eq(False)):
        style.remark(by_subject, f"{failed} not converged")
    by_subject.set_ylim(bottom=0)
    by_parameter.set_yticks(places, list(map(style.text, changes.columns)))
    by_parameter.invert_yaxis()
    style.label(by_subject, "Subjects, in order", "Cook's distance")
    style.label(by_parameter, "Change without the subject, in standard errors")
    return style.finish(figure, table, [by_subject])
