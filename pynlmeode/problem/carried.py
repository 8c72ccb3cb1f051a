"""``carried(x)``, ``recorded(x)`` and ``empty(x)`` on some data: what passes from one record to the next.

carried(x) begins as a hidden state, which takes the value of x after every record and goes on across resets. Most
need no state, and become covariates:

- If x is made of the data alone, its values are worked out here, once.
- If the data alone decides when x changes, and x has no state in it, then carried(x) is x with each covariate as it
  was on the record where x last changed.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dynamics
from pynlmeode.errors import DataWarning, ModelError, warn
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, PREVIOUS, ZERO, Expr, evaluate, leaves, substitute, symbol, walk
from pynlmeode.model.language.functions import ifelse
from pynlmeode.model.language.history import CARRIED, DOSE, RECORDED, TAD, calls, name_in, names_read
from pynlmeode.model.language.printing import as_text
from pynlmeode.model.model import Model
from pynlmeode.problem.previous import NO_RECORD
from pynlmeode.problem.schedule import Schedule, starts_of


def carried_quantities(model: Model, roots: Iterable[Expr]) -> dict[Expr, Expr]:
    """For each carried(x) that these expressions need, directly or through another: x, written out."""
    found: dict[Expr, Expr] = {}
    searched = list(roots)
    while new := [call for call in calls(searched, CARRIED) if call not in found]:
        searched = [model.system.resolve(symbol(name_in(call))) for call in new]
        found.update(zip(new, searched, strict=True))
    return found


def with_updates(dynamics: Dynamics, model: Model) -> Dynamics:
    """The dynamics with their states emptied as the model says, and with a hidden state for each carried(x)."""
    tests = model.system.lines["empty"]
    if any(state.value in tests for state in dynamics.states):
        if model.system.lines["diffusion"]:
            raise ModelError("A model with diffusion cannot have a line empty(x).")
        before = zip(dynamics.states, dynamics.updates or dynamics.states, strict=True)
        updates = tuple(ifelse(tests.get(state.value, ZERO), ZERO, update) for state, update in before)
        dynamics = replace(dynamics, updates=updates)
    for call, quantity in carried_quantities(model, dynamics.expressions()).items():
        dynamics = dynamics.with_state(call, update=quantity)
    return dynamics


def choices(value: Expr, own: Expr) -> tuple[Expr, Expr]:
    """For a value that ``ifelse`` chooses: whether the choice is ``own``, as 1 or 0; and the value if it is not."""
    parts: dict[Expr, tuple[Expr, Expr]] = {own: (ONE, ZERO)}
    for node in walk([value], lambda node: node.op != "select"):
        if node.op == "select":
            test, a, b = node.args
            parts[node] = ifelse(test, parts[a][0], parts[b][0]), ifelse(test, parts[a][1], parts[b][1])
        else:
            parts.setdefault(node, (ZERO, node))
    return parts[value]


class RecordHistory:
    """Values that are handed from each record to the next, and start at 0 with each subject.

    begins: by record, whether it is a subject's first.
    counts: by record, whether it hands anything on. Those that are inserted for the solver or a grid do not.
    values: by leaf, the values on each record of the carried(x) that are made of the data alone.
    """

    def __init__(self, begins: NDArray, counts: NDArray, data: Callable[[Expr], NDArray | None]) -> None:
        """``data`` gives a leaf's value on each record; or None if it is not data."""
        self._counts = counts
        self._data = data
        self._first = np.maximum.accumulate(np.where(begins, np.arange(len(begins)), 0))  # of each record's subject
        self.values: dict[Expr, NDArray] = {}

    def leaf(self, leaf: Expr) -> NDArray | None:
        """Its value on each record, if that is known."""
        return self.values[leaf] if leaf in self.values else self._data(leaf)

    def is_known(self, expr: Expr, assumed: Collection[Expr] = ()) -> bool:
        """Whether the expression is made of data, of ``values`` and of the leaves that are ``assumed`` to be known."""
        if calls([expr], PREVIOUS):
            return False
        return all(leaf in assumed or self.leaf(leaf) is not None for leaf in leaves([expr]))

    def on_records(self, expr: Expr) -> NDArray:
        """An expression that is known."""
        return np.broadcast_to(evaluate(expr, self.leaf), self._first.shape)

    def last_change(self, is_kept: Expr) -> NDArray:
        """For each record, the subject's last one before it at which ``is_kept`` is 0; or else ``NO_RECORD``."""
        position = np.arange(len(self._first))
        changes = (self.on_records(is_kept) != 1) & self._counts
        latest = np.maximum.accumulate(np.where(changes, position, NO_RECORD))
        before = np.append(NO_RECORD, latest[:-1])
        return np.where(before >= self._first, before, NO_RECORD)

    def work_out(self, quantities: Mapping[Expr, Expr]) -> None:
        """Add to ``values`` those of these carried(x) whose x is made of the data alone."""
        while left := {call: x for call, x in quantities.items() if call not in self.values}:
            for call, x in left.items():
                is_kept, assigned = choices(x, call)
                if self.is_known(is_kept) and self.is_known(assigned):
                    source = self.last_change(is_kept)
                    self.values[call] = np.where(source == NO_RECORD, 0.0, self.on_records(assigned)[source])
            if self.values.keys().isdisjoint(left):
                self._work_out_in_turn(left)
                return

    def _work_out_in_turn(self, quantities: dict[Expr, Expr]) -> None:
        """For those that build on their own last value, as a count does: all first records, then all second ones."""
        while unknown := [call for call, x in quantities.items() if not self.is_known(x, quantities)]:
            quantities = {call: x for call, x in quantities.items() if call not in unknown}
        if not quantities:
            return
        n_records = len(self._first)
        self.values |= {call: np.zeros(n_records) for call in quantities}
        columns = {leaf: np.asarray(self.leaf(leaf)) for leaf in leaves([*quantities, *quantities.values()])}
        has_next = np.append(self._first[1:] == self._first[:-1], False)
        records = np.unique(self._first)
        while len(records := records[has_next[records]]):
            present = {leaf: values[records] for leaf, values in columns.items()}
            for call, x in quantities.items():
                new = evaluate(x, present.__getitem__)
                self.values[call][records + 1] = np.where(self._counts[records], new, present[call])
            records = records + 1


