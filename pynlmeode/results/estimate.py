"""What was asked of an estimator, and what it found: plain data, from which every result follows."""

from __future__ import annotations

from dataclasses import dataclass

from numpy.typing import NDArray

METHODS = {
    "focei": "FOCE with interaction",
    "foce": "FOCE",
    "fo": "the first-order method",
    "laplace": "Laplace's approximation",
    "agq": "adaptive Gaussian quadrature",
    "lb": "Lindstrom-Bates",
}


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


@dataclass(frozen=True)
class Estimate:
    values: NDArray  # of every named parameter: fixed effects on their estimated scale, the rest natural
    covariance: NDArray  # of the values; NaN where there is no standard error
    ofv: float
    eta: NDArray  # by subject
    eta_covariances: NDArray
    subject_ofv: NDArray
    converged: bool
    messages: tuple[str, ...]
    iterations: int
    evaluations: int
    attempts: tuple[float, ...] = ()  # the objective reached from each start
    seconds: float = 0.0
