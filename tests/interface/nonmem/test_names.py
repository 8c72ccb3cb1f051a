"""A name from the control stream means in the model what it means in the code."""

import pandas as pd
import pytest

import pynlmeode as pn


@pytest.mark.parametrize(
    ("code", "parameter", "value"),
    [
        ("CL = THETA(1) * EXP(ETA(1))", "CL", 2),
        ("CL = THETA(1) * WT / 70 * EXP(ETA(1))", "POP_CL", 4),
        ("CL = THETA(1) * WT / 70 + ETA(1)**2", "POP_CL", 4),
        ("CL = 10**(THETA(1) + ETA(1))", "POP_CL", 100),
    ],
)
def test_a_label_does_not_take_the_name_of_a_variable(translate, code, parameter, value):
    data = pd.DataFrame({"ID": [1, 1, 2, 2], "WT": 140, "DV": [1, 2, 3, 4]})
    run = translate(f"$PRED\n{code}\nY = CL + EPS(1)\n$THETA (0, 2) ; CL\n$OMEGA 0.1\n$SIGMA 1", data)
    assert parameter in run.model.parameters
    assert pn.predict(run.model, run.data, output="CL").tolist() == pytest.approx([value] * 4)
