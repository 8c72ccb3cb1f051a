"""Penalised least squares for the linearised model: the minimum of |w - X b - Z L u|^2 + |u|^2 over b and u.

One elimination of the random effects gives both a Gauss-Newton step and the linear mixed model's likelihood with its
derivatives. ``kernels`` has the notation and the formulas; this module owns the arrays and the threads.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.threads import SubjectPool, private_zeros
from pynlmeode.estimators.lindstrom_bates import kernels
from pynlmeode.estimators.lindstrom_bates.kernels import Chunk, LinearBlocks, NormalEquations
from pynlmeode.estimators.lindstrom_bates.row_algebra import wide


class PenalisedLeastSquares:
    """Set ``matrix``, and the weights, L and L' in ``blocks``; each subject's results are left there too.

    ``matrix`` is [Z X w], with q columns in Z and p in X. ``first_row`` says where each subject's rows begin in it.
    """

    def __init__(self, first_row: NDArray, q: int, p: int, *, reml: bool, adjoint: bool, threads: int | None) -> None:
        n = int(first_row[-1])
        columns = q + p + 1
        subjects = len(first_row) - 1
        self._equations = NormalEquations(
            reduced=np.zeros((p + 1, p + 1)),
            factor=np.zeros((p, p)),
            log_determinant=np.zeros(1),
            covariance=wide(p, p),
            solution=np.zeros(p),
        )
        self.blocks = LinearBlocks(
            first_row=first_row,
            matrix=wide(n, columns),
            weights=np.ones(n),
            root=np.zeros((q, q)),
            root_transposed=np.zeros((q, q)),
            step=np.zeros(p),
            covariance=self._equations.covariance.numbers,
            reml=reml,
            cross=wide(subjects * q, columns),
            eta_covariances=wide(subjects * q, q),
            solved=wide(subjects * q, columns),
            eta=np.zeros((subjects, q)),
            u=np.zeros((subjects, q)),
            residuals=np.ones(n),
            eta_scores=np.zeros((subjects, q)),
            leverage=np.ones(n),
            explained=np.ones(n),
            precisions=np.zeros((subjects, q, q)),
            adjoint=np.zeros((n if adjoint else 0, columns)),
        )
        self.matrix = self.blocks.matrix.numbers[:, :columns]
        self.cross = self.blocks.cross.numbers[:, :q].reshape(subjects, q, q)  # Z'Z
        self.eta_covariances = self.blocks.eta_covariances.numbers[:, :q].reshape(subjects, q, q)
        self.reduced = self._equations.reduced  # (p + 1, p + 1): [X w]' inv(V) [X w]
        self.information = self.reduced[:-1, :-1]  # (p, p): X' inv(V) X
        self.score = self.reduced[:-1, -1]  # (p,): X' inv(V) w
        self.omega_gradient = np.zeros((q, q))  # the derivative of -2 log-likelihood in Omega = L L'
        self.squares = np.nan  # (w - X b)' inv(V) (w - X b), in the last ``deviance``
        self._pool = SubjectPool(np.diff(first_row), threads)
        self._everyone = np.arange(subjects)
        self._chunks: dict[int, Chunk] = {}  # by worker

    def eliminate(self) -> float:
        """Eliminate the random effects, which gives ``information`` and ``score``. Returns log|V|."""
        self.reduced[:], log_determinant = self._pool.sum(self._eliminate)
        return log_determinant

    def best_step(self) -> NDArray:
        """After ``eliminate``: the generalised least-squares b. Also fills in its covariance."""
        kernels.solve_normal_equations(self._equations)
        return self._equations.solution

    def substitute(self, step: NDArray) -> float:
        """After ``eliminate``: find the best random effects for this b. Returns the penalised sum of squares."""
        self.blocks.step[:] = step
        chunk = self._chunk(0, self._everyone)  # too little work to repay more threads
        kernels.substitute(chunk, len(self._everyone))
        return chunk.squares[0]

    def deviance(self, profiled: bool) -> float:
        """log|V| + (w - X b)' inv(V) (w - X b), plus log|X' inv(V) X| for REML; and the parts of its gradient.

        b is the best step if ``profiled``, and otherwise zero.
        """
        self.blocks.step[:] = 0.0
        if profiled or self.blocks.reml:
            log_determinant = self.eliminate()
            best = self.best_step()
            if profiled:
                self.blocks.step[:] = best
            if self.blocks.reml:
                log_determinant += self._equations.log_determinant[0]
            self.omega_gradient[:], self.squares = self._pool.sum(self._differentiate)
        else:  # no subject needs a sum over the others, so one pass does it all
            sums = self._pool.sum(self._eliminate_and_differentiate)
            self.reduced[:], log_determinant, self.omega_gradient[:], self.squares = sums
        return log_determinant + self.squares

    def _eliminate(self, worker: int, subjects: NDArray) -> tuple[NDArray, float]:
        chunk = self._chunk(worker, subjects)
        kernels.eliminate(chunk, len(subjects))
        q = len(self.blocks.root)
        return chunk.reduced.numbers[:, q : q + len(self.reduced)].copy(), chunk.log_determinant[0]

    def _differentiate(self, worker: int, subjects: NDArray) -> tuple[NDArray, float]:
        chunk = self._chunk(worker, subjects)
        kernels.substitute(chunk, len(subjects))
        kernels.differentiate(chunk, len(subjects))
        return chunk.omega_gradient.copy(), chunk.squares[0]

    def _eliminate_and_differentiate(self, worker: int, subjects: NDArray) -> tuple[NDArray, float, NDArray, float]:
        return self._eliminate(worker, subjects) + self._differentiate(worker, subjects)

    def _chunk(self, worker: int, subjects: NDArray) -> Chunk:
        """This worker's workspace, set to these subjects."""
        if worker not in self._chunks:
            p = len(self.blocks.step)
            q = len(self.blocks.root)
            self._chunks[worker] = Chunk(
                blocks=self.blocks,
                subjects=self._everyone.copy(),
                cross_products=wide(self.blocks.matrix.numbers.shape[1], q + p + 1),
                reduced=wide(p + 1, q + p + 1),
                log_determinant=private_zeros(1),
                h_factor=private_zeros(q, q),
                root_transposed=wide(q, q),
                half_covariance=wide(q, q),
                spherical=wide(q, q + p + 1),
                products=wide(1, q),
                squares=private_zeros(1),
                omega_gradient=private_zeros(q, q),
                marginal_cross=wide(q, q + p + 1),
                x_row=private_zeros(p),
                x_row_solved=private_zeros(p),
            )
        chunk = self._chunks[worker]
        chunk.subjects[: len(subjects)] = subjects
        return chunk
