"""The observed data beside data simulated on the same design."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.model import Model
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import generator, whole_number
from pynlmeode.studies.observed import Observed
from pynlmeode.studies.simulator import Simulator

AT_ONCE = 2_000_000  # simulated values
MAX_SIMULATIONS = 100_000


class Replication:
    """``n`` replicates of the ``observed`` measurements."""

    def __init__(self, source: Model | Fit, data: pd.DataFrame | None, n: int, seed: Any) -> None:
        self.n, self.rng = whole_number(n, "n", 2), generator(seed)
        if n > MAX_SIMULATIONS:
            raise ModelError(f"n is past the limit of {MAX_SIMULATIONS:,} simulations.")
        self.simulator = simulator = Simulator(source, data)
        self.observed = Observed(simulator.problem.observations, simulator.assay.rows)

    def reported(self) -> Iterator[tuple[NDArray, NDArray]]:
        """Values and censoring, with a row for each replicate, a few replicates at a time. The data itself is first."""
        yield self.observed.raw[None], self.observed.censoring[None]
        assay, size = self.simulator.assay, max(AT_ONCE // len(self.observed.rows), 1)
        for at in range(0, self.n, size):
            yield assay.censored(assay.response(self.simulator.measurements(min(size, self.n - at), self.rng)))

    def typical(self) -> NDArray:
        """The population's predictions, on the response's scale."""
        simulator = self.simulator
        values = simulator.true_values(simulator.theta(), 1, self.rng, random=False)
        return simulator.assay.response(values[0, simulator.sampled, 0])


def against_simulations(values: NDArray, level: float) -> dict[str, NDArray]:
    """The first row's values beside the percentiles of the other rows, with a two-sided Monte Carlo p value."""
    observed, simulated = values[0], values[1:]
    lower, median, upper = np.quantile(simulated, [0.5 - level / 2, 0.5, 0.5 + level / 2], axis=0)
    beyond = np.minimum((simulated <= observed).sum(axis=0), (simulated >= observed).sum(axis=0))
    return {
        "observed": observed,
        "lower": lower,
        "median": median,
        "upper": upper,
        "p": np.minimum(2 * (beyond + 1) / len(values), 1),
        "outside": (observed < lower) | (observed > upper),
    }
