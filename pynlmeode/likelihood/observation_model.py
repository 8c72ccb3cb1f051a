"""Each observation's distribution, with its arguments written in terms of the solver's predictions."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood import censoring
from pynlmeode.likelihood.censoring import Censoring
from pynlmeode.likelihood.observation_loop import Source
from pynlmeode.model.distributions import ConditionalNormal, Distribution, Normal
from pynlmeode.model.language.expression import ONE, OPERATIONS, ZERO, Expr, apply, leaves, substitute, symbol
from pynlmeode.model.language.functions import ifelse, less
from pynlmeode.model.transforms import Kind
from pynlmeode.model.variance import FITTED
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.residual import scalar_symbol
from pynlmeode.problem.responses import is_normal, solved

Y = symbol(("observation", "y"))
ENDPOINT = symbol(("observation", "endpoint"))  # its position among the model's endpoints

LOG_FACTORIAL = symbol(("observation", "log y!"))  # a count's density has it, and it is the slowest part to compute


def with_log_factorial(expr: Expr) -> Expr:
    """The expression, with log y! read as a covariate."""
    return substitute([expr], {apply("lgamma", Y + 1): LOG_FACTORIAL})[0]


class Prediction(NamedTuple):
    """The name of a symbol for one of the solver's outputs: at this observation, at the one before, or at eta = 0."""

    source: Source
    output: int
    moves: bool  # whether any parameter affects it


def _taken_from(source: Source, *exprs: Expr) -> list[Expr]:
    """The expressions, with the solver's outputs read from this source."""
    outputs = {leaf: solved(leaf) for leaf in leaves(exprs)}
    return substitute(exprs, {leaf: symbol(Prediction(source, *own)) for leaf, own in outputs.items() if own})


class Component(NamedTuple):
    """The observations at which ``applies`` is 1 have this distribution, unless a later component applies too."""

    applies: Expr
    distribution: Distribution
    arguments: tuple[Expr, ...]
    censoring: Censoring


