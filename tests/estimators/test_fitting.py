"""What a fit must notice, refuse and be indifferent to."""

import math
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
from scipy import integrate, optimize, stats

import pynlmeode as pn
from pynlmeode.backend.system import compiled
from pynlmeode.estimators.diagnosis import diagnose
from pynlmeode.estimators.optimizer import Coordinates, minimize
from pynlmeode.problem.problem import Problem
from tests.benchmarks.designs import study
from tests.models import ORAL, THEOPH, records, theoph, theoph_nlme

EVERY_METHOD = pytest.mark.parametrize("method", ["focei", "foce", "fo", "laplace", "agq", "lb"])


@pytest.fixture(scope="module")
def base():
    return pn.fit(THEOPH, theoph())


def lines(seed=0, groups=30, size=6, slope_sd=0.5):
    rng, group, x = np.random.default_rng(seed), np.repeat(np.arange(groups), size), np.tile(np.arange(size), groups)
    y = (
        3
        + rng.normal(0, 1, groups)[group]
        + (1 + rng.normal(0, slope_sd, groups)[group]) * x
        + rng.normal(0, 0.7, len(x))
    )
    return pd.DataFrame({"ID": group, "x": x, "y": y})


@EVERY_METHOD
@pytest.mark.parametrize("correlation", [None, pn.CorAR1()])
def test_every_method_is_exact_for_a_linear_model(method, correlation):
    data = lines()
    fit = pn.fit(pn.Model("y ~ a + b * x", random="a + b ~ 1", correlation=correlation), data, method)
    z, lags = np.c_[np.ones(6), np.arange(6)], np.abs(np.subtract.outer(np.arange(6), np.arange(6)))

    def minus_log_likelihood(v):
        root = np.array([[v[2], 0], [v[3], v[4]]])
        cov = z @ root @ root.T @ z.T + v[5] ** 2 * (np.tanh(v[6]) if correlation else 0.0) ** lags
        return -stats.multivariate_normal(z @ v[:2], cov).logpdf(data.y.to_numpy().reshape(-1, 6)).sum()

    oracle = optimize.minimize(minus_log_likelihood, [3, 1, 1, 0, 0.5, 0.7, 0])
    assert fit.llf == pytest.approx(-oracle.fun, abs=1e-5)
    np.testing.assert_allclose(fit.params, oracle.x[:2], atol=1e-3)
    sampled = pn.importance_likelihood(fit, 300)
    assert abs(sampled.llf - fit.llf) < 4 * sampled.llf_se < 1


@pytest.mark.parametrize("limit", [np.nan, 0.0])
def test_quadrature_and_importance_sampling_against_direct_integration(limit):
    data = pd.DataFrame(
        {"ID": [1, 1, 1, 2, 2, 2], "x": [0, 1, 3] * 2, "y": [5, 2.2, 1, 6, 3, 1], "CENS": [0, 0, 1, -1, 0, 1]}
    )
    model = pn.Model(
        "y ~ 5 * exp(-k * x)", random="k ~ 1", transform="log", start={"k": 0.6, "sd(k)": 0.5, "sigma": 0.8}
    )

    def density(eta, rows):
        error = stats.norm(5 * np.exp(-0.6 * np.exp(eta) * rows.x), 0.8)
        beyond = np.nan_to_num(error.cdf(rows.LIMIT))
        terms = np.select(
            [rows.CENS == 1, rows.CENS == -1], [error.cdf(rows.y) - beyond, error.sf(rows.y)], error.pdf(rows.y)
        )
        return np.prod(terms / (1 - beyond)) * stats.norm.pdf(eta, 0, 0.5)

    data["LIMIT"] = np.where(data.CENS < 0, np.nan, limit)
    exact = sum(math.log(integrate.quad(density, -4, 4, (rows,))[0]) for _, rows in data.groupby("ID"))
    fit = pn.fit(model, data, "agq", points=31, max_iter=0)
    assert fit.llf == pytest.approx(exact, abs=1e-6)
    sampled = pn.importance_likelihood(fit)
    assert abs(sampled.llf - exact) < 4 * sampled.llf_se < 0.05
    assert fit.table()["IWRES"].isna().tolist() == (data.CENS != 0).tolist()


def test_censoring_survives_a_far_tail():
    fit = pn.fit(pn.Model("y ~ a", start={"a": 100, "sigma": 1}, lloq=1), pd.DataFrame({"y": [0.0]}), max_iter=0)
    assert fit.ofv == pytest.approx(-2 * stats.norm.logcdf(-99), rel=1e-12)


