"""Every public NONMEM run in ../shared/nonmem, beside NONMEM's results: the manual's table of them.

``python -m tests.benchmarks.corpus`` compares each run at NONMEM's estimates, and then fits it from its own initial
values. Each result is kept in a folder as it comes, so the command may be stopped and started again. ``--write`` puts
the table in the manual. Times and the limit are CPU seconds on one thread, so other work on the machine hardly matters.
"""

import argparse
import json
import math
import multiprocessing
import re
import resource
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path

import pynlmeode as pn
from pynlmeode.errors import DataError, ModelError
from pynlmeode.interface.nonmem import records
from pynlmeode.interface.nonmem.steps import read_steps
from pynlmeode.interface.nonmem.verification import verify
from tests.reference.nonmem import CORPUS, index

STAGES = ("evaluate", "search")
AT_ESTIMATES = "objective at NONMEM's estimates"
AT_START = "objective at the initial values"  # compared only if the estimates are rounded
FROM_START = "objective from the initial values"
ERRORS = "standard errors"
PAGE = Path(__file__).parents[2] / "vignettes" / "reference" / "nonmem_runs.md"
UNKNOWN_SECONDS = 100  # stands for NONMEM's time where its listing gives none, in ordering the runs


def measure(name, stage):
    """One stage of one run, as plain data."""
    began = time.process_time()
    try:
        path = CORPUS / name / "run.mod"
        found = verify(path, evaluate=stage == "evaluate", search=stage == "search", threads=1, progress=False)
    except (ModelError, DataError) as error:
        return {"refused": str(error)}
    checks = [check._asdict() for check in found.checks]
    return {"checks": checks, "seconds": found.seconds, "cpu": time.process_time() - began, "warnings": found.warnings}


def warm_up():
    """Load the libraries and the kernels, which are no part of a run's time."""
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    pn.nonmem.read(pn.nonmem.example()).fit(threads=1, progress=False)


def measure_within(limit, name, stage):
    """``measure``, in a worker that the system ends if it takes more CPU seconds than the limit."""
    _, highest = resource.getrlimit(resource.RLIMIT_CPU)
    resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(time.process_time() + limit), highest))
    return measure(name, stage)


def new_worker():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), warm_up)


def measure_all(jobs, folder, limit, again):
    """Carry out the jobs that have no result yet, in a worker that is replaced if one passes the limit."""
    worker = new_worker()
    for name, stage in jobs:
        file = folder / f"{name}.{stage}.json"
        if not again and file.exists() and json.loads(file.read_text()).get("limit", math.inf) >= limit:
            continue
        try:
            result = worker.submit(measure_within, limit, name, stage).result()
        except BrokenProcessPool:
            worker = new_worker()
            result = {"limit": limit}
        except Exception as error:
            result = {"crashed": repr(error)}
        file.write_text(json.dumps(result))
        findings = [
            f"{check['subject']}: {check['finding']}" for check in result.get("checks", []) if not check["agrees"]
        ]
        print(name, stage, verdict(result), *findings, result.get("refused", result.get("crashed", "")), flush=True)
    worker.shutdown()


def verdict(result):
    if result is None:
        return "not run"
    if "checks" not in result:
        return f"over {result['limit']:g} s" if "limit" in result else next(iter(result))
    verdicts = {check["agrees"] for check in result["checks"] if check["subject"] != ERRORS}
    return "differs" if False in verdicts else "agrees" if True in verdicts else "not judged"


def objective_cell(result, subject):
    """Ours less NONMEM's: bold if it differs, and in parentheses if it cannot be judged."""
    if result is None or "checks" not in result:
        return verdict(result)
    for check in result["checks"]:
        if check["subject"] == subject and not math.isnan(check["difference"]):
            text = f"{round(check['difference'], 3) + 0.0:+.3f}"
            text += " (better modes)" * ("better modes" in check["finding"])
            text += " (not converged)" * ("not converged" in check["finding"])
            return {True: text, False: f"**{text}**", None: f"({text})"}[check["agrees"]]
    return ""


def tables_cell(result):
    checks = [check for check in (result or {}).get("checks", []) if check["subject"].startswith("table")]
    verdicts = {check["agrees"] for check in checks}
    return "**differ**" if False in verdicts else "(sampled ETAs)" if None in verdicts else "agree" * bool(verdicts)


