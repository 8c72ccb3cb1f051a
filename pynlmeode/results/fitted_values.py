"""The part of a fit that is about each observation: its fitted value and its residuals."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import label
from pynlmeode.results import dependence
from pynlmeode.results.classes import for_population
from pynlmeode.results.prediction import Output, output_names
from pynlmeode.results.predictions_of_fit import Predictions, is_list
from pynlmeode.results.quantile_residuals import quantile_residuals, refuse_without_cdf
from pynlmeode.results.residuals import Residuals

_TABLE_COLUMNS = ("PRED", "IPRED", "IWRES", "CWRES", "QRES")  # that ``table`` gives unasked
_MORE_RESIDUALS = {"WRES": Residuals.population_weighted, "CWRESI": Residuals.conditional_weighted_with_interaction}


class FittedValues(Predictions):
    """A base of ``Fit``."""

    def _by_observation(self, values: NDArray) -> pd.Series:
        """Values at the problem's outputs, in the order of the data and on its index."""
        order = np.argsort(self.problem.rows)
        return pd.Series(values[order], self.data.index[self.problem.rows[order]])

    def _fitted(self, level: int | None) -> NDArray:
        if level is None:
            return self._residuals.fitted
        problem = self.problem.twin("ignore") if self.problem.noise else self.scaled_problem
        if level == 0 and self.initial_model.mixture:  # the population's values know nothing of a subject's class
            problem = for_population(problem)
        return self.predictor.values(problem, level)[:, 0]

    def fitted(self, level: int | Sequence[int] | None = None) -> pd.Series | pd.DataFrame:
        """Each observation's fitted value, as a Series on the data's index.

        Parameters
        ----------
        level
            0 is the population, and the default is the innermost level. A list gives a column for each level.

        Returns
        -------
        Series or DataFrame
            A row for each observation.

        Examples
        --------
        >>> fit.fitted([0, 1]).iloc[3].round(1).tolist()
        [7.9, 9.0]
        """
        if is_list(level):
            return pd.DataFrame({k: self.fitted(k).to_numpy() for k in level}, self.fittedvalues.index)
        return self._by_observation(self._fitted(cast("int | None", level)))

    def _quantile_residuals(self, level: int | None, seed: Any) -> NDArray:
        problem = self.scaled_problem
        outputs = None if self._residuals.is_normal.all() else self.predictor.values(problem, level)
        normalized = self._residual_values(level, "normalized")
        rng = np.random.default_rng(seed)
        return quantile_residuals(problem, outputs, self._fitted(level), self._residuals.sd, normalized, rng)

    def _residual_values(self, level: int | None, kind: str, seed: Any = 0) -> NDArray:
        if kind == "quantile":
            refuse_without_cdf(self.problem)
            return self._quantile_residuals(level, seed)
        values = self._residuals.measured - self._fitted(level)
        if kind in ("raw", "response"):
            return values
        if kind == "pearson":
            with np.errstate(invalid="ignore"):  # a response that is certain has none
                return values / self._residuals.sd
        if kind in ("normalized", "normalised"):
            return self._residuals.whitened(values[:, None])[:, 0]
        raise ModelError(f'kind must be "raw", "pearson", "normalized" or "quantile", not {kind!r}.')

    def residuals(
        self, level: int | Sequence[int] | None = None, kind: str = "raw", seed: Any = 0
    ) -> pd.Series | pd.DataFrame:
        """Each observation's residual.

        Parameters
        ----------
        level
            As in ``fitted``.
        kind
            ``"raw"``, observed less fitted; ``"pearson"``, also divided by the residual SD; ``"normalized"``, also
            freed of any residual correlation; or ``"quantile"``, the normal score of the response's CDF.
        seed
            A discrete or censored response has its quantile residual drawn at random within the CDF's range.

        Returns
        -------
        Series or DataFrame
            On the data's index.

        Examples
        --------
        >>> print(fit.residuals(kind="pearson").std().round(1))
        0.9
        """
        if is_list(level):
            return pd.DataFrame({k: self.residuals(k, kind, seed).to_numpy() for k in level}, self.fittedvalues.index)
        return self._by_observation(self._residual_values(cast("int | None", level), kind, seed))

    @property
    def fittedvalues(self) -> pd.Series:
        """``fitted()`` at the innermost level."""
        return self.fitted()

    @property
    def resid(self) -> pd.Series:
        """Raw ``residuals()`` at the innermost level."""
        return self.residuals()

    def _endpoint_residuals(self, kind: str, endpoint: Any) -> NDArray:
        """The innermost residuals; if an endpoint is named, NaN for those of the others."""
        values = self._residual_values(None, kind)
        if endpoint is None:
            return values
        keys = [one.key for one in self.initial_model.endpoints]
        if label(endpoint) not in keys:
            raise ModelError(f"The model has no endpoint {endpoint!r}.")
        own = self.problem.observations.endpoint[self.problem.rows] == keys.index(label(endpoint))
        return np.where(own, values, np.nan)

    def acf(
        self, max_lag: int | None = None, kind: str = "pearson", endpoint: Any = None, form: str = "~ 1"
    ) -> pd.DataFrame:
        """The residuals' autocorrelation by lag, with the number of ``pairs`` behind each; as R's ``ACF``.

        Parameters
        ----------
        max_lag
            The longest lag. By default, R's.
        kind
            As in ``residuals``.
        endpoint
            Keep to this endpoint's residuals.
        form
            By default a lag counts rows within the innermost groups. ``"~ visit | Subject"`` names a column of
            whole-number positions, or the groups, or both.

        Returns
        -------
        DataFrame
            A row for each lag.

        Examples
        --------
        >>> fit.acf(2)["acf"].round(2).tolist()
        [1.0, -0.13, -0.41]
        """
        return dependence.autocorrelation(self.problem, self._endpoint_residuals(kind, endpoint), max_lag, form)

    def variogram(
        self,
        form: str | None = None,
        kind: str = "pearson",
        *,
        max_distance: float = np.inf,
        collapse: str = "quantiles",
        intervals: int = 20,
        breaks: ArrayLike | None = None,
        robust: bool = False,
        metric: str | None = None,
        endpoint: Any = None,
    ) -> pd.DataFrame:
        """Half the mean squared difference of two residuals of a group, by their distance; as R's ``Variogram``.

        The columns are ``distance variogram pairs``. Pearson residuals at the positions of a spatial correlation
        also get ``model``, the variogram that it implies.

        Parameters
        ----------
        form
            The positions, and any groups, as in ``"~ Time"`` or ``"~ x + y | Field"``. By default those of the model's
            spatial correlation, or else row order. ``metric`` is as in ``CorExp``.
        kind
            As in ``residuals``.
        max_distance
            Leave out pairs that are further apart.
        collapse
            Pairs are pooled in this many ``intervals`` of distance, with equal numbers (``"quantiles"``) or equal
            lengths (``"fixed"``), or between ``breaks``. ``"none"`` gives every pair.
        intervals, breaks
            See ``collapse``.
        robust
            Cressie and Hawkins' estimate, which outliers move less.
        metric
            See ``form``.
        endpoint
            Keep to this endpoint's residuals.

        Returns
        -------
        DataFrame
            A row for each interval of distance, or each pair.

        Examples
        --------
        >>> pn.gls("follicles ~ Time", ovary).variogram("~ Time | Mare", intervals=4).shape
        (4, 3)
        """
        correlation = self.initial_model.correlation
        positions = dependence.variogram_positions(correlation, form, metric)
        pairs = dependence.pair_variogram(self.problem, self._endpoint_residuals(kind, endpoint), positions)
        table = dependence.collapsed(pairs[pairs["distance"] <= max_distance], collapse, intervals, breaks, robust)
        if kind == "pearson" and positions.are_those_of(correlation):
            values = self._parameters.correlation(self.predictor.theta)
            table["model"] = 1 - dependence.correlation_at(correlation, table["distance"].to_numpy(), values)
        return table

    def table(self, output: Output = None) -> pd.DataFrame:
        """The data's rows with ``PRED IPRED IWRES CWRES``; residuals are NaN where nothing was measured.

        A model that states a distribution also has ``QRES``, the quantile residuals. Only a normal response has CWRES.
        ``output`` adds a column for each quantity that it names, at the subjects' modes: individual parameters such as
        ``"CL"``, random effects such as ``"eta(CL)"``, states, defined names and expressions. They are NaN on doses.
        It may also name NONMEM's ``"WRES"`` and ``"CWRESI"``.

        Parameters
        ----------
        output
            A further quantity's name, or a list of them.

        Returns
        -------
        DataFrame
            A row for each of the data's.

        Examples
        --------
        >>> list(fit.table(["CL", "eta(CL)"]).columns[-6:])
        ['PRED', 'IPRED', 'IWRES', 'CWRES', 'CL', 'eta(CL)']
        """
        predictions = self.predict(level=[0, None]).to_numpy()  # type: ignore[list-item]
        iwres = np.full(len(self.data), np.nan)
        iwres[self.problem.rows] = self._residual_values(None, "pearson")
        cwres = np.full(len(self.data), np.nan)
        cwres[self.problem.rows] = self._residuals.conditional_weighted()
        table = self.problem.data.assign(PRED=predictions[:, 0], IPRED=predictions[:, -1], IWRES=iwres, CWRES=cwres)
        if any(endpoint.arguments for endpoint in self.initial_model.endpoints):
            qres = np.full(len(self.data), np.nan)
            qres[self.problem.rows] = self._quantile_residuals(None, seed=0)
            table["QRES"] = qres
        quantities = [name for name in dict.fromkeys(output_names(output)) if name not in _TABLE_COLUMNS]
        for name, residuals in _MORE_RESIDUALS.items():
            if name in quantities:
                quantities.remove(name)
                values = np.full(len(self.data), np.nan)
                values[self.problem.rows] = residuals(self._residuals)
                table[name] = values
        if quantities:
            table[quantities] = self.predict(output=quantities).to_numpy()
        return table
