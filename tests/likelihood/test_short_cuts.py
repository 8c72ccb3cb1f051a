"""What only large problems use, tried on small ones: against the plain way, finite differences and SciPy."""

from __future__ import annotations

import numpy as np
import pytest
from scipy.optimize import minimize

import pynlmeode as pn
from pynlmeode.backend.algebra import cholesky, invert
from pynlmeode.backend.native.jit import Kernel
from pynlmeode.backend.native.structs import Floats, Floats2, Struct
from pynlmeode.estimators.conditional.estimator import conditional_objective
from pynlmeode.likelihood import joint_density, laplace, modes
from pynlmeode.likelihood.joint_density import JointDensity
from pynlmeode.likelihood.wide_loop import WideLoop
from pynlmeode.results.estimate import Settings
from tests.benchmarks.calls import occasions
from tests.benchmarks.designs import ORAL, SATURABLE, study
from tests.models import differences, evaluator_for, start_of


def objective_of(model, data, method="focei"):
    evaluator = evaluator_for(model, data, markov=True)
    return conditional_objective(evaluator, Settings(method, False, None, 0, 1e-11, "auto", 3, 1, 0)), start_of(
        evaluator
    )


def assert_gradient(objective, theta, tolerance=2e-4):
    objective.evaluate(theta)
    objective.accept()
    gradient = objective.evaluate(theta)[1]
    numeric = differences(lambda x: objective.evaluate(x)[0], theta)
    np.testing.assert_allclose(gradient, numeric, rtol=tolerance, atol=tolerance * np.abs(numeric).mean())


def two_endpoints():
    design = pn.regimen(200, [1, 4, 9, 20], endpoints=[1, 2], subjects=5)
    equations = ORAL + "effect = Emax * cp / (EC50 + cp)"
    return study(equations, "V + CL + EC50", design=design, formula={1: "DV ~ cp", 2: "DV ~ effect"}, endpoint="DVID")


def changed(**changes):
    model, data = occasions(8, subjects=5)
    return model.update(**changes), data


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (changed, "focei"),
        (lambda: changed(correlation=pn.CorCAR1(0.6, "~ TIME")), "focei"),
        (lambda: changed(lloq=1.5), "laplace"),
        (two_endpoints, "focei"),
    ],
    ids=["occasions", "autocorrelated", "censored", "two endpoints"],
)
def test_the_wide_loop_gives_the_sums_of_generated_code(make, method, monkeypatch):
    model, data = make()
    plain, theta = objective_of(model, data, method)
    value, _ = plain.evaluate(theta)
    information = plain.information()
    monkeypatch.setattr(joint_density, "FEWEST_DIRECTIONS", 1)
    wide, _ = objective_of(model, data, method)
    assert isinstance(wide._density._derivatives, WideLoop)
    assert wide.evaluate(theta)[0] == pytest.approx(value, rel=1e-11)
    assert wide.scores == pytest.approx(plain.scores, rel=1e-6, abs=1e-6)
    assert wide._density.sums.hessian == pytest.approx(plain._density.sums.hessian, rel=1e-8, abs=1e-8)
    assert wide.information() == pytest.approx(information, rel=1e-8, abs=1e-8)
    assert_gradient(wide, theta)


@pytest.mark.parametrize(
    ("equations", "varying"), [(ORAL, "ka + V + CL"), (SATURABLE, "ka + V + Vmax")], ids=["exact", "ode"]
)
@pytest.mark.parametrize("method", ["laplace", "agq"])
def test_third_derivatives_from_gradients(equations, varying, method, monkeypatch):
    monkeypatch.setattr(laplace.Laplace, "_are_gradients_cheaper", lambda _: True)
    assert_gradient(*objective_of(*study(equations, varying, subjects=6), method))


@pytest.mark.parametrize("make", [changed, lambda: study(subjects=5)], ids=["exact", "ode"])
def test_a_guided_search_ends_at_the_minimum(make, monkeypatch):
    monkeypatch.setattr(modes, "COSTLY", 0)
    evaluator = evaluator_for(*make())
    density = JointDensity(evaluator)
    search = modes.Modes(density)
    theta = start_of(evaluator)
    for step in (0.0, 0.2):  # from zero, and then from the predicted modes
        density.set_theta(theta + step)
        assert search.find(gain=10.0 * step)
        search.remember()
    assert search.find()
    assert search.guide.state.evaluations.all()
    found = search.u

    def joint(flat):
        u = flat.reshape(1, *found.shape)
        return density.at(u).sum(), density.gradients(u)[0].ravel()

    assert found.ravel() == pytest.approx(minimize(joint, np.zeros(found.size), jac=True).x, abs=1e-4)


@pytest.mark.parametrize(
    ("make", "method"),
    [(lambda: occasions(18, subjects=19), "focei"), (lambda: study(subjects=27), "laplace")],
    ids=["wide", "ode"],
)
def test_a_costly_fit_is_the_same_on_any_number_of_threads(make, method, monkeypatch):
    monkeypatch.setattr(modes, "COSTLY", 0)
    monkeypatch.setattr(laplace.Laplace, "_are_gradients_cheaper", lambda _: True)
    model, data = make()
    one, three = (pn.fit(model, data, method, multistart=0, threads=threads).estimate for threads in (1, 3))
    assert one.ofv == three.ofv
    assert np.array_equal(one.covariance, three.covariance)


def test_a_hopeless_step_fails_without_a_search():
    objective, theta = objective_of(*study(ORAL, "V + CL", subjects=4))
    objective.evaluate(theta)
    objective.accept()
    sigma = len(objective._density.design.theta_direction) - 1
    assert objective.evaluate(theta - 30 * np.eye(len(theta))[sigma])[0] == np.inf
    assert objective._modes.state.evaluations.max() <= 2


class Inversion(Struct):
    matrix: Floats2
    inverse: Floats2
    log_determinant: Floats


@Kernel
def factor_and_invert(w: Inversion, n: int) -> int:
    w.log_determinant[0] = cholesky(w.matrix, n)
    invert(w.matrix, n, w.inverse)
    return 0


@pytest.mark.parametrize("n", [1, 2, 5, 6, 7, 8, 33])
def test_cholesky_and_the_inverse(n):
    root = np.random.default_rng(n).normal(size=(n, 2 * n))
    matrix = root @ root.T
    w = Inversion(matrix=np.pad(matrix, (0, 2)), inverse=np.zeros((n + 2, n + 2)), log_determinant=np.zeros(1))
    factor_and_invert(w, n)
    assert np.tril(w.matrix) == pytest.approx(np.pad(np.linalg.cholesky(matrix), (0, 2)))
    assert w.inverse == pytest.approx(np.pad(np.linalg.inv(matrix), (0, 2)))
    assert w.log_determinant[0] == pytest.approx(np.linalg.slogdet(matrix)[1])
