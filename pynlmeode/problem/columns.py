"""The values of expressions on the rows of a data frame."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import USUAL_CODES, as_numbers, place, series, used_categories
from pynlmeode.errors import DataError
from pynlmeode.model.language.expression import Expr, evaluate, label, names, symbol
from pynlmeode.model.language.parser import suggest
from pynlmeode.problem.collation import english_order

_MISSING_LABELS = ("", ".")
_NUMERIC_TYPES = ("integer", "floating", "mixed-integer-float", "boolean", "empty")  # of pandas' infer_dtype
_MOST_NUMBERED_CATEGORIES = 10  # text with more different numbers than this is a measurement, stored wrongly


def _in_order(values: Any) -> tuple[NDArray, Iterable[Any]]:
    """The codes of a Series or an array (-1 if missing), and the sorted values that they stand for."""
    if not isinstance(values.dtype, pd.CategoricalDtype):
        return pd.factorize(values, sort=True)
    codes, positions = used_categories(values, sort=True)
    categories = values.dtype.categories.tolist()
    return codes, [categories[k] for k in positions.tolist()]


class Columns:
    """Reads each column once. Whatever is missing is NaN until ``require`` is asked about it.

    ``subject`` names the columns that identify a subject in messages. ``by_code_point`` sorts text as Python does.
    """

    def __init__(self, data: pd.DataFrame, subject: Sequence[str], by_code_point: bool = False) -> None:
        self.data = data
        self.subject = subject
        self.text_order = str if by_code_point else english_order
        self._series: dict[str, pd.Series] = {}
        self._values: dict[Expr, NDArray] = {}
        self._given_numbers: dict[str, NDArray] = {}
        self._codes: dict[Expr, tuple[NDArray, list[str]]] = {}

    def check(self, name: str) -> None:
        """Raise a DataError unless the data has this column."""
        if name not in self.data.columns:
            raise DataError(
                f"{name!r} is not a column of the data, nor a state, a defined name or a parameter."
                f"{suggest(name, self.data.columns)} If it is a parameter, name it in start or fixed."
            )

    def series(self, name: str) -> pd.Series:
        """A column as it is. It is kept, since pandas makes a new Series each time, which a small fit would feel."""
        if name not in self._series:
            self._series[name] = series(self.data, name)
        return self._series[name]

    def place(self, rows: NDArray) -> str:
        """Where these rows are, for a message: their labels and their subjects."""
        return place(self.data, self.subject, np.unique(rows))

    def replace(self, name: str, values: Any) -> None:
        """Use these values for a column; the caller's frame is not touched."""
        self.data = self.data.copy(deep=False)
        self.data[name] = getattr(values, "array", values)
        self._series.clear()
        self._values.clear()
        self._codes.clear()

    def read_as(self, name: str, numbers: NDArray) -> None:
        """Take these as the numbers of a column that has words. A test against a word still sees the words."""
        self._given_numbers[name] = numbers

    def leaf(self, leaf: Expr) -> NDArray:
        """On each row, a column's number, or a test such as ``SEX == "F"`` as 1 or 0; NaN if it is missing."""
        if leaf.op == "symbol" and leaf.value in self._given_numbers:
            return self._given_numbers[leaf.value]
        if leaf not in self._values:
            if leaf.op == "level":
                codes, labels = self.codes(leaf.args[0])
                matches = [1.0 if text == leaf.value else 0.0 for text in labels]
                self._values[leaf] = np.array([*matches, np.nan])[codes]  # the code -1 takes the NaN
            elif leaf.value == "pi" and "pi" not in self.data.columns:  # as in R, a column of that name comes first
                self._values[leaf] = np.full(len(self.data), np.pi)
            else:
                self.check(leaf.value)
                self._values[leaf] = as_numbers(self.series(leaf.value), self.data, self.subject)
        return self._values[leaf]

    def numbers(self, name: str) -> NDArray:
        """A column as floats."""
        return self.leaf(symbol(name))

    def values(self, expr: Expr) -> NDArray:
        """An expression in the columns, on each row."""
        result = evaluate(expr, self.leaf)
        return result if np.ndim(result) else np.full(len(self.data), result)

    def codes(self, expr: Expr) -> tuple[NDArray, list[str]]:
        """Each row's level (-1 if missing), and the levels' labels: in a categorical's own order, or else sorted."""
        if expr not in self._codes:
            if expr.op == "symbol":
                self.check(expr.value)
                values = self.series(expr.value)
            else:
                values = self.values(expr)
            codes, levels = _in_order(values)
            labels = [label(level) for level in levels]
            is_blank = [text.strip() in _MISSING_LABELS for text in labels]
            is_missing = np.array([*is_blank, True])[codes]  # the code -1 takes the True
            self._codes[expr] = np.where(is_missing, -1, codes), labels
        return self._codes[expr]

    def levels(self, expr: Expr, rows: NDArray) -> list[str]:
        """The labels on these rows, in R's order: a categorical's own, numbers by size, and text as in English."""
        codes, labels = self.codes(expr)
        found = [labels[code] for code in np.unique(codes[rows]) if code >= 0]
        if expr.op == "symbol" and pd.api.types.infer_dtype(self.series(expr.value)) == "string":
            found.sort(key=self.text_order)
        return found

    def is_text(self, name: str) -> bool:
        """Whether a column holds categories, so that a formula makes a factor of it."""
        self.check(name)
        column = self.series(name)
        if isinstance(column.dtype, pd.CategoricalDtype):
            return True
        if pd.api.types.infer_dtype(column) in _NUMERIC_TYPES:
            return False
        _, labels = self.codes(symbol(name))
        is_number = pd.to_numeric(pd.Series(labels), errors="coerce").notna()
        words = [text for text, number in zip(labels, is_number, strict=True) if not number]
        mostly_numbers = is_number.mean() > 0.5
        if mostly_numbers and (words or len(labels) > _MOST_NUMBERED_CATEGORIES):
            example = f" such as {words[0]!r}" if words else ""
            raise DataError(
                f"Column {name!r} holds numbers, but is stored as text{example}. Convert it to numbers (pn.read does), "
                f"or write factor({name}) if these are categories."
            )
        return True

    def refuse_missing_code(self, name: str, rows: NDArray) -> None:
        """Refuse a code such as -99 in a column with no other negative value: it is no measurement."""
        values = self.numbers(name)[rows]
        negative = values[values < 0]
        if len(negative) and np.isin(negative, USUAL_CODES).all():
            raise DataError(
                f"Column {name!r} is {negative[0]:g} at {self.place(rows[values < 0])}, which looks like a code for "
                f"missing. Replace it, handle it with ifelse(), or declare it with "
                f"pn.read(..., missing=[{negative[0]:g}])."
            )

    def require(self, expr: Expr, rows: NDArray, values: NDArray, what: str) -> NDArray:
        """Give back ``values``, the expression at these rows, if all are finite. ``what`` names it otherwise."""
        if np.isfinite(values).all():
            return values
        bad = rows[~np.isfinite(values)]
        for name in names([expr]):
            if name not in self.data.columns:
                continue
            codes, _ = self.codes(symbol(name))
            missing = bad[codes[bad] < 0]
            if len(missing):
                raise DataError(
                    f"Column {name!r} is missing at {self.place(missing)}. Fill it in or drop those subjects; for a "
                    f'value that varies in time, interpolation={{"{name}": "previous"}} fills the gaps.'
                )
        raise DataError(f"{what} is not finite at {self.place(bad)}. Correct the values, or drop those rows.")

    def finite(self, expr: Expr, rows: NDArray, what: str) -> NDArray:
        """The expression at these rows, where it must be finite. ``what`` names it in the error."""
        return self.require(expr, rows, self.values(expr)[rows], what)
