"""Our results for a control stream, beside those that NONMEM left in its folder."""

from __future__ import annotations

import math
import re
import time
from dataclasses import dataclass, field, replace
from decimal import Decimal
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError
from pynlmeode.interface.nonmem import records
from pynlmeode.interface.nonmem.estimation import Estimation
from pynlmeode.interface.nonmem.execution import collected_warnings
from pynlmeode.interface.nonmem.folder import file_name
from pynlmeode.interface.nonmem.items import BY_SIMULATION, TableItems
from pynlmeode.interface.nonmem.listing import MADE_BY
from pynlmeode.interface.nonmem.outputs import Reported, element_names, flattened, read_results, read_tables, symmetric
from pynlmeode.interface.nonmem.parameter_table import estimated, standard_errors
from pynlmeode.interface.nonmem.reading import read_problem
from pynlmeode.interface.nonmem.run import Run
from pynlmeode.interface.nonmem.steps import Kind
from pynlmeode.interface.nonmem.table_records import Column
from pynlmeode.likelihood.evaluator import Evaluator, Numerics
from pynlmeode.results.approximation import approximation
from pynlmeode.results.fit import Fit

SAME_OBJECTIVE = 0.01  # at the same estimates
SAME_OPTIMUM = 0.1  # in the objective, after a search
MONTE_CARLO_NOISE = 0.3  # of a sampled objective, for each square root of the number of individuals
# Of a value's size plus its column's median size, beyond what the table's format rounds away. Last digits can differ
# since NONMEM's estimates are read with six, and its modes and integrators have tolerances.
SAME_VALUE = 5e-4
COUNTED = ("PRED", "IPRED", "IPRE", "CWRES")  # the columns for which values with the same digits are counted
SAME_ESTIMATE = 0.25  # standard errors
SAME_ESTIMATE_WITHOUT_ERROR = 0.05  # of its size
SAME_ERROR = 0.1  # of a standard error; NONMEM's come from differences of a function that it computes to few digits
_LISTINGS = (".lst", ".res", ".out")
_FIRST_OBJECTIVE = re.compile(r"ITERATION NO\.: +0 +OBJECTIVE VALUE: +(-?[0-9]*\.[0-9]+(?:E[-+][0-9]+)?)")
_COUNTS = {
    "records": re.compile(r"NO\. OF DATA RECS IN DATA SET: *([0-9]{1,12})"),
    "individuals": re.compile(r"TOT\. NO\. OF INDIVIDUALS: *([0-9]{1,12})"),
}
_SAMPLED = (Kind.IMPORTANCE, Kind.SAEM, Kind.BAYES)


class Check(NamedTuple):
    """One comparison. ``agrees`` is None if it cannot be judged. ``difference`` is ours less NONMEM's, or the worst."""

    subject: str
    agrees: bool | None
    finding: str
    difference: float = math.nan

    def __str__(self) -> str:
        verdict = {True: "agrees", False: "DIFFERS", None: "not judged"}[self.agrees]
        return f"{verdict:<11}{self.subject}: {self.finding}"


@dataclass
class Verification:
    checks: list[Check] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: float = math.nan  # of CPU, for the steps from the initial values

    @property
    def agrees(self) -> bool:
        """Whether something could be judged, and all of that agrees."""
        verdicts = {check.agrees for check in self.checks}
        return True in verdicts and False not in verdicts


def verify(path: Path, evaluate: bool = True, search: bool = True, **options: Any) -> Verification:
    """Compare the first problem's results with NONMEM's. Nothing is written.

    evaluate: compare the objective and the tables at NONMEM's estimates.
    search: carry out the steps from the initial values, and compare where they end.
    options: keywords of ``fit`` and ``sample``.
    """
    found = Verification()
    with collected_warnings(found.warnings):
        problems = records.split(records.read_text(path))
        run = read_problem(path, problems, 1, None)
        found.warnings += run.notes
        if len(problems) > 1:
            found.checks.append(Check("later problems", None, "only the first problem is compared"))
        found.checks += _of_counts(run)
        if run.simulation is not None:
            found.checks += _of_simulation(run)
            return found
        reported = _reported(run)
        searches = any(step.searches for step in run.steps)
        if evaluate or not searches:
            at_estimates = read_problem(path, problems, 1, reported.values) if reported and searches else run
            found.checks += _at_estimates(at_estimates, reported, not searches, options)
            if searches and reported and reported.digits <= 3:
                found.checks += _at_initial_values(run, options)
        if search and searches and reported:
            began = time.process_time()
            *_, estimation = run.estimations(options)
            found.seconds = time.process_time() - began
            found.checks += _after_search(run, estimation, reported)
            found.checks += _of_standard_errors(run, estimation, reported)
    return found


