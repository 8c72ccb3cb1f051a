"""The data check: what a fit would make of a frame."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import USUAL_CODES, Columns, Table, find_with_aliases, group_codes, listing, show, to_number
from pynlmeode.data.endpoints import endpoint_columns, label_kinds
from pynlmeode.data.events import IGNORED_MDV, Events, read_events
from pynlmeode.data.files.log import Log

_OUTPUT_COMPARTMENT = 1000  # NONMEM's number for it; no state has this number or a higher one


@dataclass(frozen=True, eq=False, repr=False)
class DataReport:
    """What `check` found. Print it."""

    rows: int
    subjects: int
    doses: int  # dose records; `additional_doses` counts those that ADDL adds
    additional_doses: int
    observations: int  # in the likelihood, censored ones included
    censored: int
    other_events: int  # EVID 2 and 3
    roles: dict[str, str]  # role -> column
    default_compartment: str | None  # where a dose without a CMT goes; None if the data has no doses
    excluded: pd.DataFrame  # source ("file line", "file row" or "row", an index label), row, subject, reason
    notes: list[str]

    def __repr__(self) -> str:
        doses = f"Doses: {self.doses}"
        if self.additional_doses:
            doses += f", and {self.additional_doses} more by ADDL"
        observations = f"Observations: {self.observations}"
        if self.censored:
            observations += f", of which {self.censored} censored"
        lines = [f"Rows: {self.rows}", f"Subjects: {self.subjects}", doses, observations]
        if self.other_events:
            lines.append(f"Other events: {self.other_events}")
        roles = ", ".join(f"{role}={name}" for role, name in self.roles.items())
        lines.append(f"Columns: {roles or 'none recognised'}")
        if self.default_compartment:
            lines.append(f"Default dose compartment: {self.default_compartment}")
        lines.append(f"Excluded: {len(self.excluded) or 'nothing'}")
        for (reason, source), group in self.excluded.groupby(["reason", "source"], sort=False):
            rows = [
                show(row) + ("" if subject is None else f" ({self.roles['ID']} {show(subject)})")
                for row, subject in zip(group["row"], group["subject"], strict=True)
            ]
            lines.append(f"  {reason}: {source}{'s' if len(rows) > 1 else ''} {', '.join(rows)}")
        lines += [f"Note: {note}" for note in self.notes]
        return "\n".join(textwrap.fill(line, 120, subsequent_indent="    ") for line in lines)


def check(
    data: pd.DataFrame,
    *,
    columns: Columns | None = None,
    states: Sequence[str] | None = None,
    same_row: str | None = None,
) -> DataReport:
    """Check event records as a fit would, and report subjects, doses, observations and every excluded row.

    A broken rule is a DataError.

    Parameters
    ----------
    data
        A DataFrame of records.
    columns
        The column for each role, "ID" and "DV" among them, where the names are not NONMEM's.
    states
        The model's, in order. Without them any CMT is accepted.
    same_row
        As for a ``Model``.

    Returns
    -------
    DataReport
        Print it.

    Examples
    --------
    >>> print(str(pn.check(data)).splitlines()[0])
    Rows: 144
    """
    columns = columns or {}
    roles = find_with_aliases(data, ("ID", "DV", "DVID", "CENS", "LIMIT", "BLQ"), columns)
    table = Table(data, [roles["ID"]] if "ID" in roles else [], roles)
    events = read_events(
        data,
        subject=table.subject,
        response=table.values("DV") if "DV" in roles else None,
        states=_states_in(data, columns) if states is None else states,
        columns=columns,
        same_row=same_row,
        estimating=True,
    )
    table = Table(data, table.subject, roles | events.roles)
    log = Log.of(data)
    subject = group_codes(data, table.subject)
    default_compartment = states[0] if states else "1 (the first state)"
    return DataReport(
        rows=len(data),
        subjects=int(subject.max()) + 1,
        doses=int(events.dose.sum()),
        additional_doses=int(events.addl.sum()),
        observations=int(events.observed.sum()),
        censored=int(np.count_nonzero(table.filled("CENS")[events.row[events.observed]])),
        other_events=int(np.isin(table.filled("EVID"), (2, 3)).sum()),
        roles=table.roles,
        default_compartment=default_compartment if events.dose.any() else None,
        excluded=_excluded(table, events, log),
        notes=[*log.cautions, *log.notes, *_notes(table, events, subject, columns)],
    )


def _states_in(data: pd.DataFrame, columns: Columns) -> list[str]:
    """Return stand-in states that fit every CMT in the data, or none if it has no doses."""
    roles = find_with_aliases(data, ("AMT", "EVID", "CMT"), columns)
    if "AMT" not in roles and "EVID" not in roles:
        return []
    labels = data[roles["CMT"]].dropna().unique() if "CMT" in roles else []
    highest = 1
    named = []
    for label in labels:
        number = to_number(label)
        if number is None:
            named.append(str(label).strip())
        elif highest < number < _OUTPUT_COMPARTMENT:
            highest = int(number)
    return [*map(str, range(1, highest + 1)), *named]


def _rows_of(events: Events, records: NDArray[np.bool_], n: int) -> NDArray[np.bool_]:
    """Mark, among `n` rows, those that give any of `records`."""
    return np.bincount(events.row[records], minlength=n) > 0


def _excluded(table: Table, events: Events, log: Log) -> pd.DataFrame:
    """List the file's lines that gave no row, and then the rows whose response is not fitted."""
    data = table.data
    found: list[tuple[str, object, object, str]] = []
    reason_for_line = {line: reason for reason, lines in log.left_out.items() for line in lines}
    for line in sorted(reason_for_line):
        found.append((f"file {log.unit}", line, None, reason_for_line[line]))
    sampled = _rows_of(events, events.predicted, len(data)) & (table.filled("EVID") == 0)
    mdv = table.filled("MDV")
    ignored = mdv >= IGNORED_MDV
    has_response = table.filled("DV") != 0
    reasons = {
        "MDV is 1": np.flatnonzero(sampled & (mdv == 1)),
        "MDV is 100 or 101": np.flatnonzero(ignored),
        "response is missing": events.missing,
        "response ignored, as the row is a dose or other event": np.flatnonzero(has_response & ~sampled & ~ignored),
    }
    for reason, rows in reasons.items():
        subjects = data[table.subject[0]].iloc[rows].tolist() if table.subject else [None] * len(rows)
        for row, subject in zip(data.index[rows].tolist(), subjects, strict=True):
            found.append(("row", row, subject, reason))
    return pd.DataFrame(found, columns=["source", "row", "subject", "reason"], dtype=object)


