"""The population parameters to simulate from: a model's own values, a fit's, or draws that carry their uncertainty."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit
from pynlmeode.results.prediction import given_theta

MAX_TRIES = 1000  # for one draw that keeps to the bounds and is a correlation matrix


def model_theta(problem: Problem, random: bool, error: bool) -> NDArray:
    """theta from ``start`` and ``hold``. No SD that is needed is made up; correlations that are left out are 0."""
    parameters = problem.parameters
    theta, missing = given_theta(parameters, problem.used), []
    for k, c in enumerate(parameters.free[parameters.n_fixed :], parameters.n_fixed):
        missing += [c.name] if error and np.isnan(c.value) else []
        theta[k] = np.nan_to_num(c.value, nan=1.0)
    for block, part in zip(parameters.blocks, parameters.parts, strict=True):
        unknown, is_sd = np.isnan(block.given), np.arange(len(block.names)) < block.size
        missing += [name for name, absent in zip(block.names, unknown & is_sd, strict=True) if absent and random]
        theta[part] = block.coordinates(np.where(unknown, is_sd, block.given))[0]
    if missing:
        raise ModelError(
            f"Simulation needs a value for {', '.join(missing)}. Give them in start, or simulate from a fit. "
            "random=False does without the random effects, and error=False without the residual error."
        )
    return theta


def asymptotic_thetas(fit: Fit, n: int, rng: np.random.Generator) -> NDArray:
    """Draws from the estimates' normal distribution, on the scales of the fit's intervals: log SD, atanh correlation.

    A parameter on a boundary has no standard error, and stays there.
    """
    parameters, values = fit.problem.parameters, fit.estimate.values
    varied = np.flatnonzero(np.diag(fit.estimate.covariance) > 0)
    if not len(varied):
        raise ModelError("uncertainty=True needs a fit with standard errors. Or give bootstrap or posterior draws.")
    fixed = len(parameters.fixed)
    scales = {j: parameters.scales[k] for j, k in enumerate(varied) if k >= fixed}
    centre, slope = values[varied], np.ones(len(varied))
    for j, scale in scales.items():
        centre[j] = scale.forward(centre[j])
        slope[j] = scale.slope(centre[j])
    covariance = fit.estimate.covariance[np.ix_(varied, varied)] / np.outer(slope, slope)
    sd = np.sqrt(np.diag(covariance))
    variances, vectors = np.linalg.eigh(covariance / np.outer(sd, sd))
    root, (low, high) = sd[:, None] * vectors * np.sqrt(np.maximum(variances, 0)), parameters.limits()

    def draw() -> NDArray:
        for _ in range(MAX_TRIES):
            drawn = values.copy()
            drawn[varied] = centre + root @ rng.standard_normal(len(varied))
            for j, scale in scales.items():
                drawn[varied[j]] = scale.inverse(drawn[varied[j]])
            try:
                theta = parameters.vector(drawn)
            except ModelError:
                continue
            if np.all((theta >= low) & (theta <= high)):
                return theta
        raise ModelError("Draws from this fit's standard errors keep breaking its bounds. Give bootstrap draws.")

    return np.array([draw() for _ in range(n)])


def tabled_thetas(
    parameters: Parameters, theta: NDArray, table: pd.DataFrame, n: int, rng: np.random.Generator
) -> NDArray:
    """Rows of a table of draws, on the natural scale, in random order; none recurs until all have been used."""
    free = {name: k for k, name in enumerate(parameters.names) if not parameters.held[k]}
    if missing := [name for name in free if name not in table.columns]:
        raise ModelError(f"The draws in uncertainty have no column for {', '.join(missing)}.")
    values = np.tile(parameters.values(theta)[0], (len(table), 1))
    with np.errstate(all="ignore"):
        for name, k in free.items():
            column = table[name].to_numpy(float)
            values[:, k] = parameters.fixed[k].transform.forward(column) if k < len(parameters.fixed) else column
    if not len(values) or not np.isfinite(values).all():
        raise ModelError("The draws in uncertainty are empty, missing or out of range. Give usable rows only.")
    rows = np.concatenate([rng.permutation(len(values)) for _ in range(-(-n // len(values)))])[:n]
    return np.array([parameters.vector(values[row]) for row in rows])
