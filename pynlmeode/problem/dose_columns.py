"""Refusing a data column in a d/dt line that holds the time since the last dose, or the time of that dose.

The solver holds a column at one value from each record to the next. Such a column therefore gives a plausible wrong
answer, where ``tad()`` gives the right one. It is known by its values, and in doubtful cases by its name.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dynamics
from pynlmeode.errors import ModelError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import Expr, dependents, leaves, symbol, walk
from pynlmeode.model.old_rules import OldRule
from pynlmeode.problem.schedule import Schedule

ELAPSED_NAMES = {"TAD", "TALD", "TSLD", "TSD", "TAPD", "TPD", "NTAD", "ATAD", "APRLT", "ARRLT", "NPRLT", "NRRLT"}
DOSE_TIME_NAMES = {"TDOS", "TDOSE", "TLAST", "TLD", "TOLD", "DOSETIME", "DOSTIM", "DTIME"}
OTHER_UNITS = (60.0, 1 / 60, 24.0, 1 / 24)  # minutes against hours, and hours against days
ROUNDING = 0.02  # the relative error of a time that was written with few digits
LEAST_MATCHING = 0.8  # the share of the records on which a column must match; the rest may be slips or nominal times
EXACT = 1e-6  # the relative error below which a column that is interpolated follows the time


class _LastDose(NamedTuple):
    """When the last dose was given, on each record; NaN before any."""

    recorded: NDArray  # the time of its row
    actual: NDArray  # counting that row's ADDL
    following: NDArray  # when the next of that row's ADDL doses is due; infinite if none is


def refuse_dose_time_columns(schedule: Schedule, dynamics: Dynamics) -> None:
    """Check each data column in the d/dt lines of these dynamics, in which the parameters' formulas are written out."""
    columns = [leaf for leaf in dynamics.covariates if leaf.op == "symbol" and isinstance(leaf.value, str)]
    if not columns or not schedule.dose.any() or OldRule.DOSE_TIME_COLUMNS in schedule.model.old_rules:
        return
    rhs = dynamics.rhs
    used = leaves(rhs)
    for name in [column.value for column in columns if column in used]:
        values = schedule.leaf(symbol(name))
        if _changes(schedule, values).any():
            _refuse_elapsed_time(schedule, name, values)
        if TIME in used and _is_subtracted_from_time(name, rhs):
            _refuse_dose_time(schedule, name, values)


def _is_subtracted_from_time(name: str, rhs: Sequence[Expr]) -> bool:
    """Whether the column is set against the time, as in ``t - TDOS - lag`` or ``t > TDOS + 2``."""
    with_time = dependents(rhs, [TIME])
    with_column = dependents(rhs, [symbol(name)])
    for node in walk(rhs):
        if node.op in ("sub", "add", "lt", "le"):
            sides = {(arg in with_time, arg in with_column) for arg in node.args}
            if sides == {(True, False), (False, True)}:
                return True
    return False


def _changes(schedule: Schedule, values: NDArray) -> NDArray:
    """Whether each record's value differs from that of the record before it in its stretch."""
    return (np.diff(values, prepend=values[:1]) != 0) & ~schedule.resets


def _last_doses(schedule: Schedule) -> Iterator[_LastDose]:
    """The last dose of any kind; and, if several states get doses, the last into each."""
    events = schedule.observations.events
    state = events.cmt[schedule.event]
    dosed = np.unique(state[schedule.dose])
    choices = [schedule.dose]
    if len(dosed) > 1:
        choices += [schedule.dose & (state == one) for one in dosed]
    position = np.arange(len(state))
    for chosen in choices:
        record = np.maximum.accumulate(np.where(chosen | schedule.resets, position, 0))
        recorded = np.where(chosen[record], schedule.time[record], np.nan)
        repeats = events.addl[schedule.event[record]]
        interval = np.where(repeats > 0, events.ii[schedule.event[record]], 1.0)
        given = np.minimum(np.floor((schedule.time - recorded) / interval), repeats)
        actual = recorded + given * interval
        yield _LastDose(recorded, actual, following=np.where(given < repeats, actual + interval, np.inf))


