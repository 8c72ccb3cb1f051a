"""A model's parameters on some data: their names, their starts and bounds, and their places in theta.

They are held in two kinds of vector:

- ``theta`` is what an optimiser moves: the free fixed effects, then the free residual parameters, each on its
  transformed scale, then the parameters of each block of random effects, and last those of a mixture's shares.
- ``values`` has an item for each of ``names``, held ones too: the fixed effects on their transformed scale, then the
  SDs and correlations of the random effects, then the residual parameters on their natural scale, and last a
  mixture's shares.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.fitted import Routes
from pynlmeode.model.language.expression import ONE, ZERO
from pynlmeode.model.model import Parameter
from pynlmeode.model.names import coefficient_name
from pynlmeode.model.transforms import ATANH, FOLDED, IDENTITY, LOG, LOGIT, Kind, Scalar, Transform
from pynlmeode.problem.blocks import UNBOUNDED, Block, Effect, Limits
from pynlmeode.problem.classes import MixtureCoding
from pynlmeode.problem.coding import Coding, Column
from pynlmeode.problem.levels import bound_distributions
from pynlmeode.problem.noise import noise_scales
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.residual import Series, residual_variance
from pynlmeode.problem.routes import routes_of
from pynlmeode.problem.shares import Shares
from pynlmeode.problem.values import Spellings, carried_estimates, fit_keys

BOUND_MARGIN = 1e-9  # how far inside its bounds, relatively, a search starts from an earlier estimate
_BOUND_ROUNDING = 1e-12  # how far outside its bounds, relatively, a change of scale may put a held value


@dataclass(frozen=True)
class Coefficient:
    """A fixed effect or a residual parameter. ``value``, its start or held value, is on the estimated scale."""

    name: str
    label: str  # its name on the estimated scale
    owner: str  # the model parameter that it is part of; a residual parameter is its own
    column: Column  # its covariate; an intercept's has no name
    transform: Transform
    value: float = np.nan
    held: bool = False
    limits: Limits = UNBOUNDED  # on the estimated scale
    endpoint: int = -1  # of a variance function's parameter
    kind: Kind = Kind.FIXED
    stem: str = ""  # of a variance function's parameter: its name before the endpoint and the stratum


@dataclass(frozen=True)
class Entry:
    """One row of the parameter table: a parameter as results list it."""

    name: str
    label: str  # a fixed effect's name on its transformed scale; otherwise the name
    kind: Kind
    scale: Transform  # on which the estimate is nearest to normal
    held: bool
    endpoint: int = -1  # of a variance function's parameter
    theta: int = -1  # its place in theta; -1 if it is held, or is an SD or correlation, which a block's root gives
    block: int = -1  # for an SD or correlation, its block of random effects
    effects: tuple[int, ...] = ()  # and the places of its one or two effects among those of the block's level


def _fixed_effect(parameter: Parameter, column: Column) -> Coefficient:
    """The coefficient of one column of a parameter's formula. Only the intercept has the parameter's transform."""
    if not column.name:
        return Coefficient(parameter.name, parameter.label, parameter.name, column, parameter.transform)
    name = coefficient_name(parameter.name, column.name)
    return Coefficient(name, name, parameter.name, column, IDENTITY)


def _residual_parameter(scalar: Scalar, endpoint: int) -> Coefficient:
    """A parameter of the residual model, as the intercept of itself."""
    return Coefficient(
        name=scalar.name,
        label=scalar.name,
        owner=scalar.name,
        column=Column("", "", ONE),
        transform=scalar.transform,
        held=scalar.fixed,
        endpoint=endpoint,
        kind=scalar.kind,
        stem=scalar.stem,
    )


def _estimate(c: Coefficient, estimates: Mapping[str, float]) -> float:
    """A fit's estimate of the coefficient, on the estimated scale; NaN if there is none that its transform allows."""
    if c.label != c.name and c.label in estimates:
        return estimates[c.label]
    if c.name not in estimates:
        return np.nan
    with np.errstate(all="ignore"):
        value = float(c.transform.forward(np.float64(estimates[c.name])))
    return value if np.isfinite(value) else np.nan


def _within(value: float, low: float, high: float, margin: float) -> float:
    """The value, moved if need be to lie inside its bounds by this relative margin."""
    if np.isnan(value):
        return value
    if np.isfinite(low):
        value = max(value, low + margin * abs(low))
    if np.isfinite(high):
        value = min(value, high - margin * abs(high))
    return value


