"""The bridge to R: cross-check a fit against nlme, and move models and data either way. R starts on first use."""

from r_compat.checking import crosscheck
from r_compat.errors import RError, RUnavailableError
from r_compat.frames import from_r, to_r
from r_compat.importing import from_nlme
from r_compat.refitting import RFit, nlme_method
from r_compat.report import Report
from r_compat.translation import write_script

__all__ = [
    "RError",
    "RFit",
    "RUnavailableError",
    "Report",
    "crosscheck",
    "from_nlme",
    "from_r",
    "nlme_method",
    "to_r",
    "write_script",
]
