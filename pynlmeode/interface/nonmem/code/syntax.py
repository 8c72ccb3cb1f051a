"""The grammar of abbreviated code: from the text of ``$PK``, ``$ERROR`` and the like to statements.

In a statement's expressions, each name is a symbol, and so is each ``Reference`` to an element of an array.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from itertools import accumulate
from typing import Any, NamedTuple

from lark import Lark, Token, Transformer, UnexpectedInput, v_args

from pynlmeode.interface.nonmem.code.functions import BUILT_IN
from pynlmeode.interface.nonmem.options import to_number
from pynlmeode.interface.nonmem.records import Record, StreamError
from pynlmeode.model.language.expression import ONE, Expr, constant, symbol
from pynlmeode.model.language.functions import OPERATORS, ifelse

LONGEST_STATEMENT = 20_000  # characters, with its continuations
MOST_STATEMENTS = 10_000  # in one block
DEEPEST_NESTING = 50  # of parentheses; and of IF and DO WHILE

_GRAMMAR = r"""
    ?line: action
         | _IF either ")" action            -> one_line_if
         | _IF either ")" _THEN             -> begin_if
         | _ELSE_IF either ")" _THEN        -> else_if
         | _ELSE                            -> otherwise
         | _END_IF                          -> end_if
         | _DO_WHILE either ")"             -> begin_loop
         | _END_DO                          -> end_loop
    ?action: NAME "=" either                -> assignment
         | NAME "(" arguments ")" "=" either -> element_assignment
         | EXIT                             -> exit
         | WRITING                          -> writing
         | _RANDOM either "," NAME ")"      -> draw
         | COMMAND                          -> command

    ?either: both | either _OR both         -> either
    ?both: negation | both _AND negation    -> both
    ?negation: comparison | _NOT negation   -> negation
    ?comparison: sum | sum RELATION sum     -> operation
    ?sum: product | sum SIGN product        -> operation
    ?product: signed | product FACTOR signed -> operation
    ?signed: power | SIGN signed            -> signed
    ?power: atom | atom POWER signed        -> operation
    ?atom: NUMBER                           -> number
         | NAME                             -> name
         | NAME "(" arguments ")"           -> call
         | "(" either ")"
    arguments: either ("," either)*

    _IF.2: /IF *\(/
    _ELSE_IF.3: /ELSE *IF *\(/
    _ELSE.2: /ELSE$/
    _THEN.2: /THEN$/
    _END_IF.2: /END *IF$/
    _DO_WHILE.2: /DO *WHILE *\(/
    _END_DO.2: /END *DO$/
    EXIT.2: /EXIT( +\d+){0,2}$/
    WRITING.2: /(WRITE *\(|PRINT *\*|OPEN *\(|CLOSE *\(|REWIND *\().*/
    _RANDOM.3: /CALL +RANDOM *\(/
    COMMAND.2: /CALL +[A-Z].*|RETURN$/
    _OR: ".OR."
    _AND: ".AND."
    _NOT: ".NOT."
    RELATION.2: /\.(EQN?|NEN?|LT|LE|GT|GE)\.|[=\/<>]=|[<>]/
    POWER.2: "**"
    SIGN: /[-+]/
    FACTOR: /[*\/]/
    NUMBER: /([0-9]+(\.(?![A-Z]+\.)[0-9]*)?|\.[0-9]+)([ED][-+]?[0-9]+)?/
    NAME: /[A-Z][A-Z0-9_]*/
    %ignore " "
"""
_SIGNS = {
    "**": "^",
    **dict.fromkeys((".EQ.", ".EQN."), "=="),
    **dict.fromkeys((".NE.", ".NEN.", "/="), "!="),
    ".LT.": "<",
    ".LE.": "<=",
    ".GT.": ">",
    ".GE.": ">=",
}

# The verbatim code that only lets NONMEM's integrator take more steps, without its spaces.
_STEP_LIMIT = re.compile(
    r"FIRST|MAIN|LAST|(COMMON/PRCOMG/|INTEGER)IDUM1,IDUM2,IMAX,IDUM4,IDUM5|(IMAX|MXSTEP)=[0-9]+|"
    r"USEPR(DATA|COM_INT),ONLY:(MXSTEP(=>MXSTP0\d)?|IMAX)|"
)
_RESERVED_NAMES = re.compile(r"INCLUDE +\S*NONMEM_RESERVED\w*['\"]?")  # this file only declares NONMEM's own variables
_CALL_FLAG = re.compile(r"CALLFL *= *(-2|-1|0|1)\b")
_CALL_PHRASES = {"NON": -2, "ADD": -2, "LAG": -2, "ONCE": 1, "IND": 1, "IR": 1, "NEW": 0, "OBS": 0, "EVE": -1}
_SPACED_OPERATOR = re.compile(r"\. *(EQN?|NEN?|LT|LE|GT|GE|AND|OR|NOT) *\.|\* +\*|[=/<>] +=")
_SHOWN = 30  # characters of a faulty line that a message quotes


class Reference(NamedTuple):
    """``THETA(1)``, ``A(N + 1)`` and the like."""

    array: str
    subscripts: tuple[Expr, ...]


@dataclass
class Assignment:
    target: str | Reference
    value: Expr
    line: int = 0

    @property
    def name(self) -> str:
        """That of the target, without any subscripts."""
        return self.target if isinstance(self.target, str) else self.target.array


@dataclass
class Choice:
    """IF, with any ELSE IF: the body of the first test that holds. ELSE has the test 1."""

    branches: list[tuple[Expr, list[Statement]]]
    line: int = 0


@dataclass
class Loop:
    test: Expr
    body: list[Statement]
    line: int = 0


@dataclass
class Command:
    """``"EXIT"``; ``"WRITE"``, for anything to do with files; one of ``REDRAWS``; or else any other CALL or RETURN."""

    text: str
    line: int = 0


Statement = Assignment | Choice | Loop | Command
RANDOM = "random"  # ``CALL RANDOM(2, R)`` is read as ``R = random(2)``
# In a simulation, these variables are 1 on a record that wants other ETAs, or other EPSs.
REDRAW_ETA, REDRAW_EPS = "redraw.eta", "redraw.eps"
REDRAWS = {"CALLSIMETA(ETA)": REDRAW_ETA, "CALLSIMEPS(EPS)": REDRAW_EPS, "CALLSIMEPS(ERR)": REDRAW_EPS}


def every_statement(statements: Iterable[Statement]) -> Iterator[Statement]:
    """These statements and those inside them, whether or not they are reached."""
    for statement in statements:
        yield statement
        if isinstance(statement, Choice):
            yield from every_statement(inner for _, body in statement.branches for inner in body)
        elif isinstance(statement, Loop):
            yield from every_statement(statement.body)


def targets(statements: Iterable[Statement]) -> dict[str, int]:
    """The variables and arrays that these statements assign anywhere, each with the last line that does."""
    return {each.name: each.line for each in every_statement(statements) if isinstance(each, Assignment)}


class _Mark(NamedTuple):
    """A line that begins, divides or ends an IF or a loop."""

    word: str
    test: Expr = ONE


@dataclass
class Code:
    """A block of code. ``call_flag`` is its CALLFL, if it gives one."""

    name: str
    line: int
    statements: list[Statement] = field(default_factory=list)
    call_flag: int | None = None

    @cached_property
    def targets(self) -> dict[str, int]:
        return targets(self.statements)


@v_args(inline=True)
class _Builder(Transformer):
    """Has a method for each rule of the grammar. A ValueError says what is wrong with the line."""

    def number(self, text: Token) -> Expr:
        if not math.isfinite(value := to_number(text)):
            raise ValueError(f"{text[:_SHOWN]} is too large a number.")
        return constant(value)

    def name(self, text: Token) -> Expr:
        return symbol(str(text))

    def arguments(self, *arguments: Expr) -> tuple[Expr, ...]:
        return arguments

    def call(self, name: Token, arguments: tuple[Expr, ...]) -> Expr:
        if name not in BUILT_IN:
            return symbol(Reference(str(name), arguments))
        try:
            return BUILT_IN[name](*arguments)
        except TypeError:
            raise ValueError(f"{name} does not take {len(arguments)} arguments.") from None

    def signed(self, sign: Token, x: Expr) -> Expr:
        return -x if sign == "-" else x

    def operation(self, a: Expr, sign: Token, b: Expr) -> Expr:
        return OPERATORS[_SIGNS.get(sign, sign)](a, b)

    def negation(self, test: Expr) -> Expr:
        return 1 - test

    def both(self, a: Expr, b: Expr) -> Expr:
        return a * b

    def either(self, a: Expr, b: Expr) -> Expr:
        return ifelse(a, ONE, b)

    def assignment(self, name: Token, value: Expr) -> Assignment:
        return Assignment(str(name), value)

    def element_assignment(self, array: Token, subscripts: tuple[Expr, ...], value: Expr) -> Assignment:
        return Assignment(Reference(str(array), subscripts), value)

    def draw(self, source: Expr, name: Token) -> Assignment:
        return Assignment(str(name), symbol(Reference(RANDOM, (source,))))

    def exit(self, text: Token) -> Command:
        return Command("EXIT")

    def writing(self, text: Token) -> Command:
        return Command("WRITE")

    def command(self, text: Token) -> Command:
        return Command(REDRAWS.get(text.replace(" ", ""), text[:_SHOWN]))

    def one_line_if(self, test: Expr, action: Statement) -> Choice:
        return Choice([(test, [action])])

    def begin_if(self, test: Expr) -> _Mark:
        return _Mark("IF", test)

    def else_if(self, test: Expr) -> _Mark:
        return _Mark("ELSE", test)

    def otherwise(self) -> _Mark:
        return _Mark("ELSE")

    def end_if(self) -> _Mark:
        return _Mark("ENDIF")

    def begin_loop(self, test: Expr) -> _Mark:
        return _Mark("DO WHILE", test)

    def end_loop(self) -> _Mark:
        return _Mark("ENDDO")


@cache
def _parser() -> Lark:
    return Lark(_GRAMMAR, parser="lalr", start="line", transformer=_Builder())


def parse_code(records: list[Record], replaced: Callable[[str], str]) -> Code:
    """The records of one name as one block. ``replaced`` makes ``$ABBREVIATED``'s replacements in a line."""
    code = Code(records[0].name, records[0].line)
    unfinished: list[Choice | Loop] = []
    for count, (number, text) in enumerate(statement_lines(records), 1):
        if count > MOST_STATEMENTS:
            raise StreamError(f"${code.name} has more than the limit of {MOST_STATEMENTS:,} statements.", number)
        if text.startswith("(") or _CALL_FLAG.fullmatch(text):
            _read_call_flag(code, text, number)
        elif not _RESERVED_NAMES.fullmatch(text):
            text = _SPACED_OPERATOR.sub(lambda found: found[0].replace(" ", ""), text)
            _add(parse_line(replaced(text), number), number, code, unfinished)
    if unfinished:
        what = "IF has no ENDIF" if isinstance(unfinished[-1], Choice) else "DO WHILE has no ENDDO"
        raise StreamError(f"This {what} before the end of ${code.name}.", unfinished[-1].line)
    return code


def statement_lines(records: Iterable[Record]) -> Iterator[tuple[int, str]]:
    """Each statement's first line number, and its text in upper case without comments."""
    for record in records:
        parts: list[str] = []
        for number, line in enumerate(record.text.upper().split("\n"), record.line):
            line = line.strip()
            if line.startswith('"'):
                _refuse_verbatim(line, number)
                continue
            is_phrase = line.startswith("(") and not parts  # a semicolon in it parts two pseudo-statements
            text = line.partition(")")[0] + ")" if is_phrase else line.partition(";")[0].strip()
            if is_phrase and line.partition(")")[2].partition(";")[0].strip():
                raise StreamError("A statement cannot begin with a parenthesis. Is an & missing above?", number)
            if text.endswith("&") or (parts and not text):
                parts.append(text.strip("&"))
            elif text:
                yield number - len(parts), "".join([*parts, text.removeprefix("&")])
                parts = []
        if parts:
            raise StreamError(f"The last statement of ${record.name} ends in &, but does not go on.", number)


def _refuse_verbatim(line: str, number: int) -> None:
    if not _STEP_LIMIT.fullmatch(re.split("[!;]", line[1:])[0].replace(" ", "")):
        raise StreamError('Verbatim Fortran, a line that begins with ", is not supported.', number)


def _read_call_flag(code: Code, text: str, number: int) -> None:
    """Take ``CALLFL=1``, or a phrase for it such as ``(ONCE PER IR)``."""
    words = re.findall("[A-Z]+", text)
    flags = [flag for start, flag in _CALL_PHRASES.items() if any(word.startswith(start) for word in words)]
    if stated := _CALL_FLAG.search(text):
        code.call_flag = int(stated[1])
    elif flags:
        code.call_flag = flags[0]
    elif words != ["COMRES"]:
        raise StreamError(f"{text[:_SHOWN]} is no calling protocol, such as (OBSERVATIONS ONLY).", number)


def parse_line(text: str, number: int) -> Any:
    """A statement, or the mark of an IF or a loop."""
    if len(text) > LONGEST_STATEMENT:
        raise StreamError(f"This statement is longer than the limit of {LONGEST_STATEMENT:,} characters.", number)
    if max(accumulate((sign == "(") - (sign == ")") for sign in text), default=0) > DEEPEST_NESTING:
        raise StreamError(f"Parentheses are nested more than the limit of {DEEPEST_NESTING} deep.", number)
    try:
        return _parser().parse(text)
    except UnexpectedInput as error:
        at_end = getattr(getattr(error, "token", None), "type", None) == "$END"
        place = "its end" if at_end else repr(text[error.pos_in_stream :][:_SHOWN])
        message = f"This statement cannot be read at {place}. Check its operators and parentheses."
        raise StreamError(message, number) from None
    except ValueError as error:
        raise StreamError(str(error), number) from None


def _add(parsed: Statement | _Mark, number: int, code: Code, unfinished: list[Choice | Loop]) -> None:
    """Put a line in its place, which is in the innermost of the ``unfinished`` statements."""
    inner = unfinished[-1] if unfinished else None
    body = code.statements if inner is None else inner.body if isinstance(inner, Loop) else inner.branches[-1][1]
    if not isinstance(parsed, _Mark):
        parsed.line = number
        if isinstance(parsed, Choice):
            parsed.branches[0][1][0].line = number
        body.append(parsed)
    elif parsed.word in ("IF", "DO WHILE"):
        if len(unfinished) == DEEPEST_NESTING:
            raise StreamError(f"IF and DO WHILE are nested more than the limit of {DEEPEST_NESTING} deep.", number)
        unfinished.append(Choice([(parsed.test, [])], number) if parsed.word == "IF" else Loop(parsed.test, [], number))
        body.append(unfinished[-1])
    elif not isinstance(inner, Loop if parsed.word == "ENDDO" else Choice):
        opening = "DO WHILE" if parsed.word == "ENDDO" else "IF (...) THEN"
        raise StreamError(f"This {parsed.word} follows no {opening}.", number)
    elif isinstance(inner, Choice) and parsed.word == "ELSE":
        inner.branches.append((parsed.test, []))
    else:
        unfinished.pop()
