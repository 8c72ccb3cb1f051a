"""The symbols that a program has, beside data items, compartments' amounts and the time, until it becomes a model."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.language.expression import Expr, leaves, symbol


class Element(NamedTuple):
    """An element of THETA, ETA, EPS, OMEGA or SIGMA, counted from 0; or a reserved variable that NONMEM sets."""

    array: str
    place: tuple[int, ...] = ()

    def __str__(self) -> str:
        return f"{self.array}({','.join(str(k + 1) for k in self.place)})" if self.place else self.array


class Refusal(NamedTuple):
    """A value that cannot be had. That is an error only if the likelihood or a table needs it."""

    message: str
    line: int


class Typical(NamedTuple):
    """The value that a variable was given with every ETA at 0, under a test of COMACT, and has kept."""

    name: str


def element(array: str, *place: int) -> Expr:
    """The symbol for an ``Element``."""
    return symbol(Element(array, place))


MIXNUM = element("MIXNUM")
IREP = element("IREP")


def elements(roots: Iterable[Expr], *arrays: str) -> list[Expr]:
    """The elements of these arrays that the expressions have, in order of their places."""
    found = [leaf for leaf in leaves(roots) if isinstance(leaf.value, Element) and leaf.value.array in arrays]
    return sorted(found, key=lambda leaf: leaf.value)


def refused(message: str, line: int) -> Expr:
    """The symbol for a ``Refusal``."""
    return symbol(Refusal(message, line))


def raise_refusals(roots: Iterable[Expr]) -> None:
    """Raise the error of the first line that these expressions need and cannot have."""
    if found := [leaf.value for leaf in leaves(roots) if isinstance(leaf.value, Refusal)]:
        raise StreamError(*min(found, key=lambda refusal: refusal.line))
