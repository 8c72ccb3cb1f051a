"""Second derivatives of -2 log-likelihood: the expected ones, and differences that pass over kinks.

The expected ones are those of the model linearised at the modes, in the notation of ``linearised``.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import clear, dot, transform
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Struct
from pynlmeode.likelihood.linearised import Conditioning, condition

JUMP_RATIO = 2.0  # a one-sided difference so many times the other has crossed a kink


class MarginalInformation(Struct):
    """Memory for ``marginal_information``. p counts the coefficients and residual parameters."""

    conditioning: Conditioning
    subjects: Ints
    weights: Floats  # how much each of those counts
    run_information: Floats3  # (runs, directions, directions)

    # Results. The last two are for ``omega_information``.
    information: Floats2  # in its first p rows and columns
    precisions: Floats3  # (subjects, q, q): S = Z' inv(V) Z = M - M W M, times the root of the weight
    in_omega: Floats2  # (q, q): the sum of S - D_eta D_eta' / 4, which is the objective's derivative in Omega

    cross: Floats2  # (p, q): the information between the coefficients and eta
    row: Floats  # (q): one row of that, on its way to being whitened
    whitened: Floats2  # (q, q): the rows of M, whitened


@Kernel
def marginal_information(w: MarginalInformation, unused: int) -> int:
    """The expected Hessian with eta integrated out: the sum of 2 (M_theta,theta - M_theta,eta W M_eta,theta)."""
    own = w.conditioning.own
    p = len(w.cross)
    q = len(w.row)
    clear(w.information)
    clear(w.in_omega)
    for i in range(len(w.subjects)):
        weight = w.weights[i]
        condition(w.conditioning, w.subjects[i])
        _add_runs(w, w.subjects[i], 2.0 * weight)
        for c in range(p):
            _whiten(w, w.cross[c], w.cross[c])
            for e in range(c + 1):
                w.information[c, e] -= 2.0 * weight * dot(w.cross[c], w.cross[e], q)
        for r in range(q):
            _whiten(w, own.information[r], w.whitened[r])
        for r in range(q):
            for s in range(q):
                precision = own.information[r, s] - dot(w.whitened[r], w.whitened[s], q)
                w.precisions[i, r, s] = math.sqrt(weight) * precision
                w.in_omega[r, s] += weight * (precision - 0.25 * own.gradient[r] * own.gradient[s])
    for c in range(p):
        for e in range(c):
            w.information[e, c] = w.information[c, e]
    return 0


@helper
def _whiten(w: MarginalInformation, b: Floats, out: Floats) -> None:
    """out = inv(C) L' b, where H = C C'. The product of two such vectors is a' W b.

    Going through W itself would lose every digit of M - M W M where the data all but fixes an effect, as in FREM.
    """
    q = len(w.row)
    factor = w.conditioning.own.factor
    transform(w.conditioning.omega.transposed, b, q, w.row)
    for r in range(q):
        out[r] = (w.row[r] - dot(factor[r], out, r)) / factor[r, r]


@helper
def _add_runs(w: MarginalInformation, subject: int, multiple: float) -> None:
    """Add a multiple of the subject's M_theta,theta to the lower triangle of ``information``, and fill ``cross``."""
    design = w.conditioning.design
    clear(w.cross)
    for run in range(design.first_run[subject], design.first_run[subject + 1]):
        x = design.x[run]
        z = design.z[run]
        for c in range(len(x)):
            along = w.run_information[run, design.theta_direction[c]]
            for e in range(c + 1):
                w.information[c, e] += multiple * x[c] * x[e] * along[design.theta_direction[e]]
            for r in range(len(z)):
                w.cross[c, r] += x[c] * z[r] * along[design.eta_direction[r]]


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
