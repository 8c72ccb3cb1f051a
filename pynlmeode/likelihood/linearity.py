"""Linear and generalised linear models, whose fixed effects have no rival values, and whose subjects one mode.

Their density is log-concave in the fixed and random effects together (Wedderburn 1976; Pratt 1981 for ordered
categories), and stays so when normal random effects are integrated out (Prekopa 1973). So for given variances there
is one optimum, however large a coefficient's standard error is.
"""

from __future__ import annotations

from functools import lru_cache

from pynlmeode.backend.jets import jacobian
from pynlmeode.model.language.expression import Expr, leaves, substitute
from pynlmeode.problem.problem import Problem


def is_generalised_linear(problem: Problem) -> bool:
    """Whether the model is linear, or each argument of its distributions is the inverse link of a linear predictor."""
    model = problem.model
    if model.is_linear and not problem.responses:
        return True
    if problem.states or model.mixture:
        return False
    directions = problem.layout.directions
    predictors: list[Expr] = []
    for endpoint in model.endpoints:
        if endpoint.distribution.inverse_link is None:
            return False
        for argument in substitute(list(endpoint.arguments), problem.layout.meanings):
            if argument.op == endpoint.distribution.inverse_link:
                predictors += argument.args
            elif not set(leaves([argument])).isdisjoint(directions):
                return False
    return _are_linear(tuple(predictors), directions)


@lru_cache(maxsize=64)
def _are_linear(predictors: tuple[Expr, ...], directions: tuple[Expr, ...]) -> bool:
    slopes = [slope for row in jacobian(predictors, directions) for slope in row]
    return set(leaves(slopes)).isdisjoint(directions)
