"""R's habits: formulas, self-starting curves, missing values, nls_list, and nlmeODE's conventions."""

import math

import formulaic
import numpy as np
import pandas as pd
import pytest
from scipy import optimize

import pynlmeode as pn
from tests.models import theoph_nlme

CURVES = {
    "SSasymp": (lambda x, a, b, c: a + (b - a) * np.exp(-np.exp(c) * x), [100, 20, -3.5]),
    "SSasympOff": (lambda x, a, b, c: a * (1 - np.exp(-np.exp(b) * (x - c))), [40, -3, 2]),
    "SSasympOrig": (lambda x, a, b: a * (1 - np.exp(-np.exp(b) * x)), [0.03, -3]),
    "SSbiexp": (lambda x, a, b, c, d: a * np.exp(-np.exp(b) * x) + c * np.exp(-np.exp(d) * x), [30, -2, 8, -4.5]),
    "SSfpl": (lambda x, a, b, c, d: a + (b - a) / (1 + np.exp((c - x) / d)), [900, 100, 40, 8]),
    "SSgompertz": (lambda x, a, b, c: a * np.exp(-b * c**x), [5, 3, 0.94]),
    "SSlogis": (lambda x, a, b, c: a / (1 + np.exp((b - x) / c)), [2e4, 60, -9]),
    "SSmicmen": (lambda x, a, b: a * x / (b + x), [200, 12]),
    "SSweibull": (lambda x, a, b, c, d: a - b * np.exp(-np.exp(c) * x**d), [160, 110, -9, 2.4]),
}


@pytest.mark.parametrize("name", CURVES)
def test_self_starting_curves_against_scipy(name):
    (curve, truth), x = CURVES[name], np.linspace(3, 100, 40)
    y = curve(x, *truth) + np.random.default_rng(0).normal(0, 0.01 * np.ptp(curve(x, *truth)), 40)
    fit = pn.gnls(f"y ~ {name}(x, {', '.join('abcd'[: len(truth)])})", pd.DataFrame({"x": x, "y": y}))
    values, covariance = optimize.curve_fit(curve, x, y, truth, xtol=1e-12)
    np.testing.assert_allclose(fit.params, values, rtol=1e-4)
    np.testing.assert_allclose(fit.cov_params(), covariance, rtol=0.01)


@pytest.fixture(scope="module")
def frame():
    rng = np.random.default_rng(0)
    g, h = (
        pd.Categorical(rng.choice(["lo", "hi", "mid"], 90), ["lo", "mid", "hi", "unused"]),
        rng.choice(["u", "v"], 90),
    )
    return pd.DataFrame(
        {
            "x": rng.uniform(1, 3, 90),
            "w.t": rng.normal(size=90),
            "k": rng.integers(1, 4, 90),
            "g": g,
            "h": h,
            "y": rng.normal(size=90),
        }
    )


@pytest.mark.parametrize(
    "terms",
    [
        "g * h",
        "0 + g + h",
        "x + x:g",
        "g / x",
        "(g + h + x)**2 - g:x",
        "poly(x, 3) + w.t",
        "C(k) * log(x / 70)",
        "scale(x) + I(x ** 2)",
    ],
)
def test_design_against_formulaic(frame, terms):
    matrix = formulaic.model_matrix(terms, frame.assign(g=frame.g.cat.remove_unused_categories()))
    expected = pd.Series(
        np.linalg.lstsq(matrix, frame.y)[0], ["a" if name == "Intercept" else f"a.{name}" for name in matrix]
    )
    pd.testing.assert_series_equal(
        pn.gnls("y ~ a", frame, params=f"a ~ {terms}").params.sort_index(), expected.sort_index()
    )


def test_r_spellings(frame):
    fit = pn.gnls(
        "y ~ a",
        frame.astype({"h": "string"}),
        params="a ~ as.factor(k) + I(k^2 * x) + h + offset(2 * x)",
        start={"a.hv": 1},
    )
    matrix = np.c_[np.ones(90), frame.k == 2, frame.k == 3, frame.k**2 * frame.x, frame.h == "v"]
    np.testing.assert_allclose(fit.params, np.linalg.lstsq(matrix, frame.y - 2 * frame.x)[0])


