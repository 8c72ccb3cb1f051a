"""The part of a fit that is about each subject or other group: its random effects, and its class."""

from __future__ import annotations

from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import PREDICTION_RTOL, Numerics
from pynlmeode.model.mixture import MIX
from pynlmeode.results import conditional
from pynlmeode.results.classes import MixturePredictor
from pynlmeode.results.parameter_estimates import ParameterEstimates
from pynlmeode.results.prediction import Predictor, effect_tables
from pynlmeode.results.shrinkage import shrinkage


class GroupEffects(ParameterEstimates):
    """A base of ``Fit``."""

    @cached_property
    def predictor(self) -> Predictor:
        """The estimates, ready for other data; for the package's own use."""
        numerics = Numerics(min(self.settings.rtol, PREDICTION_RTOL), self.settings.solver)
        theta = self._parameters.vector(self.estimate.values)
        plain = Predictor(self._parameters, theta, effect_tables(self.problem, self._eta), numerics)
        return MixturePredictor.of(plain, self.problem, self.estimate) if self.initial_model.mixture else plain

    @property
    def classes(self) -> pd.DataFrame:
        """For a mixture, each subject's probability of each class given its data: a row a subject, a column a class."""
        mixture = self.initial_model.mixture
        if mixture is None:
            raise ModelError('This model has no classes. Give it some, as in mixture={"slow": 0.3, "fast": 0.7}.')
        subjects, _, _ = self.problem.slots(0)
        probabilities = np.reshape(self.estimate.class_probabilities, (len(subjects), len(mixture)))
        return pd.DataFrame(probabilities, subjects, pd.Index(list(mixture), name=MIX))

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """By the name of each level of grouping, the conditional modes: a row for each group, a column an effect."""
        return {name: table.copy() for name, table in self.predictor.effects.items()}

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """By the name of each level of grouping, the covariance matrix of its random effects."""
        matrices = self._parameters.covariances(self.predictor.theta)
        found = {}
        for (name, table), matrix in zip(self.predictor.effects.items(), matrices, strict=True):
            found[name] = pd.DataFrame(matrix, table.columns, table.columns)
        return found

    @property
    def random_effects_cov(self) -> dict[str, dict[Any, pd.DataFrame]]:
        """By the name of each level and then by group, the covariance matrix of its random effects given its data."""
        found: dict[str, dict[Any, pd.DataFrame]] = {}
        for level, (name, table) in enumerate(self.predictor.effects.items()):
            found[name] = {}
            for group, subject, first_place in zip(*self.problem.slots(level), strict=True):
                places = slice(first_place, first_place + len(table.columns))
                matrix = self.estimate.eta_covariances[subject, places, places]
                found[name][group] = pd.DataFrame(matrix, table.columns, table.columns)
        return found

    def conditional_means(self) -> dict[str, pd.DataFrame]:
        """Each group's mean random effects given its data, by importance sampling. ``random_effects`` has the modes.

        Returns
        -------
        dict of DataFrame
            By the name of each level of grouping: a row for each group, a column an effect. Under a mixture they are
            those in the subject's most probable class.

        Examples
        --------
        >>> print(fit.conditional_means()["ID"].loc[1, "CL"].round(1))
        -0.5
        """
        return conditional.conditional_means(self)

    def conditional_draws(self, n: int = 100, seed: Any = 0) -> dict[str, pd.DataFrame]:
        """Draws of each group's random effects given its data, at the estimates. Unlike modes, they do not shrink.

        Parameters
        ----------
        n
            How many for each subject.
        seed
            Of the random numbers.

        Returns
        -------
        dict of DataFrame
            By the name of each level of grouping: a row for each draw and group, a column an effect. Under a mixture,
            ``MIX`` is the class that was drawn.

        Examples
        --------
        >>> fit.conditional_draws(50)["ID"].shape
        (600, 3)
        """
        return conditional.conditional_draws(self, n, seed)

    @property
    def shrinkage(self) -> pd.Series:
        """1 - sd(modes) / SD for each random effect, by the name of its SD; and 1 - sd(IWRES), as ``"residual"``."""
        return shrinkage(self)

    def coef(self, level: int | None = None) -> pd.DataFrame:
        """A table of each group's coefficients, fixed plus random, on the transformed scale.

        Parameters
        ----------
        level
            How many levels of grouping have their effects added, by default all.

        Returns
        -------
        DataFrame
            A row for each group of the last such level.

        Examples
        --------
        >>> np.exp(fit.coef().loc[1]).round(1).tolist()
        [1.7, 1.7, 29.0]
        """
        tables = list(self.predictor.effects.values())[:level]
        values = self._labelled[0]
        fixed = {c.name: value for c, value in zip(self._parameters.fixed, values, strict=False)}
        total = pd.DataFrame(fixed, tables[-1].index if tables else [0])
        for depth, table in enumerate(tables, start=1):
            inner_levels = list(range(depth, len(tables)))
            enclosing_groups = total.index.droplevel(inner_levels) if inner_levels else total.index
            for name, effects in table.loc[enclosing_groups].items():
                total[name] = total.get(name, 0) + effects.to_numpy()
        return total.rename(columns={c.name: c.label for c in self._parameters.fixed})
