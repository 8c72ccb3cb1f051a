"""Following abbreviated code in order, on symbols, so that each variable ends as one expression.

An IF becomes ``ifelse``, and a loop is written out. Two of NONMEM's rules say what a variable is where no statement has
given it a value on this record:

- One that is read before it is assigned has its value from the record before: ``carried(name)``.
- One that only some branches assign has that value too; unless it is *random*, and then it is 0. A variable is random
  if it is computed from an ETA, an EPS or a compartment's amount. To keep its value, it must be assigned to itself.

A subscript or the end of a loop may differ between records, if the data alone decides it. If parameters decide when a
loop ends, it is written out for a given number of turns.
"""

from __future__ import annotations

import math
import operator
from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import reduce
from itertools import product
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pynlmeode.interface.nonmem.code.abbreviations import Abbreviations
from pynlmeode.interface.nonmem.code.functions import protected, truncated
from pynlmeode.interface.nonmem.code.leaves import refused
from pynlmeode.interface.nonmem.code.reserved import SIMULATING
from pynlmeode.interface.nonmem.code.syntax import (
    REDRAWS,
    Assignment,
    Choice,
    Code,
    Command,
    Loop,
    Reference,
    Statement,
    every_statement,
    targets,
)
from pynlmeode.interface.nonmem.records import StreamError
from pynlmeode.model.language.equations import TIME
from pynlmeode.model.language.expression import (
    ONE,
    ZERO,
    Expr,
    apply,
    constant,
    evaluate,
    leaves,
    substitute,
    symbol,
    walk,
)
from pynlmeode.model.language.functions import ifelse, less
from pynlmeode.model.language.history import carried
from pynlmeode.problem.carried import choices

MOST_ITERATIONS = 1_000  # of one loop; and the most elements among which a subscript chooses
TURNS = 100  # of a loop whose end depends on parameters, in a likelihood
MOST_STEPS = 20_000  # statements followed, with every iteration of the loops
MOST_COMPARISONS = 12  # in tests that are searched for a case that none of them covers

