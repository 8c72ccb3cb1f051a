"""The conditional modes of the random effects: their distribution, and their trends with each other and covariates."""

from __future__ import annotations

import textwrap
from collections.abc import Sequence
from itertools import combinations
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import listing
from pynlmeode.errors import ModelError
from pynlmeode.model.labels import describe
from pynlmeode.model.language.expression import label
from pynlmeode.model.transforms import Kind
from pynlmeode.plot import marks, style
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.covariates import GroupCovariates

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

MAX_COVARIATES = 6  # that are chosen without being asked for
LABEL_ROOM = 32  # characters that fit under a panel, before its categories' names are turned upright
CATEGORY_NAME: dict[str, Any] = {"width": 14, "max_lines": 3, "placeholder": "…"}  # a longer one would leave no panel
PANEL = (2.6, 2.2)  # inches


class _Modes:
    """The random effects of one level of grouping, for the groups that have measurements.

    table: a row for each group, and a column for each effect. sd, shrinkage: by effect.
    An effect whose SD is at zero has exactly 0 for that and for its modes.
    """

    def __init__(self, fit: Fit, level: str | None) -> None:
        marks.observed_in(fit)  # refuses anything else
        effects = fit.random_effects
        levels = list(effects)
        if not levels:
            raise ModelError("The fit has no random effects.")
        level = level or levels[0]
        if level not in levels:
            raise ModelError(f"level must be one of {levels}, not {level!r}.")
        depth = levels.index(level)
        self.model = fit.model
        self.level = level
        self.covariates = GroupCovariates(fit, levels[: depth + 1])
        self.table = effects[level][effects[level].index.isin(self.covariates.index)]
        self.covariance = fit.cov_re[level]
        self.sd = pd.Series(np.sqrt(np.diag(self.covariance)), self.table.columns)
        parameters = fit.problem.parameters
        sds = [e.name for e in parameters.table if e.kind is Kind.SD and parameters.blocks[e.block].level == depth]
        self.shrinkage = fit.shrinkage[sds].set_axis(self.table.columns)
        self.sd[[sd in fit.estimate.at_zero for sd in sds]] = 0.0

    def caption(self, effect: str) -> str:
        return f"η({describe(self.model, effect).words})"

    def title(self, effect: str) -> str:
        return f"Shrinkage {self.shrinkage[effect]:.0%}" if self.sd[effect] else "The SD is zero"

    @property
    def named(self) -> pd.DataFrame:
        """``table``, with columns such as ``eta(CL)``."""
        return self.table.rename(columns="eta({})".format)


def eta_histograms(fit: Fit, *, level: str | None = None) -> Figure:
    """A histogram of each random effect's conditional modes, under the normal density that the model gives it.

    Look for skew, outliers or two peaks. Shrinkage makes a histogram narrower than its curve.

    Parameters
    ----------
    fit : Fit
    level : str, optional
        The grouping column, by default the outermost.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has the modes.

    Examples
    --------
    >>> list(pn.plot.eta_histograms(fit).table.columns)
    ['eta(ka)', 'eta(CL)', 'eta(V)']
    """
    modes = _Modes(fit, level)
    figure, axes = style.panels(modes.table.shape[1], size=PANEL)
    for ax, (effect, eta) in zip(axes, modes.table.items(), strict=True):
        marks.normal_histogram(ax, eta.to_numpy(), modes.sd[effect], "Normal with the estimated SD")
        style.label(ax, modes.caption(effect), "Density", modes.title(effect))
    return style.finish(figure, modes.named, axes)


def eta_qq(fit: Fit, *, level: str | None = None) -> Figure:
    """Each random effect's conditional modes over its SD, against normal quantiles, in a pointwise 95% band.

    A bend shows skew or heavy tails. Shrinkage makes the slope less than 1.

    Parameters
    ----------
    fit : Fit
    level : str, optional
        The grouping column, by default the outermost.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has the modes.

    Examples
    --------
    >>> len(pn.plot.eta_qq(fit).axes)
    3
    """
    modes = _Modes(fit, level)
    figure, axes = style.panels(modes.table.shape[1], size=PANEL)
    for ax, (effect, eta) in zip(axes, modes.table.items(), strict=True):
        marks.normal_quantiles(ax, eta.to_numpy() / (modes.sd[effect] or 1))
        style.label(ax, "Standard normal quantile", f"{modes.caption(effect)} / SD", modes.title(effect))
    return style.finish(figure, modes.named)


