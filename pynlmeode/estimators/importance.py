"""A fit's exact likelihood, by importance sampling."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.estimators.progress import Progress
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.importance import Proposal
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.mixture import possible_classes
from pynlmeode.likelihood.modes import Modes
from pynlmeode.likelihood.observation_model import omitted_constants
from pynlmeode.problem.classes import each_class
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit

FEW_DRAWS = 50  # with fewer effective draws, the Monte Carlo error is itself unreliable


class Likelihood(NamedTuple):
    """``llf`` and ``ofv`` as in a fit, the Monte Carlo standard error of each, and the fewest effective draws."""

    llf: float
    llf_se: float
    ofv: float
    ofv_se: float
    effective_draws: float


def importance_likelihood(fit: Fit, draws: int = 2000, seed: int = 0) -> Likelihood:
    """The likelihood at a fit's estimates, free of its method's approximation. It is comparable between methods."""
    fit.refuse_two_stages("pn.importance_likelihood")
    if draws < 2:
        raise ModelError("draws must be at least 2.")
    correlation = fit.model.correlation
    is_markov = correlation is not None and correlation.markov
    problem = Problem(fit.problem.model, fit.problem.data, parameters=fit.problem.parameters, markov=is_markov)
    classes = [problem]
    log_shares = np.zeros((1, problem.n_subjects))
    class_eta = fit.estimate.eta[None]
    if problem.model.mixture:
        possible = possible_classes(problem, fit.predictor.theta, fit.predictor.numerics)
        classes = each_class(problem, possible)
        shares, _ = problem.parameters.class_shares(fit.predictor.theta)
        log_shares = np.where(possible, np.log(shares)[:, None], -np.inf)
        class_eta = np.reshape(fit.estimate.class_eta, (len(classes), *fit.estimate.eta.shape))

    # Of each subject's weights, in each class. A class's are multiplied by its share.
    log_sums = np.full((len(classes), problem.n_subjects), -np.inf)
    log_sum_of_squares = log_sums[0].copy()
    rng = np.random.default_rng(seed)
    with np.errstate(all="ignore"), Progress("importance sampling", " draws", draws * len(classes)) as bar:
        for k, in_class in enumerate(classes):
            for _, log_weights in _proposal(fit, in_class, class_eta[k]).draws(draws, rng):
                log_weights = log_weights + log_shares[k]
                log_sums[k] = np.logaddexp(log_sums[k], np.logaddexp.reduce(log_weights))
                log_sum_of_squares = np.logaddexp(log_sum_of_squares, np.logaddexp.reduce(2 * log_weights))
                bar.advance(len(log_weights))
    log_sum = np.logaddexp.reduce(log_sums)

    effective_draws = np.exp(2 * log_sum - log_sum_of_squares)  # Kong's (1992) effective sample size
    fewest = float(effective_draws.min())
    if fewest < FEW_DRAWS:
        warn(
            f"One subject has only {fewest:.0f} effective draws, so the error may be greater than stated. "
            "Ask for more draws.",
            ConvergenceWarning,
        )
    ofv = -2 * float(np.sum(log_sum - math.log(draws)))
    llf = -0.5 * (ofv + omitted_constants(problem).sum())
    class_probabilities = np.exp(log_sums - log_sum)
    relative_variances = 1 / effective_draws - np.sum(class_probabilities**2, axis=0) / draws
    llf_se = math.sqrt(max(relative_variances.sum(), 0))
    return Likelihood(llf, llf_se, ofv, 2 * llf_se, fewest)


def _proposal(fit: Fit, problem: Problem, eta: NDArray) -> Proposal:
    """The proposal round the modes at the fit's estimates, which are searched for from ``eta``."""
    density = JointDensity(Evaluator(problem, 2, Numerics(fit.settings.rtol, fit.settings.solver)))
    modes = Modes(density)
    density.set_theta(fit.predictor.theta)
    if not modes.find(eta @ np.linalg.pinv(density.omega.root).T):
        density.refuse_failure("at the estimates")
    return Proposal(modes)
