"""Exposure within a window of time, from the model's curve and not from samples."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from copy import copy
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.kernels.engine import NO_STEADY_STATE
from pynlmeode.data.events import Events
from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import Evaluator, copies_at_once
from pynlmeode.model.language.expression import ZERO, evaluate, substitute
from pynlmeode.problem.classes import in_classes
from pynlmeode.problem.left_sides import left_values
from pynlmeode.problem.problem import Problem
from pynlmeode.results.grid import Grid
from pynlmeode.results.prediction import Predictor
from pynlmeode.results.response_scale import response_giving

STEPS = 128  # between one dose, or end of an infusion, and the next. It must be even
JUST_BEFORE = 1e-9  # relative to the time: early enough to precede a dose, and too little to change the curve
MAX_POINTS = 5_000_000  # for all the subjects together


class Span(NamedTuple):
    """One subject's window, and the time of its trough."""

    start: float
    end: float
    trough: float


def dose_times(events: Events, records: NDArray, earliest: float = -np.inf, latest: float = np.inf) -> NDArray:
    """The times of these records' doses and of their repeats, in order. Repeats outside the limits may be left out."""
    return np.unique([time for k in records[events.dose[records]] for time in _train(events, k, earliest, latest)])


def _train(events: Events, k: int, earliest: float, latest: float) -> NDArray:
    time, interval = events.time[k], events.ii[k]
    if not interval:
        return np.array([time])
    first, last = np.clip(
        [np.floor((earliest - time) / interval), np.ceil((latest - time) / interval)], 0, events.addl[k]
    )
    return time + interval * np.arange(first, last + 1)


def _breaks(events: Events, records: NDArray, span: Span) -> NDArray:
    """The window's ends, and the times between them at which a dose is given or an infusion stops."""
    times = [np.array([span.start, span.end])]
    for k in records[events.dose[records]]:
        duration = events.amt[k] / events.rate[k] if events.rate[k] > 0 else 0.0
        given = _train(events, k, span.start - duration, span.end)
        times += [given, given + duration]
    return np.unique(np.clip(np.concatenate(times), span.start, span.end))


def just_before(time: Any, length: Any) -> Any:
    """A time that precedes any dose at this one, which ends a stretch of this length."""
    return time - np.minimum(JUST_BEFORE * np.maximum(abs(time), length), length / STEPS**2)