def with_covariates(dynamics: Dynamics, schedule: Schedule, directions: Collection[Expr]) -> Dynamics:
    """The dynamics with values for each recorded(x), and with covariates in place of all hidden states that can go."""
    for call in calls(dynamics.expressions(), RECORDED):
        schedule.covariate(call.value, schedule.recorded(symbol(name_in(call))))

    modelled = {*dynamics.states, *directions, *calls(dynamics.expressions(), TAD, DOSE)}
    history = RecordHistory(schedule.fresh, schedule.hands_on, partial(_data, schedule, modelled))
    history.work_out(_hidden(dynamics))
    for call, values in history.values.items():
        dynamics = _without_state(dynamics, call, schedule.covariate(call.value, values))

    while True:
        for call, x in _hidden(dynamics).items():
            is_kept, assigned = choices(x, call)
            if history.is_known(is_kept) and history.is_known(assigned, directions):
                earlier = _as_it_was(call, assigned, history.last_change(is_kept), history, schedule)
                dynamics = _without_state(dynamics, call, earlier)
                break
        else:
            _refuse_misplaced(dynamics, schedule)
            return replace(dynamics, carried=(*dynamics.carried, *_hidden(dynamics)))


def warn_of_hidden_doses(schedule: Schedule) -> None:
    """A model that keeps the last dose's time from its record misses a dose that another follows at once, and ADDL's.

    An interval is solved with the values of the record that ends it, as in NONMEM.
    """
    model = schedule.model
    if not model.carries or not _keeps_dose_time(model, schedule.observations.events.roles):
        return
    events = schedule.observations.events
    is_dose = events.amt > 0
    goes_on = ~starts_of(events.subject) & ~events.reset & (events.ss == 0) & (np.diff(events.time, prepend=0) > 0)
    next_is_dose = np.append((is_dose & goes_on)[1:], False)
    is_hidden = is_dose & (next_is_dose | (events.addl > 0))
    if is_hidden.any():
        warn(
            f"The model takes the time of the last dose from the records, so it misses the doses at "
            f"{schedule.columns.place(events.row[is_hidden])}, or their repeats. Give each dose a record of its own, "
            "with one of EVID 2 just before it; or write the input with tad() and dose().",
            DataWarning,
        )


