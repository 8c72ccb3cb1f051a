"""SAEM's simulation step: Markov chains of each subject's random effects, and the objective given their draws."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.mcmc.chains import Chains
from pynlmeode.estimators.mcmc.effects_move import EffectsMove
from pynlmeode.estimators.mcmc.hamiltonian import QUARTER_TURN, normals_needed
from pynlmeode.estimators.mcmc.metric import factor_eta_precisions, new_metric
from pynlmeode.estimators.mcmc.random_numbers import RandomSupply
from pynlmeode.likelihood.importance.transport import Moments, Transport
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.marginal import MarginalLikelihood

# A small study gets several chains, so that there are so many draws in an iteration.
DRAWS = 300
MAX_CHAINS = 10

LEAPFROG_STEPS = 2
LONGEST_STEP = 0.6 * QUARTER_TURN
SHORTEST_STEP = 1e-3
ACCEPTANCE = 0.75  # to which each subject's step size is tuned
TUNING_GAIN = 0.5
EARLY_TUNING_GAIN = 1.5
LONGEST_JUMP = 4.0  # in the effect's SD

# The information costs a solution of the model. After the first few iterations it is renewed only now and then, and is
# averaged with its past, so that it hardly depends on the draws that it is used to move.
EARLY_ITERATIONS = 10
INFORMATION_INTERVAL = 3
INFORMATION_MEMORY = 0.6

# Among a subject's draws, l varies as chi-square. A chain has strayed if its l is above the best one's by the first of
# these, and the second for each effect.
STRAY = 20.0
STRAY_BY_EFFECT = 2.0

RIDGE = 1e-10  # relative; with the next, it lets a singular Omega be inverted
LEAST_VARIANCE = 1e-30


class _CarefulChains(Chains):
    """Chains that reject, unsolved, a jump of more than ``longest`` in any effect.

    From a poor start, a trajectory can fly off to values at which one solution takes minutes. The rule is the same in
    both directions, so the chains keep their distribution.
    """

    longest: NDArray | float = np.inf

    def evaluate_submitted(self, wanted: NDArray | None = None) -> None:
        is_near = np.all(np.abs(self.proposed.eta - self.current.eta) <= self.longest, axis=1)
        super().evaluate_submitted(is_near if wanted is None else wanted & is_near)
        self.state.density.run_gradient[~is_near[self.density.subject_of_run]] = np.nan


class SimulatedEffects(MarginalLikelihood):
    """-2 log of the complete data's likelihood, averaged over the chains. ``simulate`` renews their draws.

    As theta moves, ``Transport`` carries the draws along. The constant log|H| - q is added, with which a subject's
    value is about its -2 log-likelihood, and so can weigh a mixture's classes.
    """

    mode_tolerance = 1.0  # no mode is searched for

    def __init__(self, density: JointDensity, theta: NDArray, rng: np.random.Generator) -> None:
        super().__init__(density)
        self._rng = rng
        n_chains = min(-(-DRAWS // self.n_subjects), MAX_CHAINS)
        self._chains = chains = _CarefulChains(density.problem, n_chains, density.evaluator.numerics)
        self._metric = new_metric(chains)
        self._move = EffectsMove(chains, self._metric, RandomSupply(rng, normals_needed(chains.n_rows, chains.q)))
        self._move.set_n_steps(np.full(self.n_subjects, LEAPFROG_STEPS))
        self._move.step_size[:] = LONGEST_STEP
        self._is_observed = np.diff(density.problem.first_output) > 0
        self._iterations = 0
        density.set_theta(theta)
        self._place(np.zeros((n_chains, self.n_subjects, chains.q)))

    @property
    def eta(self) -> NDArray:
        """The draws: (chains, subjects, effects)."""
        return self._chains.eta()

    def refuse_failure(self, when: str) -> None:
        self._chains.refuse_failure(when)

    def _place(self, u: NDArray) -> None:
        """Put the chains at this u and the present theta, and solve the model there."""
        chains = self._chains
        self._u = u
        self._placed_at = self.theta.copy()
        chains.set_theta(self.theta[: chains.p])
        chains.by_chain(chains.current.eta)[:] = u @ self._density.omega.transposed
        chains.refresh()

    def simulate(self) -> None:
        """Move the chains, at the theta last evaluated."""
        chains = self._chains
        move = self._move
        information = self._metric.information
        root = self._density.omega.root
        omega = root @ root.T
        chains.omega_inverse[:] = np.linalg.inv(omega + np.diag(RIDGE * omega.diagonal() + LEAST_VARIANCE))
        chains.longest = LONGEST_JUMP * np.sqrt(omega.diagonal() + LEAST_VARIANCE)
        is_early = self._iterations < EARLY_ITERATIONS
        if is_early or not self._iterations % INFORMATION_INTERVAL:
            memory = 0.0 if is_early else INFORMATION_MEMORY
            information[:] = memory * information + (1 - memory) * np.nan_to_num(chains.information(), posinf=0.0)
        self._iterations += 1
        factor_eta_precisions(self._metric)

        self._draw_from_population()
        move.run()
        gain = EARLY_TUNING_GAIN if is_early else TUNING_GAIN
        tuned = move.step_size * np.exp(gain * (move.acceptance.mean(axis=0) - ACCEPTANCE))
        move.step_size[:] = np.clip(tuned, SHORTEST_STEP, LONGEST_STEP)

        self._recall_strays()
        self._u = self._drawn = self.eta @ np.linalg.pinv(root).T
        self._transport = Transport(self._density, information, self._u.mean(axis=0))
        precision = np.eye(chains.q) + root.T @ information[:, : chains.q, : chains.q] @ root
        self._constant = np.linalg.slogdet(precision)[1] - chains.q

    def _draw_from_population(self) -> None:
        """Propose eta from the population, and accept by the likelihoods' ratio. It can jump from mode to mode."""
        chains = self._chains
        current = chains.current
        proposed = chains.proposed
        proposed.coefficients[:] = current.coefficients
        proposed.eta[:] = self._rng.standard_normal(proposed.eta.shape) @ self._density.omega.transposed
        chains.evaluate_proposed()
        rise = proposed.deviance.sum(axis=1) - current.deviance.sum(axis=1)
        accepted = rise < 2 * self._rng.standard_exponential(len(rise))
        current.eta[accepted] = proposed.eta[accepted]
        current.deviance[accepted] = proposed.deviance[accepted]
        current.score[accepted] = proposed.score[accepted]

    def _recall_strays(self) -> None:
        """Move a chain that is far less likely than its subject's best one to that one's place.

        It is stuck, or in a mode that does not count, and its residuals would hold the variances up.
        """
        chains = self._chains
        current = chains.current
        prior = np.sum(current.eta @ chains.omega_inverse[0] * current.eta, axis=1)
        joint = np.nan_to_num(chains.by_chain(current.deviance.sum(axis=1) + prior), nan=np.inf)
        chain, subject = np.nonzero(joint > joint.min(axis=0) + STRAY + STRAY_BY_EFFECT * chains.q)
        best = joint.argmin(axis=0)[subject]
        for by_row in (current.eta, current.deviance, current.score):
            by_chain = chains.by_chain(by_row)
            by_chain[chain, subject] = by_chain[best, subject]

    def _fill(self, start: NDArray | None) -> bool:
        chains = self._chains
        stretch, offset = self._transport.follow()
        if not np.array_equal(self.theta, self._placed_at):
            self._place((stretch @ (self._drawn - offset)[..., None])[..., 0])
        u = self._u
        gradient = -2 * chains.by_chain(chains.current.score)
        by_subject = u.swapaxes(0, 1) / len(u)
        self._moments = Moments(
            u=u.mean(axis=0),
            u_by_u=u.transpose(1, 2, 0) @ by_subject,
            gradient=gradient.mean(axis=0),
            gradient_by_u=gradient[:, :, : chains.q].transpose(1, 2, 0) @ by_subject,
        )
        joint = chains.by_chain(chains.current.deviance).sum(axis=2) + np.sum(u**2, axis=2)
        values = joint.mean(axis=0) - 2 * np.linalg.slogdet(stretch)[1] + self._constant
        self.values[:] = values * self._is_observed
        self.scores[:] = self._transport.scores(self._moments) * self._is_observed[:, None]
        return True

    def information(self, weights: NDArray | None = None) -> NDArray:
        counted = self._is_observed * (1.0 if weights is None else weights)
        return self._transport.information(self._moments.u_by_u, counted)
