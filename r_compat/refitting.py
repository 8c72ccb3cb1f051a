"""A model fitted by R's nlme, with the results under our names."""

from __future__ import annotations

import time
from dataclasses import dataclass

import numpy as np
import pandas as pd

import pynlmeode as pn
from pynlmeode.results import inference
from r_compat import session
from r_compat.frames import data_frame
from r_compat.translation import Translation, bind

TIMEOUT = 600.0  # seconds


@dataclass(frozen=True, repr=False)
class RFit:
    """What R found, named as in a ``Fit``. R's failure to converge is an error, so ``converged`` is always true.

    ``predictions`` has ``PRED``, ``IPRED`` and the residual ``SD`` of each observation. ``tight`` is false if R
    converged only at a loose tolerance.
    """

    llf: float
    estimates: pd.DataFrame
    params: pd.Series
    bse: pd.Series
    random_effects: dict[str, pd.DataFrame]
    predictions: pd.DataFrame
    seconds: float
    tight: bool
    version: str
    converged: bool = True

    def __repr__(self) -> str:
        return f"<Fit by {self.version}: log-likelihood {self.llf:.3f}. See .estimates>"


def _estimates(translation: Translation, results: dict) -> pd.DataFrame:
    """R's estimates, standard errors and 95% intervals, on the natural scale of each of our parameters."""
    parameters = translation.problem.parameters
    # The margin is half the interval's width, on the scale of the value.
    table = pd.DataFrame(np.nan, parameters.names, ["value", "se", "margin"])
    table["value"] = pd.Series(translation.start)  # which held parameters keep
    fixed = [coefficient.name for coefficient in translation.effects.coefficients]
    table.loc[fixed] = np.c_[results["fixed"], results["se"], results["margin"]]
    variance_se = np.array(results["variance_se"])
    variance_margin = inference.quantile(0.95) * variance_se
    table.loc[list(translation.reported)] = np.c_[results["variances"], variance_se, variance_margin]

    values, errors, margins = table.to_numpy(copy=True).T
    for k, coefficient in enumerate(parameters.fixed):
        errors[k] *= coefficient.transform.slope(values[k])  # the delta method
    lower, upper = inference.intervals(parameters, values, margins, variance_factors=())
    columns = {"estimate": parameters.natural(values), "se": errors, "lower": lower, "upper": upper}
    return pd.DataFrame(columns, parameters.names)


def _random_effects(translation: Translation, results: dict) -> dict[str, pd.DataFrame]:
    """For each level, each group's modes. R gives them for each observation, one effect after another."""
    problem = translation.problem
    grouping = problem.observations.grouping
    tables = {}
    for level, (effects, modes) in enumerate(zip(translation.effects.effects, results["effects"], strict=True)):
        labels = problem.data[list(grouping[: level + 1])].iloc[problem.rows]
        index = pd.MultiIndex.from_frame(labels) if level else pd.Index(labels.iloc[:, 0].tolist(), name=grouping[0])
        table = pd.DataFrame(np.reshape(modes, (len(effects), -1)).T, index, [effect.name for effect in effects])
        tables[grouping[level]] = table[~index.duplicated()]
    return tables


def run(translation: Translation, timeout: float = TIMEOUT) -> RFit:
    """Fit in embedded R. Raises ``RError`` if R fails."""
    problem = translation.problem
    with session.LOCK:
        session.require("nlme")
        if problem.model.states:
            session.require("deSolve")
        records = data_frame(translation.frame)
        began = time.perf_counter()
        fit_in_r = session.source("running.R")
        results = session.plain(session.call(fit_in_r, translation.helpers, translation.body, records, float(timeout)))
    seconds = time.perf_counter() - began
    predictions = pd.DataFrame(
        {"PRED": results["population"], "IPRED": results["individual"], "SD": results["sd"]},
        problem.data.index[problem.rows],
    )
    r_order = [coefficient.label for coefficient in translation.effects.coefficients]
    our_order = [coefficient.label for coefficient in problem.parameters.fixed if not coefficient.held]
    return RFit(
        llf=results["llf"][0],
        estimates=_estimates(translation, results),
        params=pd.Series(results["fixed"], r_order)[our_order],
        bse=pd.Series(results["se"], r_order)[our_order],
        random_effects=_random_effects(translation, results),
        predictions=predictions.iloc[np.argsort(problem.rows)],
        seconds=seconds,
        tight=results["tight"][0],
        version=results["version"][0],
    )


@dataclass(frozen=True)
class NlmeMethod:
    """``nlme_method(model, data)`` fits by R's nlme under ML, and can be one of the ``methods`` of ``pn.bootstrap``.

    Gives an ``RFit``. Raises ``RError`` if R fails, and ``pn.ModelError`` if nlme cannot express the model.

    Parameters
    ----------
    model
        A ``Model``.
    data
        A DataFrame of records.

    Returns
    -------
    RFit
        R's estimates.

    Examples
    --------
    >>> line = pn.Model("follicles ~ a + b * Time", random="a ~ 1 | Mare", start={"a": 10, "b": -1})
    >>> r_compat.nlme_method(line, ovary).params.round(1).tolist()
    [10.9, 2.3]
    """

    name: str = "nlme"

    def __call__(self, model: pn.Model, data: pd.DataFrame) -> RFit:
        return run(Translation(bind(model, data)))


nlme_method = NlmeMethod()
