"""The end of a fit with ``floor=False``, whose objective is Laplace's as NONMEM has it.

That objective falls without bound wherever a subject's mode is about to split in two, so a search cannot be left to it
from afar. The search has the floor, and goes on without it only if the floor is in use where it ends.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from pynlmeode.errors import ModelError
from pynlmeode.estimators.carrying import Carried, modes_at
from pynlmeode.estimators.conditional.estimator import outcome_of, with_penalty
from pynlmeode.estimators.em.breakdown import flat_subjects
from pynlmeode.estimators.outcome import Outcome, Report
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.problem.problem import Problem
from pynlmeode.results.estimate import Settings

MOST_ITERATIONS = 50  # a minimum that is near takes far fewer
ABOUT_TO_SPLIT = 1e-3  # a search that ends with an eigenvalue of H below this has followed log|H| down, to no minimum


def lifts_floor(settings: Settings) -> bool:
    """Whether the search has a floor that the final objective is not to have."""
    method = settings.estimator
    return bool(settings.max_iter) and not settings.floor and method.exact_hessian and not method.uses_points


def without_floor(
    problem: Problem,
    likelihood_of: Callable[[Settings], MarginalLikelihood],
    first: Outcome,
    settings: Settings,
    report: Report,
) -> Outcome:
    """Go on from the ``first`` search. If no minimum is found, its estimates stay, and only the objective is new."""
    if not first.has_flat_mode:
        return first
    found = first.estimate
    start = Carried(modes_at(problem, first.theta, found.modes_by_class if problem.model.mixture else found.eta))

    def search(max_iter: int) -> Outcome:
        objective = with_penalty(likelihood_of(settings), problem.parameters, settings)
        limited = replace(settings, max_iter=max_iter)
        return outcome_of(objective, problem.parameters, first.theta, first.coordinates, limited, report, start)

    if found.converged:
        with suppress(ModelError):
            second = search(min(settings.max_iter, MOST_ITERATIONS))
            if second.estimate.converged and not flat_subjects(problem, second, ABOUT_TO_SPLIT).any():
                history = (*found.history[:-1], *second.estimate.history)
                iterations = found.iterations + second.estimate.iterations
                return second._replace(estimate=replace(second.estimate, history=history, iterations=iterations))

    evaluated = search(0).estimate
    if evaluated.ofv >= found.ofv:
        return first
    message = (
        "No minimum of Laplace's objective was found without the floor. The estimates and their standard errors are "
        f"those with it, where the objective is {found.ofv:.3f}. The objective that is reported is without it."
    )
    history = (*found.history[:-1], found.history[-1]._replace(objective=evaluated.ofv))
    estimate = replace(found, ofv=evaluated.ofv, subject_ofv=evaluated.subject_ofv, history=history)
    return first._replace(estimate=replace(estimate, messages=(*found.messages, message)))
