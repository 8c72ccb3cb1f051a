import datetime as dt

import pandas as pd
import pytest

from pynlmeode import read
from pynlmeode.errors import DataError


def test_clock_times_count_from_each_subjects_first_row(read_text):
    data = read_text("ID,TIME,II\n1,8:10,12:30\n1,20:10,0\n1,32:10:36,.\n2,12:15 AM,6\n2,1:45 pm,0\n2,14:15,0\n")
    assert data["TIME"].tolist() == [0, 12, 24.01, 0, 13.5, 14]
    assert data["II"].fillna(0).tolist() == [12.5, 0, 0, 6, 0, 0]


@pytest.mark.parametrize(
    ("name", "first", "second", "days", "options"),
    [
        ("DATE", "1/2/2024", "1/3/2024", 1, {}),
        ("DAT1", "1/2/2024", "1/3/2024", 29, {}),
        ("DAT1", "31.12.99", "01.01.00", 1, {}),
        ("DATE", "12.01.2024", "13.01.2024", 1, {}),
        ("DATE", "02.01.2024", "03.01.2024", 1, {"date_order": "dmy"}),
        ("DAT2", "24-02-01", "24-03-01", 29, {}),
        ("DAT3", "2024-02-01", "2024-03-01", 1, {}),
        ("DATE", "2023-02-01", "2023-03-01", 28, {}),
        ("DATE", "20230201", "20230301", 28, {}),
        ("DATE", "-1", "3", 4, {}),
        ("DATE", "10/31", "11/1", 1, {}),
        ("Date", "31JAN2024", "2-Feb-24", 2, {}),
        ("Date", "Sept 30 2024", "1 October 2024", 1, {}),
        ("Date", "31-Mar", "2-Apr", 2, {}),
        ("DAT2", "24-Jan-31", "24-Feb-02", 2, {}),
        ("Date", "12/2/2024", "13/2/2024", 1, {}),
        ("Date", "1/2/2024", "1/3/2024", 29, {"date_order": "dmy"}),
    ],
)
def test_dates(read_text, name, first, second, days, options):
    data = read_text(f"ID,{name},TIME\n1,{first},8:00\n1,{second},7:30\n", **options)
    assert data["TIME"].tolist() == [0, 24 * days - 0.5]


def test_timestamps_with_zones(read_text):
    data = read_text(
        "ID,TIME\n1,2024-03-30T08:00+01:00\n1,2024-03-31T08:00+02:00\n2,2024-01-01 0:00\n2,2024-01-02 06:00\n"
    )
    assert data["TIME"].tolist() == [0, 23, 0, 30]


def test_a_numeric_time_beside_a_date(read_text):
    text = "ID,DATE,TIME\n1,1/1/2024,8\n1,1/2/2024,9\n"
    with pytest.raises(DataError, match="either the hour of the day or the time elapsed: line 3"):
        read_text(text)
    assert read_text(text, columns={"DATE": "DATE"})["TIME"].tolist() == [0, 25]
    assert read_text(text, columns={"DATE": None})["TIME"].tolist() == [8, 9]
    assert read_text(text.replace(",9", ",33"))["TIME"].tolist() == [8, 33]


def test_clock_times_without_an_id(read_text):
    assert read_text("TIME,DV,WT\n8:00,1,70\n9:30,2,70\n")["TIME"].tolist() == [0, 1.5]
    text = "Rat,TIME\n1,8:00\n2,9:30\n"
    with pytest.raises(DataError, match=r"no ID column.*'Rat'"):
        read_text(text)
    assert read_text(text, columns={"ID": "Rat"})["TIME"].tolist() == [0, 0]
    assert read_text(text, columns={"ID": None})["TIME"].tolist() == [0, 1.5]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ID,Date,TIME\n1,1/2/2024,8:00\n1,1/3/2024,8:00\n", "day or the month first.*date_order="),
        ("ID,TIME\n1,1/2/2024 8:00\n1,1/3/2024 8:00\n", "day or the month first"),
        ("ID,DATE,TIME\n1,13/2/2024,8:00\n", "order 'mdy': line 2.*13/2/2024"),
        ("ID,DATE,TIME\n1,1/2/2024,8:00\n1,.,9:00\n", "date is missing: line 3"),
        ("ID,DATE,TIME\n1,2/28,8:00\n1,3/1,9:00\n", "without a year.*line 3"),
        ("ID,TIME\n1,23:00\n1,1:00\n", "goes back.*line 3.*columns="),
        ("ID,TIME\n1,2024-01-02\n1,2024-01-02T09:00\n", "no time of day.*line 2"),
        ("ID;DATE;TIME\n1;02.01.2024;8:00\n1;03.01.2024;9:30\n", "day or the month first"),
        ("ID,TIME\n1,8:00\n1,8.30\n1,9:00\n", "decimal number among clock times.*line 3"),
        ("ID,Date,TIME\n1,24-01-02,8:00\n1,24-01-03,8:00\n", "two orders"),
        ("ID,Date,TIME\n1,31JAN24,8:00\n1,32JAN24,8:00\n", "cannot be read: line 3"),
        ("ID,Date,TIME\n1,Jan 2024,8:00\n", "cannot be read: line 2"),
        ("ID,DATE,TIME\n1,1/2/2024,0800\n1,1/3/2024,0830\n", "without its colon"),
        ("ID,DATE,TIME\n1,1/2/2024,0:00\n1,1/3/2024,36:30\n", "may hold the days already: line 3"),
        ("ID,TIME\n1,8:00\n1,8:75\n", "cannot be read as a time: line 3"),
    ],
)
def test_faults(read_text, text, message):
    with pytest.raises(DataError, match=message):
        read_text(text)


