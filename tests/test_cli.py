"""The command line: its files, its exit codes, and what it must leave alone."""

import importlib.util
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import pynlmeode as pn
from pynlmeode.backend.native import jit
from pynlmeode.cli import main
from pynlmeode.interface.nonmem.outputs import read_results, read_tables
from tests.conftest import require

RESULTS = {"run1.lst", "run1.ext", "run1.phi", "run1.cov", "run1.cor", "run1.fit", "sdtab1"}


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    shutil.copytree(pn.nonmem.example().parent, tmp_path / "project")
    monkeypatch.chdir(tmp_path / "project")


def edit(old, new, name="run1.mod"):
    text = Path("run1.mod").read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


def visible(folder):
    return {path.name for path in Path(folder).iterdir() if not path.name.startswith(".")}


def test_the_files_hold_the_fit(capsys):
    assert main(["run", "run1.mod", "--out", "results"]) == 0
    assert visible("results") == RESULTS | {"run1.mod"}
    fit = pn.load("results/run1.fit")
    assert f"objective {fit.ofv:.3f}" in capsys.readouterr().out
    reported = read_results("results/run1.ext")
    assert reported.ofv == pytest.approx(fit.ofv)
    estimates = fit.estimates.loc[["POP_KA", "POP_CL", "POP_V"]]
    np.testing.assert_allclose([reported.values.theta, reported.errors.theta], estimates[["estimate", "se"]].T, 1e-5)
    assert read_tables("results/run1.phi")[0].frame.OBJ.sum() == pytest.approx(fit.ofv)
    table = read_tables("results/sdtab1")[0].frame
    own = fit.table("WRES")[["CWRES", "WRES"]].fillna(0)
    np.testing.assert_allclose(table[["CWRES", "WRES"]], own, atol=2e-4)
    assert "made by pynlmeode" in Path("results/run1.lst").read_text()
    assert pn.nonmem.read("results/run1.mod", "results/run1.ext").fit(max_iter=0).ofv == pytest.approx(fit.ofv)


def test_pharmpy_reads_the_files():
    require(importlib.util.find_spec("pharmpy"), "Pharmpy")
    main(["run", "run1.mod", "--out", "results"])
    code = """if True:
        import json
        from pharmpy.tools import read_modelfit_results
        r = read_modelfit_results("results/run1.mod")
        print(json.dumps([
            r.ofv, bool(r.minimization_successful), r.covstep_successful, r.parameter_estimates["IIV_CL"],
            r.standard_errors["IIV_CL"], r.covariance_matrix["IIV_CL"]["IIV_CL"], r.individual_ofv.sum(),
            r.individual_estimates.shape, r.residuals["CWRES"].abs().sum(),
        ]))"""
    found = json.loads(subprocess.run([sys.executable, "-c", code], capture_output=True, check=True).stdout)
    fit = pn.load("results/run1.fit")
    variance, error = pn.nonmem.read("run1.mod").parameters(fit).loc["OMEGA(2,2)", ["estimate", "se"]]
    assert found.pop(-2) == [12, 3]
    expected = [fit.ofv, True, True, variance, error, error**2, fit.ofv, fit.table().CWRES.abs().sum()]
    assert found == pytest.approx(expected, rel=1e-4)


def test_only_its_own_unchanged_files_are_replaced(capsys):
    assert main(["run", "run1.mod"]) == 0
    edit("$COVARIANCE", "")
    assert main(["run", "run1.mod"]) == 0
    assert visible(".") == RESULTS - {"run1.cov", "run1.cor"} | {"run1.mod", "theoph.csv"}
    for name in ("run1.ext", "run1.cov"):
        Path(name).write_text("NONMEM's")
        assert main(["run", "run1.mod"]) == 2
        assert name in capsys.readouterr().err
        assert Path(name).read_text() == "NONMEM's"
        Path(name).unlink()


@pytest.mark.parametrize("name", ["theoph.csv", "run1.mod", "run1.ext", "..", ".profile"])
def test_a_table_cannot_take_another_files_place(name):
    edit("sdtab1", name)
    before = {path: path.read_bytes() for path in Path().iterdir()}
    assert main(["run", "run1.mod"]) == 2
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_nothing_is_written_outside_the_output_folder(tmp_path):
    edit("FILE=sdtab1", f"FILE=../../up\n$TABLE ID FILE='{tmp_path}/absolute'\n$TABLE ID FILE=..\\windows")
    edit("MAXEVAL=9999", "MAXEVAL=0 FILE=../raw.ext MSFO=../run1.msf")
    assert main(["run", "run1.mod", "--out", "results"]) == 0
    assert (visible(tmp_path), visible(".")) == ({"project"}, {"run1.mod", "theoph.csv", "results"})
    assert {"up", "absolute", "windows", "raw.ext"} < visible("results")


def test_a_link_is_not_written_through(tmp_path):
    Path("sdtab1").symlink_to(tmp_path / "elsewhere")
    assert main(["run", "run1.mod"]) == 2
    assert not (tmp_path / "elsewhere").exists()


def test_several_streams_run_despite_one_fault(capsys):
    edit("sdtab1", "sdtab2", "run2.mod")
    edit("FILE=sdtab1", "\n$AES", "run3.mod")
    assert main(["run", "run*.mod", "--out", "results", "--jobs", "2"]) == 2
    assert "run3.mod: error: Control stream, line 23: $AES" in capsys.readouterr().err
    assert read_results("results/run1.ext").ofv == read_results("results/run2.ext").ofv


