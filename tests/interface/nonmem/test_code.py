"""Translated code against a plain interpreter of it: the objective, the modes and the tables."""

import re

import numpy as np
import pytest
from scipy.special import expit, logsumexp
from scipy.stats import multivariate_normal

from pynlmeode.errors import DataWarning
from tests.interface.nonmem.interpreter import Interpreter
from tests.interface.nonmem.streams import ORAL, PARAMETERS, event_data, regression_data


@pytest.fixture
def check(translate):
    """The objective at the initial values, and a table of the ``shown`` variables, must be the interpreter's."""

    def compare(code, data, shown="", method="INTERACTION", **options):
        table = f"\n$EST METHOD=1 {method} MAXEVAL=0\n$TABLE Y {shown} ETAS(1:LAST) NOAPPEND FILE=tab"
        run = translate(code + table, data)
        fit = run.fit()
        ours = run.tables(fit)["tab"]
        modes = ours.filter(regex=r"^ETA?\d")[np.diff(data.ID, prepend=0) != 0].to_numpy()
        interpreter = Interpreter(re.sub(r"(?m)^ +", "", code), data, *run.declarations.values, **options)
        theirs = interpreter.run(modes)
        for name in ["Y", *shown.split()]:
            np.testing.assert_allclose(ours[name], theirs[name], rtol=1e-5, atol=1e-6, err_msg=name)
        objective_of = interpreter.laplace if "LAPLAC" in method else interpreter.first_order
        objective, step = objective_of(modes, "INTER" in method)
        assert step < 2e-3
        assert fit.ofv == pytest.approx(np.sum(objective), abs=2e-3)
        retyped = run.model.update(equations=str(run.model.equations))
        assert retyped.system.lines["d/dt"] == run.model.system.lines["d/dt"]
        assert retyped.endpoints[0].mean is run.model.endpoints[0].mean
        return run

    return compare


# $PRED

PRED = {
    "operators": """
        B = THETA(1)*EXP(ETA(1)) - X**2/2**3**0.5/40 + 1/2 - -1.E-1
        S = -THETA(2)**2 + SQRT(X)*LOG10(X+1)**(-0.5) + MOD(-X,3)/9 + INT(-X/3)/7 + MIN(X,2)*ABS(SIN(X))/5
        S = S + ASIN(X/9) - ACOS(X/9)*ATAN(THETA(3)) + TAN(X/9) + PHI(ETA(2)) + GAMLN(X)/9
        IF (.NOT.X.GT.2.AND.OCC==1.OR.N/=2.AND.X>=5) S = S + 0.2
        Y = B + S + EPS(1)""",
    "a loop that parameters end, within a count": """
        S = X
        I = 0
        DO WHILE (I.LT.6.AND.ABS(S*S - THETA(1)*X).GT.0.5)
          S = (S + THETA(1)*X/S)/2
          I = I + 1
        ENDDO
        Y = S*EXP(ETA(1)) + ETA(2) + EPS(1)""",
    "branches": """
        IF (X.LT.1) THEN
          S = THETA(2)
        ELSE IF (X. LE .3) THEN
          S = THETA(3)
          IF (SEX.EQ.1) THEN
            S = S*2 + ETA(2)
          ELSE
            S = S - ETA(2)
          END IF
        ELSE
          S = 0.4
        ENDIF
        Y = THETA(1) + ETA(1) + S*X + ERR(1)""",
    "a variable called A or F is not random": """
        A = THETA(2)
        F = THETA(3)
        IF (X.LT.3) S = A*X + F
        Y = THETA(1) + ETA(1) + S*EXP(ETA(2)) + EPS(1)""",
    "a random variable that is assigned to itself": """
        IF (NEWIND.NE.2) S = 0
        IF (OCC.EQ.2) THEN
          S = THETA(2)*X + ETA(2)
        ELSE
          S = S
        ENDIF
        Y = THETA(1) + ETA(1) + S + EPS(1)""",
    "autoregression on the residual": """
        IF (NEWIND.LT.2) S = 0
        P = THETA(1) + ETA(1) + (THETA(2) + ETA(2))*X
        Y = P + THETA(3)*S + EPS(1)
        S = DV - P""",
    "a loop that the data ends": """
        S = 0
        I = 1
        DO WHILE (I.LE.N)
          S = S + THETA(2)*EXP(ETA(2))/I
          I = I + 1
        ENDDO
        Y = THETA(1) + ETA(1) + S + EPS(1)""",
    "a subscript from the data": """
        S = THETA(OCC)
        Y = 3 + S*EXP(ETA(1)) + ETA(2)*X + EPS(1)""",
    "counters": """
        S = NDREC/LIREC + NIREC/10
        Y = THETA(1) + ETA(1) + (THETA(2) + ETA(2))*S + EPS(1)""",
    "a value that is set once": """
        IF (NEWIND.EQ.0) S = THETA(2)**2
        Y = THETA(1) + ETA(1) + (S + ETA(2))*X + EPS(1)""",
    "EPS inside a function, with an ETA on it": """
        S = THETA(1)*EXP(ETA(1)) + THETA(2)*X
        Y = S*EXP(EPS(2)*EXP(ETA(2))) + THETA(3)*EPS(1)""",
    "OMEGA and SIGMA in the code": """
        S = (EXP(THETA(3)*ETA(1)/SQRT(OMEGA(1,1))) - 1)/THETA(3)
        Y = THETA(1) + S + (THETA(2) + ETA(2))*X + OMEGA(2) + SIGMA(1,1) + EPS(1)""",
}


