"""A script's wall time here and in another version: ``python -m tests.benchmarks.first_minute PATH``.

The script fits theophylline and prints the summary. It runs first with an empty cache of kernels, as after installing,
and then with that cache. The versions take turns, and the least time counts.
"""

import argparse
import compileall
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parents[2]
SCRIPT = HERE / "tests" / "benchmarks" / "races" / "peers" / "first_fit.py"
LATER_RUNS = 15


def seconds(checkout, cache):
    environment = os.environ | {"PYTHONPATH": str(checkout), "NUMBA_CACHE_DIR": cache}
    began = time.perf_counter()
    subprocess.run([sys.executable, SCRIPT], env=environment, capture_output=True, check=True)
    return time.perf_counter() - began


def main():
    parser = argparse.ArgumentParser("python -m tests.benchmarks.first_minute", description=__doc__)
    parser.add_argument("checkout", type=Path, help="the folder that holds the other version's pynlmeode/")
    checkouts = parser.parse_args().checkout.resolve(), HERE
    for checkout in checkouts:
        compileall.compile_dir(checkout / "pynlmeode", quiet=1)  # as pip does
    print("| Seconds | There | Here | Times as fast |\n|---|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as there, tempfile.TemporaryDirectory() as here:
        for name, runs in (("First run after installing", 1), ("A new process", LATER_RUNS)):
            turns = [list(map(seconds, checkouts, (there, here))) for _ in range(runs)]
            before, after = map(min, zip(*turns, strict=True))
            print(f"| {name} | {before:.3g} | {after:.3g} | {before / after:.2f} |", flush=True)


if __name__ == "__main__":
    main()