def _of_counts(run: Run) -> list[Check]:
    """Other counts than the listing's mean that NONMEM read other data. Nothing is said if they are the same."""
    listings = [file for suffix in _LISTINGS if (file := run.path.with_suffix(suffix)).is_file()]
    text = listings[0].read_text(encoding="utf-8", errors="replace") if listings else ""
    ours = {"records": len(run.dataset.frame), "individuals": len(run.dataset.ids)}
    if not (run.model.levels and run.declarations.sigma.size):  # NONMEM may count each observation as an individual
        del ours["individuals"]
    checks = []
    for what, count in ours.items():
        theirs = _COUNTS[what].search(text)
        if theirs and int(theirs[1]) != count:
            checks.append(Check("data", False, f"{run.dataset.path.name} gives {count} {what}; NONMEM had {theirs[1]}"))
    return checks


def _of_simulation(run: Run) -> list[Check]:
    assert run.simulation is not None
    checks = [Check("simulated values", None, "our random numbers are not NONMEM's")]
    if run.steps:
        return checks
    twice = replace(run, simulation=replace(run.simulation, subproblems=2))
    first, second = (run.simulated_items(*subproblem) for subproblem in twice.subproblems())
    is_undefined, _ = run.translation.long_lags(run.true_values)
    if is_undefined.any():
        checks.append(Check(f"{is_undefined.sum()} individuals", None, "NONMEM does not define their steady states"))
    return checks + _table_checks(run, first, ~is_undefined, second)


def _reported(run: Run) -> Reported | None:
    """NONMEM's estimates, from the .ext file or else the listing. A run that estimates nothing needs neither."""
    path = run.path
    listings = [path.with_suffix(suffix) for suffix in _LISTINGS if path.with_suffix(suffix).is_file()]
    if listings and MADE_BY in listings[0].read_text(encoding="utf-8", errors="replace"):
        raise DataError(f"The results beside {path.name} were written by pynlmeode, so there is nothing to compare.")
    named = [path.with_name(file_name(step.ext_file)) for step in run.steps[-1:] if step.ext_file]
    files = [file for file in (*named, path.with_suffix(".ext"), *listings) if file.is_file()]
    try:
        if not files:
            raise DataError(f"NONMEM's {path.stem}.ext or {path.stem}.lst must be beside {path.name}.")
        return read_results(files[0])
    except DataError:
        if any(step.searches for step in run.steps):
            raise
        return None


def _objective_tolerance(run: Run, deterministic: float) -> float | None:
    """None if NONMEM's objective is no likelihood, as that of SAEM or BAYES is not."""
    if run.last_step.kind is Kind.IMPORTANCE:
        return MONTE_CARLO_NOISE * math.sqrt(len(run.dataset.ids))
    return None if run.last_step.kind in _SAMPLED else deterministic


def _beside(ours: float, theirs: float) -> str:
    return f"{ours:.3f} against NONMEM's {theirs:.3f} ({ours - theirs:+.3f})"


