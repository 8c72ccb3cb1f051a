"""A sequential result, wherever a fit goes. The oracles are each stage's own fit, and the joint model."""

import pickle

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn

APPROACHES = ["SIM", "PPP", "PPP&D", "IPP", "IPPSE"]
LEVEL = pn.Model("DV ~ a", random="a ~ 1", start={"a": 2, "sd(a)": 1, "sigma": 0.7})
EFFECT = pn.Model("DV ~ b + a * TIME", random="b ~ 1", start={"b": 1, "sd(b)": 1, "sigma": 0.5})
CURVED = EFFECT.update(formula="DV ~ b + a * TIME + c * TIME^2", start={"c": 0.1})


@pytest.fixture(scope="module")
def data():
    """Subject 0 has no PK rows, and subject 1 no PD rows."""
    design = pd.DataFrame(
        [(i, t, k) for i in range(20) for t in range(3) for k in (1, 2)], columns=["ID", "TIME", "DVID"]
    )
    design = design.query("not (ID == 0 and DVID == 1) and not (ID == 1 and DVID == 2)")
    return pn.simulate(pn.sequential.joint(LEVEL, EFFECT), design, seed=1).drop(columns="SIM")


@pytest.fixture(scope="module", params=APPROACHES)
def result(request, data):
    return pn.sequential.fit(LEVEL, EFFECT, data, request.param)


def test_each_row_has_the_predictions_and_residuals_of_its_own_stage(result, data):
    table = result.table()
    for key, stage in ((1, result.pk), (2, result.pd)):
        rows = data.index[key == data.DVID]
        columns = ["IPRED", "IWRES"]
        np.testing.assert_allclose(table.loc[rows, columns], stage.table().loc[rows, columns], atol=1e-6)
        np.testing.assert_allclose(result.resid[rows], stage.resid[rows], atol=1e-6)
    np.testing.assert_allclose(table.CWRES[data.DVID == 1], result.pk.table().CWRES[data.DVID == 1], atol=1e-6)
    np.testing.assert_allclose(table.PRED, pn.predict(result.model, data))
    assert result.shrinkage["sd(a)"] == result.pk.shrinkage["sd(a)"]
    assert result.random_effects["ID"].at[5, "a"] == result.pk.random_effects["ID"].at[5, "a"]
    assert result.random_effects_cov["ID"][5].at["b", "b"] == result.pd.random_effects_cov["ID"][5].at["b", "b"]
    assert result.bse["b"] == result.pd.bse["b"] and result.bse["a"] == result.pk.bse["a"]
    pd.testing.assert_frame_equal(result.intervals().sort_index(), result.estimates.sort_index())


def test_simulations_are_of_the_joint_model(result, data):
    pd.testing.assert_frame_equal(pn.simulate(result, seed=1), pn.simulate(result.model, data, seed=1))
    pd.testing.assert_frame_equal(pn.vpc(result, n=20), pn.vpc(result.model, data, n=20))
    assert pn.npde(result, n=50).NPDE.notna().all()


def test_the_figures_show_both_endpoints(data):
    result = pn.sequential.fit(LEVEL, EFFECT, data, "PPP")
    for name in ("goodness_of_fit", "qq", "acf", "individuals", "data", "vpc", "npde"):
        assert set(getattr(pn.plot, name)(result).table["DVID"].astype(int)) == {1, 2}, name
    assert {"eta(a)", "eta(b)"} <= set(pn.plot.random_effects(result).table)


def test_it_is_saved_and_pickled_whole(result, tmp_path):
    result.save(tmp_path / "a.fit")
    for again in (pn.load(tmp_path / "a.fit"), pickle.loads(pickle.dumps(result))):
        assert isinstance(again, pn.sequential.SequentialFit)
        assert str(again.summary()) == str(result.summary())
        pd.testing.assert_frame_equal(again.table(), result.table())
        assert (again.pk is again.pd) == (result.approach == "SIM")


def test_anova_tests_the_pd_stages(result, data):
    pk = LEVEL if result.approach == "SIM" else result.pk
    larger = pn.sequential.fit(pk, CURVED, data, result.approach)
    pd.testing.assert_frame_equal(pn.anova(result, larger), pn.anova(result.pd, larger.pd))
    assert pn.anova(larger, terms="c").p.item() == pytest.approx(pn.anova(larger.pd, terms="c").p.item())
    assert pn.compare(result, larger).at["sd(a)", "1"].startswith(f"{result.estimates.estimate['sd(a)']:.4g}")


def test_likelihoods_given_other_pk_stages_are_not_compared(data):
    first = pn.sequential.fit(LEVEL, EFFECT, data, "IPP")
    other_pk = LEVEL.update(hold={"sigma": 1})
    for other in (pn.sequential.fit(LEVEL, CURVED, data, "PPP"), pn.sequential.fit(other_pk, CURVED, data, "IPP")):
        with pytest.raises(pn.ModelError, match="under one approach and with one PK fit"):
            pn.anova(first, other)
        assert pn.compare(first, other).at["AIC", "2"] == "not comparable"


