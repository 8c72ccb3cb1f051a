"""The distribution to be sampled: which of a problem's parameters are unknown, and their priors."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.mcmc.default_priors import default_prior, in_coordinate
from pynlmeode.estimators.mcmc.omega_layout import NONE, omega_entries, omega_layout
from pynlmeode.estimators.mcmc.pairing import find_pairings
from pynlmeode.estimators.starts import Start
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.prior_density import evaluate_priors, prior_table
from pynlmeode.model.transforms import Kind
from pynlmeode.problem.parameters import Coefficient
from pynlmeode.problem.priors import Priors
from pynlmeode.problem.problem import Problem

# A start outside its prior's range is moved inside by this share of (1 + the size of the nearer end), so that steps of
# a usual size stay inside; but by no more than this share of the range.
START_MARGIN = 0.1
START_SHARE_OF_RANGE = 0.25

UNIFORM_PRECISION = 12.0  # of a uniform distribution of width 1

# A prior on a bounded scale has about this precision at least: a uniform share has a logit with variance pi^2 / 3.
BOUNDED_SCALE_PRECISION = 0.3


def starting_values(problem: Problem, numerics: Numerics) -> dict[str, float]:
    """``Parameters.values`` by name: the model's start, or a pooled fit if that is poor."""
    parameters = problem.parameters
    start = Start(Evaluator(problem, 1, numerics))
    if 0 < parameters.n_fixed < len(problem.rows) and start.is_poor():
        start.settle(start.mended(start.theta[: parameters.n_fixed]))
    values, _ = parameters.values(start.theta)
    return dict(zip(parameters.names, values, strict=True))


class Point(NamedTuple):
    """Where one chain starts."""

    theta: NDArray  # the free coefficients, sampled or given
    omega_values: NDArray
    eta: NDArray  # (subjects, effects): the given effects, and zeros for those that are sampled


