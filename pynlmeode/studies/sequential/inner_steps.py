"""How many sweeps the PD stage needs at each PK draw, and whether it has had enough.

Take any quantity of the PD stage, such as a parameter. Over the cut distribution its variance is B + W: *between* the
PK draws, and *within* one. After k sweeps a chain keeps a share r = exp(-k / time constant) of where it was. If it
came from the PK draw before, and nothing else had moved it, the quantity's SD would then be too small by the share
r B / (B + W). So a quantity that depends little on the PK needs few sweeps, even if it moves slowly.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

MIN_INNER_STEPS = 2  # the check needs a point half-way
MAX_INNER_STEPS = 2000  # beyond this the user is warned, and not kept waiting

SD_ERROR = 0.015  # the most that r B / (B + W) may be; the default draws leave a Monte Carlo error of that size
CARRY_OVER = 0.2  # the most that r may be, times the distance in SDs within at which a chain arrives

BURN_IN = 0.25  # the share of a pilot's sweeps that is dropped, while the chains settle at a new PK draw
FADED = 0.25  # a time constant is read at the first lag whose autocorrelation is below this
NOISE = 0.05  # and a smaller autocorrelation than this is taken to be this

# The check allows so much error in the final draws: in posterior SDs for a mean, and relative for an SD.
ALLOWED_ERROR = 0.02
LARGEST_CHANGE = 0.1  # after half-way, however quick the pilot found the chains to be
CHANCE_LIMIT = 3.5  # standard errors; chance exceeds it once in 2,000 comparisons
MEAN_ABSOLUTE_NORMAL = 0.8  # E|z| for a standard normal z

TINY = 1e-300  # added to a variance or an SD, so that a constant quantity divides to 0


class Pilot(NamedTuple):
    """What a pilot run saw of each quantity."""

    time_constants: NDArray  # in sweeps
    share_between: NDArray  # B / (B + W)
    distance: NDArray  # from its mean, on arrival at a PK draw: the root mean square, in SDs within

    @classmethod
    def of(cls, paths: NDArray) -> Pilot:
        """``paths`` has the shape (1 + sweeps, PK draws, quantities). Each begins as the chain arrives at its draw."""
        settled = paths[math.ceil(BURN_IN * (len(paths) - 1)) :]
        lags = np.arange(1, len(settled))
        # Half the mean square change over a lag rises from 0 to W as the autocorrelation falls.
        variogram = np.array([np.mean((settled[lag:] - settled[:-lag]) ** 2, axis=(0, 1)) / 2 for lag in lags])
        is_long = lags >= len(settled) / 2
        within = np.average(variogram[is_long], axis=0, weights=len(settled) - lags[is_long]) + TINY
        autocorrelations = np.where(variogram > 0, np.abs(1 - variogram / within), 0)
        first = np.argmax(autocorrelations < FADED, axis=0)
        at_first = np.maximum(np.take_along_axis(autocorrelations, first[None], axis=0)[0], NOISE)

        total = settled.var(axis=(0, 1)) + TINY
        distance = np.sqrt(np.mean((paths[0] - settled.mean(axis=0)) ** 2, axis=0) / within)
        return cls(lags[first] / -np.log(at_first), np.clip(1 - within / total, 0, 1), distance)

    def inner_steps(self) -> int:
        """The fewest sweeps that keep to SD_ERROR and CARRY_OVER."""
        shrinkage = np.maximum(self.share_between / SD_ERROR, np.maximum(self.distance, 1) / CARRY_OVER)
        needed = np.nan_to_num(np.max(self.time_constants * np.log(shrinkage)), nan=MAX_INNER_STEPS)
        return int(np.clip(np.round(needed), MIN_INNER_STEPS, MAX_INNER_STEPS))

    def is_still_moving(self, half_way: NDArray, final: NDArray, inner_steps: int) -> bool:
        """Whether any mean or SD changed after half-way by more than is allowed, and by more than chance explains.

        Both arrays have the shape (chains, draws, quantities). If the later sweeps keep a share r of an error, what
        they leave is r / (1 - r) times the change that they made.
        """
        mean = final.mean(axis=(0, 1))
        sd = final.std(axis=(0, 1)) + TINY
        z_half_way = (half_way - mean) / sd
        z_final = (final - mean) / sd
        in_mean = z_half_way - z_final
        in_sd = (np.abs(z_half_way) - np.abs(z_final)) / MEAN_ABSOLUTE_NORMAL
        changes = np.stack([in_mean, in_sd], axis=2).reshape(-1, 2, len(mean))
        by_chance = CHANCE_LIMIT * changes.std(axis=0) / math.sqrt(len(changes))
        allowed = np.minimum(ALLOWED_ERROR * np.expm1(inner_steps // 2 / self.time_constants), LARGEST_CHANGE)
        return bool(np.any(np.abs(changes.mean(axis=0)) > allowed + by_chance))
