"""Each subject's conditional axes, and the joint density at points that are laid out along them.

With H = C C' at the mode, the columns of inv(C') are the *axes*: steps of one conditional SD. A point z stands for
u = mode + inv(C') z in every subject.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import factorise, invert, lane_log_determinant, sandwich, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES, spread
from pynlmeode.backend.native.structs import Blocks, Floats, Floats2, Floats3, Ints, Struct
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.subject import (
    OmegaRoot,
    RunSums,
    SubjectLanes,
    gather_hessian,
    read_matrices,
    take_subjects,
    write_matrices,
)

FLATTEST = 0.25  # an eigenvalue of H at which the conditional SD is twice the population's


class Curvature(Struct):
    """Memory for ``find_axes``. All but the first four fields have a first axis of subjects."""

    design: Design
    omega: OmegaRoot
    sums: RunSums
    own: SubjectLanes
    subjects: Ints  # all of them
    precision: Floats3  # H
    is_flat: Ints  # whether H has an eigenvalue below FLATTEST
    factor: Floats3  # C
    axes: Floats3
    inverse: Floats3  # inv(H)
    log_determinant: Floats


@Kernel
def find_axes(w: Curvature, given: int) -> int:
    """Fill in H = l_uu / 2, unless it is ``given``, and all that follows from it. Give the number that are flat."""
    own = w.own
    q = len(w.omega.root)
    precision = own.information
    n_flat = 0
    for first in range(0, len(w.subjects), LANES):
        used = take_subjects(own, w.subjects, first, len(w.subjects))
        if given:
            read_matrices(own, w.precision, precision)
        else:
            gather_hessian(w.design, w.sums, own)
            sandwich(w.omega.transposed, own.hessian, q, 2.0, own.product, precision)
            for r in range(q):
                for s in range(q):
                    precision[r, s] *= 0.5
            write_matrices(own.subject, precision, w.precision)
            _factor_shifted(precision, -FLATTEST, own.factor)
            for lane in range(used):
                w.is_flat[first + lane] = math.isnan(lane_log_determinant(own.factor, lane))
                n_flat += w.is_flat[first + lane]
        _factor_shifted(precision, 0.0, own.factor)
        for lane in range(used):
            w.log_determinant[first + lane] = lane_log_determinant(own.factor, lane)
        invert(own.factor, q, own.inverse_h)
        _invert_transposed(own.factor, own.inverse_h, own.product)
        write_matrices(own.subject, own.factor, w.factor)
        write_matrices(own.subject, own.inverse_h, w.inverse)
        write_matrices(own.subject, own.product, w.axes)
    return n_flat


@helper
def _factor_shifted(matrix: Blocks, shift: float, factor: Blocks) -> None:
    """Cholesky's factor of matrix + shift I, with zeros above the diagonal."""
    q = len(matrix)
    for r in range(q):
        for s in range(q):
            factor[r, s] = matrix[r, s] if s <= r else spread(0.0)
        factor[r, r] += shift
    factorise(factor, q)


@helper
def _invert_transposed(factor: Blocks, inverse_h: Blocks, out: Blocks) -> None:
    """out = inv(C') = inv(H) C."""
    q = len(factor)
    for r in range(q):
        for s in range(q):
            total = spread(0.0)
            for k in range(s, q if r <= s else s):
                total += inverse_h[r, k] * factor[k, s]
            out[r, s] = total


class Points(Struct):
    """Memory for ``place_points``."""

    z: Floats2  # (points, q)
    modes: Floats2  # (subjects, q)
    axes: Floats3
    root: Floats2
    u: Floats2  # (subjects of all copies, q): the result
    eta: Floats2  # and L times it


@Kernel
def place_points(w: Points, first: int) -> int:
    """Give each copy of the subjects one point, from this one on. Give the number of points placed."""
    n = len(w.modes)
    q = len(w.root)
    count = min(len(w.u) // n, len(w.z) - first)
    for point in range(count):
        for subject in range(n):
            u = w.u[point * n + subject]
            transform(w.axes[subject], w.z[first + point], q, u)
            for r in range(q):
                u[r] += w.modes[subject, r]
            transform(w.root, u, q, w.eta[point * n + subject])
    return count


class DensityAtPoints:
    """The joint density, with derivatives up to ``order``, at the points ``z`` round the ``modes`` of another."""

    def __init__(self, centre: JointDensity, modes: NDArray, axes: NDArray, z: NDArray, order: int) -> None:
        self._centre = centre
        self.density = density = centre.for_points(len(z), order)
        u = np.zeros_like(density.eta)
        self.points = Points(z=z, modes=modes, axes=axes, root=centre.omega.root, u=u, eta=density.eta)

    def in_batches(self) -> Iterator[slice]:
        """Evaluate the points, as many at once as the density has copies. Gives those whose sums it then holds."""
        density = self.density
        density.theta[:] = self._centre.theta
        for batch in density.batches(len(self.points.z)):
            density.evaluate_copies(place_points(self.points, batch.start))
            yield batch
