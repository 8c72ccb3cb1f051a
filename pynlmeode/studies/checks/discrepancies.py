"""Normalised prediction distribution errors (Brendel and others 2006), and the tests of their distribution."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import series
from pynlmeode.errors import DataError, ModelError
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.checks.discrete import as_normal_scores
from pynlmeode.studies.checks.replication import AT_ONCE, Replication
from pynlmeode.studies.observed import split
from pynlmeode.studies.sources import Source

RIDGE = 1e-10  # added to the diagonal of a subject's correlations, which are singular if two measurements are the same
SMALLEST_SD = 1e-150  # a measurement that never varies is divided by this, and stays zero
MAX_SHAPIRO = 5000  # values; SciPy's p value for Shapiro and Wilk's test is not accurate for more


def npde(source: Source, data: pd.DataFrame | None = None, *, n: int = 1000, seed: Any = 0) -> pd.DataFrame:
    """The data's rows with ``EPRED NPD NPDE``, from ``n`` simulations; NaN where nothing was measured.

    ``EPRED`` is the simulations' mean, on the formula's scale. ``NPD`` is the normal score of a measurement's rank
    among them, and ``NPDE`` that after decorrelating each subject's measurements: standard normal if the model is
    right. A censored value is drawn from the simulations that lie beyond its limit (Nguyen and others 2012).
    A discrete value is ranked at random among those that equal it, and its normal score is what is decorrelated.

    Parameters
    ----------
    source
        A fit, or a model with a value for every parameter.
    data
        Other data than the fit's, for external validation.
    n
        The number of simulations.
    seed
        For the random numbers.

    Returns
    -------
    DataFrame
        A row for each of the data's.

    Examples
    --------
    >>> list(pn.npde(fit, n=200).columns[-3:])
    ['EPRED', 'NPD', 'NPDE']
    """
    return with_discrepancies(Replication(source, data, n, seed))


def with_discrepancies(replication: Replication) -> pd.DataFrame:
    """The table of ``npde``."""
    observed, n, rng = replication.observed, replication.n, replication.rng
    counts = np.bincount(observed.subject)
    if n < 2 * counts.max():
        raise ModelError(f"A subject has {counts.max()} measurements, so NPDE need n = {2 * counts.max()} or more.")
    assay = replication.simulator.assay
    limits = assay.on_scale(np.where(np.isfinite(assay.limits), assay.limits, np.nan))
    table = np.full((len(observed.data), 3), np.nan)
    # A large study is simulated a few subjects at a time.
    measurements_before = np.cumsum(counts) - counts
    part = (measurements_before * n // (4 * AT_ONCE))[observed.subject]
    for k in np.unique(part):
        in_part = part == k
        simulator = replication.simulator
        if not in_part.all():
            simulator = simulator.subset(observed.rows_of(observed.subject[in_part]))
        simulated = simulator.measurements(n, rng)
        not_finite = ~np.isfinite(simulated).all(axis=0)
        if not_finite.any():
            place = observed.observations.columns.place(observed.rows[in_part][not_finite])
            raise ModelError(f"Simulated values are not finite at {place}: the logarithm of a prediction of zero?")
        values = np.vstack([observed.y[in_part], simulated])
        _impute(values, observed.censoring[in_part], limits[:, in_part], rng)
        epred = values[1:].mean(axis=0)
        for position, distribution in enumerate(replication.distributions):
            own = observed.endpoint[in_part] == position
            if distribution.discrete and own.any():  # decorrelating the values themselves would leave them dependent
                values[:, own] = as_normal_scores(values[:, own], distribution, rng)
        table[observed.rows[in_part]] = np.c_[epred, npd_and_npde(values, observed.subject[in_part], rng)]
    return observed.data.assign(EPRED=table[:, 0], NPD=table[:, 1], NPDE=table[:, 2])


def _impute(values: NDArray, censoring: NDArray, limits: NDArray, rng: np.random.Generator) -> None:
    """Replace each value beyond a limit by a draw from the simulations there, in the data and the simulations alike.

    ``values`` is (1 + replicates, measurements), with the data first. ``limits`` is (2, measurements): lower, upper.
    """
    for side, limit in zip((1, -1), limits, strict=True):
        beyond = side * (limit - values) > 0
        beyond[0] = censoring == side
        for j in np.flatnonzero(beyond[1:].any(axis=0)):
            pool = values[1:][beyond[1:, j], j]
            values[beyond[:, j], j] = rng.choice(pool, np.count_nonzero(beyond[:, j]))


def _normal_scores(values: NDArray, rng: np.random.Generator) -> NDArray:
    """The normal quantile at (rank + 1/2) / (replicates + 1), for the first row's rank. Ties are broken at random."""
    from scipy.special import ndtri

    below = (values[1:] < values[0]).sum(axis=0)
    tied = (values[1:] == values[0]).sum(axis=0)
    return ndtri((below + rng.integers(tied + 1) + 0.5) / len(values))


