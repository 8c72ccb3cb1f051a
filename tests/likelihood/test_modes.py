"""Subjects with two samples and a proportional error often have two modes. The fit must use the better one."""

import numpy as np
import pandas as pd
import pytest
from scipy.optimize import least_squares

import pynlmeode as pn

ORAL = "cp = central / V; d/dt(depot) = -ka * depot; d/dt(central) = ka * depot - CL * cp"
EFFECTS = ["ka", "CL", "V"]
KA, CL, V, CV, SD = 1.4, 4.7, 40.0, 0.26, 0.75
TIMES = np.array([2.7, 7.4])


def grid_mode(y):
    """The best eta on a fine grid, from the closed form."""
    eta = np.stack(np.meshgrid(*[np.linspace(-3, 3, 601)] * 2), axis=-1)
    v = V * np.exp(eta[..., 1:])
    k = CL * np.exp(eta[..., :1]) / v
    cp = 100 / v * KA / (KA - k) * (np.exp(-k * TIMES) - np.exp(-KA * TIMES))
    deviance = np.sum(((y - cp) / (CV * cp)) ** 2 + np.log(cp**2), axis=-1) + np.sum((eta / SD) ** 2, axis=-1)
    return eta.reshape(-1, 2)[np.argmin(deviance)]


@pytest.mark.parametrize("late", [3e-4, 8e-4, 2e-3, 0.4])
def test_a_mode_that_gives_up_a_low_sample_is_not_kept(late):
    model = pn.Model(
        "DV ~ cp",
        ORAL,
        error="proportional",
        random=pn.PdDiag("CL + V ~ 1"),
        transform="log",
        start={"ka": KA, "CL": CL, "V": V, "sigma": CV, "sd(CL)": SD, "sd(V)": SD},
    )
    samples = [[0.63, late], [1.9, 1.1], [2.4, 0.9]]
    data = pd.concat(
        pd.DataFrame({"ID": k, "TIME": [0, *TIMES], "AMT": [100, 0, 0], "EVID": [1, 0, 0], "DV": [0, *y]})
        for k, y in enumerate(samples)
    )
    fit = pn.fit(model, data.reset_index(drop=True), max_iter=0, covariance=None)
    expected = [grid_mode(np.array(y)) for y in samples]
    np.testing.assert_allclose(fit.random_effects["ID"][["CL", "V"]], expected, atol=0.05)


@pytest.mark.parametrize(("y", "kept"), [(1.5, "wide"), (4.0, "narrow")])
def test_a_higher_peak_is_taken_only_if_it_has_more_of_the_likelihood(y, kept):
    """The curve meets y twice: gently above zero, and steeply below it, where the density is higher."""
    sigma = 0.3
    model = pn.Model("DV ~ b + exp(-8 * (b + 1))", random="b ~ 1", start={"b": 0.0, "sd(b)": 1.0, "sigma": sigma})
    fit = pn.fit(model, pd.DataFrame({"ID": [1, 2], "DV": y}), max_iter=0, covariance=None)

    eta = np.linspace(-2, 6, 800_001)
    steep = np.exp(-8 * (eta + 1))
    joint = ((y - eta - steep) / sigma) ** 2 + np.log(sigma**2) + eta**2
    objective = joint + np.log(1 + ((1 - 8 * steep) / sigma) ** 2)
    peaks = {"narrow": np.where(eta < 0, joint, np.inf).argmin(), "wide": np.where(eta > 0, joint, np.inf).argmin()}
    assert joint[peaks["narrow"]] < joint[peaks["wide"]]
    assert fit.ofv == pytest.approx(2 * objective[peaks[kept]], abs=0.01)

    exact = -2 * np.log(np.trapezoid(np.exp(-joint / 2), eta) / np.sqrt(2 * np.pi))
    assert kept == min(peaks, key=lambda peak: abs(objective[peaks[peak]] - exact))


