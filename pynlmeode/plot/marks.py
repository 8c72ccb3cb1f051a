"""What several figures draw: measurements, trends, normal quantiles, and the names of strata."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.distributions import Distribution, Levelled
from pynlmeode.model.labels import describe, describe_response
from pynlmeode.model.language.expression import label
from pynlmeode.model.model import Model
from pynlmeode.plot import style
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.observed import Observed

if TYPE_CHECKING:
    from matplotlib.axes import Axes

MAX_VECTOR_POINTS = 5000  # more are drawn as an image within a vector file
UNCROWDED_POINTS = 150  # more are drawn smaller and fainter
Z_95 = 1.96  # a standard normal is within this 95% of the time
# A trend needs this many points and distinct places; with few points, each part of it uses them all.
MIN_TREND_POINTS = 8
MIN_TREND_PLACES = 4
FEW_TREND_POINTS = 40
DEFAULT_SUBJECTS = 4
HISTOGRAM_SDS = 3.5  # a histogram reaches at least this far each side of zero
HISTOGRAM_BINS = (9, 30)  # the fewest and the most


def observed_in(fit: Fit) -> Observed:
    """The measurements that a fit was made from."""
    if not isinstance(fit, Fit):
        raise ModelError(f"This figure takes a fit, not {type(fit).__name__}.")
    return Observed(fit.scaled_problem.observations, fit.problem.rows)


def caption(model: Model, labels: Mapping[str, Any]) -> str:
    """A stratum's labels as a title, such as "DVID 1, Dose 50 mg"."""
    return ", ".join(describe(model, name).stating(label(value)) for name, value in labels.items())


def axis_name(observed: Observed, column: str | None = None) -> str:
    """The caption of a column to plot along, by default the time. The time after dose has the time's unit."""
    described = describe(observed.model, column or observed.primary)
    time = observed.observations.events.roles.get("TIME")
    if column == "TAD" and time and column not in observed.data.columns:
        described = described._replace(unit=described.unit or describe(observed.model, time).unit)
    return described.caption


def joined(*parts: str) -> str:
    """The parts of a title that are not empty, with commas."""
    return ", ".join(part for part in parts if part)


def endpoint_caption(observed: Observed, k: int) -> str:
    """The title of endpoint ``k``; empty if the model has only one."""
    model = observed.model
    return f"{model.endpoint} {model.endpoints[k].key}" if len(model.endpoints) > 1 else ""


def name_shared_axes(axes: Sequence[Axes], x: str, model: Model, endpoints: Sequence[int]) -> None:
    """One label under all the panels, and one beside them; or beside each, if their ``endpoints`` differ in it."""
    figure = axes[0].figure
    figure.supxlabel(style.text(x), fontsize=10)
    captions = [describe_response(model, k).caption for k in endpoints]
    if len(set(captions)) == 1:
        figure.supylabel(style.text(captions[0]), fontsize=10)
        return
    for ax, words in zip(axes, captions, strict=True):
        style.label(ax, y=words)


def name_levels(ax: Axes, distribution: Distribution) -> None:
    """Mark the vertical axis with the response's levels, if it has such."""
    if isinstance(distribution, Levelled) and distribution.labels and ax.get_yscale() == "linear":
        ax.set_yticks(distribution.levels, list(map(style.text, distribution.labels)))


def dots(ax: Axes, x: NDArray, y: NDArray, **changes: Any) -> None:
    """Points, smaller and fainter the more there are."""
    crowding = max(len(x) / UNCROWDED_POINTS, 1)
    look = {
        "alpha": max(0.75 / crowding**0.35, 0.08),
        "markersize": max(3.4 / crowding**0.15, 1.5),
        "rasterized": len(x) > MAX_VECTOR_POINTS,
    }
    ax.plot(x, y, **(style.POINTS | look | changes))


def measurements(ax: Axes, x: NDArray, y: NDArray, censoring: NDArray, **changes: Any) -> None:
    """A censored value is a triangle at its limit, pointing to where it lies."""
    dots(ax, x[censoring == 0], y[censoring == 0], **changes)
    for side, marker, name in ((1, "v", "Below the limit"), (-1, "^", "Above the limit")):
        censored = censoring == side
        if censored.any():
            colour = changes.get("color", style.PINK) if "marker" in changes else style.PINK
            dots(ax, x[censored], y[censored], marker=marker, color=colour, markersize=4.5, label=name)


def log_scale(ax: Axes, log: bool | str, x: NDArray, y: NDArray) -> None:
    """Make axes logarithmic, and say how many of these points that hides."""
    style.scale(ax, log)
    count_hidden(ax, x, y)


def count_hidden(ax: Axes, x: NDArray, y: NDArray) -> None:
    """Say how many of these points a panel's logarithmic axes hide."""
    hidden_by_x = (x <= 0) & (ax.get_xscale() == "log")
    hidden_by_y = (y <= 0) & (ax.get_yscale() == "log")
    hidden = np.count_nonzero(hidden_by_x | hidden_by_y)
    if hidden:
        style.remark(ax, f"{hidden} ≤ 0 not shown")


