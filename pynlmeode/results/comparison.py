"""Tests of a fit's terms, likelihood-ratio tests between fits, and fits side by side."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.model.distributions import LogLikelihood
from pynlmeode.model.language.expression import encode
from pynlmeode.model.transforms import FOLDED, Kind
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem
from pynlmeode.results.estimate import Settings
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import p_value
from pynlmeode.results.summary import RANDOM_KINDS, number
from pynlmeode.results.wald import wald_tests

NO_GAIN = 1e-4  # a likelihood-ratio statistic below this is zero, to the accuracy of the fits
WORSE = 0.1  # one below minus this is more than the error of two searches in a flat valley
MARGIN = 2.0  # in Monte Carlo errors: how far a statistic may be from its exact value
USUAL_LEVELS = (0.05, 0.01)  # of significance
ROUNDING = 1e-12  # the relative difference between two responses that are the same


def anova(
    *fits: Fit,
    type: str = "sequential",
    terms: str | int | Sequence[str | int] | None = None,
    L: Any = None,
    test: bool = True,
    adjust_sigma: bool = True,
    **as_in_r: Any,
) -> pd.DataFrame:
    """With one fit, Wald tests of its terms; with several, likelihood-ratio tests of each against the one before.

    One fit gives ``num_df den_df F p`` for each term: given those before it (``type="sequential"``), given all the
    others (``"marginal"``), or for the listed ``terms`` together, by name or by their numbers from 1. ``L`` tests
    that combinations of the coefficients are zero: a dict by coefficient or a vector, or a list of either.
    ``adjust_sigma=False`` leaves out R's factor of sqrt(N / (N - p)) on a mixed model's standard errors under ML.

    Several fits give ``df aic bic llf statistic p``. They must be nested, which only you can judge; ``test=False``
    gives the criteria alone. Where the larger adds one variance, whose null value is on the boundary, ``p`` is from
    the mixture of chi-squares (Stram and Lee 1994), and ``p_chisq`` is the plain, conservative value that R prints.
    Between different numbers of a mixture's classes no chi-square holds, and both are NaN.
    Fits by ``"imp"`` or ``"saem"`` add ``statistic_error``, its Monte Carlo error. A statistic within two such errors
    of zero counts as zero, and there is a warning if they could take ``p`` across 0.05 or 0.01.
    If one default fit was finished by ``"imp"``, so are the others for the test, with a warning.
    If the larger fits worse, there is a warning. Sequential results are compared by their PD stages.

    Parameters
    ----------
    fits
        One fit, or several nested ones.
    type
        For one fit, ``"sequential"`` or ``"marginal"``.
    terms
        For one fit, terms to test together.
    L
        For one fit, combinations of the coefficients to test.
    test
        For several fits, False gives the criteria alone.
    adjust_sigma
        As in R.
    as_in_r
        These arguments under R's spellings.

    Returns
    -------
    DataFrame
        A row for each term, or each fit.

    Examples
    --------
    >>> by_weight = pn.refit(fit, fixed="V ~ log(Wt / 70)")
    >>> print(pn.anova(fit, by_weight)["statistic"].iloc[1].round(1))
    3.3
    """
    if not fits or not all(isinstance(fit, Fit) for fit in fits):
        raise ModelError("anova takes one or more fits.")
    terms = as_in_r.pop("Terms", terms)
    adjust_sigma = as_in_r.pop("adjustSigma", adjust_sigma)
    as_in_r.pop("verbose", None)
    if as_in_r:
        raise ModelError(f"anova has no argument {next(iter(as_in_r))!r}.")
    if len(fits) == 1:
        return wald_tests(fits[0], type, terms, L, adjust_sigma)
    if terms is not None or L is not None:
        raise ModelError("terms and L test the coefficients of one fit. Give only that fit.")
    fits = _on_one_scale(fits)
    rows = [{"df": fit.n_parameters, "aic": fit.aic, "bic": fit.bic, "llf": fit.llf} for fit in fits]
    for row, (before, fit) in zip(rows[1:], pairwise(fits), strict=True):
        refuse_other_first_stage(before.first_stage, fit.first_stage)
        refuse_incomparable(before, fit)
        if not test:
            continue
        if not (before.converged and fit.converged):
            raise ModelError(
                "A likelihood-ratio test needs fits that have converged. test=False gives the criteria alone."
            )
        if before.priors != fit.priors:
            raise ModelError(
                "The fits have different priors, so there is no likelihood-ratio test. Give both the same priors, as "
                "refit does; or test=False gives the criteria alone."
            )
        small, large = sorted((before, fit), key=lambda one: one.n_parameters)
        statistic = 2 * (large.llf - small.llf) + small.penalty - large.penalty
        error = math.hypot(small.estimate.ofv_error, large.estimate.ofv_error)
        nested = (small.problem.parameters, large.problem.parameters)
        row |= _test_with_error(statistic, error, *nested) if error else likelihood_ratio(statistic, *nested)
        _warn_if_larger_is_worse(-statistic, error, small, large)
    return pd.DataFrame(rows, pd.RangeIndex(1, len(fits) + 1, name="model"))


def _on_one_scale(fits: tuple[Fit, ...]) -> tuple[Fit, ...]:
    """The fits; all by importance sampling, if it was the default's choice and not the user's that only some are."""
    was_finished = any(fit.estimate.by_default and fit.settings.estimator.is_sampled for fit in fits)
    lacking = [
        k
        for k, fit in enumerate(fits)
        if fit.problem.n_effects and fit.converged and not (fit.settings.estimator.is_sampled or fit.settings.reml)
    ]
    if not (was_finished and lacking) or any(fit.first_stage for fit in fits):
        return fits
    numbers = " and ".join(str(k + 1) for k in lacking)
    warn(
        f'Another fit was finished by method="imp", so model {numbers} was fitted again by it for this comparison. '
        'pn.refit(fit, method="imp") gives that fit.',
        ConvergenceWarning,
    )
    return tuple(fit._made_exact(covariance=None) if k in lacking else fit for k, fit in enumerate(fits))


def _test_with_error(statistic: float, error: float, small: Parameters, large: Parameters) -> dict[str, float]:
    """``likelihood_ratio`` for a statistic that has a Monte Carlo error."""
    margin = MARGIN * error
    test = likelihood_ratio(statistic if statistic > margin else 0.0, small, large)
    least, most = (likelihood_ratio(statistic + side * margin, small, large)["p"] for side in (1, -1))
    if any(least < level < most for level in USUAL_LEVELS):
        warn(
            f"The statistic {statistic:.3g} has a Monte Carlo error of {error:.2g}, so p is anywhere from {least:.2g} "
            f"to {most:.2g}. To narrow that, fit both again, as in pn.refit(fit, ofv_error={error / 5:.1g}).",
            ConvergenceWarning,
        )
    return test | {"statistic": statistic, "statistic_error": error}


def _warn_if_larger_is_worse(loss: float, error: float, small: Fit, large: Fit) -> None:
    """At its optimum, a model fits at least as well as any that is nested in it."""
    if loss <= WORSE + MARGIN * error:
        return
    causes = "they are not nested, or the larger fit has stopped at a local optimum"
    if not large.settings.estimator.minimises_ofv and large.problem.n_effects:
        causes += ", or the two linearisations of Lindstrom-Bates differ by that much"
    warn(
        f"The larger model ({large.n_parameters} parameters) fits worse than the smaller ({small.n_parameters}), by "
        f"{loss:.3g} in -2 log-likelihood, so the test means nothing: {causes}. Fit it again from the smaller one's "
        "estimates, or with multistart=20.",
        ConvergenceWarning,
    )


def likelihood_ratio(statistic: float, small: Parameters, large: Parameters) -> dict[str, float]:
    """The test of a smaller model within a larger, where ``statistic`` is twice the gain in log-likelihood."""
    if len(small.shares.classes) != len(large.shares.classes):
        # Under the null a share is on its boundary, and its class's parameters are unidentified: no chi-square holds.
        return {"statistic": statistic, "p": np.nan, "p_chisq": np.nan}
    df = large.size - small.size
    if not df:
        raise ModelError(
            f"Both models have {large.size} parameters, so neither is nested in the other, and there is no "
            "likelihood-ratio test. Compare their AIC or BIC: anova(..., test=False) gives those alone."
        )
    plain = _chi_square_tail(statistic, df)
    adds_one_variance = _count_variances(large) - _count_variances(small) == 1
    p = (_chi_square_tail(statistic, df - 1) + plain) / 2 if adds_one_variance else plain
    return {"statistic": statistic, "p": p, "p_chisq": plain}


def _chi_square_tail(statistic: float, df: int) -> float:
    """The chance of so large a value. With no degrees of freedom, chi-square is always zero."""
    if not df:
        return float(statistic <= NO_GAIN)
    return float(p_value(np.array(max(statistic, 0) / df), df, np.inf))


def _count_variances(parameters: Parameters) -> int:
    """How many free variances could be zero: all but one for each endpoint's residual error."""
    count = 0
    for block in parameters.blocks:
        distinct_sds = 1 if block.structure.shared else block.size
        count += int(np.count_nonzero(~block.held[:distinct_sds]))
    others = [coefficient for coefficient in parameters.free if coefficient.transform is FOLDED]
    endpoints = {coefficient.endpoint for coefficient in others if coefficient.kind is not Kind.FIXED}
    return count + len(others) - len(endpoints)


