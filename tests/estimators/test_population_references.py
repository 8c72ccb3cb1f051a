"""Agreement with NONMEM and nlmixr2, as closely as the README and validation.md claim."""

import warnings

import numpy as np
import pytest
from scipy.optimize import least_squares

import pynlmeode as pn
from tests.reference import cases, population

pytestmark = pytest.mark.usefixtures("reference")
NONMEM = [case for case in population.MODELS if case.startswith("nonmem") and "blq" not in case]
NLMIXR = [case for case in population.MODELS if case.startswith("foce")]
OBJECTIVE = 0.002  # the README's claim
THEOPHYLLINE_TWIN = 110.3348  # the objective at the flip-flop twin's optimum


def at_estimates(case):
    return pn.fit(population.model(case, cases.expected(case)), cases.data(case), population.method(case), max_iter=0)


@pytest.mark.parametrize("case", NONMEM)
def test_at_nonmem_estimates(case):
    fit, expected = at_estimates(case), cases.expected(case)
    assert fit.ofv == pytest.approx(expected["ofv"], abs=OBJECTIVE)
    assert fit.nobs == expected["n_obs"]
    if "subjects" in expected:
        np.testing.assert_allclose(fit.subject_ofv, expected["subjects"]["ofv"], atol=1e-3)
        for name, modes in fit.random_effects["ID"].items():
            np.testing.assert_allclose(modes, expected["subjects"][f"eta_{name}"], atol=2e-4)
    table = fit.table(["WRES", "CWRESI"]).query("EVID == 0")
    for name, values in expected.get("observations", {}).items():
        np.testing.assert_allclose(table[name], values, rtol=2e-4, atol=2e-4)


@pytest.mark.parametrize("case", [case for case in NONMEM if "wang" not in case])
def test_nonmem_optimum(case):
    expected = cases.expected(case)
    se = expected["se"] or {}
    with warnings.catch_warnings(action="ignore" if "iov" in case else "error"):
        fit = pn.fit(
            population.model(case), cases.data(case), population.method(case), covariance=se.get("method", "sandwich")
        )
    assert fit.converged
    assert fit.ofv == pytest.approx(expected["ofv"], abs=OBJECTIVE)
    if case == "nonmem_theo_laplace":
        return  # NONMEM's errors are up to 7% off here: see test_laplace_errors_against_differences_of_the_objective
    estimates = fit.estimates
    for name, value in se.get("fixed", {}).items():
        assert estimates.at[name, "se"] == pytest.approx(value, rel=0.05)
    for name, value in se.get("omega", {}).items():
        if "," not in name:
            assert 2 * estimates.loc[f"sd({name})", ["estimate", "se"]].prod() == pytest.approx(value, rel=0.05)


def test_laplace_errors_against_differences_of_the_objective():
    data = cases.data("nonmem_theo_laplace")
    fit = pn.fit(population.model("nonmem_theo_laplace"), data, "laplace", covariance="sandwich")
    start = fit.start_values()
    steps = np.diag(0.01 * np.sqrt(np.diag(fit.cov_params(everything=True))))

    def shares(step):
        model = fit.model.update(start=dict(zip(start, np.array(list(start.values())) + step, strict=True)))
        return pn.fit(model, data, "laplace", max_iter=0).subject_ofv.to_numpy()

    up, down = (np.array([shares(side * step) for step in steps]) for side in (1, -1))
    centre, axial = shares(0).sum(), (up + down).sum(axis=1)
    hessian = np.diag(axial - 2 * centre)
    for i, j in zip(*np.tril_indices(len(steps), -1), strict=True):
        both = (shares(steps[i] + steps[j]) + shares(-steps[i] - steps[j])).sum()
        hessian[i, j] = hessian[j, i] = (both - axial[i] - axial[j] + 2 * centre) / 2
    half = steps @ np.linalg.solve(hessian, (up - down) / 2)
    np.testing.assert_allclose(np.sqrt(np.diag(half @ half.T))[:3], fit.bse, rtol=0.01)


def test_censored_subjects_by_laplace():
    case = "nonmem_blq_m3_laplace"
    with pytest.warns(pn.ConvergenceWarning, match="ID 10"):
        fit = at_estimates(case)
    np.testing.assert_allclose(
        fit.subject_ofv.drop(10), np.delete(cases.expected(case)["subjects"]["ofv"], 9), atol=1e-3
    )
    with pytest.warns(pn.ConvergenceWarning, match="nearly flat"):
        fit = pn.fit(population.model(case), cases.data(case), "laplace")
    assert (fit.converged, fit.n_censored) == (True, 104)
    assert fit.ofv < cases.expected(case)["ofv"]
    with pytest.warns(pn.ConvergenceWarning, match='finished by method="imp"'):
        finished = pn.fit(population.model(case), cases.data(case))
    assert (finished.method, finished.converged) == ("imp", True)
    assert finished.ofv < pn.importance_likelihood(fit).ofv


