"""``lme`` and ``gls``, with R's arguments.

A linear model is a ``Model`` with one parameter, ``(Intercept)``, which is the mean itself. The terms of R's formula
are that parameter's covariates, and the one-sided formulas of ``random`` are its random effects.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any

import pandas as pd

from pynlmeode.data.columns import ROLES, find_column
from pynlmeode.errors import ModelError
from pynlmeode.interface.nlme.arguments import is_reml, refuse_distribution
from pynlmeode.interface.nlme.call import Call
from pynlmeode.interface.nlme.grouped import by_level, checked_groups, grouped_formula, groups_of_data, named_groups
from pynlmeode.model.correlation import Cor
from pynlmeode.model.covariance import PdSymm
from pynlmeode.model.language.equations import Formula
from pynlmeode.model.language.expression import ZERO, symbol
from pynlmeode.model.language.formula import LINEAR_PREDICTOR, Terms, split, terms
from pynlmeode.model.language.parser import parse
from pynlmeode.model.language.printing import as_text
from pynlmeode.model.model import Model
from pynlmeode.model.variance import Var
from pynlmeode.results.fit import Fit

# A dot that stands alone, and is not part of a name, a number or a quotation.
_QUOTED_OR_DOT = re.compile(r"`[^`]*`|\"[^\"]*\"|'[^']*'|(?<![\w.])\.(?![\w.])")


def _sides(formula: Any) -> list[str]:
    sides = split(formula, "~") if isinstance(formula, str) else []
    if len(sides) != 2 or not sides[1]:
        raise ModelError(f'A linear model takes a formula such as "distance ~ age * Sex", not {formula!r:.100}.')
    if re.search(r"\|", re.sub(r"\w\([^()]*\)|`[^`]*`|\"[^\"]*\"|'[^']*'", "", sides[1])):
        raise ModelError(f'{formula!r} has a bar. Random effects go in random, as in random="~ age | Subject".')
    return sides


def _with_dots_as(text: str, meaning: str) -> str:
    return _QUOTED_OR_DOT.sub(lambda match: meaning if match[0] == "." else match[0], text)


@lru_cache(maxsize=256)
def _parsed(response: str, right: str) -> tuple[Formula, Terms]:
    if not response:
        raise ModelError(f'The formula "~ {right}" needs the response on its left side.')
    if _with_dots_as(right, "") != right:
        raise ModelError(f"A dot stands for an earlier formula, in pn.refit. Write out the terms of {right!r}.")
    return Formula(parse(response, "formula"), symbol(LINEAR_PREDICTOR)), terms(right, "formula")


def linear_arguments(formula: Any, earlier: Model | None = None) -> dict[str, Any]:
    """``Model``'s arguments ``formula`` and ``fixed``, for a formula such as ``"distance ~ age * Sex"``.

    Given an ``earlier`` linear model, a dot or an empty left side stands for its side, as in R's ``update``.
    """
    response, right = _sides(formula)
    refuse_distribution(f"~ {right}")
    if earlier is not None:
        response = _with_dots_as(response or ".", f"({as_text(earlier.endpoints[0].response)})")
        earlier_terms = str(earlier.parameters[LINEAR_PREDICTOR].terms)
        # Brackets would be noise in the usual case, where terms are added at the end or taken away.
        if re.match(r"\.\s*($|[+-])", right):
            right = earlier_terms + right[1:]
        right = _with_dots_as(right, f"({earlier_terms})")
    mean, fixed = _parsed(response, right)
    return {"formula": mean, "fixed": {LINEAR_PREDICTOR: fixed}}


def plain_columns(columns: Sequence[Any]) -> dict[str, None]:
    """``Model``'s argument ``columns`` that gives none of these a role: to R, ``MDV`` or ``AMT`` is like any other."""
    names = {name.upper() for name in columns if isinstance(name, str)}
    return {role: None for role in ROLES if role in names}


def _linear_call(formula: Any, data: Any, given: dict[str, Any]) -> Call:
    if "formula" in given or "fixed" in given or "model" in given:
        raise ModelError("The formula is the first argument, which lme calls fixed and gls calls model. Give it once.")
    arguments = linear_arguments(formula)
    call = Call(arguments["formula"], data, (), given | {"fixed": arguments["fixed"]})
    call.arguments["columns"] = plain_columns(data.columns) | dict(call.arguments.get("columns") or {})
    return call


