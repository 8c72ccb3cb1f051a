import numpy as np
import pandas as pd
import pytest

from pynlmeode.data import find_column, group_codes, numeric, place
from pynlmeode.data.columns import used_categories
from pynlmeode.errors import DataError


@pytest.mark.parametrize(
    ("names", "columns", "expected"),
    [
        (["id", "Time"], {}, "Time"),
        (["time", "TIME"], {}, "TIME"),
        (["time", "Hours"], {"TIME": "Hours"}, "Hours"),
        (["Hours"], {"time": "Hours"}, "Hours"),
        (["time"], {"TIME": None}, None),
        (["time"], {"II": "time"}, None),
        ([0, "x"], {}, None),
    ],
)
def test_find_column(names, columns, expected):
    assert find_column(pd.DataFrame(columns=names), "TIME", columns) == expected


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "could each be TIME"),
        ({"TIME": "Hours"}, "'Hours', which is not a column"),
        ({"DOSE": "time"}, "'DOSE'"),
        ({"TIME": ["time", "Time"]}, "name of one column"),
    ],
)
def test_find_column_refuses(columns, message):
    with pytest.raises(DataError, match=message):
        find_column(pd.DataFrame(columns=["time", "Time"]), "TIME", columns)


@pytest.mark.parametrize(
    "values",
    [
        pd.Series([1, None, 3]),
        pd.Series([1, None, 3], dtype="Int64"),
        pd.Series([1, None, 3], dtype="Float32"),
        pd.Series([1, ".", " 3.0E+00"], dtype=object),
        pd.Series([1, pd.NA, 3], dtype=object),
        pd.Series(["1", "", "3"]),
        pd.Series(["1", None, "3"], dtype="string"),
        pd.Series(pd.Categorical(["1", "NA", "3"], categories=["unused", "3", "NA", "1"])),
        pd.Series(pd.Categorical([1, None, 3])),
    ],
    ids=lambda values: str(values.dtype),
)
def test_numeric_reads_any_dtype(values):
    np.testing.assert_array_equal(numeric(pd.DataFrame({"x": values}), "x"), [1, np.nan, 3])


def test_numeric_returns_a_copy():
    data = pd.DataFrame({"x": [1.0]})
    numeric(data, "x")[0] = 2.0
    assert data["x"][0] == 1.0


@pytest.mark.parametrize(("text", "remedy"), [("BLQ", "CENS"), ("<0.1", "CENS"), ("8:30", "clock"), ("1_0", "Correct")])
def test_numeric_names_the_text(text, remedy):
    data = pd.DataFrame({"ID": ["a", "007"], "x": ["1", text]}, index=[10, 20])
    with pytest.raises(DataError, match=rf"'{text}' on row 20 \(ID 007\).*{remedy}"):
        numeric(data, "x", ["ID"])


def test_numeric_refuses_dates_and_repeated_or_absent_columns():
    with pytest.raises(DataError, match="dates"):
        numeric(pd.DataFrame({"x": pd.to_datetime(["2024-01-01"])}), "x")
    with pytest.raises(DataError, match="2 columns called 'x'"):
        numeric(pd.DataFrame([[1, 2]], columns=["x", "x"]), "x")
    with pytest.raises(DataError, match="no column 'y'"):
        numeric(pd.DataFrame({"x": [1]}), "y")


def test_group_codes_follow_first_appearance():
    data = pd.DataFrame({"ID": pd.Categorical(["b", "b", "a", "b", "a"]), "OCC": [2, 1, 2, 2, 1]})
    assert group_codes(data, ["ID"]).tolist() == [0, 0, 1, 0, 1]
    assert group_codes(data, ["ID", "OCC"]).tolist() == [0, 1, 2, 0, 3]
    assert group_codes(data, []).tolist() == [0] * 5


@pytest.mark.parametrize("labels", [[1, None], ["a", None], ["a", "."], pd.array([1, None], dtype="Int64")])
def test_group_codes_refuse_a_missing_label(labels):
    with pytest.raises(DataError, match="'ID' is missing on row 1"):
        group_codes(pd.DataFrame({"ID": labels}), ["ID"])


def test_place():
    data = pd.DataFrame({"ID": [3.0] * 4 + [4.0] * 4, "ARM": "A"}, index=range(17, 25))
    assert place(data, ["ID"], [0]) == "row 17 (ID 3)"
    assert place(data, ["ID"], np.arange(8)) == "rows 17, 18, 19 and 5 more (ID 3, 4)"
    assert place(data, ["ARM", "ID"], [7, 7]) == "row 24 (ARM/ID A/4)"
    assert place(data, [], [0, 1]) == "rows 17, 18"


@pytest.mark.parametrize("sort", [False, True])
@pytest.mark.parametrize("size", [0, 1, 30, 500])
def test_a_categoricals_codes_are_those_of_pandas(size, sort):
    """With missing values, categories that do not occur, and categories that are not in alphabetical order."""
    rng = np.random.default_rng(size)
    categories = [f"level {k}" for k in rng.permutation(200)]
    column = pd.Series(pd.Categorical.from_codes(rng.integers(-1, 20, size), categories))
    codes, positions = used_categories(column, sort)
    expected_codes, expected_labels = pd.factorize(column, sort=sort)
    assert codes.tolist() == expected_codes.tolist()
    assert [categories[k] for k in positions] == list(expected_labels)