def _natural_to_estimated_limits(c: Coefficient, low: float, high: float) -> Limits:
    """Bounds on the natural scale, taken to the estimated one. A bound outside the transform's range is none."""
    transform = c.transform
    upper = np.inf
    if high < transform.high:
        upper = transform.checked(high, f"The upper bound of {c.name}")
    if low > transform.low:
        return transform.checked(low, f"The lower bound of {c.name}"), upper
    if transform is FOLDED:  # its sign is free
        return -upper, upper
    return -np.inf, upper


@dataclass(frozen=True)
class _Given:
    """What the user, the defaults and an earlier fit say of the parameters, by name or by label."""

    start: dict[str, Any]
    hold: dict[str, Any]
    bounds: dict[str, Any]
    estimates: dict[str, float]  # an earlier fit's, which serve where there is no start

    def move_to_natural_scale(self, c: Coefficient) -> None:
        """Restate a start and bounds such as ``log(s)``'s for ``s`` itself, before its transform is changed."""
        if c.label in self.start:
            self.start[c.name] = c.transform.inverse(self.start.pop(c.label))
        if c.label in self.bounds:
            self.bounds[c.name] = c.transform.inverse(np.array(self.bounds.pop(c.label)))

    def value(self, c: Coefficient, held: bool) -> float:
        """The held value or the start, on the estimated scale; NaN if none is given."""
        source = self.hold if held else self.start
        value = source.get(c.label, np.nan) if c.label != c.name else np.nan
        if np.isnan(value) and c.name in source:
            return c.transform.checked(source[c.name], c.name)
        return value

    def limits(self, c: Coefficient) -> Limits:
        """The bounds on the estimated scale."""
        if c.name in self.bounds:
            return _natural_to_estimated_limits(c, *self.bounds[c.name])
        return self.bounds.get(c.label, UNBOUNDED)


