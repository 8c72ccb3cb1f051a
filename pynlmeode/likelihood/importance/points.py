"""Quasi-random points: a randomly shifted lattice, and the quantiles that give it heavy tails.

Point j of a rank-1 lattice sequence is frac(phi(j) g + shift), where phi reverses j's binary digits and g is a vector
of whole numbers (Hickernell, Hong, L'Ecuyer and Lemieux 2000). Its first 2^m points are a lattice for every m, so a
sample can be doubled. A lattice is the trapezoidal rule in several dimensions, and like it converges very fast for a
smooth periodic function. The weights are such a function, since the proposal's heavy tails take them to zero on every
face of the unit cube. Sobol's points took 1.5 times the draws on the reference cases. A random shift makes the estimate
unbiased, and several shifts show its error.
"""

from __future__ import annotations

from functools import cache

import numpy as np
from numpy.typing import NDArray

BITS = 15
GRID = 2**BITS  # a coordinate is a whole number below this, which is also the most points in a lattice

# Each entry was chosen in turn, to make the worst-case error for smooth periodic functions nearly the least possible
# for every lattice of 16 to 8,192 points at once (Cools, Kuo and Nuyens 2006). Later entries are derived from these.
GENERATOR = (1, 3433, 283, 1263, 3383, 2607, 1703, 1899, 2311, 2187, 675, 2925, 2363, 2581, 2565, 1003)


@cache
def lattice(dimensions: int) -> NDArray:
    """The sequence before any shift, as (GRID, dimensions)."""
    index = np.arange(GRID)
    reversed_index = sum(((index >> bit) & 1) << (BITS - 1 - bit) for bit in range(BITS))
    generator = list(GENERATOR[:dimensions])
    while len(generator) < dimensions:
        generator.append(generator[-1] * GENERATOR[1] % GRID)
    return np.outer(reversed_index, generator) % GRID


@cache
def t_quantiles(degrees: int) -> NDArray:
    """Student's t at the middle of each of GRID equal steps in probability."""
    from scipy.special import stdtrit

    lower = stdtrit(degrees, (np.arange(GRID // 2) + 0.5) / GRID)
    return np.concatenate([lower, -lower[::-1]])
