"""The engine's memory: what it knows of the model and the records, and where each lane has got to.

A run is a stretch of one subject's records, and a lane is one of the eight runs that are solved together. The vector
x holds a jet for each state: its value, and its first and second derivatives in the directions (the parameters).
Shapes below leave out the last axis of ``Rows`` and ``Blocks``, which is the lanes. Kernels call their struct ``w``.
"""

from __future__ import annotations

from pynlmeode.backend.native.jit import helper, inline
from pynlmeode.backend.native.lanes import Lanes, Mask, spread
from pynlmeode.backend.native.structs import Blocks, Floats, Floats2, Floats3, Ints, Ints2, Ints3, Rows, Struct

HUGE = 1e300  # stands for infinity where arithmetic must stay finite
SECOND_ORDER = 2  # as an order of derivatives: all that the model has

# Rows of Engine.lane.
TIME = 0
TARGET = 1  # the time of the record being approached
STOP = 2  # the time of the next event on the way to it, or else the target
INTERVAL = 3  # the time from the last stop to this one
FAILURE = 4  # 0, or one of the failures below
STEP = 5  # the integrator's next step size
CEILING = 6  # a shorter one, while closing in on a guard
CROSSED = 7  # 1 where a guard has just changed
STIFFNESS = 8  # the evidence of stiffness so far, or STIFF
STEPS = 9  # the steps tried since the last stop
EXCESS_STEPS = 10  # those of them that the progress in time has not paid for
SIZING = 11  # whether the states' sizes are to be estimated: one of the three values below
LAST_STEP = 12  # the implicit integrator's last accepted step since the stop
PAUSED = 13  # 0, or the integrator that has left the lane on its way to the stop, and will go on as if it had not
AT_WORK = 14  # 1 where the lane has a record in this round
SAME_RECORD = 15  # 1 where that record is the last round's, since the lane was left on its way
TRIAL_LEFT = 16  # the implicit steps still to be taken, after a dose, before the explicit integrator may go on
LANE_ROWS = 17

STIFF = -1.0
IN_EXPLICIT, IN_IMPLICIT = 1.0, 2.0
SIZES_OLD, SIZES_DUE, SIZES_NEW = 0.0, 1.0, 2.0

# The first rows of Engine.constants. The directions, covariates and flags follow, and then what setup computes.
# SERIES_ROW holds the factor of the present term in a matrix exponential's series.
ZERO_ROW, ONE_ROW, NOW_ROW, RECORD_TIME_ROW, SERIES_ROW, FIRST_DIRECTION = range(6)

# Bits of Records.action.
JUMP = 1  # the state is discarded, so there is no need to reach this time
RESET = 2
REFRESH = 4  # a covariate of the dynamics has changed
DOSE = 8
UPDATE = 16  # a filter takes in a measurement
GATHER = 32  # the record is approached from ``interval`` before its time, to gather system noise
CARRY = 64  # with RESET: the carried states keep their values

# NONMEM's codes in Records.rate.
MODELLED_RATE, MODELLED_DURATION = -1, -2

# The dose properties: the second axis of Tables.dosing. UNIT is 1, FRACTION is F, and PER_RATE is 1 / rate.
UNIT, FRACTION, LAG, RATE, DURATION, FRACTION_PER_RATE, FRACTION_PER_DURATION, PER_RATE = range(8)
TRANSIT_SCALE, TRANSIT_COUNT, TRANSIT_RATE = range(8, 11)  # c, n and k of kernels/transit.py
DOSE_PROPERTIES = 11

# The columns of Tables.histories: the state whose doses count; and the states that hold the time since the last of
# them, its amount, and 1 once there has been one.
HISTORY_DOSED, HISTORY_ELAPSED, HISTORY_AMOUNT, HISTORY_GIVEN = range(4)
ANY_STATE = -1

# Each guard has these rows in Engine.guard: whether its test holds; and of the gap between the test's two sides, the
# rate of change and the jet.
GUARD_HOLDS, GUARD_SPEED, GUARD_GAP = range(3)

# Failures after which the run is solved again, with what it lacked.
NEEDS_IMPLICIT, NEEDS_JACOBIAN, QUEUE_FULL, REGROWS = range(1, 5)
# Failures that are final.
NOT_FINITE, TOO_MANY_STEPS, BAD_DOSE, BAD_RATE, NO_STEADY_STATE = range(5, 10)
MAX_PENDING = 4096  # events in one lane's queue. With so much room, QUEUE_FULL is final too

