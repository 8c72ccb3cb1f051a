"""``Problem``: a model bound to data, ready for the backend."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dosing, Dynamics
from pynlmeode.backend.jets import Basis
from pynlmeode.backend.kernels.engine import Records
from pynlmeode.backend.system import System, compiled
from pynlmeode.backend.trains import as_trains
from pynlmeode.model.fitted import Routes
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import (
    ONE,
    PREVIOUS,
    ZERO,
    Expr,
    evaluate,
    leaves,
    level,
    names,
    substitute,
    symbol,
)
from pynlmeode.model.language.functions import ifelse
from pynlmeode.model.language.history import CARRIED, DOSE, RECORDED, TAD, calls, effect_names
from pynlmeode.model.model import Model
from pynlmeode.model.old_rules import OldRule
from pynlmeode.problem import refusals
from pynlmeode.problem.carried import carried_quantities, with_covariates, with_updates
from pynlmeode.problem.classes import refuse_latent
from pynlmeode.problem.design import Layout
from pynlmeode.problem.dose_columns import refuse_dose_time_columns
from pynlmeode.problem.hazards import needed_hazards, with_hazards
from pynlmeode.problem.labels import refuse_unmeant_labels
from pynlmeode.problem.left_sides import OwnScale, on_own_scale
from pynlmeode.problem.noise import describe, loadings
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.previous import EarlierRecords, looks_back_at_parameters
from pynlmeode.problem.residual import Series, by_endpoint, scalar_symbol
from pynlmeode.problem.responses import Response, level_values, solved, split_for_solver, with_stated_variances
from pynlmeode.problem.routes import with_routes
from pynlmeode.problem.rows import prepared
from pynlmeode.problem.schedule import Schedule


def known_routes(model: Model, parameters: Parameters | None) -> Routes | None:
    """The routes of the doses in the data that gave these parameters, or else in the fit that gave this model."""
    if OldRule.DEFAULT_ROUTE in model.old_rules:
        return None
    if parameters is not None:
        return parameters.routes
    return model.fitted.routes if model.fitted else None


class Measurements(NamedTuple):
    """What was observed at each of a problem's outputs, on the scale of the formula's left side."""

    y: NDArray  # the measurement, or the limit of quantification if it is censored
    censoring: NDArray  # 1 below that limit, -1 above it, and otherwise 0
    limit: NDArray  # the LIMIT column, or NaN


class Problem:
    """A model bound to data. It has an *output* for each of ``rows`` of the data, subject by subject.

    fitting: the outputs are the observations, and the problem has ``measurements``. Otherwise they are all the rows
        that get a prediction.
    parameters: those of a fit, whose coding of factors then applies, as does its route for doses that give none.
        By default they are made from this data.
    outputs: expressions to compute instead of the endpoints' means.
    any_endpoint: whether they are also computed on the rows of endpoints that the model lacks.
    every_row: whether they are computed on doses and resets too, just after the event.
    markov: prepare for correlated residuals to be taken one after another, each given the last.
    noise: what to do with a model's system noise: a purpose of ``SystemNoise``, or ``"ignore"``. By default it is
        filtered when fitting, and otherwise ignored.
    step: the longest time between records, for drawing system noise.
    searching: false if the fit only evaluates its start. A fit's model then keeps its coding and boundary values.
    simulating: previous() of a response is to take the values that a simulation draws, and not the data's.
    left_values: numbers for the parameters on the formulas' left sides. Without them, a problem for fitting has its
        measurements, mean and variance on the response's own scale; see ``left_sides``.

    Its parts, in the order in which they are built:

    observations: the data as events, with the rows that are measured.
    schedule: the records that the solver goes through.
    parameters: what is estimated, and its places in theta.
    states, used: the names of the states and of the model's parameters that the outputs need.
    layout, design: how theta and eta give the solver's inputs, which are called directions.
    dynamics: the equations, in terms of states, directions and covariates.
    """

    def __init__(
        self,
        model: Model,
        data: pd.DataFrame,
        *,
        fitting: bool = True,
        parameters: Parameters | None = None,
        outputs: Sequence[Expr] = (),
        any_endpoint: bool = True,
        every_row: bool = False,
        markov: bool = False,
        noise: str | None = None,
        step: float = np.inf,
        searching: bool = True,
        simulating: bool = False,
        left_values: dict[str, float] | None = None,
    ) -> None:
        model, data = prepared(model, data, choosing=fitting and parameters is None)
        self.model = model
        self.markov = markov and model.correlation is not None
        self.noise = _noise_purpose(model, noise, fitting)
        self._fitting = fitting
        self._simulating = simulating
        self._has_calls = model.has_calls or bool(calls(outputs))  # of eta(), tad(), previous() or the like
        self._carries = model.carries or bool(calls(outputs, CARRIED))
        self._every_row = every_row
        self._outputs = outputs
        self._any_endpoint = any_endpoint and bool(outputs)
        self._records: Records | None = None
        self._own_scale: OwnScale | None = None
        new_parameters = parameters is None

        self._read_data(data, parameters, step)
        self.observations.left_values = left_values
        self.parameters = parameters or self._new_parameters(searching)
        self.observations.use_levels(self.parameters.distributions)
        self._measurements = Measurements(*self.observations.response(self.rows)) if fitting else None

        dynamics = self._needed_dynamics()
        estimating = fitting and new_parameters
        refusals.refuse_missing_doses(self.schedule, dynamics, self.parameters.dosed, estimating)
        dynamics = with_hazards(dynamics, self.schedule)
        if self._carries:
            dynamics = with_updates(dynamics, model)
        self._lay_out(dynamics)
        self.dynamics = self._in_directions(dynamics)
        self._check_covariates(new_parameters)
        refuse_dose_time_columns(self.schedule, self.dynamics)

    # The steps of binding

    @property
    def _gathers_noise(self) -> bool:
        """Whether the states' first covariance is the noise that gathers over the first interval between samples."""
        return self.noise is not None and self.model.initial_covariance == "first_interval"

    def _read_data(self, data: pd.DataFrame, parameters: Parameters | None, step: float) -> None:
        """Set ``observations``, ``data``, ``schedule`` and ``rows``."""
        model = self.model
        data = with_routes(model, data, known_routes(model, parameters))
        self.observations = Observations(
            model, data, self._fitting, self._any_endpoint, whole=parameters is None, every_row=self._every_row
        )
        if self.noise in ("filter", "smooth") and not self._fitting:  # a filter reads the measurements, as a fit does
            self.observations.refuse_pooling()
        self.data = self.observations.data
        self.schedule = Schedule(self.observations, self._gathers_noise, step, self._carries)
        self.rows = self.schedule.row[self.schedule.output]

    def _new_parameters(self, searching: bool) -> Parameters:
        """The model's parameters, with the factors' levels that this data has."""
        refusals.refuse_parameters_named_as_columns(self.observations)
        self.model.refuse_modelled_variance(self.data.columns)
        scheduled_rows = np.flatnonzero(np.bincount(self.schedule.row))
        return Parameters(self.observations, scheduled_rows, self.rows, searching=self._fitting and searching)

    def _needed_dynamics(self) -> Dynamics:
        """The part of the model that is needed here, still in its own parameters. Set ``responses`` and ``states``."""
        model = self.model
        lines = model.system.lines
        distributions = self.parameters.distributions
        dosing = self.schedule.dosing
        mean = by_endpoint(model, [endpoint.mean for endpoint in model.endpoints])
        filters = self.noise in ("filter", "smooth")  # a filter gives the mean itself, and takes it with the noise

        outputs = tuple(self._outputs)
        if not outputs and not filters:
            outputs = (mean,)
        self.responses: list[Response] = []
        if self._fitting and not (self._outputs or self.noise):
            self.responses, distribution_outputs = split_for_solver(model, distributions)
            outputs += tuple(distribution_outputs)
            if model.parameters_on_left and self.observations.left_values is None:
                self._own_scale = on_own_scale(outputs, self.schedule, self.parameters, self.y)
                outputs = self._own_scale.outputs

        variance = self._variance_in_filter() if self.noise else ZERO
        computed = [*outputs, mean, variance] if filters else [*outputs, *needed_hazards(model, outputs)]
        self.states = states = self._needed_states(computed, dosed=list(dosing))
        dynamics = Dynamics(
            outputs=outputs,
            directions=(),
            covariates=(),
            states=tuple(map(symbol, states)),
            rhs=tuple(lines["d/dt"][state] for state in states),
            initial=tuple(lines["initial"].get(state, ZERO) for state in states),
            dosing=tuple(dosing.get(state, Dosing()) for state in states),
            noise=describe(self.noise, self.schedule, states, mean, variance) if self.noise else None,
        )
        levels = level_values(model, distributions)
        return dynamics.substituted(levels) if levels else dynamics

    def _variance_in_filter(self) -> Expr:
        """The variance of a measurement given the states."""
        refusals.refuse_noise_unless_normal(self.model)
        stated = [
            Response(k, endpoint.distribution, endpoint.arguments)
            for k, endpoint in enumerate(self.model.endpoints)
            if endpoint.arguments
        ]
        return with_stated_variances(self.model, self.parameters.variance, stated)

    def _needed_states(self, outputs: list[Expr], dosed: list[str]) -> list[str]:
        """The states that are dosed or are in an output, and all those that can affect them."""
        rhs = self.model.system.lines["d/dt"]
        needed: set[str] = set()
        new = {*dosed, *self._names_behind(outputs)} & rhs.keys()
        while new:
            needed |= new
            drivers = [rhs[state] for state in new]
            drivers += [test for state, test in self.model.system.lines["empty"].items() if state in new]
            if self.noise:
                for row in loadings(self.model, list(new)):
                    drivers += row
            new = (set(self._names_behind(drivers)) & rhs.keys()) - needed
        return [state for state in self.model.states if state in needed]

    def _names_behind(self, exprs: list[Expr]) -> list[str]:
        """The names in these expressions, and in whatever they carry over from the record before."""
        return names([*exprs, *carried_quantities(self.model, exprs).values()] if self._carries else exprs)

    def _lay_out(self, dynamics: Dynamics) -> None:
        """Set ``used``, ``layout``, ``design`` and ``n_subjects``."""
        self.used = {name for name in names(dynamics.expressions()) if name in self.model.parameters}
        in_eta = effect_names(dynamics.expressions()) if self._has_calls else []
        whole_subjects = self.markov or (self._has_calls and looks_back_at_parameters(self.model, dynamics))
        self.layout = Layout(self.parameters, self.schedule, self.used, whole_subjects, in_eta)
        self.design = self.layout.design
        self.n_subjects = self.layout.n_subjects

    def _in_directions(self, dynamics: Dynamics) -> Dynamics:
        """The dynamics with directions for the model's parameters. Whatever else they read is then a covariate."""
        dynamics = dynamics.substituted(self.layout.meanings)
        functions_of_time = self.schedule.meanings(leaves(dynamics.expressions()))
        dynamics = dynamics.substituted(functions_of_time)
        if self._has_calls and calls(dynamics.expressions(), CARRIED, RECORDED):
            dynamics = with_covariates(dynamics, self.schedule, self.layout.directions)
        if self._has_calls and calls(dynamics.expressions(), PREVIOUS):
            dynamics = self.earlier_records.written_out(dynamics, self.layout.directions)
        if self._gathers_noise:
            dynamics = self._paused_while_gathering(dynamics)

        no_covariates = {*self.layout.directions, *dynamics.states}
        if self._has_calls:
            no_covariates.update(calls(dynamics.expressions(), TAD, DOSE))
        if self.model.follows_time:
            no_covariates.add(TIME)
        covariates = tuple(leaf for leaf in leaves(dynamics.expressions()) if leaf not in no_covariates)
        return replace(dynamics, directions=self.layout.directions, covariates=covariates)

    @cached_property
    def earlier_records(self) -> EarlierRecords:
        """Which record previous() looks back to, from each of the schedule's."""
        return EarlierRecords(self.schedule, self._simulating)

    def _paused_while_gathering(self, dynamics: Dynamics) -> Dynamics:
        """The dynamics in which the states and the time stand still on the records that gather noise."""
        schedule = self.schedule
        is_moving = schedule.covariate(("moving",), schedule.gathering == 0)
        time_of_record = schedule.covariate(("still",), schedule.time)
        paused = dynamics.substituted({TIME: ifelse(is_moving, TIME, time_of_record)})
        return replace(dynamics, rhs=paused.rhs, noise=paused.noise, gate=is_moving)

    def _check_covariates(self, new_parameters: bool) -> None:
        """Refuse labels and codes that the model would misread. A new fit learns the labels, to judge later data by.

        A *test* is a leaf such as ``SEX == "F"``: its ``args[0]`` is the column, and its ``value`` the label.
        """
        coding = self.parameters.coding
        columns = self.observations.columns
        rows = self.schedule.row
        learns_labels = new_parameters and self._fitting

        in_design = self._design_covariates()
        solver_tests = _tests_among(self.dynamics.covariates)
        if learns_labels:
            refusals.refuse_absent_labels(columns, coding, solver_tests)
        covariate_tests = [test for test in solver_tests if test.args[0].value != self.model.endpoint]
        read_leaves = leaves([*in_design, *covariate_tests])
        if not new_parameters or self.model.fitted:
            coding.refuse_new_levels(columns, rows, read_leaves)
            for name in sorted(coding.measured.intersection(names(in_design), self.data.columns.tolist())):
                columns.refuse_missing_code(name, rows)

        read_columns = {test.args[0] for test in _tests_among([*read_leaves, *leaves([self.parameters.variance])])}
        for column, labels in self._tested_labels().items():
            if column in coding.labels:
                continue
            if column in read_columns and OldRule.UNCHECKED_LABELS not in self.model.old_rules:
                refuse_unmeant_labels(columns, rows, column, labels)
            if learns_labels:
                _, coding.labels[column] = columns.codes(column)
                if any(test.args[0] is column for test in solver_tests):
                    coding.levels.setdefault(column, coding.labels[column])

    def _design_covariates(self) -> list[Expr]:
        """The covariates of the used parameters' fixed and random effects."""
        covariates = [c.column.expr for c in self.parameters.fixed if c.owner in self.used]
        for block in self.parameters.blocks:
            covariates += [effect.column.expr for effect in block.effects if effect.parameter in self.used]
        return covariates

    def _tested_labels(self) -> dict[Expr, list[str]]:
        """By column of this data, the labels that the model's text or the outputs compare it with."""
        labels: dict[Expr, list[str]] = {}
        for test in (*self.model.text_tests, *_tests_among(leaves(self._outputs))):
            column = test.args[0]
            is_in_data = set(names([test])) <= set(self.data.columns)
            if is_in_data and column.value != self.model.endpoint:
                labels.setdefault(column, []).append(test.value)
        return labels

    def twin(self, noise: str, step: float = np.inf) -> Problem:
        """The same problem, with the system noise treated in another way."""
        return Problem(
            self.model,
            self.data,
            fitting=self._fitting,
            parameters=self.parameters,
            outputs=self._outputs,
            any_endpoint=self._any_endpoint,
            noise=noise,
            step=step,
            simulating=self._simulating,
            left_values=self.observations.left_values,
        )

    def on(self, data: pd.DataFrame) -> Problem:
        """The same problem, with the same parameters, on other data."""
        return Problem(
            self.model,
            data,
            fitting=self._fitting,
            parameters=self.parameters,
            outputs=self._outputs,
            any_endpoint=self._any_endpoint,
            markov=self.markov,
            noise=self.noise or "ignore",
            simulating=self._simulating,
            left_values=self.observations.left_values,
        )

    # For the backend

    def basis(self, order: int) -> Basis:
        """The derivatives of an order: 0 has none, 1 the first in all directions, 2 adds second ones for eta."""
        n_first = self.design.n_directions if order else 0
        n_second = self.design.n_random if order == 2 else 0
        return Basis(n_first, n_second)

    def compile(self, order: int, solver: str = "auto") -> tuple[System, Records]:
        """The system with derivatives up to this order, and the records to run it on."""
        refuse_latent(self)
        system = compiled(self.dynamics, self.basis(order), solver)
        if self._records is None:
            refusals.refuse_impossible_steady_state(self.schedule, self.dynamics, system)
            self._records = self._new_records(system)
        return system, self._records

    def _new_records(self, system: System) -> Records:
        schedule = self.schedule
        covariates = self._covariate_table(system)
        if self.noise == "draw":
            updated = np.ones(len(covariates), bool)
        elif self._carries and self.dynamics.updates:
            updated = schedule.hands_on
        elif self.noise or self.dynamics.updates:
            updated = schedule.output
        else:
            updated = np.zeros(len(covariates), bool)
        records = schedule.records(self.layout.first_record, covariates, system.steering, self.states, updated)
        return as_trains(records) if system.autonomous and self.states else records

    def _covariate_table(self, system: System) -> NDArray:
        """(records, covariates). One that affects the states must be known on every record; others only at outputs."""
        schedule = self.schedule
        event_columns = self.observations.events.roles.values()
        table = np.empty((len(schedule.row), len(self.dynamics.covariates)))
        for k, leaf in enumerate(self.dynamics.covariates):
            needed_everywhere = k in system.steering or self.noise == "draw"
            needed = None if needed_everywhere else self._outputs_reading(leaf)
            table[:, k] = schedule.values(leaf, f"Column {names([leaf])[0]!r}", needed)
            if self._carries and leaf in leaves(self.dynamics.updates):  # a blank matters only if it is handed on
                table[:, k] = schedule.leaf(leaf)
            if leaf.op == "symbol" and leaf.value not in event_columns and leaf.value in self.model.plain_covariates:
                rows = schedule.row if needed is None else schedule.row[needed]
                self.observations.columns.refuse_missing_code(leaf.value, rows)
        return table

    def _outputs_reading(self, covariate: Expr) -> NDArray:
        """Marks the records whose outputs use a covariate: one endpoint's may be blank on the others' rows."""
        model = self.model
        schedule = self.schedule
        if len(model.endpoints) == 1 or self.noise or not np.isnan(schedule.leaf(covariate)).any():
            return schedule.output
        tests = [level(symbol(model.endpoint), endpoint.key) for endpoint in model.endpoints]
        is_read = []
        for own in tests:
            outputs = substitute(self.dynamics.outputs, {test: ONE if test is own else ZERO for test in tests})
            is_read.append(covariate in leaves(outputs))
        is_read.append(True)  # for the code -1, of an endpoint that the model lacks
        return schedule.output & np.array(is_read)[self.observations.endpoint[schedule.row]]

    # The observations

    @property
    def measurements(self) -> Measurements:
        """What was observed at the outputs. Only a problem made for fitting has this."""
        if self._measurements is None:
            raise AttributeError("A Problem made with fitting=False has no measurements.")
        return self._measurements

    @property
    def y(self) -> NDArray:
        """Short for ``measurements.y``."""
        return self.measurements.y

    @property
    def censoring(self) -> NDArray:
        """Short for ``measurements.censoring``."""
        return self.measurements.censoring

    @property
    def limit(self) -> NDArray:
        """Short for ``measurements.limit``."""
        return self.measurements.limit

    @cached_property
    def censored(self) -> bool:
        """Whether any measurement is censored, or has a LIMIT."""
        return bool(self.censoring.any() or not np.isnan(self.limit).all())

    @cached_property
    def variance(self) -> Expr:
        """The residual variance, in terms of the solver's outputs (such as ``FITTED``), directions and covariates."""
        return self.variance_at(self.rows)

    def variance_at(self, rows: NDArray) -> Expr:
        """``variance``, for these rows alone: only they must be in strata that are known."""
        variance = self.parameters.variance
        self.parameters.coding.refuse_new_levels(self.observations.columns, rows, leaves([variance]))
        self.model.refuse_modelled_variance(self.data.columns)
        residual_symbols = [scalar_symbol(c.name) for c in self.parameters.residual]
        meanings = {key: self.layout.meanings[key] for key in residual_symbols}
        (in_directions,) = substitute([variance], meanings)
        variance = with_stated_variances(self.model, in_directions, self.responses)
        return self._own_scale.variance(variance) if self._own_scale else variance

    @property
    def variance_follows_prediction(self) -> bool:
        """Whether the residual variance depends on anything that the solver computes, and so on eta."""
        return any(map(solved, leaves([self.variance])))

    @cached_property
    def series(self) -> Series:
        """The outputs as series of correlated residuals, for a model with a correlation structure."""
        assert self.model.correlation is not None
        return Series(self.observations, self.rows, self.model.correlation)

    # Subjects, runs and random effects

    @cached_property
    def first_output(self) -> NDArray:
        """(subjects + 1): where each subject's outputs begin, and one past the last."""
        return self.design.first_output[self.design.first_run]

    @cached_property
    def run(self) -> NDArray:
        """(outputs): the run of each."""
        return np.repeat(np.arange(len(self.design.x)), np.diff(self.design.first_output))

    @cached_property
    def subject(self) -> NDArray:
        """(outputs): the subject of each."""
        return self.layout.subject[self.schedule.output]

    @property
    def n_effects(self) -> int:
        """The length of one subject's eta."""
        return len(self.design.eta_direction)

    def slots(self, level: int) -> tuple[pd.Index, NDArray, NDArray]:
        """For each group of a level: its label, its subject, and the place in eta where its effects begin."""
        observations = self.observations
        layout = self.layout
        if level == 0:  # every subject counts, also one with nothing observed
            subjects, first_event = np.unique(observations.groups[0], return_index=True)
            rows = observations.events.row[first_event]
            first_place = np.zeros(len(subjects), np.int64)
        else:
            places = layout.levels[level]
            records_in_data = np.flatnonzero(~self.schedule.inserted)
            subject_and_group = layout.subject * places.groups + places.group
            _, first_of_group = np.unique(subject_and_group[records_in_data], return_index=True)
            records = records_in_data[first_of_group]
            subjects = layout.subject[records]
            rows = self.schedule.row[records]
            first_place = places.first + places.size * places.group[records]

        if level == 0:
            name = observations.grouping[0]
            return pd.Index(observations.columns.series(name).array[rows].tolist(), name=name), subjects, first_place
        labels = observations.columns.data[list(observations.grouping[: level + 1])].iloc[rows]
        return pd.MultiIndex.from_frame(labels), subjects, first_place

    def value(self, expr: Expr, directions: NDArray, run: int) -> float:
        """An expression in the directions and covariates, at the start of a run that has these ``directions``."""
        known = dict(zip(self.layout.directions, directions, strict=True))
        record = self.layout.first_record[run]

        def value_of(leaf: Expr) -> float:
            return known[leaf] if leaf in known else self.schedule.leaf(leaf)[record]

        return float(evaluate(expr, value_of))

    def describe(self, directions: NDArray, run: int) -> str:
        """The individual parameters at the start of a run, as ``CL = 2.7, V = 31``, for a message."""
        parts = []
        for name in self.model.parameters:
            if name in self.used:
                value = self.value(self.layout.meanings[symbol(name)], directions, run)
                parts.append(f"{name} = {value:.4g}")
        return ", ".join(parts)


def _noise_purpose(model: Model, asked: str | None, fitting: bool) -> str | None:
    """What the backend does with the system noise; None if there is none, or it is ignored."""
    purpose = asked or ("filter" if fitting else "ignore")
    if purpose == "ignore" or not model.system.lines["diffusion"]:
        return None
    return purpose


def _tests_among(expressions: Sequence[Expr]) -> list[Expr]:
    """Those that compare a column with a label."""
    return [expr for expr in expressions if expr.op == "level"]
