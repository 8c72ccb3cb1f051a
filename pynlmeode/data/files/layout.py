"""Splitting text into cells, and finding its separator and header."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import chain, islice
from statistics import mode
from typing import NamedTuple

from pynlmeode.data.columns import ROLES
from pynlmeode.errors import DataError

SPACES = " "  # as a separator: any run of spaces and tabs
TABLE = "TABLE NO."
_HEAD_LINES = 1000
_VALUE = re.compile(r"\.|[-+]?[.,]?\d[\d.,:/-]*([ED][-+]?\d+)?", re.IGNORECASE)


class Record(NamedTuple):
    """One line of the file, or several if a quoted cell spans them."""

    line: int
    cells: list[str]
    comment: bool


class Layout(NamedTuple):
    """How a file is arranged."""

    sep: str
    names: list[str]
    start: int  # the first line below the header
    head: list[Record]  # the file's first records, from its very top
    renamed: bool  # the names are the user's, not the header's


def split(text: str, first: int, sep: str, comment: str) -> Iterator[Record]:
    """Yield the records of `text`, whose first line has the number `first`."""
    lines = enumerate(text.split("\n"), first)
    marks = tuple(comment)
    for number, line in lines:
        commented = line.lstrip(' "').startswith(marks)
        if '"' not in line:
            cells = line.split(None if sep == SPACES else sep)
        elif commented:
            cells = line.replace('"', "").split(None if sep == SPACES else sep)
        else:
            cells = _quoted_cells(number, line, (rest for _, rest in lines), sep)
        yield Record(number, [cell.strip() for cell in cells], commented)


def _quoted_cells(number: int, line: str, following: Iterable[str], sep: str) -> list[str]:
    line = " ".join(line.split()) if sep == SPACES else re.sub(rf'" +(?={re.escape(sep)}|$)', '"', line)
    lines = (text + "\n" for text in chain([line], following))
    try:
        return next(csv.reader(lines, delimiter=sep, skipinitialspace=True, strict=True))
    except csv.Error:
        raise DataError(f"A quoted cell on line {number} is not closed properly. Mend its quotation marks.") from None


def find_layout(
    text: str, first: int, sep: str | None, names: Sequence[str] | None, comment: str, skip: Collection[int]
) -> Layout:
    """Find the separator and the header, unless given, from the file's first lines."""
    if not text or text.isspace():
        raise DataError("The file is empty.")
    sep = sep or _separator(text, comment)
    head = list(islice(split(_top(text), first, sep, comment), _HEAD_LINES))
    filled = [record for record in head if any(record.cells) and record.line not in skip]
    header = _header(filled, sep)
    if names is not None:
        return Layout(sep, list(names), header.line + 1 if header else first, head, renamed=True)
    if header is None:
        raise DataError(
            "No header was found above the data. Name the columns with names=['ID', 'TIME', ...]; "
            "if there is a header, give the separator with sep=, or the lines above it with skip=."
        )
    return Layout(sep, header.cells, header.line + 1, head, renamed=False)


def _top(text: str) -> str:
    """Return enough whole lines to judge the layout by, ending outside a quoted cell."""
    end = text.find("\n", 200_000)
    while end > 0 and text.count('"', 0, end) % 2 and end < 400_000:
        end = text.find("\n", end + 1)
    return text if end < 0 else text[:end]


def _separator(text: str, comment: str) -> str:
    """Return the separator that splits the most lines into the same number of cells."""
    unquoted = re.sub(r'"[^"\n]*"', "x", _top(text)).split("\n")[:200]
    lines = [line for line in unquoted if line.strip() and not line.lstrip().startswith((*comment, TABLE))]
    agreeing = {}
    for sep in ("\t", ";", "|", ",", SPACES):  # a tie goes to the first, which allows for decimal commas
        # Spaces beside another separator are only padding.
        split_lines = [line for line in lines if sep != SPACES or not re.search(r"[,;|]\s|\s[,;|]", line)]
        widths = Counter(len(line.split(None if sep == SPACES else sep)) for line in split_lines)
        agreeing[sep] = max((count for width, count in widths.items() if width > 1), default=0)
    best = max(agreeing, key=agreeing.__getitem__)
    return best if agreeing[best] else ","


def _header(records: list[Record], sep: str) -> Record | None:
    """Return the line of names: of the lines above the data, the one that looks most like it."""
    rows = [record.cells for record in records if not record.comment and not is_table_title(record)]
    if not rows:
        return None
    # Counted from the bottom, so that in a short file a title cannot outvote the data.
    width = mode(len(cells) for cells in reversed(rows))
    used = mode(sum(map(bool, cells)) for cells in reversed(rows))
    candidates = []
    for record in records:
        cells = _uncommented(record.cells, sep) if record.comment else record.cells
        values = sum(bool(_VALUE.fullmatch(cell)) for cell in cells)
        if not record.comment and len(cells) == width and values > used / 2:
            break
        named = sum(map(bool, cells))
        fits = width in (len(cells), named)
        if values or named <= used / 2 or is_table_title(record) or (record.comment and not fits):
            continue
        candidates.append(((names_roles(cells), fits, not record.comment, named), record._replace(cells=cells)))
    return max(candidates, key=lambda candidate: candidate[0])[1] if candidates else None


def names_roles(cells: Iterable[object]) -> bool:
    """Say whether a row has at least two of NONMEM's column names, and so is surely a header."""
    return sum(str(cell).strip().upper() in ROLES for cell in cells) > 1


def _uncommented(cells: list[str], sep: str) -> list[str]:
    """Return the names in a header written as a comment, "#ID,TIME" or "# ID TIME"."""
    if name := cells[0].lstrip("#@ "):
        return [name, *cells[1:]]
    return cells[1:] if sep == SPACES else cells


def is_table_title(record: Record) -> bool:
    """Say whether this is the line that NONMEM writes above a table."""
    return record.cells[0].startswith(TABLE) or record.cells[:2] == TABLE.split()
