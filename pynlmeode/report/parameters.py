"""The table of parameters that a paper has: with words, units, CV, shrinkage, and intervals by resampling."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pynlmeode.errors import ModelError
from pynlmeode.model.labels import describe
from pynlmeode.model.language.formula import LINEAR_PREDICTOR
from pynlmeode.model.transforms import IDENTITY, Kind
from pynlmeode.problem.blocks import Effect
from pynlmeode.problem.parameters import Entry, Parameters
from pynlmeode.results.descriptions import descriptions
from pynlmeode.results.fit import Fit
from pynlmeode.results.summary import lognormal_cv
from pynlmeode.studies.importance_resampling import ImportanceResampling
from pynlmeode.studies.resampling.study import Study

SAME_FIT = 0.05  # resampling is of this fit if it began within so many standard errors of each estimate
_RESIDUAL = "Residual error"
_GROUPS = {
    Kind.FIXED: "Fixed effects",
    Kind.SD: "Random effects",
    Kind.CORRELATION: "Random effects",
    Kind.SHARE: "Classes",
}
_WORDS = {
    Kind.SIGMA: "Residual SD",
    Kind.ADDITIVE: "Additive residual SD",
    Kind.PROPORTIONAL: "Proportional residual SD",
    Kind.VARIANCE_FUNCTION: "Variance function",
    Kind.RESIDUAL_CORRELATION: "Residual correlation",
    Kind.SHARE: "Share of the population",
}


class Resampled(NamedTuple):
    """Intervals by resampling. ``key`` begins their columns' names, and ``note`` says how they were found."""

    key: str
    title: str
    limits: pd.DataFrame  # ``lower`` and ``upper``, by parameter
    note: str
    result: ImportanceResampling | Study


def parameter_table(fit: Fit, uncertainty: Any = None) -> pd.DataFrame:
    """The report's table of parameters, to format for a paper or save to a spreadsheet.

    Parameters
    ----------
    fit : Fit
    uncertainty : optional
        The result of ``pn.bootstrap`` or ``pn.sir`` on this fit, or a list of both.

    Returns
    -------
    DataFrame
        A row for each parameter: its ``group``, ``label`` and ``unit``; the columns of ``fit.estimates``; whether it
        is ``held``; and ``cv`` and ``shrinkage`` in percent. The CV of a log-normal parameter is sqrt(exp(SD^2) - 1).
        95% intervals by resampling are in ``bootstrap_lower`` and ``bootstrap_upper``, or ``sir_lower`` and
        ``sir_upper``.

    Examples
    --------
    >>> row = pn.parameter_table(fit).loc["sd(CL)"]
    >>> print(row["label"], round(row["cv"]))
    SD of log(CL) between ID 27
    """
    if not isinstance(fit, Fit):
        raise ModelError(f"parameter_table takes a fit, not {type(fit).__name__}.")
    parameters = fit.problem.parameters
    estimates = fit.estimates
    described = descriptions(parameters)
    entries = [entry for entry in parameters.table if entry.name in estimates.index]
    about = pd.DataFrame(
        {
            "group": [_GROUPS.get(entry.kind, _RESIDUAL) for entry in entries],
            "label": [described[entry.name].label or _words(fit, entry) for entry in entries],
            "unit": [described[entry.name].unit for entry in entries],
        },
        [entry.name for entry in entries],
    )
    # A sequential fit may also have residual parameters that only its first stage knows.
    names = [*about.index, *estimates.index.difference(about.index, sort=False)]
    table = about.reindex(names).fillna({"group": _RESIDUAL, "label": "", "unit": ""}).join(estimates)
    table["held"] = table.index.isin([entry.name for entry in entries if entry.held])
    cv = lognormal_cv(parameters, estimates)
    cv |= {entry.name: estimates.at[entry.name, "estimate"] for entry in entries if _is_proportional(parameters, entry)}
    table["cv"] = 100 * pd.Series(cv, dtype=float)
    table["shrinkage"] = 100 * fit.shrinkage.drop("residual")
    for one in resampled(fit, uncertainty):
        table = table.join(one.limits.add_prefix(f"{one.key}_"))
    return table.rename_axis("parameter")