def _keeps_dose_time(model: Model, roles: Mapping[str, str]) -> bool:
    """Whether the d/dt lines use the time, and a carried(x) that is set to a record's time by a test of AMT or EVID."""
    rhs = list(model.system.lines["d/dt"].values())
    if TIME not in leaves(rhs):
        return False
    for call, x in carried_quantities(model, rhs).items():
        is_kept, assigned = choices(x, call)
        tests_dose = not names_read(is_kept).isdisjoint([roles.get("AMT"), roles.get("EVID")])
        if tests_dose and not names_read(assigned).isdisjoint([TIME.value, roles.get("TIME")]):
            return True
    return False


def _data(schedule: Schedule, modelled: Collection[Expr], leaf: Expr) -> NDArray | None:
    """A leaf's value on each record, unless the model gives it."""
    if leaf in modelled:
        return None
    return schedule.time if leaf is TIME else schedule.leaf(leaf)


def _hidden(dynamics: Dynamics) -> dict[Expr, Expr]:
    """The hidden states of carried(x), each with its x."""
    own = calls(dynamics.states, CARRIED)
    return {state: update for state, update in zip(dynamics.states, dynamics.updates, strict=False) if state in own}


def _as_it_was(call: Expr, x: Expr, source: NDArray, history: RecordHistory, schedule: Schedule) -> Expr:
    """x with each of its covariates taken from the ``source`` record; or 0 where there is none."""
    earlier = {}
    for leaf in leaves([x]):
        if (values := history.leaf(leaf)) is not None:
            earlier[leaf] = schedule.covariate((call, leaf), np.where(source == NO_RECORD, 0.0, values[source]))
    has_source = schedule.covariate((call, "has changed"), source != NO_RECORD)
    return ifelse(has_source, substitute([x], earlier)[0], ZERO)


def _without_state(dynamics: Dynamics, state: Expr, meaning: Expr) -> Dynamics:
    k = dynamics.states.index(state)
    parts = {name: getattr(dynamics, name) for name in ("states", "rhs", "initial", "dosing", "updates")}
    others: dict[str, Any] = {name: (*part[:k], *part[k + 1 :]) for name, part in parts.items()}
    if others["updates"] == others["states"]:
        others["updates"] = ()
    return replace(dynamics, **others).substituted({} if meaning is state else {state: meaning})


def _refuse_misplaced(dynamics: Dynamics, schedule: Schedule) -> None:
    """A carried(x) that is still a state cannot stand where no state can."""
    hidden = _hidden(dynamics)
    model = schedule.model
    at_events = replace(dynamics, outputs=(), rhs=(), updates=(), noise=None).expressions()
    in_steady_state = dynamics.rhs if len(schedule.steady_rows()) else ()
    places = {
        "an initial value or a dose's property": leaves(at_events),
        "a d/dt line beside steady-state doses": leaves(in_steady_state),
        "a model with diffusion or a Hazard": list(hidden) if model.hazards or model.system.lines["diffusion"] else [],
    }
    for place, used in places.items():
        for call in filter(hidden.__contains__, used):
            raise ModelError(
                f"{as_text(call)} depends on a state, or on a parameter and its own earlier value, so it cannot be "
                f"used in {place}."
            )
