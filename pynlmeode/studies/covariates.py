"""A fit's covariates, with one value for each subject or other group."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import ROLES, find_columns, series
from pynlmeode.errors import DataError
from pynlmeode.model.language.expression import names
from pynlmeode.results.fit import Fit

FEW_VALUES = 3  # a numeric column with no more values is taken as categories
MOST_CATEGORIES = 20  # text with more values, such as a date, is shown only on request
VARIES = "(varies)"  # the category of a group that has been in several


class Covariate(NamedTuple):
    """One column's ``values`` by group. If a number varies within groups, they are means, and have ``ranges``."""

    values: pd.Series
    is_number: bool
    ranges: NDArray | None = None  # (2, groups)


class GroupCovariates:
    """Of the groups that these columns name, from their measurements' ``rows``; with none, each row is a group."""

    def __init__(self, fit: Fit, grouping: Sequence[str]) -> None:
        self._fit = fit
        self.rows = fit.problem.data.iloc[np.sort(fit.problem.rows)]
        self._groups = self.rows.groupby([self.rows[name].to_numpy() for name in grouping] or np.arange(len(self.rows)))
        self._is_grouped = bool(grouping)
        self.index = self._groups.size().index
        self._factors = names([factor.expr for factor in fit.model.factors() if factor.kind == "factor"])

    def is_number(self, name: str) -> bool:
        """Whether a column is a quantity, and not categories."""
        column = series(self.rows, name)
        return column.dtype.kind in "fiu" and column.nunique() > FEW_VALUES and name not in self._factors

    def usual(self) -> tuple[list[str], list[str]]:
        """The columns to show unasked, those in the model's terms first; and the others that might be covariates.

        Text of which most groups have their own, such as a patient's name, is never shown unasked.
        """
        model = self._fit.model
        taken = {*self._fit.problem.observations.grouping, model.endpoint, *(one.column for one in model.endpoints)}
        taken |= {*find_columns(self._fit.data, ROLES, model.columns).values()}
        others = [name for name in self._fit.data.columns if name not in taken and self.rows[name].nunique() > 1]
        most_values = self._groups[others].nunique().max()
        in_terms = names([factor.expr for factor in model.factors()])
        wanted = [name for name in others if name in in_terms]
        most_categories = min(MOST_CATEGORIES, max(len(self.index) // 2, FEW_VALUES))
        for name in others:
            is_constant = most_values[name] == 1 if self._is_grouped else name in model.data_names()
            if (
                name not in in_terms
                and is_constant
                and (self.is_number(name) or self.rows[name].nunique() <= most_categories)
            ):
                wanted.append(name)
        return wanted, [name for name in others if name not in wanted]

    def covariate(self, name: str) -> Covariate:
        """A group that has been in several categories has the category ``VARIES``."""
        is_number = self.is_number(name)
        by_group = self._groups[name]
        values = by_group.first()
        if values.isna().all():
            raise DataError(f"{name} is missing on every observation. Fill it in, or leave it out.")
        varies = by_group.nunique() > 1
        if not varies.any():
            return Covariate(values, is_number)
        if is_number:
            return Covariate(by_group.mean(), True, by_group.agg(["min", "max"]).to_numpy(float, na_value=np.nan).T)
        return Covariate(values.astype("category").cat.add_categories(VARIES).mask(varies, VARIES), False)