@EVERY_METHOD
def test_threads_change_nothing(method):
    model = THEOPH.update(
        equations=ORAL.replace("CL * cp", "CL * cp / (1 + cp / 300)"), error="combined", random="CL ~ 1"
    )
    data = pd.concat(
        [theoph().assign(ID=lambda d, k=k: d.ID + 20 * k, DV=lambda d, k=k: d.DV + k / 10) for k in range(3)]
    )
    one, three = (pn.fit(model, data, method, threads=threads) for threads in (1, 3))
    assert one.ofv == three.ofv
    pd.testing.assert_frame_equal(one.estimates, three.estimates, check_exact=True)


def test_fits_in_several_threads_at_once():
    models = [THEOPH.update(formula=f"DV ~ cp + {k / 100}") for k in range(4)]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda model: pn.fit(model, theoph()).ofv, models))
    assert together == [pn.fit(model, theoph()).ofv for model in models]


def test_a_refit_compiles_nothing_and_leaves_the_data_alone(base):
    data, before = theoph(), compiled.cache_info().misses
    assert pn.fit(THEOPH.update(start={"ka": 2}), data).ofv == pytest.approx(base.ofv, abs=1e-4)
    assert compiled.cache_info().misses == before
    pd.testing.assert_frame_equal(data, theoph())


@pytest.mark.parametrize("method", ["focei", "lb"])
@pytest.mark.parametrize("transform", ["log", "identity"])
@pytest.mark.parametrize("solver", ["auto", "explicit"])
def test_changing_units_only_rescales(method, transform, solver):
    model, data = THEOPH.update(transform=transform, random=pn.PdDiag("CL + V ~ 1"), error="combined"), theoph()
    usual = pn.fit(model, data, method, solver=solver)
    other = data.assign(AMT=data.AMT * 1e6, DV=data.DV * 1e9, TIME=data.TIME / 24)
    scaled = pn.fit(model.update(start={"ka": 36, "CL": 0.0648, "V": 0.031}), other, method, solver=solver)
    assert scaled.ofv == pytest.approx(usual.ofv + 2 * usual.nobs * math.log(1e9), abs=1e-3)
    np.testing.assert_allclose(scaled.estimates["rse"], usual.estimates["rse"], rtol=0.005)


def test_a_tighter_tolerance_gives_the_same_optimum(base):
    for rtol in (1e-6, 1e-10):
        assert pn.fit(THEOPH, theoph(), solver="explicit", rtol=rtol).ofv == pytest.approx(base.ofv, abs=1e-3)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_a_fit_cut_short_says_so(method):
    with pytest.warns(pn.ConvergenceWarning, match="not converged.*max_iter = 1"):
        fit = pn.fit(THEOPH, theoph(), method, max_iter=1)
    assert not fit.converged
    assert "NOT CONVERGED" in str(fit.summary())


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_a_variance_comes_back_from_zero(method):
    reference = pn.fit(THEOPH, theoph(), method)
    assert pn.fit(THEOPH.update(start={"sd(ka)": 1e-7}), theoph(), method).ofv == pytest.approx(reference.ofv, abs=1e-3)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_boundaries_are_flagged(method):
    data = lines(slope_sd=0)
    data["y"] -= data.groupby("ID").y.transform(lambda y: np.polyfit(range(6), y, 1)[0] * (np.arange(6) - 2.5))
    with pytest.warns(pn.ConvergenceWarning, match=r"At zero: sd\(b\)"):
        fit = pn.fit(pn.Model("y ~ a + b * x", random=pn.PdDiag("a + b ~ 1")), data, method)
    assert fit.converged
    assert fit.estimates["se"].isna().tolist() == [False, False, False, True, False]
    data["y"] *= 1 + 0.2 * data.x
    with pytest.warns(pn.ConvergenceWarning, match=r"1 or -1: cor\(a, b\)"):
        pn.fit(pn.Model("y ~ a + b * x", random="a + b ~ 1"), data, method)


@pytest.mark.parametrize(
    ("name", "limits", "start"), [("ka", (0.5, 1.2), 1), ("sd(V)", (0.3, None), 0.4), ("sigma", (0, 0.5), 0.4)]
)
def test_a_bound_that_is_reached_acts_as_a_held_value(name, limits, start):
    with pytest.warns(pn.ConvergenceWarning, match="At a bound: " + name.replace("(", r"\(").replace(")", r"\)")):
        bounded = pn.fit(THEOPH.update(bounds={name: limits}, start={name: start}), theoph())
    held = pn.fit(THEOPH.update(hold={name: limits[1] or limits[0]}), theoph())
    assert bounded.converged
    pd.testing.assert_frame_equal(bounded.estimates, held.estimates, rtol=0.005)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_parameters_that_cannot_be_told_apart_are_named(method):
    with pytest.warns(pn.ConvergenceWarning, match="cannot tell CL, V and F apart"):
        fit = pn.fit(THEOPH.update(equations=ORAL + "f(depot) = F", start={"F": 0.9}), theoph(), method)
    assert fit.estimates["se"].isna().to_dict() == {name: name in ("CL", "V", "F") for name in fit.estimates.index}


