"""From the sums over each run, which are along the directions, to each subject's derivatives in eta and in u.

The random effects are eta = L u, where Omega = L L' and u is standard normal. In u, a singular Omega is harmless.
The kernels take eight subjects at a time, one in each lane. No subject's result depends on its neighbours.
"""

from __future__ import annotations

import math

import numpy as np

from pynlmeode.backend.algebra import clear, factorise, sandwich
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import helper, inline
from pynlmeode.backend.native.lanes import IDLE, LANES, Lanes, Mask, some, spread, where
from pynlmeode.backend.native.structs import (
    Blocks,
    Floats,
    Floats2,
    Floats3,
    Ints,
    Rows,
    Struct,
    read_lanes,
    rows,
    write_lanes,
)

# Where the data's part of the Hessian is vast, rounding alone can make it indefinite. Its diagonal gains this share.
RIDGE = 1e-10


class OmegaRoot(Struct):
    """The square root L of the covariance of a subject's q random effects."""

    root: Floats2  # (q, q)
    transposed: Floats2
    slopes: Floats3  # (Omega's parameters, q, q): the derivatives of L


class RunSums(Struct):
    """The deviance D of each run's observations, and its derivatives along the directions."""

    deviance: Floats  # (runs)
    gradient: Floats2  # (runs, directions)
    hessian: Floats3  # (runs, random directions, directions)
    eta_information: Floats3  # (runs, random directions, random directions): M, half the Hessian's expectation


class SubjectLanes(Struct):
    """The subjects that are in the lanes, with their derivatives of D in eta. Each thread has its own."""

    subject: Ints  # (lanes), or IDLE
    run: Ints  # (lanes): the run of each that is being looked at, or IDLE
    has_run: Rows  # (1): 1 or 0
    z: Rows  # (q): of those runs; 0 where there is none
    gradient: Rows  # (q)
    hessian: Blocks  # (q, q), as are the rest
    information: Blocks
    factor: Blocks  # Cholesky's factor of a matrix in u
    product: Blocks  # the half-way result of L' A L
    inverse_h: Blocks  # see ``linearised``
    covariance: Blocks


def subject_lanes(q: int) -> SubjectLanes:
    """Room for subjects with q random effects."""
    subject, run = np.zeros((2, LANES), np.int64)
    z, gradient = rows(2, q)
    hessian, information, factor, product, inverse_h, covariance = rows(6, q, q)
    return SubjectLanes(
        subject=subject,
        run=run,
        has_run=rows(1),
        z=z,
        gradient=gradient,
        hessian=hessian,
        information=information,
        factor=factor,
        product=product,
        inverse_h=inverse_h,
        covariance=covariance,
    )


@helper
def take_subjects(own: SubjectLanes, subjects: Ints, first: int, count: int) -> int:
    """Fill the lanes from the first ``count`` of ``subjects``, beginning with this one. Give the number in use."""
    for lane in range(LANES):
        own.subject[lane] = subjects[first + lane] if first + lane < count else IDLE
    return min(count - first, LANES)


@helper
def most_runs(design: Design, own: SubjectLanes) -> int:
    """The most runs that a subject in the lanes has."""
    most = 0
    for lane in range(LANES):
        subject = own.subject[lane]
        if subject != IDLE:
            most = max(most, design.first_run[subject + 1] - design.first_run[subject])
    return most


@helper
def take_run(design: Design, own: SubjectLanes, k: int) -> None:
    """Set ``run``, ``has_run`` and ``z`` for each subject's run k."""
    for lane in range(LANES):
        subject = own.subject[lane]
        has_run = subject != IDLE and design.first_run[subject] + k < design.first_run[subject + 1]
        own.run[lane] = design.first_run[subject] + k if has_run else IDLE
        own.has_run[0, lane] = has_run
    for r in range(len(own.z)):
        own.z[r] = of_runs(own, design.z, len(own.z), r)


@inline
def of_runs(own: SubjectLanes, by_run: Floats2, width: int, column: int) -> Lanes:
    """This column of an array that has so many numbers for each run; 0 in a lane that has no run."""
    return where(own.has_run[0] > 0.0, read_lanes(by_run, own.run, width, column), 0.0)


@inline
def acts(own: SubjectLanes, r: int) -> Mask:
    """The lanes in whose run the random effect r acts."""
    return abs(own.z[r]) > 0.0


@helper
def read_vectors(own: SubjectLanes, by_subject: Floats2, out: Rows) -> None:
    """Copy the subjects' rows to their lanes."""
    for r in range(len(out)):
        out[r] = read_lanes(by_subject, own.subject, len(out), r)


