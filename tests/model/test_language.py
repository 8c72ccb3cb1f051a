"""The equation language: its values against NumPy and SciPy, and its errors."""

import math
import pickle

import numpy as np
import pandas as pd
import pytest
from scipy import special

import pynlmeode as pn
from tests.models import ORAL, THEOPH, records

X = np.array([0.01, 0.4, 1, 2.5, 30])


def value(text, x=X, **options):
    return pn.predict(pn.Model(f"y ~ {text}", **options), pd.DataFrame({"x": x})).to_numpy()


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "-x^2 + 2^-x * 3": -(X**2) + 2**-X * 3,
        "2^x^0.5 - x**3 / 2 / 4": 2**X**0.5 - X**3 / 8,
        "(-2)^floor(x) + x^-3": (-2.0) ** np.floor(X) + X**-3,
        "x %% 2 + ceiling(x)": X % 2 + np.ceil(X),
        "ifelse(x > 0.1 && !(x >= 2.5), 1, 2) + (x == 1 | x < 0.1)": np.array([3, 1, 2, 2, 2]),
        "min(x, 1, 2) + max(x, 2) + abs(1 - x) + sign(x - 1)": np.minimum(X, 1)
        + np.maximum(X, 2)
        + abs(1 - X)
        + np.sign(X - 1),
        "log(x, 3) + log10(x) + log2(x) + log1p(x) + sqrt(x)": np.log(X) / np.log(3)
        + np.log10(X)
        + np.log2(X)
        + np.log1p(X)
        + X**0.5,
        "sin(pi * x) + cos(x) + tan(x) + atan(x) + tanh(x)": np.sin(np.pi * X)
        + np.cos(X)
        + np.tan(X)
        + np.arctan(X)
        + np.tanh(X),
        "sinh(x) + cosh(x) + expm1(x)": 2 * np.exp(X) - 1,
        "lgamma(x) + 1": special.gammaln(X) + 1,
        "expit(x) + pnorm(-x) + logit(x / 40)": special.expit(X) + special.ndtr(-X) + special.logit(X / 40),
    }.items(),
)
def test_values(text, expected):
    np.testing.assert_allclose(value(text), expected, rtol=1e-12)


def test_generated_exp_and_log_are_accurate_over_their_whole_range():
    rng = np.random.default_rng(0)
    x = np.r_[rng.uniform(-707, 709, 5000), rng.normal(size=5000), 0, -800, 1e-300]
    np.testing.assert_allclose(value("exp(x)", x), np.exp(x), rtol=5e-16)
    x = np.r_[np.exp(rng.uniform(-740, 709, 5000)), 1 + rng.normal(size=5000) * 1e-3, 1]
    np.testing.assert_allclose(value("log(x)", x), np.log(x), rtol=7e-16)
    assert value("log(x)", [0.0])[0] == -math.inf
    assert value("1 / (1 + exp(x))", [800.0])[0] == 0


@pytest.mark.parametrize("text", ["log(x - 1)", "max(sqrt(x - 1), 0)", "(x - 1)^0.3"])
def test_an_undefined_value_is_an_error(text):
    with pytest.raises(pn.ModelError, match="rows 0, 1"):
        value(text)


@pytest.mark.parametrize(
    "name", ["gamma", "lambda", "E", "I", "S", "pi", "exp", "d", "f", "in", "k.a", "`my rate (1/h)`", "é", "x0"]
)
def test_a_users_name_means_theirs(name):
    model = pn.Model("DV ~ x", f"d/dt(x) = -{name} * x * exp(0)", start={name.strip("`"): 0.5})
    assert pn.predict(model, records({"TIME": 0, "AMT": 1}, times=[2]))[1] == pytest.approx(math.exp(-1))


