"""What one observation adds to its subject's deviance, to that deviance's derivatives, and to the information.

The deviance D is -2 log-likelihood. It is a function of a few *inputs* v: predictions and residual parameters. The
solver gives each input's derivatives along the directions, so the chain rule needs only D's partial derivatives in the
inputs. The code generator takes those from the distribution's log density.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from enum import Enum
from functools import cached_property, lru_cache

from pynlmeode.backend.jets import Basis, Jet, Key, jacobian, propagate
from pynlmeode.likelihood.censoring import SIDE
from pynlmeode.likelihood.observation_loop import Program, Result, Source
from pynlmeode.likelihood.observation_model import ENDPOINT, Component, Prediction, Y, with_log_factorial
from pynlmeode.likelihood.secant import secant_curvature
from pynlmeode.model.distributions import Normal
from pynlmeode.model.distributions.base import Information
from pynlmeode.model.language.expression import ONE, ZERO, Expr, apply, leaves
from pynlmeode.model.language.functions import ifelse, less

Matrix = list[list[Expr]]

CERTAIN = -1e-12  # a censored observation whose log probability is above this carries no information


class Expansion(Enum):
    """What is taken at eta = 0 instead of at the subject's own eta."""

    NOTHING = "nothing"  # FOCEI, Laplace, quadrature and the samplers
    VARIANCE = "the residual variance"  # FOCE
    EVERYTHING = "the residual variance, and the prediction's slopes in eta"  # FO


def _total(terms: Iterable[Expr]) -> Expr:
    return sum(terms, ZERO)


