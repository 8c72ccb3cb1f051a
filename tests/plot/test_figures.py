"""Each figure draws the numbers of its table, and those are the fit's."""

import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from scipy import stats

import pynlmeode as pn
from tests.models import THEOPH, theoph, theoph_nlme

PKPD = pn.Model(
    {1: "log(DV) ~ log(cp)", 2: "DV ~ E0 / (1 + cp)"},
    "cp = central / V\nd/dt(central) = -CL * cp",
    endpoint="DVID",
    random=pn.PdDiag("CL + E0 ~ 1"),
    transform="log",
    lloq={1: 1.0},
    start={"CL": 2, "V": 10, "E0": 50, "sd(CL)": 0.3, "sd(E0)": 0.2, "sigma[1]": 0.1, "sigma[2]": 1},
)
BOLUS = {"CL": 2, "V": 10, "sd(CL)": 0.3, "sigma": 0.1}
ODD = r"$\bad{$"  # fails if read as mathematics


@pytest.fixture(autouse=True)
def canvas():
    matplotlib.use("agg")
    settings = dict(matplotlib.rcParams)
    yield
    plt.close("all")
    assert dict(matplotlib.rcParams) == settings


@pytest.fixture(scope="module")
def fit():
    return pn.fit(THEOPH, theoph())


@pytest.fixture(scope="module")
def pkpd():
    design = pn.regimen(100, [0.5, 2, 4, 8, 14], subjects=10, endpoints=[1, 2], ARM=[ODD, "b"] * 5, WT=range(60, 70))
    return pn.fit(PKPD, pn.simulate(PKPD, design, seed=1))


def is_drawn(ax, x, y):
    points = np.c_[x, y]
    return any(
        line.get_xydata().shape == points.shape and np.allclose(line.get_xydata(), points, equal_nan=True)
        for line in ax.lines
    )


@pytest.mark.parametrize(
    ("name", "options", "panels"),
    [
        ("data", {"by": "ARM", "log": True}, 4),
        ("individuals", {"subjects": [2, 5], "log": "xy"}, 4),
        ("goodness_of_fit", {"log": True, "x": "TAD"}, 8),
        ("iwres", {"log": True}, 4),
        ("qq", {}, 4),
        ("eta_histograms", {}, 2),
        ("eta_qq", {}, 2),
        ("eta_pairs", {}, 1),
        ("acf", {}, 2),
        ("random_effects", {"log": True}, 4),
        ("vpc", {"by": "ARM", "log": True, "prediction_corrected": True, "n": 20}, 6),
        ("npde", {"log": True, "n": 100, "endpoint": 1}, 4),
        ("predictive_check", {"statistics": "auc", "by": "ARM", "log": True, "n": 20}, 2),
    ],
)
def test_figures_take_endpoints_censoring_log_axes_and_any_text(pkpd, name, options, panels):
    figure = getattr(pn.plot, name)(pkpd, **options)
    figure.savefig(io.BytesIO(), dpi=20)
    assert len(figure.axes) == panels
    assert len(figure.table)
    assert any("log" in (ax.get_xscale(), ax.get_yscale()) for ax in figure.axes) == ("log" in options)


def test_goodness_of_fit_is_on_the_responses_scale_without_censored_values(pkpd):
    figure, table = pn.plot.goodness_of_fit(pkpd), pkpd.table().query("EVID == 0 and CENS == 0")
    pk, effect = (table[table["DVID"] == k] for k in (1, 2))
    assert is_drawn(figure.axes[1], np.exp(pk["IPRED"]), pk["DV"])
    assert is_drawn(figure.axes[4], effect["PRED"], effect["DV"])
    assert is_drawn(figure.axes[7], effect["TIME"], effect["CWRES"])
    assert f"{pkpd.n_censored} censored" in figure.axes[0].get_title("left")


def test_individual_curves_are_each_subjects_own(pkpd):
    figure = pn.plot.individuals(pkpd, [7, 3], endpoint=1)
    for ax, subject in zip(figure.axes, (7, 3), strict=True):
        own, rates = figure.table.query(f"ID == {subject} and TIME > 0"), np.exp(pkpd.coef().loc[subject])
        exact = 100 / rates["log(V)"] * np.exp(-rates["log(CL)"] / rates["log(V)"] * own["TIME"])
        np.testing.assert_allclose(own["IPRED"], exact, rtol=1e-6)
        assert is_drawn(ax, *figure.table.query(f"ID == {subject}")[["TIME", "IPRED"]].to_numpy().T)


