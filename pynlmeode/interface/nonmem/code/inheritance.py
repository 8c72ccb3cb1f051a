"""Values that pass from one individual to the next.

NONMEM's variables are never cleared. Unless the code resets one, an individual begins with the value that the one
before it left. A model's individuals are independent, and its carried(x) begins at 0. So where an individual does read
such a value, that value is put in the data.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.leaves import elements
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.reserved import HAS_BEGUN
from pynlmeode.interface.nonmem.code.usage import Usage
from pynlmeode.model.language.expression import ZERO, Expr, leaves, substitute
from pynlmeode.model.language.functions import ifelse
from pynlmeode.model.language.history import CARRIED, calls, name_in
from pynlmeode.problem.carried import RecordHistory, choices
from pynlmeode.problem.previous import NO_RECORD


def inherit(program: Program, usage: Usage, roots: list[Expr]) -> list[str]:
    """Start each variable in these expressions as NONMEM does, where ``usage`` needs it. Give a note for each."""
    handed_on = {call: program.handed_on(call) for call in calls(roots, CARRIED)}
    of_code = {call: x for call, x in handed_on.items() if name_in(call) in program.lines}
    is_later = program.dataset.individuals > 0
    exposed = {call: records for call in of_code if (records := usage.first_values(call) & is_later).any()}
    if not exposed:
        return []

    def data(leaf: Expr) -> NDArray | None:
        return None if leaf in of_code else usage.history.leaf(leaf)

    as_one = RecordHistory(np.arange(len(is_later)) == 0, np.ones(len(is_later), bool), data)
    as_one.work_out(of_code)
    notes = []
    meanings = {}
    for call, records in exposed.items():
        name = str(name_in(call))
        start, differs = _first_value(program, as_one, call)
        if not np.any(records & differs):
            continue
        individual = program.dataset.ids[program.dataset.individuals[np.argmax(records & differs)]]
        note = f"Line {program.lines[name]}: {name} is read before it is assigned, as for ID {individual:g}. "
        if start is None:
            notes.append(f"{note}It is 0 here, where NONMEM has what another individual left in it.")
        else:
            notes.append(f"{note}As in NONMEM, it then has the value that the individual before left in it.")
            meanings[call] = ifelse(HAS_BEGUN, call, _with_columns(program, name, *start))
    program.replace(meanings)
    return notes


Start = tuple[Expr, dict[Expr, NDArray]]  # an expression, and the values that its data has on each record


def _first_value(program: Program, as_one: RecordHistory, call: Expr) -> tuple[Start | None, NDArray | bool]:
    """What each record's individual begins with, if that can be had; and the records for which it may not be 0."""
    first = np.flatnonzero(program.begins)[program.dataset.individuals]
    if call in as_one.values:
        values = as_one.values[call][first]
        return (call, {call: values}), values != 0
    is_kept, assigned = choices(program.handed_on(call), call)
    if not (as_one.is_known(is_kept) and as_one.is_known(assigned, elements([assigned], "THETA"))):
        return None, True
    source = as_one.last_change(is_kept)[first]
    has_source = source != NO_RECORD
    earlier = {leaf: values[source] for leaf in leaves([assigned]) if (values := as_one.leaf(leaf)) is not None}
    return (ifelse(call, assigned, ZERO), earlier | {call: has_source}), has_source


def _with_columns(program: Program, name: str, start: Expr, data: dict[Expr, NDArray]) -> Expr:
    """The expression, with a new column for each of its leaves that is data."""
    suffixes = range(1, len(data) + 1) if len(data) > 1 else [""]
    columns = {
        leaf: program.add_column(f"{name}.inherited{suffix}", values)
        for suffix, (leaf, values) in zip(suffixes, data.items(), strict=True)
    }
    return substitute([start], columns)[0]
