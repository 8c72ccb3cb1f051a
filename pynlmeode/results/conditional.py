"""The distribution of each subject's random effects given its data, at a fit's estimates, by importance sampling."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.model.mixture import MIX
from pynlmeode.problem.classes import class_column
from pynlmeode.problem.problem import Problem
from pynlmeode.results.prediction import effect_tables, without_vanished

if TYPE_CHECKING:
    from pynlmeode.likelihood.importance.exact import ExactLikelihood
    from pynlmeode.results.group_effects import GroupEffects

DRAWS_FOR_MEANS = 2000
MAX_NUMBERS = 100_000_000  # in the draws that are asked for


def latent_problem(fit: GroupEffects) -> Problem:
    """The fit's problem with a mixture's classes unknown, and any Markov residuals taken one after another."""
    correlation = fit.initial_model.correlation
    is_markov = correlation is not None and correlation.markov
    return Problem(fit.problem.model, fit.data, parameters=fit.problem.parameters, markov=is_markov)


def exact_likelihood(fit: GroupEffects, seed: Any) -> ExactLikelihood:
    """Importance sampling, adapted at the fit's estimates."""
    from pynlmeode.likelihood.importance.exact import ExactLikelihood

    theta = fit.predictor.theta
    numerics = Numerics(fit.settings.rtol, fit.settings.solver)
    exact = ExactLikelihood(latent_problem(fit), theta, numerics, np.random.default_rng(seed))
    exact.adapt(theta, "at the estimates", [fit.estimate.modes_by_class])
    return exact


def conditional_means(fit: GroupEffects) -> dict[str, pd.DataFrame]:
    """Those that the fit found, if its method samples."""
    means: NDArray = np.array(fit.estimate.eta_means)
    if fit.problem.n_effects and not means.size:
        fit.refuse_two_stages("conditional_means")
        with np.errstate(all="ignore"):
            means = exact_likelihood(fit, fit.settings.seed).integrate(fit.predictor.theta, draws=DRAWS_FOR_MEANS).means
    means = without_vanished(fit.problem, means.reshape(fit.estimate.eta.shape), fit.estimate.at_zero)
    tables = effect_tables(fit.problem, means)
    return {name: tables[name] for name in fit.predictor.effects}


def conditional_draws(fit: GroupEffects, count: int, seed: Any) -> dict[str, pd.DataFrame]:
    """By level, a table whose index is the draw and then the group."""
    fit.refuse_two_stages("conditional_draws")
    problem = fit.problem
    if not (isinstance(count, int | np.integer) and count > 0):
        raise ModelError(f"The number of draws must be a whole number from 1, not {count!r}.")
    if count * fit.estimate.eta.size > MAX_NUMBERS:
        raise ModelError(f"{count:,} draws are past the limit of {MAX_NUMBERS:,} numbers. Ask for fewer.")
    if not problem.n_effects:
        return {}
    with np.errstate(all="ignore"):
        eta, classes = exact_likelihood(fit, seed).resampled(fit.predictor.theta, count)

    tables = {}
    for level, (name, modes) in enumerate(fit.predictor.effects.items()):
        _, subjects, first_places = problem.slots(level)
        places = np.add.outer(first_places, np.arange(len(modes.columns)))
        values = eta[:, subjects[:, None], places].reshape(-1, len(modes.columns))
        groups = modes.index.to_frame(index=False).iloc[np.tile(np.arange(len(modes)), count)]
        groups.insert(0, "draw", np.repeat(np.arange(1, count + 1), len(modes)))
        tables[name] = pd.DataFrame(values, pd.MultiIndex.from_frame(groups), modes.columns)
        if problem.model.mixture and not level:
            tables[name][MIX] = class_column(problem.model, classes[:, subjects].ravel())
    return tables
