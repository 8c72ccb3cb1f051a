"""Non-centred moves of Omega, which carry eta along.

Where the data says little about eta, eta and Omega hold each other in place: a small SD makes the effects small, and
small effects make the SD small. The move of ``omega_move``, with eta held, then crawls.
These moves change both at once, at the price of solving the model. Alternating the two kinds mixes well whatever the
data says (Yu and Meng 2011).

A move takes a *step* of d numbers, which the opposite step undoes. It changes m of each subject's effects by X w,
where X holds d *regressors* made from that subject's eta, and w is the step with its last number t replaced by
exp(t) - 1. Other effects follow their conditional mean, so as to keep the fit to the data. The log posterior is nearly
quadratic in the step, as in any regression, so the step is drawn from that normal approximation, with gradient g and
precision H. For a step size a, its mean is (1 - cos a) inv(H) g and its covariance is sin(a)^2 inv(H), as in
``hamiltonian``. The test of Metropolis and Hastings makes the move exact.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.estimators.mcmc.chains import Position
from pynlmeode.estimators.mcmc.hamiltonian import QUARTER_TURN
from pynlmeode.estimators.mcmc.omega import Omega, evaluate_omega, new_omega
from pynlmeode.estimators.mcmc.omega_layout import leading_sds

# One normal effect holds this much information on its log SD. So it is what pins the SD in a centred move, and a
# non-centred move is worth making if the data's information, which pins that move, is less for each effect.
INFORMATION_PER_EFFECT = 2.0
# Under an inverse Wishart the bar is higher: it keeps SDs away from zero, and its over-relaxed update goes further.
INFORMATION_PER_EFFECT_UNDER_WISHART = 0.5

LOW_QUANTILE = 0.1  # a variance is judged at this quantile of its draws, since chains stick where it is small
DIFFERENCE = 0.05  # for the derivatives of Omega's prior, as a share of a large step


class StepProposal(NamedTuple):
    """A normal distribution of the step, for each chain."""

    mean: NDArray  # (chains, d)
    factor: NDArray  # (chains, d, d): Cholesky's, of the precision

    def draw(self, rng: np.random.Generator) -> NDArray:
        z = rng.standard_normal((*self.mean.shape, 1))
        return self.mean + np.linalg.solve(self.factor.mT, z)[..., 0]

    def log_density(self, step: NDArray) -> NDArray:
        """Up to a constant."""
        z = (step - self.mean)[:, None] @ self.factor
        return np.log(np.linalg.diagonal(self.factor)).sum(axis=1) - 0.5 * np.sum(z**2, axis=(1, 2))


class Ridge(NamedTuple):
    """How each subject's eta changes when m of its effects do, and some of the others make up for them."""

    effects: NDArray  # (m): their places among the q
    slopes: NDArray  # (subjects, q, m): the change in all of eta for a unit change in each of the m
    information: NDArray  # (subjects, m, m): on that change, from the data and the distribution of those that follow

    @classmethod
    def of(cls, effects: NDArray, held: NDArray, information: NDArray, omega_inverse: NDArray) -> Ridge:
        """All but the ``held`` effects, which include these, follow their conditional mean."""
        n_subjects, q, _ = information.shape
        others = np.setdiff1d(np.arange(q), held)
        precision_of_others = (information + omega_inverse)[:, others][:, :, others]
        slopes = np.zeros((n_subjects, q, len(effects)))
        slopes[:, effects] = np.eye(len(effects))
        slopes[:, others] = -np.linalg.solve(precision_of_others, information[:, others][:, :, effects])
        return cls(effects, slopes, information[:, effects] @ slopes)

    def mean_information(self) -> float:
        """For one of the effects. Times a variance, it is the information on the logarithm of that SD."""
        return float(np.linalg.diagonal(self.information).mean())


