"""The warm-up: climb to a mode, scatter the chains round it, and learn the metric and the step sizes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.mcmc import moves
from pynlmeode.estimators.mcmc.chains import Sampler, Stretch
from pynlmeode.estimators.mcmc.state import EXPONENT, HIGHEST, LOWEST, POWER, PRECISION, RATE, SCALE, SCALES

QUARTER = 0.5 * math.pi
CLIMBS = 40
DISPERSION = 2.0  # of the starts, in posterior SDs
ACCEPTANCE = 0.7  # that the steps are tuned to
MAX_LEAPS = 12
WINDOWS = (0.1, 0.2, 0.4, 0.8)  # the shares of the warm-up after which the metric is renewed


def stiffness(priors: NDArray, x: NDArray) -> NDArray:
    """About how much precision each prior gives its coordinate, near the replicas' values."""
    x, scale, exponent = np.median(x, axis=0), priors[:, SCALE], priors[:, EXPONENT]
    bounded, logarithm = scale >= SCALES["logit"], scale == SCALES["log"]
    natural = np.where(logarithm, np.exp(x), np.where(bounded, 1.0, np.abs(x) + 1e-300))
    relative = exponent * np.where(logarithm, 1, np.where(bounded, 0.25, 1 / natural))  # d log(y) / dx
    y, plain = natural**exponent, (scale == 0) & (exponent == 1)
    found = priors[:, PRECISION] * np.where(plain, 1, (y * relative) ** 2) + 0.3 * bounded
    found += np.where(priors[:, RATE] > 0, np.minimum(priors[:, RATE] * y, priors[:, POWER] + 1) * relative**2, 0)
    return found + 12 / (priors[:, HIGHEST] - priors[:, LOWEST]) ** 2


def _set_metric(sampler: Sampler, fisher: NDArray) -> None:
    state = sampler.state
    if np.isfinite(fisher).all():
        state.fisher[:], state.stiffness[:] = fisher, stiffness(state.priors, state.now.coefficients)
    moves.prepare(state)


def _climb(sampler: Sampler) -> None:
    """Fisher scoring with step halving, for the subjects and the coefficients in turn."""
    state, n = sampler.state, sampler.n
    state.heat, state.steps[:] = 0.0, 0.5
    for iteration in range(CLIMBS):
        _set_metric(sampler, sampler.information())
        before = state.now.deviance.sum()
        sampler.move_subjects()
        better = np.r_[state.accepted.reshape(-1, n).min(axis=0), 1.0]
        if iteration >= 2:
            sampler.move_coefficients()
            better[-1] = state.accepted[: sampler.count].min()
        state.steps[:] = np.minimum(state.steps * np.where(better, 1.5, 0.4), QUARTER)
        if iteration > 5 and abs(before - state.now.deviance.sum()) < 0.02 * len(state.now.eta) ** 0.5 * better[-1]:
            break
    state.heat, state.steps[:] = 1.0, 1.0


def _scatter(sampler: Sampler) -> None:
    """Spread the replicas more widely than the posterior's normal approximation, as far as the model allows."""
    state, rng, target, spreads = sampler.state, sampler.rng, sampler.target, sampler.spreads
    now, tables = state.now, target.tables
    coefficients, eta = now.coefficients.copy(), now.eta.copy()
    moves.move_coefficients(state.replace(heat=0.0), moves.LAUNCH)  # for its mass and shear
    if not np.isfinite(state.mass).all() or (np.diagonal(state.mass, axis1=1, axis2=2) <= 0).any():
        raise ModelError(f"The data cannot determine all of {target.names}. Give priors, or hold some of them.")
    step = np.linalg.solve(np.tril(state.mass).mT, rng.standard_normal((*coefficients.shape, 1)))[..., 0]
    step /= np.maximum(np.max(np.abs(step) / (1 + np.abs(coefficients)), axis=1, keepdims=True, initial=0), 1)
    own = np.linalg.solve(np.tril(state.factor).mT, rng.standard_normal((*eta.shape, 1)))[..., 0]
    size = np.full((sampler.count, 1), DISPERSION)
    # A normal target would lose this much; where the model bends, far more is lost, and the step is shortened.
    limit = now.deviance.reshape(sampler.count, -1).sum(axis=1) + 4 * DISPERSION**2 * (
        step[0].size + 5 + own.size // len(size)
    )
    for attempt in range(20):
        now.coefficients[:] = coefficients + size * step
        follow = np.einsum("spq,sp->sq", state.shear, np.repeat(step, sampler.n, axis=0))
        now.eta[:] = eta + np.repeat(size, sampler.n, axis=0) * (follow + own / DISPERSION)
        sampler.refresh()
        sound = now.deviance.reshape(sampler.count, -1).sum(axis=1) < limit
        sound &= ((state.priors[:, LOWEST] < now.coefficients) & (now.coefficients < state.priors[:, HIGHEST])).all(1)
        if sound.all():
            break
        size[~sound] *= 0.5 * (attempt < 18)
    for k in np.intersect1d(np.flatnonzero(tables["block"] >= 0), target.sd_of):
        moved = np.log(spreads.values[:, k]) + rng.uniform(-0.7, 0.7, sampler.count)
        allowed = (tables["priors"][k, LOWEST] < moved) & (moved < tables["priors"][k, HIGHEST])
        spreads.values[np.ix_(allowed, tables["leader"] == k)] = np.exp(moved[allowed, None])
    sampler.update_spreads(draw=False)


