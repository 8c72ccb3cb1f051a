"""Sampling importance resampling (SIR): the estimates' uncertainty from the likelihood itself, with no refitting.

Parameters are drawn from a proposal, and each draw is weighted by its likelihood over the proposal's density. The
proposal is then fitted to the weighted draws, and the next round is drawn from that (Dosne, Bergstrand and Karlsson
2017, An automated sampling importance resampling procedure for estimating parameter uncertainty). Here the draws of
every round count, each weighted against the mixture of all the rounds' proposals.

A likelihood is no density until a scale is chosen on which to integrate it. ``_Measure`` is the one that keeps the
percentiles close to the profile likelihood's limits, however the model's parameters are written.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.estimators.at_optimum import AtOptimum, refuse_without_objective
from pynlmeode.estimators.diagnosis import COLLINEAR
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import fraction
from pynlmeode.studies.arguments import whole_number
from pynlmeode.studies.checkpoint import Checkpoint, describe_fit, study_seed
from pynlmeode.studies.runner import Runner

MAX_DRAWS = 1_000_000
ROUND_SHARE = 0.5  # a round evaluates the objective this many times for each effective draw that is asked for
LEAST_ROUND = 200
MAX_ROUNDS = 30
TASK = 250  # the draws that a worker is given at once
DF = 7  # of the proposal, which is Student's t so that its tails are heavier than the likelihood's
PROPOSAL_WEIGHT = 2  # in an update, the last proposal counts as so many effective draws for each parameter
MEDIAN_DF = 2 / 3  # the median of chi-square is about so much below its degrees of freedom
# For correlated effects. These two were chosen by the agreement with profiles, in studies of 12 to 20 subjects.
LOADING_POWER = 1 / 3  # of an entry below the diagonal of the Cholesky factor
CORRELATION_POWER = 1 / 2  # of an SD, for each correlation that its effect has
OFV_NOISE = 0.5  # a draw may be this much better than the fit without showing that to be no optimum
SAME_POINT = 1e-4  # in standard errors


class ImportanceResampling:
    """What ``pn.sir`` found.

    Attributes
    ----------
    effective_size
        The number of independent draws that the weighted ones are worth.
    evaluations
        How many parameter vectors were drawn.
    seed
        The seed that repeats the result.
    """

    def __init__(self, estimates: pd.Series, sample: pd.DataFrame, weights: NDArray, n: int, seed: int) -> None:
        self.effective_size = _effective_size(weights)
        self.evaluations = len(sample)
        self.seed = seed
        self._estimates = estimates
        self._sample = sample[weights > 0]
        self._weights = weights[weights > 0]
        self._n = n

    def draws(self) -> pd.DataFrame:
        """The resampled parameters on their natural scale, as ``pn.simulate`` takes them for ``uncertainty``.

        Returns
        -------
        DataFrame
            A row for each draw, and a column for each parameter that is not held.

        Examples
        --------
        >>> pn.sir(fit, 50, seed=1).draws().shape
        (50, 7)
        """
        evenly_spaced = (np.arange(self._n) + 0.5) / self._n
        rows = np.searchsorted(np.cumsum(self._weights), evenly_spaced)
        return self._sample.iloc[np.random.default_rng(self.seed).permutation(rows)].reset_index(drop=True)

    def intervals(self, level: float = 0.95) -> pd.DataFrame:
        """The fit's estimates, with the weighted draws' standard deviation and percentiles.

        Parameters
        ----------
        level
            The share of the weight between the limits.

        Returns
        -------
        DataFrame
            ``estimate se rse lower upper`` on the natural scale, as in ``fit.intervals``.

        Examples
        --------
        >>> list(pn.sir(fit, 50, seed=1).intervals().columns)
        ['estimate', 'se', 'rse', 'lower', 'upper']
        """
        tail = 0.5 - fraction(level, "level") / 2
        sample = self._sample.to_numpy()
        lower, upper = np.quantile(sample, [tail, 1 - tail], axis=0, weights=self._weights, method="inverted_cdf")
        errors = np.sqrt(self._weights @ (sample - self._weights @ sample) ** 2)
        table = pd.DataFrame({"se": errors, "lower": lower, "upper": upper}, self._sample.columns)
        table = table.reindex(self._estimates.index).assign(estimate=self._estimates)
        table["rse"] = 100 * table["se"] / table["estimate"].abs()
        return table[["estimate", "se", "rse", "lower", "upper"]]

    @property
    def estimates(self) -> pd.DataFrame:
        """``intervals()`` at 95%."""
        return self.intervals()

    def __repr__(self) -> str:
        heading = f"Sampling importance resampling: {self.effective_size:.0f} effective draws of {self.evaluations}"
        return f"{heading}\n{self.estimates.to_string(float_format='{:.4g}'.format)}"


def sir(
    fit: Fit,
    n: int = 2000,
    *,
    seed: int | None = None,
    n_jobs: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = True,
) -> ImportanceResampling:
    """The uncertainty of a fit's parameters, by sampling importance resampling.

    It assumes no normal distribution of the estimates and refits nothing, so it suits small studies and slow models.
    Like the profile likelihood, and unlike the case bootstrap, it takes the model to be right.

    Parameters
    ----------
    fit
        A converged fit by FO, FOCE, Laplace's approximation or quadrature.
    n
        The number of effective draws. Rounds of sampling go on until there are so many.
    seed, n_jobs, checkpoint, progress
        As in ``pn.bootstrap``.

    Returns
    -------
    ImportanceResampling
        Its ``intervals()`` are like the fit's, and its ``draws()`` carry the uncertainty into simulations.

    Examples
    --------
    >>> theoph = pn.datasets.load("theoph", events=True)
    >>> pk = pn.library.oral() + pn.library.compartments(1) + pn.library.linear_elimination()
    >>> fit = pn.fit(pn.Model("DV ~ cp", pk, random=pn.PdDiag("ka + CL ~ 1"), transform="log"), theoph)
    >>> pn.sir(fit, 200, seed=1).intervals().loc["CL", ["lower", "upper"]].round().tolist()
    [2.0, 3.0]
    """
    refuse_without_objective(fit, "sir")
    if whole_number(n, "n", 2) > MAX_DRAWS:
        raise ModelError(f"n is past the limit of {MAX_DRAWS:,} draws.")
    optimum = AtOptimum(fit)
    proposals = [_first_proposal(optimum)]
    folder = None if checkpoint is None else Checkpoint(checkpoint)
    seed = study_seed(seed, folder)
    if folder:
        folder.begin(seed, {"kind": "sir", "n": n, **describe_fit(fit)})
    rng = np.random.default_rng(seed)
    tasks_in_round = math.ceil(max(ROUND_SHARE * n, LEAST_ROUND) / TASK)

    points = np.empty((0, len(optimum.theta)))  # in the optimum's coordinates
    rows: list[list[float]] = []  # as ``_evaluated`` gives them
    with Runner("sir", f" x {TASK} draws", n_jobs=n_jobs, checkpoint=folder, progress=progress) as runner:
        for _ in range(MAX_ROUNDS):
            first = len(points) // TASK
            points = np.vstack([points, proposals[-1].draw(tasks_in_round * TASK, rng)])
            for evaluated in runner.run(range(first, first + tasks_in_round), partial(_task, fit, points)):
                rows += evaluated
            table = np.array(rows)
            weights = _weights(table[:, 0], points, proposals)
            if _effective_size(weights) >= n:
                break
            proposals.append(proposals[-1].fitted_to(points, weights))

    _warn_if_unsound(optimum.value - table[:, 1].min(), _effective_size(weights), n)
    sample = pd.DataFrame(table[:, 2:], columns=optimum.parameters.names).loc[:, ~optimum.parameters.held]
    return ImportanceResampling(fit.estimates["estimate"], sample, weights, n, seed)


def _warn_if_unsound(greatest_fall: float, effective_size: float, n: int) -> None:
    if greatest_fall > OFV_NOISE:
        warn(
            f"A draw's objective is {greatest_fall:.3g} below the fit's, so the fit is not at the best "
            "optimum. Fit again with multistart=10.",
            ConvergenceWarning,
        )
    if effective_size < n:
        warn(
            f"sir reached only {effective_size:.0f} effective draws of the {n} asked for, so its intervals are rough. "
            "The likelihood is far from normal: use pn.profile or pn.bootstrap, or a simpler model.",
            ConvergenceWarning,
        )


# Proposals and weights


class _Proposal(NamedTuple):
    """Student's t in several dimensions, with the scale matrix ``root`` times its transpose."""

    centre: NDArray
    root: NDArray  # lower triangular

    def draw(self, count: int, rng: np.random.Generator) -> NDArray:
        normal = rng.standard_normal((count, len(self.centre))) @ self.root.T
        return self.centre + normal / np.sqrt(rng.chisquare(DF, (count, 1)) / DF)

    def log_density(self, points: NDArray) -> NDArray:
        """Without its constant, which all proposals share."""
        distances = np.sum(np.linalg.solve(self.root, (points - self.centre).T) ** 2, axis=0)
        return -np.log(np.diag(self.root)).sum() - 0.5 * (DF + len(self.centre)) * np.log1p(distances / DF)

    def fitted_to(self, points: NDArray, weights: NDArray) -> _Proposal:
        """With the weighted points' mean and covariance, as far as there are enough of them to tell."""
        effective = _effective_size(weights)
        trust = effective / (effective + PROPOSAL_WEIGHT * len(self.centre))
        centre = self.centre + trust * (weights @ points - self.centre)
        deviations = points - centre
        scale = trust * deviations.T @ (weights[:, None] * deviations) + (1 - trust) * self.root @ self.root.T
        return _Proposal(centre, np.linalg.cholesky(scale))


