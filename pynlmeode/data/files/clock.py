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
_DAY_NAME = re.compile(r"^(day|date)|(day|date)s?(?![a-z])", re.I)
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
            role, values = "TIME", _clock_parts(table, values)
        hours = in_hours(table, "TIME", values, notation)
        if (fractional := hours > np.floor(hours)).any():
            table.refuse(
                fractional & each(values, lambda text: ":" not in text, False, bool),
                "A decimal number among clock times may be hours, or hours and minutes",
                "Write it as a clock time: 8.30 is either 8:30 or 8:18.",
                "TIME",
            )
    elif role and not is_text(values) and _is_time_of_day(table, role, columns, order):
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
        if not DATE_ORDERS.keys() & {key.upper() for key in columns}:
            _refuse_unread_dates(table, hours)
        back = pd.Series(hours).groupby(subject).diff().to_numpy() < 0
        table.refuse(
            back & (table.filled("EVID") < 3),
            "The clock time goes back, and there is no date",
            "Add a column DATE, name one with columns={'DATE': ...}, or count hours on past midnight (25:30).",
            "TIME",
        )
    # Rounding lets 8:10 to 20:10 be exactly 12, so that a sample ties with a repeated dose as it should.
    table.data[column] = _since_first(hours, subject).round(10)
    log.notes.append(f"{column} is in hours since each subject's first row.")


def _clock_parts(table: Table, stamps: pd.Series) -> pd.Series:
    """Return the time of day of each date; midnight if none of them has one."""
    clocks = pd.Series(
        each(stamps, lambda text: (m[2] or "0") if (m := _STAMP.fullmatch(text)) else text, dtype=object)
    )
    bare = (clocks == "0").to_numpy()
    table.refuse(
        bare & (clocks.notna() & ~bare).any(),
        "A date has no time of day, though others have",
        "Add the time, as in 2024-01-02T08:00; for midnight, write 00:00.",
        "TIME",
    )
    return clocks


def _since_first(values: NDArray[np.float64], subject: NDArray[np.int64]) -> NDArray[np.float64]:
    return values - pd.Series(values).groupby(subject).transform("first").to_numpy()


def _periods(table: Table, restart: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Number each subject's runs of rows, which begin anew at a reset and at `restart`."""
    subject = group_codes(table.data, table.subject)
    return (
        subject * (len(subject) + 1)
        + pd.Series(restart | (table.filled("EVID") >= 3)).groupby(subject).cumsum().to_numpy()
    )


def _changes(values: pd.Series, groups: NDArray[np.int64]) -> NDArray[np.bool_]:
    return (values.notna() & (values != values.groupby(groups).transform("first"))).to_numpy()


def _out_of_step(table: Table, time: NDArray[np.float64], dates: pd.Series, orders: list[str]) -> NDArray[np.bool_]:
    """Mark the rows where `time` cannot be the time elapsed by the dates, in the unit and order that suit it best."""
    period = _periods(table, time <= 0)
    since = _since_first(np.where(dates.notna(), time, np.nan), period)
    # Hours, days and weeks; and minutes if they count from zero, which tells them from a clock's 0930.
    units = [24, 1, 1 / 7, *[1440] * bool(np.any(time <= 0))]
    found = []
    for order in dict.fromkeys(orders):
        days = _since_first(_day_numbers(dates, order), period)
        unread = np.count_nonzero(np.isnan(days) & dates.notna().to_numpy())
        for per_day in units:
            wrong = np.abs(since / per_day - days) > 1 + 0.1 * np.abs(days)  # nominal times miss their dates a little
            if not (unread or wrong.any()):
                return wrong
            found.append((unread, np.count_nonzero(wrong), wrong))
    return min(found, key=lambda entry: entry[:2])[2]


def _refuse_unread_dates(table: Table, hours: NDArray[np.float64]) -> None:
    """Clock times would all fall on one day, though a column of another name says that the day changes."""
    period = _periods(table, np.zeros(len(hours), dtype=bool))
    for name, values in table.data.items():
        if name in table.roles.values() or not (_DAY_NAME.search(str(name)) or _holds_dates(values)):
            continue
        if np.any(hours > 24) and not _out_of_step(table, hours, values, ["mdy", "dmy"]).any():
            continue  # the hours count on past midnight
        table.refuse(
            _changes(values, period),
            f"The clock times have no date, but column {name!r} changes within a subject",
            f"Pass columns={{'DATE': {name!r}}} if it gives their day, or columns={{'DATE': None}} if not.",
        )


def _holds_dates(values: pd.Series) -> bool:
    return is_text(values) and any(
        _STAMP.fullmatch(text) and (_day_number(text, "mdy") or _day_number(text, "dmy"))
        for text in map(str, values.head(1000).unique())
    )


def _is_time_of_day(table: Table, role: str, columns: Columns, order: str | None) -> bool:
    """Say whether a numeric TIME beside a date is the hour of that day, rather than elapsed time."""
    time, dates = table.values("TIME"), table.data[table.roles[role]]
    changes, mapped = _changes(dates, group_codes(table.data, table.subject)), table.roles[role] in columns.values()
    leave = f"columns={{{role!r}: None}} to leave TIME as it is."
    remedy = f"Write a time of day such as 0930 as 9:30, or pass {leave}"
    if not changes.any():
        return mapped
    if mapped:
        table.refuse(time > 48, "The date changes, but TIME is too large for the hour of the day", remedy, "TIME")
    elif np.any((time < 0) | (time > 24)):
        wrong = _out_of_step(table, time, dates, [order] if order else [DATE_ORDERS[role], "dmy"])
        table.refuse(wrong, "TIME is not the time elapsed between the dates", remedy, "TIME")
    else:
        table.refuse(
            changes,
            "The date changes, and TIME may be either the hour of the day or the time elapsed",
            f"Pass columns={{{role!r}: {table.roles[role]!r}}} for the hour of the day, or {leave}",
        )
    return mapped


def _days(table: Table, role: str, order: str | None) -> NDArray[np.float64]:
    """Return each row's day number, in the one order of day, month and year that is stated or possible."""
    dates = table.data[table.roles[role]]
    # NONMEM's names state the order, but a spreadsheet's "Date" does not.
    # Nor does DATE, if its dates are dotted: those who write them so put the day first.
    named = role != "DATE" or ("DATE" in table.data and not any(re.match(r"\d+\.\d", str(d)) for d in dates.unique()))
    stated = order or (DATE_ORDERS.get(role) if named else None)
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
