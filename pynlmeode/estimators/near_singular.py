"""The Hessian at an optimum where a variance is small, or a correlation is near 1, but not on the boundary.

The objective is nearly quadratic in Omega, and the search is in its root L. With G the derivative in Omega and L_k the
derivatives of L, the Hessian in L has the term 2 tr(L_k' G L_l). At the exact optimum G is zero. But where an entry of
L is small, so is the true curvature, and what the search leaves of G can change a standard error by a third. So that
term is taken out, and the rest is carried through Omega to the point at which the search ended.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.optimizer import Optimum
from pynlmeode.model.transforms import FOLDED
from pynlmeode.problem.parameters import Parameters

MATTERS = 2e-3  # a Newton step that is a smaller share of each diagonal entry of L changes no standard error by more


def settled_hessian(parameters: Parameters, optimum: Optimum) -> NDArray | None:
    """The optimum's Hessian, as it would be if the search had left no gradient in the variances."""
    hessian = optimum.hessian
    if hessian is None or optimum.hessian_at is None or not optimum.converged:
        return hessian
    theta, gradient = optimum.hessian_at
    with suppress(np.linalg.LinAlgError):  # as on a boundary
        step = np.linalg.solve(hessian, gradient)
        for part, slopes in _roots(parameters):
            diagonals = slopes.diagonal(0, 1, 2)
            if (np.abs(step[part] @ diagonals) > MATTERS * np.abs(theta[part] @ diagonals)).any():
                with suppress(np.linalg.LinAlgError):
                    hessian = _through_omega(hessian, gradient, part, slopes, theta[part], optimum.theta[part])
    return hessian


def _roots(parameters: Parameters) -> Iterator[tuple[slice, NDArray]]:
    """Each part of theta in which a root L is linear, with the L_k. A residual SD that can vanish is such a root."""
    for k, coefficient in enumerate(parameters.free):
        if coefficient.transform is FOLDED:
            yield slice(k, k + 1), np.ones((1, 1, 1))
    for block, part in zip(parameters.blocks, parameters.parts, strict=True):
        if block.linear:
            yield part, block.root(np.zeros(block.count))[1]


def _through_omega(
    hessian: NDArray, gradient: NDArray, part: slice, slopes: NDArray, before: NDArray, after: NDArray
) -> NDArray:
    """The Hessian for one L, which the last step moved from ``before`` to ``after``.

    It raises LinAlgError unless the objective has a minimum in Omega, and that is a covariance matrix.
    """
    sds = np.linalg.norm(np.tensordot(before, slopes, 1), axis=1)
    if not sds.all():
        raise np.linalg.LinAlgError
    slopes = slopes / sds[:, None]  # so that units do not matter
    root = np.tensordot(before, slopes, 1)
    changes = _changes_of_omega(slopes, root)
    gram = np.einsum("krs,lrs->kl", changes, changes)
    in_omega = np.tensordot(np.linalg.solve(gram, gradient[part]), changes, 1)

    settled = hessian.copy()
    settled[part, part] -= 2 * np.einsum("krs,lrs->kl", slopes, in_omega @ slopes)
    np.linalg.cholesky(settled)
    step = -np.linalg.solve(settled, gradient)[part]
    np.linalg.cholesky(root @ root.T + np.tensordot(step, changes, 1))

    later_changes = _changes_of_omega(slopes, np.tensordot(after, slopes, 1))
    carry = np.eye(len(hessian))
    carry[part, part] = np.linalg.solve(gram, np.einsum("krs,lrs->kl", changes, later_changes))
    return carry.T @ settled @ carry


def _changes_of_omega(slopes: NDArray, root: NDArray) -> NDArray:
    """L_k L' + L L_k', for each k."""
    halves = slopes @ root.T
    return halves + halves.mT
