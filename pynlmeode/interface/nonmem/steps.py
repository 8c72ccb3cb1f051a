"""``$ESTIMATION``, ``$COVARIANCE`` and ``$SIMULATION``: what a control stream asks to have done.

Each option is honoured, or only tunes NONMEM's own computation and is accepted, or is refused with its line.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from enum import Enum

from pynlmeode.interface.nonmem.formats import RESULT_FORMAT, Format
from pynlmeode.interface.nonmem.options import Option, known_options, written_options
from pynlmeode.interface.nonmem.records import Record, Stream, StreamError, expanded

MOST_STEPS = 100
MOST_SUBPROBLEMS = 100_000
DEFAULT_SEED = 14455  # NONMEM's, for $ESTIMATION


class Kind(Enum):
    """NONMEM's methods, by the name that its result files give them."""

    FIRST_ORDER = "First Order"
    CONDITIONAL = "First Order Conditional Estimation"
    LAPLACIAN = "Laplacian Conditional Estimation"
    IMPORTANCE = "Importance Sampling"
    SAEM = "Stochastic Approximation Expectation-Maximization"
    BAYES = "MCMC Bayesian Analysis"


_CLASSICAL = {"0": Kind.FIRST_ORDER, "ZERO": Kind.FIRST_ORDER, "1": Kind.CONDITIONAL, "CONDITIONAL": Kind.CONDITIONAL}
_METHODS = _CLASSICAL | {
    "ITS": Kind.CONDITIONAL,  # whose objective is FOCE's, and whose estimates approximate FOCE's
    "IMP": Kind.IMPORTANCE,
    "IMPMAP": Kind.IMPORTANCE,
    "DIRECT": Kind.IMPORTANCE,
    "SAEM": Kind.SAEM,
    "BAYES": Kind.BAYES,
    "NUTS": Kind.BAYES,
}
# After these, NONMEM's standard errors are from the scores, whatever MATRIX says.
_WITH_SCORE_MATRIX = ("ITS", "SAEM")

# Each of these switches sets one thing, and the last that is given holds.
_SETTINGS = {
    "INTERACTION": ("INTERACTION", "NOINTERACTION"),
    "LAPLACIAN": ("LAPLACIAN", "LAPLACE", "NOLAPLACIAN", "NOLAPLACE"),
    "POSTHOC": ("POSTHOC", "NOPOSTHOC"),
    "LIKELIHOOD": ("LIKELIHOOD", "-2LOGLIKELIHOOD", "-2LLIKELIHOOD", "PREDICTION"),
    "LNTWOPI": ("LNTWOPI",),
    "PRIORC": ("PRIORC",),
    "OMITTED": ("OMITTED",),
}
_SETTING_OF = {switch: setting for setting, switches in _SETTINGS.items() for switch in switches}
_REFUSED_SWITCHES = ("CENTERING", "FO", "STIELTJES")
_TUNING_SWITCHES = """
    NOABORT NOHABORT ABORT NUMERICAL NONUMERICAL SLOW NOSLOW FAST SORT NOSORT REPEAT NOREPEAT REPEAT1 NOREPEAT1 REPEAT2
    NOREPEAT2 NOCENTERING NOFO ETABARCHECK NOETABARCHECK OLNTWOPI THETABOUNDTEST NOTHETABOUNDTEST OMEGABOUNDTEST
    NOOMEGABOUNDTEST SIGMABOUNDTEST NOSIGMABOUNDTEST TBT NOTBT OBT NOOBT SBT NOSBT TBOUNDTEST NOTBOUNDTEST OBOUNDTEST
    NOOBOUNDTEST SBOUNDTEST NOSBOUNDTEST
""".split()  # noqa: SIM905
_HONOURED = """
    METHOD MAXEVALS EONLY NITER NSAMPLE NBURN NOPRIOR NOCOV SEED FILE FORMAT DELIM NOTITLE NOLABEL MSFO ORDER
""".split()  # noqa: SIM905
_TUNING = """
    SIGDIGITS NSIGDIGITS PRINT SIGL SIGLO ATOL AUTO BAYES_PHI_STORE CALPHA CINTERVAL CITER CLOCKSEED CNSAMP CONSTRAIN
    CTYPE DERCONT DF DFS ETASAMPLES ETASTYPE FPARAFILE GRD GRDQ GRID IACCEPT IACCEPTL IKAPPA ISAMPLE ISAMPEND ISAMPLE_M1
    ISAMPLE_M1A ISAMPLE_M1B ISAMPLE_M2 ISAMPLE_M3 ISCALE_MAX ISCALE_MIN KAPPA KNUTHSUMOFF LEVCENTER LEVOBJTYPE LEVWT
    MADAPT MAPCOV MAPINTER MAPITER MAPITERS MASSRESET MCETA MUM NONINFETA NOSUB NUMDER NUTS_BASE NUTS_DELTA NUTS_EPARAM
    NUTS_GAMMA NUTS_INIT NUTS_MASS NUTS_MAXDEPTH NUTS_OPARAM NUTS_REG NUTS_SPARAM NUTS_STEPINTER NUTS_STEPITER NUTS_TERM
    NUTS_TEST NUTS_TRANSFORM OACCEPT OPTMAP OSAMPLE_M1 OSAMPLE_M2 OSAMPLE_M3 OVARF PACCEPT PARAFILE PARAFPRINT PHITYPE
    PSAMPLE_M1 PSAMPLE_M2 PSAMPLE_M3 PSCALE_MAX PSCALE_MIN RANMETHOD SADDLE_HESS SADDLE_RESET SELECT SLOW STDOBJ SVARF
    TBLN THIN ZERO
""".split()  # noqa: SIM905
_REFUSED_VALUES = {"ETADER": 3, "FNLETA": 2, "BOOTDATA": 1}  # their other values only tune
_REFUSED_WITH_BAYES = ("OLKJDF", "SLKJDF", "TTDF", "TPU", "BIONLY")  # unless 0; other methods do not use them
_SYNONYMS = {"DELIM": "FORMAT"}

