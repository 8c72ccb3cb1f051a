"""``fit``: check the request, search for the best optimum, and say what needs saying."""

from __future__ import annotations

import math
import time
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.errors import ConvergenceWarning, DataError, ModelError, warn
from pynlmeode.estimators import small_sample
from pynlmeode.estimators.em.search import finished_if_needed, first_stage, second_stage
from pynlmeode.estimators.methods import covariance_named, method_named, refuse_unserved
from pynlmeode.estimators.mixture import MixtureSearch, refuse_unfit_for_mixture
from pynlmeode.estimators.outcome import Outcome
from pynlmeode.estimators.penalties import problem_within, read_priors, with_history_in
from pynlmeode.estimators.progress import FitProgress
from pynlmeode.estimators.rivals.search import Origin, OtherOptimum
from pynlmeode.estimators.search import Search
from pynlmeode.estimators.without_floor import lifts_floor, without_floor
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.model.language.expression import names, symbol
from pynlmeode.model.model import Model
from pynlmeode.problem.classes import without_classes
from pynlmeode.problem.prior_ranges import informed
from pynlmeode.problem.problem import Problem
from pynlmeode.results.approximation import approximation
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.fit import Fit
from pynlmeode.results.methods import default_method

LEAST_OFV_ERROR = 0.0001


def fit(
    model: Model,
    data: pd.DataFrame,
    method: str | None = None,
    *,
    max_iter: int = 500,
    reml: bool = False,
    covariance: str | None = "default",
    rtol: float = 1e-6,
    solver: str = "auto",
    points: int | None = None,
    ofv_error: float | None = None,
    floor: bool = True,
    priors: Mapping[str, Any] | None = None,
    multistart: int = 1,
    seed: int = 0,
    threads: int | None = None,
    progress: bool = True,
) -> Fit:
    """Estimate the model's parameters from the data.

    Parameters
    ----------
    model
        A ``Model``.
    data
        A DataFrame of records.
    method
        ``"focei"`` (the default), ``"foce"``, ``"fo"``, ``"laplace"`` (the default for censored data, and for
        distributions other than the normal), ``"agq"`` (adaptive quadrature, with ``points`` nodes for each random
        effect), ``"lb"`` (Lindstrom-Bates, as R's nlme), or the exact ``"imp"`` (importance sampling) and ``"saem"``.
        If none is named and the approximation breaks down, the fit finishes by ``"imp"``, and says so.
    max_iter
        0 gives the objective and the random effects at the starting values.
    reml
        Restricted maximum likelihood, for ``"lb"``.
    covariance
        ``"conservative"`` (the default: the larger of the next two, with Student's t), ``"sandwich"`` (NONMEM's
        default), ``"hessian"``, ``"score"``, or None. ``"lb"`` has R's standard errors, or None.
    rtol
        The integrators' relative tolerance. ``solver="explicit"`` or ``"implicit"`` overrides the automatic choice.
    solver
        See ``rtol``.
    points
        See ``method``.
    ofv_error
        For ``"imp"`` and ``"saem"``, the Monte Carlo error of the objective to aim for; by default about 0.02.
    floor
        For Laplace's method, whether the curvature of a nearly flat mode has a floor. False gives NONMEM's objective.
    priors
        By parameter, as ``pn.sample`` takes them or ``as_priors`` makes them. The fit then maximises the penalised
        likelihood, and a prior's range acts as bounds.
    multistart
        1 also tries the starts from which the model's structure says that a better optimum may be reached, within a
        bound on the work. 0 tries none. More adds starts that are scattered by ``seed`` round the model's own.
    seed
        For those starts, and for the draws of ``"imp"`` and ``"saem"``.
    threads
        By default, as many as pay. The result does not depend on it.
    progress
        Whether a long fit shows a progress bar in a terminal or notebook. It is logged in any case.

    Returns
    -------
    Fit
        Print its ``summary()``.

    Examples
    --------
    >>> print(pn.fit(model, data).estimates.loc["CL", "estimate"].round(2))
    2.75
    """
    return _fit(
        model,
        data,
        method,
        origin=None,
        by_default=method is None,
        max_iter=max_iter,
        reml=reml,
        covariance=covariance,
        rtol=rtol,
        solver=solver,
        points=points,
        ofv_error=ofv_error,
        floor=floor,
        priors=priors,
        multistart=multistart,
        seed=seed,
        threads=threads,
        progress=progress,
    )


