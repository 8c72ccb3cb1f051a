"""The two steps of Lindstrom and Bates (1990), and the point that they move.

The PNLS step finds the fixed and random effects for given variance parameters, by penalised nonlinear least squares.
The LME step finds the variance parameters of the linear mixed model that approximates the nonlinear one there.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.coordinates import Coordinates
from pynlmeode.estimators.lindstrom_bates.lme import LinearMixed
from pynlmeode.estimators.optimizer import SearchSettings, minimize
from pynlmeode.estimators.quadratic_model import quadratic_model, trust_step
from pynlmeode.estimators.trust_region import FIRST_RADIUS
from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.moments import VARIANCE

# PNLS: Gauss-Newton steps, each with a backtracking line search (Nocedal and Wright 2006, section 3.5).
MAX_PNLS_STEPS = 25
SUFFICIENT_GAIN = 0.1  # a step must gain this share of what the linear model promises for its length
BACKTRACK = (0.2, 0.5)  # or it is cut to a parabola's minimum, kept within these shares of its length
NEGLIGIBLE_GAIN = 1e-3  # the line search gives up where the promise is this share of the tolerance,
SHORTEST_STEP = 1e-8  # or at this share of the full step
# The step in the fixed effects keeps within a trust radius. Without one, sparse data can send a weakly determined
# effect so far that the fit does not come back.
RADIUS_GROWTH = 2.0  # the next radius, as a multiple of the step just taken
LEAST_RADIUS = 1e-3
RIDGE = 1e-12  # on L'L, relative to its diagonal, since L is singular where a variance is zero

# LME
MAX_LME_STEPS = 100
HESSIAN_TOLERANCE = 10.0  # times the step's tolerance, when it must show that it is not at a saddle
# A random effect's prior variance counts as at least this share of the variance that its data alone would leave.
# Otherwise, as the variance goes to zero, tiny changes count as many standard errors, and the fit takes far longer.
LEAST_PRIOR_VARIANCE = 1e-4

# The Hessian for the standard errors, in x
HESSIAN_DIFFERENCE = 1e-3
NEGATIVE_CURVATURE = -1e-3  # an eigenvalue below this is more than the error of those differences

TINY = 1e-300  # keeps a divisor above zero


class Point(NamedTuple):
    beta: NDArray  # (p,): the fixed effects
    eta: NDArray  # (subjects, q)
    variances: NDArray  # the variance parameters: the rest of theta

    @property
    def theta(self) -> NDArray:
        return np.concatenate([self.beta, self.variances])


class LmeFit(NamedTuple):
    """What an LME step found, and where its linear model would put the fixed and random effects."""

    value: float  # -2 log-likelihood
    converged: bool
    beta: NDArray
    eta: NDArray
    offsets: NDArray  # from the present effects to those, in standard errors; eta's are divided by sqrt(subjects)
    distance: float  # the sum of their squares: 0 at the fixed point, and infinite if the likelihood is not finite


def _sum_of_squares(u: NDArray) -> float:
    return float(np.einsum("sr,sr", u, u))


class Steps:
    """Holds the current ``point``. Between calls, the evaluator and ``lme`` are at its fixed and random effects."""

    def __init__(
        self, evaluator: Evaluator, theta: NDArray, coordinates: Coordinates, reml: bool, eta: NDArray | None = None
    ) -> None:
        """The random effects start at zero, unless the model works at a given ``eta``."""
        self._evaluator = evaluator
        self.lme = LinearMixed(evaluator, reml)
        # The LME step holds the fixed effects. That changes no fixed point, and keeps one that is weakly determined
        # from standing in for the random effects.
        self.lme.profiled = False
        # Then the approximating model is the model itself, whatever the point.
        self.is_exact = evaluator.problem.model.is_linear and not self.lme.weights_follow_fit
        p = self.lme.n_fixed
        self.beta_scale = coordinates.scale[:p]
        self._coordinates = coordinates[p:]  # of the variance parameters
        self._radius = FIRST_RADIUS
        self._fixed_effects_model = quadratic_model(np.zeros((p, p)), np.zeros(p))  # in x
        self._bfgs_matrix: NDArray | None = None  # as the last LME step left it
        self.evaluations = 0  # of the nonlinear model
        self.point = Point(theta[:p], np.zeros_like(evaluator.eta), theta[p:])
        if eta is None or not self.try_move(theta[:p], eta):
            self.evaluations += 1
            evaluator.evaluate_typical(theta)
            self.lme.linearise()

    def return_to(self, point: Point) -> None:
        """Go to a point at which the model is known to work."""
        self._evaluate(point)
        self._linearise_at(point)

    def try_move(self, beta: NDArray, eta: NDArray) -> bool:
        """Go to these effects, and say whether the model works there. If not, ``return_to`` must come next."""
        point = Point(beta, eta, self.point.variances)
        works = self._evaluate(point)
        if works:
            self._linearise_at(point)
        return works

    def _evaluate(self, point: Point, roughly: bool = False) -> bool:
        """Evaluate the nonlinear model, and say whether it can be linearised there. A rough failure is checked."""
        self.evaluations += 1
        jets = self._evaluator.evaluate(point.theta, point.eta, roughly)
        works = math.isfinite(np.einsum("j->", jets.ravel())) and bool(jets[:, VARIANCE, 0].min() > 0)
        return works or (roughly and self._evaluator.is_integrated and self._evaluate(point))

    def _linearise_at(self, point: Point) -> None:
        self.point = point
        self.lme.linearise()

    # The PNLS step

    def pnls(self, tolerance: float, *, tempered: bool = False, hold_beta: bool = False, roughly: bool = False) -> bool:
        """Minimise the weighted sum of squares plus |u|^2, with the weights held at the present fitted values.

        It stops when a step promises less than ``tolerance``, and says whether it took any. For ``tempered``, see
        ``LinearMixed.temper``, and for ``roughly``, ``Evaluator.evaluate``.
        """
        lme = self.lme
        least_squares = lme.least_squares
        scale = self.beta_scale
        start = self.point
        if not math.isfinite(lme.set_variances(start.variances)):
            return False
        if tempered:
            lme.temper()
        u = self._spherical()
        value = lme.squares() + _sum_of_squares(u)
        for _ in range(MAX_PNLS_STEPS):
            lme.eliminate()
            if not np.isfinite(least_squares.reduced).all():
                break
            step = np.zeros(len(scale))  # in x
            if len(scale) and not hold_beta:
                model = self._fixed_effects_model
                model.matrix[:] = least_squares.information * scale * scale[:, None]
                model.gradient[:] = -least_squares.score * scale
                step = trust_step(model, self._radius)
            promised = value - least_squares.substitute(step * scale)
            if not promised > tolerance:
                break
            found = self._line_search(u, value, promised, tolerance, roughly)
            if found is None:
                break
            share, u, value = found
            self._resize(share, math.sqrt(step.dot(step)))
        return self.point is not start

    def _spherical(self) -> NDArray:
        """u, with eta = L u as nearly as L allows."""
        root = self.lme.blocks.root
        ridge = np.diag(RIDGE * np.sum(root**2, axis=0) + TINY)
        return self.point.eta @ np.linalg.solve(root.T @ root + ridge, root.T).T

    def _line_search(
        self, u: NDArray, value: float, promised: float, tolerance: float, roughly: bool
    ) -> tuple[float, NDArray, float] | None:
        """Move towards the linear model's solution. Returns the share of the way that was gone, and u and the
        penalised sum of squares there; or None if no share of it gains enough.
        """
        solution = self.lme.blocks
        beta, eta, variances = self.point
        share = 1.0
        while share * promised >= NEGLIGIBLE_GAIN * tolerance and share >= SHORTEST_STEP:
            trial = Point(beta + share * solution.step, eta + share * (solution.eta - eta), variances)
            trial_u = u + share * (solution.u - u)
            trial_value = self.lme.squares() + _sum_of_squares(trial_u) if self._evaluate(trial, roughly) else np.inf
            gained = value - trial_value
            if gained > SUFFICIENT_GAIN * share * promised:
                self._linearise_at(trial)
                return share, trial_u, trial_value
            # The parabola has the slope -2 promised at the start, and passes through the trial.
            share *= np.clip(promised * share / (2 * promised * share - gained), *BACKTRACK)
        self._evaluate(self.point)
        return None

    def _resize(self, share: float, full_length: float) -> None:
        wanted = RADIUS_GROWTH * share * full_length
        if share == 1:
            self._radius = max(self._radius, wanted)
        else:
            self._radius = max(min(self._radius, wanted), LEAST_RADIUS)

    # The LME step

    def lme_step(self, tolerance: float, *, check_hessian: bool, damping: float = 1.0, is_near: bool = False) -> LmeFit:
        """Fit the linear model's variance parameters, and move the share ``damping`` of the way to them.

        If that model ``is_near`` the last one, the search goes on with the curvature that it has learnt.
        """
        lme = self.lme
        coordinates = self._coordinates
        point = self.point
        hessian_tolerance = HESSIAN_TOLERANCE * tolerance if check_hessian else None
        settings = SearchSettings(tolerance, MAX_LME_STEPS, hessian_tolerance)
        first_matrix = self._bfgs_matrix if is_near else None
        optimum = minimize(lme, point.variances, coordinates, settings, matrix=first_matrix)
        is_positive = optimum.converged and optimum.hessian_at is None  # BFGS keeps B so, and a Hessian need not be
        self._bfgs_matrix = optimum.matrix if is_positive and damping == 1 else None
        if not math.isfinite(optimum.value):
            return LmeFit(np.inf, False, point.beta, point.eta, np.zeros(0), np.inf)

        variances = optimum.theta
        if damping < 1:
            x = (1 - damping) * coordinates.x(point.variances) + damping * coordinates.x(variances)
            variances = coordinates.theta(x)
        self.point = Point(point.beta, point.eta, variances)

        lme.ensure_evaluated(optimum.theta)
        step = lme.least_squares.best_step()
        lme.least_squares.substitute(step)
        eta = lme.blocks.eta.copy()
        offsets = self._in_standard_errors(step, eta - point.eta)
        distance = float(np.einsum("j,j", offsets, offsets))
        return LmeFit(optimum.value, optimum.converged, point.beta + step, eta, offsets, distance)

    def fit_exactly(self, tolerance: float) -> LmeFit:
        """If ``is_exact``: fit the variance parameters with the fixed effects profiled out, and move to the result."""
        self.lme.profiled = True
        if self.lme.has_free_scale:
            scaled = self.lme.at_best_scale(self.point.variances)
            self.point = self.point._replace(variances=np.clip(scaled, *self._coordinates.limits))
        fit = self.lme_step(tolerance, check_hessian=True)
        self.lme.profiled = False
        if math.isfinite(fit.value):
            # The linear model is the same there, so ``lme``'s information needs no new evaluation.
            self.return_to(Point(fit.beta, fit.eta, self.point.variances))
        return fit._replace(distance=0.0) if fit.converged else fit

    def _in_standard_errors(self, beta_change: NDArray, eta_change: NDArray) -> NDArray:
        """Both changes as one vector. Those in eta are divided by sqrt(subjects), to count as their mean square."""
        blocks = self.lme.blocks
        subjects = len(eta_change)
        data_precision = self.lme.least_squares.cross.diagonal(0, 1, 2)  # (subjects, q): the diagonal of Z'Z
        least_prior_variance = LEAST_PRIOR_VARIANCE * subjects / (np.einsum("sr->r", data_precision) + TINY)
        prior_variance = (blocks.root**2).sum(axis=1) + least_prior_variance
        precision = data_precision + 1 / prior_variance
        of_beta = beta_change / np.sqrt(blocks.covariance.diagonal() + TINY)
        of_eta = eta_change * np.sqrt(precision / subjects)
        return np.concatenate([of_beta, of_eta.ravel()])

    def variance_hessian(self, profiled: bool) -> NDArray:
        """The Hessian of the linear model's objective in the variance parameters.

        R has the fixed effects ``profiled`` out, except in gnls. At a singular covariance that Hessian may not be
        positive, and a sound fit would be called a saddle; then they are held. It leaves ``lme`` at other variances.
        """
        lme = self.lme
        variances = self.point.variances
        slope = self._coordinates.slope(variances)
        for choice in (True, False) if profiled else (False,):
            lme.profiled = choice
            hessian = lme.differenced_hessian(variances, HESSIAN_DIFFERENCE * slope)
            in_x = hessian * slope * slope[:, None]
            if np.isfinite(hessian).all() and np.all(np.linalg.eigvalsh(in_x) > NEGATIVE_CURVATURE):
                break
        return hessian