def _mostly(matches: NDArray) -> bool:
    return len(matches) > 0 and matches.mean() >= LEAST_MATCHING


def _is_elapsed_time(schedule: Schedule, values: NDArray) -> bool:
    """Whether the values are the time since the last dose, at two or more different times after it."""
    for last in _last_doses(schedule):
        has_repeats = (last.actual > last.recorded).any()
        for dose_time in (last.recorded, last.actual) if has_repeats else (last.recorded,):
            elapsed = schedule.time - dose_time
            compared = (elapsed > 0) & ~schedule.dose & ~schedule.inserted & np.isfinite(values)
            if not compared.any() or np.ptp(elapsed[compared]) == 0:
                continue
            ratios = values[compared] / elapsed[compared]
            if _mostly(np.abs(ratios - 1) <= ROUNDING):
                return True
            # In another unit, a column that never starts again may as well be the study day.
            starts_again = (np.diff(dose_time) > 0) & (elapsed[:-1] > 0) & ~schedule.resets[1:]
            if starts_again.any() and any(_mostly(np.abs(ratios / unit - 1) <= ROUNDING) for unit in OTHER_UNITS):
                return True
    return False


def _follows_time(schedule: Schedule, name: str, values: NDArray) -> bool:
    """Whether linear interpolation makes the column rise at one speed throughout, as the time does."""
    if schedule.model.interpolation.get(name) != "linear":
        return False
    gaps = np.diff(schedule.observations.events.time[schedule.event])
    passes = (gaps > 0) & ~schedule.resets[1:]
    speeds = np.diff(values)[passes] / gaps[passes]
    return bool(np.allclose(speeds, speeds[:1], rtol=EXACT, atol=0))


def _refuse_elapsed_time(schedule: Schedule, name: str, values: NDArray) -> None:
    if _follows_time(schedule, name, values):
        return
    if name.upper() in ELAPSED_NAMES or _is_elapsed_time(schedule, values):
        place = schedule.columns.place(schedule.row[_changes(schedule, values)])
        raise ModelError(
            f"Column {name!r} holds the time since a dose, and a d/dt line depends on it. Between records a column "
            f"does not follow the time, so the result would be wrong (it changes at {place}). Write tad() in its place."
        )


def _refuse_dose_time(schedule: Schedule, name: str, values: NDArray) -> None:
    """Refuse a column of dose times wherever the solver would hold it at another time than the last dose's."""
    is_named = name.upper() in DOSE_TIME_NAMES
    gaps = np.diff(schedule.time, prepend=schedule.time[:1])
    for last in _last_doses(schedule):
        compared = np.isfinite(last.recorded) & ~schedule.inserted
        matches = np.isclose(values, last.recorded) | np.isclose(values, last.actual)
        if not _mostly(matches[compared]):
            continue
        # A column that never changes may as well be the time of the first dose, or a number that happens to equal it.
        if not (is_named or _changes(schedule, values).any() or _replaces_doses(schedule)):
            continue
        # A record's value holds on the interval before it. The last dose must be the same one throughout that.
        at_start = np.roll(last.actual, 1)
        dose_within = np.roll(last.following, 1) < schedule.time
        is_right = np.isclose(values, at_start) & ~dose_within
        wrong = (gaps > 0) & ~schedule.resets & np.isfinite(at_start) & ~is_right
        if wrong.any():
            place = schedule.columns.place(schedule.row[wrong])
            raise ModelError(
                f"Column {name!r} holds the time of the last dose, and a d/dt line depends on it. It does not change "
                f"when the doses do, so the result would be wrong before {place}. Write tad() in place of t - {name}."
            )
        return


def _replaces_doses(schedule: Schedule) -> bool:
    """Whether a line f(x) = 0 discards the doses, so that the equations must be giving them by themselves."""
    return any(dosing.fraction.op == "const" and not dosing.fraction.value for dosing in schedule.dosing.values())
