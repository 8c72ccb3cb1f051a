"""Models with diffusion, against the reference filter, dense Gaussian conditioning and closed forms."""

import math

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.problem.problem import Problem
from pynlmeode.results.prediction import given_theta
from pynlmeode.studies.paths import Paths
from tests.likelihood.test_gradients import assert_gradient
from tests.models import ORAL, THEOPH, records, theoph

ONE = "cp = A / V\nd/dt(A) = -CL * cp\ndiffusion(A) = sigma_w"
NONLINEAR = {
    "sde_michaelis": ("DV ~ C", "C = A / V\nd/dt(A) = -Vmax * C / (Km + C)\ndiffusion(A) = sigma_w"),
    "sde_random_ka": (
        "log(DV) ~ log(central / V)",
        """
        d/dt(depot) = -exp(log_ka) * depot
        d/dt(central) = exp(log_ka) * depot - CL / V * central
        d/dt(log_ka) = 0
        log_ka(0) = log(ka)
        diffusion(log_ka) = sigma_w
        """,
    ),
}
CONVENTIONS = pytest.mark.parametrize("convention", ["zero", "first_interval"])


def named(values):
    names = {"omega2_CL": "sd(CL)", "omega2_V": "sd(V)", "sigma2": "sigma", "sigma_w2": "sigma_w"}
    return {names.get(key, key): math.sqrt(value) if key in names else value for key, value in values.items()}


def one_compartment(values, convention="zero"):
    options = {"random": pn.PdDiag("CL + V ~ 1"), "transform": "log", "initial_covariance": convention}
    return pn.Model("DV ~ cp", ONE, start=named(values), **options)


def assert_states(fit, expected):
    for kind in ("predicted", "filtered", "smoothed"):
        if f"{kind}_mean" in expected:
            table, states = fit.states(kind).query("ID == 1"), list(fit.model.states)
            np.testing.assert_allclose(table[states].squeeze(), np.squeeze(expected[f"{kind}_mean"]), rtol=1e-6)
            variances = table[[f"{state}_sd" for state in states]].squeeze() ** 2
            np.testing.assert_allclose(variances, np.squeeze(expected[f"{kind}_variance"]), rtol=1e-5)


@CONVENTIONS
def test_one_compartment_reference(reference, convention):
    case, data = reference.expected("sde_onecpt"), reference.data("sde_onecpt")
    results, truth = case["results"][convention], one_compartment(case["truth"], convention)
    for method, value in results["minus2ll_at_truth"].items():
        fit = pn.fit(truth, data, method.replace("quadrature", "agq"), max_iter=0)
        assert -2 * fit.llf == pytest.approx(value, abs=0.001)
    np.testing.assert_allclose(fit.random_effects["ID"], results["eta_modes_at_truth"], atol=1e-5)
    typical = truth.update(random=None, start=None).update(start={k: v for k, v in truth.start.items() if "(" not in k})
    assert_states(pn.fit(typical, data, max_iter=0), results["subject_1_at_truth_eta_zero"])
    for method in ("foce", "focei"):
        fit, found = (
            pn.fit(one_compartment(case["start"], convention), data, method, covariance="hessian"),
            results["fits"][method],
        )
        assert -2 * fit.llf == pytest.approx(found["minus2ll"], abs=0.001)
        assert fit.estimates["estimate"].to_dict() == pytest.approx(named(found["estimate"]), rel=2e-3)
        se = found["se"]["sigma_w2"] / (2 * found["estimate"]["sigma_w2"])
        assert fit.bse["log(sigma_w)"] == pytest.approx(se, rel=0.01)


@CONVENTIONS
@pytest.mark.parametrize("name", NONLINEAR)
def test_nonlinear_references(reference, name, convention):
    case = reference.expected(name)
    start = {key: value for key, value in case["truth"].items() if not key.startswith("omega")}
    fit = pn.fit(
        pn.Model(*NONLINEAR[name], start=start, initial_covariance=convention), reference.data(name), max_iter=0
    )
    assert -2 * fit.llf == pytest.approx(case["results"][convention]["minus2ll_at_truth_eta_zero"], abs=0.001)
    assert_states(fit, case["results"][convention]["subject_1"])


def test_zero_diffusion_gives_the_ode_fit():
    noisy = THEOPH.update(equations=ORAL + "diffusion(central) = w", hold={"w": 0})
    sde, ode = pn.fit(noisy, theoph()), pn.fit(THEOPH, theoph())
    assert sde.ofv == pytest.approx(ode.ofv, abs=1e-4)
    pd.testing.assert_series_equal(sde.bse, ode.bse, rtol=1e-3)


