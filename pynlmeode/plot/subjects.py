"""Each subject's measurements, with the fitted curves through them."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.distributions import LogLikelihood
from pynlmeode.model.language.expression import label, names
from pynlmeode.model.model import Model
from pynlmeode.plot import marks, style
from pynlmeode.plot.trellis import Trellis
from pynlmeode.results.fit import Fit
from pynlmeode.results.grid import Grid
from pynlmeode.results.prediction import on_rows
from pynlmeode.studies.arguments import whole_number
from pynlmeode.studies.assay import Assay
from pynlmeode.studies.observed import Observed

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

PANELS_PER_PAGE = 24
MOST_ACROSS = 6
# A curve has this many even points, and this many more from each record to the next.
EVEN_POINTS = 301
POINTS_BETWEEN_RECORDS = 7
JUST_BEFORE = 1e-6  # of the gap between records: a point this far before each shows the jump at a dose
INDIVIDUAL = style.CURVE
POPULATION = style.varied(style.CURVE, linestyle="--", color=style.RED, linewidth=1)


def individuals(
    fit: Fit,
    subjects: Sequence[Any] | None = None,
    *,
    page: int = 1,
    x: str | None = None,
    log: bool | str = False,
    endpoint: Any = None,
) -> Figure:
    """A panel for each subject and endpoint: the measurements, and the individual and population curves.

    Where a subject's time starts again, each period has its own colour and marker. So has each inner group of a model
    without states.

    Parameters
    ----------
    fit : Fit
    subjects : list, optional
        The labels of the subjects to show, in place of a page.
    page : int
        Which page of 24 panels to show, from 1.
    x : str, optional
        A column in place of the time.
    log : bool or str
        ``True`` or ``"y"``, ``"x"`` or ``"xy"``: the axes to make logarithmic.
    endpoint : optional
        One endpoint's key, or a list of them. By default, all.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has the curves, on the response's scale, and their ``period`` if a subject has several.

    Examples
    --------
    >>> figure = pn.plot.individuals(fit, [1, 5])
    >>> list(figure.table.columns)
    ['ID', 'TIME', 'PRED', 'IPRED']
    """
    observed = marks.observed_in(fit)
    chosen = [k for k in observed.endpoint_positions(endpoint) if has_curve(fit.model, k)]
    if not chosen:
        raise ModelError(
            "A LogLikelihood response predicts its likelihood, and has no curve to draw through the measurements. "
            "State a distribution in its place, or plot a quantity from fit.table(output=...)."
        )
    x = x or observed.primary
    along = observed.along(x)
    outermost = observed.observations.grouping[:1]
    codes, first = np.unique(observed.subject, return_index=True)
    labels = [label(name) for name in fit.data[outermost[0]].iloc[observed.rows[first]]] if outermost else [""]
    shown, page_note = _page(labels, subjects, page, max(PANELS_PER_PAGE // len(chosen), 1))
    on_page = observed.rows_of(codes[shown])
    grid = Grid(fit.problem.model, fit.data[on_page], x)
    periods = _Periods(grid, np.sort(codes[shown]))

    count = len(shown) * len(chosen)
    subjects_across = max(round(min(count**0.5 + 0.5, MOST_ACROSS) / len(chosen)), 1)
    trellis = Trellis(count, len(chosen) * subjects_across, scales=len(chosen))
    if periods.are_several:
        _explain_lines(trellis.axes[0])
    tables = []
    for column, k in enumerate(chosen):
        curves, curve_stretch = _curves(fit, grid, k)
        floor = _log_floor(observed.raw[observed.endpoint == k]) if "y" in style.log_axes(log) else -np.inf
        places = curves[x].to_numpy(float)
        predictions = curves[["IPRED", "PRED"]].where(lambda values, floor=floor: values > floor).to_numpy()
        measured, measured_stretch = _measured(observed, grid, on_page, k)
        axes = trellis.axes[column :: len(chosen)]
        for ax, i in zip(axes, shown, strict=True):
            for stretch in np.flatnonzero(periods.subject == codes[i]).tolist():
                members = measured[measured_stretch == stretch]
                points = curve_stretch == stretch
                dots, individual, population = periods.looks(stretch)
                marks.measurements(ax, along[members], observed.raw[members], observed.censoring[members], **dots)
                ax.plot(places[points], predictions[points, 0], **individual)
                ax.plot(places[points], predictions[points, 1], **population)
            subject = marks.caption(fit.model, dict.fromkeys(outermost, labels[i]))
            trellis.name(ax, marks.joined(subject, marks.endpoint_caption(observed, k)))
        trellis.scale(axes, log)
        marks.name_levels(axes[0], fit.problem.parameters.distributions[k])
        for ax, i in zip(axes, shown, strict=True):
            members = measured[observed.subject[measured] == codes[i]]
            marks.count_hidden(ax, along[members], observed.raw[members])
        if periods.are_several and "period" not in curves.columns:
            curves = curves.assign(period=periods.number[curve_stretch])
        tables.append(curves)
    marks.name_shared_axes(trellis.axes, marks.axis_name(observed, x) + page_note, fit.model, chosen * len(shown))
    style.finish(trellis.figure, pd.concat(tables, ignore_index=True), trellis.axes)
    return trellis.packed()


def has_curve(model: Model, endpoint: int) -> bool:
    """Whether the endpoint's prediction is one of its response."""
    return not isinstance(model.endpoints[endpoint].distribution, LogLikelihood)


