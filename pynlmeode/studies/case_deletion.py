"""Each subject's influence: how the estimates move when that subject is left out."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import group_codes
from pynlmeode.errors import ConvergenceWarning, DataError, ModelError, warn
from pynlmeode.estimators.at_optimum import AtOptimum, has_objective, refuse_without_objective, refuse_without_optimum
from pynlmeode.estimators.conditional.estimator import NONSMOOTH_SEARCH
from pynlmeode.estimators.optimizer import SearchSettings, minimize
from pynlmeode.estimators.quadratic_model import bounded_step
from pynlmeode.estimators.refitting import fit_like
from pynlmeode.likelihood.hessian import differenced
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.results.fit import Fit
from pynlmeode.studies.checkpoint import begun, describe_fit
from pynlmeode.studies.resampling.replicates import refuse_learnt_terms
from pynlmeode.studies.runner import Runner

TASK = 10  # the subjects that a worker is given at once
SEARCH = SearchSettings(gain_tolerance=1e-5, max_iter=0)  # ends within 0.01 standard errors, with no Hessian
LONGEST_STEP = 10.0  # of the one-step approximation, in standard errors


def influence(
    fit: Fit,
    *,
    refit: bool = True,
    n_jobs: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = True,
) -> pd.DataFrame:
    """How far the estimates move when each subject in turn is left out.

    Parameters
    ----------
    fit
        A converged fit with standard errors.
    refit
        False takes one Newton step in place of each fit. That costs less than one fit in all, but understates a large
        influence. It takes fits by FO, FOCE, Laplace's approximation or quadrature.
    n_jobs, checkpoint, progress
        As in ``pn.bootstrap``.

    Returns
    -------
    DataFrame
        A row for each subject. ``cook`` is sqrt(d' inv(C) d), for the change d in the estimates and their covariance C.
        ``delta_ofv`` is how much better the other subjects are fitted without this one (NaN for ``"lb"``), and
        ``converged`` is that fit's. Then comes the change in each parameter, in standard errors.

    Examples
    --------
    >>> theoph = pn.datasets.load("theoph", events=True)
    >>> pk = pn.library.oral() + pn.library.compartments(1) + pn.library.linear_elimination()
    >>> fit = pn.fit(pn.Model("DV ~ cp", pk, random=pn.PdDiag("ka + CL ~ 1"), transform="log"), theoph)
    >>> int(pn.influence(fit)["CL"].idxmax())
    1
    """
    if refit:
        refuse_without_optimum(fit, "influence")
    else:
        refuse_without_objective(fit, "influence with refit=False")
    if not fit.problem.observations.grouping or fit.problem.n_subjects < 2:
        raise ModelError('influence needs several subjects. If the data has them, name the column: groups="Subject".')
    if not np.any(np.diag(fit.estimate.covariance) > 0):
        raise ModelError('influence needs standard errors. Give it pn.refit(fit, covariance="default").')
    if not has_objective(fit.settings):
        refuse_learnt_terms(fit.model, f'influence with method="{fit.settings.method}"')
    subjects, _, _ = fit.problem.slots(0)
    if refit:
        folder = begun(checkpoint, lambda: {"kind": "influence", **describe_fit(fit)})
        firsts = range(0, len(subjects), TASK)
        unit = f" x {TASK} subjects"
        with Runner("influence", unit, len(firsts), n_jobs=n_jobs, checkpoint=folder, progress=progress) as runner:
            rows = np.vstack(runner.run(firsts, partial(_task, fit)))
    else:
        rows = np.array(_after_one_step(AtOptimum(fit)))

    changes, distances = _in_standard_errors(fit, rows[:, 2:])
    table = pd.DataFrame({"cook": distances, "delta_ofv": rows[:, 0], "converged": rows[:, 1] == 1}, subjects)
    if not table["converged"].all():
        unconverged = subjects[~table["converged"]].tolist()
        warn(f"The fits without these subjects have not converged: {unconverged!s:.200}.", ConvergenceWarning)
    return pd.concat([table, changes.set_axis(subjects)], axis=1)


def _in_standard_errors(fit: Fit, values: NDArray) -> tuple[pd.DataFrame, NDArray]:
    """The changes from the fit's estimates to each row of ``values``, and their Mahalanobis lengths.

    They are taken on the scale of the values, where an SD that falls to zero has moved a finite way.
    """
    known = np.diag(fit.estimate.covariance) > 0
    covariance = fit.estimate.covariance[np.ix_(known, known)]
    errors = np.sqrt(np.diag(covariance))
    changes = (values - fit.estimate.values)[:, known] / errors
    precision = np.linalg.pinv(covariance / np.outer(errors, errors), rcond=1e-10, hermitian=True)
    distances = np.sqrt(np.sum(changes @ precision * changes, axis=1))
    return pd.DataFrame(changes, columns=np.array(fit.problem.parameters.names)[known]), distances


def _row(optimum: AtOptimum, theta: NDArray, fall: float, converged: bool) -> list[float]:
    values, _ = optimum.parameters.values(theta)
    return [float(fall), float(converged), *values.tolist()]


def _after_one_step(optimum: AtOptimum) -> list[list[float]]:
    """Without a subject the gradient at the estimates is less its score, and Newton's step follows from that."""
    errors = optimum.coordinates.scale
    information = optimum.information * np.outer(errors, errors)
    low, high = (optimum.coordinates.limits - optimum.theta) / errors
    rows = []
    for score in optimum.scores * errors:
        step = bounded_step(information, -score, LONGEST_STEP, low, high)
        fall = step @ (score - 0.5 * information @ step)
        rows.append(_row(optimum, optimum.theta + step * errors, fall, converged=True))
    return rows


def _task(fit: Fit, first: int) -> Callable[[], Any]:
    job = _after_searches if has_objective(fit.settings) else _after_fits
    return partial(job, fit, range(first, min(first + TASK, fit.problem.n_subjects)))


def _fit_without(fit: Fit, subject: int) -> Fit | None:
    """A new fit of the other subjects' data, if the model can be fitted to that."""
    problem = fit.problem
    model = fit.model.following(fit.model_for(None).old_rules)
    codes = group_codes(fit.data, problem.observations.grouping[:1])
    own_row = problem.schedule.row[np.argmax(problem.layout.subject == subject)]
    with suppress(ModelError, DataError):
        return fit_like(fit, model, fit.data[codes != codes[own_row]], threads=1, progress=False)
    return None


def _after_fits(fit: Fit, subjects: range) -> list[list[float]]:
    """A worker's job, for a method that minimises no one function: fit the data without each of these subjects."""
    rows = []
    for subject in subjects:
        row = [math.nan, 0.0, *[math.nan] * len(fit.estimate.values)]
        others = _fit_without(fit, subject)
        if others and others.problem.parameters.names == fit.problem.parameters.names:  # else a level has gone too
            fall = fit.ofv - fit.estimate.subject_ofv[subject] - others.ofv
            row = [float(fall), float(others.converged), *others.estimate.values.tolist()]
        rows.append(row)
    return rows


def _after_searches(fit: Fit, subjects: range) -> list[list[float]]:
    """A worker's job: search from the fit's estimates and modes, without each of these subjects."""
    optimum = AtOptimum(fit)
    settings = replace(NONSMOOTH_SEARCH if optimum.objective.nonsmooth else SEARCH, max_iter=fit.settings.max_iter)
    excess = fit.estimate.excess_curvature
    curvature = np.reshape(excess, optimum.information.shape) if excess else None
    rows = []
    with np.errstate(all="ignore"):
        for subject in subjects:
            others = _Without(optimum.objective, subject)
            first = others.evaluate(optimum.theta, optimum.modes)
            found = minimize(others, optimum.theta, optimum.coordinates, settings, first=first, curvature=curvature)
            if (revived := _with_revived_sds(fit, subject, found.theta)) is not None:
                again = minimize(others, revived, optimum.coordinates, settings)
                found = again if again.value < found.value else found
            rows.append(_row(optimum, found.theta, first[0] - found.value, found.converged))
    return rows


def _with_revived_sds(fit: Fit, subject: int, theta: NDArray) -> NDArray | None:
    """``theta`` with the variances of a new fit without the subject, if an SD that was at zero has grown in that.

    An SD at zero has no gradient, whoever is left out, so a plain search would never move it. The new fit's fixed
    effects are of no use, as it may have centred a covariate anew or lost a level.
    """
    others = _fit_without(fit, subject) if fit.estimate.at_zero else None
    if others is None or set(fit.estimate.at_zero) <= set(others.estimate.at_zero):
        return None
    parameters = others.problem.parameters
    variances = parameters.vector(others.estimate.values)[parameters.n_fixed :]
    revived = np.concatenate([theta[: fit.problem.parameters.n_fixed], variances])
    return revived if len(revived) == len(theta) else None


class _Without:
    """The objective less one subject's share. The data stays bound as it is, so every parameter keeps its meaning."""

    def __init__(self, objective: MarginalLikelihood, subject: int) -> None:
        self._objective = objective
        self._subject = subject

    def evaluate(self, theta: NDArray, start: NDArray | None = None) -> tuple[float, NDArray]:
        value, gradient = self._objective.evaluate(theta, start)
        if not math.isfinite(value):
            return value, gradient
        return value - self._objective.values[self._subject], gradient - self._objective.scores[self._subject]

    def accept(self) -> None:
        self._objective.accept()

    def information(self) -> NDArray:
        return self._objective.information((np.arange(self._objective.n_subjects) != self._subject).astype(float))

    def hessian(self, theta: NDArray, steps: NDArray) -> NDArray:
        return differenced(self.evaluate, theta, steps)
