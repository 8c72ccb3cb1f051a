"""The doses that a patient is to get next: all but their amount."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.data.doses import compartment_numbers
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.language.equations import DOSE_PROPERTIES
from pynlmeode.model.language.expression import label, leaves, names
from pynlmeode.model.language.history import RECORDED, calls, name_in
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.model import Model
from pynlmeode.problem.carried import carried_quantities, choices
from pynlmeode.problem.observations import Observations
from pynlmeode.results.dosing.window import dose_times
from pynlmeode.results.grid import Grid


def positive(value: Any, what: str) -> float:
    """The argument called ``what``, which must be a finite number above zero."""
    if isinstance(value, bool) or not isinstance(value, int | float | np.number) or not 0 < value < math.inf:
        raise ModelError(f"{what} must be a positive number, not {value!r}.")
    return float(value)


@dataclass(frozen=True)
class Plan:
    """A dose ``every`` so often from the time ``at``: ``count`` of them, or with None at steady state.

    duration, rate: of an infusion; at most one is set. A negative rate is NONMEM's code for a modelled one.
    by_duration: whether an infusion is recorded by its duration, and not by its rate.
    usual: the amount of the patient's last dose, or 1.
    cells: the further columns of the dose's record.
    record_each: whether each dose needs a record of its own, as the model reads the records and would miss ADDL's.
    """

    every: float
    at: float
    count: int | None
    duration: float | None
    rate: float | None
    by_duration: bool
    usual: float
    cells: dict[str, Any] = field(default_factory=dict)
    record_each: bool = False

    @property
    def end(self) -> float:
        """When the last dose's interval ends."""
        return self.at + self.every * (self.count or 1)

    @property
    def largest(self) -> float:
        """The largest amount that can be infused before the next dose is due."""
        return self.rate * self.every if self.rate and self.rate > 0 else math.inf

    def duration_of(self, amount: float) -> float | None:
        """How long an infusion of this amount lasts; None if it is a bolus, or the model decides."""
        return amount / self.rate if self.rate and self.rate > 0 else self.duration

    def records(self, amount: float) -> pd.DataFrame:
        """The doses, as one record if possible."""
        row: dict[str, Any] = {"TIME": self.at, "AMT": amount}
        times = [self.at]
        if self.count is None:
            row |= {"II": self.every, "SS": 1}
        elif self.record_each:
            times = [self.at + k * self.every for k in range(self.count)]
        elif self.count > 1:
            row |= {"II": self.every, "ADDL": self.count - 1}
        duration = self.duration_of(amount)
        if duration:
            row |= {"TINF": duration} if self.by_duration else {"RATE": amount / duration}
        elif self.rate is not None:
            row |= {"TINF": 0.0} if self.by_duration and not self.rate else {"RATE": self.rate}
        return pd.DataFrame([row | self.cells | {"TIME": time} for time in times])


