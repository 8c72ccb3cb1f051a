"""Nonlinear mixed-effects models with ODEs: Lindstrom-Bates and FOCE on one compiled backend."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from pynlmeode.collector import collector_paused as _collector_paused

with _collector_paused():
    from pynlmeode.data import datasets
    from pynlmeode.errors import ConvergenceWarning, DataError, DataWarning, ModelError
    from pynlmeode.estimators import importance as _importance
    from pynlmeode.estimators.fitting import fit
    from pynlmeode.estimators.importance import importance_likelihood
    from pynlmeode.interface.whole_numbers import accept_whole_doubles
    from pynlmeode.model import library
    from pynlmeode.model.correlation import (
        CorAR1,
        CorARMA,
        CorCAR1,
        CorCompSymm,
        CorExp,
        CorGaus,
        CorLin,
        CorRatio,
        CorSpher,
        CorSymm,
    )
    from pynlmeode.model.covariance import PdBlocked, PdCompSymm, PdDiag, PdIdent, PdLogChol, PdNatural, PdSymm
    from pynlmeode.model.language.self_start import self_start
    from pynlmeode.model.model import Model
    from pynlmeode.model.priors import Gamma, HalfNormal, InverseWishart, Normal, Uniform
    from pynlmeode.model.variance import VarComb, VarConstPower, VarConstProp, VarExp, VarFixed, VarIdent, VarPower
    from pynlmeode.report import report as _report
    from pynlmeode.results.fit import Fit
    from pynlmeode.results.posterior import Posterior
    from pynlmeode.results.prediction import predict
    from pynlmeode.version import __version__

if TYPE_CHECKING:
    from pynlmeode import plot
    from pynlmeode.data.files.reader import read
    from pynlmeode.data.report import check
    from pynlmeode.estimators.mcmc import sample
    from pynlmeode.estimators.profiling import profile
    from pynlmeode.interface import nonmem
    from pynlmeode.interface.nlme.fitting import gnls, nlme
    from pynlmeode.interface.nlme.linear import gls, lme
    from pynlmeode.interface.nlme.nls_list import nls_list
    from pynlmeode.interface.nlme.ode import nlme_ode
    from pynlmeode.interface.nlme.updating import refit
    from pynlmeode.report.parameters import parameter_table
    from pynlmeode.results.comparison import anova, compare
    from pynlmeode.studies import (
        Study,
        bootstrap,
        exposure,
        npde,
        npde_test,
        predictive_check,
        regimen,
        search,
        sequential,
        simulate,
        vpc,
    )
    from pynlmeode.studies.attainment import attainment
    from pynlmeode.studies.case_deletion import influence
    from pynlmeode.studies.checks.leave_one_out import loo
    from pynlmeode.studies.importance_resampling import ImportanceResampling, sir
    from pynlmeode.studies.loading import load
    from pynlmeode.studies.resampling.ratio_test import bootstrap_test

# What a plain fit does not need is imported on first use. Each name is one of its module's, or that module itself.
_ON_FIRST_USE = {
    "pynlmeode.data.files.reader": ["read"],
    "pynlmeode.data.report": ["check"],
    "pynlmeode.estimators.mcmc": ["sample"],
    "pynlmeode.estimators.profiling": ["profile"],
    "pynlmeode.interface.nlme.fitting": ["gnls", "nlme"],
    "pynlmeode.interface.nlme.linear": ["gls", "lme"],
    "pynlmeode.interface.nlme.nls_list": ["nls_list"],
    "pynlmeode.interface.nlme.ode": ["nlme_ode"],
    "pynlmeode.interface.nlme.updating": ["refit"],
    "pynlmeode.interface.nonmem": ["nonmem"],
    "pynlmeode.plot": ["plot"],
    "pynlmeode.report.parameters": ["parameter_table"],
    "pynlmeode.results.comparison": ["anova", "compare"],
    "pynlmeode.studies": [
        "Study",
        "bootstrap",
        "exposure",
        "npde",
        "npde_test",
        "predictive_check",
        "regimen",
        "simulate",
        "vpc",
    ],
    "pynlmeode.studies.attainment": ["attainment"],
    "pynlmeode.studies.case_deletion": ["influence"],
    "pynlmeode.studies.checks.leave_one_out": ["loo"],
    "pynlmeode.studies.importance_resampling": ["ImportanceResampling", "sir"],
    "pynlmeode.studies.loading": ["load"],
    "pynlmeode.studies.resampling.ratio_test": ["bootstrap_test"],
    "pynlmeode.studies.search": ["search"],
    "pynlmeode.studies.sequential": ["sequential"],
}

__all__ = [
    "ConvergenceWarning",
    "CorAR1",
    "CorARMA",
    "CorCAR1",
    "CorCompSymm",
    "CorExp",
    "CorGaus",
    "CorLin",
    "CorRatio",
    "CorSpher",
    "CorSymm",
    "DataError",
    "DataWarning",
    "Fit",
    "Gamma",
    "HalfNormal",
    "ImportanceResampling",
    "InverseWishart",
    "Model",
    "ModelError",
    "Normal",
    "PdBlocked",
    "PdCompSymm",
    "PdDiag",
    "PdIdent",
    "PdLogChol",
    "PdNatural",
    "PdSymm",
    "Posterior",
    "Study",
    "Uniform",
    "VarComb",
    "VarConstPower",
    "VarConstProp",
    "VarExp",
    "VarFixed",
    "VarIdent",
    "VarPower",
    "__version__",
    "anova",
    "attainment",
    "bootstrap",
    "bootstrap_test",
    "check",
    "compare",
    "datasets",
    "exposure",
    "fit",
    "gls",
    "gnls",
    "importance_likelihood",
    "influence",
    "library",
    "lme",
    "load",
    "loo",
    "nlme",
    "nlme_ode",
    "nls_list",
    "nonmem",
    "npde",
    "npde_test",
    "parameter_table",
    "plot",
    "predict",
    "predictive_check",
    "profile",
    "read",
    "refit",
    "regimen",
    "sample",
    "search",
    "self_start",
    "sequential",
    "simulate",
    "sir",
    "vpc",
]

Fit.report = _report
Fit.check_approximation = _importance.check_approximation
Fit._made_exact = _importance.made_exact
accept_whole_doubles(globals(), passed_on_to=[fit])


def __getattr__(name: str) -> Any:
    for path, names in _ON_FIRST_USE.items():
        if name in names:
            with _collector_paused():
                module = import_module(path)
            globals().update({each: getattr(module, each, module) for each in names})
            sampler = sys.modules.get("pynlmeode.estimators.mcmc")  # what passes options on to it has imported it
            accept_whole_doubles(globals(), passed_on_to=[fit, sampler.sample] if sampler else [fit], only=names)
            return globals()[name]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
