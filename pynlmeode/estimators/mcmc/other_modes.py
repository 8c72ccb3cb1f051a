"""The search for other modes of the posterior, so that chains can start in each and R-hat can show them.

A chain seldom leaves the mode that it starts in, and chains that start at random far points mostly end on plateaus of
no weight. So the search has two parts. First the fixed effects climb from many far points, with no random effects; the
distinct optima that they reach are the candidates. If there is more than one, a short run of the sampler from each
estimates its share of the posterior, as

    log mass = mean log density + entropy of the metric's normal approximation.

That is the Laplace-Metropolis estimate, with the mean density in place of the highest.
"""

from __future__ import annotations

import math
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.mcmc.chains import Chains
from pynlmeode.estimators.mcmc.coefficient_move import CoefficientMove
from pynlmeode.estimators.mcmc.metric import new_metric
from pynlmeode.estimators.mcmc.random_numbers import RandomSupply
from pynlmeode.estimators.mcmc.sampler import Sampler
from pynlmeode.estimators.mcmc.scoring import Scoring
from pynlmeode.estimators.mcmc.target import Point, Target
from pynlmeode.estimators.mcmc.warmup import warm_up
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.likelihood.prior_density import evaluate_priors
from pynlmeode.likelihood.work import WorkMeter
from pynlmeode.model.transforms import IDENTITY

# Far starts come in opposite pairs. A large study gets fewer, since each needs a copy of it.
PAIRS = 12
PAIRS_FOR_MANY_ROWS = 6
MANY_ROWS = 5000

# They are normal round the model's start. The SD is 2 on a log or logit scale, a factor of 7. On the natural scale it
# is twice the start, or so many standard errors if that is more. It is never more than twice the prior's,
# plus the distance to the prior's centre.
SPREAD = 2.0
SPREAD_IN_ERRORS = 10.0

MAX_STEPS = 30
TOLERANCE = 0.5  # of a climb, in SDs; or the share below of the root of the number of observations, if that is more
TOLERANCE_FOR_MANY = 0.01
SOLVER_ALLOWANCE = 40  # solutions at the start. A run fails if it needs a quarter of that, as very stiff ones do

# A candidate may have a worse pooled fit than the best, since random effects can make up for some of that.
LOSS = 10.0  # in log density
LOSS_PER_OBSERVATION = 0.05
MAX_CANDIDATES = 3  # beside the model's own start
APART = 5.0  # SDs between two modes
LOOSER = 3.0  # an optimum whose SDs are this many times the best one's, and as wide as the starts, is on a plateau

TRIAL_CHAINS = 2
TRIAL_SWEEPS = 40  # of warm-up, and as many again that count
SWEEPS_PER_INDEPENDENT_DRAW = 5
LEAST_SHARE = 0.01  # a mode gets no chain if its mass, plus two standard errors, is below this share of the largest


class Mode(NamedTuple):
    """One mode, as a short run saw it."""

    mean: NDArray  # of the sampled fixed effects
    sd: NDArray
    log_mass: float  # up to a constant that all modes share
    error: float  # that estimate's standard error


def find_modes(target: Target, start: Point, numerics: Numerics, rng: np.random.Generator) -> list[Mode]:
    """The modes that hold much of the posterior, the heaviest first. Empty if ``start`` leads to the only one."""
    problem = target.problem
    if not target.n_fixed or (problem.model.is_linear and not problem.responses):
        return []
    candidates = _candidates(target, start, numerics, rng)
    if not candidates:
        return []

    modes = [_trial(target, start, numerics, rng)]
    for fixed in candidates:
        with suppress(ModelError):  # the model fails there once it has random effects
            mode = _trial(target, target.with_fixed(start, fixed), numerics, rng)
            if math.isfinite(mode.log_mass) and all(_are_apart(mode, other) for other in modes):
                modes.append(mode)
    own = modes[0]
    modes.sort(key=lambda mode: -mode.log_mass)
    best = modes[0]
    least = best.log_mass + math.log(LEAST_SHARE)
    modes = [mode for mode in modes if mode.log_mass + 2 * math.hypot(mode.error, best.error) > least]
    return [] if len(modes) == 1 and best is own else modes


def _are_apart(first: Mode, second: Mode) -> bool:
    return bool(np.any(np.abs(first.mean - second.mean) > APART * (first.sd + second.sd) / 2))


