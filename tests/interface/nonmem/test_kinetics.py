"""Each ADVAN and TRANS, and what PREDPP reads from the data, against matrix exponentials and closed forms."""

import numpy as np
import pandas as pd
import pytest
from scipy.linalg import expm
from scipy.special import lambertw

from pynlmeode.errors import DataError, DataWarning
from pynlmeode.interface.nonmem import StreamError

TIMES = np.array([0.5, 2, 7])
ENDING = "\n$ERROR\nY = F + EPS(1)\n$THETA 1\n$OMEGA 0 FIX\n$SIGMA 1\n$TABLE TIME FILE=tab"
KA, K, K12, K21, K13, K31, V = 1.3, 0.2, 0.5, 0.3, 0.1, 0.04, 8.0


@pytest.fixture
def predict(translate):
    """The observations' PRED, by the table; which the model itself must give too."""

    def predictions(routines, pk, **items):
        data = pd.DataFrame({"ID": 1, "DV": 0} | (items or {"TIME": [0, *TIMES], "AMT": [100, 0, 0, 0]}))
        lines = "\n".join(f"{name} = {value}" for name, value in pk.items()) if isinstance(pk, dict) else pk
        run = translate(f"$SUBROUTINES {routines}\n$PK\n{lines}{ENDING}", data)
        table = run.tables()["tab"].PRED.to_numpy()[run.data.MDV == 0]
        assert run.fit(max_iter=0).ofv == pytest.approx(np.sum(table**2), rel=1e-5)
        return table

    return predictions


def disposition(n):
    """The matrix of rate constants for a central compartment and n - 1 others."""
    outward, inward = np.array([K12, K13][: n - 1]), np.array([K21, K31][: n - 1])
    return np.block([[np.array([[-K - outward.sum()]]), inward[None]], [outward[:, None], -np.diag(inward)]])


def parameters(n, trans, c):
    """Those of a TRANS, from the rate constants. ``c`` is the number of the central compartment."""
    rates = {c + 1: (K12, K21), c + 2: (K13, K31)}
    rates = dict(list(rates.items())[: n - 1])
    inward = {f"K{k}{c}": back for k, (_, back) in rates.items()}
    roots = dict(zip(["ALPHA", "BETA", "GAMMA"], -np.sort(np.linalg.eigvals(disposition(n))), strict=False))
    if trans == 1:
        return {"K": K} | inward | {f"K{c}{k}": out for k, (out, _) in rates.items()}
    if trans in (2, 3):
        return {"CL": K * V, "V": V, "Q": K12 * V, "VSS": V * (1 + K12 / K21)}
    if trans == 4:
        flows = {"Q" if n == 2 else f"Q{k}": out * V for k, (out, _) in rates.items()}
        return {"CL": K * V, f"V{c}": V} | flows | {f"V{k}": V * out / back for k, (out, back) in rates.items()}
    return roots | ({"AOB": (roots["ALPHA"] - K21) / (K21 - roots["BETA"])} if trans == 5 else inward)


LIBRARY = {1: (1, [1, 2]), 2: (1, [1, 2]), 3: (2, [1, 3, 4, 5, 6]), 4: (2, [1, 3, 4, 5, 6])}
LIBRARY |= {11: (3, [1, 4, 6]), 12: (3, [1, 4, 6])}


@pytest.mark.parametrize(("advan", "trans"), [(advan, trans) for advan, (_, all_) in LIBRARY.items() for trans in all_])
def test_library(predict, advan, trans):
    n = LIBRARY[advan][0]
    central = 2 if advan in (2, 4, 12) else 1
    matrix = np.pad(disposition(n), (central - 1, 0))
    if central == 2:
        matrix[:2, 0] = -KA, KA
    expected = [100 * expm(matrix * time)[central - 1, 0] / V for time in TIMES]
    pk = parameters(n, trans, central) | {"KA": KA, "SC": V}
    np.testing.assert_allclose(predict(f"ADVAN{advan} TRANS{trans}", pk), expected, rtol=1e-7)


@pytest.mark.parametrize("advan", [5, 7])
def test_general_linear_models_take_their_links_from_names_and_their_defaults_from_model(predict, advan):
    routines = f"ADVAN{advan}\n$MODEL COMP=(SPARE NODOSE) COMP=(CENTRAL) COMP=(GUT DEFDOSE)"
    matrix = np.array([[-K21, K12, 0], [K21, -K - K12, KA], [0, 0, -KA]])
    expected = [100 * expm(2 * matrix * time)[1, 2] for time in TIMES]  # with no S2, F is the amount
    pk = {"K32": KA, "K2T1": K12, "K12": K21, "K20": K, "TSCALE": 2}
    np.testing.assert_allclose(predict(routines, pk), expected, rtol=1e-7)


def test_michaelis_menten(predict):
    expected = 30 * lambertw(100 / 30 * np.exp((100 - 12 * TIMES) / 30)).real
    np.testing.assert_allclose(predict("ADVAN10", {"VM": 12, "KM": 30}), expected, rtol=1e-5)


