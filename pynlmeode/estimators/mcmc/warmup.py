"""The warm-up: place the chains, and then sweep while tuning the moves.

Step sizes are adapted after every sweep, towards a wanted rate of acceptance. The sweeps are also cut into *windows* of
doubling length. At the end of each, what it saw gives a new metric, the number of steps in each trajectory, and the
choice of non-centred moves. The sweeps after the last window only settle the step sizes.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.mcmc.coefficient_move import CoefficientMove
from pynlmeode.estimators.mcmc.effects_move import EffectsMove
from pynlmeode.estimators.mcmc.hamiltonian import QUARTER_TURN
from pynlmeode.estimators.mcmc.noncentred import useful_moves
from pynlmeode.estimators.mcmc.sampler import Sampler
from pynlmeode.estimators.mcmc.start import climb, disperse

WINDOW_ENDS = (0.1, 0.2, 0.4, 0.8)  # as shares of the warm-up
SWEEPS_PER_INFORMATION = 3  # the information costs a solution of the model, and changes little in one sweep
SWEEPS_PER_GIVEN = 5  # if the given parameters vary, a chain gets this long to settle at each value of them

# The rates of acceptance that step sizes are tuned to.
MAIN_ACCEPTANCE = 0.85  # for a move that must reach the tails on its own, and so needs cautious steps
SUPPORTING_ACCEPTANCE = 0.7  # for the coefficients' move when there are random effects, whose moves share its work
NONCENTRED_ACCEPTANCE = 0.55  # about the best for a single step with the gradient (Roberts and Rosenthal 1998)

# After the t-th sweep of a window, a log step size changes by gain * (acceptance - wanted) (Robbins and Monro 1951),
# where gain = GAIN * sqrt(chains) / (t + GAIN_DELAY)^GAIN_DECAY, up to 1. More chains make the acceptance less noisy.
GAIN = 0.75
GAIN_DELAY = 3
GAIN_DECAY = 0.6  # between 1/2 and 1, as convergence needs

FIRST_STEP_SIZE = 1.0
MIN_STEP_SIZE = 1e-4  # so that a run of rejections cannot stop a chain for good
MAX_STEPS = 12  # in a trajectory, which bounds the cost of a sweep

# A trajectory's length is its steps times their size, an angle. A quarter turn gives an independent draw, and a half
# turn only mirrors the position.
WANTED_LENGTH = 1.4  # just under a quarter turn, so that one long step can suffice
MAX_LENGTH = 1.5 * QUARTER_TURN
FINAL_LENGTH = 1.2 * QUARTER_TURN  # the longest in the end, unless a subject's width asks for more
MAX_WIDTH = 2.0  # the steps grow as the square of the width, so this bounds their cost

# Omega, the residual variance and eta hold one another in place. Steps to the far side of the mean loosen that hold.
OVER_RELAXATION = -0.8  # the autocorrelation of Omega's conjugate updates: well below 0, but not so near -1 as to cycle
OVER_RELAXED_STEP = 2.0  # the coefficients' longest step, whose autocorrelation is cos(2) = -0.4
MILD_OVER_RELAXATION = -0.4  # Omega's, where the trace of a position must fade quickly whatever its sign

# Where centred moves serve every fixed effect and all of Omega, the fixed effects mix faster than Omega without the
# coefficients' move. It is then made in only one of so many sweeps.
COEFFICIENT_PERIOD = 3

# Without random effects, the metric's covariance is a mean of the draws' own and of the inverse information, which
# counts as so many draws for each coefficient. Its diagonal gains a small share, in case it is singular.
INFORMATION_DRAWS = 5
RIDGE = 1e-10


class _StepTuner:
    """Tunes the step sizes of one Hamiltonian move, and the numbers of its steps."""

    def __init__(self, move: EffectsMove | CoefficientMove, wanted_acceptance: float) -> None:
        self._move = move
        self._wanted_acceptance = wanted_acceptance
        self._log_sizes: list[NDArray] = []  # after each sweep of this window
        self.max_length = np.full(len(move.step_size), MAX_LENGTH)
        self.max_step = QUARTER_TURN
        move.step_size[:] = FIRST_STEP_SIZE

    def adapt(self, gain: float) -> None:
        """After a sweep: lengthen the steps that were accepted more often than is wanted, and shorten the rest."""
        move = self._move
        size = move.step_size * np.exp(gain * (move.acceptance.mean(axis=0) - self._wanted_acceptance))
        largest = np.minimum(self.max_step, self.max_length / move.n_steps)
        move.step_size[:] = np.minimum(np.maximum(size, MIN_STEP_SIZE), largest)
        self._log_sizes.append(np.log(move.step_size))

    def settle(self) -> None:
        """At the end of a window: take the geometric mean of the step sizes in its second half."""
        second_half = self._log_sizes[len(self._log_sizes) // 2 :]
        self._move.step_size[:] = np.exp(np.mean(second_half, axis=0))
        self._log_sizes = []

    def choose_n_steps(self, widths: NDArray | float = 1.0) -> None:
        """Take steps enough for the wanted length, and more where the posterior is wider than the metric expects.

        A posterior w times as wide takes a trajectory w times as long, and its steps are then cut w times shorter.
        """
        n_steps = np.ceil(WANTED_LENGTH * widths**2 / self._move.step_size)
        self._move.set_n_steps(np.clip(n_steps, 1, MAX_STEPS).astype(int))


class _Window:
    """What the sweeps of one window have seen."""

    def __init__(self) -> None:
        # After every sweep, by chain.
        self.coefficients: list[NDArray] = []
        self.omega_values: list[NDArray] = []
        # Sums over the visits by ``add_information``. Below, x is a subject's eta followed by the coefficients.
        self.n_visits = 0
        self._information: NDArray | float = 0.0
        self._omega_inverse: NDArray | float = 0.0
        self._x: NDArray | float = 0.0
        self._x_outer_x: NDArray | float = 0.0

    def add_position(self, sampler: Sampler) -> None:
        self.coefficients.append(sampler.chains.current.coefficients.copy())
        self.omega_values.append(sampler.omega.values.copy())

    def add_information(self, sampler: Sampler) -> None:
        chains = sampler.chains
        coefficients_by_row = np.repeat(chains.current.coefficients, chains.n_subjects, axis=0)
        x = chains.by_chain(np.hstack([chains.current.eta, coefficients_by_row])).swapaxes(0, 1)  # by subject
        self.n_visits += 1
        self._information += sampler.information()
        self._omega_inverse += chains.omega_inverse
        self._x += x.mean(axis=1)
        self._x_outer_x += x.mT @ x / chains.n_chains

    def information(self) -> NDArray:
        """Each subject's mean Fisher information: (subjects, q + p, q + p)."""
        return np.divide(self._information, self.n_visits)

    def omega_inverse(self) -> NDArray:
        """The median over the chains of their mean inv(Omega): (q, q)."""
        return np.median(np.divide(self._omega_inverse, self.n_visits), axis=0)

    def covariance(self) -> NDArray:
        """The covariance of each subject's x: (subjects, q + p, q + p)."""
        mean = np.divide(self._x, self.n_visits)
        return np.divide(self._x_outer_x, self.n_visits) - mean[:, :, None] * mean[:, None, :]


