"""``crosscheck``: fit the same model in R, and judge the differences."""

from __future__ import annotations

import warnings
from collections.abc import Iterator

import numpy as np

import pynlmeode as pn
from pynlmeode.data.columns import group_codes
from pynlmeode.model.transforms import Kind
from pynlmeode.results.inference import estimates_sigma
from r_compat.comparison import OTHER_METHOD, SAME_METHOD, Comparison
from r_compat.errors import InexpressibleError, RError, RUnavailableError
from r_compat.refitting import TIMEOUT, RFit, run
from r_compat.report import Report
from r_compat.translation import Translation, bind

# An estimate is on a bound if it is within this share of the bound, or of its standard error in R's unbounded fit.
ON_BOUND_RELATIVE = 1e-6
ON_BOUND_IN_SE = 1e-3


def _on_a_bound(fit: pn.Fit, theirs: RFit) -> list[str]:
    """The estimated parameters that are on one of the model's bounds."""
    parameters = fit.problem.parameters
    bounds = parameters.resolve(fit.initial_model.bounds, "bounds")
    names = []
    for entry in parameters.table:
        if entry.name in bounds:
            limits = np.array(bounds[entry.name], float)
        elif entry.label in bounds:
            limits = entry.scale.inverse(np.array(bounds[entry.label], float))
        else:
            continue
        limits = limits[np.isfinite(limits)]
        distance = np.abs(fit.estimates.at[entry.name, "estimate"] - limits)
        reach = np.fmax(ON_BOUND_RELATIVE * np.abs(limits), ON_BOUND_IN_SE * theirs.estimates.at[entry.name, "se"])
        if not entry.held and (distance <= reach).any():
            names.append(entry.name)
    return names


def _why_no_optimum(fit: pn.Fit, theirs: RFit) -> list[str]:
    """Why this fit is not the optimum that R seeks, however near their numbers are; empty if it is."""
    reasons = []
    if not fit.converged:
        reasons.append("The fit here has not converged.")
    bounded = _on_a_bound(fit, theirs)
    if bounded:
        reasons.append(f"The fit here has {', '.join(bounded)} on a bound, and R fits the model without bounds.")
    return reasons


def _reml_explains(fit: pn.Fit, theirs: RFit) -> bool:
    """Whether R's "REML" fit is the ML fit with each SD scaled by sqrt(N / (N - p))."""
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        ml = pn.refit(fit, reml=False)
    sds = ml.estimates.loc[[entry.name for entry in ml.problem.parameters.table if entry.kind is Kind.SD]]
    sds = sds[sds["se"].notna()]
    scaled = sds["estimate"] * np.sqrt(fit.nobs / (fit.nobs - len(fit.params)))
    same_fixed_effects = ((ml.params - theirs.params).abs() <= SAME_METHOD.in_se * theirs.bse).all()
    same_sds = np.allclose(scaled, theirs.estimates.loc[sds.index, "estimate"], rtol=SAME_METHOD.relative, atol=0)
    return bool(same_fixed_effects and same_sds)


def _notes(translation: Translation, comparison: Comparison) -> Iterator[str]:
    """What a reader should know of any comparison."""
    if comparison.unjudged:
        names = ", ".join(comparison.unjudged)
        yield f"At zero in both fits, or undefined, and so not judged: {names}."
    if translation.effects.separate:
        yield (
            "nlme's gradient is wrong for covariates that vary in time, as it ignores their earlier values. The script "
            f"avoids that by making a parameter of each such coefficient: {', '.join(translation.effects.separate)}."
        )


def _possible_causes(fit: pn.Fit, theirs: RFit, translation: Translation, comparison: Comparison) -> Iterator[str]:
    """What may explain a difference."""
    problem = translation.problem
    faulty_reml = fit.settings.reml and not translation.records.linear
    if faulty_reml and _reml_explains(fit, theirs):
        yield (
            'A known fault of R\'s explains the difference: nlme(method = "REML") does not maximise the restricted '
            "likelihood. Its answer here is our ML fit, with the SDs scaled by sqrt(N / (N - p)). "
            "Cross-check the ML fit."
        )
    elif faulty_reml:
        yield "R's nlme() does not maximise the restricted likelihood (REML). Cross-check the ML fit."
    elif fit.settings.reml and problem.model.levels and not estimates_sigma(problem.parameters):
        yield "With sigma held, R's lme() does not give the restricted likelihood (REML). Cross-check the ML fit."
    levels = problem.observations.grouping[: len(problem.model.levels)]
    if len(levels) > 1 and translation.records.changes_within_a_system(group_codes(problem.data, levels)):
        yield (
            f"A known fault of R's bears on this: nlme's gradient is wrong for effects that vary in time, as those of "
            f"{levels[-1]} do. It ignores what carries over from one {levels[-1]} to the next."
        )
    if comparison.zero_only_in_r:
        names = ", ".join(comparison.zero_only_in_r)
        yield f'R has {names} at zero, where its logarithm of an SD can stick. Try start="estimates".'
    if problem.model.bounds:
        yield "R does not know the model's bounds."
    if not theirs.tight:
        yield "R converged only at a loose tolerance, so it may be short of its own answer."


