"""Which integrator each lane uses, as it changes along the way (Petzold 1983; Hairer and Wanner 1996, IV.2).

Dormand and Prince's method is stable while step * fastest rate is under 3.3. Where that limits its steps, and accuracy
does not, the system is stiff. So it often is in a washout, and not after the next dose.
"""

from __future__ import annotations

from pynlmeode.backend.kernels.engine import INTERVAL, STEPS, STIFF, STIFFNESS, Engine
from pynlmeode.backend.native.jit import inline
from pynlmeode.backend.native.lanes import Lanes, Mask, larger, spread, where

# From the explicit integrator to the implicit one
STIFF_STEP = 1.5  # a larger step * fastest rate counts as one piece of evidence that stability limits the step
EVIDENCE_KEPT = 0.8  # the share of the evidence that outlasts any other step
ENOUGH_EVIDENCE = 10.0
WORTH_SWITCHING = 10.0  # steps from one stop to the next, since an implicit step costs several explicit ones
MAX_EXPLICIT_STEPS = 10_000.0  # between two events; then the lane is taken to be stiff without evidence

# And back
STABLE_STEP = 1.0
ENOUGH_STABLE_STEPS = 3.0  # in a row


@inline
def weigh_explicit_step(w: Engine, active: Mask, accepted: Mask, h: Lanes, limited: Mask) -> None:
    """Mark a lane as stiff if stability has ``limited`` this step and many before it, and the stops are far apart."""
    lane = w.lane
    evidence = where(limited, lane[STIFFNESS] + 1.0, EVIDENCE_KEPT * lane[STIFFNESS])
    evidence = where(accepted, evidence, lane[STIFFNESS])
    far_to_go = lane[INTERVAL] > WORTH_SWITCHING * h
    stiff = (limited & (evidence > ENOUGH_EVIDENCE) & far_to_go) | (lane[STEPS] > MAX_EXPLICIT_STEPS)
    lane[STIFFNESS] = where(active & stiff, STIFF, evidence)


@inline
def weigh_implicit_step(w: Engine, accepted: Mask, h: Lanes, shift: Lanes) -> None:
    """Take the mark away after some steps that would have been stable.

    The pivots of shift - J have just been found. Their distance from the shift is a state's own rate, with what comes
    back to it round any loop, so it serves as the fastest rate whatever the states' units.
    """
    lane = w.lane
    fastest = spread(0.0)
    for state in range(w.model.states):
        pivot = 1.0 / w.radau.factors[w.radau.elimination.pivot[state], 0]
        fastest = larger(abs(pivot - shift), fastest)
    is_stable = (h * fastest < STABLE_STEP) & (lane[STEPS] <= MAX_EXPLICIT_STEPS)
    stiffness = where(is_stable, lane[STIFFNESS] - 1.0, STIFF)
    stiffness = where(stiffness <= STIFF - ENOUGH_STABLE_STEPS, 0.0, stiffness)
    lane[STIFFNESS] = where(accepted, stiffness, lane[STIFFNESS])
