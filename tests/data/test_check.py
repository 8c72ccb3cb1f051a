import pandas as pd
import pytest

from pynlmeode import check, datasets
from pynlmeode.errors import DataError, DataWarning

STUDY = """\
ID,TIME,AMT,ADDL,II,EVID,MDV,CMT,DV,WT
# screening rows removed
007,0,100,2,12,1,1,depot,5,70
007,1,0,0,0,0,0,2,<0.1,70
007,2,0,0,0,0,1,2,3,70
007,3,0,0,0,0,.,2,.,70
007,4,0,0,0,0,0,3,8,70
008,0,0,0,0,2,1,.,.,-99
"""


def test_report(read_text):
    with pytest.warns(DataWarning):
        data = read_text(STUDY)
    assert str(check(data)).splitlines() == [
        "Rows: 6",
        "Subjects: 2",
        "Doses: 1, and 2 more by ADDL",
        "Observations: 2, of which 1 censored",
        "Other events: 1",
        "Columns: ID=ID, DV=DV, CENS=CENS, TIME=TIME, EVID=EVID, MDV=MDV, AMT=AMT, CMT=CMT, II=II, ADDL=ADDL",
        "Default dose compartment: 1 (the first state)",
        "Excluded: 4",
        "  comment: file line 2",
        "  MDV is 1: row 2 (ID 007)",
        "  response is missing: row 3 (ID 007)",
        "  response ignored, as the row is a dose or other event: row 0 (ID 007)",
        "Note: Censored responses are marked in CENS, and DV holds their limit.",
        "Note: Subjects without observations: ID 008.",
        "Note: Subjects without doses: ID 008.",
        "Note: Observations differ in CMT (1 with 2, 1 with 3). If these are endpoints, give the model each.",
        "Note: WT is -99 on row 5 (ID 008). If that means missing: pn.read(missing=[-99]).",
    ]
    assert check(data, states=["depot", "central"]).default_compartment == "depot"
    with pytest.raises(DataError, match="does not have"):
        check(data, states=["gut"])


def test_data_in_the_layout_of_r():
    report = check(datasets.load("phenobarb"), columns={"AMT": "dose"})
    assert (report.subjects, report.doses, report.observations, len(report.excluded)) == (59, 589, 155, 0)
    assert report.roles == {"ID": "Subject", "DV": "conc", "TIME": "time", "AMT": "dose"}


def test_what_was_not_recognised_is_said():
    report = check(pd.DataFrame({"Rat": [1, 2], "cp": [1.0, 0.0], "BLQ": [0, 1]}))
    assert (report.subjects, report.observations, report.default_compartment) == (1, 0, None)
    assert [note.split(",")[0].split(".")[0] for note in report.notes] == [
        "No column is called ID",
        "No column is called DV",
        "A fit does not read the column 'BLQ'",
    ]


def test_an_empty_dose_is_noted():
    data = pd.DataFrame({"ID": 1, "TIME": [0, 1], "EVID": [1, 0], "AMT": 0, "DV": [None, 2]})
    assert check(data).notes == ["The dose is 0 on row 0 (ID 1)."]
