"""``ImportanceSampled``: the exact likelihood as a smooth function of theta, on draws that are kept as theta moves."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.importance.adaptation import adapt, all_modes
from pynlmeode.likelihood.importance.curvature import Curvature
from pynlmeode.likelihood.importance.precision import refine
from pynlmeode.likelihood.importance.sums import FIRST_ROUNDS, MAX_ROUNDS, Sampler, Sums, Wanted
from pynlmeode.likelihood.importance.traces import Tracer
from pynlmeode.likelihood.importance.transport import Transport, by_subject
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.marginal import Evaluation, MarginalLikelihood

# The sample for a search
SEARCH_REPLICATES = 2
FIRST_ROUNDS_IN_ALL = 150
MOST_SEARCH_DRAWS = 2000  # for each subject, on average

# At a kink the gradient jumps, and that is a part of the mean curvature. So a difference along a random effect with
# kinks is this many times as long as the others, and some of the draws cross one.
ACROSS_KINKS = 30.0

NOWHERE = np.full(1, np.nan)  # equals no theta


class ImportanceSampled(MarginalLikelihood):
    """The draws are made at the first theta that is evaluated, and again after each ``adapt``."""

    mode_tolerance = 1e-6
    sums: Sums  # the search's sample, as last evaluated
    nonsmooth = False  # the integral is smooth, even where the joint density is not

    def __init__(self, density: JointDensity, rng: np.random.Generator) -> None:
        super().__init__(density)
        self.sampler = Sampler(density)
        self._tracer = Tracer(density)
        self._rng = rng
        self.is_observed = np.diff(density.problem.first_output) > 0
        self._is_adapted = False
        self._are_draws_known = False
        self._were_modes_found = False
        self._theta_of_modes = NOWHERE
        self._transport: Transport | None = None
        self._while_held: Callable[[], None] | None = None  # fills the values and scores, in place of any draws

    def adapt(self, theta: NDArray, start: NDArray | None = None, others: Iterable[NDArray] = ()) -> bool:
        """Fit the proposal at this theta, which is to be the next one evaluated. Say whether the model allowed that.

        The search for the modes begins at the u ``start``, and at the ``others``.
        """
        self._density.set_theta(theta)
        places = all_modes(self._modes, self._modes.u if start is None else start, others)
        if places is None:
            return False
        adapt(self.sampler, self._modes, places, self._tracer, self._rng)
        self._first_modes = self._modes.u
        self._theta_of_modes = NOWHERE
        self._is_adapted = True
        self._transport = None
        return True

    def move_to(self, theta: NDArray) -> None:
        """Carry the draws to this theta."""
        self._density.set_theta(theta)
        if self._transport:
            self.sampler.stretch, self.sampler.offset = self._transport.follow()

    def values_of(self, sums: Sums) -> NDArray:
        """Each subject's -2 log-likelihood from this sample, which was taken at the present theta."""
        log_likelihood = np.log(sums.mean_weight) + np.linalg.slogdet(self.sampler.stretch)[1]
        return np.where(self.is_observed, self.sampler.usual_value - 2 * log_likelihood, 0.0)

    def weighted_draws(self, theta: NDArray, count: int) -> tuple[NDArray, NDArray, NDArray]:
        """At least so many draws for each subject: their subjects, their u, and their log weights.

        A subject's weights add up to its likelihood.
        """
        sampler = self.sampler
        self.move_to(theta)
        n_replicates = -(-count // (MAX_ROUNDS * int(sampler.proposal.round_sizes.min())))
        shifts = sampler.new_shifts(n_replicates, self._rng)
        subject, u, weight, sums = sampler.draws_of(shifts, sampler.rounds_for(count / n_replicates))
        return subject, u, np.log(weight) - 0.5 * self.values_of(sums)[subject]

    def _fill(self, start: NDArray | None) -> bool:
        sampler = self.sampler
        if self._while_held:
            self._while_held()
            return True
        if not (self._is_adapted or self.adapt(self.theta.copy(), start)):
            return False
        wanted = Wanted.GRADIENT if self.has_gradient else Wanted.MOMENTS
        if self._transport:
            self.move_to(self.theta.copy())
            if not np.array_equal(self.theta, self.sums.theta):
                self.sums = sampler.sample(wanted, self.sums.shifts, self.sums.rounds)
        else:
            shifts = sampler.new_shifts(SEARCH_REPLICATES, self._rng)
            rounds = sampler.first_rounds(FIRST_ROUNDS_IN_ALL)
            self.sums = sums = sampler.sample(Wanted.INFORMATION if self.has_gradient else wanted, shifts, rounds)
            if not sums.mean_weight.all():
                return False
            if self.has_gradient:
                information = by_subject(self._density, sums.information) / sums.weight.sum(axis=1)[:, None, None]
                self._transport = Transport(self._density, information, sums.means().u)
        self._read_sums()
        return True

    def _read_sums(self) -> None:
        self.values[:] = self.values_of(self.sums)
        if self._transport and self.has_gradient:
            self.scores[:] = self._transport.scores(self.sums.means()) * self.is_observed[:, None]

    def refine_scores(self, covariance: NDArray, weights: NDArray, tolerance: float) -> float:
        """Add draws at the point last evaluated until the gradient's noise costs only ``tolerance``; give its cost.

        An error e in the gradient moves the optimum to where the objective is higher by e' C e / 2, with C the inverse
        Hessian, or ``covariance``. Each subject's variance counts by its weight.
        """

        def costs(sums: Sums) -> NDArray:
            assert self._transport is not None
            scores = np.nan_to_num(self._transport.scores(sums.means_by_bin()))
            errors = scores - scores.mean(axis=0)
            variances = np.sum(errors @ covariance * errors, axis=(0, 2)) / (len(scores) * (len(scores) - 1))
            return 0.5 * variances

        cost = refine(self.sampler, self.sums, costs, weights, tolerance, MOST_SEARCH_DRAWS).sum()
        self._read_sums()
        return float(cost)

    # For the Hessian

    def lattices(self, share: float | None, is_new: bool) -> tuple[NDArray, NDArray]:
        """The shifts and rounds for a ``share`` of the sample's first replicate, or of a new one; or for all of it."""
        sums = self.sums
        if share is None:
            return sums.shifts, sums.rounds
        shifts = self.sampler.new_shifts(1, self._rng) if is_new else sums.shifts[:, :1]
        return shifts, np.maximum(sums.rounds * share, FIRST_ROUNDS).astype(np.int64)

    @contextmanager
    def on_lattices(self, shifts: NDArray, rounds: NDArray) -> Iterator[None]:
        """Meanwhile, evaluate those draws in place of the sample."""
        whole = self.sums
        self.sums = Sums(self._density, Wanted.GRADIENT, shifts)
        self.sums.rounds[:] = rounds
        self.sums.theta = NOWHERE
        try:
            yield
        finally:
            self.sums = whole

    @property
    def has_fewer_directions(self) -> bool:
        """Whether ``curvature`` takes fewer solutions than differences in theta do."""
        return len(self._density.evaluator.moving) < len(self.theta)

    def curvature(self, steps: NDArray) -> Curvature:
        """At the point last evaluated. The ``steps`` suit differences in theta."""
        assert self._transport is not None
        mean_scores = self._transport.mean_slopes_of_l(self.sums.means())
        differences = self._steps_along_directions(steps)
        evaluator = self._density.evaluator
        kinked = {evaluator.design.eta_direction[effect] for effect in evaluator.kinked}
        differences[sorted(kinked)] *= ACROSS_KINKS
        return Curvature(self.sampler, self._transport, mean_scores, differences)

    @contextmanager
    def with_moments_held(self) -> Iterator[None]:
        """Meanwhile, each subject's objective goes on from the last point, linearly in L and the coefficients."""
        transport = self._transport
        assert transport is not None
        theta, values, scores = self.theta.copy(), self.values.copy(), self.scores.copy()
        slopes = transport.slopes(self.sums.means())
        is_linear = all(block.linear for block in self._density.problem.parameters.blocks)

        def fill() -> None:
            self.values[:] = values + scores @ (self.theta - theta)
            if not is_linear:
                self.scores[:] = transport.in_theta(*slopes) * self.is_observed[:, None]

        self._while_held = fill
        try:
            yield
        finally:
            self._while_held = None

    # As for any likelihood

    def accept(self) -> None:
        """Nothing is searched for at each theta, so there is nothing to remember."""

    def recheck_modes(self, thorough: bool) -> tuple[NDArray, NDArray]:
        """No subject has a better mode: ``adapt`` has covered them all."""
        return self._modes.u, np.zeros(0, np.int64)

    def information(self, weights: NDArray | None = None) -> NDArray:
        """That of the model linearised at the modes; but that for known draws if it is asked for, or a mode is lost."""
        if (not self._are_draws_known and self._has_modes()) or self._transport is None:
            return super().information(weights)
        counted = self.is_observed * (1.0 if weights is None else weights)
        return self._transport.information(self.sums.means().u_by_u, counted)

    @contextmanager
    def with_known_draws(self) -> Iterator[None]:
        """Meanwhile, the information is that of the complete data. It is the larger, so its steps are safe, as EM's."""
        self._are_draws_known = True
        try:
            yield
        finally:
            self._are_draws_known = False

    def last_evaluation(self) -> Evaluation:
        self._has_modes()
        return super().last_evaluation()

    def _has_modes(self) -> bool:
        """Find them at the present theta, from those that were the best when the proposal was fitted."""
        if not np.array_equal(self.theta, self._theta_of_modes):
            carried = self.sampler.stretch @ (self._first_modes - self.sampler.offset)[:, :, None]
            self._were_modes_found = self._modes.find(carried[:, :, 0])
            self._theta_of_modes = self.theta.copy()
        return self._were_modes_found

    def _covariances_of_u(self) -> NDArray:
        means = self.sums.means()
        return means.u_by_u - means.u[:, :, None] * means.u[:, None, :]
