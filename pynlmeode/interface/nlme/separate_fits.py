"""``NlsList``, the result of ``nls_list``: each group's estimates, with standard errors pooled as in R."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ConvergenceWarning, DataError, ModelError
from pynlmeode.estimators.fitting import fit
from pynlmeode.estimators.separate import GroupEstimate
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.model.language.expression import label
from pynlmeode.model.model import Model
from pynlmeode.model.transforms import Kind
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import quantile
from pynlmeode.results.methods import LINDSTROM_BATES
from pynlmeode.results.prediction import on_rows


class GroupFitter:
    """Makes a whole ``Fit`` for one group when asked. ``codes`` numbers each row's group, by first appearance."""

    def __init__(
        self, model: Model, data: pd.DataFrame, groups: tuple[str, ...], codes: NDArray, options: dict[str, Any]
    ) -> None:
        self.model = model
        self.data = data.copy()
        self.groups = groups
        self.codes = codes
        self.options = options
        _, first_rows = np.unique(codes, return_index=True)
        by_column = [data[name].iloc[first_rows].tolist() for name in groups]
        self.labels: list[Any] = by_column[0] if len(groups) == 1 else list(zip(*by_column, strict=True))
        self.made: dict[int, Fit] = {}

    def fit(self, number: int, estimate: GroupEstimate | None = None) -> Fit:
        """The group's fit, from the model's start or from an ``estimate`` that was found without one."""
        if number not in self.made:
            model = self.model
            if estimate is not None:
                model = model.replace(start=dict(zip(model.parameters, estimate.params.tolist(), strict=True)))
            with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
                self.made[number] = fit(model, self.data[self.codes == number], LINDSTROM_BATES.name, **self.options)
        return self.made[number]


def estimate_of(one: Fit) -> GroupEstimate:
    """A fit's estimate. Its ``sigma`` is NaN unless that is the only parameter of the variance to be estimated."""
    table = one.problem.parameters.table
    sigmas = [k for k, entry in enumerate(table) if entry.kind is Kind.SIGMA]
    others = [entry for entry in table if entry.endpoint >= 0 and entry.kind is not Kind.SIGMA and not entry.held]
    sigma = one.estimate.values[sigmas[0]] if len(sigmas) == 1 and not others else np.nan
    return GroupEstimate(one.params.to_numpy(), one.cov_params().to_numpy(), sigma, one.nobs - len(one.params))


