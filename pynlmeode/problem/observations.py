"""Which rows of the data are observations: of which endpoint, in which group, with what value and censoring."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.data.columns import ROLES, Table, find_column, find_with_aliases, group_codes
from pynlmeode.data.events import read_events
from pynlmeode.data.files.censoring import blq_flags
from pynlmeode.errors import DataError, DataWarning, ModelError, warn
from pynlmeode.model.distributions import Distribution, Levelled
from pynlmeode.model.language.expression import Expr, evaluate, symbol
from pynlmeode.model.language.parser import suggest
from pynlmeode.model.model import Endpoint, Model, by_endpoint
from pynlmeode.model.old_rules import OldRule
from pynlmeode.problem.classes import read_classes
from pynlmeode.problem.columns import Columns
from pynlmeode.problem.levels import has_words, is_word, level_numbers, numbers_for_words, sorted_levels
from pynlmeode.problem.pooling import refuse_pooled_endpoints

_NUDGE = 1e-6  # the relative step in the response that shows whether the formula's left side rises with it


class CensoringFlags(NamedTuple):
    """The column that marks censored rows."""

    role: str  # "CENS", or else "BLQ"
    column: str | None
    values: NDArray[np.float64]  # by row; 0 where the row is not marked


class Observations:
    """A model's view of the data: its event records, and which of them are measurements of which endpoint.

    Attributes
    ----------
    grouping
        The columns that nest the random effects, outermost first.
    subject
        The columns that together identify one run of the equations.
    endpoint
        By row: its position among the model's endpoints, or -1.
    raw
        By row: the response as the data has it, NaN where missing. None if the data has no response.
        A word has the number of its level.
    events
        The validated records.
    wanted
        By record: whether it gets an output. In a fit these are the observations, and otherwise all that are predicted.
    measured
        By record: whether it is an observation of one of the model's endpoints.
    left_values
        The values of any parameters on the formulas' left sides, once they are known.
    other_endpoints, missing
        The rows that are left out for measuring something else, and for having no response.
    """

    def __init__(
        self,
        model: Model,
        data: pd.DataFrame,
        fitting: bool,
        any_endpoint: bool = False,
        whole: bool = True,
        every_row: bool = False,
    ) -> None:
        """With ``any_endpoint``, rows of endpoints that the model lacks get an output too; with ``every_row``, all.

        Data that is not the ``whole`` of a fit's, such as one patient's, may lack some endpoints.
        """
        self.model = model
        self._fitting = fitting
        self.left_values: dict[str, float] | None = None
        self.data = data = _with_models_spelling(model, _checked_frame(data))
        identifier = find_column(data, "ID", model.columns)
        self.grouping = self._grouping(identifier, fitting)
        self.subject = self._subject(identifier)
        self.columns = Columns(data, self.subject, by_code_point=OldRule.TEXT_BY_CODE_POINT in model.old_rules)
        self.endpoint = self._endpoints(optional=any_endpoint)
        responses = dict.fromkeys(endpoint.column for endpoint in model.endpoints if endpoint.column in data.columns)
        self._with_words = [name for name in responses if has_words(self.columns.series(name))]
        for name in self._with_words:
            self.columns.read_as(name, numbers_for_words(model, self.columns, name, self.endpoint))
        self.raw = self._raw_response(fitting)
        self.events = events = read_events(
            data,
            subject=self.subject,
            response=self.raw,
            states=model.states,
            columns=model.columns,
            same_row=model.same_row,
            estimating=fitting,
            at_risk=bool(model.hazards),
            blank_amount_is_zero=OldRule.BLANK_AMOUNT_IS_ZERO in model.old_rules,
        )
        read_classes(self)
        candidates = events.observed if fitting else events.predicted
        modelled = self.endpoint[events.row] >= 0
        self.wanted = (candidates & (modelled | any_endpoint)) | every_row
        self.measured = events.observed & modelled
        self.other_endpoints = events.row[candidates & ~self.wanted]
        self.missing = events.missing[self.endpoint[events.missing] >= 0]
        if self._with_words:
            self.use_levels(sorted_levels(self))
        if fitting:
            self._check_endpoints(whole)
            self.refuse_pooling()
            self._refuse_blank_censored()

    # Groups

    def _grouping(self, identifier: str | None, fitting: bool) -> tuple[str, ...]:
        """The model's own grouping, or else that of its correlation structure, or else the ID column."""
        model = self.model
        grouping = model.grouping
        if not grouping and model.correlation and not (model.states and identifier):
            grouping = model.correlation.groups[:1]
        if not grouping and identifier:
            grouping = (identifier,)
        if fitting and model.levels and not grouping:
            raise DataError(
                'Random effects need a grouping column. The data has no ID: say which, as in groups="Subject".'
            )
        if fitting and model.hazards and not grouping:
            raise DataError(
                "A Hazard needs to know which rows are one subject's, and the data has no ID. Name the column, as in "
                'groups="Subject"; or, for one row a subject, add one: data.assign(ID=range(len(data))).'
            )
        if not fitting and not set(grouping) <= set(self.data.columns):
            return tuple(name for name in grouping[:1] if name in self.data.columns)
        return grouping

    def _subject(self, identifier: str | None) -> tuple[str, ...]:
        """A system of equations runs over one outermost group, unless an ID role says that it is a smaller unit.

        A hazard without states runs over one ID, so that several subjects may share a random effect.
        """
        if self.model.follows_time and identifier:
            if identifier in self.grouping:
                return self.grouping[: self.grouping.index(identifier) + 1]
            if "ID" in self.model.columns or not self.model.states:
                return (*self.grouping[:1], identifier)
        return self.grouping[:1]

    @cached_property
    def groups(self) -> list[NDArray]:
        """For each level of grouping, each record's group."""
        groups = []
        for depth in range(1, max(len(self.grouping), 1) + 1):
            columns = self.grouping[:depth]
            if columns == self.subject:
                groups.append(self.events.subject)
            else:
                groups.append(group_codes(self.data, columns)[self.events.row])
        return groups

    # Endpoints

    def _endpoints(self, optional: bool) -> NDArray:
        """Each row's position among the model's endpoints, or -1. If ``optional``, the column may be absent."""
        model = self.model
        if model.endpoint is None:
            return np.zeros(len(self.data), np.int64)
        if model.endpoint not in self.data.columns:
            if optional or len(model.endpoints) == 1:
                return np.zeros(len(self.data), np.int64)
            raise DataError(
                f"The data has no endpoint column {model.endpoint!r}.{suggest(model.endpoint, self.data.columns)}"
            )
        codes, labels = self.columns.codes(symbol(model.endpoint))
        position = {endpoint.key: k for k, endpoint in enumerate(model.endpoints)}
        return np.array([*(position.get(text, -1) for text in labels), -1])[codes]

    def _raw_response(self, fitting: bool) -> NDArray | None:
        """Each row's value in the response column of its own endpoint."""
        raw = None
        for k, endpoint in enumerate(self.model.endpoints):
            if endpoint.column in self.data.columns:
                values = self.columns.numbers(endpoint.column)
                raw = values if raw is None else np.where(self.endpoint == k, values, raw)
            elif fitting and (self.endpoint == k).any():
                hint = suggest(endpoint.column, self.data.columns)
                raise DataError(f"The data has no response column {endpoint.column!r}.{hint}")
        return raw

    def use_levels(self, distributions: Sequence[Distribution]) -> None:
        """Number the responses that are words by the levels of these ``distributions``, one for each endpoint."""
        for k, (endpoint, distribution) in enumerate(zip(self.model.endpoints, distributions, strict=True)):
            if not isinstance(distribution, Levelled) or self.raw is None or endpoint.column not in self.data.columns:
                continue
            has_values = np.nan_to_num(self.raw[self.endpoint == k]).any()  # zeros alone only hold the place
            if endpoint.column in self._with_words or (has_values and any(map(is_word, distribution.labels))):
                self.columns.read_as(endpoint.column, level_numbers(self, k, distribution))
                self.raw = self._raw_response(fitting=False)

    def _check_endpoints(self, whole: bool) -> None:
        """There must be observations, each must name its endpoint, and ``whole`` data must have every endpoint."""
        column = self.model.endpoint
        rows = self.events.row[self.events.observed]
        if not len(rows):
            raise DataError("The data has no observations: every row is a dose, another event, or has no response.")
        if column is None:
            return
        codes, labels = self.columns.codes(symbol(column))
        unnamed = rows[codes[rows] < 0]
        if len(unnamed):
            raise DataError(f"{column} is missing at {self.columns.place(unnamed)}. Fill it in.")
        for k, endpoint in enumerate(self.model.endpoints):
            if whole and not np.any(self.endpoint[rows] == k):
                seen = [labels[code] for code in np.unique(codes[rows])]
                raise DataError(f"No observation has {column} = {endpoint.key}. Its values are {seen}.")

    def refuse_pooling(self) -> None:
        """Refuse measurements of different things under one formula. Whatever reads the measurements must call this."""
        if OldRule.POOLED_ENDPOINTS not in self.model.old_rules:
            refuse_pooled_endpoints(self.model, self.columns, self.events, self.endpoint)

    def warn_of_missing(self) -> None:
        if len(self.missing):
            place = self.columns.place(self.missing)
            warn(f"Left out for having no response: {place}. Set MDV = 1 there to say so.", DataWarning)

    # The response and its censoring

    @cached_property
    def _flags(self) -> CensoringFlags:
        found = find_with_aliases(self.data, ["CENS", "BLQ"], self.model.columns)
        if "CENS" in found:
            return CensoringFlags("CENS", found["CENS"], np.nan_to_num(self.columns.numbers(found["CENS"])))
        flagged = blq_flags(Table(self.data, self.subject, found))
        return CensoringFlags("BLQ", found.get("BLQ"), flagged.astype(float))

    def _refuse_blank_censored(self) -> None:
        """To leave such rows out, as other blanks are, would bias the fit."""
        rows = self.missing[self._flags.values[self.missing] != 0]
        if len(rows):
            raise DataError(
                f"{self._flags.column} marks {self.columns.place(rows)} as censored, but the response is blank. Put "
                "the limit of quantification in the response there, with CENS = 1."
            )

    def response(self, rows: NDArray) -> tuple[NDArray, NDArray, NDArray]:
        """Three arrays for these rows: y, censoring and limit.

        y is the measurement, or the limit of quantification on a censored row. censoring is 1 below that limit, -1
        above it, and else 0. limit is LIMIT, or NaN; ``truncated`` says what it means. y and limit are on the scale
        of the formula's left side.
        """
        raw, censoring = self._censored_response(rows)
        raw_limit = self.limits[rows]
        y = np.empty(len(rows))
        limit = np.full(len(rows), np.nan)
        for k, endpoint in enumerate(self.model.endpoints):
            own = self.endpoint[rows] == k
            y[own] = self.on_scale(endpoint, raw[own], rows[own])
            if not np.isnan(raw_limit[own]).all():
                limit[own] = self.on_scale(endpoint, raw_limit[own], rows[own])
                uncensored = own & (censoring == 0)
                self._refuse_passed_limit(rows[uncensored], raw[uncensored], raw_limit[uncensored])
            if censoring[own].any():
                nudged = self.on_scale(endpoint, raw[own] + _NUDGE * np.abs(raw[own]), rows[own])
                if np.any(nudged < y[own]):
                    raise DataError(
                        f"Censoring needs a left side that rises with {endpoint.column}, such as its logarithm."
                    )
        if not np.isfinite(y).all():
            raise DataError(
                f"The formula's left side is not finite at {self.columns.place(rows[~np.isfinite(y)])}; a logarithm "
                "needs a positive response. Set MDV = 1 on those rows, censor them with lloq=, or use a combined error."
            )
        wrong_side = ((censoring > 0) & (limit >= y)) | ((censoring < 0) & (limit <= y))
        if wrong_side.any():
            place = self.columns.place(rows[wrong_side])
            raise DataError(f"LIMIT must lie beyond the censoring limit in DV at {place}.")
        return y, censoring, np.where(np.isfinite(limit), limit, np.nan)

    def _censored_response(self, rows: NDArray) -> tuple[NDArray, NDArray]:
        """The response on its own scale and its censoring, once the model's ``lloq`` is applied."""
        assert self.raw is not None
        raw = self.raw[rows]
        flags = self._flags.values[rows]
        flagged = flags != 0
        censoring = np.zeros(len(rows), np.int64)
        if self._flags.role == "CENS":
            unknown_code = flagged & (np.abs(flags) != 1)
            if unknown_code.any():
                place = self.columns.place(rows[unknown_code])
                raise DataError(f"{self._flags.column} must be 0, 1 (below DV) or -1 (above it) at {place}.")
            censoring = flags.astype(np.int64)
        for k, endpoint in enumerate(self.model.endpoints):
            own = self.endpoint[rows] == k
            if own.any():
                self.columns.refuse_missing_code(endpoint.column, rows[own & ~flagged])
            lloq = by_endpoint(self.model.lloq, endpoint.key)
            if lloq is not None:
                below = own & (censoring >= 0) & np.where(flagged, raw <= lloq, raw < lloq)
                raw = np.where(below, lloq, raw)
                censoring[below] = 1
        uncovered = flagged & (censoring == 0)
        if uncovered.any():
            raise DataError(
                f"{self._flags.column} marks {self.columns.place(rows[uncovered])} as below the limit, which would be "
                'fitted as measurements. Give an lloq= that covers them, or columns={"CENS": ...} if the response is '
                "the limit."
            )
        return raw, censoring

    def truncated(self, rows: NDArray) -> NDArray[np.bool_]:
        """Whether each row's density is conditioned on not passing its LIMIT (Beal's M4).

        It is if the row is uncensored, or if an uncensored observation of its endpoint has the same LIMIT. Any other
        LIMIT is the far end of a censored row's interval, as in Monolix. A LIMIT that is not finite on the formula's
        scale, such as 0 under a logarithm, truncates nothing.
        """
        limits = self.limits
        truncated = np.zeros(len(self.data), dtype=bool)
        if np.isnan(limits).all():
            return truncated[rows]
        uncensored = self.censored_side == 0
        every_limit = OldRule.EVERY_LIMIT_TRUNCATES in self.model.old_rules
        for k, endpoint in enumerate(self.model.endpoints):
            own = np.flatnonzero((self.endpoint == k) & ~np.isnan(limits))
            samples = self._samples(k)
            bounds = limits[samples[uncensored[samples]]]
            finite = np.isfinite(self.on_scale(endpoint, limits[own], own))
            truncated[own] = finite & (every_limit | uncensored[own] | np.isin(limits[own], bounds))
        return truncated[rows]

    def _samples(self, endpoint: int) -> NDArray:
        """The rows on which this endpoint is measured; in a design with no measurements, those predicted."""
        own = self.endpoint[self.events.row] == endpoint
        measured = own & self.measured
        return self.events.row[measured if measured.any() else own & self.events.predicted]

    @cached_property
    def limits(self) -> NDArray:
        """Each row's LIMIT, on the response's scale; NaN where it has none."""
        column = find_column(self.data, "LIMIT", self.model.columns)
        return self.columns.numbers(column) if column else np.full(len(self.data), np.nan)

    @cached_property
    def censored_side(self) -> NDArray[np.int64]:
        """For each row, 1 if the data or the model's ``lloq`` puts it below a limit, -1 if above one, and else 0."""
        side = np.sign(self._flags.values).astype(np.int64)
        for k, endpoint in enumerate(self.model.endpoints):
            lloq = by_endpoint(self.model.lloq, endpoint.key)
            if lloq is not None and self.raw is not None:
                side[(self.endpoint == k) & (self.raw < lloq) & (side == 0)] = 1
        return side

    def _refuse_passed_limit(self, rows: NDArray, raw: NDArray, limits: NDArray) -> None:
        """A row's side of LIMIT says whether that is a floor or a ceiling, and one value cannot be both."""
        floors = limits[raw >= limits]
        passed = np.isin(limits, floors) & (raw < limits)
        if passed.any():
            raise DataError(
                f"No measurement can pass LIMIT, yet some are above it and {self.columns.place(rows[passed])} below. "
                "Censor the rows that pass it, or leave LIMIT blank."
            )

    def on_scale(self, endpoint: Endpoint, raw: NDArray, rows: NDArray) -> NDArray:
        """The formula's left side at these rows, with ``raw`` in place of the response column.

        A left side with a parameter takes its value from ``left_values``. A fit, which has yet to find that, gets the
        response on its own scale; see ``left_sides``.
        """
        if self.left_values is None and self.model.has_parameters_on_left(endpoint):
            if self._fitting:
                return raw
            raise ModelError(f"The left side of {endpoint.formula} has a parameter, so this needs a fit of the model.")
        numbers = self.left_values or {}

        def lookup(leaf: Expr) -> NDArray | float:
            if leaf.op == "symbol" and leaf.value in numbers:
                return numbers[leaf.value]
            return raw if leaf.value == endpoint.column else self.columns.leaf(leaf)[rows]

        return evaluate(endpoint.response, lookup)


def _checked_frame(data: pd.DataFrame) -> pd.DataFrame:
    if not isinstance(data, pd.DataFrame):
        raise DataError(f"The data must be a pandas DataFrame, not {type(data).__name__}. pn.read reads a file.")
    if not len(data):
        raise DataError("The data has no rows.")
    if not data.columns.is_unique:
        raise DataError(f"The column {data.columns[data.columns.duplicated()][0]!r} appears twice. Rename one.")
    return data


def _with_models_spelling(model: Model, data: pd.DataFrame) -> pd.DataFrame:
    """NONMEM's names match in any letter case: where the model says DV and the data has dv, add a copy called DV."""
    named = {model.endpoint, *model.grouping, *(endpoint.column for endpoint in model.endpoints)}
    for role in ROLES:
        if role in named and role not in data.columns:
            column = find_column(data, role, model.columns)
            if column:
                data = data.assign(**{role: data[column]})
    return data
