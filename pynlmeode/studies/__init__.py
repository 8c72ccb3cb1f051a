"""Studies built on fits: simulation, the bootstrap, predictive checks and sequential PKPD."""

from pynlmeode.studies.regimens import regimen
from pynlmeode.studies.simulation import simulate

__all__ = ["regimen", "simulate"]
