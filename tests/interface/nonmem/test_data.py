"""$INPUT and $DATA, against the rules and examples in NONMEM's help."""

import pytest

import pynlmeode as pn
from pynlmeode.interface.nonmem import records
from pynlmeode.interface.nonmem.data import read_data


@pytest.fixture
def read(tmp_path):
    def dataset(items, lines, options=""):
        (tmp_path / "data.csv").write_bytes(lines.encode())
        return read_data(records.split(f"$PROB\n$INPUT {items}\n$DATA data.csv {options}")[0], tmp_path)

    return dataset


def test_items_are_positional_and_nulls_are_zero(read):
    lines = "\ufeff# note\r\n1,.,,2-1,9\r\n\r\n1  3 , +\t1D1\n1,4\n"
    frame = read("ID TIME CONC=DV WT", lines).frame
    assert frame[["TIME", "DV", "WT"]].to_numpy().tolist() == [[0, 0, 0.2], [3, 0, 10], [4, 0, 0]]


def test_an_id_that_returns_is_a_new_individual(read):
    dataset = read("ID DV", "1,1\n2,1\n2,1\n1,1")
    assert dataset.individuals.tolist() == [0, 1, 1, 2]
    assert dataset.ids.tolist() == [1, 2, 1]


def test_evid_and_mdv_are_supplied(read):
    assert read("ID DOSE=AMT DV", "1,5,0\n1,0,1").frame[["EVID", "MDV"]].to_numpy().tolist() == [[1, 1], [0, 0]]
    assert read("ID AMT DV MDV", "1,5,0,1\n1,0,1,1\n1,0,1,0").frame.EVID.tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("IGNORE=(X.EQ.1)", [2, 3, 4]),
        ("IGNORE=(X.EQN.1)", [3, 4]),
        ("IGNORE (SEX='M', X>2)", [2]),
        ("IGN(sex M) IGNORE=(X.GE.3)", [2]),
        ("ACCEPT=(SEX.NE.F,\n X.LT.1) ; either", [1, 3]),
        ("RECORDS=3 IGNORE=(DV==1)", [2, 3]),
        ("RECORDS=ID", [1, 2]),
    ],
)
@pytest.mark.filterwarnings("ignore:.*compares text")
def test_filters(read, options, kept):
    lines = "ID,DV,X,SEX\n1,1,1,M\n1,2,1.0,F\n2,3,.,M\n2,4,3,F"
    assert read("ID DV X SEX=DROP", lines, f"IGNORE=@ {options}").frame.DV.tolist() == kept


def test_a_number_spelt_otherwise_is_warned_of(read):
    with pytest.warns(pn.DataWarning, match="Line 3: X.EQ.1 .* 1.0 does not count"):
        read("ID DV X", "1,1,1.0", "IGNORE=(X.EQ.1)")


@pytest.mark.parametrize("options", ["IGNORE=@", "IGNORE@", 'IGNORE="', "IGNORE='\"'"])
def test_a_header_in_quotes(read, options):
    assert read("ID DV", '"ID","DV"\n# note\n1,2', options).frame.DV.tolist() == [2]


@pytest.mark.parametrize(
    ("lines", "cause"), [("ID,WT,DV\n1,70,2", "column 2 WT, but it is read as DV"), ("1,2", "these are 0: WT")]
)
def test_a_file_that_does_not_fit_input_is_warned_of(read, lines, cause):
    with pytest.warns(pn.DataWarning, match=cause):
        read("ID DV WT", lines, "IGNORE=@")


def test_dates_and_clock_times(read):
    lines = "1 10-1-86 9:15 0\n1 10-1-86 14:40 0\n1 10-2-86 8:30 0\n2 10-12 8 0\n2 10-14 10 0"
    assert read("ID DATE=DROP TIME DV", lines).frame.TIME.tolist() == [0, 5.42, 23.25, 0, 50]
    days = read("ID DATE=DROP TIME DV", lines, "TRANSLATE=(TIME/24/4)").frame.TIME
    assert days.tolist()[3:] == [0, 2.0833]
    assert read("ID DAT1=DROP TIME DV", "1 31/12/99 0 0\n1 1/3/00 0 0").frame.TIME.tolist() == [0, 61 * 24]
    frame = read("ID TIME II EVID DV", "1 8:00 1:30 1 0\n1 14.75 1.30 1 0\n1 20:00 0 3 0\n1 21:00:36 0 0 0").frame
    assert (frame.TIME.tolist(), frame.II.tolist()) == ([0, 6.75, 0, 1.01], [1.5, 1.3, 0, 0])


def test_a_spreadsheets_empty_rows_are_not_records(read):
    with pytest.warns(pn.DataWarning, match="from line 2"):
        assert len(read("ID DV", "1,1\n,\n1,2\n,").frame) == 2


@pytest.mark.parametrize(
    ("items", "lines", "options", "cause"),
    [
        ("ID DV", "ID,DV\n1,1", "", "line 1: ID .* IGNORE=@"),
        ("ID DV", "1,1\n1,NA", "", "line 2: DV .*'NA'"),
        ("ID DV", "1;1", "", "separated by commas"),
        ("ID DV", "1\t1,5", "", "comma in a number"),
        ("ID DATE=DROP TIME DV", "1,25/12/20,0,0", "", "not a date in the order m-d-y"),
        ("ID DV", "1,1", "IGNORE=(Q.EQ.1)", "line 3: Q is not an item"),
        ("ID DV", "1,1", "IGNORE=(ID.EQ.1.AND.DV.EQ.2)", "list with commas"),
        ("ID DV", "1,1", "IGNORE=(ID.EQ.1)(DV.EQ.2)", "list with commas"),
        ("ID DV", "1,1", "IGNORE=(ID=>1)", "list with commas"),
        ("ID DV", "1,1", "IGNORE=(ID=2) ACCEPT=(ID=1)", "cannot be used together"),
        ("ID DV", "1,1", "ACCEPT=(ID=2)", "no record"),
        ("ID DV", "1,1", "(2F4.0)", "not supported"),
        ("ID DV A=B", "1,1", "", "line 2: .*must be reserved"),
        ("ID DV CP=DV", "1,1", "", "DV twice"),
        ("ID DV CONT", "1,1", "", "CONT is not supported"),
    ],
)
def test_faults_are_named(read, items, lines, options, cause):
    with pytest.raises((pn.ModelError, pn.DataError), match=cause):
        read(items, lines, options)
