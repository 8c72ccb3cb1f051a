import datetime as dt

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode import check, read
from pynlmeode.errors import DataError, DataWarning

NAN = np.nan
PLAIN = "ID,TIME,AMT,DV\n1,0,100,.\n1,0.5,0,2.25\n2,0,50,.\n2,1,0,1.5\n"
EXPECTED = pd.DataFrame(
    {"ID": [1, 1, 2, 2], "TIME": [0, 0.5, 0, 1], "AMT": [100, 0, 50, 0], "DV": [NAN, 2.25, NAN, 1.5]}
)


def assert_plain(data):
    pd.testing.assert_frame_equal(data, EXPECTED, check_dtype=False)
    assert data["ID"].dtype == np.int64
    assert all(dtype.kind in "if" for dtype in data.dtypes)


def excluded(data):
    return check(data).excluded[["row", "reason"]].to_numpy().tolist()


SAME = {
    "plain": PLAIN,
    "tabs": PLAIN.replace(",", "\t"),
    "spaces": " " + PLAIN.replace(",", "   "),
    "tabs and spaces": "ID TIME\tAMT DV\n1\t0\t100 .\n1 0.5 0\t2.25\n2 0 50 .\n2\t1\t0\t1.5",
    "padded": PLAIN.replace(",", " , "),
    "semicolons": PLAIN.replace(",", ";"),
    "decimal commas": "ID;TIME;AMT;DV\n1;0;100;.\n1;0,5;0;2,25\n2;0;50;\n2;1;0;1,5\n",
    "quoted decimal commas": 'ID,TIME,AMT,DV\n1,0,100,\n1,"0,5",0,"2,25"\n2,0,50,\n2,1,0,"1,5"\n',
    "windows": "\ufeff" + PLAIN.replace("\n", "\r\n"),
    "quoted": '"' + PLAIN.strip().replace(",", '","').replace("\n", '"\n"') + '"',
    "commented header": "#" + PLAIN,
    "commented spaced header": "# " + PLAIN.replace(",", " "),
    "header marked C": "C " + PLAIN,
    "header marked C, twice": "C " + PLAIN.replace("2,0,", "C ID,TIME,AMT,DV\n2,0,"),
    "spaced header marked C": "C  " + PLAIN.replace(",", " "),
    "rows that end early": PLAIN.replace(",.", ""),
    "spaced rows that end early": PLAIN.replace(",.", "").replace(",", " "),
    "commented header over rows that end early": "#" + PLAIN.replace(",.", ""),
    "decimal commas in rows that end early": "ID;TIME;AMT;DV\n1;0,0;100\n1;0,5;0;2,25\n2;0,0;50\n2;1;0;1,5\n",
    "trailing commas": PLAIN.replace("\n", ",\n"),
    "trailing commas below the header": PLAIN.replace("\n", ",\n").replace("DV,", "DV"),
    "empty rows": "\n" + PLAIN.replace("2,0,", "\n,,,\n2,0,") + "\n\n",
    "NA": PLAIN.replace(",.", ",NA"),
    "fortran": PLAIN.replace("100", "1.0000D+02").replace("\n2,", "\n2.0,"),
}


@pytest.mark.parametrize("form", SAME)
@pytest.mark.parametrize("comment", [None, "@"])
def test_forms_of_the_same_file(read_text, form, comment):
    assert_plain(read_text(SAME[form], comment=comment))


@pytest.mark.parametrize("sep", [",", " ", "\t"])
@pytest.mark.parametrize("names", [None, list(EXPECTED)])
def test_at_leaves_out_lines_that_start_with_a_letter(read_text, sep, names):
    text = PLAIN.replace("2,0,", "X1,1,0,9\n  c1,1,0,9\n@1,1,0,9\n#1,1,0,9\nnot,sampled\n2,0,")
    with pytest.warns(DataWarning, match="5 as comment"):
        assert_plain(read_text(text.replace(",", sep), comment="@", names=names))


def test_rows_may_end_anywhere(read_text):
    rng = np.random.default_rng(0)
    for sep in ",;\t " * 5:
        values = rng.integers(1, 1000, (12, 7)).astype(float)
        lengths = rng.permutation([7, *rng.integers(2, 8, 11)])
        lines = [sep.join(f"{value:.0f}" for value in row[:n]) for row, n in zip(values, lengths, strict=True)]
        values[np.arange(7) >= lengths[:, None]] = NAN
        header = sep.join(["ID", "TIME", "DV", "AMT", "WT", "AGE", "HT"])
        np.testing.assert_array_equal(read_text("\n".join([header, *lines])), values)