def eta_pairs(fit: Fit, effects: Sequence[str] | None = None, *, level: str | None = None) -> Figure:
    """Each pair of random effects' conditional modes, with their correlation beside the one in the model.

    A clear correlation that the model lacks calls for a ``PdSymm`` block. Shrinkage can both hide and feign one.

    Parameters
    ----------
    fit : Fit
    effects : list of str, optional
        The random effects to show, by default all of the level's.
    level : str, optional
        The grouping column, by default the outermost.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has the modes.

    Examples
    --------
    >>> figure = pn.plot.eta_pairs(fit, ["CL", "V"])
    >>> figure.axes[0].get_xlabel(), figure.axes[0].get_ylabel()
    ('η(CL)', 'η(V)')
    """
    modes = _Modes(fit, level)
    known = list(modes.table.columns)
    names = known if effects is None else column_names(effects)
    if not set(names) <= set(known) or len(names) < 2:
        raise ModelError(f"Pairs need two or more of this level's random effects, which are {known}; not {names}.")
    side = len(names) - 1
    figure, square = style.panels(side**2, side, (2.0, 1.9) if side > 1 else (3.1, 2.8), sharex="col", sharey="row")
    unused = list(square)
    for (column, first), (row, second) in combinations(enumerate(names), 2):
        ax = square[(row - 1) * side + column]
        unused.remove(ax)
        x = modes.table[first].to_numpy()
        y = modes.table[second].to_numpy()
        marks.dots(ax, x, y)
        marks.trend(ax, x, y)
        with np.errstate(all="ignore"):  # an effect with no variance has no correlation
            of_modes = np.corrcoef(x, y)[0, 1] if len(x) > 1 else np.nan
            in_model = modes.covariance.loc[first, second] / (modes.sd[first] * modes.sd[second])
        title = f"r {of_modes:.2f}, model {in_model:.2f}" if np.isfinite(of_modes + in_model) else "No variance"
        below = modes.caption(first) if row == side else None
        style.label(ax, below, modes.caption(second) if column == 0 else None, title)
    for ax in unused:
        ax.remove()
    return style.finish(figure, modes.named[[f"eta({name})" for name in names]])


def random_effects(
    fit: Fit, covariates: str | Sequence[str] | None = None, *, level: str | None = None, log: bool = False
) -> Figure:
    """The conditional modes against covariates: with a trend, or as boxes for categories. Shrinkage hides trends.

    A number that varies within a group is shown as its mean over the group's measurements, on a line across its
    range. A group that has been in several categories goes in a box of its own.

    Parameters
    ----------
    fit : Fit
    covariates : str or list of str, optional
        By default, the first six columns that the model uses or that are constant within groups. With none, the figure
        is ``eta_qq``'s.
    level : str, optional
        The grouping column, by default the outermost.
    log : bool
        Put the covariates on log axes.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has a row for each group, with its covariates and its modes.

    Examples
    --------
    >>> list(pn.plot.random_effects(fit, "Wt").table.columns)
    ['Wt', 'eta(ka)', 'eta(CL)', 'eta(V)']
    """
    modes = _Modes(fit, level)
    names, left_out = column_names(covariates), []
    if covariates is None:
        usual, others = modes.covariates.usual()
        most = min(MAX_COVARIATES, style.MAX_PANELS // modes.table.shape[1])
        names, left_out = usual[:most], usual[most:] + others
    if not names:
        return eta_qq(fit, level=level)
    shown = [_Against(modes, name) for name in names]
    figure, axes = style.panels(modes.table.shape[1] * len(names), len(names) if len(names) > 1 else None, PANEL)
    panels = iter(axes)
    for effect, eta in modes.table.items():
        for covariate in shown:
            ax = next(panels)
            covariate.draw(ax, eta.to_numpy(), "x" if style.log_axes(log) else "")
            title = modes.title(effect) if covariate is shown[0] else None
            style.label(ax, covariate.caption, modes.caption(effect), title)
    if left_out:
        note = f"Not shown: {listing(left_out)}. Choose with covariates=."
        figure.supxlabel(style.text(note), fontsize=7, color=style.GREY)
    return style.finish(figure, pd.concat([*(covariate.values for covariate in shown), modes.named], axis=1))


class _Against:
    """One covariate's ``values``, one for each group of the modes, and the ``caption`` that says what they are."""

    def __init__(self, modes: _Modes, name: str) -> None:
        covariate = modes.covariates.covariate(name)
        order = covariate.values.index.get_indexer(modes.table.index)
        self.values = covariate.values.iloc[order].set_axis(modes.table.index)
        self.caption = describe(modes.model, name).caption
        self._is_number = covariate.is_number
        self._ranges = None if covariate.ranges is None else covariate.ranges[:, order]
        if self._ranges is not None:
            self.caption += f", mean and range in each {modes.level}"

    def draw(self, ax: Axes, eta: NDArray, log: str) -> None:
        """One random effect against it: points with a trend, or a box for each category."""
        ax.axhline(0, **style.GUIDE)
        if not self._is_number:
            self._boxes(ax, eta)
            return
        x = self.values.to_numpy(float, na_value=np.nan)
        if self._ranges is not None:
            ax.hlines(eta, *self._ranges, color=style.GREY, linewidth=0.5, alpha=0.6)
        marks.dots(ax, x, eta)
        marks.trend(ax, x, eta, log)
        marks.log_scale(ax, log, x, eta)

    def _boxes(self, ax: Axes, eta: NDArray) -> None:
        codes, categories = pd.factorize(self.values, sort=True)
        lines: dict[str, Any] = {
            f"{part}props": {"color": style.BLUE, "linewidth": 0.9} for part in ("box", "whisker", "cap")
        }
        lines["medianprops"] = {"color": style.RED, "linewidth": 1.4}
        places = np.arange(len(categories))
        ax.boxplot([eta[codes == k] for k in places], positions=places, widths=0.55, showfliers=False, **lines)
        jittered = codes + np.random.default_rng(0).uniform(-0.15, 0.15, len(codes))
        known = codes >= 0
        marks.dots(ax, jittered[known], eta[known])
        ax.set_xticks(places, [style.text(textwrap.fill(label(name), **CATEGORY_NAME)) for name in categories])
        if sum(len(label(name)) + 2 for name in categories) > LABEL_ROOM:
            ax.tick_params("x", labelrotation=90)
