"""A model's ``diffusion`` lines on some data: what the backend's filter needs to know."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import SystemNoise
from pynlmeode.backend.jets import jacobian
from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import ZERO, Expr, names, substitute, symbol
from pynlmeode.model.model import Model
from pynlmeode.model.variance import FITTED
from pynlmeode.problem.schedule import ADDED_STEADY_STATE, Schedule


def loadings(model: Model, states: Sequence[str]) -> tuple[tuple[Expr, ...], ...]:
    """G in dx = f dt + G dW, by state and Wiener process."""
    lines = model.system.lines["diffusion"]
    processes = dict.fromkeys(process for _, process in lines)
    return tuple(tuple(lines.get((state, process), ZERO) for process in processes) for state in states)


def noise_scales(model: Model) -> set[str]:
    """The parameters that only scale whole Wiener processes. Their sign means nothing, so they can reach zero."""
    lines = model.system.lines
    if not lines["diffusion"]:
        return set()
    others = [expr for endpoint in model.endpoints for expr in endpoint.right_side]
    for kind, group in lines.items():
        if kind not in ("name", "diffusion"):
            others += group.values()
    elsewhere = names(others)
    found = set(names(lines["diffusion"].values())) & model.parameters.keys() - set(elsewhere)
    for column in zip(*loadings(model, model.states), strict=True):
        for name in found & set(names(column)):
            derivatives = [row[0] for row in jacobian(column, [symbol(name)])]
            at_zero = substitute(column, {symbol(name): ZERO})
            proportional = name not in names(derivatives) and all(entry is ZERO for entry in at_zero)
            if not proportional:
                found.remove(name)
    return found


def describe(purpose: str, schedule: Schedule, states: Sequence[str], mean: Expr, variance: Expr) -> SystemNoise:
    """The noise on these states, with the measurements that a filter takes in, or room for a simulation's draws."""
    model = schedule.model
    _refuse_impossible_steady_state(schedule, states)
    if model.correlation is not None:
        raise ModelError("A model with diffusion cannot also have correlated residuals. Add a noisy state for them.")
    noise = SystemNoise(purpose, loadings(model, states))
    if purpose == "draw":
        normals = [schedule.covariate(("normal", state), np.zeros(len(schedule.row))) for state in states]
        return noise._replace(normals=tuple(normals))
    measured = schedule.observations.measured[schedule.event] & schedule.output
    noise = noise._replace(mean=mean, variance=substitute([variance], {FITTED: mean})[0])
    if not measured[schedule.output].all():
        noise = noise._replace(measured=schedule.covariate(("measured",), measured))
    return _with_measurements(noise, schedule, measured)


def _with_measurements(noise: SystemNoise, schedule: Schedule, measured: NDArray) -> SystemNoise:
    """The noise with the response on each record, and any censoring. All are 0 on those that are not ``measured``."""
    values, censoring, limit = np.zeros((3, len(schedule.row)))
    is_interval = np.zeros(len(schedule.row), bool)
    if measured.any():
        rows = schedule.row[measured]
        values[measured], censoring[measured], limit[measured] = schedule.observations.response(rows)
        is_interval = measured & ~np.isnan(limit)
        truncated = schedule.observations.truncated(rows)
        if truncated.any():
            place = schedule.columns.place(rows[truncated])
            raise ModelError(
                f"A model with diffusion cannot take a LIMIT that truncates, as at {place}. Keep LIMIT on the "
                "censored rows only, where it is the other end of their interval."
            )
    noise = noise._replace(value=schedule.covariate(("value",), values))
    if censoring.any():
        noise = noise._replace(censoring=schedule.covariate(("censoring",), censoring))
    if is_interval.any():
        noise = noise._replace(
            is_interval=schedule.covariate(("is interval",), is_interval),
            limit=schedule.covariate(("limit",), np.where(is_interval, limit, values + 1)),  # unused, but not empty
        )
    return noise


def _refuse_impossible_steady_state(schedule: Schedule, states: Sequence[str]) -> None:
    """At a steady state the states' covariance repeats with the doses, so all their noise must die away."""
    steady = schedule.steady_rows()
    if not len(steady):
        return
    place = schedule.columns.place
    added = schedule.steady_rows(ADDED_STEADY_STATE)
    if len(added):
        raise ModelError(
            f"SS = 2 at {place(added)} adds one steady state to another, which would count the system noise twice. "
            "Give the earlier doses with ADDL instead."
        )
    lines = schedule.model.system.lines
    rhs = {state: lines["d/dt"][state] for state in states}
    noisy = {state for state, _ in lines["diffusion"] if state in rhs}
    for state in sorted(noisy | _driven_by(noisy, rhs)):
        if state not in _driven_by({state}, rhs):
            raise ModelError(
                f"There is a steady-state dose at {place(steady)}, but nothing pulls {state} back, so its variance "
                f"grows without end. Give the earlier doses with ADDL; or let it revert, as in d/dt({state}) = -k * "
                f"{state}."
            )


def _driven_by(sources: set[str], rhs: Mapping[str, Expr]) -> set[str]:
    """The states whose rate of change depends on any of these, directly or through others."""
    found: set[str] = set()
    new = sources
    while new:
        new = {state for state, expr in rhs.items() if not new.isdisjoint(names([expr]))} - found
        found |= new
    return found
