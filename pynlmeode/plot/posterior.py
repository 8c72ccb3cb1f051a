"""Figures of a posterior: traces, fitted curves with credible bands, and densities across approaches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import cycle, product
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from pynlmeode.errors import ModelError
from pynlmeode.model.labels import describe, describe_parameter, describe_response
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.transforms import Kind
from pynlmeode.plot import marks, style
from pynlmeode.problem.problem import Problem
from pynlmeode.results.posterior import Posterior
from pynlmeode.studies.sequential.result import title_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

LINE_STYLES = ("-", "--", "-.", ":")
DENSITY_TAIL = 0.001  # of the draws, left out at each end of a density


def _refuse_other_results(posteriors: Sequence[Any]) -> None:
    if not posteriors or not all(isinstance(posterior, Posterior) for posterior in posteriors):
        raise ModelError("This figure takes the result of pn.sample or pn.sequential.sample.")


def _chosen(posteriors: Sequence[Posterior], names: str | Sequence[str] | None) -> list[str]:
    """The parameters to show; by default, all but the random effects' correlations."""
    _refuse_other_results(posteriors)
    if names is None:
        correlations = {
            stage.names.get(entry.name)
            for one in posteriors
            for stage in one.stages
            for entry in stage.problem.parameters.table
            if entry.kind is Kind.CORRELATION
        }
        sampled = dict.fromkeys(name for one in posteriors for name in one.names)
        return [name for name in sampled if name not in correlations]
    known = [name for one in posteriors for name in one.draws]
    names = [names] if isinstance(names, str) else list(names)
    for name in names:
        if name not in known:
            raise ModelError(f"{name!r} was not sampled.{suggest(str(name), known)}")
    return names


def trace(posterior: Posterior, names: str | Sequence[str] | None = None) -> Figure:
    """Each chain's draws in order, with R-hat and the effective sample size; by default, of all but correlations.

    Parameters
    ----------
    posterior
        The result of ``pn.sample`` or ``pn.sequential.sample``.
    names
        The parameters to show.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has the draws.

    Examples
    --------
    >>> len(pn.plot.trace(posterior, ["CL", "V"]).axes)
    2
    """
    names = _chosen([posterior], names)
    draws = posterior.draws[names]
    summary = posterior.summary()
    figure, axes = style.panels(len(names), size=(3.2, 1.6), sharex=True)
    for ax, name in zip(axes, names, strict=True):
        for chain, values in enumerate(draws[name].unstack().to_numpy()):
            ax.plot(values, linewidth=0.4, alpha=0.8, color=style.COLOURS[chain % len(style.COLOURS)])
        heading = describe_parameter(posterior.model, name).heading
        style.label(ax, title=f"{heading}   R-hat {summary.r_hat[name]:.2f}, ESS {summary.ess_bulk[name]:.0f}")
    figure.supxlabel("Draw", fontsize=9)
    return style.finish(figure, draws)


def _by_title(posteriors: Any) -> Mapping[Any, Posterior]:
    """Posteriors with no titles go by their approach or, if that does not tell them apart, by number."""
    if isinstance(posteriors, Mapping):
        return posteriors
    listed = list(posteriors) if isinstance(posteriors, list | tuple) else [posteriors]
    approaches = list(map(title_of, listed))
    if None in approaches or len(set(approaches)) < len(approaches):
        return dict(enumerate(listed, 1))
    return dict(zip(approaches, listed, strict=True))


def densities(posteriors: Any, names: str | Sequence[str] | None = None) -> Figure:
    """Marginal densities of one posterior or, overlaid, of a list of them or a dict by title.

    Parameters
    ----------
    posteriors
        One posterior, a list, or a dict by title.
    names
        The parameters to show; by default, all but correlations.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has the densities.

    Examples
    --------
    >>> len(pn.plot.densities(posterior, ["CL", "V"]).axes)
    2
    """
    from scipy.stats import gaussian_kde

    posteriors = _by_title(posteriors)
    names = _chosen(list(posteriors.values()), names)
    figure, axes = style.panels(len(names), size=(3.0, 2.0))
    tables = []
    for (title, posterior), colour, linestyle in zip(posteriors.items(), cycle(style.COLOURS), cycle(LINE_STYLES)):
        look = style.varied(style.CURVE, color=colour, linestyle=linestyle)
        draws = posterior.draws
        for ax, name in zip(axes, names, strict=True):
            if name in draws and draws[name].std() > 0:
                x = np.linspace(draws[name].quantile(DENSITY_TAIL), draws[name].quantile(1 - DENSITY_TAIL), 200)
                density = gaussian_kde(draws[name])(x)
                ax.plot(x, density, label=style.text(title), **look)
                tables.append(pd.DataFrame({"posterior": title, "name": name, "value": x, "density": density}))
            if name in draws:
                style.label(ax, describe_parameter(posterior.model, name).caption)
            ax.set_yticks([])
    return style.finish(figure, pd.concat(tables, ignore_index=True), axes if len(posteriors) > 1 else ())