EXIT = "EXIT"  # a variable that is 1 where an EXIT statement is reached
_RANDOM_ARRAYS = ("ETA", "EPS", "ERR", "A")
_ASSIGNABLE_ARRAYS = ("DADT", "A_0", "MTIME", "P")
_ARRAY_SYNONYMS = {"A_INITIAL": "A_0", "MIXP": "P"}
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
    assignments: each value that a variable has had, with the variable and the line.
    literals: the lines that have each number.
    lines, blocks: the line and the block of each one's last assignment.
    carried: the line on which each variable first takes its value from the record before.
    shared: those that one block assigns and another reads.
    initialised: the line of the IF in which a variable is assigned only as the run begins.
    typical: those that are assigned under a test of COMACT.
    unknown_arrays: the refusal for each array that is assigned at a subscript that the data does not decide.
    is_undecided: whether there was such a subscript, or a loop that had not ended after its ``turns``.
    """

    def __init__(self, abbreviations: Abbreviations, turns: int = 0) -> None:
        """``turns`` is the most for a loop whose end the data does not decide."""
        self._turns = turns
        self.values: Values = dict.fromkeys((EXIT, "F_FLAG", "MDVRES", *REDRAWS.values()), ZERO)  # on every record
        self.assignments: dict[Expr, tuple[str, int]] = {}
        self.literals: dict[Expr, set[int]] = defaultdict(set)
        self.lines: dict[str, int] = {}
        self.blocks: dict[str, str] = {}
        self.carried: dict[str, int] = {}
        self.shared: set[str] = set()
        self.initialised: dict[str, int] = {}
        self.typical: set[str] = set()
        self.unknown_arrays: Values = {}
        self.is_undecided = False
        self._abbreviations = abbreviations
        self._random: set[str] = set()
        self._tests: list[Expr] = []  # those that hold where the present statement is reached
        self._steps = 0

    def follow(self, code: Code, surroundings: Surroundings) -> list[str]:
        """Go through one block, and give the variables that it assigns."""
        self._block = code.name
        self._surroundings = surroundings
        if code.name == "ERROR":
            self._random.add("F")
        self._follow(code.statements)
        assigned = [name for name in self.values if self.blocks.get(name) == code.name]
        self.values |= {name: self._settled(name) for name in assigned}
        return assigned

    def _count_step(self, line: int) -> None:
        self._steps += 1
        if self._steps > MOST_STEPS:
            message = f"With its loops written out, the code has more than the limit of {MOST_STEPS:,} statements."
            raise StreamError(message, line)

    def _follow(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._count_step(statement.line)
            if isinstance(statement, Assignment):
                self._assign(statement)
            elif isinstance(statement, Choice):
                self._choose(statement)
            elif isinstance(statement, Loop):
                if not self._redraws(statement):
                    self._repeat(statement)
            else:
                self._obey(statement)

    def _follow_where(self, test: Expr, statements: list[Statement]) -> None:
        self._tests.append(test)
        self._follow(statements)
        self._tests.pop()

    def _reached(self) -> NDArray | bool:
        """The records on which the present statement may be reached."""
        return reduce(operator.and_, map(self._may_hold, self._tests), True)

    # Reading

    def _value(self, expr: Expr, line: int, assigning: str | None = None) -> Expr:
        """An expression of the code, with the present meaning of each of its names."""
        for node in walk([expr]):
            if node.op == "const":
                self.literals[node].add(line)
        if self._abbreviations.protects:
            expr = protected(expr, lambda inputs: not all(_array_of(leaf) == "THETA" for leaf in inputs))
        return substitute([expr], {leaf: self._meaning(leaf.value, line, assigning) for leaf in leaves([expr])})[0]

    def _meaning(self, written: str | Reference, line: int, assigning: str | None) -> Expr:
        if isinstance(written, str):
            return self._variable(written, line, assigning)
        array = _ARRAY_SYNONYMS.get(written.array, written.array)
        places = self._places(written, line)
        if places is None or array in self.unknown_arrays:
            return self.unknown_arrays.get(array) or _unknown_element(array, line)
        value = constant(math.nan)
        for subscripts, test in reversed(places.items()):
            given = self._surroundings.subscripted(array, subscripts, line)
            value = ifelse(test, given or self._variable(_element_name(array, subscripts), line, assigning), value)
        return value

    def _variable(self, name: str, line: int, assigning: str | None) -> Expr:
        if name in self.values:
            if self.blocks.get(name) != self._block:
                self.shared.add(name)
            value = self._settled(name, is_recursive=name == assigning)
            self.assignments.setdefault(value, (name, self.lines.get(name, line)))
            return value
        if name in self._surroundings.names:
            return self._surroundings.names[name]
        self.carried.setdefault(name, line)
        return carried(name)

    def _places(self, reference: Reference, line: int) -> dict[tuple[int, ...], Expr] | None:
        """The subscripts that a reference has on some record, each with the test for them; None if that is unknown."""
        values = [self._value(subscript, line) for subscript in reference.subscripts]
        if all(value.op == "const" and value.value.is_integer() for value in values):
            return {tuple(int(value.value) for value in values): ONE}
        columns = [self._surroundings.on_data(value) for value in values]
        if reference.array not in (*self._abbreviations.declared, "THETA", "ETA", "EPS", "ERR"):
            message = f"{reference.array} is neither one of NM-TRAN's functions nor an array that may be read so."
            raise StreamError(message, line)
        if any(column is None for column in columns):
            self.is_undecided = True
            return None
        reached, *by_record = np.broadcast_arrays(np.atleast_1d(self._reached()), *columns)  # type: ignore[arg-type]
        found = np.unique(np.transpose(by_record)[reached], axis=0)
        found = found[np.all((found >= 1) & (found <= MOST_ITERATIONS) & (found % 1 == 0), axis=1)]
        places = {}
        for row in found:
            self._count_step(line)
            tests = [apply("eq", value, k) for value, k in zip(values, row, strict=True)]
            places[tuple(map(int, row))] = math.prod(tests[1:], start=tests[0])
        return places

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
        array = _ARRAY_SYNONYMS.get(assignment.name, assignment.name)
        is_declared = array in self._abbreviations.declared  # and so it keeps its value, even if that is random
        for name, test in self._assigned_by(target, array, line).items():
            value = self._value(expr, line, assigning=name)
            if array in self._abbreviations.integers:
                value = truncated(value)
            if any(map(self._is_random, leaves([expr]))) and not (is_declared and name != array):
                self._random |= {name, array}
            self.assignments.setdefault(value, (name, line))
            self._set(name, ifelse(test, value, self.values.get(name, _UNASSIGNED)), line)

    def _assigned_by(self, target: str | Reference, array: str, line: int) -> dict[str, Expr]:
        """The variables that the left side of an assignment may be, each with the test for it."""
        if isinstance(target, str):
            return {target: ONE}
        if array not in (*_ASSIGNABLE_ARRAYS, *self._abbreviations.declared):
            raise StreamError(f"An assignment to an element of {array} is not supported.", line)
        places = self._places(target, line)
        if places is None:
            self.unknown_arrays[array] = _unknown_element(array, line)
        return {_element_name(array, subscripts): test for subscripts, test in (places or {}).items()}

    def _is_random(self, leaf: Expr) -> bool:
        is_element = isinstance(leaf.value, Reference)
        return _array_of(leaf) in self._random or (is_element and leaf.value.array in _RANDOM_ARRAYS)

    def _set(self, name: str, value: Expr, line: int) -> None:
        self.values[name] = value
        self.lines[name] = line
        self.blocks[name] = self._block

    def _obey(self, command: Command) -> None:
        if command.text == "EXIT":
            self._set(EXIT, ONE, command.line)
        elif command.text in REDRAWS.values():
            raise StreamError(
                "SIMETA and SIMEPS are supported in one DO WHILE each, under IF (ICALL.EQ.4).", command.line
            )
        elif command.text != "WRITE":
            raise StreamError(f"{command.text} is not supported.", command.line)

    def _choose(self, choice: Choice) -> None:
        before = self.values
        outcomes = []
        is_open = ONE  # no earlier branch has been taken
        for written, body in choice.branches:
            self.values = before
            test = self._value(written, choice.line)
            if symbol("COMACT") in leaves([written]):
                self.typical.update(targets(body))
            if self._only_initialises(written):
                self.initialised |= dict.fromkeys(elements_assigned(body), choice.line)
                test = test if test is ONE else ZERO
            if test is not ZERO:
                self.values = dict(before)
                self._follow_where(is_open * test, body)
                outcomes.append((test, self.values))
                is_open *= 1 - test
            if test is ONE:
                break
        self.values = self._merged(outcomes, before)

    def _only_initialises(self, test: Expr) -> bool:
        """Whether the test, as it is written, holds only on the calls that begin a run."""
        usual = {_ICALL: self._surroundings.names["ICALL"], _NEWIND: ONE}
        if not usual.keys() & leaves([test]):
            return False
        is_never_usual = all(substitute([test], usual | {_NEWIND: constant(k)})[0] is ZERO for k in (1, 2))
        return is_never_usual and any(substitute([test], usual | first)[0] is not ZERO for first in _FIRST_CALLS)

    def _merged(self, outcomes: list[tuple[Expr, Values]], otherwise: Values) -> Values:
        """The values of the first outcome whose test holds."""
        merged = dict(otherwise)
        for test, values in reversed(outcomes):
            for name in [name for name in values | merged if values.get(name) is not merged.get(name)]:
                absent = self._surroundings.names.get(name, _UNASSIGNED)
                merged[name] = _chosen(test, values.get(name, absent), merged.get(name, absent))
        return merged

    def _redraws(self, loop: Loop) -> bool:
        """Whether the loop draws until its test fails. Its last turn then stands for all; see ``simulation``."""
        calls = [each for each in loop.body if isinstance(each, Command) and each.text in REDRAWS.values()]
        if len(calls) != 1 or calls[0].text in self.lines or self._surroundings.names["ICALL"].value != SIMULATING:
            return False
        self._follow([each for each in loop.body if each is not calls[0]])
        self._set(calls[0].text, self._value(loop.test, loop.line), loop.line)
        return True

    def _repeat(self, loop: Loop) -> None:
        """Write a loop out for as long as any record goes on. Data that needs more iterations gives NaN."""
        exits = []
        going = self._reached()
        before = self.values
        for turn in range(MOST_ITERATIONS + 1):
            test = self._value(loop.test, loop.line)
            if test is ZERO:
                break
            holds = self._surroundings.on_data(test)
            self.values = dict(self.values)
            if test is not ONE:
                exits.append((1 - test, dict(self.values)))
            if holds is None and (turn >= self._turns or self._steps > MOST_STEPS // 2):
                self.is_undecided = True
                self._follow(loop.body)
                self._overwrite_changed(before, self._beyond_last_turn(loop.line))
                break
            going = going & self._may_hold(test)
            if not np.any(going):
                self._overwrite_changed(before, constant(math.nan))
                break
            self._count_step(loop.line)
            self._follow_where(test, loop.body)
        else:
            raise StreamError(f"This loop has not ended after the limit of {MOST_ITERATIONS:,} iterations.", loop.line)
        self.values = self._merged(exits, self.values)

    def _may_hold(self, test: Expr) -> NDArray | bool:
        """False on the records where the data makes the test fail, as it does where it fails one side of an .AND."""
        if (holds := self._surroundings.on_data(test)) is not None:
            return holds != 0
        return self._may_hold(test.args[0]) & self._may_hold(test.args[1]) if test.op == "mul" else True

    def _beyond_last_turn(self, line: int) -> Expr:
        """What a loop gives that is cut short. A simulation can see whether it was, and try again with more turns."""
        if self._turns and self._surroundings.names["ICALL"].value == SIMULATING:
            return constant(math.nan)
        message = f"A DO WHILE whose end depends on parameters needs a count that ends it within {TURNS} turns."
        return refused(message, line)

    def _overwrite_changed(self, before: Values, value: Expr) -> None:
        self.values |= {name: value for name in self.values if self.values[name] is not before.get(name)}


def _array_of(leaf: Expr) -> str:
    """The name in the code, without any subscripts."""
    return leaf.value if isinstance(leaf.value, str) else leaf.value.array


def elements_assigned(statements: list[Statement]) -> dict[str, int]:
    """As ``targets``, but an element with numbers for subscripts stands for itself, and not for its whole array."""
    found = {}
    for each in every_statement(statements):
        if isinstance(each, Assignment):
            subscripts = () if isinstance(each.target, str) else each.target.subscripts
            is_element = subscripts and all(one.op == "const" for one in subscripts)
            name = _element_name(each.name, tuple(int(one.value) for one in subscripts)) if is_element else each.name
            found[name] = each.line
    return found


def _element_name(array: str, subscripts: tuple[int, ...]) -> str:
    return f"{array}({','.join(map(str, subscripts))})"


def _unknown_element(array: str, line: int) -> Expr:
    return refused(f"A subscript of {array} that depends on parameters is not supported.", line)


def _chosen(test: Expr, a: Expr, b: Expr) -> Expr:
    """``ifelse``, with a negated test turned round."""
    while test.op == "sub" and test.args[0] is ONE:
        test, a, b = test.args[1], b, a
    return ifelse(test, a, b)


def _can_hold(test: Expr) -> bool:
    """False if no truth values of its comparisons make the test true, as for ``X < 1`` and ``X >= 1`` together.

    One instant is nothing to an integrator, so ``T < 1`` and ``T > 1`` leave no case either.
    """
    nodes = walk([test], lambda node: node.op in _COMPARISONS)
    stand_ins = {}
    for node in nodes:
        if node.op in _COMPARISONS:
            is_turned = node.args[1] is TIME if TIME in node.args else node.op == "le"
            stand_ins[node] = 1 - symbol(less(*node.args[::-1])) if is_turned else symbol(less(*node.args))
            if node.op == "eq":
                stand_ins[node] = symbol(node)
    (logical,) = substitute([test], stand_ins)
    comparisons = leaves([logical])
    if len(comparisons) > MOST_COMPARISONS or any(node.op == "symbol" for node in nodes):
        return True
    cases = np.array(list(product((0.0, 1.0), repeat=len(comparisons)))).T
    return bool(np.any(evaluate(logical, dict(zip(comparisons, cases, strict=True)).__getitem__)))
