"""Every kind of file as delimited text, so that one set of rules reads them all."""

import csv
import io
from contextlib import closing
from datetime import timedelta
from importlib import import_module
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from pynlmeode.data.files.layout import names_roles
from pynlmeode.errors import DataError


class Source(NamedTuple):
    """A file's text, and how the user counts its lines."""

    text: str
    sep: str | None = None  # None if it has yet to be found
    unit: str = "line"
    first: int = 1  # the number of the first line
    note: str | None = None


def open_source(path: Path, encoding: str, sheet: str | int | None) -> Source:
    """Return the text of a file, whose suffix says what kind it is."""
    path.open("rb").close()  # a missing or forbidden file is Python's usual error
    try:
        return _source(path, encoding, sheet)
    except (DataError, ImportError, MemoryError):
        raise
    except UnicodeError as error:
        raise DataError(
            f"The text is not {encoding.removesuffix('-sig')} ({error}). Save it as UTF-8, or name its encoding, "
            "such as encoding='cp1252' or 'utf-16'."
        ) from None
    except Exception as error:  # the libraries have no common error for a damaged file
        raise DataError(
            f"The file cannot be read ({error}). If it is empty, damaged or of another kind, export it again."
        ) from None


def _source(path: Path, encoding: str, sheet: str | int | None) -> Source:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xlsm"):
        return _worksheet(path, sheet)
    if sheet is not None:
        raise DataError("sheet= is for .xlsx files only.")
    if suffix in (".xpt", ".sas7bdat"):
        return Source(_sas_text(path, encoding), ",", "row", first=0)
    if suffix in (".xls", ".xlsb", ".ods", ".rds", ".rda", ".rdata"):
        raise DataError(f"{suffix} files are not supported. Save the data as .csv or .xlsx.")
    return Source(path.read_text(encoding=encoding))


def _optional(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ImportError as error:
        raise ImportError(f"Reading this kind of file needs {name}: pip install 'pynlmeode[files]'") from error


def _sas_text(path: Path, encoding: str) -> str:
    pyreadstat = _optional("pyreadstat")  # pandas.read_sas reads a transport file's 0 as 5.4e-79
    reader = pyreadstat.read_xport if path.suffix.lower() == ".xpt" else pyreadstat.read_sas7bdat
    data, _ = reader(str(path), encoding=None if encoding == "utf-8-sig" else encoding)
    return data.to_csv(index=False, lineterminator="\n", float_format=_cell_text)


def _worksheet(path: Path, sheet: str | int | None) -> Source:
    book = _optional("openpyxl").load_workbook(path, read_only=True, data_only=True)
    try:
        sheets = {page.title: page for page in book.worksheets}
        for page in sheets.values():
            page.reset_dimensions()  # some programs record a wrong size, which would cut rows off
        sheet = _data_sheet(sheets) if sheet is None else sheet
        title = dict(enumerate(sheets)).get(sheet) if isinstance(sheet, int) else sheet
        if title not in sheets:
            raise DataError(f"The workbook has no sheet {sheet!r}. Its sheets are {list(sheets)}.")
        cells = list(sheets[title].rows)
        rows = [[_cell_text(cell.value) for cell in row] for row in cells]
    finally:
        book.close()
    blank = {c.coordinate for row in cells for c in row if c.value is None and c.data_type == "n" and hasattr(c, "row")}
    if blank:
        _refuse_unsaved_formulas(path, str(title), blank)
    width = max(map(len, rows), default=0)
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(row + [""] * (width - len(row)) for row in rows)
    return Source(text.getvalue(), ",", "row", note=f"The data is the sheet {title!r}." if len(sheets) > 1 else None)


def _refuse_unsaved_formulas(path: Path, title: str, blank: set[str]) -> None:
    """A program that writes a formula does not compute it, so its cell would read as empty."""
    with closing(_optional("openpyxl").load_workbook(path, read_only=True)) as book:
        book[title].reset_dimensions()
        for cell in (cell for row in book[title].rows for cell in row):
            if cell.data_type == "f" and cell.coordinate in blank:
                raise DataError(
                    f"Cell {cell.coordinate} has a formula with no saved value. Open the file in a spreadsheet program "
                    "and save it."
                )


def _data_sheet(sheets: dict[str, Any]) -> str | int:
    """Return the only sheet that has NONMEM's column names, or else the only one that has anything."""
    tops = {title: list(islice(page.values, 100)) for title, page in sheets.items()}
    titles = [title for title, rows in tops.items() if any(map(names_roles, rows))]
    titles = titles or [title for title, rows in tops.items() if any(map(any, rows))]
    if len(titles) > 1:
        raise DataError(f"The sheets {titles} could each be the data. Choose one with sheet={titles[0]!r}.")
    return titles[0] if titles else 0


def _cell_text(cell: Any) -> str:
    if isinstance(cell, timedelta):
        minutes, seconds = divmod(round(cell.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    if isinstance(cell, float):
        return str(cell).removesuffix(".0")
    return "" if cell is None else " ".join(str(cell).splitlines())
