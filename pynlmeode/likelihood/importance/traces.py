"""Profile traces (Bates and Watts 1988): the floor of the valley that leads away from each subject's mode.

With sparse data, a subject's u often lies along a thin, curved ridge. Its far end can hold a few percent of the
likelihood, and yet be missed by thousands of draws round the mode. A trace finds it, by moving one effect outwards in
steps and minimising l over the others.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.terms import Terms

MAX_TRACED = 10  # effects, each in both directions
STEPS = (1.5, 1.5, 1.5, 2.0, 2.0, 3.0)  # in the effect's conditional SD, where the step begins
CORRECTIONS = 2  # steps of Fisher scoring after each
LARGEST_PRECISION = 1e13  # with a larger entry, rounding can make H singular
NEGLIGIBLE = 14.0  # a trace ends where l + log|H| is this much above its value at the mode


class Places(NamedTuple):
    """Points u of some subjects, each with the normal approximation there."""

    subject: NDArray  # (places)
    u: NDArray  # (places, q)
    value: NDArray  # (places): l
    precision: NDArray  # (places, q, q): H, by its expectation

    @property
    def objective(self) -> NDArray:
        """l + log|H|, which is about -2 log of the likelihood round each place."""
        return self.value + np.linalg.slogdet(self.precision)[1]

    @property
    def covariance(self) -> NDArray:
        """inv(H), from its eigenvalues, which are at least the population's 1.

        Where the data all but fixes some effects, as FREM's covariates do, an inverse by elimination has errors that
        are far larger than their variances, and is not even positive definite.
        """
        eigenvalues, directions = np.linalg.eigh(self.precision)
        return (directions / np.maximum(eigenvalues, 1)[:, None, :]) @ directions.mT

    def taken(self, index: NDArray) -> Places:
        return Places(*(field[index] for field in self))


def joined(parts: list[Places]) -> Places:
    """All these places together."""
    return Places(*map(np.concatenate, zip(*parts, strict=True)))


class Tracer:
    """Follows traces at the theta that ``density`` has."""

    def __init__(self, density: JointDensity) -> None:
        self._density = density
        self._n_traced = min(density.n_effects, MAX_TRACED)
        self._copies = density.for_points(2 * self._n_traced, order=1)
        self._loop = self._copies.loop(Terms.deviance, Terms.gradient, Terms.information)

    def trace(self, modes: Places) -> Places:
        """The places on the traces from these modes, of which there is one for each subject."""
        self._copies.set_theta(self._density.theta)
        n = len(modes.subject)
        found = [modes]
        for batch in self._copies.batches(2 * self._n_traced):
            traces = np.repeat(np.arange(batch.start, batch.stop), n)  # by row of the copies
            found += self._follow(modes.taken(np.arange(len(traces)) % n), traces // 2, 1 - 2 * (traces % 2))
        return joined(found)

    def _follow(self, places: Places, effects: NDArray, signs: NDArray) -> list[Places]:
        """Trace from each place, along its own effect and in the direction of its sign."""
        highest = places.objective + NEGLIGIBLE
        rows = np.arange(len(effects))
        found = []
        for step in STEPS:
            effect = effects[rows]
            along = places.covariance[np.arange(len(rows)), effect]
            sd = np.sqrt(along[np.arange(len(rows)), effect])
            places, gradient = self._evaluate(rows, places.u + (step * signs[rows] / sd)[:, None] * along)
            for _ in range(CORRECTIONS):
                trial, trial_gradient = self._evaluate(
                    rows, places.u + _correction(places.covariance, gradient, effect)
                )
                is_lower = trial.value < places.value
                for own, new in zip((*places, gradient), (*trial, trial_gradient), strict=True):
                    own[is_lower] = new[is_lower]
            goes_on = places.objective < highest[rows]
            places = places.taken(goes_on)
            rows = rows[goes_on]
            found.append(places)
            if not len(rows):
                break
        return found

    def _evaluate(self, rows: NDArray, u: NDArray) -> tuple[Places, NDArray]:
        """These rows of the copies at u, with l's gradient. Where the model fails, l is infinite."""
        copies = self._copies
        design = copies.design
        sums = self._loop.results
        copies.eta[rows] = u @ copies.omega.transposed
        is_wanted = np.zeros(len(copies.eta), bool)
        is_wanted[rows] = True
        copies.pool.run(lambda worker, some: self._loop.run(worker, copies.solve_some(worker, some[is_wanted[some]])))
        value = copies.by_subject(sums["deviance"])[rows] + np.sum(u**2, axis=1)
        in_eta = copies.by_subject(sums["gradient"][:, design.eta_direction] * design.z)[rows]
        gradient = in_eta @ copies.omega.root + 2 * u
        precision = copies.precision_in_u(sums["information"])[rows]
        fails = ~np.isfinite(value + gradient.sum(axis=1)) | ~(np.abs(precision).max(axis=(1, 2)) < LARGEST_PRECISION)
        value[fails] = np.inf
        gradient[fails] = 0.0
        precision[fails] = np.eye(copies.n_effects)
        return Places(rows % copies.n_subjects, u, value, precision), gradient


def _correction(covariance: NDArray, gradient: NDArray, effect: NDArray) -> NDArray:
    """The step of Fisher scoring that leaves each one's effect where it is."""
    own = (np.arange(len(effect)), effect)
    free_step = -0.5 * (covariance @ gradient[:, :, None])[:, :, 0]
    along = covariance[own]
    return free_step - along * (free_step[own] / along[own])[:, None]
