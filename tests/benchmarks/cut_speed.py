"""Effective draws per second on the midazolam study, against another version.

    python -m tests.benchmarks.cut_speed CHECKOUT [APPROACH...]

Each version samples at its own defaults, on one thread, and is charged for all but compiling. The effective sample size
is the least over the population's parameters. ``races/against_jags`` compares with JAGS.
"""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

from r_compat.compare.race import ONE_THREAD

HERE = Path(__file__).resolve().parent

# It runs in the checkout, and so imports that version.
WORKER = """
import json, runpy, sys, time, warnings
import pynlmeode as pn

case, approach = runpy.run_path(sys.argv[1]), sys.argv[2]
warnings.simplefilter("ignore")
arguments = case["PK"], case["PD"], pn.datasets.load("midazolam"), approach
options = {"priors": case["PRIORS"], "seed": int(sys.argv[3]), "threads": 1, "progress": False}
pn.sequential.sample(*arguments, draws=4, warmup=20, **options).summary()
began = time.process_time()
posterior = pn.sequential.sample(*arguments, **options)
seconds = time.process_time() - began
print(json.dumps(posterior.summary()["ess_bulk"].min() / seconds))
"""


def rate(checkout, approach, seed):
    command = [sys.executable, "-c", WORKER, str(HERE / "midazolam.py"), approach, str(seed)]
    return json.loads(subprocess.check_output(command, cwd=checkout, env=os.environ | ONE_THREAD))


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.cut_speed", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that holds the other version's pynlmeode/")
    parser.add_argument("approaches", nargs="*", default=["IPP", "PPP&D", "PPP", "SIM"])
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    print("| Approach | Effective draws a second there | Here | Ratio |\n|---|--:|--:|--:|")
    for approach in options.approaches:
        there, here = (rate(checkout, approach, options.seed) for checkout in (options.checkout, HERE.parents[1]))
        print(f"| {approach} | {there:.0f} | {here:.0f} | {here / there:.1f} |", flush=True)


if __name__ == "__main__":
    main()