class ObservationModel:
    """The ``components`` of a problem's likelihood, and the covariates that they mention.

    Without ``interaction``, the residual variance follows the prediction at eta = 0, as in NONMEM's FO and FOCE.
    """

    def __init__(self, problem: Problem, interaction: bool = True) -> None:
        self._problem = problem
        self._values = {Y: problem.y, ENDPOINT: problem.observations.endpoint[problem.rows]}
        self.previous = np.zeros(0, np.int64)  # for Markov residuals, the observation before each one

        self._sd_source = Source.JETS if interaction else Source.POPULATION_JETS

        # The plainly normal endpoints are one component, since the problem's variance covers them.
        endpoint = self._values[ENDPOINT]
        has_normal = any(type(each.distribution) is Normal for each in problem.model.endpoints)
        components = [self._normal(is_normal(problem.model, endpoint))] if has_normal else []
        for k, distribution, arguments in problem.responses:
            if type(distribution) is not Normal:
                applies = apply("eq", ENDPOINT, k) if len(problem.model.endpoints) > 1 else ONE
                in_jets = self._in_jets(distribution, arguments)
                components.append(Component(applies, distribution, in_jets, self._censoring(endpoint == k)))
        self.components = tuple(components)

    def _in_jets(self, distribution: Distribution, arguments: tuple[Expr, ...]) -> tuple[Expr, ...]:
        """The arguments, each read from the solution that it follows."""
        in_jets = _taken_from(Source.JETS, *arguments)
        if not isinstance(distribution, ConditionalNormal):
            return tuple(in_jets)
        as_variances = _taken_from(self._sd_source, *arguments)
        return tuple(in_jets[k] if distribution.is_location(k) else as_variances[k] for k in range(len(arguments)))

    def _normal(self, rows: NDArray) -> Component:
        problem = self._problem
        (mean,) = _taken_from(Source.JETS, FITTED)
        if problem.noise:
            variance = symbol(Prediction(Source.JETS, 1, True))  # the filter's variance of the next measurement
        else:
            (variance,) = _taken_from(self._sd_source, problem.variance)
        if problem.markov:
            mean, variance = self._given_previous(mean, variance)
        for k, distribution, arguments in problem.responses:
            if type(distribution) is Normal:  # a stated SD must be positive, though only its square is used
                (stated,) = _taken_from(self._sd_source, arguments[1])
                is_negative = ifelse(apply("eq", ENDPOINT, k), less(stated, 0), ZERO)
                variance += ifelse(is_negative, np.nan, ZERO)
        return Component(ONE, Normal(), (mean, apply("sqrt", variance)), self._censoring(rows))

    def covariate(self, leaf: Expr) -> NDArray:
        """Its value at each observation."""
        if leaf is LOG_FACTORIAL:
            return OPERATIONS["lgamma"](self._problem.y + 1)
        if leaf not in self._values:
            self._values[leaf] = variance_covariate(self._problem, leaf)
        return self._values[leaf]

    def _censoring(self, rows: NDArray) -> Censoring:
        """The kinds of censoring among these observations."""
        problem = self._problem
        if not problem.censored:
            return Censoring()
        is_censored = problem.censoring != 0
        has_limit = ~np.isnan(problem.limit)
        is_interval = is_censored & has_limit
        is_truncated = has_limit & problem.observations.truncated(problem.rows)
        self._values[censoring.SIDE] = problem.censoring
        self._values[censoring.LIMIT] = np.where(has_limit, problem.limit, problem.y)
        self._values[censoring.IS_INTERVAL] = is_interval
        self._values[censoring.POSSIBLE_SIDE] = is_truncated * np.where(problem.limit <= problem.y, -1, 1)
        return Censoring(*(bool(kind[rows].any()) for kind in (is_censored, is_interval, is_truncated)))

    def _given_previous(self, mean: Expr, variance: Expr) -> tuple[Expr, Expr]:
        """The mean and variance of an observation given the one before, for residuals with Markov correlation rho.

        With primes for the one before: mean + rho (sd / sd') (y' - mean'), and (1 - rho^2) sd^2.
        """
        problem = self._problem
        series = problem.series
        has_previous = series.previous >= 0
        self.previous = np.where(has_previous, series.previous, np.arange(len(has_previous)))

        earlier: dict[Expr, Expr] = {}
        for leaf in leaves([Y, mean, variance]):
            if isinstance(leaf.value, Prediction):
                earlier[leaf] = symbol(leaf.value._replace(source=Source.PREVIOUS_JETS))
            elif leaf not in problem.layout.directions:
                earlier[leaf] = symbol(("previous", len(earlier)))
                self._values[earlier[leaf]] = self.covariate(leaf)[self.previous]
        previous_residual, previous_variance = substitute([Y - mean, variance], earlier)

        gap = symbol(("observation", "gap"))
        linked = symbol(("observation", "has previous"))
        self._values |= {gap: series.gap, linked: has_previous}
        own = [c for c in problem.parameters.residual if c.kind is Kind.RESIDUAL_CORRELATION]
        rho = linked * series.structure.at(gap, [problem.layout.meanings[scalar_symbol(c.name)] for c in own])
        shift = rho * apply("sqrt", variance / previous_variance) * previous_residual
        return mean + shift, variance * (1 - rho * rho)


def variance_covariate(problem: Problem, leaf: Expr, rows: NDArray | None = None) -> NDArray:
    """A data column of the variance function, at these rows; by default at each of the problem's outputs."""
    rows = problem.rows if rows is None else rows
    return problem.observations.columns.finite(leaf, rows, "The variance function's covariate")


def omitted_constants(problem: Problem) -> NDArray:
    """For each endpoint, what the objective leaves out of -2 log-likelihood: log(2 pi) for each normal measurement."""
    measured = problem.observations.endpoint[problem.rows[problem.censoring == 0]]
    each = [endpoint.distribution.omitted_constant for endpoint in problem.model.endpoints]
    return np.array(each) * np.bincount(measured, minlength=len(each))
