"""The parameters under NONMEM's names, beside their labels and their names in the model."""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.translation import Translation
from pynlmeode.interface.nonmem.declarations import Declarations
from pynlmeode.interface.nonmem.estimation import Estimation
from pynlmeode.interface.nonmem.outputs import element_names, flattened


def estimated(declarations: Declarations) -> NDArray:
    """Whether each parameter is free, in the order of an .ext file."""
    return flattened(declarations.estimated)


def standard_errors(covariance: NDArray | None, declarations: Declarations) -> NDArray:
    """From the covariance of all the parameters; NaN for those that are fixed or have none."""
    is_free = estimated(declarations)
    if covariance is None:
        return np.full(len(is_free), np.nan)
    variances = np.diag(covariance)
    return np.sqrt(np.where(is_free & (variances > 0), variances, np.nan))


def parameter_table(
    declarations: Declarations, translation: Translation, estimation: Estimation | None
) -> pd.DataFrame:
    """The table of ``Run.parameters``."""
    labels = [theta.label for theta in declarations.thetas]
    names = list(translation.thetas)
    fixed = [theta.fixed for theta in declarations.thetas]
    shown = [True] * len(names)
    for matrix, own_names in ((declarations.sigma, translation.sigmas), (declarations.omega, translation.omegas)):
        is_fixed = [block.fixed for block in matrix.blocks for _ in range(block.size)]
        for i, j in zip(*np.tril_indices(matrix.size), strict=True):
            labels.append(matrix.labels[i] if i == j else None)
            names.append(own_names.get((int(i), int(j))))
            fixed.append(is_fixed[i])
            shown.append(i == j or matrix.values[i, j] != 0)
    columns = {"label": labels, "name": names, "initial": flattened(declarations.values), "fixed": fixed}
    table = pd.DataFrame(columns, element_names(declarations.values)).fillna({"label": "", "name": ""})
    if estimation is not None:
        table["estimate"] = flattened(estimation.values)
        table["se"] = standard_errors(estimation.covariance(flattened), declarations)
    table = table[shown]
    return pd.concat([table[table.index.str.startswith(kind)] for kind in ("THETA", "OMEGA", "SIGMA")])
