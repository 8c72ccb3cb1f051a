"""The sequential approaches as Bayesian models with a cut (Lunn and others 2009)."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from numbers import Real
from typing import Any

import numpy as np
import pandas

from pynlmeode.errors import ModelError
from pynlmeode.estimators.mcmc.chain_starts import Start, as_values, by_chain
from pynlmeode.estimators.mcmc.default_priors import default_prior
from pynlmeode.estimators.mcmc.sampling import (
    SamplingSettings,
    problem_for_sampling,
    refuse_mixture,
    run_chains,
    warn_of_doubts,
)
from pynlmeode.estimators.mcmc.target import Target, starting_values
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.model.model import Model
from pynlmeode.model.transforms import Kind
from pynlmeode.problem.priors import FLAT, Priors, refuse_unused
from pynlmeode.problem.problem import Problem
from pynlmeode.results.posterior import Posterior
from pynlmeode.results.posterior_draws import Draws
from pynlmeode.studies.arguments import refuse_recoding
from pynlmeode.studies.sequential.cut import sample_cut
from pynlmeode.studies.sequential.pair import Pair, approach_named, holding, labelled
from pynlmeode.studies.sequential.stages import joint_model

APPROACHES = ("SIM", "PPP", "PPP&D", "IPP", "SMI")

DRAWS = 1000  # as in ``pn.sample``
SMI_DRAWS = 2000  # it is read for the differences between influences, and a difference has twice the variance
THIN = 2  # as in ``pn.sample``
THIN_BEFORE_CUT = 4


def sample(
    pk: Model,
    pd: Model,
    data: pandas.DataFrame,
    approach: str = "PPP&D",
    *,
    influence: float | None = None,
    priors: Mapping[str, Any] | None = None,
    start: Start | Sequence[Start] | None = None,
    cut: str = "nested",
    inner_steps: int | None = None,
    endpoint: str | None = None,
    keys: Sequence[Any] = (1, 2),
    draws: int | None = None,
    chains: int = 4,
    warmup: int = 300,
    thin: int | None = None,
    seed: int | None = None,
    rtol: float = 1e-6,
    solver: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> Posterior:
    """Sample a PK and a PD model so that PK uncertainty flows into the PD analysis, and little or nothing flows back.

    The two may be any models, of any distributions: the first is the one to protect from the second.

    Parameters
    ----------
    pk, pd, data, endpoint, keys
        As in ``pn.sequential.fit``.
    approach : str
        What crosses the cut. Under ``"IPP"`` it is each subject's PK parameters. Under ``"PPP"`` and ``"PPP&D"`` it is
        the population's, and PPP&D also fits a copy of the PK data, with its own ``sigma.copy``. ``"SIM"`` has no cut.
        ``"SMI"`` is semi-modular inference (Carmona and Nicholls 2020), which lies between IPP and SIM.
    influence : float
        For SMI: the power of the PD likelihood while the PK is sampled, from 0 (IPP) to 1 (SIM). The PD parameters
        are then drawn afresh for each PK draw, from their whole likelihood.
    cut, inner_steps
        ``"nested"`` gives the cut distribution, by running the PD stage to convergence for each PK draw; that takes
        ``inner_steps`` sweeps, which it finds unless told. ``"winbugs"`` takes one plain sweep, as WinBUGS does. That
        does not converge to the cut distribution (Plummer 2015), and is here for comparison only.
    priors, start, chains, warmup, seed, rtol, solver, threads, progress
        As in ``pn.sample``. ``priors`` and ``start`` may name the parameters of both models.
    draws : int, optional
        Kept of each chain: by default 1000, and 2000 for an ``influence`` between 0 and 1.
    thin : int, optional
        Sweeps between the draws of the first stage: by default 2 for SIM, and 4 before a cut, where each draw must
        also pay for its inner steps.

    Returns
    -------
    Posterior
        The draws of both models' parameters.

    Examples
    --------
    >>> data = pd.DataFrame({"DVID": [1, 1, 2, 2], "DV": [0.0, 2.0, 5.0, 7.0]})
    >>> first = pn.Model("DV ~ a", fixed="a ~ 1", hold={"sigma": 1})
    >>> second = pn.Model("DV ~ a + b", fixed="b ~ 1", hold={"sigma": 1})
    >>> posterior = pn.sequential.sample(first, second, data, "IPP", seed=1, progress=False)
    >>> posterior.draws[["a", "b"]].mean().round(1).tolist()
    [1.0, 5.0]
    """
    began = time.perf_counter()
    approach = approach_named(approach, APPROACHES)
    _refuse_bad_options(approach, influence, cut, inner_steps)
    about: dict[str, Any] = {"approach": approach}
    if influence is not None:
        about["influence"] = float(influence)
        approach = {0: "IPP", 1: "SIM"}.get(about["influence"], approach)
    if draws is None:
        draws = SMI_DRAWS if approach == "SMI" else DRAWS
    if thin is None:
        thin = THIN if approach == "SIM" else THIN_BEFORE_CUT
    settings = SamplingSettings(draws, chains, warmup, thin, Numerics(rtol, solver, threads), progress)
    pair = Pair(pk, pd, data, endpoint, keys)
    _refuse_unserved(pair, approach)
    about["joint_model"] = joint_model(pair)
    about["keys"] = [*(pk.formula if pk.endpoint else keys[:1]), *(pd.formula if pd.endpoint else keys[1:])]

    # The PD stage's model holds the PK model too. Under SIM it is the only stage.
    pd_problem = problem_for_sampling(pair.model(with_pk_rows=approach in ("SIM", "PPP&D")), data)
    pk_problem = pd_problem if approach == "SIM" else Problem(pair.pk, pair.pk_data(), markov=True)
    settings.refuse_too_large(pd_problem)
    copy_names = _copy_names(pair, pd_problem)
    pk_priors, pd_priors = _stage_priors(pk_problem, pd_problem, priors, copy_names, approach)
    pk_starts, pd_starts = _stage_starts(pk_problem, pd_problem, by_chain(start, chains))
    pk_rng, pd_rng = np.random.default_rng(seed).spawn(2)

    if approach == "SIM":
        run = run_chains(Target(pd_problem, pd_priors), settings, pd_starts, pk_rng)
        stages, doubts = [run.draws], run.doubts
    else:
        pd_target = _pd_target(pk_problem, pd_problem, pd_priors, approach)
        if approach == "SMI":
            tempered = _tempered_target(pair, pd_problem.data, priors, about["influence"])
            both_starts = pk_starts and [{**a, **b} for a, b in zip(pk_starts, pd_starts or (), strict=True)]
            run = run_chains(tempered, settings, both_starts, pk_rng, "PK stage")
            pk_names = {name: name for name in tempered.names if name in pk_problem.parameters.names}
            pk_draws = Draws(tempered.problem, run.draws.values, pk_names, range(len(pk.endpoints)))
        else:
            run = run_chains(Target(pk_problem, pk_priors), settings, pk_starts, pk_rng, "PK stage")
            pk_draws = run.draws
        for name in pd_target.names:
            if name in pk_draws.names and name not in copy_names:  # both stages have it, so say whose it is
                pk_draws.names[name] = f"{name}[{keys[0]}]"
        with np.errstate(all="ignore"):
            values = _pd_start(pair, pk_problem, pk_draws, approach, settings.numerics)
            steps = 1 if cut == "winbugs" else inner_steps
            result = sample_cut(pd_target, pk_draws, values, pd_starts, settings, steps, pd_rng)
        pd_names = {name: copy_names.get(name, name) for name in pd_target.names}
        pd_endpoints = range(len(pd_problem.model.endpoints))[-len(pd.endpoints) :]
        stages = [pk_draws, Draws(pd_problem, result.values, pd_names, pd_endpoints)]
        doubts = run.doubts + result.doubts
        about |= {"cut": cut, "inner_steps": result.inner_steps}

    posterior = Posterior(stages, seconds=time.perf_counter() - began, doubts=doubts, **about)
    warn_of_doubts(posterior)
    return posterior


def _refuse_bad_options(approach: str, influence: Any, cut: str, inner_steps: int | None) -> None:
    if approach == "SMI" and not (isinstance(influence, Real) and 0 <= float(influence) <= 1):
        raise ModelError(f"SMI needs an influence from 0, which is IPP, to 1, which is SIM; not {influence!r}.")
    if approach != "SMI" and influence is not None:
        raise ModelError(f'influence is for the approach "SMI", not {approach!r}.')
    if cut not in ("nested", "winbugs") or (cut == "winbugs" and inner_steps is not None):
        raise ModelError(f'cut must be "nested", or "winbugs" without inner_steps; not {cut!r}.')
    if not (inner_steps is None or (isinstance(inner_steps, int | np.integer) and inner_steps > 1)):
        raise ModelError(f"inner_steps must be None or a whole number from 2, not {inner_steps!r}.")


def _refuse_unserved(pair: Pair, approach: str) -> None:
    if approach in ("PPP", "PPP&D") and not pair.pk.levels:
        raise ModelError(
            f"{approach} cuts between the population's PK parameters and each subject's, but the PK model has no "
            "random effects. For a single subject, use SIM or IPP."
        )
    pair.refuse_unserved(approach)
    refuse_mixture(pair.pk)
    refuse_mixture(pair.pd)


def _tempered_target(pair: Pair, data: pandas.DataFrame, priors: Mapping[str, Any] | None, influence: float) -> Target:
    """SMI's first stage: p(PK data | PK) p(PD data | PK, copy)^influence, times the priors.

    The copy of the PD parameters and random effects has the same priors as they have. Its draws are not reported.
    """
    problem = Problem(pair.model(with_pk_rows=True), data, markov=True)
    own_priors = Priors(problem.parameters, priors)
    is_pd = np.arange(len(problem.model.endpoints)) >= len(pair.pk.endpoints)

    # A flat prior on a residual SD leaves the tail SD^-(influence rows - flat coefficients), which must have a mean.
    parameters = problem.parameters
    flat = [c for c in parameters.free if c.name not in own_priors.scalars and default_prior(c) is FLAT]
    n_flat = sum(c.owner in pair.pd.parameters for c in flat)
    n_rows = np.bincount(problem.observations.endpoint[problem.rows], minlength=len(is_pd))
    for c in flat:
        is_unbounded_sd = c.kind in (Kind.SIGMA, Kind.ADDITIVE, Kind.PROPORTIONAL) and c.limits[1] == np.inf
        if is_unbounded_sd and is_pd[c.endpoint] and influence * n_rows[c.endpoint] <= n_flat + 2:
            raise ModelError(
                f"At influence {influence:g}, the {n_rows[c.endpoint]} PD observations count as too few for a flat "
                f"prior on {c.name}. Give it one in priors, or raise influence."
            )
    return Target(problem, own_priors, powers=np.where(is_pd, influence, 1.0))


def _pd_target(pk_problem: Problem, pd_problem: Problem, priors: Priors, approach: str) -> Target:
    """What the PD stage samples. It is given the PK population, and under IPP and SMI each subject's PK effects too."""
    pk_parameters = pk_problem.parameters
    refuse_recoding(pk_parameters, pd_problem.parameters, "on the PK rows and on the PD rows")
    given = set(pk_parameters.names) - {c.name for c in pk_parameters.residual}
    given_effects = (*pk_problem.model.parameters, *pk_problem.model.bare_effects) if approach in ("IPP", "SMI") else ()
    return Target(pd_problem, priors, given, given_effects)