def _first_proposal(optimum: AtOptimum) -> _Proposal:
    """Round the estimates, with the covariance that the expected information gives."""
    if not len(optimum.theta):
        raise ModelError("sir needs a parameter that is not held.")
    coordinates = optimum.coordinates
    in_errors = optimum.information * np.outer(coordinates.scale, coordinates.scale)
    eigenvalues, eigenvectors = np.linalg.eigh(in_errors)
    if eigenvalues[0] < COLLINEAR:
        _, jacobian = optimum.parameters.values(optimum.theta)
        along_theta = np.argmax(np.abs(eigenvectors[:, 0]))
        name = optimum.parameters.names[np.argmax(np.abs(jacobian[:, along_theta]))]
        raise ModelError(f"The data does not determine {name}, so sir has nothing to sample. Hold it, and fit again.")
    slopes = coordinates.slope(optimum.theta)
    covariance = 2 * np.linalg.inv(optimum.information * np.outer(slopes, slopes))
    return _Proposal(coordinates.x(optimum.theta), np.linalg.cholesky(covariance))


def _weights(log_densities: NDArray, points: NDArray, proposals: list[_Proposal]) -> NDArray:
    """Each point's density over that of the proposals' mixture, scaled to a sum of 1."""
    if not np.isfinite(log_densities).any():
        raise ModelError("The model fails at every draw round the estimates. Use pn.bootstrap, or a simpler model.")
    log_weights = log_densities - np.logaddexp.reduce([proposal.log_density(points) for proposal in proposals])
    weights = np.exp(log_weights - log_weights.max())
    return weights / weights.sum()


