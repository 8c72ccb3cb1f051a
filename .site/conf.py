"""The manual as a site. From the repository's root: ``sphinx-build -W -c .site . build/site``.

The pages stay plain Markdown, as GitHub shows them. No page and no public name is listed by hand.
"""

import inspect
import re
import shutil
import sys
import textwrap
from itertools import groupby
from pathlib import Path

from docutils.nodes import SkipNode
from latex2mathml.converter import convert
from sphinx.ext.napoleon import Config, NumpyDocstring

ROOT = Path(__file__).resolve().parents[1]
MANUAL = ROOT / "vignettes"
API = MANUAL / "api"  # written anew by each build
API_INTRODUCTION = MANUAL / "reference" / "api.md"
NUMPYDOC = Config(napoleon_use_rtype=False, napoleon_custom_sections=[("Attributes", "params_style")])
sys.path.insert(0, str(ROOT))

project = html_title = "pynlmeode"
extensions = ["myst_parser"]
root_doc = "README"
include_patterns = ["README.md", "CHANGELOG.md", "vignettes", "vignettes/**"]
myst_heading_anchors = 4  # GitHub's
myst_fence_as_directive = ["math"]
myst_enable_extensions = ["dollarmath"]
myst_dmath_allow_digits = myst_dmath_allow_space = False  # so that $THETA and $OMEGA in one line stay text
default_role = "literal"
toc_object_entries_show_parents = "hide"
smartquotes = False
html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_show_copyright = html_copy_source = False
html_math_renderer = "mathml"


def _api_entry(one):
    """One public name's signature and docstring, under the name that users write."""
    kind = "function" if one.is_call else "attribute"
    signature = inspect.Signature(one.arguments) if one.is_call else ""
    doc = re.sub(r"(?<![`'\w])\|(\w+)\|", r"\\|\1\\|", one.doc)  # |v| is an absolute value, and no substitution
    text = str(NumpyDocstring(doc, NUMPYDOC))
    return f".. py:{'class' if one.is_class else kind}:: {one.name}{signature}\n\n{textwrap.indent(text, '   ')}\n"


def write_api_pages(app):
    """A page for each module, and for each class with methods."""
    from tests.manual.public import public_names

    shutil.rmtree(API, ignore_errors=True)
    API.mkdir()
    (API / ".gitignore").write_text("*\n")
    for group, members in groupby(sorted(public_names(), key=lambda one: one.group), lambda one: one.group):
        is_module = group[0].islower()
        in_order = sorted(members, key=lambda one: (one.is_class == is_module, one.name.lower()))
        page = "\n".join([f"{group}\n{'=' * len(group)}\n", *map(_api_entry, in_order)])
        (API / f"{group}.rst").write_text(page, encoding="utf-8")


def _toctree(caption, pages):
    entries = "\n".join(page.relative_to(ROOT).as_posix() for page in pages)
    return f"\n```{{toctree}}\n:hidden:\n:caption: {caption}\n\n{entries}\n```\n"


def add_navigation(app, name, source):
    """A section for each folder, with the pages that the README names first, in its order."""
    if name != root_doc:
        return
    named = [ROOT / target for target in re.findall(r"\]\(([^)#]+)", source[0].partition("## Manual")[2])]
    pages = sorted(MANUAL.rglob("*.md"), key=lambda page: (named.index(page) if page in named else len(named), page))
    pages.remove(API_INTRODUCTION)
    for folder in sorted({page.parent for page in pages}):
        caption = "Guides" if folder == MANUAL else folder.name.capitalize()
        source[0] += _toctree(caption, [page for page in pages if page.parent == folder])
    modules_first = sorted(API.glob("*.rst"), key=lambda page: (page.stem[0].isupper(), page.stem))
    source[0] += _toctree("API", [API_INTRODUCTION, *modules_first]) + _toctree("Releases", [ROOT / "CHANGELOG.md"])


def _mathml(display):
    """Draws an equation as MathML, which browsers show with no script and no network."""

    def visit(translator, node):
        translator.body.append(convert(node.astext(), display=display))
        raise SkipNode

    return visit, None


def add_index(app, error):
    if error is None:
        shutil.copy(app.outdir / "README.html", app.outdir / "index.html")


def setup(app):
    app.add_html_math_renderer("mathml", _mathml("inline"), _mathml("block"))
    app.connect("builder-inited", write_api_pages)
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index)
