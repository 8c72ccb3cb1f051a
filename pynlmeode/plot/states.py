"""The states of a model with diffusion, with their uncertainty."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pynlmeode.model.labels import describe
from pynlmeode.plot import marks, style
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import quantile
from pynlmeode.results.prediction import Output, output_names

if TYPE_CHECKING:
    from matplotlib.figure import Figure

CURVE_POINTS = 200
MAX_LOG_MARGIN = 5  # near zero, a band on a log axis would otherwise flatten the curve


def states(
    fit: Fit,
    output: Output = None,
    subjects: Sequence[Any] | None = None,
    *,
    kind: str = "smoothed",
    interval: float = 0.95,
    log: bool | str = False,
) -> Figure:
    """The states of a model with diffusion, with their bands: a row for each state, and a column for each subject.

    Parameters
    ----------
    fit
        The result of ``pn.fit``, or of one of R's calls.
    output, kind
        As in ``Fit.states``.
    subjects
        Their labels, by default the first four.
    interval
        The band's probability.
    log
        ``True`` or ``"y"``, ``"x"`` or ``"xy"``: the axes to make logarithmic.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` is ``fit.states()``.

    Examples
    --------
    >>> noisy = model.update(equations=pk + "diffusion(central) = w", start={"w": 1})
    >>> len(pn.plot.states(pn.fit(noisy, data, max_iter=0), "cp", [1, 2]).axes)
    2
    """
    observed = marks.observed_in(fit)
    names = output_names(output) or list(fit.model.states)
    outermost = observed.observations.grouping[:1]
    time = observed.primary
    labels = marks.subject_labels(fit.data, outermost)
    shown = marks.chosen_subjects(labels, subjects)
    table = fit.states(kind, CURVE_POINTS, output, fit.data[labels.isin(shown).to_numpy()])
    figure, axes = style.panels(len(names) * len(shown), len(shown), (2.3, 1.9), sharex=True, sharey="row")
    for column, subject in enumerate(shown):
        periods = marks.periods(table[marks.subject_labels(table, outermost) == subject], time)
        for row, name in enumerate(names):
            ax = axes[row * len(shown) + column]
            for period in periods:
                margin = quantile(interval) * period[f"{name}_sd"]
                lower, upper = _band(period[name], margin, "y" in style.log_axes(log))
                ax.fill_between(period[time], lower, upper, **style.BAND)
                ax.plot(period[time], period[name], **style.CURVE)
            if column == 0:
                style.label(ax, y=describe(fit.model, name).caption)
            if row == 0:
                style.label(ax, title=marks.caption(fit.model, dict.fromkeys(outermost, subject)))
    for ax in axes:
        style.scale(ax, log)
    figure.supxlabel(style.text(marks.axis_name(observed)), fontsize=10)
    return style.finish(figure, table)


def _band(mean: pd.Series, margin: pd.Series, logarithmic: bool) -> tuple[pd.Series, pd.Series]:
    """mean +- margin; or on a log axis, by the delta method, mean exp(+- margin / mean)."""
    if not logarithmic:
        return mean - margin, mean + margin
    factor = np.exp((margin / mean.where(mean > 0)).clip(upper=MAX_LOG_MARGIN))
    return mean / factor, mean * factor
