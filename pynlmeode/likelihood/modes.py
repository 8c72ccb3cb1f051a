"""The subjects' conditional modes (empirical Bayes estimates) at given population parameters."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.native.structs import rows
from pynlmeode.likelihood.evaluator import COSTLY
from pynlmeode.likelihood.joint_density import JointDensity, RoughDensity
from pynlmeode.likelihood.mode_starts import are_in_doubt, axis_ends, other_starts
from pynlmeode.likelihood.newton import FAILED, KNOWN, ModeSearch, Request, SearchState, newton
from pynlmeode.likelihood.pipeline import NO_PIPELINE
from pynlmeode.likelihood.subject import RunSums
from pynlmeode.likelihood.terms import Expansion
from pynlmeode.likelihood.warm_start import WarmStart, predict_modes

Job = Callable[[int, NDArray], None]  # takes a thread's number and some subjects

HOPELESS = 1e12  # after a step in theta, an l that is so many times the largest before it is not worth a search
BETTER = 1e-3  # a mode is new if its l is this much lower

# Where solving is costly, a search on the rough density goes first.
GUIDE_TOLERANCE = 1e-2  # in search of a better mode; and in any search that crawls, as Gauss-Newton's method may
FINEST_GUIDE = 1e-6  # the least tolerance that the rough density is good for
FAR = 1e-2  # after a change in theta that gains more than this for each subject, the predicted modes need a guide
NEAR = 1e-5  # after one that gains less than this in all, they need none. In between, that depends on the last search

# A long step in theta needs no precise modes. Each search may leave this share of the step's gain for one subject.
SHARE_OF_GAIN = 1e-2
LOOSEST = 1e-2


class Modes:
    """Finds the minimum of each subject's l, at the theta that the density has.

    A search ends when Newton's step would gain less than about ``tolerance``. The density's sums are then those at
    ``state.u``, and ``u`` and ``eta`` include that last step.
    """

    def __init__(self, density: JointDensity, tolerance: float = 1e-8) -> None:
        self.density = density
        self._tolerance = tolerance
        n, q = density.eta.shape
        self.state = SearchState(
            phase=np.zeros(n, np.int64),
            evaluations=np.zeros(n, np.int64),
            u=np.zeros((n, q)),
            value=np.zeros(n),
            step=np.zeros((n, q)),
            slope=np.zeros(n),
            length=np.zeros(n),
            trial=np.zeros((n, q)),
            eta=density.eta,
            gradient_beyond=np.zeros((n, q)),
            value_at_kink=np.zeros(n),
            has_moved=np.zeros(n, np.int64),
        )
        self._request = Request(start=np.zeros((n, q)), known_modes=np.zeros((n, q)), to_beat=np.zeros(n))
        sums = density.sums
        self._earlier_sums = RunSums(
            gradient=np.zeros(sums.gradient.shape),
            hessian=np.zeros(sums.hessian.shape),
            eta_information=np.zeros(sums.eta_information.shape),
        )
        self._earlier_eta = np.zeros((n, q))
        self._earlier_theta = np.zeros(len(density.theta))
        self._searches: dict[int, ModeSearch] = {}  # by worker, as is the next
        self._warm_starts: dict[int, WarmStart] = {}
        can_be_guided = q and density.expansion is Expansion.NOTHING and not density.gauss_newton
        is_worth_guiding = density.evaluator.cost >= COSTLY and density.evaluator.copies == 1
        self.guide = Modes(RoughDensity(density), GUIDE_TOLERANCE) if can_be_guided and is_worth_guiding else None
        if self.guide:
            self.guide._request.start = self._request.start
        self.forget()

    def forget(self) -> None:
        """Let no earlier search bear on the next."""
        self.guess: NDArray | float = 0.0  # of u, for a search that has nothing better to begin from
        self._remembers = False
        self._ceiling = math.inf
        self._do_predictions_miss = False  # whether second solutions last cost more than a guide would have

    def _search_memory(self, worker: int) -> ModeSearch:
        if worker not in self._searches:
            density = self.density
            n, q = density.eta.shape
            trial, eta, gradient, step, jump, solved_jump = rows(6, q)
            share, is_usable = rows(2, 1)
            self._searches[worker] = ModeSearch(
                design=density.design,
                omega=density.omega,
                sums=density.sums,
                state=self.state,
                guide=(self.guide or self).state,
                request=self._request,
                pipeline=NO_PIPELINE,
                scales_steps=density.gauss_newton,
                is_resumed=np.zeros(1, np.int64),
                subjects=np.zeros(n, np.int64),
                own=density.subject_lanes(worker),
                trial=trial,
                eta=eta,
                gradient=gradient,
                step=step,
                jump=jump,
                solved_jump=solved_jump,
                share=share,
                is_usable=is_usable,
                omega_factor=np.zeros((q, q)),
            )
        return self._searches[worker]

    def _warm_start_memory(self, worker: int) -> WarmStart:
        if worker not in self._warm_starts:
            search = self._search_memory(worker)
            self._warm_starts[worker] = WarmStart(
                design=search.design,
                omega=search.omega,
                earlier_sums=self._earlier_sums,
                earlier_eta=self._earlier_eta,
                earlier_theta=self._earlier_theta,
                theta=self.density.theta,
                subjects=search.subjects,
                u=self._request.start,
                own=search.own,
                lane_u=search.trial,
                lane_eta=search.eta,
                right_side=search.gradient,
            )
        return self._warm_starts[worker]

    @property
    def u(self) -> NDArray:
        """The modes of u, with the shape (subjects, effects)."""
        return self.state.u + self.state.step

    @property
    def eta(self) -> NDArray:
        """The modes of eta = L u."""
        return self.u @ self.density.omega.transposed

    def find(
        self,
        start: NDArray | None = None,
        then: Job | None = None,
        known: NDArray | None = None,
        to_beat: NDArray | None = None,
        gain: float = 0.0,
        among: NDArray | None = None,
    ) -> bool:
        """Search for the modes, and say whether every subject's density could be computed.

        The search begins at ``start``, or else where the last ``remember`` predicts, or else at ``guess``. ``then``
        runs on each chunk of subjects while its jets are still in the CPU's cache. ``gain`` is how far the objective is
        expected to have fallen since ``remember``.

        A subject is dropped, as KNOWN, if it is heading for its ``known`` mode, or if ``among`` is false for it; and as
        BEATEN if it is clearly heading for an l above ``to_beat``.
        """
        density = self.density
        is_warm = start is None and self._remembers
        gain_per_subject = gain / density.n_subjects if is_warm else 0.0
        tolerance = max(self._tolerance, min(SHARE_OF_GAIN * gain_per_subject, LOOSEST))
        ceiling = self._ceiling if is_warm else math.inf
        is_far = gain_per_subject > FAR if is_warm else start is None
        is_mispredicted = is_warm and gain > NEAR and self._do_predictions_miss
        wants_guide = (is_far or is_mispredicted) and not density.evaluator.kinked
        guide = self.guide if known is not None or wants_guide else None

        request = self._request
        if not is_warm:
            request.start[:] = self.guess if start is None else start
        request.known_modes[:] = np.nan if known is None else known
        request.to_beat[:] = np.inf if to_beat is None else to_beat
        later_tolerance = GUIDE_TOLERANCE if density.gauss_newton else tolerance
        request.update(tolerance=tolerance, later_tolerance=later_tolerance, ceiling=ceiling, is_guided=bool(guide))
        if guide:
            guide.density.theta[:] = density.theta
            guide._request.known_modes[:] = request.known_modes
            guide_tolerance = max(tolerance, FINEST_GUIDE) if known is None else GUIDE_TOLERANCE
            guide._request.update(tolerance=guide_tolerance, later_tolerance=GUIDE_TOLERANCE, ceiling=ceiling)
        if among is not None:
            self.state.phase[~among] = KNOWN

        def job(worker: int, subjects: NDArray) -> None:
            if among is not None:
                subjects = subjects[among[subjects]]
            if is_warm:
                warm_start = self._warm_start_memory(worker)
                warm_start.subjects[: len(subjects)] = subjects
                predict_modes(warm_start, len(subjects))
            if guide:
                guide._search(worker, subjects)
            self._search(worker, subjects)
            if then:
                then(worker, subjects)

        density.pool.run(job)
        if density.can_diverge and is_far:  # the start may lie among a diverged filter's modes
            return self.find(self.recheck()[0], then, among=among)
        if is_warm and self.guide:
            missed = int(np.count_nonzero((guide or self).state.evaluations > 1)) / len(density.eta)
            self._do_predictions_miss = missed * density.evaluator.cost > self.guide.density.evaluator.cost
        return not np.count_nonzero(self.state.phase == FAILED)

    def _search(self, worker: int, subjects: NDArray) -> None:
        """Carry out the request for these subjects, on the thread with this number."""
        density = self.density
        search = self._search_memory(worker)
        if (pipeline := density.pipeline(worker)) is not search.pipeline:
            search.pipeline = pipeline
        count = len(subjects)
        search.subjects[:count] = subjects
        while count := newton(search, count):
            density.evaluate_some(worker, search.subjects[:count])
            search.is_resumed[0] = True

    def remember(self) -> None:
        """Keep the derivatives at the present modes, from which later searches predict their starts."""
        sums = self.density.sums
        self._remembers = True
        self._earlier_theta[:] = self.density.theta
        self._earlier_eta[:] = self.density.eta
        self._ceiling = HOPELESS * (1 + float(np.abs(self.state.value).max(initial=0.0)))
        self.state.has_moved[:] = False
        self._earlier_sums.gradient[:] = sums.gradient
        self._earlier_sums.hessian[:] = sums.hessian
        self._earlier_sums.eta_information[:] = sums.eta_information

    def solve_as_remembered(self) -> None:
        """Bring the evaluator's jets back to what they were at ``remember``."""
        density = self.density
        has_moved = self.state.has_moved != 0
        density.set_theta(self._earlier_theta)
        density.eta[:] = self._earlier_eta
        density.pool.run(lambda worker, subjects: density.solve_some(worker, subjects[has_moved[subjects]]))

    def recheck(self, thorough: bool = False, objectives: NDArray | None = None) -> tuple[NDArray, NDArray]:
        """Search again from other starts. Give the best u for each subject, and the subjects for which that is new.

        A new mode has a lower l. Given the ``objectives`` l + log|H| of the present ones, it must lower that too: a
        peak that is higher but much narrower has less of the subject's likelihood, and approximates the whole worse.

        The density is left at other points: ``find`` from the result brings it back.
        """
        best = self.u
        before = self.state.value.copy()
        lowest = before.copy()
        for start, among in self._further_starts(best, thorough):
            self.find(start, known=best, to_beat=lowest, among=among)
            has_own_mode = self.state.phase < FAILED  # and so is not KNOWN or BEATEN either
            improved = has_own_mode & (self.state.value < lowest - BETTER)
            if not np.count_nonzero(improved):
                continue
            if objectives is not None:
                precision = self.density.precision_in_u(self.density.sums.eta_information)
                new = self.state.value + np.linalg.slogdet(precision)[1]
                improved &= new < objectives
                objectives = np.where(improved, new, objectives)
            best[improved] = self.state.u[improved]
            lowest[improved] = self.state.value[improved]
        return best, np.flatnonzero(lowest < before)

    def _further_starts(self, best: NDArray, thorough: bool) -> list[tuple[NDArray, NDArray | None]]:
        """Each start, and the subjects that it is for, or None for all. A mode in doubt gets a thorough search."""
        density = self.density
        starts: list[tuple[NDArray, NDArray | None]] = [(one, None) for one in other_starts(density, best, thorough)]
        if starts and not (thorough or density.can_diverge):
            in_doubt = are_in_doubt(density, best)
            if in_doubt.any():
                starts += [(start, in_doubt) for start in axis_ends(density.n_effects)]
        return starts
