"""Rival starts: where the model's structure, and the way that the first search ended, say a better optimum may lie."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.compartments import phase_rates
from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.guesses import times_after_dose
from pynlmeode.estimators.outcome import Outcome
from pynlmeode.estimators.rivals.reassigned import with_independent_effects
from pynlmeode.estimators.rivals.twins import Phases
from pynlmeode.estimators.starts import SCATTER, SD_SCALE, Start
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.moments import MEAN, VARIANCE
from pynlmeode.model.language.expression import leaves

# Signs that the first search has lost part of the model. Sizes are in the search's scales, where 1 is a large step.
WEAK = 0.7  # a standard error: a log-normal parameter is then not known within a factor of four
LARGE_SD = 5.0  # times its start, or by default 150% for a log-normal parameter: it stands in for something else
RIDGE = 1e-6  # on the information, which is singular where a parameter has no effect

# A collapsed compartment is placed again as a new phase, this many times faster or slower than all the others,
NEW_PHASE = 5.0
FAST_CAPACITY = 1.0  # and holding so many times what the central one does, if it is fast,
SLOW_CAPACITY = 0.3  # or so many times what all the others do, if it is slow
SLIGHT_CAPACITY = 0.05  # or so little that the curve is hardly changed, where its twin is wanted
OTHER_EXCHANGE = (4.0, 0.25)  # times the rates of the smallest compartment, where none has collapsed

AT_SAMPLE = 0.1  # an event is at a sample if their times differ by less than this share
OTHER_EVENT_TIMES = (1.4, 0.7)  # times the estimate
SHORTEST_LAG = 0.7  # times that of the first sample

MAX_PERIPHERALS = 3  # to be tried in each other's places. More are organs, with volumes and flows of their own
WEAKEST = 3  # so many weak parameters are each started again, above and below their guesses
SCATTERED = 3  # starts, after all others
ALIKE = 0.75  # a share of the observations
ENOUGH_OBSERVATIONS = 160  # to judge that share by,
ENOUGH_SUBJECTS = 12  # if they are from at least so many subjects
CURVE_SUBJECTS = 50  # enough to show how a twin's random effects act
SAME_SLOPES = 1e-6  # a share of their sum of squares
LEAST_TWIN_SD = 0.03  # as a share of the SD's scale, so that a twin's search does not start at a saddle


class Rival(NamedTuple):
    theta: NDArray
    coordinates: Coordinates
    is_close: bool = False  # whether it is thought to lie next to an optimum, so that it can be judged at once
    is_twin: bool = False  # whether it has the typical curve of the optimum that it was made from
    is_relabelled: bool = False  # whether it differs from that only in the order of its compartments
    varies_alike: bool = False  # whether its random effects can move the curve in all the ways that that one's can
    ofv: float | None = None  # if it is known to be at an optimum already, about this
    held_first: Coordinates | None = None  # those of a nested model, which is to be fitted first
    eta: NDArray | None = None  # (subjects, effects): near the modes there, if that much is known


class _Curve(NamedTuple):
    """The typical predictions' slopes at some theta."""

    theta: NDArray
    slopes: NDArray  # (observations, effects): in eta, over the residual SD where there is one


