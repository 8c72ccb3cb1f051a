"""An objective's Hessian, by differences of its exact gradient.

Central differences take two evaluations for each parameter, and tolerate an integrator's noise. Where there is no such
noise, forward differences over a far shorter step are as accurate and take one. Their matrix also shows its own error,
by how far it is from symmetric, and any direction that is too flat for that error is differenced centrally after all.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Evaluate = Callable[[NDArray], tuple[float, NDArray]]  # gives the value and the gradient
Chosen = NDArray | slice  # marks some of the parameters
ALL = slice(None)

SHORT = 1e-4  # a forward step, as a share of a central one. Its truncation and its rounding are then about equal
FEWEST_FOR_FORWARD = 3  # parameters; with fewer, nothing is saved, and the asymmetry says little
ACCURACY = 1e-3  # the largest error allowed in the curvature along any direction, as a share of it


def differenced(evaluate: Evaluate, theta: NDArray, steps: NDArray) -> NDArray:
    """The Hessian by central differences. A parameter for which the model fails on both sides gets NaN."""
    return symmetric(central_rows(evaluate, theta, steps).reshape(len(theta), len(theta)))


def symmetric(rows: NDArray) -> NDArray:
    return 0.5 * (rows + rows.T)


def change_along(evaluate: Evaluate, theta: NDArray, step: NDArray) -> NDArray:
    """The Hessian times the step. The difference is one-sided if the model fails on one side."""
    gradients = {}  # by the multiple of the step
    for side in (1, -1):
        value, gradient = evaluate(theta + side * step)
        if np.isfinite(value):
            gradients[side] = gradient
    if not gradients:
        return np.full(gradient.shape, np.nan)
    if len(gradients) == 1:
        gradients[0] = evaluate(theta)[1]
    high, low = max(gradients), min(gradients)
    return (gradients[high] - gradients[low]) / (high - low)


def central_rows(evaluate: Evaluate, theta: NDArray, steps: NDArray, chosen: Chosen = ALL) -> NDArray:
    """The gradient's derivative in each ``chosen`` parameter, by central differences; the other rows are zero."""
    changes = [change_along(evaluate, theta, step) for step in np.diag(steps)[chosen]]
    return _as_rows(changes, steps, chosen)


def forward_rows(evaluate: Evaluate, theta: NDArray, steps: NDArray, chosen: Chosen = ALL) -> NDArray:
    """The same by forward differences. ``steps`` would suit central ones. The last point evaluated is ``theta``."""
    moved = theta + np.diag(SHORT * steps)
    gradients = np.array([evaluate(point)[1] for point in moved[chosen]])
    return _as_rows(gradients - evaluate(theta)[1], moved.diagonal() - theta, chosen)


def _as_rows(changes: NDArray | list[NDArray], steps: NDArray, chosen: Chosen) -> NDArray:
    """The changes over their steps. Each has the shape of what ``evaluate`` gives, which may be several gradients."""
    rows = np.zeros((len(steps), *np.shape(changes)[1:]))
    rows[chosen] = (np.transpose(changes) / steps[chosen]).T
    return rows


def with_kinked_rows(forward: NDArray, central: NDArray, is_kinked: NDArray) -> NDArray:
    """``forward_rows``, completed by the ``central_rows`` of the parameters that have kinks.

    A long step takes in the curvature of the kinks that it crosses. Such a row then differs from its column by more
    than an error, so both are given their mean.
    """
    rows = forward + central
    return np.where(is_kinked | is_kinked[:, None], symmetric(rows), rows)


def refined(evaluate: Evaluate, theta: NDArray, steps: NDArray, rows: NDArray) -> NDArray:
    """The Hessian from ``forward_rows``, with central differences along the eigenvectors that need them."""
    if not np.isfinite(rows).all():
        return differenced(evaluate, theta, steps)
    scale = np.outer(steps, steps)
    scaled = rows * scale
    curvatures, vectors = np.linalg.eigh(symmetric(scaled))
    squared_errors = (0.5 * (scaled - scaled.T)) ** 2
    np.fill_diagonal(squared_errors, squared_errors.max(axis=1))  # taken to be like the worst in the row
    errors = np.sqrt(np.sum(vectors**2 * (squared_errors @ vectors**2), axis=0))  # of each curvature

    doubtful = np.flatnonzero(errors > ACCURACY * np.abs(curvatures))
    if not len(doubtful):
        return symmetric(rows)
    changes = np.array([steps * change_along(evaluate, theta, steps * vectors[:, k]) for k in doubtful]) @ vectors
    in_eigenvectors = np.diag(curvatures)
    in_eigenvectors[:, doubtful] = changes.T
    in_eigenvectors[doubtful] = changes
    return symmetric(vectors @ in_eigenvectors @ vectors.T / scale)
