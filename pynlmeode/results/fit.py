"""``Fit``: an estimate with its model and data. Whatever is derived is worked out when first asked for."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any, ClassVar, TypeGuard, cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import PREDICTION_RTOL, Numerics
from pynlmeode.model.language.expression import label
from pynlmeode.model.mixture import MIX
from pynlmeode.model.model import Model
from pynlmeode.model.preparation import RowChoice
from pynlmeode.model.transforms import Kind
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.rows import Source
from pynlmeode.results import conditional, dependence, migrations, saving
from pynlmeode.results.classes import MixtureIndividual, MixturePredictor, for_population
from pynlmeode.results.estimate import Estimate, Settings
from pynlmeode.results.fitted_model import fitted_at, model_at
from pynlmeode.results.grid import Grid
from pynlmeode.results.individual import Individual
from pynlmeode.results.own_records import OwnRecords
from pynlmeode.results.parameter_estimates import ParameterEstimates
from pynlmeode.results.prediction import Output, Predictor, effect_tables, on_rows, output_names
from pynlmeode.results.probabilities import bound_for_levels, endpoint_with_levels, probability_table
from pynlmeode.results.quantile_residuals import quantile_residuals, refuse_without_cdf
from pynlmeode.results.residuals import Residuals
from pynlmeode.results.shrinkage import shrinkage
from pynlmeode.results.states import states
from pynlmeode.results.summary import Summary, summarise

_TABLE_COLUMNS = ("PRED", "IPRED", "IWRES", "CWRES", "QRES")  # that ``table`` gives unasked
_MORE_RESIDUALS = {"WRES": Residuals.population_weighted, "CWRESI": Residuals.conditional_weighted_with_interaction}


def _is_list(level: Any) -> TypeGuard[Sequence[int]]:
    """Whether several levels are asked for."""
    return np.iterable(level) and not isinstance(level, str)


class Fit(ParameterEstimates):
    """A fitted model. Names follow statsmodels where it has one.

    ``ofv`` is NONMEM's objective: -2 ``llf`` less N log(2 pi). ``messages`` holds whatever the fit warned of.
    """

    SAVED_AS = "fit"  # the kind of result, in its file
    _source: Source | None = None
    report: ClassVar[Callable[..., Path]]  # is ``pynlmeode.report.report``, since drawing lies above this layer
    check_approximation: ClassVar[Callable[..., pd.DataFrame]]  # is from ``estimators/importance.py``, likewise
    _made_exact: ClassVar[Callable[..., Fit]]  # and so is this

    @property
    def first_stage(self) -> tuple[Any, ...] | None:
        """What a sequential result took as known: its approach and PK estimates; for the package's own use.

        It is None for a fit that maximised one likelihood. Two likelihoods can be compared only if it is equal.
        """
        return None

    def refuse_two_stages(self, what: str) -> None:
        """Refuse ``what``, which would treat a sequential result as a joint fit; for the package's own use."""
        if self.first_stage is not None:
            raise ModelError(
                f"{what} needs a fit of one likelihood, and a sequential result has two stages. Give it one of them, "
                "result.pk or result.pd. pn.sequential.fit(result.pk, ...) fits another PD model, and "
                "pn.bootstrap(result) repeats both stages."
            )

    @property
    def source(self) -> Source:
        """The data that the call was given, and how it chose rows from that; for the package's own use."""
        return self._source or Source(self.data, RowChoice())

    def chosen_from(self, source: Source) -> Fit:
        """This fit, knowing its ``source``; for the package's own use."""
        if source.rows != RowChoice() or not source.whole:
            self._source = source._replace(data=source.data.copy())
        return self

    @property
    def sigma(self) -> float:
        """The residual SD, as R's ``sigma``: where a variance function applies, the factor that scales it."""
        table = self._parameters.table
        rows = [k for k, entry in enumerate(table) if entry.kind is Kind.SIGMA]
        if len(rows) != 1:
            names = [entry.name for entry in table if entry.endpoint >= 0]
            raise ModelError(f"This model has no single sigma. See fit.estimates for its residual parameters, {names}.")
        return float(self.estimate.values[rows[0]])

    @cached_property
    def model(self) -> Model:
        """The model at the estimates, with the fit's factor levels, centres and route of dosing.

        ``pn.predict`` and ``pn.simulate`` give the fit's numbers from it. ``initial_model`` is the model as given.
        """
        return model_at(self.initial_model, fitted_at(self._parameters, self.estimate.values, self.start_values()))

    def model_for(self, data: pd.DataFrame | None) -> Model:
        """The model to bind to this data, by default the fit's own; for the package's own use.

        It is ``initial_model``, except that a fit from an older file keeps that file's rules for its own rows.
        """
        model = self._bound_model
        is_own = data is None or (model.old_rules and migrations.are_rows_of(data, self.data))
        return model if is_own else self.initial_model

    # Random effects

    @cached_property
    def predictor(self) -> Predictor:
        """The estimates, ready for other data; for the package's own use."""
        numerics = Numerics(min(self.settings.rtol, PREDICTION_RTOL), self.settings.solver)
        theta = self._parameters.vector(self.estimate.values)
        plain = Predictor(self._parameters, theta, effect_tables(self.problem, self.estimate.eta), numerics)
        return MixturePredictor.of(plain, self.problem, self.estimate) if self.initial_model.mixture else plain

    @property
    def classes(self) -> pd.DataFrame:
        """For a mixture, each subject's probability of each class given its data: a row a subject, a column a class."""
        mixture = self.initial_model.mixture
        if mixture is None:
            raise ModelError('This model has no classes. Give it some, as in mixture={"slow": 0.3, "fast": 0.7}.')
        subjects, _, _ = self.problem.slots(0)
        probabilities = np.reshape(self.estimate.class_probabilities, (len(subjects), len(mixture)))
        return pd.DataFrame(probabilities, subjects, pd.Index(list(mixture), name=MIX))

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """By the name of each level of grouping, the conditional modes: a row for each group, a column an effect."""
        return {name: table.copy() for name, table in self.predictor.effects.items()}

    @property
    def cov_re(self) -> dict[str, pd.DataFrame]:
        """By the name of each level of grouping, the covariance matrix of its random effects."""
        matrices = self._parameters.covariances(self.predictor.theta)
        found = {}
        for (name, table), matrix in zip(self.predictor.effects.items(), matrices, strict=True):
            found[name] = pd.DataFrame(matrix, table.columns, table.columns)
        return found

    @property
    def random_effects_cov(self) -> dict[str, dict[Any, pd.DataFrame]]:
        """By the name of each level and then by group, the covariance matrix of its random effects given its data."""
        found: dict[str, dict[Any, pd.DataFrame]] = {}
        for level, (name, table) in enumerate(self.predictor.effects.items()):
            found[name] = {}
            for group, subject, first_place in zip(*self.problem.slots(level), strict=True):
                places = slice(first_place, first_place + len(table.columns))
                matrix = self.estimate.eta_covariances[subject, places, places]
                found[name][group] = pd.DataFrame(matrix, table.columns, table.columns)
        return found

    def conditional_means(self) -> dict[str, pd.DataFrame]:
        """Each group's mean random effects given its data, by importance sampling. ``random_effects`` has the modes.

        Returns
        -------
        dict of DataFrame
            By the name of each level of grouping: a row for each group, a column an effect. Under a mixture they are
            those in the subject's most probable class.

        Examples
        --------
        >>> print(fit.conditional_means()["ID"].loc[1, "CL"].round(1))
        -0.5
        """
        return conditional.conditional_means(self)

    def conditional_draws(self, n: int = 100, seed: Any = 0) -> dict[str, pd.DataFrame]:
        """Draws of each group's random effects given its data, at the estimates. Unlike modes, they do not shrink.

        Parameters
        ----------
        n
            How many for each subject.
        seed
            Of the random numbers.

        Returns
        -------
        dict of DataFrame
            By the name of each level of grouping: a row for each draw and group, a column an effect. Under a mixture,
            ``MIX`` is the class that was drawn.

        Examples
        --------
        >>> fit.conditional_draws(50)["ID"].shape
        (600, 3)
        """
        return conditional.conditional_draws(self, n, seed)

    @property
    def shrinkage(self) -> pd.Series:
        """1 - sd(modes) / SD for each random effect, by the name of its SD; and 1 - sd(IWRES), as ``"residual"``."""
        return shrinkage(self)

    def coef(self, level: int | None = None) -> pd.DataFrame:
        """A table of each group's coefficients, fixed plus random, on the transformed scale.

        Parameters
        ----------
        level
            How many levels of grouping have their effects added, by default all.

        Returns
        -------
        DataFrame
            A row for each group of the last such level.

        Examples
        --------
        >>> np.exp(fit.coef().loc[1]).round(1).tolist()
        [1.7, 1.7, 29.0]
        """
        tables = list(self.predictor.effects.values())[:level]
        values = self._labelled[0]
        fixed = {c.name: value for c, value in zip(self._parameters.fixed, values, strict=False)}
        total = pd.DataFrame(fixed, tables[-1].index if tables else [0])
        for depth, table in enumerate(tables, start=1):
            inner_levels = list(range(depth, len(tables)))
            enclosing_groups = total.index.droplevel(inner_levels) if inner_levels else total.index
            for name, effects in table.loc[enclosing_groups].items():
                total[name] = total.get(name, 0) + effects.to_numpy()
        return total.rename(columns={c.name: c.label for c in self._parameters.fixed})

    # Predictions and residuals

    @cached_property
    def _own_records(self) -> OwnRecords:
        return OwnRecords(self.problem.observations)

    def predict(
        self, data: pd.DataFrame | None = None, level: int | Sequence[int] | None = None, *, output: Output = None
    ) -> pd.Series | pd.DataFrame:
        """Predictions on the data's index, NaN on doses: a Series, or a DataFrame for a list of levels or outputs.

        Parameters
        ----------
        data
            By default the fitted data. A group that the fit has not seen has a population value only.
        level
            0 is the population, and the default is the innermost level. Dosing records that are not the fit's own need
            a ``level``, if their subjects have the labels of fitted ones.
        output
            Other quantities than the prediction, as in ``pn.predict``.

        Returns
        -------
        Series or DataFrame
            A row for each of the data's.

        Examples
        --------
        >>> fit.predict(pn.regimen(320, [2, 24]), level=0).round(1).tolist()
        [nan, 8.5, 1.3]
        """
        problem = self.predictor.bind(self.data if data is None else data, output, self.model_for(data))
        uses_default_level = level is None or (isinstance(level, list | tuple) and None in level)
        if data is not None and uses_default_level:
            self._own_records.refuse_chance_match(problem.observations)
        if _is_list(level):
            by_level = [on_rows(problem, self.predictor.values(problem, k), output) for k in level]
            return pd.concat(by_level, axis=1, keys=level)
        level = cast("int | None", level)
        return on_rows(problem, self.predictor.values(problem, level), output, "PRED" if level == 0 else "IPRED")

    def probabilities(
        self, data: pd.DataFrame | None = None, level: int | None = None, *, endpoint: Any = None
    ) -> pd.DataFrame:
        """The probability of each level of an ``Ordinal``, ``Categorical`` or ``Bernoulli`` response: a column each.

        Parameters
        ----------
        data, level
            As in ``predict``.
        endpoint
            Which response, if several have levels.

        Returns
        -------
        DataFrame
            A column for each level.

        Examples
        --------
        >>> many = ovary.assign(DV=ovary["follicles"] > 12)
        >>> logistic = pn.fit(pn.Model("DV ~ Bernoulli(expit(b))", random="b ~ 1 | Mare"), many)
        >>> list(logistic.probabilities().columns)
        ['0', '1']
        """
        model = self.model_for(data)
        k = endpoint_with_levels(model, endpoint)
        problem, labels = bound_for_levels(self.predictor, model, self.data if data is None else data, k)
        if data is not None and level is None:
            self._own_records.refuse_chance_match(problem.observations)
        return probability_table(self.predictor, problem, labels, level)

    def augmented_predictions(self, primary: str | None = None, points: int = 51) -> pd.DataFrame:
        """A table of ``PRED`` and ``IPRED`` on an even grid for each group and endpoint, as R's ``augPred``.

        Parameters
        ----------
        primary
            The column to vary, by default the time.
        points
            How many values it takes across each group's range.

        Returns
        -------
        DataFrame
            A row for each group, endpoint and value.

        Examples
        --------
        >>> fit.augmented_predictions(points=5).shape
        (60, 4)
        """
        grid = Grid(self._bound_model, self.data, primary)
        endpoint_column = [self.initial_model.endpoint] if self.initial_model.endpoint else []
        shown = list(dict.fromkeys([*grid.observations.grouping, *endpoint_column, grid.column]))
        tables = []
        for endpoint in range(len(self.initial_model.endpoints)):
            model, frame, new_rows = grid.frame(*grid.even(points), endpoint)
            problem = self.predictor.bind(frame, model=model)
            population = on_rows(problem, self.predictor.values(problem, level=0))
            individual = on_rows(problem, self.predictor.values(problem, level=None))
            tables.append(frame[shown].assign(PRED=population, IPRED=individual).iloc[new_rows])
        return pd.concat(tables, ignore_index=True)

    def _by_observation(self, values: NDArray) -> pd.Series:
        """Values at the problem's outputs, in the order of the data and on its index."""
        order = np.argsort(self.problem.rows)
        return pd.Series(values[order], self.data.index[self.problem.rows[order]])

    def _fitted(self, level: int | None) -> NDArray:
        if level is None:
            return self._residuals.fitted
        problem = self.problem.twin("ignore") if self.problem.noise else self.scaled_problem
        if level == 0 and self.initial_model.mixture:  # the population's values know nothing of a subject's class
            problem = for_population(problem)
        return self.predictor.values(problem, level)[:, 0]

    def fitted(self, level: int | Sequence[int] | None = None) -> pd.Series | pd.DataFrame:
        """Each observation's fitted value, as a Series on the data's index.

        Parameters
        ----------
        level
            0 is the population, and the default is the innermost level. A list gives a column for each level.

        Returns
        -------
        Series or DataFrame
            A row for each observation.

        Examples
        --------
        >>> fit.fitted([0, 1]).iloc[3].round(1).tolist()
        [7.9, 9.0]
        """
        if _is_list(level):
            return pd.DataFrame({k: self.fitted(k).to_numpy() for k in level}, self.fittedvalues.index)
        return self._by_observation(self._fitted(cast("int | None", level)))

    def _quantile_residuals(self, level: int | None, seed: Any) -> NDArray:
        problem = self.scaled_problem
        outputs = None if self._residuals.is_normal.all() else self.predictor.values(problem, level)
        normalized = self._residual_values(level, "normalized")
        rng = np.random.default_rng(seed)
        return quantile_residuals(problem, outputs, self._fitted(level), self._residuals.sd, normalized, rng)

    def _residual_values(self, level: int | None, kind: str, seed: Any = 0) -> NDArray:
        if kind == "quantile":
            refuse_without_cdf(self.problem)
            return self._quantile_residuals(level, seed)
        values = self._residuals.measured - self._fitted(level)
        if kind in ("raw", "response"):
            return values
        if kind == "pearson":
            with np.errstate(invalid="ignore"):  # a response that is certain has none
                return values / self._residuals.sd
        if kind in ("normalized", "normalised"):
            return self._residuals.whitened(values[:, None])[:, 0]
        raise ModelError(f'kind must be "raw", "pearson", "normalized" or "quantile", not {kind!r}.')

    def residuals(
        self, level: int | Sequence[int] | None = None, kind: str = "raw", seed: Any = 0
    ) -> pd.Series | pd.DataFrame:
        """Each observation's residual.

        Parameters
        ----------
        level
            As in ``fitted``.
        kind
            ``"raw"``, observed less fitted; ``"pearson"``, also divided by the residual SD; ``"normalized"``, also
            freed of any residual correlation; or ``"quantile"``, the normal score of the response's CDF.
        seed
            A discrete or censored response has its quantile residual drawn at random within the CDF's range.

        Returns
        -------
        Series or DataFrame
            On the data's index.

        Examples
        --------
        >>> print(fit.residuals(kind="pearson").std().round(1))
        0.9
        """
        if _is_list(level):
            return pd.DataFrame({k: self.residuals(k, kind, seed).to_numpy() for k in level}, self.fittedvalues.index)
        return self._by_observation(self._residual_values(cast("int | None", level), kind, seed))

    @property
    def fittedvalues(self) -> pd.Series:
        """``fitted()`` at the innermost level."""
        return self.fitted()

    @property
    def resid(self) -> pd.Series:
        """Raw ``residuals()`` at the innermost level."""
        return self.residuals()

    def _endpoint_residuals(self, kind: str, endpoint: Any) -> NDArray:
        """The innermost residuals; if an endpoint is named, NaN for those of the others."""
        values = self._residual_values(None, kind)
        if endpoint is None:
            return values
        keys = [one.key for one in self.initial_model.endpoints]
        if label(endpoint) not in keys:
            raise ModelError(f"The model has no endpoint {endpoint!r}.")
        own = self.problem.observations.endpoint[self.problem.rows] == keys.index(label(endpoint))
        return np.where(own, values, np.nan)

    def acf(
        self, max_lag: int | None = None, kind: str = "pearson", endpoint: Any = None, form: str = "~ 1"
    ) -> pd.DataFrame:
        """The residuals' autocorrelation by lag, with the number of ``pairs`` behind each; as R's ``ACF``.

        Parameters
        ----------
        max_lag
            The longest lag. By default, R's.
        kind
            As in ``residuals``.
        endpoint
            Keep to this endpoint's residuals.
        form
            By default a lag counts rows within the innermost groups. ``"~ visit | Subject"`` names a column of
            whole-number positions, or the groups, or both.

        Returns
        -------
        DataFrame
            A row for each lag.

        Examples
        --------
        >>> fit.acf(2)["acf"].round(2).tolist()
        [1.0, -0.13, -0.41]
        """
        return dependence.autocorrelation(self.problem, self._endpoint_residuals(kind, endpoint), max_lag, form)

    def variogram(
        self,
        form: str | None = None,
        kind: str = "pearson",
        *,
        max_distance: float = np.inf,
        collapse: str = "quantiles",
        intervals: int = 20,
        breaks: ArrayLike | None = None,
        robust: bool = False,
        metric: str | None = None,
        endpoint: Any = None,
    ) -> pd.DataFrame:
        """Half the mean squared difference of two residuals of a group, by their distance; as R's ``Variogram``.

        The columns are ``distance variogram pairs``. Pearson residuals at the positions of a spatial correlation
        also get ``model``, the variogram that it implies.

        Parameters
        ----------
        form
            The positions, and any groups, as in ``"~ Time"`` or ``"~ x + y | Field"``. By default those of the model's
            spatial correlation, or else row order. ``metric`` is as in ``CorExp``.
        kind
            As in ``residuals``.
        max_distance
            Leave out pairs that are further apart.
        collapse
            Pairs are pooled in this many ``intervals`` of distance, with equal numbers (``"quantiles"``) or equal
            lengths (``"fixed"``), or between ``breaks``. ``"none"`` gives every pair.
        intervals, breaks
            See ``collapse``.
        robust
            Cressie and Hawkins' estimate, which outliers move less.
        metric
            See ``form``.
        endpoint
            Keep to this endpoint's residuals.

        Returns
        -------
        DataFrame
            A row for each interval of distance, or each pair.

        Examples
        --------
        >>> pn.gls("follicles ~ Time", ovary).variogram("~ Time | Mare", intervals=4).shape
        (4, 3)
        """
        correlation = self.initial_model.correlation
        positions = dependence.variogram_positions(correlation, form, metric)
        pairs = dependence.pair_variogram(self.problem, self._endpoint_residuals(kind, endpoint), positions)
        table = dependence.collapsed(pairs[pairs["distance"] <= max_distance], collapse, intervals, breaks, robust)
        if kind == "pearson" and positions.are_those_of(correlation):
            values = self._parameters.correlation(self.predictor.theta)
            table["model"] = 1 - dependence.correlation_at(correlation, table["distance"].to_numpy(), values)
        return table

    def table(self, output: Output = None) -> pd.DataFrame:
        """The data's rows with ``PRED IPRED IWRES CWRES``; residuals are NaN where nothing was measured.

        A model that states a distribution also has ``QRES``, the quantile residuals. Only a normal response has CWRES.
        ``output`` adds a column for each quantity that it names, at the subjects' modes: individual parameters such as
        ``"CL"``, random effects such as ``"eta(CL)"``, states, defined names and expressions. They are NaN on doses.
        It may also name NONMEM's ``"WRES"`` and ``"CWRESI"``.

        Parameters
        ----------
        output
            A further quantity's name, or a list of them.

        Returns
        -------
        DataFrame
            A row for each of the data's.

        Examples
        --------
        >>> list(fit.table(["CL", "eta(CL)"]).columns[-6:])
        ['PRED', 'IPRED', 'IWRES', 'CWRES', 'CL', 'eta(CL)']
        """
        predictions = self.predict(level=[0, None]).to_numpy()  # type: ignore[list-item]
        iwres = np.full(len(self.data), np.nan)
        iwres[self.problem.rows] = self._residual_values(None, "pearson")
        cwres = np.full(len(self.data), np.nan)
        cwres[self.problem.rows] = self._residuals.conditional_weighted()
        table = self.problem.data.assign(PRED=predictions[:, 0], IPRED=predictions[:, -1], IWRES=iwres, CWRES=cwres)
        if any(endpoint.arguments for endpoint in self.initial_model.endpoints):
            qres = np.full(len(self.data), np.nan)
            qres[self.problem.rows] = self._quantile_residuals(None, seed=0)
            table["QRES"] = qres
        quantities = [name for name in dict.fromkeys(output_names(output)) if name not in _TABLE_COLUMNS]
        for name, residuals in _MORE_RESIDUALS.items():
            if name in quantities:
                quantities.remove(name)
                values = np.full(len(self.data), np.nan)
                values[self.problem.rows] = residuals(self._residuals)
                table[name] = values
        if quantities:
            table[quantities] = self.predict(output=quantities).to_numpy()
        return table

    def states(
        self,
        kind: str = "smoothed",
        times: ArrayLike | int | None = None,
        output: Output = None,
        data: pd.DataFrame | None = None,
        level: int | None = None,
    ) -> pd.DataFrame:
        """For a model with diffusion: a table of each state and its SD (``<name>_sd``), at the subjects' modes.

        Parameters
        ----------
        kind
            ``"predicted"`` (given earlier measurements), ``"filtered"`` (and the present one) or ``"smoothed"`` (given
            all).
        times
            A row for each subject at each of these; a whole number asks for that many even times. By default the rows
            are the data's.
        output
            Other quantities than the states, whose SD is by the delta method.
        data, level
            As in ``predict``.

        Returns
        -------
        DataFrame
            A row for each subject and time.

        Examples
        --------
        >>> noisy = model.update(equations=pk + "diffusion(central) = w", start={"w": 1})
        >>> list(pn.fit(noisy, data, max_iter=0).states(times=[1, 2]).columns)
        ['ID', 'TIME', 'depot', 'depot_sd', 'central', 'central_sd']
        """
        model = self.model_for(data)
        if model.mixture:
            raise ModelError("states cannot take a mixture. predict(output=...) gives the states one step ahead.")
        if data is None:
            data = self.data
        elif level is None:
            self._own_records.refuse_chance_match(self.predictor.bind(data, model=model).observations)
        return states(self.predictor, model, data, kind, times, output, level)

    def individualize(self, data: pd.DataFrame) -> Individual:
        """An ``Individual``: a new patient's random effects given their records, and forecasts from them.

        ``data`` has one patient's doses and measurements. The population's parameters stay as estimated.

        Parameters
        ----------
        data
            One patient's doses and measurements.

        Returns
        -------
        Individual
            Its ``predict`` forecasts.

        Examples
        --------
        >>> patient = fit.individualize(data.query("ID == 1 and TIME < 10"))
        >>> print(patient.parameters["CL"].round(1))
        2.0
        """
        if self.initial_model.mixture:
            return MixtureIndividual(self.predictor, data, tuple(self.predictor.effects), self.settings)
        return Individual(self.predictor, data, tuple(self.predictor.effects))

    # Showing and keeping

    def summary(self) -> Summary:
        """The fit as a report: print it, or show it in a notebook.

        Returns
        -------
        Summary
            The model, the search, any warnings, and the estimates.

        Examples
        --------
        >>> print(fit.summary().title)
        Nonlinear mixed-effects model fitted by FOCE with interaction
        """
        return summarise(self)

    def __repr__(self) -> str:
        if self.converged:
            state = "converged"
        elif not self.settings.max_iter:
            state = "at the start"
        else:
            state = "not converged"
        return f"<Fit by {self.method}, {state}: ofv {self.ofv:.3f}, {self.nobs} observations. See .summary()>"

    def _repr_html_(self) -> str:
        return self.summary()._repr_html_()

    def save(self, path: str | PathLike[str]) -> None:
        """Write the model, data and results to one file at ``path``, which ``pn.load`` reads.

        Parameters
        ----------
        path
            The file. One that exists is replaced.

        Examples
        --------
        >>> fit.save("theoph.fit")
        >>> pn.load("theoph.fit").ofv == fit.ofv
        True
        """
        saving.write(path, self.SAVED_AS, self.to_plain())

    def to_plain(self) -> dict[str, Any]:
        """What ``save`` writes; for the package's own use."""
        names = self._parameters.names
        return saving.fit_to_plain(self._bound_model, self.data, names, self.settings, self.estimate, self._source)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], file_format: int) -> Fit:
        """The reverse of ``to_plain``; for the package's own use."""
        problem, settings, estimate, source = saving.fit_from_plain(plain, file_format)
        return Fit(problem, settings, estimate).chosen_from(source)

    def __reduce__(self) -> tuple[Any, ...]:
        return _restore, (self._bound_model, self.data, self.settings, self.estimate), {"_source": self._source}


def _restore(model: Model, data: pd.DataFrame, settings: Settings, estimate: Estimate) -> Fit:
    """Unpickle a fit. Its problem is not pickled, but bound anew."""
    return Fit(Problem(model, data, searching=settings.max_iter > 0), settings, estimate)
