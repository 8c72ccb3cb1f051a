"""Each method's route from one start to an estimate."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.diagnosis import diagnose
from pynlmeode.estimators.foce import FirstOrder
from pynlmeode.estimators.information import joined
from pynlmeode.estimators.lindstrom_bates import Alternation
from pynlmeode.estimators.optimizer import Coordinates, Optimum, minimize
from pynlmeode.estimators.quadrature import Quadrature, default_points
from pynlmeode.model.expression import leaves
from pynlmeode.model.variance import FITTED
from pynlmeode.problem.frozen import FrozenSeam
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.seam import Seam
from pynlmeode.results.estimate import Estimate, Settings

ROUNDS = 12  # of searching, and then looking for better modes
RARE = 1e-3  # if a greater share of the subjects has a better mode, all are searched from more starts
Report = Callable[[float], None]


class Outcome(NamedTuple):
    estimate: Estimate
    theta: NDArray
    doubtful: bool


def refuse_unserved(problem: Problem, settings: Settings) -> None:
    """Name what the method cannot do."""
    model, method, parameters = problem.model, settings.method, problem.parameters
    if problem.censored and method not in ("laplace", "agq"):
        raise ModelError(f'method="{method}" cannot fit censored data. Use "laplace", the default for it, or "agq".')
    if problem.noise and method in ("lb", "fo"):
        raise ModelError(f'method="{method}" cannot fit a model with diffusion. Use "focei", "foce" or "laplace".')
    if settings.reml and method != "lb":
        raise ModelError(f'REML needs method="lb", not "{method}".')
    if method == "lb":
        if np.isfinite([c.limits for c in parameters.fixed if not c.held]).any():
            raise ModelError('method="lb" cannot keep fixed effects within bounds. Use a transform, or method="focei".')
        return
    if model.correlation is not None and not model.correlation.markov:
        kind = type(model.correlation).__name__
        raise ModelError(
            f'method="{method}" takes CorAR1, CorCAR1 and CorExp in time, not this {kind}. Use method="lb".'
        )
    if model.correlation is not None and problem.censored:
        raise ModelError("Censored data cannot be combined with correlated residuals.")
    if model.correlation is not None and method in ("fo", "foce") and FITTED in leaves([problem.variance]):
        raise ModelError(
            f'method="{method}" cannot combine correlation with a variance that follows the prediction. Use "focei".'
        )


def conditional_objective(seam: Seam, settings: Settings) -> FirstOrder:
    problem, method = seam.problem, settings.method
    if method in ("laplace", "agq"):
        return Quadrature(seam, 1 if method == "laplace" else settings.points or default_points(problem.n_effects))
    if problem.noise:  # as PSM does: the variance is taken at the mode, and FOCE leaves out only its derivative in H
        return FirstOrder(seam, interaction=method == "focei")
    if method == "fo" or (method == "foce" and FITTED in leaves([problem.variance])):
        return FirstOrder(FrozenSeam(problem, seam.numerics, linear=method == "fo"))
    return FirstOrder(seam)


class _Review:
    """Searches again for each subject's mode, from other starts. Gives the objective if any has a better one."""

    def __init__(self, objective: FirstOrder, settings: Settings, kinked: bool) -> None:
        self._objective, self._kinked, self._thorough = objective, kinked, settings.multistart > 1
        self._left, self._cleared = ROUNDS * (settings.method != "fo"), np.nan
        self.modes = objective.modes.u

    def __call__(self, theta: NDArray) -> tuple[float, NDArray] | None:
        objective, subjects = self._objective, len(self.modes)
        if self._left and not np.array_equal(objective.seam.theta, theta):
            objective.evaluate(theta)
        value = objective.values.sum()
        unmoved = abs(value - self._cleared) < max(0.01, 1e-4 * subjects) and not self._kinked
        if unmoved or not (self._left and np.isfinite(value)):
            return None
        self.modes, changed = objective.modes.recheck(self._thorough)
        if not len(changed):
            self._cleared = value
            return None
        self._left -= 1
        lower = objective.evaluate(theta, self.modes)
        if len(changed) > RARE * subjects:
            self._thorough |= not self._kinked
        else:
            self._cleared = lower[0]
        return lower if np.isfinite(lower[0]) else None


