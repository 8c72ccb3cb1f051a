"""Remove the correlation from residuals, and from anything else that has a row for each observation.

For the correlation matrix C = F F', with F lower triangular, to whiten is to multiply by inv(F), and to colour is to
multiply by F (Pinheiro and Bates 2000, section 5.1.1).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.problem.residual import Series


class CorrelationDerivatives(NamedTuple):
    """The derivatives of log|C| plus a function of a whitened matrix."""

    by_row: NDArray  # (observations): half the function's derivative in the logarithm of a factor on that row
    gradient: NDArray  # in the correlation's parameters
    information: NDArray  # the expected Hessian in them
    of_determinant: NDArray  # the gradient of log|C| alone


class Whitening:
    """Call ``set`` with the correlation's parameters, and then ``whiten`` or ``colour``.

    ``conditional_sd`` is the diagonal of F: each standardised residual's SD given those before it.
    """

    conditional_sd: NDArray
    _series: Series
    _pair_keys: NDArray  # of the pairs of residuals whose correlations are the ``entries``

    def __new__(cls, series: Series) -> Whitening:
        """Gives the subclass that suits the series' correlation structure."""
        return super().__new__(MarkovWhitening if series.structure.markov else DenseWhitening)

    def entries(self, values: NDArray) -> NDArray:
        """The entries of C that are needed, as one vector, at these values of the correlation's parameters."""
        return self._series.structure.of_pairs(self._pair_keys, values)

    def set(self, values: NDArray) -> float:
        """Take the correlation's parameters. Give log|C|, which is NaN if they describe no correlation."""
        try:
            self._factorise(self.entries(values))
        except np.linalg.LinAlgError:
            return np.nan
        return 2 * np.log(self.conditional_sd).sum() if self.conditional_sd.all() else np.nan

    def _factorise(self, entries: NDArray) -> None:
        raise NotImplementedError

    def whiten(self, matrix: NDArray) -> NDArray:
        """inv(F) matrix."""
        raise NotImplementedError

    def colour(self, matrix: NDArray) -> NDArray:
        """F matrix."""
        raise NotImplementedError

    def differentiate(
        self, matrix: NDArray, whitened: NDArray, adjoint: NDArray, slopes: NDArray
    ) -> CorrelationDerivatives:
        """For a function whose derivative in ``whitened`` is 2 ``adjoint``.

        ``slopes`` (parameters, entries) holds the derivatives of ``entries``.
        """
        raise NotImplementedError


class MarkovWhitening(Whitening):
    """Each residual depends on the past only through the one before it, with correlation rho. No matrix is formed."""

    def __init__(self, series: Series) -> None:
        self._series = series
        self._pair_keys = series.structure.pair_keys(series.position, series.position[series.previous])

    def entries(self, values: NDArray) -> NDArray:
        return super().entries(values) * (self._series.previous >= 0)

    def _factorise(self, entries: NDArray) -> None:
        self._rho = entries
        self.conditional_sd = np.sqrt(1 - entries**2)

    def whiten(self, matrix: NDArray) -> NDArray:
        return (matrix - self._rho[:, None] * matrix[self._series.previous]) / self.conditional_sd[:, None]

    def colour(self, matrix: NDArray) -> NDArray:
        series = self._series
        result = matrix * self.conditional_sd[:, None]
        lengths = np.diff(series.first)
        starts = series.first[:-1]
        for position in range(1, lengths.max(initial=0)):  # in all series at once
            starts = starts[lengths > position]
            lengths = lengths[lengths > position]
            rows = series.order[starts + position]
            result[rows] += self._rho[rows, None] * result[series.previous[rows]]
        return result

    def differentiate(
        self, matrix: NDArray, whitened: NDArray, adjoint: NDArray, slopes: NDArray
    ) -> CorrelationDerivatives:
        rho = self._rho
        previous = self._series.previous
        conditional_variance = self.conditional_sd**2
        through_own_row = np.sum(adjoint * whitened, axis=1)
        through_previous_row = np.sum(adjoint * matrix[previous], axis=1) / self.conditional_sd
        handed_back = np.bincount(np.maximum(previous, 0), rho * through_previous_row, len(rho))
        by_row = through_own_row + rho * through_previous_row - handed_back
        in_rho = 2 * (rho * (through_own_row - 1) / conditional_variance - through_previous_row)
        information_on_rho = (2 + 2 * rho**2) / conditional_variance**2
        information = (slopes * information_on_rho) @ slopes.T
        return CorrelationDerivatives(by_row, slopes @ in_rho, information, slopes @ (-2 * rho / conditional_variance))


