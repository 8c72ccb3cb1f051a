"""From one start to an estimate, by a conditional method."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.carrying import NOTHING, Carried, excess_curvature
from pynlmeode.estimators.conditional.review import ModeReview
from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.diagnosis import diagnose
from pynlmeode.estimators.near_singular import settled_hessian
from pynlmeode.estimators.optimizer import Optimum, SearchSettings, minimize
from pynlmeode.estimators.outcome import Outcome, Report, failure_messages
from pynlmeode.estimators.penalties import prior_weights, scores_for_covariance
from pynlmeode.estimators.small_sample import between_subjects
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.marginal import Evaluation, MarginalLikelihood
from pynlmeode.likelihood.penalised import Penalised
from pynlmeode.likelihood.penalty import LogPrior
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.priors import Priors
from pynlmeode.results.approximation import approximation
from pynlmeode.results.convergence import Iteration, Status
from pynlmeode.results.estimate import Estimate, Settings

MAX_ROUNDS = 12  # of a search followed by a review of the modes

SMOOTH_SEARCH = SearchSettings(gain_tolerance=2e-5, hessian_tolerance=2e-3, max_iter=0)

# Where a mode passes a kink, log|H| and so the objective jump by a few units, and differences of the gradient are
# erratic. So the gradient judges a step of that size, no Hessian is asked for, and scoring takes the place of BFGS,
# with which such fits can end 5 units higher.
NONSMOOTH_SEARCH = SearchSettings(gain_tolerance=0.01, noise=5.0, scoring_gain=0.0, max_iter=0)


def conditional_objective(evaluator: Evaluator, settings: Settings) -> MarginalLikelihood:
    """What a fit with these settings minimises."""
    return with_penalty(approximation(evaluator, settings), evaluator.problem.parameters, settings)


def with_penalty(likelihood: MarginalLikelihood, parameters: Parameters, settings: Settings) -> MarginalLikelihood:
    """The likelihood, penalised by the priors if there are any."""
    if not settings.priors:
        return likelihood
    return Penalised(likelihood, LogPrior(Priors(parameters, settings.priors, as_penalty=True)))


def conditional(
    evaluator: Evaluator,
    theta: NDArray,
    coordinates: Coordinates,
    settings: Settings,
    report: Report,
    carried: Carried = NOTHING,
    objective: MarginalLikelihood | None = None,
) -> Outcome:
    """Minimise the method's ``objective`` from ``theta``, and diagnose the point that is reached."""
    objective = objective or conditional_objective(evaluator, settings)
    outcome = outcome_of(objective, evaluator.problem.parameters, theta, coordinates, settings, report, carried)
    if settings.max_iter and settings.covariance == "conservative":  # now, while the model is solved at the modes
        return outcome._replace(between=between_subjects(evaluator, outcome.theta, outcome.estimate.eta))
    return outcome


def outcome_of(
    objective: MarginalLikelihood,
    parameters: Parameters,
    theta: NDArray,
    coordinates: Coordinates,
    settings: Settings,
    report: Report,
    carried: Carried = NOTHING,
) -> Outcome:
    """``conditional``, for an objective that has been built."""
    if settings.priors:
        LogPrior(Priors(parameters, settings.priors, as_penalty=True)).refuse_impossible(theta)
    optimum, at_optimum = _search(objective, theta, coordinates, settings, report, carried)
    return diagnosed(objective, parameters, optimum, at_optimum, coordinates, settings)


