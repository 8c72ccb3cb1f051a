"""Maximise the importance-sampled likelihood (Durbin and Koopman 1997; Skaug 2002).

The draws are kept while the optimiser steps, so it sees a smooth function with an exact gradient, and converges as it
does for a conditional method. Draws are made anew only after a long way, and are added where the gradient is noisy.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.conditional.estimator import diagnosed, with_penalty
from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.em.hessian import SampledHessian
from pynlmeode.estimators.optimizer import Optimum, SearchSettings, minimize
from pynlmeode.estimators.outcome import Outcome, Report
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.likelihood.importance.exact import ExactLikelihood, Integral, usual_error
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.problem.problem import Problem
from pynlmeode.results.convergence import History, Iteration, Status
from pynlmeode.results.estimate import Estimate, Settings

# All these are in units of the objective.
ROUGH_SEARCH = SearchSettings(gain_tolerance=0.03, max_iter=0)
FINAL_SEARCH = SearchSettings(gain_tolerance=0.005, hessian_tolerance=0.05, max_hessians=3, max_iter=0)
FAR = 2.0  # after a search that gains more than this, and than the next number for each subject, draws are made anew
FAR_BY_SUBJECT = 0.02
NOISE_COST = 0.0004  # what the noise in the gradient may cost, for each parameter
SLACK = 5.0  # times that, before the search is taken up again once the Hessian is known
NOISY = 0.5  # a fit says so if that cost stays above this

SE_ERROR = 0.02  # the relative noise that a standard error may have
SEARCH_SE_ERROR = 0.1  # and that of a Hessian which only guides the search

FLATTEST = 1e-3  # the least curvature that is allowed for, where each parameter's own is 1
LEAST_SIZE = 1e-150  # keeps a divisor above zero
MORE_DRAWS = 1.2  # a sample that has grown by less is not searched again
MAX_ROUGH_SEARCHES = 20
ROUGH_ITERATIONS = 10  # on one set of draws
MISSED = 4.0  # a fit says so if a Monte Carlo error is this many times what was aimed for


class _Objective:
    """What the optimiser sees."""

    def __init__(self, exact: ExactLikelihood, settings: Settings) -> None:
        self._exact = exact
        self.marginal = with_penalty(exact.marginal, exact.problem.parameters, settings)
        self.evaluate = self.marginal.evaluate
        self.accept = self.marginal.accept
        self._steps = np.zeros(0)  # of the last Hessian,
        self.se_noise = 0.0  # and the relative noise that it gives the noisiest standard error

    def information(self) -> NDArray:
        """That for known draws."""
        with ExitStack() as stack:
            for one in self._exact.classes:
                stack.enter_context(one.with_known_draws())
            return self.marginal.information()

    def refine(self, hessian: NDArray | None = None, slack: float = 1.0) -> float:
        """Add draws at the point last evaluated, until the gradient is precise. Give what its noise still costs.

        That cost is judged by the ``hessian``, or else by the expected information.
        """
        if hessian is None:
            hessian = self.marginal.information()
        sizes = np.sqrt(np.abs(hessian.diagonal())) + LEAST_SIZE
        curvatures, axes = np.linalg.eigh(hessian / np.outer(sizes, sizes))
        root = axes / np.sqrt(np.maximum(np.abs(curvatures), FLATTEST)) / sizes[:, None]
        return self._exact.refine_scores(root @ root.T, slack * NOISE_COST * len(root))

    def hessian(self, theta: NDArray, steps: NDArray, is_rough: bool = True) -> NDArray:
        """One that guides the search; or else one for standard errors, as precise as the draws allowed can make it.

        Noise would send a search along false valleys. So if a rough one has too much, its expectation takes its place.
        """
        self.evaluate(theta)
        self._steps = steps
        sampled = SampledHessian(self._exact, self.marginal, theta, steps)
        hessian, self.se_noise = sampled.mean(self.information(), SEARCH_SE_ERROR if is_rough else SE_ERROR, is_rough)
        if is_rough and self.se_noise > SEARCH_SE_ERROR:
            self.evaluate(theta)
            return self.marginal.expected_hessian()
        return hessian

    def with_precise_hessian(self, optimum: Optimum) -> Optimum:
        """The optimum, with a Hessian that is good enough for standard errors. It is left evaluated there."""
        if optimum.hessian is None or self.se_noise <= SE_ERROR:
            return optimum
        hessian = self.hessian(optimum.theta, self._steps, is_rough=False)
        return optimum._replace(hessian=hessian, hessian_at=(optimum.theta, self.evaluate(optimum.theta)[1]))


class Approach(NamedTuple):
    """Where an earlier stage has got to, and how."""

    theta: NDArray
    eta: Sequence[NDArray] = ()  # starts for the modes, each (classes, subjects, effects)
    history: History = ()  # before it reached theta
    phases: tuple[int, ...] = ()  # as in ``Estimate``


def maximise(
    exact: ExactLikelihood, approach: Approach, coordinates: Coordinates, settings: Settings, report: Report
) -> Outcome:
    """Search on from the ``approach``, and diagnose the point that is reached."""
    problem = exact.problem
    theta = approach.theta
    objective = _Objective(exact, settings)
    if not settings.max_iter:
        objective.marginal.forgo_gradient()
    exact.adapt(theta, "at the start of importance sampling", approach.eta)
    first = _evaluated(objective, theta)
    beginning = Iteration(first[0], theta, float(np.linalg.norm(first[1] * coordinates.slope(theta))), 0.0)
    optimum = Optimum(theta, *first, None, Status.NOT_SEARCHED, (*approach.history, beginning))

    def search(how: SearchSettings, most: int) -> Optimum:
        """Go on from the optimum so far, which must be the point last evaluated."""
        taken = optimum.iterations - len(approach.history)
        how = replace(how, max_iter=min(most, settings.max_iter - taken))
        found = minimize(objective, optimum.theta, coordinates, how, first=first, report=report)
        return found._replace(history=optimum.history + found.history[1:])

    noise = 0.0
    if settings.max_iter:
        for _ in range(MAX_ROUGH_SEARCHES):
            optimum = search(ROUGH_SEARCH, ROUGH_ITERATIONS)
            went_far = first[0] - optimum.value > max(FAR, FAR_BY_SUBJECT * problem.n_subjects)
            if went_far:
                exact.adapt(optimum.theta, "in the search")
            first = _evaluated(objective, optimum.theta)
            if not went_far:
                break
        noise = objective.refine()
        first = _evaluated(objective, optimum.theta)
        optimum = search(FINAL_SEARCH, settings.max_iter)
        _evaluated(objective, optimum.theta)
        if optimum.converged and optimum.hessian is not None:  # which may show a valley flatter than was expected
            draws = exact.draws
            noise = objective.refine(optimum.hessian, SLACK)
            if exact.draws > MORE_DRAWS * draws:
                first = _evaluated(objective, optimum.theta)
                optimum = search(FINAL_SEARCH, settings.max_iter)
            _evaluated(objective, optimum.theta)
        if settings.covariance:
            optimum = objective.with_precise_hessian(optimum)

    integral = exact.integrate(optimum.theta, settings.ofv_error)
    at_optimum = objective.marginal.last_evaluation()
    se_noise = objective.se_noise if settings.covariance and optimum.hessian is not None else 0.0
    remarks = [*_remarks(exact, integral, noise, settings), *_remarks_on_errors(se_noise)]
    at_optimum = at_optimum._replace(values=integral.values, covariances=integral.covariances, remarks=remarks)
    value = float(integral.values.sum() + at_optimum.penalty)
    history = (*optimum.history[:-1], optimum.history[-1]._replace(objective=value))
    optimum = optimum._replace(value=value, history=history)
    outcome = diagnosed(objective.marginal, problem.parameters, optimum, at_optimum, coordinates, settings)
    estimate = replace(
        outcome.estimate,
        ofv_error=integral.error,
        phases=approach.phases,
        eta_means=tuple(integral.means.ravel().tolist()),
    )
    return outcome._replace(estimate=estimate, on_precision=tuple(remarks))


def sampled_objective(
    problem: Problem, settings: Settings, theta: NDArray, estimate: Estimate, numerics: Numerics
) -> MarginalLikelihood:
    """A fit's objective, evaluated at its estimates, on draws that are as many as its search had."""
    exact = ExactLikelihood(problem, theta, numerics, np.random.default_rng(settings.seed))
    exact.adapt(theta, "at the estimates", [estimate.modes_by_class])
    objective = _Objective(exact, settings)
    _evaluated(objective, theta)
    objective.refine()
    _evaluated(objective, theta)
    objective.marginal.own_hessian = partial(objective.hessian, is_rough=False)
    return objective.marginal