class _EqualLengths(NamedTuple):
    """The series of one length. Those with the same positions share a correlation matrix."""

    rows: NDArray  # (series, length): their observations
    pattern: NDArray  # (series): which of the distinct matrices each has
    entries: NDArray  # (distinct matrices, length, length): the place of each of their elements among the entries
    identity: NDArray  # (length, length)
    lower_triangle: NDArray  # (length, length): 2 below the diagonal, 1 on it and 0 above

    def matrices(self, entries: NDArray, diagonal: float) -> NDArray:
        """The distinct matrices, from entries along the last axis."""
        stacked = entries.take(self.entries, axis=-1)
        places = np.arange(self.rows.shape[1])
        stacked[..., places, places] = diagonal
        return stacked


def _distinct(positions: NDArray) -> tuple[NDArray, NDArray]:
    """The different sets of positions that these series have, and which of them each has."""
    if (positions == positions[0]).all():  # as in a balanced design
        return positions[:1], np.zeros(len(positions), np.int64)
    distinct, pattern = np.unique(positions, axis=0, return_inverse=True)
    return distinct, pattern.ravel()


class DenseWhitening(Whitening):
    """Each series has a full correlation matrix. Elements that must be equal, as at one distance, share an entry."""

    def __init__(self, series: Series) -> None:
        self._groups: list[_EqualLengths] = []
        self._series = series
        self._pair_keys = np.zeros(0, np.int64)
        lengths = np.diff(series.first)
        for length in np.unique(lengths[lengths > 1]):
            rows = series.order[series.first[:-1][lengths == length, None] + np.arange(length)]
            positions, pattern = _distinct(series.position[rows])
            keys = series.structure.pair_keys(positions[:, :, None], positions[:, None])
            distinct_keys, entry = np.unique(keys, return_inverse=True)
            entries = len(self._pair_keys) + entry.reshape(keys.shape)
            identity = np.eye(length)
            self._groups.append(_EqualLengths(rows, pattern, entries, identity, 2 * np.tri(length) - identity))
            self._pair_keys = np.concatenate([self._pair_keys, distinct_keys])

    def _factorise(self, entries: NDArray) -> None:
        self._factors = [np.linalg.cholesky(group.matrices(entries, diagonal=1)) for group in self._groups]
        self._inverses = [np.linalg.inv(factor) for factor in self._factors]
        self.conditional_sd = np.ones(len(self._series.order))
        for group, factor in zip(self._groups, self._factors, strict=True):
            self.conditional_sd[group.rows] = factor.diagonal(axis1=1, axis2=2)[group.pattern]

    def _multiplied(self, factors: list[NDArray], matrix: NDArray) -> NDArray:
        result = matrix.copy()
        for group, factor in zip(self._groups, factors, strict=True):
            by_series = factor[group.pattern] if len(factor) > 1 else factor
            result[group.rows] = by_series @ matrix[group.rows]
        return result

    def whiten(self, matrix: NDArray) -> NDArray:
        return self._multiplied(self._inverses, matrix)

    def colour(self, matrix: NDArray) -> NDArray:
        return self._multiplied(self._factors, matrix)

    def differentiate(
        self, matrix: NDArray, whitened: NDArray, adjoint: NDArray, slopes: NDArray
    ) -> CorrelationDerivatives:
        in_matrix = self._multiplied([inverse.mT for inverse in self._inverses], adjoint)
        by_row = (in_matrix * matrix).sum(axis=1)
        gradient = np.zeros(len(slopes))
        information = np.zeros((len(slopes), len(slopes)))
        of_determinant = np.zeros(len(slopes))
        if not len(slopes):
            return CorrelationDerivatives(by_row, gradient, information, of_determinant)
        for group, inverse in zip(self._groups, self._inverses, strict=True):
            # With E = inv(F) dC inv(F'): d log|C| = tr(E), and dF = F tril(E), halved on the diagonal.
            distinct_e = inverse @ group.matrices(slopes, diagonal=0) @ inverse.mT
            e = distinct_e[:, group.pattern].reshape(len(slopes), -1)
            in_e = group.identity - group.lower_triangle * (adjoint[group.rows] @ whitened[group.rows].mT)
            gradient += e @ in_e.ravel()
            information += e @ e.T
            of_determinant += distinct_e.trace(axis1=2, axis2=3)[:, group.pattern].sum(axis=1)
        return CorrelationDerivatives(by_row, gradient, information, of_determinant)
