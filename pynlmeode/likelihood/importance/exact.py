"""``ExactLikelihood``: importance sampling for a whole problem, in each class if it has a mixture."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.importance.likelihood import ImportanceSampled
from pynlmeode.likelihood.importance.precision import refine
from pynlmeode.likelihood.importance.sums import MAX_ROUNDS, Sums, Wanted
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.likelihood.mixture import MixtureLikelihood, possible_classes, posterior
from pynlmeode.problem.classes import each_class, is_latent
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.subject_shares import SubjectShares

# The Monte Carlo error of the objective that is aimed for. Past so many subjects it grows as the root of their number,
# so that the work stays in proportion to the study; and likewise past so many random effects.
USUAL_ERROR = 0.02
USUAL_SUBJECTS = 200
USUAL_EFFECTS = 3
MOST_DRAWS = 12_000  # for each subject, on average, to reach the usual error; fewer in proportion with more effects

REPLICATES = 4
FIRST_ROUNDS_IN_ALL = 200
TRIAL_VARIANCE = 3.0  # times that which is wanted. The sample that counts is twice as large

OVERSAMPLING = 10  # weighted draws for each one that is picked
FEWEST_TO_RESAMPLE = 250


class Integral(NamedTuple):
    """The likelihood at one theta. In a mixture, the moments of eta are in each subject's most probable class."""

    values: NDArray  # (subjects): -2 log-likelihood
    error: float  # the Monte Carlo standard error of their sum
    effective_draws: NDArray  # (subjects)
    probabilities: NDArray  # (classes, subjects)
    means: NDArray  # (subjects, effects): of eta
    covariances: NDArray  # (subjects, effects, effects)


def usual_error(problem: Problem) -> float:
    """The Monte Carlo error to aim for, if the user names none."""
    return USUAL_ERROR * math.sqrt(max(problem.n_subjects / USUAL_SUBJECTS, 1) * _crowding(problem))


def _crowding(problem: Problem) -> float:
    return max(problem.n_effects / USUAL_EFFECTS, 1)


