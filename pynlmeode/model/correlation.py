"""Correlation between a subject's residuals (Pinheiro & Bates 2000, section 5.3)."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import Expr, evaluate, symbol
from pynlmeode.model.language.formula import one_sided
from pynlmeode.model.language.functions import exp, ifelse, less
from pynlmeode.model.language.parser import parse
from pynlmeode.model.structure import Structure
from pynlmeode.model.transforms import ATANH, IDENTITY, LOG, LOGIT, Kind, Scalar, Transform

# A search starts with about this correlation between neighbours. At zero, its slope in most parameters vanishes.
START_CORRELATION = 0.2
START_NUGGET = 0.1  # as in R
SMALLEST_PHI = 1e-200  # keeps logit(phi) finite where the times lie very close together
MAX_ARMA_ORDER = 50
METRICS = ("euclidean", "maximum", "manhattan")

Defaults = dict[str, tuple[Transform, float]]  # by parameter: its transform and its start


class Cor(Structure):
    """The base of the correlation structures.

    value: the parameters' starts, which are held if ``fixed``.
    form: ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    """

    markov = False  # whether a residual depends on the past only through the one before it
    whole = False  # whether positions must be whole numbers
    lowest = -np.inf  # the least position that is allowed
    distinct = True  # whether positions within a group must differ
    compact = False  # whether the correlation is zero beyond a range, which is the first parameter
    dimensions = 1  # the most coordinates that a position may have

    def __init__(self, value: Any = None, form: str = "~ 1", fixed: bool = False) -> None:
        name = type(self).__name__
        if isinstance(value, str):  # the form was given first
            form = value
            value = None
        self.value = None if value is None else np.ravel(np.array(value, dtype=float)).tolist()
        self.form = form
        self.fixed = bool(fixed)
        covariates, self.groups = one_sided(form, name)
        self.covariates = [parse(text, name) for text in covariates]
        if len(self.covariates) > self.dimensions:
            raise ModelError(f"{name} takes one position; put a sum inside I().")

    def defaults(self, spacing: float, last: int) -> Defaults:
        """Each parameter's transform and start, given the usual gap between positions and the last position."""
        raise NotImplementedError

    def scalars(self, spacing: float, last: int) -> list[Scalar]:
        """The parameters, with the user's starts or else the default ones."""
        defaults = self.defaults(spacing, last)
        starts = self.value or [start for _, start in defaults.values()]
        if len(starts) != len(defaults):
            raise ModelError(f"{type(self).__name__} needs one value for each of {list(defaults)}.")
        return [
            Scalar(f"correlation.{name}", transform, start, self.fixed, Kind.RESIDUAL_CORRELATION)
            for (name, (transform, _)), start in zip(defaults.items(), starts, strict=True)
        ]

    def stems(self) -> list[str]:
        """The names of its parameters, without any positions."""
        return [f"correlation.{name}" for name in self.defaults(1.0, 2)]

    def at(self, distance: Expr, values: Sequence[Expr]) -> Expr:
        """The correlation of two different residuals this far apart, given the parameters' natural values."""
        raise NotImplementedError

    def between(self, a: NDArray, b: NDArray, values: NDArray) -> NDArray:
        """Correlations of different residuals at positions ``a`` and ``b`` (coordinates on the last axis)."""
        return self.of_pairs(self.pair_keys(a, b), values)

    def pair_keys(self, a: NDArray, b: NDArray) -> NDArray:
        """A number for each pair of positions. Pairs with the same number have the same correlation."""
        return self.distance(a - b)

    def of_pairs(self, keys: NDArray, values: NDArray) -> NDArray:
        """The correlations of the pairs with these ``pair_keys``, given the parameters' natural values."""
        inputs = dict(zip(self._inputs, [keys, *values], strict=True))
        return np.full(keys.shape, evaluate(self._expression, inputs.__getitem__))

    @cached_property
    def _inputs(self) -> list[Expr]:
        """Symbols for the distance and then for each parameter."""
        return [symbol(("argument", i)) for i in range(1 + len(self.stems()))]

    @cached_property
    def _expression(self) -> Expr:
        distance, *values = self._inputs
        return self.at(distance, values)

    def distance(self, difference: NDArray) -> NDArray:
        """The distance between observations whose positions differ by this (coordinates on the last axis)."""
        return np.abs(difference[..., 0])


