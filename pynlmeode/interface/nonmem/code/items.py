"""The data as a model takes it: only NONMEM's reserved items have roles, and the others are read as they stand."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from pynlmeode.data.columns import USUAL_CODES, find_with_aliases
from pynlmeode.interface.nonmem.code.events import OBSERVATION
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.model.language.equations import DOSE_PROPERTIES
from pynlmeode.model.language.expression import leaves
from pynlmeode.model.language.history import recorded

# The columns that are added. They are in lower case, which no data item is.
INDIVIDUAL = "individual"  # if the data has no ID, or gives one ID to several individuals
DOSED = "dose_cmt"  # if CMT is not just the number of each dose's compartment

_OTHER_PROGRAMS_ROLES = ("DVID", "CENS", "LIMIT", "BLQ", "TINF", "DUR", "ADM")


class Items(NamedTuple):
    """The ``frame`` with any added columns, the model's argument ``columns``, and the column of individuals."""

    frame: pd.DataFrame
    columns: dict[str, str | None]
    individual: str


def model_items(program: Program, tests_cmt: bool = False) -> Items:
    """``tests_cmt`` says that the model's formula tells its observations apart by CMT."""
    frame = program.dataset.frame
    individuals = program.dataset.individuals
    unread = _OTHER_PROGRAMS_ROLES if program.events else (*_OTHER_PROGRAMS_ROLES, "EVID", "CMT")
    columns: dict[str, str | None] = dict.fromkeys(find_with_aliases(frame, unread, {}))
    if "TYPE" in frame:
        columns["DVID"] = None

    individual = "ID"
    if "ID" not in frame or frame["ID"].nunique() <= individuals[-1]:
        individual = columns["ID"] = INDIVIDUAL
        frame = frame.assign(**{INDIVIDUAL: individuals + 1})

    if events := program.events:
        stated = frame["CMT"].to_numpy() if "CMT" in frame else np.zeros(len(frame))
        is_misread = np.any((stated < 0) | ((events.dosed > 0) & (np.maximum(stated, 1) != events.dosed)))
        seems_pooled = not tests_cmt and len(np.unique(stated[events.evid == OBSERVATION])) > 1
        if is_misread or seems_pooled:
            columns["CMT"] = DOSED
            frame = frame.assign(**{DOSED: events.dosed})
    return Items(frame, columns, individual)


def read_as_recorded(program: Program) -> None:
    """Write recorded(x) for each item that a model would otherwise refuse as a likely slip.

    These are an item that changes in time and is in a d/dt line, AMT in a dose's property, and any item with a value
    such as -99. In a control stream they mean what NONMEM makes of them.
    """
    equations = program.equations
    derivatives = leaves(expr for (kind, _), expr in equations.items() if kind == "d/dt")
    dose_properties = leaves(expr for (kind, _), expr in equations.items() if kind in DOSE_PROPERTIES)
    meanings = {}
    for leaf in leaves([*program.variables.values(), *equations.values()]):
        values = program.column(leaf)
        if values is None or not isinstance(leaf.value, str) or leaf.value in ("DV", "TIME", "EVID", "CMT", "SS"):
            continue
        is_step = leaf in derivatives and program.varies(leaf)
        if is_step or (leaf.value == "AMT" and leaf in dose_properties) or np.isin(values, USUAL_CODES).any():
            meanings[leaf] = recorded(leaf.value)
    program.replace(meanings)
