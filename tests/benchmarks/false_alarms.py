"""How often ``conflict`` advises a cut when both models are right: ``python -m tests.benchmarks.false_alarms [N]``.

Each linear normal case gets N new data sets. The posteriors are short, which leaves more Monte Carlo error than usual.
"""

import sys
import warnings
from dataclasses import replace

import numpy as np

import pynlmeode as pn
from tests.studies.linear_normal import CASES

SHORT = {"draws": 150, "warmup": 40, "progress": False}


def p_value(case, replicate):
    case = replace(case, replicate=replicate)
    cut = case.sample("IPP", seed=2 * replicate, **SHORT)
    return pn.sequential.conflict(cut, case.sample("SIM", seed=2 * replicate + 1, **SHORT)).p


def main(n=100):
    warnings.simplefilter("ignore", pn.ConvergenceWarning)  # such short chains often pass an R-hat of 1.01
    print("| Case | Data sets | p < 0.05 | p < 0.2 |\n|---|--:|--:|--:|")
    for title, case in CASES.items():
        p = np.array([p_value(case, replicate) for replicate in range(1, n + 1)])
        print(f"| {title} | {n} | {np.mean(p < 0.05):.1%} | {np.mean(p < 0.2):.1%} |", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
