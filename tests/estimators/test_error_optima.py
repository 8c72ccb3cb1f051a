"""Very low observations can be met by the random effects or left to the error, and either may be an optimum."""

import warnings

import numpy as np
import pytest

import pynlmeode as pn
from pynlmeode.estimators.rivals.choice import TIE
from tests.benchmarks.designs import ORAL, VALUES, study

pytestmark = pytest.mark.filterwarnings("ignore:At zero")
LADDER = (1e-7, 1e-5, 1e-4, 1e-3, 1e-2, 1e-1)


def simulated(varying, times, subjects, additive, seed):
    """A model with a combined error and no start for it, and data from which negative values have been dropped."""
    model, design = study(ORAL, varying, subjects, np.array(times))
    model = model.update(error="combined", start={"sigma": None})
    truth = {name: VALUES[name] for name in ("ka", "V", "CL")} | {"sigma.add": additive, "sigma.prop": 0.15}
    data = pn.simulate(model.update(start=truth), design.drop(columns="DV"), seed=seed)
    return model, data[~(data["DV"] < 0)]


def first_attempts(model, data):
    return [pn.fit(model.update(start={"sigma.add": sd}), data, "focei", multistart=0).ofv for sd in LADDER]


@pytest.mark.parametrize(
    ("varying", "times", "subjects", "additive", "seed"),
    [
        ("V + CL", [0.5, 2, 6, 24, 48], 40, 1e-30, 2),
        ("ka + V + CL", [0.5, 1, 2, 4, 8, 24, 72], 10, 1e-30, 1),
        ("ka + V + CL", [0.5, 1, 2, 4, 8, 24, 72], 40, 0.002, 7),
    ],
)
def test_every_start_ends_at_the_best_of_the_optima(varying, times, subjects, additive, seed):
    model, data = simulated(varying, times, subjects, additive, seed)
    optima = first_attempts(model, data)
    assert np.ptp(optima) > 4
    for start in ({}, *({"sigma.add": sd} for sd in LADDER)):
        assert pn.fit(model.update(start=start), data, "focei").ofv < min(optima) + 0.01


@pytest.mark.parametrize("transform", ["log", "identity"])
def test_a_stated_sd_of_the_same_form_ends_at_the_same_optimum(transform):
    model, data = simulated("ka + V + CL", [0.5, 1, 2, 4, 8, 24, 72], 10, 1e-30, 1)
    expected = pn.fit(model, data, "focei").ofv
    transforms = {"ka": "log", "V": "log", "CL": "log", "a": transform, "b": transform}
    formula = "DV ~ Normal(cp, sqrt(a^2 + (b * cp)^2))"
    for sd in LADDER:
        start = {**model.start, "a": sd, "b": 0.2}
        stated = pn.Model(formula, ORAL, random=model.random, transform=transforms, start=start)
        assert pn.fit(stated, data, "focei").ofv == pytest.approx(expected, abs=0.01)


def test_a_refit_from_an_additive_error_of_zero_ends_no_higher_than_it_starts():
    model, data = simulated("V + CL", [0.5, 2, 6, 24, 48], 10, 1e-30, 23)
    fit = pn.fit(model, data, "focei")
    assert fit.estimate.at_zero == ("sigma.add",)
    for subject, share in fit.subject_ofv.items():
        assert pn.refit(fit, data[data["ID"] != subject]).ofv < fit.ofv - share + 0.001


@pytest.mark.parametrize("error", [pn.VarPower(), pn.VarConstPower()])
def test_a_power_error_fits_no_worse_than_the_proportional_one_that_it_includes(error):
    model = pn.Model("DV ~ cp", ORAL, random=pn.PdDiag("V + CL ~ 1"), transform="log", error="proportional")
    truth = {"ka": 1.3, "V": 30, "CL": 3.5, "sd(V)": 0.15, "sd(CL)": 0.3, "sigma": 0.18}
    for seed in range(12):
        data = pn.simulate(model.update(start=truth), pn.regimen(100, [1, 6, 30], subjects=12), seed=seed)
        proportional = pn.fit(model, data, "focei")
        with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):  # the constant is not determined
            assert pn.fit(model.update(error=error), data, "focei").ofv < proportional.ofv + TIE
            assert pn.refit(proportional, error=error).ofv < proportional.ofv + TIE


@pytest.mark.parametrize("seed", [10, 19])
def test_two_samples_an_occasion_give_the_better_of_a_small_and_a_large_residual_error(seed):
    levels = {"ID": pn.PdDiag("CL + V ~ 1"), "OCC": pn.PdDiag("ka + CL ~ 1")}
    between_subjects = {"ka": 1.2, "CL": 5, "V": 30, "sd(CL)": 0.35, "sd(V)": 0.25}
    model = pn.Model("DV ~ cp", ORAL, random=levels, transform="log", error="proportional", start=between_subjects)
    in_occasions = model.update(start={"sd(ka | OCC)": 0.5, "sd(CL | OCC)": 0.2, "sigma": 0.15})
    in_error = model.update(start={"sd(ka | OCC)": 0.1, "sd(CL | OCC)": 0.1, "sigma": 0.3})
    design = pn.regimen(100, [1, 6, 49, 54, 98, 108], every=48, count=3, subjects=15)
    data = pn.simulate(in_occasions, design.assign(OCC=design["TIME"] // 48), seed=seed)
    optima = [pn.fit(start, data, multistart=0).ofv for start in (in_occasions, in_error)]
    assert np.ptp(optima) > 3
    for start in (in_occasions, in_error):
        assert pn.fit(start, data).ofv < min(optima) + 0.01


def test_a_point_in_the_same_flat_valley_is_not_listed_as_another_optimum():
    model = pn.Model("DV ~ cp", ORAL, random=pn.PdDiag("ka + CL + V ~ 1"), transform="log", error="proportional")
    model = model.update(start={"ka": 1.2, "CL": 5, "V": 30, "sd(CL)": 0.3, "sd(V)": 0.25, "sigma": 0.15})
    data = pn.simulate(model.update(start={"sd(ka)": 0.4}), pn.regimen(100, [1, 8], subjects=30), seed=2)
    optima = pn.fit(model.update(random=pn.PdDiag("CL + V ~ 1")), data).optima
    assert np.count_nonzero(np.isclose(optima["V"], optima["V"].iloc[0], rtol=0.1)) == 1
