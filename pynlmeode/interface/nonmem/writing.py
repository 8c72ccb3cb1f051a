"""A step's results as the lines of NONMEM's .ext, .phi, .cov and .cor files."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem import outputs
from pynlmeode.interface.nonmem.declarations import Values
from pynlmeode.interface.nonmem.estimation import Estimation
from pynlmeode.interface.nonmem.formats import Format
from pynlmeode.interface.nonmem.outputs import element_names, flattened
from pynlmeode.interface.nonmem.parameter_table import estimated, standard_errors

_NOT_CONVERGED = 134  # NONMEM's code for a search that ended early
_COUNT_WIDTH = 12


def _as_written(values: Values) -> Values:
    """NONMEM writes a model without OMEGA or SIGMA as having one element, 0."""
    return Values(values.theta, *(matrix if len(matrix) else np.zeros((1, 1)) for matrix in values[1:]))


def _sds_and_correlations(values: Values) -> NDArray:
    matrices = []
    for matrix in values[1:]:
        sd = np.sqrt(np.diag(matrix))
        scaled = np.divide(matrix, np.outer(sd, sd), out=np.zeros_like(matrix), where=np.outer(sd, sd) > 0)
        np.fill_diagonal(scaled, sd)
        matrices.append(scaled)
    return flattened(Values(np.zeros_like(values.theta), *matrices))


class ResultTables:
    """The tables for one step, which is the ``number``-th of the control stream."""

    def __init__(self, estimation: Estimation, number: int, problem: int, subproblem: int) -> None:
        self._estimation = estimation
        self._step = step = estimation.step
        self._format: Format = step.format
        self._title = f"TABLE NO.{number:6d}: {step.title}: "
        self._place = (
            f"Problem={problem} Subproblem={subproblem} Superproblem1=0 Iteration1=0 Superproblem2=0 Iteration2=0"
        )
        self._names = element_names(_as_written(estimation.values))
        self._is_declared = np.isin(self._names, element_names(estimation.values))
        self._covariance = estimation.covariance(flattened)
        self._errors = standard_errors(self._covariance, estimation.declarations)
        self._has_error = np.isfinite(self._errors)

    @property
    def has_covariance(self) -> bool:
        return bool(self._has_error.any())

    def _header(self, labels: list[str], goal: str = "") -> Iterator[str]:
        if self._step.has_title:
            yield self._title + goal + self._place
        if self._step.has_labels:
            yield self._format.labels(labels)

    def _padded(self, values: NDArray, filler: float = 0.0) -> NDArray:
        padded = np.full(len(self._names), filler)
        padded[self._is_declared] = np.where(np.isnan(values), filler, values)
        return padded

    def _line(self, counts: list[float], values: NDArray, objective: float) -> str:
        cells = [f"{count:{_COUNT_WIDTH}.15g}" for count in counts]
        return self._format.line([*cells, *self._format.numbers(values), f"   {objective:#.17G}"])

    def _correlations(self) -> NDArray:
        """Among the parameters that have a standard error."""
        assert self._covariance is not None
        errors = self._errors[self._has_error]
        return self._covariance[np.ix_(self._has_error, self._has_error)] / np.outer(errors, errors)

    def ext(self) -> Iterator[str]:
        estimation = self._estimation
        yield from self._header(
            ["ITERATION", *self._names, "OBJ"], "Goal Function=MINIMUM VALUE OF OBJECTIVE FUNCTION: "
        )
        for iteration, (values, objective) in enumerate(estimation.history(), 1 if estimation.posterior else 0):
            yield self._line([iteration], self._padded(flattened(values)), objective)
        yield self._line([outputs.FINAL], self._padded(flattened(estimation.values)), estimation.objective)

        def first(values: NDArray | list[float]) -> NDArray:
            return np.r_[values, np.zeros(len(self._names))][: len(self._names)]

        rows = {
            outputs.SDS_AND_CORRELATIONS: self._padded(_sds_and_correlations(estimation.values)),
            outputs.FIXED: self._padded(1.0 * ~estimated(estimation.declarations), filler=1.0),
            outputs.TERMINATION: first([0 if estimation.converged or not self._step.searches else _NOT_CONVERGED]),
        }
        if self.has_covariance:
            eigenvalues = np.linalg.eigvalsh(self._correlations())
            other_errors = standard_errors(estimation.covariance(_sds_and_correlations), estimation.declarations)
            other_errors[: len(estimation.values.theta)] = 0.0
            rows |= {
                outputs.STANDARD_ERRORS: self._padded(self._errors, outputs.NOT_ESTIMATED),
                outputs.EIGENVALUES: first(eigenvalues),
                outputs.CONDITION_NUMBER: first([np.linalg.cond(self._correlations()), *eigenvalues[[0, -1]]]),
                outputs.THEIR_STANDARD_ERRORS: self._padded(other_errors, outputs.NOT_ESTIMATED),
            }
        for code in sorted(rows, reverse=True):
            yield self._line([code], rows[code], 0.0)

    def phi(self) -> Iterator[str]:
        """Each individual's ETAs and their covariance, which are 0 under the first-order method, and its objective."""
        estimation = self._estimation
        eta, covariances = estimation.translation.modes(estimation.fit)
        if not estimation.fit.settings.estimator.uses_modes:
            eta, covariances = 0 * eta, 0 * covariances
        rows, columns = np.tril_indices(eta.shape[1])
        labels = [f"ETA({k + 1})" for k in range(eta.shape[1])]
        labels += [f"ETC({i + 1},{j + 1})" for i, j in zip(rows, columns, strict=True)]
        yield from self._header(["SUBJECT_NO", "ID", *labels, "OBJ"])
        for k, (label, objective) in enumerate(zip(estimation.dataset.ids, estimation.objectives, strict=True)):
            yield self._line([k + 1, label], np.r_[eta[k], covariances[k, rows, columns]], objective)

    def cov(self) -> Iterator[str]:
        errors = self._errors[self._has_error]
        return self._matrix(self._correlations() * np.outer(errors, errors))

    def cor(self) -> Iterator[str]:
        """As in NONMEM, the diagonal holds the standard errors."""
        matrix = self._correlations()
        np.fill_diagonal(matrix, self._errors[self._has_error])
        return self._matrix(matrix)

    def _matrix(self, known: NDArray) -> Iterator[str]:
        matrix = np.zeros((len(self._names), len(self._names)))
        places = np.flatnonzero(self._is_declared)[self._has_error]
        matrix[np.ix_(places, places)] = known
        yield from self._header(["NAME", *self._names])
        for name, row in zip(self._names, matrix, strict=True):
            yield self._format.line([name.ljust(_COUNT_WIDTH), *self._format.numbers(row)])
