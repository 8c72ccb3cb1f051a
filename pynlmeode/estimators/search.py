"""``Search``: a first attempt at a model without a mixture, and then its rivals and any scattered starts."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.carrying import NOTHING, Carried, carried_from, modes_at
from pynlmeode.estimators.conditional.estimator import conditional, conditional_objective
from pynlmeode.estimators.methods import routine_of
from pynlmeode.estimators.outcome import Outcome
from pynlmeode.estimators.progress import FitProgress
from pynlmeode.estimators.ranges import with_other_ranges
from pynlmeode.estimators.rivals.choice import TIE
from pynlmeode.estimators.rivals.proposals import Rival
from pynlmeode.estimators.rivals.screening import Position, rough_search
from pynlmeode.estimators.rivals.search import Origin, RivalSearch
from pynlmeode.estimators.rivals.variances import with_less_noise, with_wider_effects
from pynlmeode.estimators.starts import Start
from pynlmeode.likelihood.evaluator import COSTLY, Evaluator
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.problem.problem import Problem
from pynlmeode.results.estimate import Settings

VERY_COSTLY = 10 * COSTLY  # the few solutions that choose starts then repay the compiling of a system of their own


class Search(RivalSearch):
    """The first attempt goes on from the modes and the curvature of any earlier fit of the same data.

    ``as_given`` is for a start that must be tried first. If it is poor, a pooled fit then gives a rival.
    """

    def __init__(
        self,
        problem: Problem,
        settings: Settings,
        threads: int | None,
        progress: FitProgress,
        origin: Origin | None,
        as_given: bool = False,
    ) -> None:
        super().__init__(problem, settings, threads, progress, origin)
        self._earlier = origin.earlier if origin and origin.has_same_data else None
        self._as_given = as_given
        self._routine = routine_of(settings.estimator.algorithm)
        numerics = self._numerics
        self.evaluator = Evaluator(problem, settings.estimator.derivative_order, numerics)
        self.first_order = self.evaluator  # for work that needs no second derivatives
        if self.evaluator.order > 1 and self.evaluator.cost >= VERY_COSTLY:
            self.first_order = Evaluator(problem, 1, numerics)
        self._without_noise = Evaluator(problem.twin("ignore"), 1, numerics) if problem.noise else self.first_order
        self._objective: MarginalLikelihood | None = None

    def run(self) -> Outcome:
        """Search, and give the best outcome."""
        settings = self._settings
        start = Start(self._without_noise)
        self._unmended = start.theta
        earlier = self._earlier if self._routine is conditional else None
        self._carried = carried_from(earlier, self._problem, start.theta)
        if not (settings.max_iter and self._problem.parameters.size):
            self._finish(Rival(start.theta, start.coordinates))
            return self.outcomes[0]

        scale = start.coordinates.scale[: self._p]
        is_at_earlier_optimum = self._carried.curvature is not None
        self._is_poor = bool(self._p) and not is_at_earlier_optimum and start.is_poor()
        self._prepare_rivals(start, self._without_noise)
        self._first_attempt(self._is_poor and not self._as_given)
        if self._wants_rivals():
            self._relieve_filter_if_better()
            self._try_rivals()
        if settings.multistart > 1:
            self._try_scattered(scale)
        self.messages = self._phases.flip_flop(self.best.theta[: self._p])
        return self.best

    def _restarted_objective(self) -> MarginalLikelihood:
        """A conditional method's objective, with no past. One is in use at a time, so all share their memory."""
        if self._objective is None:
            self._objective = conditional_objective(self.evaluator, self._settings)
        self._objective.restart()
        return self._objective

    def _rough_search(self, rival: Rival) -> Iterator[Position]:
        return rough_search(self.evaluator, self._restarted_objective, rival, self._settings)

    # The first attempt

    def _first_attempt(self, is_poor: bool) -> None:
        """Fit from the model's start or, if that is poor, from a pooled fit. Where the model fails, try the next."""
        start = self._start
        given = self._given
        as_given = Rival(start.theta, start.coordinates)
        from_beta = self._proposals.from_beta
        starts: list[Callable[[], Rival]] = [lambda: from_beta(None)]
        if is_poor:
            starts = [self._mended_if_better, lambda: from_beta(given)]
        if self._p:
            starts.append(lambda: from_beta(start.mended(given, scatter=True)))
        failures = []
        for choose_start in starts:
            try:
                self._first = choose_start()
                self._finish(self._first)
                break
            except ModelError as error:
                failures.append(error)
        if not self.outcomes or self._settings.multistart:
            for theta in with_other_ranges(self._problem, start.theta):
                with suppress(ModelError):  # in two coordinates, a linear correlation need not be positive definite
                    self._first = Rival(theta, start.coordinates)
                    self._finish(self._first)
        for rival in with_less_noise(self._problem, as_given):
            if not self.outcomes:
                with suppress(ModelError):
                    self._first = rival
                    self._finish(rival)
        if not self.outcomes:
            raise failures[0]

    def _relieve_filter_if_better(self) -> None:
        """Search again if the best outcome is beaten by its own estimates with less system noise or wider effects."""
        best = self.best
        own = Rival(best.theta, best.coordinates)
        if self._routine is not conditional:
            return
        # With less noise the filter stays near the curve, so one start serves for the modes. With None, many are tried.
        zeros = np.zeros(best.estimate.eta.shape)
        trials: list[tuple[Rival, NDArray | None]] = [(rival, zeros) for rival in with_less_noise(self._problem, own)]
        trials += [(rival, None) for rival in with_wider_effects(self._problem, own)]
        for rival, modes in trials:
            if self._restarted_objective().evaluate(rival.theta, modes)[0] < best.estimate.ofv - TIE:
                with suppress(ModelError):
                    self._finish(rival)
                if self.best is not best:
                    self._relieve_filter_if_better()
                    return

    def _mended_if_better(self) -> Rival:
        """The start from a pooled fit, unless the method's own objective is lower at the given one.

        Where subjects differ much, the typical curve is far from the data even at the optimum.
        """
        start = self._start
        given = self._proposals.from_beta(None)
        mended = self._proposals.from_beta(start.mended(self._given))
        has_modes = self._routine is conditional and self._problem.n_effects
        if start.was_guessed or not has_modes:
            return mended
        objective = self._restarted_objective()

        def evaluated(rival: Rival) -> tuple[float, Rival]:
            value, _ = objective.evaluate(rival.theta)
            return value, rival._replace(eta=self.evaluator.eta.copy())

        of_given, given = evaluated(given)
        of_mended, mended = evaluated(mended)
        better = given if of_given < of_mended else mended
        start.theta, start.coordinates = better.theta, better.coordinates
        return better

    def _finish(self, rival: Rival) -> None:
        """Search from here to the end."""
        self._tried.append(rival.theta)
        routine = self._routine
        if routine is conditional:
            routine = partial(conditional, carried=self._carried_to(rival), objective=self._restarted_objective())
        outcome = routine(self.evaluator, rival.theta, rival.coordinates, self._settings, self._progress.report)
        if math.isfinite(outcome.estimate.ofv) or not self.outcomes:
            self.outcomes.append(outcome)

    def _carried_to(self, rival: Rival) -> Carried:
        """What an earlier fit knows of this start, or else the modes that have been found there."""
        carried = self._carried if rival.theta is self._unmended else NOTHING
        if carried is NOTHING and rival.eta is not None:
            return Carried(modes_at(self._problem, rival.theta, rival.eta))
        return carried

    def _try_scattered(self, scale: NDArray) -> None:
        """Search to the end from each further start that ``multistart`` asks for."""
        count = self._settings.multistart
        rng = np.random.default_rng(self._settings.seed)
        for number in range(2, count + 1):
            self._progress.begin(f"start {number} of {count}")
            with suppress(ModelError):
                self._finish(self._proposals.from_beta(self._start.scattered(self._given, scale, rng)))
