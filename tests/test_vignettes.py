"""Every Python example in the manual runs, and prints what the manual shows. A page's blocks share one namespace."""

import re

import pytest

from tests.conftest import has_r, require
from tests.manual.pages import PAGES, ROOT, anchors, examples, matches, prose, run


@pytest.mark.parametrize("page", [page for page in PAGES if examples(page)], ids=lambda page: page.stem)
def test_examples_print_what_is_shown(page, tmp_path, monkeypatch):
    if any("import r_compat" in example.code for example in examples(page)):
        require(has_r(), "R and rpy2")
    monkeypatch.chdir(tmp_path)
    for example, printed in zip(examples(page), run(page), strict=True):
        assert example.output is None or matches(example.output, printed), (
            f"The page shows\n{example.output}but its example prints\n{printed}"
            f"If that is right, run: python -m tests.manual.pages {page.relative_to(ROOT)}"
        )


@pytest.mark.parametrize(
    ("shown", "printed", "is_same"),
    [
        ("CL  2.752 (8.7%)", "CL 2.761 (8.8%)", True),
        ("0.00 1,234", "-0.00 1,240", True),
        ("first ... last", "first\nsecond\nlast", True),
        ("converged (7 iterations, 15 evaluations, 0.21 s)", "converged (1 iteration, 9 evaluations, 1e+02 s)", True),
        ("CL 2.752", "CL 2.852", False),
        ("CL 2.752", "CL -2.752", False),
        ("12 subjects", "13 subjects", False),
        ("CL 2.752", "V 2.752", False),
        ("CL 2.752", "CL 2.752\nV 31", False),
        ("CL 2.752", "CL NaN", False),
    ],
)
def test_outputs_match_only_within_rounding(shown, printed, is_same):
    assert matches(shown, printed) == is_same


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page)):
        target = page.parent / file if file else page
        assert target.exists(), file
        assert not anchor or anchor in anchors(target), f"{file}#{anchor}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_whatever_an_example_prints_is_shown(page):
    assert not [example.code for example in examples(page) if "print(" in example.code and example.output is None]


def test_the_readme_leads_to_every_page():
    linked = {ROOT / target for target in re.findall(r"\]\(([^)#]+)", PAGES[0].read_text(encoding="utf-8"))}
    assert not set(PAGES[1:]) - linked
