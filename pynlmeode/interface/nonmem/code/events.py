"""What PREDPP reads from the CMT item: where a dose goes, what F is, and when a compartment is on or off."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import Table
from pynlmeode.interface.nonmem.code.compartments import Compartments
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, symbol
from pynlmeode.model.language.functions import ifelse, less
from pynlmeode.model.language.history import recorded
from pynlmeode.problem.schedule import ADDED_STEADY_STATE

OBSERVATION, DOSE, OTHER, RESET, RESET_AND_DOSE = range(5)  # the values of EVID
OUTPUT_CODES = (100, 1000)  # either means the output compartment, in a model with fewer compartments

EVID = symbol("EVID")
IS_OBSERVATION = apply("eq", EVID, OBSERVATION)
IS_RESET = apply("le", RESET, EVID)


def any_of(tests: Sequence[Expr]) -> Expr:
    """1 where any of the tests holds."""
    return reduce(lambda later, test: ifelse(test, ONE, later), reversed(tests[:-1]), tests[-1]) if tests else ZERO


class Events:
    """The event records of a data set, with the compartment that each names.

    evid: by record.
    dosed: by record, the compartment that gets a dose; 0 if none does.
    """

    def __init__(self, frame: pd.DataFrame, compartments: Compartments) -> None:
        self._compartments = compartments
        subject = ["ID"] if "ID" in frame else []
        self._table = Table(frame, subject, {name: name for name in frame.columns})
        self.evid = self._table.filled("EVID")
        for item in ("CMT", "PCMT"):
            numbers = self._numbers(item)
            is_read = self.evid != (RESET if item == "CMT" else OBSERVATION)
            is_wrong = is_read & ((numbers > compartments.output) | (numbers % 1 != 0))
            remedy = f"The model has {compartments.output - 1}, and then the output compartment."
            self._table.refuse(is_wrong, f"{item} names no compartment", remedy, item)
        is_dose = np.isin(self.evid, (DOSE, RESET_AND_DOSE))
        self.dosed = np.where(is_dose, self._numbers("CMT", compartments.default_dose), 0).astype(np.int64)
        is_wrong = is_dose & ((self._table.filled("CMT") < 0) | (self.dosed == compartments.output))
        fault = "A dose has a negative CMT, or that of the output compartment"
        self._table.refuse(is_wrong, fault, "Correct it.", "CMT")

    def _numbers(self, item: str, default: int = 0) -> NDArray:
        """The compartment that CMT or PCMT names on each record, whatever its sign."""
        numbers = np.abs(self._table.filled(item))
        output = self._compartments.output
        numbers[np.isin(numbers, OUTPUT_CODES) & (numbers > output)] = output
        return np.where(numbers == 0, default, numbers)

    def _has_codes(self, item: str, records: NDArray) -> Expr:
        """The test that the item has one of the values that it has on these records."""
        codes = np.unique(self._table.filled(item)[records])
        if item not in self._table.roles:
            return ONE if len(codes) else ZERO
        return any_of([apply("eq", symbol(item), code) for code in codes])

    def prediction(self, scaled: Sequence[Expr], records: NDArray) -> Expr:
        """F on these records, given each compartment's scaled amount. Only an observation takes it by CMT."""
        is_observation = self.evid == OBSERVATION
        observed = self._by_item("CMT", scaled, records & is_observation)
        if not np.any(records & ~is_observation):
            return observed
        return ifelse(IS_OBSERVATION, observed, self._by_item("PCMT", scaled, records & ~is_observation))

    def _by_item(self, item: str, scaled: Sequence[Expr], records: NDArray) -> Expr:
        default = self._compartments.default_observation
        numbers = self._numbers(item, default).astype(np.int64)
        *others, last = np.unique(numbers[records]) if records.any() else [default]
        prediction = scaled[last - 1]
        for number in reversed(others):
            prediction = ifelse(self._has_codes(item, records & (numbers == number)), scaled[number - 1], prediction)
        return prediction

    def turns_off(self, number: int) -> Expr:
        """The test for the records after which a compartment is off, and empty."""
        records = (self._table.filled("CMT") < 0) & (self._numbers("CMT") == number) & (self.evid != RESET)
        return self._has_codes("CMT", records)

    def is_on(self, number: int, was_on: Expr) -> Expr:
        """Whether a compartment is on after a record, given whether it ``was_on`` before."""
        named = (self._table.filled("CMT") > 0) & (self._numbers("CMT") == number) & (self.evid == OTHER)
        turns_on = [apply("eq", EVID, OTHER) * self._has_codes("CMT", named)]
        turns_on.append(any_of([apply("eq", EVID, DOSE), apply("eq", EVID, RESET_AND_DOSE)]))
        turns_on[1] *= self._has_codes("CMT", self.dosed == number)
        if np.any(self.evid >= RESET):
            was_on = ifelse(IS_RESET, float(number not in self._compartments.initially_off), was_on)
        tests = [test for test in turns_on if test is not ZERO]
        return ifelse(self.turns_off(number), ZERO, ifelse(any_of(tests), ONE, was_on))

    def is_steady_state(self) -> Expr:
        """The test for steady-state records."""
        return less(0, symbol("SS")) if self._table.filled("SS").any() else ZERO

    def starts_steady_state(self) -> Expr:
        """The test for records whose steady state replaces the amounts. It holds on the way to them too."""
        kinds = np.setdiff1d(self._table.filled("SS"), (0, ADDED_STEADY_STATE))
        return any_of([apply("eq", recorded("SS"), kind) for kind in kinds])

    def refuse_doses_while_off(self, number: int, individuals: NDArray) -> None:
        """Refuse to turn a compartment off before its infusions and additional doses are over."""
        amount, rate, repeats, interval, time = map(self._table.filled, ("AMT", "RATE", "ADDL", "II", "TIME"))
        duration = np.divide(amount, rate, out=np.zeros(len(rate)), where=rate > 0)
        ends = pd.Series(np.where(self.dosed == number, time + repeats * interval + duration, -np.inf))
        latest = ends.groupby([individuals, np.cumsum(self.evid >= RESET)]).cummax().to_numpy()
        fault = "To turn a compartment off while doses are still to enter it is not supported"
        is_early = (self._table.filled("CMT") == -number) & (time < latest)
        self._table.refuse(is_early, fault, "End those doses there.", "CMT")
