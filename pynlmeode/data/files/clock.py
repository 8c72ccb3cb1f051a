"""Turning clock times and dates into hours."""

import re
from datetime import date

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import Columns, Table, group_codes
from pynlmeode.data.files.cells import Notation, each, is_text
from pynlmeode.data.files.log import Log
from pynlmeode.errors import DataError

DATE_ORDERS = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}

_MONTHS = ("JAN", "FEB", "MAR", "APR", "MAY", "JUN", "JUL", "AUG", "SEP", "OCT", "NOV", "DEC")
_CLOCK = re.compile(r"(-?)(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))? *(?:([AP])M)? *(?:Z|([-+]\d\d):?(\d\d)?)?", re.I)
_DATE = r"\d+[-/. ]\d+[-/. ]\d+|\d+[-/. ]?[A-Z]{3,9}[-/. ]?\d+|[A-Z]{3,9}\.? \d+,? \d+"
_STAMP = re.compile(rf"({_DATE})(?:[T :] *(\d+:.*))?", re.I)
_NO_YEAR = 1  # not a leap year


def clock_hours(text: str, notation: Notation) -> float | None:
    """Return the hours in "8:30", "8:30:15", "8:30 PM" or a plain number; None for anything else."""
    if not (match := _CLOCK.fullmatch(text)):
        return notation.number(text)
    sign, hour, minute, second, half, zone, zone_minute = match.groups()
    if half and int(hour) > 12:
        return None
    hours = int(hour) % 12 + 12 * (half.upper() == "P") if half else int(hour)
    total = (hours + int(minute) / 60 + float(second or 0) / 3600) * (-1 if sign else 1)
    return total - (int(zone) + int(zone[0] + (zone_minute or "0")) / 60 if zone else 0)


def has_clock(values: pd.Series) -> bool:
    """Say whether a column holds clock times or dates."""
    return is_text(values) and any(
        _CLOCK.fullmatch(text) or _STAMP.fullmatch(text) for text in values.dropna().unique()
    )


def in_hours(table: Table, role: str, cells: pd.Series, notation: Notation) -> NDArray[np.float64]:
    """Return the clock times `cells`, which are the role's, as hours."""
    hours = each(cells, lambda text: clock_hours(text, notation))
    wrong = np.isnan(hours) & cells.notna().to_numpy()
    table.refuse(wrong, f"{role} cannot be read as a time", "Write it as 8:30, 8:30:15 or a number of hours.", role)
    return hours


def elapsed_hours(table: Table, notation: Notation, columns: Columns, order: str | None, log: Log) -> None:
    """Replace a TIME of clock times, dates or both by the hours since each subject's first row."""
    column = table.roles["TIME"]
    values = table.data[column]
    role = next((role for role in DATE_ORDERS if role in table.roles), None)
    if has_clock(values):
        stamped = any(_STAMP.fullmatch(text) for text in values.cat.categories)
        if stamped:
            role, values = "TIME", pd.Series(each(values, _clock_part, dtype=object))
        hours = in_hours(table, "TIME", values, notation)
    elif role and not is_text(values) and _is_time_of_day(table, role, columns):
        hours = table.values("TIME")
    else:
        return
    if not table.subject and "ID" not in {key.upper() for key in columns}:
        for name in table.data.columns:
            if name not in table.roles.values() and table.data[name].nunique() > 1:
                raise DataError(
                    f"Clock times count from each subject's first row, but there is no ID column. If {name!r} or "
                    "another tells the subjects apart, pass columns={'ID': ...}; for one subject, columns={'ID': None}."
                )
    subject = group_codes(table.data, table.subject)
    if role:
        days = _days(table, role, order)
        table.refuse(np.isnan(days) & ~np.isnan(hours), "The date is missing", "Give it on every row.")
        _require_year_over_february(table, days, subject)
        hours = hours + 24 * _since_first(days, subject)
    else:
        back = pd.Series(hours).groupby(subject).diff().to_numpy() < 0
        table.refuse(
            back & (table.filled("EVID") < 3),
            "The clock time goes back, and there is no date",
            "Add a column DATE, or count hours on past midnight (25:30).",
            "TIME",
        )
    # Rounding lets 8:10 to 20:10 be exactly 12, so that a sample ties with a repeated dose as it should.
    table.data[column] = _since_first(hours, subject).round(10)
    log.notes.append(f"{column} is in hours since each subject's first row.")