# Entries of Engine.tally.
RUNS_SOLVED, STEPS_TAKEN = range(2)

# Entries of Engine.valid: what has been computed since a linear system's rates last changed.
BASE_VALID = 0  # 1 if Exponential.base is
POWERS_VALID = 1  # how many of Exponential.powers are
MATRIX_VALID = 2  # 1 if SteadyState.matrix is, for the periods in SteadyState.factored

# Entries of Exponential.counts.
IS_SPARSE = 0  # 1 if few derivatives of A are live (kernels/live.py)
LIVE_POWER_ROWS = 1  # how many are listed in Exponential.live_power_rows
LEVELS_USED = 2  # how many of Exponential.powers have been written since that list was made
ROWS_LISTED_FOR = 3  # the number of x's rows for which the next two were found; 0 if A has changed since
LIVE_ROWS = 4  # how many are listed in Exponential.live_rows
DEAD_ROWS = 5  # and in Exponential.dead_rows
INTERVALS = 6  # over which all the rows have been taken; Solver.report_use reads and resets this and the next
MATRICES = 7  # whose powers have been begun, with all their rows
N_COUNTS = 8


class Products(Struct):
    """Sparse sums of products: result i is the sum of a[left[k]] * b[right[k]] for start[i] <= k < start[i + 1]."""

    start: Ints
    left: Ints
    right: Ints
    code: int  # the address of generated code that gives all the results at once; 0 if there is none


class Propagator(Struct):
    """For dx/dt = A x: products of the jets of A (in the constants), of P = exp(A h), and of x."""

    a_times_x: Products  # its code takes a whole step of Horner's rule
    p_times_x: Products
    a_times_p: Products
    p_times_p: Products
    cross: Products  # for each state i, the sum of P[i, k] P[k, i] over k other than i
    count: int  # rows of P; the row after the last holds 1
    diagonal: Ints  # (states,): the row of P[i, i]
    entries: Ints2  # (entries, 2): the row in the constants of each value in A, and its column
    # The two directions along which each row is a derivative, counted from 1; 0 stands for none.
    a_rows: Ints  # those in the constants of A's derivatives; empty if they are too few to be worth watching
    a_directions: Ints2
    p_directions: Ints2
    x_directions: Ints2


class Tables(Struct):
    """A compiled model. Rows of x run by order: the states, first derivatives, second ones, then the inputs."""

    # The addresses of generated functions; 0 if not needed.
    setup: int  # fills the constants
    rhs: int  # dx/dt
    observe: int  # the outputs' jets, and then x after a filter's update
    guards: int
    pace: int  # the least numbers of steps in a unit of time
    supply: int  # the size to which its inflows could bring each state

    # The rows of x.
    states: int
    directions: int
    count: Ints  # (3,): the rows up to each order
    slot: Ints2  # (components, states): the row of each component of a state's jet, or -1 if it is always 0
    owner: Ints  # the state of each row
    clock: int  # the state that is the time, or -1
    settles: Ints  # (states,): 0 for those that only accumulate, and have no steady state
    carried: Ints  # (states,): 1 for those that go on across a reset with CARRY
    histories: Ints2  # (histories, 4): for tad() and dose()
    in_transit: Ints  # (states,): 1 for those whose doses pass through transit compartments

    # The jets of events have only the components in System.event_keys.
    event_slot: Ints2  # (event components, states): as ``slot``
    inflow: Ints2  # the same for the rate of infusion into a state
    factors: Ints2  # (event components, 2): a second derivative's two first ones; for any other, itself and 0

    # Error control.
    floor: Floats  # (states,): the share of its peak below which a state needs no relative accuracy
    relative: Ints  # (states,): 1 for those that need it however far they fall
    loop_start: Ints  # feedback loop k has the states loop_states[loop_start[k] : loop_start[k + 1]]
    loop_states: Ints
    waves: int  # how many of the paces, the first ones, are those of sines and cosines

    # Rows in the constants.
    initial: Ints  # of the initial value of each row of x
    dosing: Ints3  # (states, dose properties, event components or 1)
    thresholds: Ints2  # (thresholds, event components): of the times at which tests of the time change
    first_flag: int  # the thresholds' flags begin here, and the guards' follow
    residence: int  # of a time over which the states relax, or of 0

    guard_count: int
    timed: int  # whether setup uses the time
    shift: Products  # the jet of a time by the jet of x
    dose_product: Products  # the jet of one dose property by that of another
    targets: Ints  # the column in the results of each row that observe gives
    linear: int
    propagator: Propagator


