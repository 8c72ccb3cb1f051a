"""Carrying out estimation steps, each by our method of the same kind, and giving their results in NONMEM's terms."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataWarning, warn
from pynlmeode.estimators.at_optimum import with_standard_errors
from pynlmeode.estimators.fitting import fit, fit_as_given
from pynlmeode.estimators.mcmc.sampling import sample
from pynlmeode.estimators.penalties import CarriedPriors
from pynlmeode.interface.nonmem.code.translation import Translation
from pynlmeode.interface.nonmem.data import DataSet
from pynlmeode.interface.nonmem.declarations import Declarations, Values
from pynlmeode.interface.nonmem.outputs import flattened
from pynlmeode.interface.nonmem.priors import BlockPrior, Prior
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.interface.nonmem.steps import Kind, Step
from pynlmeode.model.priors import InverseChiKernel, InverseWishart, InverseWishartKernel, NormalKernel
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit
from pynlmeode.results.posterior import Posterior

_RELATIVE_STEP = 1e-4  # of a standard error, in the delta method's differences
_SHARED_WITH_SAMPLER = ("seed", "rtol", "solver", "threads", "progress")
ONLY_FOR_SAMPLER = ("draws", "chains", "warmup", "thin", "start")
_ONLY_FOR_SEARCH = ("max_iter", "covariance", "multistart", "ofv_error", "points", "floor")


@dataclass(frozen=True, eq=False)
class Estimation:
    """What a step found. After BAYES, ``fit`` is the model evaluated at the means of the ``posterior``."""

    step: Step
    dataset: DataSet
    translation: Translation
    declarations: Declarations  # at the step's initial values
    fit: Fit
    posterior: Posterior | None = None

    def _nonmem_values(self, estimated: NDArray) -> Values:
        """From values such as those of ``Fit.estimate``."""
        parameters = self.fit.problem.parameters
        return self.translation.nonmem_values(dict(zip(parameters.names, parameters.natural(estimated), strict=True)))

    @cached_property
    def values(self) -> Values:
        return self._nonmem_values(self.fit.estimate.values)

    @property
    def objective(self) -> float:
        """As the result files have it."""
        return self.fit.penalty - 2 * self.fit.llf if self.step.with_constant else self.fit.ofv

    @property
    def objectives(self) -> NDArray:
        """Each individual's share of the objective. Under ``$LEVEL``, those of a group have equal shares."""
        groups = self._outermost_groups
        sizes = groups.map(groups.value_counts()).to_numpy()
        return self.fit.subject_ofv.reindex(groups, fill_value=0.0).to_numpy() / sizes

    @property
    def classes(self) -> NDArray | None:
        """Under ``$MIX``, each individual's most probable class, from 0."""
        if self.fit.initial_model.mixture is None:
            return None
        return self.fit.classes.reindex(self._outermost_groups, fill_value=0.0).to_numpy().argmax(axis=1)

    @property
    def _outermost_groups(self) -> pd.Series:
        """Each individual's label at the model's first level of grouping."""
        column = self.translation.data[self.fit.initial_model.grouping[0]]
        return column[np.diff(self.dataset.individuals, prepend=-1) != 0]

    def history(self) -> list[tuple[Values, float]]:
        """The values and the objective at each iteration, from the start to the estimates.

        After BAYES, they are the draws of one chain after another, each with its deviance.
        """
        if self.posterior is not None:
            return list(zip(self._draws, self.posterior.deviance_draws.sum(axis=1), strict=True))
        constant = self.objective - self.fit.ofv
        rows = self.fit.history.to_dict("records")[:-1]
        earlier = [(self.translation.nonmem_values(row), row["ofv"] + constant) for row in rows]
        return [*earlier, (self.values, self.objective)]

    @property
    def converged(self) -> bool:
        return (self.posterior or self.fit).converged

    @property
    def messages(self) -> list[str]:
        return (self.posterior or self.fit).messages

    @cached_property
    def _draws(self) -> list[Values]:
        assert self.posterior is not None
        return _values_by_draw(self.posterior, self.translation)

    def covariance(self, quantities: Callable[[Values], NDArray]) -> NDArray | None:
        """The covariance of some functions of the parameters, by the delta method; None if the step gave none.

        It is NaN for any that depends on a parameter without a standard error, such as one at a bound.
        """
        if self.posterior is not None:
            draws = np.array([quantities(values) for values in self._draws])
            return np.atleast_2d(np.cov(draws - draws[0], rowvar=False))
        estimate = self.fit.estimate
        known = np.diag(estimate.covariance) > 0
        if not known.any():
            return None
        steps = _RELATIVE_STEP * np.where(known, np.sqrt(np.abs(np.diag(estimate.covariance))), 1.0)
        columns: list[NDArray] = []
        for shift, step in zip(np.diag(steps), steps, strict=True):
            above = quantities(self._nonmem_values(estimate.values + shift))
            below = quantities(self._nonmem_values(estimate.values - shift if known[len(columns)] else estimate.values))
            columns.append((above - below) / (2 * step))
        jacobian = np.array(columns).T
        covariance = jacobian[:, known] @ estimate.covariance[np.ix_(known, known)] @ jacobian[:, known].T
        doubtful = ~known & ~self.fit.problem.parameters.held
        unknown = (np.abs(jacobian[:, doubtful]) > 1e-9 * np.abs(jacobian).max(axis=1, keepdims=True)).any(axis=1)
        return np.where(unknown | unknown[:, None], np.nan, covariance)


