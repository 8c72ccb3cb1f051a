"""Predict each subject's mode at a new theta from its derivatives at an earlier one (Almquist and others 2015)."""

from __future__ import annotations

from pynlmeode.backend.algebra import solve, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES, some, spread, where
from pynlmeode.backend.native.structs import Floats, Floats2, Ints, Rows, Struct, read_lanes
from pynlmeode.likelihood.subject import (
    OmegaRoot,
    RunSums,
    SubjectLanes,
    acts,
    factor_hessian,
    gather_hessian,
    most_runs,
    read_vectors,
    take_run,
    take_subjects,
    write_vectors,
)


class WarmStart(Struct):
    """One thread's memory for ``predict_modes``."""

    design: Design
    omega: OmegaRoot  # at the new theta
    earlier_sums: RunSums
    earlier_eta: Floats2  # (subjects, q): where those sums were taken
    earlier_theta: Floats
    theta: Floats
    subjects: Ints
    u: Floats2  # (subjects, q): the result
    own: SubjectLanes
    lane_u: Rows  # (q), as are the next two
    lane_eta: Rows
    right_side: Rows


@Kernel
def predict_modes(w: WarmStart, count: int) -> int:
    """Minimise the earlier quadratic model of D, plus u'u under the new L, for each of the listed subjects.

    With g and A the earlier gradient and Hessian in eta, and g moved by D_eta,theta times the change in theta, that is
    (L' A L + 2 I) u = L' (A earlier_eta - g).
    """
    own = w.own
    q = len(w.omega.root)
    for first in range(0, count, LANES):
        take_subjects(own, w.subjects, first, count)
        gather_hessian(w.design, w.earlier_sums, own)
        _move_gradient(w)
        worked = factor_hessian(w.design, w.omega, w.earlier_sums, own, spread(1.0))
        read_vectors(own, w.earlier_eta, w.lane_eta)
        transform(own.hessian, w.lane_eta, q, w.right_side)
        for r in range(q):
            w.right_side[r] -= own.gradient[r]
        transform(w.omega.transposed, w.right_side, q, w.lane_u)
        solve(own.factor, q, w.lane_u)
        for r in range(q):
            w.lane_u[r] = where(worked, w.lane_u[r], 0.0)
        write_vectors(own, w.lane_u, w.u)
    return 0


@helper
def _move_gradient(w: WarmStart) -> None:
    """Add D_eta,theta times the change in theta to ``own.gradient``."""
    design = w.design
    own = w.own
    hessian = w.earlier_sums.hessian
    p = len(design.theta_direction)
    for k in range(most_runs(design, own)):
        take_run(design, own, k)
        for c in range(p):
            change = w.theta[c] - w.earlier_theta[c]
            if change == 0.0:
                continue
            shift = read_lanes(design.x, own.run, p, c) * change
            for r in range(len(own.gradient)):
                if some(acts(own, r)):
                    place = design.eta_direction[r] * design.n_directions + design.theta_direction[c]
                    cross = read_lanes(hessian, own.run, design.n_random * design.n_directions, place)
                    own.gradient[r] += where(acts(own, r), own.z[r] * cross * shift, 0.0)
