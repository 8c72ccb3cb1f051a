"""``$INPUT`` and ``$DATA``: a data file read by NM-TRAN's rules, which are not those of ``pn.read``.

Items are known by their position. A null is zero. Any change of ID starts an individual.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError, DataWarning, warn
from pynlmeode.interface.nonmem import times
from pynlmeode.interface.nonmem.options import Option, known_options, unquoted, written_options
from pynlmeode.interface.nonmem.records import Record, Stream, StreamError

MOST_ITEMS = 1_000  # in $INPUT
LARGEST_FILE = 2**30  # bytes
MOST_CONDITIONS = 1_000  # of IGNORE or ACCEPT
MOST_CELLS = 100_000_000  # records times items
_EVENT_ITEMS = ("ID", "L1", "L2", "DV", "MDV", "TIME", "EVID", "AMT", "RATE", "SS", "II", "ADDL", "CMT", "PCMT")
_REFUSED_ITEMS = ("CALL", "CONT", "RAW_", "MRG_", "RPT_", "REPL_", "XVID1", "XVID2", "XVID3", "XVID4", "XVID5")
_RESERVED = (*_EVENT_ITEMS, *times.DATE_ORDERS, *_REFUSED_ITEMS)
_DROP = ("DROP", "SKIP")
_SWITCHES = ("WIDE", "NOWIDE", "REWIND", "NOREWIND", "BLANKOK", "CHECKOUT", "CHECKDATA", "NOOPEN", "PRED_IGNORE_DATA")
_COUNTS_OF_RECORDS = ("RECORDS", "NRECORDS", "RECS", "NRECS")
_WITH_VALUES = ("IGNORE", "ACCEPT", "NULL", *_COUNTS_OF_RECORDS, "LRECL", "LAST20", "TRANSLATE", "MISDAT", "REPL")
_REFUSED_OPTIONS = ("CHECKOUT", "CHECKDATA", "NOOPEN", "PRED_IGNORE_DATA", "REPL")

_TEXT_TESTS = {"=": operator.eq, "==": operator.eq, ".EQ.": operator.eq, "/=": operator.ne, ".NE.": operator.ne}
_NUMBER_TESTS = {
    ".EQN.": operator.eq,
    ".NEN.": operator.ne,
    ".LT.": operator.lt,
    ".LE.": operator.le,
    ".GT.": operator.gt,
    ".GE.": operator.ge,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
_CONDITION = re.compile(r"""([A-Z]\w*)\s*(\.[A-Z]+\.|[=/<>]=|[=<>]|\s)\s*("[^"]*"|'[^']*'|[^\s,()<=>]+)[\s,]*""", re.I)
_TRANSLATION = re.compile(r"(TIME|II)/([0-9]+\.?([0-9]*)|\.([0-9]+))(?:/([0-9]{1,2})\.?[0-9]*)?", re.I)
_SEPARATOR = re.compile(r" ?[,\t] ?| ")
_FORTRAN_NUMBER = re.compile(r"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+))(?:[ED]([-+]?[0-9]+)|([-+][0-9]+))?", re.I)
_NULLS = ("", ".")
_NO_VALUES = (*_NULLS, "-")


@dataclass(frozen=True)
class Item:
    """An item of ``$INPUT``. ``name`` is the reserved label if it has one, and ``label`` is its name in output."""

    name: str
    label: str
    dropped: bool


@dataclass(frozen=True, eq=False)
class DataSet:
    """NONMEM's data set.

    frame: a column of floats for each item that is not dropped, under its reserved name if it has one. With PREDPP,
        it has EVID and MDV whether or not the file has.
    synonyms: the reserved name of each item that has another label too, by that label.
    individuals: for each record, its individual, counted from 0.
    lines: for each record, its line in the file at ``path``.
    last_line: with the option RECORDS, the last line that was read; otherwise 0.
    """

    frame: pd.DataFrame
    synonyms: dict[str, str]
    individuals: NDArray
    lines: NDArray
    path: Path
    last_line: int = 0

    @property
    def ids(self) -> NDArray:
        """Each individual's ID."""
        is_first = np.diff(self.individuals, prepend=-1) != 0
        return np.asarray(self.frame.get("ID", self.individuals + 1.0))[is_first]

    def with_dv(self, dv: NDArray) -> DataSet:
        """The same records with other observed values."""
        return replace(self, frame=self.frame.assign(DV=dv))

    @property
    def level_two_groups(self) -> NDArray:
        """For each record, a number from 0 that it shares with the neighbours whose EPSs it shares, by L2."""
        level_two = np.asarray(self.frame.get("L2", np.arange(len(self.frame))))
        return np.r_[0, np.cumsum((np.diff(level_two) != 0) | (np.diff(self.individuals) != 0))]


