"""Kernels that make a batch of draws, and add them up once the joint density has been evaluated there."""

from __future__ import annotations

import math

from pynlmeode.backend.algebra import add_outer_product, dot, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Ints2, Ints3, Struct
from pynlmeode.likelihood.importance.points import GRID
from pynlmeode.likelihood.importance.proposal import MAX_COMPONENTS, Components

LARGEST_LOG_WEIGHT = 300.0  # so that its square does not overflow


class Plan(Struct):
    """Which draws to make. A subject's are numbered by round, then by replicate, and then by component."""

    components: Components
    points: Ints2  # (GRID, q)
    quantiles: Floats  # (GRID)
    shifts: Ints3  # (subjects, replicates, q)
    next_draw: Ints  # (subjects)
    end_draw: Ints
    by_component: int  # whether the sums are kept by component, and not by replicate

    # A draw u0 from the proposal is carried to u = stretch (u0 - offset).
    stretch: Floats3  # (subjects, q, q)
    offset: Floats2  # (subjects, q)
    root: Floats2  # (q, q): L
    usual_value: Floats  # (subjects): about -2 log of the likelihood, to which the weights are relative


class Totals(Struct):
    """Sums of the weights w, times other things. A *bin* is one replicate of one subject, or one of its components."""

    weight: Floats  # (bins)
    square: Floats  # (bins): w^2
    u: Floats2  # (bins, q)
    u_by_u: Floats3  # (bins, q, q)
    gradient: Floats2  # (bins, q + p): D_eta, and then the derivatives in the coefficients
    gradient_by_u: Floats3  # (bins, q, q): D_eta u'
    information: Floats2  # (runs of one copy, directions^2)


class Batch(Struct):
    """One thread's draws in hand. Each is solved in a *row*: one subject in one copy of the subjects."""

    plan: Plan
    totals: Totals
    design: Design
    eta: Floats2  # (rows, q): the joint density's
    run_deviance: Floats  # (runs)
    run_gradient: Floats2  # (runs, directions); empty if it is not wanted, as is the next
    run_information: Floats2  # (runs, directions^2)

    subjects: Ints  # those that this thread is to draw for
    rows: Ints  # (draws), as are the next four
    replicate: Ints
    u: Floats2
    weight: Floats  # the logarithm without the deviance's part, until ``add_draws`` makes it the weight
    responsibility: Floats2  # (draws, components): each one's share of the proposal's density
    z: Floats  # (q), as are the next two
    origin: Floats
    deviation: Floats
    gradient: Floats  # (q + p)


