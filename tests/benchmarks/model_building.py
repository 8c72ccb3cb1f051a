"""Studies of the searches and of SIR: ``python -m tests.benchmarks.model_building STUDY...``.

- ``covariates``: the reference case's selection, and the search's CPU time as a number of plain fits.
- ``null``: how often a search selects an effect where there is none, and whether screening ever changes a selection.
- ``structure``: whether the true one of ten library models is ranked first, and the time that takes.
- ``mavoglurant``: the structure search on that drug's data.
- ``sir``: the distance between SIR's limits and the profile likelihood's.
"""

import argparse
import time
import warnings
from functools import partial

import numpy as np
import pandas as pd
from scipy import stats

import pynlmeode as pn
from pynlmeode import library
from tests.benchmarks import hard_fits
from tests.benchmarks.races import simulated as races
from tests.reference import cases

SHARED = cases.REFERENCE.parent
ORAL = library.oral() + library.compartments(1) + library.linear_elimination()
BASE = pn.Model("DV ~ cp", ORAL, random=pn.PdDiag("CL + V ~ 1"), transform="log", error="proportional")
COLUMNS = ["WT", "HT", "AGE", "CRCL", "ALB", "ALT", "SEX", "SMOKE"]


def reference_case():
    """The model without covariates, at the case's starting values, and the data."""
    start = {"ka": 1, "CL": 3, "V": 30, "sigma": 0.3, "sd(CL)": 0.2**0.5, "sd(V)": 0.2**0.5}
    return BASE.update(start=start), pn.read(SHARED / "likelihoods/data/search_covariates.csv")


def _with_weights(model, data):
    subjects = data["ID"].unique()
    weights = pd.Series(np.random.default_rng(0).lognormal(np.log(70), 0.2, len(subjects)), subjects)
    return model, data.assign(WT=data["ID"].map(weights))


# For ``against_release --parts refits``: a model with its data, and the formula that the refit adds.
REFITS = {
    "200 subjects, a strong effect": lambda: (reference_case(), "CL ~ log(CRCL / 90)"),
    "200 subjects, no effect": lambda: (reference_case(), "CL ~ log(ALT / 25)"),
    "two compartments": lambda: (_with_weights(*races.infusion()), "cl ~ log(WT / 70)"),
    "saturable elimination": lambda: (_with_weights(*races.transit()), "v ~ log(WT / 70)"),
    "neutrophils": lambda: (_with_weights(*hard_fits.neutrophils(30)[:2]), "CL ~ log(WT / 70)"),
}


def _refit_of_ordinary(name):
    """One of the ordinary fits, with a covariate on the parameter of its first random effect."""
    model, data, _ = hard_fits.ORDINARY[name]()
    if name == "phenobarbital":  # version 0.1.0 would drop a formula that is not given again
        return (model, data), ["cl ~ offset(log(WT)) + APGR", "v ~ offset(log(WT))"]
    parameter = next(iter(model.levels[0].blocks[0].terms))
    return _with_weights(model, data), f"{parameter} ~ log(WT / 70)"


REFITS |= {f"ordinary: {name}": partial(_refit_of_ordinary, name) for name in hard_fits.BY_FOCEI}


def covariates(options):
    model, data = reference_case()
    fit = pn.fit(model, data)
    calls = {
        "a plain fit": lambda: pn.fit(model, data),
        "the search": lambda: pn.search.covariates(fit, COLUMNS),
        "the search, screen=False": lambda: pn.search.covariates(fit, COLUMNS, screen=False),
    }
    least = dict.fromkeys(calls, np.inf)
    for _ in range(5):
        for name, call in calls.items():
            began = time.process_time()
            call()
            least[name] = min(least[name], time.process_time() - began)
    print("Selected:", sorted(calls["the search"]().selected))
    for name, seconds in least.items():
        print(f"{name}: {1e3 * seconds:.1f} ms, or {seconds / least['a plain fit']:.1f} plain fits")


