"""A fit as a report, in text and in HTML."""

from __future__ import annotations

import math
import textwrap
from dataclasses import dataclass
from html import escape
from typing import TYPE_CHECKING

import numpy as np

from pynlmeode.model.transforms import LOG
from pynlmeode.results.estimate import METHODS

if TYPE_CHECKING:
    from pynlmeode.results.fit import Fit

Table = list[list[str]]  # the first row is the header


@dataclass(frozen=True)
class Summary:
    """A report. ``str`` gives its text, and a notebook shows it as HTML."""

    title: str
    facts: list[tuple[str, str]]
    tables: list[Table]
    warnings: list[str]
    notes: list[str]

    def __str__(self) -> str:
        lines = [self.title, *(f"  {name:<12}{text}" for name, text in self.facts)]
        for message in self.warnings:
            lines += ["", textwrap.fill(message, 100, initial_indent="! ", subsequent_indent="  ")]
        rows = [row for table in self.tables for row in table]
        widths = [max(len(row[k]) + 2 for row in rows if k < len(row)) for k in range(max(map(len, rows), default=0))]
        for table in self.tables:
            lines.append("")
            for k, (name, *cells) in enumerate(table):
                first = ("  " * bool(k) + name).ljust(widths[0])
                lines.append(
                    (
                        first + "".join(cell.rjust(width) for cell, width in zip(cells, widths[1:], strict=False))
                    ).rstrip()
                )
        return "\n".join([*lines, *["" for _ in self.notes[:1]], *(textwrap.fill(note, 100) for note in self.notes)])

    __repr__ = __str__

    def _repr_html_(self) -> str:
        def row(cells: list[str] | tuple[str, ...], tag: str = "td", align: str = "right") -> str:
            sides = ["left", *[align] * len(cells)]
            return "".join(
                [
                    "<tr>",
                    *(f'<{tag} style="text-align:{s}">{escape(c)}</{tag}>' for c, s in zip(cells, sides, strict=False)),
                    "</tr>",
                ]
            )

        parts = [f"<h4>{escape(self.title)}</h4><table>", *(row(fact, align="left") for fact in self.facts), "</table>"]
        parts += [f"<p><strong>{escape(message)}</strong></p>" for message in self.warnings]
        for header, *body in self.tables:
            parts += ["<table>", row(header, "th"), *map(row, body), "</table>"]
        return "".join([*parts, *(f"<p><small>{escape(note)}</small></p>" for note in self.notes)])


def number(value: float, digits: int = 4) -> str:
    """To this many significant digits, with trailing zeros; blank for NaN."""
    if math.isnan(value):
        return ""
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e7 else f"{value:#.{digits}g}"


def _percent(fraction: float) -> str:
    return "" if math.isnan(fraction) else f"{100 * fraction:.1f}" if abs(fraction) < 100 else ">9999"


def _count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def _facts(fit: Fit) -> list[tuple[str, str]]:
    model, problem = fit.model, fit.problem
    observations, facts = problem.observations, []
    for endpoint, text in zip(
        model.endpoints, [model.formula] if isinstance(model.formula, str) else model.formula.values(), strict=True
    ):
        error = f"{endpoint.error} error" if isinstance(endpoint.error, str) else type(endpoint.error).__name__
        facts.append(
            (
                "Model" if endpoint.key is None else f"{model.endpoint} {endpoint.key}",
                f"{' '.join(text.split())}, {error}",
            )
        )
    if model.correlation is not None:
        facts.append(("Residuals", f"{type(model.correlation).__name__} {model.correlation.form}"))
    if problem.states:
        doses, dosed = int(np.sum(observations.events.dose + observations.events.addl)), list(problem.schedule.dosing())
        facts.append(
            (
                "States",
                ", ".join(model.states) + (f"; {_count(doses, 'dose')} into {', '.join(dosed)}" if dosed else ""),
            )
        )
    counts = [_count(fit.nobs, "observation") + (f" ({fit.n_censored} censored)" if fit.n_censored else "")]
    counts += [f"{len(table):,} {name}" for name, table in fit.predictor.effects.items()]
    facts.append(("Data", counts[0] + (f"; groups: {', '.join(counts[1:])}" if counts[1:] else "")))
    left_out = {"with no response": len(observations.missing), "of other endpoints": len(observations.other_endpoints)}
    if any(left_out.values()):
        facts.append(
            ("Left out", ", ".join(f"{_count(count, 'row')} {why}" for why, count in left_out.items() if count))
        )
    facts.append(
        ("Objective", f"OFV {fit.ofv:.3f}   log-likelihood {fit.llf:.3f}   AIC {fit.aic:.2f}   BIC {fit.bic:.2f}")
    )
    effort = f"{_count(fit.iterations, 'iteration')}, {_count(fit.evaluations, 'evaluation')}, {fit.seconds:.2g} s"
    state = (
        "converged"
        if fit.converged
        else "NOT CONVERGED"
        if fit.settings.max_iter
        else "none: these are the starting values"
    )
    facts.append(("Search", f"{state} ({effort})"))
    if fit.settings.multistart > 1:
        same = sum(abs(ofv - fit.ofv) < 0.01 for ofv in fit.estimate.attempts)
        facts.append(("Starts", f"{same} of {len(fit.estimate.attempts)} reached this objective"))
    return facts


