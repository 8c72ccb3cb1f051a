"""The model's equations for one typical subject, as plain NumPy functions of its parameters.

Guesses and rival starts are stated in terms of the equations: "this rate is 2 an hour", "the curve stays the same".
``TypicalSubject.solve`` finds the parameters that make such statements true, whatever they are called and however the
model combines them. Nothing is integrated, so that takes about a millisecond.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dynamics
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, OPERATIONS, ZERO, Expr, level, substitute, symbol, walk
from pynlmeode.model.language.history import DOSE, TAD, function_of
from pynlmeode.problem.problem import Problem

DIFFERENCE = 1e-6  # for the derivatives of the residuals
MAX_STEPS = 30
LONGEST_STEP = 3.0  # in any logarithm
SOLVED = 1e-4  # residuals are logarithms of ratios, so this is a relative error
NEGLIGIBLE = 1e-7  # residuals of this size need no further step
STALLED = 0.9  # a step makes progress if it leaves less than this share of the least residual so far
PATIENCE = 4  # steps without progress
SINGULAR = 1e-5  # a direction with so small a share of the largest singular value is left alone

# From (points, unknowns) to (points, residuals), so that one call gives all the differences.
Residuals = Callable[[NDArray], NDArray]


class TypicalSubject:
    """The first subject that has an observation, with no random effects, and its covariates at that observation.

    Its parameters are the problem's *directions* (see ``problem.design``). Arrays of them have the shape
    (points, directions).
    """

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self._run = int(problem.run[0])
        self._record = int(np.argmax(problem.schedule.output))
        self._known: dict[Expr, float] = {}  # the covariates that have been read
        parameters = problem.parameters
        self._fixed = parameters.free[: parameters.n_fixed]
        self._limits = np.transpose([c.limits for c in self._fixed])
        self._direction_of = problem.design.theta_direction[: parameters.n_fixed]
        has_intercept = {c.owner for c in parameters.fixed if not c.column.name}
        self._is_typical_value = np.array(
            [not c.column.name or (c.owner not in has_intercept and c.column.expr.op == "level") for c in self._fixed],
            bool,
        )
        self.movable = self.directions_of(self._is_typical_value)  # the directions with a free typical value

    def directions(self, beta: NDArray) -> NDArray:
        """(1, directions), for these fixed effects."""
        design = self.problem.design
        offset = design.offset[self._run]
        return (offset + np.bincount(self._direction_of, design.x[self._run, : len(beta)] * beta, len(offset)))[None]

    def directions_of(self, chosen: NDArray) -> NDArray:
        """The movable directions of the ``chosen`` fixed effects, which is a mask."""
        return np.flatnonzero(np.bincount(self._direction_of[chosen & self._is_typical_value]))

    def values(self, roots: Sequence[Expr], directions: NDArray, given: Mapping[Expr, NDArray | float]) -> list:
        """Each expression's value. ``given`` has the states, the time, and any covariate that is not to be read."""
        done: dict[Expr, NDArray | float] = dict(zip(self.problem.layout.directions, directions.T, strict=True))
        done.update(given)
        for node, operation in _in_order(tuple(roots)):
            if operation:
                done[node] = operation(*map(done.__getitem__, node.args))
            elif node not in done:
                done[node] = node.value if node.op == "const" else self._covariate(node)
        return [done[root] for root in roots]

    def table(self, roots: Sequence[Expr], directions: NDArray, given: Mapping[Expr, NDArray | float]) -> NDArray:
        """``values`` as (points, expressions)."""
        table = np.empty((len(directions), len(roots)))
        for k, column in enumerate(self.values(roots, directions, given)):
            table[:, k] = column
        return table

    def _covariate(self, leaf: Expr) -> float:
        if leaf not in self._known:
            self._known[leaf] = float(self._read(leaf))
        return self._known[leaf]

    def _read(self, leaf: Expr) -> float:
        """The leaf at the observation. For tad() and dose(), the first dose of the data stands for the last."""
        schedule = self.problem.schedule
        if function_of(leaf) in (TAD, DOSE):
            dose_time = amount = 0.0  # if there is no dose
            if schedule.dose.any():
                first_dose = np.argmax(schedule.dose)
                dose_time = schedule.time[first_dose]
                amount = self.problem.observations.events.amt[schedule.event[first_dose]]
            return abs(schedule.time[self._record] - dose_time) if function_of(leaf) == TAD else amount
        return (schedule.time if leaf is TIME else schedule.leaf(leaf))[self._record]

    def logarithms(self) -> frozenset[int]:
        """The directions that are on a logarithmic scale, by their transform or in the equations."""
        return _logarithms(self.problem.dynamics)

    def solve(
        self,
        residuals: Callable[[NDArray, NDArray], NDArray],
        beta: NDArray,
        free: NDArray,
        extra: Sequence[float] | NDArray = (),
    ) -> NDArray:
        """Fixed effects near ``beta`` that make the residuals least, by moving the directions ``free``.

        ``residuals`` takes the directions, and any further unknowns, whose starts are ``extra``. A positive parameter
        that is not a logarithm already is moved by factors, since rates and volumes combine as products.
        """
        (origin,) = self.directions(beta)
        logarithms = self.logarithms()
        by_factor = np.array([origin[d] > 0 and d not in logarithms for d in free], bool)

        def moved(shifts: NDArray) -> NDArray:
            directions = np.repeat(origin[None], len(shifts), axis=0)
            directions[:, free] = np.where(by_factor, origin[free] * np.exp(shifts), origin[free] + shifts)
            return directions

        def of_unknowns(unknowns: NDArray) -> NDArray:
            return residuals(moved(unknowns[:, : len(free)]), unknowns[:, len(free) :])

        shifts = gauss_newton(of_unknowns, np.concatenate([np.zeros(len(free)), extra]))
        solved = beta.copy()
        for d, shift, is_factor in zip(free, shifts, by_factor, strict=False):
            own = self._direction_of == d
            if is_factor:
                solved[own] *= np.exp(shift)
            else:
                solved[own & self._is_typical_value] += shift
        return solved.clip(*self._limits)

    def is_at_bound(self, beta: NDArray) -> bool:
        return bool(np.any(beta == self._limits))


