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

SHORT = 1e-4  # a forward step, as a share of a central one. Its truncation and its rounding are then about equal
FEWEST_FOR_FORWARD = 3  # parameters; with fewer, nothing is saved, and the asymmetry says little
ACCURACY = 1e-3  # the largest error allowed in the curvature along any direction, as a share of it


def differenced(evaluate: Evaluate, theta: NDArray, steps: NDArray) -> NDArray:
    """The Hessian by central differences. A parameter for which the model fails on both sides gets NaN."""
    rows = np.array([_change_along(evaluate, theta, step) for step in np.diag(steps)]).reshape(len(theta), len(theta))
    rows /= steps[:, None]
    return 0.5 * (rows + rows.T)


def _change_along(evaluate: Evaluate, theta: NDArray, step: NDArray) -> NDArray:
    """The Hessian times the step. The difference is one-sided if the model fails on one side."""
    gradients = {}  # by the multiple of the step
    for side in (1, -1):
        value, gradient = evaluate(theta + side * step)
        if np.isfinite(value):
            gradients[side] = gradient
    if not gradients:
        return np.full(len(theta), np.nan)
    if len(gradients) == 1:
        gradients[0] = evaluate(theta)[1]
    high, low = max(gradients), min(gradients)
    return (gradients[high] - gradients[low]) / (high - low)


def forward_rows(evaluate: Evaluate, theta: NDArray, steps: NDArray, chosen: NDArray | slice = slice(None)) -> NDArray:
    """The gradient's derivative in each ``chosen`` parameter, by forward differences; the other rows are zero.

    ``steps`` would suit central ones. The last point evaluated is ``theta`` itself.
    """
    moved = theta + np.diag(SHORT * steps)
    gradients = np.array([evaluate(point)[1] for point in moved[chosen]])
    rows = np.zeros(moved.shape)
    rows[chosen] = gradients - evaluate(theta)[1]
    return rows / (moved.diagonal() - theta)[:, None]


def with_central_rows(evaluate: Evaluate, theta: NDArray, steps: NDArray, rows: NDArray, chosen: NDArray) -> NDArray:
    """``forward_rows``, completed by central differences in the ``chosen`` parameters, which have kinks.

    A long step takes in the curvature of the kinks that it crosses. Such a row then differs from its column by more
    than an error, so both are given their mean.
    """
    rows = rows.copy()
    for k in np.flatnonzero(chosen):
        rows[k] = _change_along(evaluate, theta, np.diag(steps)[k]) / steps[k]
    return np.where(chosen | chosen[:, None], 0.5 * (rows + rows.T), rows)


def refined(evaluate: Evaluate, theta: NDArray, steps: NDArray, rows: NDArray) -> NDArray:
    """The Hessian from ``forward_rows``, with central differences along the eigenvectors that need them."""
    if not np.isfinite(rows).all():
        return differenced(evaluate, theta, steps)
    scale = np.outer(steps, steps)
    scaled = rows * scale
    curvatures, vectors = np.linalg.eigh(0.5 * (scaled + scaled.T))
    squared_errors = (0.5 * (scaled - scaled.T)) ** 2
    np.fill_diagonal(squared_errors, squared_errors.max(axis=1))  # taken to be like the worst in the row
    errors = np.sqrt(np.sum(vectors**2 * (squared_errors @ vectors**2), axis=0))  # of each curvature

    doubtful = np.flatnonzero(errors > ACCURACY * np.abs(curvatures))
    if not len(doubtful):
        return 0.5 * (rows + rows.T)
    changes = np.array([steps * _change_along(evaluate, theta, steps * vectors[:, k]) for k in doubtful]) @ vectors
    in_eigenvectors = np.diag(curvatures)
    in_eigenvectors[:, doubtful] = changes.T
    in_eigenvectors[doubtful] = changes
    hessian = vectors @ in_eigenvectors @ vectors.T / scale
    return 0.5 * (hessian + hessian.T)
