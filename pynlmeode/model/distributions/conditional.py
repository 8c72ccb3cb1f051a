"""One of several jointly normal observations, given the residuals of those before it."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pynlmeode.errors import ModelError
from pynlmeode.model.distributions.base import POSITIVE, Information, Requirement
from pynlmeode.model.distributions.continuous import Normal
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply

MOST_EARLIER = 3  # observations; the generated code grows as the sixth power of their number


def _residual_places(n_earlier: int) -> list[int]:
    """Where each earlier observation's arguments begin, and then the number of all the arguments."""
    return [2 + k * (k + 5) // 2 for k in range(n_earlier + 1)]


def _total(terms: Iterable[Expr]) -> Expr:
    return sum(terms, ZERO)


class _Regression(NamedTuple):
    """Of the observation on the earlier residuals, whose covariance is U diag(D) U' for a unit lower triangular U."""

    residuals: list[Expr]
    coefficients: list[Expr]  # b
    variance: Expr  # what is left
    lower: list[list[Expr]]  # U, by rows
    pivots: list[Expr]  # D


def _regression(arguments: tuple[Expr, ...]) -> _Regression:
    """The factors of the whole covariance matrix, in which the observation itself comes last."""
    places = [place for place in _residual_places(MOST_EARLIER) if place < len(arguments)]
    n = len(places)
    covariance = [list(arguments[place + 2 : place + 3 + k]) for k, place in enumerate(places)]
    covariance.append([*(arguments[place + 1] for place in places), arguments[1]])

    lower: list[list[Expr]] = []
    pivots: list[Expr] = []
    for i, entries in enumerate(covariance):
        row: list[Expr] = []
        for j in range(i):
            row.append((entries[j] - _total(row[k] * lower[j][k] * pivots[k] for k in range(j))) / pivots[j])
        pivots.append(entries[i] - _total(row[k] * row[k] * pivots[k] for k in range(i)))
        lower.append([*row, ONE])

    coefficients = lower[n][:n]
    for j in reversed(range(n)):
        coefficients[j] -= _total(lower[k][j] * coefficients[k] for k in range(j + 1, n))
    return _Regression([arguments[place] for place in places], coefficients, pivots[n], lower[:n], pivots[:n])


class ConditionalNormal(Normal):
    """``ConditionalNormal(f, v, r1, c1, v11, r2, c2, v21, v22, ...)``, as a control stream's L2 groups need it.

    f and v are the observation's own mean and variance. Each earlier observation adds its residual, its covariance with
    this one, and its row of the earlier ones' covariance matrix V, up to the diagonal. With b = inv(V) c, the
    observation is normal with the mean f + b'r and the variance v - b'c.

    ``Normal`` with those two gives the same likelihood. But FO and FOCE also need to know which parts are means, and
    the information that the observations are expected to give. With this, theirs are those of the joint distribution.
    """

    def refuse_argument_count(self, count: int) -> None:
        if count not in (counts := _residual_places(MOST_EARLIER)[1:]):
            raise ModelError(
                f"Write {self.name}(f, v, r1, c1, v11, r2, c2, v21, v22, ...), with {counts[0]}, {counts[1]} or "
                f"{counts[2]} arguments; the formula gives {count}."
            )

    @staticmethod
    def is_location(place: int) -> bool:
        """Whether this argument is the mean or a residual, and so no variance or covariance."""
        return place == 0 or place in _residual_places(MOST_EARLIER)

    def as_normal(self, *arguments: Expr) -> tuple[Expr, Expr]:
        """The arguments of the ``Normal`` that has the same density."""
        return self.mean(*arguments), apply("sqrt", self.variance(*arguments))

    def mean(self, *arguments: Expr) -> Expr:
        residuals, coefficients, *_ = _regression(arguments)
        return arguments[0] + _total(b * r for b, r in zip(coefficients, residuals, strict=True))

    def variance(self, *arguments: Expr) -> Expr:
        return _regression(arguments).variance

    def log_density(self, y: Expr, *arguments: Expr) -> Expr:
        return super().log_density(y, *self.as_normal(*arguments))

    def log_tail(self, y: Expr, side: Expr, *arguments: Expr) -> Expr:
        return super().log_tail(y, side, *self.as_normal(*arguments))

    def requirements(self, *arguments: Expr) -> list[Requirement]:
        variance = self.variance(*arguments)
        return [Requirement("the conditional variance", POSITIVE.text, variance, POSITIVE.contains(variance))]

    def information(self, *arguments: Expr) -> Information:
        """The mean's gradient is (grad f + b' grad r) + r' grad b, where r has the mean 0 and the covariance V."""
        residuals, coefficients, variance, lower, pivots = _regression(arguments)
        precision = 1 / variance
        of_means = (precision, [(ONE, arguments[0]), *zip(coefficients, residuals, strict=True)])
        of_coefficients = [
            (precision * pivot, [(lower[k][j], coefficients[k]) for k in range(j, len(pivots))])
            for j, pivot in enumerate(pivots)
        ]
        return [of_means, *of_coefficients, (0.5 * precision * precision, variance)]
