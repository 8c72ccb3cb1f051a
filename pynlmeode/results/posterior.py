"""``Posterior``: draws by parameter name, their summaries and diagnostics, and predictions with credible bands."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import listing
from pynlmeode.data.events import for_first_states
from pynlmeode.errors import ModelError
from pynlmeode.model.language.expression import label
from pynlmeode.model.model import Model
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.routes import with_routes
from pynlmeode.results import saving
from pynlmeode.results.grid import Grid
from pynlmeode.results.inference import fraction
from pynlmeode.results.own_records import OwnRecords
from pynlmeode.results.plain import from_plain, to_plain
from pynlmeode.results.posterior_draws import Draws
from pynlmeode.results.posterior_saving import draws_from_plain, draws_to_plain
from pynlmeode.results.prediction import effect_tables

# Beyond these limits, the draws are warned of.
MAX_R_HAT = 1.01  # as Vehtari and others (2021) and ArviZ advise
MIN_ESS = 100  # a mean's Monte Carlo error is then a tenth of the posterior SD

BAND_COLUMNS = ["median", "lower", "upper"]


def _band_quantiles(probability: float) -> list[float]:
    """The quantiles for BAND_COLUMNS: the median, and the ends of an equal-tailed interval."""
    probability = fraction(probability, "A credible interval's probability")
    return [0.5, 0.5 - probability / 2, 0.5 + probability / 2]


class Posterior:
    """The result of ``pn.sample`` or ``pn.sequential.sample``.

    ``names`` lists the parameters that were sampled. A sequential analysis also sets ``approach`` and, unless it is
    SIM, ``cut`` and ``inner_steps``, the PD sweeps for each PK draw. SMI sets ``influence``. ``messages`` holds
    whatever was warned of.
    """

    SAVED_AS = "posterior"  # the kind of result, in its file

    def __init__(
        self,
        stages: Sequence[Draws],
        *,
        seconds: float,
        approach: str | None = None,
        cut: str | None = None,
        inner_steps: int | None = None,
        influence: float | None = None,
        joint_model: Model | None = None,
        keys: Sequence[Any] = (),
        doubts: Sequence[str] = (),
    ) -> None:
        """``keys`` are the endpoints' labels as the user wrote them, and ``doubts`` further messages.

        ``joint_model`` is the one of all the stages' endpoints, if that is not the last stage's ``model``.
        """
        self.stages = list(stages)
        self.seconds = seconds
        self.approach = approach
        self.cut = cut
        self.inner_steps = inner_steps
        self.influence = influence
        self.model = stages[-1].problem.model
        self.joint_model = joint_model or self.model
        self.data = stages[-1].problem.data
        self._doubts = list(doubts)
        self._keys = list(keys)
        self._n_chains, self._n_draws = stages[0].values.theta.shape[:2]

        # Each column has the shape (chains, draws).
        self._columns: dict[str, NDArray] = {}
        for stage in stages:
            self._columns |= stage.natural()
        self.names = list(self._columns)
        for stage in stages:
            self._columns |= stage.transformed()

        if not keys and self.model.endpoint:
            keys = list(self.model.formula)
        as_written = {label(key): key for key in keys}
        self._deviances = {}
        for stage in stages:
            for k in stage.endpoints:
                endpoint = stage.problem.model.endpoints[k]
                key = as_written.get(endpoint.key or "", endpoint.column)
                self._deviances[key] = stage.values.deviance[:, :, k]

    def _frame(self, columns: Mapping[Any, NDArray]) -> pd.DataFrame:
        index = pd.MultiIndex.from_product([range(self._n_chains), range(self._n_draws)], names=["chain", "draw"])
        return pd.DataFrame({name: values.ravel() for name, values in columns.items()}, index)

    @property
    def draws(self) -> pd.DataFrame:
        """By chain and draw: each of ``names`` on its natural scale, and then ``log(CL)`` and the like."""
        return self._frame(self._columns)

    @property
    def deviance_draws(self) -> pd.DataFrame:
        """-2 log p(data | individual parameters), with its 2 pi, for each endpoint on the scale of its formula."""
        return self._frame(self._deviances)

    @property
    def deviance(self) -> pd.Series:
        """The posterior mean deviance by endpoint."""
        return self.deviance_draws.mean().rename("deviance")

    @cached_property
    def _diagnostics(self) -> dict[str, NDArray]:
        """The rank-normalised diagnostics of Vehtari and others (2021). One chain is judged by its halves."""
        from arviz_stats.base import array_stats

        values = np.array(list(self._columns.values()))
        compared = values
        if self._n_chains == 1:
            half = self._n_draws // 2
            compared = np.concatenate([values[:, :, :half], values[:, :, -half:]], axis=1)
        with np.errstate(all="ignore"):
            return {"ess_bulk": array_stats.ess(values), "r_hat": array_stats.rhat(compared)}

    def summary(self, level: float = 0.95) -> pd.DataFrame:
        """By parameter: ``mean sd median lower upper ess_bulk r_hat``, with equal-tailed credible intervals.

        Parameters
        ----------
        level : float
            The intervals' probability.

        Returns
        -------
        DataFrame
            A row for each column of ``draws``.

        Examples
        --------
        >>> list(posterior.summary().columns)
        ['mean', 'sd', 'median', 'lower', 'upper', 'ess_bulk', 'r_hat']
        """
        draws = self.draws
        median, lower, upper = draws.quantile(_band_quantiles(level)).to_numpy()
        moments = {"mean": draws.mean(), "sd": draws.std()}
        return pd.DataFrame(moments | {"median": median, "lower": lower, "upper": upper} | self._diagnostics)

    @cached_property
    def messages(self) -> list[str]:
        """The reasons not to trust the draws, which were also issued as warnings."""
        names = np.array(self.names, object)
        r_hat = self._diagnostics["r_hat"][: len(names)]
        ess = self._diagnostics["ess_bulk"][: len(names)]
        is_high = (r_hat > MAX_R_HAT) | np.isnan(r_hat)
        is_low = (ess < MIN_ESS) | np.isnan(ess)
        symptoms = []
        if is_high.any():
            symptoms.append(f"R-hat reaches {r_hat[is_high].max():.3f}, for {listing(names[is_high].tolist())}")
        if is_low.any():
            listed = listing(names[is_low].tolist())
            symptoms.append(f"the effective sample size is as low as {ess[is_low].min():.0f}, for {listed}")
        if not symptoms:
            return list(self._doubts)
        remedy = "Raise draws, thin or warmup; or give priors to what the data cannot determine."
        return [f"The chains have not mixed well: {'; '.join(symptoms)}. {remedy}", *self._doubts]

    @property
    def converged(self) -> bool:
        """Whether there is nothing in ``messages``."""
        return not self.messages

    @property
    def random_effects(self) -> dict[str, pd.DataFrame]:
        """For each level of grouping, the posterior means; under a cut, those that the PD stage used."""
        stage = self.stages[-1]
        return effect_tables(stage.problem, stage.values.eta.mean(axis=(0, 1)))

    def predict(
        self,
        data: pd.DataFrame | None = None,
        level: int | None = None,
        *,
        output: str | None = None,
        interval: float = 0.95,
        draws: int = 1000,
        seed: int = 0,
    ) -> pd.DataFrame:
        """The prediction's ``median`` and credible band, ``lower`` to ``upper``, on the data's index; NaN on doses.

        The band leaves out measurement error. A subject that was not in the analysis is drawn from the population,
        and ``level=0`` gives the typical subject. ``output`` names another quantity, as in ``pn.predict``. Under a cut,
        PK rows are predicted by the PK stage, and PD rows and any ``output`` by the PD stage. Dosing records that are
        not those analysed need a ``level``, if their subjects have the labels of analysed ones.

        Parameters
        ----------
        data : DataFrame, optional
            Records; by default, those analysed.
        level : int, optional
            How many levels of grouping have their random effects; by default, all.
        output : str, optional
            A quantity of the model, in place of the response.
        interval : float
            The band's probability.
        draws, seed : int
            At most so many draws are used, evenly spaced. The seed is for new subjects' random effects.

        Returns
        -------
        DataFrame
            A row for each of the data's.

        Examples
        --------
        >>> list(posterior.predict(draws=20).columns)
        ['median', 'lower', 'upper']
        """
        analysed = self.stages[-1].problem
        if data is None:
            data = self.data
        else:
            data = with_routes(self.model, data, analysed.parameters.routes)
            if level is None:
                new = Observations(self.model, data, fitting=False, any_endpoint=output is not None)
                OwnRecords(analysed.observations).refuse_chance_match(new)
        table = np.full((len(data), len(BAND_COLUMNS)), np.nan)
        stages = self.stages if output is None else self.stages[-1:]
        for stage in stages:
            stage_data, positions = self._data_for(stage, data)
            rows, bands = self._bands(stage, stage.problem.model, stage_data, level, output, interval, draws, seed)
            table[positions[rows]] = bands
        return pd.DataFrame(table, data.index, BAND_COLUMNS)

    def _data_for(self, stage: Draws, data: pd.DataFrame) -> tuple[pd.DataFrame, NDArray]:
        """The rows that a stage's model can take, and their positions. A PK stage cannot take doses into PD states."""
        n_states = len(stage.problem.model.states)
        if stage is self.stages[-1] or n_states == 0:
            return data, np.arange(len(data))
        events = Observations(self.model, data, fitting=False).events
        for_pk, is_kept = for_first_states(data, events, n_states)
        return (for_pk if is_kept.all() else for_pk[is_kept]), np.flatnonzero(is_kept)

    def _bands(
        self,
        stage: Draws,
        model: Model,
        data: pd.DataFrame,
        level: int | None,
        output: str | None,
        interval: float,
        draws: int,
        seed: int,
    ) -> tuple[NDArray, NDArray]:
        """The rows that a stage predicts, and their BAND_COLUMNS, from at most so many evenly spaced ``draws``."""
        quantiles = _band_quantiles(interval)
        n_levels = len(self.model.levels)
        depth = n_levels if level is None else level
        if not (isinstance(depth, int | np.integer) and 0 <= depth <= n_levels):
            raise ModelError(f"level runs from 0, the population, to {n_levels}; not {level!r}.")
        if not (isinstance(output, str | None) and isinstance(draws, int | np.integer) and draws > 0):
            raise ModelError("output names one quantity, and draws is a positive whole number.")
        n_kept = self._n_chains * self._n_draws
        chosen = np.linspace(0, n_kept - 1, min(draws, n_kept)).astype(int)
        rows, values = stage.predict(model, data, output, int(depth), chosen, np.random.default_rng(seed))
        return rows, np.quantile(values, quantiles, axis=0, method="closest_observation").T

    def curves(
        self, primary: str | None = None, points: int = 101, *, interval: float = 0.95, draws: int = 400, seed: int = 0
    ) -> pd.DataFrame:
        """``predict`` on an even grid of ``primary`` (by default the time), for each subject and endpoint.

        Parameters
        ----------
        primary : str, optional
            The column along which the grid runs.
        points : int
            In each subject's grid.
        interval, draws, seed
            As in ``predict``.

        Returns
        -------
        DataFrame
            The subject, any endpoint, the grid, and ``median lower upper``.

        Examples
        --------
        >>> list(posterior.curves(points=5, draws=20).columns[-3:])
        ['median', 'lower', 'upper']
        """
        frames = []
        for stage in self.stages:
            grid = Grid(stage.problem.model, stage.problem.data, primary)
            for k in stage.endpoints:
                model, frame, grid_rows = grid.frame(*grid.even(points), k)
                rows, bands = self._bands(stage, model, frame, None, None, interval, draws, seed)
                table = np.full((len(frame), len(BAND_COLUMNS)), np.nan)
                table[rows] = bands
                labels = [*grid.observations.grouping, model.endpoint, grid.column]
                curve = frame[[name for name in dict.fromkeys(labels) if name]]
                curve = curve.assign(**dict(zip(BAND_COLUMNS, table.T, strict=True)))
                frames.append(curve.iloc[grid_rows])
        return pd.concat(frames, ignore_index=True)

    def to_arviz(self) -> Any:
        """The draws as an xarray ``DataTree``, ArviZ's format, with the deviances among its ``sample_stats``.

        Returns
        -------
        xarray.DataTree
            With the groups ``posterior`` and ``sample_stats``.

        Examples
        --------
        >>> posterior.to_arviz()["posterior"]["CL"].dims
        ('chain', 'draw')
        """
        try:
            import xarray
        except ImportError:
            raise ImportError("to_arviz needs xarray, which comes with ArviZ: pip install arviz") from None
        deviances = {f"deviance[{key}]": values for key, values in self._deviances.items()}
        coordinates = {"chain": np.arange(self._n_chains), "draw": np.arange(self._n_draws)}

        def dataset(columns: Mapping[str, NDArray]) -> Any:
            variables = {}
            for name, values in columns.items():
                safe_name = name.replace("/", "\N{DIVISION SLASH}")  # a slash would be read as a path through the tree
                variables[safe_name] = (("chain", "draw"), values)
            return xarray.Dataset(variables, coordinates)

        return xarray.DataTree.from_dict({"posterior": dataset(self._columns), "sample_stats": dataset(deviances)})

    def save(self, path: str | PathLike[str]) -> None:
        """Write the models, the data and every draw to one file, which ``pn.load`` reads.

        Parameters
        ----------
        path : str or path
            The file. One that exists is replaced only once the new one is complete.

        Returns
        -------
        None

        Examples
        --------
        >>> data = pd.DataFrame({"DV": [1.0, 2.0, 6.0, 3.0, 4.0, 2.0, 5.0, 3.0]})
        >>> posterior = pn.sample(pn.Model("DV ~ a", start={"a": 1}), data, seed=1)
        >>> posterior.save("mean.posterior")
        >>> pn.load("mean.posterior").draws.equals(posterior.draws)
        True
        """
        about = {name: getattr(self, name) for name in ("seconds", "approach", "cut", "inner_steps", "influence")}
        content = {
            "stages": list(map(draws_to_plain, self.stages)),
            "joint model": saving.model_to_plain(self.joint_model),
            "about": to_plain(about | {"keys": self._keys, "doubts": self._doubts}),
        }
        saving.write(path, self.SAVED_AS, content)

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], file_format: int) -> Posterior:
        """The posterior that ``save`` wrote; for the package's own use."""
        stages = [draws_from_plain(stage, file_format) for stage in plain["stages"]]
        joint_model = saving.model_from_plain(plain["joint model"], file_format)
        return cls(stages, joint_model=joint_model, **from_plain(plain["about"]))

    def __repr__(self) -> str:
        by = f" by {self.approach}" if self.approach else ""
        doubt = "" if self.converged else ", in doubt"
        return f"<Posterior{by}{doubt}: {self._n_chains} chains of {self._n_draws} draws. See .summary()>"
