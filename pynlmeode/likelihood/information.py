"""Second derivatives of -2 log-likelihood: the expected ones, and differences that pass over kinks.

The expected ones are those of the model linearised at the modes, in the notation of ``linearised``.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import clear, dot, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import IDLE, LANES
from pynlmeode.backend.native.structs import Blocks, Floats, Floats2, Floats3, Ints, Rows, Struct
from pynlmeode.likelihood.linearised import factor_precision
from pynlmeode.likelihood.subject import (
    OmegaRoot,
    RunSums,
    SubjectLanes,
    gather_gradient,
    most_runs,
    of_runs,
    take_run,
    take_subjects,
    write_matrices,
)

JUMP_RATIO = 2.0  # a one-sided difference so many times the other has crossed a kink


class MarginalInformation(Struct):
    """Memory for ``marginal_information``. p counts the coefficients and residual parameters."""

    design: Design
    omega: OmegaRoot
    sums: RunSums
    subjects: Ints
    weights: Floats  # how much each of those counts
    run_information: Floats3  # (runs, directions, directions)

    # Results. The last two are for ``omega_information``.
    information: Floats2  # in its first p rows and columns
    precisions: Floats3  # (subjects, q, q): S = Z' inv(V) Z = M - M W M, times the root of the weight
    in_omega: Floats2  # (q, q): the sum of S - D_eta D_eta' / 4, which is the objective's derivative in Omega

    # For the subjects in the lanes.
    own: SubjectLanes
    place: Ints  # (lanes): in ``subjects``, or IDLE
    weight: Rows  # (1)
    x: Rows  # (p): of one run
    cross: Blocks  # (p, q): the information between the coefficients and eta
    row: Rows  # (q): one row of that, on its way to being whitened
    lane_information: Blocks  # (p, p): each lane's part of ``information``, in the lower triangle
    lane_in_omega: Blocks  # (q, q): and of ``in_omega``


@Kernel
def marginal_information(w: MarginalInformation, unused: int) -> int:
    """The expected Hessian with eta integrated out: the sum of 2 (M_theta,theta - M_theta,eta W M_eta,theta)."""
    clear(w.lane_information)
    clear(w.lane_in_omega)
    for first in range(0, len(w.subjects), LANES):
        used = take_subjects(w.own, w.subjects, first, len(w.subjects))
        for lane in range(LANES):
            w.place[lane] = first + lane if lane < used else IDLE
            w.weight[0, lane] = w.weights[first + lane] if lane < used else 0.0
        factor_precision(w.design, w.omega, w.sums, w.own)
        _add_runs(w)
        for c in range(len(w.cross)):
            _whiten(w, w.cross[c], w.cross[c])
            for e in range(c + 1):
                w.lane_information[c, e] -= 2.0 * w.weight[0] * dot(w.cross[c], w.cross[e], len(w.row))
        _add_precisions(w)
    clear(w.information)
    _sum_lanes(w.lane_information, w.information)
    _sum_lanes(w.lane_in_omega, w.in_omega)
    return 0


@helper
def _whiten(w: MarginalInformation, b: Rows, out: Rows) -> None:
    """out = inv(C) L' b, where H = C C'. The product of two such vectors is a' W b.

    Going through W itself would lose every digit of M - M W M where the data all but fixes an effect, as in FREM.
    """
    q = len(w.row)
    factor = w.own.factor
    transform(w.omega.transposed, b, q, w.row)
    for r in range(q):
        out[r] = (w.row[r] - dot(factor[r], out, r)) / factor[r, r]


@helper
def _add_runs(w: MarginalInformation) -> None:
    """Add 2 M_theta,theta, with the subjects' weights, to ``lane_information``; and fill ``cross``."""
    design = w.design
    own = w.own
    p = len(w.x)
    n = design.n_directions
    clear(w.cross)
    for k in range(most_runs(design, own)):
        take_run(design, own, k)
        for c in range(p):
            w.x[c] = of_runs(own, design.x, p, c)
            row = design.theta_direction[c] * n
            for e in range(c + 1):
                along = of_runs(own, w.run_information, n * n, row + design.theta_direction[e])
                w.lane_information[c, e] += 2.0 * w.weight[0] * w.x[c] * w.x[e] * along
            for r in range(len(own.z)):
                along = of_runs(own, w.run_information, n * n, row + design.eta_direction[r])
                w.cross[c, r] += w.x[c] * own.z[r] * along


@helper
def _add_precisions(w: MarginalInformation) -> None:
    """Fill the subjects' ``precisions``, and add to ``lane_in_omega``."""
    own = w.own
    q = len(w.row)
    whitened = own.product  # the rows of M
    precisions = own.covariance
    gather_gradient(w.design, w.sums, own)
    root_of_weight = math.sqrt(w.weight[0])
    for r in range(q):
        _whiten(w, own.information[r], whitened[r])
        for s in range(r + 1):
            precision = own.information[r, s] - dot(whitened[r], whitened[s], q)
            precisions[r, s] = precisions[s, r] = root_of_weight * precision
            w.lane_in_omega[r, s] += w.weight[0] * (precision - 0.25 * own.gradient[r] * own.gradient[s])
    write_matrices(w.place, precisions, w.precisions)


@helper
def _sum_lanes(lower_triangle: Blocks, out: Floats2) -> None:
    """Fill the leading part of a symmetric matrix with the sum over the lanes."""
    for r in range(len(lower_triangle)):
        for s in range(r + 1):
            total = 0.0
            for lane in range(LANES):
                total += lower_triangle[r, s, lane]
            out[r, s] = out[s, r] = total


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
