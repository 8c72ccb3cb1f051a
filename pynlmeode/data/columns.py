"""Finding a frame's columns, turning them into arrays, and saying where a fault is."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.errors import DataError

ROLES = (
    *("ID", "TIME", "AMT", "RATE", "TINF", "EVID", "MDV", "CMT", "II", "ADDL", "SS"),
    *("DV", "DVID", "CENS", "LIMIT", "BLQ", "LLOQ", "ULOQ", "DATE", "DAT1", "DAT2", "DAT3"),
    *("DUR", "ADM"),  # other programs' names for TINF and CMT: refused until mapped or switched off
)
# Other names that a file may use for a role, tried in this order.
ALIASES = {
    "ID": ("USUBJID", "SUBJID", "SUBJECT", "SUBJ", "SUBJECT_ID", "PATIENT", "PATIENT_ID"),
    "DV": ("Y", "CONC"),
    # Monolix calls this column type OBSERVATION ID, and called it YTYPE before 2018.
    "DVID": (
        *("YTYPE", "ITYPE", "DV_ID", "Y_TYPE"),
        *(start + gap + "ID" for start in ("OBS", "OBSERVATION") for gap in ("", "_", " ", ".", "-")),
    ),
    "BLQ": ("BQL", "BLOQ", "BLQFL", "BLQFN"),
    "LLOQ": ("LOQ",),
}
MISSING = frozenset({"", ".", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"})
USUAL_CODES = (-99, -999, -9999)  # for a missing number

# Role -> column. None says that no column has the role, whatever the columns are called.
Columns = Mapping[str, str | None]


def find_columns(data: pd.DataFrame, roles: Sequence[str], columns: Columns) -> dict[str, str]:
    """Return role -> column for those of `roles` that the data has; see `find_column`."""
    for role, name in columns.items():
        if not isinstance(name, Hashable):
            raise DataError(f"columns= maps {role} to {name!r}, which is not a column. Give the name of one column.")
    return dict(_found_columns(tuple(data.columns.tolist()), tuple(roles), tuple(columns.items())))


@lru_cache(maxsize=256)
def _found_columns(
    header: tuple[Any, ...], roles: tuple[str, ...], columns: tuple[tuple[str, str | None], ...]
) -> dict[str, str]:
    names = list(header)
    mapped = {role.upper(): name for role, name in columns}
    for role in mapped:
        if role not in ROLES and role not in roles:
            raise DataError(f"columns= names the unknown role {role!r}. The roles are {', '.join(ROLES)}.")
    unmapped: dict[str, list[str]] = {}  # upper-case name -> the columns spelt so in any letter case
    for name in names:
        if isinstance(name, str) and name not in mapped.values():
            unmapped.setdefault(name.upper(), []).append(name)
    found = {}
    for role in roles:
        if role in mapped:
            name = mapped[role]
            if name is None:
                continue
            if name not in names:
                raise DataError(f"columns= maps {role} to {name!r}, which is not a column. The data has {names}.")
            found[role] = name
        elif role in unmapped:
            matches = unmapped[role]
            if len(set(matches)) > 1 and role not in matches:
                raise DataError(
                    f"The columns {matches} could each be {role}. Choose with columns={{{role!r}: {matches[0]!r}}}."
                )
            found[role] = role if role in matches else matches[0]
    return found


def find_column(data: pd.DataFrame, role: str, columns: Columns) -> str | None:
    """Return the column that serves `role`: the one `columns` names, else NONMEM's name in any letter case."""
    return find_columns(data, [role], columns).get(role)


def find_with_aliases(data: pd.DataFrame, roles: Sequence[str], columns: Columns) -> dict[str, str]:
    """Return role -> column as `find_columns` does, falling back on ALIASES. For use where no model names them."""
    found = find_columns(data, roles, columns)
    for role in set(roles) - set(found) - {role.upper() for role in columns}:
        by_alias = find_columns(data, ALIASES.get(role, ()), columns)
        if by_alias:
            found[role] = next(iter(by_alias.values()))
    return {role: found[role] for role in roles if role in found}


