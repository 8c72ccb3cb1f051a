"""Refusing a model and data that could be bound together, but would give a plausible wrong answer.

``Problem`` calls each of these as soon as it has built the parts that the check reads.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pynlmeode.backend.dynamics import Dynamics
from pynlmeode.backend.jets import Basis
from pynlmeode.backend.system import System, compiled
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.language.expression import ZERO, Expr, constant, names, substitute
from pynlmeode.model.language.history import recorded
from pynlmeode.model.model import Model
from pynlmeode.problem.coding import Coding
from pynlmeode.problem.columns import Columns
from pynlmeode.problem.hazards import without_hazards
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.schedule import ADDED_STEADY_STATE, Schedule

_MOST_COLUMNS_SHOWN = 30
_MOST_LABELS_SHOWN = 20


def refuse_parameters_named_as_columns(observations: Observations) -> None:
    """A name that is both may have been meant as the covariate, unless a ``parameters(...)`` line declares it."""
    model = observations.model
    responses = [endpoint.column for endpoint in model.endpoints]
    no_covariates = {*observations.events.roles.values(), *responses}
    declared = model.system.equations.parameters
    for name in model.parameters:
        if name in observations.data.columns and name not in no_covariates and name not in declared:
            raise ModelError(f"{name!r} is both a parameter and a column of the data. Rename one, or drop the column.")


def refuse_missing_doses(schedule: Schedule, dynamics: Dynamics, expects_doses: bool, estimating: bool) -> None:
    """Doses in a column of another name, or in rows that were left out, would be ignored without a sign.

    ``expects_doses`` says that the data which gave the parameters had doses.
    """
    if not dynamics.states or schedule.dose.any():
        return
    observations = schedule.observations
    rhs_when_empty = substitute(dynamics.rhs, dict.fromkeys(dynamics.states, ZERO))
    has_no_input = all(expr is ZERO for expr in (*dynamics.initial, *rhs_when_empty))
    stays_at_zero = has_no_input and not observations.model.system.lines["diffusion"]
    if "AMT" not in observations.events.roles and (expects_doses or stays_at_zero):
        shown = list(observations.data.columns)[:_MOST_COLUMNS_SHOWN]
        raise DataError(
            f"The model needs doses, but the data has no AMT column among {shown}. "
            'Name it with columns={"AMT": ...}, or add a column of zeros if there are none.'
        )
    if estimating and stays_at_zero:
        raise DataError("The data has no doses, so every state stays at zero. Keep the dose rows in any subset.")


def refuse_absent_labels(columns: Columns, coding: Coding, tests: Sequence[Expr]) -> None:
    """A label that is misspelt in the equations, as in ``SEX == "f"``, would just make its test false."""
    for test in tests:
        column = test.args[0]
        _, labels = columns.codes(column)
        if test.value not in labels and test.value not in coding.labels.get(column, ()):
            raise DataError(
                f"No row has {names([test])[0]} == {test.value!r}. Its values are {labels[:_MOST_LABELS_SHOWN]}."
            )


def refuse_noise_unless_normal(model: Model) -> None:
    """The Kalman filter takes only normal measurements."""
    for endpoint in model.endpoints:
        if not endpoint.is_normal:
            raise ModelError(f"A model with diffusion needs a normal response, so it cannot take {endpoint.formula}.")


def refuse_impossible_steady_state(schedule: Schedule, dynamics: Dynamics, system: System) -> None:
    """A steady state needs equations that do not depend on the time. To add two of them needs linear equations."""
    rows = schedule.steady_rows()
    if not len(rows):
        return
    place = schedule.columns.place
    if dynamics.carried:  # a hazard takes no part in the steady state, so it may use the time and need not be linear
        dynamics = without_hazards(dynamics)
        system = compiled(dynamics, Basis())
    if not system.autonomous and not _is_timeless_on(rows, schedule, dynamics):
        raise ModelError(
            f"There is a steady-state dose at {place(rows)}, but the equations depend on the time (through t or "
            "linear interpolation), so no cycle repeats. Give the earlier doses with ADDL instead."
        )
    added_rows = schedule.steady_rows(ADDED_STEADY_STATE)
    is_linear_without_input = set(system.forcing or ()) == {ZERO} and not system.follows_last_dose
    if len(added_rows) and not is_linear_without_input:
        raise ModelError(
            f"SS = 2 at {place(added_rows)} adds one steady state to another, which holds only for linear equations "
            "with no input of their own, and no tad() or dose(). Give the earlier doses with ADDL instead."
        )


def _is_timeless_on(steady_rows: NDArray, schedule: Schedule, dynamics: Dynamics) -> bool:
    """Whether tests of recorded(SS) keep the time out of the equations on these rows."""
    events = schedule.observations.events
    columns = [recorded(events.roles["SS"]), recorded("SS")]  # a Grid gives the role to a copy of the column
    kinds = np.unique(events.ss[schedule.event[np.isin(schedule.row, steady_rows) & schedule.dose]])
    on_steady_rows = [dynamics.substituted(dict.fromkeys(columns, constant(kind))) for kind in kinds]
    return all(compiled(each, Basis()).autonomous for each in on_steady_rows)
