"""Starting values, the user's where given and the rest from the data, and the scale of each parameter.

The fixed effects come from ``guesses`` and a pooled fit. ``Start.settle`` then chooses variances that suit them, so
any other way of proposing fixed effects needs only to pass them to it.
"""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.guesses import fast_peripheral_first, guesses, guesses_for_distributions
from pynlmeode.estimators.optimizer import Optimum
from pynlmeode.estimators.pooled import PooledLeastSquares, PooledLikelihood, endpoint_spreads, rms_of_nonzero
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.linearity import is_generalised_linear
from pynlmeode.likelihood.moments import MEAN, VARIANCE
from pynlmeode.model.transforms import FOLDED, IDENTITY, LOG, Kind
from pynlmeode.problem.parameters import Coefficient

# A parameter's scale is a large change in it: 1 for a logarithm, and otherwise what moves the curve by its spread.
LEAST_SCALE = 1e-12  # as a share of the largest scale allowed
SD_SCALE = 0.3  # an SD's scale, as a share of its start. The search is in its logarithm above that, and linear below
LEAST_ERROR_SCALE = 0.01  # of a part of a combined error, as a share of the response; it may start near zero
IDLE_EXPONENT_SCALE = 0.5  # of a variance function's parameter that has no effect at the start

# Variances that were given no start
USUAL_SD = 0.3  # of a random effect, as a share of its parameter's scale: 30% for a log-normal parameter
ADDITIVE_SHARE = 0.3  # the two parts of a combined error start equal at this share of the mean prediction
RESIDUAL_SHARE = 0.3  # of the variance round the typical curve, what the random effects are expected to leave
WINSORISED = 0.9  # larger squared residuals than this quantile count as equal to it, so outliers set no start
PERFECT_FIT_SD = 1e-6  # where the residuals are all zero

# Pooled fits. Their objectives are compared for each observation: 0.05 is about 5% of the sum of squares.
SCATTERED_STARTS = 5  # round each start, if it is to be scattered
SCATTER = 1.6  # in scales; exp(1.6) is five times
RELATIVE_SCALE = 0.3  # a positive parameter whose scale passes this share of its value is scattered by a factor
CLEARLY_BETTER = 0.05  # by this much a later start's fit must beat an earlier one's
REACH = 3.0  # in scales, or in PLAIN_REACH times an untransformed start: how far a fit may go from its start
PLAIN_REACH = 3.0
DRIFTED = 1.5  # a fit that goes this many times further is tried again within reach
COST_OF_STAYING = 0.1  # and that second fit is kept if it loses less than this
TINY = 1e-300  # keeps a divisor above zero


class _PooledFit(NamedTuple):
    optimum: Optimum
    origin: NDArray  # the start, before any scatter
    coordinates: Coordinates


