"""Residual variance functions (Pinheiro & Bates 2000, section 5.2): Var(y) = sigma^2 g^2.

A class gives g^2 as an expression; its derivatives are generated.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import ONE, ZERO, Expr, label, substitute, symbol
from pynlmeode.model.language.formula import one_sided
from pynlmeode.model.language.functions import absolute, exp, ifelse
from pynlmeode.model.language.parser import parse
from pynlmeode.model.structure import Structure
from pynlmeode.model.transforms import FOLDED, IDENTITY, LOG, Kind, Scalar, Transform

FITTED = symbol(("fitted",))  # stands for an observation's prediction
SIGMA = Scalar("sigma", LOG, kind=Kind.SIGMA)
ADDITIVE = Scalar("sigma.add", FOLDED, kind=Kind.ADDITIVE)
PROPORTIONAL = Scalar("sigma.prop", FOLDED, kind=Kind.PROPORTIONAL)
ERRORS = ("additive", "proportional", "combined")

Value = float | Mapping[Any, float] | None  # one number, a number by stratum, or not given


@dataclass(frozen=True)
class Context:
    """What a variance function may ask for."""

    declare: Callable[[Scalar], Expr]  # registers a parameter, and gives its natural value
    strata: Callable[[Sequence[str]], dict[str, Expr]]  # an indicator for each level of these columns


class Var(Structure):
    """The base of the variance functions.

    value: the parameter's start. fixed: a value at which it is held instead. Either may be a dict by stratum.
    form: ``"~ covariate | strata"``. The covariate is by default the prediction, ``fitted(.)``.
    """

    scaled = True  # whether sigma is estimated as well
    parameters: ClassVar[dict[str, tuple[Transform, float | None]]] = {}  # transform and default start
    kinds_of: ClassVar[dict[str, Kind]] = {}  # for parameters that are the parts of a combined error

    def __init__(self, value: Any = None, form: str = "~ fitted(.)", fixed: Any = None) -> None:
        name = type(self).__name__
        if isinstance(value, str):  # the form was given first
            form = value
            value = None
        self.value = value
        self.form = form
        self.fixed = fixed
        parts, self.groups = one_sided(form, name)
        # The parser knows no call of fitted(), so it reads a name in backticks, which is then replaced.
        text = re.sub(r"fitted\(\s*\.?\s*\)", "`fitted(.)`", " + ".join(parts) or "1")
        self.covariates = substitute([parse(text, name)], {symbol("fitted(.)"): FITTED})

    def squared(self, v: Expr, /, *values: Expr) -> Expr:
        """g^2 at covariate ``v``, given the parameters' values in the order of ``parameters``."""
        raise NotImplementedError

    def given(self, name: str) -> tuple[Any, Any]:
        """The user's start and fixed value for a parameter: each None, a number, or numbers by stratum."""
        return self.value, self.fixed

    def scalar(self, name: str, stratum: str | None, strata: Sequence[str | None]) -> Scalar:
        """One parameter of one stratum, with its start and whether it is held."""
        given_start, given_fixed = self.given(name)
        start = self._of_stratum(given_start, stratum, strata)
        fixed = self._of_stratum(given_fixed, stratum, strata)
        transform, default = self.parameters[name]
        value = next((float(value) for value in (fixed, start, default) if value is not None), None)
        kind = self.kinds_of.get(name, Kind.VARIANCE_FUNCTION)
        scalar = Scalar(f"error.{name}", transform, value, fixed=fixed is not None, kind=kind)
        if not stratum:
            return scalar
        return replace(scalar, name=f"{scalar.name}[{stratum}]", stem=scalar.name)

    def stems(self) -> list[str]:
        """The names of its parameters, without any stratum."""
        return [f"error.{name}" for name in self.parameters]

    def _of_stratum(self, given: Any, stratum: str | None, strata: Sequence[str | None]) -> Any:
        """The stratum's own value in a dict, or None; a single value serves every stratum."""
        if not isinstance(given, Mapping):
            return given
        by_label = {label(key): value for key, value in given.items()}
        if unknown := [key for key in by_label if key not in strata]:
            raise ModelError(f"{type(self).__name__} has no stratum {unknown[0]!r}. Its strata are {list(strata)}.")
        return by_label.get(stratum)  # type: ignore[arg-type]

    def expression(self, context: Context) -> Expr:
        """The function on every row, stratum by stratum."""
        strata: Mapping[Any, Expr] = context.strata(self.groups) if self.groups else {None: ONE}
        result = ZERO
        for stratum, indicator in strata.items():
            values = [context.declare(self.scalar(name, stratum, list(strata))) for name in self.parameters]
            result = ifelse(indicator, self.squared(self.covariates[0], *values), result)
        return result


