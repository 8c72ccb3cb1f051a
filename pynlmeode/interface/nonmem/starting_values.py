"""Initial values that come from outside a problem's own records: by ``$MSFI``, ``$CHAIN`` and ``METHOD=CHAIN``.

NONMEM's model specification file is binary, and is not read. What it holds is found instead from the problem or the
control stream whose MSFO names it, and from that run's final estimates.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from pynlmeode.errors import DataError, ModelError
from pynlmeode.interface.nonmem import records
from pynlmeode.interface.nonmem.data import located
from pynlmeode.interface.nonmem.declarations import Declarations, Values
from pynlmeode.interface.nonmem.folder import file_name
from pynlmeode.interface.nonmem.options import Option, known_options, unquoted, written_options
from pynlmeode.interface.nonmem.outputs import read_results, read_tables, values_of
from pynlmeode.interface.nonmem.priors import read_parameters
from pynlmeode.interface.nonmem.records import PARAMETERS, PRIORS, SCALES, Stream, StreamError
from pynlmeode.interface.nonmem.steps import estimation_options, is_chain, read_steps

STREAM_SUFFIXES = (".mod", ".ctl", ".con", ".nmctl")
_MSFI_SWITCHES = ("RESCALE", "NORESCALE", "ONLYREAD", "MSFTEST", "NOMSFTEST", "NEW")


class OtherRun(NamedTuple):
    """The run that wrote a model specification file: its parameters at their initial values, and its .ext file."""

    declarations: Declarations
    ext_file: Path
    problem: int


def specification_file(problem: Stream) -> Option | None:
    """The file that ``$MSFI`` names, if there is that record."""
    record = problem.one("MSFI")
    if record is None:
        return None
    written = written_options(record)
    if not written:
        raise StreamError("$MSFI must begin with the name of the file.", record.line)
    list(known_options(written[1:], _MSFI_SWITCHES, ["NPOPETAS", "VERSION"], "$MSFI"))
    for other in problem.all(*PARAMETERS, *PRIORS):
        raise StreamError(f"${other.name} with $MSFI is not supported.", other.line)
    return written[0]


def _writes(problem: Stream, file: Option) -> bool:
    """Whether the problem's MSFO has this file's name."""
    steps = read_steps(problem, [])
    written = steps[-1].specification_file if steps else None
    return written is not None and PureWindowsPath(written).name == PureWindowsPath(unquoted(file.name)).name


def source_of_estimates(problems: list[Stream], number: int) -> int:
    """The number of the problem that this one has its parameters from: itself, unless its ``$MSFI`` names another's."""
    for earlier in range(number - 1, 0, -1):
        if (file := specification_file(problems[number - 1])) is None:
            break
        if _writes(problems[earlier - 1], file):
            number = earlier
    return number


def other_run(file: Option, path: Path, results: Path | None = None, followed: Sequence[Path] = ()) -> OtherRun:
    """The run whose MSFO is this ``file`` of the control stream at ``path``.

    Its control stream is looked for in the folder of new ``results``, and else where the file would be.
    """
    followed = [*followed, path.resolve()]
    folders = [results, path.parent / Path(unquoted(file.name).replace("\\", "/")).parent]
    for folder in filter(None, folders):
        found = [one for one in _writers(file, folder) if one[0].resolve() not in followed]
        if len({other for other, _, _ in found}) > 1:
            names = " and ".join(dict.fromkeys(other.name for other, _, _ in found))
            raise StreamError(f"{names} all write {file}, so it is not known whose estimates are meant.", file.line)
        for other, problems, number in found[-1:]:
            named = read_steps(problems[number - 1], [])[-1].ext_file
            ext_file = other.with_name(file_name(named)) if named else other.with_suffix(".ext")
            declaring = problems[source_of_estimates(problems, number) - 1]
            try:
                if earlier := specification_file(declaring):
                    return OtherRun(other_run(earlier, other, results, followed).declarations, ext_file, number)
                return OtherRun(read_parameters(declaring)[0], ext_file, number)
            except ModelError as error:
                raise StreamError(f"{file} is from {other.name}, which has a fault. {error}", file.line) from None
    raise StreamError(
        f"$MSFI needs the control stream that has MSFO={file}, and its .ext file, as NONMEM's own file cannot be read. "
        "Put them in that file's folder, or write $THETA, $OMEGA and $SIGMA in place of $MSFI.",
        file.line,
    )


def _writers(file: Option, folder: Path) -> Iterator[tuple[Path, list[Stream], int]]:
    """Each control stream in the folder that writes the file, with its problems and the number of the one that does."""
    with suppress(OSError, ValueError):
        for path in sorted(path for path in folder.iterdir() if path.suffix.lower() in STREAM_SUFFIXES):
            with suppress(ModelError, OSError):  # no control stream that can be read
                problems = records.split(records.read_text(path))
                yield from ((path, problems, k) for k, one in enumerate(problems, 1) if _writes(one, file))


def final_estimates(run: OtherRun, file: Option) -> Values:
    """Those that the model specification ``file`` would hold."""
    if not run.ext_file.is_file():
        raise StreamError(f"{file} stands for the estimates in {run.ext_file}, which is not there.", file.line)
    return read_results(run.ext_file, run.problem).values


def chained_values(problem: Stream, folder: Path, name: str, will_search: bool, notes: list[str]) -> Values | None:
    """The initial values that the problem's ``$CHAIN``, or its ``$ESTIMATION`` with METHOD=CHAIN, reads from a file.

    ``name`` is that of the record. Values that are drawn at random can be done without, if a search is to follow.
    """
    values = None
    for position, record in enumerate(problem.all(name)):
        options = estimation_options(record)
        if name == "ESTIMATION" and not is_chain(options):
            continue
        draws = "NSAMPLE" in options and options["NSAMPLE"].whole_number() > 0
        path = located(options["FILE"].text, folder) if "FILE" in options else None
        reads_one = "ISAMPLE" in options and "ISAMPEND" not in options
        if path and reads_one and not (draws or position or problem.all(*SCALES)):
            values = _row_of(path, options)
        elif will_search:
            notes.append(f"Line {record.line}: CHAIN is not carried out, so the search has other initial values.")
        else:
            raise StreamError(
                "Where no search follows, CHAIN must come first, and read one ISAMPLE from a FILE that is there.",
                record.line,
            )
    return values


def _row_of(path: Path, options: dict[str, Option]) -> Values:
    """The values whose iteration is ISAMPLE, in the table TBLN or else in the first that has it."""
    wanted = options["ISAMPLE"].whole_number(least=-(2**31))
    number = options["TBLN"].whole_number() if "TBLN" in options else 0
    tables = read_tables(path)
    for table in tables[number - 1 : number] if number else tables:
        for _, row in table.frame.iterrows():
            if row.get("ITERATION") == wanted:
                with suppress(ValueError):
                    return values_of(row)
    raise DataError(
        f"{path.name} has no values for {options['ISAMPLE']}, which line {options['ISAMPLE'].line} asks for."
    )
