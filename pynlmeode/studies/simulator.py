"""``Simulator``: new subjects and new measurements on one design, as arrays."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.backend.native.lanes import LANES
from pynlmeode.errors import DataError, ModelError
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.model.language.expression import Expr
from pynlmeode.model.model import Model
from pynlmeode.model.old_rules import OldRule
from pynlmeode.problem.left_sides import left_values
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.previous import looks_back_at_response
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.residual import by_endpoint
from pynlmeode.results.derived import table_of
from pynlmeode.results.fit import Fit
from pynlmeode.results.prediction import model_theta, refuse_unfixed_centres
from pynlmeode.results.signs import SignCheck
from pynlmeode.studies.assay import Assay
from pynlmeode.studies.designs import read_design
from pynlmeode.studies.markov import MarkovChains, refuse_unchainable
from pynlmeode.studies.paths import Paths
from pynlmeode.studies.population import asymptotic_thetas, tabled_thetas
from pynlmeode.studies.simulated_data import simulated_frame

RTOL = 1e-7
SAME_VALUE = 1e-12  # the relative difference that a change of scale may leave in a parameter
MAX_VALUES = 50_000_000  # rows times replicates

# Replicates are solved together until they have so many subjects, which fills the vector lanes; or so many rows.
BATCH_SUBJECTS = 32 * LANES
BATCH_ROWS = 100_000
FEWEST_BATCHES = 4  # the last batch overlaps the one before, so at most a quarter of the work is done twice


class Simulator:
    """Simulates the rows of ``data``. Without data, the design is exactly a fit's observations, in the fit's order.

    problem: the model bound to the design. Each of its ``rows`` gets true values.
    sampled: picks those of the rows that are measured, by the ``assay``. The rows of a Hazard are not among them,
        unless it ``samples_hazards``: they then have a mean, but only ``studies.events`` can draw them.
    first_output: where ``outputs`` begin among the true values. Before them come the endpoint's mean, and whatever
        else its distribution needs.
    posterior_draws: if set, a table of the population's parameters, from which each replicate takes a row.
    """

    def __init__(
        self,
        source: Model | Fit,
        data: pd.DataFrame | None = None,
        outputs: Sequence[Expr] = (),
        numerics: Numerics | None = None,
        parameters: Parameters | None = None,
        old_rules: Sequence[OldRule] = (),
        samples_hazards: bool = True,
    ) -> None:
        if not isinstance(source, Model | Fit):
            raise ModelError(f"Simulation takes a Model or a Fit, not {type(source).__name__}.")
        self.fit = fit = source if isinstance(source, Fit) else None
        model = source.model_for(data) if isinstance(source, Fit) else source
        self.model = model = model.following([*model.old_rules, *old_rules])
        self._checks = OldRule.UNCHECKED_SIMULATION not in model.old_rules
        self.numerics = numerics or Numerics(RTOL, fit.settings.solver if fit else "auto")
        for endpoint in model.endpoints:
            endpoint.distribution.refuse_simulation()

        self._is_markov = looks_back_at_response(model, outputs)
        refuse_unchainable(model, outputs)

        self.sampled: NDArray | slice = slice(None)  # a slice copies nothing
        fitted_assay = Assay(fit.scaled_problem, fit.problem.rows) if fit else None
        if data is not None:
            if fit is None and self._checks:
                refuse_unfixed_centres(model)
            self.data, self.problem, is_sampled = read_design(
                model, data, fit.problem.parameters if fit else parameters
            )
            own_values = fit.scaled_problem.observations.left_values if fit else left_values(self.problem.parameters)
            self.problem.observations.left_values = own_values
            self.assay = Assay(self.problem, self.problem.rows[is_sampled], fitted_assay)
        elif fitted_assay is not None:
            self.assay = fitted_assay
            self.problem = fitted_assay.problem
            self.data = self.problem.data
            is_sampled = np.ones(len(self.problem.rows), bool)
        else:
            raise DataError("Simulating from a model needs a design: give data, or make it with pn.regimen.")
        if model.hazards and not samples_hazards:
            is_sampled &= ~np.isin(self.problem.observations.endpoint[self.problem.rows], list(model.hazards))
            self.assay = Assay(self.problem, self.problem.rows[is_sampled], fitted_assay)
        if not is_sampled.all():
            self.sampled = np.flatnonzero(is_sampled)

        self.posterior_draws: pd.DataFrame | None = None
        self._samples_hazards = samples_hazards
        self._is_fitted_design = data is None
        self._outputs = tuple(outputs)
        self.first_output = 1 + len(self.assay.distributions.parts)
        self._diffuses = bool(model.system.lines["diffusion"])
        self._evaluators: dict[int, Evaluator] = {}  # these two by the number of replicates that are solved at once
        self._paths: dict[int, Paths] = {}

    def subset(self, rows: NDArray) -> Simulator:
        """The same population, on some subjects' rows."""
        source = self.fit or self.model
        part = Simulator(source, self.data[rows], (), self.numerics, self.problem.parameters, (), self._samples_hazards)
        part.posterior_draws = self.posterior_draws
        return part

    def refuse_too_many(self, n: int) -> None:
        """Raise an error if ``n`` replicates would not fit in memory."""
        if n * len(self.data) > MAX_VALUES:
            raise ModelError(
                f"{n:,} replicates of {len(self.data):,} rows pass the limit of {MAX_VALUES:,} rows. Simulate in parts."
            )

    def refuse_if_markov(self, what: str) -> None:
        """Refuse ``what``, which needs predictions without any draw, if each depends on the response before."""
        if self._is_markov:
            raise ModelError(
                f"With previous() of the response, each prediction depends on a response that is drawn, so {what} has "
                "no meaning. Leave it out."
            )

    # The population

    def theta(self, random: bool = True, error: bool = True) -> NDArray:
        """The population's parameters. A model may lack those of the ``random`` effects or the ``error``, if unused."""
        if self.fit is not None:
            return self.problem.parameters.vector(self.fit.estimate.values)
        problem = self._solved.twin("draw") if self._diffuses and random else self._solved
        return model_theta(problem, random, error)

    def thetas(self, theta: NDArray, n: int, rng: np.random.Generator, uncertainty: Any = False) -> NDArray:
        """``theta`` for all of ``n`` replicates; or a row for each, from a posterior or as in ``pn.simulate``."""
        table = self.posterior_draws if isinstance(uncertainty, bool | np.bool_) else table_of(uncertainty)
        if table is None and not isinstance(uncertainty, bool | np.bool_):
            raise ModelError(
                "uncertainty must be True, False or a DataFrame of draws, or the result of pn.bootstrap or pn.sir; "
                f"not {type(uncertainty).__name__}."
            )
        if table is not None:
            return tabled_thetas(self.problem.parameters, theta, table, n, rng)
        if not uncertainty:
            return theta
        if self.fit is None:
            raise ModelError("uncertainty=True needs a fit. With a model, give a DataFrame of parameter values.")
        return asymptotic_thetas(self.fit, n, rng)

    @cached_property
    def _typical_theta(self) -> NDArray:
        """The population's own fixed effects, as opposed to draws of them."""
        return self.theta(random=False, error=False)

    # True values

    @cached_property
    def _solved(self) -> Problem:
        """The problem with all the outputs, and without a filter."""
        problem = self.problem
        further = [*self.assay.distributions.parts, *self._outputs]
        if not (further or problem.noise or self._is_markov):
            return problem
        mean = by_endpoint(self.model, [endpoint.mean for endpoint in self.model.endpoints])
        return Problem(
            self.model,
            problem.data,
            fitting=self._is_fitted_design,
            parameters=problem.parameters,
            outputs=[mean, *further],
            any_endpoint=bool(self._outputs),
            noise="ignore",
            simulating=True,
        )

    @cached_property
    def _signs(self) -> SignCheck:
        return SignCheck(self._solved, self.numerics)

    def true_values(self, theta: NDArray, n: int, rng: np.random.Generator, random: bool = True) -> NDArray:
        """The outputs of ``n`` sets of new subjects, as (replicates, rows, outputs). Unless ``random``, eta is 0.

        ``theta`` is one vector, or has a row for each replicate. With previous() of the response, the responses are
        drawn here too, and are one more output after the others.
        """
        eta = self.effects(theta, n, rng, random)
        if self._is_markov:
            return self._along_chains(np.broadcast_to(theta, (n, theta.shape[-1])), eta, rng)
        return self.true_values_at(theta, eta, rng if random else None)

    def effects(self, theta: NDArray, n: int, rng: np.random.Generator, random: bool = True) -> NDArray:
        """eta for ``n`` sets of new subjects, as (replicates, subjects, effects)."""
        problem = self.problem
        self.refuse_too_many(n)
        self._refuse_other_scales(theta)
        eta = np.zeros((n, problem.n_subjects, problem.n_effects))
        if random and problem.n_effects:
            omega_roots = np.array([problem.layout.root(one)[0] for one in np.atleast_2d(theta)])
            eta = rng.standard_normal(eta.shape) @ omega_roots.mT
        if self._checks and self._signs.applies:
            self._signs.refuse(theta, eta, self._typical_theta)
        return eta

    def true_values_at(self, theta: NDArray, eta: NDArray, rng: np.random.Generator | None = None) -> NDArray:
        """``true_values``, for subjects with this ``eta``. With ``rng``, any system noise is drawn."""
        problem = self.problem
        n = len(eta)
        thetas = np.broadcast_to(theta, (n, problem.parameters.size))
        copies = self._copies(n, shared_theta=theta.ndim == 1)
        values = np.empty((n, len(self._solved.rows), self.first_output + len(self._outputs)))
        for start in range(0, n, copies):
            first = min(start, n - copies)
            batch = slice(first, first + copies)
            all_eta = eta[batch].reshape(copies * problem.n_subjects, problem.n_effects)
            if rng is not None and self._diffuses:
                solved = self._along_new_paths(thetas[batch], all_eta, copies, rng)
            else:
                solved = self._without_noise(thetas[batch], all_eta, copies)
            values[batch] = solved.reshape(copies, *values.shape[1:])
        if values.shape[1] != len(problem.rows):  # further outputs are given on other endpoints' rows too
            values = values[:, np.isin(self._solved.rows, problem.rows)]
        return values

    @cached_property
    def _chains(self) -> MarkovChains:
        return MarkovChains(self._solved, self.assay, self.numerics)

    def _along_chains(self, thetas: NDArray, eta: NDArray, rng: np.random.Generator) -> NDArray:
        """``true_values``, for a model with previous() of its response."""
        own_rows = np.isin(self._solved.rows, self.problem.rows)
        values = np.full((len(eta), len(self.problem.rows), self.first_output + len(self._outputs) + 1), np.nan)
        for replicate, theta in enumerate(thetas):
            solved, y = self._chains.draw(theta, eta[replicate], rng)
            values[replicate, :, :-1] = solved[own_rows]
            values[replicate, self.sampled, -1] = y
        return values

    def _refuse_other_scales(self, theta: NDArray) -> None:
        """All replicates are drawn on one scale, so a parameter on the formula's left side cannot differ among them."""
        for name, value in (self.problem.observations.left_values or {}).items():
            drawn = [left_values(self.problem.parameters, one)[name] for one in np.atleast_2d(theta)]
            if not np.allclose(drawn, value, rtol=SAME_VALUE, atol=0):
                raise ModelError(
                    f"{name!r} is on the formula's left side, so a simulation cannot vary it between draws. Hold it "
                    "at its estimate and fit again, or simulate without uncertainty."
                )

    def population_values(self, theta: NDArray, rng: np.random.Generator) -> NDArray:
        """Each row's PRED."""
        return self.true_values(theta, 1, rng, random=False)[0, :, 0]

    def latent_columns(self) -> dict[str, NDArray]:
        """Further columns for the replicates that were last drawn, such as a mixture's classes."""
        return {}

    def _copies(self, n: int, shared_theta: bool) -> int:
        """How many of ``n`` replicates to solve at once. Seeded sample paths depend on this number."""
        problem = self.problem
        if self._diffuses and not (shared_theta and problem.observations.grouping):
            return 1
        most = min(n // FEWEST_BATCHES, BATCH_SUBJECTS // problem.n_subjects, BATCH_ROWS // len(problem.data))
        return max(most, 1)

    def _along_new_paths(self, theta: NDArray, eta: NDArray, copies: int, rng: np.random.Generator) -> NDArray:
        if copies not in self._paths:
            self._paths[copies] = Paths(self._solved, self.numerics, copies)
        return self._paths[copies].draw(theta, eta, rng)

    def _without_noise(self, theta: NDArray, eta: NDArray, copies: int) -> NDArray:
        if copies not in self._evaluators:
            self._evaluators[copies] = Evaluator(self._solved, 0, self.numerics, variance=False, copies=copies)
        evaluator = self._evaluators[copies]
        values = evaluator.evaluate(theta, eta)[:, :, 0]
        if not values.max(initial=0) < np.inf:  # the logarithm of a prediction of zero, before any dose, is an answer
            failed = ~(values < np.inf)
            failed[:, 1 : self.first_output] = False  # a distribution's arguments matter only where it is sampled
            evaluator.refuse_failure("for a simulated subject", np.asarray(failed.any(axis=1)))
        return values

    # Measurements

    def measured(self, theta: NDArray, values: NDArray, rng: np.random.Generator | None) -> NDArray:
        """The response at the sampled rows of ``true_values``, on the formula's scale and before any censoring.

        Without a source of random numbers, it is the response's mean. ``theta`` is as for ``true_values``.
        """
        at_samples = values[:, self.sampled]
        if self._is_markov and rng is not None:
            return at_samples[:, :, -1]
        self.refuse_if_markov("error=False")
        if rng is None:
            return self.assay.mean(at_samples)
        if theta.ndim == 1:
            return self.assay.draw(theta, at_samples, rng)
        return np.concatenate([self.assay.draw(one, at_samples[k, None], rng) for k, one in enumerate(theta)])

    def measurements(self, n: int, rng: np.random.Generator) -> NDArray:
        """``measured``, for ``n`` sets of new subjects: (replicates, sampled rows)."""
        theta = self.thetas(self.theta(), n, rng)
        return self.measured(theta, self.true_values(theta, n, rng), rng)

    def frame(self, y: NDArray, censor: bool = True, drawn: bool = True) -> pd.DataFrame:
        """The data's rows for each replicate in ``y``, with its response (``drawn``, or else a mean) and censoring."""
        return simulated_frame(self.data, self.assay, y, censor, drawn)