def test_pages_say_that_there_are_more():
    data = pd.concat([theoph().assign(ID=lambda frame, k=k: frame["ID"] + 12 * k) for k in range(3)])
    figure = pn.plot.individuals(pn.fit(THEOPH, data), page=2)
    assert figure.table["ID"].unique().tolist() == list(range(25, 37))
    assert "page 2 of 2" in figure.get_supxlabel()


def test_a_closed_form_needs_no_event_columns():
    fit = theoph_nlme()
    curve = pn.plot.individuals(fit, [4]).table
    rows = fit.table().query("Subject == 4")
    np.testing.assert_allclose(np.interp(rows["Time"], curve["Time"], curve["IPRED"]), rows["IPRED"], atol=1e-8)


def test_data_needs_no_model_and_a_log_axis_says_what_it_hides():
    data = pn.datasets.load("theoph")
    figure = pn.plot.data(data, log=True)
    np.testing.assert_array_equal(figure.table["observed"], data["conc"])
    assert figure.axes[0].get_title("right").startswith(f"{(data['conc'] == 0).sum()} ")
    assert len(pn.plot.data(pn.datasets.load("degarelix")).axes) == 2


def test_residual_figures(fit):
    table = pn.plot.qq(fit, "CWRES").table.sort_values("value")
    np.testing.assert_allclose(table["value"], np.sort(fit.table()["CWRES"].dropna()))
    np.testing.assert_allclose(table["quantile"], stats.norm.ppf((np.arange(132) + 0.5) / 132))
    np.testing.assert_allclose(pn.plot.acf(fit).table["acf"], fit.acf()["acf"])


def test_random_effects_meet_their_own_covariates(fit):
    figure, weight = pn.plot.random_effects(fit, "Wt"), fit.data.groupby("ID")["Wt"].first()
    assert is_drawn(figure.axes[1], weight, fit.random_effects["ID"]["CL"])
    assert len(pn.plot.random_effects(fit, []).axes) == 3


def test_a_covariate_that_varies_within_a_subject_is_shown_as_varying(fit):
    late = (fit.data["ID"] == 3) & (fit.data["TIME"] > 5)
    data = fit.data.assign(DOSE=np.where(late, 2, 1), CRCL=60 + fit.data["ID"] + fit.data["TIME"])
    varying = pn.fit(THEOPH, data, max_iter=0)
    figure = pn.plot.random_effects(varying, ["CRCL", "DOSE"])
    np.testing.assert_allclose(figure.table["CRCL"], data.query("EVID == 0").groupby("ID")["CRCL"].mean())
    assert "mean" in figure.axes[0].get_xlabel()
    assert figure.table["DOSE"].tolist() == [1, 1, "(varies)", *[1] * 9]
    assert "DOSE, CRCL" in pn.plot.random_effects(varying).get_supxlabel()


def test_the_figures_of_random_effects_draw_the_modes(fit):
    eta, sd = fit.random_effects["ID"], fit.estimates["estimate"]["sd(V)"]
    pairs = pn.plot.eta_pairs(fit)
    assert is_drawn(pairs.axes[2], eta["CL"], eta["V"])
    assert pairs.axes[2].get_title("left") == f"r {stats.pearsonr(eta['CL'], eta['V'])[0]:.2f}, model 0.00"
    assert is_drawn(pn.plot.eta_qq(fit).axes[2], stats.norm.ppf((eta["V"].rank() - 0.5) / 12), eta["V"] / sd)
    ax = pn.plot.eta_histograms(fit).axes[2]
    x, density = ax.lines[0].get_data()
    np.testing.assert_allclose(density, stats.norm.pdf(x, 0, sd))
    assert sum(bar.get_width() * bar.get_height() for bar in ax.patches) == pytest.approx(1)


def test_absolute_residuals_meet_their_predictions(fit):
    rows = fit.table().query("EVID == 0")
    assert is_drawn(pn.plot.iwres(fit).axes[0], rows["IPRED"], abs(rows["DV"] - rows["IPRED"]) / fit.sigma)


