"""``nlme`` and ``gnls``, with R's arguments. Each builds a ``Model`` and fits it by Lindstrom-Bates."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from pynlmeode.errors import ModelError
from pynlmeode.interface.nlme.arguments import check_formulas, is_reml
from pynlmeode.interface.nlme.call import Call
from pynlmeode.interface.nlme.grouped import by_level, checked_groups, groups_of_data, named_groups
from pynlmeode.interface.nlme.separate_fits import NlsList
from pynlmeode.model.correlation import Cor
from pynlmeode.model.covariance import PdSymm
from pynlmeode.model.language.formula import Terms, parameter_formulas
from pynlmeode.model.model import Model
from pynlmeode.model.variance import Var
from pynlmeode.results.fit import Fit


def nlme(
    model: str | NlsList,
    data: pd.DataFrame | None = None,
    fixed: str | Sequence[str] | None = None,
    random: Any = None,
    groups: str | Sequence[str] | None = None,
    start: Any = None,
    correlation: Cor | None = None,
    weights: Var | str | None = None,
    subset: Any = None,
    method: str = "ML",
    na_action: str | None = "fail",
    na_pattern: Any = None,
    control: Mapping[str, Any] | None = None,
    **more: Any,
) -> Fit:
    """R's ``nlme()``: a nonlinear mixed-effects model, fitted by the method of Lindstrom and Bates.

    Parameters
    ----------
    model
        A formula, or an ``nls_list`` to start from.
    data
        A DataFrame.
    fixed
        Formulas for the parameters, such as ``"Asym + xmid + scal ~ 1"``.
    random
        A formula or a ``Pd*``, or a dict of them by grouping column. By default every parameter, with a general
        covariance.
    groups
        The grouping columns, if ``random`` names none.
    start
        A dict by name, or R's vector. A self-starting curve needs none.
    correlation
        A ``Cor*`` for the residuals.
    weights
        A ``Var*``, or a formula such as ``"~ age"`` to which the variance is proportional.
    subset
        The rows to use: a condition as text, or a boolean for each row. A dose outside it loses only its observation,
        if its subject keeps other rows.
    method
        ``"ML"`` or ``"REML"``.
    na_action
        ``"fail"``, or ``"omit"`` to leave out rows with missing values.
    na_pattern
        Which rows are observations, as in ``"~ !is.na(conc)"``.
    control
        R's, as a dict. ``{"sigma": 1}`` holds sigma.
    more
        Other arguments of ``Model`` and ``pn.fit``, such as ``functions`` and ``contrasts``.

    Returns
    -------
    Fit
        With R's standard errors and tests.

    Examples
    --------
    >>> orange = pn.datasets.load("orange")
    >>> trees = pn.nlme("circumference ~ SSlogis(age, Asym, xmid, scal)", orange, random="Asym ~ 1 | Tree")
    >>> trees.params.round().tolist()
    [191.0, 723.0, 344.0]
    """
    reml = is_reml(method)
    check_formulas(fixed, "fixed")
    if isinstance(model, NlsList):
        separate = model
        model = separate.formula
        data = separate.data if data is None else data
        start = separate.params.median().to_dict() if start is None else start
        if groups is None and not isinstance(random, Mapping):
            groups = separate.groups
        more = separate.arguments | ({} if weights is None else {"error": "additive"}) | more
    stated = checked_groups(groups)
    random = by_level(random, stated or groups_of_data(data))
    if not (stated or named_groups(random)):
        groups = stated = groups_of_data(data)
    grouping = tuple(random) if isinstance(random, Mapping) else stated or named_groups(random)
    given = {"start": start, "weights": weights, "correlation": correlation, "control": control}
    rows = {"subset": subset, "na_action": na_action, "na_pattern": na_pattern}
    call = Call(model, data, grouping, rows | more | given)
    formulas = call.intercepts() if fixed is None else fixed
    if random is None:
        random = PdSymm(form=dict.fromkeys(parameter_formulas(formulas, "fixed")[0], Terms()))
    groups = groups or (None if grouping else call.subject)
    return call.fit(Model(**call.arguments, fixed=formulas, random=random, groups=groups), reml)


def gnls(
    model: str,
    data: pd.DataFrame,
    params: str | Sequence[str] | None = None,
    start: Any = None,
    correlation: Cor | None = None,
    weights: Var | str | None = None,
    subset: Any = None,
    na_action: str | None = "fail",
    na_pattern: Any = None,
    control: Mapping[str, Any] | None = None,
    **more: Any,
) -> Fit:
    """R's ``gnls()``: generalised least squares, with no random effects. ``params`` is ``nlme``'s ``fixed``.

    Parameters
    ----------
    model
        A formula such as ``"y ~ a * exp(-k * x)"``.
    data
        A DataFrame.
    params
        Formulas for the parameters. By default, ``~ 1`` for each.
    start
        A dict by name, or R's vector. A self-starting curve needs none.
    correlation
        A ``Cor*`` for the residuals.
    weights
        A ``Var*``, or a formula such as ``"~ age"`` to which the variance is proportional.
    subset
        The rows to use: a condition as text, or a boolean for each row.
    na_action
        ``"fail"``, or ``"omit"`` to leave out rows with missing values.
    na_pattern
        Which rows are observations, as in ``"~ !is.na(conc)"``.
    control
        R's, as a dict. ``{"sigma": 1}`` holds sigma.
    more
        Other arguments of ``Model`` and ``pn.fit``, such as ``functions`` and ``contrasts``.

    Returns
    -------
    Fit
        With R's standard errors and tests.

    Examples
    --------
    >>> pn.gnls("circumference ~ SSlogis(age, Asym, xmid, scal)", pn.datasets.load("orange")).params.round().tolist()
    [193.0, 729.0, 354.0]
    """
    check_formulas(params, "params")
    if "fixed" in more:
        raise ModelError("gnls calls its formulas params, not fixed.")
    if is_reml(more.pop("method", "ML")):
        raise ModelError('gnls has no method="REML", as R\'s has none. For a linear model, pn.gls has it.')
    given = {"start": start, "weights": weights, "correlation": correlation, "control": control}
    rows = {"subset": subset, "na_action": na_action, "na_pattern": na_pattern}
    call = Call(model, data, (), rows | more | given)
    call.arguments.setdefault("groups", call.subject)
    return call.fit(Model(**call.arguments, fixed=call.intercepts() if params is None else params))
