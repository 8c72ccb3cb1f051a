"""The search for a mixture's estimates.

Where two classes are equal, so are their gradients, and a search never parts them; from a poor start it may also
merge them, or empty one. So unless the first search ends soundly near where it began, further ones begin from
*partitions*: the subjects are ranked by how they pull on the parameters that tell the classes apart, are cut into
classes, and the model is fitted as if those were known (McLachlan and Peel 2000, Finite Mixture Models, 2.12).

The best of those searches then meets the rivals that any fit does, such as its flip-flop twin.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, permutations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import DataError, ModelError
from pynlmeode.estimators.conditional.estimator import conditional_objective, outcome_of, with_penalty
from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.optimizer import SearchSettings, minimize
from pynlmeode.estimators.outcome import Outcome
from pynlmeode.estimators.progress import FitProgress
from pynlmeode.estimators.rivals.choice import TIE
from pynlmeode.estimators.rivals.proposals import Rival
from pynlmeode.estimators.rivals.screening import Position, rough_search
from pynlmeode.estimators.rivals.search import Origin, OtherOptimum, RivalSearch
from pynlmeode.estimators.rivals.twins import phases_of
from pynlmeode.estimators.starts import Start
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.likelihood.mixture import MixtureLikelihood, possible_classes
from pynlmeode.model.mixture import MIX
from pynlmeode.problem.classes import each_class, in_classes
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.subject_shares import SubjectShares
from pynlmeode.results.approximation import approximation
from pynlmeode.results.estimate import Settings

SHARE_SCALE = 0.15  # a large step in a share, so that no one step empties a class
ALIKE = 0.1  # two classes are alike if the subjects' -2 log-likelihoods in them differ by less, in root mean square
SMALL_SHARE = 0.05  # a smaller class may hold only outliers, at a local optimum
MOVED = 0.2  # a search that changes the class of a larger share of the subjects had a poor start

# Partitions
ROUGH_SEARCH = SearchSettings(gain_tolerance=0.1, max_iter=30, scoring_gain=0.0)  # a start need not be precise
OUTLYING = 2.5  # in SDs; a larger score counts as this, so that no one subject sets the ranking
MAX_RANKINGS = 2  # the principal components of the scores that are tried
MINOR_COMPONENT = 0.5  # one that is weaker than this share of the first is not
MAX_PERMUTED = 3  # up to so many classes are tried in every order along a ranking; more, forwards and backwards

SAME_OFV = 0.01  # searches that end this close have found one optimum, perhaps with the classes' names exchanged
UNCONVERGED_PENALTY = 4.0  # an unconverged search must win by what a likelihood-ratio test would call significant


def refuse_unfit_for_mixture(problem: Problem) -> None:
    """Refuse a mixture without subjects, or one whose classes nothing tells apart."""
    if not problem.observations.grouping:
        raise DataError('A mixture needs a column of subjects. The data has no ID: say which, as in groups="Subject".')
    if problem.parameters.shares.count and MIX not in problem.model.data_names():
        raise ModelError(f'Nothing in the model depends on the class. Use {MIX}, as in fixed="CL ~ {MIX}".')


def _rough_theta(parameters: Parameters) -> NDArray:
    """The model's starts, with no random effects. A missing typical value is 1/2, which every transform allows."""
    theta = np.zeros(parameters.size)
    for k, c in enumerate(parameters.free):
        stand_in = 0.0 if c.column.name else c.transform.forward(0.5)
        theta[k] = stand_in if np.isnan(c.value) else c.value
    return theta