def series(data: pd.DataFrame, column: str) -> pd.Series:
    """Return the one column of that name."""
    try:
        values = data[column]
    except KeyError:
        raise DataError(f"The data has no column {column!r}. Its columns are {data.columns.tolist()}.") from None
    if values.ndim > 1:
        raise DataError(f"The data has {values.shape[1]} columns called {column!r}. Rename or drop all but one.")
    return values


def distinct(values: pd.Series) -> tuple[NDArray[np.int64], NDArray[Any]]:
    """Return codes by first appearance (-1 where missing) and the value of each code."""
    if isinstance(values.dtype, pd.CategoricalDtype):
        codes, positions = used_categories(values)
        return codes, np.asarray(values.array.categories)[positions]
    codes, labels = pd.factorize(values.to_numpy() if isinstance(values.dtype, np.dtype) else values.array)
    return codes.astype(np.int64, copy=False), np.asarray(labels)


def used_categories(values: pd.Series, sort: bool = False) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return codes for a categorical (-1 where missing), and each code's position among the categories.

    Only categories that occur get a code: by first appearance, or with `sort` in their own order. This is
    `pd.factorize` at a fraction of its cost, most of which is for building a new categorical.
    """
    positions = values.array.codes
    known = positions[positions >= 0]
    used = np.flatnonzero(np.bincount(known)) if sort else pd.unique(known)
    code_of_position = np.full(len(values.dtype.categories) + 1, -1)  # the last is for the position -1
    code_of_position[used] = np.arange(len(used))
    return code_of_position[positions], used


def to_number(cell: Any) -> float | None:
    """Return a cell as a number, NaN if it is missing, or None if it is anything else."""
    if isinstance(cell, str):
        if cell.strip() in MISSING:
            return np.nan
        if "_" in cell:  # float() reads the label "1_01" as 101
            return None
    if isinstance(cell, np.timedelta64 | np.datetime64):  # float() would give a count of nanoseconds
        return None
    try:
        return float(cell)
    except (TypeError, ValueError):
        return None


def numeric(data: pd.DataFrame, column: str, subject: Sequence[str] = ()) -> NDArray[np.float64]:
    """Return a column as a new float array, NaN where it is missing, "." or empty.

    Any other text is a DataError that names the row, and its subject if `subject` lists the identifying columns.
    """
    return as_numbers(series(data, column), data, subject)


def as_numbers(values: pd.Series, data: pd.DataFrame, subject: Sequence[str]) -> NDArray[np.float64]:
    """Return `numeric` of a column that has been taken from the data."""
    column = values.name
    kind = values.dtype.kind
    if kind in "fiub":
        if isinstance(values.dtype, np.dtype):
            return values.to_numpy().astype(np.float64)
        return values.to_numpy(dtype=np.float64, na_value=np.nan, copy=True)
    if kind in "mM":
        raise DataError(
            f"Column {column!r} holds dates or time spans. Convert it to numbers: a time span divided by "
            "pd.Timedelta(hours=1) is in hours."
        )
    codes, labels = distinct(values)
    numbers = [to_number(label) for label in labels]
    if None in numbers:
        bad = numbers.index(None)
        text = str(labels[bad])
        where = place(data, subject, np.flatnonzero(codes == bad))
        raise DataError(f"Column {column!r} must be numeric, but holds {text!r} on {where}. {_text_remedy(text)}")
    return np.array([*numbers, np.nan])[codes]


def _text_remedy(text: str) -> str:
    if text.strip().upper().startswith(("<", ">", "BLQ", "BQL", "BLOQ", "LLOQ")):
        return (
            "For a censored response, put the limit in the cell and 1 (below) or -1 (above) in a column CENS; "
            "pn.read does that for a file."
        )
    if ":" in text:
        return "Convert clock times to hours; pn.read does that for a file."
    return "Correct it, or if it means missing, empty the cell or declare it with pn.read(..., missing=[...])."


def group_codes(data: pd.DataFrame, columns: Sequence[str]) -> NDArray[np.int64]:
    """Return 0, 1, ... for each combination of labels in `columns`, by first appearance; zeros if there are none."""
    combined = np.zeros(len(data), dtype=np.int64)
    for k, column in enumerate(columns):
        codes, labels = distinct(series(data, column))
        absent = codes < 0
        if labels.dtype.kind == "O":
            blank = [isinstance(label, str) and label.strip() in ("", ".") for label in labels]
            absent = np.array([*blank, True])[codes]
            _refuse_number_beside_its_text(column, labels)
        if absent.any():
            where = place(data, columns[:k], np.flatnonzero(absent))
            raise DataError(f"The label in column {column!r} is missing on {where}. Fill it in, or drop the row.")
        if k > 0:
            codes = pd.factorize(combined * len(labels) + codes)[0].astype(np.int64, copy=False)
        combined = codes
    return combined


def _refuse_number_beside_its_text(column: str, labels: NDArray[Any]) -> None:
    """The labels 7 and "7" would make two groups that print as one."""
    texts = {label for label in labels if isinstance(label, str)}
    for label in labels:
        if not isinstance(label, str) and show(label) in texts:
            raise DataError(f"Column {column!r} holds {show(label)} both as a number and as text. Make it one type.")


def listing(items: Sequence[Any], total: int | None = None, shown: int = 3) -> str:
    """Return the first few items, as in "17, 20, 31 and 5 more". `total` counts items not passed, too."""
    more = (len(items) if total is None else total) - shown
    text = ", ".join(show(item) for item in items[:shown])
    return f"{text} and {more} more" if more > 0 else text


def show(value: Any) -> str:
    """Return a label or number as the user would write it: 3, not 3.0."""
    if pd.isna(value) is True:
        return "missing"
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def place(data: pd.DataFrame, subject_columns: Sequence[str], positions: ArrayLike) -> str:
    """Say where rows are, by index label and subject: "row 17 (ID 3)", "rows 17, 20, 31 and 5 more (ID 3, 4)"."""
    rows = pd.unique(np.atleast_1d(np.asarray(positions, dtype=np.int64)))
    unit = "line" if data.index.name == "line" else "row"
    text = f"{unit}{'s' if len(rows) > 1 else ''} {listing(data.index[rows[:3]].tolist(), len(rows))}"
    if not subject_columns:
        return text
    labels = data[list(subject_columns)].iloc[rows].drop_duplicates()
    first = ["/".join(map(show, label)) for label in labels.head(3).itertuples(index=False)]
    return f"{text} ({'/'.join(map(str, subject_columns))} {listing(first, len(labels))})"


@dataclass(frozen=True)
class Table:
    """A frame seen through its roles, for checking rules row by row."""

    data: pd.DataFrame
    subject: Sequence[str]
    roles: dict[str, str]

    def values(self, role: str) -> NDArray[np.float64]:
        """Return the role's numbers: NaN where missing, or everywhere if no column has the role."""
        if role in self.roles:
            return numeric(self.data, self.roles[role], self.subject)
        return np.full(len(self.data), np.nan)

    def filled(self, role: str) -> NDArray[np.float64]:
        """Return the role's numbers with 0 for missing, as NONMEM reads them."""
        if role not in self.roles:
            return np.zeros(len(self.data))
        values = self.values(role)
        values[np.isnan(values)] = 0.0
        return values

    def tell(self, rows: NDArray[np.bool_]) -> str:
        """Say where the marked rows are."""
        return place(self.data, self.subject, np.flatnonzero(rows))

    def refuse(self, wrong: NDArray[np.bool_], fault: str, remedy: str, role: str | None = None) -> None:
        """Raise a DataError if any row is `wrong`, quoting the first such cell of `role`."""
        if not np.count_nonzero(wrong):
            return
        rows = np.flatnonzero(wrong)
        where = self.tell(wrong)
        if role in self.roles:
            column = self.roles[role]
            where += f", {'first with' if len(rows) > 1 else 'where'} {column}={show(self.data[column].iloc[rows[0]])}"
        raise DataError(f"{fault}: {where}. {remedy}")