@pytest.mark.parametrize("case", NLMIXR)
def test_nlmixr_optimum(case):
    fit = pn.fit(population.model(case), cases.data(case), covariance="sandwich")
    optimum = cases.expected(case)["check"]["optimum"]
    assert fit.converged
    # The stored search stopped short on one case, by about the decrease that its last Newton step promised.
    assert optimum["ofv"] - optimum["predicted_further_decrease"] - OBJECTIVE < fit.ofv < optimum["ofv"] + OBJECTIVE
    assert fit.ofv == pytest.approx(optimum["ofv"] - optimum["predicted_further_decrease"], abs=0.02)
    for name, value in optimum.get("se", {}).get("sandwich", {}).items():
        assert fit.estimates.at[name, "se"] == pytest.approx(value, rel=0.01)


def test_degarelix():
    fit = pn.fit(population.degarelix(), cases.data("degarelix_like"), "foce", covariance="hessian")
    expected = cases.expected("degarelix_like")["results"]["foce_fit"]
    assert -2 * fit.llf == pytest.approx(expected["minus2ll"], abs=0.0002)
    for name in fit.model.parameters:
        assert fit.estimates.at[name, "estimate"] == pytest.approx(expected["estimate"][name], rel=2e-3)
        assert fit.estimates.at[name, "rse"] == pytest.approx(expected["rse_percent"][name], rel=0.02)


def oral_foce_objective(data, estimates):
    """FOCE's objective for one oral dose with an additive error, in closed form and by SciPy (Wang 2007)."""
    typical = estimates[["ka", "cl", "v"]].to_numpy()
    sd = estimates[["sd(ka)", "sd(cl)", "sd(v)"]].to_numpy()
    sigma = estimates["sigma"]

    def residuals(u, dose, time, y):
        ka, cl, v = typical * np.exp(sd * u)
        cp = dose * ka / (v * ka - cl) * (np.exp(-cl / v * time) - np.exp(-ka * time))
        return np.r_[(y - cp) / sigma, u]

    total = 0.0
    for _, rows in data.groupby("ID"):
        samples = rows[rows["EVID"] == 0]
        given = rows["AMT"].max(), samples["TIME"].to_numpy(), samples["DV"].to_numpy()
        mode = least_squares(residuals, np.zeros(3), "3-point", args=given, ftol=1e-14, xtol=1e-14)
        total += 2 * mode.cost + 2 * len(samples) * np.log(sigma) + np.linalg.slogdet(mode.jac.T @ mode.jac)[1]
    return total


def test_the_flip_flop_twin_has_an_optimum_of_its_own():
    """With ka and CL / V swapped the typical curve is the same, but the random effects act on it differently."""
    case = "foce_theo_ode"
    data = cases.data(case)
    model = population.model(case, cases.expected(case)["check"]["optimum"])
    ka, cl, v = (model.start[name] for name in ("ka", "cl", "v"))
    swapped = {"ka": cl / v, "v": cl / ka, "sd(ka)": model.start["sd(v)"], "sd(v)": model.start["sd(ka)"]}
    with warnings.catch_warnings(action="ignore"):
        twin = pn.fit(model.update(start=swapped), data)
    assert is_flipped(twin)
    assert twin.ofv == pytest.approx(THEOPHYLLINE_TWIN, abs=OBJECTIVE)
    assert oral_foce_objective(data, twin.estimates["estimate"]) == pytest.approx(THEOPHYLLINE_TWIN, abs=OBJECTIVE)


def is_flipped(fit):
    estimates = fit.estimates["estimate"]
    return estimates["ka"] < estimates["cl"] / estimates["v"]


@pytest.mark.parametrize("case", ["foce_theo_ode", "nonmem_pheno", "foce_oral_1cptmm_sd"])
def test_starts_off_by_up_to_five_times(case):
    """A fit must reach the optimum; or else the flip-flop twin's own optimum, and warn of that."""
    expected = cases.expected(case)
    data = cases.data(case)
    optimum = expected["check"].get("optimum", expected)
    model = population.model(case, optimum)
    rng = np.random.default_rng(1)
    reached = 0
    for _ in range(50):
        start = {name: value * 5 ** rng.uniform(-1, 1) for name, value in model.start.items()}
        with warnings.catch_warnings(record=True, action="always") as caught:
            fit = pn.fit(model.update(start=start), data)
        if case == "foce_theo_ode" and is_flipped(fit):
            assert any("Flip-flop" in str(warning.message) for warning in caught)
            reached += fit.converged and abs(fit.ofv - THEOPHYLLINE_TWIN) < OBJECTIVE
        else:
            reached += fit.converged and abs(fit.ofv - optimum["ofv"]) < OBJECTIVE
    assert reached >= 48
