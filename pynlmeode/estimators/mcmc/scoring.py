"""Fisher scoring of all the coefficients and eta at once, with Omega held.

The force is the gradient of the log posterior. With the Cholesky factors of the metric, L for a subject's eta and C
for the coefficients with eta following them (``coefficient_move``), a chain's *whitened force* is

    u = (inv(C) force on the coefficients, inv(L) force on each subject's eta).

If the posterior is normal, -u is the chain's distance from the mode in posterior SDs, and one step reaches any wanted
value of u. Otherwise it takes a few. A wanted u of 0 finds the mode. The u that a chain had before its given
parameters changed takes it to the same place in the new posterior as it had in the old.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.native.jit import Kernel
from pynlmeode.backend.native.structs import Floats, Floats2, Ints, Struct
from pynlmeode.estimators.mcmc.chains import Chains, collect_likelihood, copy, subject_potential
from pynlmeode.estimators.mcmc.coefficient_move import (
    CoefficientMemory,
    CoefficientMove,
    chain_potential,
    displace,
    set_mass,
)
from pynlmeode.estimators.mcmc.hamiltonian import unwhiten, whiten
from pynlmeode.estimators.mcmc.metric import factor_eta_precisions

# A step is taken if it gains this share of what a normal posterior would give (Armijo's rule). The next is then longer
# by the first factor, up to a full step; otherwise it is shorter by the second.
SUFFICIENT_GAIN = 0.2
GROWTH = 2.0
SHRINKAGE = 0.3

# Residuals that are large only because the curve is still on its way would mislead the residual parameters. So those
# wait until the rest is within so many SDs.
RESIDUALS_WAIT = 3.0

CURRENT, PROPOSED = range(2)


class ScoringMemory(Struct):
    move: CoefficientMemory
    potential: Floats  # (chains): minus the log posterior, given Omega
    whitened: Floats2  # (chains, p + subjects * q): u, or a step in the same coordinates
    is_moving: Ints  # (chains): 0 for those that have arrived, which propose nothing


@Kernel
def _measure(w: ScoringMemory, which: int) -> int:
    """Set ``potential`` and u at the CURRENT position, or at the PROPOSED one just after it has been evaluated."""
    move = w.move
    chains = move.chains
    at = chains.proposed if which == PROPOSED else chains.current
    p = len(move.force)
    q = len(move.eta_force)
    for chain in range(len(w.potential)):
        first_row = chain * chains.n_subjects
        if which == PROPOSED:
            if not w.is_moving[chain]:
                continue
            for row in range(first_row, first_row + chains.n_subjects):
                collect_likelihood(chains, row)
        else:
            set_mass(move, chain)
        w.potential[chain] = chain_potential(move, at, chain)
        whiten(move.mass_factor[chain], move.force)
        for c in range(p):
            w.whitened[chain, c] = move.force[c]
        for subject in range(chains.n_subjects):
            subject_potential(chains, at, first_row + subject, move.eta_force)
            whiten(move.metric.eta_factor[first_row + subject], move.eta_force)
            for r in range(q):
                w.whitened[chain, p + subject * q + r] = move.eta_force[r]
    return 0


@Kernel
def _propose(w: ScoringMemory, _: int) -> int:
    """Submit the position that lies the step in ``whitened`` from the current one."""
    move = w.move
    chains = move.chains
    p = len(move.force)
    q = len(move.eta_force)
    eta_step = move.eta_force
    for chain in range(len(w.potential)):
        if not w.is_moving[chain]:
            continue
        for subject in range(chains.n_subjects):
            row = chain * chains.n_subjects + subject
            for r in range(q):
                eta_step[r] = w.whitened[chain, p + subject * q + r]
            unwhiten(move.metric.eta_factor[row], eta_step)
            for r in range(q):
                chains.proposed.eta[row, r] = chains.current.eta[row, r] + eta_step[r]
        copy(w.whitened[chain], move.displacement)
        unwhiten(move.mass_factor[chain], move.displacement)
        copy(chains.current.coefficients[chain], chains.proposed.coefficients[chain])
        displace(move, chain)
    return 0


class Scoring:
    """Takes chains to a wanted whitened force. The first ``n_fixed`` of their coefficients are fixed effects."""

    def __init__(self, chains: Chains, move: CoefficientMove, n_fixed: int) -> None:
        self._chains = chains
        self._residual = slice(n_fixed, chains.p)
        self._memory = ScoringMemory(
            move=move.memory,
            potential=np.zeros(chains.n_chains),
            whitened=np.zeros((chains.n_chains, chains.p + chains.n_subjects * chains.q)),
            is_moving=np.ones(chains.n_chains, np.int64),
        )

    def measure(self, which: int = CURRENT) -> tuple[NDArray, NDArray]:
        """Each chain's potential and its whitened force. At the current position, this also sets the move's mass."""
        _measure(self._memory, which)
        return self._memory.potential.copy(), self._memory.whitened.copy()

    def approach(
        self,
        wanted: NDArray | float,
        tolerance: float,
        max_steps: int,
        *,
        renew_metric: bool,
        longest: NDArray | None = None,
    ) -> NDArray:
        """Step until each chain's whitened force is within ``tolerance`` of that ``wanted``. Say which chains are.

        With ``renew_metric``, each chain takes the information at each position that it reaches; the chains must
        then have been evaluated last where they are. No step changes a coefficient by more than its ``longest``.
        """
        chains = self._chains
        if renew_metric:
            self.renew_metric()
        potential, force = self.measure()
        share = np.ones(chains.n_chains)  # of a full step
        for _ in range(max_steps):
            gap = force - wanted
            is_moving = self._size(gap) > tolerance
            if not is_moving.any():
                break
            self._memory.is_moving[:] = is_moving
            gap[~is_moving] = 0
            self._let_residuals_wait(gap)
            if longest is not None:
                share = self._limited(share, gap, longest)
            step = share[:, None] * gap
            self._submit(step)
            chains.evaluate_submitted(np.repeat(is_moving, chains.n_subjects))
            new_potential, new_force = self.measure(PROPOSED)

            # The force is as wanted where potential + wanted' x is least, for x in whitened coordinates.
            gain = potential - new_potential - np.sum(wanted * step, axis=1)
            normal_gain = share * (1 - share / 2) * np.sum(gap**2, axis=1)
            is_taken = is_moving & (gain > SUFFICIENT_GAIN * normal_gain)
            chains.accept_proposed(np.flatnonzero(is_taken).tolist())
            share = np.where(is_taken, np.minimum(GROWTH * share, 1), SHRINKAGE * share)
            if renew_metric:
                self.renew_metric(is_taken)
                potential, force = self.measure()
            else:
                potential[is_taken] = new_potential[is_taken]
                force[is_taken] = new_force[is_taken]
        return self._size(force - wanted) <= tolerance

    def renew_metric(self, has_moved: NDArray | bool = True) -> None:
        """Give these chains the information of their last evaluation, in the rows where it is finite."""
        chains = self._chains
        metric = self._memory.move.metric
        information = chains.information_by_row()
        is_new = np.repeat(np.broadcast_to(has_moved, chains.n_chains), chains.n_subjects)
        is_new &= np.isfinite(information).all(axis=(1, 2))
        earlier = np.resize(metric.information, information.shape)  # the chains may have shared it so far
        metric.information = np.where(is_new[:, None, None], information, earlier)
        factor_eta_precisions(metric)

    def _submit(self, step: NDArray) -> None:
        self._memory.whitened[:] = step
        _propose(self._memory)

    def _size(self, gap: NDArray) -> NDArray:
        """By chain: the largest gap of a coefficient, or the root mean square of the effects' gaps if that is more."""
        p = self._chains.p
        in_effects = np.sqrt(np.sum(gap[:, p:] ** 2, axis=1) / max(gap.shape[1] - p, 1))
        return np.maximum(np.abs(gap[:, :p]).max(axis=1, initial=0), in_effects)

    def _let_residuals_wait(self, gap: NDArray) -> None:
        """Clear the residual parameters' gaps in the chains whose other gaps are large. That holds those parameters."""
        in_residuals = gap[:, self._residual].copy()
        gap[:, self._residual] = 0
        gap[:, self._residual] = in_residuals * (self._size(gap) < RESIDUALS_WAIT)[:, None]

    def _limited(self, share: NDArray, gap: NDArray, longest: NDArray) -> NDArray:
        """The shares, cut so that no coefficient changes by more than its ``longest``."""
        self._submit(gap)
        full_change = self._chains.proposed.coefficients - self._chains.current.coefficients
        full_change[self._memory.is_moving == 0] = 0
        return np.minimum(share, 1 / np.max(np.abs(full_change) / longest, axis=1, initial=1))
