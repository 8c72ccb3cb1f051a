"""Adaptive quadrature (Pinheiro and Bates 1995). With one node it is Laplace's approximation.

With H = C C' at the mode, the nodes are u_k = mode + inv(C') z_k, for the nodes z_k and weights w_k of a rule for the
standard normal. A subject's objective is log|H| - 2 log sum_k w_k exp((z_k'z_k - l(u_k)) / 2).
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.laplace import Laplace
from pynlmeode.likelihood.node_sums import add_nodes, node_sums

MAX_POINTS = 100  # along one effect
MAX_NODES = 20_000  # for one subject
NEGLIGIBLE_TERM = 1e-9  # as a share of the largest in its sum


# The trapezoidal rule with n points has the spacing SPACING / sqrt(n) in x, and nodes z = STRETCH sinh(x / STRETCH).
# Of the pairs tried, this did best on the reference cases, which range from Student's t to very variable binary data.
SPACING = 3.0
STRETCH = 2.5
REFINEMENTS = (9, 13, 19, 27, 41, 61, 91)  # its numbers of points, in turn
MAX_REFINED_EFFECTS = 3  # with more, not even the second of those is within MAX_NODES

# A grid is fine enough if the next changes the objective by less than this. Past 100 subjects, the allowance grows as
# the root of their number.
SETTLED = 0.003
UNSETTLED = 0.1  # if the finest grid still changed the objective by more, the fit says so


class Rule(NamedTuple):
    """Nodes z along one effect, and log(w) + z^2 / 2 for their weights w."""

    nodes: NDArray
    log_weights: NDArray


@cache
def gauss_hermite(points: int) -> Rule:
    """The rule that is exact for the normal density times a polynomial of the highest degree."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(points)
    return Rule(nodes, np.log(weights / weights.sum()) + 0.5 * nodes**2)


def stretched_trapezoids(points: int) -> Rule:
    """The trapezoidal rule after a sinh transformation (Trefethen and Weideman 2014).

    It reaches much further out than Gauss-Hermite, and so suits the skewed and heavy tails of other distributions.
    """
    x = SPACING / np.sqrt(points) * (np.arange(points) - (points - 1) / 2)
    nodes = STRETCH * np.sinh(x / STRETCH)
    widths = np.cosh(x / STRETCH)
    return Rule(nodes, np.log(widths / np.sum(widths * np.exp(-0.5 * nodes**2))))


def default_points(n_effects: int) -> int:
    """The number of Gauss-Hermite nodes along each effect."""
    if n_effects <= 2:
        return 9
    return 5 if n_effects <= 4 else 3


class Quadrature(Laplace):
    """Quadrature on the grid that has this ``rule`` along each random effect."""

    has_l = False

    def __init__(self, density: JointDensity, rule: Rule) -> None:
        super().__init__(density)
        self._use(rule)

    def _use(self, rule: Rule) -> None:
        q = self._density.n_effects
        grid = np.indices([len(rule.nodes)] * q).reshape(q, -1).T
        self._nodes = self._at_points(rule.nodes[grid], order=1)
        log_weights = rule.log_weights[grid].sum(axis=1)
        self._sums = node_sums(self._nodes, log_weights, self._density.omega, self._scoring.in_mode)

    @contextmanager
    def without_noise(self, theta: NDArray, steps: NDArray) -> Iterator[bool]:
        """So near the last point, the nodes that counted for nothing in any subject are left out."""
        points = self._nodes.points
        sums = self._sums
        z, log_weights, largest_terms = points.z, sums.log_weights, sums.largest_terms
        counts = largest_terms > NEGLIGIBLE_TERM
        if counts.any():  # none does where the model has failed
            points.z, sums.log_weights, sums.largest_terms = z[counts], log_weights[counts], largest_terms[counts]
        try:
            yield self._is_smooth
        finally:
            points.z, sums.log_weights, sums.largest_terms = z, log_weights, largest_terms

    def _integrate(self) -> tuple[NDArray, NDArray, NDArray]:
        sums = self._sums
        for batch in self._nodes.in_batches():
            add_nodes(sums, batch.start)
        return sums.values, sums.scores, sums.in_h

    def _remarks(self) -> list[str]:
        return []


class RefinedQuadrature(Quadrature):
    """Quadrature whose grid is made finer, whenever the modes are rechecked, until the objective has settled."""

    def __init__(self, density: JointDensity) -> None:
        self._grids = [n for n in REFINEMENTS if n**density.n_effects <= MAX_NODES]  # by their points for each effect
        self._points, *self._finer = self._grids
        self._last_change = 0.0
        super().__init__(density, stretched_trapezoids(self._points))

    def restart(self) -> None:
        super().restart()
        if self._points != self._grids[0]:
            self._use(stretched_trapezoids(self._grids[0]))
        self._points, *self._finer = self._grids
        self._last_change = 0.0

    def recheck_modes(self, thorough: bool) -> tuple[NDArray, NDArray]:
        """As usual; but with a finer grid, the objective of every subject is new."""
        modes, changed = super().recheck_modes(thorough)
        if len(changed) or not self._refine(modes):
            return modes, changed
        return modes, np.arange(self.n_subjects)

    def _refine(self, modes: NDArray) -> bool:
        """Move to the coarsest grid that agrees with the one after it. Say whether that is a new grid."""
        theta = self.theta.copy()
        tolerance = SETTLED * np.sqrt(max(self.n_subjects / 100, 1))
        before = self._points
        while self._finer:
            values = self.values.copy()
            grid = self._nodes, self._sums
            self._use(stretched_trapezoids(self._finer[0]))
            self.evaluate(theta, modes)
            changes = self.values - values
            self._last_change = max(abs(changes.sum()), float(np.linalg.norm(changes)))
            if not self._last_change > tolerance:
                self._nodes, self._sums = grid
                self.values[:] = values
                break
            self._points = self._finer.pop(0)
        return self._points != before

    def _remarks(self) -> list[str]:
        if self._finer or self._last_change < UNSETTLED:
            return []
        return [
            f"Quadrature has not settled: its finest grid, of {self._points} points for each random effect, changed "
            f"the objective by {self._last_change:.2g}. Check the fit with fit.check_approximation()."
        ]


def quadrature(evaluator: Evaluator, points: int | None = None) -> Laplace:
    """Gauss-Hermite quadrature with so many points for each effect.

    Without a number, a model with a stated distribution or a mixture gets a grid that refines itself, and any other
    gets ``default_points``.
    """
    density = JointDensity(evaluator)
    q = density.n_effects
    if points == 1 or not q:
        return Laplace(density)
    refines = evaluator.problem.responses or evaluator.problem.model.mixture
    if points is None and refines and q <= MAX_REFINED_EFFECTS:
        return RefinedQuadrature(density)
    points = points or default_points(q)
    if points > MAX_POINTS or points**q > MAX_NODES:
        raise ModelError(
            f"Quadrature with {points} nodes for each of {q} random effects is past the limit of {MAX_NODES:,} a "
            'subject. Use fewer, or method="imp".'
        )
    return Quadrature(density, gauss_hermite(points))
