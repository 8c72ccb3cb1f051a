"""``bootstrap``: make the replicates, have workers fit them, and keep each result as it comes."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any

import pandas as pd

from pynlmeode.errors import ConvergenceWarning, DataWarning, ModelError, warn
from pynlmeode.model.model import Model
from pynlmeode.model.old_rules import OldRule
from pynlmeode.results.fit import Fit
from pynlmeode.results.frames import frame_to_plain
from pynlmeode.results.methods import Feature, default_method
from pynlmeode.results.saving import model_identity
from pynlmeode.studies.arguments import column_names, whole_number
from pynlmeode.studies.checkpoint import Checkpoint, study_seed
from pynlmeode.studies.resampling import format_1
from pynlmeode.studies.resampling.arms import Arm, Method, Record, inherited_options, make_arms, read_records, run_arms
from pynlmeode.studies.resampling.replicates import Cases, Parametric, refuse_learnt_terms, replicate
from pynlmeode.studies.resampling.study import Study
from pynlmeode.studies.resampling.two_stages import refuse_unsimulated_pk
from pynlmeode.studies.runner import Runner, check_workers

MAX_REPLICATES = 1_000_000


def bootstrap(
    source: Fit | Model,
    n: int = 100,
    kind: str = "parametric",
    *,
    methods: Method | Sequence[Method] | None = None,
    models: Mapping[str, Model | Fit] | None = None,
    data: pd.DataFrame | None = None,
    strata: str | Sequence[str] | None = None,
    seed: int | None = None,
    n_jobs: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> Study:
    """Fit ``n`` replicate data sets, each by all of ``methods`` and ``models``.

    Parameters
    ----------
    source
        A fit; or, for a simulation study, a model whose ``start`` is the truth, with a design in ``data``. For a
        sequential result both stages are repeated, so the spread carries the uncertainty of the PK.
    n
        The number of replicates.
    kind
        ``"parametric"`` simulates on the design; ``"case"`` draws subjects with replacement, within any ``strata``.
    methods
        By default the fit's, or for a model that of ``pn.fit``; but Laplace if the simulation censors, unless the fit
        is by AGQ. One may be a callable ``method(model, data)`` with a ``name``, whose result has ``estimates``,
        ``converged`` and ``llf``.
    models
        Rivals by name, in place of the source's model. A fit starts from its estimates, a model from its ``start``.
    data
        The design, or the data to draw from. By default, the fit's.
    strata
        Columns within whose values a case bootstrap draws.
    seed
        Gives the same numbers on any number of workers. ``study.seed`` holds the one that was used.
    n_jobs
        Worker processes, or -1 for one on each core. Within ``joblib.parallel_config(backend="dask")``, the cluster's
        workers are used.
    checkpoint
        A folder that keeps each finished replicate. The same call resumes from it, also with a larger ``n``.
    progress
        Whether to show a progress bar.
    options
        Passed to ``pn.fit``, such as ``covariance=None``. Otherwise a fit's own covariance, ``rtol`` and ``solver`` are
        used.

    Returns
    -------
    Study
        Its ``summary()`` has the percentile intervals.

    Examples
    --------
    >>> pn.bootstrap(fit, 5, "case", seed=1, n_jobs=1).n
    5
    """
    began = time.perf_counter()
    if whole_number(n, "n") > MAX_REPLICATES:
        raise ModelError(f"n is past the limit of {MAX_REPLICATES:,} replicates.")
    check_workers(n_jobs)
    folder = None if checkpoint is None else Checkpoint(checkpoint)
    resumes_format_1 = folder is not None and folder.format == 1
    old_rules = format_1.OLD_RULES if resumes_format_1 else _old_rules(source, data)
    sampler = _sampler(source, kind, data, column_names(strata), old_rules)
    seed = study_seed(seed, folder)
    draw = partial(replicate, sampler, seed)
    if methods is None:
        methods = _default_method(source, sampler.censors)
    example = source.data if isinstance(source, Fit) and data is None else draw(1)
    inherit = format_1.inherited_options if resumes_format_1 else inherited_options
    arms = make_arms(source, models, methods, options, example, inherit, old_rules, sampler.levels)
    if kind == "case":
        for arm in arms:
            refuse_learnt_terms(arm.model, 'kind="case"')

    numbers = range(1, n + 1)
    read = partial(read_records, arms)
    if folder:
        differences = folder.claim(seed, _description(source, kind, sampler, column_names(strata), arms))
        may_differ = format_1.FROM_A_FIT if isinstance(source, Fit) else format_1.FROM_A_MODEL
        may_be_same = resumes_format_1 and may_differ.issuperset(differences)
        if differences and not may_be_same:
            raise folder.refusal(differences)
        if resumes_format_1:
            arms = [format_1.with_default_covariance(arm, example) for arm in arms]
        if differences and not format_1.reproduces(folder.read(numbers, read), draw, arms):
            raise folder.refusal(differences)
    with Runner("bootstrap", " replicates", n, n_jobs=n_jobs, checkpoint=folder, progress=progress) as runner:
        results = runner.run(numbers, partial(_task, draw, arms), read=read, failures=_count_failures)
    study = Study(kind, seed, sampler.truth, arms, results, draw, example, time.perf_counter() - began)
    if runner.failed:
        warn(
            f"{runner.failed} of {n * len(arms)} fits failed, and the summaries leave them out. study.failures has the "
            f"causes; the commonest is: {study.failures['cause'].mode().iloc[0]}",
            ConvergenceWarning,
        )
    return study


def _count_failures(records: Sequence[Record]) -> int:
    return sum(bool(record["cause"]) for record in records)


def _default_method(source: Fit | Model, censors: bool) -> str:
    """The fit's own method, unless the simulation censors and that method cannot fit such data."""
    if not isinstance(source, Fit):
        return default_method(censors, source).name
    if not censors or Feature.CENSORING in source.settings.estimator.features:
        return source.method
    usual = default_method(censors, source.initial_model).name
    warn(
        f'Replicates may be censored, so they are fitted by "{usual}", not by the fit\'s "{source.method}"; '
        f'the bias in summary() includes the difference of methods. Bootstrap a fit by "{usual}" to avoid that.',
        DataWarning,
    )
    return usual