class VarFixed(Var):
    """Variance proportional to a covariate: ``VarFixed("~ age")``.

    Parameters
    ----------
    value, form
        The formula, as either.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, weights=pn.VarFixed("~ I(Time + 1)")).estimates.index[-1]
    'sigma'
    """

    def __init__(self, value: str | None = None, form: str = "~ 1") -> None:
        super().__init__(value, form)

    def squared(self, v: Expr, /, *values: Expr) -> Expr:
        return absolute(v)


class VarPower(Var):
    """SD = sigma |v|^power, where v is the covariate in ``form``. The parameter is ``error.power``.

    Parameters
    ----------
    value
        The parameter's starting value, or a dict of them by stratum. The formula may come first in its place.
    form
        ``"~ covariate | strata"``. The covariate is by default the prediction, ``fitted(.)``.
    fixed
        A value at which to hold the parameter, or a dict of them by stratum.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, weights=pn.VarPower()).estimates.index[-1]
    'error.power'
    """

    parameters: ClassVar = {"power": (IDENTITY, 0.0)}

    def squared(self, v: Expr, /, *values: Expr) -> Expr:
        (power,) = values
        return absolute(v) ** (2 * power)


class VarExp(Var):
    """SD = sigma exp(expon v), where v is the covariate in ``form``. The parameter is ``error.expon``.

    Parameters
    ----------
    value
        The parameter's starting value, or a dict of them by stratum. The formula may come first in its place.
    form
        ``"~ covariate | strata"``. The covariate is by default the prediction, ``fitted(.)``.
    fixed
        A value at which to hold the parameter, or a dict of them by stratum.

    Examples
    --------
    >>> pn.gls("follicles ~ Time", ovary, weights=pn.VarExp(form="~ Time")).estimates.index[-1]
    'error.expon'
    """

    parameters: ClassVar = {"expon": (IDENTITY, 0.0)}

    def squared(self, v: Expr, /, *values: Expr) -> Expr:
        (expon,) = values
        return exp(2 * expon * v)


class VarIdent(Var):
    """One SD per stratum, ``VarIdent(form="~ 1 | SEX")``: sigma for the first, times ``error.ratio[level]`` after.

    Parameters
    ----------
    value
        Starting ratios, by stratum. The formula may come first in its place.
    form
        ``"~ 1 | strata"``.
    fixed
        Ratios to hold, by stratum.

    Examples
    --------
    >>> pn.gls("uptake ~ conc", pn.datasets.load("co2"), weights=pn.VarIdent("~ 1 | Type")).estimates.index[-1]
    'error.ratio[Mississippi]'
    """

    parameters: ClassVar = {"ratio": (LOG, 1.0)}

    def __init__(self, value: Value | str = None, form: str = "~ 1", fixed: Any = None) -> None:
        super().__init__(value, form, fixed)

    def expression(self, context: Context) -> Expr:
        strata = context.strata(self.groups) if self.groups else {}
        named: set[str] = set()
        for given in (self.value, self.fixed):
            if isinstance(given, Mapping):
                named.update(map(label, given))
        reference = next((stratum for stratum in strata if stratum not in named), None)
        if strata and reference is None:
            raise ModelError("VarIdent gives ratios to one stratum: leave that one out of value and fixed.")
        result = ONE
        for stratum, indicator in strata.items():
            if stratum != reference:
                ratio = context.declare(self.scalar("ratio", stratum, list(strata)))
                result = ifelse(indicator, ratio**2, result)
        return result


class _TwoParameters(Var):
    """Each parameter's start is an argument of its own name, and ``fixed`` is a dict by parameter."""

    def given(self, name: str) -> tuple[Any, Any]:
        fixed = self.fixed or {}
        if not (isinstance(fixed, Mapping) and set(fixed) <= set(self.parameters)):
            raise ModelError(f"{type(self).__name__} takes fixed as a dict with keys among {list(self.parameters)}.")
        return getattr(self, name), fixed.get(name)


