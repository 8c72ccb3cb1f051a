"""The argument ``mixture``: latent classes of subjects, and the names that it brings into a model."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import Expr, label, names, symbol
from pynlmeode.model.language.formula import Terms
from pynlmeode.model.language.history import calls
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.language.printing import as_text

if TYPE_CHECKING:
    from pynlmeode.model.model import Model

MIX = "MIX"  # the latent factor
MAX_CLASSES = 20  # each costs as much as a whole fit without a mixture
ROUNDED_SUM = 0.015  # by so much the shares may miss a sum of 1, as three of 0.33 do


def share_name(name: str) -> str:
    """The parameter that is a class's share of the population."""
    return f"share({name})"


def is_modelled(mixture: Mapping[Any, Any] | None) -> bool:
    """Whether the shares are given as names, which the equations define."""
    return any(isinstance(share, str) and share[:1].isalpha() for share in (mixture or {}).values())


def checked_mixture(given: Any) -> dict[str, Any] | None:
    """Each class's starting share, or else the name of its share, by its label as text. None means no mixture."""
    if given is None:
        return None
    if not isinstance(given, Mapping) or len(given) < 2:
        raise ModelError('mixture gives two or more classes with their shares, as in {"slow": 0.3, "fast": 0.7}.')
    if len(given) > MAX_CLASSES:
        raise ModelError(f"mixture has {len(given)} classes; the limit is {MAX_CLASSES}.")
    shares: dict[str, Any] = {}
    for key, share in given.items():
        name = label(key)
        if name in shares or name.strip() in ("", "."):
            raise ModelError(f"Each class in mixture needs a name of its own, unlike {key!r}.")
        if is_modelled(given):
            shares[name] = str(share)
            continue
        try:
            shares[name] = float(share)
        except (TypeError, ValueError):
            shares[name] = 0.0
        if not 0 < shares[name] < 1:
            raise ModelError(f"mixture[{key!r}] must be a share strictly between 0 and 1, not {share!r}.")
    if not is_modelled(given) and abs(sum(shares.values()) - 1) > ROUNDED_SUM:
        raise ModelError(f"The shares in mixture must sum to 1, not {sum(shares.values()):g}.")
    return shares


def modelled_shares(model: Model) -> tuple[Expr, ...]:
    """Each class's share, in terms of plain parameters and columns; none if the shares are parameters themselves."""
    if not is_modelled(model.mixture):
        return ()
    defined = model.system.lines["name"]
    for key, name in model.mixture.items():
        if name not in defined:
            raise ModelError(
                f"mixture[{key!r}] is {name!r}, which no line of the equations defines.{suggest(name, defined)} Give "
                "every class a share between 0 and 1, or give every class a defined name."
            )
    shares = tuple(defined[name] for name in model.mixture.values())
    varying = [name for name, one in model.parameters.items() if one.terms != Terms()]
    varying += [name for level in model.levels for block in level.blocks for name in block.terms]
    unfit = [name for name in names(shares) if name in ("t", MIX, *model.states, *varying)]
    for what in (*unfit, *map(as_text, calls(shares))):
        raise ModelError(
            f"A class's share cannot depend on {what}. It may have columns of the data, and parameters that have no "
            "random effect and no terms in fixed."
        )
    return shares


def refuse_misuse(classes: Mapping[str, float], own_names: Iterable[str], text_tests: Iterable[Expr]) -> None:
    """Refuse a model that gives MIX another meaning, or that compares it with a label that is no class."""
    if MIX in own_names:
        raise ModelError(f"With a mixture, {MIX} is each subject's class. Rename the model's own {MIX}.")
    for test in text_tests:
        if test.args[0] is symbol(MIX) and test.value not in classes:
            raise ModelError(
                f"The model compares {MIX} with {test.value!r}, which is not a class.{suggest(test.value, classes)} "
                f"They are {list(classes)}."
            )