def npd_and_npde(values: NDArray, subject: NDArray, rng: np.random.Generator) -> NDArray:
    """NPD and NPDE, (measurements, 2), from ``values`` with the data first.

    A subject's values y become L^-1 (y - mean), where L L' is their covariance. The data counts in the mean and the
    covariance too, so that its rank is exactly uniform.
    """
    npd = _normal_scores(values, rng)
    standardised = (values - values.mean(axis=0)) / np.maximum(values.std(axis=0), SMALLEST_SD)
    for y in np.split(standardised, np.flatnonzero(np.diff(subject)) + 1, axis=1):
        correlation = y.T @ y / len(y)
        root = np.linalg.cholesky(correlation + RIDGE * np.eye(len(correlation)))
        y[:] = y @ np.linalg.inv(root).T
    return np.c_[npd, _normal_scores(standardised, rng)]


def npde_test(table: pd.DataFrame, by: str | Sequence[str] | None = None) -> pd.DataFrame:
    """Whether the ``NPDE`` in ``pn.npde``'s table are standard normal; ``by="DVID"`` tests each endpoint.

    ``p_mean`` is from a t test, ``p_variance`` from a chi-square test, and ``p_normal`` from Shapiro and Wilk's (or,
    past 5,000 values, D'Agostino and Pearson's). ``p`` joins the three by Bonferroni's rule.

    Parameters
    ----------
    table
        From ``pn.npde``.
    by
        Columns whose values are tested apart.

    Returns
    -------
    DataFrame
        A row for all, or for each value.

    Examples
    --------
    >>> list(pn.npde_test(pn.npde(fit, n=200)).index)
    ['all']
    """
    if not isinstance(table, pd.DataFrame) or "NPDE" not in table.columns:
        raise DataError("npde_test takes the table that pn.npde returns.")
    table = table[table["NPDE"].notna().to_numpy()]
    by = column_names(by)
    labels = pd.DataFrame({name: series(table, name) for name in by}, table.index)
    rows = []
    for keys, members in split(labels):
        z = table["NPDE"].iloc[members]
        rows.append(keys | {"count": len(z), "mean": z.mean(), "variance": z.var()} | _p_values(z))
    return pd.DataFrame(rows).set_index(by) if by else pd.DataFrame(rows, ["all"])


def _p_values(z: pd.Series) -> dict[str, float]:
    from scipy import stats

    if len(z) < 3 or np.ptp(z) == 0:
        return dict.fromkeys(("p_mean", "p_variance", "p_normal", "p"), np.nan)
    chi_square = stats.chi2(len(z) - 1)
    squares = (len(z) - 1) * z.var()
    normality_test = stats.shapiro if len(z) <= MAX_SHAPIRO else stats.normaltest
    tests = {
        "p_mean": stats.ttest_1samp(z, 0).pvalue,
        "p_variance": 2 * min(chi_square.cdf(squares), chi_square.sf(squares)),
        "p_normal": normality_test(z).pvalue,
    }
    return tests | {"p": min(len(tests) * min(tests.values()), 1.0)}
