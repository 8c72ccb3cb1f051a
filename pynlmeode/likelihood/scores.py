"""The gradient of a subject's objective F in theta (Almquist, Leander and Jirstrand 2015).

Each approximation has the form F = l(u) + G, at the mode u. For FOCE and Laplace, G is log|H| with H = I + L' M L,
where M is half the deviance's Hessian in eta, or half its expectation. The mode moves with theta, by
-inv(l_uu) l_u,theta. Since l_u is 0 there, that acts only through G, and one solve serves all the parameters:

    v = inv(l_uu) G_u
    dF / dtheta = l_theta + G_theta - v' l_u,theta

The search for the mode leaves a last, small Newton step s untaken. To first order, taking it would add s' l_u,theta to
the gradient, so v - s is used in place of v; and it would add G_u' s + l_u' s / 2 to F, which is ``last_step_gain``.
"""

from __future__ import annotations

import numpy as np

from pynlmeode.backend.algebra import dot, multiply, solve, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES, some, spread, where
from pynlmeode.backend.native.structs import (
    Blocks,
    Floats,
    Floats2,
    Floats3,
    Ints,
    Ints2,
    Rows,
    Struct,
    read_lanes,
    rows,
    write_lanes,
)
from pynlmeode.likelihood.newton import SearchState
from pynlmeode.likelihood.subject import (
    OmegaRoot,
    RunSums,
    SubjectLanes,
    acts,
    factor_hessian,
    gather_hessian,
    gather_information,
    most_runs,
    of_runs,
    read_matrices,
    read_vectors,
    take_run,
    take_subjects,
    write_vectors,
)


class Scoring(Struct):
    """Memory for ``subject_scores``. ``for_one_thread`` adds the fields from ``subjects`` on."""

    design: Design
    omega: OmegaRoot
    sums: RunSums
    modes: SearchState
    exact_hessian: int  # whether M is half the Hessian, and not half its expectation
    has_l: int  # whether F has the term l(u); quadrature has its own sum instead

    # The derivatives of G.
    in_h: Floats3  # (subjects, q, q): in H, which for log|H| is inv(H)
    along_directions: Floats2  # (runs, directions): through M
    in_mode: Floats2  # (subjects, q): in u, through quadrature's nodes; quadrature does not use last_step_gain

    # Results.
    scores: Floats2  # (subjects, parameters)
    last_step_gain: Floats  # (subjects): the change in F over the Newton step that the search left untaken

    subjects: Ints
    slope_entries: Ints2  # (any, 3): the parameter, row and column of each derivative of L that is not zero

    # For the subjects in the lanes.
    own: SubjectLanes
    in_root: Blocks  # (q, q): dG/dL = 2 M L dG/dH, with the mode held
    u: Rows  # (q), as are the next six: the mode
    step: Rows  # s
    g_in_eta: Rows  # G's derivative in eta, through M
    g_in_u: Rows  # the same in u
    v: Rows  # v - s
    root_times_v: Rows  # L (v - s)
    f_in_eta: Rows  # dF in eta, summed over runs
    f_along_directions: Rows  # (directions): dF along the directions of one run
    score: Rows  # (parameters)


def for_one_thread(shared: Scoring, own: SubjectLanes) -> Scoring:
    """The same memory, with a thread's own working arrays."""
    n, q = shared.in_mode.shape
    u, step, g_in_eta, g_in_u, v, root_times_v, f_in_eta = rows(7, q)
    return shared.replace(
        subjects=np.zeros(n, np.int64),
        slope_entries=np.empty((shared.omega.slopes.size, 3), np.int64),
        own=own,
        in_root=rows(q, q),
        u=u,
        step=step,
        g_in_eta=g_in_eta,
        g_in_u=g_in_u,
        v=v,
        root_times_v=root_times_v,
        f_in_eta=f_in_eta,
        f_along_directions=rows(shared.design.n_directions),
        score=rows(shared.scores.shape[1]),
    )


@Kernel
def subject_scores(w: Scoring, count: int) -> int:
    """Fill ``scores`` and ``last_step_gain`` for the first ``count`` of ``subjects``."""
    n_entries = _list_slope_entries(w)
    for first in range(0, count, LANES):
        take_subjects(w.own, w.subjects, first, count)
        gather_hessian(w.design, w.sums, w.own)
        _differentiate_in_root(w, n_entries)  # before the next line, which may change own.hessian
        _solve_for_v(w)
        for k in range(len(w.score)):
            w.score[k] = 0.0
        _score_coefficients(w)
        _score_omega(w, n_entries)
        write_vectors(w.own, w.score, w.scores)
    return 0


