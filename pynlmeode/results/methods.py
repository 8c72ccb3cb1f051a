"""The table of estimation methods: what each can fit, how it runs, and how it reports.

Code asks a method's record what to do, and never compares its name. A new method is a new row of ``METHODS``; one
with a new algorithm also needs an ``Algorithm``, and its function in ``estimators/methods.py``. Something new that
only some methods can fit is a ``Feature``, which ``estimators/methods.py`` must learn to detect.
"""

from __future__ import annotations

from dataclasses import dataclass
from enum import Enum, auto

from pynlmeode.model.model import Model


class Feature(Enum):
    """Something in a model, its data or the request that only some methods can fit. The value is for messages."""

    CENSORING = "censored data"
    NON_NORMAL = "a distribution other than the normal"
    STATED_SD = "an SD stated in the formula"
    LEFT_PARAMETER = "a parameter on the formula's left side"
    DIFFUSION = "a model with diffusion"
    REML = "by REML"
    PRIORS = "with priors"
    MIXTURE = "a mixture"
    BOUNDS = "fixed effects with bounds"
    DENSE_CORRELATION = "a residual correlation other than CorAR1, CorCAR1 and CorExp in time"
    CORRELATION_WITH_INTERACTION = "correlated residuals whose variance follows the prediction"
    CENSORING_WITH_CORRELATION = "censored data with correlated residuals"
    NON_NORMAL_WITH_CORRELATION = "correlated residuals with a distribution other than the normal"


class Algorithm(Enum):
    """The routine that takes a method from a start to an estimate."""

    CONDITIONAL = auto()  # minimises an objective that is built on each subject's mode
    LINDSTROM_BATES = auto()  # alternates penalised least squares with the fit of a linear mixed model
    IMPORTANCE = auto()  # goes on from a conditional fit to the maximum of the importance-sampled likelihood
    SAEM = auto()  # gets there by stochastic approximation, with no help from modes


class Conventions(Enum):
    """The program whose definitions of standard errors, degrees of freedom and likelihood the results follow."""

    NONMEM = "NONMEM"
    R = "R's nlme"


@dataclass(frozen=True)
class Method:
    """One row of the table. The defaults are FOCEI's."""

    name: str  # as ``fit`` takes it
    title: str  # completes "fitted by ..."

    # What it can fit
    features: frozenset[Feature]
    is_suggested: bool = True  # where another cannot fit a model; otherwise it is only there to match NONMEM

    # How it runs
    algorithm: Algorithm = Algorithm.CONDITIONAL
    derivative_order: int = 2  # the highest derivatives of the predictions that it needs
    markov: bool = True  # takes correlated residuals one after another, each given the last
    uses_modes: bool = True  # expands the model round each subject's mode; otherwise round eta = 0
    interaction: bool = True  # takes the residual variance at the subject's eta; otherwise at eta = 0
    exact_hessian: bool = False  # in eta, as Laplace's approximation has it; otherwise its expectation
    uses_points: bool = False  # integrates over ``points`` nodes for each random effect
    is_sampled: bool = False  # its objective is the exact one, by importance sampling, with a Monte Carlo error
    tries_rivals: bool = True  # screens other starts after its first attempt; SAEM anneals instead
    minimises_ofv: bool = True  # otherwise the estimate is a fixed point, and a nearby point may have a lower ofv

    # How it reports
    conventions: Conventions = Conventions.NONMEM
    covariances: tuple[str, ...] = ("conservative", "sandwich", "hessian", "score")  # the first is the default

    @property
    def default_covariance(self) -> str:
        return self.covariances[0]

    @property
    def follows_r(self) -> bool:
        """Whether its results are defined as those of R's nlme are."""
        return self.conventions is Conventions.R

    def __str__(self) -> str:
        return self.title


# Each of these methods can fit all that the one before can.
_FO_FEATURES = frozenset({Feature.BOUNDS, Feature.PRIORS, Feature.MIXTURE, Feature.STATED_SD, Feature.LEFT_PARAMETER})
_FOCE_FEATURES = _FO_FEATURES | {Feature.DIFFUSION}
_FOCEI_FEATURES = _FOCE_FEATURES | {Feature.CORRELATION_WITH_INTERACTION}
_LAPLACE_FEATURES = _FOCEI_FEATURES | {Feature.CENSORING, Feature.NON_NORMAL}

FOCEI = Method("focei", "FOCE with interaction", _FOCEI_FEATURES)
FOCE = Method("foce", "FOCE", _FOCE_FEATURES, interaction=False)
FO = Method("fo", "the first-order method", _FO_FEATURES, uses_modes=False, interaction=False)
LAPLACE = Method("laplace", "Laplace's approximation", _LAPLACE_FEATURES, exact_hessian=True)
LAPLACE_NOINTER = Method(
    "laplace_nointer",
    "Laplace's approximation without interaction",
    _FO_FEATURES | {Feature.NON_NORMAL},
    interaction=False,
    exact_hessian=True,
    is_suggested=False,
)
AGQ = Method("agq", "adaptive Gaussian quadrature", _LAPLACE_FEATURES, exact_hessian=True, uses_points=True)
IMP = Method("imp", "importance sampling", _LAPLACE_FEATURES, algorithm=Algorithm.IMPORTANCE, is_sampled=True)
SAEM = Method("saem", "SAEM", _LAPLACE_FEATURES, algorithm=Algorithm.SAEM, is_sampled=True, tries_rivals=False)
LINDSTROM_BATES = Method(
    "lb",
    "Lindstrom-Bates",
    frozenset({Feature.REML, Feature.DENSE_CORRELATION, Feature.CORRELATION_WITH_INTERACTION}),
    algorithm=Algorithm.LINDSTROM_BATES,
    derivative_order=1,
    markov=False,
    minimises_ofv=False,
    conventions=Conventions.R,
    covariances=("hessian",),
)

METHODS = {
    method.name: method for method in (FOCEI, FOCE, FO, LAPLACE, AGQ, IMP, SAEM, LINDSTROM_BATES, LAPLACE_NOINTER)
}


def default_method(censored: bool, model: Model | None = None) -> Method:
    """The method that ``fit`` uses if none is named. Without a ``model``, it is that for normal responses."""
    normal = model is None or all(endpoint.is_normal for endpoint in model.endpoints)
    return FOCEI if normal and not censored else LAPLACE
