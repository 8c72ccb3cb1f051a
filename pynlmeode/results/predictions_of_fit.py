"""The part of a fit that predicts: on its own records, on others, and for a new patient."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, TypeGuard, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pynlmeode.errors import ModelError
from pynlmeode.model.model import Model
from pynlmeode.problem.carried import warn_of_hidden_doses
from pynlmeode.results import migrations
from pynlmeode.results.classes import MixtureIndividual
from pynlmeode.results.grid import Grid
from pynlmeode.results.group_effects import GroupEffects
from pynlmeode.results.individual import Individual
from pynlmeode.results.own_records import OwnRecords
from pynlmeode.results.prediction import Output, on_rows
from pynlmeode.results.probabilities import bound_for_levels, endpoint_with_levels, probability_table
from pynlmeode.results.states import states


def is_list(level: Any) -> TypeGuard[Sequence[int]]:
    """Whether several levels are asked for."""
    return np.iterable(level) and not isinstance(level, str)


class Predictions(GroupEffects):
    """A base of ``Fit``."""

    def model_for(self, data: pd.DataFrame | None) -> Model:
        """The model to bind to this data, by default the fit's own; for the package's own use.

        It is ``initial_model``, except that a fit from an older file keeps that file's rules for its own rows.
        """
        model = self._bound_model
        is_own = data is None or (model.old_rules and migrations.are_rows_of(data, self.data))
        return model if is_own else self.initial_model

    @cached_property
    def _own_records(self) -> OwnRecords:
        return OwnRecords(self.problem.observations)

    def predict(
        self, data: pd.DataFrame | None = None, level: int | Sequence[int] | None = None, *, output: Output = None
    ) -> pd.Series | pd.DataFrame:
        """Predictions on the data's index, NaN on doses: a Series, or a DataFrame for a list of levels or outputs.

        Parameters
        ----------
        data
            By default the fitted data. A group that the fit has not seen has a population value only.
        level
            0 is the population, and the default is the innermost level. Dosing records that are not the fit's own need
            a ``level``, if their subjects have the labels of fitted ones.
        output
            Other quantities than the prediction, as in ``pn.predict``.

        Returns
        -------
        Series or DataFrame
            A row for each of the data's.

        Examples
        --------
        >>> fit.predict(pn.regimen(320, [2, 24]), level=0).round(1).tolist()
        [nan, 8.5, 1.3]
        """
        problem = self.predictor.bind(self.data if data is None else data, output, self.model_for(data))
        warn_of_hidden_doses(problem.schedule)
        uses_default_level = level is None or (isinstance(level, list | tuple) and None in level)
        if data is not None and uses_default_level:
            self._own_records.refuse_chance_match(problem.observations)
        if is_list(level):
            by_level = [on_rows(problem, self.predictor.values(problem, k), output) for k in level]
            return pd.concat(by_level, axis=1, keys=level)
        level = cast("int | None", level)
        return on_rows(problem, self.predictor.values(problem, level), output, "PRED" if level == 0 else "IPRED")

    def probabilities(
        self, data: pd.DataFrame | None = None, level: int | None = None, *, endpoint: Any = None
    ) -> pd.DataFrame:
        """The probability of each level of an ``Ordinal``, ``Categorical`` or ``Bernoulli`` response: a column each.

        Parameters
        ----------
        data, level
            As in ``predict``.
        endpoint
            Which response, if several have levels.

        Returns
        -------
        DataFrame
            A column for each level.

        Examples
        --------
        >>> many = ovary.assign(DV=ovary["follicles"] > 12)
        >>> logistic = pn.fit(pn.Model("DV ~ Bernoulli(expit(b))", random="b ~ 1 | Mare"), many)
        >>> list(logistic.probabilities().columns)
        ['0', '1']
        """
        model = self.model_for(data)
        k = endpoint_with_levels(model, endpoint)
        problem, labels = bound_for_levels(self.predictor, model, self.data if data is None else data, k)
        if data is not None and level is None:
            self._own_records.refuse_chance_match(problem.observations)
        return probability_table(self.predictor, problem, labels, level)

    def augmented_predictions(self, primary: str | None = None, points: int = 51) -> pd.DataFrame:
        """A table of ``PRED`` and ``IPRED`` on an even grid for each group and endpoint, as R's ``augPred``.

        Parameters
        ----------
        primary
            The column to vary, by default the time.
        points
            How many values it takes across each group's range.

        Returns
        -------
        DataFrame
            A row for each group, endpoint and value.

        Examples
        --------
        >>> fit.augmented_predictions(points=5).shape
        (60, 4)
        """
        grid = Grid(self._bound_model, self.data, primary)
        endpoint_column = [self.initial_model.endpoint] if self.initial_model.endpoint else []
        shown = list(dict.fromkeys([*grid.observations.grouping, *endpoint_column, grid.column]))
        tables = []
        for endpoint in range(len(self.initial_model.endpoints)):
            model, frame, new_rows = grid.frame(*grid.even(points), endpoint)
            problem = self.predictor.bind(frame, model=model)
            population = on_rows(problem, self.predictor.values(problem, level=0))
            individual = on_rows(problem, self.predictor.values(problem, level=None))
            tables.append(frame[shown].assign(PRED=population, IPRED=individual).iloc[new_rows])
        return pd.concat(tables, ignore_index=True)

    def states(
        self,
        kind: str = "smoothed",
        times: ArrayLike | int | None = None,
        output: Output = None,
        data: pd.DataFrame | None = None,
        level: int | None = None,
    ) -> pd.DataFrame:
        """For a model with diffusion: a table of each state and its SD (``<name>_sd``), at the subjects' modes.

        Parameters
        ----------
        kind
            ``"predicted"`` (given earlier measurements), ``"filtered"`` (and the present one) or ``"smoothed"`` (given
            all).
        times
            A row for each subject at each of these; a whole number asks for that many even times. By default the rows
            are the data's.
        output
            Other quantities than the states, whose SD is by the delta method.
        data, level
            As in ``predict``.

        Returns
        -------
        DataFrame
            A row for each subject and time.

        Examples
        --------
        >>> noisy = model.update(equations=pk + "diffusion(central) = w", start={"w": 1})
        >>> list(pn.fit(noisy, data, max_iter=0).states(times=[1, 2]).columns)
        ['ID', 'TIME', 'depot', 'depot_sd', 'central', 'central_sd']
        """
        model = self.model_for(data)
        if model.mixture:
            raise ModelError("states cannot take a mixture. predict(output=...) gives the states one step ahead.")
        if data is None:
            data = self.data
        elif level is None:
            self._own_records.refuse_chance_match(self.predictor.bind(data, model=model).observations)
        return states(self.predictor, model, data, kind, times, output, level)

    def individualize(self, data: pd.DataFrame) -> Individual:
        """An ``Individual``: a new patient's random effects given their records, and forecasts from them.

        ``data`` has one patient's doses and measurements. The population's parameters stay as estimated.

        Parameters
        ----------
        data
            One patient's doses and measurements.

        Returns
        -------
        Individual
            Its ``predict`` forecasts.

        Examples
        --------
        >>> patient = fit.individualize(data.query("ID == 1 and TIME < 10"))
        >>> print(patient.parameters["CL"].round(1))
        2.0
        """
        if self.initial_model.mixture:
            return MixtureIndividual(self.predictor, data, tuple(self.predictor.effects), self.settings)
        return Individual(self.predictor, data, tuple(self.predictor.effects))