def test_each_period_has_its_own_colour_for_points_and_curves():
    model = PKPD.replace(formula="DV ~ cp", endpoint=None, lloq=None, random="CL ~ 1", start=BOLUS)
    first = pn.regimen(100, [1, 4, 8], subjects=3)
    second = first.assign(AMT=3 * first["AMT"], EVID=4 * first["EVID"])
    data = pn.simulate(model, pd.concat([first, second]).sort_values("ID", kind="stable", ignore_index=True), seed=1)
    figure = pn.plot.individuals(pn.fit(model, data, max_iter=0), [3, 2])
    measured = data.query("ID == 2 and EVID == 0")["DV"].to_numpy().reshape(2, 3)
    points, curves = figure.axes[1].lines[::3], figure.axes[1].lines[1::3]
    np.testing.assert_array_equal([line.get_ydata() for line in points], measured)
    assert [line.get_label() for line in points] == ["Period 1", "Period 2"]
    assert [line.get_color() for line in points] == [line.get_color() for line in curves]
    assert points[0].get_color() != points[1].get_color()
    assert figure.table.query("ID == 2").groupby("period")["PRED"].max().tolist() == pytest.approx([10, 30])


@pytest.mark.parametrize(
    "name", ["data", "individuals", "goodness_of_fit", "iwres", "vpc", "npde", "predictive_check", "random_effects"]
)
def test_labels_and_units_reach_the_axes(name):
    labels = {"DV": "Drug $", "TIME": "Time", "Wt": "Weight", "CL": "Clearance"}
    fit = pn.fit(THEOPH.update(labels=labels, units={"DV": "mg/L", "TIME": "h", "Wt": "kg"}), theoph())
    figure = getattr(pn.plot, name)(fit, **({"n": 50} if name in ("vpc", "npde", "predictive_check") else {}))
    words = [figure.get_supxlabel(), figure.get_supylabel()]
    words += [text for ax in figure.axes for text in (ax.get_xlabel(), ax.get_ylabel())]
    expected = {"random_effects": ["Weight (kg)", "η(Clearance)"], "predictive_check": ["(h·mg/L)", "(h)"]}
    assert all(text in " ".join(words) for text in expected.get(name, ["Time (h)", "(mg/L)"]))
    assert not {"DV", "TIME", "Wt"} & set(words)


def test_the_vpc_names_its_percentiles_marks_its_bins_and_needs_ten_values_for_an_outer_one(fit):
    data = pn.simulate(fit, pn.regimen(300, [1, 2, 6, 24], subjects=20), seed=1).query("TIME < 24 or ID <= 9")
    figure = pn.plot.vpc(fit, data, n=20, quantiles=[0.05, 0.5, 0.92], points=False)
    assert "Observed 5th and 92nd percentiles" in [text.get_text() for text in figure.legends[0].texts]
    lowest, median, highest, bins = figure.axes[0].lines
    assert np.isnan(lowest.get_ydata()).tolist() == [False, False, False, True]
    assert not np.isnan([median.get_ydata(), highest.get_ydata()]).any()
    assert bins.get_xdata()[::3].tolist() == [1, 2, 6, 24]


@pytest.mark.parametrize("name", ["DVID", "OBSID", "CMT"])
def test_data_without_a_model_keeps_endpoints_apart(name):
    data = pd.DataFrame({"ID": 1, "TIME": [0, 0, 1, 1], "DV": [1, 10, 3, 30], name: [1, 2, 1, 2]})
    assert len(pn.plot.data(data).axes) == 2


def test_the_vpc_draws_nothing_below_the_limit(pkpd):
    figure = pn.plot.vpc(pkpd, n=30, endpoint=1)
    ax = figure.axes[0]
    assert figure.table["observed"].isna().any() and figure.table["lower"].isna().any()
    assert all(np.nanmin(line.get_ydata()) >= 1 for line in ax.lines if line.get_label() != "Bins")
    assert all(path.vertices[:, 1].min() >= 1 for band in ax.collections for path in band.get_paths())
    corrected = pn.plot.vpc(pkpd, n=30, endpoint=1, prediction_corrected=True)
    assert "Below the limit" not in [line.get_label() for line in corrected.axes[0].lines]


def test_the_vpc_draws_its_table(pkpd):
    figure = pn.plot.vpc(pkpd, n=30)
    pd.testing.assert_frame_equal(figure.table, pn.vpc(pkpd, n=30))
    for ax, query in (
        (figure.axes[1], "DVID == 2 and statistic == '95%'"),
        (figure.axes[2], "statistic == 'below'"),
    ):
        assert is_drawn(ax, *figure.table.query(query)[["x", "observed"]].to_numpy().T)


