"""From text to a frame of the lines that are data, indexed by line number."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pynlmeode.data.columns import MISSING, listing, to_number
from pynlmeode.data.files.layout import SPACES, Layout, Record, is_table_title, names_roles, split
from pynlmeode.data.files.log import EMPTY, HEADING, SKIPPED, Log
from pynlmeode.data.files.sources import Source
from pynlmeode.errors import DataError

_MARKED_C = "marked C"

LeftOut = list[tuple[Record, str]]  # each with its reason


def comment_marks(comment: str | None) -> str:
    """Return the characters that start a comment line."""
    return "#" if comment is None else comment


@dataclass(frozen=True)
class Rows:
    """The rules for one file's rows."""

    source: Source
    layout: Layout
    labels: Collection[str]  # columns whose spelling matters
    decimal: str
    comment: str | None
    skip: Collection[int]

    def read(self, log: Log) -> pd.DataFrame:
        """Return the data rows, with columns of plain numbers as numbers and the rest as text."""
        layout, depth = self.layout, self.layout.start - self.source.first
        *above, body = self.source.text.split("\n", depth)
        if len(above) < depth or not (body := body.rstrip("\n")):
            raise DataError("The file has a header but no data rows.")
        for record in layout.head:
            if record.line < layout.start - 1:
                log.leave_out(record.line, self._reason(record, c_rule=False) or "title")
            elif record.line == layout.start - 1 and layout.renamed:
                log.leave_out(record.line, HEADING if names_roles(record.cells) else "header replaced by names=")
        data, left_out = self._in_one_go(body) or self._line_by_line(body)
        for record, reason in left_out:
            log.leave_out(record.line, reason)
        if data.empty:
            raise DataError(" ".join(["The file has no data rows.", *log.warnings()]))
        data.index.name = log.unit
        return _named(data, layout.names)

    def _reason(self, record: Record, c_rule: bool) -> str | None:
        """Say why a line is not data, if it is not."""
        if record.line in self.skip:
            return SKIPPED
        if not any(record.cells):
            return EMPTY
        if record.comment:
            return "comment"
        if record.cells == self.layout.names or is_table_title(record):
            return HEADING
        return _MARKED_C if c_rule and record.cells[0].startswith(("C", "c")) else None

    def _c_excludes(self, left_out: LeftOut, first_cells: Iterable[object]) -> bool:
        """Say whether NONMEM's IGNORE=C holds. It does not if the first column has labels, of which C may be one."""
        marked = [record for record, reason in left_out if reason == _MARKED_C]
        if not marked or self.layout.names[0].upper() == "C":
            return True
        others = set(first_cells)
        if not others or any(to_number(cell) is None for cell in others):
            return False
        for line, cells, _ in marked:
            if len(cells[0]) > 1 and len(cells) == len(self.layout.names) and any(cells[1:]):
                raise DataError(
                    f"{cells[0]!r} on {self.source.unit} {line} may be a label, or a row excluded with C. "
                    "Pass comment='#C' to leave such rows out, or comment='#' to keep them."
                )
        return True

    def _in_one_go(self, body: str) -> tuple[pd.DataFrame, LeftOut] | None:
        """Cut out the lines that are not data and let pandas split the rest; None unless each line gives a full row."""
        layout, width = self.layout, len(self.layout.names)
        body = "\n" + body
        pieces, left_out, position = [], [], 0
        for record, start, end in self._suspects(body):
            if reason := self._reason(record, c_rule=self.comment is None):
                left_out.append((record, reason))
                pieces.append(body[position:start])
                position = end
        text = "".join([*pieces, body[position:]])
        count, gone = text.count("\n"), {record.line for record, _ in left_out}
        titles = (record.line for record, reason in left_out if reason == HEADING and is_table_title(record))
        unseen = (line for line in self.skip if line >= layout.start)
        if not count or not gone.issuperset(unseen) or not gone.issuperset(line + 1 for line in titles):
            return None
        try:
            data = self._parse(text, layout.sep)
        except (pd.errors.ParserError, pd.errors.EmptyDataError):
            return None
        if data.shape != (count, width) or not self._c_excludes(left_out, data[0]):
            return None
        # pandas pads a short line with missing values.
        if data[width - 1].hasnans and (layout.sep == SPACES or text.count(layout.sep) != count * (width - 1)):
            return None
        lines = np.arange(layout.start, layout.start + count + len(gone))
        data.index = pd.Index(np.delete(lines, [line - layout.start for line in gone]))
        return data, left_out

    def _suspects(self, body: str) -> Iterator[tuple[Record, int, int]]:
        """Yield the lines that may not be data, each with its span, which takes in the line break before it."""
        layout, marks = self.layout, comment_marks(self.comment)
        starts = "|".join(map(re.escape, (*marks, "C", "c", "TABLE", layout.names[0] or "#")))
        pattern = rf'\n(?! *[\d.])([ \t"]*(?:{starts}).*|[ \t"{re.escape(layout.sep)}]*$)'
        line, position = layout.start, 0
        for match in re.finditer(pattern, body, re.MULTILINE):
            line, position = line + body.count("\n", position, match.start()), match.start()
            text = match[1].replace('"', "") if match[1].count('"') % 2 else match[1]
            yield next(split(text, line, layout.sep, marks)), *match.span()

    def _line_by_line(self, body: str) -> tuple[pd.DataFrame, LeftOut]:
        records = list(split(body, self.layout.start, self.layout.sep, comment_marks(self.comment)))
        kept, left_out = self._sort_out(records, c_rule=self.comment is None)
        if not self._c_excludes(left_out, (record.cells[0] for record in kept)):
            kept, left_out = self._sort_out(records, c_rule=False)
        if not kept:
            return pd.DataFrame(), left_out
        text = io.StringIO()
        writer = csv.writer(text, delimiter="\t")
        writer.writerows(_fitted(record, self.layout, self.source.unit) for record in kept)
        return self._parse(text.getvalue(), "\t").set_axis([record.line for record in kept]), left_out

    def _sort_out(self, records: list[Record], c_rule: bool) -> tuple[list[Record], LeftOut]:
        kept, left_out, below_title = [], [], False
        for record in records:
            reason = self._reason(record, c_rule)
            if below_title and reason in (None, _MARKED_C) and to_number(record.cells[0]) is None:
                raise DataError(
                    f"A table with other columns ({listing(record.cells)}) starts on {self.source.unit} "
                    f"{record.line}. Write each table to its own file."
                )
            if reason:
                left_out.append((record, reason))
            else:
                kept.append(record)
            below_title = reason == HEADING and is_table_title(record)
        return kept, left_out

    def _parse(self, text: str, sep: str) -> pd.DataFrame:
        raw = text.encode()

        def parse(as_text: list[int]) -> pd.DataFrame:
            return pd.read_csv(
                io.BytesIO(raw),
                sep=r"\s+" if sep == SPACES else sep,
                header=None,
                dtype=dict.fromkeys(as_text, object),
                decimal=self.decimal,
                na_values=MISSING,
                keep_default_na=False,
                skipinitialspace=b" " in raw and (b' "' in raw or b" ." in raw),  # only at need, as it is slow
                low_memory=False,
            )

        # Text is slow to read, and labels that come out as integers have lost nothing unless zeros led them.
        labels = [k for k, name in enumerate(self.layout.names) if name in self.labels]
        if labels and _has_leading_zero(raw):
            return parse(labels)
        data = parse([])
        return parse(labels) if any(k in data and data[k].dtype.kind in "fb" for k in labels) else data


def _has_leading_zero(raw: bytes) -> bool:
    """Say whether any run of digits, other than decimals, starts with a needless 0."""
    chars = np.frombuffer(b" " + raw, dtype=np.uint8)
    digit = chars - np.uint8(ord("0")) < 10
    return bool(np.any((chars[1:-1] == ord("0")) & digit[2:] & ~digit[:-2] & (chars[:-2] != ord("."))))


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
