"""Quadrature's sum over the nodes, for each subject, and the derivatives of its logarithm.

Each such derivative is a mean over the nodes, weighted by their terms. Nodes come in batches, so the sums are kept as
multiples of the largest term so far, which neither overflow nor underflow.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import clear, dot, sandwich, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Struct
from pynlmeode.likelihood.axes import DensityAtPoints, Points
from pynlmeode.likelihood.subject import OmegaRoot, RunSums, subject_deviance


class NodeSums(Struct):
    """Memory for ``add_nodes``."""

    design: Design  # of all the copies, as are the next two
    sums: RunSums
    points: Points
    omega: OmegaRoot
    log_weights: Floats  # (nodes)
    largest_terms: Floats  # (nodes): over the subjects, as a share of that subject's largest so far

    # By subject: the logarithm of the largest term; the sum of the terms; and the sums of each term times
    log_largest: Floats
    total: Floats
    in_coefficients: Floats2  # l's derivatives in the coefficients
    in_u: Floats2  # l_u
    in_root: Floats3  # l's derivative in L, which is D_eta u'
    in_axes: Floats3  # l_u z'

    # Results, by subject.
    values: Floats  # -2 log of the sum
    scores: Floats2  # its derivatives in theta, with the nodes held
    in_mode: Floats2  # and in the mode
    in_h: Floats3  # the objective's derivative in H

    log_terms: Floats  # (copies)
    eta_gradient: Floats  # (q), as is the next
    u_gradient: Floats
    whitened: Floats2  # (q, q), as is the next
    product: Floats2


def node_sums(nodes: DensityAtPoints, log_weights: NDArray, omega: OmegaRoot, in_mode: NDArray) -> NodeSums:
    """Memory for these nodes. ``in_mode`` is the array for that result."""
    density = nodes.density
    n, q = in_mode.shape
    log_largest, total, values = np.zeros((3, n))
    in_root, in_axes, in_h = np.zeros((3, n, q, q))
    return NodeSums(
        design=density.design,
        sums=density.sums,
        points=nodes.points,
        omega=omega,
        log_weights=log_weights,
        largest_terms=np.ones(len(log_weights)),
        log_largest=log_largest,
        total=total,
        in_coefficients=np.zeros((n, len(density.design.theta_direction))),
        in_u=np.zeros((n, q)),
        in_root=in_root,
        in_axes=in_axes,
        values=values,
        scores=np.zeros((n, density.theta.shape[-1])),
        in_mode=in_mode,
        in_h=in_h,
        log_terms=np.zeros(density.evaluator.copies),
        eta_gradient=np.zeros(q),
        u_gradient=np.zeros(q),
        whitened=np.zeros((q, q)),
        product=np.zeros((q, q)),
    )


@Kernel
def add_nodes(w: NodeSums, first: int) -> int:
    """Add the batch of nodes that begins with this one. After the last batch, fill in the results."""
    n = len(w.total)
    count = min(len(w.log_terms), len(w.log_weights) - first)
    for k in range(count):
        w.largest_terms[first + k] = 0.0
    for subject in range(n):
        earlier = w.log_largest[subject] if first else -math.inf
        largest = earlier
        for k in range(count):
            u = w.points.u[k * n + subject]
            joint = subject_deviance(w.design, w.sums, k * n + subject) + dot(u, u, len(u))
            # Where the model fails, the density is taken as zero.
            w.log_terms[k] = w.log_weights[first + k] - 0.5 * joint if math.isfinite(joint) else -math.inf
            largest = max(largest, w.log_terms[k])
        w.log_largest[subject] = largest
        _rescale(w, subject, math.exp(earlier - largest) if earlier > -math.inf else 0.0)
        for k in range(count):
            term = math.exp(w.log_terms[k] - largest)
            if term > 0.0:
                w.largest_terms[first + k] = max(w.largest_terms[first + k], term)
                _add_node(w, subject, k * n + subject, w.points.z[first + k], term)
        if first + count == len(w.log_weights):
            _take_means(w, subject)
            _differentiate_in_h(w, subject)
    return 0


@helper
def _rescale(w: NodeSums, subject: int, factor: float) -> None:
    """Multiply the subject's sums by the factor. With 0, they start again even if they were not finite."""
    w.total[subject] = factor * w.total[subject] if factor else 0.0
    _scale(w.in_coefficients[subject], factor)
    _scale(w.in_u[subject], factor)
    for r in range(len(w.omega.root)):
        _scale(w.in_root[subject, r], factor)
        _scale(w.in_axes[subject, r], factor)


@helper
def _scale(sums: Floats, factor: float) -> None:
    for i in range(len(sums)):
        sums[i] = factor * sums[i] if factor else 0.0


@helper
def _add_node(w: NodeSums, subject: int, copy: int, z: Floats, term: float) -> None:
    """Add the node z, at which this ``copy`` of the subject has been evaluated."""
    design = w.design
    q = len(z)
    u = w.points.u[copy]
    in_coefficients = w.in_coefficients[subject]
    w.total[subject] += term
    for r in range(q):
        w.eta_gradient[r] = 0.0
    for run in range(design.first_run[copy], design.first_run[copy + 1]):
        gradient = w.sums.gradient[run]
        for c in range(len(in_coefficients)):
            in_coefficients[c] += term * design.x[run, c] * gradient[design.theta_direction[c]]
        for r in range(q):
            w.eta_gradient[r] += design.z[run, r] * gradient[design.eta_direction[r]]
    transform(w.omega.transposed, w.eta_gradient, q, w.u_gradient)
    for r in range(q):
        in_u = term * (w.u_gradient[r] + 2.0 * u[r])
        w.in_u[subject, r] += in_u
        for s in range(q):
            w.in_root[subject, r, s] += term * w.eta_gradient[r] * u[s]
            w.in_axes[subject, r, s] += in_u * z[s]


@helper
def _take_means(w: NodeSums, subject: int) -> None:
    q = len(w.omega.root)
    total = w.total[subject]
    scores = w.scores[subject]
    n_coefficients = len(w.design.theta_direction)
    w.values[subject] = -2.0 * (w.log_largest[subject] + math.log(total))
    for c in range(n_coefficients):
        scores[c] = w.in_coefficients[subject, c] / total
    for k in range(len(w.omega.slopes)):
        scores[n_coefficients + k] = 0.0
        for r in range(q):
            scores[n_coefficients + k] += dot(w.omega.slopes[k, r], w.in_root[subject, r], q) / total
    for r in range(q):
        w.in_mode[subject, r] = w.in_u[subject, r] / total


@helper
def _differentiate_in_h(w: NodeSums, subject: int) -> None:
    """The nodes turn with C, by dC = C tril(inv(C) dH inv(C')), halved on the diagonal.

    So C' (dF/dH) C is the identity, from log|H|, less half the symmetric matrix with the lower triangle of
    mean(z l_u') inv(C').
    """
    q = len(w.omega.root)
    axes = w.points.axes[subject]
    clear(w.whitened)
    for r in range(q):
        for s in range(r + 1):
            for k in range(q):
                w.whitened[r, s] -= 0.5 * w.in_axes[subject, k, r] * axes[k, s] / w.total[subject]
            w.whitened[s, r] = w.whitened[r, s]
        w.whitened[r, r] += 1.0
    sandwich(axes, w.whitened, q, 0.0, w.product, w.in_h[subject])
