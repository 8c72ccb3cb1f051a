"""The design columns of formulas, learnt from the fitted data and kept as expressions, so that new data reuses them."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from itertools import product

import numpy as np
from numpy.typing import NDArray
from pandas.api.types import infer_dtype

from pynlmeode.errors import DataError, ModelError
from pynlmeode.model import contrasts as contrast
from pynlmeode.model.fitted import LearntCoding
from pynlmeode.model.language.expression import ONE, ZERO, Expr, add, level, mul, names, symbol, walk
from pynlmeode.model.language.factors import Factor
from pynlmeode.model.language.formula import LINEAR_PREDICTOR, Terms
from pynlmeode.model.language.parser import suggest
from pynlmeode.problem.columns import Columns
from pynlmeode.problem.splines import spline_basis

MAX_COLUMNS = 2000
# A column of length 1 is aliased if it lies this close to the span of the columns before it.
ALIASED_DISTANCE = 1e-9
ALIASED_WEIGHT = 1e-6  # the message names the earlier columns that have at least this weight in it
MAX_POLYNOMIAL_LEVELS = 95  # as in R: past it, orthogonal polynomials cannot be computed accurately

Named = tuple[str, Expr]  # a variable's column: its name and its value


@dataclass(frozen=True)
class Column:
    """One column of a design matrix, named as formulaic names it. The intercept's name and term are empty."""

    name: str
    term: str
    expr: Expr


