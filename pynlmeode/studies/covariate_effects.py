"""The numbers of a forest plot: how a parameter or an exposure changes as one covariate leaves its reference value."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd

from pynlmeode.data.columns import ROLES, find_columns
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.language.expression import Expr, label, names, symbol
from pynlmeode.model.language.history import ETA, calls
from pynlmeode.model.language.parser import parse, suggest
from pynlmeode.model.language.printing import quoted
from pynlmeode.model.model import Model
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import fraction
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.covariates import GroupCovariates
from pynlmeode.studies.nca import exposure
from pynlmeode.studies.observed import Observed
from pynlmeode.studies.profiles import STATISTICS
from pynlmeode.studies.simulation import simulate

Regimen: TypeAlias = pd.DataFrame | Callable[[pd.DataFrame], pd.DataFrame]
PERCENTILES = (0.05, 0.95)  # at which a continuous covariate is shown
USUAL_EXPOSURES = ("auc", "cmax")


class Scenarios:
    """A reference subject, and subjects that each differ from it in one covariate.

    reference: its covariates. changes: each other subject's covariate and value.
    subjects: a row of covariates for the reference subject, and then one for each change.
    """

    def __init__(self, fit: Fit, needed: Sequence[str], covariates: Any, reference: Mapping[str, Any] | None) -> None:
        """``needed`` are the columns that the quantities read. The other arguments are the user's."""
        observed = Observed(fit.problem.observations, fit.problem.rows)
        self._rows = fit.problem.data.iloc[observed.rows]
        self._weights = 1 / np.bincount(observed.subject)[observed.subject]  # each subject counts once
        self._is_continuous = GroupCovariates(fit, observed.observations.grouping[:1]).is_number
        reference = dict(reference or {})
        chosen = covariates if isinstance(covariates, Mapping) else dict.fromkeys(column_names(covariates) or needed)
        for name in (*chosen, *reference):
            if name not in needed:
                raise ModelError(
                    f"Nothing here depends on {name!r}.{suggest(str(name), needed)} Its covariates are {needed}."
                )
        self.reference = {name: reference[name] if name in reference else self._typical(name) for name in needed}
        self.changes = []
        for name, values in chosen.items():
            values = self._usual_values(name) if values is None else np.ravel(np.array(values, object))
            self.changes += [(name, value) for value in values if value != self.reference[name]]
        if not self.changes:
            raise ModelError(
                "There is no covariate effect to show. Give the model one, as in fixed='CL ~ log(WT / 70)'."
            )
        self.subjects = pd.DataFrame(
            [self.reference, *(self.reference | {name: value} for name, value in self.changes)]
        )

    def _shares(self, name: str) -> pd.Series:
        """The number of subjects at each of a column's values, in order; a subject with several counts for a part."""
        return pd.Series(self._weights).groupby(self._rows[name].reset_index(drop=True), observed=True).sum()

    def _quantiles(self, name: str, fractions: Sequence[float]) -> list[Any]:
        """Values that the data has, so that they read as the data does."""
        shares = self._shares(name)
        return np.quantile(shares.index, fractions, weights=shares.to_numpy(), method="inverted_cdf").tolist()

    def _typical(self, name: str) -> Any:
        """The median, or the commonest category."""
        return self._quantiles(name, [0.5])[0] if self._is_continuous(name) else self._shares(name).round(9).idxmax()

    def _usual_values(self, name: str) -> list[Any]:
        return self._quantiles(name, PERCENTILES) if self._is_continuous(name) else self._shares(name).index.tolist()

    def table(self, estimates: pd.DataFrame, quantity: str, at_reference: float, relative: bool) -> pd.DataFrame:
        """The ``estimate lower upper`` of each change, with what they are of."""
        covariates, values = zip(*self.changes, strict=True)
        about = {
            "quantity": quantity,
            "covariate": covariates,
            "value": pd.Series(values, dtype=object),
            "reference": pd.Series([self.reference[name] for name in covariates], dtype=object),
        }
        numbers = estimates[["estimate", "lower", "upper"]].reset_index(drop=True)
        return pd.DataFrame(about).join(numbers).assign(relative=relative, at_reference=at_reference)


