"""Each chain's starting point: the user's own, or else one in each mode that a search finds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.mcmc.other_modes import Mode, find_modes
from pynlmeode.estimators.mcmc.target import Point, Target
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.model.transforms import FOLDED, Kind
from pynlmeode.problem.parameters import Parameters

Start = Mapping[str, float]
SHOWN = 3  # parameters by which a message tells modes apart


class ChainStarts(NamedTuple):
    points: list[Point]  # one for each chain
    doubts: list[str]  # a message, if there are several modes


def by_chain(start: Any, n_chains: int) -> list[Start] | None:
    """The argument ``start`` as a dict for each chain."""
    if start is None:
        return None
    starts = [start] * n_chains if isinstance(start, Mapping) else start
    if not (isinstance(starts, list | tuple) and all(isinstance(own, Mapping) for own in starts)):
        raise ModelError('start is a dict by parameter name, or one for each chain: [{"ka": 2}, {"ka": 0.1}].')
    if len(starts) != n_chains:
        raise ModelError(f"start has {len(starts)} dicts for {n_chains} chains. Give one for each, or set chains.")
    for own in starts:
        for name, value in own.items():
            if not (isinstance(value, Real) and np.isfinite(float(value))):
                raise ModelError(f"start gives {name} the value {value!r}, which is not a finite number.")
    return list(starts)


def as_values(start: Start, parameters: Parameters) -> dict[str, float]:
    """One chain's start, in any spelling that a model's ``start`` takes, as ``Parameters.values`` by name."""
    given = parameters.resolve(start, "start")
    folded = {c.name for c in parameters.fixed if c.transform is FOLDED}  # these stay on their natural scale
    values = {}
    for entry in parameters.table:
        if entry.name in given:
            estimated = entry.scale.checked(given[entry.name], entry.name)
            is_transformed = entry.kind is Kind.FIXED and entry.label != entry.name and entry.name not in folded
            values[entry.name] = estimated if is_transformed else given[entry.name]
        elif entry.label in given:
            values[entry.name] = given[entry.label]
        if entry.held and entry.name in values:
            raise ModelError(f"start names {entry.name}, which is held. Leave it out, or release it in the model.")
    return values


def chain_starts(
    target: Target,
    values: Start,
    own: Sequence[Start] | None,
    n_chains: int,
    numerics: Numerics,
    rng: np.random.Generator,
    eta: NDArray | None = None,
) -> ChainStarts:
    """Start at ``values``, changed by each chain's ``own``; or without those, in every mode. ``eta`` is any given."""
    if own is not None:
        return ChainStarts([target.start({**values, **changes}, eta) for changes in own], [])
    start = target.start(values, eta)
    modes = find_modes(target, start, numerics, rng)
    if not modes:
        return ChainStarts([start] * n_chains, [])
    shares = np.exp([mode.log_mass - modes[0].log_mass for mode in modes])
    shares /= shares.sum()
    points = [target.with_fixed(start, modes[k].mean) for k in _apportioned(shares, n_chains)]
    return ChainStarts(points, [_modes_warning(target, modes, shares)] if len(modes) > 1 else [])


def _apportioned(shares: NDArray, n_chains: int) -> NDArray:
    """The mode of each chain. Each mode gets one while they last, and the rest follow the shares."""
    counts = (np.arange(len(shares)) < n_chains).astype(int)
    while counts.sum() < n_chains:
        counts[np.argmax(n_chains * shares - counts)] += 1
    return np.repeat(np.arange(len(shares)), counts)


def _modes_warning(target: Target, modes: Sequence[Mode], shares: NDArray) -> str:
    """Where the modes are, by the fixed effects that differ most between them."""
    separation = np.ptp([mode.mean for mode in modes], axis=0) / np.mean([mode.sd for mode in modes], axis=0)
    shown = np.sort(np.argsort(-separation)[:SHOWN])
    places = []
    for mode, share in zip(modes, shares, strict=True):
        coefficients = [(target.parameters.free[target.coefficients[k]], mode.mean[k]) for k in shown]
        place = ", ".join(f"{c.name} = {c.transform.inverse(x):.3g}" for c, x in coefficients)
        places.append(f"{place} (roughly {share:.0%})")
    return (
        f"The posterior has {len(modes)} modes: near {'; and near '.join(places)}. Chains seldom move between modes, "
        "so the draws do not weigh them rightly. Rule out all but one by priors or bounds, or give start to sample "
        "the one that it leads to."
    )