def _copy_names(pair: Pair, pd_problem: Problem) -> dict[str, str]:
    """For the residual parameters of PPP&D's copy of the PK data, the names that users see, such as ``sigma.copy``."""
    pk_keys = [endpoint.key for endpoint in pair.pk.endpoints]
    names = {}
    for c in pd_problem.parameters.residual:
        if c.endpoint < 0:
            continue
        endpoint = pd_problem.model.endpoints[c.endpoint]
        if endpoint.key in pk_keys:
            stem = f"{c.stem}.copy"
            stratum = c.name.removeprefix(endpoint.qualified(c.stem))
            names[c.name] = (endpoint.qualified(stem) if len(pk_keys) > 1 else stem) + stratum
    return names


def _stage_priors(
    pk_problem: Problem,
    pd_problem: Problem,
    priors: Mapping[str, Any] | None,
    copy_names: dict[str, str],
    approach: str,
) -> tuple[Priors, Priors]:
    """The priors of the PK and the PD stage. The copy of the PK data has the PK data's, unless it is given its own."""
    pk_priors = Priors(pk_problem.parameters, priors)
    pd_priors = Priors(pd_problem.parameters, priors)
    if approach == "PPP&D":
        for_copy = Priors(pd_problem.parameters, priors, aliases={copy: name for name, copy in copy_names.items()})
        pd_priors.scalars |= for_copy.scalars
        pd_priors.used_keys |= for_copy.used_keys | for_copy.held_keys
    else:  # there is no copy, but one set of priors may serve every approach
        pd_priors.used_keys |= {key for key in priors or () if ".copy" in key}
    refuse_unused(priors, pk_priors, pd_priors)
    return pk_priors, pd_priors


