"""``$THETA``, ``$OMEGA`` and ``$SIGMA``: the parameters, with their initial values, constraints and labels."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from lark import Token, Tree
from numpy.typing import NDArray

from pynlmeode.errors import ModelError
from pynlmeode.interface.nonmem.options import parse, to_number
from pynlmeode.interface.nonmem.records import Record, StreamError, expanded
from pynlmeode.model.language.expression import Expr

MOST_THETAS = 2_000
MOST_EFFECTS = 500  # ETAs, and likewise EPSs
_MOST_WORDS = 10  # such as FIXED, after one value
NO_BOUND = 1e6  # NONMEM's infinity
_DEFAULT_VARIANCE = 0.1  # the start where a record gives none
_PRINTED_PRECISION = 1e-5  # of the six digits in an .ext file
_LARGEST_SHIFT = 0.01  # of its diagonal, by which rounding may leave a block short of positive definite
_SHIFT_MARGIN = 1e-7  # the least eigenvalue of a shifted block's correlation matrix
_LEAST_VARIANCE = 1e-14  # of its initial value: what stands for a variance that was estimated as 0
_SCALES = ("SD", "STANDARD", "VARIANCE", "COVARIANCE", "CORRELATION", "CHOLESKY", "UNINT")
_NUMBERING = re.compile(r"^\W*((TH(ETA)?|OM(EGA)?|SIG(MA)?|ETA|EPS)\W*\d+\b|\d+|(?<=\[)[A-Z](?=\]))[\W_]*", re.I)
_WORDS = re.compile(r"[A-Za-z][\w .~/+-]*(\([A-Za-z]\w*\))?", re.ASCII)
_LONGEST_LABEL = 24  # characters, as for NM-TRAN's own labels


class Values(NamedTuple):
    """A value for every parameter, as NONMEM reports them: ``omega`` and ``sigma`` are covariance matrices."""

    theta: NDArray
    omega: NDArray
    sigma: NDArray


@dataclass(frozen=True)
class Theta:
    """``symbol`` is the name in ``CL=(0, 1)``. ``label`` is an identifier, from that or else from the ``comment``."""

    value: float
    line: int
    low: float = -math.inf
    high: float = math.inf
    fixed: bool = False
    symbol: str | None = None
    comment: str | None = None
    label: str | None = None
    guessed: bool = False  # whether the record gave no initial value
    in_code: Expr | None = None  # under $THETAR, the function of it that the code reads


@dataclass(frozen=True, eq=False)
class Block:
    """The covariance matrix of the effects from ``first`` (counted from 0). A zero in it stays zero.

    A diagonal record gives a block for each value. A ``same`` block is one parameter with the block before it.
    """

    first: int
    values: NDArray
    line: int
    fixed: bool = False
    same: bool = False
    symbols: tuple[str | None, ...] = ()  # by effect, as for a ``Theta``
    comments: tuple[str | None, ...] = ()
    guessed: bool = False

    @property
    def size(self) -> int:
        return len(self.values)

    @property
    def span(self) -> slice:
        return slice(self.first, self.first + self.size)


@dataclass(frozen=True, eq=False)
class Matrix:
    """OMEGA or SIGMA. ``labels`` has an identifier or None for each effect."""

    blocks: tuple[Block, ...] = ()
    labels: tuple[str | None, ...] = ()

    @property
    def size(self) -> int:
        return sum(block.size for block in self.blocks)

    @property
    def symbols(self) -> list[str | None]:
        return [symbol for block in self.blocks for symbol in block.symbols]

    @cached_property
    def values(self) -> NDArray:
        values = np.zeros((self.size, self.size))
        for block in self.blocks:
            values[block.span, block.span] = block.values
        return values

    @property
    def estimated(self) -> NDArray:
        """Whether each element is a free parameter. The copies that SAME makes are not."""
        estimated = np.zeros((self.size, self.size), bool)
        for block in self.blocks:
            estimated[block.span, block.span] = (block.values != 0) & (not block.fixed and not block.same)
        return estimated

    def at(self, values: NDArray) -> Matrix:
        """The same blocks with these values."""
        blocks: list[Block] = []
        for block in self.blocks:
            new = values[block.span, block.span]
            if block.same:
                new = blocks[-1].values
            elif block.fixed and np.allclose(new, block.values, rtol=_PRINTED_PRECISION, atol=0):
                new = block.values
            elif new.any() or not block.fixed:
                new = np.where(block.values != 0, new, 0.0) if block.values.any() else new.copy()
                np.fill_diagonal(new, np.maximum(np.diag(new), _LEAST_VARIANCE * np.diag(block.values)))
                new = _positive_definite(new, block.line)
            blocks.append(replace(block, values=new))
        return replace(self, blocks=tuple(blocks))


@dataclass(frozen=True, eq=False)
class Declarations:
    """The parameters of one problem."""

    thetas: tuple[Theta, ...]
    omega: Matrix = field(default_factory=Matrix)
    sigma: Matrix = field(default_factory=Matrix)

    @property
    def values(self) -> Values:
        return Values(np.array([theta.value for theta in self.thetas]), self.omega.values, self.sigma.values)

    @property
    def estimated(self) -> Values:
        """Whether each parameter is free."""
        thetas = np.array([not theta.fixed for theta in self.thetas], bool)
        return Values(thetas, self.omega.estimated, self.sigma.estimated)

    def at(self, values: Values) -> Declarations:
        """The same parameters with these initial values. A fixed one keeps digits that the values have lost."""
        sizes = tuple(map(len, self.values))
        # For a model with no SIGMA or no OMEGA, NONMEM writes a single 0.
        values = Values(*(new if len(own) or new.any() else own for new, own in zip(values, self.values, strict=True)))
        if tuple(map(len, values)) != sizes:
            raise ModelError(
                "The estimates are of another model: they have {} THETAs, {} ETAs and {} EPSs, and the control "
                "stream has {}, {} and {}.".format(*map(len, values), *sizes)
            )
        thetas = tuple(map(_theta_at, self.thetas, values.theta.tolist()))
        return Declarations(thetas, self.omega.at(values.omega), self.sigma.at(values.sigma))

    def labelled(self) -> Declarations:
        """With a label for each parameter whose symbol or comment gives one that no other has."""
        thetas = [theta.symbol or _label(theta.comment) for theta in self.thetas]
        etas = _effect_labels(self.omega)
        epsilons = _effect_labels(self.sigma)

        def unique(labels: list[str | None]) -> tuple[str | None, ...]:
            counts = Counter(label.upper() for label in labels if label)
            return tuple(label if label and counts[label.upper()] == 1 else None for label in labels)

        return Declarations(
            tuple(replace(theta, label=label) for theta, label in zip(self.thetas, unique(thetas), strict=True)),
            replace(self.omega, labels=unique(etas)),
            replace(self.sigma, labels=unique(epsilons)),
        )


def _theta_at(theta: Theta, value: float) -> Theta:
    if theta.fixed:
        return theta if math.isclose(value, theta.value, rel_tol=_PRINTED_PRECISION) else replace(theta, value=value)
    inside = min(max(value, theta.low), theta.high)
    if not math.isclose(value, inside, rel_tol=_LARGEST_SHIFT):
        raise StreamError(f"The estimate {value:g} lies outside this THETA's bounds.", theta.line)
    return replace(theta, value=inside)


def _effect_labels(matrix: Matrix) -> list[str | None]:
    described = [pair for block in matrix.blocks for pair in zip(block.symbols, block.comments, strict=True)]
    return [symbol or _label(comment) for symbol, comment in described]


def _label(comment: str | None) -> str | None:
    """An identifier from a comment, without its numbering, tag and units: ``CL`` from ``3 CL (L/h)`` or ``[P] CL``."""
    for part in (comment or "").split(";"):
        if found := _WORDS.search(_NUMBERING.sub("", part.strip(), count=1)):
            words = re.sub(r" \(.*", "", found[0])
            return re.sub(r"[\W_]+", "_", words)[:_LONGEST_LABEL].strip("_")
    return None


def _last_on_their_lines(lines: Sequence[int], record: Record) -> list[str | None]:
    """For values on these lines, their comments: a line's comment belongs to its last value, as in PsN."""
    comments = record.comments
    return [
        comments.get(line) if line != following else None
        for line, following in zip(lines, [*lines[1:], 0], strict=False)
    ]


