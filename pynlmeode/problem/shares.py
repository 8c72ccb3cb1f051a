"""The shares of a mixture's classes, which sum to 1, and their part of theta."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.mixture import ROUNDED_SUM, is_modelled, share_name
from pynlmeode.problem.blocks import Limits

LEAST_SHARE = 1e-6  # a free share stops here, where its logarithm and its gradient are still finite
ROUNDING = 1e-9


class Shares:
    """``names``, ``given`` (the start or held value) and ``held`` have an item for each class.

    They have none without a mixture, or if the equations give its shares; see ``subject_shares``.

    The free shares divide what the held ones leave, by stick-breaking. Each but the last lies the fraction t of the
    way through the range that is open to it: within its own bounds, and such that those after it can keep to theirs.
    These ``count`` fractions are in theta, each between 0 and 1.
    """

    def __init__(self, mixture: Mapping[str, float] | None) -> None:
        self.classes = list(mixture or ())
        starts = {} if is_modelled(mixture) else mixture or {}
        self.names = list(map(share_name, starts))
        self.given = np.array(list(starts.values()), float)
        self.held = np.zeros(len(self.names), bool)
        self._low = np.full(len(self.names), LEAST_SHARE)
        self._high = np.ones(len(self.names))

    @property
    def count(self) -> int:
        """The number of the shares' parameters in theta."""
        return max(len(self.names) - int(self.held.sum()) - 1, 0)

    def settle(
        self,
        start: Mapping[str, float],
        hold: Mapping[str, float],
        bounds: Mapping[str, Limits],
        estimates: Mapping[str, float],
    ) -> None:
        """Take the user's values. The shares that are given none divide the rest, in their earlier proportions."""
        if not self.names:
            return
        is_stated = np.zeros(len(self.names), bool)
        for k, name in enumerate(self.names):
            self.held[k] = name in hold
            is_stated[k] = name in hold or name in start
            self.given[k] = hold.get(name, start.get(name, estimates.get(name, self.given[k])))
            if not 0 < self.given[k] < 1:
                raise ModelError(f"{name} = {self.given[k]:g} must lie strictly between 0 and 1.")
            low, high = bounds.get(name, (0, 1))
            self._low[k] = max(low, LEAST_SHARE)
            self._high[k] = min(high, 1)
        self._scale_to_one(is_stated)

        free = ~self.held
        left = self.given[free].sum()
        is_feasible = self._low[free].sum() <= left + ROUNDING and left <= self._high[free].sum() + ROUNDING
        if not is_feasible or np.any(self._low > self._high):
            raise ModelError(f"Within their bounds, {', '.join(self.names)} cannot sum to 1. Widen the bounds.")
        if not self.count:  # a lone free share has no freedom
            self.held[:] = True
        self.given, _ = self.values(self.coordinates(self.given))  # a start outside the bounds moves onto them

    def _scale_to_one(self, is_stated: NDArray) -> None:
        """Scale the shares that the user has not stated; or failing those, the ones that are not held."""
        total = self.given.sum()
        scaled = ~is_stated if not is_stated.all() else ~self.held
        if self.held.all() or (is_stated.all() and not self.held.any()):
            if abs(total - 1) > ROUNDED_SUM:
                raise ModelError(f"{', '.join(self.names)} must sum to 1, not {total:g}. Leave one of them out.")
            scaled = is_stated
        left = 1 - self.given[~scaled].sum()
        if left <= 0:
            stated = ", ".join(np.array(self.names)[~scaled])
            raise ModelError(f"The values of {stated} leave nothing for the other classes. Give smaller ones.")
        self.given[scaled] *= left / self.given[scaled].sum()

    def _turns(self) -> Iterator[tuple[int, float, float]]:
        """For each free class but the last: its place, and the least and the most that those after it can take."""
        free = np.flatnonzero(~self.held)
        for turn, k in enumerate(free[:-1], start=1):
            yield int(k), self._low[free[turn:]].sum(), self._high[free[turn:]].sum()

    def values(self, theta: NDArray) -> tuple[NDArray, NDArray]:
        """Each class's share from the ``count`` fractions, and the Jacobian, as (classes, count)."""
        shares = self.given.copy()
        jacobian = np.zeros((len(shares), len(theta)))
        if not len(theta):
            return shares, jacobian
        left = 1 - shares[self.held].sum()
        left_slopes = np.zeros(len(theta))
        for place, (k, least_after, most_after) in enumerate(self._turns()):
            t = theta[place]
            low = max(self._low[k], left - most_after)
            high = min(self._high[k], left - least_after)
            shares[k] = low + t * (high - low)
            follows_left = (1 - t) * (low > self._low[k]) + t * (high < self._high[k])  # d share / d left
            jacobian[k] = follows_left * left_slopes
            jacobian[k, place] = high - low
            left -= shares[k]
            left_slopes = left_slopes - jacobian[k]
        last = np.flatnonzero(~self.held)[-1]
        shares[last] = left
        jacobian[last] = left_slopes
        return shares, jacobian

    def coordinates(self, shares: NDArray) -> NDArray:
        """The fractions that give these shares; or the nearest, if they break their bounds or do not sum to 1."""
        if not self.count:
            return np.zeros(0)
        left = 1 - self.given[self.held].sum()
        shares = shares * left / shares[~self.held].sum()
        theta = []
        for k, least_after, most_after in self._turns():
            low = max(self._low[k], left - most_after)
            high = min(self._high[k], left - least_after)
            share = np.clip(shares[k], low, high)
            theta.append((share - low) / (high - low) if high > low else 0.5)
            left -= share
        return np.array(theta)
