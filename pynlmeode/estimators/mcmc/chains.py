"""The positions of chains that run side by side, and the likelihood at those positions.

Each chain has its own copy of the subjects. Arrays by *row* have one row for each subject of each chain, with
row = chain * n_subjects + subject. There are q sampled random effects and p sampled coefficients. A subject's score
and information run over the q and then the p.
"""

from __future__ import annotations

import math
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.algebra import dot, transform
from pynlmeode.backend.design import Design
from pynlmeode.backend.native.jit import Kernel, helper, inline
from pynlmeode.backend.native.structs import Floats, Floats2, Floats3, Ints, Struct
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.tempering import tempered_loop
from pynlmeode.likelihood.terms import Terms
from pynlmeode.problem.problem import Problem


class Position(Struct):
    """A value of the coefficients and eta for every chain, with the likelihood there."""

    coefficients: Floats2  # (chains, p)
    eta: Floats2  # (rows, q)
    deviance: Floats2  # (rows, endpoints): -2 log-likelihood, without log(2 pi); NaN where the model fails
    score: Floats2  # (rows, q + p): the gradient of the log-likelihood


class DensityArrays(Struct):
    """The joint density's inputs and results, as kernels write and read them."""

    theta: Floats2  # (chains, all parameters)
    eta: Floats2  # (rows, all random effects)
    coefficient_places: Ints  # (p): in theta
    effect_places: Ints  # (q): in eta
    design: Design  # with the columns of the sampled coefficients and effects only
    run_deviance: Floats2  # (runs, endpoints)
    run_gradient: Floats2  # (runs, directions): of the deviance


class ChainState(Struct):
    """What every move works on."""

    n_subjects: int  # in one chain
    current: Position
    proposed: Position  # a move builds its proposal here, and copies it to ``current`` if it is accepted
    omega_inverse: Floats3  # (chains, q, q)
    density: DensityArrays


@inline
def copy(source: Floats, target: Floats) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@helper
def submit_proposal(chains: ChainState, row: int) -> None:
    """Hand a row's proposed position to the joint density, for its next evaluation."""
    density = chains.density
    chain = row // chains.n_subjects
    for c in range(len(density.coefficient_places)):
        density.theta[chain, density.coefficient_places[c]] = chains.proposed.coefficients[chain, c]
    for r in range(len(density.effect_places)):
        density.eta[row, density.effect_places[r]] = chains.proposed.eta[row, r]


@helper
def collect_likelihood(chains: ChainState, row: int) -> None:
    """After an evaluation, set a row's proposed deviance and score from the joint density's sums over its runs."""
    density = chains.density
    design = density.design
    deviance = chains.proposed.deviance[row]
    score = chains.proposed.score[row]
    q = len(design.eta_direction)
    for endpoint in range(len(deviance)):
        deviance[endpoint] = 0.0
    for k in range(len(score)):
        score[k] = 0.0
    for run in range(design.first_run[row], design.first_run[row + 1]):
        for endpoint in range(len(deviance)):
            deviance[endpoint] += density.run_deviance[run, endpoint]
        for r in range(q):
            score[r] -= 0.5 * design.z[run, r] * density.run_gradient[run, design.eta_direction[r]]
        for c in range(len(design.theta_direction)):
            score[q + c] -= 0.5 * design.x[run, c] * density.run_gradient[run, design.theta_direction[c]]
    for k in range(len(score)):
        if not math.isfinite(score[k]):  # no trajectory could leave this position, so it must be rejected
            deviance[0] = math.nan


@helper
def accept_row(chains: ChainState, row: int) -> None:
    """Make a row's proposed eta and its likelihood the current ones."""
    copy(chains.proposed.eta[row], chains.current.eta[row])
    copy(chains.proposed.deviance[row], chains.current.deviance[row])
    copy(chains.proposed.score[row], chains.current.score[row])


@helper
def accept_chain(chains: ChainState, chain: int) -> None:
    """Make a chain's whole proposed position its current one."""
    copy(chains.proposed.coefficients[chain], chains.current.coefficients[chain])
    for row in range(chain * chains.n_subjects, (chain + 1) * chains.n_subjects):
        accept_row(chains, row)