def test_figures_of_a_study(fit):
    study = pn.bootstrap(fit, 6, methods=["lb", "foce"], seed=1)
    figure = pn.plot.bootstrap(study, ["CL", "sigma"], log=True)
    figure.savefig(io.BytesIO(), dpi=20)
    assert figure.axes[0].patches[0].get_data().values.sum() == 6
    figure = pn.plot.ratios(study)
    pd.testing.assert_frame_equal(figure.table, study.compare("foce", "lb"))
    assert is_drawn(figure.axes[0], figure.table["ratio"], np.arange(7))


def test_bad_requests_are_refused(fit):
    for call, message in [
        (lambda: pn.plot.goodness_of_fit(THEOPH), "takes a fit"),
        (lambda: pn.plot.bootstrap(fit), "takes the study"),
        (lambda: pn.plot.individuals(fit, [99]), "called 99"),
        (lambda: pn.plot.individuals(fit, page=2), "from 1 to 1"),
        (lambda: pn.plot.acf(fit, endpoint=2), "no endpoint 2"),
        (lambda: pn.plot.random_effects(fit, "AGE"), "no column 'AGE'"),
        (lambda: pn.plot.data(fit, log="z"), "log must be"),
        (lambda: pn.plot.data(pn.simulate(fit, n=9, seed=1, renumber=True), by="ID"), "100 panels"),
    ]:
        with pytest.raises((pn.ModelError, pn.DataError), match=message):
            call()


def test_data_without_a_model_knows_its_resets_and_doses():
    data = pd.DataFrame({"ID": 1, "TIME": [0, 1, 4] * 2, "AMT": [100, 0, 0] * 2, "DV": [0, 5, 3, 0, 16, 14]})
    line = pn.plot.data(data.assign(EVID=[1, 0, 0, 4, 0, 0], CMT=2)).axes[0].lines[0]
    np.testing.assert_array_equal(line.get_ydata(), [np.nan, 5, 3, np.nan, 16, 14])
    later = data.assign(TIME=[0, 1, 4, 12, 13, 17], CMT=2)
    for frame in (later, later.assign(EVID=later.AMT // 100)):
        assert pn.plot.data(frame, x="TAD").table["x"].tolist() == [1, 4, 1, 5]


def test_a_model_that_does_not_use_the_time_has_its_fitted_values_joined():
    data = pd.DataFrame({"ID": np.repeat([1, 2], 6), "TIME": [1, 5, 11, 13, 17, 23] * 2, "TAD": [1, 5, 11] * 4})
    data["DV"] = 10 * np.exp(-0.2 * data.TAD) + np.random.default_rng(0).normal(0, 0.1, 12)
    fit = pn.fit(pn.Model("DV ~ A * exp(-k * TAD)", start={"A": 10, "k": 0.2}), data)
    exact = fit.params["A"] * np.exp(-fit.params["k"] * data.TAD[6:])
    assert is_drawn(pn.plot.individuals(fit, [2]).axes[0], data.TIME[6:], exact)
    assert len(pn.plot.individuals(fit, [2], x="TAD").table) > 300


def test_an_inner_panel_of_individuals_can_be_adjusted_like_any_other(fit):
    figure = pn.plot.individuals(fit)
    inner = figure.axes[1]

    def pixels():
        figure.canvas.draw()
        return np.array(figure.canvas.buffer_rgba())

    for adjust in (inner.grid, lambda: inner.tick_params(labelleft=True), lambda: inner.set_xlabel("Hours")):
        before = pixels()
        adjust()
        assert (pixels() != before).any()


def test_an_effect_whose_sd_is_zero_has_no_noise_to_plot():
    separate = pn.nls_list("conc ~ SSbiexp(time, A1, lrc1, A2, lrc2) | Subject", pn.datasets.load("indometh"))
    with pytest.warns(pn.ConvergenceWarning, match=r"At zero: sd\(lrc2\)"):
        fit = pn.nlme(separate, random=pn.PdDiag("A1 + lrc1 + A2 + lrc2 ~ 1"))
    assert fit.shrinkage["sd(lrc2)"] == 1
    for draw in (pn.plot.eta_histograms, pn.plot.eta_qq, pn.plot.eta_pairs):
        figure = draw(fit)
        assert not figure.table["eta(lrc2)"].any()
        assert figure.table["eta(A2)"].all()
        assert figure.axes[-1].get_title("left") in ("The SD is zero", "No variance")
