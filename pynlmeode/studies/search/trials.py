"""The fits that a search tries, on the runner's workers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from pynlmeode.errors import ConvergenceWarning, DataError, ModelError, warn
from pynlmeode.estimators.diagnosis import SINGULAR
from pynlmeode.model.transforms import LOG, Kind
from pynlmeode.results.fit import Fit
from pynlmeode.studies.runner import Runner, quietly

LARGEST_LOG_ERROR = 1.0  # with more, a typical value's 95% interval spans a factor of 50

Fitter = Callable[[], Fit]  # gives the same fit whenever and wherever it is called


class Trial(NamedTuple):
    """What a search needs of a fit. A checkpoint keeps all of it but the ``fit``."""

    ofv: float  # NaN if the model could not be fitted at all
    llf: float
    n_parameters: int
    failure: str  # why there is no converged fit; or empty
    doubt: str  # which of a converged fit's parameters are on a boundary, or are not determined; or empty
    is_determined: bool  # whether it has converged, and any doubt is only about its variances
    fit: Fit | None = None

    def fit_by(self, fitter: Fitter) -> Fit:
        """The fit itself. If it was not kept, its ``fitter`` makes it again."""
        return quietly(fitter) if self.fit is None else self.fit


def tried(fitter: Fitter) -> Trial:
    """A worker's job. A model that cannot be fitted is a result like any other."""
    try:
        fit = fitter()
    except (ModelError, DataError) as error:
        return Trial(math.nan, math.nan, 0, failure=str(error), doubt="", is_determined=False)
    messages = " ".join(fit.messages)
    failure = "" if fit.converged else messages or f"The fit has not converged: {fit.status}."
    table = fit.problem.parameters.table
    errors = np.sqrt(np.abs(fit.estimate.covariance.diagonal()))
    estimated = [(entry, error) for entry, error in zip(table, errors, strict=True) if not entry.held]
    lacking = [entry for entry, error in estimated if math.isnan(error)] if fit.settings.covariance else []
    typical = [(entry, error) for entry, error in estimated if entry.kind is Kind.FIXED and entry.scale is LOG]
    vague = [entry.name for entry, error in typical if error > LARGEST_LOG_ERROR]

    doubt = ""
    if lacking or _has_singular_block(fit):
        doubt = messages or "Some estimates have no standard error."
    elif vague:
        doubt = f"The standard error is over {LARGEST_LOG_ERROR:.0%} for {', '.join(vague)}."
    is_determined = not (failure or vague or any(entry.kind is Kind.FIXED for entry in lacking))
    return Trial(fit.ofv, fit.llf, fit.n_parameters, failure, doubt, is_determined, fit)


def _has_singular_block(fit: Fit) -> bool:
    parameters = fit.problem.parameters
    values = dict(zip(parameters.names, fit.estimate.values, strict=True))
    correlations = [np.array([values[name] for name in block.names[block.size :]]) for block in parameters.blocks]
    return any(
        block.least_eigenvalue(own) < SINGULAR for block, own in zip(parameters.blocks, correlations, strict=True)
    )


def run_trials(runner: Runner, fitters: Mapping[str, Fitter]) -> list[Trial]:
    """Try each fit. Its key must name it among all those of the search."""
    return runner.run(
        fitters,
        lambda key: partial(tried, fitters[key]),
        write=lambda trial: trial[:-1],
        read=_from_checkpoint,
        failures=lambda trial: bool(trial.failure),
    )


def _from_checkpoint(saved: Any) -> Trial:
    ofv, llf, n_parameters, failure, doubt, is_determined = saved
    return Trial(float(ofv), float(llf), int(n_parameters), str(failure), str(doubt), bool(is_determined))


def threads_for(n_jobs: int | None) -> int | None:
    """The threads of each fit: as many as pay, unless workers share the cores."""
    return None if n_jobs in (None, 1) else 1


def repeat_warnings(fit: Fit) -> None:
    """Trials are quiet, but the fit that a search gives must say what any fit would."""
    for message in fit.messages:
        warn(message, ConvergenceWarning)