class NoncentredMove:
    """The warm-up tunes its ``step_size`` by its ``acceptance``, the share of chains that last moved."""

    step_size = QUARTER_TURN
    acceptance = 0.0

    def __init__(self, omega: Omega, ridge: Ridge, large_step: NDArray) -> None:
        """``large_step``, with the shape (d), bounds the proposal's SDs where neither the data nor the priors do."""
        self._ridge = ridge
        self._large_step = large_step
        self._following = ridge.slopes.copy()
        self._following[:, ridge.effects] = 0

        # An Omega without subjects has the density of its prior. It is wanted at each chain's values, and either side.
        differences = DIFFERENCE * np.diag(large_step)
        self._probes = np.vstack([differences, -differences, np.zeros(len(large_step))])
        n_probes = len(self._probes) * len(omega.values)
        q = len(omega.layout.effects)
        self._prior = new_omega(omega.layout, n_probes, np.zeros((0, q)), np.zeros((n_probes, q, q)))

    def regressors(self, values: NDArray, eta: NDArray) -> NDArray:
        """X, with the shape (chains, subjects, m, d)."""
        raise NotImplementedError

    def moved_values(self, values: NDArray, step: NDArray) -> tuple[NDArray, NDArray]:
        """The Omega values after a step, and the log Jacobian of that map in their coordinates.

        ``step`` has the shape (chains, d), or (probes, 1, d) for several steps from each chain's values.
        """
        raise NotImplementedError

    def moved(self, values: NDArray, eta: NDArray, step: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """The Omega values and eta after each chain's step, and the log Jacobian of the whole map."""
        new_values, log_jacobian = self.moved_values(values, step)
        weights = step.copy()
        weights[:, -1] = np.expm1(step[:, -1])
        change = self.regressors(values, eta) @ weights[:, None, :, None]
        new_eta = eta + (self._ridge.slopes @ change)[..., 0]
        n_stretched = eta.shape[1] * len(self._ridge.effects)
        return new_values, new_eta, log_jacobian + n_stretched * step[:, -1]

    def proposal(self, omega: Omega, at: Position) -> StepProposal:
        """The distribution of a step from this position, at which ``omega`` has been evaluated."""
        ridge = self._ridge
        n_subjects, q, _ = ridge.slopes.shape
        n_chains = len(omega.values)
        d = len(self._large_step)
        eta = at.eta.reshape(n_chains, n_subjects, q)
        score = at.score[:, :q].reshape(n_chains, n_subjects, 1, q)

        # The density of the effects that the step stretches changes by just its Jacobian, so neither appears here.
        force = score @ ridge.slopes - (eta @ omega.inverse)[:, :, None] @ self._following
        by_subject = self.regressors(omega.values, eta)
        regressors = by_subject.reshape(n_chains, -1, d)
        prior_gradient, prior_curvature = self._prior_derivatives(omega.values)
        gradient = (force.reshape(n_chains, 1, -1) @ regressors)[:, 0] + prior_gradient
        precision = regressors.mT @ (ridge.information @ by_subject).reshape(regressors.shape)
        precision += (prior_curvature + self._large_step**-2)[:, None] * np.eye(d)

        factor = _cholesky(precision)
        newton_step = np.linalg.solve(factor @ factor.mT, gradient[..., None])[..., 0]
        return StepProposal((1 - math.cos(self.step_size)) * newton_step, factor / math.sin(self.step_size))

    def _prior_derivatives(self, values: NDArray) -> tuple[NDArray, NDArray]:
        """The slope of Omega's log prior in each number of the step, and minus its curvature if that is positive."""
        probed, log_jacobian = self.moved_values(values, self._probes[:, None])
        self._prior.values[:] = probed.reshape(self._prior.values.shape)
        evaluate_omega(self._prior)
        log_prior = (self._prior.log_density.reshape(len(self._probes), -1) + log_jacobian).T
        d = len(self._large_step)
        rise = log_prior[:, :d] - log_prior[:, -1:]
        fall = log_prior[:, -1:] - log_prior[:, d:-1]
        is_inside = np.isfinite(rise + fall)  # of the prior's range
        difference = DIFFERENCE * self._large_step
        slope = np.where(is_inside, rise + fall, 0) / (2 * difference)
        return slope, np.where(is_inside, np.maximum(fall - rise, 0), 0) / difference**2


class ScaleMove(NoncentredMove):
    """Multiply an SD and its effects by exp(t). The step is t."""

    def __init__(self, omega: Omega, ridge: Ridge, is_scaled: NDArray) -> None:
        """``is_scaled`` marks the Omega values that are this one parameter."""
        super().__init__(omega, ridge, np.ones(1))
        self._is_scaled = is_scaled

    def regressors(self, values: NDArray, eta: NDArray) -> NDArray:
        return eta[:, :, self._ridge.effects, None]

    def moved_values(self, values: NDArray, step: NDArray) -> tuple[NDArray, NDArray]:
        return values * np.exp(step * self._is_scaled), np.zeros(step.shape[:-1])


class RegressionMove(NoncentredMove):
    """Change how one effect of an unstructured block depends on the block's other effects.

    With that effect last, write the block's eta as L u, for Cholesky's factor L and standard normal u. The last row of
    L is (b, s): the effect's regression coefficients on the others' u, and its residual SD. The step is added to b and
    log(s), while u and the rest of L are kept.
    """

    def __init__(self, omega: Omega, ridge: Ridge, block: int, last: int, usual_sd: float) -> None:
        """It moves the effect that has the place ``last`` in the block."""
        layout = omega.layout
        size = layout.size[block]
        super().__init__(omega, ridge, np.append(np.full(size - 1, usual_sd), 1.0))
        order = np.roll(np.arange(size), -last - 1)
        self._value_places = layout.value_places[block][np.ix_(order, order)]
        self._sd_places = np.diag(self._value_places)
        self._eta_places = layout.eta_places[block, : layout.n_groups[block]][:, order]
        self._has_wishart = layout.wishart_df[block] > 0
        self._factored = np.zeros(0), np.zeros(0)  # the values that were last factored, and their L

    def _root(self, values: NDArray) -> NDArray:
        """L for each chain. A step asks for it several times at the same values."""
        if not np.array_equal(values, self._factored[0]):
            self._factored = values.copy(), _cholesky(_covariances(values, self._value_places))
        return self._factored[1]

    def regressors(self, values: NDArray, eta: NDArray) -> NDArray:
        root = self._root(values)
        whitening = np.linalg.inv(root)
        whitening[:, -1] *= root[:, -1, -1:]  # the last regressor is s u
        return eta[:, :, self._eta_places] @ whitening.mT[:, None]

    def moved_values(self, values: NDArray, step: NDArray) -> tuple[NDArray, NDArray]:
        root = self._root(values)
        last_row = root[:, -1] + step
        last_row[..., -1] = root[:, -1, -1] * np.exp(step[..., -1])
        sd = np.sqrt(np.sum(last_row**2, axis=-1, keepdims=True))
        correlations = (root[:, :-1] @ last_row[..., None])[..., 0] / (sd * values[:, self._sd_places[:-1]])
        new_values = np.tile(values, (*step.shape[:-2], 1, 1))
        new_values[..., self._value_places[-1]] = np.concatenate([correlations, sd], axis=-1)
        # The block's last row of covariances has the volume s^2 in (b, log s).
        return new_values, 2 * step[..., -1] + self._log_volume(values) - self._log_volume(new_values)

    def _log_volume(self, values: NDArray) -> NDArray:
        """log|d(the last row of covariances) / d(the coordinates of ``block_log_density``)|, less a constant."""
        last_row = values[..., self._value_places[-1]]
        in_log_sd = (len(self._value_places) + 1) * np.log(last_row[..., -1])
        return in_log_sd if self._has_wishart else in_log_sd + np.log1p(-(last_row[..., :-1] ** 2)).sum(axis=-1)


def _cholesky(matrices: NDArray) -> NDArray:
    """Each matrix's factor. One that is not positive definite gets NaN, so that its chain's step is rejected."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if len(matrices) == 1:
            return np.full(matrices.shape, np.nan)
        return np.concatenate([_cholesky(matrix[None]) for matrix in matrices])


def _covariances(values: NDArray, value_places: NDArray) -> NDArray:
    """An unstructured block's covariance matrix for each row of Omega values."""
    sd = values[:, value_places.diagonal()]
    correlation = np.where(np.eye(len(value_places)), 1, values[:, value_places])
    return correlation * sd[:, :, None] * sd[:, None, :]


def useful_moves(omega: Omega, information: NDArray, omega_inverse: NDArray, values: NDArray) -> list[NoncentredMove]:
    """The non-centred moves that should go further than the move of Omega with eta held does.

    ``information`` is by subject, ``omega_inverse`` is a typical one, and ``values`` has recent draws in its rows.
    """
    if not np.isfinite(information).all():
        return []
    layout = omega.layout
    q = len(layout.effects)
    information = information[:, :q, :q]
    moves: list[NoncentredMove] = []
    for sd in leading_sds(layout):
        block = layout.block_of_leader[sd]
        size = layout.size[block]
        has_wishart = layout.wishart_df[block] > 0
        enough = INFORMATION_PER_EFFECT_UNDER_WISHART if has_wishart else INFORMATION_PER_EFFECT
        is_scaled = layout.leader == sd
        effects = np.flatnonzero(is_scaled[layout.sd_of_effect])

        if layout.is_unstructured[block]:
            value_places = layout.value_places[block, :size, :size]
            eta_places = layout.eta_places[block, : layout.n_groups[block], :size]
            k = value_places.diagonal().tolist().index(sd)
            ridge = Ridge.of(eta_places[:, k], eta_places, information, omega_inverse)
            residual_variance = 1 / np.linalg.inv(_covariances(values, value_places))[:, k, k]
            if np.quantile(residual_variance, LOW_QUANTILE) * ridge.mean_information() < enough:
                moves.append(RegressionMove(omega, ridge, block, k, np.median(values[:, sd])))
                if np.quantile(values[:, sd] ** 2, LOW_QUANTILE) * ridge.mean_information() < enough:
                    continue  # that move scales the SD freely too

        ridge = Ridge.of(effects, effects, information, omega_inverse)
        if np.quantile(values[:, sd] ** 2, LOW_QUANTILE) * ridge.mean_information() < enough:
            moves.append(ScaleMove(omega, ridge, is_scaled))
    return moves