@pytest.mark.parametrize("call", [pn.refit, pn.profile, pn.importance_likelihood])
def test_what_would_make_it_a_joint_fit_is_refused(data, call):
    with pytest.raises(pn.ModelError, match="has two stages"):
        call(pn.sequential.fit(LEVEL, EFFECT, data, "IPP"))


@pytest.fixture(scope="module")
def two_means():
    """b is estimated by mean(z) - 2 mean(y), which has a closed-form variance."""
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"DVID": np.repeat([1, 2], [20, 60]), "DV": rng.normal(3, 1, 80)})
    return pn.Model("DV ~ a", start={"a": 1}), pn.Model("DV ~ b + 2 * a", start={"b": 1}), data


def test_imputations_give_the_covariance_between_the_stages(two_means, tmp_path):
    result = pn.sequential.fit(*two_means, "IPP", imputations=100, covariance="hessian")
    covariance = result.cov_params()
    assert covariance.at["a", "b"] == pytest.approx(-2 * covariance.at["a", "a"], rel=0.15)
    assert np.linalg.eigvalsh(result.cov_params(everything=True)).min() > 0
    assert result.bse["b"] == pytest.approx(result.estimates.se["b"])
    result.save(tmp_path / "a.fit")
    pd.testing.assert_frame_equal(pn.load(tmp_path / "a.fit").cov_params(), covariance)


def test_the_bootstrap_carries_the_pk_uncertainty(two_means):
    result = pn.sequential.fit(*two_means, "IPP")
    study = pn.bootstrap(result, n=100, seed=1)
    sigma = result.estimates.estimate
    expected = (sigma["sigma[2]"] ** 2 / 60 + 4 * sigma["sigma[1]"] ** 2 / 20) ** 0.5
    assert study.summary().sd["b"] == pytest.approx(expected, rel=0.2)  # three Monte Carlo SEs
    assert expected > 2 * result.estimates.se["b"]


@pytest.mark.parametrize("kind", ["parametric", "case"])
def test_a_replicate_is_fitted_in_two_stages(result, kind, tmp_path):
    study = pn.bootstrap(result, 1, kind, seed=1, checkpoint=tmp_path)
    direct = pn.sequential.fit(LEVEL, EFFECT, study.data(1), result.approach).estimates.estimate
    np.testing.assert_allclose(study.draws().iloc[0][direct.index], direct, rtol=5e-3)
    assert pn.bootstrap(result, 1, kind, checkpoint=tmp_path).draws().equals(study.draws())


def test_a_pk_fit_of_other_rows_serves_all_but_the_bootstrap(data):
    pk = pn.fit(LEVEL, data.query("DVID == 1"))
    result = pn.sequential.fit(pk, EFFECT, data.query("DVID == 2"), "IPP")
    np.testing.assert_allclose(result.fitted(), result.pd.fitted())
    assert len(pn.plot.goodness_of_fit(result).table) == len(pn.vpc(result, n=20).query("statistic == '50%'")) * 19
    with pytest.raises(pn.ModelError, match="other observations than the data's PK rows"):
        pn.bootstrap(result, 2)


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_with_a_residual_correlation_it_is_a_fit_of_the_pd_rows(data):
    result = pn.sequential.fit(LEVEL, EFFECT.update(correlation=pn.CorAR1()), data, "IPP")
    np.testing.assert_allclose(result.residuals(kind="normalized"), result.pd.residuals(kind="normalized"), atol=1e-6)
    assert list(pn.bootstrap(result, 2, "case", seed=1).summary().index) == list(result.estimates.index)
    with pytest.raises(pn.ModelError, match='Use kind="case"'):
        pn.bootstrap(result, 2)


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
@pytest.mark.parametrize("approach", APPROACHES[1:])
def test_a_pk_mixture_keeps_each_stages_classes(data, approach):
    pk = LEVEL.update(mixture={"low": 0.5, "high": 0.5}, fixed="a ~ MIX", start={"a": 8, "a.MIX[T.low]": -6})
    data = data.assign(DV=data.DV + 6 * (data.ID % 2) * data.TIME.where(data.DVID == 2, 1))
    result = pn.sequential.fit(pk, EFFECT, data, approach)
    for key, stage in ((1, result.pk), (2, result.pd)):
        rows = data.index[key == data.DVID]
        np.testing.assert_allclose(result.fitted()[rows], stage.fitted()[rows], atol=1e-6)
        np.testing.assert_allclose(result.predict()[rows], stage.fitted()[rows], atol=1e-6)
    assert result.classes.loc[3].equals(result.pk.classes.loc[3])