def test_names(read_text):
    assert_plain(read_text(PLAIN.split("\n", 1)[1], names=["ID", "TIME", "AMT", "DV"]))
    assert_plain(read_text(PLAIN.replace("AMT", "mg"), names=["ID", "TIME", "AMT", "DV"]))


def test_lines_left_out_are_warned_of_and_listed(read_text):
    text = "Study 12, final\n\n# ID,TIME in h\n" + PLAIN.replace("2,0,", '# a, "note\nC,9,0,1\nCheck this\n2,0,')
    with pytest.warns(DataWarning, match=r"1 as title \(line 1\); 2 as comment \(line 3, 7\); 2 as marked C"):
        data = read_text(text)
    assert_plain(data)
    reasons = [[1, "title"], [2, "empty"], [3, "comment"], [7, "comment"], [8, "marked C"], [9, "marked C"]]
    assert excluded(data.copy().assign(WT=70)) == reasons


def test_a_c_column(read_text):
    with pytest.warns(DataWarning, match=r"1 as marked C \(line 3\)"):
        data = read_text("C,ID,TIME,DV\n.,1,0,1\nC,1,1,lost\n,1,2,3\n")
    assert data["DV"].tolist() == [1, 3]


def test_c_among_labels_is_a_label(read_text):
    assert read_text("ID,DV\nA,1\nC,2\n")["ID"].tolist() == ["A", "C"]
    text = "ID,DV\n1,1\nC1,2\n"
    with pytest.raises(DataError, match="'C1' on line 3 may be a label"):
        read_text(text)
    assert read_text(text, comment="#")["ID"].tolist() == ["1", "C1"]
    with pytest.warns(DataWarning, match="1 as comment"):
        assert read_text(text, comment="#C")["ID"].tolist() == [1]


def test_a_nonmem_table(read_text):
    heading = "TABLE NO.  1\n ID          DV          PRED        DV\n"
    rows = "  1.0000E+00  2.5000E+00 -1.0000-100  2.5000E+00\n", "  1.2000E+01  0.0000E+00  3.0000E-01  0.0000E+00\n"
    data = read_text(heading + rows[0] + heading + rows[1])
    assert data.to_dict("list") == {"ID": [1, 12], "DV": [2.5, 0], "PRED": [-1e-100, 0.3]}
    with pytest.raises(DataError, match=r"other columns.*line 5"):
        read_text(heading + rows[0] + heading.replace("PRED", "CL") + rows[1])


@pytest.mark.parametrize("labels", [["007", "7"], ["101-A", "2"], ["1.1", "1.10"], ["1E3", "1000"]])
def test_ids_stay_as_written(read_text, labels):
    rows = "".join(f"{label},1\n" for label in labels)
    assert read_text("Subject,DV\n" + rows)["Subject"].tolist() == labels
    assert read_text("Rat,DV\n" + rows, columns={"ID": "Rat"})["Rat"].tolist() == labels


def test_text_columns(read_text):
    data = read_text('ID,CMT,SEX,NOTE\n1,1,M ,"two\n\n# lines, one cell"\n1,central,.,\n')
    assert data.fillna("?").to_numpy().tolist() == [[1, "1", "M", "two\n\n# lines, one cell"], [1, "central", "?", "?"]]
    assert data["SEX"].dtype == pd.Series(["text"]).dtype


def test_missing_codes(read_text):
    text = "ID,DV,WT\n1,-99.0,0\n1,ND,70\n1,0,-99\n"
    np.testing.assert_array_equal(read_text(text, missing=[-99, "ND"]), [[1, NAN, 0], [1, NAN, 70], [1, 0, NAN]])
    found = read_text(text, missing={"DV": "ND", "WT": [0]})
    np.testing.assert_array_equal(found, [[1, -99, NAN], [1, NAN, 70], [1, 0, -99]])


def test_text_in_a_covariate_is_warned_of(read_text):
    with pytest.warns(DataWarning, match=r"'WT' holds 'unknown' among numbers, on line 3 \(ID 2\)"):
        assert read_text("ID,WT\n1,70\n2,unknown\n")["WT"].tolist() == ["70", "unknown"]


def test_a_stated_decimal_mark_settles_thousands(read_text):
    text = "ID\tAMT\n1\t1,200\n"
    assert read_text(text, decimal=".")["AMT"].tolist() == [1200]
    assert read_text(text, decimal=",")["AMT"].tolist() == [1.2]


