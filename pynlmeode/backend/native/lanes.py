"""A SIMD vector for kernels: one number for each of eight subjects.

Arithmetic, comparisons, ``abs`` and ``math.sqrt`` act lane by lane, and operators take plain numbers on either side.
The functions here are only names for kernels to call. ``numba_lanes`` says what each compiles to.
"""

from __future__ import annotations

from typing import Any

LANES = 8  # doubles in the widest vector register; a CPU with narrower ones uses several
IDLE = -1  # in place of a subject, run or row, for a lane that has none

# For annotations: these values exist only in compiled code.
Lanes = Any
Mask = Any


def spread(number: float) -> Lanes:
    """The number in every lane."""


def where(mask: Mask, a: Lanes, b: Lanes) -> Lanes:
    """``a`` in the lanes of the mask, ``b`` in the rest."""


def some(mask: Mask) -> Any:
    """Whether any lane is set."""


def larger(a: Lanes, b: Lanes) -> Lanes:
    """The greater of the two, or ``b`` if either is NaN."""


def smaller(a: Lanes, b: Lanes) -> Lanes:
    """The lesser of the two, or ``b`` if either is NaN."""


def floor(a: Lanes) -> Lanes:
    """The whole number at or below."""
