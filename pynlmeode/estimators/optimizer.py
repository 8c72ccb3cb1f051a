"""A trust-region method (Nocedal and Wright 2006, chapter 4) for likelihoods with an exact gradient.

Far from the optimum its matrix is the expected information, which is scoring. Nearer, secant updates correct it.
It stops only when the Hessian agrees, so a saddle, such as a variance wrongly at zero, is left again.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

NOISE = 1e-3  # below this, a change in the objective may be the integrator's error, and the gradient is trusted instead
STUCK = "no step lowers the objective, which may have a kink"


class Objective(Protocol):
    def evaluate(self, theta: NDArray) -> tuple[float, NDArray]:
        """The value, which is not finite where the model fails, and the gradient."""

    def accept(self) -> None:
        """The last point evaluated is the new best."""

    def information(self) -> NDArray:
        """A positive approximation to the Hessian at the point just accepted."""

    def hessian(self, theta: NDArray, steps: NDArray) -> NDArray:
        """The Hessian at the best point; ``steps`` suit a finite difference."""


@dataclass(frozen=True)
class Coordinates:
    """theta = scale x, so that 1 is a large step in each x; or scale sinh(x), a logarithm that can pass zero."""

    scale: NDArray
    folded: NDArray
    limits: NDArray

    def __getitem__(self, part: slice | NDArray) -> Coordinates:
        return Coordinates(self.scale[part], self.folded[part], self.limits[:, part])

    @cached_property
    def bounded(self) -> bool:
        return bool(np.isfinite(self.limits).any())

    def x(self, theta: NDArray) -> NDArray:
        return np.where(self.folded, np.arcsinh(theta / self.scale), theta / self.scale)

    def theta(self, x: NDArray) -> NDArray:
        return self.scale * np.where(self.folded, np.sinh(x * self.folded), x)

    def slope(self, theta: NDArray) -> NDArray:
        return np.hypot(self.scale, theta * self.folded)


class Optimum(NamedTuple):
    theta: NDArray
    value: float
    gradient: NDArray
    hessian: NDArray | None  # at, or a negligible step from, theta
    converged: bool
    iterations: int
    cause: str = ""


def trust_step(matrix: NDArray, gradient: NDArray, radius: float) -> NDArray:
    """The step that minimises the quadratic model within the radius."""
    values, vectors = np.linalg.eigh(matrix)
    along = vectors.T @ gradient
    floor = 1e-12 * max(values[-1], 1e-30)
    shift = max(floor - values[0], 0.0)
    step = -along / (values + shift + floor)
    for _ in range(50):
        length = math.sqrt(step @ step)
        if length <= 1.05 * radius:
            break
        shift += (length / radius - 1) * length**2 / np.sum(step**2 / (values + shift + floor))
        step = -along / (values + shift + floor)
    if values[0] < 0 and length < 0.9 * radius:  # at a saddle, the gradient does not show the way down
        step[0] -= np.copysign(np.sqrt(radius**2 - length**2), along[0])
    return vectors @ step


def _bounded_step(matrix: NDArray, gradient: NDArray, radius: float, low: NDArray, high: NDArray) -> NDArray:
    """The same, for a step that must lie between ``low`` and ``high``: coordinates are pinned as they reach a bound."""
    free = ~(((low >= 0) & (gradient > 0)) | ((high <= 0) & (gradient < 0)))
    step = np.zeros(len(gradient))
    while free.any():
        wanted = step.copy()
        wanted[free] = trust_step(matrix[np.ix_(free, free)], (gradient + matrix @ (step * ~free))[free], radius)
        beyond = np.flatnonzero(free & (wanted != step) & ((wanted < low) | (wanted > high)))
        if not len(beyond):
            return wanted
        room = (np.clip(wanted, low, high) - step)[beyond] / (wanted - step)[beyond]
        blocked = beyond[np.argmin(room)]
        step += np.clip(room.min(), 0, 1) * (wanted - step)
        free[blocked] = False
    return step


def _secant_update(matrix: NDArray, step: NDArray, change: NDArray) -> NDArray:
    """BFGS, with Powell's damping to keep the matrix positive."""
    expected = matrix @ step
    modelled, seen = step @ expected, step @ change
    if not modelled > 0:
        return matrix
    if seen < 0.2 * modelled:
        change = expected + 0.8 * modelled / (modelled - seen) * (change - expected)
    return matrix + change[:, None] * (change / (step @ change)) - expected[:, None] * (expected / modelled)


