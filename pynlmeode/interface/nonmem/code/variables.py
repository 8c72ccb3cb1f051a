"""Following abbreviated code in order, on symbols, so that each variable ends as one expression.

An IF becomes ``ifelse``, and a loop is written out. Two of NONMEM's rules say what a variable is where no statement has
given it a value on this record:

- One that is read before it is assigned has its value from the record before: ``carried(name)``.
- One that only some branches assign has that value too; unless it is *random*, and then it is 0. A variable is random
  if it is computed from an ETA, an EPS or a compartment's amount. To keep its value, it must be assigned to itself.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.abbreviations import Abbreviations
from pynlmeode.interface.nonmem.code.functions import protected, truncated
from pynlmeode.interface.nonmem.code.leaves import refused
from pynlmeode.interface.nonmem.code.syntax import Assignment, Choice, Code, Command, Loop, Reference, Statement
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.language.expression import ONE, ZERO, Expr, constant, evaluate, leaves, substitute, symbol, walk
from pynlmeode.model.language.functions import ifelse, less
from pynlmeode.model.language.history import carried
from pynlmeode.problem.carried import choices

MOST_ITERATIONS = 1_000  # of one loop
MOST_STEPS = 20_000  # statements followed, with every iteration of the loops
MOST_COMPARISONS = 12  # in tests that are searched for a case that none of them covers

EXIT = "EXIT"  # a variable that is 1 where an EXIT statement is reached
_RANDOM = {"ETA", "EPS", "ERR", "A", "F"}
_UNASSIGNED = symbol(("unassigned",))
_COMPARISONS = ("lt", "le", "eq")
# On the calls that only initialise, ICALL is 0 or 1; and NEWIND is 0 on the data's very first record.
_ICALL, _NEWIND = symbol("ICALL"), symbol("NEWIND")
_FIRST_CALLS = [{_ICALL: ZERO}, {_ICALL: ONE}, {_NEWIND: ZERO}]

Values = dict[str, Expr]


class Surroundings(NamedTuple):
    """What NONMEM gives one block of code.

    names: the meaning of each data item and reserved variable.
    subscripted: the meaning of an array's element, given its name, subscripts and line; None if it has none.
    on_data: an expression's value on each record; None unless it is made of the data alone.
    """

    names: Mapping[str, Expr]
    subscripted: Callable[[str, tuple[int, ...], int], Expr | None]
    on_data: Callable[[Expr], NDArray | None]


class Variables:
    """The variables of all the blocks, which share them. An array's element is a variable, such as ``"DADT(1)"``.

    values: each variable's value after the blocks that have been followed.
    lines, blocks: the line and the block of each one's last assignment.
    carried: the line on which each variable first takes its value from the record before.
    shared: those that one block assigns and another reads.
    initialised: the line of the IF in which a variable is assigned only as the run begins.
    typical: those that are assigned under a test of COMACT, and so with every ETA at 0.
    writing: the lines of statements that would write files.
    """

    def __init__(self, abbreviations: Abbreviations) -> None:
        self.values: Values = {EXIT: ZERO, "F_FLAG": ZERO}
        self.lines: dict[str, int] = {}
        self.blocks: dict[str, str] = {}
        self.carried: dict[str, int] = {}
        self.shared: set[str] = set()
        self.initialised: dict[str, int] = {}
        self.typical: set[str] = set()
        self.writing: list[int] = []
        self._abbreviations = abbreviations
        self._random = set(_RANDOM)
        self._steps = 0

    def follow(self, code: Code, surroundings: Surroundings) -> list[str]:
        """Go through one block, and give the variables that it assigns."""
        self._block = code.name
        self._surroundings = surroundings
        self._follow(code.statements)
        assigned = [name for name in self.values if self.blocks.get(name) == code.name]
        self.values |= {name: self._settled(name) for name in assigned}
        return assigned

    def _follow(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._steps += 1
            if self._steps > MOST_STEPS:
                message = f"With its loops written out, the code has more than the limit of {MOST_STEPS:,} statements."
                raise StreamError(message, statement.line)
            if isinstance(statement, Assignment):
                self._assign(statement)
            elif isinstance(statement, Choice):
                self._choose(statement)
            elif isinstance(statement, Loop):
                self._repeat(statement)
            else:
                self._obey(statement)

    # Reading

    def _value(self, expr: Expr, line: int, assigning: str | None = None) -> Expr:
        """An expression of the code, with the present meaning of each of its names."""
        if self._abbreviations.protects:
            expr = protected(expr, lambda inputs: not all(_array_of(leaf) == "THETA" for leaf in inputs))
        return substitute([expr], {leaf: self._meaning(leaf.value, line, assigning) for leaf in leaves([expr])})[0]

    def _meaning(self, written: str | Reference, line: int, assigning: str | None) -> Expr:
        if isinstance(written, Reference):
            subscripts = self._subscripts(written, line)
            if (given := self._surroundings.subscripted(written.array, subscripts, line)) is not None:
                return given
        name = self._name(written, line)
        if name in self.values:
            if self.blocks.get(name) != self._block:
                self.shared.add(name)
            return self._settled(name, is_recursive=name == assigning)
        if name in self._surroundings.names:
            return self._surroundings.names[name]
        self.carried.setdefault(name, line)
        return carried(name)

    def _subscripts(self, reference: Reference, line: int) -> tuple[int, ...]:
        values = [self._value(subscript, line) for subscript in reference.subscripts]
        if not all(value.op == "const" and value.value.is_integer() for value in values):
            raise StreamError(
                f"{reference.array} is not one of NM-TRAN's functions, or else its subscript is not a whole number "
                "that is the same on every record. Neither is supported.",
                line,
            )
        return tuple(int(value.value) for value in values)

    def _name(self, written: str | Reference, line: int) -> str:
        if isinstance(written, str):
            return written
        return f"{written.array}({','.join(map(str, self._subscripts(written, line)))})"

    def _settled(self, name: str, is_recursive: bool = False) -> Expr:
        """A variable's value, with NONMEM's rule applied where no branch has assigned it."""
        value = self.values[name]
        if value.op != "select":
            return value
        is_unassigned, _ = choices(value, _UNASSIGNED)
        if is_unassigned is ZERO:
            return value
        is_random = name in self._random or name.startswith(("DADT(", "A_0("))
        if (is_random and not is_recursive) or not _can_hold(is_unassigned):
            return substitute([value], {_UNASSIGNED: ZERO})[0]
        self.carried.setdefault(name, self.lines[name])
        return substitute([value], {_UNASSIGNED: carried(name)})[0]

    # Statements

    def _assign(self, assignment: Assignment) -> None:
        target, expr, line = assignment.target, assignment.value, assignment.line
        array = target if isinstance(target, str) else target.array
        assignable = {"DADT", "A_0", "A_INITIAL", "MTIME", "P", *self._abbreviations.declared}
        if array != target and array not in assignable:
            raise StreamError(f"An assignment to an element of {array} is not supported.", line)
        name = self._name(target, line).replace("A_INITIAL(", "A_0(")
        value = self._value(expr, line, assigning=name)
        if not self._random.isdisjoint(map(_array_of, leaves([expr]))):
            self._random |= {name, array}
        self._set(name, truncated(value) if array in self._abbreviations.integers else value, line)

    def _set(self, name: str, value: Expr, line: int) -> None:
        self.values[name] = value
        self.lines[name] = line
        self.blocks[name] = self._block

    def _obey(self, command: Command) -> None:
        if command.text == "EXIT":
            self._set(EXIT, ONE, command.line)
        elif command.text == "WRITE":
            self.writing.append(command.line)
        elif command.text.replace(" ", "").startswith("CALLRANDOM("):
            self._set("R", refused("CALL RANDOM is not supported.", command.line), command.line)
        else:
            raise StreamError(f"{command.text} is not supported.", command.line)

    def _choose(self, choice: Choice) -> None:
        before = self.values
        outcomes = []
        for written, body in choice.branches:
            self._note_special_calls(written, body, choice.line)
            self.values = before
            test = self._value(written, choice.line)
            if test is not ZERO:
                self.values = dict(before)
                self._follow(body)
                outcomes.append((test, self.values))
            if test is ONE:
                break
        self.values = self._merged(outcomes, before)

    def _note_special_calls(self, test: Expr, body: list[Statement], line: int) -> None:
        """Note what is assigned only on calls that have no counterpart here."""
        inputs = leaves([test])
        if symbol("COMACT") in inputs:
            self.typical.update(_targets(body))
        usual = {_ICALL: self._surroundings.names["ICALL"], _NEWIND: ONE}
        if not usual.keys() & inputs:
            return
        is_never_usual = all(substitute([test], usual | {_NEWIND: constant(k)})[0] is ZERO for k in (1, 2))
        if is_never_usual and any(substitute([test], usual | first)[0] is not ZERO for first in _FIRST_CALLS):
            self.initialised |= dict.fromkeys(_targets(body), line)

    def _merged(self, outcomes: list[tuple[Expr, Values]], otherwise: Values) -> Values:
        """The values of the first outcome whose test holds."""
        merged = dict(otherwise)
        for test, values in reversed(outcomes):
            for name in [name for name in values | merged if values.get(name) is not merged.get(name)]:
                absent = self._surroundings.names.get(name, _UNASSIGNED)
                merged[name] = _chosen(test, values.get(name, absent), merged.get(name, absent))
        return merged

    def _repeat(self, loop: Loop) -> None:
        """Write a loop out for as long as any record goes on. Data that needs more iterations gives NaN."""
        exits = []
        going: NDArray | bool = True
        before = self.values
        for _ in range(MOST_ITERATIONS + 1):
            test = self._value(loop.test, loop.line)
            if test is ZERO:
                break
            holds = self._surroundings.on_data(test)
            self.values = dict(self.values)
            if holds is None:
                message = "A DO WHILE whose end depends on parameters, or on earlier records, is not supported."
                self._follow(loop.body)
                self._overwrite_changed(before, refused(message, loop.line))
                break
            going = going & (holds != 0)
            if test is not ONE:
                exits.append((1 - test, dict(self.values)))
            if not np.any(going):
                self._overwrite_changed(before, constant(math.nan))
                break
            self._steps += 1
            self._follow(loop.body)
        else:
            raise StreamError(f"This loop has not ended after the limit of {MOST_ITERATIONS:,} iterations.", loop.line)
        self.values = self._merged(exits, self.values)

    def _overwrite_changed(self, before: Values, value: Expr) -> None:
        self.values |= {name: value for name in self.values if self.values[name] is not before.get(name)}


def _array_of(leaf: Expr) -> str:
    """The name in the code, without any subscripts."""
    return leaf.value if isinstance(leaf.value, str) else leaf.value.array


def _targets(statements: list[Statement]) -> list[str]:
    """The variables that these statements assign, whether or not they are reached."""
    found = []
    for statement in statements:
        if isinstance(statement, Assignment):
            found.append(_array_of(symbol(statement.target)))
        elif isinstance(statement, Choice):
            found += [name for _, body in statement.branches for name in _targets(body)]
        elif isinstance(statement, Loop):
            found += _targets(statement.body)
    return found


def _chosen(test: Expr, a: Expr, b: Expr) -> Expr:
    """``ifelse``, with a negated test turned round."""
    while test.op == "sub" and test.args[0] is ONE:
        test, a, b = test.args[1], b, a
    return ifelse(test, a, b)


def _can_hold(test: Expr) -> bool:
    """False if no truth values of its comparisons make the test true, as for ``T < 1`` and ``T >= 1`` together."""
    nodes = walk([test], lambda node: node.op in _COMPARISONS)
    stand_ins = {}
    for node in nodes:
        if node.op in _COMPARISONS:
            stand_ins[node] = 1 - symbol(less(*node.args[::-1])) if node.op == "le" else symbol(node)
    (logical,) = substitute([test], stand_ins)
    comparisons = leaves([logical])
    if len(comparisons) > MOST_COMPARISONS or any(node.op == "symbol" for node in nodes):
        return True
    cases = np.array(list(product((0.0, 1.0), repeat=len(comparisons)))).T
    return bool(np.any(evaluate(logical, dict(zip(comparisons, cases, strict=True)).__getitem__)))
