"""Distributions that formulas state, bound to data: which of their parts the solver computes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.model.distributions import PROBABILITY, REAL, ConditionalNormal, Distribution, Hazard, Levelled
from pynlmeode.model.distributions.categories import level_symbols
from pynlmeode.model.distributions.logarithms import keep_link
from pynlmeode.model.language.expression import ZERO, Expr, constant, level, names, symbol
from pynlmeode.model.language.functions import ifelse
from pynlmeode.model.language.history import CARRIED, DOSE, ETA, TAD, calls
from pynlmeode.model.model import Endpoint, Model
from pynlmeode.model.variance import FITTED
from pynlmeode.problem.residual import by_endpoint

FIRST_PART = 2  # the solver's first output is the mean, and the place of the second is kept for the variance


class Solved(NamedTuple):
    """The name of a symbol that stands for one of the solver's outputs."""

    output: int
    moves: bool  # whether any parameter affects it


def solved(leaf: Expr) -> Solved | None:
    """Which output this symbol stands for, if any."""
    if leaf is FITTED:
        return Solved(0, True)
    return leaf.value if isinstance(leaf.value, Solved) else None


class Response(NamedTuple):
    """One endpoint's stated distribution, with its arguments in terms of the solver's outputs."""

    endpoint: int
    distribution: Distribution
    arguments: tuple[Expr, ...]


def level_values(model: Model, distributions: list[Distribution]) -> dict[Expr, Expr]:
    """The number that each symbol for a level stands for, in the endpoints' means."""
    values: dict[Expr, Expr] = {}
    for endpoint, distribution in zip(model.endpoints, distributions, strict=True):
        if isinstance(distribution, Levelled):
            symbols = level_symbols(endpoint.key, len(distribution.levels))
            values |= dict(zip(symbols, map(constant, distribution.levels), strict=True))
    return values


def split_for_solver(model: Model, distributions: list[Distribution]) -> tuple[list[Response], list[Expr]]:
    """The stated distributions, and the outputs that they need from the solver after the mean."""
    responses = []
    parts_by_endpoint: list[list[Expr]] = []
    for k, (endpoint, distribution) in enumerate(zip(model.endpoints, distributions, strict=True)):
        parts: list[Expr] = []
        if endpoint.arguments:
            responses.append(Response(k, distribution, _in_outputs(model, endpoint, parts)))
        parts_by_endpoint.append(parts)
    if not (count := max(map(len, parts_by_endpoint))):
        return responses, []
    padded = [[*parts, *[ZERO] * (count - len(parts))] for parts in parts_by_endpoint]
    return responses, [ZERO, *(by_endpoint(model, list(same_place)) for same_place in zip(*padded, strict=True))]


def _in_outputs(model: Model, endpoint: Endpoint, parts: list[Expr]) -> tuple[Expr, ...]:
    """The endpoint's arguments in terms of outputs. What the solver must compute for them is added to ``parts``."""
    modelled = {*model.parameters, *model.states, *(hazard.increment.value for hazard in model.hazards.values())}

    def stand_in(expr: Expr) -> Expr:
        if expr is endpoint.mean:
            return FITTED
        if expr not in parts:
            parts.append(expr)
        moves = not modelled.isdisjoint(names([expr])) or bool(calls([expr], ETA, TAD, DOSE, CARRIED))
        return symbol(Solved(FIRST_PART + parts.index(expr), moves))

    if isinstance(endpoint.distribution, Hazard):
        return tuple(map(stand_in, endpoint.distribution.solved_arguments(*endpoint.arguments)))
    if isinstance(endpoint.distribution, ConditionalNormal):
        return tuple(map(stand_in, endpoint.arguments))
    ranges = list(endpoint.distribution.arguments.values()) or [PROBABILITY] * len(endpoint.arguments)  # of levels
    pairs = zip(endpoint.arguments, ranges, strict=True)
    return tuple(stand_in(expr) if allowed is REAL else keep_link(expr, stand_in) for expr, allowed in pairs)


def with_stated_variances(model: Model, variance: Expr, responses: list[Response]) -> Expr:
    """``variance``, which is the error models', with that of each stated distribution on its own rows."""
    for k, distribution, arguments in responses:
        own = distribution.variance(*arguments)
        is_own = level(symbol(model.endpoint), model.endpoints[k].key)
        variance = ifelse(is_own, own, variance) if len(model.endpoints) > 1 else own
    return variance


def is_normal(model: Model, endpoint_of_row: NDArray) -> NDArray:
    """Whether each of these rows has a normal distribution."""
    return np.array([endpoint.is_normal for endpoint in model.endpoints])[endpoint_of_row]
