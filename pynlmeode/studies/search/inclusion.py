"""The bootstrap of a covariate search: how often each effect is selected from resamples of the subjects."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import pandas as pd

from pynlmeode.errors import ConvergenceWarning, DataError, ModelError, warn
from pynlmeode.estimators.refitting import fit_like
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import column_names, whole_number
from pynlmeode.studies.checkpoint import Checkpoint, study_seed
from pynlmeode.studies.resampling.replicates import Cases, replicate
from pynlmeode.studies.resampling.running import MAX_REPLICATES
from pynlmeode.studies.runner import Runner
from pynlmeode.studies.search.stepwise import Plan, Stepwise, describe


class _Selection(NamedTuple):
    """One resample's result."""

    selected: list[bool]  # for each effect of the full model
    failure: str  # why there was no search; or empty


class Inclusion:
    """How often a search selects each effect, over resamples of the subjects.

    Attributes
    ----------
    frequencies
        By parameter and covariate, the share of the resamples that select it.
    replicates
        A row for each resample that could be searched, with True under each effect that it selects.
    models
        The share of the resamples that end with each set of effects, commonest first.
    failures
        By resample, why it could not be searched.
    seed
        The seed that repeats the result.
    """

    def __init__(self, pairs: list[tuple[str, str]], selections: list[_Selection], seed: int) -> None:
        numbers = pd.RangeIndex(1, len(selections) + 1, name="replicate")
        effects = pd.MultiIndex.from_tuples(pairs, names=["parameter", "covariate"])
        causes = pd.Series([one.failure for one in selections], numbers, name="cause")
        self.seed = seed
        self.failures = causes[causes != ""]
        self.replicates = pd.DataFrame([one.selected for one in selections], numbers, effects)[causes == ""]
        self.frequencies = self.replicates.mean().rename("frequency")
        names = [
            ", ".join(f"{column} on {parameter}" for parameter, column in effects[row]) or "none"
            for row in self.replicates.to_numpy()
        ]
        self.models = pd.Series(names, name="effects").value_counts(normalize=True).rename("frequency")

    def __repr__(self) -> str:
        table = self.frequencies.to_frame().to_string(float_format="{:.2f}".format)
        return f"Inclusion in {len(self.replicates)} resamples\n{table}"


def bootstrap_search(
    first: Fit,
    plan: Plan,
    n: int,
    strata: str | Sequence[str] | None,
    seed: int | None,
    n_jobs: int | None,
    checkpoint: str | PathLike[str] | None,
    progress: bool,
) -> Inclusion:
    """Carry out the plan on each of ``n`` resamples, from the ``first`` model. Terms keep their centres."""
    if whole_number(n, "n") > MAX_REPLICATES:
        raise ModelError(f"n is past the limit of {MAX_REPLICATES:,} replicates.")
    cases = Cases(first, column_names(strata))
    folder = None if checkpoint is None else Checkpoint(checkpoint)
    seed = study_seed(seed, folder)
    if folder:
        folder.begin(seed, {"kind": "bootstrap of a search", "strata": column_names(strata), **describe(first, plan)})

    def task(number: int) -> Callable[[], _Selection]:
        return partial(_searched, first, plan, replicate(cases, seed, number))

    def read(saved: Any) -> _Selection:
        selected, failure = saved
        return _Selection([bool(one) for one, _ in zip(selected, plan.full, strict=True)], str(failure))

    with Runner("bootstrap", " searches", n, n_jobs=n_jobs, checkpoint=folder, progress=progress) as runner:
        selections = runner.run(range(1, n + 1), task, read=read, failures=lambda one: bool(one.failure))
    found = Inclusion([effect.pair for effect in plan.full], selections, seed)
    if runner.failed:
        warn(
            f"{runner.failed} of {n} resamples could not be searched, and the frequencies leave them out. failures has "
            f"the causes; the commonest is: {found.failures.mode().iloc[0]}",
            ConvergenceWarning,
        )
    return found


def _searched(first: Fit, plan: Plan, data: pd.DataFrame) -> _Selection:
    """A worker's job: fit the first model to a resample, and search from there."""
    try:
        model = first.model.following(first.model_for(None).old_rules)
        base = fit_like(first, model, data, threads=1, progress=False)
        if not base.converged:
            raise ModelError(f"The first model has not converged: {base.status}.")
        stepwise = Stepwise(base, plan, threads=1)
        stepwise.run(Runner("covariate search", " fits", n_jobs=1, progress=False))
    except (ModelError, DataError) as error:
        return _Selection([False] * len(plan.full), str(error))
    selected = {effect.pair for effect in stepwise.effects}
    return _Selection([effect.pair in selected for effect in plan.full], "")