def test_skip(read_text):
    data = read_text(PLAIN.replace("DV\n", "DV\n,h,mg,mg/L\n") + "Total,,150,\n", skip=[2, 7])
    assert_plain(data)
    assert excluded(data) == [[2, "named in skip="], [7, "named in skip="]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("ID,TIME\n", "no data rows"),
        ("ID,TIME\n#1,0\n", "no data rows.*1 as comment"),
        (PLAIN.split("\n", 1)[1], "No header.*names="),
        (PLAIN + "Measured by Lab A, 2nd floor\n", r"4 columns, but line 6 has 2 cells.*skip=\[6\]"),
        (PLAIN + "2 3,0,4\n", "line 6 has 3 cells"),
        (PLAIN + "3\n", "line 6 has 1 cells"),
        ("ID TIME AMT  DV\n 1    0 100   .\n 1    1     4.2\n", "Line 3 has 3 of 4 cells, and a gap"),
        ("ID TIME Body weight DV\n1 0 70 2\n", "no row has as many cells"),
        ("C," + PLAIN, "starts with 'C', and has more cells than any row"),
        ("C,ID,DV\n.,1,1\nC,1,2\nX,1,3\n", "'X' in the first column on line 4.*comment='@'"),
        ("FLAG,ID,DV\n.,1,1\nC,1,2\nX,1,3\n", "'X' in the first column on line 4"),
        (PLAIN + "3,0,0,1,5\n", "line 6 has 5 cells"),
        (PLAIN + '3,0,0,"1\n3,1,0,2\n', "quoted cell on line 6"),
        (PLAIN + "Total,,150,\n", r"'Total'.*skip=\[6\]"),
        (PLAIN.replace("DV\n", "DV\n,h,mg,mg/L\n"), r"'h' among numbers, on line 2.*skip=\[2\]"),
        (PLAIN.replace("1.5", "ND"), r"'ND' among numbers, on line 5 \(ID 2\).*missing=\['ND'\]"),
        ("ID,DV,DV\n1,1,2\n", "Two different columns"),
        ("ID\tAMT\n1\t1,200\n", "'1,200' on line 2.*decimal="),
        ("ID;AMT\n1;1.200\n", "'1.200' on line 2.*decimal="),
        ("ID;TIME;DV\n1;0,5;1.5\n1;1;<0.1\n", "'1.5'.*line 2.*decimal mark"),
    ],
)
def test_faults_name_the_cause(read_text, text, message):
    with pytest.raises(DataError, match=f"^study.csv: .*{message}"):
        read_text(text)


def test_encoding(tmp_path):
    (tmp_path / "old.csv").write_text("ID,UNIT\n1,µg\n", encoding="cp1252")
    assert read(tmp_path / "old.csv", encoding="cp1252")["UNIT"].tolist() == ["µg"]
    with pytest.raises(DataError, match=r"^old\.csv: The text is not utf-8.*encoding='cp1252'"):
        read(tmp_path / "old.csv")


def workbook(path, **sheets):
    book = pytest.importorskip("openpyxl").Workbook()
    for title, rows in sheets.items():
        page = book.create_sheet(title)
        for row in rows:
            page.append(row)
    book.save(path)
    return path


def test_xlsx(tmp_path):
    rows = [
        ["Study 12"],
        ["ID", "Date", "TIME", "II", "DV"],
        ["007", dt.date(2024, 2, 28), dt.time(8, 30), dt.timedelta(hours=36)],
        ["007", dt.date(2024, 3, 1), dt.time(9, 0), None, "<0.1"],
        ["007", dt.date(2024, 3, 1), dt.time(10, 0), None, 1.125],
    ]
    with pytest.warns(DataWarning, match=r"1 as title \(row 1\)"):
        data = read(workbook(tmp_path / "study.xlsx", notes=[["Read me"]], pk=rows))
    assert data["ID"].tolist() == ["007"] * 3
    expected = [[0, 36, NAN, 0], [48.5, NAN, 0.1, 1], [49.5, NAN, 1.125, 0]]
    np.testing.assert_array_equal(data[["TIME", "II", "DV", "CENS"]], expected)


def test_xlsx_with_two_data_sheets(tmp_path):
    path = workbook(tmp_path / "study.xlsx", pk=[["ID", "DV"], [1, 2]], pd=[["ID", "DV"], [1, 3]])
    with pytest.raises(DataError, match=r"\['pk', 'pd'\].*sheet="):
        read(path)
    with pytest.raises(DataError, match="no sheet 'x'"):
        read(path, sheet="x")
    assert read(path, sheet="pd")["DV"].tolist() == read(path, sheet=2)["DV"].tolist() == [3]


