"""An arm of a study: one model and one method, applied to every replicate."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypedDict

import numpy as np
import pandas as pd

from pynlmeode.errors import ModelError
from pynlmeode.estimators.fitting import fit, fit_on_branch
from pynlmeode.estimators.methods import carried_options, covariance_named, refuse_unserved
from pynlmeode.estimators.penalties import read_priors
from pynlmeode.model.language import expression
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.model import Model
from pynlmeode.model.old_rules import OldRule
from pynlmeode.problem.columns import Columns
from pynlmeode.problem.levels import Labels, knowing_levels
from pynlmeode.problem.problem import Problem
from pynlmeode.results import methods as method_table
from pynlmeode.results.estimate import Settings
from pynlmeode.results.fit import Fit
from pynlmeode.results.methods import METHODS
from pynlmeode.results.saving import model_identity
from pynlmeode.studies.arguments import refuse_recoding
from pynlmeode.studies.resampling.two_stages import both_stages, refuse_other_pk_data
from pynlmeode.studies.sequential.likelihood import BothStages
from pynlmeode.studies.sequential.result import SequentialFit

Method = str | Callable[[Model, pd.DataFrame], Any]  # a name in the method table, or the user's own estimator
Inheritance = Callable[[Fit, method_table.Method], dict[str, Any]]
COLUMNS = ("estimate", "se", "lower", "upper")
RESERVED = ("replicate", "model", "method", "converged", "llf", "cause")  # the other columns of a study's tables
_DEFAULTS = {
    name: parameter.default
    for name, parameter in inspect.signature(fit).parameters.items()
    if parameter.kind is parameter.KEYWORD_ONLY and name not in ("threads", "progress")
}


class Record(TypedDict):
    """One fit, as plain data. ``cause`` is empty unless it failed."""

    cause: str
    llf: float
    values: list[list[float]]  # for each parameter, the COLUMNS
    evaluations: float
    iterations: float
    seconds: float
    messages: str


@dataclass(frozen=True)
class Arm:
    """A model and a method, with the ``options`` of ``fit`` if the method is one of ours."""

    model_name: str
    method_name: str
    model: Model
    identity: dict[str, Any]  # by which a checkpoint knows the model
    method: Method
    options: dict[str, Any]
    names: list[str]  # of the model's parameters
    free: list[str]  # those that are not held
    levels: dict[expression.Expr, list[str]]  # of the model's factors
    on_branch: bool  # whether it starts at the truth or at a fit's estimates, and so keeps to their side of a flip-flop
    stages: BothStages | None = None  # for a sequential result: what is fitted in place of ``model``

    def failure(self, cause: str) -> Record:
        """The record of a fit that gave no estimates."""
        return Record(
            cause=cause,
            llf=math.nan,
            values=[[math.nan] * len(COLUMNS) for _ in self.names],
            evaluations=math.nan,
            iterations=math.nan,
            seconds=0.0,
            messages="",
        )

    def run(self, data: pd.DataFrame) -> Record:
        """Fit one replicate."""
        began = time.perf_counter()
        try:
            record = self._fitted(data)
        except Exception as error:  # whatever stops one fit is that replicate's result
            record = self.failure(f"{type(error).__name__}: {error}")
        record["seconds"] = time.perf_counter() - began
        return record

    def _fitted(self, data: pd.DataFrame) -> Record:
        for factor, levels in self.levels.items():  # without one, the coefficients would change their meaning
            _, present = Columns(data, ()).codes(factor)
            if absent := set(levels) - set(present):
                name = expression.names([factor])[0]
                return self.failure(f"The replicate lacks the level {min(absent)!r} of {name}. Draw within strata.")
        result: Any
        if self.stages:
            result = self.stages.fit(data, self.method_name, threads=1, progress=False, **self.options)
        elif isinstance(self.method, str):
            fitter = fit_on_branch if self.on_branch else fit
            result = fitter(self.model, data, self.method, threads=1, progress=False, **self.options)
        else:
            result = self.method(self.model, data.copy())

        estimates = result.estimates
        if lost := [name for name in self.free if name not in estimates.index]:
            return self.failure(f"The fit has no estimate of {', '.join(lost)}.")
        values = estimates[list(COLUMNS)].reindex(self.names).to_numpy(float)
        free_estimates = values[np.isin(self.names, self.free), 0]
        cause = ""
        if not result.converged:
            status = getattr(result, "status", None)  # the user's own estimator need not have one
            cause = f"The fit has not converged: {status}." if status else "The fit has not converged."
        elif not (math.isfinite(result.llf) and np.isfinite(free_estimates).all()):
            cause = "An estimate or the likelihood is not finite."
        return Record(
            cause=cause,
            llf=float(result.llf),
            values=values.tolist(),
            evaluations=float(getattr(result, "evaluations", math.nan)),
            iterations=float(getattr(result, "iterations", math.nan)),
            seconds=0.0,
            messages=" ".join(getattr(result, "messages", ())),
        )


def run_arms(arms: Sequence[Arm], data: pd.DataFrame | str) -> list[Record]:
    """A worker's job: fit one replicate, or pass on why it has no data."""
    return [arm.failure(data) if isinstance(data, str) else arm.run(data) for arm in arms]


