"""From a method's record to its approximation of the likelihood."""

from __future__ import annotations

import numpy as np

from pynlmeode.likelihood.evaluator import Evaluator
from pynlmeode.likelihood.foce import fo, foce, focei
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.marginal import MarginalLikelihood
from pynlmeode.results.estimate import Settings


def approximation(evaluator: Evaluator, settings: Settings) -> MarginalLikelihood:
    """The approximation to the data's likelihood that the method's record describes. Most are imported here."""
    method = settings.estimator
    if method.is_sampled and evaluator.problem.n_effects:
        from pynlmeode.likelihood.importance.likelihood import ImportanceSampled

        return ImportanceSampled(JointDensity(evaluator), np.random.default_rng(settings.seed))
    if method.uses_points:
        from pynlmeode.likelihood.quadrature import quadrature

        return quadrature(evaluator, settings.points)
    if method.exact_hessian or method.is_sampled:
        from pynlmeode.likelihood.laplace import laplace

        return laplace(evaluator, method.interaction, settings.floor)
    if not method.uses_modes:
        return fo(evaluator)
    return focei(evaluator) if method.interaction else foce(evaluator)
