"""Models and data that a fit must refuse."""

import numpy as np
import pandas as pd
import pytest

import pynlmeode as pn
from tests.models import ORAL, THEOPH, theoph, theoph_nlme


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"lloq": 1}, {"method": "lb"}, "censored"),
        ({"lloq": 1}, {"method": "focei"}, "censored"),
        ({}, {"reml": True}, "REML"),
        ({}, {"method": "its"}, "method must be"),
        ({"correlation": pn.CorCompSymm()}, {}, "CorCompSymm"),
        ({"bounds": {"ka": (1, 2)}}, {"method": "lb"}, "bounds"),
        ({"bounds": {"ka": (2, 3)}}, {}, "outside its bounds"),
        ({"start": {"CL": 3, "log(CL)": 1}}, {}, r"start gives both CL and log\(CL\)"),
        ({"hold": {"CL": 3, "log(CL)": 1}}, {}, "hold gives both"),
        ({"bounds": {"CL": (1, 9), "log(CL)": (0, 2)}}, {}, "bounds gives both"),
        ({"hold": {"ka": 1}, "bounds": {"ka": (2, 3)}}, {}, "ka is held at 1, outside"),
        ({"hold": {"ka": 2.5}, "bounds": {"log(ka)": (2, 3)}}, {}, "ka is held at 2.5, outside"),
        ({"hold": {"log(ka)": 2.5}, "bounds": {"ka": (2, 3)}}, {}, "ka is held at 12.18.*outside"),
        ({"hold": {"sd(V)": 0}, "bounds": {"sd(V)": (0.1, None)}}, {}, "held at 0, outside"),
        ({"hold": {"sigma": 2}, "bounds": {"sigma": (0, 1)}}, {}, "sigma is held at 2, outside"),
        ({"error": "proportional"}, {}, r"rows 1, 13, 25.*combined"),
        ({"error": pn.VarPower(0.5)}, {}, r"rows 1, 13, 25.*combined"),
        ({"formula": "log(DV + 1) ~ log(cp)"}, {}, r"rows 1, 13, 25"),
        ({"equations": ORAL.replace("- CL * cp", "+ CL * cp^2")}, {"max_iter": 0}, r"ID 1.*at time .*CL = 2\.7"),
        ({"formula": "log(DV) ~ log(cp)"}, {}, "positive response"),
        ({"equations": ORAL + "y = 2 * k", "start": {"k": 1}}, {}, "'k' does not affect"),
        ({"equations": ORAL + "f(depot) = Wt", "start": {"Wt": 1}}, {}, "both a parameter and a column"),
        ({"equations": ORAL + "f(depot) = WT"}, {}, "'WT' is not a column.*'Wt'"),
        ({"start": {"sigma.prop": 1}}, {}, "not a parameter"),
        ({"start": {"ka": -1}}, {}, "strictly between"),
        ({"fixed": "CL ~ Wt + I(2 * Wt)"}, {}, "aliased with Wt"),
        ({"start": [1, 2]}, {}, r"needs 3: \['ka', 'CL', 'V'\]"),
    ],
)
def test_refusals(changes, options, message):
    with pytest.raises((pn.ModelError, pn.DataError), match=message):
        pn.fit(THEOPH.update(**changes), theoph(), **options)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.assign(DVID=1 + d.index % 2), "endpoint="),
        (lambda d: d.assign(CMT=np.where(d.EVID, 1, 1 + d.index % 2)), "endpoint="),
        (lambda d: d.assign(YTYPE=1 + d.index % 2), 'endpoint="YTYPE"'),
        (lambda d: d.assign(ADM=d.EVID * (1 + d.ID % 2)), "differ in ADM.*'CMT': 'ADM'"),
        (lambda d: d.assign(dur=d.EVID * 0.5), "'dur' gives a duration.*'TINF': 'dur'"),
        (lambda d: d.assign(RATE=0, TINF=d.EVID * 0.5), "'TINF' gives a duration"),
        (lambda d: d.assign(BLQ=1 * (d.DV < 1)), "lloq="),
        (lambda d: d.assign(LIMIT=0, DV=d.DV.mask(d.index == 13, -0.1)), r"pass LIMIT.*row 13 \(ID 2\)"),
        (lambda d: d.assign(DV=d.DV.mask(d.index == 4, -99)), r"'DV' is -99 at row 4 \(ID 1\).*missing=\[-99\]"),
        (lambda d: d.assign(CENS=2), "CENS must be"),
        (lambda d: d.assign(SIM=d.index % 2), "SIM"),
        (lambda d: d.drop(columns="ID"), "grouping column|goes back"),
        (lambda d: d[d.EVID == 0].drop(columns="AMT"), "no AMT column"),
        (lambda d: d.iloc[:0], "no rows"),
        (lambda d: d[d.EVID == 1], "no observations"),
    ],
)
def test_data_that_would_give_a_plausible_wrong_answer(change, message):
    with pytest.raises(pn.DataError, match=message):
        pn.fit(THEOPH, change(theoph()))


