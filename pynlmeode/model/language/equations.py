"""A model's parsed equations and formulas. Text is one way to make them; code may build and edit them directly."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from textwrap import dedent
from typing import NoReturn

from pynlmeode.errors import ModelError
from pynlmeode.model.distributions import Distribution
from pynlmeode.model.language.expression import Expr, names, symbol
from pynlmeode.model.language.parser import Call, Parser, Place, Token, suggest
from pynlmeode.model.language.printing import as_text, quoted, with_named_parts

DOSE_PROPERTIES = ("f", "alag", "rate", "dur", "transit", "mtt")
KINDS = ("name", "d/dt", "initial", "diffusion", "empty", *DOSE_PROPERTIES)
_PROPERTY_SPELLINGS = {"F": "f", "lag": "alag"}
TIME = symbol("t")

Functions = Mapping[str, Callable[..., Expr]]


@dataclass(frozen=True)
class Statement:
    """One line: ``name = expr``, ``d/dt(name) = expr``, ``name(0) = expr`` or, say, ``alag(name) = expr``.

    kind: one of ``KINDS``. process: for a diffusion, the Wiener process, if it is shared between states.
    text: the line as a user wrote it. place: where that was, for messages.
    """

    kind: str
    name: str
    expr: Expr
    process: str | None = None
    text: str | None = field(default=None, compare=False)
    place: Place | None = field(default=None, compare=False, repr=False)

    @property
    def left_side(self) -> str:
        name = quoted(self.name)
        if self.kind == "name":
            return name
        if self.kind == "initial":
            return f"{name}(0)"
        return f"{self.kind}({name}, {quoted(self.process)})" if self.process else f"{self.kind}({name})"

    def fail(self, cause: str) -> NoReturn:
        if self.place is not None:
            self.place.fail(cause)
        raise ModelError(f"equations, at the line for {self.left_side}: {cause}")


@dataclass(frozen=True, eq=False)
class Equations:
    """Statements as they were given, with defined names not yet written out. ``str()`` gives them as text.

    parameters: names that are parameters, unless a statement defines them.
    curves: the uses of self-starting curves, which suggest starting values.
    text: the text that all this came from, if any.
    """

    statements: tuple[Statement, ...] = ()
    parameters: tuple[str, ...] = ()
    curves: tuple[Call, ...] = ()
    text: str | None = None

    def __add__(self, other: Equations) -> Equations:
        """Both sets of statements together."""
        text = None
        if self.text is not None and other.text is not None:
            text = f"{dedent(self.text).strip()}\n{dedent(other.text).strip()}"
        statements = (*self.statements, *other.statements)
        return Equations(statements, (*self.parameters, *other.parameters), (*self.curves, *other.curves), text)

    def with_statements(self, *statements: Statement) -> Equations:
        """A copy in which each of these replaces the statement with the same left side, or else comes last."""
        by_left_side = {statement.left_side: statement for statement in (*self.statements, *statements)}
        return Equations(tuple(by_left_side.values()), self.parameters, self.curves)

    def __str__(self) -> str:
        return self._printed if self.text is None else self.text

    def __repr__(self) -> str:
        return f"<Equations\n{self}\n>"

    @cached_property
    def _printed(self) -> str:
        lines = []
        if self.parameters:
            lines.append(declaration(*dict.fromkeys(self.parameters)))
        unused_names = self._unused_names()
        for statement in self.statements:
            if statement.text is not None:
                lines.append(statement.text)
                continue
            right_side, definitions = with_named_parts(statement.expr, unused_names)
            lines += [*definitions, f"{statement.left_side} = {right_side}"]
        return "\n".join(lines)

    def _unused_names(self) -> Iterator[str]:
        taken = {statement.name for statement in self.statements}
        taken.update(names(statement.expr for statement in self.statements))
        candidates = (f"part.{number}" for number in count(1))
        return (name for name in candidates if name not in taken)


@dataclass(frozen=True)
class Formula:
    """``response ~ mean``, with defined names not yet written out. ``str()`` gives it as text.

    For ``response ~ Distribution(arguments)``, build it with ``Formula.stating``.
    """

    response: Expr
    mean: Expr
    curves: tuple[Call, ...] = ()
    text: str | None = field(default=None, compare=False)
    distribution: Distribution | None = None
    arguments: tuple[Expr, ...] = ()

    @classmethod
    def stating(cls, response: Expr, distribution: Distribution, *arguments: Expr) -> Formula:
        """The formula that gives the response this distribution."""
        distribution.refuse_argument_count(len(arguments))
        return cls(response, distribution.mean(*arguments), distribution=distribution, arguments=arguments)

    @property
    def right_side(self) -> tuple[Expr, ...]:
        """The distribution's arguments, or else the mean."""
        return self.arguments or (self.mean,)

    def __str__(self) -> str:
        if self.text is not None:
            return self.text
        right = ", ".join(map(as_text, self.right_side))
        if self.distribution is not None:
            right = f"{self.distribution.name}({right})"
        return f"{as_text(self.response)} ~ {right}"


