"""The observed data beside data simulated on the same design."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.studies.arguments import generator, whole_number
from pynlmeode.studies.checks.discrete import refuse_impossible_responses
from pynlmeode.studies.mixture_simulator import simulator_for
from pynlmeode.studies.observed import Observed
from pynlmeode.studies.sources import Source

AT_ONCE = 2_000_000  # simulated values that are held in memory together
MAX_SIMULATIONS = 100_000


def simulation_count(n: int) -> int:
    """The number of a check's simulations, if it is a possible one."""
    if whole_number(n, "n", 2) > MAX_SIMULATIONS:
        raise ModelError(f"n is past the limit of {MAX_SIMULATIONS:,} simulations.")
    return int(n)


class Replication:
    """``n`` replicates of the ``observed`` measurements. The rows of a Hazard are not among them."""

    def __init__(self, source: Source, data: pd.DataFrame | None, n: int, seed: Any) -> None:
        self.n = simulation_count(n)
        self.rng = generator(seed)
        self.simulator = simulator_for(source, data, samples_hazards=False)
        if not len(self.simulator.assay.rows):
            raise ModelError(
                "This check ranks each measurement among simulations of its row, and a Hazard's rows move with its "
                'events. Use pn.vpc for Kaplan-Meier curves, or fit.residuals("quantile").'
            )
        self.observed = Observed(self.simulator.problem.observations, self.simulator.assay.rows)
        self.observed.observations.refuse_pooling()
        self.distributions = self.simulator.problem.parameters.distributions  # by endpoint
        refuse_impossible_responses(self.observed, self.distributions)

    def batches(self) -> Iterator[NDArray]:
        """Simulated responses before any censoring, a few replicates at a time: (replicates, measurements)."""
        size = max(AT_ONCE // len(self.observed.rows), 1)
        for done in range(0, self.n, size):
            simulated = self.simulator.measurements(min(size, self.n - done), self.rng)
            yield self.simulator.assay.response(simulated)

    def population_predictions(self) -> NDArray:
        """Each measurement's PRED, on the response's scale."""
        simulator = self.simulator
        simulator.refuse_if_markov("prediction correction")
        values = simulator.population_values(simulator.theta(), self.rng)
        return simulator.assay.response(values[simulator.sampled])


def against_simulations(observed: NDArray, simulated: NDArray, level: float) -> dict[str, NDArray]:
    """Observed statistics beside the percentiles of their simulations, which have a row for each replicate.

    The Monte Carlo p value is two-sided: 2 (k + 1) / (n + 1), where k of the n simulations are at least as far out.
    A statistic that is NaN has no p value, and is not ``outside``.
    """
    lower, median, upper = np.quantile(simulated, [0.5 - level / 2, 0.5, 0.5 + level / 2], axis=0)
    as_far_out = np.minimum((simulated <= observed).sum(axis=0), (simulated >= observed).sum(axis=0))
    p = np.minimum(2 * (as_far_out + 1) / (len(simulated) + 1), 1)
    return {
        "observed": observed,
        "lower": lower,
        "median": median,
        "upper": upper,
        "p": np.where(np.isnan(observed), np.nan, p),
        "outside": (observed < lower) | (observed > upper),
    }
