"""Forward selection and backward elimination of covariate effects, by likelihood-ratio tests."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from pynlmeode.errors import DataError, ModelError
from pynlmeode.estimators.refitting import fit_like
from pynlmeode.problem.problem import Problem
from pynlmeode.results.fit import Fit
from pynlmeode.studies.checkpoint import describe_fit
from pynlmeode.studies.runner import Runner
from pynlmeode.studies.search.bartlett import bartlett_factor
from pynlmeode.studies.search.effects import CovariateEffect, ModelBuilder
from pynlmeode.studies.search.score_test import Score, score_tests
from pynlmeode.studies.search.trials import Fitter, Trial, run_trials

FORWARD = "forward"
BACKWARD = "backward"
SCREENED = "screened out"

# A score statistic predicts the fall in the objective. A candidate goes unfitted only if it would not be chosen even
# with so many times that fall, and this much more.
SCORE_FACTOR = 2.0
SCORE_ALLOWANCE = 1.0


class Plan(NamedTuple):
    """What to search, and how. A level of None leaves that direction out."""

    candidates: Sequence[CovariateEffect]
    present: Sequence[CovariateEffect]  # in the first model
    forward: float | None
    backward: float | None
    screen: bool
    small_sample: bool

    @property
    def full(self) -> list[CovariateEffect]:
        """The effects of the full model: every pair, in its first form."""
        by_pair = {effect.pair: effect for effect in self.present}
        for effect in self.candidates:
            by_pair.setdefault(effect.pair, effect)
        return list(by_pair.values())


def describe(first: Fit, plan: Plan) -> dict[str, Any]:
    """All that decides a search's result, for a checkpoint."""
    levels = [plan.forward, plan.backward, plan.screen, plan.small_sample]
    return {**describe_fit(first), "candidates": list(map(str, plan.candidates)), "levels": levels}


class Comparison(NamedTuple):
    """A model with one effect more or less than the present one."""

    effect: CovariateEffect
    df: int
    ofv: float = math.nan
    delta_ofv: float = math.nan  # its objective less the present model's
    p: float = math.nan  # NaN if it has no converged fit
    score: float = math.nan
    note: str = ""

    @property
    def strength(self) -> tuple[float, float]:
        """Sorts from the least evidence for the effect to the most, even where p underflows."""
        return -self.p, abs(self.delta_ofv)


class Step(NamedTuple):
    direction: str
    comparisons: list[Comparison]
    taken: CovariateEffect | None


def chi_square_p(statistic: float, df: int) -> float:
    from scipy.special import chdtrc

    return float(chdtrc(df, max(statistic, 0.0)))


def _most_hoped(score: Score) -> float:
    """The largest fall in the objective that is thought possible."""
    return SCORE_FACTOR * score.statistic + SCORE_ALLOWANCE


