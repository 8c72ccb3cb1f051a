"""A fit, or a model's own values, on data that was not fitted."""

import io
import pickle

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from pynlmeode.likelihood.evaluator import Numerics
from pynlmeode.problem.problem import Problem
from pynlmeode.results.prediction import given_theta
from pynlmeode.results.signs import SignCheck
from tests.models import ORAL, THEOPH, theoph, theoph_nlme

pytestmark = pytest.mark.filterwarnings("ignore::pynlmeode.ConvergenceWarning")
DEPOT_SECOND = "cp = central / V; d/dt(central) = ka * depot - CL * cp; d/dt(depot) = -ka * depot"
ZERO_ORDER = "cp = central / V; d/dt(central) = -CL * cp; dur(central) = D"


def oral(dose, time, ka, cl, v):
    return dose * ka / (v * ka - cl) * (np.exp(-time * cl / v) - np.exp(-time * ka))


def typical(fit):
    return fit.estimates.estimate[["ka", "CL", "V"]]


def on_doses(data, value):
    return np.where(data.EVID == 1, value, 0)


@pytest.fixture(scope="module")
def fit():
    return pn.fit(THEOPH, theoph())


@pytest.fixture(scope="module")
def second():
    """Every dose goes into the second state."""
    return pn.fit(THEOPH.update(equations=DEPOT_SECOND), theoph().assign(CMT=on_doses(theoph(), 2)))


# Routes


def test_new_doses_take_the_fits_compartment(second):
    design, expected = pn.regimen(300, [0.25]), oral(300, 0.25, *typical(second))
    blank = pd.concat([pn.regimen(300, [0.25], into="depot", ID=7), design], ignore_index=True)
    found = [
        second.predict(design, level=0),
        second.predict(blank, level=0),
        pn.predict(second.model, design),
        pn.simulate(second, design, random=False, error=False).DV,
        pn.simulate(second.model, design, random=False, error=False).DV,
        pickle.loads(pickle.dumps(second)).predict(design, level=0),
        second.individualize(design).predict([0.25]).IPRED,
        second.individualize(design.assign(AMT=0)).predict([0.25], doses=design.iloc[:1]).IPRED,
    ]
    assert [values.iloc[-1] for values in found] == pytest.approx([expected] * len(found))
    _, cl, v = typical(second)
    bolus = second.predict(pn.regimen(300, [0.25], into=1), level=0)
    assert bolus.iloc[-1] == pytest.approx(300 / v * np.exp(-0.25 * cl / v))


def test_studies_on_a_new_design_take_the_fits_route(second, fit):
    design = pn.regimen(300, [0.5, 1, 2, 6, 24], subjects=12)
    study = pn.bootstrap(second, 2, data=design, seed=1, covariance=None)
    assert (study.data(1).query("EVID == 1").CMT == 2).all()
    assert study.replicates.ka.between(0.7, 4).all()
    assert pn.refit(second, theoph()).ofv == pytest.approx(fit.ofv, abs=1e-3)
    patient = theoph().query("ID == 3")
    np.testing.assert_allclose(second.individualize(patient).parameters, fit.individualize(patient).parameters, 1e-3)
    ours, theirs = (pn.npde(one, data=theoph(), n=50, seed=1).EPRED for one in (second, fit))
    np.testing.assert_allclose(ours, theirs, rtol=1e-2, atol=1e-6)


def test_new_doses_take_the_fits_modelled_duration():
    model = THEOPH.update(equations=ZERO_ORDER, random=pn.PdDiag("CL + V ~ 1"), start={"D": 1})
    fit = pn.fit(model, theoph().assign(RATE=on_doses(theoph(), -2)))
    duration, cl, v = fit.estimates.estimate[["D", "CL", "V"]]
    for options, length in (({}, duration), ({"duration": 3}, 3), ({"rate": 150}, 2)):
        found = fit.predict(pn.regimen(300, [0.1], **options), level=0).iloc[-1]
        assert found == pytest.approx(300 / length / cl * -np.expm1(-0.1 * cl / v))
    assert fit.predict(pn.regimen(300, [0], rate=0), level=0).iloc[-1] == pytest.approx(300 / v)


def test_several_routes_are_not_guessed_between():
    data = theoph()
    data["CMT"] = np.where(data.ID % 2, on_doses(data, 2), np.nan)
    fit = pn.fit(THEOPH, data, max_iter=0)
    with pytest.raises(pn.DataError, match=r"row 0 \(ID 1\).*into depot.*into central.*into="):
        pn.simulate(fit, pn.regimen(300, [1]))
    assert fit.predict(data.copy()).equals(fit.predict())  # a blank keeps the meaning that it had in the fit


