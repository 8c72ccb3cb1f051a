"""A PK model and a PD model on one data set, and the models that the approaches build from them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import find_column, listing
from pynlmeode.data.events import for_first_states
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.covariance import PdBlocked
from pynlmeode.model.fitted import Fitted
from pynlmeode.model.labels import LABELLING, for_endpoint
from pynlmeode.model.language.equations import Equations, Statement
from pynlmeode.model.language.expression import label, leaves, symbol
from pynlmeode.model.language.history import eta_of
from pynlmeode.model.model import Model, by_endpoint
from pynlmeode.model.names import covers
from pynlmeode.model.transforms import FOLDED
from pynlmeode.model.updating import BY_NAME
from pynlmeode.model.variance import ERRORS, residual_stems
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.schedule import starts_of

_LEAST_EIGENVALUE = 1e-8  # of a correlation matrix that is to be held
_MUST_AGREE = ("columns", "interpolation", "functions", "contrasts")  # the two models' entries in these are pooled


def approach_named(approach: Any, choices: Sequence[str]) -> str:
    """The one of ``choices`` that a user means, in either case, and with or without the ampersand of PPP&D."""
    name = str(approach).upper().replace("PPPD", "PPP&D")
    if name not in choices:
        raise ModelError(f"approach must be one of {', '.join(map(repr, choices))}; not {approach!r}.")
    return name


def _stems(model: Model) -> list[str]:
    """The names that the residual variance's parameters have, or would have under any of the usual error models."""
    errors = [*ERRORS, *(endpoint.error for endpoint in model.endpoints if endpoint.error is not None)]
    return list(dict.fromkeys(stem for error in errors for stem in residual_stems(error)))


def _without_residual(values: Mapping[str, Any], model: Model) -> dict[str, Any]:
    """The values that do not belong to the model's residual variance or correlation."""
    stems = _stems(model)
    if model.correlation is not None:
        stems += model.correlation.stems()
    return {name: value for name, value in values.items() if not any(covers(stem, name) for stem in stems)}


def qualified(values: Mapping[str, Any], model: Model, key: Any) -> dict[str, Any]:
    """The values, with the parameters of the residual variance named for their endpoint.

    ``key`` is that of a model with one formula: its ``error.power[F]`` becomes ``error.power[key][F]``.
    """
    stems = _stems(model)
    found: dict[str, Any] = {}
    for name, value in values.items():
        if not isinstance(name, str):
            raise ModelError("In a sequential analysis, give start as a dict by parameter name, not as a list.")
        stem = next((stem for stem in stems if covers(stem, name)), None)
        if stem is None or (model.endpoint and name != stem):
            found[name] = value
        elif model.endpoint:
            found |= {endpoint.qualified(stem): value for endpoint in model.endpoints}
        else:
            found[f"{stem}[{label(key)}]{name.removeprefix(stem)}"] = value
    return found


def qualified_fit(fitted: Fitted, model: Model, key: Any) -> Fitted:
    """What a fit of ``model`` hands on, with the names that ``qualified`` gives."""
    if model.endpoint:
        return fitted
    return replace(
        fitted,
        estimates=qualified(fitted.estimates, model, key),
        boundary=tuple(qualified(dict.fromkeys(fitted.boundary), model, key)),
        coding=fitted.coding.for_endpoint(label(key)),
    )


def keyed(model: Model, column: str, key: Any) -> Model:
    """The model, for the rows that have this key in the endpoint column."""
    changes: dict[str, Any] = {name: qualified(getattr(model, name), model, key) for name in BY_NAME}
    if not model.endpoint:
        changes |= {"formula": {key: model.endpoints[0].formula}, "endpoint": column}
        for what in LABELLING:
            changes[what] = for_endpoint(getattr(model, what), model.endpoints[0].column, label(key))
    if model.fitted:
        changes["fitted"] = qualified_fit(model.fitted, model, key)
    return model.replace(**changes)


def holding(model: Model, values: Mapping[str, float]) -> Model:
    """The model with all its parameters held at these values."""
    return model.replace(start=None, bounds=None, hold=values)


