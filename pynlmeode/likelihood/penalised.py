"""The penalised likelihood: -2 log L(theta) - 2 log p(theta), whose minimum is the posterior mode."""

from __future__ import annotations

from contextlib import AbstractContextManager

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.marginal import Evaluation, MarginalLikelihood
from pynlmeode.likelihood.penalty import LogPrior


class Penalised(MarginalLikelihood):
    """A likelihood with the penalty -2 log p(theta). The subjects' ``values`` and ``scores`` stay the data's alone."""

    follows_directions = False  # a prior is on a coefficient itself

    def __init__(self, likelihood: MarginalLikelihood, log_prior: LogPrior) -> None:
        self._likelihood = likelihood
        self._log_prior = log_prior
        self._density = likelihood._density
        self.n_subjects = likelihood.n_subjects
        self.values = likelihood.values
        self.scores = likelihood.scores
        self.evaluations = 0

    @property
    def kinked_parameters(self) -> NDArray:
        return self._likelihood.kinked_parameters

    def evaluate(self, theta: NDArray, start: NDArray | None = None) -> tuple[float, NDArray]:
        log_density, slope = self._log_prior(theta)
        if not np.isfinite(log_density):
            return np.inf, np.full(len(theta), np.nan)
        self.evaluations += 1
        value, gradient = self._likelihood.evaluate(theta, start)
        return float(value - 2 * log_density), gradient - 2 * slope

    def restart(self) -> None:
        self.evaluations = 0
        self._likelihood.restart()

    def forgo_gradient(self) -> None:
        self._likelihood.forgo_gradient()

    def guess_modes(self, u: NDArray) -> None:
        self._likelihood.guess_modes(u)

    def accept(self) -> None:
        self._likelihood.accept()

    def recheck_modes(self, thorough: bool) -> tuple[NDArray, NDArray]:
        return self._likelihood.recheck_modes(thorough)

    def information(self, weights: NDArray | None = None) -> NDArray:
        return self._likelihood.information(weights) + 2 * self._log_prior.information(self.theta)

    def expected_hessian(self, weights: NDArray | None = None) -> NDArray:
        return self._likelihood.expected_hessian(weights) + 2 * self._log_prior.information(self.theta)

    def without_noise(self, theta: NDArray, steps: NDArray) -> AbstractContextManager[bool]:
        return self._likelihood.without_noise(theta, steps)

    def hessian_between_kinks(self, theta: NDArray, at_theta: Evaluation) -> NDArray:
        of_penalty = 2 * self._log_prior.information(theta)
        of_data = at_theta._replace(information=at_theta.information - of_penalty)
        return self._likelihood.hessian_between_kinks(theta, of_data) + of_penalty

    def last_evaluation(self) -> Evaluation:
        of_data = self._likelihood.last_evaluation()
        log_density, _ = self._log_prior(self.theta)
        root = self._log_prior.information_root(self.theta)
        return of_data._replace(
            information=of_data.information + 2 * root.T @ root, penalty=-2 * float(log_density), prior_scores=2 * root
        )

    def refuse_failure(self, when: str) -> None:
        self._likelihood.refuse_failure(when)
