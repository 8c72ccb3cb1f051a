"""``floor=False``: Laplace's objective as NONMEM has it, against a closed form."""

import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pynlmeode as pn

pytestmark = pytest.mark.filterwarnings("ignore:Laplace's approximation is poor")

STREAM = """$PROBLEM
$INPUT ID X DV
$DATA data.csv IGNORE=@
$PRED
Y = THETA(1) + X*ETA(1)**2 + EPS(1)
$THETA 0.001
$OMEGA 1 FIX
$SIGMA 1 FIX
$ESTIMATION METHOD=1 LAPLACIAN
"""


def run_with(folder, flat, others):
    """One individual's prediction is curved in its ETA. The ``others`` only tell of THETA, whose optimum is 0."""
    y = np.array([flat, *others])
    x = np.arange(len(y)) == 0
    pd.DataFrame({"ID": np.arange(len(y)) + 1, "X": x.astype(int), "DV": y}).to_csv(folder / "data.csv", index=False)
    (folder / "run.mod").write_text(STREAM)

    def objective(theta):
        """While the first residual r is below 1/2, its mode is at ETA = 0, and H = 1 - 2 r."""
        return np.sum((y - theta) ** 2) + np.log(1 - 2 * (flat - theta))

    return pn.nonmem.read(folder / "run.mod"), objective


@pytest.mark.parametrize("flat", [0.2, 0.45, 0.5009])
def test_a_stream_has_the_modes_own_curvature_and_our_own_fit_has_the_floor(tmp_path, flat):
    run, objective = run_with(tmp_path, flat, [-1, 1])
    assert run.fit(max_iter=0).ofv == pytest.approx(objective(0.001))
    assert (pn.fit(run.model, run.data, "laplace", max_iter=0).ofv > objective(0.001) + 0.1) == (flat > 0.4)


def test_the_search_goes_on_to_a_minimum_without_the_floor_and_so_does_a_refit(tmp_path):
    run, objective = run_with(tmp_path, 0.43, [-1, 1] * 200)
    best = optimize.minimize_scalar(objective, bounds=(-0.04, 0.1))
    fit = run.fit()
    assert fit.converged
    assert fit.ofv == pytest.approx(best.fun, abs=1e-3)
    assert fit.history["ofv"].iloc[-1] == fit.ofv
    assert pn.refit(fit).ofv == pytest.approx(best.fun, abs=1e-3)


def test_where_that_objective_has_no_minimum_the_estimates_are_those_with_the_floor(tmp_path):
    run, objective = run_with(tmp_path, 0.43, [-1, 1] * 25)
    with pytest.warns(pn.ConvergenceWarning, match="No minimum of Laplace's objective"):
        fit = run.fit()
    (theta,) = run.parameters(fit).loc[["THETA1"], "estimate"]
    assert theta == pytest.approx(run.parameters(run.fit(floor=True)).loc["THETA1", "estimate"])
    assert fit.ofv == pytest.approx(objective(theta))


def test_a_mixture_goes_on_without_the_floor_too():
    data = pd.DataFrame({"ID": np.arange(401), "X": np.arange(401) == 0, "DV": [0.43, *[-1, 1] * 200]}).astype(float)
    model = pn.Model(
        'DV ~ c + X * b^2 + 50 * (MIX == "far")',
        random="b ~ 1",
        mixture={"near": 0.5, "far": 0.5},
        start={"c": 0.001},
        hold={"b": 0, "sd(b)": 1, "sigma": 1, "share(near)": 0.5},
    )
    y = data.DV.to_numpy()
    best = optimize.minimize_scalar(lambda c: np.sum((y - c) ** 2) + np.log(1 - 2 * (y[0] - c)), bounds=(-0.04, 0.1))
    fit = pn.fit(model, data, "laplace", floor=False)
    assert fit.ofv == pytest.approx(best.fun + 2 * len(y) * np.log(2), abs=1e-3)
