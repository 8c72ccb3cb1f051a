"""A fit as a report, in text and in HTML."""

from __future__ import annotations

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pynlmeode.model.distributions import Levelled, Ordinal
from pynlmeode.model.language.formula import LINEAR_PREDICTOR
from pynlmeode.model.language.printing import as_text
from pynlmeode.model.transforms import IDENTITY, LOG, Kind
from pynlmeode.problem.parameters import Entry, Parameters
from pynlmeode.results.descriptions import descriptions

if TYPE_CHECKING:
    from pynlmeode.results.fit import Fit

Table = list[list[str]]  # the first row is the header
Fact = tuple[str, str]  # a heading and its text

RANDOM_KINDS = (Kind.SD, Kind.CORRELATION)
WIDTH = 100  # of wrapped text
COLUMNS = ["Estimate", "SE", "RSE %", "95% interval"]
LOWER_OFV = 0.5  # another optimum is lower if by more than this
SAME_OFV = 0.01  # searches that end this close have found the same optimum
LARGEST_VARIANCE = 50  # keeps exp(variance) finite; the CV is shown as ">9999" long before


@dataclass(frozen=True)
class Summary:
    """A report. ``str`` gives its text, and a notebook shows it as HTML."""

    title: str
    facts: list[Fact]
    tables: list[Table]
    warnings: list[str]
    notes: list[str]

    def __str__(self) -> str:
        lines = [self.title, *(f"  {heading:<12}{text}" for heading, text in self.facts)]
        for message in self.warnings:
            lines += ["", textwrap.fill(message, WIDTH, initial_indent="! ", subsequent_indent="  ")]
        widths = _column_widths(self.tables)
        for header, *body in self.tables:
            lines += ["", _text_row(header, widths)]
            lines += [_text_row([f"  {name}", *cells], widths) for name, *cells in body]
        if self.notes:
            lines += ["", *(textwrap.fill(note, WIDTH) for note in self.notes)]
        return "\n".join(lines)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        parts = [f"<h4>{escape(self.title)}</h4>"]
        parts += ["<table>", *(_html_row(fact, align="left") for fact in self.facts), "</table>"]
        parts += [f"<p><strong>{escape(message)}</strong></p>" for message in self.warnings]
        for header, *body in self.tables:
            parts += ["<table>", _html_row(header, "th"), *map(_html_row, body), "</table>"]
        parts += [f"<p><small>{escape(note)}</small></p>" for note in self.notes]
        return "".join(parts)


def _column_widths(tables: Sequence[Table]) -> dict[int, int]:
    """Room for the longest cell of each column in any of the tables, and two spaces."""
    widths: dict[int, int] = {}
    for table in tables:
        for row in table:
            for column, cell in enumerate(row):
                widths[column] = max(widths.get(column, 0), len(cell) + 2)
    return widths


def _text_row(row: Sequence[str], widths: dict[int, int]) -> str:
    name, *cells = row
    aligned = [cell.rjust(widths[column]) for column, cell in enumerate(cells, 1)]
    return "".join([name.ljust(widths[0]), *aligned]).rstrip()