@pytest.mark.parametrize("name", PRED)
def test_pred(check, name):
    check(f"$PRED{PRED[name]}{PARAMETERS}", regression_data(), "S")


def test_a_random_variable_is_zero_where_no_branch_assigns_it(check):
    code = "$PRED\nIF (OCC.EQ.2) S = THETA(2) + ETA(2)\nY = THETA(1) + ETA(1) + S*X + EPS(1)"
    check(code + PARAMETERS, regression_data(), "S", zeroed=["S"])


@pytest.mark.parametrize("value", ["X/4", "THETA(2)*X", "S + 0.1"])
def test_an_individual_inherits_what_the_one_before_left(check, value):
    code = f"$PRED\nIF (SEX.GT.0) S = {value}\nY = THETA(1) + ETA(1) + S*EXP(ETA(2)) + EPS(1)"
    with pytest.warns(DataWarning, match="Line 5: S is read before it is assigned, as for ID 2. As in NONMEM"):
        check(code + PARAMETERS, regression_data(), "S")


def test_what_cannot_be_inherited_is_said(translate):
    with pytest.warns(DataWarning, match="S is read before it is assigned, as for ID 2. It is 0 here"):
        translate(f"$PRED\nS = S/2 + ETA(2)\nY = THETA(1) + ETA(1) + S + EPS(1){PARAMETERS}", regression_data())


@pytest.mark.parametrize(
    ("error", "model"),
    [
        ("S*EXP(EPS(2)) + THETA(3)*EPS(1)", "combined"),
        ("S + SQRT(THETA(3)**2 + THETA(4)*THETA(4)*S**2)*EPS(1)", "combined"),
        ("S + SQRT(THETA(5)**2 + (THETA(4)*S)**2)*EPS(1)", "proportional"),
        ("S + THETA(3)*EPS(1)", "additive"),
        ("S + SQRT(THETA(3)**2 + (THETA(3)*S)**2)*EPS(1)", None),
        ("S + THETA(2)*EPS(1)", None),
        ("S + THETA(3)*EPS(2)", None),
    ],
)
def test_the_usual_error_models_are_recognised(check, error, model):
    code = f"$PRED\nS = THETA(1)*EXP(ETA(1)) + THETA(2)*X\nY = {error}\n$OMEGA 0.1\n$SIGMA 1 FIX 0.01\n"
    run = check(code + "$THETA (0,4) 0.5 -0.6 (0.01,0.1,2) 0 FIX", regression_data())
    assert run.model.endpoints[0].error == model
    table = run.parameters(run.fit())
    np.testing.assert_allclose(table.estimate, table.initial)


@pytest.mark.parametrize("chosen", ["OCC.EQ.1", "X.LT.9"], ids=["occasions", "both at once"])
def test_same_blocks(check, chosen):
    code = f"""
        $PRED
        S = 0
        IF ({chosen}) S = ETA(2) + ETA(3)*X/4
        IF (OCC.GT.1) S = S + ETA(4) + ETA(5)*X/4
        Y = THETA(1)*EXP(ETA(1)) + S + EPS(1)
        $THETA (0,4)
        $OMEGA 0.1
        $OMEGA BLOCK(2) 0.3 0.1 0.2
        $OMEGA BLOCK(2) SAME
        $SIGMA 0.3"""
    run = check(code, regression_data(), "S")
    assert len(run.model.levels) == 1 + ("OCC" in chosen)
    table = run.parameters(run.fit())
    np.testing.assert_allclose(table.estimate, table.initial)