def _effective_size(weights: NDArray) -> float:
    return float(1 / (weights @ weights))


# The workers' part


def _task(fit: Fit, points: NDArray, number: int) -> Callable[[], Any]:
    return partial(_evaluated, fit, points[number * TASK : (number + 1) * TASK])


def _evaluated(fit: Fit, points: NDArray) -> list[list[float]]:
    """For each point: the log of its density, its objective, and then its parameters on their natural scale."""
    optimum = AtOptimum(fit)
    parameters = optimum.parameters
    impossible = [-math.inf, math.inf, *[math.nan] * len(parameters.names)]
    measure = _Measure(optimum)
    rows = []
    with np.errstate(all="ignore"):
        for point in points:
            theta = optimum.coordinates.theta(point)
            values = _values_if_allowed(optimum, theta)
            objective = math.inf if values is None else optimum.objective.evaluate(theta)[0]
            if values is None or not math.isfinite(objective):
                rows.append(impossible)
                continue
            log_density = measure.log_density(theta, values) - 0.5 * objective
            row = [log_density, objective, *parameters.natural(values).tolist()]
            rows.append(row if math.isfinite(log_density) else impossible)
    return rows


class _Measure:
    """The density that multiplies the likelihood.

    It is Jeffreys' sqrt(det information), which is the same for CL as for log CL, times SD^(-2/3) for each random
    effect. Under Jeffreys' alone, n (estimate / SD)^2 is chi-square on n degrees of freedom, whose median is near
    n - 2/3. The second factor adds those 2/3, so that the median of an SD is its estimate. Each correlation costs its
    two SDs further degrees of freedom, which further powers give back. All the powers level off near zero.
    """

    def __init__(self, optimum: AtOptimum) -> None:
        self._optimum = optimum
        parameters = optimum.parameters
        self._theta_powers = np.zeros(parameters.size)
        self._value_powers = np.zeros(len(parameters.names))
        for block, part in zip(parameters.blocks, parameters.parts, strict=True):
            uncorrelated, scales = block.coordinates((np.arange(len(block.names)) < block.size).astype(float))
            is_diagonal = ~np.isclose(uncorrelated, 0)
            self._theta_powers[part] = np.where(is_diagonal, MEDIAN_DF, LOADING_POWER) * (scales > 0)
            correlations_of_each = 2 * np.sum(~is_diagonal) / block.size
            for name in block.names[: block.size]:
                self._value_powers[parameters.names.index(name)] = CORRELATION_POWER * correlations_of_each
        _, jacobian = parameters.values(optimum.theta)
        self._errors = np.linalg.norm(np.nan_to_num(jacobian) * optimum.coordinates.scale, axis=1)

    def log_density(self, theta: NDArray, values: NDArray) -> float:
        """At theta, which must be the point last evaluated; ``values`` are the parameters' there."""
        optimum = self._optimum
        slopes = optimum.coordinates.slope(theta)
        _, log_determinant = np.linalg.slogdet(optimum.objective.information() * np.outer(slopes, slopes))
        is_sd = self._value_powers > 0
        log_sds = np.log(np.hypot(values, self._errors)[is_sd])
        return float(0.5 * log_determinant - self._theta_powers @ np.log(slopes) - self._value_powers[is_sd] @ log_sds)


def _values_if_allowed(optimum: AtOptimum, theta: NDArray) -> NDArray | None:
    """The parameters' values at theta; None if it is out of bounds, or is the mirror image of another theta.

    The sign of an SD in theta means nothing. Only the positive one is kept, so that no model counts twice.
    """
    parameters = optimum.parameters
    low, high = optimum.coordinates.limits
    if not (np.isfinite(theta).all() and np.all((theta >= low) & (theta <= high))):
        return None
    values, _ = parameters.values(theta)
    try:
        is_usual = np.all(np.abs(parameters.vector(values) - theta) < SAME_POINT * optimum.coordinates.scale)
    except ModelError:  # the correlations make no correlation matrix
        return None
    return values if is_usual else None
