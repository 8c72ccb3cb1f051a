"""This checkout against another: ``python -m tests.benchmarks.against_release PATH``.

Prints the change in each reference case's objective, and the ratio of CPU times on one thread for the benchmark's
calls by size and fits by shape. Each version runs in a process of its own, and they take turns at each piece of work,
so that both meet the same load. The cases and the calls are this checkout's for both. The exit status is 1 if an
objective has moved, a call is slower, or something fails in either version.

``--parts ordinary hard large growth`` times the fits of ``hard_fits`` instead, without compiling, as "times as fast".
"""

import argparse
import json
import math
import os
import subprocess
import sys
from fnmatch import fnmatch
from itertools import pairwise
from pathlib import Path
from statistics import geometric_mean

from r_compat.compare.race import ONE_THREAD

HERE = Path(__file__).resolve().parents[2]
PARTS = ("objectives", "calls", "shapes")
FIT_PARTS = ("ordinary", "refits", "hard", "large", "growth")  # in the last, each row has ten times the subjects
DEFAULT_SIZES = (12, 120, 1200)
SAME_OBJECTIVE = 1e-4
HIGHER_OBJECTIVE = 0.002  # the gain within which a fit counts as converged
SLOWER = 1.1
LONG_TURN = 3.0  # seconds; a fit that is known to be compiled is timed once if it takes so long
MAX_TURNS = 25


