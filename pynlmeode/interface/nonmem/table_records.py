"""``$TABLE``: which items, on which rows, in which file and format."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

from pynlmeode.interface.nonmem.folder import file_name
from pynlmeode.interface.nonmem.formats import TABLE_FORMAT, Format
from pynlmeode.interface.nonmem.options import Option, known_options, written_options
from pynlmeode.interface.nonmem.records import Record, Stream, StreamError, expanded

MOST_TABLES = 100
MOST_COLUMNS = 2_000
MOST_SAMPLES = 100_000
DEFAULT_SAMPLES = 300  # NONMEM's ESAMPLE and SEED
DEFAULT_SEED = 11456

_APPENDED = ("DV", "PRED", "RES", "WRES")
_FIRST_ONLY = ("FIRSTONLY", "FIRSTRECORDONLY", "FIRSTRECONLY", "FIRSTLASTONLY")
_LAST_ONLY = ("LASTONLY", "LASTRECORDONLY", "LASTRECONLY", "FIRSTLASTONLY")
_ONE_HEADER_IN_ALL = ("ONEHEADERALL", "ONEHEADERPERFILE")
_SWITCHES = (
    *("PRINT", "NOPRINT", "HEADER", "NOHEADER", "ONEHEADER", *_ONE_HEADER_IN_ALL, "NOTITLE", "NOLABEL"),
    *("APPEND", "NOAPPEND", "FORWARD", "NOFORWARD", "UNCONDITIONAL", "CONDITIONAL", "OMITTED", "WRESCHOL"),
    *_FIRST_ONLY,
    *_LAST_ONLY,
)
_LISTS = ("BY", "EXCLUDE_BY")
_NOT_CARRIED_OUT = ("LFORMAT", "RFORMAT", "VARCALC")  # none changes a number
_TUNING = ("NOSUB", "PARAFILE", "CLOCKSEED", "RANMETHOD", "NPDTYPE", "INTERPTYPE")
_WITH_VALUES = ("FILE", "FORMAT", "IDFORMAT", "ESAMPLE", "SEED", "FIXEDETAS", *_NOT_CARRIED_OUT, *_TUNING)
_ETA_RANGE = re.compile(r"(\d+|LAST)(?:(?::|TO)(\d+|LAST)(?:BY(-?\d+))?)?")


class Column(NamedTuple):
    """``item`` is the name under which ``TableItems`` knows it, and ``label`` its heading."""

    item: str
    label: str


@dataclass(frozen=True)
class TableRequest:
    """One ``$TABLE`` record. Without a ``file``, the table is for the listing."""

    line: int
    columns: tuple[Column, ...]
    sorted_by: tuple[str, ...]
    excluded_by: tuple[str, ...]
    switches: frozenset[str]
    file: str | None
    format: Format
    whole_ids: bool
    samples: int
    seed: int
    by_cholesky: bool = False  # WRESCHOL: whether residuals are weighted by that root of their covariance

    @property
    def first_only(self) -> bool:
        return not self.switches.isdisjoint(_FIRST_ONLY)

    @property
    def last_only(self) -> bool:
        return not self.switches.isdisjoint(_LAST_ONLY)

    def with_columns(self, places: list[int]) -> TableRequest:
        return replace(self, columns=tuple(self.columns[k] for k in places))

    def header(self, number: int, is_first_in_file: bool) -> list[str]:
        """The lines above the table with this number."""
        if "NOHEADER" in self.switches or not (is_first_in_file or self.switches.isdisjoint(_ONE_HEADER_IN_ALL)):
            return []
        title = [] if "NOTITLE" in self.switches else [f"TABLE NO.{number:3d}"]
        labels = [] if "NOLABEL" in self.switches else [self.format.labels(column.label for column in self.columns)]
        return title + labels


def table_files(stream: Stream) -> list[str]:
    """The names of the tables' files, which can be had without the model."""
    options = written_options(*stream.all("TABLE"))
    return [file_name(option) for option in options if option.value and expanded(option.name, _WITH_VALUES) == "FILE"]