def fit_on_branch(
    model: Model,
    data: pd.DataFrame,
    method: str | None = None,
    earlier: Fit | None = None,
    by_default: bool = False,
    **options: Any,
) -> Fit:
    """``fit``, for a model that starts at an optimum of much the same data. It stays on that side of a flip-flop,
    unless a new compartment fits far better on the other.

    If that optimum is an ``earlier`` fit of this very data, its modes and curvature are carried over. It keeps to its
    method even where that breaks down, unless the user left the choice to us: ``by_default``.
    """
    options = (fit.__kwdefaults__ or {}) | options
    origin = Origin(earlier, has_same_data=earlier is not None and data is earlier.data)
    return _fit(model, data, method, origin=origin, by_default=by_default, **options)


def fit_as_given(model: Model, data: pd.DataFrame, method: str, **options: Any) -> Fit:
    """``fit``, whose first search is from the model's own start, however far its typical curve is from the data."""
    options = (fit.__kwdefaults__ or {}) | options
    return _fit(model, data, method, origin=None, by_default=False, as_given=True, **options)


def _fit(
    model: Model,
    data: pd.DataFrame,
    method: str | None,
    *,
    origin: Origin | None,
    by_default: bool,
    as_given: bool = False,
    max_iter: int,
    reml: bool,
    covariance: str | None,
    rtol: float,
    solver: str,
    points: int | None,
    ofv_error: float | None,
    floor: bool,
    priors: Mapping[str, Any] | None,
    multistart: int,
    seed: int,
    threads: int | None,
    progress: bool,
) -> Fit:
    began = time.perf_counter()
    if not isinstance(model, Model):
        raise ModelError(f"fit takes a Model and then the data, not {type(model).__name__}.")
    estimator = default_method(censored=False) if method is None else method_named(method)
    _check_counts(max_iter, multistart, points)
    _check_error(ofv_error)
    if isinstance(data, pd.DataFrame):
        data = without_classes(model, data).copy()
    problem = Problem(model, data, markov=estimator.markov, searching=max_iter > 0)
    if method is None:
        estimator = default_method(problem.censored, model)
    known = read_priors(problem.parameters, priors)
    settings = Settings(
        method=estimator.name,
        reml=bool(reml),
        covariance=covariance_named(covariance, estimator),
        max_iter=int(max_iter),
        rtol=rtol,
        solver=solver,
        points=points,
        multistart=int(multistart),
        seed=seed,
        priors=dict(priors) if priors else None,
        ofv_error=ofv_error,
        floor=bool(floor),
    )
    refuse_unserved(problem, settings)
    _check_data(problem, settings, informed(known))
    searched = problem_within(known, problem) if max_iter else problem

    with np.errstate(all="ignore"), FitProgress(enabled=progress) as shown:
        first = first_stage(problem, settings)
        searching = replace(first, floor=True) if max_iter else first
        search: Search | MixtureSearch
        if model.mixture:
            search = MixtureSearch(searched, searching, threads, shown, origin)
        else:
            search = Search(searched, searching, threads, shown, origin, as_given)
        best = search.run()
        others = search.other_optima()
        of_search = best.estimate
        if first is not settings:
            best = second_stage(searched, search.evaluator, best, settings, shown)
        elif by_default:
            best, settings = finished_if_needed(searched, search.evaluator, best, settings, shown)
        if lifts_floor(settings):
            likelihood_of = (
                search.likelihood if isinstance(search, MixtureSearch) else partial(approximation, search.evaluator)
            )
            best = without_floor(searched, likelihood_of, best, settings, shown.report)
        estimate = best.estimate
        if max_iter and settings.covariance == "conservative":
            estimate = _corrected_for_small_samples(search.evaluator, best)
        shown.note(f"{estimate.status}, objective {estimate.ofv:.3f}")
    messages = (*estimate.messages, *search.messages)
    # Other optima are known only by the first stage's objective, so it is their distance from the best that is kept.
    has_second_stage = (settings is not first or lifts_floor(settings)) and best.estimate is not of_search
    shift = estimate.ofv - of_search.ofv if has_second_stage else 0.0
    evaluations = sum(outcome.estimate.evaluations for outcome in search.outcomes)
    estimate = replace(
        with_history_in(problem.parameters, estimate, searched.parameters),
        messages=messages,
        by_default=by_default,
        evaluations=evaluations + has_second_stage * estimate.evaluations,
        attempts=tuple(outcome.estimate.ofv + shift for outcome in search.outcomes),
        other_optima=tuple(_as_numbers(searched, other, shift) for other in others),
        seconds=time.perf_counter() - began,
    )
    for message in messages:
        warn(message, ConvergenceWarning)
    return Fit(problem, settings, estimate)


