"""The scales on which a fit's estimates are nearest to normal, such as log CL, log SD and atanh correlation."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from pynlmeode.model.transforms import FOLDED, IDENTITY, Kind
from pynlmeode.problem.parameters import Parameters


class IntervalScale:
    """Takes ``values`` (see ``Parameters``) to those scales and back. The parameters are along the last axis."""

    def __init__(self, parameters: Parameters) -> None:
        self._transforms = parameters.scales
        for k, coefficient in enumerate(parameters.fixed):
            if coefficient.transform is not FOLDED:  # its value is on that scale already
                self._transforms[k] = IDENTITY
        self._is_sd = np.array([entry.kind is Kind.SD for entry in parameters.table])

    def forward(self, values: NDArray) -> NDArray:
        return _by_column([transform.forward for transform in self._transforms], values)

    def inverse(self, scaled: NDArray) -> NDArray:
        return _by_column([transform.inverse for transform in self._transforms], scaled)

    def slopes(self, scaled: NDArray) -> NDArray:
        """The derivative of each value in its scaled one."""
        return _by_column([transform.slope for transform in self._transforms], scaled)

    def bias(self, variance_factors: Sequence[float]) -> NDArray:
        """How far an interval's centre lies above its estimate.

        That of a random effect's SD is at SD sqrt(factor), which undoes the downward bias of maximum likelihood.
        """
        return 0.5 * np.log(np.where(self._is_sd, variance_factors or 1.0, 1.0))


def _by_column(functions: Sequence[Callable[[NDArray], NDArray]], array: NDArray) -> NDArray:
    with np.errstate(all="ignore"):  # an estimate on a boundary is infinite on its scale
        return np.stack([function(array[..., k]) for k, function in enumerate(functions)], axis=-1)