_COVARIANCE_SWITCHES = "UNCONDITIONAL CONDITIONAL OMITTED NOFCOV COMPRESS SPECIAL SLOW NOSLOW FAST RESUME".split()  # noqa: SIM905
_COVARIANCE_TUNING = """
    PRINT TOL ATOL SIGL SIGLO PARAFILE PARAFPRINT THBND PRECOND PRECONDS PFCOND PRETYPE FPOSDEF POSDEF CHOLROFF
    KNUTHSUMOFF SLOW RANMETHOD IACCEPT IACCEPTL FILE FORMAT SIRNITER SIRCENTER SIRDF SIRPRINT SIRTHBND SIRMINWT SIRMAXWT
    SIR_CAPCORR SIRSEED SIRCLOCKSEED SIRPARAFILE SIRPARAFPRINT
""".split()  # noqa: SIM905
_MATRICES = {"R": "hessian", "S": "score", "RSR": "sandwich"}

_SUBPROBLEMS = ("SUBPROBLEMS", "SUBPROBS", "NSUBPROBLEMS", "NSUBPROBS")
_SIMULATION_SWITCHES = """
    ONLYSIMULATION OMITTED PREDICTION NOPREDICTION REQUESTFIRST REQUESTSECOND REWIND NOREWIND SUPRESET NOSUPRESET
    REPLACE NOREPLACE
""".split()  # noqa: SIM905
_SIMULATION_TUNING = ("RANMETHOD", "PARAFILE", "SOURCE_EPS", "CLOCKSEED")
_SIMULATION_REFUSED = ("BOOTSTRAP", "STRAT", "STRATF", "TTDF")


@dataclass(frozen=True)
class Step:
    """One ``$ESTIMATION`` record, with the options that it inherits. By default it evaluates the FO objective."""

    line: int
    kind: Kind = Kind.FIRST_ORDER
    is_em: bool = False  # whether it is ITS or a Monte Carlo method, and not a classical one
    interaction: bool = False
    searches: bool = False  # otherwise it only evaluates the objective
    posthoc: bool = False  # whether tables have the individuals' ETAs
    likelihood: str | None = None  # "LIKELIHOOD" or "-2LL", if Y is one of those
    uses_prior: bool = True
    covariance: str | None = None  # as ``fit`` takes it
    seed: int = DEFAULT_SEED
    with_constant: bool = False  # whether the files' objective has N log(2 pi)
    ext_file: Option | None = None
    specification_file: str | None = None  # MSFO, by which a later problem may name these estimates
    format: Format = RESULT_FORMAT
    has_title: bool = True
    has_labels: bool = True

    @property
    def title(self) -> str:
        """The method, in the words of NONMEM's files."""
        if self.kind is Kind.IMPORTANCE and not self.searches:
            return "Objective Function Evaluation by Importance Sampling"
        if self.kind in (Kind.IMPORTANCE, Kind.SAEM, Kind.BAYES):
            return self.kind.value
        return self.kind.value + " with Interaction" * self.interaction + " (Evaluation)" * (not self.searches)


