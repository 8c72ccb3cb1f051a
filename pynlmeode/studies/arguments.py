"""Checks of the arguments that studies share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pynlmeode.errors import DataError, ModelError
from pynlmeode.problem.parameters import Parameters


def whole_number(value: Any, what: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < least:
        raise ModelError(f"{what} must be a whole number from {least}, not {value!r}.")
    return int(value)


def column_names(given: str | Sequence[str] | None) -> list[str]:
    return [] if given is None else [given] if isinstance(given, str) else list(dict.fromkeys(given))


def generator(seed: Any) -> np.random.Generator:
    try:
        return np.random.default_rng(seed)
    except (TypeError, ValueError):
        raise ModelError(f"seed must be a whole number from 0, a NumPy generator or None; not {seed!r}.") from None


def refuse_recoding(first: Parameters, second: Parameters, where: str) -> None:
    """If the two code a term differently, its coefficients mean other things in each."""
    terms: list[dict[tuple[str, str, str], set[Any]]] = [{}, {}]
    for found, side in zip(terms, (first, second), strict=True):
        effects = [(e.parameter, "random", e.column) for block in side.blocks for e in block.effects]
        for owner, part, column in [*((c.owner, "fixed", c.column) for c in side.fixed), *effects]:
            found.setdefault((owner, part, column.term), set()).add(column.expr)
    for key, columns in terms[0].items():
        if terms[1].get(key, columns) != columns:
            raise DataError(
                f"The covariates of {key[0]} are coded differently {where}: scale(), center() and poly() depend on "
                "the rows, and a factor needs the same levels in the same order. Write the constants out, as in "
                "I(WT - 70), and a level as I(SEX == 'F')."
            )
