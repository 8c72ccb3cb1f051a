"""``loo``: how well a posterior would predict a subject that it had not seen.

A subject's likelihood is integrated over its random effects, since those of a new subject are not known (Merkle, Furr
and Rabe-Hesketh 2019). The posterior without that subject is then reached by weighting the draws, with Pareto smoothing
(Vehtari, Gelman and Gabry 2017).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import listing
from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.estimators.progress import Progress
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.importance.exact import ExactLikelihood
from pynlmeode.likelihood.laplace import laplace
from pynlmeode.model.language.expression import label
from pynlmeode.problem.problem import Problem
from pynlmeode.results.comparison import same_observations
from pynlmeode.results.derived import tabled_values
from pynlmeode.results.posterior import Posterior
from pynlmeode.studies.arguments import generator, whole_number

RTOL = 1e-6
POINTS = 200  # quasi-random, for each subject's integral at each draw
FEWEST_DRAWS = 100  # with fewer, a Pareto tail cannot be fitted
MAX_PARETO_K = 0.7  # beyond it, a few draws carry a subject's weights, and its elpd cannot be trusted


@dataclass(frozen=True, repr=False)
class LeaveOneOut:
    """The result of ``pn.loo`` for one posterior.

    elpd, se: the sum over subjects of the log density of each, given the others; and its standard error.
    p: the effective number of population parameters, which is the log density given all subjects less ``elpd``.
    subjects: each one's ``elpd``, ``p`` and ``pareto_k``.
    """

    elpd: float
    se: float
    p: float
    subjects: pd.DataFrame

    def __repr__(self) -> str:
        return (
            f"Leaving out each of {len(self.subjects)} subjects: elpd {self.elpd:.1f} (SE {self.se:.1f}), "
            f"{self.p:.1f} effective parameters, largest Pareto k {self.subjects['pareto_k'].max():.2f}"
        )


def loo(
    *posteriors: Posterior | Mapping[Any, Posterior] | Sequence[Posterior],
    draws: int = 1000,
    seed: Any = 0,
    progress: bool = True,
) -> LeaveOneOut | pd.DataFrame:
    """Leave-one-subject-out cross-validation of a posterior, or the comparison of several by it. Higher is better.

    There is a warning for subjects whose Pareto k is above 0.7: leaving one of them out changes the posterior too much
    for weights to follow.

    Parameters
    ----------
    *posteriors : Posterior
        One; or several of the same observations, one by one or in a list or a dict by name. A sequential one is
        judged by its prediction of both kinds of row.
    draws : int
        At most so many of each posterior's are used, evenly spaced.
    seed, progress
        As in ``pn.bootstrap``.

    Returns
    -------
    LeaveOneOut or DataFrame
        For several, a row for each with the best first: ``elpd se p``, its ``difference`` from the best with
        ``difference_se`` from the paired subjects, and the largest ``pareto_k``.

    Examples
    --------
    >>> rng = np.random.default_rng(1)
    >>> data = pd.DataFrame({"ID": np.repeat(range(20), 4), "DV": rng.normal(np.repeat(rng.normal(5, 1, 20), 4), 0.3)})
    >>> pooled = pn.Model("DV ~ a", start={"a": 5})
    >>> models = {"pooled": pooled, "mixed": pooled.update(random="a ~ 1")}
    >>> list(pn.loo({name: pn.sample(model, data, seed=1) for name, model in models.items()}, draws=200).index)
    ['mixed', 'pooled']
    """
    is_collection = len(posteriors) == 1 and isinstance(posteriors[0], Mapping | list | tuple)
    given: Any = posteriors[0] if is_collection else posteriors
    named = dict(given) if isinstance(given, Mapping) else dict(enumerate(given, start=1))
    if not named or not all(isinstance(one, Posterior) for one in named.values()):
        raise ModelError("loo takes one or more posteriors from pn.sample, or a dict of them. Compare fits by AIC.")
    draws = whole_number(draws, "draws", FEWEST_DRAWS)
    problems = {name: Problem(one.joint_model, one.data, markov=True) for name, one in named.items()}
    first, *others = problems.values()
    if not all(same_observations(first, other) and set(_labels(first)) == set(_labels(other)) for other in others):
        raise ModelError(
            "The posteriors are of different subjects or observations, or differ in the response's scale or "
            "censoring, so their densities cannot be compared. Sample all from the same rows."
        )
    rng = generator(seed)
    results = {name: _leave_one_out(named[name], problem, draws, rng, progress) for name, problem in problems.items()}
    return _compared(results) if is_collection or others else results[1]


def _compared(results: Mapping[Any, LeaveOneOut]) -> pd.DataFrame:
    pointwise = pd.DataFrame({name: one.subjects["elpd"].rename(label) for name, one in results.items()})
    differences = pointwise.sub(pointwise[pointwise.sum().idxmax()], axis=0)
    table = pd.DataFrame([(one.elpd, one.se, one.p) for one in results.values()], list(results), ["elpd", "se", "p"])
    table["difference"] = differences.sum()
    table["difference_se"] = differences.std() * np.sqrt(len(differences))
    table["pareto_k"] = [one.subjects["pareto_k"].max() for one in results.values()]
    return table.sort_values("elpd", ascending=False).rename_axis("model")


def _leave_one_out(
    posterior: Posterior, problem: Problem, most: int, rng: np.random.Generator, progress: bool
) -> LeaveOneOut:
    from scipy.special import logsumexp

    table = posterior.draws
    if len(table) < FEWEST_DRAWS:
        raise ModelError(f"loo needs {FEWEST_DRAWS} draws or more, and this posterior has {len(table)}.")
    table = table.iloc[np.linspace(0, len(table) - 1, min(most, len(table))).astype(int)]
    log_likelihood = _log_likelihoods(problem, table, rng, progress)
    counted = log_likelihood
    if len(posterior.stages) > 1:
        counted = _as_counted_by_cut(posterior, log_likelihood, table, rng, progress)
    log_weights, pareto_k = _smoothed(counted.to_numpy())
    elpd = logsumexp(log_weights + log_likelihood.to_numpy(), axis=0)
    given_all = logsumexp(log_likelihood.to_numpy(), axis=0) - np.log(len(table))
    subjects = pd.DataFrame({"elpd": elpd, "p": given_all - elpd, "pareto_k": pareto_k}, _observed_subjects(problem))

    doubtful = subjects.index[subjects["pareto_k"] > MAX_PARETO_K]
    if len(doubtful):
        warn(
            f"The Pareto k of {subjects.index.name} {listing(doubtful.tolist())} is above {MAX_PARETO_K}: the "
            "posterior depends so much on each that its elpd is unreliable, and probably too high. Look at them.",
            ConvergenceWarning,
        )
    return LeaveOneOut(float(elpd.sum()), float(elpd.std(ddof=1) * np.sqrt(len(elpd))), subjects["p"].sum(), subjects)


def _smoothed(log_likelihood: NDArray) -> tuple[NDArray, NDArray]:
    """The logarithms of weights in proportion to 1 / likelihood, which sum to 1 over the draws; and Pareto's k."""
    from arviz_stats.base import array_stats

    log_weights, pareto_k = array_stats.psislw(log_likelihood.T)
    return (log_weights - np.logaddexp.reduce(log_weights, axis=1, keepdims=True)).T, pareto_k


