"""A fit by R's ``nlme()``, ``gnls()``, ``lme()`` or ``gls()``, as a ``Model`` that starts at its estimates."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

import pynlmeode as pn
from pynlmeode.data.columns import ROLES
from pynlmeode.interface.nlme.call import Call
from pynlmeode.interface.nlme.linear import linear_arguments, plain_columns
from pynlmeode.interface.nlme.ode import BUILT_IN, SystemFunction
from pynlmeode.model.correlation import Cor
from pynlmeode.model.covariance import Pd
from pynlmeode.model.language.expression import leaves
from pynlmeode.model.language.parser import Parser
from pynlmeode.model.preparation import Preparation, RowChoice
from pynlmeode.model.structure import Structure
from pynlmeode.model.variance import Var
from pynlmeode.problem.rows import parse_condition
from r_compat import session
from r_compat.errors import RError

# R may give a correlation of one. So much more on the diagonal keeps the start inside the boundary.
RIDGE = 1e-12
# What ``describing.R`` says of a part of the fit. Each entry is a list, as R has no scalars.
Description = dict[str, Any]


def _our_class(structure: Description) -> Any:
    r_class = structure["class"][0]
    name = "pdSymm" if r_class in ("pdLogChol", "pdNatural") else r_class
    ours = name[0].upper() + name[1:]
    if ours not in Structure.kinds:
        raise pn.ModelError(f"R's {name} has no counterpart here. Fit it in R with another class.")
    return Structure.kinds[ours]


def _covariance(blocks: list[Description]) -> Pd:
    """The covariance structure of one level of grouping."""
    parts = []
    for block in blocks:
        size = math.isqrt(len(block["value"]))
        matrix = np.reshape(block["value"], (size, size))
        parts.append(_our_class(block)(matrix + RIDGE * np.diag(np.diag(matrix)), form=block["form"]))
    return parts[0] if len(parts) == 1 else pn.PdBlocked(parts)


def _variance(function: Description, sigma: float) -> Var:
    """One variance function. A ``varConstProp`` takes this ``sigma`` into its parameters."""
    kind = _our_class(function)
    form = function["form"][0]
    if kind is pn.VarFixed or not function["values"]:
        return kind(form=form)
    # Both are (parameters, strata).
    values = np.reshape(function["values"], (-1, len(kind.parameters))).T
    held = np.reshape(function["held"] or np.zeros(values.size), values.T.shape).T.astype(bool)
    if kind is pn.VarConstProp:
        values = np.abs(values) * sigma
    strata = function["strata"] or [None]

    def argument(k: int, fixed: bool) -> Any:
        """Parameter k's held values or its starts: None, one number, or numbers by stratum."""
        chosen = {stratum: float(values[k, j]) for j, stratum in enumerate(strata) if held[k, j] == fixed}
        if None in chosen:
            return chosen[None]
        return chosen or None

    if len(kind.parameters) == 1:
        return kind(argument(0, fixed=False), form, argument(0, fixed=True))
    fixed = {name: argument(k, fixed=True) for k, name in enumerate(kind.parameters) if held[k].any()}
    return kind(argument(0, fixed=False), argument(1, fixed=False), form, fixed or None)


def _error(functions: list[Description], sigma: float) -> tuple[Var | str, bool]:
    """The error model, and whether it has a sigma. A ``varConstProp`` has none, unless a part of it is fixed."""
    has_sigma = True
    parts = []
    for function in functions:
        takes_sigma = has_sigma and function["class"][0] == "varConstProp" and not any(function["held"])
        parts.append(_variance(function, sigma if takes_sigma else 1))
        has_sigma = has_sigma and not takes_sigma
    if not parts:
        return "additive", has_sigma
    return parts[0] if len(parts) == 1 else pn.VarComb(*parts), has_sigma


def _correlation(structure: Description) -> Cor:
    options = {name: value for name, (value,) in (structure["options"] or {}).items()}
    orders = {name: int(options[name]) for name in ("p", "q") if name in options}
    kind = _our_class(structure)
    return kind(structure["value"], structure["form"][0], fixed=structure["fixed"][0], **(options | orders))


def _name(coefficient: str) -> str:
    """Our name for R's coefficient. The levels of ``factor(x > 5)`` are FALSE and TRUE there, and 0 and 1 here."""
    name = coefficient.removesuffix(".(Intercept)").replace("as.factor(", "factor(")
    return re.sub(r"([<>=!][^:]*\))(TRUE|FALSE)(?=:|$)", lambda m: f"{m[1]}{int(m[2] == 'TRUE')}", name)


def _fixed_effects(described: Description) -> dict[Any, float]:
    """R's estimates by our names; or by position if a term is logical, since R names that one for its level TRUE."""
    values = {name: value for name, (value,) in (described["coefficients"] or {}).items()}
    if any("TRUE" in name for name in values) and not described.get("only_random"):
        return dict(enumerate(values.values()))
    return {_name(name): value for name, value in values.items()}


def _condition(described: Description, arguments: dict[str, Any], name: str) -> str | None:
    """The call's ``subset`` or ``na_pattern``, unless ``arguments`` has one to take its place."""
    text = arguments.pop(name) if name in arguments else described[name] and described[name][0]
    if text is None:
        return None
    try:
        if isinstance(text, str) and leaves([parse_condition(text, name)]):
            return text
    except pn.ModelError:
        pass
    raise pn.ModelError(
        f"The {name} of the R call, {text!s:.100}, is not a condition on the data's columns. Give from_nlme one, as in "
        f'{name}="age > 8"; or give {name}=None, and fit the rows that R fitted.'
    )