def _at_estimates(run: Run, reported: Reported | None, is_exact: bool, options: dict[str, Any]) -> list[Check]:
    """``is_exact`` says that the run's values are NONMEM's own, and not read from its rounded output."""
    subject = "objective at NONMEM's estimates"
    (estimation,) = run.estimations(options | {"max_iter": 0})
    items = run.items(estimation)
    is_precise = is_exact or reported is None or reported.digits > 3
    checks = []
    better = np.zeros(len(run.dataset.ids), bool)
    if reported is not None and run.steps:
        finding = _beside(estimation.objective, reported.ofv)
        difference = estimation.objective - reported.ofv
        tolerance = _objective_tolerance(run, SAME_OBJECTIVE)
        if tolerance is None:
            checks.append(Check(subject, None, "NONMEM's objective for this method is no likelihood"))
        elif not is_precise:
            checks.append(Check(subject, None, f"{finding}; without an .ext file they have three digits", difference))
        else:
            if run.path.with_suffix(".phi").is_file():
                better, gain = _better_modes(run, estimation, items)
            else:
                better, gain = _better_than_first_modes(run, estimation, reported.ofv)
            finding += _owed_to_modes(run, better, gain)
            checks.append(Check(subject, abs(difference - gain) <= tolerance, finding, difference))
    if is_precise:
        checks += _table_checks(run, items, ~better)
    return checks


def _at_initial_values(run: Run, options: dict[str, Any]) -> list[Check]:
    """A listing rounds the estimates, but the objective of its iteration 0 is at values that are known exactly."""
    listing = next(file for suffix in _LISTINGS if (file := run.path.with_suffix(suffix)).is_file())
    first_step = "".join(listing.read_text(encoding="utf-8", errors="replace").split("#METH:")[:2])
    printed = _FIRST_OBJECTIVE.search(first_step)
    if printed is None:
        return []
    run = replace(run, steps=run.steps[:1])
    (estimation,) = run.estimations(options | {"max_iter": 0})
    theirs = Decimal(printed[1])
    difference = estimation.objective - float(theirs)
    better, gain = _better_than_first_modes(run, estimation, float(theirs))
    finding = _beside(estimation.objective, float(theirs)) + _owed_to_modes(run, better, gain)
    agrees: bool | None = abs(difference - gain) <= SAME_OBJECTIVE + 10.0 ** int(theirs.as_tuple().exponent)
    if not agrees and run.steps[0].kind is not Kind.FIRST_ORDER:
        agrees, finding = None, f"{finding}; without a .phi file, it cannot be told whether the modes are the same"
    return [Check("objective at the initial values", agrees, finding, difference)]


def _owed_to_modes(run: Run, better: NDArray, gain: float) -> str:
    """What a finding adds if the individuals that ``better`` marks have better modes here."""
    if not better.any():
        return ""
    ids = ", ".join(f"{label:g}" for label in run.dataset.ids[better][:10])
    return f"; {gain:+.3f} is from better modes of {better.sum()} individuals (ID {ids})"


def _has_own_modes(run: Run) -> bool:
    """Whether each individual's objective is taken at one mode of a density that is its alone."""
    is_conditional = run.last_step.kind in (Kind.CONDITIONAL, Kind.LAPLACIAN)
    return is_conditional and not run.model.mixture and not run.stream.all("LEVEL")


def _better_than_first_modes(run: Run, estimation: Estimation, theirs: float) -> tuple[NDArray, float]:
    """As ``_better_modes``, without a .phi file: those whose modes are better than a search from ETA = 0 finds.

    They count only if the modes of that search give NONMEM's objective.
    """
    none = np.zeros(len(run.dataset.ids), bool), 0.0
    if abs(estimation.objective - theirs) <= SAME_OBJECTIVE or not _has_own_modes(run):
        return none
    fit = estimation.fit
    settings = fit.settings
    evaluator = Evaluator(fit.problem, settings.estimator.derivative_order, Numerics(settings.rtol, settings.solver))
    objective = approximation(evaluator, settings)
    with np.errstate(all="ignore"):
        value, _ = objective.evaluate(fit.predictor.theta)
    gain = float(fit.estimate.subject_ofv.sum() - value)
    if not abs(estimation.objective - gain - theirs) <= SAME_OBJECTIVE:
        return none
    at_first = Fit(fit.problem, settings, replace(fit.estimate, subject_ofv=objective.values))
    differences = estimation.objectives - replace(estimation, fit=at_first).objectives
    return np.abs(differences) > SAME_OBJECTIVE / 10, gain