def _count_in(token: Token, most: int, default: int = 1) -> int:
    """The n of ``BLOCK(n)``, ``SAME(n)`` or ``xn``."""
    digits = re.search(r"\d+", token)
    count = float(digits[0]) if digits else default
    if not 1 <= count <= most:
        raise StreamError(f"The count in {token[:30]} must be from 1 to {most:,}.", _line(token))
    return int(count)


def _line(part: Any) -> int:
    first: Any = part.children[0] if isinstance(part, Tree) else part
    return first.line


def _kind(part: Any) -> str:
    return part.data if isinstance(part, Tree) else part.type


def _parts(record: Record, rule: str) -> list[Any]:
    """The record's parts, of which only a few words and counts may follow any one value."""
    parts = parse(record, rule)
    for is_word, together in groupby(parts, lambda part: _kind(part) in ("FIXED", "SCALE", "REPEAT")):
        if is_word and len(words := list(together)) > _MOST_WORDS:
            raise StreamError(f"More than {_MOST_WORDS} options follow one value.", words[0].line)
    return parts


def _symbol(token: Token) -> str:
    return token.rstrip("= ").upper()


# $THETA


def read_thetas(records: Iterable[Record]) -> list[Theta]:
    """The thetas of these records, in order."""
    thetas: list[Theta] = []
    for record in records:
        thetas += _thetas_of(record)
        if len(thetas) > MOST_THETAS:
            raise StreamError(f"There are more than {MOST_THETAS:,} THETAs.", record.line)
    for theta in thetas:
        if not theta.fixed and not theta.low <= theta.value <= theta.high:
            raise StreamError(f"The initial value {theta.value:g} lies outside its bounds.", theta.line)
    return [replace(theta, low=-math.inf, high=math.inf) if theta.fixed else theta for theta in thetas]