class _Periods:
    """How the stretches of a ``Grid`` are told apart.

    subject, number: for each stretch, its subject's code, and its place among that subject's from 1.
    """

    def __init__(self, grid: Grid, codes: NDArray) -> None:
        """``codes`` are those of the grid's subjects, in order."""
        self.subject = codes[grid.subject]
        self.number = pd.Series(self.subject).groupby(self.subject).cumcount().to_numpy() + 1
        self.are_several = self.number.max() > 1
        self._names = [f"Period {number}" for number in self.number]
        if self.are_several and not grid.model.follows_time:  # the stretches are the innermost groups
            column = grid.observations.grouping[-1]
            groups = grid.observations.data[column].iloc[grid.first_rows]
            if groups.nunique() <= max(self.number.max(), len(style.COLOURS)):  # the same labels in each subject
                self._names = [marks.caption(grid.model, {column: group}) for group in groups]
            else:
                self._names = [f"{column}, number {number}" for number in self.number]
        self._distinct = list(dict.fromkeys(self._names))

    def looks(self, stretch: int) -> tuple[dict[str, Any], ...]:
        """Those of its measurements, its individual curve and its population curve."""
        from matplotlib import colormaps

        if not self.are_several:
            dots: dict[str, Any] = {"label": "Observed", "zorder": 3}
            return dots, INDIVIDUAL | {"label": "Individual"}, POPULATION | {"label": "Population"}
        name = self._names[stretch]
        place = self._distinct.index(name)
        is_palette_enough = len(self._distinct) <= len(style.COLOURS)
        colour = style.COLOURS[place] if is_palette_enough else colormaps["viridis"](place / len(self._distinct))
        dots = {
            "label": style.text(name),
            "zorder": 3,
            "color": colour,
            "marker": style.MARKERS[place % len(style.MARKERS)],
        }
        return dots, INDIVIDUAL | {"color": colour}, POPULATION | {"color": colour}


def _explain_lines(ax: Axes) -> None:
    """Entries for the legend in no period's colour."""
    ax.plot([], [], label="Individual", **style.varied(INDIVIDUAL, color=style.INK))
    ax.plot([], [], label="Population", **style.varied(POPULATION, color=style.INK))


def _measured(observed: Observed, grid: Grid, on_page: NDArray, endpoint: int) -> tuple[NDArray, NDArray]:
    """The positions of an endpoint's measurements on the page, and each one's stretch. ``on_page`` marks its rows."""
    stretch_of_row = np.full(len(on_page), -1)
    stretch, rows = grid.measured(endpoint)
    stretch_of_row[np.flatnonzero(on_page)[rows]] = stretch
    positions = np.flatnonzero(stretch_of_row[observed.rows] >= 0)
    return positions, stretch_of_row[observed.rows[positions]]


def _log_floor(values: NDArray) -> float:
    """Where curves stop on a log axis: their fall towards zero would flatten the data."""
    positive = values[values > 0]
    return positive.min() / 3 if len(positive) else 0.0


def _page(labels: list[str], subjects: Sequence[Any] | None, page: int, size: int) -> tuple[list[int], str]:
    """The positions of the subjects to show, and a note if there are other pages."""
    if subjects is not None:
        return [labels.index(name) for name in marks.chosen_subjects(labels, subjects)], ""
    pages = math.ceil(len(labels) / size)
    if whole_number(page, "page") > pages:
        raise ModelError(f"page runs from 1 to {pages}, not {page}.")
    positions = range((page - 1) * size, min(page * size, len(labels)))
    note = f"   (page {page} of {pages})" if pages > 1 else ""
    return list(positions), note


def _points(grid: Grid) -> tuple[NDArray, NDArray]:
    """An even grid, made finer where the records are dense: each point's stretch and place, for ``Grid.frame``."""
    recorded = grid.observations.columns.numbers(str(grid.column))[grid.observations.events.row]
    record_subject = grid.observations.groups[0]
    points = []
    for subject, (start, end) in zip(grid.subject, grid.spans, strict=True):
        knots = np.unique(np.clip(recorded[record_subject == subject], start, end))
        even = np.linspace(start, end, EVEN_POINTS)
        between = np.linspace(knots[:-1], knots[1:], POINTS_BETWEEN_RECORDS).ravel()
        just_before = knots[1:] - JUST_BEFORE * np.diff(knots)
        points.append(np.unique(np.r_[even, between, just_before]))
    stretch = np.repeat(np.arange(len(points)), [len(places) for places in points])
    return stretch, np.concatenate(points)


def _curves(fit: Fit, grid: Grid, endpoint: int) -> tuple[pd.DataFrame, NDArray]:
    """PRED and IPRED along the grid's column, and each point's stretch: a run of records with no restart of time."""
    model = fit.problem.model
    along_time = grid.column == grid.observations.events.roles.get("TIME")
    uses_column = grid.column in model.data_names() or (along_time and "t" in names([model.endpoints[endpoint].mean]))
    if model.follows_time or uses_column:
        stretch, places = _points(grid)
        model, frame, rows = grid.frame(stretch, places, endpoint)
    else:  # the model says nothing of what lies between the measurements
        frame = grid.observations.data
        stretch, rows = grid.measured(endpoint)
    problem = fit.predictor.bind(frame, model=model)
    problem.observations.left_values = fit.scaled_problem.observations.left_values
    endpoint_column = [model.endpoint] if model.endpoint else []
    kept = dict.fromkeys([*grid.observations.grouping, *endpoint_column, grid.column])
    curves = frame[list(kept)].iloc[rows]
    for name, level in (("PRED", 0), ("IPRED", None)):
        values = on_rows(problem, fit.predictor.values(problem, level)).to_numpy()
        curves = curves.assign(**{name: Assay(problem, rows).response(values[rows])})
    return curves, stretch
