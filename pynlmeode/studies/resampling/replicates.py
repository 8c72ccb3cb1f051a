"""The data sets of a study. Each depends on the seed and its own number alone."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import group_codes
from pynlmeode.errors import DataError, ModelError
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.model.language.expression import names
from pynlmeode.model.model import Model
from pynlmeode.model.old_rules import OldRule
from pynlmeode.model.variance import Var
from pynlmeode.problem.levels import labels_by_endpoint
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit
from pynlmeode.studies.events.mixture import event_simulator_for
from pynlmeode.studies.mixture_simulator import simulator_for
from pynlmeode.studies.simulator import RTOL


class Parametric:
    """New subjects and measurements on the same design, censored as the data is."""

    def __init__(self, source: Model | Fit, data: pd.DataFrame | None, old_rules: Sequence[OldRule] = ()) -> None:
        self._arguments = source, data, old_rules
        solver = source.settings.solver if isinstance(source, Fit) else "auto"
        simulator = simulator_for(source, data, numerics=Numerics(RTOL, solver, threads=1), old_rules=old_rules)
        self._simulator = simulator
        self._events = event_simulator_for(simulator) if simulator.model.hazards else None
        self.design = simulator.data
        self.censors = simulator.assay.censors
        parameters = simulator.problem.parameters
        self.levels = labels_by_endpoint(simulator.model, parameters.distributions)
        values, _ = parameters.values(simulator.theta())
        self.truth = pd.Series(parameters.natural(values), parameters.names)
        if simulator.model.system.lines["diffusion"]:  # the first path settles the step, whichever replicate is next
            self.draw(np.random.default_rng(0))

    def __reduce__(self) -> tuple[type, tuple]:
        return Parametric, self._arguments

    def draw(self, rng: np.random.Generator) -> pd.DataFrame:
        """One replicate data set."""
        if self._events is not None:
            simulator = self._events.simulator
            theta = simulator.theta()
            return self._events.draw(theta, simulator.effects(theta, 1, rng), rng).reported
        return self._simulator.frame(self._simulator.measurements(1, rng))


class Cases:
    """Outermost groups drawn with replacement, within strata, and numbered anew; rows, if the data has no groups."""

    censors = False

    def __init__(self, fit: Fit, strata: Sequence[str]) -> None:
        problem = fit.problem
        data = fit.data
        model = fit.initial_model
        self.design = data
        self.levels = labels_by_endpoint(model, problem.parameters.distributions)
        self.truth = fit.estimates["estimate"]
        self._label = problem.observations.grouping[:1]  # the subjects' column, if there is one

        # A case is what is drawn as a whole: a subject, or a row.
        independent_rows = not (self._label or model.states or model.correlation)
        case = np.arange(len(data)) if independent_rows else group_codes(data, self._label)
        if not case.any():
            raise DataError('kind="case" needs several subjects to draw from. Use kind="parametric".')
        if self._label and _reads_labels(problem):
            raise ModelError(
                f'kind="case" renumbers the subjects, but the model uses {self._label[0]} as a covariate. '
                "Copy it to another column, and use that in the model."
            )
        self._rows_by_case = np.argsort(case, kind="stable")
        self._sizes = np.bincount(case)
        self._first = np.cumsum(self._sizes) - self._sizes  # where each case begins in _rows_by_case

        stratum_of_row = group_codes(data, strata)
        stratum_of_case = stratum_of_row[self._rows_by_case[self._first]]
        changes = np.flatnonzero(stratum_of_row != stratum_of_case[case])
        if len(changes):
            raise DataError(
                f"strata must be constant within a subject, but {', '.join(strata)} changes at "
                f"{problem.observations.columns.place(changes)}."
            )
        self._strata = [np.flatnonzero(stratum_of_case == k) for k in range(stratum_of_row.max() + 1)]
        if len(self._strata) == len(self._sizes):
            raise DataError(f"Each stratum of {', '.join(strata)} has one subject, so every replicate is the data.")

        # A variance function's reference stratum is the first to appear, so its strata keep their order.
        functions = [endpoint.error for endpoint in model.endpoints if isinstance(endpoint.error, Var)]
        columns = [name for function in functions for name in function.groups]
        observed, first_observation = np.unique(case[problem.rows], return_index=True)
        self._variance_stratum: NDArray = np.zeros(len(self._sizes), np.int64)
        self._variance_stratum[observed] = group_codes(data.iloc[problem.rows[first_observation]], columns)

    def draw(self, rng: np.random.Generator) -> pd.DataFrame:
        """One replicate data set. The subjects' own labels stay in a column such as ``"original ID"``."""
        drawn = np.sort(np.concatenate([rng.choice(members, len(members)) for members in self._strata]))
        drawn = drawn[np.argsort(self._variance_stratum[drawn], kind="stable")]
        sizes = self._sizes[drawn]
        within_case = np.arange(sizes.sum()) - np.repeat(np.cumsum(sizes) - sizes, sizes)
        rows = self._rows_by_case[np.repeat(self._first[drawn], sizes) + within_case]
        frame = self.design.iloc[rows].reset_index(drop=True)
        for name in self._label:
            frame[f"original {name}"] = frame[name]
            frame[name] = np.repeat(np.arange(1, len(drawn) + 1), sizes)
        return frame


def _reads_labels(problem: Problem) -> bool:
    """Whether the outermost groups' labels are covariates too, so that the groups cannot be renumbered."""
    parameters = problem.parameters
    exprs = [*problem.dynamics.covariates, parameters.variance, *(c.column.expr for c in parameters.fixed)]
    exprs += [effect.column.expr for block in parameters.blocks for effect in block.effects]
    return problem.observations.grouping[0] in names(exprs)


def refuse_learnt_terms(model: Model, call: str) -> None:
    """A fit of other subjects would centre such terms anew, so that its coefficients meant something else."""
    for factor in model.factors():
        if factor.kind in ("scale", "center", "poly"):
            raise ModelError(
                f"{call} cannot take {factor.name}, whose centre would differ from fit to fit. "
                "State the centre, as in I(WT - 70) or poly(WT - 70, 2, raw=TRUE)."
            )


def replicate(sampler: Parametric | Cases, seed: int, number: int) -> pd.DataFrame:
    """The data set with this number, from a random stream of its own."""
    return sampler.draw(np.random.default_rng(np.random.SeedSequence(seed, spawn_key=(number,))))