class CorAR1(Cor):
    """First-order autoregression: ``correlation.phi`` to the power of the whole-number lag.

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, pn.CorAR1(form="~ 1 | Mare")).estimates.index[-1]
    'correlation.phi'
    """

    markov = True
    whole = True

    def defaults(self, spacing: float, last: int) -> Defaults:
        return {"phi": (ATANH, START_CORRELATION ** (1 / spacing))}

    def at(self, distance: Expr, values: Sequence[Expr]) -> Expr:
        (phi,) = values
        return phi**distance


class CorCAR1(CorAR1):
    """Continuous-time autoregression: ``correlation.phi`` (between 0 and 1) to the power of the time apart.

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, pn.CorCAR1(form="~ Time | Mare")).estimates.index[-1]
    'correlation.phi'
    """

    whole = False

    def defaults(self, spacing: float, last: int) -> Defaults:
        return {"phi": (LOGIT, max(START_CORRELATION ** (1 / spacing), SMALLEST_PHI))}


class CorCompSymm(Cor):
    """One correlation, ``correlation.rho``, between any two residuals of a group.

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, pn.CorCompSymm(form="~ 1 | Mare")).estimates.index[-1]
    'correlation.rho'
    """

    distinct = False

    def defaults(self, spacing: float, last: int) -> Defaults:
        return {"rho": (ATANH, 0.0)}

    def at(self, distance: Expr, values: Sequence[Expr]) -> Expr:
        (rho,) = values
        return rho


class CorSymm(Cor):
    """A free correlation, ``correlation.rho[i, j]``, for each pair of the positions 1, 2, ...

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> first_three = ovary.groupby("Mare").head(3)
    >>> pn.gls("follicles ~ 1", first_three, pn.CorSymm(form="~ 1 | Mare")).estimates.index[-1]
    'correlation.rho[2, 3]'
    """

    whole = True
    lowest = 1
    max_positions = 30

    def stems(self) -> list[str]:
        return ["correlation.rho"]

    def defaults(self, spacing: float, last: int) -> Defaults:
        if last > self.max_positions:
            raise ModelError(f"CorSymm takes positions 1 to {self.max_positions}, not {last}. Try CorAR1 or CorCAR1.")
        pairs = zip(*np.triu_indices(last, 1), strict=True)
        return {f"rho[{i + 1}, {j + 1}]": (ATANH, 0.0) for i, j in pairs}

    def pair_keys(self, a: NDArray, b: NDArray) -> NDArray:
        """Each pair's place in a square table of all the positions that there can be."""
        return (a[..., 0].astype(int) - 1) * self.max_positions + b[..., 0].astype(int) - 1

    def of_pairs(self, keys: NDArray, values: NDArray) -> NDArray:
        size = round(0.5 + np.sqrt(0.25 + 2 * len(values)))  # there are size (size - 1) / 2 values
        upper = np.zeros((self.max_positions, self.max_positions))
        upper[:size, :size][~np.tri(size, dtype=bool)] = values
        return (upper + upper.T).take(keys)


def _is_stationary(phi: NDArray) -> bool:
    """Whether every partial autocorrelation, by the Durbin-Levinson recursion run backward, lies within (-1, 1)."""
    while len(phi):
        partial = phi[-1]
        if not abs(partial) < 1:
            return False
        phi = (phi[:-1] + partial * phi[-2::-1]) / (1 - partial**2)
    return True


