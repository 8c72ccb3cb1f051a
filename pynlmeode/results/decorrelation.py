"""C^(-1/2) r with the symmetric root, where C = L L' + diag(sd^2) is the covariance of one subject's residuals r.

L, the loadings, has a column for each random effect.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

BATCH = 4_000_000  # entries of the subjects' covariance matrices that are held at once: 32 MB
# Eigenvalues are the quicker way for up to this many observations of a subject, or this many for each random effect.
FEW_OBSERVATIONS = 64
FEW_FOR_EACH_EFFECT = 6
# The integral's nodes in log t: their spacing, and how far they reach past the roots of C's eigenvalues.
# The relative error is about 4 exp(-pi^2 / STEP) + exp(-REACH), or 3e-12.
STEP = 0.35
REACH = 28.0


def decorrelated(residuals: NDArray, loadings: NDArray, sd: NDArray) -> NDArray:
    """For subjects with equally many observations.

    ``residuals``, ``sd`` and the result are (subjects, observations); ``loadings`` has a third axis for the effects.
    """
    subjects, observations, effects = loadings.shape
    if observations > max(FEW_OBSERVATIONS, FEW_FOR_EACH_EFFECT * effects):
        return np.array(list(map(_by_integral, residuals, loadings, sd)))
    batches = np.array_split(np.arange(subjects), min(subjects, math.ceil(subjects * observations**2 / BATCH)))
    return np.concatenate([_by_eigenvalues(residuals[batch], loadings[batch], sd[batch]) for batch in batches])


def _by_eigenvalues(residuals: NDArray, loadings: NDArray, sd: NDArray) -> NDArray:
    """For several subjects at once. The time grows as the cube of the number of observations."""
    covariances = loadings @ loadings.transpose(0, 2, 1) + sd[:, None] ** 2 * np.eye(sd.shape[1])
    variances, axes = np.linalg.eigh(covariances)
    variances = np.maximum(variances, sd.min() ** 2)  # only rounding can take an eigenvalue below that
    along_axes = np.einsum("sij,si->sj", axes, residuals) / np.sqrt(variances)
    return np.einsum("sij,sj->si", axes, along_axes)


def _by_integral(residuals: NDArray, loadings: NDArray, sd: NDArray) -> NDArray:
    """For one subject, in a time that is proportional to the number of observations.

    C^(-1/2) is 2 / pi times the integral of (C + t^2)^(-1) over t > 0, taken by the trapezoidal rule in log t. With
    W = diag(1 / (sd^2 + t^2)), Woodbury's identity gives (C + t^2)^(-1) = W - W L (I + L' W L)^(-1) L' W.
    """
    observations, effects = loadings.shape
    largest_root = math.sqrt(sd.max() ** 2 + np.sum(loadings**2))
    if not 0 < sd.min() <= largest_root < math.inf:  # the model has no solution here
        return np.full(observations, np.nan)
    t = np.exp(np.arange(math.log(sd.min()) - REACH, math.log(largest_root) + REACH, STEP))
    weights = 1 / (sd**2 + t[:, None] ** 2)  # (nodes, observations)
    products = (loadings[:, :, None] * loadings[:, None, :]).reshape(observations, effects**2)
    inner = np.eye(effects) + (weights @ products).reshape(len(t), effects, effects)
    projected = (weights * residuals) @ loadings
    explained = np.linalg.solve(inner, projected[:, :, None])[:, :, 0] @ loadings.T
    return 2 / math.pi * STEP * t @ (weights * (residuals - explained))