def _columns_read(model: Model, exprs: Sequence[Expr]) -> list[str]:
    """The data's columns on which these expressions depend, through the parameters' fixed terms too."""
    exprs = list(exprs)
    for name in filter(model.parameters.__contains__, names(exprs)):
        terms = model.parameters[name].terms
        exprs += [*(factor.expr for term in terms.terms for factor in term), terms.offset]
    columns = model.data_names()
    return [name for name in names(exprs) if name in columns]


def quantities_with_covariates(model: Model) -> list[str]:
    """The parameters that have fixed terms, and the defined names that mention a column and do not change with time."""
    found = [name for name in model.parameters if _columns_read(model, [symbol(name)])]
    columns = set(model.data_names())
    for statement in model.system.equations.statements:
        if statement.kind == "name" and not columns.isdisjoint(names([statement.expr])):
            whole = [model.system.lines["name"][statement.name]]
            if {"t", *model.states}.isdisjoint(names(whole)) and calls(whole) == calls(whole, ETA):
                found.append(statement.name)
    return found


def effects_on_parameters(
    fit: Fit, quantities: Any, covariates: Any, reference: Any, relative: bool, uncertainty: Any, level: float
) -> tuple[pd.DataFrame, Scenarios]:
    """By ``Fit.derived``. A quantity has rows only for the covariates that it depends on."""
    model = fit.model
    if quantities is None:
        quantities = {name: quoted(name) for name in quantities_with_covariates(model)}
    elif not isinstance(quantities, Mapping):
        quantities = {text: text for text in column_names(quantities)}
    read = {}
    for name, text in quantities.items():
        expr = model.system.resolve(parse(text, "quantities", model.functions))
        _refuse_unknown_names(fit, expr)
        read[name] = _columns_read(model, [expr])
    needed = list(dict.fromkeys(column for columns in read.values() for column in columns))
    scenarios = Scenarios(fit, needed, covariates, reference)
    options: dict[str, Any] = {"level": level, "uncertainty": uncertainty}
    tables = []
    for name, text in quantities.items():
        values = fit.derived(text, scenarios.subjects, **options)
        at_reference = values["estimate"].iloc[0]
        as_ratio = relative and not model.is_linear and bool((values["estimate"] > 0).all())
        if as_ratio:
            values = fit.derived(text, scenarios.subjects, relative_to=scenarios.reference, **options)
        table = scenarios.table(values.iloc[1:], name, at_reference, as_ratio)
        tables.append(table[table["covariate"].isin(read[name])])
    return pd.concat(tables, ignore_index=True), scenarios


def _refuse_unknown_names(fit: Fit, expr: Expr) -> None:
    known = [*fit.model.parameters, *fit.problem.parameters.names, *fit.model.data_names()]
    for name in names([expr]):
        if isinstance(name, str) and name not in known and name not in fit.data.columns:
            if name.lower() in STATISTICS or name in ("t", *fit.model.states):
                raise ModelError(
                    f'{name!r} depends on the doses and times. Ask for "auc", "cmax" or "trough", with '
                    "regimen=pn.regimen(100, times)."
                )
            raise ModelError(f"{name!r} is not a parameter, a defined name or a column.{suggest(name, known)}")


