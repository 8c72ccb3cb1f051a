"""Compile dynamics and their sensitivity equations: the rows of the jets, the generated code and its tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property, lru_cache
from itertools import chain, pairwise
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend import scales
from pynlmeode.backend.codegen import CONSTANTS, INPUTS, Module, Place, X
from pynlmeode.backend.dose_history import with_dose_history
from pynlmeode.backend.dynamics import CLOCK, Dosing, Dynamics, paces, smoothed
from pynlmeode.backend.elimination import elimination
from pynlmeode.backend.guards import is_idle
from pynlmeode.backend.jets import Basis, Jet, Key, jacobian, propagate
from pynlmeode.backend.kalman import with_covariance
from pynlmeode.backend.kernels.engine import DOSE_PROPERTIES, LAG, Elimination, Propagator, Tables
from pynlmeode.backend.limits import with_limits
from pynlmeode.backend.products import Entry, JetRows, PropagatorCode, RowJet, products, propagator
from pynlmeode.errors import ModelError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, dependents, leaves, substitute, symbol, walk
from pynlmeode.model.language.functions import ifelse, log, minimum

# Beyond this many multiplications in one matrix product, an integrator is faster than the matrix exponential.
MAX_LINEAR_WORK = 100_000

# A cumulative hazard is a pure number, whose error counts in full however large it is. Its size, estimated from a
# hazard that is nearly infinite, would otherwise allow any error.
LARGEST_CARRIED_SIZE = ONE

RECORD_TIME = symbol(("time of the record approached",))
SERIES_FACTOR = symbol(("series factor",))  # holds a row for the matrix exponential, and is in no expression
# A rate that is read at entry may be zero, and then nothing enters. The engine, which refuses zero, is given this.
NEGLIGIBLE_RATE = 1e-100


@lru_cache(maxsize=128)
def compiled(dynamics: Dynamics, basis: Basis, solver: str = "auto") -> System:
    """The system for these dynamics. Equal expressions are one object, so a refit compiles nothing."""
    return System(dynamics, basis, solver)


class System:
    """Generated code and tables for the engine. ``solver`` is ``"auto"``, ``"explicit"`` or ``"implicit"``.

    What depends on no state is computed by the function ``setup`` and kept in the constants, until a covariate changes.

    Attributes:
        dynamics: as solved, that is smooth between events, and with a filter's covariances as further states.
        partials: J[i][j], the derivative of state i's right-hand side in state j.
        state_rows, inflow_rows: where in x the jets of the states and of the rates of infusion are.
        size: the number of rows of x.
        steering: the positions of the covariates that the states depend on, and not only the outputs.
        event_keys: the derivatives that a dose's properties or an event's time can have. Events keep no others.
        moving: whether the time of some event depends on a direction.
        kinked: the directions in which some output is not smooth.
        rates_vary: whether a modelled rate can change while an infusion runs.
    """

    def __init__(self, given: Dynamics, basis: Basis, solver: str) -> None:
        self.basis = basis
        given = with_dose_history(given)
        dynamics, self.switches = smoothed(given)
        dynamics = dynamics.rewritten(lambda roots: with_limits(roots, given.directions, [*given.states, CLOCK]))
        self.dynamics = dynamics = with_covariance(dynamics) if dynamics.noise else dynamics
        self.partials = jacobian(dynamics.rhs, dynamics.states)
        self._find_dependence([*given.outputs, *([given.noise.mean] if given.noise else [])])
        self._name_rows()

        # The engine writes the first rows of the constants. ``_row`` adds those that setup computes.
        flags = [*self.switches.thresholds, *self.switches.guards]
        self._inputs = [ZERO, ONE, TIME, RECORD_TIME, SERIES_FACTOR, *dynamics.directions, *dynamics.covariates, *flags]
        self._rows = {expr: row for row, expr in enumerate(self._inputs)}
        self._dose_properties = [_dose_properties(dosing) for dosing in dynamics.dosing]
        self._sort_covariates()

        exponential = self._propagator() if solver == "auto" else None
        integrated = bool(dynamics.states) and exponential is None
        functions = {"observe": self._observe()}
        if integrated or (dynamics.states and self.moving):
            functions["rhs"] = self._by_row(self._rhs_with_inflows)
        if self.switches.guards:
            functions["guards"] = self._guards()
        control = self._error_control(functions) if integrated else {}
        events = self._event_tables()
        self.module = self._compile(functions)
        self.propagator_code = PropagatorCode(exponential) if exponential else None

        states = dynamics.states
        self.tables = Tables(
            **self.module.addresses,
            **control,
            **events,
            states=len(states),
            directions=basis.directions,
            count=self.state_rows.count,
            slot=self.state_rows.slots(basis.keys, len(states)),
            event_slot=self.state_rows.slots(self.event_keys, len(states)),
            inflow=self.inflow_rows.slots(self.event_keys, len(states)),
            owner=[i for i, _ in self.state_rows.order],
            clock=states.index(CLOCK) if CLOCK in states else -1,
            settles=self.settles,
            carried=[state in dynamics.carried for state in states],
            histories=self._histories(),
            in_transit=[dose.in_transit for dose in dynamics.dosing],
            first_flag=len(self._inputs) - len(flags),
            guard_count=len(self.switches.guards),
            targets=self._targets,
            linear=exponential is not None,
            propagator=exponential or Propagator(),
        )
        self.constant_rows = len(self._rows)
        self.observed_rows = len(functions["observe"])
        self.pace_rows = len(functions.get("pace", ()))

    @property
    def autonomous(self) -> bool:
        """Whether nothing depends on the time, so that one dosing cycle is like the next."""
        return not (self.tables.clock >= 0 or self.switches.thresholds or self.tables.timed)

    @cached_property
    def forcing(self) -> list[Expr] | None:
        """b, if the right-hand side is A x + b; otherwise None."""
        states = self.dynamics.states
        entries = [entry for row in self.partials for entry in row]
        by_state = dependents([*self.dynamics.rhs, *entries], states)
        if self.switches.guards or not by_state.isdisjoint(entries):
            return None
        if any(node.op in ("select", "eq") and node.args[0] in by_state for node in walk(self.dynamics.rhs)):
            return None
        return substitute(self.dynamics.rhs, dict.fromkeys(states, ZERO))

    @cached_property
    def settles(self) -> list[bool]:
        """For each state, whether any right-hand side depends on it. The others, such as an AUC, only accumulate.

        The right-hand sides of carried states do not count, since those play no part in a steady state.
        """
        dynamics = self.dynamics
        pairs = zip(dynamics.states, dynamics.rhs, strict=True)
        used = set(leaves(rhs for state, rhs in pairs if state not in dynamics.carried))
        for flag, test in reversed(self.switches.guards.items()):  # a test may hold the flags of earlier ones
            if flag in used or not dynamics.carried:
                used.update(leaves([test]))
        used.difference_update(dynamics.history_states)  # a steady state sets these directly
        used.discard(CLOCK)  # and does not read this
        return [state in used for state in dynamics.states]

    @property
    def follows_last_dose(self) -> bool:
        """Whether tad() or dose() affects a state that has a steady state."""
        driving = [rhs for rhs, settles in zip(self.dynamics.rhs, self.settles, strict=True) if settles]
        return not set(self.dynamics.history_states).isdisjoint(leaves(driving))

    def _histories(self) -> NDArray:
        """``Tables.histories``."""
        place = self.dynamics.states.index
        table = [[h.dosed, place(h.elapsed), place(h.amount), place(h.given)] for h in self.dynamics.histories]
        return np.array(table, np.int64).reshape(-1, 4)

    @cached_property
    def _jacobian_entries(self) -> dict[Entry, Expr]:
        """Those of J that are not zero."""
        states = self.dynamics.states
        # These are exact without Newton's method, and a derivative in them may be infinite at time 0.
        clocks = {CLOCK, *self.dynamics.history_states}
        entries: dict[Entry, Expr] = {}
        for i, row in enumerate(self.partials):
            entries |= {(i, j): entry for j, entry in enumerate(row) if entry is not ZERO and states[j] not in clocks}
        return entries

    @cached_property
    def jacobian(self) -> Module:
        """Code for the entries of J that are not zero, row by row. Few systems need it, so it is compiled on demand."""
        entries = self._jacobian_entries
        places = [i * len(self.dynamics.states) + j for i, j in entries]
        outputs = dict(zip(places, self._values(entries.values()), strict=True))
        return Module({"jacobian": (outputs, self._places)})

    @cached_property
    def lower_orders(self) -> Module:
        """Code for the rows of dx/dt of each order alone, but for the highest, which is most of the whole."""
        rhs = self._by_row(self._rhs_with_inflows)
        bounds = [0, *self.state_rows.count]
        functions = {}
        for order, (begin, end) in enumerate(pairwise(bounds)):
            if end < len(rhs):
                functions[f"order{order}"] = (dict(enumerate(rhs[begin:end], begin)), self._places)
        return Module(functions, optimised=functions)

    @cached_property
    def elimination(self) -> Elimination:
        """How the implicit integrator factors its matrices."""
        return elimination(len(self.dynamics.states), self._jacobian_entries)

    @property
    def has_jacobian(self) -> bool:
        return "jacobian" in vars(self)

    @property
    def has_been_stiff(self) -> bool:
        return "lower_orders" in vars(self)

    # Which derivatives can be other than zero, and where they are kept.

    def _find_dependence(self, means: Sequence[Expr]) -> None:
        """Find the directions on which each state can depend, and give each of those derivatives a row."""
        dynamics = self.dynamics
        basis = self.basis
        depends = {expr: {d} for d, expr in enumerate(dynamics.directions[: basis.directions])}

        def directions_of(inputs: Iterable[Expr]) -> set[int]:
            return set().union(*(depends.get(leaf, ()) for leaf in inputs))

        event_times = [*self.switches.thresholds.values(), *self.switches.guards.values()]
        for dose in dynamics.dosing:
            event_times.append(dose.lag)
            if dose.infused:
                event_times += [dose.fraction, dose.rate, dose.duration]
        timing = leaves(event_times)
        sources = {}
        for i, state in enumerate(dynamics.states):
            own = [dynamics.rhs[i], dynamics.initial[i], dynamics.dosing[i].fraction, *dynamics.updates[i : i + 1]]
            own += [dynamics.dosing[i].transit_count, dynamics.dosing[i].transit_time]
            sources[state] = [] if state in dynamics.undifferentiated else [state, *leaves(own), *timing]
        growing = True
        while growing:
            growing = False
            for state, inputs in sources.items():
                found = directions_of(inputs)
                growing |= found != depends.get(state)
                depends[state] = found
        self.state_rows = JetRows({i: basis.within(depends[state]) for i, state in enumerate(dynamics.states)})

        inflows = {}
        for i, dose in enumerate(dynamics.dosing):
            if dose.infused:
                scaled = dose.fraction if dose.fixed_duration else ZERO
                inputs = leaves([dose.rate, _ratio(dose.fraction, dose.duration), scaled])
                if TIME in inputs:  # the time of entry, which moves with the lag
                    inputs += leaves([dose.lag])
                inflows[i] = basis.within(directions_of(inputs))
            elif dose.in_transit:
                inflows[i] = basis.within(directions_of(leaves([dose.fraction, dose.transit_count, dose.transit_time])))
        self.inflow_rows = JetRows(inflows, first=self.state_rows.count[2])
        self.size = self.inflow_rows.count[2] + 1  # the last row holds 1

        properties = [(d.fraction, d.rate, d.duration, d.transit_count, d.transit_time) for d in dynamics.dosing]
        self.event_keys = basis.within(directions_of([*timing, *leaves(chain.from_iterable(properties))]))
        self.moving = bool(directions_of(timing))
        # An output has a kink where an event, or a test of the time or a covariate, moves past its record.
        self.kinked = directions_of(timing)
        self.shifting = directions_of(timing)  # the same, but for tests of a state, which are mostly guards
        for node in walk(means):
            if node.op not in ("lt", "le") or set(leaves([node])) <= set(dynamics.directions):
                continue
            if not is_idle(node, dynamics):
                self.kinked |= directions_of(leaves([node]))
                if set(dynamics.states).isdisjoint(leaves([node])):
                    self.shifting |= directions_of(leaves([node]))

    def _name_rows(self) -> None:
        """Give each row of x a symbol, and each state, inflow and direction its jet in those symbols."""
        dynamics = self.dynamics
        first_input = self.state_rows.count[2]
        self._places: dict[Expr, Place] = {}
        for row in range(self.size):
            self._places[symbol(("x", row))] = (X if row < first_input else INPUTS, row)
        self._seeds = {expr: self.basis.seed(expr, d) for d, expr in enumerate(dynamics.directions)}
        self._seeds |= {state: _symbols(self.state_rows.jet(i)) for i, state in enumerate(dynamics.states)}
        self._inflows = {i: symbol(("inflow", i)) for i in self.inflow_rows.keys}
        self._rhs_with_inflows = list(dynamics.rhs)
        for i, inflow in self._inflows.items():
            self._seeds[inflow] = _symbols(self.inflow_rows.jet(i))
            self._rhs_with_inflows[i] += dynamics.gate * inflow

    def _sort_covariates(self) -> None:
        """Find the covariates that the states depend on. A change in any other needs no call of setup."""
        dynamics = self.dynamics
        switches = self.switches
        roots = [*dynamics.initial, *dynamics.rhs, dynamics.gate, *switches.thresholds.values()]
        roots += switches.guards.values()
        for properties in self._dose_properties:
            roots += properties
        used = set(leaves(roots))
        self.steering = [k for k, covariate in enumerate(dynamics.covariates) if covariate in used]
        self._output_covariates = set(dynamics.covariates) - used
        rates = leaves(dose.rate for dose in dynamics.dosing if not dose.rate_at_entry)
        self.rates_vary = not {TIME, *dynamics.covariates}.isdisjoint(rates)

    def _jets(self, roots: Iterable[Expr]) -> list[Jet]:
        return propagate(list(roots), self._seeds, self.basis)

    def _values(self, roots: Iterable[Expr]) -> list[Expr]:
        """The expressions, without derivatives, in terms of the rows of x."""
        seeds: dict[Expr, Jet] = {expr: {(): jet[()]} for expr, jet in self._seeds.items()}
        return [jet[()] for jet in propagate(list(roots), seeds, Basis())]

    def _by_row(self, roots: Sequence[Expr]) -> list[Expr]:
        """Given an expression for each state, the component of its jet for each row of x."""
        jets = self._jets(roots)
        return [jets[i].get(key, ZERO) for i, key in self.state_rows.order]

    def _row(self, expr: Expr) -> int:
        """The row of the constants that holds the expression; if there is none, setup gets a new one to compute."""
        return self._rows.setdefault(expr, len(self._rows))

    def _jet_rows(self, jet: Jet, keys: Sequence[Key]) -> list[int]:
        return [self._row(jet.get(key, ZERO)) for key in keys]

    # The generated functions, each as the list of its results, and their tables.

    def _observe(self) -> list[Expr]:
        """The components of the outputs' jets that are not zero; and then, for a filter, x after its update."""
        width = len(self.basis.keys)
        by_column: dict[int, Expr] = {}
        for k, jet in enumerate(self._jets(self.dynamics.outputs)):
            by_column |= {k * width + self.basis.index[key]: expr for key, expr in jet.items()}
        self._targets = list(by_column)
        updates = self._by_row(self.dynamics.updates) if self.dynamics.updates else []
        return [*by_column.values(), *updates]

    def _guards(self) -> list[Expr]:
        """For each guard: its test; and of the gap between its two sides, the rate of change and the jet."""
        results = []
        for test in self.switches.guards.values():
            gap = test.args[1] - test.args[0]
            (gradient,) = jacobian([gap], self.dynamics.states)
            speed = sum((a * b for a, b in zip(gradient, self._rhs_with_inflows, strict=True)), ZERO)
            (jet,) = self._jets([gap])
            results += self._values([test, speed])
            results += [jet.get(key, ZERO) for key in self.event_keys]
        return results

    def _error_control(self, functions: dict[str, list[Expr]]) -> dict[str, Any]:
        """Add the functions that an integrator's step control calls, and give its fields of ``Tables``."""
        dynamics = self.dynamics
        states = dynamics.states
        waves, pulses = paces(dynamics, self.switches)
        if waves or pulses:
            functions["pace"] = self._values([*waves, *pulses])

        # ``supply`` is called on the sizes in place of x, and on x in place of the inputs.
        supplies = scales.supplies(dynamics, self._rhs_with_inflows, self.partials, self._inflows.values())
        for i, state in enumerate(states):
            if state in dynamics.carried:
                supplies[i] = minimum(supplies[i], LARGEST_CARRIED_SIZE)
        present = {symbol(("x", i)): symbol(("present", i)) for i in range(len(states))}
        functions["supply"] = substitute(self._values(supplies), present)
        self._places |= {expr: (INPUTS, i) for i, expr in enumerate(present.values())}
        self._places |= {expr: (X, i) for i, expr in enumerate([*map(scales.size_of, states), scales.PER_HORIZON])}

        changing = [*states, *dynamics.covariates, *self.switches.thresholds, *self.switches.guards]
        loops = scales.feedback_loops(self.partials, changing)
        return {
            "waves": len(waves),
            "floor": scales.floors(dynamics, self.partials, self.switches.guards.values()),
            "relative": scales.always_relative(dynamics, loops),
            "loop_start": np.cumsum([0, *map(len, loops)]),
            "loop_states": [i for loop in loops for i in loop],
        }

    def _event_tables(self) -> dict[str, Any]:
        """The fields of ``Tables`` for resets, doses, thresholds and steady states."""
        dynamics = self.dynamics
        keys = self.event_keys
        index = {key: k for k, key in enumerate(keys)}
        dose_jets = [jet for properties in self._dose_properties for jet in self._dose_jets(properties)]
        dose_keys = keys if any(len(jet) > 1 for jet in dose_jets) else [()]
        dosing = [self._jet_rows(jet, dose_keys) for jet in dose_jets]
        thresholds = [self._jet_rows(jet, keys) for jet in self._jets(self.switches.thresholds.values())]
        initial = [*self._by_row(dynamics.initial), *[ZERO] * len(self.inflow_rows.order), ONE]
        residence = ZERO
        if any(dose.constant_input for dose in dynamics.dosing):
            (residence,) = self._values([scales.residence_times(dynamics, self.partials, self.switches.guards)])

        delay = {key: k for key, k in index.items() if key}
        shift = [[(delay, self.state_rows.jet(i), key)] for i, key in self.state_rows.order] if self.moving else []
        dose_product = [[(index, index, key)] for key in dose_keys] if self.rates_vary else []
        property_inputs = leaves(expr for properties in self._dose_properties for expr in properties)
        return {
            "initial": [self._row(expr) for expr in initial],
            "dosing": np.reshape(dosing, (len(dynamics.states), DOSE_PROPERTIES, len(dose_keys))),
            "thresholds": np.reshape(thresholds, (len(thresholds), len(keys))),
            "factors": [[index[key[:1]], index[key[1:]]] for key in keys],
            "residence": self._row(residence),
            "timed": TIME in property_inputs or RECORD_TIME in property_inputs,
            "shift": products(shift),
            "dose_product": products(dose_product),
        }

    def _dose_jets(self, properties: Sequence[Expr]) -> list[Jet]:
        """The jets of one state's dose properties. All but the lag are read at a time that moves with the lag."""
        (lag,) = self._jets([properties[LAG]])
        others = [*properties[:LAG], *properties[LAG + 1 :]]
        if len(lag) > 1 and TIME in leaves([lag[()]]) and TIME in leaves(others):
            raise ModelError("An estimated alag() cannot depend on t if f() or dur() does. Use a data column.")
        entry_time = lag | {(): TIME}
        jets = propagate(properties, self._seeds | {TIME: entry_time}, self.basis)
        jets[LAG] = lag
        return jets

    def _propagator(self) -> Propagator | None:
        """The tables for the matrix exponential, or None if the system is not linear or is too large."""
        if not self.dynamics.states or self.forcing is None:
            return None
        if any(dose.in_transit for dose in self.dynamics.dosing):
            return None
        n = len(self.dynamics.states)
        # A's columns are for the states, the constant 1, and the inflows.
        entries = {(i, j): entry for i, row in enumerate(self.partials) for j, entry in enumerate(row)}
        entries |= {(i, n): entry for i, entry in enumerate(self.forcing)}
        columns: list[RowJet] = [*map(self.state_rows.jet, range(n)), {(): self.size - 1}]
        for i in self.inflow_rows.keys:
            entries[i, len(columns)] = self.dynamics.gate
            columns.append(self.inflow_rows.jet(i))
        entries = {at: entry for at, entry in entries.items() if entry is not ZERO}
        jets = dict(zip(entries, self._jets(entries.values()), strict=True))
        return propagator(jets, self._row, self.state_rows, columns, self.basis, MAX_LINEAR_WORK)

    def _compile(self, functions: Mapping[str, list[Expr]]) -> Module:
        """Compile the functions, with all their parts that cannot change between two calls of setup moved into it."""
        roots = [expr for results in functions.values() for expr in results]
        changing = dependents(roots, [*self._places, TIME, *self.switches.guards, *self._output_covariates])
        for node in walk(roots, lambda node: node not in changing):
            if node not in changing and node.args:
                self._row(node)
        inputs = {expr: (CONSTANTS, self._rows[expr]) for expr in self._inputs if expr.op != "const"}
        setup = {row: expr for expr, row in self._rows.items() if expr not in inputs}
        self._places |= inputs
        for row, expr in setup.items():
            if expr.op != "const" and expr not in changing:
                self._places[expr] = (CONSTANTS, row)
        bodies = {name: (dict(enumerate(results)), self._places) for name, results in functions.items()}
        return Module({"setup": (setup, inputs), **bodies}, optimised={"rhs"})


