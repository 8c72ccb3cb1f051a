"""Variables that are read or tabled, but that no statement gives a value on a record or on the one before."""

from __future__ import annotations

from typing import TYPE_CHECKING

from pynlmeode.interface.nonmem.code.leaves import Typical, elements, refused
from pynlmeode.interface.nonmem.code.reserved import (
    AT_MODES,
    COUNTERS,
    counter,
)
from pynlmeode.interface.nonmem.code.variables import Variables
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, ZERO, Expr, leaves, symbol
from pynlmeode.model.language.history import carried
from pynlmeode.model.language.parser import suggest

if TYPE_CHECKING:
    from pynlmeode.interface.nonmem.code.program import Program

_NOT_GIVEN = ("DOSTIM", "DOSREC", "MNOW", "MNEXT", "TSTATE", "OBJECT", "ETEXT")  # of NONMEM's own variables
# What tells the calls that begin a run, and the blocks that they reach.
_FIRST_CALLS = [
    ({"NEWIND": ZERO}, ("PRED", "PK", "ERROR")),
    ({"ICALL": ONE}, ("INFN", "PRED", "PK", "ERROR")),
    ({"ICALL": ZERO}, ("INFN", "PRED")),
]


def settle_unassigned(program: Program, code: Variables) -> None:
    """Give a meaning to each variable that no statement assigns on a record, or that cannot be carried."""
    targets = program.targets
    meanings = {}
    lines = {name: line for name, line in targets.items() if name not in program.names} | code.carried
    for name, line in lines.items():
        if name not in program.variables:
            meanings[carried(name)] = _without_assignment(program, code, name, line)
            if name in targets:
                program.variables[name] = meanings[carried(name)]
        elif name in code.carried and (refusal := _uncarriable(program, code, name, line)):
            meanings[carried(name)] = refusal
    program.replace(meanings)


def _without_assignment(program: Program, code: Variables, name: str, line: int) -> Expr:
    array = name.partition("(")[0]
    if array in code.unknown_arrays:
        return code.unknown_arrays[array]
    if first_line := code.initialised.get(name, code.initialised.get(array)):
        return _initial_value(program, name) or _refusal_of_initial(name, first_line)
    if array in code.typical and program.names["COMACT"].value == AT_MODES:
        return symbol(Typical(name))
    if name in program.targets or array in program.abbreviations.declared:
        return ZERO
    if name in COUNTERS:
        return program.add_column(name.lower(), counter(name, program.dataset))
    if array in _NOT_GIVEN:
        return refused(f"{array} is not supported here.", line)
    hint = suggest(name, [*code.lines, *program.names])
    return refused(f"{name} is not a data item, a variable that the code defines, or one that we provide.{hint}", line)


def _uncarriable(program: Program, code: Variables, name: str, line: int) -> Expr | None:
    """The refusal for carried(name), if the record before cannot give it."""
    array = name.partition("(")[0]
    if array in code.unknown_arrays:
        return code.unknown_arrays[array]
    first_line = code.initialised.get(name, code.initialised.get(array))
    if first_line and _initial_value(program, name) is not ZERO:
        return _refusal_of_initial(name, first_line)
    moving = {TIME, *map(symbol, program.states)}
    if code.blocks.get(name) == "DES" and not moving.isdisjoint(leaves([program.variables[name]])):
        message = f"{name} keeps its value from one of the integrator's steps to the next, which is not supported."
        return refused(f"{message} Give it a value in every branch.", line)
    return None


def _refusal_of_initial(name: str, line: int) -> Expr:
    message = (
        f"{name} is set as the run begins, under a test of ICALL or NEWIND. That is supported only for a value that "
        "has no data in it and never changes."
    )
    return refused(message, line)


def _initial_value(program: Program, name: str) -> Expr | None:
    """What the calls that begin a run give a variable, if that is a number.

    NEWIND is 0 again whenever THETA has changed, so a value that is given then may have THETAs in it.
    """
    for names, blocks in _FIRST_CALLS:
        first = Variables(program.abbreviations)
        try:
            for block in filter(program.blocks.__contains__, blocks):
                first.follow(program.blocks[block], program.surroundings(block, **names))
        except StreamError:
            return None
        if value := first.values.get(name):
            allowed = elements([value], "THETA") if "NEWIND" in names else []
            if set(allowed).issuperset(leaves([value])):
                return value
            if name not in program.variables:
                return None
    return None