def _thetas_of(record: Record) -> list[Theta]:
    thetas: list[Theta] = []
    symbols: list[str] = []  # for the values to come
    latest = 0  # where the copies of the last value begin
    for part in _parts(record, "thetas"):
        kind = _kind(part)
        if kind in ("FIXED", "REPEAT") and not thetas:
            raise StreamError(f"{part} must follow a value.", part.line)
        if kind == "FIXED":
            thetas[latest:] = [replace(theta, fixed=True) for theta in thetas[latest:]]
        elif kind == "REPEAT":
            for _ in range(_count_in(part, MOST_THETAS - len(thetas) + 1) - 1):
                thetas.append(replace(thetas[-1], symbol=symbols.pop(0) if symbols else None))
        elif kind == "SYMBOL":
            symbols = [_symbol(part)]
        elif kind == "names":
            symbols = list(map(_symbol, part.children))
        elif kind != "SEARCH_OPTION":
            latest = len(thetas)
            theta = _theta(part.children if kind == "bounds" else [part])
            thetas.append(replace(theta, symbol=symbols.pop(0) if symbols else None))
    if symbols:
        raise StreamError(f"The label {symbols[0]} has no value.", record.line)
    comments = _last_on_their_lines([theta.line for theta in thetas], record)
    return [replace(theta, comment=comment) for theta, comment in zip(thetas, comments, strict=True)]


def _theta(tokens: list[Any]) -> Theta:
    """From ``init``, ``(low, init)`` or ``(low, init, up)``. A place between commas may be empty."""
    line = tokens[-1].line
    places: list[float | None] = []
    after_value = False
    for token in tokens:
        if token.type == "NUMBER":
            places.append(to_number(token))
        elif token.type == "COMMA" and not after_value:
            places.append(None)
        after_value = token.type != "COMMA"
    if len(places) == 1:
        places = [None, *places]
    if not 2 <= len(places) <= 3:
        raise StreamError("Write a THETA as init, (low, init) or (low, init, up).", line)
    low, value, high = [*places, None][:3]
    low = -math.inf if low is None or low == -NO_BOUND else low
    high = math.inf if high is None or high == NO_BOUND else high
    guessed = value is None
    if value is None:  # NONMEM would search between the bounds for a start
        value = (low + high) / 2
    if not math.isfinite(value):
        raise StreamError("This THETA needs a finite initial value, or two finite bounds.", line)
    fixed = low == high or any(token.type == "FIXED" for token in tokens)
    return Theta(value, line, low, high, fixed, guessed=guessed)


