"""A control stream as problems and records, each with its line number."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from pynlmeode.errors import ModelError
from pynlmeode.model.language.parser import suggest

LONGEST_STREAM = 1_000_000  # bytes
MOST_PROBLEMS = 1_000
SHORTEST_ABBREVIATION = 3  # letters

CODE = ("SUBROUTINES", "MODEL", "ABBREVIATED", "PK", "DES", "ERROR", "PRED", "MIX", "CONTR", "LEVEL", "TOL", "INFN")
SCALES = ("THETAI", "THETAR")  # like the code, these hold for all problems
PARAMETERS = ("THETA", "OMEGA", "SIGMA")
PRIORS = ("PRIOR", "THETAP", "THETAPV", "OMEGAP", "OMEGAPD", "SIGMAP", "SIGMAPD")
_INPUTS = ("PROBLEM", "INPUT", "DATA", "MSFI", "CHAIN")
_TASKS = ("ESTIMATION", "COVARIANCE", "SIMULATION", "TABLE", "SCATTERPLOT")
# These set the sizes of NONMEM's arrays, its messages and labels, or where its search starts.
# No result depends on them.
_WITHOUT_EFFECT = ("SIZES", "WARNINGS", "DEFAULT", "FORMAT", "ANNEAL", "ETAS", "PHIS")
_REFUSED = {
    "AES": "algebraic equations",
    "AESINITIAL": "algebraic equations",
    "BIND": "other records' values at additional and lagged doses",
    "DESIGN": "optimal design",
    "INCLUDE": "text from another file",
    "INDEX": "data items for a user's subroutine",
    "NONPARAMETRIC": "nonparametric estimation",
    "OLKJDF": "LKJ priors",
    "OMIT": "template matching",
    "OVARF": "LKJ priors",
    "RCOV": "a covariance matrix from another run",
    "RCOVI": "a covariance matrix from another run",
    "SLKJDF": "LKJ priors",
    "SUPER": "superproblems",
    "SVARF": "LKJ priors",
    "TTDF": "Student's t priors",
}
_NAMES = (*_INPUTS, *_TASKS, *PARAMETERS, *CODE, *PRIORS, *SCALES, *_WITHOUT_EFFECT, *_REFUSED)
_ALIASES = {
    "AES0": "AESINITIAL",
    "COVR": "COVARIANCE",
    "ESTIMATE": "ESTIMATION",
    "ESTM": "ESTIMATION",
    "INDXS": "INDEX",
    "INFILE": "DATA",
    "INPT": "INPUT",
    "OMEGAS": "OMEGA",
    "SCATTERGRAMS": "SCATTERPLOT",
    "SCATTERPLOTS": "SCATTERPLOT",
    "SCATTERS": "SCATTERPLOT",
    "SIGMAS": "SIGMA",
    "SIML": "SIMULATION",
    "SIMULATE": "SIMULATION",
    "SUBS": "SUBROUTINES",
    "TABLES": "TABLE",
    "THETAS": "THETA",
    "THI": "THETAI",
    "THR": "THETAR",
    "THTA": "THETA",
}
_RECORD_START = re.compile(r"^ *(?:\$|(?=INCLUDE +[^\s=;]+ +[0-9]+ *$))(AES0|[A-Z]*)", re.MULTILINE | re.IGNORECASE)
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x09\x0b-\x1f\xa0]")  # NM-TRAN reads these as spaces
_QUOTED_OR_COMMENT = re.compile(r"""("[^"\n]*"|'[^'\n]*')|;[^\n]*|&(?= *(?:;|$))""", re.MULTILINE)


class StreamError(ModelError):
    """A control stream is wrong at this ``line``, or asks there for something that cannot be done."""

    def __init__(self, message: str, line: int) -> None:
        super().__init__(message, line)
        self.message = message
        self.line = line

    def __str__(self) -> str:
        return f"Control stream, line {self.line}: {self.message}"