class ExactLikelihood:
    """``marginal`` is the objective for a search, and ``classes`` are its parts; without a mixture there is one.

    ``theta`` says which classes are possible for each subject. Call ``adapt`` before anything else.
    """

    def __init__(self, problem: Problem, theta: NDArray, numerics: Numerics, rng: np.random.Generator) -> None:
        self.problem = problem
        self._rng = rng
        self._is_mixture = is_latent(problem.model, problem.data)
        self._possible = np.ones((1, problem.n_subjects), bool)
        problems = [problem]
        if self._is_mixture:
            self._possible = possible_classes(problem, theta, numerics)
            problems = each_class(problem, self._possible)
        self.evaluators = [Evaluator(one, 2, numerics) for one in problems]
        self.classes = [ImportanceSampled(JointDensity(evaluator), rng) for evaluator in self.evaluators]
        self.marginal = self.mixed(self.classes)

    def mixed(self, classes: Sequence[MarginalLikelihood]) -> MarginalLikelihood:
        """The problem's likelihood, from one in each class."""
        return MixtureLikelihood(classes, self._possible) if self._is_mixture else classes[0]

    def adapt(self, theta: NDArray, when: str, eta: Sequence[NDArray] = ()) -> None:
        """Fit the proposals at theta. Each of ``eta``, as (classes, subjects, effects), is a start for the modes."""
        root, _ = self.problem.layout.root(theta)
        starts = [one @ np.linalg.pinv(root).T for one in eta]
        for k, one in enumerate(self.classes):
            if not one.adapt(theta, starts[0][k] if starts else None, [start[k] for start in starts[1:]]):
                one.refuse_failure(when)
                raise ModelError(f"A subject's likelihood is not finite {when}. Try other starting values.")

    @property
    def draws(self) -> int:
        """The size of the search's sample."""
        return sum(
            int(one.sums.rounds @ one.sampler.proposal.round_sizes) * one.sums.shifts.shape[1] for one in self.classes
        )

    @property
    def effective_draws(self) -> float:
        """How many independent draws that sample is worth, over all the subjects."""
        return float(np.mean([one.sums.effective_draws.sum() for one in self.classes]))

    @property
    def probabilities(self) -> NDArray:
        """(classes, subjects), at the last evaluation of ``marginal``."""
        return self.marginal.probabilities if isinstance(self.marginal, MixtureLikelihood) else self._possible

    def refine_scores(self, covariance: NDArray, tolerance: float) -> float:
        """``ImportanceSampled.refine_scores``, after an evaluation of ``marginal``."""
        weights = self._weights(self.probabilities)
        share = tolerance / len(self.classes)
        return sum(one.refine_scores(covariance, own, share) for one, own in zip(self.classes, weights, strict=True))

    def integrate(self, theta: NDArray, error: float | None = None, draws: int | None = None) -> Integral:
        """The likelihood on new draws: enough for this Monte Carlo ``error``, or at least so many for each subject."""
        for one in self.classes:
            one.move_to(theta)
        if draws:
            rounds = [one.sampler.rounds_for(draws / REPLICATES) for one in self.classes]
        else:
            rounds = self._rounds_needed(theta, error)
        samples = self._samples(rounds)
        values, probabilities = self._mixed(theta, samples)
        variance = np.sum(self._weights(probabilities) * [_variances(sums) for sums in samples])
        own_class = (probabilities.argmax(axis=0), np.arange(len(values)))
        moments = [sums.means() for sums in samples]
        is_observed = self.classes[0].is_observed[:, None]
        root, _ = self.problem.layout.root(theta)
        means = np.where(is_observed, np.array([one.u for one in moments])[own_class], 0.0)
        covariances = np.array([one.u_by_u for one in moments])[own_class] - means[:, :, None] * means[:, None, :]
        covariances = np.where(is_observed[:, :, None], covariances, np.eye(len(root)))
        effective_draws = np.array([sums.effective_draws for sums in samples])[own_class]
        return Integral(
            values, math.sqrt(variance), effective_draws, probabilities, means @ root.T, root @ covariances @ root.T
        )

    def resampled(self, theta: NDArray, count: int) -> tuple[NDArray, NDArray]:
        """Draws of eta given the data, as (count, subjects, effects), and their classes, as (count, subjects).

        They are picked from a larger sample, each as often as its weight says (Rubin 1987).
        """
        n = self.problem.n_subjects
        shares = self._shares(theta)
        parts = []
        for k, one in enumerate(self.classes):
            subject, u, log_weight = one.weighted_draws(theta, max(OVERSAMPLING * count, FEWEST_TO_RESAMPLE))
            with np.errstate(divide="ignore"):
                log_weight += np.log(self._possible[k] * shares[k])[subject]
            parts.append((subject, u, log_weight, np.full(len(u), k)))
        subject, u, log_weight, classes = map(np.concatenate, zip(*parts, strict=True))
        picked = np.empty((count, n), np.int64)
        by_subject = np.split(np.argsort(subject, kind="stable"), np.cumsum(np.bincount(subject, minlength=n))[:-1])
        for i, own in enumerate(by_subject):
            weights = np.exp(log_weight[own] - log_weight[own].max())
            picked[:, i] = self._rng.choice(own, count, p=weights / weights.sum())
        root, _ = self.problem.layout.root(theta)
        return u[picked] @ root.T, classes[picked]

    def _shares(self, theta: NDArray) -> NDArray:
        return SubjectShares(self.problem).at(theta) if self._is_mixture else np.ones((1, 1))

    def _rounds_needed(self, theta: NDArray, error: float | None) -> list[NDArray]:
        """By class, each subject's rounds for this error, from a trial sample.

        That sample is not used again: one that stops when it looks precise has missed its rare, large weights.
        """
        usual = usual_error(self.problem)
        error = error or usual
        most_draws = MOST_DRAWS / (2 * _crowding(self.problem)) * max(usual / error, 1) ** 2
        tolerance = TRIAL_VARIANCE * error**2 / len(self.classes)
        trials = self._samples([one.sampler.first_rounds(FIRST_ROUNDS_IN_ALL) for one in self.classes])
        _, probabilities = self._mixed(theta, trials)
        for one, sums, weights in zip(self.classes, trials, self._weights(probabilities), strict=True):
            refine(one.sampler, sums, _variances, weights, tolerance, most_draws)
        return [np.minimum(2 * sums.rounds, MAX_ROUNDS) for sums in trials]

    def _samples(self, rounds: Sequence[NDArray]) -> list[Sums]:
        """A new sample in each class."""
        return [
            one.sampler.sample(Wanted.MOMENTS, one.sampler.new_shifts(REPLICATES, self._rng), own)
            for one, own in zip(self.classes, rounds, strict=True)
        ]

    def _weights(self, probabilities: NDArray) -> NDArray:
        """(classes, subjects): how much the variance in each class adds to the subject's."""
        return probabilities**2 * self.classes[0].is_observed

    def _mixed(self, theta: NDArray, samples: Sequence[Sums]) -> tuple[NDArray, NDArray]:
        """Each subject's -2 log-likelihood, and its probability of each class."""
        values = [one.values_of(sums) for one, sums in zip(self.classes, samples, strict=True)]
        return posterior(self._shares(theta), np.where(self._possible, values, np.inf))


def _variances(sums: Sums) -> NDArray:
    """The variance of each subject's -2 log-likelihood, from the spread of its replicates."""
    relative = sums.weight / sums.weight.mean(axis=1, keepdims=True)
    return 4 * np.nan_to_num(relative).var(axis=1, ddof=1) / relative.shape[1]
