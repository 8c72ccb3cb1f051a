"""Each measurement's distribution in numbers, given its subject's parameters. Simulation and residuals start here."""

from __future__ import annotations

from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.design import Directions
from pynlmeode.errors import ModelError
from pynlmeode.likelihood.observation_model import variance_covariate
from pynlmeode.likelihood.requirements import first_broken
from pynlmeode.model.distributions import NONNEGATIVE, REAL, ConditionalNormal, Distribution, Normal
from pynlmeode.model.distributions.base import Requirement
from pynlmeode.model.language.expression import Expr, evaluate
from pynlmeode.model.language.functions import absolute, less
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.responses import Response, is_normal, solved, split_for_solver


class Stated(NamedTuple):
    """One endpoint's stated distribution, at its own measurements."""

    own: NDArray  # (measurements): marks the endpoint's
    distribution: Distribution
    arguments: tuple[NDArray, ...]  # each (replicates, the endpoint's measurements)


class ResponseDistributions:
    """The distributions at these ``rows`` of a problem's data.

    The methods take the solver's ``outputs`` as (replicates, rows, outputs): the mean, and then ``parts``.
    """

    def __init__(self, problem: Problem, rows: NDArray) -> None:
        self._problem = problem
        self._rows = rows
        self._endpoint = problem.observations.endpoint[rows]
        responses, self.parts = split_for_solver(problem.model, problem.parameters.distributions)
        self.responses = list(map(_with_plain_normal, responses))
        self.is_normal = is_normal(problem.model, self._endpoint)

    def stated(self, outputs: NDArray, when: str) -> list[Stated]:
        """The distributions that formulas state. An argument out of its range is an error, which says ``when``."""
        found = []
        for response in self.responses:
            own = self._endpoint == response.endpoint
            if not own.any():
                continue
            values = partial(_in_numbers, outputs[:, own])
            if fault := first_broken(_requirements(response), values, self._rows[own], self._problem):
                formula = self._problem.model.endpoints[response.endpoint].formula
                raise ModelError(
                    f"The model fails {when}: in {formula}, {fault}. Keep it in range with a transform, or a link "
                    "such as expit() or exp()."
                )
            found.append(Stated(own, response.distribution, tuple(map(values, response.arguments))))
        return found

    def sd(self, theta: NDArray, outputs: NDArray, stated: list[Stated]) -> NDArray:
        """The SD of each normal measurement, from its error model or its formula; 1 for the other measurements."""
        sd = np.sqrt(self._error_variance(theta, outputs))
        if stated:
            sd = np.array(np.broadcast_to(sd, outputs.shape[:2]))
        for own, distribution, arguments in stated:
            sd[:, own] = arguments[1] if isinstance(distribution, Normal) else 1.0
        failed = ~np.isfinite(sd)
        if failed.any():
            rows = self._rows[np.broadcast_to(failed, outputs.shape[:2]).any(axis=0)]
            raise ModelError(
                f"The residual variance is not finite at {self._problem.observations.columns.place(rows)}."
            )
        return sd

    def _error_variance(self, theta: NDArray, outputs: NDArray) -> NDArray:
        """The variance as the likelihood has it."""
        problem = self._problem
        residual = dict(zip(problem.layout.directions, self._directions_at(theta), strict=True))

        def lookup(leaf: Expr) -> NDArray:
            if output := solved(leaf):
                return outputs[:, :, output.output]
            return residual[leaf] if leaf in residual else variance_covariate(problem, leaf, self._rows)

        return evaluate(self._variance, lookup)

    @cached_property
    def _variance(self) -> Expr:
        return self._problem.variance_at(self._rows)

    @cached_property
    def _typical(self) -> tuple[NDArray, Directions]:
        """A place for theta, and the directions that follow it."""
        problem = self._problem
        theta = np.zeros(problem.parameters.size)
        return theta, Directions(problem.design, theta, np.zeros((problem.n_subjects, problem.n_effects)))

    def _directions_at(self, theta: NDArray) -> NDArray:
        """The directions of the first run. Those of the residual parameters are the same in every run."""
        own_theta, directions = self._typical
        own_theta[:] = theta
        directions.update(0, np.arange(self._problem.n_subjects))
        return directions.values[0]


def _with_plain_normal(response: Response) -> Response:
    endpoint, distribution, arguments = response
    if isinstance(distribution, ConditionalNormal):
        return Response(endpoint, Normal(), distribution.as_normal(*arguments))
    return response


def _in_numbers(outputs: NDArray, expr: Expr) -> NDArray:
    """An expression in the solver's outputs, as (replicates, rows)."""
    return np.broadcast_to(evaluate(expr, lambda leaf: outputs[:, :, _position(leaf)]), outputs.shape[:2])


def _position(leaf: Expr) -> int:
    """The position of the output that a symbol stands for."""
    output = solved(leaf)
    assert output is not None
    return output.output


def _requirements(response: Response) -> list[Requirement]:
    """What the arguments must satisfy, for a value to be drawn or ranked."""
    _, distribution, arguments = response
    if isinstance(distribution, Normal):  # an SD of zero leaves the mean, as a proportional error does before a dose
        sd = arguments[1]
        return [Requirement("sd", NONNEGATIVE.text, sd, NONNEGATIVE.contains(sd))]
    finite = [
        Requirement(name, "finite", argument, less(absolute(argument), np.inf))
        for (name, allowed), argument in zip(distribution.arguments.items(), arguments, strict=False)
        if allowed is not REAL  # a mean may be the logarithm of zero
    ]
    return [*distribution.requirements(*arguments), *finite]