def test_the_output_compartment_collects_while_it_is_on(predict):
    items = {"TIME": [0, 1, 2, 3, 4, 6], "AMT": [100, 0, 0, 0, 0, 0], "EVID": [1, 2, 0, 0, 2, 0]}
    found = predict("ADVAN1", {"K": K, "F2": 0.4, "S2": 5}, **items, CMT=[1, 2, 100, -2, 2, -2])
    expected = 0.4 * 100 / 5 * (np.exp(-K * np.array([1, 1, 4])) - np.exp(-K * np.array([2, 3, 6])))
    np.testing.assert_allclose(found, expected, rtol=1e-7)


def test_a_negative_cmt_empties_a_compartment(predict):
    items = {"TIME": [0, 1, 3], "AMT": [100, 0, 0], "EVID": [1, 2, 0], "CMT": [1, -1, 0]}
    absorbed = 100 * KA / (KA - K) * (np.exp(-K) - np.exp(-KA))
    np.testing.assert_allclose(predict("ADVAN2", {"K": K, "KA": KA}, **items), [absorbed * np.exp(-2 * K)], rtol=1e-7)


@pytest.mark.parametrize(("flag", "rates"), [(-1, [1, 3, 4]), (0, [1, 2, 4]), (1, [0, 0, 0])])
def test_callfl_says_on_which_records_pk_is_called(predict, flag, rates):
    items = {"TIME": [0, 1, 2, 2, 3], "AMT": [100, 0, 0, 0, 0], "X": [0, 1, 2, 3, 4], "MDV": [1, 0, 1, 0, 0]}
    found = predict("ADVAN1", f"CALLFL={flag}\nK = 0.1*X\nS1 = 1 + X", **items)
    eliminated = np.cumsum([0.1, 0.2, 0.4]) * (flag < 1)
    np.testing.assert_allclose(found, 100 * np.exp(-eliminated) / (1 + np.array(rates)), rtol=1e-7)


@pytest.mark.parametrize("lag", ["6", "6*THETA(1)"])
def test_a_lag_beyond_the_interval_of_a_steady_state_gives_that_of_repeated_doses(predict, lag):
    items = {"TIME": [0, 1, 3, 7], "AMT": [100, 0, 0, 0], "SS": [1, 0, 0, 0], "II": [4, 0, 0, 0]}
    with pytest.warns(DataWarning, match=r"Line 7: ALAG1 is longer than II .* ID 1"):
        found = predict("ADVAN1", {"K": K, "ALAG1": lag}, **items)
    np.testing.assert_allclose(found, 100 * np.exp(-K * np.array([3, 1, 1])) / (1 - np.exp(-4 * K)), rtol=1e-7)


STEADY = {"TIME": [50, 51, 57], "AMT": [100, 0, 0], "SS": [1, 0, 0], "II": [4, 0, 0]}


def test_t_runs_from_zero_while_a_steady_state_is_sought(predict):
    found = predict("ADVAN13\n$MODEL NCOMP=1", "K = 0.01\n$DES\nDADT(1) = -K*T*A(1)", **STEADY)
    peak = 100 / (1 - np.exp(-0.01 * 4**2 / 2))
    np.testing.assert_allclose(found, peak * np.exp(-0.01 * (np.array([51, 57]) ** 2 - 50**2) / 2), rtol=1e-5)


@pytest.mark.parametrize(("change", "before", "eliminated"), [(52, 0.1, [0.1, 1.7]), (2, 0.3, [0.3, 2.1])])
def test_a_steady_state_has_the_mpast_of_its_record(predict, change, before, eliminated):
    found = predict("ADVAN1", f"MTIME(1) = {change}\nK = 0.1 + 0.2*MPAST(1)", **STEADY)
    np.testing.assert_allclose(found, 100 / (1 - np.exp(-4 * before)) * np.exp(-np.array(eliminated)), rtol=1e-6)


@pytest.mark.parametrize(
    ("routines", "pk", "message"),
    [
        ("ADVAN2 TRANS2", "CL = 1\nV = 1", r"line 5: .PK does not define KA, which ADVAN2 TRANS2 needs"),
        ("ADVAN1 TRANS4", "K = 1", "line 4: ADVAN1 cannot be used with TRANS4"),
        ("ADVAN16", "K = 1", "line 4: ADVAN16 is not supported"),
        ("ADVAN1 OTHER=mine.f90", "K = 1", "line 4: .*own Fortran subroutine"),
        ("ADVAN5\n$MODEL NCOMP=12", "K111 = 1", "line 7: K111 is ambiguous. Write K1T11 or K11T1"),
        ("ADVAN6\n$MODEL NCOMP=1", "K = 1\n$DES\nDADT(2) = 0", r"line 9: There is no DADT\(2\)"),
    ],
)
def test_refusals(predict, routines, pk, message):
    with pytest.raises(StreamError, match=message):
        predict(routines, pk)


def test_a_cmt_that_names_no_compartment_is_an_error(predict):
    with pytest.raises(DataError, match="CMT names no compartment"):
        predict("ADVAN1", {"K": K}, TIME=[0, 1], AMT=[100, 0], CMT=[1, 3])
