"""carried(), recorded() and empty(), against loops over the records."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode.problem.problem import Problem


def records(seed=1, subjects=3, rows=9):
    """Doses, samples, other events and resets, in random order."""
    rng = np.random.default_rng(seed)
    evid = rng.choice([0, 0, 0, 1, 2, 4], (subjects, rows))
    evid[:, 0], evid[:, -1] = 1, 0
    data = pd.DataFrame({"ID": np.repeat(range(subjects), rows), "EVID": evid.ravel()})
    data["TIME"] = rng.uniform(0.2, 2, evid.shape).cumsum(axis=1).ravel()
    data["AMT"] = np.where(data.EVID.isin([1, 4]), rng.uniform(50, 100, len(data)), 0)
    return data.assign(WT=rng.uniform(1, 2, len(data)), DV=np.where(data.EVID == 0, rng.uniform(1, 9, len(data)), 0))


def by_loop(data, rate, step):
    """``step(row, amount, last)`` gives the next value of a carried quantity. The result has it on the samples."""
    found = []
    for _, rows in data.groupby("ID"):
        amount, time, last = 0.0, rows.TIME.iloc[0], 0.0
        for row in rows.itertuples():
            amount = amount * np.exp(-rate(row, last) * (row.TIME - time)) * (row.EVID != 4) + row.AMT
            time, last = row.TIME, step(row, amount, last)
            if row.EVID == 0:
                found.append(last)
    return found


CASES = {
    "data": ("ifelse(AMT > 0, recorded(TIME), carried(y))", lambda r, x, y: r.TIME if r.AMT else y, 1),
    "count": ("carried(y) + AMT", lambda r, x, y: y + r.AMT, 1),
    "parameter": ("ifelse(AMT > 0, k * WT, carried(y))", lambda r, x, y: 0.2 * r.WT if r.AMT else y, 1),
    "recursion": ("k * carried(y) + WT", lambda r, x, y: 0.2 * y + r.WT, 2),
    "state": ("max(x, carried(y))", lambda r, x, y: max(x, y), 2),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("seed", [1, 2])
def test_a_carried_value_is_that_of_the_record_before(case, seed):
    text, step, n_states = CASES[case]
    model = pn.Model("DV ~ y", f"d/dt(x) = -k * x; y = {text}", start={"k": 0.2})
    data = records(seed)
    assert pn.predict(model, data)[data.EVID == 0].tolist() == pytest.approx(by_loop(data, lambda *_: 0.2, step))
    assert len(Problem(model, data).dynamics.states) == n_states


def test_a_carried_state_can_drive_the_equations():
    model = pn.Model("DV ~ x", "d/dt(x) = -k * (1 + carried(x) / 100) * x", start={"k": 0.2})
    data = records()
    expected = by_loop(data, lambda row, last: 0.2 * (1 + last / 100), lambda row, amount, last: amount)
    assert pn.predict(model, data)[data.EVID == 0].tolist() == pytest.approx(expected)


def test_recorded_time_moves_in_steps():
    model = pn.Model("DV ~ x", "d/dt(x) = -k * recorded(TIME) * x", start={"k": 0.02})
    data = records()
    expected = by_loop(data, lambda row, last: 0.02 * row.TIME, lambda row, amount, last: amount)
    assert pn.predict(model, data)[data.EVID == 0].tolist() == pytest.approx(expected)


def test_a_model_without_states_carries_values_and_their_derivatives():
    """y_j = a y_(j-1) + x_j is linear in the intercept, so that nlme's closed form is the oracle."""
    rng = np.random.default_rng(3)
    data = pd.DataFrame({"ID": np.repeat(range(20), 5), "X": rng.normal(size=100)})
    data["SUM"] = data.groupby("ID").X.cumsum()
    data["DV"] = np.repeat(rng.normal(2, 0.5, 20), 5) * data.SUM + rng.normal(0, 0.3, 100)
    options = {"random": "b ~ 1", "start": {"b": 1}}
    carrying = pn.fit(pn.Model("DV ~ y", "y = carried(y) + b * X", **options), data)
    direct = pn.fit(pn.Model("DV ~ b * SUM", **options), data)
    assert carrying.ofv == pytest.approx(direct.ofv, abs=1e-5)
    assert carrying.estimates.se.tolist() == pytest.approx(direct.estimates.se.tolist(), rel=1e-3)


def test_an_emptied_state_collects_from_one_sample_to_the_next():
    equations = "d/dt(x) = -k * x; d/dt(urine) = k * x; empty(urine) = EVID == 0"
    data = pd.DataFrame({"TIME": [0, 1, 2, 4], "AMT": [100, 0, 0, 0], "EVID": [1, 0, 2, 0]})
    found = pn.predict(pn.Model("DV ~ urine", equations, start={"k": 0.3}), data)
    left = 100 * np.exp(-0.3 * data.TIME)
    assert found[1:].tolist() == pytest.approx([100 - left[1], left[1] - left[2], left[1] - left[3]])