def _as_counted_by_cut(
    posterior: Posterior, joint: pd.DataFrame, table: pd.DataFrame, rng: np.random.Generator, progress: bool
) -> pd.DataFrame:
    """The part of each subject's log-likelihood that has moved the draws, and that leaving it out must undo.

    Under a cut, its PK data has moved all the parameters, but its PD data only the PD parameters given the PK's. So
    the part of the PD log-likelihood that the PK parameters explain, by regression over the draws, does not count;
    under SMI it counts by the ``influence``. This is right to first order in one subject's effect on the posterior.
    """
    pk_stage, pd_stage = posterior.stages
    if len(posterior.joint_model.endpoints) == len(pd_stage.endpoints):
        raise ModelError("With a residual correlation, no model has both PK and PD rows, so loo cannot take this cut.")
    pk_problem = pk_stage.problem
    if len(pk_problem.model.endpoints) > len(pk_stage.endpoints):  # under SMI, the first stage has the PD rows too
        pk_problem = _with_only(pk_problem, pk_stage.endpoints)
    of_pk = _log_likelihoods(pk_problem, table, rng, progress).reindex(columns=joint.columns, fill_value=0.0)
    of_pd = joint - of_pk
    if posterior.approach == "PPP":  # whose PD stage does not know the subject's PK data
        of_pd = _log_likelihoods(pd_stage.problem, table, rng, progress).reindex(columns=joint.columns, fill_value=0.0)
    pk_parameters = table[list(pk_stage.natural())].to_numpy()
    pk_parameters = (pk_parameters - pk_parameters.mean(axis=0)) / pk_parameters.std(axis=0)
    explained = pk_parameters @ np.linalg.lstsq(pk_parameters, of_pd - of_pd.mean())[0]
    return of_pk + of_pd - (1 - (posterior.influence or 0)) * explained


