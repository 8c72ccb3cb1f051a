"""A model and its data, as a script for R's nlme and the table that the script reads."""

from __future__ import annotations

import math
from collections.abc import Mapping
from os import PathLike
from pathlib import Path

import numpy as np
import pandas as pd

import pynlmeode as pn
from pynlmeode.data.columns import group_codes
from pynlmeode.estimators.starts import Start
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.model.language.expression import ONE, ZERO, Expr, dependents, leaves, names, symbol
from pynlmeode.model.language.history import calls, function_of
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.residual import by_endpoint
from r_compat import data_file, session, syntax
from r_compat.effects import Effects
from r_compat.errors import InexpressibleError
from r_compat.records import Records
from r_compat.structures import Variance, correlation
from r_compat.syntax import call, logical, long_call, number, string

START_RTOL = 1e-6  # of the solver, while starting values are chosen from the data


def given_starts(problem: Problem) -> dict[str, float]:
    """The model's starting values. Those that it leaves out are chosen as for any fit, but R chooses its own SDs."""
    parameters = problem.parameters
    starts = {coefficient.name: coefficient.value for coefficient in parameters.fixed}
    for coefficient in parameters.residual:
        starts[coefficient.name] = float(coefficient.transform.inverse(coefficient.value))
    if any(map(math.isnan, starts.values())):
        with np.errstate(all="ignore"):
            chosen = parameters.values(Start(Evaluator(problem, 1, Numerics(START_RTOL))).theta)[0]
        starts = {name: value for name, value in zip(parameters.names, chosen, strict=True) if name in starts}
    for block in parameters.blocks:
        starts |= {name: value for name, value in zip(block.names, block.given, strict=True) if not math.isnan(value)}
    return starts


def bind(model: pn.Model, data: pd.DataFrame) -> Problem:
    """The model on its data, unless it is of a kind that nlme does not have."""
    if not isinstance(model, pn.Model):
        raise pn.ModelError(f"Give a Model and then the data, not {type(model).__name__}.")
    if model.system.lines["diffusion"]:
        raise InexpressibleError("diffusion")
    if model.mixture:
        raise InexpressibleError("a mixture")
    if any(endpoint.error is None for endpoint in model.endpoints):
        raise InexpressibleError("a formula that states a distribution. For a normal one, give the mean and error=")
    if model.parameters_on_left:
        raise InexpressibleError("a parameter on the formula's left side")
    if model.system.lines["transit"]:
        raise InexpressibleError("transit(), for an estimated number of transit compartments")
    if model.system.lines["empty"]:
        raise InexpressibleError("empty()")
    for history_call in calls(model.modelled_expressions()):
        raise InexpressibleError(f"{function_of(history_call)}()")
    problem = Problem(model, data)
    if problem.censored:
        raise InexpressibleError("censored observations")
    if any(model.interpolation.get(name) == "previous" for name in problem.observations.grouping):
        raise InexpressibleError("a grouping column that is carried forward")
    return problem


def _is_linear(model: pn.Model) -> bool:
    """Whether the derivatives are linear in the states."""
    derivatives = list(model.system.lines["d/dt"].values())
    with_states = dependents(derivatives, map(symbol, model.states))
    for node in with_states:
        has_states = [argument in with_states for argument in node.args]
        if node.op == "mul":
            linear = not all(has_states)
        elif node.op == "div":
            linear = not has_states[1]
        else:
            linear = node.op in ("symbol", "add", "sub", "neg")
        if not linear:
            return False
    return True


