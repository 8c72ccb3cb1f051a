"""The Hessian of -2 log-likelihood in the parameters of L, with the data's part replaced by its expectation.

With S = Z' inv(V) Z for each subject, G the derivative in Omega = L L', and L_k the derivatives of L, it is

    sum over subjects of tr(S dOmega_k S dOmega_l)  +  2 tr(L_k' G L_l).

The second term, the *curvature* of Omega in L, is all that is left at a variance of zero.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import add_outer_product, clear, multiply
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Struct
from pynlmeode.likelihood.subject import OmegaRoot

OMEGA_SUBJECTS = 200  # the information on Omega only guides the search, so it is scaled up from at most so many
NEGATIVE_CURVATURE_KEPT = 0.1  # the share of a negative eigenvalue that is kept, with its sign changed
MAX_SWEEPS = 30  # of Jacobi's method; about five are the rule
NEGLIGIBLE = 1e-13  # an entry off the diagonal, of a matrix whose diagonal is at most 1
TINY = 1e-300  # keeps a divisor above zero


class OmegaInformation(Struct):
    """Memory for ``omega_information``. L has n parameters."""

    omega: OmegaRoot
    precisions: Floats3  # (subjects, q, q): S
    in_omega: Floats2  # (q, q): G
    information: Floats2  # the result goes in its last n rows and columns

    halves: Floats3  # (n, q, q): the sum of S L_k L' S. With its transpose, that makes S dOmega_k S
    product: Floats2  # (q, q)
    curvature: Floats2  # (n, n)
    eigenvectors: Floats2  # (n, n), as rows
    scale: Floats  # (n)


def omega_memory(
    roots: tuple[NDArray, NDArray, NDArray], precisions: NDArray, in_omega: NDArray, information: NDArray
) -> OmegaInformation:
    """Memory for ``omega_information``, which writes into the last argument. ``roots`` has L, L' and the L_k."""
    root, transposed, slopes = roots
    n, q, _ = slopes.shape
    return OmegaInformation(
        omega=OmegaRoot(root=root, transposed=transposed, slopes=slopes),
        precisions=precisions,
        in_omega=in_omega,
        information=information,
        halves=np.zeros((n, q, q)),
        product=np.zeros((q, q)),
        curvature=np.zeros((n, n)),
        eigenvectors=np.zeros((n, n)),
        scale=np.zeros(n),
    )


@Kernel
def omega_information(w: OmegaInformation, signed: int) -> int:
    """Unless ``signed``, the curvature is made positive."""
    slopes = w.omega.slopes
    n = len(slopes)
    q = len(w.omega.root)
    first = len(w.information) - n
    multiple = 2.0 * _sum_halves(w)
    for k in range(n):
        half = w.halves[k]
        for r in range(q):
            for s in range(r + 1):
                half[r, s] = half[s, r] = half[r, s] + half[s, r]
        multiply(w.omega.transposed, half, q, q, w.product)
        for j in range(n):
            w.information[first + k, first + j] = multiple * _trace(w.product, slopes[j])
        for r in range(q):
            for s in range(q):
                half[r, s] = slopes[k, s, r]
        multiply(half, w.in_omega, q, q, w.product)
        for j in range(n):
            w.curvature[k, j] = 2.0 * _trace(w.product, slopes[j])
    if signed:
        for k in range(n):
            for j in range(n):
                w.information[first + k, first + j] += w.curvature[k, j]
    else:
        _add_positive_curvature(w, first)
    return 0


@helper
def _trace(a: Floats2, b: Floats2) -> float:
    """tr(a b), for a b that is mostly zeros."""
    total = 0.0
    for r in range(len(a)):
        for s in range(len(a)):
            if b[r, s] != 0.0:
                total += a[s, r] * b[r, s]
    return total


@helper
def _sum_halves(w: OmegaInformation) -> float:
    """Fill ``halves`` from an even sample of the subjects. Give how many subjects each of those stands for."""
    slopes = w.omega.slopes
    q = len(w.omega.root)
    stride = len(w.precisions) // OMEGA_SUBJECTS + 1
    for k in range(len(slopes)):
        clear(w.halves[k])
    count = 0
    for subject in range(0, len(w.precisions), stride):
        count += 1
        precision = w.precisions[subject]
        multiply(w.omega.transposed, precision, q, q, w.product)
        for k in range(len(slopes)):
            for r in range(q):
                for s in range(q):
                    if slopes[k, r, s] != 0.0:
                        add_outer_product(slopes[k, r, s], precision[r], w.product[s], w.halves[k])
    return len(w.precisions) / count


@helper
def _add_positive_curvature(w: OmegaInformation, first: int) -> None:
    """Where a variance wants to grow, the curvature is negative, and a step almost without it is the safer one.

    Where one wants to shrink, a step without it is the truer one, unless the variance is bound for zero. So only its
    excess over the first term is added. As they are scaled, the two terms sum to 1.
    """
    n = len(w.scale)
    for k in range(n):
        w.scale[k] = math.sqrt(abs(w.curvature[k, k]) + abs(w.information[first + k, first + k]) + TINY)
    for k in range(n):
        for j in range(n):
            w.curvature[k, j] = w.curvature[k, j] / w.scale[k] / w.scale[j]
    _diagonalise(w.curvature, w.eigenvectors)
    for i in range(n):
        eigenvalue = w.curvature[i, i]
        positive = -NEGATIVE_CURVATURE_KEPT * eigenvalue if eigenvalue < 0.0 else max(2.0 * eigenvalue - 1.0, 0.0)
        vector = w.eigenvectors[i]
        for k in range(n):
            for j in range(n):
                w.information[first + k, first + j] += positive * vector[k] * w.scale[k] * vector[j] * w.scale[j]


@helper
def _diagonalise(a: Floats2, vectors: Floats2) -> None:
    """Leave the symmetric a's eigenvalues on its diagonal, and its eigenvectors in the rows of ``vectors``.

    This is Jacobi's method, which has next to nothing to do on a matrix of small blocks, as the curvature is.
    """
    n = len(a)
    clear(vectors)
    for i in range(n):
        vectors[i, i] = 1.0
    for _ in range(MAX_SWEEPS):
        is_diagonal = True
        for i in range(n):
            for j in range(i):
                if abs(a[i, j]) > NEGLIGIBLE:
                    is_diagonal = False
                    _rotate_away(a, vectors, i, j)
        if is_diagonal:
            return


@helper
def _rotate_away(a: Floats2, vectors: Floats2, i: int, j: int) -> None:
    """Turn the axes i and j by the smallest angle that makes a[i, j] zero."""
    cot_double_angle = (a[j, j] - a[i, i]) / (2.0 * a[i, j])
    tan = 1.0 / (abs(cot_double_angle) + math.sqrt(cot_double_angle * cot_double_angle + 1.0))
    cos = 1.0 / math.sqrt(tan * tan + 1.0)
    sin = -tan * cos if cot_double_angle < 0.0 else tan * cos
    for k in range(len(a)):
        a[k, i], a[k, j] = cos * a[k, i] - sin * a[k, j], sin * a[k, i] + cos * a[k, j]
    for k in range(len(a)):
        a[i, k], a[j, k] = cos * a[i, k] - sin * a[j, k], sin * a[i, k] + cos * a[j, k]
        vectors[i, k], vectors[j, k] = (
            cos * vectors[i, k] - sin * vectors[j, k],
            sin * vectors[i, k] + cos * vectors[j, k],
        )
