"""Remove the correlation from residuals, and from anything else that has a row for each observation."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.problem.residual import Series


class Whitening:
    """For correlation C = F F' with F lower triangular, multiplies by inv(F), or by F to colour.

    ``rest`` is the diagonal of F: each residual's SD given those before it.
    """

    def __init__(self, series: Series) -> None:
        self._series, self._structure = series, series.structure
        self._patterns: list[tuple[NDArray, NDArray, NDArray]] = []
        lengths = np.diff(series.first)
        # Series of one length are handled together, and those with the same positions share a factor.
        for length in () if series.structure.markov else np.unique(lengths[lengths > 1]):
            members = series.order[series.first[:-1][lengths == length, None] + np.arange(length)]
            positions, which = np.unique(series.position[members], axis=0, return_inverse=True)
            self._patterns.append((members, positions, which.ravel()))

    def set(self, values: NDArray) -> float:
        """Take the correlation's parameters. Give log|C|, which is NaN if they describe no correlation."""
        series = self._series
        if self._structure.markov:
            rho = self._structure.between(series.position, series.position[series.previous], values)
            self._rho = np.where(series.previous >= 0, rho, 0)
            self.rest = np.sqrt(1 - self._rho**2)
            return 2 * np.log(self.rest).sum() if self.rest.all() else np.nan
        self._factors, self.rest = [], np.ones(len(series.order))
        for members, positions, which in self._patterns:
            matrix = self._structure.between(positions[:, :, None], positions[:, None], values)
            try:
                factor = np.linalg.cholesky(np.where(np.eye(positions.shape[1]), 1, matrix))
            except np.linalg.LinAlgError:
                return np.nan
            self.rest[members] = np.diagonal(factor, axis1=1, axis2=2)[which]
            self._factors.append((factor, np.linalg.inv(factor)))
        return 2 * np.log(self.rest).sum()

    def _multiplied(self, matrix: NDArray, inverse: bool) -> NDArray:
        result = matrix.copy()
        for (members, _, which), factors in zip(self._patterns, self._factors, strict=True):
            factor = factors[inverse]
            result[members] = (factor[which] if len(factor) > 1 else factor) @ matrix[members]
        return result

    def whiten(self, matrix: NDArray) -> NDArray:
        if not self._structure.markov:
            return self._multiplied(matrix, inverse=True)
        return (matrix - self._rho[:, None] * matrix[self._series.previous]) / self.rest[:, None]

    def colour(self, matrix: NDArray) -> NDArray:
        if not self._structure.markov:
            return self._multiplied(matrix, inverse=False)
        series, result = self._series, matrix * self.rest[:, None]
        at, end = series.first[:-1] + 1, series.first[1:]
        while len(at := at[(more := at < end)]):
            now, end, at = series.order[at], end[more], at + 1
            result[now] += self._rho[now, None] * result[series.previous[now]]
        return result
