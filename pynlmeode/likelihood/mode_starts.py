"""Where to look for a better mode than the one that a subject has, and for which subjects to look hardest."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.linearity import is_generalised_linear

# Distances are in SDs of the random effects.
FAR_SIDE = 1.5  # how far the start opposite the known mode lies from zero
AXIS_END = 2.0  # how far a thorough search starts along each effect, both ways
MAX_AXES = 20  # the effects that it does so for
FILTER_AXIS_ENDS = (2.0, 4.0)  # the same distances, in every search, under a filter that can diverge
KINK_GRID = (-3, -2, -1, 0, 1, 2)  # the starts for an effect with kinks

# A mode is in doubt if
FLAT = 0.5  # l has less than this share of its expected curvature, in some direction;
OUTLYING = 2.0  # or u'u is so many SDs above the mean of its chi-square,
OUTLYING_IF_SPARSE = 1.0  # or so many for a subject with sparse data;
MISFIT = 3.0  # or u'u plus the residual deviance is so many SDs above the mean of its chi-square
SPARSE = 2  # a subject's data are sparse if it has at most so many observations for each random effect


def other_starts(density: JointDensity, best: NDArray, thorough: bool) -> Iterator[NDArray]:
    """Zero and the far side of it; if ``thorough``, both ends of each effect; and a grid for effects with kinks.

    Where an extended Kalman filter diverges, l has many narrow false modes or cannot be computed. That is so on one
    side of the true mode, often as far as u = 0 and beyond. From the other side l falls smoothly to it.
    """
    if density.problem.responses and is_generalised_linear(density.problem):
        return  # there is no other mode
    q = density.n_effects
    largest = np.abs(best).max(axis=1, initial=1e-9, keepdims=True)
    far_side = -FAR_SIDE * best / largest
    yield np.zeros(q)
    yield far_side
    if density.can_diverge:
        for distance in FILTER_AXIS_ENDS:
            yield from axis_ends(q, distance)
    elif thorough:
        yield from axis_ends(q)
    yield from scan(density.evaluator, density.omega.root, best, KINK_GRID)


def axis_ends(q: int, distance: float = AXIS_END) -> NDArray:
    """The starts at this distance from zero along each of q effects, both ways."""
    axes = np.eye(q)[:MAX_AXES]
    return distance * np.concatenate([axes, -axes])


def scan(evaluator: Evaluator, root: NDArray, u: NDArray, places: Iterable[float]) -> Iterator[NDArray]:
    """u with each kinked effect moved to each of these places, in SDs. Past a kink, no gradient may lead back."""
    places = list(places)
    for effect in evaluator.kinked:
        direction = root[effect] / (np.linalg.norm(root[effect]) + 1e-300)
        for place in places:
            yield u + np.outer(place - u @ direction, direction)


def are_in_doubt(density: JointDensity, u: NDArray) -> NDArray:
    """Whether each subject's mode u, at which the density has just been evaluated, deserves a thorough search.

    Data can often be met in more than one way, as by a large volume or by a fast clearance. Where the way that has been
    found is unlikely, in its random effects or in its residuals, there is room for a better one.
    """
    q = density.n_effects
    first_output = density.problem.first_output
    n_observations = np.diff(first_output)
    of_effects = np.einsum("sr,sr->s", u, u)
    outlying = np.where(n_observations <= SPARSE * q, OUTLYING_IF_SPARSE, OUTLYING)
    of_residuals = np.bincount(density.problem.subject, density.evaluator.residual_deviances(), len(u))
    return (
        _is_flat(density)
        | _exceeds_chi_square(of_effects, q, outlying)
        | _exceeds_chi_square(of_effects + of_residuals, n_observations, MISFIT)
    )


def _exceeds_chi_square(squares: NDArray, df: NDArray | int, sds: NDArray | float) -> NDArray:
    """A chi-square has the mean df and the variance 2 df."""
    return squares > df + sds * np.sqrt(2 * df)


def _is_flat(density: JointDensity) -> NDArray:
    """Whether each subject's l is, in some direction, much flatter at its mode than the model expects.

    Such a mode has given up an observation as an outlier, as when a proportional error's prediction is far above it. A
    mode that fits the observation may be far better.
    """
    sums = density.sums
    observed = sums.hessian[:, :, : sums.hessian.shape[1]] / 2
    # (observed precision - FLAT * expected precision) / (1 - FLAT), as both have the prior's I.
    excess = density.precision_in_u((observed - FLAT * sums.eta_information) / (1 - FLAT))
    with suppress(np.linalg.LinAlgError):  # usually none is, which this shows far sooner than eigenvalues do
        np.linalg.cholesky(excess)
        return np.zeros(len(excess), bool)
    return np.linalg.eigvalsh(np.where(np.isfinite(excess), excess, 0.0)).min(axis=1, initial=0) < 0