# $OMEGA and $SIGMA


@dataclass(frozen=True)
class _Entry:
    """A number in a record, with the words that go with it: FIXED and those of ``_SCALES``."""

    value: float
    line: int
    words: frozenset[str] = frozenset()
    symbol: str | None = None


def read_blocks(records: Iterable[Record]) -> list[Block]:
    """The blocks of these records, in order."""
    blocks: list[Block] = []
    size = 0
    for record in records:
        for block in _blocks_of(record, blocks[-1] if blocks else None):
            blocks.append(replace(block, first=size))
            size += block.size
            if size > MOST_EFFECTS:
                raise StreamError(f"${record.name} has more than {MOST_EFFECTS} effects.", record.line)
    return blocks


def _word(token: Token) -> str:
    word = "FIXED" if token.type == "FIXED" else expanded(token, [*_SCALES, "CORRELATON"])
    if word is None:
        raise StreamError(f"{token[:30]} is not one of {', '.join(_SCALES)}.", _line(token))
    return {"STANDARD": "SD", "CORRELATON": "CORRELATION"}.get(word, word)


def _entries(parts: list[Any]) -> tuple[list[_Entry], set[str]]:
    """A record's numbers, and the words that come before the first of them."""
    entries: list[_Entry] = []
    leading: set[str] = set()
    symbol = None
    latest = 0  # where the last number or group begins
    for part in parts:
        kind = _kind(part)
        if kind == "SYMBOL":
            symbol = _symbol(part)
        elif kind in ("FIXED", "SCALE") and not entries:
            leading.add(_word(part))
        elif kind in ("FIXED", "SCALE"):
            entries[latest:] = [replace(entry, words=entry.words | {_word(part)}) for entry in entries[latest:]]
        elif kind == "REPEAT":
            repeated = [replace(entry, symbol=None) for entry in entries[latest:]]
            room = (MOST_EFFECTS**2 - len(entries)) // max(len(repeated), 1)
            entries += repeated * (_count_in(part, room) - 1)
        elif kind in ("NUMBER", "group"):
            latest = len(entries)
            entries += _grouped(part.children if kind == "group" else [part])
            entries[latest] = replace(entries[latest], symbol=symbol)
            symbol = None
    return entries, leading


def _grouped(tokens: list[Any]) -> list[_Entry]:
    """The numbers in one pair of parentheses. A word goes with the number before it, or else with the first."""
    numbers = [token for token in tokens if token.type == "NUMBER"]
    if not numbers:
        raise StreamError("These parentheses hold no value.", tokens[0].line)
    words: list[set[str]] = [set() for _ in numbers]
    seen = 0
    for token in tokens:
        if token.type == "NUMBER":
            seen += 1
        else:
            words[max(seen - 1, 0)].add(_word(token))
    return [_Entry(to_number(n), n.line, frozenset(w)) for n, w in zip(numbers, words, strict=True)]


def _blocks_of(record: Record, previous: Block | None) -> Iterator[Block]:
    parts = _parts(record, "variances")
    by_kind = {_kind(part): part for part in parts}
    for kind, count in Counter(map(_kind, parts)).items():
        if count > 1 and kind in ("SHAPE", "SAME", "values", "names"):
            raise StreamError(f"Each block needs a ${record.name} record of its own.", _line(by_kind[kind]))
    entries, leading = _entries(parts)
    shape = by_kind.get("SHAPE")
    names = list(map(_symbol, by_kind["names"].children)) if "names" in by_kind else []

    if "SAME" in by_kind:
        if previous is None or entries or (shape and _count_in(shape, MOST_EFFECTS, previous.size) != previous.size):
            raise StreamError("SAME takes no values, and must follow a block of its own size.", record.line)
        nothing = (None,) * previous.size
        comments = (record.comments.get(record.line),) if previous.size == 1 else nothing
        for copy in range(_count_in(by_kind["SAME"], MOST_EFFECTS)):
            symbols = (*names[copy * previous.size :], *nothing)[: previous.size]
            yield replace(previous, same=True, line=record.line, symbols=symbols, comments=comments)
    elif shape and shape.upper().startswith("BLO"):
        yield _full_block(record, _count_in(shape, MOST_EFFECTS), entries, leading, by_kind.get("values"), names)
    else:
        size = _count_in(shape, MOST_EFFECTS, max(len(entries), 1)) if shape else len(entries)
        guessed = not entries
        entries = entries or [_Entry(_DEFAULT_VARIANCE, record.line)] * size
        if len(entries) != size or "values" in by_kind:
            raise StreamError(f"{shape or 'A diagonal record'} needs one value for each effect.", record.line)
        if leading - {"VARIANCE"} and size > 1:
            raise StreamError(f"Without BLOCK, {min(leading)} must follow the value that it is for.", record.line)
        diagonal_comments = _last_on_their_lines([entry.line for entry in entries], record)
        for k, (entry, comment) in enumerate(zip(entries, diagonal_comments, strict=True)):
            words = entry.words | leading
            values = _covariances(np.array([[entry.value]]), words, entry.line)
            symbol = names[k] if k < len(names) else entry.symbol
            yield Block(
                0, values, entry.line, "FIXED" in words, symbols=(symbol,), comments=(comment,), guessed=guessed
            )


