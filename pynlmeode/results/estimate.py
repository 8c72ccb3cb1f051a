"""What was asked of an estimator, and what it found: plain data, from which every result follows."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pynlmeode.results.convergence import History, Status
from pynlmeode.results.methods import METHODS, Method


@dataclass(frozen=True)
class Settings:
    """The arguments of ``fit``, with defaults resolved."""

    method: str
    reml: bool
    covariance: str | None
    max_iter: int
    rtol: float
    solver: str
    points: int | None
    multistart: int
    seed: int
    priors: Mapping[str, Any] | None = None
    ofv_error: float | None = None
    floor: bool = True

    @property
    def estimator(self) -> Method:
        """The row of the method table for ``method``."""
        return METHODS[self.method]


@dataclass(frozen=True)
class Estimate:
    """What a search found. The parameters are in the order of ``Parameters.table``."""

    values: NDArray  # (parameters,): fixed effects on their estimated scale, the rest natural
    covariance: NDArray  # (parameters, parameters): of the values; NaN where there is no standard error
    ofv: float
    eta: NDArray  # (subjects, effects): the conditional modes
    eta_covariances: NDArray  # (subjects, effects, effects): of eta, given the subject's data
    subject_ofv: NDArray  # (subjects,)
    converged: bool
    messages: tuple[str, ...]
    iterations: int
    evaluations: int
    attempts: tuple[float, ...] = ()  # the objective reached by each search that was carried to its end
    # Each other optimum that fits about as well: its objective, and then its parameters on their natural scale.
    other_optima: tuple[tuple[float, ...], ...] = ()
    seconds: float = 0.0
    status: Status = Status.UNKNOWN  # why the search stopped
    history: History = ()  # of the start that was kept
    at_zero: tuple[str, ...] = ()  # the names of the SDs that were found to be zero, to the search's precision
    # By parameter, from ``small_sample.correction``; empty unless the covariance is the conservative one.
    df: tuple[float, ...] = ()
    variance_factors: tuple[float, ...] = ()
    penalty: float = 0.0  # -2 log prior, which is a part of ``ofv``
    prior_weights: tuple[float, ...] = ()  # by parameter, the share of its variance that is from the priors
    # For a mixture, flattened. ``eta`` is that of each subject's most probable class.
    class_probabilities: tuple[float, ...] = ()  # (subjects, classes)
    class_eta: tuple[float, ...] = ()  # (classes, subjects, effects)
    # From importance sampling. ``eta_covariances`` are then round these means, which are flattened.
    ofv_error: float = 0.0  # the Monte Carlo standard error of ``ofv``
    eta_means: tuple[float, ...] = ()  # (subjects, effects)
    phases: tuple[int, ...] = ()  # the iterations at which SAEM's smoothing, and then importance sampling, begin
    by_default: bool = False  # the user named no method
    # The Hessian less the expected information, flattened from (theta, theta). It only speeds a refit.
    excess_curvature: tuple[float, ...] = ()

    @property
    def modes_by_class(self) -> NDArray:
        """(classes, subjects, effects): the modes of eta. Without a mixture there is one class."""
        n_classes = len(self.class_probabilities) // len(self.eta)
        return np.reshape(self.class_eta, (n_classes, *self.eta.shape)) if n_classes else self.eta[None]

    @property
    def most_probable_classes(self) -> NDArray:
        """For each subject of a mixture, the place of its most probable class."""
        return np.reshape(self.class_probabilities, (len(self.subject_ofv), -1)).argmax(axis=1)
