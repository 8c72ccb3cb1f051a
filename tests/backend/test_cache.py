"""The cache of compiled kernels: what its key covers, and what happens when it is damaged or cannot be written."""

import errno
import importlib.util
import itertools
import os
import pkgutil
import subprocess
import sys
import time
from pathlib import Path
from types import ModuleType

import numba
import pytest

import pynlmeode
from pynlmeode.backend.design import place
from pynlmeode.backend.native import cache, fingerprint, jit
from pynlmeode.backend.native.background import Background

SOURCE = '''
from __future__ import annotations
from pynlmeode.backend.native.jit import Kernel, helper
from pynlmeode.backend.native.structs import Floats, Struct

FACTORS = (2, 3)
UNUSED = 1

class Inner(Struct):
    offset: int

class Outer(Struct):
    inner: Inner

@helper
def scaled(number):
    """Twice the number."""
    return FACTORS[0] * number

@helper
def unused(number):
    return -number

@Kernel
def kernel(w: Outer, number: int) -> int:
    return scaled(number) + w.inner.offset
'''


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs the kernel of some source as a new process would; gives its result, and whether it came from the cache."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(jit, "KERNELS", [])
    monkeypatch.setattr(jit, "_background", lambda process: Background([], 0))

    def run(source=SOURCE):
        module = ModuleType("cached_kernel")
        monkeypatch.setitem(sys.modules, module.__name__, module)
        exec(source, vars(module))
        was_saved = cache.read(module.kernel.name) is not None
        return module.kernel(module.Outer(inner=module.Inner(offset=1)), 10), was_saved

    return run


def test_the_key_covers_what_a_kernel_reaches_and_no_more(run):
    assert run() == (21, False)
    for old, new in [("UNUSED = 1", "UNUSED = 2\n\n# moved"), ("-number", "number"), ("Twice the", "Double the")]:
        assert run(SOURCE.replace(old, new)) == (21, True)
    assert run(SOURCE.replace("(2, 3)", "(5, 3)")) == (51, False)
    assert run(SOURCE.replace("[0]", "[1]")) == (31, False)
    assert run(SOURCE.replace("] * number", "] + number")) == (13, False)
    assert run(SOURCE.replace("    offset: int", "    before: Floats\n    offset: int")) == (21, False)


def test_helpers_take_keywords_and_defaults(run):
    source = SOURCE.replace("def scaled(number)", "def scaled(number, times=1, plus=0)")
    source = source.replace("[0] * number", "[0] * number * times + plus")
    assert run(source.replace("scaled(number) +", "scaled(number, plus=100) +")) == (121, False)


def test_an_index_out_of_bounds_is_an_error_if_checks_are_asked_for(run, request, monkeypatch):
    request.addfinalizer(lambda: (monkeypatch.undo(), numba.config.reload_config()))
    monkeypatch.setenv("NUMBA_BOUNDSCHECK", "1")
    numba.config.reload_config()
    source = SOURCE.replace("    offset: int", "    offset: int\n    empty: Floats")
    with pytest.raises(IndexError, match="in the kernel"):
        run(source.replace("+ w.inner.offset", "+ int(w.inner.empty[0])"))


def test_the_key_sees_the_globals_of_a_long_function():
    names = {f"name{k}" for k in range(300)}
    function = eval(f"lambda x: x.attribute + {' + '.join(names)}")
    assert fingerprint._global_names(function.__code__) == names


def test_no_key_depends_on_an_address():
    """It would differ in every process, so that the kernel was compiled every time."""
    kernels = []
    for module in pkgutil.walk_packages(pynlmeode.__path__, "pynlmeode."):
        if "@Kernel" in Path(importlib.util.find_spec(module.name).origin).read_text(encoding="utf-8"):
            values = vars(importlib.import_module(module.name)).values()
            kernels += [value.function for value in values if isinstance(value, jit.Kernel)]
    assert len(kernels) > 10
    for function in kernels:
        assert not [part for part in fingerprint._describe_reached(function) if " at 0x" in part], function


def test_a_new_process_runs_a_saved_kernel_without_importing_numba(run, tmp_path):
    run()
    program = f"""
import sys, types
module = sys.modules["cached_kernel"] = types.ModuleType("cached_kernel")
exec({SOURCE!r}, vars(module))
print(module.kernel(module.Outer(inner=module.Inner(offset=1)), 10), "numba" in sys.modules)
"""
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path),
        "PYTHONPATH": str(Path(pynlmeode.__file__).parents[1]),
    }
    printed = subprocess.run(
        [sys.executable, "-c", program], env=environment, capture_output=True, text=True, check=True
    )
    assert printed.stdout.split() == ["21", "False"]


def test_another_process_fills_the_cache(run):
    background = Background([place], processes=1)
    deadline = time.monotonic() + 120
    while cache.read(place.name) is None and time.monotonic() < deadline:
        time.sleep(0.05)
    background.take_back(place)
    assert cache.read(place.name)


def test_nothing_waits_for_a_process_that_cannot_start(run, monkeypatch):
    monkeypatch.setattr(sys, "executable", "no such program")
    Background([place], processes=1).take_back(place)
    assert cache.read(place.name) is None


def test_a_damaged_file_is_replaced(run, tmp_path):
    run()
    (file,) = tmp_path.rglob("*.kernel")
    whole = file.read_bytes()
    for damaged in (b"", whole[:200], whole[:300] + bytes([whole[300] ^ 1]) + whole[301:]):
        file.write_bytes(damaged)
        assert [run(), run()] == [(21, False), (21, True)]


def test_without_a_writable_folder_a_kernel_lives_in_memory(run, tmp_path, monkeypatch, capsys):
    (tmp_path / "file").touch()
    monkeypatch.setattr(cache, "folders", lambda: [tmp_path / "file" / "folder"])
    jit._say_once.cache_clear()
    assert [run(), run()] == [(21, False), (21, False)]
    assert capsys.readouterr().err.count("NUMBA_CACHE_DIR") == 1
    monkeypatch.setattr(cache, "folders", lambda: [tmp_path / "file" / "folder", tmp_path / "second"])
    assert [run(), run()] == [(21, False), (21, True)]


def test_a_full_disk_leaves_no_file_behind(run, tmp_path, monkeypatch):
    def fill(file, content):
        file.touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", fill)
    assert run() == (21, False)
    assert not list(itertools.chain.from_iterable(folder.iterdir() for folder in tmp_path.iterdir()))
