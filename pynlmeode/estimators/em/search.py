"""The two stages of an exact fit: a conditional one, with its search for other optima, and then one that samples.

Every fit comes through here, so the second stage's modules are imported only when it is reached.
"""

from __future__ import annotations

import math
from contextlib import suppress
from dataclasses import replace

import numpy as np

from pynlmeode.errors import ModelError
from pynlmeode.estimators.em.breakdown import breakdown
from pynlmeode.estimators.outcome import Outcome
from pynlmeode.estimators.progress import FitProgress
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.problem.problem import Problem
from pynlmeode.results.convergence import Status
from pynlmeode.results.estimate import Settings
from pynlmeode.results.methods import IMP, SAEM, Algorithm, default_method

# A second search is kept if it is better by so many Monte Carlo errors, and by the next number more.
MARGIN = 2.0
SAME_OFV = 0.02


def first_stage(problem: Problem, settings: Settings) -> Settings:
    """The settings of the search from the model's start. They are ``settings`` itself if nothing is to follow that."""
    # SAEM needs a conditional search only to find a mixture's classes, from its partitions.
    starts_itself = settings.estimator.algorithm is Algorithm.SAEM and problem.n_effects and not problem.model.mixture
    if starts_itself or not settings.estimator.is_sampled:
        return settings
    covariance = None if problem.n_effects else settings.covariance  # the second stage gives its own
    return replace(settings, method=default_method(problem.censored, problem.model).name, covariance=covariance)


def second_stage(
    problem: Problem, evaluator: Evaluator, first: Outcome, settings: Settings, progress: FitProgress
) -> Outcome:
    """Go on from a conditional fit, which used this ``evaluator``, to the exact maximum."""
    from pynlmeode.estimators.em.importance import Approach, maximise
    from pynlmeode.estimators.em.saem import saem_of
    from pynlmeode.likelihood.importance.exact import ExactLikelihood

    if not problem.n_effects:  # there is nothing to integrate
        return first
    progress.begin(settings.estimator.title)
    if settings.estimator.algorithm is Algorithm.SAEM:
        return saem_of(problem, evaluator, first.theta, first.coordinates, settings, progress.report)
    exact = ExactLikelihood(problem, first.theta, evaluator.numerics, np.random.default_rng(settings.seed))
    history = first.estimate.history[:-1]
    approach = Approach(first.theta, [first.estimate.modes_by_class], history, phases=(len(history),))
    found = maximise(exact, approach, first.coordinates, settings, progress.report)
    messages = (*first.estimate.messages, *found.estimate.messages)
    doubts = [message for message in messages if message not in found.on_precision]  # another start is no more precise
    is_in_doubt = bool(doubts) and found.estimate.status is not Status.MAX_ITER
    if not (is_in_doubt and settings.multistart and settings.max_iter):
        return found
    with suppress(ModelError):
        annealed = _annealed(problem, evaluator, found, settings, progress)
        margin = MARGIN * math.hypot(found.estimate.ofv_error, annealed.estimate.ofv_error) + SAME_OFV
        gain = found.estimate.ofv - annealed.estimate.ofv
        if gain > (-margin if annealed.estimate.converged > found.estimate.converged else margin):
            return annealed
    return found


def _annealed(
    problem: Problem, evaluator: Evaluator, found: Outcome, settings: Settings, progress: FitProgress
) -> Outcome:
    """SAEM from an optimum that came with a warning in either stage, with Omega as it was at the start.

    An approximation often takes an SD to zero where the exact likelihood has only a local optimum.
    """
    from pynlmeode.estimators.em.saem import saem_of

    progress.begin(SAEM.title)
    theta = found.theta.copy()
    for part in problem.parameters.parts:
        theta[part] = found.estimate.history[0].theta[part]
    return saem_of(problem, evaluator, theta, found.coordinates, settings, progress.report)


def finished_if_needed(
    problem: Problem, evaluator: Evaluator, first: Outcome, settings: Settings, progress: FitProgress
) -> tuple[Outcome, Settings]:
    """A default fit and its settings: as they are, or by ``"imp"`` if the approximation breaks down."""
    cause = None if settings.estimator.is_sampled else breakdown(evaluator, first, settings.estimator)
    if cause is None:
        return first, settings
    fault = f'The approximation of method="{settings.method}" is poor here, as {cause}.'
    exact_settings = replace(settings, method=IMP.name)
    try:
        outcome = second_stage(problem, evaluator, first, exact_settings, progress)
    except ModelError as error:
        return _saying(first, f"{fault} Importance sampling could not finish the fit. {error}"), settings
    return _saying(outcome, f'{fault} So the fit was finished by method="imp", which is exact.'), exact_settings


def _saying(outcome: Outcome, message: str) -> Outcome:
    return outcome._replace(estimate=replace(outcome.estimate, messages=(message, *outcome.estimate.messages)))
