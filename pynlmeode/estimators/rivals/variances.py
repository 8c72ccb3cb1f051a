"""Rival starts that keep the typical curve, and change the random effects, the residual error or the system noise."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.kalman import can_diverge
from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.outcome import Outcome
from pynlmeode.estimators.rivals.choice import AT_ZERO
from pynlmeode.estimators.rivals.proposals import Rival
from pynlmeode.estimators.small_sample import group_counts
from pynlmeode.estimators.starts import SD_SCALE
from pynlmeode.model.distributions import Normal, StudentT
from pynlmeode.model.language.expression import ZERO, evaluate, leaves, names, substitute
from pynlmeode.model.model import Endpoint
from pynlmeode.model.transforms import FOLDED, LOG, LOGIT, Kind
from pynlmeode.model.variance import FITTED, VarConstPower, VarPower
from pynlmeode.problem.noise import noise_scales
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem

VANISHING_SD = 1e-3  # as a share of its usual start: a random effect that is as good as absent, and can still grow
OTHER_DIFFUSION = (5.0, 0.2)  # times the start
OTHER_SHAPE = (2.0, -2.0)  # scales from the start, for a correlation or a variance function

# Sparse data: the random effects' SDs change by one of these factors, and the residual ones by the other
WIDER = 2.0
NARROWER = 0.4
RESIDUAL_SDS = (Kind.SIGMA, Kind.ADDITIVE, Kind.PROPORTIONAL)

# The additive part of a combined error
LARGE_ADDITIVE = 0.05  # as a share of the mean observation
SMALL_ADDITIVE = 0.15  # as a share of the least one
MOST_SDS_BELOW_ZERO = 3.0  # for a negative one
OTHER_SIZE = 2.5  # two count as different if their ratio is more than this

# An error that is a power of the prediction
LOW_OBSERVATION = 0.1  # as a share of the mean
USUAL_CV = 0.3

LESS_NOISE = (0.5, 0.1, 0.01)  # shares of the system noise, to try in turn where a filter may have diverged
WIDER_EFFECTS = (3.0, 10.0)  # factors on the SDs of the random effects, likewise
WIDE_ENOUGH = 2.0  # times their usual start: SDs that have been tried so large are made no larger


def _random_sds(parameters: Parameters, coordinates: Coordinates) -> NDArray:
    """Marks the entries of theta that are in the units of a random effect's SD."""
    return coordinates.folded & (np.arange(parameters.size) >= len(parameters.free))


def vanished_variances(parameters: Parameters, outcome: Outcome, first: Rival) -> Iterator[Rival]:
    """The outcome, with each random effect's SD that has gone to zero put back to where it was at ``first``.

    An SD can shrink while the residual error is still too large, and zero may then be a shallow minimum.
    """
    least = AT_ZERO * outcome.coordinates.scale * _random_sds(parameters, outcome.coordinates)
    has_vanished = (np.abs(outcome.theta) < least) & (np.abs(first.theta) > least)
    if has_vanished.any():
        theta = np.where(has_vanished, first.theta, outcome.theta)
        yield Rival(theta, outcome.coordinates, eta=outcome.estimate.eta)


def other_residual_shares(problem: Problem, outcome: Outcome, first: Rival) -> Iterator[Rival]:
    """The outcome with less of its variation left to the residual error, and with more, if the data is sparse.

    With as many random effects as observations, the effects can meet every observation or leave much to the error.
    The objective may have a minimum with either. The wider SDs are at least those at ``first``.
    """
    parameters = problem.parameters
    errors = [(k, c.transform) for k, c in enumerate(parameters.free) if c.kind in RESIDUAL_SDS]
    is_spread = _random_sds(parameters, outcome.coordinates)
    if not (errors and is_spread.any()):
        return
    effects_in_all = np.dot(group_counts(problem), [level.size for level in problem.layout.levels])
    if len(problem.y) > effects_in_all:
        return
    wider = np.where(WIDER * np.abs(outcome.theta) > np.abs(first.theta), WIDER * outcome.theta, first.theta)
    for spreads, error_factor in ((wider, NARROWER), (NARROWER * outcome.theta, WIDER)):
        theta = np.where(is_spread, spreads, outcome.theta)
        for k, transform in errors:
            theta[k] = transform.forward(error_factor * transform.inverse(theta[k]))
        yield Rival(np.clip(theta, *outcome.coordinates.limits), outcome.coordinates, eta=outcome.estimate.eta)


