"""Simulation against rxode2's ``rxSolve``: oral doses with Michaelis-Menten elimination, one thread each.

    python -m r_compat.race_simulation [COMMAND ...]

COMMAND runs the R that has rxode2 and jsonlite; by default it is ``Rscript``.
"""

from __future__ import annotations

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pandas as pd

import pynlmeode as pn
from pynlmeode.studies import regimen, simulate

TYPICAL = {"ka": 1.0, "vm": 1000.0, "km": 250.0, "v": 70.0}
SD, AMOUNT, RTOL = 0.3, 40000, 1e-6
EQUATIONS = "cp = central / v\nd/dt(depot) = -ka * depot\nd/dt(central) = ka * depot - vm * cp / (km + cp)\n"
RICH = [0.25, 0.5, 0.75, 1, 1.5, 2, 2.5, 3, 4, 6, 8, 12, 16, 20, 24, 36, 48, 60, 72]
DESIGNS: dict[str, dict[str, list]] = {
    "single dose": {"doses": [0], "times": RICH},
    "seven doses": {"doses": list(range(0, 145, 24)), "times": list(range(1, 169))},
}

# The job arrives as JSON. Only rxSolve is timed: the model is compiled, and the subjects drawn, beforehand.
_R = """
job <- jsonlite::fromJSON(commandArgs(trailingOnly = TRUE))
rxode2::setRxThreads(1)
model <- suppressMessages(rxode2::rxode2(job$equations))
set.seed(1)
subjects <- as.data.frame(lapply(job$typical, function(value) rlnorm(job$n, log(value), job$sd)))
found <- lapply(job$designs, function(design) {
  dose <- rep(1:0, lengths(design[c("doses", "times")]))
  events <- data.frame(time = c(design$doses, design$times), amt = job$amount * dose, evid = dose, cmt = 2 - dose)
  events <- events[order(events$time), ]
  solve <- function() rxode2::rxSolve(model, subjects, events, rtol = job$rtol, returnType = "data.frame")
  cp <- solve()$cp
  list(seconds = median(replicate(job$repeats, sum(system.time(solve())[1:2]))), mean = mean(cp), samples = length(cp))
})
writeLines(c("", jsonlite::toJSON(found, auto_unbox = TRUE, digits = NA)))
"""


def race(rscript: Sequence[str] = ("Rscript",), n: int = 10_000, repeats: int = 5) -> pd.DataFrame:
    """Median CPU seconds to simulate ``n`` subjects into a data frame, and each program's mean concentration.

    Our time is the whole call at its default tolerance: checking the design, drawing subjects, solving, and adding
    residual error. ``listed`` is the same with all the subjects' rows written out in the design.
    """
    job = {"equations": EQUATIONS, "typical": TYPICAL, "sd": SD, "amount": AMOUNT, "rtol": RTOL, "designs": DESIGNS}
    with tempfile.TemporaryDirectory() as folder:
        (script := Path(folder, "race.R")).write_text(_R, encoding="utf-8")
        (given := Path(folder, "job.json")).write_text(json.dumps(job | {"n": n, "repeats": repeats}), encoding="utf-8")
        done = subprocess.run([*rscript, script, given], capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"{' '.join(rscript)} could not run rxode2:\n{done.stderr[-2000:]}")
    theirs = json.loads(done.stdout.strip().splitlines()[-1])
    start = TYPICAL | {f"sd({name})": SD for name in TYPICAL} | {"sigma": 0.2}
    random = pn.PdDiag(" + ".join(TYPICAL) + " ~ 1")
    model = pn.Model("DV ~ cp", EQUATIONS, random=random, transform="log", error="proportional", start=start)

    def timed(design: pd.DataFrame, copies: int) -> tuple[float, pd.Series]:
        seconds = []
        for _ in range(1 + repeats):
            began = time.process_time()
            simulated = simulate(model, design, copies, seed=1, threads=1)
            seconds.append(time.process_time() - began)
        return float(np.median(seconds[1:])), simulated["DV"].dropna()

    rows = {}
    for name, design in DESIGNS.items():
        ours, values = timed(regimen(AMOUNT, design["times"], at=design["doses"]), n)
        listed = timed(regimen(AMOUNT, design["times"], at=design["doses"], subjects=n), 1)[0]
        if len(values) != theirs[name]["samples"]:
            raise RuntimeError(f"The programs gave {len(values)} and {theirs[name]['samples']} samples.")
        rows[name] = {
            "rxode2": theirs[name]["seconds"],
            "pynlmeode": ours,
            "times faster": theirs[name]["seconds"] / ours,
            "listed": listed,
            "listed, times faster": theirs[name]["seconds"] / listed,
            "mean, rxode2": theirs[name]["mean"],
            "mean, pynlmeode": values.mean(),
        }
    return pd.DataFrame(rows).T


if __name__ == "__main__":
    print(race(sys.argv[1:] or ["Rscript"]).to_string(float_format="{:.4g}".format))
