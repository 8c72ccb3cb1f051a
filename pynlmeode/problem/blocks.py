"""A block of random effects: from its parameters to a square root of its covariance, and to SDs and correlations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.covariance import Pd, cholesky
from pynlmeode.model.names import spread_name
from pynlmeode.problem.coding import Column

Limits = tuple[float, float]
UNBOUNDED = (-np.inf, np.inf)

_EIGENVALUE_ROUNDING = 1e-12  # how far below zero rounding may put an eigenvalue of a singular correlation matrix
_LEAST_SD = 1e-150  # stands for an SD of zero in a divisor; its square is still above zero
# f'(x) = Im f(x + ih) / h has no subtraction, so h can be small enough to make it exact (Squire and Trapp 1998).
_COMPLEX_STEP = 1e-30


@dataclass(frozen=True)
class Effect:
    """One random effect: it adds to a ``parameter`` of the model, times the covariate ``column``."""

    name: str
    parameter: str
    column: Column


class Block:
    """Random effects that are independent of all others, with covariance L L'.

    Its *entries* are the SDs of its ``size`` effects, and then the correlations of its ``pairs``. ``names``, ``given``
    (the start or held value, or NaN) and ``held`` have one item for each entry.

    Its ``count`` parameters in theta are of one of two kinds:

    - Usually they are the structure's own, and L = sum_k theta_k E_k is ``linear`` in them.
    - If any entry is held or bounded, they are the free SDs and an angle for each free correlation. If the held and
      bounded correlations all involve one effect, the angles are those of a C-vine that starts at it (Lewandowski and
      others 2009), which reach every correlation matrix and nothing else. Otherwise a correlation is its angle's sine.
    """

    def __init__(self, structure: Pd, effects: Sequence[Effect], level: int, group: str | None) -> None:
        """``group`` is the grouping column of an inner level, which the names of its parameters show."""
        self.structure = structure
        self.effects = effects
        self.level = level
        self._group = group
        self.size = size = len(effects)
        self.pairs = list(combinations(range(size), 2)) if structure.correlated else []
        self.names = [self._name("sd", i) for i in range(size)]
        self.names += [self._name("cor", i, j) for i, j in self.pairs]
        self.aliases = {self._name("cor", j, i): k for k, (i, j) in enumerate(self.pairs, size)}
        self.given = self._structure_values()
        self.held = np.zeros(len(self.names), bool)

        self._basis = structure.basis(size)  # the matrices E_k
        # Entries that are one parameter, as all the SDs of a PdIdent are, have the first of them as their leader.
        self._leader = np.arange(len(self.names))
        if structure.shared:
            self._leader = np.where(self._leader < size, 0, size)
        # These serve only a block with held or bounded entries.
        self._bounds: dict[int, Limits] = {}  # by leader
        self._free: NDArray | None = None  # the leaders that are not held
        self._vine: list[int] = []  # the order of the effects in the vine, if there is one
        self._ignores_sd_signs = False

    def _name(self, measure: str, *effects: int) -> str:
        return spread_name(measure, [self.effects[k].name for k in effects], self._group)

    def _structure_values(self) -> NDArray:
        """The entries of the covariance matrix that the structure was given, or else NaN."""
        if self.structure.value is None:
            return np.full(len(self.names), np.nan)
        cov = np.array(self.structure.value)
        size = self.size
        if cov.shape != (size, size) or not np.allclose(cov, cov.T) or np.any(np.linalg.eigvalsh(cov) <= 0):
            raise ModelError(f"{type(self.structure).__name__}'s value must be a {size} by {size} covariance matrix.")
        return self._entries_of(cov)

    def variance_names(self) -> dict[str, int]:
        """``var(CL)`` and ``cov(CL, V)``, each with the place in ``names`` of its SD or correlation."""
        found = {self._name("var", i): i for i in range(self.size)}
        for k, (i, j) in enumerate(self.pairs, self.size):
            found |= {self._name("cov", i, j): k, self._name("cov", j, i): k}
        return found

    def settle(
        self,
        start: Mapping[str, float],
        hold: Mapping[str, float],
        bounds: Mapping[str, Limits],
        estimates: Mapping[str, float],
    ) -> None:
        """Take the user's values. A fit's ``estimates``, which may be on a boundary, serve where there are none."""
        for k, name in enumerate(self.names):
            if name in estimates:
                self.given[self._tied_to(k)] = estimates[name]
        for k, name in enumerate(self.names):
            if name in hold:
                self._give(k, hold[name], held=True)
            elif name in start and not self.held[k]:
                self._give(k, start[name], held=False)
            if name in bounds:
                self._bounds[self._leader[k]] = bounds[name]
        # An effect whose SD is held at zero has no correlations to estimate.
        for k, pair in enumerate(self.pairs, self.size):
            if any(self.held[i] and self.given[i] == 0 for i in pair):
                self.held[k] = True
                self.given[k] = 0.0
        if self.held.any() or self._bounds:
            self._use_sds_and_angles()

    def _tied_to(self, k: int) -> NDArray:
        """Whether each entry is the same parameter as entry k."""
        return self._leader == self._leader[k]

    def _give(self, k: int, value: float, held: bool) -> None:
        """Set the start or held value of entry k, and of those tied to it."""
        if k < self.size:
            if not (value > 0 or (value == 0 and held)):
                raise ModelError(f"{self.names[k]} = {value} must be positive.")
        elif not abs(value) < 1:
            raise ModelError(f"{self.names[k]} = {value} must be between -1 and 1.")
        tied = self._tied_to(k)
        self.given[tied] = value
        self.held[tied] = held

    def _use_sds_and_angles(self) -> None:
        """Change to the second kind of parameters, in which entries can be held and bounded."""
        self._free = np.unique(self._leader[~self.held])
        constrained_pairs = [
            set(pair) for k, pair in enumerate(self.pairs, self.size) if self.held[k] or k in self._bounds
        ]
        # An SD that passes through zero would otherwise reverse correlations that are constrained, or tied.
        self._ignores_sd_signs = bool(constrained_pairs) or self.structure.shared
        in_every_pair = set(range(self.size)).intersection(*constrained_pairs)
        if in_every_pair and self.pairs and not self.structure.shared:
            first = min(in_every_pair)
            self._vine = [first, *(i for i in range(self.size) if i != first)]

    @property
    def linear(self) -> bool:
        """Whether L is linear in the block's parameters."""
        return self._free is None

    @property
    def count(self) -> int:
        """The number of the block's parameters in theta."""
        return len(self._basis if self._free is None else self._free)

    def correlation(self, entries: NDArray) -> NDArray:
        """The symmetric matrix with ones on its diagonal, and these entries for the ``pairs``; or one for each row."""
        matrix = np.zeros((*entries.shape[:-1], self.size, self.size), entries.dtype) + np.eye(self.size)
        i, j = self._pair_places
        matrix[..., i, j] = matrix[..., j, i] = entries
        return matrix

    @cached_property
    def _pair_places(self) -> NDArray:
        """(2, pairs): the row and the column of each."""
        return np.array(self.pairs, int).reshape(-1, 2).T

    def least_eigenvalue(self, correlations: NDArray) -> float:
        """The least eigenvalue of the correlation matrix with these entries; below zero, there is no such matrix."""
        if not self.pairs:
            return 1.0
        return np.linalg.eigvalsh(self.correlation(correlations))[0]

    def _entries_of(self, cov: NDArray) -> NDArray:
        """The SDs and correlations of a covariance matrix."""
        sd = np.sqrt(np.diag(cov))
        correlations = [cov[i, j] / (sd[i] * sd[j]) if cov[i, j] else 0.0 for i, j in self.pairs]
        return np.array([*sd, *correlations])

    def coordinates(self, values: NDArray) -> tuple[NDArray, NDArray]:
        """The block's parameters for these entries, and each parameter's scale: the SD in its units, or 0 if none."""
        sd = values[: self.size]
        correlations = values[self.size :]
        if self.least_eigenvalue(correlations) < -_EIGENVALUE_ROUNDING:
            raise ModelError(
                f"The values of {', '.join(self.names[self.size :])} are not a correlation matrix. One that is not "
                "given starts at 0: give it a start that suits the others."
            )
        if self._free is not None:
            angles = self._angles(self.correlation(correlations))
            sds_and_angles = np.array([*sd, *(angles[pair] for pair in self.pairs)])
            return sds_and_angles[self._free], self.scales(sd)
        root = self.structure.root(self.correlation(correlations) * np.outer(sd, sd)) if self.pairs else np.diag(sd)
        return self._dual_basis @ root.ravel(), self.scales(sd)

    def scales(self, sd: NDArray) -> NDArray:
        """Each parameter's scale, given the effects' SDs."""
        if self._free is not None:
            return np.concatenate([sd, np.zeros(len(self.pairs))])[self._free]
        return self._row_shares @ sd

    @cached_property
    def _dual_basis(self) -> NDArray:
        """(count, size^2). The E_k are orthogonal, so theta_k = <E_k, L> / <E_k, E_k>."""
        flat = self._basis.reshape(len(self._basis), -1)
        return flat / (flat * flat).sum(axis=1, keepdims=True)

    @cached_property
    def _row_shares(self) -> NDArray:
        """Row i of L is in the units of effect i. A parameter's scale is the mean SD of the rows that it is in."""
        weights = np.abs(self._basis).sum(axis=2)
        return weights / weights.sum(axis=1, keepdims=True)

    def _angles(self, correlation: NDArray) -> NDArray:
        """The matrix of angles from which ``_correlation_roots`` gives this correlation matrix."""
        angles = np.arcsin(correlation)
        if self._vine:
            in_vine_order = np.ix_(self._vine, self._vine)
            root = cholesky(correlation[in_vine_order])
            rest_of_row = np.sqrt(np.maximum(1 - np.cumsum(root**2, axis=1), 0))
            lower = np.tril(np.arctan2(root, rest_of_row), -1)
            angles[in_vine_order] = lower + lower.T
        return angles

    def _correlation_roots(self, angles: NDArray) -> NDArray:
        """A square root of the correlation matrix, from each of these symmetric matrices of angles a.

        In a vine, sin a_ij is a partial correlation, and root_ij = sin a_ij prod_{k<j} cos a_ik with a_ii = pi / 2.
        """
        if not self._vine:
            return np.array([cholesky(one) for one in np.where(np.eye(self.size), 1, np.sin(angles))])
        ordered = np.tril(angles[:, self._vine][:, :, self._vine], -1) + np.pi / 2 * np.eye(self.size)
        roots = np.sin(ordered)
        roots[:, :, 1:] *= np.cumprod(np.cos(ordered[:, :, :-1]), axis=2)
        return roots[:, np.argsort(self._vine)]

    def limits(self) -> list[Limits]:
        """The lower and upper bound of each of the block's parameters."""
        if self._free is None:
            return [UNBOUNDED] * self.count
        found = []
        for k in self._free:
            low, high = self._bounds.get(k, UNBOUNDED)
            if k < self.size:
                if not low > 0:  # the SD's sign is free, so that it can reach zero and come back
                    low = -high
            elif k in self._bounds:
                low, high = np.arcsin(np.clip((low, high), -1, 1))
            found.append((low, high))
        return found

    def _constrained_roots(self, thetas: NDArray) -> NDArray:
        """L for each row of free SDs and angles, which are complex."""
        assert self._free is not None
        sds_and_angles = np.empty((len(thetas), len(self.names)), complex)
        sds_and_angles[:] = np.concatenate([self.given[: self.size], np.arcsin(self.given[self.size :])])
        sds_and_angles[:, ~self.held] = thetas[:, np.searchsorted(self._free, self._leader[~self.held])]
        sd = sds_and_angles[:, : self.size, None]
        if self._ignores_sd_signs:
            sd = np.where(sd.real < 0, -sd, sd)  # abs() would lose the complex step
        if not self.pairs:
            return sd * np.eye(self.size)
        return sd * self._correlation_roots(self.correlation(sds_and_angles[:, self.size :]))

    def root(self, theta: NDArray) -> tuple[NDArray, NDArray]:
        """L, as (size, size), and its derivatives in the block's parameters ``theta``, as (count, size, size)."""
        shape = (self.size, self.size)
        if self._free is None:
            flat_root = theta @ self._basis.reshape(len(theta), -1)
            return flat_root.reshape(shape), self._basis
        steps = 1j * _COMPLEX_STEP * np.eye(len(theta) + 1, len(theta))  # one in each parameter, and then none
        roots = self._constrained_roots(theta + steps)
        return roots[-1].real, roots[:-1].imag / _COMPLEX_STEP

    def values(self, theta: NDArray) -> tuple[NDArray, NDArray]:
        """The entries, and their Jacobian in the block's parameters, as (entries, count).

        With C = dL L', the covariance changes by C + C', so

            d log sd_i = C_ii / sd_i^2,   d cor_ij = (C_ij + C_ji) / (sd_i sd_j) - cor_ij (d log sd_i + d log sd_j).
        """
        root, derivatives = self.root(theta)
        values = self._entries_of(root @ root.T)
        c = derivatives @ root.T
        sd = np.maximum(values[: self.size], _LEAST_SD)
        d_log_sd = np.diagonal(c, axis1=1, axis2=2).T / sd[:, None] ** 2
        jacobian = list(d_log_sd * sd[:, None])
        for (i, j), correlation in zip(self.pairs, values[self.size :], strict=True):
            d_covariance = c[:, i, j] + c[:, j, i]
            jacobian.append(d_covariance / (sd[i] * sd[j]) - correlation * (d_log_sd[i] + d_log_sd[j]))
        return np.where(self.held, self.given, values), np.where(self.held[:, None], 0.0, jacobian)
