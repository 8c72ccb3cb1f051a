"""A random effect that only multiplies a hazard, called a frailty, needs no solving of the equations.

If h = c(eta) g(t), then H = c(eta) G, where G is the integral of g. When no other state depends on eta either, the
states are solved once for each theta. Modes, quadrature and samplers then only compute the outputs from them.
The same serves a sampler that is given every direction that the states depend on, as the PD stage of a cut may be.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dynamics
from pynlmeode.backend.jets import Basis, Jet, propagate
from pynlmeode.backend.kernels.engine import Records
from pynlmeode.backend.solver import Solver
from pynlmeode.backend.system import System, compiled
from pynlmeode.likelihood.observation_loop import ObservationLoop, Program, Result, Source
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, leaves, rebuild
from pynlmeode.model.language.functions import absolute, exp, ifelse


class Split(NamedTuple):
    """An expression as ``frailty`` times (or plus) ``rest``. The first is constant in a run; the second has no eta."""

    frailty: Expr
    rest: Expr


class _Splitter:
    """Takes the ``random`` directions out of expressions. Each method gives None if they cannot be taken out."""

    def __init__(self, directions: Collection[Expr], random: Collection[Expr]) -> None:
        self._directions = set(directions)
        self._random = set(random)

    def _at_once(self, expr: Expr, neutral: Expr) -> Split | None:
        """The split of an expression that lies wholly on one side."""
        inputs = set(leaves([expr]))
        if inputs.isdisjoint(self._random):
            return Split(neutral, expr)
        return Split(expr, neutral) if inputs <= self._directions else None

    def _each(self, expr: Expr, split: Callable[[Expr], Split | None]) -> Split | None:
        """The operation on its arguments' frailties, and on their rests."""
        parts = [part for part in map(split, expr.args) if part]
        if len(parts) < len(expr.args):
            return None
        return Split(*(rebuild(expr, side) for side in zip(*parts, strict=True)))

    def as_sum(self, expr: Expr) -> Split | None:
        if found := self._at_once(expr, ZERO):
            return found
        return self._each(expr, self.as_sum) if expr.op in ("add", "sub", "neg") else None

    def as_product(self, expr: Expr) -> Split | None:
        if found := self._at_once(expr, ONE):
            return found
        first = expr.args[0]
        if expr.op in ("mul", "div"):
            return self._each(expr, self.as_product)
        if expr.op == "exp" and (terms := self.as_sum(first)):
            return Split(exp(terms.frailty), exp(terms.rest))
        if expr.op == "sqrt" and first.op == "mul" and first.args[0] is first.args[1]:  # a magnitude
            inner = self.as_product(first.args[0])
            return inner and Split(absolute(inner.frailty), apply("sqrt", inner.rest * inner.rest))
        if expr.op == "select" and expr.args[2] is ZERO and self._random.isdisjoint(leaves([first])):
            chosen = self.as_product(expr.args[1])
            return chosen and Split(chosen.frailty, ifelse(first, chosen.rest, ZERO))
        if expr.op == "add":
            left, right = map(self.as_product, expr.args)
            if left and right and left.frailty is right.frailty:
                return Split(left.frailty, left.rest + right.rest)
        return None


class Factored(NamedTuple):
    """``dynamics`` that have no eta, and whose outputs are states; and the factor that each of those lacks."""

    dynamics: Dynamics
    frailties: tuple[Expr, ...]
    # Directions that need no derivatives. If there are any, the states depend on no other.
    given: frozenset[int] = frozenset()


def _outputs_need_only_states(dynamics: Dynamics) -> bool:
    """False if they read something else that only the solver has."""
    return set(leaves(dynamics.outputs)) <= {TIME, *dynamics.states, *dynamics.directions, *dynamics.covariates}


@lru_cache(maxsize=128)
def with_given_states(dynamics: Dynamics, n_directions: int, given: frozenset[int]) -> Factored | None:
    """None unless the states depend on none of the first ``n_directions`` but those that are ``given``."""
    if not (given and dynamics.states) or dynamics.noise or not _outputs_need_only_states(dynamics):
        return None
    read = tuple(leaf for leaf in leaves(dynamics.outputs) if leaf in dynamics.states)
    states_alone = replace(dynamics, outputs=read)
    moving = {dynamics.directions[d] for d in range(n_directions) if d not in given}
    if not read or not moving.isdisjoint(leaves(states_alone.expressions())):
        return None
    return Factored(states_alone, (ONE,) * len(read), given)


@lru_cache(maxsize=128)
def factored(dynamics: Dynamics, n_random: int) -> Factored | None:
    """None unless the first ``n_random`` directions reach the states only as factors of hazards."""
    if not (dynamics.carried and n_random):
        return None
    if not _outputs_need_only_states(dynamics):
        return None
    random = dynamics.directions[:n_random]
    splitter = _Splitter(dynamics.directions, random)
    splits = {}
    for state, rhs in zip(dynamics.states, dynamics.rhs, strict=True):
        split = splitter.as_product(rhs) if state in dynamics.carried else Split(ONE, rhs)
        if split is None:
            return None
        splits[state] = split
    read = tuple(leaf for leaf in leaves(dynamics.outputs) if leaf in splits)
    without = replace(dynamics, outputs=read, rhs=tuple(split.rest for split in splits.values()))
    if not set(random).isdisjoint(leaves(without.expressions())):
        return None
    return Factored(without, tuple(splits[state].frailty for state in read))