def semi_modular(posteriors: Any, names: str | Sequence[str] | None = None, *, interval: float = 0.95) -> Figure:
    """Each parameter's median and credible interval against ``influence``, from the cut at 0 to the joint fit at 1.

    Parameters
    ----------
    posteriors
        A list or dict of results of ``pn.sequential.sample`` by SMI. IPP counts as influence 0, and SIM as 1.
    names
        The parameters to show; by default, all but correlations.
    interval
        The band's probability.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has ``influence name median lower upper``.

    Examples
    --------
    >>> data = pd.DataFrame({"DVID": [1, 1, 2, 2], "DV": [0.0, 2.0, 5.0, 7.0]})
    >>> first = pn.Model("DV ~ a", fixed="a ~ 1", hold={"sigma": 1})
    >>> second = pn.Model("DV ~ a + b", fixed="b ~ 1", hold={"sigma": 1})
    >>> options = {"priors": {"b": pn.Normal(0, 0.1)}, "seed": 1, "progress": False}
    >>> dial = [pn.sequential.sample(first, second, data, "SMI", influence=x, **options) for x in (0, 0.3, 1)]
    >>> pn.plot.semi_modular(dial, "a").table["median"].round().tolist()
    [1.0, 2.0, 3.0]
    """
    listed = list(_by_title(posteriors).values())
    names = _chosen(listed, names)
    influences = [{"IPP": 0.0, "SIM": 1.0}.get(one.approach or "", one.influence) for one in listed]
    if None in influences or len(set(influences)) < max(len(listed), 2):
        raise ModelError("This figure takes two or more posteriors by SMI, IPP or SIM, each at its own influence.")
    summaries = [one.summary(interval).reindex(names)[["median", "lower", "upper"]] for one in listed]
    table = pd.concat(summaries, keys=influences, names=["influence", "name"]).reset_index()
    table = table.sort_values("influence", kind="stable", ignore_index=True)
    figure, axes = style.panels(len(names), size=(2.6, 2.0), sharex=True)
    for ax, name in zip(axes, names, strict=True):
        own = table[table["name"] == name]
        words = f"{100 * interval:g}% credible interval"
        ax.fill_between(own["influence"], own["lower"], own["upper"], label=words, **style.BAND)
        ax.plot(own["influence"], own["median"], label="Median", **style.varied(style.CURVE, marker="o", markersize=3))
        style.label(ax, title=describe_parameter(listed[0].model, name).heading)
    figure.supxlabel("Influence of the second model's data: 0 is the cut, and 1 the joint fit", fontsize=9)
    return style.finish(figure, table, axes)


def bands(posterior: Posterior, subjects: Any = None, *, x: str | None = None, interval: float = 0.95) -> Figure:
    """Observations and the median curve with its credible band: a column for each subject, a row for each endpoint.

    Parameters
    ----------
    posterior
        The result of ``pn.sample`` or ``pn.sequential.sample``.
    subjects
        Their labels, by default the first four.
    x
        A column in place of the time.
    interval
        The band's probability.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` has the curves.

    Examples
    --------
    >>> len(pn.plot.bands(posterior, [1, 2]).axes)
    2
    """
    _refuse_other_results([posterior])
    curves = posterior.curves(x, interval=interval)
    along = curves.columns[-4]  # it is followed by the median and the band's two bounds
    outermost = posterior.stages[-1].problem.observations.grouping[:1]
    curve_subject = marks.subject_labels(curves, outermost)
    shown = marks.chosen_subjects(curve_subject, subjects)
    if any(stage.problem.model.parameters_on_left for stage in posterior.stages):
        raise ModelError("With a parameter on the formula's left side, each draw has its own scale to plot on.")
    endpoints = [(stage.problem, k) for stage in posterior.stages for k in stage.endpoints]
    figure, axes = style.panels(len(endpoints) * len(shown), len(shown), (2.6, 2.2), sharex=True, sharey="row")
    for ax, (row, subject) in zip(axes, product(range(len(endpoints)), shown), strict=True):
        problem, k = endpoints[row]
        model = problem.model
        curve = curves[curve_subject == subject]
        if model.endpoint:
            curve = curve[curve[model.endpoint] == model.endpoints[k].key]
        for period in marks.periods(curve, along):
            median, lower, upper = period[["median", "lower", "upper"]].where(np.isfinite).to_numpy().T
            ax.fill_between(period[along], lower, upper, label=f"{100 * interval:g}% credible band", **style.BAND)
            ax.plot(period[along], median, label="Median", **style.CURVE)
        _observations(ax, problem, k, along, outermost, subject)
        if row == 0:
            style.label(ax, title=marks.caption(model, dict.fromkeys(outermost, subject)))
        if row == len(endpoints) - 1:
            style.label(ax, x=describe(model, along).caption)
        if subject == shown[0]:
            style.label(ax, y=_response_name(problem, k))
    return style.finish(figure, curves[curve_subject.isin(shown)], axes)


def _observations(ax: Axes, problem: Problem, k: int, along: str, outermost: Sequence[str], subject: str) -> None:
    """One subject's observations of endpoint ``k``, on the formula's scale."""
    data = problem.data.iloc[problem.rows]
    members = problem.observations.endpoint[problem.rows] == k
    members &= marks.subject_labels(data, outermost).to_numpy() == subject
    measured = members & (problem.censoring == 0)
    censored = members & (problem.censoring != 0)
    if measured.any():
        ax.plot(data[along][measured], problem.y[measured], label="Observed", **style.POINTS)
    if censored.any():
        look = style.varied(style.POINTS, marker="v", color=style.RED)
        ax.plot(data[along][censored], problem.y[censored], label="Censored, at its limit", **look)


def _response_name(problem: Problem, k: int) -> str:
    """The left side of endpoint ``k``'s formula as it was written, with the endpoint's key."""
    model = problem.model
    formula = list(model.formula.values())[k] if isinstance(model.formula, Mapping) else model.formula
    left_side = formula.partition("~")[0].strip()
    response = describe_response(model, k)
    if left_side == response.name:
        left_side = response.caption
    return marks.joined(left_side, f"{model.endpoint} {model.endpoints[k].key}" if model.endpoint else "")
