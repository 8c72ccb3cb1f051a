"""The Hessian of an objective with kinks, as where a random lag passes a sample or a cap binds.

Differences of a subject's scores are erratic if its mode meets a kink within the step. So a row of the Hessian has the
differences of the subjects that meet none, and the expected Hessian of the others. That overstates what is known of the
residual parameters, though. They hardly move a mode, so their block has every subject's differences.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.information import without_jumps

# A parameter is differenced over this many standard errors, or at most over the second number on its estimated scale.
STEP = 0.3
MAX_STEP = 0.01
SAME_SLOPE = 0.2  # a subject's differences ahead and behind have met no kink if they agree to this share
ROUNDING = 1e-6  # a curvature over a standard error that is no further below 0 belongs to an undetermined parameter
TINY = 1e-300  # keeps a divisor above zero


class KinkedHessian:
    """Call ``difference`` for each parameter, and then ``total``.

    ``information`` is the expected Hessian, and ``residual`` the residual parameters' part of theta.
    """

    def __init__(self, information: NDArray, residual: slice, n_subjects: int) -> None:
        self._errors = 1 / np.sqrt(information.diagonal() + TINY)
        self.steps = np.minimum(STEP * self._errors, MAX_STEP)
        self._residual = residual
        self._of_smooth = np.zeros(information.shape)
        self._of_residuals = information.copy()
        self._meets_kink = np.ones((len(information), n_subjects), bool)  # by row; all true where the model fails

    def difference(self, k: int, slopes: NDArray) -> None:
        """Take the scores' slopes in parameter k, ahead and behind, as (2, subjects, parameters)."""
        ahead, behind = slopes * self._errors
        sizes = np.abs(ahead + behind).sum(axis=1) / 2
        self._meets_kink[k] = np.abs(ahead - behind).sum(axis=1) > SAME_SLOPE * (sizes + sizes.mean())
        self._of_smooth[k] = slopes.mean(axis=0)[~self._meets_kink[k]].sum(axis=0)
        residual = self._residual
        by_subject = without_jumps(ahead[:, residual], behind[:, residual])
        self._of_residuals[k, residual] = by_subject.sum(axis=0) / self._errors[residual]

    def total(self, expected: Callable[[NDArray | None], NDArray]) -> NDArray:
        """The Hessian. ``expected`` gives the expected one, with each subject counted by a weight, or else with all."""
        rows = self._of_smooth.copy()
        if not self._meets_kink.any():
            return 0.5 * (rows + rows.T)
        for k in np.flatnonzero(self._meets_kink.any(axis=1)):
            weights = self._meets_kink[k].astype(float)
            rows[k] += expected(weights)[k]
        hessian = self._with_differenced_residuals(rows)
        if self._is_minimum(hessian):
            return hessian
        whole = expected(None)
        hessian = self._with_differenced_residuals(whole)
        return hessian if self._is_minimum(hessian) else whole

    def _with_differenced_residuals(self, rows: NDArray) -> NDArray:
        rows = rows.copy()
        rows[self._residual, self._residual] = self._of_residuals[self._residual, self._residual]
        return 0.5 * (rows + rows.T)

    def _is_minimum(self, hessian: NDArray) -> bool:
        return bool(np.linalg.eigvalsh(hessian * np.outer(self._errors, self._errors))[0] > -ROUNDING)
