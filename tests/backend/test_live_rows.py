"""The linear solver's short cuts change no bit of a result: skipped zeros, generated code, and a lane's neighbours."""

import numpy as np
import pytest

from pynlmeode.backend import products, system
from pynlmeode.backend.kernels.engine import IS_SPARSE
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.problem.problem import Problem
from tests.benchmarks.calls import occasions


@pytest.fixture(scope="module")
def problem():
    """Subjects leave at different times, so that the lanes are on different occasions."""
    model, data = occasions(9, subjects=11)
    return Problem(model, data[24 * (1 + data.ID % 9) > data.TIME])


def solved(problem, one_by_one=False, solver="auto"):
    system.compiled.cache_clear()
    evaluator = Evaluator(problem, 2, Numerics(1e-11, solver, threads=1), variance=False)
    rng = np.random.default_rng(0)
    theta = np.log(rng.uniform(1, 5, problem.parameters.size))
    eta = rng.normal(0, 1, evaluator.eta.shape)
    evaluator.evaluate(theta, eta)
    for subjects in np.arange(problem.n_subjects).reshape((-1, 1) if one_by_one else (1, -1)):
        evaluator.solve_some(0, subjects)
    return evaluator


def test_skipping_zeros_agrees_with_the_integrator(problem):
    evaluator = solved(problem)
    assert evaluator._solvers[0]._engines[0].exponential.counts[IS_SPARSE]
    assert evaluator.jets == pytest.approx(solved(problem, solver="explicit").jets, rel=1e-7, abs=1e-9)


def test_no_short_cut_changes_a_bit(problem, monkeypatch):
    sparse = solved(problem).jets
    assert np.array_equal(solved(problem, one_by_one=True).jets, sparse)
    monkeypatch.setattr(products, "FEWEST_FOR_LIVE_ROWS", 1000)
    assert np.array_equal(solved(problem).jets, sparse)
    monkeypatch.setattr(products, "USES_BEFORE_CODE", 0)
    generated = solved(problem)
    assert generated.system.tables.propagator.p_times_p.code
    assert np.array_equal(generated.jets, sparse)
    quick_code = generated.system.tables.propagator.p_times_p.code
    monkeypatch.setattr(products, "USES_BEFORE_OPTIMISING", 0)
    monkeypatch.setattr(products, "MAX_OPTIMISED_PRODUCTS", 10**6)
    optimised = solved(problem)
    assert optimised.system.tables.propagator.p_times_p.code not in (0, quick_code)
    assert np.array_equal(optimised.jets, sparse)
