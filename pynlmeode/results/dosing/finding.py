"""The dose that gives one patient a target trough, peak or AUC, and the probability that it does."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import leaves
from pynlmeode.results.dosing.plan import Plan, positive
from pynlmeode.results.dosing.window import STEPS, Span, Window
from pynlmeode.results.prediction import matched_effects

if TYPE_CHECKING:
    from pynlmeode.results.individual import Individual, WeightedDraws

MEASURES = {"trough": "trough", "peak": "cmax", "auc": "auc"}  # each with its name among a window's statistics
PEAK_STEPS = 32 * STEPS  # for the peak at the patient's modes, which may be a sharp one at an unknown time
LEVEL = 0.9  # of the intervals

# The search for the amount
NO_DOSE = 1e-9  # of the usual amount. A record with none at all would not be a dose
GROWTH = 4.0  # from one trial amount to the next
MAX_TRIALS = 20  # so that it ends at 1e12 times the usual amount
FAR_PAST = 1e3  # a larger or infinite overshoot counts as this, in units of the distance from no dose to the target
PRECISION = 1e-8  # of the amount, relatively
REACHED = 1e-4  # in those units of distance. A larger miss at the end of the search means that the curve jumps


@dataclass(frozen=True, repr=False)
class Dose:
    """The result of ``dose_for``. ``float(dose)`` is its amount.

    amount: of each dose, in the units of the patient's records.
    probability: that the patient reaches the target, or is within its range, with this amount.
    exposure: for the trough, peak and AUC: the ``predicted`` value, and a 90% interval from ``lower`` to ``upper``.
    doses: the record of these doses, as ``patient.predict(times, doses=...)`` takes it.
    start, end: the dosing interval in which the target is measured.
    """

    amount: float
    probability: float
    exposure: pd.DataFrame
    doses: pd.DataFrame
    start: float
    end: float
    _text: str

    def __float__(self) -> float:
        return self.amount

    def __repr__(self) -> str:
        return f"{self._text}\n{self.exposure.to_string(float_format='{:.4g}'.format)}"


class Target(NamedTuple):
    """One of the ``MEASURES`` is to be from ``low`` to ``high``. They are equal for a target of one number."""

    measure: str
    low: float
    high: float

    @property
    def aim(self) -> float:
        """The middle of the range: the geometric one, which suits an uncertainty that is a factor either way."""
        if self.low == self.high:
            return self.low
        return math.sqrt(self.low * self.high) if self.low > 0 else (self.low + self.high) / 2


def target_among(**given: Any) -> Target:
    """The one target that is not None."""
    targets = {measure: value for measure, value in given.items() if value is not None}
    if len(targets) != 1:
        raise ModelError("Give one target: trough=, peak= or auc=. The result shows what the other two then are.")
    ((measure, value),) = targets.items()
    ends = list(value) if isinstance(value, list | tuple | np.ndarray) else [value, value]
    are_numbers = all(isinstance(end, int | float | np.number) and math.isfinite(end) for end in ends)
    if not (len(ends) == 2 and are_numbers and ends[0] <= ends[1]):
        raise ModelError(f"{measure} must be a number, or a range such as (10, 20); not {value!r}.")
    return Target(measure, *map(float, ends))


class Forecast:
    """A patient's exposure under a plan, for any amount. The AUC is over the last ``auc_over`` of time.

    The draws of the patient's random effects are made once, so that their results change smoothly with the amount.
    """

    def __init__(
        self, patient: Individual, plan: Plan, auc_over: Any, output: str | None, endpoint: int | None, seed: Any
    ) -> None:
        self.plan = plan
        self.auc_over = plan.every if auc_over is None else positive(auc_over, "auc_over")
        self._patient = patient
        self._quantity = output, endpoint
        self._rng = np.random.default_rng(seed)
        self._draws: list[WeightedDraws] = []

    def _window(self, measure: str, amount: float, steps: int) -> tuple[Window, float]:
        """Where a measure is taken, and the factor on it: at steady state, an AUC is in proportion to its time."""
        plan = self.plan
        grid = self._patient.grid_with(plan.records(amount))
        length, factor = plan.every, 1.0
        if measure == "auc" and plan.count is None:
            factor = self.auc_over / plan.every
        elif measure == "auc":
            length = self.auc_over
        span = Span(max(plan.end - length, grid.spans[-1, 0]), plan.end, plan.end)
        window = Window(self._patient.predictor, grid, [span], [MEASURES[measure]], *self._quantity, steps)
        if plan.count is None and TIME in leaves(window.problem.dynamics.rhs):
            raise ModelError("The equations depend on the time, so there is no steady state. Give count=, in doses.")
        return window, factor

    def predicted(self, measure: str, amount: float) -> float:
        """At the patient's modes."""
        patient = self._patient
        window, factor = self._window(measure, amount, PEAK_STEPS if measure == "peak" else 4 * STEPS)
        eta, _ = matched_effects(window.problem, patient.random_effects, len(patient.random_effects))
        return factor * window.at(patient.predictor.theta, eta[None])[MEASURES[measure]].item()

    def distribution(self, measure: str, amount: float) -> tuple[NDArray, NDArray]:
        """Draws, given the patient's measurements; and their weights, which sum to 1."""
        window, factor = self._window(measure, amount, STEPS)
        self._draws = self._draws or self._patient.weighted_draws(window.problem, self._rng)
        values = []
        for draws in self._draws:
            own = window if draws.latent_class is None else window.in_class(draws.latent_class)
            values.append(own.at(self._patient.predictor.theta, draws.etas)[MEASURES[measure]][:, 0])
        weights = np.concatenate([draws.weights for draws in self._draws])
        return factor * np.concatenate(values), weights / weights.sum()

    def quantiles(self, measure: str, amount: float, probabilities: Any) -> Any:
        values, weights = self.distribution(measure, amount)
        return np.quantile(values, probabilities, weights=weights, method="inverted_cdf")


