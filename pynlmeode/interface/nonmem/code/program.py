"""A problem's code as one set of expressions: every variable, and what PREDPP makes of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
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
from pynlmeode.interface.nonmem.code.leaves import IREP, MIXNUM, element, refused
from pynlmeode.interface.nonmem.code.syntax import Code, parse_code
from pynlmeode.interface.nonmem.code.variables import Surroundings, Variables
from pynlmeode.interface.nonmem.data import DataSet
from pynlmeode.interface.nonmem.declarations import Declarations
from pynlmeode.interface.nonmem.records import Stream, StreamError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, constant, evaluate, leaves, substitute, symbol
from pynlmeode.model.language.functions import ifelse, less
from pynlmeode.model.language.history import CARRIED, RECORDED, calls, carried, function_of, name_in, recorded
from pynlmeode.model.language.parser import suggest
from pynlmeode.problem.schedule import starts_of

ESTIMATING, SIMULATING = 2, 4  # the values of ICALL
AT_DOSE_TIMES, EVERY_EVENT, NEW_TIMES, ONCE = -2, -1, 0, 1  # the values of CALLFL in $PK
OBSERVATIONS_ONLY = 0  # in $ERROR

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
_NOT_GIVEN = ("DOSTIM", "DOSREC", "MNOW", "MNEXT", "TSTATE", "NINDR", "NIREC", "LIREC", "MIXP", "OBJECT", "ETEXT")


class Program:
    """What the code computes on a record, in terms of data items, amounts, the time and the ``leaves``.

    variables: each variable's final value. Those in lower case are ours, and are there to be carried.
    equations: the model's lines by their kind and state, as in ``("d/dt", "central")``. There are none with $PRED.
    shares: P(1), P(2), ... of $MIX.
    compartments, events: None with $PRED.
    lines, shared, typical: as in ``Variables``.
    begins: by record, whether it is an individual's first.
    """

    def __init__(
        self,
        stream: Stream,
        declarations: Declarations,
        dataset: DataSet,
        icall: int = ESTIMATING,
        copying: bool = False,
    ) -> None:
        """``copying`` says that the values are for a table."""
        for record in stream.all("INFN"):
            raise StreamError("$INFN (code that runs as the problem begins and ends) is not supported.", record.line)
        self._stream = stream
        self._declarations = declarations
        self.dataset = dataset
        self.begins = starts_of(dataset.individuals)
        self.compartments = None if stream.all("PRED") else read_compartments(stream)
        self.events = Events(dataset.frame, self.compartments) if self.compartments else None
        self.equations: dict[tuple[str, str], Expr] = {}
        self.notes: list[str] = []

        labels = {name: name for name in dataset.frame.columns} | dataset.synonyms
        items = dataset.frame[list(labels.values())].set_axis(list(labels), axis=1)
        compartment_labels = self.compartments.labels if self.compartments else ()
        self.abbreviations = Abbreviations(stream.all("ABBREVIATED"), declarations, compartment_labels, items)
        self._names = {label: symbol(name) for label, name in labels.items()} | self._reserved(icall, copying)
        self._code = Variables(self.abbreviations)
        self._code.values |= self._own_variables()
        self.lines, self.shared, self.typical = self._code.lines, self._code.shared, self._code.typical

        if self.compartments:
            self._follow_predpp()
        else:
            self._follow_pred()
        self.variables = self._code.values
        self._refuse_assignments()
        self.replace(self._uncarriable())
        self.shares = self._shares() if stream.all("MIX") else []
        if self._code.writing:
            self.notes.append(f"The statement on line {self._code.writing[0]} would write a file. None is written.")

    @property
    def states(self) -> list[str]:
        return [state for kind, state in self.equations if kind == "d/dt"]

    def replace(self, meanings: Mapping[Expr, Expr]) -> None:
        """Replace these nodes in all the variables and equations."""
        new = iter(substitute([*self.variables.values(), *self.equations.values()], meanings))
        self.variables = {name: next(new) for name in self.variables}
        self.equations = {key: next(new) for key in self.equations}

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

    def _reserved(self, icall: int, copying: bool) -> dict[str, Expr]:
        l2 = symbol("L2")
        return {
            "ICALL": constant(icall),
            "NEWIND": 1 + HAS_BEGUN,
            "NDREC": 1 + carried("records"),
            "NEWL2": 1 + HAS_BEGUN * apply("eq", l2, carried("l2")) if "L2" in self.dataset.frame else ONE,
            "COMACT": constant(copying),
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
        declarations = self._declarations
        if array == "ERR":
            array = "EPS" if declarations.sigma.size else "ETA"
        n_etas, n_epsilons = declarations.omega.size, declarations.sigma.size
        sizes = {"THETA": len(declarations.thetas), "ETA": n_etas, "OMEGA": n_etas}
        sizes |= {"EPS": n_epsilons, "SIGMA": n_epsilons}
        if self.compartments:
            sizes["A"] = self.compartments.output
        if array == "MPAST" and len(subscripts) == 1:
            return element(array, subscripts[0] - 1)
        if array not in sizes:
            return None
        n_subscripts = 2 if array in ("OMEGA", "SIGMA") else 1
        if len(subscripts) > n_subscripts or not all(1 <= k <= sizes[array] for k in subscripts):
            written = f"{array}({','.join(map(str, subscripts))})"
            raise StreamError(f"There is no {written}: the problem declares {sizes[array]}.", line)
        if array == "A" and self.compartments:
            state = self.compartments.states[subscripts[0] - 1]
            return carried(state) if block == "PK" else symbol(state)
        place = (max(subscripts) - 1, min(subscripts) - 1)
        return element(array, *place[:n_subscripts])

    def _on_data(self, expr: Expr) -> NDArray | None:
        columns = {leaf: self.column(leaf) for leaf in leaves([expr])}
        return None if any(values is None for values in columns.values()) else evaluate(expr, columns.__getitem__)

    def _parsed(self, name: str) -> Code:
        return parse_code(self._stream.required(name), self.abbreviations.replaced)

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
        if "Y" not in assigned:
            raise StreamError(f"${code.name} does not define Y.", code.line)
        return assigned

    def _follow_predpp(self) -> None:
        assert self.compartments and self.events
        pk = self._parsed("PK")
        has_resets = np.any(self.events.evid >= RESET)
        is_start = any_of([1 - HAS_BEGUN, IS_RESET]) if has_resets else 1 - HAS_BEGUN
        assigned = self._follow(pk, A_0FLG=is_start, **self._step_time())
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
        assigned = self._follow_to_y(error)
        if error.call_flag == OBSERVATIONS_ONLY and self._names["ICALL"].value != SIMULATING:
            held = [name for name in assigned if self._names["COMACT"] is ONE or name in self._code.carried]
            self._hold([name for name in held if name not in ("Y", "F_FLAG", "EXIT")], IS_OBSERVATION)
        self.variables = self._code.values
        self._place_model_times(pk)
        self._code.values = self.variables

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
        frame = self.dataset.frame
        has_later_doses = any(kind == "alag" for kind, _ in self.equations) or ("ADDL" in frame and frame["ADDL"].any())
        if times or (pk.call_flag == AT_DOSE_TIMES and has_later_doses):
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
        return substitute([mix.values[name] for name in wanted], undefined)

    # Refusals

    def _refuse_assignments(self) -> None:
        for name, what in _REFUSED_VARIABLES.items():
            if self.variables.get(name, ZERO) is not ZERO:
                raise StreamError(f"{name} ({what}) is not supported.", self.lines[name])
        for name, line in self._code.initialised.items():
            if name in self.dataset.frame or name in ("THETA", "OMEGA", "SIGMA"):
                raise StreamError(f"To change {name} as the run begins is not supported.", line)
        if self._names["ICALL"].value != SIMULATING:
            for name in self.lines.keys() & {*self.dataset.frame, *self.dataset.synonyms}:
                raise StreamError(f"{name} is a data item, which only a simulation may change.", self.lines[name])

    def _uncarriable(self) -> dict[Expr, Expr]:
        """What stands in for each carried(x) that the record before cannot give."""
        code = self._code
        moving = {TIME, *map(symbol, self.states)}
        meanings = {}
        for name, line in code.carried.items():
            array = name.partition("(")[0]
            if array in code.initialised:
                message = f"{name} is set once, under a test of ICALL or NEWIND, and kept. That is not supported."
                meanings[carried(name)] = refused(message, code.initialised[array])
            elif array in _NOT_GIVEN:
                meanings[carried(name)] = refused(f"{array} is not supported.", line)
            elif name not in self.variables and array in self.abbreviations.declared:
                meanings[carried(name)] = ZERO
            elif name not in self.variables:
                hint = suggest(name, [*self.lines, *self._names])
                message = f"{name} is not a data item, a variable that the code defines, or one that we provide.{hint}"
                meanings[carried(name)] = refused(message, line)
            elif code.blocks.get(name) == "DES" and not moving.isdisjoint(leaves([self.variables[name]])):
                message = (
                    f"{name} keeps its value from one of the integrator's steps to the next, which is not supported."
                )
                meanings[carried(name)] = refused(message, line)
        return meanings
