"""Reading files, validating event records, and the bundled data sets. Nothing here knows a model."""

from pynlmeode.data import datasets
from pynlmeode.data.columns import find_column, group_codes, numeric, place
from pynlmeode.data.events import Events, read_events
from pynlmeode.data.files import read
from pynlmeode.data.report import DataReport, check

__all__ = [
    "DataReport",
    "Events",
    "check",
    "datasets",
    "find_column",
    "group_codes",
    "numeric",
    "place",
    "read",
    "read_events",
]