def _html_row(row: Sequence[str], tag: str = "td", align: str = "right") -> str:
    """The first cell is aligned left, and the others as ``align`` says."""
    cells = []
    for column, cell in enumerate(row):
        side = align if column else "left"
        cells.append(f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>')
    return f"<tr>{''.join(cells)}</tr>"


def number(value: float, digits: int = 4) -> str:
    """To this many significant digits, with trailing zeros; blank for NaN."""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e7 else f"{value:#.{digits}g}"


def percent(fraction: float) -> str:
    """To one decimal, without the sign %; blank for NaN."""
    if math.isnan(fraction):
        return ""
    return f"{100 * fraction:.1f}" if abs(fraction) < 100 else ">9999"


def p_value_text(p: float) -> str:
    """To four decimals; blank for NaN."""
    if math.isnan(p):
        return ""
    return "<0.0001" if p < 1e-4 else f"{p:.4f}"


def _count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def summarise(fit: Fit) -> Summary:
    """The report of a fit."""
    estimator = fit.settings.estimator
    mixed = bool(fit.problem.parameters.blocks)

    estimates = fit.estimates
    shrinkage = fit.shrinkage
    tables = [
        _fixed_effects(fit, estimates),
        _random_effects(fit, estimates, shrinkage),
        _residual_error(fit, estimates),
        _classes(fit, estimates),
    ]
    described = descriptions(fit.problem.parameters)
    for _, *body in tables:
        for row in body:
            row[0] = described[row[0]].heading
    notes = []
    if not math.isnan(fit.condition_number):
        source = "as in R's nlme" if estimator.follows_r else f"{fit.settings.covariance} estimate"
        notes.append(f"Standard errors: {source}. Condition number {fit.condition_number:.3g}.")
    if mixed and (note := _note_on_effects(fit.problem.parameters, shrinkage["residual"])):
        notes.append(note)
    facts = [*_model_facts(fit), *_data_facts(fit), *_search_facts(fit)]
    return Summary(_title(fit), facts, [table for table in tables if len(table) > 1], fit.messages, notes)


def _note_on_effects(parameters: Parameters, residual_shrinkage: float) -> str:
    sentences = []
    effects = [effect for block in parameters.blocks for effect in block.effects]
    if any(parameters.transforms[effect.parameter] is not IDENTITY for effect in effects):
        sentences.append("Random effects are on the transformed scale.")
    if not math.isnan(residual_shrinkage):  # only normal responses have it
        sentences.append(f"Residual shrinkage {percent(residual_shrinkage)}%.")
    return " ".join(sentences)


def _title(fit: Fit) -> str:
    estimator = fit.settings.estimator
    linear = fit.initial_model.is_linear
    kind = "mixed-effects model" if fit.problem.parameters.blocks else "model"
    method = estimator.title
    if estimator.follows_r:
        criterion = "REML" if fit.settings.reml else "ML"
        method = criterion if linear else f"{method} ({criterion})"  # a linear model needs no approximation
    return f"{'Linear' if linear else 'Nonlinear'} {kind} fitted by {method}"


def _model_facts(fit: Fit) -> list[Fact]:
    model = fit.initial_model
    facts = []
    formulas = [model.formula] if isinstance(model.formula, str) else model.formula.values()
    if model.is_linear:
        formulas = [f"{as_text(model.endpoints[0].response)} ~ {model.parameters[LINEAR_PREDICTOR].terms}"]
    distributions = fit.problem.parameters.distributions
    for endpoint, formula, distribution in zip(model.endpoints, formulas, distributions, strict=True):
        heading = "Model" if endpoint.key is None else f"{model.endpoint} {endpoint.key}"
        text = " ".join(formula.split())
        if isinstance(endpoint.error, str):
            text += f", {endpoint.error} error"
        elif endpoint.error is not None:  # a stated distribution has no error model
            text += f", {type(endpoint.error).__name__}"
        facts.append((heading, text))
        if isinstance(distribution, Levelled):
            separator = " < " if isinstance(distribution, Ordinal) else ", "
            facts.append(("Levels", separator.join(distribution.labels)))
    if model.correlation is not None:
        facts.append(("Residuals", f"{type(model.correlation).__name__} {model.correlation.form}"))
    if fit.problem.states:
        text = ", ".join(model.states)
        if dosed := fit.problem.schedule.dosing:
            events = fit.problem.observations.events
            doses = int(np.sum(events.dose + events.addl))
            text += f"; {_count(doses, 'dose')} into {', '.join(dosed)}"
        facts.append(("States", text))
    return facts


def _data_facts(fit: Fit) -> list[Fact]:
    text = _count(fit.nobs, "observation")
    if fit.n_censored:
        text += f" ({fit.n_censored} censored)"
    if groups := [f"{len(table):,} {level}" for level, table in fit.predictor.effects.items()]:
        text += f"; groups: {', '.join(groups)}"
    facts = [("Data", text)]

    observations = fit.problem.observations
    unused = {"with no response": observations.missing, "of other endpoints": observations.other_endpoints}
    if left_out := [f"{_count(len(rows), 'row')} {why}" for why, rows in unused.items() if len(rows)]:
        facts.append(("Left out", ", ".join(left_out)))
    return facts


def _search_facts(fit: Fit) -> list[Fact]:
    if fit.converged:
        state = "converged"
    elif fit.settings.max_iter:
        state = "NOT CONVERGED"
    else:
        state = "none: these are the starting values"
    effort = f"{_count(fit.iterations, 'iteration')}, {_count(fit.evaluations, 'evaluation')}, {fit.seconds:.2g} s"
    facts = [
        ("Objective", f"OFV {fit.ofv:.3f}   log-likelihood {fit.llf:.3f}   AIC {fit.aic:.2f}   BIC {fit.bic:.2f}"),
        ("Search", f"{state} ({effort})"),
    ]
    if error := fit.estimate.ofv_error:
        facts.insert(1, ("", f"Monte Carlo error of the OFV {error:.2g}, with seed {fit.settings.seed}"))
    if fit.priors:
        facts.append(
            ("Priors", f"on {', '.join(fit.priors)}; {fit.penalty:.3f} of the OFV, and not in the other three")
        )
    if fit.settings.multistart > 1:
        same = sum(abs(ofv - fit.ofv) < SAME_OFV for ofv in fit.estimate.attempts)
        facts.append(("Starts", f"{same} of {len(fit.estimate.attempts)} reached this objective"))
    for row, (ofv, *_) in enumerate(fit.estimate.other_optima, 1):
        # A lower optimum is passed over only for its slow absorption.
        other = "a flip-flop twin" if ofv < fit.ofv - LOWER_OFV else "another optimum"
        facts.append(("Also fits", f"{other}, with OFV about {ofv:.0f}: pn.refit(fit, start=fit.optima.iloc[{row}])"))
    return facts


def _row(entry: Entry, estimates: pd.DataFrame) -> list[str]:
    """A parameter's name, and its cells under ``COLUMNS``."""
    estimate, se, rse, lower, upper = estimates.loc[entry.name]
    interval = "" if math.isnan(lower) else f"{number(lower)} to {number(upper)}"
    return [entry.name, number(estimate), "held" if entry.held else number(se, 3), percent(rse / 100), interval]


def _fixed_effects(fit: Fit, estimates: pd.DataFrame) -> Table:
    """With tests of the covariates' coefficients; under R's conventions, of every coefficient, with its df."""
    parameters = fit.problem.parameters
    header = ["Fixed effects", *COLUMNS]
    rows = {entry.name: _row(entry, estimates) for entry in parameters.table if entry.kind is Kind.FIXED}
    as_r = fit.settings.estimator.follows_r
    tested = [c for c in parameters.fixed if not c.held and (c.column.name or as_r)]
    if tested and fit.settings.covariance and fit.settings.max_iter:
        header += ["df", "p"] if as_r else ["p"]
        tests = fit.t_table()
        for coefficient in tested:
            if as_r:
                rows[coefficient.name].append(f"{tests.at[coefficient.label, 'df']:.0f}")
            transformed = coefficient.label != coefficient.name  # then the test is not of the value shown being 0
            rows[coefficient.name].append("" if transformed else p_value_text(tests.at[coefficient.label, "p"]))
    return [header, *rows.values()]


def lognormal_cv(parameters: Parameters, estimates: pd.DataFrame) -> dict[str, float]:
    """By the name of its SD, each log-normal parameter's coefficient of variation, sqrt(exp(SD^2) - 1)."""
    cv = {}
    for entry in parameters.table:
        if entry.kind is Kind.SD:
            effect = parameters.effects(parameters.blocks[entry.block].level)[entry.effects[0]]
            if parameters.transforms[effect.parameter] is LOG and not effect.column.name:
                variance = estimates.at[entry.name, "estimate"] ** 2
                cv[entry.name] = math.sqrt(math.expm1(min(variance, LARGEST_VARIANCE)))
    return cv


def _random_effects(fit: Fit, estimates: pd.DataFrame, shrinkage: pd.Series) -> Table:
    """With each SD's shrinkage, and for a log-normal parameter its CV."""
    parameters = fit.problem.parameters
    entries = [entry for entry in parameters.table if entry.kind in RANDOM_KINDS]
    cv = lognormal_cv(parameters, estimates)
    extra = {"CV %": cv, "Shrinkage %": shrinkage} if cv else {"Shrinkage %": shrinkage}
    table = [["Random effects", *COLUMNS, *extra]]
    for entry in entries:
        row = _row(entry, estimates)
        if entry.kind is Kind.SD:
            row += [percent(column.get(entry.name, math.nan)) for column in extra.values()]
        table.append(row)
    return table


def _classes(fit: Fit, estimates: pd.DataFrame) -> Table:
    """A mixture's shares, and how many subjects most probably belong to each class."""
    entries = [entry for entry in fit.problem.parameters.table if entry.kind is Kind.SHARE]
    table = [["Classes", *COLUMNS, "Subjects"]]
    for k, entry in enumerate(entries):
        table.append([*_row(entry, estimates), str(np.count_nonzero(fit.estimate.most_probable_classes == k))])
    return table


def _residual_error(fit: Fit, estimates: pd.DataFrame) -> Table:
    others = (Kind.FIXED, *RANDOM_KINDS, Kind.SHARE)
    entries = [entry for entry in fit.problem.parameters.table if entry.kind not in others]
    return [["Residual error", *COLUMNS], *(_row(entry, estimates) for entry in entries)]
