"""The steps from a file to a frame, in order."""

import re
import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.data.columns import ALIASES, ROLES, Columns, Table, find_with_aliases
from pynlmeode.data.files.cells import Notation, as_labels, as_numbers, as_text, find_decimal, is_text, without_missing
from pynlmeode.data.files.censoring import Lloq, censor, split_censored
from pynlmeode.data.files.clock import elapsed_hours, has_clock, in_hours
from pynlmeode.data.files.dates import DATE_ORDERS
from pynlmeode.data.files.header import SPACES, comment_marks, find_text_format
from pynlmeode.data.files.log import Log
from pynlmeode.data.files.rows import Rows
from pynlmeode.data.files.sources import open_source
from pynlmeode.errors import DataError, DataWarning

_NUMERIC_ROLES = ("TIME", "AMT", "RATE", "TINF", "EVID", "MDV", "II", "ADDL", "SS", "DV", "CENS", "LIMIT")
_LABEL_NAMES = ("ID", *ALIASES["ID"], "STUDYID", "SITEID", "SITE")


def read(
    path: str | PathLike[str],
    *,
    columns: Columns | None = None,
    missing: Iterable[Any] | Mapping[str, Any] | float = (),
    lloq: Lloq = None,
    names: Sequence[str] | None = None,
    sep: str | None = None,
    decimal: str | None = None,
    comment: str | None = None,
    skip: Collection[int] = (),
    date_order: str | None = None,
    sheet: str | int | None = None,
    encoding: str = "utf-8-sig",
) -> pd.DataFrame:
    """Read delimited text, a NONMEM data or table file, .xlsx, or a SAS, Stata or SPSS file into a plain DataFrame.

    Clock times and dates become hours since each subject's first row. Cells such as "<0.1" and "BLQ" become a column
    CENS, with the limit in the response. Whatever is ambiguous is a DataError that names the line. Lines left out
    give a DataWarning, and `check` lists them.

    Parameters
    ----------
    path
        The file.
    columns
        Role -> column, where the names are not NONMEM's: ``{"ID": "Animal", "DV": "cp"}``. None switches a role off.
        Columns are not renamed.
    missing
        Codes that mean missing besides ".", "NA" and an empty cell: ``[-99]``, or by column, ``{"WT": [-99, 0]}``.
    lloq
        The limit for rows marked BLQ: a number, a column, or a dict by DVID. The default is the column LLOQ.
    names
        Column names, for a file without a header or to replace its header.
    sep, decimal
        The separator (" " for runs of spaces) and the decimal mark, if they are not to be found from the file.
    comment
        The characters that start a line to leave out. The default is "#" and NONMEM's rule for "C". "@" is NONMEM's
        IGNORE=@: any letter, "@" or "#".
    skip
        Numbers of lines to leave out, counted from 1, such as a row of units.
    date_order
        "dmy", "mdy", "ymd" or "ydm", where the date column's name (DATE, DAT1, DAT2, DAT3) does not say.
    sheet
        A worksheet's name, or its position from 0.
    encoding
        The encoding of a text, SAS, Stata or SPSS file.

    Returns
    -------
    DataFrame
        A row for each record.

    Examples
    --------
    >>> data.to_csv("study.csv", index=False, na_rep=".")
    >>> pn.read("study.csv").shape
    (144, 7)
    """
    _check_options(sep, decimal, date_order, skip)
    path = Path(path).expanduser()
    columns = columns or {}
    try:
        source = open_source(path, encoding, sheet)
        log = Log(source.unit, notes=[source.note] if source.note else [])
        marks = comment_marks(comment)
        text_format = find_text_format(source.text, source.first, source.sep or sep, names, marks, skip)
        header = pd.DataFrame(columns=[name for name in dict.fromkeys(text_format.names) if name])
        roles = find_with_aliases(header, ROLES, columns)
        labels = [name for name in header if name == roles.get("ID") or name.upper() in _LABEL_NAMES]
        dates = [roles[role] for role in DATE_ORDERS if role in roles]
        as_written = labels + dates  # 007 and 1.10 are not numbers there
        notation = Notation(decimal or find_decimal(text_format, as_written, log.unit), stated=decimal is not None)
        data = Rows(source, text_format, as_written, notation.decimal, comment, skip).read(log)
        _apply_missing(data, missing, notation)
        for name in labels:
            data[name] = as_labels(data[name])
        table = Table(data, [roles["ID"]] if "ID" in roles else [], roles)
        _refuse_summary_row(table, log)
        side = split_censored(data, roles["DV"], notation) if "DV" in roles else np.zeros(len(data))
        _convert_text(table, as_written, notation, log)
        if "TIME" in roles:
            elapsed_hours(table, notation, columns, date_order, log)
        for name in dates:
            data[name] = as_labels(data[name])
        censor(table, side, lloq, log)
    except DataError as error:
        raise DataError(f"{path.name}: {error}") from None
    data.index = pd.RangeIndex(len(data))
    log.attach(data)
    for message in log.warnings():
        warnings.warn(f"{path.name}: {message}", DataWarning, stacklevel=2)
    return data


