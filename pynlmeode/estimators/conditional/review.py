"""The review of the subjects' modes.

A search carries each subject's mode along from one theta to the next. After a poor start it may be following a local
mode that is not the best, and the fit would converge hundreds of units too high.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.marginal import MarginalLikelihood

MAX_REVIEWS = 12  # that find better modes, in one fit

# A review is a tenth or more of a fit's work, so none is repeated until the objective moves by the larger of these.
UNMOVED = 0.01
UNMOVED_PER_SUBJECT = 1e-4
# In a very large study some subject always has a better mode. So small a share of them calls for no second review.
RARE = 1e-3


class ModeReview:
    """Searches again for each subject's mode, from other starts; from more of them if ``thorough``."""

    def __init__(self, objective: MarginalLikelihood, thorough: bool) -> None:
        self._objective = objective
        self._thorough = thorough
        self._reviews_left = MAX_REVIEWS if objective.may_have_several_modes else 0
        self._reviewed_value = np.nan  # the objective where the modes were last found to be the best
        self.modes: NDArray | None = None  # (subjects, effects): the best u at the last review

    def __call__(self, theta: NDArray) -> tuple[float, NDArray] | None:
        """The objective and its gradient at ``theta`` if any subject has a better mode there, and otherwise None."""
        objective = self._objective
        if not self._reviews_left:
            return None
        if not np.array_equal(objective.theta, theta):
            objective.evaluate(theta)
        value = objective.values.sum()
        unmoved = abs(value - self._reviewed_value) < max(UNMOVED, UNMOVED_PER_SUBJECT * objective.n_subjects)
        if unmoved or not np.isfinite(value):
            return None

        self.modes, changed = objective.recheck_modes(self._thorough)
        if not len(changed):
            self._reviewed_value = value
            return None
        self._reviews_left -= 1
        value, gradient = objective.evaluate(theta, self.modes)
        if len(changed) <= RARE * objective.n_subjects:
            self._reviewed_value = value
        return (value, gradient) if np.isfinite(value) else None
