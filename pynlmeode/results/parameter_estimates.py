"""The part of a fit that is about the population: its likelihood, estimates, standard errors and tests."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import PREDICTION_RTOL, Numerics
from pynlmeode.likelihood.observation_model import omitted_constants
from pynlmeode.model.arguments import choose
from pynlmeode.model.names import coefficient_name
from pynlmeode.model.old_rules import OldRule
from pynlmeode.model.priors import Normal
from pynlmeode.model.transforms import FOLDED, Kind
from pynlmeode.problem.classes import in_classes
from pynlmeode.problem.left_sides import left_values
from pynlmeode.problem.problem import Problem
from pynlmeode.results import inference, student
from pynlmeode.results.as_priors import as_priors
from pynlmeode.results.convergence import Status, history_table
from pynlmeode.results.derived import Covariates, Quantities, Uncertainty, derived
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.prediction import without_vanished
from pynlmeode.results.residuals import Residuals

SMALLEST = 1e-300  # stands in for a diffusion of zero, whose logarithm is asked for
NEARLY_SINGULAR = 1e-3  # the least eigenvalue of a correlation matrix from which a search could not recover


class ParameterEstimates:
    """The first of the bases of ``Fit``."""

    def __init__(self, problem: Problem, settings: Settings, estimate: Estimate) -> None:
        self.initial_model = problem.model.following(())  # as it was given to ``fit``
        self._bound_model = problem.model  # the same, with the old rules of the file that the fit came from
        self.data = problem.data
        self.settings = settings
        self.method = settings.method
        self.estimate = estimate
        self.ofv = estimate.ofv
        self.ofv_error = estimate.ofv_error  # its Monte Carlo standard error; 0 unless the method samples
        self.converged = estimate.converged
        self.messages = list(estimate.messages)
        self.iterations = estimate.iterations
        self.evaluations = estimate.evaluations
        self.seconds = estimate.seconds
        self.nobs = len(problem.rows)
        self.n_censored = int(np.count_nonzero(problem.censoring))
        self.n_parameters = problem.parameters.size
        self._parameters = problem.parameters
        # The rows of the parameter table that are in ``params``: the fixed effects that are not held.
        self._free = np.flatnonzero([not coefficient.held for coefficient in self._parameters.fixed])
        self._omitted_constant = float(omitted_constants(problem).sum())
        if not (problem.markov or problem.model.mixture):
            self.problem = problem

    @cached_property
    def problem(self) -> Problem:
        """The model bound to the data; for the package's own use.

        Under a mixture, it has each subject in its most probable class.
        """
        problem = Problem(self._bound_model, self.data, parameters=self._parameters)
        return in_classes(problem, self.estimate.most_probable_classes) if problem.model.mixture else problem

    @cached_property
    def scaled_problem(self) -> Problem:
        """``problem``, on the scale of the formulas' left sides at the estimates; for the package's own use."""
        if not self._bound_model.parameters_on_left:
            return self.problem
        numbers = left_values(self._parameters, self._parameters.vector(self.estimate.values))
        return Problem(self._bound_model, self.problem.data, parameters=self._parameters, left_values=numbers)

    @property
    def first_stage(self) -> tuple[Any, ...] | None:
        """What a sequential result took as known: its approach and PK estimates; for the package's own use.

        It is None for a fit that maximised one likelihood. Two likelihoods can be compared only if it is equal.
        """
        return None

    def refuse_two_stages(self, what: str) -> None:
        """Refuse ``what``, which would treat a sequential result as a joint fit; for the package's own use."""
        if self.first_stage is not None:
            raise ModelError(
                f"{what} needs a fit of one likelihood, and a sequential result has two stages. Give it one of them, "
                "result.pk or result.pd. pn.sequential.fit(result.pk, ...) fits another PD model, and "
                "pn.bootstrap(result) repeats both stages."
            )

    # The search

    @property
    def status(self) -> Status:
        """Why the search stopped, such as ``"converged"`` or ``"reached max_iter"``."""
        return self.estimate.status

    @property
    def history(self) -> pd.DataFrame:
        """A row for each iteration: the parameters, and then ``ofv``, ``gradient_norm`` and ``step_norm``."""
        return history_table(self.estimate.history, self._parameters)

    @property
    def optima(self) -> pd.DataFrame:
        """This optimum, and then any other that was found to fit about as well. The index is the objective.

        The others' values are approximate. ``refit(fit, start=fit.optima.iloc[1])`` fits the second one in full.
        """
        parameters = self._parameters
        rows = np.array([(self.ofv, *parameters.natural(self.estimate.values)), *self.estimate.other_optima])
        table = pd.DataFrame(rows[:, 1:], pd.Index(rows[:, 0], name="ofv"), parameters.names)
        return table.loc[:, ~parameters.held]

    # The likelihood

    @property
    def _n_lost(self) -> int:
        """The observations that a restricted likelihood does without: one for each fixed effect."""
        return len(self._free) if self.settings.reml else 0

    @property
    def llf(self) -> float:
        """The log-likelihood, in the method's approximation: -(ofv + N log(2 pi)) / 2, for N normal measurements.

        It is the data's alone: any ``penalty`` is first taken from ``ofv``.
        """
        return -0.5 * (self.ofv - self.penalty + self._omitted_constant - self._n_lost * math.log(2 * math.pi))

    @property
    def penalty(self) -> float:
        """-2 log of the priors' density at the estimates, which ``ofv`` includes; 0 without priors."""
        return self.estimate.penalty

    @property
    def priors(self) -> dict[str, Any]:
        """The priors that the fit was given."""
        return dict(self.settings.priors or {})

    def as_priors(self, names: str | Sequence[str] | None = None, correlated: bool = True) -> dict[str, Normal]:
        """These parameters' estimates and standard errors as ``priors`` for another fit; by default, all that have one.

        The priors are normal: for a fixed effect on its transformed scale, and for an SD or sigma on the log scale.
        They keep the estimates' correlations unless ``correlated=False``, which ``pn.sample`` needs.

        Parameters
        ----------
        names
            One parameter's name, or a list.
        correlated
            Keep the estimates' correlations.

        Returns
        -------
        dict
            A prior by each name.

        Examples
        --------
        >>> list(fit.as_priors(["CL", "V"]))
        ['log(CL)', 'log(V)']
        """
        covariance = self.estimate.covariance * np.outer(self._r_factors, self._r_factors)
        return as_priors(self._parameters, self.estimate.values, covariance, names, correlated)

    @property
    def aic(self) -> float:
        """Akaike's criterion, from ``llf``."""
        return 2 * (self.n_parameters - self.llf)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with N the number of uncensored observations."""
        n = self.nobs - self.n_censored - self._n_lost
        return self.n_parameters * math.log(max(n, 1)) - 2 * self.llf

    @property
    def subject_ofv(self) -> pd.Series:
        """Each subject's share of ``ofv``, less any ``penalty``; not defined for Lindstrom-Bates."""
        subjects, _, _ = self.problem.slots(0)
        return pd.Series(self.estimate.subject_ofv, subjects, name="ofv")

    # Parameters

    @cached_property
    def _labels(self) -> pd.Index:
        return pd.Index([self._parameters.fixed[k].label for k in self._free])

    @cached_property
    def _r_factors(self) -> NDArray:
        """What R multiplies each standard error by: under ML, sqrt(N / (N - p)) for the fixed effects.

        ``nlme`` and ``lme`` always do, but only in their summaries. ``gls`` always does. ``gnls`` does it to sigma, and
        so not if that is held.
        """
        factors = np.ones(len(self.estimate.values))
        p = len(self._free)
        by_r_under_ml = self.settings.estimator.follows_r and not self.settings.reml and self.nobs > p
        always = bool(self._parameters.blocks) or self.initial_model.is_linear
        if by_r_under_ml and (always or inference.estimates_sigma(self._parameters)):
            factors[self._free] = math.sqrt(self.nobs / (self.nobs - p))
        return factors

    @cached_property
    def _errors(self) -> NDArray:
        """The standard errors of ``estimate.values``, as tables show them."""
        return np.sqrt(np.abs(np.diag(self.estimate.covariance))) * self._r_factors

    @cached_property
    def _covariance(self) -> NDArray:
        """The covariance of ``estimate.values``, as ``cov_params`` and the intervals have it."""
        if self._parameters.blocks:
            return self.estimate.covariance
        return self.estimate.covariance * np.outer(self._r_factors, self._r_factors)

    @cached_property
    def _df(self) -> NDArray:
        """The degrees of freedom of each parameter's t distribution; infinite where the normal is used."""
        if self.estimate.df:
            return np.array(self.estimate.df, float)
        df = np.full(len(self.estimate.values), np.inf)
        if self.settings.estimator.follows_r:
            in_theta, _ = self._residuals.slopes
            df[self._free] = inference.denominator_df(self.problem, in_theta[:, : len(self._free)], self.terms)
        return df

    @cached_property
    def _labelled(self) -> tuple[NDArray, NDArray]:
        """The values on the scales of their labels, and the slope of that map; a diffusion is estimated unlogged."""
        values = self.estimate.values.copy()
        slopes = np.ones(len(values))
        for k, coefficient in enumerate(self._parameters.fixed):
            if coefficient.transform is FOLDED:
                transform = self.initial_model.parameters[coefficient.owner].transform
                values[k] = transform.forward(max(values[k], SMALLEST))
                slopes[k] = 1 / transform.slope(values[k])
        return values, slopes

    @property
    def sigma(self) -> float:
        """The residual SD, as R's ``sigma``: where a variance function applies, the factor that scales it."""
        table = self._parameters.table
        rows = [k for k, entry in enumerate(table) if entry.kind is Kind.SIGMA]
        if len(rows) != 1:
            names = [entry.name for entry in table if entry.endpoint >= 0]
            raise ModelError(f"This model has no single sigma. See fit.estimates for its residual parameters, {names}.")
        return float(self.estimate.values[rows[0]])

    @property
    def params(self) -> pd.Series:
        """The estimated fixed effects, on the transformed scale."""
        values, _ = self._labelled
        return pd.Series(values[self._free], self._labels)

    @property
    def bse(self) -> pd.Series:
        """The standard errors of ``params``."""
        _, slopes = self._labelled
        return pd.Series((self._errors * slopes)[self._free], self._labels)

    def cov_params(self, everything: bool = False) -> pd.DataFrame:
        """The covariance of ``params``; with ``everything``, also of the SDs, correlations and residual parameters.

        Parameters
        ----------
        everything
            Include the parameters that are not fixed effects.

        Returns
        -------
        DataFrame
            A square matrix.

        Examples
        --------
        >>> list(fit.cov_params().columns)
        ['log(ka)', 'log(CL)', 'log(V)']
        """
        _, slopes = self._labelled
        matrix = self._covariance * np.outer(slopes, slopes)
        kept = np.flatnonzero(~self._parameters.held) if everything else self._free
        labels = np.array(self._parameters.labels)[kept]
        return pd.DataFrame(matrix[np.ix_(kept, kept)], labels, labels)

    @cached_property
    def df_resid(self) -> pd.Series:
        """The degrees of freedom for each of ``params``. They are infinite for NONMEM's three kinds of covariance."""
        return pd.Series(self._df[self._free], self._labels)

    @property
    def terms(self) -> list[str]:
        """The term that each of ``params`` belongs to."""
        coefficients = [self._parameters.fixed[k] for k in self._free]
        return [coefficient_name(c.owner, c.column.term) if c.column.term else c.label for c in coefficients]

    @property
    def tvalues(self) -> pd.Series:
        """``params`` over their standard errors."""
        return self.params / self.bse

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided, for each of ``params`` being zero."""
        return pd.Series(student.p_value(self.tvalues.to_numpy(), self.df_resid.to_numpy()), self._labels)

    def t_table(self) -> pd.DataFrame:
        """R's table of the fixed effects: ``estimate se df t p``.

        Returns
        -------
        DataFrame
            A row for each of ``params``.

        Examples
        --------
        >>> list(fit.t_table().index)
        ['log(ka)', 'log(CL)', 'log(V)']
        """
        return pd.DataFrame(
            {"estimate": self.params, "se": self.bse, "df": self.df_resid, "t": self.tvalues, "p": self.pvalues}
        )

    def _margins(self, level: float) -> NDArray:
        """Half the width of each value's Wald interval."""
        return inference.quantile(level, self._df) * np.sqrt(np.abs(np.diag(self._covariance)))

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Wald intervals for ``params``, in columns 0 and 1.

        Parameters
        ----------
        alpha
            One less the coverage.

        Returns
        -------
        DataFrame
            A row for each of ``params``, on its transformed scale.

        Examples
        --------
        >>> np.exp(fit.conf_int().loc["log(CL)"]).round(1).tolist()
        [2.3, 3.3]
        """
        _, slopes = self._labelled
        margins = (self._margins(1 - alpha) * slopes)[self._free]
        return pd.DataFrame({0: self.params - margins, 1: self.params + margins})

    def intervals(self, level: float = 0.95, which: str = "all") -> pd.DataFrame:
        """Every parameter on its natural scale: ``estimate se rse lower upper``, with ``rse`` in percent.

        Parameters
        ----------
        level
            The intervals' coverage.
        which
            As in R: ``"all"``; ``"fixed"`` (or ``"coef"``) for the fixed effects alone; or ``"var-cov"`` for the rest.

        Returns
        -------
        DataFrame
            A row for each parameter.

        Examples
        --------
        >>> fit.intervals(0.9).loc["CL", ["lower", "upper"]].round(1).tolist()
        [2.4, 3.2]
        """
        choose("which", which, ("all", "fixed", "coef", "var-cov"))
        parameters = self._parameters
        values = self.estimate.values
        lower, upper = inference.intervals(parameters, values, self._margins(level), self.estimate.variance_factors)
        as_in_r = OldRule.WALD_SIGMA_INTERVAL not in self._bound_model.old_rules
        row = self._lone_sigma
        if as_in_r and row is not None:
            lower[row], upper[row] = inference.sd_interval(values[row], self._sigma_df, level)
        elif as_in_r and inference.reports_as_gnls(parameters, self.settings) and inference.estimates_sigma(parameters):
            # R centres this interval on the maximum-likelihood sigma, and not on the larger one that it reports.
            sigmas = np.array([entry.kind is Kind.SIGMA for entry in parameters.table])
            centres = np.where(sigmas, values * math.sqrt(self._sigma_df / self.nobs), values)
            lower, upper = inference.intervals(parameters, centres, self._margins(level), ())
        natural = parameters.natural(values)
        errors = self._errors.copy()
        with np.errstate(all="ignore"):
            for k, coefficient in enumerate(parameters.fixed):
                errors[k] *= coefficient.transform.slope(values[k])
            relative_errors = 100 * errors / np.abs(natural)
        table = np.column_stack([natural, errors, relative_errors, lower, upper])
        found = pd.DataFrame(table, parameters.names, ["estimate", "se", "rse", "lower", "upper"])
        if which == "all":
            return found
        n_fixed = len(parameters.fixed)
        return found.iloc[n_fixed:] if which == "var-cov" else found.iloc[:n_fixed]

    def derived(
        self,
        quantities: Quantities,
        at: Covariates = None,
        *,
        relative_to: Covariates = None,
        level: float = 0.95,
        uncertainty: Any = None,
    ) -> pd.DataFrame:
        """Quantities that follow from the estimates, such as a half-life, for a subject with no random effects.

        Parameters
        ----------
        quantities
            An expression in the parameters, defined names and covariates; or a list of them, or a dict by name. It may
            use ``sd(CL)``, ``cor(CL, V)``, ``sigma``, and any other name in ``estimates`` between backticks.
        at
            Covariates, as in ``{"WT": 50}``. Lists, or a DataFrame, give several subjects. A term of ``fixed`` whose
            covariate is not given is left out, so that by default a parameter has its value in ``estimates``.
        relative_to
            The covariates of a reference subject. The result is then the ratio to that subject's.
        level
            The intervals' coverage.
        uncertainty
            The result of ``pn.bootstrap`` or ``pn.sir``, or a DataFrame of draws, for their SD and percentiles. By
            default the fit's covariance is used, by the delta method.

        Returns
        -------
        DataFrame
            ``estimate se rse lower upper``, with a row for each quantity, and for each subject if there are several.
            A quantity has no interval if it depends on an estimate that has no standard error.

        Examples
        --------
        >>> theoph = pn.datasets.load("theoph", events=True)
        >>> pk = pn.library.oral() + pn.library.compartments(1) + pn.library.linear_elimination()
        >>> fit = pn.fit(pn.Model("DV ~ cp", pk, random=pn.PdDiag("ka + CL ~ 1"), transform="log"), theoph)
        >>> fit.derived({"half-life": "log(2) * V / CL"})["estimate"].round().to_dict()
        {'half-life': 8.0}
        """
        estimate = self.estimate
        known = Uncertainty(estimate.values, self._covariance, self._errors, self._df, estimate.variance_factors)
        columns = [*self.data.columns, *self.initial_model.data_names()]  # a mixture's MIX is among the second
        options: dict[str, Any] = {"at": at, "relative_to": relative_to, "level": level, "draws": uncertainty}
        return derived(self._parameters, known, columns, quantities, **options)

    @property
    def _lone_sigma(self) -> int | None:
        """The row of sigma, if a fit that follows R has no other variance parameter; its interval is then exact."""
        table = self._parameters.table
        rows = [k for k, entry in enumerate(table) if entry.kind is not Kind.FIXED and not entry.held]
        if not (self.settings.estimator.follows_r and len(rows) == 1 and not self._parameters.blocks):
            return None
        (row,) = rows
        return row if table[row].kind is Kind.SIGMA and np.isfinite(self._errors[row]) else None

    @property
    def _sigma_df(self) -> int:
        """What the sum of squares was divided by, to give sigma^2: N - p, but N for ``gls`` under ML."""
        by_n = self.initial_model.is_linear and not self.settings.reml
        return self.nobs if by_n else self.nobs - len(self._free)

    @property
    def estimates(self) -> pd.DataFrame:
        """``intervals()`` at 95%. A held parameter, or one on a boundary, has no standard error."""
        return self.intervals()

    @property
    def condition_number(self) -> float:
        """The ratio of the largest to the smallest eigenvalue of the estimates' correlation matrix."""
        known = np.diag(self.estimate.covariance) > 0
        shares = np.flatnonzero(known & [entry.kind is Kind.SHARE for entry in self._parameters.table])
        known[shares[-1:]] = False  # it follows from the others
        if not known.any():
            return math.nan
        covariance = self.estimate.covariance[np.ix_(known, known)]
        errors = np.sqrt(np.diag(covariance))
        return float(np.linalg.cond(covariance / np.outer(errors, errors)))

    def start_values(self) -> dict[str, float]:
        """The estimates as a ``start`` for another fit. Those on a boundary are left to the defaults.

        Returns
        -------
        dict
            By each parameter's name on its transformed scale.

        Examples
        --------
        >>> list(fit.start_values())[:4]
        ['log(ka)', 'log(CL)', 'log(V)', 'sd(ka)']
        """
        parameters = self._parameters
        # In a fit that has standard errors, the lack of one marks a boundary.
        no_error = np.isnan(self._errors)
        on_boundary = no_error & ~parameters.held & ~no_error.all()
        for k, coefficient in enumerate(parameters.fixed):
            on_boundary[k] &= coefficient.transform is FOLDED  # any other fixed effect is a usable start
        # A block's correlations go together, and a singular start would stay singular.
        for number, block in enumerate(parameters.blocks):
            rows = [k for k, e in enumerate(parameters.table) if e.block == number and e.kind is Kind.CORRELATION]
            singular = block.least_eigenvalue(self.estimate.values[rows]) < NEARLY_SINGULAR
            on_boundary[rows] = singular or on_boundary[rows].any()
        values, _ = self._labelled
        usable = np.flatnonzero(~parameters.held & ~on_boundary)
        return {parameters.table[k].label: float(values[k]) for k in usable}

    @cached_property
    def _eta(self) -> NDArray:
        """The modes, from which every individual result follows."""
        return without_vanished(self.problem, self.estimate.eta, self.estimate.at_zero)

    @cached_property
    def _residuals(self) -> Residuals:
        numerics = Numerics(min(self.settings.rtol, PREDICTION_RTOL), self.settings.solver)
        theta = self._parameters.vector(self.estimate.values)
        return Residuals(self.scaled_problem, theta, self._eta, numerics, self.settings.estimator)
