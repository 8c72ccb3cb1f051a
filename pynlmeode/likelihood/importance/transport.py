"""How draws of the random effects move when theta does.

If u were held, a change in theta would move a subject's predictions, and draws that fitted rich data would no longer
do so. If the subject's own parameters were held, as in EM, draws would not follow Omega where the data says little. So
each draw moves to undo as much of the change as its subject's data can see, which is the partially non-centred
parametrisation of Papaspiliopoulos, Roberts and Skold (2007). With M for the data's information, a draw u0 that was
made at an *anchor* (c0, L0) is carried to the u for which

    u + G (L - L0) u + T (c - c0) = u0,    where [G T] = inv(I + L0' M_eta,eta L0) L0' [M_eta,eta  M_eta,c]

and c are the coefficients. That is a change of variable in the likelihood's integral, and so is exact for any M. If the
model is linear in eta, it takes all the noise out of the coefficients' scores. It needs no mu-referencing, and serves a
coefficient that has no random effect just as well.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.information import joined
from pynlmeode.likelihood.joint_density import JointDensity

# The information that holds a lag or duration in place, relative to the population's precision; and the least share of
# such an effect's variance that the subjects' data must explain. Below that, its kinks hardly matter.
PINNING = 1e4
LEAST_EXPLAINED = 0.1


class Moments(NamedTuple):
    """Means given each subject's data. Any leading axes come before that of the subjects."""

    u: NDArray  # (subjects, q)
    u_by_u: NDArray  # (subjects, q, q)
    gradient: NDArray  # (subjects, q + p): of the deviance, in eta and then in the coefficients
    gradient_by_u: NDArray  # (subjects, q, q): D_eta u'


class Transport:
    """The map from the anchor, which is the density's present theta.

    ``information`` is (subjects, q + p, q + p), on eta and then the coefficients, and ``means`` are those of u.
    """

    def __init__(self, density: JointDensity, information: NDArray, means: NDArray) -> None:
        self._omega = density.omega
        self._q = q = density.n_effects
        self._coefficients = _coefficients(density)
        self._root = root = density.omega.root.copy()
        information = information + _pinning(density, means)
        rows = root.T @ information[:, :q]
        self._gains = np.linalg.solve(np.eye(q) + rows[:, :, :q] @ root, rows)
        self._left_over = information - rows.mT @ self._gains  # what u cannot absorb
        self._density = density
        self.gains = self._gains  # [G T], for a further change from the present theta

    def follow(self) -> tuple[NDArray, NDArray]:
        """Go to the density's present theta. Give each subject's A and b, for u = A (u0 - b)."""
        q = self._q
        stretch = np.linalg.inv(np.eye(q) + self._gains[:, :, :q] @ (self._omega.root - self._root))
        self.gains = stretch @ self._gains
        return stretch, self._gains[:, :, q:] @ (_coefficients(self._density) - self._coefficients)

    def scores(self, moments: Moments) -> NDArray:
        """Each subject's gradient of -2 log-likelihood in theta, by Fisher's identity.

        It is the mean of l_theta + l_u' du / dtheta, less twice the derivative of log|A|.
        """
        return self.in_theta(*self.slopes(moments))

    def slopes(self, moments: Moments) -> tuple[NDArray, NDArray]:
        """The same gradient, in the coefficients and in the entries of L."""
        q = self._q
        omega = self._omega
        gains = self.gains
        l_u = moments.gradient[..., :q] @ omega.root + 2 * moments.u
        l_u_by_u = omega.transposed @ moments.gradient_by_u + 2 * moments.u_by_u
        in_coefficients = moments.gradient[..., q:] - (l_u[..., None, :] @ gains[:, :, q:])[..., 0, :]
        return in_coefficients, moments.gradient_by_u - gains[:, :, :q].mT @ (l_u_by_u - 2 * np.eye(q))

    def in_theta(self, in_coefficients: NDArray, in_root: NDArray) -> NDArray:
        """From ``slopes`` to ``scores``."""
        q = self._q
        in_omega = in_root.reshape(*in_root.shape[:-2], q * q) @ self._omega.slopes.reshape(-1, q * q).T
        return np.concatenate([in_coefficients, in_omega], axis=-1)

    def mean_slopes_of_l(self, moments: Moments) -> NDArray:
        """``scores``, without the part from log|A|."""
        in_coefficients, in_root = self.slopes(moments)
        return self.in_theta(in_coefficients, in_root - 2 * self.gains[:, :, : self._q].mT)

    def information(self, u_by_u: NDArray, weights: NDArray) -> NDArray:
        """The expected Hessian of -2 log-likelihood if each u0 were known, with subjects counted by their ``weights``.

        With S for the information that u cannot absorb, that is 2 S_cc for the coefficients. For Omega's parameters k
        and l it is 2 E[u' L_k' S_eta,eta L_l u] + 2 tr(G L_k G L_l).
        """
        q = self._q
        n = len(weights)
        left_over = weights[:, None, None] * self._left_over
        of_data = (left_over[:, :q, :q].reshape(n, -1).T @ u_by_u.reshape(n, -1)).reshape(q, q, q, q)
        in_omega = self._in_omega(of_data.transpose(0, 2, 1, 3))
        return 2 * (joined(left_over[:, q:, q:].sum(axis=0), in_omega) + self.of_jacobian(weights))

    def of_jacobian(self, weights: NDArray) -> NDArray:
        """The weighted sum of tr(G L_k G L_l), as a matrix in theta. It is the second derivative of log|A|."""
        q = self._q
        gains = self.gains[weights > 0, :, :q].reshape(-1, q * q)
        products = (gains.T @ (weights[weights > 0, None] * gains)).reshape(q, q, q, q)
        p = len(self._coefficients)
        return joined(np.zeros((p, p)), self._in_omega(products.transpose(1, 2, 3, 0)))

    def _in_omega(self, in_root: NDArray) -> NDArray:
        """A matrix in Omega's parameters, from one that is indexed (a, b, c, d) for the entries L_ab and L_cd."""
        slopes = self._omega.slopes.reshape(-1, self._q**2)
        return slopes @ in_root.reshape(self._q**2, self._q**2) @ slopes.T


