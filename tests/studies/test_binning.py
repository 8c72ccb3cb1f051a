"""The default bins of a VPC keep one planned time together, and distant times apart."""

import numpy as np
import pytest

from pynlmeode.studies.checks.binning import binned

DAY = np.array([0.5, 1, 2, 4, 8, 12, 24])


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("jitter", [0, 0.02])
def test_a_few_late_samples_never_join_a_distant_time(seed, jitter):
    rng = np.random.default_rng(seed)
    planned = rng.permutation(np.r_[np.tile(DAY, 30), [96] * 3, [168] * 2, 336])
    bins = binned(planned * rng.lognormal(0, jitter, len(planned)), None)
    assert sorted(np.concatenate(bins)) == list(range(len(planned)))
    assert all(np.ptp(planned[own]) == 0 for own in bins if planned[own].max() > 24)


def test_many_nominal_times_have_a_bin_each_and_strays_join_the_nearest():
    planned = np.concatenate([DAY + 168 * week for week in range(5)])
    x = np.r_[np.tile(planned, 10), 1.1, 3.9]
    assert [np.median(x[own]) for own in binned(x, None)] == planned.tolist()


def test_early_and_late_samples_of_one_visit_share_a_bin_but_one_subjects_samples_do_not():
    subject = np.repeat(np.arange(20), 5)
    x = np.tile([0, 4, 12.2, 24.0, 24.1], 20) + 0.1 * np.tile([0, 0, 1, 0, 0], 20) * (subject % 2)
    assert [len(own) for own in binned(x, None, subject)] == [20] * 5


@pytest.mark.parametrize("x", [[3.0], [3.0] * 7, [1.0, 2.0]])
def test_very_little_data(x):
    assert sum(map(len, binned(np.array(x), None, np.arange(len(x))))) == len(x)