def _is_proportional(parameters: Parameters, entry: Entry) -> bool:
    """Whether it is a residual SD as a fraction of the prediction."""
    if entry.kind is Kind.SIGMA:
        return parameters.model.endpoints[entry.endpoint].error == "proportional"
    return entry.kind is Kind.PROPORTIONAL and parameters.model.endpoints[entry.endpoint].error == "combined"


def _words(fit: Fit, entry: Entry) -> str:
    """What a parameter is, if the model gives it no label."""
    parameters = fit.problem.parameters
    model = parameters.model
    if entry.kind is Kind.FIXED:
        coefficient = next(c for c in parameters.fixed if c.name == entry.name)
        if not coefficient.column.name or model.is_linear:
            return ""
        return f"Effect of {describe(model, coefficient.column.name).words} on {_scale(parameters, coefficient.owner)}"
    if entry.kind in (Kind.SD, Kind.CORRELATION):
        level = parameters.blocks[entry.block].level
        effects = " and ".join(_effect(parameters, parameters.effects(level)[k]) for k in entry.effects)
        groups = describe(model, fit.problem.observations.grouping[level]).words
        return f"{'SD' if entry.kind is Kind.SD else 'Correlation'} of {effects} between {groups}"
    words = _WORDS[Kind.PROPORTIONAL if _is_proportional(parameters, entry) else entry.kind]
    if entry.endpoint < 0 or len(model.endpoints) == 1:
        return words
    endpoint = model.endpoints[entry.endpoint]
    return f"{words}, {describe(model, endpoint.column, endpoint.key).label or f'{model.endpoint} {endpoint.key}'}"


def _scale(parameters: Parameters, name: str) -> str:
    """A parameter on the scale to which covariates and random effects are added, as ``log(CL)``."""
    transform = parameters.transforms[name]
    return name if transform is IDENTITY else f"{transform.name}({name})"


def _effect(parameters: Parameters, effect: Effect) -> str:
    if effect.column.name:
        return f"the coefficient {effect.name}"
    return "the intercept" if effect.parameter == LINEAR_PREDICTOR else _scale(parameters, effect.parameter)


def resampled(fit: Fit, uncertainty: Any) -> list[Resampled]:
    """The intervals in each result that the argument ``uncertainty`` holds."""
    given = uncertainty if isinstance(uncertainty, list | tuple) else [uncertainty]
    found = [_resampled(fit, result) for result in given if result is not None]
    if len({one.key for one in found}) < len(found):
        raise ModelError("uncertainty takes at most one bootstrap and one result of pn.sir.")
    return found


def _resampled(fit: Fit, result: Any) -> Resampled:
    if isinstance(result, ImportanceResampling):
        table = result.intervals()
        _refuse_another_fits(fit, table["estimate"], "pn.sir")
        note = f"SIR: sampling importance resampling, with {result.effective_size:,.0f} effective draws."
        return Resampled("sir", "SIR", table[["lower", "upper"]], note, result)
    if not isinstance(result, Study):
        raise ModelError(f"uncertainty takes the result of pn.bootstrap or pn.sir, not {type(result).__name__}.")
    if len(result.arms) > 1:
        raise ModelError(f"This study compares {result.arms}. For one fit's intervals, give pn.bootstrap(fit).")
    table = result.summary()
    _refuse_another_fits(fit, table["true"], "pn.bootstrap")
    note = (
        f"Bootstrap: percentiles of the {len(result.draws()):,} fits that converged, of {result.n:,} replicates "
        f"({result.kind}, seed {result.seed})."
    )
    return Resampled("bootstrap", "Bootstrap", table[["lower", "upper"]], note, result)


def _refuse_another_fits(fit: Fit, began_at: pd.Series, call: str) -> None:
    """Another fit's intervals would look right beside this one's estimates."""
    estimates = fit.estimates
    own = estimates.reindex(began_at.index)
    tolerance = np.fmax(SAME_FIT * own["se"], 1e-3 * own["estimate"].abs())
    differing = list(began_at.index[~((began_at - own["estimate"]).abs() <= tolerance)])
    differing += list(estimates.index[estimates["se"].notna()].difference(began_at.index))
    if differing:
        raise ModelError(f"This result of {call} is of another fit: it differs in {differing[0]}. Give {call}(fit).")