@dataclass
class _Request:
    """What the options of ``$DATA`` ask for."""

    file: Option
    comment_marks: list[str] = field(default_factory=list)
    filters: list[Option] = field(default_factory=list)  # the lists of IGNORE, or those of ACCEPT
    null: str = "0"
    records: Option | None = None
    rewinds: bool = False
    last_year_of_2000s: int = times.LAST_YEAR_OF_2000S
    translations: dict[str, tuple[float, int]] = field(default_factory=dict)  # by item, its divisor and its decimals
    missing: list[float] = field(default_factory=list)


def fortran_number(text: str) -> float:
    """A data item's value. A lone sign is 0, and an exponent needs no letter: ``2-1`` is 0.2."""
    if text in ("+", "-"):
        return 0.0
    if (found := _FORTRAN_NUMBER.fullmatch(text)) is None:
        raise ValueError(text)
    return float(f"{found[1]}e{found[2] or found[3] or 0}")


class _Cells:
    """The records of a file as text, with a column for each item."""

    def __init__(self, path: Path, items: list[Item], request: _Request) -> None:
        self.path = path
        self._items = items
        self._null = request.null
        marks = (*request.comment_marks, "#")
        self._skips_words = "@" in marks
        self.header: list[str] = []  # the cells of the last comment above the first record
        self.widest = 0  # the most items that a record has
        rows: list[list[str]] = []
        lines = []
        with path.open(encoding="utf-8-sig", errors="replace") as file:
            for number, line in enumerate(file, 1):
                line = line.rstrip("\n\x1a")
                if not line.strip():
                    continue
                if _is_comment(line, marks):
                    if not rows:
                        self.header = _SEPARATOR.split(re.sub(" +", " ", line.upper().replace('"', "")).strip("# "))
                    continue
                rows.append(self._split(line, number))
                lines.append(number)
                if len(rows) * len(items) > MOST_CELLS:
                    raise DataError(f"{path.name} has more than {MOST_CELLS:,} values.")
        self.text = np.array(rows, object).reshape(len(rows), len(items))
        self.lines = np.array(lines, int)

    def _split(self, line: str, number: int) -> list[str]:
        """A record's items. Those beyond ``$INPUT`` are ignored, and those that it lacks are null."""
        width = len(self._items)
        has_blanks = " " in line or "\t" in line
        cells = _SEPARATOR.split(re.sub(" +", " ", line.strip(" "))) if has_blanks else line.split(",")
        if "\t" in line.strip() and re.search(r"\t[-+]?[0-9]+,[0-9]+(\t|$)", line):
            raise DataError(
                f"{self.path.name}, line {number}: there is a comma in a number between tabs, which would be read as "
                "two items. Save the file with decimal points, and no separator of thousands."
            )
        self.widest = max(self.widest, len(cells))
        return cells[:width] + [""] * (width - len(cells))

    def keep(self, rows: NDArray | slice) -> None:
        self.text = self.text[rows]
        self.lines = self.lines[rows]

    def place(self, label: str, line: int) -> int:
        """The column of the item that the control stream names so, on this line."""
        for k, item in enumerate(self._items):
            if label.upper() in (item.name, item.label):
                return k
        raise StreamError(f"{label[:30]} is not an item of $INPUT.", line)

    def numbers(
        self,
        column: int,
        convert: Callable[[str], float] = fortran_number,
        what: str = "a number",
        rows: NDArray | slice = slice(None),
    ) -> NDArray:
        """A column's values. Each distinct text is converted once."""
        codes, texts = pd.factorize(self.text[rows, column])
        values = np.empty(len(texts))
        for k, text in enumerate(texts):
            try:
                values[k] = convert(self._null if text in _NULLS else text)
            except (ValueError, OverflowError):
                values[k] = np.nan
            if not np.isfinite(values[k]):
                line = self.lines[rows][np.argmax(codes == k)]
                remedy = _remedy(text, line == self.lines[0] and not self._skips_words)
                raise DataError(
                    f"{self.path.name}, line {line}: {self._items[column].label} (item {column + 1}) is "
                    f"{text[:40]!r}, which is not {what}. {remedy}"
                )
        return values[codes]


def _remedy(text: str, may_be_header: bool) -> str:
    if ";" in text or "|" in text:
        return "Items must be separated by commas, spaces or tabs."
    if '"' in text:
        return "Save the file without quotes."
    if may_be_header:
        return "If the line is a header, give $DATA the option IGNORE=@."
    return "Write '.' for a missing value, or DROP the item, or IGNORE the record."


