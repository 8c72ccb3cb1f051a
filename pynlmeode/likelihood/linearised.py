"""Kernels for the model linearised in eta at each subject's mode.

There the precision of u given the data is H = I + L' M L, with M the data's information on eta, and the conditional
covariance of eta is W = L inv(H) L'.
"""

from __future__ import annotations

import numpy as np

from pynlmeode.backend.algebra import cholesky, clear, invert, sandwich
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Struct
from pynlmeode.likelihood.subject import OmegaRoot, RunSums, SubjectDerivatives, gather, subject_derivatives


class Conditioning(Struct):
    """Memory for finding one subject's W. Each kernel has its own."""

    design: Design
    omega: OmegaRoot
    sums: RunSums
    own: SubjectDerivatives
    inverse_h: Floats2  # (q, q)
    covariance: Floats2  # (q, q): W


def conditioning(design: Design, omega: OmegaRoot, sums: RunSums) -> Conditioning:
    """New memory for these subjects."""
    q = len(omega.root)
    return Conditioning(
        design=design,
        omega=omega,
        sums=sums,
        own=subject_derivatives(q),
        inverse_h=np.zeros((q, q)),
        covariance=np.zeros((q, q)),
    )


@helper
def condition(w: Conditioning, subject: int) -> float:
    """Fill ``own``, ``inverse_h`` and ``covariance`` for this subject, and give log|H|."""
    own = w.own
    q = len(w.omega.root)
    gather(w.design, w.sums, subject, own)
    sandwich(w.omega.transposed, own.information, q, 1.0, own.product, own.factor)
    log_determinant = cholesky(own.factor, q)
    invert(own.factor, q, w.inverse_h)
    sandwich(w.omega.root, w.inverse_h, q, 0.0, own.product, w.covariance)
    return log_determinant


class Determinants(Struct):
    """One thread's memory for ``log_determinants``."""

    conditioning: Conditioning
    subjects: Ints
    runs: Ints  # their runs, on return
    log_determinant: Floats  # (subjects)
    inverse_h: Floats3  # (subjects, q, q)
    weights: Floats3  # (runs, random directions, random directions): W along each run's directions


@Kernel
def log_determinants(w: Determinants, count: int) -> int:
    """Fill the results for the first ``count`` of ``subjects``. List their runs, and give their number."""
    design = w.conditioning.design
    direction = design.eta_direction
    q = len(direction)
    n_runs = 0
    for i in range(count):
        subject = w.subjects[i]
        w.log_determinant[subject] = condition(w.conditioning, subject)
        for r in range(q):
            for s in range(q):
                w.inverse_h[subject, r, s] = w.conditioning.inverse_h[r, s]
        for run in range(design.first_run[subject], design.first_run[subject + 1]):
            z = design.z[run]
            weights = w.weights[run]
            clear(weights)
            for r in range(q):
                if z[r] != 0.0:
                    for s in range(q):
                        weights[direction[r], direction[s]] += z[r] * z[s] * w.conditioning.covariance[r, s]
            w.runs[n_runs] = run
            n_runs += 1
    return n_runs
