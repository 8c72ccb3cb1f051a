"""The sequential approaches by likelihood (Zhang, Beal and Sheiner 2003): ways of building and holding a ``Model``."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas
from numpy.typing import NDArray

from pynlmeode.errors import ConvergenceWarning, DataWarning, ModelError, warn
from pynlmeode.estimators import fitting
from pynlmeode.estimators.progress import Progress
from pynlmeode.model.model import Model
from pynlmeode.problem.problem import Problem
from pynlmeode.problem.routes import with_routes
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import refuse_recoding
from pynlmeode.studies.sequential.imputation import Imputation, pk_draws
from pynlmeode.studies.sequential.individual import classified, individualised
from pynlmeode.studies.sequential.pair import Pair, approach_named, holding, labelled, qualified
from pynlmeode.studies.sequential.result import SequentialFit

APPROACHES = ("SIM", "PPP", "PPP&D", "IPP", "IPPSE")
_INDIVIDUAL_APPROACHES = ("IPP", "IPPSE")


def fit(
    pk: Model | Fit,
    pd: Model,
    data: pandas.DataFrame,
    approach: str = "PPP&D",
    *,
    endpoint: str | None = None,
    keys: Sequence[Any] = (1, 2),
    imputations: int = 0,
    seed: int = 0,
    **options: Any,
) -> SequentialFit:
    """Fit the PK model to the PK rows, and then the PD model, which may use any name that the PK model defines.

    Parameters
    ----------
    pk
        A ``Model``, or a ``Fit`` of one to reuse.
    pd
        The PD ``Model``, which may use any name that the PK model defines.
    data
        A DataFrame of records.
    approach
        ``"PPP&D"`` holds the population PK parameters and keeps the PK data; ``"PPP"`` holds them and drops it;
        ``"IPP"`` holds each subject's PK parameters, and ``"IPPSE"`` gives those their uncertainty; ``"SIM"`` fits all
        at once.
    endpoint, keys
        The column that says whose row it is (by default ``DVID``), and its values on PK and on PD rows.
    imputations
        Refit the PD model at this many draws of the PK estimates, seeded by ``seed``, and pool by Rubin's rules, so
        that ``estimates`` carries the PK uncertainty. Twenty or more are usual.
    seed
        See ``imputations``.
    options
        Those of ``pn.fit``, such as ``method``, for both stages.

    Returns
    -------
    SequentialFit
        A ``Fit`` of both endpoints, with each stage's own in ``pk`` and ``pd``.

    Examples
    --------
    >>> list(pn.sequential.fit(model, effect, pkpd_data).estimates.index[-3:])
    ['E0', 'slope', 'sigma[2]']
    """
    approach = approach_named(approach, APPROACHES)
    if not isinstance(imputations, int | np.integer) or imputations < 0 or imputations == 1:
        raise ModelError(f"imputations must be 0, or a whole number from 2; not {imputations!r}.")
    if imputations and (approach == "SIM" or options.get("covariance", "default") is None):
        raise ModelError("imputations needs a sequential approach and standard errors. SIM's carry the PK uncertainty.")
    if options.get("priors"):
        raise ModelError(
            "sequential.fit takes no priors. Give them to the PK fit, or to pn.fit(sequential.joint(...))."
        )
    if approach == "SIM" and isinstance(pk, Fit) and pk.priors:
        raise ModelError("SIM would refit the PK model without its priors. Give them to pn.fit(sequential.joint(...)).")
    if isinstance(data, pandas.DataFrame):
        data = data.copy()  # the result keeps it
    if isinstance(pk, Fit):
        pk.refuse_two_stages("The PK stage")
        data = with_routes(pk.initial_model, data, pk.problem.parameters.routes)
    pair = Pair(pk.initial_model if isinstance(pk, Fit) else pk, pd, data, endpoint, keys)
    if approach in ("SIM", "PPP&D"):
        pair.model(with_pk_rows=True)  # refuse before any work
    pair.refuse_unserved(approach)
    options["seed"] = seed
    if approach == "SIM":
        return _simultaneous(pair, pk, options)
    pk_fit = pk if isinstance(pk, Fit) else fitting.fit(pair.pk, pair.pk_data(), **options)
    pd_model, pd_data = _pd_stage(pair, pk_fit, pk_fit.estimate.values, approach)
    if isinstance(pk, Fit) and approach in _INDIVIDUAL_APPROACHES and pk.initial_model.levels:
        pair.refuse_unfitted(pk.problem)
    pd_fit = fitting.fit(pd_model, pd_data, **options)
    imputed = _imputed(pair, pk_fit, pd_fit, approach, imputations, options) if imputations else []
    return SequentialFit(approach, pk_fit, pd_fit, pair, imputed)


def _simultaneous(pair: Pair, pk: Model | Fit, options: dict[str, Any]) -> SequentialFit:
    """SIM: one fit of both models. A PK fit gives only the start."""
    start = qualified(pk.start_values(), pk.initial_model, pair.keys[0]) if isinstance(pk, Fit) else {}
    both = fitting.fit(pair.model(pair.pk.update(start=start), with_pk_rows=True), pair.data, **options)
    return SequentialFit("SIM", both, both, pair)


def _pd_stage(
    pair: Pair, pk: Fit, values: NDArray, approach: str, rng: np.random.Generator | None = None
) -> tuple[Model, pandas.DataFrame]:
    """The PD stage's model and data, with the PK parameters held at these ``values``.

    ``rng`` is given for an imputation. The subjects' modes are then found anew, and IPP draws round them.
    """
    parameters = pk.problem.parameters
    data = pair.data
    with_pk_rows = approach == "PPP&D"
    pk_values = labelled(parameters, values)
    held = holding(pair.pk, qualified(pk_values, pk.initial_model, pair.keys[0]))
    unheld = pair.model(pair.pk, with_pk_rows=with_pk_rows)
    refuse_recoding(parameters, Problem(unheld, data).parameters, "on the PK rows and on the PD rows")
    if approach in _INDIVIDUAL_APPROACHES and (held.levels or held.mixture):
        if rng is not None:
            at_values = holding(pk.initial_model, pk_values)
            settings = pk.settings
            pk = fitting.fit(
                at_values, pk.data, max_iter=0, covariance=None, rtol=settings.rtol, solver=settings.solver
            )
        if held.mixture:
            held, data = classified(held, pk, data)
        uncertain = approach == "IPPSE"
        held, data = individualised(held, pk, data, uncertain, rng=None if uncertain else rng)
    return pair.model(held, with_pk_rows=with_pk_rows), data


def _imputed(
    pair: Pair, pk: Fit, pd: Fit, approach: str, count: int, options: dict[str, Any]
) -> list[Imputation | str]:
    """For each of ``count`` draws of the PK parameters: the PD fit there, or why it failed."""
    rng = np.random.default_rng(options["seed"])
    quiet_options: dict[str, Any] = options | {"progress": False, "method": pd.method}
    outcomes: list[Imputation | str] = []
    with Progress("imputations", " fits", count, options.get("progress", True)) as bar, warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.simplefilter("ignore", DataWarning)
        for pk_values in pk_draws(pk, count, rng):
            try:
                model, data = _pd_stage(pair, pk, pk_values, approach, rng)
                refitted = fitting.fit_on_branch(model.update(start=pd.start_values()), data, **quiet_options)
                if refitted.converged:
                    outcomes.append(Imputation(pk_values, refitted))
                else:
                    outcomes.append(" ".join(refitted.messages) or "It did not converge.")
            except ModelError as error:
                outcomes.append(str(error))
            bar.advance()

    failures = [outcome for outcome in outcomes if isinstance(outcome, str)]
    if failures:
        message = f"{len(failures)} of {count} imputations failed. The first: {failures[0]}"
        if count - len(failures) < 2:  # too few for a variance between them
            raise ModelError(message)
        warn(f"{message} The rest are pooled.", ConvergenceWarning)
    return outcomes


@dataclass(frozen=True)
class BothStages:
    """What it takes to repeat a sequential result on other data, from its estimates; as the bootstrap does.

    pk, pd: the models, at those estimates. pk_options: for ``pn.fit``, in the PK stage.
    first_stage: as the result's.
    """

    pk: Model
    pd: Model
    approach: str
    keys: Sequence[Any]
    pk_options: Mapping[str, Any]
    first_stage: tuple[Any, ...] | None

    def fit(self, data: pandas.DataFrame, method: str, **options: Any) -> SequentialFit:
        """Fit both stages. The ``method`` and ``options`` are the PD stage's."""
        pair = Pair(self.pk, self.pd, data, None, self.keys)
        pk_fit = fitting.fit_on_branch(pair.pk, pair.pk_data(), **self.pk_options)
        pd_model, pd_data = _pd_stage(pair, pk_fit, pk_fit.estimate.values, self.approach)
        return SequentialFit(self.approach, pk_fit, fitting.fit_on_branch(pd_model, pd_data, method, **options), pair)
