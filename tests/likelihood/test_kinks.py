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


@pytest.mark.parametrize("cap", [20, 30, 40, 50])
def test_an_undetermined_cap_leaves_the_residual_errors_standard_errors_alone(cap):
    """Its curvature is zero, so rounding must not decide whether the Hessian is taken to be that of a minimum."""
    equations = "cp = central / V; d/dt(central) = -CL * cp"
    start = {"CL": 3, "V": 30, "sd(CL)": 0.3, "sd(V)": 0.3, "sigma.add": 0.1, "sigma.prop": 0.1}
    model = pn.Model(
        "DV ~ cp", equations, random=pn.PdDiag("CL + V ~ 1"), transform="log", error="combined", start=start
    )
    data = pn.simulate(model, pn.regimen(100, [1, 6, 18, 36], subjects=80), seed=cap)
    capped = model.update(formula="DV ~ min(cp, cap)", start={"cap": cap})
    with pytest.warns(pn.ConvergenceWarning, match="does not determine cap"):
        found = errors(capped, data, "focei")
    assert found.drop("cap").to_numpy() == pytest.approx(errors(model, data, "focei").to_numpy(), rel=0.05)
