"""Each sequential approach as a directed graph, with its cut drawn as a valve (Lunn and others 2009)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.plot import style
from pynlmeode.studies.sequential.bayes import APPROACHES
from pynlmeode.studies.sequential.pair import approach_named

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

_NODES = {  # the symbol and its place; data is in the bottom row
    "population PK": (r"$\Theta$", 0, 2),
    "individual PK": (r"$\theta_i$", 0, 1),
    "PK data": ("$y_i$", 0, 0),
    "individual PK, again": (r"$\theta_i'$", 1, 1),
    "PK data, copied": ("$y_i$", 1, 0),
    "population PD": (r"$\Phi$", 2, 2),
    "individual PD": (r"$\phi_i$", 2, 1),
    "PD data": ("$z_i$", 2, 0),
}
_SHARED_EDGES = [
    ("population PK", "individual PK", False),
    ("individual PK", "PK data", False),
    ("population PD", "individual PD", False),
    ("individual PD", "PD data", False),
]
_SECOND_PK_EDGES = [("population PK", "individual PK, again", True), ("individual PK, again", "PD data", False)]
_APPROACH_EDGES = {  # from, to, and whether it is cut
    "SIM": [("individual PK", "PD data", False)],
    "PPP": _SECOND_PK_EDGES,
    "PPP&D": [*_SECOND_PK_EDGES, ("individual PK, again", "PK data, copied", False)],
    "IPP": [("individual PK", "PD data", True)],
    "SMI": [("individual PK", "PD data", True)],  # its valve leaks, and is drawn hollow
}
_KEY = (
    r"$\Theta$, $\Phi$: population PK and PD.   $\theta_i$, $\phi_i$: a subject's."
    "\n$y_i$, $z_i$: PK and PD data.   Red valve: the cut."
)


def _place(node: str) -> NDArray:
    return np.array(_NODES[node][1:], float)


def _draw_node(ax: Axes, node: str) -> None:
    """A parameter is a circle, and data a grey square."""
    from matplotlib.patches import Circle, Rectangle

    symbol, x, y = _NODES[node]
    if y == 0:
        ax.add_patch(Rectangle((x - 0.22, y - 0.22), 0.44, 0.44, edgecolor=style.INK, facecolor="#DDDDDD", zorder=2))
    else:
        ax.add_patch(Circle((x, y), 0.24, edgecolor=style.INK, facecolor="white", zorder=2))
    ax.text(x, y, symbol, ha="center", va="center", fontsize=11)


def _draw_edge(ax: Axes, source: str, target: str, cut: bool, leaks: bool) -> None:
    """An arrow. A cut is a diode on it: information flows the way it points, and back only if it ``leaks``."""
    start, end = _place(source), _place(target)
    along = (end - start) / np.linalg.norm(end - start)
    arrow = {"arrowstyle": "-|>", "color": style.INK, "shrinkA": 0, "shrinkB": 0, "linewidth": 1}
    ax.annotate("", tuple(end - 0.27 * along), tuple(start + 0.24 * along), arrowprops=arrow, zorder=1)
    if cut:
        tip = 0.5 * (start + end) + 0.03 * along
        base = tip - 0.2 * along
        across = 0.13 * np.array([-along[1], along[0]])
        inside = "white" if leaks else style.RED
        ax.fill(*np.transpose([tip, base + across, base - across]), edgecolor=style.RED, facecolor=inside)
        ax.plot(*np.transpose([tip + across, tip - across]), color=style.RED, linewidth=2.5)


def _draw(ax: Axes, edges: list[tuple[str, str, bool]], leaks: bool) -> None:
    from matplotlib.patches import Rectangle

    ax.add_patch(Rectangle((-0.4, -0.4), 2.8, 1.78, fill=False, edgecolor=style.GREY, linewidth=0.8))
    for node in dict.fromkeys(node for source, target, _ in edges for node in (source, target)):
        _draw_node(ax, node)
    for source, target, cut in edges:
        _draw_edge(ax, source, target, cut, leaks)
    ax.set(xlim=(-0.5, 2.5), ylim=(-0.5, 2.4), aspect="equal")
    ax.set_axis_off()


def graph(approaches: Any = ("SIM", "PPP", "PPP&D", "IPP")) -> Figure:
    """The graph of an approach or a result, or of several; by default all but SMI. The box holds one subject.

    Parameters
    ----------
    approaches
        An approach's name or a result, or a list of them.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` lists the arrows.

    Examples
    --------
    >>> len(pn.plot.graph(["SIM", "IPP"]).axes)
    2
    """
    several = isinstance(approaches, Sequence) and not isinstance(approaches, str)
    given = approaches if several else [approaches]
    names = [approach_named(getattr(approach, "approach", approach), APPROACHES) for approach in given]
    figure, axes = style.panels(len(names), len(names), (2.4, 2.6))
    for ax, name in zip(axes, names, strict=True):
        _draw(ax, _SHARED_EDGES + _APPROACH_EDGES[name], leaks=name == "SMI")
        style.label(ax, title=name)
    figure.supxlabel(_KEY, fontsize=8)
    edges = [(name, *edge) for name in names for edge in _SHARED_EDGES + _APPROACH_EDGES[name]]
    return style.finish(figure, pd.DataFrame(edges, columns=["approach", "from", "to", "cut"]))