def _with_only(problem: Problem, endpoints: Sequence[int]) -> Problem:
    """The problem with the other endpoints' responses missing."""
    observations = problem.observations
    data = problem.data.copy()
    for k, endpoint in enumerate(problem.model.endpoints):
        if k not in endpoints:
            data[endpoint.column] = data[endpoint.column].mask(observations.endpoint == k)
    return problem.on(data)


def _observed_subjects(problem: Problem) -> pd.Index:
    if not problem.observations.grouping or np.count_nonzero(np.diff(problem.first_output)) < 2:
        raise ModelError("loo leaves out one subject at a time, so it needs several. Give the data a column ID.")
    subjects, _, _ = problem.slots(0)
    return subjects[np.diff(problem.first_output) > 0]


def _labels(problem: Problem) -> list[str]:
    return list(map(label, _observed_subjects(problem)))


def _log_likelihoods(problem: Problem, table: pd.DataFrame, rng: np.random.Generator, progress: bool) -> pd.DataFrame:
    """log p(a subject's data | the population's parameters), with a row for each draw and a column for each subject."""
    parameters = problem.parameters
    held = parameters.starts() | {c.name: c.value for c in parameters.fixed}
    values = tabled_values(parameters, table, np.array([held[name] for name in parameters.names]))
    thetas = np.array([parameters.vector(row) for row in values])
    numerics = Numerics(RTOL)
    deviances = np.empty((len(thetas), problem.n_subjects))
    with np.errstate(all="ignore"), Progress("loo", " draws", len(thetas), progress) as bar:
        if problem.n_effects:
            exact = ExactLikelihood(problem, thetas[0], numerics, rng)
            centre = parameters.vector(values.mean(axis=0))
            exact.adapt(centre, "at the posterior's mean")
            exact.marginal.evaluate(centre)  # from here the points are carried to each draw
        else:
            plain = laplace(Evaluator(problem, 2, numerics))
        for deviance, theta in zip(deviances, thetas, strict=True):
            if problem.n_effects:
                deviance[:] = exact.integrate(theta, draws=POINTS).values
            else:
                plain.evaluate(theta)
                deviance[:] = plain.values
            bar.advance()
    if not np.isfinite(deviances).all():
        raise ModelError("A subject's likelihood is not finite at some draws. Check that the chains have converged.")

    each = np.array([endpoint.distribution.omitted_constant for endpoint in problem.model.endpoints])
    omitted = each[problem.observations.endpoint[problem.rows]] * (problem.censoring == 0)
    deviances += np.bincount(problem.subject, omitted, problem.n_subjects)
    return pd.DataFrame(-0.5 * deviances[:, np.diff(problem.first_output) > 0], columns=_labels(problem))