@lru_cache(maxsize=128)
def _program(parts: Factored, outputs: tuple[Expr, ...], solved: Basis, basis: Basis, n_quantities: int) -> Program:
    """Code for the outputs' jets in ``basis``, from the states' jets in the basis that is ``solved``."""
    dynamics = parts.dynamics
    seeds = {leaf: basis.seed(Source.DIRECTIONS.column(d), d) for d, leaf in enumerate(dynamics.directions)}
    seeds |= {dynamics.directions[d]: {(): Source.DIRECTIONS.column(d)} for d in parts.given}
    used = set(leaves(dynamics.expressions()))
    keys = [key for key in solved.keys if key in basis.index and all(dynamics.directions[d] in used for d in key)]
    for k, state in enumerate(dynamics.outputs):
        rest: Jet = {key: Source.JETS.column(k * len(solved.keys) + solved.index[key]) for key in keys}
        (seeds[state],) = propagate([parts.frailties[k] * state], seeds | {state: rest}, basis)
    width = len(basis.keys)
    entries: dict[int, Expr] = {}
    for k, jet in enumerate(propagate(outputs, seeds, basis)):
        entries |= {k * width + basis.index[key]: expr for key, expr in jet.items()}
    return Program({"jets": Result((n_quantities, width), entries)}, summed=False)


class Arrays(NamedTuple):
    """An evaluator's arrays, for all its copies of the subjects."""

    directions: NDArray  # (runs, directions)
    first_output: NDArray  # (runs + 1)
    jets: NDArray  # (outputs, quantities, components)
    failures: NDArray  # (runs, 2)


class KeptStates:
    """Fills an evaluator's jets, and solves a run only if a direction of its states has changed.

    ``lender`` holds states of the same problem, which are copied where they serve. It must be idle while this works.
    """

    def __init__(
        self,
        parts: Factored,
        whole: System,
        records: Records,
        arrays: Arrays,
        solver: str,
        new_solver: Callable[[System, NDArray], Solver],
        lender: KeptStates | None,
    ) -> None:
        dynamics = parts.dynamics
        basis = Basis(0 if parts.given else whole.basis.directions)
        self._lender = lender if lender and lender._system.basis.directions >= basis.directions else None
        self._system: System = self._lender._system if self._lender else compiled(dynamics, basis, solver)
        self._arrays = arrays
        self._new_solver = new_solver
        self._solvers: dict[int, Solver] = {}
        used = set(leaves(dynamics.expressions()))
        self._inputs = [d for d, direction in enumerate(dynamics.directions) if direction in used]
        self._solved_at = np.full((len(arrays.directions), max(len(self._inputs), 1)), np.nan)
        self._states = np.zeros((len(arrays.jets), len(dynamics.outputs) * len(self._system.basis.keys)))

        # Lanes wait for one another at each record, so runs are solved with those that are most like them.
        n_doses = np.add.reduceat(np.r_[(records.amount > 0) * (1 + records.repeats), 0], records.first[:-1])
        self._rank = np.argsort(np.lexsort([np.diff(records.first), n_doses]))

        is_output = records.output >= 0
        covariates = dict(zip(dynamics.covariates, records.covariates[is_output].T, strict=True))
        covariates[TIME] = records.time[is_output]
        self._outputs = ObservationLoop(
            _program(parts, whole.dynamics.outputs, self._system.basis, whole.basis, arrays.jets.shape[1]),
            covariates.__getitem__,
            int(is_output.sum()),
            into=arrays.jets.reshape(-1),
            jets=self._states,
            directions=arrays.directions,
            first_output=arrays.first_output,
        )

    def fill(self, worker: int, runs: NDArray) -> None:
        """Bring these runs' jets up to date with their directions, on the thread with this number."""
        inputs = self._arrays.directions[runs][:, self._inputs] if self._inputs else np.zeros((len(runs), 1))
        is_stale = (inputs != self._solved_at[runs]).any(axis=1)
        if is_stale.any():
            stale = runs[is_stale]
            self._solve(worker, self._not_lent(stale, inputs[is_stale]))
            self._solved_at[stale] = inputs[is_stale]
        self._outputs.run(worker, runs)

    def _not_lent(self, runs: NDArray, inputs: NDArray) -> NDArray:
        """Copy the states that the lender has at these inputs, and give the other runs."""
        lender = self._lender
        if lender is None:
            return runs
        originals = runs % len(self._rank)
        is_lent = (inputs == lender._solved_at[originals]).all(axis=1)
        lent = runs[is_lent]
        first_output = self._arrays.first_output
        counts = first_output[lent + 1] - first_output[lent]
        rows = np.arange(counts.sum()) + np.repeat(first_output[lent + 1] - np.cumsum(counts), counts)
        self._states[rows] = lender._states[rows % first_output[len(self._rank)]]
        self._arrays.failures[lent] = lender._arrays.failures[originals[is_lent]]
        return runs[~is_lent]

    def _solve(self, worker: int, runs: NDArray) -> None:
        if not len(runs):
            return
        if worker not in self._solvers:
            self._solvers[worker] = self._new_solver(self._system, self._states)
        solver = self._solvers[worker]
        solver.runs[: len(runs)] = runs[np.argsort(self._rank[runs % len(self._rank)])]
        solver.solve(len(runs))
