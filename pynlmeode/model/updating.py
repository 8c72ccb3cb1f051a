"""``Model.update``: the arguments of a changed model, with ``start``, ``hold``, ``bounds`` and ``fixed`` merged."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from pynlmeode.errors import ModelError
from pynlmeode.model import arguments as reading
from pynlmeode.model.labels import LABELLING
from pynlmeode.model.language.expression import names
from pynlmeode.model.language.formula import Terms
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.mixture import checked_mixture, share_name
from pynlmeode.model.names import coefficient_name, covers, spread_spellings, squeezed, typical_spellings

if TYPE_CHECKING:
    from pynlmeode.model.model import Model

BY_NAME = ("start", "hold", "bounds")
_CONCERN_PARAMETERS = {*BY_NAME, "fixed", "random", "formula", "equations"}
_LEVEL = re.compile(r"\[[^\]]*\]")  # in a coefficient's name, a factor's level or a polynomial's degree


def updated_arguments(model: Model, changes: Mapping[str, Any]) -> dict[str, Any]:
    """All the arguments of the model that ``model.update(**changes)`` gives."""
    known = model.argument_names()
    for name in changes:
        if name not in known:
            raise ModelError(f"Model has no argument {name!r}.{suggest(name, known)}")
    if "mixture" in changes and model.mixture:
        return _with_other_mixture(model, changes)
    arguments = model.arguments() | dict(changes)
    for name in LABELLING:
        if isinstance(changes.get(name), Mapping):
            arguments[name] = {**getattr(model, name), **changes[name]}
    if _CONCERN_PARAMETERS.isdisjoint(changes):
        return arguments
    return _Update(model, changes, arguments).merged()


def _with_other_mixture(model: Model, changes: Mapping[str, Any]) -> dict[str, Any]:
    """A new mixture brings its own starting shares. Held and bounded ones lapse too, if the classes are others."""
    old_shares = {squeezed(share_name(name)) for name in model.mixture}
    has_same_classes = set(checked_mixture(changes["mixture"]) or ()) == set(model.mixture)
    kept = {}
    for what in ("start",) if has_same_classes else BY_NAME:
        kept[what] = {key: value for key, value in getattr(model, what).items() if squeezed(key) not in old_shares}
    return updated_arguments(model.replace(mixture=None, **kept), changes)


class _Update:
    """One update. ``arguments`` begin as the old ones with the ``changes`` simply put in their place.

    There is no data yet, and so no table of parameters: the keys of ``start``, ``hold`` and ``bounds`` are compared by
    their spelling.

    inputs: the names that the new model uses and does not define: its parameters and covariates.
    gone: the old parameters that are not among those.
    typical: each parameter, by the spellings of its typical value.
    spellings: those, and each SD and correlation by its spellings.
    lost_spreads: the SDs and correlations that only the old model has.
    random, fixed: the parameters that have random effects in the new model, and each one's fixed terms.
    """

    def __init__(self, old: Model, changes: Mapping[str, Any], arguments: dict[str, Any]) -> None:
        self.old = old
        self.changes = changes
        self.arguments = arguments
        self.inputs, self.declared_in_equations = self._read_equations()
        self.gone = old.parameters.keys() - self.inputs
        grouping = old.grouping
        levels = old.levels
        if not changes.keys().isdisjoint({"random", "groups"}):
            grouping, levels = reading.read_levels(arguments["random"], arguments["groups"])
        self.random = reading.with_random_effects(levels)
        self.typical = typical_spellings([*old.parameters, *self.inputs])
        old_spreads = spread_spellings(old.levels, old.grouping)
        new_spreads = old_spreads if levels is old.levels else spread_spellings(levels, grouping)
        self.spellings = self.typical | old_spreads | new_spreads
        self.lost_spreads = set(old_spreads.values()) - set(new_spreads.values())
        self.fixed = self._merge_fixed()

    def _read_equations(self) -> tuple[set[str], tuple[str, ...]]:
        """The names that the new model uses and does not define, and those that its equations declare."""
        if self.changes.keys().isdisjoint({"formula", "equations"}):
            return set(self.old.used_names), self.old.system.equations.parameters
        functions = reading.traced(self.arguments["functions"] or {})
        equations = reading.read_equations(self.arguments["equations"], functions)
        formulas = reading.read_formulas(self.arguments["formula"], functions)
        in_formulas = [expr for formula in formulas.values() for expr in formula.right_side]
        used = names([*(statement.expr for statement in equations.statements), *in_formulas])
        used += [name for formula in formulas.values() for name in names([formula.response])[1:]]
        return set(used) - {statement.name for statement in equations.statements}, equations.parameters

    def merged(self) -> dict[str, Any]:
        """The new model's arguments."""
        for what in BY_NAME:
            given = self.changes.get(what, {})
            is_by_name = hasattr(given, "keys")  # None, and R's start vector, replace the old argument
            if is_by_name and (what in self.changes or getattr(self.old, what)):
                self.arguments[what] = self._merge_values(what, dict(given))
        if "transform" not in self.changes and isinstance(self.old.transform, Mapping):
            self.arguments["transform"] = {k: v for k, v in self.old.transform.items() if k not in self.gone}
        self._keep_parameters()
        return self.arguments

    def _merge_fixed(self) -> dict[str, Terms]:
        """Each parameter's terms. The argument keeps its form if it is wholly the old or wholly the new one."""
        if "fixed" not in self.changes and not self.gone:
            return dict(self.old.fixed_terms)
        given = self.changes.get("fixed", ())
        if given is None:
            return {}
        removed = {name for name in given if given[name] is None} if isinstance(given, Mapping) else set()
        unknown = sorted(removed - self.old.parameters.keys())
        if unknown:
            raise ModelError(f"fixed names {unknown[0]!r}, which is not a parameter.{suggest(unknown[0], self.inputs)}")
        if removed:
            given = {name: terms for name, terms in given.items() if name not in removed}
        new = reading.read_fixed(given)
        kept = {name: terms for name, terms in self.old.fixed_terms.items() if name not in self.gone | removed}
        if kept.keys() <= new.keys():
            self.arguments["fixed"] = given
            return new
        unchanged = not new and len(kept) == len(self.old.fixed_terms)
        self.arguments["fixed"] = self.old.arguments()["fixed"] if unchanged else kept | new
        return kept | new

    def _meaning(self, key: Any) -> Any:
        """The same for each way of spelling one parameter."""
        return squeezed(self.spellings.get(squeezed(key), key))

    def _merge_values(self, what: str, given: dict[Any, Any]) -> dict[Any, Any]:
        """The old entries of the argument ``what`` that still apply, and the ``given`` ones. None removes one."""
        old = getattr(self.old, what)
        meanings = {key: self._meaning(key) for key in old}
        lost = {squeezed(name) for name in self.gone | self.lost_spreads} | self._lost_terms(what)
        kept = {key: value for key, value in old.items() if _term(meanings[key]) not in lost}
        for key, value in given.items():
            meaning = self._meaning(key)
            restated = [other for other in old if covers(meaning, meanings[other])]
            names_nothing = not restated and squeezed(key) not in self.spellings
            if value is None and what != "start" and old and names_nothing:
                raise ModelError(f"{what} has no {key!r} to remove.{suggest(str(key), old)} It has {list(old)}.")
            for other in restated:
                kept.pop(other, None)
        return kept | {key: value for key, value in given.items() if value is not None}

    def _lost_terms(self, what: str) -> set[str]:
        """The covariate terms that have left the model, as ``CL.WT``.

        A term that has given way to another keeps its hold or bounds. They are then refused for naming no parameter,
        which is better than that a held exponent should quietly become free.
        """
        lost: set[str] = set()
        for name, old_terms in self.old.fixed_terms.items():
            before = set(old_terms.names)
            after = set(self.fixed.get(name, Terms()).names)
            if what == "start" or after <= before:
                lost.update(squeezed(coefficient_name(name, term)) for term in before - after)
        return lost

    def _keep_parameters(self) -> None:
        """To remove a name's value or formula leaves it a parameter, even if nothing else says that it is one."""
        removed = []
        for what in ("start", "hold", "fixed"):
            given = self.changes.get(what)
            if isinstance(given, Mapping):
                removed += [(what, self.typical.get(squeezed(key))) for key in given if given[key] is None]
        start = self.arguments["start"]
        if not removed or not isinstance(start, Mapping | None):  # R's start vector names nothing
            return
        declared = {*self.fixed, *self.random, *self.declared_in_equations}
        for key in (*(start or ()), *(self.arguments["hold"] or ())):
            declared.add(self.typical.get(squeezed(key), ""))
        for what, name in removed:
            if name is None or name not in self.inputs or name in declared:
                continue
            declared.add(name)
            if what == "start":
                self.fixed[name] = Terms()
                self.arguments["fixed"] = self.fixed
            else:
                self.arguments["start"] = {**(self.arguments["start"] or {}), name: None}


def _term(key: Any) -> Any:
    """A key without the levels that tell the coefficients of one term apart."""
    return _LEVEL.sub("", key) if isinstance(key, str) else key
