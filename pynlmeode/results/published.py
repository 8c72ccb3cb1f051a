"""A patient under a model that states its own values, as one from a paper does."""

from __future__ import annotations

import pandas as pd

from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.model.model import Model
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.problem import Problem
from pynlmeode.results.classes import MixtureIndividual
from pynlmeode.results.estimate import Settings
from pynlmeode.results.individual import Individual, patient_records
from pynlmeode.results.methods import LAPLACE
from pynlmeode.results.prediction import Predictor, model_theta, refuse_unfixed_centres

# How a mixture's classes are weighed, with no fit's method to follow. Laplace's approximation serves any data.
_FOR_CLASSES = Settings(LAPLACE.name, False, None, 0, Numerics().rtol, "auto", None, 0, 0)


def individualize(model: Model, data: pd.DataFrame) -> Individual:
    """What ``Model.individualize`` describes."""
    refuse_unfixed_centres(model)
    records = patient_records(model, data, model.grouping or ("ID",), model.fitted.routes if model.fitted else None)
    problem = Problem(model, records.data, fitting=False, noise="ignore")
    problem.used = set(model.parameters)  # a forecast may need those that the records so far do not
    theta = model_theta(problem, random=True, error=_is_measured(records), what="individualize")
    predictor = Predictor(problem.parameters, theta, {}, Numerics())
    grouping = tuple((model.grouping or problem.observations.grouping)[: len(model.levels)])
    if model.mixture:
        return MixtureIndividual(predictor, records.data, grouping, _FOR_CLASSES)
    return Individual(predictor, records.data, grouping)


def _is_measured(records: Observations) -> bool:
    return bool((records.events.observed & records.wanted).any())
