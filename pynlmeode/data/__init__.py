"""Reading files, validating event records, and the bundled data sets. Nothing here knows a model."""

from pynlmeode.data import datasets
from pynlmeode.data.columns import find_column, group_codes, numeric, place
from pynlmeode.data.events import Events, read_events

__all__ = [
    "Events",
    "datasets",
    "find_column",
    "group_codes",
    "numeric",
    "place",
    "read_events",
]