def _better_modes(run: Run, estimation: Estimation, items: TableItems) -> tuple[NDArray, float]:
    """The individuals whose ETAs here have a higher joint density than those in NONMEM's .phi file.

    One counts only if our model gives NONMEM's objective for it at NONMEM's ETAs, so that a wrong model cannot pass for
    a better search. That objective is -2 log p(data, eta) + log det(OMEGA) - log det(ETC).

    The number is the sum of their objectives, less NONMEM's.
    """
    none = np.zeros(len(run.dataset.ids), bool), 0.0
    file = run.path.with_suffix(".phi")
    if not _has_own_modes(run):
        return none
    phi = [table.frame for table in read_tables(file) if table.problem == 1][-1]
    their_modes = phi.filter(regex=r"^ETA\(").to_numpy(float)
    if their_modes.shape != items.modes.shape:
        return none
    their_objectives = phi.iloc[:, -1].to_numpy(float)
    at_their_modes = items.individual_objective(their_modes)
    omega = estimation.values.omega
    varying = np.ix_(*[np.diag(omega) > 0] * 2)
    spreads = [np.linalg.slogdet(symmetric(row)[varying])[1] for row in phi.filter(regex=r"^ETC\(").to_numpy(float)]
    reproduced = at_their_modes + np.linalg.slogdet(omega[varying])[1] - spreads
    better = at_their_modes - items.individual_objective(items.modes) > SAME_OBJECTIVE / 10
    better &= np.abs(reproduced - their_objectives) < SAME_OBJECTIVE
    differences = estimation.objectives - their_objectives
    return better, float(differences[better].sum())


def _table_checks(run: Run, items: TableItems, kept: NDArray, other_items: TableItems | None = None) -> list[Check]:
    """Compare each table that NONMEM left, as far as it goes, on the individuals that are ``kept``.

    After a simulation, ``other_items`` are from other random numbers, and only the columns that are the same count.
    """
    checks = []
    for request in run.table_requests:
        if request.file is None or not run.path.with_name(request.file).is_file():
            continue
        subject = f"table {request.file}"
        theirs = read_tables(run.path.with_name(request.file))[0].frame
        places = [k for k, column in enumerate(request.columns) if column.item not in BY_SIMULATION]
        compared = request.with_columns(places)
        ours = items.table(compared)
        if theirs.shape[1] != len(request.columns) or len(theirs) > len(ours):
            shapes = f"it is {len(theirs)} by {theirs.shape[1]}, and ours is {len(ours)} by {len(request.columns)}"
            checks.append(Check(subject, False, shapes))
            continue
        is_random = np.zeros(len(places), bool)
        if other_items is not None:
            is_random = ~np.isclose(ours, other_items.table(compared), equal_nan=True).all(axis=0)
        rows = np.flatnonzero(kept[run.dataset.individuals[ours.index[: len(theirs)]]])
        worst = {}
        same_digits = {}
        for k in np.flatnonzero(~is_random):
            printed = pd.to_numeric(theirs.iloc[rows, places[k]], errors="coerce").to_numpy(float)
            column = compared.columns[k]
            own = ours.iloc[rows, k].to_numpy(float)
            differences = request.format.beyond_rounding(own, printed)
            worst[column] = _largest_difference(differences, printed, items.spread(column.item))
            if column.item in COUNTED and (is_counted := np.abs(printed) > 0).any():
                same_digits[column.label] = differences[is_counted] == 0
        check = _table_check(subject, worst, len(rows), run, items)
        if same_digits:
            counts = ", ".join(f"{label} {same.sum()} of {len(same)}" for label, same in same_digits.items())
            check = check._replace(finding=f"{check.finding}; with every printed digit the same: {counts}")
        checks.append(check)
    return checks


def _table_check(subject: str, worst: dict[Column, float], rows: int, run: Run, items: TableItems) -> Check:
    largest = max(worst.values(), default=0.0)
    differing = [column for column, size in worst.items() if size > SAME_VALUE]
    if not differing:
        return Check(
            subject, True, f"{len(worst)} columns on {rows} rows, within {largest:.1e} beyond their rounding", largest
        )
    finding = ", ".join(f"{column.label} by {worst[column]:.1e}" for column in differing)
    if run.last_step.kind in _SAMPLED and all(items.follows_eta(column.item) for column in differing):
        remark = "after this method NONMEM may take these at sampled ETAs, and ours are at the modes; the rest agree"
        return Check(subject, None, f"{finding}: {remark}", largest)
    return Check(subject, False, finding, largest)