def _values_by_draw(posterior: Posterior, translation: Translation) -> list[Values]:
    given = Problem(translation.model, translation.data).parameters.starts()  # the held ones have no draws
    return [translation.nonmem_values(given | draw) for draw in posterior.draws[posterior.names].to_dict("records")]


def conditional_method(step: Step, translation: Translation) -> str:
    """The method that finds the individuals' modes under this step."""
    if step.kind is Kind.LAPLACIAN or translation.has_likelihood:
        return "laplace" if step.interaction or not translation.variance_depends_on_eta else "laplace_nointer"
    return "focei" if step.interaction else "foce"


def method_of(step: Step, translation: Translation) -> str:
    """Our method of the step's kind. For BAYES, it is the one that evaluates the model at the posterior's means."""
    model = translation.model
    if not model.levels:  # without random effects, every method maximises the exact likelihood
        return conditional_method(step, translation)
    if step.kind is Kind.FIRST_ORDER and translation.has_likelihood:
        raise StreamError("A model that gives a likelihood needs METHOD=1 LAPLACIAN, or an EM method.", step.line)
    # Our first-order method takes the residual variance at ETA = 0, and those that sample take it at ETA.
    differs = step.interaction if step.kind is Kind.FIRST_ORDER else not step.interaction
    if differs and step.kind not in (Kind.CONDITIONAL, Kind.LAPLACIAN) and translation.variance_depends_on_eta:
        has, remedy = ("with", "Use METHOD=1") if step.interaction else ("without", "Add INTERACTION")
        raise StreamError(
            f"{step.kind.value} {has} INTERACTION is not supported where the residual variance depends on an ETA. "
            f"{remedy}.",
            step.line,
        )
    methods = {Kind.FIRST_ORDER: "fo", Kind.IMPORTANCE: "imp", Kind.SAEM: "saem"}
    return methods.get(step.kind) or conditional_method(step, translation)


def priors_for(prior: Prior, translation: Translation, declarations: Declarations, sampling: bool) -> dict[str, Any]:
    """The prior as ``fit`` takes it, so that the objective gains just what NONMEM's does; or as ``sample`` takes it.

    With d = theta - mean, that gain is d' inv(covariance) d, and df [tr(mode inv(block)) + log det(block)] for each
    block. For sampling, a block's prior is the inverse Wishart with ``df`` and the scale df mode.
    """
    sd = np.sqrt(np.diag(prior.covariance))
    correlation = prior.covariance / np.outer(sd, sd)
    named = {
        name: k
        for k, name in enumerate(translation.thetas[: len(sd)])
        if name is not None and not (sampling and declarations.thetas[k].fixed)
    }
    priors: dict[str, Any] = CarriedPriors()  # which may be of held parameters
    for name, k in named.items():
        others = tuple((other, float(correlation[k, j])) for other, j in named.items() if j != k and correlation[k, j])
        priors[name] = NormalKernel(float(prior.mean[k]), float(sd[k]), others)
    for block_priors, matrix, names in (
        (prior.omega, declarations.omega, translation.omegas),
        (prior.sigma, declarations.sigma, translation.sigmas),
    ):
        for block_prior in block_priors:
            for block in matrix.blocks:
                is_covered = block_prior.span.start <= block.first < block_prior.span.stop
                if is_covered and not (sampling and block.fixed):
                    priors |= _block_prior(block_prior, block.span, block.values, names, sampling)
    return priors


