"""Newton's method for each subject's conditional mode: the u that minimises l(u) = D + u'u.

The model is solved for many subjects at once, in rounds. So each subject's search is a small state machine: after a
round it judges the point just evaluated, and chooses the next one.
"""

from __future__ import annotations

import math

from pynlmeode.backend.algebra import dot, factorise, multiply, solve, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.lanes import IDLE, LANES, where
from pynlmeode.backend.native.structs import Floats, Floats2, Ints, Rows, Struct
from pynlmeode.likelihood.pipeline import Pipeline, run_pipeline
from pynlmeode.likelihood.subject import (
    RIDGE,
    OmegaRoot,
    RunSums,
    SubjectLanes,
    factor_hessian,
    gather_hessian,
    read_vectors,
    subject_deviance,
    take_subjects,
    write_vectors,
)

# The phases of a subject's search. It goes on while its phase is below FOUND.
STARTING = 0  # no point with a finite density has been seen
SEARCHING = 1
RETURNING = 2  # the line search has failed, as it does at a kink, and the best point is being evaluated again
FOUND = 3
STALLED = 4  # it rests on a kink, or has run out of evaluations
FAILED = 5  # the density is not finite at the start, nor at u = 0
KNOWN = 6  # it was heading for the mode that is already known
BEATEN = 7  # the guide has led it to another mode, which is clearly worse than that

MAX_EVALUATIONS = 200  # for one subject
PATIENCE = 15  # evaluations, after which a search that is taken to crawl may get a looser tolerance
MAX_STEP = 3.0  # in SDs of a random effect; further out, the model may be too stiff to solve

# The line search (Nocedal and Wright 2006, section 3.1). Gains are in units of l.
SUFFICIENT_DECREASE = 1e-4  # the share of the promised gain that a step must achieve
SHRINK = 0.2  # the factor by which a rejected step is shortened
SMALLEST_GAIN = 1e-6  # a line search that promises less has failed

# A step is scaled by how the last one fared, within these limits, unless that promised less than JUDGED_GAIN.
SHORTEST_LENGTH = 0.5
LONGEST_LENGTH = 4.0
LENGTH_GROWTH = 2.0  # from one step to the next
JUDGED_GAIN = 1e-2
CLEARLY_SHORT = 1.5  # with the exact Hessian, no smaller scale is used, so that convergence stays quadratic
REACH_GROWTH = 3.0  # a step moves no effect more than so many times as far as the last one did

# An indefinite Hessian is replaced by its expectation, which is safe but crawls along a ridge. Once steps promise less
# than CRAWLING, it is moved only as far as it must be, starting with the share SLIGHTLY.
CRAWLING = 1.0
SLIGHTLY = 1 / 256

# The search follows a kink while a step along it promises the first of these, and the last stretch gained the second.
KINK_PROMISE = 1e-3
KINK_PROGRESS = 1e-4

# A search from another start is dropped when its next step would end within this squared distance of the known mode,
# in the Hessian's metric, provided that the step promises little enough for the quadratic model to be trusted.
SAME_MODE_DISTANCE = 0.5
SAME_MODE_PROMISE = 20.0
GUIDE_ERROR = 1.0  # the end of a guide's search is not looked into if its l is this much higher than the one to beat


class SearchState(Struct):
    """Where each subject's search stands. Every array has a first axis of subjects."""

    phase: Ints
    evaluations: Ints
    u: Floats2  # the best point so far
    value: Floats  # l there
    step: Floats2  # Newton's step from there
    slope: Floats  # l's derivative along the step; the step promises a gain of half its size
    length: Floats  # the share of the step that is being tried
    trial: Floats2  # the point being evaluated
    eta: Floats2  # L times the trial point, which the joint density reads
    gradient_beyond: Floats2  # l_u at the last point rejected, which is on the far side of any kink
    value_at_kink: Floats  # l when the search last met a kink
    has_moved: Ints  # set to 1 whenever the subject is solved


class Request(Struct):
    """What is asked of every subject's search. Set the arrays in place."""

    start: Floats2  # (subjects, q): of u
    is_guided: int  # 1 if the search goes on from the end of the guide's instead
    tolerance: float  # the search ends when a step's slope is smaller
    later_tolerance: float  # takes its place after PATIENCE evaluations
    ceiling: float  # a point with a higher l counts as one where the model fails
    known_modes: Floats2  # (subjects, q); NaN where there is none
    to_beat: Floats  # (subjects): an l


