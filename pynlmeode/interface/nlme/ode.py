"""Model functions that stand for a system of ODEs: nlmeODE's model list, and nlme's phenoModel and quinModel."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.data.columns import find_column, numeric
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.language.equations import TIME, Equations, Statement
from pynlmeode.model.language.expression import ZERO, Expr, apply, constant, label, substitute, symbol
from pynlmeode.model.language.functions import CURVES, FUNCTIONS, exp, ifelse
from pynlmeode.model.language.parser import Call, Parser, parse
from pynlmeode.model.language.printing import as_text
from pynlmeode.model.preparation import STEADY_STATE, TIME_OF_DOSE


@dataclass(frozen=True)
class Translation:
    """What replaces one call in a formula: its ``value``, and what the ``Model`` and the fit then need."""

    value: Expr
    equations: Equations
    columns: dict[str, str | None]
    subject: str
    interpolation: dict[str, str] = field(default_factory=dict)
    rtol: float | None = None
    every_row_observed: bool = False
    dose_columns: tuple[str, ...] = ()  # as in ``Preparation``


class SystemFunction:
    def translate(self, name: str, args: Sequence[Expr], data: pd.DataFrame, grouping: Sequence[str]) -> Translation:
        """``args`` are the call's arguments."""
        raise NotImplementedError


def _column(arg: Expr, data: pd.DataFrame, name: str) -> str:
    if arg.op != "symbol" or arg.value not in data.columns:
        raise ModelError(f"{name}() needs a data column where it is given {as_text(arg)!r}.")
    return arg.value


def _texts(given: Any) -> list[str]:
    items = given.values() if isinstance(given, Mapping) else [given] if isinstance(given, str) else given
    return [str(item).strip().removeprefix("~").strip() for item in items]


class OdeFunction(SystemFunction):
    def __init__(
        self,
        spec: Mapping[str, Any],
        log_parms: bool,
        rtol: float | None,
        interpolation: Mapping[str, str],
        data: pd.DataFrame | None,
    ):
        self.data = data
        if missing := [key for key in ("DiffEq", "ObsEq", "States", "Parms") if key not in spec]:
            raise ModelError(f"The model list needs DiffEq, ObsEq, States, Parms and Init; it has no {missing[0]}.")
        self.log_parms = log_parms
        self.rtol = rtol
        self.interpolation = dict(interpolation)
        self.states = _texts(spec["States"])
        self.parms = _texts(spec["Parms"])
        self.slopes = [self._parsed(text) for text in _texts(spec["DiffEq"])]
        self.observed = [expr for expr in map(self._parsed, _texts(spec["ObsEq"])) if expr is not ZERO]
        self.initial = self._initial_values(spec.get("Init", [0] * len(self.states)))
        if not len(self.slopes) == len(self.initial) == len(self.states) or not self.observed:
            raise ModelError("DiffEq and Init need one entry for each of States, and ObsEq one that is not 0.")

    def _parsed(self, text: str) -> Expr:
        """An entry of the model list. In it, ``insulin(t)`` is that column, interpolated."""
        tokens = Parser(text, "The model list").tokens
        inputs = {}
        for k, token in enumerate(tokens):
            following = [other.value for other in tokens[k + 1 : k + 4]]
            if token.kind == "name" and following == ["(", "t", ")"] and token.value not in FUNCTIONS:
                self.interpolation.setdefault(token.value, "linear")
                inputs[token.value] = lambda _, column=token.value: symbol(column)
        return parse(text, "The model list", inputs)

    def _initial_values(self, given: Any) -> list[Expr]:
        """True says that a state's initial value is estimated: those are the last of the ``Parms``, in order."""
        entries = list(given.values() if isinstance(given, Mapping) else given)
        estimated = iter(self.parms[len(self.parms) - sum(entry is True for entry in entries) :])
        found = []
        for entry in entries:
            if isinstance(entry, bool):
                found.append(symbol(next(estimated)) if entry else ZERO)
            else:
                found.append(self._parsed(_texts([entry])[0]))
        return found

    def _statements(self, own: Callable[[Expr], Expr]) -> list[Statement]:
        """The system, with nlmeODE's parameters for doses: ``F1``, ``F2``, ..., ``Rate`` and ``Tcrit``."""
        statements = []
        for k, (state, slope, initial) in enumerate(zip(self.states, self.slopes, self.initial, strict=True), 1):
            lines = {"d/dt": slope}
            if initial is not ZERO:
                lines["initial"] = initial
            if f"F{k}" in self.parms:
                lines["f"] = symbol(f"F{k}")
            if "Rate" in self.parms:
                lines["rate"] = symbol("Rate")
            if "Tcrit" in self.parms:
                lines["dur"] = symbol("Tcrit") - TIME
            statements += [Statement(kind, state, own(expr)) for kind, expr in lines.items()]
        return statements

    def translate(self, name: str, args: Sequence[Expr], data: pd.DataFrame, grouping: Sequence[str]) -> Translation:
        count, several = len(self.parms), len(self.observed) > 1
        if not 0 <= len(args) - (count + 2 + several) <= 1:
            expected = ", ".join([*self.parms, "time", "subject", *["type"] * several])
            raise ModelError(f"{name}() takes ({expected}), and then an occasion column if there is one.")
        time, subject, *rest = (_column(arg, data, name) for arg in args[count:])
        kind = rest.pop(0) if several else None
        inner = [column for column in grouping[1:] if column != kind]
        unit = rest[0] if rest else inner[-1] if inner and subject == grouping[0] else subject

        # The Parms go under the function's name, since the formula's own parameters often have the same names.
        renamed = {symbol(parm): symbol(f"{name}.{parm}") for parm in self.parms}

        def own(expr: Expr) -> Expr:
            return substitute([expr], renamed)[0]

        definitions = [
            Statement("name", f"{name}.{parm}", exp(arg) if self.log_parms else arg)
            for parm, arg in zip(self.parms, args, strict=False)
        ]
        equations = Equations((*definitions, *self._statements(own)))
        value = own(self.observed[0])
        if several:
            value = constant(np.nan)  # a type with no observed state has no prediction
            for k, expr in reversed(list(enumerate(self.observed, 1))):
                value = ifelse(apply("eq", symbol(kind), k), own(expr), value)
        columns: dict[str, str | None] = {"TIME": time, "ID": unit}
        columns["AMT"] = find_column(data, "DOSE", {}) or find_column(data, "AMT", {})
        if self.data is not None and self.data is not data and (amount := columns["AMT"]):
            _refuse_lost_doses(self.data, data, list(dict.fromkeys([subject, unit])), time, amount)
        return Translation(value, equations, columns, subject, self.interpolation, self.rtol, every_row_observed=True)


