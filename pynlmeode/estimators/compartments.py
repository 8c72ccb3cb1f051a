"""What part each state plays, read from the equations' Jacobian and the doses, and never from a name."""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dynamics
from pynlmeode.backend.jets import jacobian
from pynlmeode.estimators.typical import TypicalSubject
from pynlmeode.model.language.expression import ZERO, Expr, leaves
from pynlmeode.problem.problem import Problem


class Peripheral(NamedTuple):
    """A state that exchanges with one other, in proportion to its own content, and is neither dosed nor observed."""

    state: int
    k_in: Expr  # as k12, and like it free of the states' units
    k_out: Expr  # as k21


class Compartments(NamedTuple):
    """States are numbered as in the problem's dynamics."""

    rates: list[list[Expr]]  # [i][j]: the derivative of state i's right-hand side in state j
    reaches: NDArray  # [i, j]: whether state j affects state i, by any path; each affects itself
    dosed: list[int]
    drug: list[int]  # the states that start empty, and that a dose reaches
    depots: list[int]  # the dosed states that nothing flows into, and that are observed only through others
    peripherals: list[Peripheral]
    is_linear: bool  # whether no rate depends on a state
    drug_is_linear: bool  # whether no ``drug`` state's rate of loss does


def compartments_of(problem: Problem) -> Compartments:
    dosed = tuple(problem.states.index(state) for state in problem.schedule.dosing)
    return compartments_in(problem.dynamics, dosed)


@lru_cache(maxsize=128)
def compartments_in(dynamics: Dynamics, dosed: tuple[int, ...]) -> Compartments:
    states = dynamics.states
    n = len(states)
    rates = jacobian(dynamics.rhs, states)
    affects = np.array([[rate is not ZERO for rate in row] for row in rates], bool).reshape(n, n)
    np.fill_diagonal(affects, False)
    reaches = affects | np.eye(n, dtype=bool)
    for k in range(n):  # Warshall's algorithm
        reaches |= np.outer(reaches[:, k], reaches[k])

    in_outputs = set(leaves(dynamics.outputs))
    unobserved = [i for i in range(n) if states[i] not in in_outputs]
    peripherals = []
    for i in unobserved:
        sources = np.flatnonzero(affects[i])
        is_linear = states[i] not in leaves([rates[i][i]])
        if i not in dosed and is_linear and len(sources) == 1 and affects[sources[0], i]:
            central = sources[0]
            k_out = -rates[i][i]
            peripherals.append(Peripheral(i, rates[i][central] * rates[central][i] / k_out, k_out))
    drug = [i for i in range(n) if dynamics.initial[i] is ZERO and reaches[i, list(dosed)].any()]
    # A response that starts at zero may follow the drug in any way. What counts is how each state loses its own.
    drug_losses = [rates[i][i] for i in drug]
    return Compartments(
        rates=rates,
        reaches=reaches,
        dosed=list(dosed),
        drug=drug,
        drug_is_linear=set(states).isdisjoint(leaves(drug_losses)),
        depots=[i for i in dosed if i in unobserved and not affects[i].any() and affects[:, i].any()],
        peripherals=peripherals,
        is_linear=set(states).isdisjoint(leaves([rate for row in rates for rate in row])),
    )


def usual_dose(problem: Problem) -> float:
    """The median amount, or 1 if there is none."""
    schedule = problem.schedule
    amounts = problem.observations.events.amt[schedule.event[schedule.dose]]
    if not len(amounts):
        return 1.0
    amounts.sort()  # which is several times quicker than np.median
    return float(amounts[len(amounts) // 2] + amounts[(len(amounts) - 1) // 2]) / 2 or 1.0


class LinearKinetics:
    """dx/dt = A x for the ``drug`` states. A nonlinear system is linearised where each holds a usual dose."""

    def __init__(self, subject: TypicalSubject, compartments: Compartments) -> None:
        self.subject = subject
        self.compartments = compartments
        self._dynamics = subject.problem.dynamics
        drug = compartments.drug
        self._entries = [compartments.rates[i][j] for i in drug for j in drug]

    @cached_property
    def dose(self) -> float:
        return usual_dose(self.subject.problem)

    def states(self, directions: NDArray, amounts: NDArray | None = None) -> dict[Expr, NDArray | float]:
        """The ``drug`` states with these ``amounts`` along the first axis, and the others as they are at first."""
        dynamics = self._dynamics
        values = dict(zip(dynamics.states, self.subject.values(dynamics.initial, directions, {}), strict=True))
        for k, i in enumerate(self.compartments.drug):
            values[dynamics.states[i]] = self.dose if amounts is None else amounts[k]
        return values

    def linearised_at(self, directions: NDArray) -> dict[Expr, NDArray | float]:
        """The states at which the rates are taken; none, if they do not matter."""
        return {} if self.compartments.is_linear else self.states(directions)

    def table(self, roots: list[Expr], directions: NDArray) -> NDArray:
        """(points, expressions), where the system is linearised."""
        return self.subject.table(roots, directions, self.linearised_at(directions))

    def matrix(self, directions: NDArray) -> NDArray:
        """A, as (points, drug states, drug states)."""
        n = len(self.compartments.drug)
        return self.table(self._entries, directions).reshape(-1, n, n)

    def exchange_rates(self, directions: NDArray) -> NDArray:
        """(points, peripherals, 2): k_in and k_out."""
        roots = [rate for one in self.compartments.peripherals for rate in (one.k_in, one.k_out)]
        return self.table(roots, directions).reshape(len(directions), -1, 2)

    def with_value(self, beta: NDArray, expr: Expr, wanted: float, free: NDArray) -> NDArray:
        """Fixed effects that give a positive expression the ``wanted`` value, by moving the directions ``free``."""
        return self.subject.solve(lambda directions, _: np.log(self.table([expr], directions) / wanted), beta, free)

    def with_exchange_rates(self, beta: NDArray, wanted: NDArray, free: NDArray) -> NDArray:
        """Fixed effects that give the ``wanted`` exchange rates by moving the directions ``free``.

        The other rates of loss are kept, as far as they can be.
        """
        compartments = self.compartments
        peripheral_states = {one.state for one in compartments.peripherals}
        losses = [-compartments.rates[i][i] for i in compartments.drug if i not in peripheral_states]
        for one in compartments.peripherals:
            for k, i in enumerate(i for i in compartments.drug if i not in peripheral_states):
                if compartments.rates[one.state][i] is not ZERO:
                    losses[k] = losses[k] - one.k_in
        kept = self.table(losses, self.subject.directions(beta))

        def residuals(directions: NDArray, _: NDArray) -> NDArray:
            of_exchange = (self.exchange_rates(directions) / wanted).reshape(len(directions), -1)
            return np.log(np.hstack([of_exchange, self.table(losses, directions) / kept]))

        return self.subject.solve(residuals, beta, free)


def phase_rates(matrices: NDArray) -> NDArray:
    """The rates of a linear system's exponential phases, slowest first. They are NaN where A is not finite."""
    if matrices.shape[-1] == 1:
        return -matrices[..., 0]
    if not np.isfinite(matrices).all():
        return np.full(matrices.shape[:-1], np.nan)
    return np.sort(-np.linalg.eigvals(matrices).real, axis=-1)