def test_a_posterior_keeps_to_the_route_and_to_its_own_subjects(second):
    posterior = pn.sample(second.model, second.data, draws=20, chains=1, warmup=30, seed=1, progress=False)
    design = pn.regimen(300, [0.25])
    expected = oral(300, 0.25, *(posterior.draws[name] for name in ("ka", "CL", "V")))
    found = posterior.predict(design, level=0)["median"].iloc[-1]
    assert found == pytest.approx(np.quantile(expected, 0.5, method="closest_observation"), rel=1e-5)
    with pytest.raises(pn.DataError, match="not the fit's own"):
        posterior.predict(design)
    assert posterior.predict(second.data.copy()).equals(posterior.predict())


def test_a_dose_per_missing_weight_is_refused():
    with pytest.raises(pn.DataError, match=r"per WT.*ID 2"):
        pn.regimen(5, [1], per="WT", subjects=3, WT=[50, np.nan, 90])


# Whose records they are


def test_other_records_need_a_level(fit):
    design, data = pn.regimen(320, [24]), theoph()
    others = [
        design.merge(pd.DataFrame({"ID": [1], "WT": [70]})),
        design.assign(DV=0),
        pn.simulate(fit, seed=1),
        data.drop(columns="DV"),
        data.assign(AMT=2 * data.AMT),
        data.assign(ID=13 - data.ID),
    ]
    for frame in others:
        for level in (None, [0, None]):
            with pytest.raises(pn.DataError, match=r"not the fit's own.*level=0.*level=1"):
                fit.predict(frame, level)
    own = np.exp(fit.coef().loc[1, ["log(ka)", "log(CL)", "log(V)"]])
    assert fit.predict(design, level=1).iloc[1] == pytest.approx(oral(320, 24, *own))
    assert fit.predict(design.assign(ID=99)).isna().all()


def test_the_fits_own_records_need_none():
    data = theoph().assign(ARM=lambda frame: np.where(frame.ID % 2, "a", "b"))
    fit = pn.fit(THEOPH.update(fixed="CL ~ log(Wt / 70) + ARM"), data, covariance=None)
    own = [
        data.copy(),
        data.sort_values("ID", ascending=False, kind="stable"),
        data.query("ID in (2, 5) and TIME < 10"),
        data.astype({"ID": str, "ARM": "category"}),
        pd.read_csv(io.StringIO(fit.table().to_csv(index=False))),
    ]
    for frame in own:
        np.testing.assert_allclose(fit.predict(frame), fit.predict()[frame.index], rtol=1e-7)
    with pytest.raises(pn.DataError, match="not the fit's own"):
        fit.predict(data.assign(Wt=70))


def test_without_doses_the_label_decides():
    fit = theoph_nlme()
    new = pd.DataFrame({"Subject": [1], "Dose": 5, "Time": 3})
    assert fit.predict(new).equals(fit.predict(new, level=1))


def test_states_of_other_records_need_a_level():
    model = THEOPH.update(equations=ORAL + "diffusion(central) = w", start={"w": 1})
    fit, design = pn.fit(model, theoph(), max_iter=0, covariance=None), pn.regimen(300, [2])
    with pytest.raises(pn.DataError, match="not the fit's own"):
        fit.states(data=design)
    assert fit.states(data=design, level=0, output="cp").cp.iloc[0] == pytest.approx(oral(300, 2, 1.5, 2.7, 31))


# A model's own values


def test_a_model_needs_each_coefficient_and_a_fixed_centre():
    design = pn.regimen(100, [12], subjects=3, WT=[20, 25, 30])
    for call in (pn.predict, lambda *given: pn.simulate(*given, random=False, error=False)):
        with pytest.raises(pn.ModelError, match=r"'CL.log\(WT / 70\)' has no value"):
            call(THEOPH.update(fixed="CL ~ log(WT / 70)"), design)
        for term in ("center(WT)", "scale(WT)", "poly(WT, 2)"):
            with pytest.raises(pn.ModelError, match="this model has no fit"):
                call(THEOPH.update(fixed=f"CL ~ {term}"), design.iloc[:2])


