"""``regimen``: event records for doses and sampling times."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike, NDArray

from pynlmeode.data.columns import ROLES, listing, numeric
from pynlmeode.errors import DataError
from pynlmeode.studies.arguments import whole_number
from pynlmeode.studies.simulator import MAX_VALUES

_RECORD_COLUMNS = frozenset(ROLES[ROLES.index("TIME") : ROLES.index("DVID") + 1])  # no covariate may be called so
ARM = "ARM"  # the column that names each subject's arm


def regimen(
    amount: ArrayLike | Mapping[Any, ArrayLike],
    times: ArrayLike | Mapping[Any, ArrayLike],
    *,
    at: ArrayLike | Mapping[Any, ArrayLike] = 0.0,
    every: float | Mapping[Any, float | None] | None = None,
    count: int | Mapping[Any, int] = 1,
    duration: ArrayLike | Mapping[Any, ArrayLike | None] | None = None,
    rate: ArrayLike | Mapping[Any, ArrayLike | None] | None = None,
    into: Any = None,
    steady_state: bool | Mapping[Any, bool] = False,
    per: str | Mapping[Any, str | None] | None = None,
    subjects: int | pd.DataFrame | Mapping[Any, int | pd.DataFrame] = 1,
    endpoints: Sequence[Any] | None = None,
    **covariates: Any,
) -> pd.DataFrame:
    """Records that give each subject these doses, and a sample at each of ``times``.

    For a study with several arms, give whatever differs between them as a dict by the arm's name. Each arm then has
    its own ``subjects``, who are numbered through the study, and a column ``ARM`` has the names.

    A sample at the time of the first dose is taken just after it; at any later dose, just before: a trough.

    Parameters
    ----------
    amount, at : number or list
        One dose or several, and when.
    times : list
        Of the samples.
    every, count : number
        Repeat all those doses at this interval: ``count`` times in total.
    duration, rate : number or list
        Make infusions; a ``rate`` of -1 or -2 leaves it to the model. A bioavailability keeps whichever of the two is
        given, and scales the other.
    into : str or int
        The state, by name or number. Used with a fit, doses that give no ``into`` or ``rate`` go as the fit's did.
    steady_state : bool
        The first dose follows endless earlier ones, one ``every`` so often.
    per : str
        A covariate that multiplies the amount, such as ``"WT"`` for mg/kg.
    subjects : int or DataFrame
        How many, or a table with a row of covariates for each. Without an ``ID`` they are numbered from 1.
    endpoints : list
        The values of ``DVID`` to sample at each time.
    **covariates
        One value, or one for each subject.

    Returns
    -------
    DataFrame
        Event records, with a blank ``DV``.

    Examples
    --------
    >>> arms = pn.regimen({"twice": 100, "once": 200}, [24], every={"twice": 12, "once": 24}, steady_state=True)
    >>> print(arms[["ID", "ARM", "TIME", "AMT", "II"]])
       ID    ARM  TIME    AMT    II
    0   1  twice   0.0  100.0  12.0
    1   1  twice  24.0    0.0   0.0
    2   2   once   0.0  200.0  24.0
    3   2   once  24.0    0.0   0.0
    """
    dosing = {"amount": amount, "at": at, "every": every, "count": count, "duration": duration, "rate": rate}
    dosing |= {"into": into, "steady_state": steady_state, "per": per}
    arguments: dict[str, Any] = dosing | {"times": times, "subjects": subjects, "endpoints": endpoints}
    arms = _arms(arguments | covariates)
    if not arms:
        return _one_arm(covariates=covariates, **arguments)

    def in_arm(given: Mapping[str, Any], arm: Any) -> dict[str, Any]:
        return {name: value[arm] if isinstance(value, Mapping) else value for name, value in given.items()}

    return _joined({arm: _one_arm(covariates=in_arm(covariates, arm), **in_arm(arguments, arm)) for arm in arms})


def _arms(arguments: Mapping[str, Any]) -> list[Any]:
    """The arms' names, from the arguments that are dicts; all must have the same."""
    by_arm = {name: value for name, value in arguments.items() if isinstance(value, Mapping)}
    arms = list(dict.fromkeys(arm for value in by_arm.values() for arm in value))
    for name, value in by_arm.items():
        if not value or any(isinstance(one, Mapping) for one in value.values()):
            raise DataError(
                f'{name} must have one value for each arm. Give each argument by arm, as in regimen({{"low": 100, '
                '"high": 200}, times, every={"low": 12, "high": 24}, count=4).'
            )
        if missing := [arm for arm in arms if arm not in value]:
            raise DataError(f"{name} has no value for the arm {missing[0]!r}. Give one for each of {arms}.")
    return arms


