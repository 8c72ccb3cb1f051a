"""Predictions on any data, as pandas objects that join back to its rows."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError, ModelError
from pynlmeode.likelihood.evaluator import PREDICTION_RTOL, Evaluator, Numerics, copies_at_once
from pynlmeode.model.history_checks import refuse_misused_calls
from pynlmeode.model.language.expression import Expr, label, names
from pynlmeode.model.language.parser import parse
from pynlmeode.model.model import Model
from pynlmeode.model.old_rules import OldRule
from pynlmeode.problem.carried import warn_of_hidden_doses
from pynlmeode.problem.classes import each_class, is_latent
from pynlmeode.problem.parameters import Parameters
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.subject_shares import SubjectShares

Output = str | Sequence[str] | None


def output_names(output: Output) -> list[str]:
    """The ``output`` argument as a list, which is empty for None."""
    return [output] if isinstance(output, str) else list(output or ())


def output_expressions(model: Model, output: Output) -> list[Expr]:
    """Each quantity that ``output`` names, as an expression in states, parameters and columns."""
    expressions = [model.system.resolve(parse(name, "output", model.functions)) for name in output_names(output)]
    refuse_misused_calls(model, expressions)
    for name in model.bare_effects:
        if name in names(expressions) and name not in model.states:
            raise ModelError(f"{name!r} is only a random effect, with no typical value. Ask for eta({name}).")
    return expressions


def given_theta(parameters: Parameters, needed: set[str]) -> NDArray:
    """theta with the model's own values of the fixed effects. Each that a ``needed`` parameter has must be given."""
    theta = np.zeros(parameters.size)
    for k, c in enumerate(parameters.free[: parameters.n_fixed]):
        if np.isnan(c.value) and c.owner in needed:
            no_effect = " (0 for no effect)" if c.column.name else ""
            raise ModelError(
                f"Parameter {c.name!r} has no value. Give one in start{no_effect}, or fit the model first."
            )
        theta[k] = 0.0 if np.isnan(c.value) else c.value
    theta[parameters.share_part] = parameters.shares.coordinates(parameters.shares.given)
    return theta


def model_theta(problem: Problem, random: bool, error: bool, what: str = "Simulation") -> NDArray:
    """theta from ``start`` and ``hold``. Correlations that are left out are 0.

    An SD must be given if the ``random`` effects or the residual ``error`` need it. Otherwise 1 holds its place.
    """
    parameters = problem.parameters
    needed = set() if OldRule.UNCHECKED_SIMULATION in problem.model.old_rules else problem.used
    theta = given_theta(parameters, needed)
    missing = []
    for k in range(parameters.n_fixed, len(parameters.free)):
        residual = parameters.free[k]
        if error and np.isnan(residual.value):
            missing.append(residual.name)
        theta[k] = np.nan_to_num(residual.value, nan=1.0)
    for block, part in zip(parameters.blocks, parameters.parts, strict=True):
        is_unknown = np.isnan(block.given)
        is_sd = np.arange(len(block.names)) < block.size
        if random:
            missing += [block.names[k] for k in np.flatnonzero(is_unknown & is_sd)]
        stand_ins = np.where(is_sd, 1.0, 0.0)
        theta[part], _ = block.coordinates(np.where(is_unknown, stand_ins, block.given))
    if missing:
        fault = f"{what} needs a value for {', '.join(missing)}. Give them in start, or use a fit."
        if what == "Simulation":
            fault += " random=False does without the random effects, and error=False without the residual error."
        raise ModelError(fault)
    return theta


def refuse_unfixed_centres(model: Model) -> None:
    """A term that is centred on the data in hand would make a subject's value depend on who else is in it."""
    known = model.fitted.coding.centred if model.fitted else {}
    for factor in model.factors():
        if factor.is_learnt and factor not in known:
            raise ModelError(
                f"{factor.name} takes its centre or knots from the fitted data, and this model has no fit. "
                "State them, as in I(WT - 70), poly(WT - 70, 2, raw=TRUE) or ns(WT, knots=70, Boundary.knots=c(40, "
                "120)); or use a fit or fit.model."
            )