def effects_on_exposure(
    fit: Fit,
    regimen: Regimen,
    statistics: Any,
    covariates: Any,
    reference: Any,
    relative: bool,
    uncertainty: Any,
    level: float,
    n: int,
    seed: Any,
) -> tuple[pd.DataFrame, Scenarios]:
    """Of subjects with no random effects, by ``pn.exposure``. The intervals are percentiles over ``n`` draws."""
    model = fit.model
    level = fraction(level, "level")
    statistics = [str(name).lower() for name in column_names(statistics) or USUAL_EXPOSURES]
    if not set(statistics) <= set(STATISTICS):
        raise ModelError(f"With a regimen, the quantities are among {list(STATISTICS)}; not {statistics}.")
    of_records = {*find_columns(fit.data, ROLES, model.columns).values(), model.endpoint}
    needed = [name for name in _columns_read(model, model.modelled_expressions()) if name not in of_records]
    in_regimen = [name for name in needed if name in regimen.columns] if isinstance(regimen, pd.DataFrame) else []
    for name in in_regimen:
        if covariates is None or name in (covariates if isinstance(covariates, Mapping) else column_names(covariates)):
            raise DataError(
                f"The regimen sets {name}, which is to be varied. Leave it out of the regimen, or of covariates=. For "
                'a dose by weight, give regimen=lambda subjects: pn.regimen(5, times, per="WT", subjects=subjects).'
            )
    scenarios = Scenarios(fit, [name for name in needed if name not in in_regimen], covariates, reference)
    design = _design(fit, regimen, scenarios.subjects)

    def exposures(count: int, draws: Any) -> pd.DataFrame:
        simulated = simulate(fit, design, count, seed, error=False, random=False, uncertainty=draws)
        return exposure(simulated, model.endpoints[0].column, columns={**model.columns, "ID": "ID"})

    at_estimates = exposures(1, False)
    drawn = exposures(n, _draws(uncertainty))
    keys = at_estimates.index.unique(model.endpoint) if model.endpoint in at_estimates.index.names else [None]
    tables = []
    for key in keys:
        for statistic in statistics:
            columns = [
                table[statistic] if key is None else table[statistic].xs(key, level=model.endpoint)
                for table in (at_estimates, drawn)
            ]
            values = np.concatenate(columns).reshape(-1, len(scenarios.subjects))  # the estimates, and then each draw
            at_reference = values[0, 0]
            as_ratio = relative and bool((values > 0).all())
            changed = values[:, 1:] / values[:, :1] if as_ratio else values[:, 1:]
            lower, upper = np.quantile(changed[1:], [0.5 - level / 2, 0.5 + level / 2], axis=0)
            estimates = pd.DataFrame({"estimate": changed[0], "lower": lower, "upper": upper})
            table = scenarios.table(estimates, statistic, at_reference, as_ratio)
            tables.append(table if key is None else table.assign(endpoint=label(key)))
    return pd.concat(tables, ignore_index=True), scenarios


def _draws(uncertainty: Any) -> Any:
    """What ``simulate`` takes for the argument ``uncertainty``: by default, to draw from the fit's covariance."""
    if uncertainty is None:
        return True
    return uncertainty.draws() if callable(getattr(uncertainty, "draws", None)) else uncertainty


def _design(fit: Fit, regimen: Regimen, subjects: pd.DataFrame) -> pd.DataFrame:
    """The regimen's records for each of the subjects, who are numbered in ``ID``."""
    subjects = subjects.assign(ID=np.arange(1, len(subjects) + 1))
    if callable(regimen):
        design = regimen(subjects)
    elif not isinstance(regimen, pd.DataFrame) or ("ID" in regimen.columns and regimen["ID"].nunique() > 1):
        raise DataError("regimen is the records of one subject, as pn.regimen(100, times) gives them.")
    else:
        design = subjects.merge(regimen.drop(columns="ID", errors="ignore"), how="cross")
    if (
        not isinstance(design, pd.DataFrame)
        or "ID" not in design
        or design["ID"].unique().tolist() != subjects["ID"].tolist()
    ):
        raise DataError(
            "The function in regimen must give records for its subjects: pn.regimen(..., subjects=subjects)."
        )
    # With no random effects, the groups and the covariates of the residual variance make no difference.
    first_row = fit.problem.data.iloc[fit.problem.rows[0]]
    not_filled = {*design.columns, fit.model.endpoint, *(endpoint.column for endpoint in fit.model.endpoints)}
    filled = {name: first_row[name] for name in fit.model.data_names() if name not in not_filled}
    return design.assign(**filled | dict.fromkeys(fit.problem.observations.grouping[:1], design["ID"]))