def _arma_autocovariances(phi: NDArray, theta: NDArray, last_lag: int) -> NDArray:
    """gamma_0, gamma_1, ... at least up to ``last_lag``, for innovations of variance 1. ``theta`` starts with 1.

    Brockwell & Davis (1991), section 3.3: gamma_k - sum_i phi_i gamma_(k-i) = sum_j theta_j psi_(j-k), where psi are
    the weights of the process as a moving average. The first max(p, q) + 1 of these equations are solved together,
    and the rest are a recurrence.
    """
    p = len(phi)
    q = len(theta) - 1
    psi = theta.copy()
    for j in range(1, q + 1):
        psi[j] += phi[:j] @ psi[j - 1 :: -1][:p]

    size = max(p, q) + 1
    left_side = np.eye(size)
    right_side = np.zeros(size)
    for k in range(size):
        np.subtract.at(left_side[k], np.abs(k - np.arange(1, p + 1)), phi)
        right_side[k] = theta[k:] @ psi[: len(theta[k:])]

    gamma = np.zeros(max(size, last_lag + 1))
    gamma[:size] = np.linalg.solve(left_side, right_side)
    for k in range(size, len(gamma)):
        gamma[k] = phi @ gamma[k - 1 :: -1][:p]
    return gamma


class CorARMA(Cor):
    """ARMA(p, q) residuals, with ``correlation.phi1``, ... and ``correlation.theta1``, ...; ``value`` lists both.

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    p, q
        The orders of the autoregression and of the moving average.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, pn.CorARMA(form="~ 1 | Mare", p=1, q=1)).estimates.index[-2:].tolist()
    ['correlation.phi1', 'correlation.theta1']
    """

    whole = True

    def __init__(self, value: Any = None, form: str = "~ 1", p: int = 0, q: int = 0, fixed: bool = False) -> None:
        super().__init__(value, form, fixed)
        are_counts = all(
            isinstance(order, int | float | np.number) and order >= 0 and order % 1 == 0 for order in (p, q)
        )
        if not (are_counts and 0 < p + q <= MAX_ARMA_ORDER):
            raise ModelError(f"CorARMA needs whole orders p and q that add up to between 1 and {MAX_ARMA_ORDER}.")
        self.p = int(p)
        self.q = int(q)

    def defaults(self, spacing: float, last: int) -> Defaults:
        found = {f"phi{i}": (IDENTITY, 0.0) for i in range(1, self.p + 1)}
        found |= {f"theta{j}": (IDENTITY, 0.0) for j in range(1, self.q + 1)}
        if self.p:  # at zero, phi1 and theta1 have the same effect and cannot be told apart
            found["phi1"] = (IDENTITY, START_CORRELATION)
        return found

    def of_pairs(self, keys: NDArray, values: NDArray) -> NDArray:
        """NaN unless the process is stationary and invertible, so that a search steps back."""
        lags = keys.astype(int)
        phi = values[: self.p]
        theta = values[self.p :]
        if not (_is_stationary(phi) and _is_stationary(-theta)):
            return np.full(lags.shape, np.nan)
        gamma = _arma_autocovariances(phi, np.append(1, theta), lags.max(initial=0))
        return gamma[lags] / gamma[0]


class CorSpatial(Cor):
    """The base of the structures in which correlation falls with distance (Pinheiro & Bates 2000, table 5.2).

    The correlation is ``decay(distance / correlation.range)``, times 1 - ``correlation.nugget`` if ``nugget`` is set.
    ``value`` is the range, and then the nugget. ``form`` may have several coordinates, as in ``"~ x + y | field"``.
    """

    dimensions = 10
    start_range = 0.7  # in usual gaps between positions; neighbours then have about START_CORRELATION

    def __init__(
        self, value: Any = None, form: str = "~ 1", nugget: bool = False, metric: str = "euclidean", fixed: bool = False
    ) -> None:
        super().__init__(value, form, fixed)
        matches = [name for name in METRICS if name.startswith(str(metric))]  # R takes "man" for "manhattan"
        if len(matches) != 1:
            raise ModelError(f'metric must be "euclidean", "maximum" or "manhattan", not {metric!r}.')
        self.metric = matches[0]
        self.nugget = bool(nugget)
        self.distinct = not nugget
        if nugget and self.value is not None and len(self.value) == 1:
            self.value.append(START_NUGGET)

    def decay(self, s: Expr) -> Expr:
        """The correlation at a distance of ``s`` ranges, without a nugget."""
        raise NotImplementedError

    def defaults(self, spacing: float, last: int) -> Defaults:
        found = {"range": (LOG, self.start_range * spacing)}
        if self.nugget:
            found["nugget"] = (LOGIT, START_NUGGET)
        return found

    def at(self, distance: Expr, values: Sequence[Expr]) -> Expr:
        decay = self.decay(distance / values[0])
        return (1 - values[1]) * decay if self.nugget else decay

    def distance(self, difference: NDArray) -> NDArray:
        # One coordinate at a time: NumPy reduces along a short last axis several times more slowly.
        coordinates = [difference[..., k] for k in range(difference.shape[-1])]
        if self.metric == "euclidean":
            return np.sqrt(reduce(np.add, map(np.square, coordinates)))
        return reduce(np.maximum if self.metric == "maximum" else np.add, map(np.abs, coordinates))


