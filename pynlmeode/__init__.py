"""Nonlinear mixed-effects models with ODEs: Lindstrom-Bates and FOCE on one compiled backend."""

from pynlmeode.data import check, datasets, read
from pynlmeode.errors import ConvergenceWarning, DataError, DataWarning, ModelError
from pynlmeode.estimators.fitting import fit, refit
from pynlmeode.estimators.likelihood import importance_likelihood, profile
from pynlmeode.interface.nlme import gnls, nlme, nls_list
from pynlmeode.interface.ode import nlme_ode
from pynlmeode.model import library
from pynlmeode.model.correlation import CorAR1, CorARMA, CorCAR1, CorCompSymm, CorExp, CorGaus, CorSymm
from pynlmeode.model.covariance import PdBlocked, PdCompSymm, PdDiag, PdIdent, PdSymm
from pynlmeode.model.model import Model
from pynlmeode.model.variance import VarComb, VarConstPower, VarConstProp, VarExp, VarFixed, VarIdent, VarPower
from pynlmeode.results.comparison import anova, compare
from pynlmeode.results.fit import Fit, load
from pynlmeode.results.prediction import predict
from pynlmeode.version import __version__

__all__ = [
    "ConvergenceWarning",
    "CorAR1",
    "CorARMA",
    "CorCAR1",
    "CorCompSymm",
    "CorExp",
    "CorGaus",
    "CorSymm",
    "DataError",
    "DataWarning",
    "Fit",
    "Model",
    "ModelError",
    "PdBlocked",
    "PdCompSymm",
    "PdDiag",
    "PdIdent",
    "PdSymm",
    "VarComb",
    "VarConstPower",
    "VarConstProp",
    "VarExp",
    "VarFixed",
    "VarIdent",
    "VarPower",
    "__version__",
    "anova",
    "check",
    "compare",
    "datasets",
    "fit",
    "gnls",
    "importance_likelihood",
    "library",
    "load",
    "nlme",
    "nlme_ode",
    "nls_list",
    "predict",
    "profile",
    "read",
    "refit",
]

_LAZY = {
    "plot": "pynlmeode.plot",
    "sequential": "pynlmeode.studies.sequential",
}


def __getattr__(name: str) -> object:
    import importlib.util

    if name in _LAZY:
        return importlib.import_module(_LAZY[name])
    for module in ("pynlmeode.studies", "pynlmeode.estimators.mcmc"):
        if importlib.util.find_spec(module) and name in getattr(importlib.import_module(module), "__all__", ()):
            return getattr(importlib.import_module(module), name)
    raise AttributeError(f"module 'pynlmeode' has no attribute {name!r}")