class VarConstPower(_TwoParameters):
    """SD = sigma (const + |v|^power). The parameters are ``error.const`` and ``error.power``.

    Parameters
    ----------
    const, power
        Their starting values.
    form
        ``"~ covariate | strata"``. The covariate is by default the prediction, ``fitted(.)``.
    fixed
        A dict of those to hold, as ``{"power": 1}``.

    Examples
    --------
    >>> pn.refit(fit, error=pn.VarConstPower(fixed={"power": 1})).estimates.index[-2:].tolist()
    ['error.const', 'error.power']
    """

    parameters: ClassVar = {"const": (LOG, 1.0), "power": (IDENTITY, 0.5)}

    def __init__(self, const: Value = None, power: Value = None, form: str = "~ fitted(.)", fixed: Any = None) -> None:
        super().__init__(None, form, fixed)
        self.const = const
        self.power = power

    def squared(self, v: Expr, /, *values: Expr) -> Expr:
        const, power = values
        return (const + absolute(v) ** power) ** 2


class VarConstProp(_TwoParameters):
    """SD = sqrt(const^2 + prop^2 v^2), with ``error.const`` and ``error.prop``. sigma would be redundant, and is 1.

    Parameters
    ----------
    const, prop
        Their starting values.
    form
        ``"~ covariate | strata"``. The covariate is by default the prediction, ``fitted(.)``.
    fixed
        A dict of those to hold, as ``{"const": 0.1}``.

    Examples
    --------
    >>> pn.refit(fit, error=pn.VarConstProp()).estimates.index[-2:].tolist()
    ['error.const', 'error.prop']
    """

    scaled = False
    parameters: ClassVar = {"const": (FOLDED, None), "prop": (FOLDED, None)}
    kinds_of: ClassVar = {"const": Kind.ADDITIVE, "prop": Kind.PROPORTIONAL}

    def __init__(self, const: Value = None, prop: Value = None, form: str = "~ fitted(.)", fixed: Any = None) -> None:
        super().__init__(None, form, fixed)
        self.const = const
        self.prop = prop
        self.scaled = bool(fixed)

    def squared(self, v: Expr, /, *values: Expr) -> Expr:
        const, prop = values
        return const**2 + (prop * v) ** 2


class VarComb(Var):
    """The product of variance functions. A parameter name that recurs gets its position: ``error.power.2``.

    Parameters
    ----------
    functions
        The ``Var*`` objects to multiply.

    Examples
    --------
    >>> weights = pn.VarComb(pn.VarPower(), pn.VarExp(form="~ Time"))
    >>> pn.gls("follicles ~ Time", ovary, weights=weights).estimates.index[-2:].tolist()
    ['error.power', 'error.expon']
    """

    def __init__(self, *functions: Var) -> None:
        if not functions or not all(isinstance(function, Var) for function in functions):
            raise ModelError(
                'VarComb takes variance functions, such as VarComb(VarIdent(form="~ 1 | SEX"), VarPower()).'
            )
        self.functions = list(functions)
        self.covariates = [expr for function in functions for expr in function.covariates]
        self.groups = tuple(name for function in functions for name in function.groups)
        self.scaled = all(function.scaled for function in functions)

    def arguments(self) -> dict[str, Any]:
        return {"functions": self.functions}

    def stems(self) -> list[str]:
        found: list[str] = []
        for position, function in enumerate(self.functions, 1):
            found += [f"{stem}.{position}" if stem in found else stem for stem in function.stems()]
        return found

    def expression(self, context: Context) -> Expr:
        result = ONE
        taken: set[str] = set()

        def declare(position: int, scalar: Scalar) -> Expr:
            name = f"{scalar.name}.{position}" if scalar.name in taken else scalar.name
            taken.add(name)
            return context.declare(replace(scalar, name=name))

        for position, function in enumerate(self.functions, 1):
            result *= function.expression(replace(context, declare=partial(declare, position)))
        return result


def residual_stems(error: str | Var) -> list[str]:
    """The names of an error model's parameters, without any endpoint or stratum."""
    if error == "combined":
        return [ADDITIVE.name, PROPORTIONAL.name]
    return [SIGMA.name] if isinstance(error, str) else [SIGMA.name, *error.stems()]


def variance(error: str | Var, context: Context) -> Expr:
    """The residual variance of one endpoint, in terms of ``FITTED``."""
    if error == "combined":
        add = context.declare(ADDITIVE)
        prop = context.declare(PROPORTIONAL)
        return add**2 + (prop * FITTED) ** 2
    if isinstance(error, str):
        sigma = context.declare(SIGMA)
        sd = sigma * FITTED if error == "proportional" else sigma
        return sd**2
    sigma = context.declare(SIGMA if error.scaled else replace(SIGMA, start=1.0, fixed=True))
    return sigma**2 * error.expression(context)
