"""The optimum of a one-compartment twin, worked out from the first fit without solving the model again.

If the twin's random effects are a linear function of the first fit's, eta* = J eta, then every subject has the same
likelihood under both, and only the distribution assumed for the random effects differs. The first fit's modes and their
covariances C give each subject's likelihood as a normal one, with

    precision = inv(C) - inv(Omega),   gradient at zero = inv(C) mode.

Fitting a mean and variances to those is a small linear mixed model. It takes a tenth of the time of a rough search.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import cholesky, dot, invert, sandwich, transform
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Struct

MAX_STEPS = 10
SETTLED = 0.02  # the gain that a step must promise,
SETTLED_SHARE = 0.01  # or this share of the rise, if that is more
SINGULAR = 1e-6  # the least eigenvalue of Omega as a share of the largest, below which its inverse is too inexact


class Reassigned(NamedTuple):
    rise: float  # in the objective, from the first fit's
    mean: NDArray  # of eta*, by which the twin's typical values are to be moved
    variances: NDArray  # of eta*


def with_independent_effects(omega: NDArray, modes: NDArray, covariances: NDArray, j: NDArray) -> Reassigned | None:
    """The best mean and diagonal covariance of eta*, by Fisher scoring; None if that fails.

    ``modes`` has the shape (subjects, effects), and ``covariances`` (subjects, effects, effects).
    """
    eigenvalues = np.linalg.eigvalsh(omega)
    if not eigenvalues[0] > SINGULAR * eigenvalues[-1]:
        return None
    try:
        return _scored(omega, modes, covariances, j)
    except np.linalg.LinAlgError:
        return None


def _scored(omega: NDArray, modes: NDArray, covariances: NDArray, j: NDArray) -> Reassigned | None:
    n, q = modes.shape
    back = np.linalg.inv(j)
    precisions, marginal = np.zeros((2, n, q, q))
    gradients, at_zero = np.zeros((2, n, q))
    root, factor, inverse, product, covariance = np.zeros((5, q, q))
    w = NormalLikelihoods(
        modes=modes,
        covariances=covariances,
        back_transposed=back.T,
        prior_precision=back.T @ np.linalg.inv(omega) @ back,
        precisions=precisions,
        gradients=gradients,
        root=root,
        value=np.zeros(1),
        marginal=marginal,
        at_zero=at_zero,
        factor=factor,
        inverse=inverse,
        product=product,
        covariance=covariance,
        vector=np.zeros(q),
    )
    first_omega = j @ omega @ j.T
    first_value, _ = _profiled(w, np.linalg.cholesky(first_omega), is_first=True)
    variances = first_omega.diagonal()
    for _ in range(MAX_STEPS):
        value, mean = _profiled(w, np.diag(np.sqrt(variances)))
        scores = at_zero - np.einsum("srk,k->sr", marginal, mean)
        descent = np.einsum("sr,sr->r", scores, scores) - np.einsum("srr->r", marginal)
        free = (variances > 0) | (descent > 0)
        information = np.einsum("srk,srk->rk", marginal, marginal)[free][:, free]
        step = np.zeros(q)
        step[free] = np.linalg.solve(information, descent[free])
        promised = 0.5 * float(descent @ step)
        variances = np.maximum(variances + step, 0.0)
        if not math.isfinite(value - first_value):
            return None
        if promised < max(SETTLED, SETTLED_SHARE * (value - first_value)):
            return Reassigned(value - promised - first_value, mean, variances)
    return None


def _profiled(w: NormalLikelihoods, root: NDArray, is_first: bool = False) -> tuple[float, NDArray]:
    """-2 log-likelihood, up to a constant, at the best mean m for Omega = root root'; and m."""
    w.root[:] = root
    integrate_effects(w, is_first)
    total = np.einsum("sr->r", w.at_zero)
    mean = np.linalg.solve(np.einsum("srk->rk", w.marginal), total)
    return float(w.value[0] - mean @ total), mean


class NormalLikelihoods(Struct):
    """Memory for ``integrate_effects``."""

    modes: Floats2
    covariances: Floats3  # C
    back_transposed: Floats2  # inv(J)'
    prior_precision: Floats2  # of eta*, in the first fit
    precisions: Floats3  # P, in eta*
    gradients: Floats2  # g, in eta*

    root: Floats2  # L, of the Omega that is tried

    value: Floats  # (1,): the sum of log|H| - g'W g
    marginal: Floats3  # P - P W P
    at_zero: Floats2  # g - P W g

    factor: Floats2  # (q, q), as are the next three
    inverse: Floats2
    product: Floats2
    covariance: Floats2  # W
    vector: Floats  # (q)


@Kernel
def integrate_effects(w: NormalLikelihoods, is_first: int) -> int:
    """With H = I + L'P L and W = L inv(H) L', a subject's -2 log-likelihood for the mean m is

    log|H| - g'W g - 2 m' (g - P W g) + m' (P - P W P) m.
    """
    q = len(w.root)
    w.value[0] = 0.0
    for subject in range(len(w.modes)):
        precision = w.precisions[subject]
        gradient = w.gradients[subject]
        if is_first:
            _from_first_fit(w, subject)
        for r in range(q):
            for s in range(q):
                w.inverse[r, s] = w.root[s, r]
        sandwich(w.inverse, precision, q, 1.0, w.product, w.factor)
        w.value[0] += cholesky(w.factor, q)
        invert(w.factor, q, w.inverse)
        sandwich(w.root, w.inverse, q, 0.0, w.product, w.covariance)
        transform(w.covariance, gradient, q, w.vector)
        w.value[0] -= dot(gradient, w.vector, q)
        sandwich(precision, w.covariance, q, 0.0, w.product, w.inverse)
        for r in range(q):
            w.at_zero[subject, r] = gradient[r] - dot(precision[r], w.vector, q)
            for s in range(q):
                w.marginal[subject, r, s] = precision[r, s] - w.inverse[r, s]
    return 0


@helper
def _from_first_fit(w: NormalLikelihoods, subject: int) -> None:
    """Fill the subject's P and g."""
    q = len(w.root)
    for r in range(q):
        for s in range(q):
            w.factor[r, s] = w.covariances[subject, r, s]
    w.value[0] += 0.0 * cholesky(w.factor, q)  # NaN, unless C is positive
    invert(w.factor, q, w.inverse)
    transform(w.inverse, w.modes[subject], q, w.vector)
    transform(w.back_transposed, w.vector, q, w.gradients[subject])
    sandwich(w.back_transposed, w.inverse, q, 0.0, w.product, w.precisions[subject])
    for r in range(q):
        for s in range(q):
            w.precisions[subject, r, s] -= w.prior_precision[r, s]
