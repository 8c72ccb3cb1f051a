"""``crosscheck``: fit the same model in R, and judge the differences."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

import pynlmeode as pn
from pynlmeode.data.columns import group_codes
from pynlmeode.results.estimate import METHODS
from r_compat.errors import InexpressibleError, RError, RUnavailableError
from r_compat.refitting import TIMEOUT, RFit, run
from r_compat.report import Report
from r_compat.translation import Translation, bind


class Tolerances(NamedTuple):
    """NaN means that a quantity is shown but not judged."""

    llf: float
    in_se: float  # of any estimate, in its standard errors
    relative: float  # of a variance parameter, if that is wider; absolute for correlations and exponents
    se: float
    in_sd: float  # of random effects and predictions
    text: str


SAME = Tolerances(
    *(0.01, 0.02, 0.01, 0.01, 0.02),
    "Tolerances: log-likelihood 0.01; fixed effects 0.02 SE; standard errors 1%; variance parameters 1% (0.01 for "
    "correlations and exponents) or 0.02 SE; random effects and predictions 0.02 SD.",
)
APPROXIMATE = Tolerances(
    *(np.nan, 1.0, 0.1, np.nan, 1.0),
    "Tolerances between approximations: fixed effects 1 SE; variance parameters 10% (0.1 for correlations and "
    "exponents) or 1 SE; random effects and predictions 1 SD. Likelihoods and standard errors are not judged.",
)


def _rows(kind: str, ours: pd.Series, theirs: Any, tolerance: Any) -> pd.DataFrame:
    table = pd.DataFrame({"kind": kind, "ours": ours, "R": np.asarray(theirs, float)})
    table["difference"], table["tolerance"] = table["ours"] - table["R"], np.asarray(tolerance, float)
    within = (table["difference"].abs() <= table["tolerance"]).astype("boolean")
    return table.assign(agrees=within.mask(table["tolerance"].isna()))


def _furthest(rows: pd.DataFrame, name: str) -> pd.DataFrame:
    excess = (rows["difference"].abs() / rows["tolerance"].fillna(1)).fillna(np.inf)
    return rows.iloc[[int(np.argmax(excess))]].set_axis([name])


class Comparison:
    """The ``table``, ``effects`` and ``predictions`` of a report."""

    def __init__(self, fit: pn.Fit, theirs: RFit, translation: Translation, limits: Tolerances) -> None:
        self.fit, self.theirs, self.limits = fit, theirs, limits
        self.names = list(translation.reported)
        self.boundary, self.r_boundary = (self._boundary(one) for one in (fit, theirs))
        # gnls() leaves out sqrt(N / (N - p)) when its sigma is held, as it is for a combined error.
        self.rescaled = translation.sigma_held and not fit.model.levels
        errors = theirs.bse * (np.sqrt(fit.nobs / (fit.nobs - len(theirs.bse))) if self.rescaled else 1)
        effects, predictions = dict(self._effects()), dict(self._predictions())
        parts = [
            _rows("likelihood", pd.Series({"log-likelihood": fit.llf}), theirs.llf, limits.llf),
            _rows("fixed effect", fit.params, theirs.params, limits.in_se * errors.fillna(0)),
            _rows(
                "standard error",
                fit.bse.rename("se({})".format),
                errors,
                limits.se * errors.fillna(0) if fit.settings.covariance else np.nan,
            ),
            self._variances(),
            *(_furthest(rows, f"effect({name})") for name, rows in effects.items()),
            *(_furthest(rows, name) for name, rows in predictions.items()),
        ]
        self.table = pd.concat([part for part in parts if len(part)])
        self.effects = pd.concat(effects, names=["effect", "group"]) if effects else self.table.iloc[:0]
        self.predictions = pd.concat(predictions)

    def _sds(self) -> Iterator[tuple[str, str, str]]:
        """Each estimated random effect's level, column, and name as in ``sd(name)``."""
        for k, (level, table) in enumerate(self.theirs.random_effects.items()):
            yield from ((level, column, column + f" | {level}" * bool(k)) for column in table)

    def _boundary(self, one: pn.Fit | RFit) -> list[str]:
        """SDs so small that the effects have shrunk to nothing, and correlations that are all but one."""
        values = one.estimates["estimate"]
        found = [name for name in self.names if name.startswith("cor(") and abs(values[name]) > 0.999]
        for level, column, name in self._sds():
            spread, sd = np.sqrt(np.mean(one.random_effects[level][column] ** 2)), values[f"sd({name})"]
            # Modes that small say nothing, since they are found only to a tolerance.
            if spread <= 0.05 * sd or sd <= 1e-9 * self.theirs.bse.min():
                found.append(f"sd({name})")
        return found

    def _variances(self) -> pd.DataFrame:
        ours, theirs = self.fit.estimates.loc[self.names], self.theirs.estimates.loc[self.names]
        absolute = [
            name.startswith(("cor(", "error.power", "correlation.")) and ".range" not in name for name in self.names
        ]
        size = theirs["estimate"].abs().mask(np.array(absolute, bool), 1.0)
        for name in (name for name in self.names if name.startswith(("sigma.", "error.const", "error.prop"))):
            if theirs.at[name, "estimate"] < 1e-4 * self.theirs.predictions["SD"].median() > ours.at[name, "estimate"]:
                self.boundary.append(name)
                self.r_boundary.append(name)
        tolerance = np.fmax(self.limits.relative * size, self.limits.in_se * np.fmin(ours["se"], theirs["se"]))
        # A variance of zero is out of R's reach, and leaves its correlations undefined.
        zero = {name for name in self.boundary if name in self.r_boundary and not name.startswith("cor(")}
        for block in self.fit.problem.parameters.blocks:
            pairs = zip(block.names[block.size :], block.pairs, strict=True)
            zero |= {name for name, pair in pairs if any(block.names[k] in zero for k in pair)}
        self.unjudged = [name for name in self.names if name in zero]
        return _rows("variance", ours["estimate"], theirs["estimate"], tolerance.mask(ours.index.isin(zero)))

    def _effects(self) -> Iterator[tuple[str, pd.DataFrame]]:
        tables = self.fit.random_effects
        for level, column, name in self._sds():
            theirs, sd = self.theirs.random_effects[level][column], f"sd({name})"
            size = np.nan if sd in self.boundary and sd in self.r_boundary else self.theirs.estimates.at[sd, "estimate"]
            ours = tables[level][column].reindex(theirs.index)
            yield (
                name,
                _rows("random effect", ours.set_axis(ours.index.to_flat_index()), theirs, self.limits.in_sd * size),
            )

    def _predictions(self) -> Iterator[tuple[str, pd.DataFrame]]:
        theirs, problem = self.theirs.predictions, self.fit.problem
        # A population prediction is as uncertain as the subjects are different.
        endpoint = problem.observations.endpoint[np.sort(problem.rows)]
        between = ((theirs["IPRED"] - theirs["PRED"]) ** 2).groupby(endpoint).transform("mean").to_numpy()
        for name, level, spread in (("PRED", 0, between), ("IPRED", None, 0))[: 1 + bool(self.fit.model.levels)]:
            size = np.sqrt(theirs["SD"].to_numpy() ** 2 + spread)
            yield name, _rows("prediction", self.fit.fitted(level), theirs[name], self.limits.in_sd * size)