def lme(
    fixed: str | pd.DataFrame,
    data: pd.DataFrame | None = None,
    random: Any = None,
    correlation: Cor | None = None,
    weights: Var | str | None = None,
    subset: Any = None,
    method: str = "REML",
    na_action: str | None = "fail",
    control: Mapping[str, Any] | None = None,
    *,
    groups: str | Sequence[str] | None = None,
    **more: Any,
) -> Fit:
    """R's ``lme()``: a linear mixed-effects model, such as ``pn.lme("distance ~ age", data, "~ 1 | Subject")``.

    A ``groupedData`` alone is fitted with its own formula. ``contrasts``, and other arguments of ``Model`` and
    ``fit``, pass through; the rest are as in ``pn.nlme``.

    Parameters
    ----------
    fixed
        A formula such as ``"distance ~ age"``.
    data
        A DataFrame.
    random
        A formula such as ``"~ age | Subject"`` or ``"~ 1 | Lot/Wafer"``; a ``Pd*`` of one; or an entry for each level,
        outermost first, in a dict by grouping column or in a list. By default, every term of ``fixed``.
    correlation
        A ``Cor*`` for the residuals.
    weights
        A ``Var*``, or a formula such as ``"~ age"`` to which the variance is proportional.
    subset
        The rows to use: a condition as text, or a boolean for each row.
    method
        ``"REML"`` or ``"ML"``.
    na_action
        ``"fail"``, or ``"omit"`` to leave out rows with missing values.
    control
        R's, as a dict. ``{"sigma": 1}`` holds sigma.
    groups
        The grouping columns, if ``random`` names none. By default, those of a ``groupedData``, or else ``ID``.
    more
        Other arguments of ``Model`` and ``pn.fit``, such as ``functions`` and ``contrasts``.

    Returns
    -------
    Fit
        With R's standard errors and tests.

    Examples
    --------
    >>> pn.lme("follicles ~ Time", ovary, "~ 1 | Mare").params.round(1).tolist()
    [10.9, 2.3]
    """
    if data is None and (own := grouped_formula(fixed)):
        data = fixed
        fixed = f"{own.response} ~ {own.covariate}"
    given = {"correlation": correlation, "weights": weights, "control": control}
    call = _linear_call(fixed, data, {"subset": subset, "na_action": na_action} | given | more)
    if random is None:
        every_term = call.arguments["fixed"][LINEAR_PREDICTOR]
        if every_term.offset is not ZERO:
            every_term = Terms(every_term.terms)
        random = PdSymm(form={LINEAR_PREDICTOR: every_term})
    grouping = checked_groups(groups)
    default_grouping = groups_of_data(data) or tuple(filter(None, [find_column(data, "ID", {})]))
    random = by_level(random, grouping or default_grouping)
    if not (grouping or named_groups(random)):
        grouping = default_grouping
        if not grouping:
            raise ModelError('lme needs groups: write random="~ 1 | Subject", or give groups="Subject".')
    return call.fit(Model(**call.arguments, random=random, groups=grouping or None), reml=is_reml(method))


def gls(
    model: str,
    data: pd.DataFrame | None = None,
    correlation: Cor | None = None,
    weights: Var | str | None = None,
    subset: Any = None,
    method: str = "REML",
    na_action: str | None = "fail",
    control: Mapping[str, Any] | None = None,
    **more: Any,
) -> Fit:
    """R's ``gls()``: a linear model whose residuals may be correlated, or differ in variance. With neither, ``lm()``.

    Residuals are correlated within the groups that the ``correlation`` names, as in
    ``pn.CorAR1(form="~ 1 | Subject")``; if it names none, all rows are one series. The rest is as in ``pn.lme``.

    Parameters
    ----------
    model
        A formula such as ``"distance ~ age"``.
    data
        A DataFrame.
    correlation
        A ``Cor*`` for the residuals.
    weights
        A ``Var*``, or a formula such as ``"~ age"`` to which the variance is proportional.
    subset
        The rows to use: a condition as text, or a boolean for each row.
    method
        ``"REML"`` or ``"ML"``.
    na_action
        ``"fail"``, or ``"omit"`` to leave out rows with missing values.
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
    >>> pn.gls("follicles ~ Time", ovary, pn.CorAR1(form="~ 1 | Mare")).params.round(1).tolist()
    [11.6, 0.7]
    """
    if "random" in more:
        raise ModelError("gls has no argument random. pn.lme fits random effects.")
    given = {"correlation": correlation, "weights": weights, "control": control}
    call = _linear_call(model, data, {"subset": subset, "na_action": na_action} | given | more)
    return call.fit(Model(**call.arguments), reml=is_reml(method))
