"""The quadratic model g's + s'B s / 2 of an objective: its minimum within a radius, and the BFGS update of B.

The numbers of algorithms and equations are those of Nocedal and Wright (2006).
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import cholesky, dot, solve, transform
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats2, Struct

LEAST_CURVATURE = 1e-12  # as a share of B's largest; keeps the step finite along a flat direction
TINY_CURVATURE = 1e-30  # stands for that largest one if none is positive
ON_EDGE = (0.9, 1.05)  # a step whose length is within these multiples of the radius counts as on the region's edge
MAX_SHIFTS = 50  # Newton iterations for the shift of B's eigenvalues; a few are the rule
# Powell's damping: an update takes the curvature along the step as at least this share of B's. If it is skipped
# instead, a fit with a singular covariance can take a third more evaluations.
LEAST_SEEN_CURVATURE = 0.2


class QuadraticModel(Struct):
    """Set ``matrix`` and ``gradient`` in place. The other arrays belong to the kernels."""

    matrix: Floats2  # B
    gradient: Floats  # g
    radius: Floats  # (1,)
    step: Floats  # s
    change: Floats  # y, the gradient's change over the step
    factor: Floats2  # Cholesky's, of B + shift I
    product: Floats  # of a matrix and the step


def quadratic_model(matrix: NDArray, gradient: NDArray) -> QuadraticModel:
    """A model that has these arrays themselves, not copies."""
    n = len(gradient)
    return QuadraticModel(
        matrix=matrix,
        gradient=gradient,
        radius=np.zeros(1),
        step=np.zeros(n),
        change=np.zeros(n),
        factor=np.zeros((n, n)),
        product=np.zeros(n),
    )


def trust_step(model: QuadraticModel, radius: float) -> NDArray:
    """The s that minimises the model with |s| <= radius."""
    model.radius[0] = radius
    if shifted_newton_step(model, True):
        return model.step.copy()

    # B is not positive. In its eigenvectors, a first shift makes it so, however large that is, with no rounding error.
    eigenvalues, eigenvectors = np.linalg.eigh(model.matrix)
    least = LEAST_CURVATURE * max(eigenvalues[-1], TINY_CURVATURE)
    curvatures = eigenvalues + max(least - eigenvalues[0], 0.0) + least
    diagonal = quadratic_model(np.diag(curvatures), eigenvectors.T @ model.gradient)
    diagonal.radius[0] = radius
    shifted_newton_step(diagonal, False)
    step = diagonal.step
    length = math.sqrt(step @ step)
    if eigenvalues[0] < 0 and length < ON_EDGE[0] * radius:
        # The "hard case": at a saddle the gradient does not show the way down, but the first eigenvector does.
        step[0] -= math.copysign(math.sqrt(radius**2 - length**2), diagonal.gradient[0])
    return eigenvectors @ step


@Kernel
def shifted_newton_step(model: QuadraticModel, with_floor: int) -> int:
    """s = -inv(B + shift I) g, for the least shift that makes it short enough. Says whether B is positive.

    The shift is found by Newton's method on 1 / |s| (algorithm 4.3). ``with_floor``, it is at least LEAST_CURVATURE.
    """
    step = model.step
    radius = model.radius[0]
    n = len(step)
    largest = TINY_CURVATURE
    for i in range(n):
        largest = max(largest, model.matrix[i, i])
    shift = with_floor * LEAST_CURVATURE * largest
    for _ in range(MAX_SHIFTS):
        if not _factor_shifted(model, shift):
            return False
        for i in range(n):
            step[i] = -model.gradient[i]
        solve(model.factor, n, step)
        length = math.sqrt(dot(step, step, n))
        if not length > ON_EDGE[1] * radius:
            break
        for i in range(n):
            model.product[i] = step[i]
        solve(model.factor, n, model.product)
        shift += (length / radius - 1) * (length * length / dot(step, model.product, n))
    return True


@helper
def _factor_shifted(model: QuadraticModel, shift: float) -> bool:
    n = len(model.step)
    for i in range(n):
        for j in range(i + 1):
            model.factor[i, j] = model.matrix[i, j]
        model.factor[i, i] += shift
    return not math.isnan(cholesky(model.factor, n))


def bounded_step(matrix: NDArray, gradient: NDArray, radius: float, low: NDArray, high: NDArray) -> NDArray:
    """``trust_step`` for a step that must lie between ``low`` and ``high``.

    It goes towards the unbounded step until a coordinate meets its bound, pins that one, and solves for the rest.
    """
    pressed_down = (low >= 0) & (gradient > 0)
    pressed_up = (high <= 0) & (gradient < 0)
    free = ~(pressed_down | pressed_up)
    step = np.zeros(len(gradient))
    while free.any():
        gradient_given_pinned = gradient + matrix @ np.where(free, 0.0, step)
        wanted = step.copy()
        wanted[free] = trust_step(quadratic_model(matrix[free][:, free], gradient_given_pinned[free]), radius)
        outside = (wanted < low) | (wanted > high)
        blocked = np.flatnonzero(free & outside & (wanted != step))
        if not len(blocked):
            return wanted
        shares_of_way = (np.clip(wanted, low, high) - step)[blocked] / (wanted - step)[blocked]
        step += np.clip(shares_of_way.min(), 0, 1) * (wanted - step)
        free[blocked[np.argmin(shares_of_way)]] = False
    return step


@Kernel
def bfgs_update(model: QuadraticModel, unused: int) -> int:
    """B becomes B + y y' / (y's) - B s s'B / (s'B s), for the ``step`` s and the ``change`` y (equation 6.19).

    Where y's is small or negative, y is moved towards B s, which keeps B positive (procedure 18.2).
    """
    step = model.step
    change = model.change
    expected = model.product
    n = len(step)
    transform(model.matrix, step, n, expected)
    modelled_curvature = dot(step, expected, n)
    seen_curvature = dot(step, change, n)
    if not modelled_curvature > 0:
        return 0
    if seen_curvature < LEAST_SEEN_CURVATURE * modelled_curvature:
        share = (1 - LEAST_SEEN_CURVATURE) * modelled_curvature / (modelled_curvature - seen_curvature)
        for i in range(n):
            change[i] = expected[i] + share * (change[i] - expected[i])
        seen_curvature = dot(step, change, n)
    for i in range(n):
        seen = change[i] / seen_curvature
        modelled = expected[i] / modelled_curvature
        for j in range(n):
            model.matrix[i, j] += seen * change[j] - modelled * expected[j]
    return 0