class ModeSearch(Struct):
    """One thread's memory for ``newton``."""

    design: Design
    omega: OmegaRoot
    sums: RunSums
    state: SearchState
    guide: SearchState
    request: Request
    pipeline: Pipeline
    scales_steps: int  # whether the Hessian is only Gauss-Newton's, so that every step is scaled
    is_resumed: Ints  # (1): 1 if the caller has evaluated the listed subjects' trial points, and 0 for a new search
    subjects: Ints  # those still searching
    omega_factor: Floats2  # (q, q): Cholesky's factor of L L'

    # For the subjects in the lanes.
    own: SubjectLanes
    trial: Rows  # (q), as are the next five
    eta: Rows  # L times that
    gradient: Rows  # l_u at the trial point
    step: Rows  # Newton's step from there
    jump: Rows  # the change of l_u across a kink
    solved_jump: Rows  # inv(l_uu) times that; later, the change of D_eta
    share: Rows  # (1): of a mixture
    is_usable: Rows  # (1): 1 if the derivatives at the trial point are finite, or else 0


@Kernel
def newton(w: ModeSearch, count: int) -> int:
    """Search for the listed subjects' modes, and give 0; or the number still listed, for the caller to evaluate."""
    count = _judge_trials(w, count) if w.is_resumed[0] else _begin(w, count)
    w.is_resumed[0] = False
    while count and run_pipeline(w.pipeline, w.subjects, count):
        count = _judge_trials(w, count)
    return count


@helper
def _begin(w: ModeSearch, count: int) -> int:
    """Give each listed subject its first trial point. Those that the guide has settled leave the list."""
    state = w.state
    guide = w.guide
    q = len(w.trial)
    n_left = 0
    for i in range(count):
        subject = w.subjects[i]
        is_led = w.request.is_guided != 0 and guide.phase[subject] != FAILED
        for r in range(q):
            start = guide.u[subject, r] + guide.step[subject, r] if is_led else w.request.start[subject, r]
            state.trial[subject, r] = start
            state.step[subject, r] = 0.0
        transform(w.omega.root, state.trial[subject], q, state.eta[subject])
        state.evaluations[subject] = 0
        state.length[subject] = 0.0
        state.value_at_kink[subject] = math.inf
        if is_led and guide.phase[subject] == KNOWN:
            state.phase[subject] = KNOWN
        elif is_led and guide.value[subject] > w.request.to_beat[subject] + GUIDE_ERROR:
            state.phase[subject] = BEATEN
        else:
            state.phase[subject] = STARTING
            state.has_moved[subject] = True
            w.subjects[n_left] = subject
            n_left += 1
    return n_left


@helper
def _judge_trials(w: ModeSearch, count: int) -> int:
    """Judge each listed subject's trial point, and choose its next. Those not done stay listed; give their number."""
    own = w.own
    n_left = 0
    for first in range(0, count, LANES):
        used = take_subjects(own, w.subjects, first, count)
        _find_steps(w, used)
        for lane in range(used):
            _judge_trial(w, lane)
            if w.state.phase[own.subject[lane]] < FOUND:
                w.subjects[n_left] = own.subject[lane]
                n_left += 1
            else:
                own.subject[lane] = IDLE  # its trial point stays where its sums were taken
        transform(w.omega.root, w.trial, len(w.trial), w.eta)
        write_vectors(own, w.trial, w.state.trial)
        write_vectors(own, w.eta, w.state.eta)
    return n_left


@helper
def _find_steps(w: ModeSearch, used: int) -> None:
    """Fill ``trial``, ``gradient`` with l_u = L' D_eta + 2 u, ``step`` and ``is_usable``, for so many lanes."""
    state = w.state
    own = w.own
    q = len(w.trial)
    read_vectors(own, state.trial, w.trial)
    gather_hessian(w.design, w.sums, own)
    transform(w.omega.transposed, own.gradient, q, w.gradient)
    for r in range(q):
        w.gradient[r] += 2.0 * w.trial[r]

    w.share[0] = 1.0
    is_any_on_kink = False
    for lane in range(used):
        phase = state.phase[own.subject[lane]]
        if phase == SEARCHING and state.slope[own.subject[lane]] > -CRAWLING:
            w.share[0, lane] = SLIGHTLY
        is_any_on_kink = is_any_on_kink or phase == RETURNING
    worked = factor_hessian(w.design, w.omega, w.sums, own, w.share[0])
    w.is_usable[0] = where(worked & (dot(w.gradient, w.gradient, q) < math.inf), 1.0, 0.0)
    if is_any_on_kink:
        _balance_across_kinks(w, used)
    for r in range(q):
        w.step[r] = -w.gradient[r]
    solve(own.factor, q, w.step)


