"""A fit by R's ``nlme()`` or ``gnls()``, as a ``Model`` that starts at its estimates."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

import pynlmeode as pn
from pynlmeode.model.correlation import Cor
from pynlmeode.model.covariance import Pd
from pynlmeode.model.structure import Structure
from pynlmeode.model.variance import Var
from r_compat import session
from r_compat.errors import RError


def _kind(found: dict[str, Any]) -> Any:
    name = {"pdLogChol": "pdSymm", "pdNatural": "pdSymm"}.get(found["class"][0], found["class"][0])
    if (ours := name[0].upper() + name[1:]) not in Structure.kinds:
        raise pn.ModelError(f"R's {name} has no counterpart here. Fit it in R with another class.")
    return Structure.kinds[ours]


def _covariance(blocks: list[dict[str, Any]]) -> Pd:
    parts = []
    for block in blocks:
        matrix = np.reshape(block["value"], (round(len(block["value"]) ** 0.5), -1))
        # The last digits keep a correlation of one inside the boundary.
        parts.append(_kind(block)(matrix + 1e-12 * np.diag(np.diag(matrix)), form=block["form"]))
    return parts[0] if len(parts) == 1 else pn.PdBlocked(parts)


def _variance(found: dict[str, Any], scale: float) -> Var:
    """One variance function. ``scale`` is the sigma that a ``varConstProp`` takes into its parameters."""
    kind, form = _kind(found), found["form"][0]
    if kind is pn.VarFixed or not found["values"]:
        return kind(form=form)
    values = np.reshape(found["values"], (-1, len(kind.parameters))).T
    values = np.abs(values) * scale if kind is pn.VarConstProp else values
    held = np.reshape(found["held"] or np.zeros(values.size), values.T.shape).T.astype(bool)

    def given(k: int, fixed: bool) -> Any:
        pairs = zip(found["strata"] or [None], values[k].tolist(), held[k], strict=True)
        own = {stratum: value for stratum, value, kept in pairs if kept == fixed}
        return own.get(None, own or None)

    if len(kind.parameters) == 1:
        return kind(given(0, False), form, given(0, True))
    fixed = {name: given(k, True) for k, name in enumerate(kind.parameters) if held[k].any()}
    return kind(given(0, False), given(1, False), form, fixed or None)


def _correlation(found: dict[str, Any]) -> Cor:
    options = {name: int(x) if name in ("p", "q") else x for name, (x,) in (found["options"] or {}).items()}
    return _kind(found)(found["value"], found["form"][0], fixed=found["fixed"][0], **options)


def _name(coefficient: str) -> str:
    """R calls the levels of ``factor(x > 5)`` FALSE and TRUE; here they are 0 and 1."""
    name = coefficient.removesuffix(".(Intercept)").replace("as.factor(", "factor(")
    return re.sub(r"([<>=!][^:]*\))(TRUE|FALSE)(?=:|$)", lambda m: f"{m[1]}{int(m[2] == 'TRUE')}", name)


def from_nlme(source: Any, **arguments: Any) -> pn.Model:
    """The model of an R ``nlme`` or ``gnls`` object, from rpy2 or an ``.rds`` file, starting at R's estimates.

    ``arguments`` of ``Model`` replace what the object says: give ``functions`` or ``formula`` and ``equations`` for a
    model function of your own, and ``formula`` or ``fixed`` if the R call held only a variable's name. R can run code
    as it reads an ``.rds`` file, so read only files that you trust.
    """
    with session.LOCK:
        session.require("nlme")
        fit = session.load(source)
        try:
            found = session.plain(session.call(session.source("describing.R"), fit))
        except RError as error:
            raise pn.ModelError(f"The R object cannot be read as a model: {error}.") from None
    for name in ("formula", "fixed"):
        if not found[name] and name not in arguments:
            raise pn.ModelError(f"The R object's call does not spell out its {name}. Give {name}= to from_nlme.")
    if found["other_contrasts"]:
        raise pn.ModelError(
            f"R coded {', '.join(found['other_contrasts'])} with other than treatment contrasts, so its coefficients "
            "have no meaning here. Fit it in R with unordered factors and contr.treatment."
        )
    start = {_name(name): value for name, (value,) in found["coefficients"].items()}
    hold, (sigma,) = dict.fromkeys(found["only_random"], 0.0), found["sigma"]
    # Unless one of its parameters is fixed, a varConstProp has no sigma beside it.
    absorbing = [f for f in found["variance"] if f["class"][0] == "varConstProp" and not any(f["held"])][:1]
    functions = [_variance(f, sigma if any(f is other for other in absorbing) else 1) for f in found["variance"]]
    if not absorbing:
        (hold if found["sigma_held"][0] else start)["sigma"] = sigma
    own = {
        "formula": (found["formula"] or [""])[0],
        "fixed": found["fixed"],
        "random": {name: _covariance(blocks) for name, blocks in (found["random"] or {}).items()} or None,
        "error": pn.VarComb(*functions) if len(functions) > 1 else functions[0] if functions else "additive",
        "correlation": found["correlation"] and _correlation(found["correlation"]),
        "start": start,
        "hold": hold,
    }
    return pn.Model(**(own | arguments))
