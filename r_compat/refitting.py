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


def _estimates(translation: Translation, found: dict) -> pd.DataFrame:
    parameters = translation.problem.parameters
    table = pd.DataFrame(np.nan, parameters.names, ["value", "se", "margin"])
    table["value"] = pd.Series(translation.start)  # which held parameters keep
    table.loc[[c.name for c in translation.effects.coefficients]] = np.c_[found["fixed"], found["se"], found["margin"]]
    errors = np.array(found["variance_se"])
    table.loc[list(translation.reported)] = np.c_[found["variances"], errors, inference.quantile(0.95) * errors]
    values, errors, margins = table.to_numpy(copy=True).T
    errors[: len(parameters.fixed)] *= [c.transform.slope(v) for c, v in zip(parameters.fixed, values, strict=False)]
    columns = [parameters.natural(values), errors, *inference.intervals(parameters, values, margins)]
    return pd.DataFrame(np.transpose(columns), parameters.names, ["estimate", "se", "lower", "upper"])


def run(translation: Translation, timeout: float = TIMEOUT) -> RFit:
    """Fit in embedded R. Raises ``RError`` if R fails."""
    problem, effects = translation.problem, translation.effects
    with session.LOCK:
        session.require("nlme", *["deSolve"] * bool(problem.model.states))
        records, began = data_frame(translation.frame), time.perf_counter()
        found = session.plain(
            session.call(session.source("running.R"), translation.helpers, translation.body, records, float(timeout))
        )
    seconds, grouping = time.perf_counter() - began, problem.observations.grouping
    tables = {}
    for level, (own, values) in enumerate(zip(effects.effects, found["effects"], strict=True)):
        labels = problem.data[list(grouping[: level + 1])].iloc[problem.rows]
        index = pd.MultiIndex.from_frame(labels) if level else pd.Index(labels.iloc[:, 0].tolist(), name=grouping[0])
        table = pd.DataFrame(np.reshape(values, (len(own), -1)).T, index, [effect.name for effect in own])
        tables[grouping[level]] = table[~index.duplicated()]
    predictions = pd.DataFrame(
        {"PRED": found["population"], "IPRED": found["individual"], "SD": found["sd"]}, problem.data.index[problem.rows]
    )
    labels, order = [c.label for c in effects.coefficients], [c.label for c in problem.parameters.fixed if not c.held]
    return RFit(
        llf=found["llf"][0],
        estimates=_estimates(translation, found),
        params=pd.Series(found["fixed"], labels)[order],
        bse=pd.Series(found["se"], labels)[order],
        random_effects=tables,
        predictions=predictions.iloc[np.argsort(problem.rows)],
        seconds=seconds,
        tight=found["tight"][0],
        version=found["version"][0],
    )


@dataclass(frozen=True)
class NlmeMethod:
    """``nlme_method(model, data)`` fits by R's nlme under ML, and can be one of the ``methods`` of ``pn.bootstrap``.

    Gives an ``RFit``. Raises ``RError`` if R fails, and ``pn.ModelError`` if nlme cannot express the model.
    """

    name: str = "nlme"

    def __call__(self, model: pn.Model, data: pd.DataFrame) -> RFit:
        return run(Translation(bind(model, data)))


nlme_method = NlmeMethod()
