"""Studies built on fits: simulation, the bootstrap, predictive checks and sequential PKPD."""

from pynlmeode.studies.checks.discrepancies import npde, npde_test
from pynlmeode.studies.checks.summaries import predictive_check
from pynlmeode.studies.checks.visual import vpc
from pynlmeode.studies.nca import exposure
from pynlmeode.studies.regimens import regimen
from pynlmeode.studies.resampling.running import bootstrap
from pynlmeode.studies.resampling.study import Study
from pynlmeode.studies.simulation import simulate

__all__ = ["Study", "bootstrap", "exposure", "npde", "npde_test", "predictive_check", "regimen", "simulate", "vpc"]