@pytest.mark.parametrize("method", ["focei", "lb"])
@pytest.mark.parametrize(
    "changes", [{"hold": {"sd(CL)": 0.1}}, {"bounds": {"sd(V)": (None, 0.05)}}, {"hold": {"cor(CL, V)": 0.2}}]
)
@pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
def test_a_constrained_block_converges_even_where_it_is_singular(method, changes):
    fit = pn.fit(THEOPH.update(random="ka + CL + V ~ 1", **changes), theoph(), method)
    assert fit.converged
    for name, value in changes.get("hold", {}).items():
        cov = fit.cov_re["ID"]
        assert value == pytest.approx(cov.CL.CL**0.5 if "sd" in name else cov.CL.V / (cov.CL.CL * cov.V.V) ** 0.5)


def test_refit_carries_the_estimates_across_transforms_and_bounds(base):
    other = pn.refit(base, transform="identity", bounds={"V": (10, 30)}, max_iter=0)
    assert other.params.tolist() == pytest.approx([*np.exp(base.params)[:2], 30])
    assert pn.refit(base, max_iter=0).ofv == pytest.approx(base.ofv, abs=1e-6)
    bounded = pn.refit(base, bounds={"log(V)": (3.4, 3.5)})
    assert pn.profile(bounded, "V").loc["V", ["lower", "upper"]].tolist() == pytest.approx(np.exp([3.4, 3.5]))


def test_a_saddle_is_left():
    data = lines()
    fit = pn.fit(pn.Model("y ~ a + b^2 * x", random="a ~ 1", start={"a": 5.5, "b": 0}), data)
    assert fit.params["b"] ** 2 == pytest.approx(np.polyfit(data.x, data.y, 1)[0], rel=1e-4)


def test_the_flip_flop_twin_is_pointed_out():
    with pytest.warns(pn.ConvergenceWarning, match="Flip-flop"):
        pn.fit(THEOPH.update(random=pn.PdDiag("CL + V ~ 1"), start={"ka": 0.085, "V": 1.8}), theoph())


def test_a_better_mode_is_found_from_other_starts():
    model = pn.Model("y ~ k^3 - 3 * k", random="k ~ 1", start={"k": 0.3, "sd(k)": 2, "sigma": 0.1})
    fit = pn.fit(model, pd.DataFrame({"ID": [1], "y": [8.0]}), max_iter=0)
    assert 0.3 + fit.random_effects["ID"].iloc[0, 0] == pytest.approx(max(np.roots([1, 0, -3, -8]).real), abs=1e-3)


def test_multistart_leaves_a_local_optimum():
    x = np.linspace(0, 12, 80)
    data = pd.DataFrame({"x": x, "y": np.sin(1.9 * x) + 0.05 * np.cos(40 * x)})
    fit = pn.fit(pn.Model("y ~ sin(w * x)", start={"w": 1.2}, transform="log"), data, multistart=20)
    assert fit.estimates.at["w", "estimate"] == pytest.approx(1.9, abs=0.01)
    assert len(fit.estimate.attempts) > 10


def test_the_three_covariances_of_a_normal_mean():
    y = np.random.default_rng(0).gamma(2, size=50)
    data, e = pd.DataFrame({"ID": range(50), "y": y}), y - y.mean()
    scores = np.c_[e / e.var(), (e**2 / e.var() - 1) / e.std()]
    inverse = np.diag([e.var() / 50, e.var() / 100])
    expected = {
        "hessian": inverse,
        "score": np.linalg.inv(scores.T @ scores),
        "sandwich": inverse @ scores.T @ scores @ inverse,
    }
    for kind, matrix in expected.items():
        np.testing.assert_allclose(
            pn.fit(pn.Model("y ~ a", start={"a": 1}), data, covariance=kind).cov_params(True),
            matrix,
            rtol=0.002,
            atol=1e-5,
        )
    assert pn.fit(pn.Model("y ~ a", start={"a": 1}), data, covariance=None).bse.isna().all()


def test_profile_intervals_of_a_normal_sample():
    y = np.random.default_rng(0).normal(4, 2, 15)
    limits, cut = pn.profile(pn.fit(pn.Model("y ~ a", start={"a": 1}), pd.DataFrame({"y": y}))), stats.chi2.ppf(0.95, 1)
    half = y.std() * math.sqrt(math.expm1(cut / 15))
    assert limits.loc["a", ["lower", "upper"]].tolist() == pytest.approx([y.mean() - half, y.mean() + half], abs=2e-3)
    ratios = limits.loc["sigma", ["lower", "upper"]] / y.std()
    assert (15 * (2 * np.log(ratios) + ratios**-2 - 1)).tolist() == pytest.approx([cut, cut], abs=0.01)