@dataclass(frozen=True)
class Terms:
    """The formulas for one structure of likelihood. Equal structures share their compiled programs.

    Under an expansion, a change in eta no longer acts as the same change in a coefficient does. Each random direction
    is then there twice: first for eta, and again among the directions of theta. With r random directions, direction
    d < r is then eta's, and direction r + d is theta's; both stand for the solver's direction d. The jets are:

        method   mean                                variance follows
        FOCEI    f at eta                            the same f
        FOCE     f at eta                            f at 0, which has derivatives in theta only
        FO       f(0) + f'(0) eta, so linear in eta  f at 0, likewise
    """

    components: tuple[Component, ...]
    n_endpoints: int
    solver_basis: Basis  # of the solver's jets
    directions: tuple[Expr, ...]  # the symbols for the solver's directions
    inert: frozenset[int]  # the directions on which no prediction depends
    expansion: Expansion = Expansion.NOTHING
    variance_informs: bool = True  # whether the information on eta counts the variance's derivatives
    gauss_newton: bool = False  # whether the Hessian is made from first derivatives alone, in all the directions

    @property
    def _n_doubled(self) -> int:
        return 0 if self.expansion is Expansion.NOTHING else self.solver_basis.random

    @cached_property
    def basis(self) -> Basis:
        """The derivatives that the deviance has."""
        directions = self.solver_basis.directions
        return Basis(directions + self._n_doubled, directions if self.gauss_newton else self.solver_basis.random)

    # The inputs, and their derivatives along the directions

    @cached_property
    def _inputs(self) -> dict[Expr, Jet]:
        """Each input's jet, as columns of the loop's arrays. Those that depend on eta come first."""
        found: dict[Expr, Jet] = {}
        for leaf in leaves(argument for component in self.components for argument in component.arguments):
            if leaf in self.directions:
                direction = self._n_doubled + self.directions.index(leaf)
                found[leaf] = self.basis.seed(Source.DIRECTIONS.column(direction), direction)
            elif isinstance(leaf.value, Prediction):
                found[leaf] = self._prediction_jet(*leaf.value)
        return dict(sorted(found.items(), key=lambda item: not self._depends_on_eta(item[1])))

    def _depends_on_eta(self, jet: Jet) -> bool:
        return any((a,) in jet for a in range(self.basis.random))

    def _prediction_jet(self, source: Source, output: int, moves: bool) -> Jet:
        """The jet of one of the solver's outputs, as in the table above; just its value if no parameter moves it."""
        doubled = self._n_doubled
        solver_basis = self.solver_basis
        if source is Source.POPULATION_JETS and self.expansion is Expansion.VARIANCE:
            solver_basis = Basis(solver_basis.directions)  # only first derivatives are solved at eta = 0

        def solved(key: Key) -> Expr:
            """The column that has this derivative. Both copies of a random direction are one to the solver."""
            solver_key = tuple(sorted(d - doubled if d >= doubled else d for d in key))
            if not self.inert.isdisjoint(solver_key) or (self.gauss_newton and len(key) == 2):
                return ZERO
            return source.column(output * len(solver_basis.keys) + solver_basis.index[solver_key])

        jet: Jet = {}
        for key in self.basis.keys if moves else [()]:
            order_in_eta = sum(d < doubled for d in key)
            if source is Source.POPULATION_JETS:
                jet[key] = solved(key) if order_in_eta == 0 else ZERO
            elif self.expansion is not Expansion.EVERYTHING or order_in_eta == 1:
                jet[key] = solved(key)
            elif order_in_eta == 0:  # f(eta) = f(0) + f'(0) eta
                linear_part = _total(solved((a, *key)) * Source.DIRECTIONS.column(a) for a in range(doubled))
                jet[key] = solved(key) + linear_part
        return {key: expr for key, expr in jet.items() if expr is not ZERO}

    def _along(self, coefficients: Sequence[Expr], key: Key) -> Expr:
        """The sum over the first inputs v of coefficients[v] times component ``key`` of v's jet."""
        jets = self._inputs.values()
        return _total(c * jet[key] for c, jet in zip(coefficients, jets, strict=False) if key in jet)

    @cached_property
    def n_random_inputs(self) -> int:
        """How many inputs depend on eta."""
        return sum(map(self._depends_on_eta, self._inputs.values()))

    def _in_inputs(self, exprs: Sequence[Expr], order: int) -> list[Jet]:
        """The expressions with their partial derivatives in the inputs, numbered as the inputs are."""
        basis = Basis(len(self._inputs) if order else 0, self.n_random_inputs if order == 2 else 0)
        seeds = {}
        for v, (leaf, jet) in enumerate(self._inputs.items()):
            seeds[leaf] = basis.seed(jet[()], v) if len(jet) > 1 else jet
        return propagate(exprs, seeds, basis)

    # The deviance

    @cached_property
    def _deviance(self) -> Jet:
        log_likelihood = ZERO
        for applies, distribution, arguments, censoring in self.components:
            own = with_log_factorial(censoring.log_likelihood(distribution, Y, *arguments))
            for requirement in distribution.requirements(*arguments):
                own += ifelse(requirement.holds, ZERO, math.nan)
            log_likelihood = ifelse(applies, own, log_likelihood)
        order = 2 if self.basis.random else min(self.basis.directions, 1)
        return self._in_inputs([-2 * log_likelihood], order)[0]

    def deviance(self) -> Result:
        """D."""
        return Result((), {0: self._deviance[()]})

    def deviance_by_endpoint(self) -> Result:
        """D, in the place of the observation's endpoint."""
        deviance = self._deviance[()]
        n_endpoints = self.n_endpoints
        if n_endpoints == 1:
            return Result((1,), {0: deviance})
        return Result((n_endpoints,), {k: ifelse(apply("eq", ENDPOINT, k), deviance, ZERO) for k in range(n_endpoints)})

    def _first_partials(self) -> list[Expr]:
        return [self._deviance.get((v,), ZERO) for v in range(len(self._inputs))]

    def _second_partials(self) -> Matrix:
        matrix = [
            [self._deviance.get((min(v, w), max(v, w)), ZERO) for w in range(len(self._inputs))]
            for v in range(self.n_random_inputs)
        ]
        if self.gauss_newton:
            for v, leaf in enumerate(list(self._inputs)[: self.n_random_inputs]):
                matrix[v][v] = self._with_secant(leaf, matrix[v][v])
        return matrix

    def _with_secant(self, leaf: Expr, exact: Expr) -> Expr:
        """D_vv for this input; but a secant's slope where it is a normal measurement's mean, and the SD follows it."""
        curvature = exact
        for applies, distribution, arguments, censoring in self.components:
            own = exact
            if type(distribution) is Normal and arguments[0] is leaf and leaf in leaves(arguments[1:]):
                ((own,),) = self._values([[secant_curvature(Y, leaf, distribution.variance(*arguments))]])
                if censoring.one_sided:
                    own = ifelse(SIDE, exact, own)
            curvature = ifelse(applies, own, curvature)
        return curvature

    def gradient(self) -> Result:
        """D_d = sum_v D_v v_d, for each direction d."""
        first = self._first_partials()
        n = self.basis.directions
        return Result((n,), {d: self._along(first, (d,)) for d in range(n)})

    def hessian(self) -> Result:
        """D_ad = sum_v D_v v_ad + sum_vw D_vw v_a w_d, for each random direction a and each direction d."""
        n_random, n = self.basis.random, self.basis.directions
        first = self._first_partials()
        second = self._second_partials()
        entries = {}
        for d in range(n):
            change_of_partials = [self._along(row, (d,)) for row in second]
            for a in range(min(d + 1, n_random)):
                entries[a * n + d] = self._along(first, (a, d)) + self._along(change_of_partials, (a,))
                if d < n_random:
                    entries[d * n + a] = entries[a * n + d]
        return Result((n_random, n), entries)

    # The information

    def _information_in_inputs(self, n_inputs: int, variance_informs: bool = True) -> Matrix:
        """J: the distribution's information on the first so many inputs."""
        inputs = list(self._inputs)[:n_inputs]
        matrix = [[ZERO] * n_inputs for _ in inputs]
        for applies, distribution, arguments, censoring in self.components:
            squares = distribution.information(*arguments) or [(ONE, distribution.log_density(Y, *arguments))]
            own = _sum_of_squares(squares if variance_informs else squares[:1], inputs)
            if censoring.one_sided:
                censored = _censored_information(distribution.log_tail_anywhere(Y, SIDE, *arguments))
                own = _choose(SIDE, _sum_of_squares(censored, inputs), own)
            matrix = _choose(applies, own, matrix)
        return matrix

    def _values(self, matrix: Matrix) -> Matrix:
        """The matrix in terms of the loop's columns."""
        return [[jet[()] for jet in self._in_inputs(row, order=0)] for row in matrix]

    def _information_along(self, in_inputs: Matrix, n: int) -> Result:
        """M_de = sum_vw J_vw v_d w_e, for the first n directions."""
        values = self._values(in_inputs)
        entries = {}
        for e in range(n):
            weighted = [self._along(row, (e,)) for row in values]
            for d in range(e + 1):
                entries[d * n + e] = entries[e * n + d] = self._along(weighted, (d,))
        return Result((n, n), entries)

    @cached_property
    def _eta_information_in_inputs(self) -> Matrix:
        return self._information_in_inputs(self.n_random_inputs, self.variance_informs)

    def eta_information(self) -> Result:
        """M for the random directions: half the expectation of the deviance's Hessian."""
        return self._information_along(self._eta_information_in_inputs, self.basis.random)

    def information(self) -> Result:
        """M for all the directions."""
        return self._information_along(self._information_in_inputs(len(self._inputs)), self.basis.directions)

    def trace_gradient(self) -> Result:
        """The derivative of tr(W M) along each direction d, for a fixed symmetric W that the run's inputs give.

        It is sum_vw [(J_vw)_d (v' W w) + 2 J_vw sum_a (W w)_a v_ad], where v and w stand for gradients in the random
        directions. With W = L inv(H) L', it is the derivative of FOCE's log|H|.
        """
        n_random, n = self.basis.random, self.basis.directions
        random_inputs = list(self._inputs.values())[: self.n_random_inputs]
        slopes = [[jet.get((a,), ZERO) for a in range(n_random)] for jet in random_inputs]

        def weight(a: int, b: int) -> Expr:
            return Source.RUN_INPUTS.column(min(a, b) * n_random + max(a, b))

        weighted = [[_total(weight(a, b) * w[b] for b in range(n_random)) for a in range(n_random)] for w in slopes]
        information = [self._in_inputs(row, order=1) for row in self._eta_information_in_inputs]

        through_information = [ZERO] * len(self._inputs)  # the derivative in each input, with the slopes held
        through_slopes = [[ZERO] * len(slopes) for _ in range(n_random)]  # the derivative in each v_a
        for v, row in enumerate(information):
            for w, entry in enumerate(row):
                quadratic_form = _total(slopes[v][a] * weighted[w][a] for a in range(n_random))
                for other in range(len(self._inputs)):
                    through_information[other] += entry.get((other,), ZERO) * quadratic_form
                for a in range(n_random):
                    through_slopes[a][v] += 2 * entry[()] * weighted[w][a]

        entries = {}
        for d in range(n):
            entries[d] = self._along(through_information, (d,))
            for a in range(n_random):
                entries[d] += self._along(through_slopes[a], (min(a, d), max(a, d)))
        return Result((n,), entries)

    # The partial derivatives in the inputs, from which ``wide_loop`` takes the same sums

    def input_places(self) -> list[tuple[Source, int]]:
        """The array and the column of each input's value. One that nothing moves counts as no direction, -1."""
        return [jet[()].value if len(jet) > 1 else (Source.DIRECTIONS, -1) for jet in self._inputs.values()]

    def first_partials(self) -> Result:
        """D_v."""
        return Result((len(self._inputs),), dict(enumerate(self._first_partials())))

    def second_partials(self) -> Result:
        """D_vw, for the v that depend on eta."""
        return _as_result(self._second_partials(), len(self._inputs))

    def information_in_inputs(self) -> Result:
        """J_vw."""
        return _as_result(self._values(self._information_in_inputs(len(self._inputs))), len(self._inputs))

    def eta_information_in_inputs(self) -> Result:
        """J_vw, for the inputs that depend on eta."""
        return _as_result(self._values(self._eta_information_in_inputs), self.n_random_inputs)

    def eta_information_partials(self) -> Result:
        """The derivative of each entry of that matrix in each input."""
        entries = [jet for row in self._eta_information_in_inputs for jet in self._in_inputs(row, order=1)]
        n_inputs = len(self._inputs)
        return _as_result([[jet.get((v,), ZERO) for v in range(n_inputs)] for jet in entries], n_inputs)


