"""Shrinkage of the random effects and of the residuals (Savic and Karlsson 2009), as NONMEM computes it."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pynlmeode.model.transforms import Kind

if TYPE_CHECKING:
    from pynlmeode.results.group_effects import GroupEffects


def shrinkage(fit: GroupEffects) -> pd.Series:
    """For each random effect, by the name of its SD, 1 - sd(modes) / SD; and ``"residual"``, 1 - rms(IWRES).

    The modes are those of the subjects with an observation, and their sd divides by n - 1, as it does up to NONMEM 7.4.
    The root mean square is about zero, and its IWRES are over the SD that the method's objective has. Only
    normal responses count in it, so without any it is NaN. An effect whose SD is zero has shrunk wholly.
    """
    problem = fit.problem
    parameters = problem.parameters
    observed = np.diff(problem.first_output) > 0
    spreads = []
    for level, modes in enumerate(fit.predictor.effects.values()):
        _, subjects, _ = problem.slots(level)
        spreads.append(modes[observed[subjects]].std().to_numpy())

    found = {}
    for entry, sd in zip(parameters.table, fit.estimate.values, strict=True):
        if entry.kind is Kind.SD:
            spread = spreads[parameters.blocks[entry.block].level][entry.effects[0]]
            found[entry.name] = 1 - spread / sd if sd > 0 else 1.0

    residuals = fit._residuals
    with np.errstate(invalid="ignore"):  # a response that is certain has no residual
        iwres = pd.Series((residuals.measured - residuals.fitted) / residuals.objective_sd)  # NaN where censored
    found["residual"] = 1 - math.sqrt((iwres[residuals.is_normal] ** 2).mean())
    return pd.Series(found)
