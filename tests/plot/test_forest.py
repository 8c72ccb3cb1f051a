"""Forest plots against closed forms; and the figures of SIR and influence."""

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest

import pynlmeode as pn
from tests.models import lines

WEIGHTS = np.arange(41.0, 101)
TRUTH = pn.Model(
    "DV ~ cp",
    "cp = central / V\nd/dt(central) = -CL * cp\nV = V70 * WT / 70",
    fixed="CL ~ log(WT / 70) + SEX",
    random="CL ~ 1",
    transform="log",
    start={"CL": 2, "V70": 10, "CL.log(WT / 70)": 0.75, "CL.SEX[T.M]": 0.3, "sd(CL)": 0.2, "sigma": 0.2},
    labels={"WT": "Weight"},
    units={"WT": "kg"},
)
TIMES = np.linspace(0, 150, 601)


@pytest.fixture(autouse=True)
def canvas():
    matplotlib.use("agg")
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def fit():
    design = pn.regimen(100, [1, 2, 4, 8], subjects=60, WT=WEIGHTS, SEX=["F", "M", "M"] * 20)
    data = pn.simulate(TRUTH, design, seed=1)
    return pn.fit(TRUTH, data.query("ID > 30 or TIME < 3"))  # a subject counts once, whatever its samples


def test_parameters_at_the_percentiles_and_levels(fit):
    figure = pn.plot.forest(fit)
    table = figure.table.set_index(["quantity", "value"])
    assert table.index.tolist() == [("CL", 43), ("CL", 97), ("CL", "F"), ("V", 43), ("V", 97)]
    assert table["reference"].tolist() == [70, 70, "M", 70, 70]
    columns = ["estimate", "lower", "upper"]
    power, sex = fit.estimates.loc[["CL.log(WT / 70)", "CL.SEX[T.M]"], columns].to_numpy()
    np.testing.assert_allclose(table.loc[("CL", 97), columns].astype(float), (97 / 70) ** power, rtol=1e-6)
    np.testing.assert_allclose(table.loc[("CL", "F"), columns].astype(float), np.exp(-sex[[0, 2, 1]]), rtol=1e-6)
    np.testing.assert_allclose(table.loc[("V", 43), columns].astype(float), 43 / 70)
    assert figure.axes[0].get_yticklabels()[0].get_text() == "Weight 43 kg"
    np.testing.assert_array_equal(figure.axes[0].lines[0].get_xdata(), table.loc["CL", "estimate"])


def test_auc_is_the_inverse_of_clearance(fit):
    clearance = pn.plot.forest(fit, "CL").table
    auc = (
        pn.plot.forest(fit, "auc", regimen=pn.regimen(100, TIMES), n=400)
        .table.set_index("value")
        .loc[clearance["value"]]
    )
    np.testing.assert_allclose(auc["estimate"], 1 / clearance["estimate"], rtol=1e-3)
    np.testing.assert_allclose(auc["at_reference"], 100 / clearance["at_reference"], rtol=1e-3)
    # The limits of 400 draws have a Monte Carlo SD of 0.13 standard errors, or 1% of these ratios.
    np.testing.assert_allclose(auc[["lower", "upper"]], 1 / clearance[["upper", "lower"]], rtol=0.04)


def test_a_dose_by_weight_follows_the_weight(fit):
    def by_weight(subjects):
        return pn.regimen(1, [0, 1], per="WT", subjects=subjects)

    table = pn.plot.forest(fit, "cmax", "WT", regimen=by_weight, n=5).table
    np.testing.assert_allclose(table[["estimate", "lower", "upper"]], 1)
    with pytest.raises(pn.DataError, match="The regimen sets WT"):
        pn.plot.forest(fit, regimen=pn.regimen(1, TIMES, per="WT", WT=70))


def test_draws_give_their_percentiles(fit):
    draws = fit.estimates["estimate"].to_frame().T.iloc[[0] * 101].assign(**{"CL.SEX[T.M]": np.linspace(0, 1, 101)})
    for options in ({"quantities": "CL"}, {"quantities": "auc", "regimen": pn.regimen(100, TIMES), "n": 101}):
        row = pn.plot.forest(fit, covariates="SEX", uncertainty=draws, level=0.9, **options).table.iloc[0]
        assert sorted(abs(np.log([row["lower"], row["upper"]]))) == pytest.approx([0.05, 0.95], abs=2e-3)


def test_a_linear_model_has_values_and_not_ratios():
    fit = pn.lme("y ~ x", lines(), random="~ 1 | ID")
    table = pn.plot.forest(fit, covariates={"x": [4]}, reference={"x": 0}).table
    assert not table["relative"].any()
    assert table["estimate"].item() == pytest.approx(fit.params @ [1, 4])


def test_bad_requests_are_refused(fit):
    for arguments, message in [
        ({"quantities": "Cl"}, "not a parameter.*CL"),
        ({"quantities": "AUC"}, "regimen="),
        ({"quantities": "V70"}, "no covariate effect"),
        ({"covariates": "AGE"}, "Nothing here depends on 'AGE'"),
        ({"covariates": {"SEX": ["X"]}}, "X"),
        ({"quantities": "CL", "regimen": pn.regimen(1, TIMES)}, "among"),
        ({"regimen": pn.regimen(1, TIMES, subjects=2)}, "one subject"),
    ]:
        with pytest.raises((pn.ModelError, pn.DataError), match=message):
            pn.plot.forest(fit, **arguments)


def test_the_figures_of_sir_and_influence_draw_their_tables(fit):
    result = pn.sir(fit, 50, seed=1, n_jobs=1)
    resampled, asymptotic = pn.plot.sir(fit, result, "CL").axes[0].lines
    for line, table in ((resampled, result.intervals()), (asymptotic, fit.estimates)):
        np.testing.assert_array_equal(line.get_xdata(), table.loc["CL", ["lower", "estimate", "upper"]])
    table = pn.influence(fit, refit=False)
    points, first, *_ = pn.plot.influence(table).axes[0].lines
    np.testing.assert_array_equal(points.get_ydata(), table["cook"])
    assert first.get_label() == f"ID {table['cook'].idxmax()}"