def test_profile_of_every_kind_of_parameter():
    fit = pn.fit(THEOPH.update(random=pn.PdBlocked(["ka + CL ~ 1", "V ~ 1"])), theoph())
    for name, row in pn.profile(fit, ["log(CL)", "sd(V)", "cor(CL, ka)"], 0.9).iterrows():
        for side in ("lower", "upper"):
            assert pn.refit(fit, hold={name: row[side]}).ofv - fit.ofv == pytest.approx(2.7055, abs=0.01)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"lloq": 1}, {"method": "lb"}, "censored"),
        ({"lloq": 1}, {"method": "focei"}, "censored"),
        ({}, {"reml": True}, "REML"),
        ({}, {"method": "saem"}, "method must be"),
        ({"correlation": pn.CorCompSymm()}, {}, "CorCompSymm"),
        ({"bounds": {"ka": (1, 2)}}, {"method": "lb"}, "bounds"),
        ({"bounds": {"ka": (2, 3)}}, {}, "outside its bounds"),
        ({"start": {"CL": 3, "log(CL)": 1}}, {}, r"start gives both CL and log\(CL\)"),
        ({"hold": {"CL": 3, "log(CL)": 1}}, {}, "hold gives both"),
        ({"bounds": {"CL": (1, 9), "log(CL)": (0, 2)}}, {}, "bounds gives both"),
        ({"hold": {"ka": 1}, "bounds": {"ka": (2, 3)}}, {}, "ka is held at 1, outside"),
        ({"hold": {"ka": 2.5}, "bounds": {"log(ka)": (2, 3)}}, {}, "ka is held at 2.5, outside"),
        ({"hold": {"log(ka)": 2.5}, "bounds": {"ka": (2, 3)}}, {}, "ka is held at 12.18.*outside"),
        ({"hold": {"sd(V)": 0}, "bounds": {"sd(V)": (0.1, None)}}, {}, "held at 0, outside"),
        ({"hold": {"sigma": 2}, "bounds": {"sigma": (0, 1)}}, {}, "sigma is held at 2, outside"),
        ({"error": "proportional"}, {}, r"rows 1, 13, 25.*combined"),
        ({"error": pn.VarPower(0.5)}, {}, r"rows 1, 13, 25.*combined"),
        ({"formula": "log(DV + 1) ~ log(cp)"}, {}, r"rows 1, 13, 25"),
        ({"equations": ORAL.replace("- CL * cp", "+ CL * cp^2")}, {"max_iter": 0}, r"ID 1.*at time .*CL = 2\.7"),
        ({"formula": "log(DV) ~ log(cp)"}, {}, "positive response"),
        ({"equations": ORAL + "y = 2 * k", "start": {"k": 1}}, {}, "'k' does not affect"),
        ({"equations": ORAL + "f(depot) = Wt", "start": {"Wt": 1}}, {}, "both a parameter and a column"),
        ({"equations": ORAL + "f(depot) = WT"}, {}, "'WT' is not a column.*'Wt'"),
        ({"start": {"sigma.prop": 1}}, {}, "not a parameter"),
        ({"start": {"ka": -1}}, {}, "strictly between"),
        ({"fixed": "CL ~ Wt + I(2 * Wt)"}, {}, "aliased with Wt"),
        ({"start": [1, 2]}, {}, r"needs 3: \['ka', 'CL', 'V'\]"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        pn.fit(THEOPH.update(**changes), theoph(), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(DVID=1 + d.index % 2), "endpoint="),
        (lambda d: d.assign(CMT=np.where(d.EVID, 1, 1 + d.index % 2)), "endpoint="),
        (lambda d: d.assign(YTYPE=1 + d.index % 2), 'endpoint="YTYPE"'),
        (lambda d: d.assign(ADM=d.EVID * (1 + d.ID % 2)), "differ in ADM.*'CMT': 'ADM'"),
        (lambda d: d.assign(dur=d.EVID * 0.5), "'dur' gives a duration.*'TINF': 'dur'"),
        (lambda d: d.assign(RATE=0, TINF=d.EVID * 0.5), "'TINF' gives a duration"),
        (lambda d: d.assign(BLQ=1 * (d.DV < 1)), "lloq="),
        (lambda d: d.assign(LIMIT=0, DV=d.DV.mask(d.index == 13, -0.1)), r"pass LIMIT.*row 13 \(ID 2\)"),
        (lambda d: d.assign(DV=d.DV.mask(d.index == 4, -99)), r"'DV' is -99 at row 4 \(ID 1\).*missing=\[-99\]"),
        (lambda d: d.assign(CENS=2), "CENS must be"),
        (lambda d: d.assign(SIM=d.index % 2), "SIM"),
        (lambda d: d.drop(columns="ID"), "grouping column|goes back"),
        (lambda d: d[d.EVID == 0].drop(columns="AMT"), "no AMT column"),
        (lambda d: d.iloc[:0], "no rows"),
        (lambda d: d[d.EVID == 1], "no observations"),
    ],
)
def test_data_that_would_give_a_plausible_wrong_answer(change, message):
    with pytest.raises(pn.DataError, match=message):
        pn.fit(THEOPH, change(theoph()))


