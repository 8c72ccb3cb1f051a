"""The kernel for the information on Omega, against its formula in dense matrices."""

import numpy as np
import pytest

from pynlmeode.likelihood.omega_information import omega_information, omega_memory


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize("q", [1, 2, 5])
def test_a_full_block(q, signed):
    rng = np.random.default_rng(q)
    slopes = np.array([np.outer(np.eye(q)[r], np.eye(q)[s]) for r in range(q) for s in range(r + 1)])
    root = np.tril(rng.normal(size=(q, q)))
    halves = rng.normal(size=(7, q, q))
    precisions = halves @ halves.mT
    in_omega = 100 * (halves[0] + halves[0].T)
    found = np.zeros((len(slopes), len(slopes)))
    omega_information(omega_memory((root, root.T, slopes), precisions, in_omega, found), signed)

    changes = slopes @ root.T + root @ slopes.mT
    expected = np.einsum("sab,kbc,scd,lda->kl", precisions, changes, precisions, changes)
    curvature = 2 * np.einsum("kba,bc,lca->kl", slopes, in_omega, slopes)
    if not signed:
        scale = np.sqrt(np.abs(np.diag(curvature)) + np.diag(expected))
        values, vectors = np.linalg.eigh(curvature / np.outer(scale, scale))
        kept = np.where(values < 0, -0.1 * values, np.maximum(2 * values - 1, 0))
        curvature = (vectors * kept) @ vectors.T * np.outer(scale, scale)
    np.testing.assert_allclose(found, expected + curvature, rtol=1e-9, atol=1e-9)
