"""A data frame as plain data and back, with exact numbers and its dtypes; pandas' own JSON rounds and guesses."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd


def _cell(value: Any) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | int | float):
        return value
    return None if value is None or value is pd.NA or value is pd.NaT else str(value)


def _to_plain(values: pd.Series | pd.Index) -> dict[str, Any]:
    if isinstance(values.dtype, pd.CategoricalDtype):
        array = values.array
        return {"levels": _to_plain(array.categories), "ordered": bool(array.ordered), "codes": array.codes.tolist()}
    numbers = isinstance(values.dtype, np.dtype) and values.dtype.kind in "biuf"
    kept = isinstance(values.dtype, pd.StringDtype) or values.dtype.kind in "biufmM"
    cells = values.tolist()
    return {"dtype": str(values.dtype) if kept else "object", "cells": cells if numbers else list(map(_cell, cells))}


def _from_plain(plain: dict[str, Any]) -> pd.Series:
    if "levels" in plain:
        return pd.Series(
            pd.Categorical.from_codes(plain["codes"], pd.Index(_from_plain(plain["levels"])), plain["ordered"])
        )
    return pd.Series(plain["cells"], dtype=plain["dtype"])


def frame_to_plain(frame: pd.DataFrame) -> dict[str, Any]:
    index = [[_cell(name), _to_plain(frame.index.get_level_values(k))] for k, name in enumerate(frame.index.names)]
    return {"index": index, "columns": [[_cell(name), _to_plain(column)] for name, column in frame.items()]}


def frame_from_plain(plain: dict[str, Any]) -> pd.DataFrame:
    levels = [pd.Index(_from_plain(values), name=name) for name, values in plain["index"]]
    frame = pd.DataFrame({name: _from_plain(values) for name, values in plain["columns"]})
    return frame.set_axis(levels[0] if len(levels) == 1 else pd.MultiIndex.from_arrays(levels))