@pytest.mark.parametrize(
    "changes",
    [
        {"equations": ORAL.replace("CL *", 'CL * exp(-b * (SEX == "F")) *'), "start": {"b": 0.5}},
        {"fixed": 'CL ~ I(SEX == "F")', "start": {"CL.I(SEX == 'F')": -0.5}},
        {"fixed": 'CL ~ offset(-0.5 * (SEX == "F"))'},
    ],
)
def test_a_label_that_a_test_cannot_have_meant_is_refused(changes):
    model, data = THEOPH.update(**changes), theoph()
    found = [pn.predict(model, pn.regimen(100, [12], SEX=sex)).iloc[-1] for sex in ("F", "M")]
    assert found == pytest.approx([oral(100, 12, 1.5, cl, 31) for cl in (2.7 * np.exp(-0.5), 2.7)])
    for sex in ("f", "F ", "Female", 1, True):
        with pytest.raises(pn.DataError, match="compares it with 'F'"):
            pn.predict(model, pn.regimen(100, [12], SEX=sex))
    meant = pn.regimen(100, [12]).assign(SEX=pd.Categorical(["f", "f"], ["F", "f"]))
    assert pn.predict(model, meant).iloc[-1] == pytest.approx(found[1])
    fit = pn.fit(model, data.assign(SEX=np.where(data.ID % 2, "F", "M")), max_iter=0, covariance=None)
    for source in (fit, fit.model):
        with pytest.raises(pn.DataError, match=r"'X'.*has not seen"):
            pn.simulate(source, pn.regimen(100, [12], SEX="X"))


# fit.model


@pytest.mark.parametrize(
    "changes",
    [
        {"fixed": ["CL ~ poly(Wt, 2)", "V ~ ARM + scale(Wt)"], "error": "combined"},
        {"random": "ka + CL + V ~ 1", "error": pn.VarIdent(form="~ 1 | ARM"), "hold": {"log(ka)": 0.4}},
        {"equations": ORAL + "f(depot) = F", "hold": {"F": 1}, "random": pn.PdDiag("ka + CL + V + F ~ 1")},
        {"correlation": pn.CorCAR1(form="~ TIME"), "bounds": {"V": (None, 25)}, "start": {"V": 20}},
    ],
    ids=["coding", "singular", "zero sd", "bound"],
)
def test_the_fits_model_gives_the_fits_numbers(changes):
    data = theoph().assign(ARM=lambda frame: np.where(frame.ID % 2, "a", "b"))
    fit = pn.fit(THEOPH.update(**changes), data)
    design = pn.regimen(300, [1, 12], subjects=2, Wt=[50, 55], ARM="b")
    for model in (fit.model, pickle.loads(pickle.dumps(fit.model))):
        np.testing.assert_allclose(pn.predict(model, design), fit.predict(design, level=0), rtol=1e-9)
        np.testing.assert_allclose(
            pn.simulate(model, design, 3, seed=1).DV, pn.simulate(fit, design, 3, seed=1).DV, 1e-6
        )
    assert pn.fit(fit.model, data, max_iter=0, covariance=None).ofv == pytest.approx(fit.ofv, abs=1e-3)
    again = pn.fit(fit.model, data, covariance=None)
    assert (again.ofv, again.n_parameters) == pytest.approx((fit.ofv, fit.n_parameters), abs=0.01)


def test_estimates_lapse_with_their_parameters_or_their_scale(fit):
    changes = {"random": "CL ~ 1", "error": "combined", "transform": "identity"}
    expected = pn.fit(THEOPH.update(**changes), theoph(), covariance=None)
    assert pn.fit(fit.model.update(**changes), theoph(), covariance=None).ofv == pytest.approx(expected.ofv, abs=0.01)
    with pytest.raises(pn.ModelError, match=r"needs a value for sd\(ka\)"):
        pn.simulate(fit.model.update(transform="identity"), theoph())


def test_a_sequential_fits_model_keeps_the_route_and_the_centres(second):
    effect = pn.Model("DV ~ b * cp", fixed="b ~ center(Wt)", start={"b": 2, "b.center(Wt)": 0})
    data = second.data.assign(DVID=1)
    responses = data.query("EVID == 0").assign(DVID=2, DV=lambda frame: frame.DV * frame.Wt / 35)
    data = pd.concat([data, responses]).sort_values(["ID", "TIME"], kind="stable", ignore_index=True)
    found = pn.sequential.fit(second, effect, data, "IPP")
    design = pn.regimen(300, [0.25], endpoints=[1, 2], Wt=50)
    slope = found.pd.predict(found.pd.data.assign(Wt=50), level=0, output="b").dropna().iloc[0]
    cp = oral(300, 0.25, *typical(second))
    assert pn.predict(found.model, design).iloc[1:].tolist() == pytest.approx([cp, slope * cp])
    both = pn.sequential.fit(second.initial_model, effect, data, "PPP")
    assert both.pk.predict(data)[data.eval("DVID == 1 and EVID == 0")].notna().all()


