"""Anderson's acceleration of a fixed-point iteration (Walker and Ni 2011)."""

from __future__ import annotations

from collections import deque

import numpy as np
from numpy.typing import NDArray

MEMORY = 6  # earlier iterations that are mixed with the latest
RIDGE = 1e-10  # relative to the diagonal; successive residuals become collinear as the iteration converges
TINY = 1e-300  # keeps that diagonal above zero


class Anderson:
    """For x = g(x): the next x is the mix of the last few g(x) whose mixed residuals g(x) - x are least."""

    def __init__(self) -> None:
        self._latest: tuple[NDArray, NDArray] | None = None  # image and residual
        self._image_changes: deque[NDArray] = deque(maxlen=MEMORY)
        self._residual_changes: deque[NDArray] = deque(maxlen=MEMORY)

    def next_point(self, image: NDArray, residual: NDArray) -> NDArray:
        """``image`` is g(x) at the latest x, and ``residual`` is g(x) - x in the units in which it should be small."""
        before = self._latest
        self._latest = image, residual
        if before is None:
            return image
        self._image_changes.append(image - before[0])
        self._residual_changes.append(residual - before[1])
        # einsum, since BLAS would wake its threads for long vectors
        changes = np.array(self._residual_changes)
        gram = np.einsum("ij,kj->ik", changes, changes)
        gram.flat[:: len(gram) + 1] += RIDGE * gram.diagonal() + TINY
        weights = np.linalg.solve(gram, np.einsum("ij,j->i", changes, residual))
        return image - np.einsum("i,ij->j", weights, np.array(self._image_changes))