def _largest_difference(differences: NDArray, theirs: NDArray, spread: float | None) -> float:
    """Relative to the size of each of their values, plus the ``spread`` or else the median size."""
    is_number = np.isfinite(theirs)
    sizes = np.abs(theirs[is_number])
    typical = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    typical = spread or typical
    relative = differences[is_number] / (sizes + typical)
    return float(np.nan_to_num(relative, nan=np.inf, posinf=np.inf).max(initial=0.0))


def _after_search(run: Run, estimation: Estimation, reported: Reported) -> list[Check]:
    subject = "objective from the initial values"
    tolerance = _objective_tolerance(run, SAME_OPTIMUM)
    difference = estimation.objective - reported.ofv
    if tolerance is None:
        checks = [Check(subject, None, "NONMEM's objective for this method is no likelihood")]
    else:
        finding = _beside(estimation.objective, reported.ofv) + "; not converged" * (not estimation.converged)
        checks = [Check(subject, difference <= tolerance, finding, difference)]

    declared = run.declarations.at(reported.values)
    theirs = flattened(declared.values)
    errors = standard_errors(estimation.covariance(flattened), declared)
    if reported.errors is not None and len(flattened(reported.errors)) == len(theirs):
        errors = np.where(flattened(reported.errors) > 0, flattened(reported.errors), errors)
    allowed = np.fmax(SAME_ESTIMATE * errors, SAME_ESTIMATE_WITHOUT_ERROR * np.abs(theirs))
    ours = flattened(estimation.values)
    apart = np.flatnonzero(estimated(declared) & (np.abs(ours - theirs) > allowed))
    if not len(apart):
        return [*checks, Check("estimates", True, "each is within a quarter of a standard error, or 5%")]
    names = element_names(declared.values)
    finding = ", ".join(f"{names[k]} {ours[k]:.4g} against {theirs[k]:.4g}" for k in apart[:5])
    finding += f", and {len(apart) - 5} more" * (len(apart) > 5)
    if tolerance is None:
        return [*checks, Check("estimates", None, f"{finding}; both are subject to Monte Carlo error")]
    if difference <= tolerance:
        return [*checks, Check("estimates", None, f"{finding}; ours fit the data at least as well")]
    return [*checks, Check("estimates", False, finding)]


def _of_standard_errors(run: Run, estimation: Estimation, reported: Reported) -> list[Check]:
    """Ours beside NONMEM's. They are judged only where a deterministic method ended at the same optimum."""
    if reported.errors is None:
        return []
    subject = "standard errors"
    ours = standard_errors(estimation.covariance(flattened), run.declarations)
    by_name = dict(zip(element_names(reported.errors), flattened(reported.errors), strict=True))
    names = np.array(element_names(estimation.values))
    theirs = np.array([by_name.get(name, np.nan) for name in names])
    compared = estimated(run.declarations) & (theirs > 0) & np.isfinite(ours)
    if not compared.any():
        return [Check(subject, None, "NONMEM has them, and we have none")] * bool(np.any(theirs > 0))
    changes = ours[compared] / theirs[compared] - 1
    worst = np.argmax(np.abs(changes))
    finding = f"{compared.sum()} differ by a median of {np.median(np.abs(changes)):.1%}"
    finding += f", and at most {changes[worst]:+.1%} ({names[compared][worst]})"
    if abs(changes[worst]) <= SAME_ERROR:
        return [Check(subject, True, finding, changes[worst])]
    if run.last_step.kind in _SAMPLED:
        return [Check(subject, None, f"{finding}; NONMEM's are subject to Monte Carlo error", changes[worst])]
    if abs(estimation.objective - reported.ofv) > SAME_OPTIMUM:
        return [Check(subject, None, f"{finding}; they are at different estimates", changes[worst])]
    return [Check(subject, False, finding, changes[worst])]
