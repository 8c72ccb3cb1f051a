"""The Hessian's rows for covariates' effects, which follow from the rows for typical values with no more evaluations.

In log(CL) = a + b x + eta, a change in b is for each subject a change in a, times its x. So by the chain rule

    d gradient / db = sum over the subjects of x (d score / da).

That holds if x is constant within each subject, and the objective is a sum over the subjects.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.design import Design


class CovariateRows(NamedTuple):
    """The coefficients b to which this applies."""

    places: NDArray  # (coefficients): in theta
    intercepts: NDArray  # (coefficients): the place of each one's a
    covariates: NDArray  # (coefficients, subjects): x

    def with_weighted_scores(self, gradient: NDArray, scores: NDArray) -> NDArray:
        """(1 + coefficients, parameters): the gradient, and then each sum of x times the subjects' scores."""
        return np.concatenate([gradient[None], np.einsum("cs,sp->cp", self.covariates, scores)])

    def completed(self, slopes: NDArray) -> NDArray:
        """The Hessian's rows, from the derivatives of ``with_weighted_scores`` in the other parameters."""
        rows = slopes[:, 0]
        rows[self.places] = slopes[self.intercepts, 1 + np.arange(len(self.places))]
        return rows


def covariate_rows(design: Design, is_allowed: bool) -> CovariateRows:
    """Those of this design; or none, unless that ``is_allowed``."""
    directions = design.theta_direction.tolist()
    runs_by_subject = np.diff(design.first_run)
    of_first_run = design.x.take(design.first_run[:-1], axis=0, mode="clip")  # a subject with no run has no score
    places = []
    intercepts = []
    if is_allowed and len(set(directions)) < len(directions):
        is_constant = (np.repeat(of_first_run, runs_by_subject, axis=0) == design.x).all(axis=0)
        intercept_of = {directions[k]: k for k in np.flatnonzero((design.x == 1).all(axis=0))}
        places = [k for k, d in enumerate(directions) if is_constant[k] and intercept_of.get(d, k) != k]
        intercepts = [intercept_of[directions[k]] for k in places]
    return CovariateRows(np.array(places, int), np.array(intercepts, int), of_first_run[:, places].T)
