"""Multiple imputation of the PK parameters: draws of them, and the PD fits at those draws pooled by Rubin's rules."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.transforms import FOLDED, Transform
from pynlmeode.results import inference
from pynlmeode.results.fit import Fit

_SINGULAR = 1e-10  # an eigenvalue below this share of the largest is rounding error


class Imputation(NamedTuple):
    """The PD stage's ``fit`` with the PK parameters held at ``pk_values``, which are as a fit's ``estimate.values``."""

    pk_values: NDArray
    fit: Fit


def pk_draws(pk: Fit, count: int, rng: np.random.Generator) -> Iterator[NDArray]:
    """Draws of the PK fit's ``values``: jointly normal, with each on the scale where its estimate is most so."""
    parameters = pk.problem.parameters
    values = pk.estimate.values
    uncertain = np.flatnonzero(np.diag(pk.estimate.covariance) > 0)
    if not len(uncertain) and parameters.size:
        raise ModelError("imputations draws from the PK fit's standard errors, but that fit has none.")

    # The fixed effects are on that scale already. The covariance of the rest gets there by the delta method.
    scales = {k: parameters.scales[k] for k in uncertain if k >= len(parameters.fixed)}
    centre = values.copy()
    derivatives = np.ones(len(values))
    for k, scale in scales.items():
        centre[k] = scale.forward(values[k])
        derivatives[k] = scale.slope(centre[k])
    covariance = (pk.estimate.covariance / np.outer(derivatives, derivatives))[np.ix_(uncertain, uncertain)]

    for _ in range(count):
        drawn = centre.copy()
        if len(uncertain):
            drawn[uncertain] = rng.multivariate_normal(centre[uncertain], covariance, check_valid="ignore")
        for k, scale in scales.items():
            drawn[k] = scale.inverse(drawn[k])
        shares = parameters.shares  # as drawn, they need not sum to 1
        drawn[parameters.share_rows], _ = shares.values(shares.coordinates(drawn[parameters.share_rows]))
        yield drawn


class Pooled:
    """The PD stage's estimates, pooled over m imputations, each on the scale of its interval (Rubin 1987).

    With W the mean squared SE and B the variance of the estimates, the variance is W + (1 + 1/m) B, on
    (m - 1) (1 + W / ((1 + 1/m) B))^2 degrees of freedom. Those cannot be more than the plain fit ``pd`` has.

    values, errors, df: for each of the PD stage's parameters, as a fit's ``estimate.values``, their SEs, and so on.
    """

    def __init__(self, pk: Fit, pd: Fit, imputations: Sequence[Imputation]) -> None:
        self._pk = pk
        self._pd = pd
        self._imputations = imputations
        parameters = pd.problem.parameters
        self._free = np.flatnonzero(~parameters.held)
        tables = [one.fit.estimates for one in imputations]
        estimates = np.array([table["estimate"] for table in tables])
        ses = np.array([table["se"] for table in tables])

        n = len(parameters.names)
        self._natural = parameters.natural(pd.estimate.values)
        self._sd = np.full(n, np.nan)  # on the scale of the interval
        self.df = np.array(pd.estimate.df or np.full(n, np.inf))
        with np.errstate(all="ignore"):
            for k in self._free:
                self._natural[k], self._sd[k], df = _by_rubins_rules(estimates[:, k], ses[:, k], parameters.scales[k])
                self.df[k] = min(df, self.df[k])

            self.values = pd.estimate.values.copy()
            self.errors = self._sd.copy()
            for k in self._free:
                scale = parameters.scales[k]
                is_on_that_scale = k < len(parameters.fixed) and parameters.fixed[k].transform is not FOLDED
                if is_on_that_scale:
                    self.values[k] = scale.forward(self._natural[k])
                else:
                    self.values[k] = self._natural[k]
                    self.errors[k] *= scale.slope(scale.forward(self._natural[k]))

    def intervals(self, level: float) -> pandas.DataFrame:
        """As ``Fit.intervals``."""
        table = self._pd.intervals(level)
        margins = self._sd * inference.quantile(level, self.df)
        with np.errstate(all="ignore"):
            for k in self._free:
                scale = self._pd.problem.parameters.scales[k]
                estimate = self._natural[k]
                centre = scale.forward(estimate)
                se = self._sd[k] * scale.slope(centre)
                limits = scale.inverse(centre - margins[k]), scale.inverse(centre + margins[k])
                table.iloc[k] = estimate, se, 100 * se / abs(estimate), *limits
        return table

    def covariances(self) -> tuple[NDArray, NDArray]:
        """The covariance of ``values``; and that of the PK fit's values with them, as (PK parameters, PD parameters).

        The second is the sample covariance S_12 over the imputations. The draws' own sample covariance S_11 is not
        quite the PK fit's V, so it is rescaled to V^(1/2) S_11^(-1/2) S_12, which keeps the whole matrix positive.
        """
        m = len(self._imputations)
        pd_deviations = _centred([one.fit.estimate.values for one in self._imputations])
        within = np.mean([one.fit.estimate.covariance for one in self._imputations], axis=0)
        total = within + (1 + 1 / m) * pd_deviations.T @ pd_deviations / (m - 1)
        with np.errstate(all="ignore"):
            to_pooled_errors = self.errors / np.sqrt(np.diag(total))

        pk_covariance = self._pk.estimate.covariance
        drawn = np.flatnonzero(np.diag(pk_covariance) > 0)
        pk_errors = np.sqrt(np.diag(pk_covariance)[drawn])
        pk_correlation = pk_covariance[np.ix_(drawn, drawn)] / np.outer(pk_errors, pk_errors)
        pk_deviations = _centred([one.pk_values[drawn] for one in self._imputations]) / pk_errors
        rescaling = _power(pk_correlation, 0.5) @ _power(pk_deviations.T @ pk_deviations / (m - 1), -0.5)
        cross = np.zeros((len(pk_covariance), len(total)))
        cross[drawn] = pk_errors[:, None] * (rescaling @ pk_deviations.T @ pd_deviations) / (m - 1)
        return total * np.outer(to_pooled_errors, to_pooled_errors), cross * to_pooled_errors


def _by_rubins_rules(estimates: NDArray, ses: NDArray, scale: Transform) -> tuple[float, float, float]:
    """One parameter's pooled estimate on the natural scale, its SE on ``scale``, and the degrees of freedom."""
    m = len(estimates)
    values = scale.forward(estimates)
    within = np.mean((ses / scale.slope(values)) ** 2)
    if np.isnan(within):  # on a boundary in some refit
        return estimates.mean(), np.nan, np.inf
    between = (1 + 1 / m) * values.var(ddof=1)
    return scale.inverse(values.mean()), np.sqrt(within + between), (m - 1) * (1 + within / between) ** 2


def _centred(rows: Sequence[NDArray]) -> NDArray:
    return np.array(rows) - np.mean(rows, axis=0)


def _power(matrix: NDArray, exponent: float) -> NDArray:
    """A power of a covariance matrix, within the directions in which it is not zero."""
    variances, axes = np.linalg.eigh(matrix)
    kept = variances > _SINGULAR * variances.max(initial=0)
    return axes[:, kept] * variances[kept] ** exponent @ axes[:, kept].T