def _joined(arms: Mapping[Any, pd.DataFrame]) -> pd.DataFrame:
    """The arms' records as one study. A subject's label within its arm stays in ``original ID``, if it was given."""
    parts = []
    n_subjects = 0
    for arm, records in arms.items():
        if ARM in records.columns:
            raise DataError(f"The arms' names go in a column {ARM}, which the subjects already have. Rename that.")
        number = pd.factorize(records["ID"])[0] + 1
        if not np.array_equal(records["ID"], number):
            records["original ID"] = records["ID"]
        records["ID"] = n_subjects + number
        records.insert(1, ARM, [arm] * len(records))
        n_subjects += number.max()
        parts.append(records)
    study = pd.concat(parts, ignore_index=True)
    if {"RATE", "TINF"} <= set(study.columns):
        raise DataError("Give the infusions of all arms by their duration, or of all by their rate.")
    # A blank CMT or RATE is left so, since it takes the route of a fit.
    return study.fillna(dict.fromkeys(("SS", "II", "TINF"), 0))


def _one_arm(
    amount: ArrayLike,
    times: ArrayLike,
    at: ArrayLike,
    every: float | None,
    count: int,
    duration: ArrayLike | None,
    rate: ArrayLike | None,
    into: Any,
    steady_state: bool,
    per: str | None,
    subjects: int | pd.DataFrame,
    endpoints: Sequence[Any] | None,
    covariates: dict[str, Any],
) -> pd.DataFrame:
    count = whole_number(count, "count")
    _check_repeats(every, count, steady_state)
    if duration is not None and rate is not None:
        raise DataError("Give an infusion's duration or its rate, not both.")
    cycle, sample_times = _read_cycle({"TIME": at, "AMT": amount, "RATE": rate, "TINF": duration, "CMT": into}, times)
    if steady_state and (len(cycle) > 1 or (sample_times < cycle["TIME"].iloc[0]).any()):
        raise DataError(
            "steady_state=True takes one repeated dose, and no sample before it. To compare doses, give each an arm, "
            'as in regimen({"low": 100, "high": 200}, ...).'
        )

    n_subjects = len(subjects) if isinstance(subjects, pd.DataFrame) else whole_number(subjects, "subjects")
    n_endpoints = 1 if endpoints is None else len(endpoints)
    rows_per_subject = count * len(cycle) + len(sample_times) * n_endpoints
    if n_subjects * rows_per_subject > MAX_VALUES:
        raise DataError(f"This regimen passes the limit of {MAX_VALUES:,} rows.")
    table = subjects if isinstance(subjects, pd.DataFrame) else pd.DataFrame(index=range(n_subjects))
    people = _subjects(table, covariates)
    if per is not None:
        people[per] = _dose_scale(people, per)

    doses = _repeated(cycle, count, every or 0.0, steady_state)
    one_subject = _with_samples(doses, sample_times, endpoints)
    records = people[["ID"]].merge(one_subject, how="cross").assign(DV=np.nan).merge(people, on="ID")
    if per is not None:
        records["AMT"] *= records[per]
    return records


def _check_repeats(every: Any, count: int, steady_state: bool) -> None:
    """``every`` must be given if, and only if, the doses repeat."""
    repeats = count > 1 or steady_state
    is_interval = isinstance(every, int | float | np.number) and 0 < every < np.inf
    if repeats and not is_interval:
        raise DataError("Repeated and steady-state doses need every=, the positive time between them.")
    if every is not None and not repeats:
        raise DataError("every= needs count=, the number of doses, or steady_state=True.")