def _is_comment(line: str, marks: tuple[str, ...]) -> bool:
    """``@`` stands for any line whose first character that is not blank is a letter, ``@`` or ``#``.

    R puts a header's names in quotes, which are passed over.
    """
    if line.startswith(marks):
        return True
    first = line.lstrip().removeprefix('"')[:1] or '"'
    return "@" in marks and (first.isalpha() or first in "@#")


def read_items(stream: Stream) -> list[Item]:
    """The items of ``$INPUT``, in their order."""
    items: list[Item] = []
    taken: set[str] = set()
    for option in written_options(*stream.required("INPUT")):
        item = _item(option)
        if not item.dropped:
            if repeated := taken & {item.name, item.label}:
                raise StreamError(f"$INPUT has {min(repeated)} twice. DROP one of them.", option.line)
            taken |= {item.name, item.label}
        items.append(item)
        if len(items) > MOST_ITEMS:
            raise StreamError(f"$INPUT has more than {MOST_ITEMS:,} items.", option.line)
    if "DV" not in taken:
        raise StreamError("$INPUT has no DV item.", stream.all("INPUT")[0].line)
    if "L1" in taken and "ID" not in {item.name for item in items}:
        items = [replace(item, name="ID") if item.name == "L1" else item for item in items]
    return items


def _item(option: Option) -> Item:
    labels = [label.upper() for label in dict.fromkeys([option.name, option.value]) if label is not None]
    named = [label for label in labels if label not in _DROP]
    if len(named) < len(labels):
        name = named[0] if named else "DROP"
        return Item(name, name, dropped=True)
    if not all(re.fullmatch(r"[A-Z]\w*", label, re.ASCII) for label in labels):
        raise StreamError(f"{option} is not a label: use letters, digits and _, and begin with a letter.", option.line)
    reserved = sorted((label for label in labels if label in _RESERVED), key=_RESERVED.index)
    if len(set(labels)) > 1 and len(reserved) != 1 and reserved != ["ID", "L1"]:
        raise StreamError(f"In {option}, one label must be reserved, such as DV or AMT, or be DROP.", option.line)
    name = reserved[0] if reserved else labels[0]
    if name in _REFUSED_ITEMS:
        raise StreamError(f"The reserved data item {name} is not supported.", option.line)
    return Item(name, next((label for label in labels if label != name), name), dropped=False)


def _request(records: list[Record]) -> _Request:
    written = written_options(*records)
    if not written or written[0].value is not None:
        raise StreamError("$DATA must begin with the name of the file.", records[0].line)
    request = _Request(written[0])
    if written[1:] and written[1].name.startswith("("):
        raise written[1].refused("Separate the items by commas or spaces, and give no Fortran format.")
    for option in known_options(written[1:], _SWITCHES, _WITH_VALUES, "$DATA"):
        if option.name in _REFUSED_OPTIONS:
            raise option.refused()
        if option.name in ("IGNORE", "ACCEPT") and (option.value or "").startswith("("):
            request.filters.append(option)
            if option.name != request.filters[0].name:
                raise StreamError("A list for IGNORE and one for ACCEPT cannot be used together.", option.line)
        elif option.name == "ACCEPT" or (option.name in ("IGNORE", "NULL") and len(option.text) != 1):
            raise StreamError(f"Write {option} as IGNORE=C, IGNORE=(list), ACCEPT=(list) or NULL=0.", option.line)
        elif option.name == "IGNORE":
            request.comment_marks.append(option.text)
        elif option.name == "NULL":
            request.null = "0" if option.text == "." else option.text
        elif option.name in _COUNTS_OF_RECORDS:
            request.records = option
        elif option.name in ("REWIND", "NOREWIND"):
            request.rewinds = option.name == "REWIND"
        elif option.name == "LAST20":
            request.last_year_of_2000s = option.whole_number(-1)
        elif option.name == "MISDAT":
            request.missing.append(_number_in(option.text, option))
        elif option.name == "TRANSLATE":
            request.translations |= _translations(option)
    return request


def _number_in(text: str, option: Option) -> float:
    try:
        return fortran_number(text)
    except ValueError:
        raise StreamError(f"In {option}, {text[:30]!r} must be a number.", option.line) from None


def _translations(option: Option) -> dict[str, tuple[float, int]]:
    """``TIME/F`` or ``TIME/F/D``: divide by F, and keep D decimals, or else as many as F is written with."""
    found = {}
    for part in re.sub(r"\s*/\s*", "/", option.text.strip("()")).replace(",", " ").split():
        match = _TRANSLATION.fullmatch(part)
        if match is None or not float(match[2]):
            raise StreamError(f"Write {option} as TRANSLATE=(TIME/24) or (TIME/24/4, II/24/4).", option.line)
        decimals = int(match[5]) if match[5] else len(match[3] or match[4] or "")
        found[match[1].upper()] = (float(match[2]), decimals or times.DECIMALS)
    return found