class Target:
    """The posterior of a problem's free parameters and random effects, conditional on any that are *given*.

    The parameters named in ``given`` are not sampled, and nor are the random effects of the model parameters in
    ``given_effects``. Each chain gets its own values of those from outside, as a PD stage gets a draw of the PK.

    With ``powers``, each endpoint's likelihood is raised to its own positive power.

    ``names`` lists the sampled parameters. ``coefficients`` has the places in theta of the sampled coefficients, of
    which the first ``n_fixed`` are fixed effects, and ``coefficient_priors`` has their priors. ``omega`` lays out the
    Omega values, whose names are ``omega_names``.
    """

    def __init__(
        self,
        problem: Problem,
        priors: Priors,
        given: Collection[str] = (),
        given_effects: Collection[str] = (),
        powers: NDArray | None = None,
    ) -> None:
        self.problem = problem
        self.powers = powers
        self.parameters = parameters = problem.parameters
        _refuse_unserved_correlation(problem)
        problem.compile(1)  # now, so that any fault in the data's columns is reported before those below

        self.coefficients = np.flatnonzero([c.name not in given for c in parameters.free])
        sampled = [parameters.free[k] for k in self.coefficients]
        self.n_fixed = sum(c.kind is Kind.FIXED for c in sampled)
        _refuse_undetermined(problem, [c for c in sampled if c.name not in priors.scalars])
        terms = []
        self._has_bounded_prior = np.zeros(len(sampled), bool)  # as for a share or a correlation, on its natural scale
        for k, c in enumerate(sampled):
            prior = priors.scalars.get(c.name) or default_prior(c)
            terms.append(in_coordinate(c.name, prior, c.transform, c.limits))
            self._has_bounded_prior[k] = c.transform.high < np.inf and not prior.transformed
        self.coefficient_priors = prior_table(terms, with_jacobian=True)

        self.omega = omega_layout(problem, priors, given, given_effects)
        self.omega_names = [entry.name for entry in omega_entries(parameters)]
        self.names = [c.name for c in sampled] + [self.omega_names[k] for k in np.flatnonzero(self.omega.is_sampled)]
        if not self.names:
            raise ModelError("Every parameter is held, so there is nothing to sample.")
        self.pairings = find_pairings(problem.design, self.omega.effects)

        # A given coefficient that is paired with a sampled effect only moves the mean of that effect's distribution.
        paired = [pairing.coefficient for pairing in self.pairings]
        self.has_unpaired = not np.isin(self.coefficients[: self.n_fixed], paired).all()  # sampled fixed effects
        n_absorbed = len(np.union1d(self.coefficients, paired))
        self.likelihood_has_given = n_absorbed < len(parameters.free) or any(
            effect.parameter in given_effects for block in parameters.blocks for effect in block.effects
        )

    def prior_precision(self, coefficients: NDArray) -> NDArray:
        """Roughly the precision that each coefficient has, near these values, from its prior's curvature and range."""
        priors = self.coefficient_priors
        precision = evaluate_priors(priors, coefficients).precision
        precision += UNIFORM_PRECISION / (priors.high - priors.low) ** 2
        return precision + BOUNDED_SCALE_PRECISION * self._has_bounded_prior

    def start(self, values: Mapping[str, float], eta: NDArray | None = None) -> Point:
        """The point with these ``Parameters.values`` by name, moved inside their priors, and any given ``eta``."""
        theta = np.zeros(len(self.parameters.free))
        for k, c in enumerate(self.parameters.free):
            theta[k] = values[c.name] if c.kind is Kind.FIXED else c.transform.forward(values[c.name])
        theta[self.coefficients] = self.inside_priors(theta[self.coefficients])

        layout = self.omega
        omega_values = np.array([values[name] for name in self.omega_names], float)
        for k, entry in enumerate(omega_entries(self.parameters)):
            if layout.block_of_leader[k] != NONE:
                coordinate = _inside(entry.scale.forward(omega_values[k]), layout.priors.low[k], layout.priors.high[k])
                omega_values[layout.leader == k] = entry.scale.inverse(coordinate)
        shape = self.problem.n_subjects, self.problem.n_effects
        return Point(theta, omega_values, np.zeros(shape) if eta is None else eta)

    def with_fixed(self, point: Point, fixed: NDArray) -> Point:
        """The point with other values of the sampled fixed effects."""
        theta = point.theta.copy()
        theta[self.coefficients[: self.n_fixed]] = fixed
        return point._replace(theta=theta)

    def inside_priors(self, coefficients: NDArray) -> NDArray:
        """These values of the sampled coefficients, each moved inside its prior's range if need be."""
        priors = self.coefficient_priors
        return np.array(list(map(_inside, coefficients, priors.low, priors.high)), float)


def _inside(x: float, low: float, high: float) -> float:
    """x, or a point a little inside the range if x is not strictly inside it."""
    largest_margin = START_SHARE_OF_RANGE * (high - low)
    if x <= low:
        return low + min(START_MARGIN * (1 + abs(low)), largest_margin)
    if x >= high:
        return high - min(START_MARGIN * (1 + abs(high)), largest_margin)
    return x


def _refuse_unserved_correlation(problem: Problem) -> None:
    correlation = problem.model.correlation
    if correlation is None:
        return
    if not correlation.markov:
        kind = type(correlation).__name__
        raise ModelError(f"The sampler takes CorAR1, CorCAR1 and CorExp in time, not this {kind}.")
    if problem.censored:
        raise ModelError("Censored data cannot be combined with correlated residuals.")


def _refuse_undetermined(problem: Problem, without_prior: list[Coefficient]) -> None:
    """Refuse fixed effects that have no prior from the user, and that the data cannot determine."""
    fixed = [c for c in without_prior if c.kind is Kind.FIXED]
    owners = list(dict.fromkeys(c.owner for c in fixed))
    for owner in owners:
        if owner not in problem.used:
            raise ModelError(f"Parameter {owner!r} does not affect any observation. Hold it, or give it a prior.")
    for owner in owners:
        problem.parameters.coding.refuse_aliased([c.column for c in fixed if c.owner == owner], owner)