@helper
def write_vectors(own: SubjectLanes, vectors: Rows, by_subject: Floats2) -> None:
    """Copy the lanes to their subjects' rows."""
    for r in range(len(vectors)):
        write_lanes(by_subject, own.subject, len(vectors), r, vectors[r])


@helper
def read_matrices(own: SubjectLanes, by_subject: Floats3, out: Blocks) -> None:
    """Copy the subjects' square matrices to their lanes."""
    n = len(out)
    for r in range(n):
        for s in range(n):
            out[r, s] = read_lanes(by_subject, own.subject, n * n, r * n + s)


@helper
def write_matrices(places: Ints, matrices: Blocks, out: Floats3) -> None:
    """Copy each lane's square matrix to its place along the first axis of ``out``."""
    n = len(matrices)
    for r in range(n):
        for s in range(n):
            write_lanes(out, places, n * n, r * n + s, matrices[r, s])


@helper
def subject_deviance(design: Design, sums: RunSums, subject: int) -> float:
    """The sum of D over the subject's runs."""
    total = 0.0
    for run in range(design.first_run[subject], design.first_run[subject + 1]):
        total += sums.deviance[run]
    return total


@helper
def gather_gradient(design: Design, sums: RunSums, own: SubjectLanes) -> None:
    """Fill ``own.gradient``: the sum over each subject's runs, carried from the directions to eta by their z."""
    for r in range(len(own.gradient)):
        own.gradient[r] = 0.0
    for k in range(most_runs(design, own)):
        take_run(design, own, k)
        for r in range(len(own.gradient)):
            along = read_lanes(sums.gradient, own.run, len(sums.gradient[0]), design.eta_direction[r])
            own.gradient[r] += where(acts(own, r), own.z[r] * along, 0.0)


@helper
def gather_hessian(design: Design, sums: RunSums, own: SubjectLanes) -> None:
    """The same for ``own.gradient`` and ``own.hessian``."""
    gather_gradient(design, sums, own)
    _gather_matrix(design, own, sums.hessian, own.hessian)


@helper
def gather_information(design: Design, sums: RunSums, own: SubjectLanes) -> None:
    """The same for ``own.information``."""
    _gather_matrix(design, own, sums.eta_information, own.information)


@helper
def _gather_matrix(design: Design, own: SubjectLanes, by_run: Floats3, total: Blocks) -> None:
    """``by_run`` has a row for each random direction, and is symmetric in those."""
    direction = design.eta_direction
    clear(total)
    for k in range(most_runs(design, own)):
        take_run(design, own, k)
        for r in range(len(total)):
            is_acting = acts(own, r)
            if some(is_acting):
                columns = len(by_run[0, 0])
                for s in range(r + 1):
                    along = read_lanes(by_run, own.run, len(by_run[0]) * columns, direction[r] * columns + direction[s])
                    total[r, s] += where(is_acting, own.z[r] * own.z[s] * along, 0.0)
    for r in range(len(total)):
        for s in range(r):
            total[s, r] = total[r, s]


@helper
def is_factored(factor: Blocks) -> Mask:
    """The lanes in which ``factorise`` found a positive definite matrix."""
    result = spread(1.0) > 0.0
    for r in range(len(factor)):
        result = result & (factor[r, r] > 0.0) & (factor[r, r] < math.inf)
    return result


@helper
def factor_hessian(design: Design, omega: OmegaRoot, sums: RunSums, own: SubjectLanes, share: Lanes) -> Mask:
    """After ``gather_hessian``: factor l_uu = L' D_eta,eta L + 2 I into ``own.factor``, and say where that worked.

    While it is not positive definite, ``own.hessian`` is moved towards its expectation: first by this ``share`` of the
    way, and then by twice as much each time.
    """
    q = len(omega.root)
    has_information = False
    while True:
        sandwich(omega.transposed, own.hessian, q, 2.0, own.product, own.factor)
        factorise(own.factor, q)
        worked = is_factored(own.factor)
        is_moved = ~worked & (share <= 1.0)
        if not some(is_moved):
            return worked
        if not has_information:
            gather_information(design, sums, own)
            has_information = True
        for r in range(q):
            for s in range(q):
                moved = own.hessian[r, s] + share * (2.0 * own.information[r, s] - own.hessian[r, s])
                own.hessian[r, s] = where(is_moved, moved * (1.0 + RIDGE * (r == s)), own.hessian[r, s])
        share = 2.0 * share
