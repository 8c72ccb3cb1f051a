"""A new patient: the conditional distribution of their random effects, and forecasts from it."""

from __future__ import annotations

from functools import cached_property

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.data.columns import find_column
from pynlmeode.errors import DataError, ModelError
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.importance.likelihood import ImportanceSampled
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.modes import Modes
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.routes import with_routes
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

DRAWS = 2000  # of the random effects, for an interval
_MODE_TOLERANCE = 1e-10  # one patient is cheap, so their mode is found more finely than in a fit
_NEGLIGIBLE_WEIGHT = 1e-12  # relative to the largest; such draws are not solved, as they may be too extreme to solve


class Individual:
    """One patient, from ``Fit.individualize``: their ``random_effects`` (by level, as in a fit) and ``parameters``.

    The random effects are the conditional modes given the patient's measurements. With no measurements, the patient
    is a member of the population, and intervals span it.
    """

    def __init__(self, predictor: Predictor, data: pd.DataFrame, grouping: tuple[str, ...]) -> None:
        """``grouping`` names the levels that have random effects."""
        self._predictor = predictor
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
        density = JointDensity(Evaluator(self._problem, 2, self._predictor.numerics))
        modes = Modes(density, tolerance=_MODE_TOLERANCE)
        with np.errstate(all="ignore"):
            density.set_theta(self._predictor.theta)
            if not modes.find():
                density.refuse_failure("for this patient")
            best, _ = modes.recheck(thorough=True)
            modes.find(best)
        return modes

    @property
    def parameters(self) -> pd.Series:
        """The patient's own parameters by name, on the natural scale, at their last record."""
        model = self._problem.model
        last_time = Grid(model, self.data, self._along).spans[-1, 1]
        return self.predict([last_time], output=list(model.parameters)).iloc[0].rename(None)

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

    def predict(
        self,
        times: ArrayLike,
        output: Output = None,
        interval: float | None = None,
        doses: pd.DataFrame | None = None,
        seed: int = 0,
    ) -> pd.DataFrame:
        """The patient's predictions, as a table with a row for each of ``times`` and a column for each quantity.

        output: the quantities, as in ``pn.predict``. By default each endpoint's prediction, ``IPRED``.
        interval: such as 0.9; adds ``<name>_lower`` and ``<name>_upper``, from the uncertainty in the patient's
            random effects and without measurement error.
        doses: further records, merged into the patient's by time. The covariates that they leave out keep the course
            that the patient's records give them.
        seed: for the draws behind the interval.
        """
        predictor = self._predictor
        times = np.atleast_1d(np.asarray(times, dtype=float))
        if not np.isfinite(times).all() or not (interval is None or 0 < interval < 1):
            raise DataError("The times must be finite, and interval must lie between 0 and 1.")
        records = self.data if doses is None else with_further_doses(predictor, self.data, doses, self._along)
        grid = Grid(self._problem.model, records, self._along)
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

    def _limits(self, problem: Problem, wanted: NDArray, interval: float, rng: np.random.Generator) -> NDArray:
        """(2, wanted outputs, quantities): the limits of the central interval, as weighted quantiles over draws."""
        samples, weights = self._samples(problem, wanted, rng)
        probabilities = [0.5 - interval / 2, 0.5 + interval / 2]
        return np.quantile(samples, probabilities, axis=0, weights=weights, method="inverted_cdf")

    def _samples(self, problem: Problem, wanted: NDArray, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Draws of the wanted outputs, as (draws, outputs, quantities), and their weights."""
        theta = self._predictor.theta
        numerics = self._predictor.numerics
        draws, weights = self._draws(problem, rng)
        etas = draws[:, None]  # of one subject each
        if self._modes is None:  # the draws are of the population
            signs = SignCheck(problem, numerics)
            if signs.applies:
                for eta in etas:
                    signs.refuse(theta, eta, theta)
        thetas = np.broadcast_to(theta, (len(etas), len(theta)))
        samples = outputs_at_draws(problem, thetas, etas, numerics, wanted, "within the patient's interval")
        return samples, weights

    def _draws(self, problem: Problem, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """Draws of the problem's eta, as (draws, places), and their weights.

        The groups that have been measured are drawn by importance sampling, and any others from the population.
        """
        omega_root, _ = problem.layout.root(self._predictor.theta)
        if self._modes is None:
            return rng.standard_normal((DRAWS, problem.n_effects)) @ omega_root.T, np.ones(DRAWS)

        sampled = ImportanceSampled(JointDensity(Evaluator(self._problem, 2, self._predictor.numerics)), rng)
        with np.errstate(all="ignore"):
            sampled.adapt(self._predictor.theta, self._modes.u)
            _, u, log_weights = sampled.weighted_draws(self._predictor.theta, DRAWS)
        draws = rng.standard_normal((len(u), problem.n_effects)) @ omega_root.T
        conditional_draws = u @ self._modes.density.omega.root.T
        own_place = self._own_places(problem)
        is_measured = own_place >= 0
        draws[:, is_measured] = conditional_draws[:, own_place[is_measured]]

        weights = np.exp(log_weights - log_weights.max())
        kept = weights > _NEGLIGIBLE_WEIGHT
        return draws[kept], weights[kept]

    def _own_places(self, problem: Problem) -> NDArray:
        """For each place in the problem's eta, the same effect's place in the patient's own; -1 for a new group."""
        # Match the places' numbers as if they were effects. They count from 1, since a new group gets 0.
        numbers = effect_tables(self._problem, 1.0 + np.arange(self._problem.n_effects)[None])
        matched, _ = matched_effects(problem, numbers, len(numbers))
        return matched[0].astype(int) - 1


def one_patient(predictor: Predictor, data: pd.DataFrame, grouping: tuple[str, ...]) -> Observations:
    """Read and check a patient's records, which need no column for the subject."""
    model = predictor.parameters.model
    if not isinstance(data, pd.DataFrame):
        raise DataError(f"A patient's records must be a pandas DataFrame, not {type(data).__name__}.")
    absent = [name for name in grouping[:1] if not find_column(data, name, {}) and name not in data.columns]
    data = with_routes(model, data.assign(**dict.fromkeys(absent, 1)), predictor.parameters.routes)
    observations = Observations(model, data, fitting=False)
    if observations.groups[0].max() > 0:
        raise DataError(f"individualize takes one patient, but the data has several values of {grouping[0]}.")
    wanted_rows = observations.events.row[observations.wanted]
    for k in np.unique(observations.endpoint[wanted_rows]):
        column = model.endpoints[k].column
        if column not in observations.data.columns:
            raise DataError(f"The patient's records have no column {column!r}. Add it, blank if nothing was measured.")
    return observations
