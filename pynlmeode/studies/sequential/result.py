"""The result of a sequential fit, and one table across approaches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.arguments import choose
from pynlmeode.model.fitted import Fitted
from pynlmeode.model.model import Model
from pynlmeode.model.transforms import Kind
from pynlmeode.problem.classes import without_classes
from pynlmeode.problem.problem import Problem
from pynlmeode.results import saving
from pynlmeode.results.descriptions import descriptions
from pynlmeode.results.estimate import Estimate
from pynlmeode.results.fit import Fit
from pynlmeode.results.fitted_model import fitted_at, model_at
from pynlmeode.results.frames import frame_from_plain, frame_to_plain
from pynlmeode.results.plain import from_plain, to_plain
from pynlmeode.results.prediction import Predictor, effect_tables, matched_effects
from pynlmeode.results.residuals import Residuals
from pynlmeode.results.summary import Summary, number
from pynlmeode.studies.sequential.imputation import Imputation, Pooled
from pynlmeode.studies.sequential.individual import departures_from_modes
from pynlmeode.studies.sequential.pair import Pair, qualified, qualified_fit
from pynlmeode.studies.sequential.stages import StagePredictor, StageResiduals, joint_model, with_effects_of

_LEVEL = 0.95  # of the intervals in a fit's estimates
_HELD = {
    "SIM": "Nothing is held: PK and PD are fitted together, so the PD data moves the PK estimates.",
    "PPP": "The population PK parameters are held at their estimates, and the PK data is left out.",
    "PPP&D": "The population PK parameters are held at their estimates, and the PK data is kept.",
    "IPP": "Each subject's PK parameters are held at their modes given the PK data.",
    "IPPSE": "Each subject's PK parameters vary round their modes, with their covariance given the PK data.",
}


class SequentialFit(Fit):
    """The result of ``pn.sequential.fit``: a ``Fit`` of the joint PKPD model, at the estimates of its two stages.

    ``pk`` and ``pd`` are each stage's own ``Fit``; under SIM they are one. ``ofv``, ``llf``, ``aic``, ``bic`` and
    ``n_parameters`` are the PD stage's. Individual predictions and residuals are the PK stage's on the PK rows, and
    the PD stage's on the rest.

    ``pk_uncertainty`` says whether the PD standard errors in ``estimates`` carry that of the PK estimates.
    ``imputations`` holds the refits that were pooled, and ``failures`` says why any others were not.
    """

    SAVED_AS = "sequential fit"

    def __init__(self, approach: str, pk: Fit, pd: Fit, pair: Pair, imputed: Sequence[Imputation | str] = ()) -> None:
        self.approach = approach
        self.pk = pk
        self.pd = pd
        self.pair = pair
        self._imputed = [one for one in imputed if isinstance(one, Imputation)]
        self.imputations = [one.fit for one in self._imputed]
        self.failures = [cause for cause in imputed if isinstance(cause, str)]
        self.pk_uncertainty = approach == "SIM" or bool(imputed)
        self.converged = pk.converged and pd.converged
        self._stages = {"PK and PD": pk} if approach == "SIM" else {"PK stage": pk, "PD stage": pd}
        self.messages = [f"{name}: {message}" for name, fit in self._stages.items() for message in fit.messages]
        self.ofv = pd.ofv
        self.n_parameters = pd.n_parameters
        self.iterations = sum(fit.iterations for fit in self._stages.values())
        self.evaluations = sum(fit.evaluations for fit in self._stages.values())
        self._pooled = Pooled(pk, pd, self._imputed) if self._imputed else None

    def __getattr__(self, name: str) -> Any:
        """The rest of a Fit's attributes come from binding the joint model to the data, which waits until then."""
        if name.startswith("__") or "estimate" in vars(self):
            raise AttributeError(f"'SequentialFit' object has no attribute {name!r}")
        own = dict(vars(self))
        problem = self._joint_problem
        Fit.__init__(self, problem, self.pd.settings, self._joint_estimate(problem))
        vars(self).update(own)
        return getattr(self, name)

    @property
    def first_stage(self) -> tuple[Any, ...] | None:
        return None if self.approach == "SIM" else (self.approach, self.pk.ofv, *self.pk.estimate.values)

    # The likelihood is the PD stage's

    llf = property(lambda self: self.pd.llf, doc="The PD stage's log-likelihood.")
    bic = property(lambda self: self.pd.bic, doc="The PD stage's BIC.")
    subject_ofv = property(lambda self: self.pd.subject_ofv, doc="Each subject's share of the PD stage's objective.")
    history = property(lambda self: self.pd.history, doc="The PD stage's iterations.")
    optima = property(lambda self: self.pd.optima, doc="The PD stage's optima.")

    # The estimates

    @cached_property
    def _pd_names(self) -> list[str]:
        """Those of the PD stage's parameters that belong to the PD model."""
        pd_model = self.pair.pd
        parameters = self.pd.problem.parameters
        names = [c.name for c in parameters.fixed if c.owner in pd_model.parameters]
        for block in parameters.blocks:
            if block.effects[0].parameter in (*pd_model.parameters, *pd_model.bare_effects):
                names += block.names
        pd_keys = {endpoint.key for endpoint in pd_model.endpoints}
        for c in parameters.residual:
            is_correlation = c.endpoint < 0  # only the PD model's is ever in this stage
            if is_correlation or self.pd.initial_model.endpoints[c.endpoint].key in pd_keys:
                names.append(c.name)
        if pd_model.mixture:
            names += parameters.shares.names
        return names

    @cached_property
    def _pk_names(self) -> list[str]:
        """The PK stage's parameters. A name that the PD model has too, as a residual correlation may, is marked."""
        key = self.pair.keys[0]
        names = qualified(dict.fromkeys(self.pk.problem.parameters.names), self.pk.initial_model, key)
        return [f"{name}[{key}]" if name in self._pd_names else name for name in names]

    def _tables(self, level: float = _LEVEL) -> tuple[pandas.DataFrame, pandas.DataFrame]:
        """The intervals of the PK model's parameters, and of the PD model's."""
        pd_stage = (self._pooled or self.pd).intervals(level)
        if self.approach == "SIM":
            return pd_stage.drop(self._pd_names), pd_stage.loc[self._pd_names]
        return self.pk.intervals(level).set_axis(self._pk_names), pd_stage.loc[self._pd_names]

    @property
    def estimates(self) -> pandas.DataFrame:
        """The PK stage's parameters and then the PD stage's, as in ``Fit.estimates``; pooled over any imputations."""
        return pandas.concat(self._tables())

    def intervals(self, level: float = _LEVEL, which: str = "all") -> pandas.DataFrame:
        """As ``Fit.intervals``: each parameter's from its own stage, in the order of the joint model."""
        choose("which", which, ("all", "fixed", "coef", "var-cov"))
        table = self._parameters.table
        names = [entry.name for entry in table if which == "all" or (entry.kind is Kind.FIXED) != (which == "var-cov")]
        return pandas.concat(self._tables(level)).loc[names]

    @property
    def shrinkage(self) -> pandas.Series:
        """As ``Fit.shrinkage``: each random effect's from its own stage."""
        joint = super().shrinkage
        by_stage = self.pd.shrinkage.to_dict() | self.pk.shrinkage.to_dict() | {"residual": joint["residual"]}
        return pandas.Series(by_stage)[joint.index]

    @cached_property
    def model(self) -> Model:
        """One model of both endpoints that starts at ``estimates``, for ``pn.simulate`` and ``pn.predict``.

        If either model has a residual correlation, it is of the PD endpoint alone.
        """
        pk = self.pk
        pk_part = fitted_at(pk.problem.parameters, pk.estimate.values, pk.start_values(), by_label=True)
        pk_part = qualified_fit(pk_part, pk.initial_model, self.pair.keys[0])
        pd_part = self._fitted_pd_model()
        return model_at(joint_model(self.pair), replace(pk_part | pd_part, routes=pd_part.routes))

    def _fitted_pd_model(self) -> Fitted:
        """What the PD stage hands on to a model, at any pooled estimates, and without the PK parameters."""
        parameters = self.pd.problem.parameters
        values = (self._pooled or self.pd.estimate).values
        fitted = fitted_at(parameters, values, self.pd.start_values(), by_label=True)
        own = [entry for entry in parameters.table if entry.name in self._pd_names]
        own_keys = {entry.name for entry in own} | {entry.label for entry in own}
        return replace(
            fitted,
            estimates={key: value for key, value in fitted.estimates.items() if key in own_keys},
            boundary=tuple(key for key in fitted.boundary if key in own_keys),
        )

    # As one fit of the joint model

    @cached_property
    def _joint_problem(self) -> Problem:
        if self.approach == "SIM":
            return Problem(self.pd.initial_model, self.pd.data, parameters=self.pd.problem.parameters)
        data = without_classes(self.model, self.pair.data)
        parameters = Problem(self.model, data, fitting=False).parameters  # with a reused fit, PK rows may be absent
        return Problem(self.model, data, parameters=parameters)

    @cached_property
    def _places(self) -> NDArray:
        """For each of the joint model's parameters, its place among the PK stage's followed by the PD stage's."""
        pd_stage = self.pd.problem.parameters.names
        places = {name: len(self._pk_names) + k for k, name in enumerate(pd_stage)}
        if self.approach != "SIM":
            places |= {name: k for k, name in enumerate(self._pk_names)}
        return np.array([places[name] for name in self._joint_problem.parameters.names])

    def _in_joint_order(self, of_pk: NDArray, of_pd: NDArray) -> NDArray:
        return np.r_[of_pk, of_pd][self._places]

    def _joint_estimate(self, problem: Problem) -> Estimate:
        """Both stages' values. Without imputations, nothing is known of the covariance between the two."""
        pk, pd = self.pk.estimate, self.pd.estimate
        if self.approach == "SIM":
            return pd
        pd_covariance, cross = pd.covariance, np.zeros((len(pk.values), len(pd.values)))
        if self._pooled:
            pd_covariance, cross = self._pooled.covariances()
        pk_names = zip(self._pk_names, self.pk.problem.parameters.names, strict=True)
        pk_at_zero = [name for name, own in pk_names if own in pk.at_zero]
        covariance = np.block([[pk.covariance, cross], [cross.T, pd_covariance]])
        estimate = Estimate(
            values=self._in_joint_order(pk.values, (self._pooled or pd).values),
            covariance=covariance[np.ix_(self._places, self._places)],
            at_zero=tuple(name for name in problem.parameters.names if name in (*pk_at_zero, *pd.at_zero)),
            ofv=pd.ofv,
            ofv_error=pd.ofv_error,
            eta=pd.eta,
            eta_covariances=pd.eta_covariances,
            subject_ofv=pd.subject_ofv,
            converged=self.converged,
            messages=tuple(self.messages),
            iterations=self.iterations,
            evaluations=self.evaluations,
            seconds=pk.seconds + pd.seconds,
            status=pd.status if pk.converged else pk.status,
        )
        return with_effects_of([self.pk, self.pd], estimate, problem)

    @cached_property
    def _r_factors(self) -> NDArray:
        pd_factors = np.ones(len(self.pd.estimate.values)) if self._pooled else self.pd._r_factors
        return self._in_joint_order(self.pk._r_factors, pd_factors)

    @cached_property
    def _df(self) -> NDArray:
        return self._in_joint_order(self.pk._df, self._pooled.df if self._pooled else self.pd._df)

    @cached_property
    def _individuals(self) -> tuple[Fit, Fit]:
        """The joint model with each subject as the PK stage has them, and as the PD stage has; never pooled."""
        problem = self._joint_problem
        plain = replace(self.estimate, values=self._in_joint_order(self.pk.estimate.values, self.pd.estimate.values))
        in_pd_stage = with_effects_of([self.pd, self.pk], plain, problem)
        if self.approach == "IPPSE" and self.pk.initial_model.levels:
            departures = departures_from_modes(self.pk, self.pd)
            tables = {
                name: departures[name].reindex(columns=table.columns, fill_value=0.0)
                for name, table in effect_tables(problem, plain.eta).items()
                if name in departures
            }
            moved, _ = matched_effects(problem, tables, len(tables))
            class_eta = np.reshape(in_pd_stage.class_eta, (-1, *moved.shape)) + moved
            in_pd_stage = replace(in_pd_stage, eta=in_pd_stage.eta + moved, class_eta=tuple(class_eta.ravel()))
        return Fit(problem, self.pk.settings, plain), Fit(problem, self.pd.settings, in_pd_stage)

    @property
    def _n_pk_endpoints(self) -> int:
        return len(self.model.endpoints) - len(self.pair.pd.endpoints)

    @cached_property
    def predictor(self) -> Predictor:
        if self.approach == "SIM":
            return self.pd.predictor
        pk, pd = (fit.predictor for fit in self._individuals)
        theta = self._parameters.vector(self.estimate.values)
        return StagePredictor(self._parameters, theta, pk.effects, pd.numerics, pk, pd, self._n_pk_endpoints)

    @cached_property
    def _residuals(self) -> Residuals:
        if self.approach == "SIM":
            return self.pd._residuals
        pk, pd = self._individuals
        return StageResiduals(pk._residuals, pd._residuals, self._n_pk_endpoints)

    # Showing and keeping

    def summary(self) -> Summary:
        """Both stages as one report, which says what was held and what the standard errors carry."""
        headings = {name: one.heading for name, one in descriptions(self.problem.parameters).items()}
        tables = []
        for title, table in zip(("PK", "PD"), self._tables(), strict=True):
            heading = [title, "Estimate", "SE", "RSE %", "2.5%", "97.5%"]
            rows = [[headings.get(name, name), *map(number, row)] for name, row in table.iterrows()]
            tables.append([heading, *rows])
        warnings = list(self.messages)
        if self.failures:
            warnings.append(f"{len(self.failures)} imputations failed; see .failures.")
        stages = self._stages
        return replace(
            self.pd.summary(),
            title=f"Sequential PKPD fit by {self.approach}",
            facts=[(name, f"{fit.method}, ofv {fit.ofv:.3f}, {fit.nobs} observations") for name, fit in stages.items()],
            tables=tables,
            warnings=warnings,
            notes=[_HELD[self.approach], self._uncertainty_note()],
        )

    def _uncertainty_note(self) -> str:
        if not self.pk_uncertainty:
            return (
                "The PD standard errors do not carry the uncertainty of the PK estimates. For that, use imputations=20."
            )
        note = "The PD standard errors carry the uncertainty of the PK estimates"
        if self.imputations:
            note += f", by Rubin's rules over {len(self.imputations)} imputations"
        return f"{note}."

    def __repr__(self) -> str:
        state = "" if self.converged else ", not converged"
        return f"<SequentialFit by {self.approach}{state}. See .summary()>"

    def to_plain(self) -> dict[str, Any]:
        pair = self.pair
        return {
            "approach": self.approach,
            "models": [saving.model_to_plain(pair.pk), saving.model_to_plain(pair.pd)],
            "data": frame_to_plain(pair.data),
            "keys": to_plain(pair.keys),
            "stages": [fit.to_plain() for fit in self._stages.values()],
            "imputations": [{"pk values": one.pk_values.tolist(), **one.fit.to_plain()} for one in self._imputed],
            "failures": self.failures,
        }

    @classmethod
    def from_plain(cls, plain: Mapping[str, Any], file_format: int) -> SequentialFit:
        choose("approach", plain["approach"], tuple(_HELD))
        pk_model, pd_model = (saving.model_from_plain(model, file_format) for model in plain["models"])
        pair = Pair(pk_model, pd_model, frame_from_plain(plain["data"]), None, from_plain(plain["keys"]))
        stages = [Fit.from_plain(stage, file_format) for stage in plain["stages"]]
        imputed = [
            Imputation(np.array(one["pk values"], float), Fit.from_plain(one, file_format))
            for one in plain["imputations"]
        ]
        return cls(plain["approach"], stages[0], stages[-1], pair, [*imputed, *map(str, plain["failures"])])

    def __reduce__(self) -> tuple[Any, ...]:
        return SequentialFit, (self.approach, self.pk, self.pd, self.pair, [*self._imputed, *self.failures])