def located(name: str, folder: Path) -> Path | None:
    """The file that a control stream names. One from Windows may write it with backslashes, and in any letter case."""
    path = folder
    try:
        for part in Path(unquoted(name).replace("\\", "/")).parts:
            if not (path / part).exists():
                (part,) = (other.name for other in path.iterdir() if other.name.lower() == part.lower())
            path /= part
        return path if path.is_file() else None
    except (OSError, ValueError):
        return None


def _data_file(file: Option, folder: Path, tables: Mapping[str, Path]) -> Path:
    path = tables.get(unquoted(file.name)) or located(file.name, folder)
    if path is None:
        raise StreamError(f"There is no data file {unquoted(file.name)[:300]}, from the folder {folder}.", file.line)
    if path.stat().st_size > LARGEST_FILE:
        raise DataError(f"{path.name} is larger than the limit of {LARGEST_FILE:,} bytes.")
    return path


def _keep_first_records(cells: _Cells, option: Option) -> None:
    """``RECORDS=n``; or ``RECORDS=label``, for the first run of records that agree in that item."""
    if option.text[:1].isdigit():
        cells.keep(slice(option.whole_number(1)))
        return
    label = "ID" if option.text.upper() in ("IR", "INDREC", "INDIVIDUALRECORD") else option.text
    values = cells.text[:, cells.place(label, option.line)]
    cells.keep(np.cumsum(values != values[:1]) == 0)


def _filter(cells: _Cells, filters: list[Option]) -> None:
    """Apply IGNORE or ACCEPT. A record is tested by each condition in turn, until one holds."""
    matched = np.zeros(len(cells.lines), bool)
    count = 0
    for option in filters:
        conditions = " ".join(option.text[1:-1].split())
        position = 0
        while position < len(conditions):
            found = _CONDITION.match(conditions, position)
            test = found and (found[2].upper().strip() or "=")
            if not found or test not in {*_TEXT_TESTS, *_NUMBER_TESTS} or re.search(r"\.(AND|OR)\.", found[3], re.I):
                raise StreamError(f"Write {option} as a list with commas, such as (SEX.EQ.1, AGE.GT.60).", option.line)
            position = found.end()
            count += 1
            if count > MOST_CONDITIONS:
                raise StreamError(f"$DATA has more than {MOST_CONDITIONS:,} conditions.", option.line)
            column = cells.place(found[1], option.line)
            value = unquoted(found[3])
            if test in _TEXT_TESTS:
                matched |= _TEXT_TESTS[test](cells.text[:, column], value)
                _warn_of_other_spellings(cells.text[:, column], value, found[0].strip(", "), option.line)
            else:
                undecided = ~matched
                numbers = cells.numbers(column, rows=undecided)
                matched[undecided] = _NUMBER_TESTS[str(test)](numbers, _number_in(value, option))
    cells.keep(matched if filters[0].name == "ACCEPT" else ~matched)


def _warn_of_other_spellings(texts: NDArray, value: str, condition: str, line: int) -> None:
    """A spreadsheet may turn 1 into 1.0, which a comparison of text then no longer finds."""
    if not _FORTRAN_NUMBER.fullmatch(value):
        return
    for text in pd.unique(texts):
        if text != value and _FORTRAN_NUMBER.fullmatch(text) and fortran_number(text) == fortran_number(value):
            warn(
                f"Line {line}: {condition} compares text, as in NONMEM, so {text} does not count as {value}. "
                "To compare numbers, write .EQN. or .NEN.",
                DataWarning,
            )
            return


def _leave_out_empty_records(cells: _Cells) -> None:
    """Spreadsheets save an empty row as commas, which is no record. Nor is a row of dots or dashes."""
    is_empty = np.isin(cells.text[:, 0], _NO_VALUES)
    is_empty[is_empty] = np.isin(cells.text[is_empty], _NO_VALUES).all(axis=1)
    if is_empty.any():
        first = cells.lines[is_empty][0]
        warn(f"{cells.path.name}: left out {is_empty.sum()} lines with no values, from line {first}.", DataWarning)
        cells.keep(~is_empty)


