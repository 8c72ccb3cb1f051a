"""The chains of one target, and the sweep that moves them. The package's docstring explains the sweep."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.mcmc.centred_move import CentredMove
from pynlmeode.estimators.mcmc.chains import Chains
from pynlmeode.estimators.mcmc.coefficient_move import CoefficientMove
from pynlmeode.estimators.mcmc.effects_move import EffectsMove
from pynlmeode.estimators.mcmc.hamiltonian import QUARTER_TURN, normals_needed
from pynlmeode.estimators.mcmc.metric import factor_eta_precisions, new_metric
from pynlmeode.estimators.mcmc.noncentred import NoncentredMove
from pynlmeode.estimators.mcmc.omega import evaluate_omega, new_omega
from pynlmeode.estimators.mcmc.omega_move import OmegaMove, normals_needed_for_omega
from pynlmeode.estimators.mcmc.random_numbers import RandomSupply
from pynlmeode.estimators.mcmc.residual_move import ResidualMove
from pynlmeode.estimators.mcmc.scoring import Scoring
from pynlmeode.estimators.mcmc.target import Point, Target
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.results.posterior_draws import ChainValues


class Sampler:
    """``n_chains`` chains and their moves. Call ``start_at``, then ``warmup.warm_up``, then ``sweep`` for each draw."""

    def __init__(self, target: Target, n_chains: int, numerics: Numerics, rng: np.random.Generator) -> None:
        self.target = target
        self.rng = rng
        self.chains = chains = Chains(
            target.problem, n_chains, numerics, target.coefficients, target.omega.effects, target.powers
        )
        self.metric = metric = new_metric(chains)
        self.omega = new_omega(target.omega, n_chains, chains.current.eta, chains.omega_inverse)
        self._proposed_omega = new_omega(target.omega, n_chains, chains.proposed.eta, chains.omega_inverse.copy())

        most_per_move = normals_needed(chains.n_rows, chains.q) + normals_needed(n_chains, chains.p)
        most_per_move += normals_needed_for_omega(n_chains, len(target.omega_names))
        self._random = random = RandomSupply(rng, most_per_move)
        self.effects_move = EffectsMove(chains, metric, random)
        self.centred_move = CentredMove(chains, metric, target.coefficient_priors, target.pairings, random)
        self.omega_move = OmegaMove(self.omega, metric, random)
        self.noncentred_moves: list[NoncentredMove] = []  # the warm-up chooses them
        self.coefficient_move = CoefficientMove(chains, metric, target.coefficient_priors, random)
        self.scoring = Scoring(chains, self.coefficient_move, target.n_fixed)
        self._coefficient_period = 1  # the coefficients' move is made in one of so many sweeps
        self._residual_move: ResidualMove | None = None  # in the others
        self.sweeps_made = 0

    def sweep(self) -> None:
        """Make the moves in turn, in every chain."""
        moves_coefficients = self.sweeps_made % self._coefficient_period == 0
        self.effects_move.run()
        if self._residual_move and not moves_coefficients:
            self._residual_move.run()
        self.centred_move.run()
        if self.chains.q:
            self.omega_move.update(draw=True)
        for move in self.noncentred_moves:
            self._run_noncentred(move)
        if moves_coefficients:
            self.coefficient_move.run()
        self.sweeps_made += 1

    def spare_coefficient_move(self, period: int) -> None:
        """From now on, make that move in one sweep of so many. In the others, move only the residual parameters."""
        target = self.target
        self._coefficient_period = period
        if self.chains.p > target.n_fixed:
            (step_size,), (n_steps,) = self.coefficient_move.step_size, self.coefficient_move.n_steps
            step_size = max(step_size, min(n_steps * step_size, QUARTER_TURN))  # fewer dimensions allow a longer step
            self._residual_move = ResidualMove(
                self.chains, self.metric, target.coefficient_priors, target.n_fixed, step_size, self._random
            )

    def _run_noncentred(self, move: NoncentredMove) -> None:
        """One Metropolis-Hastings step in Omega and eta together. ``omega.log_density`` must be up to date."""
        chains = self.chains
        forward = move.proposal(self.omega, chains.current)
        step = forward.draw(self.rng)
        values, eta, log_jacobian = move.moved(self.omega.values, chains.by_chain(chains.current.eta), step)
        chains.proposed.coefficients[:] = chains.current.coefficients
        chains.by_chain(chains.proposed.eta)[:] = eta
        self._proposed_omega.values[:] = values
        chains.evaluate_proposed()
        evaluate_omega(self._proposed_omega)
        backward = move.proposal(self._proposed_omega, chains.proposed)

        before = self.omega.log_density - 0.5 * chains.total_deviance(chains.current)
        after = self._proposed_omega.log_density - 0.5 * chains.total_deviance(chains.proposed)
        log_ratio = after - before + log_jacobian + backward.log_density(-step) - forward.log_density(step)
        accepted = np.flatnonzero(log_ratio > -self.rng.standard_exponential(chains.n_chains))

        chains.accept_proposed(accepted.tolist())
        self.omega.values[accepted] = values[accepted]
        self.omega_move.update(draw=False)
        move.acceptance = len(accepted) / chains.n_chains

    def drop_joint_moves(self) -> None:
        """From now on, carry no eta along with Omega or the coefficients, just as a Gibbs sampler would not."""
        q = self.chains.q
        self.metric.information[:, :q, q:] = 0
        self.metric.information[:, q:, :q] = 0
        self.noncentred_moves = []
        self._coefficient_period = 1
        self.omega_move.set_autocorrelation(0.0)

    # Setting and reading the position

    def start_at(self, points: Sequence[Point]) -> None:
        """Put each chain at its point. The sampled effects start at zero."""
        theta, omega_values, eta = map(np.stack, zip(*points, strict=True))
        self.chains.set_given(theta, eta)
        self.chains.set_theta(theta)
        self.omega.values[:] = omega_values

    def set_given(self, theta: NDArray, omega_values: NDArray, eta: NDArray) -> None:
        """Take each chain's given parameters and effects from these, which have the shapes of those in ``position``.

        Where a given coefficient is paired with a sampled effect, that effect makes up for the change, so that each
        subject keeps its own parameters.
        """
        chains = self.chains
        change = theta - chains.theta()
        change[:, chains.coefficients] = 0
        for coefficient, effect, ratio in self.target.pairings:
            chains.by_chain(chains.current.eta)[:, :, effect] -= change[:, coefficient, None] * ratio
        chains.set_given(theta, eta)
        is_given = self.target.omega.is_sampled == 0
        self.omega.values[:, is_given] = omega_values[:, is_given]

    def refresh(self) -> None:
        """Bring everything up to date with a position that was set from outside."""
        self.chains.refresh()
        self.omega_move.update(draw=False)

    def position(self) -> ChainValues:
        """A copy of where each chain is."""
        chains = self.chains
        return ChainValues(chains.theta(), self.omega.values.copy(), chains.eta(), chains.deviance_by_endpoint())

    # The metric

    def information(self) -> NDArray:
        """Each subject's Fisher information at the current position, which may have been set from outside."""
        self.omega_move.update(draw=False)
        return self.chains.information()

    def set_metric(self, information: NDArray) -> None:
        """Use this information, by subject or by row, unless it is not finite; and the priors' present precision."""
        if np.isfinite(information).all():
            self.metric.information = information.copy()
            typical = np.median(self.chains.current.coefficients, axis=0)
            self.metric.prior_precision[:] = self.target.prior_precision(typical)
        factor_eta_precisions(self.metric)

    def set_metric_by_chain(self) -> None:
        """Give each chain the information at its own position, as chains that are far apart need."""
        self.refresh()
        self.set_metric(self.chains.information_by_row())
