"""A mixture's results: predictions for fitted subjects in their classes, and a new patient who may be in any."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.mixture import MixtureLikelihood, possible_classes
from pynlmeode.model.language.expression import label
from pynlmeode.model.mixture import MIX
from pynlmeode.problem.classes import each_class, given_classes, in_classes, is_latent, with_class
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.residual import by_endpoint
from pynlmeode.problem.subject_shares import SubjectShares
from pynlmeode.results.approximation import approximation
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.grid import Grid
from pynlmeode.results.individual import Individual, WeightedDraws, one_patient
from pynlmeode.results.prediction import Predictor, effect_tables, without_vanished

_UNKNOWN = -1  # the class of a subject that the fit has not seen
_NEGLIGIBLE = 1e-9  # a class that is less probable adds nothing to a patient's interval


@dataclass(frozen=True)
class MixturePredictor(Predictor):
    """``effects`` are those of each subject's most probable class."""

    class_effects: Sequence[Mapping[str, pd.DataFrame]]  # the same tables, with every subject in each class
    most_probable: pd.Series  # by fitted subject, the place of that class

    @classmethod
    def of(cls, plain: Predictor, problem: Problem, estimate: Estimate) -> MixturePredictor:
        """From the predictor that the estimate would have without a mixture."""
        class_eta = np.reshape(estimate.class_eta, (len(problem.model.mixture), *estimate.eta.shape))
        class_eta = without_vanished(problem, class_eta, estimate.at_zero)
        subjects, _, _ = problem.slots(0)
        return cls(
            **vars(plain),
            class_effects=[effect_tables(problem, eta) for eta in class_eta],
            most_probable=pd.Series(estimate.most_probable_classes, subjects),
        )

    def values(self, problem: Problem, level: int | None) -> NDArray:
        """Each subject's predictions in its given class, or else its most probable one, at that class's own modes."""
        if level == 1 and not self.effects:  # with no random effects, the class is all that is a subject's own
            level = None
        self.depth(level)
        if level == 0:
            return super().values(problem, level)
        classes = self._classes(problem)
        is_known = classes != _UNKNOWN
        classes[~is_known] = 0  # any will do, as these subjects get no values
        in_own_class = Predictor(self.parameters, self.theta, self._effects_in(problem, classes), self.numerics)
        found = in_own_class.values(in_classes(problem, classes), level)
        return np.where(is_known[problem.subject, None], found, np.nan)

    def _effects_in(self, problem: Problem, classes: NDArray) -> dict[str, pd.DataFrame]:
        """The tables of modes, with each of the problem's subjects in its own one of ``classes``."""
        if not problem.observations.grouping:
            return dict(self.effects)
        subjects, _, _ = problem.slots(0)
        class_of = dict(zip(map(label, subjects), classes, strict=True))
        tables = {}
        for name, table in self.effects.items():
            own = np.array([class_of.get(label(subject), 0) for subject in table.index.get_level_values(0)])
            modes = np.choose(own[:, None], [of_class[name].to_numpy() for of_class in self.class_effects])
            tables[name] = pd.DataFrame(modes, table.index, table.columns)
        return tables

    def _classes(self, problem: Problem) -> NDArray:
        """Each subject's class."""
        if not is_latent(problem.model, problem.data):
            return given_classes(problem.observations)
        column = self.most_probable.index.name
        if column not in problem.observations.grouping:
            raise DataError(f"Individual predictions need the column {column!r}. level=0 does without it.")
        fitted = {label(subject): k for subject, k in self.most_probable.items()}
        subjects, _, _ = problem.slots(0)
        return np.array([fitted.get(label(subject), _UNKNOWN) for subject in subjects])


def for_population(fitted: Problem) -> Problem:
    """The problem of predicting a fit's observations with nothing known of the subjects' classes."""
    model = fitted.model
    mean = by_endpoint(model, [endpoint.mean for endpoint in model.endpoints])
    data = fitted.data.drop(columns=MIX)
    return Problem(
        model,
        data,
        parameters=fitted.parameters,
        outputs=[mean],
        any_endpoint=False,
        noise="ignore",
        left_values=fitted.observations.left_values,
    )


class MixtureIndividual(Individual):
    """A patient under a mixture. ``classes`` has the probability of each class, given the patient's measurements.

    The random effects, parameters and predictions are those of the most probable class. Intervals span all of them.
    """

    def __init__(self, predictor: Predictor, data: pd.DataFrame, grouping: tuple[str, ...], settings: Settings) -> None:
        model = predictor.parameters.model
        is_given = not (isinstance(data, pd.DataFrame) and is_latent(model, data))
        self._in_class: dict[int, Individual] = {}  # the patient in each class that they may be in, if it is latent
        if is_given:
            super().__init__(predictor, data, grouping)
            (self._class,) = given_classes(self._problem.observations)
            probabilities = np.eye(len(model.mixture))[self._class]
        else:
            records = one_patient(predictor, data, grouping or model.grouping or ("ID",))
            data = records.data
            probabilities = _probabilities(predictor, records, settings)
            self._class = int(probabilities.argmax())
            super().__init__(predictor, with_class(model, data, self._class), grouping)
            for k in np.flatnonzero(probabilities > _NEGLIGIBLE).tolist():
                self._in_class[k] = Individual(predictor, with_class(model, data, k), grouping)
        self.classes = pd.Series(probabilities, pd.Index(list(model.mixture), name=MIX), name="probability")

    def grid_with(self, doses: pd.DataFrame | None) -> Grid:
        if isinstance(doses, pd.DataFrame):
            doses = with_class(self._problem.model, doses, self._class)
        return super().grid_with(doses)

    def weighted_draws(self, problem: Problem, rng: np.random.Generator) -> list[WeightedDraws]:
        """The draws in all the classes, each weighted by its probability."""
        if not self._in_class:
            return super().weighted_draws(problem, rng)
        found = []
        for k, patient in self._in_class.items():
            (draws,) = patient.weighted_draws(in_classes(problem, k), rng)
            found.append(WeightedDraws(draws.etas, self.classes.iloc[k] * draws.weights, k))
        return found


def _probabilities(predictor: Predictor, patient: Observations, settings: Settings) -> NDArray:
    """The classes' probabilities, by the fit's own approximation. Without measurements they are the shares."""
    parameters = predictor.parameters
    if not (patient.events.observed & patient.wanted).any():
        unmeasured = Problem(parameters.model, patient.data, fitting=False, parameters=parameters, every_row=True)
        return SubjectShares(unmeasured).at(predictor.theta)[:, 0]
    problem = Problem(parameters.model, patient.data, parameters=parameters, markov=True)
    possible = possible_classes(problem, predictor.theta, predictor.numerics)
    evaluators = [Evaluator(one, 2, predictor.numerics) for one in each_class(problem, possible)]
    likelihood = MixtureLikelihood([approximation(evaluator, settings) for evaluator in evaluators], possible)
    with np.errstate(all="ignore"):
        value, _ = likelihood.evaluate(predictor.theta)
        if np.isfinite(value):
            modes, _ = likelihood.recheck_modes(thorough=True)
            value, _ = likelihood.evaluate(predictor.theta, modes)
    if not np.isfinite(value):
        likelihood.refuse_failure("for this patient")
        raise DataError("The patient's likelihood is not finite in one of the classes. Check their measurements.")
    return likelihood.probabilities[:, 0]
