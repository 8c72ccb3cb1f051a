"""From coefficients and random effects to the directions along which the backend differentiates.

On its transformed scale, each parameter of the model is a sum of *terms*: a coefficient or a random effect, times its
covariate. For ``CL ~ log(WT / 70)`` with a random intercept,

    log CL = theta_1 + theta_2 log(WT / 70) + eta_1.

**Directions.** The solver needs only the sum. So it takes log CL as one input, a *direction*, and differentiates once
for all three terms; the chain rule does the rest, through the matrices of ``Design``.

**Runs.** A *run* is a stretch of one subject's records that is solved with constant directions. A new run may begin
only where the system forgets its past: at a new subject, at a reset, or at any record of a model without states.
A cumulative hazard forgets nothing, so with one it is only at a new subject.
A covariate that changes anywhere else cannot be part of the sum. Its term gets a direction of its own, which is the
bare coefficient or effect, and the covariate goes into the equations:

    log CL = direction_1 + direction_2 log(WT / 70).

A random effect that the equations also take by itself, as ``eta(CL)``, gets a direction of its own in the same way.

**Places in eta.** A subject is a group of the outermost level. Its eta lists the random effects level by level, and
within a level group by group. With CL and V by subject, and CL on up to three occasions:

    eta = (CL, V, CL on occasion 1, CL on occasion 2, CL on occasion 3).

Every subject has room for as many inner groups as the subject with the most. The covariate of an inner group's effect
is zero outside that group.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.design import Design
from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import ONE, ZERO, Expr, symbol
from pynlmeode.model.language.history import eta_of
from pynlmeode.problem.blocks import Block
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.residual import scalar_symbol
from pynlmeode.problem.schedule import Schedule, starts_of

MAX_EFFECTS = 2000  # in one subject's eta, whose covariance is a dense matrix


class Level(NamedTuple):
    """Where the random effects of one level of grouping sit in a subject's eta."""

    first: int  # the place of the level's first effect
    size: int  # the number of effects of one group
    groups: int  # the most groups that any subject has; 1 at the outermost level
    group: NDArray  # (records): each record's group, counted within its subject


class CovariateSizes(NamedTuple):
    """The covariate of each term in each run. Where it changes within runs, this is its largest absolute value."""

    random: NDArray  # (runs, places in eta)
    fixed: NDArray  # (runs, free coefficients)


class _Term(NamedTuple):
    """A coefficient or a random effect, times its covariate."""

    owner: str  # the parameter in whose sum it is
    covariate: Expr
    values: NDArray | None  # (records): the covariate; None if it is 1, or its owner is not needed
    varies: bool  # whether the covariate changes within a run
    in_eta: bool = False  # whether it is part of an eta() that is used, and so is summed by itself


