"""A likelihood in which each endpoint's share is raised to a power, as semi-modular inference needs."""

from __future__ import annotations

from functools import cache, wraps

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.joint_density import JointDensity, Loop
from pynlmeode.likelihood.observation_loop import Result, Source
from pynlmeode.likelihood.observation_model import ENDPOINT
from pynlmeode.likelihood.terms import Quantity, Terms
from pynlmeode.model.language.expression import ZERO, apply
from pynlmeode.model.language.functions import ifelse


def tempered_loop(density: JointDensity, powers: NDArray | None, *quantities: Quantity) -> Loop:
    """As ``density.loop``, with each observation's share multiplied by its endpoint's power, if there are powers."""
    if powers is None:
        return density.loop(*quantities)
    by_run = np.tile(powers, (len(density.design.x), 1))
    return density.loop(*map(_tempered, quantities), run_inputs=by_run)


@cache
def _tempered(quantity: Quantity) -> Quantity:
    """The powers are the run's inputs, so that one compiled program serves any of them."""

    @wraps(quantity)
    def weighted(terms: Terms) -> Result:
        power = ZERO
        for k in range(terms.n_endpoints):
            power = ifelse(apply("eq", ENDPOINT, k), Source.RUN_INPUTS.column(k), power)
        shape, expressions = quantity(terms)
        return Result(shape, {place: power * expr for place, expr in expressions.items()})

    return weighted
