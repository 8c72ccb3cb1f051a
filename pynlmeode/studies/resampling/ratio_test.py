"""``bootstrap_test``: a likelihood-ratio test that does not lean on the chi-square distribution."""

from __future__ import annotations

from dataclasses import dataclass
from os import PathLike
from typing import Any

import pandas as pd

from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.model.model import Model
from pynlmeode.results.comparison import NO_GAIN, anova
from pynlmeode.results.fit import Fit
from pynlmeode.studies.resampling.running import bootstrap
from pynlmeode.studies.resampling.study import Study


@dataclass(frozen=True, repr=False)
class BootstrapTest:
    """The result of ``pn.bootstrap_test``.

    statistic: twice the larger model's gain in log-likelihood on the data. simulated: the same on each replicate.
    p: (k + 1) / (n + 1), where k of the n replicates gain at least as much, or failed and so might have.
    failed: how many did. p_lowest: what p would be if none of those gains as much.
    p_asymptotic: that of ``pn.anova``. study: the fits of the replicates.
    """

    statistic: float
    p: float
    p_asymptotic: float
    simulated: pd.Series
    study: Study
    failed: int
    p_lowest: float

    def __repr__(self) -> str:
        if self.failed:
            return f"Likelihood ratio {self.statistic:.4g}. {self._warning()}"
        return (
            f"Likelihood ratio {self.statistic:.4g}: p = {self.p:.2g} from {self.study.n} replicates, "
            f"of which 5% pass {self.simulated.quantile(0.95):.3g}"
        )

    def _warning(self) -> str:
        return (
            f"The bootstrap test's p is between {self.p_lowest:.2g} and {self.p:.2g}, since {self.failed} of "
            f"{self.study.n} replicates failed. Its value is the larger. study.failures has the causes."
        )


def bootstrap_test(
    null: Fit,
    alternative: Fit,
    n: int = 200,
    *,
    seed: int | None = None,
    n_jobs: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> BootstrapTest:
    """Test a fit against a larger one, by fitting both to ``n`` data sets that are simulated from the smaller.

    This is the test to use where no chi-square holds: for several sources of system noise, for noise whose other
    parameters vanish with it, or for the number of a mixture's classes.

    Parameters
    ----------
    null, alternative : Fit
        Of the same data by the same method. The first must be nested in the second.
    n : int
        The replicates. The smallest possible p is 1 / (n + 1).
    seed, n_jobs, checkpoint, progress, **options
        As in ``pn.bootstrap``.

    Returns
    -------
    BootstrapTest
        With the ``statistic``, its ``p``, and its ``simulated`` values. A replicate that ``failed`` counts in ``p``
        as gaining at least as much as the data, with a warning.

    Examples
    --------
    >>> data = pd.DataFrame({"x": range(8), "DV": [0.1, 1.2, 1.9, 3.3, 3.8, 5.1, 6.2, 6.9]})
    >>> flat = pn.fit(pn.Model("DV ~ a", start={"a": 1}), data)
    >>> sloped = pn.fit(pn.Model("DV ~ a + b * x", start={"a": 1, "b": 1}), data)
    >>> pn.bootstrap_test(flat, sloped, n=19, seed=1).p
    0.05
    """
    observed = anova(null, alternative).iloc[1]
    if null.n_parameters > alternative.n_parameters:
        raise ModelError("Give the smaller fit first: the replicates are simulated from it.")
    if null.priors:
        raise ModelError("bootstrap_test keeps no penalties, so it cannot test fits with priors.")
    models = {"null": null, "alternative": _started_for(null, alternative)}
    options = {"covariance": None, **options}
    study = bootstrap(
        null, n, models=models, seed=seed, n_jobs=n_jobs, checkpoint=checkpoint, progress=progress, **options
    )
    simulated = study.likelihood_ratios()["statistic"].droplevel("method").dropna()
    if simulated.empty:
        raise ModelError(f"No replicate could be fitted by both models. {study.failures['cause'].iloc[0]}")
    # A gain that is zero but for the searches' error ties with every replicate.
    as_large = (simulated >= observed["statistic"]) | (observed["statistic"] <= NO_GAIN)
    # Fits may fail just where the gain is large, so to leave them out could make p too small.
    failed = study.n - len(simulated)
    k = int(as_large.sum())
    test = BootstrapTest(
        statistic=float(observed["statistic"]),
        p=(k + failed + 1) / (study.n + 1),
        p_asymptotic=float(observed["p"]),
        simulated=simulated,
        study=study,
        failed=failed,
        p_lowest=(k + 1) / (study.n + 1),
    )
    if failed:
        warn(test._warning(), ConvergenceWarning)
    return test


def _started_for(null: Fit, alternative: Fit) -> Model | Fit:
    """The larger model, starting at its own estimates but with the null's residual error, which the replicates have.

    Where the larger model explains much of that error, its own estimate is so small that a filter may diverge there.
    """
    if alternative.first_stage:
        return alternative
    start, of_null = alternative.start_values(), null.start_values()
    residual = {c.name for c in alternative.problem.parameters.residual}
    shared = {name: of_null[name] for name in residual if name in start and name in of_null}
    return alternative.initial_model.update(start=start | shared)
