"""``predictive_check``: whether the model reproduces each group's exposure."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.model import Model
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import fraction
from pynlmeode.studies.arguments import column_names
from pynlmeode.studies.checks.replication import Replication, against_simulations
from pynlmeode.studies.nca import STATISTICS, Interval, Profiles
from pynlmeode.studies.observed import split

SUMMARIES: dict[str, Any] = {"median": np.median, "mean": np.mean, "sd": np.std}


def predictive_check(
    source: Fit | Model,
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

    statistics, interval, method: as in ``pn.exposure``. x: the time's column, if the model does not say.
    summary: what to take over a group's subjects: ``"median"``, ``"mean"`` or ``"sd"``.
    data: other data than the fit's, for external validation.
    """
    statistics, by, level = (
        [str(name).lower() for name in column_names(statistics)],
        column_names(by),
        fraction(level, "level"),
    )
    if not statistics or not set(statistics) <= set(STATISTICS):
        raise ModelError(f"statistics must be among {', '.join(map(repr, STATISTICS))}; not {statistics}.")
    if summary not in SUMMARIES:
        raise ModelError(f"summary must be one of {', '.join(map(repr, SUMMARIES))}; not {summary!r}.")
    replication = Replication(source, data, n, seed)
    observed = replication.observed
    groups = list(observed.labels(by).columns)
    units = observed.observations.subject if observed.model.states else observed.observations.grouping
    labels = observed.labels([*by, *units]).assign(**{"the period": observed.period})
    profiles = Profiles(labels, observed.along(x), interval, method)
    strata = split(profiles.everyone[groups].iloc[profiles.sampled])

    def summarised(values: NDArray, censoring: NDArray) -> NDArray:
        found = [profiles.statistic(name, np.where(censoring > 0, 0, values)) for name in statistics]
        return np.transpose([SUMMARIES[summary](each[:, own], axis=1) for _, own in strata for each in found])

    values = np.concatenate([summarised(*part) for part in replication.reported()])
    rows = [keys | {"statistic": name, "profiles": len(own)} for keys, own in strata for name in statistics]
    return pd.DataFrame(rows).assign(**against_simulations(values, level)).set_index([*groups, "statistic"])