def _full_block(
    record: Record, size: int, entries: list[_Entry], leading: set[str], common: Any, names: list[str]
) -> Block:
    """A BLOCK(size), whose entries run along the rows of its lower triangle. ``common`` is VALUES(diag, odiag)."""
    words = frozenset(leading).union(*(entry.words for entry in entries))
    rows, columns = np.tril_indices(size)
    guessed = not (entries or common)
    if not entries:
        defaults = (_DEFAULT_VARIANCE, _DEFAULT_VARIANCE / 10)
        diagonal, other = map(to_number, common.children) if common else defaults
        entries = [_Entry(diagonal if i == j else other, 0) for i, j in zip(rows, columns, strict=True)]
    elif len(entries) != len(rows) or common:
        raise StreamError(f"BLOCK({size}) needs {len(rows)} values or VALUES(), and has {len(entries)}.", record.line)
    if names and len(names) != size:
        raise StreamError(f"BLOCK({size}) needs {size} NAMES.", record.line)
    lower = np.zeros((size, size))
    lower[rows, columns] = [entry.value for entry in entries]

    comments = _last_on_their_lines([entry.line for entry in entries], record)
    symbols: list[str | None] = [*names] or [None] * size
    for entry, row in zip(entries, rows, strict=True):
        symbols[row] = entry.symbol or symbols[row]
    on_diagonal = tuple(comments[k] for k in np.flatnonzero(rows == columns))
    values = _covariances(lower, words, record.line)
    return Block(
        0, values, record.line, "FIXED" in words, symbols=tuple(symbols), comments=on_diagonal, guessed=guessed
    )


def _covariances(lower: NDArray, words: frozenset[str], line: int) -> NDArray:
    """The covariance matrix that a lower triangle stands for, under the record's words."""
    if not np.all(np.abs(lower) < 1e100) or np.any(np.diag(lower) < 0):
        raise StreamError("A variance must be finite and not negative.", line)
    if not lower.any():
        if "FIXED" not in words:
            raise StreamError("A variance of 0 must be FIXED.", line)
        return lower
    if "CHOLESKY" in words:
        return _positive_definite(lower @ lower.T, line)
    variances = np.diag(lower) ** 2 if "SD" in words else np.diag(lower)
    below = np.tril(lower, -1)
    if "CORRELATION" in words:
        below = below * np.outer(np.sqrt(variances), np.sqrt(variances))
    return _positive_definite(below + below.T + np.diag(variances), line)


def _positive_definite(values: NDArray, line: int) -> NDArray:
    """The matrix; or, if rounding has left it not quite positive definite, with its diagonal raised as NONMEM does."""
    variances = np.diag(values)
    if np.all(variances > 0):
        sd = np.sqrt(variances)
        least = np.linalg.eigvalsh(np.clip(values / sd / sd[:, None], -2, 2))[0]
        if least > 0:
            return values
        if least > -_LARGEST_SHIFT:
            return values + np.diag(variances * (_SHIFT_MARGIN - least))
    raise StreamError("This block's values are not a positive definite matrix.", line)
