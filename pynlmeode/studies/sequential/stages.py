"""The two stages' fits, seen through the one model of both endpoints.

The stages agree on the population, but not on each subject's PK: under PPP, say, the PD stage finds its own PK random
effects from the PD data. So the individual values on a PK row come from the PK stage, and all others from the PD stage.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pynlmeode.model.language.expression import label
from pynlmeode.model.model import Model
from pynlmeode.problem.problem import Problem
from pynlmeode.results.estimate import Estimate
from pynlmeode.results.fit import Fit
from pynlmeode.results.posterior_draws import effect_sources
from pynlmeode.results.prediction import Predictor
from pynlmeode.results.residuals import Residuals
from pynlmeode.studies.sequential.pair import Pair


def joint_model(pair: Pair) -> Model:
    """The model of both endpoints; or of the PD alone, if a residual correlation keeps one model from having both."""
    return pair.model(with_pk_rows=not (pair.pk.correlation or pair.pd.correlation))


def with_effects_of(stages: Sequence[Fit], estimate: Estimate, joint: Problem) -> Estimate:
    """The ``estimate`` of the joint problem, with each random effect from the first of the ``stages`` that has it.

    An effect that none has is 0, with the population's covariance. A mixture's classes are taken in the same way.
    """
    n_subjects, n_effects = joint.n_subjects, joint.n_effects
    theta = joint.parameters.vector(estimate.values)
    omega_root, _ = joint.layout.root(theta)
    class_eta = np.zeros((len(joint.model.mixture or [None]), n_subjects, n_effects))
    covariances = np.tile(omega_root @ omega_root.T, (n_subjects, 1, 1))
    probabilities = np.ones((n_subjects, 1))
    if joint.model.mixture:
        probabilities = probabilities * joint.parameters.class_shares(theta)[0]

    for stage in reversed(stages):
        found = stage.estimate
        if stage.initial_model.mixture:
            _take_classes(stage, joint, probabilities)
        if not stage.problem.n_effects:
            continue
        source = effect_sources(stage.problem, joint, len(stage.initial_model.levels))
        is_known = source >= 0
        stage_eta = np.reshape(found.class_eta or found.eta, (-1, found.eta.size))  # a row for each class
        class_eta[:, is_known] = stage_eta[:, source[is_known]]
        subject, place = np.divmod(source, stage.problem.n_effects)
        stage_covariances = found.eta_covariances[subject[:, :, None], place[:, :, None], place[:, None, :]]
        covariances[is_known[:, :, None] | is_known[:, None, :]] = 0.0
        np.copyto(covariances, stage_covariances, where=is_known[:, :, None] & is_known[:, None, :])

    eta = class_eta[probabilities.argmax(axis=1), np.arange(n_subjects)]
    estimate = replace(estimate, eta=eta, eta_covariances=covariances, subject_ofv=np.full(n_subjects, np.nan))
    if not joint.model.mixture:
        return estimate
    return replace(estimate, class_probabilities=tuple(probabilities.ravel()), class_eta=tuple(class_eta.ravel()))


def _take_classes(stage: Fit, joint: Problem, probabilities: NDArray) -> None:
    """Put the stage's probabilities of the classes in the rows of the subjects that it has."""
    subjects, _, _ = joint.slots(0)
    own = stage.classes.rename(index=label).reindex(list(map(label, subjects))).to_numpy()
    np.copyto(probabilities, own, where=~np.isnan(own))


def _is_among(problem: Problem, n_endpoints: int) -> NDArray:
    """Marks the outputs of the model's first so many endpoints."""
    return np.isin(problem.observations.endpoint[problem.rows], range(n_endpoints))


@dataclass(frozen=True)
class StagePredictor(Predictor):
    """Individual predictions of the first ``n_pk_endpoints`` are by ``pk``, and the rest by ``pd``."""

    pk: Predictor
    pd: Predictor
    n_pk_endpoints: int

    def values(self, problem: Problem, level: int | None) -> NDArray:
        if level == 0:
            return super().values(problem, level)
        is_pk = _is_among(problem, self.n_pk_endpoints)
        return np.where(is_pk[:, None], self.pk.values(problem, level), self.pd.values(problem, level))


class StageResiduals(Residuals):
    """The residuals of the first ``n_pk_endpoints`` are those of ``pk``, and the rest those of ``pd``."""

    def __init__(self, pk: Residuals, pd: Residuals, n_pk_endpoints: int) -> None:
        vars(self).update(vars(pd))
        self._stages = pk, pd
        self._is_pk = _is_among(pd.problem, n_pk_endpoints)
        self.fitted = np.where(self._is_pk, pk.fitted, pd.fitted)
        self.sd = np.where(self._is_pk, pk.sd, pd.sd)

    @cached_property
    def objective_sd(self) -> NDArray:
        pk, pd = self._stages
        return np.where(self._is_pk, pk.objective_sd, pd.objective_sd)

    def _by_stage(self, weighted: Callable[[Residuals], NDArray]) -> NDArray:
        """Each stage's rows are decorrelated apart, so that a poor PD model leaves no mark on the PK residuals."""
        by_stage = []
        for residuals, own in zip(self._stages, (self._is_pk, ~self._is_pk), strict=True):
            alone = copy(residuals)
            alone.is_normal = residuals.is_normal & own  # the others take no part
            by_stage.append(weighted(alone))
        return np.where(self._is_pk, *by_stage)

    def conditional_weighted(self) -> NDArray:
        return self._by_stage(Residuals.conditional_weighted)

    def conditional_weighted_with_interaction(self) -> NDArray:
        return self._by_stage(Residuals.conditional_weighted_with_interaction)

    def population_weighted(self) -> NDArray:
        return self._by_stage(Residuals.population_weighted)
