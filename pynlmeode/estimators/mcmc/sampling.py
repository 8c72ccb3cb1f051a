"""``sample``: check the request, run the chains, and warn if they have not mixed."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.estimators.mcmc.chain_starts import Start, as_values, by_chain, chain_starts
from pynlmeode.estimators.mcmc.sampler import Sampler
from pynlmeode.estimators.mcmc.target import Target, starting_values
from pynlmeode.estimators.mcmc.warmup import warm_up
from pynlmeode.estimators.progress import Progress
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.model.model import Model
from pynlmeode.problem.priors import Priors, refuse_unused
from pynlmeode.problem.problem import Problem
from pynlmeode.results.posterior import Posterior
from pynlmeode.results.posterior_draws import ChainValues, Draws

MAX_CHAINS = 256  # each has its own copy of the subjects in memory
MAX_NUMBERS = 250_000_000  # kept of the draws: 2 GB

# R-hat needs two draws in each half of a chain, and the warm-up needs two sweeps in each of its windows.
LEAST = {"draws": 4, "chains": 1, "warmup": 20, "thin": 1}


@dataclass(frozen=True)
class SamplingSettings:
    """The arguments of ``sample`` that say how much to sample, and how."""

    draws: int
    chains: int
    warmup: int
    thin: int
    numerics: Numerics
    progress: bool

    def __post_init__(self) -> None:
        for name, least in LEAST.items():
            value = getattr(self, name)
            if not isinstance(value, int | np.integer) or value < least:
                raise ModelError(f"{name} must be a whole number from {least}, not {value!r}.")
        if self.chains > MAX_CHAINS:
            raise ModelError(f"chains may be at most {MAX_CHAINS}, not {self.chains}.")

    def refuse_too_large(self, problem: Problem) -> None:
        """Refuse to keep more draws of this problem than memory can be expected to hold."""
        per_draw = problem.n_subjects * problem.n_effects + len(problem.parameters.names)
        numbers = self.draws * self.chains * per_draw
        if numbers > MAX_NUMBERS:
            raise ModelError(
                f"These draws, with every random effect, are {numbers:,} numbers; the limit is {MAX_NUMBERS:,}. "
                "Ask for fewer draws, and a larger thin."
            )


def refuse_mixture(model: Model) -> None:
    """The sampler has no move for a subject's class."""
    if model.mixture:
        raise ModelError("The sampler cannot take a mixture. Fit it with pn.fit, which also takes priors.")


def problem_for_sampling(model: Model, data: pd.DataFrame) -> Problem:
    """The model bound to a copy of the data, which the posterior will keep."""
    refuse_mixture(model)
    problem = Problem(model, data.copy() if isinstance(data, pd.DataFrame) else data, markov=True)
    problem.observations.warn_of_missing()
    return problem


class Run(NamedTuple):
    draws: Draws
    doubts: list[str]  # beyond those that the draws themselves show


def run_chains(
    target: Target,
    settings: SamplingSettings,
    own_starts: Sequence[Start] | None,
    rng: np.random.Generator,
    title: str = "sample",
) -> Run:
    """Warm up, and then keep every ``thin``-th sweep.

    ``own_starts`` has any ``Parameters.values`` that the user gave each chain. ``title`` labels the progress bar.
    """
    settings.refuse_too_large(target.problem)
    total_sweeps = settings.warmup + settings.draws * settings.thin
    with np.errstate(all="ignore"), Progress(title, " sweeps", total_sweeps, settings.progress) as bar:
        values = starting_values(target.problem, settings.numerics)
        starts = chain_starts(target, values, own_starts, settings.chains, settings.numerics, rng)
        sampler = Sampler(target, settings.chains, settings.numerics, rng)
        sampler.start_at(starts.points)
        warm_up(sampler, settings.warmup, bar.advance)
        kept = []
        for _ in range(settings.draws):
            for _ in range(settings.thin):
                sampler.sweep()
            kept.append(sampler.position())
            bar.advance(settings.thin)
    return Run(Draws(target.problem, ChainValues.stacked(kept), {name: name for name in target.names}), starts.doubts)


def warn_of_doubts(posterior: Posterior) -> None:
    """Issue each of the posterior's messages as a warning."""
    for message in posterior.messages:
        warn(message, ConvergenceWarning)


def sample(
    model: Model,
    data: pd.DataFrame,
    *,
    priors: Mapping[str, Any] | None = None,
    start: Start | Sequence[Start] | None = None,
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
    """Draw from the posterior of the model's parameters and random effects.

    Parameters
    ----------
    model, data
        As in ``pn.fit``.
    priors : dict, optional
        By name, on the scale that the name says: ``"CL"``, ``"log(CL)"``, ``"sd(CL)"``, ``"var(CL)"``,
        ``"precision(sigma)"``, or ``"cov(CL, V)"`` for an ``InverseWishart``. What is left out gets a vague prior.
    start : dict or list of dict, optional
        Starting values for all the chains, or for each. What is left out starts as in the model. By default, a search
        from far points looks for other modes of the posterior, and chains start in each that it finds.
    draws, chains, warmup, thin : int
        Each chain keeps this many draws, ``thin`` sweeps apart, after ``warmup`` sweeps of tuning.
    seed : int, optional
        The same seed gives the same draws, with any number of ``threads``.
    rtol, solver, threads, progress
        As in ``pn.fit``.

    Returns
    -------
    Posterior
        The draws, with their summary and diagnostics.

    Examples
    --------
    >>> data = pd.DataFrame({"DV": [4.1, 5.2, 4.7, 6.0]})
    >>> posterior = pn.sample(pn.Model("DV ~ mu", fixed="mu ~ 1", hold={"sigma": 1}), data, seed=1, progress=False)
    >>> posterior.summary().loc["mu", ["mean", "sd"]].round(1).tolist()
    [5.0, 0.5]
    """
    began = time.perf_counter()
    if not isinstance(model, Model):
        raise ModelError(f"sample takes a Model and then the data, not {type(model).__name__}.")
    settings = SamplingSettings(draws, chains, warmup, thin, Numerics(rtol, solver, threads), progress)
    problem = problem_for_sampling(model, data)
    own_priors = Priors(problem.parameters, priors)
    refuse_unused(priors, own_priors)
    starts = by_chain(start, chains)
    own_starts = starts and [as_values(own, problem.parameters) for own in starts]
    run = run_chains(Target(problem, own_priors), settings, own_starts, np.random.default_rng(seed))
    posterior = Posterior([run.draws], seconds=time.perf_counter() - began, doubts=run.doubts)
    warn_of_doubts(posterior)
    return posterior
