"""Notes on code for which NONMEM's numbers are not those of the model that the code states."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.usage import Usage
from pynlmeode.model.language.expression import ZERO, names
from pynlmeode.model.language.history import CARRIED, calls, name_in


def lost_derivatives(program: Program) -> Iterator[str]:
    """To NM-TRAN, a variable that $PK defines is not random, whatever $ERROR then puts in it."""
    for call in calls(program.equations.values(), CARRIED):
        line = program.lines.get(str(name_in(call)), 0)
        if line > program.error_line and not set(program.states).isdisjoint(names(program.with_sources([call]))):
            yield (
                f"Line {line}: $ERROR hands {name_in(call)} to $PK or $DES. We follow how it changes with the ETAs. "
                "NONMEM's derivatives may not, and its objective then differs a little."
            )


def long_lags(program: Program, usage: Usage) -> Iterator[str]:
    """PREDPP's steady state holds only for a lag that is shorter than the interval."""
    if not program.events:
        return
    steady, interval = program.dataset.frame.reindex(columns=["SS", "II"], fill_value=0.0).to_numpy().T
    dosed = np.where((steady > 0) & (interval > 0), program.events.dosed, 0)
    for number in np.unique(dosed[dosed > 0]):
        name = f"ALAG{number}"
        if np.any((usage.values(program.variables.get(name, ZERO)) > interval) & (dosed == number)):
            yield (
                f"Line {program.lines[name]}: {name} is longer than II for some steady-state doses. Ours is the state "
                "that repeating them leads to. NONMEM's is not, and may be negative."
            )
