"""Any fit's exact likelihood, and its distance from the exact estimates."""

from __future__ import annotations

import warnings
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pynlmeode.errors import ConvergenceWarning, DataWarning, ModelError, warn
from pynlmeode.estimators.refitting import fit_like
from pynlmeode.likelihood.observation_model import omitted_constants
from pynlmeode.results.conditional import exact_likelihood
from pynlmeode.results.fit import Fit
from pynlmeode.results.methods import IMP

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


def check_approximation(fit: Fit, seed: int = 1) -> pd.DataFrame:
    """How far the fit's estimates are from those of exact maximum likelihood, in standard errors.

    A distance under 0.3 hardly changes an interval's coverage. For a larger one, fit by ``"imp"``. For a fit that is
    exact already, the distances show its Monte Carlo noise.

    Parameters
    ----------
    fit
        A fit by any method. Any priors are kept, and REML is compared with ML.
    seed
        Of the importance sampling.

    Returns
    -------
    DataFrame
        A row for each parameter that is not held: the fit's ``estimate``, the ``exact`` one, its ``se`` from the
        Hessian, and the ``distance``, which is (estimate - exact) / se. Where the exact estimate has no standard error,
        as for an SD of zero, ``se`` is the fit's own.

    Examples
    --------
    >>> print(fit.check_approximation().loc["V", "distance"].round(1))
    0.1
    """
    fit.refuse_two_stages("check_approximation")
    correlation = fit.initial_model.correlation
    if correlation is not None and not correlation.markov:
        raise ModelError(
            f"check_approximation cannot maximise the likelihood with {type(correlation).__name__}. "
            "pn.importance_likelihood(fit) gives its exact value at the estimates."
        )
    exact = made_exact(fit, covariance="hessian", seed=seed)
    if not exact.converged:
        warn(f"The exact fit has not converged ({exact.status}), so the distances are rough.", ConvergenceWarning)
    table = pd.DataFrame({"estimate": fit.estimates["estimate"], "exact": exact.estimates["estimate"]})
    table["se"] = exact.estimates["se"].fillna(fit.estimates["se"])
    table["distance"] = (table["estimate"] - table["exact"]) / table["se"]
    return table.loc[[entry.name for entry in fit.problem.parameters.table if not entry.held]]


def made_exact(fit: Fit, **options: Any) -> Fit:
    """The same model and data by ``"imp"``, from this fit's estimates. It does not repeat the fit's warnings."""
    with (
        warnings.catch_warnings(action="ignore", category=ConvergenceWarning),
        warnings.catch_warnings(action="ignore", category=DataWarning),
    ):
        model = fit.model.following(fit.problem.model.old_rules)
        return fit_like(fit, model, fit.data, method=IMP.name, multistart=0, **options)
