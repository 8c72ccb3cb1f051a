"""The rules that a dose's columns must keep."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import Columns, Table, distinct, find_columns, series, to_number

MAX_ADDL = 1_000_000
# NONMEM's codes in RATE for an infusion whose rate or duration the model gives.
MODELLED_RATE = -1
MODELLED_DURATION = -2


class Doses(NamedTuple):
    """Each row's dose columns, checked; 0 (and -1 for `cmt`) where the row is not a dose."""

    dose: NDArray[np.bool_]
    amt: NDArray[np.float64]
    rate: NDArray[np.float64]
    tinf: NDArray[np.float64]
    ii: NDArray[np.float64]
    addl: NDArray[np.int64]
    ss: NDArray[np.int64]
    cmt: NDArray[np.int64]


def no_doses(n: int) -> Doses:
    """Return `n` rows of which none is a dose."""
    return Doses(
        dose=np.zeros(n, dtype=bool),
        amt=np.zeros(n),
        rate=np.zeros(n),
        tinf=np.zeros(n),
        ii=np.zeros(n),
        addl=np.zeros(n, dtype=np.int64),
        ss=np.zeros(n, dtype=np.int64),
        cmt=np.full(n, -1, dtype=np.int64),
    )


def read_doses(table: Table, evid: NDArray[np.float64], states: Sequence[str], blank_is_zero: bool = False) -> Doses:
    """Return the doses, which EVID marks if there is such a column, and a non-zero AMT, RATE or SS if not."""
    given_amt = table.values("AMT")
    blank_amt = np.isnan(given_amt)
    amt = np.where(blank_amt, 0.0, given_amt)
    rate = table.filled("RATE")
    ii = table.filled("II")
    addl = table.filled("ADDL")
    ss = table.filled("SS")
    _check_ranges(table, amt, rate, ii, addl, ss)

    has_evid = "EVID" in table.roles
    if has_evid:
        dose = (evid == 1) | (evid == 4)
        remedy = "Set it to 0 there, or make the row a dose with EVID 1."
    else:
        dose = (amt != 0) | (rate != 0) | (ss != 0)
        remedy = "Set it to 0 there, or make the row a dose by giving its AMT."
    for role, values in {"AMT": amt, "RATE": rate, "II": ii, "ADDL": addl, "SS": ss}.items():
        if role in table.roles:
            table.refuse(~dose & (values != 0), f"{role} must be 0 on a row that is not a dose", remedy, role)

    # The steady state under a constant infusion, or under no input at all. Only these records have no amount.
    constant = (ss > 0) & (amt == 0) & (ii == 0)
    if not blank_is_zero:
        _refuse_blank_amounts(table, dose & blank_amt & ~constant)
    tinf = np.zeros(len(amt))
    if "TINF" in table.roles:
        tinf = _durations(table, amt, rate)
        np.divide(amt, tinf, out=rate, where=tinf > 0)
    table.refuse(
        constant & ((rate == MODELLED_DURATION) | ((rate == 0) & (ss == 2))),
        "SS with AMT=0 and II=0 is a constant infusion, which needs RATE > 0 or RATE=-1",
        "Give the rate, or give AMT and II for repeated doses. The steady state with no dose is SS=1 and RATE=0.",
    )
    _check_intervals(table, amt, ii, addl, ss)

    # A placebo row (EVID 1, AMT 0) often keeps the RATE code of the active arms.
    placebo = (amt == 0) & ~constant
    infuses = rate > 0 if has_evid else rate != 0
    table.refuse(
        placebo & infuses,
        "An infusion has a RATE but no AMT",
        "Give the total amount, or set RATE to 0. For a constant infusion at steady state, use SS=1 and II=0.",
        "RATE",
    )
    rate[placebo] = 0.0
    ss[ss == 3] = 1  # SS=3 differs from SS=1 only in where NONMEM starts its search
    cmt = _dosed_states(table, dose, states)
    return Doses(dose, amt, rate, tinf, ii, addl.astype(np.int64), ss.astype(np.int64), cmt)


def _refuse_blank_amounts(table: Table, blank: NDArray[np.bool_]) -> None:
    if "AMT" in table.roles:
        fault = f"A dose has no amount in {table.roles['AMT']}"
        remedy = "Fill it in: 0 if nothing was given. A row that is no dose has EVID 2, or 3 for a reset."
    else:
        fault = "The data has doses but no AMT column"
        remedy = "Name the column of amounts with columns={'AMT': ...}."
    table.refuse(blank, fault, remedy)


def _check_intervals(
    table: Table, amt: NDArray[np.float64], ii: NDArray[np.float64], addl: NDArray[np.float64], ss: NDArray[np.float64]
) -> None:
    """A dose has an interval II if and only if it repeats, by SS or ADDL."""
    table.refuse(
        (ss > 0) & (amt > 0) & (ii == 0),
        "A steady-state dose needs its interval, II > 0",
        "Give II, or set AMT to 0 for a constant infusion.",
    )
    table.refuse((addl > 0) & (ii == 0), "ADDL needs an interval, II > 0", "Give II, or set ADDL to 0.", "ADDL")
    table.refuse(
        (ss == 0) & (ii > 0) & (addl == 0),
        "II is given without ADDL or SS, so the dose would not repeat",
        "Give ADDL or SS, or set II to 0 for a single dose.",
        "II",
    )


