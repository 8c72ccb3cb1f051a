"""The classic data sets of R's `datasets` and `nlme` packages, with R's columns; and two simulated PK/PD studies."""

from importlib.resources import files

import pandas as pd

from pynlmeode.errors import DataError

__all__ = ["load", "names"]

# Each data set's categorical covariates, with R's level order: the first level is the reference.
_LEVELS: dict[str, dict[str, list[str]]] = {
    "theoph": {},
    "indometh": {},
    "phenobarb": {"Apgar": [str(score) for score in range(1, 11)], "ApgarInd": ["< 5", ">= 5"]},
    "orange": {},
    "co2": {"Type": ["Quebec", "Mississippi"], "Treatment": ["nonchilled", "chilled"]},
    "ovary": {},
    "soybean": {"Variety": ["F", "P"], "Year": ["1988", "1989", "1990"]},
    "wafer": {},
    "quinidine": {
        "Race": ["Caucasian", "Latin", "Black"],
        "Smoke": ["no", "yes"],
        "Ethanol": ["none", "current", "former"],
        "Heart": ["No/Mild", "Moderate", "Severe"],
        "Creatinine": ["< 50", ">= 50"],
    },
    "degarelix": {},
    "midazolam": {},
}
_ALIASES = {
    "theophylline": "theoph",
    "indomethacin": "indometh",
    "phenobarbital": "phenobarb",
    "degarelix_like": "degarelix",
}


def names() -> list[str]:
    """Return the names that `load` takes.

    Returns
    -------
    list of str
        In lower case.

    Examples
    --------
    >>> pn.datasets.names()[:3]
    ['theoph', 'indometh', 'phenobarb']
    """
    return list(_LEVELS)


def load(name: str, events: bool = False) -> pd.DataFrame:
    """Return a fresh copy of a bundled data set.

    With `events=True`, "theoph", "phenobarb" and "quinidine" come as NONMEM-style records: ID, TIME, AMT, DV, EVID
    (and SS and II for quinidine), then the covariates.

    The data are those of:

    - "theoph": Robert Upton's theophylline study, reported by Boeckmann, Sheiner and Beal (1994)
    - "indometh": Kwan, Breault, Umbenhauer, McMahon and Duggan (1976)
    - "phenobarb": Grasela and Donn (1985)
    - "quinidine": Verme, Ludden, Clementi and Harris (1992)
    - "co2": Potvin, Lechowicz and Tardif (1990)
    - "ovary": Pierson and Ginther (1987)
    - "orange", "soybean", "wafer": as published by Draper and Smith (1998), Davidian and Giltinan (1995), and
      Pinheiro and Bates (2000)

    Two are simulated, with assumed values, and hold no real measurements. They are records already, with DVID 1 for
    the drug and 2 for its effect:

    - "degarelix": infusions and testosterone in 24 subjects, after the model of Tornøe and others (2004)
    - "midazolam": infusions and an EEG effect in rats, after the design of Lunn and others (2009)

    Parameters
    ----------
    name
        One of ``names()``.
    events
        Give NONMEM-style records.

    Returns
    -------
    DataFrame
        The data.

    Examples
    --------
    >>> list(pn.datasets.load("theoph", events=True).columns)
    ['ID', 'TIME', 'AMT', 'DV', 'EVID', 'Wt', 'Dose']
    """
    key = _ALIASES.get(name.lower(), name.lower())
    if key not in _LEVELS:
        raise DataError(f"There is no data set called {name!r}. Choose from {', '.join(_LEVELS)}.")
    with files(__name__).joinpath(f"{key}.csv").open("rb") as file:
        data = pd.read_csv(file, dtype={column: pd.CategoricalDtype(v) for column, v in _LEVELS[key].items()})
    if not events or "EVID" in data:
        return data
    if key not in ("theoph", "phenobarb", "quinidine"):
        raise DataError(f"{name!r} has no dose records. events=True is for theoph, phenobarb and quinidine.")
    return _as_events(_with_dose_rows(data) if key == "theoph" else data)


def _with_dose_rows(theoph: pd.DataFrame) -> pd.DataFrame:
    """Put a row with the dose in mg above each subject's samples."""
    first = theoph.drop_duplicates("Subject")
    doses = first.assign(Time=0.0, dose=first["Dose"] * first["Wt"]).drop(columns="conc")
    return pd.concat([doses, theoph]).sort_index(kind="stable").reset_index(drop=True).rename(columns={"Time": "time"})


def _as_events(data: pd.DataFrame) -> pd.DataFrame:
    dosed = data["dose"].notna()
    records = pd.DataFrame(
        {
            "ID": data["Subject"],
            "TIME": data["time"],
            "AMT": data["dose"].fillna(0.0),
            "DV": data["conc"],
            "EVID": (2 * data["conc"].isna()).mask(dosed, 1),  # a row with neither only updates the covariates
        }
    )
    if "interval" in data:
        steady = dosed & data["interval"].notna()
        records = records.assign(SS=steady.astype("int64"), II=data["interval"].where(steady, 0.0))
    return records.join(data.drop(columns=["Subject", "time", "dose", "conc", "interval"], errors="ignore"))
