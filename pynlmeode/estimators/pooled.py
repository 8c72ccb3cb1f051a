"""Naive pooled fits, with every random effect at zero. They are cheap, and mend a poor start.

Both kinds also say how much the data responds to each effect, from which the search takes its scales.
"""

from __future__ import annotations

from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.optimizer import Optimum, SearchSettings, minimize
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.moments import MEAN
from pynlmeode.likelihood.terms import Terms
from pynlmeode.model.transforms import FOLDED
from pynlmeode.problem.problem import Problem

# The knee of asinh(y / knee), as a multiple of the endpoint's mean size. Above it the scale is like a logarithm.
RELATIVE_KNEE = 0.1  # for errors that grow with the response: most of the data lies above it
ADDITIVE_KNEE = 2.0  # for the others: most lies below it, and only a wild prediction is compressed

# In -2 log-likelihood for each observation, which in least squares is about a share of the sum of squares
POOR = 0.4  # a start is poor if one step promises to gain this much
TOLERANCE = 1e-3  # a start need not be precise

MAX_ITER = 60
LEAST_VARIANCE = 1e-20  # keeps the objective of a perfect fit finite
RIDGE = 1e-8  # on the information scaled to a unit diagonal, which is singular if parameters cannot be told apart
TINY = 1e-300  # keeps a divisor above zero


def endpoint_spreads(y: NDArray, endpoint: NDArray) -> NDArray:
    """The SD of each endpoint's observations, or 1 if they do not vary."""
    return np.array([y[endpoint == k].std() or 1.0 for k in range(endpoint.max() + 1)])


def rms_of_nonzero(columns: NDArray) -> NDArray:
    """Each column's root mean square, over its entries that are not zero."""
    squares = np.fmax(columns**2, 0)  # a NaN adds nothing
    return np.sqrt(squares.sum(axis=0) / np.maximum((columns != 0).sum(axis=0), 1))


def _scoring(n_observations: int) -> SearchSettings:
    return SearchSettings(gain_tolerance=TOLERANCE * n_observations, max_iter=MAX_ITER, scoring_gain=0.0)


def _promised_gain(information: NDArray, gradient: NDArray) -> float:
    """g' inv(information) g / 2: what a full scoring step would gain on a quadratic."""
    scale = 1 / np.sqrt(np.diag(information) + TINY)
    information = information * np.outer(scale, scale) + RIDGE * np.eye(len(scale))
    gradient = gradient * scale
    return float(0.5 * np.linalg.solve(information, gradient) @ gradient)


def _knees(problem: Problem, endpoint_of_row: NDArray) -> NDArray:
    """Each observation's knee."""
    knees = np.ones(len(endpoint_of_row))
    for k, endpoint in enumerate(problem.model.endpoints):
        own = endpoint_of_row == k
        untransformed = endpoint.response.op == "symbol"  # as in DV, and unlike log(DV)
        multiple = RELATIVE_KNEE if untransformed and endpoint.error != "additive" else ADDITIVE_KNEE
        knees[own] = multiple * np.abs(problem.y[own]).mean() or 1.0
    return knees


class PooledLeastSquares:
    """For normal errors round a curve. As an objective in the fixed effects it is N log(mean r^2).

    That is -2 log-likelihood for the residuals r = asinh(y / knee) - asinh(f / knee), which put every endpoint on one
    scale and need no residual parameters. ``theta`` holds the parameters that are not fitted.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        problem = evaluator.problem
        self.theta = np.zeros(problem.parameters.size)
        self._evaluator = evaluator
        self._n_fixed = problem.parameters.n_fixed
        self._y = problem.y
        self._endpoint = problem.observations.endpoint[problem.rows]

    @cached_property
    def _knees(self) -> NDArray:
        return _knees(self._evaluator.problem, self._endpoint)

    @cached_property
    def _response(self) -> NDArray:
        return np.arcsinh(self._y / self._knees)

    def fit(self, beta: NDArray, coordinates: Coordinates) -> Optimum:
        """Gauss-Newton steps from ``beta``."""
        return minimize(self, beta, coordinates, _scoring(len(self._y)))

    def is_poor(self) -> bool:
        """Whether a constant beats the evaluator's current curve, or a Gauss-Newton step promises a much better one."""
        _, gradient = self._at_current_curve()
        if self._variance > self._response.var():
            return True
        return _promised_gain(self.information(), gradient) > POOR * len(self._y)

    def sensitivities(self) -> tuple[NDArray, NDArray]:
        """How far a unit change in each fixed, and each random, effect moves the current curve, in SDs of the data."""
        in_theta, in_eta = self._evaluator.slopes()
        spreads = self._spreads[:, None]
        return rms_of_nonzero(in_theta[:, : self._n_fixed] / spreads), rms_of_nonzero(in_eta / spreads)

    @cached_property
    def _spreads(self) -> NDArray:
        return endpoint_spreads(self._y, self._endpoint)[self._endpoint]

    def evaluate(self, beta: NDArray) -> tuple[float, NDArray]:
        self.theta[: self._n_fixed] = beta
        self._evaluator.evaluate_typical(self.theta)
        return self._at_current_curve()

    def _at_current_curve(self) -> tuple[float, NDArray]:
        fitted = self._evaluator.jets[:, MEAN, 0]
        in_theta = self._evaluator.theta_slopes()
        residuals = self._response - np.arcsinh(fitted / self._knees)
        self._jacobian = in_theta[:, : self._n_fixed] / np.sqrt(self._knees**2 + fitted**2)[:, None]
        self._variance = np.einsum("j,j", residuals, residuals) / len(residuals) + LEAST_VARIANCE
        gradient = -2 / self._variance * np.einsum("j,jk->k", residuals, self._jacobian)
        return len(fitted) * np.log(self._variance), gradient

    def accept(self) -> None:
        """Nothing needs keeping."""

    def information(self) -> NDArray:
        return 2 / self._variance * np.einsum("jk,jl->kl", self._jacobian, self._jacobian)

    def hessian(self, theta: NDArray, steps: NDArray) -> NDArray:
        return self.information()


