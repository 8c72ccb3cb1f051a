"""A train is a series of equal, evenly spaced doses. One that is written row by row becomes one record with repeats,
so that the engine can skip its cycles once they have settled.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.kernels.engine import DOSE, Records
from pynlmeode.backend.kernels.repeats import FEWEST_CYCLES

DOSE_FIELDS = ("state", "amount", "rate", "duration")
RECORD_FIELDS = ("time", "action", "output", "covariates", *DOSE_FIELDS, "interval", "repeats", "steady")
SHORTEST_TRAIN = 2 * FEWEST_CYCLES + 1  # a shorter one would hardly settle in time to skip any cycles
SPACING_ROUNDING = 1e-15  # of the time: gaps that differ by no more are equal


def _longest_stretch(marked: NDArray) -> int:
    """The most entries in a row that are true."""
    gaps = np.flatnonzero(~np.concatenate([[False], marked, [False]]))
    return int((gaps[1:] - gaps[:-1]).max()) - 1


def as_trains(records: Records) -> Records:
    """The same records with their trains merged, for a system that does not depend on the time.

    A train's last dose keeps its row, and so its covariates.
    """
    plain = (records.action == DOSE) & (records.output < 0) & (records.steady == 0) & (records.repeats == 0)
    same_as_next = plain[:-1] & plain[1:]
    if _longest_stretch(same_as_next) < SHORTEST_TRAIN:
        return records
    gap = np.diff(records.time)
    same_as_next &= gap > 0
    for name in DOSE_FIELDS:
        same_as_next &= np.diff(getattr(records, name)) == 0
    evenly_spaced = np.abs(np.diff(gap)) <= SPACING_ROUNDING * np.abs(records.time[1:-1])
    inside = np.r_[False, same_as_next[:-1] & same_as_next[1:] & evenly_spaced, False]

    lengths = np.diff(np.flatnonzero(~inside))
    in_short_train = np.r_[np.repeat(lengths < SHORTEST_TRAIN, lengths), True]
    kept = np.flatnonzero(~inside | in_short_train)
    fields = {name: getattr(records, name)[kept] for name in RECORD_FIELDS}
    doses = np.diff(kept)  # that each kept record stands for
    heads = np.flatnonzero(doses > 1)
    fields["repeats"][heads] = doses[heads] - 1
    fields["interval"][heads] = np.diff(fields["time"])[heads] / doses[heads]
    return records.replace(first=np.searchsorted(kept, records.first), **fields)
