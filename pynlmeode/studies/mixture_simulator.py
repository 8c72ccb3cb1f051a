"""Simulating a mixture: each new subject is drawn a class, and is then simulated in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.model.language.expression import Expr
from pynlmeode.model.mixture import MIX
from pynlmeode.model.model import Model
from pynlmeode.problem.classes import class_column, is_latent, subject_of_rows, with_class
from pynlmeode.problem.subject_shares import SubjectShares
from pynlmeode.results.fit import Fit
from pynlmeode.results.posterior import Posterior
from pynlmeode.studies.simulator import Simulator
from pynlmeode.studies.sources import at_posterior_medians, model_of


def simulator_for(
    source: Model | Fit | Posterior,
    data: pd.DataFrame | None = None,
    outputs: Sequence[Expr] = (),
    numerics: Numerics | None = None,
    **options: Any,
) -> Simulator:
    """A ``Simulator`` with these arguments, which draws the subjects' classes if they are latent."""
    if isinstance(source, Posterior):
        design = source.data if data is None else data
        simulator = Simulator(at_posterior_medians(source), design, outputs, numerics, **options)
        simulator.posterior_draws = source.draws
        return simulator
    model = model_of(source)
    design = source.data if isinstance(source, Fit) and data is None else data
    if isinstance(model, Model) and isinstance(design, pd.DataFrame) and is_latent(model, design):
        return MixtureSimulator(source, design, outputs, numerics, **options)
    return Simulator(source, data, outputs, numerics, **options)


class MixtureSimulator(Simulator):
    """Simulates every subject in every class, and keeps the class that was drawn.

    The true values have one more output, the last: the place of the subject's class in the model's ``mixture``.
    """

    def __init__(
        self,
        source: Model | Fit,
        data: pd.DataFrame,
        outputs: Sequence[Expr],
        numerics: Numerics | None,
        **options: Any,
    ) -> None:
        super().__init__(source, data, outputs, numerics, **options)
        self._options: dict[str, Any] = options | {"parameters": self.problem.parameters}
        self.in_class = [
            Simulator(source, with_class(self.model, self.data, k), outputs, numerics, **self._options)
            for k in range(len(self.model.mixture))
        ]
        self._shares = SubjectShares(self.problem)
        self._drawn = np.zeros((0, self.problem.n_subjects), np.int64)  # the classes last drawn, by replicate

    def subset(self, rows: NDArray) -> Simulator:
        return MixtureSimulator(self.fit or self.model, self.data[rows], (), self.numerics, **self._options)

    def _draw_classes(self, theta: NDArray, n: int, rng: np.random.Generator) -> NDArray:
        """(replicates, subjects): the place of each one's class."""
        self.refuse_too_many(n)
        shares = np.array([self._shares.at(one).T for one in np.atleast_2d(theta)])
        thresholds = np.cumsum(shares, axis=2)[:, :, :-1]
        self._drawn = np.sum(rng.random((n, self.problem.n_subjects, 1)) >= thresholds, axis=2)
        return self._drawn

    def effects(self, theta: NDArray, n: int, rng: np.random.Generator, random: bool = True) -> NDArray:
        """eta, with the place of the subject's class as one more entry."""
        classes = self._draw_classes(theta, n, rng)[:, :, None]
        by_class = [simulator.effects(theta, n, rng, random) for simulator in self.in_class]
        return np.concatenate([np.choose(classes, by_class), classes], axis=2)

    def true_values(self, theta: NDArray, n: int, rng: np.random.Generator, random: bool = True) -> NDArray:
        classes = self._draw_classes(theta, n, rng)[:, self.problem.subject, None]
        values = self.in_class[0].true_values(theta, n, rng, random)
        for k, simulator in enumerate(self.in_class[1:], start=1):
            np.copyto(values, simulator.true_values(theta, n, rng, random), where=classes == k)
        return np.concatenate([values, classes], axis=2)

    def population_values(self, theta: NDArray, rng: np.random.Generator) -> NDArray:
        shares = self._shares.at(theta)[:, self.problem.subject]
        return np.einsum("ko,ko...->o...", shares, [one.population_values(theta, rng) for one in self.in_class])

    def measured(self, theta: NDArray, values: NDArray, rng: np.random.Generator | None) -> NDArray:
        classes = values[:, self.sampled, -1]
        y = np.empty(classes.shape)
        for k, simulator in enumerate(self.in_class):  # the residual error, too, may differ between classes
            np.copyto(y, simulator.measured(theta, values[:, :, :-1], rng), where=classes == k)
        return y

    def latent_columns(self) -> dict[str, NDArray]:
        by_row = self._drawn[:, subject_of_rows(self.problem.observations)]
        return {MIX: class_column(self.model, by_row.ravel())}
