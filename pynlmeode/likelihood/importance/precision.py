"""Give more draws to the subjects who need them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.importance.sums import MAX_ROUNDS, Sampler, Sums

DOUBLING_LEAVES = 1 / 3  # of a variance, about: between the 1/2 of random draws and the 1/4 or less of a fine lattice
MOST_AT_ONCE = 0.8  # the subjects that are doubled together have at most this share of the variance
# A variance from a few replicates is rough, and a subject that stopped at a lucky one would have its error understated.
# So this share of it is what the sample of half the size foretold.
MEMORY = 0.3


def refine(
    sampler: Sampler,
    sums: Sums,
    variances_of: Callable[[Sums], NDArray],
    weights: NDArray,
    tolerance: float,
    most_draws: float,
) -> NDArray:
    """Double subjects' samples until their weighted variances add up to ``tolerance``, and give those.

    Those whose draws gain most go first. It also stops once the sample has ``most_draws`` for each subject, on average.
    """
    per_round = sampler.proposal.round_sizes * sums.shifts.shape[1]
    variances = weights * variances_of(sums)
    while (excess := variances.sum() - tolerance) > 0:
        draws = sums.rounds * per_round
        order = np.argsort(-variances / draws, kind="stable")
        order = order[sums.rounds[order] < MAX_ROUNDS]
        cumulative = np.cumsum(variances[order])
        spare = most_draws * len(draws) - draws.sum()
        if spare <= 0 or not len(order) or cumulative[-1] < tolerance / 2:
            break
        enough = np.searchsorted(cumulative, min(excess / (1 - DOUBLING_LEAVES), MOST_AT_ONCE * cumulative[-1]))
        affordable = np.searchsorted(np.cumsum(draws[order]), spare)
        doubled = order[: 1 + min(enough, affordable)]
        rounds = sums.rounds.copy()
        rounds[doubled] *= 2
        sampler.extend(sums, rounds)
        foretold = DOUBLING_LEAVES * variances[doubled]
        variances[doubled] = MEMORY * foretold + (1 - MEMORY) * (weights * variances_of(sums))[doubled]
    return variances
