"""Models' machine code in the disk cache."""

import ctypes

import pytest

from pynlmeode.backend.native import cache, model_code


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs a function that returns a number; gives its result, and whether it had to be compiled."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    compiled = []
    compile_text = model_code._compiled
    monkeypatch.setattr(model_code, "_compiled", lambda text, level: compiled.append(text) or compile_text(text, level))

    def run(number, level=model_code.QUICK):
        compiled.clear()
        engine = model_code.loaded({level: f"define i64 @f() {{ ret i64 {number} }}"})
        return ctypes.CFUNCTYPE(ctypes.c_int64)(engine.get_function_address("f"))(), bool(compiled)

    return run


def test_the_same_text_is_compiled_once(run):
    assert [run(1), run(2), run(1), run(2)] == [(1, True), (2, True), (1, False), (2, False)]


def test_each_level_of_optimisation_has_its_own_code(run):
    assert [run(1), run(1, model_code.OPTIMISED), run(1)] == [(1, True), (1, True), (1, False)]


def test_models_that_share_a_slot_never_get_each_others_code(run, tmp_path, monkeypatch):
    monkeypatch.setattr(model_code, "SLOTS", 1)
    assert [run(1), run(2), run(2), run(1)] == [(1, True), (2, True), (2, False), (1, True)]
    assert len(list(tmp_path.rglob("*.kernel"))) == 1


def test_a_damaged_file_is_replaced(run, tmp_path):
    run(1)
    (file,) = tmp_path.rglob("*.kernel")
    file.write_bytes(file.read_bytes()[:-20])
    assert [run(1), run(1)] == [(1, True), (1, False)]


def test_without_a_writable_folder_it_is_compiled_each_time(run, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setattr(cache, "folders", lambda: [tmp_path / "file" / "folder"])
    assert [run(1), run(1)] == [(1, True), (1, True)]