def _reml_explains(fit: pn.Fit, theirs: RFit) -> bool:
    """Whether R's "REML" fit is the ML fit with each SD scaled by sqrt(N / (N - p))."""
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        plain = pn.refit(fit, reml=False)
    sds = [name for name in plain.estimates.index[plain.estimates["se"].notna()] if name.startswith("sd(")]
    scaled = plain.estimates.loc[sds, "estimate"] * np.sqrt(fit.nobs / (fit.nobs - len(fit.params)))
    return bool(
        ((plain.params - theirs.params).abs() <= SAME.in_se * theirs.bse).all()
        and np.allclose(scaled, theirs.estimates.loc[sds, "estimate"], rtol=SAME.relative, atol=0)
    )


def _notes(fit: pn.Fit, translation: Translation, found: Comparison, agrees: bool) -> Iterator[str]:
    theirs, problem = found.theirs, translation.problem
    if not fit.converged:
        yield "The fit here has not converged."
    if found.unjudged:
        yield f"At zero in both fits, or undefined for that reason, and so not judged: {', '.join(found.unjudged)}."
    if found.rescaled:
        yield "R's standard errors are shown times sqrt(N / (N - p)), which gnls() leaves out when its sigma is held."
    if translation.effects.separate:
        yield (
            "nlme's gradient is wrong for covariates that vary in time, as it ignores their earlier values. The script "
            f"avoids that by making a parameter of each such coefficient: {', '.join(translation.effects.separate)}."
        )
    if agrees:
        return
    if fit.settings.reml and _reml_explains(fit, theirs):
        yield (
            'A known fault of R\'s explains the difference: nlme(method = "REML") does not maximise the restricted '
            "likelihood. Its answer here is our ML fit, with the SDs scaled by sqrt(N / (N - p)). "
            "Cross-check the ML fit."
        )
    elif fit.settings.reml:
        yield "R's nlme() does not maximise the restricted likelihood (REML). Cross-check the ML fit."
    inner = problem.observations.grouping[: len(fit.model.levels)]
    if len(inner) > 1 and translation.records.carries(group_codes(problem.data, inner)):
        yield (
            f"A known fault of R's bears on this: nlme's gradient is wrong for effects that vary in time, as those of "
            f"{inner[-1]} do. It ignores what carries over from one {inner[-1]} to the next."
        )
    if stuck := [name for name in found.r_boundary if name not in found.boundary and name.startswith("sd(")]:
        yield f'R has {", ".join(stuck)} at zero, where its logarithm of an SD can stick. Try start="estimates".'
    if fit.model.bounds:
        yield "R does not know the model's bounds."
    if not theirs.tight:
        yield "R converged only at a loose tolerance, so it may be short of its own answer."