# Whose likelihoods can be compared


def refuse_other_first_stage(a: Any, b: Any) -> None:
    """A PD stage's likelihood is given the PK stage. ``a`` and ``b`` are two fits' ``first_stage``."""
    if a != b:
        raise ModelError(
            "Sequential results can be compared only with each other, under one approach and with one PK fit, as "
            "pn.sequential.fit(first.pk, other_pd, data, first.approach) gives. To compare PK models, use each .pk."
        )


class Unfitted(NamedTuple):
    """What a fit's likelihood would be of."""

    problem: Problem
    settings: Settings


def refuse_incomparable(a: Fit | Unfitted, b: Fit | Unfitted) -> None:
    """Refuse likelihoods of other observations, or by other methods."""
    if not _same_response(a.problem, b.problem):
        raise ModelError(
            f"The fits are of different observations ({len(a.problem.rows)} and {len(b.problem.rows)} rows), or "
            "differ in the response's scale or censoring, so their likelihoods cannot be compared. Fit both to the "
            "same rows."
        )
    if not _same_measure(a.problem, b.problem):
        raise ModelError(
            "One fit has a discrete distribution where the other has a continuous one, and a probability cannot be "
            "compared with a density. Use distributions of one kind, or compare predictive checks."
        )
    if a.settings.reml != b.settings.reml or not _same_approximation(a, b):
        sampled = [fit.settings.method for fit in (a, b) if fit.settings.estimator.is_sampled]
        how = f', as pn.refit(fit, method="{sampled[0]}") does' if sampled else ""
        raise ModelError(
            f"The fits are by different methods, whose likelihoods cannot be compared. Use one for both{how}."
        )
    if not _same_contrasts(a, b):
        raise ModelError("REML likelihoods cannot be compared between different fixed effects. Fit both by ML.")


