"""What every distribution provides, and the ranges of its arguments and its response."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import ONE, Expr, apply, constant
from pynlmeode.model.language.functions import ifelse, less


class Range(NamedTuple):
    """The values that a number may take. ``contains`` gives 1 or 0, and ``text`` follows "must be" in a message."""

    text: str
    contains: Callable[[Expr], Expr]
    low: float = -math.inf  # for a continuous response: no probability lies at or below this
    high: float = math.inf  # nor at or above this


REAL = Range("a number", lambda x: ONE)
POSITIVE = Range("positive", lambda x: less(0, x), low=0.0)
NONNEGATIVE = Range("zero or more", lambda x: apply("le", 0, x))
PROBABILITY = Range("from 0 to 1", lambda x: apply("le", 0, x) * apply("le", x, 1))
COUNT = Range("a whole number from 0", lambda x: apply("le", 0, x) * apply("eq", x, apply("floor", x)))


class Requirement(NamedTuple):
    """Something that must hold at every observation: "``name`` must be ``text``". ``value`` is shown if it does not."""

    name: str
    text: str
    value: Expr
    holds: Expr


Combination = list[tuple[Expr, Expr]]  # pairs (c, e) that stand for the sum of c (grad e)
Information = Sequence[tuple[Expr, Expr | Combination]]


@dataclass(frozen=True)
class Distribution:
    """A family of distributions. A subclass can be used in formulas, by its own name, as soon as it is defined.

    Each method takes the family's arguments, in the order of ``arguments``, after its own. Only ``log_density`` and
    ``mean`` are needed for a fit.
    """

    families: ClassVar[dict[str, type[Distribution]]] = {}  # every subclass, by name
    arguments: ClassVar[dict[str, Range]] = {}
    support: ClassVar[Range] = REAL
    discrete: ClassVar[bool] = False
    inverse_link: ClassVar[str | None] = None  # a function g such that the density at g(x) is log-concave in x
    omitted_constant: ClassVar[float] = 0.0  # the part of -2 log density that the objective leaves out

    def __init_subclass__(cls) -> None:
        taken = Distribution.families.get(cls.__name__)
        if taken is not None and taken.__module__.startswith("pynlmeode.") and taken.__module__ != cls.__module__:
            raise ModelError(f"{cls.__name__} is already a distribution of pynlmeode. Give yours another name.")
        Distribution.families[cls.__name__] = cls

    @property
    def name(self) -> str:
        """As a formula has it."""
        return type(self).__name__

    def refuse_argument_count(self, count: int) -> None:
        """Raise an error unless a formula may give this many arguments."""
        if count != len(self.arguments):
            raise ModelError(f"Write {self.name}({', '.join(self.arguments)}); the formula gives {count} arguments.")

    # Expressions, from which code is generated

    def log_density(self, y: Expr, /, *arguments: Any) -> Expr:
        """log p(y), with every constant."""
        raise NotImplementedError

    def mean(self, *arguments: Any) -> Expr:
        """E(y), which is what a model predicts."""
        raise NotImplementedError

    def variance(self, *arguments: Any) -> Expr:
        """Var(y), by which Pearson residuals are scaled. NaN if it is not stated."""
        return constant(math.nan)

    def information(self, *arguments: Any) -> Information | None:
        """Fisher's information as a sum of squares: pairs (w, e) that stand for the sum of w (grad e) (grad e)'.

        Each e is any function of the arguments, or a ``Combination`` of several. For the normal it enters the objective
        of FOCE, and otherwise it only guides the search, so it may be approximate. With None, the square of each
        observation's score stands in.
        """
        return None

    def log_tail(self, y: Expr, side: Expr, /, *arguments: Any) -> Expr:
        """log P(Y <= y) where ``side`` is 1, and log P(Y > y) where it is -1, for a y within the support."""
        self.refuse_censoring()

    def refuse_censoring(self) -> NoReturn:
        """Raise the error for a limit that this distribution cannot take."""
        raise ModelError(
            f"A {self.name} response cannot be censored, since that distribution defines no log_tail. Remove CENS, "
            "LIMIT and lloq for that endpoint."
        )

    def log_tail_anywhere(self, y: Expr, side: Expr, /, *arguments: Any) -> Expr:
        """``log_tail`` for any y. Outside the support, a tail holds all of the probability or none."""
        result = self.log_tail(y, side, *arguments)
        is_lower_tail = less(0, side)
        if self.support.low > -math.inf:
            result = ifelse(less(self.support.low, y), result, ifelse(is_lower_tail, -math.inf, 0))
        if self.support.high < math.inf:
            result = ifelse(less(y, self.support.high), result, ifelse(is_lower_tail, 0, -math.inf))
        return result

    def requirements(self, *arguments: Any) -> list[Requirement]:
        """What the arguments must satisfy. Where they do not, the likelihood is not a number."""
        ranges = zip(self.arguments.items(), arguments, strict=True)
        return [Requirement(name, allowed.text, value, allowed.contains(value)) for (name, allowed), value in ranges]

    def tail_requirements(self, *arguments: Any) -> list[Requirement]:
        """What the arguments must also satisfy for ``log_tail``."""
        return []

    def response_requirements(self, y: Expr, /, *arguments: Any) -> list[Requirement]:
        """What the response must satisfy."""
        return [Requirement("the response", self.support.text, y, self.support.contains(y))]

    # Numbers, for simulation and residuals

    @property
    def has_cdf(self) -> bool:
        """Whether ``cdf_range`` can be used: the family defines it, or ``in_scipy``."""
        return self._is_in_scipy or type(self).cdf_range is not Distribution.cdf_range

    @property
    def _is_in_scipy(self) -> bool:
        return type(self).in_scipy is not Distribution.in_scipy

    def refuse_simulation(self) -> None:
        """Raise an error if not even the response's mean can be simulated."""

    def in_scipy(self, *arguments: Any) -> Any:
        """The same distribution from ``scipy.stats``, for these arrays of arguments."""
        raise ModelError(f"A {self.name} response cannot be simulated, and has no quantile residuals.")

    def draw(self, rng: np.random.Generator, /, *arguments: NDArray) -> NDArray:
        """One random value for each element of the arguments."""
        shape = np.broadcast_shapes(*map(np.shape, arguments))
        return np.asarray(self.in_scipy(*arguments).rvs(shape, random_state=rng), float)

    def cdf_range(self, y: NDArray, /, *arguments: NDArray) -> tuple[NDArray, NDArray]:
        """P(Y < y) and P(Y <= y). They differ only for a discrete response."""
        distribution = self.in_scipy(*arguments)
        at_or_below = distribution.cdf(y)
        return (distribution.cdf(y - 1) if self.discrete else at_or_below), at_or_below

    def tail_range(self, y: NDArray, /, *arguments: NDArray) -> tuple[NDArray, NDArray]:
        """P(Y >= y) and P(Y > y): 1 - ``cdf_range``, which from SciPy keeps its digits where that is near 1."""
        if not self._is_in_scipy:
            below, at_or_below = self.cdf_range(y, *arguments)
            return 1 - below, 1 - at_or_below
        distribution = self.in_scipy(*arguments)
        above = distribution.sf(y)
        return (distribution.sf(y - 1) if self.discrete else above), above
