"""Code for which NONMEM's numbers are not those of the model that the code states."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.usage import Usage
from pynlmeode.interface.nonmem.records import StreamError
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


def refuse_long_lags(program: Program, usage: Usage) -> None:
    """NONMEM's help on ALAG allows a steady state no lag beyond its interval. PREDPP then gives negative amounts."""
    if not program.events:
        return
    steady, interval = program.dataset.frame.reindex(columns=["SS", "II"], fill_value=0.0).to_numpy().T
    dosed = np.where((steady > 0) & (interval > 0), program.events.dosed, 0)
    for number in np.unique(dosed[dosed > 0]):
        name = f"ALAG{number}"
        is_long = (usage.values(program.variables.get(name, ZERO)) > interval) & (dosed == number)
        if is_long.any():
            individual = program.dataset.ids[program.dataset.individuals[np.argmax(is_long)]]
            raise StreamError(
                f"{name} is longer than II for a steady-state dose, as for ID {individual:g}. NONMEM does not define "
                "that state. Take whole intervals off the lag, or give the doses with ADDL.",
                program.lines[name],
            )
