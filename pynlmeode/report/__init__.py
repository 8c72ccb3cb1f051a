"""A fit as one HTML page. ``report`` becomes the method ``Fit.report``, which lies too low in the layout to draw."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pynlmeode.results.fit import Fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def report(
    self: Fit,
    path: str | PathLike[str],
    *,
    title: str | None = None,
    uncertainty: Any = None,
    derived: str | Sequence[str] | Mapping[str, str] | None = None,
    covariates: str | Sequence[str] | None = None,
    figures: Mapping[str, Figure] | None = None,
    x: str | None = None,
    log: bool | None = None,
    pages: int = 1,
    n: int = 500,
    seed: Any = 0,
) -> Path:
    """Write one HTML page with the fit's warnings, parameters, model, data and figures.

    The page needs no other file and no network, and holds no script. A browser prints it to PDF.

    Parameters
    ----------
    path : str or path
        The file, which ends in ``.html``. One that exists is replaced.
    title : str, optional
    uncertainty : optional
        The result of ``pn.bootstrap`` or ``pn.sir`` on this fit, or a list of both, for further intervals in the table.
        The first also serves the forest plot and ``derived``.
    derived : str, list or dict, optional
        Quantities to add, as in ``Fit.derived``.
    covariates : str or list of str, optional
        The columns to summarise and to plot the random effects against. By default, those that the model uses or that
        are constant within subjects.
    figures : dict, optional
        Matplotlib figures of your own to add, by their titles.
    x : str, optional
        A column to plot along, in place of the time.
    log : bool, optional
        Whether measurements go on log axes. By default they do if they are positive and span over 100 times.
    pages : int
        How many pages of individual fits to show, with 24 subjects on each.
    n, seed : int
        The number of simulations in the predictive checks, and their seed.

    Returns
    -------
    pathlib.Path
        The file.

    Examples
    --------
    >>> fit.report("theoph.html", title="Theophylline", n=50).name
    'theoph.html'
    """
    from pynlmeode.report.page import write

    choices = {"x": x, "log": log, "pages": pages, "n": n, "seed": seed}
    return write(self, path, title, uncertainty, derived, covariates, figures, choices)
