"""What NONMEM gives the code beside the data items: its counters of records, and the numbers of ``CALL RANDOM``."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.events import DOSE, RESET_AND_DOSE
from pynlmeode.interface.nonmem.data import DataSet
from pynlmeode.interface.nonmem.records import Stream, StreamError
from pynlmeode.model.language.history import carried

ESTIMATING, SIMULATING = 2, 4  # the values of ICALL
FITTING, AT_ZERO, AT_MODES = range(3)  # the values of COMACT; the last two are NONMEM's passes for the tables

HAS_BEGUN = carried("begun")  # 0 on an individual's first record, and 1 on the others
NEWIND = 1 + HAS_BEGUN
PREDICTION, LIKELIHOOD, DEVIANCE = range(3)  # the values of F_FLAG

COUNTERS = ("NIREC", "NINDR", "LIREC", "FIRSTREC", "LASTREC", "FIRSTOBS", "LASTOBS", "FIRSTDOS", "LASTDOS")
_NO_SUCH_RECORD = -1


def counter(name: str, dataset: DataSet) -> NDArray:
    """One of the ``COUNTERS``, on each record. A record is counted within its individual, as by NDREC."""
    individuals = dataset.individuals
    if name in ("NIREC", "NINDR"):
        return individuals + 1 if name == "NIREC" else np.full(len(individuals), individuals[-1] + 1)
    items = dataset.frame.reindex(columns=["MDV", "EVID"], fill_value=0.0)
    kinds = {"OBS": items["MDV"] == 0, "DOS": items["EVID"].isin((DOSE, RESET_AND_DOSE))}
    number = items.groupby(individuals).cumcount() + 1
    counted = number.where(kinds.get(name[-3:], pd.Series(True, items.index))).groupby(individuals)
    return counted.transform("min" if name.startswith("FIRST") else "max").fillna(_NO_SUCH_RECORD).to_numpy()


def random_numbers(stream: Stream, source: int, call: Sequence[int], size: int, line: int) -> NDArray:
    """Numbers from one of ``$SIMULATION``'s sources, which count from 1. Each ``call`` has its own."""
    sources = re.findall(r"\(\s*-?([0-9]{1,18})([^()]*)\)", _simulation_text(stream))
    if not 1 <= source <= len(sources):
        raise StreamError(f"CALL RANDOM names source {source}, but $SIMULATION has {len(sources)}.", line)
    seed, attributes = sources[source - 1]
    rng = np.random.default_rng([int(seed), source, *call])
    return rng.random(size) if "UNI" in attributes else rng.standard_normal(size)


def simulates_dv(stream: Stream) -> bool:
    """Whether ``$SIMULATION`` has NOPREDICTION: the code sets DV itself, and Y is no prediction."""
    return bool(re.search(r"\bNOPRE", _simulation_text(stream)))


def _simulation_text(stream: Stream) -> str:
    return " ".join(record.without_comments for record in stream.all("SIMULATION")).upper()