def _check_counts(max_iter: Any, multistart: Any, points: Any) -> None:
    def is_whole(count: Any, least: int) -> bool:
        return isinstance(count, int | np.integer) and bool(count >= least)

    if not (is_whole(max_iter, 0) and is_whole(multistart, 0)):
        raise ModelError("max_iter must be a whole number from 0, and so must multistart.")
    if points is not None and not is_whole(points, 1):
        raise ModelError(f"points must be a whole number from 1, not {points!r}.")


def _check_error(ofv_error: Any) -> None:
    if ofv_error is not None and not (isinstance(ofv_error, Real) and LEAST_OFV_ERROR <= float(ofv_error) < math.inf):
        raise ModelError(f"ofv_error must be a number from {LEAST_OFV_ERROR}, such as 0.005; not {ofv_error!r}.")


def _check_data(problem: Problem, settings: Settings, with_priors: set[str]) -> None:
    """Refuse data that cannot give what is asked for, and warn of rows that are left out.

    The parameters ``with_priors`` need nothing of the data.
    """
    if problem.model.mixture:
        refuse_unfit_for_mixture(problem)
    # The subjects' scores cannot span more parameters than there are subjects.
    if settings.covariance == "score" and small_sample.observed_subjects(problem) <= problem.parameters.size:
        raise ModelError('covariance="score" needs more subjects than parameters. Use "hessian".')
    if settings.max_iter:
        _refuse_inestimable(problem, with_priors)
    _refuse_pooled_replicates(problem)
    problem.observations.warn_of_missing()


def _refuse_inestimable(problem: Problem, with_priors: set[str]) -> None:
    parameters = problem.parameters
    estimated = {coefficient.owner for coefficient in parameters.free if coefficient.name not in with_priors}
    for block in parameters.blocks:
        sds = zip(block.effects, block.names, block.held, strict=False)
        estimated |= {effect.parameter for effect, sd, held in sds if not held and sd not in with_priors}
    for name in problem.model.parameters:
        if name in estimated and name not in (*problem.used, *names(problem.model.modelled_shares)):
            remedy = problem.schedule.unused_dose_line(name) or "Hold it, or remove it."
            raise ModelError(f"Parameter {name!r} does not affect any observation in this data. {remedy}")
    n_fixed = sum(not c.held and c.name not in with_priors for c in parameters.fixed)
    if len(problem.rows) <= n_fixed:
        raise DataError(f"{len(problem.rows)} observations cannot determine {n_fixed} fixed effects and an error.")
    parameters.refuse_aliased(with_priors)


def _refuse_pooled_replicates(problem: Problem) -> None:
    """Refuse several replicates from ``simulate`` that share their subjects' labels."""
    if "SIM" not in problem.data.columns or "SIM" in problem.model.data_names():
        return
    codes, _ = problem.observations.columns.codes(symbol("SIM"))
    new_replicate = np.diff(codes[problem.rows]) != 0
    same_subject = np.diff(problem.subject) == 0
    if np.any(new_replicate & same_subject):
        raise DataError(
            "SIM varies within a subject, so replicates would be fitted as one person. Fit one, as in "
            "data[data.SIM == 1], or simulate with renumber=True."
        )


def _corrected_for_small_samples(evaluator: Evaluator, outcome: Outcome) -> Estimate:
    """The estimate, with its covariance enlarged and its degrees of freedom added."""
    estimate = outcome.estimate
    df, factors = small_sample.correction(evaluator, outcome.theta, estimate, outcome.between)
    return replace(
        estimate,
        covariance=estimate.covariance * np.sqrt(np.outer(factors, factors)),
        df=tuple(df.tolist()),
        variance_factors=tuple(factors.tolist()),
    )


def _as_numbers(problem: Problem, optimum: OtherOptimum, shift: float) -> tuple[float, ...]:
    values, _ = problem.parameters.values(optimum.theta)
    return (float(optimum.ofv + shift), *problem.parameters.natural(values).tolist())