def _coefficients(density: JointDensity) -> NDArray:
    return np.atleast_2d(density.theta)[0, : len(density.design.theta_direction)].copy()


def by_subject(density: JointDensity, by_run: NDArray) -> NDArray:
    """Carry matrices along each run's directions to eta and the coefficients, and sum them over each subject's runs."""
    design = density.problem.design
    directions = np.concatenate([design.eta_direction, design.theta_direction])
    covariates = np.concatenate([design.z, design.x], axis=1)
    total = np.zeros((density.n_subjects, len(directions), len(directions)))
    carried = by_run[:, directions][:, :, directions] * covariates[:, :, None] * covariates[:, None, :]
    np.add.at(total, density.subject_of_run[: len(by_run)], carried)
    return total


def _pinning(density: JointDensity, means: NDArray) -> NDArray | float:
    """Information that keeps each draw's lags and durations where they are.

    The density can jump as an event passes a sample, and no derivative would see the draws that cross such a step.
    """
    design = density.problem.design
    root = density.omega.root
    q = len(root)
    variances = np.sum(root**2, axis=1)
    explained = np.mean((means @ root.T) ** 2, axis=0)
    pinned = [r for r in density.evaluator.kinked if explained[r] > LEAST_EXPLAINED * variances[r]]
    if not pinned:
        return 0.0
    along_directions = np.zeros((len(design.x), design.n_directions, design.n_directions))
    for r in pinned:
        direction = design.eta_direction[r]
        along_directions[:, direction, direction] = PINNING / (variances[r] * np.max(design.z[:, r] ** 2))
    information = by_subject(density, along_directions)
    # A covariate that changes within a subject is held only as far as the random effects can make up for it.
    cross = information[:, :q, q:]
    information[:, q:, q:] = cross.mT @ np.linalg.pinv(information[:, :q, :q], hermitian=True) @ cross
    return information
