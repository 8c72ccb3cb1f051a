"""The record of what reading a file left out or changed, which travels with the frame."""

import json
from dataclasses import dataclass, field

import pandas as pd

from pynlmeode.data.columns import listing

_KEY = "pynlmeode.read"
# Lines that hold nothing, or that the user named, are listed but not warned of.
EMPTY, HEADING, SKIPPED = "empty", "table heading", "named in skip="


@dataclass
class Log:
    """What `read` did to a file."""

    unit: str = "line"  # what the file is counted in
    left_out: dict[str, list[int]] = field(default_factory=dict)  # reason -> line numbers
    notes: list[str] = field(default_factory=list)
    cautions: list[str] = field(default_factory=list)  # notes that deserve a warning

    def leave_out(self, line: int, reason: str) -> None:
        """Record that a line gave no row."""
        self.left_out.setdefault(reason, []).append(line)

    def warnings(self) -> list[str]:
        """Return what the user must be told without asking."""
        dropped = [
            f"{len(lines)} as {reason} ({self.unit} {listing(lines)})"
            for reason, lines in self.left_out.items()
            if reason not in (EMPTY, HEADING, SKIPPED)
        ]
        if not dropped:
            return self.cautions
        return [f"Left out {self.unit}s: {'; '.join(dropped)}. pn.check(data) lists them.", *self.cautions]

    def attach(self, data: pd.DataFrame) -> None:
        """Keep the log in `data.attrs`, as one string because pandas deep-copies attrs at every operation."""
        if self.left_out or self.notes or self.cautions:
            data.attrs[_KEY] = json.dumps(vars(self))

    @classmethod
    def of(cls, data: pd.DataFrame) -> "Log":
        """Return the log attached to a frame, or an empty one."""
        return cls(**json.loads(data.attrs.get(_KEY, "{}")))