def test_missing_values_are_never_dropped_silently():
    data = pn.datasets.load("theoph")
    holed = data.assign(conc=data.conc.mask(data.index == 5), Dose=data.Dose.mask(data.index == 20))
    with pytest.raises(pn.DataError, match=r"conc, Dose is missing at rows 5, 20 \(Subject 1, 2\)"):
        theoph_nlme(holed)
    with pytest.warns(pn.DataWarning, match="rows 5, 20"):
        omitted = theoph_nlme(holed, na_action="omit")
    assert omitted.llf == theoph_nlme(data.drop([5, 20])).llf
    assert omitted.llf == theoph_nlme(holed, na_pattern="~ !is.na(conc) & !is.na(Dose)").llf
    assert theoph_nlme(subset="Time > 0").nobs == 120


def test_nls_list_and_a_fit_started_from_it():
    data = pn.datasets.load("theoph")
    fits = pn.nls_list("conc ~ SSfol(Dose, Time, lKe, lKa, lCl) | Subject", data)
    # R: coef(nlsList(SSfol, Theoph))["1", ] and its pooled sigma
    assert fits.params.loc[1].tolist() == pytest.approx([-2.91961, 0.57516, -3.91586], abs=1e-4)
    assert fits.sigma == pytest.approx(0.70019, abs=1e-5)
    assert pn.nlme(fits, random=pn.PdDiag("lKa + lCl ~ 1")).llf == pytest.approx(theoph_nlme().llf, abs=1e-4)
    with pytest.warns(pn.ConvergenceWarning, match=r"No fit for \[12\]"):
        assert pn.nls_list(fits.formula, data.iloc[:-9], groups="Subject").params.loc[12].isna().all()


def test_a_held_sigma_and_the_residual_acf():
    assert theoph_nlme(control={"sigma": 0.5, "pnlsTol": 1}).estimates.at["sigma", "estimate"] == 0.5
    fit = theoph_nlme(correlation=pn.CorAR1())
    phi, e = fit.estimates.at["correlation.phi", "estimate"], fit.residuals(kind="pearson").to_numpy().reshape(12, 11)
    white = np.c_[e[:, 0], (e[:, 1:] - phi * e[:, :-1]) / math.sqrt(1 - phi**2)]
    np.testing.assert_allclose(fit.residuals(kind="normalized"), white.ravel())
    assert fit.acf().at[2, "acf"] == pytest.approx(np.mean(e[:, 2:] * e[:, :-2]) / np.mean(e**2))


def ode_prediction(data, observed="A", initial=0, call="M(k, Time, ID)", groups="ID", **values):
    spec = {
        "DiffEq": ["~ -k * A"],
        "ObsEq": [f"~ {observed}"],
        "States": ["A"],
        "Parms": ["k", *values],
        "Init": [initial],
    }
    start = {name: math.log(value) for name, value in {"k": 0.1, **values}.items()}
    options = {"functions": {"M": pn.nlme_ode(spec)}, "start": start, "max_iter": 0}
    return (
        pn.nlme(f"y ~ {call}", pd.DataFrame({"ID": 1, "y": 1.0} | data), groups=groups, **options)
        .predict(level=0)
        .to_numpy()
    )


def test_nlme_ode_does_not_carry_over_its_faults():
    decay, boluses = math.exp(-1), {"Time": [0, 10], "Dose": [10, 5], "Rate": 0}
    assert ode_prediction(boluses) == pytest.approx([10, 10 * decay + 5])
    assert ode_prediction(boluses, "A + 5") == pytest.approx([15, 10 * decay + 10])
    assert ode_prediction(boluses, "log(A)")[0] == pytest.approx(math.log(10))
    assert ode_prediction(boluses, initial="A0", call="M(k, A0, Time, ID)", A0=3)[0] == pytest.approx(13)
    assert ode_prediction(boluses, initial=True, call="M(k, A0, Time, ID)", A0=3)[0] == pytest.approx(13)
    running = {"Time": [0, 10, 20], "Dose": [30, 5, 0], "Rate": [1, 0, 0]}
    assert ode_prediction(running)[2] == pytest.approx(10 * (1 - decay**2) + 5 * decay)


def test_nlme_ode_end_of_infusion_and_occasions():
    late = {"Time": [0, 5, 25], "Dose": [0, 10, 0], "Rate": [0, -2, 0]}
    assert ode_prediction(late, call="M(k, Tcrit, Time, ID)", Tcrit=15)[2] == pytest.approx(
        10 * (1 - 1 / math.e) / math.e
    )
    twice = {"Time": [0, 10, 0, 10], "Dose": [1, 0, 2, 0], "Occ": [1, 1, 2, 2]}
    for options in ({"groups": "ID/Occ"}, {"call": "M(k, Time, ID, Occ)"}):
        assert ode_prediction(twice, **options) == pytest.approx([1, 1 / math.e, 2, 2 / math.e])