def labelled(parameters: Parameters, values: Sequence[float] | Any) -> dict[str, float]:
    """``Parameters.values`` by name, fit to be held: a correlation matrix on its boundary is moved just inside."""
    # The scale of system noise is estimated as it is, whatever transform its label names.
    name_of_label = {c.label: c.name for c in parameters.fixed if c.transform is FOLDED}
    keys = [name_of_label.get(key, key) for key in parameters.labels]
    found = dict(zip(keys, map(float, values), strict=True))
    for block in parameters.blocks:
        correlation_names = block.names[block.size :]
        correlations = np.array([found[name] for name in correlation_names])
        shortfall = _LEAST_EIGENVALUE - block.least_eigenvalue(correlations)
        if shortfall > 0:
            found |= {name: found[name] / (1 + shortfall) for name in correlation_names}
    return found


def _fixed_formulas(model: Model) -> list[Any]:
    """The model's argument ``fixed``, as a list."""
    fixed = model.arguments()["fixed"]
    return list(fixed) if isinstance(fixed, tuple) else [fixed]


def _own_names(model: Model) -> set[str]:
    """The model's parameters, bare effects, states and defined names."""
    return {*model.parameters, *model.bare_effects, *model.states, *model.system.lines["name"]}


def _without_formula(pk: Model) -> Equations:
    """The PK equations, with a line to mention each parameter and random effect that only the PK formula uses."""
    in_equations = set(leaves(pk.system.expressions()))
    inputs = [*map(symbol, pk.parameters), *map(eta_of, pk.bare_effects)]
    unmentioned = [one for one in inputs if one not in in_equations]
    mentions = [Statement("name", f"in_pk_formula{k}", one) for k, one in enumerate(unmentioned, start=1)]
    return pk.system.equations.with_statements(*mentions) if mentions else pk.system.equations


def _deferring_to(pk: Model, pd: Model) -> Model:
    """The PD model, less any declaration of a name that the PK model has: that is then the PK model's."""
    equations = pd.system.equations
    taken = _own_names(pk)
    if taken.isdisjoint(equations.parameters):
        return pd
    own = tuple(name for name in equations.parameters if name not in taken)
    return pd.replace(equations=replace(equations, parameters=own))


def _endpoint_column(pk: Model, pd: Model, data: Any, endpoint: str | None) -> str:
    """The column that tells PK rows from PD rows: the one that the call or a model names, or else DVID."""
    named = {endpoint, pk.endpoint, pd.endpoint} - {None}
    if len(named) > 1:
        raise ModelError(f"The endpoint column must be the same throughout, not {sorted(map(str, named))}.")
    has_data = hasattr(data, "columns")
    usual = find_column(data, "DVID", pk.columns) if has_data else None
    column = endpoint or pk.endpoint or pd.endpoint or usual or "DVID"
    if has_data and column not in data.columns:
        raise DataError(f"The data has no column {column!r} to tell PK rows from PD rows. Use endpoint=.")
    return column


def _refuse_shared_names(pk: Model, pd: Model) -> None:
    """In one set of equations, a name can have one meaning only; and the PK model must not depend on the PD model."""
    pd_names = _own_names(pd)
    defined_twice = _own_names(pk) & pd_names
    if defined_twice:
        raise ModelError(
            f"Both models define {min(defined_twice)!r}. The PD model may use the PK model's names without "
            "declaring them; rename what is its own."
        )
    used_by_pk = pd_names & set(pk.data_names())
    if used_by_pk:
        raise ModelError(f"The PK model uses {min(used_by_pk)!r}, which the PD model defines. Rename one.")


