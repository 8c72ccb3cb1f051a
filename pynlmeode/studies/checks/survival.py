"""The Kaplan-Meier VPC: the observed curve of a time-to-event endpoint, against those of simulated studies."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.distributions.hazard import EVENT, EVENT_IN_INTERVAL, NO_EVENT
from pynlmeode.problem.schedule import starts_of
from pynlmeode.results.inference import fraction
from pynlmeode.studies.arguments import column_names, generator, whole_number
from pynlmeode.studies.checks.replication import AT_ONCE, against_simulations, simulation_count
from pynlmeode.studies.events.follow_up import Reports, ends_of, so_far
from pynlmeode.studies.events.mixture import event_simulator_for
from pynlmeode.studies.mixture_simulator import simulator_for
from pynlmeode.studies.observed import Observed
from pynlmeode.studies.sources import Source

STATISTICS = ("survival", "survival to event 2", "survival to event 3")  # the last two are for repeated events
USUAL_TIMES = 100
MAX_TIMES = 10_000
TURNBULL_TOLERANCE = 1e-4  # the change in the survival in one iteration, at which they stop
TURNBULL_ITERATIONS = 1000


class Outcomes(NamedTuple):
    """Each person is at risk after ``entry``, and has no event up to ``left``; then one by ``right``, if it occurs."""

    person: NDArray
    entry: NDArray
    left: NDArray
    right: NDArray  # the same as ``left`` for an exact time, and for no event
    occurs: NDArray


def outcomes(reports: Reports, start: NDArray, number: int) -> Outcomes:
    """What the reports say of each person's event with this number, from 0. ``start`` is each subject's entry."""
    is_event = reports.code != NO_EVENT
    reports = reports.picked(so_far(is_event, reports.person) <= number)
    entry = start[reports.person % len(start)]
    row_before = np.where(starts_of(reports.person), entry, np.roll(reports.clock, 1))
    occurs = (reports.code != NO_EVENT) & (so_far(reports.code != NO_EVENT, reports.person) == number)
    left = np.where(occurs & (reports.code == EVENT_IN_INTERVAL), row_before, reports.clock)
    last = ends_of(reports.person)
    return Outcomes(reports.person[last], entry[last], left[last], reports.clock[last], occurs[last])


def survival_curve(persons: Outcomes, times: NDArray) -> NDArray:
    """Kaplan and Meier's estimate at these times; for events that are known only to an interval, Turnbull's.

    Turnbull's shares each such event among the times in its interval, in proportion to the curve's steps there, and
    takes the Kaplan-Meier estimate again until it is steady.
    """
    _, entry, left, right, occurs = persons
    steps = np.unique(right[occurs])  # the times at which the curve may fall
    if not len(steps):
        return np.ones(len(times))
    last = np.searchsorted(steps, right[occurs])  # the first and last step that each event may be at
    first = np.minimum(np.searchsorted(steps, left[occurs], side="right"), last)
    entered = np.searchsorted(np.sort(np.where(entry == right, -np.inf, entry)), steps)
    censored = np.searchsorted(np.sort(right[~occurs]), steps)

    size = len(steps) + 1
    falls = np.ones(len(steps)) / len(steps)
    survival: NDArray = np.ones(len(steps))
    for _ in range(TURNBULL_ITERATIONS):
        fallen = np.r_[0, np.cumsum(falls)]
        weights = 1 / (fallen[last + 1] - fallen[first])
        events = falls * np.cumsum(np.bincount(first, weights, size) - np.bincount(last + 1, weights, size))[:-1]
        at_risk = entered - censored - (np.cumsum(events) - events)
        before = survival
        survival = np.cumprod(1 - np.clip(events / np.maximum(at_risk, 1e-12), 0, 1))
        if np.array_equal(first, last) or np.abs(survival - before).max() < TURNBULL_TOLERANCE:
            break
        falls = np.maximum(-np.diff(survival, prepend=1), 1e-12)  # late entries may follow a curve that has reached 0
    return np.r_[1, survival][np.searchsorted(steps, times, side="right")]


class SurvivalCheck:
    """The ``table`` of a VPC's time-to-event endpoints.

    x: the name of the time. strata: for each, its endpoint's position, its labels, and its rows of the table.
    """

    def __init__(
        self,
        source: Source,
        data: pd.DataFrame | None,
        n: int,
        seed: Any,
        by: str | Sequence[str] | None,
        bins: int | ArrayLike | None,
        level: float,
    ) -> None:
        self._n = simulation_count(n)
        self._rng = generator(seed)
        self._events = event_simulator_for(simulator_for(source, data))
        self._level = fraction(level, "level")
        observations = self._events.design.problem.observations
        self.observed = Observed(observations)  # which refuses a design without responses
        self.x = observations.events.roles["TIME"]
        self.strata: list[tuple[int, dict[str, Any], pd.DataFrame]] = []
        for k in self._events.follow_ups:
            self._check_endpoint(k, column_names(by), bins)
        self.table = pd.concat([pd.DataFrame(), *(rows for _, _, rows in self.strata)], ignore_index=True)

    def _check_endpoint(self, k: int, by: list[str], bins: int | ArrayLike | None) -> None:
        follow_up = self._events.follow_ups[k]
        reports = follow_up.reports
        strata = self._subjects_by_stratum(reports, by)
        times = [
            _times(reports.picked(inside[reports.person]), self._events.timeline.start, bins) for _, inside in strata
        ]
        most_seen = int(so_far(reports.code != NO_EVENT, reports.person).max() + 1)
        most = min(most_seen, len(STATISTICS)) if follow_up.protocol.repeated else 1

        def curves(study: Reports, n: int) -> list[NDArray]:
            """For each stratum, (replicates, events * times)."""
            each = [outcomes(study, self._events.timeline.start, number) for number in range(most)]
            pairs = zip(strata, times, strict=True)
            return [np.hstack([_curves(one, inside, n, at) for one in each]) for (_, inside), at in pairs]

        simulator = self._events.simulator
        theta = simulator.theta()
        size = max(AT_ONCE // (len(simulator.data) * most), 1)
        batches = []
        for done in range(0, self._n, size):
            count = min(size, self._n - done)
            thetas = self._events.design.thetas(theta, count, self._rng)
            eta = simulator.effects(thetas, count, self._rng)
            batches.append(curves(self._events.reports(k, thetas, eta, self._rng, most), len(eta)))

        seen = [outcomes(reports, self._events.timeline.start, number) for number in range(most)]
        for j, observed in enumerate(curves(reports, 1)):
            labels, inside = strata[j]
            at = np.tile(times[j], most)
            rows = {"bin": np.tile(np.arange(len(times[j])) + 1, most), "x": at, "x_min": at, "x_max": at}
            rows["count"] = np.concatenate([_at_risk(one, inside, times[j]) for one in seen])
            rows["statistic"] = np.repeat(STATISTICS[:most], len(times[j]))
            simulated = np.concatenate([batch[j] for batch in batches])
            # Equal curves may differ by rounding, which would put one outside a band of no width.
            columns = against_simulations(observed[0].round(10), simulated.round(10), self._level)
            self.strata.append((k, labels, pd.DataFrame(labels | rows | columns)))

    def _subjects_by_stratum(self, reports: Reports, by: list[str]) -> list[tuple[dict[str, Any], NDArray]]:
        """Each stratum's labels, and whether each subject is in it."""
        observations = self.observed.observations
        rows = observations.events.row[reports.record]
        found = []
        taken = np.zeros(self._events.timeline.n_subjects, bool)
        for labels, members in Observed(observations, rows).strata(by):
            inside = np.isin(np.arange(len(taken)), reports.person[members])
            twice = (inside & taken)[reports.person]
            if twice.any():
                raise DataError(
                    f"A Kaplan-Meier curve needs each subject in one stratum, but {', '.join(by)} changes at "
                    f"{observations.columns.place(rows[twice])}. Stratify by its value at the start."
                )
            taken |= inside
            found.append((labels, inside))
        return found