class Translation:
    """A problem in R.

    body: R code that takes ``records`` and leaves nlme's ``fit``. frame: those records.
    start: the starting or held value of each of our parameters that has one.
    reported: for each estimated variance parameter, the R expression that gives it.
    r_parameters: for each parameter of a variance function, nlme's name for it, such as "power".
    """

    def __init__(self, problem: Problem, start: Mapping[str, float] | None = None, reml: bool = False) -> None:
        self.problem = problem
        self.model = problem.model
        self.start = start or given_starts(problem)
        self.records = Records(problem)
        if reml and not (self.model.levels or self.records.linear):
            raise InexpressibleError("REML without random effects: gnls() has only ML")
        variance = Variance(self.records, self.start)
        self.effects = Effects(self.records, self.start, variance.sigma_start)
        self._refuse_changing_rates()
        structure, correlations = correlation(self.records, self.start)
        self.reported = self.effects.reported | variance.reported | correlations
        self.r_parameters = variance.r_parameters
        self._covariates: dict[str, None] = {}  # the columns that the model's functions read, in order

        # This may add columns to the records, so it comes before they are listed.
        model_lines = self._linear_model if self.records.linear else self._nonlinear_model
        definition, search = model_lines(variance, structure, reml)
        self.frame = self.records.frame()

        estimates = [(string(name), code) for name, code in self.reported.items()]
        self.body = "\n".join(
            [
                "# The observations, with the columns that the formulas use.",
                "observations <- observed_records(records)",
                *(f"observations${name} <- with(observations, {code})" for name, code in self.records.derived.items()),
                *definition,
                "\n# The variance parameters, under pynlmeode's names.",
                f"variances <- function(fit, sigma = fit$sigma) {long_call('c', estimates)}",
                f"\nfit <- {search}\n",
            ]
        )

    def _nonlinear_model(self, variance: Variance, structure: str | None, reml: bool) -> tuple[list[str], str]:
        """The lines that define the model for ``nlme()`` or ``gnls()``, and the call that fits it."""
        system = self._system()
        fit_call = self._fit_call(variance.weights, structure, reml)
        starts = [(string(c.label), number(self.start[c.name])) for c in self.effects.coefficients]
        lines = [
            "\n# The model. Each function takes the parameters and covariates, as vectors.",
            f"system <- {system}",
            f"pynlmeode_model <- {self._model_function()}",
            f"\nstart <- {long_call('c', starts)}",
            f"fit_from <- function(start, control) {fit_call}",
        ]
        kind = {"mixed": logical(self.model.levels), "integrated": logical(self.model.states)}
        return lines, call("converge", "fit_from", "start", **kind, sigma=variance.held_sigma)

    def _linear_model(self, variance: Variance, structure: str | None, reml: bool) -> tuple[list[str], str]:
        """The same for ``lme()`` or ``gls()``, which need no start for the coefficients."""
        mixed = bool(self.model.levels)
        response = self.records.derive(self.model.endpoints[0].response, "response")
        arguments = [
            ("fixed" if mixed else "model", f"{response} {self.effects.fixed}"),
            ("data", "observations"),
            ("random", self.effects.random if mixed else None),
            ("weights", variance.weights),
            ("correlation", structure),
            ("method", string("REML" if reml else "ML")),
            ("control", "control"),
        ]
        lines = [f"\nfit_from <- function(start, control) {long_call('lme' if mixed else 'gls', arguments)}"]
        return lines, call("converge_linear", "fit_from", sigma=variance.held_sigma)

    def _refuse_changing_rates(self) -> None:
        """The script reads a modelled rate once, as its infusion starts. The engine reads it on every interval."""
        if not self.model.states:
            return
        observations = self.problem.observations
        changing = {"t", observations.events.roles["TIME"]}
        for level, effects in enumerate(self.effects.effects):
            groups = group_codes(self.problem.data, observations.grouping[: level + 1])
            if self.records.changes_within_a_system(groups):
                changing |= {effect.parameter for effect in effects}
        for state, dosing in self.problem.schedule.dosing.items():
            inputs = [dosing.rate, *(self.effects.meanings.get(name, ZERO) for name in names([dosing.rate]))]
            covariates = [leaf for leaf in leaves(inputs) if self._is_column(leaf)]
            if changing & set(names(inputs)) or any(map(self.records.varies, covariates)):
                raise InexpressibleError(f"a modelled rate({state}) that changes with time or within a subject")

    def _is_column(self, leaf: Expr) -> bool:
        name = names([leaf])[0]
        return name not in self.model.parameters and not isinstance(name, tuple) and name in self.problem.data

    def _fit_call(self, weights: str | None, structure: str | None, reml: bool) -> str:
        """The call of ``nlme()``, or of ``gnls()`` if there are no random effects."""
        effects = self.effects
        left_side = by_endpoint(self.model, [endpoint.response for endpoint in self.model.endpoints])
        formula = f"{self.records.derive(left_side, 'response')} ~ {call('pynlmeode_model', *effects.sizes, '.record')}"
        first = [("model", formula), ("data", "observations")]
        residuals = [("weights", weights), ("correlation", structure)]
        last = [("start", "start"), ("control", "control")]
        if not self.model.levels:
            return long_call("gnls", [*first, ("params", effects.fixed), *residuals, *last])
        mixed = [("fixed", effects.fixed), ("random", effects.random), ("groups", f"~ {'/'.join(effects.groups)}")]
        method = ("method", string("REML" if reml else "ML"))
        return long_call("nlme", [*first, *mixed, *residuals, method, *last])

    def _model_function(self) -> str:
        """The call of ``model_function`` in ``fitting.R``."""
        sizes = call("c", **{name: f"{size:.3g}" for name, size in self.effects.sizes.items()})
        inner_levels = self.problem.observations.grouping[1 : len(self.effects.groups)]
        innermost = string(self.records.text(inner_levels[-1])) if inner_levels else None
        return call("model_function", "system", "records", "observations", sizes=sizes, group=innermost)

    def _data_leaf(self, leaf: Expr) -> str:
        """R's name for a leaf that is data, the time, or one of nlme's parameters."""
        if isinstance(leaf.value, tuple):  # ("nlme", its name)
            return str(leaf.value[1])
        roles = self.problem.observations.events.roles
        if leaf.op == "level":
            self._covariates[self.records.text(names([leaf])[0])] = None
            return self.records.leaf(leaf)
        if self.model.states and leaf.value in ("t", roles["TIME"]):
            return "t"
        is_time = leaf.value == "t" and ("t" not in self.problem.data or "TIME" in self.model.columns)
        name = self.records.number(roles["TIME"] if is_time else leaf.value)
        self._covariates[name] = None
        return name

    def _identifier(self, name: str) -> str:
        """R's name for one of the model's parameters or states."""
        return self.records.names(("parameter", name), name)

    def _model_leaf(self, leaf: Expr) -> str:
        if leaf.op == "symbol" and (leaf.value in self.model.parameters or leaf.value in self.model.states):
            return self._identifier(leaf.value)
        return self._data_leaf(leaf)

    def _function(self, results: Mapping[str, Expr], of_data: bool = False) -> str:
        """An R function from a list ``p`` to a list of these results.

        They are in the model's parameters and states; or, if ``of_data``, in the data and nlme's parameters alone.
        """
        definitions = self.model.system.lines["name"]
        defined = {expr: self.records.names(("defined", name), name) for name, expr in definitions.items()}
        roots = list(results.values())
        if of_data:
            steps, texts = syntax.statements(roots, self._data_leaf)
        else:
            steps, texts = syntax.statements(roots, self._model_leaf, defined, self.model.curves)
        result = long_call("list", zip(results, texts, strict=True))
        return f"function(p) with(p, {syntax.block([*steps, result])})"

    def _system(self) -> str:
        """The list that describes the model to ``fitting.R`` and ``events.R``."""
        states = {state: self._identifier(state) for state in self.model.states}
        meanings = {name: expr for name, expr in self.effects.meanings.items() if name in self.problem.used}
        individual = {self._identifier(name): expr for name, expr in meanings.items()}
        mean = by_endpoint(self.model, [endpoint.mean for endpoint in self.model.endpoints])
        parts = {
            "individual": self._function(individual, of_data=True),
            "prediction": self._function({"value": mean}),
        }
        if states:
            parts |= self._state_functions(states)
            parts["states"] = syntax.literal(list(states.values()))
            parts |= self._interpolated_covariates()
            if {"t", self.problem.observations.events.roles["TIME"]} & set(names(meanings.values())):
                parts["timed"] = "TRUE"
            # Finding steady states with lsoda takes minutes, which linear equations can be spared.
            if len(self.problem.schedule.steady_rows()) and _is_linear(self.model):
                parts["exponential"] = "TRUE"
        parts["covariates"] = syntax.literal(list(self._covariates))
        return long_call("list", parts.items())

    def _state_functions(self, states: Mapping[str, str]) -> dict[str, str]:
        """The derivatives; and the initial values and properties of doses, where any is not the default.

        Whatever cannot affect an observation is left out, since its covariates need not be in the data.
        """
        lines = self.model.system.lines
        given = {kind: {state: lines[kind].get(state) for state in self.problem.states} for kind in ("d/dt", "initial")}
        dosing = self.problem.schedule.dosing
        for kind, field in (("f", "fraction"), ("alag", "lag"), ("rate", "rate"), ("dur", "duration")):
            given[kind] = {state: getattr(properties, field) for state, properties in dosing.items()}
        functions = {}
        for kind, by_state in given.items():
            default = ONE if kind == "f" else ZERO
            results = {identifier: by_state.get(state) or default for state, identifier in states.items()}
            if kind == "d/dt":
                functions["derivatives"] = self._function(results)
            elif any(expr is not default for expr in results.values()):
                functions[kind] = self._function(results)
        return functions

    def _interpolated_covariates(self) -> dict[str, str]:
        """The columns that are carried forward between records, and those that are interpolated."""
        parts = {}
        for rule in ("previous", "linear"):
            sources = self.records.sources
            columns = [name for name in self._covariates if self.model.interpolation.get(sources[name]) == rule]
            if columns:
                parts[rule] = syntax.literal(columns)
        return parts

    @property
    def helpers(self) -> str:
        """The R functions that ``body`` calls."""
        files = ["fitting.R", "events.R"] if self.model.states else ["fitting.R"]
        return "\n".join(map(session.source, files))

    @property
    def script(self) -> str:
        """The whole script, which reads ``helpers.R`` and ``data.csv`` from its own folder."""
        classes = ["numeric" if data_file.is_numeric(column) else "character" for _, column in self.frame.items()]
        renamed = [
            f"# {name} is the column {string(old)}." for name, old in self.records.sources.items() if name != old
        ]
        return "\n".join(
            [
                f"# A model of pynlmeode {pn.__version__}, for R's nlme. Run it with: Rscript model.R",
                'script <- sub("^--file=", "", grep("^--file=", commandArgs(), value = TRUE))',
                'script <- gsub("~+~", " ", script, fixed = TRUE)',
                'folder <- if (length(script) && !sys.nframe()) dirname(script) else "."',
                "library(nlme)",
                'source(file.path(folder, "helpers.R"))\n',
                *renamed,
                'records <- read_records(\n  file.path(folder, "data.csv"),',
                f"  classes = {syntax.literal(classes)}\n)\n",
                self.body,
                "print(summary(fit))\nprint(variances(fit))",
                'cat(sprintf("Log-likelihood: %.4f\\n", logLik(fit)))\n',
            ]
        )

    def write(self, folder: str | PathLike[str]) -> Path:
        """Write the script's three files, and give the path of ``model.R``."""
        path = Path(folder)
        path.mkdir(parents=True, exist_ok=True)
        data_file.write(self.frame, path / "data.csv")
        (path / "helpers.R").write_text(self.helpers, encoding="utf-8")
        (path / "model.R").write_text(self.script, encoding="utf-8")
        return path / "model.R"


def write_script(model: pn.Model, data: pd.DataFrame, folder: str | PathLike[str], *, reml: bool = False) -> Path:
    """Write ``model.R``, ``helpers.R`` and ``data.csv``, which fit the model without Python. This needs no R.

    Gives the path of ``model.R``. Files of those names in the folder are replaced. Text in ``data.csv`` that a
    spreadsheet would run as a formula is percent-encoded, and the script decodes it.

    Parameters
    ----------
    model
        A ``Model``.
    data
        A DataFrame of records.
    folder
        Where to write them.
    reml
        Fit by REML.

    Returns
    -------
    pathlib.Path
        ``model.R``.

    Examples
    --------
    >>> r_compat.write_script(model, data, "theoph").name
    'model.R'
    """
    return Translation(bind(model, data), reml=reml).write(folder)
