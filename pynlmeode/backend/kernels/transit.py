"""Doses that pass through transit compartments (Savic, Jonker, Kerbusch and Karlsson 2007).

After n compartments with rate constant k, a dose D that was given a time s ago arrives at the rate

    D F k (k s)^n exp(-k s) / Gamma(n + 1)  =  D exp(c + n log s - k s),    c = log F + (n + 1) log k - lgamma(n + 1).

n need not be whole. Each dose waits in the queue as an infusion does, with the jets of c, n and k as they were when it
was given, until none of it is left. The inflow is the sum over all of them.
"""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import FAILURE, TIME, Engine
from pynlmeode.backend.kernels.queue import (
    ENDS,
    FIRST,
    RECORD,
    STORED_COUNT,
    STORED_RATE,
    STORED_SCALE,
    components,
    in_transit,
    stored,
)
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.lanes import LANES, Lanes
from pynlmeode.backend.native.structs import Floats, invoke

LEAST_ELAPSED = 1e-300  # stands for s = 0, where n log s must be 0 if n is


@inline
def update_transit(w: Engine, ahead: Lanes) -> None:
    """Set the inflows from transit compartments, if there are any, for this long after each lane's time."""
    if w.transit:
        w.transit_time[0] = w.lane[TIME] + ahead
        invoke(w.transit, w, 0)


@Kernel
def sum_transit(w: Engine, unused: int) -> int:
    """Set the jet of each inflow from transit compartments, at ``transit_time``."""
    model = w.model
    for state in range(model.states):
        if model.in_transit[state]:
            for k in range(components(w)):
                if model.inflow[k, state] >= 0:
                    w.x[model.inflow[k, state]] = 0.0
    for lane in range(LANES):
        if w.lane[FAILURE, lane]:
            continue
        for at in range(w.pending[lane]):
            event = w.queue[lane, at]
            if event[ENDS] and in_transit(w, int(event[RECORD])):
                _add_inflow(w, lane, event)
    return 0


@helper
def _add_inflow(w: Engine, lane: int, event: Floats) -> None:
    """Add one dose's rate r = D exp(L). Its derivatives are r_a = r L_a, and r_ab = r (L_ab + L_a L_b)."""
    model = w.model
    record = int(event[RECORD])
    state = w.records.state[record]
    elapsed = max(w.transit_time[0, lane] - event[FIRST], LEAST_ELAPSED)
    log_elapsed = math.log(elapsed)
    exponent = w.transit_exponent
    for k in range(components(w)):
        rise = event[stored(w, STORED_COUNT, k)] * log_elapsed
        decay = event[stored(w, STORED_RATE, k)] * elapsed
        exponent[k] = event[stored(w, STORED_SCALE, k)] + rise - decay
    rate = w.records.amount[record] * math.exp(exponent[0])
    w.x[model.inflow[0, state], lane] += rate
    for k in range(1, components(w)):
        if model.inflow[k, state] < 0:
            continue
        factor = exponent[k]
        if model.factors[k, 1]:
            factor += exponent[model.factors[k, 0]] * exponent[model.factors[k, 1]]
        w.x[model.inflow[k, state], lane] += rate * factor