def trend(ax: Axes, x: NDArray, y: NDArray, log: str = "") -> None:
    """Cleveland's lowess, on the scales shown. ``log`` names the axes that are logarithmic."""
    from statsmodels.nonparametric.smoothers_lowess import lowess

    with np.errstate(all="ignore"):
        u = np.log(x) if "x" in log else x
        v = np.log(y) if "y" in log else y
        usable = np.isfinite(u + v)
        u, v = u[usable], v[usable]
        if len(u) < MIN_TREND_POINTS or len(np.unique(u)) < MIN_TREND_PLACES:
            return
        span = 2 / 3 if len(x) > FEW_TREND_POINTS else 1
        u, v = lowess(v, u, frac=span, it=0, delta=0.01 * np.ptp(u)).T
    ax.plot(
        np.exp(u) if "x" in log else u, np.exp(v) if "y" in log else v, **style.varied(style.CURVE, color=style.RED)
    )


def about_zero(ax: Axes, x: NDArray, y: NDArray, log: str = "") -> None:
    """Standardised residuals, with their trend and the limits that should hold 95% of them."""
    ax.axhline(0, **style.GUIDE)
    for limit in (-Z_95, Z_95):
        ax.axhline(limit, linestyle=":", **style.GUIDE)
    dots(ax, x, y)
    trend(ax, x, y, log)
    extent = 1.05 * np.max(np.abs(y[np.isfinite(y)]), initial=3)
    ax.set_ylim(-extent, extent)
    log_scale(ax, log, x, y)


def normal_histogram(ax: Axes, values: NDArray, sd: float = 1.0, curve: str = "") -> None:
    """A histogram, under the density of a normal with mean 0 and this SD. ``curve`` names that in the legend."""
    extent = np.max(np.abs(values[np.isfinite(values)]), initial=HISTOGRAM_SDS * sd) or 1.0
    bins = int(np.clip(2 * len(values) ** 0.5, *HISTOGRAM_BINS))
    ax.hist(values, bins, range=(-extent, extent), density=True, edgecolor="white", color=style.BLUE, alpha=0.5)
    if sd > 0:
        z = np.linspace(-extent, extent, 201) / sd
        ax.plot(z * sd, np.exp(-(z**2) / 2) / (sd * np.sqrt(2 * np.pi)), color=style.INK, linewidth=1, label=curve)


def normal_quantiles(ax: Axes, z: NDArray) -> NDArray:
    """Values against the standard normal's quantiles, which are returned, in a pointwise 95% band.

    The r-th of n uniform values is Beta(r, n + 1 - r). The band is drawn at ranks that are closest in the tails.
    """
    from scipy.special import betaincinv, ndtri

    n = len(z)
    expected = ndtri((np.argsort(np.argsort(z)) + 0.5) / n)
    from_below = np.geomspace(1, n, 60) if n else np.zeros(0)
    rank = np.unique(np.r_[from_below, n + 1 - from_below].round())
    lower = ndtri(betaincinv(rank, n + 1 - rank, 0.025))
    upper = ndtri(betaincinv(rank, n + 1 - rank, 0.975))
    ax.fill_between(ndtri((rank - 0.5) / n), lower, upper, **style.BAND)
    ax.axline((0, 0), slope=1, **style.GUIDE)
    dots(ax, expected, z)
    return expected


def chosen_subjects(labels: Iterable[str], subjects: Any) -> list[str]:
    """Those of the ``labels`` that ``subjects`` names; by default the first four."""
    known = list(dict.fromkeys(labels))
    if subjects is None:
        return known[:DEFAULT_SUBJECTS]
    wanted = list(dict.fromkeys(map(label, np.ravel(subjects))))
    for name in wanted:
        if name not in known:
            raise DataError(f"No subject to show is called {name}. The first are {known[:5]}.")
    return wanted


def chosen_parameters(known: Sequence[str], parameters: str | Sequence[str] | None) -> list[str]:
    """Those of the ``known`` names that the argument ``parameters`` chooses; by default, all."""
    names = column_names(known if parameters is None else parameters)
    for name in names:
        if name not in known:
            raise ModelError(f"{name!r} is not among the estimated parameters, {list(dict.fromkeys(known))}.")
    return names


def periods(table: pd.DataFrame, time: str) -> list[pd.DataFrame]:
    """One subject's rows, split wherever the time starts again."""
    restarts = (table[time].diff() < 0).cumsum()
    return [rows for _, rows in table.groupby(restarts)]


def subject_labels(table: pd.DataFrame, grouping: Sequence[str]) -> pd.Series:
    """Each row's outermost group as text; empty if there are no groups."""
    return table[grouping[0]].map(label) if grouping else pd.Series("", table.index)
