"""A problem's code as one set of expressions: every variable, and what PREDPP makes of them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code import kinetics
from pynlmeode.interface.nonmem.code.abbreviations import Abbreviations
from pynlmeode.interface.nonmem.code.compartments import (
    DIFFERENTIAL,
    LIBRARY,
    OUTPUT,
    read_compartments,
    subroutine_options,
)
from pynlmeode.interface.nonmem.code.events import IS_OBSERVATION, IS_RESET, OTHER, RESET, Events, any_of
from pynlmeode.interface.nonmem.code.leaves import IREP, MIXNUM, Typical, element, elements, refused
from pynlmeode.interface.nonmem.code.reserved import COUNTERS, counter, random_numbers, simulates_dv
from pynlmeode.interface.nonmem.code.syntax import RANDOM, Assignment, Code, Command, every_statement, parse_code
from pynlmeode.interface.nonmem.code.variables import Surroundings, Variables
from pynlmeode.interface.nonmem.data import DataSet
from pynlmeode.interface.nonmem.declarations import Declarations
from pynlmeode.interface.nonmem.records import Stream, StreamError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, constant, evaluate, leaves, substitute, symbol
from pynlmeode.model.language.functions import ifelse, less
from pynlmeode.model.language.history import CARRIED, RECORDED, calls, carried, function_of, name_in, recorded
from pynlmeode.model.language.parser import suggest
from pynlmeode.problem.carried import RecordHistory
from pynlmeode.problem.schedule import starts_of

ESTIMATING, SIMULATING = 2, 4  # the values of ICALL
AT_DOSE_TIMES, EVERY_EVENT, NEW_TIMES, ONCE = -2, -1, 0, 1  # the values of CALLFL in $PK
OBSERVATIONS_ONLY = 0  # in $ERROR

FITTING, AT_ZERO, AT_MODES = range(3)  # the values of COMACT; the last two are NONMEM's passes for the tables

HAS_BEGUN = carried("begun")  # 0 on an individual's first record, and 1 on the others
_DOSE_PARAMETERS = {"f": "F", "alag": "ALAG", "rate": "R", "dur": "D"}
# To assign one of these changes the model in a way that has no counterpart here.
_REFUSED_VARIABLES = {
    "I_SS": "an initial steady state",
    "YLO": "a likelihood that is conditional on a range",
    "YUP": "a likelihood that is conditional on a range",
    "RPTO": "repeated records",
    "PRED_IGNORE_DATA": "records that the code leaves out",
    "A_UFLG": "compartments that the code updates",
}
_NOT_GIVEN = ("DOSTIM", "DOSREC", "MNOW", "MNEXT", "P", "OBJECT", "ETEXT")
_BLOCKS = ("PRED", "PK", "DES", "ERROR", "MIX", "INFN")
# When $PK is called at an additional or a lagged dose, these items are those of that dose's record.
_OF_DOSE_RECORD = ("DV", "MDV", "L2", "EVID", "AMT", "RATE", "SS", "II", "CMT", "PCMT", "ADDL")


class Program:
    """What the code computes on a record, in terms of data items, amounts, the time and the ``leaves``.

    variables: each variable's final value. Those in lower case are ours, and are there to be carried.
    equations: the model's lines by their kind and state, as in ``("d/dt", "central")``. There are none with $PRED.
    shares: P(1), P(2), ... of $MIX.
    compartments, events: None with $PRED. error_line: that of $ERROR.
    assignments, lines, shared: as in ``Variables``.
    dataset: with any columns that the program has added, whose names are not in upper case alone.
    begins: by record, whether it is an individual's first.
    """

    def __init__(
        self,
        stream: Stream,
        declarations: Declarations,
        dataset: DataSet,
        icall: int = ESTIMATING,
        comact: int = FITTING,
        replicate: int = 1,
    ) -> None:
        """``replicate`` counts a simulation's subproblems, each of which has its own random numbers."""
        self._stream = stream
        self.declarations = declarations
        self._replicate = replicate
        self.dataset = dataset
        self.begins = starts_of(dataset.individuals)
        self.compartments = None if stream.all("PRED") else read_compartments(stream)
        self.events = Events(dataset.frame, self.compartments) if self.compartments else None
        self.notes: list[str] = []
        self.error_line = 0
        self.simulates_dv = simulates_dv(stream)

        labels = {name: name for name in dataset.frame.columns} | dataset.synonyms
        items = dataset.frame[list(labels.values())].set_axis(list(labels), axis=1)
        compartment_labels = self.compartments.labels if self.compartments else ()
        self.abbreviations = Abbreviations(stream.all("ABBREVIATED"), declarations, compartment_labels, items)
        self._names = {label: symbol(name) for label, name in labels.items()} | self._reserved(icall, comact)
        self._blocks = {
            name: parse_code(stream.all(name), self.abbreviations.replaced) for name in _BLOCKS if stream.all(name)
        }

        # What the data hands from record to record is known only at the end. A loop or a subscript may need it sooner.
        self._from_earlier: dict[Expr, NDArray] = {}
        self._follow_blocks()
        if self._code.is_undecided:
            self._from_earlier = self.history(self.variables.values()).values
            self._follow_blocks()
        self._refuse_assignments()
        self._settle_unassigned()
        self.shares = self._shares() if stream.all("MIX") else []
        for statement in every_statement(each for code in self._blocks.values() for each in code.statements):
            if isinstance(statement, Command) and statement.text == "WRITE":
                self.notes.append(f"The statement on line {statement.line} would write a file. None is written.")
                break

    def _follow_blocks(self) -> None:
        self._code = code = Variables(self.abbreviations)
        code.values |= self._own_variables()
        self.lines, self.shared = code.lines, code.shared
        self.equations: dict[tuple[str, str], Expr] = {}
        self.assignments: dict[Expr, tuple[str, int]] = code.assignments
        self.n_draws = 0  # the calls of RANDOM
        if self.compartments:
            self._follow_predpp()
        else:
            self._follow_pred()
        self.variables = code.values
        if "INFN" in self._blocks:
            code.initialised |= self._blocks["INFN"].targets

    @property
    def targets(self) -> dict[str, int]:
        """The variables that the code assigns anywhere, even in a branch that is not taken, each with a line."""
        blocks = [code for name, code in self._blocks.items() if name != "MIX"]
        statements = every_statement(each for code in blocks for each in code.statements)
        return {s.target: s.line for s in statements if isinstance(s, Assignment) and isinstance(s.target, str)}

    def is_only_number(self, name: str) -> bool:
        """Whether the variable is a number that no other line has, so that it can go by the variable's name."""
        value = self.variables[name]
        return value.op == "const" and self._code.literals.get(value) == {self.lines.get(name)}

    @property
    def states(self) -> list[str]:
        return [state for kind, state in self.equations if kind == "d/dt"]

    def replace(self, meanings: Mapping[Expr, Expr]) -> None:
        """Replace these nodes in all the variables and equations."""
        new = iter(substitute([*self.variables.values(), *self.equations.values(), *self.assignments], meanings))
        self.variables = {name: next(new) for name in self.variables}
        self.equations = {key: next(new) for key in self.equations}
        self.assignments = dict(reversed([(next(new), source) for source in self.assignments.values()]))

    def add_column(self, name: str, values: NDArray) -> Expr:
        """Add these values to the data, and give their symbol."""
        self.dataset = replace(self.dataset, frame=self.dataset.frame.assign(**{name: values.astype(float)}))
        return symbol(name)

    def handed_on(self, call: Expr) -> Expr:
        """For carried(x): x."""
        name = str(name_in(call))
        return self.variables.get(name, symbol(name))

    def with_sources(self, roots: Iterable[Expr]) -> list[Expr]:
        """These expressions, and all that they take from the record before."""
        found = list(roots)
        known: set[Expr] = set()
        while new := [call for call in calls(found, CARRIED) if call not in known]:
            known.update(new)
            found += map(self.handed_on, new)
        return found

    def history(self, roots: Iterable[Expr]) -> RecordHistory:
        """With the values of each carried(x) that these expressions need, if the data alone decides them."""
        history = RecordHistory(self.begins, np.ones(len(self.begins), bool), self.column)
        history.work_out({call: self.handed_on(call) for call in calls(self.with_sources(roots), CARRIED)})
        return history

    def column(self, leaf: Expr) -> NDArray | None:
        """The leaf's value on each record, if it is a data item."""
        name = name_in(leaf) if function_of(leaf) == RECORDED else leaf.value
        frame = self.dataset.frame
        return frame[name].to_numpy(float) if isinstance(name, str) and name in frame.columns else None

    def varies(self, leaf: Expr) -> bool:
        """Whether the leaf may change from one of an individual's records to the next."""
        values = self.column(leaf)
        if values is None:
            return function_of(leaf) == CARRIED
        return bool(np.any(starts_of(values) & ~self.begins))

    # What NONMEM gives the code

    def _reserved(self, icall: int, comact: int) -> dict[str, Expr]:
        l2 = symbol("L2")
        return {
            "ICALL": constant(icall),
            "NEWIND": 1 + HAS_BEGUN,
            "NDREC": 1 + carried("records"),
            "NEWL2": 1 + HAS_BEGUN * apply("eq", l2, carried("l2")) if "L2" in self.dataset.frame else ONE,
            "COMACT": constant(comact),
            "NPDE_MODE": ZERO,
            "IREP": IREP if icall == SIMULATING else ZERO,
            "MIXNUM": MIXNUM if self._stream.all("MIX") else ONE,
            "MIXEST": element("MIXEST") if self._stream.all("MIX") else ONE,
        }

    def _own_variables(self) -> dict[str, Expr]:
        own = {"begun": ONE, "records": 1 + carried("records")}
        return own | {item.lower(): symbol(item) for item in ("L2", "TIME") if item in self.dataset.frame}

    def _subscripted(self, block: str, array: str, subscripts: tuple[int, ...], line: int) -> Expr | None:
        """The meaning of an element of one of NONMEM's arrays, in this block."""
        declarations = self.declarations
        if array == "ERR":
            array = "EPS" if declarations.sigma.size else "ETA"
        n_etas, n_epsilons = declarations.omega.size, declarations.sigma.size
        sizes = {"THETA": len(declarations.thetas), "ETA": n_etas, "OMEGA": n_etas}
        sizes |= {"EPS": n_epsilons, "SIGMA": n_epsilons}
        if self.compartments:
            sizes["A"] = self.compartments.output
        if array == RANDOM:
            return self._drawn(subscripts[0], line)
        if array == "MPAST" and len(subscripts) == 1:
            return element(array, subscripts[0] - 1)
        if array not in sizes:
            return None
        n_subscripts = 2 if array in ("OMEGA", "SIGMA") else 1
        if len(subscripts) > n_subscripts or not all(1 <= k <= sizes[array] for k in subscripts):
            written = f"{array}({','.join(map(str, subscripts))})"
            message = f"There is no {written}: the problem declares {sizes[array]}."
            if self._stream.all("PRIOR"):  # NM-TRAN lets it pass, as it counts the prior's values too
                return refused(message, line)
            raise StreamError(message, line)
        if array == "A" and self.compartments:
            state = self.compartments.states[subscripts[0] - 1]
            return carried(state) if block == "PK" else symbol(state)
        place = (max(subscripts) - 1, min(subscripts) - 1)
        return element(array, *place[:n_subscripts])

    def _drawn(self, source: int, line: int) -> Expr:
        """What one CALL RANDOM gives: a column with a new number for each record."""
        if self._names["ICALL"].value != SIMULATING:
            return refused("CALL RANDOM belongs under IF (ICALL.EQ.4).", line)
        self.n_draws += 1
        values = random_numbers(self._stream, source, (self._replicate, self.n_draws), len(self.begins), line)
        return self.add_column(f"random{self.n_draws}", values)

    def _on_data(self, expr: Expr) -> NDArray | None:
        columns = {leaf: self._from_earlier.get(leaf, self.column(leaf)) for leaf in leaves([expr])}
        return None if any(values is None for values in columns.values()) else evaluate(expr, columns.__getitem__)

    def _parsed(self, name: str) -> Code:
        self._stream.required(name)
        return self._blocks[name]

    def _follow(self, code: Code, **names: Expr) -> list[str]:
        surroundings = Surroundings(self._names | names, partial(self._subscripted, code.name), self._on_data)
        return self._code.follow(code, surroundings)

    def _step_time(self) -> dict[str, Expr]:
        """Between records, TIME stays at that of the record ahead, under any of its labels."""
        return {label: recorded("TIME") for label, meaning in self._names.items() if meaning is symbol("TIME")}

    # The blocks

    def _follow_pred(self) -> None:
        for record in self._stream.all("PK", "ERROR", "DES", "MODEL"):
            raise StreamError(f"${record.name} belongs to PREDPP, and cannot be used with $PRED.", record.line)
        subroutine_options(self._stream.all("SUBROUTINES"))
        self._follow_to_y(self._parsed("PRED"))

    def _follow_to_y(self, code: Code, **names: Expr) -> list[str]:
        assigned = self._follow(code, **names)
        if "Y" not in code.targets:
            raise StreamError(f"${code.name} does not define Y.", code.line)
        self._code.values.setdefault("Y", ZERO)
        self.lines.setdefault("Y", code.targets["Y"])
        return assigned

    def _follow_predpp(self) -> None:
        assert self.compartments and self.events
        pk = self._parsed("PK")
        has_resets = np.any(self.events.evid >= RESET)
        is_start = any_of([1 - HAS_BEGUN, IS_RESET]) if has_resets else 1 - HAS_BEGUN
        assigned = self._follow(pk, A_0FLG=is_start, **self._step_time(), **self._between_records(pk))
        values = self._code.values
        if pk.call_flag in (ONCE, NEW_TIMES):
            is_new_time = 1 - apply("eq", recorded("TIME"), carried("time"))
            is_called = is_start if pk.call_flag == ONCE else any_of([is_start, is_new_time])
            self._hold([name for name in assigned if any(map(self.varies, leaves([values[name]])))], is_called)
        parameters = {name: self._code.values[name] for name in assigned}

        self._add_derivatives(parameters, pk.line)
        for number, state in enumerate(self.compartments.states, 1):
            if f"A_0({number})" in parameters:
                self.equations["initial", state] = substitute([parameters[f"A_0({number})"]], {is_start: ONE})[0]
            for kind, prefix in _DOSE_PARAMETERS.items():
                if f"{prefix}{number}" in parameters and number < self.compartments.output:
                    self.equations[kind, state] = parameters[f"{prefix}{number}"]
        self._switch_compartments()

        self._scaled = [
            symbol(state) / self._scale(k, parameters) for k, state in enumerate(self.compartments.states, 1)
        ]
        self._code.values["F"] = self.events.prediction(self._scaled, np.ones(len(self.begins), bool))
        error = self._parsed("ERROR")
        self.error_line = error.line
        assigned = self._follow_to_y(error)
        if error.call_flag == OBSERVATIONS_ONLY and self._names["ICALL"].value != SIMULATING:
            held = [name for name in assigned if self._names["COMACT"] is not ZERO or name in self._code.carried]
            self._hold([name for name in held if name not in ("Y", "F_FLAG", "EXIT")], IS_OBSERVATION)
        self.variables = self._code.values
        self._place_model_times(pk)
        self._code.values = self.variables

    def _has_later_doses(self, pk: Code) -> bool:
        """Whether any dose may enter after its own record."""
        frame = self.dataset.frame
        return any(re.fullmatch(r"ALAG\d+", name) for name in pk.targets) or ("ADDL" in frame and frame["ADDL"].any())

    def _between_records(self, pk: Code) -> dict[str, Expr]:
        """The meanings, in $PK, of the names that tell a call between records from one on a record."""
        names = {"TSTATE": carried("time")} | ({} if "MTIME" in pk.targets else {"MNOW": ZERO})
        if not self._has_later_doses(pk):
            return names | {"DOSTIM": ZERO}
        if pk.call_flag == AT_DOSE_TIMES or (pk.call_flag is None and "MTIME" in pk.targets):
            for label, meaning in self._names.items():
                if meaning.value in _OF_DOSE_RECORD:
                    message = f"{label} in a $PK that is also called at additional or lagged doses is not supported."
                    names[label] = refused(message, pk.line)
        return names

    def _hold(self, names: list[str], is_called: Expr) -> None:
        """These variables keep their values on the records for which their block is not called."""
        for name in names:
            self._code.values[name] = ifelse(is_called, self._code.values[name], carried(name))

    def _add_derivatives(self, parameters: Mapping[str, Expr], line: int) -> None:
        compartments = self.compartments
        assert compartments

        def parameter(name: str) -> Expr:
            if name not in parameters:
                routines = f"ADVAN{compartments.advan} TRANS{compartments.trans}"
                raise StreamError(f"$PK does not define {name}, which {routines} needs.", line)
            self.shared.add(name)
            return parameters[name]

        if compartments.advan in DIFFERENTIAL:
            assigned = self._follow(self._parsed("DES"), T=TIME, **self._step_time())
            derivatives = [self._code.values.get(f"DADT({k})", ZERO) for k in range(1, compartments.output)]
            for name in assigned:
                if name.startswith("DADT(") and name[5:-1] not in map(str, range(1, compartments.output)):
                    raise StreamError(f"There is no {name}: $MODEL has {len(derivatives)}.", self.lines[name])
            derivatives.append(-sum(derivatives, ZERO))
        else:
            derivatives = kinetics.derivatives(compartments, parameter, {name: self.lines[name] for name in parameters})
        fractions = [parameters[name] for name in ("F0", "FO", f"F{compartments.output}") if name in parameters]
        derivatives[-1] *= fractions[0] if fractions else ONE
        self.equations |= {
            ("d/dt", state): change for state, change in zip(compartments.states, derivatives, strict=True)
        }

    def _scale(self, number: int, parameters: Mapping[str, Expr]) -> Expr:
        """Sn. It is 1 unless the code gives it."""
        assert self.compartments
        names = [f"S{number}"]
        if number == self.compartments.output:
            names += ["S0", "SO"]
        elif self.compartments.advan in LIBRARY and number == self.compartments.default_observation:
            names.append("SC")
        return next((parameters[name] for name in names if name in parameters), ONE)

    def _switch_compartments(self) -> None:
        """A compartment that is turned off is emptied, and nothing enters it until it is on again."""
        assert self.compartments and self.events
        for number, state in enumerate(self.compartments.states, 1):
            turns_off = self.events.turns_off(number)
            starts_off = number in self.compartments.initially_off
            if turns_off is not ZERO:
                self.events.refuse_doses_while_off(number, self.dataset.individuals)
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
                line = self.lines[f"A_0({number})"]
                raise StreamError(f"A_0({number}) of a compartment that is initially off is not supported.", line)

    def _place_model_times(self, pk: Code) -> None:
        """MPAST(i) is 1 once the time has passed MTIME(i). The solver stops there, as PREDPP does."""
        times = {name: value for name, value in self.variables.items() if name.startswith("MTIME(")}
        meanings = {}
        for leaf in leaves([*self.variables.values(), *self.equations.values()]):
            if getattr(leaf.value, "array", None) == "MPAST":
                name = str(leaf.value).replace("MPAST", "MTIME")
                meanings[leaf] = less(times[name], TIME) if name in times else ZERO
        for name, time in times.items():
            if not meanings.keys().isdisjoint(leaves(self.with_sources([time]))):
                raise StreamError(f"{name} depends on MPAST, which is not supported.", self.lines[name])
        # Between records, PREDPP would call $PK with other amounts than those of the record before.
        if times or (pk.call_flag == AT_DOSE_TIMES and self._has_later_doses(pk)):
            message = "A(n) in $PK is not supported together with MTIME or CALLFL=-2."
            meanings |= {carried(state): refused(message, pk.line) for state in self.states}
        self.replace(meanings)

    def reduce_prediction(self, records: NDArray) -> None:
        """Let F choose only among the compartments that these records name."""
        if self.events and "F" not in self.lines:
            self.replace({self.variables["F"]: self.events.prediction(self._scaled, records)})

    def drop_output_unless_in(self, results: Sequence[Expr]) -> None:
        """Leave out the output compartment, unless these results or the other compartments need it."""
        others = {key: expr for key, expr in self.equations.items() if key[1] != OUTPUT}
        if {symbol(OUTPUT), carried(OUTPUT)}.isdisjoint(leaves(self.with_sources([*results, *others.values()]))):
            self.equations = others

    def as_after_event(self) -> dict[Expr, Expr]:
        """The amounts as $ERROR sees them: an other-type record has by then emptied what it turns off."""
        is_other = apply("eq", symbol("EVID"), OTHER)
        emptied = {state: test for (kind, state), test in self.equations.items() if kind == "empty"}
        return {symbol(state): ifelse(is_other * test, ZERO, symbol(state)) for state, test in emptied.items()}

    def _shares(self) -> list[Expr]:
        code = self._parsed("MIX")
        mix = Variables(self.abbreviations)
        mix.follow(code, Surroundings(self._names, partial(self._subscripted, "MIX"), self._on_data))
        count = mix.values.get("NSPOP", ZERO)
        wanted = [f"P({k})" for k in range(1, len(mix.values)) if count.op == "const" and k <= count.value]
        if not wanted or not set(wanted) <= set(mix.values):
            raise StreamError("$MIX must set NSPOP to a number, and give P(1) to P(NSPOP).", code.line)
        undefined = {
            carried(name): refused(f"{name} has no value in $MIX.", line) for name, line in mix.carried.items()
        }
        thetas = enumerate(self.declarations.thetas)
        switched_off = {element("THETA", k): ZERO for k, theta in thetas if theta.fixed and not theta.value}
        return substitute([mix.values[name] for name in wanted], undefined | switched_off)

    # Refusals, and variables without a value

    def _refuse_assignments(self) -> None:
        for name, what in _REFUSED_VARIABLES.items():
            if self.variables.get(name, ZERO) is not ZERO or name in self._code.initialised:
                raise StreamError(f"{name} ({what}) is not supported.", self.targets[name])
        for name, line in self._code.initialised.items():
            if name in (*self.dataset.frame, *self.dataset.synonyms, "THETA", "OMEGA", "SIGMA"):
                raise StreamError(f"To change {name} as the run begins is not supported.", line)
        if self._names["ICALL"].value != SIMULATING:
            for name in self.lines.keys() & {*self.dataset.frame, *self.dataset.synonyms}:
                raise StreamError(f"{name} is a data item, which only a simulation may change.", self.lines[name])

    def _settle_unassigned(self) -> None:
        """Give a meaning to each variable that no statement assigns on a record, or that cannot be carried."""
        code = self._code
        meanings = {}
        lines = {name: line for name, line in self.targets.items() if name not in self._names} | code.carried
        for name, line in lines.items():
            if name not in self.variables:
                meanings[carried(name)] = self._without_assignment(name, line)
                if name in self.targets:
                    self.variables[name] = meanings[carried(name)]
            elif name in code.carried and (refusal := self._uncarriable(name, line)):
                meanings[carried(name)] = refusal
        self.replace(meanings)

    def _without_assignment(self, name: str, line: int) -> Expr:
        code = self._code
        array = name.partition("(")[0]
        if array in code.unknown_arrays:
            return code.unknown_arrays[array]
        if array in code.initialised:
            return self._initial_value(name) or self._refusal_of_initial(name)
        if array in code.typical and self._names["COMACT"].value == AT_MODES:
            return symbol(Typical(name))
        if name in self.targets or array in self.abbreviations.declared:
            return ZERO
        if name in COUNTERS:
            return self.add_column(name.lower(), counter(name, self.dataset))
        if array in _NOT_GIVEN:
            return refused(f"{array} is not supported here.", line)
        hint = suggest(name, [*self.lines, *self._names])
        return refused(
            f"{name} is not a data item, a variable that the code defines, or one that we provide.{hint}", line
        )

    def _uncarriable(self, name: str, line: int) -> Expr | None:
        """The refusal for carried(name), if the record before cannot give it."""
        code = self._code
        array = name.partition("(")[0]
        if array in code.unknown_arrays:
            return code.unknown_arrays[array]
        if array in code.initialised and self._initial_value(name) is not ZERO:
            return self._refusal_of_initial(name)
        moving = {TIME, *map(symbol, self.states)}
        if code.blocks.get(name) == "DES" and not moving.isdisjoint(leaves([self.variables[name]])):
            message = f"{name} keeps its value from one of the integrator's steps to the next, which is not supported."
            return refused(message, line)
        return None

    def _refusal_of_initial(self, name: str) -> Expr:
        message = (
            f"{name} is set as the run begins, under a test of ICALL or NEWIND. That is supported only for a value "
            "that has no data in it and never changes."
        )
        return refused(message, self._code.initialised[name.partition("(")[0]])

    def _initial_value(self, name: str) -> Expr | None:
        """What the calls that begin a run give a variable, if that is a number.

        NEWIND is 0 again whenever THETA has changed, so a value that is given then may have THETAs in it.
        """
        first_calls = [{"NEWIND": ZERO}, {"ICALL": ONE}, {"ICALL": ZERO}]
        for names in first_calls:
            first = Variables(self.abbreviations)
            for block in ("PRED", "PK", "ERROR") if "NEWIND" in names else ("INFN", "PRED", "PK", "ERROR"):
                with suppress(KeyError, StreamError):
                    subscripted = partial(self._subscripted, block)
                    first.follow(self._blocks[block], Surroundings(self._names | names, subscripted, self._on_data))
            if value := first.values.get(name):
                allowed = elements([value], "THETA") if "NEWIND" in names else []
                if set(allowed).issuperset(leaves([value])):
                    return value
                if value is not self.variables.get(name):
                    return None
        return None