@pytest.mark.parametrize("first", ["ETA(1) + ETA(2)*X/4", "ETA(1)", "0"])
def test_same_blocks_where_the_individuals_have_no_other_effect(check, first):
    code = f"$PRED\nS = {first}\nIF (OCC.GT.1) S = ETA(4)\nY = THETA(1) + S + EPS(1)\n$THETA 5\n$SIGMA 0.3\n"
    check(code + "$OMEGA BLOCK(2) 0.3 0.1 0.2\n$OMEGA BLOCK(2) SAME", regression_data(), "S")


SHARED_ERRORS = """
    $PRED
    S = THETA(1)*EXP(ETA(1)) + (THETA(2) + ETA(2))*X
    W = {}
    IF (MOD(NDREC,2).EQ.1) THEN
      Y = S + W*EPS(1)
    ELSE
      Y = S + W*EPS(2) + EPS(3)
    ENDIF
    $THETA (0,4) 0.5
    $OMEGA 0.1 0.05
    $SIGMA BLOCK(2) 0.3 0.2 0.4
    $SIGMA 0.1"""


@pytest.mark.parametrize("method", ["INTERACTION", "", "LAPLACE INTERACTION"])
def test_records_of_an_l2_group_share_their_errors(check, method):
    check(SHARED_ERRORS.format("X/4"), regression_data().rename(columns={"OCC": "L2"}), method=method)


# An individual's fourth record has none of the shared errors.
FOLLOWING_ERRORS = """
    $PRED
    S = THETA(1)*EXP(ETA(1)) + (THETA(2) + ETA(2))*X
    IF (X.EQ.0.5) Y = S*(1 + EPS(1))
    IF (X.EQ.1) Y = S*(1 + EPS(2)) + EPS(3)
    IF (X.EQ.2) Y = S + EXP(ETA(2))*EPS(1) + EPS(4)
    IF (X.EQ.3) Y = S*(1 + EPS(5))
    IF (X.EQ.5) Y = S*EXP(EPS(2)) + EPS(6)
    IF (X.EQ.8) Y = S + S*EPS(1) + EPS(7)
    $THETA (0,4) 0.5
    $OMEGA 0.1 0.05
    $SIGMA BLOCK(2) 0.03 0.02 0.04
    $SIGMA 0.1 0.2 0.02 0.3 0.2"""