def test_odd_subjects_fit_and_missing_responses_are_reported(base):
    data = theoph()
    odd = [
        data[data.ID == 1].iloc[:1].assign(ID="dosed only"),
        data[data.ID == 2].iloc[1:2].assign(ID="007", DV=np.nan),
    ]
    with pytest.warns(pn.DataWarning, match="ID 007"):
        fit = pn.fit(THEOPH, pd.concat([odd[0], data, odd[1]]))
    assert fit.ofv == pytest.approx(base.ofv, abs=1e-6)
    assert (fit.random_effects["ID"].loc[["dosed only", "007"]] == 0).all(axis=None)
    assert "1 row with no response" in str(fit.summary())
    assert pn.fit(THEOPH.update(random=None), data[data.ID == 3]).settings.covariance == "hessian"


def test_likelihood_ratio_tests_are_refused_where_invalid(base):
    others = (
        pn.fit(THEOPH, theoph().iloc[:-1]),
        pn.fit(THEOPH, theoph(), "fo"),
        pn.fit(THEOPH.update(formula="2 * DV ~ cp"), theoph()),
    )
    for other, message in zip(
        others, ("different observations", "different methods", "scale or censoring"), strict=True
    ):
        with pytest.raises(pn.ModelError, match=message):
            pn.anova(base, other)
    reml = theoph_nlme(method="REML")
    with pytest.raises(pn.ModelError, match="REML"):
        pn.anova(reml, pn.refit(reml, fixed=["lKe + lKa ~ 1", "lCl ~ Wt"]))


def test_a_damaged_engine_cache_does_no_harm(tmp_path):
    code = "import pynlmeode as pn, pandas as pd; print(pn.predict(pn.Model('y ~ 2 * x'), pd.DataFrame({'x': [4]}))[0])"

    def run():
        environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PATH": ""}  # and no compiler or R
        return subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True, check=True)

    assert "compiling" in run().stderr
    assert run().stderr == ""
    for file in tmp_path.rglob("*.nbc"):  # within the machine code
        file.write_bytes(file.read_bytes()[:600] + bytes(1024) + file.read_bytes()[1624:])
    next(tmp_path.rglob("*.nbi")).write_bytes(b"cut short")
    assert run().stdout == "8.0\n"
    assert run().stderr == ""


@pytest.mark.parametrize(
    ("source", "start", "rate"),
    [
        (pn.library.oral(lag=True), {"ka": 1.2, "tlag": 0.7, "CL": 4, "V": 50}, 0),
        (pn.library.infusion("duration"), {"D0": 1.7, "CL": 10, "V": 30}, -2),
    ],
    ids=["lag", "duration"],
)
def test_random_effects_that_move_an_event_past_the_samples(source, start, rate):
    model = pn.Model(
        "DV ~ cp",
        source + pn.library.compartments(1) + pn.library.linear_elimination(),
        random=pn.PdDiag("+".join(start) + " ~ 1"),
        transform="log",
        error="combined",
        start=start | {f"sd({name})": 0.3 for name in start} | {"sigma.add": 0.02, "sigma.prop": 0.1},
    )
    design = pn.regimen(100, [0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 24, 48], subjects=30)
    data = pn.simulate(model, design.assign(RATE=rate * design.EVID), seed=3)
    fit = pn.fit(model.update(start=None), data)
    assert fit.converged
    assert fit.ofv < pn.fit(model, data, max_iter=0).ofv
    found = fit.estimates
    for name, value in (start | {"sigma.add": 0.02, "sigma.prop": 0.1}).items():
        assert abs(found.at[name, "estimate"] - value) < 3.5 * found.at[name, "se"]


def test_three_compartments_start_with_the_fast_peripheral_first():
    truth = {"CL": 5, "V": 10, "Q": 30, "VP": 20, "Q2": 5, "VP2": 100}
    model = pn.Model(
        "DV ~ cp",
        pn.library.infusion() + pn.library.compartments(3) + pn.library.linear_elimination(),
        random=pn.PdDiag("CL + V + Q ~ 1"),
        transform="log",
        error="proportional",
        start=truth | {"sd(CL)": 0.3, "sd(V)": 0.3, "sd(Q)": 0.3, "sigma": 0.1},
    )
    for seed in range(4):
        data = pn.simulate(model, pn.regimen(100, np.geomspace(0.05, 96, 14), subjects=30), seed=seed)
        unstarted = model.update(start=dict.fromkeys(model.start))
        assert pn.fit(unstarted, data).ofv == pytest.approx(pn.fit(model, data).ofv, abs=0.01)


