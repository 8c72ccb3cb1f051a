"""The Hessian of the sampled objective, on as few draws as the standard errors need.

By Louis's identity it is the information for known draws, less the variance of their scores. Only the latter is noisy,
so few draws serve if little information is missing. That noise falls with the draws of all the subjects together, so
in a large study they are far fewer than the gradient needs.
"""

from __future__ import annotations

import math
from contextlib import ExitStack

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.hessian import change_along, differenced
from pynlmeode.likelihood.importance.curvature import group_sums
from pynlmeode.likelihood.importance.exact import ExactLikelihood
from pynlmeode.likelihood.importance.likelihood import SEARCH_REPLICATES
from pynlmeode.likelihood.marginal import MarginalLikelihood

FIRST_DRAWS = 4000  # effective ones in a replicate, of all the subjects together
MOST_REPLICATES = 6
ROUGH_REPLICATES = 2  # at most, for a Hessian that only guides a search; more could outweigh the search
GROWTH = 4  # of the replicates, if so many would be too few; but they stay within the size of the search's
MANY_PARAMETERS = 100  # as in a full random effects model (FREM) with over ten covariates

# Forward differences, as shares of the step for a central one.
FORWARD_STEP = 0.3
SMOOTH_STEP = 1e-3  # where no model is solved


class SampledHessian:
    """At ``theta``, of the objective ``marginal``, which is ``exact`` with any penalty. ``steps`` suit differences."""

    def __init__(self, exact: ExactLikelihood, marginal: MarginalLikelihood, theta: NDArray, steps: NDArray) -> None:
        self._exact = exact
        self._marginal = marginal
        self._theta = theta
        self._steps = steps
        self._by_directions = all(one.has_fewer_directions for one in exact.classes)

    def mean(self, known: NDArray, error: float, is_rough: bool = False) -> tuple[NDArray, float]:
        """The mean over enough replicates for this relative ``error`` in each standard error, and the error left.

        ``known`` is the information for known draws. If it ``is_rough``, few draws are made, whatever error is left.
        """
        in_one = self._exact.effective_draws / SEARCH_REPLICATES
        share = min(2.0 ** round(math.log2(FIRST_DRAWS / in_one)), 1.0)
        replicates = [self._by_group(share, is_new=False)]
        hessian = replicates[0].sum(axis=0)
        if not self._is_positive(hessian):
            return self._resolve_saddle(hessian, is_rough)
        rows = self._solved(hessian)
        missing = np.max(np.sum(rows @ known * rows, axis=1), initial=1.0) - 1  # for any parameter
        noise = missing / math.sqrt(share * in_one)
        while noise > error and not (is_rough and len(replicates) == ROUGH_REPLICATES):
            if share < 1 and len(replicates) > 1 and len(replicates) * (noise / error) ** 2 > MOST_REPLICATES:
                share = min(GROWTH * share, 1.0)
                replicates = [self._by_group(share, is_new=False)]
            elif len(replicates) == MOST_REPLICATES:
                break
            replicates.append(self._by_group(share, is_new=True))
            hessian = np.sum(np.mean(replicates, axis=0), axis=0)
            if not self._is_positive(hessian):
                return self._resolve_saddle(hessian, is_rough)
            rows = self._solved(hessian)
            changes = 0.5 * np.sum(rows @ replicates * rows, axis=-1)
            noise = math.sqrt(np.max(changes.var(axis=0, ddof=1).sum(axis=0), initial=0.0) / len(replicates))
        return hessian, noise

    def _solved(self, hessian: NDArray) -> NDArray:
        """A row r for each reported parameter. A change E in the Hessian takes the share r'E r off its variance."""
        _, jacobian = self._exact.problem.parameters.values(self._theta)
        rows = np.linalg.solve(hessian, jacobian.T).T
        variances = np.sum(rows * jacobian, axis=1)
        return rows[variances > 0] / np.sqrt(variances[variances > 0, None])

    def _is_positive(self, hessian: NDArray) -> bool:
        scaled = hessian * np.outer(self._steps, self._steps)
        return bool(np.isfinite(scaled).all() and np.linalg.eigvalsh(scaled)[0] > 0)

    def _resolve_saddle(self, saddle: NDArray, is_rough: bool) -> tuple[NDArray, float]:
        """The Hessian and its noise, when that of a few draws shows a saddle.

        The whole sample's Hessian takes its place, and counts as free of noise. But that can take two evaluations for
        each parameter. So in a search with very many, a saddle that proves false is given back with infinite noise.
        """
        if is_rough and len(saddle) > MANY_PARAMETERS and self._curves_upwards(saddle):
            return saddle, math.inf
        return self._of_whole_sample(), 0.0

    def _curves_upwards(self, saddle: NDArray) -> bool:
        """Whether the whole sample's objective curves upwards along the eigenvector with the least curvature."""
        scaled = saddle * np.outer(self._steps, self._steps)
        if not np.isfinite(scaled).all():
            return False
        step = self._steps * np.linalg.eigh(scaled)[1][:, 0]
        return bool(step @ change_along(self._marginal.evaluate, self._theta, step) > 0)

    def _of_whole_sample(self) -> NDArray:
        """That of the very function that is searched, so that noise alone cannot make a saddle of its minimum.

        Differences along the directions can make one in a very ill-conditioned Hessian, so those in theta confirm it.
        """
        if self._by_directions:
            hessian = self._by_group(None, is_new=False).sum(axis=0)
            if self._is_positive(hessian):
                return hessian
        return differenced(self._marginal.evaluate, self._theta, self._steps)

    def _by_group(self, share: float | None, is_new: bool) -> NDArray:
        """(groups, theta, theta), on a ``share`` of the sample's first replicate or of a new one, or on all of it."""
        classes = self._exact.classes
        parts = [one.lattices(share, is_new) for one in classes]
        within: NDArray | float = 0.0
        if self._by_directions:
            self._marginal.evaluate(self._theta)
            for one, part, counted in zip(classes, parts, self._exact.probabilities, strict=True):
                within += one.curvature(self._steps).by_group(*part, counted * one.is_observed)
        with ExitStack() as stack:
            for one, part in zip(classes, parts, strict=True):
                stack.enter_context(one.with_moments_held() if self._by_directions else one.on_lattices(*part))
            return within + self._differenced(SMOOTH_STEP if self._by_directions else FORWARD_STEP)

    def _differenced(self, share_of_step: float) -> NDArray:
        """By forward differences. With the moments held, this is what a mixture, a penalty and L's curvature add."""
        marginal = self._marginal

        def gradients(theta: NDArray) -> NDArray:
            _, gradient = marginal.evaluate(theta)
            by_group = group_sums(marginal.scores)
            by_group[0] += gradient - by_group.sum(axis=0)  # the penalty's
            return by_group

        sizes = share_of_step * self._steps
        ahead = np.stack([gradients(self._theta + move) for move in np.diag(sizes)], axis=1)
        rows = (ahead - gradients(self._theta)[:, None]) / sizes[:, None]
        return 0.5 * (rows + rows.mT)