def same_observations(a: Problem, b: Problem) -> bool:
    """Whether the two likelihoods are densities of the same thing."""
    return _same_response(a, b) and _same_measure(a, b)


def _same_response(a: Problem, b: Problem) -> bool:
    """Whether both likelihoods are of the same observations, on the same scale and censored alike, in any order."""
    if len(a.rows) != len(b.rows):
        return False
    first = _observation_columns(a)
    second = _observation_columns(b)
    shared = [name for name in first if name in second]
    tables = [np.array([columns[name] for name in shared]) for columns in (first, second)]
    ours, theirs = (table[:, np.lexsort(table)] for table in tables)
    return np.allclose(ours, theirs, rtol=ROUNDING, atol=0, equal_nan=True)


def _observation_columns(problem: Problem) -> dict[object, NDArray]:
    """What tells one observation from another.

    Rows with equal values, such as censored ones, differ in their subject and time. Those are given in a way that does
    not depend on labels or units, under their columns' names, so that they count only if both fits have that column.
    """
    observations = problem.observations
    columns: dict[object, NDArray] = {"y": problem.y, "censoring": problem.censoring, "limit": problem.limit}
    columns["truncated"] = observations.truncated(problem.rows)
    if observations.grouping:
        columns["subject's size", observations.grouping[0]] = np.bincount(problem.subject)[problem.subject]
    if problem.states:
        times = problem.schedule.time[problem.schedule.output]
        columns["rank in time", observations.events.roles["TIME"]] = np.unique(times, return_inverse=True)[1]
    return columns


def _same_measure(a: Problem, b: Problem) -> bool:
    """Whether equally many observations have probabilities, and not densities. A written likelihood may be either."""
    counts = []
    for problem in (a, b):
        distributions = [endpoint.distribution for endpoint in problem.model.endpoints]
        if any(isinstance(distribution, LogLikelihood) for distribution in distributions):
            return True
        discrete = np.array([distribution.discrete for distribution in distributions])
        counts.append(np.count_nonzero(discrete[problem.observations.endpoint[problem.rows]]))
    return counts[0] == counts[1]


def _same_approximation(a: Fit | Unfitted, b: Fit | Unfitted) -> bool:
    first = a.settings.estimator
    second = b.settings.estimator
    if not (a.problem.n_effects and b.problem.n_effects):  # with no random effects, a likelihood is exact
        return first.conventions is second.conventions
    if first.is_sampled and second.is_sampled:
        return True
    return first is second and (a.settings.points == b.settings.points or not first.uses_points)


def _same_contrasts(a: Fit | Unfitted, b: Fit | Unfitted) -> bool:
    """A restricted likelihood is that of the contrasts that are free of the fixed effects, and so depends on them."""
    if a.settings.reml and b.settings.reml:
        return _fixed_part(a) == _fixed_part(b)
    return a.settings.reml == b.settings.reml