def minimize(
    objective: Objective,
    theta: NDArray,
    coordinates: Coordinates,
    *,
    tolerance: float,
    enough: float | None,
    max_iter: int,
    far: float = 3.0,
    noise: float = NOISE,
    first: tuple[float, NDArray] | None = None,
    report: Callable[[float], None] | None = None,
    review: Callable[[NDArray], tuple[float, NDArray] | None] | None = None,
) -> Optimum:
    """Go on until a step would gain less than ``tolerance``, and by the Hessian less than ``enough`` if that is given.

    The information is renewed after each step that gains more than ``far``. ``first`` is the objective at ``theta``,
    if it was the last point evaluated. ``review`` may find a lower value at a point before its Hessian is paid for.
    """
    value, gradient = first or objective.evaluate(theta)
    if not (np.isfinite(value) and np.isfinite(gradient).all()):
        return Optimum(theta, np.inf, gradient, None, False, 0, "the objective is not finite at the start")
    objective.accept()
    if not len(theta):
        return Optimum(theta, value, gradient, np.zeros((0, 0)), True, 0)
    x, slope = coordinates.x(theta), coordinates.slope(theta)
    bounded = coordinates.bounded
    low, high = coordinates.x(coordinates.limits) if bounded else coordinates.limits
    matrix = objective.information() * slope * slope[:, None]
    radius, iterations, checks, since_renewal = 1.0, 0, 0, 0
    hessian = None
    while True:
        g = gradient * slope
        if not np.isfinite(matrix).all():
            return Optimum(theta, value, gradient, None, False, iterations, "the model fails close to the estimates")
        step = _bounded_step(matrix, g, radius, low - x, high - x) if bounded else trust_step(matrix, g, radius)
        gain = -step @ (g + 0.5 * matrix @ step)
        settled = bool(gain < tolerance if enough is None else gain < enough and hessian is not None and radius >= 0.3)
        if settled and radius < 0.3:  # rejected steps may have shrunk the radius until none promises anything
            wide = _bounded_step(matrix, g, 0.3, low - x, high - x)
            if -wide @ (g + 0.5 * matrix @ wide) > 100 * tolerance:
                return Optimum(theta, value, gradient, None, False, iterations, STUCK)
        if settled and gain < tolerance:
            return Optimum(theta, value, gradient, hessian, True, iterations)
        if not gain >= tolerance or iterations >= max_iter:
            if hessian is not None or checks >= 8 or iterations >= max_iter:
                cause = f"it reached max_iter = {max_iter}" if iterations >= max_iter else STUCK
                return Optimum(theta, value, gradient, hessian, settled, iterations, "" if settled else cause)
            if review and (lower := review(theta)):
                objective.accept()
                value, gradient = lower
                continue
            steps = np.minimum(0.05 / np.sqrt(np.abs(np.diag(matrix)) + 1e-300), 0.01) * slope
            hessian, radius, checks = objective.hessian(theta, steps), 0.3, checks + 1
            matrix = hessian * np.outer(slope, slope) + np.diag(gradient * theta * coordinates.folded)
            continue

        trial = np.clip(coordinates.theta(x + step), *coordinates.limits) if bounded else coordinates.theta(x + step)
        new_value, new_gradient = objective.evaluate(trial)
        new_slope, gained = coordinates.slope(trial), value - new_value
        usable = math.isfinite(new_value + new_gradient @ new_slope)
        if usable and max(abs(gained), gain) < noise:
            gained = -0.5 * step @ (g + new_gradient * new_slope)
        length, ratio = math.sqrt(step @ step), gained / gain if usable else -np.inf
        if ratio > 1e-4:
            objective.accept()
            x, theta, value, gradient, slope = x + step, trial, new_value, new_gradient, new_slope
            iterations, since_renewal = iterations + 1, since_renewal + 1
            if report:
                report(value)
        if settled:  # that was the last, polishing step
            return Optimum(theta, value, gradient, hessian, True, iterations)
        if ratio > 1e-4 and (gained > far or since_renewal > 20 + 3 * len(x)):
            matrix, since_renewal = objective.information() * np.outer(slope, slope), 0
        elif ratio > -1 or (usable and gain < far and -gained < 10 * far):
            matrix = _secant_update(matrix, step, new_gradient * new_slope - g)
        if ratio > 1e-4:
            hessian = None
        if ratio < 0.1:
            radius = length * (0.5 if ratio > -1 else 0.25)
        elif ratio > 0.5:
            radius = max(radius, 2.5 * length)
