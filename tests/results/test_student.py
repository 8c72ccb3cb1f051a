"""Student's t against SciPy's."""

import numpy as np
import pytest
from scipy import stats

from pynlmeode.results import student

DEGREES = [0.3, 1, 1.7, 2, 5, 11.4, 40, 300, 5_000, 200_000, 1e10, np.inf]


@pytest.mark.parametrize("df", DEGREES)
def test_p_values(df):
    t = np.r_[0, 10 ** np.random.default_rng(1).uniform(-6, 1.2, 200), -2.5, np.inf, np.nan]
    np.testing.assert_allclose(student.p_value(t, df), 2 * stats.t.sf(np.abs(t), df), rtol=1e-9 if df < 1e8 else 1e-5)


@pytest.mark.parametrize("df", DEGREES)
def test_critical_values(df):
    p = np.array([1e-9, 1e-4, 0.01, 0.05, 0.1, 0.5, 0.9, 0.999])
    np.testing.assert_allclose(student.critical_value(p, df), stats.t.isf(p / 2, df), rtol=1e-8)


def test_no_degrees_of_freedom_give_no_number():
    assert np.isnan(student.critical_value(0.05, [0, -1, np.nan])).all()
    assert np.isnan(student.p_value(2, [0, -1, np.nan])).all()
