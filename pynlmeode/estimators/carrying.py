"""What a refit of the same data takes from the earlier fit besides its estimates: the modes, and the curvature."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.values import fit_keys
from pynlmeode.results.fit import Fit


class Carried(NamedTuple):
    """Where a search finds its first modes, and what it adds to the expected information to have the Hessian."""

    modes: NDArray | None = None  # (subjects, effects), of u
    curvature: NDArray | None = None  # (theta, theta)


NOTHING = Carried()


def excess_curvature(
    parameters: Parameters, theta: NDArray, values: NDArray, hessian: NDArray, information: NDArray
) -> tuple[float, ...]:
    """The Hessian less the information, as ``Estimate`` keeps it: flat, and for the theta whose SDs are positive."""
    signs = np.where(theta * parameters.vector(values) < 0, -1.0, 1.0)
    excess = (hessian - information) * np.outer(signs, signs)
    return tuple(excess.ravel().tolist()) if np.isfinite(excess).all() else ()


def modes_at(problem: Problem, theta: NDArray, eta: NDArray) -> NDArray:
    """The u for which L u is nearest to ``eta``, with the L of this theta."""
    root, _ = problem.layout.root(theta[: problem.parameters.share_part.start])
    return eta @ np.linalg.pinv(root).T


def carried_from(earlier: Fit | None, problem: Problem, theta: NDArray) -> Carried:
    """What still applies to this problem, which has the earlier fit's data and starts at ``theta``.

    Nothing does unless the random effects are the same, and the start is the earlier optimum.
    """
    model = problem.model
    if earlier is None or not earlier.converged or model.fitted is None:
        return NOTHING
    old = earlier.problem.parameters
    new = problem.parameters
    estimate = earlier.estimate
    is_restarted = len(fit_keys(model.start, model.fitted.estimates)) < len(model.start)
    has_same_effects = estimate.eta.shape == (problem.n_subjects, problem.n_effects)
    if is_restarted or not has_same_effects or _variances(old) != _variances(new):
        return NOTHING
    modes = modes_at(problem, theta, estimate.eta)

    # The curvature belongs to the earlier optimum, so it is of use only if every earlier parameter goes on from there.
    place = {(c.label, c.transform): k for k, c in enumerate(new.free)}
    places = [place.get((c.label, c.transform), -1) for c in old.free] + list(range(len(new.free), new.size))
    if -1 in places or len(estimate.excess_curvature) != len(places) ** 2 or model.fitted.boundary:
        return Carried(modes)
    curvature = np.zeros((new.size, new.size))
    curvature[np.ix_(places, places)] = np.reshape(estimate.excess_curvature, (len(places), len(places)))
    return Carried(modes, curvature)


def _variances(parameters: Parameters) -> list[tuple[list[str], list[bool], bool]]:
    """All that decides how the random effects are laid out in eta and in theta."""
    return [(block.names, block.held.tolist(), block.linear) for block in parameters.blocks]
