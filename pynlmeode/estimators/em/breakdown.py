"""When a default fit must go on to the exact likelihood, since Laplace's approximation cannot be trusted."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.outcome import Outcome
from pynlmeode.likelihood.axes import FLATTEST
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.problem.problem import Problem
from pynlmeode.results.convergence import Status
from pynlmeode.results.methods import Method

# A censored value only says on which side of a limit the response is, which skews its subject's distribution.
HEAVY_CENSORING = 1 / 3  # as a share of one endpoint's observations
MANY_SUBJECTS = 0.15  # the share of them whose measured values may be too few to place their random effects


def breakdown(evaluator: Evaluator, outcome: Outcome, method: Method) -> str | None:
    """Why this conditional fit's approximation breaks down; None if there is no sign of that. It solves nothing."""
    problem = evaluator.problem
    if not problem.n_effects or outcome.estimate.status in (Status.NOT_SEARCHED, Status.MAX_ITER):
        return None
    if shifting := evaluator.effects_along(evaluator.system.shifting):
        root, _ = problem.layout.root(outcome.theta)
        if root[shifting].any():
            return "a random effect moves a change point, such as the end of a lag, past sampling times"
    if not method.exact_hessian:
        return None

    endpoint = problem.observations.endpoint[problem.rows]
    shares = np.bincount(endpoint, problem.censoring != 0) / np.maximum(np.bincount(endpoint), 1)
    if shares.max() >= HEAVY_CENSORING:
        of_what = "the" if len(problem.model.endpoints) == 1 else "one endpoint's"
        return f"{shares.max():.0%} of {of_what} observations are censored"
    n_censored = np.bincount(problem.subject, problem.censoring != 0)
    n_measured = np.bincount(problem.subject) - n_censored
    share = np.sum((n_censored > 0) & (n_measured < problem.n_effects)) / problem.n_subjects
    if share >= MANY_SUBJECTS:
        return f"censoring leaves {share:.0%} of the subjects with fewer measured values than random effects"

    is_flat = flat_subjects(problem, outcome)
    if is_flat.any():
        place = problem.observations.columns.place(problem.rows[is_flat[problem.subject]])
        return f"the random effects have a nearly flat mode at {place}"
    return None


def flat_subjects(problem: Problem, outcome: Outcome, least: float = FLATTEST) -> NDArray:
    """Marks the subjects whose H has an eigenvalue below ``least``."""
    root, _ = problem.layout.root(outcome.theta)
    inverse_root = np.linalg.pinv(root)
    inverse_h = inverse_root @ outcome.estimate.eta_covariances @ inverse_root.T
    is_flat = np.trace(inverse_h, axis1=1, axis2=2) > 1 / least  # which is quick, and is needed for the next line
    is_flat[is_flat] = np.linalg.eigvalsh(inverse_h[is_flat]).max(axis=1, initial=0) > 1 / least
    return is_flat
