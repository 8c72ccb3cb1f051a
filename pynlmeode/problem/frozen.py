"""The seam as the methods without interaction see it: the variance, and for FO the slopes too, stay at eta = 0."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.jets import Basis
from pynlmeode.problem.moments import MEAN, VARIANCE
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.seam import Numerics, Seam


class FrozenSeam(Seam):
    """A change in eta no longer acts as the same change in a coefficient does, so each random direction is there twice:
    first for eta, and again among those for theta. With ``linear``, the mean is its first-order expansion in eta.
    """

    def __init__(self, problem: Problem, numerics: Numerics, linear: bool) -> None:
        self.population = Seam(problem, 2, numerics)
        self._individual = None if linear else Seam(problem, 2, numerics)
        inner, source = self.population, self._individual or self.population
        random, index = inner.basis.random, inner.basis.index
        self.problem, self.numerics, self.team = problem, numerics, source.team
        self.theta, self.eta = source.theta, np.zeros_like(inner.eta) if linear else source.eta
        self.design = problem.design.replace(
            owner=problem.design.owner + random, directions=inner.basis.directions + random
        )
        self.system = inner.system
        self.basis = Basis(self.design.directions, random)
        self.jets = np.zeros((len(problem.rows), 2, len(self.basis.keys)))
        keys = self.basis.keys
        self._source = np.array([index[tuple(sorted(d - random * (d >= random) for d in key))] for key in keys])
        self._without_eta = np.array([all(d >= random for d in key) for key in keys])
        self._bent = np.array([len(key) == 2 and key[1] < random for key in keys])
        # For each component free of eta, the components that are its derivatives in eta.
        self._derivatives = np.array(
            [[self.basis.index[a, *key] for a in range(random)] for key in keys if all(d >= random for d in key)], int
        )

    def set_theta(self, theta: NDArray) -> None:
        self.theta[:] = theta
        with np.errstate(invalid="ignore"):
            self.jets[:, VARIANCE] = self.population.evaluate(theta)[:, VARIANCE, self._source] * self._without_eta

    def evaluate_some(self, worker: int, subjects: NDArray, solve: bool = True) -> None:
        problem, design = self.problem, self.design
        first, counts = problem.first_output[subjects], np.diff(problem.first_output)[subjects]
        outputs = np.arange(counts.sum()) + np.repeat(first - np.cumsum(counts) + counts, counts)
        if self._individual:
            self._individual.evaluate_some(worker, subjects)
        mean = (self._individual or self.population).jets[outputs, MEAN][:, self._source]
        if not self._individual:
            effects = design.z[problem.run[outputs]] * self.eta[problem.subject[outputs]]
            mean[:, self._bent] = 0
            with np.errstate(invalid="ignore"):
                mean[:, self._without_eta] += (mean[:, self._derivatives[:, design.carrier]] * effects[:, None]).sum(
                    axis=2
                )
        self.jets[outputs, MEAN] = mean

    def refuse_failure(self, when: str, among: NDArray | np.bool_ | bool = True) -> None:
        for seam in filter(None, (self.population, self._individual)):
            seam.refuse_failure(when, among)