def warm_up(sampler: Sampler, sweeps: int, advance: Callable[[], None]) -> None:
    """Take the sampler from ``start_at`` to tuned moves, in so many sweeps. ``advance`` is called after each."""
    climb(sampler)
    disperse(sampler)
    tune(sampler, sweeps, advance)


def tune(
    sampler: Sampler, sweeps: int, advance: Callable[[], None], vary_given: Callable[[], None] | None = None
) -> None:
    """The warm-up's sweeps.

    ``vary_given`` sets other values of the given parameters, so that the tuning suits all that the chains will meet.
    """
    chains = sampler.chains
    # Over-relaxation helps averages along a chain. If the given parameters vary, a chain must instead lose all trace of
    # where it was, and a negative correlation is as much a trace as a positive one.
    may_over_relax = vary_given is None and sampler.target.omega.is_sampled.any()

    effects_tuner = _StepTuner(sampler.effects_move, MAIN_ACCEPTANCE)
    coefficient_tuner = _StepTuner(sampler.coefficient_move, SUPPORTING_ACCEPTANCE if chains.q else MAIN_ACCEPTANCE)
    if vary_given:
        effects_tuner.max_length[:] = coefficient_tuner.max_length[:] = FINAL_LENGTH
    elif may_over_relax:
        coefficient_tuner.max_step = OVER_RELAXED_STEP
    window_ends = [int(share * sweeps) for share in WINDOW_ENDS]
    first_end = window_ends[0]
    last_end = window_ends[-1]
    window = _Window()
    for sweep in range(1, sweeps + 1):
        if vary_given and sweep > first_end and sweep % SWEEPS_PER_GIVEN == 0:
            vary_given()
        sampler.sweep()
        window.add_position(sampler)

        gain = min(1.0, GAIN * math.sqrt(chains.n_chains) / (len(window.coefficients) + GAIN_DELAY) ** GAIN_DECAY)
        effects_tuner.adapt(gain)
        coefficient_tuner.adapt(gain)
        for move in sampler.noncentred_moves:
            move.step_size = move.step_size * math.exp(gain * (move.acceptance - NONCENTRED_ACCEPTANCE))
            move.step_size = min(move.step_size, QUARTER_TURN)

        if sweep < first_end:  # the chains are still coming in from their starts, so the metric follows them
            sampler.set_metric_by_chain()
        elif sweep <= last_end and (sweep % SWEEPS_PER_INFORMATION == 0 or sweep in window_ends):
            window.add_information(sampler)

        if sweep in window_ends or sweep == sweeps:
            effects_tuner.settle()
            coefficient_tuner.settle()
        if sweep in window_ends:
            sampler.set_metric(window.information())
            if chains.q == 0 and sweep > first_end and not vary_given:
                _set_metric_from_draws(sampler, np.array(window.coefficients))
            # Only the last window is long enough to measure widths, and varying the given parameters inflates them.
            if sweep == last_end and chains.q and not vary_given and np.isfinite(window.information()).all():
                widths = _widths(window, chains.n_chains)
                effects_tuner.max_length = np.maximum(QUARTER_TURN * widths, FINAL_LENGTH)
                effects_tuner.choose_n_steps(widths)
            else:
                effects_tuner.choose_n_steps()
            coefficient_tuner.choose_n_steps()
            sampler.noncentred_moves = useful_moves(
                sampler.omega, window.information(), window.omega_inverse(), np.concatenate(window.omega_values)
            )
            window = _Window()
        advance()

    if may_over_relax:
        sampler.omega_move.set_autocorrelation(OVER_RELAXATION)
    elif vary_given:
        sampler.omega_move.set_autocorrelation(MILD_OVER_RELAXATION)
    target = sampler.target
    is_centred = target.omega.is_sampled.any() and not (target.has_unpaired or target.problem.noise)
    if is_centred and (vary_given or not sampler.noncentred_moves):  # a cut's pilot would make up for any slowness
        sampler.spare_coefficient_move(COEFFICIENT_PERIOD)