def _read_cycle(dose_columns: dict[str, Any], times: ArrayLike) -> tuple[pd.DataFrame, NDArray]:
    """The doses before any repeat, in order of time, from the columns that are not None; and the sample times."""
    try:
        given = {name: np.ravel(value) for name, value in dose_columns.items() if value is not None}
        numeric_names = [name for name in given if name != "CMT"]
        doses = pd.DataFrame(dict(zip(given, np.broadcast_arrays(*given.values()), strict=True)))
        doses = doses.astype(dict.fromkeys(numeric_names, float)).sort_values("TIME", kind="stable")
        sample_times = np.ravel(np.asarray(times, float))
    except (TypeError, ValueError):
        raise DataError(
            "amount, at, duration and rate must be numbers, or lists of one length; times a list."
        ) from None
    all_finite = np.isfinite(doses[numeric_names].to_numpy()).all() and np.isfinite(sample_times).all()
    if not (len(doses) and all_finite and doses["AMT"].min() >= 0):
        raise DataError("A regimen needs a dose, finite times, and amounts that are finite and not negative.")
    if "CMT" in doses and doses["CMT"].isna().any():
        raise DataError("into= must name a state for every dose.")
    if "TINF" in doses and doses["TINF"].min() < 0:
        raise DataError("An infusion's duration cannot be negative.")
    return doses, sample_times


def _repeated(cycle: pd.DataFrame, count: int, every: float, steady_state: bool) -> pd.DataFrame:
    """A record for each dose of ``count`` cycles."""
    doses = cycle.iloc[np.tile(np.arange(len(cycle)), count)].reset_index(drop=True)
    cycle_starts = np.repeat(np.arange(count) * every, len(cycle))
    doses = doses.assign(TIME=doses["TIME"] + cycle_starts, EVID=1)
    if steady_state:
        is_first = doses.index == 0
        doses = doses.assign(SS=is_first.astype(int), II=np.where(is_first, every, 0.0))
    return doses


def _with_samples(doses: pd.DataFrame, times: NDArray, endpoints: Sequence[Any] | None) -> pd.DataFrame:
    """One subject's records, in order of time. Doses of zero are left out."""
    samples = pd.DataFrame({"TIME": times})
    if endpoints is not None:
        samples = samples.merge(pd.DataFrame({"DVID": list(endpoints)}), how="cross")
        doses = doses.assign(DVID=samples["DVID"].iloc[0])
    samples = samples.assign(**{name: 0 for name in doses.columns if name not in samples.columns})
    # The sort keeps this order among ties: a sample follows the first dose, and goes before any later one.
    is_first = doses["TIME"] == doses["TIME"].min()
    records = pd.concat([doses[is_first], samples, doses[~is_first]]).sort_values("TIME", kind="stable")
    return records[records["EVID"].eq(0) | records["AMT"].gt(0)]


def _dose_scale(people: pd.DataFrame, per: str) -> pd.Series | np.ndarray:
    """The covariate that multiplies each subject's doses, as numbers."""
    if per not in people.columns:
        raise DataError(f"per={per!r} is not a covariate. Give it as a keyword, or in the table of subjects.")
    values = numeric(people, per, ["ID"])
    unusable = ~(np.isfinite(values) & (values >= 0))
    if unusable.any():
        raise DataError(
            f"The dose is per {per}, which is missing, negative or infinite for ID "
            f"{listing(people['ID'][unusable].tolist())}. Fill it in, or leave those subjects out."
        )
    dtype = people[per].dtype
    is_plain_numbers = isinstance(dtype, np.dtype) and dtype.kind in "iuf"
    return people[per] if is_plain_numbers else values


def _subjects(table: pd.DataFrame, covariates: dict[str, Any]) -> pd.DataFrame:
    """The table of subjects, with the covariates that keywords gave, and an ID for each row."""
    try:
        table = table.assign(**covariates).reset_index(drop=True)
    except ValueError:
        raise DataError(f"A covariate needs one value, or one for each of the {len(table)} subjects.") from None
    for name in table.columns:
        if str(name).upper() in _RECORD_COLUMNS:
            raise DataError(f"{name!r} is a column of the records, not a covariate. See regimen's own arguments.")
    if "ID" not in table.columns:
        table.insert(0, "ID", np.arange(1, len(table) + 1))
    if table["ID"].duplicated().any():
        raise DataError("The table of subjects needs one row for each ID.")
    return table
