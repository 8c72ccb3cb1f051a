"""What all figures share: colours, a grid of panels, log axes, and the table of numbers.

Nothing here changes matplotlib's global settings.
"""

from __future__ import annotations

import math
import sys
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import pandas as pd

from pynlmeode.errors import ModelError

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

# Okabe and Ito's colours, which readers with any common colour blindness can tell apart.
COLOURS = BLUE, RED, GREEN, PINK, ORANGE, SKY = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9")
MARKERS = "osDPX*"  # one for each colour, so that they differ in print without colour too
INK, GREY = "#222222", "#888888"

POINTS: dict[str, Any] = {"linestyle": "none", "marker": "o", "markersize": 3, "markeredgewidth": 0, "color": INK}
CURVE: dict[str, Any] = {"linewidth": 1.4, "color": BLUE}
BAND: dict[str, Any] = {"linewidth": 0, "alpha": 0.25, "color": BLUE}
GUIDE: dict[str, Any] = {"linewidth": 0.8, "color": GREY, "zorder": 1}
MAX_PANELS = 100
MARGINS = (0.4, 0.5)  # inches around the panels, across and down
# A legend's entry is as wide as its mark and its characters, in inches.
LEGEND_MARK = 0.55
LEGEND_CHARACTER = 0.06
LABEL_CHARACTER = 0.06  # inches, in an axis's label


def varied(look: dict[str, Any], **changes: Any) -> dict[str, Any]:
    """One of the looks above, with some of matplotlib's properties changed."""
    return look | changes


def text(value: Any) -> str:
    """A user's label, safe from being read as mathematics."""
    return str(value).replace("$", r"\$")


def wrapped(value: Any, inches: float) -> str:
    """A user's label as ``text``, in lines of about this length."""
    width = max(int(inches / LABEL_CHARACTER), 1)
    return text(textwrap.fill(str(value), width, break_long_words=False, break_on_hyphens=False))


def panels(
    count: int, columns: int | None = None, size: tuple[float, float] = (3.2, 2.6), **sharing: Any
) -> tuple[Figure, list[Axes]]:
    """A figure with ``count`` styled panels, each of ``size`` inches. ``sharing`` is ``sharex`` or ``sharey``."""
    import matplotlib.pyplot as plt

    from pynlmeode.plot.quick_axes import QuickAxes

    refuse_too_many(count)
    if not columns:
        columns = count if count < 4 else math.ceil(math.sqrt(count))
    columns = min(columns, count)
    rows = math.ceil(count / columns)
    inches = (MARGINS[0] + size[0] * columns, MARGINS[1] + size[1] * rows)
    figure = plt.figure(figsize=inches, layout="constrained")
    grid = figure.subplots(rows, columns, squeeze=False, subplot_kw={"axes_class": QuickAxes}, **sharing)
    axes = list(grid.flat)
    for k, ax in enumerate(axes):
        if k >= count:
            ax.remove()
            axes[k - columns].tick_params(labelbottom=True)
        tidy(ax)
    return figure, axes[:count]


def four_panels_each(endpoints: int) -> tuple[Figure, list[Axes]]:
    """A figure with four panels for each of so many endpoints: two by two for one, and otherwise a row for each."""
    if endpoints == 1:
        return panels(4, 2, (3.1, 2.8))
    return panels(4 * endpoints, 4, (2.6, 2.5))


def refuse_too_many(count: int) -> None:
    if not 0 < count <= MAX_PANELS:
        raise ModelError(f"A figure takes from 1 to {MAX_PANELS} panels, and this needs {count}. Choose what to show.")


def tidy(ax: Axes) -> None:
    """Give a panel the shared look: two spines and small type."""
    ax.spines[["top", "right"]].set_visible(False)
    ax.tick_params(which="both", labelsize=8)
    for item in (ax.xaxis.label, ax.yaxis.label, ax.xaxis.offsetText, ax.yaxis.offsetText):
        item.set_fontsize(9)


def label(ax: Axes, x: Any = None, y: Any = None, title: Any = None) -> None:
    """Name a panel and its axes, in plain text."""
    width = ax.bbox.width / ax.figure.dpi
    height = ax.bbox.height / ax.figure.dpi
    if x is not None:
        ax.set_xlabel(wrapped(x, width))
    if y is not None:
        ax.set_ylabel(wrapped(y, height))
    if title is not None:
        ax.set_title(text(title), fontsize=9, loc="left")


def remark(ax: Axes, words: str) -> None:
    """Say above a panel, in small type, what it does not show. This adds to any earlier remark."""
    lines = [*ax.get_title("right").splitlines(), text(words)]
    ax.set_title("\n".join(lines), loc="right", fontsize=7, color=GREY)


def log_axes(log: bool | str) -> str:
    """The axes that ``log`` names: ``True`` means ``"y"``."""
    if log not in (False, None, True, "", "x", "y", "xy"):
        raise ModelError(f'log must be True, False, "x", "y" or "xy"; not {log!r}.')
    if log is True:
        return "y"
    return log or ""


def scale(ax: Axes, log: bool | str) -> None:
    """Make axes logarithmic, with plain numbers on them. Call it after drawing."""
    from matplotlib import ticker

    for name in log_axes(log):
        if getattr(ax.dataLim, f"{name}max") <= 0:
            continue
        ax.set(**{f"{name}scale": "log"})
        axis = getattr(ax, f"{name}axis")
        low, high = sorted(axis.get_view_interval())
        # The narrower the range, the more ticks it needs beside the powers of ten.
        if high < 5 * low:
            axis.set_major_locator(ticker.MaxNLocator(5, steps=[1, 2, 5, 10]))
        elif high < 40 * low:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5), numticks=10))
        elif high < 500 * low:
            axis.set_major_locator(ticker.LogLocator(subs=(1, 3), numticks=10))
        axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
        axis.set_minor_formatter(ticker.NullFormatter())


def finish(figure: Figure, table: pd.DataFrame, legend: Sequence[Axes] = ()) -> Figure:
    """Attach the numbers as ``figure.table``, and put one legend for these panels above them all."""
    entries: dict[str, Any] = {}
    for ax in legend:
        handles, names = ax.get_legend_handles_labels()
        entries.update(zip(names, handles, strict=True))
    if entries:
        entry_width = LEGEND_MARK + LEGEND_CHARACTER * max(map(len, entries))
        most_across = max(int(figure.get_figwidth() / entry_width), 1)
        lines = math.ceil(len(entries) / most_across)
        across = math.ceil(len(entries) / lines)
        figure.legend(entries.values(), entries, loc="outside upper center", ncols=across, frameon=False, fontsize=8)
    figure.table = table  # type: ignore[attr-defined]
    if "matplotlib_inline" in sys.modules and "inline" in sys.modules["matplotlib"].get_backend():
        sys.modules["matplotlib.pyplot"].close(figure)  # or a notebook would show the returned figure twice
    return figure


def share_by_endpoint(axes: Sequence[Axes], endpoints: Sequence[int], x: bool = False) -> None:
    """Give the panels of each endpoint one vertical axis, and with ``x`` one horizontal axis too."""
    first_panels: dict[int, Axes] = {}
    for ax, endpoint in zip(axes, endpoints, strict=True):
        first = first_panels.setdefault(endpoint, ax)
        if first is not ax:
            ax.sharey(first)
            if x:
                ax.sharex(first)
