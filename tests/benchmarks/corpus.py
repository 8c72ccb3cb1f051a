"""Every public NONMEM run in ../shared/nonmem, beside NONMEM's results: the table of the manual's validation page.

``python -m tests.benchmarks.corpus`` compares each run at NONMEM's estimates, and then fits it from its own initial
values. Each result is kept in a folder as it comes, so the command may be stopped and started again.
"""

import argparse
import json
import math
import multiprocessing
import time
from collections import Counter
from pathlib import Path

from pynlmeode.errors import DataError, ModelError
from pynlmeode.interface.nonmem.verification import verify
from tests.reference.nonmem import CORPUS, index

STAGES = ("evaluate", "search")
AT_ESTIMATES = "objective at NONMEM's estimates"
AT_START = "objective at the initial values"  # compared only if the estimates are rounded
FROM_START = "objective from the initial values"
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


def measure_all(jobs, folder, limit, again):
    """Carry out the jobs that have no result yet, in a worker that is replaced if one passes the limit."""
    context = multiprocessing.get_context("spawn")
    pool = context.Pool(1)
    for name, stage in jobs:
        file = folder / f"{name}.{stage}.json"
        if not again and file.exists() and json.loads(file.read_text()).get("limit", math.inf) >= limit:
            continue
        try:
            result = pool.apply_async(measure, (name, stage)).get(limit)
        except multiprocessing.TimeoutError:
            pool.terminate()
            pool = context.Pool(1)
            result = {"limit": limit}
        except Exception as error:
            result = {"crashed": repr(error)}
        file.write_text(json.dumps(result))
        findings = [
            f"{check['subject']}: {check['finding']}" for check in result.get("checks", []) if not check["agrees"]
        ]
        print(name, stage, verdict(result), *findings, result.get("refused", result.get("crashed", "")), flush=True)
    pool.terminate()


def verdict(result):
    if result is None:
        return "not run"
    if "checks" not in result:
        return "timed out" if "limit" in result else next(iter(result))
    verdicts = {check["agrees"] for check in result["checks"]}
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


def seconds_cell(seconds):
    return "" if seconds is None or math.isnan(seconds) else f"{seconds:.2g}" if seconds < 10 else f"{seconds:,.0f}"


def nonmem_seconds(run):
    """For all its estimation and covariance steps."""
    times = [step.get(key) for step in run["steps"] for key in ("estimation_seconds", "covariance_seconds")]
    return sum(filter(None, times)) or None


def print_table(runs, folder, with_times):
    def kept(name, stage):
        file = folder / f"{name}.{stage}.json"
        return json.loads(file.read_text()) if file.exists() else None

    heading = ["Run", "Methods", "At NONMEM's estimates", "At the initial values", "Tables", "From the initial values"]
    heading += ["Our CPU seconds"] * with_times + ["NONMEM's seconds, on other machines"]
    print(f"\n| {' | '.join(heading)} |\n|---|---|--:|--:|---|{'--:|' * (len(heading) - 5)}")
    counts = {stage: Counter() for stage in STAGES}
    for run in sorted(runs, key=lambda run: run["name"]):
        evaluated, searched = (kept(run["name"], stage) for stage in STAGES)
        counts["evaluate"][verdict(evaluated)] += 1
        cells = [f"`{run['name']}`", ", ".join(run["methods"]), objective_cell(evaluated, AT_ESTIMATES)]
        cells += [objective_cell(evaluated, AT_START), tables_cell(evaluated), ""]
        if searches(run):
            counts["search"][verdict(searched)] += 1
            cells[-1] = objective_cell(searched, FROM_START)
        cells += [seconds_cell((searched or {}).get("seconds"))] * with_times + [seconds_cell(nonmem_seconds(run))]
        print(f"| {' | '.join(cells)} |")
    for stage in STAGES:
        print(f"\n{stage}: " + ", ".join(f"{count} {what}" for what, count in counts[stage].most_common()))


def searches(run):
    return bool(run["methods"]) and not run["maxeval0"]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", help="of runs; by default all, the quickest in NONMEM first")
    parser.add_argument("--results", type=Path, default=Path("corpus-results"), help="the folder that keeps them")
    parser.add_argument("--limit", type=float, default=600, help="seconds for one stage of one run")
    parser.add_argument("--stages", nargs="*", choices=STAGES, default=STAGES, help="with none, only print the table")
    parser.add_argument("--again", action="store_true", help="do not use the results that are kept")
    parser.add_argument("--no-times", action="store_true", help="leave out our times, as on a busy machine")
    options = parser.parse_args()
    runs = [run for run in index() if run["name"] in options.names or not options.names]
    if unknown := set(options.names) - {run["name"] for run in runs}:
        parser.error(f"no run is called {unknown.pop()}")
    runs.sort(key=lambda run: nonmem_seconds(run) or UNKNOWN_SECONDS)
    options.results.mkdir(parents=True, exist_ok=True)
    jobs = [(run["name"], stage) for stage in options.stages for run in runs if stage == "evaluate" or searches(run)]
    measure_all(jobs, options.results, options.limit, options.again)
    print_table(runs, options.results, not options.no_times)


if __name__ == "__main__":
    main()
