"""Bayesian sampling: Hamiltonian moves shaped by the sensitivities, and Gibbs steps for the population."""

from pynlmeode.estimators.mcmc.sampling import sample
from pynlmeode.model.priors import Gamma, HalfNormal, InverseWishart, Normal, Uniform
from pynlmeode.results.posterior import Posterior

__all__ = ["Gamma", "HalfNormal", "InverseWishart", "Normal", "Posterior", "Uniform", "sample"]
