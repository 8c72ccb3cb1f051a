"""Which integrator each lane uses, as it changes along the way (Petzold 1983; Hairer and Wanner 1996, IV.2).

Dormand and Prince's method is stable while step * fastest rate is under 3.3. Where that limits its steps, and accuracy
does not, the system is stiff. So it often is in a washout, and not after the next dose.
"""

from __future__ import annotations

import math

from pynlmeode.backend.kernels.engine import INTERVAL, STEPS, STIFF, STIFFNESS, TRIAL_LEFT, Engine
from pynlmeode.backend.native.jit import inline
from pynlmeode.backend.native.lanes import Lanes, Mask, larger, some, spread, where

USUAL_RTOL = 1e-6  # the two limits on step * fastest rate are for this tolerance, and for any looser one

# From the explicit integrator to the implicit one
STIFF_STEP = 1.5  # a larger step * fastest rate counts as one piece of evidence that stability limits the step
EVIDENCE_KEPT = 0.8  # the share of the evidence that outlasts any other step
ENOUGH_EVIDENCE = 10.0
WORTH_SWITCHING = 10.0  # steps from one stop to the next, since an implicit step costs several explicit ones
MAX_EXPLICIT_STEPS = 10_000.0  # between two events; then the lane is taken to be stiff without evidence

# And back, after a dose
STABLE_STEP = 1.0
TRIAL_STEPS = 3.0  # the first so many implicit steps must all have a smaller step * fastest rate than that


@inline
def share_at_tolerance(w: Engine) -> float:
    """What STIFF_STEP and STABLE_STEP are multiplied by.

    A step that follows the fastest rate accurately shrinks about as the fourth root of the tolerance. A longer one
    shows that this part of the solution has died away, though the explicit integrator must still keep it in check.
    """
    return min(math.sqrt(math.sqrt(w.rtol / USUAL_RTOL)), 1.0)


@inline
def weigh_explicit_step(w: Engine, active: Mask, accepted: Mask, h: Lanes, limited: Mask) -> None:
    """Mark a lane as stiff if stability has ``limited`` this step and many before it, and the stops are far apart."""
    lane = w.lane
    evidence = where(limited, lane[STIFFNESS] + 1.0, EVIDENCE_KEPT * lane[STIFFNESS])
    evidence = where(accepted, evidence, lane[STIFFNESS])
    is_long_interval = lane[INTERVAL] > WORTH_SWITCHING * h
    stiff = (limited & (evidence > ENOUGH_EVIDENCE) & is_long_interval) | (lane[STEPS] > MAX_EXPLICIT_STEPS)
    lane[STIFFNESS] = where(active & stiff, STIFF, evidence)
    lane[TRIAL_LEFT] = where(active, 0.0, lane[TRIAL_LEFT])


@inline
def begin_trial(w: Engine, lane: int) -> None:
    """A dose has entered, so the lane may no longer be stiff."""
    w.lane[TRIAL_LEFT, lane] = TRIAL_STEPS


@inline
def weigh_implicit_step(w: Engine, accepted: Mask, h: Lanes, gamma: float) -> None:
    """Take the mark away if all the steps of a trial would have been stable for the explicit integrator."""
    lane = w.lane
    on_trial = accepted & (lane[TRIAL_LEFT] > 0.0)
    if some(on_trial):
        is_stable = h * _fastest_rate(w, gamma / h) < STABLE_STEP * share_at_tolerance(w)
        has_passed = on_trial & is_stable & (lane[TRIAL_LEFT] == 1.0)
        lane[STIFFNESS] = where(has_passed, 0.0, lane[STIFFNESS])
        still_to_take = where(is_stable, lane[TRIAL_LEFT] - 1.0, 0.0)  # one unstable step ends the trial
        lane[TRIAL_LEFT] = where(on_trial, still_to_take, lane[TRIAL_LEFT])


@inline
def _fastest_rate(w: Engine, diagonal: Lanes) -> Lanes:
    """An estimate of J's largest eigenvalue that does not depend on the states' units.

    The matrix ``diagonal`` I - J has just been factored. Each pivot differs from that number by its state's own rate,
    together with what comes back to the state round any loop.
    """
    fastest = spread(0.0)
    for state in range(w.model.states):
        pivot = 1.0 / w.radau.factors[w.radau.elimination.pivot[state], 0]
        fastest = larger(abs(pivot - diagonal), fastest)
    return fastest
