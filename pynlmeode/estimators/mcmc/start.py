"""From each chain's start: it climbs to a mode of the posterior, and is then moved to a random point round that.

Chains that start further apart than the posterior is wide let R-hat show whether they have mixed.
"""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.mcmc.hamiltonian import QUARTER_TURN
from pynlmeode.estimators.mcmc.omega_layout import leading_sds
from pynlmeode.estimators.mcmc.sampler import Sampler

# The climb need only get near a mode, since the warm-up's sweeps do the rest.
MAX_ITERATIONS = 40
MIN_ITERATIONS = 7  # by when the steps have had time to grow or shrink to a useful size
EFFECTS_ONLY_ITERATIONS = 2  # while eta is still near 0, the residuals would mislead the coefficients
FIRST_STEP_SIZE = 0.5  # about an eighth of a full step of Fisher scoring
STEP_GROWTH = 1.5  # after a step that raised the density in every chain
STEP_SHRINKAGE = 0.4  # after any other
TOLERANCE = 0.02  # of the fall in the marginal deviance, over the root of the rows; sampling will change it by far more

DISPERSION = 2.0  # of the coefficients' starts, in posterior SDs
LOG_SD_DISPERSION = 0.7  # each SD starts within a factor of 2 of its starting value
MAX_HALVINGS = 18  # of a chain's displacement; after that, it starts at the mode

# For a normal posterior in d dimensions, a dispersed start raises the deviance by about DISPERSION^2 d. A start may
# lose several times that, with some dimensions to spare for a small d; any more shows a far from linear model.
ALLOWED_LOSS = 4.0
SPARE_DIMENSIONS = 5


def climb(sampler: Sampler) -> None:
    """Fisher scoring for eta and the coefficients in turn: their moves at temperature 0.

    Each chain ends at the best place that it has passed.
    """
    chains = sampler.chains
    sampler.refresh()
    chains.refuse_failure("at the starting values")
    if not np.isfinite(sampler.omega.log_density).all():
        raise ModelError("The random effects' covariance is singular at the start. Check the correlations given.")

    effects_move = sampler.effects_move
    coefficient_move = sampler.coefficient_move
    for move in (effects_move, coefficient_move):
        move.trajectories.temperature = 0.0
        move.step_size[:] = FIRST_STEP_SIZE

    current = chains.current
    lowest = np.full(chains.n_chains, np.inf)
    position = current.coefficients, chains.by_chain(current.eta), sampler.omega.values
    best = [part.copy() for part in position]
    for iteration in range(1, MAX_ITERATIONS + 1):
        sampler.set_metric_by_chain()
        now = _marginal_deviance(sampler)
        is_best = now < lowest
        has_settled = np.sum(lowest - now, where=is_best) < TOLERANCE * math.sqrt(chains.n_rows)
        lowest[is_best] = now[is_best]
        for kept, part in zip(best, position, strict=True):
            kept[is_best] = part[is_best]
        if iteration > MIN_ITERATIONS and has_settled and coefficient_move.acceptance.all():
            break
        effects_move.run()
        if iteration > EFFECTS_ONLY_ITERATIONS:
            _step_population(sampler)
        for move in (effects_move, coefficient_move):
            factor = np.where(move.acceptance.all(axis=0), STEP_GROWTH, STEP_SHRINKAGE)
            move.step_size[:] = np.minimum(factor * move.step_size, QUARTER_TURN)

    for move in (effects_move, coefficient_move):
        move.trajectories.temperature = 1.0
    for kept, part in zip(best, position, strict=True):
        part[:] = kept
    sampler.set_metric_by_chain()


def _step_population(sampler: Sampler) -> None:
    """A step in the coefficients.

    A fixed effect with no random effect may be a slope on one. The joint density then rises as that slope grows and
    the effects shrink, far from the posterior's mass. So the step is then one of stochastic EM: it is made, with a draw
    of Omega, while eta is scattered round its mode as the metric expects.
    """
    chains = sampler.chains
    if not (chains.q and sampler.target.has_unpaired):
        sampler.coefficient_move.run()
        return
    scatter = _normal_draws(sampler.metric.eta_factor, sampler.rng)
    chains.current.eta[:] += scatter
    chains.refresh()
    sampler.omega_move.update(draw=True)
    sampler.coefficient_move.run()
    chains.current.eta[:] -= scatter


