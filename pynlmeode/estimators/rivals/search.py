"""``RivalSearch``: after a first attempt, other starts are tried for as long as the work allowed lasts."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.outcome import Outcome
from pynlmeode.estimators.progress import FitProgress
from pynlmeode.estimators.rivals.choice import (
    ABOUT_EQUAL,
    DECISIVE,
    FASTEST_ABSORPTION,
    TIE,
    Choice,
    handicap,
    home_of,
    rank,
)
from pynlmeode.estimators.rivals.proposals import Proposals, Rival
from pynlmeode.estimators.rivals.screening import NEARLY_SETTLED, Position
from pynlmeode.estimators.rivals.twins import phases_of
from pynlmeode.estimators.rivals.variances import (
    other_additive_errors,
    other_residual_shares,
    other_variances,
    proportional_errors,
    vanished_variances,
)
from pynlmeode.estimators.starts import Start
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.work import OutOfWork, WorkMeter
from pynlmeode.model.transforms import Kind
from pynlmeode.problem.problem import Problem
from pynlmeode.results.estimate import Settings
from pynlmeode.results.fit import Fit

# The work allowed after a converged first attempt is as much again, or half a second. The meter's prices are rough,
# so only this share of either is used.
SHARE_USED = 0.8
LEAST_ALLOWANCE = 0.5  # nominal seconds
UNCONVERGED_ALLOWANCE = 3.0  # times as much, while there is no converged fit to give

# A rough search is given up when it would not get there with so many times what its steps now gain.
CLOSE_OPTIMISM = 2.5  # next to an optimum, the quadratic model is nearly right
FAR_OPTIMISM = 20.0  # far from one, a search may crawl for a while
WORST_PROMISE = 10.0  # the last step's gain stands for the next one's, up to so many times what that promises
MOST_FAILURES = 3  # after so many steps in a row that gain nothing, its promises no longer count

PREDICTION_ERROR = 2.0  # a twin that is predicted to lose by less than this is searched all the same

MANY_ITERATIONS = 30  # a first search that took more has wandered, and may have strayed
SAME_START = 0.1  # two starts count as one if no parameter differs by this much, where 1 is a large step
# The objective's rise from an optimum to a point, by the expected information there:
SAME_OPTIMUM = 1.0  # below this, a search is heading for that optimum
DISTINCT = 4 * ABOUT_EQUAL  # above this, a point that fits about as well may have a ridge between them
LEAST_RIDGE = 0.02  # and it has, if the objective itself is this much higher halfway


class Origin(NamedTuple):
    """Says that a model starts at an optimum of much the same data."""

    earlier: Fit | None = None  # the fit that found it, if there is one
    has_same_data: bool = False  # whether that was a fit of this very data


class OtherOptimum(NamedTuple):
    theta: NDArray
    ofv: float
    is_twin: bool


class RivalSearch(ABC):
    """Finds the ``best`` of the ``outcomes``, which are the searches that were carried to their end.

    A subclass makes the first attempt, and says how to search from a start.

    A fit that has an ``origin`` stays on its start's side of a flip-flop. Unless the model has gained more than
    covariates, other starts are then tried only if the search ends in doubt.
    """

    _first: Rival  # where the first attempt began
    _as_given = False  # whether that had to be the model's own start,
    _is_poor = False  # and whether the typical curve is far from the data there

    def __init__(
        self, problem: Problem, settings: Settings, threads: int | None, progress: FitProgress, origin: Origin | None
    ) -> None:
        self._problem = problem
        self._settings = settings
        self._progress = progress
        self._origin = origin
        self._on_branch = origin is not None
        self._p = problem.parameters.n_fixed
        self.meter = WorkMeter(problem)
        self._numerics = Numerics(settings.rtol, settings.solver, threads, self.meter)
        self.outcomes: list[Outcome] = []
        self._seen: list[OtherOptimum] = []  # where rough searches settled
        self._tried: list[NDArray] = []
        self._weak_by_outcome: dict[int, NDArray] = {}
        self.messages: list[str] = []

    @abstractmethod
    def _finish(self, rival: Rival) -> None:
        """Search from here to the end, and add the outcome."""

    @abstractmethod
    def _rough_search(self, rival: Rival) -> Iterator[Position]:
        """The position after each step of a rough search from here."""

    @property
    def best(self) -> Outcome:
        return self._choice.best(self.outcomes)

    def _prepare_rivals(self, start: Start, evaluator: Evaluator) -> None:
        """``evaluator`` is the one that ``start`` has."""
        self._start = start
        self._given = given = start.theta[: self._p]
        self._phases = phases_of(evaluator.problem, given)
        earlier = self._origin.earlier if self._origin else None
        home = FASTEST_ABSORPTION if start.was_guessed and earlier is None else home_of(self._phases, given, earlier)
        self._choice = Choice(self._phases, home, start.coordinates)
        self._proposals = Proposals(evaluator, start, self._phases)

    def _wants_rivals(self) -> bool:
        settings = self._settings
        if not (settings.multistart and settings.estimator.tries_rivals):
            return False
        return self.best.estimate.iterations < settings.max_iter

    def _try_rivals(self) -> None:
        """Screen the rivals in the order of their promise, and finish those that may win."""
        meter = self.meter
        allowance = SHARE_USED * max(meter.spent, LEAST_ALLOWANCE)
        if not self.best.estimate.converged:
            allowance *= UNCONVERGED_ALLOWANCE
        self._leader: Rival | None = None  # a rough search's position, if it has passed the best outcome
        meter.allow(allowance)
        try:
            for kind, rivals in self._rivals():
                with suppress(ModelError):  # the model fails at such a start
                    for rival in rivals:
                        self._screen(kind, rival)
        except OutOfWork:
            self._progress.note("the work allowed for other starts is done")
        meter.allow(math.inf)
        if self._leader:  # the first attempt is known not to be the answer, so this search takes its place
            with suppress(ModelError):
                self._finish(self._leader)

    def _rivals(self) -> Iterator[tuple[str, Iterator[Rival]]]:
        """Each kind of rival is made from the best outcome at the time, and only if there is still a reason for it."""
        proposals = self._proposals
        parameters = self._problem.parameters
        additive_errors = partial(other_additive_errors, self._problem)
        if self._on_branch and not self._has_new_parameters():
            if any(c.kind is Kind.ADDITIVE and np.isnan(c.value) for c in parameters.free):  # so it was at zero
                yield from self._until_no_better("another additive error", additive_errors)
            if handicap(self.best) and self._p:
                yield "another start", proposals.restarts(self._given, thorough=False)
            return

        first = self.best
        # From far off, a count's or a probability's likelihood can be flat to rounding, and stop a search in doubt.
        is_sound = not handicap(first) if self._problem.responses else first.estimate.converged
        if is_sound and self._start.has_one_optimum:
            yield "other variances", other_variances(parameters, self._first, self._has_strayed())
            yield "a vanished variance revived", vanished_variances(parameters, self.best, self._first)
            return

        if self._as_given and self._is_poor:
            yield "a pooled fit", proposals.pooled_fit(self._given)
        if self._on_branch and self._in_trouble():
            yield "a fresh start", proposals.pooled_fit()
        wants_twins = not self._on_branch or self._choice.has_new_phase
        if wants_twins and not handicap(first):
            yield "a twin", proposals.twins(first, self._in_trouble())
        yield from self._until_no_better("another lag or duration", proposals.other_event_times)
        yield from self._until_no_better(
            "a collapsed part revived", lambda best: proposals.revived(best, self._weak(best))
        )
        yield "a vanished variance revived", vanished_variances(parameters, self.best, self._first)
        yield "another residual share", other_residual_shares(self._problem, self.best, self._first)
        yield from self._until_no_better("another additive error", additive_errors)
        yield "a proportional error", proportional_errors(self._problem, self._first)
        yield "other phases", proposals.redistributed(self.best)
        yield "other variances", other_variances(parameters, self._first, self._in_trouble())
        if self._p and self._in_trouble():
            yield "another start", proposals.restarts(self._given, thorough=True)
        if wants_twins and (self.best is not first or handicap(first)):
            yield "a twin", proposals.twins(self.best, in_trouble=True)

    def _until_no_better(
        self, kind: str, rivals_of: Callable[[Outcome], Iterator[Rival]]
    ) -> Iterator[tuple[str, Iterator[Rival]]]:
        """These rivals of the best outcome, and again of each that beats it: one such trap may hide another."""
        best = None
        while self.best is not best:
            best = self.best
            yield kind, self._while_best(best, rivals_of(best))

    def _while_best(self, outcome: Outcome, rivals: Iterator[Rival]) -> Iterator[Rival]:
        for rival in rivals:
            yield rival
            if self.best is not outcome:
                return

    def _has_new_parameters(self) -> bool:
        fitted = self._problem.model.fitted
        if fitted is None:
            return False
        parameters = self._problem.parameters
        known = set(fitted.estimates)
        if not handicap(self.best):  # then a new covariate has only moved the earlier optimum
            known.update(c.name for c in parameters.fixed if parameters.is_covariate_effect(c))
        return any(not entry.held and known.isdisjoint({entry.name, entry.label}) for entry in parameters.table)

    def _in_trouble(self) -> bool:
        """Whether anything about the best outcome suggests that it is not the optimum that was meant."""
        return self._has_strayed() or len(self._weak(self.best)) > 0

    def _has_strayed(self) -> bool:
        """Whether the best search ended in doubt, took long, or made a random effect very large."""
        best = self.best
        return bool(handicap(best)) or best.estimate.iterations > MANY_ITERATIONS or self._proposals.has_large_sd(best)

    def _weak(self, outcome: Outcome) -> NDArray:
        if id(outcome) not in self._weak_by_outcome:
            self._weak_by_outcome[id(outcome)] = self._proposals.weak(outcome)
        return self._weak_by_outcome[id(outcome)]

    def _screen(self, kind: str, rival: Rival) -> None:
        """Search roughly from the rival. Finish the search if it may win, and note where it ends if it is close."""
        if any(np.max(np.abs(rival.theta - earlier) / rival.coordinates.scale) < SAME_START for earlier in self._tried):
            return
        self._tried.append(rival.theta)
        self._progress.begin(kind)
        if rival.is_twin and not rival.varies_alike:
            self._choice.twins_vary_alike = False
        if rival.ofv is not None and self._margin(rival.theta, rival.ofv) < -PREDICTION_ERROR:
            self._seen.append(OtherOptimum(rival.theta, rival.ofv, rival.is_twin))
            return
        if rival.held_first:
            nested = self._follow(rival._replace(coordinates=rival.held_first))
            if nested is None:
                return
            rival = rival._replace(theta=nested.theta, eta=nested.eta)
        position = self._follow(rival)
        if position is None:
            return
        if self._may_win(position) or (rival.is_twin and self._may_win_after_review(position)):
            self._leader = None
            self._finish_leader(rival, position)
        elif position.settled and not rival.is_relabelled:
            self._seen.append(OtherOptimum(position.theta, position.ofv, rival.is_twin))
        elif rival.is_twin and position.promise < NEARLY_SETTLED:
            self._seen.append(OtherOptimum(position.next_theta, position.ofv - position.promise, is_twin=True))

    def _finish_leader(self, rival: Rival, position: Position) -> None:
        leader = rival._replace(theta=position.theta, eta=position.eta)
        before = self.best
        if self._is_clearly_ahead(position):
            self._leader = leader
        try:
            self._finish(leader)
        except ModelError:
            self._leader = None
            return
        self._leader = None
        if rival.is_twin:
            for outcome in (before, self.outcomes[-1]):
                self._seen.append(OtherOptimum(outcome.theta, outcome.estimate.ofv, is_twin=True))

    def _follow(self, rival: Rival) -> Position | None:
        """Where a rough search from the rival ends; None if it is given up."""
        optimism = CLOSE_OPTIMISM if rival.is_close else FAR_OPTIMISM
        of_interest = self._to_beat(rival.is_twin and self._choice.penalty(rival.theta) < DECISIVE) + (
            DECISIVE if rival.is_twin else ABOUT_EQUAL
        )
        position = None
        failures = 0
        for latest in self._rough_search(rival):
            gained = position.ofv - latest.ofv if position else 0.0
            failures = failures + 1 if position and gained == 0 else 0
            position = latest
            self._progress.report(position.ofv)
            next_gain = max(position.promise, min(gained, WORST_PROMISE * position.promise))
            if failures >= MOST_FAILURES:
                next_gain = 0.0
            hope = position.ofv - optimism * next_gain
            if hope > of_interest:
                return None
            if any(_is_heading_for(outcome, position) for outcome in self.outcomes):
                return None
            if self._is_clearly_ahead(position) and not rival.held_first:
                return position
            if rival.is_twin and position.promise < NEARLY_SETTLED and self._margin(position.theta, hope) < 0:
                return position
        return position

    def _to_beat(self, with_penalty: bool) -> float:
        """The best outcome's objective with its handicap, and perhaps with the penalty for its branch."""
        return self._choice.score(self.best) if with_penalty else rank(self.best)

    def _margin(self, theta: NDArray, ofv: float) -> float:
        """By how much a search that ended here would beat the best outcome; or at most, if that is negative."""
        choice = self._choice
        if choice.score(self.best) - ofv < -DECISIVE:
            return -DECISIVE
        if self._on_branch:
            ofv += choice.cost_of_leaving(theta)
        penalty = choice.penalty(theta)
        if penalty >= DECISIVE and choice.penalty(self.best.theta) >= DECISIVE:  # both absorb slowly
            return rank(self.best) - ofv
        return choice.score(self.best) - ofv - penalty

    def _may_win(self, position: Position) -> bool:
        return self._margin(position.theta, position.ofv) + min(position.promise, TIE) > TIE

    def _may_win_after_review(self, position: Position) -> bool:
        """Whether a slow twin is lower, though not decisively. Better modes for a few subjects may yet make it so."""
        return self._choice.penalty(position.theta) == DECISIVE and position.ofv < rank(self.best) - ABOUT_EQUAL / 2

    def _is_clearly_ahead(self, position: Position) -> bool:
        return self._margin(position.theta, position.ofv) > handicap(self.best) + ABOUT_EQUAL

    # What else was found

    def other_optima(self) -> list[OtherOptimum]:
        """The distinct optima that fit about as well as the best, and the start's own twin if it lost; lowest first."""
        if len(self.outcomes) + len(self._seen) < 2:
            return []
        best = self.best
        sound = [OtherOptimum(one.theta, one.estimate.ofv, False) for one in self.outcomes if not handicap(one)]
        has_left_home = not self._choice.is_at_home(best.theta)
        found: list[OtherOptimum] = []
        for other in sorted([*self._seen, *sound], key=lambda one: (one.ofv, not one.is_twin)):
            is_close = other.ofv - best.estimate.ofv < (DECISIVE if other.is_twin else ABOUT_EQUAL)
            is_close |= other.is_twin and has_left_home and self._choice.is_at_home(other.theta)
            known = [best.theta, *(one.theta for one in found)]
            is_new = all(_rise(best, other.theta, theta) > DISTINCT for theta in known)
            if not (is_close and is_new):
                continue
            if other.is_twin or (not handicap(best) and self._is_beyond_ridge(other)):
                found.append(other)
        return found

    def _is_beyond_ridge(self, other: OtherOptimum) -> bool:
        """Whether the objective is higher halfway from the best outcome to this point, or the model fails there."""
        best = self.best
        halfway = best.theta + _step(best, other.theta, best.theta) / 2
        position = None
        with suppress(ModelError):
            position = next(self._rough_search(Rival(halfway, best.coordinates, eta=best.estimate.eta)), None)
        return position is None or position.ofv > max(other.ofv, best.estimate.ofv) + LEAST_RIDGE


def _step(outcome: Outcome, theta: NDArray, origin: NDArray) -> NDArray:
    """From ``origin`` to ``theta``. The sign of an SD means nothing, so each takes the one that the outcome has."""
    signs = np.where(outcome.theta < 0, -1.0, 1.0)
    return np.where(outcome.coordinates.folded, signs * (np.abs(theta) - np.abs(origin)), theta - origin)


def _rise(outcome: Outcome, theta: NDArray, origin: NDArray) -> float:
    """The objective's rise from ``origin`` to ``theta``, if it were quadratic with the outcome's information."""
    step = _step(outcome, theta, origin)
    return float(0.5 * step @ outcome.information @ step)


def _is_heading_for(outcome: Outcome, position: Position) -> bool:
    if handicap(outcome) or position.ofv < outcome.estimate.ofv - TIE:
        return False
    return _rise(outcome, position.theta, outcome.theta) < SAME_OPTIMUM