def _times(reports: Reports, start: NDArray, bins: int | ArrayLike | None) -> NDArray:
    """The times at which the curves are compared: those given, or else evenly spaced over the follow-up.

    Where events are reported at visits, they are taken from the visits, between which a curve is not known.
    """
    if bins is not None and np.ndim(bins):
        times = np.unique(np.asarray(bins, float))
        if not (0 < len(times) <= MAX_TIMES and np.isfinite(times).all()):
            raise ModelError(f"bins must be a count, or from 1 to {MAX_TIMES:,} finite times.")
        return times
    count = USUAL_TIMES if bins is None else whole_number(bins, "bins")
    if count > MAX_TIMES:
        raise ModelError(f"bins is past the limit of {MAX_TIMES:,} times.")
    first = start[reports.person].min()
    times = np.linspace(first, reports.clock.max(), count + 1)
    if np.sum(reports.code == EVENT_IN_INTERVAL) > np.sum(reports.code == EVENT):
        visits = np.unique(np.r_[first, reports.clock])
        times = np.unique(visits[np.searchsorted(visits, times)])
    return times


def _curves(persons: Outcomes, inside: NDArray, n: int, times: NDArray) -> NDArray:
    """The curves of the subjects that are ``inside`` a stratum, as (replicates, times)."""
    own = inside[persons.person % len(inside)]
    by_replicate = [part[own].reshape(n, -1) for part in persons]
    return np.array([survival_curve(Outcomes(*one), times) for one in zip(*by_replicate, strict=True)])


def _at_risk(persons: Outcomes, inside: NDArray, times: NDArray) -> NDArray:
    """How many have entered by each time, and have not left before it."""
    own = inside[persons.person]
    entered = np.searchsorted(np.sort(persons.entry[own]), times, side="right")
    return entered - np.searchsorted(np.sort(persons.right[own]), times)
