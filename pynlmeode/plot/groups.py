"""Separate fits to each group, side by side."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from pynlmeode.errors import ModelError
from pynlmeode.interface.nlme.separate_fits import NlsList
from pynlmeode.plot import style

if TYPE_CHECKING:
    from matplotlib.figure import Figure

PANEL_WIDTH = 2.4  # inches
ROW_HEIGHT = 0.18  # inches for each group
MOST_LABELS = 60  # with more groups, the figure grows no taller and only some are named


def intervals(fits: NlsList, level: float = 0.95, pool: bool | None = None) -> Figure:
    """Each group's estimate and confidence interval, with a panel for each parameter of an ``nls_list``.

    A parameter whose intervals do not overlap needs a random effect.

    Parameters
    ----------
    fits
        The result of ``pn.nls_list``.
    level
        The intervals' coverage.
    pool
        Whether standard errors use the residual SD pooled over the groups. By default, as ``nls_list`` was told.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` is ``fits.intervals()``.

    Examples
    --------
    >>> len(pn.plot.intervals(separate).axes)
    3
    """
    if not isinstance(fits, NlsList):
        raise ModelError(f"This figure takes the result of pn.nls_list, not {type(fits).__name__}.")
    table = fits.intervals(level, pool)
    groups = fits.params.index
    names = fits.params.columns
    places = np.arange(len(groups))
    height = 1 + ROW_HEIGHT * min(len(groups), MOST_LABELS)
    figure, axes = style.panels(len(names), columns=4, size=(PANEL_WIDTH, height), sharey=True)
    for ax, name in zip(axes, names, strict=True):
        own = table.loc[name]
        ax.hlines(places, own["lower"], own["upper"], **style.CURVE)
        ax.plot(own["estimate"], places, **style.POINTS)
        style.label(ax, title=name)
    named = places[:: int(np.ceil(len(groups) / MOST_LABELS))]
    labels = ["/".join(map(str, group)) if isinstance(group, tuple) else group for group in groups[named]]
    axes[0].set_yticks(named, [style.text(text) for text in labels])
    axes[0].set_ylim(len(groups) - 0.5, -0.5)
    style.label(axes[0], y="/".join(fits.groups))
    return style.finish(figure, table)
