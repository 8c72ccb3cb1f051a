"""The distribution of one observation, or of a parameter under its prior.

A distribution states its log density as an expression. The code generator differentiates and compiles it, so every
method gets its derivatives from this one definition.
"""

from pynlmeode.model.distributions.base import COUNT, NONNEGATIVE, POSITIVE, PROBABILITY, REAL, Distribution, Range
from pynlmeode.model.distributions.categories import Categorical, Levelled, Ordinal
from pynlmeode.model.distributions.conditional import ConditionalNormal
from pynlmeode.model.distributions.continuous import Beta, Gamma, Normal, StudentT
from pynlmeode.model.distributions.counts import Bernoulli, Binomial, NegativeBinomial, Poisson
from pynlmeode.model.distributions.general import LogLikelihood
from pynlmeode.model.distributions.hazard import Hazard

__all__ = [
    "COUNT",
    "NONNEGATIVE",
    "POSITIVE",
    "PROBABILITY",
    "REAL",
    "Bernoulli",
    "Beta",
    "Binomial",
    "Categorical",
    "ConditionalNormal",
    "Distribution",
    "Gamma",
    "Hazard",
    "Levelled",
    "LogLikelihood",
    "NegativeBinomial",
    "Normal",
    "Ordinal",
    "Poisson",
    "Range",
    "StudentT",
]
