"""A data frame as plain data and back, with exact numbers and its dtypes; pandas' own JSON rounds and guesses."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

_NUMBER_KINDS = "biuf"  # numpy's codes for booleans, integers and floats
_TIME_KINDS = "mM"  # and for durations and dates


def _cell(value: Any) -> Any:
    """A value that JSON can hold: text, a number, or None for missing. Anything else becomes its text."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str | int | float):
        return value
    if value is None or value is pd.NA or value is pd.NaT:
        return None
    return str(value)


def _to_plain(values: pd.Series | pd.Index) -> dict[str, Any]:
    """A column as its dtype and cells; or, if it is categorical, as its levels and codes."""
    dtype = values.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        array = values.array
        return {"levels": _to_plain(array.categories), "ordered": bool(array.ordered), "codes": array.codes.tolist()}
    cells = values.tolist()
    is_plain_numbers = isinstance(dtype, np.dtype) and dtype.kind in _NUMBER_KINDS
    if not is_plain_numbers:
        cells = [value if type(value) is str else _cell(value) for value in cells]
    keeps_dtype = isinstance(dtype, pd.StringDtype) or dtype.kind in _NUMBER_KINDS + _TIME_KINDS
    return {"dtype": str(dtype) if keeps_dtype else "object", "cells": cells}


def _from_plain(plain: dict[str, Any]) -> pd.Series | NDArray:
    if "levels" in plain:
        levels = pd.Index(_from_plain(plain["levels"]))
        return pd.Series(pd.Categorical.from_codes(plain["codes"], levels, plain["ordered"]))
    if plain["dtype"] in ("float64", "int64"):  # the usual columns, for which a Series is only slower
        return np.array(plain["cells"], plain["dtype"])
    return pd.Series(plain["cells"], dtype=plain["dtype"])


def frame_to_plain(frame: pd.DataFrame) -> dict[str, Any]:
    """The frame as lists and dicts that JSON can hold: a [name, values] for each level of its index and each column."""
    index = [[_cell(name), _to_plain(frame.index.get_level_values(k))] for k, name in enumerate(frame.index.names)]
    columns = [[_cell(name), _to_plain(column)] for name, column in frame.items()]
    return {"index": index, "columns": columns}


def frame_from_plain(plain: dict[str, Any]) -> pd.DataFrame:
    """The frame that ``frame_to_plain`` was given."""
    levels = [pd.Index(_from_plain(values), name=name) for name, values in plain["index"]]
    index = levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels)
    frame = pd.DataFrame({name: _from_plain(values) for name, values in plain["columns"]})
    frame.index = index
    return frame
