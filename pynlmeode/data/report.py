"""The data check: what a fit would make of a frame."""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import USUAL_CODES, Columns, Table, find_with_aliases, listing, show, to_number
from pynlmeode.data.events import Events, read_events
from pynlmeode.data.files.log import Log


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
        lines = [
            f"Rows: {self.rows}",
            f"Subjects: {self.subjects}",
            f"Doses: {self.doses}" + (f", and {self.additional_doses} more by ADDL" if self.additional_doses else ""),
            f"Observations: {self.observations}" + (f", of which {self.censored} censored" if self.censored else ""),
            *([f"Other events: {self.other_events}"] if self.other_events else []),
            "Columns: " + (", ".join(f"{role}={name}" for role, name in self.roles.items()) or "none recognised"),
            *([f"Default dose compartment: {self.default_compartment}"] if self.default_compartment else []),
            f"Excluded: {len(self.excluded) or 'nothing'}",
        ]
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

    `columns` maps roles to columns, "ID" and "DV" among them. `states` are the model's, in order; without them any
    CMT is accepted. `same_row` is as for a model. A broken rule is a DataError.
    """
    columns = columns or {}
    roles = find_with_aliases(data, ("ID", "DV", "DVID", "CENS", "LIMIT", "BLQ"), columns)
    table = Table(data, [roles["ID"]] if "ID" in roles else [], roles)
    known = _states_in(data, columns) if states is None else states
    response = table.values("DV") if "DV" in roles else None
    events = read_events(
        data, subject=table.subject, response=response, states=known, columns=columns, same_row=same_row
    )
    table = Table(data, table.subject, roles | events.roles)
    log, evid = Log.of(data), table.filled("EVID")
    return DataReport(
        rows=len(data),
        subjects=int(events.subject[-1]) + 1,
        doses=int(events.dose.sum()),
        additional_doses=int(events.addl.sum()),
        observations=int(events.observed.sum()),
        censored=int(np.count_nonzero(table.filled("CENS")[events.row[events.observed]])),
        other_events=int(np.isin(evid, (2, 3)).sum()),
        roles=table.roles,
        default_compartment=(states[0] if states else "1 (the first state)") if events.dose.any() else None,
        excluded=_excluded(table, events, log),
        notes=[*log.cautions, *log.notes, *_notes(table, events)],
    )


def _states_in(data: pd.DataFrame, columns: Columns) -> list[str]:
    """Return stand-in states that fit every CMT in the data, or none if it has no doses."""
    roles = find_with_aliases(data, ("AMT", "EVID", "CMT"), columns)
    if "AMT" not in roles and "EVID" not in roles:
        return []
    labels = data[roles["CMT"]].dropna().unique() if "CMT" in roles else []
    numbers = {label: to_number(label) for label in labels}
    count = max((int(number) for number in numbers.values() if number and 1 <= number < 1000), default=1)
    return [*map(str, range(1, count + 1)), *(str(label).strip() for label, n in numbers.items() if n is None)]


def _marked(events: Events, records: NDArray[np.bool_], n: int) -> NDArray[np.bool_]:
    """Mark the rows that give any of `records`."""
    return np.bincount(events.row[records], minlength=n) > 0


def _excluded(table: Table, events: Events, log: Log) -> pd.DataFrame:
    data, n = table.data, len(table.data)
    found = [(f"file {log.unit}", line, None, reason) for reason, lines in log.left_out.items() for line in lines]
    found.sort(key=lambda entry: entry[1])
    sampled = _marked(events, events.predicted, n) & (table.filled("EVID") == 0)
    reasons = {
        "MDV is 1": np.flatnonzero(sampled & (table.filled("MDV") == 1)),
        "response is missing": events.missing,
        "response ignored, as the row is a dose or other event": np.flatnonzero(~sampled & (table.filled("DV") != 0)),
    }
    for reason, rows in reasons.items():
        subjects = data[table.subject[0]].iloc[rows].tolist() if table.subject else [None] * len(rows)
        found += [("row", row, who, reason) for row, who in zip(data.index[rows].tolist(), subjects, strict=True)]
    return pd.DataFrame(found, columns=["source", "row", "subject", "reason"], dtype=object)


def _notes(table: Table, events: Events) -> list[str]:
    """Return what is allowed but often a mistake."""
    data, roles, notes = table.data, table.roles, []
    if "ID" not in roles:
        notes.append("No column is called ID, so all rows count as one subject. Name it with columns={'ID': ...}.")
    if "DV" not in roles:
        notes.append("No column is called DV, so nothing counts as observed. Name it with columns={'DV': ...}.")
    for kind, records in (("observations", events.observed), ("doses", events.dose)):
        lacking = np.flatnonzero(np.bincount(events.subject, records) == 0)
        if records.any() and lacking.size:
            labels = data[roles["ID"]].iloc[events.row[np.searchsorted(events.subject, lacking)]].tolist()
            notes.append(f"Subjects without {kind}: {roles['ID']} {listing(labels, shown=10)}.")
    if (empty := _marked(events, events.dose & (events.amt == 0) & (events.rate == 0), len(data))).any():
        notes.append(f"The dose is 0 or missing on {table.tell(empty)}.")
    observed = data.iloc[events.row[events.observed]]
    for column in (roles[role] for role in ("DVID", "CMT") if role in roles):
        if len(counts := observed[column].value_counts(sort=False).loc[lambda count: count > 0]) > 1:
            parts = ", ".join(f"{count} with {show(label)}" for label, count in counts.items())
            notes.append(f"Observations differ in {column} ({parts}). If these are endpoints, give the model each.")
    if "BLQ" in roles and "CENS" not in roles:
        notes.append(f"A fit does not read the column {roles['BLQ']!r}. pn.read turns such flags into CENS.")
    for name, values in data.select_dtypes("number").items():
        if (coded := values.isin(USUAL_CODES).to_numpy()).any():
            code = show(values.iloc[coded.argmax()])
            notes.append(f"{name} is {code} on {table.tell(coded)}. If that means missing: pn.read(missing=[{code}]).")
    return notes
