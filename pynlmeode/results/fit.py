"""``Fit``: an estimate with its model and data. Whatever is derived is worked out when first asked for."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.expression import label
from pynlmeode.model.model import Model
from pynlmeode.model.transforms import FOLDED
from pynlmeode.problem.grid import Grid
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.seam import PREDICTION_RTOL, Numerics
from pynlmeode.results import inference, saving
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.individual import Individual
from pynlmeode.results.prediction import Output, Predictor, effect_tables, on_rows, refuse_chance_match
from pynlmeode.results.residuals import Residuals
from pynlmeode.results.states import states
from pynlmeode.results.summary import Summary, summarise


class Fit:
    """A fitted model. Names follow statsmodels where it has one.

    ``ofv`` is NONMEM's objective: -2 ``llf`` less N log(2 pi). ``messages`` holds whatever the fit warned of.
    """

    def __init__(self, problem: Problem, settings: Settings, estimate: Estimate) -> None:
        self.settings, self.estimate, self._parameters = settings, estimate, problem.parameters
        self.model, self.data, self.method = problem.model, problem.data, settings.method
        self.ofv, self.converged, self.messages = estimate.ofv, estimate.converged, list(estimate.messages)
        self.iterations, self.evaluations, self.seconds = estimate.iterations, estimate.evaluations, estimate.seconds
        self.nobs = len(problem.rows)
        self.n_censored = int(np.count_nonzero(problem.censoring))
        self.n_parameters = problem.parameters.size
        self._free = np.flatnonzero([not c.held for c in self._parameters.fixed])
        if not problem.sequential:
            self.problem = problem

    @cached_property
    def problem(self) -> Problem:
        """The model bound to the data; for the package's own use."""
        return Problem(self.model, self.data, parameters=self._parameters)

    # The likelihood

    @property
    def _effective(self) -> int:
        return self.nobs - self.n_censored - len(self._free) * self.settings.reml

    @property
    def llf(self) -> float:
        """The log-likelihood, in the method's approximation."""
        return -0.5 * (self.ofv + self._effective * math.log(2 * math.pi))

    @property
    def aic(self) -> float:
        """Akaike's criterion, from ``llf``."""
        return 2 * (self.n_parameters - self.llf)

    @property
    def bic(self) -> float:
        """Schwarz's criterion, with N the number of uncensored observations."""
        return self.n_parameters * math.log(max(self._effective, 1)) - 2 * self.llf

    @property
    def subject_ofv(self) -> pd.Series:
        """Each subject's share of ``ofv``; not defined for Lindstrom-Bates."""
        return pd.Series(self.estimate.subject_ofv, self.problem.slots(0)[0], name="ofv")

    # Parameters

    @cached_property
    def _labels(self) -> pd.Index:
        return pd.Index([self._parameters.fixed[k].label for k in self._free])

    @cached_property
    def _errors(self) -> NDArray:
        """Standard errors of the values. Under ML, R's summary scales the coefficients' by sqrt(N / (N - p))."""
        errors = np.sqrt(np.abs(np.diag(self.estimate.covariance)))
        if self.method == "lb" and not self.settings.reml and self.nobs > len(self._free):
            errors[self._free] *= math.sqrt(self.nobs / (self.nobs - len(self._free)))
        return errors

    @cached_property
    def _labelled(self) -> tuple[NDArray, NDArray]:
        """The values on the scales of their labels, and the slope of that map; a diffusion is estimated unlogged."""
        values, slopes = self.estimate.values.copy(), np.ones(len(self.estimate.values))
        for k, c in enumerate(self._parameters.fixed):
            if c.transform is FOLDED:
                transform = self.model.parameters[c.owner].transform
                values[k] = transform.forward(max(values[k], 1e-300))
                slopes[k] = 1 / transform.slope(values[k])
        return values, slopes

    @property
    def params(self) -> pd.Series:
        """The estimated fixed effects, on the transformed scale."""
        return pd.Series(self._labelled[0][self._free], self._labels)

    @property
    def bse(self) -> pd.Series:
        """The standard errors of ``params``."""
        return pd.Series((self._errors * self._labelled[1])[self._free], self._labels)

    def cov_params(self, everything: bool = False) -> pd.DataFrame:
        """The covariance of ``params``; with ``everything``, also of the SDs, correlations and residual parameters."""
        kept = np.flatnonzero(~self._parameters.held) if everything else self._free
        labels, matrix = np.array(self._parameters.labels)[kept], self.estimate.covariance[np.ix_(kept, kept)]
        scale = self._labelled[1][kept]
        if self.method == "lb" and not self.model.levels:  # as R's gnls
            scale = self._errors[kept] / np.sqrt(np.diag(matrix))
        return pd.DataFrame(matrix * np.outer(scale, scale), labels, labels)

    @cached_property
    def df_resid(self) -> pd.Series:
        """Denominator degrees of freedom for each of ``params``: R's for Lindstrom-Bates, and otherwise infinite."""
        if self.method != "lb":
            return pd.Series(np.inf, self._labels)
        slopes = self._residuals.slopes[0][:, : len(self._free)]
        return pd.Series(inference.denominator_df(self.problem, slopes, self.terms), self._labels)

    @property
    def terms(self) -> list[str]:
        """The term that each of ``params`` belongs to."""
        fixed = [self._parameters.fixed[k] for k in self._free]
        return [f"{c.owner}.{c.column.term}" if c.column.term else c.label for c in fixed]

    @property
    def tvalues(self) -> pd.Series:
        """``params`` over their standard errors."""
        return self.params / self.bse

    @property
    def pvalues(self) -> pd.Series:
        """Two-sided, for each of ``params`` being zero."""
        return pd.Series(inference.p_value(self.tvalues.to_numpy() ** 2, 1, self.df_resid.to_numpy()), self._labels)

    def t_table(self) -> pd.DataFrame:
        """R's table of the fixed effects: ``estimate se df t p``."""
        return pd.DataFrame(
            {"estimate": self.params, "se": self.bse, "df": self.df_resid, "t": self.tvalues, "p": self.pvalues}
        )

    def _margins(self, level: float) -> NDArray:
        margins = inference.quantile(level) * self._errors
        if self.method == "lb":
            margins[self._free] = inference.quantile(level, self.df_resid.to_numpy()) * np.sqrt(
                np.diag(self.cov_params())
            )
        return margins

    def conf_int(self, alpha: float = 0.05) -> pd.DataFrame:
        """Wald intervals for ``params``, in columns 0 and 1."""
        margins = (self._margins(1 - alpha) * self._labelled[1])[self._free]
        return pd.DataFrame({0: self.params - margins, 1: self.params + margins})

    def intervals(self, level: float = 0.95) -> pd.DataFrame:
        """Every parameter on its natural scale: ``estimate se rse lower upper``, with ``rse`` in percent."""
        parameters, values = self._parameters, self.estimate.values
        natural, errors = parameters.natural(values), self._errors.copy()
        with np.errstate(all="ignore"):
            errors[: len(parameters.fixed)] *= [
                c.transform.slope(v) for c, v in zip(parameters.fixed, values, strict=False)
            ]
            columns = [
                natural,
                errors,
                100 * errors / np.abs(natural),
                *inference.intervals(parameters, values, self._margins(level)),
            ]
        return pd.DataFrame(np.transpose(columns), parameters.names, ["estimate", "se", "rse", "lower", "upper"])

    @property
    def estimates(self) -> pd.DataFrame:
        """``intervals()`` at 95%. A held parameter, or one on a boundary, has no standard error."""
        return self.intervals()

    @property
    def condition_number(self) -> float:
        """The ratio of the largest to the smallest eigenvalue of the estimates' correlation matrix."""
        known = np.diag(self.estimate.covariance) > 0
        matrix = self.estimate.covariance[np.ix_(known, known)]
        return float(np.linalg.cond(matrix / np.sqrt(np.outer(*[np.diag(matrix)] * 2)))) if known.any() else math.nan

    def start_values(self) -> dict[str, float]:
        """The estimates as a ``start`` for another fit. Those on a boundary are left to the defaults."""
        parameters, values = self._parameters, self.estimate.values
        edge = np.isnan(self._errors) & ~parameters.held & ~np.isnan(self._errors).all()
        edge[: len(parameters.fixed)] &= [c.transform is FOLDED for c in parameters.fixed]
        at = len(parameters.fixed)
        for block in parameters.blocks:  # a singular start would stay singular
            own, at = slice(at + block.size, at + len(block.names)), at + len(block.names)
            edge[own] |= block.least_eigenvalue(values[own]) < 1e-3 or edge[own].any()
        usable = ~parameters.held & ~edge
        return {
            name: float(value)
            for name, value, use in zip(parameters.labels, self._labelled[0], usable, strict=True)
            if use
        }

    # Random effects

    @cached_property
    def predictor(self) -> Predictor:
        """The estimates, ready for other data; for the package's own use."""
        numerics = Numerics(min(self.settings.rtol, PREDICTION_RTOL), self.settings.solver)
        theta = self._parameters.vector(self.estimate.values)
        return Predictor(self._parameters, theta, effect_tables(self.problem, self.estimate.eta), numerics)

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """For each level of grouping, each group's conditional modes."""
        return {name: table.copy() for name, table in self.predictor.effects.items()}

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """For each level of grouping, the covariance of the random effects."""
        matrices = zip(self.predictor.effects.items(), self._parameters.covariances(self.predictor.theta), strict=True)
        return {name: pd.DataFrame(matrix, table.columns, table.columns) for (name, table), matrix in matrices}

    @property
    def random_effects_cov(self) -> dict[str, dict[Any, pd.DataFrame]]:
        """For each level and group, the covariance of its random effects given its data."""
        found: dict[str, dict[Any, pd.DataFrame]] = {}
        for level, (name, table) in enumerate(self.predictor.effects.items()):
            size, matrices = table.shape[1], self.estimate.eta_covariances
            found[name] = {
                group: pd.DataFrame(matrices[subject, at : at + size, at : at + size], table.columns, table.columns)
                for group, subject, at in zip(*self.problem.slots(level), strict=True)
            }
        return found

    @property
    def shrinkage(self) -> pd.Series:
        """1 - sd(modes) / SD for each random effect, by the name of its SD; and 1 - sd(IWRES), as ``"residual"``."""
        found: dict[str, float] = {}
        observed = np.diff(self.problem.first_output) > 0
        sds = (name for name in self._parameters.names if name.startswith("sd("))
        for level, (table, cov) in enumerate(zip(self.predictor.effects.values(), self.cov_re.values(), strict=True)):
            spread = table[observed[self.problem.slots(level)[1]]].std()
            found |= {
                next(sds): 1 - s / math.sqrt(v) if v > 0 else 1.0 for s, v in zip(spread, np.diag(cov), strict=True)
            }
        return pd.Series(found | {"residual": 1 - self.residuals(kind="pearson").std()})

    def coef(self, level: int | None = None) -> pd.DataFrame:
        """Each group's coefficients, fixed plus random, on the transformed scale; by default at the last level."""
        tables = list(self.predictor.effects.values())[:level]
        fixed = {c.name: value for c, value in zip(self._parameters.fixed, self._labelled[0], strict=False)}
        total = pd.DataFrame(fixed, tables[-1].index if tables else [0])
        for depth, table in enumerate(tables):
            outer = (
                total.index.droplevel(list(range(depth + 1, len(tables)))) if depth + 1 < len(tables) else total.index
            )
            for name, values in table.loc[outer].items():
                total[name] = total.get(name, 0) + values.to_numpy()
        return total.rename(columns={c.name: c.label for c in self._parameters.fixed})

    # Predictions and residuals

    def predict(
        self, data: pd.DataFrame | None = None, level: int | Sequence[int] | None = None, *, output: Output = None
    ) -> pd.Series | pd.DataFrame:
        """Predictions on the data's index, NaN on doses; by default on the fitted data, at the innermost level.

        ``level=0`` is the population, and a list of levels gives a column for each. A group that the fit has not
        seen has a population value only. ``output`` names other quantities, as in ``pn.predict``.
        """
        problem = self.predictor.bind(self.data if data is None else data, output)
        if np.any(np.asarray(level) != 0):
            refuse_chance_match(self.problem, data)
        if isinstance(level, Sequence) and not isinstance(level, str):
            return pd.concat(
                [on_rows(problem, self.predictor.values(problem, k), output) for k in level], axis=1, keys=level
            )
        return on_rows(problem, self.predictor.values(problem, level), output, "PRED" if level == 0 else "IPRED")

    def augmented_predictions(self, primary: str | None = None, points: int = 51) -> pd.DataFrame:
        """``PRED`` and ``IPRED`` on an even grid of ``primary`` (by default the time) for each group and endpoint."""
        grid, frames = Grid(self.model, self.data, primary), []
        for endpoint in range(len(self.model.endpoints)):
            model, frame, new = grid.frame(*grid.even(points), endpoint)
            problem = self.predictor.bind(frame, model=model)
            values = {
                name: on_rows(problem, self.predictor.values(problem, k)) for name, k in (("PRED", 0), ("IPRED", None))
            }
            kept = dict.fromkeys([*grid.observations.grouping, *filter(None, [model.endpoint]), grid.column])
            frames.append(frame[list(kept)].assign(**values).iloc[new])
        return pd.concat(frames, ignore_index=True)

    @cached_property
    def _residuals(self) -> Residuals:
        return Residuals(self.problem, self.predictor.theta, self.estimate.eta, self.predictor.numerics)

    def _by_observation(self, values: NDArray) -> pd.Series:
        order = np.argsort(self.problem.rows)
        return pd.Series(values[order], self.data.index[self.problem.rows[order]])

    def _fitted(self, level: int | None) -> NDArray:
        if level is None:
            return self._residuals.fitted
        return self.predictor.values(self.problem.twin("ignore") if self.problem.noise else self.problem, level)[:, 0]

    def fitted(self, level: int | None = None) -> pd.Series:
        """The fitted value of each observation; ``level=0`` is the population."""
        return self._by_observation(self._fitted(level))

    def _residual_values(self, level: int | None, kind: str) -> NDArray:
        values = self._residuals.measured - self._fitted(level)
        if kind in ("raw", "response"):
            return values
        if kind == "pearson":
            return values / self._residuals.sd
        if kind in ("normalized", "normalised"):
            return self._residuals.whitened(values[:, None])[:, 0]
        raise ModelError(f'kind must be "raw", "pearson" or "normalized", not {kind!r}.')

    def residuals(self, level: int | None = None, kind: str = "raw") -> pd.Series:
        """``"raw"``; ``"pearson"``, divided by the residual SD; or ``"normalized"``, also freed of correlation."""
        return self._by_observation(self._residual_values(level, kind))

    @property
    def fittedvalues(self) -> pd.Series:
        """``fitted()`` at the innermost level."""
        return self.fitted()

    @property
    def resid(self) -> pd.Series:
        """Raw ``residuals()`` at the innermost level."""
        return self.residuals()

    def acf(self, max_lag: int | None = None, kind: str = "pearson", endpoint: Any = None) -> pd.DataFrame:
        """The residuals' autocorrelation within groups, by lag in rows, with the number of ``pairs`` behind each."""
        values, keys = self._residual_values(None, kind), [one.key for one in self.model.endpoints]
        if endpoint is not None:
            if label(endpoint) not in keys:
                raise ModelError(f"The model has no endpoint {endpoint!r}.")
            own = self.problem.observations.endpoint[self.problem.rows] == keys.index(label(endpoint))
            values = np.where(own, values, np.nan)
        return self._residuals.autocorrelation(values, max_lag)

    def table(self) -> pd.DataFrame:
        """The data's rows with ``PRED IPRED IWRES CWRES``; residuals are NaN where nothing was measured."""
        predictions = self.predict(level=[0, None]).to_numpy()  # type: ignore[list-item]
        weighted = np.full((len(self.data), 2), np.nan)
        weighted[self.problem.rows] = np.c_[
            self._residual_values(None, "pearson"), self._residuals.conditional_weighted()
        ]
        return self.data.assign(
            PRED=predictions[:, 0], IPRED=predictions[:, -1], IWRES=weighted[:, 0], CWRES=weighted[:, 1]
        )

    def states(
        self,
        kind: str = "smoothed",
        times: ArrayLike | int | None = None,
        output: Output = None,
        data: pd.DataFrame | None = None,
    ) -> pd.DataFrame:
        """For a model with diffusion: each state and its SD (``<name>_sd``), at the subjects' modes.

        ``kind`` is ``"predicted"`` (given earlier measurements), ``"filtered"`` (and the present one) or
        ``"smoothed"`` (given all). The rows are the data's, or each subject's at ``times``; a whole number asks for
        that many even times. ``output`` names other quantities, whose SD is by the delta method.
        """
        return states(self.predictor, self.data if data is None else data, kind, times, output)

    def individualize(self, data: pd.DataFrame) -> Individual:
        """A new patient's random effects given their records, with the population's parameters as estimated."""
        return Individual(self.predictor, data, tuple(self.predictor.effects))

    # Showing and keeping

    def summary(self) -> Summary:
        """The fit as a report: print it, or show it in a notebook."""
        return summarise(self)

    def __repr__(self) -> str:
        state = "converged" if self.converged else "not converged" if self.settings.max_iter else "at the start"
        return f"<Fit by {self.method}, {state}: ofv {self.ofv:.3f}, {self.nobs} observations. See .summary()>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, data and results to one file, which ``pn.load`` reads."""
        saving.save(path, self.model, self.data, self._parameters.names, self.settings, self.estimate)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self.model, self.data, self.settings, self.estimate)


def _restore(model: Model, data: pd.DataFrame, settings: Settings, estimate: Estimate) -> Fit:
    return Fit(Problem(model, data), settings, estimate)


def load(path: str | PathLike[str]) -> Fit:
    """Read a fit that ``Fit.save`` wrote. Nothing in the file is executed."""
    return Fit(*saving.load(path))