def read_records(arms: Sequence[Arm], saved: Sequence[Mapping[str, Any]]) -> list[Record]:
    """A replicate's records from a checkpoint, with each field's type and shape checked."""
    return [
        Record(
            cause=str(plain["cause"]),
            llf=float(plain["llf"]),
            values=np.array(plain["values"], float).reshape(len(arm.names), len(COLUMNS)).tolist(),
            evaluations=float(plain["evaluations"]),
            iterations=float(plain["iterations"]),
            seconds=float(plain["seconds"]),
            messages=str(plain["messages"]),
        )
        for plain, arm in zip(saved, arms, strict=True)
    ]


def inherited_options(earlier: Fit, method: method_table.Method) -> dict[str, Any]:
    """The options that replicates by this method take from a fit. They have standard errors even if it has none."""
    options = carried_options(earlier.settings, method)
    return options | {"covariance": options["covariance"] or "default"}


def make_arms(
    source: Model | Fit,
    models: Mapping[str, Model | Fit] | None,
    methods: Method | Sequence[Method],
    options: Mapping[str, Any],
    data: pd.DataFrame,
    inherit: Inheritance = inherited_options,
    old_rules: Sequence[OldRule] = (),
    response_levels: Mapping[str | None, Labels] | None = None,
) -> list[Arm]:
    """Every model with every method. What could not fit data like this is refused now, not in each replicate.

    A response keeps the ``response_levels`` of its endpoint, even in a replicate that lacks one.
    """
    if unknown := [name for name in options if name not in _DEFAULTS]:
        raise ModelError(f"bootstrap has no argument {unknown[0]!r}.{suggest(unknown[0], _DEFAULTS)}")
    models = {"model": source} if models is None else models
    if not (isinstance(models, Mapping) and models and all(isinstance(m, Model | Fit) for m in models.values())):
        raise ModelError('models must be a dict of models or fits by name, as in {"base": base, "full": full}.')
    named_methods = _by_name(methods)

    arms = []
    for model_name, given in models.items():
        sequential = given if isinstance(given, SequentialFit) and given.first_stage else None
        if sequential:
            refuse_other_pk_data(sequential)
        stated = given.initial_model if isinstance(given, Fit) else given
        _refuse_other_coding(source, knowing_levels(stated.following(old_rules), response_levels or {}), data)
        if isinstance(given, Fit):
            estimates = given.start_values()
            model = given.initial_model.update(start=estimates)
            identity = model_identity(given.initial_model, estimates)
        else:
            model = given
            identity = model_identity(given)
        model = knowing_levels(model.following(old_rules), response_levels or {})
        problem = Problem(model, data, searching=True)
        parameters = problem.parameters
        if taken := [name for name in parameters.names if name in RESERVED]:
            raise ModelError(f"{taken[0]!r} is a column of the study's tables. Rename that parameter.")
        free = [entry.name for entry in parameters.table if not entry.held]
        earlier = given if isinstance(given, Fit) else source
        for method_name, method in named_methods.items():
            own: dict[str, Any] = {}
            if isinstance(method, str):
                if isinstance(earlier, Fit):
                    own = inherit(earlier, METHODS[method])
                own |= options
                settings = Settings(method, **(_DEFAULTS | own))
                covariance_named(settings.covariance, settings.estimator)
                refuse_unserved(problem, settings)
                read_priors(parameters, settings.priors)
            arm = Arm(
                model_name=str(model_name),
                method_name=method_name,
                model=model,
                identity=identity,
                method=method,
                options=own,
                names=parameters.names,
                free=free,
                levels=parameters.coding.levels,
                on_branch=isinstance(given, Fit) or given is source,
            )
            arms.append(_in_two_stages(arm, sequential, options, response_levels or {}) if sequential else arm)
    return arms


