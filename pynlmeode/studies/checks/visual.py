"""The numbers of a visual predictive check."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.model import Model
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import fraction
from pynlmeode.studies.arguments import column_names, whole_number
from pynlmeode.studies.checks.replication import Replication, against_simulations

SIDES = {"below": 1, "above": -1}
MAX_BINS = 200


def vpc(
    source: Fit | Model,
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
    censored values, ``"below"`` or ``"above"``. ``lower`` to ``upper`` holds ``level`` of the simulations. Censored
    values count as their limit, in the data and the simulations alike.

    data: other data than the fit's, for external validation. by: columns to stratify by.
    x: the column to bin, by default the time; ``"TAD"`` is the time after dose.
    bins: how many, or their edges. They follow nominal times, or else are cut at gaps to have similar counts.
    prediction_corrected: scale each value by its bin's median PRED over its own (Bergstrand and others 2011);
        ``"additive"`` shifts it instead, for a response that is a logarithm already or changes sign.
    """
    return Check(Replication(source, data, n, seed), by, x, bins, prediction_corrected, quantiles, level).table


class Check:
    """The ``table``, and the observed ``values`` at ``along`` as it corrects them, in ``strata``."""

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
        self.x, self.along, self.strata = x or observed.primary, observed.along(x), observed.strata(column_names(by))
        self._quantiles, level = np.unique([fraction(q, "A quantile") for q in quantiles]), fraction(level, "level")
        if not len(self._quantiles):
            raise ModelError("quantiles must list at least one, such as (0.05, 0.5, 0.95).")
        limited = np.isfinite(replication.simulator.assay.limits)
        self._bins: list[NDArray] = []
        rows, kept = [], []
        for labels, members in self.strata:
            shown = [*(True for _ in self._quantiles), *limited[:, members].any(axis=1)]
            for number, own in enumerate(binned(self.along[members], bins), 1):
                self._bins.append(members[own])
                along = self.along[members[own]]
                place = {"bin": number, "x": np.median(along), "x_min": along.min(), "x_max": along.max()}
                for name in [*(f"{100 * q:g}%" for q in self._quantiles), *SIDES]:
                    rows.append(labels | place | {"count": len(own), "statistic": name})
                kept += shown
        self._scale, self._shift = self._correction(replication, corrected)
        self.values = observed.raw * self._scale + self._shift
        values = np.concatenate([self._statistics(*part) for part in replication.reported()])
        self.table = pd.DataFrame(rows).assign(**against_simulations(values, level))[kept].reset_index(drop=True)

    def _correction(self, replication: Replication, corrected: bool | str) -> tuple[NDArray | float, NDArray | float]:
        if not corrected:
            return 1.0, 0.0
        typical = replication.typical()
        centre = typical.copy()
        for members in self._bins:
            usable = members if corrected == "additive" else members[typical[members] != 0]
            centre[usable] = np.median(typical[usable]) if len(usable) else 0
        if corrected == "additive":
            return 1.0, centre - typical
        if (bad := typical * centre < 0).any():
            place = self.observed.observations.columns.place(self.observed.rows[bad])
            raise ModelError(f'Predictions change sign within a bin, at {place}. Use prediction_corrected="additive".')
        # A prediction of zero, before any dose, cannot be scaled.
        return np.divide(centre, typical, out=np.ones(len(typical)), where=typical != 0), 0.0

    def _statistics(self, values: NDArray, censoring: NDArray) -> NDArray:
        values, columns = values * self._scale + self._shift, []
        for members in self._bins:
            columns += [*np.quantile(np.sort(values[:, members]), self._quantiles, axis=1)]
            columns += [(censoring[:, members] == side).mean(axis=1) for side in SIDES.values()]
        return np.transpose(columns)


def binned(x: NDArray, bins: int | ArrayLike | None) -> list[NDArray]:
    """The positions in each bin. Equal values stay together, and a value on an edge goes to the bin below it."""
    order = np.argsort(x, kind="stable")
    x = x[order]
    if bins is not None and np.ndim(bins):
        edges = np.asarray(bins, float)
        if edges.ndim > 1 or len(edges) < 2 or not (np.diff(edges) > 0).all():
            raise ModelError("bins must be a number, or two or more edges that rise.")
        if x[0] < edges[0] or x[-1] > edges[-1]:
            raise DataError(f"The bins' edges must span the observations, which run from {x[0]:g} to {x[-1]:g}.")
        return [part for part in np.split(order, np.searchsorted(x, edges[1:-1], "right")) if len(part)]
    cuts = np.flatnonzero(np.diff(x)) + 1
    if bins is None and len(cuts) < 25 and np.diff([0, *cuts, len(x)]).min() >= 5:
        return np.split(order, cuts)  # nominal times
    count = int(np.clip(len(x) // 8, min(3, len(x) // 5 + 1), 12)) if bins is None else whole_number(bins, "bins")
    if count > MAX_BINS:
        raise ModelError(f"bins is past the limit of {MAX_BINS}.")
    return np.split(order, cuts if len(cuts) < count else _best_cuts(x, cuts, count))


def _best_cuts(x: NDArray, cuts: NDArray, count: int) -> NDArray:
    """The partition of sorted values with the least sum of squares, by dynamic programming (Fisher 1958).

    The squares of the values keep clusters whole, and those of their ranks keep the counts alike. A bin with less
    than a third of its share is a last resort.
    """
    ends = np.r_[0, cuts[:: max(len(cuts) // max(400, count), 1)], len(x)]
    sizes = ends - ends[:, None]
    cost = np.where(sizes > 0, float(len(x)) * (sizes < len(x) / count / 3), np.inf)
    for u in ((x - x[0]) / (x[-1] - x[0]), np.linspace(0, 1, len(x))):
        sums, squares = (np.r_[0, np.cumsum(u**power)][ends] for power in (1, 2))
        cost += squares - squares[:, None] - (sums - sums[:, None]) ** 2 / np.maximum(sizes, 1)
    best, steps = cost[0], []
    for _ in range(count - 1):
        steps.append((total := best[:, None] + cost).argmin(axis=0))
        best = total.min(axis=0)
    chosen = [len(ends) - 1]
    for step in steps[::-1]:
        chosen.append(step[chosen[-1]])
    return ends[chosen[:0:-1]]
