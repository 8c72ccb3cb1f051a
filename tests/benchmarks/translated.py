"""A translated control stream beside the same model written by hand: the ratio of the CPU times of their fits.

``python -m tests.benchmarks.translated`` fits each pair in turn, on one thread, from the same initial values, with
standard errors. The runs are public ones in ../shared/nonmem. The target is a ratio of at most 1.3.
"""

import argparse
import time
import warnings
from math import sqrt

import numpy as np

import pynlmeode as pn
from pynlmeode import library
from tests.reference.nonmem import CORPUS

ORAL = library.oral()
LINEAR = library.linear_elimination()


def spreads(**variances):
    return {f"sd({name})": sqrt(variance) for name, variance in variances.items()}


def from_logs(**logarithms):
    return {name: float(np.exp(value)) for name, value in logarithms.items()}


def pheno():
    equations = """
        CL = CLKG * WGT
        V = VKG * WGT * ifelse(APGR < 5, 1 + ASPHYXIA, 1)
        d/dt(central) = -CL / V * central
    """
    start = {"CLKG": 0.00469307, "VKG": 1.00916, "ASPHYXIA": 0.1, "sigma": sqrt(1e-7)}
    return pn.Model(
        "DV ~ central / V",
        equations,
        random=pn.PdDiag("CLKG + VKG ~ 1"),
        transform={"CLKG": "log", "VKG": "log"},
        error="proportional",
        start=start | spreads(CLKG=0.0309626, VKG=0.031128),
    )


def two_compartments():
    start = from_logs(CL=1.6, V=4.5, Q=1.6, VP=4, ka=0.2)
    return pn.Model(
        "DV ~ cp",
        ORAL + library.compartments(2) + LINEAR,
        random=pn.PdDiag("CL + V + Q + VP + ka ~ 1"),
        transform="log",
        error="proportional",
        start=start | spreads(**dict.fromkeys(start, 0.15)) | {"sigma": 0.3},
    )


def saturable():
    equations = """
        cp = central / V
        d/dt(depot) = -ka * depot
        d/dt(central) = ka * depot - Vmax * cp / (Km + cp)
    """
    start = from_logs(Vmax=7, Km=5.7, V=4.5, ka=0.2)
    return pn.Model(
        "DV ~ cp",
        equations,
        random=pn.PdDiag("Vmax + Km + V + ka ~ 1"),
        transform="log",
        error="proportional",
        start=start | spreads(**dict.fromkeys(start, 0.15)) | {"sigma": 0.3},
    )


def occasions():
    equations = """
        CL = CL0 * (1 + RENAL * (recorded(CRCL) - 65))
        V = VKG * recorded(WT)
        d/dt(depot) = -ka * depot
        d/dt(central) = ka * depot - CL / V * central
        alag(depot) = tlag
    """
    start = {"CL0": 26.6, "VKG": 1.43, "ka": 4.45, "tlag": 0.24, "RENAL": 0.00758, "sigma": 0.33}
    start |= {
        "cor(CL0, VKG)": 0.027 / sqrt(0.0404 * 0.027),
        "sd(CL0 | VISI)": sqrt(0.017),
        "sd(ka | VISI)": sqrt(0.435),
    }
    return pn.Model(
        "DV ~ ifelse(central > 0, log(central / V), log(0.025))",
        equations,
        random={
            "ID": pn.PdBlocked([pn.PdSymm("CL0 + VKG ~ 1"), pn.PdDiag("ka ~ 1")]),
            "VISI": pn.PdDiag("CL0 + ka ~ 1"),
        },
        transform=dict.fromkeys(("CL0", "VKG", "ka", "tlag"), "log"),
        start=start | spreads(CL0=0.0404, VKG=0.027, ka=2.56),
    )


def transit():
    equations = """
        ktr = (NN + 1) / MTT
        since = max(tad(), 1e-10)
        arrival = exp(log(dose()) + log(ktr) + NN * log(ktr * since) - ktr * since - lgamma(NN + 1))
        d/dt(depot) = arrival - ka * depot
        d/dt(central) = ka * depot - CL / V * central
        f(depot) = 0
    """
    return pn.Model(
        "DV ~ central / V",
        equations,
        random=pn.PdDiag("CL + V ~ 1"),
        transform="log",
        error="proportional",
        start={"CL": 5, "V": 50, "ka": 1, "MTT": 1, "NN": 3, "sigma": 0.15} | spreads(CL=0.09, V=0.09),
    )


def below_the_limit():
    start = {"CL": 0.2, "V": 10, "ka": 1.5, "sigma": 0.02}
    return pn.Model(
        "DV ~ cp",
        ORAL + library.compartments(1) + LINEAR,
        random=pn.PdDiag("CL + V + ka ~ 1"),
        transform="log",
        error="proportional",
        start=start | spreads(CL=0.09, V=0.04, ka=0.3),
    )


def target_mediated():
    equations = """
        binding = drug * receptor / (drug + KMC * VC)
        d/dt(drug) = -(K10 + K12) * drug + K21 * tissue - VM * binding
        d/dt(tissue) = K12 * drug - K21 * tissue
        d/dt(receptor) = K03 - K30 * receptor - (VM - K30) * binding
        receptor(0) = K03 / K30
    """
    start = from_logs(VC=4, K10=-3.1, K12=0.5, K21=-0.2, VM=3.2, KMC=0.01, K03=4, K30=-0.1)
    return pn.Model(
        {1: "DV ~ drug / VC", 3: "DV ~ receptor / VC"},
        equations,
        endpoint="CMT",
        random=pn.PdSymm(0.01 + 0.49 * np.eye(8), form=f"{' + '.join(start)} ~ 1"),
        transform="log",
        error="proportional",
        start=start | {"sigma[1]": sqrt(0.1), "sigma[3]": sqrt(0.1)},
    )


def repeated_events():
    return pn.Model(
        "DV ~ Hazard(lam)",
        random="lam ~ 1",
        transform="log",
        start={"lam": 0.15} | spreads(lam=0.09),
    )


# By run: the model by hand, and the method.
CASES = {
    "psn_pheno_real": (pheno, "focei"),
    "nlmixr_oral2": (two_compartments, "focei"),
    "nlmixr_oral1_mm": (saturable, "focei"),
    "psn_mox_iov": (occasions, "foce"),
    "ferx_savic": (transit, "focei"),
    "ferx_warf_m3": (below_the_limit, "laplace"),
    "ferx_rtte_exp": (repeated_events, "laplace"),
    "bauer_tmdd_foce": (target_mediated, "focei"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("names", nargs="*", default=list(CASES), help="of runs; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="the least time of so many counts, after one to compile")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    print("| Run | Objective, translated | By hand | CPU seconds, translated | By hand | Ratio |\n|---|" + "--:|" * 5)
    for name in options.names:
        by_hand, method = CASES[name]
        run = pn.nonmem.read(CORPUS / name / "run.mod")
        models = run.model, by_hand()
        seconds = np.zeros((1 + options.rounds, 2))
        objectives = [0.0, 0.0]
        for turn, k in np.ndindex(seconds.shape):
            began = time.process_time()
            objectives[k] = pn.fit(models[k], run.data, method, threads=1, progress=False).ofv
            seconds[turn, k] = time.process_time() - began
        translated, plain = seconds[1:].min(axis=0)
        cells = [*(f"{value:.3f}" for value in (*objectives, translated, plain)), f"{translated / plain:.2f}"]
        print(f"| `{name}` | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