@pytest.mark.parametrize(("name", "writer"), [("study.xpt", "write_xport"), ("study.sas7bdat", "write_sas7bdat")])
def test_sas_files(tmp_path, name, writer):
    write = getattr(pytest.importorskip("pyreadstat"), writer, None) or pytest.skip(f"needs pyreadstat's {writer}")
    write(EXPECTED, str(tmp_path / name))
    data = read(tmp_path / name)
    assert_plain(data)
    assert data["AMT"][1] == 0


@pytest.mark.parametrize("name", ["bad.xlsx", "bad.xpt", "bad.sas7bdat"])
def test_an_empty_or_damaged_binary_file_is_named(tmp_path, name):
    pytest.importorskip("pyreadstat")
    with pytest.raises(FileNotFoundError):
        read(tmp_path / name)
    whole = workbook(tmp_path / "good.xlsx", pk=[["ID", "DV"], [1, 2]]).read_bytes()
    for content in (b"", PLAIN.encode(), whole[: len(whole) // 2], b"PK\5\6" + bytes(18)):
        (tmp_path / name).write_bytes(content)
        with pytest.raises(DataError, match=f"^{name}: The file cannot be read.*export it again"):
            read(tmp_path / name)


@pytest.mark.parametrize("note", ["ok", '"two\nlines"'], ids=["in one go", "line by line"])
def test_line_numbers_hold_below_lines_left_out(read_text, note):
    text = f"ID,DV,NOTE\n# a\n1,1,\nC,2,\n\n,,\nID,DV,NOTE\n2,oops,{note}\n"
    with pytest.raises(DataError, match=r"'oops' among numbers, on line 8 \(ID 2\)"):
        read_text(text)
    with pytest.warns(DataWarning):
        data = read_text(text, missing="oops")
    assert excluded(data)[:5] == [[2, "comment"], [4, "marked C"], [5, "empty"], [6, "empty"], [7, "table heading"]]


def test_names_never_cost_a_row_silently(read_text):
    assert read_text("A,x,.\nA,x,1\n", names=["ID", "ARM", "DV"])["ID"].tolist() == ["A", "A"]
    with pytest.warns(DataWarning, match=r"header replaced by names= \(line 1\)"):
        assert read_text("rat,level\n1,2\n", names=["ID", "DV"])["DV"].tolist() == [2]


@pytest.mark.filterwarnings("ignore::pynlmeode.DataWarning")
def test_a_damaged_file_gives_a_table_or_a_data_error(tmp_path):
    rng, path, outcomes = np.random.default_rng(0), tmp_path / "damaged.csv", set()
    clean = "ID,DATE,TIME,AMT,DV\n1,2020-01-02,8:00,100,.\n1,2020-01-02,9:30,.,4.2\n1,2020-01-03,8:00,.,<0.1\n"
    pieces = [*',;\t \n".:-/<>#@0e9\r\0é', "1e999", "nan", "BLQ", ""]
    for _ in range(300):
        text = list(clean)
        for place in rng.integers(len(text), size=rng.integers(1, 4)):
            text[place] = pieces[rng.integers(len(pieces))]
        path.write_text("".join(text), encoding="utf-8")
        try:
            outcomes.add(type(read(path)))
        except DataError:
            outcomes.add(DataError)
    assert outcomes == {pd.DataFrame, DataError}


def test_a_monolix_file_predicts_as_its_closed_form(read_text):
    data = read_text("id;time;amount;tinf;adm;y;ytype\nA-1;0;8;4;2;0.5;2\nA-1;1;5;.;1;2.1;2\nA-1;3;.;.;.;4.9;1\n")
    model = pn.Model(
        {1: "y ~ a", 2: "y ~ b"},
        "d/dt(a) = 0; d/dt(b) = 0",
        endpoint="ytype",
        columns={"AMT": "amount", "CMT": "adm"},
        same_row="observe_first",
    )
    assert pn.predict(model, data).tolist() == pytest.approx([0, 2, 5])


def test_a_formula_that_was_never_computed_is_not_a_blank(tmp_path):
    with pytest.raises(DataError, match="Cell C2 has a formula with no saved value"):
        read(workbook(tmp_path / "study.xlsx", pk=[["ID", "WT", "AMT", "DV"], [1, 70, "=2*B2", None]]))