def dose_for(forecast: Forecast, target: Target, probability: Any, step: Any) -> Dose:
    """What ``Individual.dose_for`` describes."""
    plan = forecast.plan
    measure = target.measure
    is_range = target.low < target.high
    if probability is not None and (is_range or not (isinstance(probability, float) and 0 < probability < 1)):
        raise ModelError(f"probability must lie between 0 and 1, with a target of one number; not {probability!r}.")
    step = None if step is None else positive(step, "step")

    # A dose may lower the quantity, as it does a blood pressure. To reach the target is then to be under it.
    least = NO_DOSE * min(plan.usual, plan.largest)
    predicted = cache(lambda amount: forecast.predicted(measure, amount))
    rises = predicted(min(plan.usual, plan.largest)) >= predicted(least)
    if probability is None:
        amount = _amount_giving(predicted, target, plan, least, rises)
    else:
        tail = 1 - probability if rises else probability
        quantile = cache(lambda amount: float(forecast.quantiles(measure, amount, tail)))
        amount = _amount_giving(quantile, target, plan, least, rises) * (1 + 100 * PRECISION)  # on the safe side
    if step is not None:
        amount = _in_steps(amount, step, plan, upward=probability is not None)

    values, weights = forecast.distribution(measure, amount)
    if is_range:
        reached = (values >= target.low) & (values <= target.high)
    else:  # a patient about whom nothing is uncertain is on the target, to the precision of the search
        margin = REACHED * abs(target.aim - predicted(least)) if np.ptp(np.nan_to_num(values)) == 0 else 0.0
        reached = values >= target.aim - margin if rises else values <= target.aim + margin
    chance = min(float(weights @ reached), 1.0)

    tails = [0.5 - LEVEL / 2, 0.5 + LEVEL / 2]
    rows = {name: [forecast.predicted(name, amount), *forecast.quantiles(name, amount, tails)] for name in MEASURES}
    exposure = pd.DataFrame.from_dict(rows, "index", columns=["predicted", "lower", "upper"])
    text = _described(forecast, target, amount, chance, rises)
    return Dose(amount, chance, exposure, plan.records(amount), plan.end - plan.every, plan.end, text)


def _amount_giving(value: Callable[[float], float], target: Target, plan: Plan, least: float, rises: bool) -> float:
    """The amount at which ``value`` is the target's aim, by Brent's method once some amount has passed it."""
    from scipy.optimize import brentq

    unreachable = f"No dose gives this patient a {target.measure} of {target.aim:g}".replace("a auc", "an AUC")
    without_dose = value(least)
    distance = target.aim - without_dose
    if distance == 0 or (distance > 0) != rises:
        remedy = "Check the target and its units" + ("." if plan.count is None else ", or begin later with at=.")
        raise ModelError(
            f"{unreachable}: it is {without_dose:.4g} with no further dose, and a dose "
            f"{'raises' if rises else 'lowers'} it. {remedy}"
        )

    def overshoot(amount: float) -> float:
        return min((value(amount) - target.aim) / distance, FAR_PAST)

    low, high = least, min(plan.usual, plan.largest)
    cause = "Check the target and its units."
    for _ in range(MAX_TRIALS):
        try:
            if overshoot(high) >= 0:
                amount = brentq(overshoot, low, high, xtol=PRECISION * low, rtol=PRECISION)
                if abs(overshoot(amount)) < REACHED:
                    return amount
                low, cause = amount * (1 - REACHED), "With any more it jumps past the target, or has no steady state."
                break
        except ModelError as error:
            cause = f"A larger one cannot be solved. {error}"
            break
        low, high = high, min(GROWTH * high, plan.largest)
        if low == plan.largest:
            cause = "At this rate, that infusion takes the whole interval. Give a higher rate."
            break
    raise ModelError(f"{unreachable}: a dose of {low:.4g} gives {value(low):.4g}. {cause}")


def _in_steps(amount: float, step: float, plan: Plan, upward: bool) -> float:
    """The nearest whole number of steps; or the next one up."""
    rounded = step * (math.ceil(amount / step) if upward else round(amount / step))
    if not 0 < rounded <= plan.largest:
        raise ModelError(f"The dose is {amount:.4g}, which cannot be given in steps of {step:g}. Take a smaller step.")
    return rounded


def _described(forecast: Forecast, target: Target, amount: float, chance: float, rises: bool) -> str:
    """The doses and their probability, in words."""
    plan = forecast.plan
    duration = plan.duration_of(amount)
    doses = f"{amount:.4g}" if amount < 1e4 else f"{amount:.0f}"
    if duration:
        doses += f" infused over {duration:.4g}"
    if plan.count is None:
        doses += f" every {plan.every:g}, at steady state"
    elif plan.count == 1:
        doses += f" at time {plan.at:g}"
    else:
        doses += f" every {plan.every:g}, {plan.count} times from time {plan.at:g}"
    name = f"AUC over {forecast.auc_over:g}" if target.measure == "auc" else target.measure
    wanted = f"{target.aim:g} or {'more' if rises else 'less'}"
    if target.low < target.high:
        wanted = f"from {target.low:g} to {target.high:g}"
    return f"Dose: {doses}\nProbability that the {name} is {wanted}: {chance:.2f}"