def declaration(*parameters: str) -> str:
    """The line that declares these names to be parameters."""
    return f"parameters({', '.join(map(quoted, parameters))})"


def parse_formula(text: str, functions: Functions | None = None) -> Formula:
    parser = Parser(text, "formula", functions)
    parser.skip_blank()
    response = parser.expression()
    parser.expect("~")
    if parser.token.value in Distribution.families.keys() - parser.functions.keys() and _at_call(parser):
        formula = _stated_distribution(parser, response)
    else:
        _refuse_misspelt_distribution(parser)
        formula = Formula(response, parser.expression())
    parser.finish()
    if not names([response]):
        parser.fail("the left side must name the response column", parser.tokens[0])
    return replace(formula, curves=tuple(parser.curves), text=text)


def _at_call(parser: Parser) -> bool:
    return parser.token.kind == "name" and parser.tokens[parser.position + 1].value == "("


def _refuse_misspelt_distribution(parser: Parser) -> None:
    name = parser.token.value
    if _at_call(parser) and name not in parser.functions and not name.startswith("np.") and name != "if":
        parser.fail(f"unknown function.{suggest(name, [*parser.functions, *Distribution.families])}", parser.token)


def _stated_distribution(parser: Parser, response: Expr) -> Formula:
    distribution = Distribution.families[parser.advance().value]()
    parser.expect("(")
    arguments = [parser.expression()]
    while parser.accept(","):
        arguments.append(parser.expression())
    parser.expect(")")
    return Formula.stating(response, distribution, *arguments)


def parse_equations(text: str, functions: Functions | None = None) -> Equations:
    parser = Parser(text, "equations", functions)
    statements: list[Statement] = []
    parameters: list[str] = []
    parser.skip_blank()
    while parser.token.kind != "stop":
        if _at_declaration(parser):
            parameters += _declared_names(parser)
        else:
            statements.append(_statement(parser))
        if parser.token.kind not in ("end", "stop"):
            parser.fail("expected an operator or the end of the line")
        parser.skip_blank()
    return Equations(tuple(statements), tuple(parameters), tuple(parser.curves), text)


def _at_declaration(parser: Parser) -> bool:
    ahead = parser.tokens[parser.position : parser.position + 3]
    return [token.value for token in ahead[:2]] == ["parameters", "("] and ahead[2].kind == "name"


def _declared_names(parser: Parser) -> list[str]:
    parser.advance()
    parser.expect("(")
    found = [parser.name().value]
    while parser.accept(","):
        found.append(parser.name().value)
    parser.expect(")")
    return found


def _statement(parser: Parser) -> Statement:
    start = parser.token.start
    kind, name, process = _left_side(parser)
    if parser.accept("<"):
        parser.expect("-")
    else:
        parser.expect("=")
    expr = parser.expression()
    stop = parser.tokens[parser.position - 1].stop
    return Statement(kind, name.value, expr, process, parser.text[start:stop], parser.place(name))


def _left_side(parser: Parser) -> tuple[str, Token, str | None]:
    """The line's kind, the name that it is about, and any Wiener process."""
    head = parser.name()
    if head.value == "d" and parser.accept("/"):
        if (token := parser.name()).value != "dt":
            parser.fail("expected d/dt(state)", token)
        kind = "d/dt"
        parser.expect("(")
    elif not parser.accept("("):
        return "name", head, None
    elif parser.token.kind == "number":
        if float((token := parser.advance()).value) != 0:
            parser.fail("an initial value is written state(0)", token)
        parser.expect(")")
        return "initial", head, None
    elif (kind := _PROPERTY_SPELLINGS.get(head.value, head.value)) not in ("diffusion", "empty", *DOSE_PROPERTIES):
        parser.fail(
            "a line starts with a name, d/dt(x), x(0), f(x), alag(x), rate(x), dur(x), transit(x), mtt(x), "
            "empty(x) or diffusion(x)",
            head,
        )
    state = parser.name()
    process = parser.name().value if kind == "diffusion" and parser.accept(",") else None
    parser.expect(")")
    return kind, state, process
