"""``predictive_check``: whether the model reproduces each group's exposure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import group_codes
from pynlmeode.errors import ModelError
from pynlmeode.results.inference import fraction
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.checks.replication import Replication, against_simulations
from pynlmeode.studies.observed import split
from pynlmeode.studies.profiles import STATISTICS, Interval, Profiles
from pynlmeode.studies.sources import Source

SUMMARIES: dict[str, Any] = {"median": np.median, "mean": np.mean, "sd": np.std}


def predictive_check(
    source: Source,
    statistics: str | Sequence[str] = ("cmax", "tmax", "auc"),
    by: str | Sequence[str] | None = None,
    n: int = 200,
    *,
    data: pd.DataFrame | None = None,
    summary: str = "median",
    interval: Interval = None,
    method: str = "linear",
    x: str | None = None,
    level: float = 0.95,
    seed: Any = 0,
) -> pd.DataFrame:
    """Each group's ``observed`` median Cmax, tmax or AUC, against the same from ``n`` simulations of the design.

    ``lower`` to ``upper`` holds ``level`` of the simulations, and ``p`` is two-sided. The index has the endpoint (if
    there are several), the columns in ``by``, and the statistic. Censored values are treated alike in the data and
    the simulations: as zero below the limit, and as the limit above it.

    Parameters
    ----------
    source
        A fit, or a model with a value for every parameter.
    statistics, interval, method
        As in ``pn.exposure``. A statistic is taken over the ``profiles`` whose sampling times cover it in the interval,
        and is NaN if none do.
    by
        Columns whose values make the groups.
    n
        The number of simulations.
    data
        Other data than the fit's, for external validation.
    summary
        What to take over a group's subjects: ``"median"``, ``"mean"`` or ``"sd"``.
    x
        The time's column, if the model does not say.
    level
        The share of the simulations between ``lower`` and ``upper``.
    seed
        For the random numbers.

    Returns
    -------
    DataFrame
        A row for each group and statistic.

    Examples
    --------
    >>> print(pn.predictive_check(fit, "cmax", n=50)["observed"].iloc[0].round(1))
    8.5
    """
    statistics = [str(name).lower() for name in column_names(statistics)]
    by = column_names(by)
    level = fraction(level, "level")
    if not statistics or not set(statistics) <= set(STATISTICS):
        raise ModelError(f"statistics must be among {', '.join(map(repr, STATISTICS))}; not {statistics}.")
    if summary not in SUMMARIES:
        raise ModelError(f"summary must be one of {', '.join(map(repr, SUMMARIES))}; not {summary!r}.")
    replication = Replication(source, data, n, seed)
    observed = replication.observed
    groups = list(observed.labels(by).columns)
    subject = observed.observations.subject if observed.model.states else observed.observations.grouping
    labels = observed.labels([*by, *subject]).assign(**{"the period": observed.period})
    measured = _zero_below_limit(observed.raw, observed.censoring)
    doses = None if interval is None else observed.doses_along(x)
    profiles = Profiles(group_codes(labels, list(labels.columns)), observed.along(x), measured, interval, method, doses)

    covered = {name: profiles.covers(name) for name in statistics}
    rows = []
    members = []  # for each row, its statistic and its profiles
    for keys, stratum in split(labels[groups].iloc[profiles.first_samples]):
        for name in statistics:
            counted = stratum[covered[name][stratum]]
            rows.append(keys | {"statistic": name, "profiles": len(counted)})
            members.append((name, counted))

    def summarised(values: NDArray) -> NDArray:
        """From (replicates, measurements) to (replicates, rows)."""
        by_profile = {name: profiles.statistic(name, values) for name in statistics}
        result = np.full((len(values), len(rows)), np.nan)
        for row, (name, counted) in enumerate(members):
            if len(counted):
                result[:, row] = SUMMARIES[summary](by_profile[name][:, counted], axis=1)
        return result

    assay = replication.simulator.assay
    simulated = [summarised(_zero_below_limit(*assay.censored(batch))) for batch in replication.batches()]
    columns = against_simulations(summarised(measured[None])[0], np.concatenate(simulated), level)
    return pd.DataFrame(rows).assign(**columns).set_index([*groups, "statistic"])


def _zero_below_limit(values: NDArray, censoring: NDArray) -> NDArray:
    return np.where(censoring > 0, 0, values)