class Pair:
    """``pk`` and ``pd`` as models of their own rows of ``data``: those with each of ``keys`` in the ``column``.

    ``data`` is None if only the joint model is wanted.
    """

    def __init__(self, pk: Model, pd: Model, data: Any, endpoint: str | None, keys: Sequence[Any]) -> None:
        if not (isinstance(pk, Model) and isinstance(pd, Model)):
            raise ModelError(
                f"Give the PK Model, the PD Model and then the data, not {type(pk).__name__} and {type(pd).__name__}."
            )
        if isinstance(keys, str) or len(keys) != 2:
            raise ModelError(f"keys holds the endpoint column's values on PK and on PD rows, as (1, 2); not {keys!r}.")
        self.column = _endpoint_column(pk, pd, data, endpoint)
        self.data = data
        self.keys = tuple(keys)
        pd = _deferring_to(pk, pd)
        self.pk = keyed(pk, self.column, keys[0])
        self.pd = keyed(pd, self.column, keys[1])
        shared_keys = {e.key for e in self.pk.endpoints} & {e.key for e in self.pd.endpoints}
        if shared_keys:
            raise ModelError(f"Both models are for the rows with {self.column} = {min(map(str, shared_keys))}.")
        _refuse_shared_names(pk, pd)
        if pk.mixture and pd.mixture:
            raise ModelError("Only one of the models may have a mixture. The PD model may use the PK model's MIX.")

    def model(self, pk: Model | None = None, *, with_pk_rows: bool) -> Model:
        """The PD model driven by ``pk``; ``with_pk_rows``, it is a model of both kinds of row."""
        pk = pk or self.pk
        if with_pk_rows and (pk.correlation or self.pd.correlation):
            raise ModelError(
                "One model of both PK and PD rows (SIM, PPP&D) cannot give each its own residual correlation. "
                "Use PPP or IPP, or leave correlation out."
            )
        return self._merged(pk, with_pk_rows, self.pd.correlation)

    def grouping(self, model: Model) -> tuple[str, ...]:
        """The model's grouping columns, with the default filled in."""
        if model.grouping:
            return model.grouping
        subject = find_column(self.data, "ID", model.columns) if hasattr(self.data, "columns") else None
        if subject:
            return (subject,)
        return ("ID",) if model.levels else ()

    def _random_and_groups(self, pk: Model) -> tuple[Any, Any]:
        """The merged model's ``random`` and ``groups``. At each level, the two models' effects are independent."""
        both = (pk, self.pd)
        groupings = [self.grouping(model) if model.grouping or model.levels else () for model in both]
        shorter, grouping = sorted(groupings, key=len)
        if grouping[: len(shorter)] != shorter:
            raise ModelError(
                f"The models are grouped by {list(shorter)} and {list(grouping)}. One must begin the other."
            )
        random = {}
        for level, name in enumerate(grouping):
            blocks = [model.levels[level] for model in both if level < len(model.levels)]
            if blocks:
                random[name] = PdBlocked(blocks)
        if not random:
            return None, grouping or None
        if not (pk.grouping or self.pd.grouping):  # neither names its subject column, so nor does the merged model
            return random[grouping[0]], None
        return random, None

    def _merged(self, pk: Model, with_pk_rows: bool, correlation: Any) -> Model:
        """One model with the equations and parameters of both, and the PD endpoints; on request, the PK ones too."""
        pd = self.pd
        random, groups = self._random_and_groups(pk)
        formulas = {}
        errors: dict[Any, Any] = {}  # None for an endpoint whose formula states its distribution
        lloqs = {}
        for model in (pk, pd) if with_pk_rows else (pd,):
            for endpoint in model.endpoints:
                formulas[endpoint.key] = endpoint.formula
                errors[endpoint.key] = endpoint.error
                lloq = by_endpoint(model.lloq, endpoint.key)
                if lloq is not None:
                    lloqs[endpoint.key] = lloq

        arguments: dict[str, Any] = {}
        for what in BY_NAME:
            pk_values = getattr(pk, what) if with_pk_rows else _without_residual(getattr(pk, what), pk)
            arguments[what] = {**pk_values, **getattr(pd, what)}
        for what in LABELLING:
            arguments[what] = {**getattr(pk, what), **getattr(pd, what)}
        if pk.same_row and pd.same_row and pk.same_row != pd.same_row:
            raise ModelError(f"The PK and PD models differ in same_row: {pk.same_row!r} and {pd.same_row!r}.")
        for what in _MUST_AGREE:
            arguments[what] = _agreed(what, getattr(pk, what), getattr(pd, what))

        fitted = pk.fitted | pd.fitted if pk.fitted and pd.fitted else pk.fitted or pd.fitted
        parameters = {**pk.parameters, **pd.parameters}
        with_noise = pd if pd.system.lines["diffusion"] else pk
        return Model(
            formulas,
            (pk.system.equations if with_pk_rows else _without_formula(pk)) + pd.system.equations,
            endpoint=self.column,
            fitted=fitted,
            mixture=pk.mixture or pd.mixture,
            fixed=[*_fixed_formulas(pk), *_fixed_formulas(pd)],
            random=random,
            groups=groups,
            transform={name: parameter.transform.name for name, parameter in parameters.items()},
            error=errors,
            lloq=lloqs or None,
            correlation=correlation,
            same_row=pd.same_row or pk.same_row or None,
            initial_covariance=with_noise.initial_covariance,
            **arguments,
        )

    def _observations(self, fitting: bool) -> Observations:
        """The data as a model of both kinds of row reads it. The PK endpoints are numbered first."""
        return Observations(self._merged(self.pk, with_pk_rows=True, correlation=None), self.data, fitting)

    def pk_data(self) -> pd.DataFrame:
        """The data without PD observations, or subjects that have no others, so that these cannot touch the PK stage.

        A PD row stays, unobserved, where it starts the subject's clock or carries a covariate that varies.
        """
        observations = self._observations(fitting=True)
        events = observations.events
        subject = observations.groups[0]
        endpoint = observations.endpoint[events.row]
        is_pk = (endpoint >= 0) & (endpoint < len(self.pk.endpoints))
        is_sample = events.observed | np.isin(events.row, events.missing)
        dropped = is_sample & ~is_pk & ~events.dose & ~events.reset
        if self.pk.states:
            is_first = starts_of(events.subject)
            ties_with_kept_next = np.append((np.diff(events.time) == 0) & ~is_first[1:] & ~dropped[1:], False)
            starts_clock = is_first & ~ties_with_kept_next
            dropped &= ~starts_clock & ~np.isin(subject, self._subjects_with_varying_covariates(observations))
        kept = ~dropped & np.isin(subject, subject[is_pk & events.observed])
        data, is_for_pk_states = for_first_states(self.data, events, len(self.pk.states))
        return data.iloc[np.unique(events.row[kept & is_for_pk_states[events.row]])]

    def _subjects_with_varying_covariates(self, observations: Observations) -> NDArray:
        """The subjects in whom any covariate of the PK model changes."""
        events = observations.events
        no_covariates = {self.column, *events.roles.values(), *(endpoint.column for endpoint in self.pk.endpoints)}
        changes = np.zeros(len(events.row), bool)
        for name in self.pk.data_names():
            if name in self.data.columns and name not in no_covariates:
                codes, _ = observations.columns.codes(symbol(name))
                changes |= starts_of(codes[events.row])
        return np.unique(observations.groups[0][changes & ~starts_of(events.subject)])

    def refuse_unserved(self, approach: str) -> None:
        """Refuse an approach that the PK model does not allow."""
        if approach not in ("SIM", "PPP&D") and self.pk.system.lines["diffusion"]:
            raise ModelError(f"{approach} drops the PK data, which a PK model with diffusion needs. Use PPP&D or SIM.")

    def refuse_unfitted(self, fitted: Problem) -> None:
        """Under IPP, a group whose PK rows the PK fit has not seen would pass for a typical one."""
        observations = self._observations(fitting=False)
        rows = observations.events.row[observations.measured]
        subject = observations.groups[0][observations.measured]
        is_pk = observations.endpoint[rows] < len(self.pk.endpoints)
        has_pd_rows = np.isin(subject, subject[~is_pk])

        grouping = list(fitted.observations.grouping[: len(self.pk.levels)])
        known = _group_labels(fitted.data[grouping].iloc[fitted.rows])
        needed = _group_labels(observations.data[grouping].iloc[rows[is_pk & has_pd_rows]])
        unknown = [group for group in needed if group not in known]
        if unknown:
            raise DataError(
                f"The data has PK observations of {'/'.join(grouping)} {listing(unknown)}, but the PK fit has none; "
                f"its labels are {listing(list(known))}. Make the labels agree, or give the PK Model in place of the "
                "fit. To treat them as typical, set MDV = 1 on their PK rows."
            )