class Stepwise:
    """One search. ``fit`` is the present model's, and has the ``effects``; ``steps`` says how it was reached."""

    def __init__(self, first: Fit, plan: Plan, threads: int | None) -> None:
        self.fit = first
        self.effects = list(plan.present)
        self.steps: list[Step] = []
        self._plan = plan
        self._threads = threads
        self._builder = ModelBuilder(first.initial_model, plan.candidates)
        self._everything: Problem | None = None
        self._trials: dict[CovariateEffect, Trial] = {}  # of the present step

    def bind_candidates(self) -> None:
        """Bind the model with every candidate to the data, which refuses any that cannot be computed."""
        model = self._builder.model(self._plan.candidates, self.fit)
        everything = Problem(model, self.fit.data, markov=self.fit.settings.estimator.markov)
        for effect in self._plan.candidates:
            if effect.owner not in everything.used:
                raise ModelError(
                    f"No observation depends on {effect.parameter}, so no effect on it can be tested. Take a name that "
                    "the prediction uses; fit.model.equations shows them."
                )
        self._everything = everything

    def run(self, runner: Runner) -> None:
        """Add effects for as long as one is significant, and then remove them for as long as one is not."""
        self._runner = runner
        plan = self._plan
        if plan.forward is None:
            self._begin_with(plan.full)
        else:
            if plan.screen and self._everything is None:
                with suppress(ModelError, DataError):  # a resample may have only one level of a factor
                    self.bind_candidates()
            while self._step_forward(plan.forward):
                pass
        while plan.backward is not None and self._step_backward(plan.backward):
            pass

    def _begin_with(self, effects: list[CovariateEffect]) -> None:
        """Fit the model with these effects, and make it the present one."""
        fitter = self._fitter(effects)
        (trial,) = run_trials(self._runner, {"the full model": fitter})
        if trial.failure:
            raise ModelError(f"The model with every candidate cannot be fitted; try fewer. {trial.failure}")
        self.fit = trial.fit_by(fitter)
        self.effects = effects

    # One step

    def _step_forward(self, level: float) -> bool:
        """Add the most significant effect, if there is one."""
        included = {effect.pair for effect in self.effects}
        remaining = [effect for effect in self._plan.candidates if effect.pair not in included]
        if not remaining:
            return False
        scores = score_tests(self._everything, self.fit, remaining) if self._plan.screen and self._everything else {}
        compared: dict[CovariateEffect, Comparison] = {}
        while contenders := _contenders(remaining, scores, compared, level):
            compared |= self._compare(contenders)

        comparisons = []
        for effect in remaining:
            score = scores.get(effect, Score(math.nan, 0))
            comparison = compared.get(effect, Comparison(effect, score.df, note=SCREENED))
            comparisons.append(comparison._replace(score=score.statistic))
        significant = [comparison for comparison in comparisons if comparison.p < level]
        return self._take(FORWARD, comparisons, max(significant, key=lambda one: one.strength, default=None))

    def _step_backward(self, level: float) -> bool:
        """Remove the least significant effect, unless all are significant."""
        if not self.effects:
            return False
        comparisons = list(self._compare(self.effects).values())
        weak = [comparison for comparison in comparisons if comparison.p >= level]
        return self._take(BACKWARD, comparisons, min(weak, key=lambda one: one.strength, default=None))

    def _take(self, direction: str, comparisons: list[Comparison], chosen: Comparison | None) -> bool:
        self.steps.append(Step(direction, comparisons, chosen.effect if chosen else None))
        if chosen:
            effects = self._toggled(chosen.effect)
            self.fit = self._trials[chosen.effect].fit_by(self._fitter(effects))
            self.effects = effects
        self._trials.clear()
        return chosen is not None

    # Its fits

    def _toggled(self, effect: CovariateEffect) -> list[CovariateEffect]:
        """The present effects without this one if it is among them, and otherwise with it."""
        return [one for one in self.effects if one != effect] if effect in self.effects else [*self.effects, effect]

    def _fitter(self, effects: list[CovariateEffect]) -> Fitter:
        return partial(_fit_with, self._builder, effects, self.fit, self._threads)

    def _compare(self, effects: list[CovariateEffect]) -> dict[CovariateEffect, Comparison]:
        """Fit the present model with each of these effects added or removed."""
        fitters = {f"step {len(self.steps) + 1}: {effect}": self._fitter(self._toggled(effect)) for effect in effects}
        self._trials |= zip(effects, run_trials(self._runner, fitters), strict=True)
        return {effect: self._comparison(effect, self._trials[effect]) for effect in effects}

    def _comparison(self, effect: CovariateEffect, trial: Trial) -> Comparison:
        df = abs(trial.n_parameters - self.fit.n_parameters) if trial.n_parameters else 0
        change = trial.ofv - self.fit.ofv
        if trial.failure or not df:
            return Comparison(effect, df, trial.ofv, change, note=trial.failure or "The model is the same without it.")
        is_added = effect not in self.effects
        factor = bartlett_factor(self.fit, effect, df, is_added) if self._plan.small_sample else 1.0
        p = chi_square_p(factor * (-change if is_added else change), df)
        return Comparison(effect, df, trial.ofv, change, p, note=trial.doubt)


def _fit_with(builder: ModelBuilder, effects: list[CovariateEffect], present: Fit, threads: int | None) -> Fit:
    return fit_like(present, builder.model(effects, present), present.data, threads=threads, progress=False)


def _contenders(
    effects: list[CovariateEffect],
    scores: dict[CovariateEffect, Score],
    compared: dict[CovariateEffect, Comparison],
    level: float,
) -> list[CovariateEffect]:
    """The effects that have yet to be fitted and may be the step's choice.

    At first they are those that may beat what the best score predicts, and then those that may beat the best fit. If
    any fit has done better than its score allowed, the scores are not trusted, and all are fitted.
    """
    unfitted = [effect for effect in effects if effect not in compared]
    if any(-compared[effect].delta_ofv > _most_hoped(scores[effect]) for effect in compared.keys() & scores.keys()):
        return unfitted
    if compared:
        to_beat = [comparison.p for comparison in compared.values() if not math.isnan(comparison.p)]
    else:
        to_beat = [chi_square_p(*score) for score in scores.values()]
    bar = min([level, *to_beat])
    return [
        effect
        for effect in unfitted
        if effect not in scores or chi_square_p(_most_hoped(scores[effect]), scores[effect].df) <= bar
    ]
