"""The likelihood of a mixture: each subject's is sum_k share_k L_k, where L_k is its likelihood in class k.

Each L_k is approximated round that class's own modes. By Bayes' rule, the subject is in class k with probability
w_k = share_k L_k / sum_j share_j L_j, and the gradient of its objective is the mean of the classes' gradients under w
(McLachlan and Peel 2000, Finite Mixture Models, chapter 2).
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.marginal import Evaluation, MarginalLikelihood
from pynlmeode.problem.classes import each_class
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.subject_shares import SubjectShares, are_probabilities


def possible_classes(problem: Problem, theta: NDArray, numerics: Numerics) -> NDArray:
    """(classes, subjects): false where a class rules out a subject's data, as one without a hazard does an event.

    A subject that no class allows is left possible in all, so that solving it names the fault.
    """
    possible = np.ones((len(problem.model.mixture), problem.n_subjects), bool)
    if all(endpoint.is_normal for endpoint in problem.model.endpoints):
        return possible
    for k, in_class in enumerate(each_class(problem)):
        density = JointDensity(Evaluator(in_class, 0, numerics, variance=False))
        with np.errstate(all="ignore"):
            density.set_theta(theta)
            possible[k] = np.isfinite(density.at(np.zeros((1, *density.eta.shape)))[0])
    return possible | ~possible.any(axis=0)


def posterior(shares: NDArray, values: NDArray) -> tuple[NDArray, NDArray]:
    """-2 log of each subject's likelihood, and the probabilities w. ``values`` is -2 log L, as (classes, subjects)."""
    with np.errstate(divide="ignore"):
        log_terms = np.log(shares) - 0.5 * values
    log_sum = np.logaddexp.reduce(log_terms, axis=0)
    return -2 * log_sum, np.exp(log_terms - log_sum)


class MixtureLikelihood(MarginalLikelihood):
    """``classes`` has the likelihood of all the subjects in each class. Modes gain a first axis, for the class.

    L_k is zero where a class is not ``possible``, whatever stands in for the subject there; see ``each_class``.
    """

    follows_directions = False  # the shares may have coefficients of their own

    def __init__(self, classes: Sequence[MarginalLikelihood], possible: NDArray | bool = True) -> None:
        self._possible = possible
        self.classes = classes
        self._density = classes[0]._density
        self._parameters = self._density.problem.parameters
        self._shares = SubjectShares(self._density.problem)
        self.n_subjects = classes[0].n_subjects
        self.evaluations = 0
        self.values = np.zeros_like(classes[0].values)
        self.scores = np.zeros_like(classes[0].scores)
        self.probabilities = np.zeros((len(classes), self.n_subjects))
        self.shares = np.zeros_like(self.probabilities)  # as last evaluated
        self._share_scores = np.zeros((len(classes), *self.scores.shape))  # the gradients of -2 log share_k
        self._failed = classes[0]  # the last whose evaluation failed
        self._is_observed = np.diff(self._density.problem.first_output) > 0

    @property
    def nonsmooth(self) -> bool:
        return any(one.nonsmooth for one in self.classes)

    @property
    def kinked_parameters(self) -> NDArray:
        return np.logical_or.reduce([one.kinked_parameters for one in self.classes])

    @property
    def class_values(self) -> NDArray:
        """(classes, subjects): -2 log L_k, as last evaluated."""
        return np.where(self._possible, [one.values for one in self.classes], np.inf)

    def evaluate(self, theta: NDArray, start: NDArray | None = None) -> tuple[float, NDArray]:
        self.evaluations += 1
        failure = np.inf, np.full(len(theta), np.nan)
        for k, one in enumerate(self.classes):
            value, _ = one.evaluate(theta, None if start is None else start[k])
            if not np.isfinite(value):
                self._failed = one
                return failure
        self.shares, slopes = self._shares.with_slopes(theta)
        if not are_probabilities(self.shares).all():
            return failure
        self._share_scores = -2 * slopes / np.where(self.shares > 0, self.shares, np.inf)[:, :, None]
        self.values[:], self.probabilities[:] = posterior(self.shares, self.class_values)
        self.scores[:] = np.einsum("ks,ksp->sp", self.probabilities, self._complete_scores())
        self.scores[~self._is_observed] = 0.0  # as they are but for rounding
        return float(self.values.sum()), self.scores.sum(axis=0)

    def _complete_scores(self) -> NDArray:
        """(classes, subjects, parameters): the gradient of -2 log(share_k L_k)."""
        return np.array([one.scores for one in self.classes]) + self._share_scores

    def forgo_gradient(self) -> None:
        for one in self.classes:
            one.forgo_gradient()

    def accept(self) -> None:
        for one in self.classes:
            one.accept()

    def recheck_modes(self, thorough: bool) -> tuple[NDArray, NDArray]:
        modes, changed = zip(*(one.recheck_modes(thorough) for one in self.classes), strict=True)
        return np.array(modes), np.unique(np.concatenate(changed))

    def information(self, weights: NDArray | None = None) -> NDArray:
        """The information if the classes were known, averaged under w. It overstates what is known."""
        counted = self.probabilities * self._is_observed * (1.0 if weights is None else weights)
        within = sum(one.information(w) for one, w in zip(self.classes, counted, strict=True))
        expected = self.shares * counted.sum(axis=0)
        return within + 0.5 * np.einsum("ks,ksp,ksq->pq", expected, self._share_scores, self._share_scores)

    @contextmanager
    def without_noise(self, theta: NDArray, steps: NDArray) -> Iterator[bool]:
        with ExitStack() as stack:
            yield all(stack.enter_context(one.without_noise(theta, steps)) for one in self.classes)

    def expected_hessian(self, weights: NDArray | None = None) -> NDArray:
        """As for one class, less the information that is lost by not knowing the classes (Louis 1982)."""
        deviations = self._complete_scores() - self.scores
        counted = self.probabilities * (1.0 if weights is None else weights)
        lost = 0.5 * np.einsum("ks,ksp,ksq->pq", counted, deviations, deviations)
        return self.information(weights) - lost

    def last_evaluation(self) -> Evaluation:
        """Its ``eta`` and ``covariances`` are those of each subject's most probable class."""
        by_class = [one.last_evaluation() for one in self.classes]
        class_eta = np.array([one.eta for one in by_class])
        own = (self.probabilities.argmax(axis=0), np.arange(self.n_subjects))
        return Evaluation(
            values=self.values.copy(),
            scores=self.scores.copy(),
            information=self.information(),
            modes=np.array([one.modes for one in by_class]),
            eta=class_eta[own],
            covariances=np.array([one.covariances for one in by_class])[own],
            remarks=list(dict.fromkeys(remark for one in by_class for remark in one.remarks)),
            class_probabilities=self.probabilities.T.copy(),
            class_eta=class_eta,
            has_flat_mode=any(one.has_flat_mode for one in by_class),
        )

    def refuse_failure(self, when: str) -> None:
        name = self._parameters.shares.classes[self.classes.index(self._failed)]
        self._failed.refuse_failure(f"in class {name!r} {when}")
        self._shares.at(self.theta)
