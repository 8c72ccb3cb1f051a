"""Sequential PKPD: fit or sample a PD model without letting it drag the PK estimates off."""

from pynlmeode.studies.sequential.bayes import sample
from pynlmeode.studies.sequential.disagreement import Conflict, conflict
from pynlmeode.studies.sequential.likelihood import fit
from pynlmeode.studies.sequential.pair import joint
from pynlmeode.studies.sequential.result import SequentialFit, compare

__all__ = ["Conflict", "SequentialFit", "compare", "conflict", "fit", "joint", "sample"]
