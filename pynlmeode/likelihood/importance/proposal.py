"""The proposal: for each subject, a mixture whose components are products of t distributions along their axes."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Ints2, Struct

MAX_COMPONENTS = 8  # of a subject. The first is the population's distribution, which bounds the weights
LARGEST_SIZE = 8  # draws in a round, from a subject's main component; the population's has one
LEAST_DEGREES = 5  # of freedom. They grow with the dimensions, each of which would otherwise waste a share of the draws

# A t distribution's scale, in SDs of what it covers. A lattice gains from a wide one in up to so many dimensions; in
# more, the draws that it wastes come to matter, and the excess falls as the square of their number.
WIDTH = 1.6
FEW_DIMENSIONS = 3

# In u, beyond every component's centre. The population's density there is lower by exp(-32) or more, and a solution can
# be very slow, so the heavy tails' few draws that go further are not evaluated.
FARTHEST = 8.0

LEAST_VARIANCE = 1e-14  # in u, along an axis; rounding can leave less


class Components(Struct):
    """A draw from a component is centre + axes z, where each z is from Student's t.

    Draws are made in *rounds*, in each of which a component gives ``size`` of them. Its share of the mixture is thus
    exact, and not left to chance. The matrices have a row for each slot, subject * MAX_COMPONENTS + component.
    """

    degrees: int  # odd, so that the density is a whole power
    count: Ints  # (subjects): the components in use
    reach: Floats  # (subjects): a draw with any larger |u| has no weight
    size: Ints2  # (subjects, components): a power of 2, or 0
    log_height: Floats2  # (subjects, components): of size times the density at the centre, over the standard normal's
    centre: Floats2  # (slots, q)
    axes: Floats3  # (slots, q, q)
    inverse_axes: Floats3


class Proposal:
    """``shares``, ``means`` and ``covariances`` say what each component is to cover: (subjects, components, ...).

    A component with no share is not in use. Call ``settle`` after changing them.
    """

    def __init__(self, n_subjects: int, q: int) -> None:
        shape = (n_subjects, MAX_COMPONENTS)
        self.shares = np.zeros(shape)
        self.means = np.zeros((*shape, q))
        self.covariances = np.zeros((*shape, q, q))
        self.covariances[:, 0] = np.eye(q)
        n_slots = n_subjects * MAX_COMPONENTS
        self.components = Components(
            degrees=max(LEAST_DEGREES, q + 1 + q % 2),
            count=np.ones(n_subjects, np.int64),
            reach=np.zeros(n_subjects),
            size=np.zeros(shape, np.int64),
            log_height=np.zeros(shape),
            centre=self.means.reshape(n_slots, q),
            axes=np.zeros((n_slots, q, q)),
            inverse_axes=np.zeros((n_slots, q, q)),
        )

    @property
    def round_sizes(self) -> NDArray:
        """Each subject's draws in one round."""
        return self.components.size.sum(axis=1)

    def log_density(self, subjects: NDArray, u: NDArray) -> NDArray:
        """The log density of each of these subjects' proposals at its u, times the draws in a round."""
        components = self.components
        used = np.arange(components.count.max())
        slots = subjects[:, None] * MAX_COMPONENTS + used
        z = np.einsum("mkrs,mks->mkr", components.inverse_axes[slots], u[:, None] - components.centre[slots])
        falls = (components.degrees + 1) / 2 * np.log1p(z**2 / components.degrees).sum(axis=2)
        terms = np.where(used < components.count[subjects, None], components.log_height.ravel()[slots] - falls, -np.inf)
        return np.logaddexp.reduce(terms, axis=1)

    def add(self, subjects: NDArray, shares: NDArray | float, means: NDArray, covariances: NDArray) -> None:
        """Give each of these subjects, which must have room, one more component."""
        place = (subjects, self.components.count[subjects])
        self.shares[place] = shares
        self.means[place] = means
        self.covariances[place] = covariances
        self.components.count[subjects] += 1

    def settle(self, subjects: NDArray) -> None:
        """Bring these subjects' ``components`` up to date."""
        components = self.components
        q = self.means.shape[2]
        rows, k = np.nonzero(np.arange(MAX_COMPONENTS) < components.count[subjects, None])
        place = (subjects[rows], k)

        # For a given error, a stratum's draws go about as the root of its share.
        relative = self.shares[place] / self.shares[subjects, 1:].max(axis=1)[rows]
        wanted = np.clip(LARGEST_SIZE * np.sqrt(relative), 1, LARGEST_SIZE)
        sizes = np.where(k > 0, 2 ** np.round(np.log2(wanted)), 1)
        components.size[place] = sizes

        components.reach[subjects] = np.abs(self.means[subjects]).max(axis=(1, 2), initial=0) + FARTHEST

        variances, directions = np.linalg.eigh(self.covariances[place])
        width = 1 + (WIDTH - 1) * (FEW_DIMENSIONS / max(q, FEW_DIMENSIONS)) ** 2
        scales = width * np.sqrt(np.maximum(variances, LEAST_VARIANCE))
        slots = np.ravel_multi_index(place, self.shares.shape)
        components.axes[slots] = directions * scales[:, None, :]
        components.inverse_axes[slots] = directions.mT / scales[:, :, None]
        half = components.degrees / 2
        log_t_height = math.lgamma(half + 0.5) - math.lgamma(half) - 0.5 * math.log(half)
        components.log_height[place] = np.log(sizes) + q * log_t_height - np.log(scales).sum(axis=1)
