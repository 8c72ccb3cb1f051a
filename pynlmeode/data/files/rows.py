"""From text to a frame of the lines that are data, indexed by line number."""

import csv
import io
import re
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from pynlmeode.data.columns import MISSING, listing, to_number
from pynlmeode.data.files.layout import SPACES, Layout, Record, is_table_title, split
from pynlmeode.data.files.log import EMPTY, HEADING, SKIPPED, Log
from pynlmeode.data.files.sources import Source
from pynlmeode.errors import DataError


def read_rows(
    source: Source,
    layout: Layout,
    *,
    labels: Collection[str],
    decimal: str,
    comment: str | None,
    skip: Collection[int],
    log: Log,
) -> pd.DataFrame:
    """Return the data rows. Columns of plain numbers are numeric, except `labels`; the rest are text."""
    marks = comment_marks(comment)
    for record in layout.head:
        if record.line < layout.start and (reason := _reason_above(record, layout, skip)):
            log.leave_out(record.line, reason)
    *above, body = source.text.rstrip("\n").split("\n", layout.start - source.first)
    if len(above) < layout.start - source.first:
        raise DataError("The file has a header but no data rows.")
    as_text = [k for k, name in enumerate(layout.names) if name in labels]

    data = (
        None if any(line >= layout.start for line in skip) else _parse_if_clean(body, layout, marks, as_text, decimal)
    )
    if data is None:
        records = _data_records(split(body, layout.start, layout.sep, marks), layout, skip, log)
        if comment is None:
            records = _without_c_rows(records, layout.names, log)
        if not records:
            raise DataError(" ".join(["The file has no data rows.", *log.warnings()]))
        text = io.StringIO()
        csv.writer(text, delimiter="\t").writerows(_fitted(record, layout, log.unit) for record in records)
        data = _parse(text.getvalue(), "\t", as_text, decimal)
        data.index = pd.Index([record.line for record in records])
    data.index.name = log.unit
    return _named(data, layout.names)


def comment_marks(comment: str | None) -> str:
    """Return the characters that start a comment line."""
    return "#" if comment is None else comment


def _parse(text: str, sep: str, as_text: list[int], decimal: str) -> pd.DataFrame:
    return pd.read_csv(
        io.BytesIO(text.encode()),
        sep=r"\s+" if sep == SPACES else sep,
        header=None,
        dtype=dict.fromkeys(as_text, object),
        decimal=decimal,
        na_values=MISSING,
        keep_default_na=False,
        skipinitialspace=True,
        low_memory=False,
    )


def _parse_if_clean(body: str, layout: Layout, marks: str, as_text: list[int], decimal: str) -> pd.DataFrame | None:
    """Parse in one go, if every line is a data row of the right width; most large files are."""
    starts = "|".join(re.escape(start) for start in (*marks, "C", "c", "TABLE", layout.names[0] or "\n"))
    suspect = re.compile(rf'\n(?![\d.])(?:[ "]*(?:{starts})|[ \t"{re.escape(layout.sep)}]*$)', re.MULTILINE)
    if suspect.match("\n" + body[:10_000]) or suspect.search(body):
        return None
    try:
        data = _parse(body, layout.sep, as_text, decimal)
    except pd.errors.ParserError:
        return None
    lines, width = body.count("\n") + 1, len(layout.names)
    if data.shape != (lines, width):
        return None
    # pandas pads a short line with missing values.
    if data[width - 1].hasnans and (layout.sep == SPACES or body.count(layout.sep) != lines * (width - 1)):
        return None
    return data.set_axis(pd.RangeIndex(layout.start, layout.start + lines))


def _reason_above(record: Record, layout: Layout, skip: Collection[int]) -> str | None:
    if record.line == layout.start - 1:
        return HEADING if layout.renamed else None  # the header itself
    return _reason(record, layout, skip) or "title"


def _reason(record: Record, layout: Layout, skip: Collection[int]) -> str | None:
    """Say why a line is not data, if it is not."""
    if record.line in skip:
        return SKIPPED
    if not any(record.cells):
        return EMPTY
    if record.comment:
        return "comment"
    return HEADING if record.cells == layout.names or is_table_title(record) else None


def _data_records(records: Iterable[Record], layout: Layout, skip: Collection[int], log: Log) -> list[Record]:
    kept, below_title = [], False
    for record in records:
        if reason := _reason(record, layout, skip):
            log.leave_out(record.line, reason)
        elif below_title and to_number(record.cells[0]) is None:
            raise DataError(
                f"A table with other columns ({listing(record.cells)}) starts on {log.unit} {record.line}. "
                "Write each table to its own file."
            )
        else:
            kept.append(record)
        below_title = reason == HEADING and is_table_title(record)
    return kept


def _without_c_rows(records: list[Record], names: list[str], log: Log) -> list[Record]:
    """Apply NONMEM's IGNORE=C, unless the first column holds labels, of which C may be one."""
    flagged = [record for record in records if record.cells[0].startswith(("C", "c"))]
    if not flagged:
        return records
    kept = [record for record in records if not record.cells[0].startswith(("C", "c"))]
    if names[0].upper() != "C":
        if not kept or any(to_number(cell) is None for cell in {record.cells[0] for record in kept}):
            return records
        for record in flagged:
            if len(record.cells[0]) > 1 and len(record.cells) == len(names) and any(record.cells[1:]):
                raise DataError(
                    f"{record.cells[0]!r} on {log.unit} {record.line} may be a label, or a row excluded with C. "
                    "Pass comment='#C' to leave such rows out, or comment='#' to keep them."
                )
    for record in flagged:
        log.leave_out(record.line, "marked C")
    return kept


def _fitted(record: Record, layout: Layout, unit: str) -> list[str]:
    """Return one cell for each name. Only empty cells under no name may be added or removed."""
    cells, width = record.cells, len(layout.names)
    if len(cells) == width:
        return cells
    if any(cells[width:]) or any(layout.names[len(cells) :]):
        raise DataError(
            f"There are {width} columns, but {unit} {record.line} has {len(cells)} cells ({listing(cells)}). "
            f"Write '.' for a missing value and quote text that holds the separator ({layout.sep!r}); "
            f"if the {unit} is not data, pass skip=[{record.line}]."
        )
    return cells[:width] + [""] * (width - len(cells))


def _named(data: pd.DataFrame, names: list[str]) -> pd.DataFrame:
    """Name the columns, dropping empty unnamed ones and exact repeats (a NONMEM table often has DV twice)."""
    position: dict[str, int] = {}
    for k, name in enumerate(names):
        if name in position:
            if not data[k].equals(data[position[name]]):
                raise DataError(f"Two different columns are called {name!r}. Rename one, or pass names=[...].")
        elif name or np.any(data[k].notna()):
            position[name or f"Unnamed: {k}"] = k
    if len(position) < len(names):
        data = data[list(position.values())].copy()
    data.columns = pd.Index(position)
    return data
