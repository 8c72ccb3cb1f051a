"""Laplace's approximation: F = l + log|H| at each subject's mode, with the exact Hessian H = l_uu / 2.

A subject's objective F depends on H through log|H|, and under quadrature through the nodes too. Its gradient needs:

1. dF/dH, which for log|H| alone is inv(H).
2. The derivative of tr(dF/dH H) along each direction, with dF/dH held. That takes the deviance's third derivatives,
   which are differences of its exact second ones; or of its first ones, where that is much cheaper
   (``gradient_differences.py``).

``scores.py`` turns these two into the gradient in theta.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import multiply
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel
from pynlmeode.backend.native.structs import Floats2, Floats3, Struct
from pynlmeode.likelihood.axes import FLATTEST, Curvature, DensityAtPoints, find_axes
from pynlmeode.likelihood.evaluator import COSTLY, Evaluator
from pynlmeode.likelihood.gradient_differences import GradientDifferences
from pynlmeode.likelihood.information import without_jumps
from pynlmeode.likelihood.joint_density import ExpandedDensity, JointDensity
from pynlmeode.likelihood.marginal import Evaluation, MarginalLikelihood
from pynlmeode.likelihood.terms import Expansion

# Steps along the axes, in conditional SDs. The forward one serves where the model is solved without noise.
CENTRAL_STEP = 2e-3
FORWARD_STEP = 1e-5
NO_DEPENDENCE = 1e-7  # of (dF/dH) H, which for Laplace's approximation is the identity
MUCH_CHEAPER = 1.5  # times, by the rows solved
EQUAL_EIGENVALUES = 1e-6  # closer ones get the floor's derivative instead of its divided difference
SINGULAR = 1e-10  # an eigenvalue of H that is no larger may be zero or negative, but for rounding


def floored(eigenvalues: NDArray, kept_above: float = FLATTEST) -> tuple[NDArray, NDArray]:
    """H's eigenvalues kept away from zero, and the divided differences of that map, which give its derivative in H.

    Where a subject's mode is about to split in two, log|H| falls without bound though the likelihood does not, and a
    search would run into that hole. Below FLATTEST, the logarithm is continued by a parabola that levels off at 0.
    An eigenvalue that is larger than ``kept_above`` is left as it is.
    """
    ratio = np.where(eigenvalues > kept_above, 1, np.clip(eigenvalues / FLATTEST, 0, 1))
    values = np.where(ratio < 1, FLATTEST * np.exp(0.5 * (ratio**2 - 1)), eigenvalues)
    slopes = np.where(ratio < 1, values * ratio / FLATTEST, 1)
    gaps = eigenvalues[:, :, None] - eigenvalues[:, None, :]
    are_apart = np.abs(gaps) > EQUAL_EIGENVALUES
    differences = (values[:, :, None] - values[:, None, :]) / np.where(are_apart, gaps, 1)
    return values, np.where(are_apart, differences, slopes[:, None, :])


class HessianChanges(Struct):
    """Memory for ``differentiate_trace``."""

    design: Design
    root: Floats2  # L
    in_h: Floats3  # (subjects, q, q): dF/dH
    factor: Floats3  # (subjects, q, q): C
    changes: Floats3  # (axes times runs, random directions, directions): of the deviance's Hessian, over the step
    step: float
    weights: Floats2  # (q, q): (dF/dH) C
    weights_in_eta: Floats2  # L times that
    along_directions: Floats2  # (runs, directions): the result


@Kernel
def differentiate_trace(w: HessianChanges, n_subjects: int) -> int:
    """The derivative of tr(dF/dH H) along each direction.

    dF/dH is the sum over k of weights[:, k] axes[:, k]', so differences of the Hessian along the q axes suffice.
    """
    design = w.design
    q = len(w.root)
    n_runs = len(w.along_directions)
    for subject in range(n_subjects):
        multiply(w.in_h[subject], w.factor[subject], q, q, w.weights)
        multiply(w.root, w.weights, q, q, w.weights_in_eta)
        for run in range(design.first_run[subject], design.first_run[subject + 1]):
            along = w.along_directions[run]
            for d in range(len(along)):
                along[d] = 0.0
            for k in range(q):
                for r in range(q):
                    weight = design.z[run, r] * w.weights_in_eta[r, k] * 0.5 / w.step  # H has half of the Hessian
                    change = w.changes[k * n_runs + run, design.eta_direction[r]]
                    for d in range(len(along)):
                        along[d] += weight * change[d]
    return 0


class Laplace(MarginalLikelihood):
    """The objective from the exact curvature at each subject's mode.

    Without ``has_floor`` it is NONMEM's: only an H that is not positive definite is changed.
    """

    mode_tolerance = 1e-9
    exact_hessian = True

    def __init__(self, density: JointDensity, has_floor: bool = True) -> None:
        super().__init__(density)
        self._has_floor = has_floor
        design = density.design
        n, q = density.eta.shape
        self._scoring = self._new_scoring(np.zeros((len(design.x), design.n_directions)))
        self._subjects = np.arange(n)
        precision, factor, axes, inverse = np.zeros((4, n, q, q))
        self._curvature = Curvature(
            design=design,
            omega=density.omega,
            sums=density.sums,
            own=density.subject_lanes(0),
            subjects=self._subjects,
            precision=precision,
            is_flat=np.zeros(n, np.int64),
            factor=factor,
            axes=axes,
            inverse=inverse,
            log_determinant=np.zeros(n),
        )
        self._is_smooth = density.evaluator.is_exact and not density.evaluator.kinked
        self._by_gradients: GradientDifferences | None = None
        self._has_third_derivatives = False

    def _take_third_derivatives(self) -> None:
        """Fill ``along_directions``, from the first time that the objective depends on H. A fine grid's does not."""
        in_h = self._scoring.in_h
        if not self.has_gradient and self._density.evaluator.cost >= COSTLY:
            self._scoring.along_directions[:] = 0.0  # the value lacks only log|H|'s change over the mode's last step
            return
        if not self._has_third_derivatives:
            if np.abs(in_h @ self._curvature.precision).max(initial=0) < NO_DEPENDENCE:
                return
            self._prepare_third_derivatives()
        if self._by_gradients:
            irregular = np.flatnonzero(self._curvature.is_flat) if self.has_l else self._subjects
            self._scoring.along_directions[:] = self._by_gradients.of_trace(in_h, irregular)
        else:
            self._difference_hessians()
            differentiate_trace(self._differences, self.n_subjects)

    def _prepare_third_derivatives(self) -> None:
        self._has_third_derivatives = True
        if self._are_gradients_cheaper():
            self._by_gradients = GradientDifferences(self._density, self._modes.state.u, self._curvature)
        else:
            self._prepare_hessian_differences()

    def _are_gradients_cheaper(self) -> bool:
        """Whether ``GradientDifferences`` saves much. Its long steps must not pass a kink."""
        evaluator = self._density.evaluator
        if evaluator.cost < COSTLY or evaluator.kinked:
            return False
        q = self._density.n_effects
        _, up_to_first, up_to_second = evaluator.system.tables.count
        hessians = q if self._is_smooth else 2 * q
        return bool(MUCH_CHEAPER * (2 * q + 1) * up_to_first < hessians * up_to_second)

    def _prepare_hessian_differences(self) -> None:
        density = self._density
        design = density.design
        q = density.n_effects
        step = FORWARD_STEP if self._is_smooth else CENTRAL_STEP
        ahead = step * np.eye(q)
        points = ahead if self._is_smooth else np.concatenate([ahead, -ahead])
        self._displaced = self._at_points(points, order=2)
        self._changes = np.zeros((len(points), *density.sums.hessian.shape))
        self._differences = HessianChanges(
            design=design,
            root=density.omega.root,
            in_h=self._scoring.in_h,
            factor=self._curvature.factor,
            changes=self._changes.reshape(len(points) * len(design.x), *self._changes.shape[2:]),
            step=step,
            weights=np.zeros((q, q)),
            weights_in_eta=np.zeros((q, q)),
            along_directions=self._scoring.along_directions,
        )

    def _at_points(self, z: NDArray, order: int) -> DensityAtPoints:
        return DensityAtPoints(self._density, self._modes.state.u, self._curvature.axes, z, order)

    def without_noise(self, theta: NDArray, steps: NDArray) -> AbstractContextManager[bool]:
        return nullcontext(self._is_smooth)

    def _fill(self, start: NDArray | None) -> bool:
        curvature = self._curvature
        if not self._find_modes(start):
            return False
        n_flat = find_axes(curvature, False)
        if n_flat:
            flat = np.flatnonzero(curvature.is_flat)
            eigenvalues, eigenvectors = np.linalg.eigh(curvature.precision[flat])
            eigenvalues, divided_differences = floored(eigenvalues, FLATTEST if self._has_floor else SINGULAR)
            curvature.precision[flat] = (eigenvectors * eigenvalues[:, None, :]) @ eigenvectors.mT
            find_axes(curvature, True)

        integral, integral_scores, in_h = self._integrate()
        self._scoring.in_h[:] = in_h
        if n_flat:  # along the eigenvectors, and then through the floor (Daleckii-Krein)
            in_floored = eigenvectors.mT @ in_h[flat] @ eigenvectors
            self._scoring.in_h[flat] = eigenvectors @ (divided_differences * in_floored) @ eigenvectors.mT
        self._take_third_derivatives()

        self._score(self._scoring, 0, self._subjects)
        self.scores += integral_scores
        np.add(integral, curvature.log_determinant, out=self.values)
        if self.has_l:
            self.values += self._scoring.last_step_gain
        return True

    def _integrate(self) -> tuple[NDArray, NDArray | float, NDArray]:
        """The objective less log|H|; any scores of it that ``subject_scores`` leaves out; and dF/dH."""
        return self._modes.state.value, 0.0, self._curvature.inverse

    def _difference_hessians(self) -> None:
        """Put the change of the deviance's Hessian over a step along each axis in the first q of ``_changes``."""
        at_mode = self._density.sums.hessian
        displaced = self._displaced.density
        hessians = displaced.sums.hessian.reshape(displaced.evaluator.copies, *at_mode.shape)
        for batch in self._displaced.in_batches():
            np.subtract(hessians[: batch.stop - batch.start], at_mode, out=self._changes[batch])
        if not self._is_smooth:
            ahead, back = np.split(self._changes, 2)
            ahead[:] = list(map(without_jumps, ahead, -back)) if self.nonsmooth else 0.5 * (ahead - back)

    def last_evaluation(self) -> Evaluation:
        return super().last_evaluation()._replace(has_flat_mode=bool(self._curvature.is_flat.any()))

    def _covariances_of_u(self) -> NDArray:
        return self._curvature.inverse

    def _remarks(self) -> list[str]:
        is_flat = self._curvature.is_flat.astype(bool)
        if not is_flat.any():
            return []
        problem = self._density.problem
        place = problem.observations.columns.place(problem.rows[is_flat[problem.subject]])
        effect = "was given a floor" if self._has_floor else "can make the objective much too low"
        return [
            f"Laplace's approximation is poor at {place}: the random effects there have a nearly flat mode, whose "
            f'curvature {effect}. Check the fit with method="agq".'
        ]


def laplace(evaluator: Evaluator, interaction: bool = True, has_floor: bool = True) -> Laplace:
    """Laplace's approximation, for any distribution. Without ``interaction``, a normal variance is taken at eta = 0."""
    if interaction or not evaluator.problem.variance_follows_prediction:
        return Laplace(JointDensity(evaluator), has_floor)
    return Laplace(ExpandedDensity(evaluator, Expansion.VARIANCE), has_floor)