def _notes(table: Table, events: Events, subject: NDArray[np.int64], columns: Columns) -> list[str]:
    """Return what is allowed but often a mistake. `subject` numbers each row's subject."""
    data = table.data
    roles = table.roles
    notes = []
    if "ID" not in roles:
        notes.append("No column is called ID, so all rows count as one subject. Name it with columns={'ID': ...}.")
    if "DV" not in roles:
        notes.append("No column is called DV, so nothing counts as observed. Name it with columns={'DV': ...}.")
    for kind, records in (("observations", events.observed), ("doses", events.dose)):
        lacking = ~np.isin(subject, events.subject[records])
        if records.any() and lacking.any():
            labels = data[roles["ID"]][lacking].unique().tolist()
            notes.append(f"Subjects without {kind}: {roles['ID']} {listing(labels, shown=10)}.")
    empty = events.dose & (events.amt == 0) & (events.rate == 0) & (events.ss == 0)
    if empty.any():
        notes.append(f"The dose is 0 on {table.tell(_rows_of(events, empty, len(data)))}.")
    for column in [*endpoint_columns(data, columns), roles.get("CMT")]:
        if column is not None:
            notes += _endpoint_note(data, column, events.row[events.observed])
    if "BLQ" in roles and "CENS" not in roles:
        notes.append(f"A fit does not read the column {roles['BLQ']!r}. pn.read turns such flags into CENS.")
    for name, values in data.select_dtypes("number").items():
        coded = values.isin(USUAL_CODES).to_numpy()
        if coded.any():
            code = show(values.iloc[coded.argmax()])
            notes.append(f"{name} is {code} on {table.tell(coded)}. If that means missing: pn.read(missing=[{code}]).")
    return notes


def _endpoint_note(data: pd.DataFrame, column: str, rows: NDArray[np.int64]) -> list[str]:
    """Return a note if the observations on `rows` differ in this column, and else none."""
    _, first, counts = np.unique(label_kinds(data, column, rows), return_index=True, return_counts=True)
    if len(counts) < 2:
        return []
    labels = data[column].iloc[rows[first]]
    parts = listing([f"{count} with {show(label)}" for label, count in zip(labels, counts, strict=True)], shown=10)
    return [f"Observations differ in {column} ({parts}). If these are endpoints, give the model each."]