def conditional(seam: Seam, theta: NDArray, coordinates: Coordinates, settings: Settings, report: Report) -> Outcome:
    """Minimise the objective; then search again for each subject's mode, and go on if any has a better one."""
    objective, iterations = conditional_objective(seam, settings), 0
    first = objective.evaluate(theta)
    if not np.isfinite(first[0]):
        objective.seam.refuse_failure("in the search for the subjects' modes at the starting values")
        raise ModelError(
            f'The objective of method="{settings.method}" is not finite at the start: a subject has no smooth '
            'mode there. Start from other values, such as those of a fit by "focei".'
        )
    best, kinked = Optimum(theta, *first, None, False, 0), bool(seam.kinked) and settings.method != "fo"
    review = _Review(objective, settings, kinked)
    search = partial(minimize, objective, coordinates=coordinates, report=report)
    if kinked:  # log|H| jumps where a mode passes a kink, so the search follows the gradient through a few units
        search = partial(search, tolerance=0.01, enough=None, noise=5.0, far=0.0)
    else:
        search = partial(search, tolerance=2e-5, enough=2e-3, review=review)
    for attempt in range(ROUNDS):
        left = settings.max_iter - iterations
        allowed = min(left, 2 * attempt) if kinked and attempt < 4 else left  # modes are easily lost in the first steps
        if allowed:
            best = search(best.theta, max_iter=allowed, first=first)
            iterations += best.iterations
            first = objective.evaluate(best.theta)
            if not np.isfinite(first[0]):
                raise ModelError("The model fails close to the estimates. Try other starts, or a smaller rtol.")
        state = objective.snapshot()
        lower = None if attempt == ROUNDS - 1 else review(best.theta)
        if not lower and (best.converged or allowed == left or attempt == ROUNDS - 1):
            break
        first = lower or objective.evaluate(best.theta, review.modes)
    if kinked and settings.max_iter:
        best = best._replace(hessian=objective.hessian_between_kinks(best.theta, state))
    scores = state.scores if settings.covariance != "hessian" else None
    found = diagnose(
        seam.problem.parameters, best.theta, coordinates, best.hessian, state.information, scores, settings.covariance
    )
    messages = [f"The fit has not converged: {best.cause}."] if settings.max_iter and not best.converged else []
    estimate = Estimate(
        values=found.values,
        covariance=found.covariance,
        ofv=float(first[0]),
        eta=state.eta,
        eta_covariances=state.covariances,
        subject_ofv=state.values,
        converged=best.converged and not found.saddle,
        messages=(*messages, *found.messages, *state.remarks),
        iterations=iterations,
        evaluations=objective.evaluations,
    )
    return Outcome(estimate, best.theta, found.doubtful)


def lindstrom_bates(
    seam: Seam, theta: NDArray, coordinates: Coordinates, settings: Settings, report: Report
) -> Outcome:
    alternation = Alternation(seam, theta, coordinates, settings.reml)
    lme, parameters = alternation.lme, seam.problem.parameters
    alternation.begin()
    cause = alternation.run(settings.max_iter, report) if settings.max_iter else alternation.stay()
    hessian, information = None, np.zeros((0, 0))
    if settings.max_iter and np.isfinite(alternation.value):
        # As in R, the coefficients' covariance is the linear model's, and is taken as independent of the variances'.
        of_variances = alternation.hessian() if settings.covariance else lme.information(signed=True)
        fixed = 2 * lme.system.reduced[:-1, :-1]
        hessian, information = joined(fixed, of_variances), joined(fixed, lme.information())
    found = diagnose(parameters, alternation.theta, coordinates, hessian, information, None, settings.covariance)
    if not parameters.blocks:  # R's gnls divides by N - p for the residual variance
        excess = np.array([c.name.partition("[")[0] == "sigma" and not c.held for c in parameters.residual], bool)
        n = len(seam.problem.rows)
        found.values[len(parameters.fixed) :][excess] *= (
            np.sqrt(n / (n - lme.p)) if settings.max_iter and not settings.reml else 1
        )
    estimate = Estimate(
        values=found.values,
        covariance=found.covariance,
        ofv=float(alternation.value),
        eta=alternation.eta,
        eta_covariances=lme.system.weight,
        subject_ofv=np.full(len(alternation.eta), np.nan),
        converged=bool(settings.max_iter) and not cause and not found.saddle,
        messages=(*([f"The fit has not converged: {cause}."] if cause else []), *found.messages),
        iterations=alternation.iterations,
        evaluations=alternation.evaluations,
    )
    return Outcome(estimate, alternation.theta, found.doubtful)
