"""The fits that people wait for, each as a model, its data and the options of ``fit``.

``against_release`` runs these with other versions too, so they use public calls only. Those that are simulated take a
number of subjects, so that a small study can stand in while tuning.

``python -m tests.benchmarks.hard_fits`` prints how this version's CPU time grows with the subjects.
"""

import time
import warnings

import numpy as np
import pandas as pd

import pynlmeode as pn
from pynlmeode import library
from tests.benchmarks.calls import occasions, ten_random_effects, two_doses
from tests.benchmarks.designs import ORAL, SATURABLE, study
from tests.reference import cases, population

PUBLIC_DATA = cases.REFERENCE.parent / "faults" / "data"  # from the R package nlmixr2data

QUASI_STEADY_STATE = """
    excess = central / V1 - RTOT - KSS
    conc = 0.5 * excess + 0.5 * sqrt(excess^2 + 4 * KSS * central / V1)
    RTOT(0) = KSYN / KDEG
    d/dt(central) = -(CL + Q) * conc + Q / V2 * peripheral - KINT * RTOT * conc * V1 / (KSS + conc)
    d/dt(peripheral) = Q * conc - Q / V2 * peripheral
    d/dt(RTOT) = KSYN - KDEG * RTOT - (KINT - KDEG) * conc * RTOT / (KSS + conc)
"""

NEUTROPHILS = """
    ktr = 4 / MTT
    d/dt(proliferating) = ktr * proliferating * ((1 - slope * cp) * (baseline / circulating)^gamma - 1)
    d/dt(first) = ktr * (proliferating - first)
    d/dt(second) = ktr * (first - second)
    d/dt(third) = ktr * (second - third)
    d/dt(circulating) = ktr * (third - circulating)
    proliferating(0) = baseline; first(0) = baseline; second(0) = baseline; third(0) = baseline
    circulating(0) = baseline
"""

# Each tissue's share of the cardiac output, its litres for each kg of body weight, and its partition coefficient.
TISSUES = {
    "heart": (0.04, 0.0047 / 1.030, "exp(1.1205)"),
    "brain": (0.12, 0.02 / 1.036, "KbBR"),
    "muscle": (0.17, 0.4 / 1.041, "KbMU"),
    "fat": (0.05, 0.2142 / 0.916, "KbAD"),
    "skin": (0.05, 0.0371 / 1.116, "exp(-0.5238)"),
    "bone": (0.05, 0.1429 / 1.990, "KbBO"),
    "kidney": (0.19, 0.0044 / 1.050, "exp(1.3171)"),
    "rest": (0.075, 0.0386 / 1.040, "KbRB"),
    "spleen": (0.03, 0.0026 / 1.054, "exp(0.3224)"),
    "pancreas": (0.01, 0.0014 / 1.045, "exp(0.3224)"),
    "stomach": (0.01, 0.0021 / 1.050, "exp(0.3224)"),
    "gut": (0.14, 0.0144 / 1.043, "exp(1.2026)"),
}
INTO_LIVER = ("spleen", "pancreas", "stomach", "gut")


def target_mediated():
    return population.model("nonmem_tmdd"), cases.data("nonmem_tmdd"), {}


def nimotuzumab():
    start = {"CL": 0.001, "V1": 1.45, "Q": 0.004, "V2": 44, "KSS": 12, "KINT": 0.3, "KSYN": 1, "KDEG": 7}
    random = pn.PdDiag("CL + V1 + KSS ~ 1")
    model = pn.Model("DV ~ log(conc)", QUASI_STEADY_STATE, random=random, transform="log", start=start)
    return model, pn.read(PUBLIC_DATA / "nimoData.csv"), {}


def mavoglurant(subjects=120):
    """A whole-body model with 16 states, on the study's first period."""
    lines = ["output = 187 * WT^0.81 * 60 / 1000", "arterial = arteries / (0.0281 / 1.04 * WT)"]
    lines += ["venous = veins / (0.0562 / 1.04 * WT)", "from_lung = lung / (exp(0.8334) * 0.0076 / 1.051 * WT)"]
    lines += ["from_liver = liver / (exp(1.7604) * 0.0257 / 1.04 * WT)"]
    outflow = {name: f"{share} * from_{name}" for name, (share, _, _) in TISSUES.items()}
    for name, (share, volume, partition) in TISSUES.items():
        lines.append(f"from_{name} = {name} / ({partition} * {volume} * WT)")
        lines.append(f"d/dt({name}) = {share} * output * (arterial - from_{name})")
    portal = " + ".join(outflow[name] for name in INTO_LIVER)
    returning = " + ".join(outflow[name] for name in TISSUES if name not in INTO_LIVER)
    lines += [
        "metabolism = CLint * 0.028 / 0.61 * from_liver",
        f"d/dt(liver) = output * (0.065 * arterial + {portal} - 0.255 * from_liver) - metabolism",
        f"d/dt(veins) = output * ({returning} + 0.255 * from_liver - venous)",
        "d/dt(lung) = output * (venous - from_lung)",
        "d/dt(arteries) = output * (from_lung - arterial)",
    ]
    log_start = {"KbBR": 1.1, "KbMU": 0.3, "KbAD": 2, "CLint": 7.6, "KbBO": 0.03, "KbRB": 0.3}
    start = {name: np.exp(value) for name, value in log_start.items()}
    model = pn.Model(
        "log(DV) ~ log(1000 * venous / 0.61)", "\n".join(lines), random="CLint ~ 1", transform="log", start=start
    )
    data = pd.read_csv(PUBLIC_DATA / "mavoglurant.csv").query("OCC == 1").assign(CMT="veins")
    return model, data[data.ID.isin(data.ID.unique()[:subjects])], {}


