"""Evenly spread normal draws, which give a probability far more precisely than as many random ones."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray


def sobol_normals(count: int, dimensions: int, seed: int | np.random.Generator) -> NDArray:
    """Standard normal numbers, (count, dimensions), from a scrambled Sobol sequence. Each run of 2^m is balanced."""
    from scipy.stats import norm, qmc

    if not dimensions:
        return np.zeros((count, 0))
    points = qmc.Sobol(dimensions, bits=53, seed=seed).random_base2(math.ceil(math.log2(count)))
    return norm.ppf(points[:count])
