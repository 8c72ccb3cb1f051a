"""Nonlinear mixed-effects models with ODEs: Lindstrom-Bates and FOCE on one compiled backend."""

from pynlmeode.data import check, datasets, read
from pynlmeode.errors import ConvergenceWarning, DataError, DataWarning, ModelError
from pynlmeode.estimators.fitting import fit, refit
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