def neutrophils(subjects=120):
    """Friberg's model of myelosuppression, fitted together with the drug's concentrations over three cycles."""
    pk = library.infusion() + library.compartments(2) + library.linear_elimination()
    times = np.concatenate([[1.5, 4, 12, 48], 24 * np.array([4, 7, 10, 14, 20, 28, 31, 35, 41, 49, 52, 62])])
    design = pn.regimen(200, times, every=504, count=3, duration=1, endpoints=[1, 2], subjects=subjects)
    design = design[(design.EVID == 1) | design.DVID.eq(np.where(design.TIME < 50, 1, 2))]
    start = {"MTT": 100, "baseline": 5, "slope": 0.4, "gamma": 0.17}
    formula = {1: "DV ~ cp", 2: "DV ~ circulating"}
    varying = "V + CL + MTT + baseline + slope"
    model, data = study(pk + NEUTROPHILS, varying, design=design, start=start, formula=formula, endpoint="DVID")
    return model.update(start={name: 1.2 * value for name, value in start.items()}), data, {}


def irregular_doses(subjects=120):
    """500 doses of a drug with saturable elimination, each taken up to two hours from its time."""
    due = 12.0 * np.arange(500)
    design = pn.regimen(50, np.linspace(3, 5995, 12), at=due, subjects=subjects)
    design["TIME"] += (design.EVID == 1) * np.random.default_rng(0).uniform(0, 2, len(design))
    return *study(design=two_doses(design.sort_values(["ID", "TIME"]))), {}


def long_chain(states=200, subjects=24):
    lines = [f"k = {states} / MTT", "d/dt(x0) = -k * x0"]
    lines += [f"d/dt(x{i}) = k * (x{i - 1} - x{i})" for i in range(1, states - 1)]
    lines += ["cp = central / V", f"d/dt(central) = k * x{states - 2} - CL * cp / (1 + cp / 20)"]
    start = {"MTT": 2, "CL": 3, "V": 30, "sd(MTT)": 0.2, "sd(CL)": 0.3, "sd(V)": 0.2, "sigma": 0.3}
    model = pn.Model("DV ~ cp", "\n".join(lines), random=pn.PdDiag("MTT + CL + V ~ 1"), transform="log", start=start)
    return model, pn.simulate(model, pn.regimen(300, [0.5, 1, 2, 4, 6, 9, 12, 24], subjects=subjects), seed=1), {}


HARD = {
    "target-mediated": target_mediated,
    "nimotuzumab": nimotuzumab,
    "PBPK": mavoglurant,
    "neutrophils": neutrophils,
    "20 occasions": lambda subjects=120: (*occasions(20, subjects), {}),
    "10 random effects, FOCEI": lambda subjects=120: (*ten_random_effects(subjects), {}),
    "10 random effects, Laplace": lambda subjects=120: (*ten_random_effects(subjects), {"method": "laplace"}),
    "500 irregular doses": irregular_doses,
}
BY_FIRST_ATTEMPT = ("nimotuzumab", "PBPK")  # version 0.1.0 goes on to other starts for minutes
LARGE = {"60 occasions": lambda subjects=24: (*occasions(60, subjects), {}), "200 states": long_chain}


def reference_case(case):
    return lambda: (population.model(case), cases.data(case), {})


def simulated(equations, varying, subjects):
    return lambda: (*study(equations, varying, subjects), {})


ORDINARY = {
    "theophylline": reference_case("foce_theo_ode"),
    "phenobarbital": reference_case("foce_pheno"),
    "warfarin PKPD": reference_case("foce_warfarin_pkpd"),
    "two compartments": reference_case("foce_oral_2cpt_ode"),
    **{f"linear, {n} subjects": simulated(ORAL, "ka + V + CL", n) for n in (120, 1200)},
    **{f"saturable, {n} subjects": simulated(SATURABLE, "ka + V + Vmax", n) for n in (12, 120, 1200)},
}
BY_FOCEI = tuple(ORDINARY)


def by_lindstrom_bates(make):
    return lambda: (*make()[:2], {"method": "lb"})


ORDINARY |= {f"{name}, Lindstrom-Bates": by_lindstrom_bates(make) for name, make in ORDINARY.items()}
GROWTH = {f"{n} subjects": simulated(SATURABLE, "ka + V + Vmax", n) for n in (60, 600, 6000, 60000)}


def main():
    print("| Study | CPU seconds | Evaluations | Times the one before |\n|---|--:|--:|--:|")
    before = np.nan
    for name, make in GROWTH.items():
        model, data, _ = make()
        times = []
        while not times or (sum(times) < 4 and len(times) < 5):  # the first fits compile
            began = time.process_time()
            with warnings.catch_warnings(action="ignore"):
                fit = pn.fit(model, data, threads=1, progress=False)
            times.append(time.process_time() - began)
        print(f"| {name} | {min(times):.3f} | {fit.estimate.evaluations} | {min(times) / before:.1f} |", flush=True)
        before = min(times)


if __name__ == "__main__":
    main()
