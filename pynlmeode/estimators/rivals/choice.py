"""Which of several optima a fit gives, and which others it tells of.

The lowest objective wins, with three exceptions.

- A sound optimum is preferred to a slightly lower point that is in doubt.
- Of two that tie, the one on the start's branch is kept, and otherwise the one found first.
- Flip-flop twins have the same typical curve, so only the assumed form of the random effects tells them apart. Unless
  the start had it so, a fit in which absorption is the slowest phase must win by ``DECISIVE``. It cannot win at all
  where it may only be making up for that form: if its random effects move the curve in a way that its twin's cannot,
  or if one of them has gone to zero. (On theophylline with no random effect on ka, the slow twin gains 66.)
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.outcome import Outcome
from pynlmeode.estimators.rivals.twins import Phases, phases_of
from pynlmeode.results.fit import Fit

# All are differences in the objective.
DECISIVE = 10.0  # twice a log Bayes factor above this is "very strong" evidence (Kass and Raftery 1995)
ABOUT_EQUAL = 4.0  # less than a likelihood-ratio test would call significant: 3.84, rounded up
TIE = 0.1  # as between two searches of the same flat valley

FASTEST_ABSORPTION = range(1)  # the branch of a fit that was given no start

AT_ZERO = 0.1  # an SD, as a share of its scale: 3% of its start


def handicap(outcome: Outcome) -> float:
    """What a point that is in doubt must win by."""
    if not outcome.estimate.converged:
        return ABOUT_EQUAL
    return 2 * TIE if outcome.doubtful else 0.0


def rank(outcome: Outcome) -> float:
    return outcome.estimate.ofv + handicap(outcome)


def home_of(phases: Phases, beta: NDArray, earlier: Fit | None) -> range:
    """The branch of a fit that starts at ``beta``: the numbers of phases that may be faster than absorption.

    If the model has gained compartments since the ``earlier`` fit, each new phase may be faster or slower.
    """
    if earlier is not None and len(earlier.problem.states) < len(phases.subject.problem.states):
        old = earlier.problem.twin("ignore") if earlier.problem.noise else earlier.problem
        old_beta = old.parameters.vector(earlier.estimate.values)[: old.parameters.n_fixed]
        old_phases = phases_of(old, old_beta)
        n_old = old_phases.count(old_beta)
        n_added = phases.count(beta) - n_old
        if n_old and n_added > 0:
            faster, _ = old_phases.branch(old_beta)
            return range(faster, faster + n_added + 1)
    faster, _ = phases.branch(beta)
    return range(faster, faster + 1)


class Choice:
    """The rule, for a fit whose start is on the branch ``home``; see ``home_of``."""

    def __init__(self, phases: Phases, home: range, coordinates: Coordinates) -> None:
        self._phases = phases
        parameters = phases.subject.problem.parameters
        self._p = parameters.n_fixed
        self._random = slice(len(parameters.free), None)
        self._least_sds = (AT_ZERO * coordinates.scale * coordinates.folded)[self._random]
        self.twins_vary_alike = True  # until a twin is found that does not
        self._home = home
        self.has_new_phase = len(home) > 1

    def _branch(self, theta: NDArray) -> tuple[int, bool]:
        return self._phases.branch(theta[: self._p])

    def is_at_home(self, theta: NDArray) -> bool:
        """Whether this is on the start's branch."""
        faster, _ = self._branch(theta)
        return faster in self._home

    def cost_of_leaving(self, theta: NDArray) -> float:
        """What a point must win by, in a fit that is to stay on its start's branch.

        It cannot leave, unless the model has a new phase, for which a slow absorption may have stood in.
        """
        faster, _ = self._branch(theta)
        if faster in self._home:
            return 0.0
        return DECISIVE if self.has_new_phase and faster < self._home.start else math.inf

    def penalty(self, theta: NDArray) -> float:
        """What a point on this branch must win by."""
        if self.is_at_home(theta):
            return 0.0
        _, is_flipped = self._branch(theta)
        if not is_flipped:
            return 2 * TIE
        has_sd_at_zero = np.any(np.abs(theta[self._random]) < self._least_sds)
        return DECISIVE if self.twins_vary_alike and not has_sd_at_zero else math.inf

    def score(self, outcome: Outcome) -> float:
        return rank(outcome) + self.penalty(outcome.theta)

    def best(self, outcomes: Sequence[Outcome]) -> Outcome:
        """``outcomes`` are in the order in which they were found. A branch counts only for an optimum that is sound."""
        if len(outcomes) == 1:
            return outcomes[0]
        has_sound_home = any(not handicap(one) and self.penalty(one.theta) < DECISIVE for one in outcomes)
        lowest = min(outcomes, key=rank)
        key = self.score if has_sound_home or self.penalty(lowest.theta) < DECISIVE else rank
        least = min(map(key, outcomes))
        return next((one for one in outcomes if key(one) <= least + TIE / 2), lowest)
