"""The sampled objective's Hessian from differences along the directions, against differences in theta."""

import numpy as np
import pytest

import pynlmeode as pn
from pynlmeode import library
from pynlmeode.estimators.conditional.estimator import with_penalty
from pynlmeode.estimators.em import importance, search
from pynlmeode.estimators.em.hessian import ROUGH_REPLICATES, SampledHessian
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.likelihood.hessian import differenced
from pynlmeode.likelihood.importance.exact import ExactLikelihood
from pynlmeode.likelihood.importance.likelihood import ImportanceSampled
from pynlmeode.problem.problem import Problem
from pynlmeode.results.estimate import Settings
from tests.benchmarks.calls import occasions
from tests.benchmarks.designs import ORAL, study
from tests.models import evaluator_for, start_of

BLOCK = pn.PdSymm("ka + V + CL ~ 1")


def block(**changes):
    model, data = study(ORAL, "ka + V + CL", subjects=11, times=[1, 4, 12], random=BLOCK)
    return model.update(**changes), data


def in_classes():
    model, data = block()
    return model.replace(fixed=["ka + V ~ 1", "CL ~ MIX"], mixture={"slow": 0.4, "fast": 0.6}), data


@pytest.mark.parametrize(
    ("make", "priors"),
    [
        (block, None),
        (lambda: block(hold={"cor(ka, V)": 0.3}), {"CL": pn.Normal(3, 0.5)}),
        (lambda: study(subjects=4), None),
        (lambda: occasions(3, subjects=5), None),
        (in_classes, None),
    ],
    ids=["block", "curved root and a prior", "ode", "occasions", "mixture"],
)
def test_the_hessian_is_that_of_the_sample(make, priors):
    model, data = make()
    problem = Problem(model, data)
    theta = start_of(evaluator_for(*block())) if model.mixture else start_of(evaluator_for(model, data))
    if model.mixture:
        theta = np.insert(theta, [3, len(theta)], [0.4, 0.2])
    exact = ExactLikelihood(problem, theta, Numerics(1e-8), np.random.default_rng(0))
    exact.adapt(theta, "")
    marginal = with_penalty(exact.marginal, problem.parameters, Settings("imp", False, None, 0, 0, "", 0, 1, 0, priors))
    marginal.evaluate(theta)
    theta = theta + 0.03  # away from where the draws were made
    steps = np.full(len(theta), 1e-4)
    hessian = SampledHessian(exact, marginal, theta, steps)
    assert hessian._by_directions
    expected = differenced(marginal.evaluate, theta, steps)
    scale = np.sqrt(np.abs(np.outer(expected.diagonal(), expected.diagonal())))
    by_directions = hessian._by_group(None, is_new=False).sum(axis=0)
    np.testing.assert_allclose(by_directions / scale, expected / scale, atol=2e-3)


def test_the_standard_errors_allow_for_the_kinks_of_a_random_duration(monkeypatch):
    equations = library.infusion("duration") + library.compartments(1) + library.linear_elimination()
    start = {"D0": 2.0, "CL": 4, "V": 40, "sigma": 0.12, "sd(D0)": 0.3, "sd(CL)": 0.3, "sd(V)": 0.3}
    model = pn.Model("DV ~ cp", equations, random="D0 + CL + V ~ 1", transform="log", start=start)
    design = pn.regimen(100, [2, 3, 12], subjects=80)
    data = pn.simulate(model, design.assign(RATE=-2 * (design["AMT"] > 0)), seed=3)

    def errors():
        return pn.fit(model, data, "imp", covariance="hessian", multistart=0).estimates["se"]

    along_directions = errors()
    monkeypatch.setattr(ImportanceSampled, "has_fewer_directions", False)
    np.testing.assert_allclose(along_directions, errors(), rtol=0.03)


def test_a_saddle_along_the_directions_is_not_believed(monkeypatch):
    model, data = study(ORAL, "V + CL", subjects=20)

    def fit():
        return pn.fit(model, data, "imp", covariance="hessian", multistart=0)

    expected = fit().estimates["se"]
    by_group = SampledHessian._by_group
    monkeypatch.setattr(SampledHessian, "_by_group", lambda *args, **options: -by_group(*args, **options))
    found = fit()
    assert found.converged
    np.testing.assert_allclose(found.estimates["se"], expected, rtol=0.03)


def test_with_many_parameters_a_false_saddle_costs_the_search_no_hessian_of_the_whole_sample(monkeypatch):
    monkeypatch.setattr("pynlmeode.estimators.em.hessian.MANY_PARAMETERS", 3)
    model, data = study(ORAL, "V + CL", subjects=20)
    expected = pn.fit(model, data, "imp", covariance=None, multistart=0)
    shares = []
    by_group = SampledHessian._by_group
    monkeypatch.setattr(
        SampledHessian, "_by_group", lambda self, share, is_new: shares.append(share) or -by_group(self, share, is_new)
    )
    found = pn.fit(model, data, "imp", covariance=None, multistart=0)
    assert found.converged
    assert found.ofv == pytest.approx(expected.ofv, abs=0.05)
    assert shares
    assert None not in shares


def test_imprecision_alone_brings_no_second_search(monkeypatch):
    model, data = study(ORAL, "V + CL", subjects=20)
    monkeypatch.setattr(importance, "SE_ERROR", 1e-9)
    monkeypatch.setattr(search, "_annealed", lambda *arguments: pytest.fail("searched again"))
    with pytest.warns(pn.ConvergenceWarning, match="a standard error has a Monte Carlo error"):
        assert pn.fit(model, data, "imp").converged


def test_a_noisy_hessian_costs_the_search_little_and_is_owned_up_to_in_the_standard_errors(monkeypatch):
    model, data = study(ORAL, "V + CL", subjects=20)
    monkeypatch.setattr(importance, "SEARCH_SE_ERROR", 1e-9)
    monkeypatch.setattr(importance, "SE_ERROR", 1e-9)
    replicates = []
    by_group = SampledHessian._by_group
    monkeypatch.setattr(SampledHessian, "_by_group", lambda *a, **k: replicates.append(1) or by_group(*a, **k))
    assert pn.fit(model, data, "imp", covariance=None, multistart=0).converged
    assert len(replicates) == ROUGH_REPLICATES
    with pytest.warns(pn.ConvergenceWarning, match="a standard error has a Monte Carlo error"):
        pn.fit(model, data, "imp", multistart=0)
