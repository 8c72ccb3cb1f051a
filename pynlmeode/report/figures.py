"""Which figures a fit's report has, and how they are put in its page."""

from __future__ import annotations

import base64
import io
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from pynlmeode import plot
from pynlmeode.errors import DataError, ModelError
from pynlmeode.model.labels import describe_response
from pynlmeode.plot.subjects import PANELS_PER_PAGE, has_curve
from pynlmeode.results.fit import Fit
from pynlmeode.studies.arguments import whole_number
from pynlmeode.studies.checks.replication import simulation_count
from pynlmeode.studies.covariate_effects import quantities_with_covariates
from pynlmeode.studies.observed import Observed

if TYPE_CHECKING:
    from matplotlib.figure import Figure

DPI = 150
WIDE_RANGE = 100  # positive measurements that span so many times are shown on log axes
MOST_PAIRED = 8  # with more random effects, their pairs would be too small to read


class Planned(NamedTuple):
    """A figure that is yet to be drawn. ``reading`` says what to look for in it."""

    section: str
    title: str
    reading: str
    draw: Callable[..., Figure]


class Picture(NamedTuple):
    """A figure as a PNG file in base 64, with its width; or else why it could not be drawn."""

    section: str
    title: str
    reading: str
    png: str = ""
    inches: float = 0.0
    refusal: str = ""


def encoded(section: str, title: str, reading: str, figure: Figure) -> Picture:
    file = io.BytesIO()
    figure.savefig(file, format="png", dpi=DPI)
    return Picture(section, title, reading, base64.b64encode(file.getvalue()).decode(), figure.get_figwidth())


def drawn(planned: Planned) -> Picture:
    """A figure that this fit cannot have does not stop the report, which gives the reason in its place."""
    import matplotlib.pyplot as plt

    were_open = set(plt.get_fignums())
    try:
        with plt.ioff():
            return encoded(planned.section, planned.title, planned.reading, planned.draw())
    except (ModelError, DataError) as error:
        return Picture(planned.section, planned.title, "", refusal=str(error))
    finally:
        for number in set(plt.get_fignums()) - were_open:
            plt.close(number)


