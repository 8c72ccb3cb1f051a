"""``covariates``: the stepwise search for covariate effects, and its result."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from os import PathLike

import pandas as pd

from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.estimators.at_optimum import refuse_without_optimum
from pynlmeode.results.fit import Fit
from pynlmeode.results.inference import fraction
from pynlmeode.studies.checkpoint import begun
from pynlmeode.studies.runner import Runner
from pynlmeode.studies.search.effects import Candidates, read_candidates
from pynlmeode.studies.search.inclusion import Inclusion, bootstrap_search
from pynlmeode.studies.search.stepwise import SCREENED, Plan, Stepwise, describe
from pynlmeode.studies.search.trials import repeat_warnings, threads_for

MAX_CANDIDATES = 1000
_STEP_COLUMNS = "step direction parameter covariate term df ofv delta_ofv p score taken note"


class CovariateSearch:
    """What ``pn.search.covariates`` found.

    Attributes
    ----------
    best
        The fit of the final model.
    selected
        Its effects among the candidates, as a set of ``(parameter, column)``.
    steps
        A row for each effect at each step. ``ofv`` is the objective of the model with it added or removed,
        ``delta_ofv`` the change, and ``p`` that of the likelihood-ratio test. ``score`` is the fall that the score test
        predicted. ``taken`` marks the step's choice, and ``note`` says why an effect has no ``p``.
    """

    def __init__(self, first: Fit, plan: Plan, search: Stepwise) -> None:
        self.best = search.fit.chosen_from(first.source)
        self.selected = {effect.pair for effect in search.effects}
        self._first = first
        self._plan = plan
        self._effects = search.effects
        rows = [
            (number, step.direction, *effect.pair, str(effect.formula), *figures, effect == step.taken, note)
            for number, step in enumerate(search.steps, 1)
            for effect, *figures, note in step.comparisons
        ]
        self.steps = pd.DataFrame(rows, columns=_STEP_COLUMNS.split()).astype({"taken": bool})

    @cached_property
    def full(self) -> Fit:
        """The fit with every candidate at once. Its intervals owe nothing to a selection."""
        search = Stepwise(self._first, self._plan._replace(forward=None, backward=None), threads=None)
        search.run(Runner("full model", " fits", n_jobs=1, progress=False))
        repeat_warnings(search.fit)
        return search.fit.chosen_from(self._first.source)

    def bootstrap(
        self,
        n: int = 100,
        *,
        strata: str | Sequence[str] | None = None,
        seed: int | None = None,
        n_jobs: int | None = None,
        checkpoint: str | PathLike[str] | None = None,
        progress: bool = True,
    ) -> Inclusion:
        """Repeat the whole search on resamples of the subjects, to see how often each effect is selected.

        Parameters
        ----------
        n
            The number of resamples.
        strata, seed, n_jobs, checkpoint, progress
            As in ``pn.bootstrap``.

        Returns
        -------
        Inclusion
            Its ``frequencies`` are the shares of the resamples that select each effect.

        Examples
        --------
        >>> phenobarb = pn.datasets.load("phenobarb", events=True)
        >>> pk = pn.library.infusion() + pn.library.compartments(1) + pn.library.linear_elimination()
        >>> fit = pn.fit(pn.Model("DV ~ cp", pk, random=pn.PdDiag("CL + V ~ 1"), transform="log"), phenobarb)
        >>> pn.search.covariates(fit, {"V": ["Wt"]}).bootstrap(3, seed=1).frequencies.to_dict()
        {('V', 'Wt'): 1.0}
        """
        return bootstrap_search(self._first, self._plan, n, strata, seed, n_jobs, checkpoint, progress)

    def __repr__(self) -> str:
        effects = "; ".join(map(str, self._effects)) or "no effect"
        heading = f"Covariate search: selected {effects}\nObjective {self._first.ofv:.3f} to {self.best.ofv:.3f}"
        taken = self.steps.loc[self.steps["taken"], ["step", "direction", "parameter", "term", "df", "delta_ofv", "p"]]
        formats = {"delta_ofv": "{:.2f}".format, "p": "{:.2g}".format}
        return f"{heading}\n{taken.to_string(index=False, formatters=formats)}" if len(taken) else heading


def covariates(
    fit: Fit,
    candidates: Candidates,
    forward: float | None = 0.05,
    backward: float | None = 0.01,
    *,
    screen: bool = True,
    small_sample: bool = True,
    n_jobs: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = True,
) -> CovariateSearch:
    """Select covariate effects: add the most significant for as long as any is, and then remove the weakest.

    Parameters
    ----------
    fit
        The converged fit to start from. Every model is fitted by its method and options.
    candidates
        Columns by parameter, as in ``{"CL": ["WT", "SEX"], "V": ["WT"]}``. A list is tried on every parameter with a
        random effect. A key may also be a name that the equations define, which its effects then multiply.

        A column of categories or codes enters as a factor, a positive one as ``log(WT / median)``, and any other as
        ``I(x - median)``. For another form, give the term, as in ``"I(AGE > 65)"``; several forms of a column compete.
        An effect that the fit has already is kept in its form, and is tested for removal.
    forward
        An effect is added if its p is below this. None starts from the full model, with every candidate.
    backward
        An effect stays if its p is below this. None removes nothing.
    screen
        Whether to spare the fits of the effects that, by the score test, are far from being a forward step's choice.
    small_sample
        Whether each test has Bartlett's correction, which keeps false selections at the levels asked for in a small
        study. False gives the plain chi-square of ``pn.anova``, by which a fall of 3.84 has p = 0.05.
    n_jobs, checkpoint, progress
        As in ``pn.bootstrap``.

    Returns
    -------
    CovariateSearch
        With the ``best`` fit, the ``selected`` effects and the table of ``steps``.

    Examples
    --------
    >>> phenobarb = pn.datasets.load("phenobarb", events=True)
    >>> pk = pn.library.infusion() + pn.library.compartments(1) + pn.library.linear_elimination()
    >>> fit = pn.fit(pn.Model("DV ~ cp", pk, random=pn.PdDiag("CL + V ~ 1"), transform="log"), phenobarb)
    >>> sorted(pn.search.covariates(fit, ["Wt", "ApgarInd"]).selected)
    [('CL', 'Wt'), ('V', 'Wt')]
    """
    refuse_without_optimum(fit, "search.covariates")
    if fit.settings.reml:
        raise ModelError(
            "search.covariates cannot take a fit by REML, whose likelihood does not compare models with different "
            'fixed effects. Give it pn.refit(fit, method="ML").'
        )
    effects, present = read_candidates(fit, candidates)
    if len(effects) > MAX_CANDIDATES:
        raise ModelError(f"There are {len(effects):,} candidates; the limit is {MAX_CANDIDATES:,}.")
    levels = _level(forward, "forward"), _level(backward, "backward")
    plan = Plan(effects, present, *levels, bool(screen), bool(small_sample))
    stepwise = Stepwise(fit, plan, threads_for(n_jobs))
    stepwise.bind_candidates()
    folder = begun(checkpoint, lambda: {"kind": "covariate search", **describe(fit, plan)})
    with Runner("covariate search", " fits", n_jobs=n_jobs, checkpoint=folder, progress=progress) as runner:
        stepwise.run(runner)

    found = CovariateSearch(fit, plan, stepwise)
    untested = found.steps[found.steps["p"].isna() & (found.steps["note"] != SCREENED)]
    if len(untested):
        first = untested.iloc[0]
        warn(
            f"{len(untested)} of the search's comparisons failed, and those effects were neither added nor removed at "
            f"that step; see the notes in steps. The first is {first['term']} on {first['parameter']}: {first['note']}",
            ConvergenceWarning,
        )
    if found.best is not fit:
        repeat_warnings(found.best)
    return found


def _level(given: float | None, what: str) -> float | None:
    return None if given is None else fraction(given, f"{what} is a p-value such as 0.05, or None. It")