def _refuse_lost_doses(given: pd.DataFrame, fitted: pd.DataFrame, unit: list[str], time: str, amount: str) -> None:
    """nlmeODE takes the doses from its own data, so a script may fit rows that lack some."""
    if not {*unit, time, amount} <= set(given.columns):
        return

    def doses(data: pd.DataFrame) -> list[tuple[tuple[str, ...], float, float]]:
        rows = data.loc[numeric(data, amount) > 0, [*unit, time, amount]].itertuples(index=False)
        return [(tuple(map(label, who)), float(when), float(size)) for *who, when, size in rows]

    if not (lost := set(doses(given)) - set(doses(fitted))):
        return
    ends = fitted.assign(**{time: numeric(fitted, time)}).groupby(unit, observed=True, as_index=False)[time].max()
    last = {tuple(map(label, who)): when for *who, when in ends.itertuples(index=False)}
    for who, when, size in sorted(lost):
        if when <= last.get(who, -np.inf):
            raise DataError(
                f"The data given to nlme_ode has a dose of {size:g} at {time} {when:g} ({'/'.join(unit)} "
                f"{'/'.join(who)}) that the fit's data lacks. To leave out samples and keep their doses, fit all the "
                "rows with subset=. If the fit's doses are right, give nlme_ode no data."
            )