class Plan:
    """The figures that suit a fit. The other arguments are ``report``'s."""

    def __init__(
        self,
        fit: Fit,
        observed: Observed,
        covariates: Sequence[str],
        uncertainty: Any,
        x: str | None,
        log: bool | None,
        pages: int,
        n: int,
        seed: Any,
    ) -> None:
        if x is not None:
            observed.along(x)  # refuses a name that is no column
        self._fit = fit
        self._observed = observed
        self._covariates = covariates
        self._uncertainty = uncertainty
        self._x = x
        self._log = log
        self._pages = whole_number(pages, "pages", 0)
        self._simulations = {"n": simulation_count(n), "seed": seed}

    def figures(self) -> Iterator[Planned]:
        """In the order of the page."""
        endpoints = self._observed.endpoint_positions()
        for k in endpoints:
            yield from self._of_endpoint(k, self._goodness_of_fit(k))
        for k in endpoints:
            yield from self._of_endpoint(k, self._predictive_checks(k))
        yield from self._random_effects()
        if quantities_with_covariates(self._fit.model):
            reading = "One covariate changes at a time, in a subject with no random effects."
            draw = partial(plot.forest, self._fit, uncertainty=self._uncertainty)
            yield Planned("Covariate effects", "Forest plot", reading, draw)
        for k in endpoints:
            yield from self._of_endpoint(k, self._individuals(k))
        if self._fit.model.system.lines["diffusion"]:
            reading = "The first subjects' states, given all of their measurements, with 95% bands."
            yield Planned("Individual fits", "Smoothed states", reading, partial(plot.states, self._fit))
        if self._fit.settings.estimator.is_sampled:
            reading = "Each parameter should have levelled off, well within its band."
            yield Planned("Convergence", "The search", reading, partial(plot.convergence, self._fit))

    def _of_endpoint(self, k: int, figures: Iterator[Planned]) -> Iterator[Planned]:
        """The figures, kept to endpoint ``k`` and named after it."""
        model = self._fit.model
        key = model.endpoints[k].key
        name = describe_response(model, k).label or f"{model.endpoint} {key}"
        for figure in figures:
            title = f"{name}: {figure.title[0].lower()}{figure.title[1:]}" if len(model.endpoints) > 1 else figure.title
            yield figure._replace(title=title, draw=partial(figure.draw, endpoint=key))

    def _is_logarithmic(self, k: int) -> bool:
        if self._fit.model.endpoints[k].distribution.discrete or k in self._fit.model.hazards:
            return False
        if self._log is not None:
            return self._log
        values = self._observed.raw[self._observed.endpoint == k]
        return bool(values.min() > 0 and values.max() > WIDE_RANGE * values.min())

    def _is_censored(self, k: int) -> bool:
        return bool(self._observed.censoring[self._observed.endpoint == k].any())

    def _goodness_of_fit(self, k: int) -> Iterator[Planned]:
        fit = self._fit
        endpoint = fit.model.endpoints[k]
        options: dict[str, Any] = {"x": self._x, "log": self._is_logarithmic(k)}
        planned = partial(Planned, "Goodness of fit")
        if not endpoint.distribution.has_cdf:
            return
        if k not in fit.model.hazards:
            reading = "The trends should follow the grey lines, and 95% of the residuals lie between the dotted ones."
            if self._is_censored(k):
                reading += " Leaving out the censored values biases these trends near the limit."
            yield planned("Predictions and residuals", reading, partial(plot.goodness_of_fit, fit, **options))
        if endpoint.is_normal:
            reading = "If the error model is right, the trend of |IWRES| is flat."
            yield planned("Size of the residuals", reading, partial(plot.iwres, fit, **options))
        reading = "The points should lie in the band, but for about one in twenty."
        yield planned("Residuals against normal quantiles", reading, partial(plot.qq, fit))
        if fit.model.correlation is not None or fit.model.system.lines["diffusion"]:
            reading = "What the model's own correlation leaves should lie in the band."
            yield planned("Autocorrelation of the residuals", reading, partial(plot.acf, fit))

    def _predictive_checks(self, k: int) -> Iterator[Planned]:
        fit = self._fit
        distribution = fit.model.endpoints[k].distribution
        planned = partial(Planned, "Predictive checks")
        log = self._is_logarithmic(k)
        vpc = partial(plot.vpc, fit, log=log, **self._simulations)
        reading = f"Each observed line should lie in its band, from {self._simulations['n']:,} simulated studies."
        if k in fit.model.hazards:
            yield planned("Kaplan-Meier predictive check", reading, vpc)
            return
        yield planned("Visual predictive check", reading, partial(vpc, x=self._x))
        events = self._observed.observations.events
        doses_differ = len(np.unique(events.amt[events.dose])) > 1
        if (
            not distribution.discrete
            and not fit.model.is_linear
            and (doses_differ or quantities_with_covariates(fit.model))
        ):
            reading = "Each value is scaled to its bin's median prediction, which removes doses and covariates."
            corrected = partial(
                vpc, x=self._x or ("TAD" if self._are_doses_repeated() else None), prediction_corrected=True
            )
            yield planned("Prediction-corrected visual predictive check", reading, corrected)
        if self._is_censored(k):
            reading = "These should be standard normal. Unlike other residuals, they allow for censoring."
            npde = partial(plot.npde, fit, x=self._x, log=log, **self._simulations)
            yield planned("Normalised prediction distribution errors", reading, npde)

    def _are_doses_repeated(self) -> bool:
        """Whether there are more than two doses to a subject's period."""
        events = self._observed.observations.events
        periods = np.unique(np.c_[self._observed.subject, self._observed.period], axis=0)
        return bool(np.sum(events.dose + events.addl) > 2 * len(periods))

    def _random_effects(self) -> Iterator[Planned]:
        fit = self._fit
        for depth, (level, effects) in enumerate(fit.random_effects.items()):
            planned = partial(Planned, f"Random effects of {level}")
            reading = "Look for skew, outliers or two peaks. Shrinkage makes a histogram narrower than its curve."
            yield planned("Histograms", reading, partial(plot.eta_histograms, fit, level=level))
            reading = "A bend shows skew or heavy tails. Shrinkage makes the slope less than 1."
            yield planned("Normal quantiles", reading, partial(plot.eta_qq, fit, level=level))
            if 1 < effects.shape[1] <= MOST_PAIRED:
                reading = "A clear correlation that the model lacks calls for a block of correlated effects."
                yield planned("Pairs", reading, partial(plot.eta_pairs, fit, level=level))
            if not depth:
                yield from self._against_covariates(planned, level)

    def _against_covariates(self, planned: Callable[..., Planned], level: str) -> Iterator[Planned]:
        """Three to a figure, which is as many as fit across a page."""
        reading = "A trend suggests a covariate effect that the model lacks. Shrinkage hides trends."
        for first in range(0, len(self._covariates), 3):
            names = self._covariates[first : first + 3]
            yield planned("Against covariates", reading, partial(plot.random_effects, self._fit, names, level=level))

    def _individuals(self, k: int) -> Iterator[Planned]:
        if k in self._fit.model.hazards or not has_curve(self._fit.model, k):
            return
        subjects = len(np.unique(self._observed.subject))
        draw = partial(plot.individuals, self._fit, x=self._x, log=self._is_logarithmic(k))
        for page, first in zip(range(1, self._pages + 1), range(0, subjects, PANELS_PER_PAGE), strict=False):
            last = min(first + PANELS_PER_PAGE, subjects)
            reading = f"Subjects {first + 1} to {last} of {subjects:,}." if subjects > 1 else ""
            yield Planned("Individual fits", "Measurements and fitted curves", reading, partial(draw, page=page))
