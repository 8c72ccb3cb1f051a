"""A fit's exact likelihood, by importance sampling."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.likelihood.observation_model import omitted_constants
from pynlmeode.results.conditional import exact_likelihood
from pynlmeode.results.fit import Fit

FEW_DRAWS = 50  # with fewer effective draws, the Monte Carlo error is itself unreliable


class Likelihood(NamedTuple):
    """``llf`` and ``ofv`` as in a fit, the Monte Carlo standard error of each, and the fewest effective draws."""

    llf: float
    llf_se: float
    ofv: float
    ofv_se: float
    effective_draws: float


def importance_likelihood(fit: Fit, draws: int | None = None, seed: int = 0) -> Likelihood:
    """The likelihood at a fit's estimates, free of its method's approximation. It is comparable between methods.

    Parameters
    ----------
    fit
        A fit by any method. Any priors are left out.
    draws
        The fewest for each subject. By default each gets as many as it needs, as under ``method="imp"``.
    seed
        Of the random numbers.

    Returns
    -------
    Likelihood
        A named tuple: ``llf``, ``llf_se``, ``ofv``, ``ofv_se`` and ``effective_draws``.

    Examples
    --------
    >>> model = pn.Model("conc ~ SSfol(Dose, Time, lKe, lKa, lCl)", random=pn.PdDiag("lKa + lCl ~ 1"), groups="Subject")
    >>> fit = pn.fit(model, pn.datasets.load("theoph"))
    >>> round(pn.importance_likelihood(fit).ofv - fit.ofv)
    1
    """
    fit.refuse_two_stages("pn.importance_likelihood")
    if draws is not None and draws < 2:
        raise ModelError("draws must be at least 2.")
    with np.errstate(all="ignore"):
        integral = exact_likelihood(fit, seed).integrate(fit.predictor.theta, draws=draws)
    fewest = float(integral.effective_draws.min())
    if fewest < FEW_DRAWS:
        warn(
            f"One subject has only {fewest:.0f} effective draws, so the error may be greater than stated. "
            "Ask for more draws.",
            ConvergenceWarning,
        )
    ofv = float(integral.values.sum())
    llf = -0.5 * (ofv + float(omitted_constants(fit.problem).sum()))
    return Likelihood(llf, integral.error / 2, ofv, integral.error, fewest)
