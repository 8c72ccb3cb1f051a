"""A Run's fit, priors, simulation and tables, against closed forms."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.stats import multivariate_normal

import pynlmeode as pn

LINEAR = """$PROB a line for each individual
$INPUT ID X DV
$DATA line.csv IGNORE=@
$PRED
A = THETA(1) + ETA(1)
B = THETA(2) + ETA(2)
Y = A + B*X + EPS(1)
$THETA 10 ; BASE
  2 ; SLOPE
$OMEGA BLOCK(2) 1 0.1 0.25
$SIGMA 0.5
"""
X = np.arange(4.0)
DESIGN = np.c_[np.ones(4), X]
OMEGA = np.array([[1, 0.1], [0.1, 0.25]])
COVARIANCE = DESIGN @ OMEGA @ DESIGN.T + 0.5 * np.eye(4)
Y = np.random.default_rng(1).multivariate_normal(10 + 2 * X, COVARIANCE, 30).round(4)
OBJECTIVE = -2 * multivariate_normal(10 + 2 * X, COVARIANCE).logpdf(Y).sum() - Y.size * np.log(2 * np.pi)


@pytest.fixture
def read(tmp_path):
    data = pd.DataFrame({"ID": np.repeat(np.arange(30) + 1, 4), "X": np.tile(X, 30), "DV": Y.ravel()})
    data.to_csv(tmp_path / "line.csv", index=False)

    def run(text, **options):
        (tmp_path / "line.mod").write_text(LINEAR + text)
        return pn.nonmem.read(tmp_path / "line.mod", **options)

    return run


@pytest.mark.parametrize("method", ["", "METHOD=1", "METHOD=1 LAPLACE", "METHOD=ITS", "METHOD=IMP"])
def test_every_method_is_exact_for_a_linear_model(read, method):
    assert read(f"$EST {method}").fit(max_iter=0).ofv == pytest.approx(OBJECTIVE, abs=0.05 if "IMP" in method else 1e-6)


def test_standard_errors_are_of_variances(read):
    run = read("$EST METHOD=1\n$COV MATRIX=R")
    table = run.parameters(run.fit())
    assert table.index.tolist() == ["THETA1", "THETA2", "OMEGA(1,1)", "OMEGA(2,1)", "OMEGA(2,2)", "SIGMA(1,1)"]
    assert table.label.tolist()[:2] == ["BASE", "SLOPE"]
    # In a balanced design, sigma^2 is the residual mean square of separate lines, on 30 (4 - 2) degrees of freedom.
    _, squares, *_ = np.linalg.lstsq(DESIGN, Y.T)
    variance = squares.sum() / 60
    assert table.estimate["SIGMA(1,1)"] == pytest.approx(variance, rel=2e-3)
    assert table.se["SIGMA(1,1)"] == pytest.approx(variance * np.sqrt(2 / 60), rel=1e-2)


@pytest.mark.parametrize("steps", ["METHOD=1\n$EST MAXEVAL=0", "METHOD=1\n$EST METHOD=IMP EONLY=1"])
@pytest.mark.parametrize("matrix", ["", "MATRIX=R", "MATRIX=S"])
def test_an_evaluation_at_the_optimum_has_its_standard_errors(read, steps, matrix):
    searched = read(f"$EST METHOD=1\n$COV {matrix}").fit()
    evaluated = read(f"$EST {steps}\n$COV {matrix}").fit()
    assert evaluated.converged
    np.testing.assert_allclose(evaluated.estimates.se, searched.estimates.se, rtol=0.02 if "IMP" in steps else 0.003)


def test_too_few_individuals_for_the_s_matrix(read):
    with pytest.warns(UserWarning) as caught:
        fit = read("$DATA IGNORE=(ID.GT.6)\n$EST METHOD=1\n$COV MATRIX=S").fit()
    assert "too few for the S matrix" in str(caught[0].message)
    assert fit.settings.covariance == "hessian"


def test_monte_carlo_and_cholesky_residuals_are_the_linear_models(read):
    items = "EPRED ERES EWRES ECWRES NPD NPDE CWRES"
    table = read(f"$EST METHOD=1 MAXEVAL=0\n$TABLE {items} ESAMPLE=600 WRESCHOL FILE=t").tables()["t"]
    residuals = Y - (10 + 2 * X)
    weighted = np.linalg.solve(np.linalg.cholesky(COVARIANCE), residuals.T).T.ravel()
    np.testing.assert_allclose(table.CWRES, weighted, atol=1e-6)
    marginal = (residuals / np.sqrt(np.diag(COVARIANCE))).ravel()
    expected = {"ERES": residuals.ravel(), "EWRES": weighted, "ECWRES": weighted, "NPDE": weighted, "NPD": marginal}
    for name, values in expected.items():
        assert np.sqrt(np.mean((table[name] - values) ** 2)) < 0.12, name


def test_a_simulation_without_onlysim_shows_typical_values(read):
    table = read("$SIM (1)\n$TABLE A ETA1 FILE=t").tables()["t"]
    assert (set(table.A), set(table.ETA1)) == ({10}, {0})
    assert table.DV.std() > 1 and 0.7 < table.WRES.std() < 1.3


def test_values_that_are_left_out_serve_only_to_start_a_search(read, tmp_path):
    expected = read("$EST METHOD=1").fit().ofv
    path = tmp_path / "line.mod"
    path.write_text(LINEAR.replace("$SIGMA 0.5", "").replace("EPS", "ERR") + "$EST METHOD=1")
    assert pn.nonmem.read(path).fit().ofv == pytest.approx(expected, abs=1e-3)
    path.write_text(path.read_text() + " MAXEVAL=0")
    with pytest.raises(pn.ModelError, match="must give every value"):
        pn.nonmem.read(path)


def test_chain_reads_its_initial_values(read, tmp_path):
    labels = "ITERATION THETA1 THETA2 SIGMA(1,1) OMEGA(1,1) OMEGA(2,1) OMEGA(2,2) OBJ"
    (tmp_path / "starts.chn").write_text(f"TABLE NO. 1\n{labels}\n1 7 1 1 1 0.1 1 0\n2 8 3 1 1 0.1 1 0\n")
    for record in ("$CHAIN", "$EST METHOD=CHAIN"):
        run = read(f"{record} FILE=starts.chn NSAMPLE=0 ISAMPLE=2\n$EST METHOD=1 MAXEVAL=0")
        assert run.parameters().initial.tolist()[:2] == [8, 3]
        assert run.steps[0].ext_file is None
    with pytest.warns(pn.DataWarning, match="CHAIN is not carried out"):
        assert read("$EST METHOD=CHAIN NSAMPLE=5 ISAMPLE=1\n$EST METHOD=1").fit().converged
    with pytest.raises(pn.ModelError, match="line 12: Where no search follows"):
        read("$CHAIN NSAMPLE=5 ISAMPLE=1\n$EST MAXEVAL=0")


def test_a_later_problem_reads_on_in_the_file(read):
    again = "$PROB\n$DATA line.csv IGNORE=@ RECORDS=ID {}\n$THETA 1 1\n$OMEGA 1 1\n$SIGMA 1\n"
    text = "$DATA RECORDS=8\n" + again.format("") + again.format("NOREWIND") + again.format("REWIND")
    assert [read(text, problem=k).dataset.ids.tolist() for k in (1, 2, 3, 4)] == [[1, 2], [3], [4], [1]]


PRIOR = """$PRIOR NWPRI
$THETAP 9 FIX 3 FIX
$THETAPV BLOCK(2) 2 0.5 1 FIX
$OMEGAP BLOCK(2) 2 0 0.5 FIX
$OMEGAPD 2 FIX
$SIGMAP 0.4 FIX
$SIGMAPD 3 FIX
"""


def test_a_prior_adds_what_nonmem_adds_and_survives_saving(read, tmp_path):
    distance = np.array([1, -1])
    penalty = distance @ np.linalg.solve([[2, 0.5], [0.5, 1]], distance) + 3 * (0.4 / 0.5 + np.log(0.5))
    penalty += 2 * (np.trace(np.linalg.solve(OMEGA, np.diag([2, 0.5]))) + np.linalg.slogdet(OMEGA)[1])
    fit = read(PRIOR + "$EST METHOD=1 MAXEVAL=0").fit()
    assert fit.ofv == pytest.approx(OBJECTIVE + penalty)
    fit.save(tmp_path / "line.fit")
    assert pn.refit(pn.load(tmp_path / "line.fit"), max_iter=0).ofv == pytest.approx(fit.ofv)
    assert read(PRIOR + "$EST METHOD=1 MAXEVAL=0 NOPRIOR=1").fit().ofv == pytest.approx(OBJECTIVE)


def test_bayes_samples(read):
    posterior = read(PRIOR.replace("2 0.5 1 FIX", "100 0 100 FIX") + "$EST METHOD=BAYES").fit(draws=300)
    np.testing.assert_allclose(
        posterior.summary()["mean"][["BASE", "SLOPE"]], np.linalg.lstsq(DESIGN, Y.mean(0))[0], atol=0.05
    )


def test_tables_have_nonmems_items_and_rows(read):
    run = read(
        "$EST METHOD=1 MAXEVAL=0\n$TABLE ID PRED CWRES G21 H11 FILE=all\n"
        "$TABLE ID X ETAS(2:1) SL=B LASTONLY NOAPPEND FILE=last\n$TABLE X ID BY X NOAPP FILE=sorted"
    )
    tables = run.tables()
    table = tables["all"]
    assert table.columns.tolist() == ["ID", "CWRES", "G21", "H11", "DV", "PRED", "RES", "WRES"]
    variances, axes = np.linalg.eigh(COVARIANCE)
    weighted = ((Y - 10 - 2 * X) @ axes / np.sqrt(variances) @ axes.T).ravel()
    np.testing.assert_allclose(table[["WRES", "CWRES"]].T, [weighted, weighted], atol=1e-6)
    np.testing.assert_allclose(table[["G21", "H11"]].T, [np.tile(X, 30), np.ones(120)], atol=1e-6)
    modes = (Y - 10 - 2 * X) @ np.linalg.solve(COVARIANCE, DESIGN @ OMEGA)
    np.testing.assert_allclose(tables["last"][["ETA1", "ETA2", "SL"]], np.c_[modes, 2 + modes[:, 1]], atol=1e-5)
    assert tables["sorted"].X.is_monotonic_increasing


def test_the_first_order_method_has_etas_only_with_posthoc(read):
    table = "\n$TABLE ETA1 NOAPPEND FILE=etas"
    assert not read("$EST MAXEVAL=0" + table).tables()["etas"].ETA1.any()
    assert read("$EST MAXEVAL=0 POSTHOC" + table).tables()["etas"].ETA1.all()


def test_without_posthoc_the_conditional_items_are_the_first_order_ones(translate):
    code = "$PRED\nY = EXP(THETA(1) + ETA(1)) + EPS(1)\n$THETA 2\n$OMEGA 0.1\n$SIGMA 1\n$EST MAXEVAL=0 {}\n"
    data = pd.DataFrame({"ID": np.repeat(np.arange(30) + 1, 4), "DV": Y.ravel()})
    for option, are_same in (("", True), ("POSTHOC", False)):
        table = translate(code.format(option) + "$TABLE CIPREDI CWRES FILE=t", data).tables()["t"]
        assert np.allclose(table.CIPREDI, table.PRED) == np.allclose(table.CWRES, table.WRES) == are_same


@pytest.mark.parametrize(
    ("initial", "scales", "reported"),
    [
        ("(0, 10)", "$THETAI THETA(1:NTHETA)=LOG(THETAI(1:NTHETA))\n$THETAR THETAR=EXP(THETA)", lambda a: a),
        ("10", "$THI THETA=LOG(THETA)", np.log),
        ("2.302585093", "$THR THETAR(1)=1/(1 + EXP(-THETA(1)))", lambda a: a / (1 + a)),
        ("(1, 100)", "$THI THETA(1)=LOG(THETAI(1))/2\n$THR THETAR(:)=-10**THETA(:)", lambda a: -(10 ** np.log(a))),
    ],
)
def test_thetai_and_thetar_change_the_scale(translate, initial, scales, reported):
    levels = Y - 2 * X
    data = pd.DataFrame({"ID": np.repeat(np.arange(30) + 1, 4), "DV": levels.ravel()})
    code = f"$PRED\nY = EXP(THETA(1)) + ETA(1) + EPS(1)\n$THETA {initial}\n$OMEGA 1\n$SIGMA 4\n{scales}\n"
    run = translate(code + "$EST METHOD=1\n$COV MATRIX=R", data)
    found = run.parameters(run.fit()).loc["THETA1"]
    mean, error = levels.mean(), levels.mean(axis=1).std() / np.sqrt(30)
    assert [found.initial, found.estimate] == pytest.approx([reported(10), reported(mean)], rel=1e-3)
    assert found.se == pytest.approx(abs(reported(mean + 1e-6) - reported(mean)) / 1e-6 * error, rel=0.01)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("$THETAI THETA(1)=THETAI(2)", "a function of itself alone"),
        ("$THETAI THETA(1:3)=LOG(THETAI(1:3))", "from 1 to 2"),
        ("$THETAI IF (IPROB.EQ.1) THEN", "may only assign"),
        ("$THETAI THETA=LOG(THETAI - 2)", "no finite initial value"),
        ("$THETAR THETAR=EXP(THETA) + THETA", "each THETA once"),
        ("$THETAR THETAR=EXP(THETA)\n" + PRIOR, "has a prior"),
    ],
)
def test_scales_that_are_refused(read, text, cause):
    with pytest.raises(pn.ModelError, match=f"line 12: .*{cause}"):
        read(text)


def test_a_simulation_has_the_models_moments(read):
    run = read("$SIM (7) ONLYSIM NSUB=100\n$TABLE ID A FILE=simulated")
    table = run.tables()["simulated"]
    simulated = table.DV.to_numpy().reshape(-1, 4)
    np.testing.assert_allclose(simulated.mean(axis=0), 10 + 2 * X, atol=0.15)
    np.testing.assert_allclose(np.cov(simulated.T), COVARIANCE, rtol=0.12)
    assert np.var(table.DV[::4] - table.A[::4]) == pytest.approx(0.5, rel=0.1)
    assert table.equals(run.tables()["simulated"])
    with pytest.raises(pn.ModelError, match=r"no \$ESTIMATION"):
        run.fit()


def test_more_problems_are_not_passed_over_in_silence(read):
    with pytest.warns(pn.DataWarning, match="another problem on line 13"):
        read("$EST\n$PROB second\n$THETA 1 1\n$OMEGA 1 1\n$SIGMA 1\n$EST")
    assert read("$EST\n$PROB second\n$THETA 3 1\n$OMEGA 1 1\n$SIGMA 1", problem=2).parameters().initial["THETA1"] == 3


@pytest.mark.parametrize(
    ("text", "cause"),
    [("$TABLE ID\nCLL", "CLL is not"), ("$TABLE\nETAS(1:3)", "from 1 to 2"), ("\n$MSFI run0.msf", "MSFI")],
)
def test_a_fault_is_refused_on_reading(read, text, cause):
    with pytest.raises(pn.ModelError, match=f"line (13|8): .*{cause}"):
        read(text)


def test_estimates_of_another_model_are_refused(read, tmp_path):
    (tmp_path / "other.ext").write_text("TABLE NO. 1\n ITERATION THETA1 OBJ\n -1000000000 1.0 2.0\n")
    with pytest.raises(pn.ModelError, match="another model"):
        read("$EST", estimates=tmp_path / "other.ext")
    shutil.copy(tmp_path / "line.csv", tmp_path / "other.ext")
    with pytest.raises(pn.DataError, match="no final estimates"):
        read("$EST", estimates=tmp_path / "other.ext")


def test_an_error_far_below_the_variation_between_individuals(tmp_path):
    """In FREM, covariates are observations with hardly any error. Their OMEGA is then their covariance matrix."""
    rng = np.random.default_rng(0)
    covariates = (rng.normal(size=(60, 3)) @ [[20, 9, 0.2], [0, 5, 0.05], [0, 0, 0.02]] + [80, 170, 2]).round(4)
    rows = [f"{i + 1},{k + 1},{value}" for (i, k), value in np.ndenumerate(covariates)]
    (tmp_path / "frem.csv").write_text("\n".join(rows))
    code = "".join(f"IF (K.EQ.{k}) Y = THETA({k}) + ETA({k}) + EPS(1)\n" for k in (1, 2, 3))
    values = "$THETA 70 160 1.9\n$OMEGA BLOCK(3) 300 10 100 0.1 0.1 0.05\n$SIGMA 1E-7 FIX\n"
    steps = "$EST METHOD=1\n$COV MATRIX=R"
    (tmp_path / "frem.mod").write_text(f"$PROB\n$INPUT ID K DV\n$DATA frem.csv\n$PRED\n{code}{values}{steps}")
    run = pn.nonmem.read(tmp_path / "frem.mod")
    found = run.parameters(run.fit())
    covariance = np.cov(covariates.T, bias=True)
    expected = np.r_[covariates.mean(axis=0), covariance[np.tril_indices(3)]]
    np.testing.assert_allclose(found.estimate[:9], expected, rtol=2e-3)
    np.testing.assert_allclose(found.se[:3], np.sqrt(np.diag(covariance) / 60), rtol=0.01)