def _block_prior(
    prior: BlockPrior, span: slice, values: NDArray, names: dict[tuple[int, int], str], sampling: bool
) -> dict[str, Any]:
    """The part of a prior that is for one block of the model. ``names`` are the model's, by element."""
    effects = range(span.start, span.stop)
    places = np.array(effects) - prior.span.start
    scale = prior.df * prior.mode[np.ix_(places, places)]
    sds = [names.get((k, k)) for k in effects]
    if not np.tril(values, -1).any():  # independent effects; in sampling, the density is that of the SD
        power = prior.df + 1 if sampling else prior.df
        return {sd: InverseChiKernel(power, own) for sd, own in zip(sds, np.diag(scale).tolist(), strict=True) if sd}
    if not all(sd and sd.startswith("sd(") for sd in sds):
        raise StreamError("A prior on this block is not supported: the model does not use it as a whole.", prior.line)
    effect_names, groups = zip(*(str(sd)[3:-1].partition(" | ")[::2] for sd in sds), strict=True)
    key = f"cov({', '.join(effect_names)}{' | ' * bool(groups[0])}{groups[0]})"
    return {key: InverseWishart(prior.df, scale) if sampling else InverseWishartKernel(prior.df - len(sds) - 1, scale)}


def estimate(
    step: Step,
    dataset: DataSet,
    declarations: Declarations,
    translate: Callable[[Declarations], Translation],
    prior: Prior | None,
    options: dict[str, Any],
) -> Estimation:
    """Carry out one step from these initial values. ``options`` are keywords of ``fit``, and overrule the step's."""
    translation = translate(declarations)
    sampling = step.kind is Kind.BAYES and step.searches and "method" not in options
    for_others = _ONLY_FOR_SEARCH if sampling else ONLY_FOR_SAMPLER
    options = {name: value for name, value in options.items() if name not in for_others}
    own: dict[str, Any] = {"seed": step.seed}
    if prior is not None and step.uses_prior:
        own["priors"] = priors_for(prior, translation, declarations, sampling)
    if sampling and translation.model.mixture:
        raise StreamError("$MIX with BAYES or NUTS is not supported. Use METHOD=SAEM or IMP.", step.line)
    if sampling:
        options = own | {"start": {}} | options  # as in NONMEM, the chains begin at the initial values
        posterior = sample(translation.model, translation.data, **options)
        draws = _values_by_draw(posterior, translation)
        means = Values(*(np.mean(part, axis=0) for part in zip(*draws, strict=True)))
        translation = translate(declarations.at(means))
        shared = {name: options[name] for name in _SHARED_WITH_SAMPLER if name in options}
        shared["floor"] = False
        at_means = fit(translation.model, translation.data, method_of(step, translation), max_iter=0, **shared)
        return Estimation(step, dataset, translation, declarations, at_means, posterior)

    own |= {"covariance": step.covariance, "floor": False}
    if not step.searches:
        own["max_iter"] = 0
    if "method" not in options:
        own["method"] = method_of(step, translation)
    if "max_iter" in options and not step.searches:
        own["covariance"] = None
    elif step.covariance == "score" and len(dataset.ids) <= np.count_nonzero(flattened(declarations.estimated)):
        warn(f"Line {step.line}: the individuals are too few for the S matrix, so MATRIX=R is used.", DataWarning)
        own["covariance"] = "hessian"
    found = fit_as_given(translation.model, translation.data, **(own | options))
    if found.settings.covariance and not step.searches:
        found = with_standard_errors(found)
    return Estimation(step, dataset, translation, declarations, found)


def with_search_of(earlier: Estimation, evaluation: Estimation) -> Estimation:
    """A step that only evaluated the objective, with the outcome of the search before it.

    If it has no standard errors of its own, it has that search's.
    """
    found = earlier.fit.estimate
    fit = evaluation.fit
    if earlier.posterior is not None or not earlier.fit.settings.max_iter or fit.settings.max_iter:
        return evaluation
    estimate = replace(
        fit.estimate,
        covariance=(fit.estimate if fit.settings.covariance else found).covariance,
        converged=found.converged,
        status=found.status,
        messages=tuple(dict.fromkeys((*found.messages, *fit.estimate.messages))),
        iterations=found.iterations,
        df=found.df,
        variance_factors=found.variance_factors,
    )
    kind = fit.settings.covariance or earlier.fit.settings.covariance
    settings = replace(fit.settings, max_iter=earlier.fit.settings.max_iter, covariance=kind)
    return replace(evaluation, fit=Fit(Problem(fit.initial_model, fit.data), settings, estimate))
