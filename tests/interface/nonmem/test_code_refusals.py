"""Code that cannot be translated is refused, with the cause and the line."""

import pytest

from pynlmeode.interface.nonmem import StreamError
from tests.interface.nonmem.streams import ORAL, PARAMETERS, event_data, regression_data

REFUSED = {
    "S = SLOPE": "SLOPE is not a data item",
    "S = FUNCA(X)": "FUNCA is neither one of NM-TRAN's functions",
    "S = THETA(4)": "There is no THETA.4.",
    "S = THETA(INT(THETA(1)))": "A subscript of THETA that depends on parameters",
    "X = 1": "X is a data item",
    "YLO = 1": "YLO .a likelihood that is conditional on a range",
    "CORRL2(1,1) = 0.5": "An assignment to an element of CORRL2",
    "CALL MINE(S)": "CALL MINE.S. is not supported",
    '"S = 1': "Verbatim Fortran",
    "DO WHILE (S.LT.THETA(1))\nS = S + 1\nENDDO": "A DO WHILE whose end depends on parameters needs a count",
    "IF (ICALL.NE.4) CALL SIMETA(ETA)": "SIMETA and SIMEPS are supported in one DO WHILE each",
    "IF (ICALL.EQ.1) Q = X\nS = Q": "Q is set as the run begins",
    "IF (ETA(1).GT.0) F_FLAG = 1": "F_FLAG must be 0, 1 or 2",
}


@pytest.mark.parametrize("statement", REFUSED)
def test_refusals_name_the_cause_and_the_line(translate, statement):
    with pytest.raises(StreamError, match=f"line 6: {REFUSED[statement]}"):
        translate(f"$PRED\nS = 0\n{statement}\nY = S + ETA(1) + EPS(1){PARAMETERS}", regression_data())


@pytest.mark.parametrize(
    ("pk", "message"),
    [
        ("CALLFL = -2\nALAG1 = 1\nF1 = AMT/100", "AMT in a .PK that is also called at additional or lagged doses"),
        ("ALAG1 = 1\nKA = KA + DOSTIM", "DOSTIM is not supported"),
        ("F1 = 1/(1 + A(2))", "depends on a state"),
        ("N = N + 1\nMTIME(1) = 2\nKA = KA*N", "line 12: To read the earlier value of N is not supported together"),
        ("X = 1\n$DES\nZ = INT(A(1))\nKA = Z", "line 14: floor"),
        ("I_SS = 1", "I_SS .an initial steady state"),
    ],
)
def test_refusals_in_pk(translate, pk, message):
    with pytest.raises(StreamError, match=message):
        translate(ORAL.format(abbreviated="", pk=pk, des="", error=""), event_data())
