"""The linear mixed model that approximates the nonlinear one at the seam's current point."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators import least_squares
from pynlmeode.estimators.information import covariance_information, joined
from pynlmeode.estimators.least_squares import LOGDET, SQUARES, Linearisation, System
from pynlmeode.problem.moments import MEAN, VARIANCE
from pynlmeode.problem.seam import Seam
from pynlmeode.problem.whitening import Whitening

DIFFERENCE = 1e-4


class LinearMixed:
    """Its -2 log-likelihood, without log(2 pi) and with the coefficients profiled out, is a function of the rest of
    theta. After ``evaluate``, ``system`` holds the step in the coefficients and the random effects that it predicts.
    """

    def __init__(self, seam: Seam, reml: bool, scales: NDArray) -> None:
        self.seam, self.reml, self._scales = seam, reml, scales
        problem, parameters = seam.problem, seam.problem.parameters
        (subjects, q), n, p = seam.eta.shape, len(problem.rows), parameters.n_fixed
        self.p, self._residual = p, parameters.free[p:]
        self._columns = 1 + seam.design.owner[p:]
        self._whitening = problem.model.correlation and Whitening(problem.series)
        self.matrix = np.zeros((n, q + p + 1))
        self._linearisation = Linearisation(
            design=seam.design, jets=seam.jets, y=problem.y, eta=seam.eta, matrix=self.matrix
        )
        self.system = System(
            first=problem.first_output,
            matrix=np.zeros_like(self.matrix) if self._whitening else self.matrix,
            covariance=np.zeros((p * reml, p * reml)),
            **{name: np.ones(n) for name in ("weights", "residuals", "leverage")},
            **{name: np.zeros((q, q)) for name in ("root", "transposed", "pull")},
            **{name: np.zeros((subjects, q)) for name in ("eta", "u")},
            **{name: np.zeros((subjects, q, q)) for name in ("weight", "precisions")},
            **{name: np.zeros((subjects, q, q + p + 1)) for name in ("cross", "solved")},
            reduced=np.zeros((p + 1, p + 1)),
            totals=np.zeros(2),
            step=np.zeros(p),
            matrices=np.zeros((3, q, q + p)),
            vectors=np.zeros((3, q + p)),
        )
        self.evaluations = 0

    def linearise(self) -> None:
        least_squares.linearise(self._linearisation)

    def weigh(self, variation: NDArray) -> float:
        """Set L, the variances and the correlation. Give the log-determinant of the residuals' covariance."""
        seam, system, parameters = self.seam, self.system, self.seam.problem.parameters
        theta = np.concatenate([seam.theta[: self.p], variation])
        seam.revise(theta)
        system.root[:], self._slopes = seam.problem.layout.root(theta)
        system.transposed[:] = system.root.T
        variance = seam.jets[:, VARIANCE, 0]
        self._weights, logdet = variance**-0.5, np.log(variance).sum()
        if self._whitening:
            return logdet + self._whitening.set(parameters.correlation(theta))
        system.weights[:] = self._weights
        return logdet

    def _whitened(self, matrix: NDArray) -> NDArray:
        matrix = matrix * self._weights[:, None]
        return self._whitening.whiten(matrix) if self._whitening else matrix

    def squares(self) -> float:
        """The weighted sum of squares at the seam's current predictions."""
        return float(np.sum(self._whitened((self.seam.problem.y - self.seam.jets[:, MEAN, 0])[:, None]) ** 2))

    def eliminate(self) -> tuple[NDArray, NDArray]:
        """X' inv(V) X and X' inv(V) w."""
        if self._whitening:
            self.system.matrix[:] = self._whitened(self.matrix)
        least_squares.eliminate(self.system)
        return self.system.reduced[:-1, :-1], self.system.reduced[:-1, -1]

    def substitute(self, step: NDArray, derivatives: bool = False) -> float:
        """The penalised sum of squares after this step in the coefficients, with the best random effects for it."""
        self.system.step[:] = step
        least_squares.substitute(self.system, derivatives)
        return self.system.totals[SQUARES]

    def _value(self, variation: NDArray, derivatives: bool) -> float:
        self.evaluations += 1
        logdet = self.weigh(variation)
        if not np.isfinite(logdet):
            return np.inf
        information, score = self.eliminate()
        if not np.isfinite(self.system.reduced).all():
            return np.inf
        # Directions that the data does not determine are left alone.
        scale = 1 / np.sqrt(np.abs(np.diag(information)) + 1e-300)
        values, vectors = np.linalg.eigh(information * scale * scale[:, None])
        vectors *= scale[:, None]
        self.covariance = (vectors * np.where(values > 1e-11, 1 / np.maximum(values, 1e-11), 0)) @ vectors.T
        if self.reml:
            self.system.covariance[:] = self.covariance
            logdet += np.log(np.maximum(values, 1e-11) / scale**2).sum()
        return logdet + self.system.totals[LOGDET] + self.substitute(self.covariance @ score, derivatives)

    def at_rest(self, variation: NDArray) -> float:
        """The objective with the coefficients left where they are."""
        return self._value(variation, False) - self.system.totals[SQUARES] + self.substitute(np.zeros(self.p))

    def evaluate(self, variation: NDArray) -> tuple[float, NDArray]:
        system, count = self.system, len(self._residual)
        # Correlation spoils the closed form for the residual parameters, so then they are differenced.
        steps = DIFFERENCE * np.eye(len(variation))[: count if self._whitening else 0] * self._scales
        sides = np.array([[self._value(variation + s, False), self._value(variation - s, False)] for s in steps])
        value = self._value(variation, True)
        if not np.isfinite(value):
            return np.inf, np.full(len(variation), np.nan)
        self._logs = self.seam.jets[:, VARIANCE, self._columns] * self._weights[:, None] ** 2
        gradient = (1 - system.leverage - system.residuals**2) @ self._logs
        if len(steps):
            gradient = (sides[:, 0] - sides[:, 1]) / (2 * np.diag(steps))
            self._bends = (sides.sum(axis=1) - 2 * value) / np.diag(steps) ** 2
        in_root = self._slopes.reshape(len(self._slopes), system.pull.size) @ (2 * system.pull @ system.root).ravel()
        return value, np.concatenate([gradient, in_root])

    def accept(self) -> None:
        system = self.system
        self._accepted = (system.precisions.copy(), system.pull.copy(), system.root.copy(), self._slopes)
        self._residual_information = (self._logs.T * (1 - system.leverage)) @ self._logs
        if self._whitening and self._residual:
            diagonal = np.diag(self._residual_information)
            self._residual_information += np.diag(np.maximum(np.abs(self._bends) - diagonal, 0))

    def information(self, signed: bool = False) -> NDArray:
        return joined(self._residual_information, covariance_information(*self._accepted, signed))

    def hessian(self, theta: NDArray, steps: NDArray) -> NDArray:
        """Enough of it to show whether a variance at zero would grow."""
        return self.information(signed=True)
