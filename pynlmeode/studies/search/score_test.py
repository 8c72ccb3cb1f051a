"""Rao's score test of every candidate effect at once, from one evaluation of the model that has them all."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.estimators.at_optimum import has_objective, objective_at
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit
from pynlmeode.studies.search.effects import CovariateEffect

SAME_OFV = 0.05  # with the candidates at zero, the objective must be the fit's within this
ALIASED = 1e-6  # an effect with a smaller share of its information left, given the model's parameters, has no test


class Score(NamedTuple):
    """The fall in the objective that its quadratic model predicts for an effect with ``df`` coefficients."""

    statistic: float
    df: int


def score_tests(everything: Problem, fit: Fit, effects: Sequence[CovariateEffect]) -> dict[CovariateEffect, Score]:
    """The tests for adding each effect to the fit; none where they could mislead.

    ``everything`` is the problem with all the candidates. With g its gradient and H its expected Hessian where the
    coefficients c that the fit lacks are zero, and m the fit's own parameters, the statistic is

        g_c' inv(H_cc - H_cm inv(H_mm) H_mc) g_c / 2.

    That needs an optimum inside the parameters' range, and an objective that is smooth. A mixture's H overstates what
    is known, which would make the statistic too small.
    """
    if not has_objective(fit.settings) or fit.messages or fit.initial_model.mixture:
        return {}
    parameters = everything.parameters
    fitted = dict(zip(fit.problem.parameters.names, fit.estimate.values, strict=True))
    theta = parameters.vector(np.array([fitted.get(name, 0.0) for name in parameters.names]))
    with np.errstate(all="ignore"):
        try:
            objective = objective_at(everything, fit.settings, theta, fit.estimate)
        except ModelError:
            return {}
        if objective.nonsmooth or abs(objective.values.sum() + fit.penalty - fit.ofv) > SAME_OFV:
            return {}
        information = objective.information()
    scale = 1 / np.sqrt(np.diag(information) + np.finfo(float).tiny)
    information = information * np.outer(scale, scale)
    gradient = objective.scores.sum(axis=0) * scale

    is_own = np.ones(len(theta), bool)
    is_own[: len(parameters.free)] = [c.name in fitted for c in parameters.free]
    explained = np.linalg.lstsq(information[np.ix_(is_own, is_own)], information[is_own])[0]
    remaining = information - information[:, is_own] @ explained

    found = {}
    for effect in effects:
        term_names = effect.formula.names
        places = [k for k, c in enumerate(parameters.free) if c.owner == effect.owner and c.column.term in term_names]
        if statistic := _statistic(gradient[places], remaining[np.ix_(places, places)]):
            found[effect] = Score(statistic, len(places))
    return found


def _statistic(gradient: NDArray, information: NDArray) -> float | None:
    if not len(gradient) or np.linalg.eigvalsh(information)[0] < ALIASED:
        return None
    return float(0.5 * gradient @ np.linalg.solve(information, gradient))
