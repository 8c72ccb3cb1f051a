"""Screening: a rough search from a rival start, which is given up as soon as it cannot matter.

It computes no Hessian and reviews no modes, which together are about half of a fit's work.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.carrying import modes_at
from pynlmeode.estimators.conditional.estimator import NONSMOOTH_SEARCH, SMOOTH_SEARCH
from pynlmeode.estimators.rivals.proposals import Rival
from pynlmeode.estimators.trust_region import TrustRegion
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.results.estimate import Settings
from pynlmeode.results.methods import Algorithm

MAX_STEPS = 40
NEARLY_SETTLED = 1.0  # with a smaller promise than this, the step is a fair estimate of the optimum
SETTLED = 0.02  # a search has settled when its next step promises less than this
WIDE_RADIUS = 2.0  # the promise is that of a step this long, however short the search's own steps are


class Position(NamedTuple):
    """Where a rough search stands."""

    theta: NDArray
    ofv: float
    promise: float  # what the next step is expected to gain
    next_theta: NDArray  # and where it leads
    eta: NDArray  # (subjects, effects): the modes at theta

    @property
    def settled(self) -> bool:
        return self.promise < SETTLED


def rough_search(
    evaluator: Evaluator, restarted_objective: Callable[[], MarginalLikelihood], rival: Rival, settings: Settings
) -> Iterator[Position]:
    """The position after each step of the method's own search, until it settles. None is given if the model fails."""
    if settings.estimator.algorithm is Algorithm.LINDSTROM_BATES:
        positions = _lindstrom_bates(evaluator, rival, settings)
    else:
        positions = _conditional(evaluator, restarted_objective(), rival)
    for _, position in zip(range(MAX_STEPS), positions, strict=False):
        if not math.isfinite(position.ofv + position.promise):
            return
        yield position
        if position.settled:
            return


def _conditional(evaluator: Evaluator, objective: MarginalLikelihood, rival: Rival) -> Iterator[Position]:
    theta, coordinates = rival.theta, rival.coordinates
    if rival.eta is not None:
        objective.guess_modes(modes_at(evaluator.problem, theta, rival.eta))
    first = objective.evaluate(theta)
    if not math.isfinite(first[0]):
        return
    search = NONSMOOTH_SEARCH if objective.nonsmooth else SMOOTH_SEARCH
    region = TrustRegion(objective, coordinates, theta, first, scoring_gain=search.scoring_gain, noise=search.noise)
    eta = evaluator.eta.copy()
    while region.is_finite:
        wide = region.propose(max(region.radius, WIDE_RADIUS))
        next_theta = np.clip(coordinates.theta(coordinates.x(region.theta) + wide.step), *coordinates.limits)
        yield Position(region.theta, region.value, wide.gain, next_theta, eta)
        proposal = wide if wide.length <= region.radius else region.propose(region.radius)
        if not proposal.gain > search.gain_tolerance:
            return
        if region.attempt(proposal):
            eta = evaluator.eta.copy()


def _lindstrom_bates(evaluator: Evaluator, rival: Rival, settings: Settings) -> Iterator[Position]:
    from pynlmeode.estimators.lindstrom_bates.alternation import Alternation
    from pynlmeode.estimators.lindstrom_bates.steps import Steps

    steps = Steps(evaluator, rival.theta, rival.coordinates, settings.reml, rival.eta)
    alternation = Alternation(steps, rival.coordinates, MAX_STEPS, report=lambda _: None)
    for fit in alternation.plain_rounds():
        yield Position(steps.point.theta, fit.value, fit.distance, steps.point.theta, steps.point.eta)