def _fixed_part(fit: Fit | Unfitted) -> tuple:
    model = fit.problem.model
    right_sides = [list(map(encode, endpoint.right_side)) for endpoint in model.endpoints]
    return (
        sorted(c.label for c in fit.problem.parameters.fixed if not c.held),
        right_sides,
        list(map(encode, model.system.expressions())),
    )


# Side by side


def compare(fits: Mapping[str, Fit] | Sequence[Fit] | Fit, *more: Fit) -> pd.DataFrame:
    """Fits side by side, as text for a report: each estimate with its relative standard error, then the criteria.

    OFV, AIC and BIC are lined up only for fits of the first one's response: the same rows, scale and censoring, and
    under REML the same fixed effects. For any other they read "not comparable", and a row says what differs. Such fits
    that are comparable among themselves get further rows.

    Parameters
    ----------
    fits
        A dict of fits by title, a list of them, or the first.
    more
        Further fits.

    Returns
    -------
    DataFrame
        A column for each fit.

    Examples
    --------
    >>> pn.compare({"FOCEI": fit, "FO": pn.refit(fit, method="fo")}).loc["CL", "FOCEI"]
    '2.752 (8.7%)'
    """
    listed = [fits, *more] if isinstance(fits, Fit) else fits
    named = listed if isinstance(listed, Mapping) else {str(k): fit for k, fit in enumerate(listed, 1)}
    if not named or not all(isinstance(fit, Fit) for fit in named.values()):
        raise ModelError("compare takes one or more fits, or a dict of them by name.")
    estimates = pd.DataFrame({name: _estimates_as_text(fit) for name, fit in named.items()})
    kinds = {entry.name: entry.kind for fit in named.values() for entry in fit.problem.parameters.table}
    in_order = sorted(estimates.index, key=lambda name: _section(kinds[name]))

    rows = {
        "method": {name: f"{fit.method} (REML)" if fit.settings.reml else fit.method for name, fit in named.items()},
        "observations": {name: str(fit.nobs) for name, fit in named.items()},
        "parameters": {name: str(fit.n_parameters) for name, fit in named.items()},
        **_criteria(named),
        "converged": {name: "yes" if fit.converged else "NO" for name, fit in named.items()},
    }
    return pd.concat([estimates.loc[in_order], pd.DataFrame.from_dict(rows, orient="index")]).fillna("")


def _section(kind: Kind) -> int:
    """Fixed effects come first, then random effects, then the residual error."""
    if kind is Kind.FIXED:
        return 0
    return 1 if kind in RANDOM_KINDS else 2


def _estimates_as_text(fit: Fit) -> dict[str, str]:
    cells = {}
    for entry, row in zip(fit.problem.parameters.table, fit.intervals().itertuples(), strict=True):
        cells[entry.name] = number(row.estimate)
        if entry.held:
            cells[entry.name] += " (held)"
        elif not np.isnan(row.rse):
            cells[entry.name] += f" ({row.rse:.1f}%)"
    return cells


def _difference(a: Fit, b: Fit) -> str:
    """Why the two likelihoods are not of the same response; empty if they are."""
    if a.nobs != b.nobs:
        return "other rows"
    if not _same_response(a.problem, b.problem):
        return "other rows, scale or censoring"
    if not _same_measure(a.problem, b.problem):
        return "discrete against continuous"
    if a.priors != b.priors:
        return "other priors"
    if a.first_stage != b.first_stage:
        return "other approach or PK stage"
    return "" if _same_contrasts(a, b) else "other contrasts (REML)"


def _criteria(fits: Mapping[str, Fit]) -> dict[str, dict[str, str]]:
    """The rows of OFV, AIC and BIC. The numbers in any one row can be compared."""
    groups: dict[str, list[str]] = {}  # the fits of one response, under the name of the first of them
    for name, fit in fits.items():
        leader = next((other for other in groups if not _difference(fits[other], fit)), name)
        groups.setdefault(leader, []).append(name)

    first = next(iter(fits))
    rows = {}
    if len(groups) > 1:
        rows["response"] = {name: _difference(fits[first], fit) or f"as {first}" for name, fit in fits.items()}
    for leader, members in groups.items():
        for criterion in ("ofv", "aic", "bic"):
            cells = {name: f"{getattr(fits[name], criterion):.3f}" for name in members}
            if leader == first:
                rows[criterion.upper()] = dict.fromkeys(fits, "not comparable") | cells
            elif len(members) > 1:
                rows[f"{criterion.upper()} (response of {leader})"] = cells
    return rows