def gauss_newton(residuals: Residuals, start: NDArray) -> NDArray:
    """The best point that Gauss-Newton steps of least norm reach. It ignores residuals that start as NaN or inf."""
    differences = DIFFERENCE * np.eye(len(start) + 1, len(start), -1)
    point = best = start
    least = np.inf
    usable = None
    stalls = 0
    for _ in range(MAX_STEPS):
        table = residuals(point + differences)
        if usable is None:
            usable = np.isfinite(table).all(axis=0)
        table = table[:, usable]
        if not (table.size and len(start) and np.isfinite(table).all()):
            break
        size = math.sqrt(table[0].dot(table[0]))
        stalls = 0 if size < STALLED * least else stalls + 1
        if size < least:
            best = point
            least = size
        if stalls >= PATIENCE or size < NEGLIGIBLE:
            break
        jacobian = (table[1:] - table[0]).T / DIFFERENCE
        step = np.linalg.lstsq(jacobian, -table[0], rcond=SINGULAR)[0]
        length = np.abs(step).max()
        if length < SOLVED:
            return point + step
        point = point + step * min(1.0, LONGEST_STEP / length)
    return best


def outputs_by_endpoint(problem: Problem) -> list[tuple[Expr, ...]]:
    """For each endpoint, what the solver computes on its rows: the mean, and any arguments of its distribution."""
    model = problem.model
    outputs = problem.dynamics.outputs
    if len(model.endpoints) == 1:
        return [outputs]
    tests = [level(symbol(model.endpoint), endpoint.key) for endpoint in model.endpoints]
    return [tuple(substitute(outputs, dict.fromkeys(tests, ZERO) | {own: ONE})) for own in tests]


@lru_cache(maxsize=256)
def _in_order(roots: tuple[Expr, ...]) -> list[tuple[Expr, Callable[..., NDArray] | None]]:
    return [(node, OPERATIONS.get(node.op)) for node in walk(roots, lambda node: node.op == "level")]


@lru_cache(maxsize=128)
def _logarithms(dynamics: Dynamics) -> frozenset[int]:
    """The directions that are terms of a sum inside exp or expit."""
    found: set[Expr] = set()
    for node in reversed(walk(dynamics.expressions())):
        if node.op in ("exp", "expit") or (node in found and node.op in ("add", "sub", "neg")):
            found.update(node.args)
    return frozenset(d for d, direction in enumerate(dynamics.directions) if direction in found)
