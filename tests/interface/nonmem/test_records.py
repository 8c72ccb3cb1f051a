"""Records, options, parameters and steps, against the forms and examples in NONMEM's help."""

import math

import numpy as np
import pytest

from pynlmeode.interface.nonmem import records
from pynlmeode.interface.nonmem.declarations import Values
from pynlmeode.interface.nonmem.formats import Format
from pynlmeode.interface.nonmem.priors import read_parameters
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.interface.nonmem.steps import Kind, read_simulation, read_steps

INF = math.inf


def stream(text):
    """The text is from line 2."""
    return records.split(f"$PROB test\n{text}")[0]


def declared(text):
    return read_parameters(stream(text))[0]


def steps(text):
    return read_steps(stream(text), [])


def test_records_have_full_names_and_lines():
    text = "; about\n$SIZES LTH=50\n$prob a; b\n\n\t$inp ID\n DV\n$ESTM\n$DES\n$THETAP 1\n$THE 2"
    found = [(record.name, record.line) for record in records.split(text)[0].records]
    names = ["SIZES", "PROBLEM", "INPUT", "ESTIMATION", "DES", "THETAP", "THETA"]
    assert found == list(zip(names, [2, 3, 5, 7, 8, 9, 10], strict=True))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("(0,3) 2 FIXED (0,.6,1)", [(0, 3, INF, False), (-INF, 2, INF, True), (0, 0.6, 1, False)]),
        ("(-INF,-2.7,0) (37 FIX)", [(-INF, -2.7, 0, False), (-INF, 37, INF, True)]),
        ("(0 1D-2 1000000) (2,2,2)", [(0, 0.01, INF, False), (-INF, 2, INF, True)]),
        ("(0,1,5) FIX (1, FIX)", [(-INF, 1, INF, True)] * 2),
        ("(0,1,)x2 (,4,)", [(0, 1, INF, False)] * 2 + [(-INF, 4, INF, False)]),
        ("(1,,3) NUMBERPOINTS=20 NOABORT", [(1, 2, 3, False)]),
        ("(0, ; a (comment\n 2 &\n, inf)", [(0, 2, INF, False)]),
    ],
)
def test_forms_of_theta(text, expected):
    assert [(t.low, t.value, t.high, t.fixed) for t in declared(f"$THETA {text}").thetas] == expected


@pytest.mark.parametrize(
    "text",
    [
        "BLOCK(2) 0.64 -0.24 0.58",
        "STANDARD BLOCK(2) 0.8 -0.24 0.7616",
        "BLOCK (2) SD CORR 0.8 -0.3939 0.7616",
        "VARIANCE CORRELATION BLOCK(2) 0.64 -0.3939 0.58",
        "BLOCK(2) 0.8, -0.3, 0.7 CHOLESKY",
        "BLOCK(2)\nA=0.64\nB= -0.24 0.58",
    ],
)
def test_forms_of_one_block(text):
    np.testing.assert_allclose(declared(f"$OMEGA {text}").omega.values, [[0.64, -0.24], [-0.24, 0.58]], atol=1e-4)


def test_options_cover_one_value_or_a_whole_block():
    omega = declared(
        "$OMEGA 0.1 0.2 SD (FIX 0.3) (0.5)x2\n$OMEGA BLOCK(2) VALUES(1, 0.1) FIX\n$OMEGA BLOCK SAME(2)"
    ).omega
    np.testing.assert_allclose(np.diag(omega.values), [0.1, 0.04, 0.3, 0.5, 0.5, *[1] * 6])
    assert [block.fixed for block in omega.blocks] == [False, False, True, False, False, True, True, True]
    assert [block.first for block in omega.blocks if block.same] == [7, 9]


def test_a_band_keeps_its_zeros_at_other_values():
    declarations = declared("$OMEGA BLOCK(3) 1 .1 1 0 .1 1\n$THETA 0.123456789 FIX")
    moved = declarations.at(Values(np.array([0.123457]), np.full((3, 3), 0.2) + np.eye(3), np.zeros((1, 1))))
    assert moved.omega.values[2, 0] == 0
    assert moved.omega.estimated.sum() == 7
    assert moved.thetas[0].value == 0.123456789


def test_labels_come_from_comments_and_symbols():
    text = "$THETA 1 ; 1 CL (L/h)\n 2 3 ; TH3 Prop. err\n 4 ;[p]\n 5 ;[p]\n$THETA NAMES(KA,V) 1 2\n"
    found = declared(text + "$OMEGA BLOCK(2) 1 ; IIV CL\n .1 ; covariance\n 1 ; 2 ; IIV_V")
    assert [theta.label for theta in found.thetas] == ["CL", None, "Prop_err", None, None, "KA", "V"]
    assert found.omega.labels == ("IIV_CL", "IIV_V")


