"""The Hessian of the sampled objective, by Louis's (1982) identity, for draws that move as ``transport`` says.

Differences of the gradient solve every draw once for each parameter, and a full Omega has many. But theta reaches the
model only along the directions. So the deviance's Hessian D'' is differenced along those, and the rest is algebra.

Let x = (dL u, dc) for a change in theta. The draw moves by -K x, where K = [G T] are the transport's gains, and eta and
the coefficients move by P x, where P = I - [L; 0] K. Then l changes by s'x, with s = P'D' - 2 K'u, and the second
derivative of a subject's -2 log-likelihood is

    E[x' (P'D''P + 2 K'K) x - 2 s_eta' dL K x] - Var[s'x] / 2 - 2 tr(G dL G dL)
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.importance.sums import Sampler
from pynlmeode.likelihood.importance.transport import Transport

GROUPS = 8  # of subjects. Their Hessians are kept apart, so that a few replicates show the noise in the sum
NEGLIGIBLE_WEIGHT = 1e-5  # times the mean of its subject's weights; a draw with less is left out
MOST_NUMBERS = 500_000  # in one array of a matrix for each draw


def group_sums(by_subject: NDArray) -> NDArray:
    """The sum over the subjects of each group."""
    return np.array([by_subject[group::GROUPS].sum(axis=0) for group in range(GROUPS)])


class Curvature:
    """At the theta to which the ``transport`` has carried the sampler's draws.

    ``mean_scores`` are each subject's mean of s'x, in theta. ``differences`` has a step for each direction.
    """

    def __init__(self, sampler: Sampler, transport: Transport, mean_scores: NDArray, differences: NDArray) -> None:
        self._sampler = sampler
        self._transport = transport
        self._mean_scores = mean_scores
        self._differences = differences
        self._copies, self._loop = sampler.with_gradient()

    def by_group(self, shifts: NDArray, rounds: NDArray, counted: NDArray) -> NDArray:
        """(groups, theta, theta), on the draws of these lattices. ``counted`` says how much each subject counts.

        It lacks the term from L's second derivatives in theta.
        """
        subject, u, weight = self._sampler.draws_of(shifts, rounds)[:3]
        n = len(rounds)
        is_kept = weight * np.bincount(subject, minlength=n)[subject] > NEGLIGIBLE_WEIGHT
        kept = np.flatnonzero(is_kept & (counted[subject] > 0))
        kept = kept[np.argsort(subject[kept], kind="stable")]
        subject, u, weight = subject[kept], u[kept], weight[kept] * counted[subject[kept]]
        turn = np.arange(len(kept)) - np.searchsorted(subject, subject)  # among its subject's draws

        n_copies = self._copies.evaluator.copies
        total = np.array([self._transport.of_jacobian(counted * (np.arange(n) % GROUPS == g)) for g in range(GROUPS)])
        total *= -2
        batch = turn // n_copies
        order = np.lexsort((subject % GROUPS, batch))
        for draws in np.split(order, np.flatnonzero(np.diff(batch[order])) + 1):
            rows = turn[draws] % n_copies * n + subject[draws]
            along_directions = self._differenced(rows, u[draws])
            size = max(MOST_NUMBERS // (total.shape[1] + u.shape[1]) // (2 * u.shape[1] + len(self._differences)), 1)
            groups = subject[draws] % GROUPS
            cuts = np.union1d(np.flatnonzero(np.diff(groups)) + 1, np.arange(size, len(draws), size))
            for part in np.split(np.arange(len(draws)), cuts) if len(draws) else ():
                gradient, hessian = self._by_draw(rows[part], *along_directions)
                own = draws[part]
                total[groups[part[0]]] += self._summed(subject[own], u[own], weight[own], gradient, hessian)
        return total

    def _differenced(self, rows: NDArray, u: NDArray) -> tuple[NDArray, NDArray]:
        """D' and D'' along the directions, by run, for these rows of the copies. The other runs' mean nothing."""
        copies, loop = self._copies, self._loop
        evaluator = copies.evaluator
        copies.eta[rows] = u @ copies.omega.transposed
        is_wanted = np.zeros(len(copies.eta), bool)
        is_wanted[rows] = True
        solved = loop.results["gradient"]
        gradient = np.zeros_like(solved)
        hessian = np.zeros((*solved.shape, solved.shape[1]))
        moving = evaluator.moving
        inert_first = sorted(range(solved.shape[1]), key=moving.__contains__)

        def job(worker: int, some: NDArray) -> None:
            some = some[is_wanted[some]]
            if not len(some):
                return
            runs = copies.solve_some(worker, some)
            loop.run(worker, runs)
            gradient[runs] = solved[runs]
            for d in inert_first:
                runs = evaluator.solve_moved(worker, some, d, self._differences[d])
                loop.run(worker, runs)
                hessian[runs, d] = (solved[runs] - gradient[runs]) / self._differences[d]

        copies.pool.run(job)
        return gradient, hessian

    def _by_draw(self, rows: NDArray, gradient: NDArray, hessian: NDArray) -> tuple[NDArray, NDArray]:
        """The same in eta and the coefficients, summed over each row's runs."""
        design = self._copies.design
        counts = design.first_run[rows + 1] - design.first_run[rows]
        firsts = np.cumsum(counts) - counts
        runs = np.arange(counts.sum()) + np.repeat(design.first_run[rows] - firsts, counts)
        directions = np.concatenate([design.eta_direction, design.theta_direction])
        covariates = np.concatenate([design.z[runs], design.x[runs]], axis=1)
        gradient = gradient[runs][:, directions] * covariates
        hessian = hessian[runs][:, directions][:, :, directions] * covariates[:, :, None] * covariates[:, None, :]
        if len(runs) == len(rows):
            return gradient, hessian
        return np.add.reduceat(gradient, firsts), np.add.reduceat(hessian, firsts)

    def _summed(self, subject: NDArray, u: NDArray, weight: NDArray, gradient: NDArray, hessian: NDArray) -> NDArray:
        """The formula at the top, less its last term, summed over those draws at which the model holds."""
        is_finite = np.isfinite(hessian).all(axis=(1, 2))
        subject, u, weight, gradient, hessian = (x[is_finite] for x in (subject, u, weight, gradient, hessian))
        omega = self._copies.omega
        count, q = u.shape
        gains = self._transport.gains[subject]  # K
        passed = np.tile(np.eye(gains.shape[2]), (count, 1, 1))  # P
        passed[:, :q] -= omega.root @ gains
        s = (gradient[:, None, :] @ passed - 2 * u[:, None, :] @ gains)[:, 0]
        in_x = passed.mT @ (0.5 * (hessian + hessian.mT)) @ passed + 2 * gains.mT @ gains
        in_x *= weight[:, None, None]

        # Each of Omega's parameters k has a column L_k u in the first of these, and L_k' s_eta in the second.
        k = len(omega.slopes)
        moved = (u @ omega.slopes.transpose(2, 1, 0).reshape(q, q * k)).reshape(count, q, k)
        pulled = (s[:, :q] @ omega.slopes.transpose(1, 2, 0).reshape(q, q * k)).reshape(count, q, k)
        pulled *= weight[:, None, None]

        def over_draws(a: NDArray, b: NDArray) -> NDArray:
            return a.reshape(count * q, a.shape[2]).T @ b.reshape(count * q, b.shape[2])

        across = over_draws(moved, in_x[:, :q, q:]) - over_draws(pulled, gains[:, :, q:])
        within = over_draws(moved, in_x[:, :q, :q] @ moved - 2 * gains[:, :, :q].mT @ pulled)
        total = np.block([[in_x[:, q:, q:].sum(axis=0), across.T], [across, 0.5 * (within + within.T)]])
        scores = np.concatenate([s[:, q:], (s[:, None, :q] @ moved)[:, 0]], axis=1) - self._mean_scores[subject]
        return total - 0.5 * scores.T @ (weight[:, None] * scores)