def read_tables(
    stream: Stream, item_of: Callable[[str], str | None], n_eta: int, notes: list[str]
) -> list[TableRequest]:
    """The problem's tables. ``item_of`` gives the item that a label names, if any.

    ``notes`` gains a sentence for each thing that is asked for and not made.
    """
    records = stream.all("TABLE")
    if len(records) > MOST_TABLES:
        raise StreamError(f"There are more than {MOST_TABLES} tables.", records[MOST_TABLES].line)
    notes += [f"Line {record.line}: $SCATTERPLOT is not drawn. Use pn.plot." for record in stream.all("SCATTERPLOT")]
    # These hold for later tables too, and so do the labels that a table gives.
    request = TableRequest(0, (), (), (), frozenset(), None, TABLE_FORMAT, False, DEFAULT_SAMPLES, DEFAULT_SEED)
    synonyms: dict[str, str] = {}
    requests = []
    for record in records:
        lists, options = _divided(record, lambda label: synonyms.get(label) or item_of(label), n_eta, synonyms)
        request = _with_options(replace(request, line=record.line, file=None, switches=frozenset()), options, notes)
        columns = lists[""]
        if "NOAPPEND" not in request.switches:
            labels = {item: label for label, item in synonyms.items()}
            columns = [column for column in columns if column.item not in _APPENDED[1:]]
            columns += [Column(item, labels.get(item, item)) for item in _APPENDED]
        if not 0 < len(columns) <= MOST_COLUMNS:
            raise StreamError(f"A table needs from 1 to {MOST_COLUMNS:,} items.", record.line)
        sorted_by, excluded_by = (tuple(column.item for column in lists[name]) for name in _LISTS)
        if "OMITTED" not in request.switches:
            requests.append(replace(request, columns=tuple(columns), sorted_by=sorted_by, excluded_by=excluded_by))
    return requests


def _divided(
    record: Record, item_of: Callable[[str], str | None], n_eta: int, synonyms: dict[str, str]
) -> tuple[dict[str, list[Column]], list[Option]]:
    """A record's three lists of items, under "", "BY" and "EXCLUDE_BY"; and its options. It may add ``synonyms``."""
    lists: dict[str, list[Column]] = {name: [] for name in ("", *_LISTS)}
    current = lists[""]
    options: list[Option] = []
    for option in written_options(record):
        name = option.name.upper()
        value = (option.value or "").upper()
        if name in (*_SWITCHES, *_WITH_VALUES) and not (name in _WITH_VALUES and not value and item_of(name)):
            options.append(option)
        elif name in _LISTS:
            current = lists[name]
        elif name.startswith("ETAS("):
            current += [Column(f"ETA({k})", eta_label(k)) for k in _eta_numbers(option, n_eta)]
        elif not value and (item := item_of(name)):
            number = re.fullmatch(r"ETA\(?(\d+)\)?", name) if item.startswith("ETA(") else None
            current.append(Column(item, eta_label(int(number[1])) if number else name))
        elif value and (item := item_of(name) or item_of(value)) and not expanded(name, _WITH_VALUES):
            label = value if item_of(name) and name not in synonyms else name
            synonyms[label] = item
            current.append(Column(item, label))
        else:
            options.append(option)
    return lists, options


def eta_label(number: int) -> str:
    return f"ETA{number}" if number < 10 else f"ET{number}"


def _eta_numbers(option: Option, n_eta: int) -> list[int]:
    """From ``ETAS(1:LAST)``, ``ETAS(1 TO 10 BY 3)`` or ``ETAS(1,5,4)``."""
    numbers: list[int] = []
    for part in "".join(option.name.upper().split())[5:-1].split(","):
        found = _ETA_RANGE.fullmatch(part) if len(part) < 30 else None
        ends = [n_eta if end == "LAST" else int(end) for end in found.group(1, 2) if end] if found else []
        step = int(found[3] or (1 if ends[0] <= ends[-1] else -1)) if found else 0
        if not step or not all(1 <= end <= n_eta for end in ends) or len(numbers) > MOST_COLUMNS:
            raise StreamError(f"{option} must name ETAs from 1 to {n_eta}, as in ETAS(1:LAST).", option.line)
        numbers += range(min(ends), max(ends) + 1)[::step]
    return numbers


def _with_options(request: TableRequest, written: list[Option], notes: list[str]) -> TableRequest:
    for option in known_options(written, _SWITCHES, _WITH_VALUES, "$TABLE, a data item or a variable of the code"):
        if option.name == "FIXEDETAS":
            raise option.refused()
        if option.name == "WRESCHOL":
            request = replace(request, by_cholesky=True)
        elif option.value is None:
            request = replace(request, switches=request.switches | {option.name})
        elif option.name == "FILE":
            request = replace(request, file=file_name(option))
        elif option.name == "FORMAT":
            request = replace(request, format=request.format.changed_by(option))
        elif option.name == "IDFORMAT":
            request = replace(request, whole_ids=option.text.upper().startswith("I"))
        elif option.name == "SEED":
            request = replace(request, seed=option.whole_number())
        elif option.name == "ESAMPLE":
            request = replace(request, samples=min(option.whole_number(1), MOST_SAMPLES))
        elif option.name in _NOT_CARRIED_OUT and option.text.upper() not in ("0", "NONE"):
            notes.append(f"Line {option.line}: the table is written without {option.name}.")
    return request
