"""From one start to an estimate, by Lindstrom-Bates."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.diagnosis import diagnose
from pynlmeode.estimators.lindstrom_bates.alternation import Alternation
from pynlmeode.estimators.lindstrom_bates.steps import Steps
from pynlmeode.estimators.outcome import Outcome, Report, failure_messages
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.information import joined
from pynlmeode.model.transforms import Kind
from pynlmeode.results.convergence import Status
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.inference import estimates_sigma, reports_as_gnls


def lindstrom_bates(
    evaluator: Evaluator, theta: NDArray, coordinates: Coordinates, settings: Settings, report: Report
) -> Outcome:
    """Find the fixed point of the PNLS and LME steps from ``theta``, and diagnose it."""
    parameters = evaluator.problem.parameters
    steps = Steps(evaluator, theta, coordinates, settings.reml)
    alternation = Alternation(steps, coordinates, settings.max_iter, report)
    status = alternation.run()
    theta = steps.point.theta
    ofv = float(alternation.history[-1].objective)

    like_gnls = reports_as_gnls(parameters, settings)
    has_optimum = settings.max_iter > 0 and math.isfinite(ofv)
    if has_optimum:
        steps.lme.ensure_evaluated(steps.point.variances)
    eta_covariances = steps.lme.least_squares.eta_covariances.copy()
    hessian = None
    information = np.full((len(theta), len(theta)), np.nan)
    if has_optimum:
        hessian, information = _curvatures(steps, settings.covariance is not None, profiled=not like_gnls)
    found = diagnose(parameters, theta, coordinates, hessian, information, None, settings.covariance)
    if status is Status.CONVERGED and found.saddle:
        status = Status.SADDLE

    if like_gnls and estimates_sigma(parameters):  # its residual variance divides by N - p
        n = len(steps.lme.matrix)
        is_sigma = np.array([entry.kind is Kind.SIGMA for entry in parameters.table])
        found.values[is_sigma] *= math.sqrt(n / (n - parameters.n_fixed))

    estimate = Estimate(
        values=found.values,
        covariance=found.covariance,
        at_zero=found.at_zero,
        ofv=ofv,
        eta=steps.point.eta,
        eta_covariances=eta_covariances,
        subject_ofv=np.full(len(steps.point.eta), np.nan),
        converged=status is Status.CONVERGED,
        messages=(*failure_messages(status, settings.max_iter, bool(evaluator.kinked)), *found.messages),
        iterations=alternation.iterations,
        evaluations=steps.evaluations,
        status=status,
        history=tuple(alternation.history),
    )
    return Outcome(estimate, theta, found.doubtful, coordinates, information)


def _curvatures(steps: Steps, for_standard_errors: bool, profiled: bool) -> tuple[NDArray, NDArray]:
    """The Hessian and the expected information of -2 log-likelihood, in theta.

    As in R, the fixed effects' part is the linear model's, and they are taken as independent of the variances.
    """
    lme = steps.lme
    of_fixed = 2 * lme.least_squares.information
    information = joined(of_fixed, lme.information())
    of_variances = steps.variance_hessian(profiled) if for_standard_errors else lme.information(signed=True)
    return joined(of_fixed, of_variances), information