def _check_options(sep: str | None, decimal: str | None, date_order: str | None, skip: Collection[int]) -> None:
    if sep is not None and len(sep) != 1:
        raise DataError(f"sep must be one character ({SPACES!r} for runs of spaces), not {sep!r}.")
    if decimal not in (None, ".", ","):
        raise DataError(f"decimal must be '.' or ',', not {decimal!r}.")
    if date_order not in (None, *DATE_ORDERS.values()):
        raise DataError(f"date_order must be one of {list(DATE_ORDERS.values())}, not {date_order!r}.")
    if not isinstance(skip, Collection):
        raise DataError(f"skip must list line numbers, counted from 1, such as skip=[1, 2], not {skip!r}.")


def _apply_missing(data: pd.DataFrame, missing: Any, notation: Notation) -> None:
    """Trim the text columns, which become categorical for the steps that follow, and blank the missing codes."""
    by_column = missing if isinstance(missing, Mapping) else dict.fromkeys(data, missing)
    if unknown := [name for name in by_column if name not in data]:
        raise DataError(f"missing= names {unknown[0]!r}, which is not a column. The file has {data.columns.tolist()}.")
    for name in data.columns:
        codes = by_column.get(name, ())
        codes = [codes] if np.isscalar(codes) else list(codes)
        if codes or is_text(data[name]):
            data[name] = without_missing(data[name], codes, notation)


def _refuse_summary_row(table: Table, log: Log) -> None:
    """Stop at a spreadsheet's closing "Total" row, which would otherwise pass for a subject."""
    line = table.data.index[-1]
    label = table.data.iloc[-1, 0]
    if re.fullmatch(r"(grand )?(totals?|sum|mean|average):?", str(label), re.I) and table.data.iloc[-1].hasnans:
        raise DataError(f"The last {log.unit}, {line}, starts with {label!r}. Leave it out with skip=[{line}].")


def _convert_text(table: Table, done: Sequence[str], notation: Notation, log: Log) -> None:
    """Turn the text columns into numbers or plain text, but for a TIME of clock times, which needs the others."""
    role_of = {name: role for role, name in table.roles.items()}
    for name in table.data.columns:
        values = table.data[name]
        role = role_of.get(name)
        if name in done or not is_text(values) or (role == "TIME" and has_clock(values)):
            continue
        if role in ("II", "TINF") and has_clock(values):
            table.data[name] = in_hours(table, role, values, notation)
        elif role in ("CMT", "DVID", "BLQ") and any(notation.number(text) is None for text in values.cat.categories):
            table.data[name] = as_text(values)  # these may mix numbers and names
        else:
            table.data[name] = as_numbers(table, name, notation, role in _NUMERIC_ROLES, log)
