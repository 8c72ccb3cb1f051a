"""The records that the engine steps through, and the covariates on them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dosing
from pynlmeode.backend.kernels.engine import (
    CARRY,
    DOSE,
    GATHER,
    JUMP,
    MODELLED_DURATION,
    MODELLED_RATE,
    REFRESH,
    RESET,
    UPDATE,
    Records,
)
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, ZERO, Expr, evaluate, names, symbol
from pynlmeode.model.language.history import effect_names
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.old_rules import OldRule
from pynlmeode.problem import risk
from pynlmeode.problem.observations import Observations

# The lines that a dose asks for by its RATE.
MODELLED = {"rate": MODELLED_RATE, "dur": MODELLED_DURATION}
ADDED_STEADY_STATE = 2  # NONMEM's SS = 2

# A column of a Grid's frame. On the rows that were added for a curve or a forecast it has their recorded(TIME); on the
# user's own, NaN.
GRID_TIME = "recorded time on the grid"

# A sample path begins so many cycles before a steady-state dose, from the normal distribution that the filter has
# there. That gives a nonlinear model's states time to take on their true distribution, which may be skewed.
RUN_IN_CYCLES = 10


def starts_of(*keys: NDArray) -> NDArray:
    """Whether each entry begins a new stretch of equal keys."""
    new = np.zeros(len(keys[0]), bool)
    new[:1] = True
    for key in keys:
        new[1:] |= key[1:] != key[:-1]
    return new


class Schedule:
    """The events that can affect a wanted output, by outermost group.

    Some records are inserted, each just before an event whose row it shares, to do one of these things:

    - The engine carries a record's covariates backward, as NONMEM does. To carry one forward instead, a record with
      the old value is put before each change, at the same time.
    - To ``gather`` system noise at the start, for the states' initial covariance.
    - To divide time into pieces no longer than ``step``.
    - To follow a hazard: from time 0, closely near time 0, and up to each reset and steady state.

    Attributes, each with one entry for each record:
        event, row: its position among the events, and in the data.
        time: its time.
        fresh: whether all before it is forgotten. A stretch is the records from one fresh record up to the next.
        inserted, output, dose: whether it is inserted, whether it has a wanted output, and whether it is a dose.
        gathering: for how long it gathers noise, or 0.
        resets: whether the model's states start again. With a hazard or carried(), which go on, that is not fresh.
    """

    def __init__(
        self, observations: Observations, gather: bool = False, step: float = np.inf, carries: bool = False
    ) -> None:
        """``carries`` says that values pass from each record to the next, so that none can be left out."""
        self.observations = observations
        self.columns = observations.columns
        self.model = model = observations.model
        self._own_covariates: dict[Expr, NDArray] = {}
        events = observations.events
        restarts = starts_of(events.subject) | events.reset
        for name, how in model.interpolation.items():
            self._fill(name, how, restarts)

        goes_on = carries or bool(model.hazards)
        if model.follows_time or carries:
            fresh = starts_of(events.subject) if goes_on else restarts | (events.ss == 1)
            event = _up_to_last_wanted(observations.wanted, fresh)
        else:
            fresh = np.ones(len(restarts), bool)
            event = np.flatnonzero(observations.wanted)
        if len(observations.subject) > 1:
            event = event[np.argsort(observations.groups[0][event], kind="stable")]
        self.event = event
        self.time = events.time[event]
        self.fresh = fresh[event]
        self.inserted = np.zeros(len(event), bool)
        self.gathering = np.zeros(len(event))
        self._run_in = np.zeros(len(events.row), np.int64)  # by event: the doses that are given before it
        if gather:
            self._insert_gathering()
        if model.follows_time:
            self._insert_before_changes([name for name, how in model.interpolation.items() if how == "previous"])
        hazards = [model.endpoints[k].arguments[0] for k in model.hazards]
        self.stops_near_zero = any(risk.may_be_infinite_at_zero(h, observations) for h in hazards)
        if hazards:
            self._insert_for_hazards(events.reset | (events.ss > 0))
        if step < np.inf:
            self._insert_steps(step)
        self.row = events.row[self.event]
        self.output = observations.wanted[self.event] & ~self.inserted
        self.dose = events.dose[self.event] & ~self.inserted
        self.resets = self.fresh
        if goes_on:
            changes_states = events.reset | (events.ss == 1)
            self.resets = self.fresh | (changes_states[self.event] & ~self.inserted)

    def _insert(self, counts: NDArray) -> NDArray:
        """Insert this many records before each. Give, for every record, how many places ahead its original is."""
        original = np.repeat(np.arange(len(counts)), 1 + counts)
        new_position = np.cumsum(1 + counts) - 1
        ahead = new_position[original] - np.arange(len(original))
        self.event = self.event[original]
        self.time = self.time[original]
        self.fresh = self.fresh[original] & starts_of(original)
        self.inserted = self.inserted[original] | (ahead > 0)
        self.gathering = np.where(ahead == 0, self.gathering[original], 0.0)
        return ahead

    def _insert_before_changes(self, carried_forward: Sequence[str]) -> None:
        if not carried_forward:
            return
        rows = self.observations.events.row[self.event]
        changes = starts_of(*(self.columns.codes(symbol(name))[0][rows] for name in carried_forward))
        changes[1:] |= changes[:-1] & self.inserted[:-1]  # a gathering record has the row of the event after it
        self._insert(changes & ~self.fresh & ~self.inserted)

    def interval_starts(self) -> NDArray:
        """For each record, the time from which it is approached: its own, if it is fresh or the time goes back."""
        return np.where(self.fresh, self.time, np.minimum(np.roll(self.time, 1), self.time))

    def _insert_for_hazards(self, interrupts: NDArray) -> None:
        """``interrupts`` marks the events that the engine does not simply travel to: resets and steady states."""
        risk_start = risk.risk_starts(self.observations)[self.observations.events.subject[self.event]]
        begins_late = self.fresh & (risk_start < self.time)
        ahead = self._insert(begins_late)
        self.time[ahead > 0] = risk_start[begins_late]

        self._insert(interrupts[self.event] & ~self.inserted & (self.interval_starts() < self.time))

        if self.stops_near_zero:
            passes_zero = (self.interval_starts() < 0) & (self.time > 0)
            ahead = self._insert(passes_zero)
            self.time[ahead > 0] = 0.0
            ahead = self._insert(risk.stops_near_zero(self.interval_starts(), self.time))
            self.time = self.time * risk.STOP_RATIO**ahead

    def _insert_steps(self, step: float) -> None:
        events = self.observations.events
        self._run_in[(events.ss == 1) & (events.ii > 0)] = RUN_IN_CYCLES
        begins_earlier = self.fresh & ~self.inserted
        self.time = self.time - begins_earlier * (self._run_in * events.ii)[self.event]
        gaps = np.where(self.fresh, 0, np.diff(self.time, prepend=0))
        pieces = np.maximum(np.ceil(gaps / step), 1).astype(np.int64)
        ahead = self._insert(pieces - 1)
        self.time = self.time - ahead * np.repeat(gaps / pieces, pieces)

    def _insert_gathering(self) -> None:
        """In each stretch, after its opening doses, gather noise for as long as its first two samples are apart.

        One that opens with a steady state has its covariance from that.
        """
        stretch = np.cumsum(self.fresh) - 1
        first = np.flatnonzero(self.fresh)
        start = self.time[first]

        def least(values: NDArray, among: NDArray) -> NDArray:
            """For each stretch; infinite if none of its records is among these."""
            return np.minimum.reduceat(np.where(among, values, np.inf), first) if len(first) else values

        wanted = self.observations.wanted[self.event]
        measured = self.observations.measured[self.event]
        has_measurements = np.isfinite(least(self.time, measured))
        sample = np.where(has_measurements[stretch], measured, wanted)
        first_sample = least(self.time, sample)
        second_sample = least(self.time, sample & (self.time > first_sample[stretch]))
        after_doses = least(np.arange(len(stretch)), wanted | (self.time > start[stretch])).astype(np.int64)
        is_steady = self.observations.events.ss[self.event[first]] > 0
        new = np.flatnonzero(self._insert(np.bincount(after_doses, minlength=len(stretch))))
        self.time[new] = start
        self.gathering[new] = np.where(np.isfinite(second_sample), second_sample - first_sample, first_sample - start)
        self.gathering[new[is_steady]] = 0.0

    @cached_property
    def _grid_time(self) -> NDArray:
        """By record, the value in the column ``GRID_TIME``."""
        if GRID_TIME not in self.columns.data.columns:
            return np.full(len(self.row), np.nan)
        return self.columns.data[GRID_TIME].to_numpy(float)[self.row]

    @property
    def hands_on(self) -> NDArray:
        """By record, whether carried() and empty() act after it. They act after the user's own records only."""
        return ~self.inserted & np.isnan(self._grid_time)

    def recorded(self, column: Expr) -> NDArray:
        """By record, the value of recorded(column)."""
        is_clock = column is TIME and self.model.follows_time
        values = self.time if is_clock else self.leaf(column)
        if is_clock or (self.model.follows_time and column.value == self.observations.events.roles.get("TIME")):
            return np.where(np.isnan(self._grid_time), values, self._grid_time)
        return values

    @cached_property
    def _previous(self) -> NDArray:
        """For each record, the last one before it that was not inserted; at the start of a stretch, itself."""
        position = np.arange(len(self.event))
        follows_inserted = np.roll(self.inserted, 1)
        candidate = np.where(follows_inserted, 0, position - 1)
        return np.maximum.accumulate(np.where(self.fresh, position, candidate))

    def _fill(self, name: str, how: str, restarts: NDArray) -> None:
        """Fill the gaps in a column by its rule of interpolation, between one restart of the time and the next."""
        if name not in self.columns.data.columns:
            used = self.model.data_names()
            if name not in used:
                raise ModelError(f"interpolation names {name!r}, which is not a column.{suggest(name, used)}")
            return
        missing = self.columns.codes(symbol(name))[0] < 0
        if not missing.any():
            return
        events = self.observations.events
        before, after = _nearest_known(~missing[events.row], restarts)
        if how == "linear":
            values = self.columns.leaf(symbol(name))
            weight = _ratio_or_zero(events.time - events.time[before], events.time[after] - events.time[before])
            filled = values.copy()
            filled[events.row] = (1 - weight) * values[events.row[before]] + weight * values[events.row[after]]
        else:
            rows = np.arange(len(self.columns.data))
            rows[events.row] = events.row[after if how == "next" else before]
            filled = self.columns.data[name].iloc[rows]
        self.columns.replace(name, filled)

    def source(self, values: NDArray, column: str) -> NDArray:
        """A column's values by record. If it is carried forward, an inserted record has that of the record before."""
        if self.model.interpolation.get(column) == "previous":
            return np.where(self.inserted, values[self._previous], values)
        return values

    def covariate(self, key: tuple, values: NDArray) -> Expr:
        """A symbol for values that are not a column of the data."""
        self._own_covariates[symbol(key)] = values.astype(float)
        return symbol(key)

    def leaf(self, leaf: Expr) -> NDArray:
        """The value on each record of a column, of a test of its level, or of a symbol from ``covariate``."""
        if leaf in self._own_covariates:
            return self._own_covariates[leaf]
        return self.source(self.columns.leaf(leaf)[self.row], names([leaf])[0])

    def values(self, expr: Expr, what: str, needed: NDArray | None = None) -> NDArray:
        """The expression on each record; it must be finite where ``needed``, by default everywhere."""
        values = evaluate(expr, self.leaf)
        values = values if np.ndim(values) else np.full(len(self.row), values)
        return self.columns.require(expr, self.row, values if needed is None else np.where(needed, values, 0), what)

    def meanings(self, used: Sequence[Expr]) -> dict[Expr, Expr]:
        """The data columns that are functions of time: the time itself, and those interpolated linearly."""
        time = self.observations.events.roles.get("TIME")
        if not self.model.follows_time:
            return {TIME: self._time_column(time)} if TIME in used else {}
        meanings = {symbol(time): TIME}
        for name, how in self.model.interpolation.items():
            if how == "linear" and symbol(name) in used:
                times = self.observations.events.time[self.event]
                values = self.values(symbol(name), name)
                slope = _ratio_or_zero(values - values[self._previous], times - times[self._previous])
                if slope.any():
                    elapsed = TIME - self.covariate(("record time",), times)
                    meanings[symbol(name)] = symbol(name) + self.covariate(("slope", name), slope) * elapsed
        return meanings

    def _time_column(self, time: str | None) -> Expr:
        """What ``t`` means in a model with no states: a column named t, or else the time column."""
        if time is None and "t" not in self.columns.data.columns:
            raise DataError('The model uses the time t, but the data has no TIME column. Use columns={"TIME": ...}.')
        column = "t" if "t" in self.columns.data.columns and "TIME" not in self.model.columns else time
        return self.covariate(("time",), self.values(symbol(column), "The time"))

    @cached_property
    def dosing(self) -> dict[str, Dosing]:
        """How doses enter each state that receives any."""
        doses = self.event[self.dose]
        dosed = self.observations.events.cmt[doses]
        found = {}
        for index in np.flatnonzero(np.bincount(dosed)):
            state = self.model.states[index]
            found[state] = self._dosing_of(state, doses[dosed == index])
        return found

    def _dosing_of(self, state: str, doses: NDArray) -> Dosing:
        """How these events, which are all the doses into the state, enter it."""
        events = self.observations.events
        lines = self.model.system.lines
        modelled = {}
        for kind, code in MODELLED.items():
            rows = events.row[doses[events.rate[doses] == code]]
            if len(rows) and state not in lines[kind]:
                raise ModelError(
                    f"RATE is {code} at {self.columns.place(rows)}, but the model has no line {kind}({state}) = ..."
                )
            modelled[kind] = lines[kind][state] if len(rows) else ZERO
        dosing = Dosing(
            fraction=lines["f"].get(state, ONE),
            lag=lines["alag"].get(state, ZERO),
            rate=modelled["rate"],
            duration=modelled["dur"],
            infused=bool(events.rate[doses].any()),
            fixed_duration=bool(events.tinf[doses].any()),
            constant_input=bool(((events.ss[doses] > 0) & (events.ii[doses] == 0)).any()),
            rate_at_entry=modelled["rate"] is not ZERO and OldRule.RATE_READ_AT_ENTRY in self.model.old_rules,
            transit_count=lines["transit"].get(state, ZERO),
            transit_time=lines["mtt"].get(state, ZERO),
        )
        if dosing.in_transit:
            self._refuse_unless_plain_transit(state, dosing, infusions=events.row[doses[events.rate[doses] != 0]])
        self._refuse_amount_of_later_row(state, dosing, repeated=bool(events.addl[doses].any()))
        return dosing

    def _refuse_unless_plain_transit(self, state: str, dosing: Dosing, infusions: NDArray) -> None:
        """Transit compartments take boluses, after any lag that is known."""
        if len(infusions):
            raise ModelError(
                f"The doses into {state} pass through transit compartments, so they cannot be infusions, as at "
                f"{self.columns.place(infusions)}. Give those doses another CMT, or no RATE."
            )
        if effect_names([dosing.lag]) or not self.model.parameters.keys().isdisjoint(names([dosing.lag])):
            raise ModelError(
                f"alag({state}) has a parameter in it, but beside transit({state}) a lag must be a number or a column. "
                "The transit compartments estimate the delay."
            )

    def _refuse_amount_of_later_row(self, state: str, dosing: Dosing, repeated: bool) -> None:
        """AMT is 0 on most rows, so a property that is not read on the dose's own row cannot use it."""
        amount = self.observations.events.roles.get("AMT")
        if amount in self.model.interpolation:
            return
        if amount in names([dosing.rate]) and not dosing.rate_at_entry:
            raise ModelError(
                f"rate({state}) depends on {amount}, but a modelled rate is read again from every row until the "
                f"infusion ends. Use a column that holds the amount on every row, or dur({state}) with RATE = -2."
            )
        read_at_entry = [dosing.fraction, dosing.duration, dosing.transit_count, dosing.transit_time]
        if (repeated or dosing.lag is not ZERO) and amount in names(read_at_entry):
            raise ModelError(
                f"The doses into {state} depend on {amount}, but a lagged or repeated dose would read it from a "
                "later row. Use a column that holds the amount on every row."
            )

    def unused_dose_line(self, parameter: str) -> str | None:
        """If the parameter is in a line such as dur(x) that no dose uses: sentences with that cause and its remedy."""
        dosing = self.dosing
        for kind in (*MODELLED, "f", "alag", "transit", "mtt"):
            for state, expr in self.model.system.lines[kind].items():
                if parameter not in names([expr]):
                    continue
                line = f"It is in {kind}({state}), but no dose that is followed by an observation"
                if state not in dosing:
                    return f"{line} goes into {state}. Check the doses' CMT, or remove that line."
                if kind in MODELLED and (dosing[state].rate if kind == "rate" else dosing[state].duration) is ZERO:
                    code = MODELLED[kind]
                    return f"{line} has RATE = {code} there. Set RATE to {code} on those doses, or remove that line."
        return None

    def steady_rows(self, kind: int = 0) -> NDArray:
        """The rows of steady-state records: those with this SS, or all."""
        steady = np.where(self.dose, self.observations.events.ss[self.event], 0)
        return self.row[steady == kind if kind else steady > 0]

    def records(
        self, first: NDArray, covariates: NDArray, steering: Sequence[int], states: Sequence[str], updated: NDArray
    ) -> Records:
        """The engine's records.

        Args:
            first: each run's first record, and one past the last.
            covariates: their values, (records, covariates).
            steering: the columns of those that the states depend on.
            states: the names of the states that are solved.
            updated: whether the states are updated on each record, as by a filter.
        """
        events = self.observations.events
        event = self.event
        amount = np.where(self.dose, events.amt[event], 0.0)
        action = np.zeros(len(event), np.int64)
        action[first[:-1]] = REFRESH
        if steering:
            action[starts_of(*covariates.T[list(steering)])] = REFRESH
        action[self.resets] |= JUMP | RESET
        action[self.resets & ~self.fresh] |= CARRY
        action[amount > 0] |= DOSE
        action[updated] |= UPDATE
        action[self.gathering > 0] |= GATHER
        solved = [states.index(name) if name in states else 0 for name in self.model.states]
        position = np.array([*solved, 0])  # the last is for the records that are no dose, whose cmt is -1
        return Records(
            first=first,
            time=self.time if self.model.follows_time else np.zeros(len(event)),
            action=action,
            output=np.where(self.output, np.cumsum(self.output) - 1, -1),
            covariates=covariates,
            state=position[events.cmt[event]],
            amount=amount,
            rate=events.rate[event],
            duration=events.tinf[event],
            interval=np.where(self.inserted, self.gathering, events.ii[event]),
            repeats=events.addl[event] + self._run_in[event] * self.fresh,
            steady=np.where(self.dose, events.ss[event], 0),
            span=np.ptp(self.time) if len(event) else 0.0,
        )


def _up_to_last_wanted(wanted: NDArray, fresh: NDArray) -> NDArray:
    """The positions of the events of each stretch, up to its last wanted one. Nothing after that matters."""
    position = np.arange(len(wanted))
    last = np.maximum.reduceat(np.where(wanted, position, -1), np.flatnonzero(fresh))
    return np.flatnonzero(position <= last[np.cumsum(fresh) - 1])


def _nearest_known(known: NDArray, restarts: NDArray) -> tuple[NDArray, NDArray]:
    """For each event, the nearest known one at or before it, and at or after it, with no restart between.

    Where one side has none, the other serves for both; where neither has, the event itself.
    """
    own = pd.Series(np.arange(len(known)))
    positions = own.where(known).groupby(np.cumsum(restarts))
    before = positions.ffill()
    after = positions.bfill()
    return before.fillna(after).fillna(own).to_numpy(np.int64), after.fillna(before).fillna(own).to_numpy(np.int64)


def _ratio_or_zero(values: NDArray, gaps: NDArray) -> NDArray:
    """values / gaps, and 0 where no time passes."""
    return np.divide(values, gaps, out=np.zeros(len(gaps)), where=gaps > 0)