def _stretches(sampler: Sampler, spreads: NDArray, precision: NDArray) -> list[Stretch]:
    """A non-centred move for each SD about which, at the low end of its range, the data says less than its effects do."""
    target, found = sampler.target, []
    q, tables, fisher = len(target.effects), target.tables, sampler.state.fisher
    for k in np.intersect1d(np.flatnonzero(tables["block"] >= 0), target.sd_of):
        values = np.flatnonzero(tables["leader"] == k)
        scaled = np.isin(target.sd_of[target.effects], values)
        own, rest = np.flatnonzero(scaled), np.flatnonzero(~scaled)
        lean = np.zeros((sampler.n, q, len(own)))
        lean[:, own] = np.eye(len(own))
        lean[:, rest] = -np.linalg.solve(
            (fisher[:, :q, :q] + precision)[:, rest][:, :, rest], fisher[:, rest][:, :, own]
        )
        information = np.sum(fisher[:, :q][:, :, own] * lean)
        low, usual = np.quantile(spreads[:, k] ** 2, [0.1, 0.5]) * information
        if low < 0.5 * sampler.n * len(own):
            found.append(Stretch(values, own, lean, 2.4 / math.sqrt(usual + 2)))
    return found


def _spread_metric(sampler: Sampler, visited: NDArray) -> None:
    """Without random effects, the draws' own covariance serves better than the information, which ignores bends."""
    state, centred = sampler.state, visited - visited.mean(axis=0)
    draws = centred.reshape(-1, visited.shape[2])
    expected = np.linalg.inv(state.fisher.sum(axis=0) * (1 + 1e-10 * np.eye(len(draws.T))) + np.diag(state.stiffness))
    weight = 5 * len(expected)
    state.fisher[:] = np.linalg.inv((draws.T @ draws + weight * expected) / (len(draws) + weight)) / sampler.n
    state.stiffness[:] = 0


def _choose_leaps(sampler: Sampler) -> None:
    """Enough steps to turn about a quarter."""
    steps = sampler.state.steps
    for k, usual in enumerate((np.quantile(steps[:-1], 0.3), steps[-1])):
        sampler.leaps[k] = int(np.clip(round(1.2 / usual), 1, MAX_LEAPS))


def warm_up(sampler: Sampler, sweeps: int, report: Callable[[], None], vary: Callable[[], None] | None = None) -> None:
    """From the position that the sampler was told; ``vary`` tells it something else. Nothing is adapted afterwards."""
    state, target = sampler.state, sampler.target
    if not sampler.refresh().all():
        sampler.seam.refuse_failure("at the starting values")
    if not np.isfinite(sampler.spreads.density).all():
        raise ModelError("The random effects' covariance is singular at the start. Check the correlations given.")
    _climb(sampler)
    _set_metric(sampler, sampler.information())
    _scatter(sampler)
    ends, since = {int(share * sweeps) for share in WINDOWS}, 0
    fishers, visited, spreads, precision = 0.0, [], [], 0.0
    looks, log_steps = 0, []
    for sweep in range(1, sweeps + 1):
        if vary and sweep > min(ends) and sweep % 25 == 0:
            vary()
        sampler.sweep(tuning=True)
        since += 1
        rate = min(1.0, 1.5 * math.sqrt(sampler.count / 4) / (since + 3) ** 0.6)
        most = np.repeat([QUARTER if leaps == 1 else 1.5 * QUARTER / leaps for leaps in sampler.leaps], [sampler.n, 1])
        state.steps[:] = np.clip(state.steps * np.exp(rate * (sampler.accepted - ACCEPTANCE)), 1e-4, most)
        for move in sampler.stretches:
            move.step = min(move.step * math.exp(rate * (move.accepted - 0.4)), 3.0)
        log_steps.append(np.log(state.steps))
        visited.append(state.now.coefficients.copy())
        spreads.append(sampler.spreads.values.copy())
        if sweep <= max(ends) and (sweep < min(ends) or sweep % 4 == 0 or sweep in ends):
            fishers, precision, looks = fishers + sampler.information(), precision + state.precision, looks + 1
        if sweep < min(ends):
            _set_metric(sampler, fishers / looks)
            fishers, precision, looks = 0.0, 0.0, 0
        elif sweep in ends or sweep == sweeps:
            state.steps[:] = np.exp(np.mean(log_steps[len(log_steps) // 2 :], axis=0))
        if sweep in ends:
            _set_metric(sampler, fishers / looks)
            if not len(target.effects) and sweep > min(ends):
                _spread_metric(sampler, np.array(visited))
            _choose_leaps(sampler)
            sampler.stretches = _stretches(sampler, np.concatenate(spreads), np.median(precision, axis=0) / looks)
            fishers, visited, spreads, precision, looks, log_steps, since = 0.0, [], [], 0.0, 0, [], 0
        report()