def errors_cell(result):
    """The largest difference of a standard error from NONMEM's."""
    for check in (result or {}).get("checks", []):
        if check["subject"] == ERRORS:
            text = "none" if math.isnan(check["difference"]) else f"{abs(check['difference']):.0%}"
            return {True: text, False: f"**{text}**", None: f"({text})"}[check["agrees"]]
    return ""


def seconds_cell(seconds):
    return "" if seconds is None or math.isnan(seconds) else f"{seconds:.2g}" if seconds < 10 else f"{seconds:,.0f}"


def nonmem_seconds(run):
    """For all its estimation and covariance steps."""
    times = [step.get(key) for step in run["steps"] for key in ("estimation_seconds", "covariance_seconds")]
    return sum(filter(None, times)) or None


def table(runs, folder):
    """In Markdown, with a line of counts for each stage."""

    def kept(name, stage):
        file = folder / f"{name}.{stage}.json"
        return json.loads(file.read_text()) if file.exists() else None

    heading = [
        "Run",
        "Source",
        "Methods",
        "At NONMEM's estimates",
        "At the initial values",
        "Tables",
        "From the initial values",
    ]
    heading += ["Standard errors", "Our CPU seconds", "NONMEM's seconds, on other machines"]
    lines = [f"| {' | '.join(heading)} |", "|---|---|---|--:|--:|---|--:|--:|--:|--:|"]
    counts = {stage: Counter() for stage in STAGES}
    for run in sorted(runs, key=lambda run: run["name"]):
        evaluated, searched = (kept(run["name"], stage) for stage in STAGES)
        counts["evaluate"][verdict(evaluated)] += 1
        cells = [f"`{run['name']}`", run["source"]["repository"], ", ".join(run["methods"])]
        cells += [objective_cell(evaluated, AT_ESTIMATES)]
        cells += [objective_cell(evaluated, AT_START) * ("checks" in (evaluated or {})), tables_cell(evaluated)]
        if searches(run):
            counts["search"][verdict(searched)] += 1
            cells += [objective_cell(searched, FROM_START), errors_cell(searched)]
            cells += [seconds_cell((searched or {}).get("seconds")), seconds_cell(nonmem_seconds(run))]
        else:
            cells += [""] * 4
        lines.append(f"| {' | '.join(cells)} |")
    lines.append("")
    for stage, words in zip(STAGES, ("Without a search", "From the initial values"), strict=True):
        tally = ", ".join(f"{what}: {count}" for what, count in counts[stage].most_common())
        lines.append(f"- {words}, of {counts[stage].total()} runs. {tally[:1].upper()}{tally[1:]}.")
    return "\n".join(lines)


def write_to_page(text):
    """Replace the page's table, and the counts below it."""
    page = PAGE.read_text(encoding="utf-8")
    before, after = re.split(r"(?s)\| Run \|.*?- From the initial values, [^\n]*", page)
    PAGE.write_text(before + text + after, encoding="utf-8")


def searches(run):
    """By the stream's own steps: EONLY=1 and NITER=0 only evaluate, as MAXEVAL=0 does."""
    stream, *_ = records.split(records.read_text(CORPUS / run["name"] / "run.mod"))
    return any(step.searches for step in read_steps(stream, []))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="of runs; by default all, the quickest in NONMEM first")
    parser.add_argument("--results", type=Path, default=Path("corpus-results"), help="the folder that keeps them")
    parser.add_argument("--limit", type=float, default=600, help="CPU seconds for one stage of one run")
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=STAGES, help="with none, only print the table")
    parser.add_argument("--again", action="store_true", help="do not use the results that are kept")
    parser.add_argument("--write", action="store_true", help="put the table of all runs in the manual")
    options = parser.parse_args()
    runs = [run for run in index() if run["name"] in options.names or not options.names]
    if unknown := set(options.names) - {run["name"] for run in runs}:
        parser.error(f"no run is called {unknown.pop()}")
    runs.sort(key=lambda run: nonmem_seconds(run) or UNKNOWN_SECONDS)
    options.results.mkdir(parents=True, exist_ok=True)
    jobs = [(run["name"], stage) for stage in options.stages for run in runs if stage == "evaluate" or searches(run)]
    measure_all(jobs, options.results, options.limit, options.again)
    print(table(runs, options.results))
    if options.write:
        write_to_page(table(index(), options.results))


if __name__ == "__main__":
    main()