def compare(*results: Any, level: float = _LEVEL) -> pandas.DataFrame:
    """One table across approaches: fits or posteriors, given one by one, in a list, or in a dict by title.

    Each has the columns ``estimate`` (for a posterior, its ``median``), ``lower`` and ``upper``. Posteriors add a row
    for each endpoint's mean deviance. ``level`` sets the posteriors' intervals; those of fits are at 95%.

    Parameters
    ----------
    results
        The fits or posteriors.
    level
        The posteriors' intervals.

    Returns
    -------
    DataFrame
        A row for each parameter.

    Examples
    --------
    >>> results = [pn.sequential.fit(model, effect, pkpd_data, approach) for approach in ("IPP", "SIM")]
    >>> list(pn.sequential.compare(results).columns.levels[0])
    ['IPP', 'SIM']
    """
    is_one_collection = len(results) == 1 and isinstance(results[0], Mapping | list | tuple)
    given = results[0] if is_one_collection else results
    if isinstance(given, Mapping):
        titles = list(given)
        given = list(given.values())
    else:
        titles = list(map(title_of, given))
    if not titles or None in titles or len(set(titles)) < len(titles):
        raise ModelError('compare takes results of different approaches, or a dict such as {"nested": a, "other": b}.')
    tables = []
    deviances: set[str] = set()
    for result in given:
        if isinstance(result, Fit):
            if level != _LEVEL:
                raise ModelError("The intervals of fits are compared at level=0.95 only.")
            tables.append(result.estimates[["estimate", "lower", "upper"]])
        else:
            deviance = result.deviance.rename(lambda key: f"deviance[{key}]").to_frame("median")
            deviances.update(deviance.index)
            table = result.summary(level).loc[result.names, ["median", "lower", "upper"]]
            tables.append(pandas.concat([table, deviance]))
    table = pandas.concat(tables, axis=1, keys=titles)
    deviances_last = np.argsort(table.index.isin(deviances), kind="stable")
    return table.iloc[deviances_last]


def title_of(result: Any) -> str | None:
    """A result's approach, as ``"IPP"`` or ``"SMI 0.3"``."""
    approach = getattr(result, "approach", None)
    return f"SMI {result.influence:g}" if approach == "SMI" else approach
