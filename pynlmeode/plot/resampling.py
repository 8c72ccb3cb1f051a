"""Figures of a bootstrap study."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import cycle
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.labels import describe_parameter
from pynlmeode.plot import marks, style
from pynlmeode.studies.resampling.study import Key, Study

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure


def _checked(study: Study) -> Study:
    if not isinstance(study, Study):
        raise ModelError(f"This figure takes the study that pn.bootstrap returns, not {type(study).__name__}.")
    return study


def _name(arm: Key) -> str:
    return style.text(", ".join(arm) if isinstance(arm, tuple) else arm)


def _heading(study: Study, name: str, unit: bool = True) -> str:
    """A parameter's name, with the label and unit that the first arm's model gives it."""
    described = describe_parameter(study.models[0], name)
    return described.heading if unit else described._replace(unit="").heading


def bootstrap(study: Study, parameters: str | Sequence[str] | None = None, *, log: bool = False) -> Figure:
    """A histogram of each parameter's estimates by each arm, with their 95% percentile interval and the truth.

    Parameters
    ----------
    study
        The result of ``pn.bootstrap``.
    parameters
        Those to show, by default all.
    log
        Put the parameters that are positive on log axes.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` is ``study.summary()``.

    Examples
    --------
    >>> len(pn.plot.bootstrap(study, ["CL", "V"]).axes)
    2
    """
    draws = {arm: study.draws(arm) for arm in _checked(study).arms}
    names = marks.chosen_parameters([name for table in draws.values() for name in table.columns], parameters)
    figure, axes = style.panels(len(names), 6 if len(names) > 16 else None, (2.0, 1.6) if len(names) > 4 else (3, 2.4))
    for ax, name in zip(axes, names, strict=True):
        estimates = {arm: table[name].to_numpy() for arm, table in draws.items() if name in table and len(table)}
        _histograms(ax, study, name, estimates, log)
    return style.finish(figure, study.summary(), axes)


def _histograms(ax: Axes, study: Study, name: str, estimates: dict[Key, NDArray], log: bool) -> None:
    """One parameter's estimates by each arm that has any, with each arm's interval above them."""
    from matplotlib.ticker import MaxNLocator

    pooled = np.concatenate([[], *estimates.values()])
    bins = int(np.clip(1.5 * study.n**0.5, 5, 30))
    logarithmic = bool(log and len(pooled) and pooled.min() > 0)
    edges = (
        np.exp(np.histogram_bin_edges(np.log(pooled), bins)) if logarithmic else np.histogram_bin_edges(pooled, bins)
    )
    counts = {arm: np.histogram(values, edges)[0] for arm, values in estimates.items()}
    tallest = max((heights.max() for heights in counts.values()), default=1)
    for k, (arm, colour) in enumerate(zip(study.arms, cycle(style.COLOURS))):
        if arm not in estimates:
            continue
        legend = f"{_name(arm)} ({len(estimates[arm])} of {study.n} fits)"
        ax.stairs(counts[arm], edges, fill=True, **style.varied(style.BAND, color=colour, alpha=0.18))
        ax.stairs(counts[arm], edges, color=colour, linewidth=1, label=legend)
        percentiles = np.quantile(estimates[arm], [0.025, 0.5, 0.975])
        height = tallest * (1.12 + 0.09 * k)
        ax.plot(percentiles, [height] * 3, color=colour, linewidth=1.2, marker="o", markevery=[1], markersize=3)
    if name in study.truth:
        truth = "True value" if study.kind == "parametric" else "Original estimate"
        ax.axvline(study.truth[name], color=style.INK, linewidth=0.9, linestyle="--", label=truth)
    ax.set_yticks([])
    ax.spines["left"].set_visible(False)
    style.label(ax, title=_heading(study, name))
    if logarithmic:
        style.scale(ax, "x")
    if not logarithmic or edges[-1] < 5 * edges[0]:
        ax.xaxis.set_major_locator(MaxNLocator(4, steps=[1, 2, 2.5, 5, 10]))


def ratios(
    study: Study,
    first: Key = None,
    second: Key = None,
    parameters: str | Sequence[str] | None = None,
    *,
    log: bool = False,
) -> Figure:
    """One arm's estimates over another's: each replicate's ratio, and their mean with its 95% interval.

    Parameters
    ----------
    study
        The result of ``pn.bootstrap``.
    first, second
        The arms. A study of two needs no names: it shows the second over the first.
    parameters
        Those to show, by default all.
    log
        Put the ratios on a log axis.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` is ``study.compare()``.

    Examples
    --------
    >>> list(pn.plot.ratios(study, parameters=["CL", "V"]).table.index)
    ['CL', 'V']
    """
    if first is None and second is None and len(_checked(study).arms) == 2:
        second, first = study.arms
    table = _checked(study).compare(first, second)
    names = marks.chosen_parameters(list(table.index), parameters)
    table = table.loc[names]
    values = study.ratios(first, second)[names].to_numpy()
    figure, (ax,) = style.panels(1, size=(5.4, 0.8 + 0.24 * len(names)))
    places = np.arange(len(names))
    jittered = places + np.random.default_rng(0).uniform(-0.25, 0.25, values.shape)
    ax.axvline(1, **style.GUIDE)
    marks.dots(ax, values.ravel(), jittered.ravel(), color=style.BLUE, label="Replicates")
    margin = table["upper"] - table["ratio"]
    look: dict[str, Any] = {"color": style.RED, "markersize": 3, "capsize": 3, "linewidth": 1.2}
    ax.errorbar(table["ratio"], places, xerr=margin, fmt="D", label="Mean, 95% interval", zorder=3, **look)
    ax.set_yticks(places, [style.text(_heading(study, name, unit=False)) for name in names])
    ax.set_ylim(len(names) - 0.4, -0.6)
    ax.set_xlabel(f"Ratio of estimates, {_name(first)} / {_name(second)} ({len(values)} of {study.n} replicates)")
    marks.log_scale(ax, "x" if log else "", values.ravel(), jittered.ravel())
    return style.finish(figure, table, [ax])
