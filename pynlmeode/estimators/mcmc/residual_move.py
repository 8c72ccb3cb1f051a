"""The move of the residual parameters alone, by one Hamiltonian step.

They do not change the predictions, unless the model has diffusion. So just after the move of the effects, the model
need be solved only for the few subjects whose trajectory was rejected.
"""

from __future__ import annotations

import numpy as np

from pynlmeode.backend.algebra import cholesky
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Struct
from pynlmeode.estimators.mcmc.chains import (
    Chains,
    ChainState,
    Position,
    accept_chain,
    collect_likelihood,
    copy,
    submit_proposal,
)
from pynlmeode.estimators.mcmc.hamiltonian import Trajectories, accepts, begin, drift, kick, new_trajectories
from pynlmeode.estimators.mcmc.metric import Metric
from pynlmeode.estimators.mcmc.random_numbers import RandomSupply
from pynlmeode.likelihood.prior_density import PriorTable, log_prior_and_slope

PROPOSE, TEST = range(2)


class ResidualMemory(Struct):
    """The k residual parameters are the last of the coefficients."""

    chains: ChainState
    metric: Metric
    priors: PriorTable  # of all p coefficients
    trajectories: Trajectories  # one for each chain
    step_size: float
    was_rejected: Floats  # (rows): 1 where the last solution was not at the current eta
    mass_factor: Floats3  # (chains, k, k)
    force: Floats  # (k)
    displacement: Floats  # (k)


@helper
def _set_mass(w: ResidualMemory, chain: int, mass: Floats2) -> None:
    """Cholesky's factor of the subjects' information plus the priors' precision."""
    k = len(w.force)
    first_row = chain * w.chains.n_subjects
    for a in range(k):
        for b in range(a + 1):
            mass[a, b] = 0.0
            for row in range(first_row, first_row + w.chains.n_subjects):
                information = w.metric.information[row % len(w.metric.information)]
                mass[a, b] += information[len(information) - k + a, len(information) - k + b]
        mass[a, a] += w.metric.prior_precision[len(w.metric.prior_precision) - k + a]
    cholesky(mass, k)


@helper
def _residual_potential(w: ResidualMemory, at: Position, chain: int) -> float:
    """U, minus the log of the likelihood times these parameters' priors. It sets ``force`` to minus its gradient."""
    k = len(w.force)
    first = len(at.coefficients[chain]) - k
    potential = 0.0
    for a in range(k):
        log_density, slope = log_prior_and_slope(w.priors, first + a, at.coefficients[chain, first + a])
        potential -= log_density
        w.force[a] = slope
    for row in range(chain * w.chains.n_subjects, (chain + 1) * w.chains.n_subjects):
        for endpoint in range(len(at.deviance[row])):
            potential += 0.5 * at.deviance[row, endpoint]
        for a in range(k):
            w.force[a] += at.score[row, len(at.score[row]) - k + a]
    return potential


@Kernel
def _advance_residuals(w: ResidualMemory, stage: int) -> int:
    """PROPOSE new values in each chain; or TEST them, once their likelihood has been evaluated."""
    chains = w.chains
    k = len(w.force)
    for chain in range(len(w.mass_factor)):
        first_row = chain * chains.n_subjects
        mass = w.mass_factor[chain]
        if stage == PROPOSE:
            _set_mass(w, chain, mass)
            begin(w.trajectories, chain, _residual_potential(w, chains.current, chain), w.step_size)
            kick(w.trajectories, chain, mass, w.force, False)
            drift(w.trajectories, chain, mass, w.displacement)
            coefficients = chains.proposed.coefficients[chain]
            for a in range(k):
                coefficients[len(coefficients) - k + a] += w.displacement[a]
            for row in range(first_row, first_row + chains.n_subjects):
                w.was_rejected[row] = 0.0
                for r in range(len(chains.current.eta[row])):
                    if chains.proposed.eta[row, r] != chains.current.eta[row, r]:
                        w.was_rejected[row] = 1.0
                copy(chains.current.eta[row], chains.proposed.eta[row])
                submit_proposal(chains, row)
        else:
            for row in range(first_row, first_row + chains.n_subjects):
                collect_likelihood(chains, row)
            potential = _residual_potential(w, chains.proposed, chain)
            kick(w.trajectories, chain, mass, w.force, False)
            if accepts(w.trajectories, chain, potential):
                accept_chain(chains, chain)
    return 0


class ResidualMove:
    """Moves the coefficients that follow the first ``n_fixed``."""

    def __init__(
        self, chains: Chains, metric: Metric, priors: PriorTable, n_fixed: int, step_size: float, random: RandomSupply
    ) -> None:
        self._chains = chains
        self._random = random
        k = chains.p - n_fixed
        self._memory = ResidualMemory(
            chains=chains.state,
            metric=metric,
            priors=priors,
            trajectories=new_trajectories(random.numbers, chains.n_chains, k),
            step_size=step_size,
            was_rejected=np.zeros(chains.n_rows),
            mass_factor=np.zeros((chains.n_chains, k, k)),
            force=np.zeros(k),
            displacement=np.zeros(k),
        )

    def run(self) -> None:
        """One step for each chain. Nothing may have moved since ``EffectsMove.run``."""
        self._random.refill()
        _advance_residuals(self._memory, PROPOSE)
        self._chains.evaluate_residuals(self._memory.was_rejected > 0)
        _advance_residuals(self._memory, TEST)