class Version:
    """A process that has one checkout's pynlmeode, and does the work that it is asked for by name."""

    def __init__(self, checkout, options):
        worker = Path(__file__).with_name("worker.py")
        starts = "first" if options.first_attempt and checkout == HERE else "default"
        command = [sys.executable, str(worker), str(checkout), starts, *map(str, options.sizes)]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self._process = subprocess.Popen(command, env=os.environ | ONE_THREAD, **pipes)

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.communicate()

    def ask(self, *request):
        """The worker's answer: a dict, which has an ``error`` if the work failed."""
        print(json.dumps(request), file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline()
        if not answer:
            sys.exit(f"A version's process ended at {request}.")
        return json.loads(answer)


def _failure(before, after):
    sides = (("there", before), ("here", after))
    return "; ".join(f"fails {place}: {answer['error']}" for place, answer in sides if "error" in answer)


def objective_row(other, this, part, name):
    """The cells after the name, the change, and a remark if it needs attention."""
    before, after = other.ask(part, name), this.ask(part, name)
    if failure := _failure(before, after):
        return ["", "", ""], math.nan, failure
    change = after["objective"] - before["objective"]
    remarks = [] if abs(change) <= SAME_OBJECTIVE else ["MOVED"]
    if after["converged"] != before["converged"]:
        remarks.append("now converges" if after["converged"] else "no longer converges")
    return [f"{before['objective']:.6f}", f"{after['objective']:.6f}", f"{change:+.1e}"], change, ", ".join(remarks)


def time_row(other, this, part, name, budget):
    """The same for the ratio of least CPU times. Work that seems slower gets as long again, to rule out chance."""
    least = [math.inf, math.inf]
    spent = 0.0
    for turn in range(1, MAX_TURNS + 1):
        answers = other.ask(part, name), this.ask(part, name)
        if failure := _failure(*answers):
            return ["", "", ""], math.nan, failure
        least = [min(best, answer["seconds"]) for best, answer in zip(least, answers, strict=True)]
        if turn > 1:  # the first turn may have compiled
            spent += sum(answer["seconds"] for answer in answers)
        ratio = least[1] / least[0]
        if turn > 1 and spent > (budget if ratio <= SLOWER else 2 * budget):
            break
        if part in FIT_PARTS and least[0] > LONG_TURN:
            break
    remarks = ["SLOWER"] if ratio > SLOWER else []
    if part in FIT_PARTS:
        ratio = 1 / ratio
        if (rise := answers[1]["objective"] - answers[0]["objective"]) > HIGHER_OBJECTIVE:
            remarks.append(f"objective HIGHER by {rise:.3f}")
    return [f"{1e3 * least[0]:,.1f}", f"{1e3 * least[1]:,.1f}", f"{ratio:.2f}"], ratio, ", ".join(remarks)


def _options(arguments):
    parser = argparse.ArgumentParser("python -m tests.benchmarks.against_release", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that holds the other version's pynlmeode/")
    parser.add_argument("--parts", nargs="+", choices=PARTS + FIT_PARTS, default=PARTS)
    parser.add_argument("--only", nargs="+", default=["*"], metavar="NAME", help="only these rows; * matches any text")
    parser.add_argument("--skip", nargs="+", default=[], metavar="NAME", help="not these rows")
    parser.add_argument("--sizes", nargs="+", type=int, default=DEFAULT_SIZES, help="numbers of subjects for the calls")
    parser.add_argument("--slow", action="store_true", help="also the rows that take minutes")
    parser.add_argument("--budget", type=float, default=0.6, help="CPU seconds for which to repeat each timing")
    parser.add_argument("--first-attempt", action="store_true", help="fit here with multistart=0: no other starts")
    parser.add_argument("--list", action="store_true", help="name the chosen rows, and run none")
    options = parser.parse_args(arguments)
    if not (options.checkout / "pynlmeode" / "__init__.py").is_file():
        parser.error(f"{options.checkout} holds no pynlmeode/")
    if not options.slow:
        options.skip = [*options.skip, "sample, * subjects ????*", "table, 5,000 samples"]
    return options


def _report(other, this, part, names, budget):
    """Print one part's table, and give the number of rows that need attention."""
    is_objective = part == "objectives"
    columns = "-2 log-likelihood there | Here | Change" if is_objective else "CPU ms there | Here | Ratio"
    if part in FIT_PARTS:
        columns = columns.replace("Ratio", "Times as fast")
    print(f"\n| {part.capitalize()} | {columns} | |\n|---|--:|--:|--:|---|")
    figures = []
    milliseconds = []  # here
    flagged = 0
    for name in names:
        row = objective_row(other, this, part, name) if is_objective else time_row(other, this, part, name, budget)
        cells, figure, remark = row
        print("|", " | ".join([name, *cells, remark]), "|", flush=True)
        flagged += bool(remark)
        if not math.isnan(figure):
            figures.append(figure)
            milliseconds.append(float(cells[1].replace(",", "")))
    if figures and is_objective:
        print(f"\nThe largest change is {max(figures, key=abs):+.1e}.")
    elif part == "growth":
        print("\nEach row here costs", *(f"{b / a:.1f}" for a, b in pairwise(milliseconds)), "times the one before.")
    elif figures and part in FIT_PARTS:
        print(f"\nThe geometric mean is {geometric_mean(figures):.2f}, and the least {min(figures):.2f}.")
    elif figures:
        print(f"\nThe ratios' geometric mean is {geometric_mean(figures):.2f}, and the largest {max(figures):.2f}.")
    print(f"{flagged} of {len(names)} rows need attention.")
    return flagged


def main(arguments=None):
    options = _options(arguments)
    flagged = 0
    chosen = 0
    with Version(options.checkout.resolve(), options) as other, Version(HERE, options) as this:
        print(f"There: {other.ask('package')['folder']}\nHere: {this.ask('package')['folder']}")
        for part in options.parts:
            listed = this.ask("names", part)
            if "error" in listed:
                sys.exit(listed["error"])
            names = [name for name in listed["names"] if any(fnmatch(name, pattern) for pattern in options.only)]
            names = [name for name in names if not any(fnmatch(name, pattern) for pattern in options.skip)]
            chosen += len(names)
            if options.list:
                print(*names, sep="\n")
            elif names:
                flagged += _report(other, this, part, names, options.budget)
    if not chosen:
        sys.exit("No row has such a name; --list names them.")
    return int(flagged > 0)


if __name__ == "__main__":
    sys.exit(main())