@helper
def subject_potential(chains: ChainState, at: Position, row: int, force: Floats) -> float:
    """U = (deviance + eta' inv(Omega) eta) / 2: minus the log density of a row's data and eta, up to a constant.

    ``force``, with the shape (q), is set to -dU / d eta.
    """
    eta = at.eta[row]
    q = len(eta)
    transform(chains.omega_inverse[row // chains.n_subjects], eta, q, force)
    total = dot(eta, force, q)
    for endpoint in range(len(at.deviance[row])):
        total += at.deviance[row, endpoint]
    for r in range(q):
        force[r] = at.score[row, r] - force[r]
    return 0.5 * total


@Kernel
def _submit_all(chains: ChainState, _: int) -> int:
    for row in range(len(chains.proposed.eta)):
        submit_proposal(chains, row)
    return 0


@Kernel
def _collect_all(chains: ChainState, _: int) -> int:
    for row in range(len(chains.proposed.eta)):
        collect_likelihood(chains, row)
    return 0


@Kernel
def _accept_one(chains: ChainState, chain: int) -> int:
    accept_chain(chains, chain)
    return 0


class Chains:
    """``n_chains`` positions in a problem. ``state`` is the kernels' view of them.

    ``coefficients`` and ``effects`` are the places in theta and in eta of what is sampled; by default, of everything.
    The rest is *given*: it stays as ``set_given`` left it. After setting anything from outside, call ``refresh``.
    With ``powers``, each endpoint's likelihood is raised to its own positive power.
    """

    def __init__(
        self,
        problem: Problem,
        n_chains: int,
        numerics: Numerics,
        coefficients: NDArray | None = None,
        effects: NDArray | None = None,
        powers: NDArray | None = None,
    ) -> None:
        self._n_free = len(problem.parameters.free)
        self.coefficients = np.arange(self._n_free) if coefficients is None else coefficients
        self.effects = np.arange(problem.n_effects) if effects is None else effects
        self.n_chains = n_chains
        self.n_subjects = problem.n_subjects
        self.n_rows = n_chains * problem.n_subjects
        self.p = len(self.coefficients)
        self.q = len(self.effects)

        design = problem.design
        sampled = {*design.theta_direction[self.coefficients].tolist(), *design.eta_direction[self.effects].tolist()}
        given = frozenset(range(design.n_directions)) - sampled
        self.density = density = JointDensity(Evaluator(problem, 1, numerics, copies=n_chains, given=given))
        self._powers = powers
        self._sums = tempered_loop(density, powers, Terms.deviance_by_endpoint, Terms.gradient)
        self._information = tempered_loop(density, powers, Terms.information)
        self._omitted_constants = density.omitted_constants()
        self._design = density.design.replace(
            x=density.design.x[:, self.coefficients],
            theta_direction=density.design.theta_direction[self.coefficients],
            z=density.design.z[:, self.effects],
            eta_direction=density.design.eta_direction[self.effects],
        )

        self.current = self._new_position(len(problem.model.endpoints))
        self.proposed = self._new_position(len(problem.model.endpoints))
        self.omega_inverse = np.zeros((n_chains, self.q, self.q))
        self.state = ChainState(
            n_subjects=self.n_subjects,
            current=self.current,
            proposed=self.proposed,
            omega_inverse=self.omega_inverse,
            density=DensityArrays(
                theta=density.theta,
                eta=density.eta,
                coefficient_places=self.coefficients,
                effect_places=self.effects,
                design=self._design,
                run_deviance=self._sums.results["deviance_by_endpoint"],
                run_gradient=self._sums.results["gradient"],
            ),
        )

    def _new_position(self, n_endpoints: int) -> Position:
        return Position(
            coefficients=np.zeros((self.n_chains, self.p)),
            eta=np.zeros((self.n_rows, self.q)),
            deviance=np.zeros((self.n_rows, n_endpoints)),
            score=np.zeros((self.n_rows, self.q + self.p)),
        )

    # Setting and reading the position

    def set_given(self, theta: NDArray, eta: NDArray | None = None) -> None:
        """Take what is not sampled from these, which have the shapes of ``theta()`` and ``eta()``."""
        self.density.theta[:, : self._n_free] = theta
        if eta is not None:
            self.density.eta[:] = eta.reshape(self.density.eta.shape)

    def set_theta(self, theta: NDArray) -> None:
        """Set all the free coefficients, sampled or given: for each chain, or the same for all."""
        self.set_given(theta)
        self.current.coefficients[:] = theta[..., self.coefficients]

    def theta(self) -> NDArray:
        """All the free coefficients, sampled or given: (chains, free coefficients)."""
        theta = self.density.theta[:, : self._n_free].copy()
        theta[:, self.coefficients] = self.current.coefficients
        return theta

    def eta(self) -> NDArray:
        """All the random effects, sampled or given: (chains, subjects, effects)."""
        eta = self.density.eta.copy()
        eta[:, self.effects] = self.current.eta
        return self.by_chain(eta)

    def deviance_by_endpoint(self) -> NDArray:
        """-2 log-likelihood at the current position, with every constant and no power: (chains, endpoints)."""
        deviance = self.by_chain(self.current.deviance).sum(axis=1)
        return (deviance if self._powers is None else deviance / self._powers) + self._omitted_constants

    def total_deviance(self, at: Position) -> NDArray:
        """Each chain's deviance, summed over its subjects and endpoints."""
        return at.deviance.reshape(self.n_chains, -1).sum(axis=1)

    def by_chain(self, by_row: NDArray) -> NDArray:
        """A view of an array by row, with the leading axes (chains, subjects)."""
        return by_row.reshape(self.n_chains, self.n_subjects, *by_row.shape[1:])

    # Evaluating

    def evaluate_submitted(self, wanted: NDArray | None = None) -> None:
        """Solve the model at what kernels have submitted, for all rows or for those where ``wanted`` is true."""

        def job(worker: int, rows: NDArray) -> None:
            if wanted is not None:
                rows = rows[wanted[rows]]
            self._sums.run(worker, self.density.solve_some(worker, rows))

        self.density.pool.run(job)

    def evaluate_residuals(self, is_moved: NDArray) -> None:
        """The same for all rows, when only residual parameters have changed in those that are not ``is_moved``."""

        def job(worker: int, rows: NDArray) -> None:
            self.density.solve_some(worker, rows[is_moved[rows]])
            self._sums.run(worker, self.density.evaluator.place_some(worker, rows))

        self.density.pool.run(job)

    def evaluate_proposed(self) -> None:
        """Bring the proposed position's deviance and score up to date."""
        _submit_all(self.state)
        self.evaluate_submitted()
        _collect_all(self.state)

    def accept_proposed(self, chains: Iterable[int]) -> None:
        """Make the proposed position of these chains their current one."""
        for chain in chains:
            _accept_one(self.state, chain)

    def refresh(self) -> None:
        """Bring the current position's deviance and score up to date."""
        self.proposed.coefficients[:] = self.current.coefficients
        self.proposed.eta[:] = self.current.eta
        self.evaluate_proposed()
        self.accept_proposed(range(self.n_chains))

    def refuse_failure(self, when: str) -> None:
        """After ``refresh``: raise an error that says where and why, if the model failed for any subject."""
        if not np.isfinite(self.current.deviance).all():
            self.density.refuse_failure(when)

    def information(self) -> NDArray:
        """Each subject's Fisher information at the current position, averaged over chains: (subjects, q + p, q + p)."""
        self.refresh()
        return self.by_chain(self.information_by_row()).mean(axis=0)

    def information_by_row(self) -> NDArray:
        """Each row's Fisher information, at the position where it was last evaluated: (rows, q + p, q + p)."""
        design = self._design
        self._information.run(0, np.arange(len(design.x)))
        directions = np.concatenate([design.eta_direction, design.theta_direction])
        covariates = np.concatenate([design.z, design.x], axis=1)
        along_directions = self._information.results["information"][:, directions][:, :, directions]
        return self.density.by_subject(along_directions * covariates[:, :, None] * covariates[:, None, :])
