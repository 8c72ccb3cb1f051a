import pytest

from pynlmeode.data import datasets, numeric, read_events
from pynlmeode.errors import DataError

SHAPES = {
    "theoph": (132, 5),
    "indometh": (66, 3),
    "phenobarb": (744, 7),
    "orange": (35, 3),
    "co2": (84, 5),
    "ovary": (308, 3),
    "soybean": (412, 5),
    "wafer": (400, 4),
    "quinidine": (1471, 14),
    "degarelix": (816, 8),
    "midazolam": (1224, 8),
}


def test_every_data_set_has_the_shape_it_has_in_r_and_complete_factors():
    loaded = {name: datasets.load(name) for name in datasets.names()}
    assert {name: data.shape for name, data in loaded.items()} == SHAPES
    assert not any(data.select_dtypes("category").isna().to_numpy().any() for data in loaded.values())


def test_levels_are_in_the_order_of_r():
    assert datasets.load("CO2")["Type"].cat.categories.tolist() == ["Quebec", "Mississippi"]
    assert datasets.load("soybean")["Year"].cat.categories.tolist() == ["1988", "1989", "1990"]


def test_theophylline_dose_is_in_mg_above_the_first_sample():
    data = datasets.load("theophylline", events=True)
    assert data.columns.tolist() == ["ID", "TIME", "AMT", "DV", "EVID", "Wt", "Dose"]
    assert data.loc[0, ["TIME", "AMT", "EVID"]].tolist() == pytest.approx([0, 4.02 * 79.6, 1])
    assert data.loc[1, ["TIME", "AMT", "DV", "EVID"]].tolist() == [0, 0, 0.74, 0]


@pytest.mark.parametrize(
    ("name", "counts"), [("theoph", (12, 12, 132)), ("phenobarbital", (59, 589, 155)), ("quinidine", (136, 1028, 361))]
)
def test_event_records_are_valid(name, counts):
    data = datasets.load(name, events=True)
    found = read_events(data, subject=["ID"], response=numeric(data, "DV"), states=["a"], columns={}, same_row=None)
    assert (found.subject[-1] + 1, found.dose.sum(), found.observed.sum()) == counts
    assert found.missing.size == 0


def test_what_is_not_there_is_refused():
    with pytest.raises(DataError, match="Choose from theoph"):
        datasets.load("warfarin")
    with pytest.raises(DataError, match="no dose records"):
        datasets.load("orange", events=True)