@Kernel
def make_draws(w: Batch, n_subjects: int) -> int:
    """Fill the batch with the next draws of the first so many ``subjects``, and set their eta. Give their number."""
    plan = w.plan
    stride = len(plan.next_draw)
    copies = len(w.eta) // stride
    n_replicates = len(plan.shifts[0])
    count = 0
    for i in range(n_subjects):
        subject = w.subjects[i]
        number = plan.next_draw[subject]
        if number >= plan.end_draw[subject]:
            continue
        sizes = plan.components.size[subject]
        round_size = 0
        for k in range(len(sizes)):
            round_size += sizes[k]
        copy = 0
        while number < plan.end_draw[subject] and copy < copies and count < len(w.rows):
            turn = number // round_size
            place = number % round_size
            component = 0
            while place >= sizes[component]:
                place -= sizes[component]
                component += 1
            w.rows[count] = copy * stride + subject
            w.replicate[count] = turn % n_replicates
            if _draw(w, count, subject, component, turn // n_replicates * sizes[component] + place):
                copy += 1
                count += 1
            number += 1
        plan.next_draw[subject] = number
    return count


@helper
def _draw(w: Batch, draw: int, subject: int, component: int, point: int) -> bool:
    """Make one draw from this point of the component's lattice, and begin its weight. Say whether it is in reach."""
    plan = w.plan
    components = plan.components
    q = len(w.z)
    slot = subject * MAX_COMPONENTS + component
    shift = plan.shifts[subject, w.replicate[draw]]
    for r in range(q):
        w.z[r] = plan.quantiles[(plan.points[point, r] + shift[r]) & (GRID - 1)]
    transform(components.axes[slot], w.z, q, w.origin)
    for r in range(q):
        w.origin[r] += components.centre[slot, r]
        if abs(w.origin[r]) > components.reach[subject]:
            return False
        w.deviation[r] = w.origin[r] - plan.offset[subject, r]
    u = w.u[draw]
    transform(plan.stretch[subject], w.deviation, q, u)
    transform(plan.root, u, q, w.eta[w.rows[draw]])
    w.weight[draw] = 0.5 * (plan.usual_value[subject] - dot(u, u, q)) - _log_proposal(w, draw, subject, component)
    return True


@helper
def _log_proposal(w: Batch, draw: int, subject: int, own: int) -> float:
    """The logarithm of what the draw's density is divided by. It also fills ``responsibility``.

    With g_k for a component's density times its size, that is sum_k g_k^2 / g_own: the power heuristic of Veach and
    Guibas (1995). Unlike the mixture's own density, sum_k g_k, it leaves a region almost wholly to the component that
    covers it best, so the few draws that others put there do not spoil that one's lattice.
    """
    components = w.plan.components
    q = len(w.z)
    own_fall = _fall(w.z, components.degrees)
    own_height = components.log_height[subject, own]
    ratios = w.responsibility[draw]
    total = 0.0
    squares = 0.0
    for k in range(components.count[subject]):
        ratios[k] = 1.0
        if k != own:
            slot = subject * MAX_COMPONENTS + k
            for r in range(q):
                w.deviation[r] = w.origin[r] - components.centre[slot, r]
            transform(components.inverse_axes[slot], w.deviation, q, w.z)
            height = math.exp(components.log_height[subject, k] - own_height)
            ratios[k] = height * own_fall / _fall(w.z, components.degrees)
        total += ratios[k]
        squares += ratios[k] * ratios[k]
    if not w.plan.by_component:
        return own_height + math.log(squares / own_fall)
    for k in range(components.count[subject]):
        ratios[k] /= total
    return own_height + math.log(total / own_fall)


@inline
def _fall(z: Floats, degrees: int) -> float:
    """The factor by which the product of t densities is lower at z than at 0."""
    product = 1.0
    for r in range(len(z)):
        product *= 1.0 + z[r] * z[r] / degrees
    fall = 1.0
    for _ in range((degrees + 1) // 2):
        fall *= product
    return fall


@Kernel
def add_draws(w: Batch, count: int) -> int:
    """Finish the weights of the batch's draws, and add them to the totals. Where the model fails, the weight is 0."""
    plan = w.plan
    design = w.design
    stride = len(plan.next_draw)
    n_bins = len(w.totals.weight) // stride
    for draw in range(count):
        row = w.rows[draw]
        subject = row % stride
        log_weight = w.weight[draw]
        for run in range(design.first_run[row], design.first_run[row + 1]):
            log_weight -= 0.5 * w.run_deviance[run]
        w.weight[draw] = 0.0
        if not (math.isfinite(log_weight) and _gather_gradient(w, row)):
            continue
        weight = math.exp(min(log_weight, LARGEST_LOG_WEIGHT))
        w.weight[draw] = weight
        if plan.by_component:
            for k in range(plan.components.count[subject]):
                _add_to_bin(w, draw, subject * n_bins + k, weight * w.responsibility[draw, k])
        else:
            _add_to_bin(w, draw, subject * n_bins + w.replicate[draw], weight)
        if len(w.run_information):
            _add_information(w, row, subject, weight)
    return 0


@helper
def _gather_gradient(w: Batch, row: int) -> bool:
    """Carry the row's gradient from the directions to eta and the coefficients. Say whether it is finite."""
    if not len(w.run_gradient):
        return True
    design = w.design
    q = len(w.z)
    for k in range(len(w.gradient)):
        w.gradient[k] = 0.0
    for run in range(design.first_run[row], design.first_run[row + 1]):
        along = w.run_gradient[run]
        for r in range(q):
            w.gradient[r] += design.z[run, r] * along[design.eta_direction[r]]
        for c in range(len(design.theta_direction)):
            w.gradient[q + c] += design.x[run, c] * along[design.theta_direction[c]]
    return math.isfinite(dot(w.gradient, w.gradient, len(w.gradient)))


@helper
def _add_to_bin(w: Batch, draw: int, place: int, weight: float) -> None:
    totals = w.totals
    u = w.u[draw]
    totals.weight[place] += weight
    totals.square[place] += weight * w.weight[draw]
    if not len(totals.u):
        return
    for r in range(len(u)):
        totals.u[place, r] += weight * u[r]
    add_outer_product(weight, u, u, totals.u_by_u[place])
    if len(w.run_gradient):
        for k in range(len(w.gradient)):
            totals.gradient[place, k] += weight * w.gradient[k]
        add_outer_product(weight, w.gradient, u, totals.gradient_by_u[place])


@helper
def _add_information(w: Batch, row: int, subject: int, weight: float) -> None:
    first_run = w.design.first_run
    for k in range(first_run[row + 1] - first_run[row]):
        own = w.run_information[first_run[row] + k]
        total = w.totals.information[first_run[subject] + k]
        for entry in range(len(own)):
            if math.isfinite(own[entry]):
                total[entry] += weight * own[entry]
