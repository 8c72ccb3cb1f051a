"""The models and priors of the midazolam example. Other versions import them too, so they use public calls only."""

import numpy as np

import pynlmeode as pn

PK = pn.Model(
    "log(DV) ~ log(cp)",
    equations="""
        cp = central / V1
        d/dt(central) = Q * (peripheral / V2 - cp) - CL * cp
        d/dt(peripheral) = Q * (cp - peripheral / V2)
    """,
    random="CL + Q + V1 + V2 ~ 1",
    transform="log",
    start={"CL": 0.02, "Q": 0.01, "V1": 0.2, "V2": 0.2},
)
PD = pn.Model(
    "DV ~ E0 + Emax * cp / (EC50 + cp)",
    random="E0 + Emax + EC50 ~ 1",
    transform="log",
    start={"E0": 30, "Emax": 70, "EC50": 0.1},
)
PRIORS = {
    **{f"log({name})": pn.Uniform(-10, 10) for name in (*PK.parameters, *PD.parameters)},
    "cov(CL, Q, V1, V2)": pn.InverseWishart(4, 0.16 * np.eye(4)),
    "cov(E0, Emax, EC50)": pn.InverseWishart(3, 0.12 * np.eye(3)),
    "precision(sigma)": pn.Gamma(0.001, 0.001),
}
