"""Hamiltonian Monte Carlo (Neal 2011), with a leapfrog step that is exact for a normal target.

The potential U is minus the log density, and the force is -dU/dx. The mass matrix C C' approximates the target's
precision. The momentum m is kept in whitened form, so that the energy is U + m'm / 2. A step of size a is

    kick:   m += tan(a / 2) inv(C) force
    drift:  x += sin(a) inv(C') m
    kick:   m += tan(a / 2) inv(C) force, at the new x

For small a this is the usual leapfrog step. If the target is normal with precision C C', it is an exact rotation of
(x, m) by the angle a, so one step of a quarter turn gives an independent draw. For any target it is reversible and
keeps volume, so Metropolis's test on the change in energy makes the move exact.

At temperature T, the target is exp(-U / T). The posterior has T = 1. At T = 0 there is no momentum at the start, and a
proposal is accepted only if it lowers U: a single step of a quarter turn is then a step of Fisher scoring.
"""

from __future__ import annotations

import math

import numpy as np

from pynlmeode.backend.algebra import dot
from pynlmeode.backend.native.jit import helper
from pynlmeode.backend.native.structs import Floats, Floats2, Struct
from pynlmeode.estimators.mcmc.random_numbers import NORMALS_PER_TEST, RandomNumbers, metropolis, normal

QUARTER_TURN = 0.5 * math.pi

# A trajectory's step size is the tuned one over 1 + JITTER z^4, for a standard normal z. That is usually near the tuned
# size, but under half of it one time in thirty, which lets a chain out of a place too narrow for the usual step.
JITTER = 0.05

# A trajectory whose squared momentum exceeds its starting energy by this much has diverged. It is sure to be rejected,
# and the solver is spared its absurd parameters.
DIVERGENCE = 1e12

ROUNDING = 1e-6  # at temperature 0, a rise in U that is smaller than this counts as none


class Trajectories(Struct):
    """Independent trajectories, n of them in d dimensions."""

    random: RandomNumbers
    temperature: float
    momentum: Floats2  # (n, d)
    start_energy: Floats  # (n); NaN once the trajectory has diverged
    step_size: Floats  # (n): after jitter
    acceptance: Floats  # (n): the probability with which the last one was accepted


def new_trajectories(random: RandomNumbers, count: int, dimensions: int) -> Trajectories:
    """Room for so many trajectories, at temperature 1."""
    return Trajectories(
        random=random,
        temperature=1.0,
        momentum=np.zeros((count, dimensions)),
        start_energy=np.zeros(count),
        step_size=np.zeros(count),
        acceptance=np.ones(count),
    )


def normals_needed(count: int, dimensions: int) -> int:
    """The random numbers that so many trajectories use: for the momentum, the jitter and the test."""
    return count * (dimensions + 1 + NORMALS_PER_TEST)


@helper
def whiten(factor: Floats2, force: Floats) -> None:
    """Overwrite ``force`` with inv(C) force, for the mass's ``factor`` C."""
    for j in range(len(force)):
        force[j] = (force[j] - dot(factor[j], force, j)) / factor[j, j]


@helper
def unwhiten(factor: Floats2, step: Floats) -> None:
    """Overwrite ``step`` with inv(C') step."""
    for j in range(len(step) - 1, -1, -1):
        value = step[j]
        for k in range(j + 1, len(step)):
            value -= factor[k, j] * step[k]
        step[j] = value / factor[j, j]


@helper
def begin(paths: Trajectories, i: int, potential: float, step_size: float) -> None:
    """Start trajectory i from a position with this potential: draw its momentum and its step size."""
    momentum = paths.momentum[i]
    for k in range(len(momentum)):
        momentum[k] = math.sqrt(paths.temperature) * normal(paths.random)
    paths.start_energy[i] = potential + 0.5 * dot(momentum, momentum, len(momentum))
    shortening = 1.0 + JITTER * normal(paths.random) ** 4
    paths.step_size[i] = step_size / shortening if paths.temperature > 0.0 else step_size


@helper
def kick(paths: Trajectories, i: int, factor: Floats2, force: Floats, between_steps: bool) -> None:
    """m += tan(a / 2) inv(C) force, for the mass's ``factor`` C. It overwrites ``force`` with inv(C) force.

    Between two steps, the last kick of one and the first kick of the next are made together.
    """
    size = math.tan(0.5 * paths.step_size[i])
    if between_steps:
        size *= 2.0
    momentum = paths.momentum[i]
    whiten(factor, force)
    for j in range(len(momentum)):
        momentum[j] += size * force[j]


@helper
def drift(paths: Trajectories, i: int, factor: Floats2, displacement: Floats) -> None:
    """Set ``displacement`` to sin(a) inv(C') m, or to zero if the trajectory has diverged."""
    momentum = paths.momentum[i]
    d = len(momentum)
    if not dot(momentum, momentum, d) < DIVERGENCE + abs(paths.start_energy[i]):
        paths.start_energy[i] = math.nan
        for j in range(d):
            displacement[j] = 0.0
        return
    size = math.sin(paths.step_size[i])
    for j in range(d):
        displacement[j] = size * momentum[j]
    unwhiten(factor, displacement)


@helper
def accepts(paths: Trajectories, i: int, potential: float) -> bool:
    """Whether trajectory i is accepted, now that it has ended at a position with this potential."""
    if paths.temperature == 0.0:
        is_lower = paths.start_energy[i] - potential > -ROUNDING
        paths.acceptance[i] = is_lower
        return is_lower
    momentum = paths.momentum[i]
    end_energy = potential + 0.5 * dot(momentum, momentum, len(momentum))
    log_ratio = (paths.start_energy[i] - end_energy) / paths.temperature
    paths.acceptance[i] = 0.0 if math.isnan(log_ratio) else math.exp(min(log_ratio, 0.0))
    return metropolis(paths.random, log_ratio)