def summarise(fit: Fit) -> Summary:
    parameters, estimates, settings = fit.problem.parameters, fit.estimates, fit.settings
    held, shrinkage = dict(zip(parameters.names, parameters.held, strict=True)), fit.shrinkage
    header = ["Estimate", "SE", "RSE %", "95% interval"]

    def row(name: str) -> list[str]:
        estimate, se, rse, lower, upper = estimates.loc[name]
        interval = "" if math.isnan(lower) else f"{number(lower)} to {number(upper)}"
        return [name, number(estimate), "held" if held[name] else number(se, 3), _percent(rse / 100), interval]

    fixed = [["Fixed effects", *header], *(row(c.name) for c in parameters.fixed)]
    tested = [c for c in parameters.fixed if not c.held and (c.column.name or fit.method == "lb")]
    if tested and settings.covariance and settings.max_iter:
        tests = fit.t_table().drop(columns=[] if fit.method == "lb" else "df")
        fixed[0] += ["df", "p"] if "df" in tests else ["p"]
        for line, c in zip(fixed[1:], parameters.fixed, strict=True):
            if c in tested:
                p = tests.at[c.label, "p"]
                line += [f"{tests.at[c.label, 'df']:.0f}"] if "df" in tests else []
                line.append("" if math.isnan(p) or c.label != c.name else "<0.0001" if p < 1e-4 else f"{p:.4f}")
    random = [["Random effects", *header, "CV %", "Shrinkage %"]]
    for block in parameters.blocks:
        for name, effect in zip(block.names, block.effects, strict=False):
            lognormal = parameters.transforms[effect.parameter] is LOG and not effect.column.name
            cv = math.sqrt(math.expm1(min(estimates.at[name, "estimate"] ** 2, 50))) if lognormal else math.nan
            random.append([*row(name), _percent(cv), _percent(shrinkage[name])])
        random += map(row, block.names[block.size :])
    if not any(line[5:6] != [""] for line in random[1:] if len(line) > 5):
        random = [line[:5] + line[6:] for line in random]
    residual = [["Residual error", *header], *(row(c.name) for c in parameters.residual)]

    notes = []
    if not math.isnan(fit.condition_number):
        kind = "as in R's nlme" if fit.method == "lb" else f"{settings.covariance} estimate"
        notes.append(f"Standard errors: {kind}. Condition number {fit.condition_number:.3g}.")
    if parameters.blocks:
        notes.append(
            f"Random effects are on the transformed scale. Residual shrinkage {_percent(shrinkage['residual'])}%."
        )
    criterion = f" ({'REML' if settings.reml else 'ML'})" if fit.method == "lb" else ""
    title = f"Nonlinear {'mixed-effects ' * bool(parameters.blocks)}model fitted by {METHODS[fit.method]}{criterion}"
    return Summary(
        title, _facts(fit), [table for table in (fixed, random, residual) if len(table) > 1], fit.messages, notes
    )
