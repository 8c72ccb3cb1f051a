"""Twins: other fixed effects that give the same typical curve, with two rates in each other's places.

The oral one-compartment curve is proportional to ka (exp(-ke t) - exp(-ka t)) / (V (ka - ke)), which stays the same
if ka and ke are swapped and V is multiplied by ke / ka. This is *flip-flop*. In general, a linear system's curve is a
sum of exponentials, and does not show which compartment each rate belongs to. So a state that passes drug on and gets
none back can trade its rate with any phase of the states before or after it, provided that no dose or observation
tells them apart. The parameters of such a twin are solved for, so it does not matter how the model is written.

The random effects act differently on a twin, so its likelihood is not the same.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import cached_property, lru_cache
from itertools import combinations
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dynamics
from pynlmeode.backend.jets import jacobian
from pynlmeode.estimators.compartments import LinearKinetics, compartments_in, compartments_of, phase_rates
from pynlmeode.estimators.typical import TypicalSubject, outputs_by_endpoint
from pynlmeode.model.language.expression import ZERO, Expr, evaluate, leaves, substitute, walk
from pynlmeode.model.language.functions import exp
from pynlmeode.problem.problem import Problem

# Errors in the logarithms of the rates and of the curve
EXACT = 1e-3
NEARLY = 0.15  # as for a nonlinear model, whose near twin is still worth a try
CURVE_WEIGHT = 0.01  # the rates are solved for first: the curve's errors mean little until they are right
SAME_RATE = 0.02  # two rates as close as this are their own twin
CURVE_POINTS = 12  # at most, for a curve in closed form
NUDGE = 0.01  # the change in a parameter that shows whether an expression depends on it
ROUNDING = 1e-9  # a smaller relative change in the expression is none


class Twin(NamedTuple):
    beta: NDArray
    exact: bool  # whether its typical curve is the same
    phases: int  # how many its curve has


class Trade(NamedTuple):
    """One rate, and the phases that it can change places with."""

    rates: slice  # in the array that ``Phases.rates`` gives: the single rate, and then those phases, slowest first
    is_dosed: bool  # whether that rate is a depot's


class Phases:
    """A model's exponential phases. This base class serves a model in which none can change places."""

    trades: tuple[Trade, ...] = ()
    is_linear = True  # otherwise these are the phases of its linearisation, and no twin is exact
    names_absorption = True  # false if the equations do not say which rate is absorption

    def __init__(self, subject: TypicalSubject) -> None:
        self.subject = subject
        self._branches: dict[bytes, tuple[int, bool]] = {}

    @cached_property
    def kinetics(self) -> LinearKinetics:
        return LinearKinetics(self.subject, compartments_of(self.subject.problem))

    def rates(self, directions: NDArray) -> NDArray:
        """(points, rates): those of each of the ``trades`` in turn."""
        return np.zeros((len(directions), 0))

    def rates_and_curve(self, directions: NDArray, rates: NDArray) -> tuple[NDArray, NDArray]:
        """``rates``, and logarithms that fix the curve of a model that has about these rates: (points, any number)."""
        raise NotImplementedError

    def twins(self, beta: NDArray) -> Iterator[Twin]:
        """The twins, and near twins, of these fixed effects."""
        (rates,) = self.rates(self.subject.directions(beta))
        for trade in self.trades:
            yield from self._twins_of(trade, beta, rates)

    def _twins_of(self, trade: Trade, beta: NDArray, rates: NDArray) -> Iterator[Twin]:
        own = rates[trade.rates]
        if not (np.isfinite(own).all() and own.min() > 0):
            return
        k_out = self._emptying_rates(trade)
        values = self.kinetics.table(k_out, self.subject.directions(beta))[0] if k_out else np.zeros(0)
        held = dict(zip(k_out, values, strict=True))
        for k in range(1, len(own)):
            if abs(math.log(own[k] / own[0])) < SAME_RATE:
                continue
            wanted = own.copy()
            wanted[[0, k]] = own[[k, 0]]
            wanted[1:].sort()
            if _interlace(wanted[1:], values) and (twin := self._solved(trade, beta, own, wanted, held)):
                yield twin

    def _emptying_rates(self, trade: Trade) -> list[Expr]:
        """The rates at which the trade's peripheral compartments empty, if the curve fixes them; otherwise none."""
        return []

    def _solved(
        self, trade: Trade, beta: NDArray, own: NDArray, wanted: NDArray, held: dict[Expr, float]
    ) -> Twin | None:
        """The twin with the ``wanted`` rates. Keeping the emptying rates at their ``held`` values guides the steps."""
        subject = self.subject
        k_out = list(held)
        all_wanted = np.array([*wanted, *held.values()])
        curves = []  # at each point that is tried. The first is the one to be matched
        errors = []

        def residuals(directions: NDArray, _: NDArray) -> NDArray:
            rates, curve = self.rates_and_curve(directions, own)
            curves.append(curve[0])
            rates = rates[:, trade.rates]
            if k_out:
                rates = np.concatenate([rates, self.kinetics.table(k_out, directions)], axis=1)
            in_curve = (curve - curves[0])[:, np.isfinite(curves[0])]
            table = np.concatenate([np.log(rates / all_wanted), in_curve], axis=1)
            errors.append(np.abs(table[0]).max())
            table[:, len(all_wanted) :] *= CURVE_WEIGHT
            return table

        solved = subject.solve(residuals, beta, subject.movable)
        if not errors[-1] < (EXACT if self.is_linear else NEARLY) or subject.is_at_bound(solved):
            residuals(subject.directions(solved), solved)
        return Twin(solved, self.is_linear and bool(errors[-1] < EXACT), len(own)) if errors[-1] < NEARLY else None

    def branch(self, beta: NDArray) -> tuple[int, bool]:
        """How many other phases are faster than absorption, which differs between twins; and whether all are."""
        key = beta.tobytes()
        if key not in self._branches:
            own = self._absorption_and_phases(beta)
            faster = int(np.count_nonzero(own[1:] > own[:1]))
            self._branches[key] = (faster, faster == len(own) - 1) if faster and self._absorbs else (0, False)
        return self._branches[key]

    @cached_property
    def _absorbs(self) -> bool:
        """Whether the dosed state's rate is one of absorption."""
        return True

    def count(self, beta: NDArray) -> int:
        """How many phases absorption can change places with."""
        return len(self._absorption_and_phases(beta)[1:])

    def is_flipped(self, beta: NDArray) -> bool:
        """Whether absorption is the slowest phase."""
        return self.branch(beta)[1]

    def _absorption_and_phases(self, beta: NDArray) -> NDArray:
        for trade in self.trades:
            if trade.is_dosed:
                return self.rates(self.subject.directions(beta))[0, trade.rates]
        return np.zeros(0)

    def flip_flop(self, beta: NDArray) -> list[str]:
        """A message, if absorption is the slowest phase, and there is a twin in which it is not."""
        if not self.is_flipped(beta):
            return []
        if not any(twin.exact and not self.is_flipped(twin.beta) for twin in self.twins(beta)):
            return []
        absorption, elimination, *_ = self._absorption_and_phases(beta)
        fault = f"absorption ({absorption:.3g}) is slower than elimination ({elimination:.3g})"
        if not self.names_absorption:
            fault = f"the rate that started as the faster is now {absorption:.3g}, and the other is {elimination:.3g}"
        return [
            f"Flip-flop: {fault}. The twin solution, with these rates swapped and the volume rescaled, has the same "
            "typical curve; start with faster absorption, and multistart=0, to reach it."
        ]