def _marginal_deviance(sampler: Sampler) -> NDArray:
    """By chain: -2 log posterior, with eta integrated out by Laplace's approximation.

    The joint density would not do to judge the climb. It rises for ever as a residual SD falls, if the random effects
    can fit an endpoint's observations exactly.
    """
    potential, _ = sampler.scoring.measure()
    log_roots = sampler.chains.by_chain(np.log(np.linalg.diagonal(sampler.metric.eta_factor)))
    of_omega = -sampler.chains.n_subjects * np.linalg.slogdet(sampler.chains.omega_inverse).logabsdet
    return 2 * (potential + log_roots.sum(axis=(1, 2))) + of_omega


def disperse(sampler: Sampler) -> None:
    """Move each chain to a random point round the mode, as far out as the model and the priors allow."""
    chains = sampler.chains
    current = chains.current
    priors = sampler.target.coefficient_priors
    mode_coefficients = current.coefficients.copy()
    mode_eta = chains.by_chain(current.eta).copy()
    coefficient_step, eta_step = _random_steps(sampler)
    dimensions = chains.p + chains.n_subjects * chains.q + SPARE_DIMENSIONS
    highest_deviance = chains.total_deviance(current) + ALLOWED_LOSS * DISPERSION**2 * dimensions

    share = np.ones(chains.n_chains)  # of its step that each chain takes
    for halvings in range(MAX_HALVINGS + 2):
        current.coefficients[:] = mode_coefficients + share[:, None] * coefficient_step
        chains.by_chain(current.eta)[:] = mode_eta + share[:, None, None] * eta_step
        sampler.refresh()
        is_in_range = ((priors.low < current.coefficients) & (current.coefficients < priors.high)).all(axis=1)
        is_usable = is_in_range & (chains.total_deviance(current) < highest_deviance)
        if is_usable.all():
            break
        share[~is_usable] *= 0.5 if halvings < MAX_HALVINGS else 0.0
    _disperse_sds(sampler)


def _random_steps(sampler: Sampler) -> tuple[NDArray, NDArray]:
    """Steps in the coefficients and in eta, by chain, from the metric's normal approximation to the posterior."""
    chains = sampler.chains
    move = sampler.coefficient_move
    move.begin()
    if not np.isfinite(move.mass_factor).all() or (np.diagonal(move.mass_factor, axis1=1, axis2=2) <= 0).any():
        raise ModelError(f"The data cannot determine all of {sampler.target.names}. Give priors, or hold some of them.")

    step = _normal_draws(move.mass_factor, sampler.rng)
    # Where the data says almost nothing the draw may be vast, so no coefficient's may exceed 1 plus its own size.
    excess = np.max(np.abs(step) / (1 + np.abs(chains.current.coefficients)), axis=1, keepdims=True, initial=1)
    coefficient_step = DISPERSION * step / excess

    change_in_mean = np.einsum("cspq,cp->csq", chains.by_chain(move.eta_slopes), coefficient_step)
    round_mean = chains.by_chain(_normal_draws(sampler.metric.eta_factor, sampler.rng))
    return coefficient_step, change_in_mean + round_mean


def _normal_draws(factors: NDArray, rng: np.random.Generator) -> NDArray:
    """For each Cholesky factor L, a normal vector with mean 0 and precision L L'."""
    z = rng.standard_normal((*factors.shape[:2], 1))
    return np.linalg.solve(np.tril(factors).mT, z)[..., 0]


def _disperse_sds(sampler: Sampler) -> None:
    """Multiply each sampled SD by a random factor, in the chains where its prior allows the result."""
    layout = sampler.target.omega
    values = sampler.omega.values
    for k in leading_sds(layout):
        log_sd = np.log(values[:, k]) + sampler.rng.uniform(-LOG_SD_DISPERSION, LOG_SD_DISPERSION, len(values))
        is_allowed = (layout.priors.low[k] < log_sd) & (log_sd < layout.priors.high[k])
        values[np.ix_(is_allowed, layout.leader == k)] = np.exp(log_sd[is_allowed, None])
    sampler.omega_move.update(draw=False)