def other_additive_errors(problem: Problem, outcome: Outcome) -> Iterator[Rival]:
    """The outcome with a large additive part in a combined error, and with one that is small beside every observation.

    A subject can meet a very low observation by its random effects, or leave it to the additive error. So the objective
    may have a minimum with either. A negative observation needs an additive error of about its own size.
    """
    of_observation = problem.observations.endpoint[problem.rows]
    for k, endpoint in _additive_parts(problem):
        coefficient = problem.parameters.free[k]
        transform = coefficient.transform
        y = problem.y[of_observation == endpoint]
        large = LARGE_ADDITIVE * np.abs(y).mean()
        small = max(SMALL_ADDITIVE * np.abs(y[y != 0]).min(initial=np.inf), -y.min() / MOST_SDS_BELOW_ZERO)
        estimate = max(abs(transform.inverse(outcome.theta[k])), small)
        for sd in (large, small) if large > OTHER_SIZE * small else ():
            if max(sd / estimate, estimate / sd) > OTHER_SIZE:
                theta = outcome.theta.copy()
                scale = outcome.coordinates.scale.copy()
                theta[k] = np.clip(transform.forward(sd), *coefficient.limits)
                scale[k] = 1.0 if transform is LOG else SD_SCALE * sd
                yield Rival(theta, replace(outcome.coordinates, scale=scale), eta=outcome.estimate.eta)


def _additive_parts(problem: Problem) -> Iterator[tuple[int, int]]:
    """The place in theta of each combined error's additive part, and the number of its endpoint."""
    stated = {_sd_at_zero(endpoint): number for number, endpoint in enumerate(problem.model.endpoints)}
    for k, coefficient in enumerate(problem.parameters.free):
        if coefficient.kind is Kind.ADDITIVE:
            yield k, coefficient.endpoint
        elif coefficient.name in stated and coefficient.transform is not LOGIT:
            yield k, stated[coefficient.name]


def _sd_at_zero(endpoint: Endpoint) -> str | None:
    """The name that a stated SD comes to as its mean falls to zero, such as a in Normal(f, sqrt(a^2 + (b f)^2))."""
    if not (endpoint.arguments and isinstance(endpoint.distribution, Normal | StudentT)):
        return None
    sd = endpoint.arguments[-1]
    (at_zero,) = substitute([sd], {endpoint.mean: ZERO})
    if at_zero is sd or len(leaves([at_zero])) != 1:
        return None
    trials = np.array([0.5, 2.0])  # any positive values tell sqrt(a^2) from a multiple or a power of a
    equals_its_leaf = np.allclose(evaluate(at_zero, lambda _: trials), trials)
    return names([at_zero])[0] if equals_its_leaf else None


def proportional_errors(problem: Problem, first: Rival) -> Iterator[Rival]:
    """The first start with a proportional error, for each endpoint whose error is a power of the prediction.

    A low power is the usual start. It hardly weighs the low observations, and may lead to a curve that ignores them.
    """
    of_observation = problem.observations.endpoint[problem.rows]
    for number, endpoint in enumerate(problem.model.endpoints):
        y = problem.y[of_observation == number]
        if not (isinstance(endpoint.error, VarPower | VarConstPower) and endpoint.error.covariates[0] is FITTED):
            continue
        if not 0 < y.min() < LOW_OBSERVATION * y.mean():
            continue
        values = {"sigma": USUAL_CV, "error.power": 1.0, "error.const": y.min()}
        theta = first.theta.copy()
        limits = first.coordinates.limits.copy()  # of the nested model, which is fitted first
        for k, coefficient in enumerate(problem.parameters.free):
            if coefficient.endpoint == number:
                theta[k] = np.clip(coefficient.transform.forward(values[coefficient.stem]), *coefficient.limits)
                if coefficient.kind is not Kind.SIGMA:
                    limits[:, k] = theta[k]
        yield Rival(theta, first.coordinates, held_first=replace(first.coordinates, limits=limits))


