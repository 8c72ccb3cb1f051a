"""The joint density for normal residuals whose correlation is not Markov, as Lindstrom-Bates can fit."""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.moments import MEAN, VARIANCE
from pynlmeode.likelihood.whitening import Whitening


def correlated_deviances(density: JointDensity) -> NDArray:
    """The deviance of every run in every copy of the subjects, at the density's theta and eta.

    Given those before it, a residual is normal, with the SD that ``Whitening`` finds.
    """
    problem = density.problem
    evaluator = density.evaluator
    theta = np.atleast_2d(density.theta)[0].copy()
    whitening = Whitening(problem.series)
    whitening.set(problem.parameters.correlation(theta))
    moments = evaluator.evaluate(theta, density.eta)[:, :, 0].reshape(evaluator.copies, -1, 2)
    variance = moments[:, :, VARIANCE].T
    innovations = whitening.whiten((problem.y - moments[:, :, MEAN]).T / np.sqrt(variance))
    by_observation = innovations**2 + np.log(variance * whitening.conditional_sd[:, None] ** 2)
    return np.concatenate([np.bincount(problem.run, copy, len(problem.design.x)) for copy in by_observation.T])
