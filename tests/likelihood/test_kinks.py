"""Standard errors of a model with a cap, against those of the same model without it and of the exact likelihood."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn


def counts(cap, subjects):
    start = {"a": 0.5, "b": 0.15, "sd(a)": 0.7, "sd(b)": 0.1}
    mean = "a + b * X" if cap is None else f"min(a + b * X, {cap})"
    model = pn.Model("DV ~ Poisson(lam)", f"lam = exp({mean})", random=pn.PdDiag("a + b ~ 1"), start=start)
    design = pd.DataFrame({"ID": np.repeat(np.arange(subjects), 10), "X": np.tile(np.arange(10.0), subjects)})
    return model, pn.simulate(model, design, seed=1)


def errors(model, data, method):
    return pn.fit(model, data, method, covariance="hessian", multistart=0).estimates["se"]


def test_a_cap_that_no_subject_meets_changes_no_standard_error():
    model, data = counts(None, subjects=60)
    capped, _ = counts(50, subjects=60)
    np.testing.assert_allclose(errors(capped, data, "laplace"), errors(model, data, "laplace"), rtol=0.01)


def test_with_a_cap_that_some_meet_they_are_near_the_exact_ones():
    model, data = counts(3, subjects=400)
    assert (data["DV"] > 15).mean() > 0.02
    assert errors(model, data, "laplace").to_numpy() == pytest.approx(errors(model, data, "imp").to_numpy(), rel=0.1)
