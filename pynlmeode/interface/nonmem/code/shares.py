"""From the probabilities of ``$MIX`` to a mixture's shares, and back to the THETAs that gave them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.leaves import MIXNUM, Element, elements, raise_refusals
from pynlmeode.interface.nonmem.code.values import UNBOUNDED, ModelValues
from pynlmeode.interface.nonmem.declarations import Theta
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.language.expression import ZERO, Expr, apply, evaluate, leaves, level, symbol
from pynlmeode.model.mixture import MIX, share_name

ROUNDING = 1e-6  # by which the probabilities may miss a sum of 1


class Shares:
    """The classes are called "1", "2", ... Their shares are the model's parameters, in place of $MIX's THETAs.

    thetas: for a THETA that is itself a probability, the name of that share.
    """

    def __init__(
        self, probabilities: Sequence[Expr], thetas: Sequence[Theta], others: Sequence[Expr], line: int
    ) -> None:
        """``others`` are the model's other expressions, which cannot have the same THETAs."""
        raise_refusals(probabilities)
        self._probabilities = probabilities
        self._declared = thetas
        self.classes = [str(number) for number in range(1, len(probabilities) + 1)]
        own = elements(probabilities, "THETA")
        self._free = [leaf.value.place[0] for leaf in own if not thetas[leaf.value.place[0]].fixed]
        for leaf in set(leaves(probabilities)) - set(own):
            what = leaf.value if isinstance(leaf.value, str | Element) else "an earlier record"
            raise StreamError(f"A probability in $MIX that depends on {what} is not supported.", line)
        is_shared = any(leaf.value.place[0] in self._free for leaf in elements(others, "THETA"))
        if is_shared or len(self._free) not in (0, len(probabilities) - 1):
            raise StreamError(
                "$MIX is supported if its THETAs are all fixed, or if it estimates one fewer than NSPOP and the other "
                "code uses none of those.",
                line,
            )
        self._start = self.at(np.array([theta.value for theta in thetas]))
        if not (np.all(self._start > 0) and abs(self._start.sum() - 1) < ROUNDING):
            raise StreamError("At the initial values, $MIX's probabilities must be above 0 and sum to 1.", line)
        self.thetas = {
            p.value.place[0]: share_name(name) for p, name in zip(probabilities, self.classes, strict=True) if p in own
        }

    @property
    def meanings(self) -> dict[Expr, Expr]:
        """MIXNUM, and each test of it, in terms of the model's classes."""
        tests = {number: level(symbol(MIX), name) for number, name in enumerate(self.classes, 1)}
        meanings = {apply("eq", MIXNUM, number): test for number, test in tests.items()}
        return meanings | {MIXNUM: 1 + sum(((number - 1) * test for number, test in tests.items()), ZERO)}

    def at(self, theta: NDArray) -> NDArray:
        """The probabilities at these values of THETA."""
        return np.array([evaluate(p, lambda leaf: theta[leaf.value.place[0]]) for p in self._probabilities], float)

    def mixture(self, values: ModelValues) -> dict[str, float]:
        """The model's argument of that name. Any held values and bounds are added."""
        if not self._free:
            for label, share in zip(self.classes, self._start, strict=True):
                values.add(share_name(label), share, held=True)
        for k in self._free:
            theta = self._declared[k]
            name, bounds = self.thetas.get(k), (theta.low, theta.high)
            if name is None and len(self._free) == 1:  # the first share at each of the THETA's bounds
                ends = [
                    np.array([bound if j == k else one.value for j, one in enumerate(self._declared)])
                    for bound in bounds
                ]
                low, high = np.sort([self.at(end)[0] for end in ends])
                name, bounds = share_name(self.classes[0]), (low, high) if low < high else UNBOUNDED
            if name is not None and (bounds[0] > 0 or bounds[1] < 1):
                values.add(name, self._start[[*map(share_name, self.classes)].index(name)], False, bounds)
        return dict(zip(self.classes, self._start.tolist(), strict=True))

    def solved(self, theta: NDArray, values: Mapping[str, float]) -> NDArray:
        """``theta`` with those of $MIX changed so as to give the shares in ``values``."""
        from scipy.optimize import least_squares

        shares = np.array([values[share_name(name)] for name in self.classes])
        theta = theta.copy()
        if set(self._free) <= self.thetas.keys():
            return theta

        def misses(free: NDArray) -> NDArray:
            theta[self._free] = free
            return self.at(theta) - shares

        bounds = np.array([(self._declared[k].low, self._declared[k].high) for k in self._free]).T
        theta[self._free] = least_squares(misses, theta[self._free], bounds=bounds, xtol=1e-15, ftol=None, gtol=None).x
        return theta