def on_rows(problem: Problem, values: NDArray, output: Output = None, name: str = "PRED") -> pd.Series | pd.DataFrame:
    """A Series for one quantity, or a DataFrame for a list of them; NaN on rows without an output."""
    table = np.full((len(problem.data), values.shape[1]), np.nan)
    table[problem.rows] = values
    if output is None or isinstance(output, str):
        return pd.Series(table[:, 0], problem.data.index, name=output or name)
    return pd.DataFrame(table, problem.data.index, list(output))


def outputs_at(
    problem: Problem, theta: NDArray, eta: NDArray | float, numerics: Numerics, known: NDArray | bool = True
) -> NDArray:
    """(outputs, quantities): the values at theta and eta. They are NaN where not ``known``, and may fail only there.

    If a mixture's classes are latent, they are the mean over the classes, weighted by their shares.
    """
    if is_latent(problem.model, problem.data):
        shares = SubjectShares(problem).at(theta)[:, problem.subject]
        by_class = [outputs_at(one, theta, eta, numerics, known) for one in each_class(problem)]
        return np.einsum("ko,koq->oq", shares, by_class)
    evaluator = Evaluator(problem, 0, numerics, variance=False)
    values = evaluator.evaluate(theta, eta)[:, :, 0]
    # The logarithm of a prediction of zero, before any dose, is an answer.
    is_log_of_zero = np.isneginf(values).any(axis=1)
    evaluator.refuse_failure("in prediction", known & ~is_log_of_zero)
    return np.where(np.reshape(known, (-1, 1)), values, np.nan)


def outputs_at_draws(
    problem: Problem, thetas: NDArray, etas: NDArray, numerics: Numerics, wanted: NDArray, when: str
) -> NDArray:
    """The outputs at positions ``wanted``, as (draws, outputs, quantities).

    ``thetas`` is (draws, parameters) and ``etas`` is (draws, subjects, effects). ``when`` goes into any message.
    """
    count = len(etas)
    copies = copies_at_once(problem, 0, count)
    evaluator = Evaluator(problem, 0, numerics, variance=False, copies=copies)
    is_wanted = np.tile(np.isin(np.arange(len(problem.rows)), wanted), copies)
    found = np.empty((count, len(wanted), evaluator.jets.shape[1]))
    for start in range(0, count, copies):
        first = min(start, count - copies)  # the last batch overlaps the one before
        batch = slice(first, first + copies)
        values = evaluator.evaluate(thetas[batch], etas[batch].reshape(evaluator.eta.shape))[:, :, 0]
        failed = np.isnan(values).any(axis=1) & is_wanted
        if failed.any():
            evaluator.refuse_failure(when, failed)
        found[batch] = values.reshape(copies, len(problem.rows), values.shape[1])[:, wanted]
    return found


def predict(
    model: Model,
    data: pd.DataFrame,
    *,
    output: Output = None,
    rtol: float = PREDICTION_RTOL,
    solver: str = "auto",
    threads: int | None = None,
) -> pd.Series | pd.DataFrame:
    """Typical predictions at the model's starting values: a Series on the data's index, NaN on doses.

    Parameters
    ----------
    model
        A ``Model``.
    data
        A DataFrame of records.
    output
        Other quantities instead: states, defined names, parameters or expressions. A list gives a DataFrame.
    rtol
        The integrators' relative tolerance.
    solver
        ``"explicit"`` or ``"implicit"`` overrides the automatic choice of integrator.
    threads
        By default, as many as pay. The result does not depend on it.

    Returns
    -------
    Series or DataFrame
        A row for each of the data's.

    Examples
    --------
    >>> pn.predict(model, pn.regimen(320, [2, 24])).round(1).tolist()
    [nan, 8.7, 1.4]
    """
    if not isinstance(model, Model):
        raise ModelError(
            f"predict takes a Model, not {type(model).__name__}. A fit has its own method, fit.predict(data)."
        )
    refuse_unfixed_centres(model)
    problem = Problem(model, data, fitting=False, outputs=output_expressions(model, output))
    warn_of_hidden_doses(problem.schedule)
    theta = given_theta(problem.parameters, problem.used)
    return on_rows(problem, outputs_at(problem, theta, 0.0, Numerics(rtol, solver, threads)), output)


def _keys(index: pd.Index) -> list[tuple[str, ...]]:
    """Each group's labels as text, so that 1, 1.0 and "1" match."""
    keys = []
    for key in index:
        labels = key if isinstance(key, tuple) else (key,)
        keys.append(tuple(map(label, labels)))
    return keys


