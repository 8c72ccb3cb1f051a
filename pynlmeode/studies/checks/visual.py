"""The numbers of a visual predictive check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.model import Model
from pynlmeode.results.inference import fraction
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.checks.binning import binned
from pynlmeode.studies.checks.discrete import discrete_statistics, has_levels
from pynlmeode.studies.checks.replication import Replication, against_simulations
from pynlmeode.studies.checks.survival import SurvivalCheck
from pynlmeode.studies.sources import Source, model_of

SIDES = {"below": 1, "above": -1}  # each share of censored values, and its code in CENS


def vpc(
    source: Source,
    data: pd.DataFrame | None = None,
    *,
    n: int = 500,
    by: str | Sequence[str] | None = None,
    x: str | None = None,
    bins: int | ArrayLike | None = None,
    prediction_corrected: bool | str = False,
    quantiles: Sequence[float] = (0.05, 0.5, 0.95),
    level: float = 0.95,
    seed: Any = 0,
) -> pd.DataFrame:
    """Observed percentiles in bins of time, against the same percentiles of ``n`` simulated data sets.

    There is a row for each endpoint, stratum, bin and ``statistic``: a percentile such as ``"5%"``, or the share of
    censored values, ``"below"`` or ``"above"``. ``lower`` to ``upper`` holds ``level`` of the simulations. A
    percentile that lies among censored values is unknown, and is NaN; so is a bound of its simulations that does.
    A response with levels has the proportion of each in place of percentiles, as ``"P(mild)"``. A count also has its
    ``"mean"``, and its share of zeros, ``"P(0)"``. A Hazard has its Kaplan-Meier curve, ``"survival"``, with the
    number at risk in ``count``; if it is the only kind of endpoint, ``bins`` gives the curve's times.

    Parameters
    ----------
    source
        A fit, or a model with a value for every parameter.
    data
        Other data than the fit's, for external validation.
    n
        The number of simulations.
    by
        Columns to stratify by.
    x
        The column to bin, by default the time; ``"TAD"`` is the time after dose.
    bins
        How many, or their edges. By default they follow nominal times, or else are cut at gaps to have similar counts;
        and none spans a wide gap.
    prediction_corrected
        Scale each value by its bin's median PRED over its own (Bergstrand and others 2011); ``"additive"`` shifts it
        instead, for a response that is a logarithm already or changes sign. Discrete endpoints are left as they are.
    quantiles
        The percentiles, as fractions.
    level
        The share of the simulations between ``lower`` and ``upper``.
    seed
        For the random numbers.

    Returns
    -------
    DataFrame
        As above.

    Examples
    --------
    >>> list(pn.vpc(fit, n=50).columns[-7:])
    ['statistic', 'observed', 'lower', 'median', 'upper', 'p', 'outside']
    """
    checks = visual_checks(source, data, n, seed, by, x, bins, prediction_corrected, quantiles, level)
    return pd.concat([check.table for check in checks if check is not None], ignore_index=True)


def visual_checks(
    source: Source,
    data: pd.DataFrame | None,
    n: int,
    seed: Any,
    by: str | Sequence[str] | None,
    x: str | None,
    bins: int | ArrayLike | None,
    corrected: bool | str,
    quantiles: Sequence[float],
    level: float,
) -> tuple[VisualCheck | None, SurvivalCheck | None]:
    """The check of the measurements and that of the times to events; None for a kind that the data lacks."""
    model = model_of(source)
    survival = None
    if isinstance(model, Model) and model.hazards:
        only_events = len(model.hazards) == len(model.endpoints)
        survival = SurvivalCheck(source, data, n, seed, by, bins if only_events else None, level)
        if np.isin(survival.observed.endpoint, list(model.hazards)).all():
            if corrected or x not in (None, survival.x):
                raise ModelError("A Kaplan-Meier VPC runs along the time, and has no prediction correction. Use by=.")
            return None, survival
    return VisualCheck(Replication(source, data, n, seed), by, x, bins, corrected, quantiles, level), survival


class VisualCheck:
    """A VPC's ``table``, and what its figure needs beside that.

    along, values: each measurement's place on the axis called ``x``, and its value after any prediction correction.
    strata: each stratum's labels, and the positions of its measurements.
    quantiles: each percentile's fraction, by its name in the table.
    bands: for each row of the table, ``lower`` and ``upper``, cut off where the censored values begin.
    """

    def __init__(
        self,
        replication: Replication,
        by: str | Sequence[str] | None,
        x: str | None,
        bins: int | ArrayLike | None,
        corrected: bool | str,
        quantiles: Sequence[float],
        level: float,
    ) -> None:
        if corrected not in (False, True, "additive"):
            raise ModelError(f'prediction_corrected must be True, False or "additive", not {corrected!r}.')
        self.observed = observed = replication.observed
        self.x = x or observed.primary
        self.along = observed.along(x)
        self.strata = observed.strata(column_names(by))
        self._quantiles = np.unique([fraction(q, "A quantile") for q in quantiles])
        level = fraction(level, "level")
        if not len(self._quantiles):
            raise ModelError("quantiles must list at least one, such as (0.05, 0.5, 0.95).")
        self.quantiles = {f"{100 * q:g}%": q for q in self._quantiles}
        self._assay = replication.simulator.assay
        self.distributions = replication.distributions
        self._discrete = [discrete_statistics(one) for one in self.distributions]  # by endpoint
        self._n_discrete = max(map(len, self._discrete))  # each bin has room for so many, after its percentiles
        self._bins: list[NDArray] = []
        rows, shown = self._rows(bins)
        self._scale, self._shift = self._correction(replication, corrected)
        self.values = self._corrected(observed.raw)

        batches = [self._simulated(responses) for responses in replication.batches()]
        simulated, floors, ceilings = map(np.concatenate, zip(*batches, strict=True))
        columns = against_simulations(self._observed(), simulated, level)
        bands = {}
        for name in ("lower", "median", "upper"):
            bands[name] = self._clipped(columns[name], simulated, floors, ceilings)
            columns[name] = np.where(bands[name] == columns[name], columns[name], np.nan)
        self.table = rows.assign(**columns)[shown].reset_index(drop=True)
        self.bands = pd.DataFrame(bands)[shown].reset_index(drop=True)

    def _rows(self, bins: int | ArrayLike | None) -> tuple[pd.DataFrame, list[bool]]:
        """Make the bins. Gives a row for each bin and statistic, and whether to show it: a share needs a limit."""
        percentiles = list(self.quantiles)
        has_limit = np.isfinite(self._assay.limits)
        period = self.observed.period
        profile = self.observed.subject * period.max() + period
        rows = []
        shown = []
        for labels, members in self.strata:
            k = self.observed.endpoint[members[0]]
            discrete = list(self._discrete[k])
            discrete += [""] * (self._n_discrete - len(discrete))
            names = [*percentiles, *discrete, *SIDES]
            shown_in_stratum = [not has_levels(self.distributions[k])] * len(percentiles)
            shown_in_stratum += [*map(bool, discrete), *has_limit[:, members].any(axis=1)]
            for number, positions in enumerate(binned(self.along[members], bins, profile[members]), 1):
                self._bins.append(members[positions])
                along = self.along[members[positions]]
                place = {"bin": number, "x": np.median(along), "x_min": along.min(), "x_max": along.max()}
                rows += [labels | place | {"count": len(positions), "statistic": name} for name in names]
                shown += shown_in_stratum
        return pd.DataFrame(rows), shown

    def _correction(self, replication: Replication, corrected: bool | str) -> tuple[NDArray | float, NDArray | float]:
        """Each measurement's scale, median PRED / PRED, and shift, median PRED - PRED; the median is its bin's."""
        if not corrected:
            return 1.0, 0.0
        is_discrete = np.array([one.discrete for one in self.distributions])[self.observed.endpoint]
        if is_discrete.all():
            name = self.distributions[self.observed.endpoint[0]].name
            raise ModelError(f"A {name} response cannot be prediction-corrected, being discrete. Stratify it with by=.")
        pred = replication.population_predictions()
        median_pred = pred.copy()
        for members in self._bins:
            if is_discrete[members[0]]:
                continue
            # A prediction of zero, before any dose, cannot be scaled.
            usable = members if corrected == "additive" else members[pred[members] != 0]
            if len(usable):
                median_pred[usable] = np.median(pred[usable])
        if corrected == "additive":
            return 1.0, median_pred - pred
        wrong_sign = pred * median_pred < 0
        if wrong_sign.any():
            place = self.observed.observations.columns.place(self.observed.rows[wrong_sign])
            raise ModelError(f'Predictions change sign within a bin, at {place}. Use prediction_corrected="additive".')
        return np.divide(median_pred, pred, out=np.ones(len(pred)), where=pred != 0), 0.0

    def _corrected(self, responses: NDArray) -> NDArray:
        return responses * self._scale + self._shift

    def _discrete_statistics(self, responses: NDArray, members: NDArray) -> NDArray:
        """One bin's proportions and mean, as (replicates, statistics); 0 where its endpoint has no more."""
        found = np.zeros((len(responses), self._n_discrete))
        for k, statistic in enumerate(self._discrete[self.observed.endpoint[members[0]]].values()):
            found[:, k] = statistic(responses[:, members]).mean(axis=1)
        return found

    def _observed(self) -> NDArray:
        """The data's statistics, in the order of the rows.

        A percentile is known if it would be the same wherever the censored values lie beyond their limits. That is so
        if they are all ranked on their own side of the one or two values from which it is taken.
        """
        statistics = []
        for members in self._bins:
            values = self.values[members]
            censoring = self.observed.censoring[members]
            percentiles = np.quantile(values, self._quantiles)
            if censoring.any():
                ranked = censoring[np.lexsort([-censoring, values])]
                highest_below = np.flatnonzero(ranked == SIDES["below"]).max(initial=-1)
                lowest_above = np.flatnonzero(ranked == SIDES["above"]).min(initial=len(ranked))
                rank = np.round(self._quantiles * (len(ranked) - 1), 9)  # so that a whole rank is exactly whole
                percentiles[(np.floor(rank) <= highest_below) | (np.ceil(rank) >= lowest_above)] = np.nan
            discrete = self._discrete_statistics(self.values[None], members)[0]
            statistics += [*percentiles, *discrete, *((censoring == side).mean() for side in SIDES.values())]
        return np.array(statistics)

    def _simulated(self, responses: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """The statistics of some replicates, (replicates, rows); and the floor and the ceiling of each.

        Percentiles are those of the values before censoring, as the data's are wherever they are known. A bin's floor
        is the highest limit that one of its values is below, and its ceiling the lowest that one is above.
        """
        values = self._corrected(responses)
        shape = (len(values), len(self._bins), len(self._quantiles) + self._n_discrete + len(SIDES))
        statistics = np.zeros(shape)
        floors = np.full(shape, -np.inf)
        ceilings = np.full(shape, np.inf)
        percentiles = slice(len(self._quantiles))
        for k, members in enumerate(self._bins):
            # Sorting first is faster than the partitions that np.quantile would make.
            statistics[:, k, percentiles] = np.quantile(np.sort(values[:, members]), self._quantiles, axis=1).T
            statistics[:, k, percentiles.stop : -len(SIDES)] = self._discrete_statistics(responses, members)
        lower, upper = self._assay.limits
        corrected_lower, corrected_upper = self._corrected(self._assay.limits)
        for k, members in enumerate(self._bins):
            if np.isfinite(lower[members]).any():
                below = responses[:, members] < lower[members]
                statistics[:, k, -2] = below.mean(axis=1)
                floors[:, k, percentiles] = np.where(below, corrected_lower[members], -np.inf).max(axis=1)[:, None]
            if np.isfinite(upper[members]).any():
                above = responses[:, members] > upper[members]
                statistics[:, k, -1] = above.mean(axis=1)
                ceilings[:, k, percentiles] = np.where(above, corrected_upper[members], np.inf).min(axis=1)[:, None]
        by_row = (len(values), -1)
        return statistics.reshape(by_row), floors.reshape(by_row), ceilings.reshape(by_row)

    def _clipped(self, bounds: NDArray, simulated: NDArray, floors: NDArray, ceilings: NDArray) -> NDArray:
        """Each row's bound of its simulations, moved to where the censored values begin if it lies among them.

        That place is the median floor of the replicates at or under the bound, or the median ceiling of those at or
        over it. Where all of a bin's values have one limit, it is that limit.
        """
        if not self._assay.censors:
            return bounds
        floor = _upper_median(floors, simulated <= bounds)
        ceiling = -_upper_median(-ceilings, simulated >= bounds)
        return np.minimum(np.maximum(bounds, floor), ceiling)


def _upper_median(values: NDArray, chosen: NDArray) -> NDArray:
    """Each column's median among its chosen values; of two middle ones, the higher."""
    ordered = np.sort(np.where(chosen, values, np.inf), axis=0)
    return np.take_along_axis(ordered, chosen.sum(axis=0, keepdims=True) // 2, axis=0)[0]