def null(options):
    """Studies with four independent covariates on each of CL and V."""
    truth = BASE.update(start={"ka": 1.2, "CL": 4, "V": 40, "sigma": 0.15, "sd(CL)": 0.27, "sd(V)": 0.22})
    n = options.subjects
    design = pn.regimen(100, [0.5, 2, 6, 12, 24], subjects=n)
    added = kept = changed = 0
    for seed in range(options.studies):
        rng = np.random.default_rng(seed)
        people = {
            "WT": rng.lognormal(4.25, 0.2, n),
            "SCORE": rng.normal(0, 1, n),
            "SEX": rng.integers(0, 2, n),
            "RACE": rng.choice(list("abc"), n),
        }
        data = pn.simulate(truth, design, seed=seed).join(pd.DataFrame(people, design["ID"].unique()), on="ID")
        fit = pn.fit(truth, data)
        found = pn.search.covariates(fit, list(people))
        added += (found.steps["taken"] & (found.steps["direction"] == "forward")).sum()
        kept += len(found.selected)
        if seed % 10 == 0:
            changed += taken(found) != taken(pn.search.covariates(fit, list(people), screen=False))
    tests = 8 * options.studies
    for what, count, level in (("added", added, 0.05), ("kept", kept, 0.01)):
        low, high = stats.binomtest(int(count), tests).proportion_ci()
        print(f"{what} at p < {level}: {count} of {tests}, or {count / tests:.2%} (95%: {low:.2%} to {high:.2%})")
    print(f"Screening changed a step in {changed} of {(options.studies + 9) // 10} searches.")


def taken(found):
    return found.steps.query("taken")[["direction", "parameter", "term"]].to_numpy().tolist()


ONE = {"CL": 4, "V": 40}
TWO = {"CL": 4, "V": 20, "Q": 8, "VP": 60}
SATURABLE = {"Vmax": 20, "Km": 2, "V": 40}
# By absorption, compartments and elimination: the library's piece for the first, and the typical values.
TRUTHS = {
    ("iv", 1, "linear"): (library.infusion(), ONE),
    ("iv", 2, "linear"): (library.infusion(), TWO),
    ("iv", 3, "linear"): (library.infusion(), {"CL": 4, "V": 10, "Q": 20, "VP": 20, "Q2": 3, "VP2": 60}),
    ("iv", 1, "michaelis-menten"): (library.infusion(), SATURABLE),
    ("first-order", 1, "linear"): (library.oral(), {"ka": 1.2, **ONE}),
    ("first-order", 2, "linear"): (library.oral(), {"ka": 1.5, **TWO}),
    ("first-order", 1, "michaelis-menten"): (library.oral(), {"ka": 1.2, **SATURABLE}),
    ("lag", 1, "linear"): (library.oral(lag=True), {"ka": 1.2, "tlag": 0.4, **ONE}),
    ("transit(3)", 1, "linear"): (library.transit(), {"MTT": 1.5, **ONE}),
    ("zero-order", 1, "linear"): (library.infusion("duration"), {"D0": 2.5, **ONE}),
}
TIMES = [0.1, 0.25, 0.5, 1, 1.5, 2, 3, 4, 6, 8, 12, 18, 24, 36, 48]


def simulated(key, seed, subjects=40):
    """A study at two doses, with a combined error and random effects on absorption, elimination and volume."""
    absorption, compartments, elimination = key
    piece, values = TRUTHS[key]
    out = library.linear_elimination() if elimination == "linear" else library.michaelis_menten()
    varying = [name for name in values if name in ("ka", "MTT", "CL", "Vmax", "V")]
    model = pn.Model(
        "DV ~ cp",
        piece + library.compartments(compartments) + out,
        random=pn.PdDiag(" + ".join(varying) + " ~ 1"),
        transform="log",
        error="combined",
        start=values | {f"sd({name})": 0.25 for name in varying} | {"sigma.add": 0.02, "sigma.prop": 0.12},
    )
    design = pn.regimen(100, TIMES, subjects=subjects)
    design["AMT"] *= np.where(design["ID"] % 2, 1, 4)
    if absorption == "zero-order":
        design["RATE"] = np.where(design["AMT"] > 0, -2, 0)
    return pn.simulate(model, design, seed=seed)[["ID", "TIME", "AMT", "EVID", "DV"]]


