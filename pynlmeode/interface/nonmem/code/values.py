"""The model's parameters as they are gathered, with their starts, held values, bounds and transforms."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.naming import Names

UNBOUNDED = (-math.inf, math.inf)

Covariances = dict[tuple[int, int], str]  # by row and column of a lower triangle: the name of an SD or a correlation


class ModelValues:
    """``parameters`` has the transform of each parameter of the equations."""

    def __init__(self, names: Names) -> None:
        self.names = names
        self.parameters: dict[str, str] = {}
        self._start: dict[str, float] = {}
        self._hold: dict[str, float] = {}
        self._bounds: dict[str, tuple[float, float]] = {}

    def add(self, name: str, value: float, held: bool, bounds: tuple[float, float] = UNBOUNDED) -> None:
        """Give a start or a held value, for anything that has a name in the model already."""
        (self._hold if held else self._start)[name] = float(value)
        if bounds != UNBOUNDED and not held:
            self._bounds[name] = bounds

    def add_parameter(
        self,
        wanted: Sequence[str | None],
        value: float,
        held: bool,
        transform: str = "identity",
        bounds: tuple[float, float] = UNBOUNDED,
    ) -> str:
        """Add a parameter of the equations under the first free one of these names, and give that name."""
        name = self.names.new(*wanted)
        self.parameters[name] = transform
        low, high = bounds
        self.add(name, value, held, (-math.inf, high) if transform == "log" and low <= 0 else bounds)
        return name

    def arguments(self) -> dict[str, Any]:
        """These, as arguments of ``Model``."""
        transform = {name: kind for name, kind in self.parameters.items() if kind != "identity"}
        return {"start": self._start, "hold": self._hold, "bounds": self._bounds, "transform": transform or "identity"}


def covariance_matrix(declared: NDArray, names: Covariances, values: Mapping[str, float]) -> NDArray:
    """The matrix with these values for the SDs and correlations that have names, and otherwise as it was declared."""
    sd = np.sqrt(np.diag(declared))
    products = np.outer(sd, sd)
    correlation = np.divide(declared, products, out=np.eye(len(sd)), where=products > 0)
    for (i, j), name in names.items():
        if i == j:
            sd[i] = values[name]
        else:
            correlation[i, j] = correlation[j, i] = values[name]
    return correlation * np.outer(sd, sd)