def crosscheck(fit: pn.Fit, *, start: str = "model", timeout: float = TIMEOUT) -> Report:
    """Fit the same model and data by R's ``nlme()`` or ``gnls()``, and compare. See ``report.agrees`` and ``.table``.

    R starts from the model's starting values, or with ``start="estimates"`` from this fit's. A fit by any method but
    ``"lb"`` is a different approximation from R's, and is judged more loosely. If R is missing, fails, or cannot
    express the model, the report says so and does not agree. R gets ``timeout`` seconds.
    """
    if not isinstance(fit, pn.Fit):
        raise pn.ModelError(f"crosscheck takes a Fit, not {type(fit).__name__}. Call pn.fit first.")
    if start not in ("model", "estimates"):
        raise pn.ModelError(f'start must be "model" or "estimates", not {start!r}.')
    if not (isinstance(timeout, int | float) and timeout > 0):
        raise pn.ModelError(f"timeout must be a positive number of seconds, not {timeout!r}.")
    seconds, translation = {"ours": fit.seconds, "R": np.nan}, None
    try:
        problem = bind(fit.model, fit.data)
        values = dict(zip(problem.parameters.names, fit.estimate.values, strict=True)) if start == "estimates" else None
        translation = Translation(problem, values, fit.settings.reml)
        theirs = run(translation, timeout)
    except InexpressibleError as error:
        return Report("inexpressible", f"Not checked: {error}", seconds)
    except RUnavailableError as error:
        return Report("unavailable", f"Not checked: {error}", seconds, translation=translation)
    except RError as error:
        advice = ('start="estimates" lets R start from this fit\'s answer.',) * (start == "model")
        return Report("failed", f"Not checked: R failed: {error}", seconds, advice, translation=translation)

    limits = SAME if fit.method == "lb" else APPROXIMATE
    found = Comparison(fit, theirs, translation, limits)
    outside = found.table.index[~found.table["agrees"].fillna(True)].tolist()
    verdict = f"R's nlme differs in {', '.join(outside)}." if outside else "R's nlme agrees."
    if limits is APPROXIMATE:
        verdict += f" This fit is by {METHODS[fit.method]}, a different approximation from R's Lindstrom-Bates."
    if start == "estimates":
        verdict += " R started from this fit's estimates."
    return Report(
        status="differs" if outside else "agrees",
        verdict=verdict,
        seconds=seconds | {"R": theirs.seconds},
        notes=tuple(_notes(fit, translation, found, not outside)),
        tolerances=limits.text,
        table=found.table,
        random_effects=found.effects,
        predictions=found.predictions,
        r_fit=theirs,
        translation=translation,
    )
