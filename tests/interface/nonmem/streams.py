"""Small data sets, and parts of control streams, for the tests of translated code."""

import numpy as np
import pandas as pd

PARAMETERS = "\n$THETA (0,4) 0.5 0.3\n$OMEGA 0.1 0.05\n$SIGMA 0.3 0.01"
ORAL = """
    $SUBROUTINES ADVAN13 TOL=9
    $MODEL COMP=(DEPOT) COMP=(CENTRAL)
    {abbreviated}
    $PK
    CL = THETA(1)*(WT/70)**0.75*EXP(ETA(1))
    V = THETA(2)
    KA = THETA(3)
    S2 = V
    {pk}
    $DES
    INPUT = 0
    {des}
    DADT(1) = INPUT - KA*A(1)
    DADT(2) = KA*A(1) - CL/V*A(2)
    $ERROR
    P = F
    {error}
    Y = P + (0.5 + P)*EPS(1)
    $THETA (0,3) (0,20) (0,1.2) (0,0.5)
    $OMEGA 0.1 0.05
    $SIGMA 0.1"""
EVENT_ITEMS = ["ID", "TIME", "AMT", "RATE", "ADDL", "II", "CMT", "EVID", "MDV", "DV", "WT", "OCC"]


def regression_data():
    rng = np.random.default_rng(1)
    data = pd.DataFrame({"ID": np.repeat([1, 2, 3], 6), "X": np.tile([0.5, 1, 2, 3, 5, 8], 3)})
    data["DV"] = (4 + 0.5 * data.X + rng.normal(0, 0.7, 18)).round(2)
    data["SEX"] = np.repeat([2, 0, 1], 6)
    data["OCC"] = np.tile([1, 1, 2, 2, 3, 3], 3)
    data["N"] = rng.poisson(2, 18)
    return data


def event_data(**doses):
    """Two individuals, each with two doses and a weight that changes. ``doses`` are items of the dose records."""
    times = np.array([0, 0.7, 2, 5, 6, 6.9, 9, 14])
    data = pd.DataFrame({"ID": np.repeat([1, 2], 8), "TIME": np.r_[times, 1.1 * times]})
    is_dose = np.tile([1, 0, 0, 0, 1, 0, 0, 0], 2)
    data = data.assign(AMT=is_dose * np.repeat([100, 80, 120, 60], 4), EVID=is_dose, MDV=is_dose)
    data["DV"] = (1 - is_dose) * np.random.default_rng(2).uniform(2, 5, 16).round(2)
    data = data.assign(WT=np.linspace(60, 90, 16), OCC=np.tile(np.repeat([1, 2], 4), 2))
    return data.assign(**{item: value * is_dose for item, value in doses.items()}).reindex(
        columns=EVENT_ITEMS, fill_value=0
    )
