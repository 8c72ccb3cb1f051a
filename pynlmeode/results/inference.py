"""Wald intervals and tests, and R's degrees of freedom for them."""

from __future__ import annotations

from collections.abc import Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.transforms import FOLDED
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem


def quantile(level: float, df: NDArray | float = np.inf) -> NDArray:
    """The multiple of a standard error that gives an interval this coverage."""
    if not 0 < level < 1:
        raise ModelError(f"The level must lie between 0 and 1, not {level!r}.")
    if np.isinf(df).all():
        return np.full(np.shape(df), NormalDist().inv_cdf(0.5 + level / 2))
    from scipy.special import stdtrit

    return stdtrit(df, 0.5 + level / 2)


def p_value(statistic: NDArray, numerator: NDArray | float, denominator: NDArray | float) -> NDArray:
    """Of an F statistic; with infinite ``denominator``, of chi-square over its degrees of freedom."""
    from scipy.special import chdtrc, fdtrc

    return np.where(
        np.isinf(denominator), chdtrc(numerator, statistic * numerator), fdtrc(numerator, denominator, statistic)
    )


def intervals(parameters: Parameters, values: NDArray, margins: NDArray) -> NDArray:
    """Lower and upper limits on the natural scale. Each is symmetric on the scale where the estimate is most normal."""
    limits = np.empty((2, len(values)))
    with np.errstate(all="ignore"):
        for k, (scale, value, margin) in enumerate(zip(parameters.scales, values, margins, strict=True)):
            if k >= len(parameters.fixed) or parameters.fixed[k].transform is FOLDED:
                value = scale.forward(value)
                margin /= scale.slope(value)
            limits[:, k] = scale.inverse(value - margin), scale.inverse(value + margin)
    return limits


def denominator_df(problem: Problem, slopes: NDArray, terms: Sequence[str]) -> NDArray:
    """For each coefficient, by the innermost level within which its term varies (Pinheiro and Bates 2000, 2.4.2)."""
    n, p = slopes.shape
    groups = [codes[problem.schedule.event[problem.schedule.output]] for codes in problem.observations.groups]
    groups = [np.zeros(n, int), *groups[: len(problem.model.levels)]]
    if len(groups) == 1:
        return np.full(p, float(n - p))
    depth, counts = np.zeros(p, int), []
    for codes in groups:
        _, first, inverse = np.unique(codes, return_index=True, return_inverse=True)
        depth += np.any(np.abs(slopes - slopes[first[inverse]]) > 1e-10 * np.abs(slopes).max(axis=0), axis=0)
        counts.append(len(first))
    depth = np.array([depth[np.array(terms) == term].max() for term in terms], int)
    df = np.diff([0, *counts[1:], n]) - np.bincount(depth, minlength=len(groups) + 1)[1:]
    if depth.all():
        df[1:] += 1
    else:
        df[0] -= 1
    return np.maximum(np.r_[df.max(), df][depth], 0).astype(float)


def fraction(value: Any, what: str) -> float:
    if not (isinstance(value, float | np.floating) and 0 < value < 1):
        raise ModelError(f"{what} must lie between 0 and 1, not {value!r}.")
    return float(value)
