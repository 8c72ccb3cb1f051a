"""Every Python example in the manual runs. A page's blocks share one namespace."""

import re
import warnings
from pathlib import Path

import matplotlib.pyplot
import pytest

import pynlmeode as pn
from tests.conftest import has_r, require

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "vignettes").rglob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_examples_run(page, tmp_path, monkeypatch):
    if "import r_compat" in "".join(examples(page)):
        require(has_r(), "R and rpy2")
    matplotlib.use("agg")
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        for block in examples(page):
            exec(compile(block, str(page), "exec"), namespace)
    matplotlib.pyplot.close("all")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for target in re.findall(r"\]\((?!https?:)([^)#]+)[^)]*\)", page.read_text(encoding="utf-8")):
        assert (page.parent / target).exists(), target
