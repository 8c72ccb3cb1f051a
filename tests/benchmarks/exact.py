"""The accuracy of "imp" and "saem" on the reference cases, and how their time grows with the study.

    python -m tests.benchmarks.exact [--seeds 10] [--methods imp saem] [--scaling] [CASE ...]

Each fit is scored by the cases' own quadrature, which shares no code with ours and needs g++.
"""

import argparse
import importlib
import shutil
import subprocess
import sys
import tempfile
import time
import warnings
from contextlib import chdir, contextmanager
from pathlib import Path

import numpy as np
import pandas as pd
from scipy.special import logsumexp

import pynlmeode as pn
from tests.reference import likelihoods

MOST_LOSS = {"imp": 0.1, "saem": 0.3}  # in -2 log-likelihood
MOST_SE_ERROR = 0.1
MOST_GROWTH = 12  # of the time, for ten times the subjects
LATTICE_TOLERANCE = 3e-4  # of the quadrature, for each subject


@contextmanager
def oracle_module():
    """The cases' ``oracle``, compiled in a folder that is meanwhile the working one."""
    source = likelihoods.FOLDER.resolve()
    with tempfile.TemporaryDirectory() as folder:
        for part in ("scripts", "data"):
            shutil.copytree(source / part, Path(folder, part), copy_function=shutil.copyfile)
            Path(folder, part).chmod(0o700)
        Path(folder, "runs").mkdir()
        command = "g++ -std=c++17 -O2 -shared -fPIC scripts/models.cpp -o runs/models.so"
        subprocess.run(command.split(), cwd=folder, check=True)
        sys.path.insert(0, str(Path(folder, "scripts")))
        with chdir(folder):
            yield importlib.import_module("oracle")


def oracle_deviance(oracle, case):
    """The exact -2 log-likelihood as a function of the estimates, on lattices that are fine enough near the best."""
    problem = oracle.Problem(case)
    if problem.d > 1:
        problem.refine(problem.free(likelihoods.expected(case)["exact"]["estimates"]), LATTICE_TOLERANCE)
    return lambda values: problem.subjects(problem.free(values), oracle.EXACT).sum()


def rapi_deviance(p):
    """The same less a constant, for the one case that the oracle lacks: a sum over a grid of intercepts and slopes."""
    u = np.linspace(-6, 6, 161)
    omega = np.array([[p["omega2_b0"], p["cov_b0_time"]], [p["cov_b0_time"], p["omega2_time"]]])
    sds = np.sqrt(omega.diagonal())
    r = omega[0, 1] / sds.prod()
    log_prior = -(u[:, None] ** 2 - 2 * r * np.outer(u, u) + u**2) / (2 * (1 - r**2)) - 0.5 * np.log(1 - r**2)
    total = 0.0
    for _, rows in likelihoods.data("like_poisson_rapi").groupby("ID"):
        y, times, male = rows.DV.to_numpy(), rows.TIME.to_numpy(), rows.MALE.iloc[0]
        level = p["b0"] + p["b_male"] * male + sds[0] * u
        trend = np.outer(p["b_time"] + p["b_male_time"] * male + sds[1] * u, times)
        expected = np.outer(np.exp(level), np.exp(trend).sum(axis=1))
        total += logsumexp(y.sum() * level[:, None] + trend @ y - expected + log_prior)
    return -2 * total


def accuracy(oracle, case, methods, seeds):
    """For each method, the worst of so many seeds.

    ``loss`` is the exact -2 log-likelihood at the estimates, less its minimum. ``miss`` is the error of the one that
    the fit reports, and ``z`` the root mean square of that over ``ofv_error``. ``se`` is a relative error.
    """
    reference = likelihoods.expected(case)["exact"]
    deviance = rapi_deviance if case == "like_poisson_rapi" else oracle_deviance(oracle, case)
    least = deviance(reference["estimates"])
    model = likelihoods.model(case)
    data = likelihoods.data(case)
    for method in methods:
        rows = []
        for seed in range(1, seeds + 1):
            began = time.process_time()
            fit = pn.fit(model, data, method, seed=seed, covariance="hessian", threads=1, progress=False)
            seconds = time.process_time() - began
            table = likelihoods.on_reference_scale(case, fit)
            loss = deviance(table.estimate) - least
            miss = -2 * fit.llf - reference["minus2ll"] - loss
            se = np.abs(table.se / pd.Series(reference["se"]) - 1).max(skipna=False)
            rows.append([loss, abs(miss), miss / max(fit.ofv_error, 0.001), se, seconds, fit.converged])
        loss, miss, z, se, seconds, converged = np.array(rows).T
        is_met = max(loss.max(), miss.max()) < MOST_LOSS[method] and se.max() < MOST_SE_ERROR and converged.all()
        figures = f"{loss.max():7.3f}{miss.max():7.3f}{np.sqrt(np.mean(z**2)):6.1f}{se.max():7.1%}"
        print(f"{case:24}{method:6}{figures}{np.median(seconds):9.3f}  {'met' if is_met else 'MISSED'}", flush=True)


def scaling(case, method):
    """The time for ten times the subjects, as a ratio. Both studies are simulated at the case's exact estimates."""
    truth = likelihoods.model(case, likelihoods.expected(case)["exact"]["estimates"])
    seconds = []
    for copies in (1, 10):
        data = pn.simulate(truth, likelihoods.data(case), n=copies, seed=1, renumber=True)
        times = []
        for seed in range(3):
            began = time.process_time()
            pn.fit(likelihoods.model(case), data, method, seed=seed, threads=1, progress=False)
            times.append(time.process_time() - began)
        seconds.append(np.median(times))
    ratio = seconds[1] / seconds[0]
    verdict = "met" if ratio <= MOST_GROWTH else "MISSED"
    print(f"{case:24}{method:6}{seconds[0]:9.3f}{seconds[1]:9.3f}{ratio:7.1f}  {verdict}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--methods", nargs="+", default=list(MOST_LOSS), choices=list(MOST_LOSS))
    parser.add_argument("--scaling", action="store_true", help="time ten times the subjects instead")
    asked = parser.parse_args()
    warnings.simplefilter("ignore", pn.ConvergenceWarning)
    if asked.scaling:
        print(f"{'case':30}{'seconds':>9}{'10 times':>9}{'ratio':>7}")
        for case in asked.cases or likelihoods.SAEM_CASES:
            for method in asked.methods:
                scaling(case, method)
        return
    likelihoods.FOLDER = likelihoods.FOLDER.resolve()
    print(f"{'case':30}{'loss':>7}{'miss':>7}{'z':>6}{'se':>7}{'seconds':>9}")
    with oracle_module() as oracle:
        for case in asked.cases or [*likelihoods.SAEM_CASES, *likelihoods.CASES]:
            accuracy(oracle, case, asked.methods, asked.seeds)


if __name__ == "__main__":
    main()
