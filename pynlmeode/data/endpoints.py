"""The columns by which NONMEM and Monolix tell endpoints apart, and which observations differ in them.

Each `..._kinds` function gives one code for each observation. Observations with different codes measure different
things.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import ALIASES, Columns, distinct, find_column, series, show, to_number
from pynlmeode.data.doses import compartment_numbers
from pynlmeode.data.events import Events

# Names of a dosing compartment that is not sampled, so that it cannot be the default for observations.
_DEPOT_NAMES = ("DEPOT", "GUT")
# With fewer observations in a subject, labels that never repeat may still be one of each endpoint.
_FEWEST_NUMBERED_SAMPLES = 3


def endpoint_columns(data: pd.DataFrame, columns: Columns) -> list[str]:
    """Return the column that `columns` gives the role DVID, or else all that have one of that role's names."""
    mapped = {role.upper(): name for role, name in columns.items()}
    if "DVID" in mapped:
        return [] if mapped["DVID"] is None else [mapped["DVID"]]
    known = ("DVID", *ALIASES["DVID"])
    return [name for name in data.columns.tolist() if str(name).upper() in known and name not in mapped.values()]


def label_kinds(data: pd.DataFrame, column: str, rows: NDArray[np.int64]) -> NDArray[np.int64]:
    """Code the rows by their label in `column`. 1, 1.0 and "1" are one label, and a blank is NONMEM's 0."""
    codes, labels = distinct(series(data, column))
    spellings = []
    for label in labels:
        number = to_number(label)
        spellings.append(str(label).strip() if number is None else show(float(np.nan_to_num(number))))
    spellings.append("0")  # for the code -1, a missing cell
    return pd.factorize(np.array(spellings, dtype=object))[0][codes[rows]]


def numbers_the_samples(column: str, kinds: NDArray[np.int64], subject: NDArray[np.int64], time: NDArray) -> bool:
    """Say whether a column named like OBSID counts the samples, where Monolix's would name their endpoint.

    It does if no label is used twice in the data, or if no subject has a label or a time twice.
    """
    if not column.upper().startswith("OBS"):
        return False
    samples = pd.DataFrame({"subject": subject, "kind": kinds, "time": time})
    if samples["kind"].is_unique:
        return len(samples) >= _FEWEST_NUMBERED_SAMPLES
    if samples.duplicated(["subject", "kind"]).any() or samples.duplicated(["subject", "time"]).any():
        return False
    return bool(np.bincount(subject).max() >= _FEWEST_NUMBERED_SAMPLES)


def compartment_kinds(
    data: pd.DataFrame, column: str, states: Sequence[str], rows: NDArray[np.int64]
) -> NDArray[np.float64]:
    """Code the rows by the compartment that they observe: its number, or a negative code for a name that is no state.

    A CMT of 0 or a blank is the default observation compartment.
    """
    values = series(data, column)
    numbers = compartment_numbers(values, states)[rows]
    numbers[numbers == 0] = _default_observation_compartment(states)
    named = np.isinf(numbers)
    if named.any():
        numbers[named] = -1 - distinct(values)[0][rows[named]]
    return numbers


def _default_observation_compartment(states: Sequence[str]) -> int:
    """Return the number, from 1, of the state called central, or else of the first that is no depot; 0 if none is."""
    names = [state.upper() for state in states]
    if "CENTRAL" in names:
        return names.index("CENTRAL") + 1
    return next((number for number, name in enumerate(names, 1) if name not in _DEPOT_NAMES), 0)


def compartment_column(data: pd.DataFrame, columns: Columns) -> str | None:
    """Return the CMT column, unless it is Monolix's ADM, which says nothing of an observation."""
    column = find_column(data, "CMT", columns)
    return None if column is None or column.upper().startswith("ADM") else column


def varies_within_a_subject(kinds: NDArray, subject: NDArray[np.int64]) -> bool:
    """Say whether any subject has two kinds. Each subject's entries must be adjacent."""
    return bool(np.any((np.diff(kinds) != 0) & (np.diff(subject) == 0)))


def repeats_the_route(data: pd.DataFrame, column: str, events: Events, records: NDArray[np.bool_]) -> bool:
    """Say whether CMT on these records only repeats where their subject is dosed, as when it is filled downwards.

    A subject may also have the default on all of them or, if it has no dose, the route of any other subject.
    """
    kinds = label_kinds(data, column, events.row)
    if varies_within_a_subject(kinds[records], events.subject[records]):
        return False
    dosing = ~events.predicted
    subject_and_kind = events.subject * (kinds.max() + 1) + kinds
    own_route = np.isin(subject_and_kind, subject_and_kind[dosing])
    default = compartment_numbers(series(data, column), ())[events.row] == 0
    undosed = ~np.isin(events.subject, events.subject[dosing]) & np.isin(kinds, kinds[dosing])
    return bool((own_route | default | undosed)[records].all())