def best_of_many_starts(values, times, y):
    """The eta of the highest mode under an additive error, from the closed form and SciPy."""
    typical = np.array([values[name] for name in EFFECTS])
    sds = np.array([values[f"sd({name})"] for name in EFFECTS])

    def residuals(eta):
        ka, cl, v = typical * np.exp(eta)
        cp = 100 / v * ka / (ka - cl / v) * (np.exp(-cl / v * times) - np.exp(-ka * times))
        return np.r_[(y - cp) / values["sigma"], eta / sds]

    starts = np.random.default_rng(0).normal(0, 1.5, (20, 3))
    return min((least_squares(residuals, eta, bounds=(-9, 9)) for eta in starts), key=lambda end: end.cost).x


def with_wide_effects(sd, sigma):
    start = {"ka": KA, "CL": CL, "V": V, "sigma": sigma} | {f"sd({name})": sd for name in EFFECTS}
    return pn.Model("DV ~ cp", ORAL, random=pn.PdDiag("ka + CL + V ~ 1"), transform="log", start=start)


def test_two_low_samples_are_met_by_a_fast_clearance_sooner_than_by_a_vast_volume():
    model = with_wide_effects(sd=0.75, sigma=0.1)
    data = pd.DataFrame({"ID": 1, "TIME": [0, 2, 9], "AMT": [100, 0, 0], "DV": [np.nan, 0.05, -0.05]})
    fit = pn.fit(model, data, max_iter=0, covariance=None)
    expected = best_of_many_starts(model.start, np.array([2, 9]), np.array([0.05, -0.05]))
    np.testing.assert_allclose(fit.random_effects["ID"][EFFECTS].iloc[0], expected, atol=0.01)


def test_a_subject_with_many_samples_is_not_left_in_a_flip_flop_of_its_own():
    model = with_wide_effects(sd=0.9, sigma=0.3)
    times = np.array([0.5, 1, 2, 4, 8, 12, 24])
    data = pn.simulate(model, pn.regimen(100, times, subjects=100), seed=42)
    fit = pn.fit(model, data)
    etas = fit.random_effects["ID"][EFFECTS]
    for subject in etas["V"].nsmallest(3).index:
        y = data.loc[(data["ID"] == subject) & (data["EVID"] == 0), "DV"].to_numpy()
        np.testing.assert_allclose(
            etas.loc[subject], best_of_many_starts(fit.estimates["estimate"], times, y), atol=0.01
        )


def test_a_usual_subject_that_fits_its_samples_badly_is_searched_again():
    """The first mode is near zero and is not flat, so only its residuals cast doubt on it."""
    start = {"ka": 1.401, "CL": 5.388, "V": 50.715, "sd(ka)": 0.779, "sd(CL)": 1.105, "sd(V)": 0.892, "sigma": 0.292}
    times = np.array([0.5, 1, 2, 4, 8, 12, 24])
    y = np.array([1.145, -0.46, 0.159, 0.186, -0.221, 0.178, 0.411])
    data = pn.regimen(100, times).assign(DV=[np.nan, *y])
    fit = pn.fit(with_wide_effects(sd=1, sigma=1).update(start=start), data, max_iter=0, covariance=None)
    np.testing.assert_allclose(
        fit.random_effects["ID"][EFFECTS].iloc[0], best_of_many_starts(start, times, y), atol=0.01
    )


def test_a_subject_whose_mode_cannot_be_found_is_named():
    model = with_wide_effects(sd=0.3, sigma=0.15).update(error="proportional")
    data = pn.simulate(model, pn.regimen(100, [1, 2, 4, 8], subjects=6), seed=1)
    data.loc[(data["ID"] == 3) & (data["TIME"] == 4), "DV"] = 1e120
    with pytest.raises(pn.ModelError, match=r"not finite .* starting values, for the subjects of rows .*\(ID 3\)"):
        pn.fit(model, data, multistart=0)
