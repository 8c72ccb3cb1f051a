"""A problem's code as one set of expressions: every variable, and what PREDPP makes of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.abbreviations import Abbreviations
from pynlmeode.interface.nonmem.code.compartments import (
    OUTPUT,
    read_compartments,
    subroutine_options,
)
from pynlmeode.interface.nonmem.code.events import OTHER, Events
from pynlmeode.interface.nonmem.code.leaves import IREP, MIXNUM, element, refused
from pynlmeode.interface.nonmem.code.predpp import Predpp
from pynlmeode.interface.nonmem.code.reserved import (
    ESTIMATING,
    FITTING,
    HAS_BEGUN,
    NEWIND,
    SIMULATING,
    counter,
    random_numbers,
    simulates_dv,
)
from pynlmeode.interface.nonmem.code.syntax import RANDOM, Assignment, Code, Command, every_statement, parse_code
from pynlmeode.interface.nonmem.code.unassigned import settle_unassigned
from pynlmeode.interface.nonmem.code.variables import TURNS, Surroundings, Variables, elements_assigned
from pynlmeode.interface.nonmem.data import DataSet
from pynlmeode.interface.nonmem.declarations import Declarations
from pynlmeode.interface.nonmem.records import PRIORS, Stream, StreamError
from pynlmeode.interface.nonmem.scales import in_code
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, constant, evaluate, leaves, substitute, symbol
from pynlmeode.model.language.functions import ifelse
from pynlmeode.model.language.history import CARRIED, RECORDED, calls, carried, function_of, name_in
from pynlmeode.problem.carried import RecordHistory
from pynlmeode.problem.schedule import starts_of

# To assign one of these changes the model in a way that has no counterpart here.
_REFUSED_VARIABLES = {
    "I_SS": "an initial steady state",
    "YLO": "a likelihood that is conditional on a range",
    "YUP": "a likelihood that is conditional on a range",
    "RPTO": "repeated records",
    "PRED_IGNORE_DATA": "records that the code leaves out",
    "A_UFLG": "compartments that the code updates",
}
_BLOCKS = ("PRED", "PK", "DES", "ERROR", "MIX", "INFN")


class Program:
    """What the code computes on a record, in terms of data items, amounts, the time and the ``leaves``.

    variables: each variable's final value. Those in lower case are ours, and are there to be carried.
    equations: the model's lines by their kind and state, as in ``("d/dt", "central")``. There are none with $PRED.
    shares: P(1), P(2), ... of $MIX; none without two classes.
    compartments, events: None with $PRED. error_line: that of $ERROR or $PRED.
    blocks: the statements of each record of code. names: the meaning of each data item and reserved variable.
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
        turns: int = TURNS,
    ) -> None:
        """``replicate`` counts a simulation's subproblems, each of which has its own random numbers.

        ``turns`` is the most for a loop whose end depends on parameters. ``is_cut_short`` says if one may need more.
        """
        self._stream = stream
        self.declarations = declarations
        self._replicate = replicate
        self.dataset = dataset
        self.begins = starts_of(dataset.individuals)
        self.compartments = None if stream.all("PRED") else read_compartments(stream)
        self.events = Events(dataset.frame, self.compartments) if self.compartments else None
        self.notes: list[str] = []
        self.has_prior = bool(stream.all(*PRIORS))
        self.simulates_dv = simulates_dv(stream)

        labels = {name: name for name in dataset.frame.columns} | dataset.synonyms
        items = dataset.frame[list(labels.values())].set_axis(list(labels), axis=1)
        compartment_labels = self.compartments.labels if self.compartments else ()
        self.abbreviations = Abbreviations(stream.all("ABBREVIATED"), declarations, compartment_labels, items)
        self.names = {label: symbol(name) for label, name in labels.items()} | self._reserved(icall, comact)
        self.blocks = {
            name: parse_code(stream.all(name), self.abbreviations.replaced) for name in _BLOCKS if stream.all(name)
        }

        # What the data hands from record to record is known only at the end. A loop or a subscript may need it sooner.
        self._from_earlier: dict[Expr, NDArray] = {}
        self.shares: list[Expr] = []
        if "MIX" in self.blocks and len(shares := self._shares()) > 1:
            self.shares = shares
            self.names |= {"MIXNUM": MIXNUM, "MIXEST": element("MIXEST")}
            self.names["MIXP"] = sum((apply("eq", MIXNUM, k) * p for k, p in enumerate(shares, 1)), ZERO)
        self._follow_blocks(turns=0)
        if self._code.is_undecided:
            self._from_earlier = self.history(self.variables.values()).values
            self._follow_blocks(turns)
        self.is_cut_short = self._code.is_undecided
        self._refuse_assignments()
        settle_unassigned(self, self._code)
        for statement in every_statement(each for code in self.blocks.values() for each in code.statements):
            if isinstance(statement, Command) and statement.text == "WRITE":
                self.notes.append(f"The statement on line {statement.line} would write a file. None is written.")
                break

    def _follow_blocks(self, turns: int) -> None:
        self._code = code = Variables(self.abbreviations, turns)
        code.values |= self._own_variables()
        self.lines, self.shared = code.lines, code.shared
        self.equations: dict[tuple[str, str], Expr] = {}
        self.assignments: dict[Expr, tuple[str, int]] = code.assignments
        self.n_draws = 0  # the calls of RANDOM
        if self.compartments and self.events:
            self._predpp = Predpp(self.compartments, self.events, self, code)
            self.equations = self._predpp.equations
        else:
            self._follow_pred()
        last = self.block("ERROR" if self.compartments else "PRED")
        if "Y" not in last.targets:
            raise StreamError(f"${last.name} does not define Y.", last.line)
        code.values.setdefault("Y", ZERO)
        code.lines.setdefault("Y", last.targets["Y"])
        self.variables = code.values
        self.error_line = last.line
        if self.compartments:
            self.replace(self._predpp.model_times())
        if "INFN" in self.blocks:
            code.initialised |= elements_assigned(self.blocks["INFN"].statements)

    @property
    def targets(self) -> dict[str, int]:
        """The variables that the code assigns anywhere, even in a branch that is not taken, each with a line."""
        blocks = [code for name, code in self.blocks.items() if name != "MIX"]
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
            "NEWIND": NEWIND,
            "NDREC": 1 + carried("records"),
            "NEWL2": 1 + HAS_BEGUN * apply("eq", l2, carried("l2")) if "L2" in self.dataset.frame else ONE,
            "COMACT": constant(comact),
            "NPDE_MODE": ZERO,
            "IREP": IREP if icall == SIMULATING else ZERO,
            "MIXNUM": ONE,
            "MIXEST": ONE,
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
        if array == "P" and len(subscripts) == 1 and 1 <= subscripts[0] <= len(self.shares):  # MIXP
            return self.shares[subscripts[0] - 1]
        if array not in sizes:
            return None
        n_subscripts = 2 if array in ("OMEGA", "SIGMA") else 1
        if len(subscripts) > n_subscripts or not all(1 <= k <= sizes[array] for k in subscripts):
            written = f"{array}({','.join(map(str, subscripts))})"
            message = f"There is no {written}: the problem declares {sizes[array]}."
            if self.has_prior:  # NM-TRAN lets it pass, as it counts the prior's values too
                return refused(message, line)
            raise StreamError(message, line)
        if array == "A" and self.compartments:
            state = self.compartments.states[subscripts[0] - 1]
            return carried(state) if block == "PK" else symbol(state)
        if array == "THETA":
            return in_code(declarations.thetas[subscripts[0] - 1], element(array, subscripts[0] - 1))
        place = (max(subscripts) - 1, min(subscripts) - 1)
        return element(array, *place[:n_subscripts])

    def _drawn(self, source: int, line: int) -> Expr:
        """What one CALL RANDOM gives: a column with a new number for each record."""
        if self.names["ICALL"].value != SIMULATING:
            return refused("CALL RANDOM belongs under IF (ICALL.EQ.4).", line)
        self.n_draws += 1
        values = random_numbers(self._stream, source, (self._replicate, self.n_draws), len(self.begins), line)
        return self.add_column(f"random{self.n_draws}", values)

    def _on_data(self, expr: Expr) -> NDArray | None:
        columns = {leaf: self._from_earlier.get(leaf, self.column(leaf)) for leaf in leaves([expr])}
        return None if any(values is None for values in columns.values()) else evaluate(expr, columns.__getitem__)

    def block(self, name: str) -> Code:
        """The statements of a record that there must be."""
        self._stream.required(name)
        return self.blocks[name]

    def surroundings(self, block: str, **names: Expr) -> Surroundings:
        """What a block is given, with these names besides the usual ones."""
        return Surroundings(self.names | names, partial(self._subscripted, block), self._on_data)

    def _follow_pred(self) -> None:
        for record in self._stream.all("PK", "ERROR", "DES", "MODEL"):
            raise StreamError(f"${record.name} belongs to PREDPP, and cannot be used with $PRED.", record.line)
        subroutine_options(self._stream.all("SUBROUTINES"))
        self._code.follow(self.block("PRED"), self.surroundings("PRED"))

    def reduce_prediction(self, records: NDArray) -> None:
        """Let F choose only among the compartments that these records name."""
        if self.events and "F" not in self.lines:
            self.replace({self.variables["F"]: self.events.prediction(self._predpp.scaled, records)})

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
        code = self.block("MIX")
        mix = Variables(self.abbreviations)
        mix.follow(code, self.surroundings("MIX"))
        count = mix.values.get("NSPOP", ZERO)
        wanted = [f"P({k})" for k in range(1, len(mix.values)) if count.op == "const" and k <= count.value]
        if not wanted or not set(wanted) <= set(mix.values):
            raise StreamError("$MIX must set NSPOP to a number, and give P(1) to P(NSPOP).", code.line)
        undefined = {
            carried(name): refused(f"{name} has no value in $MIX.", line) for name, line in mix.carried.items()
        }
        thetas = enumerate(self.declarations.thetas)
        switched_off = {element("THETA", k): ZERO for k, theta in thetas if theta.fixed and not theta.value}
        shares = substitute([mix.values[name] for name in wanted], undefined | switched_off)
        return substitute(shares, {leaf: self._at_first_observation(leaf) for leaf in leaves(shares)})

    def _at_first_observation(self, leaf: Expr) -> Expr:
        """A data item as $MIX reads it."""
        values = self.column(leaf)
        if values is None or not self.varies(leaf):
            return leaf
        first_records = np.flatnonzero(self.begins)[self.dataset.individuals]
        offsets = np.maximum(counter("FIRSTOBS", self.dataset), 1).astype(np.int64) - 1
        return self.add_column(f"{leaf.value}.first", values[first_records + offsets])

    def _refuse_assignments(self) -> None:
        for name, what in _REFUSED_VARIABLES.items():
            if self.variables.get(name, ZERO) is not ZERO or name in self._code.initialised:
                raise StreamError(f"{name} ({what}) is not supported.", self.targets[name])
        for name, line in self._code.initialised.items():
            if name.partition("(")[0] in (*self.dataset.frame, *self.dataset.synonyms, "THETA", "OMEGA", "SIGMA"):
                raise StreamError(f"To change {name} as the run begins is not supported.", line)
        if self.names["ICALL"].value != SIMULATING:
            for name in self.lines.keys() & {*self.dataset.frame, *self.dataset.synonyms}:
                raise StreamError(f"{name} is a data item, which only a simulation may change.", self.lines[name])
