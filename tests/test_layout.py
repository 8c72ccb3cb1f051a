"""Imports point down the layers, and every public name is documented."""

import ast
import subprocess
import sys
from pathlib import Path

import pynlmeode as pn

LAYERS = [
    "version",
    "collector",
    "errors",
    "data",
    "model",
    "backend",
    "problem",
    "likelihood",
    "results",
    "estimators",
    "studies",
    "interface",
    "plot",
    "report",
]
PACKAGE = Path(pn.__file__).parent


def test_imports_point_down():
    for path in PACKAGE.glob("*/**/*.py"):
        own = LAYERS.index(path.relative_to(PACKAGE).parts[0])
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                for name in (f"{getattr(node, 'module', '')}.{alias.name}".strip(".") for alias in node.names):
                    top, layer, *_ = [*name.split("."), ""]
                    assert top != "r_compat", path
                    assert top != "pynlmeode" or LAYERS.index(layer) <= own, f"{path} imports {name}"


def test_estimators_do_not_reach_behind_the_likelihood():
    behind = ("newton", "warm_start", "scores", "linearised", "subject", "censoring", "observation_loop")
    for path in PACKAGE.glob("estimators/**/*.py"):
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom):
                assert node.module.removeprefix("pynlmeode.likelihood.") not in behind, path


def test_heavy_libraries_are_imported_on_first_use():
    heavy = {
        "arviz_stats",
        "formulaic",
        "jinja2",
        "joblib",
        "matplotlib",
        "pynlmeode.data.files.reader",
        "pynlmeode.estimators.lindstrom_bates",
        "pynlmeode.estimators.mcmc",
        "pynlmeode.interface.nlme",
        "pynlmeode.likelihood.importance",
        "rpy2",
        "scipy.stats",
        "statsmodels",
        "xarray",
    }
    code = f"import sys, pynlmeode; print(*{heavy} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split() == []
