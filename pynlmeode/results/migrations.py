"""What a fit in an older file needs, to show the numbers that it was saved with. Its data is never changed.

Where the data would now be refused or read in another way, the fit's model is given the ``OldRule`` of its format.
Only ``fit.problem.model`` has those rules, so they reach the fit's own records and no others. Where a saved number has
changed its meaning, it is converted. contributing.md says how to add to either.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from pynlmeode.model.model import Model
from pynlmeode.model.old_rules import OldRule
from pynlmeode.problem.problem import Problem
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.inference import estimates_sigma

# The last format that was written under each rule.
_LAST_FORMAT = {
    OldRule.BLANK_AMOUNT_IS_ZERO: 1,
    OldRule.POOLED_ENDPOINTS: 1,
    OldRule.EVERY_LIMIT_TRUNCATES: 1,
    OldRule.UNCHECKED_LABELS: 1,
    OldRule.TEXT_BY_CODE_POINT: 1,
    OldRule.RATE_READ_AT_ENTRY: 1,
    OldRule.DEFAULT_ROUTE: 1,
    OldRule.DOSE_TIME_COLUMNS: 1,
    OldRule.WALD_SIGMA_INTERVAL: 1,
}


def old_rules(file_format: int) -> tuple[OldRule, ...]:
    """The rules that held when this format was written, and no longer do."""
    return tuple(rule for rule, last in _LAST_FORMAT.items() if file_format <= last)


def migrated_model(model: Model, file_format: int) -> Model:
    """A file's model, with the rules of its format beside any that it kept from a still older file."""
    return model.following([*model.old_rules, *old_rules(file_format)])


def migrated_estimate(estimate: Estimate, problem: Problem, settings: Settings, file_format: int) -> Estimate:
    """A file's estimate, with each number in today's meaning."""
    if file_format == 1:
        estimate = _with_errors_scaled(estimate, problem, settings)
    if file_format <= 2:
        estimate = _with_zeros_named(estimate, problem)
    return estimate


def _with_zeros_named(estimate: Estimate, problem: Problem) -> Estimate:
    """Up to format 2, only a message said which SDs were zero: "At zero: a, b and c. The data shows ..."."""
    listed = " ".join(message.partition("At zero:")[2].partition(". The data")[0] for message in estimate.messages)
    padded = f"{listed} ".replace(", ", " ")
    at_zero = [name for name in problem.parameters.names if f" {name} " in padded]
    return replace(estimate, at_zero=tuple(at_zero))


def _with_errors_scaled(estimate: Estimate, problem: Problem, settings: Settings) -> Estimate:
    """Format 1 showed the standard errors of every ``gnls`` fit times sqrt(N / (N - p)).

    That is now done only if sigma is estimated, so in the other fits the factor goes into the saved covariance.
    """
    parameters = problem.parameters
    is_gnls = settings.estimator.follows_r and not settings.reml and not parameters.blocks
    free = np.flatnonzero([not coefficient.held for coefficient in parameters.fixed])
    n = len(problem.rows)
    if not is_gnls or estimates_sigma(parameters) or n <= len(free):
        return estimate
    factors = np.ones(len(estimate.values))
    factors[free] = np.sqrt(n / (n - len(free)))
    return replace(estimate, covariance=estimate.covariance * np.outer(factors, factors))


def are_rows_of(data: pd.DataFrame, fitted: pd.DataFrame) -> bool:
    """Whether each row of ``data`` is one of those ``fitted``, in all of their columns."""
    if not isinstance(data, pd.DataFrame) or not fitted.columns.isin(data.columns).all():
        return False
    given = pd.util.hash_pandas_object(data[fitted.columns], index=False)
    return bool(given.isin(pd.util.hash_pandas_object(fitted, index=False)).all())
