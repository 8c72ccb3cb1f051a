"""``nls_list``, with R's arguments: a separate least-squares fit for each group."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import pandas as pd

from pynlmeode.data.columns import group_codes
from pynlmeode.errors import ConvergenceWarning, DataError, ModelError, warn
from pynlmeode.estimators.separate import GroupEstimate, fit_together, is_plain_least_squares
from pynlmeode.interface.nlme.call import Call
from pynlmeode.interface.nlme.grouped import checked_groups, grouped_formula, groups_of_data
from pynlmeode.interface.nlme.separate_fits import GroupFitter, NlsList, estimate_of
from pynlmeode.model.language.formula import group_names
from pynlmeode.model.language.parser import split
from pynlmeode.model.language.printing import quoted
from pynlmeode.model.language.self_start import SelfStart
from pynlmeode.model.model import Model

# R's names for the parameters of its self-starting curves of one covariate.
CURVE_PARAMETERS = {
    "SSasymp": ("Asym", "R0", "lrc"),
    "SSasympOff": ("Asym", "lrc", "c0"),
    "SSasympOrig": ("Asym", "lrc"),
    "SSbiexp": ("A1", "lrc1", "A2", "lrc2"),
    "SSfpl": ("A", "B", "xmid", "scal"),
    "SSgompertz": ("Asym", "b2", "b3"),
    "SSlogis": ("Asym", "xmid", "scal"),
    "SSmicmen": ("Vm", "K"),
    "SSweibull": ("Asym", "Drop", "lrc", "pwr"),
}
# The entries of R's nls.control that tune a search which needs no tuning here; in lower case and without separators.
_IDLE_CONTROLS = ("tol", "minfactor", "printeval", "warnonly", "scaleoffset", "ndcentral")
_ONLY_FOR_ONE_FIT = ("fixed", "random", "params")
_SERVED_TOGETHER = {"threads", "progress", "seed", "rtol", "solver"}  # options that leave least squares as it is


def nls_list(
    model: str | SelfStart,
    data: pd.DataFrame,
    start: Any = None,
    groups: str | Sequence[str] | None = None,
    subset: Any = None,
    na_action: str | None = "fail",
    *,
    control: Mapping[str, Any] | None = None,
    level: int | None = None,
    pool: bool = True,
    warn_nls: bool | None = None,
    **more: Any,
) -> NlsList:
    """R's ``nlsList()``: one fit for each of the ``groups``, which may instead follow a bar in the formula.

    ``error``, ``functions``, and other arguments of ``Model`` and ``fit``, pass through.

    Parameters
    ----------
    model
        A formula; or, for data from a ``groupedData``, just a self-starting curve such as ``"SSlogis"``.
    data
        A DataFrame.
    start
        A dict by name, or R's vector. A self-starting curve needs none.
    groups
        The grouping columns.
    subset
        The rows to use: a condition as text, or a boolean for each row.
    na_action
        ``"fail"``, or ``"omit"`` to leave out rows with missing values.
    control
        R's, as a dict. ``{"sigma": 1}`` holds sigma.
    level
        How many levels of nested groups tell the fits apart; by default all.
    pool
        Whether standard errors use the residual SD pooled over the groups.
    warn_nls
        False turns off the warning about groups that have no fit.
    more
        Other arguments of ``Model`` and ``pn.fit``, such as ``functions`` and ``contrasts``.

    Returns
    -------
    NlsList
        Its ``params`` has a row for each group.

    Examples
    --------
    >>> pn.nls_list("circumference ~ SSlogis(age, Asym, xmid, scal) | Tree", pn.datasets.load("orange")).params.shape
    (5, 3)
    """
    na_action = more.pop("na.action", na_action)
    warn_nls = more.pop("warn.nls", warn_nls)
    for name in _ONLY_FOR_ONE_FIT:
        if name in more:
            raise ModelError(f"nls_list has no argument {name!r}: each group has its own value of every parameter.")
    if more.get("covariance", "default") is None:
        raise ModelError("nls_list needs standard errors to tell which groups have a fit. Leave out covariance=None.")
    if isinstance(model, SelfStart):
        more["functions"] = {**(more.get("functions") or {}), "curve": model}
        model = "curve"
    formula, grouping = _formula_and_groups(model, data, groups, more.get("functions") or {})
    if level is not None:
        if level not in range(1, len(grouping) + 1):
            raise ModelError(f"level must be from 1 to {len(grouping)}, for the groups {list(grouping)}.")
        grouping = grouping[: int(level)]
    if isinstance(control, Mapping):
        control = {
            key: value for key, value in control.items() if re.sub("[._]", "", str(key)).lower() not in _IDLE_CONTROLS
        }

    call = Call(formula, data, grouping, more | {"start": start, "control": control})
    built = Model(**call.arguments, fixed=call.intercepts(), groups=call.subject)
    rows = call.select(built, subset, na_action, more.get("na_pattern"), grouping)
    if absent := [name for name in grouping if name not in rows.columns]:
        raise DataError(f"The data has no column {absent[0]!r} to group by.")
    if rows.empty:
        raise DataError("No rows are left to fit. Check subset.")
    fitter = GroupFitter(built, rows, grouping, group_codes(rows, grouping), call.options)
    estimates, failures = _fit_groups(fitter)
    if not estimates:
        raise ModelError(f"No group could be fitted. The first failed so: {next(iter(failures.values()))}")
    if failures and (warn_nls is None or warn_nls):
        warn(f"No fit for {list(failures)}; see .failures.", ConvergenceWarning)
    return NlsList(formula, more, fitter, estimates, failures, bool(pool))


def _formula_and_groups(
    model: Any, data: Any, groups: Any, functions: Mapping[str, Any]
) -> tuple[str, tuple[str, ...]]:
    if not isinstance(model, str):
        raise ModelError(f'The model is a formula in text, such as "y ~ a * exp(-k * x) | ID"; not {model!r:.100}.')
    formula = model
    grouping = checked_groups(groups)
    if "~" not in model:
        formula = _formula_of_curve(model.strip(), data, functions)
    elif not grouping and len(sides := split(model, "|")) > 1:
        formula = " | ".join(sides[:-1])
        grouping = group_names(sides[-1])
    grouping = grouping or groups_of_data(data)
    if not grouping:
        raise ModelError('nls_list needs groups, as in "conc ~ SSfol(Dose, Time, lKe, lKa, lCl) | Subject".')
    return formula, grouping


def _formula_of_curve(name: str, data: Any, functions: Mapping[str, Any]) -> str:
    """The curve of a ``groupedData``'s response on its covariate."""
    own = functions.get(name)
    parameters = own.parameters if isinstance(own, SelfStart) and own.covariates == 1 else CURVE_PARAMETERS.get(name)
    grouped = grouped_formula(data)
    if parameters is None or grouped is None:
        raise ModelError(
            f"The model {name!r:.100} is no formula. A self-starting curve of one covariate can stand alone only if "
            'data.attrs["formula"] is a groupedData\'s. Write it out, as in "y ~ SSlogis(x, Asym, xmid, scal) | ID".'
        )
    return f"{grouped.response} ~ {name}({grouped.covariate}, {', '.join(map(quoted, parameters))})"


def _fit_groups(fitter: GroupFitter) -> tuple[dict[int, GroupEstimate], dict[Any, str]]:
    """The estimates by the groups' numbers, and the causes of failure by their labels.

    A group that the joint search does not settle gets ``fit``, which tries other starts and can say what is wrong.
    """
    options = fitter.options
    estimates: dict[int, GroupEstimate] = {}
    if is_plain_least_squares(fitter.model) and options.keys() <= {*_SERVED_TOGETHER, "max_iter"}:
        with suppress(ModelError, DataError):  # a fault in one group's rows must not cost the others their fits
            if options.get("max_iter") != 0:
                estimates = fit_together(fitter.model, fitter.data, fitter.codes, options.get("threads"))
    failures = {}
    for number, label in enumerate(fitter.labels):
        if number in estimates:
            continue
        try:
            one = fitter.fit(number)
        except (ModelError, DataError) as error:
            failures[label] = str(error)
            continue
        if one.converged and not one.bse.isna().any():
            estimates[number] = estimate_of(one)
        else:
            failures[label] = one.messages[0] if one.messages else "The fit is exact, or has not converged."
    return estimates, failures