@dataclass(frozen=True)
class Record:
    """``name`` is in full, as ``"ESTIMATION"``. ``text`` is all that follows the name, and begins on ``line``."""

    name: str
    line: int
    text: str

    @property
    def without_comments(self) -> str:
        """The text without its comments, and without the ``&`` that continues a line. Every line stays."""
        return _QUOTED_OR_COMMENT.sub(lambda found: found[1] or "", self.text)

    @property
    def comments(self) -> dict[int, str]:
        """Each line's comment, by its line number."""
        lines = enumerate(self.text.split("\n"), self.line)
        return {number: line.partition(";")[2].strip() for number, line in lines if ";" in line}


@dataclass(frozen=True)
class Stream:
    """The records of one ``$PROBLEM``."""

    records: tuple[Record, ...]

    def all(self, *names: str) -> list[Record]:
        """The records with these names, in their order."""
        return [record for record in self.records if record.name in names]

    def one(self, name: str) -> Record | None:
        """The record with this name, if there is one. A second is an error."""
        found = self.all(name)
        if len(found) > 1:
            raise StreamError(f"${name} was already given on line {found[0].line}. Join the two.", found[1].line)
        return found[0] if found else None

    def required(self, name: str) -> list[Record]:
        """The records with this name, of which there must be one."""
        if not (found := self.all(name)):
            raise StreamError(f"This problem has no ${name} record.", self.line)
        return found

    @property
    def line(self) -> int:
        """The line of ``$PROBLEM``."""
        return self.all("PROBLEM")[0].line

    @property
    def title(self) -> str:
        return self.all("PROBLEM")[0].text.partition("\n")[0].strip()


def expanded(word: str, names: Iterable[str]) -> str | None:
    """The name that the word is, or else the first that it abbreviates; None if there is none."""
    names = list(names)
    word = word.upper()
    if word in names:
        return word
    if len(word) < SHORTEST_ABBREVIATION:
        return None
    return next((name for name in names if name.startswith(word)), None)


def read_text(path: Path) -> str:
    """A control stream's text."""
    if path.stat().st_size > LONGEST_STREAM:
        raise ModelError(f"{path} is too long for a control stream: the limit is {LONGEST_STREAM:,} bytes.")
    return path.read_text(encoding="utf-8-sig", errors="replace")


def split(text: str) -> list[Stream]:
    """The problems of a control stream. A later one is given the first one's code, as in NONMEM."""
    records = _records(_CONTROL_CHARACTERS.sub(" ", text))
    starts = [k for k, record in enumerate(records) if record.name == "PROBLEM"]
    if not starts:
        raise StreamError("There is no $PROBLEM record. Is this a control stream, saved as plain text?", 1)
    if len(starts) > MOST_PROBLEMS:
        raise StreamError(f"There are more than {MOST_PROBLEMS:,} problems.", records[starts[MOST_PROBLEMS]].line)
    bounds = zip([0, *starts[1:]], [*starts[1:], len(records)], strict=True)
    first, *later = [Stream(tuple(records[start:stop])) for start, stop in bounds]
    for problem in later:
        for record in problem.all(*CODE, *SCALES):
            if record.name != "LEVEL":
                raise StreamError(f"${record.name} belongs in the first problem.", record.line)
    code = [record for record in first.all(*CODE, *SCALES) if record.name != "LEVEL"]
    return [first, *(Stream((*problem.records, *code)) for problem in later)]


def _records(text: str) -> list[Record]:
    before, *parts = _RECORD_START.split(text)
    if parts:
        for number, line in enumerate(before.split("\n"), 1):
            if line.partition(";")[0].strip():
                raise StreamError("Text before the first record must be a comment, which starts with ';'.", number)
    records = []
    number = before.count("\n") + 1
    for word, body in zip(parts[::2], parts[1::2], strict=True):
        records.append(Record(_record_name(word, number), number, body))
        number += body.count("\n")
    return records


def _record_name(word: str, line: int) -> str:
    name = expanded(word, [*_NAMES, *_ALIASES])
    if name is None:
        raise StreamError(f"${word[:40]} is not a record of NM-TRAN.{suggest(word[:40].upper(), _NAMES)}", line)
    name = _ALIASES.get(name, name)
    if name in _REFUSED:
        raise StreamError(f"${name} ({_REFUSED[name]}) is not supported.", line)
    return name
