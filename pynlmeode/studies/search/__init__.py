"""Building a model: searches for its structure and for its covariates."""

from pynlmeode.studies.search.covariate_search import CovariateSearch, covariates
from pynlmeode.studies.search.inclusion import Inclusion
from pynlmeode.studies.search.structure_search import StructureSearch, structure

__all__ = ["CovariateSearch", "Inclusion", "StructureSearch", "covariates", "structure"]