@helper
def _list_slope_entries(w: Scoring) -> int:
    """Fill ``slope_entries``, and give their number."""
    slopes = w.omega.slopes
    q = len(w.omega.root)
    count = 0
    for k in range(len(slopes)):
        for r in range(q):
            for s in range(q):
                if slopes[k, r, s] != 0.0:
                    w.slope_entries[count, 0] = k
                    w.slope_entries[count, 1] = r
                    w.slope_entries[count, 2] = s
                    count += 1
    return count


@helper
def _differentiate_in_root(w: Scoring, n_entries: int) -> None:
    """Fill ``in_root`` where L has a derivative."""
    own = w.own
    q = len(w.omega.root)
    read_matrices(own, w.in_h, own.inverse_h)
    multiply(w.omega.root, own.inverse_h, q, q, own.product)
    if not w.exact_hessian:
        gather_information(w.design, w.sums, own)
    matrix = own.hessian if w.exact_hessian else own.information
    for entry in range(n_entries):
        r, s = w.slope_entries[entry, 1], w.slope_entries[entry, 2]
        total = spread(0.0)
        for k in range(q):
            total += matrix[r, k] * own.product[k, s]
        w.in_root[r, s] = total if w.exact_hessian else 2.0 * total


@helper
def _solve_for_v(w: Scoring) -> None:
    """Fill ``v``, ``root_times_v`` and ``last_step_gain``, by the formulas at the top of this file."""
    design = w.design
    own = w.own
    q = len(w.omega.root)
    for r in range(q):
        w.g_in_eta[r] = 0.0
    for k in range(most_runs(design, own)):
        take_run(design, own, k)
        for r in range(q):
            w.g_in_eta[r] += own.z[r] * of_runs(own, w.along_directions, design.n_directions, design.eta_direction[r])
    transform(w.omega.transposed, w.g_in_eta, q, w.g_in_u)

    read_vectors(own, w.modes.step, w.step)
    slope = where(dot(w.step, w.step, q) > 0.0, read_lanes(w.modes.slope, own.subject, 1, 0), 0.0)
    write_lanes(w.last_step_gain, own.subject, 1, 0, dot(w.g_in_u, w.step, q) + 0.5 * slope)

    read_vectors(own, w.in_mode, w.v)
    for r in range(q):
        w.v[r] += w.g_in_u[r]
    factor_hessian(design, w.omega, w.sums, own, spread(1.0))
    solve(own.factor, q, w.v)
    for r in range(q):
        w.v[r] -= w.step[r]
    transform(w.omega.root, w.v, q, w.root_times_v)


@helper
def _score_coefficients(w: Scoring) -> None:
    """The scores of the coefficients and residual parameters. It also fills ``f_in_eta``."""
    design = w.design
    own = w.own
    p = len(design.theta_direction)
    along = w.f_along_directions
    for r in range(len(w.f_in_eta)):
        w.f_in_eta[r] = 0.0
    for k in range(most_runs(design, own)):
        take_run(design, own, k)
        _differentiate_along_directions(w)
        for c in range(p):
            w.score[c] += of_runs(own, design.x, p, c) * along[design.theta_direction[c]]
        for r in range(len(w.f_in_eta)):
            w.f_in_eta[r] += own.z[r] * along[design.eta_direction[r]]


@helper
def _differentiate_along_directions(w: Scoring) -> None:
    """Fill ``f_along_directions`` for the runs in the lanes."""
    design = w.design
    own = w.own
    along = w.f_along_directions
    n = len(along)
    for d in range(n):
        along[d] = w.has_l * of_runs(own, w.sums.gradient, n, d) + of_runs(own, w.along_directions, n, d)
    for r in range(len(own.z)):
        is_acting = acts(own, r)
        if some(is_acting):
            weight = own.z[r] * w.root_times_v[r]
            for d in range(n):
                cross = read_lanes(w.sums.hessian, own.run, design.n_random * n, design.eta_direction[r] * n + d)
                along[d] -= where(is_acting, weight * cross, 0.0)


@helper
def _score_omega(w: Scoring, n_entries: int) -> None:
    """The scores of Omega's parameters. L acts through eta = L u, through H, and through l_u = L' D_eta + 2 u."""
    first = len(w.design.theta_direction)
    read_vectors(w.own, w.modes.u, w.u)
    for entry in range(n_entries):
        k, r, s = w.slope_entries[entry, 0], w.slope_entries[entry, 1], w.slope_entries[entry, 2]
        in_root = w.f_in_eta[r] * w.u[s] + w.in_root[r, s] - w.own.gradient[r] * w.v[s]
        w.score[first + k] += in_root * w.omega.slopes[k, r, s]