def test_a_steady_state_leaves_a_carried_value_alone():
    model = pn.Model("DV ~ top", "d/dt(x) = -k * x; top = max(x, carried(top))", start={"k": 0.1})
    data = pd.DataFrame({"TIME": [0, 5, 6], "AMT": [900, 10, 0], "SS": [0, 1, 0], "II": [0, 12, 0]})
    assert pn.predict(model, data)[2] == pytest.approx(900)


@pytest.mark.parametrize(
    ("equations", "message"),
    [
        ("y = carried(WT)", "must name a state or a defined name"),
        ("y = recorded(x)", "must name a column"),
        ("y = x; f(x) = 1 / (1 + carried(x))", "cannot be used in an initial value or a dose's property"),
    ],
)
def test_misuse_is_refused(equations, message):
    with pytest.raises(pn.ModelError, match=message):
        pn.predict(pn.Model("DV ~ y", f"d/dt(x) = -k * x; {equations}", start={"k": 0.2}), records())


def test_a_carried_response_is_not_simulated():
    model = pn.Model("DV ~ b * carried(last)", "last = DV", start={"b": 0.5, "sigma": 1})
    with pytest.raises(pn.ModelError, match="holds an earlier response"):
        pn.simulate(model, records(), seed=1)


# Points that are added for a curve or a forecast

BETWEEN_RECORDS = {
    "a count of doses": "n = carried(n) + (AMT > 0); d/dt(x) = -k * n * x; y = x",
    "the time in steps": "d/dt(x) = -k * recorded(TIME) * x; y = x",
    "an emptied state": "d/dt(x) = -k * x; d/dt(y) = k * x; empty(y) = EVID == 0",
    "a carried state": "d/dt(x) = -k * x; y = x - carried(x)",
}


@pytest.mark.parametrize("equations", BETWEEN_RECORDS.values(), ids=BETWEEN_RECORDS)
@pytest.mark.parametrize("seed", range(3))
def test_a_curve_passes_through_the_predictions_on_the_records(equations, seed):
    model = pn.Model("DV ~ y", equations, start={"k": 0.1, "sigma": 1})
    data = records(seed, subjects=1)
    samples = data.TIME[data.EVID == 0].to_numpy()
    others = np.linspace(data.TIME.iloc[0], data.TIME.iloc[-1], 40)
    curve = model.individualize(data).predict(np.r_[samples - 1e-9, others]).iloc[:, 0]
    expected = pn.predict(model, data)[data.EVID == 0]
    assert curve.loc[samples - 1e-9].tolist() == pytest.approx(expected.tolist(), rel=1e-6, abs=1e-6)


def test_the_points_of_a_forecast_are_no_doses():
    equations = """d/dt(x) = -k * x; n = carried(n) + (AMT > 0)
        last = ifelse(EVID == 1, recorded(TIME), carried(last)); since = recorded(TIME) - last"""
    model = pn.Model("DV ~ x", equations, start={"k": 0.1, "sigma": 1})
    data = pd.DataFrame({"TIME": [0, 2, 12], "AMT": [100, 0, 100], "EVID": [1, 0, 1], "DV": [0, 80, 0]})
    found = model.individualize(data).predict([0, 1, 6, 11, 12, 15, 20], output=["n", "since"])
    assert found["n"].tolist() == [1, 1, 1, 1, 2, 2, 2]
    assert found["since"].tolist() == [0, 1, 6, 11, 0, 3, 8]


def test_a_forecast_keeps_a_steady_state_that_a_test_frees_of_the_time():
    equations = "d/dt(x) = -k * ifelse(recorded(SS) == 1, 1, 1 + t) * x"
    model = pn.Model("DV ~ x", equations, start={"k": 0.1, "sigma": 1})
    data = pd.DataFrame({"TIME": [0, 5], "AMT": [100, 0], "SS": [1, 0], "II": [12, 0], "DV": [np.nan, 30]})
    times = np.array([0.0, 2, 8])
    expected = 100 / (1 - np.exp(-1.2)) * np.exp(-0.1 * (times + times**2 / 2))
    assert model.individualize(data).predict(times).iloc[:, 0].tolist() == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("counted", ["x", "x * (carried(x) > -1)"])
def test_an_amount_that_is_carried_forward_holds_up_to_the_next_dose(counted):
    equations = f"d/dt(x) = -k * AMT * x; y = {counted}"
    model = pn.Model("DV ~ y", equations, start={"k": 0.001, "sigma": 1}, interpolation={"AMT": "previous"})
    data = pd.DataFrame({"TIME": [0, 2, 12], "AMT": [100, np.nan, 200], "DV": [np.nan, 80, np.nan]})
    expected = [100 * np.exp(-0.6), 100 * np.exp(-1), (100 * np.exp(-1.2) + 200) * np.exp(-0.4)]
    assert model.individualize(data).predict([6, 10, 14]).iloc[:, 0].tolist() == pytest.approx(expected, rel=1e-6)
