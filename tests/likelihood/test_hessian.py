"""The cheap ways to an objective's Hessian, against closed forms and against central differences solved tightly."""

import numpy as np
import pytest

import pynlmeode as pn
from pynlmeode.likelihood import evaluator
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.likelihood.hessian import differenced, forward_rows, refined
from pynlmeode.results.approximation import approximation
from tests.benchmarks.designs import ORAL, SATURABLE, study


def test_a_flat_direction_is_differenced_again_where_noise_would_hide_it():
    rng = np.random.default_rng(0)
    vectors = np.linalg.qr(rng.normal(size=(5, 5)))[0]
    hessian = vectors * [1e-4, 50, 100, 200, 400] @ vectors.T
    calls = []

    def evaluate(theta):
        calls.append(theta)
        return 0.0, hessian @ theta + 1e-9 * rng.normal(size=5)

    theta = np.zeros(5)
    steps = np.full(5, 0.01)
    found = refined(evaluate, theta, steps, forward_rows(evaluate, theta, steps))
    assert np.linalg.eigvalsh(found) == pytest.approx([1e-4, 50, 100, 200, 400], rel=0.01)
    assert len(calls) == 1 + 5 + 2


def test_a_model_that_fails_ahead_is_differenced_behind():
    def evaluate(theta):
        return (np.inf, np.full(3, np.nan)) if theta[0] > 0 else (0.0, 2 * theta)

    theta = np.zeros(3)
    steps = np.full(3, 0.01)
    assert refined(evaluate, theta, steps, forward_rows(evaluate, theta, steps)) == pytest.approx(2 * np.eye(3))


def steady_state():
    design = pn.regimen(50, [1, 2, 4, 8, 12], every=12, steady_state=True, subjects=20)
    return study(ORAL, "V + CL", design=design)


STUDIES = {
    "saturable": lambda: study(subjects=20),
    "linear": lambda: study(ORAL, "ka + V + CL", subjects=20),
    "steady state": steady_state,
    "lag": lambda: study(ORAL + "alag(depot) = lag", "ka + V + CL", subjects=20, start={"lag": 0.1}),
    "saturable, lag": lambda: study(SATURABLE + "alag(depot) = lag", subjects=20, start={"lag": 0.1}),
    "noisy": lambda: study(SATURABLE + "diffusion(central) = w", "V + Vmax", subjects=16, start={"w": 6}),
}


@pytest.mark.parametrize(
    ("name", "method"),
    [
        *[(name, method) for name in ("saturable", "saturable, lag") for method in ("focei", "foce", "fo")],
        *[(name, method) for name in ("linear", "steady state", "lag") for method in ("focei", "laplace")],
        ("noisy", "focei"),
    ],
)
def test_standard_errors_equal_those_of_central_differences(name, method):
    model, data = STUDIES[name]()
    fit = pn.fit(model, data, method, multistart=0)
    ours, exact, evaluations = variances_two_ways(fit)
    assert ours == pytest.approx(exact, rel=1e-3)
    assert evaluations < 2 * len(exact)


def with_covariates(name):
    """WT and SEX are constant within a subject, and CRCL is not."""
    model, data = STUDIES[name]()
    rng = np.random.default_rng(0)
    subject = data["ID"].factorize()[0]
    data = data.assign(WT=rng.lognormal(4.2, 0.2, 20)[subject], SEX=subject % 2, CRCL=rng.normal(0, 0.1, len(data)))
    return model, data


@pytest.mark.parametrize(
    ("name", "method", "fixed"),
    [
        *[("linear", method, ["V ~ log(WT / 70) + SEX", "CL ~ WT"]) for method in ("focei", "foce", "fo", "laplace")],
        ("saturable", "focei", ["V ~ log(WT / 70)", "Km ~ SEX"]),
        ("linear", "focei", "CL ~ CRCL + SEX"),
        ("linear", "focei", "V ~ factor(SEX) * log(WT / 70)"),
        ("lag", "focei", ["lag ~ SEX", "V ~ log(WT / 70)"]),
    ],
)
def test_so_do_those_of_covariates_effects(name, method, fixed):
    model, data = with_covariates(name)
    ours, exact, _ = variances_two_ways(pn.fit(model.update(fixed=fixed), data, method, multistart=0))
    assert ours == pytest.approx(exact, rel=1e-3)


def test_covariates_that_are_constant_within_subjects_take_no_evaluations():
    model, data = with_covariates("linear")
    with_effects = model.update(fixed=["V ~ log(WT / 70) + SEX", "CL ~ log(WT / 70) + SEX"])
    plain, with_four = (variances_two_ways(pn.fit(one, data, multistart=0))[2] for one in (model, with_effects))
    assert with_four == plain


def test_a_prior_on_a_covariates_effect_is_in_its_standard_error():
    model, data = with_covariates("linear")
    fit = pn.fit(model.update(fixed="V ~ SEX"), data, priors={"V.SEX": pn.Normal(0, 0.001)}, covariance="hessian")
    assert fit.estimates.loc["V.SEX", "se"] == pytest.approx(0.001, rel=1e-3)


def variances_two_ways(fit):
    """The estimates' variances by ``hessian`` and by tight central differences, and the evaluations for the first."""
    theta = fit.estimate.history[-1].theta

    def objective(rtol):
        found = approximation(Evaluator(fit.problem, 2, Numerics(rtol)), fit.settings)
        for _ in range(2):
            found.evaluate(theta)
            found.accept()
        return found

    ours = objective(1e-6)
    steps = np.minimum(0.05 / np.sqrt(np.diag(ours.information())), 0.01)
    before = ours.evaluations
    hessian = ours.hessian(theta, steps)
    exact = differenced(objective(1e-10).evaluate, theta, 0.1 * steps)
    return np.diag(np.linalg.inv(hessian)), np.diag(np.linalg.inv(exact)), ours.evaluations - before


@pytest.mark.parametrize("method", ["focei", "foce"])
def test_solving_the_differences_side_by_side_changes_no_bit(method, monkeypatch):
    model, data = STUDIES["saturable"]()
    monkeypatch.setattr(evaluator, "COSTLY", 0)
    together = pn.fit(model, data, method, multistart=0, threads=3).estimate.covariance
    monkeypatch.setattr(evaluator, "SIDE_BY_SIDE_NUMBERS", 0)
    assert np.array_equal(together, pn.fit(model, data, method, multistart=0, threads=1).estimate.covariance)