def test_lines_come_in_any_order_and_may_continue():
    assert value("a", [1.0], equations="a <- (b +  # one\n 1) *\n 2; b = c\n\nc = x") == [4]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("\ncp = 1\ny = cp + * 2", r"line 2, at '\*'"),
        ("y = epx(x)", "line 1, at 'epx': unknown function. Did you mean 'exp'"),
        ("y = exp(x, 2)", "does not take 2 arguments"),
        ("y = (x + 1", "never closed"),
        ("y = 2 x", "at 'x'"),
        ("y = 1 < x < 2", "do not chain"),
        ("y = x\ny = 2", "line 2.*defined twice"),
        ("y = z\nz = y", "in terms of itself"),
        ("y = x\nf(gut) = 1", r"no line d/dt\(gut\)"),
        ("d/dt(y) = 1\ny(0) = y", "cannot depend on the state"),
        ("d/dt(y) = 1\ny = 2", "this is a state"),
        ("t = 1", "t is the time"),
        ("y = __import__('os').getpid()", "not part of the equation language"),
        ("y = x[0]", r"at '\['"),
        ("y = " + "(" * 500 + "x" + ")" * 500, "nested more than"),
        ("y = x" + " + x" * 100_000, "limit"),
        ("\n".join(f"d/dt(x{k}) = 1" for k in range(300)), "limit of 200 states"),
    ],
    ids=range(17),
)
def test_mistakes_name_their_line_and_token(text, message):
    with pytest.raises(pn.ModelError, match=message):
        pn.Model("DV ~ y", text)


def test_a_long_or_much_reused_expression_costs_only_its_size():
    doubling = "\n".join(f"a{k + 1} = (a{k} + a{k} * x) / (1 + x)" for k in range(300))
    assert value("a300 + " + " + ".join(["x"] * 3000), [1.0], equations="a0 = x\n" + doubling) == [3001]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"start": {"Cl": 1}}, "'Cl' is not used"),
        ({"start": {"t": 1}}, "it is the time"),
        ({"fixed": "cp ~ 1"}, "defined name"),
        ({"fixed": ["CL ~ 1", "CL ~ WT"]}, "two formulas"),
        ({"fixed": "CL ~ __import__('os')"}, "unknown function"),
        ({"fixed": "CL ~ " + "*".join("abcdefghijklmnopqrstuvwxyz")}, "1000 terms"),
        ({"transform": "exp"}, "transform must be one of"),
        ({"error": "constant"}, "error must be one of"),
        ({"start": {"CL": math.nan}}, "finite number"),
        ({"bounds": {"CL": (3, 1)}}, "low below high"),
        ({"formula": {1: "DV ~ cp"}}, "endpoint="),
        ({"same_row": "first"}, "same_row"),
        ({"strat": {}}, "Did you mean 'start'"),
    ],
)
def test_model_arguments_are_checked(changes, message):
    with pytest.raises(pn.ModelError, match=message):
        THEOPH.update(**changes)


def test_a_model_never_changes_and_survives_pickling():
    start = {"ka": 1.0}
    model = pn.Model("DV ~ twice(cp)", ORAL, start=start, fixed="CL + V ~ 1", functions={"twice": lambda c: 2 * c})
    start["ka"] = 5
    with pytest.raises(AttributeError):
        model.error = "combined"
    with pytest.raises(TypeError):
        model.start["ka"] = 2
    assert dict(model.update(start={"CL": 3}).start) == {"ka": 1, "CL": 3}
    assert pickle.loads(pickle.dumps(model)).endpoints == model.endpoints


def test_python_functions_are_traced():
    def curve(x, top=2):
        return np.where(x == 1, 7, top * np.exp(-x) / (1 + np.maximum(x, 1) ** 2) + abs(-x))

    np.testing.assert_allclose(value("curve(x)", functions={"curve": curve}), curve(X))
    for untraceable in (lambda x: math.exp(x), lambda x: 1 if x > 0 else 2, lambda x: max(x, 0)):
        with pytest.raises(pn.ModelError, match="cannot be turned into an expression"):
            value("f(x)", functions={"f": untraceable})