def _group_labels(groups: pd.DataFrame) -> dict[str, None]:
    """The different rows of these grouping columns, as text such as ``"7/2"``, in order."""
    return dict.fromkeys("/".join(map(label, row)) for row in groups.itertuples(index=False))


def joint(pk: Model, pd: Model, *, endpoint: str | None = None, keys: Sequence[Any] = (1, 2)) -> Model:
    """The PK and the PD model as one ``Model`` of both endpoints, to simulate from or to fit.

    Parameters
    ----------
    pk
        The PK ``Model``.
    pd
        The PD ``Model``, which may use any name that the PK model defines.
    endpoint, keys
        As in ``pn.sequential.fit``.

    Returns
    -------
    Model
        With a formula for each endpoint.

    Examples
    --------
    >>> dict(pn.sequential.joint(model, effect).formula)
    {'1': 'DV ~ cp', '2': 'DV ~ E0 + slope * cp'}
    """
    return Pair(pk, pd, None, endpoint, keys).model(with_pk_rows=True)


def _agreed(what: str, pk: Mapping[str, Any], pd: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of both models' argument ``what``, which must be equal where both have one."""
    for name in pk.keys() & pd.keys():
        if pk[name] != pd[name]:
            raise ModelError(f"The PK and PD models differ in {what} {name}: {pk[name]!r} and {pd[name]!r}.")
    return {**pk, **pd}
