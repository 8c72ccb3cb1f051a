"""Kernels for the model linearised in eta at each subject's mode.

There the precision of u given the data is H = I + L' M L, with M the data's information on eta, and the conditional
covariance of eta is W = L inv(H) L'.
"""

from __future__ import annotations

from pynlmeode.backend.algebra import clear, factorise, invert, lane_log_determinant, sandwich
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES, some, where
from pynlmeode.backend.native.structs import Blocks, Floats, Floats3, Ints, Struct
from pynlmeode.likelihood.subject import (
    OmegaRoot,
    RunSums,
    SubjectLanes,
    acts,
    gather_information,
    most_runs,
    take_run,
    take_subjects,
    write_matrices,
)


@helper
def factor_precision(design: Design, omega: OmegaRoot, sums: RunSums, own: SubjectLanes) -> None:
    """Put M in ``own.information``, and Cholesky's factor of H in ``own.factor``."""
    q = len(omega.root)
    gather_information(design, sums, own)
    sandwich(omega.transposed, own.information, q, 1.0, own.product, own.factor)
    factorise(own.factor, q)


class Determinants(Struct):
    """One thread's memory for ``log_determinants``."""

    design: Design
    omega: OmegaRoot
    sums: RunSums
    own: SubjectLanes
    subjects: Ints
    runs: Ints  # their runs, on return
    log_determinant: Floats  # (subjects)
    inverse_h: Floats3  # (subjects, q, q)
    weights: Floats3  # (runs, random directions, random directions): W along each run's directions
    lane_weights: Blocks  # the same, for the runs in the lanes


@Kernel
def log_determinants(w: Determinants, count: int) -> int:
    """Fill the results for the first ``count`` of ``subjects``. List their runs, and give their number."""
    design = w.design
    own = w.own
    q = len(w.omega.root)
    n_runs = 0
    for first in range(0, count, LANES):
        used = take_subjects(own, w.subjects, first, count)
        factor_precision(design, w.omega, w.sums, own)
        invert(own.factor, q, own.inverse_h)
        write_matrices(own.subject, own.inverse_h, w.inverse_h)
        sandwich(w.omega.root, own.inverse_h, q, 0.0, own.product, own.covariance)
        for k in range(most_runs(design, own)):
            take_run(design, own, k)
            _weigh_run(w)
        for lane in range(used):
            subject = own.subject[lane]
            w.log_determinant[subject] = lane_log_determinant(own.factor, lane)
            for run in range(design.first_run[subject], design.first_run[subject + 1]):
                w.runs[n_runs] = run
                n_runs += 1
    return n_runs


@helper
def _weigh_run(w: Determinants) -> None:
    """Fill ``weights`` for the runs in the lanes."""
    own = w.own
    direction = w.design.eta_direction
    clear(w.lane_weights)
    for r in range(len(direction)):
        is_acting = acts(own, r)
        if some(is_acting):
            for s in range(len(direction)):
                weight = own.z[r] * own.z[s] * own.covariance[r, s]
                w.lane_weights[direction[r], direction[s]] += where(is_acting, weight, 0.0)
    write_matrices(own.run, w.lane_weights, w.weights)
