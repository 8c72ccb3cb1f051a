"""IPP and IPPSE: each subject's PK random effects, from the PK data alone, as columns of the data."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.covariance import PdDiag, cholesky
from pynlmeode.model.language.equations import Formula, Statement
from pynlmeode.model.language.expression import Expr, evaluate, label, substitute, symbol
from pynlmeode.model.language.formula import Terms
from pynlmeode.model.language.functions import FUNCTIONS
from pynlmeode.model.language.history import ETA, calls, eta_of
from pynlmeode.model.mixture import MIX, share_name
from pynlmeode.model.model import Model
from pynlmeode.model.names import coefficient_name, spread_name
from pynlmeode.model.transforms import IDENTITY, Transform
from pynlmeode.problem.columns import Columns
from pynlmeode.results.fit import Fit

_JITTER = 1e-10  # added to each variance, relatively, so that a singular covariance still has a Cholesky factor

Group = tuple[str, ...]  # a group's labels, from its subject's inward


class _ConditionalEffects:
    """The distribution of the PK random effects given the PK data, which is normal round the modes.

    A group without PK data has the population's distribution.
    """

    def __init__(self, pk: Fit) -> None:
        self._estimate = pk.estimate
        self._population = [matrix.to_numpy() for matrix in pk.cov_re.values()]  # by level
        self.fitted: dict[Group, tuple[int, int]] = {}  # each fitted group's subject, and its first place in eta
        for level in range(len(self._population)):
            for key, subject, first_place in zip(*pk.problem.slots(level), strict=True):
                labels = key if level else (key,)
                self.fitted[tuple(map(label, labels))] = (subject, first_place)

    def size(self, group: Group) -> int:
        """The number of a group's random effects."""
        return len(self._population[len(group) - 1])

    def of_subject(self, groups: Sequence[Group], width: int) -> dict[Group, NDArray]:
        """For each of one subject's groups, its effects as mean + loadings z, with z a vector of ``width`` N(0, 1).

        Each is (effects, 1 + width): the mean, then the loadings. The groups share z, which keeps their correlations.
        """
        mean = np.zeros(width)
        covariance = np.zeros((width, width))
        place_in_fit = np.full(width, -1)
        spans = {}
        end = 0
        for group in groups:
            size = self.size(group)
            spans[group] = span = slice(end, end + size)
            end += size
            covariance[span, span] = self._population[len(group) - 1]
            if group in self.fitted:
                subject, first_place = self.fitted[group]
                place_in_fit[span] = first_place + np.arange(size)

        measured = np.flatnonzero(place_in_fit >= 0)
        if len(measured):
            places = place_in_fit[measured]
            mean[measured] = self._estimate.eta[subject, places]
            covariance[np.ix_(measured, measured)] = self._estimate.eta_covariances[subject][np.ix_(places, places)]
        loadings = cholesky(covariance + _JITTER * np.diag(np.diag(covariance)))
        table = np.c_[mean, loadings]
        return {group: table[span] for group, span in spans.items()}


def _effects_by_group(pk: Fit, data: pd.DataFrame) -> tuple[dict[Group, NDArray], list[Group]]:
    """For each group of the data, its effects as ``of_subject`` gives them; and each row's innermost group."""
    grouping = pk.problem.observations.grouping
    levels = range(len(pk.initial_model.levels))
    effects = _ConditionalEffects(pk)
    group_of_row: list[Group] = list(zip(*(map(label, data[name]) for name in grouping), strict=True))
    if not any(group[:1] in effects.fitted for group in group_of_row):
        raise DataError(f"The PK fit has none of this data's values of {grouping[0]}, by which subjects are matched.")

    groups_by_subject: dict[str, list[Group]] = {}
    for level in levels:
        for group in dict.fromkeys(innermost[: level + 1] for innermost in group_of_row):
            groups_by_subject.setdefault(group[0], []).append(group)
    width = max(sum(map(effects.size, groups)) for groups in groups_by_subject.values())
    by_group: dict[Group, NDArray] = {}
    for groups in groups_by_subject.values():
        by_group |= effects.of_subject(groups, width)
    return by_group, group_of_row


def departures_from_modes(pk: Fit, stage: Fit) -> dict[str, pd.DataFrame]:
    """How far the PD ``stage`` of IPPSE has moved each group's PK effects, as tables like a fit's random effects."""
    by_group, _ = _effects_by_group(pk, stage.data)
    errors = next(iter(stage.random_effects.values())).rename(index=label)
    width = next(iter(by_group.values())).shape[1] - 1
    z = errors.reindex(columns=[f"pk_error{k}" for k in range(1, width + 1)], fill_value=0.0)
    tables = {}
    for level, (name, modes) in enumerate(pk.random_effects.items()):
        groups = [group for group in by_group if len(group) == level + 1 and group[0] in z.index]
        departures = [by_group[group][:, 1:] @ z.loc[group[0]].to_numpy() for group in groups]
        tables[name] = pd.DataFrame(departures, pd.MultiIndex.from_tuples(groups), modes.columns)
    return tables


