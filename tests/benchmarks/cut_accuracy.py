"""Every approach against its closed form, at the defaults: ``python -m tests.benchmarks.cut_accuracy [APPROACH...]``.

Prints the largest error of any parameter's mean, in SDs, and of its SD, over the draws of four seeds together.
"""

import sys

import pandas as pd

from tests.studies.linear_normal import CASES

SEEDS = (1, 2, 3, 4)


def main(wanted):
    print("| Case | Approach | Mean, in SDs | SD | Inner steps |\n|---|---|--:|--:|--:|")
    for title, case in CASES.items():
        for approach, influence in case.approaches:
            if wanted and approach not in wanted:
                continue
            posteriors = [case.sample(approach, influence, seed=seed, progress=False) for seed in SEEDS]
            in_mean, in_sd = case.errors(pd.concat(one.draws for one in posteriors), approach, influence)
            steps = max(one.inner_steps or 0 for one in posteriors) or ""
            name = f"{approach} {influence or ''}".strip()
            print(f"| {title} | {name} | {abs(in_mean).max():.3f} | {abs(in_sd).max():.1%} | {steps} |", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
