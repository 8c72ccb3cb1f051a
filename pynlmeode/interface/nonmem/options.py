"""The grammar of the records that hold no code, and their options by their full names."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from typing import Any

from lark import Lark, Token, Tree, UnexpectedInput

from pynlmeode.interface.nonmem.records import Record, StreamError, expanded
from pynlmeode.model.language.parser import suggest

_GRAMMAR = r"""
    // $ESTIMATION, $TABLE and the like. A term may hold lists in parentheses, as in GRD=TG(1-8):TS(9).
    options: (option | ",")*
    option: TERM ("=" TERM | COMMA_FORMAT | LONE_QUOTE)?
    TERM: QUOTED | (/[^\s,=()'"]/ | LIST) (/[^\s,=()]/ | LIST)*
    LIST: "(" (/[^()]/ | "(" /[^()]*/ ")")* ")"
    QUOTED: /"[^"\n]*"/ | /'[^'\n]*'/
    COMMA_FORMAT.2: /= *,[^\s]*/
    LONE_QUOTE.2: /= *"(?![^\n"]*")/

    // $THETA
    thetas: (NUMBER | bounds | FIXED | REPEAT | SYMBOL | names | SEARCH_OPTION | ",")*
    bounds: "(" (NUMBER | COMMA | FIXED)+ ")"
    SEARCH_OPTION.3: /(NOABORTFIRST|(NO)?ABO(RT?)?|NUM(BER)?P(OIN)?TS *=? *\d+|UNINT)\b/i

    // $OMEGA and $SIGMA
    variances: (NUMBER | group | FIXED | REPEAT | SYMBOL | names | SHAPE | SAME | values | SCALE | ",")*
    group: "(" (NUMBER | FIXED | SCALE | ",")+ ")"
    values: _VALUES "(" NUMBER ","? NUMBER ")"
    SHAPE: /(BLO(CK?)?|DIA[GONAL]*)\b(\s*\(\s*\d+\s*\))?/i
    SAME: /SAME?\b(\s*\(\s*\d+\s*\))?/i
    SCALE: /(SD|(STA|VAR|COV|COR|CHO|UNI)[A-Z]*)\b/i
    _VALUES: /VAL(U(ES?)?)?\b/i

    names: _NAMES "(" (NAME | ",")+ ")"
    _NAMES: /NAMES?\b/i
    NAME: /[A-Z]\w*/i
    SYMBOL.2: /[A-Z]\w* *=/i
    FIXED: /FIX(ED?)?\b/i
    REPEAT: /X *\d+/i
    NUMBER: /[-+]?(([0-9]+(\.[0-9]*)?|\.[0-9]+)([ED][-+]?[0-9]+)?|INF(INITY)?\b)(?![-+.0-9])/i
    COMMA: ","
    %ignore /\s+/
"""
_NAME_WITH_VALUE = re.compile(r"([A-Za-z_]+)(\d+|[@#]|\(.*\))", re.DOTALL)  # TOL9, IGNORE@ or IGNORE(A.EQ.1)
_SHOWN = 30  # characters of a faulty text that a message quotes


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", start=["options", "thetas", "variances"], maybe_placeholders=False)


def parse(record: Record, rule: str) -> list[Any]:
    """The record's parts by a rule of the grammar. Each token's ``line`` is its line in the control stream."""
    text = record.without_comments
    try:
        tree = _parser().parse(text, start=rule)
    except UnexpectedInput as error:
        place = max(error.pos_in_stream or 0, 0)
        found = text[place : place + _SHOWN].partition("\n")[0].strip()
        message = f"${record.name} cannot be read at {found!r}. Check its spelling, parentheses and quotes."
        raise StreamError(message, record.line + text.count("\n", 0, place)) from None
    for token in tree.scan_values(lambda part: isinstance(part, Token)):
        token.line = (token.line or 1) + record.line - 1
    return tree.children


def to_number(text: str) -> float:
    """A Fortran number, whose exponent may be written with a D."""
    return float(text.upper().replace("D", "E"))


def unquoted(text: str) -> str:
    return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text


@dataclass(frozen=True)
class Option:
    """``name`` or ``name=value``, as written. ``known_options`` gives the name in full, and in upper case."""

    name: str
    value: str | None
    line: int

    def __str__(self) -> str:
        return (self.name if self.value is None else f"{self.name}={self.value}")[: 2 * _SHOWN]

    @property
    def text(self) -> str:
        """The value, without quotes."""
        return unquoted(self.value or "")

    def whole_number(self, least: int = 0) -> int:
        """The value, which must be a whole number."""
        if (
            not re.fullmatch(r"[-+]?[0-9]{1,30}\.?0*([ED]\+?0?[0-9])?", self.text.upper())
            or to_number(self.text) < least
        ):
            raise StreamError(f"{self} needs a whole number from {least}.", self.line)
        return int(to_number(self.text))

    def choice(self, choices: Iterable[str]) -> str:
        """The one of these that the value is, or abbreviates."""
        choices = list(choices)
        if (found := expanded(self.text, choices)) is None:
            raise StreamError(f"{self} is not one of {', '.join(choices)}.", self.line)
        return found

    def refused(self, reason: str = "") -> StreamError:
        """The error for an option that would change the results, and cannot be honoured."""
        return StreamError(f"{self} is not supported. {reason}".strip(), self.line)


def written_options(*records: Record) -> list[Option]:
    """The options of these records, as they are written."""
    return [option for record in records for option in _options_of(record)]


@lru_cache(maxsize=4096)  # each problem looks at the records of those before it
def _options_of(record: Record) -> tuple[Option, ...]:
    return tuple(map(_option, parse(record, "options")))


def _option(tree: Tree) -> Option:
    name: Any = tree.children[0]
    value: Any = tree.children[1] if len(tree.children) > 1 else None
    return Option(str(name), None if value is None else str(value).removeprefix("=").strip(), name.line)


def known_options(
    options: Iterable[Option], switches: Iterable[str], with_values: Iterable[str], where: str
) -> Iterator[Option]:
    """The options under their full names. Any that is not among these names is an error, which says ``where`` it is.

    A name may be cut to three letters; if that fits several, the first is meant. The ``=`` before a value is optional.
    """
    switches = list(switches)
    with_values = list(with_values)
    remaining = deque(options)
    while remaining:
        option = remaining.popleft()
        name = option.name.upper()
        written = str(option)
        is_bare = option.value is None and (name in switches or name not in with_values)
        takes_number = remaining and remaining[0].name.isdigit() and expanded(name, with_values)  # as in SIG 3
        if is_bare and not takes_number and (full := expanded(name, switches)):
            yield replace(option, name=full)
            continue
        if is_bare and (joined := _NAME_WITH_VALUE.fullmatch(option.name)):
            option = Option(joined[1], joined[2], option.line)
        if (full := expanded(option.name, with_values)) is None:
            hint = suggest(name[:_SHOWN], [*switches, *with_values])
            raise StreamError(f"{written} is not an option of {where}.{hint}", option.line)
        value = option.value
        if value is None:
            following = remaining.popleft() if remaining else None
            if following is None or following.value is not None:
                raise StreamError(f"{full} needs a value.", option.line)
            value = following.name
        yield Option(full, value, option.line)
