"""A fit's objective, built again at its estimates, for studies that evaluate it nearby."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.estimators.carrying import modes_at
from pynlmeode.estimators.conditional.estimator import conditional_objective, with_penalty
from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.diagnosis import diagnose
from pynlmeode.estimators.em.importance import sampled_objective
from pynlmeode.estimators.penalties import scores_for_covariance
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.likelihood.mixture import MixtureLikelihood, possible_classes
from pynlmeode.problem.classes import each_class
from pynlmeode.problem.problem import Problem
from pynlmeode.results.approximation import approximation
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.fit import Fit
from pynlmeode.results.methods import default_method

LEAST_CURVATURE = 1e-300  # keeps a divisor above zero
DIFFERENCE = 0.03  # of a standard error, for the Hessian
MAX_DIFFERENCE = 0.01  # of a value's size, or of 1
_NO_MINIMUM = "There are no standard errors: the objective curves downwards at these values, so they are no minimum."


def has_objective(settings: Settings) -> bool:
    """Whether a fit's estimates minimise a function that can be computed nearby, with its gradient."""
    return settings.estimator.minimises_ofv


def refuse_without_optimum(fit: Fit, what: str) -> None:
    """Refuse anything but a converged fit. ``what`` names the call in the message."""
    if not isinstance(fit, Fit):
        raise ModelError(f"{what} takes a Fit, as pn.fit gives, and not {type(fit).__name__}.")
    fit.refuse_two_stages(what)
    if not fit.converged:
        raise ModelError(f"{what} needs a fit that has converged, and this one's status is: {fit.status}.")


def refuse_without_objective(fit: Fit, what: str) -> None:
    """Also refuse a fit whose method has no such function."""
    refuse_without_optimum(fit, what)
    if not has_objective(fit.settings):
        usual = default_method(fit.problem.censored, fit.initial_model)
        raise ModelError(
            f'{what} cannot take a fit by method="{fit.method}", whose estimates minimise no objective that it can '
            f'compute. Give it pn.refit(fit, method="{usual.name}").'
        )


def objective_at(problem: Problem, settings: Settings, theta: NDArray, estimate: Estimate) -> MarginalLikelihood:
    """The objective, evaluated and accepted at theta. The search for the modes begins at those of ``estimate``."""
    numerics = Numerics(settings.rtol, settings.solver, threads=1)
    order = settings.estimator.derivative_order
    if settings.estimator.is_sampled and problem.n_effects:
        return sampled_objective(problem, settings, theta, estimate, numerics)
    if problem.model.mixture:
        possible = possible_classes(problem, theta, numerics)
        classes = [approximation(Evaluator(one, order, numerics), settings) for one in each_class(problem, possible)]
        objective = with_penalty(MixtureLikelihood(classes, possible), problem.parameters, settings)
        eta = estimate.modes_by_class
    else:
        objective = conditional_objective(Evaluator(problem, order, numerics), settings)
        eta = estimate.eta
    value, _ = objective.evaluate(theta, modes_at(problem, theta, eta))
    if not np.isfinite(value):
        objective.refuse_failure("at the estimates")
        raise ModelError("The objective is not finite at the estimates.")
    objective.accept()
    return objective


class AtOptimum:
    """A fit's ``objective``, with its ``value``, the subjects' ``scores`` and the ``information`` at ``theta``.

    In the ``coordinates``, 1 is about a standard error, and an SD that is several of those from zero acts as its log.
    """

    def __init__(self, fit: Fit) -> None:
        self.parameters = parameters = fit.problem.parameters
        self.theta = parameters.vector(fit.estimate.values)
        markov = fit.settings.estimator.markov
        problem = Problem(fit.model_for(None), fit.data, parameters=parameters, markov=markov)
        with np.errstate(all="ignore"):
            self.objective = objective_at(problem, fit.settings, self.theta, fit.estimate)
            evaluation = self.objective.last_evaluation()
        self.value = float(evaluation.values.sum() + evaluation.penalty)
        self.scores = evaluation.scores
        self.information = evaluation.information
        self.modes = evaluation.modes

        is_sd = np.zeros(parameters.size, bool)
        by_name = dict(zip(parameters.names, fit.estimate.values, strict=True))
        for block, part in zip(parameters.blocks, parameters.parts, strict=True):
            _, sizes = block.coordinates(np.array([by_name[name] for name in block.names]))
            is_sd[part] = sizes > 0
        errors = np.sqrt(2 / np.maximum(np.diag(self.information), LEAST_CURVATURE))
        self.coordinates = Coordinates(errors, is_sd, parameters.limits())


def with_standard_errors(fit: Fit) -> Fit:
    """A fit that only evaluated its objective, with the standard errors that it has if its values are the optimum."""
    if not fit.problem.parameters.size:
        return fit
    at = AtOptimum(fit)
    kind = fit.settings.covariance
    sizes = np.where(at.coordinates.folded, np.abs(at.theta), np.maximum(np.abs(at.theta), 1.0))
    steps = np.minimum(DIFFERENCE * at.coordinates.scale, MAX_DIFFERENCE * sizes)
    coordinates = Coordinates(np.minimum(at.coordinates.scale, sizes), at.coordinates.folded, at.coordinates.limits)
    with np.errstate(all="ignore"):
        evaluation = at.objective.last_evaluation()
        if at.objective.nonsmooth:
            hessian = at.objective.hessian_between_kinks(at.theta, evaluation)
        else:
            hessian = at.objective.hessian(at.theta, steps)
        scores = scores_for_covariance(kind, evaluation)
        found = diagnose(at.parameters, at.theta, coordinates, hessian, at.information, scores, kind)
    if found.saddle:
        unknown = np.full_like(found.covariance, np.nan)
        found = found._replace(covariance=unknown, messages=[_NO_MINIMUM], at_zero=())
    for message in found.messages:
        warn(message, ConvergenceWarning)
    messages = (*fit.estimate.messages, *found.messages)
    estimate = replace(fit.estimate, covariance=found.covariance, messages=messages, at_zero=found.at_zero)
    return Fit(fit.problem, fit.settings, estimate)
