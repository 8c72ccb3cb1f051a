"""The linear mixed model that approximates the nonlinear one at the evaluator's current point."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.lindstrom_bates import kernels
from pynlmeode.estimators.lindstrom_bates.least_squares import PenalisedLeastSquares
from pynlmeode.estimators.lindstrom_bates.variances import (
    Variances,
    differentiate_variances,
    residual_information,
    weigh,
)
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.hessian import FEWEST_FOR_FORWARD, differenced, forward_rows, refined
from pynlmeode.likelihood.moments import MEAN
from pynlmeode.likelihood.omega_information import omega_information, omega_memory
from pynlmeode.likelihood.whitening import Whitening
from pynlmeode.model.transforms import Kind

OUTLYING = 4.0  # a weighted residual beyond this many times the upper quartile of their sizes is tempered
LEAST_SQUARES = 1e-6  # a smaller mean square of the standardised residuals may be the rounding of a perfect fit
DIFFERENCE = 1e-6  # for the derivatives of a correlation in its parameters


class LinearMixed:
    """w = X b + Z eta + e (Pinheiro and Bates 2000, section 7.2.1); ``kernels`` has the notation.

    It is an objective for ``minimize``: -2 log-likelihood, without log(2 pi), as a function of the variance
    parameters. Those are all of theta after the fixed effects: the residual parameters, and then those of L. The step
    b in the fixed effects is the best one if ``profiled``, and otherwise zero.
    """

    def __init__(self, evaluator: Evaluator, reml: bool) -> None:
        problem = evaluator.problem
        parameters = problem.parameters
        self._evaluator = evaluator
        self._y = problem.y
        self._root_at = problem.layout.root
        self._correlation_at = parameters.correlation
        self._whitening = Whitening(problem.series) if problem.model.correlation else None
        self._root_is_linear = all(block.linear for block in parameters.blocks)
        self.weights_follow_fit = problem.variance_follows_prediction
        self.n_fixed = p = parameters.n_fixed
        self.profiled = True

        residual_kinds = [c.kind for c in parameters.free[p:]]
        self._correlation_places = [k for k, kind in enumerate(residual_kinds) if kind is Kind.RESIDUAL_CORRELATION]
        self._sigma_places = [k for k, kind in enumerate(residual_kinds) if kind is Kind.SIGMA]
        # Whether V can be multiplied by any number, by a change in the sigmas and in L alone.
        self.has_free_scale = self._root_is_linear and len(self._sigma_places) == len(problem.model.endpoints)
        self._n_residual = len(residual_kinds)
        self._residual = slice(p, p + self._n_residual)  # their part of theta

        q = evaluator.eta.shape[1]
        correlated = self._whitening is not None
        self.least_squares = PenalisedLeastSquares(
            problem.first_output, q, p, reml=reml, adjoint=correlated, threads=evaluator.numerics.threads
        )
        self.blocks = blocks = self.least_squares.blocks
        # The kernels weight the rows themselves. Correlated rows are weighted and whitened here, from a second matrix.
        padded = np.zeros((len(self._y), q + p + 1)) if correlated else blocks.matrix.numbers
        self.matrix = padded[:, : q + p + 1]  # [Z X w], not weighted
        self._linearisation = kernels.Linearisation(
            design=evaluator.design, jets=evaluator.jets, mean=MEAN, y=self._y, eta=evaluator.eta, p=p, matrix=padded
        )
        self._weights = np.ones(len(self._y)) if correlated else blocks.weights
        size = parameters.size - p
        root_slopes = np.zeros((size - self._n_residual, q, q))
        self._variances = Variances(
            jets=evaluator.jets,
            components=1 + evaluator.design.theta_direction[p:],
            root=blocks.root,
            root_slopes=root_slopes,
            weights=self._weights,
            log_slopes=np.zeros((self._n_residual, len(self._y))),
            log_determinant=np.zeros(1),
            leverage=blocks.leverage,
            explained=blocks.explained,
            omega_gradient=self.least_squares.omega_gradient,
            in_root=np.zeros((q, q)),
            gradient=np.zeros(size),
            information=np.zeros((size, size)),
        )
        self._of_omega = omega_memory(
            (blocks.root, blocks.root_transposed, root_slopes),
            blocks.precisions,
            self.least_squares.omega_gradient,
            self._variances.information,
        )

    # The model and its weights

    def linearise(self) -> None:
        """Take Z, X and w from the evaluator's last evaluation."""
        kernels.linearise(self._linearisation)

    def set_variances(self, variances: NDArray) -> float:
        """Set L, the weights and the correlation. Returns the log-determinant of the residuals' covariance."""
        evaluator = self._evaluator
        if meter := evaluator.numerics.meter:
            meter.count_linear_model()
        theta = evaluator.theta
        residual_before = theta[self._residual].tolist()
        theta[self.n_fixed :] = variances
        if theta[self._residual].tolist() != residual_before:  # L has no part in the residual variances
            evaluator.revise(theta)
        omega = self._of_omega.omega
        omega.root[:], omega.slopes[:] = self._root_at(theta)
        omega.transposed[:] = omega.root.T
        weigh(self._variances)
        log_determinant = float(self._variances.log_determinant[0])
        if self._whitening:
            log_determinant += self._whitening.set(self._correlation_at(theta))
        return log_determinant

    def _weighted_residuals(self) -> NDArray:
        return (self._y - self._evaluator.jets[:, MEAN, 0]) * self._weights

    def temper(self) -> bool:
        """Lower the weights of the few residuals that dwarf the rest, as where a fitted value is near zero.

        Says whether that took away more than half of the sum of squares.
        """
        sizes = np.abs(self._weighted_residuals())
        upper_quartile = len(sizes) * 3 // 4
        limit = OUTLYING * np.partition(sizes, upper_quartile)[upper_quartile]
        if limit > 0:
            self._weights *= limit / np.maximum(sizes, limit)
        return bool(np.sum(sizes**2) > 2 * np.sum(np.minimum(sizes, limit) ** 2))

    def squares(self) -> float:
        """The nonlinear model's weighted sum of squares, at the evaluator's current predictions."""
        residuals = self._weighted_residuals()
        if self._whitening:
            residuals = self._whitening.whiten(residuals[:, None])[:, 0]
        return np.einsum("j,j", residuals, residuals)  # BLAS would wake its threads for long vectors

    def eliminate(self) -> None:
        """Eliminate the random effects in ``least_squares``, with the present linearisation and weights."""
        self._whiten()
        self.least_squares.eliminate()

    def _whiten(self) -> None:
        if self._whitening:
            self._weighted_matrix = self.matrix * self._weights[:, None]
            self._whitened_matrix = self._whitening.whiten(self._weighted_matrix)
            self.least_squares.matrix[:] = self._whitened_matrix

    # The objective

    def evaluate(self, variances: NDArray) -> tuple[float, NDArray]:
        value = self.set_variances(variances)
        if math.isfinite(value):
            self._whiten()
            value += self.least_squares.deviance(self.profiled)
        if not math.isfinite(value):
            return np.inf, np.full(len(variances), np.nan)
        if self._whitening:
            return value, self._gradient_with_correlation(self._whitening)
        differentiate_variances(self._variances)
        return value, self._variances.gradient.copy()

    def at_best_scale(self, variances: NDArray) -> NDArray:
        """If ``has_free_scale``: these parameters, with all the SDs multiplied by the factor that is most likely.

        Its square is (w - X b)' inv(V) (w - X b) over N, or for REML over N - p (Pinheiro and Bates 2000, 2.2.1).
        """
        value, _ = self.evaluate(variances)
        squares = self.least_squares.squares
        df = len(self._y) - self.n_fixed if self.blocks.reml else len(self._y)
        if not (math.isfinite(value) and squares > LEAST_SQUARES * df > 0):
            return variances
        factor = math.sqrt(squares / df)
        scaled = variances.copy()
        scaled[self._sigma_places] += math.log(factor)
        scaled[self._n_residual :] *= factor
        return scaled

    def ensure_evaluated(self, variances: NDArray) -> None:
        """Evaluate here, unless this was the last point evaluated."""
        if self._evaluator.theta[self.n_fixed :].tolist() != variances.tolist():
            self.evaluate(variances)

    def _gradient_with_correlation(self, whitening: Whitening) -> NDArray:
        blocks = self.blocks
        self._in_correlation = found = whitening.differentiate(
            self._weighted_matrix, self._whitened_matrix, blocks.adjoint, self._correlation_slopes(whitening)
        )
        blocks.explained[:] = found.by_row
        differentiate_variances(self._variances)
        gradient = self._variances.gradient.copy()
        gradient[self._correlation_places] = found.gradient
        return gradient

    def _correlation_slopes(self, whitening: Whitening) -> NDArray:
        """The derivatives of the correlation matrices' entries in each of their parameters, by central differences."""
        theta = self._evaluator.theta

        def entries(at: NDArray) -> NDArray:
            return whitening.entries(self._correlation_at(at))

        if not self._correlation_places:
            return np.zeros((0, len(entries(theta))))
        steps = DIFFERENCE * np.eye(len(theta))[self.n_fixed :][self._correlation_places]
        return np.array([entries(theta + step) - entries(theta - step) for step in steps]) / (2 * DIFFERENCE)

    def differenced_hessian(self, variances: NDArray, steps: NDArray) -> NDArray:
        """The Hessian by differences of the gradient. The steps suit central ones."""
        if self._whitening or len(variances) < FEWEST_FOR_FORWARD:  # a correlation's gradient is itself differenced
            return differenced(self.evaluate, variances, steps)
        return refined(self.evaluate, variances, steps, forward_rows(self.evaluate, variances, steps))

    def accept(self) -> None:
        """Nothing needs keeping."""

    def information(self, signed: bool = False) -> NDArray:
        """The expected Hessian at the last point evaluated, without its terms between the residuals' and L's parts.

        For ``signed``, see ``omega_information``.
        """
        residual_information(self._variances)
        omega_information(self._of_omega, signed)
        information = self._variances.information.copy()
        if self._whitening:
            places = self._correlation_places
            of_residuals = information[: self._n_residual, : self._n_residual]
            # With C the correlation, a factor on all the variances has the term tr(inv(C) dC) = d log|C|.
            mean_slopes = self._variances.log_slopes @ (1 - self.blocks.leverage) / len(self._y)
            of_residuals[places] = np.outer(self._in_correlation.of_determinant, mean_slopes)
            of_residuals[:, places] = of_residuals[places].T
            of_residuals[np.ix_(places, places)] = self._in_correlation.information
        return information

    def hessian(self, theta: NDArray, steps: NDArray) -> NDArray:
        """Enough of the Hessian in the variance parameters to show whether a variance at zero would grow."""
        if not self._root_is_linear:
            return differenced(self.evaluate, theta, steps)
        self.ensure_evaluated(theta)
        return self.information(signed=True)
