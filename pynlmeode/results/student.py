"""Two-sided tails of Student's t, for the intervals and tests of a printed fit.

SciPy has both, but importing its special functions takes longer than a small fit and a sixth of a whole short script.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from statistics import NormalDist

import numpy as np
from numpy.typing import ArrayLike, NDArray

NORMAL_DF = 1e8  # past this, t's quantiles are the normal's to 7 digits
LARGE_SHAPE = 200.0
PRECISION = 1e-15
MAX_TERMS = 1000
LAST_STEP = 1e-7  # Newton's method squares its error, so a step as small as this leaves none
MAX_STEPS = 50
MAX_LOG_T = 300.0  # t squared is still finite


def p_value(t: ArrayLike, df: ArrayLike) -> NDArray:
    """P(|T| > |t|)."""
    return _for_each(_p_value, t, df)


def critical_value(p: ArrayLike, df: ArrayLike) -> NDArray:
    """The t > 0 for which P(|T| > t) is ``p``."""
    return _for_each(_critical_value, p, df)


def _for_each(function: Callable[[float, float], float], values: ArrayLike, df: ArrayLike) -> NDArray:
    pairs = np.broadcast(values, df)
    results = [function(float(value), float(n)) if n > 0 else math.nan for value, n in pairs]
    return np.reshape(results, pairs.shape)


def _p_value(t: float, df: float) -> float:
    if df > NORMAL_DF or not 0 < t * t < math.inf:
        return math.erfc(abs(t) / math.sqrt(2))
    return math.exp(_log_tails(abs(t), df)[0])


@lru_cache(maxsize=256)
def _critical_value(p: float, df: float) -> float:
    """By Newton's method on log P against log t, which is concave, from the normal's quantile."""
    z = -NormalDist().inv_cdf(p / 2)
    if df > NORMAL_DF:
        return z
    log_t = math.log(z + (z**3 + z) / (4 * df))  # Abramowitz and Stegun 26.7.5
    for _ in range(MAX_STEPS):
        log_p, slope = _log_tails(math.exp(log_t), df)
        step = (math.log(p) - log_p) / slope
        log_t += step
        if log_t > MAX_LOG_T:
            return math.inf
        if abs(step) < LAST_STEP:
            break
    return math.exp(log_t)


def _log_tails(t: float, df: float) -> tuple[float, float]:
    """log P(|T| > t), and its slope against log t.

    P is the incomplete beta function I_x(df / 2, 1 / 2) at x = df / (df + t^2) (Abramowitz and Stegun 26.7.1).
    """
    a, b = df / 2, 0.5
    x, complement = df / (df + t * t), t * t / (df + t * t)
    log_front = -a * math.log1p(t * t / df) + b * math.log(complement) - _log_beta_half(a)  # t times its density
    if x * (a + b + 2) < a + 1:
        log_p = log_front - math.log(a * _continued_fraction(x, a, b))
    else:
        log_p = math.log1p(-math.exp(log_front) / (b * _continued_fraction(complement, b, a)))
    return log_p, -2 * math.exp(log_front - log_p)


def _log_beta_half(a: float) -> float:
    """log B(a, 1 / 2). For a large ``a`` the two log gammas would cancel, so their difference is DLMF 5.11.8's."""
    if a < LARGE_SHAPE:
        return math.lgamma(0.5) + math.lgamma(a) - math.lgamma(a + 0.5)
    return math.lgamma(0.5) - 0.5 * math.log(a) + 1 / (8 * a) - 1 / (192 * a**3)


def _continued_fraction(x: float, a: float, b: float) -> float:
    """1 + d1 / (1 + d2 / ...) of DLMF 8.17.22, by Lentz's method."""
    value, numerators, denominators = 1.0, 1.0, 0.0  # the last two are ratios of successive ones
    for k in range(1, MAX_TERMS):
        m = k // 2
        d = (-(a + m) * (a + b + m) if k % 2 else m * (b - m)) * x / ((a + k - 1) * (a + k))
        numerators = 1 + d / numerators
        denominators = 1 / (1 + d * denominators)
        value *= numerators * denominators
        if k % 2 and abs(numerators * denominators - 1) < PRECISION:
            break
    return value