def _interlace(phases: NDArray, k_out: NDArray) -> bool:
    """Whether one of these emptying rates lies between each two phases, as in any twin; true if there are none."""
    between = np.sort(k_out)
    return not len(between) or bool(np.all(phases[:-1] < between) and np.all(between < phases[1:]))


def phases_of(problem: Problem, beta: NDArray) -> Phases:
    """The phases of a model that starts from these fixed effects."""
    subject = TypicalSubject(problem)
    if problem.noise or not len(subject.movable):
        return Phases(subject)
    if problem.states:
        return _SystemPhases(subject, beta)
    return _CurvePhases(subject, beta)


class _SystemPhases(Phases):
    """The phases of differential equations: the eigenvalues of each set of states that exchange with one another."""

    def __init__(self, subject: TypicalSubject, beta: NDArray) -> None:
        super().__init__(subject)
        problem = subject.problem
        compartments = self.kinetics.compartments
        self.is_linear = compartments.drug_is_linear
        drug = compartments.drug
        self._outputs = [output for outputs in outputs_by_endpoint(problem) for output in outputs]
        self._dosed = [k for k, state in enumerate(drug) if state in compartments.dosed]
        self._fractions = [problem.dynamics.dosing[drug[k]].fraction for k in self._dosed]
        self._blocks: list[NDArray] = []  # places among the drug states, two for each trade
        trades = []
        first = 0
        self._beta = beta
        dosed = tuple(compartments.dosed)
        for single, block in _trading_pairs(problem.dynamics, dosed, tuple(self._outputs)):
            self._blocks += [np.array([single]), block]
            trades.append(Trade(slice(first, first + 1 + len(block)), drug[single] in compartments.depots))
            first += 1 + len(block)
        self.trades = tuple(trades)

    @cached_property
    def _absorbs(self) -> bool:
        """Whether the next state gains what this one loses, as after absorption.

        An effect compartment or a response is driven by the dosed state but takes nothing from it, so its gain follows
        its own rate (ke0 / V) and not the other's. A depot's follows ka: it is a multiple, such as ka F / V, or a term.
        """
        compartments = self.kinetics.compartments
        rates = compartments.rates
        first_dosed = next(k for k, trade in enumerate(self.trades) if trade.is_dosed)
        depot = compartments.drug[self._blocks[2 * first_dosed][0]]
        following = next(i for i, row in enumerate(rates) if i != depot and row[depot] is not ZERO)
        directions = self.subject.directions(self._beta)
        n = directions.shape[1]
        nudged = directions + NUDGE * np.eye(n + 1, n, -1) * np.where(directions, directions, 1)
        roots = [rates[depot][depot], rates[following][following], rates[following][depot]]
        minus_ka, minus_ke, gain = self.kinetics.table(roots, nudged).T

        def parameters_of(values: NDArray) -> set[int]:
            return set(np.flatnonzero(np.abs(values[1:] - values[0]) > ROUNDING * abs(values[0])))

        of_ka = parameters_of(minus_ka)
        of_ke = parameters_of(minus_ke)
        of_multiple = parameters_of(gain / minus_ka)
        is_multiple = of_multiple.isdisjoint(of_ka - of_ke) and bool(of_ke - of_multiple)
        of_gain = parameters_of(gain)
        is_term = bool(of_gain) and of_gain.isdisjoint(parameters_of(minus_ka + gain))
        return is_multiple or is_term

    def _emptying_rates(self, trade: Trade) -> list[Expr]:
        compartments = self.kinetics.compartments
        block = [compartments.drug[k] for k in self._blocks[2 * self.trades.index(trade) + 1]]
        k_out = [one.k_out for one in compartments.peripherals if one.state in block]
        return k_out if compartments.is_linear and len(k_out) == len(block) - 1 else []

    def rates(self, directions: NDArray) -> NDArray:
        return self._rates_of(self.kinetics.matrix(directions)) if self.trades else super().rates(directions)

    def _rates_of(self, matrix: NDArray) -> NDArray:
        return np.concatenate([phase_rates(matrix[:, block[:, None], block]) for block in self._blocks], axis=1)

    def rates_and_curve(self, directions: NDArray, rates: NDArray) -> tuple[NDArray, NDArray]:
        """The curve is fixed by its Laplace transform: the outputs of the states s inv(s I - A) F dose, at several s.

        What an output has without drug, such as a baseline, is kept too.
        """
        kinetics = self.kinetics
        subject = self.subject
        matrix = kinetics.matrix(directions)
        points, n, _ = matrix.shape
        in_order = sorted(rates.tolist())
        s = np.array([0.3 * in_order[0], *in_order, 3 * in_order[-1]])[:, None, None, None]
        doses = np.zeros((1, points, n, len(self._dosed)))
        for k, fraction in enumerate(subject.values(self._fractions, directions, kinetics.linearised_at(directions))):
            doses[0, :, self._dosed[k], k] = kinetics.dose * fraction
        amounts = np.zeros((n, 1 + len(s) * len(self._dosed), points))  # with no drug first
        try:
            transformed = s * np.linalg.solve(s * np.eye(n) - matrix, doses)  # (s, points, states, doses)
            amounts[:, 1:] = transformed.transpose(2, 0, 3, 1).reshape(n, -1, points)
        except np.linalg.LinAlgError:
            amounts[:, 1:] = np.nan

        curve = np.empty((len(self._outputs), *amounts.shape[1:]))
        outputs = subject.values(self._outputs, directions, kinetics.states(directions, amounts))
        for values, output in zip(curve, outputs, strict=True):
            values[:] = output
            if np.isfinite(values[0]).all():  # or else the output is a logarithm already
                values[1:] -= values[0]
                np.log(np.abs(values), out=values)
        return self._rates_of(matrix), curve.reshape(-1, points).T