def _as_result(matrix: Matrix, columns: int) -> Result:
    return Result((len(matrix), columns), dict(enumerate(entry for row in matrix for entry in row)))


Quantity = Callable[[Terms], Result]  # a method of Terms


def _sum_of_squares(squares: Information, inputs: Sequence[Expr]) -> Matrix:
    """The sum of w (grad e) (grad e)' over the pairs (w, e). A w of 0 gives 0, whatever the gradient."""
    matrix = [[ZERO] * len(inputs) for _ in inputs]
    for weight, function in squares:
        factors, functions = zip(*(function if isinstance(function, list) else [(ONE, function)]), strict=True)
        by_input = zip(*jacobian(functions, inputs), strict=True)
        gradient = [_total(c * slope for c, slope in zip(factors, slopes, strict=True)) for slopes in by_input]
        for v in range(len(inputs)):
            for w in range(v + 1):
                matrix[v][w] = matrix[w][v] = matrix[v][w] + ifelse(weight, weight * gradient[v] * gradient[w], ZERO)
    return matrix


def _choose(test: Expr, chosen: Matrix, otherwise: Matrix) -> Matrix:
    return [[ifelse(test, a, b) for a, b in zip(*rows, strict=True)] for rows in zip(chosen, otherwise, strict=True)]


def _censored_information(log_probability: Expr) -> Information:
    """Gauss-Newton's matrix (grad r) (grad r)' for the deviance residual r = sqrt(-2 log P).

    It is a measurement's information where the prediction contradicts the censoring, and fades where they agree.
    """
    informative = less(log_probability, CERTAIN)
    return [(ifelse(informative, -0.5 / log_probability, ZERO), log_probability)]


@lru_cache(maxsize=256)
def _shared(terms: Terms) -> Terms:
    """The first of the equal ``Terms``, with whatever it has already worked out."""
    return terms


@lru_cache(maxsize=256)
def program(terms: Terms, quantities: tuple[Quantity, ...], summed: bool = True) -> Program:
    """Code for these quantities, ``summed`` over each run or not. Each result is named as its method of ``Terms``."""
    return Program({quantity.__name__: quantity(_shared(terms)) for quantity in quantities}, summed)
