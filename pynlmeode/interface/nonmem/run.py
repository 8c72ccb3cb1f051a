"""``Run``: one problem of a control stream, as a model, its data and the steps to take."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from pynlmeode.errors import DataWarning, ModelError, warn
from pynlmeode.estimators.fitting import fit as fit_model
from pynlmeode.interface.nonmem.code.translation import Translation, translate
from pynlmeode.interface.nonmem.data import DataSet
from pynlmeode.interface.nonmem.declarations import Declarations, Values
from pynlmeode.interface.nonmem.estimation import (
    ONLY_FOR_SAMPLER,
    Estimation,
    conditional_method,
    estimate,
    with_search_of,
)
from pynlmeode.interface.nonmem.items import Draws, TableItems, item_named
from pynlmeode.interface.nonmem.parameter_table import parameter_table
from pynlmeode.interface.nonmem.priors import Prior
from pynlmeode.interface.nonmem.records import Stream
from pynlmeode.interface.nonmem.simulation import simulate
from pynlmeode.interface.nonmem.steps import Kind, Simulation, Step
from pynlmeode.interface.nonmem.table_records import TableRequest, read_tables
from pynlmeode.model.model import Model
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit
from pynlmeode.results.posterior import Posterior


@dataclass(frozen=True, eq=False, repr=False)
class Run:
    """One problem of a control stream, as ``pn.nonmem.read`` gives it."""

    path: Path
    stream: Stream
    declarations: Declarations
    prior: Prior | None
    dataset: DataSet
    steps: list[Step]
    simulation: Simulation | None
    true_values: Values  # to simulate from
    remarks: list[str] = field(default_factory=list)

    def translated(self, declarations: Declarations, step: Step | None = None) -> Translation:
        """The model at these initial values, for a step or else the last; for the package's own use."""
        likelihood = (step or self.last_step).likelihood
        if declarations is self.declarations and likelihood == self.last_step.likelihood:
            return self.translation
        return translate(self.stream, declarations, self.dataset, likelihood)

    @cached_property
    def translation(self) -> Translation:
        """The model at the initial values, with the way back to NONMEM's terms; for the package's own use."""
        return translate(self.stream, self.declarations, self.dataset, self.last_step.likelihood)

    @property
    def last_step(self) -> Step:
        """Without ``$ESTIMATION``, NONMEM evaluates the first-order objective."""
        if self.steps:
            return self.steps[-1]
        is_likelihood = self.simulation and not self.simulation.is_prediction and not self.declarations.sigma.size
        return Step(self.stream.line, likelihood="LIKELIHOOD" if is_likelihood else None)

    @cached_property
    def table_requests(self) -> list[TableRequest]:
        """What each ``$TABLE`` asks for; for the package's own use."""
        values = self.declarations.values

        def item_of(label: str) -> str | None:
            return item_named(label, self.dataset, self.translation, values)

        return read_tables(self.stream, item_of, len(values.omega), self.remarks)

    @property
    def model(self) -> Model:
        """The translation, at the initial values. It is an ordinary model."""
        return self.translation.model

    @property
    def data(self) -> pd.DataFrame:
        """The records that ``$DATA`` keeps, ready for the model."""
        return self.translation.data

    @property
    def notes(self) -> list[str]:
        """Where the results knowingly differ from NONMEM's, and any output that is asked for and not made."""
        _, of_lags = self.translation.long_lags(self.declarations.values)
        return list(dict.fromkeys([*self.translation.notes, *of_lags, *self.remarks]))

    def __repr__(self) -> str:
        steps = ", then ".join(step.title for step in self.steps) or "no estimation"
        individuals = self.dataset.individuals[-1] + 1
        return f"<Run {self.path.name}: {len(self.data)} records of {individuals} individuals; {steps}>"

    def fit(self, method: str | None = None, **options: Any) -> Fit | Posterior:
        """Carry out the ``$ESTIMATION`` steps in turn, and ``$COVARIANCE``.

        Parameters
        ----------
        method : str, optional
            One of ``pn.fit``'s methods, to use in place of all the steps.
        **options
            Keywords of ``pn.fit``, which overrule the control stream's. ``max_iter=0`` evaluates the objective at the
            initial values, by the last step's method. ``multistart=0`` searches from them alone, as NONMEM does.
            A BAYES step takes those of ``pn.sample``.

        Returns
        -------
        Fit or Posterior
            The last step's result: a ``Posterior`` if it is BAYES, and otherwise an ordinary ``Fit``.

        Examples
        --------
        >>> run = pn.nonmem.read(pn.nonmem.example())
        >>> round(run.fit().ofv, 1)
        115.3
        """
        samples = method is None and any(step.kind is Kind.BAYES for step in self.steps)
        if not samples and (unused := options.keys() & ONLY_FOR_SAMPLER):
            raise ModelError(f"{min(unused)}= is for a BAYES step, and this fit has none.")
        run = self
        if self.simulation is not None and self.steps and not self.simulation.only:
            warn(f"The fit is to data that $SIMULATION (line {self.simulation.line}) draws first.", DataWarning)
            run, _ = next(self.subproblems())
        elif not self.steps and method is None and options.get("max_iter") != 0:
            raise ModelError(f'{self.path.name} has no $ESTIMATION. Name a method, as in run.fit("focei").')
        *_, last = run.estimations(options if method is None else options | {"method": method})
        return last.posterior or last.fit

    def estimations(self, options: dict[str, Any]) -> Iterator[Estimation]:
        """Each step's results, as it ends; for the package's own use."""
        steps = self.steps or [self.last_step]
        if "method" in options or options.get("max_iter") == 0:
            steps = [replace(self.last_step, searches=options.get("max_iter") != 0)]
        declarations = self.declarations
        earlier = None
        for k, step in enumerate(steps):
            # The search before an evaluation by importance sampling gives that step's standard errors too.
            following = steps[k + 1] if k + 1 < len(steps) else None
            if following and _goes_on_from(following, step):
                step = replace(step, covariance=following.covariance or step.covariance)
            if earlier and _goes_on_from(step, earlier.step):
                step = replace(step, covariance=None)
            found = estimate(
                step,
                self.dataset,
                declarations,
                partial(self.translated, step=step),
                self.prior,
                options,
            )
            earlier = with_search_of(earlier, found) if earlier and not step.searches else found
            if following is None and found.translation.has_steady_lags:
                self._warn_of_long_lags(found)
            yield earlier
            declarations = declarations.at(earlier.values)

    def _warn_of_long_lags(self, estimation: Estimation) -> None:
        """A lag that has a parameter in it may have passed II since the initial values."""
        translation = estimation.translation
        eta = translation.modes(estimation.fit)[0] if estimation.fit.settings.estimator.uses_modes else None
        for note in translation.long_lags(estimation.values, eta)[1]:
            if note not in self.notes:
                warn(note, DataWarning)

    def subproblems(self) -> Iterator[tuple[Run, Draws]]:
        """This run on each simulated data set in turn, with what was drawn; for the package's own use."""
        if self.simulation is None:
            raise ModelError(f"{self.path.name} has no $SIMULATION. Use pn.simulate with run.model and run.data.")
        rng = np.random.default_rng(self.simulation.seed)
        for replicate in range(1, self.simulation.subproblems + 1):
            dv, draws = simulate(self.dataset, self.translation, self.true_values, rng, replicate, self.simulation.line)
            yield replace(self, dataset=self.dataset.with_dv(dv)), draws

    def items(self, estimation: Estimation) -> TableItems:
        """What tables can show after this step; for the package's own use."""
        step = estimation.step
        translation = estimation.translation
        with_modes = estimation.fit
        if not with_modes.settings.estimator.uses_modes:
            translation = self.translated(self.declarations.at(estimation.values), step)
            method = conditional_method(step, translation)
            with_modes = fit_model(translation.model, translation.data, method, max_iter=0, progress=False)
        return TableItems(
            self.dataset,
            translation,
            estimation.values,
            fit=with_modes,
            interaction=step.interaction,
            posthoc=step.posthoc,
            objectives=estimation.objectives,
            classes=estimation.classes,
        )

    def _estimation_of(self, fit: Fit) -> Estimation:
        if not isinstance(fit, Fit) or fit.estimates.index.tolist() != self._parameter_names:
            raise ModelError("This takes a Fit of the run's own model, such as run.fit() gives.")
        step = self.last_step
        if fit.settings.estimator.uses_modes:
            step = replace(step, posthoc=True, interaction=fit.settings.estimator.interaction)
        return Estimation(step, self.dataset, self.translation, self.declarations, fit)

    @cached_property
    def _parameter_names(self) -> list[str]:
        return Problem(self.model, self.data).parameters.names

    def parameters(self, fit: Fit | None = None) -> pd.DataFrame:
        """The parameters under NONMEM's names, with variances and covariances as it reports them.

        Parameters
        ----------
        fit : Fit, optional
            A fit of this run's model, whose estimates and standard errors to add.

        Returns
        -------
        DataFrame
            A row for each THETA, and for each element of OMEGA and SIGMA that is not a structural zero. ``label`` is
            from the comment, ``name`` is the model's name for the THETA, SD or correlation, and ``initial`` and
            ``fixed`` are as declared. With a fit, there are ``estimate`` and ``se``.

        Examples
        --------
        >>> run = pn.nonmem.read(pn.nonmem.example())
        >>> run.parameters().loc["THETA2", ["label", "initial"]].to_dict()
        {'label': 'POP_CL', 'initial': 2.7}
        """
        return parameter_table(self.declarations, self.translation, None if fit is None else self._estimation_of(fit))

    def tables(self, fit: Fit | None = None) -> dict[str, pd.DataFrame]:
        """The tables that ``$TABLE`` asks for.

        Parameters
        ----------
        fit : Fit, optional
            A fit of this run's model. Without one, the tables are at the initial values; or, with ``$SIMULATION``,
            they hold the simulated data sets one after another.

        Returns
        -------
        dict of DataFrame
            By the name of each table's file, or else by the line of its record, as ``"line 31"``.

        Examples
        --------
        >>> run = pn.nonmem.read(pn.nonmem.example())
        >>> run.tables(run.fit())["sdtab1"].shape
        (144, 9)
        """
        if fit is not None:
            sources: Any = [self.items(self._estimation_of(fit))]
        elif self.simulation is not None:
            sources = (self.simulated_items(run, draws) for run, draws in self.subproblems())
        else:
            sources = [self.items(next(self.estimations({"max_iter": 0})))]
        found: dict[str, list[pd.DataFrame]] = {}
        for items in sources:
            for request in self.table_requests:
                found.setdefault(request.file or f"line {request.line}", []).append(items.table(request))
        return {name: pd.concat(parts, ignore_index=True) for name, parts in found.items()}

    def simulated_items(self, subproblem: Run, draws: Draws) -> TableItems:
        """What tables can show after a simulation alone; for the package's own use."""
        if self.simulation and not self.simulation.only:  # without ONLYSIMULATION, NONMEM shows the typical values
            return subproblem.items(next(subproblem.estimations({"max_iter": 0, "progress": False})))
        return TableItems(subproblem.dataset, self.translation, self.true_values, draws=draws)


def _goes_on_from(step: Step, before: Step) -> bool:
    """Whether the step only evaluates the exact likelihood that the one before has maximised."""
    is_exact = step.kind is Kind.IMPORTANCE and before.kind in (Kind.IMPORTANCE, Kind.SAEM)
    return is_exact and before.searches and not step.searches and step.uses_prior == before.uses_prior