def _random_parts(pk: Fit, data: pd.DataFrame) -> tuple[dict[str, NDArray], NDArray]:
    """What the random effects add to each PK parameter on each row of the data; and each row's subject.

    A parameter's array is (rows, 1 + width): the mean, then the loadings on its subject's independent N(0, 1).
    """
    by_group, group_of_row = _effects_by_group(pk, data)
    columns = Columns(data, tuple(pk.problem.observations.grouping[:1]))
    parts: dict[str, NDArray] = {}
    for level in range(len(pk.initial_model.levels)):
        by_row = np.array([by_group[group[: level + 1]] for group in group_of_row])
        for k, effect in enumerate(pk.problem.parameters.effects(level)):
            covariate = np.reshape(evaluate(effect.column.expr, columns.leaf), (-1, 1))
            parts[effect.parameter] = parts.get(effect.parameter, 0) + covariate * by_row[:, k]
    subject, _ = pd.factorize(np.array([group[0] for group in group_of_row]))
    return parts, subject


def classified(held: Model, pk: Fit, data: pd.DataFrame) -> tuple[Model, pd.DataFrame]:
    """The ``held`` PK model without its mixture, and the data with each subject's most probable class as MIX.

    A subject without PK data is in the largest class.
    """
    share_names = pk.problem.parameters.shares.names
    largest = max(held.mixture, key=lambda name: held.hold[share_name(name)])
    most_probable = {label(subject): name for subject, name in pk.classes.idxmax(axis=1).items()}
    classes = [most_probable.get(label(subject), largest) for subject in data[pk.classes.index.name]]
    hold = {name: value for name, value in held.hold.items() if name not in share_names}
    return held.replace(mixture=None, hold=hold), data.assign(**{MIX: classes})


def individualised(
    held: Model, pk: Fit, data: pd.DataFrame, uncertain: bool, rng: np.random.Generator | None = None
) -> tuple[Model, pd.DataFrame]:
    """The ``held`` PK model with no random effects of its own, and the data with the columns that stand in for them.

    ``CL`` becomes ``exp(log(CL_typical) + CL_eta)``. If ``uncertain``, the effects have their conditional covariance,
    through N(0, 1) effects ``pk_error1``, ... (Lacroix, Friberg and Karlsson 2012). With ``rng``, they are drawn.
    """
    if not held.levels:
        return held, data
    random_parts, subject = _random_parts(pk, data)
    width = next(iter(random_parts.values())).shape[1] - 1
    z = np.zeros((1, width)) if rng is None else rng.standard_normal((subject.max() + 1, width))[subject]

    definitions = []
    etas: dict[Expr, Expr] = {}
    columns: dict[str, NDArray] = {}
    errors: dict[str, float] = {}  # the N(0, 1) effects, with their typical value
    for name, part in random_parts.items():
        mean = part[:, 0]
        loadings = part[:, 1:]
        columns[f"{name}_eta"] = mean + np.sum(loadings * z, axis=1)
        eta = symbol(f"{name}_eta")
        for k, loading in enumerate(loadings.T, start=1):
            if uncertain and loading.any():
                columns[f"{name}_se{k}"] = loading
                errors[f"pk_error{k}"] = 0.0
                eta += symbol(f"{name}_se{k}") * symbol(f"pk_error{k}")
        etas[eta_of(name)] = eta
        if name in held.parameters:
            transform = held.parameters[name].transform
            total = _on_scale(symbol(f"{name}_typical"), transform) + eta
            definitions.append(Statement("name", name, transform.expression(total)))
    taken = columns.keys() & set(data.columns)
    if taken:
        raise ModelError(f"IPP adds a column {min(taken)!r}, but the data has one. Rename it.")

    def renamed(name: str) -> str:
        return f"{name}_typical" if name in random_parts else name

    hold = {}
    for c in pk.problem.parameters.fixed:
        name = coefficient_name(renamed(c.owner), c.column.name)
        new_label = name if c.label == c.name else f"{c.transform.name}({name})"
        hold[new_label] = held.hold[c.label]
    hold |= errors
    hold |= {spread_name("sd", [name], None): 1.0 for name in errors}

    # The new columns change with the inner groups, and so between records in the same way.
    grouping = pk.problem.observations.grouping
    interpolation = dict(held.interpolation)
    for name in grouping[1:]:
        if name in held.interpolation:
            interpolation |= dict.fromkeys(columns, held.interpolation[name])
    for statement in held.system.equations.statements:
        if calls([statement.expr], ETA):
            definitions.append(replace(statement, expr=substitute([statement.expr], etas)[0], text=None))
    changes: dict[str, Any] = {
        "formula": {endpoint.key: _substituted(endpoint.formula, etas) for endpoint in held.endpoints},
        "equations": held.system.equations.with_statements(*definitions),
        "fixed": {renamed(name): terms for name, terms in held.fixed_terms.items()},
        "random": PdDiag(form=dict.fromkeys(errors, Terms())) if errors else None,
        "groups": grouping[:1],
        "transform": {renamed(name): p.transform.name for name, p in held.parameters.items()},
        "hold": hold,
        "interpolation": interpolation,
    }
    return held.replace(**changes), data.assign(**columns)


def _substituted(formula: Formula, etas: dict[Expr, Expr]) -> Formula:
    """The formula with these expressions in place of its calls of eta()."""
    if not calls(formula.right_side, ETA):
        return formula
    mean, *arguments = substitute([formula.mean, *formula.arguments], etas)
    return replace(formula, mean=mean, arguments=tuple(arguments), text=None)


def _on_scale(natural: Expr, transform: Transform) -> Expr:
    """The value on the scale on which random effects are added."""
    return natural if transform is IDENTITY else FUNCTIONS[transform.name](natural)
