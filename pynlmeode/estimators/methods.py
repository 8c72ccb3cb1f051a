"""Applying the method table: each method's routine, what it must refuse, and the options that carry over to it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from pkgutil import resolve_name
from typing import Any

import numpy as np

from pynlmeode.errors import ModelError
from pynlmeode.estimators.outcome import Outcome
from pynlmeode.estimators.penalties import CarriedPriors
from pynlmeode.problem.problem import Problem
from pynlmeode.results.estimate import Settings
from pynlmeode.results.methods import METHODS, Algorithm, Feature, Method

# Each is called as routine(evaluator, theta, coordinates, settings, report), and gives an Outcome.
# Importance sampling has none, as it follows a conditional search; see em/search.py.
ROUTINES = {
    Algorithm.CONDITIONAL: "pynlmeode.estimators.conditional.estimator:conditional",
    Algorithm.LINDSTROM_BATES: "pynlmeode.estimators.lindstrom_bates.estimator:lindstrom_bates",
    Algorithm.SAEM: "pynlmeode.estimators.em.saem:saem",
}

# How to do without a feature, for a request that no method can fit.
_WAYS_ROUND = {
    Feature.CENSORING: "leave out the censored rows and their limits",
    Feature.NON_NORMAL: "make every response normal",
    Feature.STATED_SD: "give the residual SD by error= in place of Normal()",
    Feature.LEFT_PARAMETER: "write a number for the parameter on the left side",
    Feature.DIFFUSION: "remove the diffusion",
    Feature.PRIORS: "leave out priors=",
    Feature.MIXTURE: "remove mixture=",
    Feature.REML: "leave out reml=True",
    Feature.BOUNDS: "keep the fixed effects in range with a transform in place of bounds",
    Feature.DENSE_CORRELATION: "remove correlation=",
    Feature.CORRELATION_WITH_INTERACTION: "remove correlation=",
    Feature.CENSORING_WITH_CORRELATION: "remove correlation=",
    Feature.NON_NORMAL_WITH_CORRELATION: "remove correlation=",
}


@cache
def routine_of(algorithm: Algorithm) -> Callable[..., Outcome]:
    """The algorithm's routine, which is imported on first use."""
    return resolve_name(ROUTINES[algorithm])


def method_named(name: Any) -> Method:
    """The method that a user names, in either case."""
    if not (isinstance(name, str) and name.lower() in METHODS):
        raise ModelError(f"method must be one of {', '.join(map(repr, METHODS))}; not {name!r}.")
    return METHODS[name.lower()]


def covariance_named(kind: Any, method: Method) -> str | None:
    """The kind of covariance that a user names, with ``"default"`` resolved for this method."""
    if kind is None or kind in method.covariances:
        return kind
    if kind == "default":
        return method.default_covariance
    raise ModelError(
        f'With method="{method.name}", which has the standard errors of {method.conventions.value}, covariance must '
        f"be {_quoted(method.covariances)}, or None; not {kind!r}."
    )


def carried_options(earlier: Settings, method: Method) -> dict[str, Any]:
    """The options of an earlier fit that apply to another by ``method``, as keywords of ``fit``.

    A covariance that was chosen stays if the method offers it. The earlier method's default gives way to the new one's.
    """
    covariance = earlier.covariance
    if covariance is not None:
        chosen = covariance != earlier.estimator.default_covariance
        if not (chosen and covariance in method.covariances):
            covariance = "default"
    options = {
        "rtol": earlier.rtol,
        "solver": earlier.solver,
        "reml": earlier.reml and Feature.REML in method.features,
        "points": earlier.points,
        "covariance": covariance,
    }
    if not earlier.floor:
        options["floor"] = False
    if earlier.ofv_error:
        options["ofv_error"] = earlier.ofv_error
    if earlier.priors:
        options["priors"] = CarriedPriors(earlier.priors)
    return options


def features_needed(problem: Problem, settings: Settings) -> list[Feature]:
    """What a method must be able to fit, to serve this request."""
    correlation = problem.model.correlation
    correlated = correlation is not None
    endpoints = problem.model.endpoints
    non_normal = not all(endpoint.is_normal for endpoint in endpoints)
    limits = [coefficient.limits for coefficient in problem.parameters.fixed if not coefficient.held]
    present = {
        Feature.CENSORING_WITH_CORRELATION: problem.censored and correlated,
        Feature.NON_NORMAL_WITH_CORRELATION: non_normal and correlated,
        Feature.NON_NORMAL: non_normal,
        Feature.STATED_SD: any(endpoint.is_normal and endpoint.arguments for endpoint in endpoints),
        Feature.LEFT_PARAMETER: bool(problem.model.parameters_on_left),
        Feature.CENSORING: problem.censored,
        Feature.DIFFUSION: bool(problem.noise),
        Feature.PRIORS: bool(settings.priors),
        Feature.MIXTURE: problem.model.mixture is not None,
        Feature.REML: settings.reml,
        Feature.BOUNDS: np.isfinite(limits).any(),
        Feature.DENSE_CORRELATION: correlation is not None and not correlation.markov,
        Feature.CORRELATION_WITH_INTERACTION: correlated and problem.variance_follows_prediction,
    }
    return [feature for feature, needed in present.items() if needed]


def refuse_unserved(problem: Problem, settings: Settings) -> None:
    """Name what the method cannot fit. Any method that the message advises can fit the whole request."""
    needed = features_needed(problem, settings)
    lacking = [feature for feature in needed if feature not in settings.estimator.features]
    if not lacking:
        return
    fault = f'method="{settings.method}" cannot fit {lacking[0].value}'
    if lacking[0] is Feature.DENSE_CORRELATION:
        fault += f", such as this {type(problem.model.correlation).__name__}"
    if able := _able_to_fit(needed):
        raise ModelError(f"{fault}. Use method={able}.")
    raise ModelError(f"{fault}, and no method fits all that is asked here. {_advice(needed)}")


def _able_to_fit(features: Sequence[Feature]) -> str:
    """The methods that have all these features, as text; empty if there is none."""
    able = [method for method in METHODS.values() if method.features.issuperset(features)]
    return _quoted([method.name for method in able if method.is_suggested])


def _advice(needed: Sequence[Feature]) -> str:
    """The least that must be given up for some method to fit the rest, and the methods that then do."""

    def changes_for(method: Method) -> list[str]:
        return list(dict.fromkeys(_WAYS_ROUND[feature] for feature in needed if feature not in method.features))

    changes = min(map(changes_for, METHODS.values()), key=len)
    kept = [feature for feature in needed if _WAYS_ROUND[feature] not in changes]
    return f"To fit it, {' and '.join(changes)}, and use method={_able_to_fit(kept)}."


def _quoted(names: Sequence[str]) -> str:
    return " or ".join(f'"{name}"' for name in names)