def test_the_test_of_system_noise_uses_the_boundary_mixture(reference):
    case, data = reference.expected("sde_onecpt"), reference.data("sde_onecpt")
    model = one_compartment(case["start"])
    ode, sde = pn.fit(model.update(equations=ONE.rpartition("\n")[0]), data, "foce"), pn.fit(model, data, "foce")
    assert -2 * ode.llf == pytest.approx(case["results"]["without_system_noise"]["foce"]["minus2ll"], abs=0.001)
    row = pn.anova(ode, sde).iloc[1]
    assert row["p"] == pytest.approx(0.5 * math.erfc(math.sqrt(row["statistic"] / 2)), rel=1e-9, abs=0)


def test_noise_that_is_not_there_reaches_zero():
    data = pd.concat([records({"TIME": 0, "AMT": 100}, times=range(1, 9), ID=k) for k in range(8)], ignore_index=True)
    model = pn.Model("DV ~ cp", ONE, transform="log", start={"CL": 1, "V": 10, "sigma_w": 1})
    data["DV"] = pn.predict(model, data) + 0.2 * (-1) ** np.arange(len(data))
    with pytest.warns(pn.ConvergenceWarning, match="At zero: sigma_w"):
        fit = pn.fit(model, data)
    assert fit.converged
    assert fit.ofv == pytest.approx(pn.fit(model.update(hold={"sigma_w": 0}), data).ofv, abs=1e-4)


@pytest.mark.parametrize("solver", ["auto", "explicit"])
def test_doses_resets_gaps_and_endpoints_against_dense_gaussian_conditioning(solver):
    """Two Ornstein-Uhlenbeck states with shared noise have a covariance in closed form."""
    text = "d/dt(a) = -0.5 * a\nd/dt(b) = -0.2 * b\nalag(a) = 0.7\ndiffusion(a, w) = s\ndiffusion(b, w) = -2 * s"
    start = {"s": 0.8, "sigma[1]": 0.3, "sigma[2]": 0.5}
    model = pn.Model({1: "DV ~ a", 2: "DV ~ b"}, text, endpoint="DVID", start=start, initial_covariance="zero")
    doses = {"TIME": 0, "AMT": 10, "CMT": 1, "ADDL": 1, "II": 3}, {"TIME": 1, "AMT": 6, "CMT": 2, "RATE": 2}
    one = records(*doses, times=[0.5, 2, 2, 3.5, 5, 6, 9])
    data = pd.concat([one, one.assign(EVID=one.EVID.mask(one.index == 0, 4))], ignore_index=True)
    data = data.assign(
        DVID=1 + data.index % 2,
        DV=np.random.default_rng(1).normal(3, 1, len(data)),
        MDV=(data.EVID > 0) | (data.TIME == 5),
    )
    fit = pn.fit(model, data, max_iter=0, solver=solver, rtol=1e-10)

    rows = data[data.EVID == 0].assign(mean=pn.predict(model, data))
    t, rate, load = rows.TIME.to_numpy(), np.where(rows.DVID == 1, 0.5, 0.2), np.where(rows.DVID == 1, 0.8, -1.6)
    shared, total, stretch = np.minimum.outer(t, t), np.add.outer(rate, rate), rows.index >= len(one)
    cov = (
        np.outer(*[load * np.exp(-rate * t)] * 2) * np.expm1(total * shared) / total * np.equal.outer(stretch, stretch)
    )
    seen = ~rows.MDV.to_numpy()
    v, e = (cov + np.diag(np.where(rows.DVID == 1, 0.3, 0.5) ** 2))[np.ix_(seen, seen)], (rows.DV - rows["mean"])[seen]
    assert fit.ofv == pytest.approx(np.linalg.slogdet(v)[1] + e @ np.linalg.solve(v, e), abs=1e-7)
    smoothed, gain = fit.states(), np.linalg.solve(v, cov[seen]).T
    np.testing.assert_allclose(np.where(rows.DVID == 1, smoothed.a, smoothed.b), rows["mean"] + gain @ e, atol=1e-6)
    np.testing.assert_allclose(
        np.where(rows.DVID == 1, smoothed.a_sd, smoothed.b_sd) ** 2, np.diag(cov - gain @ cov[seen]), atol=1e-6
    )
    on_grid = fit.states(times=[0.25, 3.5, 8], output=["a", "2 * b"])
    np.testing.assert_allclose(
        on_grid.query("TIME == 3.5")[["2 * b", "2 * b_sd"]], 2 * smoothed.query("TIME == 3.5")[["b", "b_sd"]], atol=1e-6
    )


