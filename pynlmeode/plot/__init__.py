"""Figures from results. Each function returns a matplotlib figure, whose ``table`` holds the numbers it shows."""

from pynlmeode.plot.checks import npde, predictive_check, vpc
from pynlmeode.plot.curves import data, individuals
from pynlmeode.plot.diagnostics import acf, goodness_of_fit, qq, random_effects
from pynlmeode.plot.resampling import bootstrap, ratios

__all__ = [
    "acf",
    "bootstrap",
    "data",
    "goodness_of_fit",
    "individuals",
    "npde",
    "predictive_check",
    "qq",
    "random_effects",
    "ratios",
    "vpc",
]