def _judged(fit: pn.Fit, theirs: RFit, translation: Translation, from_estimates: bool) -> Report:
    method = fit.settings.estimator
    tolerances = SAME_METHOD if method.follows_r else OTHER_METHOD
    comparison = Comparison(fit, theirs, translation, tolerances)
    outside = comparison.table.index[~comparison.table["agrees"].fillna(True)].tolist()
    no_optimum = _why_no_optimum(fit, theirs)
    notes = [*no_optimum, *_notes(translation, comparison)]
    if outside:
        status = "differs"
        verdict = f"R's nlme differs in {', '.join(outside)}."
        notes += _possible_causes(fit, theirs, translation, comparison)
    elif no_optimum:
        status = "inconclusive"
        verdict = f"Not confirmed, though R's numbers are near. {' '.join(no_optimum)}"
    else:
        status = "agrees"
        verdict = "R's nlme agrees."
    if not method.follows_r:
        verdict += f" This fit is by {method.title}, a different approximation from R's Lindstrom-Bates."
    if from_estimates:
        verdict += " R started from this fit's estimates."
    return Report(
        status=status,
        verdict=verdict,
        seconds={"ours": fit.seconds, "R": theirs.seconds},
        notes=tuple(notes),
        tolerances=tolerances.text,
        table=comparison.table,
        random_effects=comparison.effects,
        predictions=comparison.predictions,
        r_fit=theirs,
        translation=translation,
    )


def crosscheck(fit: pn.Fit, *, start: str = "model", timeout: float = TIMEOUT) -> Report:
    """Fit the same model and data by R's ``nlme()``, ``gnls()``, ``lme()`` or ``gls()``, and compare; see ``Report``.

    R starts from the starting values that the fit was given, or with ``start="estimates"`` from its answer. A fit by
    any method but ``"lb"`` is a different approximation from R's, and is judged more loosely. A fit that has not
    converged, or is on a bound, never agrees. If R is missing, fails, or cannot express the model, the report says so
    and does not agree. R gets ``timeout`` seconds.

    Parameters
    ----------
    fit
        The result of ``pn.fit``, or of one of R's calls.
    start
        ``"model"`` or ``"estimates"``.
    timeout
        In seconds.

    Returns
    -------
    Report
        Print it.

    Examples
    --------
    >>> r_compat.crosscheck(pn.lme("follicles ~ Time", ovary, "~ 1 | Mare")).status
    'agrees'
    """
    if not isinstance(fit, pn.Fit):
        raise pn.ModelError(f"crosscheck takes a Fit, not {type(fit).__name__}. Call pn.fit first.")
    fit.refuse_two_stages("crosscheck")
    if start not in ("model", "estimates"):
        raise pn.ModelError(f'start must be "model" or "estimates", not {start!r}.')
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise pn.ModelError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    from_estimates = start == "estimates"
    seconds = {"ours": fit.seconds, "R": np.nan}
    try:
        problem = bind(fit.problem.model, fit.data)
        values = dict(zip(problem.parameters.names, fit.estimate.values, strict=True)) if from_estimates else None
        translation = Translation(problem, values, fit.settings.reml)
    except InexpressibleError as error:
        return Report("inexpressible", f"Not checked: {error}", seconds)
    try:
        theirs = run(translation, timeout)
    except RUnavailableError as error:
        return Report("unavailable", f"Not checked: {error}", seconds, translation=translation)
    except RError as error:
        advice = () if from_estimates else ('start="estimates" lets R start from this fit\'s answer.',)
        return Report("failed", f"Not checked: R failed: {error}", seconds, advice, translation=translation)
    return _judged(fit, theirs, translation, from_estimates)
