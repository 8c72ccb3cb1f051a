"""Fit each subject's proposal to the distribution of its u, given its data.

The proposal begins with a component at the best mode. Further ones go to the other modes, and to the places on the
``traces`` that it covers worst. Trial draws then move each component to the mean and covariance of the weight that it
is responsible for, which is population Monte Carlo (Cappe, Douc, Guillin, Marin and Robert 2008).
"""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.importance.proposal import MAX_COMPONENTS, Proposal
from pynlmeode.likelihood.importance.sums import Sampler, Sums, Wanted
from pynlmeode.likelihood.importance.traces import NEGLIGIBLE, Places, Tracer, joined
from pynlmeode.likelihood.mode_starts import other_starts
from pynlmeode.likelihood.modes import Modes
from pynlmeode.likelihood.newton import FOUND, STALLED

# A place gets a component if the weights there would be so many times those at the best mode, and if that times its
# share of the likelihood comes to the second number. The product is about what it adds to the weights' variance.
HEAVY = 2.0
NOTICEABLE = 0.01

# Modes are searched for from these u, along each of so many effects: those with the largest SDs.
FIRST_STARTS = (2.0, -2.0)
MOST_AXES = 6
FURTHER_STARTS = (-3.2, -1.0, 1.0, 3.2)  # if any subject has two modes
MOST_FURTHER_AXES = 3
APART = 0.1  # in u; nearer modes are the same

# Trial draws
TRIAL_ROUNDS = (16, 16, 32, 64)  # in each step, for the subjects that are not yet done
EFFICIENT = 0.2  # a subject is done when this share of its draws are effective
INERTIA = 1.0  # a component's former shape counts as so many draws for each number that describes it


def all_modes(modes: Modes, start: NDArray, others: Iterable[NDArray]) -> Places | None:
    """Each mode that is found from the ``start``, the ``others`` and the usual places; None if the model fails.

    ``modes`` is left at each subject's best. The rest only say where components go, so a rough density serves for them.
    """
    explorer = modes
    if modes.guide:
        modes.guide.density.theta[:] = modes.density.theta
        explorer = modes.guide
    if not explorer.find(start):
        explorer = modes
        if not (modes.guide and modes.find(start)):
            return None
    places = _further_modes(explorer, others)
    return places if modes.find(places.u[_least_of_each(places.subject, places.value)]) else None


def adapt(sampler: Sampler, modes: Modes, others: Places, tracer: Tracer, rng: np.random.Generator) -> None:
    """Give the sampler a proposal for the present theta, from what ``all_modes`` has just found."""
    n = len(modes.u)
    best = _mode_in_hand(modes, np.arange(n))
    proposal = _covering(best, joined([others, tracer.trace(best)]))
    sampler.use(proposal)
    sampler.usual_value[:] = best.objective

    subjects = np.arange(n)
    for count in TRIAL_ROUNDS:
        rounds = np.zeros(n, np.int64)
        rounds[subjects] = count
        sums = sampler.sample(Wanted.COMPONENTS, sampler.new_shifts(1, rng), rounds)
        is_uneven = sums.effective_draws[subjects] < EFFICIENT * count * proposal.round_sizes[subjects]
        weighed = subjects[sums.mean_weight[subjects] > 0]
        sampler.usual_value[weighed] -= 2 * np.log(sums.mean_weight[weighed])
        _refit(proposal, sums, weighed)
        proposal.settle(weighed)
        subjects = subjects[is_uneven]
        if not len(subjects):
            break


def _further_modes(modes: Modes, starts: Iterable[NDArray]) -> Places:
    """The modes in hand, and those that other starts lead to; some more than once."""
    first = modes.u
    found = [_mode_in_hand(modes, np.arange(len(first)))]
    highest = found[0].value + NEGLIGIBLE

    def search_from(some: Iterable[NDArray]) -> Places:
        for start in some:
            modes.find(start, known=first, to_beat=highest)
            if len(subjects := np.flatnonzero(np.isin(modes.state.phase, (FOUND, STALLED)))):
                found.append(_mode_in_hand(modes, subjects))
        return joined(found)

    widest_first = np.argsort(-np.sum(modes.density.omega.root**2, axis=1), kind="stable")
    axes = np.eye(first.shape[1])[widest_first]
    along_axes = (distance * axis for axis in axes[:MOST_AXES] for distance in FIRST_STARTS)
    places = search_from(chain(starts, other_starts(modes.density, first, thorough=False), along_axes))
    is_other = np.abs(places.u - first[places.subject]).max(axis=1, initial=0) > APART
    is_other &= places.value < highest[places.subject]
    if is_other.any():  # where there are two modes there may be more
        places = search_from(distance * axis for axis in axes[:MOST_FURTHER_AXES] for distance in FURTHER_STARTS)
    return places


def _mode_in_hand(modes: Modes, subjects: NDArray) -> Places:
    density = modes.density
    precision = density.precision_in_u(density.sums.eta_information)
    return Places(subjects, modes.u[subjects], modes.state.value[subjects], precision[subjects])


def _least_of_each(subject: NDArray, key: NDArray) -> NDArray:
    """For each subject that occurs, the place at which its key is least."""
    order = np.argsort(key, kind="stable")
    return order[np.unique(subject[order], return_index=True)[1]]


def _covering(best: Places, candidates: Places) -> Proposal:
    """A component at each subject's best mode; and then, one at a time, at its candidate that is covered worst."""
    n, q = best.u.shape
    proposal = Proposal(n, q)
    everyone = np.arange(n)
    proposal.add(everyone, 1.0, best.u, best.covariance)
    proposal.settle(everyone)
    log_usual_weight = -0.5 * best.value - proposal.log_density(everyone, best.u)
    shares = np.exp(0.5 * (best.objective[candidates.subject] - candidates.objective))
    for _ in range(MAX_COMPONENTS - 2):
        log_weights = -0.5 * candidates.value - proposal.log_density(candidates.subject, candidates.u)
        weights = np.exp(log_weights - log_usual_weight[candidates.subject])
        is_needed = (weights > HEAVY) & (weights * shares > NOTICEABLE)
        if not is_needed.any():
            break
        candidates = candidates.taken(is_needed)
        shares = shares[is_needed]
        worst = _least_of_each(candidates.subject, -weights[is_needed] * shares)
        chosen = candidates.taken(worst)
        proposal.add(chosen.subject, shares[worst], chosen.u, chosen.covariance)
        proposal.settle(chosen.subject)
    return proposal


def _refit(proposal: Proposal, sums: Sums, subjects: NDArray) -> None:
    """Move these subjects' components towards their weights' moments: the further, the more draws those rest on."""
    q = proposal.means.shape[2]
    rows, k = np.nonzero(sums.weight[subjects, 1:] > 0)
    place = (subjects[rows], k + 1)
    weight = sums.weight[place]
    mean = sums.moments.u[place] / weight[:, None]
    covariance = sums.moments.u_by_u[place] / weight[:, None, None] - mean[:, :, None] * mean[:, None, :]
    effective = np.nan_to_num(weight**2 / sums.square[place], posinf=0.0)
    trust = effective / (effective + INERTIA * q * (q + 3) / 2)

    # The moments of a mixture of the old and the new.
    step = mean - proposal.means[place]
    between = (1 - trust[:, None, None]) * step[:, :, None] * step[:, None, :]
    proposal.means[place] += trust[:, None] * step
    proposal.covariances[place] += trust[:, None, None] * (covariance + between - proposal.covariances[place])
    proposal.shares[place] = weight / sums.weight.sum(axis=1)[place[0]]