@pytest.mark.parametrize(("name", "first", "last"), [("DRAWN", "2024-01-02", "2024-01-05"), ("StudyDay", 1, 4)])
def test_a_date_under_another_name_is_not_ignored(read_text, name, first, last):
    text = f"ID,{name},TIME,EVID\n1,{first},8:00,1\n1,{first},9:30,0\n1,{last},10:00,0\n"
    with pytest.raises(DataError, match=rf"{name}' changes within a subject: line 4.*'DATE': None"):
        read_text(text)
    assert read_text(text, columns={"DATE": name})["TIME"].tolist() == [0, 1.5, 74]
    assert read_text(text, columns={"DATE": None})["TIME"].tolist() == [0, 1.5, 2]
    assert read_text(text.replace("10:00", "82:00"))["TIME"].tolist() == [0, 1.5, 74]
    assert read_text(text.replace("10:00,0", "10:00,4"))["TIME"].tolist() == [0, 1.5, 2]


def test_a_numeric_time_must_keep_step_with_its_dates(read_text):
    text = "ID,DATE,TIME\n1,1/2/2024,{}\n1,1/2/2024,{}\n1,1/30/2024,{}\n"
    for elapsed in ([0, 1.5, 674], [48, 50, 720], [24, 30, 0]):
        assert read_text(text.format(*elapsed))["TIME"].tolist() == elapsed
    for other_unit in ([0, 0.1, 28], [0, 90, 40440]):
        with pytest.raises(DataError, match=r"not the hours elapsed.*'DATE': None"):
            read_text(text.format(*other_unit))
        assert read_text(text.format(*other_unit), columns={"DATE": None})["TIME"].tolist() == other_unit
    clock = text.format("0800", "0930", "1000").replace("1/30", "1/3")
    for columns in ({}, {"DATE": "DATE"}):
        with pytest.raises(DataError, match=r"line.*0930 as 9:30.*'DATE': None"):
            read_text(clock, columns=columns)
    assert read_text(clock, columns={"DATE": None})["TIME"].tolist() == [800, 930, 1000]


def test_dates_alone_are_whole_days(read_text):
    assert read_text("ID,TIME\n1,2024-01-02\n1,2024-01-05\n")["TIME"].tolist() == [0, 72]


HOURS = [-0.5, 0, 12, 24, 36.5, 100.25, 2000]
ELAPSED = [hours + 0.5 for hours in HOURS]


@pytest.mark.parametrize(
    "cells",
    [
        ["-0:30", "0:00", "12:00", "24:00", "36:30", "100:15:00", "2000:00"],
        [str(pd.Timedelta(hours=hours)) for hours in HOURS],
        [f'"{dt.timedelta(hours=hours)}"' for hours in HOURS],
        ["-PT30M", "PT0H", "PT12H", "P1D", "P1DT12H30M", "PT100.25H", "PT2000H"],
    ],
    ids=["clock", "pandas", "python", "iso"],
)
def test_times_past_a_day_in_text(read_text, cells):
    assert read_text("ID,TIME\n" + "".join(f"1,{cell}\n" for cell in cells))["TIME"].tolist() == ELAPSED


@pytest.mark.parametrize("year", [1900, 1904])
@pytest.mark.parametrize("shown", ["[h]:mm", "h:mm", "hh:mm:ss", "d hh:mm", "h:mm AM/PM", "yyyy-mm-dd hh:mm"])
def test_times_past_a_day_in_a_workbook(tmp_path, shown, year):
    book = pytest.importorskip("openpyxl").Workbook()
    if year == 1904:
        book.epoch = dt.datetime(1904, 1, 1)
    book.active.append(["ID", "TIME", "II"])
    for row, hours in enumerate(HOURS, 2):
        book.active.append([1, hours / 24, 1.5])
        book.active.cell(row, 2).number_format = book.active.cell(row, 3).number_format = shown
    book.save(tmp_path / "study.xlsx")
    data = read(tmp_path / "study.xlsx")
    assert data["TIME"].tolist() == ELAPSED
    assert set(data["II"]) == {36}


@pytest.mark.parametrize(
    ("suffix", "writer", "shown", "ticks_an_hour", "origin"),
    [
        *(("xpt", "write_xport", shown, 3600, 0) for shown in ("TIME8.", "HHMM5.", "TOD8.", "HOUR5.", "E8601TM8.")),
        ("xpt", "write_xport", "DATETIME20.", 3600, 2e9),
        ("sav", "write_sav", "TIME8", 3600, 0),
        ("sav", "write_sav", "DTIME12", 3600, 0),
        ("sav", "write_sav", "DATETIME20", 3600, 1.39e10),
        ("dta", "write_dta", "%tcHH:MM", 3.6e6, 0),
        ("dta", "write_dta", "%tcHH:MM", 3.6e6, 2e12),
        ("dta", "write_dta", "%tcCCYY-NN-DD_HH:MM", 3.6e6, 2e12),
    ],
)
def test_times_past_a_day_in_sas_spss_and_stata_files(tmp_path, suffix, writer, shown, ticks_an_hour, origin):
    write = getattr(pytest.importorskip("pyreadstat"), writer)
    ticks = [origin + hours * ticks_an_hour for hours in HOURS]
    write(pd.DataFrame({"ID": 1, "TIME": ticks}), str(tmp_path / f"study.{suffix}"), variable_format={"TIME": shown})
    assert read(tmp_path / f"study.{suffix}")["TIME"].tolist() == ELAPSED
