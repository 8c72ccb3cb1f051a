"""The system that the backend is asked to solve, and its rewriting into smooth pieces."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from pynlmeode.backend.jets import LOGARITHMS, jacobian
from pynlmeode.errors import ModelError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, dependents, rebuild, substitute, symbol, walk
from pynlmeode.model.language.functions import absolute, ifelse, less, log, maximum

CLOCK = symbol(("clock",))  # the state that is the time, where the right-hand side needs one
WAVES = ("sin", "cos")

# The most that the argument of a function of the time may change in one step.
WAVE_STEP = 0.25  # radians: a 25th of a period
EXPONENT_STEP = 0.5  # of an exponent's own magnitude, but at least 1
DIVISOR_STEP = 2.0  # of the magnitude of a divisor, or of a logarithm's argument
BASE_STEP = 4.0  # of the magnitude of a power's base, over that of its exponent


class Dosing(NamedTuple):
    """How doses enter one state. ``rate`` and ``duration`` are ZERO if no record uses them."""

    fraction: Expr = ONE
    lag: Expr = ZERO
    rate: Expr = ZERO
    duration: Expr = ZERO
    infused: bool = False
    fixed_duration: bool = False  # some record gives a duration, so that the fraction scales its rate
    constant_input: bool = False  # some steady-state record has no II: a constant infusion, or no dose at all
    rate_at_entry: bool = False  # the rate is read once, as the dose enters, and not on every interval
    transit_count: Expr = ZERO  # the number of transit compartments
    transit_time: Expr = ZERO  # the mean time in them; ZERO if doses enter directly

    @property
    def in_transit(self) -> bool:
        return self.transit_time is not ZERO


class DoseHistory(NamedTuple):
    """The hidden states that say when the last dose entered a state, and how large it was. All are 0 before any."""

    dosed: int  # that state's position, or ANY_STATE
    elapsed: Expr  # the time since then
    amount: Expr
    given: Expr  # 1 once there has been a dose


class SystemNoise(NamedTuple):
    """The noise in dx = f dt + G dW, and its ``purpose``: to ``"filter"``, ``"smooth"`` or ``"draw"`` the states."""

    purpose: str
    loadings: tuple[tuple[Expr, ...], ...]  # G, by state and Wiener process
    mean: Expr = ZERO  # of a measurement, given the state
    variance: Expr = ZERO  # of its error
    value: Expr = ZERO  # what was measured
    measured: Expr = ONE  # whether a record has one
    censoring: Expr = ZERO  # 1 if the measurement is only known to be below ``value``, and -1 if above
    is_interval: Expr = ZERO  # whether a censored one is also known not to pass ``limit``
    limit: Expr = ZERO
    normals: tuple[Expr, ...] = ()  # a standard normal number for each state


@dataclass(frozen=True)
class Dynamics:
    """Expressions in the states, ``t``, the directions (constant over a run) and the covariates (given by record)."""

    outputs: tuple[Expr, ...]
    directions: tuple[Expr, ...]
    covariates: tuple[Expr, ...]
    states: tuple[Expr, ...] = ()
    rhs: tuple[Expr, ...] = ()  # dx/dt, without doses
    initial: tuple[Expr, ...] = ()
    dosing: tuple[Dosing, ...] = ()
    noise: SystemNoise | None = None
    gate: Expr = ONE  # 0 while the states stand still and only gather noise
    updates: tuple[Expr, ...] = ()  # the states just after an output, as for a filter
    # States that go on across a record with the action CARRY, as a cumulative hazard does. No other depends on them.
    carried: tuple[Expr, ...] = ()
    undifferentiated: tuple[Expr, ...] = ()  # states that are only tested, and so need no derivatives
    histories: tuple[DoseHistory, ...] = ()

    @property
    def history_states(self) -> list[Expr]:
        """The states that doses set, and that follow no equation of the model."""
        return [state for history in self.histories for state in history[1:]]

    def with_state(self, state: Expr, rhs: Expr = ZERO, initial: Expr = ZERO, update: Expr | None = None) -> Dynamics:
        """The same with a hidden state after the others. It gets no dose. ``update`` is its value after an output."""
        updates = self.updates
        if updates or update is not None:
            updates = (*(updates or self.states), state if update is None else update)
        return replace(
            self,
            states=(*self.states, state),
            rhs=(*self.rhs, rhs),
            initial=(*self.initial, initial),
            dosing=(*self.dosing, Dosing()),
            updates=updates,
        )

    def expressions(self) -> list[Expr]:
        """Every expression, but for the lists of directions, covariates and states."""
        return list(self._expressions)

    @cached_property
    def _expressions(self) -> tuple[Expr, ...]:
        found: list[Expr] = []

        def note(expr: Expr) -> Expr:
            found.append(expr)
            return expr

        self.mapped(note)
        return tuple(found)

    def mapped(self, change: Callable[[Expr], Expr]) -> Dynamics:
        """The same with each of those expressions changed."""

        def changed(value: Any) -> Any:
            if isinstance(value, Dosing | SystemNoise):
                return type(value)(*map(changed, value))
            if isinstance(value, tuple):
                return tuple(map(changed, value))
            return change(value) if isinstance(value, Expr) else value

        parts = ("outputs", "rhs", "initial", "dosing", "noise", "gate", "updates")
        return replace(self, **{part: changed(getattr(self, part)) for part in parts})

    def rewritten(self, rewrite: Callable[[list[Expr]], list[Expr]]) -> Dynamics:
        """As ``mapped``, for a function that takes all the expressions at once, and so visits shared parts once."""
        old = self.expressions()
        new = dict(zip(old, rewrite(old), strict=True))
        return self.mapped(new.__getitem__)

    def substituted(self, meanings: Mapping[Expr, Expr]) -> Dynamics:
        """The same with these nodes replaced in each of those expressions."""
        return _substituted(self, tuple(meanings.items())) if meanings else self


@lru_cache(maxsize=128)
def _substituted(dynamics: Dynamics, meanings: tuple[tuple[Expr, Expr], ...]) -> Dynamics:
    """Kept, since a model is rewritten in the same way each time that it is bound to data."""
    return dynamics.rewritten(lambda roots: substitute(roots, dict(meanings)))


class Switches(NamedTuple):
    """The tests in a right-hand side, each replaced by a flag that is constant between events."""

    thresholds: dict[Expr, Expr]  # flag -> the time at which it turns from 0 to 1
    guards: dict[Expr, Expr]  # flag -> the comparison of states that it stands for


def smoothed(dynamics: Dynamics) -> tuple[Dynamics, Switches]:
    """Dynamics whose right-hand side is smooth and does not mention ``t``: if it still needs it, it is one more state.

    A solver must stop where a test changes, since the sensitivities jump there if that time depends on a parameter.
    """
    noise = dynamics.noise
    loadings = noise.loadings if noise else ()
    roots = [*dynamics.rhs, *(entry for row in loadings for entry in row)]
    smooth, switches = _without_tests(roots, dynamics.states, dynamics.history_states)
    new = dict(zip(roots, substitute(smooth, {TIME: CLOCK}), strict=True))
    tests = substitute(list(switches.guards.values()), {TIME: CLOCK})
    if noise:
        noise = noise._replace(loadings=tuple(tuple(map(new.__getitem__, row)) for row in loadings))
    dynamics = replace(dynamics, rhs=tuple(map(new.__getitem__, dynamics.rhs)), noise=noise)
    if CLOCK in walk([*new.values(), *tests]):
        dynamics = dynamics.with_state(CLOCK, rhs=ONE, initial=TIME)
    return dynamics, Switches(switches.thresholds, dict(zip(switches.guards, tests, strict=True)))


def _without_tests(
    roots: Sequence[Expr], states: Sequence[Expr], history: Sequence[Expr]
) -> tuple[list[Expr], Switches]:
    """The expressions with a flag for each test of the time or of a state, and safe for a state just below zero."""
    switches = Switches({}, {})
    changing = dependents(roots, [*states, TIME])
    by_state = dependents(roots, states)
    by_amount = dependents(roots, set(states) - set(history))
    flagged: set[Expr] = set()  # the nodes that depend on a flag
    tested: set[frozenset[Expr]] = set()  # the two sides of each test
    # What a trial step may take just below zero: states, differences that a test cuts off there, and their products.
    overshooting = set(states)
    new: dict[Expr, Expr] = {}
    for node in walk(roots):
        args = [new[arg] for arg in node.args]
        product = node.op in ("mul", "div") and all(arg in overshooting or arg not in changing for arg in node.args)
        positive_part = node.op == "select" and node.args[0] in flagged and ZERO in node.args[1:]  # max(x - c, 0)
        tested_gap = node.op == "sub" and frozenset(node.args) in tested  # x - c, within ifelse(x > c, ...)
        if product or positive_part or tested_gap:
            overshooting.add(node)
        if not flagged.isdisjoint(node.args):
            flagged.add(node)
        if node in by_amount and node.op == "floor":
            raise ModelError(
                "floor(), ceiling() and %% of a state cannot be used in d/dt lines, since the solver could step over "
                "their jumps. Use ifelse(x > c, ...) for each jump."
            )
        if node in changing and node.op == "floor":
            new[node] = _stairs(args[0], switches)
            flagged.add(node)
            continue
        if node in changing and node.op in ("lt", "le"):
            new[node] = _flag(rebuild(node, args), node in by_state or node in flagged, switches)
            flagged.add(node)
            tested.add(frozenset(node.args))
            continue
        if args and node.args[0] in overshooting and node.args[0] in by_state:
            args[0] = _not_negative(node.op, args, states)
        new[node] = rebuild(node, args)
    return [new[root] for root in roots], switches


def _not_negative(op: str, args: Sequence[Expr], states: Sequence[Expr]) -> Expr:
    """The first argument, which a trial step may take below zero. A root, a fractional power or a logarithm has no
    value there, so it then counts as zero.
    """
    x = args[0]
    if op in LOGARITHMS:  # of K / x too, which is then infinite
        return ifelse(less(x, 0), substitute([x], dict.fromkeys(states, ZERO))[0], x)
    if op == "sqrt":
        return ifelse(less(x, 0), ZERO, x)
    if op == "pow":
        whole = apply("eq", args[1], apply("floor", args[1]))
        return ifelse(whole, x, ifelse(less(x, 0), ZERO, x))
    return x


def _stairs(x: Expr, switches: Switches) -> Expr:
    """floor(x), which is even where sin(pi x) is positive. Each branch jumps only where the other is taken."""
    is_even = _flag(apply("le", 0, apply("sin", math.pi * x)), True, switches)
    return ifelse(is_even, 2 * apply("floor", x / 2 + 0.25), 2 * apply("floor", x / 2 - 0.25) + 1)


def _flag(test: Expr, by_state: bool, switches: Switches) -> Expr:
    """Add the test to the switches, and give what replaces it. It is a threshold if it is linear in the time alone."""
    gap = test.args[1] - test.args[0]
    speed = jacobian([gap], [TIME])[0][0]
    if by_state or TIME in walk([speed]):
        flag = symbol(("guard", len(switches.guards)))
        switches.guards[flag] = test
        return flag
    flag = symbol(("threshold", len(switches.thresholds)))
    gap_at_zero, test_at_zero = substitute([gap, test], {TIME: ZERO})
    switches.thresholds[flag] = ifelse(speed, -gap_at_zero / speed, ZERO)
    return ifelse(speed, ifelse(less(0, speed), flag, 1 - flag), test_at_zero)


def paces(dynamics: Dynamics, switches: Switches) -> tuple[list[Expr], list[Expr]]:
    """The least numbers of steps in a unit of time: for each wave in ``t``, and for whatever else may be a pulse.

    Error control cannot see a pulse from afar. Its pace shortens the steps in proportion as it comes near.
    """
    roots = [*dynamics.rhs, *switches.guards.values()]
    speeds = {CLOCK: ONE} | {history.elapsed: history.given for history in dynamics.histories}
    timed = dependents(roots, speeds)
    waves: list[Expr] = []
    pulses: list[Expr] = []

    def limit(found: list[Expr], x: Expr, most_in_a_step: Expr | float) -> None:
        if not speeds.keys().isdisjoint(walk([x])):
            (slopes,) = jacobian([x], list(speeds))
            change = sum((slope * speed for slope, speed in zip(slopes, speeds.values(), strict=True)), ZERO)
            found.append(absolute(change) / most_in_a_step)

    def limit_exponent(x: Expr) -> None:
        limit(pulses, x, maximum(ONE, EXPONENT_STEP * absolute(x)))

    for node in walk(roots):
        if not node.args or node not in timed:
            continue
        first = node.args[0]
        last = node.args[-1]
        if node.op in WAVES:
            limit(waves, last, WAVE_STEP)
        elif node.op in ("exp", "expit", "erfc"):
            limit_exponent(last)
        elif node.op in ("div", "log"):
            limit(pulses, last, DIVISOR_STEP * absolute(last))
        elif node.op == "pow" and last in timed:
            limit_exponent(last * log(first))
        elif node.op == "pow":
            limit(pulses, first, BASE_STEP * absolute(first / last))
    return waves, pulses
