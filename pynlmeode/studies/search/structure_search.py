"""``structure``: the search for a PK model among the library's, and its result."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from os import PathLike
from typing import Any, NamedTuple

import pandas as pd

from pynlmeode.errors import ConvergenceWarning, ModelError, warn
from pynlmeode.estimators.fitting import fit
from pynlmeode.estimators.methods import method_named
from pynlmeode.estimators.refitting import fit_like
from pynlmeode.model.arguments import choose
from pynlmeode.model.language.parser import suggest
from pynlmeode.results.fit import Fit
from pynlmeode.results.frames import frame_to_plain
from pynlmeode.results.methods import default_method
from pynlmeode.studies.arguments import whole_number
from pynlmeode.studies.checkpoint import begun
from pynlmeode.studies.runner import Runner, quietly
from pynlmeode.studies.search.pk_data import PkData
from pynlmeode.studies.search.structures import (
    ABSORPTIONS,
    ASPECTS,
    COMPARTMENTS,
    ELIMINATIONS,
    ERRORS,
    LINEAR,
    SHAPE,
    Choices,
    Structure,
    with_elimination,
)
from pynlmeode.studies.search.trials import Fitter, Trial, repeat_warnings, run_trials, threads_for, tried

MAX_ITER = 150  # by default; a fit that needs more is crawling along a ridge, and would be set aside
DECISIVE = 10.0  # a difference in BIC
MODEL_ARGUMENTS = ("columns", "groups", "lloq", "same_row")
FIT_ARGUMENTS = ("method", "max_iter", "rtol", "solver", "points", "multistart")


class _Entry(NamedTuple):
    """A structure that has been tried."""

    structure: Structure
    fitter: Fitter
    trial: Trial
    bic: float  # NaN if it could not be fitted

    @property
    def order(self) -> float:
        return math.inf if math.isnan(self.bic) else self.bic

    @property
    def reason(self) -> str:
        """Why it is unsound; empty if it is sound."""
        return self.trial.failure or self.trial.doubt


class StructureSearch:
    """What ``pn.search.structure`` found.

    Attributes
    ----------
    best
        The fit of the first model in the ranking.
    ranking
        The sound fits, best first, numbered from 1. In ``random``, effects within brackets are correlated.
    set_aside
        The fits that failed, or that leave a parameter undetermined or on a boundary, each with the ``reason``.
    """

    def __init__(self, entries: Collection[_Entry]) -> None:
        by_bic = sorted(entries, key=lambda entry: entry.order)
        self._sound = [entry for entry in by_bic if not entry.reason]
        if not self._sound:
            raise ModelError(f"None of the library's models has a sound fit. The best has this: {by_bic[0].reason}")
        table = pd.DataFrame([entry.structure.description() for entry in by_bic])
        table["parameters"] = [entry.trial.n_parameters for entry in by_bic]
        table["ofv"] = [entry.trial.ofv for entry in by_bic]
        table["bic"] = [entry.bic for entry in by_bic]
        table["delta_bic"] = table["bic"] - self._sound[0].bic
        reasons = pd.Series([entry.reason for entry in by_bic])
        self.ranking = table[reasons == ""].set_axis(pd.RangeIndex(1, len(self._sound) + 1, name="rank"))
        self.set_aside = table.assign(reason=reasons)[reasons != ""].reset_index(drop=True)
        self.best = self.fit(1)

    def fit(self, rank: int) -> Fit:
        """The fit of a model in the ranking.

        Parameters
        ----------
        rank
            Its place, from 1.

        Returns
        -------
        Fit

        Examples
        --------
        >>> found = pn.search.structure(data, absorption="first-order", compartments=1, elimination="linear")
        >>> found.fit(2).converged
        True
        """
        if whole_number(rank, "rank") > len(self._sound):
            raise ModelError(f"The ranking has {len(self._sound)} models, so none is number {rank}.")
        entry = self._sound[rank - 1]
        found = entry.trial.fit_by(entry.fitter)
        repeat_warnings(found)
        return found

    def __repr__(self) -> str:
        heading = f"Structure search: {len(self.ranking)} sound fits, and {len(self.set_aside)} set aside. The best:"
        return f"{heading}\n{self.ranking.head().to_string(float_format='{:.1f}'.format)}"


def structure(
    data: pd.DataFrame,
    *,
    absorption: str | Sequence[str] | None = None,
    compartments: int | Sequence[int] = COMPARTMENTS,
    elimination: str | Sequence[str] = tuple(ELIMINATIONS),
    error: str | Sequence[str] = ERRORS,
    response: str = "DV",
    n_jobs: int | None = None,
    checkpoint: str | PathLike[str] | None = None,
    progress: bool = True,
    **options: Any,
) -> StructureSearch:
    """Find the library's PK model that suits the data best, with its random effects and error model.

    The search changes one aspect of the best model so far at a time, until no change improves it. Models are ranked by
    -2 log-likelihood + log(subjects) for each SD and correlation of the random effects + log(observations) for each
    other parameter.

    Parameters
    ----------
    data
        Doses and one kind of concentration, as for ``pn.fit``.
    absorption
        Any of ``"iv"``, ``"first-order"``, ``"lag"``, ``"zero-order"``, ``"transit"`` (a chain of the best length) and
        ``"savic"`` (an estimated chain, and then ``ka``). By default, all that the doses allow.
    compartments
        Any of 1, 2 and 3.
    elimination
        Any of ``"linear"``, ``"michaelis-menten"`` and ``"parallel"``, which has both.
    error
        Any of ``"combined"``, ``"proportional"`` and ``"additive"``.
    response
        The column of concentrations.
    n_jobs, checkpoint, progress
        As in ``pn.bootstrap``.
    **options
        ``columns``, ``groups``, ``lloq`` and ``same_row`` go to each ``Model``; and ``method``, ``max_iter``,
        ``multistart``, ``points``, ``rtol`` and ``solver`` to each fit.

    Returns
    -------
    StructureSearch
        With the ``best`` fit, the ``ranking``, and the fits that were ``set_aside``.

    Examples
    --------
    >>> theoph = pn.datasets.load("theoph", events=True)
    >>> found = pn.search.structure(theoph, absorption=["iv", "first-order"], compartments=1, elimination="linear")
    >>> found.ranking.loc[1, "absorption"]
    'first-order'
    """
    known = (*MODEL_ARGUMENTS, *FIT_ARGUMENTS)
    if unknown := [name for name in options if name not in known]:
        hint = suggest(unknown[0], [*known, *Choices._fields])
        raise ModelError(f"search.structure has no argument {unknown[0]!r}.{hint}")
    records = PkData(data, response, {name: options[name] for name in MODEL_ARGUMENTS if name in options})
    choices = Choices(
        absorption=records.absorptions(None if absorption is None else _listed("absorption", absorption, ABSORPTIONS)),
        compartments=sorted(_listed("compartments", compartments, COMPARTMENTS)),
        elimination=_listed("elimination", elimination, ELIMINATIONS),
        error=_listed("error", error, ERRORS),
    )
    fit_options = {"max_iter": MAX_ITER} | {name: options[name] for name in FIT_ARGUMENTS if name in options}
    # Every fit must be by one method, for their likelihoods to be compared.
    method = options.get("method")
    fit_options["method"] = (default_method(records.is_censored) if method is None else method_named(method)).name

    def description() -> dict[str, Any]:
        arguments = {"response": response, "choices": list(choices), "options": sorted(options.items())}
        return {"kind": "structure search", "data": frame_to_plain(data), **arguments}

    folder = begun(checkpoint, description)
    with Runner("structure search", " fits", n_jobs=n_jobs, checkpoint=folder, progress=progress) as runner:
        descent = _Descent(records, choices, runner, fit_options, threads_for(n_jobs))
        descent.run()
    found = StructureSearch(descent.entries.values())
    if len(found.set_aside) and (rival := found.set_aside.iloc[0])["delta_bic"] < -DECISIVE:
        warn(
            f"The first model in set_aside has a BIC {-rival['delta_bic']:.0f} below that of the best sound one, which "
            f"may therefore lack something that the data shows. It was set aside for this: {rival['reason']}",
            ConvergenceWarning,
        )
    return found


def _listed(what: str, given: Any, known: Collection[Any]) -> list[Any]:
    """One choice or several, in the order of those that are ``known``."""
    listed = list(given) if isinstance(given, list | tuple | set | range) else [given]
    listed = [one.lower() if isinstance(one, str) else one for one in listed]
    for one in listed or [None]:
        choose(what, one, tuple(known))
    return [one for one in known if one in listed]


class _Descent:
    """The search itself. ``entries`` has every structure that it has tried, by its description."""

    def __init__(
        self, records: PkData, choices: Choices, runner: Runner, options: Mapping[str, Any], threads: int | None
    ) -> None:
        self.entries: dict[str, _Entry] = {}
        self._records = records
        self._choices = choices
        self._runner = runner
        self._options = options
        self._threads = threads

    def run(self) -> None:
        """Follow the lowest BIC, and at last the lowest among the sound fits.

        An unsound fit may lead at first, since a neighbour without its useless part shares its gain. But if a typical
        value is undetermined, its neighbours are slow to fit, so it must lead decisively.
        """
        choices = self._choices
        first = Structure(
            choices.absorption[0],
            choices.compartments[0],
            choices.elimination[0],
            choices.error[0],
            bioavailability=self._records.has_two_routes,
        )
        simplest = choices.neighbours(first, "compartments")
        self._try([one for shape in simplest for one in choices.neighbours(shape, "absorption")], near=None)
        for aspects in (SHAPE, ASPECTS):
            self._descend(aspects, lambda entry: entry.order + DECISIVE * (not entry.trial.is_determined))
        self._descend(ASPECTS, lambda entry: (bool(entry.reason), entry.order))

    def _descend(self, aspects: Sequence[str], key: Callable[[_Entry], Any]) -> None:
        """Settle each aspect of the model with the least ``key``, until a whole round finds nothing new to try."""
        n_tried = 0
        while n_tried < len(self.entries):
            n_tried = len(self.entries)
            for aspect in aspects:
                centre = min(self.entries.values(), key=key)
                while self._try(self._worth_trying(centre, aspect), near=centre):
                    centre = min(self.entries.values(), key=key)

    def _worth_trying(self, centre: _Entry, aspect: str) -> list[Structure]:
        """The centre's neighbours, but for a saturable elimination of which this shape has shown no sign already.

        Those are the slowest fits of all, and other random effects or another error do not make a Km appear.
        """
        neighbours = self._choices.neighbours(centre.structure, aspect)
        if aspect != "elimination":
            return neighbours
        return [one for one in neighbours if not self._has_collapsed(one.equations)]

    def _has_collapsed(self, equations: str) -> bool:
        """Whether a fit of these equations left a typical value undetermined, and lost to its linear counterpart."""
        for entry in self.entries.values():
            if entry.structure.equations == equations and math.isfinite(entry.bic) and not entry.trial.is_determined:
                linear = self.entries.get(str(with_elimination(entry.structure, LINEAR)))
                if linear and linear.trial.is_determined and linear.bic < entry.bic:
                    return True
        return False

    def _try(self, structures: list[Structure], near: _Entry | None) -> bool:
        """Fit those that are new, and say whether there were any."""
        new = {str(one): one for one in structures if str(one) not in self.entries}
        if not new:
            return False
        if near and near.trial.fit is None and math.isfinite(near.bic):  # it came from the checkpoint
            near = near._replace(trial=quietly(partial(tried, near.fitter)))
            self.entries[str(near.structure)] = near
        fitters = {key: self._fitter(one, near) for key, one in new.items()}
        for key, trial in zip(new, run_trials(self._runner, fitters), strict=True):
            self.entries[key] = _Entry(new[key], fitters[key], trial, self._bic(new[key], trial))
        return True

    def _fitter(self, structure: Structure, near: _Entry | None) -> Fitter:
        """A model with the equations of a ``near`` one starts from its estimates, and any other from the data."""
        options = {**self._options, "threads": self._threads, "progress": False}
        if near and near.trial.fit and near.trial.is_determined and near.structure.equations == structure.equations:
            return partial(_refit, near.trial.fit, structure, options)
        return partial(_first_fit, self._records, structure, options)

    def _bic(self, structure: Structure, trial: Trial) -> float:
        """The hybrid criterion of Delattre, Lavielle and Poursat (2014), A note on BIC in mixed-effects models.

        They count a typical value by the subjects if it has a random effect. Here it always goes by the observations,
        as otherwise to add a random effect would cost nearly nothing in a small, rich study.
        """
        by_subjects = structure.n_variances * math.log(self._records.n_subjects)
        by_observations = (trial.n_parameters - structure.n_variances) * math.log(self._records.n_observations)
        return -2 * trial.llf + by_subjects + by_observations


def _first_fit(records: PkData, structure: Structure, options: Mapping[str, Any]) -> Fit:
    return fit(records.model(structure), records.data_for(structure), **options)


def _refit(near: Fit, structure: Structure, options: Mapping[str, Any]) -> Fit:
    return fit_like(near, near.model.update(random=structure.random, error=structure.error), near.data, **options)