class Coding:
    """Learns from these ``rows`` of the data: the levels of factors, centres, polynomials and knots.

    What an ``earlier`` fit has learnt is not learnt again. ``levels`` has the labels of each column that the model
    takes as categories, and ``labels`` those of the columns that it only tests against text.
    ``contrasts`` are the model's.
    """

    def __init__(
        self,
        columns: Columns,
        rows: NDArray,
        earlier: LearntCoding | None = None,
        contrasts: Mapping[str, contrast.Contrast] | None = None,
    ) -> None:
        self._columns = columns
        self._rows = rows
        self.earlier = earlier or LearntCoding()
        self.levels: dict[Expr, list[str]] = {}
        self.labels = {column: list(seen) for column, seen in self.earlier.labels.items()}
        self.measured = set(self.earlier.measured)  # columns taken as numbers, with no test that might handle a code
        self.series = self.earlier.series
        self._factor_levels = dict(self.earlier.levels)
        self._centred = dict(self.earlier.centred)
        self._strata = dict(self.earlier.strata)
        self._ordered = list(self.earlier.ordered)
        self._contrasts = contrasts or {}

    def learnt(self) -> LearntCoding:
        """All that is needed to code other data in the same way."""
        return LearntCoding(
            levels=dict(self._factor_levels),
            centred=dict(self._centred),
            strata=dict(self._strata),
            labels={column: tuple(seen) for column, seen in (self.levels | self.labels).items()},
            measured=tuple(sorted(self.measured)),
            series=self.series,
            ordered=tuple(self._ordered),
        )

    def design(self, terms: Terms, parameter: str) -> list[Column]:
        """A formula's columns, by R's rule for factors.

        A factor is coded by its contrasts if the model has its margin, the term without it; else by all its levels.
        """
        if parameter == LINEAR_PREDICTOR:
            terms = self._with_logical_factors(terms)
        present = {frozenset(term) for term in terms.terms}
        design: list[Column] = []
        for term in terms.terms:
            by_factor = []
            for factor in term:
                if self._is_categorical(factor):
                    margin = frozenset(term) - {factor}
                    by_factor.append(self._categorical(factor, by_contrasts=margin in present))
                    present.add(margin)  # a full set of levels spans its margin
                else:
                    by_factor.append(self._numeric(factor))
            if len(design) + math.prod(map(len, by_factor)) > MAX_COLUMNS:
                raise ModelError(f"The formula for {parameter} has more than the limit of {MAX_COLUMNS} coefficients.")
            term_name = ":".join(factor.name for factor in term)
            for backward in product(*by_factor[::-1]):  # the first factor varies fastest, as in R
                parts = backward[::-1]
                name = ":".join(name for name, _ in parts)
                design.append(Column(name, term_name, reduce(mul, [expr for _, expr in parts], ONE)))
        return design

    def _with_logical_factors(self, terms: Terms) -> Terms:
        """To R a logical is a factor. As 0 and 1 it gives the same model, unless a term lacks the margin for it."""
        present = {frozenset(term) for term in terms.terms}
        without_margin = {
            factor for term in terms.terms for factor in term if frozenset(term) - {factor} not in present
        }
        as_factors = {factor: replace(factor, kind="factor") for factor in without_margin if self._is_logical(factor)}
        if not as_factors:
            return terms
        return replace(terms, terms=tuple(tuple(as_factors.get(one, one) for one in term) for term in terms.terms))

    def _is_logical(self, factor: Factor) -> bool:
        """Whether it is a column of True and False, or a test such as ``I(age > 9)``."""
        if factor.kind == "column":
            name = factor.expr.value
            return name in self._columns.data.columns and infer_dtype(self._columns.series(name)) == "boolean"
        return factor.logical

    def refuse_unknown_contrasts(self, factors: Sequence[Factor]) -> None:
        """A misspelt key would otherwise leave its factor with the default contrasts."""
        for key in self._contrasts:
            known = [*(factor.name for factor in factors), *self._columns.data.columns]
            if key not in (contrast.OTHER_FACTORS, contrast.ORDERED_FACTORS, *known):
                raise ModelError(f"contrasts names {key!r}, which is not a column of the data.{suggest(key, known)}")

    def refuse_aliased(self, design: Sequence[Column], parameter: str) -> None:
        """Refuse the first column that is a combination of those before it, by a QR factorisation."""
        if all(column.expr is ONE for column in design):
            return
        matrix = np.column_stack([self._values(column.expr, column.name) for column in design])
        norms = np.linalg.norm(matrix, axis=0)
        padding = np.zeros((len(design), len(design)))  # so that the triangle is square, however few the rows
        triangle = np.asarray(np.linalg.qr(np.vstack([matrix / np.where(norms, norms, 1), padding]), "r"))
        is_aliased = np.abs(np.diag(triangle)) < ALIASED_DISTANCE
        if not is_aliased.any():
            return
        k = int(np.argmax(is_aliased))
        weights = np.linalg.lstsq(triangle[:k, :k], triangle[:k, k])[0]
        others = [design[j].name or "the intercept" for j in range(k) if abs(weights[j]) > ALIASED_WEIGHT]
        cause = f"is aliased with {', '.join(others)}" if others else "is zero on every row"
        raise DataError(f"{parameter}.{design[k].name} cannot be estimated: it {cause}. Remove it from the formula.")

    def endpoint_strata(self, endpoint: str | None, groups: Sequence[str], rows: NDArray) -> dict[str, Expr]:
        """``strata`` for the variance function of one endpoint, which is measured on these rows."""
        key = (endpoint, tuple(groups))
        if key not in self._strata:
            self._strata[key] = self.strata(groups, rows)
        return dict(self._strata[key])

    def strata(self, groups: Sequence[str], rows: NDArray) -> dict[str, Expr]:
        """An indicator for each combination of these columns that the rows hold, in order of appearance."""
        for name in groups:
            if name not in self._columns.data.columns:
                raise DataError(
                    f"A variance function's strata are columns of the data, and {name!r} is none."
                    f"{suggest(name, self._columns.data.columns)} For a stratum that is worked out, add its column "
                    'first, as in data.assign(EARLY=data.TIME < 2) with form="~ 1 | EARLY".'
                )
            self._levels(symbol(name), name, rows)
        columns = [symbol(name) for name in groups]
        codes, labels = zip(*map(self._columns.codes, columns), strict=True)
        combinations, first_rows = np.unique(np.column_stack(codes)[rows], axis=0, return_index=True)
        strata = {}
        for combination in combinations[np.argsort(first_rows)]:
            texts = [own[code] for own, code in zip(labels, combination, strict=True)]
            strata["*".join(texts)] = reduce(mul, map(level, columns, texts))
        return strata

    def refuse_new_levels(self, columns: Columns, rows: NDArray, used: Sequence[Expr]) -> None:
        """Refuse a label that the fit has not seen, in any column whose levels the ``used`` leaves test."""
        known = self.levels | self.labels
        tested = {leaf.args[0] for leaf in used if leaf.op == "level"}
        for expr in tested & known.keys():
            codes, labels = columns.codes(expr)
            is_new = np.array([*(text not in known[expr] for text in labels), False])  # the last is for missing values
            new_rows = rows[is_new[codes[rows]]]
            if len(new_rows):
                raise DataError(
                    f"{names([expr])[0]} has the level {labels[codes[new_rows[0]]]!r} at {columns.place(new_rows)}, "
                    f"which the fit has not seen. Its levels are {known[expr]}."
                )

    def _values(self, expr: Expr, name: str) -> NDArray:
        return self._columns.finite(expr, self._rows, name)

    def _levels(self, expr: Expr, name: str, rows: NDArray) -> list[str]:
        """The levels on these rows, none of which may be missing. They are added to ``levels``."""
        codes, _ = self._columns.codes(expr)
        self._columns.require(expr, rows, np.where(codes[rows] < 0, np.nan, 0), name)
        found = self._columns.levels(expr, rows)
        self.levels[expr] = list(dict.fromkeys([*self.levels.get(expr, ()), *found]))
        return found

    def _is_categorical(self, factor: Factor) -> bool:
        if factor.kind != "column":
            return factor.kind == "factor"
        if factor.expr.value in self.earlier.measured:
            return False
        return factor.expr in self.earlier.levels or self._columns.is_text(factor.expr.value)

    def _categorical(self, factor: Factor, by_contrasts: bool) -> list[Named]:
        """A factor's contrasts, or else an indicator for each level."""
        name = factor.name
        x = factor.expr
        if x not in self._factor_levels:
            self._factor_levels[x] = tuple(self._levels(x, name, self._rows))
            if x.op == "symbol" and getattr(self._columns.series(x.value).dtype, "ordered", False):
                self._ordered.append(x.value)
        levels = _in_stated_order(factor, self._factor_levels[x])
        if len(levels) - by_contrasts > MAX_COLUMNS:
            raise ModelError(f"The factor {name} needs more than the limit of {MAX_COLUMNS} coefficients.")
        if not by_contrasts:
            return [(f"{name}[{text}]", level(x, text)) for text in levels]
        if len(levels) < 2:
            raise DataError(
                f"The factor {name} has only the level {levels[0]!r}. Remove it from the formula; or, to predict "
                f"for one level from a model that has not been fitted, write a test such as I({name} == "
                f"{levels[0]!r})."
            )
        chosen = self._contrast_of(factor)
        if chosen == contrast.POLYNOMIAL and len(levels) > MAX_POLYNOMIAL_LEVELS:
            raise ModelError(
                f"Polynomial contrasts take at most {MAX_POLYNOMIAL_LEVELS} levels, and {name} has {len(levels)}. "
                f'Give contrasts={{"{name}": "contr.treatment"}}.'
            )
        found = []
        for label, weights in contrast.contrast_matrix(chosen, levels, name, factor.base).items():
            parts = [float(weights[k]) * level(x, levels[k]) for k in np.flatnonzero(weights)]
            found.append((f"{name}[{label}]", reduce(add, parts, ZERO)))
        return found[: factor.columns or None]

    def _contrast_of(self, factor: Factor) -> contrast.Contrast:
        """From the narrowest statement that covers the factor. ``ordered(x)`` asks for polynomials by itself."""
        given = self._contrasts
        column = factor.expr.value if factor.expr.op == "symbol" else None
        if stated := factor.contrast or given.get(factor.name) or given.get(column or ""):
            return stated
        if factor.ordered:
            return given.get(contrast.ORDERED_FACTORS, contrast.POLYNOMIAL)
        if column in self._ordered and contrast.ORDERED_FACTORS in given:
            return given[contrast.ORDERED_FACTORS]
        return given.get(contrast.OTHER_FACTORS, contrast.TREATMENT)

    def _numeric(self, factor: Factor) -> list[Named]:
        name = factor.name
        x = factor.expr
        if name in self._contrasts:
            raise ModelError(f"contrasts names {name!r}, which holds numbers. Write factor({name}) in the formula.")
        has_test = any(node.op in ("lt", "le", "eq", "level") for node in walk([x]))
        if not has_test:
            for column in names([x]):
                if column in self._columns.data.columns:
                    self._columns.refuse_missing_code(column, self._rows)
                    self.measured.add(column)
        if factor.kind in ("column", "numeric"):
            return [(name, x)]
        if factor.kind == "raw_poly":
            return _numbered(name, [x**k for k in range(1, factor.degree + 1)])
        if factor not in self._centred:
            self._centred[factor] = tuple(self._learn(factor))
        return list(self._centred[factor])

    def _learn(self, factor: Factor) -> list[Named]:
        """The columns of ``center()``, ``scale()``, ``poly()`` or a spline on this data."""
        name = factor.name
        values = self._values(factor.expr, name)
        if factor.kind in ("ns", "bs"):
            return _numbered(name, spline_basis(factor, values))
        if len(np.unique(values)) <= factor.degree:
            raise DataError(f"{name} needs more than {factor.degree} different values.")
        if factor.kind == "poly":
            return _numbered(name, self._orthonormal_polynomials(factor, values))
        unit = values.std(ddof=1) if factor.kind == "scale" else 1
        return [(name, (factor.expr - values.mean()) / unit)]

    def _orthonormal_polynomials(self, factor: Factor, values: NDArray) -> list[Expr]:
        """By the recurrence p[k+1] = (x - a) p[k] - p[k-1] |p[k]|^2 / |p[k-1]|^2 (Kennedy and Gentle 1980, 8.5)."""
        polynomials = [ZERO, ONE]
        squared_norms = [1.0, float(len(values))]
        for _ in range(factor.degree):
            centre = values @ self._values(polynomials[-1], factor.name) ** 2 / squared_norms[-1]
            ratio = squared_norms[-1] / squared_norms[-2]
            polynomials.append((factor.expr - centre) * polynomials[-1] - polynomials[-2] * ratio)
            squared_norms.append(np.sum(self._values(polynomials[-1], factor.name) ** 2))
        return [p / np.sqrt(norm) for p, norm in zip(polynomials[2:], squared_norms[2:], strict=True)]


def _numbered(name: str, columns: Sequence[Expr]) -> list[Named]:
    return [(f"{name}[{k}]", column) for k, column in enumerate(columns, 1)]


def _in_stated_order(factor: Factor, found: Sequence[str]) -> list[str]:
    """The levels that the data has, in the order that ``factor(levels=)`` and ``relevel`` give them."""
    levels = list(found)
    if factor.levels:
        if unlisted := [text for text in found if text not in factor.levels]:
            raise DataError(f"The data has the level {unlisted[0]!r}, which {factor.name} does not list. Add it.")
        levels = [text for text in factor.levels if text in found]
    reference = factor.reference
    if reference is None:
        return levels
    if isinstance(reference, int) and reference <= len(levels):
        reference = levels[reference - 1]
    if reference not in levels:
        raise DataError(f"{factor.name}: the data has no level {reference!r}. Its levels are {levels[:20]}.")
    return [str(reference), *(text for text in levels if text != reference)]