class Proposals:
    """Makes rivals. ``evaluator`` ignores any system noise, and is the one that ``start`` has."""

    def __init__(self, evaluator: Evaluator, start: Start, phases: Phases) -> None:
        self._evaluator = evaluator
        self._start = start
        self._phases = phases
        self._subject = phases.subject
        self._parameters = evaluator.problem.parameters
        self._p = self._parameters.n_fixed
        self._scale = start.coordinates.scale[: self._p]  # at the model's own start

    def from_beta(self, beta: NDArray | None) -> Rival:
        """A start from these fixed effects, with variances chosen as for any other. None keeps the latest start."""
        if beta is not None:
            self._start.settle(beta)
        return Rival(self._start.theta, self._start.coordinates)

    @cached_property
    def _guessed(self) -> NDArray:
        return self._start.guessed(np.full(self._p, np.nan))

    # Signs of trouble

    def weak(self, outcome: Outcome) -> NDArray:
        """The places of the typical values that the data hardly determines there, the weakest first."""
        scale = outcome.coordinates.scale[: self._p]
        information = outcome.information[: self._p, : self._p] * np.outer(scale, scale)
        candidates = np.flatnonzero(self._start.is_intercept)
        if not np.isfinite(information).all():
            return candidates
        eigenvalues, vectors = np.linalg.eigh(information)
        errors = np.sqrt(vectors**2 @ (2 / (np.abs(eigenvalues) + RIDGE)))
        weak = candidates[errors[candidates] > WEAK]
        return weak[np.argsort(-errors[weak], kind="stable")]

    def has_large_sd(self, outcome: Outcome) -> bool:
        """Whether a random effect varies so much that it may be making up for a wrong typical curve."""
        random = slice(len(self._parameters.free), None)
        usual = outcome.coordinates.scale[random] / SD_SCALE
        return bool((outcome.coordinates.folded[random] & (np.abs(outcome.theta[random]) > LARGE_SD * usual)).any())

    # Twins

    def twins(self, outcome: Outcome, in_trouble: bool) -> Iterator[Rival]:
        """The flip-flop twins, and the same model with two peripheral compartments in each other's places.

        A nonlinear model has only near twins. One whose curve is further from the outcome's than the data is, is tried
        only after trouble, or to leave a slow absorption.
        """
        beta = outcome.theta[: self._p]
        before = None
        for twin in self._phases.twins(beta):
            is_always_tried = twin.exact or in_trouble or self._phases.is_flipped(beta)
            if not (is_always_tried or self._is_alike(outcome, twin.beta)):
                continue
            before = before or self._curve(outcome, beta)
            after = self._curve(outcome, twin.beta)
            is_exact_swap = twin.exact and twin.phases == 2  # as in one compartment, where ka and ke change places
            rival = self._with_matching_variances(outcome, before, after, may_predict=is_exact_swap)
            yield rival._replace(is_twin=twin.exact, is_close=twin.exact)
        kinetics = self._phases.kinetics
        n_peripherals = len(kinetics.compartments.peripherals)
        if n_peripherals > MAX_PERIPHERALS:
            return
        for a, b in combinations(range(n_peripherals), 2):
            (wanted,) = kinetics.exchange_rates(self._subject.directions(beta))
            wanted[[a, b]] = wanted[[b, a]]
            before = before or self._curve(outcome, beta)
            after = self._curve(outcome, kinetics.with_exchange_rates(beta, wanted, self._subject.movable))
            yield self._with_matching_variances(outcome, before, after)._replace(is_close=True, is_relabelled=True)

    def _curve(self, outcome: Outcome, beta: NDArray) -> _Curve:
        theta = np.concatenate([beta, outcome.theta[self._p :]])
        rows = self._evaluator.solve_typical(theta, self._sample(CURVE_SUBJECTS))
        variance = self._evaluator.jets[rows, VARIANCE, 0]
        weights = 1 / np.sqrt(np.where(variance > 0, variance, 1.0))
        return _Curve(theta, self._evaluator.eta_slopes(rows) * weights[:, None])

    def _sample(self, enough: int) -> NDArray:
        """Evenly spaced subjects that stand for a large study: at least so many, with ENOUGH_OBSERVATIONS."""
        problem = self._evaluator.problem
        step = min(len(problem.y) // ENOUGH_OBSERVATIONS, problem.n_subjects // enough)
        return np.arange(0, problem.n_subjects, max(step, 1))

    def _is_alike(self, outcome: Outcome, beta: NDArray) -> bool:
        """Whether at most observations the outcome's typical curve is nearer to that of ``beta`` than to the data."""
        evaluator = self._evaluator
        subjects = self._sample(ENOUGH_SUBJECTS)
        rows = evaluator.solve_typical(outcome.theta, subjects)
        before = evaluator.jets[rows, MEAN, 0]
        evaluator.solve_typical(np.concatenate([beta, outcome.theta[self._p :]]), subjects)
        nearer = np.abs(evaluator.jets[rows, MEAN, 0] - before) < np.abs(evaluator.problem.y[rows] - before)
        return bool(nearer.mean() > ALIKE)

    def _with_matching_variances(
        self, outcome: Outcome, before: _Curve, after: _Curve, may_predict: bool = False
    ) -> Rival:
        """A start on the curve ``after``, whose random effects act as nearly as they can as before.

        With Z and Z* the two curves' slopes in eta, least squares gives Z = Z* J. Then eta* = J eta, and its covariance
        is J Omega J', of which each block takes what its structure can hold.
        """
        parameters = self._parameters
        layout = self._evaluator.problem.layout
        theta = after.theta.copy()
        coordinates = self._start.rescaled(outcome.coordinates, theta)
        if not (parameters.blocks and np.isfinite(before.slopes + after.slopes).all()):
            return Rival(theta, coordinates, varies_alike=not parameters.blocks)
        j = np.linalg.lstsq(after.slopes.T @ after.slopes, after.slopes.T @ before.slopes, rcond=None)[0]
        root, _ = layout.root(outcome.theta)
        omega = root @ root.T
        covariance = j @ omega @ j.T
        eta = outcome.estimate.eta @ j.T

        ofv = None
        unmatched = np.sum((before.slopes - after.slopes @ j) ** 2)
        varies_alike = bool(unmatched < SAME_SLOPES * np.sum(before.slopes**2))
        if may_predict and varies_alike and self._has_plain_effects():
            estimate = outcome.estimate
            if found := with_independent_effects(omega, estimate.eta, estimate.eta_covariances, j):
                ofv = estimate.ofv + found.rise
                covariance = np.diag(found.variances)
                theta[self._typical_values_of_effects()] += found.mean
                eta -= found.mean

        for block, part in zip(parameters.blocks, parameters.parts, strict=True):
            places = layout.places(block)[0]
            own = covariance[np.ix_(places, places)]
            sds = np.sqrt(own.diagonal() + (LEAST_TWIN_SD * coordinates.scale[part].min(initial=1.0)) ** 2)
            correlations = [own[a, b] / (sds[a] * sds[b]) for a, b in block.pairs]
            if block.linear:  # with a held or bounded entry, the block stays as it is
                theta[part], _ = block.coordinates(np.array([*sds, *correlations]))
        return Rival(theta, coordinates, varies_alike=varies_alike, ofv=ofv, eta=eta)

    def _has_plain_effects(self) -> bool:
        """Whether the model is nothing but free typical values, with independent random effects on their logarithms.

        Only then is the twin's eta a linear function of the first fit's, and the same one for every subject.
        """
        parameters = self._parameters
        for block in parameters.blocks:
            if block.level or block.pairs or block.structure.shared or not block.linear:
                return False
        if not self._start.is_intercept.all() or self._evaluator.problem.model.system.lines["diffusion"]:
            return False
        logarithms = self._subject.logarithms()
        return all(
            not effect.column.name and direction in logarithms and direction in self._subject.movable
            for effect, direction in zip(parameters.effects(0), self._evaluator.design.eta_direction, strict=True)
        )

    def _typical_values_of_effects(self) -> list[int]:
        design = self._evaluator.design
        return [design.theta_direction.tolist().index(direction) for direction in design.eta_direction]

    # Events

    def other_event_times(self, outcome: Outcome) -> Iterator[Rival]:
        """Starts with a later and an earlier lag or duration, if one has come to rest at the time of a sample.

        The objective has a kink wherever such an event passes a sample, and there may be a minimum on either side.
        A sample that comes before a lag has no slope in it at all. So a lag that is before every sample is tried too.
        """
        subject = self._subject
        problem = subject.problem
        symbols = problem.layout.directions
        beta = outcome.theta[: self._p]
        for dosing in problem.dynamics.dosing:
            for time in (dosing.lag, dosing.duration):
                free = np.array([d for d in subject.movable if symbols[d] in leaves([time])], int)
                if not len(free):
                    continue
                now = self._phases.kinetics.table([time], subject.directions(beta))[0, 0]
                samples = times_after_dose(problem)
                is_at_sample = np.any(np.abs(samples - now) < AT_SAMPLE * now)
                others = [factor * now for factor in OTHER_EVENT_TIMES if is_at_sample]
                first_sample = samples[samples > 0].min(initial=np.inf)
                if time is dosing.lag and first_sample < min([now, *others]):
                    others.insert(0, SHORTEST_LAG * first_sample)
                for other in others:
                    yield self._with_residuals(outcome, self._phases.kinetics.with_value(beta, time, other, free))

    # Parts of the model that have collapsed

    def revived(self, outcome: Outcome, weak: NDArray) -> Iterator[Rival]:
        """Starts that keep what the data has determined, and bring the weak parameters back to where they matter."""
        if not len(weak):
            return
        beta = outcome.theta[: self._p].copy()
        beta[weak] = self._guessed[weak]
        for placed in self._compartments_placed(outcome.theta[: self._p], beta, weak):
            yield self._with_residuals(outcome, placed)
        yield self._with_residuals(outcome, beta)
        for k in weak[:WEAKEST]:
            for side in (1, -1):
                step = side * SCATTER * (np.arange(self._p) == k)
                yield self._with_residuals(outcome, self._start.moved(beta, self._scale, step))

    def redistributed(self, outcome: Outcome) -> Iterator[Rival]:
        """With two or three peripheral compartments, starts in which the smallest exchanges faster, and more slowly.

        Its phase overlaps with its neighbours', and can share the curve with them in more than one way.
        """
        kinetics = self._phases.kinetics
        if not 1 < len(kinetics.compartments.peripherals) <= MAX_PERIPHERALS:
            return
        beta = outcome.theta[: self._p]
        (exchange,) = kinetics.exchange_rates(self._subject.directions(beta))
        smallest = np.argmin(exchange[:, 0] / exchange[:, 1])
        for factor in OTHER_EXCHANGE:
            wanted = exchange.copy()
            wanted[smallest] *= factor
            rival = self._with_residuals(outcome, kinetics.with_exchange_rates(beta, wanted, self._subject.movable))
            yield rival._replace(is_close=True)

    def _compartments_placed(self, collapsed: NDArray, beta: NDArray, weak: NDArray) -> Iterator[NDArray]:
        """``beta`` with a weak peripheral compartment in each place among the phases that it could have."""
        kinetics = self._phases.kinetics
        subject = self._subject
        peripherals = kinetics.compartments.peripherals
        symbols = subject.problem.layout.directions
        weak_directions = subject.directions_of(np.isin(np.arange(self._p), weak))
        own = [[d for d in weak_directions if symbols[d] in leaves([one.k_out])] for one in peripherals]
        suspects = [k for k in range(len(peripherals)) if own[k]]
        if not suspects:
            return
        (exchange,) = kinetics.exchange_rates(subject.directions(collapsed))
        capacities = exchange[:, 0] / exchange[:, 1]  # what each holds at equilibrium, relative to the central one
        lost = min(suspects, key=lambda k: (-len(own[k]), capacities[k]))
        others = np.arange(len(peripherals)) != lost

        # The phases of the smaller model: without the lost compartment, and without the flow into it.
        drug = kinetics.compartments.drug
        if peripherals[lost].state not in drug:
            return
        place = drug.index(peripherals[lost].state)
        (matrix,) = kinetics.matrix(subject.directions(collapsed))
        returned = np.outer(matrix[:, place], matrix[place]) / matrix[place, place]
        kept = [k for k, state in enumerate(drug) if k != place and state not in kinetics.compartments.depots]
        rates = np.abs(phase_rates((matrix - returned)[np.ix_(kept, kept)]))

        placements = [
            (NEW_PHASE * rates.max(), FAST_CAPACITY),
            (rates.min() / NEW_PHASE, SLOW_CAPACITY * (1 + capacities[others].sum())),
            (np.sqrt(rates.min() * rates.max()), FAST_CAPACITY),
        ]
        in_rates = leaves([rate for one in peripherals for rate in (one.k_in, one.k_out)])
        # One that never gives back what it takes has a well-determined flow, which must move too.
        its_own = [d for d in subject.movable if symbols[d] in leaves([peripherals[lost].k_out])]
        free = np.union1d(its_own, [d for d in weak_directions if symbols[d] in in_rates]).astype(int)
        for k_out, capacity in placements:
            wanted = exchange.copy()
            wanted[lost] = capacity * k_out, k_out
            yield kinetics.with_exchange_rates(beta, wanted, free)

        # Where k21 = ka, the term in exp(-ka t) cancels, and the fast phase of distribution passes for absorption.
        # To start there, add a slight compartment whose phase is slower than absorption, and exchange the two.
        depots = [drug.index(state) for state in kinetics.compartments.depots if state in drug]
        absorption = np.abs(matrix.diagonal()[depots]).min(initial=np.inf)
        if rates.max() < absorption < np.inf:
            k_out = np.sqrt(absorption * rates.max())
            wanted = exchange.copy()
            wanted[lost] = SLIGHT_CAPACITY * k_out, k_out
            twins = self._phases.twins(kinetics.with_exchange_rates(beta, wanted, free))
            yield from (twin.beta for twin in twins if not self._phases.is_flipped(twin.beta))

    def _with_residuals(self, outcome: Outcome, beta: NDArray) -> Rival:
        """A start at ``beta`` with the outcome's variances, but for those that have gone to zero or far astray."""
        fresh = self.from_beta(beta)
        size = np.abs(outcome.theta / fresh.theta)
        is_kept = fresh.coordinates.folded & (size > 1 / LARGE_SD) & (size < LARGE_SD)
        is_kept |= ~fresh.coordinates.folded
        is_kept[: self._p] = False
        return fresh._replace(theta=np.where(is_kept, outcome.theta, fresh.theta))

    # Other starts altogether

    def pooled_fit(self, beta: NDArray | None = None) -> Iterator[Rival]:
        """A pooled fit from ``beta``; by default from the guesses, as for a model that was given no starts."""
        yield self.from_beta(self._start.mended(self._guessed if beta is None else beta))

    def restarts(self, given: NDArray, thorough: bool) -> Iterator[Rival]:
        """The model's own start, and pooled fits round it. If ``thorough``, also the guesses and scattered starts."""
        yield self.from_beta(given)
        if thorough:
            yield self.from_beta(self._guessed)
        yield self.from_beta(self._start.mended(given, scatter=True))
        rng = np.random.default_rng(0)
        for _ in range(SCATTERED if thorough else 0):
            yield self.from_beta(self._start.scattered(given, self._scale, rng))
