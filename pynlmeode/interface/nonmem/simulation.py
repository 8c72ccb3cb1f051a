"""``$SIMULATION``: new observations, from the code's own Y or DV."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.syntax import REDRAW_EPS, REDRAW_ETA
from pynlmeode.interface.nonmem.code.tables import SIMULATED
from pynlmeode.interface.nonmem.code.translation import Translation
from pynlmeode.interface.nonmem.data import DataSet
from pynlmeode.interface.nonmem.declarations import Values
from pynlmeode.interface.nonmem.items import Draws, covariances_of, root_of
from pynlmeode.interface.nonmem.records import StreamError

MOST_REDRAWS = 2_000  # for SIMETA and SIMEPS


def simulate(
    dataset: DataSet, translation: Translation, values: Values, rng: np.random.Generator, replicate: int, line: int
) -> tuple[NDArray, Draws]:
    """A new DV for each record, and what was drawn for it. ``line`` is that of ``$SIMULATION``."""
    individuals = dataset.individuals
    groups = dataset.level_two_groups
    omega_root, sigma_root = map(root_of, covariances_of(translation, values))
    is_observed = np.asarray(dataset.frame.get("MDV", 0 * individuals)) % 100 == 0

    def drawn(count: int, root: NDArray) -> NDArray:
        return rng.standard_normal((count, len(root))) @ root.T

    eta = drawn(individuals[-1] + 1, omega_root)
    eps = drawn(groups[-1] + 1, sigma_root)
    classes = None
    if (shares := translation.shares(values)) is not None:
        classes = np.sum(rng.random((len(eta), 1)) > np.cumsum(shares, axis=1)[:, :-1], axis=1)

    for _ in range(MOST_REDRAWS):
        names = [SIMULATED, REDRAW_ETA, REDRAW_EPS]
        table = translation.table(names, values, eta, eps[groups], classes, simulating=True, replicate=replicate)
        failed = is_observed & table[SIMULATED].isna()
        if len(again := np.unique(individuals[table[REDRAW_ETA] > 0])):
            eta[again] = drawn(len(again), omega_root)
        elif len(again := np.unique(groups[is_observed & (table[REDRAW_EPS] > 0)])):
            eps[again] = drawn(len(again), sigma_root)
        elif not failed.any():
            dv = np.where(is_observed, table[SIMULATED], dataset.frame["DV"])
            return dv, Draws(eta, eps[groups], classes, replicate)
        elif not translation.lengthen_loops():
            raise StreamError(
                f"The simulated value for line {dataset.lines[failed][0]} of {dataset.path.name} is not a number. "
                "Check the code for a logarithm or a root of a negative value, and for a loop that does not end.",
                line,
            )
    raise StreamError(f"After {MOST_REDRAWS:,} draws, the code still calls SIMETA or SIMEPS for others.", line)
