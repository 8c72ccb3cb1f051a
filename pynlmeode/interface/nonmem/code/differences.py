"""Code for which NONMEM's numbers are not those of the model that the code states."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.model.language.expression import names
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


def steady_lags(program: Program) -> dict[str, NDArray]:
    """For each lag of a steady-state dose, by its name: II on the records of those doses, and infinity on the rest."""
    if not program.events:
        return {}
    steady, interval = program.dataset.frame.reindex(columns=["SS", "II"], fill_value=0.0).to_numpy().T
    dosed = np.where((steady > 0) & (interval > 0), program.events.dosed, 0)
    limits = {f"ALAG{number}": np.where(dosed == number, interval, np.inf) for number in np.unique(dosed[dosed > 0])}
    return {name: limit for name, limit in limits.items() if name in program.lines}


def long_lag_note(name: str, line: int, ids: NDArray) -> str:
    """NONMEM's help on ALAG allows a steady state no lag beyond its interval. PREDPP then goes backwards in time."""
    return (
        f"Line {line}: {name} is longer than II for a steady-state dose of {len(ids)} individuals, as for ID "
        f"{ids[0]:g}. NONMEM does not define that state. Here it is the one that repeated doses lead to."
    )
