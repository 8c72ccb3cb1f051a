"""Every public name has a docstring. A call's has its parameters, what it returns, and an example that runs."""

import contextlib
import doctest
import inspect
import re
import warnings

import matplotlib.pyplot as plt
import pytest

import pynlmeode as pn
from tests.conftest import has_r, require
from tests.manual.pages import ROOT, matches, run
from tests.manual.public import public_names

PUBLIC = public_names()
WITH_EXAMPLES = [one for one in PUBLIC if ">>>" in one.doc]


def sections(doc):
    """A numpydoc docstring's sections, by their headings."""
    _, *parts = re.split(r"^(\w[\w ]*)\n-{3,}\n", doc, flags=re.MULTILINE)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def what_is_missing(one):
    if not one.doc:
        return ["a docstring"]
    if not one.is_call:
        return []
    parts = sections(one.doc)
    entries = re.findall(r"^(\S[^:\n]*)", parts.get("Parameters", ""), re.MULTILINE)
    described = {name.strip("* ") for entry in entries for name in entry.split(",")}
    arguments = {argument.name for argument in one.arguments}
    missing = [f"the parameter {name}" for name in sorted(arguments - described)]
    if not any(argument.kind is argument.VAR_KEYWORD for argument in one.arguments):
        missing += [f"an argument for its parameter {name}" for name in sorted(described - arguments)]
    gives_nothing = one.is_class or inspect.signature(one.found).return_annotation in (None, "None")
    if not gives_nothing and "Returns" not in parts:
        missing.append("Returns")
    if ">>>" not in parts.get("Examples", ""):
        missing.append("Examples")
    return missing


def test_each_public_call_has_its_parameters_its_result_and_an_example():
    assert {"pn.fit", "pn.Model", "pn.plot.vpc", "Fit.report", "pn.nonmem.read"} <= {one.name for one in PUBLIC}
    assert not {one.name: missing for one in PUBLIC if (missing := what_is_missing(one))}


class WithinRounding(doctest.OutputChecker):
    def check_output(self, want, got, optionflags):
        return matches(want, got)


@pytest.fixture(scope="module")
def names(tmp_path_factory):
    """Those that the API page defines for the examples."""
    namespace = {}
    with contextlib.chdir(tmp_path_factory.mktemp("api")):
        run(ROOT / "vignettes" / "reference" / "api.md", namespace)
    return namespace


@pytest.mark.parametrize("one", WITH_EXAMPLES, ids=lambda one: one.name)
def test_the_example_gives_what_it_shows(one, names, tmp_path, monkeypatch):
    if "r_compat." in sections(one.doc).get("Examples", ""):
        require(has_r(), "R and rpy2")
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(one.doc, dict(names), one.name, None, None)
    report = []
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        result = doctest.DocTestRunner(WithinRounding(), verbose=False).run(example, out=report.append)
    plt.close("all")
    assert result.attempted, "Every line of the example is skipped."
    assert not result.failed, "".join(report)