def diagnosed(
    objective: MarginalLikelihood,
    parameters: Parameters,
    optimum: Optimum,
    at_optimum: Evaluation,
    coordinates: Coordinates,
    settings: Settings,
) -> Outcome:
    """The outcome of a search that has ended: its estimates, their covariance, and what must be said of them."""
    hessian = settled_hessian(parameters, optimum)
    if objective.nonsmooth and settings.max_iter and settings.covariance:
        hessian = objective.hessian_between_kinks(optimum.theta, at_optimum)
    elif objective.nonsmooth and settings.max_iter:  # the search has had no Hessian, and the diagnosis needs one
        objective.evaluate(optimum.theta, at_optimum.modes)
        hessian = objective.expected_hessian()
    scores = scores_for_covariance(settings.covariance, at_optimum)
    found = diagnose(
        parameters, optimum.theta, coordinates, hessian, at_optimum.information, scores, settings.covariance
    )
    status = Status.SADDLE if optimum.converged and found.saddle else optimum.status
    failure = failure_messages(status, settings.max_iter, objective.nonsmooth)
    excess: tuple[float, ...] = ()
    if hessian is not None and status is Status.CONVERGED and not objective.nonsmooth:
        excess = excess_curvature(parameters, optimum.theta, found.values, hessian, at_optimum.information)
    estimate = Estimate(
        values=found.values,
        covariance=found.covariance,
        at_zero=found.at_zero,
        ofv=optimum.value,
        eta=at_optimum.eta,
        eta_covariances=at_optimum.covariances,
        subject_ofv=at_optimum.values,
        converged=status is Status.CONVERGED,
        messages=(*failure, *found.messages, *at_optimum.remarks),
        iterations=optimum.iterations,
        evaluations=objective.evaluations,
        status=status,
        history=optimum.history,
        penalty=at_optimum.penalty,
        prior_weights=prior_weights(parameters, optimum.theta, coordinates, hessian, at_optimum),
        class_probabilities=_as_tuple(at_optimum.class_probabilities),
        class_eta=_as_tuple(at_optimum.class_eta),
        excess_curvature=excess,
    )
    return Outcome(
        estimate,
        optimum.theta,
        found.doubtful,
        coordinates,
        at_optimum.information,
        has_flat_mode=at_optimum.has_flat_mode,
    )


def _as_tuple(array: NDArray | None) -> tuple[float, ...]:
    return () if array is None else tuple(array.ravel().tolist())


def _search(
    objective: MarginalLikelihood,
    theta: NDArray,
    coordinates: Coordinates,
    settings: Settings,
    report: Report,
    carried: Carried,
) -> tuple[Optimum, Evaluation]:
    """Search, and review the modes; go on for as long as the review finds better ones."""
    value, gradient = objective.evaluate(theta, carried.modes)
    if not np.isfinite(value) and carried.modes is not None:
        value, gradient = objective.evaluate(theta)
    if not np.isfinite(value):
        objective.refuse_failure("in the search for the subjects' modes at the starting values")
        raise ModelError(
            f'The objective of method="{settings.method}" is not finite at the start: a subject has no smooth '
            "mode there. Start from other values, such as those of a fit by another method."
        )
    review = ModeReview(objective, thorough=settings.multistart > 1)
    search_settings = NONSMOOTH_SEARCH if objective.nonsmooth else SMOOTH_SEARCH
    status = Status.NOT_SEARCHED
    hessian = hessian_at = None
    history = [Iteration(value, theta, _gradient_norm(coordinates, theta, gradient), 0.0)]

    for rounds_left in reversed(range(MAX_ROUNDS)):
        iterations_left = settings.max_iter - (len(history) - 1)
        if iterations_left:
            optimum = minimize(
                objective,
                theta,
                coordinates,
                replace(search_settings, max_iter=iterations_left),
                first=(value, gradient),
                report=report,
                review=review,
                curvature=carried.curvature,
            )
            theta = optimum.theta
            status = optimum.status
            hessian = optimum.hessian
            hessian_at = optimum.hessian_at
            history += optimum.history[1:]
            value, gradient = optimum.value, optimum.gradient
            if hessian is None or not np.array_equal(objective.theta, theta):  # or it was just evaluated there
                value, gradient = objective.evaluate(theta)
            if not np.isfinite(value):
                raise ModelError("The model fails close to the estimates. Try other starts, or a smaller rtol.")
        elif settings.max_iter:  # the last review found better modes, and no step is left to follow them
            status = Status.MAX_ITER
        at_optimum = objective.last_evaluation()
        value = float(at_optimum.values.sum() + at_optimum.penalty)
        lower = review(theta) if rounds_left else None
        if not lower:
            break
        value, gradient = lower

    history[-1] = history[-1]._replace(objective=value, gradient_norm=_gradient_norm(coordinates, theta, gradient))
    return Optimum(theta, value, gradient, hessian, status, tuple(history), hessian_at), at_optimum


def _gradient_norm(coordinates: Coordinates, theta: NDArray, gradient: NDArray) -> float:
    return float(np.linalg.norm(gradient * coordinates.slope(theta)))
