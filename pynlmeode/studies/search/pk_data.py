"""The data of a structure search: which kinds of absorption its doses allow, and its records for each."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.backend.kernels.engine import MODELLED_DURATION, MODELLED_RATE
from pynlmeode.errors import DataError, DataWarning, ModelError, warn
from pynlmeode.model.model import Model
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.pooling import PooledEndpointsError
from pynlmeode.studies.search.structures import ABSORPTIONS, INTRAVENOUS, ZERO_ORDER, Structure

_DEPOT, _CENTRAL = 0, 1  # the states that CMT 1 and 2 are, in a model with absorption
MOST_NEGATIVE = 0.5  # of the largest concentration
_WITH_DEPOT_ALONE = ("first-order", "lag", "savic")  # so that CMT 2 is the central compartment


class PkData:
    """The user's ``data``, read once as the records of a PK model. ``arguments`` go to every ``Model``."""

    def __init__(self, data: pd.DataFrame, response: str, arguments: Mapping[str, Any]) -> None:
        self._response = response
        self._arguments = arguments
        largest = self.model(Structure("first-order", 3, "linear", "additive"))
        try:
            self._observations = observations = Observations(largest, data, fitting=True)
        except PooledEndpointsError as error:
            raise DataError(
                f"{error.fault}, but search.structure takes one kind of concentration. Set MDV to 1 on the other "
                f"kinds, or remove their rows. If they all measure the same thing, give them the same {error.column}."
            ) from None
        observations.warn_of_missing()
        self.data = observations.data
        events = observations.events
        if not events.dose.any():
            raise DataError("search.structure needs doses, and the data has none. Give each a row with its AMT.")
        self._dose_rows = events.row[events.dose]
        self._refuse_logarithms()

        dosed = set(events.cmt[events.dose].tolist())
        self.has_two_routes = dosed == {_DEPOT, _CENTRAL}
        if dosed != {_DEPOT} and not self.has_two_routes:
            raise DataError(
                f"search.structure takes doses with CMT 1; or with CMT 1 for a depot beside CMT 2 for intravenous "
                f"ones. These have CMT {sorted(state + 1 for state in dosed)}. Renumber them."
            )
        rates = events.rate[events.dose & (events.cmt == _DEPOT)]
        self._possible = self._absorptions_for(rates)

        zeros = self._zeros_before_dosing()
        if len(zeros):
            self.data = self._with("MDV", zeros, 1)
            warn(
                f"Left out for being zero before any drug is given: {observations.columns.place(zeros)}. Every model "
                "predicts that exactly, so they would only drive an additive error to zero. Set MDV = 1 to say so.",
                DataWarning,
            )
        kept = observations.wanted & ~np.isin(events.row, zeros)
        self.is_censored = bool(observations.censored_side.any() or np.isfinite(observations.limits).any())
        self.n_observations = int(kept.sum())
        self.n_subjects = len(np.unique(observations.groups[0][kept]))

    def _refuse_logarithms(self) -> None:
        """Noise may take a concentration a little below zero, but not far."""
        observations = self._observations
        assert observations.raw is not None
        values = observations.raw[observations.events.row[observations.wanted]]
        if values.min() < -MOST_NEGATIVE * values.max():
            raise DataError(
                f"search.structure needs concentrations, but {self._response} runs from {values.min():.3g} to "
                f"{values.max():.3g}. If those are logarithms, take their exponential; if they are codes, remove them."
            )

    def _absorptions_for(self, rates: NDArray) -> Sequence[str]:
        """Those that suit doses into the first compartment with these RATEs."""
        if np.any(rates == MODELLED_RATE) or (np.any(rates == MODELLED_DURATION) and self.has_two_routes):
            raise DataError("search.structure cannot take these doses with a modelled rate or duration. Set RATE to 0.")
        if self.has_two_routes:
            return _WITH_DEPOT_ALONE
        if np.any(rates == MODELLED_DURATION):
            return (ZERO_ORDER,)
        return (INTRAVENOUS,) if rates.any() else tuple(ABSORPTIONS)

    def absorptions(self, asked: Sequence[str] | None) -> Sequence[str]:
        """The kinds of absorption to search: those asked for, or else all that suit the doses."""
        if unsuited := [name for name in asked or () if name not in self._possible]:
            raise ModelError(
                f"absorption={unsuited[0]!r} does not suit the RATE and CMT of these doses, which allow "
                f"{list(self._possible)}."
            )
        return asked or self._possible

    def _zeros_before_dosing(self) -> NDArray:
        """The rows of uncensored samples up to the time of a subject's first dose, if every one of them is zero."""
        observations = self._observations
        events = observations.events
        records = pd.DataFrame({"subject": events.subject, "time": events.time, "dose": events.dose})
        first_dose = records["time"].where(events.dose).groupby(events.subject).transform("first")
        has_moved_on = (records["time"] > first_dose).groupby(events.subject).cummax().to_numpy()
        at_steady_state = pd.Series(events.ss > 0).groupby(events.subject).cummax().to_numpy()
        rows = events.row[observations.wanted & ~has_moved_on & ~at_steady_state]
        rows = rows[observations.censored_side[rows] == 0]
        assert observations.raw is not None
        return rows[:0] if observations.raw[rows].any() else rows

    def _with(self, role: str, rows: NDArray, value: float) -> pd.DataFrame:
        """The data with this value on these rows of a role's column, which is added if need be."""
        column = self._observations.events.roles.get(role, role)
        is_chosen = np.isin(np.arange(len(self.data)), rows)
        return self.data.assign(**{column: np.where(is_chosen, value, self.data.get(column, 0))})

    def model(self, structure: Structure) -> Model:
        return structure.model(self._response, **self._arguments)

    def data_for(self, structure: Structure) -> pd.DataFrame:
        """Zero-order absorption needs doses that ask for a modelled duration."""
        if structure.absorption == ZERO_ORDER and len(self._possible) > 1:
            return self._with("RATE", self._dose_rows, MODELLED_DURATION)
        return self.data
