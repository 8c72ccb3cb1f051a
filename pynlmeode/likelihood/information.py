"""Second derivatives of -2 log-likelihood: the expected ones in Omega, and differences that pass over kinks."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

OMEGA_SUBJECTS = 200  # the information on Omega only guides the search, so it is scaled up from at most so many
NEGATIVE_CURVATURE_KEPT = 0.1  # the share of a negative eigenvalue that is kept, with its sign changed
JUMP_RATIO = 2.0  # a one-sided difference so many times the other has crossed a kink


def covariance_information(
    precisions: NDArray, in_omega: NDArray, root: NDArray, slopes: NDArray, signed: bool = False
) -> NDArray:
    """The Hessian of -2 log-likelihood in the parameters of L, with the data's part replaced by its expectation.

    With S = Z' inv(V) Z for each subject, G the derivative in Omega = L L', and L_k the derivatives of L, it is

        sum over subjects of tr(S dOmega_k S dOmega_l)  +  2 tr(L_k' G L_l).

    ``precisions`` (subjects, q, q) holds S, ``in_omega`` is G, and ``slopes`` (parameters, q, q) holds L_k. The second
    term is all that is left at a variance of zero. Unless ``signed``, it is made positive.
    """
    n = len(slopes)
    if not n:
        return np.zeros((0, 0))
    sample = precisions[:: -(-len(precisions) // OMEGA_SUBJECTS)]
    half_change = slopes @ root.T
    products = sample @ (half_change + half_change.mT)[:, None]  # S dOmega_k, by parameter and subject
    expected = products.reshape(n, -1) @ products.mT.reshape(n, -1).T
    expected *= len(precisions) / len(sample)
    curvature = 2 * slopes.reshape(n, -1) @ (in_omega @ slopes).reshape(n, -1).T
    if signed:
        return expected + curvature
    # Where a variance wants to grow, the second term is negative, and a step almost without it is the safer one.
    scale = np.sqrt(np.abs(curvature.diagonal()) + expected.diagonal() + 1e-300)
    eigenvalues, eigenvectors = np.linalg.eigh(curvature / scale / scale[:, None])
    eigenvectors *= scale[:, None]
    positive = np.maximum(eigenvalues, -NEGATIVE_CURVATURE_KEPT * eigenvalues)
    return expected + (eigenvectors * positive) @ eigenvectors.T


def joined(first: NDArray, second: NDArray) -> NDArray:
    """The block-diagonal matrix of these two."""
    n = len(first)
    matrix = np.zeros((n + len(second), n + len(second)))
    matrix[:n, :n] = first
    matrix[n:, n:] = second
    return matrix


def without_jumps(ahead: NDArray, behind: NDArray) -> NDArray:
    """The mean of two one-sided differences; or the smaller, if the other has crossed a kink.

    The choice is made for each entry along the first axis.
    """
    other_axes = tuple(range(1, ahead.ndim))
    size_ahead = np.abs(ahead).sum(axis=other_axes, keepdims=True)
    size_behind = np.abs(behind).sum(axis=other_axes, keepdims=True)
    smooth = np.where(size_behind > JUMP_RATIO * size_ahead, ahead, 0.5 * (ahead + behind))
    return np.where(size_ahead > JUMP_RATIO * size_behind, behind, smooth)
