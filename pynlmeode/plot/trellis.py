"""Many small panels on shared scales, with ticks on the outside only, as R's lattice draws them.

Most of the time that matplotlib takes for such a page goes on making each panel's ticks, and on measuring them for its
automatic layout. Here the inner panels have none, and the margins are worked out once.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from pynlmeode.plot import style

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# In inches: a panel's width and height with its share of the gaps, on a page of few panels and of many.
FEW_PANELS = 4
LARGE_PANEL = (3.2, 2.6)
SMALL_PANEL = (1.75, 1.5)
SHARED_LABEL = 0.32  # the room for one line beside or under all the panels
TICK_LABELS_BELOW = 0.24
TITLE = 0.27
GAP = 0.12
MOST_TICKS = 5


class Trellis:
    """A ``figure`` with ``count`` panels, its ``axes``. All share the horizontal scale.

    They take turns among this many vertical ``scales``: with two, the odd panels share one and the even the other.
    """

    def __init__(self, count: int, columns: int, scales: int = 1) -> None:
        import matplotlib.pyplot as plt

        from pynlmeode.plot.quick_axes import QuickAxes

        style.refuse_too_many(count)
        self._columns = columns = min(columns, count)
        self._rows = math.ceil(count / columns)
        self._scales = scales
        width, height = LARGE_PANEL if count <= FEW_PANELS else SMALL_PANEL
        if scales > 1:
            width += 2 * SHARED_LABEL  # each panel has its own labels
        inches = (2 * SHARED_LABEL + width * columns, 2 * SHARED_LABEL + height * self._rows)
        self.figure = plt.figure(figsize=inches, layout="none")
        self._grid = self.figure.add_gridspec(self._rows, columns)
        self.axes: list[Axes] = []
        for k in range(count):
            shared = {"sharex": self.axes[0] if k else None, "sharey": self.axes[k % scales] if k >= scales else None}
            ax = self.figure.add_subplot(self._grid[k], axes_class=QuickAxes, **shared)
            style.tidy(ax)
            is_lowest = k + columns >= count
            has_own_scale = scales > 1 or k % columns == 0
            ax.xaxis.set_tick_params(which="both", bottom=is_lowest, labelbottom=is_lowest)
            ax.yaxis.set_tick_params(which="both", left=has_own_scale, labelleft=has_own_scale)
            self.axes.append(ax)

    def name(self, ax: Axes, title: str) -> None:
        """Give a panel its title. Stating its height spares matplotlib the search for one."""
        ax.set_title(style.text(title), fontsize=9, loc="left", y=1, pad=4)

    def scale(self, axes: Sequence[Axes], log: bool | str) -> None:
        """Choose the ticks of panels that share their scales, once all are drawn."""
        from matplotlib import ticker

        highest = max(axes, key=lambda ax: ax.dataLim.ymax)
        style.scale(highest, log)
        for axis in (highest.xaxis, highest.yaxis):
            if axis.get_scale() == "linear":
                axis.set_major_locator(ticker.MaxNLocator(MOST_TICKS, steps=[1, 2, 5, 10]))
                axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))  # an offset would run into the title
            else:
                axis.set_minor_locator(ticker.NullLocator())

    def packed(self) -> Figure:
        """The figure, with margins that fit its tick labels and its legend."""
        figure = self.figure
        width, height = figure.get_size_inches()
        boxes = [ax.yaxis.get_tightbbox() for ax in self.axes[: self._scales]]
        tick_labels = GAP + max(box.width if box else 0 for box in boxes) / figure.dpi
        legend = GAP + sum(one.get_window_extent().height for one in figure.legends) / figure.dpi
        left = SHARED_LABEL + tick_labels
        bottom = SHARED_LABEL + TICK_LABELS_BELOW
        top = legend + TITLE
        across = GAP + (tick_labels if self._scales > 1 else GAP)
        panel_width = (width - left - 2 * GAP - across * (self._columns - 1)) / self._columns
        panel_height = (height - top - bottom - TITLE * (self._rows - 1)) / self._rows
        self._grid.update(
            left=left / width,
            right=1 - 2 * GAP / width,
            bottom=bottom / height,
            top=1 - top / height,
            wspace=across / panel_width,
            hspace=TITLE / panel_height,
        )
        if words := figure.get_supylabel():  # by default it is a share of the width from the edge
            figure.supylabel(words, fontsize=10, x=GAP / 2 / width)
        return figure