class Parameters:
    """Every parameter of a model on some data, by name. A fit's ``Parameters`` also serve for new data.

    fixed, residual: the fixed effects and the residual parameters, each a ``Coefficient``.
    blocks: the blocks of random effects, level by level.
    free: the coefficients at the start of theta; the first ``n_fixed`` of them are fixed effects.
    parts: each block's slice of theta, whose length is ``size``.
    shares, share_part: a mixture's shares, and their slice of theta. Without a mixture there are none.
    transforms: by name, that of each parameter of the equations and of the residual model.
    variance: the error models' variance, as an expression.
    distributions: each endpoint's.
    coding: the factors' levels and the centres that were learnt from the data.
    dosed: whether that data had doses.
    """

    def __init__(self, observations: Observations, rows: NDArray, outputs: NDArray, searching: bool = False) -> None:
        """Factor levels are learnt from ``rows``, and the residual model from the rows ``outputs``.

        A fit's model keeps that fit's coding and exact estimates, unless it is the start of a new search.
        """
        self.model = model = observations.model.following(())  # new data is bound to it, by today's rules
        self._observations = observations
        self.spellings = Spellings(self)
        self.dosed = bool(observations.events.dose.any()) or bool(model.fitted and model.fitted.routes.taken)
        earlier_coding = model.fitted.coding if model.fitted and not searching else None
        self.coding = Coding(observations.columns, rows, earlier_coding, model.contrasts)
        if model.mixture:
            self.coding = MixtureCoding(observations.columns, rows, earlier_coding, model)
        self.shares = Shares(model.mixture)
        if searching:
            self.coding.refuse_unknown_contrasts(model.factors())

        self.fixed = [
            _fixed_effect(parameter, column)
            for name, parameter in model.parameters.items()
            for column in self.coding.design(parameter.terms, name)
        ]
        self.blocks = list(self._blocks())
        self.distributions = bound_distributions(observations, self.coding)
        self.variance, scalars, endpoints = residual_variance(observations, self.coding, outputs)
        self.residual = list(map(_residual_parameter, scalars, endpoints))
        for scalar in self._correlation_scalars(outputs):
            scalars.append(scalar)
            self.residual.append(_residual_parameter(scalar, endpoint=-1))

        self.transforms = {name: parameter.transform for name, parameter in model.parameters.items()}
        self.transforms |= dict.fromkeys(model.bare_effects, IDENTITY)
        self.transforms |= {c.name: c.transform for c in self.residual}
        default_starts = {scalar.name: scalar.start for scalar in scalars if scalar.start is not None}
        self._settle(default_starts, searching)

        self.free = [c for c in (*self.fixed, *self.residual) if not c.held]
        self.n_fixed = sum(not c.held for c in self.fixed)
        self.size = len(self.free)
        self.parts: list[slice] = []
        for block in self.blocks:
            self.parts.append(slice(self.size, self.size + block.count))
            self.size += block.count
        self.share_part = slice(self.size, self.size + self.shares.count)
        self.size += self.shares.count

    def _blocks(self) -> Iterator[Block]:
        """The blocks of random effects, with each formula's factors written out as effects."""
        for level, level_structure in enumerate(self.model.levels):
            group = self.model.grouping[level] if level else None
            seen: set[str] = set()
            for structure in level_structure.blocks:
                effects = [
                    Effect(coefficient_name(name, column.name), name, column)
                    for name, terms in structure.terms.items()
                    for column in self.coding.design(terms, name)
                ]
                if not effects:
                    raise ModelError("A random formula has no terms.")
                names = {effect.name for effect in effects}
                if names & seen:
                    raise ModelError(f"random lists {min(names & seen)!r} twice.")
                if len(effects) > structure.largest:
                    raise ModelError(
                        f"A {type(structure).__name__} has {len(effects)} random effects; the limit is "
                        f"{structure.largest}. For one effect on each level of a factor, make it a level of grouping."
                    )
                seen |= names
                yield Block(structure, effects, level, group)

    def _correlation_scalars(self, outputs: NDArray) -> Sequence[Scalar]:
        """The parameters of the residual correlation. Their starts and number can depend on the data's positions."""
        correlation = self.model.correlation
        if correlation is None:
            return []
        if self.coding.series is None:
            series = Series(self._observations, outputs, correlation)
            self.coding.series = (series.spacing, int(series.position.max()))
        return correlation.scalars(*self.coding.series)

    @cached_property
    def routes(self) -> Routes:
        """How the doses in the data were given."""
        return routes_of(self._observations)

    def resolve(self, given: Mapping[Any, Any], what: str) -> dict[str, Any]:
        """The same values under the parameters' own names. ``what`` names the argument in messages."""
        return self.spellings.resolve(given, what)

    def _settle(self, defaults: dict[str, float], searching: bool) -> None:
        """Give each parameter its start or held value, and its bounds."""
        given = self._given(defaults, searching)
        self._refuse_held_out_of_bounds(given.hold, given.bounds)
        varying = self._varying()
        folded = noise_scales(self.model) - varying
        margin = BOUND_MARGIN if searching else 0

        def settled(c: Coefficient) -> Coefficient:
            if c.name in given.hold and c.kind is Kind.SIGMA:
                c.transform.checked(given.hold[c.name], c.name)
            # A held constant needs no transform, and so may lie at the edge of its range: Imax may be 1.
            if c.name in given.hold and not c.column.name and c.owner not in varying:
                self.transforms[c.owner] = IDENTITY
                return replace(c, transform=IDENTITY, label=c.name, value=given.hold[c.name], held=True)

            held = c.name in given.hold or c.label in given.hold
            if not held and c.owner in folded:  # the scale of system noise must be able to reach zero
                given.move_to_natural_scale(c)
                self.transforms[c.owner] = FOLDED
                c = replace(c, transform=FOLDED)
            value = given.value(c, held)
            low, high = given.limits(c)
            if not held:
                if np.isnan(value):
                    value = _within(_estimate(c, given.estimates), low, high, margin)
                if value < low or value > high:
                    raise ModelError(f"The start of {c.name} lies outside its bounds.")
            return replace(c, value=value, held=held or c.held, limits=(low, high))

        self.fixed = [settled(c) for c in self.fixed]
        self.residual = [settled(c) for c in self.residual]
        for block in self.blocks:
            block.settle(given.start, given.hold, given.bounds, given.estimates)
        self.shares.settle(given.start, given.hold, given.bounds, given.estimates)

    def _given(self, defaults: dict[str, float], searching: bool) -> _Given:
        """Gather the model's values. The user's start comes before a fit's estimate, and that before a default."""
        model = self.model
        hold = self.resolve(model.hold, "hold")
        bounds = self.resolve(model.bounds, "bounds")
        estimates = carried_estimates(self, searching)
        from_fit = fit_keys(model.start, model.fitted.estimates) if model.fitted else []
        not_from_fit = {key: value for key, value in model.start.items() if key not in from_fit}
        users_start = self.spellings.resolve(not_from_fit, "start", estimates | hold)

        start = {name: value for name, value in defaults.items() if name not in estimates}
        start |= {name: value for name, value in users_start.items() if value is not None}
        start |= {c.name: defaults[c.name] for c in self.residual if c.held}  # fixed by their own structure
        return _Given(start, hold, bounds, estimates)

    def _varying(self) -> set[str]:
        """The model's parameters that are more than one constant: they have random effects, covariates or an offset."""
        varying = {effect.parameter for block in self.blocks for effect in block.effects}
        varying |= {c.owner for c in self.fixed if c.column.name}
        varying |= {name for name, parameter in self.model.parameters.items() if parameter.terms.offset is not ZERO}
        return varying

    def _refuse_held_out_of_bounds(self, hold: Mapping[str, float], bounds: Mapping[str, Any]) -> None:
        """Compare them on the natural scale, whichever scale each was given on."""
        transformed = {c.label: c for c in self.fixed if c.label != c.name}

        def on_natural_scale(given: Mapping[str, Any]) -> Iterator[tuple[str, NDArray]]:
            for key, value in given.items():
                if key in transformed:
                    yield transformed[key].name, transformed[key].transform.inverse(np.array(value))
                else:
                    yield key, np.array(value)

        limits = dict(on_natural_scale(bounds))
        for name, value in on_natural_scale(hold):
            if name in limits and abs(value - np.clip(value, *limits[name])) > _BOUND_ROUNDING * abs(value):
                raise ModelError(f"{name} is held at {value:g}, outside its bounds. Change the value or the bounds.")

    def refuse_aliased(self, informed: Collection[str] = ()) -> None:
        """Raise an error if the covariates of one parameter's free fixed effects are linearly dependent.

        Those that are ``informed`` by a prior need nothing of the data.
        """
        from_data = [c for c in self.fixed if not c.held and c.name not in informed]
        for name in self.model.parameters:
            self.coding.refuse_aliased([c.column for c in from_data if c.owner == name], name)

    def starts(self) -> dict[str, float]:
        """By name, each start or held value on the natural scale; NaN where the model gives none."""
        found = {c.name: float(c.transform.inverse(c.value)) for c in (*self.fixed, *self.residual)}
        for block in self.blocks:
            found |= dict(zip(block.names, block.given.tolist(), strict=True))
        return found | dict(zip(self.shares.names, self.shares.given.tolist(), strict=True))

    @cached_property
    def names(self) -> list[str]:
        """Every parameter, held ones too, in the order in which results list them."""
        random = [name for block in self.blocks for name in block.names]
        return [*(c.name for c in self.fixed), *random, *(c.name for c in self.residual), *self.shares.names]

    @cached_property
    def table(self) -> list[Entry]:
        """A row for each of ``names``. Code asks this table what a parameter is, and never reads that from its name."""
        place = {c.name: k for k, c in enumerate(self.free)}

        def coefficient(c: Coefficient) -> Entry:
            scale = LOG if c.transform is FOLDED else c.transform
            return Entry(c.name, c.label, c.kind, scale, c.held, c.endpoint, place.get(c.name, -1))

        random = []
        for number, block in enumerate(self.blocks):
            first = self.first_effect(block)
            singles = [(k,) for k in range(block.size)]
            for name, held, in_block in zip(block.names, block.held, [*singles, *block.pairs], strict=True):
                is_sd = len(in_block) == 1
                kind = Kind.SD if is_sd else Kind.CORRELATION
                scale = LOG if is_sd else ATANH
                effects = tuple(first + k for k in in_block)
                random.append(Entry(name, name, kind, scale, bool(held), block=number, effects=effects))
        shares = [
            Entry(name, name, Kind.SHARE, LOGIT, bool(held))
            for name, held in zip(self.shares.names, self.shares.held, strict=True)
        ]
        return [*map(coefficient, self.fixed), *random, *map(coefficient, self.residual), *shares]

    def is_covariate_effect(self, c: Coefficient) -> bool:
        """Whether a coefficient is added to an intercept, so that at zero the model is the one without it."""
        return bool(c.column.name) and () in self.model.parameters[c.owner].terms.terms

    def first_effect(self, block: Block) -> int:
        """Where a block begins among the random effects of its level."""
        earlier = self.blocks[: self.blocks.index(block)]
        return sum(other.size for other in earlier if other.level == block.level)

    @property
    def labels(self) -> list[str]:
        """``names``, with the fixed effects named on their transformed scale."""
        return [entry.label for entry in self.table]

    @property
    def scales(self) -> list[Transform]:
        """For each of ``names``, the scale on which its estimate is nearest to normal."""
        return [entry.scale for entry in self.table]

    @property
    def held(self) -> NDArray:
        """Whether each of ``names`` is held."""
        return np.array([entry.held for entry in self.table], bool)

    def limits(self) -> NDArray:
        """(2, size): the lower and upper bounds of theta."""
        limits = [c.limits for c in self.free]
        for block in self.blocks:
            limits += block.limits()
        limits += [(0.0, 1.0)] * self.shares.count
        return np.reshape(limits, (-1, 2)).T

    def values(self, theta: NDArray) -> tuple[NDArray, NDArray]:
        """``values`` (see the module's docstring) at theta, and their Jacobian, as (names, size)."""
        n_names = len(self.names)
        values = np.zeros(n_names)
        jacobian = np.zeros((n_names, self.size))

        first_residual = self.share_rows.start - len(self.residual)
        place = 0  # in theta, of the next free coefficient
        for row, c in (*enumerate(self.fixed), *enumerate(self.residual, first_residual)):
            # A fixed effect stays on its transformed scale, except that a folded one loses its sign.
            transform = c.transform if row >= first_residual or c.transform is FOLDED else IDENTITY
            if c.held:
                values[row] = transform.inverse(c.value)
            else:
                values[row] = transform.inverse(theta[place])
                jacobian[row, place] = transform.slope(theta[place])
                place += 1

        first = len(self.fixed)
        for block, part in zip(self.blocks, self.parts, strict=True):
            rows = slice(first, first + len(block.names))
            values[rows], jacobian[rows, part] = block.values(theta[part])
            first = rows.stop
        if self.shares.names:
            values[self.share_rows], jacobian[self.share_rows] = self.class_shares(theta)
        return values, jacobian

    @cached_property
    def share_rows(self) -> slice:
        """Where a mixture's shares are among ``names``."""
        return slice(len(self.names) - len(self.shares.names), len(self.names))

    def class_shares(self, theta: NDArray) -> tuple[NDArray, NDArray]:
        """A mixture's shares at theta, and their Jacobian, as (classes, size)."""
        if self.model.modelled_shares:
            raise ModelError("This call cannot take a mixture whose shares the equations give.")
        jacobian = np.zeros((len(self.shares.names), self.size))
        shares, jacobian[:, self.share_part] = self.shares.values(theta[self.share_part])
        return shares, jacobian

    def natural(self, values: NDArray) -> NDArray:
        """``values`` with the fixed effects on their natural scale too."""
        fixed = [c.transform.inverse(value) for c, value in zip(self.fixed, values, strict=False)]
        return np.array([*fixed, *values[len(self.fixed) :]])

    def correlation(self, theta: NDArray) -> NDArray:
        """The natural values of the residual correlation's parameters."""
        free_values = iter(theta[self.n_fixed :])
        found = []
        for c in self.residual:
            value = c.value if c.held else next(free_values)
            if c.kind is Kind.RESIDUAL_CORRELATION:
                found.append(c.transform.inverse(value))
        return np.array(found)

    def vector(self, values: NDArray) -> NDArray:
        """theta, from ``values``."""
        by_name = dict(zip(self.names, values, strict=True))
        fixed = [by_name[c.name] for c in self.free[: self.n_fixed]]
        residual = [c.transform.forward(by_name[c.name]) for c in self.free[self.n_fixed :]]
        random = []
        for block in self.blocks:
            coordinates, _ = block.coordinates(np.array([by_name[name] for name in block.names]))
            random.append(coordinates)
        shares = self.shares.coordinates(np.asarray(values)[self.share_rows])
        return np.concatenate([fixed, residual, *random, shares])

    def covariances(self, theta: NDArray) -> list[NDArray]:
        """For each level, the covariance of one group's random effects."""
        sizes = [len(self.effects(level)) for level in range(len(self.model.levels))]
        roots = [np.zeros((size, size)) for size in sizes]
        for block, part in zip(self.blocks, self.parts, strict=True):
            first = self.first_effect(block)
            span = slice(first, first + block.size)
            roots[block.level][span, span], _ = block.root(theta[part])
        return [root @ root.T for root in roots]

    def effects(self, level: int) -> list[Effect]:
        """The random effects of one group of a level, in their order in eta."""
        return [effect for block in self.blocks if block.level == level for effect in block.effects]
