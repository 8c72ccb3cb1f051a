"""Recognising Beal's (2001) M3 method, so that the model has censored data, and can be simulated and checked as such.

The code gives most observations as Y = f + W EPS, where that EPS has the variance 1. For those below a limit, it gives
the likelihood Y = PHI((limit - f) / W).
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.leaves import elements
from pynlmeode.interface.nonmem.code.program import Program
from pynlmeode.interface.nonmem.code.reserved import LIKELIHOOD, PREDICTION
from pynlmeode.interface.nonmem.code.residual import expansion, on_records
from pynlmeode.interface.nonmem.code.usage import Usage
from pynlmeode.interface.nonmem.declarations import Matrix
from pynlmeode.model.language.expression import ZERO, walk
from pynlmeode.model.language.probability import pnorm

# The columns that are added.
CENSORED = "below_limit"
RESPONSE = "dv_or_limit"


def as_censored(program: Program, usage: Usage, flags: NDArray, observed: NDArray, sigma: Matrix) -> bool:
    """If the code is M3, make Y a prediction on every record, and add the two columns. Say whether it is."""
    is_below = observed & (flags == LIKELIHOOD)
    is_measured = observed & (flags == PREDICTION)
    if not (is_below.any() and is_measured.any() and np.array_equal(is_below | is_measured, observed)):
        return False
    measurement, likelihood = (on_records(program.variables["Y"], usage, rows) for rows in (is_measured, is_below))
    epsilons = elements([measurement], "EPS")
    if len(epsilons) != 1 or "L2" in program.dataset.frame:
        return False
    (k,) = epsilons[0].value.place
    if sigma.values[k, k] != 1 or sigma.estimated[k, k]:
        return False
    mean, (sd,) = expansion(measurement, epsilons)
    for limit in (node.args[0] for node in walk([likelihood]) if node.op == "sub" and node.args[1] is mean):
        limits = usage.values(limit)
        if likelihood is pnorm((limit - mean) / sd) and np.isfinite(limits[is_below]).all():
            program.variables |= {"Y": measurement, "F_FLAG": ZERO}
            program.add_column(CENSORED, is_below)
            program.add_column(RESPONSE, np.where(is_below, limits, program.dataset.frame["DV"]))
            return True
    return False
