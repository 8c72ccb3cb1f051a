"""Fits and checkpoints of format 1 show their own numbers. ``format_1/make.py`` says how version 0.1.0 made them."""

import gzip
import json
import pickle
import shutil

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode.model.old_rules import OldRule
from pynlmeode.results.migrations import old_rules
from tests.results.format_1.make import FITS, FOLDER, STUDIES, design, numbers, run_study, saved

REFUSED_TODAY = {
    "blank_amount": "no amount",
    "pooled_itype": "ITYPE",
    "pooled_type": "TYPE",
    "pooled_blank_dvid": "DVID",
    "pooled_without_states": "CMT",
    "label_variants": "compares it with 'F'",
    "rate_by_amount": "depends on AMT",
}


def unpacked(path):
    return json.loads(gzip.decompress(path.read_bytes()))


def assert_as_saved(fit, name):
    expected = unpacked(FOLDER / f"{name}.json.gz")
    assert list(fit.estimates.index) == expected.pop("names")
    shown = numbers(fit)
    assert shown.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(shown[key], values, rtol=1e-6, atol=1e-7, err_msg=key)


@pytest.mark.parametrize("name", FITS)
def test_a_fit_shows_its_own_numbers_and_data_also_once_saved_again(name, tmp_path):
    fit = saved(name)
    assert_as_saved(fit, name)
    assert f"{fit.nobs} observations" in str(fit.summary())
    fit.save(tmp_path / "again.fit")
    assert_as_saved(pn.load(tmp_path / "again.fit"), name)
    old, new = (
        json.loads(gzip.decompress(path.read_bytes())) for path in (FOLDER / f"{name}.fit", tmp_path / "again.fit")
    )
    assert json.dumps(new["data"]) == json.dumps(old["data"])


def test_every_old_rule_belongs_to_a_format():
    assert set(old_rules(1)) == set(OldRule) - {OldRule.UNCHECKED_SIMULATION}


@pytest.mark.parametrize("name", [*REFUSED_TODAY, "limit_on_censored_rows", "rate_by_covariate", "time_after_dose"])
def test_own_records_keep_their_rules_in_every_call(name):
    fit = pickle.loads(pickle.dumps(saved(name)))
    one = fit.table().query("ID == 2")
    np.testing.assert_allclose(fit.predict(one), one.IPRED)
    np.testing.assert_allclose(pn.simulate(fit, fit.data.copy(), seed=1).DV, pn.simulate(fit, seed=1).DV)
    assert np.isfinite(pn.npde(fit, n=20, seed=1).select_dtypes(float)).any().any()
    assert pn.plot.individuals(fit).axes


@pytest.mark.parametrize(("name", "message"), REFUSED_TODAY.items())
def test_a_refit_is_refused_as_it_would_be_today(name, message):
    fit = saved(name)
    for again in (lambda: pn.refit(fit), lambda: pn.fit(fit.initial_model, fit.data)):
        with pytest.raises((pn.DataError, pn.ModelError), match=message):
            again()


def test_new_data_follows_todays_rules():
    fit = saved("blank_amount")
    new = fit.data.assign(ID=fit.data.ID + 100).query("ID == 101")
    for call in (fit.predict, fit.individualize, lambda data: pn.simulate(fit, data)):
        with pytest.raises(pn.DataError, match="no amount"):
            call(new)
    fit = saved("rate_by_covariate")
    heavier = fit.data.assign(ID=fit.data.ID + 100)
    pd.testing.assert_series_equal(fit.predict(heavier, level=0), pn.predict(fit.model, heavier))
    assert not np.allclose(fit.predict(heavier, level=0), fit.predict(level=0), equal_nan=True)
    with pytest.raises(pn.DataError, match="do not give their route"):
        saved("doses_without_route").predict(design(), level=0)


def test_a_refit_has_todays_likelihood_and_is_not_tested_against_the_old_one():
    fit = saved("limit_on_censored_rows")
    assert abs(pn.refit(fit, max_iter=0).ofv - fit.ofv) > 1
    with pytest.raises(pn.ModelError, match="scale or censoring"):
        pn.anova(fit, pn.refit(fit, random=pn.PdDiag("CL + V ~ 1"), max_iter=0))


@pytest.mark.parametrize("name", ["limit_on_censored_rows", "rate_by_covariate"])
def test_a_profile_and_a_bootstrap_are_of_the_fit_as_it_was(name):
    fit = saved(name)
    upper = pn.profile(fit, "V").loc["V", "upper"]
    held = pn.fit(fit.problem.model.update(hold={"V": upper}), fit.data, fit.method)
    assert held.ofv - fit.ofv == pytest.approx(3.841, abs=0.02)
    study = pn.bootstrap(fit, 1, seed=1, progress=False)
    again = pn.fit(fit.problem.model, study.data(1), fit.method)
    assert study.replicates.llf[0] == pytest.approx(again.llf, abs=1e-2)


@pytest.mark.parametrize("name", STUDIES)
def test_a_checkpoint_keeps_one_replicate_and_fits_the_other_as_it_did(name, tmp_path):
    folder = shutil.copytree(FOLDER / name, tmp_path / name)
    paths = sorted(folder.glob("replicate-*"))
    kept, lost = (json.loads(path.read_bytes())["fits"][0] for path in paths)
    assert not lost["cause"]
    paths[1].unlink()
    study = run_study(name, 2, folder)
    assert study.replicates.llf[0] == kept["llf"]
    assert study.replicates.llf[1] == pytest.approx(lost["llf"], abs=0.01)
    estimates, errors, _, _ = np.transpose(lost["values"])
    np.testing.assert_allclose(study.draws().loc[2], estimates, rtol=0.005, atol=1e-3)
    np.testing.assert_allclose(study.standard_errors[study.draws().columns].loc[1], errors, rtol=0.02)


@pytest.mark.filterwarnings("ignore:At zero")
def test_a_file_of_format_2_knows_its_zero_sds_from_its_message(tmp_path):
    data = pd.DataFrame({"ID": np.repeat(range(8), 4), "x": np.tile([-1, -1, 1, 1], 8)})
    data["y"] = data["ID"] + data["x"] + np.tile([-0.5, 0.5], 16)
    fit = pn.fit(pn.Model("y ~ a + b * x", random=pn.PdDiag("a + b ~ 1")), data)
    path = tmp_path / "zero.fit"
    fit.save(path)
    assert pn.load(path).estimate.at_zero == ("sd(b)",)
    content = unpacked(path) | {"format": 2}
    del content["estimate"]["at_zero"]
    path.write_bytes(gzip.compress(json.dumps(content).encode()))
    assert pn.load(path).estimate.at_zero == ("sd(b)",)