class Records(Struct):
    """The records of all runs. Each array but the first has one entry for each record."""

    first: Ints  # each run's first record, and one past the last
    time: Floats
    action: Ints
    output: Ints  # the row in the results, or -1
    covariates: Floats2
    state: Ints  # the one that is dosed
    amount: Floats
    rate: Floats
    duration: Floats  # 0 unless the record gives it
    interval: Floats  # II
    repeats: Ints  # ADDL
    steady: Ints  # SS
    span: float  # from the earliest time to the latest


class Control(Struct):
    """For step-size control, which the two integrators share."""

    tolerance: Rows  # like x: the error allowed in this step
    weights: Floats  # for each row of x, its usual size relative to its state's
    relative: Rows  # (states,): 1 where a state is held to rtol however small it is
    pace: Rows  # (paces,)
    guard_before: Rows  # like Engine.guard, at the start of the step
    estimate: Rows  # (states + 1,): sizes being estimated, and 1 / the time that is looked ahead
    supply: Rows  # (states,)
    jacobian: Rows  # (states^2,), at the end of the step
    loop_matrix: Rows  # (states^2,)


class DormandPrince(Struct):
    """For the explicit integrator."""

    k: Blocks  # (7, like x): dx/dt at each stage
    stage: Rows  # like x
    end: Rows  # like x: the state at the end of the step


class Elimination(Struct):
    """The sparse factors L and U of c I - J. Their entries are numbered in the order in which they are computed."""

    order: Ints  # (states,): of the pivots
    source: Ints  # (entries,): the place of each in J, row by row
    divisor: Ints  # (entries,): for an entry of L or a pivot, the pivot of its column; otherwise -1
    pivot: Ints  # (states,): the entry on the diagonal, which holds its reciprocal
    updates: Products  # for each entry, those of L and of U whose products are taken from it
    lower: Products  # for each state, the entries in its row of L, and their columns
    upper: Products  # the same for U, less the pivot


class Radau(Struct):
    """For the implicit integrator. n is the number of states."""

    z: Blocks  # (3, like x): each stage less x
    last_z: Blocks  # the same in the last step
    f: Blocks  # (3, like x): dx/dt at each stage
    stage: Rows  # like x
    end: Rows  # like x: the state at the end of the step
    start_rhs: Rows  # like x: dx/dt at the start of the step
    jacobian: Rows  # (n^2,)
    rhs: Ints  # (3,): the addresses of generated functions for the rows of dx/dt of each order
    elimination: Elimination
    factors: Blocks  # (entries, 3): of the real matrix, and the two parts of the complex one
    unknowns: Blocks  # (like x, 3): of the real system, and the two parts of the complex one
    error: Rows  # like x


class Exponential(Struct):
    """For a linear system."""

    max_norm: float  # of A h
    terms: int  # of Taylor's series
    base: Rows  # (1,): the base step h
    powers: Blocks  # (levels, rows of P + 1): exp(A h 2^level / first_power)
    diagonal_less_one: Rows  # (states,): of the highest power so far
    column_sums: Rows  # (states,): of |A|
    identity: Rows  # like a power: exp(0)
    power_buffers: Blocks  # (2, rows of P + 1): for the partial sums of Taylor's series
    x_buffers: Blocks  # (2, like x): the same, and for a power times x
    first_power: Rows  # (1,): 2^level, for the level at which each lane's powers begin
    counts: Ints
    live_rows: Ints  # of x
    dead_rows: Ints  # of x, with its inputs
    live_power_rows: Ints
    in_rates: Ints  # (1 + directions,): whether each direction is live in A
    in_states: Ints  # the same in A or x