def _dose_properties(dosing: Dosing) -> tuple[Expr, ...]:
    """A state's dose properties, in the order of ``engine.UNIT`` to ``engine.TRANSIT_RATE``.

    A modelled rate holds over the whole interval up to a record, so the time in it is that record's.
    """
    rate = dosing.rate
    if dosing.rate_at_entry:
        rate = ifelse(apply("eq", rate, ZERO), NEGLIGIBLE_RATE, rate)
    else:
        (rate,) = substitute([rate], {TIME: RECORD_TIME})
    fraction = dosing.fraction
    ratios = (_ratio(fraction, rate), _ratio(fraction, dosing.duration), _ratio(ONE, rate))
    return ONE, fraction, dosing.lag, rate, dosing.duration, *ratios, *_transit_properties(dosing)


def _transit_properties(dosing: Dosing) -> tuple[Expr, Expr, Expr]:
    """c, n and k of ``kernels.transit``. A dose makes n + 1 moves in the mean transit time, so k = (n + 1) / MTT."""
    if not dosing.in_transit:
        return ZERO, ZERO, ZERO
    shape = dosing.transit_count + 1
    rate = shape / dosing.transit_time
    scale = log(dosing.fraction) + shape * log(rate) - apply("lgamma", shape)
    return scale, dosing.transit_count, rate


def _symbols(rows: Mapping[Key, int]) -> Jet:
    return {key: symbol(("x", row)) for key, row in rows.items()}


def _ratio(a: Expr, b: Expr) -> Expr:
    """a / b, or ZERO where b stands for a property that no record uses."""
    return ZERO if b is ZERO else a / b
