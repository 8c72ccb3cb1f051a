import numpy as np
import pytest

from pynlmeode.errors import DataError, DataWarning


@pytest.mark.parametrize(
    ("text", "options", "dv", "cens"),
    [
        ("ID,DV\n1,<0.1\n1,2\n1,> 100\n1,BLQ (<0.5)\n", {}, [0.1, 2, 100, 0.5], [1, 0, -1, 1]),
        ("ID;DV\n1;<0,1\n1;2,5\n", {}, [0.1, 2.5], [1, 0]),
        ("ID,DV\n1,BLQ\n1,2\n1,<LLOQ\n1,.\n", {"lloq": 0.2}, [0.2, 2, 0.2, np.nan], [1, 0, 1, 0]),
        ("ID,DV,lloq\n1,bql,0.1\n1,BLQ,0.3\n", {}, [0.1, 0.3], [1, 1]),
        ("ID,DV,ULOQ\n1,ALQ,50\n1,3,50\n", {}, [50, 3], [-1, 0]),
        ("ID,DV,DVID\n1,BLQ,1\n1,BLQ,2\n", {"lloq": {1: 0.1, 2: 5}}, [0.1, 5], [1, 1]),
        ("ID,DV,BLQ,LLOQ\n1,0,1,0.1\n1,.,1,0.2\n1,2,0,0.1\n", {}, [0.1, 0.2, 2], [1, 1, 0]),
        ("ID,DV,BLQFL\n1,0.1,Y\n1,2,N\n1,3,\n", {"lloq": "DV"}, [0.1, 2, 3], [1, 0, 0]),
        ("ID,DV,BLQ,CENS\n1,0.1,1,1\n1,2,0,0\n", {}, [0.1, 2], [1, 0]),
        ("ID,DV,CENS\n1,<0.1,.\n1,9,-1\n", {}, [0.1, 9], [1, -1]),
        ("ID,DV,BLQ,EVID\n1,0,1,1\n1,0,1,0\n", {"lloq": 0.1}, [0, 0.1], [0, 1]),
    ],
)
def test_censored_cells_become_a_cens_column(read_text, text, options, dv, cens):
    np.testing.assert_array_equal(read_text(text, **options)[["DV", "CENS"]].T, [dv, cens])


def test_only_the_response_is_censored(read_text):
    text = "ID,cp,GROUP\n1,<0.1,< 5\n1,2,>= 5\n"
    with pytest.warns(DataWarning, match=r"columns=\{'DV': 'cp'\}"):
        assert "CENS" not in read_text(text)
    data = read_text(text, columns={"DV": "cp"})
    assert data.to_dict("list") == {"ID": [1, 1], "cp": [0.1, 2], "GROUP": ["< 5", ">= 5"], "CENS": [1, 0]}


def test_flagged_rows_with_mdv_need_no_limit_but_are_warned_of(read_text):
    with pytest.warns(DataWarning, match=r"MDV=1 stay out of the fit: line 2 \(ID 1\)"):
        assert read_text("ID,DV,BLQ,MDV\n1,0,1,1\n1,2,0,0\n")["CENS"].tolist() == [0, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,DV\n1,2\n3,BLQ\n", r"limit is not given: line 3 \(ID 3\).*lloq="),
        ("ID,DV,BLQ\n1,2,0\n3,0,1\n", r"limit is not given: line 3 \(ID 3\).*lloq="),
        ("ID,DV\n1,ALQ\n", "above the limit.*line 2"),
        ("ID,DV,CENS\n1,<0.1,-1\n", "CENS contradicts"),
        ("ID,DV,BLQ\n1,2,0.1\n", "BLQ flag must be"),
        ("ID,cp,BLQ\n1,2,1\n", "no column is called DV"),
    ],
)
def test_faults(read_text, text, message):
    with pytest.raises(DataError, match=message):
        read_text(text)


def test_a_logarithm_does_not_take_a_limit_on_the_natural_scale(read_text):
    text = "ID,DVID,DV,BLQ,LLOQ\n1,1,-2.3,1,.1\n1,1,-1.5,0,.1\n1,1,1.4,0,.1\n"
    with pytest.raises(DataError, match=r"logarithm.*line 2.*lloq='DV'"):
        read_text(text)
    assert read_text(text, lloq="DV")["DV"][0] == -2.3
    for old, new in (("1,-1.5", "2,-1.5"), ("-1.5", "0.05"), ("-2.3", "0")):
        assert read_text(text.replace(old, new))["DV"][0] == 0.1
