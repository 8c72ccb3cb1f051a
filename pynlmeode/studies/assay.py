"""From true values to what an assay reports: a draw of the response, its own scale, and censoring."""

from __future__ import annotations

from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.data.columns import find_column, find_with_aliases, numeric
from pynlmeode.errors import DataError, ModelError
from pynlmeode.likelihood.whitening import Whitening
from pynlmeode.model.distributions import Normal
from pynlmeode.model.model import Endpoint, by_endpoint
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.residual import Series
from pynlmeode.results.response_distributions import ResponseDistributions, Stated
from pynlmeode.results.response_scale import response_giving

_WHEN = "for a simulated subject"


class Truncation(NamedTuple):
    """For each of an assay's rows, a LIMIT that no value passes."""

    applies: NDArray
    limit: NDArray  # on the formula's scale
    side: NDArray  # 1 for a floor, and -1 for a ceiling


class Assay:
    """Measures these ``rows`` of a problem's data. Arrays have a row for each replicate and a column for each of them.

    ``earlier`` lends its limits of quantification to endpoints for which this data shows none.
    """

    def __init__(self, problem: Problem, rows: NDArray, earlier: Assay | None = None) -> None:
        self.problem = problem
        self.rows = rows
        self.endpoint = problem.observations.endpoint[rows]
        self.flag = find_column(problem.data, "CENS", problem.model.columns)  # the CENS column, if there is one
        self._columns = problem.observations.columns
        self._earlier = earlier

    def _role(self, role: str) -> NDArray:
        """The role's numbers on these rows; NaN if no column has it."""
        data = self.problem.data
        column = find_with_aliases(data, [role], self.problem.model.columns).get(role)
        return numeric(data, column)[self.rows] if column else np.full(len(self.rows), np.nan)

    def _endpoints(self) -> list[tuple[Endpoint, NDArray | slice]]:
        """Each endpoint, with an index that picks its own among these rows."""
        endpoints = self.problem.model.endpoints
        if len(endpoints) == 1:
            return [(endpoints[0], slice(None))]  # a slice copies nothing
        return [(endpoint, self.endpoint == k) for k, endpoint in enumerate(endpoints)]

    # The response's distribution

    @cached_property
    def distributions(self) -> ResponseDistributions:
        """Those of these rows. ``outputs`` below are the solver's values that they take."""
        return ResponseDistributions(self.problem, self.rows)

    def mean(self, outputs: NDArray) -> NDArray:
        """The mean of each measurement, on the formula's scale."""
        self.distributions.stated(outputs, _WHEN)  # refuses arguments that are out of range
        return outputs[:, :, 0]

    def draw(self, theta: NDArray, outputs: NDArray, rng: np.random.Generator) -> NDArray:
        """A value from each measurement's distribution, on the formula's scale."""
        stated = self.distributions.stated(outputs, _WHEN)
        if self.distributions.is_normal.any():
            y = self._normal(theta, outputs[:, :, 0], self.distributions.sd(theta, outputs, stated), rng)
        else:
            y = np.empty(outputs.shape[:2])
        for one in stated:
            if not isinstance(one.distribution, Normal):
                y[:, one.own] = self._not_normal(one, rng)
        return y

    @cached_property
    def _whitening(self) -> Whitening | None:
        structure = self.problem.model.correlation
        return Whitening(Series(self.problem.observations, self.rows, structure)) if structure else None

    def _normal(self, theta: NDArray, mean: NDArray, sd: NDArray, rng: np.random.Generator) -> NDArray:
        """mean + sd z, where the standard normal z have the residuals' correlation, and keep within any LIMIT."""
        z = rng.standard_normal(mean.shape)
        if self._whitening is not None:
            if np.isnan(self._whitening.set(self.problem.parameters.correlation(theta))):
                raise ModelError("The correlation parameters describe no correlation matrix on this design.")
            z = self._whitening.colour(z.T).T
        if self._truncation is not None:
            from scipy.special import log_ndtr, ndtri_exp

            own = self._truncation.applies
            limit = self._truncation.limit[own]
            side = self._truncation.side[own]
            with np.errstate(all="ignore"):
                bound = side * (limit - mean[:, own]) / np.broadcast_to(sd, z.shape)[:, own]
            bound = np.nan_to_num(bound, posinf=0)
            # P(Z > z') = P(Z > z) P(Z > bound) maps a normal z to one beyond the bound, however far out that is.
            z[:, own] = -side * ndtri_exp(log_ndtr(-side * z[:, own]) + log_ndtr(-bound))
        z *= sd
        return np.add(z, mean, out=z)

    def _not_normal(self, stated: Stated, rng: np.random.Generator) -> NDArray:
        """One endpoint's draws. Where it is truncated, they are by the inverse of the CDF within the LIMIT."""
        own, distribution, arguments = stated
        if self.problem.model.correlation is not None:
            raise ModelError(f"A {distribution.name} response cannot have correlated residuals. Remove correlation=.")
        try:
            y = distribution.draw(rng, *arguments)
        except ModelError:
            raise
        except ValueError as error:  # NumPy has no count for a mean past 1e18
            largest = np.argmax(np.max(np.abs(arguments), axis=(0, 1)))
            place = self._columns.place(self.rows[own][[largest]])
            raise ModelError(f"{distribution.name}'s arguments are too large to draw from, at {place}.") from error
        if self._truncation is None or not self._truncation.applies[own].any():
            return y

        if distribution.discrete:
            distribution.refuse_censoring()
        applies, limit, side = (part[own] for part in self._truncation)
        whole = distribution.in_scipy(*arguments)
        is_floor = side > 0
        possible = np.where(is_floor, whole.sf(limit), whole.cdf(limit))
        impossible = applies & ~(possible > 0).all(axis=0)
        if impossible.any():
            raise ModelError(
                f"{distribution.name} leaves no probability within LIMIT for a simulated subject, at "
                f"{self._columns.place(self.rows[own][impossible])}. Check LIMIT and the parameters."
            )
        tail = possible * (1 - rng.random(y.shape))
        return np.where(applies, np.where(is_floor, whole.isf(tail), whole.ppf(tail)), y)

    @cached_property
    def _truncation(self) -> Truncation | None:
        """As the likelihood has it; None if no row is truncated."""
        observations = self.problem.observations
        truncated = observations.truncated(self.rows)
        if not truncated.any():
            return None
        limit = observations.limits[self.rows]
        side = np.ones(len(limit))
        if observations.raw is not None:
            side[limit > observations.raw[self.rows]] = -1
        return Truncation(truncated, self.on_scale(limit), side)

    # Scales

    def on_scale(self, raw: NDArray) -> NDArray:
        """The formula's left side, for these values of the response."""
        y = np.empty(raw.shape)
        for endpoint, own in self._endpoints():
            y[..., own] = self.problem.observations.on_scale(endpoint, raw[..., own], self.rows[own])
        return y

    def response(self, y: NDArray) -> NDArray:
        """The response that gives these values of the formula's left side."""
        if all(endpoint.response.op == "symbol" for endpoint in self.problem.model.endpoints):
            return y
        raw = np.empty(y.shape)
        with np.errstate(all="ignore"):
            for endpoint, own in self._endpoints():
                raw[..., own] = response_giving(self.problem.observations, endpoint, y[..., own], self.rows[own])
        bad = np.isnan(raw) & ~np.isnan(y)
        if bad.any():
            place = self._columns.place(self.rows[np.atleast_2d(bad).any(axis=0)])
            raise ModelError(f"No response gives the value simulated for the formula's left side at {place}.")
        return raw

    # Censoring

    @cached_property
    def limits(self) -> NDArray:
        """Each row's lower and upper limit of quantification, on the response's scale; infinite if it has none."""
        model = self.problem.model
        self._refuse_ranges()
        lower = self._limits(1, "LLOQ")
        upper = self._limits(-1, "ULOQ")
        for endpoint, own in self._endpoints():
            lloq = by_endpoint(model.lloq, endpoint.key)
            if endpoint.distribution.discrete:  # a column of limits is meant for the other endpoints
                if lloq is not None or self.problem.observations.censored_side[self.rows[own]].any():
                    endpoint.distribution.refuse_censoring()
                lower[own] = upper[own] = np.nan
            elif lloq is not None:
                lower[own] = np.fmax(lower[own], lloq)
        return np.array([np.where(np.isnan(lower), -np.inf, lower), np.where(np.isnan(upper), np.inf, upper)])

    def _refuse_ranges(self) -> None:
        """Refuse an assay that reports ranges such as 2 to 4 as well as values beyond them.

        An interval with nothing reported beyond it, such as 0 to the limit of quantification, is ordinary censoring.
        """
        observations = self.problem.observations
        far_end = observations.limits[self.rows]
        if observations.raw is None or np.isnan(far_end).all():
            return
        reported = observations.raw[self.rows]
        censoring = observations.censored_side[self.rows]
        for k in range(len(self.problem.model.endpoints)):
            own = (self.endpoint == k) & ~np.isnan(reported)
            for side in (1, -1):  # multiplying by -1 turns a limit above into one below
                intervals = own & (censoring == side)
                lowest_measured = np.min(side * reported[own & (censoring == 0)], initial=np.inf)
                lowest_censored = np.min(side * reported[intervals], initial=np.inf)
                inner = intervals & ((lowest_measured < side * far_end) | (lowest_censored <= side * far_end))
                if inner.any():
                    raise DataError(
                        f"LIMIT makes an interval of {self._columns.place(self.rows[inner])}, and other values lie "
                        "beyond it. Such interval censoring cannot be simulated, as the data does not say which "
                        "interval a new value would be reported in. Use pn.simulate(..., censor=False), and group "
                        "the values yourself."
                    )

    def _limits(self, side: int, role: str) -> NDArray:
        """The limits of quantification below (``side`` 1) or above (-1); NaN where there is none.

        A censored row shows its limit. The others have it in the column with this role, or share their endpoint's.
        """
        earlier = self._earlier
        if not (self.flag or (earlier and earlier.flag)):
            return np.full(len(self.rows), np.nan)
        limits = self._role(role)
        if self.problem.observations.raw is not None:
            raw = self.problem.observations.raw[self.rows]
            limits = np.where((self._role("CENS") == side) & ~np.isnan(raw), raw, limits)
        for k, endpoint in enumerate(self.problem.model.endpoints):
            if endpoint.distribution.discrete:
                continue
            own = self.endpoint == k
            known = limits[own]
            if earlier and np.isnan(known).all():
                lower, upper = earlier.limits
                known = (lower if side == 1 else upper)[earlier.endpoint == k]
            known = np.unique(known[np.isfinite(known)])
            if not len(known) or not np.isnan(limits[own]).any():
                continue
            if len(known) > 1:
                raise DataError(
                    f"{endpoint.qualified(endpoint.column)} has several limits of quantification {known[:5].tolist()}, "
                    f"and some rows do not show theirs. Give each row's in a column {role}."
                )
            limits[own & np.isnan(limits)] = known[0]
        return limits

    @property
    def censors(self) -> bool:
        """Whether any row has a limit of quantification."""
        return bool(np.isfinite(self.limits).any())

    def censored(self, raw: NDArray) -> tuple[NDArray, NDArray]:
        """The values as reported, with the limit in place of any beyond it; and CENS: 1 below, -1 above."""
        lower, upper = self.limits
        return np.clip(raw, lower, upper), (raw < lower).astype(np.int64) - (raw > upper)

    def reported_limit_column(self) -> NDArray:
        """LIMIT for simulated data: kept where it truncates, and blank where it was one real value's interval.

        Left on a row that comes out uncensored, an interval's end would be read as a truncation.
        """
        observations = self.problem.observations
        return np.where(observations.truncated(self.rows), observations.limits[self.rows], np.nan)
