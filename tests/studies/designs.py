"""Small models whose sampling distributions are known exactly."""

import numpy as np
import pandas as pd

import pynlmeode as pn

LINE = pn.Model("DV ~ a + b * TIME", random="a ~ 1", start={"a": 10, "b": -1, "sd(a)": 2, "sigma": 1})
BOLUS = pn.Model(
    "log(DV) ~ log(cp)",
    "cp = central / V\nd/dt(central) = -CL * cp",
    random=pn.PdDiag("CL + V ~ 1"),
    transform="log",
    start={"CL": 2, "V": 10, "sd(CL)": 0.25, "sd(V)": 0.2, "sigma": 0.1},
)
TIMES = [0.5, 1, 2, 4, 8, 12]


def visits(subjects, times=(0, 1, 2, 3)):
    return pd.DataFrame({"ID": np.repeat(np.arange(1, subjects + 1), len(times)), "TIME": np.tile(times, subjects)})


def wide(simulated, column="DV", width=4):
    return simulated[column].dropna().to_numpy().reshape(-1, width)
