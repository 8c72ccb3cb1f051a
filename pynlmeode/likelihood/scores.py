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
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Ints2, Struct
from pynlmeode.likelihood.newton import SearchState
from pynlmeode.likelihood.subject import (
    OmegaRoot,
    RunSums,
    SubjectDerivatives,
    factor_hessian,
    gather,
    subject_derivatives,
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
    own: SubjectDerivatives
    root_times_in_h: Floats2  # (q, q): L dG/dH
    in_root: Floats2  # (q, q): dG/dL = 2 M L dG/dH, with the mode held
    g_in_eta: Floats  # (q): G's derivative in eta, through M
    g_in_u: Floats  # (q): the same in u
    v: Floats  # (q): v - s
    root_times_v: Floats  # (q): L (v - s)
    f_along_directions: Floats  # (directions): dF along the directions of one run
    f_in_eta: Floats  # (q): the same, summed over runs and carried to eta
    slope_entries: Ints2  # (any, 3): the parameter, row and column of each derivative of L that is not zero


def for_one_thread(shared: Scoring) -> Scoring:
    """The same memory, with a thread's own working arrays."""
    n, q = shared.in_mode.shape
    return shared.replace(
        subjects=np.zeros(n, np.int64),
        own=subject_derivatives(q),
        root_times_in_h=np.zeros((q, q)),
        in_root=np.zeros((q, q)),
        g_in_eta=np.zeros(q),
        v=np.zeros(q),
        g_in_u=np.zeros(q),
        root_times_v=np.zeros(q),
        f_along_directions=np.zeros(shared.design.n_directions),
        f_in_eta=np.zeros(q),
        slope_entries=np.empty((shared.omega.slopes.size, 3), np.int64),
    )


@Kernel
def subject_scores(w: Scoring, count: int) -> int:
    """Fill ``scores`` and ``last_step_gain`` for the first ``count`` of ``subjects``."""
    n_entries = _list_slope_entries(w)
    for i in range(count):
        subject = w.subjects[i]
        gather(w.design, w.sums, subject, w.own)
        _differentiate_in_root(w, subject, n_entries)  # before the next line, which may change own.hessian
        _solve_for_v(w, subject)
        _score_coefficients(w, subject)
        _score_omega(w, subject, n_entries)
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
def _differentiate_in_root(w: Scoring, subject: int, n_entries: int) -> None:
    """Fill ``in_root`` where L has a derivative."""
    q = len(w.omega.root)
    multiply(w.omega.root, w.in_h[subject], q, q, w.root_times_in_h)
    matrix = w.own.hessian if w.exact_hessian else w.own.information
    for entry in range(n_entries):
        r, s = w.slope_entries[entry, 1], w.slope_entries[entry, 2]
        total = 0.0
        for k in range(q):
            total += matrix[r, k] * w.root_times_in_h[k, s]
        w.in_root[r, s] = total if w.exact_hessian else 2.0 * total


@helper
def _solve_for_v(w: Scoring, subject: int) -> None:
    """Fill ``v``, ``root_times_v`` and ``last_step_gain``, by the formulas at the top of this file."""
    design = w.design
    q = len(w.omega.root)
    step = w.modes.step[subject]
    for r in range(q):
        w.g_in_eta[r] = 0.0
        for run in range(design.first_run[subject], design.first_run[subject + 1]):
            w.g_in_eta[r] += design.z[run, r] * w.along_directions[run, design.eta_direction[r]]
    transform(w.omega.transposed, w.g_in_eta, q, w.g_in_u)

    w.last_step_gain[subject] = dot(w.g_in_u, step, q)
    if dot(step, step, q) > 0.0:
        w.last_step_gain[subject] += 0.5 * w.modes.slope[subject]

    for r in range(q):
        w.v[r] = w.g_in_u[r] + w.in_mode[subject, r]
    factor_hessian(w.omega, w.own, 1.0)
    solve(w.own.factor, q, w.v)
    for r in range(q):
        w.v[r] -= step[r]
    transform(w.omega.root, w.v, q, w.root_times_v)


@helper
def _score_coefficients(w: Scoring, subject: int) -> None:
    """The scores of the coefficients and residual parameters. It also fills ``f_in_eta``."""
    design = w.design
    q = len(w.omega.root)
    score = w.scores[subject]
    along = w.f_along_directions
    for c in range(len(design.theta_direction)):
        score[c] = 0.0
    for r in range(q):
        w.f_in_eta[r] = 0.0
    for run in range(design.first_run[subject], design.first_run[subject + 1]):
        z = design.z[run]
        for d in range(len(along)):
            along[d] = w.has_l * w.sums.gradient[run, d] + w.along_directions[run, d]
        for r in range(q):
            if z[r] != 0.0:
                for d in range(len(along)):
                    along[d] -= z[r] * w.root_times_v[r] * w.sums.hessian[run, design.eta_direction[r], d]
        for c in range(len(design.theta_direction)):
            score[c] += design.x[run, c] * along[design.theta_direction[c]]
        for r in range(q):
            w.f_in_eta[r] += z[r] * along[design.eta_direction[r]]


@helper
def _score_omega(w: Scoring, subject: int, n_entries: int) -> None:
    """The scores of Omega's parameters. L acts through eta = L u, through H, and through l_u = L' D_eta + 2 u."""
    slopes = w.omega.slopes
    score = w.scores[subject]
    first = len(w.design.theta_direction)
    for k in range(len(slopes)):
        score[first + k] = 0.0
    for entry in range(n_entries):
        k, r, s = w.slope_entries[entry, 0], w.slope_entries[entry, 1], w.slope_entries[entry, 2]
        in_root = w.f_in_eta[r] * w.modes.u[subject, s] + w.in_root[r, s] - w.own.gradient[r] * w.v[s]
        score[first + k] += in_root * slopes[k, r, s]