def _in_two_stages(
    arm: Arm, result: SequentialFit, options: Mapping[str, Any], response_levels: Mapping[str | None, Labels]
) -> Arm:
    """The arm that repeats a sequential result. The PK stage keeps its own method while the PD stage does."""
    if not isinstance(arm.method, str):
        raise ModelError(f"A sequential result is refitted by our own methods, and not by {arm.method_name}.")
    if options.get("priors"):
        raise ModelError("The bootstrap of a sequential result takes no priors. Those of its PK fit are kept.")
    pk_method = result.pk.settings.estimator if arm.method == result.pd.method else METHODS[arm.method]
    is_usual = pk_method is method_table.default_method(censored=False)  # which gives way if a replicate is censored
    pk_options = inherited_options(result.pk, pk_method) | {"method": None if is_usual else pk_method.name}
    stages = both_stages(result, pk_options | dict(options), response_levels)
    pk_table = result.pk.problem.parameters.table
    names = list(result.estimates.index)  # the PK stage's come first
    held = {name for name, entry in zip(names, pk_table, strict=False) if entry.held} | set(arm.names) - set(arm.free)
    return replace(
        arm,
        stages=stages,
        identity=arm.identity | {"approach": result.approach, "PK method": pk_method.name},
        names=names,
        free=[name for name in names if name not in held],
    )


def _refuse_other_coding(source: Model | Fit, model: Model, data: pd.DataFrame) -> None:
    """Replicates on a new design are simulated with a fit's centres and levels, but refitted with the design's."""
    if isinstance(source, Fit) and data is not source.data:
        simulated = source.problem.parameters
    elif isinstance(source, Model) and source.fitted:
        simulated = Problem(source, data).parameters
    else:
        return
    refitted = Problem(model, data, searching=True).parameters
    refuse_recoding(simulated, refitted, "in the fit and in the new design")


def _by_name(methods: Method | Sequence[Method]) -> dict[str, Method]:
    listed = [methods] if isinstance(methods, str) or callable(methods) else list(methods)
    named = {_name(method): method.lower() if isinstance(method, str) else method for method in listed}
    if not named or len(named) < len(listed):
        raise ModelError("methods must list one or more methods, each with a name of its own.")
    return named


def _name(method: Any) -> str:
    if isinstance(method, str) and method.lower() in METHODS:
        return method.lower()
    name = getattr(method, "name", getattr(method, "__name__", None))
    if callable(method) and isinstance(name, str):
        return name
    raise ModelError(
        f"A method is one of {', '.join(map(repr, METHODS))}, or a callable method(model, data) with a name; "
        f"not {method!r}."
    )