def plan_for(
    grid: Grid, every: Any, at: Any, count: Any, duration: Any, rate: Any, into: Any, covariates: dict[str, Any]
) -> Plan:
    """The plan for the patient whose records are in ``grid``. What is not given follows their last dose."""
    observations = grid.observations
    events = observations.events
    every = positive(every, "every")
    if not (count is None or (isinstance(count, int | np.integer) and not isinstance(count, bool) and count > 0)):
        raise ModelError(f"count must be a whole number of doses from 1, or None for steady state; not {count!r}.")
    count = None if count is None else int(count)
    if count is None and _changes_from_dose_to_dose(observations):
        raise ModelError(
            "The equations depend on the records' times, or on a value that builds up from record to record, so there "
            "is no steady state. Give count=, in doses."
        )
    given = np.flatnonzero(events.dose & (events.amt > 0))
    last = given[-1] if len(given) else None

    for name in covariates:
        if name not in observations.data.columns or name in events.roles.values():
            hint = suggest(str(name), observations.data.columns.difference(list(events.roles.values())))
            raise DataError(f"covariates names {name!r}, which is not a covariate in the patient's records.{hint}")
    cells = _new_occasion(observations) | covariates
    state = None if last is None else events.cmt[last]
    if into is not None:
        state = _state(observations, into)
    if state is not None and (into is not None or "CMT" in events.roles):
        cells["CMT"] = state + 1

    if duration is not None and rate is not None:
        raise ModelError("Give an infusion's duration or its rate, not both.")
    if duration == 0:
        duration, rate = None, 0
    elif duration is not None:
        duration = positive(duration, "duration")
    elif rate is not None:
        rate = rate if rate in (0, -1, -2) else positive(rate, "rate")
    elif (in_state := given[events.cmt[given] == state]).size:  # as the last dose by this route
        last_rate = events.rate[in_state[-1]]
        if last_rate > 0:
            duration = events.amt[in_state[-1]] / last_rate
        else:
            rate = last_rate if {"RATE", "TINF"} & events.roles.keys() else None
    elif (events.rate > 0).any() and state is not None:  # the infusions went elsewhere
        rate = 0
    if duration is not None and duration > every * (1 + 1e-12):
        raise ModelError(
            f"An infusion of {duration:g} would run into the next, {every:g} later. Give a shorter duration."
        )

    by_duration = "TINF" in events.roles or "RATE" not in events.roles
    usual = 1.0 if last is None else float(events.amt[last])
    start = _start(grid, every, at)
    return Plan(every, start, count, duration, rate, by_duration, usual, cells, grid.reads_doses)


def _changes_from_dose_to_dose(observations: Observations) -> bool:
    """Whether the states' equations use recorded(TIME), or a carried(x) that counts or sums."""
    model = observations.model
    equations = [expr for kind in ("d/dt", *DOSE_PROPERTIES) for expr in model.system.lines[kind].values()]
    quantities = carried_quantities(model, equations)
    for call, quantity in quantities.items():
        _, assigned = choices(quantity, call)
        if call in leaves([assigned]):
            return True
    read = {name_in(call) for call in calls([*equations, *quantities.values()], RECORDED)}
    return not read.isdisjoint({"t", observations.events.roles["TIME"]})


def _state(observations: Observations, into: Any) -> int:
    states = observations.model.states
    (number,) = compartment_numbers(pd.Series([into]), states)
    if number not in range(1, len(states) + 1):
        raise ModelError(f"into must be the name or number of a state, among {list(states)}; not {into!r}.")
    return int(number) - 1


def _start(grid: Grid, every: float, at: Any) -> float:
    """The time of the first new dose: by default one interval after the last, but not before the last record."""
    events = grid.observations.events
    records = grid.records(-1)
    restarts = records[events.reset[records] | (events.ss[records] == 1)]  # which cancel any repeats to come
    doses = dose_times(events, records[records >= restarts.max(initial=0)], earliest=np.inf)
    last_record = float(grid.spans[-1, 1])
    last_dose = float(doses.max(initial=-np.inf))
    if at is None:
        return max(last_dose + every, last_record)
    if not (isinstance(at, int | float | np.number) and math.isfinite(at)):
        raise ModelError(f"at must be the time of the first new dose, not {at!r}.")
    if at <= last_dose or at < last_record:
        raise DataError(
            f"The new doses would begin at {at:g}, but the patient's records and their repeated doses run to "
            f"{max(last_dose, last_record):g}. Begin later, or remove the doses that will not be given."
        )
    return float(at)


def covariate_names(model: Model) -> set[str]:
    """The names that the model's equations and covariate terms read."""
    return {*model.used_names, *names([factor.expr for factor in model.factors()])}


def _new_occasion(observations: Observations) -> dict[str, Any]:
    """A new label for each level of grouping within the patient. One that is also a covariate keeps its last value."""
    covariates = covariate_names(observations.model)
    labels: dict[str, Any] = {}
    for name in observations.grouping[1:]:
        if name not in observations.subject and name not in covariates:
            column = observations.data[name]
            is_number = pd.api.types.is_numeric_dtype(column)
            labels[name] = column.max() + 1 if is_number else f"after {max(map(label, column), key=len)}"
    return labels
