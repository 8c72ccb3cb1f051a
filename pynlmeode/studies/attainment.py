"""``attainment``: the probability that a regimen reaches a target, with the uncertainty of the population."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import find_column, numeric, series
from pynlmeode.errors import DataError, DataWarning, ModelError, warn
from pynlmeode.estimators.progress import Progress
from pynlmeode.likelihood.evaluator import copies_at_once
from pynlmeode.model.model import Model
from pynlmeode.problem.classes import is_latent
from pynlmeode.results.dosing.quantity import endpoint_to_follow
from pynlmeode.results.dosing.sobol import sobol_normals
from pynlmeode.results.dosing.window import Span, Window, dose_times, last_stretches
from pynlmeode.results.fit import Fit
from pynlmeode.results.grid import Grid
from pynlmeode.results.inference import fraction
from pynlmeode.results.prediction import Predictor
from pynlmeode.results.signs import SignCheck
from pynlmeode.studies.arguments import column_names, generator, whole_number
from pynlmeode.studies.mixture_simulator import simulator_for
from pynlmeode.studies.observed import split
from pynlmeode.studies.paths import Paths
from pynlmeode.studies.regimens import ARM
from pynlmeode.studies.simulator import MAX_VALUES, Simulator
from pynlmeode.studies.sources import Source, model_of
from pynlmeode.studies.targets import Target

Regimens: TypeAlias = pd.DataFrame | Mapping[Any, pd.DataFrame] | Sequence[pd.DataFrame]


def attainment(
    source: Source,
    regimens: Regimens,
    target: str | Sequence[str],
    *,
    by: str | Sequence[str] | None = None,
    interval: tuple[float, float] | None = None,
    output: str | None = None,
    endpoint: Any = None,
    uncertainty: Any = None,
    n: int = 200,
    subjects: int = 1024,
    level: float = 0.95,
    seed: Any = 0,
    progress: bool = True,
) -> pd.DataFrame:
    """The probability of target attainment: the share of new subjects who reach a target under each regimen.

    Exposure is that of the model's own curve, without measurement error, however sparse the regimen's samples are.
    The same subjects get every regimen at every draw of the parameters, so differences are not Monte Carlo noise.

    Parameters
    ----------
    source : Fit, Posterior or Model
        A model must give every value, in ``start`` or ``hold``.
    regimens : DataFrame, dict or list
        Records such as ``pn.regimen`` makes: one table with a column ``ARM``, or a table for each regimen.
    target : str or list of str
        A test of ``trough``, ``peak`` (or ``cmax``), ``cmin``, ``tmax``, ``auc`` and covariates, such as
        ``"trough > 10 & trough < 20"`` or ``"auc / MIC > 400"``.
    by : str or list of str
        Covariates of the regimens' subjects, to give a row for each of their values.
    interval : (start, end)
        Where exposure is measured. By default it is the whole of the dosing intervals that have samples: from the
        dose before the first sample, to the last sample or the dose that is due after it. With repeated doses, the
        trough is just before the first dose that is due from ``end`` on, or else the last that was due. After a
        single dose it is the value at ``end``.
    output, endpoint
        What is measured: a quantity such as ``"cp"``, or else an endpoint's prediction on the response's own scale.
    uncertainty : bool, DataFrame, or the result of ``pn.sir`` or ``pn.bootstrap``
        As in ``pn.simulate``. By default it is that of a fit's standard errors, or a posterior's draws.
    n : int
        Draws of the population's parameters.
    subjects : int
        At least so many are simulated for each row of the result, by repeating the regimen's own.
    level : float
        Of the interval.
    seed, progress
        As in ``pn.bootstrap``.

    Returns
    -------
    DataFrame
        A row for each regimen, target and stratum. ``probability`` is the mean over the draws of the parameters, and
        ``lower`` to ``upper`` holds ``level`` of them. Then come the median of each measure that the targets use, at
        the estimates; and when it was taken: from ``start`` to ``end``, or at the ``trough time``.

    Examples
    --------
    >>> start = {"CL": 5, "V": 50, "sd(CL)": 0.3}
    >>> model = pn.Model("DV ~ x / V", "d/dt(x) = -CL / V * x", random="CL ~ 1", transform="log", start=start)
    >>> arms = pn.regimen({"low": 1000, "high": 1500}, [12], every=12, steady_state=True)
    >>> print(pn.attainment(model, arms, "trough > 10").probability.round(2))
    regimen
    low     0.38
    high    0.68
    Name: probability, dtype: float64
    """
    if not isinstance(source, Source):
        raise ModelError(f"attainment takes a Fit, a Posterior or a Model, not {type(source).__name__}.")
    targets = [Target(text) for text in column_names(target)]
    if not targets:
        raise ModelError('attainment needs a target, such as "trough > 10".')
    n, subjects, level = whole_number(n, "n", 2), whole_number(subjects, "subjects"), fraction(level, "level")
    if interval is not None and not (np.shape(interval) == (2,) and -np.inf < interval[0] < interval[1] < np.inf):
        raise ModelError(f"interval must be (start, end) with start before end, not {interval!r}.")
    if uncertainty is None:
        uncertainty = isinstance(source, Fit)
    for_thetas, for_subjects = generator(seed).integers(2**63, size=2)
    by = column_names(by)
    named = _by_name(regimens)

    rows = []
    with Progress("attainment", " regimens", len(named), progress) as bar:
        for name, records in named.items():
            simulator = _simulator(source, _with_endpoint(model_of(source), records))
            estimates = simulator.theta(error=False)
            thetas = np.atleast_2d(simulator.thetas(estimates, n, np.random.default_rng(for_thetas), uncertainty))
            population = _Population(simulator, targets, by, interval, output, endpoint, subjects, for_subjects)
            rows += [{"regimen": name} | row for row in population.rows(estimates, thetas, level, name)]
            bar.advance()
    table = pd.DataFrame(rows)
    if len(targets) == 1:
        return table.drop(columns="target").set_index(["regimen", *by])
    return table.set_index(["regimen", "target", *by])


def _by_name(regimens: Regimens) -> dict[Any, pd.DataFrame]:
    if isinstance(regimens, pd.DataFrame):
        if ARM not in regimens.columns:
            return {1: regimens}
        if regimens[ARM].isna().any():
            raise DataError(f"Some rows of the regimens have no {ARM}. Give each row its subject's arm.")
        regimens = dict(list(regimens.groupby(ARM, sort=False, observed=True)))
    elif isinstance(regimens, list | tuple):
        regimens = dict(enumerate(regimens, start=1))
    if not (isinstance(regimens, Mapping) and regimens and all(isinstance(r, pd.DataFrame) for r in regimens.values())):
        raise DataError("regimens must be the records that pn.regimen gives, or a dict or list of such tables.")
    for name, records in regimens.items():
        if ARM in records.columns and records[ARM].nunique() > 1:
            raise DataError(f"The regimen {name!r} has several arms, which would be pooled. Give that table by itself.")
    return dict(regimens)


def _with_endpoint(model: Model, records: pd.DataFrame) -> pd.DataFrame:
    """A regimen's samples only mark the times, so it need not say whose they are."""
    if model.endpoint is None or model.endpoint in records.columns:
        return records
    amount = find_column(records, "AMT", model.columns)
    is_dose = numeric(records, amount) > 0 if amount else np.zeros(len(records), bool)
    keys = [None if dose else model.endpoints[0].key for dose in is_dose]  # the column may be CMT
    return records.assign(**{model.endpoint: np.array(keys, object)})