def in_groups_of(size, last_is_missing=True):
    data = regression_data()
    return data.assign(L2=np.arange(len(data)) % 6 // size, MDV=1 * (data.X.eq(8) & last_is_missing))


@pytest.mark.parametrize("method", ["INTERACTION", "", "LAPLACE INTERACTION", "LAPLACE"])
@pytest.mark.parametrize("size", [2, 3, 6])
def test_shared_errors_may_follow_eta(check, method, size):
    assert not check(FOLLOWING_ERRORS, in_groups_of(size), method=method).notes


def test_shared_errors_that_follow_eta_by_the_first_order_method(translate):
    data = in_groups_of(6)
    run = translate(f"{FOLLOWING_ERRORS}\n$EST METHOD=0 MAXEVAL=0", data)
    interpreter = Interpreter(re.sub(r"(?m)^ +", "", FOLLOWING_ERRORS), data, *run.declarations.values)
    expected = 0.0
    for dv, y, _, covariance in interpreter.moments(np.zeros((3, 2))):
        slopes = np.column_stack([np.full(5, 4), data.X[:5]])
        marginal = multivariate_normal(y, covariance + slopes @ interpreter.omega @ slopes.T)
        expected -= 2 * marginal.logpdf(dv) + 5 * np.log(2 * np.pi)
    assert run.fit().ofv == pytest.approx(expected, abs=1e-5)


def test_in_a_long_group_whose_errors_follow_eta_laplace_is_exact_and_foce_is_said_to_differ(check):
    with pytest.warns(DataWarning, match="the objectives of FO and FOCE, which approximate it, differ"):
        check(FOLLOWING_ERRORS, in_groups_of(6, last_is_missing=False), method="LAPLACE INTER")


@pytest.mark.parametrize("method", ["LAPLACE INTERACTION", "LAPLACE"])
def test_f_flag_mixes_predictions_and_likelihoods(check, method):
    code = """
        $PRED
        S = THETA(1)*EXP(ETA(1)) + (THETA(2) + ETA(2))*X
        W = THETA(3)*S
        F_FLAG = 0
        Y = S + W*EPS(1)
        IF (DV.LT.4.5) THEN
          F_FLAG = 1
          Y = PHI((4.5 - S)/W)
        ELSE IF (X.GT.7) THEN
          F_FLAG = 2
          Y = 2*(S/3 - N*LOG(S/3) + GAMLN(N + 1))
        ENDIF"""
    check(code + PARAMETERS, regression_data(), method=method)


@pytest.mark.parametrize(("method", "is_censored"), [("LAPLACE INTERACTION", True), ("LAPLACE", False)])
def test_m3_becomes_censoring(check, method, is_censored):
    code = """
        $PRED
        S = THETA(1)*EXP(ETA(1)) + THETA(2)*X
        W = THETA(3)*S
        LLOQ = 4 + OCC/2
        IF (DV.LT.LLOQ) THEN
          F_FLAG = 1
          Y = PHI((LLOQ - S)/W)
        ELSE
          F_FLAG = 0
          Y = S + W*EPS(1)
        ENDIF
        $THETA (0,4) 0.5 (0,0.2)
        $OMEGA 0.1
        $SIGMA 1 FIX"""
    assert check(code, regression_data(), method=method).fit().problem.censored == is_censored


@pytest.mark.parametrize(("option", "y", "flag"), [("LIKE", "EXP(S)", 1), ("-2LL", "-2*S", 2)])
def test_y_as_a_likelihood(check, option, y, flag):
    code = f"""
        $PRED
        IF (NEWIND.NE.2) BEFORE = 0
        RATE1 = THETA(1)*EXP(ETA(1) + THETA(2)*BEFORE)
        S = DV*LOG(RATE1) - RATE1 - GAMLN(DV + 1)
        Y = {y}
        BEFORE = DV
        $THETA (0,2) 0.1
        $OMEGA 0.2"""
    data = regression_data()
    check(code, data.assign(DV=data.N), method=f"LAPLACE {option}", flag=flag)


def test_a_mixture_sums_its_classes_likelihoods(translate):
    line = "$PRED\nY = THETA({}) + ETA(1) + X/2 + EPS(1)\n$THETA 3 5 (0,0.3,1) 0 FIX\n$OMEGA 0.2\n$SIGMA 0.5\n"
    mix = "$CONTR DATA=(SEX)\n$MIX\nNSPOP=2\nP(1)=THETA(3)*EXP(THETA(4)*SEX)\nMIXP(2)=1-P(1)\n$EST METHOD=1 MAXEVAL=0"
    data = regression_data()
    run = translate(
        line.replace("THETA({})", "M").replace("Y =", "M = THETA(1)\nIF (MIXNUM.EQ.2) M = THETA(2)\nY =") + mix, data
    )
    covariance = 0.2 + 0.5 * np.eye(6)
    residuals = (data.DV - data.X / 2).to_numpy().reshape(3, 6) - np.array([3, 5])[:, None, None]
    each = np.sum(residuals @ np.linalg.inv(covariance) * residuals, axis=2) + np.linalg.slogdet(covariance)[1]
    assert run.fit().ofv == pytest.approx(-2 * logsumexp(-each / 2, axis=0, b=[[0.3], [0.7]]).sum(), abs=1e-6)
    assert 'ifelse(MIX == "2"' in str(run.model.equations)


@pytest.mark.parametrize(
    ("first", "share"),
    [
        ("1/(1 + EXP(-THETA(3) - THETA(4)*X))", lambda data: expit(0.3 + 0.2 * np.array([1, 0.5, 0.5]))),
        ("THETA(3)*SEX", lambda data: 0.3 * np.array([2, 0, 1])),
        ("THETA(1)/10", lambda data: np.full(3, 0.3)),
    ],
)
def test_shares_may_have_covariates_and_any_theta(translate, first, share):
    """$MIX reads an item on the individual's first observation record."""
    data = regression_data().assign(MDV=[1] + [0] * 17)
    code = f"""$PRED
        M = THETA(1)
        IF (MIXNUM.EQ.2) M = THETA(2)
        P1 = MIXP(1)
        Y = M + ETA(1) + EPS(1)
        $CONTR DATA=(SEX,X)
        $MIX
        NSPOP = 2
        P(1) = {first}
        P(2) = 1 - P(1)
        $THETA 3 5 0.3 0.2
        $OMEGA 0.2
        $SIGMA 0.5
        $EST METHOD=1 MAXEVAL=0
        $TABLE P1 FIRSTONLY FILE=tab"""
    run = translate(code, data)
    expected = 0.0
    for p, (_, own) in zip(share(data), data[data.MDV == 0].groupby("ID"), strict=True):
        each = [multivariate_normal([m] * len(own), 0.2 + 0.5 * np.eye(len(own))).pdf(own.DV) for m in (3, 5)]
        expected -= 2 * np.log(p * each[0] + (1 - p) * each[1]) + len(own) * np.log(2 * np.pi)
    assert run.fit().ofv == pytest.approx(expected, abs=1e-6)
    np.testing.assert_allclose(run.tables()["tab"].P1, share(data))


# PREDPP

PREDPP = {
    "lagged additional doses take F from the next record": (
        {"ADDL": 1, "II": 2.5},
        {"pk": "ALAG1 = THETA(4)\nF1 = WT/80*EXP(ETA(2))"},
    ),
    "a modelled duration": ({"RATE": -2, "CMT": 2}, {"pk": "D2 = 3*THETA(4)*EXP(ETA(2)/9)\nF2 = 0.8"}),
    "TIME is a step and T is not": ({}, {"pk": "G = TIME*EXP(ETA(2))", "des": "INPUT = G/3 + T/5 + TIME/7"}),
    "a model event time": (
        {},
        {"pk": "MTIME(1) = 7*THETA(4)*EXP(ETA(2)/9)\nKA = KA*(1 - 0.8*MPAST(1))"},
    ),
    "an amount read in $PK": ({}, {"pk": "CL = CL*(1 + A(2)/100*EXP(ETA(2)))"}),
    "initial amounts": ({}, {"pk": "IF (A_0FLG.EQ.1) THEN\nA_0(2) = WT*EXP(ETA(2))\nENDIF"}),
    "the last dose, carried": (
        {},
        {
            "pk": "IF (AMT.GT.0) TDOS = TIME\nIF (AMT.GT.0) DOSE = AMT\nF1 = 0\nKTR = THETA(4)*EXP(ETA(2))",
            "des": "INPUT = DOSE*KTR**2*(T - TDOS)*EXP(-KTR*(T - TDOS))",
            "error": "P = P + (TIME - TDOS)/9",
        },
    ),
    "every dose, in arrays": (
        {},
        {
            "abbreviated": "$ABBR DECLARE TDOS(9), DOSE(9), DOWHILE I, DOWHILE NDOSE",
            "pk": """
                IF (NEWIND.LT.2) NDOSE = 0
                IF (AMT.GT.0) THEN
                  NDOSE = NDOSE + 1
                  TDOS(NDOSE) = TIME
                  DOSE(NDOSE) = AMT
                ENDIF
                F1 = 0
                KTR = THETA(4)*EXP(ETA(2))""",
            "des": """
                I = 1
                DO WHILE (I.LE.NDOSE)
                  IF (T.GE.TDOS(I)) INPUT = INPUT + DOSE(I)*KTR**3*(T - TDOS(I))**2*EXP(-KTR*(T - TDOS(I)))/2
                  I = I + 1
                ENDDO""",
        },
    ),
    "a value that $ERROR hands to $PK": (
        {},
        {
            "pk": "IF (NEWIND.NE.2) LAST = 0\nKA = KA*EXP(ETA(2))/(1 + LAST/9)",
            "error": "LAST = F",
        },
    ),
    "a clock that starts again": (
        {},
        {"pk": "G = EXP(ETA(2)/5)", "des": "INPUT = MOD(T + G, 4) + INT(T/3)"},
    ),
    "a switch in time that leaves out one instant": (
        {},
        {"pk": "G = EXP(ETA(2))", "des": "IF (T.LT.3) ON = 0\nIF (T.GT.3) ON = 1\nINPUT = ON*G"},
    ),
}


@pytest.mark.filterwarnings("ignore:.*hands LAST to")
@pytest.mark.parametrize("name", PREDPP)
def test_predpp(check, name):
    doses, parts = PREDPP[name]
    code = ORAL.format(**dict.fromkeys(("abbreviated", "pk", "des", "error"), "") | parts)
    check(code, event_data(**doses), "CL P", central=2)


def test_an_occasions_value_is_kept_into_the_next_occasion(check):
    pk = """
        IF (OCC.EQ.1) IOV = ETA(2)
        IF (OCC.EQ.2) IOV = ETA(3)
        IF (NEWIND.NE.2) KEPT = 0
        KA = KA*EXP(KEPT)
        KEPT = IOV"""
    code = ORAL.format(abbreviated="", pk=pk, des="", error="").replace(
        "0.1 0.05", "0.1\n$OMEGA BLOCK(1) 0.3\n$OMEGA BLOCK SAME"
    )
    check(code, event_data(), "KA", central=2)


def test_a_reset_empties_the_compartments_but_no_variable(check):
    data = event_data()
    data.loc[[4, 12], "EVID"] = 4
    pk = "IF (NEWIND.NE.2) N = 0\nN = N + 1\nA_0(2) = N*EXP(ETA(2))"
    check(ORAL.format(abbreviated="", pk=pk, des="", error=""), data, "N", central=2)