class Layout:
    """How theta and eta give the model's parameters on each record. The module's docstring explains the words.

    subject: (records), each record's subject.
    levels: a ``Level`` for each level of grouping, outermost first.
    first_record: (runs + 1), where each run begins, and one past the last record.
    directions: a symbol for each direction. Those that random effects move come first, then those that only free
        coefficients move, and last those that are held.
    meanings: each eta() and each parameter on its natural scale, by its symbol, in terms of directions and covariates.
    residual_directions: the direction of each residual parameter.
    design: the matrices that give each run's directions from theta and eta.
    sizes: how large the covariates are.
    """

    def __init__(
        self,
        parameters: Parameters,
        schedule: Schedule,
        needed: set[str],
        whole_subjects: bool,
        in_eta: Collection[str] = (),
    ) -> None:
        """Only the ``needed`` parameters' covariates are read. With ``whole_subjects``, each subject is one run.

        ``in_eta`` names the random effects that are wanted by themselves.
        """
        self.parameters = parameters
        self._schedule = schedule
        self._needed = {*needed, *in_eta}
        self._in_eta = {*in_eta, *parameters.model.effects_in_eta}
        self._constant_root_derivatives: NDArray | None = None  # kept by ``root`` if L is linear in theta

        subject_of_event = schedule.observations.groups[0]
        self.subject = subject_of_event[schedule.event]
        self.n_subjects = int(subject_of_event.max()) + 1
        self.levels = list(self._place_levels())

        # The terms: one for each place in eta, then one for each coefficient, whether free or held.
        self._coefficients = [*parameters.fixed, *parameters.residual]
        self._may_begin_run = starts_of(self.subject) if whole_subjects else schedule.fresh
        coefficient_terms = [self._term(c.owner, c.column.expr, c.name) for c in self._coefficients]
        random_terms = list(self._random_terms())
        terms = [*random_terms, *coefficient_terms]
        n_effects = len(random_terms)
        random = list(range(n_effects))  # these two lists index ``terms``
        free = [n_effects + k for k, c in enumerate(self._coefficients) if not c.held]

        self.first_record = self._split_into_runs(terms)
        direction_of_term = _number_directions(terms, first=[*random, *free])
        self.directions = tuple(symbol(("direction", d)) for d in range(len(set(direction_of_term))))
        self.residual_directions = direction_of_term[n_effects + len(parameters.fixed) :]
        self.meanings = self._meanings(terms, direction_of_term)

        multipliers = self._multipliers(terms)
        self.design = self._design(multipliers, np.array(direction_of_term, np.int64), random, free)
        sizes = self._covariate_sizes(terms, multipliers)
        self.sizes = CovariateSizes(random=sizes[:, :n_effects], fixed=sizes[:, free])

    def _place_levels(self) -> Iterator[Level]:
        """Give each level its places in eta."""
        first = 0
        for level in range(len(self.parameters.model.levels)):
            group = self._groups_within_subjects(level)
            n_groups = int(group.max(initial=0)) + 1
            size = len(self.parameters.effects(level))
            end = first + size * n_groups
            if end > MAX_EFFECTS:
                raise ModelError(f"One outermost group has {end} random effects; the limit is {MAX_EFFECTS}.")
            yield Level(first, size, n_groups, group)
            first = end

    def _groups_within_subjects(self, level: int) -> NDArray:
        """Each record's group at this level, counted from 0 within its subject."""
        schedule = self._schedule
        observations = schedule.observations
        if not 0 < level < len(observations.groups):
            return np.zeros(len(self.subject), np.int64)
        codes = schedule.source(observations.groups[level][schedule.event], observations.grouping[level])
        # Number the pairs of subject and group in order, then subtract the number of the subject's first pair.
        subject_key = self.subject * (codes.max(initial=0) + 1)
        pair_keys, pair = np.unique(subject_key + codes, return_inverse=True)
        return pair - np.searchsorted(pair_keys, subject_key)

    def _term(self, owner: str, covariate: Expr, name: str) -> _Term:
        """Read a term's covariate on every record. ``name`` is for messages."""
        if covariate is ONE or owner not in self._needed:
            return _Term(owner, covariate, values=None, varies=False)
        values = self._schedule.values(covariate, name)
        changes_in_mid_run = starts_of(values) & ~self._may_begin_run
        return _Term(owner, covariate, values, varies=bool(changes_in_mid_run.any()))

    def _random_terms(self) -> Iterator[_Term]:
        """A term for each place in eta, in order."""
        for k, level in enumerate(self.levels):
            effects = self.parameters.effects(k)
            for group in range(level.groups):
                in_group = ONE
                if level.groups > 1:
                    in_group = self._schedule.covariate(("group", k, group), level.group == group)
                for effect in effects:
                    term = self._term(effect.parameter, effect.column.expr * in_group, effect.name)
                    yield term._replace(in_eta=effect.parameter in self._in_eta)

    def _split_into_runs(self, terms: list[_Term]) -> NDArray:
        """``first_record``: a run begins with each subject, and wherever a covariate in a direction's sum changes."""
        begins_run = starts_of(self.subject)
        for term in terms:
            if term.values is not None and not term.varies:
                begins_run |= starts_of(term.values)
        return np.append(np.flatnonzero(begins_run), len(self.subject))

    def _meanings(self, terms: list[_Term], direction_of_term: list[int]) -> dict[Expr, Expr]:
        """Each parameter as the inverse transform of: its offset + its shared direction + its varying terms."""
        parameters = self.parameters
        sums = {name: parameter.terms.offset for name, parameter in parameters.model.parameters.items()}
        etas = dict.fromkeys(self._in_eta, ZERO)
        added = set()
        for term, direction in zip(terms, direction_of_term, strict=True):
            if direction not in added:
                added.add(direction)
                covariate = term.covariate if term.varies else ONE
                totals = etas if term.in_eta else sums
                totals[term.owner] = totals.get(term.owner, ZERO) + self.directions[direction] * covariate

        residual_names = {c.owner for c in parameters.residual}
        meanings = {eta_of(name): total for name, total in etas.items()}
        for name, total in sums.items():
            stands_for = scalar_symbol(name) if name in residual_names else symbol(name)
            meanings[stands_for] = parameters.transforms[name].expression(total + etas.get(name, ZERO))
        return meanings

    def _multipliers(self, terms: list[_Term]) -> NDArray:
        """(runs, terms): the derivative of a term's direction in its coefficient or effect.

        This is the covariate; or 1 if that varies, and so is in the equations instead.
        """
        run_starts = self.first_record[:-1]
        multipliers = np.ones((len(run_starts), len(terms)))
        for k, term in enumerate(terms):
            if term.values is not None and not term.varies:
                multipliers[:, k] = term.values[run_starts]
        return multipliers

    def _covariate_sizes(self, terms: list[_Term], multipliers: NDArray) -> NDArray:
        """(runs, terms): the multipliers, but with a varying covariate's largest absolute value in the run."""
        sizes = multipliers.copy()
        for k, term in enumerate(terms):
            if term.values is not None and term.varies:
                sizes[:, k] = np.maximum.reduceat(np.abs(term.values), self.first_record[:-1])
        return sizes

    def _design(self, multipliers: NDArray, direction_of_term: NDArray, random: list[int], free: list[int]) -> Design:
        """Sort the terms into the matrices: ``random`` ones go in z, ``free`` ones in x, held ones in the offset."""
        n_effects = len(random)
        offset = np.zeros((len(multipliers), len(self.directions)))
        for k, coefficient in enumerate(self._coefficients, start=n_effects):
            if coefficient.held:
                offset[:, direction_of_term[k]] += coefficient.value * multipliers[:, k]

        subject_of_run = self.subject[self.first_record[:-1]]
        outputs_before_record = np.append(0, np.cumsum(self._schedule.output))
        eta_direction = direction_of_term[:n_effects]
        theta_direction = direction_of_term[free]
        return Design(
            first_run=np.searchsorted(subject_of_run, np.arange(self.n_subjects + 1)),
            first_output=outputs_before_record[self.first_record],
            offset=offset,
            x=multipliers[:, free],
            theta_direction=theta_direction,
            z=multipliers[:, :n_effects],
            eta_direction=eta_direction,
            n_random=len(set(eta_direction)),
            n_directions=len({*eta_direction, *theta_direction}),
        )

    def places(self, block: Block) -> NDArray:
        """Where a block's effects sit in a subject's eta, as (groups of its level, effects)."""
        level = self.levels[block.level]
        in_first_group = level.first + self.parameters.first_effect(block) + np.arange(block.size)
        return in_first_group + level.size * np.arange(level.groups)[:, None]

    def root(self, theta: NDArray) -> tuple[NDArray, NDArray]:
        """L, with cov(eta) = L L' for a subject's whole eta, and its derivatives.

        L is (q, q) and block diagonal: each block's own root, once for each group of its level. The derivatives are
        (the random effects' parameters, q, q).
        """
        parameters = self.parameters
        q = len(self.design.eta_direction)
        n_free = len(parameters.free)
        derivatives = self._constant_root_derivatives
        if derivatives is not None:
            flat_root = theta[n_free:].dot(derivatives.reshape(len(derivatives), q * q))
            return flat_root.reshape(q, q), derivatives

        root = np.zeros((q, q))
        derivatives = np.zeros((parameters.size - n_free, q, q))
        for block, part in zip(parameters.blocks, parameters.parts, strict=True):
            block_root, block_derivatives = block.root(theta[part])
            own_parameters = slice(part.start - n_free, part.stop - n_free)
            for places in self.places(block):
                span = slice(places[0], places[-1] + 1)
                root[span, span] = block_root
                derivatives[own_parameters, span, span] = block_derivatives
        if all(block.linear for block in parameters.blocks):
            self._constant_root_derivatives = derivatives
        return root, derivatives


def _number_directions(terms: list[_Term], first: list[int]) -> list[int]:
    """Each term's direction. A parameter's terms share one, except that a term that varies has its own.

    Those in an eta() share another.

    The directions of the terms at the indices ``first`` get the lowest numbers, in that order.
    """
    keys: list[Hashable] = [k if term.varies else (term.owner, term.in_eta) for k, term in enumerate(terms)]
    numbers: dict[Hashable, int] = {}
    for k in (*first, *range(len(terms))):
        numbers.setdefault(keys[k], len(numbers))
    return [numbers[key] for key in keys]