class MixtureSearch(RivalSearch):
    """After ``run``, ``evaluator`` has each subject in its most probable class."""

    def __init__(
        self, problem: Problem, settings: Settings, threads: int | None, progress: FitProgress, origin: Origin | None
    ) -> None:
        super().__init__(problem, settings, threads, progress, origin)
        self._parameters = problem.parameters
        self._n_classes = len(problem.model.mixture)
        self._allow(possible_classes(problem, _rough_theta(problem.parameters), self._numerics))
        self._is_observed = np.diff(problem.first_output) > 0
        self._failures: list[ModelError] = []
        self._contenders: list[Outcome] = []  # the outcomes, less those that have lost or only rename the classes
        self._is_in_shares = np.zeros(self._parameters.size, bool)  # the places in theta on which the shares depend
        self._is_in_shares[self._parameters.share_part] = True

    def _allow(self, possible: NDArray) -> None:
        """Take these classes as the ones that each subject may be in."""
        self._possible = possible
        self._evaluators = [self._evaluator(one) for one in each_class(self._problem, possible)]

    def _evaluator(self, problem: Problem) -> Evaluator:
        return Evaluator(problem, self._settings.estimator.derivative_order, self._numerics)

    def likelihood(self, settings: Settings) -> MixtureLikelihood:
        """The mixture's likelihood, with each class approximated as these settings say."""
        return MixtureLikelihood([approximation(evaluator, settings) for evaluator in self._evaluators], self._possible)

    def _new_objective(self) -> MarginalLikelihood:
        return with_penalty(self.likelihood(self._settings), self._parameters, self._settings)

    def run(self) -> Outcome:
        """Search, and give the best outcome."""
        self._search()
        if not self._possible.all():
            theta = self.best.theta
            possible = possible_classes(self._problem, theta, self._numerics)
            if np.any(possible & ~self._possible):  # it was the start, and not the model, that ruled a class out
                self._allow(possible)
                self.outcomes.clear()
                self._contenders.clear()
                self._finish(self._first._replace(theta=theta))
        if self._parameters.size and self._wants_rivals():
            before = self.best
            self._try_rivals()
            if self.best is not before:
                self._part_again()
        best = self.best
        self.evaluator = self._evaluator(in_classes(self._problem, best.estimate.most_probable_classes))
        has_free_shares = self._parameters.shares.count or self._problem.model.modelled_shares
        at_best = self._at(best.theta) if self._settings.max_iter and has_free_shares else None
        for first, second in self._alike(at_best) if at_best else ():
            self.messages.append(f"The classes {first} and {second} are alike. The data shows no need for both.")
        if self._settings.max_iter:
            beta = best.theta[: self._p]
            self.messages += phases_of(self.evaluator.problem, beta).flip_flop(beta)
        return best

    @property
    def best(self) -> Outcome:
        return self._choice.best(self._contenders)

    def other_optima(self) -> list[OtherOptimum]:
        """As for any fit, but without those that only exchange the classes' names."""
        known = [self.best.estimate.ofv]
        found = []
        for other in super().other_optima():
            if other.is_twin or all(abs(other.ofv - ofv) > TIE for ofv in known):
                known.append(other.ofv)
                found.append(other)
        return found

    def _search(self) -> None:
        """Search from the start, and from partitions if there is cause."""
        settings = self._settings
        # Scales and missing starts come from the subjects dealt to the classes in turn, so that every parameter acts.
        in_turn = (np.cumsum(self._is_observed) - 1) % self._n_classes
        self._dealt = dealt = in_classes(self._problem, in_turn, self._possible)
        without_noise = self._evaluator(dealt.twin("ignore") if dealt.noise else dealt)
        start = Start(without_noise)
        self._prepare_rivals(start, without_noise)
        theta, coordinates = self._with_shares(start)
        self._first = Rival(theta, coordinates)
        is_guessed = any(np.isnan(c.value) for c in self._parameters.free[: self._parameters.n_fixed])

        at_start = self._at(theta)
        is_tied = at_start is not None and bool(self._alike(at_start))
        if not (is_tied and settings.max_iter):
            self._attempt(self._first)
        searches = settings.max_iter and self._parameters.size
        may_retry = settings.multistart or is_tied
        if searches and may_retry and (is_guessed or settings.multistart > 1 or not self._is_sound(at_start)):
            if self._parameters.n_fixed and start.is_poor():
                with suppress(ModelError):
                    start.settle(start.mended(start.theta[: self._parameters.n_fixed]))
            self._try_partitions(*self._with_shares(start))
        if not self.outcomes and not self._failures:
            self._attempt(self._first)
        if not self.outcomes:
            raise self._failures[0]

        # A start that does not tell the classes apart still says which is to be the larger.
        self._telling = self._parameters.share_part if is_tied or is_guessed else slice(None)
        self._keep_lowest()

    def _with_shares(self, start: Start) -> tuple[NDArray, Coordinates]:
        """The start's theta and coordinates, completed for the shares."""
        parameters = self._parameters
        theta = start.theta.copy()
        theta[parameters.share_part] = parameters.shares.coordinates(parameters.shares.given)
        scale = start.coordinates.scale.copy()
        scale[parameters.share_part] = SHARE_SCALE
        if self._problem.model.modelled_shares:
            _, slopes = SubjectShares(self._problem).with_slopes(theta)
            steepest = np.abs(slopes).max(axis=(0, 1))
            in_shares = np.flatnonzero(steepest > 0)
            self._is_in_shares[in_shares] = True
            scale[in_shares] = np.minimum(SHARE_SCALE / steepest[in_shares], scale[in_shares])
        return theta, replace(start.coordinates, scale=scale)

    def _at(self, theta: NDArray) -> MixtureLikelihood | None:
        """The likelihood evaluated at theta; None if the model fails there."""
        likelihood = self.likelihood(self._settings)
        value, _ = likelihood.evaluate(theta)
        return likelihood if np.isfinite(value) else None

    def _alike(self, likelihood: MixtureLikelihood) -> list[tuple[str, str]]:
        """The pairs of classes that the data hardly tells apart."""
        values = dict(zip(self._parameters.shares.classes, likelihood.class_values[:, self._is_observed], strict=True))
        return [(a, b) for a, b in combinations(values, 2) if np.mean((values[a] - values[b]) ** 2) < ALIKE**2]

    def _finish(self, rival: Rival) -> None:
        report = self._progress.report
        outcome = outcome_of(
            self._new_objective(), self._parameters, rival.theta, rival.coordinates, self._settings, report
        )
        self.outcomes.append(outcome)
        self._contenders.append(outcome)

    def _attempt(self, rival: Rival) -> None:
        """Search from here to the end, or keep the reason why the model fails."""
        try:
            self._finish(rival)
        except ModelError as error:
            self._failures.append(error)

    def _rough_search(self, rival: Rival) -> Iterator[Position]:
        """Each class has modes of its own, so those that the rival knows are of no use."""
        return rough_search(self._evaluators[0], self._new_objective, rival._replace(eta=None), self._settings)

    def _screen(self, kind: str, rival: Rival) -> None:
        """Rivals are made as if the classes were known, so they take the best outcome's shares."""
        best = self.best
        theta = np.where(self._is_in_shares, best.theta, rival.theta)
        scale = np.where(self._is_in_shares, best.coordinates.scale, rival.coordinates.scale)
        coordinates = replace(rival.coordinates, scale=scale)
        super()._screen(kind, rival._replace(theta=theta, coordinates=coordinates, ofv=None))

    def _is_sound(self, at_start: MixtureLikelihood | None) -> bool:
        """Whether the first search gives no cause for others."""
        if at_start is None or not self.outcomes:
            return False
        (first,) = self.outcomes
        at_end = self._at(first.theta)
        if first.doubtful or not first.estimate.converged or at_end is None or self._alike(at_end):
            return False
        fitted = self._problem.model.fitted
        if fitted and all(name in fitted.estimates for name in self._parameters.shares.names):
            return True  # a refit or a profile keeps to the optimum that it starts from
        shares = at_end.shares.mean(axis=1)
        has_moved = at_start.probabilities.argmax(axis=0) != first.estimate.most_probable_classes
        return bool(shares.min() > SMALL_SHARE and has_moved.mean() < MOVED)

    def _keep_lowest(self) -> None:
        """Leave one contender. Of several at one optimum, it is that whose classes are named most as at the start."""
        ranks = [one.estimate.ofv + (0 if one.estimate.converged else UNCONVERGED_PENALTY) for one in self._contenders]
        lowest = [one for one, rank in zip(self._contenders, ranks, strict=True) if rank < min(ranks) + SAME_OFV]
        x = self._first.coordinates.x
        distances = [np.linalg.norm((x(one.theta) - x(self._first.theta))[self._telling]) for one in lowest]
        self._contenders = [lowest[np.argmin(distances)]]

    # Partitions

    def _part_again(self) -> None:
        """Try the partitions from a rival that has won, since its search may have merged or exchanged the classes."""
        winner = self.best
        self._contenders = [winner]
        self._try_partitions(np.where(self._is_in_shares, self._first.theta, winner.theta), winner.coordinates)
        self._keep_lowest()

    def _try_partitions(self, theta: NDArray, coordinates: Coordinates) -> None:
        """Fit the classes as one, which dealing them at random does; and search from each partition that it gives."""
        as_one = self._with_known_classes(self._dealt, theta, coordinates)
        likelihood = self._at(as_one)
        if likelihood is None:
            return
        for classes in self._partitions(likelihood):
            parted = self._with_known_classes(in_classes(self._problem, classes, self._possible), as_one, coordinates)
            self._attempt(Rival(parted, coordinates))

    def _with_known_classes(self, problem: Problem, theta: NDArray, coordinates: Coordinates) -> NDArray:
        """A rough fit to a problem that gives each subject's class. The shares stay as they are."""
        part = self._parameters.share_part
        limits = coordinates.limits.copy()
        limits[:, part] = theta[part]
        objective = conditional_objective(self._evaluator(problem), self._settings)
        return minimize(objective, theta, replace(coordinates, limits=limits), ROUGH_SEARCH).theta

    def _partitions(self, likelihood: MixtureLikelihood) -> Iterator[NDArray]:
        """Ways of giving each subject a class: along each main ranking, and at random for a ``multistart``."""
        rankings = self._rankings(likelihood)
        in_order = tuple(range(self._n_classes))
        orders = list(permutations(in_order)) if self._n_classes <= MAX_PERMUTED else [in_order, in_order[::-1]]
        shares = likelihood.shares.mean(axis=1)
        strengths = np.linalg.norm(rankings, axis=0)
        for ranking in rankings.T[strengths >= MINOR_COMPONENT * strengths.max(initial=0)][:MAX_RANKINGS]:
            for order in orders:
                yield self._cut(ranking, np.array(order), shares)
        rng = np.random.default_rng(self._settings.seed)
        for _ in range(self._settings.multistart - 1):
            ranking = rankings @ rng.standard_normal(rankings.shape[1])
            yield self._cut(ranking, rng.permutation(self._n_classes), rng.dirichlet(np.full(self._n_classes, 2.0)))

    def _rankings(self, likelihood: MixtureLikelihood) -> NDArray:
        """(observed subjects, components): the principal components of how the subjects' scores differ by class.

        Where the classes are about equal, only a parameter that tells them apart has scores that differ.
        """
        scores = np.array([one.scores[self._is_observed] for one in likelihood.classes])
        spreads = scores.std(axis=1).max(axis=0)
        standardised = (scores - scores.mean(axis=1, keepdims=True)) / np.where(spreads > 0, spreads, np.inf)
        differences = np.hstack(list(standardised - standardised.mean(axis=0)))
        _, _, axes = np.linalg.svd(np.clip(differences, -OUTLYING, OUTLYING), full_matrices=False)
        return differences @ axes.T

    def _cut(self, ranking: NDArray, order: NDArray, shares: NDArray) -> NDArray:
        """Each subject's class, if the classes lie in this order along the ranking and have these shares."""
        quantiles = (np.argsort(np.argsort(ranking)) + 0.5) / len(ranking)
        classes = np.zeros(self._problem.n_subjects, np.int64)
        classes[self._is_observed] = order[np.searchsorted(np.cumsum(shares[order])[:-1], quantiles)]
        return classes