def _old_rules(source: Fit | Model, data: pd.DataFrame | None) -> Sequence[OldRule]:
    """Replicates of a fit's own records are read as those were, or the study would not be of that fit."""
    return source.model_for(data).old_rules if isinstance(source, Fit) else ()


def _sampler(
    source: Any, kind: str, data: pd.DataFrame | None, strata: list[str], old_rules: Sequence[OldRule]
) -> Parametric | Cases:
    if not isinstance(source, Fit | Model):
        raise ModelError(f"bootstrap takes a Fit or a Model, not {type(source).__name__}.")
    if kind == "parametric":
        if strata:
            raise ModelError('strata is for kind="case". The parametric bootstrap keeps the whole design.')
        refuse_unsimulated_pk(source)
        return Parametric(source, data, old_rules)
    if kind != "case":
        raise ModelError(f'kind must be "parametric" or "case", not {kind!r}.')
    if not isinstance(source, Fit) or data is not None:
        raise ModelError('kind="case" draws from a fit\'s own subjects: give a fit, and no data.')
    return Cases(source, strata)


def _description(
    source: Fit | Model, kind: str, sampler: Parametric | Cases, strata: list[str], arms: list[Arm]
) -> dict[str, Any]:
    """Everything but the seed that decides the numbers."""
    return {
        "kind": kind,
        "data": frame_to_plain(sampler.design),
        "model": model_identity(source.initial_model if isinstance(source, Fit) else source),
        "parameter values": sampler.truth.tolist(),
        "strata": strata,
        "fitted models": {arm.model_name: arm.identity for arm in arms},
        "methods and options": [(arm.method_name, sorted(arm.options.items())) for arm in arms],
    }


def _task(draw: Callable[[int], pd.DataFrame], arms: list[Arm], number: int) -> Callable[[], list[Record]]:
    """Draw a replicate, and give the call that fits it."""
    try:
        return partial(run_arms, arms, draw(number))
    except ModelError as error:
        return partial(run_arms, arms, f"The simulation failed. {error}")