def test_any_text_ends_in_a_model_or_a_model_error():
    rng, outcomes = np.random.default_rng(0), set()
    pieces = [
        *"()+-*/^,=~|:`'\"#\n; 01.<>!&%",
        "d/dt(",
        "x",
        "y",
        "exp(",
        "f(",
        "ifelse(",
        "1e999",
        "factor(",
        "poly(",
        "é",
        "\0",
        "{",
    ]
    for _ in range(1500):
        text = "".join(pieces[k] for k in rng.integers(len(pieces), size=rng.integers(1, 9)))
        for arguments in (
            {"equations": f"y = {text}"},
            {"equations": text},
            {"fixed": f"y ~ {text}"},
            {"random": text},
            {"formula": text},
        ):
            try:
                outcomes.add(type(pn.Model(**({"formula": "DV ~ y"} | arguments))))
            except pn.ModelError as error:
                outcomes.add(type(error))
    assert outcomes == {pn.Model, pn.ModelError}


@pytest.mark.parametrize(
    ("term", "name", "expected"),
    [
        ("I((x-2)^2)", "I((x - 2) ^ 2)", (X - 2) ** 2),
        ("log((x/7)^0.75)", "log((x / 7) ^ 0.75)", 0.75 * np.log(X / 7)),
        ("I(2**(x/3))", "I(2 ** (x / 3))", 2 ** (X / 3)),
        ("I(-x^2 + (-x)^2 / 2)", "I(-x ^ 2 + (-x) ^ 2 / 2)", -(X**2) / 2),
        ("I((2*x) %% 3)", "I((2*x) %% 3)", (2 * X) % 3),
        ("I(!(x > 1) & x > 0.1)", "I(!(x > 1) & x > 0.1)", (X <= 1) & (X > 0.1)),
        ("I(x^2) + exp(x) - exp( x )", "I(x ^ 2)", X**2),
    ],
)
def test_a_call_in_a_formula_means_what_it_does_in_the_equations(term, name, expected):
    model = pn.Model("y ~ a", fixed=f"a ~ {term}", start={"a": 0, f"a.{name}": 1})
    assert pn.predict(model, pd.DataFrame({"x": X})).tolist() == pytest.approx(expected * 1.0)


@pytest.mark.parametrize(
    ("random", "message"),
    [
        (lambda: ["a ~ 1 | ID", "b ~ 1 | OCC"], "both by ID and by OCC"),
        (lambda: pn.PdBlocked(["a ~ 1 | ID", "b ~ 1 | OCC"]), "both by ID and by OCC"),
        (lambda: {"ID": "a + b ~ 1 | OCC"}, "both by ID and by OCC"),
        (lambda: "a + b ~ offset(x)", "Put it in fixed"),
    ],
)
def test_no_part_of_a_random_formula_is_ignored(random, message):
    with pytest.raises(pn.ModelError, match=message):
        pn.Model("y ~ a + b", random=random())


def test_logarithms_of_whole_powers_are_whole():
    data = pd.DataFrame({"x": 10.0 ** np.arange(16), "z": 2.0 ** np.arange(16, 32)})
    assert pn.predict(pn.Model("y ~ log10(x) + log2(z)"), data).tolist() == list(range(16, 48, 2))


def test_a_held_intercept_keeps_its_transform_under_a_constant_offset():
    model = pn.Model("y ~ a", fixed="a ~ offset(log(24))", transform="log", hold={"a": 3})
    assert pn.predict(model, pd.DataFrame({"x": [1]}))[0] == pytest.approx(72)


def test_a_library_driver_may_be_an_expression():
    model = pn.Model("y ~ effect", pn.library.emax("x / 2 + 1", hill=True), start={"E0": 0, "Emax": 1, "EC50": 3})
    found = pn.predict(model.update(start={"gamma": 2}), pd.DataFrame({"x": X}))
    assert found.tolist() == pytest.approx(1 / (1 + (3 / (X / 2 + 1)) ** 2))


def test_a_test_of_a_covariate_does_not_pool_the_endpoints():
    data = pd.DataFrame({"DVID": [1, 2, 1, 2], "SEX": [0, 0, 1, 1], "KIND": [5, 6, 5, 6], "y": [1.0, 2, 3, 4]})
    with pytest.raises(pn.DataError, match="differ in DVID"):
        pn.fit(pn.Model("y ~ a * ifelse(SEX == 1, 1, 0.8)", start={"a": 1}), data)
    assert pn.fit(pn.Model("y ~ a * ifelse(KIND == 5, 1, 1.5)", start={"a": 1}), data).params["a"] == pytest.approx(
        2, 1e-3
    )
