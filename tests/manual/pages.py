"""The manual's pages, their examples, and what those print.

``python -m tests.manual.pages`` runs every page, or those named, and rewrites the outputs that no longer match.
With ``--figures``, it also replaces the pages' figures in ``vignettes/figures``.
"""

import argparse
import contextlib
import io
import re
import shutil
import sys
import tempfile
import traceback
import warnings
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

import matplotlib.pyplot

import pynlmeode as pn

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "vignettes").rglob("*.md"))]
TOLERANCE = 0.01  # a printed number may differ by this share, or by one in its last digit
ANYTHING = "..."

_EXAMPLE = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```)?", re.MULTILINE | re.DOTALL)
_NUMBER = r"-?\d+(?:,\d{3})*(?:\.\d*)?(?:e[-+]?\d+)?"
_TOKEN = re.compile(rf"\.\.\.|(?<![\w.]){_NUMBER}|\w+|\S")
# How long a search took, and by which path, differs between machines.
_EFFORT = re.compile(r"\([\d,]+ iterations?, [\d,]+ evaluations?, \S+ s\)")


class Example(NamedTuple):
    """A block of Python, and the block of text that directly follows it, if one does, with its place in the page."""

    code: str
    output: str | None
    span: tuple[int, int]


def examples(page):
    return [Example(found[1], found[2], found.span(2)) for found in _EXAMPLE.finditer(page.read_text(encoding="utf-8"))]


def prose(page):
    """A page without its blocks of code."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.MULTILINE | re.DOTALL)


def anchors(page):
    """The names by which links reach its headings, as GitHub makes them."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def run(page, namespace=None):
    """What each of the page's examples prints. They share one namespace, and write their files where they are run."""
    matplotlib.use("agg")
    namespace = {} if namespace is None else namespace
    namespace["__name__"] = "__main__"
    printed = []
    with warnings.catch_warnings(action="ignore", category=pn.ConvergenceWarning):
        for example in examples(page):
            with contextlib.redirect_stdout(io.StringIO()) as stream:
                exec(compile(example.code, str(page), "exec"), namespace)
            printed.append(stream.getvalue())
    matplotlib.pyplot.close("all")
    return printed


def _is_same(shown, printed):
    """Whether two words are the same, or two numbers nearly so. Whole numbers under 100 must be equal."""
    if shown == printed or not (re.fullmatch(_NUMBER, shown) and re.fullmatch(_NUMBER, printed)):
        return shown == printed
    shown, printed = (Decimal(text.replace(",", "")) for text in (shown, printed))
    last_digit = Decimal(1).scaleb(shown.as_tuple().exponent)
    return abs(shown - printed) <= max(Decimal(str(TOLERANCE)) * abs(shown), 0 if last_digit == 1 else last_digit)


def matches(shown, printed):
    """Whether a page shows what was printed, but for spacing, rounding, and whatever ``...`` stands for."""
    shown, printed = (_TOKEN.findall(_EFFORT.sub("", text)) for text in (shown, printed))
    reached = {0}  # each place in the printed text at which the rest of the shown text may begin
    for token in shown:
        if token == ANYTHING:
            reached = set(range(min(reached), len(printed) + 1))
        else:
            reached = {place + 1 for place in reached if place < len(printed) and _is_same(token, printed[place])}
        if not reached:
            return False
    return len(printed) in reached


def rewrite(page, with_figures):
    """Renew a page's outputs, and give the number that have changed."""
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        printed = run(page)
        text = page.read_text(encoding="utf-8")
        for figure in Path().glob("*.png") if with_figures else ():
            if f"figures/{figure.name})" in text:
                shutil.copy(figure, ROOT / "vignettes" / "figures")
    changed = 0
    for example, output in reversed(list(zip(examples(page), printed, strict=True))):
        if example.output is not None and not matches(example.output, output):
            start, end = example.span
            text = text[:start] + "".join(f"{line.rstrip()}\n" for line in output.splitlines()) + text[end:]
            changed += 1
    page.write_text(text, encoding="utf-8")
    return changed


def main():
    parser = argparse.ArgumentParser("python -m tests.manual.pages", description=__doc__)
    parser.add_argument("pages", nargs="*", type=Path, default=PAGES)
    parser.add_argument("--figures", action="store_true")
    options = parser.parse_args()
    has_failed = False
    for page in options.pages:
        try:
            changed = rewrite(page.resolve(), options.figures)
        except Exception:
            print(f"{page}: an example fails.\n{traceback.format_exc()}", flush=True)
            has_failed = True
        else:
            print(f"{page}: {f'{changed} renewed; check the sentences about them' if changed else 'same'}.", flush=True)
    return int(has_failed)


if __name__ == "__main__":
    sys.exit(main())
