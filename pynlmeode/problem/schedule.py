"""The records that the engine steps through, and the covariates on them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dosing
from pynlmeode.backend.kernels.engine import DOSE, JUMP, REFRESH, RESET, Records
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.equations import TIME
from pynlmeode.model.expression import ONE, ZERO, Expr, evaluate, names, symbol
from pynlmeode.problem.observations import Observations


def starts_of(*keys: NDArray) -> NDArray:
    """Whether each entry begins a new stretch of equal keys."""
    new = np.zeros(len(keys[0]), bool)
    new[:1] = True
    for key in keys:
        new[1:] |= key[1:] != key[:-1]
    return new


class Schedule:
    """The events that can affect a wanted output, by outermost group.

    The engine carries a record's covariates backward, as NONMEM does. To carry one forward instead, a ``carrier``
    record with the old value is put before each change, at the same time.
    """

    def __init__(self, observations: Observations) -> None:
        self.observations, self.columns = observations, observations.columns
        self.model = model = observations.model
        events, wanted = observations.events, observations.wanted
        self._own: dict[Expr, NDArray] = {}
        fresh = starts_of(events.subject) | events.reset
        for name, how in model.interpolation.items():
            self._fill(name, how, fresh)
        if model.states:
            fresh = fresh | (events.ss == 1)
            # Nothing after the last wanted record of a stretch matters.
            stretch, position = np.cumsum(fresh) - 1, np.arange(len(wanted))
            last = np.maximum.reduceat(np.where(wanted, position, -1), np.flatnonzero(fresh))
            event = np.flatnonzero(position <= last[stretch])
        else:
            event, fresh = np.flatnonzero(wanted), np.ones(len(wanted), bool)
        if len(observations.subject) > 1:
            event = event[np.argsort(observations.groups[0][event], kind="stable")]
        self.carrier = np.zeros(len(event), bool)
        held = [name for name, how in model.interpolation.items() if how == "previous"]
        if model.states and held:
            changes = (
                starts_of(*(self.columns.codes(symbol(name))[0][events.row[event]] for name in held)) & ~fresh[event]
            )
            event = np.repeat(event, 1 + changes)
            self.carrier = np.r_[event[1:] == event[:-1], False][: len(event)]
        self.event, self.row, self.time = event, events.row[event], events.time[event]
        self.fresh = fresh[event]  # where all that went before is forgotten
        self.output = wanted[event] & ~self.carrier
        self.dose = events.dose[event] & ~self.carrier

    def _fill(self, name: str, how: str, fresh: NDArray) -> None:
        """Fill the gaps in a column by its own rule, within each stretch of time."""
        if name not in self.columns.data.columns or not (self.columns.codes(symbol(name))[0] < 0).any():
            return
        events, stretch = self.observations.events, np.cumsum(fresh)
        known = self.columns.codes(symbol(name))[0][events.row] >= 0
        source = pd.Series(np.where(known, np.arange(len(known)), np.nan)).groupby(stretch)
        before, after, own = source.ffill(), source.bfill(), pd.Series(np.arange(len(known)))
        before, after = (a.fillna(b).fillna(own).to_numpy(np.int64) for a, b in ((before, after), (after, before)))
        rows = np.arange(len(self.columns.data))
        rows[events.row] = events.row[after if how == "next" else before]
        filled = self.columns.data[name].iloc[rows]
        if how == "linear":
            values, gap = self.columns.leaf(symbol(name)), events.time[after] - events.time[before]
            weight = np.where(gap > 0, events.time - events.time[before], 0) / np.where(gap > 0, gap, 1)
            filled = values.copy()
            filled[events.row] = (1 - weight) * values[events.row[before]] + weight * values[events.row[after]]
        self.columns.replace(name, filled)

    def source(self, values: NDArray, column: str) -> NDArray:
        """Values by record; a carrier has those of the record before it if the column is carried forward."""
        if self.model.interpolation.get(column) == "previous":
            return np.where(self.carrier, np.roll(values, 1), values)
        return values

    def covariate(self, key: tuple, values: NDArray) -> Expr:
        """A symbol for values that are not a column of the data."""
        self._own[symbol(key)] = values.astype(float)
        return symbol(key)

    def leaf(self, leaf: Expr) -> NDArray:
        if leaf in self._own:
            return self._own[leaf]
        return self.source(self.columns.leaf(leaf)[self.row], names([leaf])[0])

    def values(self, expr: Expr, what: str, needed: NDArray | None = None) -> NDArray:
        """The expression on each record; it must be finite where ``needed``, by default everywhere."""
        values = evaluate(expr, self.leaf)
        values = values if np.ndim(values) else np.full(len(self.row), values)
        return self.columns.require(expr, self.row, values if needed is None else np.where(needed, values, 0), what)

    def meanings(self, used: Sequence[Expr]) -> dict[Expr, Expr]:
        """The data columns that are functions of time: the time itself, and those interpolated linearly."""
        time = self.observations.events.roles.get("TIME")
        if not self.model.states:
            return {TIME: self._time_column(time)} if TIME in used else {}
        meanings = {symbol(time): TIME}
        for name, how in self.model.interpolation.items():
            if how == "linear" and symbol(name) in used:
                gap, rise = np.diff(self.time, prepend=0), np.diff(self.values(symbol(name), name), prepend=0)
                slope = np.where(self.fresh | (gap <= 0), 0, rise / np.where(gap > 0, gap, 1))
                if slope.any():
                    elapsed = TIME - self.covariate(("record time",), self.time)
                    meanings[symbol(name)] = symbol(name) + self.covariate(("slope", name), slope) * elapsed
        return meanings

    def _time_column(self, time: str | None) -> Expr:
        if time is None and "t" not in self.columns.data.columns:
            raise DataError('The model uses the time t, but the data has no TIME column. Use columns={"TIME": ...}.')
        column = "t" if "t" in self.columns.data.columns and "TIME" not in self.model.columns else time
        return self.covariate(("time",), self.values(symbol(column), "The time"))

    def dosing(self) -> dict[str, Dosing]:
        """How doses enter each state that receives any."""
        events, lines, found = self.observations.events, self.model.system.lines, {}
        doses = self.event[self.dose]
        states, rates = events.cmt[doses], events.rate[doses]
        for index in np.flatnonzero(np.bincount(states)):
            state, own = self.model.states[index], states == index
            modelled = []
            for code, kind in ((-1, "rate"), (-2, "dur")):
                rows = events.row[doses[own & (rates == code)]]
                if len(rows) and state not in lines[kind]:
                    raise ModelError(
                        f"RATE is {code} at {self.columns.place(rows)}, but the model has no line {kind}({state}) = ..."
                    )
                modelled.append(lines[kind][state] if len(rows) else ZERO)
            fraction, lag = lines["f"].get(state, ONE), lines["alag"].get(state, ZERO)
            found[state] = Dosing(fraction, lag, modelled[0], modelled[1], bool(rates[own].any()))
        return found

    def steady_rows(self, kind: int = 0) -> NDArray:
        """The rows of steady-state records: those of this kind, or all."""
        steady = self.observations.events.ss[self.event] * self.dose
        return self.row[steady == kind if kind else steady > 0]

    def records(self, first: NDArray, covariates: NDArray, steering: Sequence[int], states: Sequence[str]) -> Records:
        """The engine's records, for runs that begin at ``first``."""
        events, event, dose = self.observations.events, self.event, self.dose
        refresh = self.fresh.copy() if states else np.zeros(len(event), bool)
        refresh[first[:-1]] = True
        if steering:
            refresh |= starts_of(*covariates.T[list(steering)])
        amount = events.amt[event] * dose
        position = np.array([*(states.index(name) if name in states else 0 for name in self.model.states), 0])
        return Records(
            first=first,
            time=self.time,
            action=(JUMP | RESET) * self.fresh + REFRESH * refresh + DOSE * (amount > 0),
            output=np.where(self.output, np.cumsum(self.output) - 1, -1),
            covariates=covariates,
            state=position[events.cmt[event]],
            amount=amount,
            rate=events.rate[event],
            interval=events.ii[event],
            repeats=events.addl[event],
            steady=events.ss[event] * dose,
            span=(np.ptp(self.time) if len(event) else 0) or 1.0,
        )