def test_data_that_would_be_misread_is_refused():
    data = theoph()
    low = (data.EVID == 0) & (data.DV < 1)
    with pytest.raises(pn.DataError, match="censored, but the response is blank"):
        pn.fit(THEOPH.update(lloq=1), data.assign(DV=data.DV.mask(low), CENS=1 * low))
    with pytest.raises(pn.DataError, match="no doses"):
        pn.fit(THEOPH, data[data.EVID == 0])
    with pytest.raises(pn.DataError, match="both as a number and as text"):
        pn.fit(THEOPH, data.assign(ID=data.ID.astype(object).where(data.ID != 3, "2")))


def test_refit_keeps_the_choices_and_leaves_the_defaults_free(base):
    assert pn.refit(pn.fit(THEOPH, theoph(), "lb", reml=True), method="lb").settings.reml
    assert pn.refit(pn.fit(THEOPH, theoph(), covariance="hessian"), theoph()).settings.covariance == "hessian"
    assert pn.refit(base, lloq=1).method == "laplace"


@pytest.mark.parametrize("flags", [[1, 1, 0, 1, np.nan], ["Y", "Y", "N", "Y", "."]])
def test_flagged_rows_are_censored_at_their_endpoints_limit_or_refused(flags):
    data = pd.DataFrame({"DVID": [1, 1, 1, 2, 2], "y": [1, 0, 1, 3, 4], "BLQ": flags})
    model = pn.Model({1: "y ~ a", 2: "y ~ a"}, endpoint="DVID", start={"a": 2, "sigma": 1}, lloq={1: 1, 2: 3})
    error = stats.norm(2, 1)
    assert pn.fit(model, data, max_iter=0).llf == pytest.approx(
        sum(error.logcdf([1, 1, 3])) + sum(error.logpdf([1, 4]))
    )
    for lloq in ({1: 1}, {1: 1, 2: 2.5}):
        with pytest.raises(pn.DataError, match="BLQ marks row 3"):
            pn.fit(model.update(lloq=lloq), data)


def test_a_restart_keeps_the_random_effects_and_mdv_only_the_prediction():
    one = records({"TIME": 0, "EVID": 4, "AMT": 1}, times=[1, 2])
    data = pd.concat([one, one], ignore_index=True).assign(DV=[0, 3, 4, 0, 5, 99], MDV=[1, 0, 0, 1, 0, 1])
    model = pn.Model("DV ~ a * x", "d/dt(x) = 0", random="a ~ 1", start={"a": 2, "sd(a)": 1, "sigma": 1})
    fit = pn.fit(model, data, max_iter=0)
    assert fit.llf == pytest.approx(stats.multivariate_normal([2] * 3, 1 + np.eye(3)).logpdf([3, 4, 5]))
    assert fit.table().TIME.tolist() == [0, 1, 2] * 2
    assert fit.table().IPRED.dropna().tolist() == pytest.approx([2 + 6 / 4] * 4)


def test_subjects_with_no_dose_one_sample_or_tied_samples():
    data = pd.DataFrame(
        {"ID": [1, 2, 2, 3, 3, 3], "TIME": [5, 0, 1, 0, 2, 2], "AMT": [0, 2, 0, 1, 0, 0], "DV": [0.5, 0, 3, 0, 1, 4]}
    )
    model = pn.Model("DV ~ a * x", "d/dt(x) = 0", random="a ~ 1", start={"a": 2, "sd(a)": 1, "sigma": 1})
    exact = stats.norm.logpdf([0.5, 3], [0, 4], [1, 5**0.5]).sum()
    exact += stats.multivariate_normal([2, 2], 1 + np.eye(2)).logpdf([1, 4])
    assert pn.fit(model, data, max_iter=0).llf == pytest.approx(exact)