class CorExp(CorSpatial):
    """exp(-s), with s = distance / ``correlation.range``; times 1 - ``correlation.nugget`` if ``nugget`` is set.

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    nugget
        Multiply the correlation by 1 - ``correlation.nugget``.
    metric
        ``"euclidean"``, ``"maximum"`` or ``"manhattan"``, for a position with several coordinates.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, pn.CorExp(form="~ Time | Mare", nugget=True)).estimates.index[-2:].tolist()
    ['correlation.range', 'correlation.nugget']
    """

    @property
    def markov(self) -> bool:  # type: ignore[override]
        """Along one coordinate and without a nugget, this is ``CorCAR1``."""
        return not self.nugget and len(self.covariates) <= 1

    def decay(self, s: Expr) -> Expr:
        return exp(-s)


class CorGaus(CorSpatial):
    """exp(-s^2), with s = distance / ``correlation.range``; times 1 - ``correlation.nugget`` if ``nugget`` is set.

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    nugget
        Multiply the correlation by 1 - ``correlation.nugget``.
    metric
        ``"euclidean"``, ``"maximum"`` or ``"manhattan"``, for a position with several coordinates.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, pn.CorGaus(form="~ Time | Mare")).estimates.index[-1]
    'correlation.range'
    """

    def decay(self, s: Expr) -> Expr:
        return exp(-(s**2))


class CorRatio(CorSpatial):
    """Rational quadratic: 1 / (1 + s^2), with s = distance / ``correlation.range``. ``nugget`` is as in ``CorExp``.

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    nugget
        Multiply the correlation by 1 - ``correlation.nugget``.
    metric
        ``"euclidean"``, ``"maximum"`` or ``"manhattan"``, for a position with several coordinates.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, pn.CorRatio(form="~ Time | Mare")).estimates.index[-1]
    'correlation.range'
    """

    start_range = 0.5

    def decay(self, s: Expr) -> Expr:
        return 1 / (1 + s**2)


class CorLin(CorSpatial):
    """Linear: 1 - s, with s = distance / ``correlation.range``, and 0 past s = 1. ``nugget`` is as in ``CorExp``.

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    nugget
        Multiply the correlation by 1 - ``correlation.nugget``.
    metric
        ``"euclidean"``, ``"maximum"`` or ``"manhattan"``, for a position with several coordinates.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, pn.CorLin(form="~ Time | Mare")).estimates.index[-1]
    'correlation.range'
    """

    compact = True
    start_range = 1.25

    def decay(self, s: Expr) -> Expr:
        return ifelse(less(s, 1), 1 - s, 0)


class CorSpher(CorSpatial):
    """Spherical: 1 - 1.5 s + 0.5 s^3, with s = distance / ``correlation.range``, and 0 past s = 1.

    ``nugget`` is as in ``CorExp``.

    Parameters
    ----------
    value
        The parameters' starting values. The formula may come first in its place.
    form
        ``"~ position | group"``. By default, the position is the row's order within the innermost group.
    nugget
        Multiply the correlation by 1 - ``correlation.nugget``.
    metric
        ``"euclidean"``, ``"maximum"`` or ``"manhattan"``, for a position with several coordinates.
    fixed
        Hold the parameters at ``value``.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, pn.CorSpher(form="~ Time | Mare")).estimates.index[-1]
    'correlation.range'
    """

    compact = True
    start_range = 1.65

    def decay(self, s: Expr) -> Expr:
        return ifelse(less(s, 1), 1 - s * (1.5 - 0.5 * s * s), 0)
