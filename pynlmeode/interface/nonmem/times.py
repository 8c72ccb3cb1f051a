"""NM-TRAN's day-time translation: dates and clock times become hours since each individual's first record."""

from __future__ import annotations

import re
from datetime import date

import numpy as np
from numpy.typing import NDArray

DATE_ORDERS = {"DATE": "mdy", "DAT1": "dmy", "DAT2": "ymd", "DAT3": "ydm"}
DECIMALS = 2  # that a translated time keeps, unless TRANSLATE asks for others
LAST_YEAR_OF_2000S = 50  # of two-digit years, unless LAST20 says otherwise
_CLOCK = re.compile(r"(-?)([0-9]*):([0-9]*)(?::([0-9]+\.?[0-9]*))?")
_COMMON_YEAR = 2001  # for dates without one: February then has 28 days


def clock_hours(text: str) -> float:
    """Hours from ``hh:mm`` or ``hh:mm:ss``."""
    if (found := _CLOCK.fullmatch(text)) is None:
        raise ValueError(text)
    sign, *parts = found.groups()
    hours, minutes, seconds = (float(part or 0) for part in parts)
    return (-1 if sign else 1) * (hours + minutes / 60 + seconds / 3600)


def day_number(text: str, order: str, last_year_of_2000s: int) -> float:
    """A count of days. One number is a day already, two are a day and a month, and three have the year too."""
    if re.fullmatch(r"[-+]?[0-9]+(\.0*)?", text):
        return float(text)
    numbers = re.split(r"[^0-9]", text)
    if len(numbers) == 2:
        order = order.replace("y", "")
    parts = dict(zip(order, numbers, strict=True))
    year = int(parts.get("y", _COMMON_YEAR))
    if "y" in parts and len(parts["y"]) <= 2:
        year += 2000 if year <= last_year_of_2000s else 1900
    day = int(parts["d"])
    if not 1 <= day <= 31:
        raise ValueError(text)
    return date(year, int(parts["m"]), 1).toordinal() + day - 1


def since_start(hours: NDArray, starts: NDArray) -> NDArray:
    """Each time, less that of the last record at or before it that ``starts`` the clock."""
    last_start = np.maximum.accumulate(np.where(starts, np.arange(len(hours)), 0))
    return hours - hours[last_start]