def test_first_interval_holds_an_infusion_and_the_clock_still():
    text = "d/dt(x) = -ifelse(t < 1, 0.5, 2) * x\ndiffusion(x) = s"
    data = records({"TIME": 0, "AMT": 10, "RATE": 1}, times=[0, 3, 4], DV=1.0)
    first = pn.fit(pn.Model("DV ~ x", text, start={"s": 2, "sigma": 1}), data, max_iter=0).states("predicted").iloc[0]
    assert first["x"] == 0
    assert first["x_sd"] ** 2 == pytest.approx(4 * -math.expm1(-3))


@pytest.mark.parametrize("method", ["foce", "focei", "laplace"])
def test_gradient_with_proportional_noise_a_lag_and_a_power(method):
    text = (
        ORAL.replace("CL * cp", "CL * cp^g")
        + "diffusion(central) = w * central\ndiffusion(depot) = 2 * w\nalag(depot) = L"
    )
    model = THEOPH.update(equations=text, random="CL + L ~ 1", error="combined", start={"w": 0.05, "L": 0.1, "g": 1.1})
    assert_gradient(
        model.update(equations=text.replace("diffusion(depot) = 2 * w\n", "")), theoph().query("ID < 5"), method
    )


@pytest.mark.parametrize(
    ("noise", "variance"),
    [
        ("s", lambda t: 0.16 * -np.expm1(-0.6 * t) / 0.6),
        ("s * x", lambda t: 25 * np.exp(-0.6 * t) * np.expm1(0.16 * t)),
    ],
    ids=["Ornstein-Uhlenbeck", "geometric"],
)
def test_paths_have_the_exact_moments(noise, variance):
    model = pn.Model(
        "DV ~ x", f"d/dt(x) = -0.3 * x\nx(0) = 5\ndiffusion(x) = {noise}", start={"s": 0.4}, initial_covariance="zero"
    )
    times, n = np.array([0, 1, 4.0]), 20_000
    problem = Problem(model, pd.DataFrame({"ID": np.repeat(np.arange(n), 3), "TIME": np.tile(times, n)}), fitting=False)
    x = (
        Paths(problem, Numerics(1e-6))
        .draw(given_theta(problem.parameters, set()), 0, np.random.default_rng(2))
        .reshape(n, 3)
    )
    np.testing.assert_allclose(x.mean(axis=0), 5 * np.exp(-0.3 * times), rtol=0.02)
    np.testing.assert_allclose(x.var(axis=0), variance(times), rtol=0.08, atol=1e-12)


def test_paths_of_a_nonlinear_model_have_the_exact_mean():
    text = "d/dt(w) = 0\ndiffusion(w) = s\nd/dt(x) = exp(w)"
    model, n = pn.Model("DV ~ x", text, start={"s": 0.5, "sigma": 1}, initial_covariance="zero"), 20_000
    design = pd.DataFrame({"ID": np.repeat(np.arange(n), 2), "TIME": [0, 4] * n})
    x = pn.simulate(model, design, error=False, seed=1).DV[1::2]
    assert abs(x.mean() - 8 * math.expm1(0.5)) < 3 * x.sem()


def test_shared_noise_conserves_mass():
    text = "d/dt(a) = -a\nd/dt(b) = a\na(0) = 9\ndiffusion(a, w) = -s\ndiffusion(b, w) = s"
    fit = pn.fit(pn.Model("DV ~ b", text, start={"s": 1, "sigma": 1}), records(times=[0, 1, 2], DV=4.0), max_iter=0)
    table = fit.states(output=["a + b", "b"])
    np.testing.assert_allclose(table[["a + b", "a + b_sd"]], [[9, 0]] * 3, atol=1e-6)
    assert (table.b_sd > 0.3).all()


@pytest.mark.parametrize(
    ("changes", "columns", "method", "cause"),
    [
        ({}, {}, "lb", "diffusion"),
        ({}, {}, "fo", "diffusion"),
        ({}, {"LIMIT": -1}, None, "truncates"),
        ({"correlation": pn.CorAR1()}, {}, None, "correlated"),
        ({}, {"SS": lambda d: 2 * d.EVID, "II": lambda d: 12 * d.EVID}, None, "noise twice"),
    ],
)
def test_refusals(changes, columns, method, cause):
    model = THEOPH.update(equations=ORAL + "diffusion(central) = w", start={"w": 1}, **changes)
    with pytest.raises(pn.ModelError, match=cause):
        pn.fit(model, theoph().assign(**columns), method)