BOLUS = {"DiffEq": ["-k * A"], "ObsEq": ["A / V"], "States": ["A"], "Parms": ["k", "V"], "Init": [0]}


def bolus_fit(data, call="M(k, V, Time, Subject)", given=None, how=pn.gnls, **options):
    return how(f"conc ~ {call}", data, functions={"M": pn.nlme_ode(BOLUS, given)}, start=[-2, 2], **options)


def boluses(occasions=1):
    """Doses at 0 and 12 h, with k = 0.1 and V = 10."""
    index = pd.MultiIndex.from_product([[1, 2, 3], range(1, occasions + 1), [0, 1, 4, 8, 12, 13, 16, 24]])
    data = index.to_frame(index=False, name=["Subject", "Occ", "Time"])
    exact = 10 * data.Occ * np.exp(-0.1 * data.Time) * (1 + (data.Time >= 12) * math.exp(1.2))
    noise = np.random.default_rng(0).normal(0, 0.001, len(data))
    return data.assign(Dose=100 * data.Occ * data.Time.isin([0, 12]), conc=exact + noise)


def test_leaving_out_a_sample_keeps_its_dose():
    data = boluses()
    fit = bolus_fit(data, given=data, subset="Time != 12 & Subject != 2", na_pattern="~ Time != 4")
    assert np.exp(fit.params).tolist() == pytest.approx([0.1, 10], rel=1e-3)
    assert fit.nobs == 12 and set(fit.data.Subject) == {1, 3}
    apart = bolus_fit(data, how=pn.nls_list, groups="Subject", subset="Time != 12")
    np.testing.assert_allclose(np.exp(apart.params), [[0.1, 10]] * 3, rtol=1e-3)
    # A period in which the time starts again takes its doses with it.
    assert np.exp(bolus_fit(boluses(2), subset="Occ == 2").params).tolist() == pytest.approx([0.1, 10], rel=1e-3)
    with pytest.raises(pn.DataError, match=r"dose of 100 at Time 12 \(Subject 1\).*subset="):
        bolus_fit(data[data.Time != 12], given=data)
    assert bolus_fit(data.query("Time < 12 and Subject > 1"), given=data).nobs == 8


def test_occasions_nest_within_subjects_without_random_effects():
    data, call = boluses(2).assign(Arm=1), "M(k, V, Time, Subject, Occ)"
    for fit in (bolus_fit(data, call), bolus_fit(data, call, how=pn.nls_list, groups="Arm").fits[1]):
        assert np.exp(fit.params).tolist() == pytest.approx([0.1, 10], rel=1e-3)


def test_nls_list_pools_sigma_on_its_own_scale():
    data = pn.datasets.load("theoph").query("Time > 0 and Subject < 4")
    formula = "conc ~ SSfol(Dose, Time, lKe, lKa, lCl) | Subject"
    fits = pn.nls_list(formula, data, error="proportional")
    squares = np.array([((one.resid / one.fittedvalues) ** 2).sum() for one in fits.fits.values()])
    assert fits.sigma == pytest.approx(math.sqrt(squares.sum() / 21), rel=1e-4)
    np.testing.assert_allclose(fits.bse.loc[1], fits.fits[1].bse * math.sqrt(squares.mean() / squares[0]), rtol=1e-4)
    powers = pn.nls_list(formula, data.query("Subject == 1"), weights=pn.VarPower())
    assert math.isnan(powers.sigma) and "Pooled" not in repr(powers)
    np.testing.assert_array_max_ulp(powers.bse.loc[1], powers.fits[1].bse, maxulp=4)  # one goes through its square


def test_a_series_chooses_rows_by_its_index():
    time = pn.datasets.load("theoph").Time
    assert theoph_nlme(subset=time.sort_values() > 0).data.Time.equals(time[time > 0])
    with pytest.raises(pn.DataError, match="index is not the data's"):
        theoph_nlme(subset=(time > 0).set_axis(time.index + 1))


def test_error_and_weights_are_not_both_taken():
    with pytest.raises(pn.ModelError, match="Keep one"):
        theoph_nlme(error="proportional", weights=pn.VarIdent(form="~ 1 | Subject"))