def _preparation(described: Description, arguments: dict[str, Any]) -> Preparation:
    """The rows that R's call chose, and the order of its factors' levels."""
    omits = described["na_action"] and described["na_action"][0].strip('"').endswith(("na.omit", "na.exclude"))
    rows = RowChoice(
        subset=_condition(described, arguments, "subset"),
        na_action="omit" if omits else "fail",
        na_pattern=_condition(described, arguments, "na_pattern"),
    )
    factors = described["factors"] or {}
    levels = {name: tuple(coding["levels"]) for name, coding in factors.items() if coding.get("levels")}
    return Preparation(rows=None if rows == RowChoice() else rows, levels=levels)


def _contrasts(described: Description) -> dict[str, Any]:
    """Those that are not plain treatment contrasts, by factor."""
    found = {}
    for name, coding in (described["factors"] or {}).items():
        if "named" in coding:
            found[name] = coding["named"][0]
        elif coding["columns"]:
            found[name] = coding["columns"]
    return found


def _nonlinear_arguments(described: Description, arguments: dict[str, Any]) -> dict[str, Any]:
    """``formula`` and ``fixed``, with the equations and columns of any system of ODEs that the formula calls."""
    for name in ("formula", "fixed"):
        if not described[name] and name not in arguments:
            raise pn.ModelError(f"The R object's call does not spell out its {name}. Give {name}= to from_nlme.")
    formula = arguments.pop("formula") if "formula" in arguments else described["formula"][0]
    found = {"formula": formula, "fixed": described["fixed"]}
    data = arguments.pop("data", None)
    if not isinstance(formula, str):
        return found
    written = [token.value for token in Parser(formula, "formula").tokens if token.kind == "name"]
    functions = arguments.get("functions") or {}
    own_system = any(isinstance(function, SystemFunction) for function in functions.values())
    if own_system and data is None:
        raise pn.ModelError("With a function from nlme_ode, give from_nlme data= too, to show its columns of doses.")
    if not (own_system or any(name in BUILT_IN and name not in functions for name in written)):
        return found
    if data is None:  # the built-in systems need only to know that their arguments are columns
        data = pd.DataFrame(columns=list(dict.fromkeys(written)))
    for_call = ["functions", "equations", "columns"]
    given = {name: arguments.pop(name) for name in for_call if name in arguments}
    return found | Call(formula, data, tuple(described["random"] or ()), given).arguments


def from_nlme(source: Any, **arguments: Any) -> pn.Model:
    """The model of an R ``nlme``, ``gnls``, ``lme`` or ``gls`` object, starting at R's estimates.

    ``source`` is from rpy2, or an ``.rds`` file. The model keeps the call's ``subset``, ``na.action`` and
    ``naPattern``, and its factors' levels and contrasts: give ``pn.fit`` the data that R was given, with
    ``method="lb"``, and ``reml=True`` if R used that.

    ``arguments`` of ``Model``, and ``subset`` and ``na_pattern``, replace what the object says: give ``functions`` or
    ``formula`` and ``equations`` for a model function of your own, and ``formula`` or ``fixed`` if the R call held only
    a variable's name. R can run code as it reads an ``.rds`` file, so read only files that you trust.

    Parameters
    ----------
    source
        The R object, or its file.
    arguments
        As above.

    Returns
    -------
    Model
        To give to ``pn.fit``.

    Examples
    --------
    >>> from rpy2 import robjects
    >>> in_r = robjects.r("nlme::lme(follicles ~ Time, nlme::Ovary, ~ 1 | Mare)")
    >>> r_compat.from_nlme(in_r).grouping
    ('Mare',)
    """
    with session.LOCK:
        session.require("nlme")
        fit = session.load(source)
        try:
            described = session.plain(session.call(session.source("describing.R"), fit))
        except RError as error:
            raise pn.ModelError(f"The R object cannot be read as a model: {error}.") from None
    preparation = _preparation(described, arguments)
    if described["linear"][0]:
        from_r = linear_arguments(arguments.pop("formula", described["formula"][0]))
        from_r["columns"] = plain_columns(ROLES)
    else:
        from_r = _nonlinear_arguments(described, arguments)
    if "preparation" in from_r:
        preparation = replace(preparation, dose_columns=from_r["preparation"].dose_columns)

    start = _fixed_effects(described)
    hold = dict.fromkeys(described.get("only_random", ()), 0.0)
    (sigma,) = described["sigma"]
    error_model, has_sigma = _error(described["variance"], sigma)
    if has_sigma and described["sigma_held"][0]:
        hold["sigma"] = sigma
    elif has_sigma:
        start["sigma"] = sigma
    from_r |= {
        "random": {name: _covariance(blocks) for name, blocks in (described["random"] or {}).items()} or None,
        "error": error_model,
        "correlation": described["correlation"] and _correlation(described["correlation"]),
        "contrasts": _contrasts(described),
        "start": start,
        "hold": hold,
        "preparation": None if preparation == Preparation() else preparation,
    }
    if unknown := [name for name in arguments if name not in pn.Model.argument_names()]:
        raise pn.ModelError(f"from_nlme has no argument {unknown[0]!r}. It takes those of Model.")
    return pn.Model(**(from_r | arguments))
