"""A new patient: the conditional distribution of their random effects, and forecasts from it."""

from __future__ import annotations

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.data.columns import find_column, listing
from pynlmeode.errors import DataError, DataWarning, ModelError, warn
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.mode_starts import MAX_AXES
from pynlmeode.likelihood.modes import BETTER, Modes
from pynlmeode.likelihood.moments import MEAN, VARIANCE
from pynlmeode.model.fitted import Routes
from pynlmeode.model.model import Model
from pynlmeode.problem.classes import in_classes
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.responses import is_normal
from pynlmeode.problem.routes import with_routes
from pynlmeode.results.dosing import finding
from pynlmeode.results.dosing.plan import covariate_names, plan_for
from pynlmeode.results.dosing.quantity import endpoint_to_follow
from pynlmeode.results.dosing.sobol import sobol_normals
from pynlmeode.results.further_doses import with_further_doses
from pynlmeode.results.grid import Grid
from pynlmeode.results.prediction import (
    Output,
    Predictor,
    effect_tables,
    matched_effects,
    output_names,
    outputs_at,
    outputs_at_draws,
)
from pynlmeode.results.signs import SignCheck

DRAWS = 2048  # of the random effects, for an interval
_EFFECTIVE_DRAWS = 700  # the least that weighted ones should be worth: so many give a probability of 0.9 to about 0.01
_MANY_DRAWS = 64 * DRAWS  # where they are worth less, as along a thin, curved ridge of the patient's density
_MODE_TOLERANCE = 1e-10  # one patient is cheap, so their mode is found more finely than in a fit
_FAR_STARTS = (4, -4, 8, -8)  # in SDs. A level far below its prediction pulls too weakly to be followed from nearby
_IMPLAUSIBLE = 1e-6  # the share of the population whose measurements are so far from the model that a dose is in doubt
_NEGLIGIBLE_WEIGHT = 1e-12  # relative to the largest; such draws are not solved, as they may be too extreme to solve


class WeightedDraws(NamedTuple):
    """Draws of a patient's random effects; under a mixture, those in one class."""

    etas: NDArray  # (draws, 1, effects)
    weights: NDArray
    latent_class: int | None = None


