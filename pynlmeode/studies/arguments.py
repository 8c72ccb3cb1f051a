"""Checks of the arguments that studies share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pynlmeode.errors import ModelError


def whole_number(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ModelError(f"{what} must be a whole number from {least}, not {value!r}.")
    return int(value)


def fraction(value: Any, what: str) -> float:
    if not (isinstance(value, float | np.floating) and 0 < value < 1):
        raise ModelError(f"{what} must lie between 0 and 1, not {value!r}.")
    return float(value)


def column_names(given: str | Sequence[str] | None) -> list[str]:
    return [] if given is None else [given] if isinstance(given, str) else list(dict.fromkeys(given))


def generator(seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ModelError(f"seed must be a whole number from 0, a NumPy generator or None; not {seed!r}.") from None
