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


@pytest.mark.parametrize(
    ("code", "parameter"),
    [
        ("TVCL = THETA(1)\nCL = TVCL * EXP(ETA(1))", "CL"),
        ("CL = THETA(1) * WT / 70 * EXP(ETA(1))", "POP_CL"),
        ("MU_1 = THETA(1) + LOG(WT)\nCL = EXP(MU_1 + ETA(1))", "LOG_CL"),
        ("CL = 1 / (1 + EXP(THETA(1) + ETA(1)))", "THETA1"),
    ],
)
def test_without_a_label_an_individual_parameter_is_named_after_its_variable(translate, code, parameter):
    data = pd.DataFrame({"ID": [1, 1, 2, 2], "WT": 140, "DV": [1, 2, 3, 4]})
    run = translate(f"$PRED\n{code}\nY = CL + EPS(1)\n$THETA (0, 2)\n$OMEGA 0.1\n$SIGMA 1", data)
    assert run.parameters().name.tolist()[:2] == [parameter, f"sd({parameter})"]


def test_a_patient_has_the_codes_own_parameters():
    run = pn.nonmem.read(pn.nonmem.example())
    records = run.data.query("ID == 1")
    own = run.model.individualize(records).parameters
    assert own["CL"] == pytest.approx(own["POP_CL"] * (records.WT.iloc[0] / 70) ** 0.75)
