"""From the names and numbers in ``start``, ``hold`` and ``bounds`` to values under the parameters' own names."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any

from pynlmeode.errors import ModelError
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.names import covers, squeezed

if TYPE_CHECKING:
    from pynlmeode.problem.blocks import Block
    from pynlmeode.problem.parameters import Parameters

_ARGUMENTS_OF_A_MODEL = ("start", "hold", "bounds")  # these take variances and covariances too
_LEVEL_BRACKETS = re.compile(r"\[([THS]\.)?|\]")  # R writes CL.Sex[T.F] as CL.SexF, and CL.Arm[H.1] as CL.Arm1


class Spellings:
    """Each way of naming a model's parameters. What a user names is looked up here, and nowhere else."""

    def __init__(self, parameters: Parameters) -> None:
        self._parameters = parameters

    @cached_property
    def _known(self) -> dict[Any, str]:
        """By squeezed spelling or position in R's start vector: the name, or a fixed effect's label."""
        known: dict[Any, str] = {}
        for position, c in enumerate(self._parameters.fixed):
            in_r = _LEVEL_BRACKETS.sub("", c.name) if c.column.name else f"{c.name}.(Intercept)"
            known |= {position: c.name, squeezed(in_r): c.name, squeezed(c.label): c.label}
        for block in self._parameters.blocks:
            known |= {squeezed(alias): block.names[k] for alias, k in block.aliases.items()}
        return known | {squeezed(name): name for name in self._parameters.names}

    @cached_property
    def _variances(self) -> dict[str, tuple[Block, int]]:
        """By squeezed spelling, the SD or correlation for which a variance or covariance stands."""
        blocks = self._parameters.blocks
        return {squeezed(name): (block, k) for block in blocks for name, k in block.variance_names().items()}

    def named(self, key: Any) -> list[str]:
        """The parameters that a key names: one, none, or several as ``sigma`` does for several endpoints."""
        key = squeezed(key)
        if key in self._known:
            return [self._known[key]]
        return [c.name for c in self._parameters.residual if covers(key, squeezed(c.name))]

    def knows(self, key: Any) -> bool:
        """Whether ``resolve`` would take this key in a start."""
        return bool(self.named(key)) or squeezed(key) in self._variances

    def resolve(self, given: Mapping[Any, Any], what: str, sds: Mapping[str, float] | None = None) -> dict[str, Any]:
        """The same values under the parameters' own names. A narrower name overrides a wider one, such as ``sigma``.

        In ``start``, ``hold`` and ``bounds``, variances become SDs and covariances become correlations. ``sds`` has
        the SDs for that purpose that ``given`` does not.
        """
        if not given:
            return {}
        self._check_vector(given)
        named = {key: self.named(key) for key in given}
        variances = {key: value for key, value in given.items() if not named[key]}
        for key in variances:
            if what not in _ARGUMENTS_OF_A_MODEL or squeezed(key) not in self._variances:
                self._refuse_unknown(key, what)

        # Later keys override earlier ones: positions in a vector go first, then names from the widest down.
        positions = [key for key in given if isinstance(key, int)]
        by_name = [key for key in given if not isinstance(key, int)]
        by_name.sort(key=lambda key: len(named[key]), reverse=True)
        found: dict[str, Any] = {}
        for key in (*positions, *by_name):
            found |= dict.fromkeys(named[key], given[key])

        stated = {name for key in by_name if given[key] is not None for name in named[key]}
        for c in self._parameters.fixed:
            if c.name != c.label and {c.name, c.label} <= stated:
                raise ModelError(f"{what} gives both {c.name} and {c.label}, which are one parameter. Keep one.")
        self._add_variances(found, variances, what, sds or {})
        return found

    def _check_vector(self, given: Mapping[Any, Any]) -> None:
        """A start given as a vector, as in R, must have a value for each fixed effect."""
        positions = [key for key in given if isinstance(key, int)]
        fixed = [c.name for c in self._parameters.fixed]
        if positions and max(positions) + 1 != len(fixed):
            raise ModelError(f"start has {len(positions)} values, but needs {len(fixed)}: {fixed}.")

    def _refuse_unknown(self, key: Any, what: str) -> None:
        names = self._parameters.names
        message = f"{what} names {key!r}, which is not a parameter.{suggest(str(key), names)} They are {names}."
        if what in _ARGUMENTS_OF_A_MODEL:
            message += f" In update and refit, {what}={{{key!r}: None}} removes it."
        raise ModelError(message)

    def _add_variances(self, found: dict[str, Any], given: dict[str, Any], what: str, sds: Mapping[str, float]) -> None:
        """Add to ``found`` the SDs and correlations for the variances and covariances in ``given``."""
        places = {key: self._variances[squeezed(key)] for key, value in given.items() if value is not None}
        for key in sorted(places, key=lambda key: places[key][1]):  # in each block, the SDs come first
            block, k = places[key]
            name = block.names[k]
            if found.get(name) is not None:
                raise ModelError(f"{what} gives both {name} and {key}, which are one parameter. Keep one.")
            if k < block.size:
                found[name] = _sd(key, given[key], what)
                continue
            sd_names = [block.names[effect] for effect in block.pairs[k - block.size]]
            first_sd, second_sd = (found.get(sd_name) or sds.get(sd_name) for sd_name in sd_names)
            if what != "bounds" and given[key] == 0:
                found[name] = 0.0
            elif what == "bounds" and all(limit == 0 or math.isinf(limit) for limit in given[key]):
                found[name] = given[key]  # a covariance has the sign of its correlation
            elif what != "bounds" and first_sd and second_sd:
                found[name] = given[key] / (first_sd * second_sd)
            else:
                raise ModelError(
                    f"{what} gives {key}, but random effects are estimated as SDs and correlations. Give {name} "
                    "instead; start and hold also take a covariance beside both of its variances, and bounds takes one "
                    "whose only limit is 0."
                )


