"""Evenly spaced doses, written row by row, become one record with repeats: the engine can pass over settled cycles."""

from __future__ import annotations

import numpy as np

from pynlmeode.backend.kernels.engine import DOSE, Records
from pynlmeode.backend.kernels.repeats import FEWEST

SHAPE = ("state", "amount", "rate", "duration")
BY_RECORD = ("time", "action", "output", "covariates", *SHAPE, "interval", "repeats", "steady")


def as_trains(records: Records) -> Records:
    """For a system that does not depend on the time. A train's last dose keeps its row, and so its covariates."""
    r = records
    plain = (r.action == DOSE) & (r.output < 0) & (r.steady == 0) & (r.repeats == 0)
    if not (linked := plain[:-1] & plain[1:]).any():
        return records
    gap = np.diff(r.time)
    linked &= (gap > 0) & np.all([np.diff(getattr(r, name)) == 0 for name in SHAPE], axis=0)
    even = np.abs(np.diff(gap)) <= 1e-15 * np.abs(r.time[1:-1])
    inner = np.r_[False, linked[:-1] & linked[1:] & even, False]
    counts = np.diff(np.flatnonzero(~inner))
    kept = np.flatnonzero(~inner | np.r_[np.repeat(counts <= 2 * FEWEST, counts), True])  # short ones stay rows
    columns = {name: getattr(r, name)[kept] for name in BY_RECORD}
    counts = np.diff(kept)
    heads = np.flatnonzero(counts > 1)
    columns["repeats"][heads] = counts[heads] - 1
    columns["interval"][heads] = np.diff(columns["time"])[heads] / counts[heads]
    return r.replace(first=np.searchsorted(kept, r.first), **columns)