def _evaluated(objective: _Objective, theta: NDArray) -> tuple[float, NDArray]:
    value, gradient = objective.evaluate(theta)
    if not np.isfinite(value):
        raise ModelError("The model fails at all of a subject's draws. Try other starting values, or a smaller rtol.")
    return value, gradient


def _remarks(exact: ExactLikelihood, integral: Integral, noise: float, settings: Settings) -> list[str]:
    """Say so if the draws that are allowed were too few."""
    problem = exact.problem
    wanted = settings.ofv_error or usual_error(problem)
    if integral.error <= MISSED * wanted and noise <= NOISY:
        return []
    worst = problem.subject == np.argmin(integral.effective_draws)
    place = problem.observations.columns.place(problem.rows[worst])
    of_estimates = f", and the estimates may be {noise**0.5:.2g} standard errors from the maximum" if noise else ""
    return [
        f"Importance sampling is imprecise: the objective's Monte Carlo error is {integral.error:.2g}{of_estimates}. "
        f"The hardest subject is at {place}. Compare a fit with another seed, or use fewer random effects."
    ]


def _remarks_on_errors(se_noise: float) -> list[str]:
    """Say so if ``se_noise``, the largest relative Monte Carlo error of a standard error, is far above the aim."""
    if se_noise <= MISSED * SE_ERROR:
        return []
    return [
        f"Importance sampling is imprecise: a standard error has a Monte Carlo error of {se_noise:.0%}. "
        "Compare a fit with another seed, or use a bootstrap."
    ]