def effect_tables(problem: Problem, eta: NDArray) -> dict[str, pd.DataFrame]:
    """eta, which is (subjects, places), as a table for each level of grouping: a row a group, a column an effect."""
    tables = {}
    for level, places in enumerate(problem.layout.levels):
        index, subjects, first_place = problem.slots(level)
        values = eta[subjects[:, None], first_place[:, None] + np.arange(places.size)]
        columns = [effect.name for effect in problem.parameters.effects(level)]
        tables[problem.observations.grouping[level]] = pd.DataFrame(values, index, columns)
    return tables


def without_vanished(problem: Problem, eta: NDArray, at_zero: Collection[str]) -> NDArray:
    """eta, with 0 for each effect whose SD is named in ``at_zero``: a search leaves only its noise there."""
    cleared = eta.copy()
    for block in problem.parameters.blocks:
        has_vanished = [name in at_zero for name in block.names[: block.size]]
        cleared[..., problem.layout.places(block)[:, has_vanished]] = 0.0
    return cleared


def matched_effects(problem: Problem, tables: Mapping[str, pd.DataFrame], depth: int) -> tuple[NDArray, NDArray]:
    """The reverse of ``effect_tables``, for other data: groups are matched by label in the outermost ``depth`` tables.

    This gives eta, with zeros for the groups that the tables lack, and whether all of each output's groups were found.
    """
    eta = np.zeros((problem.n_subjects, problem.n_effects))
    known = np.ones(len(problem.rows), bool)
    for level, (name, table) in enumerate(list(tables.items())[:depth]):
        if name not in problem.observations.grouping:
            raise DataError(f"Individual predictions need the column {name!r}. level={level} does without it.")
        index, subjects, first_place = problem.slots(level)
        row_of_key = {key: row for row, key in enumerate(_keys(table.index))}
        rows = np.array([row_of_key.get(key, -1) for key in _keys(index)], int)
        size = table.shape[1]
        values = np.vstack([table.to_numpy(), np.zeros(size)])[rows]  # the row -1 takes the zeros
        eta[subjects[:, None], first_place[:, None] + np.arange(size)] = values

        # Mark each group at its first place in eta, and look each output's group up there.
        is_found = np.ones(eta.shape, bool)
        is_found[subjects, first_place] = rows >= 0
        places = problem.layout.levels[level]
        first_place_of_output = places.first + places.size * places.group[problem.schedule.output]
        known &= is_found[problem.subject, first_place_of_output]
    return eta, known


@dataclass(frozen=True)
class Predictor:
    """Estimates, ready to be applied to other data with the coding of the data that they came from."""

    parameters: Parameters
    theta: NDArray
    effects: Mapping[str, pd.DataFrame]  # the fitted groups' modes, as ``effect_tables`` gives them
    numerics: Numerics

    def bind(
        self, data: pd.DataFrame, output: Output = None, model: Model | None = None, default: Sequence[Expr] = ()
    ) -> Problem:
        """The problem of predicting on this data: the ``output`` quantities, or else ``default``, or else the mean.

        ``model`` replaces the fit's, for data whose columns have other roles, as a ``Grid``'s do.
        """
        model = model or self.parameters.model
        outputs = output_expressions(model, output) or default
        return Problem(model, data, fitting=False, parameters=self.parameters, outputs=outputs)

    def depth(self, level: int | None) -> int:
        """How many levels of random effects a prediction at this ``level`` uses."""
        depth = len(self.effects) if level is None else level
        if not (isinstance(depth, int | np.integer) and 0 <= depth <= len(self.effects)):
            raise ModelError(f"level runs from 0, the population, to {len(self.effects)}; not {level!r}.")
        return int(depth)

    def values(self, problem: Problem, level: int | None) -> NDArray:
        """(outputs, quantities): the predictions at a level, which are NaN for groups that the fit has not seen."""
        depth = self.depth(level)
        n_quantities = len(problem.dynamics.outputs)
        if problem.model.system.lines["diffusion"] and level != 0:  # individual values are one-step predictions
            problem = problem.twin("filter")
        eta, known = matched_effects(problem, self.effects, depth)
        return outputs_at(problem, self.theta, eta, self.numerics, known)[:, :n_quantities]
