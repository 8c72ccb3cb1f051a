"""Small-sample degrees of freedom for the conservative covariance.

Maximum likelihood estimates a variance from n units as if the m fixed effects fitted to those units were known, and
so understates it by about (n - m) / n. Each estimate's variance is therefore multiplied by n / (n - m), and its tests
and intervals use Student's t on n - m degrees of freedom. In a balanced linear model that gives the exact t test.

The units are subjects for what is told by comparing subjects, occasions for what is told by comparing those, and
observations for the rest, as in the analysis of a split-plot design.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.moments import VARIANCE
from pynlmeode.model.transforms import Kind
from pynlmeode.problem.blocks import Effect
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem
from pynlmeode.results.estimate import Estimate

# The sandwich has one degree of freedom fewer than there are subjects. With fewer than these, allowing for that would
# widen every interval by over 15%, so only the Hessian is used.
FEWEST_FOR_SANDWICH = 10
# A fixed effect is between subjects if a random effect can mimic this share of its sum of squares. It is a little
# under 1 so that a covariate that drifts within subjects, such as weight, still counts.
BETWEEN_SHARE = 0.99
AT_MODES = 1e-3  # of the largest effect: slopes from so near the modes serve for those at them
LEAST_DATA_WEIGHT = 1e-6  # keeps the degrees of freedom finite for a parameter that only its prior determines


class Correction(NamedTuple):
    """For each row of the parameter table: the degrees of freedom n - m, and the factor n / (n - m)."""

    df: NDArray
    variance_factors: NDArray


class Units(NamedTuple):
    """The n units from which one variance is estimated, and the fixed effects that are fitted to them."""

    n: int
    fixed_effects: NDArray  # true or false for each free fixed effect

    @property
    def df(self) -> int:
        return max(self.n - int(np.count_nonzero(self.fixed_effects)), 1)


def correction(
    evaluator: Evaluator, theta: NDArray, estimate: Estimate, between: list[Units] | None = None
) -> Correction:
    """The correction for this estimate, whose parameter vector is ``theta``. See ``between_subjects``."""
    problem = evaluator.problem
    parameters = problem.parameters
    groups = group_counts(problem)
    # A fixed effect with no standard error, such as one at a bound, counts as held.
    free = [row for row, entry in enumerate(parameters.table) if entry.kind is Kind.FIXED and not entry.held]
    unplaced = np.isfinite(np.diag(estimate.covariance)[free])

    # Going inwards, each level's random effects take the fixed effects that are fitted to its groups.
    by_level: list[list[Units]] = []
    for level, count in enumerate(groups):
        if level == 0:
            found = between or between_subjects(evaluator, theta, estimate.eta)
        else:
            n = max(count - groups[level - 1], 1)
            found = [Units(n, _coefficients_of(parameters, effect)) for effect in parameters.effects(level)]
        by_level.append([Units(units.n, units.fixed_effects & unplaced) for units in found])
        for units in found:
            unplaced = unplaced & ~units.fixed_effects
    of_random_effects = [units for level_units in by_level for units in level_units]

    # Each random effect of each group uses up an observation, but even sparse data has one for each subject.
    predicted = sum(count * len(parameters.effects(level)) for level, count in enumerate(groups))
    observations = Units(max(len(problem.rows) - predicted, *groups[:1], 1), unplaced)

    df = np.empty(len(parameters.table))
    factors = np.empty(len(parameters.table))
    for row, entry in enumerate(parameters.table):
        bearing = []  # the units of the random effects on which this estimate's precision depends
        if entry.kind is Kind.FIXED and not entry.held:
            bearing = [units for units in of_random_effects if units.fixed_effects[entry.theta]]
        elif entry.kind in (Kind.SD, Kind.CORRELATION):
            bearing = [by_level[parameters.blocks[entry.block].level][effect] for effect in entry.effects]
        elif entry.kind is Kind.SHARE:
            bearing = [Units(observed_subjects(problem), np.ones(1, bool))]  # a share is a mean over the subjects
        weakest = min(bearing, key=lambda units: units.df, default=observations)
        df[row] = weakest.df
        factors[row] = weakest.n / weakest.df

    independent = observed_subjects(problem)
    if independent >= FEWEST_FOR_SANDWICH:
        df = np.minimum(df, independent - 1)
    if estimate.prior_weights:
        # Only the data's part of a variance is estimated. The degrees of freedom are then Satterthwaite's (1946).
        from_data = np.maximum(1 - np.array(estimate.prior_weights), LEAST_DATA_WEIGHT)
        factors = 1 + from_data * (factors - 1)
        df = df / from_data**2
    return Correction(df, factors)


def observed_subjects(problem: Problem) -> int:
    """How many subjects have an observation."""
    return int(np.count_nonzero(np.diff(problem.first_output)))


def group_counts(problem: Problem) -> list[int]:
    """How many groups have an observation, at each level that has random effects."""
    events = problem.schedule.event[problem.schedule.output]
    levels = problem.observations.groups[: len(problem.model.levels)]
    return [int(np.count_nonzero(np.bincount(codes[events]))) for codes in levels]


def _coefficients_of(parameters: Parameters, effect: Effect) -> NDArray:
    """Which of the free fixed effects belong to the same parameter as this random effect."""
    return np.array([c.owner == effect.parameter for c in parameters.free[: parameters.n_fixed]], bool)


def between_subjects(evaluator: Evaluator, theta: NDArray, eta: NDArray) -> list[Units]:
    """For each outermost random effect: the subjects that it acts on, and the fixed effects fitted to them.

    A fixed effect is fitted to the subjects if, within each one, the predictions' slope in it is a multiple of their
    slope in the random effect. That finds the typical value and its covariates, whether these are written in a
    formula or in the equations. One that moves no prediction, as in a written likelihood, goes by its parameter.
    """
    problem = evaluator.problem
    is_near = np.abs(evaluator.eta - eta).max(initial=0) <= AT_MODES * np.abs(eta).max(initial=0)
    if is_near and np.array_equal(evaluator.theta, theta):
        evaluator.revise(theta)
    else:
        evaluator.evaluate(theta, eta)
    variance = evaluator.jets[:, VARIANCE, :1]
    sd = np.sqrt(np.where(variance > 0, variance, 1))  # a stated distribution need not have one
    effects = problem.parameters.effects(0)
    in_theta, in_eta = evaluator.slopes()
    x = _finite(in_theta[:, : problem.parameters.n_fixed] / sd)
    z = _finite(in_eta[:, : len(effects)] / sd)
    total = np.einsum("jc,jc->c", x, x)
    first_rows = problem.first_output[:-1][np.diff(problem.first_output) > 0]  # of each subject that has any
    squares = np.add.reduceat(z * z, first_rows)
    inverse_squares = 1 / np.where(squares > 0, squares, np.inf)
    found = []
    for k, effect in enumerate(effects):
        products = np.add.reduceat(z[:, k, None] * x, first_rows)
        explained = np.einsum("sc,sc,s->c", products, products, inverse_squares[:, k])
        subjects = int(np.count_nonzero(squares[:, k])) or len(first_rows)  # all, if it acts on no prediction
        between = np.where(total > 0, explained > BETWEEN_SHARE * total, _coefficients_of(problem.parameters, effect))
        found.append(Units(subjects, between))
    return found


def _finite(slopes: NDArray) -> NDArray:
    return np.where(np.isfinite(slopes), slopes, 0.0)
