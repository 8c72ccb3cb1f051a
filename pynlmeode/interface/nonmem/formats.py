"""The ``FORMAT`` of NONMEM's tables: a delimiter and a Fortran format, as in ``s1PE12.5``."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.options import Option
from pynlmeode.interface.nonmem.records import StreamError

_FORMAT = re.compile(r"(Q?CSV|[,STCQ]?)(?:(?:[0-9]P,?)?(ES|[EDFG])([0-9]{1,2})\.([0-9]{1,2}).*)?", re.IGNORECASE)
_DELIMITERS = {"": " ", "S": " ", ",": ",", "C": ",", "Q": ",", "CSV": ",", "QCSV": ",", "T": "\t"}
_TIE = 1e-6  # of a last digit: a value so near to halfway may be rounded either way


@dataclass(frozen=True)
class Format:
    """Each number takes ``width`` characters. ``kind`` is Python's: "E" with an exponent, or "f" without."""

    width: int
    decimals: int
    kind: str = "E"
    delimiter: str = " "

    def changed_by(self, option: Option) -> Format:
        """The format that an option gives. It may give only the delimiter."""
        found = _FORMAT.fullmatch(option.text)
        if found is None:
            raise StreamError(f"Write {option} as a delimiter and a format, such as FORMAT=,1PE13.6.", option.line)
        delimiter = _DELIMITERS[found[1].upper()]
        if found[2] is None:
            return Format(self.width, self.decimals, self.kind, delimiter)
        return Format(int(found[3]), int(found[4]), "f" if found[2].upper() == "F" else "E", delimiter)

    def beyond_rounding(self, values: NDArray, printed: NDArray) -> NDArray:
        """How far each value is from those that this format would have ``printed`` so: 0 if its digits are the same."""
        with np.errstate(divide="ignore"):
            exponents = np.floor(np.log10(np.abs(printed))) if self.kind == "E" else 0
        half_of_last_digit = (0.5 + _TIE) * 10.0 ** (exponents - self.decimals)
        return np.maximum(np.abs(values - printed) - half_of_last_digit, 0)

    def line(self, cells: Iterable[str]) -> str:
        return " " + self.delimiter.join(cells).rstrip()

    def labels(self, labels: Iterable[str]) -> str:
        return self.line(label.ljust(self.width) for label in labels)

    def numbers(self, values: Iterable[float]) -> list[str]:
        return [f"{value + 0.0:{self.width}.{self.decimals}{self.kind}}".replace("NAN", "NaN") for value in values]

    def rows(self, values: NDArray, whole: Collection[int] = ()) -> Iterator[str]:
        """A line for each row of a matrix. The columns in ``whole`` are written without decimals."""
        number = f"%{self.width}.{self.decimals}{self.kind}"
        template = self.line(f"%{self.width}.0f" if k in whole else number for k in range(values.shape[1]))
        for row in (values + 0.0).tolist():  # adding 0 takes the sign from -0
            yield (template % tuple(row)).replace("NAN", "NaN")


TABLE_FORMAT = Format(11, 4)
RESULT_FORMAT = Format(12, 5)  # of .ext, .phi, .cov and .cor