def test_an_empty_cell_of_two_factors_is_named():
    data = theoph()
    data = data.assign(A=np.where(data.ID > 4, "b", "a"), B=np.where(data.ID % 4 + (data.ID > 4) * 9 < 2, "y", "x"))
    with pytest.raises(pn.DataError, match=r"CL\.A\[T\.b\]:B\[T\.y\] cannot be estimated: it is zero on every row"):
        pn.fit(THEOPH.update(fixed="CL ~ A * B"), data)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_an_estimate_that_cannot_leave_its_start_is_flagged(method):
    model = pn.Model("y ~ a + b * min(x, top)", random="a ~ 1", start={"a": 3, "b": 1, "top": 1000})
    with pytest.warns(pn.ConvergenceWarning, match="does not determine top"):
        assert np.isnan(pn.fit(model, lines(), method).bse["top"])


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_a_step_to_where_the_solution_explodes_is_rejected(method):
    times = np.linspace(0, 1, 12)
    data = records(times=times, DV=1 / (1 - 0.97 * times) + 0.05 * (-1) ** np.arange(12))
    oracle = optimize.least_squares(lambda k: 1 / (1 - k * times) - data.DV, 0.96, bounds=(0, 0.999)).x[0]
    fit = pn.fit(pn.Model("DV ~ x", "d/dt(x) = k * x^2; x(0) = 1", start={"k": 0.5}), data, method)
    assert fit.params["k"] == pytest.approx(oracle, rel=1e-5)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "column", ["TIME", "AMT", "RATE", "TINF", "EVID", "MDV", "CMT", "II", "ADDL", "SS", "DV", "CENS", "Wt", "AGE", "W"]
)
def test_a_cell_that_is_not_finite_is_refused_or_is_a_blank_zero(column, value):
    model = THEOPH.update(
        equations=ORAL + "f(depot) = exp(-AGE)", fixed="CL ~ Wt", error=pn.VarFixed("~ W"), start={"sigma": 1}
    )
    data = theoph().query("ID < 3").assign(AGE=0.1, W=1.0)
    data = data.assign(**{column: 1.0 * data.get(column, 0)})
    row = 0 if column in ("RATE", "TINF", "CMT", "II", "ADDL", "SS", "AGE") else 3
    damaged = data.assign(**{column: data[column].mask(data.index == row, value)})
    if np.isnan(value) and data.at[row, column] == 0:
        assert pn.fit(model, damaged, max_iter=0).ofv == pn.fit(model, data, max_iter=0).ofv
    elif np.isnan(value) and column == "DV":
        with pytest.warns(pn.DataWarning, match=r"row 3 \(ID 1\)"):
            assert pn.fit(model, damaged, max_iter=0).nobs == 21
    else:
        with pytest.raises(pn.DataError, match=rf"row {row} \(ID 1\)"):
            pn.fit(model, damaged, max_iter=0)


@pytest.mark.parametrize("method", ["focei", "lb"])
def test_one_subject_cannot_show_variation_between_subjects(method):
    data = theoph().query("ID == 3")
    with pytest.warns(pn.ConvergenceWarning, match=r"At zero: sd\(CL\)"):
        fit = pn.fit(THEOPH.update(random="CL ~ 1"), data, method)
    assert dict(fit.params) == pytest.approx(dict(pn.fit(THEOPH.update(random=None), data).params), abs=1e-3)


def test_a_code_for_missing_is_no_covariate_unless_the_formula_handles_it():
    data = pd.DataFrame({"x": [1, 2, -99], "y": [1, 2, 3]})
    model = pn.Model("y ~ a", fixed="a ~ x", start=[0, 1])
    with pytest.raises(pn.DataError, match="'x' is -99 at row 2"):
        pn.fit(model, data)
    assert pn.predict(model.update(fixed="a ~ ifelse(x < 0, 7, x)"), data).tolist() == [1, 2, 7]
    assert pn.predict(model, data.assign(x=[-1, 2, -99])).tolist() == [-1, 2, -99]


def test_a_code_for_missing_is_no_covariate_unless_the_equations_handle_it():
    data = pd.DataFrame({"x": [1, 2, -99], "absent": [0, 0, 1], "y": [1, 2, 3]})

    def predicted(line):
        return pn.predict(pn.Model("y ~ z", f"z = {line}", start={"a": 1}), data).tolist()

    for line in ("a * x", "max(a * x, 0)", "x + ifelse(absent, a, x)"):
        with pytest.raises(pn.DataError, match="'x' is -99 at row 2"):
            predicted(line)
    for line in ("ifelse(x == -99, 7, a * x)", "ifelse(absent, 7, a * x)", "a * x * (x > 0) + 7 * absent"):
        assert predicted(line) == [1, 2, 7]
    with pytest.raises(pn.DataError, match=r"'Wt' is -99.*ID 2"):
        model = THEOPH.update(equations=THEOPH.equations.replace("CL * cp", "CL * (1 + Wt / 700) * cp"))
        pn.fit(model, theoph().assign(Wt=lambda d: d.Wt.mask(d.ID == 2, -99)))