def _set_metric_from_draws(sampler: Sampler, coefficients: NDArray) -> None:
    """Without random effects, base the metric on the covariance of ``coefficients``: (sweeps, chains, p).

    The information describes the posterior near one point, while the draws also show how it curves.
    """
    metric = sampler.metric
    p = sampler.chains.p
    deviations = (coefficients - coefficients.mean(axis=0)).reshape(-1, p)
    total_information = metric.information.sum(axis=0) * (1 + RIDGE * np.eye(p))
    expected = np.linalg.inv(total_information + np.diag(metric.prior_precision))
    weight = INFORMATION_DRAWS * p
    covariance = (deviations.T @ deviations + weight * expected) / (len(deviations) + weight)
    metric.information[:] = np.linalg.inv(covariance) / sampler.chains.n_subjects  # the move sums over subjects
    metric.prior_precision[:] = 0  # the draws already reflect the priors


def _widths(window: _Window, n_chains: int) -> NDArray:
    """For each subject, the SD of its eta given the coefficients, over the SD that the metric expects.

    It is taken in the direction where that ratio is greatest. Above 1, the subject's posterior is far from normal.
    """
    omega_inverse = window.omega_inverse()
    q = len(omega_inverse)
    # With P = F_ee + inv(Omega) = L L', the metric expects inv(L) (P eta + F_ec c) to have the identity as covariance.
    eta_rows = window.information()[:, :q]
    eta_rows[:, :, :q] += omega_inverse
    whitening = np.linalg.solve(np.linalg.cholesky(eta_rows[:, :, :q]), eta_rows)
    largest_variance = np.linalg.eigvalsh(whitening @ window.covariance() @ whitening.mT).max(axis=1)
    by_chance = 1 + math.sqrt(q / (window.n_visits * n_chains))  # the edge of Marchenko and Pastur's (1967) law
    return np.clip(np.sqrt(np.maximum(largest_variance, 1)) / by_chance, 1, MAX_WIDTH)