def _sd(key: str, variance: Any, what: str) -> Any:
    """The square root of a variance, or of its (low, high) bounds."""
    low, high = variance if what == "bounds" else (None, variance)
    if high < 0:
        raise ModelError(f"{what} gives {key} = {high:g}, but a variance cannot be negative.")
    if low is None:
        return math.sqrt(high)
    return math.sqrt(low) if low > 0 else low, math.sqrt(high)


def carried_estimates(parameters: Parameters, searching: bool) -> dict[str, float]:
    """The entries of the model's ``start`` that come from a fit and still mean what they meant there.

    A ``searching`` fit does without those that would trap it on a boundary, and without some of a block's correlations
    alone: with the rest from elsewhere, they need not make a correlation matrix.
    """
    model = parameters.model
    if model.fitted is None:
        return {}
    found: dict[str, float] = {}
    for key in fit_keys(model.start, model.fitted.estimates):
        if not (searching and key in model.fitted.boundary):
            found |= dict.fromkeys(parameters.spellings.named(key), model.start[key])
    # Under another transform, only a typical value means the same, and only if it is in that transform's range.
    rescaled = {
        name
        for name, parameter in model.parameters.items()
        if model.fitted.transforms.get(name, parameter.transform.name) != parameter.transform.name
    }
    lapsed = []
    for c in parameters.fixed:
        if c.owner in rescaled:
            in_range = c.transform.low < found.get(c.name, 0) < c.transform.high
            if c.column.name or not in_range:
                lapsed.append(c.name)
    held = parameters.spellings.resolve(model.hold, "hold")
    for block in parameters.blocks:
        all_carried = all(name in found and name not in held for name in block.names)
        if any(effect.parameter in rescaled for effect in block.effects):
            lapsed += block.names
        elif searching and not all_carried:
            lapsed += block.names[block.size :]
    return {name: value for name, value in found.items() if name not in lapsed}


def fit_keys(start: Mapping[Any, Any], estimates: Mapping[str, float]) -> list[str]:
    """The keys of ``start`` that still have a fit's estimate as their value."""
    return [key for key, value in estimates.items() if start.get(key) == value]
