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
from pynlmeode.model.variance import Var, VarConstProp
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.responses import is_normal
from pynlmeode.results.decorrelation import decorrelated
from pynlmeode.results.methods import Method


class _Expansion(NamedTuple):
    """The model to first order at some eta, by observation."""

    fitted: NDArray
    sd: NDArray  # of the residual
    slopes: tuple[NDArray, NDArray]  # of ``fitted``: in the coefficients, and in the subject's eta
    variance_slopes: NDArray  # of the square of ``sd``, in eta


class Residuals:
    """The model at the modes: ``fitted`` values, residual ``sd``, and ``slopes`` in the coefficients and in eta."""

    def __init__(self, problem: Problem, theta: NDArray, eta: NDArray, numerics: Numerics, method: Method) -> None:
        self.problem = problem
        self._theta = theta
        self._eta = eta
        self._numerics = numerics
        self._method = method
        self._expansion = self._expand(eta)
        self.fitted, self.sd, self.slopes, _ = self._expansion
        self.is_normal = is_normal(problem.model, problem.observations.endpoint[problem.rows])
        # A Hazard's response is a code, which cannot be compared with its prediction, the survival.
        is_code = np.isin(problem.observations.endpoint[problem.rows], list(problem.model.hazards))
        self.measured = np.where((problem.censoring == 0) & ~is_code, problem.y, np.nan)

    def _expand(self, eta: NDArray) -> _Expansion:
        evaluator = Evaluator(self.problem, 1, self._numerics)
        jets = evaluator.evaluate(self._theta, eta)
        design = evaluator.design
        variance_slopes = jets[:, VARIANCE, 1:][:, design.eta_direction] * design.z[self.problem.run]
        return _Expansion(jets[:, MEAN, 0], np.sqrt(jets[:, VARIANCE, 0]), evaluator.slopes(), variance_slopes)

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

    def whitened(self, matrix: NDArray, sd: NDArray | None = None) -> NDArray:
        """Each row divided by its SD or by this ``sd``, and freed of the correlation between residuals."""
        with np.errstate(invalid="ignore"):  # a response that is certain has no residual
            matrix = matrix / (self.sd if sd is None else sd)[:, None]
        if self.problem.model.correlation is None:
            return matrix
        whitening = Whitening(self.problem.series)
        whitening.set(self.problem.parameters.correlation(self._theta))
        return whitening.whiten(matrix)

    @cached_property
    def _at_modes(self) -> tuple[NDArray, _Expansion]:
        if self._method.uses_modes or not self.problem.n_effects:
            return self._eta, self._expansion
        eta = self._posthoc_modes()
        return eta, self._expand(eta)

    def conditional_weighted(self) -> NDArray:
        """CWRES = C^(-1/2) (y - f + G eta), with C = G Omega G' + R and the symmetric root (Hooker and others 2007).

        f and its slopes G are at the subject's mode eta. R holds the squares of ``objective_sd``.
        An observation that is not normal has none, and takes no part in the others'.
        """
        return self._weighted(*self._at_modes, self.objective_sd)

    def conditional_weighted_with_interaction(self) -> NDArray:
        """CWRESI: as CWRES, but under any method R is ``_sd_with_interaction`` at the modes."""
        eta, expansion = self._at_modes
        return self._weighted(eta, expansion, self._sd_with_interaction(eta, expansion))

    def population_weighted(self) -> NDArray:
        """WRES: as CWRES at eta = 0, or as CWRESI there if the method has interaction."""
        eta = np.zeros_like(self._eta)
        expansion = self._expand(eta)
        sd = self._sd_with_interaction(eta, expansion) if self._method.interaction else expansion.sd
        return self._weighted(eta, expansion, sd)

    def _sd_with_interaction(self, eta: NDArray, expansion: _Expansion) -> NDArray:
        """The SD of the residual h epsilon over the population, with h taken to first order round this eta.

        With the slopes S of h, its square is (h - S eta)^2 + S Omega S'. h is the residual SD, except that a combined
        error has an epsilon for each part, as NONMEM's has: h is then the proportional part, and the other is added.
        """
        problem = self.problem
        variance = expansion.sd**2
        varying = variance
        combined = [k for k, endpoint in enumerate(problem.model.endpoints) if _is_combined(endpoint.error)]
        with np.errstate(all="ignore"):
            if combined:  # a variance a^2 + b^2 f^2 has the slopes 2 b^2 f G
                _, g = expansion.slopes
                proportional = expansion.fitted / 2 * np.sum(expansion.variance_slopes * g, 1) / np.sum(g * g, 1)
                is_combined = np.isin(problem.observations.endpoint[problem.rows], combined)
                varying = np.where(is_combined, np.nan_to_num(proportional), variance)
            h = np.sqrt(varying)
            slopes = np.where(h[:, None] > 0, expansion.variance_slopes / (2 * h[:, None]), 0.0)
        omega_root, _ = problem.layout.root(self._theta)
        at_zero = h - np.sum(slopes * eta[problem.subject], axis=1)
        return np.sqrt(variance - varying + at_zero**2 + np.sum((slopes @ omega_root) ** 2, axis=1))

    def _weighted(self, eta: NDArray, expansion: _Expansion, sd: NDArray) -> NDArray:
        problem = self.problem
        _, g = expansion.slopes
        omega_root, _ = problem.layout.root(self._theta)
        marginal = self.measured - expansion.fitted + np.sum(g * eta[problem.subject], axis=1)
        loadings = g @ omega_root  # so that G Omega G' = loadings loadings'
        if problem.model.correlation is not None:  # whitening makes R the identity
            marginal = self.whitened(marginal[:, None], sd)[:, 0]
            loadings = self.whitened(loadings, sd)
            sd = np.ones(len(sd))
        measured = np.flatnonzero((problem.censoring == 0) & self.is_normal)
        weighted = np.full(len(sd), np.nan)
        weighted[measured] = by_subject(marginal[measured], loadings[measured], sd[measured], problem.subject[measured])
        return weighted


def _is_combined(error: str | Var | None) -> bool:
    return error == "combined" or isinstance(error, VarConstProp)


def by_subject(residuals: NDArray, loadings: NDArray, sd: NDArray, subject: NDArray) -> NDArray:
    """``decorrelated``, for rows that are in the order of ``subject``. Subjects with equally many are done together."""
    weighted = np.empty(len(sd))
    counts = np.bincount(subject)
    first = np.cumsum(counts) - counts
    for count in np.unique(counts[counts > 0]):
        alike = first[counts == count, None] + np.arange(count)  # (subjects, count)
        weighted[alike] = decorrelated(residuals[alike], loadings[alike], sd[alike])
    return weighted
