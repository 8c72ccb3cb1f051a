"""Merging the doses that are planned for a patient into their records."""

from __future__ import annotations

import numpy as np
import pandas as pd

from pynlmeode.data.events import DOSE_ROLES
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.fitted import Routes
from pynlmeode.problem.observations import Observations
from pynlmeode.problem.routes import routes_of, with_routes
from pynlmeode.results.grid import Grid
from pynlmeode.results.prediction import Predictor


def with_further_doses(predictor: Predictor, data: pd.DataFrame, doses: pd.DataFrame, time: str) -> pd.DataFrame:
    """One patient's ``data`` with ``doses`` sorted into its last stretch, by the column ``time``."""
    model = predictor.parameters.model
    fitted_routes = predictor.parameters.routes
    if not isinstance(doses, pd.DataFrame):
        raise DataError(f"doses must be a pandas DataFrame, not {type(doses).__name__}.")
    if not model.states:
        raise ModelError("A model without states takes its dose from a covariate, so it cannot take doses=.")
    grid = Grid(model, data, time)
    events = grid.observations.events

    # Give the doses the patient's own names for the event columns.
    column_of = {role: events.roles.get(role, role) for role in ("TIME", "EVID", "MDV", *DOSE_ROLES)}
    doses = doses.rename(columns=lambda name: column_of.get(str(name).upper(), name))
    gives_rate = column_of["RATE"] in doses.columns or column_of["TINF"] in doses.columns
    for role in _needed_roles(grid.observations, fitted_routes, gives_rate):
        if column_of[role] not in doses.columns:
            raise DataError(f"doses needs the column {column_of[role]!r}, as the patient's records have.")
    for name in doses.columns:
        if name not in data.columns and name not in column_of.values():
            raise DataError(f"doses has the column {name!r}, which the patient's records do not.")
    doses = with_routes(model, doses, fitted_routes)

    # If either has an EVID column, both need one.
    if "EVID" in events.roles and column_of["EVID"] not in doses.columns:
        doses = doses.assign(**{column_of["EVID"]: 1})
    elif "EVID" not in events.roles and "EVID" in doses.columns:
        if len(events.row) > len(data):
            raise DataError("With EVID in doses, the patient's doses and measurements need rows of their own.")
        data = data.assign(EVID=events.dose.astype(np.int64))

    # The doses are the patient's, and take the covariates that hold at their times.
    doses = doses.assign(**{name: data[name].iloc[-1] for name in grid.observations.grouping[:1]})
    no_covariates = {*column_of.values(), *(endpoint.column for endpoint in model.endpoints), "CENS"}
    left_out = data.columns.difference([*doses, *no_covariates])
    times = pd.to_numeric(doses[time], errors="coerce").to_numpy(float)
    _, frame, new_rows = grid.frame(*grid.in_last_stretch(np.fmax(times, grid.spans[-1, 0])))
    doses = doses.assign(**{name: frame[name].iloc[new_rows].array for name in left_out})

    start = events.row[grid.first[-1]]
    last_stretch = pd.concat([data.iloc[start:], doses], ignore_index=True).sort_values(time, kind="stable")
    merged = pd.concat([data.iloc[:start], last_stretch], ignore_index=True)
    merged = with_routes(model, merged, fitted_routes)
    if not grid.reads_doses:
        return merged
    planned = start + np.flatnonzero(last_stretch.index >= len(data) - start)
    return Grid(model, merged, time).with_record_before_doses(planned)


def _needed_roles(patient: Observations, fitted_routes: Routes, gives_rate: bool) -> list[str]:
    """The columns that further doses must have.

    They take the fit's route, unless the patient's own doses went another way: then they must give theirs.
    """
    needed = ["TIME", "AMT"]
    other_routes = set(routes_of(patient).taken) - set(fitted_routes.taken)
    other_states = {state for state, _ in other_routes} - {state for state, _ in fitted_routes.taken}
    if other_states:
        needed.append("CMT")
    if (patient.events.rate > 0).any():
        needed.append("TINF" if "TINF" in patient.events.roles else "RATE")
    elif other_routes and not gives_rate:
        has_modelled_rate = any(rate_code for _, rate_code in (*other_routes, *fitted_routes.taken))
        if has_modelled_rate:
            needed.append("RATE")
    return needed