class EventShift(Struct):
    """For events whose times depend on the directions."""

    delay: Rows  # (components,): the jet of an event's time, less its value
    rhs: Rows  # like x
    midpoint: Rows  # like x
    shifted: Rows  # like x: the state at a trial delay


class Engine(Struct):
    """One thread's view of the work, and the eight runs that it has in hand."""

    model: Tables
    records: Records
    runs: Ints  # those to solve
    directions: Floats2  # (runs, directions)
    results: Floats2  # (outputs, columns)
    outputs_per_copy: int  # several copies of the runs may share the records; their results follow one another
    failures: Floats2  # (runs, 2): the failure and its time
    rtol: float
    may_pause: int  # whether lanes that are far from their stop may be left there, while the others take their records
    step_limit: float  # for one run, in explicit steps
    tally: Floats  # the number of runs solved so far, and the sum of their run_steps
    last_steps: Floats  # (runs,): run_steps when each was last solved

    # The addresses of kernels, and of one generated function; 0 if not needed so far.
    advance: int  # takes each lane to its stop
    implicit: int
    travel: int
    steady: int
    skip: int
    reread_rates: int
    transit: int
    jacobian: int

    # By lane.
    record: Ints  # the one being approached, or -1 when the run has ended
    end_record: Ints  # one past the run's last
    first_result: Ints  # the row of results where the run's copy begins
    result_row: Ints  # the row of results for the present record, or IDLE
    pending: Ints  # the number of events in the queue
    queue: Floats3  # (lanes, capacity, fields of an event)
    next_event: Ints  # what waits at the stop

    constants: Rows
    x: Rows
    lane: Rows  # (LANE_ROWS,)
    peak: Rows  # (states,): the largest magnitude since the last reset
    size: Rows  # (states,): the largest that has been estimated since then
    run_steps: Rows  # (1,): the work of the run so far, in explicit steps, with that of its steady states
    observed: Rows  # what observe gives
    guard: Rows  # what guards gives
    chosen: Rows  # (1,): a mask, for passing from a loop over lanes to vector code
    valid: Ints
    amount_left: Floats  # (components,): of one infusion
    transit_time: Rows  # (1,): for which the inflows from transit compartments are wanted
    transit_exponent: Floats  # (components,): of one dose in transit
    cycle_start: Rows  # like x: just after the last dose of a train
    doses_given: Floats  # by lane: how many doses of the train had been given by then

    control: Control
    dormand_prince: DormandPrince
    radau: Radau
    exponential: Exponential
    shift: EventShift


class SteadyState(Struct):
    """The main engine, and the room to find its steady states. ``cycles`` has its own x, times and events."""

    main: Engine
    cycles: Engine
    kind: Rows  # (1,): SS, or 0 in lanes that are not at such a record
    period: Rows  # (1,): the length of a cycle, or 0 in those lanes
    guess: Rows  # like x
    image: Rows  # like x: where one cycle takes the guess
    tolerance: Rows  # like x: the error allowed in the image
    newton_step: Rows  # (states,)
    magnitude: Rows  # (states,): how large each is in a cycle
    matrix: Rows  # (states^2,): the LU factors of I - M
    new_matrix: Rows  # the same, before some lanes take it
    factored: Rows  # (1,): the period for which the matrix holds


@inline
def total(products: Products, i: int, a: Rows, b: Rows) -> Lanes:
    """Result i of the table of products."""
    result = spread(0.0)
    for k in range(products.start[i], products.start[i + 1]):
        result += a[products.left[k]] * b[products.right[k]]
    return result


@inline
def running(w: Engine) -> Mask:
    """The lanes that have yet to reach their stop."""
    return (w.lane[TIME] < w.lane[STOP]) & (w.lane[FAILURE] == 0.0) & (w.lane[CROSSED] == 0.0)


@inline
def no_lanes() -> Mask:
    return spread(0.0) > 0.0


@inline
def guard_row(model: Tables, guard: int) -> int:
    """Where a guard's rows begin in Engine.guard."""
    return guard * (GUARD_GAP + len(model.event_slot))


@inline
def guard_flag(model: Tables, guard: int) -> int:
    """The row in the constants that says which side of a guard the equations are on."""
    return model.first_flag + len(model.thresholds) + guard


@helper
def copy(source: Rows, target: Rows) -> None:
    for i in range(len(source)):
        target[i] = source[i]
