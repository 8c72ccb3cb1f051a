"""Data frames, to R and back. Names and labels stay text, and factors keep their order."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.errors import DataError
from pynlmeode.interface.nlme.grouped import FORMULA
from pynlmeode.model.language.expression import label
from r_compat import session

_R_INTEGERS = 2**31  # R's integers are smaller than this
_EXACT_DOUBLES = 2**53  # whole numbers up to this are exact as doubles
_FACTOR = 'function(codes, levels, ordered) structure(codes, levels = levels, class = c("ordered"[ordered], "factor"))'
_FRAME = """function(columns, names, rows, n)
  structure(columns, names = names, row.names = if (length(rows)) rows else .set_row_names(n), class = "data.frame")"""
_COLUMNS = """function(frame) list(
  names = enc2utf8(names(frame)),
  formula = if (inherits(frame, "groupedData")) enc2utf8(deparse1(attr(frame, "formula"), backtick = TRUE)),
  rows = if (is.character(attr(frame, "row.names"))) enc2utf8(row.names(frame)),
  columns = lapply(unname(as.list(frame)), function(x) list(
    kind = if (is.factor(x) || is.object(x) || is.list(x) || NCOL(x) > 1) setdiff(class(x), "AsIs") else character(),
    type = if (NCOL(x) > 1) "matrix" else typeof(x), missing = is.na(x),
    levels = if (is.factor(x)) enc2utf8(levels(x)), zone = attr(x, "tzone"),
    values = if (is.character(x)) enc2utf8(replace(x, is.na(x), "")) else if (is.atomic(x)) as.double(x)))
)"""


def _texts(values: Any) -> Any:
    """An R character vector."""
    r = session.interface()
    texts = [None if pd.isna(value) else label(value) for value in values]
    if any("\0" in text for text in texts if text):
        raise DataError("R cannot hold text with a NUL character. Remove it.")
    return r.StrSexpVector([r.NA_Character if text is None else text for text in texts])


def _numbers(values: Any) -> Any:
    """An R double vector, with NA where a value is missing."""
    doubles = session.interface().FloatSexpVector(pd.Series(values).to_numpy(float, na_value=np.nan).tolist())
    return session.call("function(x) replace(x, is.na(x), NA)", doubles)


def _column(column: pd.Series) -> Any:
    """The R vector of the nearest type."""
    types = pd.api.types
    dtype = column.dtype
    if isinstance(dtype, pd.CategoricalDtype):
        codes = session.call("as.integer", _numbers((column.cat.codes.astype(float) + 1).where(column.notna())))
        return session.call(_FACTOR, codes, _texts(dtype.categories), bool(dtype.ordered))
    if types.is_datetime64_any_dtype(dtype):
        seconds = (pd.to_datetime(column, utc=True) - pd.Timestamp(0, tz="UTC")).dt.total_seconds()
        return session.call(".POSIXct", _numbers(seconds), str(column.dt.tz or "UTC"))
    if types.is_timedelta64_dtype(dtype):
        return session.call(".difftime", _numbers(column.dt.total_seconds()), "secs")
    kind = types.infer_dtype(column)
    if kind == "boolean":
        return session.call("as.logical", _numbers(column))
    if kind == "integer" and (column.dropna().abs() < _R_INTEGERS).all():
        return session.call("as.integer", _numbers(column))
    if kind == "integer" and (column.dropna().abs() > _EXACT_DOUBLES).any():  # identifiers that a double would round
        return _texts(column)
    return _numbers(column) if kind in ("integer", "floating", "mixed-integer-float") else _texts(column)


def data_frame(frame: pd.DataFrame, rows: Any = ()) -> Any:
    """The columns as a low-level R object."""
    with session.LOCK:
        columns = session.interface().ListSexpVector([_column(column) for _, column in frame.items()])
        return session.call(_FRAME, columns, _texts(map(str, frame.columns)), _texts(rows), len(frame))


def to_r(table: pd.DataFrame | pd.Series) -> Any:
    """Data or a table of results as an R ``data.frame``, for rpy2.

    Categoricals become factors with the same order. A named index becomes columns, and any other the row names.

    Parameters
    ----------
    table
        A DataFrame.

    Returns
    -------
    rpy2 DataFrame
        To give to R's functions.

    Examples
    --------
    >>> r_compat.to_r(ovary).nrow
    308
    """
    if not isinstance(table, pd.DataFrame | pd.Series):
        raise DataError(f"to_r takes a DataFrame or a Series, such as fit.estimates; not {type(table).__name__}.")
    frame = table.to_frame(table.name or "value") if isinstance(table, pd.Series) else table
    if any(frame.index.names) or frame.index.nlevels > 1 or not frame.index.is_unique:
        frame = frame.reset_index(allow_duplicates=True)
    with session.LOCK:
        converted = data_frame(frame, () if frame.index.equals(pd.RangeIndex(len(frame))) else frame.index)
        from rpy2.robjects import DataFrame

        return DataFrame(converted)


def _series(name: str, column: dict[str, Any]) -> pd.Series:
    """A column as ``_COLUMNS`` describes it: ``kind`` is its R classes, and ``type`` how R stores it."""
    kind = column["kind"]
    (storage,) = column["type"]
    if storage not in ("double", "integer", "logical", "character"):
        raise DataError(f"Column {name!r} is an R {storage}, not a vector. Split it into columns, or drop it.")
    values = pd.Series(column["values"], dtype=None if storage == "character" else float)
    missing = np.array(column["missing"], bool)
    values = values.mask(missing)
    if "factor" in kind:
        codes = values.fillna(0).astype(int) - 1
        return pd.Series(pd.Categorical.from_codes(codes, column["levels"], ordered="ordered" in kind))
    if "POSIXct" in kind:
        zone = column["zone"][0] if column["zone"] else ""
        return pd.to_datetime(values, unit="s", utc=True).dt.tz_convert(zone or "UTC")
    if "Date" in kind:
        return pd.to_datetime(values, unit="D")
    if storage == "integer":
        return values.astype("Int64" if missing.any() else "int64")
    if storage == "logical":
        return values.astype("boolean" if missing.any() else "bool")
    return values


def from_r(source: Any) -> pd.DataFrame:
    """An R ``data.frame`` or ``groupedData``, from rpy2 or an ``.rds`` file, with each factor's levels in R's order.

    The formula of a ``groupedData`` goes into ``attrs["formula"]``, where R's calls here look for default groups.

    Parameters
    ----------
    source
        The R object, or its file.

    Returns
    -------
    DataFrame
        With Categoricals for the factors.

    Examples
    --------
    >>> r_compat.from_r(r_compat.to_r(ovary)).shape
    (308, 3)
    """
    with session.LOCK:
        frame = session.load(source)
        if not session.call("is.data.frame", frame)[0]:
            raise DataError(f"from_r takes a data frame, not an R {session.call('class', frame)[0]}.")
        described = session.plain(session.call(_COLUMNS, frame))
    columns = [_series(name, column) for name, column in zip(described["names"], described["columns"], strict=True)]
    result = pd.DataFrame(dict(enumerate(columns))).set_axis(described["names"], axis=1)
    if described["formula"]:
        result.attrs[FORMULA] = described["formula"][0]
    numbered = not described["rows"] or all(row.isdecimal() for row in described["rows"])
    return result if numbered else result.set_axis(described["rows"])
