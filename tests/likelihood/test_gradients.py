"""Each objective's gradient against finite differences of its value."""

import numpy as np
import pytest

import pynlmeode as pn
from pynlmeode.estimators.conditional.estimator import conditional_objective
from pynlmeode.estimators.lindstrom_bates.lme import LinearMixed
from pynlmeode.estimators.starts import Start
from pynlmeode.results.estimate import Settings
from tests.models import THEOPH, differences, evaluator_for, random_equations, regimen, start_of, theoph


def assert_gradient(model, data, method, tolerance=2e-4):
    evaluator = evaluator_for(model, data, markov=True)
    objective = conditional_objective(evaluator, Settings(method, False, None, 0, 1e-11, "auto", 3, 1, 0))
    theta = start_of(evaluator)
    objective.evaluate(theta)
    objective.accept()
    gradient = objective.evaluate(theta)[1]
    numeric = differences(lambda x: objective.evaluate(x)[0], theta)
    np.testing.assert_allclose(gradient, numeric, rtol=tolerance, atol=tolerance * np.abs(numeric).mean())


@pytest.mark.parametrize("seed", range(10))
def test_focei_gradient_on_random_models(seed):
    rng = np.random.default_rng(seed)
    text, start = random_equations(rng, linear=seed % 2 == 0)
    random = {"ID": rng.choice([pn.PdSymm, pn.PdDiag, pn.PdCompSymm, pn.PdIdent])("CL + V + ka ~ 1"), "OCC": "CL ~ 1"}
    model = pn.Model(
        "DV ~ y",
        text,
        fixed=["CL ~ log(WT / 70)"],
        random=random if seed % 3 else random["ID"],
        transform="log",
        error=rng.choice(["proportional", "combined", pn.VarPower(0.7)]),
        start=start | {"CL.log(WT / 70)": 0.75},
    )
    data = regimen(rng, subjects=5)
    data["DV"] = pn.predict(model, data) * rng.lognormal(0, 0.2, len(data))
    assert_gradient(model, data, "focei")


@pytest.mark.parametrize("method", ["fo", "foce", "focei", "laplace", "agq"])
@pytest.mark.parametrize(
    "changes",
    [
        {"error": "combined", "random": "ka + CL ~ 1", "fixed": "V ~ log(Wt / 70)", "start": {"cor(ka, CL)": 0.3}},
        {"correlation": pn.CorCAR1(0.3, "~ TIME"), "random": "CL + V ~ 1"},
        {"random": {"ID": "V ~ 1", "OCC": "CL ~ 1"}, "error": "combined"},
        {"random": "ka + CL + V ~ 1", "hold": {"sd(CL)": 0.3, "cor(ka, V)": 0.2}},
    ],
    ids=["combined", "autocorrelated", "occasions", "held"],
)
def test_gradient_of_each_method(method, changes):
    data = theoph()
    assert_gradient(THEOPH.update(**changes), data.assign(OCC=data.TIME > 6), method)


def test_gradient_of_laplace_without_interaction():
    assert_gradient(THEOPH.update(error="combined", random="ka + CL ~ 1"), theoph(), "laplace_nointer")


def test_focei_gradient_with_correlated_residuals_that_follow_the_prediction():
    assert_gradient(THEOPH.update(error="combined", correlation=pn.CorAR1(-0.3)), theoph(), "focei")


@pytest.mark.parametrize("method", ["laplace", "agq"])
@pytest.mark.parametrize("limit", [np.nan, -0.5])
def test_gradient_with_censoring(method, limit):
    data = theoph().assign(LIMIT=limit)
    data = data.assign(CENS=-1 * (data.DV > 9), DV=data.DV.clip(upper=9), LIMIT=data.LIMIT.where(data.DV <= 9))
    assert_gradient(THEOPH.update(error="combined", lloq=2, random="CL + V ~ 1"), data, method)


@pytest.mark.parametrize("reml", [False, True])
@pytest.mark.parametrize(
    "correlation", [None, pn.CorAR1(0.3), pn.CorARMA([0.3, 0.1], p=1, q=1), pn.CorARMA(0.3, p=1, fixed=True)]
)
def test_linear_mixed_model_against_dense_algebra(reml, correlation):
    model = THEOPH.update(random="ka + CL ~ 1", error="combined", correlation=correlation, start={"cor(ka, CL)": 0.2})
    evaluator = evaluator_for(model, theoph(), order=1)
    start = Start(evaluator)
    lme, variation = LinearMixed(evaluator, reml), start.theta[3:]
    evaluator.evaluate(start.theta)
    lme.linearise()
    value, gradient = lme.evaluate(variation)

    z, x, w = lme.matrix[:, :2], lme.matrix[:, 2:5], lme.matrix[:, 5]
    same, sd = evaluator.problem.subject[:, None] == evaluator.problem.subject, np.sqrt(evaluator.jets[:, 1, 0])
    lag = np.abs(np.subtract.outer(np.arange(132), np.arange(132)))
    ma = sum(correlation.value[1:]) if correlation else -0.3
    first = (1 + 0.3 * ma) * (0.3 + ma) / (1 + 2 * 0.3 * ma + ma**2)
    v = same * (
        z @ evaluator.problem.parameters.covariances(start.theta)[0] @ z.T
        + np.outer(sd, sd) * np.where(lag, first * 0.3 ** (lag - 1.0), 1)
    )
    information = x.T @ np.linalg.solve(v, x)
    r = w - x @ np.linalg.solve(information, x.T @ np.linalg.solve(v, w))
    assert value == pytest.approx(
        np.linalg.slogdet(v)[1] + r @ np.linalg.solve(v, r) + reml * np.linalg.slogdet(information)[1]
    )
    np.testing.assert_allclose(gradient, differences(lambda x: lme.evaluate(x)[0], variation), rtol=1e-5, atol=1e-6)