def test_workers_follow_a_change_of_folder(monkeypatch):
    for folder in ("first", "second"):
        shutil.copytree(pn.nonmem.example().parent, folder)
        monkeypatch.chdir(folder)
        edit("sdtab1", "sdtab2", "run2.mod")
        assert main(["run", "run*.mod", "--jobs", "2"]) == 0
        assert {"run1.ext", "run2.ext"} <= visible(".")


def test_streams_that_would_write_one_file_get_their_own_folders():
    edit("MAXEVAL=9999", "MAXEVAL=0", "run2.mod")
    edit("sdtab1", "sdtab3", "run3.mod")
    assert main(["run", "run?.mod", "--jobs", "1"]) == 0
    assert visible("run1.mod.results") == RESULTS | {"run1.mod"}
    assert Path("run1.mod.results/sdtab1").read_text() != Path("run2.mod.results/sdtab1").read_text()
    assert {"sdtab1", "sdtab3"} & visible(".") == {"sdtab3"}

    shutil.copytree(pn.nonmem.example().parent, "other")
    assert main(["run", "run1.mod", "other/run1.mod", "--out", "both", "--jobs", "1"]) == 0
    assert visible("both/run1.mod.results") == visible("both/other/run1.mod.results") == RESULTS | {"run1.mod"}


def test_a_stream_goes_on_from_the_run_that_wrote_its_msf(capsys):
    text = Path("run1.mod").read_text()
    Path("a.mod").write_text(text[: text.index("$THETA")] + "$MSFI msf1\n$EST METHOD=1 INTER MAXEVAL=0\n")
    assert main(["run", "a.mod"]) == 2
    assert "MSFO=msf1" in capsys.readouterr().err
    edit("MAXEVAL=9999", "MSFO=msf1")
    assert main(["run", "a.mod", "run1.mod", "--out", "results"]) == 0
    assert read_results("results/a.ext").ofv == pytest.approx(read_results("results/run1.ext").ofv)


@pytest.mark.parametrize("data", ["", "$INPUT ID TIME AMT WT DV\n$DATA simtab IGNORE=@\n"])
def test_a_later_problem_has_the_simulated_data(data):
    text = Path("run1.mod").read_text()
    parameters = text[text.index("$THETA") : text.index("$EST")]
    first = text[: text.index("$EST")] + "$SIM (1) ONLYSIM\n$TABLE ID TIME AMT WT DV NOAPPEND FILE=simtab\n"
    Path("run1.mod").write_text(f"{first}$PROBLEM\n{data}{parameters}$EST MAXEVAL=0\n$TABLE ID FILE=fittab\n")
    assert main(["run", "run1.mod", "--out", "results"]) == 0
    assert read_tables("results/fittab")[0].frame.DV.equals(read_tables("results/simtab")[0].frame.DV)


def test_compile_puts_the_missing_kernels_in_the_cache(monkeypatch, capsys):
    saved = {}
    kernel = min(jit.KERNELS, key=lambda one: len(one.function.__code__.co_code))
    monkeypatch.setattr(jit, "KERNELS", [kernel])
    monkeypatch.setattr(jit.pkgutil, "walk_packages", lambda *arguments: [])
    monkeypatch.setattr(jit, "available", lambda: 1)
    monkeypatch.setattr(jit.disk, "read", saved.get)
    monkeypatch.setattr(jit.disk, "save", lambda name, code: saved.setdefault(name, code))
    assert main(["compile"]) == 0
    assert saved[kernel.name] and "All 1 kernels are ready" in capsys.readouterr().out

    code = saved.pop(kernel.name)
    monkeypatch.setattr(type(kernel), "machine_code", lambda self: code)
    assert main(["compile"]) == 2
    assert "NUMBA_CACHE_DIR" in capsys.readouterr().err


def test_a_later_problem_simulates_from_the_estimates():
    edit("MAXEVAL=9999", "MSFO=msf1")
    later = "$PROBLEM\n$MSFI msf1\n$SIM (1) ONLYSIM NSUB=3 TRUE=FINAL\n$TABLE ID FILE=simtab\n"
    Path("run1.mod").write_text(Path("run1.mod").read_text() + later)
    assert main(["run", "run1.mod"]) == 0
    simulated = [table.frame for table in read_tables("simtab")]
    assert len(simulated) == 3
    assert simulated[0].PRED.equals(read_tables("sdtab1")[0].frame.PRED)
    assert not simulated[0].DV.equals(simulated[1].DV)


def test_verify_finds_a_difference(capsys):
    assert main(["verify", "run1.mod"]) == 2
    main(["run", "run1.mod"])
    assert main(["verify", "run1.mod"]) == 2
    assert "written by pynlmeode" in capsys.readouterr().err
    Path("run1.lst").unlink()
    assert main(["verify", "run1.mod"]) == 0
    edit("**0.75", "**0.5")
    assert main(["verify", "run1.mod", "--no-search"]) == 1
    printed = capsys.readouterr().out
    assert "DIFFERS    objective" in printed
    assert "DIFFERS    table sdtab1: CL by" in printed