@helper
def _judge_trial(w: ModeSearch, lane: int) -> None:
    """Move this lane's subject to its trial point or not, and put its next trial point in the lane."""
    state = w.state
    subject = w.own.subject[lane]
    q = len(w.trial)
    squared_length = dot(state.trial[subject], state.trial[subject], q)
    value = subject_deviance(w.design, w.sums, subject) + squared_length
    state.evaluations[subject] += 1
    scale = _best_length(state, subject, value)
    if not w.scales_steps and scale < CLEARLY_SHORT:
        scale = 1.0
    reach = _reach(state, subject)
    if value < w.request.ceiling and _is_acceptable(state, subject, value) and w.is_usable[0, lane]:
        _move_to_trial(w, lane, value)
        _stop_or_go_on(w, lane, scale, reach)
    elif state.phase[subject] == SEARCHING:
        _shorten_step(w, lane)
    elif state.phase[subject] == STARTING and squared_length != 0.0:
        for r in range(q):  # the density is not finite at the start, so try u = 0
            state.u[subject, r] = 0.0
    else:
        state.phase[subject] = FAILED
        state.value[subject] = math.inf
    for r in range(q):
        w.trial[r, lane] = state.u[subject, r] + state.length[subject] * state.step[subject, r]


@helper
def _is_acceptable(state: SearchState, subject: int, value: float) -> bool:
    """Whether the trial point has a finite ``value`` that meets Armijo's condition."""
    if not math.isfinite(value):
        return False
    if state.phase[subject] != SEARCHING:
        return True
    allowed = SUFFICIENT_DECREASE * state.length[subject] * state.slope[subject]
    return value - state.value[subject] <= allowed


@helper
def _best_length(state: SearchState, subject: int, value: float) -> float:
    """The length of the last step that would have been best, by the parabola through the trial point's ``value``.

    Where the Hessian is wrong it tends to be so for the next step too, which gets this length (Barzilai and Borwein
    1988). It is 1 if there was no last step, or if that gained too little to judge by.
    """
    if state.phase[subject] != SEARCHING or state.slope[subject] > -JUDGED_GAIN:
        return 1.0
    length = state.length[subject]
    share_gained = (value - state.value[subject]) / (length * state.slope[subject])  # 1/2 at the best length
    best = 0.5 * length / max(1.0 - share_gained, 0.5 / LENGTH_GROWTH)
    return min(max(best, SHORTEST_LENGTH), LONGEST_LENGTH)


@helper
def _reach(state: SearchState, subject: int) -> float:
    """How far the next step may move an effect. Newton's step is far too long if the Hessian is nearly singular."""
    if state.phase[subject] != SEARCHING or state.slope[subject] > -JUDGED_GAIN:
        return MAX_STEP
    return min(REACH_GROWTH * state.length[subject] * _longest(state.step[subject]), MAX_STEP)


@helper
def _longest(step: Floats) -> float:
    longest = 0.0
    for r in range(len(step)):
        longest = max(longest, abs(step[r]))
    return longest


@helper
def _shorten_step(w: ModeSearch, lane: int) -> None:
    """Try a shorter step. If that promises nothing, return to the best point."""
    state = w.state
    subject = w.own.subject[lane]
    state.length[subject] *= SHRINK
    exhausted = state.evaluations[subject] >= MAX_EVALUATIONS
    if state.length[subject] * state.slope[subject] > -SMALLEST_GAIN or exhausted:
        for r in range(len(w.gradient)):
            state.gradient_beyond[subject, r] = w.gradient[r, lane]
        state.phase[subject] = RETURNING
        state.length[subject] = 0.0


