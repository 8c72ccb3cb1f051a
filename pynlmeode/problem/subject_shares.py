"""Each subject's probability of each class of a mixture, before its measurements are seen."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.jets import jacobian
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.language.expression import Expr, evaluate, leaves, names, symbol
from pynlmeode.problem.classes import subject_of_rows

if TYPE_CHECKING:
    from pynlmeode.problem.problem import Problem

SUM_ROUNDING = 1e-6  # by which shares that the equations give may miss a sum of 1


class SubjectShares:
    """The shares are parameters, and the same for all; or the equations give them, from parameters and covariates."""

    def __init__(self, problem: Problem) -> None:
        self._parameters = problem.parameters
        self._columns = problem.observations.columns
        self._shape = len(problem.model.mixture), problem.n_subjects
        self._shares = problem.model.modelled_shares
        if not self._shares:
            return
        inputs = leaves(self._shares)
        self._coefficients = {symbol(c.owner): c for c in self._parameters.fixed if symbol(c.owner) in inputs}
        self._places = {symbol(c.owner): k for k, c in enumerate(self._parameters.free) if symbol(c.owner) in inputs}
        self._slopes = jacobian(self._shares, list(self._places))
        self._subject = subject_of_rows(problem.observations)
        _, self._first_rows = np.unique(self._subject, return_index=True)
        self._covariates = {leaf: self._by_subject(leaf) for leaf in inputs if leaf not in self._coefficients}

    def _by_subject(self, leaf: Expr) -> NDArray:
        rows = np.arange(len(self._subject))
        values = self._columns.require(leaf, rows, self._columns.leaf(leaf), "A class's share")
        changes = np.flatnonzero(values != values[self._first_rows][self._subject])
        if len(changes):
            raise DataError(
                f"A class's share depends on {names([leaf])[0]}, which changes at {self._columns.place(changes)}. A "
                "subject is in one class throughout, so use a column of its first values."
            )
        return values[self._first_rows]

    def with_slopes(self, theta: NDArray) -> tuple[NDArray, NDArray]:
        """The shares as (classes, subjects), whatever they are; and their slopes in theta, along a third axis."""
        if not self._shares:
            shares, slopes = self._parameters.class_shares(theta)
            return (
                np.broadcast_to(shares[:, None], self._shape),
                np.broadcast_to(slopes[:, None], (*self._shape, len(theta))),
            )
        estimated = {
            leaf: theta[self._places[leaf]] if not c.held else c.value for leaf, c in self._coefficients.items()
        }
        known = self._covariates | {
            leaf: c.transform.inverse(estimated[leaf]) for leaf, c in self._coefficients.items()
        }
        shares = np.zeros(self._shape)
        slopes = np.zeros((*self._shape, len(theta)))
        for k, share in enumerate(self._shares):
            shares[k] = evaluate(share, known.__getitem__)
            for (leaf, place), slope in zip(self._places.items(), self._slopes[k], strict=True):
                chain = self._coefficients[leaf].transform.slope(theta[place])
                slopes[k, :, place] = evaluate(slope, known.__getitem__) * chain
        return shares, slopes

    def at(self, theta: NDArray) -> NDArray:
        """(classes, subjects). It is an error if they are no probabilities."""
        shares, _ = self.with_slopes(theta)
        if self._shares and len(wrong := np.flatnonzero(~are_probabilities(shares))):
            raise ModelError(
                f"The classes' shares are {np.round(shares[:, wrong[0]], 6).tolist()} at "
                f"{self._columns.place(self._first_rows[wrong])}. They must sum to 1, and none may be negative."
            )
        return shares


def are_probabilities(shares: NDArray) -> NDArray:
    """By subject: whether its shares sum to 1, and none is negative."""
    return np.all(shares >= 0, axis=0) & (np.abs(shares.sum(axis=0) - 1) <= SUM_ROUNDING)