def _stage_starts(
    pk_problem: Problem, pd_problem: Problem, starts: Sequence[Start] | None
) -> tuple[list[Start] | None, list[Start] | None]:
    """Each chain's starting values for the PK and for the PD stage."""
    if starts is None:
        return None, None
    if pk_problem is pd_problem:
        return None, [as_values(start, pd_problem.parameters) for start in starts]
    pk, pd = pk_problem.parameters, pd_problem.parameters
    pk_starts: list[Start] = []
    pd_starts: list[Start] = []
    for start in starts:
        for_pk = {key: value for key, value in start.items() if pk.spellings.knows(key)}
        for_pd = {key: value for key, value in start.items() if pd.spellings.knows(key) or key not in for_pk}
        pk_starts.append(as_values(for_pk, pk))
        pd_starts.append(as_values(for_pd, pd))
    return pk_starts, pd_starts


def _pd_start(pair: Pair, pk_problem: Problem, pk: Draws, approach: str, numerics: Numerics) -> dict[str, float]:
    """Starting values for the PD stage, found with the PK parameters held at their first draw."""
    parameters = pk_problem.parameters
    first = {name: draws[0, 0] for name, draws in pk.estimated().items()}
    fixed = {c.name: c.value if c.held else first[c.name] for c in parameters.fixed}
    omega_values = [first[name] for block in parameters.blocks for name in block.names]
    residual = [c.transform.inverse(c.value if c.held else first[c.name]) for c in parameters.residual]
    held_pk = holding(pair.pk, labelled(parameters, [*fixed.values(), *omega_values, *residual]))
    model = pair.model(held_pk, with_pk_rows=approach == "PPP&D")
    # A held parameter may lose its transform, so the PK's fixed effects are put back on their estimated scale.
    return starting_values(Problem(model, pair.data, markov=True), numerics) | fixed
