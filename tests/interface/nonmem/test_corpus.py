"""A quick part of the public NONMEM runs. ``python -m tests.benchmarks.corpus`` compares them all."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode.interface.nonmem.outputs import element_names, read_tables, symmetric, values_of
from pynlmeode.interface.nonmem.verification import verify
from tests.conftest import require
from tests.reference.nonmem import CORPUS

RUNS = {
    "acop10_map_prior": "a prior on THETAs",
    "babel_wang2007": "a local optimum with no variation between individuals",
    "bauer_402": "ADVAN3, and tables with a FORMAT",
    "bauer_mix_foce": "$MIX",
    "darwin_ex3_urine": "FO, and the output compartment",
    "ferx_tte_gompertz": "a likelihood",
    "ferx_warf_m3": "F_FLAG",
    "nlmixr_bolus1_ss": "steady states",
    "nm2rx_theo_named": "labels, and a block",
    "pharmpy_pheno": "the sandwich",
    "pharmpy_pheno_frem": "FREM",
    "psn_pheno_sdcorr": "SD and CORRELATION",
    "xpose_run001": "a lag, and a start whose typical curve is far from the data",
    "zetsu_date": "dates",
}


@pytest.mark.parametrize("name", RUNS)
def test_a_run_agrees_at_nonmems_estimates_and_from_its_initial_values(name):
    require(CORPUS.is_dir(), "../shared/nonmem")
    found = verify(CORPUS / name / "run.mod", progress=False)
    assert found.agrees, "\n".join(map(str, found.checks))
    agreeing = {check.subject for check in found.checks if check.agrees}
    assert {"objective from the initial values", "estimates"} <= agreeing


@pytest.mark.parametrize("lag", [0.5, 1.1])
def test_a_lag_that_starts_after_some_samples_gets_back_before_them(lag):
    """The prediction is constant before the lag, so those samples give it no slope."""
    require(CORPUS.is_dir(), "../shared/nonmem")
    run = pn.nonmem.read(CORPUS / "psn_mox_iov" / "run.mod")
    late = run.model.update(start={"LAG": lag})
    assert pn.fit(late, run.data, "foce").ofv == pytest.approx(-753.901, abs=0.002)  # NONMEM's


def test_a_search_ends_though_a_further_start_has_a_gradient_of_1e144():
    require(CORPUS.is_dir(), "../shared/nonmem")
    assert verify(CORPUS / "ddm_256_phenobarb" / "run.mod", progress=False).agrees


def test_a_better_mode_is_named_without_a_phi_file():
    require(CORPUS.is_dir(), "../shared/nonmem")
    found = verify(CORPUS / "ddm_220_transit_iov" / "run.mod", progress=False)
    assert found.agrees
    assert "-4.371 is from better modes of 1 individuals" in found.checks[0].finding


@pytest.mark.parametrize("name", ["ferx_tte_frailty", "babel_pheno_ode"])
def test_standard_errors_that_are_not_nonmems_follow_from_differences_of_the_objective(name):
    require(CORPUS.is_dir(), "../shared/nonmem")
    run = pn.nonmem.read(CORPUS / name / "run.mod")
    fit = run.fit(progress=False)
    table = run.parameters(fit)
    free = table[~table["fixed"]]

    def by_individual(shift):
        values = pd.Series(0.0, element_names(run.declarations.values))
        values[table.index] = table["estimate"]
        values[free.index] += shift
        model = run.translated(run.declarations.at(values_of(values))).model
        return pn.fit(model, run.data, fit.method, max_iter=0, rtol=1e-10).subject_ofv.to_numpy()

    steps = np.diag(0.002 * free["se"])
    scores = np.array([by_individual(step) - by_individual(-step) for step in steps]) / 2
    hessian = np.zeros_like(steps)
    for i, j in zip(*np.tril_indices(len(steps)), strict=True):
        corners = [a * b * by_individual(a * steps[i] + b * steps[j]).sum() for a in (1, -1) for b in (1, -1)]
        hessian[i, j] = hessian[j, i] = sum(corners) / 4
    errors = np.linalg.norm(steps @ np.linalg.solve(hessian, scores), axis=1)
    np.testing.assert_allclose(free["se"], errors, rtol=0.01)


def test_nonmems_objective_with_level_is_the_mean_of_two(tmp_path):
    require(CORPUS.is_dir(), "../shared/nonmem")
    folder = CORPUS / "bauer_level_foce"
    text = (folder / "run.mod").read_text().replace("superid30.csv", f'"{folder / "superid30.csv"}"')
    (tmp_path / "run.mod").write_text(text.replace("$LEVEL\nSID=(3[1],4[2])", ""))
    run = pn.nonmem.read(tmp_path / "run.mod", estimates=folder / "run.ext")
    (with_own_site_etas,) = run.estimations({"max_iter": 0})

    phi = read_tables(folder / "run.phi")[-1].frame
    eta = phi.filter(regex="^ETA").to_numpy(float)
    omega = run.declarations.values.omega
    of_site, others = np.s_[2:4, 2:4], np.ix_(*[[0, 1, *range(4, 10)]] * 2)
    squares = np.sum(eta[:, 2:4] @ np.linalg.inv(omega[of_site]) * eta[:, 2:4])
    with_held_site_etas = run.items(with_own_site_etas).individual_objective(eta).sum() - squares
    for row in phi.filter(regex="^ETC").to_numpy(float):
        with_held_site_etas += np.linalg.slogdet(omega[others])[1] - np.linalg.slogdet(symmetric(row)[others])[1]
    sites = 20  # of 10 individuals each
    with_held_site_etas += squares / 10 + (sites - 1) * np.linalg.slogdet(omega[of_site])[1]
    with_held_site_etas -= sites * np.linalg.slogdet(omega[:2, :2])[1]
    assert (with_own_site_etas.objective + with_held_site_etas) / 2 == pytest.approx(phi.iloc[:, -1].sum(), abs=0.01)


@pytest.mark.parametrize("name", ["ddm_212_tamoxifen", "nmtests_dosing"])
def test_steady_states_with_the_time_and_with_lags(name):
    require(CORPUS.is_dir(), "../shared/nonmem")
    assert verify(CORPUS / name / "run.mod", search=False, progress=False).agrees