def test_a_random_lag_with_censoring_reaches_one_optimum():
    truth = {"ka": 1, "CL": 1, "V": 10, "tlag": 0.8, "sigma.add": 0.1, "sigma.prop": 0.1}
    equations = pn.library.oral(lag=True) + pn.library.compartments(1) + pn.library.linear_elimination()
    start = truth | {f"sd({name})": 0.3 for name in ("ka", "CL", "V", "tlag")}
    random = pn.PdDiag("CL + V + ka + tlag ~ 1")
    model = pn.Model("DV ~ cp", equations, random=random, transform="log", error="combined", start=start, lloq=0.3)
    data = pn.simulate(model, pn.regimen(100, [0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 24], subjects=40), seed=3)
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        near, far = (pn.fit(model.update(start={k: f * v for k, v in start.items()}), data) for f in (1, 1.8))
    assert near.converged is True and far.converged is True
    assert (abs(near.estimates.estimate - far.estimates.estimate) < 0.5 * near.estimates.se).all()
    assert (abs(far.estimates.estimate - pd.Series(start)) / far.estimates.se < 3.5).all()


def test_a_search_that_is_stuck_has_not_converged():
    class Misled:
        """Its gradient points uphill, so every step is rejected."""

        def evaluate(self, x):
            return 50 * x @ x, -100 * x

        def accept(self):
            pass

        def information(self):
            return np.array([[100.0]])

    plain = Coordinates(np.ones(1), np.zeros(1, bool), np.array([[-np.inf], [np.inf]]))
    found = minimize(Misled(), np.ones(1), plain, tolerance=0.01, enough=None, max_iter=50)
    assert found.converged is False and "no step lowers" in found.cause


def test_a_code_for_missing_is_refused_in_new_data_too():
    data = theoph()
    fit = pn.fit(THEOPH.update(fixed="CL ~ I(Wt - 70)"), data)
    for call in (fit.predict, fit.individualize, lambda new: pn.simulate(fit, new)):
        with pytest.raises(pn.DataError, match="'Wt' is -99"):
            call(data.iloc[:4].assign(Wt=-99))


@pytest.mark.parametrize("options", [{}, {"reml": True}])
def test_the_threaded_linear_model_is_the_plain_one(options, monkeypatch):
    model = THEOPH.update(error="proportional", start={"sigma": 0.1} | {f"sd({k})": 0.3 for k in ("ka", "CL", "V")})
    data = pn.simulate(model, pn.regimen(300, [0.5, 2, 6, 24], subjects=1100), seed=1)
    one, three = (pn.fit(model, data, "lb", threads=count, **options) for count in (1, 3))
    assert one.ofv == three.ofv and one.bse.equals(three.bse)
    monkeypatch.setattr("pynlmeode.estimators.shares.MAX_SHARES", 1)
    np.testing.assert_allclose(pn.fit(model, data, "lb", **options).estimates, one.estimates, rtol=1e-5)


def test_the_residual_error_of_a_model_with_a_random_lag_has_the_objectives_curvature():
    """No sample is near a lag here, so the objective is smooth and can be differenced."""
    start = {"ka": 0.5, "CL": 1, "V": 10, "tlag": 0.5, "sd(CL)": 0.3, "sd(V)": 0.3, "sd(tlag)": 0.3, "sigma": 0.1}
    equations = pn.library.oral(lag=True) + pn.library.compartments(1) + pn.library.linear_elimination()
    model = pn.Model("DV ~ cp", equations, random=pn.PdDiag("CL + V + tlag ~ 1"), transform="log", start=start)
    data = pn.simulate(model, pn.regimen(100, [2, 3, 5, 8, 12, 24], subjects=60), seed=1)
    fit = pn.fit(model, data, covariance="hessian")
    sigma, se = fit.estimates.loc["sigma", ["estimate", "se"]]
    at = model.update(start=fit.start_values())
    low, high = (pn.fit(at.update(start={"sigma": sigma + step}), data, max_iter=0).ofv for step in (-se, se))
    assert (low + high) / 2 - fit.ofv == pytest.approx(1, rel=0.05)


def test_an_alternation_without_a_fixed_point_says_so():
    """Three samples after one dose level: PNLS drives Km to zero."""
    model, data = study(times=np.array([1, 6, 20]))
    with pytest.warns(pn.ConvergenceWarning):
        fit = pn.fit(model, data, "lb")
    assert not fit.converged and "do not settle" in fit.messages[0]


def test_a_saddle_is_named_though_the_sandwich_looks_fine():
    model = pn.Model("y ~ a + b * x", start={"a": 1, "b": 1, "sigma": 1})
    parameters = Problem(model, pd.DataFrame({"x": [1, 2, 3], "y": [1.0, 2, 4]})).parameters
    plain = Coordinates(np.ones(3), np.zeros(3, bool), parameters.limits())
    found = diagnose(parameters, np.ones(3), plain, np.diag([50.0, -50, 50]), 50 * np.eye(3), np.eye(3), "sandwich")
    assert found.saddle and "saddle, not a minimum, in b" in found.messages[0]
    assert np.isnan(found.covariance[1, 1])