class Individual:
    """One patient, from ``individualize``: their ``random_effects`` (by level, as in a fit) and ``parameters``.

    The random effects are the conditional modes given the patient's measurements. With no measurements, the patient
    is a member of the population, and intervals span it.
    """

    def __init__(self, predictor: Predictor, data: pd.DataFrame, grouping: tuple[str, ...]) -> None:
        """``grouping`` names the levels that have random effects."""
        self.predictor = predictor
        observations = one_patient(predictor, data, grouping)
        self.data = observations.data
        is_measured = (observations.events.observed & observations.wanted).any()
        self._modes: Modes | None = None
        if is_measured and grouping:
            self._problem = Problem(observations.model, self.data, parameters=predictor.parameters, markov=True)
            self._modes = self._find_modes()
            eta = self._modes.eta
        else:
            self._problem = predictor.bind(self.data)
            eta = np.zeros((1, self._problem.n_effects))
        self.random_effects = effect_tables(self._problem, eta) if grouping else {}

    def _find_modes(self) -> Modes:
        """Search for the patient's mode, and again from other starts in case there are several."""
        density = JointDensity(Evaluator(self._problem, 2, self.predictor.numerics))
        modes = Modes(density, tolerance=_MODE_TOLERANCE)
        with np.errstate(all="ignore"):
            density.set_theta(self.predictor.theta)
            if not modes.find():
                density.refuse_failure("for this patient")
            best, _ = modes.recheck(thorough=True)
            modes.find(best)
            lowest = modes.state.value[0]
            for start in [far * axis for far in _FAR_STARTS for axis in np.eye(density.n_effects)[:MAX_AXES]]:
                if modes.find(start) and modes.state.value[0] < lowest - BETTER:
                    best, lowest = modes.u, modes.state.value[0]
            modes.find(best)
        return modes

    def _warn_if_implausible(self) -> None:
        """At the mode, the squares of the standardised effects and residuals add up to about a chi-square.

        It has a degree of freedom for each measurement. Only plain, independent, normal ones have a residual here.
        """
        from scipy.special import chdtrc

        if self._modes is None:
            return
        problem = self._problem
        squares = np.sum(self._modes.u**2)
        if problem.model.correlation is None:
            jets = Evaluator(problem, 1, self.predictor.numerics).evaluate(self.predictor.theta, self._modes.eta)
            is_plain = is_normal(problem.model, problem.observations.endpoint[problem.rows]) & (problem.censoring == 0)
            squares += np.sum((problem.y - jets[:, MEAN, 0])[is_plain] ** 2 / jets[is_plain, VARIANCE, 0])
        if chdtrc(len(problem.rows), squares) < _IMPLAUSIBLE:
            warn(
                "This patient's measurements are further from the model than those of one in a million, so the dose "
                "is in doubt. Check their units and times, and the doses that were given.",
                DataWarning,
            )

    def __repr__(self) -> str:
        count = len(self._problem.rows) if self._modes else 0
        heading = f"Patient, individualised by {count} measurement{'' if count == 1 else 's'}"
        return f"{heading}\n{self.parameters.to_string(float_format='{:.4g}'.format)}"

    @property
    def parameters(self) -> pd.Series:
        """The patient's own parameters by name, on the natural scale, at their last record.

        If the equations have eta() or declare their parameters, as a control stream's do, then the constants that
        they make of the random effects follow, such as a clearance with the patient's weight in it.
        """
        model = self._problem.model
        last_time = Grid(model, self.data, self._along).spans[-1, 1]
        derived = model.individual_constants if model.effects_in_eta or model.system.equations.parameters else []
        return self.predict([last_time], output=[*model.parameters, *derived]).iloc[0].rename(None)

    @cached_property
    def _along(self) -> str:
        """The column that ``predict`` varies: the time, or else the model's only covariate."""
        column = find_column(self.data, "TIME", self._problem.model.columns)
        if column:
            return column
        covariates = [leaf.value for leaf in self._problem.dynamics.covariates if leaf.value in self.data.columns]
        if len(covariates) != 1:
            raise DataError(
                'The data has no TIME column to predict along. Name it in the model: columns={"TIME": ...}.'
            )
        return covariates[0]

    def grid_with(self, doses: pd.DataFrame | None) -> Grid:
        """The patient's records with any further ``doses``; for the package's own use."""
        records = self.data if doses is None else with_further_doses(self.predictor, self.data, doses, self._along)
        return Grid(self._problem.model, records, self._along)

    def predict(
        self,
        times: ArrayLike,
        output: Output = None,
        interval: float | None = None,
        doses: pd.DataFrame | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """The patient's predictions, as a table with a row for each of ``times`` and a column for each quantity.

        Parameters
        ----------
        times
            When to predict.
        output
            Other quantities than the prediction, as in ``pn.predict``.
        interval
            The probability of a band round it, such as 0.9.
        doses
            Further doses, as records.
        seed
            For the draws behind the interval.

        Returns
        -------
        DataFrame
            A row for each time.

        Examples
        --------
        >>> fit.individualize(data.query("ID == 1")).predict([36, 48]).shape
        (2, 1)
        """
        predictor = self.predictor
        times = np.atleast_1d(np.asarray(times, dtype=float))
        if not np.isfinite(times).all() or not (interval is None or 0 < interval < 1):
            raise DataError("The times must be finite, and interval must lie between 0 and 1.")
        grid = self.grid_with(doses)
        model, frame, new_rows = grid.frame(*grid.in_last_stretch(times))
        problem = predictor.bind(frame, output, model, default=[endpoint.mean for endpoint in model.endpoints])
        if model.system.lines["diffusion"]:
            if interval is not None:
                raise ModelError(
                    "Intervals for a new patient leave out system noise, so a model with diffusion has none."
                )
            problem = problem.twin("filter")

        wanted = np.searchsorted(problem.rows, new_rows)
        eta, _ = matched_effects(problem, self.random_effects, len(self.random_effects))
        values = outputs_at(problem, predictor.theta, eta, predictor.numerics)[wanted]
        names = output_names(output) or [endpoint.qualified("IPRED") for endpoint in model.endpoints]
        table = pd.DataFrame(values, pd.Index(times, name=self._along), names)
        if interval is None:
            return table

        lower, upper = self._limits(problem, wanted, interval, np.random.default_rng(seed))
        order = []
        for k, name in enumerate(names):
            table[f"{name}_lower"] = lower[:, k]
            table[f"{name}_upper"] = upper[:, k]
            order += [name, f"{name}_lower", f"{name}_upper"]
        return table[order]

    def dose_for(
        self,
        *,
        trough: float | tuple[float, float] | None = None,
        peak: float | tuple[float, float] | None = None,
        auc: float | tuple[float, float] | None = None,
        every: float,
        count: int | None = None,
        at: float | None = None,
        duration: float | None = None,
        rate: float | None = None,
        into: Any = None,
        auc_over: float | None = None,
        probability: float | None = None,
        step: float | None = None,
        covariates: dict[str, Any] | None = None,
        output: str | None = None,
        endpoint: Any = None,
        seed: int = 0,
    ) -> finding.Dose:
        """The dose at which this patient's predicted trough, peak or AUC is the target, and the chance of reaching it.

        The chance is from the uncertainty in the patient's random effects, and from any new occasion's. It leaves out
        measurement error and the uncertainty of the population's parameters. A target that no dose gives is an error.

        Parameters
        ----------
        trough, peak, auc : number or (low, high)
            One target, in the last dosing interval. For a range, the dose aims at its geometric middle.
        every : float
            The dosing interval.
        count : int
            How many doses are given on top of those in the patient's records. By default it is the steady state.
        at : float
            When the first is given; by default one interval after the last dose, but not before the last record.
        duration, rate, into
            As in ``pn.regimen``. By default they follow the patient's last dose; ``duration=0`` gives a bolus.
        auc_over : float
            The time over which the AUC is counted, such as 24; by default ``every``.
        probability : float
            Find instead the least dose that reaches the target with this probability.
        step : float
            Round to a multiple of this amount; upward, with ``probability``.
        covariates : dict
            New values from the first dose on. Others stay as on the patient's last record.
        output, endpoint
            What is measured: a quantity such as ``"cp"``, or else an endpoint's prediction on the response's own scale.
        seed : int
            For the draws behind the probability.

        Returns
        -------
        Dose
            With ``amount``, ``probability``, the ``exposure`` that it gives, and the ``doses`` for ``predict``.

        Examples
        --------
        >>> start = {"CL": 5, "V": 50, "sd(CL)": 0.3, "sigma": 1}
        >>> model = pn.Model("DV ~ x / V", "d/dt(x) = -CL / V * x", random="CL ~ 1", transform="log", start=start)
        >>> patient = model.individualize(pd.DataFrame({"TIME": [0, 8], "AMT": [1000, 0], "DV": [None, 7.0]}))
        >>> dose = patient.dose_for(trough=(10, 20), every=12, step=250)
        >>> dose.amount
        2500.0
        """
        model = self._problem.model
        if not model.states:
            raise ModelError("A model without states takes its dose from a covariate, so dose_for cannot vary it.")
        if model.system.lines["diffusion"]:
            raise ModelError("dose_for leaves out system noise, so it cannot take a model with diffusion.")
        target = finding.target_among(trough=trough, peak=peak, auc=auc)
        grid = self.grid_with(None)
        followed = endpoint_to_follow(model, grid.observations, output, endpoint)
        plan = plan_for(grid, every, at, count, duration, rate, into, dict(covariates or {}))
        forecast = finding.Forecast(self, plan, auc_over, output, followed, seed)
        self._warn_if_implausible()
        return finding.dose_for(forecast, target, probability, step)

    def _limits(self, problem: Problem, wanted: NDArray, interval: float, rng: np.random.Generator) -> NDArray:
        """(2, wanted outputs, quantities): the limits of the central interval, as weighted quantiles over draws."""
        theta = self.predictor.theta
        samples = []
        weights = []
        for etas, own_weights, latent_class in self.weighted_draws(problem, rng):
            own = problem if latent_class is None else in_classes(problem, latent_class)
            thetas = np.broadcast_to(theta, (len(etas), len(theta)))
            when = "within the patient's interval"
            samples.append(outputs_at_draws(own, thetas, etas, self.predictor.numerics, wanted, when))
            weights.append(own_weights)
        tails = [0.5 - interval / 2, 0.5 + interval / 2]
        return np.quantile(np.vstack(samples), tails, axis=0, weights=np.hstack(weights), method="inverted_cdf")

    def weighted_draws(self, problem: Problem, rng: np.random.Generator) -> list[WeightedDraws]:
        """Draws of a problem's eta for this patient, whose weights add up to 1; for the package's own use."""
        draws, weights = self._draws(problem, rng)
        etas = draws[:, None]  # of one subject each
        if self._modes is None:  # the draws are of the population
            theta = self.predictor.theta
            SignCheck(problem, self.predictor.numerics).refuse(theta, etas, theta)
        return [WeightedDraws(etas, weights / weights.sum())]

    def _draws(self, problem: Problem, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Draws of the problem's eta, as (draws, places), and their weights.

        The groups that have been measured are drawn by importance sampling, and any others from the population.
        """
        omega_root, _ = problem.layout.root(self.predictor.theta)
        if self._modes is None:
            return sobol_normals(DRAWS, problem.n_effects, rng) @ omega_root.T, np.ones(DRAWS)

        from pynlmeode.likelihood.importance.likelihood import ImportanceSampled

        sampled = ImportanceSampled(JointDensity(Evaluator(self._problem, 2, self.predictor.numerics)), rng)
        with np.errstate(all="ignore"):
            sampled.adapt(self.predictor.theta, self._modes.u)
            for count in (DRAWS, _MANY_DRAWS):
                _, u, log_weights = sampled.weighted_draws(self.predictor.theta, count)
                weights = np.exp(log_weights - log_weights.max())
                effective_count = weights.sum() ** 2 / (weights @ weights)  # Kish, Survey Sampling, 1965
                if effective_count >= _EFFECTIVE_DRAWS:
                    break
        # The order is random, or these evenly spread draws would be in step with those of u.
        draws = rng.permutation(sobol_normals(len(u), problem.n_effects, rng)) @ omega_root.T
        conditional_draws = u @ self._modes.density.omega.root.T
        own_place = self._own_places(problem)
        is_measured = own_place >= 0
        draws[:, is_measured] = conditional_draws[:, own_place[is_measured]]

        kept = weights > _NEGLIGIBLE_WEIGHT
        return draws[kept], weights[kept]

    def _own_places(self, problem: Problem) -> NDArray:
        """For each place in the problem's eta, the same effect's place in the patient's own; -1 for a new group."""
        # Match the places' numbers as if they were effects. They count from 1, since a new group gets 0.
        numbers = effect_tables(self._problem, 1.0 + np.arange(self._problem.n_effects)[None])
        matched, _ = matched_effects(problem, numbers, len(numbers))
        return matched[0].astype(int) - 1


def one_patient(predictor: Predictor, data: pd.DataFrame, grouping: tuple[str, ...]) -> Observations:
    """``patient_records``, for the predictor's model and routes."""
    return patient_records(predictor.parameters.model, data, grouping, predictor.parameters.routes)


def _as_records(model: Model, data: pd.DataFrame) -> pd.DataFrame:
    """One row of covariates alone is a patient who has had no dose and no measurement by time 0."""
    responses = [endpoint.column for endpoint in model.endpoints]
    has_events = any(find_column(data, role, model.columns) for role in ("AMT", "EVID", "TIME"))
    if not model.states or len(data) > 1 or has_events or not data.columns.intersection(responses).empty:
        return data
    cells: dict[str, Any] = {model.columns.get(role) or role: 0.0 for role in ("TIME", "AMT")}
    cells |= dict.fromkeys(responses, np.nan)
    if model.endpoint is not None:
        cells[model.endpoint] = model.endpoints[0].key
    return (data if len(data) else data.reindex([0])).assign(**cells)


def patient_records(model: Model, data: pd.DataFrame, grouping: tuple[str, ...], routes: Routes | None) -> Observations:
    """Read and check a patient's records, which need no column for the subject."""
    if not isinstance(data, pd.DataFrame):
        raise DataError(f"A patient's records must be a pandas DataFrame, not {type(data).__name__}.")
    absent = [name for name in grouping[:1] if not find_column(data, name, {}) and name not in data.columns]
    data = with_routes(model, _as_records(model, data).assign(**dict.fromkeys(absent, 1)), routes)
    observations = Observations(model, data, fitting=False)
    if observations.groups[0].max() > 0:
        column = observations.grouping[0]
        raise DataError(f"individualize takes one patient, but the data has several values of {column}.")
    wanted_rows = observations.events.row[observations.wanted]
    for k in np.unique(observations.endpoint[wanted_rows]):
        column = model.endpoints[k].column
        if column not in observations.data.columns:
            raise DataError(f"The patient's records have no column {column!r}. Add it, blank if nothing was measured.")
    missing = [name for name in grouping[1:] if name not in data.columns]
    if not missing:
        return observations
    # Which measurements share an occasion changes the estimates, so it is never guessed. Nor is a covariate's value.
    if (observations.events.observed & observations.wanted).any() or covariate_names(model).intersection(missing):
        raise DataError(
            f"The model varies between values of {listing(missing)}, which the patient's records lack. Add each as a "
            "column, with one value throughout if the records are all from one occasion."
        )
    return Observations(model, data.assign(**dict.fromkeys(missing, 1)), fitting=False)
