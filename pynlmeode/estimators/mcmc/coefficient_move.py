"""The move of all the coefficients, with every subject's eta carried along.

Under the metric's normal approximation, the mean of eta given the data changes with the coefficients c at the rate

    S = -inv(F_ee + inv(Omega)) F_ec,

where F is the subject's Fisher information. A Hamiltonian trajectory moves c while eta - S c stays fixed. Its mass
matrix is the precision of c with eta integrated out: the priors' precision plus the subjects' sum of F_cc + F_ce S.

This is a partly non-centred update (Papaspiliopoulos, Roberts and Skold 2007). It travels along the ridges on which a
change in eta makes up for a change in c, and it is the only move of a coefficient that has no random effect.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import cholesky, clear, dot, solve
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Floats3, Ints, Struct
from pynlmeode.estimators.mcmc.chains import (
    Chains,
    ChainState,
    Position,
    accept_chain,
    collect_likelihood,
    copy,
    subject_potential,
    submit_proposal,
)
from pynlmeode.estimators.mcmc.hamiltonian import (
    QUARTER_TURN,
    Trajectories,
    accepts,
    begin,
    drift,
    kick,
    new_trajectories,
)
from pynlmeode.estimators.mcmc.metric import Metric
from pynlmeode.estimators.mcmc.random_numbers import RandomSupply
from pynlmeode.likelihood.prior_density import PriorTable, log_prior_and_slope

# F_cc + F_ce S nearly cancels where eta can stand in for c. The mass gains this share of F_cc's diagonal, so that
# rounding cannot leave it indefinite.
RIDGE = 1e-12


class CoefficientMemory(Struct):
    chains: ChainState
    metric: Metric
    priors: PriorTable  # of the p coefficients
    trajectories: Trajectories  # one for each chain
    step_size: Floats  # (1)
    n_steps: Ints  # (1): the leapfrog steps in a trajectory
    eta_slopes: Floats3  # (rows, p, q): S'
    mass_factor: Floats3  # (chains, p, p): Cholesky's factor of the mass matrix, in the lower triangle
    force: Floats  # (p)
    eta_force: Floats  # (q): of one subject
    displacement: Floats  # (p)


@helper
def set_mass(w: CoefficientMemory, chain: int) -> None:
    """Set a chain's ``eta_slopes`` and ``mass_factor``, which change with its Omega."""
    n_subjects = w.chains.n_subjects
    p = len(w.force)
    q = len(w.eta_force)
    mass = w.mass_factor[chain]
    clear(mass)
    for a in range(p):
        mass[a, a] = w.metric.prior_precision[a]
    for row in range(chain * n_subjects, (chain + 1) * n_subjects):
        information = w.metric.information[row % len(w.metric.information)]
        slopes = w.eta_slopes[row]
        for a in range(p):
            for r in range(q):
                slopes[a, r] = -information[q + a, r]
            solve(w.metric.eta_factor[row], q, slopes[a])
            for b in range(a + 1):
                mass[a, b] += information[q + a, q + b] + dot(slopes[a], information[q + b], q)
            mass[a, a] += RIDGE * information[q + a, q + a]
    cholesky(mass, p)


@helper
def chain_potential(w: CoefficientMemory, at: Position, chain: int) -> float:
    """U, minus the log posterior of a chain given its Omega. It sets ``force`` to -dU/dc, with eta following c."""
    n_subjects = w.chains.n_subjects
    p = len(w.force)
    q = len(w.eta_force)
    potential = 0.0
    for c in range(p):
        log_density, slope = log_prior_and_slope(w.priors, c, at.coefficients[chain, c])
        potential -= log_density
        w.force[c] = slope
    for row in range(chain * n_subjects, (chain + 1) * n_subjects):
        potential += subject_potential(w.chains, at, row, w.eta_force)
        for c in range(p):
            w.force[c] += at.score[row, q + c] + dot(w.eta_slopes[row, c], w.eta_force, q)
    return potential


@helper
def displace(w: CoefficientMemory, chain: int) -> None:
    """Add ``displacement`` to a chain's proposed coefficients, let its eta follow, and submit the result."""
    chains = w.chains
    p = len(w.displacement)
    for c in range(p):
        chains.proposed.coefficients[chain, c] += w.displacement[c]
    for row in range(chain * chains.n_subjects, (chain + 1) * chains.n_subjects):
        eta = chains.proposed.eta[row]
        for c in range(p):
            for r in range(len(eta)):
                eta[r] += w.eta_slopes[row, c, r] * w.displacement[c]
        submit_proposal(chains, row)


@Kernel
def _advance_coefficients(w: CoefficientMemory, steps_taken: int) -> int:
    """Carry each chain's trajectory on to where it next needs the model solved, or to its end."""
    chains = w.chains
    n_steps = w.n_steps[0]
    for chain in range(len(w.mass_factor)):
        first_row = chain * chains.n_subjects
        end_row = first_row + chains.n_subjects
        if steps_taken == 0:
            copy(chains.current.coefficients[chain], chains.proposed.coefficients[chain])
            for row in range(first_row, end_row):
                copy(chains.current.eta[row], chains.proposed.eta[row])
            set_mass(w, chain)
            potential = chain_potential(w, chains.current, chain)
            begin(w.trajectories, chain, potential, w.step_size[0])
        else:
            for row in range(first_row, end_row):
                collect_likelihood(chains, row)
            potential = chain_potential(w, chains.proposed, chain)

        kick(w.trajectories, chain, w.mass_factor[chain], w.force, 0 < steps_taken < n_steps)
        if steps_taken < n_steps:
            drift(w.trajectories, chain, w.mass_factor[chain], w.displacement)
            displace(w, chain)
        elif accepts(w.trajectories, chain, potential):
            accept_chain(chains, chain)
    return 0


class CoefficientMove:
    """``step_size`` and ``n_steps`` are arrays of one entry, so that they are tuned as those of ``EffectsMove`` are."""

    def __init__(self, chains: Chains, metric: Metric, priors: PriorTable, random: RandomSupply) -> None:
        self._chains = chains
        self._random = random
        self.trajectories = new_trajectories(random.numbers, chains.n_chains, chains.p)
        self.step_size = np.full(1, QUARTER_TURN)
        self.n_steps = np.ones(1, np.int64)
        self.eta_slopes = np.zeros((chains.n_rows, chains.p, chains.q))
        self.mass_factor = np.zeros((chains.n_chains, chains.p, chains.p))
        self.memory = CoefficientMemory(
            chains=chains.state,
            metric=metric,
            priors=priors,
            trajectories=self.trajectories,
            step_size=self.step_size,
            n_steps=self.n_steps,
            eta_slopes=self.eta_slopes,
            mass_factor=self.mass_factor,
            force=np.zeros(chains.p),
            eta_force=np.zeros(chains.q),
            displacement=np.zeros(chains.p),
        )

    def set_n_steps(self, n_steps: NDArray) -> None:
        """Set the number of leapfrog steps in a trajectory."""
        self.n_steps[:] = n_steps

    @property
    def acceptance(self) -> NDArray:
        """The probabilities of acceptance in the last run: (chains, 1)."""
        return self.trajectories.acceptance[:, None]

    def begin(self) -> None:
        """Start each trajectory. That brings ``eta_slopes`` and ``mass_factor`` up to date, and moves no chain."""
        self._random.refill()
        _advance_coefficients(self.memory, 0)

    def run(self) -> None:
        """One trajectory for each chain."""
        if self._chains.p == 0:
            return
        self.begin()
        for step in range(1, self.n_steps[0] + 1):
            self._chains.evaluate_submitted()
            _advance_coefficients(self.memory, step)
