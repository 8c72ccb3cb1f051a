"""Drawn subjects whose rates or volumes have the wrong sign.

Without a transform a parameter is normal, so some draws are negative. A negative absorption rate or volume then gives
negative amounts, which look like any other numbers. States that are negative for other reasons are left alone.
"""

from __future__ import annotations

from functools import cached_property, lru_cache
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.jets import jacobian
from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import BATCH_NUMBERS, Evaluator, Numerics, copies_at_once
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import (
    PREVIOUS,
    ZERO,
    Expr,
    dependents,
    evaluate,
    leaves,
    names,
    substitute,
    symbol,
    walk,
)
from pynlmeode.model.language.history import CARRIED, DOSE, TAD, calls
from pynlmeode.model.model import Model
from pynlmeode.model.transforms import IDENTITY
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.residual import by_endpoint
from pynlmeode.results.prediction import effect_tables, matched_effects

SOLVER_NOISE = 100  # times rtol times a subject's largest value: how far below zero the solver alone may stray


@lru_cache(maxsize=32)
def _amounts_and_rates(
    model: Model, dosed: tuple[str, ...], states: tuple[str, ...]
) -> tuple[dict[Expr, str], dict[Expr, list[str]]]:
    """The amounts and concentrations, with their names; and the rates and volumes, with the parameters in them.

    The amounts are those of the ``states`` that a dose or an initial value can reach. A concentration is an amount
    divided by a term without states. A rate or volume is such a divisor, or a term without states that sets a state's
    own loss.
    """
    lines = model.system.lines
    reached = {*dosed, *lines["initial"]}
    while more := {state for state in set(states) - reached if not reached.isdisjoint(names([lines["d/dt"][state]]))}:
        reached |= more
    amounts = [state for state in states if state in reached]
    rhs = [lines["d/dt"][state] for state in amounts]
    roots = list(rhs)
    for endpoint in model.endpoints:
        roots += endpoint.right_side
    moving = dependents(roots, [TIME, *map(symbol, model.states), *calls(roots, TAD, DOSE, CARRIED, PREVIOUS)])

    quantities = {symbol(state): state for state in amounts}
    terms = [lines["f"][state] for state in amounts if state in lines["f"]]
    for state, change in zip(amounts, rhs, strict=True):
        in_loss = set(names(jacobian([change], [symbol(state)])[0]))
        operands = [arg for node in walk([change]) if node in moving for arg in node.args if arg not in moving]
        terms += [operand for operand in operands if not in_loss.isdisjoint(names([operand]))]
    defined = {expr: name for name, expr in lines["name"].items()}
    for node in walk(roots):
        if node.op == "div" and node.args[1] not in moving and not set(amounts).isdisjoint(names(node.args[:1])):
            terms.append(node.args[1])
            quantities[node] = defined.get(node, "a concentration")
    return quantities, {term: [name for name in names([term]) if name in model.parameters] for term in terms}


@lru_cache(maxsize=32)
def _closed_form_and_rates(model: Model) -> tuple[dict[Expr, str], dict[Expr, list[str]]]:
    """The same for a model without states, such as ``DV ~ DOSE / V * exp(-k * TIME)``. Its prediction is the amount.

    A volume is a parameter that divides a whole prediction. A rate multiplies one and is also in an exponent, as the
    absorption rate is. Any other factor, such as a slope, may well change its sign.
    """
    means = []
    rates: dict[Expr, list[str]] = {}
    for endpoint in model.endpoints:
        mean = endpoint.mean
        multipliers, divisors = _factors(mean)
        in_exponents = leaves([node for node in walk([mean]) if node.op == "exp"])
        own = [leaf for leaf in leaves([mean]) if leaf in divisors or (leaf in multipliers and leaf in in_exponents)]
        own = [leaf for leaf in own if leaf.value in model.parameters and leaf.op == "symbol"]
        is_amount = bool(own) and endpoint.response.op == "symbol"  # unlike its logarithm
        means.append(mean if is_amount else ZERO)
        if is_amount:
            rates |= {leaf: [leaf.value] for leaf in own}
    return {by_endpoint(model, means): "the prediction"}, rates


def _factors(expr: Expr) -> tuple[set[Expr], set[Expr]]:
    """The symbols that multiply the whole expression, and those that divide it."""
    above: dict[Expr, set[Expr]] = {}
    below: dict[Expr, set[Expr]] = {}
    for node in walk([expr]):  # operands come first
        above[node] = {node} if node.op == "symbol" else set()
        below[node] = set()
        if node.op in ("mul", "neg"):
            for operand in node.args:
                above[node] |= above[operand]
                below[node] |= below[operand]
        elif node.op == "div":
            numerator, denominator = node.args
            above[node] = above[numerator] | below[denominator]
            below[node] = below[numerator] | above[denominator]
        elif node.op in ("add", "sub", "select"):  # what the terms, or the two branches, have in common
            terms = [term for term in node.args[-2:] if term is not ZERO] or [ZERO]
            above[node] = set.intersection(*(above[term] for term in terms))
            below[node] = set.intersection(*(below[term] for term in terms))
    return above[expr], below[expr]


