"""The derivative of tr(W H) along each direction, from first derivatives alone.

H is half the deviance's Hessian in u, plus I. If W is the sum of s a a' over some axes a, then tr(W H) is half the sum
of s times the deviance's second derivative along a. Its derivative along a direction is therefore a sum of second
differences of the deviance's gradient. That takes 2 q + 1 solutions with first derivatives, which with many random
effects cost far less than q with second ones.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.axes import Curvature, DensityAtPoints
from pynlmeode.likelihood.joint_density import JointDensity

# In conditional SDs. The truncation error is step^2 / 12 times the next term, and any noise is divided by step^2.
EXACT_STEP = 0.01
INTEGRATED_STEP = 0.04


class GradientDifferences:
    """For the subjects of this density, round the ``modes`` of u. It follows those arrays, and the ``curvature``."""

    def __init__(self, density: JointDensity, modes: NDArray, curvature: Curvature) -> None:
        self._curvature = curvature
        self._subject_of_run = density.subject_of_run
        self._step = EXACT_STEP if density.evaluator.is_exact else INTEGRATED_STEP
        self._axes = np.zeros_like(curvature.axes)
        ahead = self._step * np.eye(density.n_effects)
        points = np.concatenate([ahead, -ahead, np.zeros((1, density.n_effects))])
        self._points = DensityAtPoints(density, modes, self._axes, points, order=1)
        self._gradients = np.zeros((len(points), *density.sums.gradient.shape))

    def of_trace(self, weights: NDArray, irregular: NDArray) -> NDArray:
        """The result by run and direction, for each subject's W. That is inv(H), but for the ``irregular`` subjects."""
        curvature = self._curvature
        self._axes[:] = curvature.axes
        shares = np.ones(self._axes.shape[:2])  # s, by subject and axis
        if len(irregular):
            factor = curvature.factor[irregular]
            in_axes = np.nan_to_num(factor.mT @ weights[irregular] @ factor)
            shares[irregular], rotation = np.linalg.eigh(in_axes)
            self._axes[irregular] = curvature.axes[irregular] @ rotation

        density = self._points.density
        solved = density.sums.gradient.reshape(density.evaluator.copies, *self._gradients.shape[1:])
        for batch in self._points.in_batches():
            self._gradients[batch] = solved[: batch.stop - batch.start]
        ahead, back = np.split(self._gradients[:-1] - self._gradients[-1], 2)
        return np.einsum("ra,ard->rd", shares[self._subject_of_run], ahead + back) * (0.5 / self._step**2)
