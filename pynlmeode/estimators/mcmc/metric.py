"""The metric: a normal approximation to the posterior, from which the Hamiltonian moves take their mass matrices.

It decides only how efficient the moves are. They are exact with any metric that does not depend on what they move.
"""

from __future__ import annotations

import numpy as np

from pynlmeode.backend.algebra import cholesky
from pynlmeode.backend.native.jit import Kernel
from pynlmeode.backend.native.structs import Floats, Floats3, Struct
from pynlmeode.estimators.mcmc.chains import Chains, ChainState


class Metric(Struct):
    """Call ``factor_eta_precisions`` after ``information`` or Omega has changed."""

    chains: ChainState
    information: Floats3  # (subjects, q + p, q + p): Fisher's, F, which the chains share; or by row, if they do not
    prior_precision: Floats  # (p): what each coefficient's prior adds to that
    eta_factor: Floats3  # (rows, q, q): Cholesky's factor of F_ee + inv(Omega), the precision of eta given the data


def new_metric(chains: Chains) -> Metric:
    """A metric for these chains, with no information in it yet."""
    size = chains.q + chains.p
    return Metric(
        chains=chains.state,
        information=np.zeros((chains.n_subjects, size, size)),
        prior_precision=np.zeros(chains.p),
        eta_factor=np.zeros((chains.n_rows, chains.q, chains.q)),
    )


@Kernel
def factor_eta_precisions(metric: Metric, _: int) -> int:
    """Bring ``eta_factor`` up to date. Only its lower triangles mean anything."""
    n_subjects = metric.chains.n_subjects
    for row in range(len(metric.eta_factor)):
        factor = metric.eta_factor[row]
        information = metric.information[row % len(metric.information)]
        omega_inverse = metric.chains.omega_inverse[row // n_subjects]
        q = len(factor)
        for r in range(q):
            for s in range(r + 1):
                factor[r, s] = information[r, s] + omega_inverse[r, s]
        cholesky(factor, q)
    return 0