class SignCheck:
    """Checks draws of theta and eta for a problem's subjects."""

    def __init__(self, problem: Problem, numerics: Numerics) -> None:
        self._problem = problem
        self._numerics = numerics
        self._rates: dict[Expr, list[str]] = {}  # as expressions in the directions, with their untransformed parameters
        self._evaluators: dict[int, Evaluator] = {}  # by the number of replicates that they solve at once
        self._reference: NDArray | None = None
        self._signs: dict[Expr, NDArray] = {}  # of each rate, at that reference
        model = problem.model
        untransformed = {name for name in problem.used if model.parameters[name].transform is IDENTITY}
        if not untransformed:
            return
        if problem.states:
            dosed = tuple(problem.schedule.dosing)
            self._quantities, rates = _amounts_and_rates(model, dosed, tuple(problem.states))
        else:
            self._quantities, rates = _closed_form_and_rates(model)
        for rate, in_directions in zip(rates, substitute(list(rates), problem.layout.meanings), strict=True):
            involved = [name for name in rates[rate] if name in untransformed]
            if involved and problem.used.issuperset(rates[rate]):
                self._rates[in_directions] = involved

    @property
    def applies(self) -> bool:
        """Whether any rate or volume could change its sign."""
        return bool(self._rates)

    def refuse(self, theta: NDArray, eta: NDArray, reference: NDArray) -> None:
        """Raise an error if a rate or volume has changed its sign, and so made an amount or concentration negative.

        Signs are compared with the typical subject's at the ``reference`` theta. eta is (subjects, effects), or
        (replicates, subjects, effects); theta is one vector, or has a row for each replicate.
        """
        if not self.applies:
            return
        etas = eta if eta.ndim == 3 else eta[None]
        thetas = np.broadcast_to(theta, (len(etas), theta.shape[-1]))
        size = max(BATCH_NUMBERS // len(self._problem.layout.subject), 1)
        for first in range(0, len(etas), size):
            batch = slice(first, first + size)
            changed = self._changed_signs(thetas[batch], etas[batch], reference)
            if changed:
                self._refuse_negative_amounts(thetas[batch], etas[batch], reference, changed)

    def _changed_signs(self, thetas: NDArray, etas: NDArray, reference: NDArray) -> dict[str, NDArray]:
        """By parameter, the subjects in whom it is part of a change of sign, marked in (replicates, subjects)."""
        layout = self._problem.layout
        drawn = self._directions(thetas, etas)
        typical = self._typical_signs(reference)
        changed: dict[str, NDArray] = {}
        for rate, involved in self._rates.items():
            is_opposite = self._rate_values(rate, drawn) * typical[rate] < 0
            if not is_opposite.any():
                continue
            records, _ = self._places[rate]
            replicate, place = np.nonzero(is_opposite)
            for name in involved:
                marks = changed.setdefault(name, np.zeros(etas.shape[:2], bool))
                marks[replicate, layout.subject[records[place]]] = True
        return changed

    def _directions(self, thetas: NDArray, etas: NDArray) -> NDArray:
        """The parameters on their transformed scale, as (directions, replicates, runs)."""
        design = self._problem.design
        subject = self._problem.layout.subject[self._problem.layout.first_record[:-1]]
        directions = np.repeat(design.offset.T[:, None], len(etas), axis=1)
        for k, direction in enumerate(design.theta_direction):
            directions[direction] += design.x[:, k] * thetas[:, k, None]
        for k, direction in enumerate(design.eta_direction):
            directions[direction] += design.z[:, k] * etas[:, subject, k]
        return directions

    def _typical_signs(self, reference: NDArray) -> dict[Expr, NDArray]:
        """The sign of each rate without random effects. It is kept for as long as the reference stays the same."""
        if self._reference is None or not np.array_equal(reference, self._reference):
            problem = self._problem
            typical = self._directions(reference[None], np.zeros((1, problem.n_subjects, problem.n_effects)))
            self._signs = {rate: np.sign(self._rate_values(rate, typical)) for rate in self._rates}
            self._reference = reference.copy()
        return self._signs

    @cached_property
    def _places(self) -> dict[Expr, tuple[NDArray, NDArray | slice]]:
        """For each rate, the records at which to look at it, and their runs. Without covariates, one a run."""
        layout = self._problem.layout
        places: dict[Expr, tuple[NDArray, NDArray | slice]] = {}
        for rate in self._rates:
            if set(leaves([rate])) <= set(layout.directions):
                places[rate] = layout.first_record[:-1], slice(None)
            else:
                lengths = np.diff(layout.first_record)
                places[rate] = np.arange(len(layout.subject)), np.repeat(np.arange(len(lengths)), lengths)
        return places

    def _rate_values(self, rate: Expr, directions: NDArray) -> NDArray:
        """(replicates, the rate's places)."""
        known = dict(zip(self._problem.layout.directions, directions, strict=True))
        _, runs = self._places[rate]
        return evaluate(rate, lambda leaf: known[leaf][:, runs] if leaf in known else self._problem.schedule.leaf(leaf))

    def _refuse_negative_amounts(
        self, thetas: NDArray, etas: NDArray, reference: NDArray, changed: dict[str, NDArray]
    ) -> None:
        """Solve the replicates in which a sign has ``changed``, and see whether that made a quantity negative."""
        problem = self._problem
        suspects = np.any(list(changed.values()), axis=0)
        restored = etas.copy()  # with the parameters that are involved made typical again
        for block in problem.parameters.blocks:
            for effect, places in zip(block.effects, problem.layout.places(block).T, strict=True):
                if effect.parameter in changed:
                    restored[:, :, places] *= ~changed[effect.parameter][:, :, None]

        subject = self._solved.subject
        replicates = np.flatnonzero(suspects.any(axis=1))
        caused = self._negative(thetas[replicates], etas[replicates]) & suspects[replicates][:, subject, None]
        for k in np.flatnonzero(caused.any(axis=(1, 2))):
            replicate = replicates[k, None]
            # A quantity that is negative at some time even so is no amount.
            is_signed = np.zeros((problem.n_subjects, len(self._quantities)), bool)
            np.logical_or.at(is_signed, subject, self._negative(reference[None], restored[replicate])[0])
            caused[k] &= ~is_signed[subject]
            if caused[k].any():
                own = {name: np.flatnonzero(marks[replicate]) for name, marks in changed.items()}
                self._refuse(caused[k], own, self._directions(thetas[replicate], etas[replicate])[:, 0].T)

    @cached_property
    def _solved(self) -> Problem:
        """The problem whose outputs are the amounts and concentrations."""
        own = self._problem
        return Problem(own.model, own.data, fitting=False, parameters=own.parameters, outputs=[*self._quantities])

    def _negative(self, thetas: NDArray, etas: NDArray) -> NDArray:
        """Whether each quantity is clearly below zero, as (replicates, outputs, quantities)."""
        problem = self._solved
        copies = copies_at_once(problem, 0, len(etas))
        if copies not in self._evaluators:
            self._evaluators[copies] = Evaluator(problem, 0, self._numerics, variance=False, copies=copies)
        evaluator = self._evaluators[copies]
        etas = np.array([self._in_own_layout(eta) for eta in etas])
        values = np.empty((len(etas), len(problem.rows), len(self._quantities)))
        for start in range(0, len(etas), copies):
            first = min(start, len(etas) - copies)  # the last batch overlaps the one before
            batch = slice(first, first + copies)
            jets = evaluator.evaluate(thetas[batch], etas[batch].reshape(evaluator.eta.shape))
            values[batch] = jets.reshape(values[batch].shape)
        if not (values < 0).any():
            return np.zeros(values.shape, bool)
        largest = np.zeros((len(etas), problem.n_subjects, len(self._quantities)))
        sizes = np.where(np.isfinite(values), np.abs(values), 0)
        np.fmax.at(largest.swapaxes(0, 1), problem.subject, sizes.swapaxes(0, 1))
        return values < -SOLVER_NOISE * self._numerics.rtol * largest[:, problem.subject]

    def _in_own_layout(self, eta: NDArray) -> NDArray:
        """eta for the evaluator, whose rows may reach occasions that had no measurement."""
        own = self._solved
        if own.n_effects == eta.shape[1]:
            return eta
        return matched_effects(own, effect_tables(self._problem, eta), len(own.layout.levels))[0]

    def _refuse(self, caused: NDArray, changed: dict[str, NDArray], drawn: NDArray) -> NoReturn:
        solved = self._solved
        output, quantity = np.argwhere(caused)[0]
        subject = solved.subject[output]
        involved = [name for name, subjects in changed.items() if subject in subjects]
        run = self._problem.design.first_run[subject]
        raise ModelError(
            f"A simulated rate or volume ({', '.join(involved)}) changes sign, which makes "
            f"{list(self._quantities.values())[quantity]} negative at "
            f"{solved.observations.columns.place(solved.rows[caused.any(axis=1)])}. The first of these has "
            f"{self._problem.describe(drawn[run], run)}. Without a transform a parameter is normally distributed: give "
            'the model transform="log", which keeps it positive, and fit again.'
        )