@helper
def _move_to_trial(w: ModeSearch, lane: int, value: float) -> None:
    """Make the trial point the best one, with Newton's step from it."""
    state = w.state
    subject = w.own.subject[lane]
    slope = 0.0
    for r in range(len(w.trial)):
        state.u[subject, r] = w.trial[r, lane]
        state.step[subject, r] = w.step[r, lane]
        slope += w.gradient[r, lane] * w.step[r, lane]
    state.value[subject] = value
    state.slope[subject] = slope


@helper
def _balance_across_kinks(w: ModeSearch, used: int) -> None:
    """On a kink, replace the gradient by the shortest mixture of those on its two sides, which leads along the kink.

    The sums get the same mixture, so that the derivatives in theta allow for a mode that the kink holds in place.
    """
    own = w.own
    q = len(w.trial)
    read_vectors(own, w.state.gradient_beyond, w.jump)
    for r in range(q):
        w.jump[r] -= w.gradient[r]
        w.solved_jump[r] = w.jump[r]
    solve(own.factor, q, w.solved_jump)
    w.share[0] = -dot(w.gradient, w.solved_jump, q) / dot(w.jump, w.solved_jump, q)

    # jump = L' jump_in_eta, so jump_in_eta = inv(L L') L jump.
    jump_in_eta = w.solved_jump
    multiply(w.omega.root, w.omega.transposed, q, q, w.omega_factor)
    for r in range(q):
        w.omega_factor[r, r] += RIDGE * w.omega_factor[r, r] + 1e-300
    factorise(w.omega_factor, q)
    transform(w.omega.root, w.jump, q, jump_in_eta)
    solve(w.omega_factor, q, jump_in_eta)

    for lane in range(used):
        share = w.share[0, lane]
        if w.state.phase[own.subject[lane]] == RETURNING and 0.0 < share < 1.0:
            for r in range(q):
                w.gradient[r, lane] += share * w.jump[r, lane]
                _add_to_sums(w, own.subject[lane], r, share * jump_in_eta[r, lane])


@helper
def _add_to_sums(w: ModeSearch, subject: int, r: int, change: float) -> None:
    """Change the subject's D_eta in the effect r, through the first run in which that acts."""
    design = w.design
    for run in range(design.first_run[subject], design.first_run[subject + 1]):
        if design.z[run, r] != 0.0:
            w.sums.gradient[run, design.eta_direction[r]] += change / design.z[run, r]
            return


@helper
def _stop_or_go_on(w: ModeSearch, lane: int, scale: float, reach: float) -> None:
    """After a move: end the search, or set the next step's length, which is ``scale`` if that is within ``reach``."""
    state = w.state
    subject = w.own.subject[lane]
    step = state.step[subject]
    promise = -state.slope[subject]
    on_kink = state.phase[subject] == RETURNING
    longest = _longest(step)

    tolerance = w.request.tolerance if state.evaluations[subject] < PATIENCE else w.request.later_tolerance
    if promise < tolerance and longest <= MAX_STEP and not on_kink:
        state.phase[subject] = FOUND
        return
    progress = state.value_at_kink[subject] - state.value[subject]
    resting_on_kink = on_kink and (promise < KINK_PROMISE or progress < KINK_PROGRESS)
    if resting_on_kink or state.evaluations[subject] >= MAX_EVALUATIONS:
        state.phase[subject] = STALLED
        for r in range(len(step)):
            step[r] = 0.0
        return

    if on_kink:
        state.value_at_kink[subject] = state.value[subject]
    state.phase[subject] = SEARCHING
    state.length[subject] = min(scale, reach / longest)
    if promise < SAME_MODE_PROMISE and _distance_to_known_mode(w, lane) < SAME_MODE_DISTANCE:
        state.phase[subject] = KNOWN


@helper
def _distance_to_known_mode(w: ModeSearch, lane: int) -> float:
    """d' l_uu d, where d leads from the known mode to the end of Newton's step; infinite if none is known."""
    known = w.request.known_modes[w.own.subject[lane]]
    q = len(w.trial)
    if not q or math.isnan(known[0]):
        return math.inf
    distance = 0.0
    for r in range(q):
        component = 0.0
        for s in range(r, q):
            component += w.own.factor[s, r, lane] * (w.trial[s, lane] + w.step[s, lane] - known[s])
        distance += component * component
    return distance
