"""Prior distributions. The key under which one is given says which parameter it is for, and on which scale.

A prior for one number states its log density as an expression, from the definitions in ``distributions``. The code
generator differentiates and compiles it.
"""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model import distributions
from pynlmeode.model.language.expression import ONE, ZERO, Expr
from pynlmeode.model.language.functions import log, minimum


def _is_finite_number(value: Any) -> bool:
    return isinstance(value, int | float | np.number) and bool(-math.inf < value < math.inf)


@dataclass(frozen=True)
class Prior:
    """A prior for one number, y.

    The static methods take y and then the prior's ``arguments``, all as expressions. So one piece of compiled code
    serves every prior of a family.
    """

    @property
    def arguments(self) -> tuple[float, ...]:
        """The prior's numbers, in the order of its fields."""
        return astuple(self)

    @property
    def support(self) -> tuple[float, float]:
        """The ends of the range outside which the density is zero."""
        return -math.inf, math.inf

    @staticmethod
    def log_density(y: Expr, /, *arguments: Expr) -> Expr:
        """log p(y), within the support."""
        raise NotImplementedError

    @staticmethod
    def precision_near(y: Expr, /, *arguments: Expr) -> Expr:
        """Roughly the curvature of -log p near y, and never negative. It only sets the size of a sampler's steps."""
        return ZERO

    def _require(self, name: str, positive: bool = False) -> None:
        """Refuse the argument with this name unless it is a finite number, and if need be a positive one."""
        value = getattr(self, name)
        if not _is_finite_number(value) or (positive and value <= 0):
            kind = "positive" if positive else "finite"
            raise ModelError(f"{type(self).__name__}'s {name} must be a {kind} number, not {value!r}.")


@dataclass(frozen=True)
class Flat(Prior):
    """The improper prior with the same density everywhere."""

    @staticmethod
    def log_density(y: Expr, /, *arguments: Expr) -> Expr:
        return ZERO


@dataclass(frozen=True)
class Uniform(Prior):
    """Equally likely anywhere from ``low`` to ``high``.

    Parameters
    ----------
    low, high
        The ends of the range.

    Examples
    --------
    >>> list(pn.refit(fit, priors={"V": pn.Uniform(10, 100)}).priors)
    ['V']
    """

    low: float
    high: float

    def __post_init__(self) -> None:
        self._require("low")
        self._require("high")
        if self.low >= self.high:
            raise ModelError(f"Uniform needs low below high, not {self.low!r} and {self.high!r}.")

    @property
    def support(self) -> tuple[float, float]:
        return self.low, self.high

    @staticmethod
    def log_density(y: Expr, /, *arguments: Expr) -> Expr:
        low, high = arguments
        return -log(high - low)


@dataclass(frozen=True)
class Normal(Prior):
    """Normal, with this ``mean`` and ``sd`` (not BUGS's precision); cut to the range that the parameter has.

    Parameters
    ----------
    mean, sd
        On the scale that the prior's name says, such as ``"log(CL)"``.

    Examples
    --------
    >>> informed = pn.refit(fit, priors={"log(CL)": pn.Normal(np.log(3), 0.01)})
    >>> print(informed.estimates.loc["CL", "estimate"].round(1))
    3.0
    """

    mean: float
    sd: float

    def __post_init__(self) -> None:
        self._require("mean")
        self._require("sd", positive=True)

    @staticmethod
    def log_density(y: Expr, /, *arguments: Expr) -> Expr:
        mean, sd = arguments
        return distributions.Normal().log_density((y - mean) / sd, ZERO, ONE) - log(sd)  # sd^2 might overflow

    @staticmethod
    def precision_near(y: Expr, /, *arguments: Expr) -> Expr:
        _, sd = arguments
        return 1 / (sd * sd)


@dataclass(frozen=True)
class JointNormal(Normal):
    """One margin of a multivariate normal prior, as ``Fit.as_priors`` makes it.

    ``correlations`` has pairs of another prior's key and the correlation with it. One counts only if both priors list
    it, so that to leave out or replace a prior gives the others their marginal distribution.
    """

    correlations: tuple[tuple[str, float], ...] = field(default=(), repr=False)

    @property
    def arguments(self) -> tuple[float, ...]:
        return self.mean, self.sd


@dataclass(frozen=True)
class HalfNormal(Prior):
    """The positive half of a normal with mean 0 and this ``sd``.

    Parameters
    ----------
    sd
        Of the whole normal.

    Examples
    --------
    >>> list(pn.refit(fit, priors={"sd(ka)": pn.HalfNormal(0.5)}).priors)
    ['sd(ka)']
    """

    sd: float

    def __post_init__(self) -> None:
        self._require("sd", positive=True)

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, math.inf

    @staticmethod
    def log_density(y: Expr, /, *arguments: Expr) -> Expr:
        return math.log(2) + Normal.log_density(y, ZERO, *arguments)

    @staticmethod
    def precision_near(y: Expr, /, *arguments: Expr) -> Expr:
        return Normal.precision_near(y, ZERO, *arguments)


