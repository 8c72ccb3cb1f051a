"""``refit``, as users call it: with the arguments of ``Model`` and ``fit``, or with those of R's calls."""

from __future__ import annotations

from dataclasses import asdict, fields
from typing import Any

import pandas as pd

from pynlmeode.data.columns import find_column
from pynlmeode.errors import DataError, ModelError
from pynlmeode.estimators import refitting
from pynlmeode.interface.nlme.arguments import ROW_ARGUMENTS, sort_arguments, with_python_names
from pynlmeode.interface.nlme.call import Call
from pynlmeode.interface.nlme.grouped import by_level, checked_groups, named_groups
from pynlmeode.interface.nlme.linear import linear_arguments, plain_columns
from pynlmeode.model.contrasts import ORDERED_FACTORS, POLYNOMIAL, checked_contrasts
from pynlmeode.model.language.formula import LINEAR_PREDICTOR
from pynlmeode.model.model import Model
from pynlmeode.model.preparation import RowChoice
from pynlmeode.problem.rows import Source, chosen_rows, prepared, row_choice
from pynlmeode.results.estimate import Settings
from pynlmeode.results.fit import Fit
from pynlmeode.results.methods import LINDSTROM_BATES

_SETTINGS = tuple(field.name for field in fields(Settings))


def refit(earlier: Fit, data: pd.DataFrame | None = None, **changes: Any) -> Fit:
    """Fit again from an earlier fit's estimates, with new data or other arguments; as R's ``update``.

    The changes are arguments of ``Model`` or ``fit``, or of the call that made the fit: ``weights``, ``params``,
    ``subset``, ``control``, ``method="REML"`` and so on. As in ``Model.update``, ``start``, ``hold``, ``bounds`` and
    ``fixed`` are merged by name. A linear model takes a new formula as ``fixed`` or ``model``, in which a dot stands
    for the earlier side: ``". ~ . + Sex"``.

    The call's ``na_action`` applies again, and so do its ``subset`` and ``na_pattern``; but to new data only if they
    were text. ``subset=None`` brings back the rows that were left out. A saved fit does not hold those, so once it
    is loaded it refits its own rows, unless it is given the data again.

    Parameters
    ----------
    earlier
        The fit to start from.
    data
        By default, that fit's.
    changes
        As above.

    Returns
    -------
    Fit
        The new fit.

    Examples
    --------
    >>> list(pn.refit(fit, fixed="V ~ log(Wt / 70)").params.index)
    ['log(V)', 'V.log(Wt / 70)', 'log(ka)', 'log(CL)']
    """
    if not isinstance(earlier, Fit):
        raise ModelError(f"refit takes a Fit, not {type(earlier).__name__}.")
    if not isinstance(data, pd.DataFrame | None):
        raise DataError(
            f"refit takes the fit and then a DataFrame, not {type(data).__name__}. Give any other change by name, as "
            'in fixed=". ~ . + Sex".'
        )
    changes = with_python_names(changes)
    source = _source(earlier, data, {name: changes.pop(name) for name in ROW_ARGUMENTS if name in changes})
    model = earlier.initial_model
    if isinstance(changes.get("method"), str) and changes["method"].upper() in ("ML", "REML"):
        changes |= {"method": LINDSTROM_BATES.name, "reml": changes["method"].upper() == "REML"}
    _rename(changes, "params", "fixed")
    if model.is_linear:
        _change_linear_formula(model, changes)
        if data is not None:
            changes["columns"] = plain_columns(data.columns) | dict(changes.get("columns", model.columns) or {})
    elif "model" in changes:
        _change_nonlinear_formula(model, source.data, changes)
    if changes.get("random") is not None:
        _change_grouping(model, source.data, changes)
    if "contrasts" in changes and ORDERED_FACTORS in model.contrasts:  # R's default, beneath whatever is given
        changes["contrasts"] = {ORDERED_FACTORS: POLYNOMIAL} | checked_contrasts(changes["contrasts"])
    arguments, options = sort_arguments(changes, _SETTINGS)

    updated = earlier.model.update(**arguments)
    rows = source.data
    if source.still_to_choose != RowChoice():
        rows = chosen_rows(*prepared(updated, rows), source.still_to_choose)
    by_default = options["method"] is None if "method" in options else earlier.estimate.by_default
    again = refitting.fit_like(earlier, updated, rows, by_default=by_default, **options)
    return again.chosen_from(source)


def _rename(changes: dict[str, Any], theirs: str, ours: str) -> None:
    if theirs in changes:
        if ours in changes:
            raise ModelError(f"{theirs} and {ours} are one argument. Keep one.")
        changes[ours] = changes.pop(theirs)


def _source(earlier: Fit, data: pd.DataFrame | None, changes: dict[str, Any]) -> Source:
    """The data to choose from, and how."""
    before = earlier.source
    if data is None and not changes:
        return before
    if data is not None:
        return Source(data, row_choice(data, **(asdict(before.rows.for_other_data()) | changes)))
    if not before.whole:
        raise DataError(
            f"This fit was saved without the rows that its call left out. To change {', '.join(changes)}, give refit "
            "the data too."
        )
    return Source(before.data, row_choice(before.data, **(asdict(before.rows) | changes)))


def _change_linear_formula(model: Model, changes: dict[str, Any]) -> None:
    """R's formula has both the response and the terms, which are two arguments of ``Model``."""
    _rename(changes, "model", "formula")
    texts = [name for name in ("formula", "fixed") if isinstance(changes.get(name), str)]
    in_r_style = [name for name in texts if LINEAR_PREDICTOR not in changes[name]]
    if len(in_r_style) > 1:
        raise ModelError("A linear model has one formula. Give it as fixed or as model, and not as both.")
    if in_r_style:
        changes |= linear_arguments(changes.pop(in_r_style[0]), model)


def _change_nonlinear_formula(model: Model, data: pd.DataFrame, changes: dict[str, Any]) -> None:
    """R's ``model`` may call a system of ODEs, which then brings its own equations and columns."""
    _rename(changes, "model", "formula")
    functions = {**model.functions, **(changes.get("functions") or {})}
    given = {name: changes[name] for name in ("start", "equations", "columns", "interpolation") if name in changes}
    translated = Call(changes["formula"], data, model.grouping, given | {"functions": functions}).arguments
    translated.pop("contrasts", None)  # R's default, which the earlier call has applied
    changes |= {name: value for name, value in translated.items() if value is not None}


def _change_grouping(model: Model, data: pd.DataFrame, changes: dict[str, Any]) -> None:
    """A new ``random`` brings its own groups, or else keeps the fit's."""
    grouping = checked_groups(changes.get("groups"))
    changes["random"] = by_level(changes["random"], grouping or model.grouping)
    named = named_groups(changes["random"])
    if grouping:
        return
    if named:
        stated = checked_groups(model.groups)
        if named[: len(stated)] != stated:
            changes["groups"] = None
    elif model.is_linear or not find_column(data, "ID", model.columns):
        changes.setdefault("groups", model.grouping or None)
