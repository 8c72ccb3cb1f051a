"""Simulating a model with ``previous(DV)``: each response is drawn before the next one's distribution is known."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.model.language.expression import PREVIOUS, Expr
from pynlmeode.model.language.history import calls, names_read
from pynlmeode.model.language.printing import as_text
from pynlmeode.model.model import Model
from pynlmeode.problem.carried import carried_quantities
from pynlmeode.problem.previous import NO_RECORD, looks_back_at_response
from pynlmeode.problem.problem import Problem
from pynlmeode.studies.assay import Assay


def refuse_unchainable(model: Model, outputs: Sequence[Expr]) -> None:
    """Refuse the models whose responses cannot be drawn one after another."""
    if model.hazards and calls([*model.modelled_expressions(), *outputs], PREVIOUS):
        raise ModelError("A model with a Hazard and previous() cannot be simulated, since events add and remove rows.")
    handed_on = carried_quantities(model, [*model.modelled_expressions(), *outputs])
    if handed_on and model.hazards:
        raise ModelError("A model with a Hazard and carried() cannot be simulated, since events add and remove rows.")
    for call, quantity in handed_on.items():
        read = names_read(quantity)
        if any(endpoint.column in read for endpoint in model.endpoints):
            raise ModelError(
                f"{as_text(call)} holds an earlier response, so the model cannot be simulated. With previous(), it can."
            )
    if not looks_back_at_response(model, outputs):
        return
    obstacles = {
        "correlated residuals": model.correlation is not None,
        "diffusion": bool(model.system.lines["diffusion"]),
    }
    for obstacle, is_present in obstacles.items():
        if is_present:
            raise ModelError(f"A model with previous() of its response cannot be simulated if it also has {obstacle}.")


class MarkovChains:
    """Draws all the subjects' first responses, then all their second ones, and so on, solving the model each time.

    ``problem`` is made with ``simulating=True``, and its outputs begin with those that the ``assay`` takes.
    """

    def __init__(self, problem: Problem, assay: Assay, numerics: Numerics) -> None:
        self._assay = assay
        self._evaluator = evaluator = Evaluator(problem, 0, numerics, variance=False)
        evaluator.records = evaluator.records.replace(covariates=evaluator.records.covariates.copy())

        earlier = problem.earlier_records
        schedule = problem.schedule
        sample_of_row = np.full(len(problem.data), NO_RECORD)
        sample_of_row[assay.rows] = np.arange(len(assay.rows))
        sample_of_record = np.append(sample_of_row[schedule.row], NO_RECORD)  # the last is for NO_RECORD itself
        output_of_row = np.zeros(len(problem.data), np.int64)
        output_of_row[problem.rows] = np.arange(len(problem.rows))
        self._outputs = output_of_row[assay.rows]  # each sample's position among the outputs

        # The covariates that take a response hold, for now, the number of the record that it comes from.
        self._sources: dict[int, NDArray] = {}  # by covariate, the sample that each of the engine's records takes
        for k, covariate in enumerate(problem.dynamics.covariates):
            if covariate in earlier.awaited:
                self._sources[k] = sample_of_record[evaluator.records.covariates[:, k].astype(np.int64)]

        before = sample_of_record[earlier.before[schedule.output][self._outputs]]
        self._turn = np.zeros(len(before), np.int64)  # how many samples precede each in its chain
        self._first = np.arange(len(before))  # the first sample of each one's chain
        for sample in np.flatnonzero(before != NO_RECORD):
            self._turn[sample] = self._turn[before[sample]] + 1
            self._first[sample] = self._first[before[sample]]

    def draw(self, theta: NDArray, eta: NDArray, rng: np.random.Generator) -> tuple[NDArray, NDArray]:
        """One replicate: the (outputs, quantities) along the paths that were drawn, and the response at each sample."""
        assay = self._assay
        y = np.zeros(len(self._turn))
        reported = np.ones(len(y))
        for turn in range(self._turn.max() + 1):
            values = self._solve(theta, eta, reported)
            is_due = self._turn == turn
            self._refuse_failure(values, self._outputs[is_due])
            # The assay draws for every sample. Those whose turn is yet to come borrow a distribution that is valid.
            valid = np.where(self._turn > turn, self._first, np.arange(len(y)))
            drawn = assay.draw(theta, values[None, self._outputs[valid]], rng)
            y[is_due] = drawn[0, is_due]
            censored, _ = assay.censored(assay.response(drawn))
            reported[is_due] = censored[0, is_due]
        values = self._solve(theta, eta, reported)
        self._refuse_failure(values, np.arange(len(values)))
        return values, y

    def _solve(self, theta: NDArray, eta: NDArray, reported: NDArray) -> NDArray:
        for k, source in self._sources.items():
            self._evaluator.records.covariates[:, k] = reported[source]
        return self._evaluator.evaluate(theta, eta)[:, :, 0]

    def _refuse_failure(self, values: NDArray, outputs: NDArray) -> None:
        failed = np.zeros(len(values), bool)
        failed[outputs] = ~(values[outputs, 0] < np.inf)
        if failed.any():
            self._evaluator.refuse_failure("for a simulated subject", failed)
