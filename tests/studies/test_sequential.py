"""The approaches by likelihood. On a linear model each has a normal likelihood that can be written down."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize, stats

import pynlmeode as pn
from tests.benchmarks.midazolam import PD, PK

CUTS = ["PPP", "PPP&D", "IPP", "IPPSE"]
LEVEL = pn.Model("DV ~ a", random="a ~ 1")
EFFECT = pn.Model("DV ~ b + a * x", random="b ~ 1")
X = np.array([0.0, 1.0, 2.0])


@pytest.fixture(scope="module")
def linear():
    """Subject 0 has no PK rows and subject 1 no PD rows; the PD rows come in the opposite order."""
    rng, n = np.random.default_rng(4), 14
    a, b = rng.normal([[2], [1]], 1, (2, n))
    pk = pd.DataFrame({"ID": np.repeat(range(1, n), 2), "DVID": 1, "x": 0.0})
    pd_rows = pd.DataFrame({"ID": np.repeat([*range(n - 1, 1, -1), 0], 3), "DVID": 2, "x": np.tile(X, n - 1)})
    pk["DV"] = rng.normal(a[pk.ID], 0.7)
    pd_rows["DV"] = rng.normal(b[pd_rows.ID] + a[pd_rows.ID] * pd_rows.x, 0.5)
    return pd.concat([pk, pd_rows], ignore_index=True)


@pytest.fixture(scope="module")
def rats():
    return pn.datasets.load("midazolam")


def written_down(data, approach, mu, omega, sigma):
    """Minus the log-likelihood, as a function of b, sd(b) and sigma[2]."""
    subjects = []
    for _, rows in data.groupby("ID"):
        y, z = (rows.DV[kind == rows.DVID].to_numpy() for kind in (1, 2))
        variance = 1 / (omega**-2 + len(y) / sigma**2)
        mode = variance * (mu / omega**2 + y.sum() / sigma**2)
        if len(z):  # given y, a linear model's PPP&D is its IPPSE
            subjects.append((z, *{"PPP": (mu, omega**2), "IPP": (mode, 0)}.get(approach, (mode, variance))))

    def objective(p):
        own = p[1] ** 2 + p[2] ** 2 * np.eye(3)
        return -sum(stats.multivariate_normal.logpdf(z, p[0] + m * X, own + v * np.outer(X, X)) for z, m, v in subjects)

    return objective


@pytest.mark.parametrize("method", ["focei", "lb"])
@pytest.mark.parametrize("approach", CUTS)
def test_each_approach_maximises_its_own_likelihood(linear, approach, method):
    found = pn.sequential.fit(LEVEL, EFFECT, linear, approach, method=method).estimates["estimate"]
    assert list(found.index) == ["a", "sd(a)", "sigma[1]", "b", "sd(b)", "sigma[2]"]
    objective = written_down(linear, approach, *found[:3])
    assert objective(found[3:].to_numpy()) == pytest.approx(optimize.minimize(objective, [1, 1, 0.5]).fun, abs=1e-3)


def test_sim_is_the_joint_model(linear):
    joint = pn.Model({1: "DV ~ a", 2: "DV ~ b + a * x"}, endpoint="DVID", random=pn.PdDiag("a + b ~ 1"))
    renamed = linear.assign(KIND=linear.DVID.map({1: "conc", 2: "eeg"})).drop(columns="DVID")
    found = pn.sequential.fit(LEVEL, EFFECT, renamed, "SIM", endpoint="KIND", keys=("conc", "eeg"))
    assert found.pd.ofv == pytest.approx(pn.fit(joint, linear).ofv, abs=1e-3)
    assert found.pk is found.pd and found.pk_uncertainty and "sigma[eeg]" in found.estimates.index


def test_imputation_adds_the_variance_that_the_pk_estimate_passes_on():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"DVID": np.repeat([1, 2], [20, 60]), "DV": rng.normal(3, 1, 80)})
    models = pn.Model("DV ~ a", start={"a": 1}), pn.Model("DV ~ b + 2 * a", start={"b": 1})
    plain, pooled = (pn.sequential.fit(*models, data, "IPP", imputations=n, covariance="hessian") for n in (0, 200))
    y, z = data.DV[:20], data.DV[20:]
    assert plain.estimates.se["b"] == pytest.approx((z.var(ddof=0) / 60) ** 0.5, rel=1e-3)
    assert pooled.estimates.se["b"] == pytest.approx((z.var(ddof=0) / 60 + 4 * y.var(ddof=0) / 20) ** 0.5, rel=0.12)
    assert (plain.pk_uncertainty, pooled.pk_uncertainty) == (False, True)
    assert "do not carry" in str(plain.summary()) and "Rubin's rules" in str(pooled.summary())


@pytest.mark.filterwarnings("ignore:The covariance of CL")
@pytest.mark.parametrize("approach", CUTS)
def test_the_pd_data_cannot_touch_the_pk_fit(rats, approach):
    altered = rats.assign(DV=rats.DV.where(rats.DVID != 2, 1.3 * rats.DV + 5))
    altered = altered[(altered.DVID != 2) | ((altered.TIME % 10 == 0) & (altered.ID != 3))]
    first, second = (pn.sequential.fit(PK, PD, data, approach) for data in (rats, altered))
    assert first.pk.estimates.equals(second.pk.estimates) and first.pk.ofv == second.pk.ofv
    assert second.estimates.estimate["Emax"] > 1.2 * first.estimates.estimate["Emax"]


@pytest.mark.filterwarnings("ignore:The covariance of CL")
def test_subjects_match_by_label_not_by_position(rats):
    backwards = pn.fit(PK, rats[rats.DVID != 2].sort_values("ID", ascending=False, kind="stable"))
    reused, usual = (pn.sequential.fit(pk, PD, rats, "IPP") for pk in (backwards, PK))
    assert reused.pd.ofv == pytest.approx(usual.pd.ofv, abs=0.01)


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
@pytest.mark.parametrize(
    ("equations", "start"),
    [
        ("d/dt(ce) = ke0 * (cp - ce)\neffect = E0 * (1 + ce / (C50 + ce))", {"ke0": 0.5}),
        ("d/dt(effect) = kout * (E0 * (1 + cp / (C50 + cp)) - effect)\neffect(0) = E0", {"kout": 0.5}),
    ],
    ids=["effect compartment", "turnover"],
)
def test_a_reused_fit_with_covariates_and_occasions_drives_a_pd_state(equations, start):
    times = np.array([0, 0.5, 1, 2, 4, 8])
    visit = pd.DataFrame({"TIME": np.r_[0, times[1:], times], "DVID": [0] + [1] * 5 + [2] * 6})
    visit = visit.assign(AMT=100.0 * (visit.DVID == 0), CMT=np.where(visit.DVID == 2, 2, 1)).sort_values(
        "TIME", kind="stable"
    )
    design = pd.concat(
        [visit.assign(ID=i, OCC=k, TIME=visit.TIME + 24 * k, WT=50 + 3 * i) for i in range(16) for k in range(2)],
        ignore_index=True,
    )
    pk = pn.Model(
        "log(DV) ~ log(cp)",
        "cp = x / V\nd/dt(x) = -CL * cp",
        fixed="CL ~ log(WT / 70)",
        random={"ID": pn.PdDiag("CL + V ~ 1"), "OCC": "CL ~ 1"},
        transform="log",
        start={"CL": 3, "V": 10, "sd(CL)": 0.3, "sd(V)": 0.3, "sd(CL | OCC)": 0.2, "sigma": 0.05}
        | {"CL.log(WT / 70)": 0.75},
    )
    start = start | {"E0": 10, "C50": 3, "sd(E0)": 0.2, "sigma": 0.3}
    effect = pn.Model("DV ~ effect", equations, random="E0 ~ 1", transform="log", start=start)
    truth = pn.sequential.joint(pk, effect)
    data = pn.simulate(truth, design, seed=1).drop(columns="SIM")
    first = pn.fit(pk, data[data.DVID != 2])
    for approach in ("PPP&D", "IPP", "IPPSE"):
        found = pn.sequential.fit(first, effect, data, approach)
        assert found.pk is first
        table = found.estimates.loc[list(start)[:3]]
        assert (np.abs(table.estimate - list(start.values())[:3]) < 3.5 * table.se).all(), approach
    assert pn.predict(found.model, data, output="V").dropna().iloc[0] == pytest.approx(first.estimates.estimate["V"])
    individual = pn.sequential.fit(first, effect, data, "IPP").pd.predict(output="cp")
    assert individual[data.DVID == 1].tolist() == pytest.approx(first.predict(output="cp").dropna().tolist(), rel=1e-5)


def test_one_table_across_approaches(linear):
    fits = [pn.sequential.fit(LEVEL, EFFECT, linear, approach) for approach in ("PPP", "IPP")]
    assert pn.sequential.compare(fits).loc["b", ("IPP", "upper")] == fits[1].estimates.upper["b"]


@pytest.mark.parametrize(
    ("pk", "effect", "options", "message"),
    [
        (LEVEL, EFFECT, {"approach": "PP"}, "approach must be one of"),
        (LEVEL, LEVEL, {}, "Both models define 'a'"),
        (LEVEL, EFFECT, {"keys": (1, 1)}, "Both models are for the rows"),
        (LEVEL, EFFECT, {"keys": (1, 3)}, "No observation has DVID = 3"),
        (LEVEL, EFFECT, {"endpoint": "KIND"}, "no column 'KIND'"),
        (LEVEL, EFFECT.update(correlation=pn.CorAR1()), {}, "its own residual correlation"),
        (LEVEL, EFFECT, {"approach": "SIM", "imputations": 5}, "needs a sequential approach"),
        (LEVEL.update(fixed="a ~ scale(ID)"), EFFECT, {}, "coded differently"),
    ],
)
def test_refusals(linear, pk, effect, options, message):
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        pn.sequential.fit(pk, effect, linear, **options)


def test_a_fit_of_other_subjects_is_refused(linear):
    others = pn.fit(LEVEL, linear[linear.DVID == 1].assign(ID=linear.ID + 100))
    with pytest.raises(pn.DataError, match="none of this data's values of ID"):
        pn.sequential.fit(others, EFFECT, linear, "IPP")


def test_ipp_needs_the_modes_of_all_who_have_pk_rows(linear):
    some = pn.fit(LEVEL, linear.query("DVID == 1 and ID != 5"))
    for approach in ("IPP", "IPPSE"):
        with pytest.raises(pn.DataError, match="PK observations of ID 5, but the PK fit has none"):
            pn.sequential.fit(some, EFFECT, linear, approach)
    unmeasured = linear.assign(MDV=1 * linear.eval("DVID == 1 and ID == 5"))
    assert pn.sequential.fit(some, EFFECT, unmeasured, "IPP").converged
    assert pn.sequential.fit(some, EFFECT, linear.query("DVID == 2"), "IPP").converged


def test_the_joint_model_starts_at_the_pooled_estimates(linear):
    found = pn.sequential.fit(LEVEL, EFFECT.update(transform="log"), linear, "IPP", imputations=3)
    start, pooled = found.model.start, found.estimates["estimate"]
    assert [np.exp(start["log(b)"]), start["sigma[2]"]] == pytest.approx([pooled["b"], pooled["sigma[2]"]])


@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_a_diffusion_is_held_at_its_estimate():
    start = {"k": 0.2, "s": 0.5, "sigma": 0.2}
    pk = pn.Model("DV ~ x", "d/dt(x) = -k * x\ndiffusion(x) = s", transform="log", start=start)
    effect = pn.Model("DV ~ b", start={"b": 1, "sigma": 0.1})
    design = pn.regimen(10, range(1, 9), subjects=8, endpoints=[1, 2])
    found = pn.sequential.fit(pk, effect, pn.simulate(pn.sequential.joint(pk, effect), design, seed=1))
    assert found.pd.estimates.estimate["s"] == pytest.approx(found.pk.estimates.estimate["s"])


@pytest.mark.parametrize("approach", ["IPP", "PPP&D"])
def test_a_pd_model_may_state_its_distribution(approach):
    """With exposure all but known and a rate proportional to it, the estimate is total count / total exposure."""
    rng = np.random.default_rng(3)
    exposure = np.repeat(rng.normal(10, 1, 12), 4)
    pk_rows = pd.DataFrame({"ID": np.repeat(np.arange(12), 4), "DVID": 1, "DV": rng.normal(exposure, 0.01)})
    pd_rows = pk_rows.assign(DVID=2, DV=rng.poisson(0.5 * exposure))
    data = pd.concat([pk_rows, pd_rows]).sort_values("ID", kind="stable", ignore_index=True)
    pk = pn.Model("DV ~ cp", "cp = level", start={"level": 10}, random="level ~ 1 | ID")
    counts = pn.Model("DV ~ Poisson(slope * cp)", start={"slope": 1}, transform="log")
    found = pn.sequential.fit(pk, counts, data, approach, threads=1)
    expected = pd_rows["DV"].sum() / pk_rows["DV"].sum()
    assert found.estimates.loc["slope", "estimate"] == pytest.approx(expected, rel=1e-3)
    assert found.model.endpoints[1].error is None