@dataclass(frozen=True)
class Gamma(Prior):
    """Gamma with mean ``shape / rate``, as BUGS's ``dgamma(shape, rate)``.

    Parameters
    ----------
    shape, rate
        Both positive.

    Examples
    --------
    >>> list(pn.refit(fit, priors={"CL": pn.Gamma(9, 3)}).priors)
    ['CL']
    """

    shape: float
    rate: float

    def __post_init__(self) -> None:
        self._require("shape", positive=True)
        self._require("rate", positive=True)

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, math.inf

    @staticmethod
    def log_density(y: Expr, /, *arguments: Expr) -> Expr:
        return distributions.Gamma().log_density(y, *arguments)

    @staticmethod
    def precision_near(y: Expr, /, *arguments: Expr) -> Expr:
        # The curvature in log(y) is rate * y. It is capped at its value at the prior's mean, so that a start far out in
        # the tail does not force tiny steps.
        shape, rate = arguments
        return minimum(rate * y, shape) / y / y


@dataclass(frozen=True)
class InverseWishart:
    """For a covariance matrix: BUGS's ``dwish(scale, df)`` on its inverse, whose mean is ``df * inv(scale)``.

    Parameters
    ----------
    df
        The degrees of freedom.
    scale
        A positive definite matrix, with a row for each random effect.

    Examples
    --------
    >>> prior = {"cov(ka, CL)": pn.InverseWishart(4, [[1.6, 0], [0, 0.3]])}
    >>> list(pn.refit(fit, random="ka + CL ~ 1", priors=prior).priors)
    ['cov(ka, CL)']
    """

    df: float
    scale: Any

    def __post_init__(self) -> None:
        matrix = _positive_definite(self.scale)
        if matrix is None:
            raise ModelError("InverseWishart(df, scale) needs a symmetric, positive definite matrix as its scale.")
        least = self._least_df(len(matrix))
        if not (_is_finite_number(self.df) and self.df > least):
            raise ModelError(f"InverseWishart(df, scale) needs df above {least} here, not {self.df!r}.")
        object.__setattr__(self, "scale", tuple(map(tuple, matrix.tolist())))  # tuples can be hashed and compared

    @staticmethod
    def _least_df(q: int) -> int:
        return q - 1

    def _log_constant(self) -> float:
        from scipy.special import multigammaln

        scale = np.array(self.scale)
        return 0.5 * self.df * np.linalg.slogdet(scale / 2)[1] - multigammaln(self.df / 2, len(scale))

    def log_density(self, omega: NDArray) -> tuple[float, NDArray]:
        """log p(Omega), and its derivative in each entry of Omega. It is -inf where Omega is singular.

        For q by q matrices and the scale S (Gelman and others 2013, table A.1),
        2 log p = df log|S / 2| - 2 log Gamma_q(df / 2) - (df + q + 1) log|Omega| - tr(S inv(Omega)).
        """
        scale = np.array(self.scale)
        q = len(scale)
        sign, log_determinant = np.linalg.slogdet(omega)
        if sign <= 0:
            return -math.inf, np.zeros((q, q))
        inverse = np.linalg.inv(omega)
        power = self.df + q + 1
        value = self._log_constant() - 0.5 * (power * log_determinant + np.sum(scale * inverse))
        return float(value), 0.5 * (inverse @ scale @ inverse - power * inverse)


# Densities without their normalising constants, which is how NONMEM's objective has its priors.


@dataclass(frozen=True)
class NormalKernel(JointNormal):
    """log p = -z^2 / 2; and for several that are correlated, -z' inv(correlation) z / 2."""

    @staticmethod
    def log_density(y: Expr, /, *arguments: Expr) -> Expr:
        mean, sd = arguments
        z = (y - mean) / sd
        return -0.5 * z * z


@dataclass(frozen=True)
class InverseChiKernel(Prior):
    """For an SD: log p = -power log(y) - scale / (2 y^2). It is an inverse Wishart's in one dimension."""

    power: float
    scale: float

    @property
    def support(self) -> tuple[float, float]:
        return 0.0, math.inf

    @staticmethod
    def log_density(y: Expr, /, *arguments: Expr) -> Expr:
        power, scale = arguments
        return -power * log(y) - scale / (2 * y * y)

    @staticmethod
    def precision_near(y: Expr, /, *arguments: Expr) -> Expr:
        power, _ = arguments
        return 2 * power / (y * y)  # the curvature at the mode


@dataclass(frozen=True)
class InverseWishartKernel(InverseWishart):
    """2 log p = -(df + q + 1) log|Omega| - tr(S inv(Omega)). It need only have a mode, and no finite integral."""

    @staticmethod
    def _least_df(q: int) -> int:
        return -q - 1

    def _log_constant(self) -> float:
        return 0.0


def _positive_definite(given: Any) -> NDArray | None:
    """What the user gave as an array, if it is a symmetric, positive definite matrix."""
    try:
        matrix = np.atleast_2d(np.array(given, dtype=float))
    except (TypeError, ValueError):
        return None
    if matrix.ndim != 2 or matrix.size == 0 or matrix.shape != matrix.T.shape or not np.isfinite(matrix).all():
        return None
    if not np.allclose(matrix, matrix.T, atol=0) or np.linalg.eigvalsh(matrix)[0] <= 0:
        return None
    return matrix