class NlsList:
    """A least-squares fit for each group. Tables have a row for each group, which is NaN where its fit failed.

    ``failures`` says why any group has no fit. ``pool`` is the default of the methods that take that argument: whether
    standard errors use the pooled ``sigma`` and its ``df_resid``, or each group's own.
    """

    def __init__(
        self,
        formula: str,
        arguments: dict[str, Any],
        fitter: GroupFitter,
        estimates: Mapping[int, GroupEstimate],
        failures: dict[Any, str],
        pool: bool,
    ) -> None:
        self.formula = formula
        self.arguments = arguments  # the call's further ones, which ``nlme`` takes over
        self.data = fitter.data
        self.groups = fitter.groups
        self.failures = failures
        self.pool = pool
        self._fitter = fitter
        self._estimates = dict(sorted(estimates.items()))
        whole = [fitter.made[number] for number in estimates if number in fitter.made]
        self._names = list(whole[0].params.index if whole else fitter.model.parameters)

    @cached_property
    def fits(self) -> dict[Any, Fit | None]:
        """Each group's whole ``Fit``, or None. They are made when first asked for."""
        found: dict[Any, Fit | None] = dict.fromkeys(self._fitter.labels)
        for number, estimate in self._estimates.items():
            found[self._fitter.labels[number]] = self._fitter.fit(number, estimate)
        return found

    def _table(self, rows: Sequence[Any]) -> pd.DataFrame:
        """From a row, or one number, for each group that has a fit."""
        labels = self._fitter.labels
        values = np.full((len(labels), len(self._names)), np.nan)
        values[list(self._estimates)] = np.reshape(rows, (len(self._estimates), -1))
        return pd.DataFrame(values, pd.Index(labels).set_names(list(self.groups)), self._names)

    # Estimates

    @property
    def params(self) -> pd.DataFrame:
        """Each group's coefficients."""
        return self._table([one.params for one in self._estimates.values()])

    def coef(self) -> pd.DataFrame:
        """``params``, under R's name.

        Returns
        -------
        DataFrame
            A row for each group.

        Examples
        --------
        >>> separate.coef().shape
        (5, 3)
        """
        return self.params

    @property
    def df_resid(self) -> int:
        """The degrees of freedom of the pooled ``sigma``: each fit's observations less its coefficients, summed."""
        return sum(one.df for one in self._estimates.values())

    @cached_property
    def sigma(self) -> float:
        """``sigma`` pooled over the groups; NaN if each has other parameters of its variance, or none of that name."""
        return float(np.sqrt(sum(one.df * one.sigma**2 for one in self._estimates.values()) / self.df_resid))

    def _is_pooled(self, pool: bool | None) -> bool:
        return bool(self.pool if pool is None else pool) and not np.isnan(self.sigma)

    def _covariance(self, one: GroupEstimate, pool: bool | None) -> NDArray:
        return one.covariance * (self.sigma / one.sigma) ** 2 if self._is_pooled(pool) else one.covariance

    def _errors(self, pool: bool | None) -> pd.DataFrame:
        return self._table([np.sqrt(np.diag(self._covariance(one, pool))) for one in self._estimates.values()])

    @property
    def bse(self) -> pd.DataFrame:
        """Standard errors of ``params``, with the pooled ``sigma`` as in R; where there is none, each fit's own."""
        return self._errors(None)

    def _by_parameter(self, pool: bool | None) -> pd.DataFrame:
        """``estimate se df``, with a row for each parameter and group."""
        df = [self.df_resid if self._is_pooled(pool) else one.df for one in self._estimates.values()]
        tables = {"estimate": self.params, "se": self._errors(pool), "df": self._table(df)}
        by_name = {name: pd.DataFrame({key: table[name] for key, table in tables.items()}) for name in self._names}
        return pd.concat(by_name, names=["parameter"])

    def t_table(self, pool: bool | None = None) -> pd.DataFrame:
        """``estimate se df t p``, with a row for each parameter and group.

        Parameters
        ----------
        pool
            Whether standard errors use the residual SD pooled over the groups. By default, as ``nls_list`` was told.

        Returns
        -------
        DataFrame
            Indexed by the parameter, and then the group.

        Examples
        --------
        >>> list(separate.t_table().columns)
        ['estimate', 'se', 'df', 't', 'p']
        """
        from scipy import special

        table = self._by_parameter(pool)
        t = table["estimate"] / table["se"]
        return table.assign(t=t, p=2 * special.stdtr(table["df"], -t.abs()))

    def intervals(self, level: float = 0.95, pool: bool | None = None) -> pd.DataFrame:
        """``estimate se lower upper`` by Student's t, with a row for each parameter and group.

        Parameters
        ----------
        level
            The intervals' coverage.
        pool
            Whether standard errors use the residual SD pooled over the groups. By default, as ``nls_list`` was told.

        Returns
        -------
        DataFrame
            Indexed by the parameter, and then the group.

        Examples
        --------
        >>> separate.intervals().loc["Asym"].shape
        (5, 4)
        """
        table = self._by_parameter(pool)
        df = table.pop("df").fillna(1).to_numpy()  # a group without a fit has no standard error either
        margin = quantile(level, df) * table["se"]
        return table.assign(lower=table["estimate"] - margin, upper=table["estimate"] + margin)

    # Predictions and residuals

    def _with_fits(self) -> Iterator[tuple[int, GroupEstimate, Fit]]:
        for number, estimate in self._estimates.items():
            yield number, estimate, self._fitter.fit(number, estimate)

    def _by_observation(self, by_group: Mapping[int, pd.Series]) -> pd.Series:
        """Values for the observations of each group that has a fit, on the index of ``data``. The rest are NaN."""
        values = np.full(len(self.data), np.nan)
        for number, _, one in self._with_fits():
            own_rows = np.flatnonzero(self._fitter.codes == number)
            values[own_rows[np.sort(one.problem.rows)]] = by_group[number]
        return pd.Series(values, self.data.index)

    def fitted(self) -> pd.Series:
        """Each observation's value on its own group's curve.

        Returns
        -------
        Series
            On the data's index.

        Examples
        --------
        >>> separate.fitted().round().tolist()[:3]
        [30.0, 62.0, 81.0]
        """
        return self._by_observation({number: one.fitted() for number, _, one in self._with_fits()})

    def residuals(self, kind: str = "raw") -> pd.Series:
        """Each observation's residual about its own group's curve.

        Parameters
        ----------
        kind
            ``"raw"``; ``"pearson"``, divided by the group's residual SD; or ``"pooled.pearson"``, by the pooled SD.

        Returns
        -------
        Series
            On the data's index.

        Examples
        --------
        >>> separate.residuals().round().tolist()[1:4]
        [-4.0, 6.0, 1.0]
        """
        if kind not in ("raw", "response", "pearson", "pooled.pearson"):
            raise ModelError(f'kind must be "raw", "pearson" or "pooled.pearson", not {kind!r}.')
        if kind == "pooled.pearson" and np.isnan(self.sigma):
            raise ModelError('These fits have no pooled sigma. Use kind="pearson".')
        by_group = {}
        for number, estimate, one in self._with_fits():
            if kind == "pooled.pearson":
                by_group[number] = one.residuals(kind="pearson") * (estimate.sigma / self.sigma)
            else:
                by_group[number] = one.residuals(kind=kind)
        return self._by_observation(by_group)

    @property
    def fittedvalues(self) -> pd.Series:
        """``fitted()``."""
        return self.fitted()

    @property
    def resid(self) -> pd.Series:
        """Raw ``residuals()``."""
        return self.residuals()

    def predict(
        self, data: pd.DataFrame | None = None, *, se_fit: bool = False, pool: bool | None = None
    ) -> pd.Series | pd.DataFrame:
        """Each row's prediction by its group's fit; by default on the fitted data. A group whose fit failed has NaN.

        Data without the grouping columns is predicted by every group's fit, and the result's index begins with the
        group. ``se_fit`` gives the columns ``fit`` and ``se``, the latter by the delta method.

        Parameters
        ----------
        data
            A DataFrame of covariates.
        se_fit
            Give standard errors too.
        pool
            Whether standard errors use the residual SD pooled over the groups. By default, as ``nls_list`` was told.

        Returns
        -------
        Series or DataFrame
            A row for each of the data's.

        Examples
        --------
        >>> separate.predict(pd.DataFrame({"Tree": [1], "age": [1000]})).round().tolist()
        [114.0]
        """
        data = self.data if data is None else data
        if not isinstance(data, pd.DataFrame):
            raise DataError(f"The data must be a pandas DataFrame, not {type(data).__name__}.")
        if data.columns.intersection(self.groups).empty:
            copies = {}
            for group in self._fitter.labels:
                own = group if len(self.groups) > 1 else (group,)
                copies[group] = data.assign(**dict(zip(self.groups, own, strict=True)))
            data = pd.concat(copies, names=list(self.groups))
        numbers = self._group_numbers(data)
        values = np.full((len(data), 2), np.nan)
        for number, estimate in self._estimates.items():
            if (is_own := numbers == number).any():
                one = self._fitter.fit(number, estimate)
                values[is_own] = _with_errors(one, data[is_own], self._covariance(estimate, pool))
        table = pd.DataFrame(values, data.index, ["fit", "se"])
        return table if se_fit else table["fit"]

    def _group_numbers(self, data: pd.DataFrame) -> NDArray:
        if absent := [name for name in self.groups if name not in data.columns]:
            raise DataError(f"The data has no column {absent[0]!r}. Give all of {list(self.groups)}, or none.")

        def keys(frame: pd.DataFrame) -> list[tuple[str, ...]]:
            return list(zip(*(map(label, frame[name].tolist()) for name in self.groups), strict=True))

        number_of = dict(zip(keys(self.data), self._fitter.codes.tolist(), strict=True))
        wanted = keys(data)
        for key in wanted:
            if key not in number_of:
                raise DataError(
                    f"{'/'.join(self.groups)} {'/'.join(key)} was not fitted, so it has no curve. Leave it out, or "
                    "predict from the population with pn.nlme."
                )
        return np.array([number_of[key] for key in wanted])

    # Showing

    def summary(self, pool: bool | None = None) -> ListSummary:
        """Each parameter's ``t_table``, and the pooled ``sigma``: print it.

        Parameters
        ----------
        pool
            Whether standard errors use the residual SD pooled over the groups. By default, as ``nls_list`` was told.

        Returns
        -------
        str
            The text.

        Examples
        --------
        >>> print(separate.summary().splitlines()[-1])
        Pooled sigma 7.98 on 20 degrees of freedom
        """
        table = self.t_table(pool)
        parts = [f"{name}\n{table.loc[name].to_string(float_format='{:.5g}'.format)}" for name in self._names]
        return ListSummary(self._report("\n" + "\n\n".join(parts) + "\n"))

    def _report(self, body: str) -> str:
        lines = [self.formula, body]
        if not np.isnan(self.sigma):
            lines.append(f"Pooled sigma {self.sigma:.4g} on {self.df_resid} degrees of freedom")
        lines += [f"{group}: {cause}" for group, cause in self.failures.items()]
        return "\n".join(lines)

    def __repr__(self) -> str:
        return self._report(str(self.params))


class ListSummary(str):
    """Text that a terminal or notebook shows without quotes."""

    def __repr__(self) -> str:
        return str(self)


def _with_errors(one: Fit, data: pd.DataFrame, covariance: NDArray) -> NDArray:
    """(rows, 2): each row's prediction, and its standard error sqrt(g' covariance g) for the gradient g."""
    predictor = one.predictor
    problem = predictor.bind(data)
    predictions = predictor.values(problem, 0)
    evaluator = Evaluator(problem, 1, predictor.numerics, variance=False)
    evaluator.evaluate(predictor.theta)
    gradients = evaluator.slopes()[0][:, : len(covariance)]
    errors = np.sqrt(np.sum(gradients @ covariance * gradients, axis=1))
    return np.column_stack([on_rows(problem, predictions), on_rows(problem, errors[:, None])])
