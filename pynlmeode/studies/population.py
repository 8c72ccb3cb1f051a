"""The population parameters to simulate from: a model's own values, a fit's, or draws that carry their uncertainty."""

from __future__ import annotations

import math

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.problem.parameters import Parameters
from pynlmeode.results.derived import tabled_values
from pynlmeode.results.fit import Fit

MAX_TRIES = 1000  # for one draw that keeps to the bounds and is a correlation matrix


def asymptotic_thetas(fit: Fit, n: int, rng: np.random.Generator) -> NDArray:
    """``n`` draws of theta from the estimates' normal distribution, within the bounds: (n, parameters).

    It is normal on the scales of the fit's intervals, such as log SD and atanh correlation, with the covariance by the
    delta method. A parameter on a boundary has no standard error, and stays there.
    """
    parameters = fit.problem.parameters
    values = fit.estimate.values
    varied = np.flatnonzero(np.diag(fit.estimate.covariance) > 0)
    if not len(varied):
        raise ModelError(
            "uncertainty=True needs a fit with standard errors. Give the result of pn.sir or pn.bootstrap instead, or "
            "leave the parameters' uncertainty out with uncertainty=False."
        )

    # The fixed effects' values are on their intervals' scale already. ``scales`` is by position in ``varied``.
    scales = {j: parameters.scales[k] for j, k in enumerate(varied) if k >= len(parameters.fixed)}
    centre = values[varied]
    slope = np.ones(len(varied))
    for j, scale in scales.items():
        centre[j] = scale.forward(centre[j])
        slope[j] = scale.slope(centre[j])
    root = _covariance_root(fit.estimate.covariance[np.ix_(varied, varied)] / np.outer(slope, slope))
    low, high = parameters.limits()

    def draw() -> NDArray:
        for _ in range(MAX_TRIES):
            drawn = values.copy()
            drawn[varied] = centre + root @ rng.standard_normal(len(varied))
            for j, scale in scales.items():
                drawn[varied[j]] = scale.inverse(drawn[varied[j]])
            try:
                theta = parameters.vector(drawn)
            except ModelError:  # the correlations make no correlation matrix
                continue
            if np.all((theta >= low) & (theta <= high)):
                return theta
        raise ModelError("Draws from this fit's standard errors keep breaking its bounds. Give bootstrap draws.")

    return np.array([draw() for _ in range(n)])


def _covariance_root(covariance: NDArray) -> NDArray:
    """L with L L' = covariance, which may be singular. It is taken from the correlations, so units do not matter."""
    sd = np.sqrt(np.diag(covariance))
    eigenvalues, eigenvectors = np.linalg.eigh(covariance / np.outer(sd, sd))
    return sd[:, None] * eigenvectors * np.sqrt(np.maximum(eigenvalues, 0))


def tabled_thetas(
    parameters: Parameters, theta: NDArray, table: pd.DataFrame, n: int, rng: np.random.Generator
) -> NDArray:
    """``n`` rows of a table of draws on the natural scale, as (n, parameters). ``theta`` gives what is held.

    The rows come in random order, and none recurs until all have been used.
    """
    own_values, _ = parameters.values(theta)
    values = tabled_values(parameters, table, own_values)
    passes = math.ceil(n / len(values))
    rows = np.concatenate([rng.permutation(len(values)) for _ in range(passes)])
    return np.array([parameters.vector(values[row]) for row in rows[:n]])