def _clock_part(text: str) -> str:
    return (stamp[2] or "0") if (stamp := _STAMP.fullmatch(text)) else text


def _since_first(values: NDArray[np.float64], subject: NDArray[np.int64]) -> NDArray[np.float64]:
    return values - pd.Series(values).groupby(subject).transform("first").to_numpy()


def _is_time_of_day(table: Table, role: str, columns: Columns) -> bool:
    """Say whether a numeric TIME beside a date is the hour of that day, rather than elapsed time."""
    if table.roles[role] in columns.values():
        return True
    time = table.values("TIME")
    if np.any((time < 0) | (time > 24)):
        return False
    dates = table.data[table.roles[role]]
    first = dates.groupby(group_codes(table.data, table.subject)).transform("first")
    table.refuse(
        (dates.notna() & (dates != first)).to_numpy(),
        "The date changes, and TIME may be either the hour of the day or the time elapsed",
        f"Pass columns={{{role!r}: {table.roles[role]!r}}} for the hour of the day, "
        f"or columns={{{role!r}: None}} to leave TIME as it is.",
    )
    return False


def _days(table: Table, role: str, order: str | None) -> NDArray[np.float64]:
    """Return each row's day number, in the one order of day, month and year that is stated or possible."""
    dates = table.data[table.roles[role]]
    # NONMEM's names state the order, but a spreadsheet's "Date" does not.
    stated = order or (DATE_ORDERS[role] if role in DATE_ORDERS and (role != "DATE" or "DATE" in table.data) else None)
    readings = [_day_numbers(dates, candidate) for candidate in ([stated] if stated else ["mdy", "dmy"])]
    days, *others = sorted(readings, key=lambda reading: np.isnan(reading).sum())
    remedy = "Give the order of day, month and year with date_order='dmy', 'mdy', 'ymd' or 'ydm'."
    fault = f"A date cannot be read{f' in the order {stated!r}' if stated else ''}"
    table.refuse(np.isnan(days) & dates.notna().to_numpy(), fault, f"Correct it. {remedy}", role)
    for other in others:
        if np.isnan(other).sum() == np.isnan(days).sum():
            table.refuse(np.abs(other - days) > 0, "A date may have the day or the month first", remedy, role)
    return days


def _day_numbers(dates: pd.Series, order: str) -> NDArray[np.float64]:
    return each(dates, lambda text: _day_number(text, order))


def _day_number(text: str, order: str) -> float | None:
    if re.fullmatch(r"-?\d{1,5}(\.0)?", text):  # a study day; kept apart from the days of _NO_YEAR
        return float(text) - 1e6
    if stamp := _STAMP.fullmatch(text):
        text = stamp[1]
    fields = re.findall(r"\d+|[A-Z]+", re.sub(r"^(\d{4})(\d\d)(\d\d)$", r"\1-\2-\3", text).upper())
    if len(fields) not in (2, 3):
        return None
    if len(fields[0]) == 4 and fields[0].isdigit() and (order != "ydm" or (stamp and stamp[2])):
        order = "ymd"
    elif fields[0].isalpha():
        order = "mdy"
    elif fields[1].isalpha() and order != "ymd":
        order = "dmy"
    part = dict(zip(order if len(fields) == 3 else order.replace("y", ""), fields, strict=True))
    try:
        year = int(part.get("y", _NO_YEAR))
        if len(part.get("y", "")) in (1, 2):
            year += 1900 if year > 50 else 2000  # NONMEM's default
        month = _MONTHS.index(part["m"][:3]) + 1 if part["m"].isalpha() else int(part["m"])
        return date(year, month, int(part["d"])).toordinal()
    except (ValueError, OverflowError):
        return None


def _require_year_over_february(table: Table, days: NDArray[np.float64], subject: NDArray[np.int64]) -> None:
    march, end = date(_NO_YEAR, 3, 1).toordinal(), date(_NO_YEAR, 12, 31).toordinal()
    first = days - _since_first(days, subject)
    table.refuse(
        (first > 0) & (first <= end) & ((days < first) | (days > end) | ((first < march) & (days >= march))),
        "Dates without a year pass the end of February or of the year",
        "Add the year to every date.",
    )