class Start:
    """``theta`` and the ``coordinates`` in which to search from it. ``beta`` is the fixed effects' part of theta."""

    theta: NDArray
    coordinates: Coordinates

    def __init__(self, evaluator: Evaluator) -> None:
        problem = evaluator.problem
        self._evaluator = evaluator
        self._problem = problem  # for the guesses, which read the doses and the times
        self._parameters = parameters = problem.parameters
        self._y = problem.y
        self._endpoint = problem.observations.endpoint[problem.rows]  # of each observation
        self._self_starting = bool(problem.model.curves)
        self._eta_covariates, self._beta_covariates = problem.layout.sizes
        self._levels = problem.layout.levels
        self._linear = problem.model.is_linear and not problem.responses
        self.has_one_optimum = is_generalised_linear(problem)  # in the fixed effects
        self._states_distribution = bool(problem.responses)
        are_normal = all(one.is_normal and one.response.op == "symbol" for one in problem.model.endpoints)
        self._has_stated_curve = self._states_distribution and are_normal and problem.n_effects > 0
        self._pooled = PooledLikelihood(evaluator) if self._states_distribution else PooledLeastSquares(evaluator)

        p = parameters.n_fixed
        self._fixed = parameters.free[:p]
        self._residual = list(enumerate(parameters.free[p:], p))  # each with its place in theta
        self.is_intercept = np.array([not c.column.name for c in self._fixed], bool)
        self._untransformed = self._are_untransformed([c.owner for c in self._fixed])

        beta = np.array([c.value for c in self._fixed], float)
        missing = np.isnan(beta)
        self.theta = np.zeros(parameters.size)
        for k, c in self._residual:
            self.theta[k] = c.transform.forward(1.0) if np.isnan(c.value) else c.value
        if missing.any() and self._linear:
            self.was_guessed = True
            self.settle(self._least_squares(beta))
            return
        if missing.any():
            beta = self.guessed(beta)

        guessed = missing & self.is_intercept
        self.was_guessed = bool(guessed.any())
        if self.was_guessed:
            self.theta[:p] = beta
            evaluator.evaluate_typical(self.theta)
            if self._states_distribution:
                evaluator.refuse_failure("at the starting values")
                self._choose_residual_parameters()
            beta = self._pooled_fit([beta], free=missing, scatter=not (self._self_starting or self.has_one_optimum))
            beta = fast_peripheral_first(parameters, beta, guessed)
        self.settle(beta)

    # Fixed effects

    def is_poor(self) -> bool:
        """Whether the typical curve, as last evaluated, is far from the data, where that may mislead a search."""
        if self.has_one_optimum:
            return False
        if self._has_stated_curve:  # its SD is round each subject's own curve, and would make any typical one seem poor
            return PooledLeastSquares(self._evaluator).is_poor()
        self._pooled.theta[:] = self.theta
        return self._pooled.is_poor()

    def _least_squares(self, beta: NDArray) -> NDArray:
        """A linear model's ``beta``, with each NaN replaced by its least-squares estimate given the others."""
        p = len(beta)
        missing = np.isnan(beta)
        self.theta[:p] = beta = np.where(missing, 0.0, beta)
        residuals = self._y - self._evaluator.evaluate_typical(self.theta)[:, MEAN, 0]
        design = self._evaluator.slopes()[0][:, :p][:, missing]
        norms = np.linalg.norm(design, axis=0) + TINY
        beta[missing] = np.linalg.lstsq(design / norms, residuals)[0] / norms
        return np.clip(beta, *self._parameters.limits()[:, :p])

    def guessed(self, beta: NDArray) -> NDArray:
        """``beta`` with a guess for each NaN. For a stated distribution, the most likely of several guesses."""
        missing = np.isnan(beta)
        best = np.where(missing, guesses(self._problem, beta), beta)
        if self._states_distribution:
            self._pooled.theta[:] = self.theta
            lowest = np.inf
            for guess in guesses_for_distributions(self._problem):
                candidate = np.where(missing, guess, beta)
                with self._guessing():
                    value, gradient = self._pooled.evaluate(candidate)
                if value < lowest and np.isfinite(gradient).all():
                    best = candidate
                    lowest = value
                    if self.has_one_optimum:  # so any guess at which the model works will do
                        break
        return best

    def mended(self, beta: NDArray, scatter: bool = False) -> NDArray:
        """The fixed effects of a pooled fit, from ``beta`` or from the guesses."""
        if self._linear:
            return self._least_squares(np.full(len(beta), np.nan))
        guessed = self.guessed(np.full(len(beta), np.nan))
        # A self-starting curve's guesses are preferred, since they keep its phases in their conventional order.
        starts = [guessed, beta] if self._self_starting else [beta, guessed]
        with self._guessing():
            return self._pooled_fit(starts, scatter=scatter)

    def _guessing(self) -> AbstractContextManager[None]:
        """A guess may be absurd, as a rate of 1 for a process that takes weeks, and then takes very long to solve."""
        meter = self._evaluator.numerics.meter
        return meter.guessing() if meter else nullcontext()

    def scattered(
        self, beta: NDArray, scale: NDArray, rng: np.random.Generator, among: NDArray | bool = True
    ) -> NDArray:
        """``beta`` with each intercept ``among`` those allowed moved at random, by up to five times."""
        step = rng.uniform(-SCATTER, SCATTER, len(beta)) * among * self.is_intercept
        return self.moved(beta, scale, step)

    def moved(self, beta: NDArray, scale: NDArray, step: NDArray) -> NDArray:
        """``beta`` after a step that is given in scales."""
        # A parameter that matters in proportion to its own size is multiplied; a logarithm or a location is shifted.
        relative = self._untransformed & (beta > 0) & (scale > RELATIVE_SCALE * beta)
        moved = np.where(relative, beta * np.exp(step), beta + step * scale)
        return np.clip(moved, *self._parameters.limits()[:, : len(beta)])

    def _pooled_fit(self, starts: list[NDArray], free: NDArray | bool = True, scatter: bool = False) -> NDArray:
        """The ``free`` fixed effects by a pooled fit: from the first start, unless another is clearly better."""
        pooled = self._pooled
        pooled.theta[:] = self.theta
        rng = np.random.default_rng(0)
        limits = self._parameters.limits()[:, : len(self._fixed)]
        fits = []
        for beta in starts:
            pooled.evaluate(beta)
            scale, _ = self._scales()
            coordinates = Coordinates(scale, np.zeros(len(beta), bool), np.where(free, limits, beta))
            points = [beta]
            if scatter:
                points += [self.scattered(beta, scale, rng, free) for _ in range(SCATTERED_STARTS)]
            fits += [_PooledFit(pooled.fit(point, coordinates), beta, coordinates) for point in points]
        good_enough = min(fit.optimum.value for fit in fits) + CLEARLY_BETTER * len(self._y)
        chosen = next(fit for fit in fits if fit.optimum.value <= good_enough)
        return self._within_reach(chosen)

    def _within_reach(self, fit: _PooledFit) -> NDArray:
        """Pooled data may let a parameter drift far away. It is kept near its start if that costs little."""
        optimum, origin, coordinates = fit
        reach = REACH * np.maximum(coordinates.scale, PLAIN_REACH * np.abs(origin) * self._untransformed)
        if np.any(np.abs(optimum.theta - origin) > DRIFTED * reach):
            limits = np.clip([origin - reach, origin + reach], *coordinates.limits)
            near = self._pooled.fit(origin, replace(coordinates, limits=limits))
            if near.value < optimum.value + COST_OF_STAYING * len(self._y):
                return near.theta
        return optimum.theta

    # Variances

    def settle(self, beta: NDArray) -> None:
        """Start from these fixed effects, with whatever variances were not given chosen to suit them."""
        p = len(beta)
        self.theta = theta = self.theta.copy()
        theta[:p] = beta
        self._evaluator.evaluate_typical(theta)
        self._evaluator.refuse_failure("at the starting values")

        scale = np.ones(len(theta))
        folded = np.zeros(len(theta), bool)
        self._choose_residual_parameters()
        scale[:p], eta_scales = self._scales()
        for k, c in enumerate(self._parameters.free):
            if c.transform is FOLDED:
                folded[k] = True
                scale[k] = max(SD_SCALE * abs(theta[k]), self._least_folded_scale(c))
            elif c.transform is IDENTITY and c.kind is not Kind.FIXED:
                scale[k] = self._exponent_scale(k)
        for part, (values, sizes) in zip(
            self._parameters.parts, self._block_starts(USUAL_SD * eta_scales), strict=True
        ):
            theta[part] = values
            folded[part] = sizes > 0
            scale[part] = np.where(folded[part], SD_SCALE * sizes, 1.0)
        log_sds = tuple(k for k, c in self._residual if c.transform is LOG and c.kind is Kind.SIGMA)
        self.coordinates = Coordinates(scale, folded, self._parameters.limits(), log_sds)
        theta[:] = np.clip(theta, *self.coordinates.limits)

    def _choose_residual_parameters(self) -> None:
        """Scale each endpoint's variance to its residuals, of which the random effects will explain a part."""
        evaluator = self._evaluator
        theta = self.theta
        unknown = [(k, c) for k, c in self._residual if np.isnan(c.value)]
        if not unknown:
            return
        fitted = np.abs(evaluator.jets[:, MEAN, 0])
        for k, c in unknown:
            value = 1.0
            if c.transform is FOLDED and c.kind is not Kind.PROPORTIONAL:  # so it is in the response's units
                value = ADDITIVE_SHARE * np.mean(fitted[self._endpoint == c.endpoint]) or 1.0
            theta[k] = c.transform.forward(value)
        evaluator.revise(theta)

        squares = (self._y - evaluator.jets[:, MEAN, 0]) ** 2 / evaluator.jets[:, VARIANCE, 0]
        share = RESIDUAL_SHARE if evaluator.eta.size else 1.0
        for k, c in unknown:
            own = np.sort(squares[self._endpoint == c.endpoint])
            largest = own[int(WINSORISED * len(own))]
            factor = np.sqrt(np.minimum(own, largest).mean() * share) or PERFECT_FIT_SD
            theta[k] = c.transform.forward(c.transform.inverse(theta[k]) * factor)
        evaluator.revise(theta)

    def _block_starts(self, usual_sds: NDArray) -> list[tuple[NDArray, NDArray]]:
        """For each block of random effects, its part of theta, and the size of the SD that each entry is part of."""
        starts = []
        first = 0
        for block in self._parameters.blocks:
            sds = usual_sds[first : first + block.size]
            first += block.size
            if block.structure.shared:
                sds = np.full(block.size, sds.mean())
            usual = np.concatenate([sds, np.zeros(len(block.pairs))])  # uncorrelated
            values, sizes = block.coordinates(np.where(np.isnan(block.given), usual, block.given))
            # An SD that starts near zero says nothing of its scale.
            starts.append((values, np.maximum(sizes, SD_SCALE * block.scales(sds))))
        return starts

    # Scales

    def rescaled(self, coordinates: Coordinates, theta: NDArray) -> Coordinates:
        """The coordinates with the fixed effects' scales made to suit ``theta``."""
        if not self._untransformed.any():
            return coordinates
        self.theta = theta
        if self._states_distribution:
            self._pooled.theta[:] = theta
            self._pooled.evaluate(theta[: len(self._fixed)])
        else:
            self._evaluator.evaluate_typical(theta)
        scale = coordinates.scale.copy()
        of_beta, _ = self._scales()
        p = len(of_beta)
        scale[:p] = np.where(coordinates.folded[:p], scale[:p], of_beta)
        return replace(coordinates, scale=scale)

    def _are_untransformed(self, owners: list[str]) -> NDArray:
        return np.array([self._parameters.transforms[owner] is IDENTITY for owner in owners], bool)

    def _scales(self) -> tuple[NDArray, NDArray]:
        """A large change in each fixed effect, and in each random effect of the blocks, as last evaluated."""
        places = [level.first + k for level in self._levels for k in range(level.size)]  # in eta, of a first group
        p = len(self._fixed)
        owners = [c.owner for c in self._fixed]
        owners += [effect.parameter for block in self._parameters.blocks for effect in block.effects]
        covariates = np.concatenate([self._beta_covariates[:, :p], self._eta_covariates[:, places]], axis=1)
        scales = 1 / (rms_of_nonzero(covariates) + TINY)
        untransformed = self._are_untransformed(owners)
        if untransformed.any():
            of_beta, of_eta = self._pooled.sensitivities()
            sensitivity = np.concatenate([of_beta, of_eta[places]]) + TINY
            # Where the data hardly responds, the parameter's own size is the limit, or 1 if that is more.
            typical = {c.owner: abs(self.theta[k]) for k, c in enumerate(self._fixed) if self.is_intercept[k]}
            largest = np.array([max(typical.get(owner, 0), 1) for owner in owners]) * scales
            # However precise the observations, a change within the variation between subjects is not large.
            given = [pair for one in self._parameters.blocks for pair in zip(one.effects, one.given, strict=False)]
            sds = {effect.parameter: sd for effect, sd in given if not effect.column.name}
            least = np.fmax(LEAST_SCALE * largest, np.array([sds.get(owner, 0.0) for owner in owners]) * scales)
            # A slope beyond all measure comes from a curve that has run away, and would freeze the parameter.
            own_size = np.array([typical.get(owner, 0) for owner in owners]) * scales
            responding = np.where(1 / sensitivity < LEAST_SCALE * own_size, own_size, 1 / sensitivity)
            scales = np.where(untransformed, np.maximum(np.minimum(responding, largest), least), scales)
        return scales[:p], scales[p:]

    def _least_folded_scale(self, c: Coefficient) -> float:
        if c.kind is Kind.FIXED:  # the SD of system noise, whose units are not known
            return 0.0
        if c.kind is Kind.PROPORTIONAL:
            return LEAST_ERROR_SCALE
        return LEAST_ERROR_SCALE * endpoint_spreads(self._y, self._endpoint)[c.endpoint]

    def _exponent_scale(self, k: int) -> float:
        """For an untransformed residual parameter, such as a power: the change that moves log(variance) by about 1."""
        variance = self._evaluator.jets[:, VARIANCE]
        log_slope = variance[:, 1 + self._evaluator.design.theta_direction[k]] / variance[:, 0]
        if not log_slope.any():
            return IDLE_EXPONENT_SCALE
        return 1 / max(np.sqrt(np.mean(log_slope**2)), TINY)
