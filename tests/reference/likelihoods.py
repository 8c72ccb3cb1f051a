"""The reference cases of general likelihoods, as models at their own starting values."""

import json

import numpy as np
import pandas as pd

import pynlmeode as pn
from tests.reference.cases import REFERENCE

FOLDER = REFERENCE.parent / "likelihoods"
ORAL = "cp = central / v; d/dt(depot) = -ka * depot; d/dt(central) = ka * depot - cl * cp"
EPILEPSY = "mu = exp(b0 + b_base * LBASE + b_trt * TRT + b_age * LAGE + b_v4 * V4 + b_base_trt * LBASE * TRT)"
KNEE = ", ".join(f"expit(c{j} - x)" for j in range(1, 5))
WEIBULL = "DV ~ Hazard(shape / s * (t / s)^(shape - 1))"
THEOPHYLLINE = {"equations": ORAL, "random": pn.PdDiag("ka + cl + v ~ 1"), "transform": "log"}

# The arguments of Model. A reference's omega2_x is the variance of the effect on x, unless RENAMED says otherwise.
CASES = {
    "like_binary_toenail": {
        "formula": "DV ~ Bernoulli(expit(b0 + b_trt * TRT + (b_time + b_trt_time * TRT) * TIME))",
        "random": "b0 ~ 1",
    },
    "like_poisson_epilepsy": {"formula": "DV ~ Poisson(mu)", "equations": EPILEPSY, "random": "b0 ~ 1"},
    "like_negbin_epilepsy": {
        "formula": "DV ~ NegativeBinomial(mu, size)",
        "equations": EPILEPSY,
        "random": "b0 ~ 1",
        "transform": {"size": "log"},
    },
    "like_poisson_rapi": {
        "formula": "DV ~ Poisson(exp(b0 + b_male * MALE + (b_time + b_male_time * MALE) * TIME))",
        "random": "b0 + b_time ~ 1",
    },
    "like_ordinal_knee": {
        "formula": f"DV ~ Ordinal({KNEE})",
        "equations": "x = b0 + (b_time + b_trt_time * TRT) * TIME",
        "random": "b0 ~ 1",
        "hold": {"b0": 0},
    },
    "like_student4_theo": {"formula": "DV ~ StudentT(4, cp, add)", **THEOPHYLLINE},
    "like_student_theo": {"formula": "DV ~ StudentT(nu, cp, add)", **THEOPHYLLINE},
    "like_eta_on_sd": {
        "formula": "DV ~ Normal(cp, prop * cp)",
        "equations": "cp = central / v; d/dt(central) = -cl * cp",
        "random": pn.PdDiag("cl + v + prop ~ 1"),
        "transform": "log",
    },
    "like_weibull_lung": {
        "formula": WEIBULL,
        "equations": "s = scale * exp(b_female * FEMALE + b_age * (AGE - 62))",
        "transform": {"scale": "log", "shape": "log"},
    },
    "like_interval_cosmesis": {
        "formula": WEIBULL,
        "equations": "s = scale * exp(b_chemo * CHEMO)",
        "transform": {"scale": "log", "shape": "log"},
    },
    "like_rtte_pk": {
        "formula": "DV ~ Hazard(lam * (1 - cp / (ec50 + cp)))",
        "equations": "cp = central / 40; d/dt(depot) = -0.8 * depot; d/dt(central) = 0.8 * depot - CLI * cp",
        "random": "lam ~ 1",
        "transform": "log",
    },
    "like_joint_binary": {
        "formula": {1: "DV ~ cp", 2: "DV ~ Bernoulli(expit(b0 + slope * cp))"},
        "equations": ORAL,
        "endpoint": "DVID",
        "error": {1: "proportional"},
        "random": pn.PdDiag("cl + v + b0 ~ 1"),
        "transform": {"*": "log", "b0": "identity", "slope": "identity"},
    },
    "like_mixture": {
        "formula": "DV ~ cp",
        "equations": f"cl = ifelse(MIX == 1, cl1, cl2) * exp(eta_cl); {ORAL}",
        "mixture": {1: 0.5, 2: 0.5},
        "error": "proportional",
        "random": pn.PdDiag("eta_cl + v ~ 1"),
        "hold": {"eta_cl": 0},
        "transform": {"*": "log", "eta_cl": "identity"},
    },
}
# Normal responses, on which the exact methods are raced.
SAEM_CASES = {
    "saem_theo": {"formula": "DV ~ cp", **THEOPHYLLINE},
    "saem_emax_sparse": {
        "formula": "DV ~ e0 + emax * DOSE^hill / (DOSE^hill + ed50^hill)",
        "random": pn.PdDiag("e0 + emax + ed50 ~ 1"),
        "transform": "log",
    },
    "saem_pk_sparse": {
        "formula": "DV ~ cp",
        "equations": ORAL,
        "error": "proportional",
        "random": pn.PdDiag("cl + v ~ 1"),
        "transform": "log",
    },
    "saem_mm_ode": {
        "formula": "DV ~ cp",
        "equations": "cp = central / v; d/dt(central) = -vm * cp / (km + cp)",
        "error": "proportional",
        "random": pn.PdDiag("vm + km + v ~ 1"),
        "transform": "log",
    },
}
RENAMED = {
    **{case: {"add": "sigma", "prop": "sigma"} for case in SAEM_CASES},
    "like_mixture": {"p1": "share(1)", "prop": "sigma", "omega2_cl": "var(eta_cl)"},
    "like_poisson_rapi": {"omega2_time": "var(b_time)", "cov_b0_time": "cov(b0, b_time)"},
    "like_joint_binary": {"prop": "sigma[1]"},
}