@lru_cache(maxsize=128)
def _trading_pairs(dynamics: Dynamics, dosed: tuple[int, ...], outputs: tuple[Expr, ...]) -> list[tuple[int, NDArray]]:
    """Each single state and each block in series with it, if the same doses reach both and the same outputs show both.

    A block is a set of states that exchange with one another. Both are given as places among the drug states.
    """
    compartments = compartments_in(dynamics, dosed)
    drug = compartments.drug
    reaches = compartments.reaches[np.ix_(drug, drug)]
    dosed_by = compartments.reaches[np.ix_(drug, dosed)]  # (drug states, dosed states)
    in_outputs = [set(leaves([output])) for output in outputs]
    reads = np.array([[state in read for state in dynamics.states] for read in in_outputs], bool)
    shows_in = (reads @ compartments.reaches)[:, drug]  # (outputs, drug states)

    blocks = [np.flatnonzero(row) for row in reaches & reaches.T]  # the one that each state is in
    # A chain of transit compartments has one rate, which no other can replace in one of them alone.
    losses = _at_arbitrary_point([compartments.rates[state][state] for state in drug])
    in_chain = [losses.count(loss) > 1 for loss in losses]
    is_single = [len(block) == 1 and not in_chain[k] for k, block in enumerate(blocks)]
    leaders = [k for k, block in enumerate(blocks) if block[0] == k == losses.index(losses[k]) and shows_in[:, k].any()]
    pairs = []
    for a, b in combinations(sorted(leaders, key=lambda k: reaches[k].sum()), 2):  # a is the further upstream
        same_doses = np.array_equal(dosed_by[a], dosed_by[b])
        if not (reaches[b, a] and same_doses and np.array_equal(shows_in[:, a], shows_in[:, b])):
            continue
        if is_single[a] and not in_chain[b]:
            pairs.append((a, blocks[b]))
        elif is_single[b] and (not in_chain[a] or len(leaders) > 2):  # as ka is, between transits and disposition
            pairs.append((b, blocks[a]))
    return pairs


