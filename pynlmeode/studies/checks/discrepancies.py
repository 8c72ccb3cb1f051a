"""Normalised prediction distribution errors (Brendel and others 2006), and the tests of their distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import series
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.model import Model
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.checks.replication import AT_ONCE, Replication
from pynlmeode.studies.observed import split


def npde(source: Fit | Model, data: pd.DataFrame | None = None, *, n: int = 1000, seed: Any = 0) -> pd.DataFrame:
    """The data's rows with ``EPRED NPD NPDE``, from ``n`` simulations; NaN where nothing was measured.

    ``EPRED`` is the simulations' mean, on the formula's scale. ``NPD`` is the normal score of a measurement's rank
    among them, and ``NPDE`` that after decorrelating each subject's measurements: standard normal if the model is
    right. A censored value is drawn from the simulations that lie beyond its limit (Nguyen and others 2012).
    """
    return with_discrepancies(Replication(source, data, n, seed))


def with_discrepancies(replication: Replication) -> pd.DataFrame:
    simulator, observed, n, rng = replication.simulator, replication.observed, replication.n, replication.rng
    counts = np.bincount(observed.subject)
    if n < 2 * counts.max():
        raise ModelError(f"A subject has {counts.max()} measurements, so NPDE need n = {2 * counts.max()} or more.")
    # A large study is simulated a few subjects at a time.
    part = (np.cumsum(counts) - counts) * n // (4 * AT_ONCE)
    table, assay = np.full((len(observed.data), 3), np.nan), simulator.assay
    limits = assay.on_scale(np.where(np.isfinite(assay.limits), assay.limits, np.nan))
    for k in np.unique(part[observed.subject]):
        own, some = part[observed.subject] == k, simulator
        if not own.all():
            some = simulator.subset(observed.rows_of(observed.subject[own]))
        simulated = some.measurements(n, rng)
        if (bad := ~np.isfinite(simulated).all(axis=0)).any():
            place = observed.observations.columns.place(observed.rows[own][bad])
            raise ModelError(f"Simulated values are not finite at {place}: the logarithm of a prediction of zero?")
        _impute(values := np.vstack([observed.y[own], simulated]), observed.censoring[own], limits[:, own], rng)
        table[observed.rows[own]] = _discrepancies(values, observed.subject[own], rng)
    return observed.data.assign(EPRED=table[:, 0], NPD=table[:, 1], NPDE=table[:, 2])


def _impute(values: NDArray, censoring: NDArray, limits: NDArray, rng: np.random.Generator) -> None:
    """Draw anew each value beyond a limit, from the simulations there; in the simulations as in the data, row 0."""
    for side, limit in zip((1, -1), limits, strict=True):
        beyond = side * (limit - values) > 0
        beyond[0] = censoring == side
        for j in np.flatnonzero(beyond[1:].any(axis=0)):
            values[beyond[:, j], j] = rng.choice(values[1:][beyond[1:, j], j], np.count_nonzero(beyond[:, j]))


def _discrepancies(values: NDArray, subject: NDArray, rng: np.random.Generator) -> NDArray:
    """The data is row 0. It counts in the mean and covariance too, so that its rank is exactly uniform."""
    from scipy.special import ndtri

    def scores(x: NDArray) -> NDArray:
        below, tied = (x[1:] < x[0]).sum(axis=0), (x[1:] == x[0]).sum(axis=0)
        return ndtri((below + rng.integers(tied + 1) + 0.5) / len(x))

    table = np.c_[values[1:].mean(axis=0), scores(values), np.zeros(len(subject))]
    values = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), 1e-150)
    for own in np.split(np.arange(len(subject)), np.flatnonzero(np.diff(subject)) + 1):
        x = values[:, own[0] : own[-1] + 1]
        root = np.linalg.cholesky(x.T @ x / len(x) + 1e-10 * np.eye(len(own)))
        x[:] = x @ np.linalg.inv(root).T
    table[:, 2] = scores(values)
    return table


def npde_test(table: pd.DataFrame, by: str | Sequence[str] | None = None) -> pd.DataFrame:
    """Whether the ``NPDE`` in ``pn.npde``'s table are standard normal; ``by="DVID"`` tests each endpoint.

    ``p_mean`` is from a t test, ``p_variance`` from a chi-square test, and ``p_normal`` from Shapiro and Wilk's (or,
    past 5,000 values, D'Agostino and Pearson's). ``p`` joins the three by Bonferroni's rule.
    """
    from scipy import stats

    if not isinstance(table, pd.DataFrame) or "NPDE" not in table.columns:
        raise DataError("npde_test takes the table that pn.npde returns.")
    table, by, rows = table[table["NPDE"].notna().to_numpy()], column_names(by), []
    for labels, own in split(pd.DataFrame({name: series(table, name) for name in by}, table.index)):
        z, p = table["NPDE"].iloc[own], np.full(3, np.nan)
        if len(z) > 2 and np.ptp(z) > 0:
            spread, normality = stats.chi2(len(z) - 1), stats.shapiro if len(z) <= 5000 else stats.normaltest
            squares = (len(z) - 1) * z.var()
            p[:] = stats.ttest_1samp(z, 0)[1], 2 * min(spread.cdf(squares), spread.sf(squares)), normality(z)[1]
        tests = dict(zip(("p_mean", "p_variance", "p_normal", "p"), [*p, np.minimum(3 * p.min(), 1)], strict=True))
        rows.append(labels | {"count": len(z), "mean": z.mean(), "variance": z.var()} | tests)
    return pd.DataFrame(rows).set_index(by) if by else pd.DataFrame(rows, ["all"])
