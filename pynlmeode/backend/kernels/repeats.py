"""A long train of repeated doses comes to a steady state, after which whole cycles can be passed over."""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import FAILURE, MARK, TARGET, TIME, Engine
from pynlmeode.backend.kernels.queue import ENDS, FIRST, GIVEN, LEFT, RECORD, WHEN
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import LANES

FEWEST = 8  # cycles that are worth looking to pass over


@Kernel
def skip_cycles(w: Engine, unused: int) -> int:
    for lane in range(LANES):
        _skip(w, lane)
    return 0


@helper
def _skip(w: Engine, lane: int) -> None:
    """Just after a dose, compare the state with that after the last. No other record's events may be pending."""
    train, queue = -1, w.queue[lane]
    for at in range(w.pending[lane]):
        if queue[at, RECORD] != queue[0, RECORD] or (train >= 0 and not queue[at, ENDS]):
            return
        if not queue[at, ENDS]:
            train = at
    if train < 0 or queue[train, LEFT] < FEWEST or w.lane[FAILURE, lane]:
        return
    event, time = queue[train], w.lane[TIME, lane]
    interval = w.records.interval[int(event[RECORD])]
    cycles = min(event[LEFT], math.floor((w.lane[TARGET, lane] - time) / interval - 0.01))
    if cycles < FEWEST or time != event[FIRST] + (event[GIVEN] - 1.0) * interval:
        return
    if w.lane[MARK, lane] == event[GIVEN] - 1.0 and _settled(w, lane, cycles):
        event[GIVEN] += cycles
        event[LEFT] -= cycles
        for at in range(w.pending[lane]):
            queue[at, WHEN] += cycles * interval
        event[WHEN] = event[FIRST] + event[GIVEN] * interval
        w.lane[TIME, lane] = event[FIRST] + (event[GIVEN] - 1.0) * interval
    w.lane[MARK, lane] = event[GIVEN]
    for i in range(len(w.x)):
        w.marked[i, lane] = w.x[i, lane]


@helper
def _settled(w: Engine, lane: int, cycles: float) -> bool:
    """Whether the last cycle's change, kept up through all these, is within tolerance of each state's present size."""
    model = w.model
    allowed = (1e-12 if model.linear else w.rtol) / cycles
    for i in range(len(w.x)):
        size = abs(w.x[i, lane])
        if model.states <= i < model.count[2]:
            size += w.weights[i] * abs(w.x[model.owner[i], lane])
        if not abs(w.x[i, lane] - w.marked[i, lane]) <= allowed * size:
            return False
    return True
