"""The coordinates in which a search moves, so that neither its path nor its end depends on the data's units."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Coordinates:
    """A map between theta and x, in which 1 is a large step in every direction.

    theta = scale x, or where ``folded``, theta = scale sinh(x). The second is for an SD: it acts as a logarithm for
    large values, yet can reach zero and come back.
    """

    scale: NDArray  # (size,)
    folded: NDArray  # (size,), booleans
    limits: NDArray  # (2, size): the lower and upper bounds of theta
    log_sds: tuple[int, ...] = ()  # the places at which theta is the logarithm of an SD

    def __getitem__(self, part: slice | NDArray) -> Coordinates:
        kept = np.arange(len(self.scale))[part].tolist()
        log_sds = tuple(new for new, old in enumerate(kept) if old in self.log_sds)
        return Coordinates(self.scale[part], self.folded[part], self.limits[:, part], log_sds)

    @cached_property
    def bounded(self) -> bool:
        return bool(np.isfinite(self.limits).any())

    def x(self, theta: NDArray) -> NDArray:
        x = theta / self.scale
        return np.arcsinh(x, out=x, where=self.folded)

    def theta(self, x: NDArray) -> NDArray:
        return self.scale * np.sinh(x, out=x.astype(float), where=self.folded)

    def slope(self, theta: NDArray) -> NDArray:
        """d theta / dx."""
        return np.hypot(self.scale, theta * self.folded)

    def log_sd_slopes(self, theta: NDArray) -> dict[int, float]:
        """d log(SD) / dx, at each place where x acts as the logarithm of an SD."""
        slopes = {k: float(self.scale[k]) for k in self.log_sds}
        for k, (value, scale) in enumerate(zip((theta * self.folded).tolist(), self.scale.tolist(), strict=True)):
            if abs(value) > scale:
                slopes[k] = math.hypot(scale, value) / value
        return slopes

    def hessian(self, theta: NDArray, gradient: NDArray, hessian: NDArray) -> NDArray:
        """A function's Hessian in x, from its gradient and Hessian in theta. Where folded, d2 theta / dx2 = theta."""
        slope = self.slope(theta)
        return hessian * (slope * slope[:, None]) + np.diag(gradient * theta * self.folded)
