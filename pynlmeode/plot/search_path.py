"""How a fit's search went."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from pynlmeode.errors import ModelError
from pynlmeode.plot import marks, style
from pynlmeode.results.descriptions import descriptions
from pynlmeode.results.fit import Fit

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def convergence(fit: Fit, parameters: str | Sequence[str] | None = None) -> Figure:
    """The objective and each parameter at every iteration, with a band of one standard error round the estimate.

    For ``"imp"`` and ``"saem"``, lines show where each later phase begins. Each phase has its own objective, so that
    panel has breaks.

    Parameters
    ----------
    fit : Fit
        By any method.
    parameters : str or list of str, optional
        By default, all that were estimated.

    Returns
    -------
    matplotlib.figure.Figure
        Its ``table`` is ``fit.history``.

    Examples
    --------
    >>> len(pn.plot.convergence(fit, ["CL", "V"]).axes)
    3
    """
    if not isinstance(fit, Fit):
        raise ModelError(f"This figure takes a Fit, not {type(fit).__name__}. For a posterior, use pn.plot.trace.")
    fit.refuse_two_stages("pn.plot.convergence")
    history = fit.history
    if history.empty:
        raise ModelError("This fit has no history, as it was saved by version 0.1.0. pn.refit(fit) has one.")
    free = [entry.name for entry in fit.problem.parameters.table if not entry.held]
    names = marks.chosen_parameters(free, parameters)
    described = descriptions(fit.problem.parameters)
    figure, axes = style.panels(1 + len(names), size=(2.6, 1.7), sharex=True)

    phases = fit.estimate.phases
    for begin, end in zip((0, *phases), (*phases, len(history)), strict=True):
        axes[0].plot(history["ofv"].iloc[begin:end], marker=".", markersize=2, **style.CURVE)
    style.label(axes[0], title="Objective")
    for ax, name in zip(axes[1:], names, strict=True):
        estimate, se = fit.estimates.loc[name, ["estimate", "se"]]
        if se > 0:
            ax.axhspan(estimate - se, estimate + se, label="Estimate, with its standard error", **style.BAND)
        ax.plot(history[name], **style.CURVE)
        style.label(ax, title=described[name].heading)
    later_phases = (("Importance sampling begins", "--"), ("Smoothing begins", ":"))  # from the last
    for ax in axes:
        for begin, (words, dashes) in zip(reversed(phases), later_phases, strict=False):
            ax.axvline(begin, label=words, linestyle=dashes, **style.GUIDE)
        ax.locator_params("x", integer=True, nbins=5)
    figure.supxlabel("Iteration", fontsize=9)
    return style.finish(figure, history, axes)
