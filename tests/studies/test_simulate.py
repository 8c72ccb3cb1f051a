"""Simulated data against closed forms and the moments that the model implies."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import solve_ivp

import pynlmeode as pn
from tests.models import THEOPH
from tests.studies.designs import BOLUS, LINE, TIMES, visits, wide


def test_the_rows_come_back_n_times_and_can_be_fitted(fit):
    before = fit.data.copy()
    simulated = pn.simulate(fit, n=3, seed=1)
    pd.testing.assert_frame_equal(fit.data, before)
    expected = pd.concat([before.assign(SIM=k) for k in (1, 2, 3)], ignore_index=True)
    pd.testing.assert_frame_equal(simulated.drop(columns="DV"), expected.drop(columns="DV"))
    assert simulated["DV"].isna().equals(expected["DV"].isna())
    assert simulated["DV"].nunique() == 3 * fit.nobs
    assert pn.fit(THEOPH, simulated[simulated["SIM"] == 2]).nobs == fit.nobs
    assert len(pn.fit(THEOPH, pn.simulate(fit, n=3, seed=1, renumber=True)).random_effects["ID"]) == 36


def test_the_seed_alone_decides_the_numbers(fit):
    first = pn.simulate(fit, n=50, seed=7, threads=1)
    pd.testing.assert_frame_equal(first, pn.simulate(fit, fit.data, 50, 7, threads=2), check_exact=True)
    pd.testing.assert_frame_equal(first[first["SIM"] < 3], pn.simulate(fit, n=2, seed=7))  # whatever the batches
    assert not first.equals(pn.simulate(fit, n=50, seed=8))


def test_subjects_follow_their_own_parameters_through_a_nonlinear_model():
    equations = "cp = A / V\nd/dt(A) = -Vm * cp / (2 + cp)"
    start = {"V": 10, "Vm": 8, "sd(V)": 0.3, "sd(Vm)": 0.3}
    model = pn.Model("DV ~ cp", equations, random="V + Vm ~ 1", transform="log", start=start)
    simulated = pn.simulate(model, pn.regimen(100, TIMES), 37, 1, error=False, output=["V", "Vm", "IPRED", "PRED"])
    for _, own in simulated.dropna().groupby("SIM"):
        v, vm = own[["V", "Vm"]].iloc[0]
        oracle = solve_ivp(lambda _, c: -vm / v * c / (2 + c), (0, 12), [100 / v], "DOP853", TIMES, rtol=1e-11, atol=0)  # noqa: B023
        np.testing.assert_allclose(own["DV"], oracle.y[0], rtol=1e-5)
    assert simulated["V"].nunique() == 37
    np.testing.assert_array_equal(simulated["DV"], simulated["IPRED"])
    np.testing.assert_allclose(simulated["PRED"][:7], pn.predict(model, pn.regimen(100, TIMES)), rtol=1e-5)


def test_random_effects_have_their_covariance_at_each_level():
    start = {"a": 1, "b": 2, "sd(a)": 1, "sd(b)": 0.5, "cor(a, b)": -0.6, "sd(a | OCC)": 0.7, "sigma": 0.4}
    model = pn.Model("DV ~ a + b * TIME", random={"ID": "a + b ~ 1", "OCC": "a ~ 1"}, start=start)
    y = wide(pn.simulate(model, visits(2).assign(OCC=[1, 1, 2, 2] * 2), 20_000, 1))
    z = np.c_[np.ones(4), np.arange(4)]
    expected = z @ [[1, -0.3], [-0.3, 0.25]] @ z.T + 0.49 * np.kron(np.eye(2), np.ones((2, 2))) + 0.16 * np.eye(4)
    np.testing.assert_allclose(y.mean(axis=0), z @ [1, 2], atol=0.03)
    np.testing.assert_allclose(np.cov(y.T), expected, atol=0.05)
    assert abs(np.corrcoef(y[::2, 0], y[1::2, 0])[0, 1]) < 0.03


@pytest.mark.parametrize(
    ("error", "start", "sd"),
    [
        ("proportional", {"sigma": 0.2}, lambda f: 0.2 * f),
        ("combined", {"sigma.add": 1, "sigma.prop": 0.2}, lambda f: np.hypot(1, 0.2 * f)),
        (pn.VarPower(0.7), {"sigma": 0.3}, lambda f: 0.3 * f**0.7),
    ],
)
def test_the_error_follows_each_subjects_own_prediction(error, start, sd):
    model = LINE.update(start=None).update(error=error, start={"a": 20, "b": -4, "sd(a)": 1.5} | start)
    simulated = pn.simulate(model, visits(1), 5000, 1, output="IPRED")
    assert stats.kstest((simulated["DV"] - simulated["IPRED"]) / sd(simulated["IPRED"]), "norm").pvalue > 0.01


@pytest.mark.parametrize(
    ("structure", "expected"),
    [
        (pn.CorCAR1(0.6, form="~ TIME"), lambda t: 0.6 ** np.abs(t - t[:, None])),
        (pn.CorAR1(0.6), lambda t: 0.6 ** np.abs(np.arange(4) - np.arange(4)[:, None])),
        (pn.CorCompSymm(0.4), lambda t: 0.4 + 0.6 * np.eye(4)),
    ],
)
def test_residuals_are_correlated_among_the_observations_alone(structure, expected):
    design = visits(1, [0, 0.5, 0.5, 2, 5]).assign(EVID=[0, 0, 2, 0, 0])
    y = wide(pn.simulate(LINE.update(correlation=structure), design, 20_000, 1, random=False))
    np.testing.assert_allclose(np.cov(y.T), expected(np.array([0, 0.5, 2, 5])), atol=0.03)


@pytest.mark.parametrize(
    ("left", "forward"),
    [
        ("log(DV)", np.log),
        ("log(DV / (1 - DV))", lambda y: np.log(y / (1 - y))),
        ("(DV^0.3 - 1) / 0.3", lambda y: (y**0.3 - 1) / 0.3),
        ("sqrt(DV)", np.sqrt),
        ("1 / (2 * DV + TIME)", lambda y: 1 / (2 * y + np.arange(4))),
    ],
)
def test_a_transformed_response_is_simulated_on_its_own_scale(left, forward):
    model = pn.Model("DV ~ a", start={"a": 2, "sigma": 0.2})
    plain, other = (wide(pn.simulate(m, visits(3), seed=1)) for m in (model, model.update(formula=f"{left} ~ a")))
    np.testing.assert_allclose(forward(other), plain, rtol=1e-10)


def test_endpoints_have_their_own_errors_and_limits():
    start = {"a": 5, "sigma[1]": 0.1, "sigma[2]": 2}
    model = pn.Model({1: "log(DV) ~ log(a)", 2: "DV ~ a"}, endpoint="DVID", start=start, lloq={2: 4})
    simulated = pn.simulate(model, visits(1, [0, 0]).assign(DVID=[1, 2]), 20_000, 1)
    y, flags = wide(simulated, width=2), wide(simulated, "CENS", 2)
    assert np.log(y[:, 0]).std() == pytest.approx(0.1, rel=0.02)
    np.testing.assert_allclose(flags.mean(axis=0), [0, stats.norm.cdf(-0.5)], atol=0.01)
    np.testing.assert_array_equal(y[:, 1] == 4, flags[:, 1] == 1)


def test_missing_and_excluded_rows_stay_out():
    data = pn.simulate(LINE, visits(8), seed=1).assign(MDV=np.nan)
    data.loc[3, "DV"], data.loc[6, "MDV"] = np.nan, 1
    assert np.flatnonzero(pn.simulate(LINE, data, seed=2)["DV"].isna()).tolist() == [3, 6]
    for placeholder in (0.0, np.nan, "."):
        assert pn.simulate(LINE, visits(2).assign(DV=placeholder, MDV=0), seed=1)["DV"].notna().all()


def test_censoring_in_the_data_is_applied_afresh_also_to_a_new_design():
    data = pn.simulate(LINE, visits(30), seed=1)
    data = data.assign(CENS=(data["DV"] < 7).astype(int) - (data["DV"] > 12), DV=data["DV"].clip(7, 12))
    fit = pn.fit(LINE, data, max_iter=0)
    for design in (None, visits(30)):
        simulated, z = pn.simulate(fit, design, 400, 2), lambda limit: (limit - 10 + np.arange(4)) / np.sqrt(5)
        flags = wide(simulated, "CENS")
        np.testing.assert_allclose((flags == 1).mean(axis=0), stats.norm.cdf(z(7)), atol=0.015)
        np.testing.assert_allclose((flags == -1).mean(axis=0), stats.norm.sf(z(12)), atol=0.015)
        assert simulated["DV"].between(7, 12).all()
    free = pn.simulate(fit, seed=2, censor=False)
    assert free["DV"].min() < 7
    assert not free["CENS"].any()


def test_limits_that_differ_must_come_from_a_column():
    data = visits(2).assign(DV=[12, 12, 12, 9, 12, 12, 12, 5], CENS=[0, 0, 0, 1] * 2)
    with pytest.raises(pn.DataError, match="column LLOQ"):
        pn.simulate(LINE, data)
    limits = [8, 8, 8, 9, 6, 6, 6, 5]
    assert wide(pn.simulate(LINE, data.assign(LLOQ=limits), 2000, 1), width=8).min(axis=0).tolist() == limits


def test_no_value_passes_limit():
    model = pn.Model("DV ~ a", start={"a": 0.5, "sigma": 1})
    y = pn.simulate(model, visits(1).assign(LIMIT=0.0), 2000, 1)["DV"]
    assert stats.kstest(y, stats.truncnorm(-0.5, np.inf, 0.5).cdf).pvalue > 0.01


def test_uncertainty_has_the_fits_covariance(fit):
    design = pn.regimen(300, [1], subjects=2)
    simulated = pn.simulate(fit, design, 1500, 1, random=False, uncertainty=True, output=["ka", "CL", "V"]).dropna()
    drawn = np.log(simulated[["ka", "CL", "V"]].to_numpy())
    np.testing.assert_array_equal(drawn[::2], drawn[1::2])  # shared by a replicate's subjects
    np.testing.assert_allclose((drawn.mean(axis=0) - fit.params) / fit.bse, 0, atol=0.1)
    np.testing.assert_allclose((np.cov(drawn.T) - fit.cov_params()) / np.outer(fit.bse, fit.bse), 0, atol=0.12)


def test_uncertainty_from_a_table_uses_each_row():
    draws = pd.DataFrame({"CL": [1, 2, 3], "V": 10, "sd(CL)": 0.1, "sd(V)": 0.1, "sigma": 0.1})
    simulated = pn.simulate(BOLUS, pn.regimen(1, [1]), 6, 1, random=False, uncertainty=draws, output="CL")
    np.testing.assert_allclose(np.sort(simulated["CL"].dropna()), [1, 1, 2, 2, 3, 3])


def test_a_new_design_keeps_the_fits_coding_and_labels_may_be_covariates():
    truth = pn.Model("DV ~ a + 5 * (ID == 2)", fixed="a ~ G", start={"a": 1, "a.G[T.y]": 3, "sigma": 0.01})
    design = visits(3).assign(G=["x"] * 8 + ["y"] * 4)
    np.testing.assert_allclose(wide(pn.simulate(truth, design, 40, 1), width=12)[:, ::4], [[1, 6, 4]] * 40, atol=0.05)
    fit = pn.fit(truth, pn.simulate(truth, design, seed=1))
    np.testing.assert_allclose(pn.simulate(fit, design[8:], seed=1)["DV"], 4, atol=0.05)


def test_system_noise_is_an_ornstein_uhlenbeck_process():
    equations = "d/dt(x) = -k * x\nx(0) = 3\ndiffusion(x) = w"
    model = pn.Model("DV ~ x", equations, start={"k": 0.5, "w": 0.8, "sigma": 0.3}, initial_covariance="zero")
    t = np.arange(4.0)
    covariance = 0.64 * (np.exp(-0.5 * np.abs(t - t[:, None])) - np.exp(-0.5 * (t + t[:, None]))) + 0.09 * np.eye(4)
    y = wide(pn.simulate(model, visits(1), 20_000, 1))
    np.testing.assert_allclose(y.mean(axis=0), 3 * np.exp(-t / 2), atol=0.02)
    np.testing.assert_allclose(np.cov(y.T), covariance, atol=0.025)
    typical = pn.simulate(model, visits(1), error=False, random=False)["DV"]
    np.testing.assert_allclose(typical, 3 * np.exp(-t / 2), rtol=1e-6)
    # From a fit, the paths owe nothing to the measurements that it filtered.
    fit = pn.fit(model, visits(50).assign(DV=9.0), max_iter=0)
    np.testing.assert_allclose(wide(pn.bootstrap(fit, 1, seed=1, max_iter=50).data(1)).mean(axis=0), typical, atol=0.4)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((THEOPH, pn.regimen(1, [1])), {}, r"needs a value for sigma, sd\(ka\)"),
        ((LINE,), {}, "needs a design"),
        ((visits(1), LINE), {}, "Model or a Fit"),
        ((LINE, visits(1), 0), {}, "whole number"),
        ((LINE, visits(1), 10**9), {}, "limit of"),
        ((LINE, visits(1), 1, -1), {}, "seed must"),
        ((LINE, visits(1)), {"uncertainty": True}, "needs a fit"),
        ((LINE, visits(1)), {"uncertainty": pd.DataFrame({"a": [1]})}, "no column for b"),
        ((LINE, visits(1).assign(MDV=1)), {}, "no rows to simulate"),
        ((LINE.update(groups="Subject"), visits(2)), {}, "grouped by 'Subject'"),
        ((LINE.update(formula="DV + exp(DV) ~ a + b"), visits(1)), {}, "cannot solve"),
        ((LINE.update(formula="DV ~ sqrt(a - 6) + b"), visits(1).assign(ID="P7"), 500, 1), {}, "ID P7"),
    ],
)
def test_what_cannot_be_simulated_is_refused(arguments, options, message):
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        pn.simulate(*arguments, **options)