def expected(case):
    return json.loads((FOLDER / "expected" / f"{case}.json").read_text(encoding="utf-8"))


def data(case):
    table = pd.read_csv(FOLDER / expected(case)["data"], na_values=".")
    return as_event_rows(table) if "LEFT" in table else table


def as_event_rows(table):
    """A row for each end of the subject's interval (LEFT, RIGHT], or one row if the time is exact."""
    exact = table.LEFT == table.RIGHT
    event_free = table[~exact & (table.LEFT > 0)].assign(TIME=table.LEFT, DV=0)
    events = table.assign(TIME=table.RIGHT, DV=np.where(exact, 1, 2))[table.DV == 1]
    return pd.concat([event_free, events]).sort_values(["ID", "TIME"], ignore_index=True)


def our_name(case, name):
    usual = f"var({name.removeprefix('omega2_')})" if name.startswith("omega2_") else name
    return RENAMED.get(case, {}).get(name, usual)


def model(case, values=None):
    """The case's model, starting from these values under the reference's names; by default its own start."""
    values = values or expected(case)["start"]
    start = {our_name(case, name): value for name, value in values.items()}
    return pn.Model(**(CASES | SAEM_CASES)[case], start=start)


def on_reference_scale(case, fit):
    """The fit's estimate and standard error under each of the reference's names, by the delta method."""
    table = fit.estimates
    rows = {}
    for name in expected(case)["start"]:
        ours = our_name(case, name)
        if ours.startswith("var("):
            sd, se = table.loc[f"sd({ours[4:]}", ["estimate", "se"]]
            rows[name] = sd**2, 2 * sd * se
        elif ours.startswith("cov("):
            first, second = ours[4:-1].split(", ")
            factors = [f"sd({first})", f"sd({second})", f"cor({first}, {second})"]
            values = table.estimate[factors].to_numpy()
            slopes = values.prod() / values
            covariance = fit.cov_params(everything=True).loc[factors, factors].to_numpy()
            rows[name] = values.prod(), np.sqrt(slopes @ covariance @ slopes)
        else:
            rows[name] = tuple(table.loc[ours, ["estimate", "se"]])
    return pd.DataFrame(rows, ["estimate", "se"]).T