def _at_arbitrary_point(rates: list[Expr]) -> list[tuple[set[Expr], str]]:
    """What each rate depends on, and its rounded value. Equal rates agree in both, however each is written."""
    point = {leaf: math.sqrt(k + math.pi) for k, leaf in enumerate(leaves(rates))}
    return [(set(leaves([rate])), f"{evaluate(rate, point.__getitem__):.12g}") for rate in rates]


class _CurvePhases(Phases):
    """The phases of an oral curve in closed form: SSfol, or a sum of exponentials that is zero at first.

    A written sum does not say which rate is absorption. It is taken to be the one that is fastest at the start.
    """

    def __init__(self, subject: TypicalSubject, beta: NDArray) -> None:
        super().__init__(subject)
        problem = subject.problem
        dynamics = problem.dynamics
        self._mean = dynamics.outputs[0]
        self._rates = self._of_self_starting_curve(problem)
        if not self._rates:
            time, self._rates = _exponentials(self._mean, dynamics.covariates)
            if time is None:
                return
            directions = subject.directions(beta)
            at_first, *rates = subject.table([self._mean, *self._rates], directions, {time: 0.0})[0]
            if at_first not in (0, -np.inf):
                return
            self._rates = [self._rates[k] for k in np.argsort(rates)[::-1]]
            self.names_absorption = False
        self.trades = (Trade(slice(0, len(self._rates)), is_dosed=True),)
        records = np.flatnonzero(problem.schedule.output)[problem.run == problem.run[0]][:CURVE_POINTS]
        self._covariates = {leaf: problem.schedule.leaf(leaf)[records, None] for leaf in dynamics.covariates}

    @staticmethod
    def _of_self_starting_curve(problem: Problem) -> list[Expr]:
        for call in problem.model.curves:
            if call.name == "SSfol":
                arguments = [problem.model.system.resolve(argument) for argument in call.args[2:4]]
                log_ke, log_ka = substitute(arguments, problem.layout.meanings)
                return [exp(log_ka), exp(log_ke)]
        return []

    def rates(self, directions: NDArray) -> NDArray:
        rates = self.subject.table(self._rates, directions, {})
        rates[:, 1:].sort(axis=1)
        return rates

    def rates_and_curve(self, directions: NDArray, rates: NDArray) -> tuple[NDArray, NDArray]:
        """The curve is the first subject's predictions."""
        (predictions,) = self.subject.values([self._mean], directions, self._covariates)
        curve = predictions if self._mean.op == "log" else np.log(np.abs(predictions))
        return self.rates(directions), np.atleast_2d(curve).T


@lru_cache(maxsize=128)
def _exponentials(mean: Expr, covariates: tuple[Expr, ...]) -> tuple[Expr | None, list[Expr]]:
    """A covariate t, and each rate k of a term exp(-k t); or None, if there are not two such terms for any t."""
    arguments = [node.args[0] for node in walk([mean]) if node.op == "exp"]
    for time in covariates:
        own = [argument for argument in arguments if time in leaves([argument])]
        if len(own) < 2 or time.op != "symbol":
            continue
        rates = list(dict.fromkeys(-slope for (slope,) in jacobian(own, [time])))
        if len(rates) > 1 and time not in leaves(rates):
            return time, rates
    return None, []