def other_variances(parameters: Parameters, first: Rival, in_trouble: bool) -> Iterator[Rival]:
    """Starts that share the variation out in another way.

    Random effects, correlated residuals and system noise all make a subject's residuals alike, and each can take
    another's place. So a model with two of them is also started from the nested fit without random effects.
    After trouble, so is one with a variance function; and the noise, correlation and function get other starts.
    """
    theta, coordinates = first.theta, first.coordinates
    kinds = np.array([c.kind for c in parameters.free] + [Kind.SD] * (parameters.size - len(parameters.free)))
    is_diffusion = np.zeros(parameters.size, bool)
    is_diffusion[: parameters.n_fixed] = [c.transform is FOLDED for c in parameters.free[: parameters.n_fixed]]
    is_correlation = kinds == Kind.RESIDUAL_CORRELATION
    is_shape = (kinds == Kind.VARIANCE_FUNCTION) & ~coordinates.folded
    is_spread = (kinds == Kind.SD) & coordinates.folded

    competing = is_diffusion.any() or is_correlation.any()
    if is_spread.any() and (competing or (in_trouble and is_shape.any())):
        nested = np.clip(np.where(is_spread, VANISHING_SD * theta, theta), *coordinates.limits)
        held = replace(coordinates, limits=np.where(kinds == Kind.SD, nested, coordinates.limits))
        yield Rival(nested, coordinates, is_close=not in_trouble, held_first=held)
    if not in_trouble:
        return
    others = [np.where(is_diffusion, factor * theta, theta) for factor in OTHER_DIFFUSION if is_diffusion.any()]
    for chosen in (is_correlation, is_shape):
        others += [theta + step * coordinates.scale * chosen for step in OTHER_SHAPE if chosen.any()]
    for other in others:
        yield Rival(np.clip(other, *coordinates.limits), coordinates)


def with_less_noise(problem: Problem, rival: Rival) -> Iterator[Rival]:
    """The same start with each share in ``LESS_NOISE`` of its system noise, if the model has any.

    An extended Kalman filter with too much noise overshoots, as to a negative amount whose logarithm is measured.
    It then fails, or its objective is rough and has false optima. With less it stays closer to the ODE's curve.
    """
    scales = noise_scales(problem.model)
    places = [k for k, c in enumerate(problem.parameters.free) if c.owner in scales and c.transform is FOLDED]
    for share in LESS_NOISE if places else ():
        theta = rival.theta.copy()
        theta[places] *= share
        yield rival._replace(theta=np.clip(theta, *rival.coordinates.limits))


def with_wider_effects(problem: Problem, rival: Rival) -> Iterator[Rival]:
    """The same start with its random effects' SDs times each of ``WIDER_EFFECTS``, if a filter can diverge.

    Small SDs hold a subject near the typical one, where its filter may diverge, and that is a false optimum too.
    """
    is_narrow = _random_sds(problem.parameters, rival.coordinates)
    usual = rival.coordinates.scale / SD_SCALE
    theta = rival.theta
    for factor in WIDER_EFFECTS if can_diverge(problem.dynamics) else ():
        if is_narrow.any():
            theta = np.where(is_narrow, factor * rival.theta, theta)
            yield rival._replace(theta=np.clip(theta, *rival.coordinates.limits))
        is_narrow &= np.abs(theta) < WIDE_ENOUGH * usual
