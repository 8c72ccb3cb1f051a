"""Figures from results. Each function returns a matplotlib figure, whose ``table`` holds the numbers it shows."""

from pynlmeode.plot.checks import npde, predictive_check, vpc
from pynlmeode.plot.diagnostics import acf, goodness_of_fit, iwres, qq
from pynlmeode.plot.effects import eta_histograms, eta_pairs, eta_qq, random_effects
from pynlmeode.plot.forest_plot import forest
from pynlmeode.plot.graphs import graph
from pynlmeode.plot.groups import intervals
from pynlmeode.plot.posterior import bands, densities, semi_modular, trace
from pynlmeode.plot.raw import data
from pynlmeode.plot.resampling import bootstrap, ratios
from pynlmeode.plot.robustness import influence, sir
from pynlmeode.plot.search_path import convergence
from pynlmeode.plot.states import states
from pynlmeode.plot.subjects import individuals

__all__ = [
    "acf",
    "bands",
    "bootstrap",
    "convergence",
    "data",
    "densities",
    "eta_histograms",
    "eta_pairs",
    "eta_qq",
    "forest",
    "goodness_of_fit",
    "graph",
    "individuals",
    "influence",
    "intervals",
    "iwres",
    "npde",
    "predictive_check",
    "qq",
    "random_effects",
    "ratios",
    "semi_modular",
    "sir",
    "states",
    "trace",
    "vpc",
]