def _warn_of_misplaced_items(cells: _Cells, items: list[Item]) -> None:
    """Items are known by their position alone, so ``$INPUT`` may not fit the file without any error."""
    kept = {k: item for k, item in enumerate(items) if not item.dropped}
    if absent := [item.label for k, item in kept.items() if k >= cells.widest]:
        message = f"{cells.path.name} has {cells.widest} columns, and $INPUT more. So these are 0: {', '.join(absent)}."
        warn(message, DataWarning)
    header = cells.header
    labels = {item.label for item in kept.values()}
    for k, item in kept.items():
        if k < len(header) and header[k] in labels - {item.name, item.label} and item.label in header:
            warn(
                f"{cells.path.name} calls its column {k + 1} {header[k]}, but it is read as {item.label}. As in "
                "NONMEM, only the order of $INPUT counts.",
                DataWarning,
            )
            return


def _hours(text: str) -> float:
    return times.clock_hours(text) if ":" in text else fortran_number(text)


def _interval(text: str) -> float:
    return round(times.clock_hours(text), times.DECIMALS) if ":" in text else fortran_number(text)


def _elapsed(cells: _Cells, items: list[Item], hours: NDArray, starts: NDArray, request: _Request) -> NDArray | None:
    """The hours since the clock last started, if the file has dates or clock times."""
    dates = [(k, times.DATE_ORDERS[item.name]) for k, item in enumerate(items) if item.name in times.DATE_ORDERS]
    time_column = next(k for k, item in enumerate(items) if item.name == "TIME" and not item.dropped)
    if dates:
        column, order = dates[0]
        what = f"a date in the order {'-'.join(order)}"
        days = cells.numbers(column, lambda text: times.day_number(text, order, request.last_year_of_2000s), what)
        hours = hours + 24 * (days - days[0])
    elif not any(":" in text for text in pd.unique(cells.text[:, time_column])):
        return None
    return times.since_start(hours, starts)


def _add_event_items(columns: dict[str, NDArray]) -> None:
    """Supply EVID and MDV, as NM-TRAN does for PREDPP."""
    if "EVID" not in columns:
        is_dose = np.zeros(len(columns["DV"]), bool)
        for name in {"AMT", "RATE", "SS"} & columns.keys():
            is_dose |= columns[name] != 0
        is_other = np.isin(columns.get("MDV", 0), (1, 101))
        columns["EVID"] = np.where(is_dose, 1.0, np.where(is_other, 2.0, 0.0))
    if "MDV" not in columns:
        columns["MDV"] = (columns["EVID"] != 0).astype(float)


def read_data(
    stream: Stream, folder: Path, before: DataSet | None = None, tables: Mapping[str, Path] | None = None
) -> DataSet:
    """The problem's data set. ``folder`` is that of the control stream.

    before: the data set that was last read. Unless the file is rewound, this one begins where that ended.
    tables: where the tables are that earlier problems have written, by the names of their files.
    """
    items = read_items(stream)
    request = _request(stream.required("DATA"))
    cells = _Cells(_data_file(request.file, folder, tables or {}), items, request)
    if before is not None and before.path == cells.path and not request.rewinds:
        cells.keep(cells.lines > before.last_line)
        if not len(cells.lines):
            raise StreamError("Earlier problems have read all of this file. Add REWIND.", request.file.line)
    last_line = 0
    if request.records:
        _keep_first_records(cells, request.records)
        last_line = int(cells.lines.max(initial=0))
    if request.filters:
        _filter(cells, request.filters)
    _leave_out_empty_records(cells)
    if not len(cells.lines):
        raise DataError(f"{cells.path.name} has no record that $DATA keeps. Check IGNORE and ACCEPT.")

    columns = {}
    for k, item in enumerate(items):
        if not item.dropped:
            values = cells.numbers(k, {"TIME": _hours, "II": _interval}.get(item.name, fortran_number))
            columns[item.name] = np.where(np.isin(values, request.missing), 0.0, values)
    _warn_of_misplaced_items(cells, items)
    if not stream.all("PRED"):
        _add_event_items(columns)
    ids = columns.get("ID", np.zeros(len(cells.lines)))
    is_first = np.r_[True, ids[1:] != ids[:-1]]

    if "TIME" in columns:
        starts = is_first | np.isin(columns.get("EVID", 0), (3, 4))
        if (elapsed := _elapsed(cells, items, columns["TIME"], starts, request)) is not None:
            columns["TIME"] = elapsed if "TIME" in request.translations else elapsed.round(times.DECIMALS)
    for name, (divisor, decimals) in request.translations.items():
        if name in columns:
            columns[name] = (columns[name] / divisor).round(decimals)

    synonyms = {item.label: item.name for item in items if item.label != item.name}
    return DataSet(pd.DataFrame(columns), synonyms, np.cumsum(is_first) - 1, cells.lines, cells.path, last_line)