@dataclass(frozen=True)
class Simulation:
    """``$SIMULATION``. With ``only``, no objective is computed."""

    line: int
    seed: int
    subproblems: int
    only: bool
    from_final: bool  # whether the true values are an earlier problem's estimates, and not its initial values
    is_prediction: bool = True  # whether Y is the simulated value; otherwise the code sets DV


def read_steps(stream: Stream, notes: list[str]) -> list[Step]:
    """The estimation steps, in order. ``notes`` gains a sentence for each output that is asked for and not made."""
    covariance = _covariance_options(stream, notes)
    given: dict[str, Option] = {}  # options carry over from step to step
    steps = []
    for record in stream.all("ESTIMATION"):
        given.pop("OMITTED", None)
        own = estimation_options(record)
        if is_chain(own):  # it only chooses initial values
            continue
        given |= {"NITER" if name == "NSAMPLE" else name: option for name, option in own.items()}
        if "OMITTED" not in given:
            steps.append(_step(given, covariance, record.line))
        if len(steps) > MOST_STEPS:
            raise StreamError(f"There are more than {MOST_STEPS} estimation steps.", record.line)
    if "ORDER" in given and given["ORDER"].text.upper() != "TSOL":
        notes.append(f"Line {given['ORDER'].line}: the result files keep NONMEM's default ORDER=TSOL.")
    if "PRIORC" in given and stream.all("PRIOR"):
        notes.append(f"Line {given['PRIORC'].line}: the objective lacks the constants that PRIORC would add.")
    # A classical method has standard errors only as the last step.
    return [*(step if step.is_em else replace(step, covariance=None) for step in steps[:-1]), *steps[-1:]]


def is_chain(options: dict[str, Option]) -> bool:
    """Whether an ``$ESTIMATION`` record with these options has METHOD=CHAIN."""
    return "METHOD" in options and expanded(options["METHOD"].text, ["CHAIN"]) is not None


def estimation_options(record: Record) -> dict[str, Option]:
    """The record's own options, by what each one sets."""
    switches = [*_SETTING_OF, *_TUNING_SWITCHES, *_REFUSED_SWITCHES]
    with_values = [*_HONOURED, *_TUNING, *_REFUSED_VALUES, *_REFUSED_WITH_BAYES]
    given = {}
    for option in known_options(written_options(record), switches, with_values, f"${record.name}"):
        if option.name in _REFUSED_SWITCHES:
            raise option.refused()
        if option.name in _REFUSED_VALUES and option.whole_number() == _REFUSED_VALUES[option.name]:
            raise option.refused()
        given[_SETTING_OF.get(option.name) or _SYNONYMS.get(option.name, option.name)] = option
    return given