def nlme_ode(
    model: Mapping[str, Any],
    data: pd.DataFrame | None = None,
    log_parms: bool = True,
    *,
    rtol: float | None = None,
    interpolation: Mapping[str, str] | None = None,
    **solver_options: Any,
) -> OdeFunction:
    """nlmeODE's model list (``DiffEq ObsEq States Parms Init``, as text), as a function for ``pn.nlme(functions=...)``.

    Call it in the formula with the ``Parms`` in order, then the time, the subject and, if several states are observed,
    the type. With ``log_parms`` every one of those parameters is a logarithm. The doses are read from the fit's data,
    so ``data`` is not needed; if it is given, a fit that lacks one of its subjects' doses is refused. ``rtol`` can
    tighten the solver's tolerance of 1e-6. ``atol``, ``jac``, ``seq``, ``tcrit``, ``hmin`` and ``hmax`` are accepted,
    and have nothing left to control.

    Parameters
    ----------
    model
        The model list, as a dict.
    data
        Only to check that the fit has all its doses.
    log_parms
        Whether the parameters are logarithms.
    rtol
        The solver's relative tolerance.
    interpolation
        As for a ``Model``.
    solver_options
        nlmeODE's other options.

    Returns
    -------
    OdeFunction
        To name in ``functions`` and call in the formula.

    Examples
    --------
    >>> decay = {"DiffEq": {"dy1dt": "-k*y1"}, "ObsEq": {"c1": "y1"}, "States": ["y1"]}
    >>> functions = {"Decay": pn.nlme_ode(decay | {"Parms": ["k", "start"], "Init": [True]})}
    >>> indometh = pn.datasets.load("indometh").assign(Dose=0)
    >>> formula = "conc ~ Decay(k, start, time, Subject)"
    >>> found = pn.nlme(formula, indometh, random="start ~ 1 | Subject", start=[0, 1], functions=functions)
    >>> np.exp(found.params).round(1).tolist()
    [1.3, 2.0]
    """
    options = {name.lower(): value for name, value in solver_options.items()}
    log_parms = options.pop("logparms", data if isinstance(data, bool) else log_parms)
    if unknown := sorted(options.keys() - {"atol", "jac", "seq", "tcrit", "hmin", "hmax"}):
        raise ModelError(f"nlme_ode has no option {unknown[0]!r}.")
    return OdeFunction(
        model, bool(log_parms), rtol, interpolation or {}, data if isinstance(data, pd.DataFrame) else None
    )


class Phenobarbital(SystemFunction):
    """phenoModel(Subject, time, dose, lCl, lV): one compartment, with boluses."""

    def translate(self, name: str, args: Sequence[Expr], data: pd.DataFrame, grouping: Sequence[str]) -> Translation:
        if len(args) != 5:
            raise ModelError("phenoModel() takes (Subject, time, dose, lCl, lV).")
        subject, time, dose = (_column(arg, data, name) for arg in args[:3])
        log_cl, log_v = args[3:]
        central = symbol("central")
        equations = Equations((Statement("d/dt", "central", -exp(log_cl - log_v) * central),))
        return Translation(central / exp(log_v), equations, {"TIME": time, "ID": subject, "AMT": dose}, subject)


class Quinidine(SystemFunction):
    """quinModel(Subject, time, conc, dose, interval, lV, lKa, lCl): one compartment, with oral doses.

    Its state moves only at dose rows, and a sample applies its own row's parameters to all the time since the last
    dose. So the samples are taken at that dose's time, and carried forward in closed form.
    """

    def translate(self, name: str, args: Sequence[Expr], data: pd.DataFrame, grouping: Sequence[str]) -> Translation:
        if len(args) != 8:
            raise ModelError("quinModel() takes (Subject, time, conc, dose, interval, lV, lKa, lCl).")
        subject, time, _, dose, interval = (_column(arg, data, name) for arg in args[:5])
        log_v, log_ka, log_cl = args[5:]
        log_ke = log_cl - log_v
        depot, central = symbol("depot"), symbol("central")
        since_dose = symbol(time) - TIME
        absorbed = Call("SSfol", (depot, since_dose, log_ke, log_ka, log_cl))
        slopes = (
            Statement("d/dt", "depot", -exp(log_ka) * depot),
            Statement("d/dt", "central", exp(log_ka) * depot - exp(log_ke) * central),
        )
        equations = Equations(slopes, curves=(absorbed,))
        value = CURVES[absorbed.name](*absorbed.args) + central * exp(-exp(log_ke) * since_dose - log_v)
        columns: dict[str, str | None] = {
            "TIME": TIME_OF_DOSE,
            "ID": subject,
            "AMT": dose,
            "II": interval,
            "SS": STEADY_STATE,
        }
        return Translation(value, equations, columns, subject, dose_columns=(subject, time, dose, interval))


BUILT_IN: dict[str, SystemFunction] = {"phenoModel": Phenobarbital(), "quinModel": Quinidine()}
