"""The symmetric inverse root, against SciPy's general matrix power."""

import numpy as np
import pytest
from scipy.linalg import fractional_matrix_power

from pynlmeode.results.decorrelation import decorrelated


@pytest.mark.parametrize("unit", [1, 1e-9, 1e9])
@pytest.mark.parametrize(("observations", "effects"), [(5, 2), (64, 3), (65, 0), (65, 1), (150, 4)])
def test_few_observations_and_many_give_the_symmetric_root(observations, effects, unit):
    rng = np.random.default_rng(observations)
    sd = rng.lognormal(0, 2, (2, observations))
    loadings = rng.normal(0, 5, (2, observations, effects))
    loadings[1, :, 1:] = loadings[1, :, :1]  # effects that the data cannot tell apart
    residuals = rng.normal(0, 1, sd.shape) * sd + loadings.sum(axis=2)
    found = decorrelated(unit * residuals, unit * loadings, unit * sd)
    for k in range(2):
        root = fractional_matrix_power(loadings[k] @ loadings[k].T + np.diag(sd[k] ** 2), -0.5)
        np.testing.assert_allclose(found[k], root.real @ residuals[k], atol=1e-7)
