"""Reading the files that NONMEM writes: .ext, .phi, .cov, tables, and the estimates in a listing."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from pynlmeode.errors import DataError
from pynlmeode.interface.nonmem.data import fortran_number
from pynlmeode.interface.nonmem.declarations import Values

# The special rows of an .ext file.
FINAL = -1_000_000_000
STANDARD_ERRORS = FINAL - 1
EIGENVALUES = FINAL - 2
CONDITION_NUMBER = FINAL - 3
SDS_AND_CORRELATIONS = FINAL - 4
THEIR_STANDARD_ERRORS = FINAL - 5
FIXED = FINAL - 6
TERMINATION = FINAL - 7
NOT_ESTIMATED = 1e10  # in place of a standard error

_CELL = re.compile(r"(?:[^\s,(]|\([^)]*\))+")  # a comma in parentheses, as in OMEGA(1,1), ends no cell
_ELEMENT = re.compile(r"(OMEGA|SIGMA)\((\d+),(\d+)\)")
_LISTED_NUMBER = re.compile(r"-?\d\.\d+E[-+]\d+|\.{9}")


class Table(NamedTuple):
    """One ``TABLE NO.`` of a file."""

    title: str
    frame: pd.DataFrame

    @property
    def problem(self) -> int:
        found = re.search(r"\bProblem=(\d+)", self.title)
        return int(found[1]) if found else 1


def _value(text: str) -> float | str:
    for convert in (float, fortran_number):
        try:
            return convert(text)
        except ValueError:
            continue
    return text


def read_tables(path: str | PathLike[str]) -> list[Table]:
    """The tables of a file. Without a line of labels, the columns are numbered."""
    found: list[tuple[str, list[str], list[list[float | str]]]] = []
    for line in Path(path).read_text(encoding="utf-8-sig", errors="replace").splitlines():
        is_title = line.lstrip().startswith("TABLE NO")
        if is_title or not found:
            found.append((line.strip() if is_title else "", [], []))
        if is_title or not line.strip():
            continue
        _, labels, rows = found[-1]
        cells = _CELL.findall(line)
        values = list(map(_value, cells))
        if all(isinstance(value, str) for value in values):
            labels[:] = cells
        else:
            rows.append(values)
    tables = []
    for title, labels, rows in found:
        if len({len(labels), *map(len, rows)} - {0}) > 1:
            raise DataError(
                f"{Path(path).name} is not one of NONMEM's tables, or is cut short: its rows differ in length."
            )
        tables.append(Table(title, pd.DataFrame(rows, columns=labels or None)))
    return tables


def element_names(values: Values) -> list[str]:
    """NONMEM's name for each parameter, in the order of an .ext file: THETA, SIGMA and OMEGA."""
    names = [f"THETA{k + 1}" for k in range(len(values.theta))]
    for name, matrix in (("SIGMA", values.sigma), ("OMEGA", values.omega)):
        names += [f"{name}({i + 1},{j + 1})" for i, j in zip(*np.tril_indices(len(matrix)), strict=True)]
    return names


def flattened(values: Values) -> NDArray:
    """The values in the order of ``element_names``."""
    triangles = [matrix[np.tril_indices(len(matrix))] for matrix in (values.sigma, values.omega)]
    return np.concatenate([values.theta, *triangles])


def symmetric(triangle: Iterable[float]) -> NDArray:
    """A matrix from the rows of its lower triangle."""
    entries = list(triangle)
    size = (math.isqrt(8 * len(entries) + 1) - 1) // 2
    lower = np.zeros((size, size))
    lower[np.tril_indices(size)] = entries
    return lower + np.tril(lower, -1).T


def values_of(row: pd.Series) -> Values:
    """The parameters in a row of an .ext file, whatever their order."""
    theta = [value for name, value in row.items() if str(name).startswith("THETA")]
    elements: dict[str, dict[tuple[int, int], float]] = {"OMEGA": {}, "SIGMA": {}}
    for name, value in row.items():
        if found := _ELEMENT.fullmatch(str(name)):
            i, j = sorted(map(int, found.groups()[1:]), reverse=True)
            elements[found[1]][i, j] = value
    omega, sigma = (symmetric(value for _, value in sorted(of_one.items())) for of_one in elements.values())
    return Values(np.array(theta, float), omega, sigma)


class Reported(NamedTuple):
    """What NONMEM reported for a problem's last step. ``errors`` are the standard errors, NaN where there is none."""

    values: Values
    ofv: float
    errors: Values | None
    digits: int  # that the values were printed with


def read_results(path: str | PathLike[str], problem: int = 1) -> Reported:
    """The final estimates in an .ext file, or else in a listing."""
    path = Path(path)
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    try:
        reported = _from_listing(text, problem) if "FINAL PARAMETER ESTIMATE" in text else _from_ext(path, problem)
        if np.isfinite(flattened(reported.values)).all():
            return reported
    except (KeyError, IndexError, ValueError, TypeError):
        pass
    raise DataError(f"{path.name} has no final estimates for problem {problem}. Give the .ext file of a finished run.")


def _from_ext(path: Path, problem: int) -> Reported:
    frame = [table for table in read_tables(path) if table.problem == problem][-1].frame.set_index("ITERATION")
    errors = None
    if STANDARD_ERRORS in frame.index:
        row = frame.loc[STANDARD_ERRORS]
        errors = values_of(row.where(row != NOT_ESTIMATED))
    return Reported(values_of(frame.loc[FINAL]), float(frame.loc[FINAL].iloc[-1]), errors, digits=6)


def _from_listing(text: str, problem: int) -> Reported:
    text = re.split(r"\n PROBLEM NO\.: +\d+ *\n", text)[problem]
    before, _, after = text.rpartition("FINAL PARAMETER ESTIMATE")
    objectives = re.findall(r"OBJECTIVE FUNCTION VALUE WITHOUT CONSTANT: *(\S+)|\*{10} +(-?\d*\.\d+) +\*{10}", before)
    exact = [pair[0] for pair in objectives[-2:] if pair[0]]
    ofv = float(exact[-1] if exact else objectives[-1][1]) if objectives else math.nan
    _, has_errors, errors = after.partition("STANDARD ERROR OF ESTIMATE")
    return Reported(_listed(after), ofv, _listed(errors) if has_errors else None, digits=3)


def _listed(text: str) -> Values:
    """The values under the heading with which this part of a listing begins."""
    text = text[text.index("\n\n") :].partition("*" * 20)[0]
    sections = re.split(r"(THETA - VECTOR|(?:OMEGA|SIGMA) - CO[VR]+ MATRIX)", text)
    numbers = {
        name: [math.nan if cell.startswith("..") else float(cell) for cell in _LISTED_NUMBER.findall(body)]
        for name, body in zip(sections[1::2], sections[2::2], strict=True)
    }
    omega, sigma = (symmetric(numbers.get(f"{name} - COV MATRIX", [])) for name in ("OMEGA", "SIGMA"))
    return Values(np.array(numbers.get("THETA - VECTOR", [])), omega, sigma)
