"""``$ABBREVIATED``: its replacements and declarations, and the named subscripts of NONMEM 7.5."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import pandas as pd

from pynlmeode.interface.nonmem.declarations import Declarations
from pynlmeode.interface.nonmem.options import known_options, unquoted, written_options
from pynlmeode.interface.nonmem.records import Record, StreamError

MOST_SUBSCRIPTS = 2_000  # in one list
LONGEST_REPLACEMENT = 1_000  # characters

_TEXT = r"""("[^"\n]*"|'[^'\n]*'|[^\s=(]+(?:\s*\([^()]*\))?[^\s=]*)"""
_REPLACE = re.compile(rf"\bREPL?A?C?E?\s+{_TEXT}\s*=\s*{_TEXT}")
_DECLARE = re.compile(r"\bDECL?A?R?E?\b")
_DECLARED = re.compile(r"(INTEGER\b|DOWHILE\b)?\s*([A-Z]\w*)(?:\s*\([^()]*\))?")
_NAME = re.compile(r"(?<![\w])([A-Z]\w*)( *\([\w, ]*\))?")
_LIST = re.compile(r"(THETA|ETA|EPS|ERR|A|A_0|DADT)\(([^()]*)\)")
_SEQUENCE = re.compile(r"(\d{1,6})(?:(?:TO|:)(\d{1,6})(?:BY(-?[1-9]\d{0,5}))?)?")
# These only arrange the Fortran that NM-TRAN writes.
_SWITCHES = ("FASTDER", "NOFASTDER", "CHECKMU", "NOCHECKMU", "PROTECT")
_WITH_VALUES = ("COMRES", "COMSAV", "DERIV1", "DERIV2", "DES")


class Abbreviations:
    """``declared`` has the names of DECLARE, and ``integers`` those of them that are whole numbers."""

    def __init__(
        self, records: list[Record], declarations: Declarations, compartments: Sequence[str], items: pd.DataFrame
    ) -> None:
        """``items`` is the data, under every label that the code may use."""
        self.declared = {"COM"}
        self.integers: set[str] = set()
        self.protects = False
        self._items = items
        self._replacements: dict[str, str] = {}
        named = {
            "THETA": [theta.symbol for theta in declarations.thetas],
            "ETA": declarations.omega.symbols,
            **dict.fromkeys(("EPS", "ERR"), declarations.sigma.symbols),
            **dict.fromkeys(("A", "A_0", "DADT"), compartments),
        }
        for array, names in named.items():
            for number, name in reversed(list(enumerate(names, 1))):
                if name and name[0].isalpha():
                    self._replacements[f"{array}({name.upper()})"] = f"{array}({number})"
        for record in records:
            self._read(record)

    def replaced(self, text: str) -> str:
        """A line of code, or an item of a table, with the replacements made."""

        def replacement(found: re.Match[str]) -> str:
            name, subscripts = found.groups("")
            whole = found[0].replace(" ", "")
            if whole in self._replacements:
                return self._replacements[whole]
            return self._replacements.get(name, name) + _NAME.sub(replacement, subscripts)

        return _NAME.sub(replacement, text.upper()) if self._replacements else text.upper()

    def _read(self, record: Record) -> None:
        text, *declarations = _DECLARE.split(record.without_comments.upper())
        for kind, name in _DECLARED.findall(" ".join(declarations)):
            self.declared.add(name)
            if kind:
                self.integers.add(name)
        for found in _REPLACE.finditer(text):
            left, right = (unquoted(side).replace(" ", "") for side in found.groups())
            self._add(left, right, record.line + text.count("\n", 0, found.start()))
        rest = Record(record.name, record.line, _REPLACE.sub(lambda found: "\n" * found[0].count("\n"), text))
        options = written_options(rest)
        for option in options:
            if option.name in ("FUNCTION", "VECTOR"):
                raise option.refused("A user's own Fortran functions cannot be run.")
        self.protects |= any(
            option.name == "PROTECT" for option in known_options(options, _SWITCHES, _WITH_VALUES, "$ABBREVIATED")
        )

    def _add(self, left: str, right: str, line: int) -> None:
        if not _NAME.fullmatch(left) or len(right) > LONGEST_REPLACEMENT:
            raise StreamError(
                f"REPLACE takes a name on its left, with or without subscripts, and at most {LONGEST_REPLACEMENT:,} "
                "characters on its right.",
                line,
            )
        names, numbers = _LIST.fullmatch(left), _LIST.fullmatch(right)
        if not (names and numbers) or numbers[2].isdigit():
            self._replacements[left] = right
            return
        labels = names[2].split(",")
        subscripts = list(numbers_in(numbers[2], line))
        if len(labels) == len(subscripts):
            for label, number in zip(labels, subscripts, strict=True):
                self._replacements[f"{names[1]}({label})"] = f"{numbers[1]}({number})"
            return
        item = self._selecting_item(names[2], line)
        terms = [f"({item}=={k})*{numbers[1]}({number})" for k, number in enumerate(subscripts, 1) if number]
        self._replacements[left] = f"({'+'.join(terms)})"

    def _selecting_item(self, label: str, line: int) -> str:
        """The data item in ``ETA(OCC)``, ``ETA(OCC_CL)`` or ``ETA(CL_OCC)``, as code for its whole part."""
        items = sorted(self._items.columns, key=len, reverse=True)
        for item in items:
            if label == item or label.startswith(f"{item}_") or label.endswith(f"_{item}"):
                return f"INT({item})" if (self._items[item] % 1).any() else item
        raise StreamError(f"REPLACE gives a list for ({label}), which names no data item to choose by.", line)


def numbers_in(text: str, line: int) -> Iterator[int]:
    """The numbers in a list such as ``1,4TO10BY3``, which has no spaces."""
    count = 0
    for part in filter(None, text.split(",")):
        if not (found := _SEQUENCE.fullmatch(part)):
            raise StreamError(f"{part[:30]} is neither a number nor a sequence such as 4 TO 10 BY 3.", line)
        first, last, step = int(found[1]), int(found[2] or found[1]), int(found[3] or 1)
        if step < 0 and first < last:
            first, last = last, first
        numbers = range(first, last + 1, abs(step)) if first <= last else range(first, last - 1, -abs(step))
        count += len(numbers)
        if count > MOST_SUBSCRIPTS:
            raise StreamError(f"This list has more than the limit of {MOST_SUBSCRIPTS:,} numbers.", line)
        yield from numbers
