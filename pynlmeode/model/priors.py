"""Prior distributions. The name that each is given under says what it is a prior for, and on which scale."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from typing import Any, NamedTuple

import numpy as np

from pynlmeode.errors import ModelError


class Shape(NamedTuple):
    """The log density, but for a constant: power log(y) - rate y - precision (y - mean)^2 / 2 from low to high."""

    power: float = 0.0
    rate: float = 0.0
    precision: float = 0.0
    mean: float = 0.0
    low: float = -math.inf
    high: float = math.inf


@dataclass(frozen=True)
class Prior:
    """A prior for one number."""

    def __post_init__(self) -> None:
        for name in (field.name for field in fields(self)):
            value, positive = getattr(self, name), name in ("sd", "shape", "rate")
            if not (isinstance(value, int | float | np.number) and (0 if positive else -math.inf) < value < math.inf):
                kind = "positive" if positive else "finite"
                raise ModelError(f"{type(self).__name__}'s {name} must be a {kind} number, not {value!r}.")

    def form(self) -> Shape:
        """The density, in the one family that the sampler knows."""
        raise NotImplementedError


@dataclass(frozen=True)
class Uniform(Prior):
    """Equally likely anywhere from ``low`` to ``high``."""

    low: float
    high: float

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.low >= self.high:
            raise ModelError(f"Uniform needs low below high, not {self.low!r} and {self.high!r}.")

    def form(self) -> Shape:
        return Shape(low=self.low, high=self.high)


@dataclass(frozen=True)
class Normal(Prior):
    """Normal, with this ``mean`` and ``sd`` (not BUGS's precision); cut to the range that the parameter has."""

    mean: float
    sd: float

    def form(self) -> Shape:
        return Shape(precision=self.sd**-2.0, mean=self.mean)


@dataclass(frozen=True)
class HalfNormal(Prior):
    """The positive half of a normal with mean 0 and this ``sd``."""

    sd: float

    def form(self) -> Shape:
        return Shape(precision=self.sd**-2.0, low=0.0)


@dataclass(frozen=True)
class Gamma(Prior):
    """Gamma with mean ``shape / rate``, as BUGS's ``dgamma(shape, rate)``."""

    shape: float
    rate: float

    def form(self) -> Shape:
        return Shape(power=self.shape - 1, rate=self.rate, low=0.0)


@dataclass(frozen=True)
class InverseWishart:
    """For a covariance matrix: BUGS's ``dwish(scale, df)`` on its inverse, whose mean is ``df * inv(scale)``."""

    df: float
    scale: Any

    def __post_init__(self) -> None:
        try:
            matrix = np.atleast_2d(np.array(self.scale, dtype=float))
            sound = matrix.ndim == 2 and np.isfinite(matrix).all() and matrix.shape == matrix.T.shape
            sound = sound and np.allclose(matrix, matrix.T, atol=0) and np.linalg.eigvalsh(matrix)[0] > 0
        except (TypeError, ValueError, IndexError):
            sound = False
        if not sound:
            raise ModelError("InverseWishart(df, scale) needs a symmetric, positive definite matrix as its scale.")
        if not (isinstance(self.df, int | float | np.number) and len(matrix) - 1 < self.df < math.inf):
            raise ModelError(f"InverseWishart(df, scale) needs df above {len(matrix) - 1} here, not {self.df!r}.")
        object.__setattr__(self, "scale", tuple(map(tuple, matrix.tolist())))