def _step(given: dict[str, Option], covariance: dict[str, Option] | None, line: int) -> Step:
    def is_on(setting: str, default: bool = False) -> bool:
        return not given[setting].name.startswith("NO") if setting in given else default

    def number(name: str, default: int = 0) -> int:
        return given[name].whole_number(least=-1) if name in given else default

    method = given["METHOD"].choice([*_METHODS, "HYBRID"]) if "METHOD" in given else "0"
    if method == "HYBRID":
        raise given["METHOD"].refused()
    kind = _METHODS[method]
    is_classical = method in _CLASSICAL
    if is_on("LAPLACIAN") and kind is Kind.FIRST_ORDER:
        raise StreamError("LAPLACIAN needs METHOD=1.", given["LAPLACIAN"].line)
    if is_on("LAPLACIAN") and kind is Kind.CONDITIONAL:
        kind = Kind.LAPLACIAN
    for name in _REFUSED_WITH_BAYES:
        if kind is Kind.BAYES and name in given and given[name].text.strip("0."):
            raise given[name].refused()

    if is_classical:
        searches = number("MAXEVALS", default=1) != 0
    else:
        burns_in = kind in (Kind.SAEM, Kind.BAYES) and number("NBURN", default=1) != 0
        only_evaluates = number("EONLY") > 0 and kind in (Kind.IMPORTANCE, Kind.SAEM)
        searches = (burns_in or number("NITER", default=1) != 0) and not only_evaluates

    matrix = None
    if covariance is not None and not number("NOCOV") and not (is_classical and "NOFCOV" in covariance):
        chosen = covariance["MATRIX"].choice(_MATRICES) if "MATRIX" in covariance else "RSR"
        matrix = _MATRICES["S" if method in _WITH_SCORE_MATRIX else chosen]

    of_y = given["LIKELIHOOD"].name if "LIKELIHOOD" in given else "PREDICTION"
    return Step(
        line=line,
        kind=kind,
        is_em=not is_classical,
        interaction=is_on("INTERACTION", default=not is_classical),
        searches=searches,
        posthoc=kind is not Kind.FIRST_ORDER or is_on("POSTHOC"),
        likelihood={"PREDICTION": None, "LIKELIHOOD": "LIKELIHOOD"}.get(of_y, "-2LL"),
        uses_prior=not number("NOPRIOR"),
        covariance=matrix,
        seed=abs(number("SEED", DEFAULT_SEED)),
        with_constant="LNTWOPI" in given,
        ext_file=given.get("FILE"),
        specification_file=given["MSFO"].text if "MSFO" in given else None,
        format=RESULT_FORMAT.changed_by(given["FORMAT"]) if "FORMAT" in given else RESULT_FORMAT,
        has_title=not number("NOTITLE"),
        has_labels=not number("NOLABEL"),
    )


def _covariance_options(stream: Stream, notes: list[str]) -> dict[str, Option] | None:
    """By name; None if there is to be no covariance step."""
    records = stream.all("COVARIANCE")
    with_values = ["MATRIX", *_COVARIANCE_TUNING, "SIRSAMPLE"]
    options = known_options(written_options(*records), _COVARIANCE_SWITCHES, with_values, "$COVARIANCE")
    given = {option.name: option for option in options}
    if "SIRSAMPLE" in given and given["SIRSAMPLE"].text not in ("0", "-1"):
        notes.append(f"Line {given['SIRSAMPLE'].line}: SIRSAMPLE is not carried out. Call pn.sir on the fit.")
    return given if records and "OMITTED" not in given else None


def read_simulation(stream: Stream) -> Simulation | None:
    """What ``$SIMULATION`` asks for, if anything."""
    records = stream.all("SIMULATION")
    if not records:
        return None
    written = written_options(*records)
    sources = [option for option in written if option.name.startswith("(")]
    seed = re.match(r"\(\s*(-1|[0-9]{1,18})\b", sources[0].name) if sources else None
    if seed is None:
        raise StreamError("$SIMULATION needs a seed in parentheses, as in (12345).", records[0].line)
    for source in sources:
        if re.search(r"\bNONP", source.name, re.IGNORECASE):
            raise source.refused()

    others = [option for option in written if not option.name.startswith("(")]
    with_values = [*_SUBPROBLEMS, "TRUE", *_SIMULATION_TUNING, *_SIMULATION_REFUSED]
    given = {}
    for option in known_options(others, _SIMULATION_SWITCHES, with_values, "$SIMULATION"):
        if option.name in _SIMULATION_REFUSED:
            raise option.refused()
        given["SUBPROBLEMS" if option.name in _SUBPROBLEMS else option.name] = option
    true = given["TRUE"].choice(["INITIAL", "FINAL", "PRIOR"]) if "TRUE" in given else "INITIAL"
    if true == "PRIOR":
        raise given["TRUE"].refused("pn.simulate can draw parameters from their uncertainty.")
    subproblems = max(given["SUBPROBLEMS"].whole_number(), 1) if "SUBPROBLEMS" in given else 1
    if subproblems > MOST_SUBPROBLEMS:
        raise StreamError(f"SUBPROBLEMS may be at most {MOST_SUBPROBLEMS:,}.", given["SUBPROBLEMS"].line)
    if "OMITTED" in given:
        return None
    # The seed -1 continues an earlier problem's random numbers. Any others are as good.
    start = records[0].line if seed[1] == "-1" else int(seed[1])
    only = "ONLYSIMULATION" in given
    return Simulation(records[0].line, start, subproblems, only, true == "FINAL", "NOPREDICTION" not in given)
