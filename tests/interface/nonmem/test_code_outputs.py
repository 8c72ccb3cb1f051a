"""What translated code gives in tables and in simulations."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import poisson, truncnorm

from pynlmeode.errors import DataWarning
from tests.interface.nonmem.streams import ORAL, PARAMETERS, event_data, regression_data

LINE = "$PRED\nS = THETA(1) + ETA(1) + (THETA(2) + ETA(2))*X\nY = S + EPS(1)\n"


def test_a_value_saved_under_comact_is_at_eta_zero(translate):
    code = f"{LINE}IF (COMACT.EQ.1) PREDV = S\nRATIO = S/PREDV\nIF (COMACT.GT.0) OWN = S{PARAMETERS}"
    run = translate(f"{code}\n$EST METHOD=1 MAXEVAL=0\n$TABLE S PREDV RATIO OWN FILE=tab", regression_data())
    table = run.tables(run.fit())["tab"]
    np.testing.assert_allclose(table.PREDV, 4 + 0.5 * regression_data().X)
    np.testing.assert_allclose(table[["RATIO", "OWN"]], np.c_[table.S / table.PREDV, table.S])
    assert not np.allclose(table.S, table.PREDV)


def test_mdvres_holds_for_one_record(translate):
    data = regression_data()
    run = translate(f"{LINE}IF (X.EQ.2) MDVRES = 1{PARAMETERS}\n$TABLE X FILE=tab", data)
    np.testing.assert_array_equal(run.tables()["tab"].WRES == 0, data.X == 2)


def test_a_column_that_cannot_be_computed_is_nan_and_says_so(translate):
    code = ORAL.format(abbreviated="", pk="", des="IF (A(2).GT.COM(1)) COM(1) = A(2)", error="AMAX = COM(1)")
    run = translate(f"{code}\n$TABLE CL AMAX NOAPPEND FILE=tab", event_data())
    with pytest.warns(DataWarning, match="Line 15: AMAX is not computed, and is NaN in the table. COM.1. keeps"):
        table = run.tables()["tab"]
    assert table.AMAX.isna().all() and table.CL.notna().all()


def test_infn_may_set_numbers(translate):
    infn = "$INFN\nIF (ICALL.EQ.1) HALF = 0.5\nIF (ICALL.EQ.3) WRITE (50,*) THETA\n"
    with pytest.warns(DataWarning, match="line 6 would write a file"):
        run = translate(infn + LINE.replace("THETA(2)", "HALF") + PARAMETERS + "\n$TABLE X FILE=tab", regression_data())
    np.testing.assert_allclose(run.tables()["tab"].PRED, 4 + 0.5 * regression_data().X)


def test_call_random_simulates_a_binary_response(translate):
    code = """
        $PRED
        P = THETA(1)*EXP(ETA(1))
        IF (ICALL.EQ.4) THEN
          CALL RANDOM(2, R)
          DV = 0
          IF (R.LT.P) DV = 1
          U = R
        ENDIF
        Y = DV*P + (1 - DV)*(1 - P)
        $THETA 0.3
        $OMEGA 0 FIX
        $SIMULATION (1) (2 UNIFORM) ONLYSIM NOPREDICTION NSUB=2
        $TABLE DV U NOAPPEND FILE=tab"""
    table = translate(code, pd.DataFrame({"ID": np.arange(2000) + 1, "DV": 0})).tables()["tab"]
    assert table.U.is_unique and table.U.between(0, 1).all()
    np.testing.assert_array_equal(table.DV, table.U < 0.3)
    assert table.DV.mean() == pytest.approx(0.3, abs=0.025)


def test_a_loop_simulates_counts_that_depend_on_the_count_before(translate):
    code = """$PRED
        IF (NEWIND.NE.2) LAST = 0
        MEAN = THETA(1) + LAST/2
        IF (ICALL.EQ.4) THEN
          N = -1
          T = 0
          DO WHILE (T.LT.1)
            CALL RANDOM(2, R)
            T = T - LOG(1 - R)/MEAN
            N = N + 1
          ENDDO
          DV = N
        ENDIF
        LAST = DV
        Y = 1
        $THETA 9
        $OMEGA 0 FIX
        $SIMULATION (1) (2 UNIFORM) ONLYSIM NOPREDICTION
        $TABLE DV NOAPPEND FILE=tab"""
    data = pd.DataFrame({"ID": np.repeat(np.arange(2000) + 1, 2), "DV": 0})
    first, second = translate(code, data).tables()["tab"].DV.to_numpy().reshape(-1, 2).T
    counts = np.arange(20)
    np.testing.assert_allclose(np.mean(first[:, None] <= counts, axis=0), poisson(9).cdf(counts), atol=0.03)
    assert np.polyfit(first, second, 1) == pytest.approx([0.5, 9], rel=0.12)


def test_simeta_and_simeps_truncate(translate):
    code = """$PRED
        IF (ICALL.EQ.4.AND.NEWIND.NE.2) THEN
          DO WHILE (ABS(ETA(1)).GT.1)
            CALL SIMETA(ETA)
          ENDDO
        ENDIF
        Y = ETA(1) + EPS(1)
        IF (ICALL.EQ.4) THEN
          DO WHILE (Y.LT.ETA(1))
            CALL SIMEPS(EPS)
            Y = ETA(1) + EPS(1)
          ENDDO
        ENDIF
        $OMEGA 1
        $SIGMA 1
        $SIMULATION (1 NEW) ONLYSIM
        $TABLE DV ETA1 NOAPPEND FILE=tab"""
    table = translate(code, pd.DataFrame({"ID": np.repeat(np.arange(2000) + 1, 2), "DV": 0})).tables()["tab"]
    errors = table.DV - table.ETA1
    assert table.ETA1.abs().max() <= 1 and errors.min() >= 0
    assert [table.ETA1.std(), errors.mean()] == pytest.approx([truncnorm(-1, 1).std(), np.sqrt(2 / np.pi)], rel=0.04)