# Rates that change sign


@pytest.mark.parametrize(("name", "sd"), [("ka", 1), ("V", 20)])
def test_a_rate_or_volume_that_makes_an_amount_negative_is_refused(name, sd):
    model = THEOPH.update(transform="identity", random=f"{name} ~ 1", start={f"sd({name})": sd})
    for subjects, n in ((200, 1), (1, 200)):
        with pytest.raises(pn.ModelError, match=rf"\({name}.*changes sign.*transform=\"log\""):
            pn.simulate(model, pn.regimen(300, [1, 2], subjects=subjects), n, seed=1, error=False)


def test_a_model_with_every_parameter_held_is_simulated():
    held = {"ka": 1.5, "CL": 3, "V": 30, "sigma": 0.5}
    model = pn.Model("DV ~ central / V", ORAL, hold=held)
    drawn = pn.simulate(model, pn.regimen(300, [2.0]), seed=1, error=False)
    assert drawn.DV.iloc[-1] == pytest.approx(oral(300, 2.0, 1.5, 3, 30))


def test_a_volume_in_any_argument_of_a_distribution_is_checked():
    model = pn.Model(
        "DV ~ Normal(E0, exp(central / V))",
        "d/dt(central) = -k * central",
        start={"E0": 1, "k": 0.1, "V": 10, "sd(V)": 20},
        random="V ~ 1 | ID",
    )
    data = pd.DataFrame({"ID": [1, 1, 2, 2], "TIME": [0, 1] * 2, "AMT": [1, 0] * 2, "DV": [np.nan, 1] * 2})
    problem = Problem(model, data)
    theta = given_theta(problem.parameters, problem.used)
    signs = SignCheck(problem, Numerics(1e-8))
    signs.refuse(theta, np.array([[5.0], [-5.0]]), theta)
    with pytest.raises(pn.ModelError, match=r"\(V\) changes sign.*ID 2.*V = -5"):
        signs.refuse(theta, np.array([[5.0], [-15.0]]), theta)


def test_states_may_be_negative_for_other_reasons():
    equations = ORAL.replace("ka", "exp(lka)") + "d/dt(change) = slope * cp - change; change(0) = base"
    start = {"lka": 0.1, "CL": 3, "V": 30, "slope": 0.1, "base": 0.1, "sd(lka)": 1, "sd(slope)": 1, "sd(base)": 1}
    model = pn.Model("DV ~ change", equations, random=pn.PdDiag("lka + slope + base ~ 1"), start=start)
    simulated = pn.simulate(model, pn.regimen(300, [4], subjects=200), seed=1, error=False)
    assert 0.3 < (simulated.DV.dropna() < 0).mean() < 0.6


BATEMAN = "100 * ka / (V * (ka - k)) * (exp(-k * TIME) - exp(-ka * TIME))"


def closed_form_draws(mean, name, sd):
    start = {"ka": 1, "k": 0.1, "V": 10, f"sd({name})": sd}
    model = pn.Model(f"DV ~ {mean}", random=f"{name} ~ 1", start=start)
    return pn.simulate(model, pd.DataFrame({"ID": range(200), "TIME": 2.0}), seed=1, error=False).DV


@pytest.mark.parametrize(
    ("mean", "name", "sd"),
    [
        (BATEMAN, "V", 8),
        (BATEMAN, "ka", 1),
        ("ifelse(TIME > 1, 50 / V * exp(-k * TIME) + 50 / V * exp(-ka * TIME), 0)", "V", 8),
    ],
)
def test_a_closed_form_is_checked_for_signs_too(mean, name, sd):
    with pytest.raises(pn.ModelError, match=rf"\({name}\) changes sign.*transform=\"log\""):
        closed_form_draws(mean, name, sd)


@pytest.mark.parametrize("mean", ["V * exp(-k * TIME) / ka", "ka + V * TIME + k"])
def test_a_slope_or_an_amplitude_may_change_its_sign(mean):
    assert (closed_form_draws(mean, "V", 20) < 0).any()
