"""Wald intervals and tests, and R's conventions for them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.transforms import Kind
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem
from pynlmeode.results import student
from pynlmeode.results.estimate import Settings
from pynlmeode.results.interval_scale import IntervalScale

ROUNDING = 1e-10  # slopes that differ by less than this share of the largest are equal


def quantile(level: float, df: NDArray | float = np.inf) -> NDArray:
    """The multiple of a standard error that gives an interval this coverage: by Student's t, or the normal."""
    if not 0 < level < 1:
        raise ModelError(f"The level must lie between 0 and 1, not {level!r}.")
    return student.critical_value(1 - level, df)


def p_value(statistic: NDArray, numerator: NDArray | float, denominator: NDArray | float) -> NDArray:
    """Of an F statistic; with infinite ``denominator``, of chi-square over its degrees of freedom."""
    from scipy.special import chdtrc, fdtrc

    from_chi_square = chdtrc(numerator, statistic * numerator)
    return np.where(np.isinf(denominator), from_chi_square, fdtrc(numerator, denominator, statistic))


def intervals(parameters: Parameters, values: NDArray, margins: NDArray, variance_factors: Sequence[float]) -> NDArray:
    """Lower and upper limits on the natural scale, (2, parameters), from ``values`` and the ``margins`` round them.

    Each interval is symmetric on the scale where its estimate is nearest to normal.
    """
    scale = IntervalScale(parameters)
    centres = scale.forward(values)
    with np.errstate(all="ignore"):
        half_widths = margins / scale.slopes(centres)
        centres += scale.bias(variance_factors)
        return np.array([parameters.natural(scale.inverse(centres + side * half_widths)) for side in (-1, 1)])


def sd_interval(sd: float, df: int, level: float) -> NDArray:
    """The limits for an SD whose estimate ``sd``, squared, is its square times chi-square(df) / df."""
    from scipy.special import chdtri

    return sd * np.sqrt(df / chdtri(df, [0.5 - level / 2, 0.5 + level / 2]))


def reports_as_gnls(parameters: Parameters, settings: Settings) -> bool:
    """Whether a fit is one that R's gnls makes: of a nonlinear model with no random effects, by ML."""
    if parameters.blocks or parameters.model.is_linear:
        return False
    return settings.estimator.follows_r and not settings.reml and settings.max_iter > 0


def estimates_sigma(parameters: Parameters) -> bool:
    """Whether R would estimate its one sigma, which scales every endpoint's error.

    It must be held if any endpoint's is, or if one has a combined error, whose two parts set their own scale.
    """
    scaled = {entry.endpoint for entry in parameters.table if entry.kind is Kind.SIGMA and not entry.held}
    return len(scaled) == len(parameters.model.endpoints)


def denominator_df(problem: Problem, slopes: NDArray, terms: Sequence[str]) -> NDArray:
    """R's degrees of freedom for each coefficient (Pinheiro and Bates 2000, 2.4.2).

    ``slopes`` (observations, coefficients) is the linearised model's design, and ``terms`` has each coefficient's
    term. A term is estimated at the first level within whose groups it is constant, or else among the observations.
    Its degrees of freedom are that level's groups, less those of the level before, less the coefficients estimated
    there.
    """
    n, p = slopes.shape
    n_levels = len(problem.model.levels)
    if not n_levels:
        return np.full(p, float(n - p))
    events = problem.schedule.event[problem.schedule.output]
    whole_data = np.zeros(n, int)
    levels = [whole_data, *(codes[events] for codes in problem.observations.groups[:n_levels])]

    # The level of each coefficient: 0 for an intercept, 1 for one constant within the outermost groups, and so on.
    level_of = np.zeros(p, int)
    group_counts = []
    tolerance = ROUNDING * np.abs(slopes).max(axis=0)
    for codes in levels:
        _, first_rows, group = np.unique(codes, return_index=True, return_inverse=True)
        level_of += np.any(np.abs(slopes - slopes[first_rows[group]]) > tolerance, axis=0)
        group_counts.append(len(first_rows))
    level_of = np.array([level_of[np.array(terms) == term].max() for term in terms], int)

    coefficients_by_level = np.bincount(level_of, minlength=n_levels + 2)[1:]
    df = np.diff([0, *group_counts[1:], n]) - coefficients_by_level
    has_intercept = not level_of.all()
    if has_intercept:
        df[0] -= 1
    else:
        df[1:] += 1
    df = np.append(df.max(), df)  # an intercept has the most of any level
    return np.maximum(df[level_of], 0).astype(float)


def fraction(value: Any, what: str) -> float:
    """A user's argument, named ``what``, that must lie strictly between 0 and 1."""
    if not (isinstance(value, float | np.floating) and 0 < value < 1):
        raise ModelError(f"{what} must lie between 0 and 1, not {value!r}.")
    return float(value)
