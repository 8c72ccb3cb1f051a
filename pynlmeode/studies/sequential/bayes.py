"""The sequential approaches as Bayesian models with a cut (Lunn and others 2009)."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas

from pynlmeode.errors import ModelError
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
from pynlmeode.problem.priors import Priors, refuse_unused
from pynlmeode.problem.problem import Problem
from pynlmeode.results.posterior import Posterior
from pynlmeode.results.posterior_draws import Draws
from pynlmeode.studies.arguments import refuse_recoding
from pynlmeode.studies.sequential.cut import sample_cut
from pynlmeode.studies.sequential.pair import Pair, approach_named, holding, labelled
from pynlmeode.studies.sequential.stages import joint_model

APPROACHES = ("SIM", "PPP", "PPP&D", "IPP")


def sample(
    pk: Model,
    pd: Model,
    data: pandas.DataFrame,
    approach: str = "PPP&D",
    *,
    priors: Mapping[str, Any] | None = None,
    cut: str = "nested",
    inner_steps: int | None = None,
    endpoint: str | None = None,
    keys: Sequence[Any] = (1, 2),
    draws: int = 1000,
    chains: int = 4,
    warmup: int = 300,
    thin: int = 2,
    seed: int | None = None,
    rtol: float = 1e-6,
    solver: str = "auto",
    threads: int | None = None,
    progress: bool = True,
) -> Posterior:
    """Sample a PK and a PD model so that PK uncertainty flows into the PD analysis, and nothing flows back.

    approach: what crosses the cut. Under ``"IPP"`` it is each subject's PK parameters. Under ``"PPP"`` and ``"PPP&D"``
        it is the population's, and PPP&D also fits a copy of the PK data, with its own ``sigma.copy``. ``"SIM"`` has
        no cut.
    cut: ``"nested"`` gives the cut distribution, by running the PD stage to convergence for each PK draw; that takes
        ``inner_steps`` sweeps, which it finds unless told. ``"winbugs"`` takes one plain sweep, as WinBUGS does. That
        does not converge to the cut distribution (Plummer 2015), and is here for comparison only.
    endpoint, keys: as in ``pn.sequential.fit``. The rest are as in ``pn.sample``; ``thin`` applies to the PK stage.
    """
    began = time.perf_counter()
    approach = approach_named(approach, APPROACHES)
    if cut not in ("nested", "winbugs") or (cut == "winbugs" and inner_steps is not None):
        raise ModelError(f'cut must be "nested", or "winbugs" without inner_steps; not {cut!r}.')
    if not (inner_steps is None or (isinstance(inner_steps, int | np.integer) and inner_steps > 1)):
        raise ModelError(f"inner_steps must be None or a whole number from 2, not {inner_steps!r}.")
    settings = SamplingSettings(draws, chains, warmup, thin, Numerics(rtol, solver, threads), progress)
    pair = Pair(pk, pd, data, endpoint, keys)
    if approach in ("PPP", "PPP&D") and not pk.levels:
        raise ModelError(
            f"{approach} cuts between the population's PK parameters and each subject's, but the PK model has no "
            "random effects. For a single subject, use SIM or IPP."
        )
    pair.refuse_unserved(approach)
    refuse_mixture(pair.pk)
    refuse_mixture(pair.pd)

    # The PD stage's model holds the PK model too. Under SIM it is the only stage.
    pd_problem = problem_for_sampling(pair.model(with_pk_rows=approach in ("SIM", "PPP&D")), data)
    pk_problem = pd_problem if approach == "SIM" else Problem(pair.pk, pair.pk_data(), markov=True)
    settings.refuse_too_large(pd_problem)
    copy_names = _copy_names(pair, pd_problem)
    pk_priors, pd_priors = _stage_priors(pk_problem, pd_problem, priors, copy_names, approach)
    pk_rng, pd_rng = np.random.default_rng(seed).spawn(2)

    about: dict[str, Any] = {"approach": approach, "joint_model": joint_model(pair)}
    about["keys"] = [*(pk.formula if pk.endpoint else keys[:1]), *(pd.formula if pd.endpoint else keys[1:])]
    if approach == "SIM":
        stages = [run_chains(Target(pd_problem, pd_priors), settings, pk_rng)]
    else:
        pd_target = _pd_target(pk_problem, pd_problem, pd_priors, approach)
        pk_draws = run_chains(Target(pk_problem, pk_priors), settings, pk_rng, "PK stage")
        for name in pd_target.names:
            if name in pk_draws.names and name not in copy_names:  # both stages have it, so say whose it is
                pk_draws.names[name] = f"{name}[{keys[0]}]"
        with np.errstate(all="ignore"):
            start = _pd_start(pair, pk_draws, approach, settings.numerics)
            result = sample_cut(pd_target, pk_draws, start, settings, 1 if cut == "winbugs" else inner_steps, pd_rng)
        pd_names = {name: copy_names.get(name, name) for name in pd_target.names}
        pd_endpoints = range(len(pd_problem.model.endpoints))[-len(pd.endpoints) :]
        stages = [pk_draws, Draws(pd_problem, result.values, pd_names, pd_endpoints)]
        about |= {"cut": cut, "inner_steps": result.inner_steps}
        if cut == "nested" and not result.has_settled:
            about["doubts"] = [
                f"{result.inner_steps} sweeps of the PD stage do not forget the PK draw before, so this is not yet the "
                "cut distribution. Raise inner_steps, or give priors to what the data cannot determine."
            ]

    posterior = Posterior(stages, seconds=time.perf_counter() - began, **about)
    warn_of_doubts(posterior)
    return posterior


def _pd_target(pk_problem: Problem, pd_problem: Problem, priors: Priors, approach: str) -> Target:
    """What the PD stage samples. It is given the PK population, and under IPP each subject's PK effects too."""
    pk_parameters = pk_problem.parameters
    refuse_recoding(pk_parameters, pd_problem.parameters, "on the PK rows and on the PD rows")
    given = set(pk_parameters.names) - {c.name for c in pk_parameters.residual}
    given_effects = (*pk_problem.model.parameters, *pk_problem.model.bare_effects) if approach == "IPP" else ()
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


def _pd_start(pair: Pair, pk: Draws, approach: str, numerics: Numerics) -> dict[str, float]:
    """Starting values for the PD stage, found with the PK parameters held at their posterior means."""
    parameters = pk.problem.parameters
    means = {name: draws.mean() for name, draws in pk.estimated().items()}
    fixed = {c.name: c.value if c.held else means[c.name] for c in parameters.fixed}
    omega_values = [means[name] for block in parameters.blocks for name in block.names]
    residual = [c.transform.inverse(c.value if c.held else means[c.name]) for c in parameters.residual]
    held_pk = holding(pair.pk, labelled(parameters, [*fixed.values(), *omega_values, *residual]))
    model = pair.model(held_pk, with_pk_rows=approach == "PPP&D")
    # A held parameter may lose its transform, so the PK's fixed effects are put back on their estimated scale.
    return starting_values(Problem(model, pair.data, markov=True), numerics) | fixed
