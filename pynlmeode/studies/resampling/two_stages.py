"""The bootstrap of a sequential result, which fits both stages to each replicate."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from pynlmeode.errors import DataError, ModelError
from pynlmeode.problem.levels import Labels, knowing_levels
from pynlmeode.problem.problem import Problem
from pynlmeode.studies.sequential.likelihood import BothStages
from pynlmeode.studies.sequential.pair import qualified
from pynlmeode.studies.sequential.result import SequentialFit


def both_stages(result: SequentialFit, pk_options: dict[str, Any], levels: Mapping[str | None, Labels]) -> BothStages:
    """How to repeat the result from its estimates, with these options in the PK stage and these responses' levels."""
    pair = result.pair
    pk = pair.pk.update(start=qualified(result.pk.start_values(), result.pk.initial_model, pair.keys[0]))
    pd = pair.pd.update(start=result.pd.start_values())
    options = pk_options | {"threads": 1, "progress": False}
    pk, pd = (knowing_levels(model, levels) for model in (pk, pd))
    return BothStages(pk, pd, result.approach, pair.keys, options, result.first_stage)


def refuse_other_pk_data(result: SequentialFit) -> None:
    """Replicates are of the result's own data, so they say nothing of a PK fit that was made from other rows."""
    pair = result.pair
    fitted = np.sort(result.pk.problem.y)
    try:
        in_data = np.sort(Problem(pair.pk, pair.pk_data()).y)
    except DataError:  # it has no usable PK rows
        in_data = np.zeros(0)
    if len(fitted) != len(in_data) or not np.allclose(fitted, in_data):
        raise ModelError(
            "The PK fit was made from other observations than the data's PK rows, so the bootstrap cannot repeat it. "
            "Fit both stages to one data set; or bootstrap result.pd, which takes the PK as known."
        )


def refuse_unsimulated_pk(source: Any) -> None:
    """A parametric replicate needs new PK rows, and so a model of both endpoints."""
    if isinstance(source, SequentialFit) and len(source.model.endpoints) == len(source.pair.pd.endpoints):
        raise ModelError('With a residual correlation, no model simulates both PK and PD rows. Use kind="case".')
