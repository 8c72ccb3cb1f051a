"""Fit again from an earlier fit's estimates."""

from __future__ import annotations

from typing import Any

import pandas as pd

from pynlmeode.estimators.fitting import fit_on_branch
from pynlmeode.estimators.methods import carried_options, method_named
from pynlmeode.model.model import Model
from pynlmeode.results.fit import Fit
from pynlmeode.results.methods import default_method

_USUAL_MAX_ITER = 500  # for a refit of a fit that only evaluated its start


def fit_like(earlier: Fit, model: Model, data: pd.DataFrame, **changes: Any) -> Fit:
    """Fit a model with the options of an earlier fit, but for these changes to the arguments of ``fit``."""
    earlier.refuse_two_stages("A refit")
    options: dict[str, Any] = dict(vars(earlier.settings))
    options["multistart"] = min(earlier.settings.multistart, 1)  # the earlier estimates are the start
    options["max_iter"] = earlier.settings.max_iter or _USUAL_MAX_ITER
    usual = default_method(censored=False)
    if "method" in changes:
        method = usual if changes["method"] is None else method_named(changes["method"])
    else:
        method = earlier.settings.estimator
    options |= carried_options(earlier.settings, method)
    if earlier.settings.estimator is usual:  # it gives way to another if the data is now censored
        options["method"] = None
    return fit_on_branch(model, data, earlier=earlier, **(options | changes))