def _nodes(breaks: NDArray, steps: int) -> tuple[NDArray, NDArray]:
    """Times from the first break to the last, and their weights in an integral.

    Between two breaks they are a + (b - a) u^2, which is dense where a curve is steep, with Simpson's rule in u.
    """
    u = np.linspace(0, 1, steps + 1)
    simpson = np.r_[1, np.tile([4, 2], steps // 2)[:-1], 1] / (3 * steps)
    lengths = np.diff(breaks)
    times = breaks[:-1, None] + lengths[:, None] * u**2
    times[:, -1] = just_before(breaks[1:], lengths)
    return times.ravel(), np.outer(lengths, 2 * u * simpson).ravel()


class Window:
    """Each subject's ``statistics`` within its span: among ``trough``, ``cmax``, ``cmin``, ``tmax`` and ``auc``.

    They are of an ``output``, or else of an ``endpoint``'s prediction on the response's own scale: the concentration,
    even if the formula is for its logarithm. ``grid`` has the records, and a span is in its subject's last stretch.

    problem: the model bound to the records and to the times at which it is needed.
    """

    def __init__(
        self,
        predictor: Predictor,
        grid: Grid,
        spans: Sequence[Span],
        statistics: Collection[str],
        output: str | None,
        endpoint: int | None,
        steps: int = STEPS,
    ) -> None:
        self._numerics = predictor.numerics
        self._statistics = list(statistics)
        self._endpoint = endpoint
        self._evaluators: dict[int, Evaluator] = {}  # by their number of copies

        # Each subject has its nodes, if they are needed, and then its trough.
        stretches = last_stretches(grid)
        times, weights = [], []
        for stretch, span in zip(stretches, spans, strict=True):
            nodes: tuple[Any, Any] = ([], [])
            if set(statistics) != {"trough"}:
                nodes = _nodes(_breaks(grid.observations.events, grid.records(stretch), span), steps)
            times.append(np.r_[nodes[0], just_before(span.trough, span.trough - grid.spans[stretch, 0])])
            weights.append(np.r_[nodes[1], 0.0])
        counts = np.array(list(map(len, times)))
        if counts.sum() > MAX_POINTS:
            raise ModelError(
                f"These doses need more than {MAX_POINTS:,} points. Take a shorter interval or fewer subjects."
            )
        self._times = np.concatenate(times)
        self._weights = np.concatenate(weights)
        self._subject = np.repeat(np.arange(len(counts)), counts)
        self._troughs = np.cumsum(counts) - 1
        self._firsts = self._troughs + 1 - counts

        model, frame, self._rows = grid.frame(stretches[self._subject], self._times, endpoint)
        mean = [] if endpoint is None else [model.endpoints[endpoint].mean]
        self.problem = predictor.bind(frame, output, model, default=mean)
        place_of_row = np.full(len(frame), -1)
        place_of_row[self.problem.rows] = np.arange(len(self.problem.rows))
        self._outputs = place_of_row[self._rows]

    def in_class(self, k: int) -> Window:
        """The same, with every subject in this class of a mixture."""
        window = copy(self)
        window.problem = in_classes(self.problem, k)
        window._evaluators = {}
        return window

    def at(self, theta: NDArray, etas: NDArray) -> dict[str, NDArray]:
        """By statistic, (draws, subjects) values, for ``etas`` of the shape (draws, subjects, effects).

        Where a subject eliminates less than is given, and so has no steady state, a concentration is infinite.
        """
        count = len(etas)
        copies = copies_at_once(self.problem, 0, count)
        if copies not in self._evaluators:
            self._evaluators[copies] = Evaluator(self.problem, 0, self._numerics, variance=False, copies=copies)
        evaluator = self._evaluators[copies]
        found = {name: np.empty(etas.shape[:2]) for name in self._statistics}
        for start in range(0, count, copies):
            first = min(start, count - copies)  # the last batch overlaps the one before
            batch = slice(first, first + copies)
            values = evaluator.evaluate(theta, etas[batch].reshape(evaluator.eta.shape))[:, 0, 0].reshape(copies, -1)
            accumulates = self._checked(evaluator, values)
            for name, statistic in self.of_solution(theta, values).items():
                found[name][batch] = np.where(accumulates, np.inf, statistic)
        return found

    def _checked(self, evaluator: Evaluator, values: NDArray) -> NDArray | bool:
        """Marks those in whom the drug builds up without end, as (copies, subjects). Refuses any other failure."""
        failed = np.zeros(values.shape, bool)
        failed[:, self._outputs] = np.isnan(values[:, self._outputs])
        if not failed.any():
            return False
        accumulates = np.zeros(values.shape, bool)
        if _rises_without_limit(self.problem):
            accumulates = np.repeat(
                evaluator._failures[:, 0] == NO_STEADY_STATE, np.diff(evaluator.design.first_output)
            ).reshape(values.shape)
        evaluator.refuse_failure("under these doses", (failed & ~accumulates).ravel())
        return accumulates[:, self._outputs[self._troughs]]

    def of_solution(self, theta: NDArray, values: NDArray) -> dict[str, NDArray]:
        """The statistics from the problem's outputs, which have a row for each draw."""
        curve = values[:, self._outputs]
        if self._endpoint is not None:
            observations = self.problem.observations
            observations.left_values = left_values(self.problem.parameters, theta)
            with np.errstate(all="ignore"):
                curve = response_giving(observations, self.problem.model.endpoints[self._endpoint], curve, self._rows)
        found = {"trough": curve[:, self._troughs]}
        curve[:, self._troughs] = curve[:, self._firsts]  # a trough may lie outside the window
        if "auc" in self._statistics:
            found["auc"] = np.add.reduceat(curve * self._weights, self._firsts, axis=1)
        if "cmin" in self._statistics:
            found["cmin"] = np.minimum.reduceat(curve, self._firsts, axis=1)
        if "cmax" in self._statistics or "tmax" in self._statistics:
            found["cmax"] = np.maximum.reduceat(curve, self._firsts, axis=1)
        if "tmax" in self._statistics:
            at_peak = curve == found["cmax"][:, self._subject]
            at_peak[:, self._troughs] = False
            found["tmax"] = np.minimum.reduceat(np.where(at_peak, self._times, np.inf), self._firsts, axis=1)
        return {name: found[name] for name in self._statistics}


def last_stretches(grid: Grid) -> NDArray:
    """Each subject's last stretch of records, in the order of the subjects' numbers."""
    _, from_end = np.unique(grid.subject[::-1], return_index=True)
    return len(grid.subject) - 1 - from_end


def _rises_without_limit(problem: Problem) -> bool:
    """Whether the output is like a concentration: all the states are amounts of drug, and it has no ceiling in them."""
    dynamics = problem.dynamics
    without_drug = substitute(dynamics.rhs, dict.fromkeys(dynamics.states, ZERO))
    if any(expr is not ZERO for expr in (*without_drug, *dynamics.initial)):
        return False
    amounts = np.array([1e50, 1e100])
    lower, higher = evaluate(dynamics.outputs[0], lambda leaf: amounts if leaf in dynamics.states else np.ones(2))
    return bool(higher > lower + 1)