def refuse_unread_routes(table: Table, doses: Doses, columns: Columns) -> None:
    """Other programs give a dose's duration and route in columns that, if ignored, would leave plain boluses."""
    given = doses.amt > 0
    found = find_columns(table.data, ("TINF", "DUR", "ADM"), columns)
    for role in ("TINF", "DUR"):
        if role in found and "TINF" not in table.roles:
            durations = pd.to_numeric(series(table.data, found[role]), errors="coerce").to_numpy(float, na_value=0)
            table.refuse(
                given & (doses.rate == 0) & (durations > 0),
                f"Column {found[role]!r} gives a duration to a dose that would be a bolus",
                f"Pass columns={{'TINF': {found[role]!r}}} for an infusion, or columns={{{role!r}: None}} for a bolus.",
            )
    if "ADM" in found and "CMT" not in table.roles:
        routes = distinct(series(table.data, found["ADM"]))[0]
        first_route = routes[given.argmax()]
        table.refuse(
            given & (routes != first_route),
            f"The doses differ in {found['ADM']}, but would all enter the first state",
            f"Pass columns={{'CMT': {found['ADM']!r}}} if it numbers the dosed states, or columns={{'ADM': None}}.",
        )


def _check_ranges(
    table: Table,
    amt: NDArray[np.float64],
    rate: NDArray[np.float64],
    ii: NDArray[np.float64],
    addl: NDArray[np.float64],
    ss: NDArray[np.float64],
) -> None:
    remedy = "Correct it, or if it means missing, declare it with pn.read(..., missing=[...])."
    for role, values in (("AMT", amt), ("II", ii)):
        if role in table.roles:
            table.refuse((values < 0) | np.isinf(values), f"{role} must be finite and not negative", remedy, role)
    if "RATE" in table.roles:
        wrong = np.isinf(rate) | ((rate < 0) & (rate != MODELLED_RATE) & (rate != MODELLED_DURATION))
        fault = "RATE must be 0 (bolus), a finite rate, -1 (modelled rate) or -2 (modelled duration)"
        table.refuse(wrong, fault, remedy, "RATE")
    if "ADDL" in table.roles:
        table.refuse(
            addl < 0,
            "A negative ADDL, NONMEM's empirical steady state, is not supported",
            "Use SS=1 with ADDL=0 for the steady state, or a positive ADDL for a given number of doses.",
            "ADDL",
        )
        fault = f"ADDL must be a whole number from 0 to {MAX_ADDL:,}"
        table.refuse(not_whole(addl, MAX_ADDL), fault, "Correct it, or use SS=1 for dosing without end.", "ADDL")
    if "SS" in table.roles:
        table.refuse(not_whole(ss, 3), "SS must be 0, 1, 2 or 3", remedy, "SS")


def not_whole(values: NDArray[np.float64], largest: int) -> NDArray[np.bool_]:
    """Mark the values that are not one of 0, 1, ..., `largest`."""
    return (values < 0) | (values > largest) | (values != np.floor(values))


def _durations(table: Table, amt: NDArray[np.float64], rate: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return each infusion's duration from TINF; 0 on other rows."""
    duration = np.where(amt > 0, table.filled("TINF"), 0.0)
    fault = "The infusion duration must be finite and not negative"
    table.refuse((duration < 0) | np.isinf(duration), fault, "Correct it; 0 means a bolus.", "TINF")
    table.refuse((duration > 0) & (rate != 0), "A dose has both a RATE and a duration", "Keep one of them.", "TINF")
    return duration


def _dosed_states(table: Table, dose: NDArray[np.bool_], states: Sequence[str]) -> NDArray[np.int64]:
    """Return the position in `states` of the state that each dose enters; -1 on other rows."""
    if "CMT" not in table.roles:
        return np.where(dose, 0, -1).astype(np.int64)
    cmt = compartment_numbers(series(table.data, table.roles["CMT"]), states)
    table.refuse(
        cmt < 0,
        "A negative CMT, which switches a compartment off, is not supported",
        "For urine, let a state accumulate and fit the cumulative amount.",
        "CMT",
    )
    table.refuse(
        dose & not_whole(cmt, len(states)),
        "A dose goes to a compartment that the model does not have",
        f"CMT must be the number or name of a state: {', '.join(f'{k} {s}' for k, s in enumerate(states, 1))}.",
        "CMT",
    )
    return np.where(dose, np.maximum(cmt, 1) - 1, -1).astype(np.int64)


def compartment_numbers(values: pd.Series, states: Sequence[str]) -> NDArray[np.float64]:
    """Return a CMT column counted from 1, with 0 for the default and infinity for a name that is no state."""
    if isinstance(values.dtype, np.dtype) and values.dtype.kind in "fiu":
        numbers = values.to_numpy().astype(np.float64)
        return np.where(np.isnan(numbers), 0.0, numbers)
    codes, labels = distinct(values)
    return np.array([*(_compartment_number(label, states) for label in labels), 0.0])[codes]


def _compartment_number(label: object, states: Sequence[str]) -> float:
    if isinstance(label, str) and label.strip() in states:
        return states.index(label.strip()) + 1
    number = to_number(label)
    if number is None:
        return np.inf
    return 0.0 if np.isnan(number) else number
