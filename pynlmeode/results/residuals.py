"""Residuals of the observations, in the problem's order. Censored values are not measurements, and have none."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.foce import foce
from pynlmeode.likelihood.moments import MEAN, VARIANCE
from pynlmeode.likelihood.whitening import Whitening
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.responses import is_normal
from pynlmeode.results.decorrelation import decorrelated
from pynlmeode.results.methods import Method


class _Expansion(NamedTuple):
    """The model to first order at some eta, by observation."""

    fitted: NDArray
    sd: NDArray  # of the residual
    slopes: tuple[NDArray, NDArray]  # of ``fitted``: in the coefficients, and in the subject's eta


class Residuals:
    """The model at the modes: ``fitted`` values, residual ``sd``, and ``slopes`` in the coefficients and in eta."""

    def __init__(self, problem: Problem, theta: NDArray, eta: NDArray, numerics: Numerics, method: Method) -> None:
        self.problem = problem
        self._theta = theta
        self._eta = eta
        self._numerics = numerics
        self._method = method
        self.fitted, self.sd, self.slopes = self._expand(eta)
        self.is_normal = is_normal(problem.model, problem.observations.endpoint[problem.rows])
        # A Hazard's response is a code, which cannot be compared with its prediction, the survival.
        is_code = np.isin(problem.observations.endpoint[problem.rows], list(problem.model.hazards))
        self.measured = np.where((problem.censoring == 0) & ~is_code, problem.y, np.nan)

    def _expand(self, eta: NDArray) -> _Expansion:
        evaluator = Evaluator(self.problem, 1, self._numerics)
        jets = evaluator.evaluate(self._theta, eta)
        return _Expansion(jets[:, MEAN, 0], np.sqrt(jets[:, VARIANCE, 0]), evaluator.slopes())

    @cached_property
    def objective_sd(self) -> NDArray:
        """The residual SD as the method's objective has it: without interaction, at eta = 0.

        A filter's variance is at the modes under every method.
        """
        problem = self.problem
        if self._method.interaction or problem.noise or not problem.variance_follows_prediction:
            return self.sd
        return self._expand(np.zeros_like(self._eta)).sd

    def _posthoc_modes(self) -> NDArray:
        """The modes of the model itself, as NONMEM's POSTHOC finds them. FO's own are those of its linearisation."""
        problem = self.problem
        if problem.model.correlation is not None:
            numbers = problem.observations.left_values
            problem = Problem(
                problem.model, problem.data, parameters=problem.parameters, markov=True, left_values=numbers
            )
        objective = foce(Evaluator(problem, 2, self._numerics))
        with np.errstate(all="ignore"):
            objective.evaluate(self._theta)
        return objective.last_evaluation().eta

    def whitened(self, matrix: NDArray) -> NDArray:
        """Each row divided by its SD, and freed of the correlation between residuals."""
        with np.errstate(invalid="ignore"):  # a response that is certain has no residual
            matrix = matrix / self.sd[:, None]
        if self.problem.model.correlation is None:
            return matrix
        whitening = Whitening(self.problem.series)
        whitening.set(self.problem.parameters.correlation(self._theta))
        return whitening.whiten(matrix)

    def conditional_weighted(self) -> NDArray:
        """CWRES = C^(-1/2) (y - f + G eta), with C = G Omega G' + R and the symmetric root (Hooker and others 2007).

        f and its slopes G are at the subject's mode eta. R holds the squares of ``objective_sd``.
        An observation that is not normal has none, and takes no part in the others'.
        """
        problem = self.problem
        if self._method.uses_modes or not problem.n_effects:
            eta = self._eta
            fitted = self.fitted
            _, g = self.slopes
        else:
            eta = self._posthoc_modes()
            fitted, _, (_, g) = self._expand(eta)
        omega_root, _ = problem.layout.root(self._theta)
        marginal = self.measured - fitted + np.sum(g * eta[problem.subject], axis=1)
        loadings = g @ omega_root  # so that G Omega G' = loadings loadings'
        sd = self.objective_sd
        if problem.model.correlation is not None:  # whitening makes R the identity
            marginal = self.whitened(marginal[:, None])[:, 0]
            loadings = self.whitened(loadings)
            sd = np.ones(len(sd))

        # Subjects with equally many measurements are done together.
        cwres = np.full(len(sd), np.nan)
        measured = np.flatnonzero((problem.censoring == 0) & self.is_normal)
        counts = np.bincount(problem.subject[measured])
        first = np.cumsum(counts) - counts
        for count in np.unique(counts[counts > 0]):
            alike = measured[first[counts == count, None] + np.arange(count)]  # (subjects, count)
            cwres[alike] = decorrelated(marginal[alike], loadings[alike], sd[alike])
        return cwres