def _candidates(target: Target, start: Point, numerics: Numerics, rng: np.random.Generator) -> list[NDArray]:
    """The fixed effects at good optima without random effects, other than the one that ``start`` leads to."""
    problem = target.problem
    n_pairs = PAIRS if len(problem.rows) < MANY_ROWS else PAIRS_FOR_MANY_ROWS
    n_chains = 1 + 2 * n_pairs  # the first is at the start
    meter = WorkMeter(problem)
    no_effects = np.zeros(0, int)
    chains = Chains(problem, n_chains, numerics._replace(meter=meter), target.coefficients, no_effects, target.powers)
    chains.set_given(start.theta, np.tile(start.eta, (n_chains, 1)))
    chains.set_theta(start.theta)
    information = chains.information().sum(axis=0)
    if not (np.isfinite(chains.current.deviance).all() and np.isfinite(information).all()):
        return []
    meter.allow(SOLVER_ALLOWANCE * meter.spent / n_chains)

    centre = start.theta[target.coefficients]
    prior_precision = target.prior_precision(centre)
    spread = _spread(target, centre, np.diag(information), prior_precision)
    steps = spread * rng.standard_normal((n_pairs, chains.p))
    steps[:, target.n_fixed :] = 0
    chains.current.coefficients[1:] = [target.inside_priors(centre + step) for step in (*steps, *-steps)]
    chains.refresh()

    metric = new_metric(chains)
    metric.prior_precision[:] = prior_precision + (2 * spread) ** -2  # which keeps the mass definite on a plateau
    move = CoefficientMove(chains, metric, target.coefficient_priors, RandomSupply(rng, 0))
    scoring = Scoring(chains, move, target.n_fixed)
    tolerance = max(TOLERANCE, TOLERANCE_FOR_MANY * math.sqrt(len(problem.rows)))
    has_arrived = scoring.approach(0.0, tolerance, MAX_STEPS, renew_metric=True, longest=spread / 2)
    potential, _ = scoring.measure()

    arrived = sorted(np.flatnonzero(has_arrived), key=potential.__getitem__)
    if not arrived:
        return []
    factors = np.tril(move.mass_factor)
    sd = {chain: np.linalg.norm(np.linalg.inv(factors[chain]), axis=0) for chain in arrived}
    widest = np.maximum(spread / 2, LOOSER * sd[arrived[0]])
    highest = potential[arrived[0]] + LOSS + LOSS_PER_OBSERVATION * len(problem.rows)
    optima = chains.current.coefficients
    kept = [0]
    for chain in arrived:
        distances = np.linalg.norm((optima[kept] - optima[chain]) @ factors[chain], axis=1)
        if potential[chain] < highest and (sd[chain] < widest).all() and distances.min() > APART + 2 * tolerance:
            kept.append(int(chain))
    return [optima[chain, : target.n_fixed].copy() for chain in kept[1 : 1 + MAX_CANDIDATES]]


def _spread(target: Target, centre: NDArray, information: NDArray, prior_precision: NDArray) -> NDArray:
    """The SD of the far starts, for each sampled coefficient."""
    is_natural = [target.parameters.free[k].transform is IDENTITY for k in target.coefficients]
    in_errors = np.where(information > 0, SPREAD_IN_ERRORS / np.sqrt(information), SPREAD)
    spread = np.where(is_natural, np.maximum(SPREAD * np.abs(centre), in_errors), SPREAD)
    pull = np.abs(evaluate_priors(target.coefficient_priors, centre).slope)
    to_prior_centre = np.where(prior_precision > 0, pull / prior_precision, 0)
    return np.minimum(spread, SPREAD / np.sqrt(prior_precision) + to_prior_centre)


def _trial(target: Target, start: Point, numerics: Numerics, rng: np.random.Generator) -> Mode:
    """A short run of the sampler from this start."""
    sampler = Sampler(target, TRIAL_CHAINS, numerics, rng)
    sampler.start_at([start] * TRIAL_CHAINS)
    warm_up(sampler, TRIAL_SWEEPS, lambda: None)
    fixed = []
    log_masses = []
    for _ in range(TRIAL_SWEEPS):
        sampler.sweep()
        fixed.append(sampler.chains.current.coefficients[:, : target.n_fixed].copy())
        log_masses.append(_log_mass(sampler))
    draws = np.concatenate(fixed)
    error = np.std(log_masses) * math.sqrt(SWEEPS_PER_INDEPENDENT_DRAW / len(draws))
    return Mode(draws.mean(axis=0), draws.std(axis=0), float(np.mean(log_masses)), float(error))


def _log_mass(sampler: Sampler) -> NDArray:
    """By chain: the log posterior density, plus the entropy of the coefficients and eta given Omega."""
    chains = sampler.chains
    sampler.omega_move.update(draw=False)
    priors = sampler.target.coefficient_priors
    log_prior = [evaluate_priors(priors, x).log_density.sum() for x in chains.current.coefficients]
    log_density = sampler.omega.log_density + log_prior - 0.5 * chains.total_deviance(chains.current)
    of_eta = chains.by_chain(np.log(np.linalg.diagonal(sampler.metric.eta_factor))).sum(axis=(1, 2))
    of_coefficients = np.log(np.linalg.diagonal(sampler.coefficient_move.mass_factor)).sum(axis=1)
    return log_density - of_eta - of_coefficients