class PooledLikelihood:
    """For a model that states a distribution, whose mean may say little of its parameters.

    As an objective it is -2 log-likelihood, in as many of the first entries of ``theta`` as it is given.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        parameters = evaluator.problem.parameters
        self.theta = np.zeros(parameters.size)
        self._n_fixed = p = parameters.n_fixed
        self._residual_is_folded = np.array([c.transform is FOLDED for c in parameters.free[p:]], bool)
        self._residual_limits = parameters.limits()[:, p : len(parameters.free)]
        self._n_observations = len(evaluator.jets)
        self._design = evaluator.design
        self._density = JointDensity(evaluator)
        self._information_loop = self._density.loop(Terms.information)
        self._u = np.zeros((1, *evaluator.eta.shape))

    def fit(self, beta: NDArray, coordinates: Coordinates) -> Optimum:
        """Fisher scoring from ``beta``. Any residual parameters are fitted too, but only beta is returned."""
        p = self._n_fixed
        given = self.theta.copy()
        residual = given[p : p + len(self._residual_is_folded)]
        residual_scale = np.where(self._residual_is_folded, np.abs(residual) + TINY, 1.0)
        with_residual = Coordinates(
            np.concatenate([coordinates.scale, residual_scale]),
            np.concatenate([coordinates.folded, self._residual_is_folded]),
            np.concatenate([coordinates.limits, self._residual_limits], axis=1),
        )
        start = np.concatenate([beta, np.clip(residual, *self._residual_limits)])
        optimum = minimize(self, start, with_residual, _scoring(self._n_observations))
        self.theta = given
        return optimum._replace(theta=optimum.theta[:p], gradient=optimum.gradient[:p])

    def is_poor(self) -> bool:
        """Whether a scoring step from ``theta`` promises a much better fit."""
        _, gradient = self.evaluate(self.theta[: self._n_fixed])
        return _promised_gain(self.information(), gradient) > POOR * self._n_observations

    def sensitivities(self) -> tuple[NDArray, NDArray]:
        """The root of one observation's information on each fixed, and each random, effect, as last evaluated."""
        design = self._design
        observations = np.maximum(np.diff(design.first_output), 1)[:, None]  # in each run
        along_directions = np.sqrt(self._run_information().diagonal(0, 1, 2) / observations)
        of_theta = rms_of_nonzero(along_directions[:, design.theta_direction] * design.x)
        of_eta = rms_of_nonzero(along_directions[:, design.eta_direction] * design.z)
        return of_theta[: self._n_fixed], of_eta

    def evaluate(self, free: NDArray) -> tuple[float, NDArray]:
        if meter := self._density.evaluator.numerics.meter:
            meter.count_evaluation()
        self._size = len(free)
        self.theta[: self._size] = free
        self._density.theta[:] = self.theta  # Omega is left at zero
        value = self._density.at(self._u).sum()
        _, by_subject = self._density.gradients(self._u)
        return float(value), by_subject[0, :, : self._size].sum(axis=0)

    def accept(self) -> None:
        """Nothing needs keeping."""

    def _run_information(self) -> NDArray:
        """(runs, directions, directions): half the expected Hessian of each run's deviance."""
        self._information_loop.run(0, np.arange(len(self._design.x)))
        return self._information_loop.results["information"]

    def information(self) -> NDArray:
        direction = self._design.theta_direction[: self._size]
        x = self._design.x[:, : self._size]
        return 2 * np.einsum("rc,rce,re->ce", x, self._run_information()[:, direction][:, :, direction], x)

    def hessian(self, theta: NDArray, steps: NDArray) -> NDArray:
        return self.information()