def test_likelihood_ratio_tests_are_refused_where_invalid(base):
    others = (
        pn.fit(THEOPH, theoph().iloc[:-1]),
        pn.fit(THEOPH, theoph(), "fo"),
        pn.fit(THEOPH.update(formula="2 * DV ~ cp"), theoph()),
    )
    for other, message in zip(
        others, ("different observations", "different methods", "scale or censoring"), strict=True
    ):
        with pytest.raises(pn.ModelError, match=message):
            pn.anova(base, other)
    reml = theoph_nlme(method="REML")
    with pytest.raises(pn.ModelError, match="REML"):
        pn.anova(reml, pn.refit(reml, fixed=["lKe + lKa ~ 1", "lCl ~ Wt"]))


def test_data_that_would_be_misread_is_refused():
    data = theoph()
    low = (data.EVID == 0) & (data.DV < 1)
    with pytest.raises(pn.DataError, match="censored, but the response is blank"):
        pn.fit(THEOPH.update(lloq=1), data.assign(DV=data.DV.mask(low), CENS=1 * low))
    with pytest.raises(pn.DataError, match="no doses"):
        pn.fit(THEOPH, data[data.EVID == 0])
    with pytest.raises(pn.DataError, match="both as a number and as text"):
        pn.fit(THEOPH, data.assign(ID=data.ID.astype(object).where(data.ID != 3, "2")))


def test_an_empty_cell_of_two_factors_is_named():
    data = theoph()
    data = data.assign(A=np.where(data.ID > 4, "b", "a"), B=np.where(data.ID % 4 + (data.ID > 4) * 9 < 2, "y", "x"))
    with pytest.raises(pn.DataError, match=r"CL\.A\[T\.b\]:B\[T\.y\] cannot be estimated: it is zero on every row"):
        pn.fit(THEOPH.update(fixed="CL ~ A * B"), data)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize(
    "column", ["TIME", "AMT", "RATE", "TINF", "EVID", "MDV", "CMT", "II", "ADDL", "SS", "DV", "CENS", "Wt", "AGE", "W"]
)
def test_a_cell_that_is_not_finite_is_refused_or_is_a_blank_zero(column, value):
    model = THEOPH.update(
        equations=ORAL + "f(depot) = exp(-AGE)", fixed="CL ~ Wt", error=pn.VarFixed("~ W"), start={"sigma": 1}
    )
    data = theoph().query("ID < 3").assign(AGE=0.1, W=1.0)
    data = data.assign(**{column: 1.0 * data.get(column, 0)})
    row = 0 if column in ("RATE", "TINF", "CMT", "II", "ADDL", "SS", "AGE") else 3
    damaged = data.assign(**{column: data[column].mask(data.index == row, value)})
    if np.isnan(value) and data.at[row, column] == 0:
        assert pn.fit(model, damaged, max_iter=0).ofv == pn.fit(model, data, max_iter=0).ofv
    elif np.isnan(value) and column == "DV":
        with pytest.warns(pn.DataWarning, match=r"row 3 \(ID 1\)"):
            assert pn.fit(model, damaged, max_iter=0).nobs == 21
    else:
        with pytest.raises(pn.DataError, match=rf"row {row} \(ID 1\)"):
            pn.fit(model, damaged, max_iter=0)


def test_a_code_for_missing_is_no_covariate_unless_the_formula_handles_it():
    data = pd.DataFrame({"x": [1, 2, -99], "y": [1, 2, 3]})
    model = pn.Model("y ~ a", fixed="a ~ x", start=[0, 1])
    with pytest.raises(pn.DataError, match="'x' is -99 at row 2"):
        pn.fit(model, data)
    assert pn.predict(model.update(fixed="a ~ ifelse(x < 0, 7, x)"), data).tolist() == [1, 2, 7]
    assert pn.predict(model, data.assign(x=[-1, 2, -99])).tolist() == [-1, 2, -99]


def test_a_code_for_missing_is_no_covariate_unless_the_equations_handle_it():
    data = pd.DataFrame({"x": [1, 2, -99], "absent": [0, 0, 1], "y": [1, 2, 3]})

    def predicted(line):
        return pn.predict(pn.Model("y ~ z", f"z = {line}", start={"a": 1}), data).tolist()

    for line in ("a * x", "max(a * x, 0)", "x + ifelse(absent, a, x)"):
        with pytest.raises(pn.DataError, match="'x' is -99 at row 2"):
            predicted(line)
    for line in ("ifelse(x == -99, 7, a * x)", "ifelse(absent, 7, a * x)", "a * x * (x > 0) + 7 * absent"):
        assert predicted(line) == [1, 2, 7]
    with pytest.raises(pn.DataError, match=r"'Wt' is -99.*ID 2"):
        model = THEOPH.update(equations=THEOPH.equations.replace("CL * cp", "CL * (1 + Wt / 700) * cp"))
        pn.fit(model, theoph().assign(Wt=lambda d: d.Wt.mask(d.ID == 2, -99)))


def test_a_code_for_missing_is_refused_in_new_data_too():
    data = theoph()
    fit = pn.fit(THEOPH.update(fixed="CL ~ I(Wt - 70)"), data)
    for call in (fit.predict, fit.individualize, lambda new: pn.simulate(fit, new)):
        with pytest.raises(pn.DataError, match="'Wt' is -99"):
            call(data.iloc[:4].assign(Wt=-99))