def test_both_ways_to_write_a_prior_agree():
    model = "$THETA 1 2\n$OMEGA 0.2\n$SIGMA 0.1\n"
    named = "$PRIOR NWPRI\n$THETAP 3 FIX\n$THETAPV 4 FIX\n$OMEGAP 0.4 FIX\n$OMEGAPD 5 FIX"
    counted = "$PRIOR NWPRI NTHETA=2, NETA=1, NTHP=1, NETP=1\n$THETA 3 FIX 5 FIX\n$OMEGA 4 FIX\n$OMEGA 0.4 FIX"
    for text in (named, counted):
        declarations, prior = read_parameters(stream(model + text))
        assert prior.penalty(declarations.values) == pytest.approx(1 + 5 * (2 + math.log(0.2)))
        assert (len(declarations.thetas), declarations.omega.size) == (2, 1)


def test_options_carry_over_from_step_to_step():
    text = "$EST METH COND INTER MAX=0 NOAB SIG=3 FORMAT=,1PE13.6\n$EST LAPLACE MAXEVAL 99\n"
    first, second, third, last = steps(text + "$EST METHOD=SAEM GRD=TG(1-8):TS(9)\n$EST METHOD=IMP EONLY=1\n$COV")
    assert (first.kind, first.interaction, first.searches) == (Kind.CONDITIONAL, True, False)
    assert (second.kind, second.interaction, second.searches) == (Kind.LAPLACIAN, True, True)
    assert (third.kind, third.searches, last.kind, last.searches) == (Kind.SAEM, True, Kind.IMPORTANCE, False)
    assert [step.covariance for step in (first, second, third, last)] == [None, None, "score", "sandwich"]
    assert last.format.delimiter == ","


def test_defaults_are_nonmems():
    (step,) = steps("$EST")
    assert (step.kind, step.interaction, step.posthoc, step.covariance) == (Kind.FIRST_ORDER, False, False, None)
    assert steps("$EST -2LL METH=1 LAP\n$COV MAT=S")[0].covariance == "score"
    simulation = read_simulation(stream("$SIM (12 NEW) (3 UNIFORM) ONLYSIM NSUB=20"))
    assert (simulation.seed, simulation.subproblems, simulation.only) == (12, 20, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("$THETAS 1\n$OMEGO 1", "OMEGO is not a record"),
        ("\n$NONP", "NONPARAMETRIC"),
        ("$THETA 1\n(0, 5, 2)", "outside its bounds"),
        ("$THETA 1\n(0, 1", "cannot be read"),
        ("$THETA 1\n1.2.3", "cannot be read"),
        ("\n$THETA (1)x99999999999", "must be from 1"),
        ("$OMEGA 1\n0", "must be FIXED"),
        ("\n$OMEGA BLOCK(2) 1 2 1", "positive definite"),
        ("\n$OMEGA BLOCK(2) 1 1", "needs 3 values"),
        ("$OMEGA 1\n$OMEGA BLOCK(2) SAME", "of its own size"),
        ("\n$PRIOR TNPRI", "TNPRI is not supported"),
        ("\n$THETAP 1", "needs the record"),
        ("$EST METHOD=1\nCENTERING", "CENTERING is not supported"),
        ("$EST\nMETHOD=HYBRID", "HYBRID is not supported"),
        ("$EST\nMAXEVL=0", "not an option of .ESTIMATION"),
        ("$EST\nMAXEVAL=many", "whole number"),
        ("$EST METHOD=BAYES\nOLKJDF=2", "OLKJDF=2 is not supported"),
        ("$EST\n$COV MATRIX=T", "not one of"),
        ("$SIM (1)\nTRUE=PRIOR", "not supported"),
    ],
)
def test_a_fault_is_refused_with_its_line(text, cause):
    with pytest.raises(StreamError, match=f"line 3: .*{cause}"):
        declared(text), steps(text), read_simulation(stream(text))


@pytest.mark.parametrize("style", [Format(11, 4), Format(9, 2, "f")])
def test_a_value_is_within_rounding_just_if_it_is_printed_with_the_same_digits(style):
    rng = np.random.default_rng(0)
    values = rng.uniform(2, 9, 500) * 10.0 ** rng.integers(-3, 4, 500) * rng.choice([-1, 1], 500)
    near = values * rng.normal(1, 2e-5, 500)
    printed = np.array(style.numbers(values), float)
    is_same = np.array(style.numbers(near), float) == printed
    assert 0 < is_same.sum() < len(values)
    np.testing.assert_array_equal(style.beyond_rounding(near, printed) == 0, is_same)