def _simulator(source: Source, records: pd.DataFrame) -> Simulator:
    """``simulator_for``, which says how to give a regimen the covariates of a fit's data that it lacks."""
    try:
        return simulator_for(source, records)
    except (ModelError, DataError) as error:
        fitted = () if isinstance(source, Model) else source.data.columns
        model = model_of(source)
        lacking = [name for name in model.data_names() if name in fitted and name not in (*records, *model.grouping)]
        if not any(repr(name) in str(error) for name in lacking):
            raise
        raise DataError(
            f"The model uses {', '.join(lacking)}, which the regimen lacks. Give pn.regimen a value for each, as in "
            f"{lacking[0]}=..., or a table of people with those columns as subjects=."
        ) from None


class _Population:
    """New subjects under one regimen: copies of its own subjects, with random effects from a Sobol sequence."""

    def __init__(
        self,
        simulator: Simulator,
        targets: Sequence[Target],
        by: list[str],
        interval: tuple[float, float] | None,
        output: str | None,
        endpoint: Any,
        subjects: int,
        seed: int,
    ) -> None:
        model = simulator.model
        self._targets = targets
        self._seed = seed
        self._numerics = simulator.numerics
        self._parameters = simulator.problem.parameters
        self._measures = list(dict.fromkeys(name for target in targets for name in target.measures))

        grid = Grid(model, simulator.problem.data)
        stretches = last_stretches(grid)
        if len(stretches) < len(grid.spans):
            raise DataError("A subject of the regimen has several periods or courses. Give each an ID of its own.")
        self._spans = [_span(grid, stretch, interval, self._measures) for stretch in stretches]
        last_rows = grid.observations.events.row[[grid.records(stretch)[-1] for stretch in stretches]]
        self._covariates = grid.observations.data.iloc[last_rows]
        self._strata = split(
            pd.DataFrame({name: series(self._covariates, name) for name in by}, self._covariates.index)
        )

        predictor = Predictor(self._parameters, np.zeros(0), {}, self._numerics)
        followed = endpoint_to_follow(model, grid.observations, output, endpoint)
        doses = _without_samples(grid)
        if doses.reads_doses:
            doses = Grid(model, doses.with_record_before_doses(doses.observations.events.row))
        window = Window(predictor, doses, self._spans, self._measures, output, followed)
        self._is_latent = is_latent(model, simulator.problem.data)
        self._windows = [window.in_class(k) for k in range(len(model.mixture))] if self._is_latent else [window]
        self._signs = [SignCheck(one.problem, self._numerics) for one in self._windows]
        self._paths: dict[int, Paths] = {}

        smallest = min(len(members) for _, members in self._strata)
        copies = 2 ** math.ceil(math.log2(max(subjects / smallest, 1)))
        self._normals = _normals_by_subject(copies, len(self._spans), window.problem.n_effects, seed)

    def _exposures(self, theta: NDArray, estimates: NDArray) -> Iterator[tuple[float, dict[str, NDArray]]]:
        """For each class of a mixture: its share, and by measure the (copies, subjects) values."""
        shares = self._parameters.class_shares(theta)[0] if self._is_latent else [1.0]
        for k, window in enumerate(self._windows):
            omega_root, _ = window.problem.layout.root(theta)
            etas = self._normals @ omega_root.T
            self._signs[k].refuse(theta, etas, estimates)
            diffuses = window.problem.model.system.lines["diffusion"]
            yield shares[k], self._along_paths(k, theta, etas) if diffuses else window.at(theta, etas)

    def _along_paths(self, k: int, theta: NDArray, etas: NDArray) -> dict[str, NDArray]:
        """``Window.at``, with system noise."""
        window = self._windows[k]
        copies = 2 ** int(math.log2(copies_at_once(window.problem, 0, len(etas))))  # which divides their number
        if k not in self._paths:
            self._paths[k] = Paths(window.problem, self._numerics, copies)
        rng = np.random.default_rng(self._seed)
        batches = []
        for batch in np.split(etas, len(etas) // copies):
            values = self._paths[k].draw(theta, np.concatenate(batch), rng)
            batches.append(window.of_solution(theta, values.reshape(copies, -1)))
        return {name: np.concatenate([batch[name] for batch in batches]) for name in self._measures}

    def _shares_reaching(self, theta: NDArray, estimates: NDArray) -> NDArray:
        """(targets, subjects): each of the regimen's subjects' probability at these parameters."""
        total = np.zeros((len(self._targets), len(self._spans)))
        for share, measures in self._exposures(theta, estimates):
            total += share * np.array([one.is_met(measures, self._covariates).mean(axis=0) for one in self._targets])
        return total

    def rows(self, estimates: NDArray, thetas: NDArray, level: float, regimen: Any) -> Iterator[dict[str, Any]]:
        """The regimen's rows of the result. With one row of ``thetas``, there is no interval."""
        shares, by_class = zip(*self._exposures(estimates, estimates), strict=True)
        typical = {name: np.concatenate([one[name] for one in by_class]) for name in self._measures}
        weights = np.repeat(shares, len(self._normals))
        unbounded = np.average(np.isinf(typical[self._measures[0]]).mean(axis=1), weights=weights)
        if unbounded:
            warn(
                f"Under the regimen {regimen!r}, {100 * unbounded:.2g}% of subjects eliminate less than they get, "
                "and have no steady state. Their exposure counts as infinite.",
                DataWarning,
            )
        reaching = np.array([self._shares_reaching(theta, estimates) for theta in thetas])
        for k, target in enumerate(self._targets):
            for labels, members in self._strata:
                by_draw = reaching[:, k, members].mean(axis=1)
                limits = np.quantile(by_draw, [0.5 - level / 2, 0.5 + level / 2]) if len(thetas) > 1 else [np.nan] * 2
                row = {"target": target.text, **labels, "probability": by_draw.mean()}
                row |= dict(zip(("lower", "upper"), limits, strict=True))
                each_weight = np.repeat(weights, len(members))
                for name, values in typical.items():
                    median = np.quantile(values[:, members].ravel(), 0.5, weights=each_weight, method="inverted_cdf")
                    row[f"median {name}"] = float(median)
                yield row | self._times(members)

    def _times(self, members: NDArray) -> dict[str, float]:
        """When the measures were taken; NaN where that differs between these subjects."""
        times = np.array(self._spans)[members]
        start, end, trough = np.where(np.ptp(times, axis=0) == 0, times[0], np.nan)
        found = {} if self._measures == ["trough"] else {"start": start, "end": end}
        return found | ({"trough time": trough} if "trough" in self._measures else {})


def _span(grid: Grid, stretch: int, interval: tuple[float, float] | None, measures: Sequence[str]) -> Span:
    """One subject's window, and the time of the trough. By default it is the dosing intervals that have samples."""
    events = grid.observations.events
    records = grid.records(stretch)
    samples = events.time[records[events.predicted[records]]]
    start, end = interval or (samples.min(), samples.max())
    given = dose_times(events, records)
    due = _times_due(grid, records)
    later = due[~_is_before(due, end)]
    trough = later[0] if len(later) else due[-1]
    trough = trough if trough < np.inf else end
    if interval is None:
        end = max(end, trough)
        start = given[~_is_before(start, given) & _is_before(given, end)].max(
            initial=min(start, given.min(initial=start))
        )

    if start == end and list(measures) != ["trough"]:
        raise DataError(
            f"The regimen's only sample is at {end:g}, which leaves no interval for the target. Give it samples at "
            "both ends, such as times=[0, 24], or give interval=."
        )
    is_steady = len(given) and events.ss[records[events.dose[records]]].any()
    if is_steady and _is_before(due[-1], end) and not {"auc", "cmin"}.isdisjoint(measures):
        raise DataError(
            f"The regimen is at steady state, but gives no dose when one is due at {due[-1]:g}, within the interval "
            f"from {start:g} to {end:g}. Give it the doses of the whole interval with count=, or end at {due[-1]:g}."
        )
    return Span(start, end, trough)


def _is_before(time: Any, other: Any) -> Any:
    """By more than rounding."""
    return (time < other) & ~np.isclose(time, other, rtol=1e-12, atol=0)


def _times_due(grid: Grid, records: NDArray) -> NDArray:
    """When each dose after the first is due, and then when the next would be: infinity, unless they repeat.

    The records show that they repeat by the last dose's II, by equal gaps between the last three doses, or by there
    being just two doses, of one amount.
    """
    events = grid.observations.events
    given = dose_times(events, records)
    if not len(given):
        return np.array([np.inf])
    doses = records[events.dose[records]]
    last = doses[-1]
    gaps = np.diff(given[-3:])
    if events.ii[last] > 0:
        return np.r_[given[1:], given[-1] + events.ii[last]]
    is_even = len(gaps) == 2 and np.isclose(*gaps)
    is_pair = len(gaps) == 1 and np.ptp(events.amt[doses]) == 0
    if is_even or is_pair:
        return np.r_[given[1:], given[-1] + gaps[-1]]
    return np.r_[given[1:], np.inf]


def _without_samples(grid: Grid) -> Grid:
    """The grid without the samples that need not be solved: those that neither start a clock nor change a covariate."""
    observations = grid.observations
    events = observations.events
    data = observations.data
    model = grid.model
    needed = events.dose | events.reset | (not model.states)
    needed[[grid.records(stretch)[0] for stretch in range(len(grid.spans))]] = True
    no_covariates = {model.endpoint, grid.column, *(endpoint.column for endpoint in model.endpoints)}
    covariates = [name for name in model.data_names() if name in data.columns and name not in no_covariates]
    varies = data[covariates].iloc[events.row].groupby(events.subject).transform("nunique", dropna=False) > 1
    needed |= varies.any(axis=1).to_numpy()
    return Grid(model, data.iloc[np.unique(events.row[needed])])


def _normals_by_subject(copies: int, n_subjects: int, n_effects: int, seed: int) -> NDArray:
    """Standard normal numbers, (copies, subjects, effects). Each subject's copies are a balanced run of points."""
    count = copies * n_subjects
    if count * max(n_effects, 1) > MAX_VALUES:
        raise ModelError(f"{count:,} subjects are past the limit. Ask for fewer, or take fewer strata.")
    return sobol_normals(count, n_effects, int(seed)).reshape(n_subjects, copies, n_effects).swapaxes(0, 1)
