"""Bartlett's correction of the likelihood-ratio test of a covariate, which is otherwise too liberal in a small study.

In a normal linear model of n units, with m coefficients of which q are tested, the statistic times
(n - m + q / 2 - 1) / n is chi-square to order 1 / n^2 (Bartlett 1937). A covariate of a parameter that varies between
subjects is such a regression, with the subjects as its units. Any other is judged by the observations.
"""

from __future__ import annotations

import numpy as np

from pynlmeode.model.language.expression import names, symbol
from pynlmeode.results.fit import Fit
from pynlmeode.studies.search.effects import CovariateEffect, columns_in, varying


def bartlett_factor(fit: Fit, effect: CovariateEffect, df: int, is_added: bool) -> float:
    """What multiplies the change in the objective, when an effect with ``df`` coefficients joins or leaves the fit."""
    problem = fit.problem
    units = problem.n_subjects if _is_between_subjects(fit, effect) else len(problem.rows)
    own = max(sum(coefficient.owner == effect.owner for coefficient in problem.parameters.fixed), 1)
    in_larger_model = own + df if is_added else own
    return max(units - in_larger_model + df / 2 - 1, 1) / units


def _is_between_subjects(fit: Fit, effect: CovariateEffect) -> bool:
    """Whether the effect's parameter has a random effect, and its columns are constant within each subject."""
    model = fit.initial_model
    problem = fit.problem
    rests_on = {effect.parameter, *names([model.system.resolve(symbol(effect.parameter))])}
    if not model.levels or rests_on.isdisjoint(varying(model)):
        return False
    is_same_subject = np.diff(problem.subject) == 0
    codes = [problem.observations.columns.codes(symbol(name))[0][problem.rows] for name in columns_in(effect.terms)]
    return not any(np.diff(one)[is_same_subject].any() for one in codes)
