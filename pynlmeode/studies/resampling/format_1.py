"""Resuming a checkpoint of format 1, whose study passed other options to ``fit`` and had another default covariance.

Its remaining replicates are fitted as its first ones were, so that one table never mixes two kinds of interval.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.estimators.small_sample import observed_subjects
from pynlmeode.model.old_rules import OldRule
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit
from pynlmeode.results.methods import METHODS, Method
from pynlmeode.results.migrations import old_rules
from pynlmeode.studies.resampling.arms import Arm, Record, run_arms
from pynlmeode.studies.runner import quietly

OLD_RULES = (*old_rules(1), OldRule.UNCHECKED_SIMULATION)  # by which the replicates are simulated and read
# The parts of a study's description that come from a fit. A script that fits its model again, with a later release,
# gets other digests: from other last digits, and from other text for the equations that R's calls build.
FROM_A_FIT = frozenset({"model", "parameter values", "fitted models"})
FROM_A_MODEL = frozenset({"parameter values"})  # which have been through their transforms, and differ in a last digit
SAME_IN_ERRORS = 0.05  # two fits of one replicate agree if their estimates are within this many standard errors
SAME_RELATIVE = 1e-3  # and their log-likelihoods, and the typical estimate, within this share
SAME_LLF = 0.1  # or the log-likelihoods within this much, if they are near zero


def inherited_options(earlier: Fit, method: Method) -> dict[str, Any]:
    """The options that replicates by this method took from a fit, as the checkpoint's digest has them."""
    settings = earlier.settings
    options: dict[str, Any] = {"rtol": settings.rtol, "solver": settings.solver}
    if method is settings.estimator:
        covariance = settings.covariance or "default"
        if covariance == method.default_covariance:
            covariance = _default_covariance(earlier.problem, method)
        options |= {"reml": settings.reml, "points": settings.points, "covariance": covariance}
    return options


def with_default_covariance(arm: Arm, data: pd.DataFrame) -> Arm:
    """The arm with a default covariance replaced by what that was, for replicates like ``data``."""
    if not isinstance(arm.method, str) or arm.options.get("covariance", "default") != "default":
        return arm
    covariance = _default_covariance(Problem(arm.model, data), METHODS[arm.method])
    return replace(arm, options=arm.options | {"covariance": covariance})


def reproduces(done: Mapping[Any, list[Record]], draw: Callable[[int], pd.DataFrame], arms: Sequence[Arm]) -> bool:
    """Whether drawing and fitting a finished replicate again gives what was saved, so that the study is the same."""
    for number, saved in done.items():
        if not any(record["cause"] for record in saved):
            again = quietly(partial(run_arms, arms, draw(number)))
            return all(map(_agree, saved, again))
    return False


def _agree(saved: Record, again: Record) -> bool:
    estimates, errors, _, _ = np.transpose(saved["values"])
    gaps = np.abs(np.transpose(again["values"])[0] - estimates)
    typically_close = np.mean(gaps <= SAME_RELATIVE * np.abs(estimates)) >= 0.5  # the rest may be near zero
    none_far = not np.any(gaps > SAME_IN_ERRORS * errors)  # of those that have a standard error
    same_llf = math.isclose(saved["llf"], again["llf"], rel_tol=SAME_RELATIVE, abs_tol=SAME_LLF)
    return bool(typically_close and none_far and same_llf)


def _default_covariance(problem: Problem, method: Method) -> str:
    enough = observed_subjects(problem) > problem.parameters.size
    return "sandwich" if enough and "sandwich" in method.covariances else "hessian"