def _searched(data, options):
    clock, unit = (time.process_time, "CPU s") if options.jobs == 1 else (time.perf_counter, "s")
    began = clock()
    found = pn.search.structure(data, n_jobs=options.jobs)
    return found, f"{len(found.ranking) + len(found.set_aside)} fits in {clock() - began:.1f} {unit}"


def structure(options):
    right = 0
    for number, key in enumerate(TRUTHS):
        found, effort = _searched(simulated(key, options.seed + number), options)
        first = found.ranking.iloc[0]
        right += tuple(first.iloc[:3]) == key
        print(f"{key}: {', '.join(map(str, first.iloc[:5]))}; {effort}", flush=True)
    print(f"The true absorption, compartments and elimination are first in {right} of {len(TRUTHS)}.")


def mavoglurant(options):
    data = pd.read_csv(SHARED / "faults/data/mavoglurant.csv")
    data.loc[(data["EVID"] == 1) & (data.groupby("ID").cumcount() > 0), "EVID"] = 4  # the second period begins
    found, effort = _searched(data, options)
    print(f"{found}\n{effort}; the objective is {found.best.ofv:.1f}, and should be at most 16996.2.")


def sir(options):
    theoph = pn.datasets.load("theoph", events=True)
    intravenous = library.infusion() + library.compartments(1) + library.linear_elimination()
    model, data = reference_case()
    start = {"ka": 1.2, "CL": 4, "V": 40, "sigma": 0.15, "sd(CL)": 0.3, "sd(V)": 0.25, "cor(CL, V)": 0.5}
    correlated = BASE.update(random="CL + V ~ 1", start=start)
    design = pn.regimen(100, [0.5, 2, 6, 12, 24], subjects=20)
    studies = {
        "20 subjects, correlated": (correlated, pn.simulate(correlated, design, seed=11)),
        "theophylline": (BASE.update(random=pn.PdDiag("ka + CL + V ~ 1"), error="combined"), theoph),
        "theophylline, a singular covariance": (BASE.update(random="ka + CL + V ~ 1", error="additive"), theoph),
        "phenobarbital": (
            BASE.update(equations=intravenous, fixed="CL + V ~ log(Wt / 1.3)", error="additive"),
            pn.datasets.load("phenobarb", events=True),
        ),
        "200 subjects": (model.update(fixed=["CL ~ log(CRCL / 90) + SMOKE", "V ~ log(WT / 70)"]), data),
    }
    for name, (model, data) in studies.items():
        fit = pn.fit(model, data)
        profile = pn.profile(fit)
        gaps = (pn.sir(fit, seed=options.seed).intervals() - profile)[["lower", "upper"]].abs()
        shares = gaps.max(axis=1) / (profile["upper"] - profile["lower"])
        largest = ", ".join(f"{key} {share:.3f}" for key, share in shares.nlargest(4).items())
        print(f"{name}: the largest gaps, as shares of the width, are {largest}", flush=True)


def main():
    studies = {study.__name__: study for study in (covariates, null, structure, mavoglurant, sir)}
    parser = argparse.ArgumentParser("python -m tests.benchmarks.model_building", description=__doc__)
    parser.add_argument("names", nargs="+", choices=studies, metavar="STUDY")
    parser.add_argument("--studies", type=int, default=400, help="simulated under the null model")
    parser.add_argument("--subjects", type=int, default=60, help="in each of those studies")
    parser.add_argument("--jobs", type=int, default=2, help="workers of a structure search; 1 counts CPU time")
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for name in options.names:
        studies[name](options)


if __name__ == "__main__":
    main()
