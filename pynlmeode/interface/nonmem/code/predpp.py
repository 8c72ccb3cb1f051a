"""What PREDPP does with $PK, $DES and $ERROR: when it calls them, and the equations that their variables stand for."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from pynlmeode.interface.nonmem.code import kinetics
from pynlmeode.interface.nonmem.code.compartments import (
    DIFFERENTIAL,
    LIBRARY,
    Compartments,
)
from pynlmeode.interface.nonmem.code.events import IS_OBSERVATION, IS_RESET, RESET, Events, any_of
from pynlmeode.interface.nonmem.code.leaves import refused
from pynlmeode.interface.nonmem.code.reserved import (
    HAS_BEGUN,
    SIMULATING,
)
from pynlmeode.interface.nonmem.code.syntax import Code
from pynlmeode.interface.nonmem.code.variables import Variables
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, leaves, substitute, symbol, walk
from pynlmeode.model.language.functions import ifelse, less
from pynlmeode.model.language.history import TAD, carried, recorded
from pynlmeode.problem.carried import choices

if TYPE_CHECKING:
    from pynlmeode.interface.nonmem.code.program import Program

AT_DOSE_TIMES, EVERY_EVENT, NEW_TIMES, ONCE = -2, -1, 0, 1  # the values of CALLFL in $PK
OBSERVATIONS_ONLY = 0  # in $ERROR

_DOSE_PARAMETERS = {"f": "F", "alag": "ALAG", "rate": "R", "dur": "D"}
# When $PK is called at an additional or a lagged dose, these items are those of that dose's record.
_OF_DOSE_RECORD = ("DV", "MDV", "L2", "EVID", "AMT", "RATE", "SS", "II", "CMT", "PCMT", "ADDL")


class Predpp:
    """Making it follows the three blocks, and leaves their variables in ``code``.

    equations: as a program has them. scaled: each compartment's amount, divided by its scale.
    """

    def __init__(self, compartments: Compartments, events: Events, program: Program, code: Variables) -> None:
        self.compartments = compartments
        self.events = events
        self.equations: dict[tuple[str, str], Expr] = {}
        self._program = program
        self._code = code

        pk = self._program.block("PK")
        has_resets = np.any(self.events.evid >= RESET)
        is_start = any_of([1 - HAS_BEGUN, IS_RESET]) if has_resets else 1 - HAS_BEGUN
        assigned = self._follow(pk, A_0FLG=is_start, **self._step_time(), **self._between_records(pk))
        values = self._code.values
        if pk.call_flag in (ONCE, NEW_TIMES):
            is_new_time = 1 - apply("eq", recorded("TIME"), carried("time"))
            is_called = is_start if pk.call_flag == ONCE else any_of([is_start, is_new_time])
            self._hold([name for name in assigned if any(map(self._program.varies, leaves([values[name]])))], is_called)
        parameters = self._parameters = {name: self._code.values[name] for name in assigned}

        self._add_derivatives(parameters, pk.line)
        for number, state in enumerate(self.compartments.states, 1):
            if f"A_0({number})" in parameters:
                self.equations["initial", state] = substitute([parameters[f"A_0({number})"]], {is_start: ONE})[0]
            for kind, prefix in _DOSE_PARAMETERS.items():
                if f"{prefix}{number}" in parameters and number < self.compartments.output:
                    self.equations[kind, state] = parameters[f"{prefix}{number}"]
        self._switch_compartments()

        self.scaled = [
            symbol(state) / self._scale(k, parameters) for k, state in enumerate(self.compartments.states, 1)
        ]
        self._code.values["F"] = self.events.prediction(self.scaled, np.ones(len(self._program.begins), bool))
        error = self._program.block("ERROR")
        assigned = self._follow(error)
        if error.call_flag == OBSERVATIONS_ONLY and self._program.names["ICALL"].value != SIMULATING:
            held = [
                name for name in assigned if self._program.names["COMACT"] is not ZERO or name in self._code.carried
            ]
            self._hold([name for name in held if name not in ("Y", "F_FLAG", "EXIT")], IS_OBSERVATION)

    def _follow(self, block: Code, **names: Expr) -> list[str]:
        return self._code.follow(block, self._program.surroundings(block.name, **names))

    def _step_time(self) -> dict[str, Expr]:
        """Between records, TIME stays at that of the record ahead, under any of its labels."""
        return {label: recorded("TIME") for label, meaning in self._program.names.items() if meaning is symbol("TIME")}

    def _has_later_doses(self, pk: Code) -> bool:
        """Whether any dose may enter after its own record."""
        frame = self._program.dataset.frame
        return any(re.fullmatch(r"ALAG\d+", name) for name in pk.targets) or ("ADDL" in frame and frame["ADDL"].any())

    def _is_called_at_doses(self, pk: Code) -> bool:
        """Whether $PK is also called as a lagged or an additional dose enters."""
        is_asked = pk.call_flag == AT_DOSE_TIMES or (pk.call_flag is None and "MTIME" in pk.targets)
        return is_asked and self._has_later_doses(pk)

    def _between_records(self, pk: Code) -> dict[str, Expr]:
        """The meanings, in $PK, of the names that tell a call between records from one on a record."""
        names = {} if self._has_later_doses(pk) else {"DOSTIM": ZERO}
        if self._is_called_at_doses(pk):
            for label, meaning in self._program.names.items():
                if meaning.value in _OF_DOSE_RECORD:
                    message = f"{label} in a $PK that is also called at additional or lagged doses is not supported."
                    names[label] = refused(message, pk.line)
        elif "MTIME" not in pk.targets:
            names |= {"TSTATE": carried("time"), "MNOW": ZERO}
        return names

    def _changed_by_another_call(self, parameters: Mapping[str, Expr]) -> list[str]:
        """The variables of $PK whose earlier value is read, and not just kept. A second call would read another."""
        found = []
        for name in parameters.keys() & self._code.carried.keys():
            value = parameters[name]
            is_kept, assigned = choices(value, carried(name))
            others = walk(parameters.values(), {value}.__contains__)
            if carried(name) in (*leaves([is_kept, assigned]), *others):
                found.append(name)
        return found

    def _hold(self, names: list[str], is_called: Expr) -> None:
        """These variables keep their values on the records for which their block is not called."""
        for name in names:
            self._code.values[name] = ifelse(is_called, self._code.values[name], carried(name))

    def _add_derivatives(self, parameters: Mapping[str, Expr], line: int) -> None:
        compartments = self.compartments

        def parameter(name: str) -> Expr:
            if name not in parameters:
                routines = f"ADVAN{compartments.advan} TRANS{compartments.trans}"
                raise StreamError(f"$PK does not define {name}, which {routines} needs.", line)
            self._code.shared.add(name)
            return parameters[name]

        if compartments.advan in DIFFERENTIAL:
            # While it seeks a steady state, PREDPP lets T run from 0 to II.
            time = ifelse(self.events.starts_steady_state(), symbol((TAD, None)), TIME)
            assigned = self._follow(self._program.block("DES"), T=time, **self._step_time())
            derivatives = [self._code.values.get(f"DADT({k})", ZERO) for k in range(1, compartments.output)]
            for name in assigned:
                if name.startswith("DADT(") and name[5:-1] not in map(str, range(1, compartments.output)):
                    raise StreamError(f"There is no {name}: $MODEL has {len(derivatives)}.", self._code.lines[name])
            derivatives.append(-sum(derivatives, ZERO))
        else:
            derivatives = kinetics.derivatives(
                compartments, parameter, {name: self._code.lines[name] for name in parameters}
            )
        fractions = [parameters[name] for name in ("F0", "FO", f"F{compartments.output}") if name in parameters]
        derivatives[-1] *= fractions[0] if fractions else ONE
        self.equations |= {
            ("d/dt", state): change for state, change in zip(compartments.states, derivatives, strict=True)
        }

    def _scale(self, number: int, parameters: Mapping[str, Expr]) -> Expr:
        """Sn. It is 1 unless the code gives it."""
        names = [f"S{number}"]
        if number == self.compartments.output:
            names += ["S0", "SO"]
        elif self.compartments.advan in LIBRARY and number == self.compartments.default_observation:
            names.append("SC")
        return next((parameters[name] for name in names if name in parameters), ONE)

    def _switch_compartments(self) -> None:
        """A compartment that is turned off is emptied, and nothing enters it until it is on again."""
        for number, state in enumerate(self.compartments.states, 1):
            turns_off = self.events.turns_off(number)
            starts_off = number in self.compartments.initially_off
            if turns_off is not ZERO:
                self.events.refuse_doses_while_off(number, self._program.dataset.individuals)
                self.equations["empty", state] = turns_off
            elif not starts_off:
                continue
            change = self.equations["d/dt", state]
            if substitute([change], {symbol(state): ZERO})[0] is ZERO and ("initial", state) not in self.equations:
                continue  # only a dose can fill it, and a dose turns it on
            name = f"{state}.on"
            was_on = carried(name) if starts_off else ifelse(HAS_BEGUN, carried(name), ONE)
            is_on = self._code.values[name] = self.events.is_on(number, was_on)
            if ("initial", state) not in self.equations or not starts_off:
                self.equations["d/dt", state] = ifelse(self.events.is_steady_state(), is_on, was_on) * change
            else:
                line = self._code.lines[f"A_0({number})"]
                raise StreamError(f"A_0({number}) of a compartment that is initially off is not supported.", line)

    def model_times(self) -> dict[Expr, Expr]:
        """MPAST(i) is 1 once the time has passed MTIME(i). The solver stops there, as PREDPP does.

        The doses that a steady state stands for all have the MPAST of its record.
        """
        now = ifelse(self.events.starts_steady_state(), recorded("TIME"), TIME)
        pk = self._program.block("PK")
        times = {name: value for name, value in self._code.values.items() if name.startswith("MTIME(")}
        meanings = {}
        for leaf in leaves([*self._code.values.values(), *self.equations.values()]):
            if getattr(leaf.value, "array", None) == "MPAST":
                name = str(leaf.value).replace("MPAST", "MTIME")
                meanings[leaf] = less(times[name], now) if name in times else ZERO
        for name, time in times.items():
            if not meanings.keys().isdisjoint(leaves(self._program.with_sources([time]))):
                raise StreamError(f"{name} depends on MPAST, which is not supported.", self._code.lines[name])
        # Between records, PREDPP would call $PK with other amounts than those of the record before.
        if times or self._is_called_at_doses(pk):
            message = "A(n) in $PK is not supported together with MTIME or CALLFL=-2."
            meanings |= {carried(state): refused(message, pk.line) for state in self.compartments.states}
            for name in self._changed_by_another_call(self._parameters):
                message = f"To read the earlier value of {name} is not supported together with MTIME or CALLFL=-2."
                meanings[carried(name)] = refused(message, self._code.carried[name])
        return meanings
